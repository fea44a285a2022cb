"""External scores, searches and independence tests under `learn_structure`."""

import math
import time
from collections import Counter
from contextlib import ExitStack
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import sepset as ss
from sepset.plugin import hookimpl
from sepset.testing import plugged_in
from tests.support.models import sample_frame

pytestmark = pytest.mark.once

STUDENT = ss.examples.student()
FRAME = sample_frame(STUDENT, 3000)
HOOK_NAMES = {"score_family": "sepset_scores", "find_graph": "sepset_searches", "run_test": "sepset_independence_tests"}


@pytest.fixture
def register():
    """Return a function that registers an object with the given members, under the name "external"."""
    with ExitStack() as stack:

        def register_object(**members):
            [hook_name] = [HOOK_NAMES[name] for name in members if name in HOOK_NAMES]
            hook = hookimpl(lambda: [SimpleNamespace(name="external", **members)])
            stack.enter_context(plugged_in(type("Plugin", (), {hook_name: staticmethod(hook)})))

        yield register_object


def compute_bic(data, child, parents):
    groups, group_count = data.group_rows(parents)
    state_count = data.sizes[child]
    entries = groups * state_count + data.codes[child]
    counts = np.bincount(entries, data.weights, group_count * state_count).reshape(group_count, state_count)
    log_likelihood = np.sum(counts * np.log(np.maximum(counts / counts.sum(axis=1, keepdims=True), 1e-300)))
    penalty = data.options.get("penalty", 1) * math.log(data.weights.sum()) / 2
    return log_likelihood - penalty * data.sizes[parents].prod() * (state_count - 1)


def find_ordered_graph(problem):
    """Select the best subset of the earlier variables as each variable's parents."""
    edges = []
    for child in range(len(problem.variables)):
        subsets = [subset for size in range(child + 1) for subset in combinations(range(child), size)]
        edges += [(parent, child) for parent in max(subsets, key=lambda subset: problem.score_family(child, subset))]
    return edges


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize("method", ["tabu", "chow-liu"])
def test_external_score_matches_builtin_score(register, method, missing_fraction):
    register(score_family=compute_bic, options=("penalty",))
    frame = sample_frame(STUDENT, 1000, missing_fraction)
    graph = ss.learn_structure(frame, method, score="external")
    assert ss.Structure(graph).markov_equivalent(ss.learn_structure(frame, method))


def test_score_is_called_once_for_each_allowed_family(register):
    calls = Counter()

    def score_family(data, child, parents):
        calls[child, *parents] += 1
        return compute_bic(data, child, parents)

    register(score_family=score_family)
    ss.learn_structure(FRAME, score="external", max_parents=2, forbidden=[("D", "L")], required=[("I", "G")])
    d_index, i_index, g_index, l_index = map(list(FRAME).index, "DIGL")
    assert set(calls.values()) == {1}
    for child, *parents in calls:
        assert len(parents) <= 2
        assert child != l_index or d_index not in parents
        assert child != g_index or i_index in parents


@pytest.mark.parametrize("score", ["bic", "bdeu"])
def test_external_search_recovers_graph_and_receives_constraints_as_scores(register, score):
    register(find_graph=find_ordered_graph)
    graph = ss.learn_structure(sample_frame(STUDENT, 3000, 0.1), "external", score=score)
    assert set(graph.edges) == set(STUDENT.graph.edges)
    graph = ss.learn_structure(FRAME, "external", score=score, required=[("D", "I")], forbidden=[("G", "L")])
    assert graph.has_edge("D", "I")
    assert not graph.has_edge("G", "L")


def test_search_with_only_tests_runs_once_on_observed_rows(register):
    outcomes = []

    def find_graph(problem):
        outcomes.append(problem.run_test(4, 0, [2]))
        pairs = combinations(range(5), 2)
        return [(i, j) for i, j in pairs if problem.run_test(i, j, set(range(j)) - {i}).p_value < 0.001]

    register(find_graph=find_graph)
    frame = sample_frame(STUDENT, 3000, 0.1)
    assert set(ss.learn_structure(frame, "external").edges) == set(STUDENT.graph.edges)
    expected = ss.check_independence(frame, *frame.columns[[0, 4, 2]])
    assert outcomes == [(expected.p_value, expected.statistic, expected.degrees_of_freedom)]


@pytest.mark.parametrize("continuous", [[], ["x"], ["x", "y", "z"]])
def test_imputed_counts_are_observed_values_that_preserve_dependence(register, continuous):
    rng = np.random.default_rng(0)
    x_values = rng.poisson(8, 300)
    frame = pd.DataFrame({"x": x_values, "y": rng.poisson(2 * x_values), "z": rng.poisson(2 * x_values)})
    rounds = []

    def find_graph(problem):
        rounds.append(problem.data.get_numbers([0, 1, 2]))
        return [(0, 1), (0, 2)]

    register(score_family=compute_bic)
    register(find_graph=find_graph)
    with pytest.warns(UserWarning, match="scored no family"):
        ss.learn_structure(frame.mask(rng.random((300, 3)) < 0.3), "external", score="external", continuous=continuous)
    assert all(np.isin(numbers, frame[name]).all() for name, numbers in zip(frame, rounds[-1], strict=True))
    assert np.corrcoef(rounds[0])[0, 1] < 0.55
    assert np.corrcoef(rounds[-1]) == pytest.approx(frame.corr().to_numpy(), abs=0.07)


def test_score_decides_whether_discrete_variable_has_continuous_parent(register):
    register(score_family=lambda data, child, parents: -len(parents))
    frame = sample_frame(STUDENT, 100, 0.1).assign(x=np.linspace(0, 1, 100))
    assert list(ss.learn_structure(frame, score="external", required=[("x", "D")]).edges) == [("x", "D")]


@pytest.mark.parametrize("has_reported", [False, True])
def test_time_limit_ends_search_that_ignores_it(register, monkeypatch, has_reported):
    def find_graph(problem):
        problem.report_progress(0.5, [(0, 1)] if has_reported else None)
        monkeypatch.setattr(time, "monotonic", lambda: math.inf)
        problem.score_family(0, ())
        pytest.fail("The search continued after the deadline.")

    register(find_graph=find_graph)
    with ExitStack() as stack:
        if not has_reported:
            stack.enter_context(pytest.warns(UserWarning, match="before it reported a graph"))
        assert len(ss.learn_structure(FRAME, "external", time_limit=100).edges) == has_reported


def test_tabu_stops_scoring_neighbors_after_time_limit(register):
    calls = []
    register(score_family=lambda data, child, parents: calls.append(parents) or 0.0)
    assert not ss.learn_structure(FRAME, score="external", time_limit=1e-9).edges
    assert calls == [[]] * 5


@pytest.mark.parametrize(
    ("edges", "arguments", "message"),
    [
        ([(0, 1), (1, 2), (2, 0)], {}, "with the cycle"),
        ([(0, 1)], {"forbidden": [("D", "I")]}, "forbidden edge"),
        ([], {"required": [("D", "I")]}, "without the required edge"),
        ([(0, 2), (1, 2)], {"max_parents": 1}, "has 2 parents"),
        ([(0, -1)], {}, "indices from 0 to 4"),
        ([("D", "I")], {}, "indices from 0 to 4"),
        (np.zeros((5, 5), bool), {}, "indices from 0 to 4"),
        (None, {}, "returned None"),
        ([(0, 1, "o->")], {}, "needs directed edges"),
    ],
)
def test_invalid_graph_names_search(register, edges, arguments, message):
    register(find_graph=lambda problem: edges)
    with pytest.raises(ss.SepsetError, match=f"The search 'external'.*{message}"):
        ss.learn_structure(FRAME, "external", **arguments)


@pytest.mark.parametrize("parents", [[5], [-1], [0], [1, 1], ["D"]])
def test_invalid_indices_do_not_reach_kernels(register, parents):
    register(find_graph=lambda problem: problem.compute_gains(0, parents))
    with pytest.raises(ss.InvalidArgument, match="distinct indices from 0 to 4"):
        ss.learn_structure(FRAME, "external")


@pytest.mark.parametrize(
    ("children", "is_parent"),
    [([5], np.zeros((1, 5), bool)), ([-1], np.zeros((1, 5), bool)), ([0], np.eye(1, 5, dtype=bool)), ([0], [[1, 2]])],
)
def test_invalid_batch_does_not_reach_kernels(register, children, is_parent):
    register(find_graph=lambda problem: problem.compute_batch_gains(children, is_parent))
    with pytest.raises(ss.InvalidArgument, match="children must be indices from 0 to 4"):
        ss.learn_structure(FRAME, "external")


@pytest.mark.parametrize("score", ["bic", "external"])
def test_batch_gains_equal_differences_of_allowed_family_scores(register, score):
    families = [(2, {1}), (2, {0}), (2, {0, 1}), (2, {0, 1, 3}), (4, set()), (4, {0})]

    def find_graph(problem):
        is_parent = [[variable in parents for variable in range(5)] for _, parents in families]
        scores, gains = problem.compute_batch_gains([child for child, _ in families], is_parent)
        assert (scores > -math.inf).tolist() == [True, False, True, False, True, False]
        for (child, parents), family_score, family_gains in zip(families, scores, gains, strict=True):
            assert family_score == pytest.approx(problem.score_family(child, parents))
            for variable in set(range(5)) - {child}:
                neighbor_score = problem.score_family(child, parents ^ {variable})
                expected = neighbor_score - family_score if family_score > -math.inf else -math.inf
                assert family_gains[variable] == pytest.approx(expected)
        return [(1, 2)]

    register(score_family=compute_bic)
    register(find_graph=find_graph)
    names = list(FRAME)
    constraints = {"required": [(names[1], names[2])], "forbidden": [(names[0], names[4])], "max_parents": 2}
    assert len(ss.learn_structure(FRAME, "external", score=score, **constraints).edges) == 1


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"score_family": lambda *_: math.nan}, "returned nan for 'D' without parents"),
        ({"score_family": lambda *_: None}, "returned None"),
        ({"score_batch_neighbors": lambda *_: np.zeros(5)}, r"array of shape \(5, 5\)"),
        ({"score_neighbors": lambda *_: (0.0, np.zeros(4))}, r"array of shape \(5,\)"),
        ({"score_neighbors": lambda *_: (0.0, np.full(5, np.nan))}, "returned nan for 'D' with the parents 'I'"),
    ],
)
def test_invalid_score_names_plugin(register, members, message):
    register(**{"score_family": compute_bic} | members)
    with pytest.raises(ss.ModelError, match=f"score 'external'.*{message}"):
        ss.learn_structure(FRAME, score="external")


def test_score_that_rejects_a_column_declines_the_frame(register):
    register(score_family=lambda *_: -math.inf)
    with pytest.raises(ss.InvalidArgument, match="score 'external' does not allow 'D' without parents"):
        ss.learn_structure(FRAME, score="external")


@pytest.mark.parametrize("result", [math.nan, 1.5, True, None, (0.5, 1.0)])
def test_invalid_p_value_names_test(register, result):
    register(run_test=lambda *_: result)
    with pytest.raises(ss.ModelError, match=r"The test 'external' returned .* for \(D ⟂ I\)"):
        ss.check_independence(FRAME, "D", "I", test="external")


def test_options_must_be_declared_and_used():
    assert not ss.learn_structure(FRAME, penalty=1000).edges
    with pytest.raises(ss.InvalidArgument, match="'tabu', 'bdeu' takes no option 'penalty'"):
        ss.learn_structure(FRAME, score="bdeu", penalty=2)
    with pytest.warns(UserWarning, match="ran no test"):
        ss.learn_structure(FRAME, test="g-test")


def test_chow_liu_adds_common_parents_to_tree():
    graph = ss.learn_structure(FRAME, "chow-liu", common_parents="G")
    assert graph.out_degree["G"] == 4
    assert len(graph.edges) == 7
    with pytest.raises(ss.ModelError, match="common_parents cannot be parents of 'D'"):
        ss.learn_structure(FRAME, "chow-liu", common_parents="G", forbidden=[("G", "D")])
    with pytest.raises(ss.ModelError, match="may have at most 1"):
        ss.learn_structure(FRAME, "chow-liu", required=[("D", "G"), ("I", "G")])
