"""The counts of discrete families in one shard of the rows. Those of several shards are added."""

import math
import operator
from typing import NamedTuple

import numpy as np

from sepset.plugin import TrainingData
from sepset.toolkit import ThreadPool, allocate_aligned_zeros
from sepset_kernels.jit import Floats, Indices
from sepset_kernels.learning.family_counts import (
    CountingWorkspace,
    FamilyBatch,
    OneHotData,
    encode_indicators,
    sum_indicator_rows,
)
from sepset_kernels.simd import LANE_COUNT
from sepset_plugins.scores.task_sizes import MAX_BATCH_OPERATIONS, TARGET_TASK_COUNT, count_row_ranges, limit_task_count

_MAX_ONE_HOT_STATES = 12  # a variable with more states is counted from its codes
_VECTOR_BYTES = 8 * LANE_COUNT
_BLOCK_BYTES = 1 << 17  # the indicators of a block stay in the cache while a task counts them for all its families
_MIN_BLOCK_ROWS = 256
_MAX_FAMILIES_PER_TASK = 8
_MIN_RANGE_ROWS_PER_ENTRY = 128  # each range of rows clears and adds its own sums


class OneHotLayout(NamedTuple):
    """The columns of the one-hot encoding, with the fields of `OneHotData` that do not depend on the rows."""

    sizes: Indices
    column_starts: Indices
    indicator_count: int
    column_count: int
    """It includes the columns of the variables with many states."""

    @classmethod
    def from_sizes(cls, sizes: Indices) -> OneHotLayout:
        """Assign a column to each state but the last of each discrete variable."""
        column_counts = np.maximum(sizes - 1, 0)
        has_many_states = sizes > _MAX_ONE_HOT_STATES
        order = np.argsort(has_many_states, kind="stable")
        column_starts = np.empty_like(sizes)
        column_starts[order] = 1 + column_counts[order].cumsum() - column_counts[order]
        indicator_count = 1 + int(column_counts[~has_many_states].sum())
        return cls(sizes, column_starts, indicator_count, 1 + int(column_counts.sum()))


class OneHotRows:
    """Complete rows in one-hot encoding."""

    def __init__(self, rows: TrainingData, thread_pool: ThreadPool, layout: OneHotLayout) -> None:
        self.codes = rows.codes
        self._thread_pool = thread_pool
        row_count = rows.weights.size
        vector_count = math.ceil(layout.indicator_count / _VECTOR_BYTES)
        indicators = allocate_aligned_zeros((row_count, vector_count * _VECTOR_BYTES), np.uint8)
        self.retained_bytes = indicators.nbytes
        has_uniform_weights = rows.weights.min() == rows.weights.max()
        self._data = OneHotData(
            sizes=layout.sizes,
            codes=np.require(rows.codes, requirements=("C", "W")),
            column_starts=layout.column_starts,
            indicator_count=layout.indicator_count,
            indicators=indicators,
            indicator_words=indicators.view(np.uint64),
            weights=np.empty(0) if has_uniform_weights else np.require(rows.weights, requirements=("C", "W")),
            uniform_weight=float(rows.weights[0]),
        )
        task_count = limit_task_count(row_count, rows.codes.size)
        thread_pool.run_kernel(encode_indicators, self._data, task_count=task_count)
        block_size = min(max(_BLOCK_BYTES // indicators.shape[1], _MIN_BLOCK_ROWS), row_count)
        self._entry_indices = np.empty((thread_pool.thread_count, block_size), np.int32)
        self._workspace = self._allocate_workspace(0)
        indicator_operations = vector_count if has_uniform_weights else layout.indicator_count // 4
        self._operations_per_row = 3 + indicator_operations + int(np.count_nonzero(layout.sizes > _MAX_ONE_HOT_STATES))

    def sum_entries(self, batch: FamilyBatch, column_count: int) -> Floats:
        """Return the (entry_count, column_count) sums of the one-hot rows that select each entry of the tables."""
        entry_starts = batch.entry_starts.tolist()
        family_count = len(entry_starts) - 1
        row_count, width = self._data.indicators.shape
        operations = family_count * row_count * self._operations_per_row
        if operations > MAX_BATCH_OPERATIONS and family_count > 1:
            midpoint = family_count // 2
            halves = [_select_families(batch, 0, midpoint), _select_families(batch, midpoint, family_count)]
            return np.concatenate([self.sum_entries(half, column_count) for half in halves])
        min_range_rows = _MIN_RANGE_ROWS_PER_ENTRY * entry_starts[-1] // family_count
        range_count = count_row_ranges(row_count, math.ceil(family_count / _MAX_FAMILIES_PER_TASK), min_range_rows)
        families_per_task = min(family_count * range_count // TARGET_TASK_COUNT, _MAX_FAMILIES_PER_TASK) or 1
        task_entry_starts = [*entry_starts[:-1:families_per_task], entry_starts[-1]]
        counter_count = max(map(operator.sub, task_entry_starts[1:], task_entry_starts[:-1], strict=True)) * width
        if column_count > 1 and counter_count > self._workspace.counters.shape[1]:
            self._workspace = self._allocate_workspace(2 * counter_count)
        sums = np.empty((range_count, entry_starts[-1], column_count))
        task_count = limit_task_count((len(task_entry_starts) - 1) * range_count, operations)
        self._thread_pool.run_kernel(
            sum_indicator_rows, self._data, batch, families_per_task, self._workspace, sums, task_count=task_count
        )
        return sums[0]  # type: ignore[no-any-return]

    def _allocate_workspace(self, counter_count: int) -> CountingWorkspace:
        counters = allocate_aligned_zeros((self._thread_pool.thread_count, counter_count), np.uint8)
        return CountingWorkspace(self._entry_indices, counters, counters.view(np.uint64))


def _select_families(batch: FamilyBatch, start: int, stop: int) -> FamilyBatch:
    """Return a range of the families of `batch`, whose tables are whole."""
    entry_starts = batch.entry_starts[start : stop + 1] - batch.entry_starts[start]
    return FamilyBatch(batch.children[start:stop], batch.is_parent[start:stop], entry_starts, batch.table_rows)
