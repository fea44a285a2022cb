"""Maximum-likelihood fits for undirected models, chain graphs and all conditional fits."""

from dataclasses import replace

import numpy as np

from sepset import ChainGraph, Model
from sepset.plugin import FitInfo, FitSettings, TrainingData
from sepset.toolkit import (
    CONVERGENCE_WINDOW_ITERATIONS,
    CountStatistics,
    DiscreteEStep,
    OptimizationRun,
    ShardedData,
    compute_log_score,
    create_expectation_engine,
    estimate_pseudo_likelihood_operations,
    get_code_dtype,
    require_statistics_sizes,
    select_best_run,
    to_array_form,
)
from sepset_kernels.jit import Flags, Floats
from sepset_plugins.gradient_fit.chain_graph_parameterization import ChainGraphParameterization
from sepset_plugins.gradient_fit.objective import GradientFit, TableObjective
from sepset_plugins.gradient_fit.parameterization import Parameterization, parameterize_model
from sepset_plugins.gradient_fit.stochastic_gradient import StochasticGradientOptimizer

# By default the exact likelihood is used if one pass is within either of these limits.
_AFFORDABLE_PASS_OPERATIONS = 3e8  # about a third of a second
_MAX_COST_RATIO_TO_PSEUDO_LIKELIHOOD = 50


def maximize_likelihood(model: Model, data: ShardedData, settings: FitSettings) -> tuple[Model, FitInfo]:
    """Fit a chain graph or an undirected model, or raise `TooCostly` if a pass over the rows is not affordable."""
    data = data.persist()
    is_normalized = isinstance(model, ChainGraph)
    parameterization: Parameterization
    if isinstance(model, ChainGraph):
        parameterization = ChainGraphParameterization(model, data, settings)
    else:
        parameterization = parameterize_model(model, settings)
    gradient_fit = GradientFit(parameterization, data, settings)
    max_operations = None
    can_fall_back = not (is_normalized or settings.method or settings.previous_fit or settings.backend)
    if can_fall_back:
        pseudo_operations = estimate_pseudo_likelihood_operations(
            parameterization.graph, gradient_fit.is_given, data.summary.row_count
        )
        max_operations = max(_AFFORDABLE_PASS_OPERATIONS, _MAX_COST_RATIO_TO_PSEUDO_LIKELIHOOD * pseudo_operations)
    parameters, info = _Likelihood(gradient_fit, is_normalized, max_operations).fit_parameters()
    return parameterization.build_model(parameters), info


def _hide_other_variables(rows: TrainingData, is_given: Flags) -> TrainingData:
    return rows._replace(codes=np.where(is_given[:, None], rows.codes, rows.codes.dtype.type(-1)))


class _Likelihood:
    """The log-likelihood: log Z with each row as evidence, minus log Z with only its conditioning variables."""

    def __init__(self, gradient_fit: GradientFit, is_normalized: bool, max_operations: float | None) -> None:
        self._gradient_fit = gradient_fit
        data = gradient_fit.data
        parameterization = gradient_fit.parameterization
        graph = parameterization.graph
        settings = gradient_fit.settings
        form = to_array_form(graph)
        previous_fit = settings.previous_fit
        if previous_fit is None:
            self._previous_statistics = CountStatistics(np.zeros(graph.log_tables.size), 0.0)
        else:
            self._previous_statistics = previous_fit.statistics
        require_statistics_sizes(self._previous_statistics, CountStatistics, graph.log_tables.size)
        self._total_weight = data.summary.total_weight + self._previous_statistics.total_weight

        model_data = None
        if gradient_fit.is_given.any():
            model_data = data.derive(_hide_other_variables, gradient_fit.is_given)
        elif not is_normalized:
            codes = np.full((form.sizes.size, 1), -1, get_code_dtype(form.sizes))
            empty_row = TrainingData.from_codes(codes, np.array([self._total_weight]))
            model_data = ShardedData.from_rows(empty_row, settings.options)
        self._model_engine = None
        if model_data is not None:
            self._model_engine = DiscreteEStep(form, model_data, settings, max_operations=max_operations)
        self._data_engine = DiscreteEStep(form, data, settings, max_operations=max_operations)

        def score_rows(rows: TrainingData, log_tables: Floats) -> float:
            return create_expectation_engine(form, rows.codes, rows.weights, settings).compute_counts(log_tables)[0]

        initial_log_tables = parameterization.compute_log_tables(parameterization.get_default_parameters())
        total_score, self._initial_counts = self._data_engine.compute_counts(initial_log_tables)
        gradient_fit.require_possible_rows(total_score, score_rows)
        if self._model_engine is not None and settings.backend is None:
            # Rows are planned on first use, and any may raise `TooCostly`.
            self._model_engine.compute_counts(initial_log_tables)

    def fit_parameters(self) -> tuple[Floats, FitInfo]:
        """Maximize the penalized likelihood from each start, and return the best parameters and their report."""
        gradient_fit = self._gradient_fit
        data = gradient_fit.data
        previous_counts = self._previous_statistics.counts
        initial_counts = self._initial_counts + previous_counts
        operations = self._data_engine.operations
        is_exact = self._data_engine.exact and gradient_fit.parameterization.is_exact
        if self._model_engine is not None:
            is_exact &= self._model_engine.exact
            operations += self._model_engine.operations
        objective = TableObjective(self._evaluate_tables, operations)
        objective_scale = data.summary.observed_weight * self._total_weight / data.summary.total_weight

        def start_run(start: Floats) -> OptimizationRun:
            preconditioner = gradient_fit.build_preconditioner(initial_counts)
            if not is_exact:
                optimizer = StochasticGradientOptimizer(gradient_fit, objective, preconditioner)
                return optimizer.start_run(start, objective_scale)
            iterates = gradient_fit.generate_iterates(objective, start, preconditioner)
            return OptimizationRun(iterates, CONVERGENCE_WINDOW_ITERATIONS, objective_scale, gradient_fit.options)

        runs = map(start_run, gradient_fit.generate_starts())
        parameters, info = select_best_run(runs, "likelihood", gradient_fit.settings.has_initial_parameters)
        if gradient_fit.is_given.any():
            return parameters, info
        _, counts = self._data_engine.compute_counts(gradient_fit.parameterization.compute_log_tables(parameters))
        return parameters, replace(info, statistics=CountStatistics(counts + previous_counts, self._total_weight))

    def _evaluate_tables(self, log_tables: Floats) -> tuple[float, float, Floats]:
        """Return the log-likelihood of all fits' rows, that of the new rows alone, and the gradient of the former."""
        data_score, data_counts = self._data_engine.compute_counts(log_tables)
        log_partition = 0.0
        model_counts: Floats | float = 0.0
        if self._model_engine is not None:
            log_partition, model_counts = self._model_engine.compute_counts(log_tables)
        previous_counts, previous_weight = self._previous_statistics
        log_likelihood = data_score - log_partition * (1 - previous_weight / self._total_weight)
        objective = data_score + compute_log_score(previous_counts, log_tables) - log_partition
        return objective, log_likelihood, data_counts + previous_counts - model_counts
