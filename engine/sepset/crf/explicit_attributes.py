"""The reader of tokens that are explicit features: dicts, lists of strings, or vectors."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import numpy as np

from sepset.crf.attribute_index import AttributeIndex, FastPathError
from sepset.crf.attribute_merging import prepend_attribute
from sepset.crf.json_attributes import JsonAttributeTable
from sepset.crf.sequences import SequenceBatch
from sepset.crf.typed_attributes import NestedFeatureEncoder, format_feature_name
from sepset_kernels.learning.crf_corpus import AttributeArrays, TokenAttributes

_IMPLICIT_ONES = np.empty(0)
_BIAS_KEY = ("bias", "")


class ExplicitFeatureReader(AttributeIndex):
    """An encoder of explicit features, with fast paths for flat dicts and lists of strings."""

    def __init__(self, keys: Any = (), is_training: bool = True, adds_bias: bool = False) -> None:
        super().__init__(keys, is_training)
        self.adds_bias = adds_bias
        """Whether every token gets a constant attribute in addition to its features."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ExplicitFeatureReader, (self.attribute_keys, self.is_training, self.adds_bias)

    def encode_sentence(self, tokens: list[Any]) -> AttributeArrays | None:
        """Return the attributes of a sentence's tokens for prediction, or None if they need `encode_tokens`."""
        json_table = self._json_table
        return None if json_table is None else json_table.encode_tokens(tokens)

    def encode_tokens(self, batch: SequenceBatch) -> TokenAttributes:
        """Return the attributes of each token in `batch`."""
        tokens = list(batch)
        arrays = None if self.is_training else self.encode_sentence(tokens)
        if arrays is not None:
            starts, attributes, values = arrays
            return TokenAttributes(starts, attributes[: starts[-1]], values[: starts[-1]])
        token_attributes = self._encode_features(batch, tokens)
        if self.is_training and self.adds_bias and self._has_explicit_bias(token_attributes):
            self.adds_bias = False
        if self.adds_bias:
            return prepend_attribute(token_attributes, self.encode_key(_BIAS_KEY))
        return token_attributes

    def describe_attributes(self) -> list[tuple[str, Any]]:
        """Return the feature name and the value of each attribute."""
        keys = (key if type(key) is tuple else (key, "") for key in self.attribute_keys)
        return [(format_feature_name(key[0]), key[-1]) for key in keys]

    def to_data(self) -> dict[str, Any]:
        """Serialize the fitted reader to built-in types."""
        return {"keys": list(map(_as_key, self.attribute_keys)), "adds_bias": self.adds_bias}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> ExplicitFeatureReader:
        """Rebuild a fitted reader from the result of `to_data`."""
        return cls(map(_as_key, data["keys"]), is_training=False, adds_bias=bool(data.get("adds_bias")))

    @cached_property
    def _json_table(self) -> JsonAttributeTable | None:
        return JsonAttributeTable.from_keys(self.attribute_keys, self.encode_key(_BIAS_KEY) if self.adds_bias else -1)

    def _has_explicit_bias(self, token_attributes: TokenAttributes) -> bool:
        """Return whether every token has the feature "bias" with the value 1, as is the convention with CRFsuite."""
        if "bias" not in self:
            return False
        starts, attributes, values = token_attributes
        indices = np.flatnonzero(attributes == self["bias"])
        if indices.size != starts.size - 1 or (values.size and np.any(values[indices] != 1)):
            return False
        return bool(np.all((starts[:-1] <= indices) & (indices < starts[1:])))

    def _encode_features(self, batch: SequenceBatch, tokens: list[Any]) -> TokenAttributes:
        # Any failure of the fast path falls back to the general encoder, which also reports invalid tokens.
        with suppress(TypeError, IndexError, OverflowError, FastPathError):
            has_dict_tokens = isinstance(tokens[0], dict)  # `dict.items` raises TypeError if a later token is not one
            if has_dict_tokens or {list, tuple}.issuperset(map(type, tokens)):
                starts = np.fromiter(accumulate(map(len, tokens), initial=0), np.int64, len(tokens) + 1)
                items = chain.from_iterable(map(dict.items, tokens) if has_dict_tokens else tokens)
                attributes = np.fromiter(map(self.__getitem__, items), np.int32, starts[-1])
                return TokenAttributes(starts, attributes, _IMPLICIT_ONES)
        return NestedFeatureEncoder(self, batch).encode_tokens(tokens)


def _as_key(data: Any) -> Any:
    """Convert nested lists to tuples, and NumPy scalars to built-in ones."""
    if type(data) is str:
        return data
    if isinstance(data, list | tuple):
        return tuple(map(_as_key, data))
    return data.item() if isinstance(data, np.generic) else data
