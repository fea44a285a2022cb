"""The numba dispatchers of kernels and helpers. Importing this module imports numba."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numba
from numba.extending import overload

from sepset_kernels import intrinsics, numba_internals, simd_intrinsics
from sepset_kernels.definitions import Definition, Helper, Linker, Overloaded, Primitive

_COMMON_OPTIONS = {"error_model": "numpy", **numba_internals.COMPILE_OPTIONS}

# LLVM's fast-math flags. "ninf" must not be among them, because -inf is the log of zero.
_HELPER_FLAGS = {"contract"}
_KERNEL_FLAGS = {"reassoc", "contract", "nsz", "nnan"}  # these let LLVM vectorize sums and maxima
_ROUNDING_FLAGS = {"reassoc", "contract"}  # these change results, in ways that the interpreter cannot reproduce


def get_dispatcher(function: Callable[..., Any], is_interpretable: bool) -> Any:
    """Return the dispatcher of a kernel, which caches its machine code on disk."""
    with numba_internals.COMPILER_LOCK:
        return _create_dispatcher(function, is_interpretable)


@cache
def _create_dispatcher(function: Callable[..., Any], is_interpretable: bool) -> Any:
    linker = _LINKERS[is_interpretable]
    dispatcher = numba.njit(
        linker.link_kernel(function),
        nogil=True,
        fastmath=linker.filter_flags(_KERNEL_FLAGS),
        **_COMMON_OPTIONS,
        **numba_internals.KERNEL_OPTIONS,
    )
    numba_internals.wrap_compilation(dispatcher, _prepare_compilation())
    numba_internals.enable_cache(dispatcher)
    return dispatcher


class _CompilerLinker(Linker):
    """A linker whose helpers are compiled once for all its kernels, and never with `excluded_flags`."""

    def __init__(self, excluded_flags: set[str]) -> None:
        super().__init__({})
        self._excluded_flags = excluded_flags

    def filter_flags(self, flags: set[str]) -> set[str]:
        """Return the fast-math flags among `flags` that are allowed."""
        return flags - self._excluded_flags

    def translate_definition(self, definition: Definition) -> Any:
        match definition:
            case Helper():
                return self._translate_helper(definition)
            case Primitive():
                name = definition.py_func.__name__
                return getattr(simd_intrinsics, name, None) or getattr(intrinsics, name)
            case Overloaded():
                return self._translate_overloaded(definition)

    def _translate_helper(self, helper: Helper) -> Any:
        function = self.copy_function(helper.py_func)
        if helper.inlining == "numba":
            return numba.njit(function, inline="always", **_COMMON_OPTIONS)
        options = self._get_helper_options(helper.allow_reassociation)
        if helper.inlining == "llvm":
            return numba.njit(function, forceinline=True, **options)
        dispatcher = numba.njit(function, **options)
        numba_internals.disable_literal_types(dispatcher)
        return dispatcher

    def _translate_overloaded(self, definition: Overloaded) -> Any:
        versions = {numba.typeof(key): self.copy_function(version) for key, version in definition.versions.items()}

        def call_version(*arguments: Any) -> Any:
            raise NotImplementedError("This function only identifies an overload.")

        options = self._get_helper_options(definition.allow_reassociation)
        register_overload = overload(call_version, jit_options=options, strict=False)
        register_overload(lambda key, *_: versions[key])
        return call_version

    def _get_helper_options(self, allow_reassociation: bool) -> dict[str, Any]:
        flags = _KERNEL_FLAGS if allow_reassociation else _HELPER_FLAGS
        return {**_COMMON_OPTIONS, **numba_internals.HELPER_OPTIONS, "fastmath": self.filter_flags(flags)}


_LINKERS = {False: _CompilerLinker(set()), True: _CompilerLinker(_ROUNDING_FLAGS)}
"""The linker for each value of `is_interpretable`."""


@contextlib.contextmanager
def _prepare_compilation() -> Iterator[None]:
    """Announce compilation, and suspend garbage collection while it runs.

    The compiler allocates millions of objects, and collecting them would take a tenth of its time.
    """
    _announce_compilation()
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with numba_internals.memoize_operator_types():
            yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _announce_compilation() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("Sepset is compiling its kernels. This takes a few seconds, and later runs reuse them.", file=sys.stderr)
