"""Pairwise Markov random fields, from edge lists and on grids."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss

POTTS_ENERGY = 1 - np.eye(3)


def build_reference_network(unary_energy, edges, pair_tables):
    factors = [ss.Factor.from_energy([index], row) for index, row in enumerate(unary_energy)]
    return ss.MarkovNetwork([*factors, *map(ss.Factor.from_energy, edges, pair_tables, strict=True)])


@pytest.mark.parametrize("has_shared_table", [True, False])
def test_pairwise_mrf_matches_equivalent_factors(has_shared_table):
    rng = np.random.default_rng(0)
    edges = [(0, 1), (2, 1), (3, 0), (2, 3), (1, 0)]
    unary_energy = rng.normal(size=(5, 3))
    weights = np.array([1, -2, 0, 0.5, 3])
    pair_energy = rng.normal(size=(3, 3) if has_shared_table else (5, 3, 3))
    weighted_tables = weights[:, None, None] * pair_energy
    pair_energy[..., 0, 2] = np.inf
    weighted_tables[..., 0, 2] = np.inf  # impossible for any weight
    model = ss.PairwiseMRF(unary_energy, edges, pair_energy, weights)
    reference_inference = ss.infer(build_reference_network(unary_energy, edges, weighted_tables))
    for equivalent_model in (model, ss.MarkovNetwork(model.factors)):
        assert_allclose(ss.infer(equivalent_model).marginals({4: 1}).flat, reference_inference.marginals({4: 1}).flat)
    assert ss.infer(model, "mini-bucket").log_partition() == pytest.approx(reference_inference.log_partition())
    assert sorted(model.graph.edges) == [(0, 1), (0, 3), (1, 2), (2, 3)]


@pytest.mark.parametrize("shape", [(2, 3), (1, 4), (1, 1), (3, 3), (2, 3, 2)])
def test_grid_joins_adjacent_nodes_along_each_axis(shape):
    rng = np.random.default_rng(1)
    unary_energy = rng.normal(size=(*shape, 3))
    pair_energy = rng.normal(size=(3, 3))
    labels = rng.integers(3, size=shape)
    weights = [rng.random(np.diff(labels, axis=axis).shape) for axis in range(len(shape))]
    expected_energy = np.take_along_axis(unary_energy, labels[..., None], -1).sum()
    for axis, axis_weights in enumerate(weights):
        expected_energy += (axis_weights * pair_energy[np.delete(labels, -1, axis), np.delete(labels, 0, axis)]).sum()
    for weights_argument in (weights, weights[::-1]):  # an array's shape identifies its direction
        assert ss.PairwiseMRF.grid(unary_energy, pair_energy, weights_argument).energy(labels) == pytest.approx(
            expected_energy
        )


def test_grid_results_have_grid_shape():
    unary_energy = np.random.default_rng(2).normal(size=(2, 3, 4))
    inference = ss.infer(ss.PairwiseMRF.grid(unary_energy, np.zeros((4, 4))))
    assert_array_equal(inference.mpe().to_array(), unary_energy.argmin(-1))
    assert_allclose(
        inference.marginals().to_array(), np.exp(-unary_energy) / np.exp(-unary_energy).sum(-1, keepdims=True)
    )
    assert inference.mpe({"4": 2.0})[4] == 2
    with pytest.raises(ss.EvidenceError, match="numbered 0 to 5"):
        inference.mpe({6: 0})
    with pytest.raises(ss.Unsupported, match="equal numbers of states"):
        ss.infer(ss.examples.student()).marginals().to_array()


@pytest.mark.parametrize(
    "model",
    [
        ss.PairwiseMRF.grid(np.arange(18).reshape(2, 3, 3) / 7, POTTS_ENERGY, [2, [[1, 2], [3, 4]]]),
        ss.PairwiseMRF([[0, np.inf, 1], [1, 2, 3]], [[1, 0]], [POTTS_ENERGY]),
        ss.PairwiseMRF([[0, 1, 2]], [], POTTS_ENERGY),
    ],
)
def test_pairwise_mrf_round_trips_exactly(model):
    for model_copy in (pickle.loads(pickle.dumps(model)), ss.from_data(model.to_data())):
        assert model_copy.shape == model.shape
        assert all(map(np.array_equal, model_copy.arrays, model.arrays, strict=True))


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda: ss.PairwiseMRF(np.zeros((2, 2, 3)), [], POTTS_ENERGY), "PairwiseMRF.grid"),
        (lambda: ss.PairwiseMRF(np.zeros((2, 3)), [[0, 2]], POTTS_ENERGY), r"Edge 0 is \[0, 2\]"),
        (lambda: ss.PairwiseMRF(np.zeros((2, 3)), [[0, 1], [1, 1]], POTTS_ENERGY), "Edge 1"),
        (lambda: ss.PairwiseMRF(np.zeros((2, 3)), [[0, -1]], POTTS_ENERGY), "Edge 0"),
        (lambda: ss.PairwiseMRF(np.zeros((2, 3)), [[0.5, 1]], POTTS_ENERGY), "integers"),
        (lambda: ss.PairwiseMRF(np.zeros((2, 2)), [[0, 1]], POTTS_ENERGY), r"need \(2, 2\)"),
        (lambda: ss.PairwiseMRF(np.zeros((2, 3)), [[0, 1]], POTTS_ENERGY, [1, 2]), "one number for each"),
        (lambda: ss.PairwiseMRF(np.zeros((2, 3)), [[0, 1]], POTTS_ENERGY, [np.nan]), "finite"),
        (lambda: ss.PairwiseMRF(np.zeros((2, 3)), [[0, 1]], POTTS_ENERGY, 1e12), "within"),
        (lambda: ss.PairwiseMRF([[0, np.nan, 0]], [], POTTS_ENERGY), "nan at"),
        (lambda: ss.PairwiseMRF.grid(np.zeros((4, 3)), POTTS_ENERGY), "H, W, labels"),
        (lambda: ss.PairwiseMRF.grid(np.zeros((4, 5, 3)), POTTS_ENERGY, [np.ones((4, 5))] * 2), r"\(3, 5\), \(4, 4\)"),
    ],
)
def test_pairwise_mrf_rejects_invalid_input(build_model, message):
    with pytest.raises(ss.ModelError, match=message):
        build_model()


@pytest.mark.filterwarnings("ignore:The estimate")
@pytest.mark.parametrize("backend", ["gibbs", "loopy-bp", "mean-field", "mini-bucket", "trws"])
def test_backend_allocates_no_object_per_pixel(backend):
    def solve_grid(side_length):
        unary_energy = np.random.default_rng(0).normal(size=(side_length, side_length, 3))
        model = ss.PairwiseMRF.grid(unary_energy, POTTS_ENERGY)
        if backend == "mini-bucket":
            return model, ss.infer(model, backend, memory_limit=3e7).log_partition()
        inference = ss.infer(model, backend, iterations=2)
        if backend == "trws":
            return model, inference.mpe()
        return model, inference.marginals()

    solve_grid(70)  # so that compilation is not traced
    tracemalloc.start()
    try:
        model, _result = solve_grid(100)  # the result stays alive, so its allocations are counted
        allocation_count = len(tracemalloc.take_snapshot().traces)
    finally:
        tracemalloc.stop()
    assert allocation_count < 2000
    assert not {"variables", "states", "factors"} & set(vars(model))


def test_exact_inference_rejects_high_treewidth_grid_without_planning():
    with pytest.raises(ss.TooCostly, match="more than 1e143 entries"):
        ss.infer(ss.PairwiseMRF.grid(np.zeros((300, 400, 3)), POTTS_ENERGY)).marginals()


def test_pairwise_mrf_rejects_ragged_arrays():
    unary_energy = np.zeros((2, 3, 2))
    pair_energy = np.eye(2)
    with pytest.raises(ss.ModelError, match="weights"):
        ss.PairwiseMRF.grid(unary_energy, pair_energy, [[[1, 1], [1]], 1])
    with pytest.raises(ss.ModelError, match="pair_energy"):
        ss.PairwiseMRF(unary_energy[0], [], [[1, 1], [1]])
    with pytest.raises(ss.EvidenceError, match="ragged"):
        ss.PairwiseMRF.grid(unary_energy, pair_energy).energy([[0, 0, 0], [0]])
