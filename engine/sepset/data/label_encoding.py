"""Factorizing a column into integer codes, with fast paths that avoid hashing every cell."""

from typing import Any

import numpy as np

from sepset.errors import EvidenceError
from sepset.utils.names import to_canonical_form
from sepset.utils.typing import Flags, Indices, Label

MAX_LABELS = 10_000
"""The maximum number of labels that are inferred from one column."""
_MIN_FAST_PATH_CELL_COUNT = 1 << 12
"""For a shorter column, the setup of a fast path takes longer than it saves."""
_SAMPLE_CELL_COUNT = 1 << 10
"""The number of leading cells from which the number of distinct objects in a column is estimated."""
_INT8_MIN = -128
_INT8_MAX = 127
_WORD_BYTES = 8
"""The size of a 64-bit Arrow offset, and of the loads with which the string kernel reads its buffer."""


def standardize_column(series: Any) -> Any:
    """Return `series` with a dtype in which `isna` finds every missing value, and `categories` exists if it has any.

    Arrow and nullable float columns can hold NaN beside null, so they become NumPy floats.
    """
    dtype = series.dtype
    if isinstance(dtype, np.dtype) or hasattr(dtype, "categories"):
        return series
    import pandas as pd

    if dtype.kind == "f":
        values = series.to_numpy(getattr(dtype, "numpy_dtype", np.float64), na_value=np.nan)
    elif hasattr(getattr(dtype, "pyarrow_dtype", None), "index_type"):  # an Arrow dictionary
        values = _convert_dictionary(series.array.__arrow_array__().combine_chunks())
    else:
        return series
    return pd.Series(values, series.index, name=series.name, copy=False)


def _convert_dictionary(array: Any) -> Any:
    """Return an Arrow dictionary array as a `Categorical`. Arrow's own conversion drops time zones."""
    import pandas as pd

    value_codes, categories = pd.factorize(array.dictionary.to_pandas())
    indices = array.indices.cast("int64").fill_null(-1).to_numpy()
    return pd.Categorical.from_codes(np.append(value_codes, -1)[indices], categories, ordered=array.type.ordered)


def factorize_column(cells: Any, column_name: object) -> tuple[Any, Any]:
    """Return the code of each cell of a pandas array, with -1 for missing values, and the value of each code.

    Raises
    ------
    EvidenceError
        If a cell is not hashable.
    """
    storage = getattr(cells.dtype, "storage", None)
    try:
        result = None
        if len(cells) >= _MIN_FAST_PATH_CELL_COUNT:
            if storage == "python" or type(cells).__name__ == "NumpyExtensionArray":
                array = np.asarray(cells)
                result = _factorize_objects(array) if array.dtype == object else _factorize_small_integers(array)
            elif storage == "pyarrow":
                result = _factorize_arrow_strings(cells)
        return cells.factorize() if result is None else result
    except TypeError as error:
        raise EvidenceError(f"Each cell of the column {column_name!r} must be one label: {error}.") from None


def remap_codes(codes: Any, lookup: Any) -> Any:
    """Return `lookup[codes]`, for codes of -1 or more.

    Long int8 arrays use `bytearray.translate`, because NumPy would first convert each code to a 64-bit index.
    """
    is_long_int8_array = codes.dtype == np.int8 and codes.size >= _MIN_FAST_PATH_CELL_COUNT
    if not is_long_int8_array or lookup.size > _INT8_MAX + 1 or lookup.max() > _INT8_MAX:
        return lookup.take(codes)
    return np.frombuffer(bytearray(codes).translate(build_byte_table(lookup).tobytes()), np.int8)


def build_byte_table(lookup: Any) -> Any:
    """Return the value of `lookup` at each int8 code of -1 or more, indexed by the code's unsigned byte."""
    byte_table = np.zeros(256, np.int8)
    byte_table[: lookup.size] = lookup
    byte_table[-1] = lookup[-1]  # the code -1 is the byte 255
    return byte_table


def factorize_strings(buffer: bytes | memoryview, offsets: Indices, is_missing: Flags) -> tuple[Any, list[int]] | None:
    """Factorize strings that are concatenated in `buffer`, as in Arrow.

    Parameters
    ----------
    buffer : bytes
        The bytes of all strings.
    offsets : array of shape (cell_count + 1,)
        The start of each string, and the end of the last. It is made read-only.
    is_missing : array of shape (cell_count,), or (0,) if no value is missing
        Whether each cell is a missing value.

    Returns
    -------
    tuple or None
        The int8 code of each cell, and the index of the first cell with each code. None if there are too many distinct
        strings, or if `buffer` is too short for the kernel.
    """
    from sepset_kernels.string_encoding import MAX_DISTINCT_STRINGS, SLOT_COUNT, SLOT_DTYPE, encode_strings

    slots = np.zeros(SLOT_COUNT, SLOT_DTYPE)
    slots["length"] = -1
    representative_indices = np.empty(MAX_DISTINCT_STRINGS, np.int64)
    codes = np.empty(offsets.size - 1, np.int8)
    offsets.flags.writeable = False  # numba would compile again for a writable array
    if len(buffer) < _WORD_BYTES:
        return None
    byte_array = np.frombuffer(buffer, np.uint8)
    distinct_count = encode_strings(byte_array, offsets, is_missing, slots, representative_indices, codes)
    if distinct_count < 0:
        return None
    return codes, representative_indices[:distinct_count].tolist()


def _factorize_arrow_strings(cells: Any) -> tuple[Any, Any] | None:
    """Factorize an Arrow-backed column from its buffers, or return None unless it has few distinct strings."""
    chunked_array = cells.__arrow_array__()
    type_name = str(chunked_array.type)
    if type_name not in ("string", "large_string"):
        return None
    if type_name == "string":
        chunked_array = chunked_array.cast("large_string")  # which has 64-bit offsets
    array = chunked_array.chunk(0) if chunked_array.num_chunks == 1 else chunked_array.combine_chunks()
    _, offset_buffer, data_buffer = (memoryview(buffer or b"").toreadonly() for buffer in array.buffers())
    offsets = np.frombuffer(offset_buffer, np.int64, len(cells) + 1, _WORD_BYTES * array.offset)
    is_missing = np.array(cells.isna() if array.null_count else (), np.bool_)
    result = factorize_strings(data_buffer, offsets, is_missing)
    if result is None:
        return None
    codes, representative_indices = result
    return codes, np.array([array[index].as_py() for index in representative_indices], object)


def _factorize_objects(cells: Any) -> tuple[Any, Any]:
    """Factorize an object array by address and then by value, since its cells usually share a few objects."""
    import pandas as pd

    cells = np.ascontiguousarray(cells)
    addresses = np.frombuffer(cells.data, np.intp)
    if pd.unique(addresses[:_SAMPLE_CELL_COUNT]).size > _SAMPLE_CELL_COUNT // 4:
        return pd.factorize(cells)
    address_codes, distinct_addresses = pd.factorize(addresses, size_hint=_SAMPLE_CELL_COUNT)
    representative_indices = np.empty(distinct_addresses.size, np.intp)
    representative_indices[address_codes] = np.arange(address_codes.size)
    value_codes, distinct_values = pd.factorize(cells[representative_indices])
    code_dtype = np.min_scalar_type(-value_codes.size)
    return value_codes.astype(code_dtype).take(address_codes), distinct_values


def _factorize_small_integers(cells: Any) -> tuple[Any, Any] | None:
    """Factorize a numeric array by subtracting its minimum, or return None unless it holds integers that fit int8."""
    if cells.dtype.kind not in "iuf":
        return None
    min_value = np.fmin.reduce(cells).item()
    max_value = np.fmax.reduce(cells).item()
    if not (_INT8_MIN <= min_value <= max_value < _INT8_MAX and max_value - min_value < _INT8_MAX):
        return None
    with np.errstate(invalid="ignore"):
        codes = cells.astype(np.int8)
    is_missing = np.isnan(cells) if cells.dtype.kind == "f" else None
    if is_missing is not None and not np.all((codes == cells) | is_missing):
        return None
    codes -= np.int8(min_value)
    if is_missing is not None:
        codes |= -is_missing.view(np.int8)  # sets all bits of a missing value, which gives -1
    # The extra last entry absorbs the code -1. A prefix of the column usually contains every value already.
    is_used = np.zeros(int(max_value - min_value) + 2, np.bool_)
    is_used[codes[:_MIN_FAST_PATH_CELL_COUNT]] = True
    if not is_used[:-1].all():
        is_used[codes] = True
    if not is_used[:-1].all():
        consecutive_codes = np.append(is_used[:-1].cumsum() - 1, -1).astype(np.int8)
        codes = consecutive_codes.take(codes)
    distinct_values = np.flatnonzero(is_used[:-1]) + int(min_value)
    return codes, distinct_values.astype(cells.dtype)


def get_label_sort_key(label: Label) -> tuple[bool, str | float, str]:
    """Return a key that sorts numeric labels by value, followed by the others in alphabetical order."""
    canonical_form = to_canonical_form(label)
    return isinstance(canonical_form, str), canonical_form, str(label)
