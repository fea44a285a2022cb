"""Writing a data frame as CSV."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from sepset.data.cases import drop_frame_attrs, require_frame
from sepset.data.frame_libraries import to_pandas_frame
from sepset.io.csv.labels import COMMON_SEPARATORS, SPREADSHEET_FORMULA
from sepset.utils.files import FilePath, write_file_atomically

if TYPE_CHECKING:
    import pandas as pd

_CHARACTER_TO_QUOTE = re.compile(rf'[{COMMON_SEPARATORS}"\r\n]')
_CELL_TO_ESCAPE = re.compile(rf"""[{COMMON_SEPARATORS}"\r\n]|\0['\s]*+[=@+-]|\0\0""")
"""In cells that null characters delimit, this matches a cell that needs quotes, may be a formula, or is empty."""
_BATCH_CELLS = 1 << 20
"""The number of cells that are formatted at once, which bounds the memory of their strings."""


def write_cases(frame: pd.DataFrame, path: FilePath) -> None:
    """Write the columns of a data frame to a comma-separated UTF-8 file.

    A missing value is written as an empty cell. Text that a spreadsheet would evaluate as a formula gets a leading
    apostrophe, which `read_cases` removes. The file is replaced atomically, so a failure leaves an existing file
    unchanged.

    Parameters
    ----------
    frame : pandas.DataFrame
        The cases. A polars or Arrow frame is also accepted. The index is not written.
    path : str or os.PathLike
        The file to write. It is compressed with gzip if its name ends in `.gz`.

    Raises
    ------
    EvidenceError
        If `frame` is not a data frame.
    OSError
        If the file cannot be written.

    Examples
    --------
    >>> import pandas as pd
    >>> import sepset as ss
    >>> ss.write_cases(pd.DataFrame({"Rain": ["yes", None], "Wet": ["yes", "no"]}), "cases.csv")
    >>> ss.read_cases("cases.csv")["Wet"].tolist()
    ['yes', 'no']
    """
    frame = to_pandas_frame(frame)
    require_frame(frame)
    write_file_atomically(path, b"".join(encode_csv_batches(frame)))


def encode_csv_batches(frame: pd.DataFrame) -> Iterator[bytes]:
    """Yield the content that `write_cases` writes, in batches of complete lines."""
    row_count, column_count = frame.shape
    empty_cell = '""' if column_count == 1 else ""  # Readers skip blank lines.
    batch_row_count = _BATCH_CELLS // (column_count + 1) + 1
    header = ",".join(map(_format_cell, frame.columns))
    yield (header + "\n").encode(errors="backslashreplace")
    arrays = [column.array for _, column in drop_frame_attrs(frame).items()]
    for start in range(0, row_count, batch_row_count):
        batch = [array[start : start + batch_row_count] for array in arrays] if row_count > batch_row_count else arrays
        formatted_columns = [_format_column(array, empty_cell) for array in batch]
        lines = map(",".join, zip(*formatted_columns, strict=True))
        yield ("\n".join(lines) + "\n").encode(errors="backslashreplace")


def _format_column(column: Any, empty_cell: str) -> list[str]:
    """Format each cell of a pandas array. Where possible, each distinct value is formatted only once."""
    dtype_name = column.dtype.name
    if dtype_name == "category" and len(column.categories) <= len(column):
        codes = column.codes
        values = column.categories
    elif dtype_name in ("object", "str", "string"):
        # Factorization would merge True with 1, and would fail on an unhashable value.
        is_observed = ~column.isna()
        codes = np.where(is_observed, np.cumsum(is_observed) - 1, -1)
        values = column[is_observed]
    elif dtype_name.lower() in ("float32", "float64"):
        return _format_floats(column.to_numpy(dtype_name.lower(), na_value=np.nan), empty_cell)
    else:
        codes, values = column.factorize()
    texts = _format_values(np.asarray(values.astype(object)).tolist(), empty_cell)
    cells: list[str] = np.array([*texts, empty_cell], object)[codes].tolist()  # The code -1 selects `empty_cell`.
    return cells


def _format_floats(values: Any, empty_cell: str) -> list[str]:
    import orjson

    texts = orjson.dumps(np.ascontiguousarray(values), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].decode().split(",")
    for index in np.flatnonzero(~np.isfinite(values)).tolist():
        texts[index] = empty_cell if np.isnan(values[index]) else str(values[index])
    return texts


def _format_values(values: list[Any], empty_cell: str) -> list[str]:
    texts = list(map(str, values))
    if not _CELL_TO_ESCAPE.search("\0".join(["", *texts, ""])):
        return texts
    return [_format_cell(value) or empty_cell for value in values]


def _format_cell(value: object) -> str:
    text = f"'{value}" if isinstance(value, str) and SPREADSHEET_FORMULA.match(value) else str(value)
    if _CHARACTER_TO_QUOTE.search(text):
        return '"' + text.replace('"', '""') + '"'
    return text
