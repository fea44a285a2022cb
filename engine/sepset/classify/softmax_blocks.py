"""The sums over one block of rows from which a logistic regression is fitted, and the division of rows into blocks."""

import math
from typing import Any, NamedTuple

import numpy as np

from sepset.classify.design_matrix import DesignMatrix, TermLayout
from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.runtime.shards.base import Shards
from sepset.runtime.shards.local import LocalShards
from sepset.utils.numerics import allocate_aligned_zeros
from sepset.utils.typing import Floats, Indices
from sepset_kernels.learning.softmax import TILE_ROWS, add_softmax_gradient, multiply_sparse_terms
from sepset_kernels.simd import LANE_COUNT

_BLOCK_OPERATIONS = 3e6  # the cost of evaluating one block, which amortizes the Python code of a task
_MAX_BLOCK_COUNT = 256
_MIN_ENTRIES_PER_TERM = 128  # each block has its own gradient
_OPERATIONS_PER_SCORE = 16
_OPERATIONS_PER_SPARSE_PRODUCT = 6
_ROUND_TRIP_TASK_COUNT = 8  # an evaluation must be worth this many tasks of an executor to repay sending the rows


class Evaluation(NamedTuple):
    """A point at which the likelihood is evaluated."""

    number: int
    """It identifies the point within one fit."""
    coefficients: Floats
    """(terms, free classes). Of two classes only the second is free, and otherwise all are."""
    min_variance: float
    """The variance above which a row counts as uncertain."""


class SoftmaxBlock:
    """Rows whose last variable is the class. It keeps the residuals of its latest evaluation, and recomputes others."""

    def __init__(self, rows: TrainingData, layout: TermLayout, class_count: int, sparse_columns: Any = None) -> None:
        self._design = DesignMatrix(rows, layout, sparse_columns)
        self._row_count = rows.weights.size
        self._free_class_count = count_free_classes(class_count)
        padding = np.zeros(-self._row_count % TILE_ROWS, np.int32)
        self._class_codes = np.concatenate([rows.codes[-1], padding])
        self._row_weights = np.concatenate([rows.weights, padding])
        self._residuals = allocate_aligned_zeros((class_count, self._row_weights.size))
        """(classes, padded rows): the row weight times (the indicator of the true class - the probability)."""
        self._row_variances = np.empty(self._row_weights.size)
        """(padded rows,): the sum over the free classes of weight * p * (1 - p), for the class probability p."""
        self._evaluation_number = -1
        self.retained_bytes = self._design.count_bytes() + self._residuals.nbytes + 3 * self._row_weights.nbytes

    def measure_terms(self) -> tuple[Floats, int, int]:
        """Return the weighted sum of squares of each term, and the numbers of dense and of sparse entries."""
        return self._design.square_sums.copy(), self._design.tiles.size, self._design.sparse_arrays[1].size

    def evaluate_likelihood(self, evaluation: Evaluation) -> tuple[float, Floats, int, list[float]]:
        """Return the log-likelihood, its gradient, the number of uncertain rows, and a list of the total variance.

        Adding the results of several blocks concatenates those lists.
        """
        design = self._design
        dense_count = 1 + design.tiles.shape[1]
        dense_coefficients = evaluation.coefficients[:dense_count]
        sparse_coefficients = evaluation.coefficients[dense_count:].T.copy()
        # The kernel reads the scores of the sparse terms from this buffer, and replaces them by the residuals.
        self._residuals.fill(0)
        free_residuals = self._residuals[-self._free_class_count :]
        if sparse_coefficients.size:
            multiply_sparse_terms(*design.sparse_arrays, False, sparse_coefficients, free_residuals)
        lane_gradients = allocate_aligned_zeros((self._free_class_count, dense_count, LANE_COUNT))
        log_likelihood = add_softmax_gradient(
            design.tiles,
            dense_coefficients,
            self._class_codes,
            self._row_weights,
            self._residuals,
            self._row_variances,
            lane_gradients,
        )
        self._evaluation_number = evaluation.number
        sparse_gradient = np.zeros(sparse_coefficients.shape)
        if sparse_coefficients.size:
            multiply_sparse_terms(*design.sparse_arrays, True, sparse_gradient, free_residuals)
        gradient = np.concatenate([lane_gradients.sum(axis=2).T, sparse_gradient.T])
        uncertain_count = int(np.count_nonzero(self._row_variances > evaluation.min_variance))
        return log_likelihood, gradient, uncertain_count, [float(self._row_variances.sum())]

    def sum_sampled_curvature(self, evaluation: Evaluation, preceding_variance: float, stride: float) -> Floats:
        """Return an estimate of the (terms, terms) curvature, averaged over the classes.

        It samples a row wherever the cumulative variance, from `preceding_variance` on, passes a multiple of `stride`.
        """
        self._restore_residuals(evaluation)
        cumulative_variances = self._row_variances[: self._row_count].cumsum()
        # Half a stride keeps the last multiple away from the total, where rounding would decide whether it is sampled.
        positions = np.arange((stride / 2 - preceding_variance) % stride, cumulative_variances[-1], stride)
        row_indices = cumulative_variances[:-1].searchsorted(positions, "right")
        row_scales = np.full(row_indices.size, math.sqrt(stride / self._free_class_count))
        return self._sum_outer_products(np.arange(self._design.term_count), row_indices, row_scales)

    def sum_curvature(self, evaluation: Evaluation, parameter_indices: Indices, min_variance: float) -> Floats:
        """Return the curvature of some parameters: the sum over the rows of weight * kron(x x', diag(p) - p p').

        Rows whose variances add up to at most `min_variance` are omitted.
        """
        class_count = self._free_class_count
        self._restore_residuals(evaluation)
        row_indices = np.flatnonzero(self._row_variances > min_variance)
        if class_count == 1:
            return self._sum_outer_products(parameter_indices, row_indices, np.sqrt(self._row_variances[row_indices]))

        # The block within each class is accumulated separately from p (1 - p), which avoids cancellation.
        parameter_count = parameter_indices.size
        curvature = np.zeros((parameter_count, parameter_count))
        term_indices, parameter_terms = np.unique(parameter_indices // class_count, return_inverse=True)
        parameter_classes = parameter_indices % class_count
        indices_by_class = [np.flatnonzero(parameter_classes == class_index) for class_index in range(class_count)]
        diagonal_blocks = [np.zeros((indices.size, indices.size)) for indices in indices_by_class]
        batches = self._design.iterate_batches(term_indices, row_indices, np.ones(row_indices.size), parameter_count)
        for batch_rows, terms in batches:
            weights = self._row_weights[batch_rows]
            terms = np.ascontiguousarray(terms.T)[parameter_terms]
            is_true_class = self._class_codes[batch_rows] == np.arange(class_count)[:, None]
            residuals = self._residuals[:, batch_rows]
            probabilities = is_true_class - residuals / weights
            magnitudes = np.abs(residuals)
            class_scales = np.sqrt(np.maximum(magnitudes * (1 - magnitudes / weights), 0))
            for indices, block, row_scales in zip(indices_by_class, diagonal_blocks, class_scales, strict=True):
                scaled_terms = terms[indices] * row_scales
                block += scaled_terms @ scaled_terms.T
            terms *= (probabilities * np.sqrt(weights))[parameter_classes]
            curvature -= terms @ terms.T
        for indices, block in zip(indices_by_class, diagonal_blocks, strict=True):
            curvature[np.ix_(indices, indices)] = block
        return curvature

    def _sum_outer_products(self, term_indices: Indices, row_indices: Indices, row_scales: Floats) -> Floats:
        """Return the sum of x x' over some scaled rows, for some terms."""
        products = np.zeros((term_indices.size, term_indices.size))
        for _, terms in self._design.iterate_batches(term_indices, row_indices, row_scales, term_indices.size):
            products += terms.T @ terms
        return products

    def _restore_residuals(self, evaluation: Evaluation) -> None:
        """Repeat `evaluation` if this copy of the block has not run it, as after moving to another worker."""
        if evaluation.number != self._evaluation_number:
            self.evaluate_likelihood(evaluation)


def count_free_classes(class_count: int) -> int:
    """Return the number of classes that have coefficients."""
    return 1 if class_count == 2 else class_count


def prepare_blocks(
    data: ShardedData, layout: TermLayout, class_count: int, sparse_columns: Any
) -> Shards[SoftmaxBlock]:
    """Return a block for each partition of a Dask frame, or divide rows in memory into blocks.

    Those depend only on the rows, so threads and an executor give the same sums. `sparse_columns` is as for
    `DesignMatrix`, and requires rows in memory.
    """
    rows = data.local_rows
    if rows is None:
        return data.shards.prepare(SoftmaxBlock, layout, class_count)
    row_count = rows.weights.size
    dense_count = 1 + layout.means.size
    term_count = dense_count + int(layout.indicator_starts[-1])
    sparse_count = float(np.count_nonzero(np.diff(layout.indicator_starts)))
    if sparse_columns is not None:
        term_count += sparse_columns.shape[1]
        sparse_count += sparse_columns.nnz / row_count
    weighted_entry_count = dense_count + _OPERATIONS_PER_SPARSE_PRODUCT * sparse_count
    row_operations = count_free_classes(class_count) * weighted_entry_count + _OPERATIONS_PER_SCORE * class_count
    min_block_size = max(_MIN_ENTRIES_PER_TERM * term_count / weighted_entry_count, row_count / _MAX_BLOCK_COUNT)
    block_size = math.ceil(max(_BLOCK_OPERATIONS / row_operations, min_block_size) / TILE_ROWS) * TILE_ROWS
    if row_count <= block_size:
        return LocalShards([SoftmaxBlock(rows, layout, class_count, sparse_columns)], 1)

    def select_block(start: int) -> tuple[TrainingData, Any]:
        block = slice(start, start + block_size)
        return rows.slice_rows(block), None if sparse_columns is None else sparse_columns[block]

    block_starts = range(0, row_count, block_size)
    cluster = data.options.cluster
    if cluster is not None and cluster.should_distribute(row_count * row_operations / _ROUND_TRIP_TASK_COUNT):
        from sepset.runtime.shards.executor import ExecutorShards

        sources = ExecutorShards.from_values(list(map(select_block, block_starts)), cluster)
        return sources.prepare(_create_block, layout, class_count)
    local_starts = LocalShards(block_starts, data.options.threads)
    return local_starts.derive(lambda start: _create_block(select_block(start), layout, class_count))


def _create_block(source: tuple[TrainingData, Any], layout: TermLayout, class_count: int) -> SoftmaxBlock:
    rows, sparse_columns = source
    return SoftmaxBlock(rows, layout, class_count, sparse_columns)
