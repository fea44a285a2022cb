"""The Sugiyama layout of a directed graph: layers of nodes, with all edges pointing down.

Within a layer, an edge is vertical, either at a dummy vertex or within the width of its endpoint. It moves sideways
only between layers, so it intersects no other node.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from sepset.drawing.collision_detection import NodeObstacles
from sepset.drawing.crossing_reduction import order_layers
from sepset.drawing.geometry import Box, Curve, GraphLayout, build_line_segment, get_sizes, move_boxes
from sepset.drawing.layer_assignment import LayeredGraph, build_layered_graph
from sepset.drawing.linear_program import PlacementProgram
from sepset.drawing.plates import PlateConstraints, order_plate_groups
from sepset.utils.typing import Floats, Indices

_VERTEX_SPACING_PIXELS = (9, 13, 20)  # indexed by how many of the two neighbors are nodes and not dummy vertices
_ALIGNMENT_WEIGHTS = (4, 1.5, 1)  # indexed likewise, since long edges matter most to keep straight
_CENTERING_WEIGHT = 1.2
_SEGMENTS_PER_WIDTH_WEIGHT = 2.5  # the cost of the total width grows with the number of segments
_MIN_LAYER_SPACING_PIXELS = 36
_MAX_LAYER_SPACING_PIXELS = 220
_BASE_LAYER_SPACING_PIXELS = 16  # the borders of plates may use this part of the spacing
_SMALL_GRAPH_NODES = 16
_SMALL_GRAPH_PADDING_PIXELS = 14  # the extra space around each node of a small graph
_PORT_SPACING_PIXELS = 13
_PORT_WIDTH_FRACTION = 0.7  # of a node's width
_ARROWHEAD_SEGMENT_PIXELS = 8  # the straight end of a curve
_MAX_STRAIGHT_EDGE_RATIO = 1.8  # of the horizontal distance to the vertical distance


def compute_layered_layout(
    shapes: Sequence[Box], edges: Indices, node_plates: Sequence[tuple[str, ...]], caption_widths: Mapping[str, float]
) -> GraphLayout:
    """Lay out a directed acyclic graph. `node_plates` names the plates that contain each node."""
    sizes = get_sizes(shapes)
    node_count = len(shapes)
    graph = build_layered_graph(sizes, edges)
    node_layers = graph.layers[:node_count]
    plate_groups = order_plate_groups(node_plates)
    group_ids = np.array([plate_groups.index(plate_names) for plate_names in node_plates])
    layer_orders = order_layers(graph, group_ids[graph.source_nodes])
    padding = _SMALL_GRAPH_PADDING_PIXELS if node_count <= _SMALL_GRAPH_NODES else 0
    program = _build_horizontal_program(graph, layer_orders, sizes.real + padding)
    plates = PlateConstraints(program, plate_groups, group_ids, node_layers)
    plates.add_constraints(sizes.real, caption_widths)
    x_positions = program.compute_positions()
    tops, bottoms = _compute_layer_extents(graph, x_positions, sizes.imag, plates, padding)
    centers = x_positions[:node_count] + 0.5j * (tops + bottoms)[node_layers]
    curves = _LayeredEdgeRouter(graph, move_boxes(shapes, centers), x_positions, tops, bottoms).route_edges()
    return GraphLayout(centers, curves, plates.compute_boxes(x_positions, tops, bottoms))


def _build_horizontal_program(
    graph: LayeredGraph, layer_orders: Sequence[Indices], node_widths: Floats
) -> PlacementProgram:
    """Return the program for the x coordinates, which keeps the layout narrow, edges vertical and nodes centered."""
    node_count = len(node_widths)
    program = PlacementProgram(len(graph.layers))
    half_widths = np.pad(node_widths / 2, (0, len(graph.layers) - node_count)).tolist()
    left_border = program.add_variable()
    right_border = program.add_variable()
    program.add_separation(left_border, right_border, 0, weight=len(graph.segments) / _SEGMENTS_PER_WIDTH_WEIGHT)
    for layer_order in layer_orders:
        vertices = layer_order.tolist()
        program.add_separation(left_border, vertices[0], half_widths[vertices[0]])
        program.add_separation(vertices[-1], right_border, half_widths[vertices[-1]])
        for left_vertex, right_vertex in pairwise(vertices):
            spacing = _VERTEX_SPACING_PIXELS[(left_vertex < node_count) + (right_vertex < node_count)]
            min_distance = half_widths[left_vertex] + half_widths[right_vertex] + spacing
            program.add_separation(left_vertex, right_vertex, min_distance)
    neighbors_by_side: dict[tuple[int, str], list[int]] = {}
    for upper_vertex, lower_vertex in graph.segments.tolist():
        weight = _ALIGNMENT_WEIGHTS[(upper_vertex < node_count) + (lower_vertex < node_count)]
        program.add_attraction(upper_vertex, [lower_vertex], weight)
        neighbors_by_side.setdefault((upper_vertex, "below"), []).append(lower_vertex)
        neighbors_by_side.setdefault((lower_vertex, "above"), []).append(upper_vertex)
    for (vertex, _), neighbors in neighbors_by_side.items():
        if vertex < node_count and len(neighbors) > 1:
            program.add_attraction(vertex, neighbors, _CENTERING_WEIGHT)
    return program


def _compute_layer_extents(
    graph: LayeredGraph, x_positions: Floats, node_heights: Floats, plates: PlateConstraints, padding: float
) -> tuple[Floats, Floats]:
    """Return the top and the bottom of each layer. The spacing grows with the horizontal length of the edges."""
    layer_heights, horizontal_lengths = np.zeros((2, graph.layers.max() + 1))
    np.maximum.at(layer_heights, graph.layers[: len(node_heights)], node_heights)
    segment_widths = np.abs(np.diff(x_positions[graph.segments])).ravel()
    np.add.at(horizontal_lengths, graph.layers[graph.segments[:, 1]], segment_widths)
    top_margins, bottom_margins = np.array([plates.compute_margins(layer) for layer in range(len(layer_heights))]).T
    edge_spacings = np.clip(
        np.sqrt(horizontal_lengths) + _BASE_LAYER_SPACING_PIXELS,
        _MIN_LAYER_SPACING_PIXELS + padding,
        _MAX_LAYER_SPACING_PIXELS,
    )
    plate_spacings = np.maximum(top_margins + np.roll(bottom_margins, 1) - _BASE_LAYER_SPACING_PIXELS, 0)
    bottoms = (edge_spacings + plate_spacings + layer_heights).cumsum()
    return bottoms - layer_heights, bottoms


class _LayeredEdgeRouter:
    """Converts the edge paths of a positioned layered graph to curves."""

    def __init__(
        self, graph: LayeredGraph, boxes: Sequence[Box], x_positions: Floats, tops: Floats, bottoms: Floats
    ) -> None:
        self._edge_paths = graph.edge_paths
        self._boxes = boxes
        self._x_positions = x_positions.tolist()
        self._tops = tops[graph.layers].tolist()
        self._bottoms = bottoms[graph.layers].tolist()
        self._segments = sorted(
            graph.segments.tolist(), key=lambda segment: (x_positions[segment[0]], x_positions[segment[1]])
        )
        self._exit_ports = self._assign_ports(0)
        self._entry_ports = self._assign_ports(1)

    def route_edges(self) -> list[Curve]:
        """Return a curve for each edge. Edges between adjacent layers are straight if all of them can be."""
        obstacles = NodeObstacles(self._boxes, margin=6)
        is_straight = all(self._can_be_straight(path, obstacles) for path in self._edge_paths if len(path) == 2)
        return [
            self._build_straight_edge(*path) if is_straight and len(path) == 2 else self._build_spline(path)
            for path in self._edge_paths
        ]

    def _assign_ports(self, end_index: int) -> dict[tuple[int, int], float]:
        """Return the x of each segment's upper (0) or lower (1) end, spread in the order of the opposite ends."""
        segments_by_vertex: dict[int, list[tuple[int, int]]] = {}
        for segment in self._segments:
            segments_by_vertex.setdefault(segment[end_index], []).append((segment[0], segment[1]))
        ports: dict[tuple[int, int], float] = {}
        for vertex, segments in segments_by_vertex.items():
            available_width = _PORT_WIDTH_FRACTION * self._boxes[vertex].size.real if vertex < len(self._boxes) else 0
            spacing = min(_PORT_SPACING_PIXELS, available_width / len(segments))
            for index, segment in enumerate(segments):
                ports[segment] = self._x_positions[vertex] + spacing * (index - (len(segments) - 1) / 2)
        return ports

    def _can_be_straight(self, path: Sequence[int], obstacles: NodeObstacles) -> bool:
        start, end = (self._boxes[node].center for node in path)
        is_steep = abs((end - start).real) <= _MAX_STRAIGHT_EDGE_RATIO * (end - start).imag
        return is_steep and not obstacles.find_collisions(start, end, path)

    def _build_straight_edge(self, parent: int, child: int) -> Curve:
        parent_box = self._boxes[parent]
        child_box = self._boxes[child]
        start = parent_box.intersect_outline(parent_box.center, child_box.center)
        end = child_box.intersect_outline(child_box.center, parent_box.center)
        return [start, *build_line_segment(start, end)]

    def _build_spline(self, path: Sequence[int]) -> Curve:
        segments = list(pairwise(path))
        curve = [self._find_outline_point(path[0], self._exit_ports[segments[0]], 1j)]
        for upper_vertex, lower_vertex in segments:
            arrowhead_length = _ARROWHEAD_SEGMENT_PIXELS if lower_vertex == path[-1] else 0
            start = complex(self._exit_ports[upper_vertex, lower_vertex], self._bottoms[upper_vertex])
            end = complex(self._entry_ports[upper_vertex, lower_vertex], self._tops[lower_vertex] - arrowhead_length)
            control_offset = 0.5j * (end - start).imag
            if start.real != end.real and control_offset:
                curve += [*build_line_segment(curve[-1], start), start + control_offset, end - control_offset, end]
        last_point = self._find_outline_point(path[-1], curve[-1].real, -1j)
        return [*curve, *build_line_segment(curve[-1], last_point)]

    def _find_outline_point(self, node: int, x: float, direction: complex) -> complex:
        """Return the point at `x` on the bottom (`direction` 1j) or the top (-1j) of a node's outline."""
        box = self._boxes[node]
        interior_point = complex(x, box.center.imag)
        return box.intersect_outline(interior_point, interior_point + direction * box.size.imag)
