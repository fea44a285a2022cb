"""Queries and fits on process pools, thread pools and Dask clusters."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
import weakref
from concurrent.futures import InterpreterPoolExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from distributed import Client
from sklearn.base import clone

import sepset as ss
from benchmarks import workloads
from sepset.classify import Logistic, NaiveBayes
from sepset.crf import PixelCRF, SequenceCRF
from sepset.exact import planner
from sepset.learning.expectation.buffer_pool import BufferPool
from sepset.plugin import Cost, Declined, hookimpl
from sepset.runtime.executors import pool
from sepset.runtime.executors.base import Cluster
from sepset.runtime.executors.dask import DaskCluster
from sepset.runtime.executors.payload import Payload
from sepset.testing import plugged_in
from tests.support import executor_jobs as jobs
from tests.support.models import build_spin_glass, sample_frame

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def process_executor():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        yield executor


@pytest.fixture
def thread_executor():
    with ThreadPoolExecutor(3) as executor:
        yield executor


@pytest.fixture(autouse=True)
def completed_tasks(monkeypatch):
    """Distribute even small jobs, and return a list that records the function of each completed task."""
    task_functions = []
    original_map = Cluster.map

    def map_and_record(self, function, calls):
        for result in original_map(self, function, calls):
            task_functions.append(function)
            yield result

    monkeypatch.setattr("sepset.runtime.executors.base.MIN_TASK_OPERATIONS", 1e3)
    monkeypatch.setattr(Cluster, "map", map_and_record)
    return task_functions


@cache
def run_job_locally(job):
    return job()


def assert_matches_local_run(job, results):
    """Compare with a local run. Only frames may differ by rounding, since their rows are batched differently."""
    for actual, expected in zip(results, run_job_locally(job), strict=True):
        tolerance = 1e-12 if job in jobs.FRAME_JOBS else 0
        np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    ("job", "executor_fixture"),
    [
        *((job, "process_executor") for job in jobs.ALL_JOBS),
        (jobs.run_likelihood_weighting, "client"),
        (jobs.fit_pixel_crf, "client"),
    ],
)
def test_executor_results_equal_local_results(job, executor_fixture, request, completed_tasks):
    """An executor handles only bytes, so Dask runs each type of job once: here, or in the test that kills a worker."""
    assert_matches_local_run(job, job(executor=request.getfixturevalue(executor_fixture)))
    assert len(completed_tasks) > 1


@pytest.mark.parametrize(
    "job", [jobs.query_frame, jobs.run_sliced_plans, jobs.run_gibbs_chains, jobs.fit_discrete_network]
)
def test_thread_executor_results_equal_local_results(job, thread_executor, completed_tasks):
    assert_matches_local_run(job, job(executor=thread_executor))
    assert completed_tasks


@pytest.mark.parametrize(
    "job",
    [jobs.query_frame, jobs.run_sliced_plans, jobs.run_gibbs_chains, jobs.fit_discrete_network, jobs.fit_sequence_crf],
)
def test_dask_job_survives_killed_worker(job, disposable_client, completed_tasks, monkeypatch):
    client = disposable_client
    worker_pids = [min(client.run(os.getpid).values())]
    original_pop_result = DaskCluster._pop_result

    def kill_worker_and_pop_result(self, pending_tasks):
        if len(completed_tasks) >= 5 and len(pending_tasks) > 1 and worker_pids:
            os.kill(worker_pids.pop(), signal.SIGKILL)
        return original_pop_result(self, pending_tasks)

    monkeypatch.setattr(DaskCluster, "_pop_result", kill_worker_and_pop_result)
    assert_matches_local_run(job, job(executor=client))
    assert not worker_pids


def test_concurrent_jobs_share_executor(process_executor):
    concurrent_jobs = [
        jobs.query_frame,
        jobs.query_noisy_or_frame,
        jobs.run_sliced_plans,
        jobs.run_likelihood_weighting,
        jobs.run_annealed_importance_sampling,
    ]
    with ThreadPoolExecutor(len(concurrent_jobs)) as caller_threads:
        for job, results in zip(
            concurrent_jobs,
            caller_threads.map(lambda job: job(executor=process_executor), concurrent_jobs),
            strict=True,
        ):
            assert_matches_local_run(job, results)


def test_fit_sends_rows_only_once(client, monkeypatch):
    payload_sizes = []
    original_init = Payload.__init__

    def record_payload_size(self, *arguments):
        original_init(self, *arguments)
        payload_sizes.append(self.__sizeof__())

    monkeypatch.setattr(Payload, "__init__", record_payload_size)
    jobs.fit_discrete_network(executor=client)
    cell_count = 20_000 * 30
    table_bytes = 8 * jobs.NETWORK.arrays.log_tables.size
    large_sizes = [size for size in payload_sizes if size > table_bytes + 1000]
    assert len(large_sizes) <= 3 < 6 < len(payload_sizes)
    assert sum(large_sizes) < 2 * cell_count


def test_pool_cluster_sends_only_uncached_payloads(thread_executor, monkeypatch):
    payload_counts = []
    original_run_task = pool._run_task_with_cache

    def count_payloads(call_payload, keys, received_payloads, *arguments):
        payload_counts.append(len(received_payloads))
        return original_run_task(call_payload, keys, received_payloads, *arguments)

    monkeypatch.setattr(pool, "_run_task_with_cache", count_payloads)
    jobs.fit_discrete_network(executor=thread_executor)
    assert not any(payload_counts[len(payload_counts) // 2 :])
    assert not pool._worker_cache


def test_dask_cluster_stores_model_for_lifetime_of_inference(client):
    def get_stored_keys():
        return {key for key in client.futures if key.startswith("sepset-data")}

    initial_keys = get_stored_keys()
    frame = sample_frame(jobs.NETWORK, 1000, 0.3)
    inference = ss.infer(jobs.NETWORK, executor=client)
    inference.predict(frame, "v3")
    model_keys = get_stored_keys() - initial_keys
    inference.log_likelihood(frame)
    assert len(model_keys) == 2  # one for each worker
    assert get_stored_keys() - initial_keys == model_keys
    del inference
    gc.collect()
    client.nthreads()  # a round trip lets the client's event loop release the futures
    assert not get_stored_keys() & model_keys


def test_gibbs_task_count_grows_with_chains(thread_executor, completed_tasks):
    trace = ss.infer(build_spin_glass(3, 0.2), "gibbs", chains=64, seed=0, executor=thread_executor).trace(10)
    assert trace[0].shape == (64, 10)
    assert len(completed_tasks) % 8 == 0 < len(completed_tasks)
    with pytest.raises(ss.Unsupported, match="multiple of 8"):
        ss.infer(jobs.NETWORK, "gibbs", chains=12).marginals()


def test_small_job_runs_locally(thread_executor, completed_tasks, monkeypatch):
    monkeypatch.setattr("sepset.runtime.executors.base.MIN_TASK_OPERATIONS", 2e7)
    ss.infer(jobs.NETWORK, executor=thread_executor).predict(sample_frame(jobs.NETWORK, 100, 0.3), "v3")
    assert not completed_tasks


def test_impossible_evidence_error_names_rows_of_all_chunks(process_executor):
    model = ss.BayesianNetwork([ss.CPT("A", [0, 1], [1, 0]), ss.CPT("B", [0, 1], [[0.5, 0.5]] * 2, ["A"])])
    frame = sample_frame(model, 3000)
    frame.loc[[7, 2900], "A"] = 1
    with pytest.raises(ss.ImpossibleEvidence, match=r"2 of the rows .* 7, 2900"):
        ss.infer(model, executor=process_executor).predict(frame, "B")


class UnpicklableBackend:
    """A backend that cannot be pickled."""

    name = "locked"

    def __init__(self):
        self.lock = threading.Lock()

    def assess(self, model, query, options):
        return Cost(1e6, 1, exact=True) if isinstance(query, ss.queries.Joint) else Declined("it only gives joints")

    def prepare(self, model, options):
        return self

    @hookimpl
    def sepset_backends(self):
        return [self]


def test_payload_error_names_unpicklable_object(thread_executor):
    with plugged_in(UnpicklableBackend()), pytest.raises(ss.Unsupported, match=r"cannot be sent to workers.*lock"):
        ss.infer(jobs.NETWORK, "locked", executor=thread_executor).predict(sample_frame(jobs.NETWORK, 10), "v3")


def test_executor_option_rejects_unsupported_values(client):
    with pytest.raises(ss.Unsupported, match="not a int"):
        ss.infer(jobs.NETWORK, executor=4)
    with pytest.raises(ss.Unsupported, match="get_client"):
        ss.fit(jobs.NETWORK, sample_frame(jobs.NETWORK, 10), executor=client.cluster)
    with (
        InterpreterPoolExecutor(1) as interpreter_executor,
        pytest.raises(ss.Unsupported, match="NumPy cannot be imported"),
    ):
        ss.infer(jobs.NETWORK, executor=interpreter_executor)


def test_dask_cluster_replicates_model_to_new_workers():
    frame = sample_frame(jobs.NETWORK, 1000, 0.3)
    cluster_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, processes=False, protocol="tcp", **cluster_options) as local_client:
        inference = ss.infer(jobs.NETWORK, executor=local_client)
        expected = inference.predict(frame, "v3")
        local_client.cluster.scale(2)
        initial_workers = list(inference._selector.remote_handle)
        local_client.wait_for_workers(2)
        local_client.retire_workers(initial_workers)
        assert inference.predict(frame, "v3").equals(expected)
        assert set(inference._selector.remote_handle) == set(local_client.nthreads())
        local_client.restart(wait_for_workers=False)
        local_client.cluster.scale(3)
        assert inference.predict(frame, "v3").equals(expected)
    with pytest.raises(ss.Unsupported, match="has been closed"):
        inference.predict(frame, "v3")


def test_pickled_inference_works_without_executor(thread_executor):
    restored_inference = pickle.loads(pickle.dumps(ss.infer(ss.examples.student(), executor=thread_executor)))
    assert restored_inference.marginals()["I"]["i1"] == pytest.approx(0.3)


@pytest.mark.parametrize("estimator_class", [NaiveBayes, Logistic, SequenceCRF, PixelCRF])
def test_estimator_clone_shares_executor_and_pickle_omits_it(estimator_class, thread_executor):
    estimator = estimator_class(max_iter=7, executor=thread_executor)
    assert clone(estimator).get_params() == estimator.get_params()
    assert pickle.loads(pickle.dumps(estimator)).get_params() == estimator_class(max_iter=7).get_params()
    assert estimator.executor is thread_executor


def test_estimator_file_omits_executor(thread_executor, tmp_path):
    ss.write(SequenceCRF(executor=thread_executor).fit([["a", "b"]], [["x", "y"]]), tmp_path / "tagger.sepset")
    assert ss.read(tmp_path / "tagger.sepset").executor is None


def test_convergence_warning_points_at_caller():
    with pytest.warns(UserWarning, match="not converged") as recorded_warnings:
        ss.infer(jobs.NETWORK, "ancestral", samples=10, seed=0).predict(sample_frame(jobs.NETWORK, 2, 0.3), "v3")
    assert recorded_warnings[0].filename == __file__


def test_workers_reuse_elimination_order_of_caller(monkeypatch):
    model = workloads.generate_network(100, 6)
    searches = []
    original_search_order = planner.search_order

    def record_search(*arguments):
        searches.append(None)
        return original_search_order(*arguments)

    rows = workloads.sample_cases(model, 5000, 0.3)
    monkeypatch.setattr(planner, "search_order", record_search)
    expected = ss.infer(model).log_likelihood(rows)
    local_search_count = len(searches)
    with ThreadPoolExecutor(2) as thread_executor:
        np.testing.assert_allclose(ss.infer(model, executor=thread_executor).log_likelihood(rows), expected, rtol=1e-12)
    assert len(searches) == 2 * local_search_count > 0


def test_buffer_pool_lends_exclusive_buffers_and_is_freed_with_last_reference(monkeypatch):
    monkeypatch.setattr("sepset.learning.expectation.buffer_pool._shared_pools", weakref.WeakValueDictionary())
    buffer_pool = BufferPool.get_shared_pool()
    with (
        buffer_pool.acquire_buffer(10) as first_buffer,
        BufferPool.get_shared_pool().acquire_buffer(10) as second_buffer,
    ):
        assert not np.shares_memory(first_buffer, second_buffer)
    with BufferPool.get_shared_pool().acquire_buffer(5) as reused_buffer:
        assert np.shares_memory(reused_buffer, first_buffer)
    pool_reference = weakref.ref(buffer_pool)
    del buffer_pool
    gc.collect()
    assert pool_reference() is None
