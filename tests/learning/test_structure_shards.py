"""Structure search on several threads, on an executor and on a Dask frame, against one thread in memory."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import sepset as ss
from benchmarks import workloads
from sepset.data.sharded_data import ShardedData
from sepset.data.training_input import encode_sharded_input
from sepset.plugin import Options, StructureData, hookimpl
from sepset.registry import get_registry
from sepset.runtime.shards.executor import ExecutorShards
from sepset.testing import plugged_in
from sepset.testing.scenarios import build_random_hybrid_network
from sepset.toolkit import ThreadPool
from tests.support.models import sample_frame

DISCRETE_FRAME = sample_frame(workloads.generate_network(12, 4), 1500)
MIXED_FRAME = sample_frame(build_random_hybrid_network(0, 3, 3), 1500)
# In one assignment of a discrete column, most of these values are tied.
MIXED_FRAME["rain"] = np.linspace(0, 1, 1500) * (
    (MIXED_FRAME.select_dtypes("category").iloc[:, 0].cat.codes > 0) | (np.arange(1500) % 100 == 0)
)


@pytest.fixture
def small_tasks(monkeypatch):
    """Divide small frames into many tasks, blocks and shards."""
    monkeypatch.setattr("sepset_plugins.scores.task_sizes._MIN_RANGE_ROWS", 100)
    monkeypatch.setattr("sepset_plugins.scores.task_sizes._MIN_THREAD_OPERATIONS", 2e4)
    monkeypatch.setattr("sepset_plugins.scores.one_hot_rows._MIN_RANGE_ROWS_PER_ENTRY", 1)
    monkeypatch.setattr("sepset_plugins.scores.standardized_rows._BLOCK_VALUES", 2000)
    monkeypatch.setattr("sepset_plugins.tabu.search._MIN_TASK_VARIABLES", 20)
    monkeypatch.setattr("sepset.learning.structure.imputation._TARGET_ROW_COUNT", 1)
    monkeypatch.setattr("sepset.learning.structure.imputation._BLOCK_CELLS", 6000)
    monkeypatch.setattr("sepset.learning.structure.imputation._MIN_MIXED_BLOCK_ROWS", 1)
    monkeypatch.setattr("sepset.learning.structure.search_runner._IMPUTATION_ROUND_COUNT", 1)
    monkeypatch.setattr("sepset.data.partitioned_frames.MAX_COLLECTED_BYTES", 0)


def mask_values(frame):
    return frame.mask(np.random.default_rng(0).random(frame.shape) < 0.1)


def score_random_families(frame, weights=None, thread_count=1):
    """Return the BIC of the neighbors of 40 random families."""
    options = Options({"threads": thread_count})
    domain, rows = encode_sharded_input(frame, weights, options, None)
    rng = np.random.default_rng(0)
    children = rng.integers(len(domain), size=40)
    is_parent = rng.random((40, len(domain))) < 0.3
    is_parent[np.arange(40), children] = False
    with ThreadPool(thread_count, 1) as pool:
        data = StructureData(domain, rows, options, thread_pool=pool)
        return get_registry().scores["bic"].score_batch_neighbors(data, children, is_parent)


@pytest.mark.parametrize("frame", [DISCRETE_FRAME, MIXED_FRAME], ids=["discrete", "mixed"])
@pytest.mark.parametrize("weights", [None, np.linspace(1, 2, 1500)], ids=["unweighted", "weighted"])
def test_scores_do_not_depend_on_threads_or_partitions(frame, weights, request):
    expected = score_random_families(frame, weights)
    request.getfixturevalue("small_tasks")
    scores = score_random_families(frame, weights)
    np.testing.assert_allclose(scores, expected, rtol=1e-9)
    for thread_count in (2, 7):
        np.testing.assert_array_equal(score_random_families(frame, weights, thread_count), scores)
    np.testing.assert_allclose(
        score_random_families(dd.from_pandas(frame, npartitions=3), weights), expected, rtol=1e-9
    )


@pytest.mark.parametrize("max_dense_groups", [1, 100])
def test_scores_do_not_depend_on_how_statistics_are_stored(max_dense_groups, monkeypatch):
    expected = score_random_families(MIXED_FRAME)
    monkeypatch.setattr("sepset_plugins.scores.moment_cache._MAX_SHARED_TERMS", 0)
    monkeypatch.setattr("sepset_plugins.scores.moment_cache._MAX_DENSE_GROUPS", max_dense_groups)
    monkeypatch.setattr("sepset_plugins.scores.moment_cache._MAX_CACHED_SUMS", 500)
    monkeypatch.setattr("sepset_plugins.scores.gaussian._MAX_BATCH_SUMS", 300)
    monkeypatch.setattr("sepset_plugins.scores.discrete._MAX_BATCH_SUMS", 40)
    monkeypatch.setattr("sepset_plugins.scores.one_hot_rows.MAX_BATCH_OPERATIONS", 1)
    monkeypatch.setattr("sepset_plugins.scores.standardized_rows.MAX_BATCH_OPERATIONS", 1e5)
    np.testing.assert_allclose(score_random_families(MIXED_FRAME), expected, rtol=1e-9)


@pytest.mark.usefixtures("small_tasks")
def test_graph_does_not_depend_on_threads():
    frame = mask_values(DISCRETE_FRAME)
    expected = list(ss.learn_structure(frame, threads=1).edges)
    for thread_count in (2, 7):
        assert list(ss.learn_structure(frame, threads=thread_count).edges) == expected


def test_tabu_search_finds_same_graph_with_small_cache(monkeypatch):
    expected = ss.learn_structure(DISCRETE_FRAME)
    monkeypatch.setattr("sepset_plugins.tabu.families._INITIAL_FAMILIES_PER_VARIABLE", 1)
    assert list(ss.learn_structure(DISCRETE_FRAME).edges) == list(expected.edges)
    monkeypatch.setattr("sepset_plugins.tabu.families._MAX_CACHED_GAINS", 0)
    monkeypatch.setattr("sepset_plugins.tabu.search._MAX_STEP_VARIABLES", 40)
    assert ss.Structure(ss.learn_structure(DISCRETE_FRAME)).markov_equivalent(expected)


@pytest.mark.once
@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize(
    ("frame", "method"),
    [(MIXED_FRAME, "tabu"), (mask_values(DISCRETE_FRAME), "chow-liu"), (mask_values(MIXED_FRAME), "chow-liu")],
    ids=["complete", "incomplete-discrete", "incomplete-mixed"],
)
def test_dask_frame_gives_same_graph_without_being_collected(frame, method, monkeypatch):
    expected = list(ss.learn_structure(frame, method).edges)
    monkeypatch.setattr(ShardedData, "collect", lambda *_: pytest.fail("The rows were collected."))
    assert list(ss.learn_structure(dd.from_pandas(frame, npartitions=2), method, threads=1).edges) == expected


@pytest.mark.once
def test_executor_gives_same_graph(monkeypatch):
    expected = list(ss.learn_structure(MIXED_FRAME).edges)
    shard_counts = []
    create_shards = ExecutorShards.from_values

    def record_shards(values, cluster):
        shard_counts.append(len(values))
        return create_shards(values, cluster)

    monkeypatch.setattr(ExecutorShards, "from_values", record_shards)
    monkeypatch.setattr("sepset.plugin.structure_data._MIN_SHARD_ROWS", 500)
    with ThreadPoolExecutor(2) as executor:
        ss.learn_structure(MIXED_FRAME, "chow-liu", executor=executor)
        assert not shard_counts
        monkeypatch.setattr("sepset.plugin.structure_data._ROUND_TRIP_OPERATIONS_PER_PAIR", 1e6)
        assert list(ss.learn_structure(MIXED_FRAME, executor=executor).edges) == expected
    assert shard_counts == [3, 3]


@pytest.mark.once
@pytest.mark.usefixtures("small_tasks")
def test_score_that_reads_rows_collects_dask_frame_within_memory_limit():
    def score_family(data, child, parents):
        numbers = data.get_numbers([child, *parents])
        return float(len(numbers) == 2 and np.array_equal(*numbers)) - len(parents) / 2

    class Plugin:
        sepset_scores = staticmethod(hookimpl(lambda: [SimpleNamespace(name="equality", score_family=score_family)]))

    values = np.linspace(0, 1, 1000)
    frame = dd.from_pandas(pd.DataFrame({"a": values, "b": -values, "c": values}), npartitions=2)
    with plugged_in(Plugin):
        assert list(ss.learn_structure(frame, score="equality").to_undirected().edges) == [("a", "c")]
        with pytest.raises(ss.TooCostly, match=r"needs all rows in one process.*1,000 rows"):
            ss.learn_structure(frame, score="equality", memory_limit=50_000)
