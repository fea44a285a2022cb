"""Every installed plugin passes the conformance kit."""

import pytest

import sepset as ss
from sepset import testing
from sepset.inference.devices import find_backends

PLUGIN_NAMES_BY_KIND = ss.backends().summaries_by_kind


# The GPU backends are checked in tests/plugins/test_cuda.py, which provides a device.
@pytest.mark.parametrize("name", find_backends(None, "cpu"))
def test_installed_backend_conforms(name):
    report = testing.check_backend(name)
    assert any(record.status == "passed" for record in report.records)


@pytest.mark.once
@pytest.mark.parametrize("name", PLUGIN_NAMES_BY_KIND["format"])
def test_installed_format_conforms(name):
    report = testing.check_format(name)
    assert sum(record.status == "passed" and record.task == "round trip" for record in report.records) >= 10


@pytest.mark.once
@pytest.mark.parametrize(
    ("check_plugin", "name"),
    [
        (check_plugin, name)
        for kind, check_plugin in {
            "learner": testing.check_learner,
            "score": testing.check_score,
            "independence test": testing.check_independence_test,
            "search": testing.check_search,
        }.items()
        for name in PLUGIN_NAMES_BY_KIND[kind]
    ],
)
def test_installed_learning_plugin_conforms(check_plugin, name):
    assert sum(record.status == "passed" for record in check_plugin(name).records) >= 10


@pytest.mark.once
@pytest.mark.parametrize(
    "conditional",
    [
        ss.CPT("X", [0, 1, 2], [[0.2, 0.3, 0.5], [0.6, 0.4, 0]], ["A"]),
        ss.NoisyOr("X", [0, 1], ["A", "B"], [0.3, 0.6], leak=0.1),
        ss.NoisyMax("X", [0, 1, 2], ["A", "B"], [{1: [0.2, 0.3, 0.5]}, {1: [0.3, 0.7, 0]}]),
        ss.Deterministic("X", [0, 1], max, ["A", "B"]),
        ss.Gaussian("X", ["A", "G"], intercept=[0, 1], weights=[2], sd=[1, 0.1]),
    ],
    ids=lambda conditional: type(conditional).__name__,
)
def test_built_in_conditional_conforms(conditional):
    parents = [ss.CPT("A", [0, 1], [0.5, 0.5]), ss.CPT("B", [0, 1], [0.3, 0.7]), ss.Gaussian("G", sd=1)]
    report = testing.check_conditional(
        conditional, [parent for parent in parents if parent.variable in conditional.parents]
    )
    assert {"draws", "serialization"} <= {record.task for record in report.records if record.status == "passed"}
