"""Benchmarks of the overhead of running jobs in worker processes."""

import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context

from benchmarks.compare import executors
from benchmarks.suite import ShortBenchmark


class TwoWorkers(ShortBenchmark):
    """A small fraction of each job of `make compare ARGS=executors`."""

    params = (["processes", "dask"], list(executors.JOB_FACTORIES))
    param_names = ("executor", "job")

    def setup(self, executor_type: str, job_name: str) -> None:
        self.exit_stack = ExitStack()
        self.job = executors.JOB_FACTORIES[job_name](1 / 32)
        self.exit_stack.enter_context(warnings.catch_warnings(action="ignore"))
        executor = (
            executors.start_dask_client(2) if executor_type == "dask" else ProcessPoolExecutor(2, get_context("spawn"))
        )
        self.executor = self.exit_stack.enter_context(executor)
        self.time_job(executor_type, job_name)

    def teardown(self, *_: str) -> None:
        self.exit_stack.close()

    def time_job(self, *_: str) -> None:
        self.job(executor=self.executor)
