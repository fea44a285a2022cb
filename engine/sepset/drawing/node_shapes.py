"""The size and the SVG content of a node: its name alone, a bar for each state, or a density profile."""

import math

from sepset.drawing import svg_elements
from sepset.drawing.diagram import DiagramNode
from sepset.drawing.geometry import Box
from sepset.drawing.node_summaries import MAX_BAR_COUNT, PosteriorSummary
from sepset.drawing.svg_elements import format_point, render_element, render_rectangle, render_text, render_tooltip
from sepset.drawing.text_metrics import estimate_text_width, truncate_text
from sepset.utils.formatting import escape_control_characters

LABEL_FONT_PIXELS = 13
_NAME_FONT_PIXELS = 14
_MAX_LABEL_EMS = 14
_MIN_LABEL_WIDTH_PIXELS = 30
_NAME_NODE_HEIGHT_PIXELS = 36  # of a node that shows only its name
_FACTOR_SIDE_PIXELS = 12
_HEADER_HEIGHT_PIXELS = 24
_ROW_HEIGHT_PIXELS = 17
_BAR_HEIGHT_PIXELS = 16
_ROW_BASELINE_PIXELS = 12.5
_PADDING_PIXELS = 5
_TEXT_INSET_PIXELS = 4  # a bar is drawn behind its label and its percentage
_PERCENTAGE_WIDTH_PIXELS = 52
_PROFILE_SIZE_PIXELS = 144 + 34j


class NodeRenderer:
    """Renders one node around the origin. With a summary, its size fits any other summary of the same variable."""

    def __init__(self, node: DiagramNode, summary: PosteriorSummary | None) -> None:
        self._node = node
        self._summary = summary
        self._name = truncate_text(node.name)
        self._has_bars = summary is not None and 0 < len(node.labels) <= MAX_BAR_COUNT
        self._labels = [truncate_text(label, _MAX_LABEL_EMS) for label in node.labels] if self._has_bars else []
        self.shape = self._compute_shape()

    def render_node(self, observed_fraction: float, is_on_path: bool) -> str:
        """Return the node's markup. `observed_fraction` is the fraction of its variables that are observed."""
        if self._node.node_type == "factor":
            tooltip = render_tooltip(self._name)
            return render_rectangle(self.shape, tooltip, fill=svg_elements.TEXT_COLOR, class_="outline")
        if observed_fraction == 1:
            fill_color = svg_elements.OBSERVED_COLOR
        elif observed_fraction:
            fill_color = svg_elements.PARTLY_OBSERVED_COLOR
        else:
            fill_color = svg_elements.BACKGROUND_COLOR
        outline = render_rectangle(
            self.shape,
            fill=fill_color,
            stroke=svg_elements.HIGHLIGHT_COLOR if is_on_path else svg_elements.MUTED_COLOR,
            stroke_width=2.5 if is_on_path else 1.2,
            stroke_dasharray="4 3" if self._node.node_type == "member" else None,
            class_="outline",
        )
        baseline = 5 if self._summary is None else self.shape.top_left.imag + 17.5
        name_text = render_text(
            self._name,
            1j * baseline,
            font_size=_NAME_FONT_PIXELS,
            font_weight="bold",
            text_anchor="middle",
            class_="name",
        )
        markup = _render_truncation_tooltip(self._node.name, self._name) + outline + name_text
        if self._summary is None:
            return markup
        bar_color = svg_elements.OBSERVED_BAR_COLOR if observed_fraction else svg_elements.BAR_COLOR
        if self._has_bars:
            return markup + self._render_bars(self._summary, bar_color)
        return markup + self._render_profile(self._summary, bar_color)

    def _compute_shape(self) -> Box:
        if self._node.node_type == "factor":
            return Box(0, _FACTOR_SIDE_PIXELS * (1 + 1j))
        name_width = estimate_text_width(self._name, _NAME_FONT_PIXELS, is_bold=True)
        if self._summary is None:
            width = max(math.ceil(name_width) + 20, _NAME_NODE_HEIGHT_PIXELS)
            return Box(0, complex(width, _NAME_NODE_HEIGHT_PIXELS), corner_radius=_NAME_NODE_HEIGHT_PIXELS / 2)
        if self._has_bars:
            label_width = max(estimate_text_width(label, LABEL_FONT_PIXELS) for label in self._labels)
            row_width = max(label_width, _MIN_LABEL_WIDTH_PIXELS) + _PERCENTAGE_WIDTH_PIXELS + 2 * _TEXT_INSET_PIXELS
            content_size = complex(row_width, _ROW_HEIGHT_PIXELS * len(self._labels))
        else:
            content_size = _PROFILE_SIZE_PIXELS + 1j * _ROW_HEIGHT_PIXELS
        width = math.ceil(max(content_size.real, name_width)) + 2 * _PADDING_PIXELS
        return Box(0, complex(width, _HEADER_HEIGHT_PIXELS + content_size.imag + 4), corner_radius=7)

    def _render_bars(self, summary: PosteriorSummary, color: str) -> str:
        left = self.shape.top_left.real + _PADDING_PIXELS
        right = self.shape.bottom_right.real - _PADDING_PIXELS
        rows = []
        for state, label in enumerate(self._labels):
            top = self.shape.top_left.imag + _HEADER_HEIGHT_PIXELS + _ROW_HEIGHT_PIXELS * state
            baseline = top + _ROW_BASELINE_PIXELS
            probability = summary.probabilities[state] if summary.probabilities else 0
            percentage = summary.percentages[state] if summary.probabilities else ""
            track_box = Box.from_corner(complex(left, top), complex(right - left, _BAR_HEIGHT_PIXELS))
            bar_box = Box.from_corner(complex(left, top), complex((right - left) * probability, _BAR_HEIGHT_PIXELS))
            children = (
                _render_truncation_tooltip(self._node.labels[state], label),
                render_rectangle(track_box, fill=svg_elements.TRACK_COLOR, class_="track"),
                render_rectangle(bar_box, fill=color, class_="bar"),
                render_text(label, complex(left + _TEXT_INSET_PIXELS, baseline), class_="label"),
                render_text(
                    percentage, complex(right - _TEXT_INSET_PIXELS, baseline), text_anchor="end", class_="figure"
                ),
            )
            rows.append(render_element("g", *children, class_="state", data_state=state))
        return "".join(rows)

    def _render_profile(self, summary: PosteriorSummary, color: str) -> str:
        size = _PROFILE_SIZE_PIXELS
        top_left = complex(-size.real / 2, self.shape.top_left.imag + _HEADER_HEIGHT_PIXELS)
        track = render_rectangle(Box.from_corner(top_left, size), fill=svg_elements.TRACK_COLOR, class_="track")
        profile = render_element(
            "path",
            d=summary.profile,
            transform=f"translate({format_point(top_left)}) scale({size.real / 100} {size.imag / 100})",
            fill=color,
            class_="profile",
            stroke=svg_elements.ACCENT_COLOR,
            vector_effect="non-scaling-stroke",
        )
        caption_position = 1j * (self.shape.bottom_right.imag - 6)
        return track + profile + render_text(summary.caption, caption_position, text_anchor="middle", class_="caption")


def _render_truncation_tooltip(value: object, displayed_text: str) -> str:
    """Return a tooltip with the full text of `value`, or an empty string if it was not truncated."""
    full_text = escape_control_characters(value)
    return "" if displayed_text == full_text else render_tooltip(full_text)
