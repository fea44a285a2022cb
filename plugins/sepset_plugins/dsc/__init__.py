"""Microsoft's format for belief networks, as bnlearn and GeNIe write it."""

from sepset.plugin import Format, hookimpl
from sepset.toolkit import LazyFormat


@hookimpl
def sepset_formats() -> list[Format]:
    """Register the DSC format."""
    return [LazyFormat("dsc", [".dsc"], __name__)]
