"""The arrays and records that an interpreted kernel sees.

Their elements are read as Python numbers, through memoryviews. Python's arithmetic is faster than that of NumPy's
scalars, and like numba's it widens small integers and Booleans. Elements of type uint64 remain NumPy scalars, because
they must wrap around.
"""

import operator
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray


class BudgetExhaustedError(Exception):
    """An interpreted call needs more steps than its budget has."""


class StepBudget:
    """The remaining number of interpreter steps. A step is about the work of one array access."""

    __slots__ = ("remaining_steps",)

    def __init__(self, step_count: int) -> None:
        self.remaining_steps = step_count

    def consume_steps(self, step_count: int) -> None:
        """Subtract `step_count`, or raise `BudgetExhaustedError` if fewer steps remain."""
        self.remaining_steps -= step_count
        if self.remaining_steps < 0:
            raise BudgetExhaustedError


_VIEW_STEP_COUNT = 10
_RECORD_STEP_COUNT = 4  # includes the typical number of field accesses


def wrap_array(array: NDArray[Any], budget: StepBudget) -> Array:
    """Return a view of `array` whose accesses are charged to `budget`."""
    if array.dtype.names is None:
        return Array(array, _view_elements(array), budget)
    columns = tuple(_view_elements(array[name]) for name in array.dtype.names)
    return _RecordArray(array, columns, budget)


def _view_elements(array: NDArray[Any]) -> Any:
    """Return an object that reads the elements of `array` as scalars whose arithmetic equals numba's."""
    if array.dtype == np.uint64:
        return array
    if array.dtype.kind not in "biu" and array.dtype != np.float64:
        raise TypeError(f"Arrays of {array.dtype} cannot be interpreted.")
    return array.data


class Array:
    """An array of numbers, with the part of NumPy's interface that kernels use."""

    __slots__ = ("_array", "_budget", "_element_index_type", "_elements", "ndim", "shape", "size")

    def __init__(self, array: NDArray[Any], elements: Any, budget: StepBudget) -> None:
        self._array = array
        self._elements = elements
        self._budget = budget
        self._element_index_type: type | None = None
        if type(elements) is memoryview:
            self._element_index_type = int if array.ndim == 1 else tuple
        self.ndim = array.ndim
        self.shape = array.shape
        self.size = array.size

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self._array)))

    def __getitem__(self, index: Any) -> Any:
        budget = self._budget
        budget.remaining_steps -= 1  # `consume_steps` is inlined, since this is the interpreter's inner loop
        if budget.remaining_steps < 0:
            raise BudgetExhaustedError
        if type(index) is self._element_index_type:
            try:
                return self._elements[index]
            except TypeError, NotImplementedError:  # a tuple with a slice, or with too few indices
                pass
        if self._is_element_index(index):
            return self._elements[index]
        return self._get_view(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._budget.remaining_steps -= 1
        if (type(index) is int and self.ndim == 1) or self._is_element_index(index):
            self._elements[index] = value
        else:
            self._get_view(index)._array[...] = value._array if isinstance(value, Array) else value

    def ravel(self) -> Any:
        """Return a pointer to the first element."""
        if self.ndim == 1:
            return self._elements
        return _view_elements(self._array.reshape(-1, copy=False))

    def _is_element_index(self, index: Any) -> bool:
        if type(index) is tuple:
            return len(index) == self.ndim and slice not in map(type, index)
        return self.ndim == 1 and type(index) is not slice

    def _get_view(self, index: Any) -> Array:
        self._budget.consume_steps(_VIEW_STEP_COUNT)
        axis_indices = index if type(index) is tuple else (index,)
        # NumPy would take a Boolean index for a mask.
        numpy_index = tuple(item if type(item) is slice else operator.index(item) for item in axis_indices)
        return wrap_array(self._array[numpy_index], self._budget)


class _RecordArray(Array):
    """An array of records. Its `_elements` are a view of each field."""

    __slots__ = ("_record_type", "_records")

    def __init__(self, array: NDArray[Any], columns: tuple[Any, ...], budget: StepBudget) -> None:
        super().__init__(array, columns, budget)
        self._record_type = _get_record_type(array.dtype.names)
        self._records: dict[Any, _Record] = {}

    def __getitem__(self, index: Any) -> Any:
        budget = self._budget
        budget.remaining_steps -= _RECORD_STEP_COUNT
        if budget.remaining_steps < 0:
            raise BudgetExhaustedError
        record = self._records.get(index)
        if record is None:
            if not self._is_element_index(index):
                return self._get_view(index)
            record = self._record_type(self._elements, index if type(index) is tuple else operator.index(index))
            self._records[index] = record
        return record

    def __setitem__(self, index: Any, record: _Record) -> None:
        for column, source_column in zip(self._elements, record._columns, strict=True):
            column[index] = source_column[record._index]

    def ravel(self) -> Any:
        return self if self.ndim == 1 else wrap_array(self._array.reshape(-1, copy=False), self._budget)


class _Record:
    """A reference to one record. A subclass has a property for each field."""

    __slots__ = ("_columns", "_index")

    def __init__(self, columns: tuple[Any, ...], index: int | tuple[int, ...]) -> None:
        self._columns = columns
        self._index = index


@cache
def _get_record_type(field_names: tuple[str, ...]) -> type[_Record]:
    properties = {name: _create_field_property(field_index) for field_index, name in enumerate(field_names)}
    return type("Record", (_Record,), {"__slots__": (), **properties})


def _create_field_property(field_index: int) -> property:
    def get_field(record: _Record) -> Any:
        return record._columns[field_index][record._index]

    def set_field(record: _Record, value: Any) -> None:
        record._columns[field_index][record._index] = value

    return property(get_field, set_field)
