"""`NaiveBayes` and `TreeAugmented`, compared with scikit-learn and with `ss.fit`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.naive_bayes import CategoricalNB, GaussianNB

import sepset as ss
from sepset.classify import NaiveBayes, TreeAugmented
from tests.classify.datasets import GRADES, STUDENTS, make_numeric_dataset, sample_mixed_dataset


@pytest.mark.parametrize("prior", [1.0, 0.1])
def test_naive_bayes_matches_categorical_nb(prior):
    codes = STUDENTS.apply(lambda column: column.cat.codes).to_numpy()
    weights = np.linspace(0, 2, 400)
    expected = CategoricalNB(alpha=prior).fit(codes, GRADES, weights).predict_proba(codes)
    for table in (STUDENTS, STUDENTS.astype(str), codes, STUDENTS.to_numpy(), STUDENTS.to_numpy().tolist()):
        np.testing.assert_allclose(NaiveBayes(prior).fit(table, GRADES, weights).predict_proba(table), expected)


@pytest.mark.parametrize("load_dataset", [load_iris, load_wine, load_breast_cancer])
def test_naive_bayes_matches_gaussian_nb(load_dataset):
    X, y = load_dataset(return_X_y=True)
    expected = GaussianNB(var_smoothing=0).fit(X, y).predict_log_proba(X)
    np.testing.assert_allclose(NaiveBayes().fit(X, y).predict_log_proba(X), expected, atol=1e-8)


def test_naive_bayes_treats_few_distinct_integers_as_labels():
    table = pd.DataFrame({"code": np.arange(400) % 3, "age": np.arange(400) % 70})
    for X in (table, table.astype(str).astype("category")):
        assert NaiveBayes().fit(X, GRADES).model_.continuous == ("age",)
    assert NaiveBayes(continuous=["code"]).fit(table.astype("category"), GRADES).model_.continuous == ("code",)


def test_naive_bayes_maps_unknown_number_to_nearest_label():
    classifier = NaiveBayes().fit([[0], [1], [1], [5], [5], [7]], [0, 0, 0, 1, 1, 1])
    expected = classifier.predict_proba([[7], [1], [0]])
    np.testing.assert_allclose(classifier.predict_proba([[40], [1.4], [-3]]), expected)


def test_naive_bayes_rejects_row_of_probability_zero():
    with pytest.raises(ss.ImpossibleEvidence, match="Row 0"):
        NaiveBayes(prior=0).fit([["a", "x"], ["b", "y"]], [0, 1]).predict([["a", "y"]])


def test_naive_bayes_predicts_with_assigned_model():
    classifier = NaiveBayes().fit(STUDENTS[:50], GRADES[:50])
    classifier.model_ = ss.fit(classifier.model_, STUDENTS.assign(G=GRADES)[50:], update=True)
    expected = ss.infer(classifier.model_).predict_proba(STUDENTS, "G")
    np.testing.assert_allclose(classifier.predict_proba(STUDENTS), expected)


def assert_fits_equal(actual_model, expected_model):
    actual_entries = np.concatenate(actual_model.tables, None)
    np.testing.assert_allclose(actual_entries, np.concatenate(expected_model.tables, None), rtol=1e-7)
    assert actual_model.fit_info.objectives == pytest.approx(expected_model.fit_info.objectives)
    assert repr(actual_model.fit_info) == repr(expected_model.fit_info)
    assert actual_model.fit_info.hidden == expected_model.fit_info.hidden


@pytest.mark.parametrize("prior", [0, 0.5])
@pytest.mark.parametrize("weights", [None, np.linspace(0, 2, 80)])
def test_naive_bayes_matches_general_fit(prior, weights):
    X, y = make_numeric_dataset(80, 0.1)
    X = pd.DataFrame(X, columns=list("abcdef")).assign(g="same", h=np.nan, a=np.where(y == 1, np.nan, X[:, 0]))
    model = NaiveBayes(prior, continuous=["h"]).fit(X, y, weights).model_
    frame = X.assign(**{"class": y})
    options = {"prior": dict.fromkeys(X, prior) | {"class": 0}, "min_sd": 1e-4, "weights": weights}
    expected_model = ss.fit(model, frame, **options)
    assert_fits_equal(model, expected_model)
    updated_model = ss.fit(model, frame, update=True, **options)
    assert_fits_equal(updated_model, ss.fit(expected_model, frame, update=True, **options))
    assert model.fit_info.hidden == updated_model.fit_info.hidden == ("h",)


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_tree_augmented_recovers_tree_and_improves_accuracy(missing_fraction):
    X, y = sample_mixed_dataset(3000, missing_fraction)
    classifier = TreeAugmented().fit(X, y)
    tree = classifier.model_.graph.subgraph(X.columns)
    expected_edges = [("color", "shape"), ("shape", "size"), ("size", "mass")]
    assert set(map(frozenset, tree.edges)) == set(map(frozenset, expected_edges))
    assert classifier.score(X, y) > NaiveBayes().fit(X, y).score(X, y) + 0.02


def test_tree_augmented_samples_from_fitted_model():
    classifier = TreeAugmented().fit(STUDENTS, GRADES)
    X, y = classifier.sample(20_000, seed=0)
    assert list(X) == list(STUDENTS)
    assert np.mean(y == "g1") == pytest.approx(np.mean(GRADES == "g1"), abs=0.015)
    X, y = classifier.sample(5000, "g3", seed=0)
    assert set(y) == {"g3"}
    assert np.mean(X.L == "l0") == pytest.approx(0.98, abs=0.02)


def test_tree_augmented_is_invariant_to_weight_scale():
    X, y = load_wine(return_X_y=True)
    expected = TreeAugmented().fit(X, y).predict_proba(X)
    actual = TreeAugmented().fit(X, y, np.full(178, 1 / 178)).predict_proba(X)
    np.testing.assert_allclose(actual, expected, atol=1e-9)
