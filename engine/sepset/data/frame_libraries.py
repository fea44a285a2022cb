"""Conversion between pandas and the other DataFrame libraries: polars and PyArrow, which are optional."""

from importlib import import_module
from typing import Any

_FRAME_TYPES = {("polars", "DataFrame"), ("pyarrow", "Table"), ("pyarrow", "RecordBatch")}


def get_library_name(frame: Any) -> str | None:
    """Return "polars" or "pyarrow" for a frame of that library, and None for any other value."""
    for frame_type in type(frame).__mro__:
        library_name = frame_type.__module__.partition(".")[0]
        if (library_name, frame_type.__name__) in _FRAME_TYPES:
            return library_name
    return None


def to_pandas_frame(frame: Any) -> Any:
    """Return a polars or PyArrow frame as a pandas frame, and any other value unchanged."""
    library_name = get_library_name(frame)
    if library_name is None:
        return frame
    table = frame.to_arrow() if library_name == "polars" else frame
    return table.to_pandas(types_mapper=_choose_pandas_dtype, ignore_metadata=True)


def to_library_of(frame: Any, result: Any) -> Any:
    """Return the pandas frame or series `result` in the library of `frame`.

    In polars and PyArrow, column names are strings, and there is no index and no `attrs`.
    """
    library_name = get_library_name(frame)
    if library_name is None:
        return result
    pa = import_module("pyarrow")
    if result.ndim == 2:
        columns = [_to_arrow_column(column) for _, column in result.items()]
        arrow_result = pa.table(columns, names=[str(name) for name in result.columns])
    else:
        arrow_result = _to_arrow_column(result)
    if library_name == "pyarrow":
        return arrow_result
    pl = import_module("polars")
    return pl.DataFrame(arrow_result) if result.ndim == 2 else pl.Series(str(result.name), arrow_result)


def _choose_pandas_dtype(arrow_type: Any) -> Any:
    """Keep integers and bools in Arrow, since the default conversion changes their type if one is null."""
    import pandas as pd

    pa = import_module("pyarrow")
    if pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type):
        return pd.ArrowDtype(arrow_type)
    return None


def _to_arrow_column(series: Any) -> Any:
    pa = import_module("pyarrow")
    column = pa.array(series)
    if pa.types.is_dictionary(column.type):  # polars cannot compare a Categorical with an Enum
        column = column.cast(column.type.value_type)
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
