"""Estimation of Gaussian noise, and detection of salt-and-pepper noise, in one image channel."""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from sepset.utils.typing import Flags, Floats
from sepset.vision.noise_spectrum import estimate_white_noise
from sepset.vision.validation import subsample_rows

_NORMAL_MAD = 0.6745  # the median absolute deviation of a standard normal distribution
_SECOND_DIFFERENCE_GAIN = math.sqrt(6)  # the factor on the standard deviation of white noise
_MIN_PIXEL_FRACTION = 0.02  # for an estimate, or for a constant area to count as padding
_PADDING_FILTER_PIXELS = 9  # the width of the dilation around padding
_MIN_IMPULSE_SDS = 4.0  # from the local median
_MIN_IMPULSE_FRACTION = 0.002  # of the pixels
_MIN_IMPULSE_COUNT = 4  # every image has a darkest and a brightest pixel


class NoiseEstimate(NamedTuple):
    """The noise of one channel."""

    sd: float
    roughness: float
    """The standard deviation of noise and fine texture together."""
    is_noisy: Flags
    """The pixels that show the noise: those that are not missing, saturated or padding."""


def estimate_noise(values: Floats, is_observed: Flags, sd: float | None) -> NoiseEstimate:
    """Describe the noise of the observed pixels. Its standard deviation is estimated if `sd` is None."""
    is_content = is_observed & ~_detect_padding(values)
    is_noisy = is_content & (values > values.min()) & (values < values.max())
    if sd is not None:
        return NoiseEstimate(sd, sd, is_noisy)
    roughness = _estimate_roughness(values, is_observed, is_content)
    sd = estimate_white_noise(values, is_noisy)
    return NoiseEstimate(roughness if sd is None else min(sd, roughness), roughness, is_noisy)


def _estimate_roughness(values: Floats, is_observed: Flags, is_content: Flags) -> float:
    """Estimate a standard deviation from the median absolute second difference along all axes.

    Outliers and missing pixels hardly affect it.
    """
    differences = np.where(is_content, values, np.nan)
    gain = 1.0
    for axis in np.flatnonzero(np.array(values.shape) > 2).tolist():
        differences = np.diff(differences, 2, axis)
        gain *= _SECOND_DIFFERENCE_GAIN
    center_values = values[tuple(slice(1, -1) if length > 2 else slice(None) for length in values.shape)]
    if np.count_nonzero(~np.isnan(differences)) < _MIN_PIXEL_FRACTION * np.count_nonzero(is_content):
        # Nearly every neighborhood has a missing pixel, so treat the remaining pixels as one sequence.
        differences = np.diff(values[is_content], 2)
        center_values = values[is_content][1:-1]
        gain = _SECOND_DIFFERENCE_GAIN
    is_usable = ~np.isnan(differences) & (center_values > values.min()) & (center_values < values.max())
    usable_differences = differences[is_usable]
    if gain == 1 or usable_differences.size <= _MIN_PIXEL_FRACTION * np.count_nonzero(is_observed):
        return 0.0
    magnitudes = np.sort(np.abs(subsample_rows(usable_differences)))
    return float(magnitudes[magnitudes.size // 2]) / gain / _NORMAL_MAD


def _detect_padding(values: Floats) -> Flags:
    """Return the constant areas of the most frequent value, and their surroundings, which show no noise."""
    unique_values, counts = np.unique(subsample_rows(values.ravel()), return_counts=True)
    if counts.max() < _MIN_PIXEL_FRACTION * counts.sum():
        return np.zeros(values.shape, bool)
    is_constant = ndimage.minimum_filter(values == unique_values[counts.argmax()], 3)
    return ndimage.maximum_filter(is_constant, _PADDING_FILTER_PIXELS)  # type: ignore[no-any-return]


def detect_impulse_noise(values: Floats, sd: float) -> Flags:
    """Return the salt-and-pepper pixels: extreme values that differ from their neighbors, if there are many."""
    is_impulse: Flags = (values == values.min()) | (values == values.max())
    min_count = max(_MIN_IMPULSE_FRACTION * values.size, _MIN_IMPULSE_COUNT)
    if is_impulse.sum() > min_count:
        min_deviation = max(_MIN_IMPULSE_SDS * sd, np.ptp(values) / 8)
        is_impulse &= np.abs(values - ndimage.median_filter(values, 3)) > min_deviation
        # Unlike the pixels of thin strokes, impulses are isolated about as often as independent pixels would be.
        window_size = 3**values.ndim
        is_isolated = is_impulse & (ndimage.uniform_filter(is_impulse.astype(float), 3) < 1.5 / window_size)
        isolation_probability = (1 - is_impulse.mean()) ** window_size
        if is_impulse.sum() > min_count and is_isolated.sum() > isolation_probability / 2 * is_impulse.sum():
            return is_impulse
    return np.zeros(values.shape, bool)
