"""TRW-S (Kolmogorov, 2006) for energies whose edges share one finite table and have non-negative weights.

Outside a band around its diagonal, the table holds only its maximum. With `h` as the cavity energies, a message is

    out[j] = min(min(h) + weight * max_energy, min over |d| <= radius of h[j + d] + weight * table[j + d, j])

which takes O(K) time for K labels under Potts and truncated penalties. Under a convex penalty, such as the square, the
minimizing sender label is monotone in j. Divide and conquer then finds it for every eighth j, and the other entries
search only between those minimizers, which takes O(K log K) time in total.

Each edge stores only the last message that was sent along it.
"""

import math
from typing import NamedTuple

from sepset_kernels.approximate.sweeps import SweepBatch, claim_sweep_task, get_direction, get_run_items, get_task_runs
from sepset_kernels.jit import Codes, Floats, Indices, get_pointer, helper, kernel, llvm_inline, numba_inline
from sepset_kernels.prefetch import prefetch_entry
from sepset_kernels.simd import (
    LANE_COUNT,
    Vector,
    broadcast_scalar,
    extract_lane,
    load_vector,
    select_lanes,
    store_vector,
)
from sepset_kernels.task_queue import TaskQueue
from sepset_kernels.vision.adjacency import (
    AdjacencyArrays,
    EnergyTerms,
    get_edge_weight,
    get_half_edge,
    get_head_offset,
    get_outgoing_arcs,
    get_pair_energy,
    unravel_node,
)


class BandedBuffers(NamedTuple):
    """The shared table in banded form, the messages and the scratch arrays."""

    width: int
    """The number of labels, padded to a multiple of `LANE_COUNT`."""
    radius: int
    """The half-width of the band."""
    max_energy: float
    is_convex: bool
    """Whether messages are computed by divide and conquer, instead of from the band."""
    diagonals: Floats
    """(2, 2 * radius + 1, width): the band, for each endpoint as the sender."""
    rows: Floats
    """(2, label_count, width): the table and its transpose."""
    messages: Floats
    """(edge_count, width)."""
    belief: Floats
    """(thread_count, at least width), initialized to infinity."""
    cavity: Floats
    """(thread_count, at least width + 2 * radius), initialized to infinity, with `radius` of padding on each side."""
    minimizers: Indices
    """(thread_count, at least width / LANE_COUNT + 1)."""
    message_starts: Indices
    """(thread_count, at least max_degree): the messages of the current node."""
    successor_edges: Indices
    """(thread_count, at least max_degree): the half-edges along which it sends."""


@llvm_inline
def _select_min(x: Vector, y: Vector) -> Vector:
    """Return the minimum in each lane."""
    return select_lanes(x < y, x, y)


@llvm_inline
def _reduce_min(x: Vector) -> float:
    """Return the minimum over the lanes of `x`. Each comparison is one instruction, unlike those of `min`."""
    minimum = _get_smaller(extract_lane(x, 0), extract_lane(x, 4))
    minimum = _get_smaller(minimum, _get_smaller(extract_lane(x, 2), extract_lane(x, 6)))
    odd_minimum = _get_smaller(extract_lane(x, 1), extract_lane(x, 5))
    odd_minimum = _get_smaller(odd_minimum, _get_smaller(extract_lane(x, 3), extract_lane(x, 7)))
    return _get_smaller(minimum, odd_minimum)


@llvm_inline
def _get_smaller(x: float, y: float) -> float:
    """Return the smaller of two numbers."""
    return x if x < y else y


@llvm_inline
def _load_unary(terms: EnergyTerms, node: int, belief: Floats) -> None:
    """Copy the unary energies of `node`. belief: (width,), written."""
    unary = get_pointer(terms.unary, node * terms.label_count)
    vectorized_count = terms.label_count // LANE_COUNT * LANE_COUNT
    for label in range(0, vectorized_count, LANE_COUNT):
        store_vector(belief, label, load_vector(unary, label))
    for label in range(vectorized_count, terms.label_count):
        belief[label] = unary[label]


@llvm_inline
def _add_to_belief(band: BandedBuffers, weight: float, energies: Floats) -> None:
    """Add `weight * energies` to `band.belief`. energies: (width,)."""
    for label in range(0, band.width, LANE_COUNT):
        store_vector(band.belief, label, load_vector(band.belief, label) + weight * load_vector(energies, label))


@helper
def _compute_convex_message(
    cavity: Floats, rows: Floats, columns: Floats, label_count: int, weight: float, minimizers: Indices, out: Floats
) -> None:
    """Compute a message under a Monge table, by divide and conquer over blocks of receiver labels.

    cavity: (width,). rows, columns: (label_count * width,), the table by sender label and by receiver label.
    minimizers: (width / LANE_COUNT + 1,), scratch. out: (width,), written.
    """
    block_count = -(-label_count // LANE_COUNT)
    width = block_count * LANE_COUNT
    minimizers[0] = 0
    minimizers[block_count] = label_count - 1
    stride = 1
    while 2 * stride < block_count:
        stride *= 2
    while stride:
        for block in range(stride, block_count, 2 * stride):
            column = get_pointer(columns, block * LANE_COUNT * width)
            best_label = minimizers[block - stride]
            min_energy = math.inf
            for sender_label in range(best_label, minimizers[min(block + stride, block_count)] + 1):
                energy = cavity[sender_label] + weight * column[sender_label]
                best_label = sender_label if energy < min_energy else best_label
                min_energy = min(min_energy, energy)
            minimizers[block] = best_label
        stride //= 2
    for block in range(block_count):
        lane_minima = broadcast_scalar(math.inf)
        for sender_label in range(minimizers[block], minimizers[block + 1] + 1):
            pair_energies = load_vector(rows, sender_label * width + block * LANE_COUNT)
            lane_minima = _select_min(lane_minima, cavity[sender_label] + weight * pair_energies)
        store_vector(out, block * LANE_COUNT, lane_minima)


@llvm_inline
def _send_message(
    band: BandedBuffers, label_count: int, half_edge: int, weight: float, belief_fraction: float, min_belief: float
) -> None:
    """Replace the incoming message on the edge of `half_edge` by the outgoing one. Writes `band.messages`."""
    message = get_pointer(band.messages, (half_edge >> 1) * band.width)
    cavity_minima = broadcast_scalar(math.inf)
    for label in range(0, band.width, LANE_COUNT):
        cavity = belief_fraction * (load_vector(band.belief, label) - min_belief) - load_vector(message, label)
        store_vector(band.cavity, band.radius + label, cavity)
        cavity_minima = _select_min(cavity_minima, cavity)
    if band.is_convex:
        rows = get_pointer(band.rows, (half_edge & 1) * label_count * band.width)
        columns = get_pointer(band.rows, (~half_edge & 1) * label_count * band.width)
        unpadded_cavity = get_pointer(band.cavity, band.radius)
        _compute_convex_message(unpadded_cavity, rows, columns, label_count, weight, band.minimizers, message)
        return
    truncated_energy = weight * band.max_energy + _reduce_min(cavity_minima)
    diagonal_count = 2 * band.radius + 1
    for label in range(0, band.width, LANE_COUNT):
        lane_minima = broadcast_scalar(truncated_energy)
        diagonals = get_pointer(band.diagonals, (half_edge & 1) * diagonal_count * band.width + label)
        start_diagonal = max(band.radius - label - LANE_COUNT + 1, 0)
        stop_diagonal = min(band.radius + band.width - label, diagonal_count)
        for diagonal in range(start_diagonal, stop_diagonal):
            sender_energies = load_vector(band.cavity, label + diagonal)
            pair_energies = load_vector(diagonals, diagonal * band.width)
            lane_minima = _select_min(lane_minima, sender_energies + weight * pair_energies)
        store_vector(message, label, lane_minima)


@llvm_inline
def _select_thread_scratch(band: BandedBuffers, thread_index: int) -> BandedBuffers:
    """Return the same tuple with pointers to one thread's scratch memory in place of that of all threads."""
    return BandedBuffers(
        band.width,
        band.radius,
        band.max_energy,
        band.is_convex,
        get_pointer(band.diagonals, 0),
        get_pointer(band.rows, 0),
        get_pointer(band.messages, 0),
        get_pointer(band.belief, thread_index * band.belief.shape[1]),
        get_pointer(band.cavity, thread_index * band.cavity.shape[1]),
        get_pointer(band.minimizers, thread_index * band.minimizers.shape[1]),
        get_pointer(band.message_starts, thread_index * band.message_starts.shape[1]),
        get_pointer(band.successor_edges, thread_index * band.successor_edges.shape[1]),
    )


@helper
def _sweep_nodes(arcs: AdjacencyArrays, terms: EnergyTerms, band: BandedBuffers, nodes: range, direction: int) -> float:
    """Send the messages of `nodes`, and return their part of the energy's lower bound."""
    # A tile's rows are too short for the processor to predict the next one.
    row_offset = direction * arcs.row_length if arcs.grid_degree else 0
    bound = 0.0
    for node in nodes:
        row, column = unravel_node(arcs, node)
        degree = 0
        successor_count = 0
        for arc in get_outgoing_arcs(arcs, node):
            half_edge = get_half_edge(arcs, row, column, arc)
            if half_edge >= 0:
                band.message_starts[degree] = (half_edge >> 1) * band.width
                band.successor_edges[successor_count] = half_edge
                degree += 1
                successor_count += get_head_offset(arcs, arc) * direction > 0
        _load_unary(terms, node, band.belief)
        lane_minima = broadcast_scalar(math.inf)
        for label in range(0, band.width, LANE_COUNT):
            prefetch_entry(terms.unary, (node + row_offset) * terms.label_count + label)
            sums = load_vector(band.belief, label)
            for i in range(degree):
                sums += load_vector(band.messages, band.message_starts[i] + label)
            store_vector(band.belief, label, sums)
            lane_minima = _select_min(lane_minima, sums)
        min_belief = _reduce_min(lane_minima)
        bound += min_belief
        belief_fraction = 1 / max(successor_count, degree - successor_count)
        for i in range(successor_count):
            half_edge = band.successor_edges[i]
            weight = get_edge_weight(terms, half_edge)
            for label in range(0, band.width, LANE_COUNT):
                prefetch_entry(band.messages, ((half_edge >> 1) + row_offset) * band.width + label)
            _send_message(band, terms.label_count, half_edge, weight, belief_fraction, min_belief)
    return bound


@kernel
def run_banded_sweeps(
    queue: TaskQueue,
    thread_index: int,
    batch: SweepBatch,
    arcs: AdjacencyArrays,
    terms: EnergyTerms,
    band_arrays: BandedBuffers,
) -> None:
    """Run sweeps over the nodes. A task's result is its part of the energy's lower bound.

    The previous sweep, if any, must have had the opposite direction. Writes the messages and scratch of `band_arrays`.
    """
    band = _select_thread_scratch(band_arrays, thread_index)
    step, task = claim_sweep_task(queue, thread_index, batch, batch.step_start)
    while task >= 0:
        direction = get_direction(batch, step)
        bound = 0.0
        for run in get_task_runs(batch, task, direction):
            bound += _sweep_nodes(arcs, terms, band, get_run_items(batch, run, direction), direction)
        batch.task_results[task] = bound
        step, task = claim_sweep_task(queue, thread_index, batch, step)


@numba_inline
def _decode_label(arcs: AdjacencyArrays, terms: EnergyTerms, band: BandedBuffers, node: int, labels: Codes) -> float:
    """Write the best label of `node` given the preceding nodes, and return its energy with them.

    labels: (node_count,).
    """
    _load_unary(terms, node, band.belief)
    row, column = unravel_node(arcs, node)
    for arc in get_outgoing_arcs(arcs, node):
        half_edge = get_half_edge(arcs, row, column, arc)
        if half_edge >= 0 and get_head_offset(arcs, arc) > 0:
            _add_to_belief(band, 1.0, get_pointer(band.messages, (half_edge >> 1) * band.width))
        elif half_edge >= 0:
            table_row = (1 - (half_edge & 1)) * terms.label_count + labels[node + get_head_offset(arcs, arc)]
            _add_to_belief(band, get_edge_weight(terms, half_edge), get_pointer(band.rows, table_row * band.width))
    best_label = 0
    for label in range(1, terms.label_count):
        best_label = label if band.belief[label] < band.belief[best_label] else best_label
    labels[node] = best_label
    energy: float = terms.unary[node * terms.label_count + best_label]
    for arc in get_outgoing_arcs(arcs, node):
        half_edge = get_half_edge(arcs, row, column, arc)
        if half_edge >= 0 and get_head_offset(arcs, arc) < 0:
            pair_energy = get_pair_energy(terms, half_edge, best_label, labels[node + get_head_offset(arcs, arc)])
            energy += get_edge_weight(terms, half_edge) * pair_energy
    return energy


@kernel(interpretable=True)
def decode_labels(
    queue: TaskQueue,
    thread_index: int,
    batch: SweepBatch,
    arcs: AdjacencyArrays,
    terms: EnergyTerms,
    band_arrays: BandedBuffers,
    labels: Codes,
) -> None:
    """In one forward sweep after a backward one, assign each node its best label given the preceding nodes.

    A task's result is its part of the assignment's energy. labels: (node_count,), written.
    """
    band = _select_thread_scratch(band_arrays, thread_index)
    step, task = claim_sweep_task(queue, thread_index, batch, batch.step_start)
    while task >= 0:
        energy = 0.0
        for run in get_task_runs(batch, task, batch.first_direction):
            for node in get_run_items(batch, run, batch.first_direction):
                energy += _decode_label(arcs, terms, band, node, labels)
        batch.task_results[task] = energy
        step, task = claim_sweep_task(queue, thread_index, batch, step)


@kernel(interpretable=True)
def compute_node_levels(arcs: AdjacencyArrays, levels: Codes) -> None:
    """Fill `levels`, (node_count,), with the length of the longest path of increasing nodes that ends at each one."""
    for node in range(levels.size):
        row, column = unravel_node(arcs, node)
        level = 0
        for arc in get_outgoing_arcs(arcs, node):
            if get_head_offset(arcs, arc) < 0 and get_half_edge(arcs, row, column, arc) >= 0:
                level = max(level, levels[node + get_head_offset(arcs, arc)] + 1)
        levels[node] = level
