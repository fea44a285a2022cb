"""A hint that loads memory into the cache before a kernel needs it. Its compiled form is in `intrinsics`."""

from typing import Any

from sepset_kernels.jit import primitive


@primitive
def prefetch_entry(array: Any, index: int) -> None:
    """Start to load the cache line of `array.ravel()[index]`. `array` may be a pointer, and `index` out of bounds."""
