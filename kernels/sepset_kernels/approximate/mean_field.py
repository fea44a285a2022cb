"""Mean-field coordinate ascent on any factor graph.

A variable's new log belief is its unary log weight plus the expected log value of each of its factors, under the
beliefs of their other variables.
"""

import math

from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.approximate.message_layout import MessageBuffers, as_graph_pointers, as_message_pointers
from sepset_kernels.approximate.sweeps import SweepBatch, claim_sweep_task, get_direction, get_run_items, get_task_runs
from sepset_kernels.jit import Floats, Record, get_pointer, helper, kernel, llvm_inline
from sepset_kernels.task_queue import TaskQueue

# Only an impossible state has the probability 0, because any other must avoid the zeros of its factors. This floor is
# too small to change an expectation, and the product of two probabilities does not underflow.
_MIN_PROBABILITY = 1e-150


@helper
def _compute_outer_product(
    graph: GraphArrays, slot_start: int, slot_stop: int, probabilities: Floats, out: Floats
) -> int:
    """Fill `out`, (joint_state_count,), with the joint probabilities of some slots' variables, and return its length.

    probabilities: (state_count,).
    """
    out[0] = 1.0
    filled_count = 1
    for slot in range(slot_stop - 1, slot_start - 1, -1):
        variable = graph.slot_variables[slot]
        for state in range(graph.sizes[variable] - 1, -1, -1):
            probability = probabilities[graph.state_starts[variable] + state]
            for j in range(filled_count):
                product = out[j] * probability
                out[state * filled_count + j] = max(product, _MIN_PROBABILITY) if product > 0 else 0.0
        filled_count *= graph.sizes[variable]
    return filled_count


@llvm_inline
def _compute_expectation(values: Floats, stride: int, probabilities: Floats, entry_count: int) -> float:
    """Return the dot product of `values[::stride]` and `probabilities`, (entry_count,), skipping the zeros of those."""
    total = 0.0
    for j in range(entry_count):
        total += values[j * stride] * probabilities[j] if probabilities[j] > 0 else 0.0
    return total


@llvm_inline
def _add_factor_expectations(
    graph: GraphArrays, factor: Record, slot: int, weight: float, probabilities: Floats, scratch: Floats, out: Floats
) -> None:
    """Add `weight` times the expected log table, given each state in `slot`, to `out`: (variable_state_count,).

    probabilities: (state_count,). scratch: (table_entry_count + 2,).
    """
    state_count = graph.sizes[graph.slot_variables[slot]]
    if factor.scope_stop - factor.scope_start == 2:
        other_slot = 2 * factor.scope_start + 1 - slot
        neighbor = graph.slot_variables[other_slot]
        neighbor_belief = get_pointer(probabilities, graph.state_starts[neighbor])
        for state in range(state_count):
            row = get_pointer(graph.log_tables, factor.offset + state * graph.slot_strides[slot])
            stride = graph.slot_strides[other_slot]
            out[state] += weight * _compute_expectation(row, stride, neighbor_belief, graph.sizes[neighbor])
        return
    # The table is read as (outer_count, state_count, inner_count): the earlier slots, this slot and the later slots.
    outer_count = _compute_outer_product(graph, factor.scope_start, slot, probabilities, scratch)
    inner_terms = get_pointer(scratch, outer_count)
    inner_count = _compute_outer_product(graph, slot + 1, factor.scope_stop, probabilities, inner_terms)
    for i in range(outer_count):
        if scratch[i] > 0:
            for state in range(state_count):
                row = get_pointer(graph.log_tables, factor.offset + (i * state_count + state) * inner_count)
                out[state] += weight * (scratch[i] * _compute_expectation(row, 1, inner_terms, inner_count))


@llvm_inline
def _compute_expected_scores(
    graph: GraphArrays, variable: int, messages: MessageBuffers, probabilities: Floats, divides_factors: bool
) -> Floats:
    """Return, in scratch memory, the expected log weight of each state of `variable`. probabilities: (state_count,).

    If `divides_factors` is true, each factor is divided equally among its variables.
    """
    scores = messages.state_scratch
    for state in range(graph.sizes[variable]):
        scores[state] = graph.log_unaries[graph.state_starts[variable] + state]
    for incidence_index in range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1]):
        factor = graph.factors[graph.incident_factors[incidence_index]]
        weight = factor.multiplier
        if divides_factors:
            weight /= factor.scope_stop - factor.scope_start
        slot = graph.incident_slots[incidence_index]
        _add_factor_expectations(graph, factor, slot, weight, probabilities, messages.scratch, scores)
    return scores


@llvm_inline
def _replace_belief(scores: Floats, state_count: int, log_belief: Floats, belief: Floats) -> float:
    """Store the softmax of `scores` and its log, and return the largest change. All arrays are (state_count,)."""
    maximum = -math.inf
    for state in range(state_count):
        maximum = max(maximum, scores[state])
    total = 0.0
    for state in range(state_count):
        log_belief[state] = scores[state] - maximum
        scores[state] = math.exp(log_belief[state])
        total += scores[state]
    log_total = math.log(total)
    max_change = 0.0
    for state in range(state_count):
        log_belief[state] -= log_total
        probability = max(scores[state] / total, _MIN_PROBABILITY) if log_belief[state] > -math.inf else 0.0
        max_change = max(max_change, abs(probability - belief[state]))
        belief[state] = probability
    return max_change


@kernel
def run_mean_field_sweeps(
    queue: TaskQueue,
    thread_index: int,
    batch: SweepBatch,
    graph_arrays: GraphArrays,
    message_arrays: MessageBuffers,
    probabilities: Floats,
    should_update: bool,
) -> None:
    """Update the log beliefs in `message_arrays`, and `probabilities`, (state_count,), which are their exponentials.

    A task's result is the largest change of a probability. If `should_update` is false, the beliefs are kept, and the
    result is the task's part of the lower bound on log Z.
    """
    graph = as_graph_pointers(graph_arrays)
    messages = as_message_pointers(message_arrays, thread_index)
    step, task = claim_sweep_task(queue, thread_index, batch, batch.step_start)
    while task >= 0:
        direction = get_direction(batch, step)
        result = 0.0
        for run in get_task_runs(batch, task, direction):
            for position in get_run_items(batch, run, direction):
                variable = messages.order[position]
                all_beliefs = get_pointer(probabilities, 0)
                scores = _compute_expected_scores(graph, variable, messages, all_beliefs, not should_update)
                log_belief = get_pointer(messages.beliefs, graph.state_starts[variable])
                belief = get_pointer(all_beliefs, graph.state_starts[variable])
                if should_update:
                    result = max(result, _replace_belief(scores, graph.sizes[variable], log_belief, belief))
                    continue
                for state in range(graph.sizes[variable]):
                    if belief[state] > _MIN_PROBABILITY:
                        result += belief[state] * (scores[state] - log_belief[state])
        batch.task_results[task] = result
        step, task = claim_sweep_task(queue, thread_index, batch, step)
