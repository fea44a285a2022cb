"""The backends for conditional linear Gaussian networks: `gaussian`, and `gaussian-sampling` for large mixtures."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Assessment, Declined, Deferred, Options, hookimpl

if TYPE_CHECKING:
    from sepset_plugins.gaussian.solver import GaussianSolver

_SINGLE_CASE_QUERY_TYPES = (ss.queries.Marginals, ss.queries.Joint, ss.queries.LogPartition, ss.queries.Sample)
_FRAME_QUERY_TYPES = (ss.queries.PredictProba, ss.queries.RowLogPartition)
_PARTITIONING_OPERATIONS_PER_VARIABLE = 1e5  # in a network with discrete variables
_BYTES_PER_CONTINUOUS_VARIABLE = 1000.0
_BYTES_PER_DISCRETE_VARIABLE = 3000.0  # including the plan of the discrete subquery


class _SolverCache(dict[str, "GaussianSolver"]):
    """The solver of each backend, by name."""


class GaussianBackend:
    """Exact. Linear Gaussian networks, and the mixtures that discrete parents make of them."""

    name = "gaussian"
    continuous = True
    is_exact = True
    options: tuple[str, ...] = ("seed",)

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Return a lower bound on the cost of `query`, and defer planning until it is needed."""
        if not model.domain.has_continuous or not isinstance(model, ss.BayesianNetwork):
            return Declined("it needs a Bayesian network with continuous variables")
        if not self.is_exact and not options.approximate:
            return toolkit.APPROXIMATION_NOT_REQUESTED
        is_discrete_map = type(query) is ss.queries.MarginalMAP and all(
            model.domain.labels[target] for target in query.targets
        )
        is_exact_only_query = is_discrete_map or type(query) in _FRAME_QUERY_TYPES
        if type(query) not in _SINGLE_CASE_QUERY_TYPES and not (self.is_exact and is_exact_only_query):
            return Declined(
                "it supports only marginals, joints, densities, samples, and the marginal MAP of discrete variables"
            )
        refusal = toolkit.check_planning_memory(_estimate_planning_bytes(model), options.memory_limit)
        if refusal:
            return refusal
        if model.domain.sizes.any():
            min_operations = _PARTITIONING_OPERATIONS_PER_VARIABLE * len(model.domain)
        else:
            min_operations = toolkit.estimate_min_planning_operations(model)
        return Deferred(min_operations, lambda: self.prepare(model, options).assess_cost(query))

    def prepare(self, model: Any, options: Options) -> GaussianSolver:
        """Return the solver for `model`, which is cached in `options` so that assessment and answer share its plans."""
        from sepset_plugins.gaussian.solver import GaussianSolver

        solvers = options.cache.get_entry(_SolverCache)
        if self.name not in solvers:
            solvers.setdefault(self.name, GaussianSolver(model, options, self.is_exact))
        return solvers[self.name]


class GaussianSamplingBackend(GaussianBackend):
    """Approximate. Draws the switches of a vast mixture, and is exact for the rest given those."""

    name = "gaussian-sampling"
    is_exact = False
    options = ("seed", "samples", "time_limit", "tolerance")


def _estimate_planning_bytes(model: ss.Model) -> float:
    discrete_count = int(np.count_nonzero(model.domain.sizes))
    continuous_count = len(model.domain) - discrete_count
    return _BYTES_PER_CONTINUOUS_VARIABLE * continuous_count + _BYTES_PER_DISCRETE_VARIABLE * discrete_count


@hookimpl
def sepset_backends() -> list[GaussianBackend]:
    """Register the `gaussian` and `gaussian-sampling` backends."""
    return [GaussianBackend(), GaussianSamplingBackend()]
