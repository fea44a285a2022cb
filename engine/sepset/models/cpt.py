"""Conditional probability tables."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sepset.errors import ModelError
from sepset.models.rounding import PRECISION_TOLERANCE, find_unexplained_rows, repair_stored_rows
from sepset.models.table_validation import as_table, require_valid_weights, serialize_array, squeeze_shape
from sepset.utils.names import NameMatcher, as_label, as_name, as_names, format_values
from sepset.utils.typing import Floats, Label, Labels, Name

NORMALIZATION_TOLERANCE = 1e-14
"""A row whose sum is this close to 1 is not rescaled, so that saving and loading a model changes no value."""
_MAX_PYTHON_CHECK_ENTRIES = 100
"""Up to this size, a Python loop checks a table in less time than one NumPy reduction takes."""


@dataclass(frozen=True, slots=True, init=False, eq=False, repr=False)
class CPT:
    """The distribution of a discrete variable for each assignment of its parents.

    Parameters
    ----------
    variable : str or int
        The name of the variable.
    states : iterable
        Its labels, in order.
    table : array_like or dict
        An array with an axis for each parent, in order, and then one for the variable. It may also be a list of rows,
        with the last parent changing fastest, or a dict from the parents' labels to rows. A row is rescaled if
        rounding to its finest digit (at least two decimals) explains its sum. Any other sum but 1 raises `ModelError`.
    parents : iterable, default ()
        The names of the parents.

    Attributes
    ----------
    variable : str or int
        The name of the variable.
    states : tuple
        Its labels.
    parents : tuple
        The names of the parents.

    Raises
    ------
    ModelError
        If a name or a label is invalid, if the last axis of `table` does not fit `states`, or if an entry is negative
        or not finite. With parents, the other axes and the row sums are validated when the network is built.

    Examples
    --------
    >>> import sepset as ss
    >>> wet = ss.CPT("Wet", ["no", "yes"], {"yes": [0.2, 0.8], "no": [0.9, 0.1]}, parents=["Rain"])
    >>> wet.tabulate([("no", "yes")]).tolist()
    [[0.9, 0.1], [0.2, 0.8]]
    """

    variable: Name
    states: Labels
    parents: tuple[Name, ...]
    _table: Floats
    _row_keys: tuple[Labels, ...] | None
    """For a table that was passed as a dict, the parents' labels for each row."""
    _is_normalized: bool
    """Whether every row is already known to be a distribution."""

    def __init__(
        self,
        variable: Name,
        states: Iterable[Label],
        table: ArrayLike | Mapping[Any, ArrayLike],
        parents: Iterable[Name] = (),
    ) -> None:
        self._initialize_attributes(variable, states, table, parents, is_stored=False)

    def _initialize_attributes(
        self, variable: Name, states: Iterable[Label], table: Any, parents: Iterable[Name], is_stored: bool
    ) -> None:
        """Validate and set the attributes. With `is_stored`, `repair_stored_rows` corrects small errors first."""
        name = as_name(variable, "The name of a variable")
        labels = as_names(states, "The states of", name)
        parent_names = as_names(parents, "The parents of", name)
        if name in parent_names:
            raise ModelError(f"{name!r} is listed as its own parent.")
        is_keyed = hasattr(table, "keys") and isinstance(table, Mapping)  # hasattr avoids the slower ABC check
        array = as_table(list(table.values()) if is_keyed else table, repr(name))
        if not array.ndim or array.shape[-1] != len(labels):
            raise ModelError(
                f"{name!r} has {len(labels)} states, but its table has shape {array.shape}. "
                "The last axis runs over the variable's own states."
            )
        is_normalized = _is_small_and_normalized(array)
        if is_stored and not is_normalized:
            array = repair_stored_rows(array, name)
        _set_variable(self, name)
        _set_states(self, labels)
        _set_parents(self, parent_names)
        _set_table(self, array)
        _set_is_normalized(self, is_normalized)
        _set_row_keys(self, tuple(map(self._validate_row_key, table)) if is_keyed else None)
        if not is_normalized:
            require_valid_weights(array, repr(name))
        # With parents, the network validates the rows later, because it can identify a row by the parents' labels.
        if not parent_names and not (is_normalized and array.size == len(labels)):
            self.tabulate([])

    def tabulate(self, parent_states: Sequence[Labels]) -> Floats:
        """Return the table as normalized rows.

        Parameters
        ----------
        parent_states : sequence of tuple
            The labels of each parent.

        Returns
        -------
        array of shape (assignment_count, state_count)
            A row for each assignment of the parents, with the last parent changing fastest.

        Raises
        ------
        ModelError
            If the table does not fit `parent_states`, or if rounding does not explain why a row does not sum to 1.
        """
        rows = self._reshape_rows(parent_states) if self._row_keys is None else self._reorder_rows(parent_states)
        if self._is_normalized:
            return rows
        with np.errstate(over="ignore"):
            totals = rows.sum(axis=1)
        errors = np.abs(totals - 1)
        max_error = errors.max()
        if max_error <= NORMALIZATION_TOLERANCE:
            return rows
        unexplained_indices = find_unexplained_rows(rows, totals).tolist() if max_error > PRECISION_TOLERANCE else []
        if unexplained_indices:
            row_index = unexplained_indices[0]
            description = _describe_row(self.variable, dict(zip(self.parents, parent_states, strict=True)), row_index)
            raise ModelError(
                f"{description} sums to {totals[row_index]:.7g}, not 1: {format_values(rows[row_index].tolist())}. "
                f"Rounding does not explain that. Each row is a distribution over {format_values(self.states)}: "
                "correct it, or divide it by its sum."
            )
        divisors = np.where(errors > NORMALIZATION_TOLERANCE, totals, 1.0)
        return rows / divisors[:, None]

    def to_data(self) -> dict[str, Any]:
        """Serialize the table to built-in types.

        Returns
        -------
        dict
            Nested lists, dicts, strings and numbers, from which `ss.from_data` rebuilds it exactly.
        """
        return {
            "type": "CPT",
            "variable": self.variable,
            "states": list(self.states),
            "parents": list(self.parents),
            "table": serialize_array(self._table),
            "keys": None if self._row_keys is None else [list(key) for key in self._row_keys],
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> CPT:
        """Rebuild a table from its serialized form, with the row sum tolerance of files.

        Parameters
        ----------
        data : mapping
            A result of `to_data`.

        Returns
        -------
        CPT
            The table.
        """
        table = data["table"]
        if data["keys"] is not None:
            table = dict(zip(map(tuple, data["keys"]), table, strict=True))
        cpt = object.__new__(cls)
        cpt._initialize_attributes(data["variable"], data["states"], table, data["parents"], is_stored=True)
        return cpt

    def __repr__(self) -> str:
        parents_text = f" given {format_values(self.parents)}" if self.parents else ""
        return f"<CPT of {self.variable!r}{parents_text}, with states {format_values(self.states)}>"

    def _validate_row_key(self, key: Any) -> Labels:
        labels = key if isinstance(key, tuple) else (key,)
        if len(labels) != len(self.parents):
            raise ModelError(
                f"The row {key!r} of {self.variable!r} needs one label for each of its "
                f"{len(self.parents)} parents. A table given as a dict is keyed by the parents' labels."
            )
        return tuple(as_label(label, f"The row labels of {self.variable!r}") for label in labels)

    def _reshape_rows(self, parent_states: Sequence[Labels]) -> Floats:
        """Return a table that was passed as an array as a matrix of rows. Axes of length 1 may be absent."""
        if self._table.ndim == 2 and len(parent_states) == 1 and len(parent_states[0]) == len(self._table):
            return self._table  # the most common case, which needs no arithmetic on shapes
        parent_sizes = tuple(map(len, parent_states))
        leading_shape = self._table.shape[:-1]
        flat_shape = (math.prod(parent_sizes),)
        if leading_shape == flat_shape:
            return self._table
        if leading_shape != parent_sizes and squeeze_shape(leading_shape) not in (
            squeeze_shape(parent_sizes),
            flat_shape,
        ):
            raise ModelError(
                f"The table of {self.variable!r} has shape {self._table.shape}, but needs "
                f"{(*parent_sizes, len(self.states))}: "
                f"an axis for each of {format_values([*self.parents, self.variable])}."
            )
        return self._table.reshape(-1, len(self.states))

    def _reorder_rows(self, parent_states: Sequence[Labels]) -> Floats:
        """Return a table that was passed as a dict as a matrix of rows, in the order of the parents' assignments."""
        if self._table.ndim != 2:
            raise ModelError(f"Each row of {self.variable!r} must be a flat list of probabilities.")
        parents = dict(zip(self.parents, parent_states, strict=True))
        return self._table[order_keyed_rows(self.variable, parents, self._row_keys or ())]


# The class is frozen, and the descriptors of its slots take half the time of `object.__setattr__`.
_set_variable = vars(CPT)["variable"].__set__
_set_states = vars(CPT)["states"].__set__
_set_parents = vars(CPT)["parents"].__set__
_set_table = vars(CPT)["_table"].__set__
_set_is_normalized = vars(CPT)["_is_normalized"].__set__
_set_row_keys = vars(CPT)["_row_keys"].__set__


def build_unchecked_cpt(variable: Name, states: Labels, rows: Floats, parents: tuple[Name, ...]) -> CPT:
    """Build a `CPT` without validation, from valid names and read-only rows that are known to be distributions."""
    cpt = object.__new__(CPT)
    _set_variable(cpt, variable)
    _set_states(cpt, states)
    _set_parents(cpt, parents)
    _set_table(cpt, rows)
    _set_is_normalized(cpt, True)
    _set_row_keys(cpt, None)
    return cpt


def build_stored_cpt(variable: Name, states: Iterable[Label], table: Any, parents: Iterable[Name] = ()) -> CPT:
    """Build a `CPT` from a table in a file, whose small errors `repair_stored_rows` corrects."""
    cpt = object.__new__(CPT)
    cpt._initialize_attributes(variable, states, table, parents, is_stored=True)
    return cpt


def order_keyed_rows(variable: Name, parents: Mapping[Name, Labels], keys: Iterable[Labels]) -> list[int]:
    """Return the index in `keys` of each assignment of `parents`, with the last parent changing fastest.

    Raises
    ------
    ModelError
        If a key has an unknown label, or if an assignment has no key or several.
    """
    matchers = {name: NameMatcher(labels) for name, labels in parents.items()}
    key_indices: dict[int, int] = {}
    for key_index, key in enumerate(keys):
        row_index = 0
        for (parent, matcher), label in zip(matchers.items(), key, strict=True):
            matches = matcher.find_matches(label)
            if len(matches) != 1:
                mismatch = matcher.describe_mismatch(label, "state", repr(parent))
                raise ModelError(f"In the table of {variable!r}, {mismatch}")
            row_index = row_index * len(matcher.names) + matches[0]
        if row_index in key_indices:
            raise ModelError(f"{_describe_row(variable, parents, row_index)} is given twice.")
        key_indices[row_index] = key_index
    row_count = math.prod(map(len, parents.values()))
    for row_index in range(row_count):
        if row_index not in key_indices:
            raise ModelError(f"{_describe_row(variable, parents, row_index)} is missing.")
    return [key_indices[row_index] for row_index in range(row_count)]


def _describe_row(variable: Name, parents: Mapping[Name, Labels], row_index: int) -> str:
    """Return text such as "The row of 'Wet' for Rain='yes'"."""
    if not parents:
        return f"The row of {variable!r}"
    conditions = []
    for parent, labels in reversed(list(parents.items())):
        row_index, code = divmod(row_index, len(labels))
        conditions.append(f"{parent}={labels[code]!r}")
    return f"The row of {variable!r} for {', '.join(reversed(conditions))}"


def _is_small_and_normalized(table: Floats) -> bool:
    """Return whether `table` is small enough to check in Python, and each of its rows is a distribution."""
    if table.size > _MAX_PYTHON_CHECK_ENTRIES:
        return False
    rows = table if table.ndim == 2 else table.reshape(-1, table.shape[-1])
    for row in rows.tolist():
        if not (-NORMALIZATION_TOLERANCE <= sum(row) - 1 <= NORMALIZATION_TOLERANCE and min(row) >= 0):
            return False
    return True
