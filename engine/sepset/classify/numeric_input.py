"""The fast path for numeric arrays. It bypasses pandas, whose overhead per column exceeds a classifier's own work.

The fast path returns None for any input that it does not support. The caller then encodes the input as a frame, which
also raises the appropriate error.
"""

from collections.abc import Container, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from sepset.data.domain import Domain
from sepset.data.training_data import TrainingData
from sepset.runtime.job_threads import create_job_pool
from sepset.utils.numerics import get_code_dtype
from sepset.utils.typing import Floats, Labels
from sepset_kernels.learning.naive_bayes import (
    LARGE_INTEGER_SLOT,
    NON_INTEGER_SLOT,
    SLOT_COUNT,
    SMALL_INTEGER_LIMIT,
    encode_numeric_rows,
    mark_value_slots,
)

_BATCH_CELLS = 1 << 15  # a batch stays in the cache while it is read column by column
_BLOCK_CELLS = 1 << 20  # the work of one task
_MIN_BATCH_ROWS = 64  # amortizes the kernel's setup for each column
_PRECHECK_ROWS = 100  # most continuous columns have a non-integer value this early


def normalize_array(array: Any) -> Any:
    """Convert an array to native byte order, with NaN for masked entries. Return any other object unchanged."""
    if isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array):
        dtype = np.float64 if array.dtype.kind in "iuf" else object
        array = np.ma.filled(array.astype(dtype), np.nan)
    if isinstance(array, np.ndarray) and not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    return array


def as_numeric_array(X: Any) -> np.ndarray | None:
    """Return `X` as a nonempty (rows, columns) array of integers or floats, or None if it holds anything else."""
    if isinstance(X, pd.DataFrame) and all(map(_is_numeric_dtype, set(X.dtypes.tolist()))):
        X = X.to_numpy()
    if type(X) is np.ndarray and X.ndim == 2 and X.size and _is_numeric_dtype(X.dtype):
        return X
    return None


def infer_integer_labels(
    input_array: np.ndarray, declared_labels: Mapping[int, Labels], max_label_count: int
) -> list[Labels] | None:
    """Return the labels of each column, or None if a categorical column is empty or has a large integer.

    A column with a non-integer value, or with over `max_label_count` distinct values, is continuous and has no labels.
    """
    column_labels = [declared_labels.get(index, ()) for index in range(input_array.shape[1])]
    first_rows = input_array[:_PRECHECK_ROWS]
    is_candidate = ~(first_rows > np.floor(first_rows)).any(axis=0) & (max_label_count > 0)
    is_candidate[list(declared_labels)] = False
    if not is_candidate.any():
        return column_labels
    is_slot_used = np.zeros((input_array.shape[1], SLOT_COUNT), np.bool_)
    for _, batch in _iterate_batches(input_array):
        mark_value_slots(batch, is_slot_used)
    is_candidate = is_candidate & ~is_slot_used[:, NON_INTEGER_SLOT] & (is_slot_used.sum(axis=1) <= max_label_count)
    for index in np.flatnonzero(is_candidate).tolist():
        has_large_integer = is_slot_used[index, LARGE_INTEGER_SLOT]
        if has_large_integer and pd.Series(input_array[:, index]).nunique() > max_label_count:
            continue
        if has_large_integer or not is_slot_used[index].any():
            return None
        column_labels[index] = tuple((is_slot_used[index].nonzero()[0] - SMALL_INTEGER_LIMIT).tolist())
    return column_labels


def convert_integer_labels(column_labels: list[Labels], inferred_indices: Container[int]) -> list[Labels]:
    """Give the labels that were inferred from the columns of a numeric frame the types of `infer_integer_labels`."""
    converted_labels = []
    for index, labels in enumerate(column_labels):
        numbers: Any = labels if index in inferred_indices else ()
        if not all(
            isinstance(label, Real) and -SMALL_INTEGER_LIMIT <= float(label) < SMALL_INTEGER_LIMIT for label in numbers
        ):
            return column_labels
        converted_labels.append(tuple(map(int, numbers)) or labels)
    return converted_labels


class NumericReader:
    """An encoder of numeric arrays whose columns are continuous, or have small integers as labels."""

    def __init__(self, domain: Domain) -> None:
        self._sizes = domain.sizes
        is_continuous = domain.sizes == 0
        self._value_indices = np.where(is_continuous, is_continuous.cumsum() - 1, -1)
        self._continuous_count = int(is_continuous.sum())
        self._code_dtype = get_code_dtype(domain.sizes)
        lookup_row_count = len(domain) if self._continuous_count < len(domain) else 0
        self._code_lookup = np.full((lookup_row_count, SLOT_COUNT), -1, np.int32)
        column_indices = np.arange(len(domain)).repeat(domain.sizes)
        all_labels = np.array([label for labels in domain.labels for label in labels], np.int64)
        codes = np.arange(column_indices.size) - domain.state_starts[column_indices]
        self._code_lookup[column_indices, all_labels + SMALL_INTEGER_LIMIT] = codes

    @classmethod
    def from_domain(cls, domain: Domain) -> NumericReader | None:
        """Create a reader, or return None if `domain` has a label that is not a small integer."""
        is_supported = all(
            type(label) is int and -SMALL_INTEGER_LIMIT <= label < SMALL_INTEGER_LIMIT
            for labels in domain.labels
            for label in labels
        )
        return cls(domain) if is_supported else None

    def encode_rows(self, input_array: np.ndarray, row_labels: Any = None) -> TrainingData | None:
        """Encode a (rows, columns) array, or return None if it has an unknown label or a value out of range."""
        row_count = len(input_array)
        value_indices = np.array(self._value_indices)
        code_lookup = np.require(self._code_lookup, requirements="W")
        codes = np.empty((value_indices.size, row_count), self._code_dtype)
        values = np.empty((self._continuous_count, row_count))
        block_size = max(_BLOCK_CELLS // value_indices.size, _MIN_BATCH_ROWS)

        def encode_block(block_start: int) -> bool:
            batches = _iterate_batches(input_array[block_start : block_start + block_size])
            return all(
                encode_numeric_rows(batch, value_indices, code_lookup, block_start + start, codes, values)
                for start, batch in batches
            )

        with create_job_pool(1) as pool:
            if not all(pool.map(encode_block, range(0, row_count, block_size))):
                return None
        codes[self._sizes == 1] = 0
        weights = np.ones(row_count)
        if row_labels is None:
            row_labels = np.arange(row_count)
        return TrainingData(codes, values, value_indices, weights, weights, row_labels)


def _is_numeric_dtype(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "iuf" and dtype.itemsize <= 8


def _iterate_batches(input_array: np.ndarray) -> Iterator[tuple[int, Floats]]:
    """Yield the index of each batch's first row, and the batch as a contiguous, writable float64 array."""
    batch_size = max(_BATCH_CELLS // input_array.shape[1], _MIN_BATCH_ROWS)
    for start in range(0, len(input_array), batch_size):
        yield start, np.require(input_array[start : start + batch_size], np.float64, ["C", "W", "A"])
