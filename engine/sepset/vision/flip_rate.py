"""Estimation of the fraction of flipped pixels in a binary image, from its most predictable contexts."""

import math

import numpy as np
from scipy import ndimage

from sepset.utils.typing import Flags

_MAX_FLIP_RATE = 0.45
_BOUND_STANDARD_ERRORS = 3.0  # in the upper bound by which contexts are ranked
_MARGIN_STANDARD_ERRORS = 1.5  # below the observed rate: an overestimate would erase detail
_MIN_CONTEXT_PIXELS = 30


def estimate_flip_rate(is_light: Flags, is_observed: Flags) -> float:
    """Return the error rate of predicting a pixel from its neighbors, in the context where that is most reliable.

    A flip is independent of the neighbors, so no context has fewer errors than flips.
    """
    neighbor_mask = ndimage.generate_binary_structure(is_light.ndim, 2 if is_light.ndim == 2 else 1)
    neighbor_mask[(1,) * is_light.ndim] = False
    bit_weights = np.zeros(neighbor_mask.shape, np.int32)
    bit_weights[neighbor_mask] = 1 << np.arange(np.count_nonzero(neighbor_mask))
    window_side = 5 if is_light.ndim == 2 else 3
    window_weights = np.ones((window_side,) * is_light.ndim, np.int32)
    window_weights.flat[window_weights.size // 2] = 0
    values = (is_light & is_observed).astype(np.int32)
    count_tables = []
    # A context is the pattern of the nearest neighbors, or the number of light pixels in a larger window.
    for weights in (bit_weights, window_weights):
        contexts = ndimage.correlate(values, weights, mode="constant")
        codes = (2 * contexts + is_light)[is_observed]
        count_tables.append(np.bincount(codes, minlength=2 * weights.sum() + 2).reshape(-1, 2))
    counts = np.concatenate(count_tables)
    counts = counts[counts.sum(axis=1) >= _MIN_CONTEXT_PIXELS]
    if not counts.size:
        return _MAX_FLIP_RATE
    error_counts = counts.min(axis=1)
    pixel_counts = counts.sum(axis=1)
    upper_bounds = (
        error_counts + _BOUND_STANDARD_ERRORS * np.sqrt(error_counts) + _BOUND_STANDARD_ERRORS**2
    ) / pixel_counts
    best_context = upper_bounds.argmin()
    rate = (
        error_counts[best_context] - _MARGIN_STANDARD_ERRORS * math.sqrt(error_counts[best_context])
    ) / pixel_counts[best_context]
    return float(np.clip(rate, 0, _MAX_FLIP_RATE))
