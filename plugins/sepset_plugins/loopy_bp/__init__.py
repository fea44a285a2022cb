"""The `loopy-bp` backend: belief propagation on factor graphs that may have cycles."""

from typing import Any

import sepset as ss
from sepset import toolkit
from sepset.plugin import Assessment, Options, hookimpl

_QUERY_TYPES = (
    ss.queries.Marginals,
    ss.queries.Joint,
    ss.queries.LogPartition,
    ss.queries.ExpectedCounts,
    ss.queries.MPE,
)
_TYPICAL_SWEEP_COUNT = 100
_BYTES_PER_STATE = 40  # for the beliefs and their copies


class LoopyBPBackend:
    """Approximate, and exact on trees. Belief propagation: marginals, the Bethe log Z and max-product."""

    name = "loopy-bp"
    options = ("seed", "iterations", "time_limit", "tolerance", "damping", "start")
    stacks_rows = True

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Validate `damping`, and return the cost of `query` if this backend is named."""
        toolkit.validate_damping(options)
        return toolkit.assess_approximate_backend(
            model, query, options, _QUERY_TYPES, _TYPICAL_SWEEP_COUNT, _BYTES_PER_STATE
        )

    def prepare(self, model: ss.Model, options: Options) -> toolkit.GraphSolver:
        """Return the solver for `model`."""
        from sepset_plugins.loopy_bp.schedule import solve_query  # loads the kernels

        return toolkit.GraphSolver(model, options, solve_query)


@hookimpl
def sepset_backends() -> list[LoopyBPBackend]:
    """Register the `loopy-bp` backend."""
    return [LoopyBPBackend()]
