"""Lookup of a tagger's attributes in tokens that are serialized as JSON without whitespace.

The key of an attribute is its JSON text: `"name":"value"` for an item with a string value, and otherwise `"name"`.
Both sides come from one serializer, so escape sequences are compared without being decoded. Each text is followed by
the padding that `byte_spans` needs.
"""

import numpy as np

from sepset_kernels.byte_spans import WORD_BYTES, Bytes, are_spans_equal, hash_span, parse_decimal
from sepset_kernels.jit import Codes, Floats, Indices, get_pointer, helper, kernel, llvm_inline

SLOT_FIELD_COUNT = 3
"""A slot of the hash table has the attribute, and the start and the length of its key, which is 0 if it is empty."""
_ATTRIBUTE, _KEY_START, _KEY_LENGTH = range(SLOT_FIELD_COUNT)

_QUOTE = ord('"')
_BACKSLASH = ord("\\")
_COMMA = ord(",")
_POINT = ord(".")
_OPENING_BRACE = ord("{")
_CLOSING_BRACE = ord("}")
_OPENING_BRACKET = ord("[")
_CLOSING_BRACKET = ord("]")
_LOWERCASE_T = ord("t")
_LOWERCASE_F = ord("f")
_TRUE_LENGTH = len("true")
_FALSE_LENGTH = len("false")


@kernel
def insert_attribute_keys(key_text: Bytes, key_starts: Indices, slots: Codes) -> None:
    """Insert the distinct keys of all attributes into a hash table with linear probing.

    key_starts: (attribute_count + 1,). slots: (slot_count, SLOT_FIELD_COUNT), initially 0. `slot_count` is a power of 2
    that exceeds `attribute_count`.
    """
    for attribute in range(key_starts.size - 1):
        start = key_starts[attribute]
        length = key_starts[attribute + 1] - start
        slot = _find_slot(key_text, start, length, key_text, slots)
        slots[slot, _ATTRIBUTE] = attribute
        slots[slot, _KEY_START] = start
        slots[slot, _KEY_LENGTH] = length


@kernel
def find_token_attributes(
    content: Bytes,
    key_text: Bytes,
    slots: Codes,
    bias_attribute: int,
    max_magnitude: float,
    powers_of_ten: Floats,
    starts: Indices,
    attributes: Codes,
    values: Floats,
) -> bool:
    """Write the known attributes of a JSON array of tokens in CSR form, or return False if a token is not supported.

    A token is an array of strings, or an object whose values are strings, booleans or numbers up to `max_magnitude`.
    Each token also gets `bias_attribute`, which may be -1.

    key_text, slots: as in `insert_attribute_keys`. starts: (token_count + 1,).
    attributes, values: (token_count + content.size // 3,), which is enough for any number of items.
    """
    text = get_pointer(content, 0)
    entry_count = 0
    offset = 0
    starts[0] = 0
    for token in range(starts.size - 1):
        offset += 1  # skips the opening bracket of the array, or a comma
        is_object = text[offset] == _OPENING_BRACE
        if not is_object and text[offset] != _OPENING_BRACKET:
            return False
        offset += 1
        attributes[entry_count] = bias_attribute
        values[entry_count] = 1.0
        entry_count += 1
        while text[offset] == _QUOTE:
            key_start = offset
            offset = _skip_string(content, offset)
            key_stop = offset
            value = 1.0
            if is_object:
                offset += 1  # skips the colon
                if text[offset] == _QUOTE:
                    offset = _skip_string(content, offset)
                    key_stop = offset
                elif text[offset] == _LOWERCASE_T:
                    offset += _TRUE_LENGTH
                elif text[offset] == _LOWERCASE_F:
                    offset += _FALSE_LENGTH
                    value = 0.0
                else:
                    value, value_stop = parse_decimal(content, offset, content.size - WORD_BYTES, _POINT, powers_of_ten)
                    if value_stop == offset or abs(value) > max_magnitude:
                        return False
                    offset = value_stop
            offset += text[offset] == _COMMA
            if value != 0.0:
                slot = _find_slot(content, key_start, key_stop - key_start, key_text, slots)
                attributes[entry_count] = slots[slot, _ATTRIBUTE]
                values[entry_count] = value
                entry_count += slots[slot, _KEY_LENGTH] > 0
        if text[offset] != (_CLOSING_BRACE if is_object else _CLOSING_BRACKET):
            return False
        offset += 1
        starts[token + 1] = entry_count
    return True


@llvm_inline
def _skip_string(content: Bytes, start: int) -> int:
    """Return the offset after the JSON string that begins at `start`."""
    text = get_pointer(content, 0)
    offset = start + 1
    while text[offset] != _QUOTE:
        if text[offset] == _BACKSLASH:
            return _skip_escaped_string(content, offset)
        offset += 1
    return offset + 1


@helper
def _skip_escaped_string(content: Bytes, offset: int) -> int:
    """Continue `_skip_string` at a backslash. In this loop, each address waits for the previous load."""
    while content[offset] != _QUOTE:
        offset += 2 if content[offset] == _BACKSLASH else 1
    return offset + 1


@llvm_inline
def _find_slot(content: Bytes, start: int, length: int, key_text: Bytes, slots: Codes) -> np.uint64:
    """Return the slot whose key equals a span of `content`, or else the empty slot in which to insert it."""
    slot_mask = np.uint64(len(slots) - 1)
    slot = hash_span(content, start, length) >> np.uint64(32) & slot_mask
    while slots[slot, _KEY_LENGTH]:
        is_candidate = slots[slot, _KEY_LENGTH] == length
        if is_candidate and are_spans_equal(content, start, key_text, int(slots[slot, _KEY_START]), length):
            break
        slot = (slot + np.uint64(1)) & slot_mask
    return slot
