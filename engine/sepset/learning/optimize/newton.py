"""The proximal Newton method. Under an L1 penalty, each step solves a lasso on a working set of parameters."""

from collections.abc import Callable, Generator
from functools import partial

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs

from sepset.learning.optimize.convergence import Iterate
from sepset.learning.optimize.lbfgs import ObjectiveFunction
from sepset.learning.optimize.line_search import ARMIJO_FRACTION, RejectedStep, search_by_backtracking
from sepset.utils.typing import Floats, Indices
from sepset_kernels.learning.optimizer_steps import run_coordinate_descent

_MAX_LINE_SEARCH_TRIALS = 30
_RELATIVE_RIDGE = 1e-12  # keeps the Hessian positive definite if columns are duplicates
_MIN_RELATIVE_CURVATURE = 1e-20  # of the approximate diagonal, which a distant outlier may dominate
_MAX_QUADRATIC_GAIN_RATIO = 0.55  # a quadratic objective gains half of the first-order prediction
_LASSO_RELATIVE_TOLERANCE = 1e-8  # of the gain of the first sweep
_SWEEPS_PER_ROUND = 50
_MAX_LASSO_ROUNDS = 30
_MIN_WORKING_SET_GROWTH = 20  # parameters; a larger working set may double
_MAX_WORKING_SET_SIZE = 4000  # the Hessian is dense

HessianFunction = Callable[[Indices, bool], Floats]
"""Returns the loss's Hessian for some parameters at the last evaluated point. The flag requires it to be exact."""


def maximize_newton(
    evaluate_objective: ObjectiveFunction,
    compute_hessian: HessianFunction,
    iterate: Iterate,
    l1: Floats,
    l2: Floats,
    hessian_diagonal: Floats,
    tolerance: float,
) -> Generator[Iterate, None, tuple[Iterate, bool]]:
    """Maximize an objective minus its penalties, starting from `iterate`.

    `l1`, `l2` and the approximate `hessian_diagonal` have shape (parameter_count,). The generator yields points of
    increasing objective. It returns the last point, and whether the remaining gain is at most `tolerance`.
    """

    def try_step(
        origin: Iterate, step: Floats, predicted_gain: float, step_length: float
    ) -> tuple[Iterate, Floats, float] | RejectedStep | None:
        parameters = origin.state + step_length * step
        value, log_likelihood, gradient = evaluate_objective(parameters)
        objective = value - float(np.abs(parameters) @ (l1 + l2 / 2 * np.abs(parameters)))
        if objective - origin.objective >= ARMIJO_FRACTION * step_length * predicted_gain > 0:
            return Iterate(objective, log_likelihood, parameters), gradient, step_length
        if predicted_gain <= tolerance:
            return None
        return RejectedStep(-step_length * predicted_gain, origin.objective - objective)

    gradient = evaluate_objective(iterate.state)[2]
    needs_exact_hessian = False
    while True:
        start = iterate.state
        loss_gradient = l2 * start - gradient
        working_set, is_complete = _select_working_set(start, loss_gradient, l1, hessian_diagonal)
        if working_set.size > _MAX_WORKING_SET_SIZE:
            return iterate, False
        hessian = compute_hessian(working_set, needs_exact_hessian)
        ridge = _RELATIVE_RIDGE * (hessian.diagonal() + _MIN_RELATIVE_CURVATURE * hessian_diagonal[working_set])
        hessian.flat[:: working_set.size + 1] += l2[working_set] + ridge
        solution = _solve_lasso(hessian, l1[working_set], start[working_set], loss_gradient[working_set])
        if solution is None:
            return iterate, False
        step = np.zeros(start.size)
        step[working_set] = solution - start[working_set]
        predicted_gain = -float(loss_gradient @ step + l1 @ (np.abs(start + step) - np.abs(start)))

        search_result = search_by_backtracking(
            partial(try_step, iterate, step, predicted_gain), 1.0, _MAX_LINE_SEARCH_TRIALS, use_interpolation=False
        )
        if search_result is None:
            if predicted_gain <= tolerance:  # only rounding error remains
                return iterate, is_complete
            if needs_exact_hessian:
                return iterate, False
            gradient = evaluate_objective(start)[2]
            needs_exact_hessian = True
            continue
        next_iterate, gradient, step_length = search_result
        needs_exact_hessian |= step_length < 1  # the approximate Hessian may omit an outlier that limits the step

        # Until an outlier's class is certain, its curvature masks the gain that is available from the other rows.
        # The tiny steps until then are not yielded, or the caller would mistake them for convergence.
        is_quadratic = next_iterate.objective - iterate.objective <= _MAX_QUADRATIC_GAIN_RATIO * predicted_gain
        iterate = next_iterate
        # Without a penalty, a maximum may not exist, so every step is yielded.
        if is_quadratic or predicted_gain > tolerance or not (l1.any() or l2.any()):
            yield iterate
        if is_complete and is_quadratic and predicted_gain <= tolerance:
            return iterate, True


def _select_working_set(
    parameters: Floats, gradient: Floats, l1: Floats, hessian_diagonal: Floats
) -> tuple[Indices, bool]:
    """Select the nonzero or unpenalized parameters, and the zeros that most violate the optimality conditions.

    Return their indices, and whether they include all zeros that violate them.
    """
    is_selected = (parameters != 0) | (l1 == 0)
    violations = (np.abs(gradient) - l1) / np.sqrt(hessian_diagonal)
    violating_indices = np.flatnonzero(~is_selected & (violations > 0))
    max_additions = max(int(is_selected.sum()), _MIN_WORKING_SET_GROWTH)
    order = np.argsort(-violations[violating_indices], kind="stable")
    is_selected[violating_indices[order[:max_additions]]] = True
    return np.flatnonzero(is_selected), violating_indices.size <= max_additions


def _solve_lasso(hessian: Floats, l1: Floats, start: Floats, start_gradient: Floats) -> Floats | None:
    """Minimize a quadratic model around `start` plus l1 . |x|. Return None if an unpenalized solve fails.

    Coordinate descent identifies the zeros. It is slow on ill-conditioned problems, so it alternates with a direct
    solve for the nonzero parameters.
    """
    parameters = start.copy()
    gradient = start_gradient.copy()
    if not l1.any():
        is_solved = _solve_orthant_subproblem(hessian, l1, parameters, gradient)
        return parameters if is_solved else None
    run_coordinate_descent(hessian, l1, 1, 0.0, parameters, gradient)
    tolerance = _LASSO_RELATIVE_TOLERANCE * float(np.square(parameters - start) @ hessian.diagonal()) / 2
    for _ in range(_MAX_LASSO_ROUNDS):
        has_converged = run_coordinate_descent(hessian, l1, _SWEEPS_PER_ROUND, tolerance, parameters, gradient)
        if has_converged:
            break
        _solve_orthant_subproblem(hessian, l1, parameters, gradient)
    return parameters


def _solve_orthant_subproblem(hessian: Floats, l1: Floats, parameters: Floats, gradient: Floats) -> bool:
    """Minimize the lasso objective without changing any sign, by an active-set method.

    A parameter that reaches zero is fixed there. `parameters` and `gradient` are updated in place. Return False, and
    change nothing, if rounding error prevents a decrease.
    """
    active_indices = np.flatnonzero((parameters != 0) | (l1 == 0))
    cholesky_factor, has_failed = dpotrf(hessian[active_indices][:, active_indices].T, overwrite_a=True)
    if has_failed:
        return False
    values = parameters[active_indices]
    signs = np.sign(values) * (l1[active_indices] > 0)
    step = -dpotrs(cholesky_factor, gradient[active_indices] + l1[active_indices] * signs)[0]
    is_free = np.ones(active_indices.size, np.bool_)
    downdate_vectors: list[Floats] = []
    while (crossing_indices := np.flatnonzero((values + step) * signs < 0)).size:
        fractions = -values[crossing_indices] / step[crossing_indices]
        blocking_index = crossing_indices[fractions.argmin()]
        fraction = fractions.min()
        values = values + fraction * step
        step = (1 - fraction) * step
        # This column of the inverse Hessian, restricted to the free parameters, gives their response to fixing one.
        inverse_column = dpotrs(cholesky_factor, np.eye(1, active_indices.size, blocking_index)[0])[0]
        if downdate_vectors:
            downdates = np.array(downdate_vectors)
            inverse_column -= downdates[:, blocking_index] @ downdates
        values[blocking_index] = 0
        signs[blocking_index] = 0
        is_free[blocking_index] = False
        pivot = inverse_column[blocking_index]
        if not pivot > 0:
            step[:] = 0
            break
        step = (step - step[blocking_index] / pivot * inverse_column) * is_free
        downdate_vectors.append(inverse_column / np.sqrt(pivot))

    total_step = np.zeros(parameters.size)
    total_step[active_indices] = values + step - parameters[active_indices]
    gradient_change = hessian @ total_step
    quadratic_change = total_step @ (gradient + gradient_change / 2)
    penalty_change = l1 @ (np.abs(parameters + total_step) - np.abs(parameters))
    if not quadratic_change + penalty_change < 0:
        return False
    parameters += total_step
    gradient += gradient_change
    return True
