"""Planning of a query within the limits on memory and operations, and the cache of plans.

The search for a better elimination order is deferred until backend selection needs the exact cost.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sepset import queries
from sepset.errors import TooCostly
from sepset.exact.elimination_order import MAX_ENTRY_COUNT, EliminationOrder, find_greedy_order
from sepset.exact.order_search import search_order
from sepset.exact.output_spec import OutputSpec, get_query_variables
from sepset.exact.plan import Plan, create_variable_records
from sepset.exact.planning_memory import (
    REDUCTION_BYTES_PER_VARIABLE,
    UNCOUNTED_BYTES,
    check_planning_memory,
    estimate_plan_bytes,
)
from sepset.exact.reduced_model import ReducedModel
from sepset.exact.runner import PlanRunner, ResourceLimits
from sepset.exact.slicing import find_sliced_plan
from sepset.exact.sum_queries import QUERY_HANDLERS
from sepset.models.base import Model
from sepset.plugin import Assessment, Cost, Declined, Deferred
from sepset.runtime.options import Options
from sepset.utils.formatting import format_byte_size

MAX_OPERATIONS = 1e13
"""The cost above which a plan is declined. It corresponds to a few hours."""
_MAX_SLICING_SLOWDOWN = 100  # the cost of a sliced plan, relative to the unsliced one
_ACCEPTABLE_SLICED_OPERATIONS = 1e10  # a few seconds; below this, any slowdown is accepted
_MAX_CONCURRENT_MEMORY_FRACTION = 0.8  # the rest is left for the scratch memory of concurrent steps
_MIN_MERGED_OPERATIONS_PER_STEP = 5e3  # with smaller steps, a second plan does not repay its construction
_MAX_IMPROVEMENT_RATIO = 30  # the most that the search is expected to gain over the first order
_MIN_DEFERRED_ENTRY_COUNT = 1e5  # a smaller plan is built at once
_MIN_DEFERRED_FRAME_ENTRY_COUNT = 1e8  # in all rows, since the search for an order grows with their number
_SINGLE_USE_OPERATIONS_PER_ENTRY = 0.3  # the search budget of a plan that serves one query or one row


type _PlannerKey = tuple[object, ...]
"""The runner class and the output specification, followed by whatever the model was pruned for."""
_GENERAL_KEY_LENGTH = 2

_MAX_CACHED_PLAN_COUNT = 32
_COEXISTING_PLAN_COUNT = 2  # during backend selection: one for any evidence, and one for the query's
_SLICING_PLAN_COUNT = 3  # the current plan, the best candidate and the next candidate


class Planner:
    """Plans one output specification for one reduced model on demand, and answers the queries that need it.

    Obtain one from `get_general_planner`, `get_query_planner` or `get_frame_planner`, which cache it.

    Parameters
    ----------
    reduced_model : ReducedModel
        The factors and variables to eliminate.
    output_spec : OutputSpec
        The outputs to compute.
    options : Options
        The source of `memory_limit`, `threads` and the executor.
    operations_per_entry : float
        The budget of the search for an elimination order, for each entry of the cliques.
    row_count : int, optional
        The number of rows, if the queries concern a frame.
    runner_class : type, default PlanRunner
        The subclass of `PlanRunner` that runs the plan.

    Attributes
    ----------
    row_count : int or None
        As given.
    order : EliminationOrder or None
        The result of the search, in this process or in another. Setting it before the first use skips the search.
    """

    def __init__(
        self,
        reduced_model: ReducedModel,
        output_spec: OutputSpec,
        options: Options,
        operations_per_entry: float,
        row_count: int | None = None,
        runner_class: type[PlanRunner] = PlanRunner,
    ) -> None:
        self._reduced_model = reduced_model
        self._output_spec = output_spec
        self._runner_class = runner_class
        self._operations_per_entry = operations_per_entry / runner_class.speedup
        self.row_count = row_count
        self._limits = ResourceLimits(options.memory_limit, options.threads, options.cluster)
        self._plan_bytes = _estimate_model_plan_bytes(reduced_model)
        self._planning_bytes = REDUCTION_BYTES_PER_VARIABLE * reduced_model.variables.size
        self._planning_bytes += _COEXISTING_PLAN_COUNT * self._plan_bytes
        self._max_graph_bytes = max(options.memory_limit / 2, UNCOUNTED_BYTES)
        self._outcome: PlanRunner | Declined | None = check_planning_memory(self._planning_bytes, options.memory_limit)
        self._greedy_order = None
        if self._outcome is None:
            variables = create_variable_records(reduced_model, output_spec)
            self._greedy_order = find_greedy_order(reduced_model, variables, self._max_graph_bytes)
        self.order: EliminationOrder | None = None

    def assess_cost(self, overhead: float = 0, any_evidence: bool = True) -> Assessment:
        """Return the cost of answering a query.

        Parameters
        ----------
        overhead : float, default 0
            Operations to add to the cost of the plan.
        any_evidence : bool, default True
            The value of `Cost.any_evidence`: whether the cost holds for other evidence too.

        Returns
        -------
        Cost, Declined or Deferred
            A large plan gives a `Deferred` lower bound, so that the search for a better order runs only if this
            backend could be selected.
        """
        # A finished plan is deferred too. Otherwise the selection would depend on earlier queries.
        if self._greedy_order is not None:
            entry_count = self._greedy_order.entry_count
            total_entry_count = entry_count * (self.row_count or 1)
            if entry_count > _MIN_DEFERRED_ENTRY_COUNT or total_entry_count > _MIN_DEFERRED_FRAME_ENTRY_COUNT:
                min_operations = overhead + total_entry_count / _MAX_IMPROVEMENT_RATIO / self._runner_class.speedup
                return Deferred(min_operations, lambda: self._compute_cost(overhead, any_evidence))
        return self._compute_cost(overhead, any_evidence)

    def answer(self, query: Any) -> Any:
        """Run the plan for a query.

        Parameters
        ----------
        query : Query
            A checked query that has this planner's output specification.

        Returns
        -------
        object
            The unlabeled value that a backend's solver returns for the query.

        Raises
        ------
        TooCostly
            If no plan fits the limits.
        ImpossibleEvidence
            If the query needs a posterior and the evidence has probability zero.
        """
        return QUERY_HANDLERS[type(query)](self.runner, query)

    @property
    def plan(self) -> Plan:
        """The plan, which is built on first use. Raises `TooCostly` if none fits the limits."""
        return self.runner.plan

    @property
    def initial_entry_count(self) -> float:
        """The size of all cliques under the first elimination order, which compares planners before their search."""
        return math.inf if self._greedy_order is None else self._greedy_order.entry_count

    @property
    def runner(self) -> PlanRunner:
        """The runner of the plan, which is built on first use. Raises `TooCostly` if no plan fits the limits."""
        planning_result = self._outcome or self._finish_planning()
        if isinstance(planning_result, Declined):
            raise TooCostly(f"The query is too costly: {planning_result.reason}.")
        return planning_result

    @property
    def retained_bytes(self) -> float:
        """The memory that stays allocated between queries."""
        model_bytes = self._reduced_model.variables.nbytes + self._reduced_model.feasible_states.nbytes
        return model_bytes + (self._outcome.retained_bytes if isinstance(self._outcome, PlanRunner) else 0)

    def _compute_cost(self, overhead: float, any_evidence: bool) -> Cost | Declined:
        planning_result = self._outcome or self._finish_planning()
        if isinstance(planning_result, Declined):
            return planning_result
        plan = planning_result.plan
        run_count = 1 if self.row_count is None else -(-self.row_count // plan.lane_count)
        operations = overhead + run_count * planning_result.estimate_operations()
        return Cost(operations, planning_result.host_bytes, exact=True, any_evidence=any_evidence)

    def _finish_planning(self) -> PlanRunner | Declined:
        """Improve the order if the budget allows, build the plan, and store the outcome."""
        order = self.order or self._greedy_order
        assert order is not None
        if self.order is None and order.search_operations < order.entry_count * self._operations_per_entry:
            variables = create_variable_records(self._reduced_model, self._output_spec)
            order = search_order(
                self._reduced_model,
                variables,
                order,
                self._operations_per_entry,
                self._max_graph_bytes,
                self._limits.threads,
            )
            self.order = order
        plan = self._build_plan(order) if order.entry_count < 1e3 * MAX_OPERATIONS else _decline_order(order)
        self._outcome = plan if isinstance(plan, Declined) else self._runner_class(plan, self._limits)
        return self._outcome

    def _build_plan(self, order: EliminationOrder) -> Plan | Declined:
        """Return a plan within the limits, which is sliced if necessary."""
        plan = self._build_cheapest_plan(order)
        merges_buckets = plan.merges_buckets
        max_operations = MAX_OPERATIONS * self._runner_class.speedup
        if plan.operations > max_operations:
            reason = f"{_describe_cost(plan)}, and the limit is {max_operations:.0g} operations"
            return Declined(reason, too_costly=True)
        memory_limit = self._limits.memory
        # `plan.memory` already includes the nodes.
        available_bytes = memory_limit - max(self._planning_bytes - plan.nodes.nbytes - UNCOUNTED_BYTES, 0)
        device_bytes = self._runner_class.get_device_memory()
        if device_bytes is not None:
            available_bytes = device_bytes
        if plan.memory > _MAX_CONCURRENT_MEMORY_FRACTION * available_bytes and plan.concurrent_schedule is not None:
            del plan  # a plan of many steps is large itself
            plan = Plan(
                self._reduced_model, self._output_spec, order, minimizes_memory=True, merges_buckets=merges_buckets
            )
        if plan.memory <= available_bytes:
            return plan if self.row_count is None else self._build_batched_plan(plan, order)

        slicing_bytes = self._planning_bytes + _SLICING_PLAN_COUNT * self._plan_bytes
        if self.row_count is None and check_planning_memory(slicing_bytes, memory_limit) is None:
            acceptable_operations = max(_MAX_SLICING_SLOWDOWN * plan.operations, _ACCEPTABLE_SLICED_OPERATIONS)
            sliced_plan = find_sliced_plan(plan, order, available_bytes, min(acceptable_operations, max_operations))
            if sliced_plan is not None:
                return sliced_plan
        reason = _describe_cost(plan)
        if device_bytes is not None:
            reason += f", and no slicing of acceptable cost fits the device ({format_byte_size(device_bytes)})"
            return Declined(reason, too_costly=True)
        if available_bytes < memory_limit:
            reason += f" in addition to {format_byte_size(self._planning_bytes)} for planning"
        reason += f", and no slicing of acceptable cost fits memory_limit ({format_byte_size(memory_limit)})"
        return Declined(reason, too_costly=True)

    def _build_cheapest_plan(self, order: EliminationOrder) -> Plan:
        """Return an unsliced plan for one row, with merged buckets if it has large tables and that costs less."""
        plan = Plan(self._reduced_model, self._output_spec, order)
        has_large_steps = (
            not plan.is_single_call and plan.operations > _MIN_MERGED_OPERATIONS_PER_STEP * plan.leaf_count
        )
        if self.row_count is not None or not has_large_steps:
            return plan
        merged_plan = Plan(self._reduced_model, self._output_spec, order, merges_buckets=True)
        return merged_plan if merged_plan.operations < plan.operations else plan

    def _build_batched_plan(self, plan: Plan, order: EliminationOrder) -> Plan:
        """Return the plan for as many rows at once as the runner prefers."""
        lane_count = self._runner_class.choose_lane_count(plan, self.row_count or 1, self._limits)
        if lane_count == 1:
            return plan
        return Plan(self._reduced_model, self._output_spec, order, lane_count)


class PlannerCache:
    """The planners of one `Inference` object, and the work that they share."""

    def __init__(self) -> None:
        self.planners: dict[_PlannerKey, Planner] = {}
        self.general_model: ReducedModel | None = None
        self.frame_orders: dict[Any, EliminationOrder] = {}


def get_general_planner(
    model: Model, output_spec: OutputSpec, options: Options, runner_class: type[PlanRunner] = PlanRunner
) -> Planner:
    """Return the planner for the unpruned model and any evidence.

    Parameters
    ----------
    model : Model
        A discrete model.
    output_spec : OutputSpec
        The outputs to compute.
    options : Options
        The options of one `infer` object, in whose `cache` the planner is cached.
    runner_class : type, default PlanRunner
        The subclass of `PlanRunner` that runs the plan.

    Returns
    -------
    Planner
        The cached planner, or a new one.
    """
    cache = options.cache.get_entry(PlannerCache)
    key = (runner_class, output_spec)
    planner = cache.planners.get(key)
    if planner is not None:
        return planner

    def create_planner() -> Planner:
        if cache.general_model is None:
            cache.general_model = ReducedModel.from_array_form(model.arrays)
        return Planner(cache.general_model, output_spec, options, operations_per_entry=1.0, runner_class=runner_class)

    return _get_cached_planner(options, key, create_planner)


def get_query_planner(
    model: Model,
    query: queries.Query[Any],
    output_spec: OutputSpec,
    options: Options,
    runner_class: type[PlanRunner] = PlanRunner,
) -> Planner:
    """Return the planner for the model pruned to one query's targets and conditioned on its evidence.

    Parameters
    ----------
    model : Model
        A discrete model.
    query : Query
        A checked query.
    output_spec : OutputSpec
        The result of `get_output_spec` for that query.
    options : Options
        The options of one `infer` object, in whose `cache` the planner is cached.
    runner_class : type, default PlanRunner
        The subclass of `PlanRunner` that runs the plan.

    Returns
    -------
    Planner
        The cached planner, or a new one.
    """

    def create_planner() -> Planner:
        needs_total = not (output_spec.needs_marginals or output_spec.retained_variables)
        targets = get_query_variables(query, output_spec)
        reduced_model = ReducedModel.from_evidence(model.arrays, query.evidence, targets, needs_total)
        return Planner(reduced_model, output_spec, options, _SINGLE_USE_OPERATIONS_PER_ENTRY, runner_class=runner_class)

    return _get_cached_planner(
        options, (runner_class, output_spec, query.targets, query.evidence.cache_key), create_planner
    )


def get_frame_planner(
    model: Model,
    query: queries.RowQuery[Any],
    output_spec: OutputSpec,
    options: Options,
    runner_class: type[PlanRunner] = PlanRunner,
) -> Planner:
    """Return the planner for the model pruned to a frame's columns, which processes many rows at once.

    Parameters
    ----------
    model : Model
        A discrete model.
    query : RowQuery
        A checked query about a frame.
    output_spec : OutputSpec
        The result of `get_output_spec` for that query.
    options : Options
        The options of one `infer` object, in whose `cache` the planner is cached.
    runner_class : type, default PlanRunner
        The subclass of `PlanRunner` that runs the plan.

    Returns
    -------
    Planner
        The cached planner, or a new one.
    """
    cases = query.cases
    cases.scan_missing_values(options.threads)
    key = (runner_class, output_spec, cases.discrete_indices, cases.fully_observed_indices, cases.planned_row_count)

    def create_planner() -> Planner:
        targets = get_query_variables(query, output_spec)
        reduced_model = ReducedModel.from_columns(
            model.arrays, cases.discrete_indices, cases.fully_observed_indices, targets
        )
        row_count = cases.planned_row_count
        planner = Planner(
            reduced_model, output_spec, options, _SINGLE_USE_OPERATIONS_PER_ENTRY * row_count, row_count, runner_class
        )
        planner.order = options.cache.get_entry(PlannerCache).frame_orders.get(key)
        return planner

    return _get_cached_planner(options, key, create_planner)


def get_frame_orders(options: Options, query: queries.RowQuery[Any]) -> dict[Any, EliminationOrder]:
    """Return the orders found for frames of this query's length.

    A worker that stores them in its `PlannerCache` does not repeat the search.
    """
    planners = options.cache.get_entry(PlannerCache).planners.copy()
    row_count = query.cases.planned_row_count
    return {key: planner.order for key, planner in planners.items() if planner.order and planner.row_count == row_count}


def _get_cached_planner(options: Options, key: _PlannerKey, create_planner: Callable[[], Planner]) -> Planner:
    planners = options.cache.get_entry(PlannerCache).planners
    planner = planners.get(key)
    if planner is None:
        if planners:
            _evict_planners(planners, ResourceLimits(options.memory_limit, options.threads).max_retained_bytes)
        planner = planners.setdefault(key, create_planner())
    return planner


def _evict_planners(planners: dict[_PlannerKey, Planner], max_bytes: float) -> None:
    """Empty the cache if it is full. General planners serve every later query, so they are evicted last."""
    for evicts_general_planners in (False, True):
        snapshot = planners.copy()  # other threads may change the cache
        if (
            len(snapshot) >= _MAX_CACHED_PLAN_COUNT
            or sum(planner.retained_bytes for planner in snapshot.values()) > max_bytes
        ):
            for key in snapshot:
                if evicts_general_planners or len(key) > _GENERAL_KEY_LENGTH:
                    planners.pop(key, None)


def _estimate_model_plan_bytes(reduced_model: ReducedModel) -> float:
    """Return the bytes of one plan, assuming a leaf for each included factor and each included variable."""
    leaf_count = np.count_nonzero(reduced_model.factor_mask) + np.count_nonzero(reduced_model.variables["is_included"])
    return estimate_plan_bytes(reduced_model.variables.size, int(leaf_count))


def _describe_cost(plan: Plan) -> str:
    return f"its plan needs {format_byte_size(plan.memory)} and {plan.operations:.2g} operations"


def _decline_order(order: EliminationOrder) -> Declined:
    """Return the reason why no plan is built for an order of very high treewidth."""
    if order.exceeds_memory:
        return Declined("the search for an elimination order exceeds memory_limit", too_costly=True)
    qualifier = "about" if order.is_complete else "more than"
    entry_count = min(order.entry_count, MAX_ENTRY_COUNT)
    reason = f"its tables would have {qualifier} {entry_count:.2g} entries ({format_byte_size(8 * entry_count)})"
    return Declined(reason, too_costly=True)
