"""The tasks of a long pass, and the kernel calls in which threads share them.

The tasks do not depend on the number of threads, so neither does the rounding. KeyboardInterrupt is handled between
the calls.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sepset.exact.plan import Plan
from sepset.exact.schedule import TASK_OPERATIONS, Schedule, compute_offsets_in_levels, estimate_step_operations
from sepset.exact.workspace import LinearRangeError
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.typing import Floats, Indices
from sepset_kernels.exact.parallel_pass import (
    ACCUMULATOR_PADDING,
    BY_BLOCKS,
    BY_BLOCKS_WITH_ACCUMULATORS,
    BY_OPERAND_B,
    JOB_DTYPE,
    LEVEL_DTYPE,
    run_parallel_pass,
)
from sepset_kernels.semirings import LOG, Semiring

_PREFERRED_MAX_TASK_COUNT = 128  # of one step, unless its tasks would then be too long
_MAX_TASK_OPERATIONS = 1.5e6  # about 0.1 s in log space
_SUFFICIENT_TASK_COUNT = 32
_CALL_OPERATIONS = 1.5e8  # of each thread in one kernel call
_LOG_SPACE_SLOWDOWN = 40
_MIN_THREAD_OPERATIONS = 2e5  # a thread with less work does not repay its start

_MIN_TERMS_PER_ACCUMULATOR_ENTRY = 16
_MAX_ACCUMULATOR_SIZE = 1 << 18  # entries, in all copies of one adjoint
_MIN_TERMS_PER_SKIPPED_BLOCK = 8  # with `BY_OPERAND_B`, each task inspects every block
_MIN_RANGE_COUNT = 4  # of such tasks, however small the blocks are
_SCRATCH_PADDING = 16  # entries, so that two threads do not write the same cache line


class ParallelPass:
    """The upward or the downward pass over a schedule. It holds scratch memory, so it serves one run at a time."""

    def __init__(self, plan: Plan, schedule: Schedule, is_downward: bool) -> None:
        self._nodes = plan.nodes
        self._steps = schedule.steps
        self._is_downward = is_downward
        self._scratch_size = plan.max_width + _SCRATCH_PADDING
        self._lane_count = plan.lane_count

        step_operations = estimate_step_operations(plan.nodes)[schedule.steps]
        if is_downward:
            step_operations *= 2 * plan.nodes["needs_adjoint"][schedule.steps]
        job_operations = np.add.reduceat(step_operations, schedule.job_starts[:-1])
        job_indices = np.flatnonzero(job_operations)
        if is_downward:
            job_indices = job_indices[::-1]
        job_operations = job_operations[job_indices]
        job_levels = np.cumsum(np.diff(schedule.job_levels[job_indices], prepend=-1) != 0) - 1

        self._jobs = jobs = np.zeros(job_indices.size, JOB_DTYPE)
        if jobs.size == 0:
            return
        jobs["start_position"] = schedule.job_starts[job_indices]
        jobs["stop_position"] = schedule.job_starts[job_indices + 1]
        accumulator_sizes = self._divide_jobs(job_operations)
        self._build_levels(job_levels, accumulator_sizes)

        task_operations = job_operations / jobs["task_count"]
        self._task_jobs = np.arange(jobs.size).repeat(jobs["task_count"])
        self._cumulative_operations = task_operations[self._task_jobs].cumsum()
        total_operations = job_operations.sum()
        critical_path_operations = np.maximum.reduceat(task_operations, np.flatnonzero(jobs["index_in_level"] == 0))
        useful_thread_count = min(
            2 * total_operations / critical_path_operations.sum() - 1, total_operations / _MIN_THREAD_OPERATIONS
        )
        self._max_thread_count = min(max(round(useful_thread_count), 1), len(self._extremes))
        term_counts = plan.nodes["size"][schedule.steps] * plan.nodes["summed_size"][schedule.steps].astype(np.float64)
        self._terms_per_operation = (2 if is_downward else 1) * term_counts.sum() / total_operations

    def run_tasks(
        self, pool: ThreadPool, offset_table: Indices, buffer: Floats, table_bounds: NDArray[Any], semiring: Semiring
    ) -> Floats:
        """Run the pass, and return the log of the constant by which it has divided each row's tables.

        Raises `LinearRangeError` if linear space could underflow or overflow.
        """
        if self._jobs.size == 0:
            return np.zeros(self._lane_count)
        thread_count = min(pool.thread_count, self._max_thread_count)
        scratch = np.empty((thread_count, self._scratch_size))
        log_scales = np.zeros((self._max_level_job_count, self._lane_count))
        is_out_of_range = np.zeros(1, np.bool_)
        levels = self._levels
        levels["needs_rescaling"] = False
        call_operations = thread_count * _CALL_OPERATIONS / (_LOG_SPACE_SLOWDOWN if semiring is LOG else 1)
        for start_task, stop_task, operations in self._iter_calls(call_operations):
            start_level = self._level_stops.searchsorted(start_task, "right")
            stop_level = self._level_stops.searchsorted(stop_task) + 1
            pool.run_kernel(
                run_parallel_pass,
                levels[start_level:stop_level],
                self._jobs,
                self._task_jobs,
                start_task,
                stop_task,
                self._is_downward,
                self._nodes,
                self._steps,
                offset_table,
                buffer,
                table_bounds,
                log_scales,
                scratch,
                self._accumulators,
                self._extremes,
                is_out_of_range,
                semiring,
                task_count=self._max_thread_count,
            )
            if is_out_of_range[0]:
                raise LinearRangeError
            pool.advance(operations * self._terms_per_operation)
        return log_scales.sum(axis=0)

    def _iter_calls(self, call_operations: float) -> Iterator[tuple[int, int, float]]:
        """Yield the start, the stop and the cost of consecutive ranges of tasks that cost about `call_operations`."""
        cumulative_operations = self._cumulative_operations
        start_task = 0
        completed_operations = 0.0
        while start_task < cumulative_operations.size:
            last_task = int(cumulative_operations.searchsorted(completed_operations + call_operations))
            stop_task = min(max(last_task, start_task) + 1, cumulative_operations.size)
            operations = cumulative_operations.item(stop_task - 1) - completed_operations
            yield start_task, stop_task, operations
            start_task = stop_task
            completed_operations += operations

    def _divide_jobs(self, job_operations: Floats) -> Indices:
        """Set the `task_count` and the `division` of each job, and return the size of its accumulators."""
        jobs = self._jobs
        steps = self._nodes[self._steps[jobs["start_position"]]]
        task_operations = 2 * TASK_OPERATIONS if self._is_downward else TASK_OPERATIONS
        max_task_counts = np.maximum(job_operations / _MAX_TASK_OPERATIONS, _PREFERRED_MAX_TASK_COUNT)
        task_counts = np.minimum(job_operations / task_operations, max_task_counts).astype(np.int64)
        task_counts = task_counts.clip(1, steps["block_count"])
        task_counts[jobs["stop_position"] - jobs["start_position"] > 1] = 1
        jobs["task_count"] = task_counts
        jobs["division"] = BY_BLOCKS
        if not self._is_downward:
            return np.zeros(jobs.size, np.int64)

        # Blocks that read the same entries of `b` add to the same entries of its adjoint.
        operands = self._nodes[steps["operand_b"]]
        b_block_sizes = (
            steps["outer_size"] * steps["summed_size"] * np.where(steps["is_elementwise"], steps["width"], 1)
        )
        b_block_counts = operands["size"] // b_block_sizes
        has_conflicts = operands["needs_adjoint"] & (b_block_counts < steps["block_count"]) & (task_counts > 1)
        term_counts = steps["size"] * steps["summed_size"]
        max_accumulator_sizes = np.minimum(term_counts // _MIN_TERMS_PER_ACCUMULATOR_ENTRY, _MAX_ACCUMULATOR_SIZE)
        copy_size = operands["size"] + ACCUMULATOR_PADDING
        copy_counts = np.minimum(task_counts, max_accumulator_sizes // copy_size)
        max_range_counts = term_counts // steps["block_count"] // _MIN_TERMS_PER_SKIPPED_BLOCK
        range_counts = np.minimum(task_counts, b_block_counts).clip(max=np.maximum(max_range_counts, _MIN_RANGE_COUNT))
        uses_copies = has_conflicts & (copy_counts > np.minimum(range_counts, _SUFFICIENT_TASK_COUNT))
        uses_ranges = has_conflicts & ~uses_copies
        jobs["task_count"] = np.select([uses_copies, uses_ranges], [copy_counts, range_counts], task_counts)
        jobs["division"] = np.select([uses_copies, uses_ranges], [BY_BLOCKS_WITH_ACCUMULATORS, BY_OPERAND_B], BY_BLOCKS)
        return uses_copies * copy_counts * copy_size  # type: ignore[no-any-return]

    def _build_levels(self, job_levels: Indices, accumulator_sizes: Indices) -> None:
        """Assign the task indices, and allocate the scratch memory that the largest level needs."""
        jobs = self._jobs
        task_counts = jobs["task_count"]
        jobs["first_task"] = task_counts.cumsum() - task_counts
        jobs["index_in_level"], level_job_counts = compute_offsets_in_levels(job_levels, np.ones(jobs.size, np.int64))
        jobs["accumulator_offset"], level_accumulator_sizes = compute_offsets_in_levels(job_levels, accumulator_sizes)
        _, level_task_counts = compute_offsets_in_levels(job_levels, task_counts)
        self._level_stops = level_task_counts.cumsum()
        self._levels = np.zeros(level_task_counts.size, LEVEL_DTYPE)
        self._levels["start_task"] = self._level_stops - level_task_counts
        self._levels["stop_task"] = self._level_stops
        self._levels["has_accumulators"] = level_accumulator_sizes > 0
        self._max_level_job_count = level_job_counts.max()
        self._accumulators = np.empty(level_accumulator_sizes.max())
        self._extremes = np.empty((level_task_counts.max(), 2, self._lane_count, 2))
