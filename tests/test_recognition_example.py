"""The object recognition example, compared with Bayes' rule in NumPy."""

import runpy
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

FLIP_PROBABILITY = 0.2


@pytest.fixture(scope="module")
def example():
    namespace = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "recognize.py"))
    return SimpleNamespace(**namespace, model=namespace["build_network"](FLIP_PROBABILITY))


def test_sample_images_returns_rendered_causes_with_noise(example):
    images, causes = example.sample_images(example.model, 200, seed=0)
    clean_images = [example.render_image(*cause) for cause in causes.to_numpy()]
    assert np.mean(images != clean_images) == pytest.approx(FLIP_PROBABILITY, abs=0.01)
    assert causes.nunique().tolist() == [5, 8, 8, 4]


def test_plot_posteriors_shows_posterior_with_pose_summed_out(example):
    _, image_axes, identity_axes, position_axes = example.plot_posteriors(example.model, image_count=1).axes
    templates = np.array([example.render_image(*causes) for causes in product(*example.CAUSES.values())])
    flip_counts = (templates != np.asarray(image_axes.images[0].get_array())).sum(axis=(1, 2))
    joint = ((FLIP_PROBABILITY / (1 - FLIP_PROBABILITY)) ** flip_counts).reshape(5, 8, 8, 4)
    joint /= joint.sum()
    assert [bar.get_height() for bar in identity_axes.patches] == pytest.approx(joint.sum(axis=(1, 2, 3)), rel=1e-9)
    assert np.asarray(position_axes.images[0].get_array()) == pytest.approx(joint.sum(axis=(0, 3)), rel=1e-9)
