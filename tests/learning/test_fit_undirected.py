"""Joint and conditional fits of Markov networks, log-linear models and chain graphs."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import sepset as ss
from sepset.testing import random_model
from tests.support.models import build_random_chain_graph, build_random_grid, compute_total_log_likelihood, sample_frame

EDGES = [("A", "B"), ("B", "C"), ("C", "D"), ("D", "A")]


def build_log_linear_model(weights):
    features = [
        ss.Feature.equality(EDGES, name="agree"),
        ss.Feature.indicator(["A"], [1], name="bias"),
        ss.Feature(["B", "C"], lambda b_state, c_state: 100.0 * b_state * c_state, name="large"),
        ss.Feature.indicator(["B", "D"], [0, 2], name="idle"),
    ]
    return ss.LogLinear(features, dict.fromkeys("ABCD", range(3))).with_weights(weights)


TRUE_MODEL = build_log_linear_model([-0.7, 0.5, 0.003, 0])
INITIAL_MODEL = build_log_linear_model([1, 1, 1, 1])


def compute_joint(model, evidence=None):
    return ss.infer(model).joint(sorted(set(model.variables) - set(evidence or ()), key=str), evidence).values


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_fit_matches_empirical_feature_counts(missing_fraction):
    frame = sample_frame(TRUE_MODEL, 400, missing_fraction)
    weights = np.linspace(0, 2, 400)
    fitted_model = ss.fit(INITIAL_MODEL, frame, prior=0, weights=weights)
    inference = ss.infer(fitted_model)
    np.testing.assert_allclose(inference.feature_counts(), inference.feature_counts(frame, weights), rtol=1e-6)
    assert fitted_model.fit_info.log_likelihood == pytest.approx(
        compute_total_log_likelihood(fitted_model, frame, weights)
    )
    assert fitted_model.fit_info.method == "likelihood"


@pytest.mark.parametrize(("l1", "l2"), [(0, 5), (20, 0), (10, 3)])
def test_fit_satisfies_penalized_optimality_conditions(l1, l2):
    frame = sample_frame(TRUE_MODEL, 500)
    fitted_model = ss.fit(INITIAL_MODEL, frame, l1=l1, l2=l2)
    weights = np.array(list(fitted_model.weights.values()))
    gradient = (
        500 * (ss.infer(fitted_model).feature_counts() - fitted_model.feature_counts(frame)).to_numpy() - l2 * weights
    )
    np.testing.assert_allclose(
        gradient, np.where(weights, l1 * np.sign(weights), np.clip(gradient, -l1, l1)), atol=0.02
    )
    assert (fitted_model.weights["idle"] == 0) == (l1 > 0)


@pytest.mark.parametrize("method", ["likelihood", "pseudo-likelihood"])
@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_fit_recovers_feature_weights(method, missing_fraction):
    fitted_model = ss.fit(INITIAL_MODEL, sample_frame(TRUE_MODEL, 20_000, missing_fraction), method=method)
    np.testing.assert_allclose(list(fitted_model.weights.values()), list(TRUE_MODEL.weights.values()), atol=0.06)
    assert fitted_model.fit_info.method == method


@pytest.mark.parametrize("seed", range(4))
def test_markov_network_fit_matches_empirical_marginals(seed):
    model = random_model(seed, zeros=0.2 * (seed % 2))
    frame = sample_frame(model, 300, 0.2 * (seed // 2))
    fitted_model = ss.fit(model, frame, prior=0)
    inference = ss.infer(fitted_model)
    np.testing.assert_allclose(inference.expected_counts().flat, inference.expected_counts(frame).flat / 300, atol=1e-4)
    assert np.array_equal(fitted_model.arrays.log_tables == -np.inf, model.arrays.log_tables == -np.inf)


def test_fit_builds_markov_network_from_undirected_graph():
    model = ss.examples.misconception()
    fitted_model = ss.fit(nx.Graph(EDGES), sample_frame(model, 50_000))
    assert isinstance(fitted_model, ss.MarkovNetwork)
    np.testing.assert_allclose(compute_joint(fitted_model), compute_joint(model), atol=0.005)


def test_default_penalty_keeps_unobserved_assignments_possible():
    frame = pd.DataFrame([(0, 0), (1, 1)] * 5, columns=["A", "B"])
    graph = nx.Graph([("A", "B")])
    assert compute_joint(ss.fit(graph, frame)).min() > 1e-3
    assert compute_joint(ss.fit(graph, frame, 0)).min() < 1e-6


def test_pseudo_likelihood_sums_log_full_conditionals():
    model = random_model(3)
    frame = sample_frame(model, 300)
    weights = np.linspace(1, 2, 300)
    given_variables = model.variables[:2]
    fitted_model = ss.fit(model, frame, weights=weights, method="pseudo-likelihood", given=given_variables)
    probabilities = [
        ss.infer(fitted_model).predict_proba(frame, name).to_numpy()[range(300), frame[name].cat.codes]
        for name in model.variables[2:]
    ]
    assert fitted_model.fit_info.log_likelihood == pytest.approx(np.log(probabilities).sum(axis=0) @ weights)


def test_fit_uses_pseudo_likelihood_at_high_treewidth():
    def build_model(coupling):
        return ss.PairwiseMRF.grid(np.zeros((30, 30, 2)), [[0, coupling], [coupling, 0]])

    frame = ss.infer(build_model(0.4), "gibbs").sample(200, seed=0)
    images = frame.to_numpy(float).reshape(-1, 30, 30)
    for has_missing in (False, True):
        if has_missing:
            images[:, ::3, ::2] = np.nan
        fitted_model = ss.fit(build_model(0), images)
        assert np.sum(fitted_model.pair_energy * [[-1, 1], [1, -1]]) / 2 == pytest.approx(0.4, abs=0.02)
        assert (fitted_model.fit_info.method, fitted_model.shape) == ("pseudo-likelihood", (30, 30))
    with pytest.raises(ss.TooCostly):
        ss.fit(build_random_grid(40), pd.DataFrame(np.zeros((2, 1600), int)), method="likelihood")


@pytest.mark.parametrize("is_shared", [True, False])
def test_fit_preserves_pairwise_mrf_shape(is_shared):
    rng = np.random.default_rng(0)
    pair_energy = rng.normal(size=(3, 3) if is_shared else (4, 3, 3))
    pair_energy[..., 0, 2] = np.inf
    model = ss.PairwiseMRF(rng.normal(size=(4, 3)), [(0, 1), (1, 2), (2, 3), (3, 0)], pair_energy, [1, -0.5, 2, 1])
    fitted_model = ss.fit(model, sample_frame(model, 40_000))
    np.testing.assert_allclose(compute_joint(fitted_model), compute_joint(model), atol=0.01)
    assert fitted_model.pair_energy.shape == pair_energy.shape


@pytest.mark.parametrize("method", ["likelihood", "pseudo-likelihood"])
@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_conditional_fit_ignores_distribution_of_conditioning_variables(method, missing_fraction):
    frame = sample_frame(TRUE_MODEL, 40_000)
    frame = frame[(frame.A != frame.C) | (frame.index % 10 == 0)]
    frame = frame.assign(B=frame.B.mask(np.random.default_rng(0).random(len(frame)) < missing_fraction))
    fitted_model = ss.fit(INITIAL_MODEL, frame, given=["A", "C"], method=method)
    np.testing.assert_allclose(
        compute_joint(fitted_model, {"A": 1, "C": 1}), compute_joint(TRUE_MODEL, {"A": 1, "C": 1}), atol=0.02
    )
    assert (fitted_model.weights["bias"], fitted_model.fit_info.given) == (pytest.approx(0, abs=1e-6), ("A", "C"))


@pytest.mark.parametrize(
    "model",
    [INITIAL_MODEL, ss.examples.student(), build_random_chain_graph(1, 0.6)],
    ids=lambda model: type(model).__name__,
)
def test_conditional_fit_reports_higher_conditional_likelihood_than_joint_fit(model):
    frame = sample_frame(model if model is not INITIAL_MODEL else TRUE_MODEL, 200, 0.1)
    given_variables = list(model.variables[-2:])

    def compute_conditional_log_likelihood(fitted_model):
        joint_model = fitted_model.to_markov()  # which accepts rows with missing conditioning values
        return compute_total_log_likelihood(joint_model, frame) - compute_total_log_likelihood(
            joint_model, frame[given_variables]
        )

    fitted_model = ss.fit(model, frame, 0.01, given=given_variables)
    assert type(fitted_model) is type(model)
    assert fitted_model.fit_info.log_likelihood == pytest.approx(compute_conditional_log_likelihood(fitted_model))
    assert compute_conditional_log_likelihood(fitted_model) > compute_conditional_log_likelihood(
        ss.fit(model, frame, 0.01)
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_fit_recovers_chain_graph(seed, missing_fraction):
    model = build_random_chain_graph(seed, 0.6)
    frame = sample_frame(model, 20_000, missing_fraction)
    for structure in (model, model.graph):
        fitted_model = ss.fit(structure, frame)
        assert np.abs(compute_joint(fitted_model) - compute_joint(model)).sum() < 0.08
        assert fitted_model.fit_info.log_likelihood == pytest.approx(compute_total_log_likelihood(fitted_model, frame))


@pytest.mark.parametrize("prior", [0, 2])
def test_chain_graph_fit_matches_counting_for_cpts(prior):
    student = ss.examples.student()
    frame = sample_frame(student, 12)
    fitted_model = ss.fit(ss.ChainGraph(student.declarations), frame, prior)
    reference_model = ss.fit(student, frame, prior)
    np.testing.assert_allclose(fitted_model.arrays.log_tables, reference_model.arrays.log_tables)


def test_fit_update_equals_fit_to_all_rows():
    for model in (TRUE_MODEL, build_random_chain_graph(0, 0.6)):
        frame = sample_frame(model, 600)
        updated_model = ss.fit(ss.fit(model, frame[:200]), frame[200:], update=True)
        np.testing.assert_allclose(compute_joint(updated_model), compute_joint(ss.fit(model, frame)), atol=1e-5)
        assert updated_model.fit_info.log_likelihood == pytest.approx(
            compute_total_log_likelihood(updated_model, frame[200:])
        )
    with pytest.raises(ss.Unsupported, match="Fit all rows together"):
        ss.fit(ss.fit(TRUE_MODEL, sample_frame(TRUE_MODEL, 20), given=["A"]), sample_frame(TRUE_MODEL, 20), update=True)


def test_fit_learns_dependence_through_hidden_variable():
    star_model = ss.MarkovNetwork([ss.Factor(["H", index], [[5, 1], [1, 5]]) for index in range(4)])
    frame = sample_frame(star_model, 3000).drop(columns="H")
    fitted_model = ss.fit(star_model.graph, frame, states={"H": [0, 1]}, restarts=2)
    assert fitted_model.fit_info.log_likelihood > compute_total_log_likelihood(star_model, frame)


@pytest.mark.parametrize("method", ["likelihood", "pseudo-likelihood"])
def test_fit_reports_row_that_violates_hard_constraint(method):
    model = ss.LogLinear([ss.Feature.indicator(["A", "B"], [1, 1], np.inf), ss.Feature(["A"], [0, 1])], {"B": [0, 1]})
    frame = pd.DataFrame({"A": [0, 1, 1, 0], "B": [1, 0, 1, 0]})
    with pytest.raises(ss.ImpossibleEvidence, match="Row 2"):
        ss.fit(model, frame, method=method)
    assert ss.fit(model, frame.drop(2), method=method).weights[0] == np.inf
