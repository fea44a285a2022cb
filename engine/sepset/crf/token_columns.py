"""Tokens with several columns: a word, which text features describe, and additional explicit features."""

from collections.abc import Mapping
from typing import Any

from sepset.crf.attribute_merging import merge_attributes
from sepset.crf.explicit_attributes import ExplicitFeatureReader
from sepset.crf.sequences import SequenceBatch
from sepset.crf.string_attributes import TextFeatureReader
from sepset.errors import EvidenceError
from sepset.utils.names import format_values
from sepset_kernels.learning.crf_corpus import TokenAttributes


class TokenColumns(dict[Any, Any]):
    """A token whose first entry is its word, and whose other entries are additional features.

    It is constructed like a dict.

    Examples
    --------
    >>> from sepset.crf import TokenColumns
    >>> TokenColumns(text="Rome", pos="NNP").word
    'Rome'
    """

    __slots__ = ()

    @property
    def word(self) -> Any:
        """The value of the first entry, or None if there is none."""
        return next(iter(self.values()), None)

    def copy(self) -> TokenColumns:
        """Create a shallow copy.

        Returns
        -------
        TokenColumns
            A token with the same entries.
        """
        return TokenColumns(self)

    def __or__(self, other: dict[Any, Any]) -> TokenColumns:
        return TokenColumns({**self, **other})


class TokenColumnsReader:
    """An encoder of `TokenColumns`. The attributes of the word come first, and include the bias."""

    def __init__(
        self, column_names: list[Any], word_reader: TextFeatureReader, extra_reader: ExplicitFeatureReader
    ) -> None:
        self.column_names = column_names
        """The keys that every training token has, beginning with that of the word."""
        self._word_reader = word_reader
        self._extra_reader = extra_reader

    @classmethod
    def from_sequences(cls, batch: SequenceBatch, features: list[Any]) -> TokenColumnsReader:
        """Create an unfitted reader for the columns of the training tokens in `batch`."""
        tokens = [token for token in batch if isinstance(token, Mapping)]
        word_name, *extra_names = tokens[0]
        shared_names = [name for name in extra_names if all(name in token for token in tokens)]
        return cls([word_name, *shared_names], TextFeatureReader(features), ExplicitFeatureReader())

    @property
    def attribute_count(self) -> int:
        """The number of attributes."""
        return self._word_reader.attribute_count + self._extra_reader.attribute_count

    @property
    def is_training(self) -> bool:
        """Whether new attributes are assigned indices."""
        return self._word_reader.is_training

    @is_training.setter
    def is_training(self, is_training: bool) -> None:
        self._word_reader.is_training = is_training
        self._extra_reader.is_training = is_training

    def encode_sentence(self, tokens: list[Any]) -> None:
        """Return None: these tokens always need `encode_tokens`."""

    def encode_tokens(self, batch: SequenceBatch) -> TokenAttributes:
        """Return the attributes of each token in `batch`."""
        required_names = set(self.column_names)
        words = []
        extra_tokens = []
        for index, token in enumerate(batch):
            if not isinstance(token, Mapping) or not token.keys() >= required_names:
                raise EvidenceError(
                    f"{batch.format_location(index)} is {token!r:.60}, but this tagger's tokens have the columns "
                    f"{format_values(self.column_names)}. Pass a dict with those keys for each token."
                )
            extra_features = dict(token)
            words.append(extra_features.pop(self.column_names[0]))
            extra_tokens.append(extra_features)
        word_attributes = self._word_reader.encode_tokens(batch.replace_tokens(words))
        extra_attributes = self._extra_reader.encode_tokens(batch.replace_tokens(extra_tokens))
        return merge_attributes(word_attributes, extra_attributes, self._word_reader.attribute_count)

    def describe_attributes(self) -> list[tuple[str, Any]]:
        """Return the feature name and the value of each attribute."""
        return self._word_reader.describe_attributes() + self._extra_reader.describe_attributes()

    def to_data(self) -> dict[str, Any]:
        """Serialize the fitted reader to built-in types."""
        return {
            "columns": self.column_names,
            "word_reader": self._word_reader.to_data(),
            "extra_reader": self._extra_reader.to_data(),
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> TokenColumnsReader:
        """Rebuild a fitted reader from the result of `to_data`."""
        word_name, *extra_names = data["columns"]
        word_reader = TextFeatureReader.from_data(data["word_reader"])
        return cls([word_name, *extra_names], word_reader, ExplicitFeatureReader.from_data(data["extra_reader"]))
