"""With default options, `denoise` adapts to its input and does not degrade it."""

import numpy as np
import pytest
from scipy import ndimage
from skimage import data as skimage_data

from benchmarks import images
from sepset.vision import denoise
from sepset.vision.flip_rate import estimate_flip_rate
from sepset.vision.noise_estimation import estimate_noise
from tests.vision.synthetic_images import add_noise

ROWS, COLUMNS = np.indices((96, 96))


def compute_gain(noisy_image, clean_image, **options):
    """Return the decibels by which denoising reduces the squared error."""
    return 10 * np.log10(
        np.mean((noisy_image - clean_image) ** 2) / np.mean((denoise(noisy_image, **options) - clean_image) ** 2)
    )


@pytest.mark.parametrize("name", ["grass", "gravel", "brick", "text", "page", "chelsea"])
def test_denoise_does_not_degrade_photographs(name):
    clean_image = getattr(skimage_data, name)() / 255
    gains = [compute_gain(add_noise(clean_image, sd), clean_image) for sd in (0.005, 0.02, 0.1)]
    assert min(gains) >= 0
    assert gains[-1] > 3


@pytest.mark.parametrize("seed", range(12))
def test_denoise_does_not_degrade_random_textures(seed):
    rng = np.random.default_rng(seed)
    shape = (20, 24, 24) if seed % 3 == 0 else tuple(rng.integers(40, 120, 2))
    clean_image = ndimage.gaussian_filter(rng.normal(size=shape), rng.uniform(0.6, 3))[..., None]
    for sd in clean_image.std() * np.array([0.02, 0.1, 0.3, 1]):
        noisy_image = add_noise(clean_image, sd, seed + 100)
        assert compute_gain(noisy_image, clean_image) >= 0
        assert compute_gain(noisy_image, clean_image, noise=sd) > -0.1
    assert compute_gain(noisy_image, clean_image) > 2


def test_denoise_smooths_flat_images_strongly():
    clean_image = skimage_data.moon()[:256, :256] / 255
    assert compute_gain(add_noise(clean_image, 0.15), clean_image) > 16


def test_denoise_removes_noise_that_grows_with_brightness():
    clean_image = skimage_data.camera()[:256, :256] / 255
    assert compute_gain(np.random.default_rng(0).poisson(100 * clean_image) / 100, clean_image) > 4


@pytest.mark.parametrize("shape", [(200, 200), (30, 30, 30), (1, 5000), (3, 2000)])
def test_estimate_noise_recovers_white_noise(shape):
    noisy_image = add_noise(np.zeros(shape), 0.1)
    assert estimate_noise(noisy_image, np.ones(shape, bool), None).sd == pytest.approx(0.1, rel=0.06)


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.25])
def test_estimate_flip_rate_recovers_the_rate(rate):
    clean_image = images.generate_blobs((300, 300), 8)
    noisy_image = clean_image ^ (np.random.default_rng(1).random(clean_image.shape) < rate)
    assert estimate_flip_rate(noisy_image, np.ones(clean_image.shape, bool)) == pytest.approx(rate, rel=0.15)


@pytest.mark.parametrize(
    "clean_image",
    [
        skimage_data.grass()[:160, :160] > 120,
        skimage_data.page() > 120,
        (ROWS + COLUMNS) % 7 == 0,
        (ROWS // 2 + COLUMNS // 2) % 2 == 0,
        images.generate_blobs((96, 96), 0.8),
        images.generate_blobs((20, 24, 24), 0.6)[..., None],
    ],
    ids=["grass", "page", "diagonals", "checkerboard", "blobs", "volume"],
)
def test_denoise_does_not_degrade_binary_detail(clean_image):
    for rate in (0, 0.01, 0.05, 0.2):
        is_flipped = np.random.default_rng(1).random(clean_image.shape) < rate
        assert np.count_nonzero(denoise(clean_image ^ is_flipped) != clean_image) <= np.count_nonzero(is_flipped)
