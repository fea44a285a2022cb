"""Comparisons of spectral unmixing with constrained least squares."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks import spectra, workloads
from benchmarks.compare.harness import ReportJob
from benchmarks.compare.timing import measure_call, print_header, print_row
from benchmarks.spectra import compute_coverage, compute_matched_angles, compute_rmse, solve_least_squares

_SEEDS = range(100, 105)
_PATCH_LAYOUTS = {
    "8 by 8, aligned": ({}, 8),
    "16 by 16": ({"patch": 16}, 8),
    "8 by 8, shifted by 4": ({"shift": 4}, 8),
    "8 by 8, shifted by 3": ({"shift": 3}, 8),
    "8 by 8, shifted by 3, patch=4": ({"shift": 3}, 4),
    "12 by 12": ({"patch": 12}, 8),
    "5 by 5": ({"patch": 5}, 8),
}
"""The options of `generate_cube`, and the patch size that `unmix` assumes."""


def _time_unmixing(cube: np.ndarray, library: Any, **options: Any) -> tuple[float, Any]:
    from sepset.vision import unmix

    unmix(cube[:1, :1], cube[0, :1], seed=0)  # loads the kernel
    return measure_call(partial(unmix, cube, library, seed=0, **options))


def report_generated_scenes() -> None:
    print_header("true patches", "RMSE", "over least squares", "90% intervals cover", "seconds")
    for name, (scene_options, patch_size) in _PATCH_LAYOUTS.items():
        runs = []
        for seed in _SEEDS:
            cube, library, true_abundances = spectra.generate_cube(seed, 48, **scene_options)
            seconds, result = _time_unmixing(cube, library, patch=patch_size)
            error = compute_rmse(result.abundances, true_abundances)
            baseline_error = compute_rmse(solve_least_squares(cube, library), true_abundances)
            coverage = compute_coverage(result.lower, result.upper, true_abundances)
            runs.append((error, error / baseline_error, coverage, seconds))
        errors, ratios, coverages, times = np.transpose(runs)
        ratio_range = f"{ratios.min():.2f} to {ratios.max():.2f}"
        coverage_range = f"{coverages.min():.1%} to {coverages.max():.1%}"
        print_row(name, f"{errors.mean():.4f}", ratio_range, coverage_range, f"{times.mean():.1f}")


def report_public_scenes() -> None:
    if not workloads.DATA_DIRECTORY.is_dir():
        print("There is no public data directory: set SEPSET_DATA.")
        return
    for name in ("jasper_ridge", "samson"):
        cube, library, true_abundances = spectra.load_public_cube(name)
        seconds, result = _time_unmixing(cube, library)
        constrained_error = compute_rmse(solve_least_squares(cube, library), true_abundances)
        rescaled_error = compute_rmse(solve_least_squares(cube, library, sum_weight=0), true_abundances)
        coverage = compute_coverage(result.lower, result.upper, true_abundances)
        print(
            f"{name}, reference spectra: RMSE {compute_rmse(result.abundances, true_abundances):.4f} "
            f"in {seconds:.1f} s, and intervals cover {coverage:.0%};"
            f" fully constrained least squares {constrained_error:.4f}, rescaled NNLS {rescaled_error:.4f}"
        )
        seconds, result = _time_unmixing(cube, len(library))
        angles, order = compute_matched_angles(result.spectra, library)
        print(
            f"{name}, blind: angles {angles.round(1)}, mean {angles.mean():.1f} degrees, "
            f"RMSE {compute_rmse(result.abundances[..., order], true_abundances):.3f} in {seconds:.1f} s"
        )


BENCHMARKS = {
    "unmix_generated": ReportJob(
        "Unmixing five generated scenes of 48 by 48 pixels and 30 spectra", report_generated_scenes
    ),
    "unmix_public": ReportJob("Unmixing Jasper Ridge and Samson", report_public_scenes),
}
