"""Hyperspectral scenes with known abundances, and the least-squares baseline of unmixing."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import linear_sum_assignment, nnls

from benchmarks.workloads import DATA_DIRECTORY

_BAND_COUNT = 200


class ReferenceScene(NamedTuple):
    """A hyperspectral cube with its reference spectra and abundances."""

    cube: np.ndarray
    spectra: np.ndarray
    abundances: np.ndarray


def generate_cube(
    seed: int, side_length: int = 64, material_count: int = 30, decibels: float = 25, patch: int = 8, shift: int = 0
) -> ReferenceScene:
    """Generate a scene in which each patch mixes three similar spectra.

    The patches start `shift` pixels above and to the left of the cube. `decibels` is the signal-to-noise ratio.
    """
    rng = np.random.default_rng(seed)
    shared_spectrum = 0.5 + 0.1 * _generate_curves(1, 30, rng)
    spectra = np.clip(shared_spectrum + 0.05 * _generate_curves(material_count, 10, rng), 0.01, 1)
    padded_length = side_length + shift
    abundances = np.zeros((padded_length, padded_length, material_count))
    for top in range(0, padded_length, patch):
        for left in range(0, padded_length, patch):
            tile = abundances[top : top + patch, left : left + patch]
            tile[..., rng.choice(material_count, 3, replace=False)] = rng.dirichlet(np.ones(3), tile.shape[:2])
    clean_cube = abundances[shift:, shift:] @ spectra
    noise_sd = compute_rmse(clean_cube, 0) * 10 ** (-decibels / 20)
    return ReferenceScene(rng.normal(clean_cube, noise_sd), spectra, abundances[shift:, shift:])


def _generate_curves(curve_count: int, smoothing_sd: float, rng: np.random.Generator) -> np.ndarray:
    curves = gaussian_filter1d(rng.standard_normal((curve_count, _BAND_COUNT)), smoothing_sd)
    return (curves - curves.mean(axis=1, keepdims=True)) / curves.std(axis=1, keepdims=True)


def load_public_cube(name: str, data_directory: Path = DATA_DIRECTORY) -> ReferenceScene:
    """Load "samson" or "jasper_ridge". Their reference spectra and abundances are estimates too."""
    with np.load(data_directory / "hyperspectral" / f"{name}.npz") as arrays:
        return ReferenceScene(arrays["cube"] / arrays["scale"], arrays["endmembers"], arrays["abundances"])


def solve_least_squares(cube: np.ndarray, spectra: np.ndarray, sum_weight: float = 1e3) -> np.ndarray:
    """Return abundances by fully constrained least squares, with an extra band of `sum_weight` for their sum.

    With `sum_weight=0`, this is non-negative least squares with the sum rescaled to 1.
    """
    design_matrix = np.vstack([spectra.T, np.full(len(spectra), sum_weight)])
    abundances = np.apply_along_axis(lambda pixel: nnls(design_matrix, np.append(pixel, sum_weight))[0], 2, cube)
    return abundances / abundances.sum(axis=2, keepdims=True)


def compute_rmse(estimates: np.ndarray, true_values: np.ndarray | float) -> float:
    return float(np.sqrt(np.mean(np.square(estimates - true_values))))


def compute_coverage(lower_bounds: np.ndarray, upper_bounds: np.ndarray, true_values: np.ndarray) -> float:
    """Return the fraction of the nonzero abundances that lie within their intervals."""
    is_covered = (lower_bounds <= true_values) & (true_values <= upper_bounds)
    return float(is_covered[true_values > 0].mean())


def compute_matched_angles(estimated_spectra: np.ndarray, true_spectra: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each true spectrum, the angle in degrees to its matched estimate, and that estimate's index."""
    norm_products = np.outer(np.linalg.norm(true_spectra, axis=1), np.linalg.norm(estimated_spectra, axis=1))
    cosines = true_spectra @ estimated_spectra.T / norm_products
    angles = np.degrees(np.arccos(cosines.clip(-1, 1)))
    true_indices, estimate_indices = linear_sum_assignment(angles)
    return angles[true_indices, estimate_indices], estimate_indices
