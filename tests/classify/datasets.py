"""Synthetic datasets for the tests of the classifiers."""

import numpy as np

import sepset as ss
from sepset.classify import Logistic, NaiveBayes, TreeAugmented
from tests.support.models import sample_frame

CLASSIFIER_TYPES = [NaiveBayes, TreeAugmented, Logistic]
STUDENTS = sample_frame(ss.examples.student(), 400)
GRADES = STUDENTS.pop("G")


def sample_mixed_dataset(row_count, missing_fraction):
    """Return categorical and continuous columns that form a chain given the class, and the classes."""
    model = ss.BayesianNetwork(
        [
            ss.CPT("kind", ["a", "b", "c"], [0.5, 0.3, 0.2]),
            ss.CPT("color", ["red", "blue"], [[0.8, 0.2], [0.5, 0.5], [0.1, 0.9]], ["kind"]),
            ss.CPT("shape", ["round", "flat"], [[0.9, 0.1], [0.2, 0.8]], ["color"]),
            ss.Gaussian("size", ["kind", "shape"], intercept=[[0, 3], [1, 4], [2, 7]]),
            ss.Gaussian("mass", ["size"], weights=[2.0], sd=0.5),
        ]
    )
    X = sample_frame(model, row_count, missing_fraction).drop(columns="kind")
    y = sample_frame(model, row_count).kind
    return X, y


def make_numeric_dataset(row_count, missing_fraction=0.0):
    """Return continuous, integer, constant and offset columns, and classes of which one has a single row."""
    rng = np.random.default_rng(row_count)
    y = np.append(3, rng.integers(3, size=row_count - 1))
    X = rng.normal(size=(row_count, 6)) + y[:, None]
    X[:, 1:4] = np.round(X[:, 1:4] * [1, 0.2, 100])
    X[:, 4] = 0.5
    X[:, 5] += 1e6
    X[0, 2] = -0.0
    return np.where(rng.random(X.shape) < missing_fraction, np.nan, X), y
