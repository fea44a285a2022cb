"""The speedup of long jobs on several threads, and the part of each that cannot use them.

`python -m benchmarks.compare.scaling NAME...` runs the jobs whose names start with one of the NAMEs.
"""

import importlib
import math
import pkgutil
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from unittest import mock

import numpy as np

import benchmarks.scaling
from benchmarks.compare.harness import ReportJob
from benchmarks.compare.timing import measure_call, print_header, print_row
from benchmarks.scaling import ScalingJob, ThreadedCall
from sepset.runtime.resources import get_usable_cpu_count
from sepset.runtime.thread_pool import ThreadPool

ROUND_COUNT = 2


class ParallelProfile:
    """The seconds that a run on one thread spends in tasks of a `ThreadPool`, by the number of tasks available."""

    def __init__(self) -> None:
        self.seconds_by_task_count: Counter[int] = Counter()
        self._is_in_task = False

    @contextmanager
    def _time_task(self, durations: list[float]) -> Iterator[None]:
        is_nested = self._is_in_task
        self._is_in_task = True
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self._is_in_task = is_nested
            durations.append(0.0 if is_nested else time.perf_counter() - start_time)

    @contextmanager
    def record(self) -> Iterator[None]:
        """Time the tasks of every pool in a block."""
        original_map = ThreadPool.map
        original_run_kernel = ThreadPool.run_kernel

        def map_shards(pool, function, shards):
            durations = []

            def run_shard(shard):
                with self._time_task(durations):
                    return function(shard)

            try:
                yield from original_map(pool, run_shard, shards)
            finally:
                self.seconds_by_task_count[len(durations)] += sum(durations)

        def run_kernel(pool, kernel, *arguments, task_count):
            durations = []
            with self._time_task(durations):
                original_run_kernel(pool, kernel, *arguments, task_count=task_count)
            self.seconds_by_task_count[task_count] += sum(durations)

        with mock.patch.multiple(ThreadPool, map=map_shards, run_kernel=run_kernel):
            yield

    def get_parallel_seconds(self) -> float:
        return sum(seconds for task_count, seconds in self.seconds_by_task_count.items() if task_count > 1)

    def find_median_task_count(self) -> int:
        """Return the number of tasks that is available for at least half of the parallel time."""
        remaining_seconds = self.get_parallel_seconds() / 2
        for task_count in sorted(self.seconds_by_task_count, reverse=True):
            remaining_seconds -= self.seconds_by_task_count[task_count]
            if remaining_seconds <= 0:
                return task_count
        return 1


def load_jobs() -> dict[str, ScalingJob]:
    jobs = {}
    for module in pkgutil.iter_modules(benchmarks.scaling.__path__, "benchmarks.scaling."):
        jobs |= importlib.import_module(module.name).JOBS
    return jobs


def measure_job(call: ThreadedCall, thread_counts: Sequence[int]) -> list[str]:
    """Return the cells of a job's row. Rounds alternate the thread counts, and each counts with its minimum time."""
    _, expected = measure_call(lambda: call(thread_counts[-1]))  # loads the kernels
    profile = ParallelProfile()
    with profile.record():
        profiled_seconds, _ = measure_call(lambda: call(1))
    min_seconds = dict.fromkeys(thread_counts, math.inf)
    is_identical = True
    for _ in range(ROUND_COUNT):
        for thread_count in thread_counts:
            seconds, result = measure_call(lambda thread_count=thread_count: call(thread_count))
            min_seconds[thread_count] = min(min_seconds[thread_count], seconds)
            is_identical &= np.array_equal(result, expected)
    speedups = [f"{min_seconds[1] / min_seconds[thread_count]:.2f}" for thread_count in thread_counts[1:]]
    serial_fraction = 1 - profile.get_parallel_seconds() / profiled_seconds
    return [
        f"{min_seconds[1]:.2f}",
        *speedups,
        str(profile.find_median_task_count()),
        f"{serial_fraction:.1%}",
        "yes" if is_identical else "NO",
    ]


def report_scaling(name_prefixes: Sequence[str] = ()) -> None:
    thread_counts = sorted({1, 2, get_usable_cpu_count()})
    speedup_titles = [f"speedup on {thread_count}" for thread_count in thread_counts[1:]]
    print_header("job", "seconds on one thread", *speedup_titles, "tasks", "serial", "identical")
    for name, build_job in load_jobs().items():
        if not name_prefixes or name.startswith(tuple(name_prefixes)):
            print_row(name, *measure_job(build_job(), thread_counts))


BENCHMARKS = {"scaling": ReportJob("Long jobs on several threads", report_scaling)}

if __name__ == "__main__":
    report_scaling(sys.argv[1:])
