"""Fitting Bayesian networks of CPTs, noisy-OR and noisy-MAX conditionals."""

import copy
import math
import pickle

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import sepset as ss
from sepset.learning.expectation import plan_selection
from sepset.testing import random_model
from tests.support.models import compute_total_log_likelihood, sample_frame

STUDENT = ss.examples.student()
INCOMPLETE_FRAME = pd.DataFrame(
    [(0, 0)] * 40 + [(1, 0)] * 10 + [(0, 1)] * 2 + [(1, 1)] * 8 + [(None, 1)] * 40, columns=["A", "B"]
)


def flatten_tables(model):
    return np.concatenate(model.tables, None)


def compute_reference_em_step(model, frame, weights, prior):
    counts = ss.infer(model, "enumeration").expected_counts(frame, weights)
    tables = [factor.values + prior for factor in counts]
    return np.concatenate([table / table.sum(axis=-1, keepdims=True) for table in tables], None)


@pytest.mark.parametrize("prior", [0, 0.5, 1.0])
@pytest.mark.parametrize("row_count", [3, 1001, 9000])
def test_fit_adds_prior_to_counts(prior, row_count):
    frame = sample_frame(STUDENT, row_count)
    fitted_model = ss.fit(STUDENT, frame, prior)
    counts = frame.value_counts(["I", "D", "G"]).reindex(pd.MultiIndex.from_product(map(STUDENT.states.get, "IDG")))
    smoothed_counts = counts.fillna(0).to_numpy(float).reshape(4, 3) + prior
    smoothed_counts[~smoothed_counts.any(axis=1)] = 1
    np.testing.assert_allclose(
        fitted_model.tables[2], smoothed_counts / smoothed_counts.sum(axis=1, keepdims=True), rtol=1e-14
    )
    assert (fitted_model.fit_info.method, fitted_model.fit_info.rows, fitted_model.fit_info.iterations) == (
        "counting",
        row_count,
        0,
    )
    assert fitted_model.fit_info.log_likelihood == pytest.approx(compute_total_log_likelihood(fitted_model, frame))


def test_fit_accepts_every_graph_representation():
    frame = sample_frame(STUDENT, 300).assign(note="ignored")
    graph = STUDENT.graph
    expected = ss.infer(ss.fit(STUDENT, frame)).joint(STUDENT.variables).values
    for structure in (graph, list(graph.edges), graph.edges, ss.Structure(graph)):
        np.testing.assert_allclose(ss.infer(ss.fit(structure, frame)).joint(STUDENT.variables).values, expected)
    assert ss.fit(nx.empty_graph("DI", nx.DiGraph), frame).graph.number_of_edges() == 0


def test_fit_uses_rows_with_missing_values():
    fitted_model = ss.fit([("A", "B")], INCOMPLETE_FRAME, prior=0)
    np.testing.assert_allclose(flatten_tables(fitted_model), [0.5, 0.5, 0.8, 0.2, 0.2, 0.8], atol=1e-6)
    assert (fitted_model.fit_info.method, fitted_model.fit_info.rows) == ("EM", 100)


@pytest.mark.parametrize("plan_type", ["per-row", "per-row, uncached", "batched"])
@pytest.mark.parametrize("seed", range(4))
def test_em_converges_to_fixed_point_of_enumeration(seed, plan_type, monkeypatch):
    monkeypatch.setattr(plan_selection, "_MIN_BATCHED_ROWS", 1 if plan_type == "batched" else math.inf)
    monkeypatch.setattr(plan_selection, "OPERATIONS_PER_MISSING_VALUE", 1e9)
    monkeypatch.setattr("sepset.learning.expectation.sharded_plans._MAX_VALUES_PER_SHARD", 120)
    model = random_model(seed, directed=True, zeros=0.2 * (seed % 2))
    prior = [1, 0.1][seed // 2]
    frame = sample_frame(model, 50, 0.3, seed)
    weights = np.random.default_rng(seed).integers(0, 4, 50) / 2
    memory_limit = 5e4 if "uncached" in plan_type else None
    fitted_model = ss.fit(model, frame, prior, weights=weights, tolerance=1e-14, memory_limit=memory_limit)
    np.testing.assert_allclose(
        flatten_tables(fitted_model), compute_reference_em_step(fitted_model, frame, weights, prior), atol=1e-6
    )
    assert fitted_model.fit_info.log_likelihood == pytest.approx(
        compute_total_log_likelihood(fitted_model, frame, weights)
    )
    assert np.all(np.diff(fitted_model.fit_info.objectives) >= 0)


def test_em_starts_from_model_parameters():
    frame = sample_frame(STUDENT, 500, 0.3)
    with pytest.warns(UserWarning, match="not converged in 1 iterations"):
        fitted_model = ss.fit(STUDENT, frame, iterations=1)
    np.testing.assert_allclose(flatten_tables(fitted_model), compute_reference_em_step(STUDENT, frame, None, 1))
    assert fitted_model.fit_info.log_likelihoods[0] == pytest.approx(compute_total_log_likelihood(STUDENT, frame))
    assert "not converged" in repr(fitted_model.fit_info)


def test_fit_raises_on_nonconvergence(monkeypatch):
    monkeypatch.setattr("sepset.learning.optimize.convergence.DEFAULT_MAX_ITERATIONS", 2)
    with pytest.raises(ss.NotConverged) as error_info:
        ss.fit(STUDENT, sample_frame(STUDENT, 500, 0.5))
    assert error_info.value.partial.fit_info.iterations == 2


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_fit_recovers_tables(missing_fraction):
    np.testing.assert_allclose(
        flatten_tables(ss.fit(STUDENT, sample_frame(STUDENT, 50_000, missing_fraction))),
        flatten_tables(STUDENT),
        atol=0.025,
    )


def test_fit_is_unbiased_when_missing_at_random():
    frame = sample_frame(STUDENT, 30_000)
    frame.loc[(frame.L == "l0") & (frame.index % 5 > 0), "G"] = None
    np.testing.assert_allclose(flatten_tables(ss.fit(STUDENT.graph, frame))[:4], flatten_tables(STUDENT)[:4], atol=0.01)
    assert ss.infer(ss.fit(STUDENT.graph, frame)).marginals()["G"].values == pytest.approx(
        [0.362, 0.2884, 0.3496], abs=0.01
    )


def test_fit_counts_when_missing_values_are_barren():
    frame = sample_frame(STUDENT, 400)
    frame.loc[::3, "L"] = None
    frame.loc[::6, "G"] = None
    fitted_model = ss.fit(STUDENT, frame)
    np.testing.assert_allclose(flatten_tables(fitted_model), compute_reference_em_step(fitted_model, frame, None, 1))
    assert fitted_model.fit_info.method == "counting"


def test_em_moves_initial_zeros():
    initial_model = ss.BayesianNetwork([ss.CPT("A", [0, 1], [1, 0]), ss.CPT("B", [0, 1], np.eye(2), ["A"])])
    np.testing.assert_allclose(
        flatten_tables(ss.fit(initial_model, INCOMPLETE_FRAME, prior=0)), [0.5, 0.5, 0.8, 0.2, 0.2, 0.8], atol=1e-5
    )


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_fit_treats_weights_as_repeated_rows(missing_fraction):
    frame = sample_frame(STUDENT, 60, missing_fraction)
    weights = np.arange(60) % 4
    reference_model = ss.fit(STUDENT, frame.loc[frame.index.repeat(weights)])
    np.testing.assert_allclose(
        flatten_tables(ss.fit(STUDENT, frame, weights=weights)), flatten_tables(reference_model), atol=1e-8
    )


def test_fit_update_equals_fit_to_all_rows():
    frame = sample_frame(STUDENT, 900)
    fitted_model = ss.fit(STUDENT, frame[:300])
    for batch in (frame[300:301], frame[301:]):
        fitted_model = ss.fit(pickle.loads(pickle.dumps(copy.deepcopy(fitted_model))), batch, update=True)
    np.testing.assert_allclose(flatten_tables(fitted_model), flatten_tables(ss.fit(STUDENT, frame)))
    assert fitted_model.fit_info.rows == 900
    incomplete_frame = sample_frame(STUDENT, 200, 0.4, seed=1)
    reference_model = ss.fit(STUDENT, pd.concat([frame, incomplete_frame]))
    np.testing.assert_allclose(
        flatten_tables(ss.fit(fitted_model, incomplete_frame, update=True)), flatten_tables(reference_model), atol=1e-5
    )
    assert ss.fit(fitted_model, incomplete_frame).fit_info.rows == 200


def build_latent_class_model():
    tables = np.random.default_rng(0).dirichlet([0.3] * 4, (6, 3))
    children = [ss.CPT(f"x{index}", range(4), table, ["H"]) for index, table in enumerate(tables)]
    return ss.BayesianNetwork([ss.CPT("H", ["a", "b", "c"], [0.5, 0.3, 0.2]), *children])


def test_em_recovers_hidden_variable_from_random_starts():
    model = build_latent_class_model()
    frame = sample_frame(model, 5000).drop(columns="H")
    fitted_model = ss.fit(model.graph, frame, states={"H": range(3)})
    assert np.sort(fitted_model.tables[0][0]) == pytest.approx([0.2, 0.3, 0.5], abs=0.03)
    assert fitted_model.fit_info.log_likelihood > compute_total_log_likelihood(model, frame)
    assert (fitted_model.fit_info.hidden, len(fitted_model.fit_info.starts)) == (("H",), 9)
    single_thread_model = ss.fit(model.graph, frame, states={"H": range(3)}, threads=1)
    assert np.array_equal(flatten_tables(single_thread_model), flatten_tables(fitted_model))
    # A fit that starts from the model does not permute the hidden labels.
    np.testing.assert_allclose(flatten_tables(ss.fit(model, frame)), flatten_tables(model), atol=0.06)


def test_em_restarts_escape_symmetric_start():
    model = build_latent_class_model()
    frame = sample_frame(model, 1000).drop(columns="H")
    uniform_model = ss.BayesianNetwork(
        ss.CPT(cpt.variable, cpt.states, np.full_like(table, 1 / table.shape[1]), cpt.parents)
        for cpt, table in zip(model.declarations, model.tables, strict=True)
    )
    assert (
        ss.fit(uniform_model, frame).fit_info.log_likelihood
        > ss.fit(uniform_model, frame, restarts=0).fit_info.log_likelihood + 100
    )


def test_fit_applies_per_variable_priors_and_fixed_tables():
    frame = sample_frame(STUDENT, 10)
    fitted_model = ss.fit(
        STUDENT, frame, {"D": [1e12, 3e12], "G": 1e12 * STUDENT.tables[2].reshape(2, 2, 3), "I": 0}, fixed="L"
    )
    np.testing.assert_allclose(fitted_model.tables[0], [[0.25, 0.75]])
    np.testing.assert_allclose(fitted_model.tables[1][0], frame.I.value_counts(normalize=True, sort=False))
    np.testing.assert_allclose(fitted_model.tables[2], STUDENT.tables[2])
    assert fitted_model.conditionals["L"] is STUDENT.conditionals["L"]


@pytest.mark.parametrize("first_value", [0, None])
def test_fit_reports_row_that_violates_fixed_table(first_value):
    model = ss.BayesianNetwork([ss.CPT("A", [0, 1], [0.5, 0.5]), ss.Deterministic("B", [0, 1], int, ["A"])])
    frame = pd.DataFrame({"A": [first_value, 1, 1, 0, 1], "B": [0, 1, 1, 1, 1]}, list("vwxyz"))
    with pytest.raises(ss.ImpossibleEvidence, match="Row 'y'"):
        ss.fit(model, frame, fixed=["B"])
    assert ss.fit(model, frame, weights=[1, 1, 1, 0, 1], fixed=["B"]).fit_info.converged


def build_noisy_max_network(strengths, effect, leak):
    causes = [ss.CPT("a", [0, 1], [0.5, 0.5]), ss.CPT("b", ["x", "y", "z"], [0.4, 0.3, 0.3])]
    noisy_or = ss.NoisyOr("or", [0, 1], ["a", "b"], [strengths[0], {"y": strengths[1], "z": strengths[2]}], leak)
    noisy_max = ss.NoisyMax(
        "max", range(3), ["a", "b"], [[[1, 0, 0], effect], {"z": effect[::-1]}], [1 - leak, leak, 0]
    )
    return ss.BayesianNetwork([*causes, noisy_or, noisy_max, ss.NoisyOr("lone", [0, 1], [], [], leak)])


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_em_recovers_compact_conditionals(missing_fraction):
    model = build_noisy_max_network([0.8, 0.3, 0.6], [0.1, 0.3, 0.6], 0.1)
    frame = sample_frame(model, 30_000, missing_fraction)
    fitted_model = ss.fit(build_noisy_max_network([0.5, 1.0, 0.5], [1 / 3] * 3, 0.0), frame, prior=0)
    np.testing.assert_allclose(flatten_tables(fitted_model), flatten_tables(model), atol=0.03)
    assert fitted_model.fit_info.log_likelihood > compute_total_log_likelihood(model, frame)
    assert fitted_model.conditionals["or"].strengths[1].keys() == {"y", "z"}
    assert fitted_model.conditionals["max"].effects[0][0].tolist() == [1, 0, 0]
    assert fitted_model.fit_info.log_likelihood == pytest.approx(compute_total_log_likelihood(fitted_model, frame))


def test_em_fits_noisy_or_without_tabulating_it():
    def build_model(strengths):
        causes = [ss.CPT(index, [0, 1], [0.97, 0.03]) for index in range(70)]
        return ss.BayesianNetwork([*causes, ss.NoisyOr("on", [0, 1], range(70), strengths, 0.05)])

    strengths = np.linspace(0.1, 0.7, 70)
    fitted_model = ss.fit(build_model([0.5] * 70), sample_frame(build_model(strengths), 3000), tolerance=1e-7)
    assert np.abs(fitted_model.conditionals["on"].strengths - strengths).mean() < 0.1


def test_em_handles_missing_values_at_high_treewidth():
    rng = np.random.default_rng(0)
    side_length = 45
    conditionals = []
    for index in range(side_length * side_length):
        parents = []
        if index >= side_length:
            parents.append(index - side_length)
        if index % side_length > 0:
            parents.append(index - 1)
        conditionals.append(ss.CPT(index, [0, 1], rng.dirichlet([2, 2], 2 ** len(parents)), parents))
    model = ss.BayesianNetwork(conditionals)
    frame = sample_frame(model, 4, 0.1)
    fitted_model = ss.fit(model, frame)
    assert fitted_model.fit_info.log_likelihood == pytest.approx(compute_total_log_likelihood(fitted_model, frame))
    with pytest.raises(ss.TooCostly, match="Summing out the missing values"):
        ss.fit(model, frame[[side_length * side_length - 1]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prior": -1}, "prior must be a finite number"),
        ({"prior": {"G": [1, 2]}}, r"prior of 'G' has shape \(2,\)"),
        ({"prior": {"G": np.nan}}, "prior of 'G'"),
        ({"prior": {"Q": 1}}, "'Q' is not a variable"),
        ({"weights": [1, 2]}, "one for each row"),
        ({"weights": np.zeros(5)}, "no rows"),
        ({"weights": [1e200] * 5}, "Scale them"),
        ({"update": True}, "needs a model that ss.fit has returned"),
        ({"l2": 1}, "take prior="),
        ({"method": "pseudo"}, "Did you mean 'pseudo-likelihood'|must be one of"),
        ({"method": "pseudo-likelihood"}, "requires an undirected model"),
        ({"given": list("DIGSL")}, "nothing to fit"),
        ({"states": {"D": [0, 1]}}, "declares its own"),
        ({"restarts": -1}, "restarts must be"),
        ({"iterations": 0}, "iterations must be"),
    ],
)
def test_fit_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ss.SepsetError, match=message):
        ss.fit(STUDENT, sample_frame(STUDENT, 5), **arguments)


def test_em_continues_while_tiny_probability_grows():
    initial_model = ss.BayesianNetwork(
        [ss.CPT("H", [0, 1], [1 - 1e-30, 1e-30]), ss.CPT("X", [0, 1], [[0.6, 0.4], [0.4, 0.6]], ["H"])]
    )
    fitted_model = ss.fit(initial_model, pd.DataFrame({"X": [0, 1] * 50}), prior=0, fixed=["X"], restarts=0)
    np.testing.assert_allclose(fitted_model.conditionals["H"].tabulate([]).ravel(), [0.5, 0.5], atol=1e-4)
