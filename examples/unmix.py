"""Sample a hyperspectral scene from the mixing model, unmix it, and plot the estimate beside the ground truth.

Usage: python examples/unmix.py
"""

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d

from sepset.vision import MixingModel, unmix


def generate_scene(side=32, material_count=8, band_count=100, seed=0):
    """Return a library of smooth random spectra, and a scene that is sampled from them."""
    noise = np.random.default_rng(seed).standard_normal((material_count, band_count))
    library = 0.5 + 0.4 * gaussian_filter1d(noise, 5)
    return library, MixingModel(library, noise=0.03, rates=(0.05, 0.1)).sample(side, seed)


def plot_result(scene, result):
    """Return a figure that compares the estimated and the true abundances of the most common material."""
    figure = Figure(figsize=(11, 7), layout="constrained")
    axes = figure.subplot_mosaic([["spectra", "truth", "estimate", "width"], ["row"] * 4])
    material_index = scene.abundances.sum(axis=(0, 1)).argmax()
    true_abundances = scene.abundances[..., material_index]
    estimated_abundances = result.abundances[..., material_index]
    lower_bounds = result.lower[..., material_index]
    upper_bounds = result.upper[..., material_index]
    row_index = true_abundances.std(axis=1).argmax()
    column_indices = np.arange(true_abundances.shape[1])

    spectra_ax = axes["spectra"]
    spectra_ax.plot(result.spectra.T, color="0.8")
    spectra_ax.plot(result.spectra[material_index], label=f"material {material_index}")
    spectra_ax.plot(scene.cube[row_index, 0], ".", markersize=3, label="one pixel")
    spectra_ax.set(title="library", xlabel="band")
    spectra_ax.legend()

    panels = [
        ("truth", "true abundance", true_abundances, 1),
        ("estimate", "posterior mean", estimated_abundances, 1),
        ("width", "width of the 90% interval", upper_bounds - lower_bounds, None),
    ]
    for name, title, image, max_value in panels:
        figure.colorbar(axes[name].imshow(image, vmin=0, vmax=max_value), location="bottom")
        axes[name].set(title=title, xticks=[], yticks=[])

    row_ax = axes["row"]
    row_ax.fill_between(
        column_indices, lower_bounds[row_index], upper_bounds[row_index], step="mid", alpha=0.3, label="90% interval"
    )
    row_ax.step(column_indices, estimated_abundances[row_index], where="mid", label="posterior mean")
    row_ax.plot(true_abundances[row_index], "k.", label="truth")
    row_ax.set(xlabel=f"column, in row {row_index}", ylabel=f"abundance of material {material_index}")
    row_ax.legend()
    return figure


if __name__ == "__main__":
    library, scene = generate_scene()
    result = unmix(scene.cube, library, seed=0)
    print(result)
    plot_result(scene, result).savefig("unmix.png")
    print("Saved unmix.png")
