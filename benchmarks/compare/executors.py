"""Long jobs on a Dask cluster of one and of two workers, each a process with one thread."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

import sepset as ss
from benchmarks import corpora, workloads
from benchmarks.compare.harness import ReportJob
from benchmarks.compare.large_data import report_large_data
from benchmarks.compare.timing import measure_call, print_header, print_row
from sepset.crf import SequenceCRF
from sepset.runtime.executors.payload import Payload

type ExecutorJob = Callable[..., Any]
"""A function that takes options such as `executor`, and returns numbers that must not depend on them."""


@dataclass
class TransferStatistics:
    """The CPU time of the calling process, and the data that it transfers, during a distributed job."""

    cpu_seconds: float = 0.0
    stored_bytes: int = 0
    task_count: int = 0
    task_bytes: int = 0


def build_frame_job(scale: float) -> ExecutorJob:
    model = workloads.generate_network(200, 10)
    frame = workloads.sample_cases(model, int(400_000 * scale), 0.3)
    return lambda **options: ss.infer(model, **options).log_likelihood(frame).to_numpy()


def build_gibbs_job(scale: float) -> ExecutorJob:
    model = workloads.generate_spin_glass(128)
    sweep_count = int(24_000 * scale)
    return lambda **options: ss.infer(model, "gibbs", iterations=sweep_count, seed=0, **options).marginals().to_array()


def build_sampling_job(scale: float) -> ExecutorJob:
    model = workloads.generate_network(200, 8)
    [evidence] = workloads.sample_leaf_evidence(model, 1)

    def estimate_marginal(**options: Any) -> Any:
        inference = ss.infer(model, "ancestral", samples=int(6e7 * scale), seed=0, **options)
        return inference.marginals(evidence, ["v0"]).to_array()

    return estimate_marginal


def build_slicing_job(scale: float) -> ExecutorJob:
    variable_count = 32 + round(np.log2(scale))
    rng = np.random.default_rng(0)
    edges = np.transpose(np.triu_indices(variable_count, 1))
    model = ss.PairwiseMRF(rng.normal(size=(variable_count, 2)), edges, rng.normal(0, 0.3, (len(edges), 2, 2)))
    return lambda **options: ss.infer(model, memory_limit=1e8, **options).marginals().to_array()


def build_em_job(scale: float) -> ExecutorJob:
    model = workloads.generate_network(200, 8)
    frame = workloads.sample_cases(model, int(50_000 * scale), 0.3)
    return lambda **options: ss.fit(model.graph, frame, iterations=30, **options).fit_info.objectives


def build_tagger_job(scale: float) -> ExecutorJob:
    split = corpora.generate_corpus(int(1_000_000 * scale))
    return lambda **options: SequenceCRF(max_iter=50, **options).fit(split.X, split.y).fit_info_.objectives


JOB_FACTORIES = {
    "frame": build_frame_job,
    "chains": build_gibbs_job,
    "draws": build_sampling_job,
    "slices": build_slicing_job,
    "em": build_em_job,
    "tagger": build_tagger_job,
}


@contextmanager
def start_dask_client(worker_count: int) -> Iterator[Any]:
    from distributed import Client, LocalCluster

    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.ERROR}
    with LocalCluster(n_workers=worker_count, threads_per_worker=1, **settings) as cluster, Client(cluster) as client:
        yield client


def _measure_on_workers(job: ExecutorJob, client: Any) -> tuple[float, Any, TransferStatistics]:
    transfers = TransferStatistics()
    submit_task = client.submit
    deserialize_payload = Payload.deserialize

    def record_submission(function: Any, payload: Any, *handles: Any, **settings: Any) -> Any:
        byte_count = payload.__sizeof__() if isinstance(payload, Payload) else 0
        if handles:
            transfers.task_count += 1
            transfers.task_bytes += byte_count
        else:
            transfers.stored_bytes += byte_count
        return submit_task(function, payload, *handles, **settings)

    def record_result(payload: Payload[Any], *shared_objects: Any) -> Any:
        if not shared_objects:
            transfers.task_bytes += payload.__sizeof__()
        return deserialize_payload(payload, *shared_objects)

    start_cpu_time = time.process_time()
    with patch.object(client, "submit", record_submission), patch.object(Payload, "deserialize", record_result):
        seconds, result = measure_call(partial(job, executor=client))
    transfers.cpu_seconds = time.process_time() - start_cpu_time
    return seconds, result, transfers


def report_executors() -> None:
    print_header("job", "one thread (s)", "one worker", "two", "ratio", "caller's CPU", "MB once", "tasks", "MB a task")
    for name, build_job in JOB_FACTORIES.items():
        job = build_job(1)
        warm_up_job = build_job(1 / 16)
        measure_call(warm_up_job)
        local_seconds, expected = measure_call(partial(job, threads=1))
        worker_seconds = []
        for worker_count in (1, 2):
            with start_dask_client(worker_count) as client:
                measure_call(partial(warm_up_job, executor=client))  # the workers load their kernels
                seconds, result, transfers = _measure_on_workers(job, client)
            np.testing.assert_allclose(result, expected, rtol=1e-12)
            worker_seconds.append(seconds)
        print_row(
            name,
            *(f"{seconds:.1f}" for seconds in (local_seconds, *worker_seconds)),
            f"{worker_seconds[0] / worker_seconds[1]:.2f}",
            f"{transfers.cpu_seconds:.1f}",
            f"{transfers.stored_bytes / 1e6:.2g}",
            transfers.task_count,
            f"{transfers.task_bytes / 1e6 / transfers.task_count:.2g}",
        )


BENCHMARKS = {
    "executors": ReportJob("One Dask worker and two", report_executors),
    "large-data": ReportJob("Fits to ten times the caller's memory", report_large_data),
}
