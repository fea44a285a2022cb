"""Converting the tables that users pass to validated arrays, and back to serializable data."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from sepset.errors import ModelError
from sepset.utils.names import format_values
from sepset.utils.typing import Floats, Name

MAX_ENERGY = 1e9
"""The limit on a finite energy. Adding an ordinary energy to a larger one loses the precision that posteriors need."""
MAX_TABULATED_ENTRIES = 1 << 25
"""The limit on the tables that are computed from a function or a compact conditional, which then take 256 MiB."""
PRESERVE_ARRAYS = ContextVar("preserve_arrays", default=False)
"""Whether `serialize_array` returns arrays unchanged. It is set while writing a file, which stores them as bytes."""
_MAX_PYTHON_SCAN_ENTRIES = 48
"""Up to this size, a Python loop checks the range of a table within the overhead of NumPy's reductions."""
_MAX_NESTING_DEPTH = 32
"""Outer lists of length 1 are removed down to this depth, so that a table stays within NumPy's limit on axes."""
_PLAIN_ITEM_TYPES = (list, float)
"""A list that starts with one of these is not a list of pandas objects."""


def as_table(values: Any, subject: object) -> Floats:
    """Return a read-only float copy of `values`, or raise a `ModelError` about the table of `subject`."""
    try:
        if isinstance(values, np.ndarray):
            is_object_array = values.dtype.kind == "O"
            table = values.astype(np.float64, "C", "unsafe" if is_object_array else "same_kind", subok=False)
        elif type(values) is list and len(values) > 1 and type(values[0]) in _PLAIN_ITEM_TYPES:
            table = np.array(values, np.float64, order="C")
        else:
            _require_default_index(values)
            while type(values) in (list, tuple) and len(values) == 1 and _measure_depth(values) > _MAX_NESTING_DEPTH:
                values = values[0]
            table = np.array(values, np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"The table of {subject} must be a rectangular array of numbers: {error}") from None
    if table.size == 0:
        raise ModelError(f"The table of {subject} is empty. Every variable needs at least one state.")
    table.setflags(False)  # type: ignore[call-arg]  # the keyword `write` makes the call several times slower
    return table


def as_energies(values: Any, subject: object) -> Floats:
    """Return `values` as a table, or raise `ModelError` unless each entry is +inf or within `MAX_ENERGY` of 0."""
    table = as_table(values, subject)
    if not _is_within_bounds(table, -MAX_ENERGY, MAX_ENERGY):
        is_valid = (np.abs(table) <= MAX_ENERGY) | (table == np.inf)
        if not is_valid.all():
            constraint = f"within {MAX_ENERGY:g} of 0, or +inf for an impossible assignment"
            raise_invalid_entry(table, ~is_valid, subject, constraint)
    return table


def require_valid_weights(table: Floats, subject: object) -> None:
    """Raise `ModelError` if an entry of `table` is negative, infinite or NaN."""
    if not _is_within_bounds(table, 0.0, sys.float_info.max):
        is_valid = (table >= 0) & (table < np.inf)
        raise_invalid_entry(table, ~is_valid, subject, "finite and not negative")


def raise_invalid_entry(table: Floats, is_invalid: Any, subject: object, constraint: str) -> None:
    """Raise a `ModelError` that gives the first entry of `table` where `is_invalid` is true, and the `constraint`."""
    entry_index = np.argwhere(np.atleast_1d(is_invalid))[0].tolist()
    value = np.atleast_1d(table)[tuple(entry_index)]
    raise ModelError(f"The table of {subject} has {value} at {entry_index}. Entries must be {constraint}.")


def require_entry_limit(variable: Name, entry_count: int) -> None:
    """Raise `ModelError` if computing `entry_count` entries of a variable's table exceeds `MAX_TABULATED_ENTRIES`."""
    if entry_count > MAX_TABULATED_ENTRIES:
        raise ModelError(
            f"The table of {variable!r} would have over {MAX_TABULATED_ENTRIES:,} entries. "
            "Split it into conditionals with fewer parents."
        )


def squeeze_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return `shape` without its axes of length 1, which do not affect the order of entries."""
    return tuple([length for length in shape if length != 1])


def align_with_names(names: Sequence[Name], values: Any, subject: str, plural_noun: str = "parents") -> list[Any]:
    """Return an entry of `values` for each of `names`, from a list in that order or from a dict by those names.

    Raises
    ------
    ModelError
        If `values` has other entries. The message calls `values` the `subject`, and `names` the `plural_noun`.
    """
    if hasattr(values, "items"):
        if set(values.keys()) == set(names):
            return [values[name] for name in names]
    elif isinstance(values, Iterable) and not isinstance(values, str | set):
        entries = list(values)
        if len(entries) == len(names):
            return entries
    if names:
        expected_text = f"one entry for each of its {len(names)} {plural_noun}: {format_values(names)}"
    else:
        expected_text = f"no entries: it has no {plural_noun}"
    raise ModelError(f"{subject} must be a list or a dict with {expected_text}.")


def serialize_array(array: Any) -> Any:
    """Return `array` as nested lists for `to_data`, or unchanged if `PRESERVE_ARRAYS` is set."""
    return array if PRESERVE_ARRAYS.get() else array.tolist()


def serialize_parameter(value: Any) -> Any:
    """Return a number, an array, or a dict of those by labels, in built-in types."""
    if isinstance(value, Mapping):
        keys = [list(key) if isinstance(key, tuple) else key for key in value]
        return {"keys": keys, "values": list(map(serialize_parameter, value.values()))}
    return serialize_array(np.asarray(value))


def deserialize_parameter(data: Any) -> Any:
    """Invert `serialize_parameter`, except that arrays stay nested lists."""
    if not isinstance(data, Mapping):
        return data
    keys = [tuple(key) if isinstance(key, list) else key for key in data["keys"]]
    return dict(zip(keys, data["values"], strict=True))


def call_user_function(function: Callable[..., Any], labels: tuple[Any, ...], subject: str) -> Any:
    """Return `function(*labels)`, and convert any exception to a `ModelError` that names `subject` and `labels`."""
    try:
        return function(*labels)
    except Exception as error:
        raise ModelError(f"The function of {subject} fails at the labels {labels}: {error!r}.") from error


def _is_within_bounds(table: Floats, lower_bound: float, upper_bound: float) -> bool:
    """Return whether every entry is in the closed interval. NaN is not."""
    if table.size > _MAX_PYTHON_SCAN_ENTRIES:
        return bool(table.min() >= lower_bound and table.max() <= upper_bound)
    return all(lower_bound <= entry <= upper_bound for entry in table.ravel().tolist())


def _require_default_index(values: Any) -> None:
    """Raise `TypeError` for a pandas object, or a list of them, with any index other than 0..n-1.

    Functions such as `value_counts` and `crosstab` sort labels, so their order may not be that of the states.
    """
    is_pandas_list = type(values) in (list, tuple) and values and hasattr(values[0], "axes")
    candidates = values if is_pandas_list else [values]
    for candidate in candidates:
        for axis in getattr(candidate, "axes", ()):
            if list(axis) != list(range(len(axis))):
                raise TypeError("it is labeled, perhaps in another order. Order it with .loc, then use .to_numpy().")


def _measure_depth(values: Any) -> int:
    """Return the number of nested lists or tuples around the first element of `values`."""
    depth = 0
    while isinstance(values, list | tuple) and values:
        values = values[0]
        depth += 1
    return depth
