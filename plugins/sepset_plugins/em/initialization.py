"""The starting points of EM, and the bounds on a network's Gaussian parameters."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from sepset.plugin import TrainingData
from sepset.toolkit import (
    MAX_GAUSSIAN_MAGNITUDE,
    ContinuousSummary,
    NetworkStatistics,
    PriorSpecification,
    ShardedData,
    TiedTables,
    compute_column_scales,
    compute_incident_factor_mask,
    compute_min_sds,
    compute_resolution_sds,
    concatenate_ranges,
    find_conditional_members,
    is_constant,
    summarize_continuous_variables,
)
from sepset_kernels.jit import Flags, Floats, Indices

_ZERO_REPLACEMENT_PROBABILITY = 1e-3  # EM cannot move a probability away from 0
# A fitted sd may have collapsed below the first fraction of its column's sd, and is tiny below the second.
_SUSPECT_SD_RATIO = 0.03
_COLLAPSED_SD_RATIO = 1e-4
_MIN_CASES_PER_PARAMETER = 3  # with fewer expected cases, a small sd indicates a collapse
_MIN_WEIGHT = 1e-200  # a variable with a smaller total weight has no observed value
_DIRICHLET_CONCENTRATION = 2.0  # of random initial tables
_KMEANS_SAMPLE_SIZE = 4000
_KMEANS_ITERATIONS = 5
_KMEANS_JITTER_SD = 1e-3  # separates tied points
_MIN_CLUSTER_SD_RATIO = 0.05
_SEED_CANDIDATES_PER_LOG_CLUSTER = 4


class NetworkParameters(NamedTuple):
    """The parameters of a Bayesian network, in the layout of `TiedTables`."""

    probabilities: Floats
    """(table_entry_count,)."""
    gaussian_parameters: Floats
    """(gaussian_parameter_count,)."""
    centers: Floats
    """(gaussian_parameter_count,), as in `RegressionArrays`. They only prevent loss of precision."""


class _GaussianLayout(NamedTuple):
    """The parameters and the variables of one Gaussian conditional."""

    parameter_indices: Indices
    """(cell_count, width): indices in the Gaussian parameters."""
    members: Indices
    """(member_count,): the variables that share the conditional."""
    parents: Indices
    """(parent_count,): the parents of the first member."""


class EMInitializer:
    """The starting points of EM, and the bounds and prior that the data imply for the Gaussian parameters."""

    def __init__(
        self, tables: TiedTables, data: ShardedData, min_sd: float, previous_summary: ContinuousSummary | None
    ) -> None:
        self._tables = tables
        self._data = data
        self._gaussians = _collect_gaussian_layouts(tables)
        parameter_count = tables.gaussian_parameters.size
        variable_count = data.value_indices.size
        self._sd_indices = tables.regressions.starts + 1
        self._marginal_parameters = np.zeros(parameter_count)
        """The parameters under which each Gaussian ignores its parents, and has its column's mean and sd."""
        self._marginal_parameters[self._sd_indices] = 1
        self._centers = np.zeros(parameter_count)
        self._is_frozen = np.zeros(parameter_count, np.bool_)
        self._means = np.zeros(variable_count)
        self._scales = np.ones(variable_count)
        self._resolution_sds = np.zeros(variable_count)
        self._is_constant_column = np.zeros(variable_count, np.bool_)
        self.continuous_summary: ContinuousSummary | None = None
        self.is_underdetermined = np.zeros(parameter_count, np.bool_)
        """At the index of each sd: whether its regression can interpolate all its complete cases."""
        self.is_latent = data.value_indices < 0
        """For each variable: whether it is discrete, or no row of any fit has a value for any member of its plate."""
        if parameter_count:
            self._summarize_columns(previous_summary)

        parent_sds = np.zeros(parameter_count)
        children = np.zeros(parameter_count, np.int64)
        has_observed_child = np.zeros(parameter_count, np.bool_)
        for indices, members, parents in self._gaussians:
            child = members[0]
            continuous_parents = parents[data.value_indices[parents] >= 0]
            self._marginal_parameters[indices[:, :2]] = self._means[child], self._scales[child]
            self._centers[indices[:, 2:]] = self._means[continuous_parents]
            parent_sds[indices[:, 2:]] = self._scales[continuous_parents] * ~self.is_latent[continuous_parents]
            children[indices[:, 1]] = child
            has_observed_child[indices[:, 1]] = not self.is_latent[child]
        self.lower_bounds = np.full(parameter_count, -MAX_GAUSSIAN_MAGNITUDE)
        """The minimum of each Gaussian parameter."""
        self.lower_bounds[self._sd_indices] = compute_min_sds(
            min_sd, self._marginal_parameters[self._sd_indices], self._marginal_parameters[tables.regressions.starts]
        )

        # A hidden variable has no column whose scale a prior could use.
        first_sd_indices = self._sd_indices[tables.cell_starts[:-1]]
        strengths = tables.prior_strengths * has_observed_child[first_sd_indices]
        self._has_prior = np.zeros(parameter_count, np.bool_)
        self._has_prior[self._sd_indices] = (strengths > 0).repeat(np.diff(tables.cell_starts))
        np.maximum(self.lower_bounds, self._resolution_sds[children], out=self.lower_bounds, where=self._has_prior)
        is_constant_sd = self._has_prior & self._is_constant_column[children]
        np.copyto(self._marginal_parameters, self.lower_bounds, where=is_constant_sd)
        self.prior_specification = PriorSpecification(
            tables.cell_starts,
            tables.regressions.widths,
            strengths,
            self._marginal_parameters[first_sd_indices],
            self.lower_bounds[first_sd_indices],
            parent_sds,
        )

    def _summarize_columns(self, previous_summary: ContinuousSummary | None) -> None:
        """Compute the statistics of the continuous variables that do not depend on the parameters."""
        tables = self._tables
        is_continuous = self._data.value_indices >= 0
        groups = _group_plate_members(tables)[is_continuous]
        summary = summarize_continuous_variables(
            tables.gaussian_graph, tables.regressions.starts, groups, self._data, previous_summary
        )
        self.continuous_summary = summary
        assert summary.grids is not None
        statistics = summary.column_statistics
        grids = summary.grids.reshape(groups.size, -1)
        self._means[is_continuous] = statistics.means
        self._scales[is_continuous] = compute_column_scales(statistics)
        self.is_underdetermined[self._sd_indices] = summary.case_counts < tables.regressions.widths - 0.5
        self.is_latent[is_continuous] = statistics.total_weights < _MIN_WEIGHT
        self._resolution_sds[is_continuous] = compute_resolution_sds(grids, statistics)
        self._is_constant_column[is_continuous] = is_constant(statistics)

    def apply_constraints(self, gaussian_parameters: Floats) -> Floats:
        """Return the parameters with the fixed and frozen ones restored, and all clipped to their bounds."""
        tables = self._tables
        gaussian_parameters = np.where(self._is_frozen, self._marginal_parameters, gaussian_parameters)
        gaussian_parameters = np.where(
            tables.is_free_gaussian_parameter, gaussian_parameters, tables.gaussian_parameters
        )
        return np.clip(gaussian_parameters, self.lower_bounds, MAX_GAUSSIAN_MAGNITUDE)

    def find_collapsed_sds(self, parameters: NetworkParameters, moment_sums: Floats) -> Flags:
        """Return a mask of the sds that have collapsed onto a few cases, where the likelihood is unbounded.

        With a hidden variable no case is complete, so a collapse needs both a tiny sd and few expected cases. A prior
        bounds the objective, so a conditional that has one never collapses.
        """
        is_collapsed = self.is_underdetermined & self._tables.is_free_gaussian_parameter & ~self._has_prior
        is_collapsed &= parameters.gaussian_parameters < _SUSPECT_SD_RATIO * self._marginal_parameters
        if not is_collapsed.any():
            return is_collapsed
        regressions = self._tables.regressions
        summary = self._data.summary
        case_counts = regressions.get_total_weights(moment_sums) * summary.total_case_count / summary.total_weight
        has_few_cases = np.zeros(is_collapsed.size, np.bool_)
        has_few_cases[self._sd_indices] = case_counts < _MIN_CASES_PER_PARAMETER * regressions.widths
        is_tiny = parameters.gaussian_parameters < _COLLAPSED_SD_RATIO * self._marginal_parameters
        for indices, members, parents in self._gaussians:
            if summary.is_hidden[[members[0], *parents]].any():
                is_collapsed[indices] &= has_few_cases[indices] & is_tiny[indices]
            else:
                is_collapsed[indices] &= has_few_cases[indices] | is_tiny[indices]
        return is_collapsed

    def freeze_sds(self, sd_mask: Flags) -> None:
        """Fix the selected sds at those of their columns, for all later runs."""
        self._is_frozen |= sd_mask

    def build_marginal_start(self) -> NetworkParameters:
        """Return the model's tables, with Gaussians that ignore their parents."""
        gaussian_parameters = self.apply_constraints(self._marginal_parameters)
        return NetworkParameters(self._tables.probabilities, gaussian_parameters, self._centers)

    def build_model_start(self, replace_zeros: bool) -> NetworkParameters:
        """Return the model's parameters, with each sd of 0, which EM could not change, set to that of its column."""
        tables = self._tables
        gaussian_parameters = tables.gaussian_parameters.copy()
        sds = gaussian_parameters[self._sd_indices]
        gaussian_parameters[self._sd_indices] = np.where(sds > 0, sds, self._marginal_parameters[self._sd_indices])
        is_replaced = replace_zeros & (tables.probabilities == 0)
        weights = np.where(is_replaced, _ZERO_REPLACEMENT_PROBABILITY, tables.probabilities)
        return NetworkParameters(
            tables.normalize_rows(weights), self.apply_constraints(gaussian_parameters), self._centers
        )

    def build_data_start(
        self,
        complete_case_fit: NetworkParameters,
        statistics: NetworkStatistics,
        rng: np.random.Generator | None = None,
    ) -> NetworkParameters:
        """Return the smoothed complete-case fit. With `rng`, the parameters of hidden variables' factors are random."""
        counts = statistics.counts + self._tables.pseudo_counts + 1
        gaussian_parameters = complete_case_fit.gaussian_parameters.copy()
        if rng is not None:
            graph = self._tables.discrete_graph
            auxiliary_count = graph.sizes.size - self._data.value_indices.size
            is_hidden = np.append(self._data.summary.is_hidden, np.zeros(auxiliary_count, np.bool_))
            has_parents = graph.factors["scope_stop"] - graph.factors["scope_start"] > 1
            factors = graph.factors[compute_incident_factor_mask(graph, is_hidden) & has_parents]
            table_starts, factor_indices = np.unique(factors["offset"], return_index=True)
            entry_indices = concatenate_ranges(table_starts, factors["entry_count"][factor_indices])
            counts[entry_indices] = rng.gamma(_DIRICHLET_CONCENTRATION, size=entry_indices.size)
            self._randomize_weights(gaussian_parameters, is_hidden, rng)
            self._initialize_mixtures(gaussian_parameters, is_hidden, rng)
        return NetworkParameters(
            self._tables.normalize_rows(counts), self.apply_constraints(gaussian_parameters), complete_case_fit.centers
        )

    def _randomize_weights(self, gaussian_parameters: Floats, is_hidden: Flags, rng: np.random.Generator) -> None:
        """Draw the weights of each regression that has a hidden continuous variable, preserving the child's mean."""
        for indices, members, parents in self._gaussians:
            child = members[0]
            continuous_parents = parents[self._data.value_indices[parents] >= 0]
            if continuous_parents.size and is_hidden[[child, *continuous_parents]].any():
                standardized_weights = rng.uniform(-1, 1, indices[:, 2:].shape) / continuous_parents.size
                weights = standardized_weights * self._scales[child] / self._scales[continuous_parents]
                gaussian_parameters[indices[:, 2:]] = weights
                gaussian_parameters[indices[:, 0]] = self._means[child] - weights @ self._means[continuous_parents]

    def _initialize_mixtures(self, gaussian_parameters: Floats, is_hidden: Flags, rng: np.random.Generator) -> None:
        """Start the Gaussians that share a hidden discrete parent at the k-means clusters of their values."""
        sizes = self._tables.discrete_graph.sizes
        groups: dict[tuple[int, int], list[_GaussianLayout]] = {}
        for gaussian in self._gaussians:
            indices, members, parents = gaussian
            hidden_parents = parents[(self._data.value_indices[parents] < 0) & is_hidden[parents]]
            if hidden_parents.size:
                noise_sd = 0.1 + is_hidden[members[0]]  # a hidden child is not clustered, so it needs more noise
                gaussian_parameters[indices[:, 0]] += rng.normal(0, noise_sd, len(indices)) * self._scales[members[0]]
                groups.setdefault((int(hidden_parents[0]), members.size), []).append(gaussian)
        for (hidden_parent, _), group in groups.items():
            observed_gaussians = [gaussian for gaussian in group if not is_hidden[gaussian.members].all()]
            if not observed_gaussians:
                continue
            means, sds = self._cluster_values(observed_gaussians, sizes[hidden_parent], rng)
            for column, (indices, members, parents) in enumerate(observed_gaussians):
                later_parents = parents[parents.tolist().index(hidden_parent) + 1 :]
                parent_states = np.arange(len(indices)) // sizes[later_parents].prod() % sizes[hidden_parent]
                scale = self._scales[members[0]]
                gaussian_parameters[indices[:, 0]] += means[parent_states, column] * scale
                gaussian_parameters[indices[:, 1]] = sds[column] * scale

    def _cluster_values(
        self, gaussians: list[_GaussianLayout], cluster_count: int, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """Run k-means on a sample of standardized values, and return the centroids and the within-cluster sds."""
        from scipy.cluster.vq import kmeans2

        quantiles = rng.random(_KMEANS_SAMPLE_SIZE)
        member_indices = rng.integers(gaussians[0].members.size, size=quantiles.size)
        variables = np.column_stack([gaussian.members[member_indices] for gaussian in gaussians])
        values = self._data.sample_rows(quantiles, _read_values, variables)
        first_members = [gaussian.members[0] for gaussian in gaussians]
        z_scores = np.nan_to_num((values - self._means[first_members]) / self._scales[first_members])
        points = z_scores + rng.normal(0, _KMEANS_JITTER_SD, z_scores.shape)
        with warnings.catch_warnings(action="ignore"):  # a cluster may be empty
            seeds = _select_kmeans_seeds(points, cluster_count, rng)
            centroids, labels = kmeans2(points, seeds, _KMEANS_ITERATIONS, minit="matrix")
        return centroids, np.maximum((points - centroids[labels]).std(axis=0), _MIN_CLUSTER_SD_RATIO)


def _read_values(rows: TrainingData, row_indices: Indices, variables: Indices) -> Floats:
    """Return the values of variables: (draw_count, column_count) in each draw's row, with NaN if one is missing."""
    values = rows.values[rows.value_indices[variables], row_indices[:, None]]
    return np.where(rows.codes[variables, row_indices[:, None]] < 0, np.nan, values)


def _select_kmeans_seeds(points: Floats, cluster_count: int, rng: np.random.Generator) -> Floats:
    """Select seeds by greedy k-means++. With only one candidate for each seed, many clusters would share a seed."""
    squared_norms = np.square(points).sum(axis=1)
    seed_indices = [int(rng.integers(len(points)))]
    squared_distances = np.square(points - points[seed_indices[0]]).sum(axis=1)
    for _ in range(cluster_count - 1):
        cumulative_distances = squared_distances.cumsum()
        candidate_count = int(_SEED_CANDIDATES_PER_LOG_CLUSTER * math.log(cluster_count))
        candidates = cumulative_distances.searchsorted(rng.random(candidate_count) * cumulative_distances[-1])
        candidate_distances = squared_norms[candidates, None] - 2 * points[candidates] @ points.T + squared_norms
        candidate_distances = candidate_distances.clip(0, squared_distances)
        best_index = candidate_distances.sum(axis=1).argmin()
        seed_indices.append(candidates[best_index])
        squared_distances = candidate_distances[best_index]
    return points[seed_indices]


def _collect_gaussian_layouts(tables: TiedTables) -> list[_GaussianLayout]:
    """Return the layout of each Gaussian conditional that at least one variable uses."""
    if not tables.gaussian_parameters.size:
        return []
    network = tables.model.network_arrays
    order = np.argsort(network.conditional_indices, kind="stable")
    layouts = []
    for index, (conditional, parent_states) in enumerate(zip(network.conditionals, network.parent_states, strict=True)):
        if conditional.states:
            continue
        members = find_conditional_members(network.conditional_indices, order, index)
        if not members.size:
            continue
        child = members[0]
        parents = network.scope_variables[network.scope_starts[child] : network.scope_starts[child + 1] - 1]
        cell_count = int(tables.discrete_graph.sizes[parents].prod())
        width = 2 + list(parent_states).count(())
        parameter_indices = tables.table_starts[index] + np.arange(cell_count * width).reshape(cell_count, width)
        layouts.append(_GaussianLayout(parameter_indices, members, parents))
    return layouts


def _group_plate_members(tables: TiedTables) -> Indices:
    """Return a group index for each variable, which the members of one plate variable share."""
    plate_variables = getattr(tables.model.domain, "variables_by_name", None)
    if plate_variables is None:
        return np.arange(len(tables.model.domain))
    return np.arange(len(plate_variables)).repeat([variable.size for variable in plate_variables.values()])
