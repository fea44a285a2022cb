"""The first step of a Sugiyama layout: a layer for each node, and a dummy vertex wherever an edge crosses a layer."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sepset.drawing.diagram import SUBGRAPH_ADVICE
from sepset.drawing.geometry import Points
from sepset.drawing.linear_program import PlacementProgram
from sepset.errors import TooCostly
from sepset.utils.typing import Indices

_MAX_DUMMY_VERTICES = 10_000
_MAX_LAYER_CROSSINGS = 200_000
_MIN_WIDTH_LIMIT_PIXELS = 900  # a layer of this width is never split
_NODE_SPACING_PIXELS = 30 + 70j  # the approximate space around each node


class LayeredGraph(NamedTuple):
    """A graph whose segments join consecutive layers. Its vertices are the nodes, followed by the dummy vertices."""

    layers: Indices
    """(vertex_count,)."""
    source_nodes: Indices
    """(vertex_count,): the node itself, or the node from which a dummy vertex's edges start."""
    edge_paths: list[list[int]]
    """The vertices along each edge."""
    segments: Indices
    """(segment_count, 2): the distinct pairs of consecutive vertices."""


def build_layered_graph(sizes: Points, edges: Indices) -> LayeredGraph:
    """Assign layers and insert dummy vertices. Long edges from one node share their dummy vertices, as a bundle."""
    layers = _assign_layers(sizes, edges).tolist()
    source_nodes = list(range(len(sizes)))
    bundles: dict[int, list[int]] = {}
    edge_paths = []
    for parent, child in edges.tolist():
        bundle = bundles.setdefault(parent, [parent])
        edge_length = layers[child] - layers[parent]
        while len(bundle) < edge_length:
            layers.append(layers[parent] + len(bundle))
            bundle.append(len(source_nodes))
            source_nodes.append(parent)
        edge_paths.append([*bundle[:edge_length], child])
    segments = [segment for bundle in bundles.values() for segment in pairwise(bundle)]
    segments += [(path[-2], path[-1]) for path in edge_paths]
    segment_array = np.array(segments, np.int64).reshape(-1, 2)
    return LayeredGraph(np.array(layers), np.array(source_nodes), edge_paths, segment_array)


def _assign_layers(sizes: Points, edges: Indices) -> Indices:
    """Return layers of limited width, or of unlimited width if limiting it would make the edges too long."""
    min_length_layers = _minimize_edge_lengths(len(sizes), edges)
    for layers in (_limit_layer_widths(min_length_layers, sizes, edges), min_length_layers):
        crossing_counts = np.diff(layers[edges]).ravel() - 1
        dummy_counts = np.zeros(len(sizes), np.int64)
        np.maximum.at(dummy_counts, edges[:, 0], crossing_counts)
        if dummy_counts.sum() <= _MAX_DUMMY_VERTICES and crossing_counts.sum() <= _MAX_LAYER_CROSSINGS:
            return layers
    raise TooCostly(
        f"The edges would cross layers of nodes {crossing_counts.sum():,} times, at {dummy_counts.sum():,} points. "
        f"The limits are {_MAX_LAYER_CROSSINGS:,} and {_MAX_DUMMY_VERTICES:,}. {SUBGRAPH_ADVICE}"
    )


def _minimize_edge_lengths(node_count: int, edges: Indices) -> Indices:
    """Return the layers with the minimum total edge length. This linear program has an integer solution."""
    program = PlacementProgram(node_count)
    for parent, child in edges.tolist():
        program.add_separation(parent, child, 1, weight=1)
    return program.compute_positions().round().astype(np.int64)


def _limit_layer_widths(layers: Indices, sizes: Points, edges: Indices) -> Indices:
    """Move nodes down from layers that are too wide, by list scheduling. Those with the shortest paths move first."""
    node_count = len(sizes)
    padded_sizes = sizes + _NODE_SPACING_PIXELS
    widths = padded_sizes.real
    parents, children = edges.T
    aspect_ratio = np.clip(node_count / 70, 2, 8)  # a large graph needs scrolling, so prefer short edges
    total_area = (widths * padded_sizes.imag).sum()
    max_width = max(math.sqrt(aspect_ratio * total_area), _MIN_WIDTH_LIMIT_PIXELS, widths.max())
    path_lengths = np.zeros(node_count, np.int64)  # of the longest path from each node
    for parent, child in edges[np.argsort(-layers[parents], kind="stable")].tolist():
        path_lengths[parent] = max(path_lengths[parent], path_lengths[child] + 1)
    priority_order = np.lexsort((-np.bincount(children, minlength=node_count), layers, -path_lengths))

    new_layers = np.zeros_like(layers)
    is_pending = np.ones(node_count, np.bool_)
    layer = 0
    while is_pending.any():
        is_ready = is_pending & (layers <= layer)
        is_ready[children[is_pending[parents]]] = False
        candidates = priority_order[is_ready[priority_order]]
        layer_nodes = candidates[widths[candidates].cumsum() <= max_width]
        new_layers[layer_nodes] = layer
        is_pending[layer_nodes] = False
        layer += 1
    return _lower_roots(new_layers, edges, padded_sizes, max_width)


def _lower_roots(layers: Indices, edges: Indices, padded_sizes: Points, max_width: float) -> Indices:
    """Move each root as close to its children as `max_width` allows, and remove empty layers. Modifies `layers`."""
    layer_widths = np.bincount(layers, padded_sizes.real)
    for root in np.setdiff1d(edges[:, 0], edges[:, 1]).tolist():
        root_width = padded_sizes[root].real
        first_child_layer = layers[edges[edges[:, 0] == root, 1]].min()
        new_layer = layers[root]
        for layer in range(first_child_layer - 1, layers[root], -1):
            if layer_widths[layer] + root_width <= max_width:
                new_layer = layer
                break
        layer_widths[layers[root]] -= root_width
        layer_widths[new_layer] += root_width
        layers[root] = new_layer
    return np.unique(layers, return_inverse=True)[1]
