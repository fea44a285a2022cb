"""The forward-backward and Viterbi algorithms, for hidden Markov models and linear-chain CRFs.

    forward[t] = (forward[t-1] @ transitions) * emission_weights[emission_rows[t]]
    backward[t] = transitions @ (emission_weights[emission_rows[t+1]] * backward[t+1])

Sequences are concatenated. Each kernel processes the steps `start:stop`, and resumes from the state that the previous
call left in its arrays. `padded_count` is the number of states, rounded up to a multiple of `LANE_COUNT`.
"""

import math
from typing import NamedTuple

from sepset_kernels.jit import Codes, Flags, Floats, get_pointer, helper, kernel, llvm_inline
from sepset_kernels.log_space import normalize_log_values
from sepset_kernels.simd import (
    LANE_COUNT,
    Vector,
    broadcast_scalar,
    get_lane_indices,
    load_vector,
    select_lanes,
    store_vector,
)
from sepset_kernels.simd_math import exp, log, reduce_sum, select_max

MIN_LINEAR_TRANSITION = 1e-60
"""The smallest nonzero transition weight that the linear-space kernels accept. All weights must be at most 1."""
_MIN_NORMALIZER = 1e-40  # a smaller one could scale an underflowed entry up to a significant value
_MIN_PREDICTION = 1e-40  # an underflowed entry is negligible beside a prediction of this size
_NEAR_UNDERFLOW_THRESHOLD = 1e-200  # a smaller entry may underflow in the next step


class ChainArrays(NamedTuple):
    """A chain's weights, all in linear space or all in log space. Rows are padded with states of weight zero."""

    initial_weights: Floats
    """(padded_count,)"""
    transitions: Floats
    """(state_count, padded_count), from the row's state to the column's."""
    transposed_transitions: Floats
    """(state_count, padded_count)"""
    emission_weights: Floats
    """(row_count, padded_count)"""
    emission_rows: Codes
    """(step_count,), the row of `emission_weights` for each step."""
    is_sequence_start: Flags
    """(step_count + 1,), of which the last is True."""


@kernel
def run_forward_pass(
    chain: ChainArrays,
    start: int,
    stop: int,
    emissions_may_underflow: bool,
    out: Floats,
    normalizers: Floats,
    scratch: Floats,
) -> float:
    """Run the scaled forward recursion in linear space, and return these steps' term of the log partition function.

    The result is +inf if the pass must be repeated in log space: if a normalizer is below `_MIN_NORMALIZER`, or if an
    entry may have underflowed and a prediction at the next step is below `_MIN_PREDICTION`. Otherwise underflow does
    not affect the result.
    `emissions_may_underflow` is set if emission weights may have underflowed already.

    out: (step_count * state_count + LANE_COUNT,), written: the forward messages.
    normalizers: (step_count,), written: the sum of each message. scratch: (3 * padded_count,), kept between calls.
    """
    state_count, padded_count = chain.transitions.shape
    log_total = 0.0
    product = 1.0
    message = get_pointer(scratch, start % 2 * padded_count)
    previous_message = get_pointer(scratch, (1 - start % 2) * padded_count)
    is_near_underflow = emissions_may_underflow or (start > 0 and scratch[2 * padded_count] > 0)
    for step in range(start, stop):
        emissions = get_pointer(chain.emission_weights, chain.emission_rows[step] * padded_count)
        is_first_step = chain.is_sequence_start[step]
        # Scaling by the previous step's normalizer keeps the division off the critical path.
        scale = 1.0 if is_first_step else 1 / normalizers[step - 1]
        lane_sums = broadcast_scalar(0.0)
        low_prediction_mask = broadcast_scalar(0.0)
        near_underflow_mask = broadcast_scalar(0.0)
        for offset in range(0, padded_count, LANE_COUNT):
            if is_first_step:
                prediction = load_vector(chain.initial_weights, offset)
            else:
                prediction = _multiply_vector_matrix(previous_message, chain.transitions, offset) * scale
            emission = load_vector(emissions, offset)
            entry = prediction * emission
            is_low_prediction = (prediction < _MIN_PREDICTION) & (get_lane_indices() + offset < state_count)
            low_prediction_mask = select_lanes(is_low_prediction, 1.0, low_prediction_mask)
            is_entry_near_underflow = (entry < _NEAR_UNDERFLOW_THRESHOLD) & (prediction > 0.0) & (emission > 0.0)
            near_underflow_mask = select_lanes(is_entry_near_underflow, 1.0, near_underflow_mask)
            lane_sums += entry
            store_vector(message, offset, entry)
            store_vector(out, step * state_count + offset, entry)
        normalizers[step] = reduce_sum(lane_sums)
        if normalizers[step] < _MIN_NORMALIZER:
            return math.inf
        if is_near_underflow and not is_first_step and reduce_sum(low_prediction_mask) > 0:
            return math.inf
        is_near_underflow = emissions_may_underflow or reduce_sum(near_underflow_mask) > 0
        product *= normalizers[step]
        message, previous_message = previous_message, message
        if not 1e-200 < product < 1e200:  # the logarithm is taken only when the product nears the limits of floats
            log_total += math.log(product)
            product = 1.0
    scratch[2 * padded_count] = is_near_underflow
    return log_total + math.log(product)


@kernel
def run_backward_pass(
    chain: ChainArrays,
    start: int,
    stop: int,
    out: Floats,
    normalizers: Floats,
    scratch: Floats,
    step_weights: Floats,
    transition_counts: Floats,
) -> None:
    """Run the scaled backward recursion from `stop` down, and replace the forward messages by posterior marginals.

    out, normalizers, scratch: as `run_forward_pass` left them. `out` and `scratch` are updated.
    step_weights: empty, or (step_count,), a multiplier for the counts of each step.
    transition_counts: empty, or (state_count, padded_count), accumulated: each transition's expected count, divided by
    its weight.
    """
    state_count, padded_count = chain.transitions.shape
    message = get_pointer(scratch, stop % 2 * padded_count)
    next_message = get_pointer(scratch, (1 - stop % 2) * padded_count)
    multipliers = get_pointer(scratch, 2 * padded_count)
    for step in range(stop - 1, start - 1, -1):
        emissions = get_pointer(chain.emission_weights, chain.emission_rows[step] * padded_count)
        scale = 1 / normalizers[step]
        row = get_pointer(out, step * state_count)
        for offset in range(0, padded_count, LANE_COUNT):
            if chain.is_sequence_start[step + 1]:
                backward_weight = broadcast_scalar(1.0)
            else:
                backward_weight = _multiply_vector_matrix(next_message, chain.transposed_transitions, offset)
            # The backward weight of an unreachable state could grow without bound.
            backward_weight = select_lanes(load_vector(row, offset) > 0.0, backward_weight * scale, 0.0)
            store_vector(message, offset, backward_weight * load_vector(emissions, offset))
            store_vector(multipliers, offset, backward_weight)
        needs_counts = transition_counts.size > 0 and not chain.is_sequence_start[step + 1]
        for offset in range(0, padded_count if needs_counts else 0, LANE_COUNT):
            count_scale = scale * step_weights[step] if step_weights.size else scale
            scaled_message = load_vector(next_message, offset) * count_scale
            for state in range(state_count):
                count_offset = state * padded_count + offset
                counts = load_vector(transition_counts, count_offset) + scaled_message * row[state]
                store_vector(transition_counts, count_offset, counts)
        for state in range(state_count):
            row[state] *= multipliers[state]
        message, next_message = next_message, message


@kernel
def run_log_forward_pass(
    chain: ChainArrays, start: int, stop: int, maximize: bool, out: Floats, log_normalizers: Floats, scratch: Floats
) -> float:
    """Run the forward recursion in log space, or Viterbi's if `maximize` is set, and return these steps' log total.

    out: (at least step_count * state_count,), written: the log messages, minus their log-sum-exp or their maximum.
    log_normalizers: (step_count,), written: the constants that were subtracted. scratch: (3 * padded_count,).
    """
    state_count, padded_count = chain.transitions.shape
    log_total = 0.0
    for step in range(start, stop):
        row = get_pointer(out, step * state_count)
        emissions = get_pointer(chain.emission_weights, chain.emission_rows[step] * padded_count)
        if not chain.is_sequence_start[step]:
            _multiply_in_log_space(get_pointer(out, (step - 1) * state_count), chain.transitions, maximize, scratch)
        for state in range(state_count):
            prediction = chain.initial_weights[state] if chain.is_sequence_start[step] else scratch[state]
            row[state] = prediction + emissions[state]
        log_normalizers[step] = normalize_log_values(row, state_count, maximize)
        if log_normalizers[step] == -math.inf:
            return -math.inf
        log_total += log_normalizers[step]
    return log_total


@kernel
def run_log_backward_pass(
    chain: ChainArrays,
    start: int,
    stop: int,
    out: Floats,
    scratch: Floats,
    step_weights: Floats,
    transition_counts: Floats,
) -> None:
    """Run the backward recursion in log space, and replace the log forward messages by linear-space marginals.

    The arrays are as in `run_backward_pass`, except that `transition_counts` accumulates the expected counts without
    dividing them by the weights.
    """
    state_count, padded_count = chain.transitions.shape
    next_message = get_pointer(scratch, padded_count)
    for step in range(stop - 1, start - 1, -1):
        row = get_pointer(out, step * state_count)
        emissions = get_pointer(chain.emission_weights, chain.emission_rows[step] * padded_count)
        is_last_step = chain.is_sequence_start[step + 1]
        if not is_last_step:
            _multiply_in_log_space(next_message, chain.transposed_transitions, False, scratch)
        for state in range(state_count):
            scratch[state] = 0.0 if is_last_step else scratch[state]
            row[state] += scratch[state]
        normalize_log_values(row, state_count, False)
        for state in range(state_count if transition_counts.size and not is_last_step else 0):
            for next_state in range(state_count if row[state] > -math.inf else 0):
                probability = math.exp(
                    row[state] - scratch[state] + chain.transitions[state, next_state] + next_message[next_state]
                )
                transition_counts[state, next_state] += (
                    probability * step_weights[step] if step_weights.size else probability
                )
        for state in range(state_count):
            row[state] = math.exp(row[state])
            next_message[state] = scratch[state] + emissions[state]
        normalize_log_values(next_message, state_count, True)


@kernel(interpretable=True)
def trace_paths(
    chain: ChainArrays, start: int, stop: int, log_messages: Floats, uniforms: Floats, paths: Codes, scratch: Floats
) -> None:
    """Extend `paths` from `stop` down: by backward sampling, or by Viterbi's traceback if `uniforms` is empty.

    chain: in log space. log_messages: (at least step_count * state_count,), the log forward messages.
    uniforms: empty, or (stop - start, path_count). paths: (step_count, path_count), written. scratch: (state_count,).
    """
    state_count = len(chain.transitions)
    for step in range(stop - 1, start - 1, -1):
        for path in range(paths.shape[1]):
            best_score = -math.inf
            selected_state = 0
            is_last_step = chain.is_sequence_start[step + 1]
            for state in range(state_count):
                log_transition = 0.0 if is_last_step else chain.transposed_transitions[paths[step + 1, path], state]
                scratch[state] = log_messages[step * state_count + state] + log_transition
                if scratch[state] > best_score:
                    best_score = scratch[state]
                    selected_state = state
            if uniforms.size:
                total = 0.0
                for state in range(state_count):
                    scratch[state] = math.exp(scratch[state] - best_score)
                    total += scratch[state]
                remainder = total * uniforms[step - start, path]
                for state in range(state_count):
                    selected_state = state if remainder >= 0 and scratch[state] > 0 else selected_state
                    remainder -= scratch[state]
            paths[step, path] = selected_state


@llvm_inline
def _multiply_vector_matrix(vector: Floats, matrix: Floats, offset: int) -> Vector:
    """Return `(vector @ matrix)[offset : offset + LANE_COUNT]`, with four accumulators to hide the adder's latency.

    vector: (state_count,). matrix: (state_count, padded_count).
    """
    state_count, padded_count = matrix.shape
    sum_0 = sum_1 = sum_2 = sum_3 = broadcast_scalar(0.0)
    for state in range(0, state_count - 3, 4):
        sum_0 += load_vector(matrix, state * padded_count + offset) * vector[state]
        sum_1 += load_vector(matrix, (state + 1) * padded_count + offset) * vector[state + 1]
        sum_2 += load_vector(matrix, (state + 2) * padded_count + offset) * vector[state + 2]
        sum_3 += load_vector(matrix, (state + 3) * padded_count + offset) * vector[state + 3]
    for state in range(state_count - state_count % 4, state_count):
        sum_0 += load_vector(matrix, state * padded_count + offset) * vector[state]
    return (sum_0 + sum_1) + (sum_2 + sum_3)


@helper
def _multiply_in_log_space(vector: Floats, matrix: Floats, maximize: bool, out: Floats) -> None:
    """Compute `vector @ matrix` in the log-sum-exp semiring, or in the max-plus semiring if `maximize` is set.

    vector: (state_count,). matrix: (state_count, padded_count). out: (padded_count,), written.
    """
    state_count, padded_count = matrix.shape
    for offset in range(0, padded_count, LANE_COUNT):
        maximum = broadcast_scalar(-math.inf)
        total = broadcast_scalar(0.0)
        for state in range(state_count):
            maximum = select_max(maximum, load_vector(matrix, state * padded_count + offset) + vector[state])
        shift = select_lanes(maximum > -math.inf, maximum, 0.0)
        for state in range(0 if maximize else state_count):
            total += exp(load_vector(matrix, state * padded_count + offset) + vector[state] - shift)
        store_vector(out, offset, maximum if maximize else shift + log(total))
