"""Routing of edges between nodes at arbitrary positions: straight if possible, and otherwise around other nodes."""

from collections.abc import Sequence
from itertools import chain, cycle, pairwise

from sepset.drawing.collision_detection import NodeObstacles
from sepset.drawing.geometry import Box, Curve, build_line_segment
from sepset.utils.typing import Indices

_OBSTACLE_MARGIN_PIXELS = 4
_DETOUR_CLEARANCE_PIXELS = (10, 7.5, 12.5)  # cycled so that fewer detours coincide; below half the node spacing
_CORNER_RADIUS_PIXELS = 14
_TOLERANCE_PIXELS = 1e-6


def route_edges(boxes: Sequence[Box], edges: Indices) -> list[Curve]:
    """Return a curve for each edge that avoids all boxes except those of its endpoints."""
    obstacles = NodeObstacles(boxes, _OBSTACLE_MARGIN_PIXELS)
    curves = []
    for endpoints, clearance in zip(edges.tolist(), cycle(_DETOUR_CLEARANCE_PIXELS)):
        source_box = boxes[endpoints[0]]
        target_box = boxes[endpoints[1]]
        start = source_box.center
        end = target_box.center
        points = [start, end]
        blocking_nodes = obstacles.find_collisions(start, end, endpoints)
        if blocking_nodes:
            detours = [_build_detour(boxes[node].add_margin(clearance), start, end) for node in blocking_nodes]
            detours.sort(key=lambda detour: abs(detour[0] - start))
            points = _simplify_polyline([start, *chain(*detours), end], obstacles, endpoints)
        first_point = source_box.intersect_outline(points[0], points[1])
        last_point = target_box.intersect_outline(points[-1], points[-2])
        curves.append(_round_corners([first_point, *points[1:-1], last_point]))
    return curves


def _build_detour(box: Box, start: complex, end: complex) -> list[complex]:
    """Return the point where the segment enters `box`, the corners on the shorter side, and the exit point."""
    rotation = (end - start).conjugate() / abs(end - start)
    corners = box.corners
    offsets = {corner: ((corner - start) * rotation).imag for corner in corners}  # signed distances from the line
    side = -1 if ((box.center - start) * rotation).imag > _TOLERANCE_PIXELS else 1
    detour_corners = [corner for corner in corners if offsets[corner] * side > _TOLERANCE_PIXELS]
    intersections = [
        corner + (next_corner - corner) * offsets[corner] / (offsets[corner] - offsets[next_corner])
        for corner, next_corner in pairwise([*corners, corners[0]])
        if (corner in detour_corners) != (next_corner in detour_corners)
    ]
    entry_point, exit_point = sorted(intersections, key=lambda point: abs(point - start))
    detour_corners.sort(key=lambda corner: ((corner - entry_point) * rotation).real / abs(corner - entry_point))
    return [entry_point, *detour_corners, exit_point]


def _simplify_polyline(points: Sequence[complex], obstacles: NodeObstacles, endpoints: Sequence[int]) -> list[complex]:
    """Remove each point that a straight segment can skip without a collision."""
    polyline = [points[0]]
    candidates = obstacles.select_candidates(points)
    for point, next_point in pairwise(points[1:]):
        ignored_nodes = []
        if len(polyline) == 1:
            ignored_nodes.append(endpoints[0])
        if next_point == points[-1]:
            ignored_nodes.append(endpoints[1])
        if next(candidates.iterate_collisions(polyline[-1], next_point, ignored_nodes), None) is not None:
            polyline.append(point)
    return [*polyline, points[-1]]


def _round_corners(points: Sequence[complex]) -> Curve:
    """Convert a polyline to a curve with rounded corners."""
    curve = [points[0]]
    for previous_point, corner, next_point in zip(points, points[1:], points[2:], strict=False):
        start = _compute_tangent_point(corner, previous_point)
        end = _compute_tangent_point(corner, next_point)
        curve += [*build_line_segment(curve[-1], start), (start + 2 * corner) / 3, (end + 2 * corner) / 3, end]
    return [*curve, *build_line_segment(curve[-1], points[-1])]


def _compute_tangent_point(corner: complex, neighbor: complex) -> complex:
    """Return where the rounding of `corner` ends, which is at most halfway to `neighbor`."""
    direction = neighbor - corner
    return corner + direction * _CORNER_RADIUS_PIXELS / max(abs(direction), 2 * _CORNER_RADIUS_PIXELS)
