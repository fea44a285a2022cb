"""The factor graph that is built directly from a `PairwiseMRF`, against the one that is built from its array form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from sepset.approximate.factor_graph import FactorGraph
from sepset.approximate.pairwise_factor_graph import PairwiseFactorGraph
from sepset.data.evidence import Evidence


@pytest.fixture(autouse=True)
def use_small_tasks(monkeypatch):
    monkeypatch.setattr("sepset.approximate.pairwise_factor_graph._MIN_EDGE_COUNT", 1)
    monkeypatch.setattr("sepset.approximate.pairwise_factor_graph._EDGES_PER_TASK", 7)


def build_model(shape, neighbor_count, has_shared_table):
    """Return a grid with random weights, or the same edges in random order if `neighbor_count` is None."""
    rng = np.random.default_rng(0)
    grid = ss.PairwiseMRF.grid(rng.normal(size=(*shape, 3)), np.eye(3), neighbours=neighbor_count)
    edge_count = len(grid.edges)
    pair_energy = rng.normal(size=(3, 3) if has_shared_table else (edge_count, 3, 3))
    weights = rng.normal(size=edge_count)
    if neighbor_count is None:
        edges = rng.permuted(rng.permutation(grid.edges), axis=1)
        return ss.PairwiseMRF(grid.unary_energy, edges, pair_energy, weights)
    unary_energy = grid.unary_energy.reshape(*shape, 3)
    return ss.PairwiseMRF.grid(unary_energy, pair_energy, grid.lattice.split_edge_values(weights), neighbor_count)


@pytest.mark.parametrize("observed_variables", [(), (0, 1, 7, 11), range(5, 12)])
@pytest.mark.parametrize("has_shared_table", [True, False])
@pytest.mark.parametrize(
    ("shape", "neighbor_count"), [((5, 7), 4), ((6, 2), 8), ((3, 2, 4), 6), ((3, 3, 3), 26), ((5, 7), None)]
)
def test_pairwise_factor_graph_matches_general_graph(shape, neighbor_count, has_shared_table, observed_variables):
    model = build_model(shape, neighbor_count, has_shared_table)
    observations = {variable: variable % 3 for variable in observed_variables}
    evidence = Evidence(model.domain, observations | {4: ss.Likelihood([0.2, 1, 3])})
    assert PairwiseFactorGraph.supports_model(model, evidence)
    graph = PairwiseFactorGraph(model, evidence, 3)
    assert "arrays" not in vars(model)
    expected = FactorGraph(model.arrays, evidence)
    for name in set(expected.arrays._fields) - {"factors", "log_tables"}:
        assert_allclose(getattr(graph.arrays, name), getattr(expected.arrays, name), rtol=1e-12)
    for name in set(expected.arrays.factors.dtype.names) - {"offset", "multiplier"}:
        assert_array_equal(graph.arrays.factors[name], expected.arrays.factors[name])
    for name in ("free_variables", "factor_mask", "containing_factors", "log_constant", "has_zeros"):
        assert_allclose(getattr(graph, name), getattr(expected, name), rtol=1e-12)
    codes = np.random.default_rng(1).integers(3, size=len(graph), dtype=np.int32)
    assert_allclose(graph.compute_score(codes), expected.compute_score(codes))
    assert_array_equal(graph.to_model_codes(codes), expected.to_model_codes(codes))
    assert graph.form is model.arrays


@pytest.mark.parametrize("backend", ["loopy-bp", "mean-field"])
def test_pairwise_factor_graph_without_free_variables_gives_energy(backend):
    model = build_model((3, 3), 4, has_shared_table=False)
    labels = np.arange(9) % 3
    log_partition = ss.infer(model, backend).log_partition(dict(enumerate(labels.tolist())))
    assert log_partition == pytest.approx(-model.energy(labels.reshape(3, 3)))


def test_pairwise_factor_graph_declines_impossible_states_and_parallel_edges():
    model = build_model((3, 3), 4, has_shared_table=True)
    assert not PairwiseFactorGraph.supports_model(model, Evidence(model.domain, {0: ss.OneOf([0, 1])}))
    parallel_model = ss.PairwiseMRF(np.zeros((3, 2)), [[0, 1], [1, 2], [1, 0]], np.eye(2))
    constrained_model = ss.PairwiseMRF(np.zeros((2, 2)), [[0, 1]], [[0, np.inf], [1, 0]])
    for other_model in (parallel_model, constrained_model):
        assert not PairwiseFactorGraph.supports_model(other_model, Evidence(other_model.domain))
