"""The example package's own tests, which run here with the package registered instead of installed."""

import runpy
import sys
from importlib import import_module
from pathlib import Path

import pytest

from sepset.testing import plugged_in

PACKAGE_DIRECTORY = Path(__file__).parents[2] / "examples" / "plugin"

pytestmark = pytest.mark.once

sys.path.append(str(PACKAGE_DIRECTORY))
for test_path in sorted(PACKAGE_DIRECTORY.glob("tests/test_*.py")):
    globals().update({name: value for name, value in runpy.run_path(test_path).items() if name.startswith("test_")})


@pytest.fixture(autouse=True)
def register_example_plugin():
    with plugged_in(import_module("sepset_example")):
        yield


def test_example_benchmarks_run_on_poisson_network():
    suite = runpy.run_path(PACKAGE_DIRECTORY / "benchmarks" / "example.py")
    benchmark = suite["PoissonFits"]()
    benchmark.setup(None, "visits")
    assert benchmark.run_job().conditionals["Visits"].weights == pytest.approx([0.02], abs=0.003)
    benchmark = suite["PoissonQueries"]()
    benchmark.setup(None, "visits")
    assert benchmark.run_job().info.exact
