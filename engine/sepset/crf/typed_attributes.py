"""The general encoder of explicit features, whose values may be strings, numbers, lists, vectors or nested dicts.

It processes all values of one type and nesting depth together, so that most loops run in C.
"""

from collections.abc import Iterable, Mapping
from itertools import chain, compress, repeat
from numbers import Real
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from sepset.crf.attribute_index import AttributeIndex
from sepset.crf.sequences import SequenceBatch
from sepset.errors import EvidenceError
from sepset.utils.typing import Codes, Flags, Floats, Indices
from sepset_kernels.learning.crf_corpus import TokenAttributes

MAX_FEATURE_MAGNITUDE = 1e9
"""The limit on the absolute value of a numeric feature."""

_MAX_NESTING_DEPTH = 100  # stops the recursion into a dict that contains itself
_MAX_CONVERTIBLE_INTEGER = 1e300  # a larger Python integer may overflow float64

_TYPES_BY_CODE = (str, Real | np.bool_, Mapping, list | tuple | set | frozenset | np.ndarray, type(None), object)
_STRING_CODE, _NUMBER_CODE, _DICT_CODE, _LIST_CODE, _NONE_CODE, _INVALID_CODE = range(len(_TYPES_BY_CODE))


class _TypeCodeCache(dict[type, int]):
    """The index of the first entry of `_TYPES_BY_CODE` that each type is a subclass of."""

    def __missing__(self, value_type: type) -> int:
        code = next(code for code, types in enumerate(_TYPES_BY_CODE) if issubclass(value_type, types))
        return self.setdefault(value_type, code)


_TYPE_CODES = _TypeCodeCache()


class _FeatureEntries(NamedTuple):
    """Named values at one nesting depth. Depth 0 is the tokens; beyond depth 1, a name is (outer name, key)."""

    names: list[Any]
    values: list[Any]
    token_indices: Indices
    depth: int

    def select_entries(self, mask: Flags) -> _FeatureEntries:
        if mask.all():
            return self
        selectors = mask.tobytes()
        names = list(compress(self.names, selectors))
        values = list(compress(self.values, selectors))
        return _FeatureEntries(names, values, self.token_indices[mask], self.depth)

    def expand_names(self, keys: Iterable[Any]) -> tuple[list[Any], Indices]:
        """Return the names and the token indices of the items inside `values`, given the concatenated `keys`."""
        lengths = list(map(len, self.values))
        outer_names = chain.from_iterable(map(repeat, self.names, lengths, strict=True))
        names = list(zip(outer_names, keys, strict=True) if self.depth else keys)
        return names, self.token_indices.repeat(lengths)

    def get_key_path(self, index: int) -> tuple[Any, ...]:
        """Return the keys that lead from the token to an entry."""
        if not self.depth:
            return ()
        name = self.names[index]
        inner_keys = []
        for _ in range(self.depth - 1):
            name, key = name
            inner_keys.append(key)
        return (name, *reversed(inner_keys))


class NestedFeatureEncoder:
    """A single-use encoder of the tokens of `batch`, which looks up or adds their attributes in `attribute_index`."""

    def __init__(self, attribute_index: AttributeIndex, batch: SequenceBatch) -> None:
        self._attribute_index = attribute_index
        self._batch = batch
        empty_chunk = (np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0))
        self._chunks: list[tuple[Indices, Codes, Floats]] = [empty_chunk]
        """The token indices, attributes and values that have been encoded so far."""

    def encode_tokens(self, tokens: list[Any]) -> TokenAttributes:
        """Return the attributes of each token, or raise `EvidenceError` with the location of an invalid value."""
        self._add_entries(_FeatureEntries([None] * len(tokens), tokens, np.arange(len(tokens)), 0))
        token_indices, attributes, values = map(np.concatenate, zip(*self._chunks, strict=True))
        order = token_indices.argsort(kind="stable")
        starts = np.zeros(len(tokens) + 1, np.int64)
        np.bincount(token_indices, minlength=len(tokens)).cumsum(out=starts[1:])
        has_values = np.any((values != 1) & (attributes >= 0))
        return TokenAttributes(starts, attributes[order], values[order] if has_values else np.empty(0))

    def _add_entries(self, entries: _FeatureEntries) -> None:
        code_bytes = bytes(map(_TYPE_CODES.__getitem__, map(type, entries.values)))
        type_codes = np.frombuffer(code_bytes, np.uint8)
        # A token itself must be a container.
        invalid_codes = (_INVALID_CODE,) if entries.depth else (_INVALID_CODE, _STRING_CODE, _NUMBER_CODE, _NONE_CODE)
        for code in invalid_codes:
            if code in code_bytes:
                raise self._create_type_error(entries, code_bytes.index(code))
        handlers = {
            _STRING_CODE: self._add_strings,
            _NUMBER_CODE: self._add_numbers,
            _DICT_CODE: self._add_dicts,
            _LIST_CODE: self._add_lists,
        }
        for code, handler in handlers.items():
            if code in code_bytes:
                handler(entries.select_entries(type_codes == code))

    def _add_strings(self, entries: _FeatureEntries) -> None:
        self._add_keys(zip(entries.names, entries.values, strict=True), entries.token_indices)

    def _add_numbers(self, entries: _FeatureEntries) -> None:
        try:
            values = np.fromiter(entries.values, np.float64, len(entries.values))
        except OverflowError:
            bounded_values = [value if abs(value) < _MAX_CONVERTIBLE_INTEGER else np.inf for value in entries.values]
            values = np.array(bounded_values, np.float64)
        is_in_range = np.abs(values) <= MAX_FEATURE_MAGNITUDE
        if not is_in_range.all():
            index = int(is_in_range.argmin())
            raise self._create_range_error(entries.token_indices[index], entries.names[index], values[index])
        names = entries.names
        if not all(names):
            names = ["None" if name is None else name for name in names]
        is_nonzero = values != 0
        distinct_names = dict.fromkeys(compress(names, is_nonzero.tobytes()))
        attributes_by_name = {name: self._attribute_index.encode_key(name) for name in distinct_names}
        attributes = np.fromiter(map(attributes_by_name.get, names, repeat(-1)), np.int32, len(names))
        self._chunks.append((entries.token_indices, np.where(is_nonzero, attributes, -1), values))

    def _add_dicts(self, entries: _FeatureEntries) -> None:
        if entries.depth > _MAX_NESTING_DEPTH:
            location = self._batch.format_location(entries.token_indices[0])
            raise EvidenceError(f"{location} has dicts that are nested over {_MAX_NESTING_DEPTH} levels deep.")
        keys = chain.from_iterable(entries.values)
        # Inner keys become strings, because the name (name, 1) would equal the item (name, True).
        names, token_indices = entries.expand_names(map(str, keys) if entries.depth else keys)
        values = list(chain.from_iterable(map(methodcaller("values"), entries.values)))
        self._add_entries(_FeatureEntries(names, values, token_indices, entries.depth + 1))

    def _add_lists(self, entries: _FeatureEntries) -> None:
        has_builtin_sequences = {list, tuple}.issuperset(map(type, entries.values))
        if not (has_builtin_sequences and {str}.issuperset(map(type, chain.from_iterable(entries.values)))):
            string_mask = np.fromiter(map(_has_only_strings, entries.values), np.bool_, len(entries.values))
            self._add_vectors(entries.select_entries(~string_mask))
            entries = entries.select_entries(string_mask)
            string_lists = [
                sorted(strings) if isinstance(strings, set | frozenset) else list(map(str, strings))
                for strings in entries.values
            ]
            entries = entries._replace(values=string_lists)
        self._add_keys(*entries.expand_names(chain.from_iterable(entries.values)))

    def _add_vectors(self, entries: _FeatureEntries) -> None:
        indices_by_name: dict[Any, list[int]] = {}
        for index, (name, value) in enumerate(zip(entries.names, entries.values, strict=True)):
            if not _is_vector(value):
                raise self._create_type_error(entries, index)
            indices_by_name.setdefault(name, []).append(index)
        for indices in indices_by_name.values():
            vectors = [entries.values[index] for index in indices]
            self._add_vector_feature(entries.get_key_path(indices[0]), vectors, entries.token_indices[indices])

    def _add_keys(self, keys: Iterable[Any], token_indices: Indices) -> None:
        attributes = np.fromiter(map(self._attribute_index.__getitem__, keys), np.int32, token_indices.size)
        self._chunks.append((token_indices, attributes, np.ones(token_indices.size)))

    def _add_vector_feature(self, key_path: tuple[Any, ...], vectors: list[Any], token_indices: Indices) -> None:
        """Add the `vectors` of one feature, with an attribute for each component."""
        length = len(vectors[0])
        for index, vector in enumerate(vectors):
            if len(vector) != length:
                location = self._batch.format_location(token_indices[index])
                raise EvidenceError(f"{location} has a vector of {len(vector)} numbers, not {length}.")
        matrix = np.array(vectors, np.float64)
        invalid_indices = np.argwhere(~(np.abs(matrix) <= MAX_FEATURE_MAGNITUDE))
        if invalid_indices.size:
            row, column = invalid_indices[0].tolist()
            raise self._create_range_error(token_indices[row], (*key_path, column), matrix[row, column])
        attributes = [self._attribute_index.encode_key((key_path, "number", column)) for column in range(length)]
        if not self._attribute_index.is_training:
            is_too_short = self._attribute_index.encode_key((key_path, "number", length)) >= 0
            if is_too_short or max(attributes) > min(attributes) == -1:
                location = self._batch.format_location(token_indices[0])
                raise EvidenceError(f"{location} has a vector of {length} numbers, unlike those in training.")
        all_attributes = np.tile(np.array(attributes, np.int32), token_indices.size)
        self._chunks.append((token_indices.repeat(length), all_attributes, matrix.ravel()))

    def _create_type_error(self, entries: _FeatureEntries, index: int) -> EvidenceError:
        location = self._batch.format_location(entries.token_indices[index])
        subscripts = "".join(f"[{key!r}]" for key in entries.get_key_path(index))
        return EvidenceError(
            f"{location}{subscripts} is {entries.values[index]!r:.60}, but this tagger's tokens are features: a dict, "
            "a list of strings, or a vector of numbers."
        )

    def _create_range_error(self, token_index: int, name: Any, value: float) -> EvidenceError:
        return EvidenceError(
            f"In {self._batch.format_location(token_index)}, the feature {format_feature_name(name)!r} is {value}, "
            f"but its absolute value must be at most {MAX_FEATURE_MAGNITUDE:g}."
        )


def format_feature_name(name: Any) -> str:
    """Join the components of a nested feature name with colons."""
    return ":".join(map(format_feature_name, name)) if isinstance(name, tuple) else str(name)


def _has_only_strings(value: Any) -> bool:
    return getattr(value, "ndim", 1) == 1 and all(map(isinstance, value, repeat(str)))


def _is_vector(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "biuf"
    if not isinstance(value, list | tuple):
        return False
    return all(_TYPE_CODES[item_type] == _NUMBER_CODE for item_type in set(map(type, value)))
