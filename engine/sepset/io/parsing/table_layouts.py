"""Detection and correction of flat tables whose axes are stored in reverse order."""

from collections.abc import Sequence

import numpy as np

from sepset.utils.typing import Floats


def reverse_axes(entries: Floats, sizes: Sequence[int], row_length: int = 1) -> Floats:
    """Reorder a flat table from the first axis changing fastest to the last axis changing fastest.

    Parameters
    ----------
    entries : numpy.ndarray of shape (prod(sizes) * row_length,)
        The table, with the first axis changing fastest.
    sizes : sequence of int
        The length of each axis.
    row_length : int, default 1
        The number of consecutive entries that stay together.

    Returns
    -------
    numpy.ndarray of shape (prod(sizes) * row_length,)
        The table, with the last axis changing fastest.
    """
    # Axes of length 1 are omitted, because there may be more of them than NumPy allows.
    shape = [size for size in reversed(sizes) if size > 1]
    axis_order = (*reversed(range(len(shape))), len(shape))
    return entries.reshape(*shape, row_length).transpose(axis_order).ravel()


def measure_row_error(entries: Floats, state_count: int) -> float:
    """Measure the normalization error of a conditional table in which the child's state changes fastest.

    Parameters
    ----------
    entries : numpy.ndarray of shape (row_count * state_count,)
        The flat table.
    state_count : int
        The number of states of the child.

    Returns
    -------
    float
        The maximum absolute difference between 1 and the sum of a distribution.
    """
    with np.errstate(over="ignore"):
        row_sums = entries.reshape(-1, state_count).sum(axis=1)
        return float(np.abs(row_sums - 1).max())


def measure_column_error(entries: Floats, state_count: int) -> float:
    """Measure the normalization error of a conditional table in which the child's state changes slowest.

    Parameters
    ----------
    entries : numpy.ndarray of shape (state_count * column_count,)
        The flat table.
    state_count : int
        The number of states of the child.

    Returns
    -------
    float
        The maximum absolute difference between 1 and the sum of a distribution.
    """
    return measure_row_error(entries.reshape(state_count, -1).T, state_count)
