"""The division of a sweep into phases of independent tasks, and its execution on threads.

A sweep visits items, such as variables, and each reads what its neighbors wrote. No two tasks of a phase have
neighboring items, so the result is that of one sequential order, whatever the number of threads.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.numerics import allocate_aligned_zeros
from sepset.utils.typing import Codes, Floats, Indices
from sepset_kernels.approximate.sweeps import MIN_CHANGE, SWEEP_COUNT, TOTAL, SweepBatch

_MIN_PARALLEL_OPERATIONS = 2e5  # the cost of the smallest sweep that is divided
_MIN_TASK_OPERATIONS = 8e3  # a smaller task is not worth the barrier after it
_CALL_OPERATIONS = 1e8  # about 0.1 s on one thread, so that interrupts are handled promptly
_MAX_CALL_FACTOR = 4  # a call is longer on many threads, since waking each takes time
_MIN_THREAD_OPERATIONS = 1e5  # of one call, for each thread that it wakes
_SCRATCH_GAP_ENTRY_COUNT = 64  # several cache lines, since processors prefetch the next ones

# Schedules are compared by their estimated speedup on a machine of this size.
_REFERENCE_THREAD_COUNT = 16
_BARRIER_OPERATIONS = 2e3
_SUFFICIENT_SPEEDUP = 6
_MIN_SPEEDUP = 1.5

_STRIP_COUNT = 128
_MAX_WAVEFRONT_BAND_COUNT = 84  # a square grid then has up to 36 tiles in a phase
_MAX_WAVEFRONT_CHUNK_COUNT = 256
_MAX_LEVEL_TASK_COUNT = 4096


class SweepSummary(NamedTuple):
    """The outcome of consecutive sweeps.

    Parameters
    ----------
    sweep_count : int
        The number of sweeps that ran.
    min_change : float
        The minimum, over the sweeps, of the largest result of a task.
    total : float
        The sum of the results of the last sweep's tasks.
    """

    sweep_count: int
    min_change: float
    total: float


class SweepSchedule:
    """The tasks of a sweep, each a list of runs of consecutive items.

    Parameters
    ----------
    run_bounds : ndarray of shape (run_count, 2)
        The start and the stop of each run, sorted by phase and then by task.
    run_costs : ndarray of shape (run_count,)
        The operations of each run.
    run_phases : ndarray of shape (run_count,)
        A number that is equal for the runs of one phase.
    run_tasks : ndarray of shape (run_count,)
        A number that, within a phase, is equal for the runs of one task.
    reverses_phases : bool, default True
        Whether a backward sweep is the exact reverse of a forward one. Otherwise it only reverses each task.

    Attributes
    ----------
    operations : float
        The cost of one sweep.
    speedup : float
        The estimated speedup on 16 threads.
    max_thread_count : int
        The number of threads that can be useful. A caller may lower it, to limit its scratch memory.
    """

    def __init__(
        self, run_bounds: Indices, run_costs: Floats, run_phases: Any, run_tasks: Any, reverses_phases: bool = True
    ) -> None:
        is_phase_start = _mark_changes(run_phases)
        task_starts = np.flatnonzero(is_phase_start | _mark_changes(run_tasks))
        task_costs = np.add.reduceat(run_costs, task_starts)
        is_phase_start = is_phase_start[task_starts]
        self.operations = max(float(task_costs.sum()), 1.0)
        self.speedup, self.max_thread_count = _estimate_parallelism(task_costs, np.flatnonzero(is_phase_start))
        # A call ends only between phases, so a long phase is split.
        phase_starts = np.flatnonzero(is_phase_start | _mark_changes(task_costs.cumsum() // _CALL_OPERATIONS))
        self._run_bounds = np.ascontiguousarray(run_bounds, np.int64)
        self._task_starts = np.append(task_starts, len(run_bounds))
        self._phase_starts = np.append(phase_starts, task_starts.size)
        self._phase_costs = np.add.reduceat(task_costs, phase_starts)
        self._reverses_phases = reverses_phases
        self._task_results = np.zeros(task_starts.size)

    def run_sweeps(
        self,
        pool: ThreadPool,
        kernel: Callable[..., None],
        *arguments: Any,
        direction: int = 1,
        sweep_count: int = 1,
        tolerance: float = -math.inf,
    ) -> SweepSummary:
        """Run sweeps in alternating directions, by calls of `kernel(queue, thread_index, batch, *arguments)`.

        Parameters
        ----------
        pool : ThreadPool
            The threads.
        kernel : callable
            A kernel of the form that `sepset_kernels.approximate.sweeps` describes.
        *arguments
            Its other arguments.
        direction : {1, -1}, default 1
            The direction of the first sweep.
        sweep_count : int, default 1
            The maximum number of sweeps.
        tolerance : float, default -inf
            The sweeps stop once no task's result exceeds this, or one is -inf.

        Returns
        -------
        SweepSummary
            The number of sweeps that ran, and their results.
        """
        summary = np.array([0.0, math.inf, 0.0])
        call_factor = min(math.ceil(min(pool.thread_count, self.max_thread_count) / 4), _MAX_CALL_FACTOR)
        task_count = min(self.max_thread_count, int(self.operations * sweep_count / _MIN_THREAD_OPERATIONS))
        for step_start, step_stop in self._split_steps(direction, sweep_count, call_factor * _CALL_OPERATIONS):
            batch = SweepBatch(
                self._phase_starts,
                self._task_starts,
                self._run_bounds,
                self._reverses_phases,
                direction,
                step_start,
                step_stop,
                float(tolerance),
                self._task_results,
                summary,
            )
            pool.run_kernel(kernel, batch, *arguments, task_count=task_count)
            if summary[MIN_CHANGE] <= tolerance or summary[TOTAL] == -math.inf:
                break
        return SweepSummary(int(summary[SWEEP_COUNT]), float(summary[MIN_CHANGE]), float(summary[TOTAL]))

    def _split_steps(self, direction: int, sweep_count: int, call_operations: float) -> Iterator[tuple[int, int]]:
        """Yield the start and the stop of the steps of each call, which are either whole sweeps or a part of one."""
        sweep_step_count = self._phase_starts.size
        if self.operations <= call_operations:
            call_sweep_count = int(call_operations / self.operations)
            for sweep in range(0, sweep_count, call_sweep_count):
                yield sweep * sweep_step_count, min(sweep + call_sweep_count, sweep_count) * sweep_step_count
            return
        for sweep in range(sweep_count):
            phase_costs = self._phase_costs[:: direction if self._reverses_phases else 1]
            call_starts = np.flatnonzero(_mark_changes(phase_costs.cumsum() // call_operations))
            yield from pairwise((sweep * sweep_step_count + np.append(call_starts, sweep_step_count)).tolist())
            direction = -direction


def _estimate_parallelism(task_costs: Floats, phase_starts: Indices) -> tuple[float, int]:
    """Return the speedup on the reference machine, and the number of threads that can be useful."""
    if phase_starts.size == task_costs.size:
        return 1.0, 1
    max_task_costs = np.maximum.reduceat(task_costs, phase_starts)
    phase_durations = np.maximum(np.add.reduceat(task_costs, phase_starts) / _REFERENCE_THREAD_COUNT, max_task_costs)
    speedup = float(task_costs.sum() / (phase_durations + _BARRIER_OPERATIONS).sum())
    max_task_count = int(np.diff(phase_starts, append=task_costs.size).max())
    return speedup, min(max_task_count, math.ceil(2 * task_costs.sum() / max_task_costs.sum()))


def allocate_thread_scratch(thread_count: int, entry_count: int, fill_value: float = 0.0) -> Floats:
    """Allocate scratch memory in which threads share no cache line.

    Parameters
    ----------
    thread_count : int
        The number of threads.
    entry_count : int
        The number of entries that each needs.
    fill_value : float, default 0
        The initial value of each entry.

    Returns
    -------
    ndarray of shape (thread_count, at least entry_count)
        Rows that start on a cache line.
    """
    row_length = (entry_count // _SCRATCH_GAP_ENTRY_COUNT + 2) * _SCRATCH_GAP_ENTRY_COUNT
    scratch: Floats = allocate_aligned_zeros((thread_count, row_length))
    if fill_value:
        scratch.fill(fill_value)
    return scratch


def plan_sweep(
    cumulative_costs: Floats, levels: Codes | None = None, first_neighbors: Codes | None = None
) -> SweepSchedule:
    """Divide a sweep over the items 0, 1, ... into as many independent tasks as is worthwhile.

    Parameters
    ----------
    cumulative_costs : ndarray of shape (item_count + 1,)
        The operations of the items before each one, and finally those of all.
    levels : ndarray of shape (item_count,), optional
        A non-negative number for each item that exceeds those of its earlier neighbors. Without it, the schedule is
        sequential.
    first_neighbors : ndarray of shape (item_count,), optional
        The earliest of each item and its neighbors. If it is given, the schedule may change the order of neighbors.
        Otherwise the result of a sweep equals that of a loop over the items.

    Returns
    -------
    SweepSchedule
        A schedule that depends only on the arguments.
    """
    if levels is None or cumulative_costs[-1] < _MIN_PARALLEL_OPERATIONS:
        return _plan_sequence(cumulative_costs)
    best_schedule = None
    for schedule in _generate_schedules(cumulative_costs, levels, first_neighbors):
        if schedule.speedup > (_MIN_SPEEDUP if best_schedule is None else _MIN_SPEEDUP * best_schedule.speedup):
            best_schedule = schedule
        if schedule.speedup >= _SUFFICIENT_SPEEDUP:
            break
    return best_schedule or _plan_sequence(cumulative_costs)


def _generate_schedules(
    cumulative_costs: Floats, levels: Codes, first_neighbors: Codes | None
) -> Iterator[SweepSchedule]:
    """Yield the candidate schedules, in descending order of their locality in memory."""
    if first_neighbors is not None:
        yield _plan_strips(cumulative_costs, first_neighbors)
    yield _plan_wavefront(cumulative_costs, levels)
    yield _plan_levels(cumulative_costs, levels)


def _plan_sequence(cumulative_costs: Floats) -> SweepSchedule:
    """Return a schedule with one task in each phase."""
    bounds = _split_by_cost(cumulative_costs, math.ceil(cumulative_costs[-1] / _CALL_OPERATIONS))
    chunks = np.arange(bounds.size - 1)
    return _build_schedule(cumulative_costs, bounds, chunks, chunks)


def _plan_strips(cumulative_costs: Floats, first_neighbors: Codes) -> SweepSchedule:
    """Split the items into strips, and color those cyclically, with more colors than the distance of any neighbors."""
    strip_count = min(_STRIP_COUNT, math.ceil(cumulative_costs[-1] / _MIN_TASK_OPERATIONS))
    bounds = _split_by_cost(cumulative_costs, strip_count)
    strips = np.arange(bounds.size - 1)
    first_neighbor_strips = bounds.searchsorted(np.minimum.reduceat(first_neighbors, bounds[:-1]), "right") - 1
    color_count = (strips - first_neighbor_strips).max() + 1
    return _build_schedule(cumulative_costs, bounds, strips % color_count, strips, reverses_phases=False)


def _plan_wavefront(cumulative_costs: Floats, levels: Codes) -> SweepSchedule:
    """Make a task of each chunk of items in each band of levels. On a grid, that is a parallelogram.

    Neither the chunk nor the band decreases from an item to a later neighbor, so their sum is a valid phase.
    """
    tile_count = cumulative_costs[-1] / _MIN_TASK_OPERATIONS
    band_count = min(_MAX_WAVEFRONT_BAND_COUNT, math.ceil(math.sqrt(1.5 * tile_count)))
    chunk_count = min(_MAX_WAVEFRONT_CHUNK_COUNT, math.ceil(2 * tile_count / band_count))  # a chunk has half the bands
    bands = levels // (int(levels.max()) // band_count + 1)
    chunk_bounds = _split_by_cost(cumulative_costs, chunk_count)
    bounds = _find_run_bounds(bands, chunk_bounds)
    run_bands = bands[bounds[:-1]]
    run_chunks = chunk_bounds.searchsorted(bounds[:-1], "right")
    return _build_schedule(cumulative_costs, bounds, run_chunks + run_bands, run_bands)


def _plan_levels(cumulative_costs: Floats, levels: Codes) -> SweepSchedule:
    """Make a phase of each level, which suits irregular graphs, since those have few levels."""
    task_operations = max(_MIN_TASK_OPERATIONS, cumulative_costs[-1] / _MAX_LEVEL_TASK_COUNT)
    chunk_bounds = _split_by_cost(cumulative_costs, math.ceil(cumulative_costs[-1] / task_operations))
    bounds = _find_run_bounds(levels, chunk_bounds)
    run_levels = levels[bounds[:-1]]
    order = _sort_stably(run_levels)
    run_costs = np.diff(cumulative_costs[bounds])[order]
    run_tasks = (run_costs.cumsum() - run_costs / 2) // task_operations
    return SweepSchedule(np.column_stack([bounds[order], bounds[order + 1]]), run_costs, run_levels[order], run_tasks)


def _build_schedule(
    cumulative_costs: Floats, bounds: Indices, run_phases: Any, run_tasks: Any, reverses_phases: bool = True
) -> SweepSchedule:
    """Return the schedule of the runs between consecutive `bounds`, which may have their phases in any order."""
    order = _sort_stably(run_phases * (run_tasks.max() + 1) + run_tasks)
    run_bounds = np.column_stack([bounds[order], bounds[order + 1]])
    run_costs = np.diff(cumulative_costs[bounds])[order]
    return SweepSchedule(run_bounds, run_costs, run_phases[order], run_tasks[order], reverses_phases)


def _split_by_cost(cumulative_costs: Floats, chunk_count: int) -> Indices:
    """Return the bounds of at most `chunk_count` chunks of similar cost. Without items, there is one empty chunk."""
    item_count = cumulative_costs.size - 1
    if chunk_count <= 1:
        return np.array([0, item_count])
    chunk_starts = cumulative_costs.searchsorted(np.arange(chunk_count) * (cumulative_costs[-1] / chunk_count))
    return np.unique(np.append(chunk_starts, item_count))


def _find_run_bounds(keys: Codes, chunk_bounds: Indices) -> Indices:
    """Return the bounds of the runs of items that have the same key and the same chunk."""
    is_bound = np.append(_mark_changes(keys), True)
    is_bound[chunk_bounds] = True
    return np.flatnonzero(is_bound)


def _mark_changes(values: Any) -> Any:
    """Return which entries are the first, or differ from their predecessor."""
    is_change = np.empty(values.size, np.bool_)
    is_change[:1] = True
    np.not_equal(values[1:], values[:-1], out=is_change[1:])
    return is_change


def _sort_stably(keys: Any) -> Indices:
    """Return the indices that sort non-negative integers. NumPy uses a radix sort if they fit 16 bits."""
    return np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable")
