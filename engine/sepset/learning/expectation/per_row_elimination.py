"""Bucket elimination of each row's missing values. It suits models of high treewidth, plates, and hybrid networks."""

from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from sepset.approximate.blocks import build_buckets
from sepset.approximate.factor_graph import build_graph_structure, find_graph_elimination_order
from sepset.errors import TooCostly
from sepset.exact.elimination_order import EliminationOrder
from sepset.learning.expectation.buffer_pool import BufferPool
from sepset.learning.expectation.counting import compute_start_offsets
from sepset.learning.expectation.hmm import ForwardBackwardPlan
from sepset.runtime.progress import ProgressBar
from sepset.utils.typing import Codes, Flags, Floats, Indices
from sepset_kernels.approximate.bucket_elimination import BucketWorkspace
from sepset_kernels.approximate.buckets import Buckets
from sepset_kernels.approximate.factor_graph import FACTOR_DTYPE, GraphArrays
from sepset_kernels.learning.missing_values import (
    OBSERVED_INDEX,
    SKIPPED_INDEX,
    accumulate_bucket_counts,
    condition_factors,
    eliminate_buckets,
)

OPERATIONS_PER_MISSING_VALUE = 500.0
"""The minimum cost of eliminating one missing value."""
_OPERATIONS_PER_ENTRY = 20.0
_BYTES_PER_ENTRY = 16
_BYTES_PER_RECORD = 100.0
_BYTES_PER_SLOT = 40.0
_ENTRIES_PER_CHUNK = 1 << 22  # `KeyboardInterrupt` is handled between chunks
_BUCKET_OVERHEAD_ENTRIES = 10
_MAX_TABLE_ENTRIES = 2.0**31  # offsets are 32-bit integers
_ORDER_SEARCH_OPERATIONS = 2e8
# A longer search for an order is worthwhile only if the first order has a size between these limits.
_MIN_SEARCHED_ENTRIES_PER_ROW = _ORDER_SEARCH_OPERATIONS / 1e3
_MAX_SEARCHED_ENTRIES_PER_ROW = 1e12


class ConditionedFactors(NamedTuple):
    """Factors over missing values, whose tables are strided views of a flat array."""

    table_starts: Indices
    """(factor_count,)."""
    arities: Indices
    """(factor_count,)."""
    variables: Indices
    """(slot_count,): the concatenated scopes, as indices of missing values."""
    strides: Indices
    """(slot_count,)."""


class _BucketSchedule(NamedTuple):
    """The buckets in elimination order, and the sizes of their workspace."""

    buckets: Buckets
    chunks: list[tuple[int, int]]
    """The range of buckets for each kernel call."""
    message_entry_count: int
    table_entry_count: int
    max_message_size: int


class MissingValueIndex:
    """An enumeration of the missing values of some rows: first the discrete ones by row, and then the continuous.

    A leaf's distribution sums to 1, so its missing values and their factors are skipped.
    """

    def __init__(self, codes: Codes, weights: Floats, is_leaf: Flags, is_continuous: Any = np.False_) -> None:
        self._codes = np.ascontiguousarray(codes.T)
        is_missing = self._codes < 0
        self._missing_indices = np.where(is_missing, SKIPPED_INDEX, OBSERVED_INDEX)
        is_missing &= ~is_leaf
        discrete_positions = np.flatnonzero(is_missing & ~is_continuous)
        flat_positions = np.append(discrete_positions, np.flatnonzero(is_missing & is_continuous))
        self._missing_indices.ravel()[flat_positions] = np.arange(flat_positions.size)
        self.row_indices, self.variables = np.divmod(flat_positions, len(codes))
        self.discrete_count = discrete_positions.size
        self.row_weights = weights

    def condition_graph(self, graph: GraphArrays) -> tuple[ConditionedFactors, Indices, Indices]:
        """Condition each factor on each row in which it has missing values.

        Return the new factors, the row of each, and the index in `graph` of each.
        """
        max_factor_count = int(np.diff(graph.incidence_starts)[self.variables].sum())
        factors = np.empty(max_factor_count, FACTOR_DTYPE)
        # The kernel writes a factor's slots before it knows whether the factor is retained, which needs extra space.
        slots = np.empty((2, max_factor_count + graph.slot_variables.size), np.int64)
        out = graph._replace(factors=factors, slot_variables=slots[0], slot_strides=slots[1])
        origins = np.empty(max_factor_count, np.int64)
        factor_count = condition_factors(graph, self._codes, self._missing_indices, out, origins)
        arities = factors["scope_stop"][:factor_count] - factors["scope_start"][:factor_count]
        variables, strides = slots[:, : arities.sum()].copy()
        table_starts = factors["offset"][:factor_count].copy()
        row_indices, factor_indices = np.divmod(origins[:factor_count], max(graph.factors.size, 1))
        return ConditionedFactors(table_starts, arities, variables, strides), row_indices, factor_indices

    def get_indices(self, row_indices: Indices, variables: Indices) -> Indices:
        """Return the index of each of these values, which is negative if it is observed or skipped."""
        return self._missing_indices[row_indices, variables]


class PerRowPlan:
    """A plan that eliminates the missing discrete values under `graph` and `extra_factors`, for any table values."""

    def __init__(
        self,
        graph: GraphArrays,
        missing_values: MissingValueIndex,
        memory_limit: float,
        extra_factors: ConditionedFactors | None = None,
    ) -> None:
        factors = missing_values.condition_graph(graph)[0]
        if extra_factors is not None:
            factors = ConditionedFactors(*map(np.append, factors, extra_factors, strict=True))
        variable_count = missing_values.discrete_count
        self._weights = missing_values.row_weights[missing_values.row_indices[:variable_count]]
        sizes = graph.sizes[missing_values.variables[:variable_count]]
        conditioned_graph = build_graph_structure(sizes, factors.arities, factors.variables)
        conditioned_graph.factors["offset"] = factors.table_starts
        self._graph = conditioned_graph._replace(slot_strides=factors.strides)
        self._chain_plan = ForwardBackwardPlan.from_graph(self._graph, self._weights)
        self._row_count = missing_values.row_weights.size

        entry_count = 0.0
        if self._chain_plan is None and variable_count:
            entry_count = self._order.entry_count
        if entry_count > min(memory_limit / _BYTES_PER_ENTRY, _MAX_TABLE_ENTRIES):
            raise TooCostly(
                f"Summing out the missing values of a row needs tables of at least {entry_count:.2g} entries, which "
                "is too many. Observe more variables, remove edges, or raise memory_limit."
            )
        self.operations = OPERATIONS_PER_MISSING_VALUE * variable_count + _OPERATIONS_PER_ENTRY * entry_count
        record_count = 2 * variable_count + factors.arities.size
        self.retained_bytes = _BYTES_PER_RECORD * record_count + _BYTES_PER_SLOT * factors.variables.size

    def compute_expectations(self, log_tables: Floats) -> tuple[float, Floats]:
        """Return the weighted sum of the rows' log Z over the plan's factors, and its gradient."""
        if self._chain_plan is not None and self._chain_plan.supports_tables(log_tables):
            return self._chain_plan.compute_expectations(log_tables)
        counts = np.zeros(log_tables.size)
        log_partition = 0.0
        if not self._weights.size:
            return log_partition, counts
        buckets, chunks, message_entry_count, table_entry_count, max_message_size = self._schedule
        graph = self._graph._replace(log_tables=log_tables)
        strides = np.zeros(self._weights.size, np.int64)
        with (
            self._buffer_pool.acquire_buffer(message_entry_count + table_entry_count) as buffer,
            ProgressBar(2 * len(chunks)) as progress,
        ):
            offsets = np.empty(max_message_size, np.int32)
            workspace = BucketWorkspace(buffer[:message_entry_count], buffer[message_entry_count:], offsets, strides)
            for bucket_start, bucket_stop in chunks:
                log_partition += eliminate_buckets(graph, buckets, bucket_start, bucket_stop, self._weights, workspace)
                progress.advance(1)
            workspace.messages.fill(0)
            for bucket_start, bucket_stop in reversed(chunks):
                accumulate_bucket_counts(graph, buckets, bucket_start, bucket_stop, self._weights, workspace, counts)
                progress.advance(1)
        return log_partition, counts

    @cached_property
    def _buffer_pool(self) -> BufferPool:
        return BufferPool.get_shared_pool()

    @cached_property
    def _order(self) -> EliminationOrder:
        order = find_graph_elimination_order(self._graph)
        entries_per_row = order.entry_count / self._row_count
        if order.is_complete and _MIN_SEARCHED_ENTRIES_PER_ROW < entries_per_row < _MAX_SEARCHED_ENTRIES_PER_ROW:
            return find_graph_elimination_order(self._graph, search_operations=_ORDER_SEARCH_OPERATIONS)
        return order

    @cached_property
    def _schedule(self) -> _BucketSchedule:
        order = self._order.sequence
        remaining_variables = np.delete(np.arange(self._weights.size), order)
        buckets = build_buckets(self._graph, np.append(order, remaining_variables))
        message_sizes = buckets.records["entry_count"]
        table_sizes = message_sizes * self._graph.sizes[buckets.records["variable"]]
        buckets.records["shift_offset"] = compute_start_offsets(table_sizes)
        chunk_indices = (table_sizes + _BUCKET_OVERHEAD_ENTRIES).cumsum() // _ENTRIES_PER_CHUNK
        chunk_starts = np.flatnonzero(np.diff(chunk_indices, prepend=-1))
        chunks = list(pairwise([*chunk_starts.tolist(), buckets.records.size]))
        return _BucketSchedule(
            buckets, chunks, int(message_sizes.sum()), int(table_sizes.sum()), int(message_sizes.max())
        )
