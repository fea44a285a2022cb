"""The joint and marginal distributions of discrete variables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain, product
from typing import TYPE_CHECKING, Any

import numpy as np

from sepset.data.domain import Domain
from sepset.errors import UnknownName, Unsupported
from sepset.results.base import TabularResult
from sepset.results.info import Info, attach_info
from sepset.utils.formatting import DisplayTable, build_assignment_table, format_label, format_text_table
from sepset.utils.label_types import build_label_index
from sepset.utils.names import format_values
from sepset.utils.numerics import reshape_table
from sepset.utils.typing import Floats, Label, Labels, Name

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_PROBABILITY_COLUMN_INDEX = 2
"""In a table of marginals, the probability follows the variable and the state."""


class Distribution(TabularResult):
    """The distribution of one discrete variable, or the joint distribution of several.

    Indexing with a label for each variable returns a probability. Iteration yields the labels, or tuples of labels
    if there are several variables.

    Parameters
    ----------
    domain : Domain
        The variables of the model and their labels.
    variable_indices : tuple of int
        The indices in `domain` of this distribution's variables.
    values : ndarray
        The probabilities, with the last variable changing fastest.
    info : Info
        The backend and the accuracy.

    Attributes
    ----------
    values : ndarray
        The probabilities, with an axis for each variable.
    info : Info
        The backend and the accuracy.
    """

    __slots__ = ("_domain", "_variable_indices", "info", "values")

    def __init__(self, domain: Domain, variable_indices: tuple[int, ...], values: Floats, info: Info) -> None:
        self._domain = domain
        self._variable_indices = variable_indices
        self.info = info
        sizes = tuple([len(domain.labels[index]) for index in variable_indices])
        self.values = reshape_table(values, sizes)

    @property
    def variables(self) -> tuple[Name, ...]:
        """The names of the variables, in the order of the axes."""
        return tuple(self._domain.variables[index] for index in self._variable_indices)

    @property
    def states(self) -> Mapping[Name, Labels]:
        """The labels along each axis, by variable."""
        return {self._domain.variables[index]: self._domain.labels[index] for index in self._variable_indices}

    def __getitem__(self, labels: Label | tuple[Label, ...]) -> float:
        label_tuple = labels if isinstance(labels, tuple) else (labels,)
        if len(label_tuple) != len(self._variable_indices):
            raise UnknownName(f"Expected one label for each of {format_values(self.variables)}, but got {labels!r}.")
        entry_index = 0
        for variable_index, label in zip(self._variable_indices, label_tuple, strict=True):
            state_count = len(self._domain.labels[variable_index])
            entry_index = entry_index * state_count + self._domain.encode_label(variable_index, label)
        return float(self.values.flat[entry_index])

    def __iter__(self) -> Iterator[Any]:
        labels_by_axis = list(self.states.values())
        return iter(labels_by_axis[0]) if len(labels_by_axis) == 1 else product(*labels_by_axis)

    def __len__(self) -> int:
        return self.values.size

    def keys(self) -> list[Any]:
        """List the assignments.

        Returns
        -------
        list
            The labels, or tuples of labels if there are several variables.
        """
        return list(self)

    def items(self) -> list[tuple[Any, float]]:
        """List the assignments with their probabilities.

        Returns
        -------
        list of tuple
            A pair of a key and its probability for each assignment.
        """
        return list(zip(self, self.values.ravel().tolist(), strict=True))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.array(self.values, dtype, copy=copy)

    def to_pandas(self) -> pd.Series[float]:
        """Convert the distribution to a series.

        Returns
        -------
        pandas.Series
            The probabilities, with an index level for each variable.
        """
        import pandas as pd

        index_levels = [build_label_index(labels, name) for name, labels in self.states.items()]
        index = index_levels[0] if len(index_levels) == 1 else pd.MultiIndex.from_product(index_levels)
        return attach_info(pd.Series(self.values.ravel(), index, name="probability"), self.info)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot a bar chart, or a heat map for two variables.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes.
        """
        from sepset.drawing import plots

        return plots.plot_distribution(self, self.states, self.info.caption, ax)

    def _build_table(self) -> DisplayTable:
        table = build_assignment_table(self.variables, list(self.states.values()), "probability", self.values)
        return table._replace(bar_column=len(self._variable_indices))


class Marginals(TabularResult, Mapping[Name, Distribution]):
    """A mapping from each variable to its marginal `Distribution`, as `marginals` returns it.

    Parameters
    ----------
    domain : Domain
        The variables and their labels.
    flat : ndarray of shape (state_count,)
        The concatenated probabilities of all variables.
    info : Info
        The backend and the accuracy.

    Attributes
    ----------
    flat : ndarray of shape (state_count,)
        The concatenated probabilities of all variables.
    info : Info
        The backend and the accuracy. Any standard errors have the layout of `flat`.
    """

    __slots__ = ("domain", "flat", "info")

    def __init__(self, domain: Domain, flat: Floats, info: Info) -> None:
        self.domain = domain
        self.info = info
        self.flat = flat

    def __getitem__(self, name: Name) -> Any:
        return self._get_marginal(self.domain.get_index(name, "this result"))

    def __iter__(self) -> Iterator[Name]:
        return iter(self.domain.variables)

    def __len__(self) -> int:
        return len(self.domain)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Marginals) and list(self._iter_rows()) == list(other._iter_rows())

    def to_array(self) -> Floats:
        """Convert the marginals to an array.

        Returns
        -------
        ndarray of shape (variable_count, state_count)
            The probabilities. For a grid model, the axes of the grid replace the first axis.

        Raises
        ------
        Unsupported
            If the variables differ in their numbers of states, or some are continuous.
        """
        sizes = self.domain.sizes
        if not 0 < sizes.min() == sizes.max():
            raise Unsupported(
                "to_array requires discrete variables with equal numbers of states. Use .flat or .to_pandas()."
            )
        return self.flat.reshape(*self.domain.shape, -1).copy()

    def to_pandas(self) -> pd.DataFrame:
        """Convert the marginals to a frame.

        Returns
        -------
        pandas.DataFrame
            A row for each state, with the columns `variable`, `state` and `probability`, and `stderr` if there are
            standard errors. Each continuous variable has one row, with the columns `mean` and `sd`.
        """
        import pandas as pd

        columns = dict(zip(self._column_names, self._build_columns(), strict=True))
        if "state" in columns:
            columns["state"] = build_label_index(columns["state"])
        return attach_info(pd.DataFrame(columns), self.info)

    def format_table(self, show_all_rows: bool = True) -> str:
        """Format the marginals as a text table.

        Parameters
        ----------
        show_all_rows : bool, default True
            If false, a long table is truncated, as it is when the result is printed.

        Returns
        -------
        str
            The table.
        """
        return format_text_table(self._column_names, self._iter_rows(), None if show_all_rows else self._row_count)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot a bar for each state, or an image for a grid model.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes.
        """
        from sepset.drawing import plots

        if len(self.domain.shape) > 1:
            return plots.plot_grid_marginals(self.flat.reshape(*self.domain.shape, -1), self.info.caption, ax)
        return plots.plot_marginals(self.items(), self._row_count, self.info.caption, ax)

    def _get_marginal(self, variable_index: int) -> Any:
        state_starts = self.domain.state_starts
        state_slice = slice(state_starts.item(variable_index), state_starts.item(variable_index + 1))
        info = self.info
        if info.stderr is not None:
            info = info._replace(stderr=info.stderr[state_slice])
        return Distribution(self.domain, (variable_index,), self.flat[state_slice], info)

    def _build_table(self) -> DisplayTable:
        bar_column = _PROBABILITY_COLUMN_INDEX if self.flat.size else None
        return DisplayTable(self._column_names, self._iter_rows(), self._row_count, bar_column=bar_column)

    @property
    def _row_count(self) -> int:
        return self.flat.size

    @property
    def _column_names(self) -> list[str]:
        column_names = ["variable", "state", "probability"]
        if self.info.stderr is not None:
            column_names.append("stderr")
        return column_names

    @property
    def _numeric_columns(self) -> list[Floats]:
        """The probabilities, and the standard errors if there are any."""
        return [self.flat] if self.info.stderr is None else [self.flat, self.info.stderr]

    def _build_columns(self) -> list[Any]:
        """Return the values of each of `_column_names`."""
        names = np.array(list(self.domain.variables), object).repeat(self.domain.sizes).tolist()
        labels = list(chain.from_iterable(self.domain.labels))
        return [names, labels, *self._numeric_columns]

    def _iter_rows(self) -> Iterator[tuple[Any, ...]]:
        numeric_rows = zip(*self._numeric_columns, strict=True)
        for name, labels in zip(self.domain.variables, self.domain.labels, strict=True):
            for label in labels:
                yield name, format_label(label), *map(float, next(numeric_rows))
