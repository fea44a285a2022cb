"""The availability and the memory of the GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import sepset as ss
from sepset.plugin import Declined

_USABLE_MEMORY_FRACTION = 0.85  # the rest is for scales, partial sums and the driver


def require_gpu() -> None:
    """Raise `Unsupported` unless the compiler is installed and a GPU is present."""
    _get_owner_process_id()


def check_gpu() -> Declined | None:
    """Decline unless this process can use a GPU."""
    try:
        owner_process_id = _get_owner_process_id()
    except ss.Unsupported:
        return Declined("it needs an NVIDIA GPU and the extra `cuda`")
    if owner_process_id != os.getpid():
        return Declined("CUDA does not work in a process that was forked after its first use")
    return None


def get_usable_gpu_memory() -> float:
    """Return the bytes that one query may allocate on the GPU."""
    from sepset_kernels.cuda.runtime import get_free_memory

    return _USABLE_MEMORY_FRACTION * get_free_memory()


@contextmanager
def guard_gpu_use() -> Iterator[None]:
    """Raise `TooCostly` in a forked process, or if an allocation fails, as it may when other programs use the GPU."""
    refusal = check_gpu()
    if refusal is not None:
        raise ss.TooCostly(f"{refusal.reason}. Call ss.infer again in this process.")
    try:
        yield
    except MemoryError as error:
        raise ss.TooCostly(f"{error} Free its memory, or omit device.") from None


@cache
def _get_owner_process_id() -> int:
    """Initialize CUDA, and return the id of the process that did."""
    try:
        from sepset_kernels.cuda.runtime import is_gpu_available
    except ModuleNotFoundError as error:
        raise ss.Unsupported(
            f"device='cuda' needs the module {error.name}, which `pip install sepset[cuda]` installs. "
            "Omit device to use the CPU."
        ) from None
    if not is_gpu_available():
        raise ss.Unsupported(
            "device='cuda' needs an NVIDIA GPU with a driver for CUDA 13, but none was found. "
            "Omit device to use the CPU."
        )
    return os.getpid()
