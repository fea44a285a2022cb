"""Encoding of one sentence by text features that are pure functions of the word, whose codes are cached.

The columns of all features take tens of microseconds to set up, however few words a `Text` has.
"""

import unicodedata
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from sepset.utils.typing import Indices
from sepset_kernels.learning.crf_corpus import AttributeArrays
from sepset_kernels.learning.crf_decoding import fill_token_attributes

_MAX_CACHED_WORDS = 1 << 15  # about 6 MB
_MAX_CACHED_WORD_LENGTH = 100
_IMPLICIT_ONES = np.empty(0)

type WordFunction = tuple[str, Callable[[str], Any], tuple[int, ...]]
"""The name of a column, the function from a word to its value, and its offsets."""


def collect_word_functions(features: Sequence[Any]) -> list[WordFunction] | None:
    """Return the function of each column of `features`, or None if one of them does not provide those."""
    word_functions = []
    for feature in features:
        # An inherited method may not agree with the `columns` of the subclass.
        feature_functions = feature.word_functions() if "word_functions" in vars(type(feature)) else None
        if feature_functions is None:
            return None
        word_functions += feature_functions
    return word_functions


class WordEncoder(dict[str, bytes]):
    """A cache of each word's value code in every column, as packed int32, with -1 for a value that is not known.

    `value_codes` is that of the `TextFeatureReader`, and `attribute_ranges` is as in `fill_token_attributes`.
    """

    def __init__(
        self,
        word_functions: list[WordFunction],
        value_codes: Mapping[str, dict[Any, int]],
        attribute_ranges: np.ndarray,
        normalizes_words: bool,
    ) -> None:
        self._columns = [(value_codes.get(name, {}).get, function) for name, function, _ in word_functions]
        self._column_rows = np.zeros(len(word_functions), np.int64)
        self._attribute_ranges = attribute_ranges
        self._normalizes_words = normalizes_words

    def __missing__(self, word: str) -> bytes:
        if type(word) is not str:
            raise TypeError("the token is not a string")
        text = unicodedata.normalize("NFC", word) if self._normalizes_words else word
        codes = array("i", [get_code(function(text), -1) for get_code, function in self._columns]).tobytes()
        if len(self) >= _MAX_CACHED_WORDS:
            self.clear()
        if len(word) <= _MAX_CACHED_WORD_LENGTH:
            self[word] = codes
        return codes

    def encode_sentence(self, words: list[Any]) -> AttributeArrays | None:
        """Return the attributes of each of `words`, or None if one is not a string."""
        try:
            packed_codes = b"".join(map(self.__getitem__, words))
        except TypeError:
            return None
        word_count = len(words)
        column_count = len(self._columns)
        width = 1 + self._attribute_ranges.size
        value_starts, value_indices, sentence_starts, entry_starts = _build_indices(word_count, column_count, width)
        codes = np.ndarray((column_count, word_count), np.int32, packed_codes, order="F").flatten()
        attributes = np.empty(word_count * width, np.int32)
        fill_token_attributes(
            self._attribute_ranges, self._column_rows, value_starts, codes, value_indices, sentence_starts, attributes
        )
        return entry_starts, attributes, _IMPLICIT_ONES


@lru_cache(maxsize=256)
def _build_indices(word_count: int, column_count: int, width: int) -> tuple[Indices, Indices, Indices, Indices]:
    """Return the index arguments of `fill_token_attributes` for one sentence, and the start of each token's entries."""
    value_starts = np.arange(column_count + 1) * word_count
    value_indices = np.arange(word_count).reshape(1, word_count)
    return value_starts, value_indices, np.array([0, word_count]), np.arange(word_count + 1) * width
