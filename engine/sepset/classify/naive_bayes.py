"""The closed-form fit of naive Bayes, vectorized over all columns.

The result equals that of `ss.fit`, but no object is created for each column until the network is requested.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sepset.classify.class_tables import GAUSSIAN_TERM_COUNT, ClassTables, stack_gaussian_terms
from sepset.data.column_statistics import ColumnStatistics
from sepset.data.domain import Domain
from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.learning.expectation.counting import compute_log_score
from sepset.learning.expectation.gaussian_prior import PriorSpecification
from sepset.learning.expectation.majority_values import find_group_ties
from sepset.learning.expectation.resolution import (
    compute_column_scales,
    compute_min_sds,
    compute_resolution_sds,
    is_constant,
    measure_grids,
)
from sepset.models.bayesian import BayesianNetwork
from sepset.models.cpt import build_unchecked_cpt
from sepset.models.fit_info import FitInfo
from sepset.models.gaussian import Gaussian
from sepset.models.sufficient_statistics import ContinuousSummary, NetworkStatistics, RegressionMoments
from sepset.utils.numerics import MAX_GAUSSIAN_MAGNITUDE, log_allowing_zero
from sepset.utils.typing import Flags, Floats, Indices
from sepset_kernels.learning.naive_bayes import (
    COLUMN_DTYPE,
    GAUSSIAN_SUM_COUNT,
    MIN_TOTAL_WEIGHT,
    RowsByClass,
    add_class_sums,
)
from sepset_kernels.learning.resolution import GRID_ORIGIN
from sepset_kernels.learning.variance_shrinkage import CELL_DTYPE

_OPERATIONS_PER_CELL = 2
_MIN_CASES_FOR_SD = 1.5  # a single case gives no estimate of the standard deviation


class NaiveBayesFit:
    """The fitted parameters of naive Bayes.

    The class is the last variable of `domain`. It is the parent of each column for which `is_varying` is True.
    """

    def __init__(self, domain: Domain, data: ShardedData, is_varying: Flags, prior: float, min_sd: float) -> None:
        self._domain = domain
        self._is_varying = is_varying
        self._prior = prior
        self._is_hidden = data.summary.is_hidden
        self._class_counts, self._state_counts, gaussian_sums = data.reduce(
            _compute_class_sums,
            _merge_class_sums,
            domain.sizes,
            np.array(domain.state_starts),
            operations_per_row=_OPERATIONS_PER_CELL * len(domain),
            result_size=int(domain.sizes[-1] * np.where(domain.sizes, domain.sizes, GAUSSIAN_SUM_COUNT).sum()),
        )

        sizes = domain.sizes[:-1]
        is_categorical = sizes > 0
        smoothed_counts = self._state_counts + prior
        column_totals = np.add.reduceat(smoothed_counts, domain.state_starts[:-2][is_categorical])
        totals = column_totals.repeat(sizes[is_categorical], axis=0)
        uniform_probabilities = np.ones_like(smoothed_counts) / sizes.repeat(sizes)[:, None]
        self._probabilities = np.divide(smoothed_counts, totals, out=uniform_probabilities, where=totals > 0)
        """(states of all columns, classes), like `_state_counts`."""

        continuous_indices = np.flatnonzero(domain.sizes == 0)
        ties = find_group_ties(data, continuous_indices, _get_class_codes, gaussian_sums[:, :, 1])
        self._gaussians = _GaussianColumns(
            gaussian_sums, is_varying[continuous_indices], measure_grids(data), ties, prior, min_sd
        )

    def build_class_tables(self) -> ClassTables:
        """Return the parameters in the layout of the scoring kernel, with the categorical tables first."""
        sizes = self._domain.sizes[:-1]
        gaussians = self._gaussians
        gaussian_terms = stack_gaussian_terms(gaussians.means, gaussians.sds, np.zeros_like(gaussians.sds))
        categorical_starts = self._domain.state_starts[:-2]
        continuous_starts = sizes.sum() + GAUSSIAN_TERM_COUNT * (sizes == 0).cumsum() - GAUSSIAN_TERM_COUNT
        layout = np.zeros(sizes.size, COLUMN_DTYPE)
        layout["variable"] = np.arange(sizes.size)
        layout["parent"] = -1
        layout["width"] = np.where(sizes, sizes, GAUSSIAN_TERM_COUNT)
        layout["table_offset"] = self._class_counts.size * np.where(sizes, categorical_starts, continuous_starts)
        entries = np.concatenate([log_allowing_zero(self._probabilities), gaussian_terms], None)
        class_log_priors = log_allowing_zero(self._class_counts / self._class_counts.sum())
        return ClassTables(layout[self._is_varying[:-1]], entries, class_log_priors)

    def build_network(self) -> BayesianNetwork:
        """Return the fitted Bayesian network, with its `fit_info`."""
        domain = self._domain
        target = domain.variables[-1]
        nodes: list[Any] = []
        counts = []
        gaussian_parameters = iter(self._gaussians.list_column_parameters())
        for index, name in enumerate(domain.variables[:-1]):
            labels = domain.labels[index]
            parents = (target,) if self._is_varying[index] else ()
            if labels:
                states = slice(domain.state_starts[index], domain.state_starts[index + 1])
                counts.append(self._state_counts[states].T if parents else self._state_counts[states].sum())
                table = self._probabilities[states].T.copy() if parents else np.ones((1, 1))
                nodes.append(build_unchecked_cpt(name, labels, table, parents))
            else:
                means, sds = map(np.squeeze, next(gaussian_parameters))
                nodes.append(Gaussian(name, parents, intercept=means, sd=sds))
        class_priors = self._class_counts[None] / self._class_counts.sum()
        model = BayesianNetwork([*nodes, build_unchecked_cpt(target, domain.labels[-1], class_priors, ())])
        vars(model)["fit_info"] = self._build_fit_info(np.concatenate([*counts, self._class_counts], None))
        return model

    def _build_fit_info(self, counts: Floats) -> FitInfo:
        log_probabilities = log_allowing_zero(self._probabilities)
        total_weight = float(self._class_counts.sum())
        log_likelihood = compute_log_score(self._state_counts.ravel(), log_probabilities.ravel())
        log_likelihood += compute_log_score(self._class_counts, log_allowing_zero(self._class_counts / total_weight))
        log_likelihood += self._gaussians.compute_log_likelihood()
        categorical_log_prior = self._prior * float(log_probabilities.sum()) if self._prior else 0.0
        objective = log_likelihood + categorical_log_prior + self._gaussians.log_prior
        hidden_names = tuple(self._domain.variables[index] for index in np.flatnonzero(self._is_hidden).tolist())
        statistics = NetworkStatistics(counts, *self._gaussians.build_statistics())
        return FitInfo(
            "counting", True, (log_likelihood,), (objective,), (objective,), total_weight, hidden_names, (), statistics
        )


class _GaussianColumns:
    """The class-conditional Gaussians of the continuous columns, as arrays of shape (continuous columns, classes).

    A constant column does not depend on the class, so all its cases are assigned to the first class.
    """

    def __init__(
        self, gaussian_sums: Floats, is_varying: Flags, grids: Floats, ties: Floats, prior: float, min_sd: float
    ) -> None:
        self.log_prior = 0.0
        self._grids = grids.ravel()
        self._ties = ties
        weights, case_counts, provisional_means, deviation_sums, square_sums = gaussian_sums.transpose(2, 0, 1)
        # The corrected two-pass algorithm for means and variances.
        corrections = deviation_sums / np.maximum(weights, MIN_TOTAL_WEIGHT)
        means = provisional_means + corrections
        square_sums = np.maximum(square_sums - corrections * deviation_sums, 0)

        column_weights = np.maximum(weights.sum(axis=1), MIN_TOTAL_WEIGHT)
        column_means = (weights * means).sum(axis=1) / column_weights
        column_square_sums = (square_sums + weights * np.square(means - column_means[:, None])).sum(axis=1)
        column_sds = np.sqrt(column_square_sums / column_weights)
        self._column_statistics = ColumnStatistics(column_weights, column_means, column_sds)

        self._is_in_network = np.ones(weights.shape, np.bool_)
        if not is_varying.all():
            constant_mask = ~is_varying
            self._is_in_network[constant_mask, 1:] = False
            for table in (weights, case_counts):
                totals = table[constant_mask].sum(axis=1, keepdims=True)
                table[constant_mask] = totals * self._is_in_network[constant_mask]
            ties[constant_mask, 0] = np.column_stack([grids[:, GRID_ORIGIN], case_counts[:, 0]])[constant_mask]
            ties[constant_mask, 1:] = 0
            means[constant_mask] = column_means[constant_mask, None]
            square_sums[constant_mask] = 0
        self._weights = weights
        self._case_counts = case_counts
        self._square_sums = square_sums

        scales = compute_column_scales(self._column_statistics)[:, None]
        min_sds = compute_min_sds(min_sd, scales, column_means[:, None])
        sds = np.sqrt(square_sums / np.maximum(weights, MIN_TOTAL_WEIGHT))
        means = np.where(weights > 0, means, column_means[:, None])
        self.means = means.clip(-MAX_GAUSSIAN_MAGNITUDE, MAX_GAUSSIAN_MAGNITUDE)
        is_undetermined = (case_counts < _MIN_CASES_FOR_SD) & (sds <= min_sds)
        self.sds = np.where(is_undetermined, scales, sds).clip(min_sds, MAX_GAUSSIAN_MAGNITUDE)
        if prior > 0 and weights.size:
            prior_min_sds = np.maximum(min_sds[:, 0], compute_resolution_sds(grids, self._column_statistics))
            is_constant_column = is_constant(self._column_statistics) & weights.any(axis=1)
            prior_sds = np.where(is_constant_column, prior_min_sds, scales[:, 0])
            self._shrink_sds(prior, prior_sds, prior_min_sds, ties[:, :, 1])

    def _shrink_sds(self, strength: float, column_sds: Floats, min_sds: Floats, tie_counts: Floats) -> None:
        """Replace the maximum-likelihood `sds` by the posterior modes, and set `log_prior`."""
        column_count, class_count = self.sds.shape
        cell_statistics = np.zeros(self.sds.size, CELL_DTYPE)
        cell_statistics["total_weight"] = self._weights.ravel()
        cell_statistics["case_count"] = self._case_counts.ravel()
        cell_statistics["tie_count"] = tie_counts.ravel()
        cell_statistics["rank"] = 1
        cell_statistics["residual_variance"] = np.ravel(self._square_sums / np.maximum(self._weights, MIN_TOTAL_WEIGHT))
        cell_statistics["marginal_variance"] = cell_statistics["residual_variance"]
        specification = PriorSpecification(
            cell_starts=np.arange(column_count + 1) * class_count,
            widths=np.full(cell_statistics.size, 2),
            strengths=np.full(column_count, strength),
            column_sds=column_sds,
            min_sds=min_sds,
            parent_sds=np.zeros(2 * cell_statistics.size),
        )
        prior = specification.estimate_prior(cell_statistics)
        self.sds = np.sqrt(cell_statistics["variance"]).reshape(self.sds.shape).clip(max=MAX_GAUSSIAN_MAGNITUDE)
        if prior is not None:
            self.log_prior = prior.compute_log_density(np.stack([self.means, self.sds], axis=2).ravel())

    def list_column_parameters(self) -> list[tuple[Floats, Floats]]:
        """Return each column's means and standard deviations: one for each class, or only one if it is constant."""
        rows = zip(self.means, self.sds, self._is_in_network, strict=True)
        return [(means[class_mask], sds[class_mask]) for means, sds, class_mask in rows]

    def compute_log_likelihood(self) -> float:
        """Return the log-likelihood of the observed continuous values."""
        standardized_squares = self._square_sums / self.sds / self.sds
        return -float(np.sum(self._weights * np.log(self.sds * math.sqrt(math.tau)) + standardized_squares / 2))

    def build_statistics(self) -> tuple[RegressionMoments, ContinuousSummary | None]:
        """Return the sufficient statistics that `ss.fit(update=True)` continues from."""
        zeros = np.zeros_like(self.sds)
        is_in_network = self._is_in_network
        sums = np.stack([self._weights, zeros, zeros, self._square_sums], axis=2)[is_in_network].ravel()
        parameters = np.stack([self.means, self.sds], axis=2)[is_in_network].ravel()
        summary = None
        if parameters.size:
            ties = self._ties[is_in_network].ravel()
            summary = ContinuousSummary(self._column_statistics, self._case_counts[is_in_network], self._grids, ties)
        return RegressionMoments(sums, parameters, np.zeros(parameters.size)), summary


class _ClassSums(NamedTuple):
    """The sufficient statistics of some rows."""

    class_counts: Floats
    state_counts: Floats
    gaussian_sums: Floats
    """The last two are the outputs of `add_class_sums`."""


def _get_class_codes(rows: TrainingData) -> Indices:
    return rows.codes[-1].astype(np.int64)  # type: ignore[no-any-return]


def _compute_class_sums(data: TrainingData, sizes: Indices, state_starts: Indices) -> _ClassSums:
    class_count = int(sizes[-1])
    class_codes = data.codes[-1]
    counts = np.zeros((state_starts[-2], class_count))
    gaussian_sums = np.zeros((len(data.values), class_count, GAUSSIAN_SUM_COUNT))
    order = class_codes.argsort(kind="stable")
    class_starts = np.append(0, np.bincount(class_codes, minlength=class_count).cumsum())
    rows = RowsByClass(data.codes, data.values, data.weights[order], data.case_counts[order], order, class_starts)
    add_class_sums(state_starts, data.value_indices, rows, counts, gaussian_sums)
    class_counts = np.bincount(class_codes, data.weights, class_count).astype(np.float64)
    return _ClassSums(class_counts, counts, gaussian_sums)


def _merge_class_sums(left: _ClassSums, right: _ClassSums) -> _ClassSums:
    """Return the statistics of both sets of rows, with deviations from the mean of their provisional means."""
    weights = left.gaussian_sums[:, :, 0] + right.gaussian_sums[:, :, 0]
    right_fractions = right.gaussian_sums[:, :, 0] / np.maximum(weights, MIN_TOTAL_WEIGHT)
    left_means = left.gaussian_sums[:, :, 2]
    means = left_means + right_fractions * (right.gaussian_sums[:, :, 2] - left_means)
    gaussian_sums = left.gaussian_sums + right.gaussian_sums
    gaussian_sums[:, :, 2] = means
    for part in (left, right):
        part_weights, _, part_means, deviation_sums, _ = part.gaussian_sums.transpose(2, 0, 1)
        shifts = part_means - means
        gaussian_sums[:, :, 3] += part_weights * shifts
        gaussian_sums[:, :, 4] += (2 * deviation_sums + part_weights * shifts) * shifts
    return _ClassSums(left.class_counts + right.class_counts, left.state_counts + right.state_counts, gaussian_sums)
