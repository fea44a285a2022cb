"""Inference under threads, forks and interrupts, and the progress bar."""

import _thread
import gc
import io
import multiprocessing
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sepset as ss
from sepset.exact.planner import PlannerCache
from sepset.runtime import progress
from sepset.testing import random_evidence
from sepset.testing.comparisons import flatten_result
from sepset.toolkit import ThreadPool
from tests.support.models import build_long_chain, build_random_grid

pytestmark = pytest.mark.once


def build_queries(model, seed):
    evidence = random_evidence(model, seed, 0.05)
    frame = ss.infer(model).sample(40, seed=seed).iloc[:, seed % 3 :: 3]
    return [
        ss.queries.Marginals(evidence),
        ss.queries.MPE(evidence),
        ss.queries.Sample(50, evidence, seed),
        ss.queries.PredictProba(frame, 1),
        ss.queries.RowCounts(frame),
    ]


def run_queries(inference, queries):
    return np.concatenate([flatten_result(inference.run(query)) for query in queries])


@pytest.mark.parametrize("model", [build_random_grid(8), build_long_chain()], ids=["grid", "chain"])
def test_inference_is_thread_safe_from_first_query(model):
    query_lists = [build_queries(model, seed) for seed in range(8)]
    expected = [run_queries(ss.infer(model, threads=1), queries) for queries in query_lists]
    barrier = threading.Barrier(8)

    def run_queries_after_barrier(queries):
        barrier.wait()
        return run_queries(shared_inference, queries)

    for _ in range(3):
        shared_inference = ss.infer(model)
        with ThreadPoolExecutor(8) as executor:
            assert_array_equal(list(executor.map(run_queries_after_barrier, query_lists)), expected)


def test_plan_compilation_does_not_modify_shared_plan():
    inference = ss.infer(build_long_chain())
    inference.marginals()
    [planner] = inference._selector.options.cache.get_entry(PlannerCache).planners.values()
    plan = planner._outcome.plan
    original_bytes = plan.variables.tobytes(), plan.nodes.tobytes()
    plan.variables.flags.writeable = False
    plan.build_offset_table()
    assert original_bytes == (plan.variables.tobytes(), plan.nodes.tobytes())


def test_results_are_independent_of_thread_count():
    model = build_random_grid(6, state_count=9)
    frame = ss.infer(build_random_grid(4)).sample(40_000, seed=0).iloc[:, ::2]
    results = []
    for thread_count in (1, 2, 5):
        large_inference = ss.infer(model, threads=thread_count)
        small_inference = ss.infer(build_random_grid(4), threads=thread_count)
        large_model_values = run_queries(
            large_inference, [ss.queries.Marginals({0: 1}), ss.queries.Sample(9000, seed=1)]
        )
        results.append(
            np.concatenate(
                [
                    large_model_values,
                    run_queries(small_inference, [ss.queries.RowCounts(frame), ss.queries.LogLikelihood(frame)]),
                ]
            )
        )
    assert_array_equal(results[1:], [results[0]] * 2)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_inference_gives_same_results_after_fork():
    inference = ss.infer(build_random_grid(6, state_count=9), threads=2)
    queries = [ss.queries.Marginals({0: 1}), ss.queries.Sample(9000, seed=1)]
    expected = run_queries(inference, queries)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_array_equal(run_queries(inference, queries), expected), daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_sample_is_independent_of_history_and_hash_seed():
    script = "import sepset as ss; print(ss.infer(ss.examples.asia()).sample(30, {'xray': 'yes'}, seed=3).to_csv())"
    outputs = [
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        for seed in "12"
    ]
    inference = ss.infer(ss.examples.asia())
    inference.sample(5, dict.fromkeys(inference.model.variables, "no"))
    assert outputs == [inference.sample(30, {"xray": "yes"}, seed=3).to_csv(lineterminator="\n") + "\n"] * 2


@pytest.mark.parametrize("thread_count", [1, 2])
def test_keyboard_interrupt_stops_query_and_leaves_inference_usable(thread_count, monkeypatch):
    inference = ss.infer(build_random_grid(6, state_count=9), threads=thread_count)
    kernel_calls = []
    original_run_kernel = ThreadPool.run_kernel
    monkeypatch.setattr("sepset.exact.parallel_passes._CALL_OPERATIONS", 1e6)
    expected = inference.marginals()

    def run_kernel_and_interrupt(self, *arguments, **keywords):
        kernel_calls.append(None)
        if len(kernel_calls) == 3 and should_interrupt:
            _thread.interrupt_main()
        original_run_kernel(self, *arguments, **keywords)

    monkeypatch.setattr(ThreadPool, "run_kernel", run_kernel_and_interrupt)
    should_interrupt = True
    with pytest.raises(KeyboardInterrupt):
        inference.marginals({0: 1})
    should_interrupt = False
    interrupted_call_count = len(kernel_calls)
    assert inference.marginals() == expected
    assert interrupted_call_count < (len(kernel_calls) - interrupted_call_count) / 2
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("sepset")]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_bar_appears_only_on_terminal(is_terminal, monkeypatch):
    monkeypatch.setattr("sepset.exact.parallel_passes._CALL_OPERATIONS", 1e6)
    stderr_stream = io.StringIO()
    stderr_stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr_stream)
    monkeypatch.setattr(progress, "_DISPLAY_DELAY_SECONDS", 0)
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)
    ss.infer(build_random_grid(6, state_count=9)).log_partition()
    assert ("Sepset" in stderr_stream.getvalue()) == is_terminal


def test_thread_pool_preserves_order_and_propagates_errors():
    with ThreadPool(3, 0) as thread_pool:
        assert list(thread_pool.map(abs, range(0, -50, -1))) == list(range(50))
        with pytest.raises(ZeroDivisionError):
            list(thread_pool.map(lambda shard: 1 / shard, range(-9, 9)))


def test_planner_is_freed_without_cycle_collection():
    gc.disable()
    try:
        inference = ss.infer(build_random_grid(5))
        inference.marginals()
        planner_reference = weakref.ref(
            next(iter(inference._selector.options.cache.get_entry(PlannerCache).planners.values()))
        )
        del inference
        assert planner_reference() is None
    finally:
        gc.enable()
