"""The comparison of two multinomial logistic regressions of a pair of discrete variables on continuous ones.

With features z, the logit of the pair of states (x, y) is a[x] z + b[y] z + c[x, y]. Under the null hypothesis c is 0,
and the two variables are independent given z. A cell is a pair of states.
"""

from typing import NamedTuple

import numpy as np

import sepset as ss
from sepset_kernels.jit import Floats, Indices
from sepset_plugins.independence_tests.regression import find_orthonormal_basis

_MIN_ROWS_PER_PARAMETER = 4  # with fewer, the states are often separable, and the statistic is far from chi-square
_MAX_ARRAY_ENTRIES = 1 << 25
_MAX_NEWTON_ITERATIONS = 60
_MAX_STEP_HALVINGS = 30
_LOSS_TOLERANCE = 1e-11
_HESSIAN_RIDGE = 1e-12  # an empty cell or a separable state makes the Hessian singular


class _PairRegression(NamedTuple):
    """The rows of one stratum, and the map from the parameters to each cell's coefficients."""

    features: Floats
    """(feature_count, row_count). The first is the constant 1."""
    cells: Indices
    """(row_count,)."""
    fractions: Floats
    """(row_count,): the weights, divided by their sum."""
    design: Floats
    """(cell_count, feature_count, parameter_count)."""

    def compute_loss(self, parameters: Floats) -> tuple[float, Floats]:
        """Return the mean negative log-likelihood, and the (cell_count, row_count) probabilities."""
        logits = self.design @ parameters @ self.features
        logits -= logits.max(axis=0)
        exponentials = np.exp(logits)
        normalizers = exponentials.sum(axis=0)
        row_losses = np.log(normalizers) - logits[self.cells, np.arange(self.cells.size)]
        return float(row_losses @ self.fractions), exponentials / normalizers

    def compute_newton_step(self, probabilities: Floats) -> Floats:
        """Return the change of the parameters. The Hessian is the mean covariance of the sufficient statistics."""
        parameter_count = self.design.shape[2]
        flat_design = self.design.reshape(-1, parameter_count)
        weighted_features = (self.features * self.fractions).T
        residuals = -probabilities
        residuals[self.cells, np.arange(self.cells.size)] += 1
        gradient = (residuals @ weighted_features).ravel() @ flat_design
        expected_features = probabilities[:, None] * self.features
        means = flat_design.T @ expected_features.reshape(len(flat_design), -1)
        cell_moments = expected_features @ weighted_features @ self.design
        hessian = flat_design.T @ cell_moments.reshape(flat_design.shape) - (means * self.fractions) @ means.T
        return np.linalg.solve(hessian + _HESSIAN_RIDGE * np.eye(parameter_count), gradient)


def compare_logistic_regressions(columns: Floats, codes: np.ndarray, weights: Floats) -> tuple[float, int]:
    """Return the likelihood-ratio statistic for the two rows of `codes`, and its degrees of freedom.

    `columns` are the standardized continuous variables, with shape (column_count, row_count). The statistic is
    multiplied by the fraction of the rows that remains after one is subtracted for each parameter, which offsets its
    upward bias in small strata. Both results are 0 if there are too few rows.
    """
    first_states, first_codes = np.unique(codes[0], return_inverse=True)
    second_states, second_codes = np.unique(codes[1], return_inverse=True)
    total_weight = float(weights.sum())
    fractions = weights / total_weight
    # Uncorrelated features of variance 1 keep the Hessian well conditioned.
    features = np.vstack([np.ones(weights.size), find_orthonormal_basis(columns) / np.sqrt(fractions)])
    null_count = (first_states.size + second_states.size - 2) * len(features)
    added_count = (first_states.size - 1) * (second_states.size - 1)
    parameter_count = null_count + added_count
    if not added_count or total_weight < _MIN_ROWS_PER_PARAMETER * parameter_count:
        return 0.0, 0
    if first_states.size * second_states.size * len(features) * max(weights.size, parameter_count) > _MAX_ARRAY_ENTRIES:
        raise ss.TooCostly(
            f"A logistic regression of {first_states.size:,} by {second_states.size:,} states on {weights.size:,} rows "
            "is too large. Merge labels, list measurements in continuous=, or use fewer rows."
        )
    design = _build_design(first_states.size, second_states.size, len(features))
    regression = _PairRegression(features, first_codes * second_states.size + second_codes, fractions, design)
    null_regression = regression._replace(design=design[:, :, :null_count].copy())
    null_loss, null_parameters = _minimize_loss(null_regression, np.zeros(null_count))
    full_loss, _ = _minimize_loss(regression, np.concatenate([null_parameters, np.zeros(added_count)]))
    return 2 * (total_weight - parameter_count) * (null_loss - full_loss), added_count


def _build_design(first_size: int, second_size: int, feature_count: int) -> Floats:
    """Return the map from the parameters a, b and c, in that order, to the coefficients. State 0 has no parameters."""
    first_indicators = np.eye(first_size)[:, 1:]
    second_indicators = np.eye(second_size)[:, 1:]
    identity = np.eye(feature_count)
    blocks = [
        np.kron(np.kron(first_indicators, np.ones((second_size, 1))), identity),
        np.kron(np.kron(np.ones((first_size, 1)), second_indicators), identity),
        np.kron(np.kron(first_indicators, second_indicators), identity[:, :1]),
    ]
    return np.hstack(blocks, dtype=np.float64).reshape(first_size * second_size, feature_count, -1)


def _minimize_loss(regression: _PairRegression, parameters: Floats) -> tuple[float, Floats]:
    """Return the minimum loss and its parameters. If the states are separable, the loss still has a finite limit."""
    loss, probabilities = regression.compute_loss(parameters)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        step = regression.compute_newton_step(probabilities)
        for _ in range(_MAX_STEP_HALVINGS):
            new_loss, probabilities = regression.compute_loss(parameters + step)
            if new_loss <= loss + _LOSS_TOLERANCE:
                break
            step /= 2
        if not new_loss < loss - _LOSS_TOLERANCE:
            break
        loss = new_loss
        parameters = parameters + step
    return loss, parameters
