"""The messages of a factor graph, and the dependencies between its variables in a sweep."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.jit import Codes, Floats, Indices, Records, create_record_dtype, get_pointer, kernel, llvm_inline

# The bits of `MessageBuffers.incidence_flags`.
HAS_EARLIER_VARIABLE = 1
HAS_LATER_VARIABLE = 2

FACTOR_VISIT_DTYPE = create_record_dtype(
    visit_count=np.int32,  # the number of its variables that the sweep has passed
    first_position=np.int32,
    next_level=np.int32,  # the lowest level that the next of its variables can have
)

_OPERATIONS_PER_MESSAGE = 40
_OPERATIONS_PER_STATE = 10


class MessageBuffers(NamedTuple):
    """The two log messages of each slot, and the log belief of each variable."""

    order: Indices
    """(variable_count,): the variable at each position of a forward sweep."""
    incidence_flags: NDArray[np.uint8]
    """(slot_count,): for each item of the incidence lists, on which sides in `order` its factor has other variables."""
    slot_starts: Indices
    """(slot_count,): the start of each slot's messages. They follow the incidence lists of the variables in `order`."""
    inward: Floats
    """(message_entry_count,): the messages from factors to variables."""
    outward: Floats
    """(message_entry_count,): the messages from variables to factors."""
    beliefs: Floats
    """(state_count,)"""
    scratch: Floats
    """(thread_count, at least max_table_entry_count + 2)"""
    state_scratch: Floats
    """(thread_count, at least max_state_count)"""


class SweepDependencies(NamedTuple):
    """The arguments of `plan_sweep`, by position in the sweep."""

    cumulative_costs: Floats
    """(variable_count + 1,)"""
    levels: Codes
    """(variable_count,): the length of the longest path of neighbors with increasing positions that ends there."""
    first_neighbors: Codes
    """(variable_count,): the smallest position of the variable and its neighbors."""


@llvm_inline
def as_graph_pointers(graph: GraphArrays) -> GraphArrays:
    """Return the same tuple with pointers in place of arrays, which are faster to index and to pass."""
    return GraphArrays(
        get_pointer(graph.sizes, 0),
        get_pointer(graph.state_starts, 0),
        get_pointer(graph.log_unaries, 0),
        graph.factors,
        get_pointer(graph.log_tables, 0),
        get_pointer(graph.slot_variables, 0),
        get_pointer(graph.slot_strides, 0),
        get_pointer(graph.incidence_starts, 0),
        get_pointer(graph.incident_slots, 0),
        get_pointer(graph.incident_factors, 0),
    )


@llvm_inline
def as_message_pointers(messages: MessageBuffers, thread_index: int) -> MessageBuffers:
    """Return the same tuple with pointers in place of arrays, and with the scratch memory of one thread."""
    return MessageBuffers(
        get_pointer(messages.order, 0),
        get_pointer(messages.incidence_flags, 0),
        get_pointer(messages.slot_starts, 0),
        get_pointer(messages.inward, 0),
        get_pointer(messages.outward, 0),
        get_pointer(messages.beliefs, 0),
        get_pointer(messages.scratch, thread_index * messages.scratch.shape[1]),
        get_pointer(messages.state_scratch, thread_index * messages.state_scratch.shape[1]),
    )


@kernel(interpretable=True)
def index_messages(
    graph: GraphArrays,
    order: Indices,
    operations_per_entry: float,
    visits: Records,
    incidence_flags: NDArray[np.uint8],
    slot_starts: Indices,
    dependencies: SweepDependencies,
) -> tuple[int, int]:
    """Write the last three arguments, and return the total size of the messages and the size of the largest table.

    order: (variable_count,). visits: (factor_count,), of `FACTOR_VISIT_DTYPE`, scratch that starts zeroed.
    incidence_flags, slot_starts: (slot_count,), as in `MessageBuffers`.
    """
    message_entry_count = 0
    max_entry_count = 0
    dependencies.cumulative_costs[0] = 0.0
    for position in range(order.size):
        variable = order[position]
        incidence_indices = range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1])
        cost = float(_OPERATIONS_PER_STATE * graph.sizes[variable])
        level = 0
        first_neighbor = position
        for incidence_index in incidence_indices:
            factor = graph.factors[graph.incident_factors[incidence_index]]
            visit = visits[graph.incident_factors[incidence_index]]
            if visit.visit_count == 0:
                visit.first_position = position
            visit.visit_count += 1
            flags = HAS_EARLIER_VARIABLE * (visit.visit_count > 1)
            flags += HAS_LATER_VARIABLE * (visit.visit_count < factor.scope_stop - factor.scope_start)
            incidence_flags[incidence_index] = flags
            slot_starts[graph.incident_slots[incidence_index]] = message_entry_count
            message_entry_count += graph.sizes[variable]
            max_entry_count = max(max_entry_count, factor.entry_count)
            cost += operations_per_entry * factor.entry_count + _OPERATIONS_PER_MESSAGE
            level = max(level, visit.next_level)
            first_neighbor = min(first_neighbor, visit.first_position)
        for incidence_index in incidence_indices:
            visits[graph.incident_factors[incidence_index]].next_level = level + 1
        dependencies.cumulative_costs[position + 1] = dependencies.cumulative_costs[position] + cost
        dependencies.levels[position] = level
        dependencies.first_neighbors[position] = first_neighbor
    return message_entry_count, max_entry_count
