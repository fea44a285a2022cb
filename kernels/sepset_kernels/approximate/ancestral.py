"""Ancestral sampling with likelihood weighting, one variable at a time for a block of draws."""

import math
from typing import NamedTuple

import numpy as np

from sepset_kernels.jit import Bits, Codes, Floats, Indices, Records, create_record_dtype, get_pointer, kernel
from sepset_kernels.simd import LANE_COUNT, broadcast_scalar, gather_vector, load_vector, select_lanes, store_vector
from sepset_kernels.simd_math import generate_uniform_vector

MAX_BLOCK_DRAW_COUNT = 256
"""The number of draws whose states stay in the cache while every variable is sampled."""
PREFILLED_CODE = -2
"""The `code` of a variable whose row of the output is already filled."""
_UNREACHABLE_PROBABILITY = 2.0  # exceeds every uniform variate, so trailing states of probability 0 are never drawn

STEP_DTYPE = create_record_dtype(
    state_count=np.int64,
    scope_start=np.int64,  # the variable's parents are SamplingSteps.parents[scope_start:scope_stop]
    scope_stop=np.int64,
    offset=np.int64,  # the start of its table in SamplingSteps.tables
    code=np.int64,  # its observed state, -1 if it is sampled, or PREFILLED_CODE
    has_evidence=np.bool_,
    output_row=np.int64,  # -1 if the variable is not in the output
)


class SamplingSteps(NamedTuple):
    """The variables to sample, in topological order, and their conditional tables."""

    records: Records
    """(step_count,), of `STEP_DTYPE`."""
    parents: Indices
    """(parent_count,): the step index of each parent."""
    strides: Indices
    """(parent_count,): each parent's stride in its child's table."""
    tables: Floats
    """(entry_count,): a row has the cumulative probability of each state but the last, and then a log weight."""


@kernel(interpretable=True)
def list_ancestors(
    scope_starts: Indices,
    scope_variables: Indices,
    variable_factors: Indices,
    roots: Indices,
    stack: Indices,
    order: Indices,
) -> int:
    """Fill `order` with `roots` and their ancestors in topological order, and return their count.

    scope_starts: (factor_count + 1,). scope_variables: (slot_count,), with the child last in each scope.
    variable_factors: (variable_count,), each variable's factor; overwritten with -1 for the visited variables.
    roots: (root_count,). stack: (2 * slot_count + 1,), scratch. order: (variable_count,), written.
    """
    ancestor_count = 0
    for root in roots:
        stack[0] = root
        stack_size = 1
        while stack_size:
            stack_size -= 1
            variable = stack[stack_size]
            if variable < 0:  # a complemented index means that the variable's parents are already listed
                order[ancestor_count] = ~variable
                ancestor_count += 1
            elif variable_factors[variable] >= 0:
                factor = variable_factors[variable]
                variable_factors[variable] = -1
                stack[stack_size] = ~variable
                stack_size += 1
                for slot in range(scope_starts[factor], scope_starts[factor + 1] - 1):
                    stack[stack_size] = scope_variables[slot]
                    stack_size += 1
    return ancestor_count


@kernel(interpretable=True)
def fill_cumulative_tables(
    steps: SamplingSteps, log_tables: Floats, table_starts: Indices, log_likelihoods: Floats, state_starts: Indices
) -> float:
    """Fill `steps.tables` from each conditional times its evidence, and return an upper bound on a draw's log weight.

    log_tables: (entry_count,). table_starts: (step_count,), the start of each step's table in `log_tables`.
    log_likelihoods: (state_count,). state_starts: (step_count,), the start of each step's states in it.
    """
    log_bound = 0.0
    for step_index in range(steps.records.size):
        step = steps.records[step_index]
        max_log_weight = -math.inf
        has_next_step = step_index + 1 < steps.records.size
        table_stop = steps.records[step_index + 1].offset if has_next_step else steps.tables.size
        log_likelihood = get_pointer(log_likelihoods, state_starts[step_index])
        for row_start in range(0, table_stop - step.offset, step.state_count):
            log_row = get_pointer(log_tables, table_starts[step_index] + row_start)
            row = get_pointer(steps.tables, step.offset + row_start)
            log_scale = -math.inf
            total = 0.0
            for state in range(step.state_count):
                log_scale = max(log_scale, log_row[state] + log_likelihood[state])
            for state in range(step.state_count):
                total += math.exp(log_row[state] + log_likelihood[state] - log_scale) if log_scale > -math.inf else 1.0
                row[state] = total
            for state in range(step.state_count - 1):
                row[state] = row[state] / total if row[state] < total else _UNREACHABLE_PROBABILITY
            row[step.state_count - 1] = log_scale + math.log(total)
            max_log_weight = max(max_log_weight, row[step.state_count - 1])
        log_bound += max_log_weight if step.has_evidence else 0.0
    return log_bound


@kernel
def draw_ancestral_samples(
    steps: SamplingSteps, generator_state: Bits, states: Codes, row_offsets: Codes, out: Codes, log_weights: Floats
) -> None:
    """Fill `out` with draws, and add their log importance weights to `log_weights`.

    generator_state: (GENERATOR_WORD_COUNT,), advanced. states: (step_count, block_size), scratch.
    row_offsets: (block_size,), scratch. out: (output_row_count, draw_count).
    log_weights: (draw_count,), padded to a multiple of block_size.
    """
    draw_count = out.shape[1]
    block_size = row_offsets.size
    for block_start in range(0, draw_count, block_size):
        block_log_weights = get_pointer(log_weights, block_start)
        for step_index in range(steps.records.size):
            step = steps.records[step_index]
            step_states = get_pointer(states, step_index * block_size)
            table = get_pointer(steps.tables, step.offset)
            last_state = step.state_count - 1
            code = step.code
            if code == PREFILLED_CODE:
                for i in range(block_size):
                    step_states[i] = out[step.output_row, min(block_start + i, draw_count - 1)]
                continue
            for i in range(0, block_size, LANE_COUNT):
                store_vector(row_offsets, i, 0)
            for slot in range(step.scope_start, step.scope_stop):
                parent_states = get_pointer(states, steps.parents[slot] * block_size)
                stride = steps.strides[slot]
                for i in range(0, block_size, LANE_COUNT):
                    store_vector(row_offsets, i, load_vector(row_offsets, i) + load_vector(parent_states, i) * stride)
            if step.has_evidence:
                for i in range(0, block_size, LANE_COUNT):
                    log_weight = gather_vector(get_pointer(table, last_state), load_vector(row_offsets, i))
                    store_vector(block_log_weights, i, load_vector(block_log_weights, i) + log_weight)
            for i in range(0, block_size, LANE_COUNT):
                state = broadcast_scalar(max(code, 0))
                if code < 0:
                    row_offset = load_vector(row_offsets, i)
                    uniform_variate = generate_uniform_vector(generator_state)
                    # A branchless binary search: the result is among the `candidate_count` states from `state`.
                    candidate_count = last_state + 1
                    while candidate_count > 1:
                        half_count = candidate_count // 2
                        cumulative_probability = gather_vector(get_pointer(table, half_count - 1), row_offset + state)
                        state += select_lanes(cumulative_probability <= uniform_variate, half_count, 0)
                        candidate_count -= half_count
                store_vector(step_states, i, state)
            if step.output_row >= 0:
                output_states = get_pointer(out, step.output_row * draw_count + block_start)
                for i in range(min(block_size, draw_count - block_start)):
                    output_states[i] = step_states[i]
