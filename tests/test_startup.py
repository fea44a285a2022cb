"""The modules that a new process imports, and the kernels that it compiles and caches."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sepset_kernels
from benchmarks.workloads import STUDENT_SCRIPT

REPOSITORY_DIRECTORY = Path(__file__).parent.parent

SMALL_KERNEL_SCRIPT = """
import numpy as np
from sepset_kernels.log_space import subtract_row_maxima
subtract_row_maxima.dispatcher(np.zeros((1, 1)), np.zeros(1))
"""

THREE_KERNELS_SCRIPT = """
from sepset_kernels.jit import kernel
@kernel
def add_one(x):
    return x + 1
@kernel
def add_two(x):
    return x + 2
@kernel
def add_three(x):
    return x + 3
assert (add_one(0), add_two(0), add_three(0)) == (1, 2, 3)
print(sum(len(function.dispatcher.stats.cache_misses) for function in (add_one, add_two, add_three)))
"""

SMALL_QUERIES_SCRIPT = """
import sys
import sepset as ss
inference = ss.infer(ss.examples.asia())
evidence = {"xray": "yes"}
print([marginal.values.tolist() for marginal in inference.marginals(evidence).values()])
print(float(inference.log_evidence(evidence)), dict(inference.mpe(evidence)))
print(inference.sample(20, evidence, seed=0).to_dict("list"))
print("numba" in sys.modules)
"""

WARM_SCRIPT = """
from sepset.cli import main
from tests.support.kernels import compare_interpretable_kernels, list_kernels
with compare_interpretable_kernels(steps_per_call=200_000, steps_per_signature=100_000) as comparison_counts:
    main(["warm"], standalone_mode=False)
uncompiled_kernels = [kernel for kernel in list_kernels() if not kernel.dispatcher.signatures]
assert not uncompiled_kernels, uncompiled_kernels
assert sum(count > 0 for count in comparison_counts.values()) > 0.8 * len(comparison_counts), comparison_counts
"""


def run_python(arguments, **environment_variables):
    """Return the output of a new process, which interprets small calls unless SEPSET_COMPILE is passed."""
    environment = os.environ | {"SEPSET_COMPILE": ""} | environment_variables
    return subprocess.check_output([sys.executable, *arguments], env=environment, cwd=REPOSITORY_DIRECTORY, text=True)


def list_imported_modules(script):
    return set(run_python(["-c", f"{script}\nimport sys; print(*sys.modules)"]).split())


def test_listing_backends_imports_no_heavy_dependency():
    modules = list_imported_modules("import sepset; sepset.backends()")
    assert not modules & {"numba", "pandas", "networkx", "click", "tqdm"}


def test_first_query_imports_only_what_it_needs():
    modules = list_imported_modules(STUDENT_SCRIPT)
    assert not modules & {"numba", "scipy", "pandas", "networkx", "sklearn", "click", "tqdm", "importlib.metadata"}
    assert not modules & {"sepset.learning", "sepset_plugins.bif", "sepset_plugins.text_features"}


def test_small_queries_are_interpreted_and_equal_the_compiled_ones():
    interpreted_output = run_python(["-c", SMALL_QUERIES_SCRIPT]).splitlines()
    compiled_output = run_python(["-c", SMALL_QUERIES_SCRIPT], SEPSET_COMPILE="always").splitlines()
    assert (interpreted_output.pop(), compiled_output.pop()) == ("False", "True")
    assert interpreted_output == compiled_output


def test_query_command_answers_without_jit():
    output = run_python(["-m", "sepset", "query", "student", "I", "--given", "L=l0", "--json"], NUMBA_DISABLE_JIT="1")
    assert json.loads(output)["marginals"]["I"]["i1"] == pytest.approx(0.14, abs=0.005)


@pytest.fixture
def run_on_terminal(tmp_path):
    """Return a function that runs a kernel from a copy of the package, and returns the terminal's output and a dot."""
    pty = pytest.importorskip("pty")
    package_directory = Path(sepset_kernels.__file__).parent
    shutil.copytree(package_directory, tmp_path / "sepset_kernels", ignore=shutil.ignore_patterns("__pycache__"))
    base_environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA")}
    import_paths = [str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]
    base_environment["PYTHONPATH"] = os.pathsep.join(import_paths)

    def run_script(**environment_variables):
        master_fd, slave_fd = pty.openpty()
        environment = base_environment | environment_variables
        subprocess.run([sys.executable, "-c", SMALL_KERNEL_SCRIPT], env=environment, stderr=slave_fd, check=True)
        os.write(slave_fd, b".")
        output = b""
        while not output.endswith(b"."):
            output += os.read(master_fd, 1000)
        os.close(master_fd)
        os.close(slave_fd)
        return output.decode()

    return run_script


def test_compilation_is_announced_and_repeated_only_after_a_package_edit(run_on_terminal, tmp_path):
    assert "compiling" in run_on_terminal()
    assert run_on_terminal() == "."
    with (tmp_path / "sepset_kernels" / "jit.py").open("a") as file:
        file.write("# edited\n")
    assert "compiling" in run_on_terminal()


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME sets the user's cache directory only on Linux")
def test_kernels_run_without_a_writable_cache_directory(run_on_terminal, tmp_path):
    regular_file = tmp_path / "sepset_kernels" / "__pycache__"  # blocks the directory beside the kernel
    regular_file.touch()
    assert "compiling" in run_on_terminal(XDG_CACHE_HOME=str(regular_file))
    assert not list(tmp_path.rglob("*.nbi"))


def test_compilation_is_not_announced_to_a_pipe(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    process = subprocess.run([sys.executable, "-c", SMALL_KERNEL_SCRIPT], env=environment, capture_output=True)
    assert process.stderr == b""
    assert list(tmp_path.rglob("*.nbi"))


def zero_middle_third(content):
    length = len(content) // 3
    return content[:length] + bytes(length) + content[2 * length :]


CORRUPTIONS = [lambda content: b"", lambda content: content[: len(content) // 2], zero_middle_third]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_kernel_cache_replaces_corrupt_files(tmp_path, suffix):
    """Each corruption is applied to the files of a different kernel."""
    script_path = tmp_path / "three_kernels.py"
    script_path.write_text(THREE_KERNELS_SCRIPT)

    def count_compilations():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return int(subprocess.check_output([sys.executable, script_path], env=environment))

    assert count_compilations() == 3
    for path, corrupt_content in zip(sorted(tmp_path.rglob(f"*.{suffix}")), CORRUPTIONS, strict=True):
        path.write_bytes(corrupt_content(path.read_bytes()))
    assert count_compilations() == 3
    assert count_compilations() == 0


@pytest.mark.parametrize("command", [["query", "student", "I", "--backend", "gibbs"], ["warm"]])
def test_cli_reports_that_jit_is_disabled(command):
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    process = subprocess.run([sys.executable, "-m", "sepset", *command], env=environment, capture_output=True)
    assert process.returncode == 1
    assert process.stderr.startswith(b"Error: NUMBA_DISABLE_JIT is set")


def test_warm_compiles_every_kernel_and_both_forms_agree_on_its_calls():
    assert "The kernels are in" in run_python(["-c", WARM_SCRIPT])
