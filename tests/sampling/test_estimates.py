"""The estimates that the core computes from the draws and chains of a sampler plugin."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sepset as ss
from sepset.plugin import Cost, Draws, hookimpl
from sepset.runtime.options import DEFAULT_TOLERANCE
from sepset.testing import plugged_in
from tests.support.models import build_copy_model

pytestmark = pytest.mark.once

STUDENT_EVIDENCE = {"L": "l0", "S": "s1"}
STUDENT_POSTERIOR = 0.72261758  # of I = i1
STUDENT_EVIDENCE_PROBABILITY = 0.0771462
FAIR_COIN_MODEL = ss.MarkovNetwork([ss.Factor(["A"], [1, 1])])


class UniformSampler:
    """Importance sampling from the uniform distribution."""

    name = "uniform"

    def assess(self, model, query, options):
        return Cost(100, 1000, exact=False)

    def prepare(self, model, options):
        drawer = type(self)()
        drawer.form = model.arrays
        return drawer

    def draw(self, evidence, count, seed):
        form = self.form
        observed_codes = evidence.codes[:, None]
        codes = np.random.default_rng(seed).integers(form.sizes[:, None], size=(form.sizes.size, count))
        codes = np.where(observed_codes >= 0, observed_codes, codes)
        log_weights = np.full(count, np.log(form.sizes[evidence.codes < 0]).sum())
        for factor in range(form.factor_count):
            scope = form.scope(factor)
            log_weights += form.log_table(factor)[np.ravel_multi_index(codes[scope], form.sizes[scope])]
        for variable in evidence.observed:
            log_weights += evidence.log_likelihood(variable)[codes[variable]]
        return Draws(codes, log_weights)

    @hookimpl
    def sepset_samplers(self):
        return [self]


class UnweightedSampler(UniformSampler):
    """A sampler that claims that its uniform draws come from the posterior."""

    def draw(self, evidence, count, seed):
        return Draws(super().draw(evidence, count, seed).codes)


class OutOfRangeSampler(UniformSampler):
    """A sampler whose codes exceed the state counts."""

    def draw(self, evidence, count, seed):
        return Draws(super().draw(evidence, count, seed).codes + 1000)


@pytest.fixture
def register_uniform_sampler():
    with plugged_in(UniformSampler()):
        yield


def test_importance_sampling_runs_until_tolerance_is_met(register_uniform_sampler):
    marginals = ss.infer(ss.examples.student(), "uniform", seed=0).marginals(STUDENT_EVIDENCE)
    assert (marginals.info.exact, marginals.info.converged) == (False, True)
    assert marginals.info.stderr.max() <= DEFAULT_TOLERANCE
    assert abs(marginals["I"]["i1"] - STUDENT_POSTERIOR) < 4 * marginals["I"].info.stderr[1]


def test_importance_sampling_standard_errors_are_calibrated(register_uniform_sampler):
    model = ss.examples.student()
    coverage = []
    for seed in range(150):
        inference = ss.infer(model, "uniform", seed=seed)
        marginal = inference.marginals(STUDENT_EVIDENCE, "I")["I"]
        log_evidence = inference.log_evidence(STUDENT_EVIDENCE)
        coverage.append(abs(marginal["i1"] - STUDENT_POSTERIOR) < 1.96 * marginal.info.stderr[1])
        coverage.append(abs(log_evidence - np.log(STUDENT_EVIDENCE_PROBABILITY)) < 1.96 * log_evidence.info.stderr)
    assert 0.88 < np.mean(coverage) < 1


def test_unconverged_estimate_raises_unless_caller_set_budget(register_uniform_sampler, monkeypatch):
    with pytest.warns(UserWarning, match="not converged") as recorded_warnings:
        assert not ss.infer(ss.examples.student(), "uniform", samples=100).marginals().info.converged
    assert recorded_warnings[0].filename == __file__
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 100)
    with pytest.raises(ss.NotConverged) as error_info:
        ss.infer(ss.examples.student(), "uniform").marginals()
    assert error_info.value.partial["D"].values.sum() == pytest.approx(1)


def test_sampling_solver_detects_impossible_evidence_before_drawing(register_uniform_sampler):
    with pytest.raises(ss.ImpossibleEvidence):
        ss.infer(build_copy_model(), "uniform").marginals({"A": 0, "B": 1})


def test_sampler_is_selected_only_if_allowed_and_needed(register_uniform_sampler):
    model = ss.examples.student()
    assert "approximate=True" in ss.infer(model).explain().verdicts["uniform"]
    assert ss.infer(model, approximate=True).marginals().info.exact
    assert ss.infer(model, approximate=True, memory_limit=1500, seed=0).marginals().info.backend == "uniform"


def test_unweighted_draws_are_returned_without_resampling():
    model = ss.MarkovNetwork([], states={variable: range(50) for variable in range(8)})
    with plugged_in(UnweightedSampler()):
        inference = ss.infer(model, "uniform", seed=0)
        assert len(inference.sample(10_000).drop_duplicates()) == 10_000
        assert_allclose(inference.marginals().flat, 0.02, atol=0.01)
        with pytest.raises(ss.Unsupported, match="no weights"):
            inference.log_partition()


def test_out_of_range_codes_raise_before_reaching_a_kernel():
    with plugged_in(OutOfRangeSampler()), pytest.raises(ss.Unsupported, match="does not exist"):
        ss.infer(ss.examples.student(), "uniform").marginals()


class TwoStateChainSampler:
    """Chains on a fair coin that change state with a fixed probability, and accumulate only indicators."""

    name = "two-state"
    count = 8
    operations = 1e3

    def __init__(self, flip_probability, rng=None):
        self.flip_probability = flip_probability
        self.rng = rng
        self.states = np.arange(self.count) % 2

    def assess(self, model, query, options):
        return Cost(1, 1, exact=False)

    def prepare(self, model, options):
        return self

    def start(self, evidence, seed):
        yield [TwoStateChainSampler(self.flip_probability, rng) for rng in np.random.default_rng(seed).spawn(4)]

    def advance(self, sweeps, sums):
        is_flipped = self.rng.random((sweeps, self.count)) < self.flip_probability
        trajectory = (self.states + is_flipped.cumsum(axis=0)) % 2
        self.states = trajectory[-1]
        if sums is not None:
            sums += [sweeps - trajectory.sum(axis=0), trajectory.sum(axis=0)]

    def codes(self):
        return self.states[None]

    @hookimpl
    def sepset_samplers(self):
        return [self]


def test_chain_diagnostics_match_theory():
    """The autocorrelation time is (1 - p) / p for a flip probability p, and three quarters of the sweeps count."""
    with plugged_in(TwoStateChainSampler(0.05)):
        result_infos = [
            ss.infer(FAIR_COIN_MODEL, "two-state", iterations=2**15, seed=seed).marginals().info for seed in range(8)
        ]
    expected_ess = 32 * 0.75 * 2**15 / 19
    assert np.mean([info.ess for info in result_infos]) == pytest.approx(expected_ess, rel=0.2)
    assert np.mean([info.stderr for info in result_infos]) == pytest.approx(0.5 / expected_ess**0.5, rel=0.1)
    assert all(1 <= info.rhat < 1.01 for info in result_infos)


def test_constant_chains_do_not_converge(monkeypatch):
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 1e7)
    with plugged_in(TwoStateChainSampler(0)):
        with pytest.raises(ss.NotConverged, match="R-hat") as error_info:
            ss.infer(FAIR_COIN_MODEL, "two-state").marginals()
        with pytest.raises(ss.NotConverged):
            ss.infer(FAIR_COIN_MODEL, "two-state").sample(10)
        with pytest.raises(ss.Unsupported, match="log Z"):
            ss.infer(FAIR_COIN_MODEL, "two-state").log_partition()
    assert error_info.value.partial.info.rhat > 10


def test_chain_sampler_gives_expected_counts_without_log_partition():
    with plugged_in(TwoStateChainSampler(0.3)):
        inference = ss.infer(FAIR_COIN_MODEL, "two-state", seed=0)
        counts = inference.expected_counts()
        row_counts = inference.expected_counts(pd.DataFrame({"A": [None, None]}), weights=[1, 2])
    assert counts.info.converged
    assert counts.flat == pytest.approx([0.5, 0.5], abs=0.02)
    assert np.isnan(counts.log_partition)
    assert row_counts.flat == pytest.approx([1.5, 1.5], abs=0.06)


def test_sample_thins_slow_chains_to_nearly_independent_rows():
    with plugged_in(TwoStateChainSampler(0.05)):
        rows = ss.infer(FAIR_COIN_MODEL, "two-state", seed=0).sample(32 * 400)["A"].to_numpy(int).reshape(-1, 32)
    assert abs(np.corrcoef(rows[1:].ravel(), rows[:-1].ravel())[0, 1]) < 0.05
