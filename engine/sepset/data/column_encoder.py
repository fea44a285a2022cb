"""The conversion of one column of a DataFrame to the state codes of a discrete variable."""

from collections.abc import Hashable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sepset.data.continuous_columns import LOCALIZED_NUMBER_ADVICE, LOCALIZED_NUMBER_PATTERN
from sepset.data.domain import Domain
from sepset.data.label_encoding import build_byte_table, factorize_column, remap_codes, standardize_column
from sepset.errors import EvidenceError, UnknownName
from sepset.utils.names import NameMatcher
from sepset.utils.typing import Codes

if TYPE_CHECKING:
    from sepset.data.cell_dictionary import CellDictionary

_CHUNK_ROW_COUNT = 1 << 14
"""The length of the chunks in which a column is searched, which bounds the size of temporary arrays."""
_SCAN_ROW_COUNT = 1 << 18
"""The same for searches that need at most a byte for each cell."""
_MIN_KERNEL_ROW_COUNT = 1 << 16
"""The length from which a column repays loading the kernels of `cell_lookup`."""
_MAX_INT8_LABEL_COUNT = 127
_MISSING_CODE = -1
_INVALID_CODE = -2
"""The code of a value that matches no label, or several. It is the lowest code, so `min` detects it."""
_PANDAS_MISSING_MARKERS = frozenset(
    ["", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN", "<NA>"]
) | {"N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null"}
"""The strings that `pandas.read_csv` parses as missing values."""

type LookupCache = dict[Hashable, tuple[Codes, bool]]
"""For categories that several columns share: the state code of each, and whether that mapping is the identity."""


class ColumnEncoder:
    """The conversion of one discrete variable's column to state codes.

    With `is_plate_variable`, the cells belong to consecutive members of a plate, starting at `variable_index`.
    """

    def __init__(
        self,
        domain: Domain,
        variable_index: int,
        series: Any,
        lookup_cache: LookupCache,
        is_lenient: bool = False,
        is_plate_variable: bool = False,
    ) -> None:
        self.variable_index = variable_index
        self.is_lenient = is_lenient
        self._is_plate_variable = is_plate_variable
        self._domain = domain
        self._column_name = series.name
        self._row_labels = series.index
        self._cells = standardize_column(series).array
        self._is_categorical = hasattr(self._cells, "categories")
        if self._is_categorical:
            self._category_codes = self._cells.codes
            labels = domain.labels[variable_index]
            label_types = tuple(map(type, labels))  # part of the key, since True equals 1
            cache_key = (id(self._cells.categories), labels, label_types, is_lenient)
            if cache_key not in lookup_cache:
                lookup = self._build_lookup(self._cells.categories)
                is_identity = lookup.tolist()[:-1] == list(range(lookup.size - 1))
                lookup_cache[cache_key] = (lookup, is_identity)
            self._lookup, self._is_identity_lookup = lookup_cache[cache_key]
        self._dictionary: CellDictionary | None = None
        self._byte_table: NDArray[np.int8] | None = None
        if len(self._cells) >= _MIN_KERNEL_ROW_COUNT and len(domain.labels[variable_index]) <= _MAX_INT8_LABEL_COUNT:
            self._prepare_kernel_lookup()
        if not self._is_categorical and not is_plate_variable:
            self._require_no_label_read_as_missing()

    def has_missing(self) -> bool:
        """Return whether any cell is a missing value."""
        if self._is_categorical:
            return any(self._category_codes[rows.start : rows.stop].min() < 0 for rows in self._iter_scan_ranges())
        dtype = getattr(self._cells.dtype, "numpy_dtype", None)
        if type(self._cells).__name__ == "NumpyExtensionArray" and dtype is not None and dtype.kind in "biuf":
            values = np.asarray(self._cells)
            ranges = self._iter_scan_ranges() if dtype.kind == "f" else ()
            return any(np.isnan(values[rows.start : rows.stop].min()) for rows in ranges)
        if getattr(self._cells.dtype, "storage", None) == "pyarrow" and self._dictionary is not None:
            return bool(self._cells.__arrow_array__().null_count)
        return any(map(self._has_missing_cell, self._iter_scan_ranges()))

    def encode_rows(self, rows: range) -> Codes:
        """Return the state codes of `rows`, or raise `UnknownName` for a cell that matches no single label."""
        if self._is_categorical and self._is_identity_lookup:
            return self._category_codes[rows.start : rows.stop]  # type: ignore[no-any-return]
        kernel_codes = self._look_up_cells(rows)
        if kernel_codes is not None:
            return kernel_codes
        if self._is_categorical:
            codes = remap_codes(self._category_codes[rows.start : rows.stop], self._lookup)
        else:
            value_codes, distinct_values = factorize_column(self._cells[rows.start : rows.stop], self._column_name)
            codes = remap_codes(value_codes, self._build_lookup(distinct_values))
        if codes.min() == _INVALID_CODE:
            self._raise_unknown_label(rows.start + int(codes.argmin()))
        return codes  # type: ignore[no-any-return]

    def _look_up_cells(self, rows: range) -> Codes | None:
        """Return the state codes of `rows` from a kernel, or None if there is none or some cell matches no label."""
        codes: NDArray[Any] = np.empty(len(rows), np.int8)
        dictionary = self._dictionary  # another thread may reset it
        if dictionary is not None:
            if dictionary.encode_rows(rows, codes):
                return codes
            self._dictionary = None  # later rows would probably fail too
        elif self._byte_table is not None:
            from sepset_kernels.cell_lookup import translate_bytes

            category_codes = np.ascontiguousarray(self._category_codes[rows.start : rows.stop]).view(np.uint8)
            category_codes.flags.writeable = False  # numba would compile again for a writable array
            translate_bytes(category_codes, self._byte_table, codes)
            if self._has_only_valid_categories or codes.min(initial=0) != _INVALID_CODE:
                return codes
        return None

    def _prepare_kernel_lookup(self) -> None:
        if not self._is_categorical:
            from sepset.data.cell_dictionary import create_cell_dictionary

            matcher = self._domain.get_label_matcher(self.variable_index)
            self._dictionary = create_cell_dictionary(self._cells, partial(_match_cell, matcher, self.is_lenient))
        elif not self._is_identity_lookup and self._category_codes.dtype == np.int8:
            self._byte_table = build_byte_table(self._lookup)
            self._has_only_valid_categories = self._lookup.min() != _INVALID_CODE

    def _has_missing_cell(self, rows: range) -> bool:
        codes = None if self.is_lenient else self._look_up_cells(rows)
        return bool(self._cells[rows.start : rows.stop].isna().any() if codes is None else codes.min() < 0)

    def _iter_scan_ranges(self) -> Iterator[range]:
        """Yield consecutive ranges of rows. The first is short, since it usually has a missing value if any does."""
        start = 0
        while start < len(self._cells):
            stop = min(start + (_SCAN_ROW_COUNT if start else _CHUNK_ROW_COUNT), len(self._cells))
            yield range(start, stop)
            start = stop

    def _iter_chunks(self) -> Iterator[Any]:
        for start in range(0, len(self._cells), _CHUNK_ROW_COUNT):
            yield self._cells[start : start + _CHUNK_ROW_COUNT]

    def _build_lookup(self, distinct_values: Any) -> Codes:
        """Return the state code of each of `distinct_values`, and then -1, which the index -1 selects."""
        matcher = self._domain.get_label_matcher(self.variable_index)
        codes = [_match_value(matcher, self.is_lenient, value) for value in distinct_values.tolist()]
        codes.append(_MISSING_CODE)
        return np.array(codes, np.int32)

    def _raise_unknown_label(self, row_index: int) -> None:
        variable_index = self.variable_index + row_index if self._is_plate_variable else self.variable_index
        cell = self._cells[row_index]
        matcher = self._domain.get_label_matcher(self.variable_index)
        message = matcher.describe_mismatch(cell, "state", repr(self._domain.variables[variable_index]))
        if isinstance(cell, str) and LOCALIZED_NUMBER_PATTERN.fullmatch(cell):
            message += f" {LOCALIZED_NUMBER_ADVICE}"
        row_label = self._row_labels[row_index : row_index + 1].tolist()[0]  # as a Python scalar
        raise UnknownName(f"In row {row_label!r} of the column {self._column_name!r}, {message}")

    def _require_no_label_read_as_missing(self) -> None:
        """Raise `EvidenceError` if pandas appears to have parsed a label such as "None" as a missing value."""
        labels = self._domain.labels[self.variable_index]
        ambiguous_codes = [code for code, label in enumerate(labels) if label in _PANDAS_MISSING_MARKERS]
        if not ambiguous_codes or not self.has_missing():
            return
        for chunk in self._iter_chunks():
            _, distinct_values = factorize_column(chunk, self._column_name)
            if np.isin(ambiguous_codes, self._build_lookup(distinct_values)).any():
                return
        raise EvidenceError(
            f"The column {self._column_name!r} has missing values but never the label {labels[ambiguous_codes[0]]!r}, "
            "which pandas reads as a missing value. Read the file with ss.read_cases. "
            "If the values are really missing, make the column categorical."
        )


def _match_value(matcher: NameMatcher, is_lenient: bool, value: Any) -> int:
    """Return the state code of a value that is not missing, or the code that stands for no single label."""
    matches = matcher.find_matches(value)
    if len(matches) == 1:
        return matches[0]
    return _MISSING_CODE if is_lenient and not matches else _INVALID_CODE


def _match_cell(matcher: NameMatcher, is_lenient: bool, cell: Any) -> int | None:
    """Return the state code of a scalar cell, -1 if it is missing, or None if it needs the general encoding."""
    if not isinstance(cell, str):
        import pandas as pd

        if not pd.api.types.is_scalar(cell):
            return None
        if pd.isna(cell):
            return _MISSING_CODE
    code = _match_value(matcher, is_lenient, cell)
    return None if code == _INVALID_CODE else code
