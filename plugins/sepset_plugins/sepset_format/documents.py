"""Converting between objects and the JSON documents of `.sepset` files."""

import binascii
import json
from typing import Any

import numpy as np

import sepset as ss
from sepset.plugin import decode
from sepset.toolkit import to_stored_data
from sepset_plugins.sepset_format.labels import LABEL_KEYS, decode_label, encode_label

FORMAT_VERSION = 1

_MAX_LIST_ENTRIES = 1000
"""An array with up to this many entries is stored as readable JSON lists, and a larger one in base64."""
_SUPPORTED_DTYPES = ("|b1", "|i1", "|u1", "<i2", "<u2", "<i4", "<u4", "<i8", "<u8", "<f4", "<f8")
_NARROWER_DTYPES = {"<f8": ("|u1", "<f4"), "<i8": ("|u1", "<i4"), "<i4": ("|u1",)}
_ARRAY_KEYS = {"array", "shape", "stored_as", "base64"}
_JSON_SCALAR_TYPES = (str, int, float, type(None))


def read_document(content: bytes) -> Any:
    """Reconstruct the object in the content of a file, or raise FormatError."""
    text = decode(content)
    try:
        document = json.loads(text, object_hook=_decode_object)
    except json.JSONDecodeError as error:
        raise ss.FormatError(f"line {error.lineno}: it is damaged, or is not a Sepset file: {error}.") from None
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise ss.FormatError(f"it is damaged, or is not a Sepset file: {error}.") from None
    if not isinstance(document, dict) or str(document.get("format")) != "sepset":
        raise ss.FormatError('it is JSON, but lacks the entry "format": "sepset".')
    version = document.get("version")
    if str(version) != str(FORMAT_VERSION):
        raise ss.FormatError(f"it has version {version!r}, and this Sepset reads {FORMAT_VERSION}. Upgrade Sepset.")
    try:
        return ss.from_data(document.get("content"))  # type: ignore[arg-type]
    except ss.SepsetError as error:
        raise ss.FormatError(str(error)) from None
    except MemoryError:
        raise ss.FormatError("the model that it describes does not fit in memory.") from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ss.FormatError(f"its content is damaged: {error}") from None


def write_document(model: Any) -> bytes:
    """Serialize a model, a conditional, a factor or a fitted estimator, or raise FormatError."""
    document = {"format": "sepset", "version": FORMAT_VERSION, "content": _encode_value(to_stored_data(model))}
    return json.dumps(document, separators=(",", ":"), check_circular=False).encode()


def _encode_value(value: Any) -> Any:
    """Convert `value` to JSON types. A key that is not a string is an error, since `json` would silently convert it."""
    if isinstance(value, _JSON_SCALAR_TYPES):
        return value
    if isinstance(value, list | tuple):
        if set(_JSON_SCALAR_TYPES).issuperset(map(type, value)):
            return value
        return list(map(_encode_value, value))
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _encode_value(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        if value.size > _MAX_LIST_ENTRIES and value.dtype.newbyteorder("<").str in _SUPPORTED_DTYPES:
            return _encode_array(np.asarray(value))
        return _encode_value(value.tolist())
    encoded_label = encode_label(value)
    if encoded_label is not None:
        return _encode_value(encoded_label)
    raise ss.FormatError(f"it has a value that is not serializable as JSON: {repr(value)[:80]}.")


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    """Encode `array` in base64, using the narrowest dtype that preserves every bit."""
    dtype = array.dtype.newbyteorder("<").str
    values = np.ascontiguousarray(array, dtype).ravel()
    storage_dtype = dtype
    for narrower_dtype in _NARROWER_DTYPES.get(dtype, ()):
        # The first entries usually suffice to rule out a dtype.
        if _is_lossless_cast(values[:_MAX_LIST_ENTRIES], narrower_dtype) and _is_lossless_cast(values, narrower_dtype):
            storage_dtype = narrower_dtype
            break
    stored_values = values.astype(storage_dtype, copy=False)
    base64_text = binascii.b2a_base64(stored_values.data, newline=False).decode()
    return {"array": dtype, "shape": array.shape, "stored_as": stored_values.dtype.str, "base64": base64_text}


def _is_lossless_cast(values: np.ndarray, dtype: str) -> bool:
    """Return whether casting `values` to `dtype` and back preserves every bit."""
    bit_dtype = f"u{values.itemsize}"
    with np.errstate(all="ignore"):
        restored_values = values.astype(dtype).astype(values.dtype)
    return np.array_equal(restored_values.view(bit_dtype), values.view(bit_dtype))


def _decode_object(json_object: dict[str, Any]) -> Any:
    """Return the label or array that `json_object` encodes, or else `json_object` itself."""
    if json_object.keys() == LABEL_KEYS:
        return decode_label(json_object)
    if json_object.keys() != _ARRAY_KEYS or not isinstance(json_object["base64"], str):
        return json_object
    if json_object["array"] not in _SUPPORTED_DTYPES or json_object["stored_as"] not in _SUPPORTED_DTYPES:
        raise ValueError("an array has an unknown type")
    buffer = binascii.a2b_base64(json_object["base64"], strict_mode=True)
    stored_values = np.frombuffer(buffer, json_object["stored_as"]).reshape(json_object["shape"])
    return stored_values.astype(json_object["array"], casting="safe", copy=False)
