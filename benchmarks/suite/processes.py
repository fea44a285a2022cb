"""Benchmarks that run in a new process: start-up and the command-line interface."""

import os
from contextlib import chdir
from functools import cache

import sepset as ss
from benchmarks import workloads
from benchmarks.suite import ShortBenchmark
from benchmarks.temporary_files import get_temporary_path

COMMANDS = {
    "help": "--help",
    "backends": "backends",
    "convert": "convert student student.xdsl",
    "crf train": "crf train text.conll -o tagger.sepset",
    "crf tag": "crf tag tagger.sepset text.conll",
    "draw": "draw student",
    "fit": "fit cases.csv -o fitted.sepset",
    "predict": "predict student cases.csv --target I",
    "query": "query student I --given L=l0",
    "sample": "sample student",
    "uai": "uai MAR student",
}
_COMMAND_SCRIPT = """
import os
from click.testing import CliRunner
from sepset.cli import main
os.chdir({directory!r})
result = CliRunner().invoke(main, {arguments!r})
assert result.exit_code == 0, result.output
"""


class Startup(ShortBenchmark):
    """A new process that answers the student query."""

    def setup(self) -> None:
        exec(workloads.STUDENT_SCRIPT)  # fills the cache

    def timeraw_import(self) -> str:
        return "import sepset"

    def timeraw_warm_cache(self) -> str:
        return workloads.STUDENT_SCRIPT

    def timeraw_empty_cache(self) -> tuple[str, str]:
        setup_script = (
            "import os, tempfile; cache = tempfile.TemporaryDirectory(); os.environ['NUMBA_CACHE_DIR'] = cache.name"
        )
        return workloads.STUDENT_SCRIPT, setup_script


class Commands(ShortBenchmark):
    params = tuple(COMMANDS)
    param_names = ("command",)

    def setup(self, command: str) -> None:
        _prepare_command(command)

    def timeraw_run(self, command: str) -> str:
        return _build_script(command)


@cache
def _prepare_command(command: str) -> None:
    """Write the files that `command` reads, and run it once to fill the cache."""
    ss.write_cases(
        workloads.sample_cases(ss.examples.student(), 1000, missing_fraction=0.2), get_temporary_path("cases.csv")
    )
    get_temporary_path("text.conll").write_text("Ann B-PER\nLee I-PER\nleft O\n\nin O\nRome B-LOC\n\n" * 200)
    with chdir(get_temporary_path("")):
        if command == "crf tag":
            exec(_build_script("crf train"))
        exec(_build_script(command))


def _build_script(command: str) -> str:
    return _COMMAND_SCRIPT.format(directory=os.fspath(get_temporary_path("")), arguments=COMMANDS[command])
