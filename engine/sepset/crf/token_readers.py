"""Selection of the reader that encodes a tagger's tokens as attributes.

Every reader has `encode_tokens`, `describe_attributes`, `attribute_count`, `to_data` and `from_data`. While its
`is_training` is True, it assigns an index to each new attribute; afterward it ignores new attributes. Its
`encode_sentence` has a lower overhead for one sentence after training, but may decline by returning None.
"""

from collections.abc import Mapping
from typing import Any

from sepset.crf.explicit_attributes import ExplicitFeatureReader
from sepset.crf.features import validate_features
from sepset.crf.sequences import SequenceBatch
from sepset.crf.string_attributes import TextFeatureReader
from sepset.crf.token_columns import TokenColumns, TokenColumnsReader
from sepset.errors import InvalidArgument

TokenReader = ExplicitFeatureReader | TextFeatureReader | TokenColumnsReader


def create_reader(batch: SequenceBatch, features: Any) -> TokenReader:
    """Create an unfitted reader for the type of the first token in `batch`."""
    first_token = next(iter(batch))
    if isinstance(first_token, str):
        return TextFeatureReader(validate_features(features))
    if isinstance(first_token, TokenColumns) and isinstance(first_token.word, str):
        return TokenColumnsReader.from_sequences(batch, validate_features(features))
    if features is not None:
        raise InvalidArgument(
            f"features= applies to tokens that are strings, but the first token is {first_token!r:.60}. "
            "Omit features for tokens that are explicit features."
        )
    return ExplicitFeatureReader(adds_bias=True)


def load_reader(data: Mapping[str, Any]) -> TokenReader:
    """Rebuild a fitted reader from the result of its `to_data`."""
    if "columns" in data:
        return TokenColumnsReader.from_data(data)
    if "features" in data:
        return TextFeatureReader.from_data(data)
    return ExplicitFeatureReader.from_data(data)
