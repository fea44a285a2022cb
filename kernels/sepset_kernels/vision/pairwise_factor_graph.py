"""The arrays of a factor graph, from the adjacency and the finite energies of a pairwise model.

Each unobserved node becomes a variable, and each edge between two of them a factor. The energies are not copied:
negative multipliers convert them to log weights.
"""

from typing import NamedTuple

from sepset_kernels.approximate.factor_graph import GraphArrays, compute_log_ranges
from sepset_kernels.jit import Codes, Floats, Indices, get_pointer, helper, kernel
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task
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


class Conditioning(NamedTuple):
    """The observed labels, and the numbering of what remains."""

    codes: Codes
    """(node_count,): the label of each node, or -1."""
    variable_starts: Codes
    """(node_count + 1,): the number of unobserved nodes before each node."""
    factor_starts: Codes
    """(edge_count + 1,): the number of edges between unobserved nodes before each edge."""


@helper
def _fill_factors(terms: EnergyTerms, factor_starts: Codes, graph: GraphArrays, start: int, stop: int) -> None:
    """Write the factors and the slot strides of the edges `start:stop`. factor_starts: (edge_count + 1,)."""
    for edge in range(start, stop):
        factor_index = factor_starts[edge]
        if factor_starts[edge + 1] > factor_index:
            factor = graph.factors[factor_index]
            factor.scope_start = 2 * factor_index
            factor.scope_stop = 2 * factor_index + 2
            factor.offset = edge * terms.table_stride
            factor.entry_count = terms.label_count * terms.label_count
            factor.multiplier = -get_edge_weight(terms, 2 * edge)
            graph.slot_strides[2 * factor_index] = terms.label_count
            graph.slot_strides[2 * factor_index + 1] = 1


@helper
def _scan_nodes(arcs: AdjacencyArrays, terms: EnergyTerms, codes: Codes, start: int, stop: int) -> tuple[int, float]:
    """Return the slot count of the nodes `start:stop`, and their constant energy. codes: (node_count,)."""
    slot_count = 0
    energy = 0.0
    for node in range(start, stop):
        row, column = unravel_node(arcs, node)
        if codes[node] >= 0:
            energy += terms.unary[node * terms.label_count + codes[node]]
        for arc in get_outgoing_arcs(arcs, node):
            half_edge = get_half_edge(arcs, row, column, arc)
            if half_edge >= 0:
                head_code = codes[node + get_head_offset(arcs, arc)]
                if codes[node] < 0:
                    slot_count += head_code < 0
                elif head_code >= 0 and not half_edge & 1:
                    pair_energy = get_pair_energy(terms, half_edge, codes[node], head_code)
                    energy += get_edge_weight(terms, half_edge) * pair_energy
    return slot_count, energy


@helper
def _fill_variables(
    arcs: AdjacencyArrays,
    terms: EnergyTerms,
    conditioning: Conditioning,
    graph: GraphArrays,
    nodes: range,
    incidence_start: int,
) -> None:
    """Write the unary log weights, the slots and the incidence lists of the unobserved ones among `nodes`."""
    direction_flip = 1 if arcs.grid_degree else 0  # on a grid, the backward arc of a direction has the lower edge index
    incidence_index = incidence_start
    for node in nodes:
        if conditioning.codes[node] >= 0:
            continue
        variable = conditioning.variable_starts[node]
        log_unary = get_pointer(graph.log_unaries, variable * terms.label_count)
        for label in range(terms.label_count):
            log_unary[label] = 0.0 - terms.unary[node * terms.label_count + label]
        row, column = unravel_node(arcs, node)
        for unflipped_arc in get_outgoing_arcs(arcs, node):
            arc = unflipped_arc ^ direction_flip
            half_edge = get_half_edge(arcs, row, column, arc)
            if half_edge < 0:
                continue
            head_code = conditioning.codes[node + get_head_offset(arcs, arc)]
            if head_code >= 0:
                weight = get_edge_weight(terms, half_edge)
                for label in range(terms.label_count):
                    log_unary[label] -= weight * get_pair_energy(terms, half_edge, label, head_code)
                continue
            factor_index = conditioning.factor_starts[half_edge >> 1]
            slot = 2 * factor_index + (half_edge & 1)
            graph.slot_variables[slot] = variable
            graph.incident_slots[incidence_index] = slot
            graph.incident_factors[incidence_index] = factor_index
            incidence_index += 1
        graph.incidence_starts[variable + 1] = incidence_index


@kernel
def fill_pairwise_graph(
    queue: TaskQueue,
    thread_index: int,
    arcs: AdjacencyArrays,
    terms: EnergyTerms,
    conditioning: Conditioning,
    graph: GraphArrays,
    slot_counts: Indices,
    constant_energies: Floats,
) -> None:
    """Write every array of `graph` except `sizes`, `state_starts`, `log_tables` and the first of `incidence_starts`.

    `graph.log_tables` must equal `terms.tables`. slot_counts: (task_count,), scratch.
    constant_energies: (task_count,), written with the parts of the energy that depend only on observed nodes.
    """
    task_count = slot_counts.size
    node_count = conditioning.codes.size
    factor_starts = conditioning.factor_starts
    while claim_task(queue, thread_index, task_count):
        task = get_claimed_task(queue, thread_index)
        edge_start = task * (factor_starts.size - 1) // task_count
        edge_stop = (task + 1) * (factor_starts.size - 1) // task_count
        _fill_factors(terms, factor_starts, graph, edge_start, edge_stop)
        compute_log_ranges(graph.factors[factor_starts[edge_start] : factor_starts[edge_stop]], graph.log_tables)
        node_start = task * node_count // task_count
        node_stop = (task + 1) * node_count // task_count
        slot_counts[task], constant_energies[task] = _scan_nodes(arcs, terms, conditioning.codes, node_start, node_stop)
    while claim_task(queue, thread_index, task_count):
        task = get_claimed_task(queue, thread_index)
        incidence_start = 0
        for earlier_task in range(task):
            incidence_start += slot_counts[earlier_task]
        nodes = range(task * node_count // task_count, (task + 1) * node_count // task_count)
        _fill_variables(arcs, terms, conditioning, graph, nodes, incidence_start)
