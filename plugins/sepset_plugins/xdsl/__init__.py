"""The format of GeNIe and SMILE."""

from sepset.plugin import Format, hookimpl
from sepset.toolkit import LazyFormat


@hookimpl
def sepset_formats() -> list[Format]:
    """Register the GeNIe XDSL format."""
    return [LazyFormat("xdsl", [".xdsl"], __name__)]
