"""The evidence, arguments and results of queries with one set of evidence."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from tests.support.models import build_conflicting_evidence_scenario, build_random_grid

STUDENT_INFERENCE = ss.infer(ss.examples.student())


def create_pickle_copy(value):
    return pickle.loads(pickle.dumps(value))


def compute_observed_marginal(labels, value):
    model = ss.BayesianNetwork([ss.CPT("X", labels, np.full(len(labels), 1 / len(labels)))])
    return ss.infer(model).marginals({"X": value})["X"].values.tolist()


@pytest.mark.parametrize(
    ("labels", "value"),
    [
        (["False", "True"], True),
        (["false", "true"], " TRUE "),
        ([False, True], "true"),
        ([0, 1], 1.0),
        ([0, 1], "1"),
        (["0", "1"], np.float64(1)),
        (["0", "1"], np.int8(1)),
        (["0.5", "1.0"], 1),
        (["a", "A"], "A"),
        (["12", "1_2"], "1_2 "),
        (["a", "b"], ss.OneOf(["B"])),
        (["a", "b"], ss.Likelihood({"b": 2, "a": 0})),
        (["a", "b"], ss.Likelihood(pd.Series([2, 0], ["b", "a"]))),
    ],
)
def test_evidence_value_matches_unique_label(labels, value):
    assert compute_observed_marginal(labels, value) == [0, 1]


@pytest.mark.parametrize("value", [None, np.nan, pd.NA, pd.NaT, np.float32("nan")])
def test_missing_value_is_unobserved_despite_similar_label(value):
    assert compute_observed_marginal(["None", "nan"], value) == [0.5, 0.5]


@pytest.mark.parametrize(
    ("run_query", "message"),
    [
        (lambda: compute_observed_marginal(["ab", "AB"], "Ab"), "more than one state of 'X': 'ab', 'AB'"),
        (lambda: compute_observed_marginal(["a", "b"], 1), "1 is not a state of 'X'"),
        (lambda: STUDENT_INFERENCE.marginals({"GG": "g1"}), "not a variable of the model.* Did you mean 'G'"),
        (lambda: STUDENT_INFERENCE.marginals({"G": "g1", "g": "g2"}), "same variable"),
        (lambda: STUDENT_INFERENCE.marginals({"G": ["g1", "g2"]}), "ss.OneOf"),
        (lambda: STUDENT_INFERENCE.marginals({"G": ss.Likelihood([1, 2])}), "one for each of its states"),
        (lambda: STUDENT_INFERENCE.marginals(["G"]), "Evidence is a dict"),
        (lambda: STUDENT_INFERENCE.marginals(variables=[]), "empty"),
        (lambda: STUDENT_INFERENCE.joint(["G", "G"]), "more than once"),
        (lambda: STUDENT_INFERENCE.joint({"G": "g1"}), "Is it the evidence"),
        (lambda: STUDENT_INFERENCE.marginals(variables="G")["I"], "not a variable of this result"),
        (lambda: STUDENT_INFERENCE.joint(["G", "I"])["g1"], "one label for each"),
        (lambda: ss.Likelihood([1, -1]), "non-negative"),
        (lambda: ss.Likelihood([1, np.nan]), "finite"),
        (lambda: ss.Likelihood({0.9, 0.1}), "takes a list"),
        (lambda: STUDENT_INFERENCE.joint({"G", "I"}), "not a set"),
        (lambda: ss.OneOf("g1"), "list of labels"),
    ],
)
def test_invalid_evidence_error_names_cause(run_query, message):
    with pytest.raises(ss.EvidenceError, match=message):
        run_query()


@pytest.mark.parametrize("value", [ss.OneOf([]), ss.Likelihood([0, 0, 0])])
def test_evidence_excluding_every_state_is_impossible(value):
    with pytest.raises(ss.ImpossibleEvidence, match="'G'"):
        STUDENT_INFERENCE.marginals({"G": value}, "D")


@pytest.mark.parametrize(
    ("run_query", "error_class", "message"),
    [
        (lambda: STUDENT_INFERENCE.top(0), ss.Unsupported, "at least 1"),
        (lambda: STUDENT_INFERENCE.sample(2.5), ss.Unsupported, "must be an integer"),
        (lambda: STUDENT_INFERENCE.sample(5, seed=-1), ss.Unsupported, "seed"),
        (lambda: STUDENT_INFERENCE.sample(10**14), ss.TooCostly, "result would take"),
        (lambda: ss.infer(build_random_grid(10)).joint(range(100)), ss.TooCostly, "result would take"),
        (lambda: STUDENT_INFERENCE.run({"G": "g1"}), ss.Unsupported, "Expected a query"),
        (lambda: ss.infer("alarm.bif"), ss.ModelError, "ss.read"),
        (lambda: ss.infer(STUDENT_INFERENCE.model, "junction tree"), ss.Unsupported, "Did you mean 'junction-tree'"),
        (lambda: ss.infer(STUDENT_INFERENCE.model, thread=1), ss.Unsupported, "Did you mean 'threads'"),
        (lambda: ss.infer(STUDENT_INFERENCE.model, "elimination", samples=9), ss.Unsupported, "option 'samples'"),
        (lambda: ss.infer(STUDENT_INFERENCE.model, threads=0), ss.Unsupported, "at least 1"),
        (lambda: ss.infer(STUDENT_INFERENCE.model, memory_limit="2GB"), ss.Unsupported, "number of bytes"),
        (lambda: ss.infer(build_random_grid(6), "enumeration").mpe(), ss.TooCostly, "1e11 assignments"),
    ],
)
def test_invalid_argument_error_names_cause(run_query, error_class, message):
    with pytest.raises(error_class, match=message):
        run_query()


def test_marginals_behave_as_mapping_and_print_as_table():
    result = STUDENT_INFERENCE.marginals({"G": "g3"}, ["I", "G"])
    assert (list(result), "I" in result, "D" in result, result.get("D")) == (["I", "G"], True, False, None)
    assert dict(result["G"]) == {"g1": 0, "g2": 0, "g3": 1}
    assert repr(result).splitlines()[:2] == ["variable  state  probability", "I         i0     0.921053"]
    frame = result.to_pandas()
    assert frame.iloc[-1].tolist() == ["G", "g3", 1]
    assert frame.attrs["info"] == result.info == result["I"].info
    assert (result.info.exact, result.info.converged) == (True, True)


def test_marginals_repr_truncates_long_table():
    assert repr(ss.infer(build_conflicting_evidence_scenario()[0]).marginals()).endswith("... and 1,942 more rows")


def test_joint_axes_follow_requested_order():
    joint = STUDENT_INFERENCE.joint(["G", "I"], {"D": "d0"})
    assert_allclose(joint.values, [[0.21, 0.27], [0.28, 0.024], [0.21, 0.006]])
    assert joint["g2", "i1"] == joint.to_pandas()["g2", "i1"] == joint.values[1, 1]


def test_assignments_include_observed_variables():
    ranking = STUDENT_INFERENCE.top(3, {"L": "l1"})
    assert ranking[0] == STUDENT_INFERENCE.mpe({"L": "l1"})
    assert ranking.to_pandas()["L"].tolist() == ["l1"] * 3
    assert ranking[0].to_pandas()["L"] == "l1"
    assert repr(ranking).splitlines()[0].split() == ["log", "score", "D", "I", "G", "S", "L"]


def test_sample_returns_frame_of_categoricals():
    frame = STUDENT_INFERENCE.sample(50, {"G": "g2"}, seed=1)
    assert frame["G"].cat.categories.tolist() == ["g1", "g2", "g3"]
    assert frame.attrs["info"].exact
    assert frame.equals(ss.infer(STUDENT_INFERENCE.model, seed=1).sample(50, {"G": "g2"}))
    assert not STUDENT_INFERENCE.sample(50).equals(STUDENT_INFERENCE.sample(50))
    assert STUDENT_INFERENCE.sample(0).shape == (0, 5)


@pytest.mark.parametrize("state_count", [127, 128, 129, 40_000])
def test_sample_handles_many_states(state_count):
    model = ss.MarkovNetwork(
        [ss.Factor(["X"], np.arange(state_count) == state_count - 1), ss.Factor(["X", "Y"], np.ones((state_count, 2)))]
    )
    assert ss.infer(model).sample(3)["X"].tolist() == [state_count - 1] * 3


def test_results_errors_and_inference_survive_pickling():
    assert create_pickle_copy(STUDENT_INFERENCE.marginals()) == create_pickle_copy(STUDENT_INFERENCE).marginals()
    assert create_pickle_copy(STUDENT_INFERENCE.log_evidence({"D": "d0"})).info.exact
    assert create_pickle_copy(STUDENT_INFERENCE.top(2)) == STUDENT_INFERENCE.top(2)
    assert_array_equal(create_pickle_copy(STUDENT_INFERENCE.joint(["D", "G"])), STUDENT_INFERENCE.joint(["D", "G"]))
    assert str(create_pickle_copy(ss.NotConverged("why", partial=1))) == "why"


def test_run_does_not_modify_query():
    query = ss.queries.Marginals({"G": "g1"}, ["I"])
    assert STUDENT_INFERENCE.run(query) == STUDENT_INFERENCE.run(query)
    assert query == ss.queries.Marginals({"G": "g1"}, ["I"])


def test_frame_attrs_support_concat_and_json():
    frames = [STUDENT_INFERENCE.sample(2), STUDENT_INFERENCE.sample(2)]
    assert json.loads(json.dumps(pd.concat(frames).attrs))["info"][:2] == ["ancestral", True]


def test_queries_accept_unbounded_limits():
    inference = ss.infer(STUDENT_INFERENCE.model, memory_limit=np.inf)
    assert len(inference.top(10**30)) == 48
    assert len(inference.predict(inference.sample(9), "G")) == 9
