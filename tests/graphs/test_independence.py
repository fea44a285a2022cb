"""Independence queries, compared with published answers, with networkx and with numerical independence."""

import pickle
from itertools import combinations, product

import networkx as nx
import numpy as np
import pytest

import sepset as ss
from tests.support.models import build_random_chain_graph, build_xor_model

TEXTBOOK_DAG = ss.Structure([(1, 2), (1, 3), (2, 4), (3, 5), (2, 6), (5, 6)])
UNDIRECTED_FRACTIONS = {"directed": 0.0, "chain": 0.5, "undirected": 1.0}


def iter_statements(variables):
    """Yield each pair of variables with each conditioning set of the other variables."""
    for pair in combinations(variables, 2):
        other_variables = [name for name in variables if name not in pair]
        for size in range(len(other_variables) + 1):
            for conditioning_set in combinations(other_variables, size):
                yield (*pair, conditioning_set)


def find_separations(graph):
    return {statement for statement in iter_statements(sorted(graph.variables)) if graph.independent(*statement)}


def test_d_separation_matches_textbook_example():
    assert TEXTBOOK_DAG.independent(1, 6, given=[2, 3])
    assert TEXTBOOK_DAG.active_path(1, 6, given=[2, 3]) is None
    assert not TEXTBOOK_DAG.independent(2, 3, given=[1, 6])
    path = TEXTBOOK_DAG.active_path(2, 3, given=[1, 6])
    assert path == [2, 6, 5, 3]
    assert path.steps == ((6, "v-structure", 6), (5, "cascade", None))
    assert repr(path).startswith("2 -> 6 <- 5 <- 3\n")
    assert TEXTBOOK_DAG.markov_blanket(2) == {1, 4, 5, 6}
    assert TEXTBOOK_DAG.markov_blanket([2, 4]) == {1, 5, 6}
    assert TEXTBOOK_DAG.active_path([4], [3, 5]).steps[-1] == (1, "common parent", None)


def test_observed_descendant_activates_v_structure():
    student = ss.examples.student()
    assert student.independent("D", ["I", "S"])
    assert student.active_path("D", "S", given="L").steps[0] == ("G", "v-structure", "L")
    assert student.local_independencies("G") == [(("G",), ("S",), ("D", "I"))]
    assert repr(student.local_independencies()[0]) == "(D ⟂ I, S)"


def test_cliques_match_textbook_example():
    graph = ss.Structure(undirected=map(tuple, ["AB", "AC", "BC", "BD", "CD"]))
    assert len(graph.cliques()) == 11
    assert graph.maximal_cliques() == [set("ABC"), set("BCD")]
    assert list(graph.minimal_separators("A", "D")) == [{"B", "C"}]
    assert not list(graph.minimal_separators("A", "B"))


@pytest.mark.parametrize("edge_probability", [0.2, 0.6, 0.9])
def test_maximal_cliques_match_networkx(edge_probability):
    for seed in range(10):
        graph = nx.gnp_random_graph(9, edge_probability, seed)
        assert sorted(map(sorted, ss.Structure(graph).maximal_cliques())) == sorted(map(sorted, nx.find_cliques(graph)))


def test_variable_depends_on_itself_unless_observed():
    assert TEXTBOOK_DAG.active_path([1, 4], 4) == [4]
    assert TEXTBOOK_DAG.independent(1, 2, given=[2])
    assert TEXTBOOK_DAG.independent([], 2)


@pytest.mark.parametrize("graph_type", UNDIRECTED_FRACTIONS)
@pytest.mark.parametrize("seed", range(12))
def test_separation_matches_numerical_independence(graph_type, seed):
    model = build_random_chain_graph(seed, UNDIRECTED_FRACTIONS[graph_type])
    if graph_type == "directed":
        model = ss.BayesianNetwork(model.parts)
    elif graph_type == "undirected":
        model = ss.MarkovNetwork(model.to_markov().factors, model.states)
    joint = ss.infer(model, "enumeration").joint(sorted(model.variables)).values
    separations = find_separations(model)
    for source, target, conditioning_set in iter_statements(range(joint.ndim)):
        summed_axes = tuple(set(range(joint.ndim)) - {source, target, *conditioning_set})
        table = joint.sum(summed_axes, keepdims=True)
        marginal_product = table.sum(source, keepdims=True) * table.sum(target, keepdims=True)
        independent_table = marginal_product / table.sum((source, target), keepdims=True)
        is_independent = np.allclose(table, independent_table, rtol=1e-11, atol=0)
        assert is_independent == ((source, target, conditioning_set) in separations)
    numerical_independencies = {
        (*sorted(statement.first + statement.second), tuple(sorted(statement.given)))
        for statement in ss.independencies(model, 1e-11)
    }
    assert numerical_independencies == separations
    assert ss.factorizes(model, model)
    assert all(model.independent(*statement) for statement in model.local_independencies())


@pytest.mark.parametrize("graph_type", UNDIRECTED_FRACTIONS)
@pytest.mark.parametrize("seed", range(8))
def test_paths_blankets_and_separators_agree_with_separation(graph_type, seed):
    graph = ss.Structure(build_random_chain_graph(seed, UNDIRECTED_FRACTIONS[graph_type], variable_count=7).graph)
    names = sorted(graph.variables)
    separations = find_separations(graph)
    skeleton = graph.graph.to_undirected()
    for source, target, conditioning_set in iter_statements(names):
        path = graph.active_path(source, target, conditioning_set)
        if path:
            assert (path[0], path[-1]) == (source, target)
            assert nx.is_path(skeleton, path)
            for step in path.steps:
                assert step.variable not in conditioning_set or step.connection_type == "v-structure"
            if graph_type != "chain":
                assert len(set(path)) == len(path)
        if graph_type == "directed":
            assert nx.is_d_separator(graph.graph, {source}, {target}, set(conditioning_set)) == (path is None)
    for source, target in combinations(names, 2):
        separators = [set(conditioning_set) for *pair, conditioning_set in separations if pair == [source, target]]
        minimal_separators = [
            separator for separator in separators if not any(subset < separator for subset in separators)
        ]
        assert sorted(map(sorted, graph.minimal_separators(source, target))) == sorted(map(sorted, minimal_separators))
        is_in_blanket = not graph.independent(source, target, set(names) - {source, target})
        assert (target in graph.markov_blanket(source)) == is_in_blanket
        assert graph.moral_graph().has_edge(source, target) == is_in_blanket


def test_markov_equivalent_matches_separations_for_chain_graphs_on_one_skeleton():
    skeleton_edges = [(0, 1), (1, 2), (2, 3), (1, 4), (2, 4)]
    graphs = []
    for orientations in product(("backward", "forward", "undirected"), repeat=len(skeleton_edges)):
        directed_edges = []
        undirected_edges = []
        for edge, orientation in zip(skeleton_edges, orientations, strict=True):
            if orientation == "undirected":
                undirected_edges.append(edge)
            else:
                directed_edges.append(edge if orientation == "forward" else edge[::-1])
        try:
            graphs.append(ss.Structure(directed_edges, undirected_edges))
        except ss.ModelError:  # this orientation has a partially directed cycle
            continue
    sampled_graphs = graphs[::3]
    separation_sets = [find_separations(graph) for graph in sampled_graphs]
    for i, j in combinations(range(len(sampled_graphs)), 2):
        assert sampled_graphs[i].markov_equivalent(sampled_graphs[j]) == (separation_sets[i] == separation_sets[j])
    assert not TEXTBOOK_DAG.markov_equivalent([(1, 2)])
    assert TEXTBOOK_DAG.markov_equivalent(TEXTBOOK_DAG.graph)


def test_independencies_include_those_not_implied_by_graph():
    assert (("coin",), ("xor",), ()) in ss.independencies(build_xor_model())
    assert not build_xor_model().independent("coin", "xor")
    assert ss.independencies(ss.infer(ss.examples.student()).joint(["D", "S"])) == [(("D",), ("S",), ())]


def test_factorizes_accepts_only_compatible_graphs():
    model = ss.examples.misconception()
    assert ss.factorizes(model, nx.cycle_graph("ABCD"))
    assert not ss.factorizes(model, nx.path_graph("ABCD"))
    assert not ss.factorizes(model, [("A", "B"), ("B", "C"), ("A", "D"), ("C", "D")])
    assert ss.factorizes(model, [("A", "B"), ("C", "B"), ("A", "C"), ("A", "D"), ("C", "D")])


def test_factorizes_rejects_markov_distribution_with_zeros():
    """Moussouris's distribution on a square."""
    table = np.zeros((2,) * 4)
    for prefix_length in range(4):
        table[(1,) * prefix_length + (0,) * (4 - prefix_length)] = 1
        table[(0,) * prefix_length + (1,) * (4 - prefix_length)] = 1
    distribution = ss.Factor(range(4), table)
    assert {((0,), (2,), (1, 3)), ((1,), (3,), (0, 2))} <= set(ss.independencies(distribution))
    assert not ss.factorizes(distribution, nx.cycle_graph(4))


def test_parameter_count_matches_known_values():
    assert ss.examples.student().parameter_count() == (15, 47)
    assert ss.examples.misconception().parameter_count() == (8, 15)
    grid = ss.PairwiseMRF.grid(np.zeros((200, 200, 2)), np.eye(2))
    assert repr(grid.parameter_count()) == "<40,001 free parameters; the full joint has about 1e12041>"
    assert grid.markov_blanket(0) == {1, 200}
    assert grid.independent(0, 399, given=[1, 200])


@pytest.mark.parametrize(
    ("invalid_call", "error_type", "message"),
    [
        (lambda: ss.Structure([("A", "B"), ("B", "C"), ("C", "A")]), ss.ModelError, "a cycle: 'A' -> 'B' -> 'C'"),
        (lambda: ss.Structure([("A", "B")], [("B", "C"), ("C", "A")]), ss.ModelError, "partially directed"),
        (lambda: ss.Structure(["AB"]), ss.ModelError, "pair"),
        (lambda: ss.examples.asia().independent("lungs", "tub"), ss.EvidenceError, "Did you mean 'lung'"),
        (lambda: TEXTBOOK_DAG.independent(1, 2, {3: 0}), ss.EvidenceError, "mapping"),
        (lambda: TEXTBOOK_DAG.markov_equivalent(nx.path_graph(3)), ss.ModelError, "same variables"),
        (lambda: ss.Structure(nx.complete_graph(40)).cliques(), ss.TooCostly, "maximal_cliques"),
        (lambda: ss.independencies(ss.PairwiseMRF(np.zeros((30, 2)), [], [])), ss.TooCostly, "at most 12"),
    ],
)
def test_graph_queries_reject_invalid_input(invalid_call, error_type, message):
    with pytest.raises(error_type, match=message):
        invalid_call()


def test_structure_round_trips_through_pickle():
    assert pickle.loads(pickle.dumps(TEXTBOOK_DAG)).markov_equivalent(TEXTBOOK_DAG)
