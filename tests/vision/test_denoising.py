"""Accuracy of `denoise`, and agreement with its model."""

import numpy as np
import pytest

import sepset as ss
from benchmarks import images
from sepset.vision import denoise
from tests.vision.synthetic_images import COLUMNS, DISC, ROWS, add_byte_noise, compute_rmse, requires_data


@pytest.mark.parametrize("rate", [0, 0.03, 0.15])
def test_denoise_corrects_flipped_pixels(rate):
    clean_image = images.generate_blobs((90, 90), 8)
    flipped_image = clean_image ^ (np.random.default_rng(0).random(clean_image.shape) < rate)
    result, model = denoise(flipped_image, return_model=True)
    assert (result != clean_image).mean() <= rate / 8
    assert np.array_equal(ss.infer(model).mpe().to_array(), result)


def test_denoise_model_is_uncertain_at_borders():
    flipped_image = DISC ^ (np.random.default_rng(0).random(DISC.shape) < 0.1)
    uncertainty = ss.infer(denoise(flipped_image, return_model=True)[1], "loopy-bp").marginals().to_array().min(axis=-1)
    is_border = np.abs(np.hypot(ROWS - 24, COLUMNS - 30) - 12) < 1.5
    assert uncertainty[is_border].mean() > 10 * uncertainty[~is_border].mean()


def test_denoise_returns_optimum_of_grayscale_model():
    for seed in range(3):
        image = np.random.default_rng(seed).normal(size=(2, 4))
        result, model = denoise(image, [[0, 1, 0, 0], [0, 0, 0, 0]], noise=1.5, smoothness=0.3, return_model=True)
        observed_values = np.delete(image, 1)
        levels = np.linspace(observed_values.min(), observed_values.max(), model.unary_energy.shape[1])
        assert result == pytest.approx(levels[ss.infer(model, "junction-tree").mpe().to_array()], abs=1.5 / 8)


def test_denoise_removes_gaussian_and_impulse_noise_and_inpaints():
    clean_image = 60 + COLUMNS + 80 * DISC
    rng = np.random.default_rng(1)
    image = add_byte_noise(clean_image, 15)
    is_missing = rng.random(clean_image.shape) < 0.3
    assert compute_rmse(denoise(image), clean_image) < 5
    assert compute_rmse(denoise(np.where(is_missing, np.nan, image), is_missing), clean_image) < 8
    assert np.array_equal(denoise(np.ma.array(image, mask=is_missing)), denoise(image, is_missing))
    impulse_image = np.where(
        rng.random(clean_image.shape) < 0.05, rng.choice([0, 255], clean_image.shape), add_byte_noise(clean_image, 3)
    )
    assert compute_rmse(denoise(impulse_image), clean_image) < 5
    color_image = np.dstack([image, add_byte_noise(255 - clean_image, 15, seed=2)])
    assert np.array_equal(denoise(color_image)[..., 0], denoise(image))


def test_denoise_preserves_noiseless_images():
    drawing = 100 + 50 * DISC.astype(np.uint8)
    drawing[10, :] = 255
    drawing[40, 5] = 0
    for image in (drawing, np.full((3, 3), 7), np.array([[0.5]]), np.arange(3.0)[None]):
        assert np.array_equal(denoise(image), image)
    noisy_drawing = add_byte_noise(drawing, 9)
    assert np.array_equal(denoise(noisy_drawing, smoothness=0), noisy_drawing)


@requires_data
def test_denoise_restores_public_binary_image():
    clean_image, flipped_image = (images.load_image(f"binary/ai-{variant}.png") for variant in ("clean", "noisy"))
    assert (denoise(flipped_image) != clean_image).mean() < 0.005


def test_denoise_estimates_noise_despite_padding_and_missing_rows():
    clean_image = 60 + COLUMNS + 80 * DISC
    image = add_byte_noise(clean_image, 15)
    assert compute_rmse(denoise(np.pad(image, 40, constant_values=128))[40:-40, 40:-40], clean_image) < 6
    assert compute_rmse(denoise(image, ROWS % 2), clean_image) < 9


@pytest.mark.parametrize("outlier", [1e3, 1e6, -9999, -3.4e38])
def test_denoise_is_robust_to_outlier(outlier):
    clean_image = (COLUMNS + 80 * DISC) / 255
    image = clean_image + np.random.default_rng(0).normal(0, 0.04, clean_image.shape)
    image[5, 5] = clean_image[5, 5] = outlier
    assert compute_rmse(denoise(image), clean_image) < 0.015


def test_denoise_removes_weak_noise_in_large_range():
    clean_image = 60_000 * DISC + ROWS
    assert (
        compute_rmse(denoise(clean_image + np.random.default_rng(0).normal(0, 5, clean_image.shape)), clean_image) < 2.5
    )


def assert_matches_threshold_cuts(image, mask, smoothness, stride):
    """Under total variation, the pixels whose optimum exceeds a threshold form a binary cut (Hochbaum, 2001)."""
    result, model = denoise(image[..., None], mask, noise=1, smoothness=smoothness, return_model=True)
    unary = model.unary_energy.reshape(*image.shape, -1)
    grid = model.lattice
    levels = np.linspace(image[~mask].min(), image[~mask].max(), unary.shape[-1])
    for label in range(0, len(levels) - 1, stride):
        binary_model = ss.PairwiseMRF.grid(
            unary[..., label : label + 2], 1 - np.eye(2), grid.split_edge_values(model.weights), grid.neighbor_count
        )
        is_above = ss.infer(binary_model).mpe().to_array() == 1
        threshold = levels[label : label + 2].mean()
        assert (np.where(is_above, threshold - result[..., 0], result[..., 0] - threshold) < 0.2).all()


@pytest.mark.parametrize("shape", [(1, 2500), (2500, 1), (3, 1100), (40, 60), (5, 20, 60)])
@pytest.mark.parametrize("smoothness", [0.5, 6])
def test_denoise_matches_threshold_cuts(shape, smoothness):
    rng = np.random.default_rng(0)
    image = 4 * images.generate_blobs(shape, 4) + rng.uniform(-2, 2, shape)
    assert_matches_threshold_cuts(image, rng.random(shape) < 0.1, smoothness, stride=8)


@pytest.mark.parametrize(("smoothness", "radius"), [(1, 0), (1, 20), (3, 20), (12, 0), (12, 20), (60, 0)])
def test_denoise_matches_threshold_cuts_on_smooth_images_with_holes(smoothness, radius):
    distance = np.hypot(ROWS - 24, COLUMNS - 25)
    assert_matches_threshold_cuts(distance / 5 + np.sin(COLUMNS / 4), distance < radius, smoothness, stride=1)


@pytest.mark.parametrize("smoothness", [1, 30, 1000, 1e12])
@pytest.mark.parametrize("shape", [(1, 600), (600, 1)])
def test_denoise_flattens_ramp_ends_under_strong_prior(shape, smoothness):
    """The residuals of each flat end sum to the weight of one edge."""
    ramp, gradient = np.linspace(0, 5, 600, retstep=True)
    edge_weight = smoothness / (2 + np.sqrt(2))  # its fraction among two straight directions and two diagonal ones
    flat_level = min(np.sqrt(2 * edge_weight * gradient), 2.5)
    result = denoise(ramp.reshape(shape), noise=1, smoothness=smoothness)
    np.testing.assert_allclose(result.ravel(), ramp.clip(flat_level, 5 - flat_level), atol=0.2)


def test_denoise_returns_mean_under_extreme_prior():
    image = 1e5 * np.random.default_rng(0).uniform(size=(12, 16))
    np.testing.assert_allclose(denoise(image, noise=1, smoothness=1e9), image.mean(), rtol=0, atol=0.2)


def test_loopy_bp_converges_near_start_assignment():
    model = ss.PairwiseMRF.grid(np.zeros((9, 9, 2)), 1 - np.eye(2), 2.0)
    for label in (0, 1):
        assert ss.infer(model, "loopy-bp", start=np.full((9, 9), label)).marginals().to_array()[..., label].min() > 0.9


@pytest.mark.parametrize("shape", [(150, 12), (60, 5, 4, 1)])
def test_denoise_does_not_depend_on_bands_or_threads(shape, monkeypatch):
    image = np.random.default_rng(0).normal(size=shape).cumsum(axis=0)
    expected = denoise(image, noise=1.0)
    monkeypatch.setattr("sepset.vision.total_variation._MIN_BAND_PIXELS", 1)
    results = [denoise(image, noise=1.0, threads=thread_count) for thread_count in (1, 2, 7)]
    assert len({result.tobytes() for result in results}) == 1
    assert np.abs(results[0] - expected).max() < 1e-4 < np.abs(expected - image).mean()
