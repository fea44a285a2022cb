"""Queries in which each row of a frame is a set of evidence."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sepset as ss
from tests.support.models import build_copy_model, build_random_grid

COPY_INFERENCE = ss.infer(build_copy_model())
STUDENT_INFERENCE = ss.infer(ss.examples.student())


@pytest.mark.parametrize("dtype", [float, "Int64", "category", "string", object, "boolean", "Float64"])
def test_predict_proba_is_independent_of_dtype(dtype):
    column = pd.Series([0, 1, None], dtype="Int64").astype(dtype)
    assert_allclose(COPY_INFERENCE.predict_proba(pd.DataFrame({" c ": column}), "A")[1], [2 / 11, 8 / 9, 0.5])


def test_predict_keeps_index_and_ignores_target_and_unknown_columns():
    frame = pd.DataFrame({"C": [1, 0, 1], "A": ["junk", 1, 0], "id": [7, 8, 9]}, index=["x", "x", "y"])
    original_frame = frame.copy()
    predictions = COPY_INFERENCE.predict(frame, "A")
    assert (predictions.tolist(), predictions.index.tolist(), predictions.name) == ([1, 0, 1], ["x", "x", "y"], "A")
    assert predictions.attrs["info"].exact
    assert COPY_INFERENCE.predict_proba(frame, "A").columns.tolist() == [0, 1]
    assert frame.equals(original_frame)


@pytest.mark.parametrize("backend", [None, "enumeration"])
def test_row_queries_accept_empty_frames(backend):
    inference = ss.infer(build_copy_model(), backend)
    empty_frame = pd.DataFrame({"C": []})
    assert inference.predict_proba(empty_frame, "A").shape == (0, 2)
    assert inference.predict(empty_frame, "A").empty
    assert inference.log_likelihood(empty_frame).empty
    assert not inference.expected_counts(empty_frame).flat.any()
    assert_allclose(inference.predict_proba(pd.DataFrame(index=range(5)), "C"), [[0.55, 0.45]] * 5)


def test_row_queries_name_impossible_rows_or_return_nan():
    frame = pd.DataFrame({"A": [0, 0, 1, 1], "B": [0, 1, None, 0]}, index=list("wxyz"))
    for run_query in (lambda: COPY_INFERENCE.predict(frame, "C"), lambda: COPY_INFERENCE.expected_counts(frame)):
        with pytest.raises(ss.ImpossibleEvidence, match=r"2 of the rows .* 'x', 'z'"):
            run_query()
    assert COPY_INFERENCE.predict(frame, "C", impossible="nan").isna().tolist() == [False, True, False, True]
    assert_allclose(COPY_INFERENCE.predict_proba(frame, "C", impossible="nan")[1], [0.1, np.nan, 0.8, np.nan])
    assert_allclose(np.exp(COPY_INFERENCE.log_likelihood(frame)), [0.5, 0, 0.5, 0])


def test_expected_counts_of_complete_rows_equal_empirical_counts():
    frame = STUDENT_INFERENCE.sample(3000, seed=0)
    counts = STUDENT_INFERENCE.expected_counts(frame)
    assert_allclose(counts[2].values.ravel(), frame.groupby(["I", "D", "G"], observed=False).size())
    assert counts.log_partition == pytest.approx(STUDENT_INFERENCE.log_likelihood(frame).sum())


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"G": ["g1", "g11"]}, index=[4, 5]), "row 5 of the column 'G', 'g11' .* Did you mean 'g1'"),
        (pd.DataFrame({"G": pd.Categorical(["g1", "top"])}), "row 1 .* 'top' is not a state"),
        (pd.DataFrame({"G": [["g1"]]}), "must be one label"),
        (pd.DataFrame({"G": ["g1"], "g": ["g1"]}), "both the variable 'G'"),
        (pd.DataFrame({("G", "x"): ["g1"]}), "several levels"),
        (pd.DataFrame([["d0", "g1"]]), "None of the columns 0, 1 is a variable"),
        ({"G": ["g1"]}, "Expected a pandas DataFrame"),
    ],
)
def test_invalid_frame_error_names_cause(frame, message):
    with pytest.raises(ss.EvidenceError, match=message):
        STUDENT_INFERENCE.predict(frame, "I")


@pytest.mark.parametrize("weights", [[1], [1, -1], [1, np.nan], "w", pd.Series([1, 2], index=[1, 0])])
def test_expected_counts_rejects_invalid_weights(weights):
    with pytest.raises(ss.EvidenceError, match="weights"):
        COPY_INFERENCE.expected_counts(pd.DataFrame({"C": [0, 1]}), weights)


def test_predict_ignores_unused_category():
    frame = pd.DataFrame({"C": pd.Categorical([1], categories=[9, 1])})
    assert COPY_INFERENCE.predict(frame, "A").item() == 1


def test_row_queries_reject_misspelled_column_but_not_renumbered_column():
    inference = ss.infer(ss.examples.sprinkler())
    with pytest.raises(ss.EvidenceError, match="Did you mean 'Sprinkler'"):
        inference.predict(pd.DataFrame({"Sprinker": ["no"]}), "Rain")
    frame = pd.DataFrame({"Sprinker": ["no"], "Sprinkler": ["yes"], "Rainy": [1]})
    assert inference.predict(frame, "Rain").item() == "no"
    sensor_inference = ss.infer(ss.BayesianNetwork([ss.CPT(name, [0, 1], [0.5, 0.5]) for name in ("sensor_11", "on")]))
    assert sensor_inference.log_likelihood(pd.DataFrame({"sensor_12": [0], "on": [None]})).item() == pytest.approx(0)


def test_log_likelihood_detects_label_parsed_as_missing(tmp_path):
    inference = ss.infer(ss.BayesianNetwork([ss.CPT("Damage", ["None", "Mild"], [0.75, 0.25])]))
    text = "Damage,id\nNone,1\nMild,2\n,3\n"
    with pytest.raises(ss.EvidenceError, match="read_cases"):
        inference.log_likelihood(pd.read_csv(io.StringIO(text)))
    (tmp_path / "cases.csv").write_text(text)
    for frame in (ss.read_cases(tmp_path / "cases.csv"), pd.DataFrame({"Damage": ["None", "Mild", None]})):
        assert_allclose(np.exp(inference.log_likelihood(frame)), [0.75, 0.25, 1])


def test_predict_proba_uses_row_evidence_to_reduce_treewidth():
    model = build_random_grid(40)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(2, size=(6, 1600)))
    inference = ss.infer(model)
    for cases in (frame, frame.mask(np.arange(1600) % 6 == np.arange(6)[:, None])):
        expected = [inference.marginals(row.drop(820), [820]).flat for _, row in cases.iterrows()]
        assert_allclose(inference.predict_proba(cases, 820), expected)


def test_shared_categories_are_matched_per_column():
    model = ss.BayesianNetwork([ss.CPT("A", [0, 1], [0.5, 0.5]), ss.CPT("B", [False, True], [0.2, 0.8])])
    column = pd.Categorical(["0", "1"])
    with pytest.raises(ss.EvidenceError, match="'0' is not a state of 'B'"):
        ss.infer(model).log_likelihood(pd.DataFrame({"A": column, "B": column}))
