"""Greedy growth of a block: a set of variables whose elimination in a fixed order needs only small buckets."""

from typing import NamedTuple

from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.jit import Codes, Floats, Indices, helper, kernel

# The status of a variable. The two final statuses are the largest.
UNVISITED = 0
QUEUED = 1
ACCEPTED = 2
REJECTED = 3

MAX_NEW_EDGE_COUNT = 512
"""The capacity for the edges that one variable adds. A variable that needs more is rejected."""


class BlockGrowthState(NamedTuple):
    """The induced graph of the block so far, and scratch arrays."""

    statuses: Codes
    """(variable_count,), initially `UNVISITED`."""
    entry_counts: Floats
    """(variable_count,): the size of each variable's bucket, initially its state count."""
    degrees: Codes
    """(variable_count,): the number of each variable's later neighbors, initially 0."""
    later_neighbors: Codes
    """(variable_count, max_degree): the neighbors that are eliminated after each variable."""
    queue: Indices
    """(variable_count,): the breadth-first queue."""
    edges: Indices
    """(MAX_NEW_EDGE_COUNT, 2): the edges that the newest variable needs. Added edges are retained for a rollback."""


@kernel
def grow_block(
    graph: GraphArrays,
    positions: Indices,
    seeds: Indices,
    max_variables_per_seed: int,
    max_bucket_entries: float,
    growth_state: BlockGrowthState,
) -> None:
    """Accept variables breadth first from each seed, unless a bucket would exceed `max_bucket_entries`.

    positions: (variable_count,), each variable's position in the elimination order. seeds: (seed_count,).
    All arrays of `growth_state` are written, and the block is the variables whose status is `ACCEPTED`.
    """
    statuses = growth_state.statuses
    queue = growth_state.queue
    for seed in seeds:
        queue[0] = seed
        queue_head = 0
        queue_tail = 1
        accepted_count = 0
        while queue_head < queue_tail:
            variable = queue[queue_head]
            queue_head += 1
            if statuses[variable] < ACCEPTED:
                if accepted_count >= max_variables_per_seed:
                    statuses[variable] = UNVISITED
                    continue
                is_added = _try_add_variable(graph, positions, variable, max_bucket_entries, growth_state)
                statuses[variable] = ACCEPTED if is_added else REJECTED
                accepted_count += statuses[variable] == ACCEPTED
            if statuses[variable] != ACCEPTED:
                continue
            for incidence_index in range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1]):
                factor = graph.factors[graph.incident_factors[incidence_index]]
                for slot in range(factor.scope_start, factor.scope_stop):
                    neighbor = graph.slot_variables[slot]
                    if statuses[neighbor] == UNVISITED:
                        statuses[neighbor] = QUEUED
                        queue[queue_tail] = neighbor
                        queue_tail += 1


@helper
def _try_add_variable(
    graph: GraphArrays, positions: Indices, variable: int, max_bucket_entries: float, growth_state: BlockGrowthState
) -> bool:
    """Connect `variable` to its neighbors in the block, with all fill-in edges, or roll back and return False.

    positions: (variable_count,). The induced graph in `growth_state` is updated.
    """
    edges = growth_state.edges
    added_count = 0
    for incidence_index in range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1]):
        factor = graph.factors[graph.incident_factors[incidence_index]]
        for slot in range(factor.scope_start, factor.scope_stop):
            if growth_state.statuses[graph.slot_variables[slot]] != ACCEPTED:
                continue
            stack_top = len(edges) - 1  # the stack of pending edges grows down toward the added edges
            edges[stack_top, 0] = variable
            edges[stack_top, 1] = graph.slot_variables[slot]
            while stack_top < len(edges):
                earlier_variable = edges[stack_top, 0]
                later_variable = edges[stack_top, 1]
                stack_top += 1
                if positions[earlier_variable] > positions[later_variable]:
                    earlier_variable, later_variable = later_variable, earlier_variable
                degree = growth_state.degrees[earlier_variable]
                parent = later_variable
                has_edge = False
                for i in range(degree):
                    neighbor = growth_state.later_neighbors[earlier_variable, i]
                    has_edge |= neighbor == later_variable
                    parent = neighbor if positions[neighbor] < positions[parent] else parent
                if has_edge:
                    continue
                entry_count = growth_state.entry_counts[earlier_variable] * graph.sizes[later_variable]
                if entry_count > max_bucket_entries or stack_top - degree <= added_count + 2:
                    for edge_index in range(added_count):
                        growth_state.degrees[edges[edge_index, 0]] -= 1
                        growth_state.entry_counts[edges[edge_index, 0]] /= graph.sizes[edges[edge_index, 1]]
                    return False
                # A variable's parent in the elimination tree inherits all its other later neighbors.
                for i in range(degree):
                    if parent == later_variable or parent == growth_state.later_neighbors[earlier_variable, i]:
                        stack_top -= 1
                        edges[stack_top, 0] = later_variable
                        edges[stack_top, 1] = growth_state.later_neighbors[earlier_variable, i]
                growth_state.later_neighbors[earlier_variable, degree] = later_variable
                growth_state.degrees[earlier_variable] = degree + 1
                growth_state.entry_counts[earlier_variable] *= graph.sizes[later_variable]
                edges[added_count, 0] = earlier_variable
                edges[added_count, 1] = later_variable
                added_count += 1
    return True
