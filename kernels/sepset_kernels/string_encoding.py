"""Dictionary encoding of a column with few distinct strings, by a hash table with linear probing.

The strings are concatenated in one buffer, as in Arrow.
"""

import numpy as np
from numpy.typing import NDArray

from sepset_kernels.jit import Flags, Indices, Records, create_record_dtype, get_pointer, kernel, llvm_inline

SLOT_DTYPE = create_record_dtype(prefix=np.uint64, start=np.int64, length=np.int64, code=np.int64)
"""A slot of the hash table: a string's first eight bytes, its range in the buffer, and its code.

An empty slot has the length -1.
"""
_HASH_BIT_COUNT = 11
SLOT_COUNT = 1 << _HASH_BIT_COUNT
"""The table is at most one sixteenth full, so most strings are in the first slot that is probed."""
MAX_DISTINCT_STRINGS = 127
"""The codes must fit in int8."""
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""2**64 divided by the golden ratio, for Fibonacci hashing."""


@kernel(interpretable=True)
def encode_strings(
    buffer: NDArray[np.uint8],
    offsets: Indices,
    is_missing: Flags,
    slots: Records,
    representative_indices: Indices,
    out: NDArray[np.int8],
) -> int:
    """Write the code of each string, and return the number of distinct strings, or -1 if there are too many.

    buffer: (byte_count,), with at least 8 bytes. offsets: (cell_count + 1,), the start of each string.
    is_missing: (cell_count,), or (0,) if no value is missing. slots: (SLOT_COUNT,), initially empty; written.
    representative_indices: (MAX_DISTINCT_STRINGS,), written with the first cell of each code.
    out: (cell_count,), written, with -1 for missing values.
    """
    distinct_count = 0
    # With the literal 0 as the first index, numba would compile the helper a second time.
    cell_index = _encode_short_strings(buffer, offsets, is_missing, slots, out.size - out.size, out)
    while cell_index < out.size:
        start = offsets[cell_index]
        length = offsets[cell_index + 1] - offsets[cell_index]
        out[cell_index] = -1
        if not (is_missing.size and is_missing[cell_index]):
            slot = slots[find_slot(buffer, start, length, slots, buffer)]
            if slot.length < 0:
                if distinct_count == MAX_DISTINCT_STRINGS:
                    return -1
                slot.prefix = _load_prefix(buffer, start, length)
                slot.start = start
                slot.length = length
                slot.code = distinct_count
                representative_indices[distinct_count] = cell_index
                distinct_count += 1
            out[cell_index] = slot.code
        cell_index = _encode_short_strings(buffer, offsets, is_missing, slots, cell_index + 1, out)
    return distinct_count


@llvm_inline
def _encode_short_strings(
    buffer: NDArray[np.uint8],
    offsets: Indices,
    is_missing: Flags,
    slots: Records,
    first_index: int,
    out: NDArray[np.int8],
) -> int:
    """Encode cells from `first_index` while they have at most 8 bytes and are in the first slot that is probed.

    Returns the index of the first cell that it did not encode. The shapes are those of `encode_strings`, and only
    `out` is written.
    """
    offset_pointer = get_pointer(offsets, 0)
    code_pointer = get_pointer(out, 0)
    for cell_index in range(first_index, out.size):
        start = offset_pointer[cell_index]
        length = offset_pointer[cell_index + 1] - offset_pointer[cell_index]
        if length > 8 or start + 8 > buffer.size:
            return cell_index
        prefix = load_word(buffer, start) & build_byte_mask(length)
        slot = slots[hash_word(prefix, length)]
        if is_missing.size and is_missing[cell_index]:
            code_pointer[cell_index] = -1
        elif slot.prefix == prefix and slot.length == length:
            code_pointer[cell_index] = slot.code
        else:
            return cell_index
    return out.size


@llvm_inline
def find_slot(buffer: NDArray[np.uint8], start: int, length: int, slots: Records, key_buffer: NDArray[np.uint8]) -> int:
    """Return the index of the slot that holds a string, or else of the empty slot in which to insert it.

    buffer: (byte_count,). slots: (SLOT_COUNT,). key_buffer: (key_byte_count,), which the slots' ranges refer to.
    """
    prefix = _load_prefix(buffer, start, length)
    suffix_length = length - 8
    # The hash of a long string also covers its last eight bytes.
    hash_input = prefix + (load_word(buffer, start + suffix_length) << np.uint64(1)) if suffix_length > 0 else prefix
    slot_index = np.int64(hash_word(hash_input, length))
    while slots[slot_index].length >= 0:
        slot = slots[slot_index]
        if slot.prefix == prefix and slot.length == length:
            word_offset = suffix_length  # compare eight bytes at a time, backward from the end
            while word_offset > 0:
                if load_word(buffer, start + word_offset) != load_word(key_buffer, slot.start + word_offset):
                    break
                word_offset -= 8
            if word_offset <= 0:
                break
        slot_index = (slot_index + 1) % SLOT_COUNT
    return int(slot_index)


@llvm_inline
def _load_prefix(buffer: NDArray[np.uint8], start: int, length: int) -> np.uint64:
    """Return up to the first eight bytes of a string, without reading past the end of `buffer`: (byte_count,)."""
    overrun_bytes = max(start + 8 - buffer.size, 0)
    half_shift = np.uint64(4 * overrun_bytes)
    return load_word(buffer, start - overrun_bytes) >> half_shift >> half_shift & build_byte_mask(min(length, 8))


@llvm_inline
def load_word(buffer: NDArray[np.uint8], start: int) -> np.uint64:
    """Return eight bytes of `buffer`: (byte_count,), as a little-endian integer. It compiles to one load."""
    byte_pointer = get_pointer(buffer, start)
    word = np.uint64(0)
    for i in range(8):
        word |= np.uint64(byte_pointer[i]) << np.uint64(8 * i)
    return word


@llvm_inline
def build_byte_mask(byte_count: int) -> np.uint64:
    """Return the mask of the lowest `byte_count` bytes. It shifts twice, since a shift by 64 bits is undefined."""
    half_shift = np.uint64(4 * byte_count)
    return ~(~np.uint64(0) << half_shift << half_shift)


@llvm_inline
def hash_word(word: np.uint64, length: int) -> np.uint64:
    """Return the first slot to probe for a key of `length` bytes, from a `word` of those bytes."""
    return (word + np.uint64(length)) * _HASH_MULTIPLIER >> np.uint64(64 - _HASH_BIT_COUNT)
