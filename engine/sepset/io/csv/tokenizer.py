"""Parsing of a large rectangular CSV file by kernels on threads, which creates no Python object for each cell."""

import csv
from collections.abc import Iterator, Sequence, Set
from itertools import accumulate, pairwise

import numpy as np

from sepset.io.csv.bulk_labels import RawCells, encode_raw_cells
from sepset.io.csv.labels import EncodedColumn
from sepset.runtime.resources import get_usable_cpu_count
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.typing import Codes, Indices
from sepset_kernels.byte_spans import WORD_BYTES
from sepset_kernels.csv_cells import CellTable, factorize_cells, measure_cells, transpose_cells

_CHUNK_BYTES = 1 << 18  # a chunk is transposed in the L2 cache
_BLOCK_BYTES = 1 << 11  # the offsets of a block's delimiters fit in the L1 cache
_MAX_OFFSET = np.iinfo(np.int32).max
_INITIAL_CAPACITY = 1 << 10
"""The distinct cells of the first hash table, which fits in the cache. The second has room for all cells."""
_MIN_PARALLEL_ROWS = 1 << 12  # a shorter column takes mostly Python's time


def encode_columns(
    content: bytes, start: int, separator: str, column_markers: Sequence[Set[str]], decimal: str
) -> list[EncodedColumn] | None:
    """Return the columns of the lines from the offset `start` on, given each column's markers of missing values.

    The result is None if a line does not have a cell for each column, or has a quoted line feed or an invalid quote.
    """
    column_count = len(column_markers)
    if not content.endswith(b"\n"):
        start = start if start < len(content) else start + 1  # the header is the only line
        content += b"\n"
    with ThreadPool(get_usable_cpu_count(), column_count) as pool:
        table = _split_cells(content, start, separator, column_count, pool)
        if table is None:
            return None

        def read_column(column_index: int) -> EncodedColumn:
            codes, spans = _factorize_column(table, column_index)
            return encode_raw_cells(
                codes, RawCells(table.content, spans, separator), column_markers[column_index], decimal
            )

        map_columns = pool.map if table.cell_lengths.shape[1] >= _MIN_PARALLEL_ROWS else map
        columns = []
        try:
            for column in map_columns(read_column, range(column_count)):
                columns.append(column)
                pool.advance(1)
        except csv.Error:
            return None
    return columns


def _split_cells(content: bytes, start: int, separator: str, column_count: int, pool: ThreadPool) -> CellTable | None:
    byte_values = np.frombuffer(content, np.uint8)
    chunk_bounds = list(_generate_chunk_bounds(content, start))
    chunks = [byte_values[chunk_start:chunk_stop] for chunk_start, chunk_stop in pairwise(chunk_bounds)]
    chunk_rows = [0, *accumulate(int(np.count_nonzero(chunk == ord("\n"))) for chunk in chunks)]
    row_count = chunk_rows[-1]
    if row_count * column_count > len(content) or max([row_count, *map(len, chunks)]) > _MAX_OFFSET:
        return None
    table = CellTable(
        np.empty(len(content) + len(chunks) * WORD_BYTES, np.uint8),
        np.array(chunk_rows, np.int64),
        np.empty((len(chunks), column_count), np.int64),
        np.empty((column_count, row_count), np.int32),
    )
    is_delimiter = np.zeros(256, np.bool_)
    is_delimiter[[ord(separator), ord("\n"), ord('"')]] = True

    def split_chunk(index: int) -> bool:
        scratch = np.empty(_BLOCK_BYTES, np.int64)
        row_starts = np.empty(chunk_rows[index + 1] - chunk_rows[index], np.int64)
        if not measure_cells(chunks[index], is_delimiter, scratch, chunk_rows[index], row_starts, table.cell_lengths):
            return False
        transpose_cells(chunks[index], row_starts, index, chunk_bounds[index] + index * WORD_BYTES, table)
        return True

    return table if all(pool.map(split_chunk, range(len(chunks)))) else None


def _generate_chunk_bounds(content: bytes, start: int) -> Iterator[int]:
    """Yield the offsets that divide `content[start:]` into chunks of complete lines."""
    while start < len(content):
        yield start
        start = content.find(b"\n", min(start + _CHUNK_BYTES, len(content) - 1)) + 1
    yield len(content)


def _factorize_column(table: CellTable, column_index: int) -> tuple[Codes, Indices]:
    """Return the code of each cell of a column, and the (distinct_count, 2) span of each code."""
    row_count = table.cell_lengths.shape[1]
    codes = np.empty(row_count, np.int32)
    capacity = min(_INITIAL_CAPACITY, row_count)
    while True:
        slots = np.zeros(1 << (2 * capacity).bit_length(), np.int32)
        spans = np.empty((capacity, 2), np.int64)
        distinct_count = factorize_cells(table, column_index, slots, np.empty(capacity, np.uint64), spans, codes)
        if distinct_count >= 0:
            return codes, spans[:distinct_count]
        capacity = row_count
