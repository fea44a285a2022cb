"""Computation of the marginals of a directed model in groups of variables.

A group needs only its own ancestors and those of the evidence. That subgraph can have a low treewidth even if the model
has a high one.
"""

from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sepset.approximate.cost_estimates import FALLBACK_THRESHOLD_OPERATIONS
from sepset.inference.answers import build_combined_answer
from sepset.inference.strategies import QueryDispatcher
from sepset.models.base import Model
from sepset.plugin import Answer, Assessment, Cost, Declined, Deferred
from sepset.queries import Marginals, Query
from sepset.runtime.budget import Budget
from sepset.runtime.cache import LastResult
from sepset.runtime.options import Options
from sepset.runtime.progress import ProgressBar

_MAX_GROUP_COST_RATIO = 1.5
"""The cost of a group relative to one variable. Beyond it, the costs of inference and of order search grow steeply."""
_MAX_SINGLE_VARIABLE_OPERATIONS = 1e9
"""The cost of one variable's marginal above which this strategy declines the query."""
_INITIAL_GROWTH_FACTOR = 1.5
"""The factor by which the group size grows until a group is first too costly."""
_LATER_GROWTH_FACTOR = 1.02
"""The factor by which the group size grows after a group has been too costly."""
_SHRINK_FACTOR = 0.7
"""The factor by which the group size shrinks after a group is too costly."""


class _TargetPartition(NamedTuple):
    """The subquery for each group of targets, and the assessment of all of them."""

    assessment: Assessment
    subqueries: Sequence[Marginals]


_DECLINED_PARTITION = _TargetPartition(Declined("single variables are costly too", too_costly=True), ())


class PartitionedMarginalsSolver:
    """A strategy that answers marginals in groups, which grow while they cost little more than one variable."""

    name: ClassVar[str] = "in parts"
    is_always_explained: ClassVar[bool] = False  # partitioning is slow

    def __init__(self, dispatcher: QueryDispatcher) -> None:
        self._dispatcher = dispatcher

    @staticmethod
    def is_applicable(model: Model, query: Query[Any], options: Options) -> bool:
        """Return whether `query` requests several exact marginals of a discrete directed model, by any backend."""
        if type(query) is not Marginals or len(query.targets) == 1 or query.is_subquery:
            return False
        is_discrete_directed = model.normalized and not model.domain.has_continuous
        return is_discrete_directed and options.backend is None and not options.approximate

    def assess(self, query: Marginals) -> Assessment:
        """Defer the cost, so that the targets are partitioned only if every backend is very costly."""
        return Deferred(FALLBACK_THRESHOLD_OPERATIONS, lambda: self._get_partition(query).assessment)

    def answer(self, query: Marginals) -> Answer:
        """Solve the subquery of each group, and concatenate the marginals."""
        values = []
        infos = []
        subqueries = self._get_partition(query).subqueries
        with ProgressBar(len(subqueries)) as progress:
            for subquery in subqueries:
                value, info = self._dispatcher.solve(subquery)
                values.append(value)
                infos.append(info)
                progress.advance(1)
        return build_combined_answer(np.concatenate(values), infos)

    def _get_partition(self, query: Marginals) -> _TargetPartition:
        """Return the partition for `query`. The most recent one is cached, so `assess` and `answer` share it."""
        cache = self._dispatcher.options.cache.get_entry(_PartitionCache)
        cache_key = (query.targets, query.evidence.cache_key)
        partition = cache.get_value(cache_key)
        if partition is None:
            partition = self._partition_targets(query)
            cache.set_value(cache_key, partition)
        return partition

    def _partition_targets(self, query: Marginals) -> _TargetPartition:
        """Split the targets into consecutive groups, adapting the group size to the estimated costs."""
        dispatcher = self._dispatcher
        targets = query.targets or range(len(dispatcher.model.domain))
        budget = Budget.get_current()
        # The target that is likely to be the most costly is tested first, so that an infeasible query fails early.
        deepest_query = query.replace(targets=(self._find_deepest_target(targets),), is_subquery=True)
        if not isinstance(dispatcher.estimate_cost(deepest_query, _MAX_SINGLE_VARIABLE_OPERATIONS), Cost):
            return _DECLINED_PARTITION
        group_start = 0
        desired_size = 1.0
        growth_factor = _INITIAL_GROWTH_FACTOR
        max_group_operations = _MAX_SINGLE_VARIABLE_OPERATIONS
        costs: list[Cost] = []
        subqueries: list[Marginals] = []
        with ProgressBar(len(targets)) as progress:
            while group_start < len(targets):
                group_size = min(int(desired_size), len(targets) - group_start)
                group_targets = tuple(targets[group_start : group_start + group_size])
                subquery = query.replace(targets=group_targets, is_subquery=True)
                max_operations = _MAX_SINGLE_VARIABLE_OPERATIONS if group_size == 1 else max_group_operations
                cost = dispatcher.estimate_cost(subquery, max_operations)
                if budget is not None and budget.is_expired:
                    return _DECLINED_PARTITION
                if not isinstance(cost, Cost):
                    if group_size == 1:
                        return _DECLINED_PARTITION
                    desired_size = max(_SHRINK_FACTOR * group_size, 1)
                    growth_factor = _LATER_GROWTH_FACTOR
                    continue
                desired_size *= growth_factor
                if group_size == 1:
                    max_group_operations = _MAX_GROUP_COST_RATIO * cost.operations
                    desired_size += 1
                group_start += group_size
                costs.append(cost)
                subqueries.append(subquery)
                progress.advance(group_size)
        total_operations = sum(cost.operations for cost in costs)
        max_memory = max(cost.memory for cost in costs)
        return _TargetPartition(Cost(total_operations, max_memory, exact=True), subqueries)

    def _find_deepest_target(self, targets: Sequence[int]) -> int:
        """Return the target with the longest chain of ancestors, which is usually the most costly."""
        sorter = TopologicalSorter[int]()
        for parent, child in self._dispatcher.model.mixed_graph.directed_edges.tolist():
            sorter.add(child, parent)
        # static_order yields the variables by increasing depth.
        topological_ranks = {variable_index: rank for rank, variable_index in enumerate(sorter.static_order())}
        return max(targets, key=lambda target: topological_ranks.get(target, 0))


class _PartitionCache(LastResult[_TargetPartition]):
    """The partition of the most recent query."""
