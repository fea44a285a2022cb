"""The behavior that all three classifiers share: the scikit-learn protocol, column types, and `model_`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.utils.estimator_checks import check_estimator

import sepset as ss
from sepset.classify import Logistic, NaiveBayes, TreeAugmented
from tests.classify.datasets import CLASSIFIER_TYPES, GRADES, STUDENTS, make_numeric_dataset, sample_mixed_dataset


@pytest.mark.parametrize("classifier_type", CLASSIFIER_TYPES)
def test_classifier_passes_scikit_learn_checks(classifier_type):
    results = check_estimator(classifier_type(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize("classifier_type", CLASSIFIER_TYPES)
@pytest.mark.parametrize("columns", [["color", "shape"], ["size", "mass"], ["mass", "color", "size", "shape"]])
def test_classifier_predictions_match_inference_in_model(classifier_type, columns):
    X, y = sample_mixed_dataset(300, 0.2)
    classifier = pickle.loads(pickle.dumps(classifier_type().fit(X[columns], y)))
    rows = X[columns].dropna() if classifier_type is Logistic else X[columns]
    expected = ss.infer(classifier.model_).predict_proba(rows, "kind")
    np.testing.assert_allclose(classifier.predict_proba(rows), expected, atol=1e-12)
    assert isinstance(classifier.model_, ss.LogLinear) == (classifier_type is Logistic and "size" not in columns)


@pytest.mark.parametrize("classifier_type", CLASSIFIER_TYPES)
def test_classifier_treats_unknown_label_as_missing_unless_declared(classifier_type):
    table = STUDENTS.astype(str)
    classifier = classifier_type().fit(table, GRADES)
    rows = table[:3]
    np.testing.assert_allclose(
        classifier.predict_proba(rows.assign(S="s9")), classifier.predict_proba(rows.assign(S=None))
    )
    uppercase_rows = rows.assign(S=rows.S.str.upper())
    np.testing.assert_allclose(classifier.predict_proba(uppercase_rows), classifier.predict_proba(rows))
    with pytest.warns(UserWarning, match="No value of the column 'S' is among its labels") as warning_records:
        classifier.predict(table.assign(S="high"))
    assert warning_records[0].filename == __file__
    with pytest.raises(ss.EvidenceError, match="In row 0 of the column 'S', 's9' is not a state"):
        classifier_type(states={"S": ["s0", "s1"]}).fit(table, GRADES).predict(rows.assign(S="s9"))


@pytest.mark.parametrize("classifier_type", CLASSIFIER_TYPES)
def test_classifier_ignores_constant_and_empty_columns(classifier_type):
    table = STUDENTS.assign(constant=0.5, word="x", empty=np.nan, **{"class": None})
    expected = classifier_type().fit(STUDENTS, GRADES.to_numpy()).predict_proba(STUDENTS)
    actual = classifier_type().fit(table, GRADES.to_numpy()).predict_proba(table.assign(constant=1e6))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_classifier_rejects_missing_class():
    with pytest.raises(ss.EvidenceError, match="y is NaN or missing at index 3"):
        NaiveBayes().fit(STUDENTS, GRADES.mask(GRADES.index == 3))


def test_classifier_rejects_identifier_column():
    with pytest.raises(ss.EvidenceError, match="If it is an identifier, drop it"):
        Logistic().fit(STUDENTS.assign(name=[f"n{row}" for row in range(400)]), GRADES)


def test_classifier_warns_on_nonconvergence():
    with pytest.warns(ConvergenceWarning):
        Logistic(max_iter=2).fit(STUDENTS, GRADES)


def test_classifier_supports_grid_search():
    search = GridSearchCV(Logistic(), {"l2": [1, 1e6]}, cv=3).fit(STUDENTS, GRADES)
    assert search.best_params_ == {"l2": 1}


@pytest.mark.parametrize(
    ("classifier_type", "min_accuracy"), [(NaiveBayes, 0.88), (TreeAugmented, 0.92), (Logistic, 0.94)]
)
def test_classifier_reaches_accuracy_on_house_votes(data, classifier_type, min_accuracy):
    table = ss.read_cases(data / "tables" / "house-votes-84.csv")
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    assert cross_val_score(classifier_type(), table.iloc[:, :-1], table.iloc[:, -1], cv=folds).mean() > min_accuracy


@pytest.mark.parametrize("classifier_type", CLASSIFIER_TYPES)
@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_numeric_fast_path_matches_frame_path(classifier_type, missing_fraction, monkeypatch):
    monkeypatch.setattr("sepset.classify.numeric_input._BATCH_CELLS", 1)
    all_columns, y = make_numeric_dataset(150, missing_fraction)
    for X in (all_columns, all_columns[:, :4]):
        array_classifier = classifier_type().fit(X, y)
        frame_classifier = classifier_type().fit(pd.DataFrame(X).astype("Float64"), y)
        assert array_classifier.model_.states == frame_classifier.model_.states
        extended_rows = np.vstack([X, X[:1] + 9])
        for rows in (X, np.asfortranarray(X)[::2], extended_rows, np.nan_to_num(X).astype(int)):
            expected = frame_classifier.predict_proba(pd.DataFrame(rows).astype("Float64"))
            np.testing.assert_allclose(array_classifier.predict_proba(rows), expected, atol=1e-9)
        for invalid_value in (np.inf, -1e101):
            extended_rows[3, 0] = invalid_value
            with pytest.raises(ss.EvidenceError, match=r"In row 3 of the column .* is not a number"):
                array_classifier.predict(extended_rows)
    if classifier_type is not Logistic:
        assert array_classifier.model_.states[2] == (-1, 0, 1)


@pytest.mark.parametrize("classifier_type", CLASSIFIER_TYPES)
def test_classifier_accepts_masked_and_byte_swapped_arrays(classifier_type):
    X, y = make_numeric_dataset(60, 0.1)
    weights = np.ones(60)
    masked_array = np.ma.array(np.nan_to_num(X, nan=-99), mask=np.isnan(X))
    expected = classifier_type().fit(X, y, weights).predict_proba(X)
    for array in (masked_array, X.astype(X.dtype.newbyteorder())):
        np.testing.assert_allclose(classifier_type().fit(array, y, weights).predict_proba(array), expected)
    with pytest.raises(ss.EvidenceError, match="y is NaN or missing at index 0"):
        classifier_type().fit(X, np.ma.masked_equal(y, 3))


@pytest.mark.parametrize("classifier_type", CLASSIFIER_TYPES)
def test_classifier_keeps_state_after_failed_fit(classifier_type):
    X, y = make_numeric_dataset(60)
    unfitted_classifier = classifier_type()
    fitted_classifier = classifier_type().fit(X, y)
    expected = fitted_classifier.predict(X)
    for classifier in (unfitted_classifier, fitted_classifier):
        with pytest.raises(ss.EvidenceError, match="is not a number"):
            classifier.fit([[0.5], [np.inf]], ["a", "b"])
    np.testing.assert_array_equal(fitted_classifier.predict(X), expected)
    with pytest.raises(NotFittedError):
        _ = unfitted_classifier.model_
