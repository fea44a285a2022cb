"""The matplotlib plot of each result type, built from NumPy arrays. `caption` becomes the title of an estimate."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from sepset.drawing.axes import (
    MAX_TICK_LABELS,
    annotate_row,
    format_plot_text,
    open_axes,
    set_integer_ticks,
    set_row_labels,
    set_tick_labels,
    show_image,
    show_label_image,
)
from sepset.drawing.node_summaries import MAX_MIXTURE_COMPONENTS, compute_profile, format_moments
from sepset.drawing.protocols import ContinuousPosterior, DiscretePosterior, is_continuous
from sepset.drawing.svg_elements import ACCENT_COLOR, BAR_COLOR
from sepset.utils.formatting import format_percent
from sepset.utils.typing import Codes, Floats, Label, Labels, Name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_STACKED_STATES = 10  # more states are shown as a heat map
_MAX_STACKED_BINS = 2000  # each is then narrower than a pixel
_MAX_RANKING_LABELS = 50  # of one assignment; more would be truncated anyway
_MAX_RESOLVED_COMPONENTS = 50
_MIN_RELATIVE_WEIGHT = 1e-4  # of the heaviest component
_CONFIDENCE_SDS = 1.96  # for 95% intervals


def plot_distribution(
    posterior: DiscretePosterior, states: Mapping[Name, Labels], caption: str, ax: Axes | None
) -> Axes:
    """Plot a distribution over the variables of `states` as bars, or over two variables as a heat map."""
    names = list(map(format_plot_text, states))
    labels = list(states.values())
    entry_count = posterior.values.size
    if len(names) == 2:
        with open_axes(ax, caption) as ax:
            show_image(ax, posterior.values, "probability", vmin=0, cmap="Blues", aspect="auto")
            for axis, name, axis_labels in zip((ax.yaxis, ax.xaxis), names, labels, strict=True):
                axis.set_label_text(name)
                set_tick_labels(axis, axis_labels)
    elif len(names) == 1 and entry_count > 3 * MAX_TICK_LABELS:
        with open_axes(ax, caption) as ax:
            ax.stairs(posterior.values, np.arange(entry_count + 1) - 0.5, fill=True, color=BAR_COLOR)
            ax.set(xlabel=names[0], ylabel="probability")
            set_tick_labels(ax.xaxis, labels[0])
    else:
        with open_axes(ax, caption, entry_count) as ax:
            _draw_bars(ax, 0, posterior)
            keys = posterior.keys()
            assignments = keys if len(names) > 1 else [[label] for label in keys]
            set_row_labels(ax, [", ".join(map(format_plot_text, assignment)) for assignment in assignments])
            ax.set(ylabel=", ".join(names), xlabel="probability", xlim=(0, 1))
    return ax


def plot_grid_marginals(probabilities: Floats, caption: str, ax: Axes | None) -> Axes:
    """Plot marginals of shape (*grid_shape, state_count) as an image."""
    with open_axes(ax, caption) as ax:
        _show_probability_image(ax, probabilities, tuple(range(probabilities.shape[-1])))
    return ax


def plot_marginals(posteriors: Iterable[tuple[Name, Any]], row_count: int, caption: str, ax: Axes | None) -> Axes:
    """Plot a bar for each state of a discrete variable, and a density profile for each continuous variable."""
    has_bars = False
    with open_axes(ax, caption, row_count) as ax:
        row_labels: list[str] = []
        for name, posterior in posteriors:
            if row_labels:
                ax.axhline(len(row_labels) - 0.5, color="0.85", linewidth=0.8)
            if is_continuous(posterior):
                _draw_profile(ax, len(row_labels), posterior)
                row_labels.append(format_plot_text(name))
            else:
                has_bars = True
                _draw_bars(ax, len(row_labels), posterior)
                row_labels += [f"{format_plot_text(name)} = {format_plot_text(label)}" for label in posterior]
        set_row_labels(ax, row_labels)
        ax.set(xlim=(0, 1), xlabel="probability")
        ax.xaxis.set_visible(has_bars)
    return ax


def plot_plate_marginals(
    values: Floats, states: Labels, name: Name, axes: Sequence[str], caption: str, ax: Axes | None
) -> Axes:
    """Plot the marginals of a plate's variable.

    `values` has the plates' `axes`, and then an axis for `states`, or for the mean and the sd if `states` is empty.
    """
    with open_axes(ax, caption) as ax:
        if len(axes) > 1 and states:
            _show_probability_image(ax, values, states)
        elif len(axes) > 1:
            show_image(ax, values[..., 0], "mean")
        elif len(states) > _MAX_STACKED_STATES:
            show_image(ax, values.T, "probability", vmin=0, cmap="Blues", aspect="auto")
            set_tick_labels(ax.yaxis, states)
        elif states:
            _draw_stacked_probabilities(ax, values, states)
        else:
            means, sds = values.T
            ax.plot(means, color=ACCENT_COLOR, label="mean")
            ax.fill_between(range(len(means)), means - 2 * sds, means + 2 * sds, color=BAR_COLOR, label="± 2 sd")
            ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
        ax.set(xlabel=axes[-1], ylabel=axes[-2] if len(axes) > 1 else format_plot_text(name))
        if len(axes) > 1:
            ax.set_aspect("auto")
        set_integer_ticks(ax.xaxis)
    return ax


def plot_grid_assignment(codes: Codes, labels: Labels, caption: str, ax: Axes | None) -> Axes:
    """Plot the state codes of a grid as an image."""
    with open_axes(ax, caption) as ax:
        show_label_image(ax, codes, labels, "label")
    return ax


def plot_assignment(assignment: Mapping[Name, Label], codes: Codes, caption: str, ax: Axes | None) -> Axes:
    """Plot each variable's state code, with its label beside it."""
    with open_axes(ax, caption, len(assignment)) as ax:
        ax.plot(codes, range(len(assignment)), "o", color=ACCENT_COLOR)
        for row, label in enumerate(assignment.values()):
            annotate_row(ax, row, format_plot_text(label))
        set_row_labels(ax, list(map(format_plot_text, assignment)))
        ax.set_xlabel("position of the state")
        set_integer_ticks(ax.xaxis)
    return ax


def plot_ranking(
    assignments: Sequence[Mapping[Name, Label]], log_scores: Sequence[float], caption: str, ax: Axes | None
) -> Axes:
    """Plot the log score of each assignment."""
    with open_axes(ax, caption, len(assignments)) as ax:
        ax.plot(log_scores, range(len(assignments)), "o", color=ACCENT_COLOR)
        texts = [", ".join(map(str, islice(assignment.values(), _MAX_RANKING_LABELS))) for assignment in assignments]
        set_row_labels(ax, list(map(format_plot_text, texts)))
        ax.set_xlabel("log score")
    return ax


def plot_traces(traces: Mapping[str, Codes], caption: str, ax: Axes | None) -> Axes:
    """Plot a band for each variable, with a row of pixels for each chain."""
    with open_axes(ax, caption, len(traces)) as ax:
        codes = np.concatenate(list(traces.values()))
        extent = (0, codes.shape[1], len(traces) - 0.5, -0.5)
        show_label_image(
            ax, codes, tuple(range(codes.max() + 1)), "position of the state", aspect="auto", extent=extent
        )
        ax.hlines(np.arange(1, len(traces)) - 0.5, 0, codes.shape[1], color="white")
        set_row_labels(ax, list(map(format_plot_text, traces)))
        ax.set_xlabel("draw")
    return ax


def plot_density(posterior: ContinuousPosterior, variable: Name, caption: str, ax: Axes | None) -> Axes:
    """Plot the density of a Gaussian mixture, with a vertical line for each point mass.

    It is evaluated around each of the heaviest components, so that a narrow one is not missed.
    """
    mixture = posterior.subsample_components(MAX_MIXTURE_COMPONENTS)
    indices = np.argsort(-mixture.weights)[:_MAX_RESOLVED_COMPONENTS]
    indices = indices[mixture.weights[indices] > _MIN_RELATIVE_WEIGHT * mixture.weights.max()]
    means = mixture.means[indices]
    sds = mixture.sds[indices]
    centers = np.append(means[sds > 0], mixture.mean)
    scales = np.append(sds[sds > 0], mixture.sd)
    points = np.setdiff1d(np.linspace(-4, 4, 121)[:, None] * scales + centers, mixture.means[mixture.sds == 0])
    with open_axes(ax, caption) as ax:
        ax.fill_between(points, mixture.pdf(points) if points.size else [], facecolor=BAR_COLOR, edgecolor=ACCENT_COLOR)
        for location in np.unique(means[sds == 0]):
            ax.axvline(location, color=ACCENT_COLOR)
            probability = mixture.weights[(mixture.means == location) & (mixture.sds == 0)].sum()
            ax.text(location, 0.95, f" {format_percent(probability)}", transform=ax.get_xaxis_transform())
        ax.set(xlabel=format_plot_text(variable), ylabel="density", ylim=(0, None))
    return ax


def plot_histogram(bin_edges: Floats, probabilities: Floats, variable: Name, caption: str, ax: Axes | None) -> Axes:
    """Plot the probability of each bin, divided by its width."""
    with open_axes(ax, caption) as ax:
        ax.stairs(probabilities / np.diff(bin_edges), bin_edges, fill=True, facecolor=BAR_COLOR, edgecolor=ACCENT_COLOR)
        ax.set(xlabel=format_plot_text(variable), ylabel="density", ylim=(0, None))
    return ax


def plot_joint_density(
    variables: Sequence[Name],
    mean: Floats,
    sd: Floats,
    covariance: Floats,
    pdf: Callable[[Floats], Any],
    caption: str,
    ax: Axes | None,
) -> Axes:
    """Plot the contours of `pdf` for two variables that have a density, and otherwise the correlations."""
    with np.errstate(all="ignore"):
        correlations = covariance / np.outer(sd, sd)
    with open_axes(ax, caption) as ax:
        if len(variables) == 2 and abs(correlations[0, 1]) < 1 - 1e-9:
            x, y = (mean + np.linspace(-3.5, 3.5, 150)[:, None] * sd).T
            contours = ax.contourf(x, y, pdf(np.stack(np.meshgrid(x, y), axis=-1)), cmap="Blues")
            ax.figure.colorbar(contours, ax=ax, label="density")
            ax.set(xlabel=format_plot_text(variables[0]), ylabel=format_plot_text(variables[1]))
        else:
            show_image(ax, correlations, "correlation", vmin=-1, vmax=1, cmap="RdBu")
            for axis in (ax.xaxis, ax.yaxis):
                set_tick_labels(axis, tuple(variables))
    return ax


def _draw_bars(ax: Axes, first_row: int, posterior: DiscretePosterior) -> None:
    probabilities = posterior.values.ravel()
    stderr = posterior.info.stderr
    half_widths = None if stderr is None else _CONFIDENCE_SDS * np.ravel(stderr)
    ax.barh(first_row + np.arange(probabilities.size), probabilities, color=BAR_COLOR, xerr=half_widths)
    for row, probability in enumerate(probabilities.tolist(), first_row):
        annotate_row(ax, row, format_percent(probability))


def _draw_profile(ax: Axes, row: int, posterior: ContinuousPosterior) -> None:
    heights = compute_profile(posterior)
    ax.fill_between(
        np.linspace(0, 1, heights.size),
        row + 0.4,
        row + 0.4 - 0.8 * heights,
        facecolor=BAR_COLOR,
        edgecolor=ACCENT_COLOR,
    )
    annotate_row(ax, row, format_moments(posterior))


def _draw_stacked_probabilities(ax: Axes, probabilities: Floats, labels: Labels) -> None:
    """Draw a stacked area chart along a plate. A long plate is averaged in bins."""
    bin_edges = np.unique(np.linspace(0, len(probabilities), _MAX_STACKED_BINS + 1).astype(np.int64))
    means = np.add.reduceat(probabilities, bin_edges[:-1]) / np.diff(bin_edges)[:, None]
    bands = ax.stackplot(bin_edges - 0.5, np.vstack([means, means[-1]]).T, step="post", linewidth=0)
    ax.legend(bands, [f" {format_plot_text(label)}" for label in labels], loc="upper left", bbox_to_anchor=(1, 1))
    ax.set(xlim=(-0.5, len(probabilities) - 0.5), ylim=(0, 1))


def _show_probability_image(ax: Axes, probabilities: Floats, labels: Labels) -> None:
    """Show the probability of the second of two labels, or otherwise the most probable label."""
    if len(labels) == 2:
        show_image(
            ax, probabilities[..., 1], f"probability of {format_plot_text(labels[1])}", vmin=0, vmax=1, cmap="gray"
        )
    else:
        show_label_image(ax, probabilities.argmax(axis=-1), labels, "most probable label")
