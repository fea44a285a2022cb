"""The diagram of a Bayesian network in plate notation."""

import numpy as np

from sepset.drawing.diagram import Diagram, DiagramNode
from sepset.models.plates import PlateLayout
from sepset.utils.typing import Name


def build_plate_diagram(layout: PlateLayout) -> Diagram:
    """Return a diagram with a node for each declared variable.

    A parent with a lag or a fixed index, such as "X[t-1]", gets a separate node, so the diagram has no self-loops.
    """
    nodes: dict[Name, DiagramNode] = {}
    for template in layout.templates:
        variable = template.plate_variable
        member_indices = range(variable.start, variable.stop)
        nodes[variable.name] = DiagramNode(
            variable.name, "family" if variable.shape else "variable", member_indices, variable.labels, variable.axes
        )
    named_edges: dict[tuple[Name, Name], None] = {}  # an ordered set
    for conditional, child, parents, _ in layout.templates:
        for reference_text, parent in zip(conditional.parents, parents, strict=True):
            name = reference_text if parent.has_fixed_index or any(parent.lags) else parent.plate_variable.name
            axes = tuple(axis for axis, stride in zip(child.axes, parent.strides, strict=True) if stride)
            member_indices = range(0) if axes else range(parent.start, parent.start + 1)
            nodes.setdefault(name, DiagramNode(name, "member", member_indices, (), axes))
            named_edges[name, child.name] = None
    node_indices = {name: index for index, name in enumerate(nodes)}
    edges = [(node_indices[source], node_indices[target]) for source, target in named_edges]
    plate_sizes: dict[str, int] = {}
    for variable in layout.domain.plate_variables.values():
        plate_sizes.update(zip(variable.axes, variable.shape, strict=True))
    directed_edges = np.array(edges, np.int64).reshape(-1, 2)
    return Diagram(list(nodes.values()), directed_edges, np.empty((0, 2), np.int64), plate_sizes)
