"""Synthetic images and helpers that the vision tests share."""

import numpy as np
import pytest

from benchmarks import images
from benchmarks.workloads import DATA_DIRECTORY

requires_data = pytest.mark.skipif(not (DATA_DIRECTORY / "images").exists(), reason="the public images are absent")
BLOBS = images.generate_blobs((48, 60), 5)
ROWS, COLUMNS = np.indices(BLOBS.shape)
DISC = np.hypot(ROWS - 24, COLUMNS - 30) < 12


def add_byte_noise(clean_image, sd, seed=0):
    return np.clip(
        np.rint(clean_image + sd * np.random.default_rng(seed).normal(size=clean_image.shape)), 0, 255
    ).astype(np.uint8)


def build_disc_scribbles(background=1, foreground=2):
    scribbles = np.zeros(DISC.shape, np.array(foreground).dtype)
    scribbles[2, 2:50] = background
    scribbles[24, 24:36] = foreground
    return scribbles


def generate_stereo_pair():
    """Return a random-dot stereogram and its disparities: 5 on a disc, and 2 on the background."""
    right = np.random.default_rng(0).integers(0, 256, DISC.shape, np.uint8)
    true_disparities = np.where(DISC, 5, 2)
    return right[ROWS, np.maximum(COLUMNS - true_disparities, 0)], right, true_disparities


def compute_rmse(result, clean_image):
    return np.sqrt(np.mean((result.astype(float) - clean_image) ** 2))


def add_noise(clean_image, sd, seed=0):
    return clean_image + np.random.default_rng(seed).normal(0, sd, clean_image.shape)
