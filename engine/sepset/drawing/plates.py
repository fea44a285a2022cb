"""Boxes around the nodes of plates, as constraints in a layered layout.

Nodes that belong to the same set of plates form a group, and every layer has the groups in the same order. A box
contains a range of consecutive groups.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise, permutations
from typing import NamedTuple

import numpy as np

from sepset.drawing.geometry import Box
from sepset.drawing.linear_program import PlacementProgram
from sepset.utils.typing import Floats, Indices

_PADDING_PIXELS = 14
_CAPTION_HEIGHT_PIXELS = 26  # the space below the nodes
_MAX_PERMUTED_GROUPS = 6  # all orders of this many groups are tried


class _PlateBox(NamedTuple):
    """One box of a plate."""

    name: str
    groups: range
    layers: range
    left_variable: int
    """The index of the left side in the linear program."""
    right_variable: int


def order_plate_groups(node_plates: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Return the order of the groups that needs the fewest boxes. Nested plates, or two that cross, need one each."""
    groups = sorted(set(node_plates))
    if sum(1 for plate_names in groups if plate_names) > _MAX_PERMUTED_GROUPS:
        return groups
    return list(min(permutations(groups), key=lambda order: len(_find_plate_ranges(order))))


def _find_plate_ranges(groups: Sequence[tuple[str, ...]]) -> list[tuple[str, range]]:
    """Return each maximal range of consecutive groups that share a plate, with the outer ranges first."""
    plate_ranges = []
    for name in dict.fromkeys(name for plate_names in groups for name in plate_names):
        start = 0
        for is_member, run in groupby(name in plate_names for plate_names in groups):
            stop = start + len(list(run))
            if is_member:
                plate_ranges.append((name, range(start, stop)))
            start = stop
    return sorted(plate_ranges, key=lambda plate_range: -len(plate_range[1]))


class PlateConstraints:
    """Adds the sides of the boxes to the program for x. `group_ids` and `layers` have an entry for each node."""

    def __init__(
        self, program: PlacementProgram, groups: Sequence[tuple[str, ...]], group_ids: Indices, layers: Indices
    ) -> None:
        self._program = program
        self._group_ids = group_ids
        self._layers = layers
        self._boxes: list[_PlateBox] = []
        for name, group_range in _find_plate_ranges(groups):
            member_layers = layers[np.isin(group_ids, group_range)]
            layer_range = range(member_layers.min(), member_layers.max() + 1)
            self._boxes.append(
                _PlateBox(name, group_range, layer_range, program.add_variable(), program.add_variable())
            )

    def add_constraints(self, node_widths: Floats, caption_widths: Mapping[str, float]) -> None:
        """Require each box to contain its nodes and inner boxes, to exclude all others, and to fit its caption."""
        add_separation = self._program.add_separation
        for box_index, box in enumerate(self._boxes):
            min_width = caption_widths[box.name] + _PADDING_PIXELS
            add_separation(box.left_variable, box.right_variable, min_width, weight=0.5)
            for node in np.flatnonzero(np.isin(self._layers, box.layers)).tolist():
                min_distance = node_widths[node] / 2 + _PADDING_PIXELS
                for side, boundary in ((box.left_variable, box.groups.start), (box.right_variable, box.groups.stop)):
                    if self._group_ids[node] < boundary:
                        add_separation(node, side, min_distance)
                    else:
                        add_separation(side, node, min_distance)
            for outer_box in self._boxes[:box_index]:
                if set(outer_box.layers) & set(box.layers):
                    sides = sorted([*_list_sides(outer_box, 0), *_list_sides(box, 1)])
                    for (*_, left_side), (*_, right_side) in pairwise(sides):
                        add_separation(left_side, right_side, _PADDING_PIXELS)

    def compute_margins(self, layer: int) -> tuple[float, float]:
        """Return the space that the boxes need above and below `layer`."""
        return (
            _PADDING_PIXELS * sum(box.layers[0] == layer for box in self._boxes),
            _CAPTION_HEIGHT_PIXELS * sum(box.layers[-1] == layer for box in self._boxes),
        )

    def compute_boxes(self, x_positions: Floats, tops: Floats, bottoms: Floats) -> list[tuple[str, Box]]:
        """Return the name and the rectangle of each box, given the solution and the extents of the layers."""
        rectangles = []
        for box_index, box in enumerate(self._boxes):
            inner_layers = [
                inner_box.layers for inner_box in self._boxes[box_index:] if set(inner_box.groups) & set(box.groups)
            ]
            top_depth = sum(layers[0] == box.layers[0] for layers in inner_layers)
            bottom_depth = sum(layers[-1] == box.layers[-1] for layers in inner_layers)
            top = tops[box.layers[0]] - _PADDING_PIXELS * top_depth
            bottom = bottoms[box.layers[-1]] + _CAPTION_HEIGHT_PIXELS * bottom_depth
            corners = [complex(x_positions[box.left_variable], top), complex(x_positions[box.right_variable], bottom)]
            rectangles.append((box.name, Box.from_points(corners)))
        return rectangles


def _list_sides(box: _PlateBox, depth: int) -> list[tuple[int, int, int]]:
    """Return sortable keys for the two sides. At one boundary, inner boxes close first and outer boxes open first."""
    return [(box.groups.start, 2 + depth, box.left_variable), (box.groups.stop, 1 - depth, box.right_variable)]
