"""Denoising of one image channel with Gaussian noise, under a total-variation prior."""

import math
from typing import Any

import numpy as np
from scipy import ndimage

from sepset.models.pairwise import PairwiseMRF
from sepset.utils.typing import Flags, Floats
from sepset.vision.noise_estimation import detect_impulse_noise, estimate_noise
from sepset.vision.risk_estimation import DEFAULT_WEIGHT, choose_weight
from sepset.vision.total_variation import compute_optimal_shifts
from sepset.vision.validation import (
    QUANTIZATION_LEVELS,
    build_default_grid,
    check_model_memory,
    compute_direction_weights,
    compute_robust_range,
    fill_from_nearest,
    normalize_range,
)

_MIN_GAIN = 0.05  # of an estimated noise variance: below this, the estimate may be of texture instead of noise
_LABELS_PER_SD = 8
_MIN_QUANTIZED_SD = 2 / QUANTIZATION_LEVELS  # of the range: below this, quantization would distort the noise
_MIN_NOISE_SD = 1e-6  # of the range: below this, the image is treated as noiseless
_NOISELESS_SD = 8 / QUANTIZATION_LEVELS  # of the range: the scale for inpainting a noiseless image
_MAX_OUTLIER_SDS = 1e6  # a pixel that is farther outside the range is left unchanged
_MISSING_PIXEL_PRECISION = 0.1  # of a missing pixel's interpolated value, without which holes are filled flat
_INTERPOLATION_SD_PIXELS = 1.5


class ChannelDenoiser:
    """The total-variation problem of one channel, in units of its noise standard deviation."""

    def __init__(self, values: Any, is_observed: Flags, noise: float | None, smoothness: float) -> None:
        minimum, span = compute_robust_range(values[is_observed])
        specified_sd = None if noise is None else noise / span
        intensities = normalize_range(values, minimum, span)
        sd, roughness, is_noisy = estimate_noise(intensities, is_observed, specified_sd)
        if sd < _MIN_QUANTIZED_SD:
            intensities = (values.astype(np.float64) - minimum) / span
            sd, roughness, is_noisy = estimate_noise(intensities, is_observed, specified_sd)
        if noise != 0 and smoothness:
            is_impulse = detect_impulse_noise(_interpolate_missing(intensities, is_observed), roughness)
            if is_impulse.any():
                is_observed = is_observed & ~is_impulse
                sd, roughness, is_noisy = estimate_noise(intensities, is_observed, specified_sd)
        is_noiseless = sd < _MIN_NOISE_SD or smoothness == 0
        sd = sd if sd >= _MIN_NOISE_SD else _NOISELESS_SD
        clipped_intensities = _interpolate_missing(
            np.clip(intensities, -_MAX_OUTLIER_SDS * sd, 1 + _MAX_OUTLIER_SDS * sd), is_observed
        )

        self._values = values
        self._is_observed = is_observed
        self._grid = build_default_grid(values.shape)
        self._is_unchanged = is_observed if is_noiseless else is_observed & (clipped_intensities != intensities)
        self._observations = np.divide(clipped_intensities, sd, out=clipped_intensities)
        self._offset = minimum
        self._scale = sd * span
        self._precisions = np.where(is_observed, np.float32(1), np.float32(_MISSING_PIXEL_PRECISION))
        weight = DEFAULT_WEIGHT
        if not is_noiseless:
            weight, gain = choose_weight(self._observations, self._precisions, is_noisy & ~self._is_unchanged)
            if gain < _MIN_GAIN and noise is None and smoothness <= 1:
                self._is_unchanged = is_observed
        self._weights = weight * smoothness * compute_direction_weights(self._grid)

    def build_model(self) -> PairwiseMRF:
        """Return the discretized model, whose labels are evenly spaced from the minimum to the maximum value."""
        observations = self._observations
        label_count = max(math.ceil(np.ptp(observations) * _LABELS_PER_SD), 1) + 1
        check_model_memory((observations.size + label_count) * label_count, "Crop the image, or pass a larger noise.")
        label_values, spacing = np.linspace(observations.min(), observations.max(), label_count, retstep=True)
        labels = np.arange(label_count)
        unary = self._precisions[..., None] * (label_values - observations[..., None]) ** 2 / 2
        table = np.abs(labels - labels[:, None])
        return PairwiseMRF.grid(unary, table, list(spacing * self._weights), self._grid.neighbor_count)

    def compute_map_values(self, thread_count: int) -> Any:
        """Return the most probable values, in the channel's original units and dtype."""
        values = self._values
        if self._is_unchanged.all():
            return values
        result = self._observations + compute_optimal_shifts(
            self._grid, self._weights, self._observations, self._precisions, thread_count
        )
        result *= self._scale
        result += self._offset
        observed_values = values[self._is_observed]
        result.clip(float(observed_values.min()), float(observed_values.max()), out=result)
        if values.dtype.kind != "f":
            np.rint(result, out=result)
        result = result.astype(values.dtype, copy=False)
        np.copyto(result, values, where=self._is_unchanged)
        return result


def _interpolate_missing(intensities: Floats, is_observed: Flags) -> Floats:
    """Fill the missing pixels by nearest-neighbor interpolation followed by a Gaussian blur."""
    if is_observed.all():
        return intensities
    interpolation = ndimage.gaussian_filter(fill_from_nearest(intensities, is_observed), _INTERPOLATION_SD_PIXELS)
    return np.where(is_observed, intensities, interpolation)
