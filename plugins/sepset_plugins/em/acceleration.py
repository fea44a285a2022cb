"""Quasi-Newton acceleration of EM: L-BFGS with the EM step as its preconditioner.

The EM step approximates the gradient times the inverse of the complete-data information, as Jamshidian and Jennrich
noted. The coordinates are the square roots of probabilities and the logarithms of sds, which are unconstrained.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sepset.toolkit import GaussianPrior, Iterate, RejectedStep, TiedTables, search_by_backtracking
from sepset_kernels.jit import Floats
from sepset_plugins.em.initialization import EMInitializer, NetworkParameters

_MAX_HISTORY_SIZE = 20
_MAX_HISTORY_ENTRIES = 1 << 22  # shortens the history of large models
_MAX_LINE_SEARCH_TRIALS = 3  # each costs an E-step
_MIN_GAIN_RATIO = 0.1  # of the EM step's predicted gain; smaller gains would be mistaken for convergence
_MIN_PROBABILITY_RATIO = 1e-3  # of the EM step's result, since a probability cannot recover from 0
_MIN_GROWTH_RATE = 1e-4  # the relative increase in one EM step above which a probability counts as growing
_BOOST_FRACTIONS = (1e-1, 1e-2, 1e-3)  # the trial values of a growing probability, as fractions of its growth rate
_MIN_BOOST_RATIO = 10  # a smaller increase is left to EM


class _EMVectors(NamedTuple):
    """The coordinates, the gradient and the EM step at one point, or their differences between two points."""

    coordinates: Floats
    gradient: Floats
    em_step: Floats


class EMAccelerator:
    """A source of quasi-Newton steps, from the curvature that it estimates along the iterates of EM."""

    def __init__(
        self,
        tables: TiedTables,
        initializer: EMInitializer,
        evaluate_parameters: Callable[[NetworkParameters], Iterate],
        prior: GaussianPrior | None,
    ) -> None:
        self._prior = prior
        self._tables = tables
        self._initializer = initializer
        self._evaluate_parameters = evaluate_parameters
        self._probability_count = tables.probabilities.size
        self._sd_indices = self._probability_count + tables.regressions.starts + 1
        coordinate_count = self._probability_count + tables.gaussian_parameters.size
        history_size = min(max(_MAX_HISTORY_ENTRIES // coordinate_count, 1), _MAX_HISTORY_SIZE)
        self._history = deque[tuple[_EMVectors, float]](maxlen=history_size)
        self._previous_vectors: _EMVectors | None = None

    def try_quasi_newton_step(self, iterate: Iterate, em_parameters: NetworkParameters) -> Iterate | None:
        """Return a sufficiently better point on the L-BFGS direction, or None. `em_parameters` is EM's next point."""
        vectors = self._record_vectors(iterate, em_parameters)
        direction = self._compute_direction(vectors)
        directional_derivative = float(direction @ vectors.gradient)
        min_gain = max(_MIN_GAIN_RATIO * float(vectors.em_step @ vectors.gradient), 0)

        def try_step(step_length: float) -> Iterate | RejectedStep | None:
            parameters = self._to_parameters(vectors.coordinates + step_length * direction, em_parameters)
            candidate = self._evaluate_parameters(parameters)
            if candidate.objective > iterate.objective + min_gain:
                return candidate
            if candidate.objective > iterate.objective:  # a shorter step would gain even less
                return None
            return RejectedStep(-step_length * directional_derivative, iterate.objective - candidate.objective)

        next_iterate = None
        if self._history and 0 < directional_derivative < math.inf:
            next_iterate = search_by_backtracking(try_step, 1.0, _MAX_LINE_SEARCH_TRIALS)
        if next_iterate is None:
            self._history.clear()
        return next_iterate

    def try_boosting_probabilities(self, iterate: Iterate, em_parameters: NetworkParameters) -> Iterate | None:
        """Return a better point at which tiny, growing probabilities are raised, or None.

        EM updates probabilities multiplicatively, so the growth of a tiny one barely changes the objective.
        """
        probabilities = iterate.state.parameters.probabilities
        ratios = em_parameters.probabilities / np.where(probabilities > 0, probabilities, np.inf)
        growth_rates = np.minimum(ratios - 1, 1)
        for fraction in _BOOST_FRACTIONS:
            boosted_values = fraction * growth_rates
            is_boosted = (boosted_values > _MIN_BOOST_RATIO * probabilities) & (growth_rates > _MIN_GROWTH_RATE)
            if not is_boosted.any():
                break
            weights = np.where(is_boosted, boosted_values, em_parameters.probabilities)
            parameters = em_parameters._replace(probabilities=self._tables.normalize_rows(weights))
            candidate = self._evaluate_parameters(parameters)
            if candidate.objective > iterate.objective:
                self._history.clear()
                self._previous_vectors = None
                return candidate
        return None

    def _record_vectors(self, iterate: Iterate, em_parameters: NetworkParameters) -> _EMVectors:
        """Compute the gradient and the EM step at `iterate`, and add a correction pair to the history."""
        tables = self._tables
        parameters, statistics = iterate.state
        coordinates = self._to_coordinates(parameters)
        counts = statistics.counts + tables.pseudo_counts
        count_residuals = counts - tables.compute_row_totals(counts) * parameters.probabilities
        square_roots = coordinates[: self._probability_count]
        discrete_gradient = 2 * count_residuals / np.where(square_roots > 0, square_roots, np.inf)
        gradient = np.append(discrete_gradient, tables.regressions.compute_gradient(statistics.moments))
        if self._prior is not None:
            gradient[self._probability_count :] += self._prior.compute_gradient(parameters.gaussian_parameters)
        vectors = _EMVectors(coordinates, gradient, self._to_coordinates(em_parameters) - coordinates)
        previous_vectors = self._previous_vectors
        if previous_vectors is not None:
            change = _EMVectors(
                coordinates - previous_vectors.coordinates,
                previous_vectors.gradient - gradient,
                previous_vectors.em_step - vectors.em_step,
            )
            curvature = float(change.coordinates @ change.gradient)
            if curvature > 0:
                self._history.append((change, curvature))
        self._previous_vectors = vectors
        return vectors

    def _compute_direction(self, vectors: _EMVectors) -> Floats:
        """Run the two-loop recursion. Each correction to the gradient is also applied to its EM step."""
        gradient = vectors.gradient.copy()
        direction = vectors.em_step.copy()
        coefficients = []
        for change, curvature in reversed(self._history):
            coefficient = float(change.coordinates @ gradient) / curvature
            coefficients.append(coefficient)
            gradient -= coefficient * change.gradient
            direction -= coefficient * change.em_step
        for (change, curvature), coefficient in zip(self._history, reversed(coefficients), strict=True):
            direction += (coefficient - change.gradient @ direction / curvature) * change.coordinates
        return direction

    def _to_coordinates(self, parameters: NetworkParameters) -> Floats:
        coordinates = np.append(np.sqrt(parameters.probabilities), parameters.gaussian_parameters)
        coordinates[self._sd_indices] = np.log(coordinates[self._sd_indices])
        return coordinates

    def _to_parameters(self, coordinates: Floats, em_parameters: NetworkParameters) -> NetworkParameters:
        """Convert `coordinates`, which are overwritten, keeping each sd and probability near its EM value."""
        em_log_sds = np.log(em_parameters.gaussian_parameters[self._sd_indices - self._probability_count])
        coordinates[self._sd_indices] = np.exp(coordinates[self._sd_indices].clip(em_log_sds - 1, em_log_sds + 1))
        weights = np.square(coordinates[: self._probability_count].clip(0))
        weights = np.maximum(weights, _MIN_PROBABILITY_RATIO * em_parameters.probabilities)
        gaussian_parameters = self._initializer.apply_constraints(coordinates[self._probability_count :])
        return NetworkParameters(self._tables.normalize_rows(weights), gaussian_parameters, em_parameters.centers)
