"""Hugin's NET language, which SamIam, bnlearn and aGrUM write too."""

from sepset.plugin import Format, hookimpl
from sepset.toolkit import LazyFormat


@hookimpl
def sepset_formats() -> list[Format]:
    """Register the Hugin NET format."""
    return [LazyFormat("net", [".net", ".hugin"], __name__)]
