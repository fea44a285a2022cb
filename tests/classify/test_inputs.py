"""The classifiers with other DataFrame libraries, sparse matrices, typed labels and scikit-learn's selectors."""

import datetime
import pickle
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import load_iris, make_classification
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.linear_model import LogisticRegression

import sepset as ss
from sepset.classify import Logistic, NaiveBayes, TreeAugmented
from tests.classify.datasets import CLASSIFIER_TYPES


def make_columns(row_count=120):
    """Return columns of several types as lists, with None for missing values, and the classes."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=row_count)
    columns = {
        "color": np.where(rng.random(row_count) < 0.3 + 0.4 * y, "red", "blue").tolist(),
        "children": (rng.integers(4, size=row_count) + y).tolist(),
        "age": (rng.integers(20, 70, row_count) + 10 * y).tolist(),
        "height": rng.normal(170 + 5 * y, 10).tolist(),
        "smokes": (rng.random(row_count) < 0.2 + 0.3 * y).tolist(),
    }
    for index, values in enumerate(columns.values()):
        values[index] = None
    return columns, y


def make_sparse_problem(class_count):
    """Return a matrix with sparse columns around a dense one that is far from 0, its classes, and weights."""
    rng = np.random.default_rng(class_count)
    X = rng.exponential(size=(300, 40)) * (rng.random((300, 40)) < 0.08)
    X[:, 7] = rng.normal(size=300)
    y = (X @ rng.normal(size=(40, class_count)) + rng.gumbel(size=(300, class_count))).argmax(axis=1)
    X[:, 7] += 100
    return X, y, rng.integers(3, size=300)


def fit_reference_model(X, y, weights=None):
    return LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y, sample_weight=weights)


@pytest.mark.parametrize("classifier_type", CLASSIFIER_TYPES)
@pytest.mark.parametrize("library_name", ["polars", "pyarrow"])
def test_classifier_reads_other_libraries_as_pandas(classifier_type, library_name):
    library = pytest.importorskip(library_name)
    columns, y = make_columns()
    weights = np.arange(y.size) % 3
    make_frame = library.DataFrame if library_name == "polars" else library.table
    frame = make_frame(columns)
    target_frame = make_frame({"y": y, "weights": weights})
    expected = classifier_type().fit(pd.DataFrame(columns), y, weights)
    classifier = classifier_type().fit(frame, target_frame["y"], target_frame["weights"])
    assert classifier.feature_names_in_.tolist() == list(columns)
    assert classifier.model_.continuous == expected.model_.continuous
    for table in (frame, pd.DataFrame(columns)):
        np.testing.assert_allclose(classifier.predict_proba(table), expected.predict_proba(pd.DataFrame(columns)))
    assert classifier.score(frame, target_frame["y"]) == expected.score(pd.DataFrame(columns), y)


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("constructor", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_logistic_matches_scikit_learn_on_sparse_matrix(class_count, constructor):
    X, y, weights = make_sparse_problem(class_count)
    expected = fit_reference_model(X, y, weights)
    classifier = Logistic().fit(constructor(X), y, weights)
    np.testing.assert_allclose(classifier.coef_, expected.coef_, atol=1e-3)
    for table in (constructor(X), X):
        np.testing.assert_allclose(classifier.decision_function(table), expected.decision_function(X), atol=2e-3)


@pytest.mark.parametrize("options", [{}, {"l1": 1, "l2": 0}, {"states": {3: [0, 1]}}])
def test_logistic_sparse_fit_equals_dense_fit(options, tmp_path):
    X, y, weights = make_sparse_problem(3)
    X[:, 3] = X[:, 3] > 0
    X[:9, 20] = np.nan
    expected = Logistic(**options).fit(X, y, weights)
    ss.write(Logistic(**options).fit(sparse.csr_array(X), y, weights), tmp_path / "logistic.sepset")
    classifier = ss.read(tmp_path / "logistic.sepset")
    X[9:20, 30] = np.nan
    np.testing.assert_allclose(classifier.predict_proba(sparse.csr_array(X)), expected.predict_proba(X), atol=1e-4)


def test_logistic_does_not_densify_sparse_matrix():
    matrix = sparse.random_array((3000, 30_000), density=1e-3, format="csr", rng=0)
    y = matrix @ np.random.default_rng(0).normal(size=30_000) > 0
    Logistic().fit(matrix[:50, :500], y[:50])  # compile the kernels first
    tracemalloc.start()
    try:
        classifier = Logistic().fit(matrix, y)
        probabilities = classifier.predict_proba(matrix)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 50e6  # the dense matrix has 720e6
    # At the optimum, the gradient of the log-likelihood equals that of the penalty.
    np.testing.assert_allclose((y - probabilities[:, 1]) @ matrix, classifier.coef_[0], atol=1e-4)


@pytest.mark.parametrize("classifier_type", [NaiveBayes, TreeAugmented])
def test_generative_classifier_reads_sparse_matrix_as_dense(classifier_type, monkeypatch):
    monkeypatch.setattr("sepset.classify.sparse._BATCH_CELLS", 1000)
    X, y, _ = make_sparse_problem(2)
    X = np.column_stack([X[:, 5:10], np.ceil(X[:, :3])])
    matrix = sparse.csr_array(X)
    expected = classifier_type().fit(X, y).predict_proba(X)
    np.testing.assert_allclose(classifier_type().fit(matrix, y).predict_proba(matrix), expected)
    with pytest.raises(ss.TooCostly, match="as a dense array"):
        classifier_type().fit(sparse.eye_array(10**6), np.arange(10**6) % 2)


@pytest.mark.parametrize("classifier_type", CLASSIFIER_TYPES)
@pytest.mark.parametrize("weight", [3, 0.5, np.float32(2)])
def test_classifier_broadcasts_scalar_weight(classifier_type, weight):
    columns, y = make_columns()
    X = pd.DataFrame(columns).dropna()
    y = y[X.index]
    expected = classifier_type().fit(X, y, np.full(y.size, weight))
    classifier = classifier_type().fit(X, y, weight)
    np.testing.assert_array_equal(classifier.predict_proba(X), expected.predict_proba(X))
    assert classifier.score(X, y, weight) == pytest.approx(np.mean(classifier.predict(X) == y))


def test_classifier_ignores_weight_index_for_arrays():
    X, y = load_iris(return_X_y=True)
    weights = pd.Series(np.linspace(1, 2, 150), index=range(1000, 1150))
    np.testing.assert_array_equal(Logistic().fit(X, y, weights).coef_, Logistic().fit(X, y, weights.to_numpy()).coef_)


@pytest.mark.parametrize("class_count", [2, 3])
def test_logistic_selects_same_features_as_scikit_learn(class_count):
    X, y = make_classification(300, 10, n_informative=4, n_classes=class_count, shift=3.0, random_state=0)
    expected = fit_reference_model(X, y)
    classifier = Logistic().fit(X, y)
    np.testing.assert_allclose(classifier.coef_, expected.coef_, atol=1e-3)
    np.testing.assert_allclose(classifier.intercept_, expected.intercept_, atol=1e-2)
    assert RFE(Logistic()).fit(X, y).ranking_.tolist() == RFE(expected).fit(X, y).ranking_.tolist()
    np.testing.assert_array_equal(*(SelectFromModel(model).fit(X, y).get_support() for model in (classifier, expected)))
    l1_selector = SelectFromModel(Logistic(0, l1=5)).fit(X, y)
    np.testing.assert_array_equal(l1_selector.get_support(), l1_selector.estimator_.coef_.any(axis=0))


@pytest.mark.parametrize("class_count", [2, 3])
def test_logistic_coefficients_cover_boolean_columns(class_count):
    values, y, _ = make_sparse_problem(class_count)
    X = pd.DataFrame({"a": values[:, 0] > 0, "b": values[:, 7], "c": values[:, 1] == 0, "d": True})
    classifier = Logistic().fit(X, y)
    scores = X.to_numpy(float) @ classifier.coef_.T + classifier.intercept_
    np.testing.assert_allclose(scores.squeeze(), classifier.decision_function(X), atol=1e-9)


def test_logistic_ranks_categorical_columns_for_selectors():
    columns, y = make_columns(400)
    noise = np.random.default_rng(1).choice(list("abc"), 400)
    X = pd.DataFrame({"noise": noise, "color": columns["color"], "children": columns["children"]})
    assert RFE(Logistic(), n_features_to_select=2).fit(X, y).get_feature_names_out().tolist() == ["color", "children"]
    with pytest.raises(AttributeError, match="'noise' is categorical"):
        _ = Logistic().fit(X, y).coef_


TYPED_LABELS = {
    "bool": pd.Series([False, True]),
    "nullable bool": pd.Series([False, True], dtype="boolean"),
    "object bool": pd.Series([False, True], dtype=object),
    "nullable integer": pd.Series([2**60, 2**60 + 1], dtype="Int64"),
    "categorical integer": pd.Series([3, 7], dtype="category"),
    "float": pd.Series([1.0, 2.0]),
    "categorical float": pd.Series([0.5, 1.5], dtype="category"),
    "decimal": pd.Series([Decimal("0.10"), Decimal("0.25")]),
    "interval": pd.Series(pd.cut([1, 9], [0, 5, 10])),
    "date": pd.Series([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]),
    "timestamp": pd.Series(pd.date_range("2020-01-01", periods=2, unit="ns")),
    "zoned timestamp": pd.Series(pd.date_range("2020-01-01", periods=2, tz="Europe/Paris")),
    "duration": pd.Series(pd.to_timedelta([1, 2], unit="h")),
    "period": pd.Series(pd.period_range("2020-01", periods=2, freq="M")),
}


@pytest.mark.parametrize("classifier_type", CLASSIFIER_TYPES)
@pytest.mark.parametrize("labels", TYPED_LABELS.values(), ids=TYPED_LABELS)
def test_classifier_keeps_label_types(classifier_type, labels, tmp_path):
    y = labels.take([1, 0, 0, 1] * 5).reset_index(drop=True)
    X = pd.DataFrame({"copy": y, "side": [1, 0, 0, 1] * 5})
    classifier = classifier_type().fit(X, y)
    ss.write(classifier, tmp_path / "classifier.sepset")
    for variant in (classifier, ss.read(tmp_path / "classifier.sepset"), pickle.loads(pickle.dumps(classifier))):
        assert list(map(repr, pd.Series(variant.classes_).tolist())) == list(map(repr, labels.tolist()))
        assert list(variant.model_.states["class"]) == labels.tolist()
        assert (y == variant.predict(X)).all()
        assert variant.score(X, y) == 1
    if classifier_type is not Logistic:
        assert (pd.Series(classifier.sample(3, labels[1], seed=0)[1]) == labels[1]).all()


def test_classifier_rejects_incomparable_labels():
    with pytest.raises(ss.EvidenceError, match="y holds values of type int, str"):
        NaiveBayes().fit([[0], [1]], pd.Series([1, "a"]))


def test_classifier_names_all_identifier_columns():
    names = [f"row {index}" for index in range(300)]
    with pytest.raises(ss.EvidenceError, match=r"'first' has another value.*'second' has another value"):
        Logistic().fit(pd.DataFrame({"first": names, "second": names}), np.arange(300) % 2)


@pytest.mark.parametrize("classifier_type", CLASSIFIER_TYPES)
@pytest.mark.parametrize("constructor", [list, pd.Series, pd.Categorical])
def test_classifier_merges_unicode_forms_of_class(classifier_type, constructor):
    X = pd.DataFrame({"color": ["green", "brown", "brown"] * 10})
    y = constructor(["tea", "caf\u00e9", "cafe\u0301"] * 10)
    classifier = classifier_type().fit(X, y)
    assert classifier.classes_.tolist() == ["caf\u00e9", "tea"]
    assert classifier.score(X, y) == 1


@pytest.mark.parametrize("classifier_type", CLASSIFIER_TYPES)
def test_classifier_with_string_dtype_classes_reads_back(classifier_type, tmp_path):
    X = np.arange(16.0).reshape(8, 2) ** 0.5
    classifier = classifier_type().fit(X, np.array(["yes", "no"] * 4, np.dtypes.StringDType()))
    ss.write(classifier, tmp_path / "classifier.sepset")
    restored_classifier = ss.read(tmp_path / "classifier.sepset")
    assert restored_classifier.classes_.dtype == classifier.classes_.dtype
    np.testing.assert_array_equal(restored_classifier.predict(X), classifier.predict(X))
