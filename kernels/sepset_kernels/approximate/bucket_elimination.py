"""Bucket elimination in log space, at a temperature T.

    message[j] = T * log(sum over k of exp(table[k, j] / T))

T = 1 gives a sum, and T = 0 a maximum. Other values are the temperature of a tempered chain or the weight of a
mini-bucket. The block routines hold one chain in each SIMD lane. The mini-bucket routines hold consecutive entries.
"""

import math
from typing import NamedTuple

from sepset_kernels.approximate.buckets import Buckets, list_offsets
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.jit import Codes, Floats, Indices, Record, get_pointer, helper, kernel
from sepset_kernels.simd import (
    LANE_COUNT,
    Vector,
    broadcast_scalar,
    extract_lane,
    gather_vector,
    load_vector,
    select_lanes,
    store_vector,
)
from sepset_kernels.simd_math import exp, log, normalize_log_columns, select_max


class BucketWorkspace(NamedTuple):
    """The messages of a block, and scratch arrays for its largest bucket."""

    messages: Floats
    """(message_entry_count,), with a last axis of `LANE_COUNT` in the block routines."""
    table: Floats
    """(max_table_entry_count,), likewise: the sum of the current bucket's terms."""
    offsets: Codes
    """(max_message_entry_count,): the offset in the current term for each entry of the bucket's message."""
    variable_strides: Indices
    """(variable_count,): the strides of the current term. It is all zeros between terms."""


@helper
def compute_block_messages(
    graph: GraphArrays,
    buckets: Buckets,
    bucket_start: int,
    bucket_stop: int,
    codes: Codes,
    temperature: float,
    penalty: float,
    workspace: BucketWorkspace,
) -> None:
    """Fill `workspace.messages` for the buckets `bucket_start:bucket_stop`, given the states outside their block.

    A zero entry counts as its factor's `min_log_value` minus `penalty`. codes: (variable_count, LANE_COUNT).
    """
    for bucket_index in range(bucket_start, bucket_stop):
        bucket = buckets.records[bucket_index]
        if bucket.scope_start == bucket.scope_stop:
            continue
        _fill_block_table(graph, buckets, bucket, codes, penalty, workspace)
        message = get_pointer(workspace.messages, bucket.offset * LANE_COUNT)
        row_size = bucket.entry_count * LANE_COUNT
        _reduce_rows(workspace.table, graph.sizes[bucket.variable], row_size, temperature, message)


@helper
def _fill_block_table(
    graph: GraphArrays, buckets: Buckets, bucket: Record, codes: Codes, penalty: float, workspace: BucketWorkspace
) -> None:
    """Sum a bucket's terms into `workspace.table`: (state_count, bucket.entry_count, LANE_COUNT).

    codes: (variable_count, LANE_COUNT).
    """
    state_count = graph.sizes[bucket.variable]
    row_size = bucket.entry_count * LANE_COUNT
    for state in range(state_count):
        for j in range(bucket.entry_count):
            store_vector(
                workspace.table, state * row_size + j * LANE_COUNT, graph.log_unaries[bucket.shift_offset + state]
            )
    for term_index in range(bucket.term_start, bucket.term_stop):
        term = buckets.terms[term_index]
        state_stride = compute_term_offsets(graph, buckets, bucket, term, workspace)
        if term >= 0:
            _add_factor(graph, graph.factors[term], bucket, state_stride, codes, penalty, workspace)
            continue
        for state in range(state_count):
            row = get_pointer(workspace.table, state * row_size)
            source_start = (buckets.records[~term].offset + state * state_stride) * LANE_COUNT
            source = get_pointer(workspace.messages, source_start)
            for j in range(bucket.entry_count):
                log_value = load_vector(source, workspace.offsets[j] * LANE_COUNT)
                store_vector(row, j * LANE_COUNT, load_vector(row, j * LANE_COUNT) + log_value)


@kernel
def add_block_marginals(
    graph: GraphArrays,
    buckets: Buckets,
    codes: Codes,
    workspace: BucketWorkspace,
    separators: Floats,
    state_starts: Indices,
    sums: Floats,
) -> None:
    """Add the marginals of a block's variables, given each chain's states outside it, by a downward pass.

    codes: (variable_count, LANE_COUNT).
    workspace.messages: (message_entry_count, LANE_COUNT), from `compute_block_messages` at temperature 1.
    separators: zeros shaped like the messages, which receive the marginal of each message's variables.
    state_starts: (variable_count,), the row of each variable's first state in `sums`.
    sums: (state_count, LANE_COUNT), updated.
    """
    for bucket_index in range(buckets.records.size - 1, -1, -1):
        bucket = buckets.records[bucket_index]
        state_count = graph.sizes[bucket.variable]
        row_size = bucket.entry_count * LANE_COUNT
        separator = get_pointer(separators, bucket.offset * LANE_COUNT)
        if bucket.scope_start == bucket.scope_stop:
            store_vector(separator, 0, 1.0)
        _fill_block_table(graph, buckets, bucket, codes, math.inf, workspace)
        for offset in range(0, row_size, LANE_COUNT):
            column = get_pointer(workspace.table, offset)
            normalize_log_columns(column, state_count, row_size, load_vector(separator, offset))
        marginal = get_pointer(sums, state_starts[bucket.variable] * LANE_COUNT)
        for state in range(state_count):
            total = load_vector(marginal, state * LANE_COUNT)
            for offset in range(0, row_size, LANE_COUNT):
                total += load_vector(workspace.table, state * row_size + offset)
            store_vector(marginal, state * LANE_COUNT, total)
        for term_index in range(bucket.term_start, bucket.term_stop):
            term = buckets.terms[term_index]
            if term >= 0:
                continue
            state_stride = compute_term_offsets(graph, buckets, bucket, term, workspace)
            for state in range(state_count):
                row = get_pointer(workspace.table, state * row_size)
                target = get_pointer(separators, (buckets.records[~term].offset + state * state_stride) * LANE_COUNT)
                for j in range(bucket.entry_count):
                    offset = workspace.offsets[j] * LANE_COUNT
                    store_vector(target, offset, load_vector(target, offset) + load_vector(row, j * LANE_COUNT))


@helper
def _add_factor(
    graph: GraphArrays,
    factor: Record,
    bucket: Record,
    state_stride: int,
    codes: Codes,
    penalty: float,
    workspace: BucketWorkspace,
) -> None:
    """Add a factor to `workspace.table`, given each chain's states outside the block, and clear its strides.

    codes: (variable_count, LANE_COUNT). `state_stride` is the factor's stride for the bucket's variable.
    """
    chain_offsets = broadcast_scalar(0)
    has_outside_variables = False
    log_floor = factor.min_log_value - penalty
    for slot in range(factor.scope_start, factor.scope_stop):
        variable = graph.slot_variables[slot]
        chain_offsets += load_vector(codes, variable * LANE_COUNT) * workspace.variable_strides[variable]
        has_outside_variables = has_outside_variables or workspace.variable_strides[variable] > 0
        workspace.variable_strides[variable] = 0
    multiplier = factor.multiplier
    offsets = workspace.offsets
    for state in range(graph.sizes[bucket.variable]):
        row = get_pointer(workspace.table, state * bucket.entry_count * LANE_COUNT)
        source = get_pointer(graph.log_tables, factor.offset + state * state_stride)
        log_values = broadcast_scalar(0.0)
        gathered_offset = -1
        for j in range(bucket.entry_count):
            if not has_outside_variables:
                log_values = broadcast_scalar(max(source[offsets[j]] * multiplier, log_floor))
            elif offsets[j] != gathered_offset:
                gathered_offset = offsets[j]
                table_entries = gather_vector(get_pointer(source, gathered_offset), chain_offsets)
                log_values = select_max(table_entries * multiplier, broadcast_scalar(log_floor))
            store_vector(row, j * LANE_COUNT, load_vector(row, j * LANE_COUNT) + log_values)


@helper
def compute_term_offsets(
    graph: GraphArrays, buckets: Buckets, bucket: Record, term: int, workspace: BucketWorkspace
) -> int:
    """Fill `workspace.offsets` for a term of a bucket, and return the term's stride for the bucket's variable.

    `workspace.variable_strides` is left with the term's strides for its variables outside the block.
    """
    if term >= 0:
        for slot in range(graph.factors[term].scope_start, graph.factors[term].scope_stop):
            workspace.variable_strides[graph.slot_variables[slot]] = graph.slot_strides[slot]
    else:
        for axis in range(buckets.records[~term].scope_start, buckets.records[~term].scope_stop):
            workspace.variable_strides[buckets.axis_variables[axis]] = buckets.axis_strides[axis]
    state_stride: int = workspace.variable_strides[bucket.variable]
    workspace.variable_strides[bucket.variable] = 0
    list_offsets(graph.sizes, buckets.axis_variables, bucket, workspace.variable_strides, workspace.offsets)
    return state_stride


@helper
def _reduce_rows(table: Floats, row_count: int, row_size: int, temperature: float, out: Floats) -> None:
    """Fill `out`, (row_size,), with the tempered log-sum-exp of the rows of `table`, (row_count, row_size)."""
    for offset in range(0, row_size, LANE_COUNT):
        column = get_pointer(table, offset)
        store_vector(out, offset, _compute_log_sum_exp(column, row_count, row_size, temperature))


@helper
def _compute_log_sum_exp(table: Floats, row_count: int, row_size: int, temperature: float) -> Vector:
    """Return the tempered log-sum-exp of the first `LANE_COUNT` columns of `table`: (row_count, row_size)."""
    maximum = load_vector(table, 0)
    for row in range(1, row_count):
        maximum = select_max(maximum, load_vector(table, row * row_size))
    if temperature == 0:
        return maximum
    total = broadcast_scalar(0.0)
    log_scale = select_lanes(maximum > -math.inf, maximum, 0.0)
    inverse_temperature = 1 / temperature
    for row in range(row_count):
        total += exp((load_vector(table, row * row_size) - log_scale) * inverse_temperature)
    return log_scale + log(total) * temperature


@kernel
def compute_mini_bucket_messages(
    graph: GraphArrays,
    buckets: Buckets,
    bucket_start: int,
    bucket_stop: int,
    temperatures: Floats,
    shifts: Floats,
    workspace: BucketWorkspace,
) -> float:
    """Compute the messages of the mini-buckets `bucket_start:bucket_stop`, and return the sum of the scalar ones.

    Moment matching shifts the mini-buckets of a variable so that they agree on its marginal, which tightens the bound.
    The shifts of a variable sum to its unary log weights.

    temperatures: (variable_count,). shifts: written, with an entry for each state of each mini-bucket's variable.
    workspace.messages: (message_entry_count + LANE_COUNT,), written.
    """
    log_bound = 0.0
    records = buckets.records
    while bucket_start < bucket_stop:
        variable = records[bucket_start].variable
        mini_bucket_count = round(1 / records[bucket_start].weight)
        group_stop = bucket_start + mini_bucket_count
        state_count = graph.sizes[variable]
        temperature = temperatures[variable] / mini_bucket_count
        for bucket_index in range(bucket_start, group_stop):
            bucket = records[bucket_index]
            row_size = _fill_mini_bucket_table(graph, buckets, bucket, workspace) if mini_bucket_count > 1 else 0
            for state in range(state_count):
                row = get_pointer(workspace.table, state * row_size)
                shifts[bucket.shift_offset + state] = _reduce_row(row, row_size, temperature) if row_size else 0.0
        for state in range(state_count):
            log_marginal = graph.log_unaries[graph.state_starts[variable] + state]
            for bucket_index in range(bucket_start, group_stop):
                log_marginal += shifts[records[bucket_index].shift_offset + state]
            for bucket_index in range(bucket_start, group_stop):
                shift_index = records[bucket_index].shift_offset + state
                if log_marginal > -math.inf:
                    shifts[shift_index] = log_marginal / mini_bucket_count - shifts[shift_index]
                else:
                    shifts[shift_index] = log_marginal
        for bucket_index in range(group_stop - 1, bucket_start - 1, -1):
            bucket = records[bucket_index]
            row_size = -(-bucket.entry_count // LANE_COUNT) * LANE_COUNT
            if mini_bucket_count == 1 or bucket_index < group_stop - 1:  # the last table is still in the workspace
                _fill_mini_bucket_table(graph, buckets, bucket, workspace)
            for state in range(state_count):
                row = get_pointer(workspace.table, state * row_size)
                shift = shifts[bucket.shift_offset + state]
                for offset in range(0, row_size, LANE_COUNT):
                    store_vector(row, offset, load_vector(row, offset) + shift)
            # The padding of the rows overwrites the start of the next message, so that is saved and restored.
            next_entries = load_vector(workspace.messages, bucket.offset + bucket.entry_count)
            message = get_pointer(workspace.messages, bucket.offset)
            _reduce_rows(workspace.table, state_count, row_size, temperature, message)
            store_vector(workspace.messages, bucket.offset + bucket.entry_count, next_entries)
            log_bound += workspace.messages[bucket.offset] if bucket.scope_start == bucket.scope_stop else 0.0
        bucket_start = group_stop
    return log_bound


@helper
def _fill_mini_bucket_table(graph: GraphArrays, buckets: Buckets, bucket: Record, workspace: BucketWorkspace) -> int:
    """Sum a mini-bucket's terms into `workspace.table`, (state_count, row_size), and return `row_size`.

    The rows are padded with -inf to a multiple of `LANE_COUNT`.
    """
    state_count = graph.sizes[bucket.variable]
    row_size: int = -(-bucket.entry_count // LANE_COUNT) * LANE_COUNT
    offsets = workspace.offsets
    for state in range(state_count):
        row = get_pointer(workspace.table, state * row_size)
        for j in range(row_size):
            row[j] = 0.0 if j < bucket.entry_count else -math.inf
    for term_index in range(bucket.term_start, bucket.term_stop):
        term = buckets.terms[term_index]
        state_stride = compute_term_offsets(graph, buckets, bucket, term, workspace)
        if term >= 0:
            table = get_pointer(graph.log_tables, graph.factors[term].offset)
            multiplier = graph.factors[term].multiplier
        else:
            table = get_pointer(workspace.messages, buckets.records[~term].offset)
            multiplier = 1.0
        for state in range(state_count):
            row = get_pointer(workspace.table, state * row_size)
            source = get_pointer(table, state * state_stride)
            for j in range(bucket.entry_count):
                row[j] += source[offsets[j]] * multiplier
    return row_size


@helper
def _reduce_row(row: Floats, row_size: int, temperature: float) -> float:
    """Return the tempered log-sum-exp of `row`: (row_size,), a multiple of `LANE_COUNT`."""
    lane_log_sums = _compute_log_sum_exp(row, row_size // LANE_COUNT, LANE_COUNT, temperature)
    maximum = -math.inf
    total = 0.0
    for lane in range(LANE_COUNT):
        maximum = max(maximum, extract_lane(lane_log_sums, lane))
    if temperature == 0 or maximum == -math.inf:
        return maximum
    weights = exp((lane_log_sums - maximum) / temperature)
    for lane in range(LANE_COUNT):
        total += extract_lane(weights, lane)
    return maximum + temperature * math.log(total)
