"""The preprocessing of a fitted `PixelCRF`: scaling, superpixel segmentation, and feature computation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sepset.crf import pixel_features
from sepset.crf.pixels.inputs import ChannelScaler, Pixels
from sepset.crf.pixels.mean_field import ImageFeatures
from sepset.errors import EvidenceError, InvalidArgument
from sepset.plugin.regions import Regions
from sepset.runtime.options import validate_integer
from sepset.utils.names import format_values

_MAX_SWEEP_COUNT = 200  # training stores the beliefs of every sweep
_SLIC_COMPACTNESS = 0.1  # for one channel with values from 0 to 1
_STORED_KEYS = ("features", "area", "sweeps", "scale", "names")
"""The key of each field of `FeatureExtractor` in a `.sepset` file."""


class FeatureExtractor(NamedTuple):
    """The options of a fit, which later changes to the estimator's parameters do not affect."""

    features: list[Any]
    superpixel_area: int | None
    sweep_count: int
    scaler: ChannelScaler
    feature_names: Any = None
    """The names of the region features and of the pair features, or None before the first training image."""

    @classmethod
    def from_options(
        cls, features: Any, superpixels: Any, sweeps: Any, scaler: ChannelScaler, feature_names: Any = None
    ) -> FeatureExtractor:
        """Validate the parameters of a `PixelCRF`, and create an extractor."""
        sweep_count = validate_integer("sweeps", sweeps, 0)
        if sweep_count > _MAX_SWEEP_COUNT:
            raise InvalidArgument(f"sweeps must be at most {_MAX_SWEEP_COUNT}, but got {sweep_count:,}.")
        area = None if superpixels is None else validate_integer("superpixels", superpixels, 2)
        if feature_names:
            feature_names = tuple(feature_names)
        return cls(pixel_features.validate_features(features), area, sweep_count, scaler, feature_names)

    def to_data(self) -> dict[str, Any]:
        """Serialize the extractor to built-in types."""
        return dict(zip(_STORED_KEYS, map(pixel_features.REGISTRY.serialize_value, self), strict=True))

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> FeatureExtractor:
        """Validate the result of `to_data`, and rebuild the extractor."""
        values = [pixel_features.REGISTRY.deserialize_value(data[key]) for key in _STORED_KEYS]
        features, area, sweep_count, scaler_fields, feature_names = values
        return cls.from_options(features, area, sweep_count, ChannelScaler.from_data(*scaler_fields), feature_names)

    def build_regions(self, pixels: Pixels, name: str) -> Regions:
        """Scale the image, and segment it by SLIC if there is a `superpixel_area` and it has no superpixel map."""
        image = self.scaler.scale_image(pixels.image, name)
        region_ids = pixels.superpixels
        if region_ids is None and self.superpixel_area is not None:
            from skimage.segmentation import slic

            segment_count = max(image[..., 0].size // self.superpixel_area, 1)
            compactness = _SLIC_COMPACTNESS * np.sqrt(image.shape[-1])
            region_ids = slic(image, segment_count, compactness, sigma=1, convert2lab=False)
        if region_ids is not None:
            region_ids = np.unique(region_ids, return_inverse=True)[1].reshape(region_ids.shape)
        return Regions(image, pixels.probabilities, region_ids)

    def extract_features(self, pixels: Pixels, name: str) -> tuple[Regions, ImageFeatures]:
        """Return the regions and their features, or raise `EvidenceError` if the features differ from training."""
        regions = self.build_regions(pixels, name)
        image_features = ImageFeatures.from_regions(regions, self.features)
        self.validate_feature_names(image_features.names, name)
        return regions, image_features

    def validate_feature_names(self, feature_names: tuple[list[str], list[str]], name: str) -> None:
        """Raise `EvidenceError` if the image `name` has other features than the training images."""
        if self.feature_names not in (None, feature_names):
            actual_names = {*feature_names[0], *feature_names[1]}
            expected_names = {*self.feature_names[0], *self.feature_names[1]}
            raise EvidenceError(
                f"{name} differs from the training images in the features "
                f"{format_values(sorted(actual_names ^ expected_names))}. "
                "Pass probabilities for the same classes, or superpixels, with all images or with none."
            )
