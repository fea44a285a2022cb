"""Denoise a binary image and a scratched photograph, and show the posterior uncertainty of the binary result.

Usage: python examples/denoise.py
"""

import numpy as np
from matplotlib.figure import Figure
from skimage import data

import sepset as ss
from sepset.vision import denoise


def build_images(step=1):
    """Return the noisy and the restored images by title, subsampled by `step` along each axis."""
    rng = np.random.default_rng(0)

    horse = data.horse()[::step, ::step]
    noisy_horse = horse ^ (rng.random(horse.shape) < 0.15)
    denoised_horse, model = denoise(noisy_horse, return_model=True)
    marginals = ss.infer(model, "loopy-bp", start=denoised_horse, tolerance=0.01).marginals()
    error_probabilities = marginals.to_array().min(axis=-1)

    photograph = data.camera()[60:380:step, 120:440:step]
    row_indices, column_indices = np.indices(photograph.shape)
    scratch_mask = np.abs(row_indices - column_indices) < 3
    noisy_photograph = np.clip(photograph + rng.normal(0, 20, photograph.shape), 0, 255)
    damaged_photograph = np.where(scratch_mask, 255, noisy_photograph)
    return {
        "15% flipped": noisy_horse,
        "denoised": denoised_horse,
        "probability of the other color": error_probabilities,
        "noise and a scratch": damaged_photograph,
        "restored": denoise(damaged_photograph, mask=scratch_mask),
        "original": photograph,
    }


if __name__ == "__main__":
    figure = Figure(figsize=(11, 7), layout="constrained")
    for ax, (title, image) in zip(figure.subplots(2, 3).flat, build_images().items(), strict=True):
        ax.imshow(image, cmap="gray")
        ax.set(title=title, xticks=[], yticks=[])
    figure.savefig("denoise.png")
    print("Saved denoise.png")
