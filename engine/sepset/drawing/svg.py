"""Rendering of a diagram as one SVG document."""

from collections.abc import Sequence
from itertools import pairwise

from sepset.drawing import svg_elements
from sepset.drawing.diagram import Diagram
from sepset.drawing.geometry import Box, Curve, build_line_segment, get_sizes
from sepset.drawing.layout import compute_layout
from sepset.drawing.node_shapes import LABEL_FONT_PIXELS, NodeRenderer
from sepset.drawing.svg_elements import format_point, render_element, render_rectangle, render_text
from sepset.drawing.text_metrics import FONT_FAMILY, estimate_text_width, truncate_text

_MARGIN_PIXELS = 12
_ARROWHEAD_PIXELS = 8 + 3.4j  # the length, and half of the width


def render_svg(
    diagram: Diagram,
    renderers: Sequence[NodeRenderer],
    observed_fractions: Sequence[float],
    path: Sequence[int] = (),
    note: str = "",
) -> str:
    """Lay out and render `diagram`, with the nodes of `path` highlighted and `note` at the bottom.

    `renderers` and `observed_fractions` have an entry for each node.
    """
    shapes = [renderer.shape for renderer in renderers]
    captions = {name: f"{truncate_text(name)} < {size:,}" for name, size in diagram.plates.items()}
    caption_widths = {name: estimate_text_width(caption, LABEL_FONT_PIXELS) for name, caption in captions.items()}
    layout = compute_layout(diagram, shapes, caption_widths)
    bounds = layout.compute_bounds(get_sizes(shapes)).add_margin(_MARGIN_PIXELS)
    layout = layout.shift_coordinates(-bounds.top_left)
    size = bounds.size
    note_element = ""
    if note:
        note_width = estimate_text_width(note, LABEL_FONT_PIXELS) + 2 * _MARGIN_PIXELS
        size = complex(max(size.real, note_width), size.imag + 2 * LABEL_FONT_PIXELS)
        note_position = complex(_MARGIN_PIXELS, size.imag - _MARGIN_PIXELS)
        note_element = render_text(note, note_position, fill=svg_elements.MUTED_COLOR, class_="note")

    node_elements = []
    nodes = zip(renderers, layout.centers.tolist(), observed_fractions, strict=True)
    for index, (renderer, center, observed_fraction) in enumerate(nodes):
        content = renderer.render_node(observed_fraction, index in path)
        transform = f"translate({format_point(center)})"
        node_elements.append(render_element("g", content, transform=transform, class_="node", data_node=index))
    return render_element(
        "svg",
        render_rectangle(Box(size / 2, size, 6), fill=svg_elements.BACKGROUND_COLOR, class_="paper"),
        *(_render_plate(captions[name], box) for name, box in layout.plates),
        render_element("g", *_render_edges(diagram, layout.curves, path), class_="edges"),
        render_element("g", *node_elements, fill=svg_elements.TEXT_COLOR, class_="nodes"),
        note_element,
        xmlns="http://www.w3.org/2000/svg",
        width=size.real,
        height=size.imag,
        viewBox=f"0 0 {format_point(size)}",
        font_family=FONT_FAMILY,
        font_size=LABEL_FONT_PIXELS,
    )


def _render_plate(caption: str, box: Box) -> str:
    border = render_rectangle(
        box._replace(corner_radius=8),
        fill=svg_elements.ACCENT_COLOR,
        fill_opacity="0.05",
        stroke=svg_elements.EDGE_COLOR,
    )
    caption_text = render_text(caption, box.bottom_right - 7 - 7j, text_anchor="end", fill=svg_elements.MUTED_COLOR)
    return render_element("g", border, caption_text, class_="plate")


def _render_edges(diagram: Diagram, curves: Sequence[Curve], path: Sequence[int]) -> list[str]:
    """Render all edges, with those of `path` last so that they are drawn on top."""
    edges = diagram.edges.tolist()
    path_edges = set(map(frozenset, pairwise(path)))
    is_on_path = [frozenset(endpoints) in path_edges for endpoints in edges]
    order = sorted(range(len(edges)), key=is_on_path.__getitem__)
    return [_render_edge(edges[i], curves[i], i < len(diagram.directed_edges), is_on_path[i]) for i in order]


def _render_edge(endpoints: Sequence[int], curve: Curve, is_directed: bool, is_on_path: bool) -> str:
    color = svg_elements.HIGHLIGHT_COLOR if is_on_path else svg_elements.EDGE_COLOR
    arrowhead = ""
    if is_directed:
        arrowhead_tip = curve[-1]
        segment_start = curve[-4]
        segment_length = abs(segment_start - arrowhead_tip)
        backward_direction = (segment_start - arrowhead_tip) / segment_length
        scale = 1.3 if is_on_path else 1
        corners = [
            arrowhead_tip + backward_direction * offset * scale
            for offset in (_ARROWHEAD_PIXELS, _ARROWHEAD_PIXELS.conjugate())
        ]
        arrowhead = render_element("polygon", points=" ".join(map(format_point, (arrowhead_tip, *corners))), fill=color)
        line_end = arrowhead_tip + backward_direction * min(_ARROWHEAD_PIXELS.real - 1, segment_length)
        curve = [*curve[:-3], *build_line_segment(segment_start, line_end)]
    stroke_width = 3 if is_on_path else 1.3
    path_element = render_element("path", d=_format_curve(curve), fill="none", stroke=color, stroke_width=stroke_width)
    return render_element("g", path_element, arrowhead, class_="edge", data_ends=f"{endpoints[0]} {endpoints[1]}")


def _format_curve(curve: Curve) -> str:
    """Return the SVG path data of `curve`."""
    commands = [f"M{format_point(curve[0])}"]
    for start in range(1, len(curve), 3):
        segment = curve[start : start + 3]
        if segment[1] == segment[2]:
            commands.append(f"L{format_point(segment[2])}")
        else:
            commands.append("C" + " ".join(map(format_point, segment)))
    return "".join(commands)
