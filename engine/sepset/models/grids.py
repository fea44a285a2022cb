"""The edges of a 2-D or 3-D grid, which are ordered by direction, and within a direction in row-major order."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from sepset.errors import ModelError
from sepset.models.table_validation import as_table
from sepset.utils.typing import Indices

Direction = tuple[int, ...]
"""The offset of -1, 0 or 1 along each axis from an edge's first endpoint to its second."""

_ENDPOINT_SLICES = {1: (slice(-1), slice(1, None)), 0: (slice(None), slice(None)), -1: (slice(1, None), slice(-1))}
"""For each offset along an axis, the slices of that axis that hold the first and the second endpoints."""


def _list_directions(axis_count: int) -> tuple[Direction, ...]:
    """Return one of each pair of opposite directions: the axes, and then the diagonals in descending order."""
    all_offsets = list(product((1, 0, -1), repeat=axis_count))
    forward_offsets = all_offsets[: len(all_offsets) // 2]  # those whose first nonzero offset is positive
    axis_directions = [offsets for offsets in forward_offsets if sum(map(abs, offsets)) == 1]
    diagonal_directions = [offsets for offsets in forward_offsets if sum(map(abs, offsets)) > 1]
    return (*axis_directions, *diagonal_directions)


_DIRECTIONS_BY_AXIS_COUNT = {2: _list_directions(2), 3: _list_directions(3)}


class Grid(NamedTuple):
    """A lattice in which each node has an edge to the node that is one step away in each of `directions`."""

    shape: tuple[int, ...]
    directions: tuple[Direction, ...]

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], neighbor_count: Any = None) -> Grid:
        """Build a grid with 4 or 8 neighbors for each node in 2-D, or 6 or 26 in 3-D. The default has no diagonals."""
        axis_count = len(shape)
        axis_neighbor_count = 2 * axis_count
        full_neighbor_count = 3**axis_count - 1
        if neighbor_count is not None and (
            np.ndim(neighbor_count) or neighbor_count not in (axis_neighbor_count, full_neighbor_count)
        ):
            raise ModelError(
                f"A node of a {axis_count}-D grid has {axis_neighbor_count} or {full_neighbor_count} neighbours, "
                f"not {neighbor_count!r}."
            )
        directions = _DIRECTIONS_BY_AXIS_COUNT[axis_count]
        if neighbor_count == full_neighbor_count:
            return cls(shape, directions)
        return cls(shape, directions[:axis_count])

    @property
    def neighbor_count(self) -> int:
        """The number of neighbors of an interior node."""
        return 2 * len(self.directions)

    @property
    def neighbor_bit_count(self) -> int:
        """The number of bits in the index of one of a node's neighbors."""
        return (self.neighbor_count - 1).bit_length()

    @property
    def edge_shapes(self) -> list[tuple[int, ...]]:
        """For each direction, the shape of an array with an entry for each of its edges."""
        return [
            tuple(length - abs(offset) for length, offset in zip(self.shape, direction, strict=True))
            for direction in self.directions
        ]

    @property
    def edge_count(self) -> int:
        """The number of edges in all directions."""
        return sum(map(math.prod, self.edge_shapes))

    @property
    def endpoint_slices(self) -> list[tuple[tuple[slice, ...], ...]]:
        """For each direction, the slices of the grid that hold its edges' first endpoints, and their second."""
        return [
            tuple(zip(*[_ENDPOINT_SLICES[offset] for offset in direction], strict=True))
            for direction in self.directions
        ]

    def get_endpoint_views(self, values: Any) -> list[tuple[Any, Any]]:
        """Return, for each direction, the views of an array over the nodes at the first and second endpoints."""
        return [(values[first_slices], values[second_slices]) for first_slices, second_slices in self.endpoint_slices]

    def list_edges(self) -> Indices:
        """Return the row-major indices of the endpoints of all edges, as an array of shape (edge_count, 2)."""
        node_indices = np.arange(math.prod(self.shape)).reshape(self.shape)
        endpoint_views = self.get_endpoint_views(node_indices)
        return np.concatenate([np.stack(endpoints, axis=-1).reshape(-1, 2) for endpoints in endpoint_views])

    def split_edge_values(self, edge_values: Any) -> list[Any]:
        """Split the last axis of `edge_values`, which runs over all edges, into views with the `edge_shapes`."""
        edge_shapes = self.edge_shapes
        split_indices = np.cumsum(list(map(math.prod, edge_shapes)))[:-1]
        segments = np.split(edge_values, split_indices, axis=-1)
        leading_shape = edge_values.shape[:-1]
        return [segment.reshape(*leading_shape, *shape) for segment, shape in zip(segments, edge_shapes, strict=True)]

    def flatten_weights(self, weights: Any) -> Any:
        """Return a weight for each edge, from a number or an array for each direction. A scalar is returned unchanged.

        Raises
        ------
        ModelError
            If `weights` does not fit `edge_shapes`.
        """
        if not isinstance(weights, Sequence) and np.ndim(weights) == 0:
            return weights
        edge_shapes = self.edge_shapes
        arrays = [np.empty(np.shape(entry)) if is_empty(entry) else as_table(entry, "weights") for entry in weights]
        array_shapes = [array.shape for array in arrays]
        if array_shapes != edge_shapes and sorted(array_shapes) == sorted(edge_shapes):
            arrays.sort(key=lambda array: edge_shapes.index(array.shape))  # the shape identifies the direction
        if len(arrays) != len(edge_shapes) or any(
            array.shape not in ((), shape) for array, shape in zip(arrays, edge_shapes, strict=True)
        ):
            raise ModelError(
                f"The weights of a {self.shape} grid must be a number, or a list with a number or an array for each "
                f"direction. The arrays must have the shapes {', '.join(map(str, edge_shapes))}."
            )
        full_arrays = [np.broadcast_to(array, shape) for array, shape in zip(arrays, edge_shapes, strict=True)]
        return np.concatenate(full_arrays, None)


def is_empty(values: Any) -> bool:
    """Return whether an array or a nested list, which may be ragged, has no elements."""
    if isinstance(values, list | tuple):
        return all(map(is_empty, values))
    return np.size(values) == 0
