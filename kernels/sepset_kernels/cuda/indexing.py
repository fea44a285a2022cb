"""Integer arithmetic that all the GPU kernels use."""

from typing import Any

import numpy as np

from sepset_kernels.cuda.runtime import device_function


@device_function
def to_index(value: Any) -> int:
    """Convert any integer to a signed one of 64 bits, so that offsets cannot overflow."""
    return np.int64(value)  # type: ignore[return-value]


@device_function
def split_index(index: int, inner_size: int) -> tuple[int, int]:
    """Return the quotient and the remainder of nonnegative integers. An unsigned division needs no correction."""
    quotient = to_index(np.uint64(index) // np.uint64(inner_size))
    return quotient, index - quotient * inner_size
