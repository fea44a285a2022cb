"""Maximum pseudo-likelihood (Besag), for undirected models whose treewidth is too high for the exact likelihood."""

import math
import time
from collections import deque
from itertools import islice

import numpy as np

from sepset import Model, NotConverged
from sepset.plugin import FitInfo, FitSettings, Options, TrainingData
from sepset.toolkit import (
    CONVERGENCE_WINDOW_ITERATIONS,
    DEFAULT_TOLERANCE,
    STATIONARITY_WINDOW_ITERATIONS,
    FullConditionals,
    OptimizationRun,
    ProgressBar,
    ShardedData,
    compute_log_score,
    count_entries,
    count_observed_entries,
    estimate_pseudo_likelihood_operations,
    is_stationary,
    split_trace,
)
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.jit import Flags, Floats
from sepset_plugins.gradient_fit.objective import GradientFit, TableObjective, average_parameters
from sepset_plugins.gradient_fit.parameterization import parameterize_model

_METHOD_NAME = "pseudo-likelihood"
_DEFAULT_MAX_ROUNDS = 2000
_GIBBS_SWEEPS_PER_ROUND = 2
_MAX_GIBBS_SWEEPS_PER_ROUND = 400  # further sweeps run only while some row has probability zero
_LBFGS_STEPS_PER_ROUND = 10
_IMPUTATION_BYTES_PER_CELL = 2


def maximize_pseudo_likelihood(model: Model, data: ShardedData, settings: FitSettings) -> tuple[Model, FitInfo]:
    """Fit an undirected model, and return the new model and the report of the fit."""
    if data.summary.is_incomplete.any():
        rows = data.collect(
            "A pseudo-likelihood fit with missing values, which imputes them,", _IMPUTATION_BYTES_PER_CELL
        )
        data = ShardedData.from_rows(rows, settings.options)
    data = data.persist()
    parameterization = parameterize_model(model, settings)
    parameters, info = _fit_parameters(GradientFit(parameterization, data, settings))
    return parameterization.build_model(parameters), info


def _fit_parameters(gradient_fit: GradientFit) -> tuple[Floats, FitInfo]:
    """Return the parameters that maximize the penalized pseudo-likelihood, and the report of the fit."""
    data = gradient_fit.data
    parameterization = gradient_fit.parameterization
    graph = parameterization.graph
    options = gradient_fit.options
    is_given = gradient_fit.is_given
    start = next(gradient_fit.generate_starts())
    counts = count_entries(graph, data)

    def score_rows(rows: TrainingData, log_tables: Floats) -> float:
        return compute_log_score(count_observed_entries(graph, rows.codes, rows.weights, options.threads), log_tables)

    total_score = compute_log_score(counts, parameterization.compute_log_tables(start))
    gradient_fit.require_possible_rows(total_score, score_rows)
    operations = estimate_pseudo_likelihood_operations(graph, is_given, data.summary.row_count)
    rows = data.local_rows
    if rows is not None and data.summary.is_incomplete.any():
        return _run_stochastic_em(gradient_fit, rows, operations, start)
    shards = data.shards.prepare(_prepare_conditionals, graph, options)

    def evaluate_tables(log_tables: Floats) -> tuple[float, float, Floats]:
        value, gradient = shards.sum(_evaluate_shard, log_tables, is_given)
        return value, value, gradient

    objective = TableObjective(evaluate_tables, operations)
    iterates = gradient_fit.generate_iterates(objective, start, gradient_fit.build_preconditioner(counts))
    run = OptimizationRun(iterates, CONVERGENCE_WINDOW_ITERATIONS, data.summary.observed_weight, options)
    run.run_to_convergence()
    return run.current_iterate.state, run.build_fit_info(_METHOD_NAME)


def _prepare_conditionals(rows: TrainingData, graph: GraphArrays, options: Options) -> tuple[FullConditionals, Floats]:
    return FullConditionals(graph, rows.codes, None, options.threads), rows.weights


def _evaluate_shard(
    shard: tuple[FullConditionals, Floats], log_tables: Floats, is_given: Flags
) -> tuple[float, Floats]:
    conditionals, weights = shard
    return conditionals.compute_pseudo_likelihood(log_tables, weights, is_given)


def _run_stochastic_em(
    gradient_fit: GradientFit, rows: TrainingData, operations: float, parameters: Floats
) -> tuple[Floats, FitInfo]:
    """Alternate imputation with L-BFGS steps until stationary, and return the mean over the last rounds."""
    graph = gradient_fit.parameterization.graph
    conditionals = FullConditionals(graph, np.maximum(rows.codes, 0), rows.codes < 0, gradient_fit.options.threads)

    def evaluate_tables(log_tables: Floats) -> tuple[float, float, Floats]:
        value, gradient = conditionals.compute_pseudo_likelihood(log_tables, rows.weights, gradient_fit.is_given)
        return value, value, gradient

    objective = TableObjective(evaluate_tables, operations)
    max_rounds = gradient_fit.options.get("iterations", _DEFAULT_MAX_ROUNDS)
    deadline = gradient_fit.options.get_deadline()
    trace: list[tuple[float, float]] = []
    recent_parameters = deque[Floats](maxlen=2 * STATIONARITY_WINDOW_ITERATIONS)
    has_converged = False
    counts = _count_imputed_entries(gradient_fit, conditionals, rows.weights, parameters)
    preconditioner = gradient_fit.build_preconditioner(counts)
    tolerance = DEFAULT_TOLERANCE * gradient_fit.data.summary.observed_weight
    with ProgressBar(max_rounds) as progress:
        while not has_converged and len(trace) <= max_rounds and (not trace or time.monotonic() < deadline):
            counts = _count_imputed_entries(gradient_fit, conditionals, rows.weights, parameters)
            iterates = gradient_fit.generate_iterates(objective, parameters, preconditioner)
            *_, iterate = islice(iterates, _LBFGS_STEPS_PER_ROUND + 1)
            parameters = iterate.state
            recent_parameters.append(parameters)
            trace.append(iterate[:2])
            progress.advance(1)
            if len(trace) % STATIONARITY_WINDOW_ITERATIONS == 0 and len(trace) > 2 * STATIONARITY_WINDOW_ITERATIONS:
                scales = gradient_fit.parameterization.sum_squared_features(counts)
                has_converged = is_stationary(np.array(recent_parameters), scales, tolerance)
                recent_objectives = np.array(trace)[-2 * STATIONARITY_WINDOW_ITERATIONS :, :1]
                has_converged &= is_stationary(recent_objectives, np.ones(1), tolerance**2)
    if has_converged:
        parameters = average_parameters(np.array(recent_parameters))
    objectives, log_likelihoods = split_trace(trace)
    return parameters, FitInfo(_METHOD_NAME, has_converged, log_likelihoods, objectives, objectives[-1:])


def _count_imputed_entries(
    gradient_fit: GradientFit, conditionals: FullConditionals, weights: Floats, parameters: Floats
) -> Floats:
    """Resample the missing values until every row has nonzero probability, and return the table counts."""
    parameterization = gradient_fit.parameterization
    log_tables = parameterization.compute_log_tables(parameters)
    for _ in range(_MAX_GIBBS_SWEEPS_PER_ROUND // _GIBBS_SWEEPS_PER_ROUND):
        for _ in range(_GIBBS_SWEEPS_PER_ROUND):
            conditionals.resample_missing_values(log_tables, range(len(conditionals.codes)), gradient_fit.rng)
        counts = count_observed_entries(
            parameterization.graph, conditionals.codes, weights, gradient_fit.options.threads
        )
        if compute_log_score(counts, log_tables) > -math.inf:
            return counts
    raise NotConverged(
        f"After {_MAX_GIBBS_SWEEPS_PER_ROUND} Gibbs sweeps, the imputed values of some rows still have probability "
        "zero under the model's hard constraints. Check the rows that have missing values."
    )
