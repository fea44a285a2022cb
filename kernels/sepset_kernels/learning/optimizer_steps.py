"""Fused vector passes for L-BFGS and OWL-QN, and coordinate descent for the lasso.

The loss is the negated objective plus the penalties. The L-BFGS history is stored in single precision, in rows that are
reused; `history_rows` lists those in use, the oldest first.

`task_starts`, of shape (task_count + 1,), divides the parameters into tasks. Each task writes its own term of a sum.
Unsigned indices avoid numba's check for negative ones, which would prevent vectorization.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sepset_kernels.jit import Flags, Floats, Indices, get_pointer, kernel
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task

Float32Array = NDArray[np.float32]


class PenalizedLoss(NamedTuple):
    """The elastic-net penalty, and the derivatives of the loss at the current iterate."""

    l1: float
    l2: float
    is_penalized: Flags
    """(parameter_count,)."""
    gradient: Floats
    """(parameter_count,), without the L1 penalty."""
    pseudo_gradient: Floats
    """(parameter_count,): the subgradient of minimum norm."""


@kernel
def take_projected_step(
    queue: TaskQueue,
    thread_index: int,
    task_starts: Indices,
    loss: PenalizedLoss,
    parameters: Floats,
    direction: Floats,
    step_length: float,
    out: Floats,
    sums: Floats,
) -> None:
    """Write a step along `direction` to `out`.

    Under an L1 penalty, a parameter stops at 0, and leaves 0 only in the direction opposite to its pseudo-gradient.

    parameters, direction, out: (parameter_count,).
    sums: (task_count, 2), written: the first-order change of the loss, and the new penalty.
    """
    l1, l2, is_penalized, _, pseudo_gradient = loss
    while claim_task(queue, thread_index, task_starts.size - 1):
        task = get_claimed_task(queue, thread_index)
        predicted_change = 0.0
        penalty = 0.0
        for i in range(np.uint64(task_starts[task]), np.uint64(task_starts[task + 1])):
            new_value = parameters[i] + step_length * direction[i]
            orthant_sign = parameters[i] if parameters[i] != 0 else -pseudo_gradient[i]
            leaves_orthant = is_penalized[i] & (l1 > 0) & (new_value * orthant_sign <= 0)
            new_value = 0.0 if leaves_orthant else new_value
            out[i] = new_value
            predicted_change += pseudo_gradient[i] * (new_value - parameters[i])
            penalty += abs(new_value) * (l1 + l2 / 2 * abs(new_value)) if is_penalized[i] else 0.0
        sums[task, 0] = predicted_change
        sums[task, 1] = penalty


@kernel
def record_step(
    queue: TaskQueue,
    thread_index: int,
    task_starts: Indices,
    loss: PenalizedLoss,
    old_parameters: Floats,
    new_parameters: Floats,
    objective_gradient: Floats,
    preconditioner: Floats,
    steps: Float32Array,
    gradient_changes: Float32Array,
    history_rows: Indices,
    sums: Floats,
) -> None:
    """Update the derivatives in `loss`, and record the step s and the gradient's change y in the last history row.

    old_parameters, new_parameters: (parameter_count,).
    objective_gradient: (parameter_count,), that of the unpenalized objective at `new_parameters`.
    preconditioner: (parameter_count,), a diagonal matrix H, or (0,).
    steps, gradient_changes: (history_size, parameter_count). history_rows: (pair_count,).
    sums: (task_count, pair_count + 1, 2), written: the products of each step with y and with the pseudo-gradient, and
    then s . y before the rounding to single precision, and y . H y.
    """
    l1, l2, is_penalized, loss_gradient, pseudo_gradient = loss
    pair_count = history_rows.size
    step = steps[history_rows[pair_count - 1]]
    gradient_change = gradient_changes[history_rows[pair_count - 1]]
    while claim_task(queue, thread_index, task_starts.size - 1):
        task = get_claimed_task(queue, thread_index)
        start = np.uint64(task_starts[task])
        stop = np.uint64(task_starts[task + 1])
        curvature = 0.0
        for i in range(start, stop):
            l1_weight = l1 if is_penalized[i] else 0.0
            new_derivative = (l2 * new_parameters[i] if is_penalized[i] else 0.0) - objective_gradient[i]
            if new_parameters[i] > 0:
                l1_subgradient = l1_weight
            elif new_parameters[i] < 0:
                l1_subgradient = -l1_weight
            else:
                l1_subgradient = -min(max(new_derivative, -l1_weight), l1_weight)
            parameter_change = new_parameters[i] - old_parameters[i]
            derivative_change = new_derivative - loss_gradient[i]
            step[i] = parameter_change
            gradient_change[i] = derivative_change if l1_weight == 0 or parameter_change != 0 else 0.0
            curvature += parameter_change * derivative_change
            loss_gradient[i] = new_derivative
            pseudo_gradient[i] = new_derivative + l1_subgradient
        squared_norm = 0.0
        for i in range(start, stop if preconditioner.size else start):
            squared_norm += preconditioner[i] * gradient_change[i] * gradient_change[i]
        sums[task, pair_count, 0] = curvature
        sums[task, pair_count, 1] = squared_norm
        for pair in range(pair_count):
            pair_step = steps[history_rows[pair]]
            change_product = 0.0
            gradient_product = 0.0
            for i in range(start, stop):
                change_product += np.float64(pair_step[i]) * gradient_change[i]
                gradient_product += pair_step[i] * pseudo_gradient[i]
            sums[task, pair, 0] = change_product
            sums[task, pair, 1] = gradient_product


@kernel
def combine_history_rows(
    queue: TaskQueue,
    thread_index: int,
    task_starts: Indices,
    scale: float,
    vector: Floats,
    coefficients: Floats,
    history: Float32Array,
    history_rows: Indices,
    preconditioner: Floats,
    max_steps: Floats,
    out: Floats,
    products: Floats,
    step_ratios: Floats,
) -> None:
    """Write `preconditioner * (scale * vector + coefficients @ history[history_rows])` to `out`.

    vector, out: (parameter_count,). history: (history_size, parameter_count). history_rows: (pair_count,).
    coefficients: (pair_count,), or (0,) for zeros. preconditioner: (parameter_count,), or (0,) for ones.
    products: (task_count, pair_count), written: the product of each of those rows with `out`; or (task_count, 0).
    step_ratios: (task_count,), written: the maximum of |out| / max_steps, or 0 if `max_steps` is empty.
    """
    while claim_task(queue, thread_index, task_starts.size - 1):
        task = get_claimed_task(queue, thread_index)
        start = np.uint64(task_starts[task])
        stop = np.uint64(task_starts[task + 1])
        for i in range(start, stop):
            out[i] = scale * vector[i]
        for pair in range(coefficients.size):
            row = history[history_rows[pair]]
            coefficient = coefficients[pair]
            for i in range(start, stop):
                out[i] += coefficient * row[i]
        for i in range(start, stop if preconditioner.size else start):
            out[i] *= preconditioner[i]
        for pair in range(products.shape[1]):
            row = history[history_rows[pair]]
            product = 0.0
            for i in range(start, stop):
                product += out[i] * row[i]
            products[task, pair] = product
        max_ratio = 0.0
        for i in range(start, stop if max_steps.size else start):
            if abs(out[i]) > max_ratio * max_steps[i]:
                max_ratio = abs(out[i]) / max_steps[i]
        step_ratios[task] = max_ratio


@kernel
def run_coordinate_descent(
    hessian: Floats, l1_weights: Floats, max_sweeps: int, tolerance: float, parameters: Floats, gradient: Floats
) -> bool:
    """Minimize a quadratic plus l1_weights . |parameters| by cyclic coordinate descent.

    hessian: (parameter_count, parameter_count). The other arrays: (parameter_count,). `parameters` and the quadratic's
    `gradient` are updated in place. Return whether one of the first `max_sweeps` sweeps gained at most `tolerance`.
    """
    for _ in range(max_sweeps):
        gain = 0.0
        for i in range(parameters.size):
            curvature = hessian[i, i]
            linear_term = curvature * parameters[i] - gradient[i]
            new_value = 0.0
            if abs(linear_term) > l1_weights[i]:  # soft thresholding
                new_value = (linear_term - min(max(linear_term, -l1_weights[i]), l1_weights[i])) / curvature
            if new_value != parameters[i]:
                step = new_value - parameters[i]
                hessian_row = get_pointer(hessian, i * parameters.size)
                parameters[i] = new_value
                gain += curvature * step * step / 2
                for j in range(parameters.size):
                    gradient[j] += step * hessian_row[j]
        if gain <= tolerance:
            return True
    return False
