"""Graphical models of images: denoising, segmentation, stereo matching and spectral unmixing, on arrays."""

from sepset.vision.denoising import denoise
from sepset.vision.segmentation import segment
from sepset.vision.stereo_matching import stereo
from sepset.vision.unmixing import MixingModel, Scene, Unmixing, unmix

__all__ = ["MixingModel", "Scene", "Unmixing", "denoise", "segment", "stereo", "unmix"]
