"""The energy of complete assignments."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sepset as ss
from sepset.testing import random_model


def test_energy_matches_published_assignment():
    model = ss.examples.misconception()
    assert model.energy({"A": 1, "B": 1, "C": 0, "D": 1}) == pytest.approx(-np.log(100_000))
    assert model.energy(ss.infer(model).mpe()) == pytest.approx(-15.424948)


@pytest.mark.parametrize("is_directed", [True, False])
def test_energy_of_frame_matches_joint(is_directed):
    model = random_model(3, is_directed, zeros=0.25)
    assignments = pd.MultiIndex.from_product(model.states.values(), names=model.variables)
    frame = assignments.to_frame().iloc[:, ::-1]
    inference = ss.infer(model, "enumeration")
    expected_weights = inference.joint(model.variables).values.ravel() * np.exp(inference.log_partition())
    energies = model.energy(frame)
    assert energies.index.equals(frame.index)
    assert_allclose(np.exp(-energies), expected_weights)
    assert np.isinf(energies).any()
    assert model.energy(frame.iloc[5]) == energies.iloc[5]


@pytest.mark.parametrize(
    "assignment", [{"A": 1, "B": 1, "D": 0}, pd.DataFrame({"A": [1, 1], "B": 1, "C": [0, None], "D": 1})]
)
def test_energy_rejects_incomplete_assignment(assignment):
    with pytest.raises(ss.EvidenceError, match="no single label for 'C'"):
        ss.examples.misconception().energy(assignment)


@pytest.mark.parametrize(
    ("labels", "message"), [(np.zeros((3, 2), int), "shape"), (np.full((2, 3), 3), "0 to 2"), ([-1] * 6, "0 to 2")]
)
def test_energy_rejects_invalid_label_array(labels, message):
    model = ss.PairwiseMRF.grid(np.zeros((2, 3, 3)), 1 - np.eye(3))
    with pytest.raises(ss.EvidenceError, match=message):
        model.energy(labels)
