"""Reference posteriors of conditional linear Gaussian networks, from dense covariance matrices.

This module shares no code with the backends.
"""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from sepset import queries
from sepset.data.evidence import Evidence
from sepset.models.bayesian import BayesianNetwork
from sepset.testing.comparisons import MAX_STANDARD_ERRORS, SamplingError, assert_within_bounds, get_info
from sepset.utils.numerics import log_sum_exp
from sepset.utils.typing import Floats, Label, Name

_ROUNDING_TOLERANCE = 1e-7


class DensePosterior(NamedTuple):
    """The moments and the discrete marginals of a posterior.

    Attributes
    ----------
    log_density : float
        The log density of the evidence.
    mean : ndarray of shape (continuous_count,)
        The means, in the order of `model.continuous`.
    cov : ndarray of shape (continuous_count, continuous_count)
        The covariance matrix.
    discrete_marginals : dict
        The probabilities of each discrete variable's states.
    """

    log_density: float
    mean: Floats
    cov: Floats
    discrete_marginals: dict[Name, Any]


def compute_dense_posterior(model: BayesianNetwork, evidence: Mapping[Name, Any]) -> DensePosterior:
    """Compute the posterior by enumerating every assignment of the discrete variables."""
    likelihoods, observed_values = _split_evidence(model, evidence)
    assignments = [dict(zip(model.states, labels, strict=True)) for labels in product(*likelihoods.values())]
    tables = {}
    for name, conditional in model.conditionals.items():
        tables[name] = conditional.tabulate([model.states.get(parent, ()) for parent in conditional.parents])
    components = []
    for assignment in assignments:
        probability, mean, cov = _compute_prior_component(model, tables, assignment)
        probability *= math.prod(likelihoods[name][label] for name, label in assignment.items())
        components.append(_condition_component(model, observed_values, probability, mean, cov))
    log_weights, means, covs = map(np.array, zip(*components, strict=True))
    log_density = float(log_sum_exp(log_weights))
    weights = np.exp(log_weights - log_density)
    posterior_mean = weights @ means
    deviations = means - posterior_mean
    posterior_cov = np.tensordot(weights, covs, 1) + (deviations.T * weights) @ deviations
    discrete_marginals = {}
    for name, labels in model.states.items():
        indicators = [[assignment[name] == label for assignment in assignments] for label in labels]
        discrete_marginals[name] = [weights @ indicator for indicator in indicators]
    return DensePosterior(log_density, posterior_mean, posterior_cov, discrete_marginals)


def assert_matches_dense_posterior(
    model: BayesianNetwork, posterior: DensePosterior, query: Any, result: Any, max_error: float
) -> None:
    """Raise `AssertionError` if marginals, the joint of `model.continuous`, a log density or a sample is wrong.

    Without standard errors, an estimated mean may be off by `max_error` posterior standard deviations, and an estimated
    log density by `max_error`.
    """
    names = list(model.continuous)
    info = get_info(result)
    sds = np.sqrt(np.abs(np.diag(posterior.cov)))

    def assert_close(actual: Any, expected: Any, description: str, stderr: Any = None, scale: Any = None) -> None:
        tolerance: Any = 0.0
        if stderr is not None:
            tolerance = MAX_STANDARD_ERRORS * stderr
        elif not info.exact:
            tolerance = math.inf if scale is None or max_error == math.inf else max_error * scale
        tolerance = tolerance + _ROUNDING_TOLERANCE * (1 + np.abs(expected))
        if not np.all(np.abs(np.subtract(actual, expected)) <= tolerance):
            message = f"{description} is {actual}, but the exact value is {expected}"
            raise AssertionError(message) if stderr is None else SamplingError(message, [description])

    if isinstance(query, queries.Sample):
        deviations = result[names].to_numpy() - posterior.mean
        assert_close(posterior.mean + deviations.mean(axis=0), posterior.mean, "the mean", sds / math.sqrt(query.count))
        products = deviations[:, :, None] * deviations[:, None, :]
        product_errors = products.std(axis=0) / math.sqrt(query.count)
        assert_close(products.mean(axis=0), posterior.cov, "the covariance", product_errors)
    elif isinstance(query, queries.Joint):
        assert_close(result.mean, posterior.mean, "the mean", info.stderr, sds)
        assert_close(result.cov, posterior.cov, "the covariance")
    elif isinstance(query, queries.Marginals):
        for name, mean, sd in zip(names, posterior.mean, sds, strict=True):
            assert_close(result[name].mean, mean, f"the mean of {name!r}", result[name].info.stderr, sd)
            assert_close(result[name].sd ** 2, sd**2, f"the variance of {name!r}")
        for name, probabilities in posterior.discrete_marginals.items():
            assert_close(result[name].values, probabilities, f"the marginal of {name!r}", result[name].info.stderr)
    else:
        assert_within_bounds(posterior.log_density, info)
        assert_close(result, posterior.log_density, "the log density", info.stderr, 1.0)


def _split_evidence(
    model: BayesianNetwork, observations: Mapping[Name, Any]
) -> tuple[dict[Name, dict[Label, float]], dict[Name, float]]:
    """Return the likelihood of each allowed label of the discrete variables, and the observed continuous values."""
    evidence = Evidence(model.domain, observations)
    likelihoods = {}
    observed_values = {}
    for index, (name, labels) in enumerate(zip(model.variables, model.domain.labels, strict=True)):
        if labels:
            weights = np.exp(evidence.log_likelihood(index)).tolist()
            likelihoods[name] = {label: weight for label, weight in zip(labels, weights, strict=True) if weight}
        elif evidence.values is not None and not np.isnan(evidence.values[index]):
            observed_values[name] = float(evidence.values[index])
    return likelihoods, observed_values


def _compute_prior_component(
    model: BayesianNetwork, tables: Mapping[Name, Floats], assignment: Mapping[Name, Label]
) -> tuple[float, Any, Any]:
    """Return the probability of a discrete assignment, and the mean and the covariance matrix given it.

    The continuous variables x solve (I - W) x = intercepts + sds * noise, where W holds the regression weights.
    """
    names = model.continuous
    probability = 1.0
    system_matrix = np.eye(len(names))
    intercepts = np.zeros(len(names))
    sds = np.zeros(len(names))
    for name, conditional in model.conditionals.items():
        row_index = 0
        for parent in conditional.parents:
            if parent in assignment:
                parent_labels = model.states[parent]
                row_index = row_index * len(parent_labels) + parent_labels.index(assignment[parent])
        row = tables[name][row_index]
        if conditional.states:
            probability *= row[conditional.states.index(assignment[name])]
        else:
            variable_index = names.index(name)
            parent_indices = [names.index(parent) for parent in conditional.parents if parent not in assignment]
            intercepts[variable_index] = row[0]
            sds[variable_index] = row[1]
            system_matrix[variable_index, parent_indices] = -row[2:]
    covariance_factor = np.linalg.solve(system_matrix, np.diag(sds))
    return probability, np.linalg.solve(system_matrix, intercepts), covariance_factor @ covariance_factor.T


def _condition_component(
    model: BayesianNetwork, evidence: Mapping[Name, Any], probability: float, mean: Floats, cov: Floats
) -> tuple[float, Floats, Floats]:
    """Return the unnormalized log weight, the mean and the covariance matrix of a component, given the evidence."""
    if not probability:
        return -math.inf, mean, cov
    observed_indices = [index for index, name in enumerate(model.continuous) if name in evidence]
    observed_cov = cov[np.ix_(observed_indices, observed_indices)]
    residuals = [evidence[model.continuous[index]] - mean[index] for index in observed_indices]
    kalman_gain = np.linalg.solve(observed_cov, cov[observed_indices]).T
    squared_distance = np.dot(residuals, np.linalg.solve(observed_cov, residuals))
    log_density = -(squared_distance + np.linalg.slogdet(math.tau * observed_cov)[1]) / 2
    posterior_cov = cov - kalman_gain @ cov[observed_indices]
    return math.log(probability) + log_density, mean + kalman_gain @ residuals, posterior_cov
