"""The `gaussian-sampling` backend, against exact answers and against quadrature over one shared mean."""

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import norm

import sepset as ss
from sepset.testing.scenarios import build_random_hybrid_network
from tests.support.gaussian_networks import draw_evidence

pytestmark = pytest.mark.once

RNG = np.random.default_rng(0)
# Each data set has the prior probability of an outlier, and the observed values.
OUTLIER_DATA_SETS = {
    "rare outlier": (1e-5, np.r_[12, np.zeros(29)]),
    "frequent outliers": (0.05, np.r_[RNG.normal(0, 10, 4), RNG.normal(size=60)]),
    "two modes": (0.05, np.repeat([6.0, -6.1], 15)),
}


def build_outlier_model(observation_count, outlier_probability):
    members = [
        ss.CPT("Z", [0, 1], [1 - outlier_probability, outlier_probability]),
        ss.Gaussian("Y", ["Z", "Mu"], weights=[1], sd=[1, 10]),
    ]
    return ss.BayesianNetwork([ss.Gaussian("Mu", sd=10), ss.Plate("i", observation_count, members)])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", OUTLIER_DATA_SETS)
def test_gaussian_sampling_matches_quadrature_for_a_mean_with_outliers(name, seed):
    outlier_probability, values = OUTLIER_DATA_SETS[name]
    means = np.linspace(-20, 20, 8001)
    inlier_log_densities = np.log1p(-outlier_probability) + norm.logpdf(values[:, None], means)
    outlier_log_densities = np.log(outlier_probability) + norm.logpdf(values[:, None], means, 10)
    log_likelihoods = np.logaddexp(inlier_log_densities, outlier_log_densities)
    log_joint = norm.logpdf(means, 0, 10) + log_likelihoods.sum(axis=0)
    weights = np.exp(log_joint - logsumexp(log_joint))

    model = build_outlier_model(values.size, outlier_probability)
    inference = ss.infer(model, approximate=True, seed=seed, tolerance=0.02)
    marginals = inference.marginals({"Y": values})
    log_evidence = inference.log_evidence({"Y": values})
    assert marginals["Mu"].mean == pytest.approx(weights @ means, abs=4 * marginals["Mu"].info.stderr + 1e-5)
    outlier_posteriors = np.exp(outlier_log_densities - log_likelihoods) @ weights
    assert marginals["Z"].values[:, 1] == pytest.approx(outlier_posteriors, abs=0.04)
    assert log_evidence == pytest.approx(logsumexp(log_joint) + np.log(0.005), abs=4 * log_evidence.info.stderr)


def test_gaussian_sampling_does_not_converge_without_a_budget_for_the_mode_search(monkeypatch):
    monkeypatch.setattr("sepset_plugins.gaussian.mode_search._BUDGET_FRACTION", 1e-9)
    outlier_probability, values = OUTLIER_DATA_SETS["rare outlier"]
    model = build_outlier_model(30, outlier_probability)
    with pytest.raises(ss.NotConverged):
        ss.infer(model, approximate=True, seed=0, tolerance=0.03).marginals({"Y": values})


def test_gaussian_sampling_standard_errors_have_nominal_coverage(monkeypatch):
    monkeypatch.setattr("sepset_plugins.gaussian.solver._MAX_UNSAMPLED_COMPONENT_COUNT", 1)
    is_covered = []
    for seed in range(20):
        model = build_random_hybrid_network(seed)
        evidence = draw_evidence(model, seed)
        reference = ss.infer(model)
        inference = ss.infer(model, "gaussian-sampling", seed=seed, tolerance=0.03)
        marginals = inference.marginals(evidence)
        expected = reference.marginals(evidence)
        log_evidence = inference.log_evidence(evidence)
        for name, marginal in marginals.items():
            if name in model.states:
                errors = marginal.values - expected[name].values
            else:
                errors = marginal.mean - expected[name].mean
            stderr = 0 if marginal.info.stderr is None else marginal.info.stderr
            is_covered += np.ravel(np.abs(errors) <= 1.96 * stderr + 1e-9).tolist()
        log_evidence_error = abs(log_evidence - reference.log_evidence(evidence))
        is_covered.append(log_evidence_error <= 1.96 * (log_evidence.info.stderr or 0) + 1e-9)
        assert len(inference.sample(10, evidence)) == 10
    assert np.mean(is_covered) >= 0.92
