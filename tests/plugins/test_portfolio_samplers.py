"""The `portfolio` backend with other packages' samplers: good ones are used, and defective ones change nothing."""

import os
import threading
import time

import numpy as np
import pytest

import sepset as ss
from sepset.plugin import Answer, Cost, Declined, hookimpl
from sepset.testing import plugged_in
from sepset_plugins.portfolio.answer_quality import contradicts_reference
from tests.sampling.independent_chains import IndependentChains, IndependentSampler
from tests.sampling.sampler_helpers import assert_within_stderr, limit_bucket_sizes

EDGES = [[first, second] for first in range(6) for second in range(first)]
MODEL = ss.PairwiseMRF(np.random.default_rng(0).normal(size=(6, 2)), EDGES, 1 - np.eye(2), 0.3)

pytestmark = pytest.mark.once


@pytest.fixture
def disable_built_in_pilots(monkeypatch):
    """Make the model count as too large for pilots of the built-in samplers."""
    monkeypatch.setattr("sepset_plugins.portfolio.sampler_ranking._MIN_PILOT_SWEEP_COUNT", 1e9)


@pytest.fixture
def shorten_first_pilots(monkeypatch):
    """Let no built-in sampler converge before the external ones have had their pilots."""
    limit_bucket_sizes(monkeypatch, 2)
    monkeypatch.setattr("sepset_plugins.portfolio.sampler_ranking.PILOT_BUDGET_FRACTIONS", (1e-5, 0.001))


def estimate_marginals(**options):
    return ss.infer(MODEL, "portfolio", seed=0, **{"tolerance": 0.002} | options).marginals()


def subclass_chains(**members):
    return type("Chains", (IndependentChains,), members)


def raise_error(*_):
    raise ZeroDivisionError("a defect")


@pytest.mark.usefixtures("disable_built_in_pilots")
def test_portfolio_uses_external_sampler_for_every_sampling_query():
    reference = ss.infer(MODEL)
    with plugged_in(IndependentSampler()):
        inference = ss.infer(MODEL, "portfolio", seed=0, tolerance=0.02)
        marginals = inference.marginals({0: 1})
        counts = inference.expected_counts()
        infos = [marginals.info, counts.info, inference.joint([1, 2]).info]
        infos += [inference.sample(10).attrs["info"], inference.trace(10).info]
    assert [info.backend for info in infos] == ["independent"] * 5
    assert_within_stderr(marginals, reference.marginals({0: 1}).flat)
    assert counts.log_partition == pytest.approx(reference.log_partition(), abs=0.1)


@pytest.mark.usefixtures("disable_built_in_pilots")
def test_nearly_converged_pilot_is_extended(monkeypatch):
    """The first pilot has about 8,000 draws, and the tolerance needs 10,000. No final run is possible."""
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 1.5e8)
    monkeypatch.delattr("sepset_plugins.portfolio.supervision.SamplerSupervisor.run_sampler")
    with plugged_in(IndependentSampler()):
        assert estimate_marginals(tolerance=0.005).info.backend == "independent"


def test_cheap_sampler_does_not_bypass_portfolio():
    model = ss.PairwiseMRF.grid(np.zeros((70, 70, 2)), 1 - np.eye(2))
    with plugged_in(IndependentSampler()):
        assert ss.infer(model, approximate=True).explain().backend == "portfolio"
        assert ss.infer(model, approximate=True).explain(ss.queries.Sample(1)).backend == "portfolio"


def add_biased_sums(chains, sweeps, sums):
    IndependentChains.advance(chains, sweeps, None)
    if sums is not None:
        sums += sweeps / 2


def add_first_state(chains, sweeps, sums):
    if sums is not None:
        sums[::2] += sweeps


@pytest.mark.usefixtures("shorten_first_pilots")
@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (
            IndependentSampler(assess=raise_error),
            r"ZeroDivisionError\('a defect'\) at .*test_portfolio_samplers.py:\d+",
        ),
        (IndependentSampler(prepare=raise_error), "a defect"),
        (IndependentSampler(subclass_chains(advance=raise_error)), "a defect"),
        (IndependentSampler(subclass_chains(codes=lambda chains: chains.states.T)), "violates its protocol"),
        (IndependentSampler(subclass_chains(advance=add_biased_sums)), "contradicts that of"),
    ],
    ids=["assess", "prepare", "advance", "codes", "biased"],
)
def test_defective_sampler_causes_one_warning_and_changes_no_result(sampler, message):
    expected = estimate_marginals(tolerance=0.001)
    with plugged_in(sampler), pytest.warns(RuntimeWarning, match=f"'independent' was skipped.*{message}") as records:
        marginals = estimate_marginals(tolerance=0.001)
    assert len(records) == 1
    assert np.array_equal(marginals.flat, expected.flat)


@pytest.mark.usefixtures("disable_built_in_pilots")
@pytest.mark.parametrize(
    "sampler",
    [
        IndependentSampler(assess=lambda *_: Declined("it needs a lattice")),
        IndependentSampler(assess=lambda *_: Cost(1e12, 1, exact=False), prepare=raise_error),
        IndependentSampler(subclass_chains(has_mixed=False)),
        IndependentSampler(subclass_chains(advance=add_first_state, codes=lambda chains: 0 * chains.states)),
        IndependentSampler(device="npu", prepare=raise_error),
    ],
    ids=["declines", "costly", "unmixed", "one-initial-state", "other-device"],
)
def test_unsuitable_sampler_changes_no_result(sampler, monkeypatch):
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 2e8)
    expected = estimate_marginals()
    with plugged_in(sampler):
        assert np.array_equal(estimate_marginals().flat, expected.flat)


@pytest.mark.usefixtures("disable_built_in_pilots")
def test_error_in_final_run_falls_back_to_built_in_sampler():
    sampler = IndependentSampler()
    prepare_results = iter([sampler.prepare, raise_error])
    sampler.prepare = lambda *arguments: next(prepare_results)(*arguments)
    with plugged_in(sampler), pytest.warns(RuntimeWarning, match="a defect"):
        rows = ss.infer(MODEL, "portfolio", seed=0, tolerance=0.02).sample(10)
    assert rows.attrs["info"].backend == "gibbs"


@pytest.mark.usefixtures("disable_built_in_pilots")
@pytest.mark.filterwarnings("ignore:The estimate")
@pytest.mark.parametrize(("options", "message"), [({"time_limit": 0.2}, "time_limit"), ({}, "far longer")])
def test_blocked_sampler_is_abandoned_and_stops_at_its_next_step(options, message, monkeypatch):
    monkeypatch.setattr("sepset_plugins.portfolio.supervision._STARTUP_SECONDS", 0.05)
    release_event = threading.Event()

    def advance_after_release(chains, sweeps, sums):
        release_event.wait(60)
        IndependentChains.advance(chains, sweeps, sums)

    # At a cost of zero, the pilot starts however little time remains.
    sampler = IndependentSampler(subclass_chains(advance=advance_after_release), assess=lambda *_: Cost(0, 0, False))
    with plugged_in(sampler), pytest.warns(RuntimeWarning, match=message):
        marginals = estimate_marginals(**options)
    assert marginals.info.backend != "independent"
    release_event.set()
    for thread in threading.enumerate():
        if thread.name == "sepset-sampler":
            thread.join()
    assert len(sampler.calls) <= 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
@pytest.mark.usefixtures("disable_built_in_pilots")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_waits_for_an_abandoned_sampler_to_release_its_lock(monkeypatch):
    """The lock stands for that of numba's compiler, which a child would never be able to acquire."""
    lock = threading.Lock()
    release_event = threading.Event()

    def assess_under_lock(*_):
        with lock:
            release_event.wait(60)
            time.sleep(0.05)
        return Declined("it was abandoned")

    with monkeypatch.context() as patch, plugged_in(IndependentSampler(assess=assess_under_lock)):
        patch.setattr("sepset_plugins.portfolio.supervision._STARTUP_SECONDS", 0.05)
        with pytest.warns(RuntimeWarning, match="far longer"):
            estimate_marginals(tolerance=0.05)
    release_event.set()
    process_id = os.fork()
    if process_id == 0:
        os._exit(int(lock.locked()))
    assert os.waitpid(process_id, 0)[1] == 0


def test_rare_mode_that_the_reference_missed_is_no_contradiction():
    stderr = np.full(2, 5e-5)
    reference = Answer(np.array([0.999995, 0.000005]), True, stderr)
    answer = Answer(np.array([0.999351, 0.000649]), True, stderr / 5)
    assert not contradicts_reference(answer, reference, tolerance=0.005)
    assert contradicts_reference(answer, reference, tolerance=1e-4)


def test_error_in_named_sampler_propagates():
    with plugged_in(IndependentSampler(assess=raise_error)), pytest.raises(ZeroDivisionError):
        ss.infer(MODEL, "independent").marginals()


def test_error_in_assess_does_not_prevent_exact_answers():
    with plugged_in(IndependentSampler(assess=raise_error)):
        assert ss.infer(MODEL).marginals().info.exact
        with pytest.warns(RuntimeWarning, match="a defect"):
            assert ss.infer(MODEL).sample(1).attrs["info"].exact


@pytest.mark.usefixtures("disable_built_in_pilots")
def test_device_sampler_takes_part_only_on_requested_device(monkeypatch):
    monkeypatch.setattr("sepset.inference.backend_selection._EXACT_PREFERENCE_OPERATIONS", -1e9)
    with plugged_in(IndependentSampler(device="npu")):
        for options, expected in [({"device": "npu"}, "independent"), ({"device": "cpu"}, "gibbs"), ({}, "gibbs")]:
            assert ss.infer(MODEL, approximate=True, seed=0, **options).trace(1).info.backend == expected
        assert ss.infer(MODEL, "independent", seed=0).marginals().info.converged


def test_device_backend_is_selected_only_on_requested_device():
    class DeviceBackend:
        name = "device-backend"
        device = "npu"
        options = ("device",)

        def assess(self, model, query, options):
            return Cost(0, 0, exact=True, any_evidence=True)

        prepare = raise_error

    @hookimpl
    def sepset_backends():
        return [DeviceBackend()]

    with plugged_in(sepset_backends):
        assert "device-backend" not in ss.infer(MODEL).explain().verdicts
        assert ss.infer(MODEL, device="npu").explain().backend == "device-backend"


@pytest.mark.usefixtures("disable_built_in_pilots")
def test_sampler_for_one_model_class_receives_disconnected_model():
    def assess_pairwise_model(model, query, options):
        return Cost(1, 1, exact=False) if isinstance(model, ss.PairwiseMRF) else Declined("it needs a PairwiseMRF")

    model = ss.PairwiseMRF(np.zeros((4, 2)), [[0, 1], [2, 3]], 1 - np.eye(2))
    with plugged_in(IndependentSampler(assess=assess_pairwise_model)):
        assert ss.infer(model, "portfolio", seed=0).marginals().info.backend == "independent"
    with plugged_in(IndependentSampler()):
        assert ss.infer(model, "portfolio", seed=0).marginals().info.exact
