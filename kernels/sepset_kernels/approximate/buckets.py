"""Planning for bucket elimination: the terms in each variable's bucket, and the layout of its message.

Variables outside the block keep their states. A bucket that would be too large is split into mini-buckets.
"""

from typing import NamedTuple

import numpy as np

from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.jit import Codes, Indices, Record, Records, create_record_dtype, helper, kernel

BUCKET_DTYPE = create_record_dtype(
    variable=np.int64,
    term_start=np.int64,  # the bucket's terms are Buckets.terms[term_start:term_stop]
    term_stop=np.int64,
    scope_start=np.int64,  # the axes of its message are scope_start:scope_stop, and the first varies fastest
    scope_stop=np.int64,
    entry_count=np.int64,  # the size of its message
    offset=np.int64,  # the start of its message
    shift_offset=np.int64,  # the start of the log weights that are added for its variable's states
    weight=np.float64,  # its fraction of its variable's entropy, which is 1 unless the bucket was split
    next_bucket=np.int64,  # the next bucket in the linked list of those that send to the same variable
)


class Buckets(NamedTuple):
    """The buckets of a block, in elimination order."""

    records: Records
    """(bucket_count,), of `BUCKET_DTYPE`."""
    terms: Indices
    """(term_count,): a factor's index, or `~index` for the message of an earlier bucket."""
    axis_variables: Indices
    """(axis_count,): the variable of each axis of each message."""
    axis_strides: Indices
    """(axis_count,): the stride of each axis of each message."""


@kernel(interpretable=True)
def plan_buckets(
    graph: GraphArrays,
    order: Indices,
    positions: Indices,
    max_bucket_entries: float,
    out: Buckets,
    message_list_heads: Indices,
    last_bucket_indices: Indices,
) -> int:
    """Fill `out` with the buckets of the variables in `order`, and return the number of buckets.

    A bucket with several terms has at most `max_bucket_entries` entries.

    order: (block_size,). positions: (variable_count,), each variable's position in `order`, or -1.
    message_list_heads, last_bucket_indices: (variable_count,), scratch that starts at -1. They hold the last bucket
    that sends to each variable, and the last bucket that contains it.
    """
    bucket_count = 0
    term_count = 0
    axis_count = 0
    entry_count = 0
    for variable in order:
        term_stop = _collect_terms(graph, variable, positions, out, message_list_heads, term_count)
        first_bucket_index = bucket_count
        while term_count < term_stop or bucket_count == first_bucket_index:
            bucket = out.records[bucket_count]
            bucket.variable = variable
            bucket.shift_offset = graph.state_starts[variable]
            bucket.offset = entry_count
            bucket.entry_count = 1
            bucket.term_start = term_count
            bucket.scope_start = axis_count
            bucket.scope_stop = axis_count
            last_bucket_indices[variable] = bucket_count
            for term_index in range(term_count, term_stop):
                term = out.terms[term_index]
                has_terms = term_count > bucket.term_start
                max_message_entries = max_bucket_entries / graph.sizes[variable] if has_terms else np.inf
                if _try_add_term(graph, out, term, bucket_count, max_message_entries, positions, last_bucket_indices):
                    out.terms[term_index] = out.terms[term_count]
                    out.terms[term_count] = term
                    term_count += 1
            receiver = -1
            for axis in range(bucket.scope_start, bucket.scope_stop):
                if receiver < 0 or positions[out.axis_variables[axis]] < positions[receiver]:
                    receiver = out.axis_variables[axis]
            if receiver >= 0:
                bucket.next_bucket = message_list_heads[receiver]
                message_list_heads[receiver] = bucket_count
            bucket.term_stop = term_count
            axis_count = bucket.scope_stop
            entry_count += bucket.entry_count
            bucket_count += 1
        for bucket_index in range(first_bucket_index, bucket_count):
            out.records[bucket_index].weight = 1 / (bucket_count - first_bucket_index)
    return bucket_count


@helper
def _collect_terms(
    graph: GraphArrays, variable: int, positions: Indices, out: Buckets, message_list_heads: Indices, term_start: int
) -> int:
    """Write a variable's terms to `out.terms` from `term_start`, and return the index after the last.

    Its incoming messages come first, led by the largest, and then the factors in which it is eliminated first.

    positions, message_list_heads: (variable_count,).
    """
    term_stop = term_start
    sender_index = message_list_heads[variable]
    while sender_index >= 0:
        out.terms[term_stop] = ~sender_index
        if out.records[sender_index].entry_count > out.records[~out.terms[term_start]].entry_count:
            out.terms[term_stop] = out.terms[term_start]
            out.terms[term_start] = ~sender_index
        term_stop += 1
        sender_index = out.records[sender_index].next_bucket
    for incidence_index in range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1]):
        factor = graph.factors[graph.incident_factors[incidence_index]]
        is_eliminated_first = True
        for slot in range(factor.scope_start, factor.scope_stop):
            is_eliminated_first &= not 0 <= positions[graph.slot_variables[slot]] < positions[variable]
        if is_eliminated_first:
            out.terms[term_stop] = graph.incident_factors[incidence_index]
            term_stop += 1
    return term_stop


@helper
def _try_add_term(
    graph: GraphArrays,
    out: Buckets,
    term: int,
    bucket_index: int,
    max_message_entries: float,
    positions: Indices,
    last_bucket_indices: Indices,
) -> bool:
    """Add a term's variables to a bucket's message, or return False if it would grow past `max_message_entries`.

    positions: (variable_count,). last_bucket_indices: (variable_count,), updated, as is `out`.
    """
    bucket = out.records[bucket_index]
    if term >= 0:
        variables = graph.slot_variables
        scope_start = graph.factors[term].scope_start
        scope_stop = graph.factors[term].scope_stop
    else:
        variables = out.axis_variables
        scope_start = out.records[~term].scope_start
        scope_stop = out.records[~term].scope_stop
    entry_count = 1.0 * bucket.entry_count
    for slot in range(scope_start, scope_stop):
        if positions[variables[slot]] >= 0 and last_bucket_indices[variables[slot]] != bucket_index:
            entry_count *= graph.sizes[variables[slot]]
    if entry_count > max(max_message_entries, bucket.entry_count):
        return False
    for slot in range(scope_start, scope_stop):
        variable = variables[slot]
        if positions[variable] >= 0 and last_bucket_indices[variable] != bucket_index:
            out.axis_variables[bucket.scope_stop] = variable
            out.axis_strides[bucket.scope_stop] = bucket.entry_count
            bucket.scope_stop += 1
            bucket.entry_count *= graph.sizes[variable]
            last_bucket_indices[variable] = bucket_index
    return True


@helper
def list_offsets(
    sizes: Indices, axis_variables: Indices, bucket: Record, variable_strides: Indices, offsets: Codes
) -> None:
    """Fill `offsets` with the offset in a term's table for each entry of a bucket's message.

    sizes: (variable_count,). axis_variables: (axis_count,). offsets: (bucket.entry_count,).
    variable_strides: (variable_count,), the term's strides. Those of the message's variables are set to 0.
    """
    offsets[0] = 0
    filled_count = 1
    for axis in range(bucket.scope_start, bucket.scope_stop):
        variable = axis_variables[axis]
        stride = variable_strides[variable]
        variable_strides[variable] = 0
        for state in range(1, sizes[variable]):
            for i in range(np.uint64(filled_count)):
                offsets[np.uint64(state * filled_count) + i] = offsets[i] + state * stride
        filled_count *= sizes[variable]
