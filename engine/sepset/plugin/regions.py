"""The input and the output of pixel features: the regions of an image, and measures of regions and adjacent pairs."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sepset.models.grids import Grid
from sepset.utils.typing import Floats, Indices


class Measure(NamedTuple):
    """The values of one unary or pairwise feature of an image.

    Attributes
    ----------
    name : str
        The name of the feature.
    values : ndarray of shape (region_count,) or (pair_count,)
        A value for each region, which contributes to its label scores, or for each adjacent pair, which contributes
        to its coupling strength.
    of_pairs : bool, default False
        Whether the values belong to pairs.
    """

    name: str
    values: Floats
    of_pairs: bool = False


class Regions:
    """The pixels or superpixels of one image, and the pairs of them that are adjacent.

    Parameters
    ----------
    image : ndarray of shape (height, width, channel_count)
        The image, scaled so that the typical range of the training images is 0 to 1.
    probabilities : ndarray of shape (height, width, class_count), optional
        The class probabilities from another classifier.
    owners : ndarray of shape (height, width), optional
        The region index of each pixel, from 0. By default, each pixel is a region.

    Attributes
    ----------
    image, probabilities, owners : ndarray or None
        The parameters of the same names.
    grid : Grid
        The pixel grid. Its `shape` is (height, width).
    """

    def __init__(self, image: Floats, probabilities: Floats | None = None, owners: Indices | None = None) -> None:
        self.image = image
        self.probabilities = probabilities
        self.owners = owners
        self.grid = Grid.from_shape(image.shape[:2])

    def __len__(self) -> int:
        return self.image[..., 0].size if self.owners is None else self.areas.size

    def by_pixel(self, name: str, values: Any) -> Measure:
        """Build a unary feature by averaging pixel values over each region.

        Parameters
        ----------
        name : str
            The name of the feature.
        values : array_like
            An array that broadcasts to (height, width).

        Returns
        -------
        Measure
            The mean of each region.
        """
        return Measure(name, self.compute_means(values))

    def by_pair(self, name: str, values: Any) -> Measure:
        """Build a pairwise feature.

        Parameters
        ----------
        name : str
            The name of the feature.
        values : ndarray of shape (pair_count,)
            A value for each adjacent pair, such as a function of the arrays from `ends`.

        Returns
        -------
        Measure
            The values, marked as pairwise.
        """
        return Measure(name, values, of_pairs=True)

    def compute_means(self, values: Any) -> Floats:
        """Average pixel values over each region.

        Parameters
        ----------
        values : array_like
            An array that broadcasts to (height, width).

        Returns
        -------
        ndarray of shape (region_count,)
            The mean of each region.
        """
        pixel_values = np.broadcast_to(values, self.grid.shape).ravel()
        if self.owners is None:
            return pixel_values
        return np.bincount(self.owners.ravel(), pixel_values) / self.areas

    def ends(self, values: Any) -> tuple[Floats, Floats]:
        """Average pixel values over the two regions of each adjacent pair.

        Parameters
        ----------
        values : array_like
            An array that broadcasts to (height, width).

        Returns
        -------
        first_means, second_means : ndarray of shape (pair_count,)
            The means of the first and of the second region of each pair.
        """
        region_means = self.compute_means(values)
        if self.owners is not None:
            return region_means[self.pairs[:, 0]], region_means[self.pairs[:, 1]]
        endpoint_views = self.grid.get_endpoint_views(region_means.reshape(self.grid.shape))
        first_views, second_views = zip(*endpoint_views, strict=True)
        return np.concatenate(first_views, None), np.concatenate(second_views, None)

    def expand_to_pixels(self, values: Any) -> Any:
        """Assign the value of each region to its pixels.

        Parameters
        ----------
        values : ndarray of shape (region_count, ...)
            The value of each region.

        Returns
        -------
        ndarray of shape (height, width, ...)
            The value of each pixel.
        """
        if self.owners is None:
            return values.reshape(*self.grid.shape, *values.shape[1:])
        return values[self.owners]

    @cached_property
    def grey(self) -> Floats:
        """The grayscale image, which is the mean of the channels, with shape (height, width)."""
        return self.image.mean(axis=-1)

    @cached_property
    def areas(self) -> Indices:
        """The number of pixels in each region."""
        return np.ones(len(self), np.int64) if self.owners is None else np.bincount(self.owners.ravel())

    @property
    def pair_count(self) -> int:
        """The number of pairs of adjacent regions."""
        return self.grid.edge_count if self.owners is None else len(self.pairs)

    @property
    def pairs(self) -> Indices:
        """The region indices of each adjacent pair, with shape (pair_count, 2)."""
        return self.grid.list_edges() if self.owners is None else self._superpixel_adjacency[0]

    @property
    def borders(self) -> Indices:
        """The length of the border between the regions of each pair, in pixel edges."""
        return np.ones(self.pair_count, np.int64) if self.owners is None else self._superpixel_adjacency[1]

    @cached_property
    def _superpixel_adjacency(self) -> tuple[Indices, Indices]:
        """The adjacent pairs of superpixels, and the length of each pair's border."""
        endpoints_by_direction = []
        for first_regions, second_regions in self.grid.get_endpoint_views(self.owners):
            is_border = first_regions != second_regions
            endpoints_by_direction.append(np.stack([first_regions[is_border], second_regions[is_border]]))
        endpoints = np.concatenate(endpoints_by_direction, axis=1)
        edge_keys = endpoints.min(axis=0) * len(self) + endpoints.max(axis=0)
        pair_keys, border_lengths = np.unique(edge_keys, return_counts=True)
        return np.stack(np.divmod(pair_keys, len(self)), axis=1), border_lengths
