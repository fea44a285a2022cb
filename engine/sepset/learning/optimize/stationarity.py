"""The stopping rule of a fit whose steps are estimates, so that its objective need not increase."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self, override

import numpy as np

from sepset.learning.count_checksums import CountChecksums
from sepset.learning.optimize.convergence import Iterate, OptimizationRun
from sepset.runtime.options import Options
from sepset.runtime.progress import ProgressBar
from sepset.utils.typing import Floats

STATIONARITY_WINDOW_ITERATIONS = 10
"""The length of each of the two consecutive windows that the stationarity test compares."""
_DEFAULT_MAX_ITERATIONS = 2000
_DEFAULT_TOLERANCE = 1e-7  # the error of the counts exceeds what a smaller gain could correct
_MAX_VARIANCE_DECAY = 4  # from one window to the next, in a stationary run
_MAX_SQUARED_GRADIENT_Z_SCORE = 2  # of the mean gradient, averaged over the parameters


class EstimatedStep(NamedTuple):
    """One iteration of a fit whose expected counts are approximate.

    Attributes
    ----------
    iterate : Iterate
        The current point, with estimates of its objective and log-likelihood.
    parameters : ndarray of shape (parameter_count,)
        Its coordinates, in a space in which they can be averaged.
    curvatures : ndarray of shape (parameter_count,)
        An approximation of the diagonal of the objective's negative Hessian in that space.
    predicted_gain : float
        The increase in the objective that the next step would give if the counts were exact.
    gradient : ndarray of shape (parameter_count,), optional
        The estimated gradient. An optimizer that shortens its steps must give it, since they then show no drift even
        far from the maximum.
    """

    iterate: Iterate
    parameters: Floats
    curvatures: Floats
    predicted_gain: float
    gradient: Floats | None = None


class StationaryRun(OptimizationRun):
    """A run that stops at a fixed point, or with the mean of its parameters once they fluctuate randomly without drift.

    Parameters
    ----------
    steps : iterator of EstimatedStep
        An endless sequence of iterations.
    evaluate_mean : callable
        A function from the `parameters` of recent steps, of shape (step_count, parameter_count), to the `Iterate` at
        their mean.
    objective_scale : float
        The number by which the tolerance is multiplied, such as the number of observed values.
    options : Options
        The source of `tolerance`, `iterations` and `time_limit`.
    """

    def __init__(
        self,
        steps: Iterator[EstimatedStep],
        evaluate_mean: Callable[[Floats], Iterate],
        objective_scale: float,
        options: Options,
    ) -> None:
        self._step = next(steps)
        super().__init__(iter([self._step.iterate]), STATIONARITY_WINDOW_ITERATIONS, objective_scale, options)
        self._max_iterations = options.get("iterations", _DEFAULT_MAX_ITERATIONS)
        self._min_gain = options.get("tolerance", _DEFAULT_TOLERANCE) * objective_scale
        self._checksums = options.cache.get_entry(CountChecksums)
        self._steps = steps
        self._evaluate_mean = evaluate_mean
        self._recent_parameters = deque[Floats](maxlen=2 * STATIONARITY_WINDOW_ITERATIONS)
        self._recent_gradients = deque[Floats](maxlen=2 * STATIONARITY_WINDOW_ITERATIONS)
        self._is_averaged = False
        self._is_deterministic = False

    @override
    def run_to_convergence(self, tolerance_factor: float = 1) -> Self:
        if self._is_averaged:
            # This run may have been selected for the noise in its objective, so estimate that again.
            self.current_iterate = self._evaluate_mean(np.array(self._recent_parameters))
            self._trace[-1] = self.current_iterate[:2]
        with ProgressBar(self._max_iterations) as progress:
            while True:
                self.converged = self._is_averaged or self._step.predicted_gain <= tolerance_factor * self._min_gain
                if self.converged or len(self._trace) > self._max_iterations or time.monotonic() > self._deadline:
                    return self
                if not (self._has_stopped_drifting() and self._try_averaging()):
                    step = next(self._steps)
                    if time.monotonic() > self._deadline:  # its estimates were cut short
                        return self
                    self._step = step
                    self._recent_parameters.append(self._step.parameters)
                    if step.gradient is not None:
                        self._recent_gradients.append(step.gradient)
                    self.current_iterate = self._step.iterate
                self._trace.append(self.current_iterate[:2])
                progress.advance(1)

    def _has_stopped_drifting(self) -> bool:
        """Test for stationarity after each window, from the third on. The first window is a warm-up."""
        window_count, remainder = divmod(len(self._trace), STATIONARITY_WINDOW_ITERATIONS)
        if remainder or window_count < 3 or self._is_deterministic:
            return False
        samples = np.array(self._recent_parameters)
        curvatures = self._step.curvatures
        # A decaying transient inflates the variance of the first window, and would pass the test for drift.
        old_variance, new_variance = samples.reshape(2, STATIONARITY_WINDOW_ITERATIONS, -1).var(axis=1) @ curvatures
        if new_variance * _MAX_VARIANCE_DECAY < old_variance or self._has_significant_gradient():
            return False
        return is_stationary(samples, curvatures, self._min_gain)

    def _has_significant_gradient(self) -> bool:
        """Return whether the mean of the recent gradients is larger than their noise explains."""
        if not self._recent_gradients:
            return False
        gradients = np.array(self._recent_gradients) / np.sqrt(self._step.curvatures)
        # The median ignores a transient and the steps that overshoot, which would inflate the variance.
        squared_stderr = np.median(np.square(gradients).sum(axis=1)) / len(gradients)
        squared_mean = np.square(gradients.mean(axis=0)).sum()
        return bool(squared_mean > _MAX_SQUARED_GRADIENT_Z_SCORE * squared_stderr + self._min_gain)

    def _try_averaging(self) -> bool:
        """Move to the mean of the recent steps, unless they are deterministic, in which case they are oscillating."""
        samples = np.array(self._recent_parameters)
        iterate = self._evaluate_mean(samples)
        checksums = dict(self._checksums)
        repeated_objective = self._evaluate_mean(samples).objective
        # The objective alone is no test: a sampler's log Z may be exact, or NaN.
        has_same_objective = np.array_equal(repeated_objective, iterate.objective, equal_nan=True)
        self._is_deterministic = has_same_objective and self._checksums == checksums
        if not self._is_deterministic:
            self.current_iterate = iterate
            self._is_averaged = True
        return self._is_averaged


def is_stationary(samples: Floats, scales: Floats, tolerance: float) -> bool:
    """Test whether two consecutive windows of samples show no drift.

    The squared difference of the windows' means is 2 times the sum of their variances in a random walk, and 6 times in
    a linear drift. The threshold is 3 times.

    Parameters
    ----------
    samples : ndarray of shape (2 * STATIONARITY_WINDOW_ITERATIONS, coordinate_count)
        The consecutive points.
    scales : ndarray of shape (coordinate_count,)
        The weight of each coordinate in squared distances.
    tolerance : float
        The squared drift that is negligible.

    Returns
    -------
    bool
        Whether the drift is within the threshold.
    """
    windows = samples.reshape(2, STATIONARITY_WINDOW_ITERATIONS, -1)
    squared_drift = np.square(windows[1].mean(axis=0) - windows[0].mean(axis=0))
    return bool(scales @ squared_drift <= 3 * scales @ windows.var(axis=1).sum(axis=0) + tolerance)
