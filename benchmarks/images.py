"""Images and their energies, for benchmarks and tests."""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from benchmarks.workloads import DATA_DIRECTORY


class StereoSettings(NamedTuple):
    """The parameters of a stereo energy. Edges whose gradient is within the threshold get the multiplier."""

    label_count: int
    max_matching_cost: int
    truncation_distance: int
    smoothness_weight: int
    gradient_threshold: int
    gradient_multiplier: int
    disparity_scale: int


GRABCUT_IMAGE_NAMES = ("banana1", "llama", "sheep", "teddy")
STEREO_SETTINGS = {
    "tsukuba": StereoSettings(16, 255, 2, 20, 8, 2, 16),
    "teddy": StereoSettings(60, 16, 1, 10, 10, 3, 4),
}

_SCRIBBLE_COLORS = {1: (219, 0, 0), 2: (255, 255, 207)}
_MIXED_MASK_VALUE = 128


def load_image(name: str, mode: str = "RGB") -> np.ndarray:
    return np.array(Image.open(DATA_DIRECTORY / "images" / name).convert(mode))


def generate_blobs(shape: tuple[int, ...], width: float, seed: int = 0) -> np.ndarray:
    """Return a binary image of smooth shapes."""
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), width) > 0


def generate_binary_energy(side_length: int, noise_type: str) -> tuple[np.ndarray, list]:
    """Return unary energies and Potts weights for shapes under "flips", or under Gaussian "noise"."""
    clean_image = generate_blobs((side_length, side_length), 12)
    rng = np.random.default_rng(1)
    if noise_type == "flips":
        noisy_image = clean_image ^ (rng.random(clean_image.shape) < 0.1)
        return np.log(9) * np.stack([noisy_image, ~noisy_image], axis=-1), [1.0, 1.0]
    noisy_image = clean_image + rng.normal(size=clean_image.shape)
    contrast_weights = [2 * np.exp(-(np.diff(noisy_image, axis=axis) ** 2) / 8) for axis in (0, 1)]
    return np.stack([noisy_image**2, (noisy_image - 1) ** 2], axis=-1) / 2, contrast_weights


def load_stereo_pair(name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the left image, the right image, and the true disparities, which are 0 where unknown."""
    true_disparities = load_image(f"stereo/{name}-truedispL.png", "L") / STEREO_SETTINGS[name].disparity_scale
    return load_image(f"stereo/{name}-imL.png"), load_image(f"stereo/{name}-imR.png"), true_disparities


def build_stereo_model(name: str) -> tuple[np.ndarray, np.ndarray, list]:
    """Return integer unary energies, pair energies and weights, after the Middlebury benchmark of MRFs."""
    settings = STEREO_SETTINGS[name]
    left_image, right_image = (image.astype(np.int32) for image in load_stereo_pair(name)[:2])
    max_energy = 3 * settings.max_matching_cost
    unary_energy = np.full((*left_image.shape[:2], settings.label_count), max_energy, np.int32)
    disparities = range(settings.label_count)
    for disparity in disparities:
        left_pixels = left_image[:, disparity:]
        right_pixels = right_image[:, : right_image.shape[1] - disparity]
        dissimilarities = np.minimum(
            _compute_interval_distance(left_pixels, right_pixels), _compute_interval_distance(right_pixels, left_pixels)
        )
        unary_energy[:, disparity:, disparity] = np.minimum(dissimilarities.sum(-1), max_energy)
    weights = []
    for axis in (0, 1):
        is_smooth = np.abs(np.diff(left_image, axis=axis)).max(-1) <= settings.gradient_threshold
        multipliers = np.where(is_smooth, settings.gradient_multiplier, 1)
        weights.append((settings.smoothness_weight * multipliers).astype(np.int32))
    pair_energy = np.minimum(np.abs(np.subtract.outer(disparities, disparities)), settings.truncation_distance)
    return unary_energy, pair_energy.astype(np.int32), weights


def _compute_interval_distance(pixels: np.ndarray, reference_pixels: np.ndarray) -> np.ndarray:
    """Return each pixel's distance to the values that the reference takes within half a pixel (Birchfield-Tomasi)."""
    lower_bounds = (reference_pixels + ndimage.minimum_filter1d(reference_pixels, 3, axis=1)) // 2
    upper_bounds = (reference_pixels + ndimage.maximum_filter1d(reference_pixels, 3, axis=1)) // 2
    return np.maximum(np.maximum(lower_bounds - pixels, pixels - upper_bounds), 0)


def load_grabcut_image(name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a photograph; its scribbles, with 1 for the background and 2 for the object; and its mask."""
    scribble_image = load_image(f"grabcut/{name}-scribbles.png")
    scribbles = sum(label * (scribble_image == color).all(-1) for label, color in _SCRIBBLE_COLORS.items())
    return load_image(f"grabcut/{name}.jpg"), scribbles, load_image(f"grabcut/{name}-gt.png", "L")


def compute_intersection_over_union(predicted_mask: np.ndarray, true_mask: np.ndarray) -> float:
    """Return the intersection over union, without the pixels that `true_mask` labels as mixed."""
    is_labeled = true_mask != _MIXED_MASK_VALUE
    is_predicted = predicted_mask[is_labeled]
    is_object = true_mask[is_labeled] == 255
    return (is_predicted & is_object).sum() / (is_predicted | is_object).sum()


def generate_scenes(
    image_count: int, side_length: int, seed: int, noise: float = 0.35
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return color images of smooth shapes with four labels, under uneven illumination and noise, and the labels."""
    rng = np.random.default_rng(seed)
    colors = np.random.default_rng(0).uniform(0.2, 0.8, (4, 3))
    shape = (image_count, side_length, side_length)
    random_fields = ndimage.gaussian_filter(rng.normal(size=(*shape, 5)), (0, 6, 6, 0))
    labels = random_fields[..., :4].argmax(axis=-1)
    illumination = random_fields[..., 4:]
    return list(colors[labels] + illumination + noise * rng.normal(size=(*shape, 3))), list(labels)
