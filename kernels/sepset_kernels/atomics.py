"""Sequentially consistent atomic operations on the entries of an int64 array, and yielding the processor.

Their compiled forms are in `intrinsics`. The forms here need no synchronization, because a call that shares its task
queue with other threads is never interpreted.
"""

from typing import Any

from sepset_kernels.jit import Indices, primitive


@primitive
def load_atomically(array: Indices, index: int) -> Any:
    """Return `array[index]`."""
    return array[index]


@primitive
def add_atomically(array: Indices, index: int, increment: int) -> Any:
    """Add `increment` to `array[index]`, and return the previous value."""
    previous_value = array[index]
    array[index] = previous_value + increment
    return previous_value


@primitive
def compare_and_swap(array: Indices, index: int, expected: int, replacement: int) -> bool:
    """Set `array[index]` to `replacement` if it equals `expected`, and return whether it did."""
    if array[index] != expected:
        return False
    array[index] = replacement
    return True


@primitive
def yield_processor() -> None:
    """Let the operating system run another thread, if one is waiting for this processor."""
