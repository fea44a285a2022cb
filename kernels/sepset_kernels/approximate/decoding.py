"""An assignment from max-product messages, and the score of an assignment."""

import math

from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.approximate.message_layout import (
    HAS_EARLIER_VARIABLE,
    MessageBuffers,
    as_graph_pointers,
    as_message_pointers,
)
from sepset_kernels.approximate.sweeps import SweepBatch, claim_sweep_task, get_run_items, get_task_runs
from sepset_kernels.jit import Codes, Floats, Record, get_pointer, kernel, llvm_inline
from sepset_kernels.task_queue import TaskQueue

_SUM_BLOCK_SIZE = 512  # partial sums limit the rounding error


@llvm_inline
def _add_conditioned_message(
    graph: GraphArrays, factor: Record, slot: int, messages: MessageBuffers, codes: Codes, belief: Floats
) -> None:
    """Add to `belief`, (state_count,), the max-product message to `slot`, given the variables that have a code.

    codes: (variable_count,), negative for the unassigned variables.
    """
    state_count = graph.sizes[graph.slot_variables[slot]]
    stride = graph.slot_strides[slot]
    table_offset = factor.offset
    completion_count = 1
    for other_slot in range(factor.scope_start, factor.scope_stop):
        variable = graph.slot_variables[other_slot]
        if codes[variable] >= 0:
            table_offset += codes[variable] * graph.slot_strides[other_slot]
        elif other_slot != slot:
            completion_count *= graph.sizes[variable]
    if completion_count == 1:
        for state in range(state_count):
            belief[state] += graph.log_tables[table_offset + state * stride] * factor.multiplier
        return
    maxima = messages.scratch
    for state in range(state_count):
        maxima[state] = -math.inf
    for completion in range(completion_count):
        entry_index = table_offset
        log_weight = 0.0
        remainder = completion
        for other_slot in range(factor.scope_stop - 1, factor.scope_start - 1, -1):
            variable = graph.slot_variables[other_slot]
            if codes[variable] < 0 and other_slot != slot:
                other_state = remainder % graph.sizes[variable]
                remainder //= graph.sizes[variable]
                entry_index += other_state * graph.slot_strides[other_slot]
                log_weight += messages.outward[messages.slot_starts[other_slot] + other_state]
        for state in range(state_count):
            log_value = graph.log_tables[entry_index + state * stride] * factor.multiplier
            maxima[state] = max(maxima[state], log_value + log_weight)
    for state in range(state_count):
        belief[state] += maxima[state]


@llvm_inline
def _select_best_state(graph: GraphArrays, variable: int, messages: MessageBuffers, codes: Codes) -> int:
    """Return the best state of `variable` given those that have a code. codes: (variable_count,)."""
    state_count = graph.sizes[variable]
    log_unary = get_pointer(graph.log_unaries, graph.state_starts[variable])
    belief = messages.state_scratch
    for state in range(state_count):
        belief[state] = log_unary[state]
    for incidence_index in range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1]):
        slot = graph.incident_slots[incidence_index]
        if messages.incidence_flags[incidence_index] & HAS_EARLIER_VARIABLE:
            factor = graph.factors[graph.incident_factors[incidence_index]]
            _add_conditioned_message(graph, factor, slot, messages, codes, belief)
        else:
            for state in range(state_count):
                belief[state] += messages.inward[messages.slot_starts[slot] + state]
    best_state = 0
    for state in range(state_count):
        if belief[state] > belief[best_state] or log_unary[best_state] == -math.inf:
            best_state = state
    return best_state


@kernel(interpretable=True)
def decode_states(
    queue: TaskQueue,
    thread_index: int,
    batch: SweepBatch,
    graph_arrays: GraphArrays,
    message_arrays: MessageBuffers,
    codes: Codes,
) -> None:
    """In one forward sweep, assign each variable its best state given the earlier ones.

    The messages must be those of a backward sweep. codes: (variable_count,), filled with -1, and written.
    """
    graph = as_graph_pointers(graph_arrays)
    messages = as_message_pointers(message_arrays, thread_index)
    step, task = claim_sweep_task(queue, thread_index, batch, batch.step_start)
    while task >= 0:
        for run in get_task_runs(batch, task, batch.first_direction):
            for position in get_run_items(batch, run, batch.first_direction):
                variable = messages.order[position]
                codes[variable] = _select_best_state(graph, variable, messages, get_pointer(codes, 0))
        batch.task_results[task] = 0.0
        step, task = claim_sweep_task(queue, thread_index, batch, step)


@kernel(interpretable=True)
def score_assignment(graph: GraphArrays, codes: Codes) -> float:
    """Return the sum of the unary log weights and of the factors' log values at `codes`: (variable_count,)."""
    score = 0.0
    for block_start in range(0, max(codes.size, graph.factors.size), _SUM_BLOCK_SIZE):
        block_score = 0.0
        for variable in range(block_start, min(block_start + _SUM_BLOCK_SIZE, codes.size)):
            block_score += graph.log_unaries[graph.state_starts[variable] + codes[variable]]
        for factor_index in range(block_start, min(block_start + _SUM_BLOCK_SIZE, graph.factors.size)):
            factor = graph.factors[factor_index]
            entry_index = factor.offset
            for slot in range(factor.scope_start, factor.scope_stop):
                entry_index += codes[graph.slot_variables[slot]] * graph.slot_strides[slot]
            block_score += graph.log_tables[entry_index] * factor.multiplier
        score += block_score
    return score
