"""The `gibbs` backend: MCMC for posteriors, annealed importance sampling for log Z, and annealing for the MPE."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Assessment, Chains, Options, hookimpl

if TYPE_CHECKING:
    from sepset_plugins.gibbs.annealed_importance import AnnealedImportanceSampleGenerator

_BOOLEAN_OPTIONS = ("blocks", "tempering")
_CHAINS_PER_SET = 8  # one in each SIMD lane
_DEFAULT_CHAIN_COUNT = 32
_MAX_CHAIN_COUNT = 4096
_TYPICAL_SWEEP_COUNT = 1e4
_ANNEALING_BYTES_PER_STATE = 100
_CHAIN_BYTES_PER_STATE = 500  # for the running sums of the default number of chains


class GibbsBackend:
    """Approximate. Markov chains on any model, with blocks and tempering where single sites get stuck."""

    name = "gibbs"
    sampling = True
    options = ("seed", "samples", "iterations", "time_limit", "tolerance", "chains", *_BOOLEAN_OPTIONS)

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Validate the options, and return the cost of `query` if this backend is named."""
        for name in _BOOLEAN_OPTIONS:
            if not isinstance(options.get(name, True), bool | np.bool_):
                raise ss.InvalidArgument(f"{name} must be True, False or None, but got {options.get(name)!r}.")
        chain_count = options.get("chains", _DEFAULT_CHAIN_COUNT)
        if chain_count not in range(_CHAINS_PER_SET, _MAX_CHAIN_COUNT + 1, _CHAINS_PER_SET):
            raise ss.InvalidArgument(
                f"chains must be a multiple of {_CHAINS_PER_SET}, up to {_MAX_CHAIN_COUNT:,}, but got {chain_count!r}."
            )
        if options.backend is None:
            return toolkit.BACKEND_NOT_NAMED
        query_types = (*toolkit.SamplingSolver.query_types, ss.queries.MPE)
        if isinstance(query, ss.queries.MPE | ss.queries.LogPartition):
            bytes_per_state = _ANNEALING_BYTES_PER_STATE
        else:
            bytes_per_state = _CHAIN_BYTES_PER_STATE * max(chain_count / _DEFAULT_CHAIN_COUNT, 1)
        return toolkit.assess_approximate_backend(
            model, query, options, query_types, _TYPICAL_SWEEP_COUNT, bytes_per_state
        )

    def prepare(self, model: ss.Model, options: Options) -> toolkit.GraphSolver:
        """Return the solver for `model`."""
        return toolkit.GraphSolver(model, options, _solve_query)


def _solve_query(model: ss.Model, graph: toolkit.FactorGraph, query: Any, options: Options) -> Answer:
    """Answer an `MPE` query by simulated annealing, and any other by sampling."""
    with toolkit.ThreadPool(options.threads, 1) as pool:
        context = toolkit.MCMCContext(graph, options.memory_limit, pool)
        if not isinstance(query, ss.queries.MPE):
            return toolkit.SamplingSolver(model, _GibbsSampleGenerator(context, options), options).answer(query)
        incumbent = toolkit.Incumbent(context)
        toolkit.LocalSearch(incumbent, options, use_neighborhoods=False).improve_incumbent()
        return incumbent.to_answer(options.budget())


class _GibbsSampleGenerator:
    """A source of Markov chains, and of independent weighted draws for log Z, on a graph that has its evidence."""

    def __init__(self, context: toolkit.MCMCContext, options: Options) -> None:
        self._context = context
        self._options = options

    def start(self, evidence: toolkit.Evidence, seed: int) -> Iterator[Sequence[Chains]]:
        """Return an iterator over sets of chains with increasingly strong moves."""
        from sepset_plugins.gibbs.chains import generate_chain_sets  # loads the kernels

        return generate_chain_sets(self._context, self._options, seed)

    def focus(self, evidence: toolkit.Evidence, targets: Sequence[int] | None) -> AnnealedImportanceSampleGenerator:
        """Return a drawer that runs annealed importance sampling."""
        from sepset_plugins.gibbs.annealed_importance import AnnealedImportanceSampleGenerator  # loads the kernels

        return AnnealedImportanceSampleGenerator(self._context, self._options)


@hookimpl
def sepset_backends() -> list[GibbsBackend]:
    """Register the `gibbs` backend."""
    return [GibbsBackend()]
