"""Large mixtures in the Gaussian backends: moment propagation, and plans that isomorphic blocks share."""

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import sepset as ss
from benchmarks.workloads import load_continuous_network
from sepset.testing.scenarios import build_random_hybrid_network
from tests.support.gaussian_networks import assert_matches_dense_posterior, draw_evidence


def test_enumerated_mixture_of_mehra_matches_dense_posterior(data):
    model = load_continuous_network("mehra-complete")
    context_variables = ["Region", "Zone", "Year", "Month", "Day", "Season"]
    for seed in range(3):
        evidence = draw_evidence(model, seed, always_observed=context_variables)
        assert_matches_dense_posterior(model, evidence, tolerance=1e-6)


def run_likelihood_weighting(model, draw_count, observed_name, observed_value):
    """Return draws in which at most one continuous variable is observed, and their weights."""
    rng = np.random.default_rng(0)
    draws = {}
    weights = np.ones(draw_count)
    for name in nx.topological_sort(model.graph):
        conditional = model.conditionals[name]
        table = conditional.tabulate([model.states.get(parent, ()) for parent in conditional.parents])
        discrete_parents = [parent for parent in conditional.parents if parent in model.states]
        row_indices = 0
        if discrete_parents:
            shape = [len(model.states[parent]) for parent in discrete_parents]
            row_indices = np.ravel_multi_index([draws[parent] for parent in discrete_parents], shape)
        parameters = table[row_indices].T
        if conditional.states:
            draws[name] = rng.choice(len(parameters), draw_count, p=parameters)
            continue
        parent_values = [draws[parent] for parent in conditional.parents if parent not in discrete_parents]
        means = parameters[0] + sum(map(np.multiply, parameters[2:], parent_values, strict=True))
        if name == observed_name:
            draws[name] = np.full(draw_count, observed_value)
            weights = norm.pdf(observed_value, means, parameters[1])
        else:
            draws[name] = rng.normal(means, parameters[1], draw_count)
    return draws, weights


@pytest.mark.parametrize("observed_name", [None, "t2m", "ssr"])
def test_large_mixture_of_mehra_matches_likelihood_weighting(data, observed_name):
    """Some of its variables have such heavy tails that draws do not determine their sds."""
    model = load_continuous_network("mehra-complete")
    needs_sampling = observed_name == "ssr"
    value = 1e5 if needs_sampling else 290.0
    evidence = {observed_name: value} if observed_name else {}
    draws, weights = run_likelihood_weighting(model, 500_000, observed_name, value)
    if needs_sampling:
        with pytest.raises(ss.TooCostly, match="approximate=True"):
            ss.infer(model).marginals(evidence)
        with pytest.raises(ss.NotConverged, match="heavy tails of 'so2'"):
            ss.infer(model, approximate=True, seed=0).marginals(evidence)
    variables = [name for name in model.variables if not needs_sampling or name not in ("so2", "no2")]
    marginals = ss.infer(model, approximate=needs_sampling, seed=0).marginals(evidence, variables)
    assert marginals.info.exact == (not needs_sampling)
    for name in set(model.continuous).intersection(variables) - {observed_name}:
        mean = np.average(draws[name], weights=weights)
        assert marginals[name].mean == pytest.approx(mean, abs=0.03 * marginals[name].sd)
        if name not in ("tp", "ssr", "no2", "so2"):
            variance = np.average((draws[name] - mean) ** 2, weights=weights)
            assert marginals[name].sd ** 2 == pytest.approx(variance, rel=0.08)
    assert_allclose(marginals["Hour"].values, np.bincount(draws["Hour"], weights, 24) / weights.sum(), atol=0.01)


def test_moment_propagation_matches_dense_posterior(monkeypatch):
    monkeypatch.setattr("sepset_plugins.gaussian.partition._MOMENTS_ONLY_COMPONENT_COUNT", 3)
    moments_only_count = 0
    for seed in range(30):
        model = build_random_hybrid_network(seed, discrete_count=4)
        evidence = draw_evidence(model, seed, observed_fraction=0.15)
        assert_matches_dense_posterior(model, evidence)
        try:
            ss.infer(model).marginals(evidence)["x6"].cdf(0)
        except ss.TooCostly:
            moments_only_count += 1
    assert moments_only_count > 10


def build_switching_plate(size, structure, sd):
    """Return a plate in which each member has hidden Gaussians, and separate discrete parents."""
    rng = np.random.default_rng(size)
    discrete_parents = {"two_parents": ["K", "J"], "shared_parent": ["K", "G"]}.get(structure, ["K"])
    members = [
        ss.CPT("K", [0, 1], [[0.7, 0.3], [0, 1]], ["K[i-1]" if structure == "markov_chain" else "G"]),
        ss.Gaussian("X", discrete_parents, intercept=rng.normal(size=(2,) * len(discrete_parents)), sd=0.7),
        ss.Gaussian("Y", ["X", "K"], weights=[[1.0, -0.5]], sd=[sd, 1.5]),
        ss.Gaussian("Z", ["X", "Y"], weights=[0.3, 2.0]),
    ]
    if structure == "two_parents":
        members.append(ss.CPT("J", [0, 1], [0.4, 0.6]))
    first_members = [ss.CPT("K", [0, 1], [0.5, 0.5])] if structure == "markov_chain" else []
    return ss.BayesianNetwork([ss.CPT("G", [0, 1], [0.6, 0.4]), ss.Plate("i", size, members, first_members)])


@pytest.mark.parametrize("structure", ["one_parent", "markov_chain", "two_parents", "shared_parent"])
@pytest.mark.parametrize("sd", [0.5, 0])
def test_shared_plan_matches_separate_plans(structure, sd, monkeypatch):
    model = build_switching_plate(16, structure, sd)
    rng = np.random.default_rng(0)
    values = rng.normal(size=16)
    labels = np.where(rng.random(16) < 0.3, 1, None)
    evidence_sets = [
        {},
        {"Y": values},
        {"Y": np.where(rng.random(16) < 0.6, values, np.nan), "K": labels},
        {"X": values, "Y": values},
    ]

    def run_queries(evidence):
        inference = ss.infer(model)
        marginals = inference.marginals(evidence)
        target_marginals = inference.marginals(evidence, "Z")
        assert marginals["Z"][5].weights.min() > 0
        density = marginals["Z"][5].pdf(0.3)
        quantiles = target_marginals["Z"].quantile(0.2)
        return marginals.flat, marginals.moments, density, quantiles, inference.log_evidence(evidence)

    shared_plan_results = list(map(run_queries, evidence_sets))
    monkeypatch.setattr("sepset_plugins.gaussian.isomorphic_blocks._MIN_BLOCK_COUNT", 10**6)
    for evidence, results in zip(evidence_sets, shared_plan_results, strict=True):
        for shared_plan_result, expected in zip(results, run_queries(evidence), strict=True):
            assert_allclose(shared_plan_result, expected, atol=1e-10)


@pytest.mark.parametrize("observed_prefixes", [[], ["y"], ["y", "z"]])
def test_shared_plan_uses_the_parameters_of_each_block(observed_prefixes):
    rng = np.random.default_rng(0)
    conditionals = []
    for block_index in range(5):
        k_name, x_name, y_name, z_name = (f"{prefix}{block_index}" for prefix in "kxyz")
        conditionals += [
            ss.Gaussian(z_name, [y_name, x_name], weights=rng.normal(size=2)),
            ss.CPT(k_name, [0, 1], rng.dirichlet([2, 2])),
            ss.Gaussian(x_name, [k_name], intercept=rng.normal(size=2), sd=1 + block_index),
            ss.Gaussian(y_name, [x_name, k_name], weights=[rng.normal(size=2)], sd=rng.uniform(0.5, 2, 2)),
        ]
    evidence = {f"{prefix}{block_index}": rng.normal() for prefix in observed_prefixes for block_index in range(5)}
    assert_matches_dense_posterior(ss.BayesianNetwork(conditionals), evidence)
