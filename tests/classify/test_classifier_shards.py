"""Classifiers on several threads, on an executor and on a Dask frame, against one thread in memory."""

from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

import sepset as ss
from sepset.classify import Logistic, NaiveBayes, TreeAugmented
from sepset.data.sharded_data import ShardedData
from sepset.runtime.shards.executor import ExecutorShards

pytestmark = pytest.mark.once


def generate_dataset():
    """Return X, y and weights, sorted so that the first rows lack a class and a label."""
    rng = np.random.default_rng(0)
    y = np.sort(rng.integers(3, size=600))
    X = pd.DataFrame(rng.normal(size=(600, 2)) + y[:, None] + [0, 1e6], columns=["height", "time"])
    X["count"] = rng.binomial(2 + y, 0.5)
    X["color"] = np.array(["red", "green", "blue", "blue"])[y + rng.integers(2, size=600)]
    X["rain"] = rng.random(600) * ((y > 0) | (rng.random(600) < 0.1))
    X["income"] = 1e6 * rng.random(600)
    return X, pd.Series(np.array(["c", "a", "b"])[y], name="kind"), rng.integers(3, size=600)


@pytest.fixture(autouse=True)
def keep_partitions_on_workers(monkeypatch):
    monkeypatch.setattr("sepset.data.partitioned_frames.MAX_COLLECTED_BYTES", 0)


@pytest.mark.parametrize("l1", [0, 1])
def test_logistic_is_bitwise_independent_of_threads_and_executor(l1, monkeypatch):
    X, y, weights = generate_dataset()
    unsplit_weights = Logistic(l1=l1).fit(X, y, weights).weights_
    monkeypatch.setattr("sepset.classify.softmax_blocks._BLOCK_OPERATIONS", 1)
    monkeypatch.setattr("sepset.classify.softmax_blocks._MIN_ENTRIES_PER_TERM", 100)
    expected = Logistic(l1=l1, threads=1).fit(X, y, weights).weights_
    np.testing.assert_allclose(expected, unsplit_weights, rtol=1e-3, atol=1e-4)
    for thread_count in (2, 7):
        np.testing.assert_array_equal(Logistic(l1=l1, threads=thread_count).fit(X, y, weights).weights_, expected)

    block_counts = []
    create_shards = ExecutorShards.from_values

    def record_blocks(values, cluster):
        block_counts.append(len(values))
        return create_shards(values, cluster)

    monkeypatch.setattr(ExecutorShards, "from_values", record_blocks)
    monkeypatch.setattr("sepset.classify.softmax_blocks._ROUND_TRIP_TASK_COUNT", 1e-6)
    with ThreadPoolExecutor(2) as executor:
        np.testing.assert_array_equal(Logistic(l1=l1, executor=executor).fit(X, y, weights).weights_, expected)
    assert min(block_counts) > 2


def test_logistic_splits_sparse_columns_into_blocks(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 8)) * (rng.random((300, 8)) < 0.1)
    y = X.sum(axis=1) + rng.normal(size=300) > 0
    expected = Logistic().fit(X, y).coef_
    monkeypatch.setattr("sepset.classify.softmax_blocks._BLOCK_OPERATIONS", 1)
    monkeypatch.setattr("sepset.classify.softmax_blocks._MIN_ENTRIES_PER_TERM", 50)
    np.testing.assert_allclose(Logistic().fit(csr_array(X), y).coef_, expected, atol=1e-3)


@pytest.mark.parametrize("classifier_type", [NaiveBayes, TreeAugmented, Logistic])
def test_dask_frame_gives_same_classifier_without_being_collected(classifier_type, monkeypatch):
    X, y, weights = generate_dataset()
    expected = classifier_type().fit(X, y, weights)
    lazy_frame = dd.from_pandas(X.assign(kind=y), npartitions=3)
    monkeypatch.setattr(ShardedData, "collect", lambda *_: pytest.fail("The rows were collected."))
    classifier = classifier_type(threads=1).fit(lazy_frame[list(X)], lazy_frame["kind"], weights)
    assert classifier.classes_.tolist() == ["a", "b", "c"]
    assert classifier.model_.states == expected.model_.states
    np.testing.assert_allclose(classifier.predict_proba(X), expected.predict_proba(X), atol=1e-6)


def test_dask_frame_of_numbers_has_same_labels_as_in_memory():
    X = pd.DataFrame({0: [0.0, 1.0, 2.0, 1.0] * 5, 1: np.linspace(0, 1, 20)})
    y = np.arange(20) % 2
    classifier = NaiveBayes().fit(dd.from_pandas(X, npartitions=2), y, 2.0)
    expected = NaiveBayes().fit(X, y, 2.0)
    assert repr(classifier.model_.states) == repr(expected.model_.states)
    np.testing.assert_allclose(classifier.predict_proba(X), expected.predict_proba(X))


def test_dask_fit_reports_missing_class_and_extreme_outlier():
    X, y, _ = generate_dataset()
    with pytest.raises(ss.EvidenceError, match="missing at index 500"):
        NaiveBayes().fit(dd.from_pandas(X, npartitions=3), y.mask(y.index == 500))
    X.loc[[0, 300, 599], "height"] = 1e30
    with pytest.raises(ss.EvidenceError, match=r"'height' has the value 1e\+30"):
        Logistic().fit(dd.from_pandas(X[["height"]], npartitions=3), y)
