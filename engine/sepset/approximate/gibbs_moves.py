"""Single-site and block Gibbs moves."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from sepset.approximate.blocks import Block
from sepset.approximate.factor_graph import FactorGraph
from sepset.approximate.markov_chains import EMPTY_SUMS, ChainBatch, MCMCMoves
from sepset.approximate.tiling import tile_variables
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.typing import Flags, Floats, Indices
from sepset_kernels.approximate.gibbs import MarginalAccumulator
from sepset_kernels.approximate.ising_gibbs import MAX_COUPLING_SUM, IsingArrays, fill_ising_entries, run_ising_sweeps
from sepset_kernels.simd import LANE_COUNT

# The cost model of a sweep of one replica.
_OPERATIONS_PER_CALL = 4e3
_OPERATIONS_PER_SWEEP = 10
_OPERATIONS_PER_VARIABLE = 10
_OPERATIONS_PER_STATE = 8
_OPERATIONS_PER_STATE_AND_FACTOR = 3.5
_OPERATIONS_PER_ISING_VARIABLE = 8.0


def estimate_draw_operations(graph: FactorGraph, visit_counts: Indices | Flags) -> float:
    """Return the cost of drawing each variable from its bucket, as often as `visit_counts` specifies."""
    return float(visit_counts @ _estimate_update_operations(graph)) + _OPERATIONS_PER_SWEEP


def _estimate_update_operations(graph: FactorGraph) -> Floats:
    """Return the cost of drawing each variable from its bucket once."""
    arrays = graph.arrays
    state_operations = _OPERATIONS_PER_STATE + _OPERATIONS_PER_STATE_AND_FACTOR * np.diff(arrays.incidence_starts)
    return arrays.sizes * state_operations + _OPERATIONS_PER_VARIABLE


class BlockMoves:
    """Block Gibbs sampling, which draws each block in sequence."""

    def __init__(self, graph: FactorGraph, blocks: Sequence[Block]) -> None:
        self.blocks = blocks
        self._graph = graph
        visit_counts = np.bincount(np.concatenate([block.variables for block in blocks]), minlength=len(graph))
        self._visit_weights = 1 / visit_counts
        draw_operations = estimate_draw_operations(graph, visit_counts)
        call_operations = _OPERATIONS_PER_CALL if len(blocks) > 1 else 0.0
        self.operations = draw_operations + sum(2 * block.message_operations + call_operations for block in blocks)
        self.steady_operations = draw_operations if len(blocks) == 1 else self.operations
        self.task_count = max(block.tiling.task_count for block in blocks)

    def run_sweeps(self, chains: ChainBatch, sweep_count: int, sums: Floats | None = None) -> None:
        """Update every variable `sweep_count` times, as `MCMCMoves.run_sweeps` describes."""
        if sums is None:
            sums = EMPTY_SUMS
        accumulator = MarginalAccumulator(sums, self._graph.model_state_starts, self._visit_weights)
        if len(self.blocks) == 1:
            chains.resample_block(self.blocks[0], sweep_count, accumulator)
            return
        for _ in range(sweep_count):
            for block in self.blocks:
                chains.resample_block(block, 1, accumulator)


class IsingMoves:
    """Single-site Gibbs sampling of a binary pairwise graph without zeros, in terms of fields and couplings."""

    def __init__(self, graph: FactorGraph, pool: ThreadPool) -> None:
        arrays = graph.arrays
        degrees = np.diff(arrays.incidence_starts)
        update_operations = degrees + _OPERATIONS_PER_ISING_VARIABLE
        order, self._tiling = tile_variables(arrays, update_operations)
        entry_starts = np.zeros(len(graph) + 1, np.int64)
        np.cumsum(degrees[order] + 1, out=entry_starts[1:])
        entry_count = entry_starts[-1]
        log_weights = np.zeros(-(-entry_count // LANE_COUNT) * LANE_COUNT)
        self._ising_arrays = IsingArrays(entry_starts, np.empty(entry_count, np.int32), log_weights)
        max_coupling_sums = np.empty(self._tiling.tile_count)
        pool.run_kernel(
            fill_ising_entries,
            arrays,
            order,
            self._tiling.schedule.tile_starts,
            self._ising_arrays,
            max_coupling_sums,
            task_count=self._tiling.count_useful_threads(1),
        )
        self._graph = graph
        self._min_temperature = max_coupling_sums.max() / MAX_COUPLING_SUM
        self.operations = float(update_operations.sum()) + _OPERATIONS_PER_SWEEP
        self.steady_operations = self.operations
        self.task_count = self._tiling.task_count

    @cached_property
    def _log_space_moves(self) -> BlockMoves:
        """The fallback for temperatures at which the odds could overflow."""
        return _create_general_site_moves(self._graph)

    def run_sweeps(self, chains: ChainBatch, sweep_count: int, sums: Floats | None = None) -> None:
        """Update every variable `sweep_count` times, as `MCMCMoves.run_sweeps` describes."""
        if chains.temperatures.min() <= self._min_temperature:
            self._log_space_moves.run_sweeps(chains, sweep_count, sums)
            return
        if sums is None:
            sums = EMPTY_SUMS
        # The kernel ignores the accumulator's weights, so any array of floats is valid.
        accumulator = MarginalAccumulator(sums, self._graph.model_state_starts, chains.temperatures)
        weights = chains.get_scratch(self._ising_arrays.log_weights.size)
        chains.reserve_generators(self._tiling.tile_count)
        task_count = self._tiling.count_useful_threads(sweep_count * len(chains.states))
        for schedule, repeat_count in self._tiling.plan_sweeps(sweep_count):
            chains.pool.run_kernel(
                run_ising_sweeps,
                self._ising_arrays,
                schedule,
                chains.replicas,
                weights,
                repeat_count,
                accumulator,
                task_count=task_count,
            )


def create_site_moves(graph: FactorGraph, pool: ThreadPool) -> MCMCMoves:
    """Return the fastest implementation of single-site Gibbs sampling for `graph`, which is built on `pool`."""
    is_binary = graph.arrays.log_unaries.size == 2 * len(graph)
    if graph.is_pairwise and not graph.has_zeros and is_binary:
        return IsingMoves(graph, pool)
    return _create_general_site_moves(graph)


def _create_general_site_moves(graph: FactorGraph) -> BlockMoves:
    order, tiling = tile_variables(graph.arrays, _estimate_update_operations(graph))
    return BlockMoves(graph, [Block.from_single_sites(graph, order, tiling)])
