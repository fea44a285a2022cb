"""Estimate the disparity map of the Middlebury motorcycle stereo pair, which scikit-image provides.

Usage: python examples/stereo.py
"""

from matplotlib.figure import Figure
from skimage import data, transform

from sepset.vision import stereo


def build_images(step=2):
    """Return the left image and the estimated and true disparities by title, downscaled by `step`."""
    left_image, right_image, true_disparities = data.stereo_motorcycle()
    left_image = transform.downscale_local_mean(left_image / 255, (step, step, 1))
    right_image = transform.downscale_local_mean(right_image / 255, (step, step, 1))
    disparities = stereo(left_image, right_image, 64 // step)
    return {"left": left_image, "disparity": disparities, "truth": true_disparities[::step, ::step] / step}


if __name__ == "__main__":
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    for ax, (title, image) in zip(figure.subplots(1, 3), build_images().items(), strict=True):
        ax.imshow(image, vmin=0, vmax=32)
        ax.set(title=title, xticks=[], yticks=[])
    figure.savefig("stereo.png")
    print("Saved stereo.png")
