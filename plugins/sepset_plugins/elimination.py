"""The `elimination` backend: variable elimination with a new plan for each query, on the pruned model."""

from typing import Any

import sepset as ss
from sepset import toolkit
from sepset.plugin import Assessment, Declined, Deferred, Options, hookimpl

_PLANNING_OPERATIONS = 1.2e5  # the fixed overhead in Python
_PLANNING_OPERATIONS_PER_VARIABLE = 100


class EliminationBackend:
    """Exact. Prunes the model and slices it by the evidence, then answers one query."""

    name = "elimination"
    options = ("seed",)

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Return a lower bound on the cost of `query`, and defer planning until it is needed."""
        if toolkit.get_output_spec(query) is None:
            return Declined(f"it does not support the query {type(query).__name__}")
        planning_operations = _PLANNING_OPERATIONS + _PLANNING_OPERATIONS_PER_VARIABLE * len(model.domain)

        def compute_cost() -> Assessment:
            refusal = toolkit.check_planning_feasibility(model, query, options)
            if refusal:
                return refusal
            # Other evidence may cost far more. That matters under a time limit, or if approximation is allowed.
            any_evidence = options.backend is not None or not (options.approximate or options.get("time_limit"))
            return EliminationSolver(model, options).get_planner(query).assess_cost(planning_operations, any_evidence)

        return Deferred(planning_operations + toolkit.estimate_min_planning_operations(model, query), compute_cost)

    def prepare(self, model: ss.Model, options: Options) -> EliminationSolver:
        """Return the solver for `model`."""
        return EliminationSolver(model, options)


class EliminationSolver:
    """Answers each query with the planner for its targets and evidence."""

    def __init__(self, model: ss.Model, options: Options) -> None:
        self._model = model
        self._options = options

    def get_planner(self, query: ss.queries.Query[Any]) -> toolkit.Planner:
        """Return the planner of the smallest model that suffices for `query`."""
        output_spec = toolkit.get_output_spec(query)
        assert output_spec is not None
        if isinstance(query, ss.queries.RowQuery):
            return toolkit.get_frame_planner(self._model, query, output_spec, self._options)
        if toolkit.get_query_variables(query, output_spec) is None and not query.evidence.observed:
            # Nothing can be pruned, so the plan of the junction tree is shared.
            return toolkit.get_general_planner(self._model, output_spec, self._options)
        return toolkit.get_query_planner(self._model, query, output_spec, self._options)

    def answer(self, query: ss.queries.Query[Any]) -> Any:
        """Return the unlabeled value of `query`."""
        return self.get_planner(query).answer(query)


@hookimpl
def sepset_backends() -> list[EliminationBackend]:
    """Register the `elimination` backend."""
    return [EliminationBackend()]
