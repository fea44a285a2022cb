"""The `trws` backend: sequential tree-reweighted message passing (TRW-S), for factors of any arity."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Assessment, Cost, Options, Solver, hookimpl

if TYPE_CHECKING:
    from sepset_plugins.trws.banded import BandedTRWS
    from sepset_plugins.trws.factor_graph import FactorGraphTRWS

_MAX_ITERATIONS = 2000
_MIN_BANDED_VARIABLES = 1000
_WINDOW_ITERATIONS = 20  # between convergence tests, and at most between decodings
_MIN_GAP_REDUCTION = 0.002  # the fraction of the duality gap that the bound must close in one window


class TRWS:
    """Approximate. The MPE by message passing, with a bound on the best score that often proves it."""

    name = "trws"
    options = ("seed", "iterations", "time_limit")

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Estimate the cost of an MPE query."""
        if options.backend is not None and type(query) is ss.queries.MPE and _is_banded(model):
            memory = 8.0 * (model.weights.size + len(model.domain)) * (len(model.pair_energy) + 10)
            return Cost(20 * memory, memory, exact=False, any_evidence=True)
        return toolkit.assess_approximate_backend(model, query, options, (ss.queries.MPE,), 100, 40)

    def prepare(self, model: ss.Model, options: Options) -> Solver:
        """Return the banded solver if it applies to `model`, and otherwise the solver on factor graphs."""
        if _is_banded(model):
            return _BandedSolver(model, options)
        return toolkit.GraphSolver(model, options, _solve_factor_graph)


def _is_banded(model: ss.Model) -> TypeGuard[ss.PairwiseMRF]:
    """Return whether `model` is a large pairwise model with one finite table and non-negative weights.

    A small model or a forest gets better results as a factor graph, whose solver merges assignments and chooses the
    order of the variables.
    """
    if not isinstance(model, ss.PairwiseMRF) or not _MIN_BANDED_VARIABLES <= len(model.domain) <= model.weights.size:
        return False
    return bool(model.pair_energy.ndim == 2 and model.pair_energy.max() < math.inf and model.weights.min() >= 0)


class _BandedSolver(NamedTuple):
    """Answers MPE queries directly on the arrays of a `PairwiseMRF`."""

    model: ss.PairwiseMRF
    options: Options

    def answer(self, query: ss.queries.MPE) -> Answer:
        """Return the best assignment found, with bounds on the optimal score."""
        from sepset_plugins.trws.banded import BandedTRWS

        with self.options.budget().allocate_fraction(), toolkit.ThreadPool(self.options.threads, 1) as pool:
            return _run_trws(BandedTRWS(self.model, query.evidence, pool), query, self.options)


def _solve_factor_graph(model: ss.Model, graph: toolkit.FactorGraph, query: ss.queries.MPE, options: Options) -> Answer:
    """Run TRW-S on a general factor graph."""
    from sepset_plugins.trws.factor_graph import FactorGraphTRWS

    with toolkit.ThreadPool(options.threads, 1) as pool:
        return _run_trws(FactorGraphTRWS(graph, pool, options), query, options)


def _run_trws(state: FactorGraphTRWS | BandedTRWS, query: Any, options: Options) -> Answer:
    """Alternate forward and backward sweeps until the best assignment is proved optimal or the bound stalls."""
    previous_bound = math.inf
    next_decoding = 0
    for iteration in toolkit.iterate_sweeps(options, lambda: state.operations, _MAX_ITERATIONS):
        forward_bound = state.run_sweep(1) if iteration else math.inf
        backward_bound = state.run_sweep(-1, is_first=iteration == 0)
        state.upper_bound = min(state.upper_bound, forward_bound, backward_bound)
        if state.upper_bound == -math.inf:
            return toolkit.answer_impossible_evidence(query)
        is_decoded = iteration >= next_decoding
        if is_decoded:
            state.decode_candidate()
            next_decoding = iteration + min(iteration // 2 + 1, _WINDOW_ITERATIONS)
        if iteration % _WINDOW_ITERATIONS == 0:
            duality_gap = min(state.upper_bound - state.score, abs(state.upper_bound) + 1)
            has_stalled = previous_bound - state.upper_bound < _MIN_GAP_REDUCTION * duality_gap
            if has_stalled and not options.get("iterations"):
                break
            previous_bound = state.upper_bound
        if state.is_optimal:
            return state.to_answer(options.budget())
    if not is_decoded:
        state.decode_candidate()
    return state.to_answer(options.budget())


@hookimpl
def sepset_backends() -> list[TRWS]:
    """Register the `trws` backend."""
    return [TRWS()]
