"""Results that consist of states: assignments, rankings of assignments, and Markov chain traces."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from importlib import import_module
from itertools import islice
from operator import getitem
from typing import TYPE_CHECKING, Any

import numpy as np

from sepset.data.domain import Domain
from sepset.errors import UnknownName
from sepset.results.base import TabularResult
from sepset.results.info import Info, attach_info
from sepset.utils.formatting import MAX_ROWS, DisplayTable, format_label
from sepset.utils.label_types import OrderedLabels, build_label_index
from sepset.utils.names import format_values
from sepset.utils.typing import Codes, Label, Labels, Name

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_BUILT_IN_TYPES = {str, int, bool, float}


class Assignment(TabularResult, Mapping[Name, Label]):
    """A mapping from each variable to one of its labels, as `mpe` and `marginal_map` return it.

    Indexing with the name of a plate variable returns an array with the labels of all its members.

    Parameters
    ----------
    domain : Domain
        The variables and their labels.
    codes : ndarray of shape (variable_count,)
        The state index of each variable.
    log_score : float
        The log of the assignment's unnormalized weight.
    info : Info
        The backend and the accuracy.

    Attributes
    ----------
    log_score : float
        The log of the product of the factors and of any likelihoods. Subtract `log_partition(evidence)` to obtain
        the log posterior probability.
    info : Info
        The backend and the accuracy.
    """

    __slots__ = ("_codes", "domain", "info", "log_score")

    def __init__(self, domain: Domain, codes: Codes, log_score: float, info: Info) -> None:
        self.domain = domain
        self._codes = codes
        self.log_score = float(log_score)
        self.info = info

    def __getitem__(self, name: Name) -> Any:
        plate_variable = self.domain.find_plate_variable(name)
        if plate_variable:
            has_single_type = len(set(map(type, plate_variable.labels))) == 1
            labels = np.array(plate_variable.labels, None if has_single_type else object)
            member_codes = self._codes[plate_variable.start : plate_variable.stop]
            return labels[member_codes].reshape(plate_variable.shape)
        variable_index = self.domain.get_index(name, "this result")
        return self.domain.labels[variable_index][int(self._codes[variable_index])]

    def __iter__(self) -> Iterator[Name]:
        return iter(self.domain.variables)

    def __len__(self) -> int:
        return len(self.domain)

    def to_array(self) -> Codes:
        """Convert the assignment to state indices.

        Returns
        -------
        ndarray
            The index of each variable's label among its states. For a grid model, it has the shape of the grid.
        """
        return np.array(self._codes).reshape(self.domain.shape)

    def to_pandas(self) -> pd.Series[Any]:
        """Convert the assignment to a series.

        Returns
        -------
        pandas.Series
            The labels, indexed by variable.
        """
        import pandas as pd

        return attach_info(pd.Series(self._list_labels(), list(self), dtype=object, name="state"), self.info)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the label of each variable, or an image for a grid model.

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
            return plots.plot_grid_assignment(self.to_array(), self.domain.labels[0], self.info.caption, ax)
        return plots.plot_assignment(self, self.to_array(), self.info.caption, ax)

    def _list_labels(self) -> list[Label]:
        return list(map(getitem, self.domain.labels, self._codes.tolist(), strict=True))

    def _build_table(self) -> DisplayTable:
        rows = ((name, format_label(label)) for name, label in self.items())
        return DisplayTable(["variable", "state"], rows, len(self), f"log score {self.log_score:.8g}")


class Ranking(TabularResult, list[Assignment]):
    """A list of assignments in order of decreasing probability, as `top` returns it.

    Parameters
    ----------
    assignments : sequence of Assignment
        The assignments, best first.
    info : Info
        The backend and the accuracy.

    Attributes
    ----------
    info : Info
        The backend and the accuracy.
    """

    def __init__(self, assignments: Sequence[Assignment], info: Info) -> None:
        super().__init__(assignments)
        self.info = info

    def to_pandas(self) -> pd.DataFrame:
        """Convert the ranking to a frame.

        Returns
        -------
        pandas.DataFrame
            A row for each assignment, indexed by its log score, and a column for each variable.
        """
        import pandas as pd

        log_scores = pd.Index([assignment.log_score for assignment in self], name="log_score")
        rows = [assignment._list_labels() for assignment in self]
        column_names = list(self[0]) if self else None
        return attach_info(pd.DataFrame(rows, log_scores, column_names), self.info)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the log score of each assignment.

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

        log_scores = [assignment.log_score for assignment in self]
        return plots.plot_ranking(self, log_scores, self.info.caption, ax)

    def _build_table(self) -> DisplayTable:
        names = self[0].domain.variables if self else ()
        rows = (
            [assignment.log_score, *map(format_label, islice(assignment.values(), MAX_ROWS))] for assignment in self
        )
        note = f"... and {len(names) - MAX_ROWS:,} more variables" if len(names) > MAX_ROWS else ""
        return DisplayTable(["log score", *names[:MAX_ROWS]], rows, len(self), note)


class Traces(dict[str, Codes]):
    """The successive states of Markov chains, as `trace` returns them.

    It maps each variable's name, converted to str, to its state indices, with shape (chain_count, draw_count).

    Attributes
    ----------
    info : Info
        The backend and the convergence diagnostics.
    """

    info: Info

    def __missing__(self, name: object) -> Codes:
        if str(name) not in self:
            raise UnknownName(f"There is no trace of {name!r}. There are traces of {format_values(list(self))}.")
        return self[str(name)]

    def to_arviz(self) -> Any:
        """Convert the traces for ArviZ, which must be installed.

        Returns
        -------
        xarray.DataTree
            A tree with the chains as its posterior group, which ArviZ's plots require.
        """
        return import_module("arviz").from_dict({"posterior": dict(self)})

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot a band for each variable, with a row of pixels for each chain.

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

        return plots.plot_traces(self, self.info.caption, ax)

    def __repr__(self) -> str:
        chain_count, draw_count = next(iter(self.values())).shape
        return f"<{chain_count} chains of {draw_count:,} draws of {format_values(list(self))}>"


def build_categorical(codes: Any, labels: Labels) -> Any:
    """Build a pandas categorical from state indices.

    Parameters
    ----------
    codes : ndarray of shape (row_count,)
        The index of each row's label, or -1 for a missing value. The indices are not validated.
    labels : tuple
        The categories.

    Returns
    -------
    pandas.Categorical
        The labels. It is ordered if `labels` was learned from an ordered categorical.
    """
    import pandas as pd

    # Equal intervals or timestamps can differ in their endpoint type or time zone, which only their repr shows.
    signature = None if _BUILT_IN_TYPES.issuperset(map(type, labels)) else repr(labels)
    dtype = _build_categorical_dtype(isinstance(labels, OrderedLabels), signature, *labels)
    return pd.Categorical.from_codes(codes, dtype=dtype, validate=False)


@lru_cache(maxsize=1024, typed=True)
def _build_categorical_dtype(is_ordered: bool, signature: str | None, *labels: Label) -> pd.CategoricalDtype:
    """Build the dtype with the categories `labels`. `signature` only distinguishes cache entries."""
    import pandas as pd

    return pd.CategoricalDtype(build_label_index(labels), ordered=is_ordered)
