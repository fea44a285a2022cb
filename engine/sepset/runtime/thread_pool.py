"""A thread pool that maps a function over shards and reports progress."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from sepset.errors import TooCostly
from sepset.runtime.budget import Budget
from sepset.runtime.progress import ProgressBar

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

_PENDING_SHARDS_PER_THREAD = 2
"""The queue length that keeps every thread busy while few shards and results are in memory."""


class ThreadPool(ProgressBar):
    """A context manager with the threads and the progress bar of one query.

    The threads end with the `with` block, so a later `fork` cannot lose them. Keep each shard well under a second,
    since `KeyboardInterrupt` is handled only after the running shards finish. Keep shard sizes independent of
    `thread_count`, so that results are too.

    Parameters
    ----------
    thread_count : int
        The maximum number of threads.
    total_work : float
        The work at which the progress bar is complete.

    Attributes
    ----------
    thread_count : int
        The maximum number of threads.
    """

    def __init__(self, thread_count: int, total_work: float) -> None:
        super().__init__(total_work)
        self.thread_count = thread_count
        self._executor: ThreadPoolExecutor | None = None

    def __exit__(self, *_: object) -> None:
        if self._executor is not None:
            self._executor.shutdown(cancel_futures=True)
        super().__exit__()

    def advance(self, work: float) -> None:
        """Advance the progress bar, and enforce a strict budget.

        Parameters
        ----------
        work : float
            The additional completed work, in the unit of `total_work`.

        Raises
        ------
        TooCostly
            If the current budget is strict and has expired.
        """
        budget = Budget.get_current()
        if budget is not None and budget.is_strict and budget.is_expired:
            raise TooCostly("An exact computation took longer than its estimate, and exceeded time_limit.")
        super().advance(work)

    def map[Shard, Result](self, function: Callable[[Shard], Result], shards: Iterable[Shard]) -> Iterator[Result]:
        """Apply a function to each shard in parallel.

        Parameters
        ----------
        function : callable
            A function of one shard.
        shards : iterable
            The shards. They are consumed as threads become free, so only a few are in memory at a time.

        Yields
        ------
        object
            The result for each shard, in order.
        """
        remaining_shards = iter(shards)
        first_shards = list(islice(remaining_shards, 2))
        shards = chain(first_shards, remaining_shards)
        if self.thread_count == 1 or len(first_shards) < 2:
            yield from map(function, shards)
            return
        executor = self._get_executor()
        pending_futures: deque[Future[Result]] = deque()
        for shard in shards:
            pending_futures.append(executor.submit(function, shard))
            if len(pending_futures) > _PENDING_SHARDS_PER_THREAD * self.thread_count:
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()

    def run_kernel(self, kernel: Callable[..., object], *arguments: Any, task_count: int) -> None:
        """Call `kernel(queue, thread_index, *arguments)` on several threads, which share its tasks through `queue`.

        A task then costs under a microsecond, and the barrier between two phases a few, where a shard of `map` costs
        tens of microseconds under the GIL. `sepset_kernels.task_queue` describes the kernel's side. Keep each call
        well under a second, since `KeyboardInterrupt` is handled only after it.

        Parameters
        ----------
        kernel : callable
            A kernel that does all its work in tasks that it claims. `thread_index` is less than both `thread_count`
            and `task_count`, and may select scratch memory.
        *arguments
            The kernel's other arguments.
        task_count : int
            The number of tasks in the largest phase, which limits the number of threads.
        """
        from sepset_kernels.task_queue import IS_STOPPED, create_task_queue

        thread_count = max(min(self.thread_count, task_count), 1)
        queue = create_task_queue(thread_count)
        if thread_count == 1:
            kernel(queue, 0, *arguments)
            return

        def run_thread(thread_index: int) -> None:
            try:
                kernel(queue, thread_index, *arguments)
            except BaseException:
                queue[IS_STOPPED] = 1  # the other threads would wait for this one's task forever
                raise

        executor = self._get_executor()
        futures = [executor.submit(run_thread, thread_index) for thread_index in range(1, thread_count)]
        run_thread(0)
        for future in futures:
            if not future.cancel():  # a thread that has not started has no task left
                future.result()

    def _get_executor(self) -> ThreadPoolExecutor:
        if self._executor is None:
            from concurrent.futures import ThreadPoolExecutor

            self._executor = ThreadPoolExecutor(self.thread_count, "sepset")
        return self._executor
