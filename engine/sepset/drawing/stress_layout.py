"""Layout by stress majorization, which matches distances on the page to shortest-path distances in the graph."""

from typing import Any

import numpy as np

from sepset.drawing.geometry import Points
from sepset.utils.typing import Floats, Indices

NODE_SPACING_PIXELS = 26
"""The minimum distance between two nodes."""
_NODE_PAIR_BUDGET = 1e8  # summed over all iterations
_MAX_ITERATIONS = 500
_TOLERANCE_EDGE_LENGTHS = 1e-4
_PIVOT_COUNT = 50
_MIN_CIRCULAR_DENSITY = 0.7  # of all pairs of nodes: a denser graph is drawn on a circle
_DOWNWARD_WEIGHT = 3.0  # for directed edges to point down
_HORIZONTAL_WEIGHT = 1.0  # for undirected edges to be horizontal, if there are also directed edges


def compute_stress_layout(sizes: Points, directed_edges: Indices, undirected_edges: Indices) -> Points:
    """Return the centers of the nodes of a connected graph."""
    from scipy.sparse import coo_array, csgraph
    from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

    node_count = len(sizes)
    is_dense = len(undirected_edges) > _MIN_CIRCULAR_DENSITY * node_count * (node_count - 1) / 2
    if node_count > 4 and not len(directed_edges) and is_dense:
        return _compute_circular_layout(sizes)
    edges = np.concatenate([directed_edges, undirected_edges])
    adjacency = coo_array((np.ones(len(edges)), tuple(edges.T.astype(np.int32))), (node_count, node_count))
    distances = csgraph.shortest_path(adjacency.tocsr(), directed=False, unweighted=True)
    with threadpool_limits(1, "blas"):  # threads would change the rounding, and stall on a busy machine
        points = _minimize_stress(distances, directed_edges, undirected_edges)
    if not len(directed_edges):
        points = _align_with_axes(points, edges)
    density_factor = np.clip(len(edges) / node_count / 1.5, 1, 9) ** 0.6
    edge_size = (sizes[edges].mean() + 1.5 * NODE_SPACING_PIXELS * (1 + 1j)) * density_factor
    return _remove_overlaps(points.real * edge_size.real + 1j * points.imag * edge_size.imag, sizes)


def _compute_circular_layout(sizes: Points) -> Points:
    """Return positions on a circle. For up to 12 nodes, it is so large that no chord intersects another node."""
    angle = 2 * np.pi / len(sizes)
    node_diameter = np.abs(sizes).max()
    radius_for_nodes = (node_diameter + NODE_SPACING_PIXELS * 2**0.5) / (2 * np.sin(angle / 2))
    radius_for_chords = (node_diameter / 2 + 6) / (1 - np.cos(max(angle, np.pi / 6)))
    radius = max(radius_for_nodes, radius_for_chords)
    return radius * -1j * np.exp(1j * angle * np.arange(len(sizes)))  # type: ignore[no-any-return]


def _compute_pivot_mds(distances: Floats) -> Floats:
    """Return initial coordinates of shape (2, node_count) by pivot MDS, with noise to separate equivalent nodes."""
    pivot_stride = len(distances) // _PIVOT_COUNT + 1
    squared_distances = np.square(distances[:, ::pivot_stride])
    squared_distances -= squared_distances.mean(axis=0)
    svd = np.linalg.svd(squared_distances - squared_distances.mean(axis=1, keepdims=True), full_matrices=False)
    coordinates = (svd.U[:, :2] * np.sqrt(svd.S[:2])).T
    coordinates *= distances.max() / np.ptp(coordinates)
    return coordinates + np.random.default_rng(0).normal(0, 0.05, coordinates.shape)


def _minimize_stress(distances: Floats, directed_edges: Indices, undirected_edges: Indices) -> Points:
    """Minimize the sum over pairs of (length / distance - 1)², in units of one edge length."""
    node_count = len(distances)
    x, y = _compute_pivot_mds(distances)
    inverse_distances = np.divide(1, distances, out=np.zeros_like(distances), where=distances > 0)
    weights = np.square(inverse_distances)
    x_inverse = _invert_laplacian(weights)
    y_inverse = x_inverse
    if len(directed_edges):
        for edges, weight in ((directed_edges, _DOWNWARD_WEIGHT), (undirected_edges, _HORIZONTAL_WEIGHT)):
            weights[edges, edges[:, ::-1]] += weight
        y_inverse = _invert_laplacian(weights)
    in_degrees = np.bincount(directed_edges[:, 1], minlength=node_count)
    out_degrees = np.bincount(directed_edges[:, 0], minlength=node_count)
    y_bias = _DOWNWARD_WEIGHT * (in_degrees - out_degrees)
    points = x + 1j * y
    for _ in range(min(int(_NODE_PAIR_BUDGET / node_count**2), _MAX_ITERATIONS)):
        coefficients = inverse_distances / (_compute_pairwise_distances(points) + 1e-9)
        row_sums = coefficients.sum(axis=1)
        x_target = row_sums * points.real - coefficients @ points.real
        y_target = row_sums * points.imag - coefficients @ points.imag
        previous_points = points
        points = x_inverse @ x_target + 1j * (y_inverse @ (y_target + y_bias))
        if np.abs(points - previous_points).max() < _TOLERANCE_EDGE_LENGTHS:
            break
    return points  # type: ignore[no-any-return]


def _compute_pairwise_distances(points: Points) -> Any:
    from scipy.spatial.distance import cdist

    coordinates = np.stack([points.real, points.imag], axis=1)
    return cdist(coordinates, coordinates)


def _invert_laplacian(weights: Floats) -> Any:
    """Return the inverse of the weighted graph Laplacian, on vectors whose mean is 0."""
    return np.linalg.inv(np.diag(weights.sum(axis=1)) - weights + 1 / len(weights))


def _align_with_axes(points: Points, edges: Indices) -> Points:
    """Rotate and reflect so that edges follow the axes, the long side is horizontal, and node 0 is at the top left."""
    directions = np.diff(points[edges]).ravel()
    points = points * np.exp(-0.25j * np.angle(np.sum(directions**4)))
    x = points.real
    y = points.imag
    if np.ptp(y) > 1.1 * np.ptp(x):
        x, y = y, x
    x_sign = -1 if x[0] > 0 else 1
    y_sign = -1 if y[0] > 0 else 1
    return x * x_sign + 1j * y * y_sign  # type: ignore[no-any-return]


def _remove_overlaps(points: Points, sizes: Points) -> Points:
    """Separate overlapping nodes, in place. The layout also expands in each iteration, which ensures termination."""
    from scipy.spatial import KDTree

    padded_sizes = sizes + NODE_SPACING_PIXELS * (1 + 1j)
    max_width = padded_sizes.real.max()
    max_height = padded_sizes.imag.max()
    while True:
        tree = KDTree(np.stack([points.real / max_width, points.imag / max_height], axis=1))
        first_nodes, second_nodes = tree.query_pairs(1, p=np.inf, output_type="ndarray").T
        offsets = points[second_nodes] - points[first_nodes]
        min_offsets = (padded_sizes[first_nodes] + padded_sizes[second_nodes]) / 2
        ratios = np.maximum(np.abs(offsets.real) / min_offsets.real, np.abs(offsets.imag) / min_offsets.imag)
        is_overlapping = ratios < 1
        if not is_overlapping.any():
            return points
        step_lengths = (1 - ratios[is_overlapping]) * np.abs(min_offsets[is_overlapping]) / 4 + 1
        displacements = np.exp(1j * np.angle(offsets[is_overlapping])) * step_lengths
        np.add.at(points, second_nodes[is_overlapping], displacements)
        np.add.at(points, first_nodes[is_overlapping], -displacements)
        points *= 1.01
