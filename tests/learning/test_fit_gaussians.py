"""Fitting continuous variables and plates."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import sepset as ss
from benchmarks.workloads import generate_hmm
from sepset.testing.scenarios import build_random_hybrid_network
from tests.support.models import compute_total_log_likelihood, sample_frame


def flatten_tables(model):
    return np.concatenate(model.tables, None)


def perturb_model(model, rng, noise_sd):
    conditionals = []
    for conditional, table in zip(model.declarations, model.tables, strict=True):
        perturbed_table = table * np.exp(rng.normal(0, noise_sd, table.shape))
        if conditional.states:
            conditionals.append(
                ss.CPT(
                    conditional.variable,
                    conditional.states,
                    perturbed_table / perturbed_table.sum(axis=1, keepdims=True),
                    conditional.parents,
                )
            )
        else:
            conditionals.append(
                ss.Gaussian(
                    conditional.variable,
                    conditional.parents,
                    intercept=perturbed_table[:, 0],
                    sd=perturbed_table[:, 1],
                    weights=perturbed_table.T[2:],
                )
            )
    return ss.BayesianNetwork(conditionals)


def test_fit_matches_weighted_least_squares_in_each_cell():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 3)), columns=list("xyz")).assign(s=rng.choice(["u", "v"], 300))
    frame.z += frame.x * np.where(frame.s == "u", 2, -1)
    weights = rng.random(300)
    fitted_model = ss.fit([("x", "z"), ("s", "z"), ("y", "z")], frame, weights=weights)
    conditional = fitted_model.conditionals["z"]
    for state_index, label in enumerate("uv"):
        group_frame = frame[frame.s == label].assign(one=1)
        sqrt_weights = np.sqrt(weights[frame.s == label])
        coefficients, residual_sums, *_ = np.linalg.lstsq(
            group_frame[["one", "x", "y"]] * sqrt_weights[:, None], group_frame.z * sqrt_weights
        )
        actual = [
            conditional.intercept[state_index],
            conditional.weights[0][state_index],
            conditional.weights[1][state_index],
            conditional.sd[state_index],
        ]
        np.testing.assert_allclose(actual, [*coefficients, np.sqrt(residual_sums[0] / (sqrt_weights @ sqrt_weights))])
    assert fitted_model.fit_info.log_likelihood == pytest.approx(
        compute_total_log_likelihood(fitted_model, frame, weights)
    )


def test_fit_preserves_precision_far_from_zero():
    rng = np.random.default_rng(0)
    send_times = 1.8e9 + rng.uniform(0, 3e7, 2000)
    frame = pd.DataFrame({"sent": send_times, "received": send_times + rng.normal(0.2, 0.01, 2000)})
    conditional = ss.fit([("sent", "received")], frame).conditionals["received"]
    assert (conditional.weights[0], conditional.sd) == (pytest.approx(1, abs=1e-9), pytest.approx(0.01, rel=0.05))


def test_fit_gives_defaults_to_unidentifiable_parameters():
    frame = pd.DataFrame({"s": pd.Categorical(list("aaaaab"), list("abc")), "x": [0.5, 1, 2, 3, 4, 9]})
    frame = frame.assign(twin=frame.x, flat=0.5, y=2 * frame.x + [0.1, -0.1, 0, 0.1, -0.1, 0])
    fitted_model = ss.fit([("s", "y"), ("x", "y"), ("twin", "y"), ("flat", "y"), ("x", "twin")], frame, prior=0)
    conditional = fitted_model.conditionals["y"]
    assert conditional.sd[0] < 0.1
    assert conditional.sd[1:] == pytest.approx(frame.y.std(ddof=0))
    assert conditional.intercept[2] == pytest.approx(frame.y.mean())
    assert fitted_model.conditionals["twin"].sd < 1e-9
    assert ss.infer(fitted_model).predict(frame, "y").to_numpy() == pytest.approx(frame.y, abs=0.15)


@pytest.mark.parametrize("seed", range(6))
def test_em_reaches_local_maximum_of_likelihood(seed):
    model = build_random_hybrid_network(seed, discrete_count=seed % 3, continuous_count=4)
    frame = sample_frame(model, 600, 0.25, seed)
    rng = np.random.default_rng(seed)
    weights = rng.uniform(0.5, 2, 600)
    fitted_model = ss.fit(model, frame, prior=0, weights=weights, tolerance=1e-13)
    max_log_likelihood = compute_total_log_likelihood(fitted_model, frame, weights)
    assert fitted_model.fit_info.log_likelihood == pytest.approx(max_log_likelihood)
    assert np.all(np.diff(fitted_model.fit_info.objectives) >= 0)
    assert all(
        compute_total_log_likelihood(perturb_model(fitted_model, rng, 1e-4), frame, weights) < max_log_likelihood
        for _ in range(6)
    )


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_fit_recovers_hybrid_network(missing_fraction):
    model = ss.BayesianNetwork(
        [
            ss.CPT("s", [0, 1], [0.3, 0.7]),
            ss.Gaussian("x", ["s"], intercept=[1, -1], sd=[1, 0.5]),
            ss.Gaussian("y", ["s", "x"], intercept=[0, 2], weights=[[2, -1]], sd=[0.3, 0.6]),
        ]
    )
    fitted_model = ss.fit(model.graph, sample_frame(model, 20_000, missing_fraction))
    np.testing.assert_allclose(flatten_tables(fitted_model), flatten_tables(model), atol=0.04)


def test_fit_update_equals_fit_to_all_rows():
    model = build_random_hybrid_network(1)
    frame = sample_frame(model, 3000)
    fitted_model = ss.fit(ss.fit(ss.fit(model, frame[:1]), frame[1:2000], update=True), frame[2000:], update=True)
    np.testing.assert_allclose(flatten_tables(fitted_model), flatten_tables(ss.fit(model, frame)), atol=1e-9)


def test_em_recovers_mixture_means():
    means = np.array([[0, 5, 10, 15, 20], [0, 30, -30, 10, 50.0]])
    conditionals = [ss.Gaussian(name, ["k"], intercept=row) for name, row in zip("xy", means, strict=True)]
    frame = sample_frame(ss.BayesianNetwork([ss.CPT("k", range(5), [0.2] * 5), *conditionals]), 1500).drop(columns="k")
    fitted_model = ss.fit([("k", "x"), ("k", "y")], frame, states={"k": range(5)})
    fitted_means = np.array([fitted_model.conditionals[name].intercept for name in "xy"])
    np.testing.assert_allclose(fitted_means[:, fitted_means[0].argsort()], means, atol=0.25)


def test_em_recovers_many_clusters():
    rng = np.random.default_rng(2)
    means = rng.normal(0, 1.5, (12, 20))
    frame = pd.DataFrame(means[rng.choice(12, 1500, p=rng.dirichlet([8] * 12))] + rng.normal(size=(1500, 20)))
    fitted_model = ss.fit([("k", name) for name in frame], frame, states={"k": range(12)})
    fitted_means = np.transpose([fitted_model.conditionals[name].intercept for name in frame])
    assert np.abs(fitted_means - means[:, None]).max(axis=2).min(axis=1).max() < 0.6


def test_em_converges_quickly_on_overlapping_clusters():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(1.5 * rng.integers(3, size=5000))})
    fit_mixture = partial(ss.fit, [("k", "x")], frame, states={"k": range(3)}, restarts=0)
    info = fit_mixture().fit_info
    assert info.iterations < 100
    assert np.all(np.diff(info.objectives) >= 0)
    assert info.objectives[-1] == pytest.approx(fit_mixture(tolerance=1e-14).fit_info.objectives[-1], abs=0.01)


def build_mixture_network():
    """Return a network with two latent variables, their observed parent and child, and an unrelated Gaussian."""
    return ss.BayesianNetwork(
        [
            ss.CPT("g", [0, 1], [0.4, 0.6]),
            ss.CPT("k", range(3), [[0.5, 0.5, 0], [0.1, 0.3, 0.6]], ["g"]),
            ss.CPT("j", [0, 1], [0.3, 0.7]),
            ss.CPT("label", [0, 1], [[0.9, 0.1], [0.2, 0.8]], ["j"]),
            ss.Gaussian("u", ["g"], intercept=[1e6, 1e6 + 1]),
            ss.Gaussian("x", ["k"], intercept=[0, 3, 6], sd=[1, 0.5, 2]),
            ss.Gaussian("y", ["j", "x", "u", "k"], intercept=[[0, 2, 4], [9, 7, 5]], weights=[0.5, 1.0]),
        ]
    )


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_mixture_plan_agrees_with_gaussian_plan(missing_fraction, monkeypatch):
    frame = sample_frame(build_mixture_network(), 603).drop(columns=["k", "j"])
    weights = np.linspace(0.5, 2, 603)
    frame[["label", "y"]] = sample_frame(build_mixture_network(), 603, missing_fraction)[["label", "y"]]
    fit_mixture = partial(ss.fit, build_mixture_network(), frame, weights=weights, restarts=0, tolerance=1e-13)
    with monkeypatch.context() as patch:
        patch.setattr("sepset.learning.expectation.hybrid_plans.GaussianPlan", None)
        fitted_model = fit_mixture()
    monkeypatch.setattr("sepset.learning.expectation.mixtures._MAX_FACTORS", 0)
    assert fitted_model.fit_info.log_likelihood == pytest.approx(
        compute_total_log_likelihood(fitted_model, frame, weights)
    )
    assert fitted_model.fit_info.objectives[-1] == pytest.approx(fit_mixture().fit_info.objectives[-1], abs=1e-4)
    assert np.all(np.diff(fitted_model.fit_info.objectives) >= 0)


def test_mixture_fit_is_independent_of_thread_count(monkeypatch):
    monkeypatch.setattr("sepset.learning.expectation.sharded_plans._MAX_VALUES_PER_SHARD", 700)
    frame = sample_frame(build_mixture_network(), 603).drop(columns=["k", "j"])
    np.testing.assert_array_equal(
        *(
            flatten_tables(ss.fit(build_mixture_network(), frame, restarts=1, threads=thread_count))
            for thread_count in (1, 3)
        )
    )


def test_mixture_fit_reports_impossible_row():
    conditionals = [ss.CPT("k", [0, 1], [0.5, 0.5]), ss.CPT("c", [0, 1], [[1, 0], [1, 0]], ["k"])]
    model = ss.BayesianNetwork([*conditionals, ss.Gaussian("x", ["k"], intercept=[0, 3])])
    frame = pd.DataFrame({"x": np.arange(40) / 7, "c": (np.arange(40) == 27) * 1})
    with pytest.raises(ss.ImpossibleEvidence, match="Row 27"):
        ss.fit(model, frame, fixed=["c"])


def test_em_recovers_covariance_of_factor_model():
    conditionals = [
        ss.Gaussian(index, ["f"], intercept=index, weights=[weight], sd=0.5)
        for index, weight in enumerate([1, -2, 0.5, 1.0])
    ]
    model = ss.BayesianNetwork([ss.Gaussian("f"), *conditionals])
    fitted_model = ss.fit(model.graph, sample_frame(model, 3000).drop(columns="f"), continuous=["f"], restarts=1)
    np.testing.assert_allclose(*(ss.infer(network).joint(range(4)).cov for network in (fitted_model, model)), rtol=0.1)


def test_fit_pools_counts_of_plate_members():
    toss_cpt = ss.CPT("Toss", ["H", "T"], [[0.5, 0.5], [0.5, 0.5]], ["Coin"])
    model = ss.BayesianNetwork([ss.Plate("c", 2, [ss.CPT("Coin", [0, 1], [0.5, 0.5]), ss.Plate("i", 3, [toss_cpt])])])
    evidence = {"Coin": [0, 1], "Toss": [["H", "H", "T"], ["T", None, "T"]]}
    fitted_model = ss.fit(model, evidence)
    np.testing.assert_allclose(fitted_model.tables[1], [[3 / 5, 2 / 5], [1 / 4, 3 / 4]])
    assert isinstance(fitted_model.declarations[0], ss.Plate)
    with pytest.raises(ss.EvidenceError, match="no OneOf"):
        ss.fit(model, {"Coin[0]": ss.OneOf([0])})


TRUE_HMM_TABLES = [0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]], [[0.8, 0.15, 0.05], [0.1, 0.2, 0.7]]
INITIAL_HMM_TABLES = [0.5, 0.5], [[0.7, 0.3], [0.3, 0.7]], [[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]]


def test_em_recovers_hmm_from_one_sequence():
    model = generate_hmm(*TRUE_HMM_TABLES, 20_000)
    symbols = model.by_index(ss.infer(model).sample(1, seed=0), "Symbol")[0].astype(float)
    symbols[::7] = np.nan
    fitted_model = ss.fit(generate_hmm(*INITIAL_HMM_TABLES, 20_000), {"Symbol": symbols}, restarts=1)
    np.testing.assert_allclose(flatten_tables(fitted_model)[2:], flatten_tables(model)[2:], atol=0.03)
    assert fitted_model.fit_info.log_likelihood == pytest.approx(
        ss.infer(fitted_model).log_evidence({"Symbol": symbols})
    )
    assert fitted_model.fit_info.hidden == ("State",)


@pytest.mark.parametrize("in_log_space", [False, True])
def test_forward_backward_plan_agrees_with_elimination(in_log_space, monkeypatch):
    frame = sample_frame(generate_hmm(*TRUE_HMM_TABLES, 100), 8, 0.1)
    weights = np.arange(8) / 3
    frame = frame.drop(columns=[f"State[{index}]" for index in range(100) if index % 30 != 29])
    monkeypatch.setattr("sepset.exact.forward_backward.MIN_LINEAR_TRANSITION", 2 * in_log_space)
    fitted_models = []
    for min_transitions in (1, 10**6):
        monkeypatch.setattr("sepset.learning.expectation.hmm._MIN_TRANSITIONS", min_transitions)
        fitted_models.append(
            ss.fit(generate_hmm(*INITIAL_HMM_TABLES, 100), frame, weights=weights, restarts=0, tolerance=1e-14)
        )
    np.testing.assert_allclose(flatten_tables(fitted_models[0]), flatten_tables(fitted_models[1]), atol=1e-6)
    assert fitted_models[0].fit_info.log_likelihood == pytest.approx(
        compute_total_log_likelihood(fitted_models[0], frame, weights)
    )


def test_em_recovers_hmm_with_gaussian_emissions():
    def build_model(self_transition, means, sd):
        transition_cpt = ss.CPT(
            "s", [0, 1], [[self_transition, 1 - self_transition], [1 - self_transition, self_transition]], ["s[t-1]"]
        )
        declarations = [transition_cpt, ss.Gaussian("x", ["s"], intercept=means, sd=sd)]
        return ss.BayesianNetwork([ss.Plate("t", 5000, declarations, first=[ss.CPT("s", [0, 1], [0.5, 0.5])])])

    true_model = build_model(0.95, [-1, 2], [1, 0.5])
    fitted_model = ss.fit(
        build_model(0.5, [0, 1], 1),
        {"x": true_model.by_index(ss.infer(true_model).sample(1, seed=0), "x")[0]},
        restarts=1,
    )
    np.testing.assert_allclose(flatten_tables(fitted_model)[2:], flatten_tables(true_model)[2:], atol=0.05)


def test_em_recovers_linear_dynamical_system():
    def build_model(weight, process_sd, observation_sd):
        declarations = [
            ss.Gaussian("x", ["x[t-1]"], weights=[weight], sd=process_sd),
            ss.Gaussian("y", ["x"], weights=[1], sd=observation_sd),
        ]
        return ss.BayesianNetwork([ss.Plate("t", 4000, declarations, first=[ss.Gaussian("x")])])

    true_model = build_model(0.9, 0.5, 0.3)
    evidence = {"y": true_model.by_index(ss.infer(true_model).sample(1, seed=0), "y")[0]}
    fitted_model = ss.fit(build_model(0.2, 1.0, 0.3), evidence, fixed=["y", "x[0]"], restarts=0)
    np.testing.assert_allclose(flatten_tables(fitted_model), flatten_tables(true_model), atol=0.03)
    assert fitted_model.fit_info.log_likelihood == pytest.approx(ss.infer(fitted_model).log_evidence(evidence))


def test_em_ties_noisy_or_in_plate():
    def build_model(strength, leak):
        declarations = [ss.CPT("c", [0, 1], [0.5, 0.5]), ss.NoisyOr("e", [0, 1], ["c"], [strength], leak)]
        return ss.BayesianNetwork([ss.Plate("i", 50, declarations)])

    fitted_model = ss.fit(build_model(0.5, 0.5), sample_frame(build_model(0.7, 0.1), 200))
    np.testing.assert_allclose(flatten_tables(fitted_model), flatten_tables(build_model(0.7, 0.1)), atol=0.02)


def test_fit_rejects_mixture_with_too_many_components():
    declarations = [ss.CPT("s", [0, 1], [0.5, 0.5]), ss.Gaussian("y", ["s", "mean"], weights=[1], sd=[1, 9])]
    model = ss.BayesianNetwork([ss.Gaussian("mean"), ss.Plate("i", 100, declarations)])
    with pytest.raises(ss.TooCostly, match="mixture of about 1e30 components"):
        ss.fit(model, {"y": np.linspace(0, 1, 100)})


def test_em_avoids_collapse_of_rare_cell():
    for seed in range(10, 30):
        rng = np.random.default_rng(seed)
        parent_labels = rng.choice(list("abc"), 200, p=[0.48, 0.48, 0.04])
        x = rng.normal(size=200)
        frame = pd.DataFrame({"s": parent_labels, "x": x, "y": x + rng.normal(size=200)}).mask(
            rng.random((200, 3)) < 0.25
        )
        assert ss.fit([("s", "y"), ("x", "y")], frame).conditionals["y"].sd.min() > 0.03


@pytest.mark.parametrize("seed", [25, 41, 45, 51, 70, 82, 98])
def test_em_handles_fewer_complete_rows_than_weights(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(8, 4)), columns=list("abcy")).mask(rng.random((8, 4)) < 0.15)
    fitted_model = ss.fit([(name, "y") for name in "abc"], frame)
    assert fitted_model.fit_info.log_likelihood == pytest.approx(compute_total_log_likelihood(fitted_model, frame))


def test_fit_gives_column_sd_to_cell_with_one_row():
    frame = pd.DataFrame({"s": list("aaabaa"), "y": [0.1, 0.2, 0.3, 0.5, 100.5, -100.5]})
    edges = [("s", "y")]
    for fitted_model in (
        ss.fit(ss.fit(edges, frame[:4]), frame[4:], update=True),
        ss.fit(edges, frame, weights=[1.6] * 6),
    ):
        assert fitted_model.conditionals["y"].sd[1] == pytest.approx(frame.y.std(ddof=0))
