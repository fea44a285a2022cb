"""SciPy's sparse matrices as the input of a classifier. An entry that is not stored is 0, and NaN is missing."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from sepset.errors import TooCostly
from sepset.utils.typing import Flags, Floats

_BYTES_PER_DENSE_CELL = 32  # a fit holds about four float64 copies
_BATCH_CELLS = 1 << 22  # 32 MB for each dense batch
_MIN_DENSE_FRACTION = 0.25  # a column with this fraction of stored entries is centered
_MAX_SPARSE_MAGNITUDE = 1e9  # a column with a larger value is checked for outliers


def to_canonical_csr(matrix: Any) -> Any:
    """Return `matrix` as a `csr_array` of float64 without duplicate entries. `matrix` is not modified."""
    csr_matrix = csr_array(matrix, dtype=np.float64)
    if not csr_matrix.has_canonical_format:
        csr_matrix = csr_matrix.copy()
        csr_matrix.sum_duplicates()
    return csr_matrix


def to_dense(matrix: Any, memory_limit: float) -> Floats:
    """Return `matrix` as an array, or raise `TooCostly` if a fit to that would need over `memory_limit` bytes."""
    row_count, column_count = matrix.shape
    byte_count = _BYTES_PER_DENSE_CELL * row_count * column_count
    if byte_count > memory_limit:
        raise TooCostly(
            f"This fit needs {row_count:,} rows and {column_count:,} columns of the sparse X as a dense array, which "
            f"takes {byte_count / 1e9:,.1f} GB, but the limit is {memory_limit / 1e9:,.1f} GB. Select fewer columns, "
            "or use Logistic without states=, which keeps sparse columns sparse."
        )
    return matrix.toarray()  # type: ignore[no-any-return]


def iterate_dense_batches(matrix: Any) -> Iterator[tuple[range, Floats]]:
    """Yield consecutive ranges of rows of a CSR matrix, each with its dense array."""
    row_count, column_count = matrix.shape
    batch_size = max(_BATCH_CELLS // column_count, 1)
    for start in range(0, row_count, batch_size):
        stop = min(start + batch_size, row_count)
        yield range(start, stop), matrix[start:stop].toarray()


def find_dense_columns(matrix: Any) -> Flags:
    """Return a mask of the first column of a CSR matrix, and those that need centering, imputation or range checks."""
    row_count, column_count = matrix.shape
    is_dense: Flags = np.bincount(matrix.indices, minlength=column_count) >= _MIN_DENSE_FRACTION * row_count
    is_dense[matrix.indices[~(np.abs(matrix.data) <= _MAX_SPARSE_MAGNITUDE)]] = True
    is_dense[0] = True  # `TrainingData` needs a column
    return is_dense


def compute_column_moments(matrix: Any, weights: Floats) -> tuple[Floats, Floats]:
    """Return the weighted mean and sd of each column. Most entries are 0, so the variance does not cancel."""
    fractions = weights / weights.sum()
    means = fractions @ matrix
    return means, np.sqrt(np.maximum(fractions @ matrix.power(2) - np.square(means), 0))
