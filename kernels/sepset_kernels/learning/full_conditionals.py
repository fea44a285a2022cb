"""Full conditionals in complete rows, for the pseudo-likelihood and for Gibbs sampling of missing values."""

import math
from typing import NamedTuple

import numpy as np

from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.jit import Codes, Flags, Floats, get_pointer, helper, kernel
from sepset_kernels.learning.counting import add_axis_offsets
from sepset_kernels.random import generate_random_bits, generate_uniform
from sepset_kernels.simd import LANE_COUNT, broadcast_scalar, load_vector, select_lanes, store_vector
from sepset_kernels.simd_math import normalize_log_columns, reduce_sum

_FINITE_LOG_ZERO = -1e30
"""Replaces log 0. It is finite, so that a row of probability zero moves toward fewer violated factors."""


class ConditionalWorkspace(NamedTuple):
    """Scratch arrays for one block of rows, whose length is a multiple of `LANE_COUNT`."""

    entry_indices: Codes
    """(max_degree, block_length): each row's entry in each incident factor, with the variable in state 0."""
    state_weights: Floats
    """(max_state_count + 2, block_length): a value for each state in each row, and two temporary rows."""


@kernel
def accumulate_pseudo_likelihood(
    graph: GraphArrays,
    variable_start: int,
    variable_stop: int,
    row_start: int,
    row_stop: int,
    codes: Codes,
    weights: Floats,
    is_given: Flags,
    is_missing: Flags,
    workspace: ConditionalWorkspace,
    gradient: Floats,
) -> float:
    """Return the log pseudo-likelihood of a range of variables in a range of rows, and add its gradient.

    codes: (variable_count, total_row_count), complete. weights: (total_row_count,). is_given: (variable_count,).
    is_missing: shaped as `codes`, or empty. A conditioning variable is scored only in the rows where it was missing.
    gradient: (table_entry_count,), with respect to `graph.log_tables`, is incremented. `workspace` is overwritten.
    """
    log_likelihood = 0.0
    block_length = workspace.entry_indices.shape[1]
    for variable in range(variable_start, variable_stop):
        state_count = graph.sizes[variable]
        for block_start in range(row_start, row_stop if is_missing.size or not is_given[variable] else 0, block_length):
            row_count = min(block_length, row_stop - block_start)
            variable_codes = get_pointer(codes, variable * codes.shape[1] + block_start)
            state_weights = get_pointer(workspace.state_weights, 0)
            row_weights = get_pointer(workspace.state_weights, state_count * block_length)
            selected_log_weights = get_pointer(workspace.state_weights, (state_count + 1) * block_length)
            _compute_state_log_weights(graph, variable, codes, block_start, row_count, workspace, -math.inf)
            for row in range(row_count):
                is_scored = not is_given[variable] or is_missing[variable, block_start + row]
                row_weights[row] = weights[block_start + row] if is_scored else 0.0
                selected_log_weights[row] = state_weights[variable_codes[row] * block_length + row]
            for row in range(row_count, -(-row_count // LANE_COUNT) * LANE_COUNT):
                row_weights[row] = 0.0
                selected_log_weights[row] = 0.0
            # The gradient is weight * (indicator of the row's state - conditional probability).
            for row in range(0, row_count, LANE_COUNT):
                weight_vector = load_vector(row_weights, row)
                log_normalizer = normalize_log_columns(
                    get_pointer(state_weights, row), state_count, block_length, 0.0 - weight_vector
                )
                log_likelihood += reduce_sum(
                    select_lanes(
                        weight_vector > 0.0,
                        weight_vector * (load_vector(selected_log_weights, row) - log_normalizer),
                        0.0,
                    )
                )
            for row in range(row_count):
                state_weights[variable_codes[row] * block_length + row] += row_weights[row]
            for incidence_index in range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1]):
                entry_indices = get_pointer(
                    workspace.entry_indices, (incidence_index - graph.incidence_starts[variable]) * block_length
                )
                stride = graph.slot_strides[graph.incident_slots[incidence_index]]
                table = get_pointer(gradient, graph.factors[graph.incident_factors[incidence_index]].offset)
                for row in range(row_count):
                    for state in range(state_count):
                        table[entry_indices[row] + state * stride] += state_weights[state * block_length + row]
    return log_likelihood


@kernel(interpretable=True)
def resample_missing_codes(
    graph: GraphArrays,
    variable_start: int,
    variable_stop: int,
    codes: Codes,
    is_missing: Flags,
    extra_log_weights: Floats,
    key: np.uint64,
    first_row: int,
    workspace: ConditionalWorkspace,
) -> None:
    """Run one Gibbs sweep over the missing values of a range of variables, updating `codes` in place.

    codes, is_missing: (variable_count, total_row_count). `workspace` is overwritten.
    extra_log_weights: (state_count, total_row_count), added to the conditionals; or empty.
    A draw depends on `key`, its variable, and its row plus `first_row`.
    """
    block_length = workspace.entry_indices.shape[1]
    total_row_count = codes.shape[1]
    for variable in range(variable_start, variable_stop):
        state_count = graph.sizes[variable]
        variable_key = generate_random_bits(key, variable)
        state_weights = get_pointer(workspace.state_weights, 0)
        for block_start in range(0, total_row_count, block_length):
            row_count = min(block_length, total_row_count - block_start)
            has_missing = False
            for row in range(row_count):
                has_missing |= is_missing[variable, block_start + row]
            if not has_missing:
                continue
            _compute_state_log_weights(graph, variable, codes, block_start, row_count, workspace, _FINITE_LOG_ZERO)
            for state in range(state_count if extra_log_weights.size else 0):
                for row in range(row_count):
                    state_weights[state * block_length + row] += extra_log_weights[state, block_start + row]
            for row in range(0, row_count, LANE_COUNT):
                normalize_log_columns(get_pointer(state_weights, row), state_count, block_length, broadcast_scalar(1.0))
            for row in range(row_count):
                if is_missing[variable, block_start + row]:
                    remaining_probability = generate_uniform(variable_key, first_row + block_start + row)
                    for state in range(state_count):
                        if remaining_probability >= 0 and state_weights[state * block_length + row] > 0:
                            codes[variable, block_start + row] = state
                        remaining_probability -= state_weights[state * block_length + row]


@helper
def _compute_state_log_weights(
    graph: GraphArrays,
    variable: int,
    codes: Codes,
    block_start: int,
    row_count: int,
    workspace: ConditionalWorkspace,
    min_log_value: float,
) -> None:
    """Write the log weight of each state of `variable` in a block of rows to `workspace.state_weights`.

    codes: (variable_count, total_row_count). Table entries below `min_log_value` are raised to it.
    `workspace.entry_indices` is also filled.
    """
    block_length = workspace.entry_indices.shape[1]
    state_count = graph.sizes[variable]
    for state in range(state_count):
        for row in range(0, row_count, LANE_COUNT):
            store_vector(workspace.state_weights, state * block_length + row, 0.0)
    for incidence_index in range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1]):
        factor = graph.factors[graph.incident_factors[incidence_index]]
        variable_slot = graph.incident_slots[incidence_index]
        entry_indices = get_pointer(
            workspace.entry_indices, (incidence_index - graph.incidence_starts[variable]) * block_length
        )
        for row in range(row_count):
            entry_indices[row] = 0
        for slot in range(factor.scope_start, factor.scope_stop):
            if slot != variable_slot:
                neighbor_codes = get_pointer(codes, graph.slot_variables[slot] * codes.shape[1] + block_start)
                add_axis_offsets(entry_indices, neighbor_codes, graph.slot_strides[slot], row_count)
        for state in range(state_count):
            log_weights = get_pointer(workspace.state_weights, state * block_length)
            table = get_pointer(graph.log_tables, factor.offset + state * graph.slot_strides[variable_slot])
            for row in range(row_count):
                log_weights[row] += max(table[entry_indices[row]], min_log_value)
