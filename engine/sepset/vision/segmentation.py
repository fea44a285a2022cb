"""Segmentation from scribbles, by graph cuts on a contrast-sensitive Potts model (Boykov and Jolly, 2001)."""

from typing import Any

import numpy as np
from scipy import ndimage

from sepset.errors import EvidenceError
from sepset.inference.api import infer
from sepset.models.pairwise import PairwiseMRF
from sepset.runtime.options import validate_non_negative
from sepset.utils.typing import Codes, Flags, Floats
from sepset.vision import validation
from sepset.vision.border_energy import MIN_BORDER_ENERGY, choose_prior, compute_margins, has_collapsed
from sepset.vision.color_model import compute_color_energies, reduce_channels
from sepset.vision.label_maps import encode_label_maps

_MAX_UNCHECKED_LABELS = 8  # scribbles with more labels are checked for antialiasing
_BORDER_REDUCTION_FACTOR = 2.5  # after a region has collapsed
_TEMPERATURE = 10.0  # neighboring colors are not independent evidence, which would make marginals overconfident
_MIN_COLOR_VARIANCE = 1e-4
_NOISE_VARIANCE_FRACTION = 0.1  # of the median squared contrast between neighbors
_MIN_SCRIBBLE_PIXELS = 50  # a smaller scribble is dilated to sample its region's colors
_MAX_DILATION_PIXELS = 2


def segment(
    image: Any, scribbles: Any, *, smoothness: float = 1.0, connected: bool = True, return_model: bool = False
) -> Any:
    """Extend the labels of `scribbles` to every pixel of an image or a volume.

    Each region's colors follow a Gaussian mixture that is fitted to its scribbles, and borders cost less where the
    color changes.

    Parameters
    ----------
    image : array-like
        Real values of shape (H, W), (H, W, channels), (D, H, W) or (D, H, W, channels).
    scribbles : array-like of int
        A label for each pixel, or 0 if it is unmarked. There must be 2 to 256 labels other than 0. Marked pixels keep
        their labels.
    smoothness : float, default 1.0
        A factor on the cost of borders, which is chosen from the image's size and noise.
    connected : bool, default True
        Whether each connected component of a region must touch one of its scribbles. The background, which is the
        most frequent label on the image's boundary, is exempt.
    return_model : bool, default False
        Whether to return the model too.

    Returns
    -------
    labels : ndarray
        The label of each pixel, with the shape and the dtype of `scribbles`.
    model : PairwiseMRF
        Only if `return_model` is true. Its labels correspond to those of `scribbles` in ascending order.

    Raises
    ------
    EvidenceError
        If `image` or `scribbles` is invalid, or their shapes differ.
    Unsupported
        If `smoothness` is negative.
    TooCostly
        If there are more than 256 labels, or the model does not fit in memory.

    Examples
    --------
    >>> import numpy as np
    >>> from sepset.vision import segment
    >>> image = np.random.default_rng(0).normal(0, 0.1, (20, 30))
    >>> image[:, 15:] += 1
    >>> scribbles = np.zeros(image.shape, int)
    >>> scribbles[:, 2] = 1
    >>> scribbles[:, 27] = 2
    >>> segment(image, scribbles)[10, 13:17]
    array([1, 1, 2, 2])
    """
    label_values, scribble_codes = _encode_scribbles(scribbles)
    is_grayscale_volume = scribble_codes.ndim == 3 and validation.as_real_array(image, "image").ndim == 3
    pixels = validation.as_image(np.expand_dims(image, -1) if is_grayscale_volume else image)
    if pixels.shape[:-1] != scribble_codes.shape:
        raise EvidenceError(
            f"scribbles has shape {scribble_codes.shape}, but needs a label for each pixel: {pixels.shape[:-1]}."
        )
    validation.require_finite(pixels)
    validation.check_model_memory(scribble_codes.size * (label_values.size + 2), "Use fewer labels or a smaller image.")
    smoothness = validate_non_negative("smoothness", smoothness)

    energy = _SegmentationEnergy(reduce_channels(validation.normalize_image(pixels)), scribble_codes)
    border_energy = energy.initial_border_energy
    labels = energy.compute_map_labels(border_energy)
    while border_energy > MIN_BORDER_ENERGY and has_collapsed(
        labels, scribble_codes, energy.unary * _TEMPERATURE, energy.margins
    ):
        border_energy = max(border_energy / _BORDER_REDUCTION_FACTOR, MIN_BORDER_ENERGY)
        labels = energy.compute_map_labels(border_energy)
    if smoothness != 1:
        border_energy *= smoothness
        labels = energy.compute_map_labels(border_energy)
    if connected:
        is_disconnected = _find_disconnected_pixels(labels, scribble_codes)
        if is_disconnected.any():
            energy.unary[is_disconnected, labels[is_disconnected]] = np.inf
            labels = validation.fill_from_nearest(labels, ~is_disconnected)
    result = label_values[labels]
    return (result, energy.build_model(border_energy)) if return_model else result


def _encode_scribbles(scribbles: Any) -> tuple[Any, Codes]:
    """Return the sorted labels, and each pixel's index into them, or -1 if it is unmarked."""
    if np.ma.isMA(scribbles):
        scribbles = np.ma.filled(scribbles, 0)
    values = validation.as_real_array(scribbles, "scribbles")
    if values.ndim == 3 and values.shape[-1] <= 4:
        raise EvidenceError(
            f"scribbles has shape {values.shape}, like a color image. Give each color an integer label, as in "
            "(picture == [255, 0, 0]).all(axis=-1) + 2 * (picture == [0, 0, 255]).all(axis=-1)."
        )
    if values.dtype.kind == "f":
        invalid_values = values[~np.isfinite(values) | (values != np.floor(values))]
        if invalid_values.size:
            raise EvidenceError(f"scribbles must be integers, with 0 for unmarked pixels, but got {invalid_values[0]}.")
    label_values, (scribble_codes,) = encode_label_maps([values], [values != 0], "scribbles")
    if label_values.size < 2:
        raise EvidenceError(
            f"scribbles has the labels {label_values.tolist()}, but needs at least two. 0 is unmarked, so give the "
            "background a label too."
        )
    if label_values.size > _MAX_UNCHECKED_LABELS and _is_antialiased(scribble_codes):
        raise EvidenceError(
            f"scribbles has {label_values.size} labels, and most occur only next to others, like the soft edges of a "
            "brush. Draw them without antialiasing."
        )
    return label_values, scribble_codes


def _is_antialiased(scribble_codes: Codes) -> bool:
    """Return whether most labels occur almost only next to a higher label."""
    is_seed = scribble_codes >= 0
    has_higher_neighbor = ndimage.maximum_filter(scribble_codes, 3) > scribble_codes
    seed_codes = scribble_codes[is_seed]
    adjacent_fractions = np.bincount(seed_codes, has_higher_neighbor[is_seed]) / np.bincount(seed_codes)
    return bool(np.median(adjacent_fractions) > 0.9)


class _SegmentationEnergy:
    """The terms of the Potts energy: each pixel's color under each label, and each edge's contrast."""

    def __init__(self, colors: Floats, scribble_codes: Codes) -> None:
        self._grid = validation.build_default_grid(scribble_codes.shape)
        contrasts_by_direction = validation.compute_squared_contrasts(self._grid, colors)
        contrast_sample = np.concatenate(
            [validation.subsample_rows(contrasts.ravel()) for contrasts in contrasts_by_direction]
        )
        noise_variance = _NOISE_VARIANCE_FRACTION * float(np.median(contrast_sample)) / colors.shape[-1]
        min_variance = max(noise_variance, _MIN_COLOR_VARIANCE)
        labels = np.arange(scribble_codes.max() + 1)
        samples = [colors[_select_sample_pixels(scribble_codes, label)] for label in labels.tolist()]
        self.margins = compute_margins(samples, min_variance)
        self.initial_border_energy, uniform_fraction = choose_prior(colors, scribble_codes, self.margins)
        contrast_scale = (2 * contrast_sample.mean()) or 1
        self._similarities = [
            uniform_fraction + (1 - uniform_fraction) * np.exp(contrasts / -contrast_scale)
            for contrasts in contrasts_by_direction
        ]
        self.unary = compute_color_energies(colors, samples, min_variance) / _TEMPERATURE
        is_seed = scribble_codes >= 0
        self.unary[is_seed] = np.where(scribble_codes[is_seed, None] == labels, 0, np.inf)

    def build_model(self, border_energy: float) -> PairwiseMRF:
        """Return the Potts model in which an isolated pixel in a flat area costs `border_energy`."""
        scales = border_energy / _TEMPERATURE * validation.compute_direction_weights(self._grid)
        weights = [scale * similarity for scale, similarity in zip(scales, self._similarities, strict=True)]
        return PairwiseMRF.grid(self.unary, 1 - np.eye(self.unary.shape[-1]), weights, self._grid.neighbor_count)

    def compute_map_labels(self, border_energy: float) -> Codes:
        """Minimize the energy of `build_model` by graph cuts."""
        return infer(self.build_model(border_energy), "graph-cut").mpe().to_array()


def _select_sample_pixels(scribble_codes: Codes, label: int) -> Flags:
    """Return the pixels to which the color model of `label` is fitted."""
    is_sample: Flags = scribble_codes == label
    if np.count_nonzero(is_sample) < _MIN_SCRIBBLE_PIXELS:
        radius = min(_MAX_DILATION_PIXELS, min(scribble_codes.shape) // 32)
        is_sample |= ndimage.maximum_filter(is_sample, 2 * radius + 1) & (scribble_codes < 0)
    return is_sample


def _find_disconnected_pixels(labels: Codes, scribble_codes: Codes) -> Flags:
    """Return the pixels of the foreground components that contain no scribble of their label."""
    boundary_labels = np.concatenate([labels.take([0, -1], axis) for axis in range(labels.ndim)], None)
    background_label = np.bincount(boundary_labels).argmax()
    is_disconnected = np.zeros(labels.shape, bool)
    for label in set(range(scribble_codes.max() + 1)) - {background_label}:
        component_ids, component_count = ndimage.label(labels == label, np.ones((3,) * labels.ndim))
        is_unseeded_component = np.arange(component_count + 1) > 0
        is_unseeded_component[component_ids[scribble_codes == label]] = False
        is_disconnected |= is_unseeded_component[component_ids]
    return is_disconnected
