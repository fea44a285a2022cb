"""SIMD vectors of eight lanes, which compile to the processor's vector instructions.

Loops over a few chains or edges are too short for LLVM to vectorize. With these vectors a kernel states a formula once,
and it is evaluated in every lane. Arithmetic and comparison operators broadcast scalar operands.

The functions here are the interpreted forms. Each has a compiled form of the same name in `simd_intrinsics`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sepset_kernels.jit import get_pointer, primitive

LANE_COUNT = 8
type Vector = Any

_get_pointer: Callable[[Any, Any], Any] = get_pointer.py_func  # type: ignore[attr-defined]


def _define_operator(ufunc: np.ufunc, is_reflected: bool = False) -> Callable[..., Any]:
    """Return the method for a binary operator, which converts a scalar operand to the type of the lanes."""

    def apply_operator(vector: _InterpretedVector, other: Any) -> _InterpretedVector:
        other_lanes = _get_lanes(other, vector.lanes.dtype)
        if is_reflected:
            return _InterpretedVector(ufunc(other_lanes, vector.lanes))
        return _InterpretedVector(ufunc(vector.lanes, other_lanes))

    return apply_operator


def _define_comparison(ufunc: np.ufunc) -> Callable[..., Any]:
    """Return the method for a comparison operator, which takes integers to be signed."""

    def compare(vector: _InterpretedVector, other: Any) -> _InterpretedVector:
        dtype = np.dtype(f"i{vector.lanes.itemsize}") if vector.lanes.dtype.kind == "u" else vector.lanes.dtype
        return _InterpretedVector(ufunc(vector.lanes.view(dtype), _get_lanes(other, vector.lanes.dtype).view(dtype)))

    return compare


class _InterpretedVector:
    """An immutable vector in the interpreter."""

    __slots__ = ("lanes",)
    __array_ufunc__ = None  # makes NumPy's scalars defer to the reflected operators

    def __init__(self, lanes: NDArray[Any]) -> None:
        self.lanes = lanes

    __add__ = __radd__ = _define_operator(np.add)
    __mul__ = __rmul__ = _define_operator(np.multiply)
    __and__ = __rand__ = _define_operator(np.bitwise_and)
    __or__ = __ror__ = _define_operator(np.bitwise_or)
    __xor__ = __rxor__ = _define_operator(np.bitwise_xor)
    __sub__ = _define_operator(np.subtract)
    __rsub__ = _define_operator(np.subtract, is_reflected=True)
    __truediv__ = _define_operator(np.divide)
    __rtruediv__ = _define_operator(np.divide, is_reflected=True)
    __lshift__ = _define_operator(np.left_shift)
    __lt__ = _define_comparison(np.less)
    __le__ = _define_comparison(np.less_equal)
    __gt__ = _define_comparison(np.greater)
    __eq__ = _define_comparison(np.equal)

    def __rshift__(self, bit_count: Any) -> _InterpretedVector:
        unsigned_lanes = self.lanes.view(f"u{self.lanes.itemsize}")  # the shift is logical
        return _InterpretedVector(
            (unsigned_lanes >> _get_lanes(bit_count, unsigned_lanes.dtype)).view(self.lanes.dtype)
        )


def _get_lanes(value: Any, dtype: Any) -> Any:
    """Return the lanes of a vector, or a scalar as an array of `dtype` that broadcasts."""
    if isinstance(value, _InterpretedVector):
        return value.lanes
    return np.asarray(value).astype(dtype)


def _get_lane_dtype(scalar: Any) -> type:
    return np.float64 if isinstance(scalar, float) else np.int32


def _view_lanes(array: Any, start: Any) -> NDArray[Any]:
    """Return a view of `array.ravel()[start : start + LANE_COUNT]`, or raise if that is out of bounds."""
    return np.asarray(_get_pointer(array, start)[:LANE_COUNT]).reshape(LANE_COUNT)


@primitive
def load_vector(array: Any, start: Any) -> Vector:
    """Return `array.ravel()[start : start + LANE_COUNT]` as a vector."""
    return _InterpretedVector(_view_lanes(array, start).copy())


@primitive
def store_vector(array: Any, start: Any, value: Any) -> None:
    """Write a vector or a scalar `value` to `array.ravel()[start : start + LANE_COUNT]`."""
    lanes = _view_lanes(array, start)
    lanes[:] = _get_lanes(value, lanes.dtype)


@primitive
def gather_vector(array: Any, indices: Vector) -> Vector:
    """Return `array.ravel()[indices]`, for a vector of nonnegative `indices`."""
    return _InterpretedVector(np.asarray(_get_pointer(array, 0))[indices.lanes])


@primitive
def extract_lane(vector: Vector, lane: Any) -> Any:
    """Return the scalar `vector[lane]`."""
    scalar = vector.lanes[lane]
    return scalar if isinstance(scalar, np.uint64) else scalar.item()


@primitive
def broadcast_scalar(scalar: Any) -> Vector:
    """Return a vector with `scalar` in every lane. Integers are converted to int32."""
    return _InterpretedVector(np.full(LANE_COUNT, scalar, _get_lane_dtype(scalar)))


@primitive
def get_lane_indices() -> Vector:
    """Return the int32 vector 0, 1, ..., `LANE_COUNT` - 1."""
    return _InterpretedVector(np.arange(LANE_COUNT, dtype=np.int32))


@primitive
def select_lanes(mask: Vector, true_value: Any, false_value: Any) -> Vector:
    """Return `true_value` in the lanes where `mask` is set and `false_value` in the others, like `np.where`."""
    dtype: Any = _get_lane_dtype(true_value)
    for value in (true_value, false_value):
        if isinstance(value, _InterpretedVector):
            dtype = value.lanes.dtype
    return _InterpretedVector(np.where(mask.lanes, _get_lanes(true_value, dtype), _get_lanes(false_value, dtype)))


@primitive
def sqrt(vector: Vector) -> Vector:
    """Return the square root of each lane of a float vector."""
    return _InterpretedVector(np.sqrt(vector.lanes))


@primitive
def as_floats(vector: Vector) -> Vector:
    """Convert a vector of signed integers to floats."""
    return _InterpretedVector(vector.lanes.view(f"i{vector.lanes.itemsize}").astype(np.float64))


@primitive
def to_bits(vector: Vector) -> Vector:
    """Reinterpret a vector of floats as their bit patterns."""
    return _InterpretedVector(vector.lanes.view(np.uint64))


@primitive
def from_bits(vector: Vector) -> Vector:
    """Reinterpret a vector of bit patterns as floats."""
    return _InterpretedVector(vector.lanes.view(np.float64))
