"""Single queries of the `gaussian` backend, against dense matrices and closed forms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import sepset as ss
from benchmarks.workloads import generate_sparse_gaussian, load_continuous_network
from sepset.testing.gaussian_reference import compute_dense_posterior
from sepset.testing.scenarios import build_random_hybrid_network
from tests.support.gaussian_networks import ROOT_CPT, ROOT_GAUSSIAN, assert_matches_dense_posterior, draw_evidence
from tests.support.models import build_serialized_copies


def test_gaussian_backend_matches_closed_form_for_two_variables():
    model = ss.BayesianNetwork([ROOT_GAUSSIAN, ss.Gaussian("Y", parents=["X"], intercept=0.5, weights=[2.0], sd=0.1)])
    for inference in map(ss.infer, [model, *build_serialized_copies(model)]):
        marginals = inference.marginals({"Y": 3})
        assert (marginals["X"].mean, marginals["X"].sd) == pytest.approx((1.24937656, 0.04993762))
        assert (marginals["Y"].mean, marginals["Y"].sd, marginals.info.backend) == (3, 0, "gaussian")
        assert inference.log_evidence({"Y": "3"}) == pytest.approx(-1.64450622)
    assert ss.infer(model.do({"Y": 3})).marginals()["X"].mean == 1
    assert ss.infer(model.do({"X": 2})).marginals()["Y"].sd == pytest.approx(0.1)
    assert model.parameter_count() == (5, 5)


@pytest.mark.parametrize("discrete_count", [0, 3])
@pytest.mark.parametrize("seed", range(15))
def test_gaussian_backend_matches_dense_posterior_on_random_networks(seed, discrete_count):
    model = build_random_hybrid_network(seed, discrete_count)
    assert_matches_dense_posterior(build_serialized_copies(model)[seed % 2], draw_evidence(model, seed))


@pytest.mark.parametrize("discrete_count", [0, 3])
@pytest.mark.parametrize("seed", range(4))
def test_samples_have_the_posterior_moments(seed, discrete_count):
    model = build_random_hybrid_network(seed, discrete_count)
    evidence = draw_evidence(model, seed)
    names = list(model.continuous)
    samples = ss.infer(model).sample(40_000, evidence, seed=1)
    expected = compute_dense_posterior(model, evidence)
    sds = np.sqrt(np.abs(np.diag(expected.cov))) + 1e-6
    assert np.all(np.abs(samples[names].mean() - expected.mean) <= 0.025 * sds)
    assert np.all(np.abs(samples[names].cov() - expected.cov) <= 0.06 * np.outer(sds, sds))
    for name, probabilities in expected.discrete_marginals.items():
        assert_allclose(samples[name].value_counts(normalize=True, sort=False), probabilities, atol=0.012)
    assert samples.equals(ss.infer(model, threads=1).sample(40_000, evidence, seed=1))


@pytest.mark.parametrize("name", ["ecoli70", "magic-niab", "magic-irri", "arth150", "healthcare", "sangiovese"])
def test_gaussian_backend_matches_dense_posterior_on_published_networks(data, name):
    model = load_continuous_network(name)
    for seed in range(4):
        evidence = draw_evidence(model, seed, observed_fraction=0.15 * seed)
        evidence.pop("D", None)
        assert_matches_dense_posterior(model, evidence)


@pytest.mark.parametrize(("max_parent_distance", "observed_fraction"), [(5, 0.3), (10**6, 0), (10**6, 0.1)])
def test_every_variance_method_matches_dense_posterior(max_parent_distance, observed_fraction, monkeypatch):
    monkeypatch.setattr("sepset_plugins.gaussian.solver._SMALL_NETWORK_VARIABLE_COUNT", 0)
    monkeypatch.setattr("sepset_plugins.gaussian.equations._NEGLIGIBLE_OPERATIONS", 0)
    monkeypatch.setattr("sepset_plugins.gaussian.equations._CHUNK_OPERATIONS", 1e4)
    model = generate_sparse_gaussian(300, max_parent_distance)
    assert_matches_dense_posterior(model, draw_evidence(model, 0, observed_fraction))


def test_variances_of_long_job_are_independent_of_threads(monkeypatch):
    model = generate_sparse_gaussian(150, 150)
    evidence = dict.fromkeys(range(4, 150, 5), 1.0)
    expected = np.sqrt(np.abs(np.diag(compute_dense_posterior(model, evidence).cov)))
    monkeypatch.setattr("sepset_plugins.gaussian.equations._CHUNK_OPERATIONS", 3e3)
    results = []
    for thread_count in (1, 2, 7):
        marginals = ss.infer(model, threads=thread_count).marginals(evidence)
        results.append([marginals[name].sd for name in model.variables])
    assert results[0] == results[1] == results[2]
    assert_allclose(results[0], expected, atol=1e-6)


def test_marginals_of_ten_thousand_variables_need_no_dense_matrix():
    model = generate_sparse_gaussian(10_000, 20)
    evidence = dict.fromkeys(range(9, 10_000, 10), 1.0)
    marginals = ss.infer(model, memory_limit=5e7).marginals(evidence)
    truncated_model = ss.BayesianNetwork(model.declarations[:600])
    expected = compute_dense_posterior(truncated_model, dict.fromkeys(range(9, 600, 10), 1.0))
    expected_sds = np.abs(np.diag(expected.cov)[:50]) ** 0.5
    assert_allclose(marginals.moments[:, :50], [expected.mean[:50], expected_sds], atol=1e-7)


def test_gaussian_backend_is_precise_for_sds_of_very_different_magnitudes():
    chain = [ss.Gaussian(0, sd=1e8), *(ss.Gaussian(index, [index - 1], weights=[1], sd=1e-8) for index in (1, 2))]
    inference = ss.infer(ss.BayesianNetwork(chain))
    assert inference.marginals()[2].sd == pytest.approx(1e8)
    assert inference.marginals({2: 5})[0].sd == pytest.approx(2**0.5 * 1e-8, rel=1e-9, abs=0)
    assert inference.log_evidence({2: 5}) == pytest.approx(norm.logpdf(5, 0, 1e8))


def test_marginals_accept_extreme_values_with_soft_evidence():
    conditionals = [
        ROOT_CPT,
        ss.CPT("D", [0, 1], [0.6, 0.4]),
        ss.NoisyOr("F", [0, 1], ["C", "D"], [0.5, 0.5]),
        ss.Gaussian("T", ["F"], intercept=[0, 1e-9], sd=1e-9),
    ]
    marginals = ss.infer(ss.BayesianNetwork(conditionals)).marginals({"T": 0.5, "D": ss.Likelihood([1, 0])})
    assert (len(marginals), marginals["F"][1], marginals["C"]["b"]) == (4, 1, 1)
    assert list(marginals.to_pandas()) == ["variable", "state", "probability", "mean", "sd"]


def test_joint_log_pdf_equals_difference_of_log_evidence():
    inference = ss.infer(build_random_hybrid_network(3))
    expected = inference.log_evidence({"x0": 1, "x5": 0.3, "x2": -1}) - inference.log_evidence({"x0": 1})
    assert inference.joint(["x5", "x2"], {"x0": 1}).log_pdf([0.3, -1.0]) == pytest.approx(expected)


def test_joint_log_pdf_matches_labeled_points_by_name():
    inference = ss.infer(ss.BayesianNetwork([ROOT_GAUSSIAN, ss.Gaussian("Y", ["X"], weights=[2])]))
    joint = inference.joint(["X", "Y"])
    point = {"Y": 2.5, "X": 1.0}
    for labeled_point in (point, pd.Series(point), pd.DataFrame([point])):
        assert_allclose(joint.log_pdf(labeled_point), inference.log_evidence(point))
    with pytest.raises(ss.EvidenceError, match="no values for 'X'"):
        joint.pdf({"Y": 1})
    with pytest.raises(ss.Unsupported, match="marginal_map"):
        inference.mpe()


@pytest.mark.parametrize("sds", [[1, 2, 0.1], [1, 0, 1], [0, 0, 0], [1, 1e-100, 1], [1e-3, 1e3, 1e-3]])
def test_quantile_is_the_smallest_point_whose_cdf_reaches_the_probability(sds):
    conditionals = [ss.CPT("K", range(3), [0.25, 0.25, 0.5]), ss.Gaussian("X", ["K"], intercept=[0, 1, 2], sd=sds)]
    density = ss.infer(ss.BayesianNetwork(conditionals)).marginals()["X"]
    probabilities = np.array([1e-30, 0.01, 0.2, 0.25, 0.3, 0.45, 0.6, 0.999])
    points = density.quantile(probabilities)
    assert np.all(density.cdf(points - 1e-8) < probabilities)
    assert np.all(density.cdf(points + 1e-8) >= probabilities * (1 - 1e-12))
    assert all(point in (0, 1, 2) for point in points) or any(sds)


def build_single_variable_network():
    return ss.BayesianNetwork([ROOT_GAUSSIAN])


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: ss.Gaussian("Y", sd=-1), "sd of 'Y'"),
        (lambda: ss.Gaussian("Y", intercept=np.nan), "intercept of 'Y'"),
        (lambda: ss.BayesianNetwork([ROOT_GAUSSIAN, ss.Gaussian("Y", ["X"])]), "1 continuous parents"),
        (lambda: ss.BayesianNetwork([ROOT_CPT, ss.Gaussian("Y", ["C"], weights=[1])]), "no continuous parents"),
        (lambda: ss.BayesianNetwork([ROOT_CPT, ss.Gaussian("Y", ["C"], sd=[1, 2, 3])]), r"shape \(2,\)"),
        (lambda: ss.BayesianNetwork([ROOT_CPT, ss.Gaussian("Y", ["C"], sd={"a": 1})]), "C='b' is missing"),
        (lambda: ss.BayesianNetwork([ROOT_GAUSSIAN, ss.CPT("C", [0, 1], [0.5, 0.5], ["X"])]), "'X' is continuous"),
        (lambda: ss.infer(build_single_variable_network()).marginals({"X": "high"}), "takes a number"),
        (lambda: ss.infer(build_single_variable_network()).marginals({"X": np.inf}), "takes a number"),
        (lambda: ss.infer(build_single_variable_network()).marginals({"X": ss.OneOf([1])}), "takes a number"),
        (lambda: ss.infer(build_single_variable_network()).log_likelihood(pd.DataFrame({"X": ["1", "1,5"]})), "row 1"),
        (lambda: ss.infer(ss.BayesianNetwork([ROOT_GAUSSIAN, ROOT_CPT])).joint(["X", "C"]), "use sample"),
        (lambda: ss.infer(build_single_variable_network(), "gibbs").marginals(), "discrete"),
        (lambda: ss.infer(build_single_variable_network()).mpe(), "Use marginal_map"),
        (lambda: build_single_variable_network().to_markov(), "continuous"),
        (lambda: ss.write(build_single_variable_network(), "never.bif"), "continuous"),
        (lambda: ss.write(build_single_variable_network(), "never.uai"), "continuous"),
    ],
)
def test_invalid_continuous_input_raises_specific_error(invalid_call, message):
    with pytest.raises(ss.SepsetError, match=message):
        invalid_call()
