"""The posteriors of continuous variables, which are Gaussian distributions or mixtures of them."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from sepset.errors import EvidenceError, Unsupported
from sepset.results import Info, attach_info
from sepset.results.base import TabularResult
from sepset.results.mixture import Mixture
from sepset.results.quantiles import compute_quantiles, get_component_weights
from sepset.utils.formatting import DisplayTable
from sepset.utils.names import format_values
from sepset.utils.numerics import log_allowing_zero, log_sum_exp
from sepset.utils.typing import Floats, Name

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MAX_BATCH_ENTRY_COUNT = 1 << 20
"""The number of point coordinates times components in one batch, which bounds the size of temporary arrays."""
_MAX_CONTOUR_COMPONENT_COUNT = 500
"""The number of components from which a contour plot is computed, which bounds its time."""
_MAX_DISPLAYED_COVARIANCE_COLUMNS = 8


def compute_moments(mixture: Mixture) -> tuple[Floats, Floats]:
    """Compute the mean and the standard deviation of each variable of a mixture.

    Parameters
    ----------
    mixture : Mixture
        The marginal or joint posterior.

    Returns
    -------
    means, sds : ndarray of shape (variable_count,)
        The means and the standard deviations.
    """
    weights = mixture.weights
    means = mixture.means
    variances = mixture.variances
    if variances.ndim != 2:
        variances = np.diagonal(variances, axis1=1, axis2=2)
    if weights is None or len(weights) == 1:
        return means[0], np.sqrt(variances[0])
    weights = weights.reshape(len(weights), -1)
    # Centering on the component of largest weight makes the result exact if all components share a mean.
    centers = np.take_along_axis(means, weights.argmax(axis=0)[None], axis=0)[0]
    deviations = means - centers
    mean_deviations = np.einsum("cv,cv->v", weights, deviations)
    mixture_variances = np.einsum("cv,cv->v", weights, variances + np.square(deviations - mean_deviations))
    return centers + mean_deviations, np.sqrt(mixture_variances)


class _MixtureDensity(TabularResult):
    """The base class of the results that wrap a `Mixture`."""

    def __init__(self, mixture: Mixture) -> None:
        self._mixture = mixture

    @property
    def weights(self) -> Floats:
        """The weight of each component. It raises `TooCostly` if there are too many components to enumerate."""
        return get_component_weights(self._mixture)

    @property
    def means(self) -> Floats:
        """The mean of each component, along the first axis."""
        return self._mixture.means[: self.weights.size]

    def subsample_components(self, max_count: int) -> Self:
        """Approximate the mixture with fewer components, for plotting.

        The components are sorted by their mean in the first variable, and selected by systematic resampling.

        Parameters
        ----------
        max_count : int
            The maximum number of components.

        Returns
        -------
        Density or JointDensity
            A copy with `max_count` equally weighted components, or this object if it has no more than that.
        """
        if self.weights.size <= max_count:
            return self
        component_order = self.means.reshape(self.weights.size, -1)[:, 0].argsort()
        cumulative_weights = self.weights[component_order].cumsum()
        thresholds = (np.arange(max_count) + 0.5) / max_count
        selected_indices = component_order[cumulative_weights.searchsorted(thresholds)]
        approximation = copy.copy(self)
        approximation._mixture = self._mixture._replace(
            weights=np.full(max_count, 1 / max_count),
            means=self._mixture.means[selected_indices],
            variances=self._mixture.variances[selected_indices],
        )
        vars(approximation).pop("sds", None)  # the cached value belongs to the original components
        return approximation


class Density(_MixtureDensity):
    """The posterior of one continuous variable, as a Gaussian mixture.

    Parameters
    ----------
    variable : str or int
        The name of the variable.
    mixture : Mixture
        The marginals of this variable and possibly others.
    column_index : int
        The index of the variable in `mixture`.
    info : Info
        The backend and the accuracy.

    Attributes
    ----------
    variable : str or int
        The name of the variable.
    mean, sd : float
        The mean and the standard deviation of the mixture.
    info : Info
        The backend and the accuracy. Its `stderr` is that of the mean.
    """

    def __init__(self, variable: Name, mixture: Mixture, column_index: int, info: Info) -> None:
        weights = mixture.weights
        means = mixture.means[:, column_index]
        variances = mixture.variances[:, column_index]
        if weights is not None and weights.ndim == 2:
            has_weight = weights[:, column_index] > 0
            weights = weights[has_weight, column_index]
            means = means[has_weight]
            variances = variances[has_weight]
        super().__init__(mixture._replace(weights=weights, means=means, variances=variances))
        column_mixture = self._mixture._replace(means=means[:, None], variances=variances[:, None])
        column_means, column_sds = compute_moments(column_mixture)
        self.variable = variable
        self.mean = column_means.item()
        self.sd = column_sds.item()
        self.info = info._replace(stderr=None if mixture.stderr is None else mixture.stderr.item(column_index))

    @cached_property
    def sds(self) -> Floats:
        """The standard deviation of each component."""
        return np.sqrt(self._mixture.variances[: self.weights.size])

    def log_pdf(self, points: ArrayLike) -> Any:
        """Evaluate the log probability density.

        Parameters
        ----------
        points : array_like
            Values of the variable.

        Returns
        -------
        float or ndarray
            The log densities, in the shape of `points`. A point at a component with zero variance gives inf.
        """
        return self._evaluate_points(points, self._compute_log_densities)

    def pdf(self, points: ArrayLike) -> Any:
        """Evaluate the probability density.

        Parameters
        ----------
        points : array_like
            Values of the variable.

        Returns
        -------
        float or ndarray
            The densities, in the shape of `points`.
        """
        return np.exp(self.log_pdf(points))

    def cdf(self, points: ArrayLike) -> Any:
        """Evaluate the cumulative distribution function.

        Parameters
        ----------
        points : array_like
            Values of the variable.

        Returns
        -------
        float or ndarray
            The probability that the variable is at most each point, in the shape of `points`.
        """
        return self._evaluate_points(points, self._compute_cumulative_probabilities)

    def quantile(self, shares: ArrayLike) -> Any:
        """Evaluate the quantile function. `quantile([0.025, 0.975])` is a 95% credible interval.

        Parameters
        ----------
        shares : array_like
            Cumulative probabilities in the open interval (0, 1).

        Returns
        -------
        float or ndarray
            The smallest value at which `cdf` reaches each probability, in the shape of `shares`.

        Raises
        ------
        EvidenceError
            If a probability is outside (0, 1).
        """
        column_mixture = self._mixture._replace(means=self.means[:, None], variances=self._mixture.variances[:, None])
        return compute_quantiles(column_mixture, np.zeros(1, np.int64), shares)[0]

    def to_pandas(self) -> pd.DataFrame:
        """Convert the components to a frame.

        Returns
        -------
        pandas.DataFrame
            A row for each component, with the columns `weight`, `mean` and `sd`.
        """
        import pandas as pd

        return attach_info(pd.DataFrame({"weight": self.weights, "mean": self.means, "sd": self.sds}), self.info)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the density, with a vertical line for each point mass.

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

        return plots.plot_density(self, self.variable, self.info.caption, ax)

    def _build_table(self) -> DisplayTable:
        component_count = "too many to list" if self._mixture.weights is None else self.weights.size
        row = (self.variable, self.mean, self.sd, component_count)
        return DisplayTable(["variable", "mean", "sd", "components"], [row], 1)

    def _compute_log_densities(self, deviations: Floats) -> Floats:
        scales = np.where(self.sds > 0, self.sds, 1)
        log_normalizers = np.log(scales * math.sqrt(math.tau))
        log_terms = log_allowing_zero(self.weights) - np.square(deviations / scales) / 2 - log_normalizers
        log_densities = log_sum_exp(np.where(self.sds > 0, log_terms, -np.inf), axis=1)
        is_at_point_mass = ((deviations == 0) & (self.sds == 0)).any(axis=1)
        return np.where(is_at_point_mass, np.inf, log_densities)

    def _compute_cumulative_probabilities(self, deviations: Floats) -> Any:
        from scipy.special import ndtr

        scales = np.where(self.sds > 0, self.sds, 1)
        return np.where(self.sds > 0, ndtr(deviations / scales), deviations >= 0) @ self.weights

    def _evaluate_points(self, points: ArrayLike, function: Callable[[Floats], Any]) -> Any:
        """Apply `function` to the deviations of `points` from the means, with shape (point_count, component_count)."""
        point_array = _as_point_array(points)
        batch_count = min(point_array.size * self.weights.size // _MAX_BATCH_ENTRY_COUNT, point_array.size) + 1
        batches = np.array_split(point_array.reshape(-1, 1), batch_count)
        with np.errstate(over="ignore"):
            values = np.concatenate([function(batch - self.means) for batch in batches])
        return values.reshape(point_array.shape)[()]


class JointDensity(_MixtureDensity):
    """The joint posterior of continuous variables, as a Gaussian mixture.

    Parameters
    ----------
    variables : tuple
        The names of the variables.
    mixture : Mixture
        Their joint distribution.
    info : Info
        The backend and the accuracy.

    Attributes
    ----------
    variables : tuple
        The names of the variables.
    mean, sd : ndarray of shape (variable_count,)
        The mean and the standard deviation of each variable.
    cov : ndarray of shape (variable_count, variable_count)
        The covariance matrix of the mixture.
    info : Info
        The backend and the accuracy. Its `stderr` is that of the means.
    """

    def __init__(self, variables: tuple[Name, ...], mixture: Mixture, info: Info) -> None:
        super().__init__(mixture)
        self.variables = variables
        self.info = info._replace(stderr=mixture.stderr)
        self.mean, self.sd = compute_moments(mixture)
        deviations = mixture.means - self.mean
        weights = np.ones(1) if mixture.weights is None else mixture.weights
        # The law of total covariance.
        self.cov: Floats = np.tensordot(weights, mixture.variances, 1) + (deviations.T * weights) @ deviations

    @property
    def covs(self) -> Floats:
        """The covariance matrix of each component, with shape (component_count, variable_count, variable_count)."""
        return self._mixture.variances[: self.weights.size]

    def log_pdf(self, points: ArrayLike) -> Any:
        """Evaluate the log probability density.

        Parameters
        ----------
        points : array_like of shape (..., variable_count), dict, pandas.Series or pandas.DataFrame
            One point or several. The values of a dict, a series or a frame are selected by variable name.

        Returns
        -------
        float or ndarray
            The log density of each point.

        Raises
        ------
        EvidenceError
            If `points` is not numeric, or lacks a value for some variable.
        Unsupported
            If the covariance matrix of a component is singular.
        """
        point_array = self._validate_points(points)
        try:
            cholesky_factors = np.linalg.cholesky(self.covs)
        except np.linalg.LinAlgError:
            raise Unsupported(
                "These variables have no joint density, since some are deterministic functions of the others."
            ) from None
        inverse_factors = np.linalg.inv(cholesky_factors)
        point_rows = point_array.reshape(-1, self.mean.size)
        log_normalizers = np.log(np.diagonal(cholesky_factors, axis1=1, axis2=2) * math.sqrt(math.tau)).sum(axis=1)
        log_coefficients = log_allowing_zero(self.weights) - log_normalizers
        batch_count = min(point_rows.size * self.weights.size // _MAX_BATCH_ENTRY_COUNT, len(point_rows)) + 1
        log_density_batches = []
        for batch in np.array_split(point_rows, batch_count):
            whitened_deviations = np.einsum("cij,pcj->pci", inverse_factors, batch[:, None] - self.means)
            log_terms = log_coefficients - np.square(whitened_deviations).sum(axis=2) / 2
            log_density_batches.append(log_sum_exp(log_terms, axis=1))
        return np.concatenate(log_density_batches).reshape(point_array.shape[:-1])[()]

    def pdf(self, points: ArrayLike) -> Any:
        """Evaluate the probability density.

        Parameters
        ----------
        points : array_like of shape (..., variable_count), dict, pandas.Series or pandas.DataFrame
            One point or several, as for `log_pdf`.

        Returns
        -------
        float or ndarray
            The density of each point.
        """
        return np.exp(self.log_pdf(points))

    def to_pandas(self) -> pd.DataFrame:
        """Convert the covariance matrix to a frame.

        Returns
        -------
        pandas.DataFrame
            The covariances, with a row and a column for each variable.
        """
        import pandas as pd

        return attach_info(pd.DataFrame(self.cov, list(self.variables), list(self.variables)), self.info)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot contours for two variables that have a joint density, and otherwise the correlation matrix.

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

        def compute_density(points: Floats) -> Any:
            return self.subsample_components(_MAX_CONTOUR_COMPONENT_COUNT).pdf(points)

        return plots.plot_joint_density(
            self.variables, self.mean, self.sd, self.cov, compute_density, self.info.caption, ax
        )

    def _validate_points(self, points: Any) -> Floats:
        """Return `points` as an array with the variables along its last axis."""
        if hasattr(points, "keys"):
            missing_names = [name for name in self.variables if name not in points]
            if missing_names:
                raise EvidenceError(
                    f"points has no values for {format_values(missing_names)}. Name every variable, or pass an array."
                )
            columns = np.broadcast_arrays(*(points[name] for name in self.variables))
            points = np.stack(columns, axis=-1)
        point_array = _as_point_array(points)
        if point_array.shape[-1:] != self.mean.shape:
            raise EvidenceError(
                f"The last axis of points must have length {self.mean.size}, but got an array of shape "
                f"{point_array.shape}."
            )
        return point_array

    def _build_table(self) -> DisplayTable:
        covariance_titles = [f"cov {name}" for name in self.variables[:_MAX_DISPLAYED_COVARIANCE_COLUMNS]]
        rows = (
            (name, mean, *covariances[:_MAX_DISPLAYED_COVARIANCE_COLUMNS])
            for name, mean, covariances in zip(self.variables, self.mean, self.cov, strict=True)
        )
        return DisplayTable(["variable", "mean", *covariance_titles], rows, len(self.variables))


def _as_point_array(points: ArrayLike) -> Floats:
    try:
        return np.asarray(points, np.float64)
    except (TypeError, ValueError) as error:
        raise EvidenceError(f"points must be numbers: {error}.") from None
