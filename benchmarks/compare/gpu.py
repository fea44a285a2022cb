"""`device="cuda"` beside PGMax and THRML on the same GPU, and beside two threads of the CPU.

Each measurement runs in a new process, since JAX reserves most of a GPU's memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import sepset as ss
from benchmarks import workloads
from benchmarks.compare.gpu_peers import build_pgmax_run, build_thrml_run
from benchmarks.compare.harness import ReportJob
from benchmarks.compare.resources import run_in_new_process
from benchmarks.compare.timing import measure_call, print_header, print_row
from sepset_plugins.uai import read_evidence

GRIDS = ((512, 2), (512, 8), (2048, 2), (2048, 8))
"""The side lengths and the numbers of labels."""
UAI_INSTANCES = ("MMAP/Promedas_61", "MMAP/Promedas_45", "MAP/Promedas_69", "MAR/Grids_15", "MAR/CSP_11")
"""The costliest distinct instances that have an exact plan."""
EXACT_JOBS = (
    *((name, query) for name in ("grid", *UAI_INSTANCES) for query in ("log_partition", "marginals")),
    ("hepar2", "predict_proba"),
    ("hepar2", "fit"),
)
_SWEEP_COUNTS = {"loopy-bp": 200, "gibbs": 1000}
_CHAIN_COUNT = 16
_DAMPING = 0.5
_COMPARED_NUMBER_COUNT = 100_000
_FRAME_ROW_COUNTS = {"predict_proba": 10_000_000, "fit": 1_000_000}


class Measurement(NamedTuple):
    first_seconds: float
    """From the model's arrays to the answer."""
    repeated_seconds: float
    """Of a prepared call."""
    numbers: Any


def generate_grid(algorithm: str, side_length: int, label_count: int) -> ss.PairwiseMRF:
    if algorithm == "gibbs" and label_count == 2:
        return workloads.generate_spin_glass(side_length)
    return workloads.generate_pairwise_grid(side_length, label_count)


def measure_sepset_sweeps(algorithm: str, side_length: int, label_count: int) -> Measurement:
    """Time all marginals. The prepared call includes the statistics, and the copy of the answer to the host."""
    options: dict[str, Any] = {"iterations": _SWEEP_COUNTS[algorithm], "device": "cuda"}
    options |= {"chains": _CHAIN_COUNT} if algorithm == "gibbs" else {"damping": _DAMPING, "tolerance": 1e-300}
    measure_call(ss.infer(generate_grid(algorithm, 200, label_count), algorithm, **options).marginals)  # compiles
    model = generate_grid(algorithm, side_length, label_count)
    unary_energy = model.unary_energy.reshape(*model.shape, label_count)
    weights = model.lattice.split_edge_values(model.weights)

    def answer_from_arrays() -> Any:
        inference = ss.infer(ss.PairwiseMRF.grid(unary_energy, model.pair_energy, weights), algorithm, **options)
        inference.marginals()
        return inference

    first_seconds, inference = measure_call(answer_from_arrays)
    repeated_seconds, marginals = measure_call(inference.marginals, 3, max_seconds=3)
    assert marginals.info.backend == f"cuda-{algorithm}"
    return Measurement(first_seconds, repeated_seconds, marginals.flat[:_COMPARED_NUMBER_COUNT].copy())


def measure_peer_sweeps(algorithm: str, side_length: int, label_count: int) -> Measurement:
    """Time the peer. Its first call includes compilation, which it repeats for each model."""
    model = generate_grid(algorithm, side_length, label_count)

    def answer_from_arrays() -> Any:
        if algorithm == "gibbs":
            run, get_marginals = build_thrml_run(model, _SWEEP_COUNTS[algorithm], _CHAIN_COUNT)
        else:
            run, get_marginals = build_pgmax_run(model, _SWEEP_COUNTS[algorithm], _DAMPING)
        return run, get_marginals(run())

    first_seconds, (run, marginals) = measure_call(answer_from_arrays)
    repeated_seconds, _ = measure_call(run, 3, max_seconds=3)
    return Measurement(first_seconds, repeated_seconds, marginals[:_COMPARED_NUMBER_COUNT].copy())


def _build_exact_call(name: str, query: str, options: dict[str, Any]) -> Callable[[], Any]:
    """Return a function that answers the query with one `Inference` object, or runs five iterations of EM."""
    if query in _FRAME_ROW_COUNTS:
        network = workloads.load_network(name)
        frame = workloads.sample_cases(network, _FRAME_ROW_COUNTS[query], 0.3)
        if query == "fit":
            return lambda: ss.fit(network, frame, iterations=5, **options).fit_info.log_likelihood / len(frame)
        inference = ss.infer(network, **options)
        return lambda: inference.predict_proba(frame, "Cirrhosis").to_numpy()
    evidence = None
    if name == "grid":
        model = workloads.generate_pairwise_grid(26, 2)
    else:
        model = ss.read(workloads.DATA_DIRECTORY / "uai" / f"{name}.uai.gz")
        evidence = read_evidence(workloads.DATA_DIRECTORY / "uai" / f"{name}.uai.evid")
    inference = ss.infer(model, **options)
    if query == "marginals":
        return lambda: inference.marginals(evidence).flat
    return partial(inference.log_partition, evidence)


def measure_exact_job(name: str, query: str, device: str) -> Measurement:
    """Time a query with and without planning, on the GPU or on two threads."""
    small_grid = workloads.generate_pairwise_grid(17, 2)
    for backend in ("cuda-exact", None) if device == "cuda" else (None,):  # compiles
        ss.infer(small_grid, backend).marginals({0: 0})
    call = _build_exact_call(name, query, {"device": device} if device == "cuda" else {"threads": 2})
    first_seconds, result = measure_call(call)
    repeated_seconds, _ = measure_call(call, 3, max_seconds=2)
    return Measurement(first_seconds, repeated_seconds, np.ravel(result)[:_COMPARED_NUMBER_COUNT].copy())


def format_cells(measurement: Measurement, baseline: Measurement) -> list[str]:
    """Return both times with their ratios to those of `baseline`, and the mean difference of the answers."""
    cells = []
    for seconds, baseline_seconds in zip(measurement[:2], baseline[:2], strict=True):
        cells += [f"{seconds:.3g}", f"{baseline_seconds:.3g}", f"{baseline_seconds / seconds:.3g}x"]
    return [*cells, f"{np.abs(measurement.numbers - baseline.numbers).mean():.1g}"]


def report_sweeps(algorithm: str, peer_name: str) -> None:
    print_header("grid, labels", "from arrays", peer_name, "ratio", "prepared", peer_name, "ratio", "difference")
    for side_length, label_count in GRIDS:
        measurement = run_in_new_process(measure_sepset_sweeps, algorithm, side_length, label_count)
        baseline = run_in_new_process(measure_peer_sweeps, algorithm, side_length, label_count)
        print_row(f"{side_length}², {label_count}", *format_cells(measurement, baseline))


def report_exact_jobs() -> None:
    print_header("job", "first call", "CPU", "ratio", "prepared", "CPU", "ratio", "difference")
    for name, query in EXACT_JOBS:
        measurement = run_in_new_process(measure_exact_job, name, query, "cuda")
        baseline = run_in_new_process(measure_exact_job, name, query, "cpu")
        print_row(f"{name}, {query}", *format_cells(measurement, baseline))


BENCHMARKS = {
    "gpu_belief_propagation": ReportJob(
        "Seconds for 200 damped iterations of loopy BP on a GPU", partial(report_sweeps, "loopy-bp", "PGMax")
    ),
    "gpu_gibbs": ReportJob("Seconds for 1,000 sweeps of 16 chains on a GPU", partial(report_sweeps, "gibbs", "THRML")),
    "gpu_exact": ReportJob("Seconds for exact answers on a GPU, and on two threads", report_exact_jobs),
}
