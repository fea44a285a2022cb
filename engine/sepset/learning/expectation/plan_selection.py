"""Selection of the cheapest exact plan for the missing discrete values of some rows."""

import math
from functools import partial

import numpy as np

from sepset.approximate.factor_graph import to_array_form
from sepset.errors import TooCostly
from sepset.inference.devices import CPU
from sepset.learning.expectation.backend_engines import create_device_engine
from sepset.learning.expectation.batched_plan import BatchedPlan
from sepset.learning.expectation.counting import compute_log_score, count_observed_entries
from sepset.learning.expectation.distinct_rows import DistinctRows
from sepset.learning.expectation.per_row_elimination import OPERATIONS_PER_MISSING_VALUE, MissingValueIndex, PerRowPlan
from sepset.learning.expectation.sharded_plans import ShardedPlan
from sepset.plugin import ExpectationEngine
from sepset.runtime.options import Options
from sepset.utils.typing import Flags, Floats
from sepset_kernels.approximate.factor_graph import GraphArrays

_MIN_BATCHED_ROWS = 16  # with fewer rows, vectorizing over them rarely amortizes the cost of planning
# A plan whose cost is within this factor of the lower bound for per-row elimination is accepted without comparison.
_ACCEPTABLE_BATCHED_COST_RATIO = 2
_ACCEPTABLE_PER_ROW_COST_RATIO = 5
_MIN_DEVICE_OPERATIONS = 1e7  # a shorter pass does not repay the setup of a device
_MIN_DEVICE_SPEEDUP = 3  # over one thread


class _PerRowEngine:
    """An engine that eliminates the missing values of each row, and counts the row's other factors once."""

    def __init__(
        self, graph: GraphArrays, rows: DistinctRows, is_leaf: Flags, options: Options, cache_fraction: float
    ) -> None:
        build_plan = partial(_build_per_row_plan, graph, is_leaf)
        self._plan = ShardedPlan(build_plan, rows, graph.sizes, options, cache_fraction)
        self._observed_counts = count_observed_entries(graph, rows.codes, rows.weights, options.threads)
        self.operations = self._plan.operations
        self.retained_bytes = self._plan.retained_bytes

    def compute_counts(self, log_tables: Floats) -> tuple[float, Floats]:
        log_partition, counts = self._plan.compute_expectations(log_tables)
        return log_partition + compute_log_score(self._observed_counts, log_tables), counts + self._observed_counts


def select_engine(
    rows: DistinctRows,
    graph: GraphArrays,
    is_leaf: Flags,
    options: Options,
    max_operations: float,
    cache_fraction: float = 1.0,
) -> ExpectationEngine:
    """Return the cheapest engine on the CPU or on the requested device, or raise `TooCostly` beyond `max_operations`.

    `cache_fraction` is the argument of `ShardedPlan`.
    """
    select_cpu_engine = partial(_select_cpu_engine, rows, graph, is_leaf, options, max_operations, cache_fraction)
    if options.device == CPU:
        return select_cpu_engine()
    create_engine = partial(create_device_engine, to_array_form(graph), rows.codes, rows.weights, options)
    try:
        cpu_engine = select_cpu_engine()
    except TooCostly:
        device_engine = create_engine(max_operations)
        if device_engine is None:
            raise
        return device_engine
    if cpu_engine.operations <= _MIN_DEVICE_OPERATIONS:
        return cpu_engine
    return create_engine(cpu_engine.operations / _MIN_DEVICE_SPEEDUP) or cpu_engine


def build_pass_cost_error(operations: float, max_operations: float) -> TooCostly:
    """Build the error for an E-step that exceeds its limit."""
    return TooCostly(
        f"One pass over the rows would take {operations:.2g} operations, and the limit is {max_operations:.2g}."
    )


def _select_cpu_engine(
    rows: DistinctRows,
    graph: GraphArrays,
    is_leaf: Flags,
    options: Options,
    max_operations: float,
    cache_fraction: float,
) -> ExpectationEngine:
    """Return the cheaper of two engines. Planning takes time, so a clearly acceptable plan ends the search."""
    lower_bound = OPERATIONS_PER_MISSING_VALUE * np.count_nonzero(rows.codes < 0)
    batched_plan = None
    if rows.weights.size >= _MIN_BATCHED_ROWS:
        batched_plan = BatchedPlan(to_array_form(graph), rows.codes, rows.weights, options)
        operations = batched_plan.estimate_operations(lower_bound)
        if operations <= min(_ACCEPTABLE_BATCHED_COST_RATIO * lower_bound, max_operations):
            return batched_plan

    candidates: list[tuple[ExpectationEngine, float]] = []
    per_row_operations = math.inf
    per_row_error = None
    try:
        per_row_engine = _PerRowEngine(graph, rows, is_leaf, options, cache_fraction)
        per_row_operations = per_row_engine.operations
        candidates.append((per_row_engine, per_row_operations))
    except TooCostly as error:
        per_row_error = error
    if batched_plan is None and per_row_operations > _ACCEPTABLE_PER_ROW_COST_RATIO * lower_bound:
        batched_plan = BatchedPlan(to_array_form(graph), rows.codes, rows.weights, options)
    if batched_plan is not None:
        operations = batched_plan.estimate_operations(min(per_row_operations, max_operations))
        candidates.append((batched_plan, operations))

    best_engine, best_operations = min(candidates, key=lambda candidate: candidate[1])
    if best_operations <= max_operations:
        return best_engine
    raise per_row_error or build_pass_cost_error(best_operations, max_operations)


def _build_per_row_plan(graph: GraphArrays, is_leaf: Flags, rows: DistinctRows, memory_limit: float) -> PerRowPlan:
    return PerRowPlan(graph, MissingValueIndex(rows.codes, rows.weights, is_leaf), memory_limit)
