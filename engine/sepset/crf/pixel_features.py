"""The pixel features of all plugins, as attributes named after their classes: `pixel_features.Colour()`."""

from collections.abc import Iterable
from typing import Any

from sepset.crf.feature_registry import FeatureRegistry
from sepset.errors import ModelError

REGISTRY = FeatureRegistry("pixel")
__getattr__ = REGISTRY.get_class


def defaults() -> list[Any]:
    """Create the default features of `PixelCRF`.

    Returns
    -------
    list
        `Colour`, `Texture`, `Probabilities`, `Contrast` and `SameGrey`. `Position` is omitted, because it memorizes the
        layouts of the training images.
    """
    return [REGISTRY.get_class(name)() for name in ("Colour", "Texture", "Probabilities", "Contrast", "SameGrey")]


def validate_features(features: Any) -> list[Any]:
    """Return the `features` argument as a list of pixel features."""
    if features is None:
        features = defaults()
    feature_list = list(features) if isinstance(features, Iterable) else [features]
    for feature in feature_list:
        if isinstance(feature, type) or not hasattr(feature, "measures"):
            raise ModelError(f"features= takes features such as pixel_features.Colour(), but got {feature!r}.")
    return feature_list


def __dir__() -> list[str]:
    return ["defaults", *REGISTRY.classes]
