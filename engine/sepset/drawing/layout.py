"""Selection of a layout algorithm for each connected component of a diagram, and shelf packing of the components."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from sepset.drawing.diagram import Diagram
from sepset.drawing.edge_routing import route_edges
from sepset.drawing.geometry import Box, Curve, GraphLayout, Points, get_sizes, move_boxes
from sepset.drawing.layered import compute_layered_layout
from sepset.drawing.stress_layout import NODE_SPACING_PIXELS, compute_stress_layout
from sepset.utils.connected_components import label_connected_components
from sepset.utils.typing import Indices

_MIN_SHELF_WIDTH_PIXELS = 700
_PACKING_ASPECT_RATIO = 2


def compute_layout(diagram: Diagram, shapes: Sequence[Box], caption_widths: Mapping[str, float]) -> GraphLayout:
    """Lay out `diagram` so that no nodes overlap and no edge intersects a node other than its endpoints."""
    if diagram.plates:
        return compute_layered_layout(
            shapes, diagram.directed_edges, [node.plates for node in diagram.nodes], caption_widths
        )
    if diagram.grid_coordinates is not None:
        grid_spacing = Box.from_points([0, *get_sizes(shapes)]).size + NODE_SPACING_PIXELS * (1 + 1j)
        rows, columns = (np.unique(coordinates, return_inverse=True)[1] for coordinates in diagram.grid_coordinates)
        centers = columns * grid_spacing.real + 1j * rows * grid_spacing.imag
        return _connect_nodes(shapes, centers, diagram.undirected_edges)
    return _lay_out_components(diagram, shapes)


def _connect_nodes(shapes: Sequence[Box], centers: Points, edges: Indices) -> GraphLayout:
    return GraphLayout(centers, route_edges(move_boxes(shapes, centers), edges))


def _lay_out_component(shapes: Sequence[Box], directed_edges: Indices, undirected_edges: Indices) -> GraphLayout:
    if len(undirected_edges):
        centers = compute_stress_layout(get_sizes(shapes), directed_edges, undirected_edges)
        return _connect_nodes(shapes, centers, np.concatenate([directed_edges, undirected_edges]))
    if len(directed_edges):
        return compute_layered_layout(shapes, directed_edges, [()] * len(shapes), {})
    return GraphLayout(np.zeros(1, np.complex128), [])


def _lay_out_components(diagram: Diagram, shapes: Sequence[Box]) -> GraphLayout:
    edges = diagram.edges
    sizes = get_sizes(shapes)
    component_ids = label_connected_components(len(shapes), edges)
    components = []
    bounding_boxes = []
    for component_id in np.unique(component_ids):
        node_indices = np.flatnonzero(component_ids == component_id)
        edge_indices = np.flatnonzero(component_ids[edges[:, 0]] == component_id)
        local_edges = np.searchsorted(node_indices, edges[edge_indices])
        is_directed = edge_indices < len(diagram.directed_edges)
        local_shapes = [shapes[node] for node in node_indices.tolist()]
        layout = _lay_out_component(local_shapes, local_edges[is_directed], local_edges[~is_directed])
        components.append((node_indices, edge_indices, layout))
        bounding_boxes.append(layout.compute_bounds(sizes[node_indices]))

    centers = np.zeros_like(sizes)
    curves: dict[int, Curve] = {}
    for (node_indices, edge_indices, layout), offset in zip(components, _pack_boxes(bounding_boxes), strict=True):
        shifted_layout = layout.shift_coordinates(offset)
        centers[node_indices] = shifted_layout.centers
        curves.update(zip(edge_indices.tolist(), shifted_layout.curves, strict=True))
    return GraphLayout(centers, [curves[edge] for edge in range(len(edges))])


def _pack_boxes(boxes: Sequence[Box]) -> list[complex]:
    """Return the offset of each box under next-fit decreasing-height shelf packing."""
    padded_sizes = get_sizes(boxes) + NODE_SPACING_PIXELS * (1 + 1j)
    area = (padded_sizes.real * padded_sizes.imag).sum()
    shelf_width = max(math.sqrt(_PACKING_ASPECT_RATIO * area), padded_sizes.real.max(), _MIN_SHELF_WIDTH_PIXELS)
    offsets = [0j] * len(boxes)
    cursor = 0j
    shelf_bottom = 0.0
    for index in np.argsort(-padded_sizes.imag.round(), kind="stable").tolist():
        if cursor.real + padded_sizes[index].real > shelf_width:
            cursor = 1j * shelf_bottom
        offsets[index] = complex(cursor - boxes[index].top_left)
        shelf_bottom = max(shelf_bottom, cursor.imag + padded_sizes[index].imag)
        cursor += padded_sizes[index].real
    return offsets
