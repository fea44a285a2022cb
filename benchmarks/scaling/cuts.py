"""Graph cuts and total-variation denoising of large generated images."""

from functools import partial
from typing import Any

import numpy as np

import sepset as ss
from benchmarks import images
from benchmarks.scaling import ScalingJob, ThreadedCall

_STEREO_SHAPE = (512, 512)
_DISPARITY_COUNT = 16


def build_binary_cut(noise_type: str) -> ThreadedCall:
    unary_energy, weights = images.generate_binary_energy(2048, noise_type)
    model = ss.PairwiseMRF.grid(unary_energy, 1 - np.eye(2), weights)
    return lambda thread_count: ss.infer(model, threads=thread_count).mpe().to_array()


def build_stereo_moves(move_type: str) -> ThreadedCall:
    """Return a call that runs two cycles of moves on the stereo energy of a textured scene with 16 depths."""
    from sepset.vision import stereo

    rng = np.random.default_rng(0)
    disparities = sum(images.generate_blobs(_STEREO_SHAPE, 24, seed) << seed for seed in range(4))
    right_image = rng.random(_STEREO_SHAPE)
    columns = np.maximum(np.arange(_STEREO_SHAPE[1]) - disparities, 0)
    left_image = np.take_along_axis(right_image, columns, axis=1) + rng.normal(0, 0.15, _STEREO_SHAPE)
    _, model = stereo(left_image, right_image, _DISPARITY_COUNT, return_model=True)

    def minimize_energy(thread_count: int) -> Any:
        return ss.infer(model, "graph-cut", moves=move_type, iterations=2, threads=thread_count).mpe().to_array()

    return minimize_energy


def build_denoising() -> ThreadedCall:
    """Return a call that denoises an image under a strong prior, which takes about 600 iterations."""
    from sepset.vision import denoise

    clean_image = images.generate_blobs((1024, 1024), 12)
    image = clean_image + np.random.default_rng(1).normal(0, 0.2, clean_image.shape)
    return lambda thread_count: denoise(image, noise=0.2, smoothness=10, threads=thread_count)


JOBS: dict[str, ScalingJob] = {
    "cut-binary": partial(build_binary_cut, "noise"),
    "cut-expansions": partial(build_stereo_moves, "expansion"),
    "cut-swaps": partial(build_stereo_moves, "swap"),
    "total-variation": build_denoising,
}
