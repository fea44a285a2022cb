"""The values of a conditional's parents in many rows, as density and fitting methods receive them."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from sepset.errors import InvalidArgument, TooCostly
from sepset.utils.typing import Floats, Indices, Labels

_MAX_ASSIGNMENT_COUNT = 2**62


class ParentValues:
    """The values of a conditional's parents in many rows. None is missing, and all arrays are read-only.

    `len` gives the number of rows, also for a conditional without parents.

    Parameters
    ----------
    states : sequence of tuple
        The labels of each parent, in the order of the conditional's `parents`. A numeric parent has none.
    values : array_like of shape (row_count, parent_count)
        The value of each numeric parent, and for each discrete parent the index of its label.

    Attributes
    ----------
    states : tuple of tuple
        The labels of each parent.
    values : ndarray of shape (row_count, parent_count)
        The values and label indices, as floats.

    Raises
    ------
    InvalidArgument
        If `values` does not have a column for each parent.

    Examples
    --------
    >>> from sepset.plugin import ParentValues
    >>> parents = ParentValues([("no", "yes"), ()], [[1, 0.5], [0, 2.0]])
    >>> parents.assignments.tolist(), parents.continuous.tolist()
    ([1, 0], [[0.5], [2.0]])
    """

    def __init__(self, states: Sequence[Labels], values: ArrayLike) -> None:
        self.states: tuple[Labels, ...] = tuple(states)
        self.values: Floats = make_read_only(np.asarray(values, np.float64))
        if self.values.ndim != 2 or self.values.shape[1] != len(self.states):
            raise InvalidArgument(
                f"values must have shape (row_count, {len(self.states)}), but has shape {self.values.shape}."
            )

    def __len__(self) -> int:
        return len(self.values)

    @property
    def assignment_count(self) -> int:
        """The number of joint assignments of the discrete parents, which is 1 if there are none."""
        return math.prod([len(labels) for labels in self.states if labels])

    @cached_property
    def assignments(self) -> Indices:
        """Shape (row_count,): the index of each row's assignment of the discrete parents, the last changing fastest."""
        if self.assignment_count > _MAX_ASSIGNMENT_COUNT:
            raise TooCostly("The discrete parents have too many assignments to index. Use their columns of values.")
        assignments = np.zeros(len(self), np.int64)
        for labels, column in zip(self.states, self.values.T, strict=True):
            if labels:
                assignments *= len(labels)
                assignments += column.astype(np.int64)
        return make_read_only(assignments)

    @cached_property
    def continuous(self) -> Floats:
        """Shape (row_count, numeric_parent_count): the columns of the parents that have no labels."""
        columns = [index for index, labels in enumerate(self.states) if not labels]
        return make_read_only(self.values[:, columns])

    def __repr__(self) -> str:
        return f"<ParentValues of {len(self.states)} parents in {len(self):,} rows>"


def expand_assignments(states: Sequence[Labels], values: Floats) -> ParentValues:
    """Repeat each row of `values` for every assignment of the discrete parents, which replaces their columns.

    Parameters
    ----------
    states : sequence of tuple
        The labels of each parent.
    values : ndarray of shape (row_count, parent_count)
        The values of the numeric parents. The other columns are ignored.

    Returns
    -------
    ParentValues
        `row_count * assignment_count` rows, in which the assignment changes fastest.
    """
    discrete_columns = [index for index, labels in enumerate(states) if labels]
    assignment_count = math.prod([len(states[column]) for column in discrete_columns])
    expanded_values = values[:, None].repeat(assignment_count, axis=1)
    assignments = np.arange(assignment_count)
    for column in reversed(discrete_columns):
        assignments, codes = np.divmod(assignments, len(states[column]))
        expanded_values[:, :, column] = codes
    return ParentValues(states, expanded_values.reshape(len(values) * assignment_count, len(states)))


def make_read_only[Array: np.ndarray](array: Array) -> Array:
    """Return a read-only view of `array`, so that a plugin cannot modify the caller's data."""
    view = array.view()
    view.setflags(write=False)
    return view
