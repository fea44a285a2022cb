"""The `ancestral` sampler: forward sampling of a Bayesian network, with likelihood weighting under evidence."""

from collections.abc import Sequence
from typing import Any

import sepset as ss
from sepset import toolkit
from sepset.plugin import Assessment, Cost, Declined, Deferred, Drawer, Draws, Options, hookimpl

_OPERATIONS_PER_VARIABLE = 2  # in one draw
_BYTES_PER_VARIABLE = 400  # for its step, and for its states in a block of draws
_BYTES_PER_TABLE_ENTRY = 8.0


class AncestralSampler:
    """Draws each variable given its parents. Exact without evidence; with it, likelihood weighting."""

    name = "ancestral"
    has_chains = False

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Return the cost of one draw. Unless this sampler is named, it only accepts queries for exact draws."""
        is_exact = isinstance(query, ss.queries.Sample) and not query.evidence.observed
        if options.backend is None and not is_exact:
            if isinstance(query, ss.queries.Sample) and isinstance(model, ss.BayesianNetwork):
                return Deferred(
                    toolkit.FALLBACK_THRESHOLD_OPERATIONS, lambda: _assess_posterior_sampling(model, query, options)
                )
            return toolkit.BACKEND_NOT_NAMED
        if not isinstance(model, ss.BayesianNetwork):
            return Declined("it needs a Bayesian network")
        if isinstance(query, ss.queries.Trace):
            return Declined("its draws are independent, so it has no chains")
        refusal = toolkit.check_lowering_memory(model, options)
        if refusal is not None:
            return refusal
        variable_count = len(model.domain)
        form = model.arrays
        # Each member of a plate gets a copy of the shared table.
        entry_count = form.log_tables.size if model.plate_layout is None else form.cell_starts()[-1]
        memory_bytes = _BYTES_PER_TABLE_ENTRY * entry_count + _BYTES_PER_VARIABLE * variable_count
        return Cost(_OPERATIONS_PER_VARIABLE * variable_count, memory_bytes, is_exact)

    def prepare(self, model: ss.Model, options: Options) -> NetworkSampleGenerator:
        """Return the drawer for `model`."""
        return NetworkSampleGenerator(model, options)


def _assess_posterior_sampling(model: ss.Model, query: Any, options: Options) -> Assessment:
    """Return the cost of drawing the ancestors of the evidence by exact inference, and the rest by forward sampling."""
    from sepset_plugins.ancestral.forward import build_ancestor_query  # loads the kernels

    refusal = toolkit.check_lowering_memory(model, options)
    if refusal is not None:
        return refusal
    ancestor_query = build_ancestor_query(model.arrays, query.evidence, query.count)
    if set(ancestor_query.targets).issuperset(query.targets or range(len(model.domain))):
        return Declined("every requested variable is observed or an ancestor of the evidence")
    cost = toolkit.SubquerySolver(model, options).estimate_cost(ancestor_query)
    if not isinstance(cost, Cost) or not cost.exact:
        return Declined("the treewidth of the ancestors of the evidence is too high", too_costly=True)
    operations = toolkit.FALLBACK_THRESHOLD_OPERATIONS + cost.operations
    return Cost(operations, cost.memory + _BYTES_PER_VARIABLE * len(model.domain), exact=True)


class NetworkSampleGenerator:
    """The drawer for a full Bayesian network, which builds a specialized drawer for each query."""

    def __init__(self, model: ss.Model, options: Options) -> None:
        self._model = model
        self._options = options

    def focus(self, evidence: toolkit.Evidence, targets: Sequence[int] | None) -> Drawer:
        """Return the drawer for `targets` under `evidence`. Its draws are exact unless this sampler was named."""
        from sepset_plugins.ancestral.forward import (
            ForwardSampleGenerator,
            PosteriorSampleGenerator,
        )  # loads the kernels

        if self._options.backend is None and evidence.observed:
            return PosteriorSampleGenerator(toolkit.SubquerySolver(self._model, self._options), evidence, targets)
        return ForwardSampleGenerator(self._model.arrays, evidence, targets, self._options.memory_limit)

    def draw(self, evidence: toolkit.Evidence, count: int, seed: int) -> Draws:
        """Return `count` draws of all variables."""
        return self.focus(evidence, None).draw(evidence, count, seed)


@hookimpl
def sepset_samplers() -> list[AncestralSampler]:
    """Register the `ancestral` sampler."""
    return [AncestralSampler()]
