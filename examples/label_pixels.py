"""Learn to segment mosaics of grass, gravel and brick textures, with and without pairwise terms.

Usage: python examples/label_pixels.py
"""

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter
from skimage import data

from sepset.crf import PixelCRF


def generate_mosaic(side, crop_offset):
    """Return a mosaic and its labels. `crop_offset` selects the crop of the textures, and seeds the regions."""
    noise = np.random.default_rng(crop_offset).normal(size=(3, side, side))
    labels = gaussian_filter(noise, (0, 16, 16)).argmax(axis=0)
    crop = slice(crop_offset, crop_offset + side)
    texture_crops = [texture[crop, crop] for texture in (data.grass(), data.gravel(), data.brick())]
    return np.choose(labels, texture_crops), labels


def build_images(side=128):
    """Return a test image, its true labels, and the predictions of a unary and a pairwise model, by title."""
    training_mosaics = [generate_mosaic(side, crop_offset) for crop_offset in range(0, 256, 40)]
    X, y = zip(*training_mosaics, strict=True)
    test_image, true_labels = generate_mosaic(side, 384)
    unary_labels = PixelCRF(sweeps=0).fit(X, y).predict([test_image])[0]
    pairwise_labels = PixelCRF(sweeps=8).fit(X, y).predict([test_image])[0]
    return {
        "new image": test_image,
        "truth": true_labels,
        "each pixel alone": unary_labels,
        "PixelCRF": pairwise_labels,
    }


if __name__ == "__main__":
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    for ax, (title, image) in zip(figure.subplots(1, 4), build_images().items(), strict=True):
        ax.imshow(image, cmap="gray" if title == "new image" else "viridis")
        ax.set(title=title, xticks=[], yticks=[])
    figure.savefig("label_pixels.png")
    print("Saved label_pixels.png")
