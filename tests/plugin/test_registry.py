"""Registration of plugins, and isolation of those that fail to load."""

import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sepset as ss
from sepset.plugin import hookimpl
from sepset.registry import Registry, get_registry
from sepset.testing import plugged_in
from sepset.utils.entry_points import find_entry_points


@dataclass
class NegationConditional:
    """A conditional distribution that is also the plugin that registers it."""

    variable: str
    parents: tuple
    states = (0, 1)

    def tabulate(self, parent_states):
        return 1 - np.eye(2)

    def to_data(self):
        return {"type": "NegationConditional", "variable": self.variable, "parents": list(self.parents)}

    @classmethod
    def from_data(cls, data):
        return cls(data["variable"], tuple(data["parents"]))

    @hookimpl
    def sepset_types(self):
        return [NegationConditional]


def test_plugged_in_registers_conditional_type():
    conditional = NegationConditional("B", ("A",))
    model = ss.BayesianNetwork([ss.CPT("A", [0, 1], [0.25, 0.75]), conditional])
    with plugged_in(conditional):
        assert_allclose(ss.infer(ss.from_data(model.to_data())).marginals()["B"].values, [0.75, 0.25])
    with pytest.raises(ss.ModelError, match="shape"):
        ss.BayesianNetwork([ss.CPT("A", [0, 1, 2], [0.5, 0.25, 0.25]), conditional])


def test_registry_reports_broken_plugins_and_loads_others(tmp_path):
    import_line = "from sepset.plugin import hookimpl\n"
    duplicate_class = "class B:\n name = 'elimination'\n assess = prepare = None\n"
    sources_by_module = {
        "crashing": "import a_missing_module",
        "misspelled": import_line + "@hookimpl\ndef sepset_backend(): return []",
        "unmarked": "def sepset_backends(): return []",
        "duplicate": import_line + duplicate_class + "@hookimpl\ndef sepset_backends(): return [B()]",
        "incomplete": import_line + "@hookimpl\ndef sepset_formats(): return [object()]",
    }
    metadata_directory = tmp_path / "broken-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: broken\nVersion: 1\n")
    entry_point_lines = "".join(f"{name} = {name}\n" for name in sources_by_module)
    (metadata_directory / "entry_points.txt").write_text("[sepset]\n" + entry_point_lines)
    for name, source in sources_by_module.items():
        (tmp_path / f"{name}.py").write_text(source)
    script = """
        import sepset as ss
        print(ss.backends())
        print(ss.infer(ss.examples.voting(), "enumeration").mpe()["A"])
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], env=environment, text=True)
    expected_fragments = [
        "a_missing_module",
        "'sepset_backend'",
        "no hook",
        "'elimination' is already registered",
        "lacks name",
        "junction-tree",
    ]
    for fragment in expected_fragments:
        assert fragment in output
    assert output.endswith("\n1\n")


def test_hook_that_returns_class_instead_of_instance_is_rejected():
    class ConstantScore:
        name = "constant"

        def score_family(self, data, child, parents):
            return 0.0

    @hookimpl
    def sepset_scores():
        return [ConstantScore]

    with pytest.raises(TypeError, match="must return an instance"), plugged_in(sepset_scores):
        pass


def test_listing_summarizes_every_kind():
    summaries = ss.backends().summaries_by_kind
    assert summaries["format"]["bif"] == "Files named *.bif"
    assert summaries["text feature"]["Affixes"].startswith("The prefixes and suffixes")
    assert {"em", "bic", "g-test", "tabu"} <= {name for names in summaries.values() for name in names}


def test_deferred_plugins_register_the_same_objects_as_loaded_ones(monkeypatch):
    entry_points = find_entry_points("sepset")
    deferred_registry = Registry(entry_points)
    monkeypatch.setattr("sepset.registry._predict_attributes", lambda reference: frozenset())
    loaded_registry = Registry(entry_points)
    for attribute in ("formats", "learners", "backends", "scores", "searches", "text_features", "types"):
        assert list(deferred_registry.get_objects(attribute)) == list(loaded_registry.get_objects(attribute))


def test_installed_plugin_cannot_take_the_name_of_a_deferred_one():
    registry = Registry([("a-copy", f"{__name__}:DuplicateFormatPlugin"), ("bif", "sepset_plugins.bif")])
    assert "'bif' is already registered" in registry.failures["a-copy"]
    assert list(registry.formats) == ["bif"]


class DuplicateFormatPlugin:
    @staticmethod
    @hookimpl
    def sepset_formats():
        return [get_registry().formats["bif"]]
