"""Log-space arithmetic that accepts zero probabilities, and array utilities."""

import math
from typing import Any

import numpy as np

from sepset.utils.typing import Floats, Indices

MAX_AXES = 64
"""NumPy's limit on the number of axes of an array."""
MAX_GAUSSIAN_MAGNITUDE = 1e100
"""The largest magnitude of a Gaussian's parameter or observed value, so that its square does not overflow.

A positive standard deviation is at least the reciprocal of this value.
"""
_CACHE_LINE_BYTES = 64


def log_allowing_zero(values: Floats) -> Floats:
    """Compute the natural logarithm, without a warning for zeros.

    Parameters
    ----------
    values : ndarray
        Non-negative values.

    Returns
    -------
    ndarray
        The logarithms, with -inf for each zero.
    """
    with np.errstate(divide="ignore"):
        return np.log(values)


def log_sum_exp(log_values: Floats, axis: int | tuple[int, ...] | None = None) -> Floats:
    """Compute `log(sum(exp(log_values)))` without overflow or underflow.

    Parameters
    ----------
    log_values : ndarray
        Natural logarithms, which may be -inf.
    axis : int or tuple of int, optional
        The axes to sum over. By default, all axes.

    Returns
    -------
    ndarray
        The logarithms of the sums, without the summed axes.
    """
    log_scale = np.max(log_values, axis, keepdims=True)
    log_scale = np.where(log_scale > -np.inf, log_scale, 0.0)
    scaled_sums = np.exp(log_values - log_scale).sum(axis)
    return np.asarray(log_allowing_zero(scaled_sums) + np.squeeze(log_scale, axis))


def reshape_table(flat_table: Floats, sizes: tuple[int, ...]) -> Floats:
    """Reshape `flat_table` to `sizes`, omitting the axes of size 1 if there are more axes than NumPy allows."""
    if len(sizes) <= MAX_AXES:
        return flat_table.reshape(sizes)
    return flat_table.reshape([size for size in sizes if size > 1])


def get_code_dtype(sizes: Indices) -> np.dtype[Any]:
    """Return the smallest signed integer dtype for the state codes of some variables.

    Parameters
    ----------
    sizes : ndarray of shape (variable_count,)
        The number of states of each variable.

    Returns
    -------
    numpy.dtype
        A dtype that represents every code, and -1 for a missing value.
    """
    return np.min_scalar_type(-int(sizes.max(initial=0)) - 1)


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float64) -> Any:
    """Allocate zeros that start at a cache line boundary, so that no SIMD vector spans two cache lines.

    Parameters
    ----------
    shape : tuple of int
        The shape of the array.
    dtype : dtype, default float64
        The type of its elements.

    Returns
    -------
    ndarray
        A C-contiguous array of zeros.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)
