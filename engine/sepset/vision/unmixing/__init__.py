"""Bayesian spectral unmixing: the abundance of each material in each pixel of a hyperspectral cube."""

from sepset.vision.unmixing.api import unmix
from sepset.vision.unmixing.model import MixingModel, Scene
from sepset.vision.unmixing.result import Unmixing

__all__ = ["MixingModel", "Scene", "Unmixing", "unmix"]
