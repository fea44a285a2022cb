"""Benchmarks of the image functions and of spectral unmixing."""

import numpy as np

from benchmarks import images, spectra
from benchmarks.suite import ShortBenchmark


class Images(ShortBenchmark):
    """A generated image of 128 x 128 pixels."""

    def setup(self) -> None:
        from sepset import vision

        self.vision = vision
        ([self.image], [labels]) = images.generate_scenes(1, 128, 0)
        self.scribbles = np.where(np.arange(128) % 32 == 0, labels + 1, 0)

    def time_denoise(self) -> None:
        self.vision.denoise(self.image)

    def time_denoise_binary(self) -> None:
        self.vision.denoise(self.image[..., 0] > np.median(self.image[..., 0]))

    def time_segment(self) -> None:
        self.vision.segment(self.image, self.scribbles)

    def time_stereo(self) -> None:
        self.vision.stereo(np.roll(self.image, 5, axis=1), self.image, 16)

    def peakmem_stereo(self) -> None:
        self.time_stereo()


class PixelLabeling(ShortBenchmark):
    """Three images of 96 x 96 pixels."""

    params = (None, 30)
    param_names = ("superpixels",)

    def setup(self, superpixels: int | None) -> None:
        from sepset.crf import PixelCRF

        self.X, self.y = images.generate_scenes(3, 96, 0)
        self.crf = PixelCRF(superpixels=superpixels, max_iter=10).fit(self.X, self.y)

    def time_fit(self, _: object) -> None:
        self.crf.fit(self.X, self.y)

    def time_predict(self, _: object) -> None:
        self.crf.predict(self.X)


class Unmixing(ShortBenchmark):
    """A cube of 16 x 16 pixels."""

    def setup(self) -> None:
        from sepset.vision import unmix

        self.unmix = unmix
        self.scene = spectra.generate_cube(0, 16)

    def time_known_spectra(self) -> None:
        self.unmix(self.scene.cube, self.scene.spectra, samples=200, seed=0)

    def time_blind_unmixing(self) -> None:
        self.unmix(self.scene.cube, 4, samples=200, seed=0)
