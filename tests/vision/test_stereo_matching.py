"""Accuracy of `stereo`, and agreement with its model."""

import numpy as np

import sepset as ss
from benchmarks import images
from sepset.vision import stereo
from tests.vision.synthetic_images import generate_stereo_pair, requires_data


def test_stereo_recovers_random_dot_disparities():
    left, right, true_disparities = generate_stereo_pair()
    result, model = stereo(left, right, range(-2, 8), return_model=True)
    assert (result != true_disparities)[:, 2:].mean() < 0.02
    assert (stereo(left / 255, right, [2, 5]) != true_disparities)[:, 2:].mean() < 0.02
    beliefs = ss.infer(model, "loopy-bp", tolerance=0.01).marginals().to_array()
    assert (beliefs.argmax(axis=-1) - 2 != result).mean() < 0.03


@requires_data
def test_stereo_matches_tsukuba_ground_truth():
    mpe = ss.infer(ss.PairwiseMRF.grid(*images.build_stereo_model("tsukuba")), approximate=True).mpe()
    assert -mpe.info.upper <= -mpe.log_score <= 364_765  # what gco's expansions reach
    left, right, true_disparities = images.load_stereo_pair("tsukuba")
    assert (np.abs(stereo(left, right, 16) - true_disparities) > 1)[true_disparities > 0].mean() < 0.04
