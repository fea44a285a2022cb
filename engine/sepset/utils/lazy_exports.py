"""Exports of a package that are imported on first use, since most programs do not need them at start-up."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any


def define_lazy_exports(
    package_name: str, names_by_module: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return the `__getattr__` and `__dir__` functions of a package that exports the listed names of other modules."""
    module_by_name = {name: module for module, names in names_by_module.items() for name in names}
    package = sys.modules[package_name]

    def import_export(name: str) -> Any:
        if name not in module_by_name:
            raise AttributeError(f"module {package_name!r} has no attribute {name!r}", name=name, obj=package)
        value = getattr(import_module(module_by_name[name]), name)
        setattr(package, name, value)
        return value

    def list_attributes() -> list[str]:
        return sorted({*vars(package), *module_by_name})

    return import_export, list_attributes
