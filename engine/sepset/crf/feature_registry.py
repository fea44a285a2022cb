"""Lookup and serialization of the feature classes that plugins register."""

import copyreg
import dataclasses
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from sepset.errors import ModelError, Unsupported
from sepset.io.pickling import IS_PICKLING, reduce_dataclass
from sepset.registry import get_registry
from sepset.utils.names import format_values, suggestion

_PUBLIC_MODULES = {"text": "sepset.crf.features", "pixel": "sepset.crf.pixel_features"}


class FeatureRegistry(NamedTuple):
    """A view of the registered text features, or of the registered pixel features."""

    feature_type: Literal["text", "pixel"]

    @property
    def classes(self) -> dict[str, Any]:
        """The feature classes, by name."""
        registry = get_registry()
        return registry.text_features if self.feature_type == "text" else registry.pixel_features

    def get_class(self, name: str) -> Any:
        """Return the feature class `name`, or raise `AttributeError`, as a module's `__getattr__` must."""
        classes = {} if name.startswith("_") else self.classes  # a private name must not load the plugins
        if name not in classes:
            raise AttributeError(
                f"There is no {self.feature_type} feature {name!r}. "
                f"There are {format_values(list(classes))}.{suggestion(name, classes)}"
            )
        feature_class = classes[name]
        if dataclasses.is_dataclass(feature_class):  # pickles name its public path, and not the plugin's module
            public_path = f"{_PUBLIC_MODULES[self.feature_type]}:{name}"
            copyreg.pickle(feature_class, partial(reduce_dataclass, public_path))  # type: ignore[arg-type]
        return feature_class

    def serialize_value(self, value: Any) -> Any:
        """Convert a scalar, a feature, or a list of them to built-in types. A feature becomes its name and fields."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, list | tuple):
            return list(map(self.serialize_value, value))
        if value is None or isinstance(value, str | int | float) or IS_PICKLING.get():
            return value
        if self.classes.get(type(value).__name__) is not type(value) or not dataclasses.is_dataclass(value):
            raise Unsupported(f"{value!r} cannot be saved as data. Make it a dataclass, and register it in a plugin.")
        fields = {field.name: self.serialize_value(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"feature": type(value).__name__, "fields": fields}

    def deserialize_value(self, data: Any) -> Any:
        """Invert `serialize_value`."""
        if isinstance(data, list):
            return list(map(self.deserialize_value, data))
        if not isinstance(data, dict):
            return data
        if data["feature"] not in self.classes:
            raise ModelError(f"No installed plugin defines the {self.feature_type} feature {data['feature']!r}.")
        fields = {name: self.deserialize_value(value) for name, value in data["fields"].items()}
        return self.get_class(data["feature"])(**fields)
