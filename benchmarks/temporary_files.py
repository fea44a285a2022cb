"""Paths for the files that benchmarks write."""

import tempfile
from functools import cache
from pathlib import Path


def get_temporary_path(name: str) -> Path:
    """Return a path in a directory that is deleted when the process exits."""
    return Path(_create_directory().name, name)


@cache
def _create_directory() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()
