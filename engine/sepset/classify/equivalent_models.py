"""Graphical models that have the same class posterior as a logistic regression.

The class is the last variable of `domain`. `bias` has shape (classes,), and `label_weights` maps the index of each
categorical column to its (classes, labels) weights.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sepset.data.domain import Domain
from sepset.models.bayesian import BayesianNetwork
from sepset.models.cpt import CPT
from sepset.models.features import Feature
from sepset.models.gaussian import Gaussian
from sepset.models.loglinear import LogLinear
from sepset.utils.numerics import log_sum_exp
from sepset.utils.typing import Floats


def build_log_linear_model(domain: Domain, bias: Floats, label_weights: Mapping[int, Floats]) -> LogLinear:
    """Return the log-linear model of a regression on categorical columns."""
    target = domain.variables[-1]
    features = []
    for index, weights in label_weights.items():
        name = domain.variables[index]
        features.append(Feature([target, name], weights, -1, name))
    features.append(Feature([target], bias, -1, target))
    return LogLinear(features, dict(zip(domain.variables, domain.labels, strict=True)))


def build_naive_bayes_network(
    domain: Domain, bias: Floats, label_weights: Mapping[int, Floats], coefficients: Floats, means: Floats, sds: Floats
) -> BayesianNetwork:
    """Return the naive Bayes network of a regression with numeric columns.

    Gaussians that share a standard deviation have linear log odds. The log normalizer of each column's conditional is
    added to the class prior. `coefficients` has shape (numeric columns, classes).
    `means` and `sds` have shape (numeric columns,).
    """
    target = domain.variables[-1]
    nodes: list[Any] = []
    class_scores = bias.copy()
    numeric_parameters = zip(coefficients, means, sds, strict=True)
    for index, name in enumerate(domain.variables[:-1]):
        if index in label_weights:
            log_normalizers = log_sum_exp(label_weights[index], axis=1)
            probabilities = np.exp(label_weights[index] - log_normalizers[:, None])
            nodes.append(CPT(name, domain.labels[index], probabilities, [target]))
        else:
            column_coefficients, mean, column_sd = next(numeric_parameters)
            # With sd * |coefficient| <= 1, the log normalizers stay small, so no class prior underflows.
            sd = 1 / max(1 / column_sd if column_sd else 1, np.abs(column_coefficients).max())
            log_normalizers = np.square(sd * column_coefficients) / 2
            nodes.append(Gaussian(name, [target], intercept=mean + sd * sd * column_coefficients, sd=sd))
        class_scores += log_normalizers
    class_priors = np.exp(class_scores - log_sum_exp(class_scores))
    return BayesianNetwork([*nodes, CPT(target, domain.labels[-1], class_priors)])
