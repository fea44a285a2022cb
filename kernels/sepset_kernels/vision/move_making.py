"""Move-making by graph cuts: each variable chooses between two labels, and a minimum cut optimizes the choices.

A variable with the label l chooses between `source_labels[l]` and `sink_labels[l]`, according to its side of the cut.
Binary cuts, expansion moves and swap moves all have this form.

The variables with the same sink label are a *group*. Each group is optimized as if the others kept their labels, so one
cut finds the best swap for each of many disjoint pairs of labels.
"""

import math

from sepset_kernels.jit import Codes, Floats, Indices, get_pointer, helper, kernel, llvm_inline
from sepset_kernels.vision.adjacency import (
    EnergyTerms,
    apply_weight,
    get_edge_weight,
    get_half_edge,
    get_head_offset,
    get_outgoing_arcs,
    get_pair_energy,
    get_parallel_arcs,
    get_reverse_arc,
    get_segment,
    unravel_node,
)
from sepset_kernels.vision.max_flow import NO_INDEX, TERMINAL_PARENT, FlowNetwork, push_flow

LabelPair = tuple[int, int]
"""The label of a variable on the source side of the cut, and its label on the sink side."""
_RELATIVE_TOLERANCE = 1e-13  # of a table's largest magnitude, so that rounding errors are not violations


@llvm_inline
def _decompose_term(energy_00: float, energy_01: float, energy_10: float, energy_11: float) -> tuple[float, float]:
    """Return what a binary pairwise term adds to the excess of its tail, and the capacity of the tail's arc.

    `energy_ij` has the tail on side i and the head on side j, where 1 is the sink side. A term that is not submodular
    is overestimated where the sides differ.
    """
    diagonal_mean = (energy_00 + energy_11) / 2
    if diagonal_mean == math.inf:  # a whole row or column is then infinite, so the endpoints are independent
        return min(energy_10, energy_11) - min(energy_00, energy_01), 0.0
    forward_cost = energy_01 - diagonal_mean
    backward_cost = energy_10 - diagonal_mean
    shift = min(backward_cost, 0.0) - min(forward_cost, 0.0)
    if forward_cost + backward_cost < 0:
        return (energy_11 - energy_00 + backward_cost - forward_cost) / 2, 0.0
    return (energy_11 - energy_00) / 2 + shift, forward_cost + shift


@llvm_inline
def _decompose_edge(
    terms: EnergyTerms, half_edge: int, weight: float, tail_labels: LabelPair, head_labels: LabelPair
) -> tuple[float, float]:
    """Return the excess and the arc capacity that an edge contributes to the tail of `half_edge`."""
    tail_source_label, tail_sink_label = tail_labels
    head_source_label, head_sink_label = head_labels
    if tail_source_label == tail_sink_label:
        return 0.0, 0.0
    energy_00 = apply_weight(get_pair_energy(terms, half_edge, tail_source_label, head_source_label), weight)
    energy_11 = apply_weight(get_pair_energy(terms, half_edge, tail_sink_label, head_sink_label), weight)
    if head_source_label == head_sink_label:
        return energy_11 - energy_00, 0.0
    energy_01 = apply_weight(get_pair_energy(terms, half_edge, tail_source_label, head_sink_label), weight)
    energy_10 = apply_weight(get_pair_energy(terms, half_edge, tail_sink_label, head_source_label), weight)
    return _decompose_term(energy_00, energy_01, energy_10, energy_11)


@llvm_inline
def _augment_single_arc_paths(network: FlowNetwork, first_node: int, length: int, start: int) -> None:
    """Saturate the paths of one arc between the nodes of a segment and earlier nodes from `start` on.

    These paths carry much of the total flow.
    """
    for first_arc in get_outgoing_arcs(network.arcs, first_node):
        offset = get_head_offset(network.arcs, first_arc)
        for i in range(max(start - offset - first_node, 0), length if offset < 0 else 0):
            node = first_node + i
            excess = network.excess[node]
            neighbor_excess = network.excess[node + offset]
            if excess * neighbor_excess < 0:
                arc = first_arc + (i << network.arcs.direction_bits)
                flow_arc = arc if excess > 0 else get_reverse_arc(network.arcs, arc)
                flow = math.copysign(min(abs(excess), abs(neighbor_excess), network.capacities[flow_arc]), excess)
                push_flow(network, arc, flow)
                network.excess[node] = excess - flow
                network.excess[node + offset] = neighbor_excess + flow


@llvm_inline
def _get_neighbor_pair(source_labels: Codes, sink_labels: Codes, label: int, neighbor_label: int) -> LabelPair:
    """Return the two labels of a neighbor, which keeps its label if it is in another group."""
    if sink_labels[neighbor_label] != sink_labels[label]:
        return neighbor_label, neighbor_label
    return source_labels[neighbor_label], sink_labels[neighbor_label]


@helper
def initialize_network(
    network: FlowNetwork,
    terms: EnergyTerms,
    labels: Codes,
    source_labels: Codes,
    sink_labels: Codes,
    start: int,
    stop: int,
) -> None:
    """Set the capacities of the nodes `start:stop` for a move, and attach each node directly to its terminal.

    labels: (node_count,). source_labels, sink_labels: (label_count,). Writes the arrays of `network`, in which arcs
    that leave the grid must already have zero capacity.
    """
    arcs = network.arcs
    for node in range(start, stop):
        source_label = source_labels[labels[node]]
        sink_label = sink_labels[labels[node]]
        unary = get_pointer(terms.unary, node * terms.label_count)
        network.excess[node] = 0.0 if source_label == sink_label else unary[sink_label] - unary[source_label]
    cached_label = -1
    cached_terms = ((0.0, 0.0), (0.0, 0.0))
    first_node = start
    while first_node < stop:
        row, column, length = get_segment(arcs, first_node, stop)
        for first_arc in get_outgoing_arcs(arcs, first_node):
            first_index, index_stop, first_half_edge = get_parallel_arcs(arcs, row, column, length, first_arc)
            offset = get_head_offset(arcs, first_arc)
            for i in range(first_index, index_stop):
                node = first_node + i
                half_edge = first_half_edge + 2 * i
                label = labels[node]
                neighbor_label = labels[node + offset]
                weight = get_edge_weight(terms, half_edge)
                if label == neighbor_label and weight > 0 and not terms.table_stride:  # the most common case
                    if label != cached_label:
                        cached_label = label
                        label_pair = source_labels[label], sink_labels[label]
                        cached_terms = (
                            _decompose_edge(terms, 0, 1.0, label_pair, label_pair),
                            _decompose_edge(terms, 1, 1.0, label_pair, label_pair),
                        )
                    excess, capacity = cached_terms[1] if first_half_edge & 1 else cached_terms[0]
                    excess = weight * excess
                    capacity = weight * capacity
                else:
                    label_pair = source_labels[label], sink_labels[label]
                    neighbor_pair = _get_neighbor_pair(source_labels, sink_labels, label, neighbor_label)
                    excess, capacity = _decompose_edge(terms, half_edge, weight, label_pair, neighbor_pair)
                network.excess[node] += excess
                network.capacities[first_arc + (i << arcs.direction_bits)] = capacity
        _augment_single_arc_paths(network, first_node, length, start)
        first_node += length
    for node in range(start, stop):
        network.depths[node] = (network.excess[node] > 0) - (network.excess[node] < 0)
        network.parent_arcs[node] = TERMINAL_PARENT
        network.timestamps[node] = 0
        network.next_active[node] = NO_INDEX


@llvm_inline
def get_cut_label(network: FlowNetwork, labels: Codes, source_labels: Codes, sink_labels: Codes, node: int) -> int:
    """Return the label that the cut assigns to `node`. The shapes are those of `initialize_network`."""
    return sink_labels[labels[node]] if network.depths[node] < 0 else source_labels[labels[node]]  # type: ignore[no-any-return]


@helper
def compute_gains(
    network: FlowNetwork,
    terms: EnergyTerms,
    labels: Codes,
    source_labels: Codes,
    sink_labels: Codes,
    start: int,
    stop: int,
    out: Floats,
) -> None:
    """Compute the part that the nodes `start:stop` contribute to the decrease of a finite energy by a cut.

    out: (label_count + 1,), written. It has the gain of each group alone, at its sink label, and then the additional
    gain if all groups move.
    """
    for label in range(terms.label_count + 1):
        out[label] = 0.0
    for node in range(start, stop):
        old_label = labels[node]
        new_label = get_cut_label(network, labels, source_labels, sink_labels, node)
        if new_label == old_label:
            continue
        unary = get_pointer(terms.unary, node * terms.label_count)
        gain = unary[old_label] - unary[new_label]
        row, column = unravel_node(network.arcs, node)
        for arc in get_outgoing_arcs(network.arcs, node):
            half_edge = get_half_edge(network.arcs, row, column, arc)
            if half_edge < 0:
                continue
            neighbor = node + get_head_offset(network.arcs, arc)
            old_neighbor_label = labels[neighbor]
            new_neighbor_label = get_cut_label(network, labels, source_labels, sink_labels, neighbor)
            weight = get_edge_weight(terms, half_edge)
            old_energy = get_pair_energy(terms, half_edge, old_label, old_neighbor_label)
            single_gain = old_energy - get_pair_energy(terms, half_edge, new_label, old_neighbor_label)
            joint_gain = single_gain
            if new_neighbor_label != old_neighbor_label:  # each endpoint counts half of the edge
                joint_gain = (old_energy - get_pair_energy(terms, half_edge, new_label, new_neighbor_label)) / 2
            if sink_labels[old_neighbor_label] == sink_labels[old_label]:
                gain += weight * joint_gain
            else:
                gain += weight * single_gain
                out[terms.label_count] += weight * (joint_gain - single_gain)
        out[sink_labels[old_label]] += gain


@helper
def _count_violations(row_a: Floats, row_b: Floats, a: int, start: int, stop: int, tolerance: float) -> int:
    """Count the labels c in `start:stop` with E(a, a) + E(b, c) > E(a, c) + E(b, a) + tolerance.

    row_a, row_b: (label_count,), the rows a and b of the table E.
    """
    violation_count = 0
    energy_aa = row_a[a]
    energy_ba = row_b[a] + tolerance
    energies_ac = get_pointer(row_a, start)
    energies_bc = get_pointer(row_b, start)
    for i in range(stop - start):
        violation_count += energy_aa + energies_bc[i] > energies_ac[i] + energy_ba
    return violation_count


@kernel(interpretable=True)
def search_violation(tables: Floats, signs: Floats, is_expansion: bool, out: Indices) -> bool:
    """Return whether some edge has labels with E(a, a) + E(b, c) > E(a, c) + E(b, a). For swap moves, b = c.

    tables: (edge_count, label_count, label_count), overwritten. signs: (edge_count,), those of the edge weights.
    out: (4,), receives the edge, a, b and c.
    """
    label_count = tables.shape[1]
    for edge in range(signs.size):
        table = get_pointer(tables, edge * label_count * label_count)
        max_magnitude = 0.0
        for i in range(label_count * label_count):
            if table[i] < math.inf:
                table[i] *= signs[edge]
                max_magnitude = max(max_magnitude, abs(table[i]))
        for a in range(label_count):
            for b in range(label_count):
                row_a = get_pointer(table, a * label_count)
                row_b = get_pointer(table, b * label_count)
                tolerance = _RELATIVE_TOLERANCE * max_magnitude
                c, stop = (0, label_count) if is_expansion else (b, b + 1)
                if _count_violations(row_a, row_b, a, c, stop, tolerance):
                    while not _count_violations(row_a, row_b, a, c, c + 1, tolerance):
                        c += 1
                    out[0] = edge
                    out[1] = a
                    out[2] = b
                    out[3] = c
                    return True
    return False
