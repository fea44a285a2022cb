"""The choice of the border energy in `segment`: the cost of an isolated pixel, in units of color log-likelihood.

Under independent noise each pixel's color is separate evidence, so borders need only suppress that noise. In a
photograph, misclassified colors occur in patches that grow with the resolution, so borders must cost much more.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from sepset.utils.typing import Codes, Flags, Floats
from sepset.vision.color_model import compute_color_energies
from sepset.vision.validation import subsample_rows

MAX_BORDER_ENERGY = 200.0
MIN_BORDER_ENERGY = 3.0

_FULL_SIDE_PIXELS = 150  # of an image whose correlated colors get MAX_BORDER_ENERGY
_CORRELATION_LAG_PIXELS = 3  # beyond the correlation of blurred noise
_FULL_CORRELATION = 0.5  # at that lag, as in a photograph
_ENERGY_PER_NOISE_SD = 4.0  # of a pixel's log-likelihood ratio
_MAX_NOISE_ENERGY = 20.0
_MAX_UNIFORM_FRACTION = 0.7
_MIN_MARGIN_NATS = 0.1  # per pixel: below this, colors do not distinguish the regions
_MAX_VALIDATION_SAMPLES = 1000
_BAND_PIXELS = 2
_COLLAPSED_MARGIN_FRACTION = 0.3


class BorderPrior(NamedTuple):
    """The border energy in a flat area, and the fraction of it that applies even at the strongest edge."""

    border_energy: float
    uniform_fraction: float = 0.0


def compute_margins(samples: list[Floats], min_variance: float) -> Floats:
    """Return each label's mean log-likelihood ratio against the most similar label, on held-out `samples`."""
    samples = [subsample_rows(colors, _MAX_VALIDATION_SAMPLES) for colors in samples]
    validation_samples = [colors[1::2] if len(colors) > 1 else colors for colors in samples]
    energies = compute_color_energies(
        np.concatenate(validation_samples), [colors[::2] for colors in samples], min_variance
    )
    energies_by_label = np.split(energies, np.cumsum([len(colors) for colors in validation_samples[:-1]]))
    mean_energies = np.array([label_energies.mean(axis=0) for label_energies in energies_by_label])
    margins = mean_energies - mean_energies.diagonal()[:, None]
    np.fill_diagonal(margins, np.inf)
    return np.asarray(margins.min(axis=1))


def choose_prior(colors: Floats, scribble_codes: Codes, margins: Floats) -> BorderPrior:
    """Return the prior for the image's size, and for the noise within the scribbles."""
    margin = float(margins.mean())
    if margin < _MIN_MARGIN_NATS:
        return BorderPrior(MAX_BORDER_ENERGY)
    noise_energy = min(_ENERGY_PER_NOISE_SD * math.sqrt(2 * margin), _MAX_NOISE_ENERGY)
    patch_energy = MAX_BORDER_ENERGY * min(scribble_codes.size ** (1 / scribble_codes.ndim) / _FULL_SIDE_PIXELS, 1)
    patch_weight = min(_compute_correlation(colors, scribble_codes) / _FULL_CORRELATION, 1) ** 2
    border_energy = noise_energy + patch_weight * max(patch_energy - noise_energy, 0)
    # Under strong independent noise, most of the contrast between neighbors is noise too, so edges get a minimum cost.
    # That cost stays in proportion to the noise, since a larger one would erase thin parts despite their edges.
    uniform_cost = 0.0
    if noise_energy < _MAX_NOISE_ENERGY:
        uniform_cost = _MAX_UNIFORM_FRACTION * (1 - patch_weight) * noise_energy
    return BorderPrior(max(border_energy, MIN_BORDER_ENERGY), uniform_cost / border_energy)


def _compute_correlation(colors: Floats, scribble_codes: Codes) -> float:
    """Return the correlation of nearby colors within scribbles, at least 0. It is 1 if they show no variation."""
    is_seed = scribble_codes >= 0
    channel_sums = [np.bincount(scribble_codes[is_seed], channel) for channel in colors[is_seed].T]
    means = np.transpose(channel_sums / np.bincount(scribble_codes[is_seed]))
    product_sum = 0.0
    square_sum = 0.0
    for axis in range(scribble_codes.ndim):
        first_slice = (slice(None),) * axis + (slice(None, -_CORRELATION_LAG_PIXELS),)
        second_slice = (slice(None),) * axis + (slice(_CORRELATION_LAG_PIXELS, None),)
        is_pair = (scribble_codes[first_slice] == scribble_codes[second_slice]) & is_seed[first_slice]
        pair_means = means[scribble_codes[first_slice][is_pair]]
        first_deviations = colors[first_slice][is_pair] - pair_means
        second_deviations = colors[second_slice][is_pair] - pair_means
        product_sum += float(np.sum(first_deviations * second_deviations))
        square_sum += float(np.sum(first_deviations**2 + second_deviations**2)) / 2
    return max(product_sum / square_sum, 0.0) if square_sum > 0 else 1.0


def has_collapsed(labels: Codes, scribble_codes: Codes, energies: Floats, margins: Floats) -> bool:
    """Return whether a region has shrunk so far that the pixels around it still have its colors."""
    if margins.mean() < _MIN_MARGIN_NATS:
        return False
    for label in np.flatnonzero(margins >= _MIN_MARGIN_NATS).tolist():
        is_inside: Flags = labels == label
        band_mask = ndimage.maximum_filter(is_inside, 2 * _BAND_PIXELS + 1) & ~is_inside & (scribble_codes < 0)
        if band_mask.any():
            band_margin = np.mean(energies[band_mask, labels[band_mask]] - energies[band_mask, label])
            if band_margin > _COLLAPSED_MARGIN_FRACTION * margins[label]:
                return True
    return False
