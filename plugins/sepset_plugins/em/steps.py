"""The E-step and the M-step for a Bayesian network, and its closed-form fit to the complete cases."""

import math
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from sepset import Unsupported
from sepset.plugin import FitSettings, TrainingData
from sepset.toolkit import (
    DiscreteEStep,
    GaussianPrior,
    HybridEStep,
    Iterate,
    NetworkStatistics,
    RegressionMoments,
    ShardedData,
    TiedTables,
    compute_log_score,
    compute_slot_factors,
    count_block_entries,
    count_entries,
    log_allowing_zero,
    require_statistics_sizes,
    to_array_form,
)
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.jit import Flags, Floats, Indices
from sepset_plugins.em.initialization import EMInitializer, NetworkParameters
from sepset_plugins.em.prior_estimation import PriorEstimator

_VALUES_PER_BATCH = 1 << 19  # bounds the size of temporary arrays


class EMState(NamedTuple):
    """The `state` of an `Iterate` of EM."""

    parameters: NetworkParameters
    statistics: NetworkStatistics
    """The expected sufficient statistics under `parameters`, including those of previous fits."""


class EMSteps:
    """The steps of EM for one network and data set. Plans and complete-case statistics are computed once, on demand."""

    def __init__(self, tables: TiedTables, data: ShardedData, settings: FitSettings) -> None:
        self.tables = tables
        self._settings = settings
        self._regressions = tables.regressions
        self._previous_statistics: NetworkStatistics | None = None
        if settings.previous_fit:
            self._previous_statistics = settings.previous_fit.statistics
        previous_summary = None
        if self._previous_statistics is not None:
            parameter_count = tables.gaussian_parameters.size
            moment_sizes = tables.regressions.moment_count, parameter_count, parameter_count
            require_statistics_sizes(
                self._previous_statistics, NetworkStatistics, tables.probabilities.size, *moment_sizes
            )
            previous_summary = self._previous_statistics.continuous_summary
        augmented_data = _add_auxiliary_variables(data, tables)
        self.needs_em = _has_observed_child_of_missing_value(augmented_data, tables)
        """Whether some missing value has an observed child. Otherwise all missing values are barren."""
        self._augmented_data = augmented_data.persist() if self.needs_em else augmented_data
        self.data = self._augmented_data if augmented_data is data else data
        self.initializer = EMInitializer(tables, self.data, settings.min_sd, previous_summary)

    @property
    def is_exact(self) -> bool:
        """Whether the E-step is exact. Only a backend that the caller names can be approximate."""
        return self._settings.backend is None or self._engine.exact

    def is_possible(self, log_value: float) -> bool:
        """Return whether a log-likelihood or an objective exceeds -inf. An approximate E-step may report it as NaN."""
        return log_value > -math.inf or (math.isnan(log_value) and not self.is_exact)

    def fit_by_counting(self) -> Iterate:
        """Return the complete-case fit, which is the optimum unless `needs_em` is true."""
        parameters, prior = self.complete_case_fit
        counts, moments, _ = self.observed_statistics
        log_likelihood = compute_log_score(counts, log_allowing_zero(parameters.probabilities))
        iterate = add_log_prior(self._build_iterate(parameters, log_likelihood, counts, 0.0, moments), prior)
        self.require_possible_rows(iterate)
        return iterate

    def run_e_step(self, parameters: NetworkParameters) -> Iterate:
        """Return the expected statistics under `parameters`, and the objective without the Gaussians' prior."""
        log_tables = log_allowing_zero(parameters.probabilities)
        if not parameters.gaussian_parameters.size:
            log_likelihood, counts = self._engine.compute_counts(log_tables)
            return self._build_iterate(parameters, log_likelihood, counts, 0.0, RegressionMoments(*np.empty((3, 0))))
        observed_counts, observed_moments, _ = self.observed_statistics
        arrays = self._regressions.build_arrays(parameters.gaussian_parameters, parameters.centers)
        log_likelihood, counts, moment_sums = self._hybrid_plan.compute_expectations(log_tables, arrays)
        log_likelihood = log_likelihood + compute_log_score(observed_counts, log_tables)
        return self._build_iterate(parameters, log_likelihood, counts + observed_counts, moment_sums, observed_moments)

    def run_m_step(self, statistics: NetworkStatistics, prior: GaussianPrior | None = None) -> NetworkParameters:
        """Return the parameters that maximize the posterior density, given these sufficient `statistics`."""
        initializer = self.initializer
        probabilities = self.tables.normalize_rows(statistics.counts + self.tables.pseudo_counts)
        gaussian_parameters, centers = self._regressions.fit_parameters(
            statistics.moments, initializer.lower_bounds, initializer.is_underdetermined, prior
        )
        return NetworkParameters(probabilities, initializer.apply_constraints(gaussian_parameters), centers)

    def create_prior_estimator(self) -> PriorEstimator:
        """Return a new estimator of the Gaussians' prior, for one run of EM."""
        case_totals, case_weight = self._case_totals
        specification = self.initializer.prior_specification
        return PriorEstimator(
            specification, self._regressions, self._complete_cell_statistics, case_totals, case_weight
        )

    def require_possible_rows(self, iterate: Iterate) -> None:
        """Raise `ImpossibleEvidence`, naming the first row of probability zero, if the likelihood is zero."""
        if not self.is_possible(iterate.log_likelihood):
            is_possible = partial(_are_rows_possible, self.tables, self._settings, iterate.state.parameters)
            raise self.data.build_impossible_row_error(is_possible, "the conditionals that are fixed")

    @cached_property
    def observed_statistics(self) -> NetworkStatistics:
        """The statistics of each factor over the rows in which all its variables are observed."""
        tables = self.tables
        data = self._augmented_data
        initializer = self.initializer
        regressions = self._regressions
        _, marginal_parameters, centers = initializer.build_marginal_start()
        counts = count_entries(tables.discrete_graph, data) if tables.probabilities.size else np.zeros(0)
        if not marginal_parameters.size:
            return NetworkStatistics(counts, RegressionMoments(*np.empty((3, 0))))
        moments = regressions.compute_observed_moments(tables.gaussian_graph, data, marginal_parameters, centers)
        if not regressions.is_precise(moments.sums):
            # Measure again from a preliminary fit, whose residuals are small.
            preliminary_parameters, centers = regressions.fit_parameters(
                moments, initializer.lower_bounds, initializer.is_underdetermined
            )
            sd_indices = regressions.starts + 1
            preliminary_parameters[sd_indices] = marginal_parameters[sd_indices]
            preliminary_parameters = initializer.apply_constraints(preliminary_parameters)
            moments = regressions.compute_observed_moments(tables.gaussian_graph, data, preliminary_parameters, centers)
        return NetworkStatistics(counts, moments)

    @cached_property
    def complete_case_fit(self) -> tuple[NetworkParameters, GaussianPrior | None]:
        """The fit to `observed_statistics` and those of previous fits, and the prior that it used."""
        parameters = self._least_squares_fit
        specification = self.initializer.prior_specification
        if not specification.strengths.any():
            return parameters, None
        cell_statistics = self._complete_cell_statistics.copy()
        prior = specification.estimate_prior(cell_statistics)
        if prior is None:
            return parameters, None
        # The ridge on the weights is proportional to the residual variance, so start from the shrunk one.
        gaussian_parameters = parameters.gaussian_parameters.copy()
        is_regularized = cell_statistics["pseudo_count"] > 0
        sd_indices = self._regressions.starts[is_regularized] + 1
        gaussian_parameters[sd_indices] = np.sqrt(cell_statistics["variance"][is_regularized])
        statistics = self._recenter_observed_statistics(parameters._replace(gaussian_parameters=gaussian_parameters))
        return self.run_m_step(statistics, prior), prior

    def _build_iterate(
        self,
        parameters: NetworkParameters,
        log_likelihood: float,
        counts: Floats,
        moment_sums: Floats | float,
        observed_moments: RegressionMoments,
    ) -> Iterate:
        """Complete the statistics and the objective with `observed_moments`, the pseudo-counts and previous fits."""
        regressions = self._regressions
        probabilities, gaussian_parameters, centers = parameters
        observed_sums = regressions.recenter_moments(observed_moments, gaussian_parameters, centers)
        log_likelihood = log_likelihood + regressions.compute_log_likelihood(observed_sums, gaussian_parameters)
        total_sums = moment_sums + observed_sums
        log_tables = log_allowing_zero(probabilities)
        objective = log_likelihood + compute_log_score(self.tables.pseudo_counts, log_tables)
        previous_statistics = self._previous_statistics
        if previous_statistics is not None:
            previous_sums = regressions.recenter_moments(previous_statistics.moments, gaussian_parameters, centers)
            discrete_score = compute_log_score(previous_statistics.counts * self.tables.is_free_probability, log_tables)
            objective += discrete_score + regressions.compute_log_likelihood(previous_sums, gaussian_parameters)
            counts = counts + previous_statistics.counts
            total_sums = total_sums + previous_sums
        moments = RegressionMoments(total_sums, gaussian_parameters, centers)
        statistics = NetworkStatistics(counts, moments, self.initializer.continuous_summary)
        return Iterate(objective, log_likelihood, EMState(parameters, statistics))

    def _recenter_observed_statistics(self, parameters: NetworkParameters) -> NetworkStatistics:
        """Return the statistics of the complete cases and of previous fits, with residuals from `parameters`."""
        counts, moments, _ = self.observed_statistics
        state: EMState = self._build_iterate(parameters, 0, counts, 0.0, moments).state
        return state.statistics

    @cached_property
    def _least_squares_fit(self) -> NetworkParameters:
        moments = self.observed_statistics.moments
        parameters = NetworkParameters(self.tables.probabilities, moments.gaussian_parameters, moments.centers)
        parameters = self.run_m_step(self._recenter_observed_statistics(parameters))
        if self._previous_statistics is not None:
            # The first solve may lose precision, if its origin is far from that of the previous statistics.
            parameters = self.run_m_step(self._recenter_observed_statistics(parameters))
        return parameters

    @cached_property
    def _complete_cell_statistics(self) -> np.ndarray:
        """The `CELL_DTYPE` statistics of the complete cases, including those of previous fits."""
        summary = self.initializer.continuous_summary
        assert summary is not None
        assert summary.ties is not None
        moments = self._recenter_observed_statistics(self._least_squares_fit).moments
        cell_statistics = self._regressions.summarize_cells(moments)
        cell_statistics["case_count"] = summary.case_counts
        cell_statistics["tie_count"] = summary.ties[1::2]
        return cell_statistics

    @cached_property
    def _case_totals(self) -> tuple[Floats, float]:
        """Each Gaussian conditional's number of cases that lack only latent variables, and the mean case weight."""
        graph = self.tables.gaussian_graph
        case_weight = self.data.summary.total_weight / self.data.summary.total_case_count
        entry_counts = self.data.sum(
            _count_cases,
            graph,
            self.initializer.is_latent,
            operations_per_row=graph.factors.size,
            result_size=graph.log_tables.size,
        )
        case_counts = entry_counts[self._regressions.starts]
        if self._previous_statistics is not None:
            case_counts += self._regressions.get_total_weights(self._previous_statistics.moments.sums) / case_weight
        return np.add.reduceat(case_counts, self.tables.cell_starts[:-1]), case_weight

    @cached_property
    def _is_leaf(self) -> Flags:
        """The variables without children whose missing values are skipped. EM's steps change, but not its optima.

        That keeps a plate's chains intact, and keeps imputed values out of the statistics for the Gaussians' prior.
        """
        tables = self.tables
        degrees = np.diff(tables.discrete_graph.incidence_starts + tables.gaussian_graph.incidence_starts)
        is_skippable = (self._augmented_data.value_indices >= 0) | (tables.model.plate_layout is not None)
        return (degrees == 1) & is_skippable  # type: ignore[no-any-return]

    @cached_property
    def _engine(self) -> DiscreteEStep:
        """The E-step of a discrete network, by the backend that the settings name."""
        form = to_array_form(self.tables.discrete_graph)
        form = form._replace(children=form.scope_variables[form.scope_starts[1:] - 1])
        return DiscreteEStep(form, self._augmented_data, self._settings, self._is_leaf)

    @cached_property
    def _hybrid_plan(self) -> HybridEStep:
        """The E-step for the factors with missing values, in a network that has continuous variables."""
        tables = self.tables
        if self._settings.backend is not None:
            raise Unsupported(
                f"backend={self._settings.backend!r} cannot compute the E-step of a network with continuous variables, "
                "which needs expected moments as well as counts. Omit backend."
            )
        return HybridEStep(
            tables.discrete_graph, tables.gaussian_graph, self._regressions, self._is_leaf, self._augmented_data
        )


def _add_auxiliary_variables(data: ShardedData, tables: TiedTables) -> ShardedData:
    """Return the rows with a column of missing values for each auxiliary variable."""
    auxiliary_count = tables.discrete_graph.sizes.size - data.value_indices.size
    if not auxiliary_count:
        return data
    value_indices = np.append(data.value_indices, np.full(auxiliary_count, -1))
    return data.derive(_append_missing_columns, value_indices, value_indices=value_indices)


def _append_missing_columns(rows: TrainingData, value_indices: Indices) -> TrainingData:
    codes = np.pad(rows.codes, ((0, value_indices.size - len(rows.codes)), (0, 0)), constant_values=-1)
    return rows._replace(codes=codes, value_indices=value_indices)


def _has_observed_child_of_missing_value(data: ShardedData, tables: TiedTables) -> bool:
    is_incomplete = data.summary.is_incomplete
    is_hidden = data.summary.is_hidden
    if not is_incomplete.any():
        return False
    parent_groups = []
    child_groups = []
    for graph in (tables.gaussian_graph, tables.discrete_graph):
        parents = graph.slot_variables
        children = parents[graph.factors["scope_stop"] - 1][compute_slot_factors(graph)]
        is_candidate = is_incomplete[parents] & ~is_hidden[children] & (parents != children)
        if np.any(is_candidate & (is_hidden[parents] | ~is_incomplete[children])):
            return True
        parent_groups.append(parents[is_candidate])
        child_groups.append(children[is_candidate])
    parents = np.concatenate(parent_groups)
    children = np.concatenate(child_groups)
    return bool(parents.size) and any(data.shards.map(_has_observed_child, parents, children))


def _has_observed_child(rows: TrainingData, parents: Indices, children: Indices) -> bool:
    """Return whether, on one of these edges, some row has a missing parent and an observed child."""
    rows_per_batch = max(_VALUES_PER_BATCH // parents.size, 1)
    for row_start in range(0, rows.weights.size, rows_per_batch):
        codes = rows.codes[:, row_start : row_start + rows_per_batch]
        if np.any((codes[parents] < 0) & (codes[children] >= 0)):
            return True
    return False


def _count_cases(rows: TrainingData, graph: GraphArrays, is_latent: Flags) -> Floats:
    """Count the cases of each entry of `graph`, as if each latent variable were observed in its first state."""
    codes = rows.codes.copy()
    codes[is_latent] = 0
    return count_block_entries(graph, codes, rows.case_counts)


def _are_rows_possible(
    tables: TiedTables, settings: FitSettings, parameters: NetworkParameters, rows: TrainingData
) -> bool:
    steps = EMSteps(tables, ShardedData.from_rows(rows, settings.options), settings)
    if steps.needs_em:
        return steps.is_possible(steps.run_e_step(parameters).log_likelihood)
    log_tables = log_allowing_zero(parameters.probabilities)
    return compute_log_score(steps.observed_statistics.counts, log_tables) > -math.inf


def add_log_prior(iterate: Iterate, prior: GaussianPrior | None) -> Iterate:
    """Return `iterate` with the log density of `prior` added to its objective."""
    if prior is None:
        return iterate
    log_density = prior.compute_log_density(iterate.state.parameters.gaussian_parameters)
    return iterate._replace(objective=iterate.objective + log_density)
