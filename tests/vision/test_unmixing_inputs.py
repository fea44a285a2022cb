"""Unmixing of cubes and libraries with various dtypes, units, missing values and errors."""

import pickle

import numpy as np
import pandas as pd
import pytest

import sepset as ss
from benchmarks import spectra
from sepset.vision import MixingModel, unmix

_SCENE = spectra.generate_cube(0, 10, 4, decibels=40)
CUBE = (2000 * _SCENE.cube[:9, :, ::10]).round()
LIBRARY = _SCENE.spectra[:, ::10]


def compute_abundances(cube=CUBE, library=LIBRARY, **options):
    return unmix(cube, library, seed=0, **options).abundances


def copy_with_value(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def test_unmix_is_invariant_to_dtype_and_layout():
    expected = compute_abundances()
    cubes = [CUBE.astype(dtype) for dtype in ("u2", ">i2", "f2", "f4")]
    cubes += [np.asfortranarray(CUBE), CUBE.repeat(2, axis=2)[..., ::2], CUBE.tolist(), np.ma.array(CUBE)]
    for cube in cubes:
        assert np.array_equal(compute_abundances(cube), expected)
    for library in (np.asfortranarray(LIBRARY), LIBRARY.tolist(), pd.DataFrame(LIBRARY)):
        assert np.array_equal(compute_abundances(library=library), expected)


@pytest.mark.parametrize(("cube_unit", "library_unit"), [(1, 1e4), (1e-30, 1), (1e40, 1e-40)])
def test_units_change_only_brightness_and_noise(cube_unit, library_unit):
    reference_result = unmix(CUBE, LIBRARY, seed=0)
    scaled_result = unmix(cube_unit * CUBE, library_unit * LIBRARY, seed=0)
    assert scaled_result.abundances == pytest.approx(reference_result.abundances, abs=0.02)
    assert scaled_result.brightness * library_unit / cube_unit == pytest.approx(reference_result.brightness, rel=0.005)
    assert scaled_result.noise / cube_unit == pytest.approx(reference_result.noise, rel=0.02)


@pytest.mark.parametrize("patch", [1, (2, 3), 32])
def test_patches_need_not_divide_the_cube(patch):
    assert spectra.compute_rmse(compute_abundances(patch=patch), _SCENE.abundances[:9]) < 0.03


def test_pixels_without_data_are_nan():
    is_missing = np.zeros(CUBE.shape[:2], bool)
    is_missing[2, 3] = is_missing[:, 8:] = True
    expected = compute_abundances(copy_with_value(CUBE, is_missing, np.nan))
    assert np.array_equal(np.isnan(expected).any(axis=2), is_missing)
    assert spectra.compute_rmse(expected[~is_missing], _SCENE.abundances[:9][~is_missing]) < 0.03
    masked_cube = np.ma.array(CUBE.astype("u2"), mask=np.broadcast_to(is_missing[..., None], CUBE.shape))
    for cube in (
        copy_with_value(CUBE, is_missing, 0),
        copy_with_value(CUBE, is_missing, -9999),
        copy_with_value(CUBE, (is_missing, 5), np.nan),
        masked_cube,
    ):
        assert np.array_equal(compute_abundances(cube), expected, equal_nan=True)


def test_unmix_ignores_bands_without_data():
    cube = copy_with_value(copy_with_value(CUBE, np.s_[..., 3], np.nan), np.s_[0, 0], 0)
    expected = compute_abundances(np.delete(cube, 3, 2), np.delete(LIBRARY, 3, 1))
    assert np.array_equal(
        compute_abundances(cube, copy_with_value(LIBRARY, np.s_[:, 3], np.nan)), expected, equal_nan=True
    )
    assert np.flatnonzero(np.isnan(unmix(cube, 2, seed=0).spectra).any(axis=0)).tolist() == [3]


@pytest.mark.parametrize("observed_index", [np.s_[4, 4], np.s_[:3]])
def test_unmix_ignores_mostly_missing_band(observed_index):
    cube = copy_with_value(CUBE, np.s_[..., 3], np.nan)
    assert np.array_equal(
        compute_abundances(copy_with_value(cube, (*np.index_exp[observed_index], ..., 3), 500)),
        compute_abundances(cube),
    )


@pytest.mark.parametrize("pixel_count", [2, 3, 10])
def test_unmix_keeps_all_pixels_beside_a_band_with_one_value(pixel_count):
    cube = copy_with_value(CUBE[:1, :pixel_count], np.s_[:, 1:, 3], np.nan)
    assert np.array_equal(compute_abundances(cube), compute_abundances(np.delete(cube, 3, 2), np.delete(LIBRARY, 3, 1)))


def test_unmix_drops_bands_that_together_would_exclude_most_pixels():
    cube = CUBE.copy()
    for band in range(3):
        cube[3 * band : 3 * band + 3, :, band] = np.nan
    assert np.array_equal(compute_abundances(cube), compute_abundances(CUBE[..., 3:], LIBRARY[:, 3:]))


def test_unmix_ignores_mostly_missing_pixels():
    cube = copy_with_value(copy_with_value(CUBE, np.s_[3:, :, 2:], np.nan), np.s_[1:, :, 9], np.nan)
    cube[0, 1:, 9] = np.nan
    expected = compute_abundances(copy_with_value(copy_with_value(CUBE, np.s_[3:], np.nan), np.s_[..., 9], np.nan))
    assert np.array_equal(compute_abundances(cube), expected, equal_nan=True)


def test_unmix_accepts_single_pixel_or_material():
    assert compute_abundances(CUBE[:1, :1])[0, 0] == pytest.approx(_SCENE.abundances[0, 0], abs=0.1)
    assert (compute_abundances(library=LIBRARY[:1]) == 1).all()
    assert (compute_abundances(library=1) == 1).all()


def test_result_pickles_and_its_model_is_reusable():
    result = pickle.loads(pickle.dumps(unmix(CUBE, LIBRARY, patch=4, seed=0)))
    second_result = unmix(CUBE, result.model, seed=1)
    assert (second_result.noise, second_result.model.patch) == (result.noise, (4, 4))
    assert second_result.abundances == pytest.approx(result.abundances, abs=0.03)
    assert result.model.sample((3, 5), seed=0).cube.mean() == pytest.approx(CUBE.mean(), rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"cube": CUBE[0]}, ss.EvidenceError, r"\(rows, columns, bands\), but has \(10, 20\)"),
        ({"cube": CUBE[:0]}, ss.EvidenceError, r"shape \(0, 10, 20\)"),
        ({"cube": "scene.hdr"}, ss.EvidenceError, "Load the file"),
        ({"cube": CUBE * 1j}, ss.EvidenceError, "real numbers"),
        ({"cube": [[[1, 2], [3]]]}, ss.EvidenceError, "ragged"),
        ({"cube": 0 * CUBE}, ss.EvidenceError, "no pixel with data"),
        ({"cube": CUBE[..., :1]}, ss.EvidenceError, "two bands or more"),
        ({"cube": copy_with_value(CUBE, (1, 2, 3), np.inf)}, ss.EvidenceError, "inf in row 1, column 2, band 3"),
        ({"cube": np.moveaxis(CUBE, 2, 0)}, ss.EvidenceError, r"moveaxis\(cube, 0, -1\)"),
        ({"library": LIBRARY.T}, ss.EvidenceError, "transposed"),
        ({"library": LIBRARY[:, 1:]}, ss.EvidenceError, "Resample"),
        ({"library": LIBRARY[0]}, ss.ModelError, r"\(materials, bands\), but has \(20,\)"),
        ({"library": copy_with_value(LIBRARY, (1, 2), np.nan)}, ss.ModelError, "Spectrum 1 has nan in band 2"),
        ({"library": copy_with_value(LIBRARY, 2, 0)}, ss.ModelError, "Spectrum 2 is zero"),
        ({"library": copy_with_value(LIBRARY, 3, 2 * LIBRARY[1])}, ss.ModelError, "Spectra 1 and 3 are the same"),
        ({"library": 0}, ss.Unsupported, "number of materials"),
        ({"library": 2.5}, ss.Unsupported, "number of materials"),
        ({"library": 21}, ss.EvidenceError, "only 20 dimensions"),
        ({"patch": 0}, ss.Unsupported, "patch must be"),
        ({"patch": (2, 2, 2)}, ss.Unsupported, "pair"),
        ({"patch": 33}, ss.Unsupported, "1,024 pixels"),
        ({"level": 90}, ss.Unsupported, "between 0 and 1"),
        ({"memory_limit": 1e4}, ss.TooCostly, "memory_limit"),
    ],
)
def test_unmix_rejects_invalid_arguments(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        compute_abundances(**arguments)


def test_mixing_model_rejects_invalid_parameters():
    with pytest.raises(ss.ModelError, match="noise must be a positive number"):
        MixingModel(LIBRARY, noise=-1)
    with pytest.raises(ss.ModelError, match="no material"):
        MixingModel(LIBRARY, noise=1, rates=(1, 1000)).sample(8, seed=0)


@pytest.mark.parametrize("fill_value", [0, -9999])
def test_unmix_ignores_fill_band_and_returns_reusable_model(fill_value):
    library = np.random.default_rng(0).random((3, 12))
    filled_cube = MixingModel(library, noise=0.01).sample(4, 0).cube
    nan_cube = filled_cube.copy()
    filled_cube[..., 5] = fill_value
    nan_cube[..., 5] = np.nan
    result = unmix(filled_cube, library, seed=0)
    assert np.array_equal(result.abundances, unmix(nan_cube, library, seed=0).abundances)
    assert unmix(filled_cube, result.model, seed=0).abundances == pytest.approx(result.abundances, abs=0.05)
