"""The empirical Bayes prior that regularizes the regressions of small or tied cells.

A cell is one assignment of a Gaussian's discrete parents. `shrink_variances` chooses its variance. This module
expresses that choice as a log density, so that EM has a fixed objective to maximize.
"""

from typing import NamedTuple

import numpy as np

from sepset.utils.typing import Floats, Indices
from sepset_kernels.learning.variance_shrinkage import shrink_variances

_TIED_VARIANCE_RATIO = 1e-24  # relative to the column; such values differ only by floating-point error
_MIN_TARGET_VARIANCE_RATIO = 1e-16  # keeps the target sd positive despite rounding


class GaussianPrior(NamedTuple):
    """An inverse-gamma prior on variances and a normal prior on weights.

    Attributes
    ----------
    pseudo_weights : ndarray of shape (gaussian_parameter_count,)
        At the index of each sd, the total weight of the prior's pseudo-cases. Elsewhere 0.
    target_sds : ndarray of shape (gaussian_parameter_count,)
        At the index of each sd, the root mean square of the pseudo-cases' residuals. Elsewhere 0.
    weight_scales : ndarray of shape (gaussian_parameter_count,)
        At the index of each weight, the reciprocal of its prior sd. Its prior mean is 0. Elsewhere 0.
    """

    pseudo_weights: Floats
    target_sds: Floats
    weight_scales: Floats

    def compute_log_density(self, gaussian_parameters: Floats) -> float:
        """Evaluate the prior.

        Parameters
        ----------
        gaussian_parameters : ndarray of shape (gaussian_parameter_count,)
            The intercept, sd and weights of each regression.

        Returns
        -------
        float
            The log density, which is 0 at the mode.
        """
        sd_indices = np.flatnonzero(self.pseudo_weights)
        ratios = self.target_sds[sd_indices] / gaussian_parameters[sd_indices]
        variance_penalty = self.pseudo_weights[sd_indices] @ (np.square(ratios) - 1 - 2 * np.log(ratios))
        return -float(variance_penalty + np.square(self.weight_scales * gaussian_parameters).sum()) / 2

    def compute_gradient(self, gaussian_parameters: Floats) -> Floats:
        """Compute the gradient of the log density.

        Parameters
        ----------
        gaussian_parameters : ndarray of shape (gaussian_parameter_count,)
            The intercept, sd and weights of each regression.

        Returns
        -------
        ndarray of shape (gaussian_parameter_count,)
            The derivative with respect to each weight and the log of each sd.
        """
        sd_indices = np.flatnonzero(self.pseudo_weights)
        gradient = -self.weight_scales * gaussian_parameters * self.weight_scales
        gradient[sd_indices] = self.pseudo_weights[sd_indices] * (
            np.square(self.target_sds[sd_indices] / gaussian_parameters[sd_indices]) - 1
        )
        return gradient


class PriorSpecification(NamedTuple):
    """The constants that, with the cells' statistics, determine a `GaussianPrior`.

    Attributes
    ----------
    cell_starts : ndarray of shape (conditional_count + 1,)
        The first cell of each Gaussian conditional.
    widths : ndarray of shape (cell_count,)
        Each cell's number of parameters.
    strengths : ndarray of shape (conditional_count,)
        The largest pseudo-count. With 0, a conditional is fitted by maximum likelihood.
    column_sds : ndarray of shape (conditional_count,)
        The sd of the variable's column.
    min_sds : ndarray of shape (conditional_count,)
        The lower bound on the fitted sds.
    parent_sds : ndarray of shape (gaussian_parameter_count,)
        At a weight, the sd of its parent's column, or 0 if that is hidden.
    """

    cell_starts: Indices
    widths: Indices
    strengths: Floats
    column_sds: Floats
    min_sds: Floats
    parent_sds: Floats

    def estimate_prior(self, cell_statistics: np.ndarray) -> GaussianPrior | None:
        """Set the `variance` and `pseudo_count` of each cell, and return the prior whose posterior mode has them.

        Parameters
        ----------
        cell_statistics : ndarray
            (cell_count,) of `sepset_kernels.learning.variance_shrinkage.CELL_DTYPE`.

        Returns
        -------
        GaussianPrior or None
            None if no cell is regularized.
        """
        cell_counts = np.diff(self.cell_starts)
        column_variances = np.square(self.column_sds)
        is_tied = cell_statistics["marginal_variance"] <= _TIED_VARIANCE_RATIO * column_variances.repeat(cell_counts)
        cell_statistics["tie_count"][is_tied] = cell_statistics["case_count"][is_tied]
        shrink_variances(cell_statistics, self.cell_starts, column_variances, np.square(self.min_sds), self.strengths)
        is_regularized = cell_statistics["pseudo_count"] > 0
        if not is_regularized.any():
            return None
        regularized_cells = cell_statistics[is_regularized]
        case_counts = regularized_cells["case_count"]
        variance_changes = regularized_cells["variance"] - regularized_cells["residual_variance"]
        target_variances = (
            regularized_cells["variance"] + case_counts / regularized_cells["pseudo_count"] * variance_changes
        )
        # Fractional weights are relative, so a pseudo-case has the mean weight of the cell's cases.
        mean_weight = cell_statistics["total_weight"].sum() / max(cell_statistics["case_count"].sum(), 1e-300)
        if mean_weight == 0:
            mean_weight = 1.0
        case_weights = np.full(regularized_cells.size, mean_weight)
        np.divide(regularized_cells["total_weight"], case_counts, out=case_weights, where=case_counts > 0)

        sd_indices = (self.widths.cumsum() - self.widths + 1)[is_regularized]
        pseudo_weights = np.zeros(self.parent_sds.size)
        pseudo_weights[sd_indices] = regularized_cells["pseudo_count"] * case_weights
        target_sds = np.zeros(self.parent_sds.size)
        target_sds[sd_indices] = np.sqrt(
            np.maximum(target_variances, _MIN_TARGET_VARIANCE_RATIO * regularized_cells["variance"])
        )
        cell_scales = np.zeros(cell_statistics.size)
        cell_scales[is_regularized] = np.sqrt(pseudo_weights[sd_indices])
        cell_scales /= self.column_sds.repeat(cell_counts)
        return GaussianPrior(pseudo_weights, target_sds, cell_scales.repeat(self.widths) * self.parent_sds)
