"""Division of the rows with missing values into shards, each of which has a separate plan."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, Protocol, Self

import numpy as np

from sepset.errors import TooCostly
from sepset.runtime.job_threads import create_job_pool
from sepset.runtime.options import Options
from sepset.runtime.thread_pool import ThreadPool
from sepset.runtime.tree_reduction import ShardedSum, SumTerms
from sepset.utils.typing import Codes, Indices

MAX_OPERATIONS_PER_PASS = 1e12
"""The limit on the cost of one E-step, of which a fit takes many."""
# A shard is small enough to balance the load of threads, and to bound the memory of each.
_MAX_VALUES_PER_SHARD = 1 << 17
_MAX_OPERATIONS_PER_SHARD = 1e8
_MAX_BYTES_PER_SHARD = 3e8
_OVERSIZED_SHARD_SPLIT_COUNT = 8


class _RowSource(Protocol):
    """Encoded rows from which subsets can be selected."""

    @property
    def codes(self) -> Codes: ...

    def select_rows(self, row_indices: Indices) -> Self: ...


class _ExpectationPlan(Protocol):
    """The E-step for one shard, with its cost."""

    operations: float
    retained_bytes: float

    @property
    def compute_expectations(self) -> Callable[..., SumTerms]: ...


PlanFactory = Callable[[Any, float], _ExpectationPlan]
"""Builds the plan for some rows within a memory limit in bytes, or raises `TooCostly`."""


@dataclass
class _RowShard:
    """Some rows, the cost of their plan, and the plan itself if it is cached."""

    rows: _RowSource
    operations: float
    retained_bytes: float
    plan: _ExpectationPlan | None
    should_cache_plan: bool = True

    def __getstate__(self) -> dict[str, Any]:
        """Omit the plan, which is far larger than its rows. A worker rebuilds it."""
        return vars(self) | {"plan": None}


class ShardedPlan:
    """An E-step that sums over shards of rows, on threads or on an executor.

    Plans are cached as far as half the memory limit allows. The others are rebuilt in each pass.

    Parameters
    ----------
    build_plan : callable
        A function from some rows and a memory limit to their plan. It may raise `TooCostly`.
    data : TrainingData
        The rows, of which those with missing values are used.
    sizes : ndarray of shape (variable_count,)
        The number of states of each variable.
    options : Options
        The resource limits.
    cache_fraction : float, default 1.0
        The fraction of the memory for cached plans that these rows may use.
    """

    def __init__(
        self, build_plan: PlanFactory, data: _RowSource, sizes: Indices, options: Options, cache_fraction: float = 1.0
    ) -> None:
        self._build_plan = build_plan
        self._data = data
        self._options = options
        codes = data.codes
        self._row_indices = np.flatnonzero(codes.min(axis=0) < 0)
        self._rows_per_batch = max(_MAX_VALUES_PER_SHARD // len(codes), 1)
        self._memory_limit = options.memory_limit / 2
        self._cache_bytes = cache_fraction * self._memory_limit
        if self._row_indices.size > 1:
            # Plan the row with the largest missing state space first, so that `TooCostly` is raised early.
            is_varying = (codes.min(axis=1) < 0) & (codes.max(axis=1) >= 0)
            log_state_counts = np.einsum("v,vr->r", np.log(sizes[is_varying] + 0.5), codes[is_varying] < 0)
            largest_row = self._row_indices[log_state_counts[self._row_indices].argmax()]
            build_plan(data.select_rows(largest_row[None]), self._memory_limit)
        first_batch = data.select_rows(self._row_indices[: self._rows_per_batch])
        shards = _generate_shards(build_plan, self._memory_limit, first_batch)
        first_shard = next(shards)
        self._first_batch_shards = chain([first_shard], shards)
        row_ratio = self._row_indices.size / first_shard.rows.codes.shape[1]
        self.retained_bytes = min(first_shard.retained_bytes * row_ratio, self._cache_bytes)
        """The memory of the cached plans, extrapolated from the first shard."""
        self.operations = first_shard.operations * row_ratio
        """The cost of one pass, extrapolated from the first shard."""
        if self.operations > MAX_OPERATIONS_PER_PASS:
            raise TooCostly(
                f"Summing out the missing values would take {self.operations:.2g} operations in each pass, and the "
                f"limit is {MAX_OPERATIONS_PER_PASS:.0g}. Use fewer rows, observe more variables, or remove edges."
            )

    def compute_expectations(self, *arguments: Any) -> SumTerms:
        """Run the plan of every shard.

        Parameters
        ----------
        *arguments
            The arguments of each plan's `compute_expectations`.

        Returns
        -------
        tuple
            The sum of each element of the plans' results.
        """
        with create_job_pool(1, self._options.threads) as pool:
            return self._sharded_sum(arguments, pool)

    @cached_property
    def _sharded_sum(self) -> ShardedSum:
        shards = []
        remaining_bytes = self._cache_bytes
        with create_job_pool(self._row_indices.size, self._options.threads) as pool:
            remaining_shards = chain.from_iterable(self._plan_remaining_batches(pool))
            for shard in chain(self._first_batch_shards, remaining_shards):
                remaining_bytes -= shard.retained_bytes
                if remaining_bytes <= 0:
                    shard.plan = None
                    shard.should_cache_plan = False
                shards.append(shard)
                pool.advance(shard.rows.codes.shape[1])
        operations = sum(shard.operations for shard in shards)
        evaluate_shard = partial(_evaluate_shard, self._build_plan, self._memory_limit)
        return ShardedSum(evaluate_shard, shards, operations, self._options.cluster)

    def _plan_remaining_batches(self, pool: ThreadPool) -> Iterator[list[_RowShard]]:
        """Return the shards of each batch of rows after the first, planned on the executor if that is worthwhile."""
        batch_size = self._rows_per_batch
        batch_starts = range(batch_size, self._row_indices.size, batch_size)
        cluster = self._options.cluster

        def select_batch(start: int) -> _RowSource:
            return self._data.select_rows(self._row_indices[start : start + batch_size])

        def plan_batch(start: int) -> list[_RowShard]:
            return _build_shards(self._build_plan, self._memory_limit, select_batch(start))

        if cluster is None or not cluster.should_distribute(self.operations):
            return pool.map(plan_batch, batch_starts)
        handles = (cluster.store_value(self._build_plan),)
        calls = ((handles, (self._memory_limit, select_batch(start))) for start in batch_starts)
        return cluster.map(_build_shards, calls)


def _build_shards(build_plan: PlanFactory, memory_limit: float, rows: _RowSource) -> list[_RowShard]:
    return list(_generate_shards(build_plan, memory_limit, rows))


def _generate_shards(build_plan: PlanFactory, memory_limit: float, rows: _RowSource) -> Iterator[_RowShard]:
    """Split `rows` recursively until each shard is within the limits on operations and memory, or is one row."""
    row_count = rows.codes.shape[1]
    shard_memory_limit = min(memory_limit, _MAX_BYTES_PER_SHARD) if row_count > 1 else memory_limit
    try:
        plan = build_plan(rows, shard_memory_limit)
        split_count = min(math.ceil(plan.operations / _MAX_OPERATIONS_PER_SHARD), row_count)
    except TooCostly:
        if row_count == 1:
            raise
        split_count = min(_OVERSIZED_SHARD_SPLIT_COUNT, row_count)
    if split_count <= 1:
        yield _RowShard(rows, plan.operations, plan.retained_bytes, plan)
        return
    for row_indices in np.array_split(np.arange(row_count), split_count):
        yield from _generate_shards(build_plan, memory_limit, rows.select_rows(row_indices))


def _evaluate_shard(
    build_plan: PlanFactory, memory_limit: float, arguments: tuple[Any, ...], shard: _RowShard
) -> SumTerms:
    plan = shard.plan
    if plan is None:
        plan = build_plan(shard.rows, memory_limit)
    shard.plan = plan if shard.should_cache_plan else None
    return plan.compute_expectations(*arguments)
