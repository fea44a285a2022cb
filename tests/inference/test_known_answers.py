"""Published answers, and numerically difficult inputs, on every backend that accepts them."""

import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx  # noqa: PT013

import sepset as ss
from tests.support.models import (
    COMPILED_BACKENDS,
    EXACT_BACKENDS,
    build_conflicting_evidence_scenario,
    build_copy_model,
    build_long_chain,
    build_random_grid,
)

parametrize_exact_backends = pytest.mark.parametrize("backend", [None, *EXACT_BACKENDS])
parametrize_compiled_backends = pytest.mark.parametrize("backend", [None, *COMPILED_BACKENDS])


@parametrize_exact_backends
def test_student_network_matches_published_values(backend):
    inference = ss.infer(ss.examples.student(), backend)
    evidence = {"L": "l0", "S": "s1"}
    assert math.exp(inference.log_evidence(evidence)) == approx(0.0771462, abs=1e-7)
    assert inference.marginals(evidence)["I"]["i1"] == approx(0.72261758, abs=1e-8)
    mpe = inference.mpe()
    assert mpe == {"D": "d1", "I": "i0", "G": "g3", "S": "s0", "L": "l0"}
    assert math.exp(mpe.log_score) == approx(0.184338, abs=1e-6)


@parametrize_exact_backends
def test_misconception_network_matches_published_values(backend):
    inference = ss.infer(ss.examples.misconception(), backend)
    assert math.exp(inference.log_partition()) == approx(7_201_840)
    assert math.exp(inference.log_partition({"A": 1, "B": 1, "C": 0, "D": 1})) == approx(100_000)
    mpe = inference.mpe()
    assert mpe.to_array().tolist() == [0, 1, 1, 0]
    assert mpe.log_score == approx(15.424948, abs=1e-6)
    assert math.exp(inference.log_evidence(mpe)) == approx(0.694267, abs=1e-6)


@parametrize_exact_backends
def test_voting_network_matches_published_values(backend):
    inference = ss.infer(ss.examples.voting(), backend)
    assert math.exp(inference.log_partition()) == approx(11_327)
    assert inference.marginals()["A"][1] == approx(0.92045555, abs=1e-8)


@parametrize_exact_backends
def test_sprinkler_and_asia_networks_match_published_values(backend):
    sprinkler_marginals = ss.infer(ss.examples.sprinkler(), backend).marginals({"Wet": "yes"})
    assert (sprinkler_marginals["Sprinkler"]["yes"], sprinkler_marginals["Rain"]["yes"]) == approx(
        (0.2781 / 0.6471, 0.4581 / 0.6471)
    )
    assert ss.infer(ss.examples.asia(), backend).marginals()["dysp"]["yes"] == approx(0.4359706)


@parametrize_compiled_backends
def test_queries_survive_intermediate_underflow(backend):
    model, evidence = build_conflicting_evidence_scenario()
    inference = ss.infer(model, backend)
    assert_allclose(inference.marginals(evidence)["class"].values, [0.3, 0.7])
    assert_allclose(inference.joint(["class"], evidence).values, [0.3, 0.7])
    assert inference.log_evidence(evidence) == approx(-1203.972804, abs=1e-6)
    assert inference.mpe(evidence)["class"] == inference.marginal_map(["class"], evidence)["class"] == 1
    assert inference.sample(2000, evidence, seed=0)["class"].astype(int).mean() == approx(0.7, abs=0.04)
    frame = pd.DataFrame([evidence, {0: 0}, evidence] * 3)
    assert_allclose(inference.predict_proba(frame, "class")[1], [0.7, 0.07 / 0.34, 0.7] * 3)
    assert_allclose(inference.log_likelihood(frame), [-1203.972804, math.log(0.34), -1203.972804] * 3)
    assert inference.expected_counts(frame)[0].values[1] == approx(3 * (1.4 + 0.07 / 0.34))


@parametrize_compiled_backends
def test_queries_handle_partition_function_beyond_float_range(backend):
    inference = ss.infer(build_long_chain(), backend)
    assert_allclose(inference.marginals().flat, 0.5)
    assert inference.log_partition() == approx(1098.206824, abs=1e-6)
    assert inference.mpe().log_score == approx(999 * math.log(2))
    draws = inference.sample(100, seed=0).to_numpy(int)
    assert (draws[:, 1:] == draws[:, :-1]).mean() == approx(2 / 3, abs=0.01)
    frame = pd.DataFrame({0: [0, 1, None, 0], 1: [0, 0, 1, None]})
    assert_allclose(np.exp(inference.log_likelihood(frame)), [1 / 3, 1 / 6, 1 / 2, 1 / 2])
    assert_allclose(inference.predict_proba(frame, 1)[0], [2 / 3, 1 / 3, 1 / 2, 2 / 3])


@parametrize_exact_backends
def test_posterior_queries_reject_impossible_evidence(backend):
    inference = ss.infer(build_copy_model(), backend)
    evidence = {"A": 0, "B": 1}
    for query in (
        ss.queries.Marginals(evidence, ["C"]),
        ss.queries.Joint(["C"], evidence),
        ss.queries.MPE(evidence),
        ss.queries.Top(2, evidence),
        ss.queries.MarginalMAP(["C"], evidence),
        ss.queries.Sample(1, evidence),
        ss.queries.ExpectedCounts(evidence),
        ss.queries.Predict(pd.DataFrame([evidence]), "C"),
    ):
        with pytest.raises(ss.ImpossibleEvidence):
            inference.run(query)
    assert inference.log_evidence(evidence) == inference.log_likelihood(pd.DataFrame([evidence])).item() == -math.inf


@parametrize_exact_backends
def test_repeated_factor_counts_twice(backend):
    inference = ss.infer(ss.MarkovNetwork([ss.Factor(["A", "B"], [[3, 1], [1, 1]])] * 2), backend)
    assert (math.exp(inference.log_partition()), inference.marginals()["A"][0]) == approx((12, 5 / 6))


@parametrize_exact_backends
def test_disconnected_components_multiply(backend):
    model = ss.MarkovNetwork([ss.Factor(pair, [[1, 2], [3, 4]]) for pair in (["A", "B"], ["C", "D"])])
    inference = ss.infer(model, backend)
    assert (math.exp(inference.log_partition()), inference.marginals()["A"][0]) == approx((100, 0.3))


@parametrize_exact_backends
def test_queries_handle_constant_factors_and_isolated_variables(backend):
    inference = ss.infer(ss.MarkovNetwork([ss.Factor([], 5)], states={"A": ["x", "y", "z"]}), backend)
    assert math.exp(inference.log_partition()) == approx(15)
    assert_allclose(inference.marginals().flat, 1 / 3)
    assert len(inference.top(10)) == 3


@parametrize_exact_backends
def test_marginal_map_differs_from_mpe(backend):
    inference = ss.infer(ss.MarkovNetwork([ss.Factor(["A", "B"], [[4, 0], [3, 3]])]), backend)
    assert inference.mpe() == {"A": 0, "B": 0}
    assert inference.marginal_map(["A"]) == {"A": 1}
    assert inference.marginal_map(["A"]).log_score == approx(math.log(6))


def nest_values(values, depth):
    """Wrap `values` in `depth` single-element lists."""
    return values if depth == 0 else [nest_values(values, depth - 1)]


@parametrize_exact_backends
@pytest.mark.parametrize("table", [[0.3, 0.7], [[0.3, 0.7]], nest_values([0.3, 0.7], 70), {("only",) * 70: [0.3, 0.7]}])
def test_queries_handle_more_parents_than_numpy_axes(backend, table):
    parents = [ss.CPT(parent, ["only"], [1]) for parent in range(70)]
    model = ss.BayesianNetwork([*parents, ss.CPT("X", [0, 1], table, range(70))])
    inference = ss.infer(model, backend)
    assert_allclose(inference.marginals()["X"].values, [0.3, 0.7])
    assert inference.joint(model.variables)[("only",) * 70 + (1,)] == approx(0.7)
    assert_allclose(inference.expected_counts()[-1].values, model.factors[-1].values)


def test_marginals_report_memory_estimate_for_high_treewidth():
    with pytest.raises(ss.TooCostly, match=r"(?s)junction-tree: .*\d [TP]B.*memory_limit"):
        ss.infer(build_random_grid(40)).marginals()


@parametrize_exact_backends
def test_queries_handle_large_energies(backend):
    inference = ss.infer(ss.MarkovNetwork([ss.Factor.from_energy(["A"], [5000, 5001])]), backend)
    assert inference.marginals()["A"][0] == approx(0.73105858, abs=1e-8)
    assert inference.log_partition() == approx(-4999.686738, abs=1e-6)


@parametrize_exact_backends
def test_queries_distinguish_tiny_probability_from_zero(backend):
    inference = ss.infer(ss.MarkovNetwork([ss.Factor.from_energy(["A"], [0, 20_000, math.inf])]), backend)
    assert inference.log_evidence({"A": 1}) == approx(-20_000)
    assert_array_equal(inference.marginals({"A": ss.OneOf([1, 2])}).flat, [0, 1, 0])
    assert inference.log_evidence({"A": 2}) == -math.inf


@parametrize_exact_backends
def test_evidence_is_matched_by_label_not_index(backend):
    inference = ss.infer(ss.BayesianNetwork([ss.CPT("X", [1, 2], [0.25, 0.75])]), backend)
    assert_array_equal(inference.marginals({"X": 1})["X"].values, [1, 0])


@parametrize_exact_backends
def test_uniform_likelihood_leaves_marginals_unchanged(backend):
    inference = ss.infer(ss.BayesianNetwork([ss.CPT("X", [0, 1], [0.9, 0.1])]), backend)
    assert_allclose(inference.marginals({"X": ss.Likelihood([0.5, 0.5])}).flat, [0.9, 0.1])
    assert math.exp(inference.log_evidence({"X": ss.Likelihood([0.5, 0.5])})) == approx(0.5)


@parametrize_exact_backends
def test_inference_remains_usable_after_evidence_error(backend):
    inference = ss.infer(ss.examples.student(), backend)
    expected = inference.marginals({"G": "g1"})
    with pytest.raises(ss.EvidenceError, match=r"'g11' is not a state of 'G'. .*'g1', 'g2', 'g3'. Did you mean 'g1'"):
        inference.marginals({"D": "d0", "G": "g11"})
    assert inference.marginals({"G": "g1"}) == expected


@parametrize_exact_backends
def test_sample_is_conditioned_on_evidence(backend):
    frame = ss.infer(build_copy_model(), backend).sample(20_000, {"C": 1}, seed=0).astype(int)
    assert frame["A"].mean() == approx(8 / 9, abs=0.009)
    assert frame["A"].equals(frame["B"])
    assert (frame["C"] == 1).all()


@parametrize_exact_backends
def test_predict_proba_handles_missing_values_per_row(backend):
    frame = pd.DataFrame({"B": [None, None], "C": [1, None]})
    assert_allclose(ss.infer(build_copy_model(), backend).predict_proba(frame, "A")[1], [8 / 9, 0.5])


@parametrize_compiled_backends
def test_marginals_keep_precision_under_large_total_energy(backend):
    """Every assignment of the chain has an energy of about 1e11, which no single table shows."""
    conflicting_factors = []
    for variable in range(1000):
        conflicting_factors += [ss.Factor.from_energy([variable], energies) for energies in ([0, 1e8], [1e8, 0])]
    model = ss.MarkovNetwork([*build_long_chain().factors, *conflicting_factors])
    assert_allclose(ss.infer(model, backend).marginals({0: 0})[1].values, [2 / 3, 1 / 3], rtol=1e-7)
