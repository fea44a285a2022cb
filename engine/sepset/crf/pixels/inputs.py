"""Validation and scaling of the images and labels that a `PixelCRF` receives."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sepset.errors import EvidenceError, InvalidArgument, ModelError
from sepset.utils.typing import Codes, Floats
from sepset.vision import validation
from sepset.vision.label_maps import encode_label_maps

_WHITE_LEVELS = {"uint8": 255, "uint16": 65535}
_MAX_UNIT_RANGE_VALUE = 2.0  # an image with values from 0 to 1 may reach this with noise
_MAX_SCALED_MEDIAN = 20  # in training ranges; an image with a larger median has other units
_RANGE_SAMPLE_PIXELS = 1 << 14  # from each training image, enough to estimate the channel ranges
_MAX_COLOR_CHANNELS = 4  # a 3-D array with a longer last axis is a stack of grayscale images
_MIN_PROBABILITY = -1e-6  # tolerates rounding errors
_PROBABILITY_SUM_TOLERANCE = 0.02  # tolerates quantized probabilities


@dataclass(frozen=True, eq=False)
class Pixels:
    """An image with additional inputs for `PixelCRF`.

    Parameters
    ----------
    image : array-like of shape (H, W) or (H, W, channels)
        The image.
    probabilities : array-like of shape (H, W, classes), optional
        Another classifier's probabilities. For two classes, the (H, W) probabilities of the second suffice.
    superpixels : array-like of shape (H, W), optional
        The identifier of each pixel's region. The pixels of a region share a label.
    """

    image: Any
    probabilities: Any = None
    superpixels: Any = None


class ChannelScaler(NamedTuple):
    """The channels that the training images use, and the affine map of each one's typical range to [0, 1]."""

    channels: list[int]
    lower_bounds: list[float]
    range_widths: list[float]
    white_level: int | None
    """The maximum of the training dtype, if it is uint8 or uint16."""

    @classmethod
    def from_images(cls, images: list[Pixels]) -> ChannelScaler:
        """Estimate the ranges from the training images, in the units of the first one."""
        channels = sorted({channel for pixels in images for channel in validation.find_distinct_channels(pixels.image)})
        arrays = [_select_channels(pixels.image, channels, f"X[{index}]") for index, pixels in enumerate(images)]
        white_level = _get_white_level(arrays[0])
        max_value = float(arrays[0].max())
        samples = []
        for array in arrays:
            sample = validation.subsample_rows(array.reshape(-1, len(channels)), _RANGE_SAMPLE_PIXELS)
            samples.append(sample * _compute_unit_factor(array, white_level, max_value))
        lower_bounds, range_widths = validation.compute_channel_ranges(np.concatenate(samples))
        return cls(channels, lower_bounds.tolist(), range_widths.tolist(), white_level)

    @classmethod
    def from_data(cls, channels: Any, lower_bounds: Any, range_widths: Any, white_level: Any) -> ChannelScaler:
        """Validate the stored fields, and rebuild the scaler."""
        table = np.array([channels, lower_bounds, range_widths], np.float64)
        is_valid = table.ndim == 2 and table.size and np.isfinite(table).all() and table[2].min() > 0
        if not is_valid or table[0].min() < 0 or white_level not in (None, *_WHITE_LEVELS.values()):
            raise ModelError("The scale of a PixelCRF must have a lower bound and a positive range for each channel.")
        return cls(sorted(map(int, channels)), table[1].tolist(), table[2].tolist(), white_level)

    def scale_image(self, image: Any, name: str) -> Floats:
        """Return the scaled channels of `image`, or raise `EvidenceError` if it evidently has other units."""
        array = _select_channels(image, self.channels, name)
        lower_bounds = np.array(self.lower_bounds)
        range_widths = np.array(self.range_widths)
        max_value = (lower_bounds + range_widths).max()
        factor = _compute_unit_factor(array, self.white_level, max_value)
        values = validation.normalize_range(array, lower_bounds / factor, range_widths / factor)
        if abs(np.median(validation.subsample_rows(values.ravel()))) > _MAX_SCALED_MEDIAN:
            raise EvidenceError(
                f"{name} has values from {array.min():g} to {array.max():g}, but the training images had about "
                f"{lower_bounds.min():g} to {max_value:g}. Convert it to the same units."
            )
        return values


def _get_white_level(image: Any) -> int | None:
    return _WHITE_LEVELS.get(image.dtype.name)


def _compute_unit_factor(image: Any, training_white_level: int | None, training_max: float) -> float:
    """Return the factor that converts `image` to the training units. It is 1 unless the dtypes differ."""
    white_level = _get_white_level(image)
    if white_level:
        if training_white_level:
            return training_white_level / white_level
        return 1 / white_level if training_max <= _MAX_UNIT_RANGE_VALUE else 1.0
    if training_white_level and image.dtype.kind in "bf" and image.max() <= _MAX_UNIT_RANGE_VALUE:
        return float(training_white_level)
    return 1.0


def _select_channels(image: Any, channels: list[int], name: str) -> Any:
    """Return the training `channels` of `image`. A single channel is repeated."""
    distinct_channels = validation.find_distinct_channels(image)
    if image.shape[-1] == 1:
        return image.repeat(len(channels), axis=-1)
    if image.shape[-1] <= channels[-1] or not set(distinct_channels) <= set(channels):
        raise EvidenceError(
            f"{name} has {image.shape[-1]} channels, of which {len(distinct_channels)} are distinct, "
            f"but training used the channels {channels}."
        )
    return image[..., channels]


def validate_images(X: Any) -> list[Pixels]:
    """Return each element of `X` as `Pixels` with validated arrays and an image of shape (H, W, channels)."""
    is_single_image = False
    if isinstance(X, np.ndarray) and X.dtype != object:
        is_single_image = X.ndim < 3 or (X.ndim == 3 and X.shape[-1] <= _MAX_COLOR_CHANNELS)
    if is_single_image or not isinstance(X, Iterable) or isinstance(X, str):
        raise EvidenceError("X must be a list of images. For one image, pass [image].")
    images = []
    for index, element in enumerate(X):
        pixels = element if isinstance(element, Pixels) else Pixels(element)
        images.append(_validate_pixels(pixels, f"X[{index}]"))
    return images


def _validate_pixels(pixels: Pixels, name: str) -> Pixels:
    image = validation.as_image(pixels.image, name)
    if image.ndim != 3:
        raise EvidenceError(f"{name} must have shape (H, W) or (H, W, channels), but has shape {image.shape}.")
    validation.require_finite(image, name)
    probabilities = pixels.probabilities
    if probabilities is not None:
        description = f"The probabilities of {name}"
        probabilities = validation.as_real_array(probabilities, description).astype(np.float64)
        if probabilities.shape == image.shape[:2]:
            probabilities = np.stack([1 - probabilities, probabilities], axis=-1)
        _require_image_shape(probabilities.shape[:-1], image, description)
        is_non_negative = probabilities.min() >= _MIN_PROBABILITY
        if not (is_non_negative and np.abs(probabilities.sum(axis=-1) - 1).max() < _PROBABILITY_SUM_TOLERANCE):
            raise EvidenceError(f"{description} must not be negative, and must sum to 1 at each pixel.")
    region_ids = pixels.superpixels
    if region_ids is not None:
        description = f"The superpixels of {name}"
        region_ids = validation.as_real_array(region_ids, description)
        _require_image_shape(region_ids.shape, image, description)
    return Pixels(image, probabilities, region_ids)


def _require_image_shape(shape: tuple[int, ...], image: Any, description: str) -> None:
    if shape != image.shape[:2]:
        raise EvidenceError(f"{description} are for pixels of shape {shape}, but the image has {image.shape[:2]}.")


def encode_pixel_labels(y: Any, images: list[Pixels], unlabeled_value: Any) -> tuple[Any, list[Codes]]:
    """Return the sorted labels, and for each image the index of each pixel's label, or -1 if it is unlabeled."""
    raw_maps = list(y) if isinstance(y, Iterable) else None
    if raw_maps is None or len(raw_maps) != len(images):
        raise EvidenceError(f"y must have an array of labels for each of the {len(images):,} images of X.")
    if np.ndim(unlabeled_value):
        raise InvalidArgument(
            f"unlabelled must be a single label, but got {unlabeled_value!r}. To ignore several, mask them with np.ma."
        )
    label_maps = []
    labeled_masks = []
    for index, (raw_map, pixels) in enumerate(zip(raw_maps, images, strict=True)):
        try:
            labels = np.asarray(raw_map)
        except ValueError:
            raise EvidenceError(f"y[{index}] is ragged, but must be a rectangular array of labels.") from None
        _require_image_shape(labels.shape, pixels.image, f"The labels y[{index}]")
        labels = labels.astype(object if labels.dtype.kind == "T" else labels.dtype.newbyteorder("="), copy=False)
        label_maps.append(labels)
        labeled_masks.append(~(np.ma.getmaskarray(raw_map) | pd.isna(labels) | (labels == unlabeled_value)))
    return encode_label_maps(label_maps, labeled_masks, "y")
