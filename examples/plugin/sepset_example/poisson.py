"""An example density conditional, which can be fitted and saved."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import sepset as ss
from sepset.plugin import ParentValues

_MAX_NEWTON_STEPS = 100
_MAX_STEP_HALVINGS = 40
_GAIN_TOLERANCE = 1e-13  # relative to the total count
_MIN_RATE = 1e-12  # for an assignment whose counts are all 0, so that its intercept is finite


class Poisson:
    """A count with the rate `exp(intercept + sum(weights * numeric parents))`: a Poisson regression.

    Parameters
    ----------
    variable : str or int
        The name of the variable.
    parents : iterable, default ()
        The names of the discrete and numeric parents.
    intercept : float or array_like, default 0.0
        One number, or one for each assignment of the discrete parents, with the last parent changing fastest.
    weights : float or array_like, default 0.0
        One number, or one for each numeric parent. All assignments share them.
    """

    states = ()
    is_count = True

    def __init__(self, variable: Any, parents: Iterable[Any] = (), intercept: Any = 0.0, weights: Any = 0.0) -> None:
        self.variable = variable
        self.parents = tuple(parents)
        self.intercept = np.array(intercept, np.float64).ravel()
        self.weights = np.array(weights, np.float64).ravel()

    def validate_parameters(self, parent_states: Sequence[Sequence[Any]]) -> None:
        """Raise `ModelError` unless the parameters are finite and fit the parents."""
        parameters = {"intercept": self.intercept, "weights": self.weights}
        for (name, values), size in zip(parameters.items(), _count_coefficients(parent_states), strict=True):
            if values.size not in (1, size) or not np.isfinite(values).all():
                raise ss.ModelError(
                    f"The {name} of {self.variable!r} must be one finite number or {size}, but got {values.tolist()}."
                )

    def compute_log_density(self, values: np.ndarray, parents: ParentValues) -> np.ndarray:
        """Return the log probability of each count."""
        from scipy.special import gammaln  # plugins load in every process, and SciPy is slow to import

        log_rates = self._compute_log_rates(parents)
        with np.errstate(over="ignore"):
            return np.asarray(values * log_rates - np.exp(log_rates) - gammaln(values + 1))

    def draw_values(self, parents: ParentValues, rng: np.random.Generator) -> np.ndarray:
        """Return a count for each row."""
        return rng.poisson(np.exp(self._compute_log_rates(parents)))

    def compute_moments(self, parents: ParentValues) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of each row, which both equal its rate."""
        rates = np.exp(self._compute_log_rates(parents))
        return rates, rates

    def fit_parameters(self, values: np.ndarray, parents: ParentValues, weights: np.ndarray) -> Poisson:
        """Return the maximum-likelihood fit. An assignment without rows gets the intercept of all rows together."""
        means = np.average(parents.continuous, axis=0, weights=weights)
        inputs = parents.continuous - means
        scales = np.sqrt(np.average(np.square(inputs), axis=0, weights=weights))
        is_constant = scales <= 1e-12 * np.abs(means)
        start = np.where(is_constant, 0, self.weights * scales)  # within EM, it is close to the optimum
        scales[is_constant] = np.inf  # which gives a constant parent the weight 0
        inputs /= scales
        coefficients = _fit_coefficients(inputs, values, parents.assignments, weights, start)

        exposures = np.bincount(parents.assignments, weights * np.exp(inputs @ coefficients), parents.assignment_count)
        totals = np.bincount(parents.assignments, weights * values, parents.assignment_count)
        rates = np.full(parents.assignment_count, totals.sum() / exposures.sum())
        np.divide(totals, exposures, out=rates, where=exposures > 0)
        slopes = coefficients / scales
        return type(self)(self.variable, self.parents, np.log(np.maximum(rates, _MIN_RATE)) - means @ slopes, slopes)

    def parameter_count(self, parent_states: Sequence[Sequence[Any]]) -> int:
        """Return the number of intercepts and weights."""
        return sum(_count_coefficients(parent_states))

    def to_data(self) -> dict[str, Any]:
        """Convert the distribution to JSON-compatible data."""
        return {
            "type": "Poisson",
            "variable": self.variable,
            "parents": list(self.parents),
            "intercept": self.intercept.tolist(),
            "weights": self.weights.tolist(),
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Poisson:
        """Rebuild the distribution from the result of `to_data`."""
        return cls(data["variable"], data["parents"], data["intercept"], data["weights"])

    def __repr__(self) -> str:
        return (
            f"Poisson({self.variable!r}, {list(self.parents)}, intercept={self.intercept.tolist()}, "
            f"weights={self.weights.tolist()})"
        )

    def _compute_log_rates(self, parents: ParentValues) -> np.ndarray:
        intercepts = np.broadcast_to(self.intercept, parents.assignment_count)
        weights = np.broadcast_to(self.weights, parents.continuous.shape[1])
        return np.asarray(intercepts[parents.assignments] + parents.continuous @ weights)


def _count_coefficients(parent_states: Sequence[Sequence[Any]]) -> tuple[int, int]:
    """Return the number of intercepts and the number of weights."""
    sizes = [len(labels) for labels in parent_states]
    return math.prod(filter(None, sizes)), sizes.count(0)


def _fit_coefficients(
    inputs: np.ndarray, counts: np.ndarray, groups: np.ndarray, weights: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """Maximize the profile likelihood, in which each group has its best intercept, by damped Newton steps."""
    coefficients = np.zeros(inputs.shape[1])
    weighted_counts = weights * counts
    if not coefficients.size or not weighted_counts.any():
        return coefficients
    groups = (np.bincount(groups) > 0).cumsum()[groups] - 1  # without the groups that have no rows
    totals = np.bincount(groups, weighted_counts)

    def evaluate_profile(candidate: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the profile log-likelihood up to a constant, and each row's fraction of its group's total rate."""
        log_rates = inputs @ candidate
        with np.errstate(all="ignore"):  # a step that overflows gives NaN or -inf, and is rejected
            row_exposures = weights * np.exp(log_rates)
            exposures = np.bincount(groups, row_exposures)
            return weighted_counts @ log_rates - totals @ np.log(exposures), row_exposures / exposures[groups]

    objective, fractions = evaluate_profile(coefficients)
    start_objective, start_fractions = evaluate_profile(start)
    if objective < start_objective < np.inf:
        coefficients, objective, fractions = start, start_objective, start_fractions
    for _ in range(_MAX_NEWTON_STEPS):
        expected_counts = fractions * totals[groups]
        group_means = np.stack([np.bincount(groups, fractions * column) for column in inputs.T], axis=1)
        deviations = inputs - group_means[groups]
        gradient = (weighted_counts - expected_counts) @ deviations
        step = np.linalg.lstsq((deviations.T * expected_counts) @ deviations, gradient)[0]
        if gradient @ step <= _GAIN_TOLERANCE * totals.sum():
            break
        for _ in range(_MAX_STEP_HALVINGS):
            new_objective, fractions = evaluate_profile(coefficients + step)
            if objective < new_objective < np.inf:
                break
            step /= 2
        else:
            break
        coefficients += step
        objective = new_objective
    return coefficients
