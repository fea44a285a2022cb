"""The marginals of a model that has plates or continuous variables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from sepset.data.domain import Domain, PlateVariable, VariableType
from sepset.errors import Unsupported
from sepset.results import Info, Marginals, attach_info
from sepset.results.base import TabularResult
from sepset.results.densities import Density, compute_moments
from sepset.results.mixture import Mixture
from sepset.results.quantiles import compute_quantiles
from sepset.results.weighted_points import CountDistribution, EmpiricalDensity
from sepset.utils.formatting import DisplayTable
from sepset.utils.label_types import build_label_index
from sepset.utils.typing import Floats, Indices, Labels, Name

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MOMENT_COLUMN_NAMES = ("mean", "sd")


class MixedMarginals(Marginals):
    """The marginals of a model that has plates or continuous variables.

    Indexing with a discrete variable returns a `Distribution`, with a continuous variable a `Density`, and with a
    plate variable a `PlateMarginals` for all its members.

    Parameters
    ----------
    domain : Domain
        The variables and their labels.
    flat : ndarray of shape (state_count,)
        The concatenated probabilities of the discrete variables.
    info : Info
        The backend and the accuracy.
    mixtures : sequence of Mixture, default ()
        The marginals of the continuous variables.
    """

    def __init__(self, domain: Domain, flat: Floats, info: Info, mixtures: Sequence[Mixture] = ()) -> None:
        super().__init__(domain, flat, info)
        self._mixtures = mixtures

    def __getitem__(self, name: Name) -> Any:
        plate_variable = self.domain.find_plate_variable(name)
        if plate_variable:
            return self._get_plate_marginals(plate_variable)
        return super().__getitem__(name)

    @cached_property
    def moments(self) -> Floats:
        """The means and the standard deviations, with shape (2, variable_count) and NaN for discrete variables."""
        moments = np.full((2, len(self.domain)), np.nan)
        for mixture in self._mixtures:
            moments[:, mixture.positions] = compute_moments(mixture)
        return moments

    @cached_property
    def _mixture_locations(self) -> Indices:
        """The mixture index and the column index of each continuous variable, with shape (2, variable_count)."""
        locations = np.empty((2, len(self.domain)), np.int64)
        for mixture_index, mixture in enumerate(self._mixtures):
            locations[0, mixture.positions] = mixture_index
            locations[1, mixture.positions] = np.arange(mixture.positions.size)
        return locations

    def _get_marginal(self, variable_index: int) -> Any:
        variable_type = self.domain.get_type(variable_index)
        if variable_type is VariableType.DISCRETE:
            return super()._get_marginal(variable_index)
        mixture_index, column_index = self._mixture_locations[:, variable_index].tolist()
        mixture = self._mixtures[mixture_index]
        density_class: type[Density] = EmpiricalDensity if mixture.is_empirical else Density
        if variable_type is VariableType.COUNT:
            density_class = CountDistribution
        return density_class(self.domain.variables[variable_index], mixture, column_index, self.info)

    def _get_plate_marginals(self, plate_variable: PlateVariable) -> PlateMarginals:
        info = self.info
        if not plate_variable.labels:
            member_moments = self.moments[:, plate_variable.start : plate_variable.stop]
            return PlateMarginals(self, plate_variable, np.moveaxis(member_moments, 0, -1), info)
        state_offset = self.domain.get_state_offset(plate_variable)
        state_slice = slice(state_offset, state_offset + plate_variable.size * len(plate_variable.labels))
        stderr = None if info.stderr is None else info.stderr[state_slice].reshape(*plate_variable.shape, -1)
        return PlateMarginals(self, plate_variable, self.flat[state_slice], info._replace(stderr=stderr))

    def _compute_plate_quantiles(self, plate_variable: PlateVariable, probabilities: ArrayLike) -> Floats:
        quantiles = np.empty((plate_variable.size, *np.shape(probabilities)))
        for mixture in self._mixtures:
            is_member = (plate_variable.start <= mixture.positions) & (mixture.positions < plate_variable.stop)
            column_indices = np.flatnonzero(is_member)
            if column_indices.size:
                member_indices = mixture.positions[column_indices] - plate_variable.start
                quantiles[member_indices] = compute_quantiles(mixture, column_indices, probabilities)
        return quantiles.reshape(*plate_variable.shape, *np.shape(probabilities))

    @property
    def _row_count(self) -> int:
        return self.flat.size + sum(mixture.positions.size for mixture in self._mixtures)

    @property
    def _column_names(self) -> list[str]:
        column_names = super()._column_names if self.flat.size else ["variable"]
        if self._mixtures:
            column_names.extend(_MOMENT_COLUMN_NAMES)
        return column_names

    def _build_columns(self) -> list[Any]:
        if not self._mixtures:
            return super()._build_columns()
        if not self.flat.size:
            return [list(self), *self.moments]
        # A discrete variable has a row for each state, and a continuous variable has one row.
        row_variable_indices = np.arange(len(self)).repeat(np.maximum(self.domain.sizes, 1))
        is_discrete_row = self.domain.sizes[row_variable_indices] > 0
        _, discrete_labels, *discrete_columns = super()._build_columns()
        labels = np.full(row_variable_indices.size, None)
        labels[is_discrete_row] = np.array(discrete_labels, object)
        numeric_columns = np.full((len(discrete_columns), row_variable_indices.size), np.nan)
        numeric_columns[:, is_discrete_row] = discrete_columns
        names = np.array(list(self), object)[row_variable_indices]
        return [names.tolist(), labels.tolist(), *numeric_columns, *self.moments[:, row_variable_indices]]

    def _iter_rows(self) -> Iterator[tuple[Any, ...]]:
        discrete_rows = super()._iter_rows()
        moment_padding = (None, None) if self._mixtures else ()
        # A continuous row fills only the name and the two moments.
        discrete_padding = [None] * (len(self._column_names) - 3)
        for variable_index, labels in enumerate(self.domain.labels):
            for _ in labels:
                yield next(discrete_rows) + moment_padding
            if not labels:
                moments = self.moments[:, variable_index].tolist()
                yield self.domain.variables[variable_index], *discrete_padding, *moments


class PlateMarginals(TabularResult):
    """The marginals of all members of a plate variable.

    Indexing with an integer for each plate returns the `Distribution` or the `Density` of one member.

    Parameters
    ----------
    marginals : MixedMarginals
        The result that contains the members.
    plate_variable : PlateVariable
        The plate variable.
    statistics : ndarray
        The probabilities of each member, or its mean and standard deviation.
    info : Info
        The backend and the accuracy.

    Attributes
    ----------
    shape : tuple of int
        The size of each plate.
    states : tuple
        The labels, which are empty for a continuous variable.
    values : ndarray
        For a discrete variable, the probabilities, with the axes of the plates followed by an axis for the states.
    mean, sd : ndarray
        For a continuous variable, the mean and the standard deviation of each member.
    info : Info
        The backend and the accuracy.
    """

    def __init__(
        self, marginals: MixedMarginals, plate_variable: PlateVariable, statistics: Floats, info: Info
    ) -> None:
        self._marginals = marginals
        self._plate_variable = plate_variable
        self._statistics = statistics.reshape(*plate_variable.shape, -1)
        self.info = info
        self.shape: tuple[int, ...] = plate_variable.shape
        self.states: Labels = plate_variable.labels
        if plate_variable.labels:
            self.values = self._statistics
        else:
            self.mean = self._statistics[..., 0]
            self.sd = self._statistics[..., 1]

    def __getitem__(self, indices: int | tuple[int, ...]) -> Any:
        plate_variable = self._plate_variable
        index_tuple = indices if isinstance(indices, tuple) else (indices,)
        if len(index_tuple) != len(self.shape) or not all(isinstance(index, int | np.integer) for index in index_tuple):
            raise TypeError(
                f"Expected an integer index for each of {plate_variable.axes}, but got {indices!r}. To select several "
                "members, index .values, .mean or .sd."
            )
        if not all(-size <= index < size for size, index in zip(self.shape, index_tuple, strict=True)):
            raise IndexError(f"{plate_variable.name!r} has shape {self.shape}, so it has no member at {indices}.")
        member_index = np.ravel_multi_index(index_tuple, self.shape, mode="wrap")
        return self._marginals._get_marginal(plate_variable.start + int(member_index))

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.array(self._statistics if self.states else self.mean, dtype, copy=copy)

    def quantile(self, shares: ArrayLike) -> Floats:
        """Evaluate the quantile function of each member of a continuous variable.

        Parameters
        ----------
        shares : array_like
            Cumulative probabilities in the open interval (0, 1).

        Returns
        -------
        ndarray
            The quantiles, with the axes of the plates followed by those of `shares`.

        Raises
        ------
        Unsupported
            If the variable is discrete.
        EvidenceError
            If a probability is outside (0, 1).
        """
        if self.states:
            raise Unsupported(f"{self._plate_variable.name!r} is discrete, so it has no quantiles. Use .values.")
        return self._marginals._compute_plate_quantiles(self._plate_variable, shares)

    def to_pandas(self) -> pd.DataFrame:
        """Convert the marginals to a frame.

        Returns
        -------
        pandas.DataFrame
            A row for each member, and a column for each state, or the columns `mean` and `sd`.
        """
        import pandas as pd

        plate_sizes = zip(self.shape, self._plate_variable.axes, strict=True)
        index_levels = [pd.RangeIndex(size, name=plate_name) for size, plate_name in plate_sizes]
        index = index_levels[0] if len(index_levels) == 1 else pd.MultiIndex.from_product(index_levels)
        column_labels = self.states or _MOMENT_COLUMN_NAMES
        columns = build_label_index(column_labels, self._plate_variable.name)
        rows = self._statistics.reshape(-1, len(column_labels))
        return attach_info(pd.DataFrame(rows, index, columns), self.info)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot stacked probabilities or the mean with a band along one plate, or an image for several plates.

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

        return plots.plot_plate_marginals(
            self._statistics, self.states, self._plate_variable.name, self._plate_variable.axes, self.info.caption, ax
        )

    def _build_table(self) -> DisplayTable:
        header = [*self._plate_variable.axes, *(self.states or _MOMENT_COLUMN_NAMES)]
        rows = ((*indices, *self._statistics[indices]) for indices in np.ndindex(self.shape))
        return DisplayTable(header, rows, self._plate_variable.size)
