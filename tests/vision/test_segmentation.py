"""Accuracy of `segment`, and agreement with its model."""

import numpy as np

import sepset as ss
from benchmarks import images
from sepset.vision import segment
from tests.vision.synthetic_images import COLUMNS, DISC, ROWS, add_byte_noise, build_disc_scribbles, requires_data


def test_segment_preserves_scribble_labels():
    image = add_byte_noise(np.where(DISC[..., None], [200, 60, 60], [60, 90, 60]), 25)
    image[38:46, 2:10] = image[20:28, 26:34]  # of the disc's color, but disconnected from it
    result, model = segment(image, build_disc_scribbles(7, np.int16(-3)), return_model=True)
    assert result.dtype == np.int16
    assert (result != np.where(DISC, -3, 7)).sum() < 8
    assert np.array_equal(np.array([-3, 7])[ss.infer(model).mpe().to_array()], result)
    assert segment(image, build_disc_scribbles(), connected=False, smoothness=0.3)[42, 6] == 2


def test_segment_handles_single_pixel_scribbles_and_volumes():
    true_labels = np.where(DISC, 3, 1 + (COLUMNS > 30))
    point_scribbles = np.zeros_like(true_labels)
    point_scribbles[5, 5] = 1
    point_scribbles[5, 55] = 2
    point_scribbles[24, 30] = 3
    assert (segment(add_byte_noise(60 * true_labels, 8), point_scribbles) != true_labels).mean() < 0.01
    volume = np.stack([DISC] * 5)
    scribbles = np.zeros((5, *DISC.shape), int)
    scribbles[2] = build_disc_scribbles()
    assert (segment(add_byte_noise(80 + 90 * volume, 15), scribbles) != 1 + volume).mean() < 0.01


@requires_data
def test_segment_matches_grabcut_ground_truth():
    cases = map(images.load_grabcut_image, images.GRABCUT_IMAGE_NAMES)
    overlaps = [
        images.compute_intersection_over_union(segment(image, scribbles) == 2, mask) for image, scribbles, mask in cases
    ]
    assert np.mean(overlaps) >= 0.95


def test_segment_uses_channel_with_small_scale():
    rng = np.random.default_rng(0)
    image = np.dstack([rng.normal(0.1 * DISC, 0.02), rng.normal(2000, 300, DISC.shape)])
    assert (
        segment(image, np.ma.array(build_disc_scribbles() + 5 * (ROWS > 40), mask=ROWS > 40)) != 1 + DISC
    ).mean() < 0.02
