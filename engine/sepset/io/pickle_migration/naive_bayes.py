"""The network of a pickled `NaiveBayes`, which commit 9c57b96 built only when `model_` was first read."""

import math
from typing import Any

import numpy as np

from sepset.io.pickle_migration.models import describe_statistics
from sepset.io.pickle_migration.placeholders import ObjectPlaceholder, TuplePlaceholder
from sepset.utils.numerics import log_allowing_zero
from sepset.utils.typing import Floats


def describe_naive_bayes_network(fit: ObjectPlaceholder) -> dict[str, Any]:
    """Return the data of the network, with its `fit_info`, from the tables and moments in `fit`."""
    *column_names, target = fit._domain.variables
    *column_labels, class_labels = fit._domain.labels
    normals = fit._normals
    conditionals = []
    table_counts = []
    state_start = 0
    normal_index = 0
    for name, labels, is_varying in zip(column_names, column_labels, fit._varies, strict=False):
        parents = [target] if is_varying else []
        if labels:
            states = slice(state_start, state_start + len(labels))
            state_start = states.stop
            table = fit._shares[states].T if is_varying else np.ones((1, 1))
            table_counts.append(fit._counts[states].T if is_varying else fit._counts[states].sum())
            conditionals.append(_describe_cpt(name, labels, table, parents))
        else:
            row_mask = normals._is_own[normal_index]
            means = np.squeeze(normals.means[normal_index, row_mask]).tolist()
            sds = np.squeeze(normals.sds[normal_index, row_mask]).tolist()
            normal_index += 1
            conditionals.append(
                {"type": "Gaussian", "variable": name, "parents": parents, "intercept": means, "weights": [], "sd": sds}
            )
    conditionals.append(_describe_cpt(target, class_labels, fit._masses[None] / fit._masses.sum(), []))
    fit_info = _describe_fit_info(fit, np.concatenate([*table_counts, fit._masses], axis=None))
    return {"type": "BayesianNetwork", "conditionals": conditionals, "fit_info": fit_info}


def _describe_cpt(variable: Any, labels: Any, table: Floats, parents: list[Any]) -> dict[str, Any]:
    return {"type": "CPT", "variable": variable, "states": labels, "parents": parents, "keys": None, "table": table}


def _describe_fit_info(fit: ObjectPlaceholder, counts: Floats) -> dict[str, Any]:
    normals = fit._normals
    total_weight = float(fit._masses.sum())
    log_probabilities = log_allowing_zero(fit._shares)
    log_likelihood = _sum_weighted_logs(fit._counts, log_probabilities)
    log_likelihood += _sum_weighted_logs(fit._masses, log_allowing_zero(fit._masses / total_weight))
    squared_errors = normals._squares / normals.sds / normals.sds
    log_likelihood -= float(np.sum(normals._masses * np.log(normals.sds * math.sqrt(math.tau)) + squared_errors / 2))
    objective = log_likelihood
    if fit._prior:
        objective += fit._prior * float(log_probabilities.sum())

    # For each row of a Gaussian's table: the 2 x 2 weighted sums of (1, residual), and the mean and the sd.
    zeros = np.zeros_like(normals.sds)
    sums = np.stack([normals._masses, zeros, zeros, normals._squares], axis=2)[normals._is_own].ravel()
    parameters = np.stack([normals.means, normals.sds], axis=2)[normals._is_own].ravel()
    continuous_summary = (normals._spreads, normals._cases[normals._is_own]) if parameters.size else None
    statistics = TuplePlaceholder(counts, (sums, parameters, np.zeros(parameters.size)), continuous_summary)
    return {
        "method": "counting",
        "converged": True,
        "log_likelihoods": [log_likelihood],
        "objectives": [objective],
        "starts": [objective],
        "rows": total_weight,
        "hidden": [fit._domain.variables[index] for index in np.flatnonzero(fit._hidden).tolist()],
        "given": [],
        "statistics": describe_statistics(statistics),
    }


def _sum_weighted_logs(counts: Floats, log_probabilities: Floats) -> float:
    is_observed = counts > 0
    return float(counts[is_observed] @ log_probabilities[is_observed])
