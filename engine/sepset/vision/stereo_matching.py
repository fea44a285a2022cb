"""Stereo matching of a rectified pair, with AD-Census costs and a truncated linear prior on disparities."""

from typing import Any

import numpy as np

from sepset.errors import EvidenceError
from sepset.inference.api import infer
from sepset.models.grids import Grid
from sepset.models.pairwise import PairwiseMRF
from sepset.runtime.options import validate_integer, validate_non_negative
from sepset.utils.typing import Floats, Indices
from sepset.vision import validation

_CENSUS_WINDOW_PIXELS = 5  # the side of the window
_COLOR_COST_SCALE = 0.04  # the difference, as a fraction of the range, at which the color cost saturates
_CENSUS_COST_SCALE_BITS = 10.0  # the Hamming distance at which the census cost saturates
_ENERGY_PER_DISPARITY_STEP = 0.6
_TRUNCATION_PIXELS = 3  # a larger difference of disparities costs no more
_MAX_FLAT_CONTRAST = 0.04  # of the range: a larger color change between neighbors is an image edge
_EDGE_WEIGHT_FACTOR = 0.4  # on the smoothness term across an image edge
_OUT_OF_BOUNDS_COST = 0.8  # of a match outside the right image
_MAX_SPAN_RATIO = 4  # images whose ranges differ by more are assumed to have different units


def stereo(left: Any, right: Any, disparities: Any, *, smoothness: float = 1.0, return_model: bool = False) -> Any:
    """Estimate the disparity of each pixel in a rectified stereo pair.

    A disparity `d` means that `left[y, x]` shows the same point as `right[y, x - d]`.

    Parameters
    ----------
    left, right : array-like
        The two images, with the same shape, (H, W) or (H, W, channels).
    disparities : int, range or list of int
        The candidate disparities, such as `range(-8, 24)`. An integer `n` means `range(n)`. Their magnitudes must be
        less than the width of the images.
    smoothness : float, default 1.0
        A factor on the cost of differences between neighboring disparities.
    return_model : bool, default False
        Whether to return the model too.

    Returns
    -------
    disparity_map : ndarray of shape (H, W)
        The disparity of each pixel of `left`.
    model : PairwiseMRF
        Only if `return_model` is true. Its labels correspond to the candidate disparities in ascending order.

    Raises
    ------
    EvidenceError
        If an image or a candidate disparity is invalid, or the images differ in shape.
    Unsupported
        If `smoothness` is negative, or `disparities` is a number but not a positive integer.
    TooCostly
        If the model does not fit in memory.

    Examples
    --------
    >>> import numpy as np
    >>> from sepset.vision import stereo
    >>> right = np.random.default_rng(0).random((40, 50))
    >>> left = np.roll(right, 3, axis=1)
    >>> print(stereo(left, right, 8)[20, 25])
    3
    """
    image_pair = _normalize_pair(left, right)
    smoothness = validate_non_negative("smoothness", smoothness)
    candidates = _validate_disparities(disparities, image_pair.shape[2])
    grid = Grid.from_shape(image_pair.shape[1:3])
    energy_count = image_pair[0, ..., 0].size * candidates.size
    validation.check_model_memory(energy_count, "Use fewer disparities or smaller images.")
    table = np.minimum(np.abs(candidates - candidates[:, None]), _TRUNCATION_PIXELS)
    contrast_threshold = _MAX_FLAT_CONTRAST**2 * image_pair.shape[-1]
    weights = [
        _ENERGY_PER_DISPARITY_STEP * smoothness * np.where(contrasts <= contrast_threshold, 1, _EDGE_WEIGHT_FACTOR)
        for contrasts in validation.compute_squared_contrasts(grid, image_pair[0])
    ]
    model = PairwiseMRF.grid(_compute_matching_costs(image_pair, candidates), table, weights)
    disparity_map = candidates[infer(model, approximate=True, seed=0).mpe().to_array()]
    return (disparity_map, model) if return_model else disparity_map


def _normalize_pair(left: Any, right: Any) -> Floats:
    """Validate the two images, and return them on a common scale, with the shape (2, H, W, channels)."""
    left_image = validation.as_image(left, "left")
    right_image = validation.as_image(right, "right")
    if left_image.shape != right_image.shape or left_image.ndim != 3:
        raise EvidenceError(
            "left and right must have the same shape, (H, W) or (H, W, channels), "
            f"but have {np.shape(left)} and {np.shape(right)}."
        )
    validation.require_finite(left_image, "left")
    validation.require_finite(right_image, "right")
    channels = sorted({*validation.find_distinct_channels(left_image), *validation.find_distinct_channels(right_image)})
    left_image = left_image[..., channels]
    right_image = right_image[..., channels]
    left_range = validation.compute_robust_range(left_image)
    right_range = validation.compute_robust_range(right_image)
    if 1 / _MAX_SPAN_RATIO < left_range[1] / right_range[1] < _MAX_SPAN_RATIO:
        right_range = left_range
    return np.stack(
        [validation.normalize_range(left_image, *left_range), validation.normalize_range(right_image, *right_range)]
    )


def _validate_disparities(disparities: Any, width: int) -> Indices:
    """Return the distinct candidate disparities in ascending order."""
    if not isinstance(disparities, range) and np.ndim(disparities) == 0:
        disparities = range(validate_integer("disparities", np.asarray(disparities).item(), 1))
    if isinstance(disparities, range):
        disparities = disparities[: 2 * width]  # a longer range is still invalid, and is never materialized
    candidates = np.unique(validation.as_real_array(disparities, "disparities"))
    if isinstance(disparities, tuple) and len(disparities) == 2:
        raise EvidenceError(f"disparities={disparities} could be two values or an interval. Pass a list or a range.")
    if not (np.abs(candidates) < width).all() or (candidates != np.floor(candidates)).any():
        raise EvidenceError(f"disparities must be integers with magnitudes less than the images' width of {width}.")
    return candidates.astype(np.int64)


def _compute_matching_costs(image_pair: Floats, candidates: Indices) -> Any:
    """Return the AD-Census costs (Mei et al., 2011), with the shape (H, W, candidate_count).

    Absolute color differences localize edges, and the census transform is robust to differences of exposure.
    """
    width = image_pair.shape[2]
    left_census, right_census = (_compute_census_transform(image.mean(axis=-1)) for image in image_pair)
    planes = np.moveaxis(image_pair, -1, 1).astype(np.float32, "C")
    census_costs = 1 - np.exp(np.arange(_CENSUS_WINDOW_PIXELS**2, dtype=np.float32) / -_CENSUS_COST_SCALE_BITS)
    costs = np.full((candidates.size, *image_pair.shape[1:3]), _OUT_OF_BOUNDS_COST, np.float32)
    for disparity, out in zip(candidates.tolist(), costs, strict=True):
        left_columns = slice(max(disparity, 0), width + min(disparity, 0))
        right_columns = slice(max(-disparity, 0), width - max(disparity, 0))
        color_distances = np.abs(planes[0, ..., left_columns] - planes[1, ..., right_columns]).mean(axis=0)
        hamming_distances = np.bitwise_count(left_census[:, left_columns] ^ right_census[:, right_columns])
        out[:, left_columns] = 1 - np.exp(color_distances / -_COLOR_COST_SCALE) + census_costs[hamming_distances]
    return np.moveaxis(costs, 0, -1)


def _compute_census_transform(intensities: Floats) -> Any:
    """Return, for each pixel, a bit mask of the pixels in its window that are darker."""
    height, width = intensities.shape
    padded_image = np.pad(intensities, _CENSUS_WINDOW_PIXELS // 2, "edge")
    bits: Any = np.zeros(intensities.shape, np.uint32)
    for row, column in np.ndindex(_CENSUS_WINDOW_PIXELS, _CENSUS_WINDOW_PIXELS):
        bits = bits << 1 | (padded_image[row : row + height, column : column + width] < intensities)
    return bits
