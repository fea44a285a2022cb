"""The division of a long plan's steps into jobs and levels, as `sepset_kernels.exact.parallel_pass` defines them.

A schedule does not depend on the number of threads, so neither does the rounding.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sepset.utils.typing import Flags, Floats, Indices

# The cost model of an upward pass.
OPERATIONS_PER_TERM = 0.3
OPERATIONS_PER_ENTRY = 1.0
OPERATIONS_PER_STEP = 30.0

TASK_OPERATIONS = 1e4
"""The cost of a typical task in the upward pass, which is several times that of the barrier after a level."""
_SERIAL_JOB_TASK_RATIO = 64  # a job that is alone in its level may be this much longer than a task


class Schedule(NamedTuple):
    """Steps in upward order, and their division into jobs. The jobs of one level may run concurrently."""

    steps: Indices
    """(step_count,), node indices."""
    job_starts: Indices
    """(job_count + 1,), positions in `steps`."""
    job_levels: Indices
    """(job_count,), nondecreasing."""


def estimate_step_operations(nodes: NDArray[Any]) -> Floats:
    """Return the cost of each node in the upward pass, which is zero for a leaf."""
    operations: Floats = nodes["size"] * (OPERATIONS_PER_TERM * nodes["summed_size"] + OPERATIONS_PER_ENTRY)
    operations += OPERATIONS_PER_STEP
    operations[: nodes.size // 2 + 1] = 0
    return operations


def build_serial_schedule(nodes: NDArray[Any], steps: Indices) -> Schedule:
    """Return a schedule that keeps the order of `steps`, so that threads share only the large ones."""
    node_operations = estimate_step_operations(nodes)
    is_large = _find_large_steps(nodes, node_operations)[steps]
    group_indices = node_operations[steps].cumsum() // (_SERIAL_JOB_TASK_RATIO * TASK_OPERATIONS)
    starts_job = np.ones(steps.size + 1, np.bool_)
    starts_job[1:-1] = is_large[1:] | is_large[:-1] | (group_indices[1:] != group_indices[:-1])
    job_starts = np.flatnonzero(starts_job)
    return Schedule(steps, job_starts, np.arange(job_starts.size - 1))


def build_concurrent_schedule(nodes: NDArray[Any]) -> Schedule:
    """Return a schedule in which each job runs in the level before the job that reads its result."""
    from sepset_kernels.exact.step_groups import group_steps

    node_operations = estimate_step_operations(nodes)
    is_large = _find_large_steps(nodes, node_operations)
    job_roots = np.empty(nodes.size, np.int64)
    depths = np.empty(nodes.size, np.int64)
    group_steps(nodes, node_operations, is_large, TASK_OPERATIONS, job_roots, depths)
    leaf_count = nodes.size // 2 + 1
    steps = leaf_count + np.lexsort((job_roots[leaf_count:], -depths[leaf_count:]))
    job_starts = np.flatnonzero(np.diff(job_roots[steps], prepend=-1, append=-1))
    job_depths = depths[steps[job_starts[:-1]]]
    return Schedule(steps, job_starts, job_depths[0] - job_depths)


def allocate_level_tables(schedule: Schedule, table_sizes: Indices) -> tuple[Indices, int]:
    """Return the offset of a temporary table for each step of a concurrent schedule, and their total size.

    Such a table is needed only in the level of its step and in the next, so odd and even levels alternate between two
    regions. `table_sizes` and the offsets are in the order of `schedule.steps`.
    """
    step_levels = schedule.job_levels.repeat(np.diff(schedule.job_starts))
    offsets, level_sizes = compute_offsets_in_levels(step_levels, table_sizes)
    even_region_size = int(level_sizes[::2].max())
    odd_region_size = int(level_sizes[1::2].max(initial=0))
    return offsets + even_region_size * (step_levels % 2), even_region_size + odd_region_size


def compute_offsets_in_levels(levels: Indices, sizes: Indices) -> tuple[Indices, Indices]:
    """Return the sum of the earlier `sizes` in each item's level, and each level's total.

    `levels` starts at 0, and increases in steps of 0 or 1.
    """
    starts = np.concatenate([[0], sizes.cumsum()])
    level_starts = starts[np.flatnonzero(np.diff(levels, prepend=-1, append=-1))]
    return starts[:-1] - level_starts[levels], np.diff(level_starts)


def _find_large_steps(nodes: NDArray[Any], node_operations: Floats) -> Flags:
    """Return whether each node is a step that is worth dividing into tasks."""
    return (node_operations >= 2 * TASK_OPERATIONS) & (nodes["block_count"] > 1)
