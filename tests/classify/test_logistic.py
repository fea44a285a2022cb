"""`Logistic`: agreement with scikit-learn, optimality conditions, and robustness to outliers."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.linear_model import LogisticRegression

import sepset as ss
from sepset.classify import Logistic
from tests.classify.datasets import GRADES, STUDENTS


def assert_is_optimum(classifier, X, y, row_weights):
    """Assert that the minimum-norm subgradient of the penalized objective is negligible at each column's scale."""
    centered_columns = (X - X.mean(axis=0)).T
    residuals = ((y[:, None] == classifier.classes_) - classifier.predict_proba(X)) * row_weights[:, None]
    coefficients = classifier.weights_.to_numpy()[1:]
    gradient = centered_columns @ residuals - classifier.l2 * coefficients
    subgradient = np.where(
        coefficients != 0,
        gradient - classifier.l1 * np.sign(coefficients),
        np.maximum(np.abs(gradient) - classifier.l1, 0),
    )
    column_scales = np.sqrt(np.square(centered_columns) @ row_weights + classifier.l2)[:, None]
    first_free_class = 1 if classifier.classes_.size == 2 else 0
    assert np.abs(subgradient / column_scales)[:, first_free_class:].max() < 1e-5
    assert np.abs(residuals.sum(axis=0)).max() < 1e-3


def make_correlated_dataset(row_count, column_count, class_count):
    """Return columns that share a large noise term, their classes, and row weights."""
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=row_count)
    class_means = rng.normal(size=(class_count, column_count))
    X = class_means[y] + rng.normal(size=(row_count, column_count)) + rng.normal(0, 9, (row_count, 1))
    return X, y, rng.exponential(size=row_count)


@pytest.mark.parametrize("load_dataset", [load_iris, load_wine, load_breast_cancer])
def test_logistic_matches_scikit_learn_on_unscaled_columns(load_dataset):
    X, y = load_dataset(return_X_y=True)
    row_weights = np.full(len(y), 0.5)  # equivalent to l2=2
    reference = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y, sample_weight=row_weights)
    classifier = Logistic(l2=2).fit(X, y)
    np.testing.assert_allclose(classifier.predict_proba(X), reference.predict_proba(X), atol=1e-4)
    coefficients = classifier.weights_.to_numpy()[1:, -len(reference.coef_) :].T
    np.testing.assert_allclose(coefficients, reference.coef_, atol=1e-3)


def test_logistic_matches_scikit_learn_on_labels_with_missing_values():
    table = STUDENTS.mask(np.random.default_rng(0).random(STUDENTS.shape) < 0.1)
    indicators = pd.get_dummies(table, dummy_na=True, dtype=float)
    expected = LogisticRegression(tol=1e-10).fit(indicators, GRADES).predict_proba(indicators)
    np.testing.assert_allclose(Logistic().fit(table, GRADES).predict_proba(table), expected, atol=1e-5)


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize(("l1", "l2"), [(1, 0), (0.01, 0), (3, 2), (0, 1e-3)])
@pytest.mark.parametrize("max_exponent", [0, 6, 60])
def test_logistic_reaches_optimum_on_collinear_unscaled_columns(class_count, l1, l2, max_exponent):
    X, y, weights = make_correlated_dataset(203, 12, class_count)
    table = np.column_stack([X * np.logspace(-max_exponent, max_exponent, 12), X[:, :2], X.sum(axis=1)])
    classifier = Logistic(l2, l1=l1, max_iter=400).fit(table, y, weights)
    assert_is_optimum(classifier, table, y, weights)


@pytest.mark.parametrize(("column_count", "class_count"), [(2, 2), (5, 3), (150, 2)])
@pytest.mark.parametrize(("l1", "l2"), [(0, 1), (1, 0)])
@pytest.mark.parametrize(
    ("is_binary", "outlier"), [(False, 999_999_999), (True, 999_999_999), (False, 1e13), (False, 1e37)]
)
def test_logistic_is_unaffected_by_outlier_of_certain_class(column_count, class_count, l1, l2, is_binary, outlier):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, column_count))
    coefficients = rng.normal(size=(column_count, class_count))
    if is_binary:
        X[:, 0] = X[:, 0] > 1
    coefficients[0] = 3 * np.arange(class_count)
    y = (X @ coefficients + rng.gumbel(size=(1000, class_count))).argmax(axis=1)
    X[1, 0] = outlier
    y[1] = class_count - 1
    expected = Logistic(l2, l1=l1).fit(np.delete(X, 1, axis=0), np.delete(y, 1)).predict_proba(X)
    np.testing.assert_allclose(Logistic(l2, l1=l1).fit(X, y).predict_proba(X), expected, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"l2": 0}])
@pytest.mark.parametrize("outlier", [1e9, 1e11, 1e15])
def test_logistic_is_unaffected_by_outlier_in_small_dataset(options, outlier):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(60, 5))
        y = np.digitize(2 * X[:, 0] + X[:, 1] + rng.logistic(size=60), [-1, 1])
        classifier = Logistic(**options).fit(np.vstack([X, [outlier, 0, 0, 0, 0]]), [*y, 2])
        expected = Logistic(**options).fit(X, y).predict_proba(X)
        np.testing.assert_allclose(classifier.predict_proba(X), expected, atol=1e-3)


def test_logistic_converges_when_outliers_stall_lbfgs():
    X = pd.DataFrame({"x": [-0.6, 1.9e6, -0.9, np.nan, -8.4e6, 0.2, -0.3], "c": list("bbddcbc")})
    y = [0, 1, 2, 0, 2, 0, 3]
    classifier = Logistic(max_iter=200).fit(X, y)
    residuals = np.eye(4)[y] - classifier.predict_proba(X)
    gradient = pd.get_dummies(X["c"], dtype=float).T @ residuals
    np.testing.assert_allclose(gradient, classifier.weights_.loc["c"], atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"l1": 1, "l2": 0}, {"l2": 0}])
@pytest.mark.parametrize(("fill_value", "fill_count"), [(-1e11, 1), (-1e20, 30), (9.97e36, 2)])
def test_logistic_rejects_extreme_fill_value(options, fill_value, fill_count):
    X = pd.DataFrame({"kind": ["a", "b"] * 30, "depth": np.random.default_rng(0).normal(size=60)})
    y = X["depth"] > 0
    X.loc[: fill_count - 1, "depth"] = fill_value
    X.loc[59, "depth"] = np.nan
    with pytest.raises(ss.EvidenceError, match=r"'depth' has the value .* make it NaN"):
        Logistic(**options).fit(X, y)


def test_logistic_accepts_extreme_scales_without_precision_loss():
    uniforms = np.random.default_rng(0).random(60)
    timestamps = 1.7e18 + 1e15 * uniforms
    p_values = uniforms**60
    binary_values = np.where(uniforms > 0.5, 1e20, 0.5)
    for column in (timestamps, p_values, binary_values):
        assert Logistic().fit(column[:, None], uniforms > 0.5).weights_.iloc[1, 1] > 0


def test_l1_penalty_treats_labels_as_indicator_columns():
    indicators = pd.get_dummies(STUDENTS, dtype=float).to_numpy()
    reference = Logistic(0, l1=1).fit(indicators, GRADES)
    assert_is_optimum(reference, indicators, GRADES.to_numpy(), np.ones(400))
    classifier = Logistic(0, l1=1).fit(STUDENTS, GRADES)
    np.testing.assert_allclose(classifier.predict_proba(STUDENTS), reference.predict_proba(indicators), atol=1e-6)


def test_l1_penalty_zeroes_noise_column():
    table = STUDENTS.assign(noise=np.random.default_rng(0).normal(size=400))
    weights = Logistic(l2=0, l1=20).fit(table, GRADES).weights_
    assert not weights.loc["noise"].to_numpy().any()
    assert weights.loc["L"].to_numpy().any()


def test_logistic_resumes_lbfgs_when_newton_fails(monkeypatch):
    monkeypatch.setattr("sepset.learning.optimize.newton._MAX_WORKING_SET_SIZE", 0)
    X, y, weights = make_correlated_dataset(203, 3, 2)
    assert_is_optimum(Logistic(0, l1=1, tol=1e-14).fit(X, y, weights), X, y, weights)


def test_logistic_is_independent_of_shard_and_batch_sizes(monkeypatch):
    X, y, _ = make_correlated_dataset(1000, 6, 3)
    expected = Logistic(l1=1).fit(X, y).weights_
    for name in ("softmax_blocks._BLOCK_OPERATIONS", "design_matrix._CACHED_ENTRIES", "design_matrix._BATCH_ENTRIES"):
        monkeypatch.setattr(f"sepset.classify.{name}", 1)
    np.testing.assert_allclose(Logistic(l1=1).fit(X, y).weights_, expected, atol=1e-6)
