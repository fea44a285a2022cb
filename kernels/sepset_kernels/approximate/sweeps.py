"""Sweeps whose tasks are shared by threads, with the test for convergence between them.

A sweep is a sequence of phases. The tasks of one phase are independent, and each is a list of runs of consecutive
items. A kernel that takes a `SweepBatch` has this form::

    step, task = claim_sweep_task(queue, thread_index, batch, batch.step_start)
    while task >= 0:
        direction = get_direction(batch, step)
        for run in get_task_runs(batch, task, direction):
            for item in get_run_items(batch, run, direction):
                ...
        batch.task_results[task] = ...
        step, task = claim_sweep_task(queue, thread_index, batch, step)
"""

import math
from typing import NamedTuple

from sepset_kernels.jit import Floats, Indices, helper, llvm_inline
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task, is_stopped, stop_tasks

# The fields of `SweepBatch.summary`.
SWEEP_COUNT = 0
MIN_CHANGE = 1
"""The minimum, over the sweeps, of the largest result of a task."""
TOTAL = 2
"""The sum of the results of the last sweep's tasks."""


class SweepBatch(NamedTuple):
    """The tasks of a sweep, and the steps that one call runs. A sweep has a step for each phase, and one to end it."""

    phase_starts: Indices
    """(phase_count + 1,): the first task of each phase."""
    task_starts: Indices
    """(task_count + 1,): the first run of each task."""
    run_bounds: Indices
    """(run_count, 2): the start and the stop of each run."""
    reverses_phases: bool
    """Whether a backward sweep reverses the order of the phases, in addition to that within each task."""
    first_direction: int
    """The direction, 1 or -1, of the sweep that starts at step 0. Directions alternate."""
    step_start: int
    step_stop: int
    tolerance: float
    """The sweeps stop once no task's result exceeds this, or one is -inf."""
    task_results: Floats
    """(task_count,)"""
    summary: Floats
    """(3,): updated after each sweep."""


@llvm_inline
def get_direction(batch: SweepBatch, step: int) -> int:
    """Return 1 if `step` is in a forward sweep, and -1 if it is in a backward one."""
    return batch.first_direction * (1 - 2 * (step // batch.phase_starts.size % 2))


@llvm_inline
def _get_directed_range(start: int, stop: int, direction: int) -> range:
    """Return `range(start, stop)[::direction]`."""
    if direction > 0:
        return range(start, stop, 1)
    return range(stop - 1, start - 1, -1)


@llvm_inline
def get_task_runs(batch: SweepBatch, task: int, direction: int) -> range:
    """Return the indices of a task's runs, in the order of a sweep in `direction`."""
    return _get_directed_range(batch.task_starts[task], batch.task_starts[task + 1], direction)


@llvm_inline
def get_run_items(batch: SweepBatch, run: int, direction: int) -> range:
    """Return the items of a run, in the order of a sweep in `direction`."""
    return _get_directed_range(batch.run_bounds[run, 0], batch.run_bounds[run, 1], direction)


@helper
def claim_sweep_task(queue: TaskQueue, thread_index: int, batch: SweepBatch, step: int) -> tuple[int, int]:
    """Claim a task of `step` or of a later step, and return that step and the task, which is -1 if none is left."""
    phase_count = batch.phase_starts.size - 1
    while step < batch.step_stop and not is_stopped(queue):
        phase = step % (phase_count + 1)
        if phase == phase_count:
            while claim_task(queue, thread_index, 1):
                if _summarize_sweep(batch.task_results, batch.tolerance, batch.summary):
                    stop_tasks(queue)
        else:
            if batch.reverses_phases and get_direction(batch, step) < 0:
                phase = phase_count - 1 - phase
            first_task = batch.phase_starts[phase]
            if claim_task(queue, thread_index, batch.phase_starts[phase + 1] - first_task):
                return step, first_task + get_claimed_task(queue, thread_index)
        step += 1
    return step, -1


@helper
def _summarize_sweep(task_results: Floats, tolerance: float, summary: Floats) -> bool:
    """Update `summary`, (3,), from `task_results`, (task_count,), and return whether the sweeps should stop."""
    maximum = -math.inf
    total = 0.0
    for task in range(task_results.size):
        maximum = max(maximum, task_results[task])
        total += task_results[task]
    summary[SWEEP_COUNT] += 1
    summary[MIN_CHANGE] = min(summary[MIN_CHANGE], maximum)
    summary[TOTAL] = total
    return maximum <= tolerance or total == -math.inf
