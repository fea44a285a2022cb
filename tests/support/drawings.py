"""Models to draw, and a parser of drawings that checks their geometry."""

import re
from itertools import combinations, pairwise
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

import sepset as ss

SPECIAL_CHARACTER_NAMES = [
    "<b>x</b>",
    "\"'><img src=x>&amp;",
    "</svg><script>",
    "明日の天気予報の確率",
    "ШИРОЖЮЩ",
    "احتمال باران",
    "WWWWWWWWWW",
]


def build_binary_cpt(name, *parents):
    return ss.CPT(name, ["a", "b"], np.full([2] * (len(parents) + 1), 0.5), parents)


def build_hybrid_network():
    return ss.BayesianNetwork(
        [
            ss.CPT("Sensor", ["good", "worn"], [0.9, 0.1]),
            ss.Gaussian("Heat", intercept=20, sd=2),
            ss.Gaussian("Reading", ["Sensor", "Heat"], weights=[1], sd={"good": 0.5, "worn": 5}),
            ss.CPT("Day", range(30), np.arange(30) / 435),
        ]
    )


class RoundedRectangle(NamedTuple):
    """The outline of a node, a plate or the canvas. Points are complex numbers."""

    top_left: complex
    bottom_right: complex
    corner_radius: float

    def compute_depths(self, points):
        """Return the signed distance of each point from the outline, which is positive inside."""
        offsets = points - (self.top_left + self.bottom_right) / 2
        inner_half_size = (self.bottom_right - self.top_left) / 2 - self.corner_radius * (1 + 1j)
        x_excess = np.abs(offsets.real) - inner_half_size.real
        y_excess = np.abs(offsets.imag) - inner_half_size.imag
        outer_distances = np.hypot(x_excess.clip(0), y_excess.clip(0))
        return self.corner_radius - outer_distances - np.maximum(x_excess, y_excess).clip(None, 0)

    def contains_shape(self, shape):
        corners = np.array([shape.top_left, shape.bottom_right])
        return bool((self._replace(corner_radius=0).compute_depths(corners) > 0).all())

    def overlaps_shape(self, shape):
        overlaps = (self.bottom_right - shape.top_left, shape.bottom_right - self.top_left)
        return all(min(overlap.real, overlap.imag) > 0 for overlap in overlaps)


def _parse_rectangle(element, offset=0):
    x, y, width, height, radius = (float(element.get(name, 0)) for name in ("x", "y", "width", "height", "rx"))
    return RoundedRectangle(complex(x, y) + offset, complex(x + width, y + height) + offset, radius)


def _parse_points(text):
    return np.array(re.findall(r"-?[\d.]+", text), float).view(complex)


def _sample_path(path_data):
    """Return points along an SVG path, a few pixels apart."""
    segments = [_parse_points(command) for command in re.split("[LC]", path_data)]
    samples = []
    for previous_segment, segment in pairwise(segments):
        start = previous_segment[-1]
        end = segment[-1]
        controls = segment[:2] if len(segment) == 3 else ((2 * start + end) / 3, (start + 2 * end) / 3)
        t = np.linspace(0, 1, int(abs(end - start) / 4) + 2)
        samples.append((1 - t) ** 3 * start + 3 * (1 - t) * t * ((1 - t) * controls[0] + t * controls[1]) + t**3 * end)
    return np.concatenate(samples)


def count_crossings(paths):
    """Count the pairs of edges that cross and share no endpoint. `paths` maps endpoints to SVG path data."""
    polylines = {endpoints: _sample_path(path_data) for endpoints, path_data in paths.items()}
    crossing_count = 0
    for (edge_a, points_a), (edge_b, points_b) in combinations(polylines.items(), 2):
        if set(edge_a) & set(edge_b):
            continue
        if points_a.imag.min() < points_b.imag.max() and points_b.imag.min() < points_a.imag.max():
            orientations_a = _compute_orientations(points_a, points_b)
            orientations_b = _compute_orientations(points_b, points_a)
            crossing_count += bool((np.diff(orientations_a) & np.diff(orientations_b).T).any())
    return crossing_count


def _compute_orientations(polyline, points):
    """Return, for each segment of `polyline`, the side on which each point lies."""
    return ((points - polyline[:-1, None]) * np.diff(polyline).conj()[:, None]).imag > 0


class ParsedDrawing:
    """The nodes, edges and plates of a picture, parsed from its SVG."""

    def __init__(self, picture):
        self.root = ElementTree.fromstring(picture.svg)
        node_elements = self.find_by_class("node")
        self.names = [node.findtext("{*}text") or node.findtext(".//{*}title") for node in node_elements]
        self.nodes = dict(zip(self.names, node_elements, strict=True))
        self.shapes = [
            _parse_rectangle(node.find("{*}rect"), _parse_points(node.get("transform"))[0]) for node in node_elements
        ]
        self.plates = [(plate.findtext("{*}text"), _parse_rectangle(plate[0])) for plate in self.find_by_class("plate")]
        self.edges = {tuple(map(int, edge.get("data-ends").split())): edge for edge in self.find_by_class("edge")}

    def find_by_class(self, class_name, parent=None):
        return (self.root if parent is None else parent).findall(f".//*[@class='{class_name}']")

    def get_texts(self, node_name, class_name):
        return [element.text for element in self.find_by_class(class_name, self.nodes[node_name])]

    def get_outline_attributes(self, attribute):
        return {name: node.find("{*}rect").get(attribute) for name, node in self.nodes.items()}

    def get_edges(self, predicate=lambda edge: True):
        return {
            (self.names[source], self.names[target]) for (source, target), edge in self.edges.items() if predicate(edge)
        }

    def get_directed_edges(self):
        return self.get_edges(lambda edge: edge.find("{*}polygon") is not None)

    def get_enclosed_nodes(self, plate):
        return {name for name, shape in zip(self.names, self.shapes, strict=True) if plate.contains_shape(shape)}

    def count_crossings(self):
        return count_crossings({endpoints: edge[0].get("d") for endpoints, edge in self.edges.items()})

    def check_geometry(self):
        """Assert that everything is on the canvas, no nodes overlap, and each edge touches only its two endpoints."""
        canvas = _parse_rectangle(self.find_by_class("paper")[0])
        plates = [shape for _, shape in self.plates]
        assert all(map(canvas.contains_shape, [*self.shapes, *plates]))
        assert not any(shape_a.overlaps_shape(shape_b) for shape_a, shape_b in combinations(self.shapes, 2))
        for plate in plates:
            assert all(plate.contains_shape(shape) or not plate.overlaps_shape(shape) for shape in self.shapes)
        polylines = {endpoints: _sample_path(edge[0].get("d")) for endpoints, edge in self.edges.items()}
        for (source, target), points in polylines.items():
            assert abs(self.shapes[source].compute_depths(points[0])) < 1
            assert -11 < self.shapes[target].compute_depths(points[-1]) < 1  # the arrowhead covers the remainder
        points = np.concatenate([[1 + 1j], *polylines.values()])
        assert canvas.compute_depths(points[1:]).min(initial=1) > 0
        assert all(shape.compute_depths(points).max() < 1 for shape in self.shapes)
        return self
