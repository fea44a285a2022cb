"""The entry points of the installed distributions.

Importing `importlib.metadata` and parsing every distribution with it takes longer than a small query. So this module
reads ordinary directories itself, and leaves archives and custom importers to `importlib.metadata`.
"""

import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder

_METADATA_SUFFIXES = (".dist-info", ".egg-info")


def find_entry_points(group: str) -> list[tuple[str, str]]:
    """Return the name and the object reference, `module` or `module:attribute`, of each entry point in `group`."""
    if not _has_only_directory_distributions():
        from importlib.metadata import entry_points

        return [(entry_point.name, _remove_extras(entry_point.value)) for entry_point in entry_points(group=group)]

    pairs: list[tuple[str, str]] = []
    for directory in _generate_metadata_directories():
        try:
            with open(os.path.join(directory, "entry_points.txt"), encoding="utf-8", errors="replace") as file:
                text = file.read()
        except OSError:
            continue
        if f"[{group}]" in text:
            pairs.extend(_parse_section(text, group))
    return pairs


def _has_only_directory_distributions() -> bool:
    if any(hasattr(finder, "find_distributions") for finder in sys.meta_path if finder is not PathFinder):
        return False
    return not any(os.path.isfile(entry) or os.fspath(entry).endswith(".egg") for entry in sys.path)


def _generate_metadata_directories() -> Iterator[str]:
    """Yield the metadata directory of each distribution. The first on `sys.path` hides others of the same name."""
    distribution_names = set()
    for path_entry in sys.path:
        try:
            file_names = os.listdir(path_entry or os.curdir)
        except OSError:
            continue
        for file_name in file_names:
            if not file_name.lower().endswith(_METADATA_SUFFIXES):
                continue
            name_and_version = file_name.rpartition(".")[0]
            normalized_name = re.sub(r"[_.]+", "_", name_and_version.partition("-")[0]).lower()
            if normalized_name not in distribution_names:
                distribution_names.add(normalized_name)
                yield os.path.join(path_entry, file_name)


def _parse_section(text: str, section_name: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the object reference on each line of one section of an `entry_points.txt` file."""
    is_in_section = False
    for line in map(str.strip, text.splitlines()):
        if line.startswith("[") and line.endswith("]"):
            is_in_section = line[1:-1] == section_name
        elif is_in_section and line and not line.startswith(("#", ";")):
            name, _, value = line.partition("=")
            yield name.strip(), _remove_extras(value)


def _remove_extras(value: str) -> str:
    """Return the object reference in the value of an entry point, such as `module : attribute [extra]`."""
    return "".join(value.partition("[")[0].split())
