"""The `graph-cut` backend: cuts against enumeration, local optimality of moves, and its reasons to decline."""

import itertools
import pickle

import networkx as nx
import numpy as np
import pytest

import sepset as ss
from sepset_plugins.graph_cut import flow_network
from tests.plugins.grid_energies import build_random_grid, build_truncated_table

POTTS_TABLE = 1 - np.eye(2)
GRID_CASES = [
    ((3, 4), 4),
    ((3, 4), 8),
    ((1, 7), 8),
    ((6, 1), 8),
    ((5, 2), 8),
    ((1, 1), 4),
    ((2, 2, 3), 6),
    ((2, 3, 2), 26),
]


def draw_submodular_tables(rng, table_count):
    tables = rng.normal(size=(table_count, 2, 2))
    excess = tables[:, 0, 0] + tables[:, 1, 1] - tables[:, 0, 1] - tables[:, 1, 0]
    return np.where(excess[:, None, None] > 0, -tables, tables)


def assert_matches_enumeration(model, evidence=None):
    try:
        expected = ss.infer(model, "enumeration").mpe(evidence)
    except ss.ImpossibleEvidence:
        with pytest.raises(ss.ImpossibleEvidence):
            ss.infer(model, "graph-cut").mpe(evidence)
        return
    result = ss.infer(model, "graph-cut").mpe(evidence)
    assert result.info.exact
    assert result.log_score == pytest.approx(expected.log_score, abs=1e-9)
    assert model.energy(dict(result)) == pytest.approx(model.energy(dict(expected)), abs=1e-9)


@pytest.mark.parametrize(("shape", "neighbor_count"), GRID_CASES)
def test_cut_matches_enumeration_on_grids(shape, neighbor_count):
    rng = np.random.default_rng(0)
    for _ in range(4):
        model = build_random_grid(rng, shape, neighbor_count, draw_submodular_tables(rng, 1)[0])
        assert_matches_enumeration(model)
        tables = draw_submodular_tables(rng, model.weights.size)
        assert_matches_enumeration(
            ss.PairwiseMRF.grid(model.unary_energy.reshape(*shape, 2), tables, None, neighbor_count), {0: 1}
        )


@pytest.mark.parametrize(("shape", "neighbor_count"), GRID_CASES)
def test_grid_connects_adjacent_pixels(shape, neighbor_count):
    model = build_random_grid(np.random.default_rng(0), shape, neighbor_count, POTTS_TABLE)
    coordinates = np.array(list(np.ndindex(shape)))
    distances = np.linalg.norm(
        coordinates[:, None] - coordinates, np.inf if neighbor_count > 2 * len(shape) else 1, axis=-1
    )
    assert sorted(model.edges.tolist()) == np.argwhere(np.triu(distances == 1)).tolist()
    for restored_model in (pickle.loads(pickle.dumps(model)), ss.from_data(model.to_data())):
        assert np.array_equal(restored_model.edges, model.edges)
        assert np.array_equal(restored_model.weights, model.weights)


def test_grid_assigns_diagonal_weights_to_their_edges():
    diagonal_weights = np.array([[1.0, 2]])
    antidiagonal_weights = np.array([[3.0, 4]])
    model = ss.PairwiseMRF.grid(
        np.zeros((2, 3, 2)), POTTS_TABLE, [0, 0, diagonal_weights, antidiagonal_weights], neighbours=8
    )
    weights = dict(zip(map(tuple, model.edges.tolist()), model.weights, strict=True))
    assert [weights[edge] for edge in ((0, 4), (1, 5), (1, 3), (2, 4))] == [1, 2, 3, 4]
    with pytest.raises(ss.ModelError, match="4 or 8 neighbours, not 6"):
        ss.PairwiseMRF.grid(np.zeros((2, 3, 2)), POTTS_TABLE, neighbours=6)


@pytest.mark.parametrize("seed", range(6))
def test_cut_matches_enumeration_with_constraints_and_evidence(seed):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        edges = np.array([rng.choice(8, 2, replace=False) for _ in range(14)])
        tables = draw_submodular_tables(rng, 14)
        weights = rng.choice([-2.0, 0, 1, 3], 14)
        tables *= np.where(weights < 0, -1, 1)[:, None, None]
        for table in tables[:4]:
            table[[(0, 1), (1, 0), ([0, 1], [1, 0]), 0, (slice(None), 1)][rng.integers(5)]] = np.inf
        unary = np.where(rng.random((8, 2)) < 0.05, np.inf, rng.normal(size=(8, 2)))
        model = ss.PairwiseMRF(unary, edges, tables, weights)
        for model_variant in (model, model.to_markov()):
            assert_matches_enumeration(model_variant)
            assert_matches_enumeration(model_variant, {1: int(rng.integers(2)), 2: ss.Likelihood([0.2, 3])})


@pytest.mark.parametrize("neighbor_count", [4, 8])
def test_cut_matches_maximum_flow_across_strips_and_interruptions(neighbor_count, monkeypatch):
    constants = {"_MIN_BINARY_STRIP_NODES": 1, "_MIN_STRIP_ROWS": 1, "_VISITS_PER_CALL": 50, "_MAX_TIMESTAMP": 5}
    for name, value in constants.items():
        monkeypatch.setattr(flow_network, name, value)
    rng = np.random.default_rng(1)
    unary = rng.integers(0, 9, (50, 9, 2))
    model = ss.PairwiseMRF.grid(unary, POTTS_TABLE, 8 // neighbor_count, neighbor_count)
    flow_graph = nx.DiGraph()
    flow_graph.add_edges_from([*model.edges.tolist(), *model.edges[:, ::-1].tolist()], capacity=8 // neighbor_count)
    for node, (source_energy, sink_energy) in enumerate(unary.reshape(-1, 2).tolist()):
        flow_graph.add_edges_from(
            [("source", node, {"capacity": sink_energy}), (node, "sink", {"capacity": source_energy})]
        )
    min_energy = nx.maximum_flow_value(flow_graph, "source", "sink")
    edge_list_model = ss.PairwiseMRF(model.unary_energy, model.edges, POTTS_TABLE, model.weights)
    results = [
        ss.infer(model_variant, threads=threads).mpe()
        for model_variant in (model, edge_list_model)
        for threads in (1, 3)
    ]
    assert [-mpe.log_score for mpe in results] == [min_energy] * 4
    assert len({mpe.to_array().tobytes() for mpe in results}) == 1


def test_graph_cut_is_selected_when_exact_and_builds_no_array_form():
    model = build_random_grid(np.random.default_rng(0), (80, 80), 4, POTTS_TABLE)
    mpe = ss.infer(model).mpe({0: 1})
    assert (mpe.info.backend, mpe.info.exact, mpe[0]) == ("graph-cut", True, 1)
    assert not {"arrays", "edges"} & set(vars(model))
    assert ss.infer(model, approximate=True).mpe().info.exact
    assert (
        ss.infer(build_random_grid(np.random.default_rng(0), (1, 20_000), 4, POTTS_TABLE)).mpe().info.backend
        != "graph-cut"
    )
    high_treewidth_model = build_random_grid(np.random.default_rng(0), (40, 40), 4, POTTS_TABLE)
    assert ss.infer(high_treewidth_model.to_markov()).mpe().log_score == pytest.approx(
        ss.infer(high_treewidth_model).mpe().log_score
    )


@pytest.mark.parametrize(("moves", "power"), [("expansion", 1), ("swap", 1), (None, 2)])
def test_moves_reach_local_optimum(moves, power):
    for seed in range(3):
        model = build_random_grid(np.random.default_rng(seed), (2, 4), 8, build_truncated_table(4, 2, power), 0.6)
        result = ss.infer(model, "graph-cut", moves=moves).mpe()
        labels = result.to_array().ravel()
        subsets = np.array(list(itertools.product([False, True], repeat=8)))
        if moves == "expansion":
            candidates = [np.where(subsets, label, labels) for label in range(4)]
        else:
            pairs = itertools.combinations(range(4), 2)
            candidates = [np.where(np.isin(labels, pair), np.where(subsets, *pair), labels) for pair in pairs]
        candidates = np.concatenate(candidates)
        pair_energies = model.pair_energy[*candidates[:, model.edges].transpose(2, 0, 1)] @ model.weights
        min_energy = (model.unary_energy[np.arange(8), candidates].sum(axis=1) + pair_energies).min()
        assert not result.info.exact
        assert -result.log_score == pytest.approx(min_energy) == pytest.approx(model.energy(labels))


@pytest.mark.parametrize("moves", ["expansion", "swap"])
def test_moves_do_not_depend_on_strips_threads_or_interruptions(moves, monkeypatch):
    model = build_random_grid(np.random.default_rng(0), (40, 9), 8, build_truncated_table(5, 2), 0.4)
    expected = ss.infer(model, "graph-cut", moves=moves).mpe()
    for name, value in {"_MIN_MOVE_STRIP_NODES": 1, "_MIN_STRIP_ROWS": 1, "_VISITS_PER_CALL": 300}.items():
        monkeypatch.setattr(flow_network, name, value)
    results = [ss.infer(model, "graph-cut", moves=moves, threads=threads).mpe() for threads in (1, 2, 7)]
    assert {result.to_array().tobytes() for result in results} == {expected.to_array().tobytes()}
    assert len({result.log_score for result in results}) == 1
    assert results[0].log_score == pytest.approx(expected.log_score)


def test_simultaneous_swaps_that_conflict_apply_only_the_best():
    # One move has the pairs (0, 3) and (1, 2). Each swap lowers the energy, but both together raise it.
    unary = [[0, np.inf, np.inf, -1], [np.inf, 0, -2, np.inf]]
    table = 1 - np.eye(4)
    table[3, 2] = 10
    model = ss.PairwiseMRF(unary, [[0, 1]], table)
    result = ss.infer(model, "graph-cut", moves="swap", start=[0, 1]).mpe()
    assert result.to_array().tolist() == [0, 2]


def test_graph_cut_accepts_different_state_counts():
    factors = [
        ss.Factor.from_energy(["A", "B"], build_truncated_table(3, 2)[:, :2] * 5),
        ss.Factor.from_energy(["A"], [1, 1, 0]),
        ss.Factor.from_energy(["B"], [0.5, 0]),
    ]
    assert dict(ss.infer(ss.MarkovNetwork(factors), "graph-cut").mpe()) == {"A": 1, "B": 1}


def test_start_never_worsens_and_respects_evidence():
    model = build_random_grid(np.random.default_rng(0), (6, 6), 4, build_truncated_table(3, 1))
    mpe = ss.infer(model, "junction-tree").mpe()
    warm_started_inference = ss.infer(model, "graph-cut", start=mpe.to_array())
    assert warm_started_inference.mpe().log_score == pytest.approx(mpe.log_score)
    assert warm_started_inference.mpe({0: (mpe[0] + 1) % 3})[0] != mpe[0]
    for invalid_start in (np.zeros((5, 6), int), np.full((6, 6), 3), np.zeros((6, 6))):
        with pytest.raises(ss.Unsupported, match="start must be"):
            ss.infer(model, "graph-cut", start=invalid_start).mpe()


def test_mpe_minimizes_unary_without_pair_energies():
    unary = np.random.default_rng(0).normal(size=(2, 3, 4))
    for options in ({}, {"backend": "graph-cut"}, {"approximate": True}):
        mpe = ss.infer(ss.PairwiseMRF.grid(unary, np.zeros((4, 4))), **options).mpe()
        assert np.array_equal(mpe.to_array(), unary.argmin(axis=-1))
    with pytest.raises(ss.ModelError, match="shape"):
        ss.PairwiseMRF.grid(unary, np.zeros((3, 3)))
    with pytest.raises(ss.ModelError, match=r"nan at \[0, 0, 0\]"):
        ss.PairwiseMRF.grid(unary * np.nan, np.zeros((4, 4)))


@pytest.mark.parametrize(
    ("table", "weights", "moves", "reason"),
    [
        (
            POTTS_TABLE,
            [1, -1],
            None,
            r"between 1 and 2, E\(0, 0\) \+ E\(1, 1\) exceeds E\(0, 1\) \+ E\(1, 0\).*not submodular",
        ),
        ([[0, 0], [0, np.inf]], None, None, "not submodular"),
        (build_truncated_table(3, 2, 2), None, "expansion", "not a metric"),
        (np.eye(3), None, None, "not a semi-metric"),
        (np.where(build_truncated_table(3, 2) > 1, np.inf, 0), None, None, "impossible"),
        (POTTS_TABLE, None, "fusion", "moves must be"),
    ],
)
def test_graph_cut_declines_with_reason(table, weights, moves, reason):
    model = ss.PairwiseMRF(np.zeros((3, len(table))), [[0, 1], [1, 2]], table, weights)
    with pytest.raises(ss.Unsupported, match=reason):
        ss.infer(model, "graph-cut", moves=moves).mpe()


def test_cut_is_not_exact_after_timeout(monkeypatch):
    monkeypatch.setattr(ss.toolkit.Budget, "is_expired", True)
    model = build_random_grid(np.random.default_rng(0), (30, 30), 4, POTTS_TABLE)
    partial_result = ss.infer(model, "graph-cut", time_limit=9).mpe()
    assert not partial_result.info.exact
    assert partial_result.log_score == pytest.approx(-model.energy(partial_result))
    with pytest.raises(ss.TooCostly, match="time_limit"):
        ss.infer(model, time_limit=9).mpe()
