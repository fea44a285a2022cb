"""The second step of a Sugiyama layout: ordering each layer by barycenter sweeps and sifting, to reduce crossings."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from sepset.drawing.layer_assignment import LayeredGraph
from sepset.utils.typing import Floats, Indices

_VERTEX_BUDGET = 1500  # summed over all restarts
_MAX_RESTARTS = 12
_BARYCENTER_SWEEPS = 8
_SIFTING_SWEEPS = 6
_GROUP_ORDER_PENALTY = 1 << 26  # in crossings, which forbids moving a vertex out of its group


def order_layers(graph: LayeredGraph, group_ids: Indices) -> list[Indices]:
    """Return the vertices of each layer from left to right. Vertices with a lower group id always come first."""
    vertex_count = len(group_ids)
    restart_count = min(_VERTEX_BUDGET // vertex_count + 1, _MAX_RESTARTS)
    sort_keys = np.random.default_rng(0).random((restart_count, vertex_count))
    sort_keys[0] = _compute_depth_first_order(graph)
    orderings = _LayerOrderings(graph, group_ids, sort_keys)
    best_restart = orderings.reduce_crossings().argmin()
    return [vertices[orderings.positions[best_restart, vertices].argsort()] for vertices in orderings.layer_vertices]


def _compute_depth_first_order(graph: LayeredGraph) -> Floats:
    """Return the time at which depth-first search visits each vertex. A tree has no crossings in this order."""
    neighbors: list[list[int]] = [[] for _ in graph.layers]
    for upper_vertex, lower_vertex in graph.segments.tolist():
        neighbors[upper_vertex].append(lower_vertex)
        neighbors[lower_vertex].append(upper_vertex)
    visit_times: dict[int, int] = {}
    stack = np.argsort(graph.layers, kind="stable")[::-1].tolist()
    while stack:
        vertex = stack.pop()
        if vertex not in visit_times:
            visit_times[vertex] = len(visit_times)
            stack += reversed(neighbors[vertex])
    return np.array([visit_times[vertex] for vertex in range(len(visit_times))], np.float64)


class _LayerAdjacency(NamedTuple):
    """The segments between a layer and the one above it, or the one below it, sorted by their vertex in the layer."""

    local_indices: Indices
    """(segment_count,): the index within the layer of each segment's vertex."""
    neighbors: Indices
    """(segment_count,): the vertex at the other end."""
    connected_indices: Indices
    """The indices within the layer of the vertices that have segments."""
    degrees: Indices
    """The number of segments of each of those vertices."""
    incidence_matrix: Any
    """(layer_size, segment_count), sparse."""


class _LayerOrderings:
    """The orderings of several restarts, which are vectorized, so that for short layers they cost as much as one."""

    def __init__(self, graph: LayeredGraph, group_ids: Indices, sort_keys: Floats) -> None:
        self.layer_vertices = [np.flatnonzero(graph.layers == layer) for layer in range(graph.layers.max() + 1)]
        self.positions = np.zeros(sort_keys.shape, np.int64)
        """(restart_count, vertex_count): the position of each vertex within its layer."""
        self._restart_indices = np.arange(len(sort_keys))[:, None]
        self._graph = graph
        self._group_ids = group_ids
        for vertices in self.layer_vertices:
            self._sort_layer(vertices, sort_keys[:, vertices].argsort().argsort())

    def reduce_crossings(self) -> Indices:
        """Run barycenter sweeps and then sifting, and return the number of crossings of each restart."""
        layers = range(len(self.layer_vertices))
        best_counts = self._count_crossings()
        best_positions = self.positions.copy()
        for sweep in range(_BARYCENTER_SWEEPS):
            if not best_counts.all():
                break
            neighbor_end = sweep % 2
            sweep_layers = layers[-2::-1] if neighbor_end else layers[1:]
            for layer in sweep_layers:
                self._sort_by_barycenter(layer, neighbor_end)
            crossing_counts = self._count_crossings()
            best_positions = np.where((crossing_counts < best_counts)[:, None], self.positions, best_positions)
            best_counts = np.minimum(crossing_counts, best_counts)
        self.positions = best_positions
        if not best_counts.all():
            return best_counts
        for sweep in range(_SIFTING_SWEEPS):
            sweep_layers = layers[::-1] if sweep % 2 else layers
            for layer in sweep_layers:
                self._sift_layer(layer)
            previous_counts = best_counts
            best_counts = self._count_crossings()
            if not best_counts.all() or (best_counts == previous_counts).all():
                break
        return best_counts

    @cached_property
    def _adjacencies(self) -> list[list[_LayerAdjacency]]:
        """For each layer, its segments to the layer above and to the layer below."""
        return [
            [self._build_adjacency(layer, neighbor_end) for neighbor_end in (0, 1)]
            for layer in range(len(self.layer_vertices))
        ]

    def _build_adjacency(self, layer: int, neighbor_end: int) -> _LayerAdjacency:
        """Collect the segments from `layer` to the layer above (`neighbor_end` 0) or below (1)."""
        local_end = 1 - neighbor_end
        vertices = self.layer_vertices[layer]
        segments = self._graph.segments[self._graph.layers[self._graph.segments[:, local_end]] == layer]
        segments = segments[segments[:, local_end].argsort(kind="stable")]
        local_indices = vertices.searchsorted(segments[:, local_end])
        segment_count = local_indices.size
        segment_starts = local_indices.searchsorted(np.arange(vertices.size + 1))
        degrees = segment_starts[1:] - segment_starts[:-1]
        incidence_matrix = csr_array(
            (np.ones(segment_count, np.int32), np.arange(segment_count), segment_starts), (vertices.size, segment_count)
        )
        return _LayerAdjacency(
            local_indices, segments[:, neighbor_end], degrees.nonzero()[0], degrees[degrees > 0], incidence_matrix
        )

    def _sort_layer(self, vertices: Indices, positions: Indices) -> None:
        """Order a layer by group, and within each group by the distinct `positions`."""
        self.positions[:, vertices] = (positions + vertices.size * self._group_ids[vertices]).argsort().argsort()

    def _sort_by_barycenter(self, layer: int, neighbor_end: int) -> None:
        """Order a layer by the mean position of each vertex's neighbors. A vertex without any keeps its position."""
        vertices = self.layer_vertices[layer]
        adjacency = self._adjacencies[layer][neighbor_end]
        positions = self.positions[:, vertices]
        movable_positions = positions[:, adjacency.connected_indices]
        position_sums = adjacency.incidence_matrix @ self.positions.T[adjacency.neighbors]
        barycenters = position_sums[adjacency.connected_indices].T / adjacency.degrees
        sorted_indices = adjacency.connected_indices[np.lexsort((movable_positions, barycenters))]
        positions[self._restart_indices, sorted_indices] = np.sort(movable_positions)
        self._sort_layer(vertices, positions)

    def _count_crossings(self) -> Indices:
        """Count the crossings of each restart, as the inversions of the lower ends when sorted by the upper ends.

        Each pass of a most-significant-bit radix sort moves a segment past exactly the segments that it crosses.
        """
        upper_vertices, lower_vertices = self._graph.segments.T
        bit_count = int(self.positions.max()).bit_length()
        vertex_keys = (self._graph.layers << bit_count) | self.positions
        segment_keys = (vertex_keys[:, upper_vertices] << 32) | vertex_keys[:, lower_vertices]
        lower_keys = np.sort(segment_keys) & 0xFFFFFFFF
        displacements = np.zeros(len(lower_keys), np.int64)
        for bit in reversed(range(bit_count)):
            order = (lower_keys >> bit).argsort(kind="stable")
            lower_keys = lower_keys[self._restart_indices, order]
            displacements += np.abs(order - np.arange(upper_vertices.size)).sum(axis=1)
        return displacements // 2

    def _compute_swap_costs(self, layer: int) -> Any:
        """Return, at [a, restart, b], the crossings with a to the right of b minus those with a to the left of b."""
        group_ids = self._group_ids[self.layer_vertices[layer]].astype(np.int32)
        restart_indices = self._restart_indices.T
        group_penalties = _GROUP_ORDER_PENALTY * np.sign(group_ids - group_ids[:, None])
        swap_costs = group_penalties[:, None].repeat(restart_indices.size, axis=1)
        for adjacency in self._adjacencies[layer]:
            if not adjacency.neighbors.size:
                continue
            neighbor_positions = self.positions.T[adjacency.neighbors]
            # At [position, restart, b]: whether b has a neighbor at that position.
            has_neighbor = np.zeros((neighbor_positions.max() + 1, *swap_costs.shape[1:]), np.int16)
            has_neighbor[neighbor_positions, restart_indices, adjacency.local_indices[:, None]] = 1
            cumulative_counts = has_neighbor.cumsum(axis=0, dtype=np.int16)
            right_minus_left = cumulative_counts[-1] - 2 * cumulative_counts + has_neighbor
            segment_costs = right_minus_left[neighbor_positions, restart_indices].reshape(len(neighbor_positions), -1)
            swap_costs += (adjacency.incidence_matrix @ segment_costs).reshape(swap_costs.shape)
        return swap_costs

    def _sift_layer(self, layer: int) -> None:
        """Move each vertex to its best position. It also moves on a tie, which lets long edges migrate sideways."""
        vertices = self.layer_vertices[layer]
        restart_indices = self._restart_indices
        order = self.positions[:, vertices].argsort().T
        # Positions are flat indices into `position_costs`, since flat indexing is the fastest.
        position_costs = np.zeros((restart_indices.size, vertices.size + 1), np.int64)
        flat_costs = position_costs.ravel()[1:]
        restart_offsets = restart_indices * (vertices.size + 1)
        positions = np.ascontiguousarray(self.positions[:, vertices] + restart_offsets)
        flat_vertices = order[..., None] + restart_indices * vertices.size
        ordered_costs = self._compute_swap_costs(layer)[order, restart_indices.T]
        for flat_vertex, swap_costs in zip(flat_vertices, ordered_costs, strict=True):
            flat_costs[positions] = swap_costs
            old_positions = positions.take(flat_vertex)
            new_positions = np.add.accumulate(position_costs, 1).argmin(1, keepdims=True) + restart_offsets
            new_positions -= new_positions > old_positions
            positions -= positions > old_positions
            positions += positions >= new_positions
            positions.put(flat_vertex, new_positions)
        self.positions[:, vertices] = positions - restart_offsets
