"""Helpers that hash, compare, copy and parse spans of text. A *span* is a start offset in a buffer, and a length.

They work on words of `WORD_BYTES` bytes, so a buffer needs that many more bytes after the end of any span.
"""

import numpy as np
from numpy.typing import NDArray

from sepset_kernels.jit import Floats, get_pointer, helper, llvm_inline

type Bytes = NDArray[np.uint8]

WORD_BYTES = 8

_MAX_DECIMAL_EXPONENT = 280  # so that no product with a significand leaves the range of normal floats
POWERS_OF_TEN = np.array([f"1e{i}" for i in range(-_MAX_DECIMAL_EXPONENT, _MAX_DECIMAL_EXPONENT + 1)], np.float64)
_MAX_SIGNIFICAND = 10**17  # another digit still fits in an int64
_MAX_WRITTEN_EXPONENT = 10**15  # beyond the length of any text, and far from overflow
_PLUS = ord("+")
_MINUS = ord("-")
_ZERO = ord("0")
_LOWERCASE_E = ord("e")
_UPPERCASE_E = ord("E")
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""2**64 divided by the golden ratio, for Fibonacci hashing."""


@llvm_inline
def copy_words(content: Bytes, start: int, length: int, out: Bytes, out_start: int) -> None:
    """Copy a span of `content` to `out`, and the bytes after it up to a multiple of `WORD_BYTES`."""
    for offset in range(0, length, WORD_BYTES):
        word = load_word(content, start + offset, WORD_BYTES)
        target = get_pointer(out, out_start + offset)
        for i in range(WORD_BYTES):  # it compiles to one store
            target[i] = word >> np.uint64(8 * i)


@llvm_inline
def load_word(content: Bytes, start: int, length: int) -> np.uint64:
    """Return up to `WORD_BYTES` of the `length` bytes from `start`, as a little-endian integer."""
    text = get_pointer(content, start)
    word = np.uint64(0)
    for i in range(WORD_BYTES):  # it compiles to one load
        word |= np.uint64(text[i]) << np.uint64(8 * i)
    half_shift = np.uint64(4 * min(length, WORD_BYTES))  # a single shift by 64 bits would be undefined
    return word & ~(~np.uint64(0) << half_shift << half_shift)


@llvm_inline
def hash_span(content: Bytes, start: int, length: int) -> np.uint64:
    """Return a hash whose upper half is well mixed. Spans of one length up to `WORD_BYTES` never collide."""
    span_hash = np.uint64(0)
    for offset in range(0, length, WORD_BYTES):
        span_hash = (span_hash + load_word(content, start + offset, length - offset)) * _HASH_MULTIPLIER
        span_hash ^= span_hash >> np.uint64(32)
    return span_hash * _HASH_MULTIPLIER


@llvm_inline
def are_spans_equal(content: Bytes, start: int, other_content: Bytes, other_start: int, length: int) -> bool:
    """Return whether two spans of one `length` have the same bytes."""
    differences = np.uint64(0)
    for offset in range(0, length, WORD_BYTES):
        word = load_word(content, start + offset, length - offset)
        differences |= word ^ load_word(other_content, other_start + offset, length - offset)
    return bool(differences == 0)


@helper
def parse_decimal(content: Bytes, start: int, stop: int, decimal_mark: int, powers_of_ten: Floats) -> tuple[float, int]:
    """Return the value of the longest prefix of `content[start:stop]` that is a decimal number, and where that ends.

    The value is within 3 units in the last place, and exact for an integer of up to 15 digits. It is +inf if the
    exponent is extreme, or if no digit follows the decimal mark. `powers_of_ten` is `POWERS_OF_TEN`.
    """
    text = get_pointer(content, 0)
    first_digit_offset = start + ((text[start] == _MINUS) | (text[start] == _PLUS))
    offset = first_digit_offset
    mark_offset = -1
    significand = 0
    exponent = 0
    while offset < stop:
        digit = text[offset] - _ZERO
        if 0 <= digit <= 9:
            if significand < _MAX_SIGNIFICAND:
                significand = 10 * significand + digit
            else:
                exponent += 1
        elif text[offset] == decimal_mark and mark_offset < 0:
            mark_offset = offset
        else:
            break
        offset += 1
    if offset - first_digit_offset <= (mark_offset >= 0):
        return 0.0, start
    ends_with_mark = mark_offset == offset - 1
    exponent -= offset - 1 - mark_offset if mark_offset >= 0 else 0
    if text[offset] == _LOWERCASE_E or text[offset] == _UPPERCASE_E:
        sign = text[offset + 1]
        written_exponent = 0
        for digit_offset in range(offset + 1 + ((sign == _MINUS) | (sign == _PLUS)), stop):
            digit = text[digit_offset] - _ZERO
            if not 0 <= digit <= 9:
                break
            written_exponent = min(10 * written_exponent + digit, _MAX_WRITTEN_EXPONENT)
            offset = digit_offset + 1
        exponent += -written_exponent if sign == _MINUS else written_exponent
    if ends_with_mark or abs(exponent) > _MAX_DECIMAL_EXPONENT:
        return np.inf, offset
    magnitude = significand * powers_of_ten[_MAX_DECIMAL_EXPONENT + exponent]
    return -magnitude if text[start] == _MINUS else magnitude, offset
