"""The likelihood of logistic regression, and its maximization by preconditioned L-BFGS and Newton's method.

Curvature means the negative Hessian of the log-likelihood. The cost model that selects between the two optimizers is in
units of about half a nanosecond, with coefficients that approximate measured times.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, islice
from typing import Any

import numpy as np

from sepset.classify.design_matrix import TermLayout
from sepset.classify.softmax_blocks import Evaluation, SoftmaxBlock, count_free_classes, prepare_blocks
from sepset.data.sharded_data import ShardedData
from sepset.learning.optimize.convergence import Iterate
from sepset.learning.optimize.lbfgs import Penalties, maximize_lbfgs
from sepset.learning.optimize.newton import maximize_newton
from sepset.runtime.blas_threads import limit_blas_threads
from sepset.runtime.shards.base import Shards
from sepset.runtime.shards.local import LocalShards
from sepset.utils.typing import Floats, Indices

_MAX_CONCURRENT_MATRIX_SIZE = 1024  # a larger curvature matrix is summed by the threads of BLAS, one block at a time
_CURVATURE_ROWS_PER_TERM = 20  # the maximum sample size for the preconditioner
_MAX_CURVATURE_PARAMETERS = 3000  # a larger dense curvature matrix takes too long to factorize
_MIN_RELATIVE_CURVATURE = 1e-5  # of the mean over the rows; the approximate curvature omits rows with less
_STALL_TOLERANCE_MULTIPLE = 10  # with outliers, L-BFGS has stalled if it gains less than this times the tolerance
_PROBE_STEP_SCALE = 1e-3  # small enough for a finite difference of the gradient
_PRECONDITIONER_RIDGE = 1e-8  # relative to the diagonal, so that duplicate columns leave the matrix invertible

# Newton's method takes over once L-BFGS has cost as much as this many Newton steps.
_L1_SWITCH_NEWTON_STEPS = 2  # under an L1 penalty, L-BFGS has only a diagonal preconditioner
_L2_SWITCH_NEWTON_STEPS = 16


class SoftmaxLikelihood:
    """The weighted log-likelihood of multinomial logistic regression.

    The parameters are a flattened (terms, free classes) array. Of two classes only the second is free, and otherwise
    all are. The curvature methods refer to the parameters of the latest evaluation. Each of its sums over the rows is
    one pass over blocks, which are on threads or on workers.
    """

    def __init__(self, data: ShardedData, layout: TermLayout, class_count: int, sparse_columns: Any = None) -> None:
        self._blocks = prepare_blocks(data, layout, class_count, sparse_columns)
        self._row_count = data.summary.row_count
        self._total_weight = data.summary.total_weight
        self._has_outliers = bool(layout.shifts.any())
        self._class_count = class_count
        self._free_class_count = count_free_classes(class_count)
        self._evaluation = Evaluation(0, np.empty(0), 0.0)
        self._block_variances: list[float] = []
        self._uncertain_row_count = self._row_count
        """At `_evaluation`, by the threshold of the one before, which saves a pass and suffices to estimate costs."""
        square_sums, dense_entry_count, sparse_entry_count = self._blocks.sum(SoftmaxBlock.measure_terms)
        self._term_count = square_sums.size
        square_sums = np.where(square_sums > 0, square_sums, 1)
        self._initial_curvatures = square_sums * (class_count - 1) / class_count**2
        """(terms,): the diagonal of the curvature where all parameters are 0."""
        self._is_penalized = np.arange(self._term_count) > 0
        product_cost = self._free_class_count * (dense_entry_count / 3 + 3 * sparse_entry_count)
        self._lbfgs_step_cost = product_cost + 8 * class_count * self._row_count + 1e5

    def to_class_weights(self, parameters: Floats) -> Floats:
        """Convert `parameters` to weights of shape (terms, classes)."""
        fixed_class_count = self._class_count - self._free_class_count
        weights = np.pad(parameters.reshape(-1, self._free_class_count), ((0, 0), (fixed_class_count, 0)))
        if self._free_class_count > 1:  # only the differences between the biases are identified
            weights[0] -= weights[0].mean()
        return weights

    def generate_iterates(self, l1: float, l2: float, tolerance: float) -> Iterator[Iterate]:
        """Yield the iterates of L-BFGS, whose steps are cheap, and then of Newton's method, which needs few steps."""
        is_penalized = self._is_penalized.repeat(self._free_class_count)
        diagonal = self._estimate_collinearity() * self._initial_curvatures + l2 * self._is_penalized
        run_lbfgs = partial(self._generate_lbfgs_iterates, Penalties(l1, l2, is_penalized), diagonal)
        switch_step_count = _L1_SWITCH_NEWTON_STEPS if l1 else _L2_SWITCH_NEWTON_STEPS
        previous_objective = -math.inf
        for iteration, iterate in enumerate(run_lbfgs(np.zeros(is_penalized.size))):
            yield iterate
            if self._has_outliers and iterate.objective - previous_objective <= _STALL_TOLERANCE_MULTIPLE * tolerance:
                break  # outliers can make L-BFGS appear converged far from the optimum
            previous_objective = iterate.objective
            if iteration and self._is_newton_step_cheaper(iterate.state, iteration / switch_step_count):
                break
        else:
            return
        penalty_mask = is_penalized.astype(np.float64)
        l1_penalties = l1 * penalty_mask
        l2_penalties = l2 * penalty_mask
        curvature_scales = self._initial_curvatures.repeat(self._free_class_count) + l2_penalties
        last_iterate, has_converged = yield from maximize_newton(
            self._evaluate_likelihood,
            self._compute_curvature,
            iterate,
            l1_penalties,
            l2_penalties,
            curvature_scales,
            tolerance,
        )
        if not has_converged:
            yield from islice(run_lbfgs(last_iterate.state), 1, None)

    def _is_newton_step_cheaper(self, parameters: Floats, lbfgs_step_count: float) -> bool:
        """Return whether one Newton step costs less than `lbfgs_step_count` steps of L-BFGS."""
        nonzero_count = np.count_nonzero(parameters)
        cost_per_row = 1 + nonzero_count * (nonzero_count / 40 + 3 * min(self._free_class_count, 2))
        max_row_count = lbfgs_step_count * self._lbfgs_step_cost / cost_per_row - 3 * nonzero_count
        return bool(nonzero_count <= _MAX_CURVATURE_PARAMETERS and max_row_count > self._uncertain_row_count)

    def _estimate_collinearity(self) -> float:
        """Return the factor, at least 1, by which correlated columns make a diagonally scaled first step overshoot."""
        gradient = self._evaluate_likelihood(np.zeros(self._term_count * self._free_class_count))[2]
        direction = gradient / self._initial_curvatures.repeat(self._free_class_count)
        predicted_change = float(direction @ gradient)
        if not predicted_change > 0:
            return 1.0
        step_size = _PROBE_STEP_SCALE * math.sqrt(self._total_weight / predicted_change)
        gradient_change = gradient - self._evaluate_likelihood(step_size * direction)[2]
        return max(float(direction @ gradient_change) / (step_size * predicted_change), 1.0)

    def _generate_lbfgs_iterates(
        self, penalties: Penalties, diagonal: Floats, initial_parameters: Floats
    ) -> Iterator[Iterate]:
        """Yield the iterates of preconditioned L-BFGS.

        Correlated columns make the problem ill-conditioned. Without an L1 penalty, the `diagonal` preconditioner is
        therefore replaced by the inverse mean curvature, recomputed whenever the steps have cost as much as that does.
        """
        term_count = self._term_count
        inverse_curvature = np.empty((0, 0))

        def apply_preconditioner(gradient: Floats) -> Floats:
            matrix = gradient.reshape(-1, self._free_class_count)
            return np.ravel(inverse_curvature @ matrix if inverse_curvature.size else matrix / diagonal[:, None])

        sample_size = min(self._row_count, _CURVATURE_ROWS_PER_TERM * term_count)
        matrix_cost = (sample_size + 3 * term_count) * term_count * (term_count / 20 + 3)
        update_cost = matrix_cost + 40 * self._row_count + 2e5
        update_interval = int(update_cost / self._lbfgs_step_cost) + 1
        uses_curvature = not penalties.l1 and term_count <= _MAX_CURVATURE_PARAMETERS
        iterates = maximize_lbfgs(self._evaluate_likelihood, initial_parameters, penalties, apply_preconditioner)
        for iteration, iterate in enumerate(iterates, 1):
            yield iterate
            if uses_curvature and iteration % update_interval == 0:
                ridge = penalties.l2 * self._is_penalized + _PRECONDITIONER_RIDGE * diagonal
                curvature = self._estimate_mean_curvature() + np.diag(ridge)
                # Equilibrate the matrix, so that the choice of pivots does not depend on the units of the columns.
                term_scales = curvature.diagonal() ** -0.5
                entry_scales = np.outer(term_scales, term_scales)
                inverse_curvature = np.linalg.inv(curvature * entry_scales) * entry_scales

    def _evaluate_likelihood(self, parameters: Floats) -> tuple[float, float, Floats]:
        """Return the objective and the log-likelihood, which are equal, and the gradient."""
        coefficients = parameters.reshape(-1, self._free_class_count).copy()
        self._evaluation = Evaluation(self._evaluation.number + 1, coefficients, self._compute_min_variance())
        sums = self._blocks.sum(SoftmaxBlock.evaluate_likelihood, self._evaluation)
        log_likelihood, gradient, self._uncertain_row_count, self._block_variances = sums
        return log_likelihood, log_likelihood, np.require(gradient.ravel(), requirements="W")

    def _compute_min_variance(self) -> float:
        """Return the variance below which a row's class is nearly certain. Such rows add curvature only as outliers."""
        return _MIN_RELATIVE_CURVATURE * sum(self._block_variances) / self._row_count

    def _estimate_mean_curvature(self) -> Floats:
        """Return the (terms, terms) curvature, averaged over the classes.

        It uses a systematic sample of the rows, with probabilities proportional to their variances.
        """
        *preceding_variances, total_variance = accumulate(self._block_variances, initial=0.0)
        stride = max(total_variance / (_CURVATURE_ROWS_PER_TERM * self._term_count), 1e-300)
        blocks = self._blocks.zip_items(preceding_variances)
        return _sum_matrices(blocks, self._term_count, _sum_sampled_curvature, self._evaluation, stride)

    def _compute_curvature(self, parameter_indices: Indices, is_exact: bool) -> Floats:
        """Return the curvature of some parameters. Unless `is_exact`, rows of nearly certain class are omitted."""
        arguments = (self._evaluation, parameter_indices, 0.0 if is_exact else self._compute_min_variance())
        return _sum_matrices(self._blocks, parameter_indices.size, SoftmaxBlock.sum_curvature, *arguments)


def _sum_sampled_curvature(item: tuple[SoftmaxBlock, float], evaluation: Evaluation, stride: float) -> Floats:
    block, preceding_variance = item
    return block.sum_sampled_curvature(evaluation, preceding_variance, stride)


def _sum_matrices(blocks: Shards[Any], size: int, function: Callable[..., Floats], *arguments: Any) -> Floats:
    """Add up a (size, size) matrix that `function` computes from each block by BLAS."""
    if len(blocks) > 1 and size <= _MAX_CONCURRENT_MATRIX_SIZE:
        with limit_blas_threads():  # which saves each local block from setting and resetting the limit
            total = blocks.sum(partial(_call_with_one_blas_thread, function), *arguments)
    else:
        total = (LocalShards(blocks.values, 1) if isinstance(blocks, LocalShards) else blocks).sum(function, *arguments)
    matrix: Floats = np.require(total, requirements="W")
    return matrix


def _call_with_one_blas_thread(function: Callable[..., Floats], *arguments: Any) -> Floats:
    with limit_blas_threads():
        return function(*arguments)
