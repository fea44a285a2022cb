"""The functions that kernels call, as `jit`'s decorators record them, and their linking into a runnable function.

A definition cannot run by itself. `Linker` copies a kernel, and replaces each definition that it references by that
definition's form for one target: a numba dispatcher in `compilation`, or a Python function in `interpretation`.
"""

import builtins
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Literal

import numpy as np

type Inlining = Literal["llvm", "numba"] | None


class Definition:
    """A function that only kernels can call."""

    def __call__(self, *_: Any) -> Any:
        """Raise `TypeError`."""
        raise TypeError("A helper or a primitive can be called only from a kernel.")


class Helper(Definition):
    """A function in the subset of Python that numba compiles. `py_func` is its source, as in numba's dispatchers."""

    def __init__(self, py_func: Callable[..., Any], inlining: Inlining, allow_reassociation: bool = False) -> None:
        self.py_func = py_func
        self.inlining = inlining
        self.allow_reassociation = allow_reassociation


class Primitive(Definition):
    """An operation that `py_func` implements for the interpreter, and the intrinsic of the same name for numba."""

    def __init__(self, py_func: Callable[..., Any]) -> None:
        self.py_func = py_func


class Overloaded(Definition):
    """A helper with a version for each value of its first argument. Each of these values has a type of its own."""

    def __init__(self, versions: dict[np.integer, Callable[..., Any]], allow_reassociation: bool) -> None:
        self.versions = versions
        self.allow_reassociation = allow_reassociation


class Linker:
    """A translator of functions, and of the global and nonlocal values that they reference, for one target."""

    def __init__(self, builtin_overrides: dict[str, Any]) -> None:
        self._builtin_overrides = builtin_overrides
        self._translations: dict[Definition, Any] = {}
        self._unlinked_copies: list[tuple[Callable[..., Any], FunctionType]] = []

    def link_kernel(self, function: Callable[..., Any]) -> FunctionType:
        """Return a copy of `function` that references translated values, as do all the functions that it calls."""
        kernel_copy = self.copy_function(function)
        while self._unlinked_copies:
            self._link_references(*self._unlinked_copies[0])
            self._unlinked_copies.pop(0)
        return kernel_copy

    def copy_function(self, function: Callable[..., Any]) -> FunctionType:
        """Return a copy of `function`. `link_kernel` fills in its references afterward, since they can form cycles."""
        namespace = {"__name__": function.__module__, "__builtins__": builtins, **self._builtin_overrides}
        cells = tuple(CellType() for _ in function.__code__.co_freevars)
        function_copy = FunctionType(function.__code__, namespace, argdefs=function.__defaults__, closure=cells)
        self._unlinked_copies.append((function, function_copy))
        return function_copy

    def translate_definition(self, definition: Definition) -> Any:
        """Return the callable that implements `definition` on the target."""
        raise NotImplementedError

    def translate_constant(self, value: Any) -> Any:
        """Return the target's form of a value that is not a definition."""
        return value

    def _link_references(self, function: Callable[..., Any], function_copy: FunctionType) -> None:
        names = set(_generate_names(function.__code__))
        for name in names & function.__globals__.keys():
            function_copy.__globals__[name] = self._link_value(function.__globals__[name], names)
        for cell, cell_copy in zip(function.__closure__ or (), function_copy.__closure__ or (), strict=True):
            cell_copy.cell_contents = self._link_value(cell.cell_contents, names)

    def _link_value(self, value: Any, attribute_names: set[str]) -> Any:
        if isinstance(value, Definition):
            if value not in self._translations:
                self._translations[value] = self.translate_definition(value)
            return self._translations[value]
        if isinstance(value, ModuleType) and value.__name__.startswith("sepset_kernels."):
            module = ModuleType(value.__name__)
            for name in attribute_names & vars(value).keys():
                setattr(module, name, self._link_value(getattr(value, name), set()))
            return module
        return self.translate_constant(value)


def _generate_names(code: CodeType) -> Iterator[str]:
    """Yield the global names and the attribute names in `code` and in its nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _generate_names(constant)
