"""The Swendsen-Wang sampler, against exact inference. The package must be installed."""

import numpy as np
import pytest

import sepset as ss
from sepset.benchmarking import generate_ising_grid, generate_network, generate_pairwise_grid
from sepset.testing import check_backend

RANDOM_FIELDS = np.random.default_rng(0).normal(size=(4, 4, 3))


def test_sampler_passes_conformance_kit():
    """Run the kit, with a cold model of our own."""
    cold_case = generate_ising_grid(4, 0.8, field_sd=0.1), {0: 1}
    check_backend("swendsen-wang", models=[cold_case], tolerance=0.02, chains=8)


@pytest.mark.parametrize(
    ("model", "evidence"),
    [
        (generate_ising_grid(8, 0.7, field_sd=0.05), {}),
        (generate_ising_grid(8, -0.6), {0: 1, 63: ss.Likelihood([3, 1])}),
        (ss.PairwiseMRF.grid(0.2 * RANDOM_FIELDS, 1 - np.eye(3), 1.5), {5: 2, 10: ss.OneOf([0, 1])}),
        (ss.PairwiseMRF.grid(RANDOM_FIELDS, np.eye(3)), {}),
    ],
    ids=["cold-ising", "antiferromagnet", "potts", "repulsive-potts"],
)
def test_marginals_match_exact_inference(model, evidence):
    """Compare every probability with the exact one, in units of its standard error."""
    estimate = ss.infer(model, "swendsen-wang", chains=20, seed=0).marginals(evidence)
    expected = ss.infer(model).marginals(evidence)
    assert np.all(np.abs(estimate.flat - expected.flat) <= 5 * estimate.info.stderr)


def test_approximate_option_converges_on_cold_grid():
    """Single-site updates never cross between the two modes of this grid, which are equally probable."""
    marginals = ss.infer(generate_ising_grid(32, 0.6), approximate=True, seed=0).marginals()
    assert marginals.info.backend == "swendsen-wang"
    assert marginals.flat == pytest.approx(0.5, abs=0.005)


def test_chains_in_different_phases_do_not_converge():
    """At this first-order transition, the marginals agree although each chain stays in its initial phase."""
    model = ss.PairwiseMRF.grid(np.zeros((16, 16, 30)), 1 - np.eye(30), 1.9)
    with pytest.warns(UserWarning, match="test of mixing"):
        ss.infer(model, "swendsen-wang", chains=4, iterations=64, seed=0).marginals()


@pytest.mark.parametrize("model", [generate_pairwise_grid(3, 3), generate_network(8, 4), ss.examples.asia()])
def test_other_models_are_declined(model):
    """General tables, mixed numbers of states and larger factors have no Potts form."""
    with pytest.raises(ss.Unsupported, match="swendsen-wang: "):
        ss.infer(model, "swendsen-wang").marginals()
