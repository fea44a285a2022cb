"""Logistic regressions on numeric and on categorical columns."""

from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.scaling import ScalingJob, ThreadedCall


def _build_fit(X: Any, y: Any) -> ThreadedCall:
    from sepset.classify import Logistic

    def fit_weights(thread_count: int) -> Any:
        return Logistic(threads=thread_count).fit(X, y).weights_.to_numpy()

    return fit_weights


def build_numeric_fit(row_count: int, column_count: int, class_count: int) -> ThreadedCall:
    """Return a fit to normal noise around each class's center."""
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=row_count)
    centers = rng.normal(0, 0.4, (class_count, column_count))
    return _build_fit(centers[y] + rng.normal(size=(row_count, column_count)), y)


def build_categorical_fit(row_count: int) -> ThreadedCall:
    """Return a fit of one variable of alarm to all the others."""
    frame = workloads.sample_cases(workloads.load_network("alarm"), row_count, 0)
    return _build_fit(frame.drop(columns="BP"), frame["BP"])


JOBS: dict[str, ScalingJob] = {
    "logistic_numeric": lambda: build_numeric_fit(600_000, 30, 4),
    "logistic_categorical": lambda: build_categorical_fit(150_000),
}
