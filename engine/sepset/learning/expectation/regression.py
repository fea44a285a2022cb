"""The sufficient statistics, likelihood and least-squares fit of linear Gaussian conditionals.

A conditional has one regression for each cell, that is, each assignment of its discrete parents. The parameters of a
regression are its intercept, sd and weights, and their number is its width. Its moment matrix, of that width, is the
weighted sum of the outer products of (1, parents - centers, residual).
"""

import math
from collections.abc import Iterator

import numpy as np

from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.learning.expectation.gaussian_prior import GaussianPrior
from sepset.models.sufficient_statistics import RegressionMoments
from sepset.utils.typing import Flags, Floats, Indices
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.learning.regression_moments import RegressionArrays, add_observed_moments
from sepset_kernels.learning.variance_shrinkage import CELL_DTYPE

_OPERATIONS_PER_EQUATION = 8  # in addition to one for each entry of its moment matrix
_SINGULAR_VARIANCE_RATIO = 1e-13  # a smaller relative variance is rounding error
_MIN_PRECISE_EIGENVALUE = 1e-4  # below this eigenvalue of the scaled moments, cancellation loses too many digits
_MIN_WEIGHT = 1e-200  # a cell with a smaller total weight is empty


class RegressionLayout:
    """The layout of a network's regressions in the flat arrays of parameters and of moment sums.

    Parameters
    ----------
    starts, widths : ndarray of shape (cell_count,)
        The offset and the number of each regression's parameters. Regressions of equal width are processed as one
        batch.
    """

    def __init__(self, starts: Indices, widths: Indices) -> None:
        self.starts = starts
        self.widths = widths
        self.moment_count = int((widths * widths).sum())
        self._moment_offsets = np.zeros(widths.sum(), np.int64)
        self._batches: list[tuple[Indices, slice]] = []
        moment_start = 0
        for width in np.unique(widths).tolist():
            batch_starts = starts[widths == width]
            self._moment_offsets[batch_starts] = moment_start + width * width * np.arange(batch_starts.size)
            moment_stop = moment_start + batch_starts.size * width * width
            parameter_indices = batch_starts[:, None] + np.arange(width)
            self._batches.append((parameter_indices, slice(moment_start, moment_stop)))
            moment_start = moment_stop
        self.max_width = int(widths.max(initial=0))
        self._is_lower_triangle = np.tri(self.max_width, dtype=np.bool_)

    def build_arrays(self, parameters: Floats, centers: Floats) -> RegressionArrays:
        """Convert the regressions to the form that the kernels take.

        Parameters
        ----------
        parameters, centers : ndarray of shape (gaussian_parameter_count,)
            The regressions that define the residuals, and the values that are subtracted from the parents.

        Returns
        -------
        RegressionArrays
            The arrays, with the offset of each moment matrix.
        """
        return RegressionArrays(parameters, centers, self._moment_offsets)

    def compute_log_normalizers(self, parameters: Floats) -> Floats:
        """Compute log(sd * sqrt(2 pi)) for each regression.

        Parameters
        ----------
        parameters : ndarray of shape (gaussian_parameter_count,)
            The intercept, sd and weights of each regression.

        Returns
        -------
        ndarray of shape (gaussian_parameter_count,)
            The value at the index of each regression's intercept, and 0 elsewhere.
        """
        log_normalizers = np.zeros(parameters.size)
        log_normalizers[self.starts] = np.log(parameters[self.starts + 1] * math.sqrt(math.tau))
        return log_normalizers

    def compute_observed_moments(
        self, graph: GraphArrays, data: ShardedData, parameters: Floats, centers: Floats
    ) -> RegressionMoments:
        """Sum the moments of each factor over the rows in which all its variables are observed.

        Parameters
        ----------
        graph : GraphArrays
            The Gaussians' factors.
        data : ShardedData
            The rows.
        parameters, centers : ndarray of shape (gaussian_parameter_count,)
            The regressions that define the residuals, and the values that are subtracted from the parents.

        Returns
        -------
        RegressionMoments
            The moments.
        """
        arities = graph.factors["scope_stop"] - graph.factors["scope_start"]
        moment_sums = data.sum(
            _sum_block_moments,
            graph,
            self.build_arrays(parameters, centers),
            self.max_width,
            self.moment_count,
            operations_per_row=float(np.sum(_OPERATIONS_PER_EQUATION + arities * arities)),
            result_size=self.moment_count,
        )
        return RegressionMoments(moment_sums, parameters, centers)

    def recenter_moments(self, moments: RegressionMoments, parameters: Floats, centers: Floats) -> Floats:
        """Measure moments from another origin.

        Parameters
        ----------
        moments : RegressionMoments
            The moment matrices and their origin.
        parameters, centers : ndarray of shape (gaussian_parameter_count,)
            The regressions that define the residuals, and the values that are subtracted from the parents.

        Returns
        -------
        ndarray of shape (moment_count,)
            The moment sums of the same cases.
        """
        out = np.empty(self.moment_count)
        for indices, moment_slice, matrices in self._iter_batches(moments.sums):
            changes = (moments.gaussian_parameters - parameters)[indices]
            old_centers = moments.centers[indices[:, 2:]]
            transforms = np.tile(np.eye(indices.shape[1]), (len(indices), 1, 1))
            transforms[:, 1:-1, 0] = old_centers - centers[indices[:, 2:]]
            transforms[:, -1, 1:-1] = changes[:, 2:]
            transforms[:, -1, 0] = changes[:, 0] + np.einsum("rp,rp->r", changes[:, 2:], old_centers)
            out[moment_slice] = (transforms @ matrices @ transforms.swapaxes(1, 2)).ravel()
        return out

    def get_total_weights(self, moment_sums: Floats) -> Floats:
        """Return the total weight of each regression's cases.

        Parameters
        ----------
        moment_sums : ndarray of shape (moment_count,)
            The concatenated moment matrices.

        Returns
        -------
        ndarray of shape (cell_count,)
            The first element of each matrix.
        """
        return moment_sums[self._moment_offsets[self.starts]]

    def is_precise(self, moment_sums: Floats) -> bool:
        """Test whether a fit to these moments is well conditioned.

        Parameters
        ----------
        moment_sums : ndarray of shape (moment_count,)
            The concatenated moment matrices.

        Returns
        -------
        bool
            False if some term is so nearly collinear with the others that a fit would lose precision.
        """
        for _, _, matrices in self._iter_batches(moment_sums):
            matrices = matrices[matrices[:, 0, 0] > 0]
            scales = 1 / np.sqrt(np.maximum(np.diagonal(matrices, 0, 1, 2), 1e-300))
            eigenvalues = np.linalg.eigvalsh(matrices * scales[:, :, None] * scales[:, None])
            if eigenvalues.min(initial=1) < _MIN_PRECISE_EIGENVALUE:
                return False
        return True

    def compute_log_likelihood(self, moment_sums: Floats, parameters: Floats) -> float:
        """Compute the log-likelihood of the cases that some moments summarize.

        Parameters
        ----------
        moment_sums : ndarray of shape (moment_count,)
            The concatenated moment matrices, which must be measured from `parameters`.
        parameters : ndarray of shape (gaussian_parameter_count,)
            The intercept, sd and weights of each regression.

        Returns
        -------
        float
            The log-likelihood.
        """
        log_likelihood = 0.0
        for indices, _, matrices in self._iter_batches(moment_sums):
            sds = parameters[indices[:, 1]]
            # Rounding can make the sum negative, which must not increase the likelihood.
            squared_errors = np.abs(matrices[:, -1, -1]) / sds / sds
            log_likelihood -= float(matrices[:, 0, 0] @ np.log(sds * math.sqrt(math.tau)) + squared_errors.sum() / 2)
        return log_likelihood

    def fit_parameters(
        self,
        moments: RegressionMoments,
        lower_bounds: Floats,
        is_underdetermined: Flags,
        prior: GaussianPrior | None = None,
    ) -> tuple[Floats, Floats]:
        """Fit the regressions by least squares. Unidentifiable parameters are unchanged.

        Parameters
        ----------
        moments : RegressionMoments
            The moment matrices and their origin.
        lower_bounds : ndarray of shape (gaussian_parameter_count,)
            The minimum of each parameter.
        is_underdetermined : ndarray of shape (gaussian_parameter_count,)
            The sds that, without a prior, are unchanged if their regression interpolates its cases.
        prior : GaussianPrior, optional
            With a prior, the weights are optimal for the current sd, and the sd is optimal for those weights.

        Returns
        -------
        parameters, centers : ndarray of shape (gaussian_parameter_count,)
            The optimal parameters, and the parents' means.
        """
        parameters = moments.gaussian_parameters.copy()
        centers = moments.centers.copy()
        for indices, _, matrices in self._iter_batches(moments.sums):
            sd_indices = indices[:, 1]
            weight_indices = indices[:, 2:]
            total_weights, means, covariances, mean_squares = _center_moments(matrices)
            cross_covariances = covariances[:, :-1, -1]
            ridges = np.zeros(weight_indices.shape)
            if prior is not None:
                ridges = np.square(prior.weight_scales[weight_indices] * parameters[sd_indices, None])
                ridges /= np.where(total_weights > _MIN_WEIGHT, total_weights, np.inf)[:, None]
            right_sides = cross_covariances - ridges * parameters[weight_indices]
            changes, _ = _solve_ridge(covariances[:, :-1, :-1], ridges, right_sides, mean_squares[:, :-1])
            centers[weight_indices] += means[:, :-1]
            parameters[weight_indices] += changes
            parameters[indices[:, 0]] += means[:, -1] - np.einsum("rp,rp->r", changes, centers[weight_indices])
            explained_variances = np.einsum(
                "rp,rp->r", changes, cross_covariances + ridges * parameters[weight_indices]
            )
            variances = np.maximum(covariances[:, -1, -1] - explained_variances, 0)
            is_exact = variances <= np.maximum(
                np.square(lower_bounds[sd_indices]), _SINGULAR_VARIANCE_RATIO * mean_squares[:, -1]
            )
            should_keep_sd = is_exact & is_underdetermined[sd_indices]
            if prior is not None:
                pseudo_weights = prior.pseudo_weights[sd_indices]
                combined_weights = np.maximum(total_weights + pseudo_weights, _MIN_WEIGHT)
                variances *= np.where(pseudo_weights > 0, total_weights / combined_weights, 1)
                variances += pseudo_weights / combined_weights * np.square(prior.target_sds[sd_indices])
                should_keep_sd &= pseudo_weights == 0
            sds = np.maximum(np.sqrt(variances), lower_bounds[sd_indices])
            parameters[sd_indices] = np.where(should_keep_sd, parameters[sd_indices], sds)
        return parameters, centers

    def summarize_cells(self, moments: RegressionMoments) -> np.ndarray:
        """Compute each regression's least-squares statistics.

        Parameters
        ----------
        moments : RegressionMoments
            The moment matrices and their origin.

        Returns
        -------
        ndarray of shape (cell_count,)
            Records of `CELL_DTYPE`, without a `case_count`.
        """
        summary = np.zeros(self.starts.size, CELL_DTYPE)
        for indices, _, matrices in self._iter_batches(moments.sums):
            total_weights, _, covariances, mean_squares = _center_moments(matrices)
            cross_covariances = covariances[:, :-1, -1]
            ridges = np.zeros(cross_covariances.shape)
            changes, ranks = _solve_ridge(covariances[:, :-1, :-1], ridges, cross_covariances, mean_squares[:, :-1])
            explained_variances = np.einsum("rp,rp->r", changes, cross_covariances)
            # Up to a constant, the variable is its residual plus the weighted parents.
            coefficients = np.column_stack([moments.gaussian_parameters[indices[:, 2:]], np.ones(len(indices))])
            cell_indices = self.starts.searchsorted(indices[:, 0])
            summary["total_weight"][cell_indices] = total_weights
            summary["rank"][cell_indices] = 1 + ranks
            summary["residual_variance"][cell_indices] = np.maximum(covariances[:, -1, -1] - explained_variances, 0)
            summary["marginal_variance"][cell_indices] = np.einsum(
                "rp,rpq,rq->r", coefficients, covariances, coefficients
            )
        return summary

    def compute_gradient(self, moments: RegressionMoments) -> Floats:
        """Compute the log-likelihood's gradient at `moments.gaussian_parameters`.

        Parameters
        ----------
        moments : RegressionMoments
            The moment matrices and their origin.

        Returns
        -------
        ndarray of shape (gaussian_parameter_count,)
            The gradient, with each sd on a log scale.
        """
        gradient = np.empty(moments.gaussian_parameters.size)
        for indices, _, matrices in self._iter_batches(moments.sums):
            sds = moments.gaussian_parameters[indices[:, 1:2]]
            residual_products = matrices[:, -1] / sds / sds
            gradient[indices[:, 0]] = residual_products[:, 0]
            gradient[indices[:, 1]] = residual_products[:, -1] - matrices[:, 0, 0]
            centers = moments.centers[indices[:, 2:]]
            gradient[indices[:, 2:]] = residual_products[:, 1:-1] + residual_products[:, :1] * centers
        return gradient

    def _iter_batches(self, moment_sums: Floats) -> Iterator[tuple[Indices, slice, Floats]]:
        """Yield each batch's parameter indices, its slice of `moment_sums`, and its symmetric moment matrices."""
        for indices, moment_slice in self._batches:
            matrices = moment_sums[moment_slice].reshape(*indices.shape, -1)
            is_lower_triangle = self._is_lower_triangle[: indices.shape[1], : indices.shape[1]]
            yield indices, moment_slice, np.where(is_lower_triangle, matrices, matrices.swapaxes(1, 2))


def _sum_block_moments(
    rows: TrainingData, graph: GraphArrays, arrays: RegressionArrays, max_width: int, moment_count: int
) -> Floats:
    moment_sums = np.zeros(moment_count)
    term_values = np.empty(max_width)
    row_count = rows.weights.size
    add_observed_moments(
        graph, rows.value_indices, rows.codes, rows.values, rows.weights, 0, row_count, arrays, term_values, moment_sums
    )
    return moment_sums


def _center_moments(matrices: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Return each cell's total weight, and the means, covariances and mean squares of its parents and residual."""
    total_weights = matrices[:, 0, 0]
    normalized_matrices = matrices / np.where(total_weights > _MIN_WEIGHT, total_weights, np.inf)[:, None, None]
    means = normalized_matrices[:, 0, 1:]
    covariances = normalized_matrices[:, 1:, 1:] - means[:, :, None] * means[:, None]
    return total_weights, means, covariances, np.diagonal(normalized_matrices, 0, 1, 2)[:, 1:]


def _solve_ridge(
    covariances: Floats, ridges: Floats, right_sides: Floats, mean_squares: Floats
) -> tuple[Floats, Indices]:
    """Return the minimum-norm solutions of (covariances + diag(ridges)) x = right_sides, and the matrices' ranks.

    A direction whose variance is only the rounding error of `mean_squares` is in the null space.
    """
    if not right_sides.size:
        return right_sides, np.zeros(len(right_sides), np.int64)
    magnitudes = mean_squares + ridges
    scales = 1 / np.sqrt(np.where(magnitudes > 0, magnitudes, np.inf))
    matrices = covariances + ridges[:, :, None] * np.eye(ridges.shape[1])
    variances, eigenvectors = np.linalg.eigh(matrices * scales[:, :, None] * scales[:, None])
    is_identifiable = variances > _SINGULAR_VARIANCE_RATIO
    coordinates = np.einsum("rpa,rp->ra", eigenvectors, right_sides * scales) / np.where(
        is_identifiable, variances, np.inf
    )
    return np.einsum("rpa,ra->rp", eigenvectors, coordinates) * scales, is_identifiable.sum(axis=1)
