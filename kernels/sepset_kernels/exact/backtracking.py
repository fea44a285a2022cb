"""Backtracking from the tables of an upward pass to assignments: the MPE traceback, and backward sampling.

Steps are visited from the root down. Each assigns the variables that it summed, given those assigned above it. A
choice is an index `k` into the joint states of a step's summed variables. Assignments are written to `reduced_codes`,
which holds indices into each variable's feasible states.
"""

import math

import numpy as np

from sepset_kernels.jit import Codes, Floats, Indices, Record, Records, get_pointer, helper, kernel
from sepset_kernels.random import generate_random_bits, generate_uniform
from sepset_kernels.semirings import Semiring, add_values, compute_ratio, get_zero, multiply_values


@kernel(interpretable=True)
def trace_best_assignment(
    nodes: Records,
    steps: Indices,
    axes: Indices,
    variables: Records,
    buffer: Floats,
    choices: Indices,
    fixed_count: int,
    regrets: Floats,
    reduced_codes: Codes,
) -> None:
    """Follow the first `fixed_count` choices and then the best ones, after an upward pass in the max semiring.

    nodes, axes, variables, buffer: as described in `program`. steps: (step_count,), node indices from the root down.
    choices: (step_count,), written from `fixed_count` on.
    regrets: empty, or (the sum of the steps' summed sizes,), written: each choice's log score below the best one.
    reduced_codes: (variable_count + 1, 1), zeros, written.
    """
    regret_offset = 0
    for position in range(steps.size):
        step = nodes[steps[position]]
        a_values, b_values, b_stride = _locate_terms(step, nodes, axes, variables, buffer, reduced_codes, 0)
        best_score = -math.inf
        best_choice = 0
        for k in range(step.summed_size):
            score = a_values[k * step.width] + b_values[k * b_stride]
            if score > best_score:
                best_score = score
                best_choice = k
        for k in range(step.summed_size if regrets.size else 0):
            regrets[regret_offset + k] = best_score - (a_values[k * step.width] + b_values[k * b_stride])
        regret_offset += step.summed_size
        if position >= fixed_count:
            choices[position] = best_choice
        _assign_summed_variables(step, nodes, axes, variables, choices[position], reduced_codes, 0)


@kernel(interpretable=True)
def sample_assignments(
    nodes: Records,
    steps: Indices,
    axes: Indices,
    variables: Records,
    buffer: Floats,
    key: np.uint64,
    draw_indices: Indices,
    reduced_codes: Codes,
    semiring: Semiring,
) -> None:
    """Draw assignments from the posterior, after an upward pass in a sum-product semiring.

    nodes, axes, variables, buffer: as described in `program`. steps: (step_count,), node indices from the root down.
    draw_indices: (draw_count,), the counters of the random numbers.
    reduced_codes: (variable_count + 1, draw_count), zeros, written.
    """
    for node_index in steps:
        step = nodes[node_index]
        step_key = generate_random_bits(key, node_index)
        for column in range(draw_indices.size):
            a_values, b_values, b_stride = _locate_terms(step, nodes, axes, variables, buffer, reduced_codes, column)
            total = get_zero(semiring)
            for k in range(step.summed_size):
                term = multiply_values(semiring, a_values[k * step.width], b_values[k * b_stride])
                total = add_values(semiring, total, term)
            remainder = generate_uniform(step_key, draw_indices[column])
            choice = 0
            for k in range(step.summed_size):
                term = multiply_values(semiring, a_values[k * step.width], b_values[k * b_stride])
                probability = compute_ratio(semiring, term, total)
                # Rounding must never select a choice of probability zero.
                choice = k if (remainder >= 0) & (probability > 0) else choice
                remainder -= probability
            _assign_summed_variables(step, nodes, axes, variables, choice, reduced_codes, column)


@kernel(interpretable=True)
def expand_reduced_codes(variables: Records, feasible_states: Indices, evidence_codes: Codes, codes: Codes) -> None:
    """Convert indices into the feasible states to the model's codes. Clamped variables take their evidence.

    variables: (variable_count + 1,). feasible_states: (state_count,). evidence_codes: (variable_count, 1).
    codes: (variable_count + 1, assignment_count), updated in place.
    """
    for variable_index in range(variables.size - 1):
        variable = variables[variable_index]
        for column in range(codes.shape[1] if variable.size < variable.full_size else 0):
            if variable.is_clamped:
                codes[variable_index, column] = evidence_codes[variable_index, 0]
            else:
                codes[variable_index, column] = feasible_states[variable.start + codes[variable_index, column]]


@helper
def _locate_terms(
    step: Record, nodes: Records, axes: Indices, variables: Records, buffer: Floats, reduced_codes: Codes, column: int
) -> tuple[Floats, Floats, int]:
    """Return pointers to the first term of `step` in `a` and in `b`, and the stride of `k` in `b`.

    The arrays are as in `sample_assignments`. The codes of the step's summed variables must still be 0.
    """
    a = nodes[step.operand_a]
    b = nodes[step.operand_b]
    a_offset = b_offset = 0
    for axis in range(a.axis_start, a.axis_start + a.rank):
        a_offset = a_offset * variables[axes[axis]].size + reduced_codes[axes[axis], column]
    for axis in range(b.axis_start, b.axis_start + b.rank):
        b_offset = b_offset * variables[axes[axis]].size + reduced_codes[axes[axis], column]
    b_stride = step.width if step.is_elementwise else 1
    return get_pointer(buffer, a.value_offset + a_offset), get_pointer(buffer, b.value_offset + b_offset), b_stride


@helper
def _assign_summed_variables(
    step: Record, nodes: Records, axes: Indices, variables: Records, choice: int, reduced_codes: Codes, column: int
) -> None:
    """Unravel `choice` into the codes of the summed variables of `step`. The arrays are as in `sample_assignments`."""
    first_axis = nodes[step.operand_a].axis_start + step.block_rank
    for axis in range(first_axis + step.summed_rank - 1, first_axis, -1):
        choice, reduced_codes[axes[axis], column] = divmod(choice, variables[axes[axis]].size)
    reduced_codes[axes[first_axis], column] = choice
