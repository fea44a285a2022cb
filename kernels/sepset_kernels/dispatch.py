"""The policy by which each call of a kernel is interpreted or runs machine code.

Importing numba takes longer than a small query, and compiling takes much longer. So an interpretable kernel is
interpreted until that has cost a fraction of what it avoids:

1. Until numba is imported, all kernels draw on one budget of interpreter steps.
2. After that, a kernel whose machine code is in the cache loads it. Any other has a budget of its own, in proportion to
   its length, and so to its compilation time. The steps that it has used are stored in the cache, so a program that is
   run repeatedly ends up with machine code too.

A call that exhausts its budget is abandoned without effect, and is repeated at the next stage. The results of all
stages are bitwise equal, so the policy affects only the time.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, update_wrapper
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sepset_kernels import JitDisabledError
from sepset_kernels.definitions import Helper
from sepset_kernels.interpretation import InterpretedFunction, NotInterpretedError
from sepset_kernels.interpreted_arrays import StepBudget

_SECONDS_PER_STEP = 1.5e-7
_STEPS_BEFORE_IMPORT = 1_000_000
_STEPS_PER_BYTECODE_BYTE = 250  # about a sixth of the time that compilation takes

_shared_budget = StepBudget(_STEPS_BEFORE_IMPORT)
_is_compilation_required = os.environ.get("SEPSET_COMPILE") == "always"


def require_compilation() -> None:
    """Compile or load each kernel at its next call, as the environment variable SEPSET_COMPILE=always does."""
    global _is_compilation_required
    _is_compilation_required = True


def is_jit_disabled() -> bool:
    """Return whether the environment variable NUMBA_DISABLE_JIT is set, without importing numba."""
    return os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")


class _PersistentBudget(StepBudget):
    """A budget whose used steps are counted across processes, in the file at `path`, if that is possible.

    Concurrent processes can lose each other's updates, which only delays compilation.
    """

    def __init__(self, step_count: int, path: Path | None) -> None:
        super().__init__(step_count)
        self._step_count = step_count
        self._path = path
        if path is not None:
            with suppress(OSError, ValueError):
                self.remaining_steps -= max(int(path.read_bytes()), 0)

    def save_used_steps(self) -> None:
        """Write the number of steps that this process and earlier ones have used."""
        if self._path is not None:
            with suppress(OSError):
                self._path.write_bytes(b"%d" % (self._step_count - self.remaining_steps))


class Kernel(Helper):
    """A function that is interpreted or compiled on demand. To a kernel that calls it, it is a helper."""

    # As a slot, `__call__` can be replaced by numba's dispatcher, which is then called without a Python frame.
    __slots__ = ("__call__",)
    if TYPE_CHECKING:
        __call__: Callable[..., Any]

    def __init__(self, py_func: Callable[..., Any], is_interpretable: bool) -> None:
        super().__init__(py_func, inlining=None, allow_reassociation=True)
        update_wrapper(self, py_func)
        self.is_interpretable = is_interpretable
        self.__call__ = self._select_and_call

    def __reduce__(self) -> str:
        return self.py_func.__qualname__

    def __repr__(self) -> str:
        return f"<kernel {self.py_func.__module__}.{self.py_func.__qualname__}>"

    @cached_property
    def dispatcher(self) -> Any:
        """The numba dispatcher, which compiles or loads machine code when it is called."""
        from sepset_kernels.compilation import get_dispatcher

        return get_dispatcher(self.py_func, self.is_interpretable)

    @cached_property
    def interpreted_function(self) -> InterpretedFunction:
        """The uncompiled form."""
        return InterpretedFunction(self.py_func)

    @cached_property
    def _kernel_budget(self) -> _PersistentBudget:
        from sepset_kernels import numba_internals

        if numba_internals.has_cached_code(self.dispatcher):
            return _PersistentBudget(0, None)
        step_count = _STEPS_PER_BYTECODE_BYTE * self.interpreted_function.bytecode_size
        return _PersistentBudget(step_count, numba_internals.get_step_count_path(self.dispatcher))

    def _select_and_call(self, *arguments: Any) -> Any:
        if is_jit_disabled():
            return self._call_without_jit(arguments)
        if self.is_interpretable and not _is_compilation_required:
            if "sepset_kernels.compilation" not in sys.modules:
                with suppress(NotInterpretedError):
                    return self._interpret(arguments, _shared_budget)
            if self._kernel_budget.remaining_steps > 0:
                with suppress(NotInterpretedError):
                    result = self._interpret(arguments, self._kernel_budget)
                    self._kernel_budget.save_used_steps()
                    return result
        self.__call__ = self.dispatcher
        return self.dispatcher(*arguments)

    def _interpret(self, arguments: tuple[Any, ...], budget: StepBudget) -> Any:
        """Interpret a call, and charge its CPU time to `budget` if that is more than the steps that were counted."""
        function = self.interpreted_function
        initial_steps = budget.remaining_steps
        start_time = time.thread_time()
        result = function.run(arguments, budget)
        timed_step_count = int((time.thread_time() - start_time) / _SECONDS_PER_STEP)
        budget.remaining_steps = min(budget.remaining_steps, initial_steps - timed_step_count)
        return result

    def _call_without_jit(self, arguments: tuple[Any, ...]) -> Any:
        message = (
            f"NUMBA_DISABLE_JIT is set, but this job needs the compiled form of the kernel {self.py_func.__name__}. "
            "Unset that environment variable, or set it to 0."
        )
        if not self.is_interpretable or _is_compilation_required:
            raise JitDisabledError(message)
        try:
            return self.interpreted_function.run(arguments, StepBudget(sys.maxsize))
        except NotInterpretedError as error:
            raise JitDisabledError(message) from error
