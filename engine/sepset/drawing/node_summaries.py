"""The summary of a posterior that a node displays. The explorer sends these summaries to its page."""

from typing import Any, NamedTuple

import numpy as np

from sepset.drawing.protocols import ContinuousPosterior, is_continuous
from sepset.drawing.text_metrics import truncate_text
from sepset.errors import TooCostly
from sepset.utils.formatting import format_percent
from sepset.utils.typing import Floats

MAX_BAR_COUNT = 24
"""A variable with more states is shown as a profile, like a continuous variable."""
MAX_MIXTURE_COMPONENTS = 1000
"""A larger mixture is subsampled before it is drawn."""
_PROFILE_BIN_COUNT = 121
_PROFILE_RADIUS_SDS = 3.5
_MAX_MODE_LABEL_EMS = 7


class PosteriorSummary(NamedTuple):
    """The displayed form of one variable's posterior. The default is blank."""

    probabilities: list[float] = []  # noqa: RUF012  # never mutated
    percentages: list[str] = []  # noqa: RUF012
    """The formatted probability of each state."""
    profile: str = ""
    """An SVG path in a box of 100 by 100."""
    caption: str = ""


def summarize_posterior(posterior: Any) -> PosteriorSummary:
    """Summarize a discrete or continuous posterior for display."""
    if is_continuous(posterior):
        return PosteriorSummary(
            profile=_format_profile_path(compute_profile(posterior)), caption=format_moments(posterior)
        )
    probabilities = posterior.values
    summary = PosteriorSummary(probabilities.round(4).tolist(), list(map(format_percent, probabilities.tolist())))
    if probabilities.size <= MAX_BAR_COUNT:
        return summary
    bin_starts = np.unique(np.arange(_PROFILE_BIN_COUNT) * probabilities.size // _PROFILE_BIN_COUNT)
    bin_maxima = np.maximum.reduceat(probabilities, bin_starts)
    mode_index = int(probabilities.argmax())
    caption = f"{truncate_text(posterior.keys()[mode_index], _MAX_MODE_LABEL_EMS)}: {summary.percentages[mode_index]}"
    return summary._replace(profile=_format_profile_path(bin_maxima.repeat(4) / bin_maxima.max()), caption=caption)


def format_moments(density: ContinuousPosterior) -> str:
    """Format the mean and the standard deviation. The mean is precise to at least the second digit of the latter."""
    if density.sd == 0:
        return f"{density.mean:.6g}"
    exponent_difference = np.log10(max(abs(density.mean), density.sd)) // 1 - np.log10(density.sd) // 1
    digit_count = int(min(exponent_difference + 3, 8))
    return f"{density.mean:.{digit_count}g} ± {density.sd:.3g}"


def compute_profile(density: ContinuousPosterior) -> Floats:
    """Return the probability of each bin around the mean, scaled to a maximum of 1, or zeros if only moments exist.

    Unlike point evaluations of the density, bin probabilities do not miss a narrow component.
    """
    bin_edges = np.linspace(-_PROFILE_RADIUS_SDS, _PROFILE_RADIUS_SDS, _PROFILE_BIN_COUNT + 1)
    if density.sd <= 1e-12 * abs(density.mean):
        return np.diff(bin_edges > 0).astype(np.float64)
    try:
        mixture = density.subsample_components(MAX_MIXTURE_COMPONENTS)
        points = density.mean + density.sd * bin_edges
        is_count = not mixture.sds.any() and not (mixture.means % 1).any()
        probabilities: Floats = np.diff(_interpolate_count_cdf(density, points) if is_count else mixture.cdf(points))
    except TooCostly:
        return np.zeros(_PROFILE_BIN_COUNT)
    return probabilities / probabilities.max()


def _interpolate_count_cdf(density: ContinuousPosterior, points: Floats) -> Floats:
    """Return the CDF with each integer's probability spread over a unit interval, so that narrow bins do not alias."""
    order = np.argsort(density.means)
    cumulative_weights = np.append(0, density.weights[order].cumsum())
    integers = np.floor(points + 0.5)
    below = cumulative_weights[density.means[order].searchsorted(integers, "left")]
    above = cumulative_weights[density.means[order].searchsorted(integers, "right")]
    cdf: Floats = below + (above - below) * (points + 0.5 - integers)
    return cdf


def _format_profile_path(heights: Floats) -> str:
    points = zip(np.linspace(0, 100, heights.size), 100 - 100 * heights, strict=True)
    return "M0 100" + "".join(f"L{x:.1f} {y:.0f}" for x, y in points) + "L100 100Z"
