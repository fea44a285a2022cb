"""The portfolio solves connected components separately, and Gibbs draws strongly coupled clusters exactly."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from sepset import toolkit
from sepset.runtime.budget import Budget
from sepset.testing import random_model
from tests.support.models import build_spin_glass

pytestmark = pytest.mark.once

CLIQUE_PROBABILITY = 0.5583


def create_disconnected_model(seed):
    """Return the union of three random models with zeros, and evidence that divides it further."""
    rng = np.random.default_rng(seed)
    factors = []
    for index in range(3):
        for factor in random_model(3 * seed + index, directed=True, variables=4, zeros=0.15).factors:
            factors.append(ss.Factor([f"{name}_{index}" for name in factor.variables], factor.values))
    model = ss.MarkovNetwork([factors[index] for index in rng.permutation(len(factors))])
    row = ss.infer(model).sample(1, seed=seed).iloc[0]
    evidence_indices = rng.choice(len(model.variables), 3, replace=False)
    observed_name, weighted_name, fixed_name = (model.variables[index] for index in evidence_indices)
    likelihood = ss.Likelihood(rng.uniform(0.5, 3, len(model.states[weighted_name])))
    fixing_likelihood = ss.Likelihood([2.5 * (label == row[fixed_name]) for label in model.states[fixed_name]])
    return model, {observed_name: row[observed_name], weighted_name: likelihood, fixed_name: fixing_likelihood}


def assert_within_five_stderr(result, values, expected):
    stderr = 0 if result.info.stderr is None else result.info.stderr
    assert np.all(np.abs(np.ravel(values) - np.ravel(expected)) <= 5 * np.asarray(stderr) + 1e-9)


@pytest.mark.parametrize("seed", range(8))
def test_component_answers_combine_to_the_exact_answer(seed):
    model, evidence = create_disconnected_model(seed)
    inference = ss.infer(model, "portfolio", seed=seed, tolerance=0.03)
    reference = ss.infer(model, "junction-tree")
    targets = [model.variables[index] for index in np.random.default_rng(seed).permutation(len(model.variables))[:4]]
    for variables in (None, targets):
        marginals = inference.marginals(evidence, variables)
        assert marginals.info.exact
        assert_allclose(marginals.flat, reference.marginals(evidence, variables).flat, atol=1e-12)
    assert_allclose(inference.joint(targets, evidence).values, reference.joint(targets, evidence).values, atol=1e-12)
    assert inference.log_partition(evidence) == pytest.approx(reference.log_partition(evidence))
    counts = inference.expected_counts(evidence)
    assert_allclose(counts.flat, reference.expected_counts(evidence).flat, atol=1e-12)
    assert counts.log_partition == pytest.approx(reference.log_partition(evidence))


@pytest.mark.parametrize("constant_factors", [[], [ss.Factor([], 3.0)]], ids=["without a constant", "with a constant"])
def test_portfolio_combines_identical_components_without_evidence(constant_factors):
    table = [[1, 2], [3, 4]]
    model = ss.MarkovNetwork([ss.Factor(["A", "B"], table), ss.Factor(["C", "D"], table), *constant_factors])
    inference = ss.infer(model, "portfolio", seed=0)
    assert_allclose(inference.marginals().flat, [0.3, 0.7, 0.4, 0.6] * 2)
    assert inference.log_partition() == pytest.approx(np.log(300 if constant_factors else 100))
    assert_allclose(inference.expected_counts().flat, [0.1, 0.2, 0.3, 0.4] * 2 + [1] * len(constant_factors))
    assert inference.sample(5).shape == (5, 4)


def create_two_grids_and_a_pair():
    grid = build_spin_glass(14, 0.5)
    unary_energy = np.concatenate([grid.unary_energy, grid.unary_energy, [[0, 0.3], [0, 0]]])
    edges = np.concatenate([grid.edges, grid.edges + 196, [[392, 393]]])
    return ss.PairwiseMRF(unary_energy, edges, grid.pair_energy, np.concatenate([grid.weights, grid.weights, [20]]))


def test_portfolio_estimates_components_with_errors_and_independent_draws():
    model = create_two_grids_and_a_pair()
    inference = ss.infer(model, "portfolio", seed=0, tolerance=0.02, memory_limit=5e5)
    reference = ss.infer(model)
    marginals = inference.marginals()
    assert not marginals.info.exact
    assert not marginals.info.stderr[-4:].any()
    assert_within_five_stderr(marginals, marginals.flat, reference.marginals().flat)
    joint = inference.joint([200, 393, 5])
    assert_within_five_stderr(joint, joint.values, reference.joint([200, 393, 5]).values)
    log_partition = inference.log_partition()
    assert_within_five_stderr(log_partition, log_partition, reference.log_partition())
    assert log_partition.info.lower - 1e-9 < reference.log_partition() < log_partition.info.upper + 1e-9
    rows = inference.sample(2000, variables=[5, 201, 392]).astype(int)
    assert abs(rows[5].corr(rows[201])) < 0.1
    assert rows[392].mean() == pytest.approx(marginals[392][1], abs=0.05)


def test_portfolio_raises_for_impossible_component_without_a_target():
    inequality_table = 1 - np.eye(2)
    triangle = [ss.Factor(pair, inequality_table) for pair in combinations("ABC", 2)]
    inference = ss.infer(ss.MarkovNetwork([*triangle, ss.Factor(["D", "E"], np.ones((2, 2)))]), "portfolio")
    for variables in ("D", None):
        with pytest.raises(ss.ImpossibleEvidence):
            inference.marginals(variables=variables)
    assert inference.log_partition() == -np.inf


def create_grid_with_clique(side_length, attachment_weight):
    """Return a grid with strongly coupled rows, and a bimodal clique of six variables."""
    indices = np.arange(side_length * side_length).reshape(side_length, side_length)
    horizontal_edges = np.column_stack([indices[:, :-1].ravel(), indices[:, 1:].ravel()])
    vertical_edges = np.column_stack([indices[:-1].ravel(), indices[1:].ravel()])
    clique_edges = np.array(list(combinations(range(indices.size, indices.size + 6), 2)))
    attachment_edges = np.array([[0, indices.size]] if attachment_weight else [], np.int64).reshape(-1, 2)
    edge_groups = [horizontal_edges, vertical_edges, clique_edges, attachment_edges]
    weights = np.repeat([1.6, 0.02, 0.6, attachment_weight], [len(group) for group in edge_groups])
    unary_energy = np.concatenate(
        [np.random.default_rng(0).normal(0, 0.1, (indices.size, 2)), np.tile([0.05, 0], (6, 1))]
    )
    return ss.PairwiseMRF(unary_energy, np.concatenate(edge_groups), 1 - np.eye(2), weights)


@pytest.mark.parametrize("attachment_weight", [0, 0.01])
def test_portfolio_converges_for_small_clique_beside_large_grid(attachment_weight, monkeypatch):
    """The budget shrinks with the grid, to the sweeps that a 400 x 400 one gets."""
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 2e10 / 25)
    marginals = ss.infer(create_grid_with_clique(80, attachment_weight), approximate=True, seed=0).marginals()
    assert marginals[80 * 80][1] == pytest.approx(CLIQUE_PROBABILITY, abs=1e-4 + attachment_weight / 5)


def test_portfolio_partial_estimate_is_accurate_for_slowly_mixing_clique(monkeypatch):
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 4e8)
    monkeypatch.setattr(toolkit.MCMCContext, "find_cluster_moves", lambda *_: None)
    with pytest.raises(ss.NotConverged) as error_info:
        ss.infer(create_grid_with_clique(60, 0.01), approximate=True, seed=0).marginals()
    assert error_info.value.partial[60 * 60][1] == pytest.approx(CLIQUE_PROBABILITY, abs=0.05)


def create_unevenly_coupled_model(seed):
    """Return 18 factors, three of them strong, over triples of variables with two or three states."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 4, 16)
    factors = []
    for index in range(18):
        scope = rng.choice(16, 3, replace=False)
        log_values = rng.normal(0, 0.1 if index % 6 else 1, sizes[scope])
        factors.append(ss.Factor(scope.tolist(), np.exp(log_values)))
    return ss.MarkovNetwork(factors)


@pytest.mark.parametrize("seed", range(6))
def test_cluster_moves_accumulate_correct_marginals(seed, monkeypatch):
    monkeypatch.setattr(toolkit.MCMCContext, "LARGE_BUCKET_ENTRIES", 512 if seed % 2 else 32)
    model = create_unevenly_coupled_model(seed) if seed % 2 else build_spin_glass(6, 1.0, seed)
    graph = toolkit.FactorGraph(model.arrays, toolkit.Evidence(model.domain))
    moves = toolkit.MCMCContext(graph, 1e9).find_cluster_moves(Budget())
    chains = toolkit.ChainBatch(graph, np.random.default_rng(seed))
    sums = np.zeros((model.arrays.state_count, 8))
    sums[graph.fixed_state_indices] = 2000
    moves.run_sweeps(chains, 50)
    moves.run_sweeps(chains, 2000, sums)
    assert_allclose(sums.mean(axis=1) / 2000, ss.infer(model).marginals().flat, atol=0.02)


def test_cluster_moves_do_not_depend_on_the_thread_count(monkeypatch):
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 2e8)
    model = create_grid_with_clique(30, 0.01)
    serial_marginals = ss.infer(model, "gibbs", seed=0, threads=1).marginals()
    parallel_marginals = ss.infer(model, "gibbs", seed=0, threads=2).marginals()
    assert_array_equal(serial_marginals.flat, parallel_marginals.flat)
