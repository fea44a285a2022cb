"""The `graph-cut` backend: an exact minimum cut for two labels, and expansion or swap moves for more."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

import sepset as ss
from sepset.plugin import Assessment, Declined, Deferred, Options, hookimpl

if TYPE_CHECKING:
    from sepset_plugins.graph_cut.solver import GraphCutSolver

_SETUP_OPERATIONS = 1e5
_OPERATIONS_PER_VARIABLE = 100
_CONVERSION_OPERATIONS = 2e6  # to convert another model to a `PairwiseMRF`
_CONVERSION_OPERATIONS_PER_VARIABLE = 2000
_MIN_CHAIN_VARIABLES = 10_000  # above this, the flow along a chain is too slow
_MAX_CHAIN_EDGES_PER_VARIABLE = 1.9  # a square grid has nearly 2


class GraphCut:
    """The MPE of pairwise energies: exact for two labels that prefer to agree, and by large moves for more."""

    name = "graph-cut"
    options = ("iterations", "time_limit", "moves", "start")

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Estimate the cost of an MPE query. Unless the backend was named, the submodularity check is deferred."""
        if type(query) is not ss.queries.MPE:
            return Declined("it only answers MPE")
        min_operations = _SETUP_OPERATIONS + _OPERATIONS_PER_VARIABLE * len(model.domain)
        if not isinstance(model, ss.PairwiseMRF) or _is_long_chain(model):
            min_operations += _CONVERSION_OPERATIONS + _CONVERSION_OPERATIONS_PER_VARIABLE * len(model.domain)

        def assess_energy() -> Assessment:
            rejection = _check_structure(model, options)
            if rejection is not None:
                return rejection
            return self.prepare(model, options).assess_query(query, min_operations)

        return Deferred(min_operations, assess_energy) if options.backend is None else assess_energy()

    def prepare(self, model: ss.Model, options: Options) -> GraphCutSolver:
        """Return the solver for `model`."""
        from sepset_plugins.graph_cut.solver import GraphCutSolver

        return GraphCutSolver(model, options)


def _is_long_chain(model: ss.PairwiseMRF) -> bool:
    """Return whether the graph is large and sparse. Flow along a chain can take quadratic time, unlike elimination."""
    variable_count = len(model.domain)
    return variable_count > _MIN_CHAIN_VARIABLES and model.weights.size < _MAX_CHAIN_EDGES_PER_VARIABLE * variable_count


def _check_structure(model: ss.Model, options: Options) -> Declined | None:
    """Return a reason to decline that can be found without loading a kernel, or None."""
    is_pairwise = isinstance(model, ss.PairwiseMRF)
    label_count = model.unary_energy.shape[1] if isinstance(model, ss.PairwiseMRF) else model.domain.sizes.max()
    if label_count > 2 and options.backend is None:
        return Declined("for more than two labels it is approximate, and answers by name or through portfolio")
    if not is_pairwise and np.diff(model.arrays.scope_starts).max(initial=0) > 2:
        return Declined("a factor has more than two variables")
    return None


@hookimpl
def sepset_backends() -> list[GraphCut]:
    """Register the `graph-cut` backend."""
    return [GraphCut()]
