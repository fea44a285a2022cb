"""A fit to the partitions of a Dask frame equals the fit in memory, and leaves the rows on the workers."""

import logging
import pickle
from concurrent.futures import Executor, ThreadPoolExecutor

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from sepset.data.training_data import TrainingData
from sepset.data.training_input import encode_sharded_input
from sepset.plugin import Options, hookimpl
from sepset.runtime.shards import dask as dask_shards
from sepset.testing import plugged_in
from sepset.toolkit import run_learner
from tests.support.densities import Poisson
from tests.support.models import sample_frame

pytestmark = pytest.mark.once
STUDENT = ss.examples.student()
HYBRID_EDGES = [("kind", "x"), ("x", "y"), ("kind", "rain"), ("kind", "flag")]
UNDIRECTED = ss.Structure(undirected=[("D", "G"), ("I", "G"), ("G", "L"), ("I", "S")])


@pytest.fixture(autouse=True)
def _keep_rows_in_partitions(monkeypatch):
    monkeypatch.setattr("sepset.data.partitioned_frames.MAX_COLLECTED_BYTES", 0)
    monkeypatch.setattr("sepset.learning.expectation.expected_counts.MAX_COLLECTED_CELLS", 0)
    with dask.config.set(scheduler="threads"):
        yield


def sample_students(missing_fraction=0.0):
    """Return text, sorted so that each partition lacks a label."""
    frame = sample_frame(STUDENT, 240, missing_fraction).astype("str")
    return frame.sort_values("G", ascending=False, ignore_index=True)


def generate_hybrid_frame(missing_fraction=0.0):
    """Return a rounded column, a nearly exact relation, a mostly zero column, and a cell with three rows."""
    rng = np.random.default_rng(0)
    kind = np.append(rng.integers(2, size=237), [2, 2, 2])
    x = np.round(rng.normal(1000 + 4 * kind), 1)
    rain = np.where(rng.random(kind.size) < np.where(kind, 0.5, 0.97), 0, rng.gamma(2, size=kind.size))
    columns = {"kind": kind, "x": x, "y": 2 * x + rng.normal(0, 1e-3, kind.size), "rain": rain}
    frame = pd.DataFrame(columns | {"flag": rng.integers(2, size=kind.size)})
    is_missing = rng.random(frame.shape) < missing_fraction
    is_missing[:80] = False  # the first partition needs no E-step
    return frame.mask(is_missing)


def split_frame(frame, partition_count=3):
    return dd.from_pandas(frame, npartitions=partition_count, sort=False)


def assert_same_fit(model, expected_model, tolerance=1e-9):
    assert model.states == expected_model.states
    info = model.fit_info
    expected_info = expected_model.fit_info
    assert (info.method, info.hidden, info.given) == (expected_info.method, expected_info.hidden, expected_info.given)
    assert info.rows == pytest.approx(expected_info.rows)
    assert_allclose(info.objectives[-1], expected_info.objectives[-1], rtol=1e-9)
    if isinstance(model, ss.BayesianNetwork):
        assert_allclose(
            np.concatenate(model.tables, None), np.concatenate(expected_model.tables, None), tolerance, 1e-9
        )
    else:
        assert_allclose(model.arrays.log_tables, expected_model.arrays.log_tables, atol=tolerance)


def get_error_message(function, *arguments, **options):
    with pytest.raises(ss.SepsetError) as error_info:
        function(*arguments, **options)
    return f"{error_info.typename}: {error_info.value}"


def test_counting_equals_pandas_exactly():
    frame = sample_students().assign(weight=np.repeat([0, 3, 1, 2], 60))
    frame.loc[:100, "L"] = None
    lazy_frame = split_frame(frame, 10)
    expected_model = ss.fit(STUDENT.graph, frame, weights=frame["weight"])
    assert expected_model.fit_info.method == "counting"
    for weights in (lazy_frame["weight"], frame["weight"], split_frame(frame, 2)["weight"]):
        assert ss.fit(STUDENT.graph, lazy_frame, weights=weights).to_data() == expected_model.to_data()


@pytest.mark.parametrize(
    ("structure", "frame", "options"),
    [
        pytest.param(STUDENT.graph, sample_students(0.2), {}, id="missing values"),
        pytest.param(STUDENT, sample_students().drop(columns="G"), {"restarts": 1, "iterations": 4}, id="hidden"),
        pytest.param(HYBRID_EDGES, generate_hybrid_frame(), {}, id="regressions"),
        pytest.param(HYBRID_EDGES, generate_hybrid_frame(), {"weights": np.repeat([2, 1.5], [200, 40])}, id="weights"),
        pytest.param(HYBRID_EDGES, generate_hybrid_frame(0.1), {"iterations": 4}, id="missing numbers"),
        pytest.param(
            HYBRID_EDGES,
            generate_hybrid_frame().drop(columns="kind"),
            {"states": {"kind": [0, 1]}, "restarts": 1, "iterations": 4},
            id="mixture",
        ),
        pytest.param(UNDIRECTED, sample_students(), {}, id="undirected"),
        pytest.param(UNDIRECTED, sample_students(0.1), {"given": ["G"], "iterations": 4}, id="conditional"),
        pytest.param(UNDIRECTED, sample_students(), {"method": "pseudo-likelihood"}, id="pseudo-likelihood"),
        pytest.param(
            ss.Structure([("D", "G"), ("D", "I")], undirected=[("G", "I")]), sample_students(), {}, id="chain graph"
        ),
        pytest.param(
            ss.BayesianNetwork(
                [ss.CPT("flag", [0, 1], [0.5, 0.5]), ss.NoisyOr("on", [0, 1], ["flag"], [0.5], leak=0.1)]
            ),
            pd.DataFrame({"flag": [0, 1, 1, 1] * 9, "on": [0, 1, 0, 1, 1, 1] * 6}),
            {"iterations": 4},
            id="noisy-OR",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The fit has not converged")
def test_fit_matches_pandas_without_collecting_rows(structure, frame, options, monkeypatch):
    monkeypatch.setattr(TrainingData, "concatenate", None)
    assert_same_fit(ss.fit(structure, split_frame(frame), **options), ss.fit(structure, frame, **options), 1e-7)


def test_update_matches_pandas():
    frame = generate_hybrid_frame()[::-1]
    model = ss.fit(HYBRID_EDGES, frame[:100])
    assert_same_fit(ss.fit(model, split_frame(frame[100:]), update=True), ss.fit(model, frame[100:], update=True))


def test_few_distinct_rows_are_planned_as_one_set(monkeypatch):
    monkeypatch.setattr("sepset.learning.expectation.expected_counts.MAX_COLLECTED_CELLS", 1000)
    monkeypatch.setattr(dask_shards._DaskShards, "prepare", None)
    frame = pd.concat([sample_students(0.1)] * 6, ignore_index=True)
    assert ss.fit(STUDENT, split_frame(frame)).to_data() == ss.fit(STUDENT, frame).to_data()


def test_em_reads_partitions_again_only_beyond_memory_limit():
    read_counts = []

    def read_partition(partition):
        read_counts[-1] += 1
        return partition

    frame = sample_students(0.2).assign(weight=1)
    frame = pd.concat([frame] * 40, ignore_index=True)
    lazy_frame = split_frame(frame, 2).map_partitions(read_partition, meta=frame[:0])
    models = []
    for memory_limit in (None, 2e5):
        read_counts.append(0)
        with dask.config.set(scheduler="sync"), pytest.warns(UserWarning, match="not converged"):
            models.append(ss.fit(STUDENT, lazy_frame, iterations=3, memory_limit=memory_limit))
    assert read_counts[0] <= 2 * 3 < read_counts[1]
    assert_same_fit(*models)


@pytest.mark.parametrize(
    "cells",
    [
        pytest.param([1.0, 2.0] * 14 + [1.0, 2.5], id="late fraction"),
        pytest.param([None] * 20 + ["b", "a"] * 5, id="empty partitions"),
        pytest.param(pd.Categorical(["z", "y"] * 15, ["z", "unused", "y"], ordered=True), id="ordered"),
        pytest.param([f"{index}.5" for index in range(30)], id="numbers as text"),
        pytest.param(list(range(210)) * 3, id="repeated labels"),
    ],
)
def test_labels_match_pandas(cells):
    frame = pd.DataFrame({"a": cells})
    structure = ss.Structure(variables=["a"])
    assert_same_fit(ss.fit(structure, split_frame(frame)), ss.fit(structure, frame))


def test_labels_include_categories_of_every_partition():
    lazy_frame = split_frame(pd.DataFrame({"a": ["c", "b", "b", "a"]}), 2).astype("category")
    assert ss.fit(ss.Structure(variables=["a"]), lazy_frame).states["a"] == ("b", "c", "a")


PAIN = ss.BayesianNetwork([ss.CPT("a", ["None", "Some", "Never"], [0.5, 0.5, 0])])


@pytest.mark.parametrize(
    ("structure", "cells", "options"),
    [
        pytest.param(None, list(range(300)), {}, id="identifier"),
        pytest.param(None, list(range(10_003)) * 2, {}, id="too many labels"),
        pytest.param(None, ["0.5", "1.5", "2.5", "3.5", "4.5", "?"], {}, id="missing marker"),
        pytest.param(None, ["yes"] * 5 + ["YES"], {}, id="case"),
        pytest.param(None, [np.nan] * 6, {}, id="no value"),
        pytest.param(None, [0.5] * 5 + [np.inf], {}, id="infinity"),
        pytest.param(PAIN, ["Some"] * 3 + ["Other", "Some", "Else"], {}, id="unknown label"),
        pytest.param(PAIN, ["Some", None] * 3, {}, id="label read as missing"),
        pytest.param(PAIN, ["Some"] * 3 + ["Never"] * 3, {"fixed": ["a"]}, id="impossible row"),
        pytest.param(PAIN, ["Some"] * 6, {"weights": [1, 1, 1, 1, 1, -1]}, id="negative weight"),
        pytest.param(PAIN, ["Some"] * 6, {"weights": [0] * 6}, id="zero weights"),
        pytest.param(PAIN, ["Some"] * 6, {"weights": [1e-30] * 6}, id="tiny weights"),
    ],
)
def test_errors_match_pandas(structure, cells, options):
    frame = pd.DataFrame({"a": cells})
    structure = structure or ss.Structure(variables=["a"])
    expected_message = get_error_message(ss.fit, structure, frame, **options)
    assert get_error_message(ss.fit, structure, split_frame(frame), **options) == expected_message


def test_checks_of_whole_columns_ignore_partitions():
    frame = pd.DataFrame({"a": ["None", "Some", None, "Some", None, "Some"]})
    weights = [1, 1, 1e-30, 1e-30, 0, 0]
    assert_same_fit(ss.fit(PAIN, split_frame(frame), weights=weights), ss.fit(PAIN, frame, weights=weights))
    counts = ss.infer(PAIN).expected_counts(split_frame(frame), weights)
    assert_allclose(counts.flat, ss.infer(PAIN).expected_counts(frame, weights).flat)


def test_weights_stay_aligned_after_shuffle():
    frame = pd.DataFrame({"a": np.random.default_rng(0).integers(2, size=600), "key": np.arange(600) % 7})
    lazy_frame = split_frame(frame.assign(weight=frame["a"]), 4).set_index("key", shuffle_method="disk")
    model = ss.fit(ss.Structure(variables=["a"]), lazy_frame, prior=0, weights=lazy_frame["weight"])
    assert_array_equal(model.tables[0], [[0, 1]])


def test_feature_counts_match_pandas():
    frame = sample_students(0.2)
    weights = np.arange(len(frame)) % 3
    inference = ss.infer(STUDENT.to_log_linear())
    expectations = inference.feature_counts(split_frame(frame), weights)
    pd.testing.assert_series_equal(expectations, inference.feature_counts(frame, weights))
    counts = inference.expected_counts(split_frame(frame))
    assert counts.log_partition == pytest.approx(inference.expected_counts(frame).log_partition)
    assert counts.info.exact


class RowCountingLearner:
    name = "row-counting"

    def assess(self, model, data, settings):
        return None

    def fit(self, model, data, settings):
        assert data.codes.shape == (5, 240)
        return run_learner(model, data, settings._replace(method="em"))

    @hookimpl
    def sepset_learners(self):
        return [self]


@pytest.mark.parametrize(
    ("structure", "frame", "options", "subject"),
    [
        (STUDENT, sample_students(), {"method": "row-counting"}, "The learner 'row-counting'"),
        ([("kind", "flag")], generate_hybrid_frame(), {"conditionals": {"flag": Poisson}}, "conditional of 'flag'"),
        (UNDIRECTED, sample_students(0.1), {"method": "pseudo-likelihood", "iterations": 2}, "pseudo-likelihood fit"),
        (STUDENT, sample_students(0.2), {"backend": "junction-tree", "iterations": 2}, "backend= needs"),
    ],
    ids=["learner", "conditional", "imputation", "backend"],
)
@pytest.mark.filterwarnings("ignore:The fit has not converged")
def test_fit_that_needs_all_rows_collects_them_within_memory_limit(structure, frame, options, subject):
    with plugged_in(RowCountingLearner()):
        model = ss.fit(structure, split_frame(frame), **options)
        assert model.fit_info.objectives == pytest.approx(ss.fit(structure, frame, **options).fit_info.objectives)
        with pytest.raises(ss.TooCostly, match=f"{subject}.* in one process.*memory_limit"):
            ss.fit(structure, split_frame(frame), memory_limit=2000, **options)


class OpaqueExecutor(Executor):
    """An executor that Sepset treats as a process pool, since it cannot see the threads behind it."""

    def __init__(self, executor):
        self.submit = executor.submit


def test_sample_does_not_depend_on_partitions():
    frame = pd.DataFrame({"a": np.arange(100) + 0.5})
    weights = np.arange(100) % 5
    quantiles = np.random.default_rng(0).random(200)

    _, data = encode_sharded_input(split_frame(frame, 7), weights, Options({}), ["a"])
    values = data.sample_rows(quantiles, lambda rows, row_indices, _: rows.values[0, row_indices], quantiles)
    assert_array_equal(values, np.random.default_rng(0).choice(frame["a"], 200, p=weights / weights.sum()))


@pytest.mark.filterwarnings("ignore:The fit has not converged")
@pytest.mark.parametrize("has_processes", [False, True])
def test_fit_runs_on_futures_executor(has_processes):
    frame = sample_students(0.2)
    weights = np.repeat([1, 0, 2], 80)
    with ThreadPoolExecutor(2) as thread_executor:
        executor = OpaqueExecutor(thread_executor) if has_processes else thread_executor
        model = ss.fit(STUDENT, split_frame(frame), weights=weights, executor=executor, iterations=2)
        with pytest.raises(ss.EvidenceError, match="In row 100 "):
            ss.fit(STUDENT, split_frame(frame.assign(D=np.repeat(["d0", "d7"], [100, 140]))), executor=executor)
    assert_same_fit(model, ss.fit(STUDENT, frame, weights=weights, iterations=2))


@pytest.mark.filterwarnings("ignore:The fit has not converged")
def test_client_returns_no_rows_and_survives_lost_worker(tmp_path, monkeypatch):
    from distributed import Client, LocalCluster

    frame = pd.concat([sample_students(0.2)] * 500, ignore_index=True)
    split_frame(frame, 4).to_parquet(tmp_path)
    result_sizes = []
    original_gather = Client.gather

    def gather_and_close_worker(self, futures, **options):
        results = original_gather(self, futures, **options)
        result_sizes.append(len(pickle.dumps(results)))
        if len(result_sizes) == 7:  # during EM
            worker = max(cluster.workers.values(), key=lambda worker: len(worker.data))
            assert worker.data
            cluster.sync(worker.close)  # unlike retiring, this discards its data
        return results

    monkeypatch.setattr(Client, "gather", gather_and_close_worker)
    addresses = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, processes=False, silence_logs=logging.CRITICAL, **addresses
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        model = ss.fit(STUDENT.graph, dd.read_parquet(tmp_path), executor=client, iterations=4)
    assert_same_fit(model, ss.fit(STUDENT.graph, frame, iterations=4))
    assert len(result_sizes) > 8
    assert sum(result_sizes) < len(frame) / 4  # the codes of one partition would take five times as much
