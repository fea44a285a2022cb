"""Running the source of a kernel uncompiled, as a transaction.

The kernel works on a copy of its arguments' memory, whose changes are committed when it returns. So a call can be
abandoned at any point and repeated compiled. That happens when its budget is exhausted, and after any exception, such
as a division by zero or an unsupported operation.

An interpretable kernel and its helpers must avoid what gives another result in Python without raising an exception:

- integer overflow, unless the operands are `np.uint64` or only the lowest 64 bits of the result are used;
- `**` on floats or `math.pow` with a constant exponent, `~` on a Boolean, and `min` or `max` of NaN;
- communicating with another thread, except through a task queue. A call that shares its queue is never interpreted.
"""

import ctypes
import math
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from sepset_kernels.definitions import Definition, Helper, Linker, Overloaded, Primitive
from sepset_kernels.interpreted_arrays import BudgetExhaustedError, StepBudget, wrap_array

_MAX_COPIED_BYTES = 1 << 22
_COPIED_BYTES_PER_STEP = 100
_STEPS_PER_ARRAY = 100
_STEPS_PER_LOOP = 6
_STEPS_PER_ITERATION = 3
_STEPS_PER_VECTOR_PRIMITIVE = 50  # includes the typical number of vector operators
_ALIGNMENT = 8

_current_budget: ContextVar[StepBudget] = ContextVar("current_budget")


class NotInterpretedError(Exception):
    """An interpreted call was abandoned, and has changed none of its arguments. `__cause__` is the reason."""


class InterpretedFunction:
    """The uncompiled form of a kernel. `bytecode_size` is the total length of its code and that of its helpers."""

    def __init__(self, py_func: Callable[..., Any]) -> None:
        linker = _InterpreterLinker()
        self._function = linker.link_kernel(py_func)
        self.bytecode_size = linker.bytecode_size
        self._has_task_queue = linker.uses_atomics

    def run(self, arguments: tuple[Any, ...], budget: StepBudget) -> Any:
        """Call the function and return its result, or raise `NotInterpretedError`."""
        try:
            if self._has_task_queue:
                _check_queue_is_private(arguments[0])
            transaction = Transaction(arguments, budget)
            interpreted_arguments = [_convert_value(value, budget) for value in transaction.copied_arguments]
            with _current_budget.set(budget), np.errstate(all="ignore"):
                result = self._function(*interpreted_arguments)
        except Exception as error:
            raise NotInterpretedError from error
        transaction.commit_changes()
        return _convert_result(result)


class Transaction:
    """A private copy of the memory of a call's arguments. Arrays that overlap do so in `copied_arguments` too."""

    def __init__(self, arguments: tuple[Any, ...], budget: StepBudget) -> None:
        arrays = [array for array in _generate_arrays(arguments) if array.size]
        address_ranges = _merge_address_ranges([byte_bounds(array) for array in arrays])
        byte_count = sum(stop - start for start, stop in address_ranges)
        if byte_count > _MAX_COPIED_BYTES:
            raise BudgetExhaustedError(f"The arguments have {byte_count} bytes, but the limit is {_MAX_COPIED_BYTES}.")
        budget.consume_steps(_STEPS_PER_ARRAY * len(arrays) + byte_count // _COPIED_BYTES_PER_STEP)
        self._regions = [_MemoryRegion(start, stop) for start, stop in address_ranges]
        self._arguments = arguments  # keeps the original memory allocated
        self.copied_arguments: tuple[Any, ...] = self._copy_value(arguments)

    def commit_changes(self) -> None:
        """Write back only the bytes that changed, since other threads may have written the others."""
        for region in self._regions:
            np.copyto(region.original, region.copy, where=region.copy != region.snapshot)

    def _copy_value(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return _map_tuple(self._copy_value, value)
        if not isinstance(value, np.ndarray) or not value.size:
            return value
        address = value.ctypes.data
        region = next(region for region in self._regions if region.start <= address < region.stop)
        array = np.ndarray(value.shape, value.dtype, region.copy, address - region.start, value.strides)
        array.flags.writeable = value.flags.writeable
        return array


class _MemoryRegion:
    """The bytes at a range of addresses, their values at the start of a transaction, and their working copy."""

    def __init__(self, start: int, stop: int) -> None:
        self.start = start
        self.stop = stop
        self.original = np.frombuffer((ctypes.c_uint8 * (stop - start)).from_address(start), np.uint8)
        self.snapshot = self.original.copy()
        padding = start % _ALIGNMENT  # keeps every array aligned
        self.copy = np.empty(padding + stop - start, np.uint8)[padding:]
        self.copy[:] = self.snapshot


def _generate_arrays(values: tuple[Any, ...]) -> Iterator[NDArray[Any]]:
    for value in values:
        if isinstance(value, tuple):
            yield from _generate_arrays(value)
        elif isinstance(value, np.ndarray):
            yield value


def _merge_address_ranges(address_ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return disjoint (start, stop) pairs that cover the same addresses."""
    merged_ranges: list[tuple[int, int]] = []
    for start, stop in sorted(address_ranges):
        if merged_ranges and start < merged_ranges[-1][1]:
            previous_start, previous_stop = merged_ranges[-1]
            merged_ranges[-1] = (previous_start, max(previous_stop, stop))
        else:
            merged_ranges.append((start, stop))
    return merged_ranges


def _map_tuple(function: Callable[[Any], Any], values: tuple[Any, ...]) -> Any:
    """Return a tuple of the same type as `values`, which may be named, with `function` applied to each item."""
    return tuple.__new__(type(values), map(function, values))


def _check_queue_is_private(queue: NDArray[np.int64]) -> None:
    from sepset_kernels.task_queue import create_task_queue

    if not np.array_equal(queue, create_task_queue(thread_count=1)):
        raise BudgetExhaustedError("A call has no steps unless its first argument is a task queue for one thread.")


def _convert_value(value: Any, budget: StepBudget) -> Any:
    """Return the form in which the interpreter sees an argument or a constant."""
    if isinstance(value, np.ndarray):
        return wrap_array(value, budget)
    if isinstance(value, tuple):
        return _map_tuple(lambda item: _convert_value(item, budget), value)
    if isinstance(value, np.float32 | np.void):
        raise TypeError(f"A scalar of type {value.dtype} cannot be interpreted.")
    if isinstance(value, np.generic) and not isinstance(value, np.uint64):
        return value.item()
    return value


def _convert_result(value: Any) -> Any:
    if isinstance(value, tuple):
        return _map_tuple(_convert_result, value)
    return value.item() if isinstance(value, np.generic) else value


def _create_metered_range(*bounds: Any) -> range:
    """Return `range(*bounds)`, and charge all its iterations in advance, so that a long loop never starts."""
    indices = range(*bounds)
    budget = _current_budget.get()
    budget.remaining_steps -= _STEPS_PER_LOOP + _STEPS_PER_ITERATION * len(indices)
    if budget.remaining_steps < 0:
        raise BudgetExhaustedError
    return indices


def _meter_vector_primitive(function: Callable[..., Any]) -> Callable[..., Any]:
    def call_primitive(*arguments: Any) -> Any:
        _current_budget.get().consume_steps(_STEPS_PER_VECTOR_PRIMITIVE)
        return function(*arguments)

    return call_primitive


def _extend_domain(function: Callable[[float], float], ufunc: np.ufunc) -> Callable[[float], float]:
    """Return a version of a `math` function that gives an infinity or NaN, as compiled code does, and never raises."""

    def evaluate(x: float) -> float:
        try:
            return function(x)
        except ValueError, OverflowError:
            return float(ufunc(x))

    return evaluate


def _define_integer_cast(dtype: type[np.integer]) -> Callable[[Any], int]:
    """Return a function that truncates a number to the range of `dtype`, and returns a Python integer."""
    minimum = int(np.iinfo(dtype).min)
    modulus = 1 << np.iinfo(dtype).bits
    return lambda value: (int(value) - minimum) % modulus + minimum


# The functions whose results equal numba's. Using any other raises AttributeError, which abandons the call.
_INTERPRETED_MATH = SimpleNamespace(
    exp=_extend_domain(math.exp, np.exp),
    expm1=_extend_domain(math.expm1, np.expm1),
    log=_extend_domain(math.log, np.log),
    log1p=_extend_domain(math.log1p, np.log1p),
    sqrt=_extend_domain(math.sqrt, np.sqrt),
    **{
        name: getattr(math, name)
        for name in ("ceil", "copysign", "floor", "inf", "isinf", "isnan", "nan", "pi", "pow", "tau")
    },
)
_INTERPRETED_NUMPY = SimpleNamespace(
    bool_=bool,
    float64=np.float64,
    inf=math.inf,
    rint=lambda value: float(np.rint(value)),
    uint64=lambda value: np.uint64(int(value) % 2**64),
    **{
        dtype.__name__: _define_integer_cast(dtype)
        for dtype in (np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint32)
    },
)


class _InterpreterLinker(Linker):
    """A linker for one kernel, which also records the size of its code and whether it uses atomic operations."""

    def __init__(self) -> None:
        super().__init__({"range": _create_metered_range})
        self.bytecode_size = 0
        self.uses_atomics = False

    def copy_function(self, function: Callable[..., Any]) -> Any:
        self.bytecode_size += len(function.__code__.co_code)
        return super().copy_function(function)

    def translate_definition(self, definition: Definition) -> Any:
        match definition:
            case Helper():
                return self.copy_function(definition.py_func)
            case Primitive():
                self.uses_atomics |= definition.py_func.__module__ == "sepset_kernels.atomics"
                if definition.py_func.__module__ == "sepset_kernels.simd":
                    return _meter_vector_primitive(definition.py_func)
                return definition.py_func
            case Overloaded():
                versions = {int(key): self.copy_function(version) for key, version in definition.versions.items()}
                return lambda *arguments: versions[arguments[0]](*arguments)

    def translate_constant(self, value: Any) -> Any:
        if value is math:
            return _INTERPRETED_MATH
        if value is np:
            return _INTERPRETED_NUMPY
        try:
            return _convert_value(value, StepBudget(sys.maxsize))
        except TypeError:
            return None  # a call that computes with the constant raises, and is repeated compiled
