"""The text features of all plugins, as attributes named after their classes: `features.Window(features.Word())`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sepset.crf.feature_registry import FeatureRegistry
from sepset.errors import ModelError
from sepset.plugin.text import Column, Text

REGISTRY = FeatureRegistry("text")
__getattr__ = REGISTRY.get_class


def defaults() -> list[Any]:
    """Create the default features of `SequenceCRF`.

    Returns
    -------
    list
        The word and its case within two tokens, its shape within one token, a longer shape, and its affixes.
    """
    class_names = ("Word", "Case", "Shape", "Affixes", "Window")
    word_class, case_class, shape_class, affixes_class, window_class = map(REGISTRY.get_class, class_names)
    return [
        window_class(word_class(), range(-2, 3)),
        window_class(case_class(), range(-2, 3)),
        window_class(shape_class(1)),
        shape_class(4),
        affixes_class(),
    ]


def validate_features(features: Any) -> list[Any]:
    """Return the `features` argument as a list of text features, wrapping each function of a word as a feature."""
    if features is None:
        return defaults()
    raw_features = list(features) if isinstance(features, Iterable) else [features]
    validated_features = []
    for index, feature in enumerate(raw_features):
        if isinstance(feature, type) or not (hasattr(feature, "columns") or callable(feature)):
            raise ModelError(f"features= takes a list of features, such as features.Word(), but got {feature!r}.")
        validated_features.append(feature if hasattr(feature, "columns") else _FunctionFeature(index, feature))
    return validated_features


def unwrap_functions(features: list[Any]) -> list[Any]:
    """Invert `validate_features`: return the list with each wrapped function in place of its feature."""
    return [feature.function if isinstance(feature, _FunctionFeature) else feature for feature in features]


class _FunctionFeature:
    """A function of a word, as a text feature. An anonymous function is named after its index in the feature list."""

    def __init__(self, index: int, function: Callable[[str], Any]) -> None:
        name = getattr(function, "__name__", "")
        self._name = name if name.isidentifier() else f"function {index}"
        self.function = function

    def columns(self, text: Text) -> Iterator[Column]:
        yield text.by_word(self._name, self.function)

    def __repr__(self) -> str:
        return repr(self.function)


def __dir__() -> list[str]:
    return ["defaults", *REGISTRY.classes]
