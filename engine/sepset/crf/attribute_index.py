"""The mapping from the keys of explicit features to attribute indices."""

from typing import Any

_BOOLEAN_VALUE_TYPES = {bool, int, float, type(None)}
_BOOLEAN_VALUES = {0, 1, None}
# The cache of boolean items is bounded, so that prediction on new feature names does not grow it without limit.
_MAX_ENTRIES_PER_ATTRIBUTE = 3  # the name, (name, True) and (name, False)
_MAX_EXTRA_ENTRIES = 1000


class FastPathError(Exception):
    """A token has a feature that only `NestedFeatureEncoder` supports."""


class AttributeIndex(dict[Any, int]):
    """The index of each attribute, whose key is a feature name, or a pair of a name and a string value.

    Subscripting takes an item of a token, and returns -1 if the item has no attribute. The dict also caches the items
    (name, True) and (name, False), so that most items need a single lookup.
    """

    def __init__(self, keys: Any = (), is_training: bool = True) -> None:
        self.attribute_keys = list(keys)
        self.is_training = is_training
        self._non_string_indices: dict[Any, int] = {}
        """The keys that do not end in a string. In `self`, the name ("word", 1) would equal the item ("word", True)."""
        for index, key in enumerate(self.attribute_keys):
            self._select_mapping(key)[key] = index

    def __missing__(self, item: Any) -> int:
        value = item[-1] if type(item) is tuple else item
        if isinstance(value, str):
            return self.encode_key(item) if self.is_training else -1
        if value is item or type(value) not in _BOOLEAN_VALUE_TYPES or value not in _BOOLEAN_VALUES or item[0] is None:
            raise FastPathError
        index = self.encode_key(item[0]) if value else -1
        is_cacheable = index >= 0 or not value
        if is_cacheable and len(self) < _MAX_ENTRIES_PER_ATTRIBUTE * len(self.attribute_keys) + _MAX_EXTRA_ENTRIES:
            self[item] = index
        return index

    @property
    def attribute_count(self) -> int:
        """The number of attributes."""
        return len(self.attribute_keys)

    def encode_key(self, key: Any) -> int:
        """Return the index of the attribute `key`. A new key is added in training, and otherwise gives -1."""
        indices = self._select_mapping(key)
        index = indices.get(key, -1)
        if index < 0 and self.is_training:
            index = len(self.attribute_keys)
            indices[key] = index
            self.attribute_keys.append(key)
        return index

    def _select_mapping(self, key: Any) -> dict[Any, int]:
        last_component = key[-1] if type(key) is tuple and key else key
        return self if isinstance(last_component, str) else self._non_string_indices
