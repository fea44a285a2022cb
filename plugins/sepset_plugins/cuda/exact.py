"""The planning policy of `cuda-exact`."""

from typing import Any

import sepset as ss
from sepset import toolkit
from sepset.plugin import Assessment, Cost, Declined, Deferred, Options
from sepset_plugins.cuda.device import guard_gpu_use
from sepset_plugins.cuda.runner import CudaRunner, check_state_counts

_MIN_OPERATIONS = 1e6  # a query that the CPU answers sooner is not planned for the GPU
_MIN_SPEEDUP = 3  # over one thread, which covers the translation of the plan and the CPU's other threads
_MAX_GENERAL_PLAN_RATIO = 2  # a plan for any evidence is preferred unless it is this much larger than a pruned one


def assess_query(model: ss.Model, query: Any, options: Options, is_named: bool) -> Assessment:
    """Return a lower bound on the cost of `query`. Unless `is_named`, a plan that suits the CPU is declined later."""
    if toolkit.get_output_spec(query) is None or isinstance(query, ss.queries.Sample):
        return Declined(f"it does not support the query {type(query).__name__}")
    solver = CudaExactSolver(model, options)

    def start_planning() -> Assessment:
        refusal = check_state_counts(model.domain.sizes) or toolkit.check_planning_feasibility(model, query, options)
        if refusal is not None:
            return refusal
        planner = solver.get_planner(query)
        return check_cost(planner, planner.assess_cost(any_evidence=False))

    def check_cost(planner: toolkit.Planner, assessment: Assessment) -> Assessment:
        if isinstance(assessment, Deferred):
            return Deferred(assessment.operations, lambda: check_cost(planner, assessment.assess()))
        if not isinstance(assessment, Cost) or is_named:
            return assessment
        if planner.plan.operations < _MIN_SPEEDUP * planner.runner.estimate_operations():
            return Declined("its tables are so small that the CPU is faster")
        return assessment

    return Deferred(_MIN_OPERATIONS + toolkit.estimate_min_planning_operations(model, query), start_planning)


class CudaExactSolver:
    """Answers each query with a plan for any evidence, or with one for its own evidence if that is much smaller."""

    def __init__(self, model: ss.Model, options: Options) -> None:
        self._model = model
        self._options = options

    def get_planner(self, query: Any) -> toolkit.Planner:
        """Return the planner for `query`, which depends only on the query."""
        model = self._model
        output_spec = toolkit.get_output_spec(query)
        assert output_spec is not None
        if isinstance(query, ss.queries.RowQuery):
            return toolkit.get_frame_planner(model, query, output_spec, self._options, CudaRunner)
        general_planner = toolkit.get_general_planner(model, output_spec, self._options, CudaRunner)
        if not query.evidence.observed and not model.normalized:
            return general_planner
        query_planner = toolkit.get_query_planner(model, query, output_spec, self._options, CudaRunner)
        if general_planner.initial_entry_count <= _MAX_GENERAL_PLAN_RATIO * query_planner.initial_entry_count:
            return general_planner
        return query_planner

    def answer(self, query: Any) -> Any:
        """Return the unlabeled value of `query`."""
        with guard_gpu_use():
            return self.get_planner(query).answer(query)
