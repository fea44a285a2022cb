"""Shrinkage of the residual variances of a Gaussian variable. Fits and structure scores share it.

A cell is one assignment of the variable's discrete parents. With s2 its unbiased residual variance, d its residual
degrees of freedom and k its pseudo-count, its variance is about (d s2 + k target) / (d + k). The target is the variance
pooled over all cells. k falls linearly to 0 as d grows, so a large cell keeps its maximum-likelihood estimate.

In a tied cell, most cases share one value, and only the others count toward d when k is chosen. Its pseudo-case stands
for one more value that differs, so its target is the pooled squared error per untied case.
"""

import math

import numpy as np

from sepset_kernels.jit import Floats, Indices, Records, create_record_dtype, helper, kernel

CELL_DTYPE = create_record_dtype(
    total_weight=np.float64,
    case_count=np.float64,
    tie_count=np.float64,
    rank=np.float64,
    residual_variance=np.float64,
    marginal_variance=np.float64,
    variance=np.float64,
    pseudo_count=np.float64,
)
"""`tie_count` is the number of cases with the majority value, or 0 if they are fewer than `MIN_TIED_FRACTION`.
`rank` counts the intercept and the identifiable weights. `residual_variance` and `marginal_variance` are the
maximum-likelihood variances with and without the continuous parents. The last two fields are outputs.
Only callers use `marginal_variance`, to detect ties that were not counted."""

MIN_RELATIVE_VARIANCE = 1e-12
"""The fraction of a column's variance below which a variance from sums of products is rounding error."""
MIN_TIED_FRACTION = 0.75
MIN_DEGREES_OF_FREEDOM = 0.5
"""With fewer residual degrees of freedom, a regression interpolates its cases."""
# A cell is not shrunk once it has this many degrees of freedom, plus those for each coefficient.
_BASE_DEGREES = 20.0
_DEGREES_PER_COEFFICIENT = 10.0
_CELL_TAIL_PROBABILITY = 1e-8
_POOLED_TAIL_PROBABILITY = 1e-2


@kernel
def shrink_variances(
    cell_statistics: Records, cell_starts: Indices, column_variances: Floats, min_variances: Floats, strengths: Floats
) -> None:
    """Set `variance` and `pseudo_count` in the cells of each variable.

    cell_statistics: (cell_count,) of `CELL_DTYPE`. cell_starts: (variable_count + 1,).
    The other arrays: (variable_count,).
    """
    for variable_index in range(strengths.size):
        cell_start = cell_starts[variable_index]
        cell_stop = cell_starts[variable_index + 1]
        shrink_cell_variances(
            cell_statistics,
            cell_start,
            cell_stop,
            column_variances[variable_index],
            min_variances[variable_index],
            strengths[variable_index],
        )


@helper
def shrink_cell_variances(
    cell_statistics: Records,
    cell_start: int,
    cell_stop: int,
    column_variance: float,
    min_variance: float,
    strength: float,
) -> None:
    """Set `variance` and `pseudo_count` in one variable's range of cell_statistics: (cell_count,) of `CELL_DTYPE`."""
    pooled_variance, tied_target = _pool_variances(
        cell_statistics, cell_start, cell_stop, column_variance, min_variance
    )
    for cell_index in range(cell_start, cell_stop):
        cell_record = cell_statistics[cell_index]
        degrees_of_freedom = max(cell_record.case_count - cell_record.rank, 0.0)
        shrinkage_factor = _compute_shrinkage_factor(degrees_of_freedom, cell_record.rank)
        untied_degrees = max(degrees_of_freedom - cell_record.tie_count, 0.0)
        cell_record.pseudo_count = strength * _compute_shrinkage_factor(untied_degrees, cell_record.rank)
        variance = cell_record.residual_variance
        if cell_record.pseudo_count > 0 and degrees_of_freedom < MIN_DEGREES_OF_FREEDOM:
            variance = max(column_variance, variance)
        elif cell_record.pseudo_count > 0:
            squared_error = cell_record.case_count * cell_record.residual_variance
            target = tied_target
            if cell_record.tie_count == 0:
                estimate = squared_error / degrees_of_freedom
                target = _limit_target(
                    pooled_variance, estimate, degrees_of_freedom, _CELL_TAIL_PROBABILITY, column_variance, min_variance
                )
            divisor = cell_record.case_count - shrinkage_factor * cell_record.rank + cell_record.pseudo_count
            variance = (squared_error + cell_record.pseudo_count * target) / divisor
            # Errors in the estimated weights add to the error of a prediction.
            variance *= 1 + shrinkage_factor * (cell_record.rank - 1) / (degrees_of_freedom + 1)
            variance = min(variance, max(column_variance, cell_record.residual_variance))
        cell_record.variance = max(variance, min_variance)


@helper
def _pool_variances(
    cell_statistics: Records, cell_start: int, cell_stop: int, column_variance: float, min_variance: float
) -> tuple[float, float]:
    """Return the pooled residual variance, shrunk toward `column_variance`, and the target for tied cells.

    cell_statistics: (cell_count,) of `CELL_DTYPE`.
    """
    squared_error = 0.0
    degrees_of_freedom = 0.0
    case_count = 0.0
    untied_count = 0.0
    for cell_index in range(cell_start, cell_stop):
        cell_record = cell_statistics[cell_index]
        if cell_record.case_count - cell_record.rank >= MIN_DEGREES_OF_FREEDOM:
            squared_error += cell_record.case_count * cell_record.residual_variance
            degrees_of_freedom += cell_record.case_count - cell_record.rank
            case_count += cell_record.case_count
            untied_count += cell_record.case_count - cell_record.tie_count
    if untied_count < MIN_DEGREES_OF_FREEDOM:
        variance = (squared_error + column_variance) / (degrees_of_freedom + 1)
        return variance, variance
    estimate = squared_error / degrees_of_freedom
    target = _limit_target(
        column_variance, estimate, degrees_of_freedom, _POOLED_TAIL_PROBABILITY, column_variance, min_variance
    )
    variance = (squared_error + target) / (degrees_of_freedom + 1)
    return variance, variance * case_count / untied_count


@helper
def _compute_shrinkage_factor(degrees_of_freedom: float, rank: float) -> float:
    """Return 1 for a cell without residual degrees of freedom, falling linearly to 0 for one that has enough."""
    return max(1 - degrees_of_freedom / (_BASE_DEGREES + _DEGREES_PER_COEFFICIENT * rank), 0.0)


@helper
def _limit_target(
    target: float,
    estimate: float,
    degrees_of_freedom: float,
    tail_probability: float,
    column_variance: float,
    min_variance: float,
) -> float:
    """Limit `target` to roughly the variance under which so low an `estimate` has `tail_probability`.

    The lower tail of a chi-squared distribution grows as x ** (degrees / 2). Shrinking toward a higher variance
    would obscure a precise relation that the cases establish. An exact fit imposes no limit, since duplicated rows
    also produce one.
    """
    if estimate <= min(min_variance, MIN_RELATIVE_VARIANCE * column_variance):
        return target
    return min(target, max(estimate, min_variance) * math.pow(tail_probability, -2 / degrees_of_freedom))
