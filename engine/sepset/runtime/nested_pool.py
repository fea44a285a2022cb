"""A thread pool for a few independent jobs, each of which can use several threads."""

import math
from collections.abc import Callable, Sequence

from sepset.runtime.thread_pool import ThreadPool

SERIAL_POOL = ThreadPool(1, 1)
"""A pool that runs everything on the calling thread. It needs no `with` block, and any thread may use it."""


class NestedPool(ThreadPool):
    """A `ThreadPool` that can divide its threads into subpools, which need not synchronize with each other."""

    def __init__(self, thread_count: int, total_work: float) -> None:
        super().__init__(thread_count, total_work)
        self._subpools: dict[tuple[int, int], ThreadPool] = {}

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        for subpool in self._subpools.values():
            subpool.__exit__()

    def map_with_subpools[Job, Result](
        self, function: Callable[[Job, ThreadPool], Result], jobs: Sequence[Job], task_count: int
    ) -> list[Result]:
        """Call `function(job, pool)` for jobs of equal cost, each of which can use up to `task_count` threads."""
        subpool_count = _select_subpool_count(self.thread_count, len(jobs), task_count)
        if subpool_count == 1:
            return [function(job, self) for job in jobs]
        subpool_size = min(self.thread_count // subpool_count, task_count)
        if subpool_size == 1:
            return list(self.map(lambda job: function(job, SERIAL_POOL), jobs))

        def run_subpool(subpool_index: int) -> list[Result]:
            subpool = self._subpools.setdefault((subpool_index, subpool_size), ThreadPool(subpool_size, 1))
            job_start = subpool_index * len(jobs) // subpool_count
            job_stop = (subpool_index + 1) * len(jobs) // subpool_count
            return [function(job, subpool) for job in jobs[job_start:job_stop]]

        return [result for subpool_results in self.map(run_subpool, range(subpool_count)) for result in subpool_results]


def _select_subpool_count(thread_count: int, job_count: int, task_count: int) -> int:
    """Return the largest number of subpools among those that complete the jobs soonest."""

    def estimate_duration(subpool_count: int) -> float:
        return math.ceil(job_count / subpool_count) / min(thread_count // subpool_count, task_count)

    return min(range(min(thread_count, job_count), 0, -1), key=estimate_duration)
