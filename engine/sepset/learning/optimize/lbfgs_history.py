"""The correction pairs of L-BFGS, and the search direction that they give.

The two-loop recursion makes four dependent passes over the parameters for each pair. Its compact form (Byrd, Nocedal
and Schnabel) needs three in all, which threads can share. Let the rows of S be the steps, those of Y the changes of the
loss gradient, R the upper triangle of S Y', and H the preconditioner. For the pseudo-gradient g,

    a = inverse(R) S g
    r = H (Y' a - g)
    direction = scale r + S' inverse(R)' (-diagonal(R) a - scale Y r)

where scale is s . y / y . H y for the last pair.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.typing import Floats, Indices
from sepset_kernels.learning.optimizer_steps import Float32Array, PenalizedLoss, combine_history_rows, record_step

_MAX_TASK_PARAMETERS = 1 << 13  # the history of a task stays in the L2 cache between two loops
_MIN_SQUARED_NORM = 1e-300  # a valid divisor
_OMITTED = np.empty(0)

PreconditionerFunction = Callable[[Any], Floats]
"""Multiplies a vector by an approximate inverse Hessian, including the L2 penalty. It may change between iterations."""


def split_parameters(parameter_count: int) -> Indices:
    """Return the first parameter of each task of a pass over the parameters, followed by `parameter_count`."""
    task_count = max(-(-parameter_count // _MAX_TASK_PARAMETERS), 1)
    return np.arange(task_count + 1) * parameter_count // task_count


def sum_task_terms(terms: Floats) -> Floats:
    """Return the sum over the first axis, which has an entry for each task. A small problem needs no reduction."""
    return terms[0] if len(terms) == 1 else terms.sum(axis=0)


class CorrectionHistory:
    """The last `history_size` steps with a positive curvature. The other arguments are those of `maximize_lbfgs`."""

    def __init__(
        self,
        loss: PenalizedLoss,
        history_size: int,
        preconditioner: PreconditionerFunction | Floats,
        max_steps: Floats | None,
        pool: ThreadPool,
    ) -> None:
        parameter_count = loss.gradient.size
        self._loss = loss
        self._apply_preconditioner = preconditioner if callable(preconditioner) else None
        self._diagonal = _OMITTED if callable(preconditioner) else preconditioner
        self._max_steps = _OMITTED if max_steps is None else max_steps
        self._pool = pool
        self._task_starts = split_parameters(parameter_count)
        self._task_count = self._task_starts.size - 1
        self._steps = np.empty((history_size, parameter_count), np.float32)
        self._gradient_changes = np.empty((history_size, parameter_count), np.float32)
        self._row_cycle = np.arange(2 * history_size) % history_size
        self.clear_pairs()

    @property
    def pair_count(self) -> int:
        """The number of correction pairs."""
        return self._rows.size

    def clear_pairs(self) -> None:
        """Discard all pairs, so that the next direction is that of the preconditioned gradient."""
        self._rows = np.empty(0, np.int64)
        """The row of each pair in `_steps` and `_gradient_changes`, the oldest first."""
        self._curvatures = np.empty(0)
        self._inverse_triangle = np.empty((0, 0))
        self._change_coefficients = np.empty(0)
        """inverse(R) S g."""
        self._last_squared_norm = 0.0
        """y . H y for the last pair, if H is diagonal."""

    def add_step(self, old_parameters: Floats, new_parameters: Floats, objective_gradient: Floats) -> None:
        """Update the derivatives of the loss to `new_parameters`, and add the step if its curvature is positive."""
        history_size = len(self._steps)
        if self.pair_count == history_size:
            self._rows = self._rows[1:]
            self._curvatures = self._curvatures[1:]
            self._inverse_triangle = self._inverse_triangle[1:, 1:]
        old_count = self.pair_count
        first_row = self._rows[0] if old_count else 0
        rows = self._row_cycle[first_row : first_row + old_count + 1]
        task_sums = np.empty((self._task_count, rows.size + 1, 2))
        self._pool.run_kernel(
            record_step,
            self._task_starts,
            self._loss,
            old_parameters,
            new_parameters,
            objective_gradient,
            self._diagonal,
            self._steps,
            self._gradient_changes,
            rows,
            task_sums,
            task_count=self._task_count,
        )
        sums = sum_task_terms(task_sums)
        curvature, squared_norm = sums[-1].tolist()
        with np.errstate(all="ignore"):  # the line search rejects a direction that has overflowed
            if curvature > 0:
                inverse_triangle = np.zeros((rows.size, rows.size))
                inverse_triangle[:-1, :-1] = self._inverse_triangle
                inverse_triangle[:-1, -1] = self._inverse_triangle.dot(sums[:old_count, 0]) / -curvature
                inverse_triangle[-1, -1] = 1 / curvature
                self._inverse_triangle = inverse_triangle
                self._rows = rows
                self._curvatures = np.concatenate([self._curvatures, [curvature]])
                self._last_squared_norm = squared_norm
            self._change_coefficients = self._inverse_triangle.dot(sums[: self.pair_count, 1])

    def compute_direction(self) -> tuple[Floats, float]:
        """Return the search direction, and the largest ratio of one of its entries to that of `max_steps`."""
        change_coefficients = self._change_coefficients
        residual, change_products, squared_norm = self._precondition_residual(change_coefficients)
        scale = float(self._curvatures[-1]) / max(squared_norm, _MIN_SQUARED_NORM) if self.pair_count else 1.0
        with np.errstate(all="ignore"):
            right_hand_side = -self._curvatures * change_coefficients - scale * change_products
            step_coefficients = right_hand_side.dot(self._inverse_triangle)
        direction, _, step_ratios = self._combine_rows(
            scale, residual, step_coefficients, self._steps, max_steps=self._max_steps
        )
        return direction, max(step_ratios.tolist())

    def _precondition_residual(self, coefficients: Floats) -> tuple[Floats, Floats, float]:
        """Return r = H (Y' coefficients - g), its products Y r, and y . H y for the last pair."""
        changes = self._gradient_changes
        gradient = self._loss.pseudo_gradient
        squared_norm = self._last_squared_norm
        if self._apply_preconditioner is None:
            residual, products, _ = self._combine_rows(
                -1.0, gradient, coefficients, changes, diagonal=self._diagonal, needs_products=True
            )
        else:
            residual, _, _ = self._combine_rows(-1.0, gradient, coefficients, changes)
            residual = self._apply_preconditioner(residual)
            residual, products, _ = self._combine_rows(1.0, residual, _OMITTED, changes, needs_products=True)
            if self.pair_count:
                last_change = changes[self._rows[-1]]
                squared_norm = float(np.einsum("i,i", self._apply_preconditioner(last_change), last_change))
        return residual, sum_task_terms(products), squared_norm

    def _combine_rows(
        self,
        scale: float,
        vector: Floats,
        coefficients: Floats,
        history: Float32Array,
        diagonal: Floats = _OMITTED,
        max_steps: Floats = _OMITTED,
        needs_products: bool = False,
    ) -> tuple[Floats, Floats, Floats]:
        """Run `combine_history_rows`, and return its `out`, `products` and `step_ratios`."""
        out = np.empty(vector.size)
        products = np.empty((self._task_count, self.pair_count if needs_products else 0))
        step_ratios = np.empty(self._task_count)
        inputs = (self._task_starts, scale, vector, coefficients, history, self._rows, diagonal, max_steps)
        self._pool.run_kernel(combine_history_rows, *inputs, out, products, step_ratios, task_count=self._task_count)
        return out, products, step_ratios
