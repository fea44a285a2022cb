"""The `mean-field` backend: the closest fully factorized distribution, and its variational lower bound on log Z."""

from typing import Any, NamedTuple

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Assessment, Options, hookimpl

_DEFAULT_TOLERANCE = 1e-6
_QUERY_TYPES = (ss.queries.Marginals, ss.queries.Joint, ss.queries.LogPartition)
_TYPICAL_SWEEP_COUNT = 100
_MAX_SWEEP_COUNT = 20_000
_BYTES_PER_STATE = 40  # for the beliefs and their copies
_OPERATIONS_PER_ENTRY = 2
_ANNEALING_TEMPERATURES = (8.0, 4.0, 2.0, 1.5, 1.0, 0.7, 0.5, 0.2, 0.0)  # one sweep each, to find a probable state
_TIE_BREAKING_BONUS = 1e-6  # added to the bound of a converged fit, and to that of the first fit


class MeanFieldBackend:
    """Approximate. Fits independent variables, which gives a lower bound on log Z."""

    name = "mean-field"
    options = ("seed", "iterations", "time_limit", "tolerance")

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Return the cost of `query` if this backend is named."""
        return toolkit.assess_approximate_backend(
            model, query, options, _QUERY_TYPES, _TYPICAL_SWEEP_COUNT, _BYTES_PER_STATE
        )

    def prepare(self, model: ss.Model, options: Options) -> toolkit.GraphSolver:
        """Return the solver for `model`."""
        return toolkit.GraphSolver(model, options, _solve_query)


class _MeanFieldFit(NamedTuple):
    """The result of coordinate ascent from one start."""

    lower_bound: float
    is_converged: bool
    log_beliefs: Any


def _solve_query(model: ss.Model, graph: toolkit.FactorGraph, query: Any, options: Options) -> Answer:
    """Answer from the better of two local optima: from uniform beliefs, and from a point mass.

    Only a point mass at a state of nonzero probability avoids all zeros, and breaks symmetry.
    """
    fit_results = []
    with toolkit.ThreadPool(options.threads, 1) as pool:
        message_state = toolkit.MessagePassingState(graph, _OPERATIONS_PER_ENTRY, pool, can_reorder=graph.is_pairwise)
        if not graph.has_zeros:
            with options.budget().allocate_fraction(0.5):
                uniform_beliefs = (1 / graph.arrays.sizes).repeat(graph.arrays.sizes)
                fit_results.append(_fit_beliefs(message_state, uniform_beliefs, options))
        fit_results.append(_fit_beliefs(message_state, _create_point_mass(graph, pool, options), options))
    best_fit = max(
        fit_results,
        key=lambda fit_result: (
            fit_result.lower_bound + _TIE_BREAKING_BONUS * (fit_result.is_converged + (fit_result is fit_results[0]))
        ),
    )
    if isinstance(query, ss.queries.LogPartition):
        return Answer(best_fit.lower_bound, lower=best_fit.lower_bound)
    return Answer(graph.to_model_marginals(np.exp(best_fit.log_beliefs), query.targets), best_fit.is_converged)


def _create_point_mass(graph: toolkit.FactorGraph, pool: toolkit.ThreadPool, options: Options) -> Any:
    """Return beliefs that are concentrated on one feasible assignment, found by a short annealing run."""
    context = toolkit.MCMCContext(graph, options.memory_limit, pool)
    budget = options.budget().allocate_fraction(0.4)
    chains = toolkit.ChainBatch(graph, np.random.default_rng(0), pool=pool)
    context.randomize_states(chains)
    for temperature in _ANNEALING_TEMPERATURES:
        if budget.is_expired:
            break
        chains.set_temperature(temperature, context.hard_penalty)
        moves = context.select_strongest_moves() if graph.has_zeros else context.site_moves
        moves.run_sweeps(chains, 1)
    best_lane = chains.compute_penalized_scores(context.hard_penalty).argmax()
    codes = context.find_possible_state(budget, chains.states[0, :, best_lane])
    beliefs = np.zeros(graph.arrays.log_unaries.size)
    beliefs[graph.arrays.state_starts[:-1] + codes] = 1
    return beliefs


def _fit_beliefs(message_state: toolkit.MessagePassingState, beliefs: Any, options: Options) -> _MeanFieldFit:
    """Update the probabilities in `beliefs` by coordinate ascent, until convergence or the end of the budget."""
    from sepset_kernels.approximate.mean_field import run_mean_field_sweeps  # loads the kernels

    def run_sweeps(direction: int, sweep_count: int, tolerance: float) -> toolkit.SweepSummary:
        return message_state.run_sweeps(
            run_mean_field_sweeps, beliefs, True, direction=direction, sweep_count=sweep_count, tolerance=tolerance
        )

    tolerance = options.get("tolerance", _DEFAULT_TOLERANCE)
    with toolkit.SweepBudget(options, _MAX_SWEEP_COUNT) as sweep_budget:
        change = sweep_budget.run_until_converged(run_sweeps, message_state.operations, tolerance)
    lower_bound = (
        message_state.graph.log_constant + message_state.run_sweeps(run_mean_field_sweeps, beliefs, False).total
    )
    return _MeanFieldFit(lower_bound, change <= tolerance, message_state.messages.beliefs.copy())


@hookimpl
def sepset_backends() -> list[MeanFieldBackend]:
    """Register the `mean-field` backend."""
    return [MeanFieldBackend()]
