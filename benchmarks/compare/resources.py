"""Start-up time beside pyAgrum, scaling and peak memory. Each measurement runs in a new process."""

import compileall
import os
import subprocess
import sys
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.testing import assert_allclose

import sepset as ss
from benchmarks import workloads
from benchmarks.compare.harness import ReportJob
from benchmarks.compare.timing import measure_call, print_header, print_row
from benchmarks.temporary_files import get_temporary_path

_SEPSET_SCRIPT = """
import sepset as ss
marginals = ss.infer(ss.read({path!r})).marginals({evidence!r})
print(*marginals[{target!r}].values)
"""
_PYAGRUM_SCRIPT = """
import pyagrum as gum
network = gum.loadBN({path!r})
inference = gum.LazyPropagation(network)
inference.setEvidence({evidence!r})
inference.makeInference()
marginals = {{name: inference.posterior(name) for name in network.names()}}
print(*marginals[{target!r}].tolist())
"""
_STARTUP_REPEAT_COUNT = 9
_TREE_GENERATORS = {
    "chain": workloads.generate_chain,
    "binary tree": workloads.generate_binary_tree,
    "random tree": workloads.generate_tree,
}


def run_in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)` from a new process that has loaded the kernels of exact inference."""
    with ProcessPoolExecutor(1, get_context("spawn"), _load_kernels) as pool:
        return pool.submit(function, *arguments).result()


def _load_kernels() -> None:
    inference = ss.infer(workloads.generate_markov_grid(4), "elimination")
    inference.marginals()
    inference.mpe()
    ss.infer(ss.examples.asia(), "elimination").log_evidence({"xray": "no"})


def get_peak_bytes() -> int:
    """Return the peak resident memory of this process, on Linux."""
    kilobytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return 1024 * int(kilobytes)


def measure_process(arguments: list[Any], cache_name: str, always_compile: bool = False) -> tuple[float, str]:
    """Return the seconds and the output of a new Python process, with the kernel cache called `cache_name`."""
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(get_temporary_path(cache_name)),
        "SEPSET_COMPILE": "always" if always_compile else "",
    }
    return measure_call(partial(subprocess.check_output, [sys.executable, *arguments], env=environment, text=True))


def measure_script(name: str, source: str, cache_name: str, always_compile: bool = False) -> float:
    """Return the seconds that a new process takes to run `source`, as in `measure_process`."""
    path = get_temporary_path(f"{name}.py")
    path.write_text(source)
    return measure_process([path], cache_name, always_compile)[0]


def _compile_bytecode() -> None:
    """Write the bytecode of the packages, as an installer does."""
    for package_name in ("sepset", "sepset_kernels", "sepset_plugins"):
        for directory in import_module(package_name).__path__:
            compileall.compile_dir(directory, quiet=1)


def _report_first_answer(name: str, model: ss.BayesianNetwork) -> None:
    """Print the median time in which a new process reads a BIF file and computes all marginals."""
    path = str(get_temporary_path(f"{name}.bif"))
    ss.write(model, path)
    observed_variable = model.variables[-1]
    observed_state = model.states[observed_variable][0]
    fields = {"path": path, "evidence": {observed_variable: observed_state}, "target": model.variables[0]}
    script_arguments = ["-c", _SEPSET_SCRIPT.format(**fields)]
    command_arguments = ["-m", "sepset", "query", path, "--given", f"{observed_variable}={observed_state}"]
    peer_arguments = ["-c", _PYAGRUM_SCRIPT.format(**fields)]

    _, compiled_output = measure_process(script_arguments, "warm-cache", always_compile=True)
    _, interpreted_output = measure_process(script_arguments, "empty-cache")
    _, peer_output = measure_process(peer_arguments, "empty-cache")
    assert interpreted_output == compiled_output
    assert_allclose(np.array(compiled_output.split(), float), np.array(peer_output.split(), float), atol=1e-6)

    runs = [
        (peer_arguments, "empty-cache"),
        (script_arguments, "empty-cache"),
        (script_arguments, "warm-cache"),
        (command_arguments, "empty-cache"),
    ]
    rounds = [[measure_process(*run)[0] for run in runs] for _ in range(_STARTUP_REPEAT_COUNT)]
    assert not get_temporary_path("empty-cache").exists()
    peer_seconds, *sepset_seconds = np.median(rounds, axis=0)
    cells = [f"{seconds:.2f} ({seconds / peer_seconds:.2f}x)" for seconds in sepset_seconds]
    print_row(name, f"{peer_seconds:.2f}", *cells)


def report_startup() -> None:
    _compile_bytecode()
    print_header("network", "pyAgrum (s)", "script, empty cache", "script, warm cache", "`sepset query`")
    _report_first_answer("student", ss.examples.student())
    if "alarm" in workloads.list_network_names():
        _report_first_answer("alarm", workloads.load_network("alarm"))


def _time_tree(shape: str, variable_count: int) -> float:
    generate_model = _TREE_GENERATORS[shape]
    return measure_call(lambda: ss.infer(generate_model(variable_count)).marginals({variable_count - 1: 1}))[0]


def report_scaling() -> None:
    for shape in _TREE_GENERATORS:
        small_seconds = min(run_in_new_process(_time_tree, shape, 10_000) for _ in range(5))
        large_seconds = min(run_in_new_process(_time_tree, shape, 100_000) for _ in range(5))
        print(f"{shape}: {small_seconds:.3f} s and {large_seconds:.2f} s, {large_seconds / small_seconds:.1f}x")


def _measure_frame_overhead(name: str, row_count: int) -> float:
    model = workloads.load_network(name)
    frame = workloads.sample_cases(model, row_count, missing_fraction=0.3)
    target = model.variables[len(model.variables) // 2]
    ss.infer(model).predict_proba(frame.head(), target)
    tracemalloc.start()
    posteriors = ss.infer(model).predict_proba(frame, target)
    return tracemalloc.get_traced_memory()[1] - posteriors.to_numpy().nbytes


def _measure_marginals(name: str, backend: str | None, memory_limit: float | None) -> tuple[float, int, int]:
    """Return the seconds of a first query, the resident bytes before it, and their peak during it."""
    model = workloads.load_network(name)
    [evidence] = workloads.sample_leaf_evidence(model, 1)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    initial_bytes = psutil.Process().memory_info().rss
    seconds, _ = measure_call(lambda: ss.infer(model, backend, memory_limit=memory_limit).marginals(evidence))
    return seconds, initial_bytes, get_peak_bytes()


def report_memory() -> None:
    available_names = workloads.list_network_names()
    frame_networks = [name for name in ("alarm", "hepar2") if name in available_names] or available_names[:1]
    for name in frame_networks:
        overheads = [run_in_new_process(_measure_frame_overhead, name, row_count) for row_count in (100_000, 1_000_000)]
        sizes = ", ".join(f"{overhead / 1e6:.1f} MB" for overhead in overheads)
        print(f"predict_proba on {name}, beyond input and output, at 100,000 and 1,000,000 rows: {sizes}")
    if "link" not in available_names:
        return
    for name, memory_limit in (("link", None), ("munin1", None), ("munin1", 256e6), ("munin1", 64e6)):
        for backend in (None, "junction-tree"):
            seconds, initial_bytes, peak_bytes = run_in_new_process(_measure_marginals, name, backend, memory_limit)
            growth_text = f"the process grows from {initial_bytes / 1e6:.0f} MB to {peak_bytes / 1e6:.0f} MB"
            print(f"{name}, backend={backend}, memory_limit={memory_limit}: {seconds:.2f} s; {growth_text}")


BENCHMARKS = {
    "startup": ReportJob("Start-up", report_startup),
    "growth": ReportJob("From construction to all marginals, with 10,000 and 100,000 variables", report_scaling),
    "memory": ReportJob("Memory", report_memory),
}
