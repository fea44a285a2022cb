"""XMLBIF 0.3, as Weka, aGrUM and pgmpy write it."""

from sepset.plugin import Format, hookimpl
from sepset.toolkit import LazyFormat


@hookimpl
def sepset_formats() -> list[Format]:
    """Register the XMLBIF format."""
    return [LazyFormat("xmlbif", [".xmlbif", ".bifxml", ".xml"], __name__)]
