"""Gibbs sampling and replica exchange, with one chain in each SIMD lane.

One routine draws a variable from its bucket. Without messages, that is a single-site Gibbs update. After a block's
messages, it is a step of a joint draw of the block. With mini-buckets, it is a step of an importance proposal.
"""

import math
from typing import NamedTuple

from sepset_kernels.approximate.bucket_elimination import BucketWorkspace, compute_block_messages
from sepset_kernels.approximate.buckets import Buckets
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.approximate.tile_schedules import TileSchedule, split_repeat_count
from sepset_kernels.jit import (
    Bits,
    Codes,
    Floats,
    Indices,
    Record,
    get_pointer,
    helper,
    kernel,
    llvm_inline,
    numba_inline,
)
from sepset_kernels.simd import (
    LANE_COUNT,
    Vector,
    broadcast_scalar,
    gather_vector,
    get_lane_indices,
    load_vector,
    select_lanes,
    store_vector,
)
from sepset_kernels.simd_math import GENERATOR_WORD_COUNT, exp, generate_uniform_vector, log, select_max
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task

_MIN_TEMPERATURE = 1e-11  # replaces 0 in a draw, so that ties are broken at random


class ReplicaArrays(NamedTuple):
    """The state of several replicas, each of which is `LANE_COUNT` chains at one temperature."""

    states: Codes
    """(replica_count, variable_count, LANE_COUNT)"""
    temperatures: Floats
    """(replica_count,)"""
    penalties: Floats
    """(replica_count,): a zero entry counts as its factor's `min_log_value` minus the penalty."""
    generators: Bits
    """(generator_count * GENERATOR_WORD_COUNT,): the state of a random number generator for each tile."""
    scratch: Floats
    """(thread_count, 2 * max_state_count * LANE_COUNT + padding)"""


class MarginalAccumulator(NamedTuple):
    """Running sums of the conditional distributions from which the first replica's variables are drawn."""

    sums: Floats
    """(state_count, LANE_COUNT), or empty if nothing is accumulated."""
    state_starts: Indices
    """(variable_count,): the row of each variable's first state in `sums`."""
    weights: Floats
    """(variable_count,): the weight of one update of each variable."""


@kernel
def resample_block(
    queue: TaskQueue,
    thread_index: int,
    graph: GraphArrays,
    buckets: Buckets,
    schedule: TileSchedule,
    replicas: ReplicaArrays,
    workspaces: BucketWorkspace,
    needs_messages: bool,
    repeat_count: int,
    accumulator: MarginalAccumulator,
) -> None:
    """Draw a block in every chain by running `schedule` backward `repeat_count` times, and update `accumulator.sums`.

    The states outside the block do not change, so its messages are computed at most once, if `needs_messages`.

    workspaces: the messages, and scratch arrays that have a first axis of `thread_count`.
    """
    workspace = BucketWorkspace(
        workspaces.messages,
        workspaces.table[thread_index],
        workspaces.offsets[thread_index],
        workspaces.variable_strides[thread_index],
    )
    weights = replicas.scratch[thread_index]
    phase_starts = schedule.phase_starts
    pass_count, sweeps_per_visit = split_repeat_count(schedule, repeat_count)
    for replica in range(len(replicas.states)):
        codes = get_pointer(replicas.states, replica * graph.sizes.size * LANE_COUNT)
        temperature = replicas.temperatures[replica]
        penalty = replicas.penalties[replica]
        for phase in range(phase_starts.size - 1 if needs_messages else 0):
            while claim_task(queue, thread_index, phase_starts[phase + 1] - phase_starts[phase]):
                task = phase_starts[phase] + get_claimed_task(queue, thread_index)
                for visit in range(schedule.task_starts[task], schedule.task_starts[task + 1]):
                    start = schedule.tile_starts[schedule.visits[visit]]
                    stop = schedule.tile_starts[schedule.visits[visit] + 1]
                    compute_block_messages(graph, buckets, start, stop, codes, temperature, penalty, workspace)
        should_accumulate = replica == 0 and accumulator.sums.size > 0
        for _ in range(pass_count):
            for phase in range(phase_starts.size - 2, -1, -1):
                while claim_task(queue, thread_index, phase_starts[phase + 1] - phase_starts[phase]):
                    task = phase_starts[phase] + get_claimed_task(queue, thread_index)
                    for visit in range(schedule.task_starts[task + 1] - 1, schedule.task_starts[task] - 1, -1):
                        tile = schedule.visits[visit]
                        _draw_tile(
                            graph,
                            buckets,
                            schedule.tile_starts[tile],
                            schedule.tile_starts[tile + 1],
                            sweeps_per_visit,
                            workspace.messages,
                            temperature,
                            penalty,
                            get_pointer(replicas.generators, tile * GENERATOR_WORD_COUNT),
                            weights,
                            should_accumulate,
                            accumulator,
                            codes,
                        )


@numba_inline
def _draw_tile(
    graph: GraphArrays,
    buckets: Buckets,
    bucket_start: int,
    bucket_stop: int,
    sweep_count: int,
    messages: Floats,
    temperature: float,
    penalty: float,
    generator: Bits,
    weights: Floats,
    should_accumulate: bool,
    accumulator: MarginalAccumulator,
    codes: Codes,
) -> None:
    """Draw the variables of the buckets `bucket_start:bucket_stop` in reverse order, `sweep_count` times.

    weights: (max_state_count, LANE_COUNT), scratch. codes: (variable_count, LANE_COUNT), updated.
    """
    for _ in range(sweep_count):
        for bucket_index in range(bucket_stop - 1, bucket_start - 1, -1):
            bucket = buckets.records[bucket_index]
            variable = bucket.variable
            state_count = graph.sizes[variable]
            _compute_log_conditional(
                graph, buckets, bucket, graph.log_unaries, messages, LANE_COUNT, codes, penalty, weights
            )
            total = _exponentiate_log_weights(weights, state_count, temperature)
            if should_accumulate:
                sums = get_pointer(accumulator.sums, accumulator.state_starts[variable] * LANE_COUNT)
                scale = accumulator.weights[variable] / total
                for offset in range(0, state_count * LANE_COUNT, LANE_COUNT):
                    store_vector(sums, offset, load_vector(sums, offset) + load_vector(weights, offset) * scale)
            threshold = generate_uniform_vector(generator) * total
            store_vector(codes, variable * LANE_COUNT, _select_state(weights, state_count, threshold))


@kernel
def evaluate_proposal(
    graph: GraphArrays,
    buckets: Buckets,
    shifts: Floats,
    messages: Floats,
    temperatures: Floats,
    replicas: ReplicaArrays,
    should_draw: bool,
    log_probabilities: Floats,
) -> None:
    """Add each chain's log probability under the mini-bucket proposal, after drawing its states if `should_draw`.

    The proposal for a variable is the mixture of the conditionals of its mini-buckets.

    shifts, messages: from `compute_mini_bucket_messages`. temperatures: (variable_count,).
    log_probabilities: (replica_count, LANE_COUNT), updated.
    """
    weights = get_pointer(replicas.scratch, 0)
    mixture = get_pointer(replicas.scratch, replicas.scratch.shape[1] // 2)
    bucket_stop = buckets.records.size
    while bucket_stop:
        variable = buckets.records[bucket_stop - 1].variable
        mini_bucket_count = round(1 / buckets.records[bucket_stop - 1].weight)
        state_count = graph.sizes[variable]
        for replica in range(len(replicas.states)):
            codes = get_pointer(replicas.states, replica * graph.sizes.size * LANE_COUNT)
            total = broadcast_scalar(0.0)
            for offset in range(0, state_count * LANE_COUNT, LANE_COUNT):
                store_vector(mixture, offset, 0.0)
            for bucket_index in range(bucket_stop - mini_bucket_count, bucket_stop):
                bucket = buckets.records[bucket_index]
                _compute_log_conditional(graph, buckets, bucket, shifts, messages, 1, codes, math.inf, weights)
                temperature = temperatures[variable] / mini_bucket_count
                scale = 1.0 / _exponentiate_log_weights(weights, state_count, temperature)
                for offset in range(0, state_count * LANE_COUNT, LANE_COUNT):
                    store_vector(mixture, offset, load_vector(mixture, offset) + load_vector(weights, offset) * scale)
            for offset in range(0, state_count * LANE_COUNT, LANE_COUNT):
                total += load_vector(mixture, offset)
            if should_draw:
                threshold = generate_uniform_vector(replicas.generators) * total
                store_vector(codes, variable * LANE_COUNT, _select_state(mixture, state_count, threshold))
            states = load_vector(codes, variable * LANE_COUNT)
            state_weights = gather_vector(mixture, states * LANE_COUNT + get_lane_indices())
            probability = select_lanes(total > 0.0, state_weights / total, 1.0)
            log_probability = load_vector(log_probabilities, replica * LANE_COUNT) + log(probability)
            store_vector(log_probabilities, replica * LANE_COUNT, log_probability)
        bucket_stop -= mini_bucket_count


@llvm_inline
def _compute_log_conditional(
    graph: GraphArrays,
    buckets: Buckets,
    bucket: Record,
    shifts: Floats,
    messages: Floats,
    message_lane_count: int,
    codes: Codes,
    penalty: float,
    out: Floats,
) -> None:
    """Fill `out` with the sum of a bucket's terms for each state of its variable, given the other variables.

    shifts: unary log weights, from `bucket.shift_offset`. messages: (message_entry_count, message_lane_count),
    with 1 or `LANE_COUNT` lanes. codes: (variable_count, LANE_COUNT). out: (state_count, LANE_COUNT).
    """
    state_count = graph.sizes[bucket.variable]
    for state in range(state_count):
        store_vector(out, state * LANE_COUNT, shifts[bucket.shift_offset + state])
    for term_index in range(bucket.term_start, bucket.term_stop):
        term = buckets.terms[term_index]
        if term >= 0:
            factor = graph.factors[term]
            variables = graph.slot_variables
            strides = graph.slot_strides
            scope_start = factor.scope_start
            scope_stop = factor.scope_stop
            table = get_pointer(graph.log_tables, factor.offset)
            multiplier = factor.multiplier
            log_floor = factor.min_log_value - penalty
            chain_offsets = broadcast_scalar(0)
            entry_size = 1
        else:
            sender = buckets.records[~term]
            variables = buckets.axis_variables
            strides = buckets.axis_strides
            scope_start = sender.scope_start
            scope_stop = sender.scope_stop
            table = get_pointer(messages, sender.offset * message_lane_count)
            multiplier = 1.0
            log_floor = -math.inf
            chain_offsets = get_lane_indices() * (message_lane_count // LANE_COUNT)
            entry_size = message_lane_count
        state_stride = 0
        for slot in range(scope_start, scope_stop):
            # Multiplying by the flag avoids an unpredictable branch.
            is_bucket_variable = variables[slot] == bucket.variable
            state_stride += strides[slot] * entry_size * is_bucket_variable
            slot_states = load_vector(codes, variables[slot] * LANE_COUNT)
            chain_offsets += slot_states * (strides[slot] * entry_size * (not is_bucket_variable))
        for state in range(state_count):
            table_entries = gather_vector(get_pointer(table, state * state_stride), chain_offsets)
            log_values = select_max(table_entries * multiplier, broadcast_scalar(log_floor))
            store_vector(out, state * LANE_COUNT, load_vector(out, state * LANE_COUNT) + log_values)


@llvm_inline
def _exponentiate_log_weights(log_weights: Floats, state_count: int, temperature: float) -> Vector:
    """Replace log weights by tempered weights whose maximum is 1, and return their sum, or 1 if all are 0.

    log_weights: (state_count, LANE_COUNT), overwritten.
    """
    maximum = load_vector(log_weights, 0)
    total = broadcast_scalar(0.0)
    inverse_temperature = 1 / max(temperature, _MIN_TEMPERATURE)
    for offset in range(LANE_COUNT, state_count * LANE_COUNT, LANE_COUNT):
        maximum = select_max(maximum, load_vector(log_weights, offset))
    log_scale = select_lanes(maximum > -math.inf, maximum, 0.0)
    for offset in range(0, state_count * LANE_COUNT, LANE_COUNT):
        weight = exp((load_vector(log_weights, offset) - log_scale) * inverse_temperature)
        store_vector(log_weights, offset, weight)
        total += weight
    return select_max(total, broadcast_scalar(1.0))


@llvm_inline
def _select_state(weights: Floats, state_count: int, threshold: Vector) -> Vector:
    """Return the last state of positive weight whose predecessors' weights sum to at most `threshold`.

    Rounding therefore never selects a state of weight 0. weights: (state_count, LANE_COUNT).
    """
    state = broadcast_scalar(0)
    cumulative_weight = broadcast_scalar(0.0)
    for candidate in range(state_count):
        weight = load_vector(weights, candidate * LANE_COUNT)
        state = select_lanes((cumulative_weight <= threshold) & (weight > 0.0), candidate, state)
        cumulative_weight += weight
    return state


@kernel
def exchange_replicas(replicas: ReplicaArrays, scores: Floats, violation_counts: Floats, parity: int) -> None:
    """Propose a Metropolis swap of states, in each lane, between the adjacent replicas whose first index has `parity`.

    scores, violation_counts: (replica_count, LANE_COUNT), from `score_chains`. `replicas.states` is updated.
    """
    replica_size = replicas.states.size // len(replicas.states)
    for cold_index in range(parity, len(replicas.states) - 1, 2):
        hot_index = cold_index + 1
        swapped_cold_score = _compute_tempered_score(replicas, scores, violation_counts, cold_index, hot_index)
        swapped_hot_score = _compute_tempered_score(replicas, scores, violation_counts, hot_index, cold_index)
        cold_score = _compute_tempered_score(replicas, scores, violation_counts, cold_index, cold_index)
        hot_score = _compute_tempered_score(replicas, scores, violation_counts, hot_index, hot_index)
        log_ratio = (swapped_cold_score + swapped_hot_score) - (cold_score + hot_score)
        acceptance_probability = exp(select_lanes(log_ratio < 0.0, log_ratio, 0.0))
        is_accepted = generate_uniform_vector(replicas.generators) < acceptance_probability
        cold_codes = get_pointer(replicas.states, cold_index * replica_size)
        hot_codes = get_pointer(replicas.states, hot_index * replica_size)
        for offset in range(0, replica_size, LANE_COUNT):
            cold_states = load_vector(cold_codes, offset)
            hot_states = load_vector(hot_codes, offset)
            store_vector(cold_codes, offset, select_lanes(is_accepted, hot_states, cold_states))
            store_vector(hot_codes, offset, select_lanes(is_accepted, cold_states, hot_states))


@helper
def _compute_tempered_score(
    replicas: ReplicaArrays, scores: Floats, violation_counts: Floats, distribution_replica: int, state_replica: int
) -> Vector:
    """Return the log weight of the states of `state_replica` under the distribution of `distribution_replica`.

    scores, violation_counts: (replica_count, LANE_COUNT).
    """
    violation_count = load_vector(violation_counts, state_replica * LANE_COUNT)
    positive_count = select_max(violation_count, broadcast_scalar(1.0))  # avoids 0 * inf
    penalty = select_lanes(violation_count > 0.0, positive_count * replicas.penalties[distribution_replica], 0.0)
    return (load_vector(scores, state_replica * LANE_COUNT) - penalty) / replicas.temperatures[distribution_replica]
