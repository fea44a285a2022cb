"""Weighted least squares that tolerates collinear columns, and Fisher's z test."""

import math

import numpy as np
from scipy.special import ndtr

from sepset.plugin import IndependenceStatistic, StructureData
from sepset_kernels.jit import Floats

ROUNDING_NORM = 1e-9
"""A part of a standardized column whose norm is below this is rounding error."""
_CONSTANT_RELATIVE_RANGE = 1e-14


def standardize_columns(numbers: Floats, weights: Floats) -> Floats:
    """Center (column_count, row_count) numbers, multiply them by the roots of the weights, and scale each to norm 1.

    A constant column becomes zero. Products of the results are weighted correlations.
    """
    magnitudes = np.abs(numbers).max(axis=1, keepdims=True)
    ranges = np.ptp(numbers, axis=1, keepdims=True)
    is_varying = ranges > _CONSTANT_RELATIVE_RANGE * magnitudes
    # Dividing by the range keeps the squares from overflowing or underflowing.
    columns = (numbers - numbers[:, :1]) / np.where(is_varying, ranges, np.inf)
    columns -= (columns @ weights / weights.sum())[:, None]
    columns *= np.sqrt(weights)
    return columns / np.where(is_varying, np.linalg.norm(columns, axis=1, keepdims=True), 1)


def find_orthonormal_basis(columns: Floats) -> Floats:
    """Return a (rank, row_count) basis of the span of (column_count, row_count) standardized columns."""
    if not len(columns):
        return columns
    vectors, singular_values, _ = np.linalg.svd(columns.T, full_matrices=False)
    return vectors.T[singular_values > ROUNDING_NORM]


def compute_residuals(targets: Floats, regressors: Floats) -> tuple[Floats, int]:
    """Return the residuals of standardized `targets` given standardized `regressors`, and the rank of the latter."""
    basis = find_orthonormal_basis(regressors)
    return targets - (targets @ basis.T) @ basis, len(basis)


def run_fisher_z_test(data: StructureData, first: int, second: int, given: list[int]) -> IndependenceStatistic:
    """Return the outcome for z = artanh(r) sqrt(n - k - 3), with the partial correlation r and k regressors."""
    columns = np.array([data.compute_once(_standardize_variable, variable) for variable in (first, second, *given)])
    residuals, rank = compute_residuals(columns[:2], columns[2:])
    norms = np.linalg.norm(residuals, axis=1)
    effective_count = float(data.weights.sum()) - rank - 3
    if effective_count <= 0 or norms.min() <= ROUNDING_NORM:
        # There are too few rows, or `given` determines one of the variables.
        return IndependenceStatistic(1.0, 0.0, 0)
    correlation = float(residuals[0] @ residuals[1] / norms.prod())
    transformed_correlation = math.atanh(correlation) if abs(correlation) < 1 else math.copysign(math.inf, correlation)
    statistic = transformed_correlation * math.sqrt(effective_count)
    return IndependenceStatistic(float(2 * ndtr(-abs(statistic))), statistic)


def _standardize_variable(data: StructureData, variable: int) -> Floats:
    return standardize_columns(data.get_numbers([variable]), data.weights)[0]  # type: ignore[no-any-return]
