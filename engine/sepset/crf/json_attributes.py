"""Encoding of flat dicts and of lists of strings for prediction, without a Python operation for each item.

orjson serializes the tokens several times as fast as Python can look up their items, and a kernel reads that text.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from sepset.crf.typed_attributes import MAX_FEATURE_MAGNITUDE
from sepset_kernels.byte_spans import POWERS_OF_TEN, WORD_BYTES
from sepset_kernels.learning.crf_corpus import AttributeArrays
from sepset_kernels.learning.crf_json import SLOT_FIELD_COUNT, find_token_attributes, insert_attribute_keys

_PADDING = bytes(WORD_BYTES)
_ORJSON_OPTIONS = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME  # these are invalid features
_MIN_ITEM_BYTES = 3  # an empty string and a comma
_MAX_KEY_BYTES = np.iinfo(np.int32).max


class JsonAttributeTable:
    """A hash table from the JSON text of each attribute to its index in `serialized_keys`."""

    def __init__(self, serialized_keys: list[bytes], bias_attribute: int) -> None:
        self._bias_attribute = bias_attribute
        self._key_text = np.frombuffer(b"".join(serialized_keys) + _PADDING, np.uint8)
        self._slots = np.zeros((1 << (2 * len(serialized_keys)).bit_length(), SLOT_FIELD_COUNT), np.int32)
        key_starts = np.cumsum([0, *map(len, serialized_keys)])
        insert_attribute_keys(self._key_text, key_starts, self._slots)

    @classmethod
    def from_keys(cls, keys: list[Any], bias_attribute: int) -> JsonAttributeTable | None:
        """Return the table of the `keys` of an `AttributeIndex`, or None if one is not that of a flat feature."""
        with suppress(TypeError):
            serialized_keys = list(map(_serialize_key, keys))
            if sum(map(len, serialized_keys)) <= _MAX_KEY_BYTES:
                return cls(serialized_keys, bias_attribute)
        return None

    def encode_tokens(self, tokens: list[Any]) -> AttributeArrays | None:
        """Return the attributes of each token, or None if one needs the general encoder.

        None and NaN need it too, since both are serialized as null.
        """
        try:
            content = orjson.dumps(tokens, _convert_scalar, _ORJSON_OPTIONS) + _PADDING
        except TypeError:
            return None
        token_count = len(tokens)
        max_entry_count = token_count + len(content) // _MIN_ITEM_BYTES
        starts = np.empty(token_count + 1, np.int64)
        attributes = np.empty(max_entry_count, np.int32)
        values = np.empty(max_entry_count)
        is_supported = find_token_attributes(
            np.frombuffer(content, np.uint8),
            self._key_text,
            self._slots,
            self._bias_attribute,
            MAX_FEATURE_MAGNITUDE,
            POWERS_OF_TEN,
            starts,
            attributes,
            values,
        )
        return (starts, attributes, values) if is_supported else None


def _serialize_key(key: Any) -> bytes:
    """Return the text by which `find_token_attributes` knows an attribute, or raise `TypeError`."""
    if isinstance(key, str):
        return orjson.dumps(key)
    if type(key) is tuple and len(key) == 2 and isinstance(key[0], str) and isinstance(key[1], str):
        return b"%b:%b" % (orjson.dumps(key[0]), orjson.dumps(key[1]))
    raise TypeError("the key is not a string or a pair of strings")


def _convert_scalar(value: Any) -> Any:
    """Return a NumPy number or bool as a float, and raise `TypeError` for any other value that orjson lacks."""
    if isinstance(value, np.floating | np.integer | np.bool_):
        return float(value)
    raise TypeError("the value is not a NumPy scalar")
