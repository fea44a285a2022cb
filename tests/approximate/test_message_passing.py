"""Loopy belief propagation, mean field and TRW-S."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sepset as ss
from sepset import toolkit
from sepset.testing import random_evidence
from sepset_plugins.loopy_bp.edge_layout import EdgeLayout
from tests.support.models import build_ising_model, build_long_chain, build_spin_glass, build_xor_model


def build_random_tree(seed, energy_sd):
    """Return a tree of factors over two or three variables, some repeated or nested in another, in random order."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 5, 40)
    names = rng.permutation(40).tolist()
    scopes = []
    variable_count = 1
    while variable_count < 38:
        new_variables = list(range(variable_count, variable_count + rng.integers(1, 3)))
        scope = rng.permutation([rng.integers(variable_count), *new_variables])
        variable_count += len(new_variables)
        scopes.append(scope)
        nested_scope = rng.permutation(scope)[: rng.integers(1, 4)]
        if rng.integers(2):
            scopes.append(nested_scope)
    factors = []
    for scope in scopes:
        is_impossible = rng.random(sizes[scope]) < 0.1
        energies = np.where(is_impossible, np.inf, rng.normal(0, energy_sd, sizes[scope]))
        energies.flat[0] = 0
        factors.append(ss.Factor.from_energy([names[variable] for variable in scope], energies))
    return ss.MarkovNetwork([factors[index] for index in rng.permutation(len(factors))])


@pytest.mark.parametrize("energy_sd", [1, 400])
@pytest.mark.parametrize("seed", range(8))
def test_loopy_bp_and_trws_are_exact_on_trees(seed, energy_sd):
    model = build_random_tree(seed, energy_sd)
    reference = ss.infer(model)
    inference = ss.infer(model, "loopy-bp")
    evidence = random_evidence(model, seed, 0.1)
    if reference.log_partition(evidence) == -np.inf:
        evidence = {}
    marginals = inference.marginals(evidence)
    assert marginals.info.exact
    assert_allclose(marginals.flat, reference.marginals(evidence).flat, rtol=1e-8, atol=1e-290)
    assert inference.log_partition(evidence) == pytest.approx(reference.log_partition(evidence), abs=1e-8)
    for mpe in (inference.mpe(evidence), ss.infer(model, "trws").mpe(evidence)):
        assert mpe.log_score == pytest.approx(reference.mpe(evidence).log_score, abs=1e-8)


def test_loopy_bp_log_partition_of_long_chain_does_not_overflow():
    assert ss.infer(build_long_chain(), "loopy-bp").log_partition() == pytest.approx(1098.206824)


def test_loopy_bp_marks_result_on_cyclic_graph_as_inexact():
    assert not ss.infer(build_xor_model(), "loopy-bp").marginals().info.exact
    for options in ({}, {"approximate": True}):
        assert ss.infer(build_xor_model(), **options).marginals()["xor"][1] == 0


def run_reference_bp(model):
    """Return the beliefs and the Bethe log Z from parallel, damped updates on dense tables."""
    edges = model.edges
    tables = np.exp(-model.weights[:, None, None] * model.pair_energy)
    messages = np.ones((len(edges), 2, tables.shape[-1]))
    for _ in range(400):
        beliefs = np.exp(-model.unary_energy)
        np.multiply.at(beliefs, edges, messages)
        cavities = beliefs[edges] / messages
        first_messages = np.einsum("eij,ej->ei", tables, cavities[:, 1])
        second_messages = np.einsum("eij,ei->ej", tables, cavities[:, 0])
        new_messages = np.stack([first_messages, second_messages], 1)
        messages = (messages + new_messages / new_messages.sum(-1, keepdims=True)) / 2
    beliefs /= beliefs.sum(-1, keepdims=True)
    edge_beliefs = tables * cavities[:, 0, :, None] * cavities[:, 1, None, :]
    edge_beliefs /= edge_beliefs.sum((1, 2), keepdims=True)
    degrees = np.bincount(edges.ravel())[:, None]
    edge_terms = edge_beliefs * np.log(tables / edge_beliefs)
    variable_terms = beliefs * ((degrees - 1) * np.log(beliefs) - model.unary_energy)
    return beliefs, edge_terms.sum() + variable_terms.sum()


@pytest.mark.parametrize("is_vectorized", [True, False])
@pytest.mark.parametrize("has_shared_table", [True, False])
def test_loopy_bp_fixed_point_matches_reference_implementation(has_shared_table, is_vectorized, monkeypatch):
    if not is_vectorized:
        monkeypatch.setattr(EdgeLayout, "supports_graph", lambda *_: False)
    rng = np.random.default_rng(0)
    unary_energy = rng.normal(size=(5, 6, 3))
    unary_energy[2, 2, 1] = 500
    pair_energy = rng.normal(0, 0.6, (3, 3) if has_shared_table else (49, 3, 3))
    model = ss.PairwiseMRF.grid(unary_energy, pair_energy)
    expected_beliefs, expected_log_partition = run_reference_bp(model)
    for options in ({}, {"damping": 0.3}):
        inference = ss.infer(model, "loopy-bp", tolerance=1e-10, **options)
        assert_allclose(inference.marginals().flat, expected_beliefs.ravel(), rtol=1e-6)
        assert inference.log_partition() == pytest.approx(expected_log_partition)


@pytest.mark.parametrize("has_shared_table", [True, False])
@pytest.mark.parametrize("energy_sd", [1, 1000])
def test_vectorized_max_product_finds_optimum_of_single_cycle(has_shared_table, energy_sd):
    """At a fixed point on one cycle, the beliefs of max-product have their maxima at the MPE (Weiss, 2000)."""
    rng = np.random.default_rng(0)
    edges = rng.permuted(rng.permutation(30)[[[node - 1, node] for node in range(30)]], axis=1)
    pair_energy = rng.normal(0, energy_sd, (4, 4) if has_shared_table else (30, 4, 4))
    model = ss.PairwiseMRF(rng.normal(0, energy_sd, (30, 4)), edges, pair_energy)
    for evidence in ({}, {3: ss.OneOf([0, 2])}):
        assert ss.infer(model, "loopy-bp").mpe(evidence) == ss.infer(model).mpe(evidence)


@pytest.mark.parametrize("is_vectorized", [True, False])
def test_loopy_bp_start_selects_mode(is_vectorized, monkeypatch):
    if not is_vectorized:
        monkeypatch.setattr(EdgeLayout, "supports_graph", lambda *_: False)
    for label in (0, 1):
        marginals = ss.infer(build_ising_model(5, 1.0), "loopy-bp", start=np.full(25, label)).marginals()
        assert marginals.flat[label::2].min() > 0.9


def test_factor_graph_merges_factors_that_share_two_hubs():
    rng = np.random.default_rng(0)
    scopes = [[0, 1, 2], [0, 1, 3], [0, 1, 4, 5], [1, 0, 3], [0, 1, 5]]
    model = ss.MarkovNetwork([ss.Factor(scope, rng.random((2,) * len(scope))) for scope in scopes])
    graph = toolkit.FactorGraph(model.arrays, toolkit.Evidence(model.domain))
    assert graph.containing_factors.tolist() == [0, 1, 2, 1, 2]


def test_loopy_bp_double_loop_converges_where_damping_does_not():
    model = build_spin_glass(11, 3.5)
    with pytest.warns(UserWarning, match="not converged"):
        ss.infer(model, "loopy-bp", damping=0.5, iterations=3000).marginals()
    assert ss.infer(model, "loopy-bp").marginals().info.converged


def test_loopy_bp_raises_with_partial_result_if_messages_do_not_converge(monkeypatch):
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 1e5)
    with pytest.raises(ss.NotConverged) as error_info:
        ss.infer(build_spin_glass(11, 3.5), "loopy-bp").marginals()
    assert error_info.value.partial.to_array().sum(-1) == pytest.approx(1)


def test_mean_field_is_exact_without_couplings():
    unary_energy = np.random.default_rng(0).normal(size=(3, 3, 4))
    model = ss.PairwiseMRF.grid(unary_energy, np.zeros((4, 4)))
    assert_allclose(ss.infer(model, "mean-field").marginals().flat, ss.infer(model).marginals().flat)
    assert ss.infer(model, "mean-field").log_partition() == pytest.approx(ss.infer(model).log_partition())


def test_mean_field_breaks_symmetry_at_low_temperature():
    model = build_ising_model(5, 1.5)
    single_mode_log_partition = ss.infer(model).log_partition() - np.log(2)
    assert ss.infer(model, "mean-field").log_partition() == pytest.approx(single_mode_log_partition, abs=0.01)


def test_trws_proves_optimum_of_attractive_grid():
    model = ss.PairwiseMRF.grid(np.random.default_rng(0).normal(size=(14, 14, 2)), 1 - np.eye(2), 0.8)
    mpe = ss.infer(model, "trws").mpe()
    assert mpe.info.exact
    assert mpe == ss.infer(model).mpe()
    assert model.energy(mpe.to_array()) == pytest.approx(-mpe.info.upper)
