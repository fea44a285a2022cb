"""The `portfolio` backend, which `approximate=True` uses: it runs the other backends and combines their results."""

from importlib import import_module
from typing import Any

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Assessment, Cost, Declined, Options, hookimpl
from sepset_plugins.portfolio.size_thresholds import estimate_graph_method_bytes, is_large_pairwise

# The module and the function for each query type. They are imported on first use, because they load the kernels.
_QUERY_HANDLERS = {
    ss.queries.Marginals: ("components", "estimate_by_components"),
    ss.queries.Joint: ("components", "estimate_by_components"),
    ss.queries.ExpectedCounts: ("components", "estimate_by_components"),
    ss.queries.LogPartition: ("components", "estimate_by_components"),
    ss.queries.Sample: ("components", "estimate_by_components"),
    ss.queries.Trace: ("sum_queries", "draw_rows"),
    ss.queries.MPE: ("max_queries", "find_mpe"),
    ss.queries.Top: ("ranking", "find_top_assignments"),
    ss.queries.MarginalMAP: ("marginal_map", "find_marginal_map"),
}
_TYPICAL_OPERATIONS = 1e8  # the cost that it reports if there is no time limit


class PortfolioBackend:
    """Approximate. Tries the other backends on a query, and gives the time to those that do best."""

    name = "portfolio"
    options = ("seed", "time_limit", "tolerance")

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Return the cost of `query` if approximate answers are allowed."""
        if not options.approximate:
            return toolkit.APPROXIMATION_NOT_REQUESTED
        if type(query) not in _QUERY_HANDLERS:
            return Declined(f"it does not support the query type {type(query).__name__}")
        # Graph cuts need no factor graph, and check their memory themselves.
        memory_bytes = 0.0
        if type(query) is not ss.queries.MPE or not is_large_pairwise(model):
            refusal = toolkit.check_lowering_memory(model, options)
            if refusal is not None:
                return refusal
            memory_bytes = estimate_graph_method_bytes(model)
        return Cost(0 if options.get("time_limit") else _TYPICAL_OPERATIONS, memory_bytes, exact=False)

    def prepare(self, model: ss.Model, options: Options) -> PortfolioSolver:
        """Return the solver for `model`."""
        return PortfolioSolver(model, options)


class PortfolioSolver:
    """A solver that dispatches each query to the strategy for its type."""

    def __init__(self, model: ss.Model, options: Options) -> None:
        self._model = model
        self._options = options

    def answer(self, query: ss.queries.Query[Any]) -> Answer:
        """Answer a validated query within the remaining budget."""
        module_name, function_name = _QUERY_HANDLERS[type(query)]
        handler = getattr(import_module(f"{__name__}.{module_name}"), function_name)
        with self._options.budget().allocate_fraction():
            return handler(self._model, query, self._options)  # type: ignore[no-any-return]


@hookimpl
def sepset_backends() -> list[PortfolioBackend]:
    """Register the `portfolio` backend."""
    return [PortfolioBackend()]
