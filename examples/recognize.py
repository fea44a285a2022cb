"""Object recognition with a causal model, in which an object's identity, position and orientation generate the pixels.

Usage: python examples/recognize.py

Ancestral sampling generates images from the model. Posterior inference recognizes an object, with its pose summed out.
"""

from itertools import product

import numpy as np
from matplotlib.figure import Figure

import sepset as ss

GLYPHS = {
    "E": "##### #.... ####. #.... #####",
    "F": "##### #.... ####. #.... #....",
    "H": "#...# #...# ##### #...# #...#",
    "T": "##### ..#.. ..#.. ..#.. ..#..",
    "X": "#...# .#.#. ..#.. .#.#. #...#",
}
IMAGE_SIDE_PIXELS = 12
GLYPH_SIDE_PIXELS = 5
GLYPH_OFFSETS = range(IMAGE_SIDE_PIXELS - GLYPH_SIDE_PIXELS + 1)
CAUSES = {"Identity": list(GLYPHS), "Row": GLYPH_OFFSETS, "Column": GLYPH_OFFSETS, "Orientation": [0, 90, 180, 270]}
PIXEL_NAMES = [f"Pixel {row},{column}" for row, column in product(range(IMAGE_SIDE_PIXELS), repeat=2)]


def render_image(identity, row, column, orientation):
    """Render the noise-free image of a glyph with its top left corner at (`row`, `column`)."""
    glyph = np.array([list(line) for line in GLYPHS[identity].split()]) == "#"
    image = np.zeros((IMAGE_SIDE_PIXELS, IMAGE_SIDE_PIXELS), int)
    image[row : row + GLYPH_SIDE_PIXELS, column : column + GLYPH_SIDE_PIXELS] = np.rot90(glyph, orientation // 90)
    return image


def build_network(flip_probability):
    """Build a network with independent, uniform causes, in which each pixel is flipped with `flip_probability`."""
    prior_cpts = [ss.CPT(name, states, np.full(len(states), 1 / len(states))) for name, states in CAUSES.items()]
    images = np.array([render_image(*causes) for causes in product(*CAUSES.values())])
    clean_pixels = images.reshape(*map(len, CAUSES.values()), len(PIXEL_NAMES))
    noise_table = np.array([[1 - flip_probability, flip_probability], [flip_probability, 1 - flip_probability]])
    pixel_cpts = []
    for pixel_index, name in enumerate(PIXEL_NAMES):
        pixel_cpts.append(ss.CPT(name, [0, 1], noise_table[clean_pixels[..., pixel_index]], parents=list(CAUSES)))
    return ss.BayesianNetwork(prior_cpts + pixel_cpts)


def sample_images(model, image_count, seed):
    """Return images from ancestral sampling, and a frame of their causes."""
    frame = ss.infer(model, "ancestral").sample(image_count, seed=seed)
    images = frame[PIXEL_NAMES].to_numpy(int).reshape(image_count, IMAGE_SIDE_PIXELS, IMAGE_SIDE_PIXELS)
    return images, frame[list(CAUSES)]


def to_evidence(image):
    """Convert an image to evidence on the pixel variables."""
    return dict(zip(PIXEL_NAMES, image.ravel(), strict=True))


def plot_posteriors(model, image_count=6, seed=0):
    """Return a figure with a column for each sampled image: its causes, the image, and two posteriors."""
    figure = Figure(figsize=(1.9 * image_count, 7.6), layout="constrained")
    axes_columns = figure.subplots(4, image_count, sharey="row", squeeze=False).T
    inference = ss.infer(model)
    images, causes = sample_images(model, image_count, seed)
    for axes_column, image, cause in zip(axes_columns, images, causes.to_numpy(), strict=True):
        cause_ax, image_ax, identity_ax, position_ax = axes_column
        identity, row, column, orientation = cause
        evidence = to_evidence(image)
        cause_ax.imshow(render_image(identity, row, column, orientation), cmap="Greys")
        cause_ax.set_title(f"{identity}, rotated {orientation}°")
        image_ax.imshow(image, cmap="Greys")
        identity_ax.bar(list(GLYPHS), inference.marginals(evidence, variables=["Identity"])["Identity"].values)
        identity_ax.set_ylim(0, 1)
        position_ax.imshow(inference.joint(["Row", "Column"], evidence).values, vmin=0, vmax=1)
        position_ax.plot(column, row, "r+")
        for ax in (cause_ax, image_ax, position_ax):
            ax.set(xticks=[], yticks=[])
    row_titles = ("causes", "sample", "P(identity | image)", "P(position | image)")
    for ax, title in zip(axes_columns[0], row_titles, strict=True):
        ax.set_ylabel(title)
    return figure


if __name__ == "__main__":
    model = build_network(flip_probability=0.15)
    images, causes = sample_images(model, 1, seed=0)
    print(f"A sampled image of {causes.at[0, 'Identity']} is recognized as:")
    print(ss.infer(model).marginals(to_evidence(images[0]))["Identity"])
    plot_posteriors(model).savefig("recognize.png")
    print("Saved recognize.png")
