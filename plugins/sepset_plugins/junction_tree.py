"""The `junction-tree` backend: one plan of the whole model for each type of query, reused for all evidence."""

from typing import Any

import sepset as ss
from sepset import toolkit
from sepset.plugin import Assessment, Declined, Deferred, Options, hookimpl

_OPERATIONS_PER_VARIABLE = 600  # to run the smallest steps, plus a fraction of the cost of planning them


class JunctionTreeBackend:
    """Exact. Compiles the whole model once, then gives all marginals in two passes for any evidence."""

    name = "junction-tree"
    options = ("seed",)

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Return a lower bound on the cost of `query`, and defer planning until it is needed."""
        output_spec = toolkit.get_output_spec(query)
        if output_spec is None:
            return Declined(f"it does not support the query {type(query).__name__}")

        def compute_cost() -> Assessment:
            refusal = toolkit.check_planning_feasibility(model, query, options)
            if refusal:
                return refusal
            return JunctionTreeSolver(model, options).get_planner(query).assess_cost()

        min_operations = toolkit.estimate_min_planning_operations(model, query)
        # A higher bound avoids compiling a large network for a query that pruning may make small.
        if model.normalized and toolkit.get_query_variables(query, output_spec) is not None:
            table_operations = 0 if min_operations else 2 * model.arrays.log_tables.size
            min_operations += _OPERATIONS_PER_VARIABLE * len(model.domain) + table_operations
        return Deferred(min_operations, compute_cost)

    def prepare(self, model: ss.Model, options: Options) -> JunctionTreeSolver:
        """Return the solver for `model`."""
        return JunctionTreeSolver(model, options)


class JunctionTreeSolver:
    """Answers each query with a planner that does not depend on the evidence."""

    def __init__(self, model: ss.Model, options: Options) -> None:
        self._model = model
        self._options = options

    def get_planner(self, query: ss.queries.Query[Any]) -> toolkit.Planner:
        """Return the planner for the type of `query`, or for the columns of its frame."""
        output_spec = toolkit.get_output_spec(query)
        assert output_spec is not None
        if isinstance(query, ss.queries.RowQuery):
            return toolkit.get_frame_planner(self._model, query, output_spec, self._options)
        return toolkit.get_general_planner(self._model, output_spec, self._options)

    def answer(self, query: ss.queries.Query[Any]) -> Any:
        """Return the unlabeled value of `query`."""
        return self.get_planner(query).answer(query)


@hookimpl
def sepset_backends() -> list[JunctionTreeBackend]:
    """Register the `junction-tree` backend."""
    return [JunctionTreeBackend()]
