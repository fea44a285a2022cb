"""Reading entry points, against `importlib.metadata`."""

import zipfile
from importlib.metadata import entry_points

import pytest

from sepset.utils.entry_points import find_entry_points

pytestmark = pytest.mark.once

ENTRY_POINTS_TEXT = """
[console_scripts]
tool = package:main

[example]
# a comment
plain = package.module
spaced=package.module : Class.attribute [extra]

[example.other]
unrelated = package
"""
EXPECTED_PAIRS = [("plain", "package.module"), ("spaced", "package.module:Class.attribute")]


def write_distribution(metadata_directory, text):
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "entry_points.txt").write_text(text)


@pytest.mark.parametrize("group", ["sepset", "console_scripts"])
def test_installed_entry_points_match_importlib(group):
    assert sorted(name for name, _ in find_entry_points(group)) == sorted(
        item.name for item in entry_points(group=group)
    )


def test_first_distribution_of_a_name_hides_later_ones(tmp_path, monkeypatch):
    write_distribution(tmp_path / "first" / "My.Package-2.0.dist-info", ENTRY_POINTS_TEXT)
    write_distribution(tmp_path / "second" / "my_package.egg-info", "[example]\nhidden = package\n")
    monkeypatch.setattr("sys.path", [str(tmp_path / name) for name in ("missing", "first", "second")])
    assert find_entry_points("example") == EXPECTED_PAIRS


def test_distribution_in_an_archive_is_found(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "packages.zip", "w") as archive:
        archive.writestr("package-1.dist-info/METADATA", "Name: package\nVersion: 1\n")
        archive.writestr("package-1.dist-info/entry_points.txt", ENTRY_POINTS_TEXT)
    monkeypatch.syspath_prepend(tmp_path / "packages.zip")
    assert find_entry_points("example") == EXPECTED_PAIRS
