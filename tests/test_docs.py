"""The examples in the manual run and print what it shows, and its links and API reference are complete."""

import ast
import doctest
import re
import runpy
import shlex
from importlib import import_module
from pathlib import Path

import pytest
from click.testing import CliRunner

from sepset.cli import main

pytestmark = pytest.mark.once

ROOT_DIRECTORY = Path(__file__).parents[1]
PAGE_PATHS = [
    ROOT_DIRECTORY / "README.md",
    ROOT_DIRECTORY / "CONTRIBUTING.md",
    *sorted(ROOT_DIRECTORY.glob("docs/*.md")),
]
DOCTEST_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
NAMES_WITHOUT_DOCSTRINGS = {"Assessment", "hookimpl"}


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_page_examples_run(page_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page_path.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(code, namespace)
        elif language == "pycon":
            example = doctest.DocTestParser().get_doctest(code, namespace, page_path.name, str(page_path), 0)
            assert doctest.DocTestRunner(optionflags=DOCTEST_FLAGS).run(example, clear_globs=False).failed == 0
            namespace |= example.globs
        elif language == "console":
            for command, expected in re.findall(r"^\$ sepset (.*)\n((?:[^$].*\n)*)", code, re.MULTILINE):
                output = CliRunner().invoke(main, shlex.split(command)).output
                assert doctest.OutputChecker().check_output(expected, output, DOCTEST_FLAGS), output


@pytest.mark.parametrize("page_path", [*PAGE_PATHS, ROOT_DIRECTORY / "CHANGELOG.md"], ids=lambda path: path.name)
def test_page_links_resolve(page_path):
    for filename, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page_path.read_text(encoding="utf-8")):
        target_path = page_path.parent / filename if filename else page_path
        assert target_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text(encoding="utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_demo_prints_posteriors(capsys):
    runpy.run_path(str(ROOT_DIRECTORY / "examples" / "diagnose.py"))
    assert "After dysp=yes: tub 1.9%, lung 10.3%, bronc 83.4%" in capsys.readouterr().out


def test_learning_curves_cross():
    example = runpy.run_path(str(ROOT_DIRECTORY / "examples" / "learning_curves.py"))
    figure = example["plot_learning_curves"](*example["load_cases"](), point_count=2, split_count=2)
    generative_line, _, discriminative_line = figure.axes[0].lines
    small_sample_difference, large_sample_difference = generative_line.get_ydata() - discriminative_line.get_ydata()
    assert small_sample_difference < 0 < large_sample_difference


@pytest.mark.parametrize("suffix", ["", ".classify", ".crf", ".vision", ".plugin", ".testing", ".benchmarking"])
def test_api_reference_lists_every_public_name(suffix):
    text = (ROOT_DIRECTORY / "docs" / "api.md").read_text(encoding="utf-8")
    documented_paths = set()
    for module_name, entries in re.findall(r"currentmodule:: (\S+)(.*?)```", text, re.DOTALL):
        documented_paths.add(module_name)
        documented_paths.update(f"{module_name}.{name}" for name in re.findall(r"^   (\w+)$", entries, re.MULTILINE))
    module = import_module(f"sepset{suffix}")
    expected_paths = {f"{module.__name__}.{name}" for name in set(module.__all__) - NAMES_WITHOUT_DOCSTRINGS}
    assert expected_paths - documented_paths == set()


def test_plugins_page_lists_exactly_the_stable_toolkit_names():
    text = (ROOT_DIRECTORY / "docs" / "plugins.md").read_text(encoding="utf-8").partition("| names | purpose |")[2]
    name_cells = " ".join(re.findall(r"^\| (.*?) \|", text, re.MULTILINE))
    source = (ROOT_DIRECTORY / "engine" / "sepset" / "toolkit" / "stable.py").read_text(encoding="utf-8")
    stable_names = {node.name for node in ast.walk(ast.parse(source)) if isinstance(node, ast.alias)}
    assert set(re.findall(r"`(\w+)`", name_cells)) == stable_names - {"TYPE_CHECKING"}
