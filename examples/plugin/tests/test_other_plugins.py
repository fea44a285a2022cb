"""The backend and the conditional distributions. The package must be installed."""

import numpy as np
import pytest

import sepset as ss
from sepset.testing import check_backend
from sepset_example import Majority, Poisson


def test_backend_passes_conformance_kit():
    """The kit raises `AssertionError` with a description of each failure."""
    check_backend("branch-and-bound")


def test_majority_of_three_votes():
    """Compare with the binomial probability of at least two votes."""
    votes = [ss.CPT(name, ["no", "yes"], [0.4, 0.6]) for name in "ABC"]
    network = ss.BayesianNetwork([*votes, Majority("M", ("no", "yes"), tuple("ABC"))])
    assert ss.infer(network).marginals()["M"]["yes"] == pytest.approx(0.6**3 + 3 * 0.6**2 * 0.4)


def test_poisson_network_answers_after_saving(tmp_path):
    """Compare with Bayes' rule for the rates 1 and 4."""
    network = ss.BayesianNetwork([ss.CPT("Ill", [0, 1], [0.5, 0.5]), Poisson("Visits", ["Ill"], np.log([1, 4]))])
    ss.write(network, tmp_path / "visits.sepset")
    posterior = ss.infer(ss.read(tmp_path / "visits.sepset")).marginals({"Visits": 3}, "Ill")["Ill"]
    odds = 4**3 * np.exp(-3)
    assert posterior[1] == pytest.approx(odds / (1 + odds))
