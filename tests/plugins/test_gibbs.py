"""The `gibbs` backend: its moves, its diagnostics where chains cannot mix, its traces and interrupts."""

import _thread
import itertools
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sepset as ss
from benchmarks.workloads import sample_leaf_evidence
from sepset.approximate.gibbs_moves import IsingMoves
from tests.sampling.sampler_helpers import assert_within_stderr, limit_bucket_sizes
from tests.support.models import build_copy_model, build_ising_model, build_random_grid, build_spin_glass


def test_gibbs_mixes_across_deterministic_copy():
    marginal = ss.infer(build_copy_model(), "gibbs", seed=0).marginals()["A"]
    assert abs(marginal[1] - 0.5) <= 4 * marginal.info.stderr[1] <= 0.02


@pytest.mark.parametrize("options", [{}, {"blocks": True}, {"tempering": True}], ids=str)
@pytest.mark.parametrize(
    "model", [build_spin_glass(7, 0.8), build_random_grid(5, state_count=3)], ids=["spins", "three states"]
)
def test_gibbs_moves_preserve_the_distribution(model, options, monkeypatch):
    limit_bucket_sizes(monkeypatch)
    inference = ss.infer(model, "gibbs", seed=0, **options)
    reference = ss.infer(model)
    assert_within_stderr(inference.marginals({3: 1}), reference.marginals({3: 1}).flat)
    joint = inference.joint([8, 1])
    assert np.all(np.abs(joint.values - reference.joint([8, 1]).values).ravel() <= 4 * joint.info.stderr)


def test_ising_moves_handle_couplings_that_overflow_linear_space():
    model = ss.PairwiseMRF([[0, 900], [0, -899], [0, 1]], [[0, 1], [1, 2]], 1 - np.eye(2), [400, 1])
    marginals = ss.infer(model, "gibbs", blocks=False, seed=0).marginals()
    assert_within_stderr(marginals, ss.infer(model).marginals().flat)


def test_annealed_importance_sampling_estimates_log_partition():
    model = build_spin_glass(8, 1.0)
    estimate = ss.infer(model, "gibbs", seed=0, tolerance=0.02).log_partition()
    assert abs(estimate - ss.infer(model).log_partition()) <= 4 * estimate.info.stderr <= 0.08


def test_simulated_annealing_finds_mpe():
    model = build_spin_glass(10, 3.0)
    mpe = ss.infer(model, "gibbs", seed=0).mpe()
    assert mpe.log_score == pytest.approx(ss.infer(model).mpe().log_score)
    assert not mpe.info.exact


def test_gibbs_on_low_temperature_ferromagnet_is_correct_or_not_converged(monkeypatch):
    model = build_ising_model(6, 1.2, field=0.02)
    marginals = ss.infer(model, "gibbs", seed=0, tolerance=0.02).marginals()
    assert_within_stderr(marginals, ss.infer(model).marginals().flat)
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 3e8)
    with pytest.raises(ss.NotConverged, match="R-hat"):
        ss.infer(build_ising_model(30, 1.2), "gibbs", seed=0).marginals()


def test_gibbs_reports_nonconvergence_when_frozen():
    inference = ss.infer(build_copy_model(), "gibbs", blocks=False, tempering=False, iterations=500, seed=0)
    with pytest.warns(UserWarning, match="R-hat"):
        marginals = inference.marginals()
    assert not marginals.info.converged


def test_tempering_mixes_across_zeros_that_block_single_site_moves():
    marginals = ss.infer(build_copy_model(), "gibbs", blocks=False, seed=0, tolerance=0.02).marginals({"C": 1})
    assert_within_stderr(marginals, [1 / 9, 8 / 9, 1 / 9, 8 / 9, 0, 1])


@pytest.mark.parametrize("network_name", ["asia", "pigs"])
def test_gibbs_matches_exact_marginals_of_published_networks(data, network_name):
    model = ss.read(data / "bn" / "discrete" / f"{network_name}.bif.gz")
    for evidence in ({}, *sample_leaf_evidence(model, 1)):
        marginals = ss.infer(model, "gibbs", seed=0).marginals(evidence)
        assert_within_stderr(marginals, ss.infer(model).marginals(evidence).flat, max_z_score=5)


def test_gibbs_on_link_network_is_correct_or_not_converged(data, monkeypatch):
    monkeypatch.setattr("sepset.runtime.options.DEFAULT_MAX_OPERATIONS", 6e9)
    model = ss.read(data / "bn" / "discrete" / "link.bif.gz")
    try:
        marginals = ss.infer(model, "gibbs", seed=0).marginals()
    except ss.NotConverged as error:
        marginals = error.partial
    info = marginals.info
    assert not info.converged or np.abs(marginals.flat - ss.infer(model).marginals().flat).max() < 0.025
    assert info.converged == (info.stderr.max() <= 0.005 and info.rhat <= 1.01)


def test_trace_has_arviz_layout():
    traces = ss.infer(build_spin_glass(4, 0.5), "gibbs", seed=0).trace(500, {0: 1}, variables=[5, 0])
    assert list(traces) == ["5", "0"]
    assert traces["5"].shape == (32, 500)
    assert traces[0].all()
    assert traces.info.rhat <= 1.01


def test_trace_without_chain_backend_suggests_gibbs():
    with pytest.raises(ss.Unsupported, match="gibbs"):
        ss.infer(ss.examples.student()).trace(10)


@pytest.mark.filterwarnings("ignore")
def test_convergence_flag_agrees_with_arviz_rhat():
    arviz = pytest.importorskip("arviz")
    options = {"blocks": False, "tempering": False, "iterations": 1000, "seed": 0}
    mixed_traces = ss.infer(build_ising_model(5, 0.2), "gibbs", **options).trace(500)
    stuck_traces = ss.infer(build_ising_model(5, 1.5), "gibbs", **options).trace(500)
    assert float(arviz.rhat(mixed_traces["12"])) < 1.01
    assert mixed_traces.info.converged
    assert float(arviz.rhat(stuck_traces["12"])) > 2
    assert not stuck_traces.info.converged


@pytest.mark.filterwarnings("ignore")
def test_to_arviz_output_can_be_plotted():
    arviz = pytest.importorskip("arviz")
    traces = ss.infer(ss.examples.asia(), "gibbs", seed=0).trace(50, {"xray": "yes"}, variables=["lung", "bronc"])
    data_tree = traces.to_arviz()
    assert_array_equal(data_tree.posterior["lung"], traces["lung"])
    figure = arviz.plot_trace(data_tree, backend="matplotlib").viz["figure"].item()
    assert [len(axes.lines) for axes in figure.axes] == [32, 32]


@pytest.mark.parametrize("run_query", [ss.Inference.marginals, ss.Inference.log_partition, ss.Inference.mpe])
def test_keyboard_interrupt_stops_all_threads(run_query, monkeypatch):
    run_sweeps = IsingMoves.run_sweeps
    call_counter = itertools.count()

    def run_sweeps_with_interrupt(*arguments):
        if threading.current_thread() is not threading.main_thread() and next(call_counter) == 5:
            _thread.interrupt_main()
        run_sweeps(*arguments)

    monkeypatch.setattr(IsingMoves, "run_sweeps", run_sweeps_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_query(ss.infer(build_spin_glass(30, 1), "gibbs", time_limit=600, threads=2))
    pool_threads = [thread for thread in threading.enumerate() if thread.name.startswith("sepset")]
    for thread in pool_threads:
        thread.join(60)  # a pool does not wait for the thread that it was starting
        assert not thread.is_alive()


@pytest.mark.filterwarnings("ignore:The estimate")
@pytest.mark.parametrize("options", [{"time_limit": np.inf}, {"time_limit": 1e6}, {"tolerance": 1e-200}], ids=str)
def test_iterations_ends_run_despite_extreme_limits(options):
    inference = ss.infer(build_copy_model(), "gibbs", iterations=50, blocks=False, tempering=False, **options)
    assert len(inference.sample(40)) == 40
