"""The decorators and types with which kernels are written. Using them does not import numba.

A compiled kernel is cached on disk, runs without the GIL, and cannot allocate. `dispatch` decides when it is compiled.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast, overload

import numpy as np
from numpy.typing import NDArray

from sepset_kernels.definitions import Helper, Primitive
from sepset_kernels.dispatch import Kernel

type Floats = NDArray[np.float64]
type Indices = NDArray[np.int64]
type Codes = NDArray[np.int32]
type Bits = NDArray[np.uint64]
type Flags = NDArray[np.bool_]
type Records = NDArray[Any]
type Record = Any


@overload
def kernel[Function: Callable[..., Any]](function: Function, /) -> Function: ...


@overload
def kernel[Function: Callable[..., Any]](*, interpretable: bool) -> Callable[[Function], Function]: ...


def kernel(function: Any = None, /, *, interpretable: bool = False) -> Any:
    """Define an entry point that Python calls, with positional arguments.

    An `interpretable` kernel runs uncompiled until its work justifies compilation. Both forms must give the same bits,
    so it is compiled without reassociation or fused multiply-adds, and must follow the rules in `interpretation`.
    """
    if function is None:
        return partial(Kernel, is_interpretable=interpretable)
    return Kernel(function, is_interpretable=interpretable)


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Define a function for calls from kernels only, whose floating-point operations are never reassociated."""
    return cast(Function, Helper(function, inlining=None))


def llvm_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Define a helper for inner loops: numba types it once, and LLVM inlines it into each caller."""
    return cast(Function, Helper(function, inlining="llvm"))


def numba_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline `function` into its only caller before type inference, so that it is not compiled separately.

    Nesting such functions makes compilation slow.
    """
    return cast(Function, Helper(function, inlining="numba"))


def primitive[Function: Callable[..., Any]](function: Function) -> Function:
    """Define an operation that `function` implements when interpreted, and the intrinsic of its name when compiled."""
    return cast(Function, Primitive(function))


def create_record_dtype(**field_types: type) -> np.dtype[Any]:
    """Return an aligned structured dtype, with the largest fields first so that there is no padding between them."""
    fields = sorted(field_types.items(), key=lambda field: -np.dtype(field[1]).itemsize)
    return np.dtype(fields, align=True)


@primitive
def get_pointer(array: Any, start: Any) -> Any:
    """Return a pointer to `array.ravel()[start:]`, over which short loops are several times faster than over a slice.

    `array` may be another pointer. If NUMBA_BOUNDSCHECK is set, the result is a slice, so that each access is checked.
    """
    if start < 0:
        raise IndexError("negative offset")
    if type(array) is memoryview:
        return array[start:]
    return array.ravel()[start:]
