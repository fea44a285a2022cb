"""Operations on matplotlib axes that all plots share: creating them, labeling their ticks, and showing images."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from sepset.drawing.text_metrics import truncate_text
from sepset.errors import TooCostly, Unsupported
from sepset.utils.typing import Labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_TICK_LABELS = 20
_MAX_ROWS = 200
_FIGURE_WIDTH_INCHES = 6.4
_MARGIN_INCHES = 1.2
_ROW_HEIGHT_INCHES = 0.24
_MAX_HORIZONTAL_CHARACTERS = 50  # of all x tick labels together; above this they are rotated
_MAX_COLORED_LABELS = 64  # more labels are shown as gray levels


@contextmanager
def open_axes(ax: Axes | None, caption: str, row_count: int | None = None) -> Iterator[Axes]:
    """Yield `ax`, or new axes that are tall enough for `row_count` rows, and then set `caption` as the title."""
    if row_count is not None and row_count > _MAX_ROWS:
        raise TooCostly(f"The plot would have {row_count:,} rows, and the limit is {_MAX_ROWS}. Query fewer variables.")
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError:
            raise Unsupported("plot needs matplotlib, which Sepset's extra `plot` installs.") from None
        figsize = None if row_count is None else (_FIGURE_WIDTH_INCHES, _MARGIN_INCHES + _ROW_HEIGHT_INCHES * row_count)
        _, ax = pyplot.subplots(figsize=figsize, layout="compressed")
    yield ax
    if caption:
        ax.set_title(caption, fontsize="small", wrap=True)


def format_plot_text(value: object) -> str:
    """Truncate `value`, and escape its dollar signs, which matplotlib would parse as math delimiters."""
    return truncate_text(value).replace("$", r"\$")


def set_row_labels(ax: Axes, row_labels: Sequence[str]) -> None:
    """Label the rows of `ax` from top to bottom."""
    ax.set_yticks(range(len(row_labels)), row_labels)
    ax.set_ylim(len(row_labels) - 0.5, -0.5)


def set_tick_labels(axis: Any, labels: Labels) -> None:
    """Show at most `MAX_TICK_LABELS` evenly spaced `labels` on `axis`."""
    indices = range(0, len(labels), (len(labels) - 1) // MAX_TICK_LABELS + 1)
    texts = [format_plot_text(labels[index]) for index in indices]
    needs_rotation = axis.axis_name == "x" and sum(map(len, texts)) > _MAX_HORIZONTAL_CHARACTERS
    axis.set_ticks(indices, texts, rotation=90 if needs_rotation else 0)


def set_integer_ticks(*axes: Any) -> None:
    """Restrict the ticks of each axis to integers."""
    from matplotlib.ticker import MaxNLocator, ScalarFormatter

    for axis in axes:
        axis.set(major_locator=MaxNLocator("auto", integer=True, min_n_ticks=1), major_formatter=ScalarFormatter())


def annotate_row(ax: Axes, row: int, text: str) -> None:
    """Write `text` to the right of the axes, at the height of `row`."""
    ax.text(1.01, row, text, va="center", transform=ax.get_yaxis_transform())


def show_label_image(ax: Axes, codes: Any, labels: Labels, title: str, **style: Any) -> None:
    """Show an image of state codes, with `labels` on its color bar."""
    from matplotlib import colormaps

    colormap = colormaps["viridis" if 2 < len(labels) <= _MAX_COLORED_LABELS else "gray"].resampled(len(labels))
    color_bar = show_image(
        ax, codes, title, vmin=-0.5, vmax=len(labels) - 0.5, cmap=colormap, interpolation="nearest", **style
    )
    set_tick_labels(color_bar.ax.yaxis, labels)


def show_image(ax: Axes, values: Any, title: str, **style: Any) -> Any:
    """Show an image, or the middle slice of a volume, and return its color bar."""
    while values.ndim > 2:
        slice_index = len(values) // 2
        values = values[slice_index]
        title = f"{title}, in slice {slice_index}"
    set_integer_ticks(ax.xaxis, ax.yaxis)
    return ax.figure.colorbar(ax.imshow(values, **style), ax=ax, label=title)
