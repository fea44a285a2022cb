"""The instances of the UAI competition: the time of exact answers, and the quality of those under a time limit."""

import csv
import gzip
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import sepset as ss
from benchmarks import workloads
from benchmarks.compare.harness import ReportJob
from benchmarks.compare.resources import get_peak_bytes, run_in_new_process
from benchmarks.compare.timing import measure_call, print_header, print_row
from benchmarks.temporary_files import get_temporary_path
from sepset_plugins.uai import read_evidence

TIME_LIMIT_SECONDS = float(os.environ.get("SEPSET_SECONDS", 20))
_LOG10_SCORE_TOLERANCE = 1e-6
_EXACT_MEMORY_LIMIT_BYTES = 7.5e9
_MAX_EXACT_OPERATIONS = 2e11
_QUERY_TYPES = {"PR": ss.queries.LogPartition, "MAR": ss.queries.Marginals, "MAP": ss.queries.MPE}
_TOULBAR2_SCRIPT = """
import sys, pytoulbar2
problem = pytoulbar2.CFN(resolution=7)
problem.Read(sys.argv[1])
solution = problem.Solve(timeLimit=int(sys.argv[2]))
print("STATES", *(solution[0] if solution else []))
"""


def _list_instance_paths(task: str) -> dict[str, Path]:
    paths = sorted((workloads.DATA_DIRECTORY / "uai" / task).glob("*.uai.gz"))
    return {path.name.removesuffix(".uai.gz"): path for path in paths}


def _read_instance_evidence(path: Path) -> dict[Any, Any]:
    evidence_path = path.with_suffix(".evid")
    return read_evidence(evidence_path) if evidence_path.exists() else {}


def _read_query_variables(path: Path) -> list[str]:
    return path.with_suffix(".query").read_text().split()[1:]


def _solve_exactly(task: str, path: Path) -> tuple[str, str, str]:
    """Return the cells for the seconds, the peak memory and the log10 value."""
    inference = ss.infer(ss.read(path), memory_limit=_EXACT_MEMORY_LIMIT_BYTES)
    evidence = _read_instance_evidence(path)
    if task == "MMAP":
        query = ss.queries.MarginalMAP(_read_query_variables(path), evidence)
    else:
        query = _QUERY_TYPES[task](evidence)
    start_time = time.perf_counter()
    try:
        cost = inference.explain(query).cost if task == "MMAP" else None
        if cost and cost.operations > _MAX_EXACT_OPERATIONS:
            return f"not run: {cost.operations:.1g} operations", "", ""
        result = inference.run(query)
    except ss.TooCostly:
        return f"TooCostly in {time.perf_counter() - start_time:.1f}", "", ""
    seconds = time.perf_counter() - start_time
    log10_value = "" if task == "MAR" else f"{getattr(result, 'log_score', result) / math.log(10):.6f}"
    return f"{seconds:.3f}", f"{get_peak_bytes() / 1e6:,.0f}", log10_value


def report_exact_answers() -> None:
    print_header("task", "instance", "seconds", "peak (MB)", "log10")
    for task in ("PR", "MAR", "MAP", "MMAP"):
        for name, path in _list_instance_paths(task).items():
            print_row(task, name, *run_in_new_process(_solve_exactly, task, path))


def _compile_kernels() -> None:
    for model in (workloads.generate_spin_glass(40), workloads.generate_network(200, 100)):
        inference = ss.infer(model, approximate=True, time_limit=1)
        for run_query in (inference.mpe, inference.marginals, inference.log_partition):
            measure_call(run_query, 3)


def _iterate_instances(task: str) -> Iterator[tuple[str, Path, ss.Model, dict[Any, Any]]]:
    _compile_kernels()
    for name, path in _list_instance_paths(task).items():
        yield name, path, ss.read(path), _read_instance_evidence(path)


def _run_toulbar2(path: Path, evidence: dict[Any, Any]) -> dict[int, int] | None:
    """Return the assignment of toulbar2's default search, which uses one core, or None if it has none."""
    if find_spec("pytoulbar2") is None:
        return None
    model_path = get_temporary_path("model.uai")
    model_path.write_bytes(gzip.decompress(path.read_bytes()))
    observations = " ".join(f"{variable} {state}" for variable, state in evidence.items())
    get_temporary_path("model.uai.evid").write_text(f"{len(evidence)} {observations}\n")
    # It keeps its options in globals, so each instance gets a process.
    command = [sys.executable, "-c", _TOULBAR2_SCRIPT, model_path, str(math.ceil(TIME_LIMIT_SECONDS))]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    states = output.rpartition("STATES")[2].split()
    return dict(enumerate(map(int, states))) or None


def report_mpe() -> None:
    with (workloads.DATA_DIRECTORY / "uai" / "MAP" / "reference.csv").open() as file:
        best_known_scores = {row["name"]: float(row["best_known_log10_score"]) for row in csv.DictReader(file)}
    print_header("instance", "best known", "Sepset", "proved", "seconds", "toulbar2", "seconds")
    sepset_success_count = 0
    peer_success_count = 0
    for name, path, model, evidence in _iterate_instances("MAP"):
        inference = ss.infer(model, approximate=True, time_limit=TIME_LIMIT_SECONDS, seed=0)
        sepset_seconds, assignment = measure_call(partial(inference.mpe, evidence))
        peer_seconds, peer_assignment = measure_call(partial(_run_toulbar2, path, evidence))
        sepset_score = -model.energy(assignment) / math.log(10)
        peer_score = -math.inf if peer_assignment is None else -model.energy(peer_assignment) / math.log(10)
        threshold = best_known_scores[name] - _LOG10_SCORE_TOLERANCE
        sepset_success_count += sepset_score >= threshold
        peer_success_count += peer_score >= threshold
        sepset_cells = [f"{sepset_score:.4f}", "yes" if assignment.info.exact else "", f"{sepset_seconds:.2f}"]
        print_row(name, f"{best_known_scores[name]:.4f}", *sepset_cells, f"{peer_score:.4f}", f"{peer_seconds:.2f}")
    print(
        f"\nAt or above the best known score: Sepset {sepset_success_count}, toulbar2 {peer_success_count}, "
        f"of {len(best_known_scores)}."
    )


def _read_published_marginals(path: Path) -> Any:
    tokens = iter(path.read_text().split()[2:])
    probabilities = []
    for state_count in tokens:
        probabilities += [float(next(tokens)) for _ in range(int(state_count))]
    return np.array(probabilities)


def report_marginals() -> None:
    print_header("instance", "loopy-bp", "64 MB", "backend", "1 MB", "backend")
    option_sets = ({"backend": "loopy-bp"}, {"memory_limit": 64e6, "seed": 0}, {"memory_limit": 1e6, "seed": 0})
    error_rows = []
    for name, path, model, evidence in _iterate_instances("MAR"):
        true_probabilities = _read_published_marginals(path.with_suffix(".MAR"))
        row_cells = []
        errors = []
        for options in option_sets:
            inference = ss.infer(model, approximate=True, time_limit=TIME_LIMIT_SECONDS, **options)
            _, marginals = measure_call(partial(inference.marginals, evidence))
            squared_differences = (np.sqrt(marginals.flat) - np.sqrt(true_probabilities)) ** 2
            hellinger_distances = np.sqrt(np.add.reduceat(squared_differences, model.domain.state_starts[:-1]) / 2)
            errors.append(hellinger_distances.mean())
            row_cells.append(f"{errors[-1]:.2g}")
            if "backend" not in options:
                row_cells.append("exact" if marginals.info.exact else marginals.info.backend)
        error_rows.append(errors)
        print_row(name, *row_cells)
    print("| mean | {:.2g} | {:.2g} | | {:.2g} | |".format(*np.mean(error_rows, axis=0)))


def _format_log10(log_value: float, is_exact: bool) -> str:
    return f"{'' if is_exact else '~'}{log_value / math.log(10):.4f}"


def report_marginal_map() -> None:
    print_header("instance", "best known", "Sepset", "upper bound", "seconds")
    for name, path, model, evidence in _iterate_instances("MMAP"):
        inference = ss.infer(model, approximate=True, time_limit=TIME_LIMIT_SECONDS, seed=0)
        seconds, assignment = measure_call(partial(inference.marginal_map, _read_query_variables(path), evidence))
        solution_fields = [
            int(token) for token in path.with_suffix(".best").read_text().removeprefix("MMAP").split()[1:]
        ]
        best_known_assignment = dict(zip(solution_fields[::2], solution_fields[1::2], strict=True))
        _, best_known_score = measure_call(partial(inference.log_partition, evidence | best_known_assignment))
        info = assignment.info
        print_row(
            name,
            _format_log10(best_known_score, best_known_score.info.exact),
            _format_log10(assignment.log_score, info.exact or info.lower == assignment.log_score),
            "proved" if info.exact else f"{info.upper / math.log(10):.1f}",
            f"{seconds:.2f}",
        )


BENCHMARKS = {
    "uai": ReportJob(
        "The UAI competition instances, from the model in memory to the exact answer", report_exact_answers
    ),
    "uai_mpe": ReportJob(
        "MPE with approximate=True, beside toulbar2 with the same time limit (log10 scores)", report_mpe
    ),
    "uai_marginals": ReportJob(
        "Mean Hellinger error of the marginals: loopy BP, and approximate=True within 64 MB and 1 MB", report_marginals
    ),
    "uai_marginal_map": ReportJob(
        "Marginal MAP with approximate=True, beside the best known assignment (log10 scores; ~ marks estimates)",
        report_marginal_map,
    ),
}
