"""Reading a CSV file as a data frame of categorical columns."""

from __future__ import annotations

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import dropwhile, islice
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from sepset.errors import FormatError
from sepset.io.csv.header_detection import looks_like_case
from sepset.io.csv.labels import COMMON_SEPARATORS, EncodedColumn, encode_column, normalize_cell, replace_decimal_comma
from sepset.io.csv.non_data_rows import find_non_data_rows
from sepset.io.csv.packed_labels import build_categorical_dtype, concatenate_labels, parse_numeric_labels
from sepset.utils.files import FilePath, decode, unpacked
from sepset.utils.names import format_values, normalize_text

if TYPE_CHECKING:
    import pandas as pd

# The separator is detected from at most this many rows and bytes at the start of the file.
_SAMPLE_ROWS = 50
_SAMPLE_BYTES = 2**20
_MAX_DECLARATION_BYTES = 16
_MAX_ROW_NUMBER_DIGITS = 18  # Such a number fits in an int64.
_MAX_EXACT_FLOAT_DIGITS = 15
_MAX_SHARED_DTYPE_LABELS = 64
_MIN_KERNEL_BYTES = 1 << 14
_MAX_INTERPRETED_BYTES = 1 << 21
"""The csv module parses this many bytes in a process before that has cost as much as loading the kernels."""
_TITLE_ADVICE = "If a title precedes the header, pass skip_lines=."
_NAMES_ADVICE = "If the file has no header, pass names=."
_INDEX_ADVICE = "If it is an index, omit it: index=False in pandas, row.names=FALSE in R."
_DECIMAL_ADVICE = 'For a decimal comma, pass decimal=",", and quote such numbers if commas also separate the cells.'
_ENCODING_ADVICE = 'Pass encoding=, such as "cp1252" or "utf-16", or save the file as UTF-8 text.'
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")
_SEPARATOR_DECLARATION = re.compile(r'sep=([^"\n])\n', re.IGNORECASE)
"""The first line with which a file declares its separator to Excel."""

type CsvRecord = tuple[int, list[str]]
"""A line number, and the cells of the row that starts on that line."""

_total_byte_count = 0


def read_cases(
    path: FilePath,
    missing: Iterable[str | float] | float | None = (),
    *,
    names: Iterable[str] | None = None,
    trust_header: bool = False,
    separator: str | None = None,
    decimal: Literal[".", ","] = ".",
    skip_lines: int = 0,
    odd_rows: Literal["error", "drop", "keep"] = "error",
    encoding: str = "UTF-8",
) -> pd.DataFrame:
    r"""Read a CSV file as a data frame of categorical columns whose labels are strings.

    Parameters
    ----------
    path : str or os.PathLike
        The file, which may be compressed with gzip.
    missing : str, float or iterable of these, default ()
        The values that denote a missing value, in addition to the empty cell. `None`, `NA` and `TRUE` are labels
        unless they are listed.
    names : iterable of str, optional
        The name of each column, for a file without a header. Every row is then a case.
    trust_header : bool, default False
        Whether to use the first row as the header even if it looks like a case, as numeric column names can.
    separator : str, optional
        The character between cells. By default it is a comma, semicolon, tab or vertical bar, detected from the first
        rows.
    decimal : {".", ","}, default "."
        The decimal mark. With ",", the cell 1.234,5 is read as 1234.5.
    skip_lines : int, default 0
        The number of lines above the header, or above the first case if there is no header.
    odd_rows : {"error", "drop", "keep"}, default "error"
        How to handle rows that look like units, totals, a note or a repeated header.
    encoding : str, default "UTF-8"
        The text encoding of the file.

    Returns
    -------
    pandas.DataFrame
        One row for each case. Names and labels are in Unicode form NFC, without leading or trailing spaces. An unnamed
        first column of row numbers becomes the index.

    Raises
    ------
    FormatError
        If an argument is invalid, or the file is malformed or ambiguous. The message names the cause and the option
        that resolves it.
    OSError
        If the file cannot be opened.

    Examples
    --------
    >>> from pathlib import Path
    >>> import sepset as ss
    >>> _ = Path("cases.csv").write_text("Pain,Fever\nNone,TRUE\nMild,\n?,FALSE\n")
    >>> frame = ss.read_cases("cases.csv", missing=["?"])
    >>> list(frame["Pain"].cat.categories)
    ['Mild', 'None']
    """
    missing_markers = _normalize_missing_markers(missing)
    try:
        _check_options(separator, decimal, skip_lines, odd_rows)
        column_names = None if names is None else _validate_names(names, trust_header)
        content, separator = _decode_csv(unpacked(path), encoding, skip_lines, separator, decimal)
        document = _CsvDocument(content, separator, column_names)
        columns = document.encode_cases(missing_markers, decimal)
        if names is None and not trust_header:
            _require_header(document, columns, missing_markers, decimal)
        _check_column_names(document, columns)
        if odd_rows != "keep":
            named_columns = {name: column for name, column in zip(document.header, columns, strict=True) if name}
            non_data_rows = find_non_data_rows(list(named_columns), list(named_columns.values()))
            if non_data_rows:
                if odd_rows == "error":
                    row_index = min(non_data_rows)
                    raise document.create_non_data_row_error(row_index, non_data_rows[row_index])
                columns = [column.drop_rows(list(non_data_rows)) for column in columns]
        return _build_frame(document.header, columns)
    except FormatError as error:
        raise FormatError(f"Cannot read {os.fspath(path)}: {error}") from None


class _CsvDocument:
    """The UTF-8 content of a CSV file, with its column names from the first row or from `names`."""

    def __init__(self, content: bytes, separator: str, names: list[str] | None) -> None:
        self._content = content
        self._separator = separator
        self._has_header = names is None
        self.first_line_number, cells = next(self._iterate_records(), (1, []))
        self.header = list(map(normalize_cell, cells))
        if not cells:
            raise FormatError("it is empty. Its first row must name the columns." if names is None else "it is empty.")
        if names is not None:
            if len(names) > len(cells) or any(self.header[len(names) :]):
                raise FormatError(
                    f"line {self.first_line_number}: this row has {len(cells)} cells, but names= lists {len(names)} "
                    "columns. Give one name for each column. If a title precedes the cases, pass skip_lines=."
                )
            self.header = names + [""] * (len(cells) - len(names))  # Rows can end with a separator.
        self._supports_kernels = separator.isascii() and separator != " " and "\n" not in "".join(cells)

    def encode_cases(self, missing_markers: set[str], decimal: str) -> list[EncodedColumn]:
        """Return the columns of the rows below the header."""
        import pandas as pd

        column_count = len(self.header)
        column_markers = [missing_markers] * column_count
        if not self.header[0]:
            column_markers[0] = {""}  # A row number that equals a marker is not a missing value.
        if self._supports_kernels and _should_use_kernels(len(self._content)):
            from sepset.io.csv.tokenizer import encode_columns

            start = _find_line_start(self._content, self.first_line_number - (0 if self._has_header else 1))
            columns = encode_columns(self._content, start, self._separator, column_markers, decimal)
            if columns is not None:
                return columns
        # The csv module also handles irregular files, and can name the line of an error.
        cell_array = np.array([cells for _, cells in self._iterate_cases()], object).reshape(-1, column_count)
        return [
            encode_column(codes, raw_strings.tolist(), markers, decimal)
            for (codes, raw_strings), markers in zip(map(pd.factorize, cell_array.T), column_markers, strict=True)
        ]

    def create_non_data_row_error(self, row_index: int, description: str) -> FormatError:
        """Create the error for a row that looks like `description`."""
        line_number, cells = next(islice(self._iterate_cases(), row_index, None))
        excerpt = " ".join(filter(None, cells))[:60]
        return FormatError(
            f"line {line_number}: {excerpt!r} looks like {description}, and not like a case. "
            'Pass odd_rows="drop" to omit such rows, or odd_rows="keep" if it is a case.'
        )

    def _iterate_records(self) -> Iterator[CsvRecord]:
        """Yield the header, if there is one, and the rows below it. A row of empty cells is never the header."""
        cell_separator = "" if self._has_header else ","
        records = _parse_records(self._content, self._separator)
        return dropwhile(lambda record: not cell_separator.join(record[1]).strip(), records)

    def _iterate_cases(self) -> Iterator[CsvRecord]:
        """Yield the rows below the header, and raise FormatError for one with the wrong number of cells."""
        column_count = len(self.header)
        first_row_name = "header" if self._has_header else "first row"
        header_row_count = 1 if self._has_header else 0
        for line_number, cells in islice(self._iterate_records(), header_row_count, None):
            if len(cells) == column_count:
                yield line_number, cells
            elif len(cells) > 1 or "".join(cells).strip():
                is_split_number = len(cells) > column_count and _DECIMAL_COMMA.search(self._separator.join(cells))
                advice = f"{_TITLE_ADVICE} {_DECIMAL_ADVICE}" if is_split_number else _TITLE_ADVICE
                raise FormatError(
                    f"line {line_number}: this row has {len(cells)} cells, but the {first_row_name} on line "
                    f"{self.first_line_number} has {column_count}. Give every row one cell for each column. {advice}"
                )
            elif column_count == 1:  # A spreadsheet writes an empty cell of a single column as a blank line.
                yield line_number, [""]


def _should_use_kernels(byte_count: int) -> bool:
    """Return whether a file repays loading the kernels, together with those that this process has read before."""
    global _total_byte_count
    _total_byte_count += byte_count
    return byte_count >= _MIN_KERNEL_BYTES and _total_byte_count > _MAX_INTERPRETED_BYTES


def _find_line_start(content: bytes, line_index: int) -> int:
    """Return the offset after the first `line_index` lines, or after all lines if there are fewer."""
    return sum(map(len, islice(io.BytesIO(content), line_index)))


def _normalize_missing_markers(missing: Iterable[str | float] | float | None) -> set[str]:
    """Return all strings that denote a missing value, given the argument `missing` of `read_cases`."""
    if missing is None:
        return {""}
    if isinstance(missing, str) or not isinstance(missing, Iterable):
        return {"", normalize_text(missing)}
    return {"", *map(normalize_text, missing)}


def _check_options(separator: str | None, decimal: str, skip_lines: int, odd_rows: str) -> None:
    if separator is not None and (not isinstance(separator, str) or len(separator) != 1 or separator in '"\r\n'):
        raise FormatError(f"separator must be one character other than a quote or a line break, but got {separator!r}.")
    if decimal not in (".", ","):
        raise FormatError(f"decimal must be '.' or ',', but got {decimal!r}.")
    if not isinstance(skip_lines, Integral) or skip_lines < 0:
        raise FormatError(
            f"skip_lines must be a nonnegative integer, the number of lines above the header, but got {skip_lines!r}."
        )
    if odd_rows not in ("error", "drop", "keep"):
        raise FormatError(f"odd_rows must be 'error', 'drop' or 'keep', but got {odd_rows!r}.")


def _validate_names(names: Iterable[str], trust_header: bool) -> list[str]:
    if trust_header:
        raise FormatError("names= is for a file without a header, so it cannot be combined with trust_header=True.")
    if isinstance(names, str | bytes | set | frozenset) or not isinstance(names, Iterable):
        raise FormatError(f"names must be a list with the name of each column, in order, but got {names!r}.")
    normalized_names = list(map(normalize_text, names))
    if not normalized_names or "" in normalized_names or len(set(normalized_names)) < len(normalized_names):
        raise FormatError(
            f"the names in names= must be distinct and not empty, but are [{format_values(normalized_names)}]."
        )
    return normalized_names


def _require_header(
    document: _CsvDocument, columns: Sequence[EncodedColumn], missing_markers: set[str], decimal: str
) -> None:
    """Raise FormatError if the first row looks like a case."""
    first_row = ["" if cell in missing_markers else cell.replace("\N{MINUS SIGN}", "-") for cell in document.header]
    if decimal == ",":
        first_row = list(map(replace_decimal_comma, first_row))
    if document.header[0] == "" and len(columns) > 1 and _contains_row_numbers(columns[0]):
        first_row = first_row[1:]
        columns = columns[1:]
    if looks_like_case(first_row, columns):
        raise FormatError(
            f"line {document.first_line_number}: the file seems to have no header, since its first row looks like a "
            f"case: {format_values(document.header)}. Pass names= with the name of each column. If this row does name "
            "the columns, pass trust_header=True."
        )


def _decode_csv(
    content: bytes, encoding: str, skip_lines: int, separator: str | None, decimal: str
) -> tuple[bytes, str]:
    """Return a file in UTF-8 with line feeds, and its separator. Skipped lines become blank, to keep line numbers."""
    if content.startswith(_WORKBOOK_SIGNATURES):
        raise FormatError("it is a workbook or an archive. Save the sheet as CSV.")
    is_unchanged_by_decoding = encoding == "UTF-8" and content.isascii() and b"\r" not in content and 0 not in content
    if not is_unchanged_by_decoding:
        content = decode(content, encoding, _ENCODING_ADVICE).encode(errors="backslashreplace")
    *skipped_lines, body = content.split(b"\n", skip_lines)
    declaration = _SEPARATOR_DECLARATION.match(body[:_MAX_DECLARATION_BYTES].decode(errors="ignore"))
    if declaration:
        if separator is None:
            separator = declaration[1]
        body = body[body.index(b"\n") :]
    if body.endswith(b"\n\n"):
        body = body.rstrip(b"\n")
    content = b"\n" * len(skipped_lines) + body
    if separator is None:
        separator = _detect_separator(content[:_SAMPLE_BYTES], decimal)
    return content, separator


def _parse_records(content: bytes, separator: str) -> Iterator[CsvRecord]:
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", "ignore", newline="\n")  # A sample can end in a character.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise FormatError(f"line {line_number}: {error}. Check the quotation marks.") from None


def _detect_separator(sample: bytes, decimal: str) -> str:
    """Return the separator that splits the most of the first rows. Consistent cell counts break a tie."""
    separators = COMMON_SEPARATORS
    if decimal == ",":
        # A comma between digits is then no evidence of a separator, and a single column must not be split at commas.
        sample = _DECIMAL_COMMA.sub(".", sample.decode(errors="ignore")).encode()
        separators = COMMON_SEPARATORS[::-1]
    scores = {separator: _score_separator(sample, separator) for separator in separators}
    best_separator, second_separator = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
    if scores[best_separator] == scores[second_separator] > (0, 0):
        raise FormatError(
            f"both {best_separator!r} and {second_separator!r} could separate its cells. Pass separator=."
        )
    return best_separator


def _score_separator(sample: bytes, separator: str) -> tuple[int, int]:
    """Return how many of the first rows `separator` splits, and how many of those have the most common cell count."""
    if separator.encode() not in sample:
        return 0, 0
    cell_count_frequencies: Counter[int] = Counter()
    with suppress(FormatError):  # Quoted cells parse only with the correct separator.
        nonempty_rows = (cells for _, cells in _parse_records(sample, separator) if cells)
        cell_count_frequencies.update(len(cells) for cells in islice(nonempty_rows, _SAMPLE_ROWS) if len(cells) > 1)
    return cell_count_frequencies.total(), max(cell_count_frequencies.values(), default=0)


def _check_column_names(document: _CsvDocument, columns: list[EncodedColumn]) -> None:
    """Raise FormatError for a duplicate name, or for an unnamed column that has values and is not an index."""
    location = f"line {document.first_line_number}"
    previous_names = set()
    for column_index, (name, column) in enumerate(zip(document.header, columns, strict=True)):
        if name and name in previous_names:
            advice = f"{_TITLE_ADVICE} {_NAMES_ADVICE}"
            raise FormatError(f"{location}: two columns are named {name!r}. Rename one. {advice}")
        if not name and column.labels and (column_index > 0 or not _contains_row_numbers(column)):
            advice = _TITLE_ADVICE if column_index > 0 else f"{_INDEX_ADVICE} {_TITLE_ADVICE}"
            raise FormatError(f"{location}: column {column_index + 1} has values but no name. Name it. {advice}")
        previous_names.add(name)


def _contains_row_numbers(column: EncodedColumn) -> bool:
    """Return whether a column has distinct nonnegative integers, like the index that pandas and R write by default."""
    codes, labels = column
    if len(labels) != codes.size:
        return False
    return not labels or (concatenate_labels(labels).isdecimal() and len(labels[-1]) <= _MAX_ROW_NUMBER_DIGITS)


def _build_frame(header: list[str], columns: list[EncodedColumn]) -> pd.DataFrame:
    import pandas as pd

    @cache
    def get_shared_dtype(*labels: str) -> Any:
        return build_categorical_dtype(labels)

    arrays = {}
    for name, (codes, labels) in zip(header, columns, strict=True):
        if name:
            is_shared = len(labels) < _MAX_SHARED_DTYPE_LABELS
            dtype = get_shared_dtype(*labels) if is_shared else build_categorical_dtype(labels)
            arrays[name] = pd.Categorical.from_codes(codes, dtype=dtype, validate=False)
    first_column = columns[0]
    index = None
    if first_column.labels and not header[0]:
        labels = first_column.labels
        are_exact_floats = len(labels[-1]) <= _MAX_EXACT_FLOAT_DIGITS
        row_numbers = np.array(parse_numeric_labels(labels) if are_exact_floats else list(labels))
        index = row_numbers.astype(np.int64)[first_column.codes]
    return pd.DataFrame(arrays, index, copy=False)
