"""The arrangement of a pairwise graph's edges for vectorized belief propagation, and the schedule of its sweeps.

The variables are split into chunks. A task updates the edges between two chunks, or within one, and the tasks of a
phase share no chunk. `sepset_kernels.approximate.edge_layout` describes the segments.
"""

import math
from collections import Counter
from functools import partial

import numpy as np

from sepset import toolkit
from sepset_kernels.approximate.edge_layout import (
    DUMMY_VARIABLES_PER_CHUNK,
    EdgeBlocks,
    EdgePartition,
    SegmentBlocks,
    assign_edge_lanes,
    count_segment_edges,
    fill_edge_blocks,
)
from sepset_kernels.jit import Codes, Indices, Records
from sepset_kernels.simd import LANE_COUNT

_MAX_STATE_COUNT = 2**30  # offsets are 32-bit integers
_ENTRIES_PER_CALL = 1 << 25  # that one kernel call fills, so that interrupts are handled promptly
_OPERATIONS_PER_ENTRY = 0.4
_OPERATIONS_PER_STATE = 3.0

_MAX_SHARED_TABLE_COUNT = 8  # each costs a comparison for each edge
_TABLE_SAMPLE_SIZE = 1024  # the number of edges among which shared tables are sought
_MIN_SHARED_FRACTION = 1 / 32

# The number of chunks is a power of two.
_MIN_PARALLEL_OPERATIONS = 1e5
_MIN_CHUNK_OPERATIONS = 6e3
_MAX_CHUNK_OPERATIONS = 1e6
_PREFERRED_CHUNK_COUNT = 128
_MAX_CHUNK_COUNT = 512
_MIN_SEGMENT_OPERATIONS = 1200  # on average; an irregular graph has a segment for each pair of chunks


class EdgeLayout:
    """The position of each segment of edges, and the schedule. The graph must be one that `supports_graph` accepts."""

    def __init__(self, graph: toolkit.FactorGraph, pool: toolkit.ThreadPool) -> None:
        arrays = graph.arrays
        self.graph = graph
        self.pool = pool
        self.state_count = int(arrays.sizes[0])
        edge_operations = (_OPERATIONS_PER_ENTRY * self.state_count + _OPERATIONS_PER_STATE) * self.state_count
        operations = edge_operations * arrays.factors.size
        self._group_indices = _find_shared_tables(arrays.factors)

        chunk_count = _choose_chunk_count(operations)
        slot_bounds = np.arange(chunk_count) * arrays.slot_variables.size // chunk_count
        chunk_starts = np.append(arrays.incidence_starts.searchsorted(slot_bounds), len(graph))
        edge_counts = np.zeros((chunk_count, chunk_count, self._group_indices.size + 1), np.int32)
        partition = self._create_partition(chunk_starts, edge_counts)
        max_log_ranges = np.empty(chunk_count)
        pool.run_kernel(count_segment_edges, arrays, partition, max_log_ranges, task_count=chunk_count)
        self.max_log_range = float(max_log_ranges.max())
        """The largest sum of the log ranges of a variable's factors."""

        while len(edge_counts) > 1 and np.count_nonzero(edge_counts) * _MIN_SEGMENT_OPERATIONS > operations:
            edge_counts = edge_counts[::2] + edge_counts[1::2]
            edge_counts = edge_counts[:, ::2] + edge_counts[:, 1::2]
            partition = self._create_partition(partition.chunk_starts[::2].copy(), edge_counts)
        self._partition = partition
        self.chunk_starts = partition.chunk_starts
        """The first variable of each chunk, and the number of variables."""
        self._arrange_segments(edge_operations)

    @staticmethod
    def supports_graph(graph: toolkit.FactorGraph) -> bool:
        """Return whether `graph` is pairwise and dense enough to have cycles, with equal sizes and no zeros."""
        arrays = graph.arrays
        if not graph.is_pairwise or graph.has_zeros or arrays.factors.size < max(len(graph), 1):
            return False
        if max(arrays.log_unaries.size, arrays.factors.size) >= _MAX_STATE_COUNT:
            return False
        return bool(arrays.sizes.min() == arrays.sizes.max())

    @property
    def unshared_table_bytes(self) -> int:
        """The memory of the tables that belong to a single block."""
        return 8 * (self._table_count - self._group_indices.size) * LANE_COUNT * self.state_count**2

    def build_blocks(self, is_log_space: bool, start_codes: Codes | None = None) -> EdgeBlocks:
        """Return the tables, and messages that are uniform or, in linear space, favor `start_codes`."""
        arrays = self.graph.arrays
        state_count = self.state_count
        chunk_count = self.chunk_starts.size - 1
        beliefs = np.empty(arrays.log_unaries.size + chunk_count * DUMMY_VARIABLES_PER_CHUNK * state_count)
        beliefs[arrays.log_unaries.size :] = 1
        thread_count = min(self.pool.thread_count, chunk_count)
        edges = EdgeBlocks(
            lane_factors=np.full((self._block_count, LANE_COUNT), -1, np.int32),
            factor_lanes=np.empty(arrays.factors.size, np.int32),
            endpoint_offsets=np.empty((self._block_count, 2, LANE_COUNT), np.int32),
            tables=toolkit.allocate_aligned_zeros((self._table_count, state_count, state_count, LANE_COUNT)),
            table_indices=np.empty(self._block_count, np.int64),
            messages=toolkit.allocate_aligned_zeros((self._block_count, 2, state_count, LANE_COUNT)),
            beliefs=beliefs,
            dummy_offset=arrays.log_unaries.size,
            is_log_space=is_log_space,
            scratch=toolkit.allocate_thread_scratch(thread_count, 6 * state_count * LANE_COUNT),
        )
        codes = np.empty(0, np.int32) if start_codes is None else np.array(start_codes, np.int32)
        run_kernel = partial(self.pool.run_kernel, task_count=chunk_count)
        partition = self._partition
        ranks = np.zeros_like(partition.edge_counts)
        run_kernel(assign_edge_lanes, arrays, partition, self._segment_blocks, edges, ranks, codes)
        group_lanes = self._group_indices.astype(np.int32).repeat(LANE_COUNT).reshape(-1, LANE_COUNT)
        call_count = math.ceil((edges.tables.size + edges.messages.size) / _ENTRIES_PER_CALL)
        for call_index in range(call_count):
            blocks = self._segment_blocks._replace(
                segments=self._segment_blocks.segments[call_index::call_count].copy()
            )
            run_kernel(fill_edge_blocks, arrays, partition, blocks, edges, group_lanes, codes)
        return edges

    def _create_partition(self, chunk_starts: Indices, edge_counts: Codes) -> EdgePartition:
        variable_chunks = np.arange(chunk_starts.size - 1, dtype=np.int32).repeat(np.diff(chunk_starts))
        group_factors = self.graph.arrays.factors[self._group_indices]
        return EdgePartition(chunk_starts, variable_chunks, group_factors, edge_counts)

    def _arrange_segments(self, edge_operations: float) -> None:
        """Order the segments by phase, and give each its blocks and its tables."""
        edge_counts = self._partition.edge_counts
        segments = np.flatnonzero(edge_counts)
        phases = _color_chunk_pairs(*np.unravel_index(segments, edge_counts.shape)[:2])
        order = np.argsort(phases, kind="stable")
        segments = segments[order]
        segment_sizes = edge_counts.ravel()[segments].astype(np.int64)
        chunk_pairs, groups = np.divmod(segments, edge_counts.shape[2])

        block_counts = -(-segment_sizes // LANE_COUNT)
        block_bounds = np.append(0, block_counts.cumsum())
        shared_table_count = self._group_indices.size
        is_shared = groups < shared_table_count
        table_bounds = shared_table_count + np.append(0, np.where(is_shared, 0, block_counts).cumsum())
        block_starts, table_starts = np.zeros((2, *edge_counts.shape), np.int64)
        block_starts.flat[segments] = block_bounds[:-1]
        table_starts.flat[segments] = np.where(is_shared, groups, table_bounds[:-1])
        self._segment_blocks = SegmentBlocks(segments, block_starts, table_starts)
        self._block_count = int(block_bounds[-1])
        self._table_count = int(table_bounds[-1])
        run_bounds = np.column_stack([block_bounds[:-1], block_bounds[1:]])
        run_costs = edge_operations * segment_sizes.astype(np.float64)
        self.schedule = toolkit.SweepSchedule(run_bounds, run_costs, phases[order], chunk_pairs, reverses_phases=False)
        """The tasks of a sweep over the blocks."""


def _choose_chunk_count(operations: float) -> int:
    """Return the largest number of chunks to consider for a sweep that costs `operations`."""
    if operations < _MIN_PARALLEL_OPERATIONS:
        return 1
    chunk_count = min(operations / _MIN_CHUNK_OPERATIONS, _PREFERRED_CHUNK_COUNT)
    chunk_count = min(max(chunk_count, operations / _MAX_CHUNK_OPERATIONS), _MAX_CHUNK_COUNT)
    return 1 << int(math.log2(chunk_count))


def _color_chunk_pairs(lower_chunks: Indices, higher_chunks: Indices) -> Indices:
    """Color the pairs such that those with a common chunk differ, by whichever of two rules needs fewer colors."""
    distances = higher_chunks - lower_chunks
    distance_colors = 2 * distances + (lower_chunks // np.maximum(distances, 1)) % 2 * (distances > 0)  # 3 on a grid
    xor_colors = lower_chunks ^ higher_chunks  # optimal if all pairs occur
    return min(distance_colors, xor_colors, key=lambda colors: np.count_nonzero(np.bincount(colors)))


def _find_shared_tables(factors: Records) -> Indices:
    """Return the index of one factor for each of the most frequent combinations of a table and a multiplier."""
    sample_indices = range(0, factors.size, math.ceil(factors.size / _TABLE_SAMPLE_SIZE))
    sample = factors[:: sample_indices.step]
    keys = list(zip(sample["offset"].tolist(), sample["multiplier"].tolist(), strict=True))
    min_count = max(LANE_COUNT, _MIN_SHARED_FRACTION * len(keys))
    frequent_keys = [key for key, count in Counter(keys).most_common(_MAX_SHARED_TABLE_COUNT) if count >= min_count]
    return np.array([sample_indices[keys.index(key)] for key in frequent_keys], np.int64)
