"""Translation of a column's cells to state codes, through read-only tables that threads can share.

The hash tables are those of `string_encoding`. A lookup stops at the first key that its table lacks, and returns that
cell's index and the empty slot for the key. If there is no such key, the index is `out.size`.

validity: (byte_count,), as in Arrow: bit `validity_offset + i` is clear if cell `i` is missing. It is empty if none is.
"""

import numpy as np
from numpy.typing import NDArray

from sepset_kernels.jit import Bits, Indices, Records, get_pointer, kernel, llvm_inline
from sepset_kernels.string_encoding import SLOT_COUNT, build_byte_mask, find_slot, hash_word, load_word

type Bytes = NDArray[np.uint8]

WORD_LENGTH = 8
"""The `length` of a slot whose key is a word."""


@kernel
def translate_bytes(cells: Bytes, table: NDArray[np.int8], out: NDArray[np.int8]) -> None:
    """Write `table[cells]`. cells, out: (cell_count,). table: (256,)."""
    for cell_index in range(out.size):
        out[cell_index] = table[cells[cell_index]]


@kernel
def look_up_words(
    words: Bits, validity: Bytes, validity_offset: int, slots: Records, first_index: int, out: NDArray[np.int8]
) -> tuple[int, int]:
    """Write the code of each 64-bit key from `first_index` on. words, out: (cell_count,). slots: (SLOT_COUNT,)."""
    word_pointer = get_pointer(words, 0)
    code_pointer = get_pointer(out, 0)
    for cell_index in range(first_index, out.size):
        word = word_pointer[cell_index]
        missing_mask = _get_missing_mask(validity, validity_offset + cell_index)
        slot_index = hash_word(word, WORD_LENGTH)
        # One comparison covers a missing value and a match, so that the branch is predictable.
        while (np.int64(slots[slot_index].prefix ^ word) | (slots[slot_index].length ^ WORD_LENGTH)) & ~missing_mask:
            if slots[slot_index].length < 0:
                return cell_index, np.int64(slot_index)  # type: ignore[return-value]
            slot_index = (slot_index + np.uint64(1)) % np.uint64(SLOT_COUNT)
        code_pointer[cell_index] = slots[slot_index].code | missing_mask
    return out.size, 0


@kernel
def look_up_strings(
    buffer: Bytes,
    offsets: Indices,
    validity: Bytes,
    validity_offset: int,
    slots: Records,
    key_buffer: Bytes,
    first_index: int,
    out: NDArray[np.int8],
) -> tuple[int, int]:
    """Write the code of each string from `first_index` on.

    buffer: (byte_count,), with at least 8 bytes. offsets: (cell_count + 1,), the start of each string.
    slots: (SLOT_COUNT,). key_buffer: (key_byte_count,), the strings of the slots. out: (cell_count,).
    """
    offset_pointer = get_pointer(offsets, 0)
    code_pointer = get_pointer(out, 0)
    for cell_index in range(first_index, out.size):
        start = offset_pointer[cell_index]
        length = offset_pointer[cell_index + 1] - start
        missing_mask = _get_missing_mask(validity, validity_offset + cell_index)
        if length <= 8 and start + 8 <= buffer.size:
            prefix = load_word(buffer, start) & build_byte_mask(length)
            slot = slots[hash_word(prefix, length)]
            difference = np.int64(slot.prefix ^ prefix) | (slot.length ^ length)
            if difference & ~missing_mask == 0:
                code_pointer[cell_index] = slot.code | missing_mask
                continue
        code_pointer[cell_index] = -1
        if missing_mask == 0:
            slot_index = find_slot(buffer, start, length, slots, key_buffer)
            if slots[slot_index].length < 0:
                return cell_index, slot_index
            code_pointer[cell_index] = slots[slot_index].code
    return out.size, 0


@llvm_inline
def _get_missing_mask(validity: Bytes, bit_index: int) -> int:
    """Return -1 if a cell is missing, and otherwise 0."""
    if validity.size == 0:
        return 0
    return (get_pointer(validity, bit_index >> 3)[0] >> (bit_index & 7) & 1) - 1  # type: ignore[no-any-return]
