"""With default options, `segment` adapts to the noise and the size of its input."""

import numpy as np
import pytest
from scipy import ndimage

from benchmarks import images
from sepset.vision import segment
from tests.vision.synthetic_images import add_noise

ROWS, COLUMNS = np.indices((96, 96))


def compute_overlap(mask, expected):
    return (mask & expected).sum() / (mask | expected).sum()


def build_scribbles(shape, half_length):
    """Return a stroke at the center and a strip at the edge, both in the middle slice of a volume."""
    scribbles = np.zeros(shape, int)
    plane = scribbles[shape[0] // 2] if len(shape) == 3 else scribbles
    row, column = np.array(plane.shape) // 2
    plane[row - 2 : row + 2, column - half_length : column + half_length] = 2
    plane[1:3] = 1
    return scribbles


def compute_offsets(shape):
    return np.moveaxis(np.indices(shape), 0, -1) - np.array(shape) // 2


@pytest.mark.parametrize(
    ("shape", "radius", "sd", "min_overlap"),
    [
        ((48, 64, 64), 16, 0.5, 0.9),
        ((24, 32, 32), 7, 0.5, 0.9),
        ((24, 32, 32), 10, 0.8, 0.85),
        ((32, 32), 8, 0.5, 0.9),
        ((128, 128), 40, 1, 0.9),
    ],
)
def test_segment_finds_a_noisy_ball(shape, radius, sd, min_overlap):
    ball = np.linalg.norm(compute_offsets(shape), axis=-1) < radius
    scribbles = build_scribbles(shape, min(radius - 2, 8))
    assert compute_overlap(segment(add_noise(ball, sd), scribbles) == 2, ball) > min_overlap


@pytest.mark.parametrize("seed", range(8))
def test_segment_finds_noisy_rods(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(24, 48, 2 + seed % 2))
    offsets = compute_offsets(shape)
    rod = np.linalg.norm(offsets[..., :-1], axis=-1) < rng.uniform(4, 7)
    rod &= np.abs(offsets[..., -1]) < 0.4 * shape[-1]
    image = add_noise(rod, rng.uniform(0.1, 0.6), seed)
    assert compute_overlap(segment(image, build_scribbles(shape, 8)) == 2, rod) > 0.85


@pytest.mark.parametrize("seed", [0, 1])
def test_segment_recovers_a_region_that_collapsed(seed):
    shape = (400, 400)
    offsets = np.abs(compute_offsets(shape))
    rod = (offsets[..., 0] < 4) & (offsets[..., 1] < 150)
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 0.8)
    assert compute_overlap(segment(rod + 0.5 * noise / noise.std(), build_scribbles(shape, 40)) == 2, rod) > 0.8


@pytest.mark.parametrize("step", [3, 4])
def test_segment_finds_the_object_in_a_small_gray_photograph(data, step):
    image, scribbles, mask = (array[::step, ::step] for array in images.load_grabcut_image("banana1"))
    assert images.compute_intersection_over_union(segment(image.mean(axis=-1), scribbles) == 2, mask) > 0.9


def test_segment_follows_an_edge_between_equal_colors():
    scribbles = np.zeros(ROWS.shape, int)
    scribbles[46:50, 20:36] = 1
    scribbles[46:50, 60:76] = 2
    labels = segment(add_noise(np.abs(COLUMNS - 48) > 1, 0.1), scribbles)
    assert np.mean(labels == 1 + (COLUMNS > 48)) > 0.97
