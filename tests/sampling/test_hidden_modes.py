"""Models whose posterior mass lies where a sampler rarely goes. An estimate is correct or marked as not converged."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import sepset as ss
from sepset.approximate.mcmc_context import MCMCContext
from sepset.plugin import Answer
from sepset.testing import build_model
from tests.sampling.sampler_helpers import assert_within_stderr
from tests.support.models import build_spin_glass


@pytest.fixture(autouse=True)
def reduce_budget(monkeypatch):
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 5e8)


def get_result_or_partial(run_query, *arguments):
    """Return the result of a query, or its partial result if it raises `NotConverged`."""
    try:
        return run_query(*arguments)
    except ss.NotConverged as error:
        return error.partial


def build_rare_disease_scenario(prior, weak_cause_count=0):
    """Return a network, and symptoms that nearly prove a disease which forward sampling never draws.

    Each weak cause is an independent variable with one observed, nearly uninformative child.
    """
    cpts = [ss.CPT("disease", [0, 1], [1 - prior, prior])]
    for index in range(6):
        cpts.append(ss.CPT(f"symptom{index}", [0, 1], [[0.99, 0.01], [0.1, 0.9]], ["disease"]))
    for index in range(weak_cause_count):
        cpts.append(ss.CPT(index, [0, 1], [0.5, 0.5]))
        cpts.append(ss.CPT(f"sign{index}", [0, 1], [[0.5, 0.5], [0.49, 0.51]], [index]))
    evidence = {cpt.variable: 1 for cpt in cpts if cpt.parents}
    return ss.BayesianNetwork(cpts), evidence


@pytest.mark.parametrize("weak_cause_count", [0, 60])
def test_likelihood_weighting_detects_cause_that_it_never_draws(weak_cause_count):
    model, evidence = build_rare_disease_scenario(1e-9, weak_cause_count)
    inference = ss.infer(model, "ancestral", seed=0)
    reference = ss.infer(model)
    marginals = get_result_or_partial(inference.marginals, evidence, "disease")
    log_evidence = get_result_or_partial(inference.log_evidence, evidence)
    assert not marginals.info.converged
    assert np.all(np.abs(marginals.flat - reference.marginals(evidence, "disease").flat) <= 2 * marginals.info.stderr)
    assert not log_evidence.info.converged
    assert abs(log_evidence - reference.log_evidence(evidence)) <= 2 * log_evidence.info.stderr
    with pytest.raises(ss.NotConverged):
        inference.sample(100, evidence)


def test_likelihood_weighting_converges_if_rare_cause_is_negligible():
    model, evidence = build_rare_disease_scenario(1e-30, 60)
    log_evidence = ss.infer(model, "ancestral", seed=0).log_evidence(evidence)
    assert log_evidence == pytest.approx(ss.infer(model).log_evidence(evidence), abs=0.02)


def test_portfolio_finds_rare_cause():
    model, evidence = build_rare_disease_scenario(1e-9)
    marginals = ss.infer(model, "portfolio", seed=0).marginals(evidence, "disease")
    assert marginals.flat == pytest.approx(ss.infer(model).marginals(evidence, "disease").flat, abs=0.005)


@pytest.mark.parametrize("has_shuffled_labels", [False, True])
def test_annealed_importance_sampling_detects_mode_that_it_never_enters(has_shuffled_labels):
    leaf_count = 60
    pair_energy = np.tile([[0.0, 0, 0], [3, 0, 3], [0, 0, 0]], (leaf_count, 1, 1))
    if has_shuffled_labels:
        shuffled_rows = np.random.default_rng(0).permuted(pair_energy[:, 1], axis=1)
        pair_energy = shuffled_rows[:, None] * [[0], [1], [0]]
    unary_energy = np.zeros((leaf_count + 1, 3))
    unary_energy[0, 1] = -leaf_count * np.log(3 / (1 + 2 * np.exp(-3))) - 3
    model = ss.PairwiseMRF(unary_energy, [[0, leaf + 1] for leaf in range(leaf_count)], pair_energy)
    estimate = get_result_or_partial(ss.infer(model, "gibbs", seed=0).log_partition)
    assert not estimate.info.converged or abs(estimate - ss.infer(model).log_partition()) <= 4 * estimate.info.stderr


@pytest.mark.parametrize("has_shuffled_labels", [False, True])
def test_gibbs_starts_in_mode_that_random_states_never_reach(has_shuffled_labels):
    variable_count = 100
    mode = np.ones(variable_count, int)
    if has_shuffled_labels:
        mode = np.random.default_rng(0).integers(3, size=variable_count)
    indicators = np.eye(3)[mode]
    edges = np.array(list(combinations(range(variable_count), 2)))
    pair_energy = -0.15 * indicators[edges[:, 0], :, None] * indicators[edges[:, 1], None, :]
    model = ss.PairwiseMRF(6.6 * indicators, edges, pair_energy)
    marginals = get_result_or_partial(ss.infer(model, "gibbs", seed=0).marginals)
    assert not marginals.info.converged or marginals[0][mode[0]] > 0.99


def test_chains_with_shared_initial_states_do_not_converge(monkeypatch):
    monkeypatch.setattr(MCMCContext, "disperse_chains", lambda self, chains, budget: np.zeros(8, bool))
    model = ss.PairwiseMRF.grid(np.zeros((4, 4, 3)), [[0, np.inf, 0], [0, 0, 0], [0, 0, 0]])
    marginals = get_result_or_partial(ss.infer(model, "gibbs", seed=0).marginals)
    assert not marginals.info.converged
    assert marginals.flat == pytest.approx(ss.infer(model).marginals().flat, abs=0.02)


@pytest.mark.parametrize("has_zeros", [False, True])
def test_bethe_log_partition_avoids_saddle_point_between_modes(has_zeros):
    unary_energy = np.zeros((10, 10, 4))
    unary_energy[..., 3] = np.inf if has_zeros else 0
    model = ss.PairwiseMRF.grid(unary_energy, 1 - np.eye(4), weights=2.0)
    inference = ss.infer(model, "loopy-bp")
    assert -np.log(4) - 0.1 < inference.log_evidence({45: 2}) <= 0


def test_mini_bucket_log_evidence_is_estimate_and_not_quotient_of_bounds():
    model = build_spin_glass(14, 0.7)
    frame = pd.DataFrame({0: [0, 1], 100: [1, 1]})
    inference = ss.infer(model, "mini-bucket", memory_limit=4.5e5, seed=0)
    reference = ss.infer(model)
    log_evidence = inference.log_evidence({0: 1})
    log_likelihoods = inference.log_likelihood(frame)
    assert abs(log_evidence - reference.log_evidence({0: 1})) <= 3 * log_evidence.info.stderr
    row_stderr = np.array(log_likelihoods.attrs["info"].stderr)
    assert np.all(np.abs(log_likelihoods - reference.log_likelihood(frame)) <= 3 * row_stderr)


def test_log_evidence_above_zero_is_clipped_and_not_converged(monkeypatch):
    def count_observed_variables(model, graph, query, options):
        return Answer(len(query.evidence.observed))

    monkeypatch.setattr("sepset_plugins.mean_field._solve_query", count_observed_variables)
    with pytest.raises(ss.NotConverged) as error_info:
        ss.infer(build_spin_glass(3, 1), "mean-field").log_evidence({0: 1})
    assert error_info.value.partial == 0


def test_log_partition_estimate_outside_bounds_is_not_converged(monkeypatch):
    incorrect_pilot = Answer(0.0, stderr=0.001, ess=1e4)
    monkeypatch.setattr("sepset_plugins.portfolio.sampler_ranking.SamplerRanking.best_pilot", incorrect_pilot)
    estimate = get_result_or_partial(ss.infer(build_spin_glass(14, 0.7), "portfolio", memory_limit=4.5e5).log_partition)
    assert estimate == estimate.info.lower
    assert not estimate.info.converged
    assert estimate.info.stderr is None


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:The estimate")
@pytest.mark.parametrize("options", [{}, {"tolerance": 5e-4}, {"iterations": 2000}], ids=str)
def test_gibbs_stderr_covers_rare_mode_that_the_chains_left_in_the_warm_up(options):
    model = build_model("strong-ising-grid")
    evidence = {0: 1, 6: 1}
    expected = ss.infer(model).marginals(evidence).flat
    for seed in range(6):
        assert_within_stderr(ss.infer(model, "gibbs", seed=seed, **options).marginals(evidence), expected)
