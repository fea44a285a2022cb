"""The protocols of feature extractors for conditional random fields."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

from sepset.plugin.regions import Measure, Regions
from sepset.plugin.text import Column, Text

if TYPE_CHECKING:
    pass


class TextFeature(Protocol):
    """A feature extractor for tokens. A registered one is a dataclass, and is serialized by its fields."""

    def columns(self, text: Text) -> Iterable[Column]:
        """Compute attributes of every token.

        Parameters
        ----------
        text : Text
            The sentences.

        Returns
        -------
        iterable of Column
            The attributes. Each value of a column that occurs in training becomes a feature.
        """


class PixelFeature(Protocol):
    """A feature extractor for image regions or their adjacent pairs.

    A registered one is a dataclass, and is serialized by its fields.
    """

    def measures(self, regions: Regions) -> Iterable[Measure]:
        """Compute the feature values of one image.

        Parameters
        ----------
        regions : Regions
            The regions of the image.

        Returns
        -------
        iterable of Measure
            The values. Every image must produce measures with the same names.
        """
