"""The continuous columns of a DataFrame, validated once and then read in batches of rows."""

import contextlib
import re
from typing import Any

import numpy as np

from sepset.data.label_encoding import standardize_column
from sepset.errors import EvidenceError
from sepset.runtime.job_threads import create_job_pool
from sepset.utils.label_types import unwrap_scalar
from sepset.utils.numerics import MAX_GAUSSIAN_MAGNITUDE
from sepset.utils.typing import Flags, Floats

LOCALIZED_NUMBER_PATTERN = re.compile(
    r"[+-]?(\d{1,3}(([.,\s'\u2019]\d{3})+|(,\d\d)+,\d{3})([.,]\d+)?|\d*,\d+([eE][+-]?\d+)?)"
)
"""A number with a decimal comma or with thousands separators."""
LOCALIZED_NUMBER_ADVICE = 'For a decimal comma, pass decimal="," to ss.read_cases. Otherwise remove the separators.'
_BATCH_CELL_COUNT = 1 << 20
"""The target size of a batch during validation, which then takes 8 MiB."""
_MAX_CATEGORIES_PER_ROW = 2
"""A slice of a frame keeps all categories. If it has more than this, its cells are converted instead of them."""
_MIN_BULK_CONVERSION_COUNT = 100
"""Fewer strings are examined faster one at a time."""
_MIN_BATCH_ROW_COUNT = 1 << 10
"""With fewer rows in a batch, the overhead of pandas would dominate."""


class ContinuousColumns:
    """The columns of `frame` at `column_indices`, as floats.

    They are processed together, because extracting a single column from pandas takes longer than using it.

    Attributes
    ----------
    has_missing : array of shape (column_count,)
        Whether each column has a missing value.
    """

    def __init__(self, frame: Any, column_indices: list[int]) -> None:
        self.has_missing: Flags = np.zeros(len(column_indices), np.bool_)
        self._frame: Any = None
        self._first_batch = np.empty((0, len(frame)))
        if not column_indices:
            return
        column_selector = slice(None) if len(column_indices) == frame.shape[1] else column_indices
        frame = frame.iloc[:, column_selector]
        self._frame = frame
        for column_index, dtype in enumerate(frame.dtypes.to_numpy()):
            if not _is_numpy_real_dtype(dtype):
                frame.isetitem(column_index, as_float_array(frame.iloc[:, column_index]))
        batch_row_count = max(_BATCH_CELL_COUNT // len(column_indices), _MIN_BATCH_ROW_COUNT)
        self._first_batch = self._convert_rows(0, batch_row_count)
        row_count = len(frame)
        batches = [
            range(start, min(start + batch_row_count, row_count)) for start in range(0, row_count, batch_row_count)
        ]
        with create_job_pool(len(batches)) as pool:
            for has_missing in pool.map(self._validate_batch, batches):
                self.has_missing |= has_missing

    def read_batch(self, rows: range) -> Floats:
        """Return an array of shape (column_count, len(rows)), with NaN for missing values.

        It may be a view of the frame.
        """
        if rows.stop <= self._first_batch.shape[1]:
            return self._first_batch[:, rows.start : rows.stop]
        return self._convert_rows(rows.start, rows.stop)

    def _convert_rows(self, start: int, stop: int) -> Floats:
        return self._frame.iloc[start:stop].to_numpy(np.float64).T  # type: ignore[no-any-return]

    def _validate_batch(self, rows: range) -> Flags:
        """Return whether each column has a missing value, or raise `EvidenceError` for a value that is out of range."""
        values = self.read_batch(rows)
        squared_norms = np.einsum("ij,ij->i", values, values)  # one pass detects both NaN and large values
        is_in_range = squared_norms <= MAX_GAUSSIAN_MAGNITUDE**2
        for column_index in np.flatnonzero(~is_in_range).tolist():
            if np.fmax.reduce(np.abs(values[column_index])) > MAX_GAUSSIAN_MAGNITUDE:
                as_float_array(self._frame.iloc[:, column_index])  # raises the error that names the row
        has_missing: Flags = np.isnan(squared_norms)
        return has_missing


def as_float_array(series: Any) -> Floats:
    """Return the cells of `series` as floats, with NaN for missing values. Strings are parsed as numbers.

    Raises
    ------
    EvidenceError
        If a cell is not a real number within `MAX_GAUSSIAN_MAGNITUDE` of 0.
    """
    series = standardize_column(series)
    cells = series.array
    values: Floats
    if hasattr(cells, "categories") and len(cells.categories) <= _MAX_CATEGORIES_PER_ROW * len(cells):
        values = np.append(_convert_to_floats(cells.categories), np.nan).take(cells.codes)
    else:
        values = _convert_to_floats(series)
    invalid_indices = np.flatnonzero(~(np.abs(values) <= MAX_GAUSSIAN_MAGNITUDE) & series.notna().to_numpy())
    if invalid_indices.size:
        row_index = int(invalid_indices[0])
        cell = series.iloc[row_index : row_index + 1].tolist()[0]  # tolist gives Python scalars
        row_label = series.index[row_index : row_index + 1].tolist()[0]
        raise EvidenceError(
            f"In row {row_label!r} of the column {unwrap_scalar(series.name)!r}, {cell!r} is not a number within "
            f"{MAX_GAUSSIAN_MAGNITUDE:g} of 0. The variable is continuous.{_suggest_option(cell)}"
        )
    return values


def are_text_measurements(values: Any) -> bool:
    """Return whether `values`, a pandas array or Index, has only finite numbers as text, and one with a fraction."""
    import pandas as pd

    if not isinstance(values.dtype, pd.StringDtype) or len(values) < _MIN_BULK_CONVERSION_COUNT:
        return False
    numbers = _convert_to_floats(pd.Index(values))
    return bool(np.isfinite(numbers).all() and (numbers != np.floor(numbers)).any())


def _convert_to_floats(cells: Any) -> Floats:
    """Convert a Series or an Index, with NaN for each cell that is not a number, and inf if one is complex."""
    import pandas as pd

    if not _is_numpy_real_dtype(cells.dtype):
        if isinstance(cells.dtype, pd.StringDtype) and cells.dtype.storage == "pyarrow":
            with contextlib.suppress(ValueError):  # Arrow creates no Python strings, but rejects even a space
                return np.asarray(cells.array.__arrow_array__().cast("float64"))
        cells = pd.to_numeric(cells.astype(object), errors="coerce")
    if cells.dtype.kind == "c":
        return np.full(len(cells), np.inf)
    return cells.to_numpy(float, na_value=np.nan)  # type: ignore[no-any-return]


def _suggest_option(cell: Any) -> str:
    """Return a sentence that names the option of `read_cases` for this non-numeric cell, if one applies."""
    if not isinstance(cell, str):
        return ""
    if LOCALIZED_NUMBER_PATTERN.fullmatch(cell.strip()):
        return f" {LOCALIZED_NUMBER_ADVICE}"
    if any(character.isdigit() for character in cell):
        return " Write it as a plain number, or pass missing= to ss.read_cases if it stands for a missing value."
    return " If the cell stands for a missing value, pass missing= to ss.read_cases."


def _is_numpy_real_dtype(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "iuf"
