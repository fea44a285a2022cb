"""Every use of numba's private interfaces.

They can change in any minor release of numba, so pyproject.toml requires the one that is tested. To raise that bound,
check this module against the new release, and run the tests with an empty kernel cache.
"""

import contextlib
import hashlib
import pickle
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core import cgutils
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

COMPILE_OPTIONS = {
    "no_cfunc_wrapper": True,
    "no_rewrites": True,
    # Callers allocate, so there are no references to count, unless `get_pointer` returns slices.
    # Omitting the runtime makes compilation faster.
    "_nrt": bool(numba.config.BOUNDSCHECK),
}

_PACKAGE_DIRECTORY = Path(__file__).parent
_PACKAGE_IMPORT = re.compile(r"^from sepset_kernels(?P<module>[\w.]*) import (?P<names>\([^)]*\)|.*)", re.MULTILINE)

_CODE_GENERATOR_PATH = _PACKAGE_DIRECTORY / "compilation.py"
_RUNTIME_PATH = _PACKAGE_DIRECTORY / "dispatch.py"  # it and its imports have no effect on machine code

_BUILTIN_CALLABLE_TYPES = (BuiltinFunctionType, type)

COMPILER_LOCK = global_compiler_lock
INDEX_TYPE = cgutils.intp_t
emit_bounds_check = cgutils.do_boundscheck
declare_function = cgutils.get_or_insert_function


class _KernelLibrary(JITCodeLibrary):  # type: ignore[misc]
    """A library that LLVM optimizes once.

    numba optimizes each function, then the module to prune reference counting, and then the module again.
    """

    def _optimize_functions(self, module: Any) -> None:
        """Only move variables to registers and merge blocks, which shrinks the code that is linked and inlined."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                pass_manager = llvm.create_new_function_pass_manager()
                pass_manager.add_sroa_pass()
                pass_manager.add_simplify_cfg_pass()
                pass_manager.run(function, self._codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        pass_manager, pass_builder = self._codegen._module_pass_manager()
        pass_manager.run(self._final_module, pass_builder)


class _LinkOnlyLibrary(_KernelLibrary):
    """A library without machine code, for a helper.

    numba optimizes each function and generates its machine code, and does both again in every caller. A helper's
    separate machine code never runs, so omitting it saves a fifth of the compilation time.
    """

    def _optimize_final_module(self) -> None:
        """Skip optimization, which each caller repeats."""

    def _finalize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # stores a copy for the callers
        self._finalized = False
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"  # suppresses its machine code
        super()._finalize_final_module()


class _KernelCompiler(Compiler):  # type: ignore[misc]
    def __init__(self, typing_context: Any, target_context: Any, _: Any, *arguments: Any) -> None:
        library = _KernelLibrary(target_context.codegen(), "kernel")
        library.enable_object_caching()
        super().__init__(typing_context, target_context, library, *arguments)


class _HelperCompiler(Compiler):  # type: ignore[misc]
    def __init__(self, typing_context: Any, target_context: Any, _: Any, *arguments: Any) -> None:
        library = _LinkOnlyLibrary(target_context.codegen(), "helper")
        super().__init__(typing_context, target_context, library, *arguments)


HELPER_OPTIONS = {"no_cpython_wrapper": True, "pipeline_class": _HelperCompiler}
KERNEL_OPTIONS = {"pipeline_class": _KernelCompiler}


_operator_signatures: dict[tuple[Any, ...], Any] = {}


@contextlib.contextmanager
def memoize_operator_types() -> Iterator[None]:
    """Reuse the signature of each built-in operation, for as long as the caller holds the compiler's lock.

    numba tries a dozen templates, such as those for strings and sets, each time that it types or lowers an operator.
    """
    resolve_signature = numba.types.Function.get_call_type

    def get_signature(function_type: Any, context: Any, argument_types: Any, keyword_types: Any) -> Any:
        if keyword_types or not isinstance(function_type.typing_key, _BUILTIN_CALLABLE_TYPES):
            return resolve_signature(function_type, context, argument_types, keyword_types)
        key = (function_type, *argument_types)
        signature = _operator_signatures.get(key)
        if signature is None:
            signature = resolve_signature(function_type, context, argument_types, keyword_types)
            # An overload has another key, since it is compiled for the flags of each caller.
            if function_type.get_impl_key(signature) is function_type.typing_key:
                _operator_signatures[key] = signature
        return signature

    numba.types.Function.get_call_type = get_signature
    try:
        yield
    finally:
        numba.types.Function.get_call_type = resolve_signature


def wrap_compilation(dispatcher: Any, decorator: Callable[[Any], Any]) -> None:
    """Apply `decorator` to the method that compiles, which is called only after a cache miss."""
    dispatcher._compiler.compile = decorator(dispatcher._compiler.compile)


def disable_literal_types(dispatcher: Any) -> None:
    """Compile one version for all constant arguments of a type, instead of one for each value."""
    get_call_template = dispatcher.get_call_template

    def get_general_template(argument_types: Any, keyword_types: Any) -> Any:
        return get_call_template(tuple(map(numba.types.unliteral, argument_types)), keyword_types)

    dispatcher.get_call_template = get_general_template


def enable_cache(dispatcher: Any) -> None:
    """Store the dispatcher's machine code on disk, if any cache directory is writable."""
    with contextlib.suppress(RuntimeError):
        dispatcher._cache = _PackageCache(dispatcher.py_func)


def has_cached_code(dispatcher: Any) -> bool:
    """Return whether the dispatcher has machine code for any signature, in memory or on disk."""
    if dispatcher.signatures:
        return True
    return isinstance(dispatcher._cache, _PackageCache) and bool(dispatcher._cache._cache_file._load_index())


def get_step_count_path(dispatcher: Any) -> Path | None:
    """Return the cache file for the number of steps that the kernel has been interpreted, or None without a cache."""
    if not isinstance(dispatcher._cache, _PackageCache):
        return None
    return Path(dispatcher._cache.cache_path, f"{dispatcher._cache._impl.filename_base}.steps")


def find_cache_directory() -> str | None:
    """Return the directory of compiled kernels, or None if no candidate is writable."""
    try:
        return str(_PackageCache(find_cache_directory).cache_path)
    except RuntimeError:
        return None


class _PackageCache(FunctionCache):  # type: ignore[misc]
    """numba's cache, also invalidated by an edit to any module of this package that the kernel's module imports."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source_hash = _hash_module_and_imports(Path(function.__code__.co_filename))
        source_stamp = (source_hash, _hash_module_and_imports(_CODE_GENERATOR_PATH), bool(numba.config.BOUNDSCHECK))
        self._cache_file = _VerifiedCacheFile(self.cache_path, self._impl.filename_base, source_stamp)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Load machine code without first importing numba's implementations of Python and NumPy, which is slow."""
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, target_context)


class _VerifiedCacheFile(IndexDataCacheFile):  # type: ignore[misc]
    """Cache files whose corruption is a cache miss, after which they are overwritten."""

    def save(self, key: Any, data: Any) -> None:
        payload = dumps((self._source_stamp, key, data))
        with contextlib.suppress(OSError):  # a full disk only causes recompilation
            super().save(key, (hashlib.sha256(payload).digest(), payload))

    def load(self, key: Any) -> Any:
        try:
            checksum, payload = super().load(key)
        except Exception:  # there is no entry, or it is corrupt, for which pickle can raise any exception
            return None
        # Corrupt machine code would crash the interpreter.
        if not isinstance(payload, bytes) or hashlib.sha256(payload).digest() != checksum:
            return None
        # An interrupted or concurrent save can leave an index entry that points to other code.
        stored_stamp, stored_key, data = pickle.loads(payload)
        return data if stored_stamp == self._source_stamp and stored_key == key else None

    def _load_index(self) -> Any:
        try:
            return dict(super()._load_index())
        except Exception:  # as in `load`
            return {}


@cache
def _hash_module_and_imports(module_path: Path) -> bytes:
    """Hash the source of a module, and recursively that of the modules of this package which it imports."""
    source = module_path.read_bytes()
    source_hash = hashlib.sha256(source)
    for match in _PACKAGE_IMPORT.finditer(source.decode()):
        base_path = _PACKAGE_DIRECTORY.joinpath(*match["module"].split("."))
        names = re.findall(r"\w+", match["names"])
        for path in [base_path] if not base_path.is_dir() else [base_path / name for name in names]:
            imported_path = path.with_suffix(".py")
            if imported_path.is_file() and imported_path != _RUNTIME_PATH:
                source_hash.update(_hash_module_and_imports(imported_path))
    return source_hash.digest()
