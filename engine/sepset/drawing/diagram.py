"""The nodes, edges and plates of a drawing, before any size or position is computed."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from sepset.errors import TooCostly
from sepset.utils.typing import Indices, Labels, Name

SUBGRAPH_ADVICE = "Draw a part of the model: pass variables= to draw, or name them to `sepset draw`."


class DiagramLimits(NamedTuple):
    """The maximum size of a diagram."""

    max_nodes: int
    max_edges: int

    def check_size(self, node_count: int, edge_count: int = 0) -> None:
        """Raise `TooCostly` if either count exceeds its limit."""
        for count, limit, noun in ((node_count, self.max_nodes, "nodes"), (edge_count, self.max_edges, "edges")):
            if count > limit:
                raise TooCostly(
                    f"The picture would have {count:,} {noun}, and the limit is {limit:,}. {SUBGRAPH_ADVICE}"
                )


DRAW_LIMITS = DiagramLimits(2_000, 5_000)
"""The limits of `draw` and `sepset explore`."""
NOTEBOOK_PREVIEW_LIMITS = DiagramLimits(200, 500)
"""The limits of a notebook's automatic display of the last value in a cell."""


class DiagramNode(NamedTuple):
    """A variable or a factor in a diagram."""

    name: Name
    node_type: Literal["variable", "family", "member", "factor"]
    """A family is all variables of one name in a plate. A member is a parent that is written with an index."""
    variable_indices: range = range(0)
    """The indices of the variables that the node represents."""
    labels: Labels = ()
    plates: tuple[str, ...] = ()
    """The names of the plates that contain the node."""


class Diagram(NamedTuple):
    """A graph to draw."""

    nodes: Sequence[DiagramNode]
    directed_edges: Indices
    """(edge_count, 2): the node indices of each directed edge."""
    undirected_edges: Indices
    """(edge_count, 2): the node indices of each undirected edge."""
    plates: Mapping[str, int] = {}
    """The size of each plate."""
    grid_coordinates: Indices | None = None
    """(2, node_count): for a two-dimensional grid, the row and the column of each node."""

    @property
    def edges(self) -> Indices:
        """The directed edges, followed by the undirected edges."""
        return np.concatenate([self.directed_edges, self.undirected_edges])
