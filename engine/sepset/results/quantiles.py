"""Quantiles of Gaussian mixtures, by Newton's method safeguarded with bisection, vectorized over variables."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sepset.errors import EvidenceError, TooCostly
from sepset.results.mixture import Mixture
from sepset.utils.typing import Floats, Indices

_MAX_BATCH_ENTRY_COUNT = 1 << 18
"""The number of quantiles times components in one batch, which bounds the size of temporary arrays."""
_STEP_TOLERANCE_SDS = 1e-13
"""The step, in standard deviations of the component of smallest variance, below which the iteration stops."""
_RELATIVE_RESIDUAL_TOLERANCE = 1e-9
"""The relative error of the cumulative probability below which a Newton step of zero counts as convergence."""


def get_component_weights(mixture: Mixture) -> Floats:
    """Return the weights of `mixture`, or raise `TooCostly` if its components were not enumerated."""
    if mixture.weights is None:
        raise TooCostly(
            "Only the moments of this posterior are known, since it has too many components to list or is not a "
            "Gaussian mixture. Use sample, or for a Gaussian mixture, observe more of the discrete variables."
        )
    return mixture.weights


def compute_quantiles(mixture: Mixture, column_indices: Indices, shares: ArrayLike) -> Floats:
    """Compute the smallest value at which the marginal CDF of each selected variable reaches each of `shares`.

    `column_indices` selects variables of `mixture`. The result has an axis for them, followed by those of `shares`.
    """
    from scipy.special import ndtri

    weights = get_component_weights(mixture)
    probabilities = np.asarray(shares, np.float64)
    invalid_probabilities = probabilities[~((probabilities > 0) & (probabilities < 1))]
    if invalid_probabilities.size:
        raise EvidenceError(f"shares must be in the open interval (0, 1), but got {invalid_probabilities.item(0)!r}.")
    weights = np.broadcast_to(weights.reshape(len(weights), -1), mixture.means.shape)
    # There is one root-finding problem for each pair of a variable and a probability.
    problem_columns = column_indices.repeat(probabilities.size)
    problem_probabilities = np.tile(probabilities.ravel(), column_indices.size)
    quantiles = np.empty(problem_columns.size)
    batch_size = max(_MAX_BATCH_ENTRY_COUNT // len(weights), 1)
    for batch_start in range(0, quantiles.size, batch_size):
        batch = slice(batch_start, batch_start + batch_size)
        batch_columns = problem_columns[batch]
        batch_probabilities = problem_probabilities[batch]
        means = mixture.means[:, batch_columns]
        sds = np.sqrt(mixture.variances[:, batch_columns])
        component_quantiles = means + ndtri(batch_probabilities) * sds
        if len(component_quantiles) == 1:
            quantiles[batch] = component_quantiles[0]
        else:
            batch_weights = weights[:, batch_columns]
            quantiles[batch] = _invert_cdf(batch_weights, means, sds, batch_probabilities, component_quantiles)
    return quantiles.reshape(column_indices.size, *probabilities.shape)


def _invert_cdf(weights: Floats, means: Floats, sds: Floats, probabilities: Floats, component_quantiles: Floats) -> Any:
    """Solve cdf(x) = probability for each column, in the bracket that the quantiles of its components span.

    A Newton step is taken if it stays in the bracket and is under half of the previous step. Otherwise the bracket is
    bisected. `probabilities` has shape (problem_count,), and the other arrays (component_count, problem_count).
    """
    from scipy.special import ndtr

    has_weight = weights > 0
    is_point_mass = sds == 0
    scales = np.where(sds > 0, sds, 1)
    lower_bounds = component_quantiles.min(axis=0, where=has_weight, initial=np.inf)
    upper_bounds = component_quantiles.max(axis=0, where=has_weight, initial=-np.inf)
    estimates = (lower_bounds + upper_bounds) / 2
    steps = upper_bounds - lower_bounds
    mode_densities = np.where(is_point_mass, 0, weights / scales / math.sqrt(math.tau))
    min_sds = sds.min(axis=0, where=has_weight & ~is_point_mass, initial=np.inf)
    tolerances = _STEP_TOLERANCE_SDS * np.minimum(steps, min_sds)
    with np.errstate(all="ignore"):
        while (is_active := np.abs(steps) > tolerances).any():
            z_scores = (estimates - means) / scales
            residuals = (weights * np.where(is_point_mass, z_scores >= 0, ndtr(z_scores))).sum(axis=0) - probabilities
            lower_bounds = np.where(is_active & (residuals < 0), estimates, lower_bounds)
            upper_bounds = np.where(is_active & (residuals >= 0), estimates, upper_bounds)
            densities = (mode_densities * np.exp(-z_scores * z_scores / 2)).sum(axis=0)
            newton_estimates = estimates - residuals / densities
            is_accepted = (lower_bounds <= newton_estimates) & (newton_estimates <= upper_bounds)
            is_accepted &= np.abs(newton_estimates - estimates) < np.abs(steps) / 2
            # A step can round to zero far from the root, if a standard deviation is below the spacing of floats.
            has_small_residual = np.abs(residuals) < _RELATIVE_RESIDUAL_TOLERANCE * probabilities
            is_accepted &= (newton_estimates != estimates) | has_small_residual
            midpoints = (lower_bounds + upper_bounds) / 2
            steps = is_active * (np.where(is_accepted, newton_estimates, midpoints) - estimates)
            estimates = estimates + steps
    # An estimate that has converged to a point mass is replaced by its exact location.
    snap_distances = 2 * (tolerances + np.spacing(np.abs(estimates)))
    is_nearby_mass = is_point_mass & has_weight & (np.abs(means - estimates) <= snap_distances)
    mass_locations = means.min(axis=0, where=is_nearby_mass, initial=np.inf)
    return np.where(is_nearby_mass.any(axis=0), mass_locations, estimates)
