"""Cases that are already encoded as arrays, and hold no reference to a DataFrame."""

from typing import NamedTuple

import numpy as np

from sepset.data.cases import Cases
from sepset.utils.typing import Codes, Flags, Floats


class _ContinuousArrays(NamedTuple):
    """`ContinuousValues` that are backed by arrays."""

    values: Floats
    """Shape (column_count, row_count), with NaN for missing values."""
    has_missing: Flags
    """Shape (column_count,)."""

    def read_batch(self, rows: range) -> Floats:
        return self.values[:, rows.start : rows.stop]


class EncodedCases(Cases):
    """The encoded `rows` of `source_cases`.

    They report the row count and the fully observed variables of the source, so that they get the same plan.
    """

    def __init__(self, source_cases: Cases, rows: range) -> None:
        self.discrete_indices = source_cases.discrete_indices
        self.continuous_indices = source_cases.continuous_indices
        self._fully_observed_indices = source_cases.fully_observed_indices
        self.planned_row_count = source_cases.planned_row_count
        self._index = rows
        self._codes = source_cases.encode_rows(rows)
        source_columns = source_cases.continuous_columns
        continuous_arrays = _ContinuousArrays(source_columns.read_batch(rows), source_columns.has_missing)
        self.continuous_columns = continuous_arrays

    @classmethod
    def from_codes(cls, codes: Codes) -> EncodedCases:
        """Build cases from state codes of shape (variable_count, row_count), with -1 for missing values."""
        row_count = codes.shape[1]
        cases = cls.__new__(cls)
        cases.discrete_indices = tuple(np.flatnonzero(codes.max(axis=1) >= 0).tolist())
        cases.continuous_indices = ()
        cases._fully_observed_indices = tuple(np.flatnonzero(codes.min(axis=1) >= 0).tolist())
        cases.planned_row_count = row_count
        cases._index = range(row_count)
        cases._codes = codes[list(cases.discrete_indices)]
        continuous_arrays = _ContinuousArrays(np.empty((0, row_count)), np.empty(0, np.bool_))
        cases.continuous_columns = continuous_arrays
        return cases

    @property
    def fully_observed_indices(self) -> tuple[int, ...]:
        """The indices of the discrete variables that are observed in every row of the source."""
        return self._fully_observed_indices

    def encode_rows(self, rows: range) -> Codes:
        """Return a view of the state codes of `rows`."""
        return self._codes[:, rows.start : rows.stop]
