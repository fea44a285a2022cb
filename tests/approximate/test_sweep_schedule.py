"""The schedules by which threads share a sweep, and the results of message passing under them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from sepset.approximate import sweep_schedule
from sepset.approximate.factor_graph import FactorGraph
from sepset.approximate.message_passing import MessagePassingState
from sepset.data.evidence import Evidence
from sepset.runtime.thread_pool import ThreadPool
from sepset_plugins.loopy_bp import edge_layout

pytestmark = pytest.mark.filterwarnings("ignore:.*not converged")


def divide_small_sweeps(monkeypatch):
    """Make graphs of a few hundred variables have many tasks."""
    for name in ("_MIN_PARALLEL_OPERATIONS", "_MIN_THREAD_OPERATIONS", "_BARRIER_OPERATIONS"):
        monkeypatch.setattr(sweep_schedule, name, 1)
    monkeypatch.setattr(sweep_schedule, "_MIN_TASK_OPERATIONS", 600)
    monkeypatch.setattr(sweep_schedule, "_STRIP_COUNT", 16)
    monkeypatch.setattr(edge_layout, "_MIN_PARALLEL_OPERATIONS", 1)
    monkeypatch.setattr(edge_layout, "_MIN_CHUNK_OPERATIONS", 300)
    monkeypatch.setattr(edge_layout, "_MIN_SEGMENT_OPERATIONS", 100)


def build_grid():
    rng = np.random.default_rng(0)
    return ss.PairwiseMRF.grid(rng.normal(size=(20, 20, 3)), rng.normal(0, 0.5, (760, 3, 3)))


def build_smooth_grid():
    labels = np.arange(5)
    unary_energy = np.random.default_rng(0).normal(size=(32, 32, 5))
    return ss.PairwiseMRF.grid(unary_energy, np.minimum(np.abs(labels - labels[:, None]), 2), 0.2, neighbours=8)


def build_random_graph():
    """Return a graph in which two weights are frequent enough to share their tables, and the others are not."""
    rng = np.random.default_rng(0)
    edges = rng.integers(1000, size=(1500, 2))
    edges = edges[edges[:, 0] != edges[:, 1]]
    weights = np.clip(rng.normal(0.5, 0.5, len(edges)), 0.2, 0.8)
    return ss.PairwiseMRF(rng.normal(size=(1000, 3)), edges, rng.random((3, 3)), weights)


def build_higher_order_network():
    rng = np.random.default_rng(0)
    sizes = rng.integers(2, 4, 300)
    scopes = [rng.choice(300, rng.integers(2, 4), replace=False) for _ in range(330)]
    return ss.MarkovNetwork([ss.Factor(scope.tolist(), rng.uniform(0.3, 1, sizes[scope])) for scope in scopes])


@pytest.fixture(scope="module", params=[build_grid, build_smooth_grid, build_random_graph, build_higher_order_network])
def model(request):
    return request.param()


def compute_trws_results(model, thread_count):
    mpe = ss.infer(model, "trws", iterations=3, threads=thread_count).mpe()
    return mpe.to_array(), [mpe.log_score, mpe.info.upper]


def compute_all_results(model, thread_count):
    belief_propagation = ss.infer(model, "loopy-bp", iterations=5, threads=thread_count)
    mean_field = ss.infer(model, "mean-field", iterations=5, threads=thread_count)
    return [
        belief_propagation.marginals().flat,
        belief_propagation.log_partition(),
        belief_propagation.mpe().to_array(),
        mean_field.log_partition(),
        *compute_trws_results(model, thread_count),
    ]


def test_message_passing_is_independent_of_thread_count(model, monkeypatch):
    divide_small_sweeps(monkeypatch)
    task_counts = []
    run_kernel = ThreadPool.run_kernel

    def record_task_count(pool, *arguments, task_count):
        task_counts.append(task_count)
        run_kernel(pool, *arguments, task_count=task_count)

    monkeypatch.setattr(ThreadPool, "run_kernel", record_task_count)
    expected_results = compute_all_results(model, 1)
    assert np.median(task_counts) >= 4
    for thread_count in (2, 7):
        for result, expected in zip(compute_all_results(model, thread_count), expected_results, strict=True):
            assert_array_equal(result, expected)


def test_divided_trws_equals_sequential_trws(model, monkeypatch):
    expected_codes, expected_bounds = compute_trws_results(model, 1)
    divide_small_sweeps(monkeypatch)
    codes, bounds = compute_trws_results(model, 2)
    assert_array_equal(codes, expected_codes)
    assert_allclose(bounds, expected_bounds, rtol=1e-12)


def test_divided_belief_propagation_reaches_sequential_fixed_point(model, monkeypatch):
    inference = ss.infer(model, "loopy-bp", tolerance=1e-9, threads=1)
    expected_marginals = inference.marginals().flat
    expected_log_partition = inference.log_partition()
    divide_small_sweeps(monkeypatch)
    inference = ss.infer(model, "loopy-bp", tolerance=1e-9, threads=2)
    assert_allclose(inference.marginals().flat, expected_marginals, atol=1e-7)
    assert inference.log_partition() == pytest.approx(expected_log_partition)


def test_sweep_that_needs_several_calls_gives_same_result(model, monkeypatch):
    divide_small_sweeps(monkeypatch)
    expected_results = compute_all_results(model, 1)
    monkeypatch.setattr(sweep_schedule, "_CALL_OPERATIONS", 4000)
    monkeypatch.setattr(edge_layout, "_ENTRIES_PER_CALL", 4000)
    for result, expected in zip(compute_all_results(model, 1), expected_results, strict=True):
        assert_allclose(result, expected, rtol=1e-12)


def test_divided_sweeps_are_exact_on_tree(monkeypatch):
    divide_small_sweeps(monkeypatch)
    rng = np.random.default_rng(0)
    edges = rng.permutation(600)[[[rng.integers(child), child] for child in range(1, 600)]]
    tree = ss.PairwiseMRF(rng.normal(size=(600, 3)), edges, rng.normal(size=(599, 3, 3)))
    graph = FactorGraph(tree.arrays, Evidence(tree.domain))
    assert MessagePassingState(graph, 1.5, ThreadPool(2, 1))._schedule.max_thread_count > 4
    reference = ss.infer(tree)
    assert_allclose(ss.infer(tree, "loopy-bp", threads=2).marginals().flat, reference.marginals().flat)
    assert ss.infer(tree, "loopy-bp", iterations=1, threads=2).mpe() == reference.mpe()
