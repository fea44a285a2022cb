"""A likelihood-ratio test for mixed columns.

A stratum is an assignment of the discrete conditioning variables. In each one, two nested regressions on the continuous
conditioning variables are compared, and the statistics and their degrees of freedom are summed. The test is symmetric
in the two variables.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy.special import digamma

from sepset.plugin import IndependenceStatistic, StructureData
from sepset_kernels.jit import Floats, Indices
from sepset_plugins.independence_tests.contingency import compare_with_chi_square, run_g_test
from sepset_plugins.independence_tests.logistic import compare_logistic_regressions
from sepset_plugins.independence_tests.regression import ROUNDING_NORM, compute_residuals, standardize_columns

_MIN_RESIDUAL_COUNT = 2  # with fewer degrees of freedom, the log ratio has a much heavier tail than a chi-square


def run_likelihood_ratio_test(data: StructureData, first: int, second: int, given: list[int]) -> IndependenceStatistic:
    """Return the outcome of the regressions that suit the types of `first` and `second`."""
    if data.sizes[[first, second, *given]].all():
        return run_g_test(data, first, second, given)
    continuous_pair = [variable for variable in (first, second) if not data.sizes[variable]]
    pair_codes = data.training_data.codes[[variable for variable in (first, second) if data.sizes[variable]]]
    numbers = data.get_numbers(continuous_pair + [variable for variable in given if not data.sizes[variable]])
    statistic = 0.0
    degrees_of_freedom = 0
    for rows in _split_rows(data.group_rows(given)[0]):
        if rows.size < 2:
            continue
        weights = data.weights[rows]
        columns = standardize_columns(numbers[:, rows], weights)
        if len(continuous_pair) == 2:
            term = _compare_with_added_regressor(columns, weights)
        elif continuous_pair:
            term = _compare_with_separate_regressions(columns, pair_codes[0, rows], weights)
        else:
            term = compare_logistic_regressions(columns, pair_codes[:, rows], weights)
        statistic += term[0]
        degrees_of_freedom += term[1]
    return compare_with_chi_square(statistic, degrees_of_freedom)


def _split_rows(group_indices: np.ndarray) -> Iterator[Indices]:
    """Yield the rows of each group that occurs."""
    order = np.argsort(group_indices, kind="stable")
    yield from np.split(order, np.flatnonzero(np.diff(group_indices[order])) + 1)


def _compare_with_added_regressor(columns: Floats, weights: Floats) -> tuple[float, int]:
    """Compare the regression of `columns[0]` on `columns[2:]` with that on `columns[1:]`."""
    residuals, rank = compute_residuals(columns[:2], columns[2:])
    null_error, regressor_squares = np.square(residuals).sum(axis=1)
    if regressor_squares <= ROUNDING_NORM**2:
        return 0.0, 0
    slope = residuals[0] @ residuals[1] / regressor_squares
    full_error = np.square(residuals[0] - slope * residuals[1]).sum()
    return _compute_corrected_statistic(null_error, full_error, 1, weights.sum() - rank - 2)


def _compare_with_separate_regressions(columns: Floats, codes: np.ndarray, weights: Floats) -> tuple[float, int]:
    """Compare one regression of `columns[0]` on `columns[1:]` with one for each state in `codes`."""
    null_residuals, null_rank = compute_residuals(columns[0], columns[1:])
    full_error = 0.0
    parameter_count = 0
    for rows in _split_rows(codes):
        constant = np.sqrt(weights[rows] / weights[rows].sum())
        residuals, rank = compute_residuals(columns[0, rows], np.vstack([constant, columns[1:, rows]]))
        full_error += float(residuals @ residuals)
        parameter_count += rank
    added_count = parameter_count - null_rank - 1
    null_error = float(null_residuals @ null_residuals)
    return _compute_corrected_statistic(null_error, full_error, added_count, weights.sum() - parameter_count)


def _compute_corrected_statistic(
    null_error: float, full_error: float, added_count: int, residual_count: float
) -> tuple[float, int]:
    """Return the statistic of two nested linear regressions with Bartlett's correction, and its degrees of freedom.

    The errors are sums of squares. The full regression has `added_count` more parameters than the other, and
    `residual_count` residual degrees of freedom. The correction divides the log ratio by its exact mean under the
    null hypothesis, so that many small strata do not inflate the sum.
    """
    if added_count <= 0 or residual_count < _MIN_RESIDUAL_COUNT or null_error <= ROUNDING_NORM**2:
        return 0.0, 0
    log_ratio = math.log(null_error / max(full_error, ROUNDING_NORM**2))
    mean_log_ratio = digamma((residual_count + added_count) / 2) - digamma(residual_count / 2)
    return float(added_count * log_ratio / mean_log_ratio), added_count
