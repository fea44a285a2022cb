"""Segment a photograph into the table, the red china and the inside of a cup, from a few scribbles.

Usage: python examples/segment.py
"""

import numpy as np
from matplotlib.figure import Figure
from skimage import color, data, draw

from sepset.vision import segment

# Each stroke is (start row, start column, end row, end column).
STROKES_BY_LABEL = {
    1: [(10, 10, 380, 30), (10, 420, 120, 580), (120, 580, 385, 540), (20, 60, 10, 150)],
    2: [(200, 100, 330, 150), (330, 150, 370, 280), (120, 440, 260, 460), (240, 400, 300, 350)],
    3: [(40, 220, 30, 330), (100, 180, 170, 300), (140, 290, 110, 400)],
}


def build_images(step=1):
    """Return the photograph, the scribbles and the segmentation by title, subsampled by `step` along each axis."""
    image = data.coffee()[::step, ::step]
    scribbles = np.zeros(image.shape[:2], int)
    for label, strokes in STROKES_BY_LABEL.items():
        for stroke in strokes:
            endpoints = np.array(stroke) // step
            scribbles[draw.line(*endpoints)] = label
    return {"image": image, "scribbles": scribbles, "regions": segment(image, scribbles)}


if __name__ == "__main__":
    figure = Figure(figsize=(11, 4), layout="constrained")
    images = build_images()
    for ax, title in zip(figure.subplots(1, 2), ("scribbles", "regions"), strict=True):
        ax.imshow(color.label2rgb(images[title], images["image"], alpha=0.5))
        ax.set(title=title, xticks=[], yticks=[])
    figure.savefig("segment.png")
    print("Saved segment.png")
