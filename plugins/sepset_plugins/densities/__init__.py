"""The backends for networks with density conditionals: `density-factors`, and `likelihood-weighting`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import sepset as ss
from sepset import toolkit
from sepset.plugin import Assessment, Declined, Deferred, Options, hookimpl

if TYPE_CHECKING:
    from sepset_plugins.densities.solver import DensitySolver

_QUERY_TYPES = (
    ss.queries.Marginals,
    ss.queries.Joint,
    ss.queries.LogPartition,
    ss.queries.Sample,
    ss.queries.PredictProba,
    ss.queries.RowLogPartition,
)
_BYTES_PER_VARIABLE = 500.0
_OVERHEAD_OPERATIONS = 2e4  # spent in Python
_NO_DENSITIES = Declined("it needs a Bayesian network with density conditionals")


class _SolverCache(dict[str, "DensitySolver"]):
    """The solver of each backend, by name."""


class DensityFactorsBackend:
    """Exact. Turns density conditionals whose numeric parents are observed into factors over their discrete ones."""

    name = "density-factors"
    densities = True
    is_exact = True
    options: tuple[str, ...] = ("seed",)

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Return a lower bound on the cost of `query`, and defer its analysis until it is needed."""
        if not model.has_densities:
            return _NO_DENSITIES
        is_discrete_map = type(query) is ss.queries.MarginalMAP and all(
            model.domain.labels[target] for target in query.targets
        )
        if type(query) not in _QUERY_TYPES and not (self.is_exact and is_discrete_map):
            return Declined(
                "it supports only marginals, joints, densities, samples and predictions"
                + (", and the marginal MAP of discrete variables" if self.is_exact else "")
            )
        if not self.is_exact and not options.approximate:
            return toolkit.APPROXIMATION_NOT_REQUESTED
        refusal = toolkit.check_planning_memory(_BYTES_PER_VARIABLE * len(model.domain), options.memory_limit)
        if refusal:
            return refusal
        return Deferred(_OVERHEAD_OPERATIONS, lambda: self.prepare(model, options).assess_cost(query))

    def prepare(self, model: Any, options: Options) -> DensitySolver:
        """Return the solver for `model`, which is cached in `options` so that assessment and answer share its plans."""
        from sepset_plugins.densities.solver import DensitySolver

        solvers = options.cache.get_entry(_SolverCache)
        if self.name not in solvers:
            solvers.setdefault(self.name, DensitySolver(model, options, self.is_exact))
        return solvers[self.name]


class LikelihoodWeightingBackend(DensityFactorsBackend):
    """Approximate. Draws a network with density conditionals forward, and weights the draws by the evidence."""

    name = "likelihood-weighting"
    is_exact = False
    options = ("seed", "samples", "time_limit", "tolerance")


@hookimpl
def sepset_backends() -> list[DensityFactorsBackend]:
    """Register the backends for networks with density conditionals."""
    return [DensityFactorsBackend(), LikelihoodWeightingBackend()]
