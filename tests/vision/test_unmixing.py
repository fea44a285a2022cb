"""Unmixing against quadrature, against its own generative model, and on scenes with known abundances."""

import itertools
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

import sepset as ss
from benchmarks import spectra
from benchmarks.spectra import compute_coverage, compute_matched_angles, compute_rmse, solve_least_squares
from sepset.vision.unmixing import MixingModel, chains, fitting, unmix

LIBRARY = np.array([[1.0, 0.2, 0.1], [0.8, 0.5, 0.2], [0.1, 0.2, 0.4]])
SUPPORTS = np.array(list(itertools.product([0, 1], repeat=3))[1:])


def compute_support_prior(model, pixel_count):
    """Return the prior probability of each combination of supports in a patch, with an axis for each pixel."""
    counts = SUPPORTS[np.indices([len(SUPPORTS)] * pixel_count)].sum(axis=0)
    weights = special.beta(model.rates[0] + counts, model.rates[1] + pixel_count - counts).prod(axis=-1)
    return weights / weights.sum()


def compute_quadrature_nodes(model, pixel, support):
    """Return the abundances, the brightness and the unnormalized posterior weight of each node of a (u, v) grid."""
    points, weights = special.roots_sh_legendre(32)
    u, v, brightness = (grid.ravel() for grid in np.meshgrid(points, points, 3 * points**2, indexing="ij"))
    weights = np.einsum("i,j,k->ijk", weights, weights, 6 * points * weights).ravel()
    simplex_points = [[np.ones_like(u)], [u, 1 - u], [1 - u, u * v, u * (1 - v)]]
    abundances = np.zeros((u.size, 3))
    abundances[:, support > 0] = np.transpose(simplex_points[support.sum() - 1])
    weights *= stats.t.pdf(brightness, 3, 1, model.brightness_spread) * (2 * u if support.all() else 1)
    brightness = brightness * model.brightness
    squared_residuals = np.square(pixel - brightness[:, None] * abundances @ model.spectra).sum(axis=1)
    dof = model.noise_dof
    return abundances, brightness, weights * (dof * model.noise**2 + squared_residuals) ** (-(dof + pixel.size) / 2)


@pytest.mark.parametrize(("band_count", "second_pixel"), [(3, [0.6, 0.5, 0.45]), (2, [0.1, 0.0, 0.05])])
def test_posterior_matches_quadrature(band_count, second_pixel, monkeypatch):
    monkeypatch.setattr(
        chains, "_BIRTH_PROPOSALS_PER_VISIT", 1
    )  # as in a large library, a sweep skips some absent materials
    model = MixingModel(
        LIBRARY[:, :band_count], noise=0.12, noise_dof=12, rates=(0.4, 0.7), brightness=1.2, brightness_spread=0.3
    )
    cube = np.array([[[1.0, 0.3, 0.1], second_pixel]])[..., :band_count]
    result = unmix(cube, model, samples=60_000, level=0.98, seed=0)
    grids = [[compute_quadrature_nodes(model, pixel, support) for support in SUPPORTS] for pixel in cube[0]]
    evidence = np.array([[weights.sum() for *_, weights in pixel_grids] for pixel_grids in grids])
    joint = compute_support_prior(model, 2) * np.outer(*evidence)
    for pixel, pixel_grids in enumerate(grids):
        abundances, brightness, weights = map(np.concatenate, zip(*pixel_grids, strict=True))
        weights *= np.repeat(
            joint.sum(axis=1 - pixel) / joint.sum() / evidence[pixel], len(weights) // len(pixel_grids)
        )
        assert result.abundances[0, pixel] == pytest.approx(weights @ abundances, abs=0.008)
        assert result.presence[0, pixel] == pytest.approx(weights @ (abundances > 0), abs=0.012)
        assert result.brightness[0, pixel] == pytest.approx(weights @ brightness, abs=0.008)
        assert (weights @ (abundances > result.upper[0, pixel] + 0.01) < 0.02).all()
        assert (weights @ (abundances >= result.upper[0, pixel] - 0.01) > 0.004).all()


def test_sampled_patches_match_enumeration():
    model = MixingModel(LIBRARY, noise=0.1, rates=(0.4, 0.7), patch=(1, 2))
    is_present = model.sample((2000, 2), seed=0).abundances > 0
    counts = np.bincount((is_present @ [4, 2, 1] - 1) @ [7, 1], minlength=49)
    assert stats.chisquare(counts, 2000 * compute_support_prior(model, 2).ravel()).pvalue > 0.001


def test_unmix_recovers_generating_model():
    library = spectra.generate_cube(0, 1, 6).spectra
    scene = MixingModel(library, noise=0.02, noise_dof=20, brightness=3, brightness_spread=0.2).sample((27, 21), seed=1)
    result = unmix(scene.cube, library, seed=0)
    fitted_model = result.model
    assert (result.noise, fitted_model.brightness) == pytest.approx((0.02, 3), rel=0.05)
    assert (fitted_model.noise_dof, fitted_model.brightness_spread) == pytest.approx((20, 0.2), rel=0.25)
    assert 0.86 < compute_coverage(result.lower, result.upper, scene.abundances) < 0.94
    assert compute_rmse(result.brightness, scene.brightness) < 0.01
    assert result.abundances.sum(axis=2) == pytest.approx(np.ones((27, 21)))
    assert result.info.converged
    assert not result.info.exact


def test_unmix_is_more_accurate_than_least_squares():
    cube, library, true_abundances = spectra.generate_cube(7, 24)
    result = unmix(cube, library, seed=0)
    assert compute_rmse(result.abundances, true_abundances) < 0.4 * compute_rmse(
        solve_least_squares(cube, library), true_abundances
    )
    assert 0.85 < compute_coverage(result.lower, result.upper, true_abundances) < 0.95


def test_unmix_matches_jasper_ridge_reference(data):
    cube, library, true_abundances = spectra.load_public_cube("jasper_ridge", data)
    assert compute_rmse(unmix(cube, library, seed=0).abundances, true_abundances) <= 0.05


@pytest.mark.parametrize("step", [1, 10], ids=["200 bands", "fewer bands than spectra"])
def test_unmix_is_exact_on_noiseless_cube(step):
    cube, library, true_abundances = spectra.generate_cube(1, 11, decibels=math.inf)
    result = unmix(cube[..., ::step], library[:, ::step], seed=0)
    assert np.abs(result.abundances - true_abundances).max() < 1e-4
    assert result.noise < 1e-4


def test_unmix_splits_abundance_between_indistinguishable_spectra():
    cube, library, true_abundances = spectra.generate_cube(2, 8, 3)
    result = unmix(cube, np.vstack([library, library[0] + 1e-5 * np.sin(np.arange(200))]), tolerance=0.04, seed=0)
    assert result.abundances[..., [0, 3]].mean(axis=(0, 1)) == pytest.approx(
        [true_abundances[..., 0].mean() / 2] * 2, abs=0.04
    )


def test_unmix_is_robust_to_outlier_pixels():
    cube, library, true_abundances = spectra.generate_cube(3, 16, 6, decibels=40)
    cube[0, :6] = library
    cube[1, 0] = 65535
    cube[1, 1] /= 20
    cube[1, 2] *= -1
    result = unmix(cube, library, seed=0)
    assert result.noise == pytest.approx(0.005, rel=0.1)
    assert result.abundances[0, :6] == pytest.approx(np.eye(6), abs=0.01)
    assert result.brightness[1, 1] == pytest.approx(1 / 20, rel=0.02)
    assert compute_rmse(result.abundances[2:], true_abundances[2:]) < 0.006


@pytest.mark.parametrize(("decibels", "max_degrees"), [(30, 0.4), (math.inf, 0.1)])
def test_blind_unmixing_finds_the_spectra(decibels, max_degrees):
    cube, library, true_abundances = spectra.generate_cube(4, 24, 4, decibels)
    result = unmix(cube, 4, seed=0)
    angles, order = compute_matched_angles(result.spectra, library)
    assert angles.max() < max_degrees
    assert compute_rmse(result.abundances[..., order], true_abundances) < 0.03


def test_blind_unmixing_recovers_samson_spectra(data):
    cube, library, _ = spectra.load_public_cube("samson", data)
    assert compute_matched_angles(unmix(cube[::3, ::3], 3, seed=0).spectra, library)[0].max() < 4


@pytest.mark.parametrize("is_blind", [False, True])
def test_seeded_result_is_independent_of_thread_count(is_blind):
    cube, library, _ = spectra.generate_cube(5, 25, 3)
    cube = cube[:, :17, ::10]
    library = 3 if is_blind else library[:, ::10]
    serial_result, parallel_result = (unmix(cube, library, seed=1, threads=threads) for threads in (1, 3))
    assert np.array_equal(serial_result.abundances, parallel_result.abundances)
    assert np.array_equal(serial_result.upper, parallel_result.upper)


def test_unmix_reports_unconverged_chains():
    cube, library, _ = spectra.generate_cube(0, 1, 3)
    with pytest.raises(ss.NotConverged, match="standard error exceeds 1e-09 in 1 of the pixels") as error_info:
        unmix(cube, library, tolerance=1e-9, seed=0)
    assert not error_info.value.partial.info.converged
    with pytest.warns(UserWarning, match="not converged within the budget"):
        assert not unmix(cube, library, tolerance=1e-9, samples=40, seed=0).info.converged


def test_unmix_reports_unconverged_em(monkeypatch):
    monkeypatch.setattr(fitting, "_MAX_STAGES", 1)
    with pytest.raises(ss.NotConverged, match="still drift"):
        unmix(spectra.generate_cube(4, 16, 4, math.inf).cube, 4, seed=0)


def test_unmix_example_plots_accurate_estimate():
    script_globals = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "unmix.py"))
    library, scene = script_globals["generate_scene"](side=12)
    _, truth_axes, estimate_axes, *_ = script_globals["plot_result"](scene, unmix(scene.cube, library, seed=0)).axes
    assert compute_rmse(estimate_axes.images[0].get_array(), truth_axes.images[0].get_array()) < 0.04
