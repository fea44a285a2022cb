"""Adjacency of a pairwise energy, as the arcs that leave each node.

Each edge has two arcs, one in each direction. The arcs of a grid are computed on demand and never stored.
"""

import math
from typing import NamedTuple

from sepset_kernels.jit import Codes, Floats, Indices, get_pointer, helper, kernel, llvm_inline

OFF_GRID_ROW = -(1 << 40)
"""The entry of `half_edges` for a direction that leaves the grid. It stays negative when a column is added."""
_MAX_SEGMENT_NODES = 256  # so that a segment stays in the cache for the passes over its directions


class AdjacencyArrays(NamedTuple):
    """The arcs of a grid or of an arbitrary graph.

    With `k = arc & direction_mask`, the head of an arc is its tail plus `head_offsets[k]`, and the reverse arc is
    `arc + reverse_offsets[k]`. On a grid, `k` is the arc's direction. In any other graph, `k` is the arc itself.

    The half-edge of an arc is `2 * e` if it leaves the first endpoint of edge `e`, and `2 * e + 1` if it leaves the
    second.
    """

    grid_degree: int
    """The number of arcs of each grid node, or 0 if the graph is not a grid."""
    direction_bits: int
    """On a grid, the first arc of a node is `node << direction_bits`."""
    direction_mask: int
    row_length: int
    arc_starts: Codes
    """(node_count + 1,): the first arc of each node. Unused on a grid."""
    head_offsets: Codes
    """(grid_degree,) on a grid, otherwise (arc_count,)."""
    reverse_offsets: Codes
    """(grid_degree,) on a grid, otherwise (arc_count,)."""
    column_offsets: Codes
    """(grid_degree,): the change of column in each direction. Used only on a grid."""
    half_edges: Indices
    """(arc_count,), or on a grid (row_count * grid_degree,): the half-edge at column 0, or `OFF_GRID_ROW`."""


class EnergyTerms(NamedTuple):
    """The energy `sum_v unary[v, x_v] + sum_e weights[e] * tables[e, x_first, x_second]`, as flat arrays."""

    label_count: int
    unary: Floats
    """(node_count * label_count,)."""
    tables: Floats
    """(edge_count * label_count**2,), or (label_count**2,) if the edges share one table."""
    table_stride: int
    """The distance between the tables of consecutive edges, or 0 if they share one."""
    weights: Floats
    """(edge_count,), or (1,) if the edges share one weight."""
    weight_stride: int
    """1, or 0 if the edges share one weight."""


@llvm_inline
def get_outgoing_arcs(arcs: AdjacencyArrays, node: int) -> range:
    """Return the range of the arcs that leave `node`."""
    if arcs.grid_degree:
        first_arc = node << arcs.direction_bits
        return range(first_arc, first_arc + arcs.grid_degree)
    bounds = get_pointer(arcs.arc_starts, node)
    return range(bounds[0] + 0, bounds[1] + 0)  # adding 0 widens to int64, the type of the other branch


@llvm_inline
def get_head_offset(arcs: AdjacencyArrays, arc: int) -> int:
    """Return the index of the head of `arc` minus the index of its tail."""
    return get_pointer(arcs.head_offsets, arc & arcs.direction_mask)[0]  # type: ignore[no-any-return]


@llvm_inline
def get_reverse_arc(arcs: AdjacencyArrays, arc: int) -> int:
    """Return the arc of the same edge in the opposite direction."""
    return arc + get_pointer(arcs.reverse_offsets, arc & arcs.direction_mask)[0]  # type: ignore[no-any-return]


@llvm_inline
def get_half_edge(arcs: AdjacencyArrays, row: int, column: int, arc: int) -> int:
    """Return the half-edge of an arc of the node at `row` and `column`, or a negative value if it leaves the grid."""
    if not arcs.grid_degree:
        return get_pointer(arcs.half_edges, arc)[0]  # type: ignore[no-any-return]
    direction = arc & arcs.direction_mask
    head_column = column + get_pointer(arcs.column_offsets, direction)[0]
    if not 0 <= head_column < arcs.row_length:
        return -1
    return get_pointer(arcs.half_edges, row * arcs.grid_degree)[direction] + 2 * column  # type: ignore[no-any-return]


@llvm_inline
def unravel_node(arcs: AdjacencyArrays, node: int) -> tuple[int, int]:
    """Return the row and the column of `node`."""
    row = int((node + 0.5) / arcs.row_length)
    return row, node - row * arcs.row_length


@llvm_inline
def get_segment(arcs: AdjacencyArrays, node: int, stop: int) -> tuple[int, int, int]:
    """Return the row, the first column and the length of a range of nodes that starts at `node` and ends by `stop`.

    On a grid it is part of one row, whose arcs in one direction are evenly spaced. Otherwise it is one node.
    """
    if not arcs.grid_degree:
        return 0, node, 1
    row, column = unravel_node(arcs, node)
    return row, column, min(stop - node, arcs.row_length - column, _MAX_SEGMENT_NODES)


@llvm_inline
def get_parallel_arcs(arcs: AdjacencyArrays, row: int, column: int, length: int, arc: int) -> tuple[int, int, int]:
    """Return the range of the nodes i of a segment that have an edge in the direction of `arc`, and a half-edge.

    `arc` leaves the first node. The arc of node i is `arc + (i << direction_bits)`, and its half-edge is the returned
    one plus `2 * i`.
    """
    if not arcs.grid_degree:
        return 0, 1, get_pointer(arcs.half_edges, arc)[0]
    direction = arc & arcs.direction_mask
    row_half_edge = get_pointer(arcs.half_edges, row * arcs.grid_degree)[direction]
    if row_half_edge == OFF_GRID_ROW:
        return 0, 0, 0
    head_column = column + get_pointer(arcs.column_offsets, direction)[0]
    return max(-head_column, 0), min(length, arcs.row_length - head_column), row_half_edge + 2 * column


@llvm_inline
def get_edge_weight(terms: EnergyTerms, half_edge: int) -> float:
    """Return the weight of the edge that `half_edge` belongs to."""
    return get_pointer(terms.weights, (half_edge >> 1) * terms.weight_stride)[0]  # type: ignore[no-any-return]


@llvm_inline
def get_pair_energy(terms: EnergyTerms, half_edge: int, tail_label: int, head_label: int) -> float:
    """Return the unweighted table entry for the labels at the tail and at the head of `half_edge`."""
    label_count = terms.label_count
    index = head_label * label_count + tail_label if half_edge & 1 else tail_label * label_count + head_label
    return get_pointer(terms.tables, (half_edge >> 1) * terms.table_stride)[index]  # type: ignore[no-any-return]


@llvm_inline
def apply_weight(energy: float, weight: float) -> float:
    """Multiply `energy` by `weight`. An infinite energy stays infinite for any weight."""
    return energy if energy == math.inf else energy * weight


@helper
def sum_energy(arcs: AdjacencyArrays, terms: EnergyTerms, labels: Codes, start: int, stop: int) -> float:
    """Return the energy of the nodes `start:stop` and of the edges whose first endpoint is among them.

    labels: (node_count,).
    """
    total_energy = 0.0
    node = start
    while node < stop:
        row, column, length = get_segment(arcs, node, stop)
        segment_energy = 0.0
        for i in range(length):
            segment_energy += get_pointer(terms.unary, (node + i) * terms.label_count)[labels[node + i]]
        for arc in get_outgoing_arcs(arcs, node):
            first_index, index_stop, half_edge = get_parallel_arcs(arcs, row, column, length, arc)
            if half_edge & 1:
                continue
            neighbor = node + get_head_offset(arcs, arc)
            for i in range(first_index, index_stop):
                pair_energy = get_pair_energy(terms, half_edge + 2 * i, labels[node + i], labels[neighbor + i])
                segment_energy += apply_weight(pair_energy, get_edge_weight(terms, half_edge + 2 * i))
        total_energy += segment_energy
        node += length
    return total_energy


@kernel(interpretable=True)
def build_adjacency_lists(
    edges: Indices, arc_starts: Codes, head_offsets: Codes, reverse_offsets: Codes, half_edges: Indices
) -> None:
    """Group the two arcs of each edge by their tail, with a counting sort.

    edges: (edge_count, 2). arc_starts: (node_count + 1,), zero on entry, written.
    head_offsets, reverse_offsets, half_edges: (2 * edge_count,), written.
    """
    for edge in range(len(edges)):
        arc_starts[edges[edge, 0]] += 1
        arc_starts[edges[edge, 1]] += 1
    for node in range(1, arc_starts.size):
        arc_starts[node] += arc_starts[node - 1]
    for edge in range(len(edges) - 1, -1, -1):
        first_node = edges[edge, 0]
        second_node = edges[edge, 1]
        arc_starts[first_node] -= 1
        arc_starts[second_node] -= 1
        forward_arc = arc_starts[first_node]
        backward_arc = arc_starts[second_node]
        head_offsets[forward_arc] = second_node - first_node
        reverse_offsets[forward_arc] = backward_arc - forward_arc
        half_edges[forward_arc] = 2 * edge
        head_offsets[backward_arc] = first_node - second_node
        reverse_offsets[backward_arc] = forward_arc - backward_arc
        half_edges[backward_arc] = 2 * edge + 1
