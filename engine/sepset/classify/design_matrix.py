"""The design matrix of a logistic regression, in the tiled layout of its kernels."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, hstack

from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.utils.numerics import allocate_aligned_zeros
from sepset.utils.typing import Floats, Indices
from sepset_kernels.learning.softmax import TILE_ROWS, fill_tiles, gather_terms, multiply_sparse_terms

_CACHED_ENTRIES = 1 << 15  # a batch of centered columns stays in the cache until it is tiled
_BATCH_ENTRIES = 1 << 18  # bounds the memory of a batch of dense rows
_SAMPLE_ROWS = 32  # enough to estimate the quartiles of a column
_MAX_MEAN_OFFSET_IQRS = 100  # a column whose mean is farther from its median is centered on the median


class TermLayout(NamedTuple):
    """The definition of the terms, which all blocks of rows share.

    Numeric column j becomes `(value - means[j] - shifts[j]) * scales[j]`.
    """

    means: Floats
    shifts: Floats
    scales: Floats
    sizes: Indices
    """(columns,): the numbers of labels."""
    indicator_starts: Indices
    """(columns + 1,): each column has an indicator for each label, and then one if it has missing values."""


class DesignMatrix:
    """The terms of a linear model: the constant 1, the centered and scaled numeric columns, and the sparse terms.

    `sparse_arrays` is a CSR matrix of shape (rows, terms). It has the indicators of labels and missing values, and then
    `sparse_columns`, a CSR matrix of the sparse columns of a sparse input.
    """

    def __init__(self, data: TrainingData, layout: TermLayout, sparse_columns: Any = None) -> None:
        means = layout.means
        sparse_terms = build_sparse_terms(data, layout.sizes, layout.indicator_starts, sparse_columns)
        self.sparse_arrays = _to_kernel_arrays(sparse_terms)
        self.row_count = data.weights.size
        self.term_count = 1 + means.size + sparse_terms.shape[1]
        tile_count = -(-self.row_count // TILE_ROWS)
        self.tiles = allocate_aligned_zeros((tile_count, means.size, TILE_ROWS), np.float64)

        dense_square_sums = np.empty(means.size)
        batch_size = max(_CACHED_ENTRIES // self.row_count, 1)
        weights = np.array(data.weights)
        for start in range(0, means.size, batch_size):
            columns = slice(start, start + batch_size)
            values = center_columns(data, means, columns)
            if layout.shifts[columns].any():
                values -= layout.shifts[columns, None]
            fill_tiles(values, start, layout.scales, weights, self.tiles, dense_square_sums)
        row_starts, sparse_indices, sparse_values = self.sparse_arrays
        sparse_square_sums = np.zeros((1, sparse_terms.shape[1]))
        if sparse_values.size:
            squares = np.square(sparse_values)
            multiply_sparse_terms(row_starts, sparse_indices, squares, True, sparse_square_sums, weights[None])
        self.square_sums = np.concatenate([[weights.sum()], dense_square_sums, sparse_square_sums[0]])
        """(term_count,): the weighted sum of squares of each term."""

    def count_bytes(self) -> int:
        """Return the size of the arrays."""
        return int(self.tiles.nbytes + sum(array.nbytes for array in self.sparse_arrays))

    def iterate_batches(
        self, term_indices: Indices, row_indices: Indices, row_scales: Floats, entries_per_row: int
    ) -> Iterator[tuple[Indices, Floats]]:
        """Yield batches of `row_indices`, each with its dense (rows, terms) submatrix times `row_scales`.

        `entries_per_row` is the number of entries that the caller allocates for each row. It determines the batch size.
        """
        output_columns = np.full(self.term_count, -1)
        output_columns[term_indices] = np.arange(term_indices.size)
        batch_size = max(_BATCH_ENTRIES // entries_per_row, entries_per_row)
        for start in range(0, row_indices.size, batch_size):
            batch_rows = row_indices[start : start + batch_size]
            batch_scales = row_scales[start : start + batch_size]
            out = np.zeros((batch_rows.size, term_indices.size))
            gather_terms(self.tiles, *self.sparse_arrays, output_columns, batch_rows, batch_scales, out)
            yield batch_rows, out


def _to_kernel_arrays(matrix: Any) -> tuple[Indices, Indices, Floats]:
    """Return the row starts, column indices and values of a result of `build_sparse_terms`."""
    if not matrix.shape[1]:
        return np.zeros(matrix.shape[0] + 1, np.int64), np.empty(0, np.int64), np.empty(0)
    return matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64, copy=False), matrix.data


def build_sparse_terms(
    data: TrainingData, sizes: Indices, indicator_starts: Indices, sparse_columns: Any = None
) -> Any:
    """Return a CSR matrix of the indicators and then `sparse_columns`, or a (rows, 0) array if there are none.

    `sizes` and `indicator_starts` are as in `TermLayout`.
    """
    if sparse_columns is not None:
        return hstack([csr_array(build_sparse_terms(data, sizes, indicator_starts)), sparse_columns], format="csr")
    if not indicator_starts[-1]:
        return np.empty((data.weights.size, 0))
    indicator_counts = np.diff(indicator_starts)
    column_indices = np.flatnonzero(indicator_counts)
    label_counts = sizes[column_indices, None]
    codes = data.codes[column_indices]
    # Each cell's offset among its column's indicators. An observed number gets 1, which is out of range.
    offsets = np.where(codes < 0, label_counts, np.where(label_counts > 0, codes, 1)).T
    has_indicator = offsets < indicator_counts[column_indices]
    indicator_indices = (offsets + indicator_starts[column_indices])[has_indicator]
    row_starts = np.append(0, has_indicator.sum(axis=1).cumsum())
    shape = (len(offsets), indicator_starts[-1])
    return csr_array((np.ones(indicator_indices.size), indicator_indices, row_starts), shape)


def compute_median_shifts(data: ShardedData, means: Floats) -> Floats:
    """Return each column's median minus its mean if outliers dominate that mean, and otherwise 0.

    Centered on such a mean, the other values of the column would be nearly collinear with the constant term.
    """
    shard_starts = np.cumsum([0, *(summary.row_count for summary in data.shard_summaries)])
    sample_indices = np.arange(_SAMPLE_ROWS) * shard_starts[-1] // _SAMPLE_ROWS
    shard_indices = [
        sample_indices[(start <= sample_indices) & (sample_indices < stop)] - start
        for start, stop in pairwise(shard_starts)
    ]
    sample = np.sort(np.hstack(data.shards.zip_items(shard_indices).map(_center_selected_rows, means)))
    lower_quartiles, medians, upper_quartiles = sample[:, _SAMPLE_ROWS // 4 :: _SAMPLE_ROWS // 4].T
    distances = np.abs(sample - medians[:, None])
    # A column that mostly has one value has an interquartile range of 0, so use the distance to the nearest other one.
    min_distances = distances.min(axis=1, where=distances > 0, initial=np.inf)
    ranges = np.select(
        [upper_quartiles > lower_quartiles, min_distances < np.inf],
        [upper_quartiles - lower_quartiles, min_distances],
        1,
    )
    return np.where(np.abs(medians) > _MAX_MEAN_OFFSET_IQRS * ranges, medians, 0)


def _center_selected_rows(rows_and_indices: tuple[TrainingData, Indices], means: Floats) -> Floats:
    rows, row_indices = rows_and_indices
    return center_columns(rows.select_rows(row_indices), means)


def center_columns(data: TrainingData, means: Floats, columns: slice = slice(None)) -> Floats:
    """Return the (columns, rows) numeric values minus their `means`, with 0 for a missing value."""
    values = np.subtract(data.values[columns], means[columns, None], order="C")
    codes = data.codes[np.flatnonzero(data.value_indices >= 0)[columns]]
    if codes.min(initial=0) < 0:
        values *= codes >= 0
    return values
