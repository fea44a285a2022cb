"""The flat arrays of a factor graph, and the kernels that build them from an array form."""

import math
from typing import NamedTuple

import numpy as np

from sepset_kernels.jit import Codes, Floats, Indices, Records, create_record_dtype, get_pointer, helper, kernel

FACTOR_DTYPE = create_record_dtype(
    scope_start=np.int64,  # the factor's slots are scope_start:scope_stop
    scope_stop=np.int64,
    offset=np.int64,  # the start of its table in GraphArrays.log_tables
    entry_count=np.int64,
    multiplier=np.float64,  # scales the log table; it is positive if the table has zeros
    min_log_value=np.float64,  # the range of its finite log values, with the multiplier applied
    max_log_value=np.float64,
)

TABLE_MERGE_DTYPE = create_record_dtype(
    source_factor=np.int64,  # the index in the array form of the factor that is added
    scope_start=np.int64,  # the variables of the target table are target_variables[scope_start:scope_stop]
    scope_stop=np.int64,
    offset=np.int64,  # the start of the target table
)


class GraphArrays(NamedTuple):
    """Variables with a log weight for each state, and factors over two or more of them.

    A slot is one position in one factor's scope. A variable's incidence list holds the slots in which it occurs.
    """

    sizes: Indices
    """(variable_count,): the state count of each variable."""
    state_starts: Indices
    """(variable_count + 1,): the start of each variable's states in `log_unaries`."""
    log_unaries: Floats
    """(state_count,)"""
    factors: Records
    """(factor_count,), of `FACTOR_DTYPE`."""
    log_tables: Floats
    """(entry_count,): the concatenated tables, which factors may share."""
    slot_variables: Indices
    """(slot_count,)"""
    slot_strides: Indices
    """(slot_count,): each slot's stride in its factor's table."""
    incidence_starts: Indices
    """(variable_count + 1,): the start of each variable's incidence list."""
    incident_slots: Indices
    """(slot_count,): the concatenated incidence lists."""
    incident_factors: Indices
    """(slot_count,): the factor of each item of `incident_slots`."""


@kernel(interpretable=True)
def build_incidence_lists(graph: GraphArrays) -> None:
    """Fill the slot strides, the factors' entry counts and the incidence lists of `graph`.

    `graph.incidence_starts` must start zeroed.
    """
    incidence_starts = graph.incidence_starts
    for variable in graph.slot_variables:
        incidence_starts[variable] += 1
    for variable in range(1, incidence_starts.size):
        incidence_starts[variable] += incidence_starts[variable - 1]
    for factor_index in range(graph.factors.size - 1, -1, -1):
        factor = graph.factors[factor_index]
        factor.entry_count = 1
        for slot in range(factor.scope_stop - 1, factor.scope_start - 1, -1):
            variable = graph.slot_variables[slot]
            graph.slot_strides[slot] = factor.entry_count
            factor.entry_count *= graph.sizes[variable]
            incidence_starts[variable] -= 1
            graph.incident_slots[incidence_starts[variable]] = slot
            graph.incident_factors[incidence_starts[variable]] = factor_index


@kernel(interpretable=True)
def find_superset_factors(graph: GraphArrays, supersets: Indices, largest_shared_factors: Indices) -> None:
    """Find for each factor the first factor of greatest arity whose scope contains its scope, which may be itself.

    supersets: (factor_count,), written. largest_shared_factors: (variable_count,), scratch that starts at -1. It holds
    the factor of greatest arity that each variable shares with the current one.
    """
    factors = graph.factors
    variables = graph.slot_variables
    for variable in range(graph.sizes.size):
        incidence_indices = range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1])
        for incidence_index in incidence_indices:
            factor_index = graph.incident_factors[incidence_index]
            for slot in range(factors[factor_index].scope_start, factors[factor_index].scope_stop):
                largest_index = largest_shared_factors[variables[slot]]
                if largest_index < 0 or _get_arity(factors, factor_index) > _get_arity(factors, largest_index):
                    largest_shared_factors[variables[slot]] = factor_index
        for incidence_index in incidence_indices:
            factor_index = graph.incident_factors[incidence_index]
            if graph.incident_slots[incidence_index] != factors[factor_index].scope_start:
                continue  # each factor is handled at its first variable
            superset_index = largest_shared_factors[variables[factors[factor_index].scope_start + 1]]
            if not _contains_scope(factors, variables, superset_index, factor_index):
                superset_index = _search_superset(graph, factor_index)
            supersets[factor_index] = superset_index
        for incidence_index in incidence_indices:
            factor = factors[graph.incident_factors[incidence_index]]
            for slot in range(factor.scope_start, factor.scope_stop):
                largest_shared_factors[variables[slot]] = -1


@helper
def _search_superset(graph: GraphArrays, factor_index: int) -> int:
    """Return the first factor of greatest arity that contains a factor, among those of its least connected variable."""
    factors = graph.factors
    incidence_start = 0
    incidence_stop = graph.incident_factors.size + 1
    for slot in range(factors[factor_index].scope_start, factors[factor_index].scope_stop):
        variable = graph.slot_variables[slot]
        if graph.incidence_starts[variable + 1] - graph.incidence_starts[variable] < incidence_stop - incidence_start:
            incidence_start = graph.incidence_starts[variable]
            incidence_stop = graph.incidence_starts[variable + 1]
    superset_index = -1
    for incidence_index in range(incidence_start, incidence_stop):
        candidate_index = graph.incident_factors[incidence_index]
        is_larger = superset_index < 0 or _get_arity(factors, candidate_index) > _get_arity(factors, superset_index)
        if is_larger and _contains_scope(factors, graph.slot_variables, candidate_index, factor_index):
            superset_index = candidate_index
    return superset_index


@helper
def _get_arity(factors: Records, factor_index: int) -> int:
    """Return the number of variables of one of `factors`: (factor_count,)."""
    return factors[factor_index].scope_stop - factors[factor_index].scope_start  # type: ignore[no-any-return]


@helper
def _contains_scope(factors: Records, slot_variables: Indices, superset_index: int, subset_index: int) -> bool:
    """Return whether the factor at `superset_index` has every variable of the factor at `subset_index`.

    factors: (factor_count,). slot_variables: (slot_count,).
    """
    shared_count = 0
    for subset_slot in range(factors[subset_index].scope_start, factors[subset_index].scope_stop):
        for superset_slot in range(factors[superset_index].scope_start, factors[superset_index].scope_stop):
            shared_count += slot_variables[subset_slot] == slot_variables[superset_slot]
    return shared_count == _get_arity(factors, subset_index)


@kernel(interpretable=True)
def merge_tables(
    sizes: Indices,
    scope_starts: Indices,
    scope_variables: Indices,
    table_starts: Indices,
    log_tables: Floats,
    multipliers: Floats,
    merges: Records,
    target_variables: Indices,
    codes: Codes,
    out: Floats,
) -> None:
    """Add each merge's source factor, conditioned on the fixed variables, to its target table in `out`.

    The first six arrays are an array form. sizes: (variable_count,). scope_starts: (factor_count + 1,).
    scope_variables: (slot_count,). table_starts, multipliers: (factor_count,). log_tables: (entry_count,).
    merges: (merge_count,), of `TABLE_MERGE_DTYPE`. target_variables: (target_slot_count,).
    codes: (variable_count,), the state of each fixed variable and 0 for the free ones; modified and then restored.
    out: (target_entry_count,).
    """
    for merge in merges:
        table = get_pointer(log_tables, table_starts[merge.source_factor])
        target_index = merge.offset
        has_next_entry = True
        while has_next_entry:
            source_index = 0
            for slot in range(scope_starts[merge.source_factor], scope_starts[merge.source_factor + 1]):
                source_index = source_index * sizes[scope_variables[slot]] + codes[scope_variables[slot]]
            log_value = table[source_index]
            out[target_index] += log_value * multipliers[merge.source_factor] if log_value > -math.inf else -math.inf
            target_index += 1
            # Increment the codes of the target's variables as a mixed-radix number.
            has_next_entry = False
            for slot in range(merge.scope_stop - 1, merge.scope_start - 1, -1):
                variable = target_variables[slot]
                has_next_entry = codes[variable] + 1 < sizes[variable]
                codes[variable] = codes[variable] + 1 if has_next_entry else 0
                if has_next_entry:
                    break


@kernel(interpretable=True)
def compute_log_ranges(factors: Records, log_tables: Floats) -> bool:
    """Fill each factor's `min_log_value` and `max_log_value`, and return whether any table has a zero.

    factors: (factor_count,), updated. log_tables: (entry_count,).
    """
    has_zeros = False
    table_offset = -1
    table_min = 0.0
    table_max = 0.0
    for factor in factors:
        if factor.offset != table_offset:  # consecutive factors that share a table read it once
            table_offset = factor.offset
            table_min = math.inf
            table_max = -math.inf
            table = get_pointer(log_tables, factor.offset)
            for entry_index in range(factor.entry_count):
                log_value = table[entry_index]
                has_zeros |= log_value == -math.inf
                table_min = min(table_min, log_value if log_value > -math.inf else math.inf)
                table_max = max(table_max, log_value)
            if table_max == -math.inf:
                table_min = 0.0
                table_max = 0.0
        scaled_min = table_min * factor.multiplier
        scaled_max = table_max * factor.multiplier
        factor.min_log_value = min(scaled_min, scaled_max)
        factor.max_log_value = max(scaled_min, scaled_max)
    return has_zeros


@kernel(interpretable=True)
def traverse_breadth_first(graph: GraphArrays, start_variable: int, order: Indices, is_visited: Codes) -> int:
    """Fill `order` breadth first from `start_variable`, component by component, and return the component count.

    order: (variable_count,), written. is_visited: (variable_count,), scratch that starts zeroed.
    """
    component_count = 0
    queue_head = 0
    queue_tail = 0
    for root_offset in range(graph.sizes.size):
        root = (start_variable + root_offset) % graph.sizes.size
        if not is_visited[root]:
            order[queue_tail] = root
            is_visited[root] = 1
            queue_tail += 1
            component_count += 1
        while queue_head < queue_tail:
            variable = order[queue_head]
            for incidence_index in range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1]):
                factor = graph.factors[graph.incident_factors[incidence_index]]
                for slot in range(factor.scope_start, factor.scope_stop):
                    neighbor = graph.slot_variables[slot]
                    if not is_visited[neighbor]:
                        order[queue_tail] = neighbor
                        is_visited[neighbor] = 1
                        queue_tail += 1
            queue_head += 1
    return component_count
