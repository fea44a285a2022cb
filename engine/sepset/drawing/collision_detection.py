"""Intersection tests between line segments and the bounding boxes of nodes, by the separating axis theorem."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sepset.drawing.geometry import Box, get_sizes


class NodeObstacles:
    """The boxes of all nodes, each expanded by a margin that edges must not enter."""

    def __init__(self, boxes: Sequence[Box], margin: float) -> None:
        self._centers = np.array([box.center for box in boxes])
        self._half_sizes = get_sizes(boxes) / 2 + margin * (1 + 1j)
        self._max_radius = float(np.abs(self._half_sizes).max())

    def find_collisions(self, start: complex, end: complex, ignored_nodes: Sequence[int]) -> list[int]:
        """Return the nodes that the segment from `start` to `end` intersects, except for `ignored_nodes`."""
        return list(self.select_candidates([start, end]).iterate_collisions(start, end, ignored_nodes))

    def select_candidates(self, points: Sequence[complex]) -> CollisionCandidates:
        """Return the nodes that a segment between any two of `points` could intersect."""
        direction = points[-1] - points[0]
        rotation = abs(direction) / direction
        point_offsets = [(point * rotation).imag for point in points]
        rotated_centers = self._centers * rotation
        center_offset = (min(point_offsets) + max(point_offsets)) / 2
        max_distance = (max(point_offsets) - min(point_offsets)) / 2 + self._max_radius
        indices = (np.abs(rotated_centers.imag - center_offset) < max_distance).nonzero()[0]
        indices = indices[rotated_centers.real[indices].argsort()]
        centers = self._centers[indices].tolist()
        half_sizes = self._half_sizes[indices].tolist()
        nodes = list(zip(indices.tolist(), centers, half_sizes, strict=True))
        return CollisionCandidates(rotation, self._max_radius, rotated_centers.real[indices].tolist(), nodes)


class CollisionCandidates(NamedTuple):
    """The nodes near a line, sorted along it."""

    rotation: complex
    """The unit factor that makes the line horizontal."""
    max_radius: float
    projections: list[float]
    """The coordinate of each node along the line."""
    nodes: list[tuple[int, complex, complex]]
    """The index, the center and the half-size of each node."""

    def iterate_collisions(self, start: complex, end: complex, ignored_nodes: Sequence[int]) -> Iterator[int]:
        """Yield the nodes that no axis separates from the segment, except for `ignored_nodes`."""
        min_projection, max_projection = sorted([(start * self.rotation).real, (end * self.rotation).real])
        midpoint = (start + end) / 2
        half_conjugate = (end - start).conjugate() / 2
        half_width = abs(half_conjugate.real)
        half_height = abs(half_conjugate.imag)
        start_index = bisect(self.projections, min_projection - self.max_radius)
        stop_index = bisect(self.projections, max_projection + self.max_radius)
        for node, center, half_size in self.nodes[start_index:stop_index]:
            offset = center - midpoint
            is_on_line = (
                abs((offset * half_conjugate).imag) < half_size.real * half_height + half_size.imag * half_width
            )
            if (
                is_on_line
                and abs(offset.real) < half_size.real + half_width
                and abs(offset.imag) < half_size.imag + half_height
                and node not in ignored_nodes
            ):
                yield node
