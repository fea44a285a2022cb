"""The do-operator on networks without plates."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sepset as ss


def test_do_leaves_marginals_of_causes_unchanged():
    student = ss.examples.student()
    marginals = ss.infer(student.do({"G": "g1"})).marginals()
    assert_allclose(marginals["I"].values, [0.7, 0.3])
    assert_allclose(marginals["L"].values, [0.1, 0.9])
    assert_allclose(marginals["G"].values, [1, 0, 0])
    assert student.do({"G": "g1"}).independent("I", "L")
    assert student.conditionals["G"].parents == ("I", "D")


@pytest.mark.parametrize(
    ("intervention", "expected_probability"),
    [
        ([0.5, 0, 0.5], 0.545),
        ({"g3": 0.5, "G1": 0.5}, 0.545),
        (ss.Deterministic("G", ["g1", "g2", "g3"], {"s0": "g3", "s1": "g2"}.get, ["S"]), 0.4),
    ],
)
def test_do_combines_with_evidence(intervention, expected_probability):
    marginals = ss.infer(ss.examples.student().do({"G": intervention})).marginals({"S": "s1"})
    assert marginals["L"]["l0"] == pytest.approx(expected_probability)
    assert marginals["I"]["i1"] == pytest.approx(0.24 / 0.275)


@pytest.mark.parametrize(
    ("interventions", "message"),
    [
        ({"G": "g4"}, "Its states are"),
        ({"G": None}, "not a state"),
        ({"G": ss.CPT("A", [0, 1], [0.5, 0.5])}, "for that variable"),
        ({"I": ss.CPT("I", ["i0", "i1"], np.eye(2), ["L"])}, "cycle"),
    ],
)
def test_do_rejects_invalid_intervention(interventions, message):
    with pytest.raises((ss.ModelError, ss.EvidenceError), match=message):
        ss.examples.student().do(interventions)
