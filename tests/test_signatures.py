"""`help` and `inspect.signature` evaluate annotations, so none may use a name that only a type checker knows."""

import inspect
import pkgutil
from importlib import import_module

import pytest


def iter_definitions(owner, module):
    for member in vars(owner).values():
        for attribute_name in ("__func__", "fget", "func", "py_func"):
            member = getattr(member, attribute_name, member)
        if (inspect.isfunction(member) or inspect.isclass(member)) and member.__module__ == module.__name__:
            yield member
            if inspect.isclass(member) and owner is module:
                yield from iter_definitions(member, module)


@pytest.mark.once
@pytest.mark.parametrize("package_name", ["sepset", "sepset_kernels", "sepset_plugins"])
def test_annotations_can_be_evaluated(package_name):
    module_names = [
        module_info.name
        for module_info in pkgutil.walk_packages(import_module(package_name).__path__, f"{package_name}.")
    ]
    modules = [import_module(name) for name in module_names if not name.endswith("__main__")]
    annotations = [inspect.get_annotations(member) for module in modules for member in iter_definitions(module, module)]
    assert sum(map(bool, annotations)) > len(modules)
