"""The GPU backends. Without a GPU, their kernels run in an emulator, and the tests of large inputs are skipped."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import sepset as ss
from benchmarks import workloads
from sepset.classify import TreeAugmented
from sepset.testing import check_backend
from sepset_plugins.cuda import device
from tests.support import gpu_emulator

pytestmark = pytest.mark.once

HAS_COMPILER = find_spec("numba_cuda_mlir") is not None
HAS_GPU = HAS_COMPILER and os.path.exists("/dev/nvidiactl")
GPU_PACKAGE_PREFIXES = ("sepset_kernels.cuda", "sepset_plugins.cuda.")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU and the extra `cuda`")
needs_emulator = pytest.mark.skipif(HAS_GPU, reason="limits the memory of the emulated GPU")


@pytest.fixture(scope="module", autouse=True)
def install_emulator():
    """Without a GPU, import the kernels with the emulator as their runtime, for the tests of this module."""
    if HAS_GPU:
        yield
        return
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in find_gpu_modules():
            monkeypatch.delitem(sys.modules, name)
        monkeypatch.setitem(sys.modules, "sepset_kernels.cuda.runtime", gpu_emulator)
        # Budgets count operations, and an emulated sweep takes far longer than a real one.
        monkeypatch.setattr("sepset_plugins.cuda.chains._LAUNCH_OPERATIONS", 1e5)
        yield
        for name in find_gpu_modules():
            del sys.modules[name]
        sys.modules["sepset_kernels.cuda.runtime"] = gpu_emulator  # for the monkeypatch to remove
    device._get_owner_process_id.cache_clear()


def find_gpu_modules():
    return [name for name in sys.modules if name.startswith(GPU_PACKAGE_PREFIXES) and name != device.__name__]


def generate_grid(shape, label_count, coupling=0.5, neighbor_count=None):
    rng = np.random.default_rng(label_count)
    unary_energy = rng.normal(size=(*shape, label_count))
    edge_count = ss.PairwiseMRF.grid(unary_energy, np.eye(label_count), neighbours=neighbor_count).weights.size
    pair_energy = coupling * rng.normal(size=(edge_count, label_count, label_count))
    return ss.PairwiseMRF.grid(unary_energy, pair_energy, neighbours=neighbor_count)


def run_python(*arguments, **options):
    root_directory = Path(__file__).parents[2]
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=root_directory, **options)


def assert_same_exact_answers(model, evidence, **options):
    actual = ss.infer(model, "cuda-exact", **options)
    expected = ss.infer(model)
    assert actual.log_partition(evidence) == pytest.approx(expected.log_partition(evidence), rel=1e-12)
    np.testing.assert_allclose(actual.marginals(evidence).flat, expected.marginals(evidence).flat, rtol=1e-9)
    assert actual.mpe(evidence).to_array().tolist() == expected.mpe(evidence).to_array().tolist()


@pytest.mark.skipif(not HAS_COMPILER, reason="needs the extra `cuda`")
def test_kernels_compile_for_gpu():
    process = run_python("-m", "tests.support.gpu_compilation")
    assert process.returncode == 0, process.stderr
    assert {"contract_linear_tables", "update_messages", "sample_color"} <= set(process.stdout.split())


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_device_without_gpu_raises_clear_error():
    process = run_python("-c", "import sepset as ss; ss.infer(ss.examples.asia(), device='cuda')")
    assert "Unsupported: device='cuda' needs" in process.stderr
    assert "Omit device to use the CPU" in process.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "device must be one of 'cpu', 'cuda', but got 'gpu'"),
        ({"device": 0}, "device must be one of"),
        ({"device": "cpu", "backend": "cuda-exact"}, "runs on 'cuda', but device is 'cpu'"),
    ],
)
def test_invalid_device_is_rejected(options, message):
    with pytest.raises(ss.InvalidArgument, match=message):
        ss.infer(ss.examples.asia(), **options)


@pytest.mark.parametrize("backend", ["cuda-exact", "cuda-loopy-bp", "cuda-gibbs"])
def test_backend_passes_conformance_kit(backend):
    check_backend(backend)


def test_gpu_backends_need_device_option():
    assert "cuda-exact" not in ss.infer(generate_grid((3, 3), 2)).explain(ss.queries.Marginals()).verdicts


def test_selection_sends_large_plans_to_gpu_and_explains_the_rest():
    inference = ss.infer(generate_grid((20, 20), 2), device="cuda")
    assert inference.explain(ss.queries.LogPartition()).backend == "cuda-exact"
    explanation = ss.infer(ss.examples.asia(), device="cuda").explain(ss.queries.Marginals())
    assert explanation.backend == "junction-tree"
    assert "the CPU is faster" in explanation.verdicts["cuda-exact"]


@pytest.mark.parametrize("backend", ["loopy-bp", "gibbs"])
def test_named_backend_falls_back_to_cpu_for_larger_factors(backend):
    inference = ss.infer(ss.examples.student(), backend, device="cuda", seed=0)
    assert inference.marginals().info.backend == backend
    assert "more than two variables" in inference.explain(ss.queries.Marginals()).verdicts[f"cuda-{backend}"]


@pytest.mark.parametrize("coupling", [0.5, 300])
@pytest.mark.parametrize("label_count", [2, 3])
def test_exact_splits_sums_outputs_and_launches(monkeypatch, coupling, label_count):
    thresholds = {
        "_PARALLEL_ENTRY_COUNT": 64,
        "_MAX_SERIAL_TERM_COUNT": 4,
        "_MIN_SERIAL_TERM_COUNT": 2,
        "_MIN_THREAD_COUNT": 4,
        "_SAMPLED_THREAD_COUNT": 4,
        "MAX_LAUNCH_TERM_COUNT": 100,
    }
    for name, value in thresholds.items():
        monkeypatch.setattr(f"sepset_plugins.cuda.operations.{name}", value)
    monkeypatch.setattr("sepset_plugins.cuda.workspace.MAX_LAUNCH_TERM_COUNT", 1e8)
    assert_same_exact_answers(generate_grid((6, 7), label_count, coupling), {3: 1, 20: ss.OneOf([0, 1])})


def test_exact_keeps_tiny_probabilities():
    model = ss.PairwiseMRF.grid(np.tile([0.0, 40.0], (1, 300, 1)), np.zeros((2, 2)))
    log_evidence = ss.infer(model, "cuda-exact").log_evidence(dict.fromkeys(range(300), 1))
    assert log_evidence == pytest.approx(-12000, rel=1e-12)


@needs_emulator
def test_exact_slices_plan_beyond_device_memory(monkeypatch):
    rng = np.random.default_rng(0)
    edges = [(first, second) for first in range(14) for second in range(first)]
    model = ss.PairwiseMRF(rng.normal(size=(14, 2)), edges, rng.normal(size=(len(edges), 2, 2)))
    monkeypatch.setattr(gpu_emulator, "free_bytes", 150_000)
    assert_same_exact_answers(model, {})
    monkeypatch.setattr(gpu_emulator, "free_bytes", 1000)
    with pytest.raises(ss.TooCostly, match="fits the device"):
        ss.infer(model, "cuda-exact").marginals()


def test_exact_frames_and_fits_match_cpu(monkeypatch):
    monkeypatch.setattr("sepset_plugins.cuda.runner._MAX_LANE_COUNT", 64)
    monkeypatch.setattr("sepset_plugins.cuda.workspace._LANES_PER_PART", 8)
    model = ss.examples.asia()
    frame = workloads.sample_cases(model, 300, 0.3)
    frame["smoke"] = frame["smoke"].fillna("yes")
    actual = ss.infer(model, "cuda-exact").predict_proba(frame, "lung")
    np.testing.assert_allclose(actual, ss.infer(model).predict_proba(frame, "lung"), rtol=1e-10)
    fitted_model = ss.fit(model, frame, backend="cuda-exact")
    assert fitted_model.fit_info.backend == "cuda-exact"
    for table, expected_table in zip(fitted_model.tables, ss.fit(model, frame).tables, strict=True):
        np.testing.assert_allclose(table, expected_table, atol=1e-6)


def test_fit_uses_device_only_if_it_is_faster(monkeypatch):
    model = workloads.load_network("generated-small")
    frame = workloads.sample_cases(model, 2000, 0.3)
    assert ss.fit(model, frame[:50], device="cuda").fit_info.backend is None
    monkeypatch.setattr("sepset.learning.expectation.plan_selection._MIN_DEVICE_OPERATIONS", 0)
    monkeypatch.setattr("sepset_plugins.cuda.runner._LAUNCH_OPERATIONS", 0)
    with pytest.warns(UserWarning, match="has not converged"):
        actual, expected = (ss.fit(model, frame, iterations=2, device=name).fit_info for name in ("cuda", "cpu"))
    assert (actual.backend, expected.backend) == ("cuda-exact", None)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, rel=1e-10)


def test_classifier_runs_em_on_device_and_is_saved_without_it(monkeypatch, tmp_path):
    monkeypatch.setattr("sepset.learning.expectation.plan_selection._MIN_DEVICE_OPERATIONS", 0)
    monkeypatch.setattr("sepset_plugins.cuda.runner._LAUNCH_OPERATIONS", 0)
    model = workloads.load_network("generated-small")
    frame = workloads.sample_cases(model, 2000, 0.3).dropna(subset=model.variables[0])
    classes = frame.pop(model.variables[0])
    actual, expected = (TreeAugmented(tol=1e-4, device=name).fit(frame, classes) for name in ("cuda", "cpu"))
    assert actual.model_.fit_info.backend == "cuda-exact"
    np.testing.assert_allclose(actual.predict_proba(frame), expected.predict_proba(frame), atol=1e-6)
    ss.write(actual, tmp_path / "classifier.sepset")
    assert ss.read(tmp_path / "classifier.sepset").device == "cpu"
    assert pickle.loads(pickle.dumps(actual)).device == "cpu"


def test_exact_answers_concurrent_queries():
    model = generate_grid((5, 5), 3)
    inference = ss.infer(model, "cuda-exact")
    evidence_sets = [{index % 25: index % 3} for index in range(24)]
    with ThreadPoolExecutor(4) as pool:
        log_partitions = list(pool.map(inference.log_partition, evidence_sets))
    assert log_partitions == pytest.approx(list(map(ss.infer(model).log_partition, evidence_sets)), rel=1e-12)


@pytest.mark.parametrize(
    ("shape", "label_count", "neighbor_count"), [((6, 7), 2, 4), ((5, 4), 5, 8), ((3, 3, 3), 3, 6)]
)
def test_loopy_bp_reaches_fixed_point_of_cpu(shape, label_count, neighbor_count):
    model = generate_grid(shape, label_count, neighbor_count=neighbor_count)
    inference = ss.infer(model, "cuda-loopy-bp", tolerance=1e-10)
    for evidence in [{}, {3: 1, 9: ss.Likelihood(np.arange(label_count) + 0.5)}]:
        expected = ss.infer(model, "loopy-bp", tolerance=1e-10).marginals(evidence)
        np.testing.assert_allclose(inference.marginals(evidence).flat, expected.flat, atol=1e-8)


@pytest.mark.parametrize("label_count", [2, 6])
def test_gibbs_matches_exact_marginals_from_device_initialization(monkeypatch, label_count):
    monkeypatch.setattr("sepset_plugins.cuda.gibbs._LARGE_MODEL_STATE_COUNT", 1)
    model = generate_grid((4, 5), label_count)
    evidence = {7: 1}
    marginals = ss.infer(model, "cuda-gibbs", seed=0).marginals(evidence)
    errors = np.abs(marginals.flat - ss.infer(model).marginals(evidence).flat)
    assert np.all(errors <= 5 * marginals.info.stderr)
    assert marginals.info.stderr.max() <= 0.005


def test_gibbs_detects_ordered_phase_and_falls_back_to_cpu(monkeypatch):
    monkeypatch.setattr("sepset_plugins.cuda.gibbs._MIN_STATE_COUNT", 1)
    model = ss.PairwiseMRF.grid(np.zeros((5, 5, 2)), 4 * (1 - np.eye(2)))
    with pytest.warns(UserWarning, match="has not converged"):
        assert ss.infer(model, "cuda-gibbs", seed=0, iterations=500).marginals().info.rhat > 2
    marginals = ss.infer(model, "gibbs", device="cuda", seed=0, tolerance=0.02).marginals()
    assert marginals.info.backend == "gibbs"
    np.testing.assert_allclose(marginals.flat, 0.5, atol=0.1)


def test_forked_process_uses_cpu(monkeypatch):
    inference = ss.infer(generate_grid((20, 20), 2), device="cuda")
    monkeypatch.setattr(device, "_get_owner_process_id", lambda: -1)
    assert "forked" in inference.explain(ss.queries.LogPartition()).verdicts["cuda-exact"]


@needs_gpu
@pytest.mark.parametrize("coupling", [0.5, 300])
def test_large_exact_plan_matches_cpu(coupling):
    assert_same_exact_answers(generate_grid((19, 19), 2, coupling), {40: 1})


@needs_gpu
def test_large_frame_matches_cpu():
    model = workloads.load_network("generated-small")
    frame = workloads.sample_cases(model, 400_000, 0.3)
    target = model.variables[3]
    actual = ss.infer(model, device="cuda").predict_proba(frame, target)
    assert actual.attrs["info"].backend == "cuda-exact"
    np.testing.assert_allclose(actual, ss.infer(model).predict_proba(frame, target), rtol=1e-9)


@needs_gpu
@pytest.mark.parametrize("label_count", [2, 8])
def test_large_grid_estimates_agree(label_count):
    model = generate_grid((200, 200), label_count, coupling=0.2)
    beliefs = ss.infer(model, "loopy-bp", device="cuda").marginals()
    estimates = ss.infer(model, "gibbs", device="cuda", seed=0).marginals()
    assert (beliefs.info.backend, estimates.info.backend) == ("cuda-loopy-bp", "cuda-gibbs")
    np.testing.assert_allclose(beliefs.flat, ss.infer(model, "loopy-bp").marginals().flat, atol=1e-5)
    np.testing.assert_allclose(estimates.flat, beliefs.flat, atol=0.03)
