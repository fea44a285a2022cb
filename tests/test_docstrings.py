"""The public API documents its parameters and results, and the examples in its docstrings run."""

import doctest
import inspect
import pkgutil
from functools import cached_property
from importlib import import_module

import pytest
from numpydoc.docscrape import NumpyDocString

PUBLIC_MODULE_NAMES = [
    "sepset",
    "sepset.benchmarking",
    "sepset.classify",
    "sepset.crf",
    "sepset.examples",
    "sepset.plugin",
    "sepset.queries",
    "sepset.results",
    "sepset.results.densities",
    "sepset.results.mixed_marginals",
    "sepset.testing",
    "sepset.toolkit",
    "sepset.vision",
    "sepset_plugins.pixel_features",
    "sepset_plugins.text_features",
    "sepset_plugins.uai",
]
DOCTEST_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE

pytestmark = pytest.mark.once


def is_project_object(value):
    return str(getattr(value, "__module__", "")).startswith("sepset")


def list_exports(module):
    if hasattr(module, "__all__"):
        return [getattr(module, name) for name in module.__all__]
    return [
        value
        for name, value in vars(module).items()
        if not name.startswith(("_", "sepset_")) and getattr(value, "__module__", None) == module.__name__
    ]


def iter_public_members(cls):
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        if isinstance(member, classmethod | staticmethod):
            member = getattr(cls, name)
        if name.startswith("_"):
            continue
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, cached_property):
            member = member.func
        if inspect.isroutine(member) and is_project_object(member):
            is_property = isinstance(inspect.getattr_static(cls, name), property | cached_property)
            yield member, inspect.getdoc(getattr(cls, name)), is_property


def find_omissions(value, docstring, is_property=False):
    """Return a description of each part that the docstring of a function or class lacks."""
    if not docstring:
        return ["a docstring"]
    if is_property or getattr(value, "_is_protocol", False):
        return []
    if inspect.isclass(value) and not is_project_object(value.__init__) and not hasattr(value, "_fields"):
        return []  # its constructor is that of a built-in type
    sections = NumpyDocString(docstring)
    entries = sections["Parameters"] + sections["Other Parameters"] + sections["Attributes"]
    documented_names = {name.strip(" *") for entry in entries for name in entry.name.split(",")}
    signature = inspect.signature(value)
    omissions = []
    for name in signature.parameters:
        if name not in {"self", "cls", *documented_names} and not name.startswith("_"):
            omissions.append(f"the parameter {name}")
    has_result = inspect.isroutine(value) and signature.return_annotation not in (None, "None")
    if has_result and not sections["Returns"] and not sections["Yields"]:
        omissions.append("a Returns section")
    return omissions


@pytest.mark.parametrize("module_name", PUBLIC_MODULE_NAMES)
def test_public_api_documents_parameters_and_results(module_name):
    cases = []
    for value in list_exports(import_module(module_name)):
        if not is_project_object(value) or not (inspect.isclass(value) or inspect.isroutine(value)):
            continue
        cases.append((value, value.__doc__ and inspect.cleandoc(value.__doc__), False))
        if inspect.isclass(value):
            cases.extend(iter_public_members(value))
    assert cases
    problems = set()
    for value, docstring, is_property in cases:
        omissions = find_omissions(value, docstring, is_property)
        if omissions:
            problems.add(f"{inspect.getmodule(inspect.unwrap(value)).__name__} {value.__qualname__} lacks {omissions}")
    assert not problems, "\n".join(sorted(problems))


@pytest.mark.parametrize("package_name", ["sepset", "sepset_plugins"])
def test_docstring_examples_run(package_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=DOCTEST_FLAGS)
    for module_info in pkgutil.walk_packages(import_module(package_name).__path__, f"{package_name}."):
        if module_info.name.endswith("__main__"):
            continue
        # Empty globals make each example import what it uses, as a reader must.
        for example in doctest.DocTestFinder().find(import_module(module_info.name), globs={}):
            runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0
