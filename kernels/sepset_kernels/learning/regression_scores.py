"""Scores of a Gaussian variable's regressions, and of those with one parent added or removed.

The terms are the standardized continuous variables and a constant. A family's terms are the constant, its continuous
parents and then the child. A group is one assignment of the discrete parents. Residual variances come from Gaussian
elimination on the sums of `group_moments`. Scores omit an additive constant of the child.
"""

import math
from typing import NamedTuple

import numpy as np

from sepset_kernels.jit import Flags, Floats, Indices, Record, Records, create_record_dtype, get_pointer, helper, kernel
from sepset_kernels.learning.variance_shrinkage import (
    MIN_DEGREES_OF_FREEDOM,
    MIN_RELATIVE_VARIANCE,
    shrink_cell_variances,
)
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task

BLOCK_DTYPE = create_record_dtype(
    sum_start=np.int64,
    group_count=np.int64,
    assignment_count=np.int64,
    has_all_left_terms=np.int64,
    has_all_right_terms=np.int64,
)
"""The sums of one request, in which the numbers of tied cases have replaced those of candidate values. Its left or
right terms are either all terms, or those of one family. All left terms are voted, or only the child."""
NO_BLOCK = -1


class RegressionScore(NamedTuple):
    """The log-likelihood minus a `penalty` per parameter, and the moments from which to compute it."""

    value_indices: Indices
    """(variable_count,): each variable's term, or -1 if it is discrete. The last term is the constant."""
    min_variances: Floats
    """(term_count - 1,), in standardized units."""
    penalty: float
    blocks: Records
    """(block_count,) of `BLOCK_DTYPE`."""
    sums: Floats
    """(sum_count,): the sums of all blocks."""


class RegressionWorkspace(NamedTuple):
    """The scratch space of each thread."""

    family_terms: Indices
    """(thread_count, max_family_size)."""
    products: Floats
    """(thread_count, (max_family_size + 1) * term_count)."""
    cell_statistics: Records
    """(thread_count, cell_count) of `CELL_DTYPE`: one for each group of any block, and for each term and group of a
    family's own block."""


@kernel(interpretable=True)
def score_regressions(
    queue: TaskQueue,
    thread_index: int,
    score: RegressionScore,
    children: Indices,
    is_parent: Flags,
    block_indices: Indices,
    scores_additions: bool,
    workspace: RegressionWorkspace,
    neighbor_scores: Floats,
) -> None:
    """Score each family in a task: with each variable added or removed, and in the column of its child, unchanged.

    children: (family_count,). is_parent, block_indices, neighbor_scores: (family_count, variable_count).
    `block_indices` has the family's own block in the column of its child, and in that of a discrete variable, the block
    with that parent added or removed, or `NO_BLOCK`. `scores_additions` needs all right terms in the own block.
    """
    variable_count = score.value_indices.size
    products = workspace.products[thread_index]
    cells = workspace.cell_statistics[thread_index]
    while claim_task(queue, thread_index, children.size):
        family = get_claimed_task(queue, thread_index)
        child = children[family]
        terms = workspace.family_terms[thread_index]
        terms[0] = score.min_variances.size
        family_size = 2
        for variable in range(variable_count):
            if is_parent[family, variable] and score.value_indices[variable] >= 0:
                terms[family_size - 1] = score.value_indices[variable]
                family_size += 1
        terms[family_size - 1] = score.value_indices[child]
        terms = terms[:family_size]

        scores = neighbor_scores[family]
        family_block = score.blocks[block_indices[family, child]]
        if scores_additions:
            _score_additions(score, family_block, terms, products, cells, scores)
        parent_position = 0
        for variable in range(variable_count):
            is_continuous = score.value_indices[variable] >= 0
            if is_continuous and is_parent[family, variable]:
                parent_position += 1
                scores[variable] = _score_regression(score, family_block, terms, parent_position, products, cells)
            elif block_indices[family, variable] != NO_BLOCK:
                block = score.blocks[block_indices[family, variable]]
                scores[variable] = _score_regression(score, block, terms, -1, products, cells)
            elif not (is_continuous and scores_additions):
                scores[variable] = -math.inf


@helper
def _score_regression(
    score: RegressionScore, block: Record, terms: Indices, skipped_position: int, gram_matrix: Floats, cells: Records
) -> float:
    """Return the score without the term at `skipped_position` of terms: (family_size,), or with all if that is -1.

    Scratch space: gram_matrix: at least (family_size * family_size,), and cells: (group_count,) of `CELL_DTYPE`.
    """
    size = terms.size
    right_count = score.min_variances.size + 1 if block.has_all_right_terms else size
    cell_count = 0
    for group in range(block.group_count):
        cell = cells[cell_count]
        sums = get_pointer(score.sums, _initialize_cell(score, block, terms, group, cell))
        if cell.total_weight == 0:
            continue
        cell_count += 1
        for i in range(size):
            row_start = (terms[i] if block.has_all_left_terms else i) * right_count
            for j in range(i + 1):
                gram_matrix[i * size + j] = sums[row_start + (terms[j] if block.has_all_right_terms else j)]
        for pivot in range(size - 1):
            row_start = (terms[pivot] if block.has_all_left_terms else pivot) * right_count
            square_sum = sums[row_start + (terms[pivot] if block.has_all_right_terms else pivot)]
            pivot_value = gram_matrix[pivot * size + pivot]
            if pivot != skipped_position and pivot_value > MIN_RELATIVE_VARIANCE * square_sum:
                cell.rank += 1
                for i in range(pivot + 1, size):
                    for j in range(pivot + 1, i + 1):
                        product = gram_matrix[i * size + pivot] * gram_matrix[j * size + pivot]
                        gram_matrix[i * size + j] -= product / pivot_value
        cell.residual_variance = max(gram_matrix[size * size - 1], 0.0) / cell.total_weight
    parameter_count = (size - (skipped_position >= 0)) * block.assignment_count
    log_likelihood = _score_cells(cells, 0, cell_count, score.min_variances[terms[size - 1]])
    return float(log_likelihood - score.penalty * parameter_count)


@helper
def _score_additions(
    score: RegressionScore, block: Record, terms: Indices, products: Floats, cells: Records, scores: Floats
) -> None:
    """Write the score with each continuous variable as an additional parent to scores: (variable_count,).

    terms: (family_size,). Scratch space: products: at least ((family_size + 1) * term_count,), and
    cells: (term_count * group_count,) of `CELL_DTYPE`.
    """
    size = terms.size
    term_count = score.min_variances.size + 1
    child_products = get_pointer(products, (size - 1) * term_count)
    residual_squares = get_pointer(products, size * term_count)
    base_cell = cells[(term_count - 1) * block.group_count]
    cell_count = 0
    for group in range(block.group_count):
        sums = get_pointer(score.sums, _initialize_cell(score, block, terms, group, base_cell))
        if base_cell.total_weight == 0:
            continue
        squares = get_pointer(sums, (term_count if block.has_all_left_terms else size) * term_count)
        for position in range(size):
            row_sums = get_pointer(sums, (terms[position] if block.has_all_left_terms else position) * term_count)
            for term in range(term_count):
                products[position * term_count + term] = row_sums[term]
        for term in range(term_count):
            residual_squares[term] = squares[term]
        for pivot in range(size - 1):
            pivot_row = get_pointer(products, pivot * term_count)
            pivot_value = pivot_row[terms[pivot]]
            if pivot_value > MIN_RELATIVE_VARIANCE * squares[terms[pivot]]:
                base_cell.rank += 1
                for later_position in range(pivot + 1, size):
                    target_row = get_pointer(products, later_position * term_count)
                    multiplier = pivot_row[terms[later_position]] / pivot_value
                    for term in range(term_count):
                        target_row[term] -= multiplier * pivot_row[term]
                for term in range(term_count):
                    residual_squares[term] -= pivot_row[term] * pivot_row[term] / pivot_value
        for term in range(term_count - 1):
            is_independent = residual_squares[term] > MIN_RELATIVE_VARIANCE * squares[term]
            explained_squares = (
                child_products[term] * child_products[term] / residual_squares[term] if is_independent else 0.0
            )
            cell = cells[term * block.group_count + cell_count]
            cell.total_weight = base_cell.total_weight
            cell.case_count = base_cell.case_count
            cell.tie_count = base_cell.tie_count
            cell.rank = base_cell.rank + is_independent
            cell.residual_variance = max(child_products[terms[size - 1]] - explained_squares, 0.0) / cell.total_weight
        cell_count += 1
    total_penalty = score.penalty * (size + 1) * block.assignment_count
    min_variance = score.min_variances[terms[size - 1]]
    for variable in range(scores.size):
        cell_start = score.value_indices[variable] * block.group_count
        if cell_start >= 0:
            scores[variable] = _score_cells(cells, cell_start, cell_start + cell_count, min_variance) - total_penalty


@helper
def _initialize_cell(score: RegressionScore, block: Record, terms: Indices, group: int, cell: Record) -> int:
    """Set the fields of `cell` that do not depend on the continuous parents, and a `rank` of 0.

    terms: (family_size,). Return the start of the group's sums.
    """
    term_count = score.min_variances.size + 1
    left_count = term_count if block.has_all_left_terms else terms.size
    right_count = term_count if block.has_all_right_terms else terms.size
    case_offset = (left_count + 1) * right_count
    sum_start = block.sum_start + group * (case_offset + 1 + (term_count if block.has_all_left_terms else 1))
    sums = get_pointer(score.sums, sum_start)
    constant_row = terms[0] if block.has_all_left_terms else 0
    cell.total_weight = sums[constant_row * right_count + (terms[0] if block.has_all_right_terms else 0)]
    cell.case_count = sums[case_offset]
    cell.tie_count = sums[case_offset + 1 + (terms[terms.size - 1] if block.has_all_left_terms else 0)]
    cell.rank = 0.0
    return int(sum_start)


@helper
def _score_cells(cell_statistics: Records, cell_start: int, cell_stop: int, min_variance: float) -> float:
    """Return the log-likelihood of a range of cells under the variances that a default fit gives them.

    cell_statistics: (cell_count,) of `CELL_DTYPE`; its output fields are written.
    A regression that interpolates its cases does so by chance, so their variance counts as unexplained.
    """
    shrink_cell_variances(cell_statistics, cell_start, cell_stop, 1.0, min_variance, 1.0)
    log_likelihood = 0.0
    for cell_index in range(cell_start, cell_stop):
        cell_record = cell_statistics[cell_index]
        is_interpolated = cell_record.case_count - cell_record.rank < MIN_DEGREES_OF_FREEDOM
        mean_squared_error = 1.0 if is_interpolated else cell_record.residual_variance
        log_likelihood -= (
            cell_record.total_weight * (math.log(cell_record.variance) + mean_squared_error / cell_record.variance) / 2
        )
    return log_likelihood
