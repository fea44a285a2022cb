"""The encoding of a long column by kernels that release the GIL, with a hash table of the cells seen so far."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sepset_kernels.cell_lookup import WORD_LENGTH, look_up_strings, look_up_words
from sepset_kernels.string_encoding import MAX_DISTINCT_STRINGS, SLOT_COUNT, SLOT_DTYPE

type CellMatcher = Callable[[Any], int | None]
"""Returns the state code of a cell's value, -1 for a missing value, or None if it has neither."""

_MAX_SEGMENT_ROW_COUNT = 1 << 16  # bounds the temporary arrays
_SAMPLE_CELL_COUNT = 1 << 10  # of leading cells, from which the number of distinct objects is estimated
_MAX_SAMPLE_OBJECT_COUNT = 64
_NO_BYTES = np.frombuffer(b"", np.uint8)


class _Segment(NamedTuple):
    """Consecutive cells of a column, in read-only arrays."""

    row_count: int
    values: NDArray[Any]
    """(row_count,) numbers or objects, or the (row_count + 1,) offsets of strings."""
    validity: NDArray[np.uint8] = _NO_BYTES
    """The bitmap that `sepset_kernels.cell_lookup` describes."""
    validity_offset: int = 0
    string_buffer: NDArray[np.uint8] | None = None


class _HashTable(NamedTuple):
    """An immutable table, so that threads need no lock. A key that a concurrent insertion loses is inserted again."""

    slots: NDArray[Any]
    key_buffer: NDArray[np.uint8]
    key_count: int


class CellDictionary:
    """The state codes of one column's distinct cells. Numbers are identified by their bits, and objects by address."""

    def __init__(self, iter_segments: Callable[[range], Iterator[_Segment]], match_cell: CellMatcher) -> None:
        self._iter_segments = iter_segments
        self._match_cell = match_cell
        slots = np.zeros(SLOT_COUNT, SLOT_DTYPE)
        slots["length"] = -1
        self._table = _HashTable(slots, _NO_BYTES, 0)

    def encode_rows(self, rows: range, out: NDArray[np.int8]) -> bool:
        """Write the state codes of `rows`. Return False if a cell has none, or if there are too many distinct cells."""
        start = 0
        for segment in self._iter_segments(rows):
            segment_codes = out[start : start + segment.row_count]
            encode_segment = self._encode_words if segment.string_buffer is None else self._encode_strings
            if not encode_segment(segment, segment_codes):
                return False
            start += segment.row_count
        return True

    def _encode_words(self, segment: _Segment, out: NDArray[np.int8]) -> bool:
        values = segment.values
        if values.itemsize != WORD_LENGTH:
            values = values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
        words = np.frombuffer(np.ascontiguousarray(values).data.toreadonly(), np.uint64)
        cell_index = 0
        while True:
            table = self._table
            cell_index, slot_index = look_up_words(
                words, segment.validity, segment.validity_offset, table.slots, cell_index, out
            )
            if cell_index == out.size:
                return True
            key = words.item(cell_index).to_bytes(WORD_LENGTH, "little")
            if not self._insert_key(table, slot_index, key, segment.values.item(cell_index)):
                return False

    def _encode_strings(self, segment: _Segment, out: NDArray[np.int8]) -> bool:
        buffer = segment.string_buffer
        assert buffer is not None
        offsets = segment.values.astype(np.int64, copy=False)
        offsets.flags.writeable = False  # numba would compile again for a writable array
        cell_index = 0
        while True:
            table = self._table
            cell_index, slot_index = look_up_strings(
                buffer,
                offsets,
                segment.validity,
                segment.validity_offset,
                table.slots,
                table.key_buffer,
                cell_index,
                out,
            )
            if cell_index == out.size:
                return True
            key = buffer[offsets[cell_index] : offsets[cell_index + 1]].tobytes()
            if not self._insert_key(table, slot_index, key, key.decode()):
                return False

    def _insert_key(self, table: _HashTable, slot_index: int, key: bytes, cell: Any) -> bool:
        """Replace the table by a copy of `table` that has `key`, and return whether that was possible."""
        code = self._match_cell(cell) if table.key_count < MAX_DISTINCT_STRINGS else None
        if code is None:
            return False
        slots = table.slots.view(np.uint8).copy().view(SLOT_DTYPE)  # faster than a copy field by field
        slot = slots[slot_index]
        slot["prefix"] = int.from_bytes(key[:WORD_LENGTH], "little")
        slot["start"] = table.key_buffer.size
        slot["length"] = len(key)
        slot["code"] = code
        key_buffer = np.frombuffer(table.key_buffer.tobytes() + key, np.uint8)
        self._table = _HashTable(slots, key_buffer, table.key_count + 1)
        return True


def create_cell_dictionary(cells: Any, match_cell: CellMatcher) -> CellDictionary | None:
    """Return a dictionary for a pandas array that is not categorical, or None if its storage is not supported."""
    import pandas as pd

    storage = getattr(cells.dtype, "storage", None)
    if storage == "pyarrow":
        chunks = [_read_arrow_chunk(chunk) for chunk in cells.__arrow_array__().chunks if len(chunk)]
        if any(chunk is None for chunk in chunks):
            return None
        return CellDictionary(_ChunkedColumn([chunk for chunk in chunks if chunk]).iter_segments, match_cell)
    if storage == "python" or type(cells) is pd.arrays.NumpyExtensionArray:
        segment = _Segment(len(cells), np.asarray(cells))
    elif isinstance(cells, pd.arrays.IntegerArray | pd.arrays.BooleanArray):
        validity = np.packbits(~cells.isna(), bitorder="little")
        validity.flags.writeable = False
        segment = _Segment(len(cells), cells._data, validity)  # type: ignore[union-attr]
    else:
        return None
    if not _has_word_keys(segment.values):
        return None
    return CellDictionary(_ChunkedColumn([segment]).iter_segments, match_cell)


def compile_string_lookup() -> None:
    """Compile the kernel for Arrow's strings, without needing pyarrow."""
    segment = _Segment(1, np.array([0, WORD_LENGTH]), string_buffer=np.frombuffer(bytes(WORD_LENGTH), np.uint8))
    CellDictionary(_ChunkedColumn([segment]).iter_segments, len).encode_rows(range(1), np.empty(1, np.int8))


class _ChunkedColumn:
    """A column whose cells are stored in several segments."""

    def __init__(self, chunks: list[_Segment]) -> None:
        self._chunks = chunks
        self._chunk_starts = list(accumulate((chunk.row_count for chunk in chunks), initial=0))

    def iter_segments(self, rows: range) -> Iterator[_Segment]:
        first_row = rows.start
        while first_row < rows.stop:
            chunk_index = bisect_right(self._chunk_starts, first_row) - 1
            chunk = self._chunks[chunk_index]
            start = first_row - self._chunk_starts[chunk_index]
            row_count = min(chunk.row_count - start, rows.stop - first_row, _MAX_SEGMENT_ROW_COUNT)
            values = chunk.values[start : start + row_count + (chunk.string_buffer is not None)]
            yield _Segment(row_count, values, chunk.validity, chunk.validity_offset + start, chunk.string_buffer)
            first_row += row_count


def _has_word_keys(values: NDArray[Any]) -> bool:
    """Return whether `values` has numbers of at most 64 bits, or objects of which few are distinct."""
    if values.dtype != object:
        return values.dtype.kind in "biuf" and values.itemsize <= WORD_LENGTH
    distinct_addresses = set(map(id, values[:_SAMPLE_CELL_COUNT]))
    return values.itemsize == WORD_LENGTH and len(distinct_addresses) <= _MAX_SAMPLE_OBJECT_COUNT


def _read_arrow_chunk(array: Any) -> _Segment | None:
    """Return views of the buffers of an Arrow array of strings or integers, or None for any other."""
    pa = import_module("pyarrow")
    is_large_string = pa.types.is_large_string(array.type)
    is_string = is_large_string or pa.types.is_string(array.type)
    if not (is_string or pa.types.is_integer(array.type)):
        return None
    buffers = [np.frombuffer(memoryview(buffer or b"").toreadonly(), np.uint8) for buffer in array.buffers()]
    validity = buffers[0] if array.null_count else _NO_BYTES
    if not is_string:
        dtype = np.dtype(array.type.to_pandas_dtype())
        values = np.frombuffer(buffers[1], dtype, len(array), dtype.itemsize * array.offset)
        return _Segment(len(array), values, validity, array.offset)
    dtype = np.dtype(np.int64 if is_large_string else np.int32)
    offsets = np.frombuffer(buffers[1], dtype, len(array) + 1, dtype.itemsize * array.offset)
    string_buffer = buffers[2]
    if string_buffer.size < WORD_LENGTH:  # the kernel loads whole words
        string_buffer = np.frombuffer(string_buffer.tobytes().ljust(WORD_LENGTH), np.uint8)
    return _Segment(len(array), offsets, validity, array.offset, string_buffer)
