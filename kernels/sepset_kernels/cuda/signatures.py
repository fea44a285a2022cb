"""The types of kernel parameters. Each kernel is compiled for the one signature that its annotations give.

Arrays are passed as bare pointers, because the compiler's arrays cost several instructions for each access.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

type Float64Pointer = Any
type Float32Pointer = Any
type Int64Pointer = Any
type Int32Pointer = Any
type Int16Pointer = Any
type Uint64Pointer = Any
type Uint32Pointer = Any
type Uint8Pointer = Any

_SCALAR_TYPE_NAMES = {"int": "int64", "float": "float64"}


class ParameterType(NamedTuple):
    """The type of a scalar, or of the entries that a pointer addresses."""

    dtype_name: str
    is_pointer: bool


def get_parameter_types(function: Callable[..., None]) -> list[ParameterType]:
    """Return the type of each parameter of a kernel."""
    parameter_types = []
    for parameter in inspect.signature(function).parameters.values():
        name = getattr(parameter.annotation, "__name__", parameter.annotation)
        if name in _SCALAR_TYPE_NAMES:
            parameter_types.append(ParameterType(_SCALAR_TYPE_NAMES[name], is_pointer=False))
        else:
            parameter_types.append(ParameterType(name.removesuffix("Pointer").lower(), is_pointer=True))
    return parameter_types
