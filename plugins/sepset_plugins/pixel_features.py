"""The built-in features of `PixelCRF`, which are available as `sepset.crf.pixel_features`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from numbers import Real
from typing import Any

import numpy as np

import sepset as ss
from sepset.plugin import Measure, Regions, hookimpl

_MAX_CROSS_PRODUCT_CHANNELS = 4  # the number of cross products is quadratic in the number of channels
_LOG_OFFSET = 0.01  # added to a gradient magnitude or a probability, to bound its logarithm
_MAX_SCALE_PIXELS = 1000.0  # bounds the size of a Gaussian filter
_MIN_MEAN_SQUARED_DISTANCE = 1e-12  # avoids a division by 0 in a constant image
_ROUNDING_TOLERANCE = 1e-12  # so that equal gray levels match after averaging


@dataclass(frozen=True)
class Colour:
    """Region features: the channels and their products, which can represent a Gaussian color model for each label.

    Parameters
    ----------
    products : bool, default True
        Whether to include the products of the channels. With over four channels, only their squares are included.
    """

    products: bool = True

    def measures(self, regions: Regions) -> Iterator[Measure]:
        """Compute the channel features of each region.

        Parameters
        ----------
        regions : Regions
            The image and its regions.

        Yields
        ------
        Measure
            The mean of each centered channel, and of each product.
        """
        channels = np.moveaxis(regions.image - 0.5, -1, 0)
        for index, values in enumerate(channels):
            yield regions.by_pixel(f"channel {index}", values)
        if not self.products:
            return
        for i, j in combinations_with_replacement(range(len(channels)), 2):
            if i == j or len(channels) <= _MAX_CROSS_PRODUCT_CHANNELS:
                yield regions.by_pixel(f"channel {i} x {j}", channels[i] * channels[j])


@dataclass(frozen=True)
class Position:
    """Region features: the row and the column as fractions of the image size, and their squares."""

    def measures(self, regions: Regions) -> Iterator[Measure]:
        """Compute the coordinate features of each region.

        Parameters
        ----------
        regions : Regions
            The image and its regions.

        Yields
        ------
        Measure
            Each coordinate relative to the image center, and its square.
        """
        for name, indices in zip(("row", "column"), np.indices(regions.grid.shape, sparse=True), strict=True):
            offsets = (indices + 0.5) / indices.size - 0.5
            yield regions.by_pixel(name, offsets)
            yield regions.by_pixel(f"{name} squared", offsets**2)


@dataclass(frozen=True)
class Texture:
    """Region features: the local magnitude of the vertical and of the horizontal gradient of the gray level.

    Parameters
    ----------
    scales : sequence of float, default (1, 2)
        The standard deviations, in pixels, of the Gaussian windows that average the magnitudes.
    """

    scales: Sequence[float] = (1, 2)

    def __post_init__(self) -> None:
        vars(self)["scales"] = _validate_distances(self, "scales", self.scales)

    def measures(self, regions: Regions) -> Iterator[Measure]:
        """Compute the texture features of each region.

        Parameters
        ----------
        regions : Regions
            The image and its regions.

        Yields
        ------
        Measure
            The log of the averaged gradient magnitude, for each scale and direction.
        """
        for scale in self.scales:
            blurred_image = _blur_image(regions.grey, scale / 2)
            for axis, direction in enumerate(("down", "across")):
                if blurred_image.shape[axis] > 1:
                    magnitudes = np.abs(np.gradient(blurred_image, axis=axis))
                else:
                    magnitudes = np.zeros_like(blurred_image)
                name = f"texture {direction} {scale:g}"
                yield regions.by_pixel(name, np.log(_blur_image(magnitudes, scale) + _LOG_OFFSET))


@dataclass(frozen=True)
class Contrast:
    """Pair features: the color similarity of two adjacent regions, as in the contrast-sensitive Potts model.

    Parameters
    ----------
    scales : sequence of float, default (0, 1.5)
        The standard deviations, in pixels, of the Gaussian blurs that are applied first.
    """

    scales: Sequence[float] = (0, 1.5)

    def __post_init__(self) -> None:
        vars(self)["scales"] = _validate_distances(self, "scales", self.scales)

    def measures(self, regions: Regions) -> Iterator[Measure]:
        """Compute the color similarity of each pair.

        Parameters
        ----------
        regions : Regions
            The image and its regions.

        Yields
        ------
        Measure
            For each scale, `exp(-d / (2 * mean(d)))`, where d is the squared color distance of a pair.
        """
        for scale in self.scales:
            channels = (_blur_image(channel, scale) for channel in np.moveaxis(regions.image, -1, 0))
            squared_distances: Any = sum(np.subtract(*regions.ends(channel)) ** 2 for channel in channels)
            mean_square = max(squared_distances.sum() / max(squared_distances.size, 1), _MIN_MEAN_SQUARED_DISTANCE)
            yield regions.by_pair(f"likeness {scale:g}", np.exp(squared_distances / (-2 * mean_square)))


@dataclass(frozen=True)
class SameGrey:
    """A pair feature that is 1 if two adjacent regions have the same gray level, and otherwise 0.

    Parameters
    ----------
    tolerance : float, default 0.02
        The maximum difference, as a fraction of the range of the training images.
    """

    tolerance: float = 0.02

    def __post_init__(self) -> None:
        _validate_distances(self, "tolerance", [self.tolerance])

    def measures(self, regions: Regions) -> Iterator[Measure]:
        """Compare the gray levels of each pair.

        Parameters
        ----------
        regions : Regions
            The image and its regions.

        Yields
        ------
        Measure
            The indicator of equal gray levels.
        """
        differences = np.abs(np.subtract(*regions.ends(regions.grey)))
        yield regions.by_pair("same grey", differences <= self.tolerance + _ROUNDING_TOLERANCE)


@dataclass(frozen=True)
class Probabilities:
    """Region features: the logs of another classifier's probabilities, if the images are `Pixels` that have them."""

    def measures(self, regions: Regions) -> Iterator[Measure]:
        """Compute the log probabilities of each region.

        Parameters
        ----------
        regions : Regions
            The image and its regions.

        Yields
        ------
        Measure
            The mean smoothed log probability of each class.
        """
        if regions.probabilities is None:
            return
        for index, values in enumerate(np.moveaxis(regions.probabilities, -1, 0)):
            yield regions.by_pixel(f"log probability {index}", np.log(values + _LOG_OFFSET))


def _blur_image(image: Any, sd: float) -> Any:
    from scipy import ndimage

    return ndimage.gaussian_filter(image, sd, truncate=3)


def _validate_distances(feature: Any, field_name: str, argument: Any) -> tuple[Any, ...]:
    """Return a number or an iterable of numbers as a tuple, or raise `ModelError` if one is out of range."""
    values = tuple(argument) if np.iterable(argument) else (argument,)
    if not all(isinstance(value, Real) and 0 <= float(value) <= _MAX_SCALE_PIXELS for value in values):
        raise ss.ModelError(
            f"{field_name} of {type(feature).__name__} must be in [0, {_MAX_SCALE_PIXELS:g}], but got {argument!r}."
        )
    return values


@hookimpl
def sepset_pixel_features() -> list[type]:
    """Register the built-in pixel features."""
    return [Colour, Contrast, Position, Probabilities, SameGrey, Texture]
