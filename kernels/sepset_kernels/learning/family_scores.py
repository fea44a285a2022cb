"""The scores of discrete families, and of all families that differ from them by one parent, from their counts."""

import math
from typing import NamedTuple

from sepset_kernels.jit import Flags, Floats, Indices, get_pointer, helper, kernel
from sepset_kernels.learning.family_counts import FamilyBatch
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task

MAX_TABLE_ENTRIES = 1 << 22
"""A family with a larger table is invalid."""


class DiscreteScore(NamedTuple):
    """The log-likelihood minus a `penalty` per parameter; or with a `sample_size`, the BDeu marginal likelihood."""

    sizes: Indices
    column_starts: Indices
    """Both are as in `OneHotData`."""
    penalty: float
    sample_size: float


@kernel(interpretable=True)
def count_parent_assignments(sizes: Indices, children: Indices, is_parent: Flags, assignment_counts: Indices) -> None:
    """Write the number of assignments of each family's discrete parents, or 0 if the family is invalid.

    sizes: (variable_count,), 0 for a continuous variable, which cannot be a parent of a discrete one.
    children, assignment_counts: (family_count,). is_parent: (family_count, variable_count).
    """
    for family in range(children.size):
        state_count = sizes[children[family]]
        assignment_count = 1
        for variable in range(sizes.size):
            if is_parent[family, variable] and (state_count or sizes[variable]):
                assignment_count = min(assignment_count * sizes[variable], MAX_TABLE_ENTRIES + 1)
        is_valid = assignment_count * max(state_count, 1) <= MAX_TABLE_ENTRIES
        assignment_counts[family] = assignment_count if is_valid else 0


@kernel(interpretable=True)
def score_families(
    queue: TaskQueue,
    thread_index: int,
    score: DiscreteScore,
    batch: FamilyBatch,
    sums: Floats,
    scores_removals: bool,
    scores_additions: bool,
    scratch: Floats,
    neighbor_scores: Floats,
) -> None:
    """Score each family of `batch` in a task, from sums: (entry_count, column_count) of `sum_indicator_rows`.

    neighbor_scores: (family_count, variable_count) gets the score with each variable added or removed, and in the
    column of the child, that of the family itself. `scores_removals` writes all but the likelihoods of the additions,
    and needs every table row that occurs. `scores_additions` adds the terms of the stored table rows to those.
    scratch: (thread_count, max_table_entry_count), zero on entry and on return.
    """
    while claim_task(queue, thread_index, batch.children.size):
        family = get_claimed_task(queue, thread_index)
        family_sums = sums[batch.entry_starts[family] : batch.entry_starts[family + 1]]
        table_row_count = 1
        for variable in range(score.sizes.size):
            table_row_count *= score.sizes[variable] if batch.is_parent[family, variable] else 1
        thread_scratch = scratch[thread_index]
        if scores_removals:
            _score_removals(score, batch, family, table_row_count, family_sums, thread_scratch, neighbor_scores[family])
        if scores_additions:
            _score_additions(
                score, batch, family, table_row_count, family_sums, thread_scratch, neighbor_scores[family]
            )


@helper
def _score_removals(
    score: DiscreteScore,
    batch: FamilyBatch,
    family: int,
    table_row_count: int,
    sums: Floats,
    marginal_table: Floats,
    scores: Floats,
) -> None:
    """Write the family's score and those without each parent, and the negated penalties of those with another parent.

    sums: (stored_entry_count, column_count), of which only the first column is read. scores: (variable_count,).
    marginal_table: at least (table_entry_count,), zero on entry and on return.
    """
    child = batch.children[family]
    state_count = score.sizes[child]
    column_count = sums.shape[1]
    total_penalty = score.penalty * table_row_count * (state_count - 1)
    stride = 1
    for variable in range(score.sizes.size - 1, -1, -1):
        if variable != child and not batch.is_parent[family, variable]:
            is_valid = 0 < score.sizes[variable] * table_row_count * state_count <= MAX_TABLE_ENTRIES
            scores[variable] = -total_penalty * score.sizes[variable] if is_valid else -math.inf
            continue
        # The family itself is scored as if a parent with one state were removed.
        parent_size = 1 if variable == child else score.sizes[variable]
        prior_terms = _compute_prior_terms(score.sample_size * parent_size / table_row_count, state_count)
        total_score = 0.0
        # The first pass sums out the parent. The second scores each marginal row once, and clears it.
        for is_scoring_pass in range(2):
            for row in range(len(sums) // state_count):
                table_row = batch.table_rows[row] if batch.table_rows.size else row
                marginal_row = table_row // (stride * parent_size) * stride + table_row % stride
                marginal_counts = get_pointer(marginal_table, marginal_row * state_count)
                counts = get_pointer(sums, row * state_count * column_count)
                if is_scoring_pass:
                    total_score += _score_table_row(marginal_counts, 1, state_count, prior_terms)
                for state in range(state_count):
                    marginal_counts[state] = (
                        0.0 if is_scoring_pass else marginal_counts[state] + counts[state * column_count]
                    )
        scores[variable] = total_score - total_penalty / parent_size
        stride *= parent_size


@helper
def _score_additions(
    score: DiscreteScore,
    batch: FamilyBatch,
    family: int,
    table_row_count: int,
    sums: Floats,
    remaining_counts: Floats,
    scores: Floats,
) -> None:
    """Add the terms of the stored table rows to scores: (variable_count,), for each valid additional parent.

    sums: (stored_entry_count, column_count). remaining_counts: at least (state_count,), zero on entry and on return.
    """
    child = batch.children[family]
    state_count = score.sizes[child]
    column_count = sums.shape[1]
    for variable in range(score.sizes.size):
        if variable == child or batch.is_parent[family, variable] or scores[variable] == -math.inf:
            continue
        parent_size = score.sizes[variable]
        column_start = score.column_starts[variable]
        prior_terms = _compute_prior_terms(score.sample_size / table_row_count / parent_size, state_count)
        total_score = 0.0
        for row in range(len(sums) // state_count):
            row_sums = get_pointer(sums, row * state_count * column_count)
            row_total = 0.0
            for state in range(state_count):
                remaining_counts[state] = row_sums[state * column_count]
                row_total += remaining_counts[state]
            if row_total == 0:
                continue
            for column in range(column_start, column_start + parent_size - 1):
                total_score += _score_table_row(get_pointer(row_sums, column), column_count, state_count, prior_terms)
                for state in range(state_count):
                    remaining_counts[state] -= row_sums[state * column_count + column]
            total_score += _score_table_row(get_pointer(remaining_counts, 0), 1, state_count, prior_terms)
        scores[variable] += total_score
    for state in range(state_count):
        remaining_counts[state] = 0.0


@helper
def _compute_prior_terms(row_pseudo_count: float, state_count: int) -> tuple[float, float, float]:
    """Return BDeu's pseudo-count for a table row, its log gamma, and that of one entry; or zeros without a prior."""
    if not row_pseudo_count:
        return 0.0, 0.0, 0.0
    return row_pseudo_count, math.lgamma(row_pseudo_count), math.lgamma(row_pseudo_count / state_count)


@helper
def _score_table_row(counts: Floats, stride: int, state_count: int, prior_terms: tuple[float, float, float]) -> float:
    """Return the log-likelihood of one table row, or its BDeu score if `prior_terms` is nonzero.

    counts: (state_count,), with the given `stride`.
    """
    pseudo_count, row_log_gamma, entry_log_gamma = prior_terms
    total_count = 0.0
    score = 0.0
    for state in range(state_count):
        total_count += max(counts[state * stride], 0.0)
    for state in range(state_count if total_count > 0 else 0):
        count = counts[state * stride]
        if count > 0 and pseudo_count:
            score += math.lgamma(count + pseudo_count / state_count) - entry_log_gamma
        elif 0 < count < total_count:
            score += count * math.log(count / total_count)
    if pseudo_count and total_count > 0:
        return score + row_log_gamma - math.lgamma(total_count + pseudo_count)
    return score
