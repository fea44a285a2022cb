"""Preconditioned L-BFGS, with the orthant-wise steps of OWL-QN (Andrew and Gao) for an L1 penalty."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sepset.learning.optimize.convergence import Iterate
from sepset.learning.optimize.lbfgs_history import (
    CorrectionHistory,
    PreconditionerFunction,
    split_parameters,
    sum_task_terms,
)
from sepset.learning.optimize.line_search import ARMIJO_FRACTION, RejectedStep, search_by_backtracking
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.typing import Floats
from sepset_kernels.learning.optimizer_steps import PenalizedLoss, take_projected_step

CONVERGENCE_WINDOW_ITERATIONS = 10
"""The number of iterations over which the convergence test measures the gain."""
_MAX_LINE_SEARCH_TRIALS = 40
_OBJECTIVE_RELATIVE_ERROR = 2e-15  # a smaller predicted change is lost in rounding

ObjectiveFunction = Callable[[Floats], tuple[float, float, Floats]]
"""Maps parameters to the unpenalized objective, the log-likelihood that it includes, and the objective's gradient."""


class Penalties(NamedTuple):
    """The elastic-net penalty l1 abs(x) + l2 x^2 / 2 on each penalized parameter x.

    Attributes
    ----------
    l1, l2 : float, default 0.0
        The coefficients.
    is_penalized : bool or ndarray of shape (parameter_count,), default True
        Whether the penalty applies, to all parameters or to each.
    """

    l1: float = 0.0
    l2: float = 0.0
    is_penalized: Any = True


def maximize_lbfgs(
    evaluate_objective: ObjectiveFunction,
    initial_parameters: Floats,
    penalties: Penalties,
    apply_preconditioner: PreconditionerFunction | Floats,
    history_size: int = 10,
    max_steps: Floats | None = None,
    thread_pool: ThreadPool | None = None,
) -> Iterator[Iterate]:
    """Maximize an objective minus its penalties.

    Parameters
    ----------
    evaluate_objective : ObjectiveFunction
        The objective without the penalties.
    initial_parameters : ndarray
        (parameter_count,): the starting point.
    penalties : Penalties
        The L1 and L2 penalties.
    apply_preconditioner : callable or ndarray
        The initial approximation of the inverse Hessian, including the L2 penalty: a function that multiplies a vector
        by it, and may change between iterations; or its (parameter_count,) diagonal, which is applied on all threads.
    history_size : int, default 10
        The number of correction pairs.
    max_steps : ndarray, optional
        (parameter_count,): the largest change of each parameter in one step. Far from its maximum, a log-likelihood
        is nearly linear, so a step that relies on the curvature alone would overshoot.
    thread_pool : ThreadPool, optional
        The threads for the passes over many parameters. They do not affect the result.

    Yields
    ------
    Iterate
        The starting point, and then points of increasing objective until no step gains. A state is a parameter vector.
    """
    parameter_count = initial_parameters.size
    pool = ThreadPool(1, 0) if thread_pool is None else thread_pool
    task_starts = split_parameters(parameter_count)
    task_count = task_starts.size - 1
    is_penalized = np.array(np.broadcast_to(penalties.is_penalized, parameter_count))
    loss = PenalizedLoss(
        float(penalties.l1), float(penalties.l2), is_penalized, np.zeros(parameter_count), np.zeros(parameter_count)
    )
    history = CorrectionHistory(loss, history_size, apply_preconditioner, max_steps, pool)

    def take_step(start: Floats, direction: Floats, step_length: float, out: Floats) -> list[float]:
        """Write a step to `out`, and return the first-order change of the loss and the new penalty."""
        sums = np.empty((task_count, 2))
        arguments = (task_starts, loss, start, direction, step_length, out, sums)
        pool.run_kernel(take_projected_step, *arguments, task_count=task_count)
        return sum_task_terms(sums).tolist()  # type: ignore[no-any-return]

    def search_line(start: Iterate) -> tuple[Iterate, Floats] | None:
        """Return the first point on the search direction that meets the Armijo condition, and its gradient, or None."""
        direction, max_step_ratio = history.compute_direction()
        parameters = np.empty(parameter_count)

        def try_step(step_length: float) -> tuple[Iterate, Floats] | RejectedStep | None:
            predicted_change, penalty = take_step(start.state, direction, step_length, parameters)
            if abs(predicted_change) <= _OBJECTIVE_RELATIVE_ERROR * abs(start.objective):
                return None
            if not predicted_change < 0:
                return RejectedStep(predicted_change, math.inf)
            value, log_likelihood, gradient = evaluate_objective(parameters)
            loss_change = start.objective - (value - penalty)
            if loss_change <= ARMIJO_FRACTION * predicted_change < 0:
                return Iterate(value - penalty, log_likelihood, parameters), gradient
            return RejectedStep(predicted_change, loss_change)

        return search_by_backtracking(try_step, 1 / max(max_step_ratio, 1), _MAX_LINE_SEARCH_TRIALS)

    value, log_likelihood, gradient = evaluate_objective(initial_parameters)
    _, penalty = take_step(initial_parameters, loss.gradient, 0.0, np.empty(parameter_count))
    iterate = Iterate(value - penalty, log_likelihood, initial_parameters)
    search_result: tuple[Iterate, Floats] | None = iterate, gradient
    while search_result is not None:
        previous_parameters = iterate.state
        iterate, gradient = search_result
        history.add_step(previous_parameters, iterate.state, gradient)
        yield iterate
        search_result = search_line(iterate)
        if search_result is None and history.pair_count:
            history.clear_pairs()
            search_result = search_line(iterate)
