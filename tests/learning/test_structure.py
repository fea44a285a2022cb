"""Structure scores against their formulas, and searches against enumeration and known graphs."""

import math
from functools import cache
from itertools import permutations, product

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy.special import gammaln

import sepset as ss
from benchmarks import workloads
from sepset.data.column_types import infer_domain
from sepset.data.training_data import TrainingData
from sepset.plugin import Options, StructureData
from sepset.registry import get_registry
from sepset.testing.scenarios import build_random_hybrid_network
from sepset_plugins.chow_liu.arborescence import find_max_arborescence
from tests.support.models import sample_frame

STUDENT = ss.examples.student()
GAUSSIAN_NETWORK = ss.BayesianNetwork(
    [
        *(ss.Gaussian(name, intercept=1e6) for name in "ab"),
        ss.Gaussian("c", ["a", "b"], weights=[1, -1]),
        ss.Gaussian("d", ["c"], weights=[100], sd=50),
        ss.Gaussian("e"),
    ]
)
HYBRID_FRAME = sample_frame(build_random_hybrid_network(0, 2, 3), 3000).sort_index(axis=1)


def compute_bic(graph, frame, weights=None):
    fitted_model = ss.fit(graph, frame, prior=0, weights=weights)
    return (
        fitted_model.fit_info.log_likelihood
        - fitted_model.parameter_count().free * math.log(fitted_model.fit_info.rows) / 2
    )


def build_family_graph(frame, child, parents):
    graph = nx.empty_graph(frame.columns, nx.DiGraph)
    graph.add_edges_from((frame.columns[parent], frame.columns[child]) for parent in parents)
    return graph


def build_scorer(frame, weights=None, name="bic", **options):
    """Return a function from a family to its score and its gains, which also checks that both methods agree."""
    domain, _ = infer_domain(list(frame), frame, None, ())
    data = StructureData(domain, TrainingData.from_input(domain, frame, weights), Options(options))
    score = get_registry().scores[name]

    def compute_gains(child, parents):
        family_score, neighbor_scores = score.score_neighbors(data, child, list(parents))
        assert score.score_family(data, child, list(parents)) == pytest.approx(family_score, rel=1e-12)
        return family_score, neighbor_scores - family_score

    return compute_gains


def generate_discrete_frame(row_count):
    rng = np.random.default_rng(0)
    sizes = [3, 2, 1, 40, 12, 13, *[9] * 7]
    return pd.DataFrame(
        {index: pd.Categorical(rng.geometric(0.4, row_count) % size, range(size)) for index, size in enumerate(sizes)}
    )


@pytest.mark.parametrize("has_varying_weights", [False, True])
@pytest.mark.parametrize(
    ("frame", "child", "parents"),
    [
        (generate_discrete_frame(3000), 0, ()),
        (generate_discrete_frame(3000), 3, (0, 1, 2)),
        (generate_discrete_frame(300), 0, (3, 4)),
        (sample_frame(GAUSSIAN_NETWORK, 200), 3, (0, 2)),
        (HYBRID_FRAME, 2, ()),
        (HYBRID_FRAME, 4, (0, 3)),
    ],
)
def test_scorer_gains_equal_bic_differences(frame, child, parents, has_varying_weights, monkeypatch):
    monkeypatch.setattr("sepset_plugins.scores.discrete._MAX_BATCH_SUMS", 5000)
    weights = np.linspace(1, 2, len(frame)) if has_varying_weights else np.full(len(frame), 2.0)
    gains = build_scorer(frame, weights)(child, parents)[1]
    base_score = compute_bic(build_family_graph(frame, child, parents), frame, weights)
    for variable in set(range(min(frame.shape[1], 7))) - {child} | {frame.shape[1] - 1} - {child}:
        expected = compute_bic(build_family_graph(frame, child, {*parents} ^ {variable}), frame, weights) - base_score
        assert gains[variable] == pytest.approx(expected, abs=1e-6)


def test_scorer_gains_equal_bdeu_differences():
    frame = generate_discrete_frame(500)

    def compute_bdeu(parents):
        counts = frame.groupby([*parents, 0], observed=False).size().to_numpy().reshape(-1, 3)
        row_pseudo_count = 5 / len(counts)
        entry_pseudo_count = 5 / counts.size
        return np.sum(gammaln(row_pseudo_count) - gammaln(counts.sum(axis=1) + row_pseudo_count)) + np.sum(
            gammaln(counts + entry_pseudo_count) - gammaln(entry_pseudo_count)
        )

    score, gains = build_scorer(frame, None, "bdeu", sample_size=5.0)(0, (1, 3))
    assert score == pytest.approx(compute_bdeu([1, 3]))
    assert gains[1:6] == pytest.approx([compute_bdeu(sorted({1, 3} ^ {variable})) - score for variable in range(1, 6)])


@pytest.mark.parametrize("seed", range(5))
def test_tabu_search_finds_optimum_for_five_variables(seed):
    frame = sample_frame(workloads.generate_network(5 + seed, 4), 400, seed=seed).iloc[:, -5:]
    scorer = cache(build_scorer(frame))

    def compute_best_family_score(child, predecessors):
        subsets = (
            tuple(np.compress(mask, predecessors).tolist()) for mask in product([0, 1], repeat=len(predecessors))
        )
        return max(scorer(child, subset)[0] for subset in subsets)

    best_score = max(
        sum(compute_best_family_score(variable, sorted(order[:position])) for position, variable in enumerate(order))
        for order in permutations(range(5))
    )
    assert compute_bic(ss.learn_structure(frame), frame) == pytest.approx(best_score)


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize(("model", "score"), [(STUDENT, "bic"), (STUDENT, "bdeu"), (GAUSSIAN_NETWORK, "bic")])
def test_learn_structure_recovers_equivalence_class(model, score, missing_fraction):
    graph = ss.learn_structure(sample_frame(model, 5000, missing_fraction), score=score)
    assert list(graph) == list(model.variables)
    assert ss.Structure(graph).markov_equivalent(model)


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_learn_structure_recovers_hybrid_network(missing_fraction):
    model = ss.BayesianNetwork(
        [
            ss.CPT("s", [0, 1], [0.5, 0.5]),
            ss.CPT("t", [0, 1], [[0.8, 0.2], [0.3, 0.7]], ["s"]),
            ss.Gaussian("x"),
            ss.Gaussian("y", ["x", "t"], weights=[[2, -1]]),
        ]
    )
    assert ss.Structure(ss.learn_structure(sample_frame(model, 4000, missing_fraction))).markov_equivalent(model)


@pytest.mark.parametrize("method", ["tabu", "chow-liu"])
@pytest.mark.parametrize("seed", range(6))
def test_learn_structure_satisfies_constraints(method, seed):
    model = workloads.generate_network(8, 4)
    rng = np.random.default_rng(seed)
    frame = sample_frame(model, 500, 0.1 * (seed == 0))
    names = rng.permutation(model.variables).tolist()
    required = [(names[0], names[1]), (names[1], names[2])]
    forbidden = [edge for edge in permutations(names, 2) if rng.random() < 0.4 and edge not in required]
    graph = ss.learn_structure(frame, method, required=required, forbidden=forbidden, max_parents=1 + seed % 2)
    assert nx.is_directed_acyclic_graph(graph)
    assert set(required) < set(graph.edges)
    assert not set(forbidden) & set(graph.edges)
    assert max(dict(graph.in_degree).values()) <= (1 if method == "chow-liu" else 1 + seed % 2)
    assert not ss.learn_structure(frame, method, max_parents=0).edges


def test_chow_liu_maximizes_mutual_information():
    from sklearn.metrics import mutual_info_score

    frame = sample_frame(workloads.generate_network(12, 4), 800)
    graph = nx.complete_graph(frame.columns)
    nx.set_edge_attributes(
        graph,
        {(source, target): mutual_info_score(frame[source], frame[target]) for source, target in graph.edges},
        "weight",
    )
    tree = ss.learn_structure(frame, "chow-liu")
    assert set(map(frozenset, tree.edges)) == set(map(frozenset, nx.maximum_spanning_tree(graph).edges))
    assert next(nx.topological_sort(tree)) == "v0"


@pytest.mark.parametrize("seed", range(20))
def test_max_arborescence_agrees_with_networkx(seed):
    rng = np.random.default_rng(seed)
    weights = rng.random((9, 10))
    pair_weights = rng.random((9, 9))
    weights += np.pad(pair_weights + pair_weights.T, ((0, 0), (0, 1)))
    weights[:, :9][(rng.random((9, 9)) < 0.3) | np.eye(9, dtype=bool)] = -np.inf
    graph = nx.DiGraph(
        (parent, child, {"weight": weights[child, parent]}) for child, parent in np.argwhere(weights > 0).tolist()
    )
    expected = nx.maximum_spanning_arborescence(graph)
    assert set(zip(find_max_arborescence(weights).tolist(), range(9), strict=True)) == set(expected.edges)


def test_learn_structure_treats_weights_as_repeated_rows():
    frame = sample_frame(STUDENT, 3000)
    distinct_rows = frame.value_counts().reset_index()
    graph = ss.learn_structure(distinct_rows.drop(columns="count"), weights=distinct_rows["count"])
    assert ss.Structure(graph).markov_equivalent(ss.learn_structure(frame))


def test_tabu_search_outscores_generating_graph(data):
    alarm_network = workloads.load_network("alarm")
    frame = sample_frame(alarm_network, 5000)
    assert compute_bic(ss.learn_structure(frame), frame) > compute_bic(alarm_network.graph, frame)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "chowliu"}, "Did you mean 'chow-liu'"),
        ({"score": "k2"}, "must be one of"),
        ({"score": "bdeu", "sample_size": 0}, "above 0"),
        ({"required": [("D", "G"), ("G", "L"), ("L", "D")]}, "cycle"),
        ({"required": [("D", "G")], "forbidden": [("D", "G")]}, "both required and forbidden"),
        ({"required": [("D", "G"), ("I", "G")], "max_parents": 1}, "may have at most 1"),
        ({"required": [("D", "Q")]}, "'Q' is not a variable"),
        ({"forbidden": ("D", "G")}, "An edge is a pair"),
        ({"required": [("x", "D")]}, "cannot have the continuous parent"),
        ({"max_parents": -1}, "max_parents must be an integer"),
    ],
)
def test_learn_structure_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ss.SepsetError, match=message):
        ss.learn_structure(sample_frame(STUDENT, 5).assign(x=0.5), **arguments)


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize("seed", range(4))
def test_tabu_search_terminates_on_collinear_columns(seed, missing_fraction):
    rng = np.random.default_rng(seed)
    a_values, b_values = rng.normal(50, 10, (2, 500))
    frame = (
        pd.DataFrame({"a": a_values, "b": b_values, "total": a_values + b_values})
        .round(2)
        .mask(rng.random((500, 3)) < missing_fraction)
    )
    assert nx.is_weakly_connected(ss.learn_structure(frame))


def test_learn_structure_rejects_weights_that_sum_to_one():
    with pytest.raises(ss.EvidenceError, match="count as 1 rows"):
        ss.learn_structure(sample_frame(STUDENT, 100), weights=np.full(100, 0.01))
