"""Adjacency arrays and energy terms, for the kernels that read a `PairwiseMRF` without its array form."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from sepset.data.evidence import Evidence
from sepset.errors import TooCostly
from sepset.models.grids import Grid
from sepset.utils.typing import Floats, Indices
from sepset_kernels.vision.adjacency import OFF_GRID_ROW, AdjacencyArrays, EnergyTerms, build_adjacency_lists

_MAX_ARC_COUNT = 1 << 30
"""The kernels index arcs and variables with int32."""


def require_arc_limit(arc_count: int, variable_count: int) -> None:
    """Raise `TooCostly` if the kernels cannot index this many arcs or variables."""
    if max(arc_count, variable_count) > _MAX_ARC_COUNT:
        raise TooCostly(f"The model has {arc_count:,} arcs, two for each edge, and the limit is {_MAX_ARC_COUNT:,}.")


def build_edge_list_arcs(variable_count: int, edges: Indices) -> AdjacencyArrays:
    """Return explicit adjacency lists for `edges`, an array of shape (edge_count, 2)."""
    arc_starts = np.zeros(variable_count + 1, np.int32)
    half_edges = np.empty(edges.size, np.int64)
    head_offsets, reverse_offsets = np.empty((2, half_edges.size), np.int32)
    edge_pairs = as_flat_read_only(edges).reshape(-1, 2)
    build_adjacency_lists(edge_pairs, arc_starts, head_offsets, reverse_offsets, half_edges)
    return AdjacencyArrays(
        grid_degree=0,
        direction_bits=0,
        direction_mask=-1,
        row_length=variable_count,
        arc_starts=arc_starts,
        head_offsets=head_offsets,
        reverse_offsets=reverse_offsets,
        column_offsets=head_offsets,  # only grids read this field
        half_edges=half_edges,
    )


@lru_cache(maxsize=8)
def build_grid_arcs(grid: Grid) -> AdjacencyArrays:
    """Return the implicit adjacency of `grid`. Each direction has a forward arc, followed by a backward one."""
    arc_directions = np.array(grid.directions).repeat(2, axis=0)
    arc_directions[1::2] *= -1
    half_edges = np.full((*grid.shape[:-1], len(arc_directions)), OFF_GRID_ROW)
    edge_start = 0
    for direction_index, edge_shape in enumerate(grid.edge_shapes):
        row_indices = np.arange(math.prod(edge_shape[:-1])).reshape(edge_shape[:-1])
        row_starts = edge_start + edge_shape[-1] * row_indices
        for side, slices in enumerate(grid.endpoint_slices[direction_index]):
            first_column = slices[-1].start or 0
            half_edges[..., 2 * direction_index + side][slices[:-1]] = 2 * (row_starts - first_column) + side
        edge_start += math.prod(edge_shape)
    axis_strides = np.cumprod([1, *grid.shape[:0:-1]])[::-1]
    head_offsets = arc_directions @ axis_strides
    is_backward = np.arange(head_offsets.size) % 2
    reverse_offsets = (head_offsets << grid.neighbor_bit_count) + 1 - 2 * is_backward
    offset_table = np.array([head_offsets, reverse_offsets, arc_directions[:, -1]], np.int32)
    head_offsets, reverse_offsets, column_offsets = offset_table
    return AdjacencyArrays(
        grid_degree=head_offsets.size,
        direction_bits=grid.neighbor_bit_count,
        direction_mask=(1 << grid.neighbor_bit_count) - 1,
        row_length=grid.shape[-1],
        arc_starts=head_offsets,  # grids do not read this field
        head_offsets=head_offsets,
        reverse_offsets=reverse_offsets,
        column_offsets=column_offsets,
        half_edges=half_edges.ravel(),
    )


def build_energy_terms(unary_energy: Floats, pair_energy: Floats, weights: Floats, evidence: Evidence) -> EnergyTerms:
    """Return the flattened energies of a `PairwiseMRF`, with `evidence` added to the unary ones."""
    label_count = unary_energy.shape[1]
    if evidence.log_weights is not None:
        unary_energy = unary_energy - evidence.log_weights.reshape(unary_energy.shape)
    if evidence.codes.max() >= 0:
        codes = evidence.codes[:, None]
        is_allowed = (codes < 0) | (codes == np.arange(label_count))
        unary_energy = np.where(is_allowed, unary_energy, np.inf)
    has_table_per_edge = pair_energy.ndim == 3
    has_uniform_weight = weights.strides[0] == 0
    return EnergyTerms(
        label_count,
        as_flat_read_only(unary_energy),
        as_flat_read_only(pair_energy),
        label_count * label_count if has_table_per_edge else 0,
        as_flat_read_only(weights[:1] if has_uniform_weight else weights),
        0 if has_uniform_weight else 1,
    )


def as_flat_read_only(values: Any) -> Any:
    """Return `values` as a flat, read-only array, because numba compiles separately for writable arrays."""
    flat_values = np.ascontiguousarray(values).reshape(-1)
    flat_values.setflags(write=False)
    return flat_values
