"""Bucket elimination of the missing values of many rows, which form one factor graph.

Conditioning on the observed values splits that graph into small connected components. Its factors are views of the
model's tables, so one plan serves any parameter values, and the counts of shared tables are accumulated together.
"""

import math

from sepset_kernels.approximate.bucket_elimination import BucketWorkspace, compute_term_offsets
from sepset_kernels.approximate.buckets import Buckets
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.jit import Codes, Floats, Indices, Record, get_pointer, kernel, llvm_inline

OBSERVED_INDEX = -1
"""Replaces the index of a missing value where the value is observed."""
SKIPPED_INDEX = -2
"""Replaces the index of a missing value whose factors are omitted."""


@kernel(interpretable=True)
def condition_factors(
    graph: GraphArrays, codes: Codes, missing_indices: Indices, out: GraphArrays, origins: Indices
) -> int:
    """Write to `out` each factor conditioned on each row in which it has missing values, and return their number.

    codes, missing_indices: (row_count, variable_count). The variables of `out` are the missing values.
    origins: (max_output_count,), receives row * factor_count + factor_index for each new factor.
    """
    output_count = 0
    slot_count = 0
    for row in range(len(codes)):
        for factor_index in range(graph.factors.size):
            factor = graph.factors[factor_index]
            slot_stop = slot_count
            is_retained = True
            table_offset = factor.offset
            for slot in range(factor.scope_start, factor.scope_stop):
                variable = graph.slot_variables[slot]
                stride = graph.slot_strides[slot]
                missing_index = missing_indices[row, variable]
                if missing_index >= 0:
                    out.slot_variables[slot_stop] = missing_index
                    out.slot_strides[slot_stop] = stride
                    slot_stop += 1
                else:
                    table_offset += codes[row, variable] * stride
                    is_retained = is_retained and missing_index == OBSERVED_INDEX
            if is_retained and slot_stop > slot_count:
                output_factor = out.factors[output_count]
                origins[output_count] = row * graph.factors.size + factor_index
                output_factor.scope_start = slot_count
                output_factor.scope_stop = slot_stop
                output_factor.offset = table_offset
                output_count += 1
                slot_count = slot_stop
    return output_count


@kernel
def eliminate_buckets(
    graph: GraphArrays,
    buckets: Buckets,
    bucket_start: int,
    bucket_stop: int,
    weights: Floats,
    workspace: BucketWorkspace,
) -> float:
    """Eliminate a range of buckets, and return the weighted log Z of the connected components that they complete.

    weights: (variable_count,), the weight of each variable's row. The messages are written to `workspace.messages`.
    `workspace.table` receives, at each bucket's `shift_offset`, its variable's distribution given each message entry.
    """
    log_partition = 0.0
    for bucket_index in range(bucket_start, bucket_stop):
        bucket = buckets.records[bucket_index]
        state_count = graph.sizes[bucket.variable]
        entry_count = bucket.entry_count
        table = get_pointer(workspace.table, bucket.shift_offset)
        for table_index in range(state_count * entry_count):
            table[table_index] = 0.0
        for term_index in range(bucket.term_start, bucket.term_stop):
            term = buckets.terms[term_index]
            term_offset, stride, has_other_variables = _locate_term(graph, buckets, bucket, term, workspace)
            log_values = get_pointer(graph.log_tables if term >= 0 else workspace.messages, term_offset)
            for entry_index in range(entry_count):
                offset = workspace.offsets[entry_index] if has_other_variables else 0
                for state in range(state_count):
                    table[entry_index * state_count + state] += log_values[offset + state * stride]
        for entry_index in range(entry_count):
            row = get_pointer(table, entry_index * state_count)
            max_log_value = -math.inf
            normalizer = 0.0
            for state in range(state_count):
                max_log_value = row[state] if row[state] > max_log_value else max_log_value
            for state in range(state_count):
                if -math.inf < row[state] < max_log_value:
                    row[state] = math.exp(row[state] - max_log_value)
                else:
                    row[state] = 1.0 * (row[state] == max_log_value)
                normalizer += row[state]
            for state in range(state_count):
                row[state] /= normalizer
            workspace.messages[bucket.offset + entry_index] = max_log_value + math.log(normalizer)
        if bucket.scope_start == bucket.scope_stop:
            log_partition += weights[bucket.variable] * workspace.messages[bucket.offset]
    return log_partition


@kernel
def accumulate_bucket_counts(
    graph: GraphArrays,
    buckets: Buckets,
    bucket_start: int,
    bucket_stop: int,
    weights: Floats,
    workspace: BucketWorkspace,
    counts: Floats,
) -> None:
    """Propagate weighted posteriors through a range of buckets in reverse order, and add them to `counts`.

    weights: (variable_count,). counts: (table_entry_count,), laid out as `graph.log_tables`.
    `eliminate_buckets` must have filled `workspace.table`. `workspace.messages` must be zero before the first call, and
    receives the posterior of each message entry.
    """
    for bucket_index in range(bucket_stop - 1, bucket_start - 1, -1):
        bucket = buckets.records[bucket_index]
        state_count = graph.sizes[bucket.variable]
        entry_count = bucket.entry_count
        table = get_pointer(workspace.table, bucket.shift_offset)
        if bucket.scope_start == bucket.scope_stop:
            workspace.messages[bucket.offset] = weights[bucket.variable]
        for term_index in range(bucket.term_start, bucket.term_stop):
            term = buckets.terms[term_index]
            term_offset, stride, has_other_variables = _locate_term(graph, buckets, bucket, term, workspace)
            term_counts = get_pointer(counts if term >= 0 else workspace.messages, term_offset)
            for entry_index in range(entry_count):
                posterior_weight = workspace.messages[bucket.offset + entry_index]
                offset = workspace.offsets[entry_index] if has_other_variables else 0
                for state in range(state_count):
                    term_counts[offset + state * stride] += posterior_weight * table[entry_index * state_count + state]


@llvm_inline
def _locate_term(
    graph: GraphArrays, buckets: Buckets, bucket: Record, term: int, workspace: BucketWorkspace
) -> tuple[int, int, bool]:
    """Return a term's offset, its stride for the bucket's variable, and whether it has other variables.

    Only if it has, which is rare, is `workspace.offsets` filled.
    """
    if term < 0:
        message = buckets.records[~term]
        if message.scope_stop == message.scope_start + 1:
            return message.offset, 1, False
        return message.offset, compute_term_offsets(graph, buckets, bucket, term, workspace), True
    factor = graph.factors[term]
    if factor.scope_stop == factor.scope_start + 1:
        return factor.offset, graph.slot_strides[factor.scope_start], False
    return factor.offset, compute_term_offsets(graph, buckets, bucket, term, workspace), True


@kernel(interpretable=True)
def add_unary_log_values(graph: GraphArrays, log_values: Floats) -> None:
    """Add each unary factor to its variable's row of log_values: (variable_count, state_count)."""
    for factor in graph.factors:
        if factor.scope_stop == factor.scope_start + 1:
            variable = graph.slot_variables[factor.scope_start]
            stride = graph.slot_strides[factor.scope_start]
            for state in range(log_values.shape[1]):
                log_values[variable, state] += graph.log_tables[factor.offset + state * stride]


@kernel(interpretable=True)
def add_unary_counts(graph: GraphArrays, posteriors: Floats, weights: Floats, counts: Floats) -> None:
    """Add each variable's weighted posterior to the counts of its unary factors.

    posteriors: (variable_count, state_count). weights: (variable_count,). counts: (table_entry_count,), the output.
    """
    for factor in graph.factors:
        if factor.scope_stop == factor.scope_start + 1:
            variable = graph.slot_variables[factor.scope_start]
            stride = graph.slot_strides[factor.scope_start]
            for state in range(posteriors.shape[1]):
                counts[factor.offset + state * stride] += weights[variable] * posteriors[variable, state]
