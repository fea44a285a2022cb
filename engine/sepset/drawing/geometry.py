"""Points, boxes and curves. A point is the complex number x + y j, with y downward. A size is width + height j."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Points = NDArray[np.complex128]
type Curve = list[complex]
"""A cubic Bézier spline: the start point, and then two control points and an end point for each segment."""


class Box(NamedTuple):
    """An axis-aligned rectangle with rounded corners."""

    center: complex
    size: complex
    corner_radius: float = 0

    @classmethod
    def from_points(cls, points: Iterable[complex]) -> Box:
        """Return the bounding box of `points`."""
        point_array = np.array(list(points))
        top_left = complex(point_array.real.min(), point_array.imag.min())
        bottom_right = complex(point_array.real.max(), point_array.imag.max())
        return cls((top_left + bottom_right) / 2, bottom_right - top_left)

    @classmethod
    def from_corner(cls, top_left: complex, size: complex) -> Box:
        """Return the box with this top left corner and size."""
        return cls(top_left + size / 2, size)

    @property
    def top_left(self) -> complex:
        """The corner with the minimum coordinates."""
        return self.center - self.size / 2

    @property
    def bottom_right(self) -> complex:
        """The corner with the maximum coordinates."""
        return self.center + self.size / 2

    @property
    def corners(self) -> list[complex]:
        """The four corners, clockwise from the top left."""
        half_size = self.size / 2
        to_top_right = half_size.conjugate()
        return [
            self.center - half_size,
            self.center + to_top_right,
            self.center + half_size,
            self.center - to_top_right,
        ]

    def add_margin(self, margin: float) -> Box:
        """Return a copy that is larger by `margin` on each side."""
        return Box(self.center, self.size + 2 * margin * (1 + 1j), self.corner_radius)

    def intersect_outline(self, interior_point: complex, target: complex) -> complex:
        """Return the point where the ray from `interior_point` toward `target` crosses the outline."""
        origin = interior_point - self.center
        direction = target - interior_point
        half_size = self.size / 2
        axes = (origin.real, direction.real, half_size.real), (origin.imag, direction.imag, half_size.imag)
        ray_length = min((math.copysign(extent, step) - coordinate) / step for coordinate, step, extent in axes if step)
        point = origin + direction * ray_length
        inner_half_size = half_size - self.corner_radius * (1 + 1j)
        if abs(point.real) > inner_half_size.real and abs(point.imag) > inner_half_size.imag:  # in a rounded corner
            arc_center = complex(
                math.copysign(inner_half_size.real, point.real), math.copysign(inner_half_size.imag, point.imag)
            )
            unit_direction = direction / abs(direction)
            relative_center = (arc_center - origin) / unit_direction
            half_chord = math.sqrt(max(self.corner_radius**2 - relative_center.imag**2, 0))
            point = origin + unit_direction * (relative_center.real + half_chord)
        return self.center + point


class GraphLayout(NamedTuple):
    """The positions of the nodes, edges and plates of a diagram."""

    centers: Points
    """(node_count,)."""
    curves: list[Curve]
    """For each edge, a curve between the outlines of its nodes."""
    plates: Sequence[tuple[str, Box]] = ()

    def shift_coordinates(self, offset: complex) -> GraphLayout:
        """Return a copy that is translated by `offset`."""
        curves = [[point + offset for point in curve] for curve in self.curves]
        plates = [(name, box._replace(center=box.center + offset)) for name, box in self.plates]
        return GraphLayout(self.centers + offset, curves, plates)

    def compute_bounds(self, node_sizes: Points) -> Box:
        """Return the bounding box of all nodes, plates and control points."""
        node_corners = [*(self.centers - node_sizes / 2), *(self.centers + node_sizes / 2)]
        plate_corners = [corner for _, box in self.plates for corner in (box.top_left, box.bottom_right)]
        control_points = [point for curve in self.curves for point in curve]
        return Box.from_points([*node_corners, *plate_corners, *control_points])


def move_boxes(boxes: Sequence[Box], centers: Points) -> list[Box]:
    """Return copies of `boxes` at the given `centers`."""
    return [box._replace(center=center) for box, center in zip(boxes, centers.tolist(), strict=True)]


def get_sizes(boxes: Sequence[Box]) -> Points:
    """Return the sizes of `boxes` as an array."""
    return np.array([box.size for box in boxes], np.complex128)


def build_line_segment(start: complex, end: complex) -> Curve:
    """Return the control points and the end point of a straight Bézier segment."""
    return [start, end, end]
