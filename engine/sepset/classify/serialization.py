"""Serialization of a classifier's options and class labels, preserving their types."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sepset.errors import ModelError, Unsupported
from sepset.models.table_validation import deserialize_parameter
from sepset.utils.label_types import is_label, unwrap_scalar

# Strings, objects, numbers, datetimes and timedeltas, or T for `StringDType`. Group 1 matches fixed-width strings.
_CLASS_DTYPE_PATTERN = r"[<>|](?:(U)\d+|O|[biuf]\d|[mM]8\[\w+\])|T"


def serialize_option(name: str, value: Any) -> Any:
    """Convert the value of the option `name` to labels, lists and dicts, or raise `Unsupported`."""
    value = unwrap_scalar(value)
    if value is None or isinstance(value, float) or is_label(value):
        return value
    if isinstance(value, Mapping):
        return {"keys": serialize_option(name, list(value)), "values": serialize_option(name, list(value.values()))}
    if not isinstance(value, Iterable):
        raise Unsupported(f"{name}= has {value!r}, which cannot be saved as data.")
    items = sorted(value, key=repr) if isinstance(value, set) else value
    return [serialize_option(name, item) for item in items]


def deserialize_options(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the constructor arguments. An empty list becomes the empty tuple, which is the default."""
    return {name: () if value == [] else deserialize_parameter(value) for name, value in data.items()}


def serialize_classes(classes: np.ndarray) -> dict[str, Any]:
    """Return the dtype and the labels of `classes`. Datetimes and timedeltas become integers in the dtype's unit."""
    labels = classes.astype(np.int64) if classes.dtype.kind in "mM" else classes
    dtype_name = "T" if classes.dtype.kind == "T" else classes.dtype.str
    return {"dtype": dtype_name, "labels": serialize_option("y", labels.tolist())}


def deserialize_classes(data: Mapping[str, Any]) -> np.ndarray:
    """Invert `serialize_classes`, or raise `ModelError` if `data` is invalid."""
    dtype_match = re.fullmatch(_CLASS_DTYPE_PATTERN, data["dtype"])
    if dtype_match:
        dtype = dtype_match[1] or dtype_match[0]  # NumPy infers the length of a string dtype from the labels
        classes = np.array(data["labels"], dtype)
        if classes.ndim == 1:
            return classes
    raise ModelError(f"The classifier's stored classes must be a flat list of a supported dtype, but got {data!r:.80}.")
