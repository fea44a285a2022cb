"""Broadcasting and reducing factor tables, whose short axes make NumPy's own iteration slow.

A small table is gathered through an index array that is cached for its shape. Axes of length 1 are omitted throughout,
so a table may have more of them than NumPy allows.
"""

import math
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from sepset.models.table_validation import squeeze_shape
from sepset.utils.typing import Floats, Indices

type Shape = tuple[int, ...]
type Axes = tuple[int, ...]

_MAX_GATHERED_ENTRIES = 1 << 13
"""The largest table that is gathered through an index array, which then takes 64 KiB."""
_INDEX_CACHE_SIZE = 128
"""The number of index arrays in each cache, which then takes at most 8 MiB."""
_MAX_SHORT_AXIS_LENGTH = 16
"""Up to this length, combining the slices of an axis one by one is faster than `ufunc.reduce`."""


def combine_tables(left_table: Floats, right_table: Floats, right_axes: Axes, shape: Shape, ufunc: np.ufunc) -> Any:
    """Return the entries of `ufunc(left_table, right_table)` broadcast to `shape`, in C order but in any shape.

    `left_table` has the leading axes of `shape`, and `right_table` has those at `right_axes`.
    """
    entry_count = math.prod(shape)
    if entry_count <= _MAX_GATHERED_ENTRIES:
        return ufunc(
            left_table.repeat(entry_count // left_table.size),
            right_table.take(_build_broadcast_indices(right_axes, shape)),
        )
    squeezed_left = left_table.squeeze()
    new_axes = [None] * (len(squeeze_shape(shape)) - squeezed_left.ndim)
    return ufunc(squeezed_left[..., *new_axes], _align_axes(right_table, right_axes, shape))


def reduce_table_axes(table: Floats, axes: Axes, shape: Shape, ufunc: np.ufunc) -> Any:
    """Return the entries of `ufunc.reduce(table, axes)`, for a table of shape `shape` and sorted `axes`."""
    if table.size <= _MAX_GATHERED_ENTRIES:
        entry_indices, reduced_axis = _build_reduction_indices(axes, shape)
        return ufunc.reduce(table.take(entry_indices), reduced_axis)
    table = table.squeeze()
    for removed_count, original_axis in enumerate(get_squeezed_axes(axes, shape)):
        axis = original_axis - removed_count
        if table.shape[axis] <= _MAX_SHORT_AXIS_LENGTH:
            leading_slices: tuple[Any, ...] = (slice(None),) * axis
            table = reduce(ufunc, [table[*leading_slices, i] for i in range(table.shape[axis])])
        else:
            table = ufunc.reduce(table, axis)
    return table


def get_squeezed_axes(axes: Axes, shape: Shape) -> Axes:
    """Return the indices that `axes` have after the axes of length 1 are removed from `shape` and from `axes`."""
    return tuple([axis - shape[:axis].count(1) for axis in axes if shape[axis] > 1])


def _align_axes(table: Any, axes: Axes, shape: Shape) -> Any:
    """Transpose and reshape `table`, which has the `axes` of `shape`, to broadcast against the squeezed `shape`."""
    squeezed_axes = get_squeezed_axes(axes, shape)
    axis_order = sorted(range(len(squeezed_axes)), key=squeezed_axes.__getitem__)
    aligned_shape = [length if axis in squeezed_axes else 1 for axis, length in enumerate(squeeze_shape(shape))]
    return table.squeeze().transpose(axis_order).reshape(aligned_shape)


@lru_cache(maxsize=_INDEX_CACHE_SIZE)
def _build_broadcast_indices(axes: Axes, shape: Shape) -> Indices:
    """Return, for each entry of a table of shape `shape`, the flat index of its entry in a table over only `axes`."""
    source_shape = [shape[axis] for axis in axes if shape[axis] > 1]
    source_indices = np.arange(math.prod(source_shape)).reshape(source_shape)
    indices = np.empty(squeeze_shape(shape), np.int64)
    indices[...] = _align_axes(source_indices, axes, shape)
    return indices.ravel()


@lru_cache(maxsize=_INDEX_CACHE_SIZE)
def _build_reduction_indices(axes: Axes, shape: Shape) -> tuple[Indices, int]:
    """Return the flat indices of a table as a matrix, and the axis of that matrix along which only `axes` vary.

    The longer side of the matrix is innermost.
    """
    entry_indices = np.arange(math.prod(shape)).reshape(squeeze_shape(shape))
    reduced_axes = get_squeezed_axes(axes, shape)
    remaining_axes = [axis for axis in range(entry_indices.ndim) if axis not in reduced_axes]
    group_size = math.prod([shape[axis] for axis in axes])
    index_matrix = entry_indices.transpose([*reduced_axes, *remaining_axes]).reshape(group_size, -1)
    if group_size <= index_matrix.shape[1]:
        return index_matrix.copy(), 0
    return index_matrix.T.copy(), 1
