"""Fits to a Parquet data set of ten times the caller's memory cap, on a local Dask cluster.

The caller is a process of its own, apart from the scheduler and the workers, and its peak resident memory is read from
the operating system. The fits in memory, with which the models are compared, need about 10 GB.
"""

import logging
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import sepset as ss
from benchmarks.compare.timing import measure_call, print_header, print_row
from benchmarks.temporary_files import get_temporary_path

MEMORY_CAP_BYTES = 400e6
WORKER_MEMORY_BYTES = 1.5e9
PARTITION_COUNT = 84
ROWS_PER_PARTITION = 250_000
LABEL_NAMES = [f"label{index}" for index in range(6)]
NUMBER_NAMES = [f"number{index}" for index in range(24)]
MISSING_FRACTION = 0.02


class FitJob(NamedTuple):
    """The arguments of one fit."""

    edges: list[tuple[str, str]]
    options: dict[str, Any]


def list_fit_jobs() -> dict[str, FitJob]:
    label_chain = list(pairwise(LABEL_NAMES))
    number_chain = list(pairwise(NUMBER_NAMES))
    mixture_options = {"states": {"component": [0, 1]}, "restarts": 0, "iterations": 3}
    return {
        "counting": FitJob(label_chain, {}),
        "EM, missing labels": FitJob([*label_chain, ("label0", "incomplete"), ("incomplete", "label2")], {}),
        "regressions": FitJob([*number_chain, *(("label0", name) for name in NUMBER_NAMES)], {}),
        "EM, a mixture": FitJob([("component", name) for name in NUMBER_NAMES], mixture_options),
    }


def write_partition(directory: Path, partition_index: int) -> None:
    """Write a chain of text labels and a chain of numbers, which do not compress."""
    rng = np.random.default_rng(partition_index)
    columns: dict[str, Any] = {}
    labels = pd.array(["high", "low", "medium", None], "str")
    codes = rng.integers(3, size=ROWS_PER_PARTITION)
    means = codes - 1.0
    columns["incomplete"] = labels.take(np.where(rng.random(codes.size) < MISSING_FRACTION, 3, codes))
    for name in LABEL_NAMES:
        codes = np.where(rng.random(codes.size) < 0.7, codes, rng.integers(3, size=codes.size))
        columns[name] = labels.take(codes)
    values = means
    for name in NUMBER_NAMES:
        values = 0.5 * values + means + rng.standard_normal(codes.size)
        columns[name] = values
    path = directory / f"part.{partition_index:03d}.parquet"
    pd.DataFrame(columns).to_parquet(path, use_dictionary=["incomplete", *LABEL_NAMES])


def fit_parameters(job: FitJob, frame: Any, **options: Any) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):
        model = ss.fit(job.edges, frame, **job.options, **options)
    return np.concatenate(model.tables, None)


def read_peak_memory() -> int:
    """Return the peak resident memory of this process in bytes, on Linux."""
    status_lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in status_lines if line.startswith("VmHWM"))


def fit_on_cluster(job: FitJob, directory: Path, scheduler_address: str) -> tuple[np.ndarray, float, int]:
    """Return the fitted parameters, the seconds, and the peak memory of this process."""
    import dask.dataframe as dd
    from distributed import Client

    with Client(scheduler_address) as client:
        start_time = time.perf_counter()
        parameters = fit_parameters(job, dd.read_parquet(directory), executor=client)
        return parameters, time.perf_counter() - start_time, read_peak_memory()


def report_large_data() -> None:
    from distributed import Client, LocalCluster

    directory = get_temporary_path("large_data")
    directory.mkdir()
    for partition_index in range(PARTITION_COUNT):
        write_partition(directory, partition_index)
    file_bytes = sum(path.stat().st_size for path in directory.iterdir())
    print(
        f"{PARTITION_COUNT * ROWS_PER_PARTITION:,} rows in {file_bytes / 1e6:,.0f} MB of Parquet. The caller's cap is "
        f"{MEMORY_CAP_BYTES / 1e6:,.0f} MB, and each of two workers has {WORKER_MEMORY_BYTES / 1e6:,.0f} MB.\n"
    )
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.ERROR}
    titles = ["caller's peak (MB)", "within the cap", "a worker's peak (MB)", "largest difference"]
    print_header("fit", "on Dask (s)", "in memory (s)", *titles)
    for name, job in list_fit_jobs().items():
        with (
            LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=WORKER_MEMORY_BYTES, **settings) as cluster,
            Client(cluster, set_as_default=False) as client,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as caller,
        ):
            future = caller.submit(fit_on_cluster, job, directory, cluster.scheduler_address)
            parameters, seconds, caller_bytes = future.result()
            worker_bytes = max(client.run(read_peak_memory).values())
        columns = sorted({name for edge in job.edges for name in edge} - {"component"})
        local_seconds, expected_parameters = measure_call(
            lambda job=job, columns=columns: fit_parameters(job, pd.read_parquet(directory, columns=columns))
        )
        print_row(
            name,
            f"{seconds:.1f}",
            f"{local_seconds:.1f}",
            f"{caller_bytes / 1e6:.0f}",
            "yes" if caller_bytes <= MEMORY_CAP_BYTES <= file_bytes / 10 else "NO",
            f"{worker_bytes / 1e6:.0f}",
            f"{np.abs(parameters - expected_parameters).max():.1g}",
        )
