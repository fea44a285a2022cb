"""The cells of a CSV file: their positions, their dictionary encoding, and the sort keys of their labels.

`content`, of shape (byte_count,), is UTF-8 text without zero bytes. After `transpose_cells`, it is that kernel's
output, which has the padding that `byte_spans` needs.
"""

from typing import NamedTuple

import numpy as np

from sepset_kernels.byte_spans import (
    WORD_BYTES,
    Bytes,
    are_spans_equal,
    copy_words,
    hash_span,
    load_word,
    parse_decimal,
)
from sepset_kernels.jit import Bits, Codes, Flags, Floats, Indices, get_pointer, helper, kernel

NUMBER_LABEL = 0
"""A number that `parse_decimal` converts."""
WORD_LABEL = 1
"""Printable ASCII text that is not a number."""
IRREGULAR_LABEL = 2
"""Any other cell. It may be empty, or need unquoting or normalization."""

_LINE_FEED = ord("\n")
_QUOTE = ord('"')
_APOSTROPHE = ord("'")
_SPACE = ord(" ")
_TILDE = ord("~")
_POINT = ord(".")
_COMMA = ord(",")
_UPPERCASE_A = ord("A")
_UPPERCASE_Z = ord("Z")
_LOWERCASE_E = ord("e")
_LOWERCASE_BIT = 0x20


class CellTable(NamedTuple):
    """The cells of a file without their delimiters. Within each chunk of lines, they are in column-major order.

    A pass over one column of the file itself would miss the cache at every cell.
    """

    content: Bytes
    chunk_rows: Indices
    """(chunk_count + 1,): the first row of each chunk."""
    column_starts: Indices
    """(chunk_count, column_count): the offset in `content` of each column's first cell in each chunk."""
    cell_lengths: Codes
    """(column_count, row_count)."""


@kernel
def measure_cells(
    content: Bytes, is_delimiter: Flags, scratch: Indices, first_row: int, row_starts: Indices, cell_lengths: Codes
) -> bool:
    """Measure the cells of the complete lines in `content`, and return whether each line has one for each column.

    is_delimiter: (256,), True for the separator, the line feed and the quotation mark. scratch: (block_size,).
    row_starts: (line_count,), written. cell_lengths: (column_count, row_count), written from `first_row` on.
    """
    last_column = len(cell_lengths) - 1
    delimiter_offsets = get_pointer(scratch, 0)
    text = get_pointer(content, 0)
    line = 0
    column = 0
    line_start = 0
    cell_start = 0
    is_quoted = False
    for block_start in range(0, content.size, scratch.size):
        delimiter_count = 0
        for offset in range(block_start, min(block_start + scratch.size, content.size)):  # it needs no branch
            delimiter_offsets[delimiter_count] = offset
            delimiter_count += is_delimiter[text[offset]]
        for i in range(delimiter_count):
            offset = delimiter_offsets[i]
            is_line_end = text[offset] == _LINE_FEED
            if text[offset] == _QUOTE:
                is_quoted = not is_quoted
            elif is_quoted:
                if is_line_end:
                    return False
            elif is_line_end != (column == last_column):
                return False
            else:
                cell_lengths[column, first_row + line] = offset - cell_start
                cell_start = offset + 1
                column += 1
                if is_line_end:
                    row_starts[line] = line_start
                    line_start = cell_start
                    line += 1
                    column = 0
    return True


@kernel
def transpose_cells(content: Bytes, row_starts: Indices, chunk: int, out_start: int, out: CellTable) -> None:
    """Copy the cells of a chunk to `out.content` from `out_start` on, and write the chunk's `column_starts`.

    content, row_starts: as in `measure_cells`. `row_starts` is overwritten. So are `WORD_BYTES` bytes after the cells.
    """
    out_offset = out_start
    for column in range(len(out.cell_lengths)):
        out.column_starts[chunk, column] = out_offset
        lengths = get_pointer(out.cell_lengths, column * out.cell_lengths.shape[1] + out.chunk_rows[chunk])
        for line in range(row_starts.size):
            start = row_starts[line]
            if start + lengths[line] + WORD_BYTES <= content.size:
                copy_words(content, start, lengths[line], out.content, out_offset)
            else:
                for i in range(lengths[line]):
                    out.content[out_offset + i] = content[start + i]
            row_starts[line] = start + lengths[line] + 1
            out_offset += lengths[line]


@kernel
def factorize_cells(table: CellTable, column: int, slots: Codes, hashes: Bits, spans: Indices, out: Codes) -> int:
    """Write the code of each cell of `column`, and return the number of distinct cells, or -1 if `spans` is too short.

    slots: a hash table with linear probing, initially 0, which holds codes plus 1. Its size is a power of 2 that
    exceeds `capacity`. hashes: (capacity,), spans: (capacity, 2), written for each code. out: (row_count,).
    """
    content = table.content
    slot_mask = np.uint64(slots.size - 1)
    distinct_count = 0
    next_chunk = 0
    next_start = 0
    for row in range(out.size):
        if row == table.chunk_rows[next_chunk]:
            next_start = table.column_starts[next_chunk, column]
            next_chunk += 1
        start = next_start
        length = table.cell_lengths[column, row]
        next_start += length
        cell_hash = hash_span(content, start, length)
        slot = cell_hash >> np.uint64(32) & slot_mask
        code = slots[slot] - 1
        while code >= 0:
            is_candidate = hashes[code] == cell_hash and spans[code, 1] == length
            if is_candidate and (
                length <= WORD_BYTES or are_spans_equal(content, start, content, spans[code, 0], length)
            ):
                break
            slot = (slot + np.uint64(1)) & slot_mask
            code = slots[slot] - 1
        if code < 0:
            if distinct_count == hashes.size:
                return -1
            code = distinct_count
            distinct_count += 1
            slots[slot] = distinct_count
            hashes[code] = cell_hash
            spans[code, 0] = start
            spans[code, 1] = length
        out[row] = code
    return distinct_count


@kernel
def classify_labels(
    content: Bytes,
    spans: Indices,
    decimal_mark: int,
    powers_of_ten: Floats,
    label_spans: Indices,
    kinds: Bytes,
    values: Floats,
) -> None:
    """Write each cell's span without its outer spaces and quotes, the kind of that label, and its value or NaN.

    spans, label_spans: (label_count, 2). powers_of_ten: `POWERS_OF_TEN`. kinds, values: (label_count,).
    """
    text = get_pointer(content, 0)
    for index in range(len(spans)):
        start = spans[index, 0]
        stop = start + spans[index, 1]
        if stop - start >= 2 and text[start] == _QUOTE and text[stop - 1] == _QUOTE:
            start += 1
            stop -= 1
        while start < stop and text[start] == _SPACE:
            start += 1
        while start < stop and text[stop - 1] == _SPACE:
            stop -= 1
        label_spans[index, 0] = start
        label_spans[index, 1] = stop - start
        value, value_stop = parse_decimal(content, start, stop, decimal_mark, powers_of_ten)
        is_number = start < stop and value_stop == stop
        if is_number:
            kinds[index] = IRREGULAR_LABEL if value == np.inf else NUMBER_LABEL
        else:
            kinds[index] = WORD_LABEL if _is_regular_word(content, start, stop, decimal_mark) else IRREGULAR_LABEL
        values[index] = value if is_number else np.nan


@helper
def _is_regular_word(content: Bytes, start: int, stop: int, decimal_mark: int) -> bool:
    """Return whether no normalization can change `content[start:stop]`, which is not a number."""
    text = get_pointer(content, 0)
    is_regular = start < stop and text[start] != _APOSTROPHE
    for offset in range(start, stop):
        is_regular &= (text[offset] >= _SPACE) & (text[offset] <= _TILDE) & (text[offset] != _QUOTE)
    if decimal_mark == _POINT:
        return is_regular
    # With a decimal comma, digits and these marks may be a number with a decimal point or with thousands separators.
    has_mark = False
    for offset in range(start, stop):
        byte = text[offset]
        if byte >= _UPPERCASE_A and byte | _LOWERCASE_BIT != _LOWERCASE_E:
            return is_regular
        has_mark |= (byte == _POINT) | (byte == _COMMA) | (byte == _SPACE)
    return is_regular and not has_mark


@kernel
def fill_word_keys(content: Bytes, spans: Indices, indices: Indices, offset: int, out: Bits) -> None:
    """Write `WORD_BYTES` bytes from `offset` of each span in `spans[indices]`, in lower case, as a big-endian integer.

    spans: (label_count, 2). indices, out: (key_count,).
    """
    for i in range(indices.size):
        start = spans[indices[i], 0] + offset
        length = spans[indices[i], 1] - offset
        word = load_word(content, start, length) if length > 0 else np.uint64(0)
        key = np.uint64(0)
        for byte_index in range(WORD_BYTES):
            byte = np.int64(word >> np.uint64(8 * byte_index)) & 0xFF
            is_uppercase = (byte >= _UPPERCASE_A) & (byte <= _UPPERCASE_Z)
            key = key << np.uint64(8) | np.uint64(byte + is_uppercase * _LOWERCASE_BIT)
        out[i] = key


@kernel
def copy_spans(content: Bytes, starts: Indices, offsets: Indices, out: Bytes) -> None:
    """Copy a span of `content` from each of `starts` that is not negative to `out[offsets[i] : offsets[i + 1]]`.

    The bytes of the other spans are undefined.

    starts: (span_count,). offsets: (span_count + 1,). out: (offsets[-1] + WORD_BYTES,).
    """
    for index in range(starts.size):
        if starts[index] >= 0:
            copy_words(content, starts[index], offsets[index + 1] - offsets[index], out, offsets[index])
