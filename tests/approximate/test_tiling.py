"""Sweeps that threads share: their schedules, their distribution, and their independence of the thread count."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sepset as ss
from sepset.approximate import tiling
from sepset.runtime.nested_pool import NestedPool
from tests.sampling.sampler_helpers import assert_within_stderr, limit_bucket_sizes

pytestmark = pytest.mark.filterwarnings("ignore:The estimate")


@pytest.fixture(autouse=True)
def tilings(monkeypatch):
    """Divide small models into many tiles, and collect the tilings that have several."""
    monkeypatch.setattr(tiling, "_SITE_TILE_OPERATIONS", 64.0)
    monkeypatch.setattr(tiling, "_BUCKET_TILE_OPERATIONS", 500.0)
    monkeypatch.setattr(tiling, "_MIN_TILE_COUNT", 4)
    monkeypatch.setattr(tiling, "_MIN_GROUP_COUNT", 4)
    monkeypatch.setattr(tiling, "_MIN_THREAD_OPERATIONS", 1.0)
    monkeypatch.setattr(tiling, "_MAX_PLANNED_SWEEPS", 5)
    monkeypatch.setattr("sepset.approximate.markov_chains._SCORED_SLOTS_PER_TASK", 100)
    monkeypatch.setattr("sepset.sampling.diagnostics._MIN_THREADED_CALL_OPERATIONS", 0)
    monkeypatch.setattr("sepset.sampling.diagnostics._SUMS_PER_SHARD", 1)
    monkeypatch.setattr("sepset.sampling.diagnostics._MIN_ROWS_PER_SHARD", 150)
    monkeypatch.setattr("sepset_plugins.gibbs.chains._FIXED_STATES_PER_SHARD", 2)
    limit_bucket_sizes(monkeypatch)
    created_tilings = []
    initialize = tiling.Tiling.__init__

    def initialize_and_record(self, *arguments):
        initialize(self, *arguments)
        if self.task_count > 1:
            created_tilings.append(self)

    monkeypatch.setattr(tiling.Tiling, "__init__", initialize_and_record)
    return created_tilings


def build_strip(label_count, is_shuffled=False):
    """Build a 40 x 4 grid with asymmetric tables. If `is_shuffled`, its variables are numbered at random."""
    rng = np.random.default_rng(label_count)
    grid = ss.PairwiseMRF.grid(rng.normal(0, 0.5, (40, 4, label_count)), np.eye(label_count))
    edges = rng.permutation(160)[grid.edges] if is_shuffled else grid.edges
    return ss.PairwiseMRF(grid.unary_energy, edges, rng.normal(0, 0.6, (len(edges), label_count, label_count)))


SCENARIOS = {
    "ising ranges": (build_strip(2), {}),
    "ising colors": (build_strip(2, is_shuffled=True), {}),
    "general ranges": (build_strip(3), {}),
    "general colors": (build_strip(3, is_shuffled=True), {}),
    "blocks": (build_strip(3), {"blocks": True}),
    "tempering": (build_strip(2), {"tempering": True}),
}
EVIDENCE = {7: 1, 50: 0, 51: 1, 120: 0}


@pytest.fixture(params=SCENARIOS)
def scenario(request, monkeypatch):
    if "colors" in request.param:
        monkeypatch.setattr(tiling, "_MAX_MEAN_TILE_DEGREE", 2)
    return SCENARIOS[request.param]


def test_tiled_sweeps_preserve_the_distribution(scenario, tilings):
    model, options = scenario
    marginals = ss.infer(model, "gibbs", seed=0, iterations=300, threads=1, **options).marginals(EVIDENCE)
    assert tilings
    assert marginals.info.stderr.max() < 0.02
    assert_within_stderr(marginals, ss.infer(model).marginals(EVIDENCE).flat)


def test_tiled_sweeps_do_not_depend_on_thread_count(scenario):
    model, options = scenario
    first_marginals, *other_marginals = (
        ss.infer(model, "gibbs", seed=0, iterations=12, chains=16, threads=thread_count, **options).marginals(EVIDENCE)
        for thread_count in (1, 2, 7)
    )
    for marginals in other_marginals:
        assert_array_equal(marginals.flat, first_marginals.flat)
        assert_array_equal(marginals.info.stderr, first_marginals.info.stderr)


@pytest.mark.parametrize("run_query", [ss.Inference.mpe, ss.Inference.log_partition])
def test_annealing_does_not_depend_on_thread_count(run_query):
    options = {"seed": 0, "iterations": 8, "samples": 16}
    results = [run_query(ss.infer(build_strip(2), "gibbs", threads=count, **options)) for count in (1, 7)]
    assert results[0] == results[1]


@pytest.mark.once
def test_tiled_sweeps_do_not_depend_on_executor(monkeypatch):
    monkeypatch.setattr("sepset.runtime.executors.base.MIN_TASK_OPERATIONS", 1)
    options = {"seed": 0, "iterations": 40, "chains": 16}
    with ThreadPoolExecutor(2) as executor:
        remote_marginals = ss.infer(build_strip(2), "gibbs", executor=executor, **options).marginals()
    assert_array_equal(remote_marginals.flat, ss.infer(build_strip(2), "gibbs", **options).marginals().flat)


@pytest.mark.parametrize("label_count", [2, 3])
def test_time_tiling_equals_consecutive_sweeps(label_count, tilings, monkeypatch):
    options = {"seed": 0, "iterations": 30, "chains": 8, "threads": 2}
    time_tiled_marginals = ss.infer(build_strip(label_count), "gibbs", **options).marginals()
    monkeypatch.setattr(tiling, "_MIN_SPANS_PER_GROUP", 1000)
    marginals = ss.infer(build_strip(label_count), "gibbs", **options).marginals()
    assert [type(created_tiling) for created_tiling in tilings] == [tiling._TimeTiling, tiling.Tiling]
    assert_array_equal(time_tiled_marginals.flat, marginals.flat)


@pytest.mark.once
@pytest.mark.parametrize(
    ("thread_count", "job_count", "task_count", "expected_subpool_size"),
    [(16, 2, 32, 8), (16, 1, 32, 16), (2, 2, 32, 1), (3, 2, 32, 3), (16, 4, 1, 1), (4, 6, 32, 2)],
)
def test_nested_pool_divides_threads_evenly(thread_count, job_count, task_count, expected_subpool_size):
    with NestedPool(thread_count, 1) as pool:
        results = pool.map_with_subpools(lambda job, subpool: (job, subpool.thread_count), range(job_count), task_count)
    assert results == [(job, expected_subpool_size) for job in range(job_count)]
