"""The example scripts for images."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from tests.vision.synthetic_images import compute_rmse


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "size", "is_expected"),
    [
        ("denoise", 4, lambda *panels: compute_rmse(panels[4], panels[5]) < compute_rmse(panels[3], panels[5]) / 2),
        ("segment", 4, lambda image, scribbles, regions: regions[[90, 60, 25], [10, 35, 70]].tolist() == [1, 2, 3]),
        ("stereo", 8, lambda left, result, ground_truth: (np.abs(result - ground_truth) <= 1).mean() > 0.7),
        (
            "label_pixels",
            48,
            lambda image, ground_truth, unary_labels, crf_labels: (
                (crf_labels != ground_truth).mean() < (unary_labels != ground_truth).mean()
            ),
        ),
    ],
)
def test_examples_produce_expected_images(name, size, is_expected):
    script_globals = runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))
    assert is_expected(*script_globals["build_images"](size).values())
