"""The posteriors of numeric variables that are given as weighted points: counts, and weighted draws."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any, override

import numpy as np

from sepset.results.densities import Density
from sepset.utils.formatting import DisplayTable
from sepset.utils.numerics import log_allowing_zero, log_sum_exp
from sepset.utils.typing import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PLOTTED_PROBABILITIES = (0.001, 0.999)
_MAX_BIN_COUNT = 60
_NORMAL_INTERQUARTILE_RANGE = 1.349


class _WeightedPoints(Density):
    """A posterior whose components all have the sd 0."""

    @override
    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot a histogram of the central 99.8% of the distribution.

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

        bin_edges = self._compute_bin_edges(*self.quantile(_PLOTTED_PROBABILITIES))
        probabilities, _ = np.histogram(self.means, bin_edges, weights=self.weights)
        return plots.plot_histogram(bin_edges, probabilities, self.variable, self.info.caption, ax)

    def _compute_bin_edges(self, low: float, high: float) -> Floats:
        return np.histogram_bin_edges([low, high], _MAX_BIN_COUNT)

    @override
    def _build_table(self) -> DisplayTable:
        return DisplayTable(["variable", "mean", "sd"], [(self.variable, self.mean, self.sd)], 1)


class CountDistribution(_WeightedPoints):
    """The posterior of a count: a `Density` with a component at each integer, whose `pdf` gives probabilities."""

    @override
    def _compute_log_densities(self, deviations: Floats) -> Floats:
        return log_allowing_zero((deviations == 0) @ self.weights)

    @override
    def _compute_bin_edges(self, low: float, high: float) -> Floats:
        bin_width = math.ceil((high - low + 1) / _MAX_BIN_COUNT)
        return np.arange(low, high + bin_width + 1, bin_width) - 0.5


class EmpiricalDensity(_WeightedPoints):
    """A `Density` with a component at each weighted draw, whose `pdf` is a Gaussian kernel density estimate."""

    @cached_property
    def _bandwidth(self) -> Any:
        """The kernel's sd, by Silverman's rule for the effective sample size."""
        lower_quartile, upper_quartile = self.quantile([0.25, 0.75])
        scale = min(self.sd, (upper_quartile - lower_quartile) / _NORMAL_INTERQUARTILE_RANGE) or self.sd
        return 0.9 * scale * np.square(self.weights).sum() ** 0.2

    @override
    def _compute_log_densities(self, deviations: Floats) -> Floats:
        if self._bandwidth == 0:
            return super()._compute_log_densities(deviations)
        log_terms = log_allowing_zero(self.weights) - np.square(deviations / self._bandwidth) / 2
        return log_sum_exp(log_terms, axis=1) - math.log(self._bandwidth * math.sqrt(math.tau))
