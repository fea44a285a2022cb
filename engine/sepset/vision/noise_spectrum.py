"""Separation of white noise from texture by the discrete cosine transforms of an image's flattest blocks.

White noise has the same power at all frequencies, and is independent between them. So blocks can be selected by their
low frequencies and measured by their high ones without bias (Ponomarenko and others, 2007). Texture has less power at
high frequencies than at low ones, which bounds its contribution.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from sepset.utils.typing import Flags, Floats

_BLOCK_PIXELS = (64, 16)  # the smaller blocks fit between scattered missing pixels
_MAX_SAMPLED_BLOCKS = 4096
_MIN_BLOCKS = 32
_FLAT_FRACTION = 0.05  # of the blocks
_MIN_FLAT_PIXELS = 500
_HIGH_FREQUENCY = 0.65  # of the highest frequency, on average over the axes
_MIN_AXIS_FREQUENCY = 0.4  # of the highest frequency: a texture may be white along some axes
_MAX_TEXTURE_RATIO = 0.4  # of a texture's power at high frequencies to that at low ones
_BRIGHTNESS_BINS = 4


def estimate_white_noise(values: Floats, is_noisy: Flags) -> float | None:
    """Return the standard deviation that texture cannot explain, or None if too few blocks lie within `is_noisy`."""
    for block_pixels in _BLOCK_PIXELS:
        blocks = _sample_blocks(values, is_noisy, block_pixels)
        if len(blocks) >= _MIN_BLOCKS and blocks[0].size >= min(_BLOCK_PIXELS) // 2:
            break
    else:
        return None
    powers = _compute_band_powers(blocks)
    min_fraction = _MIN_FLAT_PIXELS / np.count_nonzero(is_noisy)
    variance = _estimate_variance(powers, min_fraction)
    # Where noise grows with brightness, the flattest blocks of the whole image are merely its darkest.
    brightness_order = np.argsort(blocks.reshape(len(blocks), -1).sum(axis=1), kind="stable")
    bins = np.array_split(powers[brightness_order], _BRIGHTNESS_BINS)
    bin_variances = [_estimate_variance(bin_powers, _BRIGHTNESS_BINS * min_fraction) for bin_powers in bins]
    return math.sqrt(max(variance, float(np.mean(bin_variances))))


def _sample_blocks(values: Floats, is_noisy: Flags, block_pixels: int) -> Floats:
    """Return random blocks of about `block_pixels` pixels that lie within `is_noisy`, as (blocks, *block shape)."""
    block_side = round(block_pixels ** (1 / max(sum(length > 1 for length in values.shape), 1)))
    block_shape = tuple(min(block_side, length) for length in values.shape)
    windows = sliding_window_view(values, block_shape)
    corner_shape = windows.shape[: values.ndim]
    corner_count = math.prod(corner_shape)
    indices = np.random.default_rng(0).choice(corner_count, min(corner_count, _MAX_SAMPLED_BLOCKS), replace=False)
    corners = np.unravel_index(indices, corner_shape)
    is_usable = sliding_window_view(is_noisy, block_shape)[corners].reshape(indices.size, -1).all(axis=1)
    return np.asarray(windows[corners][is_usable])


def _compute_band_powers(blocks: Floats) -> Floats:
    """Return each block's mean power at low and at high frequencies, as (blocks, 2), without its mean and gradient."""
    block_shape = blocks.shape[1:]
    powers = fft.dctn(blocks, axes=range(1, blocks.ndim), norm="ortho") ** 2
    indices = np.indices(block_shape)
    frequencies = indices.sum(axis=0)
    is_high = frequencies > _HIGH_FREQUENCY * frequencies.max()
    for axis_indices in indices:
        is_high &= axis_indices >= _MIN_AXIS_FREQUENCY * axis_indices.max()
    is_low = (frequencies > 1) & ~is_high
    return np.column_stack([powers[:, is_low].mean(axis=1), powers[:, is_high].mean(axis=1)])


def _estimate_variance(powers: Floats, min_fraction: float) -> float:
    """Solve high = noise + ratio * (low - noise) in the flattest blocks, with the largest ratio that texture has."""
    block_count = max(math.ceil(max(_FLAT_FRACTION, min_fraction) * len(powers)), _MIN_BLOCKS)
    low_power, high_power = powers[np.argsort(powers[:, 0], kind="stable")[:block_count]].mean(axis=0)
    return float(np.clip((high_power - _MAX_TEXTURE_RATIO * low_power) / (1 - _MAX_TEXTURE_RATIO), 0, high_power))
