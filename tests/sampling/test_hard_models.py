"""On models that are built to mislead samplers, a converged estimate is within its error bound."""

import numpy as np
import pytest

import sepset as ss
from benchmarks import hard_models

DISCRETE_FAMILIES = [name for name in hard_models.FAMILIES if not name.endswith("mixture")]


@pytest.mark.once
@pytest.mark.parametrize("family", DISCRETE_FAMILIES)
def test_gibbs_converged_marginals_are_within_their_bound(family, monkeypatch):
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 3e8)
    error = hard_models.measure_error(hard_models.create_hard_model(family, 0), "marginals", "gibbs", tolerance=0.015)
    assert error is None or error <= 1


@pytest.mark.parametrize("seed", [1, 4, 5])
def test_gibbs_starts_in_mode_that_neither_random_states_nor_mpe_reach(seed, monkeypatch):
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 2e8)
    error = hard_models.measure_error(hard_models.create_hard_model("entropic_mode", seed), "marginals", "gibbs", seed)
    assert error is None or error <= 1


def test_mixture_sampling_gives_equal_posteriors_for_exchangeable_clusters():
    hard_model = hard_models.create_separated_mixture([0, 0, 0], 10, [-8, 0, 8], 10, np.random.default_rng(0))
    marginals = ss.infer(hard_model.model, approximate=True, seed=0).marginals(hard_model.evidence)
    assert marginals["Z[0]"].values == pytest.approx(np.full(3, 1 / 3), abs=0.01)
    for name in ("Mu0", "Mu1", "Mu2"):
        assert marginals[name].mean == pytest.approx(hard_model.means["Mu0"][0], abs=5 * marginals[name].info.stderr)


@pytest.mark.once
@pytest.mark.parametrize("seed", range(10))
def test_mixture_sampling_matches_enumeration_for_clusters_with_different_priors(seed):
    hard_model = hard_models.create_separated_mixture([-5, 0, 5], 5, [-10, 0, 10], 10, np.random.default_rng(0))
    assert hard_models.measure_error(hard_model, "marginals", seed=seed, tolerance=0.01) <= 1


@pytest.mark.parametrize("family", ["label_switching_mixture", "overlapping_mixture"])
def test_mixture_density_includes_every_mode(family):
    assert hard_models.measure_error(hard_models.create_hard_model(family, 1), "log_partition", tolerance=0.02) <= 1


@pytest.mark.once
def test_mixture_sampling_does_not_converge_while_restarts_find_new_modes(monkeypatch):
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 1e9)
    hard_model = hard_models.create_separated_mixture([0] * 6, 20, np.arange(6) * 10 - 25, 4, np.random.default_rng(0))
    assert hard_models.measure_error(hard_model, "marginals", tolerance=0.05) is None
