"""Log-linear models, their features, and conversions between model types."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sepset as ss
from sepset.testing import random_model
from tests.support.models import assert_same_answers, build_serialized_copies

TRIANGLE_EDGES = [("A", "B"), ("B", "C"), ("C", "A")]
BINARY_STATES = dict.fromkeys("ABC", (0, 1))
TRIANGLE_FRAME = pd.DataFrame([(0, 0, 0), (0, 1, 0), (1, 0, 0)], columns=list("ABC"))


def build_triangle_model():
    features = [
        ss.Feature.indicator(TRIANGLE_EDGES, (0, 0), 0.5, "f00"),
        ss.Feature.indicator(TRIANGLE_EDGES, (1, 1), -1.0, "f11"),
    ]
    return ss.LogLinear(features, BINARY_STATES)


def test_feature_counts_match_textbook_example():
    model = build_triangle_model()
    assert model.feature_counts(TRIANGLE_FRAME).to_dict() == pytest.approx({"f00": 5 / 3, "f11": 0})
    weights = np.exp([-1.5, -0.5, 1, 3]) * [1, 3, 3, 1]  # by the number of variables with the label 1
    assert ss.infer(model).log_partition() == pytest.approx(np.log(weights.sum()))
    expected_counts = np.array([[3, 1, 0, 0], [0, 0, 1, 3]]) @ weights / weights.sum()
    assert_allclose(ss.infer(model).feature_counts(), expected_counts)
    assert_allclose(ss.infer(model).feature_counts(TRIANGLE_FRAME), [5 / 3, 0], atol=1e-12)
    assert model.parameter_count() == (2, 7)


def test_feature_counts_equal_gradient_of_log_partition():
    model = build_triangle_model()
    evidence = {"A": ss.Likelihood([1, 3])}
    step_size = 1e-6
    forward_value = ss.infer(model.with_weights({"f11": -1 + step_size})).log_partition(evidence)
    backward_value = ss.infer(model.with_weights({"f11": -1 - step_size})).log_partition(evidence)
    exact_counts = ss.infer(model).feature_counts(evidence)
    assert exact_counts["f11"] == pytest.approx((backward_value - forward_value) / 2 / step_size)
    estimated_counts = ss.infer(model, "gibbs", seed=0).feature_counts(evidence)
    standard_errors = np.array(estimated_counts.attrs["info"].stderr)
    assert np.all(np.abs(estimated_counts - exact_counts) <= 3 * standard_errors)


def test_every_feature_type_matches_dense_table():
    states = {"X": ["a", "b", "c"], "Y": ["c", "a"], "N": [1, 2, 5], "M": [0, 3]}
    feature_table = [[0, 1], [2, 0], [0, -1]]
    features = [
        ss.Feature.equality(["X", "Y"], -0.7),
        ss.Feature(["X", "Y"], feature_table, 0.3),
        ss.Feature.indicator(["Y"], ["a"], 2),
        ss.Feature(
            [["N", "M"], ["M", "N"]], lambda left_label, right_label: left_label * left_label - right_label, 0.1
        ),
        ss.Feature.indicator(["X", "N"], ["b", 5], np.inf),
    ]

    def compute_energy(x, y, n, m):
        """Return the energy for the labels x, y, n and m of the variables X, Y, N and M."""
        if (x, n) == ("b", 5):
            return np.inf
        table_value = feature_table[states["X"].index(x)][states["Y"].index(y)]
        return -0.7 * (x == y) + 0.3 * table_value + 2 * (y == "a") + 0.1 * (n * n - m + m * m - n)

    energies = np.reshape([compute_energy(*labels) for labels in product(*states.values())], (3, 2, 3, 2))
    reference_model = ss.MarkovNetwork([ss.Factor.from_energy(states, energies, states)])
    model = ss.LogLinear(features, states)
    reweighted_model = model.with_weights(list(model.weights.values()))
    for equivalent_model in (model, *build_serialized_copies(model), model.to_markov(), reweighted_model):
        assert_same_answers(equivalent_model, reference_model, {"M": 3})
    assert model.independent("Y", "M", given="X")


@pytest.mark.parametrize("seed", range(6))
def test_conversions_preserve_every_weight(seed):
    model = random_model(seed, directed=seed % 2 == 0, zeros=0.1)
    markov_model = model.to_markov()
    log_linear_model = model.to_log_linear()
    energy_factors = [ss.Factor.from_energy(factor.variables, factor.energies) for factor in model.factors]
    energy_model = ss.MarkovNetwork(energy_factors, model.states)
    for converted_model in (markov_model, log_linear_model, log_linear_model.to_markov(), energy_model):
        assert_same_answers(converted_model, model)
        assert ss.infer(converted_model).log_partition() == pytest.approx(ss.infer(model).log_partition(), abs=1e-12)
    assert set(map(frozenset, markov_model.graph.edges)) == set(map(frozenset, model.moral_graph().edges))


def test_to_log_linear_preserves_constant_factor():
    model = ss.MarkovNetwork([ss.Factor([], 3.0), ss.Factor(["A"], [1, 1])])
    assert ss.infer(model.to_log_linear()).log_partition() == pytest.approx(np.log(6))


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: ss.LogLinear([ss.Feature.equality(["A", "b"])], BINARY_STATES), "Did you mean 'B'"),
        (lambda: ss.LogLinear([ss.Feature.indicator(["A"], [2])], BINARY_STATES), "2 is not a state of 'A'"),
        (lambda: ss.LogLinear([ss.Feature(["A"], [1, 2, 3])], BINARY_STATES), r"shape \(2,\)"),
        (lambda: ss.LogLinear([ss.Feature(["A"], lambda label: None)], BINARY_STATES), "finite"),
        (lambda: ss.LogLinear([ss.Feature(["A"], [1, -1], np.inf)]), "-inf"),
        (lambda: ss.LogLinear([ss.Feature(["A"], [1, 2], name="f")] * 2), "distinct"),
        (lambda: ss.LogLinear([ss.Feature.equality(range(40))], dict.fromkeys(range(40), (0, 1))), "Split"),
        (lambda: ss.Feature.equality([["A", "B"], ["C"]]), "same number"),
        (lambda: ss.Feature.equality(["A", "B"], np.nan), "weight"),
        (lambda: build_triangle_model().with_weights({"f10": 1}), "f11"),
        (lambda: build_triangle_model().feature_counts(TRIANGLE_FRAME[["A", "B"]]), "lacks 'C'"),
    ],
)
def test_log_linear_rejects_invalid_input(invalid_call, message):
    with pytest.raises((ss.ModelError, ss.EvidenceError), match=message):
        invalid_call()
