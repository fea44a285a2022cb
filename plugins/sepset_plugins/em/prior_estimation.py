"""Estimation of a network's `GaussianPrior` from complete cases or from EM's expected statistics."""

import numpy as np

from sepset.toolkit import GaussianPrior, PriorSpecification, RegressionLayout, RegressionMoments
from sepset_kernels.jit import Flags, Floats

_MIN_COMPLETE_FRACTION = 0.5  # with a smaller fraction of complete cases, the prior uses EM's expected statistics


class PriorEstimator:
    """Estimates the prior for one run of EM.

    A conditional's prior comes from its complete cases, and is then constant. If most of its cases lack a discrete
    parent or have a hidden variable, it comes from EM's expected statistics, and is estimated again at convergence.

    Parameters
    ----------
    specification
        The constants of the prior.
    regressions
        The layout of the moments.
    complete_statistics
        (cell_count,) of `CELL_DTYPE`: the statistics of the complete cases.
    case_totals
        (conditional_count,): the number of cases that lack at most discrete and hidden variables.
    case_weight
        The mean weight of a case.
    """

    def __init__(
        self,
        specification: PriorSpecification,
        regressions: RegressionLayout,
        complete_statistics: np.ndarray,
        case_totals: Floats,
        case_weight: float,
    ) -> None:
        self._specification = specification
        self._regressions = regressions
        self._complete_statistics = complete_statistics
        self._case_totals = case_totals
        self._case_weight = case_weight
        complete_totals = np.add.reduceat(complete_statistics["case_count"], specification.cell_starts[:-1])
        is_latent = (complete_totals < _MIN_COMPLETE_FRACTION * case_totals) & (specification.strengths > 0)
        self._is_latent: Flags = is_latent.repeat(np.diff(specification.cell_starts))
        self._min_case_counts = np.full(complete_statistics.size, np.inf)
        self._has_been_tied = np.zeros(complete_statistics.size, np.bool_)

    @property
    def is_constant(self) -> bool:
        """Whether the prior is independent of EM's expected statistics."""
        return not self._is_latent.any()

    def estimate_initial_prior(self, expected_moments: RegressionMoments) -> GaussianPrior | None:
        """Return the prior for the expected moments at the starting point."""
        return self._specification.estimate_prior(self._summarize_cells(expected_moments))

    def estimate_revised_prior(self, expected_moments: RegressionMoments) -> GaussianPrior | None:
        """Return the prior for the expected moments at convergence.

        A cell that was once tied, or had under half its current cases, is still treated so. Otherwise a mixture
        component would alternate between collapsing onto a few cases without the prior and growing with it.
        """
        cell_statistics = self._summarize_cells(expected_moments)
        min_variances = np.square(self._specification.min_sds).repeat(np.diff(self._specification.cell_starts))
        self._has_been_tied |= self._is_latent & (cell_statistics["marginal_variance"] <= min_variances)
        cell_statistics["marginal_variance"][self._has_been_tied] = 0
        is_reduced = cell_statistics["case_count"] > 2 * self._min_case_counts
        cell_statistics["total_weight"][is_reduced] = self._min_case_counts[is_reduced] * self._case_weight
        cell_statistics["case_count"][is_reduced] = self._min_case_counts[is_reduced]
        self._min_case_counts = np.minimum(self._min_case_counts, cell_statistics["case_count"])
        return self._specification.estimate_prior(cell_statistics)

    def _summarize_cells(self, expected_moments: RegressionMoments) -> np.ndarray:
        """Return the expected statistics of mostly latent cells, and the complete cases' statistics of the others."""
        cell_statistics = self._complete_statistics.copy()
        if self.is_constant:
            return cell_statistics
        cell_starts = self._specification.cell_starts
        expected_statistics = self._regressions.summarize_cells(expected_moments)
        # The expected weights include rows whose values are imputed, which are no evidence about the variance.
        total_weights = np.add.reduceat(expected_statistics["total_weight"], cell_starts[:-1])
        cases_per_weight = self._case_totals / np.maximum(total_weights, 1e-300)
        cases_per_weight = cases_per_weight.repeat(np.diff(cell_starts))
        expected_statistics["case_count"] = expected_statistics["total_weight"] * cases_per_weight
        expected_statistics["total_weight"] = expected_statistics["case_count"] * self._case_weight
        cell_statistics[self._is_latent] = expected_statistics[self._is_latent]
        return cell_statistics
