"""Constructing Bayesian networks and CPTs, and the properties that all models share."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from sepset.testing import random_model

RAIN = ss.CPT("Rain", ["no", "yes"], [0.8, 0.2])


def build_rain_network(wet_table, parents=("Rain",)):
    return ss.BayesianNetwork([RAIN, ss.CPT("Wet", ["no", "yes"], wet_table, parents)])


def build_cyclic_network():
    return ss.BayesianNetwork([ss.CPT(child, [0], [[1]], [parent]) for child, parent in ("AB", "BC", "CA")])


def test_network_exposes_variables_graph_and_factors():
    model = ss.examples.student()
    assert model.variables == ("D", "I", "G", "S", "L")
    assert model.states["G"] == ("g1", "g2", "g3")
    assert set(model.graph.edges) == {("D", "G"), ("I", "G"), ("I", "S"), ("G", "L")}
    assert model.factors[2].variables == ("I", "D", "G")
    assert model.factors[2].values[0, 1].tolist() == [0.05, 0.25, 0.7]
    assert sorted(map(sorted, ss.examples.voting().graph.edges)) == [["A", "B"], ["A", "D"], ["B", "C"], ["C", "D"]]


def test_cpt_accepts_keyed_rows_in_any_order():
    model = build_rain_network({"yes": [0.2, 0.8], ("no",): [0.9, 0.1]})
    assert_array_equal(model.factors[1].values, [[0.9, 0.1], [0.2, 0.8]])


def test_network_rescales_rounded_rows():
    model = ss.BayesianNetwork([ss.CPT("X", [0, 1, 2], [0.3333] * 3)])
    assert_allclose(model.factors[0].values, 1 / 3, rtol=1e-15)


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda: build_rain_network([[0.9, 0.1], [0.6, 0.8]]), "row of 'Wet' for Rain='yes' sums to 1.4"),
        (lambda: ss.CPT("X", [0, 1], [0.6, 0.8]), "row of 'X' sums to 1.4"),
        (lambda: build_rain_network([[0.9, 0.1], [-0.2, 1.2]]), r"-0.2 at \[1, 0\]"),
        (lambda: build_rain_network([[0.9, 0.1], [np.nan, 1]]), "nan at"),
        (lambda: build_rain_network([0.9, 0.1]), r"has shape \(2,\), but needs \(2, 2\)"),
        (lambda: build_rain_network([[0.9, 0.1], [1]]), "rectangular"),
        (lambda: build_rain_network(np.eye(2) * 1j), "rectangular array of numbers"),
        (lambda: build_rain_network(np.eye(3)), "2 states, but its table"),
        (lambda: build_rain_network({"no": [1, 0]}), "for Rain='yes' is missing"),
        (lambda: build_rain_network({"no": [1, 0], "NO": [1, 0]}), "given twice"),
        (lambda: build_rain_network({"no": [1, 0], "yess": [1, 0]}), "Did you mean 'yes'"),
        (lambda: build_rain_network(np.eye(2), ["Rian"]), "Did you mean 'Rain'"),
        (lambda: build_rain_network(np.eye(2), "Rain"), "must be a list"),
        (lambda: build_rain_network(np.eye(2), ["Wet"]), "its own parent"),
        (lambda: ss.CPT("X", ["a", "a"], [0.5, 0.5]), "'a' occurs more than once"),
        (lambda: ss.CPT("X", {"a", "b"}, [0.5, 0.5]), "in order"),
        (lambda: ss.CPT(0.5, [0, 1], [0.5, 0.5]), "str or int"),
        (lambda: ss.CPT("X", [], []), "empty"),
        (lambda: ss.BayesianNetwork([RAIN, RAIN]), "two distributions"),
        (lambda: ss.BayesianNetwork([]), "at least one variable"),
        (lambda: ss.BayesianNetwork([("A", "B")]), "list of CPTs"),
        (build_cyclic_network, "cycle"),
        (lambda: ss.CPT("R", ["no", "yes"], pd.Series({"yes": 0.9, "no": 0.1})), "labeled"),
        (lambda: build_rain_network([pd.Series({"yes": 0.9, "no": 0.1})] * 2), "labeled"),
    ],
)
def test_network_rejects_invalid_input(build_model, message):
    with pytest.raises(ss.ModelError, match=message):
        build_model()


def test_model_is_immutable():
    table = np.array([[0.9, 0.1], [0.2, 0.8]])
    model = build_rain_network(table)
    factor = ss.Factor(["A", "B"], table)
    table[0] = 0.5
    assert model.factors[1].values[0, 0] == factor.values[0, 0] == 0.9
    model.graph.clear()
    assert len(model.graph) == 2
    for instance, attribute_name in ((model, "domain"), (factor, "variables"), (RAIN, "states")):
        with pytest.raises(AttributeError):
            setattr(instance, attribute_name, None)
    for array in (factor.values, factor.log_values, model.factors[0].values):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1


@pytest.mark.parametrize(
    "model",
    [
        ss.examples.misconception(),
        random_model(0, directed=True, zeros=0.3),
        random_model(1, zeros=0.3, spread=3000),
        build_rain_network({"yes": [0.333, 0.666], "no": [0.9, 0.1]}),
        ss.BayesianNetwork([ss.CPT(np.int64(7), np.array(["1", "2"]), [1, 0]), ss.CPT("7", [1, 2], np.eye(2), [7])]),
    ],
)
def test_model_round_trips_through_json_and_pickle(model):
    json_copy = ss.from_data(json.loads(json.dumps(model.to_data())))
    pickle_copy = pickle.loads(pickle.dumps(model))
    for model_copy in (json_copy, pickle_copy):
        assert type(model_copy) is type(model)
        assert model_copy.states == model.states
        assert all(map(np.array_equal, model_copy.arrays, model.arrays, strict=True))
