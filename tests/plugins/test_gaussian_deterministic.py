"""Gaussian variables whose sd is 0: answers do not depend on the order, and terms that cancel give exactly zero."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import sepset as ss
from sepset.testing.gaussian_reference import compute_dense_posterior
from tests.support.gaussian_networks import ROOT_CPT


def create_linear_node(name, parents, weights, sd=0):
    return ss.Gaussian(name, parents, weights=weights, sd=sd)


@pytest.mark.parametrize("has_discrete_variable", [False, True])
def test_zero_sd_makes_a_variable_a_function_of_its_parents(has_discrete_variable):
    sums = [create_linear_node(name, ["X", "Y"], [0.1 * scale, 0.3 * scale]) for scale, name in ((1, "S"), (7, "T"))]
    nodes = [ss.Gaussian("X"), ss.Gaussian("Y"), *sums]
    if has_discrete_variable:
        nodes.append(ROOT_CPT)
    inference = ss.infer(ss.BayesianNetwork(nodes))
    marginals = inference.marginals({"S": 1})
    assert_allclose([marginals[name].mean for name in "XYT"], [1, 3, 7])
    assert_allclose([marginals[name].sd for name in "XYT"], [0.9**0.5, 0.1**0.5, 0], atol=1e-12)
    assert inference.log_evidence({"S": 1}) == pytest.approx(norm.logpdf(1, 0, 0.1**0.5))
    assert inference.marginals({"S": 1, "T": 7})["X"].sd == pytest.approx(0.9**0.5)
    assert inference.log_evidence({"X": 1, "Y": 3, "S": 1}) == pytest.approx(norm.logpdf([1, 3]).sum())
    samples = inference.sample(50, {"S": 1})
    assert_allclose(0.1 * samples["X"] + 0.3 * samples["Y"], 1)
    for evidence in ({"S": 1, "T": 7.001}, {"X": 1, "Y": 3, "S": 1.001}):
        assert inference.log_evidence(evidence) == -np.inf
        with pytest.raises(ss.ImpossibleEvidence, match=r"001"):
            inference.marginals(evidence, "X")


@pytest.mark.parametrize("name", ["Days", "Bill"])
def test_point_mass_outweighs_any_density(name):
    nodes = [
        ROOT_CPT,
        ss.Gaussian("Days", ["C"], intercept={"a": 0, "b": 2}, sd={"b": 1, "a": 0}),
        create_linear_node("Bill", ["Days"], [1]),
        ss.CPT("B", [0, 1], [[1, 0], [0.5, 0.5]], ["C"]),  # B=1 implies C="b"
    ]
    inference = ss.infer(ss.BayesianNetwork(nodes))
    assert inference.marginals({name: 0})["C"].values.tolist() == [1, 0]
    assert inference.marginals({name: 0.1})["C"].values.tolist() == [0, 1]
    assert inference.marginals({name: 0, "B": 1})["C"].values.tolist() == [0, 1]
    frame = pd.DataFrame({name: [0, 0.1, 0], "B": [None, None, 1]})
    log_likelihoods = np.log([0.3, 0.7 * norm.pdf(1.9), 0.35 * norm.pdf(2)])
    assert_allclose([inference.log_evidence(row) for row in frame.to_dict("records")], log_likelihoods)
    assert_allclose(inference.log_likelihood(frame), log_likelihoods)
    assert inference.predict(frame, "C").tolist() == ["a", "b", "b"]
    assert inference.marginal_map(["C"], {name: 0, "B": 1}).log_score == pytest.approx(log_likelihoods[2])
    density = inference.marginals()[name]
    assert_allclose(density.quantile([0.2, 0.3 + 0.7 / 2]), [0, 2], atol=1e-9)
    assert (density.cdf(0), density.pdf(1)) == pytest.approx((0.3 + 0.7 * norm.cdf(-2), 0.7 * norm.pdf(1)))


def test_density_of_redundant_evidence_does_not_depend_on_node_order():
    evidence = {"A": 2.0, "B": 10.0}
    nodes = [ss.Gaussian("X"), create_linear_node("A", ["X"], [2]), create_linear_node("B", ["X"], [10])]
    expected = norm.logpdf(1) - np.log(np.hypot(2, 10))
    for permuted_nodes in permutations(nodes):
        inference = ss.infer(ss.BayesianNetwork(permuted_nodes))
        assert_allclose(inference.log_evidence(evidence), expected)
        assert_allclose(inference.log_likelihood(pd.DataFrame([evidence, {"X": 0}]))[0], expected)


@pytest.mark.parametrize("seed", range(20))
def test_discrete_posterior_at_zero_sd_is_the_limit_of_small_sds(seed):
    def build_network(sd):
        rng = np.random.default_rng(seed)
        nodes = [ss.CPT("S", [0, 1], [0.4, 0.6]), ss.Gaussian(0), ss.Gaussian(1)]
        for name in range(2, 7):
            parents = rng.choice(name, 2, replace=False).tolist()
            nodes.append(create_linear_node(name, ["S", *parents], rng.uniform(0.5, 2, (2, 2)), sd if name > 2 else 0))
        return ss.BayesianNetwork(nodes[index] for index in rng.permutation(len(nodes)))

    evidence = dict.fromkeys([3, 4, 5, 6], 0.0)
    expected = compute_dense_posterior(build_network(1e-4), evidence).discrete_marginals["S"]
    inference = ss.infer(build_network(0))
    assert_allclose(inference.marginals(evidence)["S"].values, expected, atol=1e-4)
    assert_allclose(inference.predict_proba(pd.DataFrame([evidence, {2: 1.0}]), "S").iloc[0], expected, atol=1e-4)


def test_hidden_deterministic_variables_change_no_probability():
    nodes = [
        ss.CPT("S", [0, 1], [0.4, 0.6]),
        ss.Gaussian("Zero", sd=0),
        create_linear_node("Copy", ["Zero"], [3]),
        create_linear_node("Y", ["S", "Copy"], [[0, 5]]),
    ]
    inference = ss.infer(ss.BayesianNetwork(nodes))
    assert_allclose(inference.marginals({"Y": 0})["S"].values, [0.4, 0.6])
    assert inference.log_evidence({"Y": 0}) == pytest.approx(0)


def test_sample_gives_exact_zero_where_terms_cancel():
    nodes = [
        ss.Gaussian("A"),
        ss.Gaussian("B"),
        create_linear_node("Sum", ["A", "B"], [1, 1]),
        create_linear_node("Residual", ["A", "B", "Sum"], [1, 1, -1]),
    ]
    inference = ss.infer(ss.BayesianNetwork(nodes))
    samples = inference.sample(5000, seed=0)
    assert np.isfinite(inference.log_likelihood(samples[["Residual"]])).all()


@pytest.mark.parametrize("weight", [0.9, 1, 1.05])
def test_long_deterministic_chain_is_exact_or_raises_on_overflow(weight):
    members = [create_linear_node("X", ["X[t-1]"], [weight]), create_linear_node("Y", ["X"], [1], sd=1)]
    inference = ss.infer(ss.BayesianNetwork([ss.Plate("t", 20_000, members, first=[ss.Gaussian("X")])]))
    if weight > 1:
        with pytest.raises(ss.Unsupported, match="beyond 1e308"):
            inference.log_evidence({"Y": np.ones(20_000)})
    else:
        gains = float(weight) ** np.arange(20_000)
        initial_marginal = inference.marginals({"Y": np.ones(20_000)})["X"][0]
        assert initial_marginal.mean == pytest.approx(gains.sum() / (1 + gains @ gains))
