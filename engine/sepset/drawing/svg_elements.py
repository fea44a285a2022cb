"""SVG elements and their colors. Styles are attributes and no element has an id, so drawings can share a page."""

from functools import cache
from html import escape

from sepset.drawing.geometry import Box

TEXT_COLOR = "#1c2530"
MUTED_COLOR = "#566270"
EDGE_COLOR = "#8793a1"
BACKGROUND_COLOR = "#ffffff"
OBSERVED_COLOR = "#c9d1db"
PARTLY_OBSERVED_COLOR = "#e9edf2"
TRACK_COLOR = "#eef2f6"  # behind a bar or a profile
BAR_COLOR = "#a3c8f7"
OBSERVED_BAR_COLOR = "#93a0b0"
ACCENT_COLOR = "#2f6fc7"
HIGHLIGHT_COLOR = "#e2620c"


def render_element(tag: str, *children: str, **attributes: object) -> str:
    """Return an element whose `children` are markup.

    Underscores in attribute names become hyphens, and attributes whose value is None are omitted.
    """
    attribute_text = "".join(
        [f' {_format_name(name)}="{_format_value(value)}"' for name, value in attributes.items() if value is not None]
    )
    if not children:
        return f"<{tag}{attribute_text}/>"
    return f"<{tag}{attribute_text}>{''.join(children)}</{tag}>"


@cache
def _format_name(name: str) -> str:
    return name.rstrip("_").replace("_", "-")


def _format_value(value: object) -> str:
    return f"{value:z.1f}".removesuffix(".0") if isinstance(value, float) else escape(str(value))


def render_text(content: str, position: complex, **attributes: object) -> str:
    """Return a `text` element with `content` escaped."""
    return render_element("text", escape(content), x=position.real, y=position.imag, **attributes)


def render_tooltip(content: str) -> str:
    """Return a `title` element with `content` escaped."""
    return render_element("title", escape(content))


def render_rectangle(box: Box, *children: str, **attributes: object) -> str:
    """Return a `rect` element for `box`."""
    top_left = box.top_left
    return render_element(
        "rect",
        *children,
        x=top_left.real,
        y=top_left.imag,
        width=box.size.real,
        height=box.size.imag,
        rx=box.corner_radius or None,
        **attributes,
    )


def format_point(point: complex) -> str:
    """Format both coordinates with at most one decimal."""
    return f"{point.real:z.1f} {point.imag:z.1f}".replace(".0", "")
