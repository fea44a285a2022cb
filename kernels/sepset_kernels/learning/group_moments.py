"""Sums of products of terms within groups of rows, for many requests in one pass.

The terms are the standardized continuous variables and a constant. A group is an assignment of some discrete variables.
A request's sums have one row for each group: the products of its left terms with its right terms, the squares of its
right terms, the number of cases, and for each *voted* term, the number of cases that equal a candidate value. The voted
terms are the last of the left ones. The same pass elects their majority values, by the weighted Boyer-Moore vote.

The right terms are either all terms, or the left ones. In that case, only the lower triangle of the products is summed.
"""

from typing import NamedTuple

import numpy as np

from sepset_kernels.jit import (
    Codes,
    Floats,
    Indices,
    Record,
    Records,
    create_record_dtype,
    get_pointer,
    helper,
    kernel,
    llvm_inline,
)
from sepset_kernels.learning.family_counts import find_position
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task

REQUEST_DTYPE = create_record_dtype(
    variable_start=np.int64,
    variable_count=np.int64,
    table_row_start=np.int64,
    group_count=np.int64,
    left_start=np.int64,
    left_count=np.int64,
    right_start=np.int64,
    right_count=np.int64,
    voted_count=np.int64,
    sum_start=np.int64,
    vote_start=np.int64,
)
"""The discrete variables, the terms, and the sorted assignments that are stored as groups, are ranges of an array of
indices. `table_row_start` is -1 if all assignments are stored."""


class TermRows(NamedTuple):
    """Complete rows."""

    sizes: Indices
    """(variable_count,): the numbers of states."""
    codes: Codes
    """(variable_count, row_count)."""
    terms: Floats
    """(row_count, term_count)."""
    weights: Floats
    case_counts: Floats
    """Both: (row_count,)."""


@kernel(interpretable=True)
def sum_group_moments(
    queue: TaskQueue,
    thread_index: int,
    rows: TermRows,
    requests: Records,
    indices: Indices,
    candidates: Floats,
    sums: Floats,
    votes: Floats,
) -> None:
    """Write the sums of each request to `sums[0]`, and its elected values with their remaining votes to `votes[0]`.

    requests: (request_count,) of `REQUEST_DTYPE`, with ranges of indices: (index_count,).
    sums: (range_count, sum_count). votes: (range_count, vote_count, 2). candidates: (vote_count,).
    A task sums one request over one of `range_count` equal ranges of rows.
    """
    range_count = len(sums)
    row_count = rows.weights.size
    while claim_task(queue, thread_index, requests.size * range_count):
        request_index, range_index = divmod(get_claimed_task(queue, thread_index), range_count)
        row_start = range_index * row_count // range_count
        row_stop = (range_index + 1) * row_count // range_count
        request = requests[request_index]
        _sum_rows(rows, request, indices, candidates, row_start, row_stop, sums[range_index], votes[range_index])
    while claim_task(queue, thread_index, requests.size if range_count > 1 else 0):
        request = requests[get_claimed_task(queue, thread_index)]
        vote_stop = request.vote_start + request.group_count * request.voted_count
        for range_index in range(1, range_count):
            for index in range(request.sum_start, request.sum_start + request.group_count * count_group_sums(request)):
                sums[0, index] += sums[range_index, index]
            merge_votes(votes[0, request.vote_start : vote_stop], votes[range_index, request.vote_start : vote_stop])


@kernel(interpretable=True)
def merge_votes(votes: Floats, other_votes: Floats) -> None:
    """Update `votes` with those of other rows. Both: (vote_count, 2), an elected value and its remaining votes."""
    for index in range(len(votes)):
        _record_vote(get_pointer(votes, 2 * index), other_votes[index, 0], other_votes[index, 1])


@llvm_inline
def count_group_sums(request: Record) -> int:
    """Return the number of sums of one group of `request`."""
    return int((request.left_count + 1) * request.right_count + 1 + request.voted_count)


@helper
def _sum_rows(
    rows: TermRows,
    request: Record,
    indices: Indices,
    candidates: Floats,
    row_start: int,
    row_stop: int,
    sums: Floats,
    votes: Floats,
) -> None:
    """Write one request's part of sums: (sum_count,) and of votes: (vote_count, 2), for a range of rows."""
    term_count = rows.terms.shape[1]
    left_count = request.left_count
    right_count = request.right_count
    voted_count = request.voted_count
    sum_count = count_group_sums(request)
    request_sums = get_pointer(sums, request.sum_start)
    request_votes = get_pointer(votes, 2 * request.vote_start)
    for index in range(request.group_count * sum_count):
        request_sums[index] = 0.0
    for index in range(2 * request.group_count * voted_count):
        request_votes[index] = 0.0
    variables = indices[request.variable_start : request.variable_start + request.variable_count]
    left_terms = get_pointer(indices, request.left_start)
    right_terms = get_pointer(indices, request.right_start)
    has_all_terms = request.right_start == 0  # `indices` starts with all terms in order
    for row in range(row_start, row_stop):
        group = 0
        for variable in variables:
            group = group * rows.sizes[variable] + rows.codes[variable, row]
        if request.table_row_start >= 0:
            group = find_position(
                indices[request.table_row_start : request.table_row_start + request.group_count], group
            )
        terms = get_pointer(rows.terms, row * term_count)
        weight = rows.weights[row]
        for left in range(left_count):
            products = get_pointer(request_sums, group * sum_count + left * right_count)
            weighted_term = weight * terms[left_terms[left]]
            for right in range(right_count if has_all_terms else 0):
                products[right] += weighted_term * terms[right]
            for right in range(0 if has_all_terms else left + 1):
                products[right] += weighted_term * terms[right_terms[right]]
        squares = get_pointer(request_sums, group * sum_count + left_count * right_count)
        for right in range(right_count if has_all_terms else 0):
            squares[right] += weight * terms[right] * terms[right]

        case_count = rows.case_counts[row]
        case_sums = get_pointer(squares, right_count)
        case_sums[0] += case_count
        for position in range(voted_count):
            value = terms[left_terms[left_count - voted_count + position]]
            vote_index = group * voted_count + position
            case_sums[1 + position] += case_count if value == candidates[request.vote_start + vote_index] else 0.0
            _record_vote(get_pointer(request_votes, 2 * vote_index), value, case_count)


@llvm_inline
def _record_vote(vote: Floats, value: float, weight: float) -> None:
    """Update vote: (2,), an elected value and its remaining votes, with a weighted value."""
    remaining_votes = vote[1] + (weight if value == vote[0] else -weight)
    vote[0] = value if remaining_votes < 0 else vote[0]
    vote[1] = abs(remaining_votes)
