"""The Hugin NET writer."""

from collections.abc import Mapping
from functools import cache
from itertools import batched

import sepset as ss
from sepset.toolkit import (
    ExportedNode,
    assign_identifiers,
    compute_node_positions,
    export_nodes,
    format_gaussian_mean,
    format_nested_array,
    quote_string,
)

_KEYWORDS = {
    "net", "node", "potential", "class", "instance", "discrete", "continuous", "decision", "utility", "function",
    "temporal", "data", "states", "normal", "true", "false", "infinity",
}  # fmt: skip
_MAX_ARRAY_PARENT_AXES = 32
"""At most this many parents become axes of an array, since NumPy limits the number of axes."""
_MARGIN_PIXELS = 40


def write_model(model: ss.Model) -> bytes:
    """Serialize a Bayesian network in the NET language, or raise FormatError."""
    nodes = export_nodes(model, "NET", supports_continuous=True)
    format_states = cache(_format_states)
    identifiers = assign_identifiers([node.name for node in nodes], _KEYWORDS)
    positions = compute_node_positions(nodes)
    canvas_height = max(y for _, y in positions.values()) + _MARGIN_PIXELS
    blocks = ["net\n{\n  node_size = (110 50);\n}\n"]
    for name, labels, *_ in nodes:
        x, y = positions[name]
        identifier = identifiers[name]
        quoted_name = quote_string(name)
        node_type = "node" if labels else "continuous node"
        original_name_line = f"  sepset_name = {quoted_name};\n" if identifier != name else ""
        blocks.append(
            f"{node_type} {identifier}\n{{\n{format_states(*labels)}  label = {quoted_name};\n"
            f"  position = ({x} {canvas_height - y});\n{original_name_line}}}\n"  # Hugin's y axis points up.
        )
    for node in nodes:
        scope = identifiers[node.name]
        if node.parents:
            scope += " | " + " ".join([identifiers[parent] for parent in node.parents])
        blocks.append(f"potential ( {scope} )\n{{\n  data = {_format_data(node, identifiers)};\n}}\n")
    return "".join(blocks).encode()


def _format_states(*labels: str) -> str:
    if not labels:
        return ""
    return f"  states = ( {' '.join(map(quote_string, labels))} );\n"


def _format_data(node: ExportedNode, identifiers: Mapping[str, str]) -> str:
    """Format the `data` attribute of a potential, with one level of parentheses for each discrete variable."""
    outer_sizes = [len(labels) for labels in node.parent_labels if labels]
    if node.labels:
        # Formatting an array supplies the parentheses of the innermost axes, which are almost always all axes.
        inner_shape = [*outer_sizes[-_MAX_ARRAY_PARENT_AXES:], len(node.labels)]
        outer_sizes = outer_sizes[:-_MAX_ARRAY_PARENT_AXES]
        tables = node.parameters.reshape(-1, *inner_shape) if outer_sizes else [node.parameters.reshape(inner_shape)]
        items = [format_nested_array(table, " ", ")\n    (").replace("[", "(").replace("]", ")") for table in tables]
    else:
        parents = [identifiers[parent] for parent in node.list_continuous_parents()]
        items = []
        for row in node.parameters.tolist():
            sd = row[1]
            items.append(f"normal ( {format_gaussian_mean(row, parents)}, {sd * sd!r} )")
    for size in reversed(outer_sizes):
        groups = map("\n    ".join, batched(items, size, strict=True))
        items = [f"({group})" for group in groups]
    return items[0]
