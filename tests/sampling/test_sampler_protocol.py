"""The options that the engine handles for a sampler plugin, its calls of the plugin, and its checks of the output."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sepset as ss
from sepset.plugin import Draws
from sepset.testing import plugged_in
from tests.sampling.independent_chains import IndependentChains, IndependentSampler, IndependentStarter
from tests.sampling.sampler_helpers import assert_within_stderr
from tests.sampling.test_estimates import UniformSampler

MODEL = ss.PairwiseMRF([[0, 0.5], [0.3, 0], [0, 0]], [[0, 1], [1, 2], [0, 2]], 1 - np.eye(2))

pytestmark = pytest.mark.filterwarnings("ignore:The estimate")


def test_chain_sampler_takes_common_options_without_declaring_them():
    sampler = IndependentSampler()
    with plugged_in(sampler):
        ss.infer(MODEL, "independent", iterations=300).marginals()
        assert sum(sampler.calls) == 300
        assert ss.infer(MODEL, "independent", chains=5).trace(7)[0].shape == (5, 7)


@pytest.mark.parametrize("chain_count", [0, 2.5, True, "8"])
def test_invalid_chain_count_raises(chain_count):
    with plugged_in(IndependentSampler()), pytest.raises(ss.InvalidArgument, match="chains must be an int"):
        ss.infer(MODEL, "independent", chains=chain_count).marginals()


def test_chain_count_over_memory_limit_raises_before_chains_start():
    with plugged_in(IndependentSampler()), pytest.raises(ss.TooCostly, match="memory_limit"):
        ss.infer(MODEL, "independent", chains=10**12).marginals()


def test_ignored_chain_count_raises_unless_sampler_declares_the_option():
    class FixedCountSampler(IndependentSampler):
        def prepare(self, model, options):
            return IndependentStarter(self, model, 32)

    with plugged_in(FixedCountSampler()), pytest.raises(ss.InvalidArgument, match=r"chains is 5, but .* 32 chains"):
        ss.infer(MODEL, "independent", chains=5).marginals()
    with plugged_in(FixedCountSampler(options=("chains",))):
        assert ss.infer(MODEL, "independent", chains=5).marginals().info.converged


def test_sampler_without_chains_rejects_chain_options():
    sampler = UniformSampler()
    with plugged_in(sampler), pytest.raises(ss.InvalidArgument, match=r"independent.*'iterations'"):
        ss.infer(MODEL, "uniform", iterations=10).marginals()
    sampler.has_chains = False
    with plugged_in(sampler), pytest.raises(ss.InvalidArgument, match="option 'chains'"):
        ss.infer(MODEL, "uniform", chains=8)


class ExpensiveCallChains(IndependentChains):
    call_operations = 2e6


@pytest.mark.parametrize("options", [{}, {"iterations": 2000}], ids=["default", "iterations"])
def test_expensive_calls_are_few_and_long(options):
    sampler = IndependentSampler(ExpensiveCallChains)
    with plugged_in(sampler):
        marginals = ss.infer(MODEL, "independent", seed=0, **options).marginals()
    assert marginals.info.converged
    assert_within_stderr(marginals, ss.infer(MODEL).marginals().flat)
    assert len(sampler.calls) <= 8
    assert np.median(sampler.calls) >= 60


def test_expensive_calls_thin_the_snapshots_of_a_joint():
    sampler = IndependentSampler(ExpensiveCallChains)
    with plugged_in(sampler):
        joint = ss.infer(MODEL, "independent", seed=0, tolerance=0.02).joint([0, 2])
    assert np.all(np.abs(joint.values - ss.infer(MODEL).joint([0, 2]).values) <= 4 * joint.info.stderr.reshape(2, 2))
    assert np.mean(sampler.calls) >= 40


def test_chains_that_report_no_mixing_do_not_converge():
    chains_class = type("UnmixedChains", (IndependentChains,), {"has_mixed": False})
    with plugged_in(IndependentSampler(chains_class)):
        info = ss.infer(MODEL, "independent", iterations=2000, seed=0).marginals().info
    assert info.rhat < 1.01
    assert not info.converged
    assert "own test of mixing" in info.reason


def test_plugin_chains_give_same_result_on_executor(monkeypatch):
    monkeypatch.setattr("sepset.runtime.executors.base.Cluster.should_distribute", lambda *_: True)
    with plugged_in(IndependentSampler()), ThreadPoolExecutor(2) as executor:
        remote_marginals = ss.infer(MODEL, "independent", seed=0, executor=executor).marginals()
        assert np.array_equal(remote_marginals.flat, ss.infer(MODEL, "independent", seed=0).marginals().flat)


def add_nan_in_later_call(chains, sweeps, sums):
    IndependentChains.advance(chains, sweeps, sums)
    if len(chains.calls) > 1:
        sums[0] = math.nan


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"codes": lambda chains: chains.states.T}, r"shape \(3, 32\).*shape \(32, 3\)"),
        ({"codes": lambda chains: chains.states * 1.0}, "must return integers"),
        ({"codes": lambda chains: chains.states + 1}, "does not exist"),
        ({"advance": lambda chains, sweeps, sums: None}, "added 0 for variable 0"),
        ({"advance": add_nan_in_later_call}, "NaN"),
        ({"call_operations": -1}, "call_operations"),
        ({"task_count": 0}, "task_count must be a positive integer"),
        ({"task_count": 4}, "need the method set_pool"),
    ],
)
def test_invalid_chain_output_raises_and_names_the_sampler(members, message):
    sampler = IndependentSampler(type("InvalidChains", (IndependentChains,), members))
    with plugged_in(sampler), pytest.raises(ss.Unsupported, match=f"'independent' violates.*{message}"):
        ss.infer(MODEL, "independent").joint([0, 1])


@pytest.mark.parametrize(("batch_lists", "message"), [([], "at least one"), ([[]], "nonempty"), ([[1]], "lack count")])
def test_invalid_batch_lists_raise(batch_lists, message, monkeypatch):
    monkeypatch.setattr(IndependentStarter, "start", lambda *_: batch_lists)
    with plugged_in(IndependentSampler()), pytest.raises(ss.Unsupported, match=message):
        ss.infer(MODEL, "independent").marginals()


@pytest.mark.parametrize(
    ("corrupt_draws", "message"),
    [
        (tuple, "must return Draws"),
        (lambda draws: Draws(draws.codes.T), "Draws.codes must be integers"),
        (lambda draws: Draws(draws.codes[1:]), "a row for each"),
        (lambda draws: Draws(draws.codes, draws.log_weights[1:]), "log_weights must be floats"),
        (lambda draws: Draws(draws.codes, draws.log_weights * math.nan), "NaN"),
    ],
)
def test_invalid_draws_raise_and_name_the_sampler(corrupt_draws, message):
    class InvalidSampler(UniformSampler):
        def draw(self, evidence, count, seed):
            return corrupt_draws(super().draw(evidence, count, seed))

    with plugged_in(InvalidSampler()), pytest.raises(ss.Unsupported, match=f"'uniform' violates.*{message}"):
        ss.infer(MODEL, "uniform").marginals()
