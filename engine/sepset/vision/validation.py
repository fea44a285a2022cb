"""Validation, sampling and normalization of images of any dtype, memory layout and number of channels."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import ndimage

from sepset.errors import EvidenceError, SepsetError, TooCostly
from sepset.models.grids import Grid
from sepset.runtime.resources import get_usable_memory
from sepset.utils.formatting import format_byte_size
from sepset.utils.typing import Flags, Floats, Indices

QUANTIZATION_LEVELS = 4096
"""The number of steps in an image's range. Rounding to them makes results independent of the dtype's rounding."""
_OUTLIER_FRACTION = 0.001  # at each end of the range
_MAX_SPAN_RATIO = 7.9  # channels whose spans differ by more are assumed to have different units
_MAX_SAMPLE_ROWS = 1 << 16
_CHANNEL_SAMPLE_PIXELS = 256  # these usually show that two channels differ
_MOSAIC_PIXELS = 1 << 15
_TILE_PIXELS = 1 << 10
_BYTES_PER_ENERGY = 48.0  # building and solving a model takes several copies of its energies


def as_real_array(array_like: Any, name: str, error_type: type[SepsetError] = EvidenceError) -> Any:
    """Convert the argument `name` to a non-empty array of real numbers, or raise `error_type`."""
    try:
        values = np.asarray(array_like)
    except ValueError:
        raise error_type(f"{name} is ragged, but must be a rectangular array of numbers.") from None
    if not values.size:
        raise error_type(f"{name} is empty, with the shape {values.shape}, but must be an array of real numbers.")
    if values.dtype.kind not in "biuf":
        advice = " Load the file first." if values.dtype.kind in "US" else ""
        raise error_type(
            f"{name} must be an array of real numbers, but has dtype {values.dtype} and shape {values.shape}.{advice}"
        )
    return values


def as_image(array_like: Any, name: str = "image") -> Any:
    """Convert the argument `name` to the shape (H, W, channels) or (D, H, W, channels), in its original dtype."""
    if getattr(array_like, "mode", None) in ("P", "PA"):
        raise EvidenceError(f"{name} holds palette indices, not colors. Pass {name}.convert('RGB').")
    image = as_real_array(array_like, name)
    if image.ndim not in (2, 3, 4):
        raise EvidenceError(
            f"{name} has shape {image.shape}, but must be (H, W), (H, W, channels) or (D, H, W, channels)."
        )
    if image.ndim == 3 and image.shape[0] in (1, 3, 4) and min(image.shape[1:]) > 16:
        raise EvidenceError(f"{name} has shape {image.shape}. Put its channels last: np.moveaxis({name}, 0, -1).")
    return image[..., None] if image.ndim == 2 else image


def require_finite(image: Any, name: str = "image", advice: str = "") -> None:
    """Raise `EvidenceError` if `image` contains NaN or infinity. `advice` is appended to the message."""
    if image.dtype.kind == "f" and not np.isfinite(image).all():
        index = np.argwhere(~np.isfinite(image))[0].tolist()
        raise EvidenceError(f"{name} has {image[tuple(index)]} at the pixel {index[:-1]}.{advice}")


def check_model_memory(energy_count: float, advice: str) -> None:
    """Raise `TooCostly` if a model with `energy_count` table entries does not fit in memory."""
    byte_count = _BYTES_PER_ENERGY * energy_count
    if byte_count > get_usable_memory():
        raise TooCostly(
            f"The model would take {format_byte_size(byte_count)}, which exceeds the available memory. {advice}"
        )


def find_distinct_channels(image: Any) -> list[int]:
    """Return the channels that are neither constant nor copies of an earlier one.

    A grayscale image that is stored as RGB, or with an opaque alpha channel, therefore has one.
    """
    return list(group_equal_channels(image))


def group_equal_channels(image: Any) -> dict[int, list[int]]:
    """Map each distinct, non-constant channel to all channels that equal it. A constant image gives channel 0."""
    pixels = image.reshape(-1, image.shape[-1])
    sampled_pixels = subsample_rows(pixels, _CHANNEL_SAMPLE_PIXELS)
    groups: dict[int, list[int]] = {}

    def find_first_copy(channel: int) -> int:
        for candidate in groups:
            if all(np.array_equal(rows[:, channel], rows[:, candidate]) for rows in (sampled_pixels, pixels)):
                return candidate
        return channel

    for channel, values in enumerate(pixels.T):
        if (sampled_pixels[:, channel] != values[0]).any() or (values != values[0]).any():
            groups.setdefault(find_first_copy(channel), []).append(channel)
    return groups or {0: [0]}


def subsample_rows(rows: Any, max_count: int = _MAX_SAMPLE_ROWS) -> Any:
    """Return `rows`, or a reproducible random sample of `max_count` of them if there are more."""
    return rows if len(rows) <= max_count else rows[_draw_row_indices(len(rows), max_count)]


@lru_cache(maxsize=8)
def _draw_row_indices(row_count: int, sample_size: int) -> Indices:
    return np.random.default_rng(0).integers(row_count, size=sample_size)


def select_tiles(shape: tuple[int, ...]) -> tuple[Indices, ...]:
    """Return an index that joins evenly spaced tiles of an array into one of about `_MOSAIC_PIXELS` entries."""
    indices = [np.arange(length) for length in shape]
    run_length = round(_TILE_PIXELS ** (1 / len(shape)))
    remaining_pixels = float(_MOSAIC_PIXELS)
    for axis_count, axis in zip(range(len(shape), 0, -1), np.argsort(shape).tolist(), strict=True):
        run_count = math.ceil(remaining_pixels ** (1 / axis_count) / run_length)
        if run_count * run_length < shape[axis]:
            centers = (np.arange(run_count) + 0.5) * shape[axis] / run_count
            starts = (centers - run_length / 2).astype(np.int64)
            indices[axis] = np.add.outer(starts, np.arange(run_length)).ravel()
        remaining_pixels /= indices[axis].size
    return np.ix_(*indices)


def compute_robust_range(values: Any) -> tuple[float, float]:
    """Return the minimum and the span of `values` without their outliers. The span is never 0."""
    sorted_sample = np.sort(subsample_rows(values.ravel()).astype(np.float64))  # faster than `np.quantile`
    quantile_indices = [
        round(fraction * (sorted_sample.size - 1)) for fraction in (_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION)
    ]
    minimum, maximum = sorted_sample[quantile_indices].tolist()
    if not minimum < maximum:
        minimum = float(values.min())
        maximum = float(values.max())
    return minimum, (maximum - minimum) or 1.0


def compute_channel_ranges(image: Any) -> tuple[Floats, Floats]:
    """Return the robust minimum and span of each channel.

    Channels of similar scale share their largest span, which preserves distances between colors.
    """
    minima, spans = np.transpose([compute_robust_range(channel) for channel in np.moveaxis(image, -1, 0)])
    is_same_unit = (spans[:, None] < _MAX_SPAN_RATIO * spans) & (spans < _MAX_SPAN_RATIO * spans[:, None])
    return minima, (is_same_unit * spans).max(axis=1)


def normalize_range(values: Any, minimum: Any, span: Any) -> Floats:
    """Map the range from `minimum` to `minimum + span` onto [0, 1], rounded to `QUANTIZATION_LEVELS` steps."""
    levels = np.subtract(values, minimum, dtype=np.float64, order="C")
    levels *= QUANTIZATION_LEVELS / span
    np.rint(levels, out=levels)
    return np.divide(levels, QUANTIZATION_LEVELS, out=levels)  # type: ignore[no-any-return]


def normalize_image(image: Any) -> Floats:
    """Return the distinct channels of `image`, with their robust ranges mapped onto [0, 1]."""
    channels = image[..., find_distinct_channels(image)]
    return normalize_range(channels, *compute_channel_ranges(channels))


def compute_squared_contrasts(grid: Grid, image: Floats) -> list[Floats]:
    """Return, for each direction of `grid`, the squared color distance between the endpoints of each edge."""
    squared_contrasts = []
    for first_colors, second_colors in grid.get_endpoint_views(image):
        differences = second_colors - first_colors
        squared_contrasts.append(np.einsum("...c,...c->...", differences, differences))
    return squared_contrasts


def compute_direction_weights(grid: Grid) -> Floats:
    """Return a weight for each direction, inversely proportional to its length. A pixel's edges sum to 1."""
    weights = 1 / np.linalg.norm(grid.directions, axis=1)
    return weights / (2 * weights.sum())


def build_default_grid(shape: tuple[int, ...]) -> Grid:
    """Return a grid with 8 neighbors for an image, and 6 for a volume, where diagonals would quadruple the memory."""
    return Grid.from_shape(shape, 8 if len(shape) == 2 else 6)


def fill_from_nearest(values: Any, is_valid: Flags) -> Any:
    """Return `values` with each pixel outside `is_valid` replaced by the nearest valid pixel."""
    nearest_indices = ndimage.distance_transform_edt(~is_valid, return_distances=False, return_indices=True)
    return values[tuple(nearest_indices)]
