"""Comparisons of the accuracy and the speed of the classifiers with scikit-learn."""

import warnings
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import sepset as ss
from benchmarks import workloads
from benchmarks.compare.harness import ReportJob
from benchmarks.compare.timing import measure_call, print_header, print_row

_TABLE_NAMES = ("audiology", "house-votes-84", "mushroom", "soybean")
_MULTICLASS_SHAPES = ((150, 4, 3), (10_000, 30, 4), (100_000, 30, 4), (2000, 500, 2))
"""The numbers of rows, columns and classes."""
_BINARY_SHAPES = ((10_000, 30), (2000, 500), (200, 3000))

_time_repeated_call = partial(measure_call, repeat_count=3, max_seconds=5)


def _generate_classes(row_count: int, column_count: int, class_count: int) -> tuple[Any, Any]:
    """Return X and y, with normal noise around each class's center, and a noise term that all columns share."""
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=row_count)
    centers = rng.normal(0, 0.4, (class_count, column_count))
    return centers[y] + rng.normal(size=(row_count, column_count)) + rng.normal(0, 0.7, (row_count, 1)), y


def report_accuracy() -> None:
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_score
    from sklearn.naive_bayes import MultinomialNB
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    from sepset.classify import Logistic, NaiveBayes, TreeAugmented

    estimators = {"NaiveBayes": NaiveBayes(), "TreeAugmented": TreeAugmented(), "Logistic": Logistic()}
    for peer in (MultinomialNB(), LogisticRegression()):
        estimators[f"one-hot {type(peer).__name__}"] = make_pipeline(OneHotEncoder(handle_unknown="ignore"), peer)
    print_header("table", *estimators)
    folds = StratifiedKFold(10, shuffle=True, random_state=0)
    for name in _TABLE_NAMES:
        frame = ss.read_cases(workloads.DATA_DIRECTORY / "tables" / f"{name}.csv")
        X = frame.iloc[:, :-1]
        y = frame.iloc[:, -1]
        row_cells = []
        for estimator in estimators.values():
            seconds, accuracies = _time_repeated_call(partial(cross_val_score, estimator, X, y, cv=folds))
            row_cells.append(f"{100 * accuracies.mean():.1f} ({1e3 * seconds:,.0f})")
        print_row(name, *row_cells)


def report_speed() -> None:
    from sklearn.linear_model import LogisticRegression
    from sklearn.naive_bayes import CategoricalNB, GaussianNB

    from sepset.classify import Logistic, NaiveBayes

    print_header("job", *(f"{row_count:,} by {column_count}" for row_count, column_count, _ in _MULTICLASS_SHAPES))
    pairs = ((NaiveBayes(), GaussianNB()), (NaiveBayes(), CategoricalNB()), (Logistic(), LogisticRegression()))
    for estimator, peer in pairs:
        cells_by_method: dict[str, list[str]] = {"fit": [], "predict": []}
        for shape in _MULTICLASS_SHAPES:
            X, y = _generate_classes(*shape)
            if isinstance(peer, CategoricalNB):
                X = np.clip(X + 2, 0, 4).astype(int)
            for method, arguments in (("fit", (X, y)), ("predict", (X,))):
                sepset_seconds, _ = _time_repeated_call(partial(getattr(estimator, method), *arguments))
                peer_seconds, _ = _time_repeated_call(partial(getattr(peer, method), *arguments))
                cells_by_method[method].append(f"{1e3 * sepset_seconds:.3g}, **{peer_seconds / sepset_seconds:.1f}**")
        for method, row_cells in cells_by_method.items():
            print_row(f"`{method}`, beside `{type(peer).__name__}`", *row_cells)


def report_logistic_speed() -> None:
    from sklearn.datasets import load_breast_cancer
    from sklearn.linear_model import LogisticRegression

    from sepset.classify import Logistic

    data_sets = {
        f"{row_count:,} by {column_count:,}": _generate_classes(row_count, column_count, 2)
        for row_count, column_count in _BINARY_SHAPES
    }
    cancer_X, cancer_y = load_breast_cancer(return_X_y=True)
    data_sets["breast cancer, scaled"] = ((cancer_X - cancer_X.mean(axis=0)) / cancer_X.std(axis=0), cancer_y)
    print_header("table", "penalty", "Sepset", "`tol=1e-4`, the default", "`tol=1e-8`")
    for (name, (X, y)), l1 in product(data_sets.items(), (1, 0)):
        peer_options = {"l1_ratio": 1, "solver": "liblinear", "random_state": 0} if l1 else {}
        create_peer = partial(LogisticRegression, max_iter=300, **peer_options)
        sepset_seconds, estimator = _time_repeated_call(partial(Logistic(1 - l1, l1=l1).fit, X, y))
        optimal_log_odds = np.diff(estimator.predict_log_proba(X)).ravel()
        if l1:  # liblinear penalizes the intercept too, so it has another optimum
            with warnings.catch_warnings(action="ignore"):
                optimal_log_odds = create_peer(tol=1e-10).fit(X, y).decision_function(X)
        row_cells = []
        for peer in (create_peer(), create_peer(tol=1e-8)):
            peer_seconds, _ = _time_repeated_call(partial(peer.fit, X, y))
            error = np.abs(peer.decision_function(X) - optimal_log_odds).max()
            row_cells.append(f"{1e3 * peer_seconds:.3g}, **{peer_seconds / sepset_seconds:.1f}** ({error:.1g})")
        print_row(name, "L1" if l1 else "L2", f"{1e3 * sepset_seconds:.3g}", *row_cells)


BENCHMARKS = {
    "classifiers": ReportJob("Accuracy in percent over ten stratified folds, and their milliseconds", report_accuracy),
    "classifier_speed": ReportJob("Milliseconds on generated arrays, and the ratio to scikit-learn", report_speed),
    "logistic_speed": ReportJob(
        "Milliseconds of a fit, the ratio to scikit-learn, and the distance of its log odds from the optimum",
        report_logistic_speed,
    ),
}
