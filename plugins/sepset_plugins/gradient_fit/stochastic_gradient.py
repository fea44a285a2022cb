"""Preconditioned gradient ascent for approximate expected counts. It uses no value of the objective.

A line search would reject steps by the noise of the objective. The step size is instead that of Barzilai and Borwein,
which grows while successive gradients agree, and decays once they are dominated by noise.
"""

from collections.abc import Iterator

import numpy as np

from sepset.toolkit import EstimatedStep, Iterate, StationaryRun
from sepset_kernels.jit import Floats
from sepset_plugins.gradient_fit.objective import GradientFit, TableObjective, average_parameters
from sepset_plugins.gradient_fit.preconditioner import BandedPreconditioner

_MAX_PARAMETER_CHANGE = 1.0  # in one step; far from the maximum, the curvature is no guide
_MAX_STEP_GROWTH = 2.0
_MAX_STEP_REDUCTION = 10.0


class StochasticGradientOptimizer:
    """The maximization of an estimated objective, minus the penalties of a fit."""

    def __init__(
        self, gradient_fit: GradientFit, objective: TableObjective, preconditioner: BandedPreconditioner
    ) -> None:
        self._gradient_fit = gradient_fit
        self._objective = objective
        self._preconditioner = preconditioner
        is_penalized = gradient_fit.parameterization.is_penalized
        self._l1 = gradient_fit.settings.l1 * np.asarray(is_penalized)
        self._l2 = gradient_fit.settings.l2 * np.asarray(is_penalized)
        self._has_l1 = bool(self._l1.any())

    def start_run(self, start: Floats, objective_scale: float) -> StationaryRun:
        """Return the run from the parameters `start`."""
        steps = self._generate_steps(start)
        return StationaryRun(steps, self._evaluate_mean, objective_scale, self._gradient_fit.options)

    def _generate_steps(self, parameters: Floats) -> Iterator[EstimatedStep]:
        curvatures = self._preconditioner.diagonal
        step_size = 1.0
        iterate, gradient = self._evaluate_parameters(parameters)
        while True:
            full_step, squared_norm = self._compute_step(parameters, gradient, 1.0)
            # Under an L1 penalty, the proximal step shows the part of the gradient that the penalty does not cancel.
            net_gradient = gradient
            if self._has_l1:
                net_gradient = curvatures * self._compute_step(parameters, gradient, step_size)[0] / step_size
            yield EstimatedStep(iterate, parameters, curvatures, squared_norm / 2, net_gradient)
            largest_change = float(np.abs(full_step).max(initial=0))
            if step_size * largest_change > _MAX_PARAMETER_CHANGE:
                step_size = _MAX_PARAMETER_CHANGE / largest_change
            step, squared_norm = self._compute_step(parameters, gradient, step_size)
            parameters = parameters + step
            iterate, next_gradient = self._evaluate_parameters(parameters)
            step_curvature = float((gradient - next_gradient) @ step)
            if step_curvature * _MAX_STEP_GROWTH * step_size <= squared_norm:
                step_size *= _MAX_STEP_GROWTH
            else:
                step_size = max(squared_norm / step_curvature, step_size / _MAX_STEP_REDUCTION)
            gradient = next_gradient
            self._gradient_fit.update_preconditioner(self._preconditioner, parameters, self._objective)

    def _compute_step(self, parameters: Floats, gradient: Floats, step_size: float) -> tuple[Floats, float]:
        """Return the proximal gradient step, and its squared norm in the metric of the preconditioner."""
        step = step_size * self._preconditioner.precondition_vector(gradient)
        if not self._has_l1:
            return step, step_size * float(gradient @ step)
        curvatures = self._preconditioner.diagonal
        thresholds = step_size * self._l1 / curvatures
        unshrunk_parameters = parameters + step
        step = unshrunk_parameters - unshrunk_parameters.clip(-thresholds, thresholds) - parameters
        return step, float(curvatures @ np.square(step))

    def _evaluate_parameters(self, parameters: Floats) -> tuple[Iterate, Floats]:
        """Return the penalized objective, and its gradient without the L1 penalty."""
        value, log_likelihood, gradient = self._gradient_fit.evaluate_parameters(self._objective, parameters)
        penalty = float(np.sum(self._l1 * np.abs(parameters) + self._l2 * np.square(parameters) / 2))
        return Iterate(value - penalty, log_likelihood, parameters), gradient - self._l2 * parameters

    def _evaluate_mean(self, samples: Floats) -> Iterate:
        return self._evaluate_parameters(average_parameters(samples))[0]
