"""Image representations and invalid arguments in `denoise`, `segment` and `stereo`."""

import numpy as np
import pytest
from PIL import Image

import sepset as ss
from sepset.vision import denoise, segment, stereo
from tests.vision.synthetic_images import (
    BLOBS,
    COLUMNS,
    DISC,
    ROWS,
    add_byte_noise,
    build_disc_scribbles,
    generate_stereo_pair,
)

IMAGE_CONVERSIONS = {
    "fractions": lambda gray_image: gray_image / 255,
    "single": lambda gray_image: (gray_image / 255).astype(np.float32),
    "16 bits": lambda gray_image: gray_image.astype(np.uint16) * 257,
    "signed": lambda gray_image: (gray_image.astype(int) - 128).astype(np.int8),
    "by columns": np.asfortranarray,
    "strided": lambda gray_image: gray_image.repeat(2, axis=1)[:, ::2],
    "lists": lambda gray_image: gray_image.tolist(),
    "one channel": lambda gray_image: gray_image[..., None],
    "RGBA": lambda gray_image: np.dstack([gray_image, gray_image, gray_image, np.full_like(gray_image, 255)]),
}


@pytest.mark.parametrize("convert_image", IMAGE_CONVERSIONS.values(), ids=list(IMAGE_CONVERSIONS))
def test_results_are_invariant_to_image_representation(convert_image):
    flipped_image = 255 * (BLOBS ^ (np.random.default_rng(0).random(BLOBS.shape) < 0.1)).astype(np.uint8)
    gray_image = add_byte_noise(80 + 90 * DISC, 30)
    left, right, _ = generate_stereo_pair()
    assert np.array_equal(denoise(convert_image(flipped_image)), convert_image(denoise(flipped_image)))
    assert np.array_equal(
        segment(convert_image(gray_image), build_disc_scribbles()), segment(gray_image, build_disc_scribbles())
    )
    assert np.array_equal(stereo(convert_image(left), convert_image(right), 8), stereo(left, right, 8))
    result = denoise(convert_image(gray_image))
    expected = np.array(convert_image(denoise(gray_image)))
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    zero_value, unit_value = np.array(convert_image(np.array([[0, 1]], np.uint8)), float).reshape(2, -1)[:, 0]
    assert np.abs(result.astype(float) - expected).max() <= 0.51 * (unit_value - zero_value)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: denoise(np.where(DISC, np.nan, ROWS)), r"nan at the pixel \[13, 26\]. Mark"),
        (lambda: denoise(ROWS, DISC.T), "mask has shape"),
        (lambda: denoise(ROWS, ROWS >= 0), "Every pixel"),
        (lambda: denoise(DISC, noise=10), "fraction of flipped"),
        (lambda: denoise(ROWS, smoothness=-1), "smoothness"),
        (lambda: denoise("cat.png"), "Load the file"),
        (lambda: denoise(np.zeros((3, 40, 40))), "channels last"),
        (lambda: denoise(np.zeros((0, 4))), "is empty"),
        (lambda: segment(ROWS, build_disc_scribbles().T), "scribbles has shape"),
        (
            lambda: segment(np.dstack([ROWS] * 3), np.dstack([build_disc_scribbles()] * 3)),
            "each color an integer label",
        ),
        (lambda: segment(ROWS, np.maximum(60 - np.hypot(ROWS - 24, COLUMNS - 30) ** 2, 0).astype(int)), "antialiasing"),
        (lambda: denoise(Image.new("P", (4, 4))), "palette"),
        (lambda: segment(ROWS, DISC), "at least two"),
        (lambda: segment(ROWS, build_disc_scribbles() / 4), "must be integers"),
        (lambda: segment(ROWS, ROWS * 60 + COLUMNS), "limit is 256"),
        (lambda: stereo(ROWS, ROWS.T, 4), "same shape"),
        (lambda: stereo(ROWS, ROWS, 10**12), "less than the images' width"),
        (lambda: stereo(ROWS, ROWS, (0, 16)), "list or a range"),
        (lambda: stereo(ROWS, ROWS, [0.5, 1]), "must be integers"),
        (lambda: stereo(ROWS, ROWS, 0), "at least 1"),
    ],
)
def test_vision_functions_reject_invalid_arguments(invalid_call, message):
    with pytest.raises(ss.SepsetError, match=message):
        invalid_call()
