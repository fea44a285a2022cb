"""Belief propagation and TRW-S in log space on any factor graph, one variable at a time.

A variable first collects a message from each of its factors:

    inward[k] = reduction, over the other variables' states, of table + their outward messages

It then sends outward[k] = weight * belief[k] - inward[k]. The algorithms differ in the reduction and the weight.
A belief of -inf proves that its state is impossible, so the messages of that state are -inf too.
"""

import math
from typing import cast

import numpy as np

from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.approximate.message_layout import (
    HAS_EARLIER_VARIABLE,
    HAS_LATER_VARIABLE,
    MessageBuffers,
    as_graph_pointers,
    as_message_pointers,
)
from sepset_kernels.approximate.sweeps import SweepBatch, claim_sweep_task, get_direction, get_run_items, get_task_runs
from sepset_kernels.jit import Floats, Record, get_pointer, helper, kernel, llvm_inline, numba_inline
from sepset_kernels.log_space import normalize_log_values
from sepset_kernels.simd import LANE_COUNT, broadcast_scalar, load_vector, store_vector
from sepset_kernels.simd_math import reduce_max, select_max
from sepset_kernels.task_queue import TaskQueue

# These are NumPy integers, because numba would compile a helper again for each Python int constant that it receives.
SUM_PRODUCT = cast(int, np.int64(0))
MAX_PRODUCT = cast(int, np.int64(1))
_FIRST_THREAD = cast(int, np.int64(0))
_ALL_FLAGS = cast(int, np.int64(HAS_EARLIER_VARIABLE | HAS_LATER_VARIABLE))

_NEGLIGIBLE_LOG_RATIO = -40.0  # a term this far below the maximum does not change a sum of doubles
_MESSAGE_CHANGE_WEIGHT = 1e-3  # with zeros, messages can keep drifting long after the beliefs have converged
_MIN_LOG_MESSAGE = -1e13  # around loops with zeros, log messages can double without limit, and must not reach -inf
# A state's change has weight 1, however improbable the state is, if its log message increases by more than
# _MIN_INCREASING_STEP in a sweep and the state would become probable within _EXTRAPOLATED_SWEEP_COUNT sweeps.
_MIN_INCREASING_STEP = 0.01
_EXTRAPOLATED_SWEEP_COUNT = 100


@numba_inline
def _compute_factor_message(
    graph: GraphArrays, factor: Record, slot: int, messages: MessageBuffers, rule: int, out: Floats
) -> None:
    """Fill `out`, (state_count,), with the message from a factor to the variable in `slot`.

    The table is read as (outer_count, state_count, inner_count): the earlier slots, this slot and the later slots.
    """
    state_count = graph.sizes[graph.slot_variables[slot]]
    table = get_pointer(graph.log_tables, factor.offset)
    outer_terms, outer_count = _combine_slot_messages(graph, factor.scope_start, slot, messages, messages.scratch)
    inner_scratch = get_pointer(messages.scratch, outer_count)
    inner_terms, inner_count = _combine_slot_messages(graph, slot + 1, factor.scope_stop, messages, inner_scratch)
    multiplier = factor.multiplier
    # The states of the last slot are contiguous, so their maxima vectorize.
    vectorized_count = state_count // LANE_COUNT * LANE_COUNT if inner_count == 1 and rule == MAX_PRODUCT else 0
    for state in range(0, vectorized_count, LANE_COUNT):
        maxima = broadcast_scalar(-math.inf)
        for i in range(outer_count):
            log_values = load_vector(table, i * state_count + state) * multiplier + outer_terms[i] + inner_terms[0]
            maxima = select_max(maxima, log_values)
        store_vector(out, state, maxima)
    for state in range(vectorized_count, state_count):
        maximum = -math.inf
        total = 0.0
        for i in range(outer_count):
            row = get_pointer(table, (i * state_count + state) * inner_count)
            maximum = max(maximum, _compute_row_maximum(row, multiplier, outer_terms[i], inner_terms, inner_count))
        if rule == SUM_PRODUCT and maximum > -math.inf:
            for i in range(outer_count):
                row = get_pointer(table, (i * state_count + state) * inner_count)
                for j in range(inner_count):
                    log_ratio = row[j] * multiplier + outer_terms[i] + inner_terms[j] - maximum
                    if log_ratio == 0:
                        total += 1.0
                    elif log_ratio > _NEGLIGIBLE_LOG_RATIO:
                        total += math.exp(log_ratio)
        out[state] = maximum + math.log(total) if total > 1 else maximum


@llvm_inline
def _compute_row_maximum(
    row: Floats, multiplier: float, outer_term: float, inner_terms: Floats, entry_count: int
) -> float:
    """Return the maximum of `row * multiplier + outer_term + inner_terms`. Both arrays are (entry_count,)."""
    maximum = -math.inf
    vectorized_count = entry_count // LANE_COUNT * LANE_COUNT
    if vectorized_count:
        maxima = broadcast_scalar(maximum)
        for j in range(0, vectorized_count, LANE_COUNT):
            maxima = select_max(maxima, load_vector(row, j) * multiplier + outer_term + load_vector(inner_terms, j))
        maximum = reduce_max(maxima)
    for j in range(vectorized_count, entry_count):
        maximum = max(maximum, row[j] * multiplier + outer_term + inner_terms[j])
    return maximum


@llvm_inline
def _combine_slot_messages(
    graph: GraphArrays, slot_start: int, slot_stop: int, messages: MessageBuffers, scratch: Floats
) -> tuple[Floats, int]:
    """Return the outer sum of the outward messages of a range of slots, and its length.

    For one slot, that is the message itself. Otherwise it is written to `scratch`: (joint_state_count,).
    """
    if slot_stop - slot_start == 1:
        message = get_pointer(messages.outward, messages.slot_starts[slot_start])
        return message, graph.sizes[graph.slot_variables[slot_start]]
    scratch[0] = 0.0
    entry_count = _compute_outer_sum(graph, slot_start, slot_stop, messages, scratch) if slot_start < slot_stop else 1
    return scratch, entry_count


@helper
def _compute_outer_sum(
    graph: GraphArrays, slot_start: int, slot_stop: int, messages: MessageBuffers, out: Floats
) -> int:
    """Fill `out`, (joint_state_count,), with the outer sum of some slots' outward messages, and return its length."""
    out[0] = 0.0
    filled_count = 1
    for slot in range(slot_stop - 1, slot_start - 1, -1):
        state_count = graph.sizes[graph.slot_variables[slot]]
        message = get_pointer(messages.outward, messages.slot_starts[slot])
        for state in range(state_count - 1, -1, -1):
            for j in range(filled_count):
                out[state * filled_count + j] = out[j] + message[state]
        filled_count *= state_count
    return filled_count


@helper
def _update_belief(
    graph: GraphArrays, variable: int, messages: MessageBuffers, rule: int, required_flags: int
) -> Floats:
    """Recompute a variable's inward messages, and store and return its unnormalized log belief.

    Only the messages whose incidence has one of `required_flags` are recomputed.
    """
    state_count = graph.sizes[variable]
    belief: Floats = get_pointer(messages.beliefs, graph.state_starts[variable])
    for state in range(state_count):
        belief[state] = graph.log_unaries[graph.state_starts[variable] + state]
    for incidence_index in range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1]):
        slot = graph.incident_slots[incidence_index]
        inward_message = get_pointer(messages.inward, messages.slot_starts[slot])
        if messages.incidence_flags[incidence_index] & required_flags:
            factor = graph.factors[graph.incident_factors[incidence_index]]
            _compute_factor_message(graph, factor, slot, messages, rule, inward_message)
        for state in range(state_count):
            belief[state] += inward_message[state]
    return belief


@llvm_inline
def _send_damped_message(
    belief: Floats, weights: Floats, state_count: int, damping: float, inward_message: Floats, outward_message: Floats
) -> float:
    """Move `outward_message` toward `belief - inward_message`, and return its weighted change.

    All arrays are (state_count,). `weights` are the square roots of the belief's probabilities.
    """
    log_offset = 0.0
    weight_sum = 0.0
    for state in range(state_count):  # improbable states may drift without limit, so they get little weight
        log_offset += (belief[state] - inward_message[state]) * weights[state] if weights[state] > 0 else 0.0
        weight_sum += weights[state]
    log_offset /= weight_sum
    max_change = 0.0
    for state in range(state_count):
        if belief[state] == -math.inf:
            max_change = max(max_change, 1.0 * (outward_message[state] > -math.inf))
            outward_message[state] = -math.inf
        else:
            step = max(belief[state] - inward_message[state] - log_offset, _MIN_LOG_MESSAGE) - outward_message[state]
            is_increasing = belief[state] + _EXTRAPOLATED_SWEEP_COUNT * step > 0 and step > _MIN_INCREASING_STEP
            change_weight = 1.0 if is_increasing else _MESSAGE_CHANGE_WEIGHT * weights[state] * weights[state]
            max_change = max(max_change, abs(step) * change_weight)
            outward_message[state] += (1 - damping) * step
    return max_change


@numba_inline
def _propagate_belief(
    graph: GraphArrays, variable: int, messages: MessageBuffers, rule: int, damping: float, tangent_beliefs: Floats
) -> float:
    """Update the messages of `variable`, and return the largest change, or -inf if its belief is all zero."""
    state_count = graph.sizes[variable]
    incidence_indices = range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1])
    degree = len(incidence_indices)
    old_probabilities = messages.state_scratch
    for state in range(state_count):
        old_probabilities[state] = math.exp(min(messages.beliefs[graph.state_starts[variable] + state], 0.0))
    belief = _update_belief(graph, variable, messages, rule, _ALL_FLAGS)
    if tangent_beliefs.size and degree > 1:
        for state in range(state_count):
            tangent_belief = tangent_beliefs[graph.state_starts[variable] + state]
            belief[state] = (belief[state] + (degree - 1) * tangent_belief) / degree
    if normalize_log_values(belief, state_count, rule == MAX_PRODUCT) == -math.inf:
        return -math.inf
    max_change = 0.0
    square_roots = messages.state_scratch  # of the new probabilities; each replaces the old one once that is read
    for state in range(state_count):
        square_root = math.exp(belief[state] / 2)
        max_change = max(max_change, abs(square_root * square_root - old_probabilities[state]) / (1 - damping))
        square_roots[state] = square_root
    for incidence_index in incidence_indices:
        message_start = messages.slot_starts[graph.incident_slots[incidence_index]]
        inward_message = get_pointer(messages.inward, message_start)
        outward_message = get_pointer(messages.outward, message_start)
        change = _send_damped_message(belief, square_roots, state_count, damping, inward_message, outward_message)
        max_change = max(max_change, change)
    return max_change


@kernel
def propagate_beliefs(
    queue: TaskQueue,
    thread_index: int,
    batch: SweepBatch,
    graph_arrays: GraphArrays,
    message_arrays: MessageBuffers,
    rule: int,
    damping: float,
    tangent_beliefs: Floats,
) -> None:
    """Run sweeps of belief propagation. A task's result is the largest change, or -inf if a belief is all zero.

    `rule` is `SUM_PRODUCT` or `MAX_PRODUCT`.
    tangent_beliefs: empty, or (state_count,) log beliefs at which the concave part of the Bethe free energy is replaced
    by its tangent. The remainder is convex, so the sweeps then converge.
    """
    graph = as_graph_pointers(graph_arrays)
    messages = as_message_pointers(message_arrays, thread_index)
    step, task = claim_sweep_task(queue, thread_index, batch, batch.step_start)
    while task >= 0:
        direction = get_direction(batch, step)
        max_change = 0.0
        is_possible = True
        for run in get_task_runs(batch, task, direction):
            for position in get_run_items(batch, run, direction):
                change = _propagate_belief(graph, messages.order[position], messages, rule, damping, tangent_beliefs)
                max_change = max(max_change, change)
                is_possible &= change >= 0
        batch.task_results[task] = max_change if is_possible else -math.inf
        step, task = claim_sweep_task(queue, thread_index, batch, step)


@numba_inline
def _compute_bethe_term(graph: GraphArrays, variable: int, messages: MessageBuffers) -> float:
    """Update the belief of `variable`, and return its term of the Bethe approximation to log Z."""
    state_count = graph.sizes[variable]
    belief = _update_belief(graph, variable, messages, SUM_PRODUCT, _ALL_FLAGS)
    term = normalize_log_values(belief, state_count, False)
    slot_belief = messages.state_scratch
    for incidence_index in range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1]):
        factor = graph.factors[graph.incident_factors[incidence_index]]
        message_start = messages.slot_starts[graph.incident_slots[incidence_index]]
        for state in range(state_count):
            slot_belief[state] = messages.inward[message_start + state] + messages.outward[message_start + state]
        slot_log_normalizer = normalize_log_values(slot_belief, state_count, False)
        term -= (1 - 1 / (factor.scope_stop - factor.scope_start)) * slot_log_normalizer
    return term


@kernel(interpretable=True)
def compute_bethe_log_partition(
    queue: TaskQueue, thread_index: int, batch: SweepBatch, graph_arrays: GraphArrays, message_arrays: MessageBuffers
) -> None:
    """Update the beliefs in one sweep. A task's result is its part of the Bethe approximation to log Z."""
    graph = as_graph_pointers(graph_arrays)
    messages = as_message_pointers(message_arrays, thread_index)
    step, task = claim_sweep_task(queue, thread_index, batch, batch.step_start)
    while task >= 0:
        log_partition = 0.0
        for run in get_task_runs(batch, task, batch.first_direction):
            for position in get_run_items(batch, run, batch.first_direction):
                log_partition += _compute_bethe_term(graph, messages.order[position], messages)
        batch.task_results[task] = log_partition
        step, task = claim_sweep_task(queue, thread_index, batch, step)


@numba_inline
def _send_trws_messages(
    graph: GraphArrays, variable: int, messages: MessageBuffers, direction: int, recompute_all: bool
) -> float:
    """Divide the belief of `variable` among the factors that the sweep visits again, and return its maximum."""
    state_count = graph.sizes[variable]
    forward_flag = HAS_LATER_VARIABLE if direction > 0 else HAS_EARLIER_VARIABLE
    backward_flag = _ALL_FLAGS ^ forward_flag
    belief = _update_belief(graph, variable, messages, MAX_PRODUCT, _ALL_FLAGS if recompute_all else backward_flag)
    maximum = normalize_log_values(belief, state_count, True)
    incidence_indices = range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1])
    forward_count = 0
    backward_count = 0
    for incidence_index in incidence_indices:
        forward_count += (messages.incidence_flags[incidence_index] & forward_flag) != 0
        backward_count += (messages.incidence_flags[incidence_index] & backward_flag) != 0
    forward_weight = 1 / max(forward_count, backward_count, 1)
    for incidence_index in incidence_indices:
        weight = forward_weight if messages.incidence_flags[incidence_index] & forward_flag else 0.0
        message_start = messages.slot_starts[graph.incident_slots[incidence_index]]
        for state in range(state_count):
            is_possible = belief[state] > -math.inf
            messages.outward[message_start + state] = (
                weight * belief[state] - messages.inward[message_start + state] if is_possible else -math.inf
            )
    return maximum


@kernel(interpretable=True)
def update_trws_messages(
    queue: TaskQueue,
    thread_index: int,
    batch: SweepBatch,
    graph_arrays: GraphArrays,
    message_arrays: MessageBuffers,
    recompute_all: bool,
) -> None:
    """Run sweeps of TRW-S. A task's result is the sum of the maxima of its variables' beliefs.

    A sweep leaves every factor with a maximum of 0, so the sum of the results is an upper bound on the best score.
    Unless `recompute_all` is true, the previous sweep must have had the opposite direction.
    """
    graph = as_graph_pointers(graph_arrays)
    messages = as_message_pointers(message_arrays, thread_index)
    step, task = claim_sweep_task(queue, thread_index, batch, batch.step_start)
    while task >= 0:
        direction = get_direction(batch, step)
        upper_bound = 0.0
        for run in get_task_runs(batch, task, direction):
            for position in get_run_items(batch, run, direction):
                upper_bound += _send_trws_messages(graph, messages.order[position], messages, direction, recompute_all)
        batch.task_results[task] = upper_bound
        step, task = claim_sweep_task(queue, thread_index, batch, step)


@kernel(interpretable=True)
def reparameterize_factors(
    graph_arrays: GraphArrays, message_arrays: MessageBuffers, log_unaries: Floats, log_tables: Floats
) -> None:
    """Subtract the outward messages from the unary log weights and add them to the factors, preserving every score.

    log_unaries: (state_count,), updated. log_tables: written, with an unshared table for each factor, concatenated.
    """
    graph = as_graph_pointers(graph_arrays)
    messages = as_message_pointers(message_arrays, _FIRST_THREAD)
    table_start = 0
    for factor in graph.factors:
        table = get_pointer(log_tables, table_start)
        _compute_outer_sum(graph, factor.scope_start, factor.scope_stop, messages, table)
        for entry_index in range(factor.entry_count):
            table[entry_index] += graph.log_tables[factor.offset + entry_index] * factor.multiplier
        for slot in range(factor.scope_start, factor.scope_stop):
            variable = graph.slot_variables[slot]
            log_unary = get_pointer(log_unaries, graph.state_starts[variable])
            message = get_pointer(messages.outward, messages.slot_starts[slot])
            for state in range(graph.sizes[variable]):
                log_unary[state] = log_unary[state] - message[state] if message[state] > -math.inf else -math.inf
        table_start += factor.entry_count
