"""The reader of tokens that are strings, which it encodes through text features."""

import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, chain, count, repeat
from typing import Any, NamedTuple

import numpy as np

from sepset.crf.features import REGISTRY, unwrap_functions, validate_features
from sepset.crf.sequences import SequenceBatch
from sepset.crf.word_attributes import WordEncoder, collect_word_functions
from sepset.errors import EvidenceError, ModelError
from sepset.plugin.text import Column, Text
from sepset.utils.typing import Codes, Indices
from sepset_kernels.learning.crf_corpus import AttributeArrays, TokenAttributes
from sepset_kernels.learning.crf_decoding import ATTRIBUTE_RANGE_DTYPE, fill_token_attributes

_ColumnSignature = list[tuple[str, tuple[int, ...]]]
"""The name and the offsets of each feature column."""


class _AttributePlan(NamedTuple):
    """The attribute ranges of the feature columns that have one `signature`."""

    signature: _ColumnSignature
    attribute_ranges: np.ndarray
    """(range_count,), of `ATTRIBUTE_RANGE_DTYPE`."""
    duplicate_columns: list[tuple[int, int]]
    """The pairs of columns that share an attribute range, and so must have equal values."""


class TextFeatureReader:
    """An encoder of string tokens.

    Attribute 0 is the bias. Each (column name, offset) then has a range of attributes: one for each value of the
    column, and a last one for an offset outside the sentence.
    """

    def __init__(self, features: list[Any]) -> None:
        self.features = features
        self.is_training = True
        self.normalizes_words = True
        """Whether words are converted to Unicode form NFC. It is False for a file that lacks this key."""
        self.value_codes: dict[str, dict[Any, int]] = {}
        """For each column name, the offset of each value within that column's attribute ranges."""
        self.range_starts: dict[tuple[str, int], int] = {}
        self.attribute_count = 1
        self._plan: _AttributePlan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_word_encoder"}

    def encode_sentence(self, tokens: list[Any]) -> AttributeArrays | None:
        """Return the attributes of a sentence's tokens for prediction, or None if they need `encode_tokens`."""
        word_encoder = self._word_encoder
        return None if word_encoder is None else word_encoder.encode_sentence(tokens)

    def encode_tokens(self, batch: SequenceBatch) -> TokenAttributes:
        """Return the attributes of each token in `batch`."""
        text = _build_text(batch)
        if self.normalizes_words:
            text.words = [unicodedata.normalize("NFC", word) for word in text.words]
        columns = []
        for index, feature in enumerate(self.features):
            for column in feature.columns(text):
                columns.append(column if column.name else column._replace(name=f"function {index}"))
        column_rows, value_indices = _stack_value_indices(columns, text)
        if self.is_training:
            for column in columns:
                self._register_column(column)
        codes, value_starts = self._encode_values(columns)

        signature = [(column.name, tuple(column.offsets)) for column in columns]
        plan = self._plan
        if plan is None or plan.signature != signature:
            plan = self._build_plan(signature)
            self._plan = plan
        for column_pair in plan.duplicate_columns:
            token_codes = []
            for index in column_pair:
                column_codes = np.append(codes[value_starts[index] : value_starts[index + 1]], -1)
                token_codes.append(column_codes[value_indices[column_rows[index]]])
            if not np.array_equal(*token_codes):
                raise _create_duplicate_name_error(columns[column_pair[0]].name)

        width = 1 + plan.attribute_ranges.size
        attributes = np.empty(batch.token_count * width, np.int32)
        fill_token_attributes(
            plan.attribute_ranges, column_rows, value_starts, codes, value_indices, text.sentence_starts, attributes
        )
        return TokenAttributes(np.arange(0, attributes.size + 1, width), attributes, np.empty(0))

    def describe_attributes(self) -> list[tuple[str, Any]]:
        """Return the feature name and the value of each attribute."""
        descriptions: list[tuple[str, Any]] = [("bias", "")]
        for name, offset in self.range_starts:
            full_name = f"{name}[{offset:+}]" if offset else name
            descriptions += zip(repeat(full_name), [*self.value_codes[name], "(past the end)"])
        return descriptions

    def to_data(self) -> dict[str, Any]:
        """Serialize the fitted reader to built-in types."""
        return {
            "features": REGISTRY.serialize_value(unwrap_functions(self.features)),
            "values": {name: list(codes_by_value) for name, codes_by_value in self.value_codes.items()},
            "runs": list(map(list, self.range_starts)),
            "normalizes_words": self.normalizes_words,
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> TextFeatureReader:
        """Rebuild a fitted reader from the result of `to_data`."""
        reader = cls(validate_features(REGISTRY.deserialize_value(data["features"])))
        for name, values in data["values"].items():
            reader.value_codes[name] = dict(zip(dict.fromkeys(values), count()))
        for name, offset in data["runs"]:
            reader._add_range(name, int(offset))
        reader.is_training = False
        reader.normalizes_words = bool(data.get("normalizes_words"))
        return reader

    @cached_property
    def _word_encoder(self) -> WordEncoder | None:
        word_functions = collect_word_functions(self.features)
        if word_functions is None:
            return None
        plan = self._build_plan([(name, tuple(offsets)) for name, _, offsets in word_functions])
        if plan.duplicate_columns:
            return None
        return WordEncoder(word_functions, self.value_codes, plan.attribute_ranges, self.normalizes_words)

    def _add_range(self, name: str, offset: int) -> None:
        self.range_starts[name, offset] = self.attribute_count
        self.attribute_count += len(self.value_codes[name]) + 1

    def _register_column(self, column: Column) -> None:
        """Assign codes to the values of a training column, and an attribute range to each of its offsets."""
        name = column.name
        values = list(_find_distinct_values(column))
        if not {str}.issuperset(map(type, values)):
            builtin_values = (value.item() if isinstance(value, np.generic) else value for value in values)
            values = [value for value in builtin_values if value is not None and value is not False]
            invalid_types = set(map(type, values)) - {str, int, bool}
            if invalid_types:
                raise ModelError(
                    f"The feature {name!r} must return strings, integers, bools or None, but returned a "
                    f"{invalid_types.pop().__name__}."
                )
        if name not in self.value_codes:
            self.value_codes[name] = dict(zip(values, count()))
        elif list(self.value_codes[name]) != values:
            raise _create_duplicate_name_error(name)
        for offset in column.offsets:
            if (name, offset) not in self.range_starts:
                self._add_range(name, offset)

    def _encode_values(self, columns: list[Column]) -> tuple[Codes, Indices]:
        """Return the concatenated codes of all columns' values, with -1 for a new value, and each column's start."""
        starts = [0, *accumulate([len(column.values) for column in columns])]
        column_codes = [map(self.value_codes.get(name, {}).get, values, repeat(-1)) for name, values, _, _ in columns]
        try:
            return np.fromiter(chain.from_iterable(column_codes), np.int32, starts[-1]), np.array(starts)
        except TypeError:
            for column in columns:
                _find_distinct_values(column)  # raises an error that names the column with an unhashable value
            raise

    def _build_plan(self, signature: _ColumnSignature) -> _AttributePlan:
        column_indices: dict[tuple[str, int], int] = {}
        duplicate_columns = set()
        for column_index, (name, offsets) in enumerate(signature):
            for offset in offsets:
                if (name, offset) not in self.range_starts:
                    continue
                first_index = column_indices.setdefault((name, offset), column_index)
                if first_index != column_index:
                    duplicate_columns.add((first_index, column_index))
        ranges = np.zeros(len(column_indices), ATTRIBUTE_RANGE_DTYPE)
        ranges["column_index"] = list(column_indices.values())
        ranges["offset"] = [offset for _, offset in column_indices]
        ranges["start"] = [self.range_starts[key] for key in column_indices]
        ranges["boundary_attribute"] = ranges["start"] + [len(self.value_codes[name]) for name, _ in column_indices]
        return _AttributePlan(signature, ranges, sorted(duplicate_columns))


def _build_text(batch: SequenceBatch) -> Text:
    """Return `batch` as a `Text`, or raise `EvidenceError` if a token is not a string."""
    with suppress(TypeError):
        text = Text(batch, batch.is_sentence_start.nonzero()[0], batch.sequence_starts)
        if all(map(isinstance, text.words, repeat(str))):
            return text
    index, token = next((index, token) for index, token in enumerate(batch) if not isinstance(token, str))
    raise EvidenceError(f"{batch.format_location(index)} is {token!r:.60}, but this tagger's tokens are strings.")


def _stack_value_indices(columns: list[Column], text: Text) -> tuple[Indices, Indices]:
    """Return the `column_rows` and `value_indices` of `fill_token_attributes`.

    All columns that have a value for each distinct word share row 0.
    """
    column_rows = []
    rows = [text.numbers]
    token_count = text.numbers.size
    for name, values, raw_indices, _ in columns:
        if raw_indices is text.numbers and len(values) == len(text.words):
            column_rows.append(0)
            continue
        indices = np.asarray(raw_indices)
        if indices.shape != (token_count,) or indices.dtype.kind not in "iu" or indices.max() >= len(values):
            raise ModelError(
                f"The column {name!r} needs the index of a value, or -1, for each of {token_count:,} tokens."
            )
        column_rows.append(len(rows))
        rows.append(np.maximum(indices.astype(np.int64), -1))
    return np.array(column_rows, np.int64), np.array(rows)


def _find_distinct_values(column: Column) -> dict[Any, None]:
    try:
        return dict.fromkeys(column.values)
    except TypeError as error:
        raise ModelError(
            f"The feature {column.name!r} must return strings, integers, bools or None: {error}."
        ) from None


def _create_duplicate_name_error(name: str) -> ModelError:
    return ModelError(f"Two different features are both named {name!r}. Rename one.")
