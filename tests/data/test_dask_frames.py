"""Predictions and fits on Dask DataFrames equal those on pandas DataFrames."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import sepset as ss
from sepset.classify import Logistic, NaiveBayes, TreeAugmented
from sepset.plugin import Cost, Declined, hookimpl
from sepset.testing import plugged_in
from tests.support.models import sample_frame

pytestmark = pytest.mark.once
STUDENT = ss.examples.student()


@pytest.fixture
def frame():
    """Return strings with missing values, sorted so that the first partition lacks a label."""
    samples = sample_frame(STUDENT, 600, 0.2).astype(object)
    return samples.sort_values("G", ascending=False, ignore_index=True).assign(note="a")


def test_dask_predictions_are_lazy_and_match_pandas(frame, client):
    inference = ss.infer(STUDENT, executor=client)
    lazy_frame = dd.from_pandas(frame, npartitions=4)
    probabilities = inference.predict_proba(lazy_frame, "I")
    assert isinstance(probabilities, dd.DataFrame)
    pd.testing.assert_frame_equal(probabilities.compute(), inference.predict_proba(frame, "I"))
    assert inference.predict(lazy_frame, "G").compute().tolist() == inference.predict(frame, "G").tolist()
    pd.testing.assert_series_equal(inference.log_likelihood(lazy_frame).compute(), inference.log_likelihood(frame))
    combined_frame = lazy_frame.assign(best=inference.predict(lazy_frame, "I"))[["D", "best"]].compute()
    assert combined_frame["best"].tolist() == inference.predict(frame, "I").tolist()
    assert inference.predict_proba(lazy_frame, "I")["i1"].sum().compute() == pytest.approx(
        probabilities.compute()["i1"].sum()
    )
    assert inference.expected_counts(lazy_frame).flat == pytest.approx(inference.expected_counts(frame).flat)


def test_dask_predictions_support_filters_and_empty_partitions(frame):
    lazy_frame = dd.from_pandas(frame, npartitions=4)
    inference = ss.infer(STUDENT)
    probabilities = inference.predict_proba(lazy_frame[lazy_frame["G"] == "g1"], "I")
    expected = inference.predict_proba(frame[frame["G"] == "g1"], "I")
    assert (
        probabilities[probabilities["i1"] > 0.5].compute().index.tolist()
        == expected.index[expected["i1"] > 0.5].tolist()
    )


def test_dask_predictions_stay_aligned_after_shuffle():
    """A shuffle on disk gives a different order each time that it is computed."""
    samples = sample_frame(STUDENT, 4000).assign(key=np.arange(4000) % 7)
    inference = ss.infer(STUDENT)
    lazy_frame = dd.from_pandas(samples, npartitions=12).set_index("key", shuffle_method="disk")
    combined_frame = lazy_frame.assign(best=inference.predict(lazy_frame, "L"))[["G", "best"]].compute(
        scheduler="threads"
    )
    assert combined_frame["best"].tolist() == inference.predict(combined_frame[["G"]], "L").tolist()


def test_dask_query_reads_only_columns_of_variables(frame):
    def raise_os_error(cell):
        raise OSError

    lazy_frame = dd.from_pandas(frame, npartitions=2)
    inference = ss.infer(STUDENT)
    lazy_frame["note"] = lazy_frame["note"].map(raise_os_error, meta=("note", "str"))
    log_likelihoods = inference.run(ss.queries.LogLikelihood(lazy_frame)).compute(scheduler="sync")
    pd.testing.assert_series_equal(log_likelihoods, inference.log_likelihood(frame))


def test_dask_partitions_receive_backend_and_use_one_thread(frame):
    class ThreadReportingBackend:
        name = "unregistered"

        def assess(self, model, query, options):
            return Cost(1, 1, exact=True) if isinstance(query, ss.queries.Joint) else Declined("it only gives joints")

        def prepare(self, model, options):
            return SimpleNamespace(answer=lambda query: np.array([options.threads, 3]) / (options.threads + 3))

        @hookimpl
        def sepset_backends(self):
            return [self]

    with plugged_in(ThreadReportingBackend()):
        probabilities = ss.infer(STUDENT, "unregistered", threads=2).predict_proba(
            dd.from_pandas(frame, npartitions=2), "I"
        )
    assert set(probabilities.compute(scheduler="sync")["i0"]) == {0.25}


def test_dask_predict_rejects_unknown_target_eagerly(frame):
    with pytest.raises(ss.EvidenceError, match="'Q'"):
        ss.infer(STUDENT).predict(dd.from_pandas(frame, npartitions=2), "Q")


@pytest.mark.parametrize("structure", [STUDENT, STUDENT.graph], ids=["model", "graph"])
def test_dask_fit_matches_pandas(structure, frame, client):
    frame["weight"] = np.arange(len(frame)) % 3
    lazy_frame = dd.from_pandas(frame, npartitions=4)
    model = ss.fit(structure, lazy_frame, weights=lazy_frame["weight"], executor=client)
    assert model.to_data() == ss.fit(structure, frame, weights=frame["weight"]).to_data()


def test_dask_fit_preserves_numeric_values_and_types():
    frame = pd.DataFrame({"a": [1, 2] * 50 + [300] * 5, "x": np.linspace(0, 1, 105), "b": [True, False, True] * 35})
    frame["c"] = pd.Series([1, 2, None] * 35, dtype="int64[pyarrow]")
    edges = [("a", "x"), ("a", "b"), ("a", "c")]
    assert ss.fit(edges, dd.from_pandas(frame, npartitions=5)).to_data() == ss.fit(edges, frame).to_data()


def test_dask_fit_accepts_executor_of_client(frame, client):
    model = ss.fit(STUDENT, dd.from_pandas(frame, npartitions=2), executor=client.get_executor())
    assert model.to_data() == ss.fit(STUDENT, frame).to_data()


def test_dask_fit_detects_label_read_as_missing(tmp_path):
    model = ss.BayesianNetwork([ss.CPT("Pain", ["None", "Some"], [0.5, 0.5])])
    (tmp_path / "cases.csv").write_text("Pain,id\nNone,1\nSome,2\n")
    with pytest.raises(ss.EvidenceError, match="never the label 'None'"):
        ss.fit(model, dd.read_csv(tmp_path / "cases.csv"))


def test_dask_learn_structure_matches_pandas(frame):
    samples = frame.drop(columns="note")
    assert ss.learn_structure(dd.from_pandas(samples, npartitions=3)).edges == ss.learn_structure(samples).edges


@pytest.mark.parametrize("classifier_type", [NaiveBayes, TreeAugmented, Logistic])
def test_dask_classifiers_match_pandas(classifier_type, frame, client):
    frame = frame.assign(count=np.arange(len(frame)) % 4, amount=np.linspace(0, 1, len(frame))).dropna(subset="I")
    lazy_frame = dd.from_pandas(frame, npartitions=4)
    X = frame.drop(columns="I")
    y = frame["I"]
    lazy_X = lazy_frame.drop(columns="I")
    dask_classifier = classifier_type(executor=client).fit(lazy_X, lazy_frame["I"])
    pandas_classifier = classifier_type().fit(X, y)
    np.testing.assert_allclose(dask_classifier.predict_proba(lazy_X), pandas_classifier.predict_proba(X), rtol=1e-12)
    assert (
        dask_classifier.predict(lazy_X[lazy_X["amount"] > 0.9]).tolist()
        == pandas_classifier.predict(X[X["amount"] > 0.9]).tolist()
    )
    assert dask_classifier.score(lazy_X, lazy_frame["I"]) == pandas_classifier.score(X, y)


def test_dask_score_keeps_labels_aligned_after_shuffle():
    samples = pd.DataFrame({"x": np.random.default_rng(0).integers(2, size=4000), "key": np.arange(4000) % 7})
    lazy_frame = dd.from_pandas(samples.assign(y=samples["x"]), npartitions=12).set_index("key", shuffle_method="disk")
    with ThreadPoolExecutor(2) as executor:
        assert (
            NaiveBayes(executor=executor).fit(samples[["x"]], samples["x"]).score(lazy_frame[["x"]], lazy_frame["y"])
            == 1
        )
