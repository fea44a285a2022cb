"""The Bayesian Interchange Format, as bnlearn, aGrUM and JavaBayes write it."""

from sepset.plugin import Format, hookimpl
from sepset.toolkit import LazyFormat


@hookimpl
def sepset_formats() -> list[Format]:
    """Register the BIF format."""
    return [LazyFormat("bif", [".bif"], __name__)]
