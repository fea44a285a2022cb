"""Execution of a plan: iteration over slices, reuse of workspaces, and the fallback from linear to log space."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice, product
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from sepset.data.evidence import Evidence
from sepset.exact.cpu_workspace import CpuWorkspace
from sepset.exact.plan import Plan
from sepset.exact.workspace import LinearRangeError, Workspace
from sepset.runtime.progress import ProgressBar
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.numerics import get_code_dtype
from sepset.utils.typing import Codes, Floats, Indices
from sepset_kernels.semirings import LINEAR, LOG, MAX, Semiring

if TYPE_CHECKING:
    from sepset.runtime.executors.base import Cluster, RemoteHandle

type WorkspaceFunction[Value] = Callable[[Workspace], Value]
"""A function that runs passes in a workspace whose evidence is set, and returns a result."""

_MAX_RETAINED_BYTES = 256e6  # bounds the memory of an idle `infer` object under a large memory limit
_LARGE_PLAN_OPERATIONS = 1e8  # a costlier plan divides its own steps among the threads

_CACHE_BYTES = 1e7  # the buffer of a block of rows should fit in the processor's cache
_MIN_LANE_COUNT = 4  # shorter loops over rows gain nothing
_PREFERRED_MIN_LANE_COUNT = 16  # used even if the buffer then exceeds the cache
_MAX_LANE_COUNT = 1024
_MAX_BATCHED_BUFFER_SIZE = 1 << 21  # entries; a larger plan has long inner loops without a row axis
# The rows of a long frame are processed without Python between the blocks, which can then fit in a core's own cache.
_MIN_ROW_KERNEL_ROW_COUNT = 1 << 14
_ROW_KERNEL_CACHE_BYTES = 4e6  # by the plan for one row, whose tables share less storage than those of a block
_ROW_KERNEL_MIN_LANE_COUNT = 64


class ResourceLimits(NamedTuple):
    """The options that a runner needs.

    `Options` holds the plans, so a reference to it would create a cycle and delay freeing their tables.

    Attributes
    ----------
    memory : float
        The option `memory_limit`.
    threads : int
        The option `threads`.
    cluster : object or None
        The adapter of the option `executor`.
    """

    memory: float
    threads: int
    cluster: Cluster | None = None

    @property
    def max_retained_bytes(self) -> float:
        """The memory for tables that an `infer` object may retain between queries."""
        return min(self.memory / 8, _MAX_RETAINED_BYTES)


def should_use_row_kernel(plan: Plan, row_count: int) -> bool:
    """Return whether a frame is long enough to repay compiling `run_row_blocks`, and has codes that it can read."""
    return row_count >= _MIN_ROW_KERNEL_ROW_COUNT and get_code_dtype(plan.reduced_model.form.sizes) == np.int8


class PlanRunner:
    """Runs one plan on the CPU. A subclass that overrides `create_workspace` runs it on other hardware.

    The runner iterates over slices and blocks of rows, reuses small workspaces between queries, and repeats a run in
    log space if necessary. It can be called from several threads at once.

    Parameters
    ----------
    plan : Plan
        The plan.
    limits : ResourceLimits
        The limits on the host's memory and threads, and the executor.

    Attributes
    ----------
    plan : Plan
        The plan.
    limits : ResourceLimits
        As given.
    uses_device_memory : bool
        Whether the tables are not in the host's memory.
    speedup : float
        A class attribute: how many times as fast as the CPU the hardware runs a large plan. The planner divides its
        cost estimates, and the time that it spends searching for an elimination order, by this number.
    code_dtype : type
        A class attribute: the integer type of a frame's codes in a workspace.
    """

    speedup: ClassVar[float] = 1.0
    code_dtype: ClassVar[type] = np.int32

    def __init__(self, plan: Plan, limits: ResourceLimits) -> None:
        self.plan = plan
        self.limits = limits
        self.uses_device_memory = self.get_device_memory() is not None
        self._retains_workspaces = self.should_retain_workspaces()
        self._offset_tables: list[Indices] = []  # at most one, which copies of this runner share
        self._idle_workspaces: dict[Semiring, list[Workspace]] = {LINEAR: [], LOG: [], MAX: []}

    @classmethod
    def get_device_memory(cls) -> float | None:
        """Return the memory for tables, if they are not in the host's memory. A larger plan is sliced or declined.

        Returns
        -------
        float or None
            The limit in bytes, or None if `memory_limit` applies.
        """
        return None

    @classmethod
    def choose_lane_count(cls, plan: Plan, row_count: int, limits: ResourceLimits) -> int:
        """Choose how many rows of a frame one run processes. On the CPU, that is as many as fit in the cache.

        Parameters
        ----------
        plan : Plan
            The plan for one row.
        row_count : int
            The length of the frame.
        limits : ResourceLimits
            The limits on the host.

        Returns
        -------
        int
            The number of rows, at least 1.
        """
        memory_lane_count = limits.memory // (8 * plan.memory)
        cache_lane_count = max(_CACHE_BYTES // (8 * plan.buffer_size), _PREFERRED_MIN_LANE_COUNT)
        if should_use_row_kernel(plan, row_count):
            core_lane_count = max(_ROW_KERNEL_CACHE_BYTES // (8 * plan.buffer_size), _ROW_KERNEL_MIN_LANE_COUNT)
            cache_lane_count = min(cache_lane_count, core_lane_count)
        lane_count = int(min(cache_lane_count, _MAX_LANE_COUNT, row_count, memory_lane_count))
        if lane_count < _MIN_LANE_COUNT or plan.buffer_size > _MAX_BATCHED_BUFFER_SIZE:
            return 1
        if lane_count > 64:
            lane_count -= lane_count % 8  # a multiple of the SIMD width
        return lane_count

    def create_workspace(self, semiring: Semiring) -> Workspace:
        """Allocate the tables for runs of the plan.

        Parameters
        ----------
        semiring : object
            The argument of `Workspace`.

        Returns
        -------
        Workspace
            A new workspace.
        """
        if self._offset_tables:
            offset_table = self._offset_tables[0]
        else:
            offset_table = self.plan.build_offset_table()
            if self._retains_workspaces:
                self._offset_tables[:] = [offset_table]
        return CpuWorkspace(self.plan, offset_table, semiring, np.empty(self.plan.buffer_size))

    def estimate_operations(self) -> float:
        """Estimate the time of all slices of the plan, for one query or one block of rows.

        Returns
        -------
        float
            The time, in the unit of `Cost.operations`.
        """
        return self.plan.operations / self.speedup

    def should_retain_workspaces(self) -> bool:
        """Decide whether workspaces stay allocated between queries.

        Returns
        -------
        bool
            Whether the plan is small enough.
        """
        return self.plan.memory <= self.limits.max_retained_bytes

    @property
    def host_bytes(self) -> float:
        """The host memory that one run needs."""
        plan = self.plan
        if not self.uses_device_memory:
            return plan.memory
        return plan.memory - 8.0 * (plan.buffer_size + plan.offset_count)

    @property
    def divides_steps(self) -> bool:
        """Whether the threads share each block of a frame's rows, instead of running separate blocks."""
        return self.plan.operations > _LARGE_PLAN_OPERATIONS or self.plan.memory > self.limits.memory / 8

    @property
    def max_concurrent_runs(self) -> int:
        """The number of blocks of a frame's rows that may run at once."""
        if self.divides_steps:
            return 1
        return min(self.limits.threads, int(self.limits.memory // (2 * self.plan.memory)))

    def prepare_codes(self, codes: Codes) -> Codes:
        """Convert a block of a frame's rows to the `codes` of a workspace.

        Parameters
        ----------
        codes : ndarray of shape (column_count, row_count)
            The codes of at most `plan.lane_count` rows.

        Returns
        -------
        ndarray of shape (max(column_count, 1), lane_count)
            Contiguous codes, in which the last row is repeated.
        """
        column_count, row_count = codes.shape
        block: Codes = np.empty((max(column_count, 1), self.plan.lane_count), self.code_dtype)
        block[column_count:] = 0
        block[:column_count, :row_count] = codes
        block[:column_count, row_count:] = codes[:, -1:]
        return block

    @property
    def retained_bytes(self) -> float:
        """The memory that stays allocated between queries."""
        workspace_count = sum(map(len, self._idle_workspaces.values()))
        return self.host_bytes * workspace_count + self.plan.nodes.nbytes + self.plan.variables.nbytes

    @property
    def is_distributed(self) -> bool:
        """Whether slices run on an executor. Workspace functions must then be picklable and have no side effects."""
        cluster = self.limits.cluster
        return bool(cluster and self.plan.sliced_variables and cluster.should_distribute(self.estimate_operations()))

    def copy_with_tables(self, log_tables: Floats) -> PlanRunner:
        """Create a runner of the same plan for other tables, which shares this runner's workspaces.

        Parameters
        ----------
        log_tables : ndarray
            The replacement of the array form's `log_tables`. It must not be modified afterward, and the model must
            not have been pruned by its zeros.

        Returns
        -------
        PlanRunner
            The new runner.
        """
        reduced_model = copy.copy(self.plan.reduced_model)
        reduced_model.form = reduced_model.form._replace(log_tables=log_tables)
        plan = copy.copy(self.plan)
        plan.reduced_model = reduced_model
        runner = object.__new__(type(self))
        vars(runner).update(vars(self), plan=plan)
        vars(runner).pop("_remote_handle", None)
        return runner

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the runner for a worker: without workspaces, and limited to one thread."""
        plan = copy.copy(self.plan)
        plan.axes = plan.axes[: plan.nodes["rank"].sum()]  # the rest is uninitialized capacity
        return type(self), (plan, ResourceLimits(self.limits.memory, 1))

    def map_slices[Value](
        self, evidence: Evidence, function: WorkspaceFunction[Value], semiring: Semiring = LINEAR
    ) -> Iterable[Value]:
        """Run a function on each slice that is consistent with the evidence.

        Parameters
        ----------
        evidence : Evidence
            The checked evidence.
        function : callable
            A function that runs passes in the workspace that it receives.
        semiring : object, optional
            The argument of `Workspace`. The default requests sums.

        Returns
        -------
        iterable
            The result for each slice.
        """
        codes = evidence.codes[:, None]
        if not self.plan.is_single_call:
            map_function = self._map_slices_on_cluster if self.is_distributed else self._map_slices_locally
            return map_function(codes, evidence.log_weights, function, semiring)
        workspaces = [self._acquire_workspace(semiring)]
        result = self._run_with_fallback(workspaces, codes, evidence.log_weights, function, None)
        self._release_workspace(workspaces[0])
        return (result,)

    def map_inputs[Value](
        self,
        code_blocks: Iterable[Codes],
        log_weights: Floats | None,
        function: WorkspaceFunction[Value],
        semiring: Semiring,
        pool: ThreadPool | None,
    ) -> Iterator[Value]:
        """Run a function on each of several sets of hard evidence, in one workspace.

        Parameters
        ----------
        code_blocks : iterable of ndarray
            The `codes` of each run.
        log_weights : ndarray or None
            The soft evidence of all runs.
        function : callable
            A function that runs passes in the workspace that it receives.
        semiring : object
            The argument of `Workspace`.
        pool : ThreadPool or None
            The threads that share each run.

        Yields
        ------
        object
            The result of each run.
        """
        workspaces = [self._acquire_workspace(semiring)]
        for codes in code_blocks:
            yield self._run_with_fallback(workspaces, codes, log_weights, function, pool)
        self._release_workspace(workspaces[0])

    @contextmanager
    def borrow_workspace(self, semiring: Semiring) -> Iterator[Workspace]:
        """Lend a workspace for a `with` block, without evidence and without the fallback to log space.

        Parameters
        ----------
        semiring : object
            The argument of `Workspace`.

        Yields
        ------
        Workspace
            An idle workspace, or a new one.
        """
        workspace = self._acquire_workspace(semiring)
        yield workspace
        self._release_workspace(workspace)

    def _run_with_fallback[Value](
        self,
        workspaces: list[Workspace],
        codes: Codes,
        log_weights: Floats | None,
        function: WorkspaceFunction[Value],
        pool: ThreadPool | None,
    ) -> Value:
        """Call `function` on the only item of `workspaces`, which is replaced if the run needs log space.

        The list holds the only reference, so a large workspace is freed before its replacement is allocated.
        """
        workspace = workspaces[0]
        workspace.codes = codes
        workspace.log_weights = log_weights
        workspace.pool = pool
        try:
            return function(workspace)
        except LinearRangeError:
            if workspace.semiring is not LINEAR:
                raise
        self._release_workspace(workspaces.pop())
        del workspace
        workspaces.append(self._acquire_workspace(LOG))
        return self._run_with_fallback(workspaces, codes, log_weights, function, pool)

    def _map_slices_locally[Value](
        self,
        codes: Codes,
        log_weights: Floats | None,
        function: WorkspaceFunction[Value],
        semiring: Semiring,
        slice_range: slice = slice(None),
    ) -> Iterator[Value]:
        with ThreadPool(self.limits.threads, self.plan.slice_count * self.plan.term_count) as pool:
            yield from self.map_inputs(
                self._iter_slice_codes(codes, slice_range), log_weights, function, semiring, pool
            )

    def _map_slices_on_cluster[Value](
        self, codes: Codes, log_weights: Floats | None, function: WorkspaceFunction[Value], semiring: Semiring
    ) -> Iterator[Value]:
        cluster = self.limits.cluster
        assert cluster is not None
        slice_count = math.prod(map(len, self._list_allowed_states(codes)))
        remote_handles = (self._remote_handle, cluster.store_value(function))
        task_size = cluster.compute_task_size(slice_count, self.plan.operations / self.plan.slice_count)
        remote_calls = (
            (remote_handles, (codes, log_weights, semiring, slice(start, start + task_size)))
            for start in range(0, slice_count, task_size)
        )
        with ProgressBar(slice_count) as progress:
            for results in cluster.map(PlanRunner._run_slice_task, remote_calls):
                progress.advance(len(results))
                yield from results

    def _run_slice_task[Value](
        self,
        function: WorkspaceFunction[Value],
        codes: Codes,
        log_weights: Floats | None,
        semiring: Semiring,
        slice_range: slice,
    ) -> list[Value]:
        """Run a range of slices on a worker."""
        # Semirings are compared by identity, which pickling does not preserve.
        local_semiring = next(candidate for candidate in self._idle_workspaces if candidate == semiring)
        return list(self._map_slices_locally(codes, log_weights, function, local_semiring, slice_range))

    @cached_property
    def _remote_handle(self) -> RemoteHandle:
        assert self.limits.cluster is not None
        return self.limits.cluster.store_value(self)

    def _list_allowed_states(self, codes: Codes) -> list[Any]:
        """Return the states of each sliced variable that are consistent with the evidence `codes`."""
        return [
            self.plan.reduced_model.get_feasible_states(index) if codes[index, 0] < 0 else codes[index]
            for index in self.plan.sliced_variables
        ]

    def _iter_slice_codes(self, codes: Codes, slice_range: slice) -> Iterator[Codes]:
        """Yield copies of `codes` in which the sliced variables are observed, for a range of their joint states."""
        for states in islice(product(*self._list_allowed_states(codes)), slice_range.start, slice_range.stop):
            slice_codes = np.array(codes)
            slice_codes[list(self.plan.sliced_variables), 0] = states
            yield slice_codes

    def _acquire_workspace(self, semiring: Semiring) -> Workspace:
        try:
            workspace = self._idle_workspaces[semiring].pop()
        except IndexError:
            return self.create_workspace(semiring)
        if workspace.plan is not self.plan:  # a runner from `copy_with_tables` used it last
            if workspace.plan.reduced_model.form.log_tables is not self.plan.reduced_model.form.log_tables:
                workspace.invalidate_tables()
            workspace.plan = self.plan
        return workspace

    def _release_workspace(self, workspace: Workspace) -> None:
        idle_workspaces = self._idle_workspaces[workspace.semiring]
        if self._retains_workspaces and len(idle_workspaces) < self.limits.threads:
            idle_workspaces.append(workspace)
