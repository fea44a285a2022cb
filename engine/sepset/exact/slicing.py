"""Cutset conditioning: fitting a plan into less memory by running it once for each state of a few variables."""

from functools import partial

import numpy as np

from sepset.exact.elimination_order import EliminationOrder
from sepset.exact.plan import Plan
from sepset_kernels.exact.program import MAXIMIZED, SUMMED

_CANDIDATE_COUNT = 6  # variables tried in each round, each of which needs a new plan
_MIN_LOG_SLOWDOWN = 0.02  # keeps the benefit finite for a variable whose slicing costs no time


def find_sliced_plan(plan: Plan, order: EliminationOrder, memory_limit: float, max_operations: float) -> Plan | None:
    """Slice variables greedily until the plan fits `memory_limit`, or return None if `max_operations` prevents it."""
    sliced_plan = _slice_greedily(plan, order, memory_limit, max_operations)
    if sliced_plan is None and plan.merges_buckets:
        # A sliced variable can change which buckets merge, so that no single variable reduces the memory.
        unmerged_plan = Plan(plan.reduced_model, plan.output_spec, order, minimizes_memory=True)
        return _slice_greedily(unmerged_plan, order, memory_limit, max_operations)
    return sliced_plan


def _slice_greedily(plan: Plan, order: EliminationOrder, memory_limit: float, max_operations: float) -> Plan | None:
    while plan.memory > memory_limit:
        # These are generators, because a plan of many steps is large itself.
        candidates = (
            Plan(
                plan.reduced_model,
                plan.output_spec,
                order,
                sliced_variables=(*plan.sliced_variables, variable),
                merges_buckets=plan.merges_buckets,
            )
            for variable in _list_candidate_variables(plan)
        )
        admissible_candidates = (
            candidate
            for candidate in candidates
            if candidate.memory < plan.memory and candidate.operations <= max_operations
        )
        best_candidate = max(admissible_candidates, key=partial(_compute_benefit, plan, memory_limit), default=None)
        if best_candidate is None:
            return None
        plan = best_candidate
    return plan


def _list_candidate_variables(plan: Plan) -> list[int]:
    """Return the variables that occur in the largest tables.

    In a marginal MAP plan only maximized variables qualify, because a sum cannot be moved outside a maximum.
    """
    nodes = plan.nodes
    axis_variables = plan.axes[: nodes["rank"].sum()]
    sizes = nodes["size"].astype(np.float64)
    scores = np.bincount(axis_variables, np.repeat(sizes * np.sqrt(sizes), nodes["rank"]), plan.variables.size)
    outermost_phase = MAXIMIZED if plan.output_spec.maximized_variables else SUMMED
    scores[plan.variables["phase"] != outermost_phase] = 0
    return [int(index) for index in np.argsort(-scores, kind="stable")[:_CANDIDATE_COUNT] if scores[index] > 0]


def _compute_benefit(plan: Plan, memory_limit: float, candidate: Plan) -> float:
    """Return the log of the memory reduction, divided by the log of the slowdown."""
    log_reduction = np.log(plan.memory / max(candidate.memory, memory_limit))
    log_slowdown = max(np.log(candidate.operations / plan.operations), 0)
    return float(log_reduction / (log_slowdown + _MIN_LOG_SLOWDOWN))
