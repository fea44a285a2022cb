"""The Ising model of a two-color image in which each pixel is flipped independently with the same probability.

The border cost is the pairwise energy of an isolated pixel, in units of the unary energy of one flip.
"""

import math
from itertools import product

import numpy as np
from scipy.special import gammaln

from sepset.errors import InvalidArgument
from sepset.inference.api import infer
from sepset.models.grids import Grid
from sepset.models.pairwise import PairwiseMRF
from sepset.utils.typing import Codes, Flags
from sepset.vision.flip_rate import estimate_flip_rate
from sepset.vision.validation import build_default_grid, compute_direction_weights, select_tiles

_BORDER_COSTS = (1.35, 2.0, 3.0, 4.5)  # fine print needs the lowest, and large shapes the highest
_INPAINTING_BORDER_COST = 0.3  # only fills in missing pixels
_MIN_BORDER_COST = 1.15  # removes only isolated pixels
_MIN_FLIP_RATE = 1e-9  # keeps the energy of a flip finite
_PROBE_FRACTION = 0.03  # of the pixels
_MAX_ERROR_RATIO = 0.85  # of the estimated errors after denoising to those before, with a margin for its variance
_LOW_ERROR_RATIO = 0.3  # below this, description lengths rank the costs more precisely than estimated errors do
_TILE_PIXELS = 1 << 17
_CONTEXT_PIXELS = 4


def build_binary_model(is_light: Flags, is_observed: Flags, flip_rate: float | None, smoothness: float) -> PairwiseMRF:
    """Build the Ising model, with a prior that is estimated to remove more errors than it introduces."""
    if flip_rate is None:
        flip_rate = estimate_flip_rate(is_light, is_observed)
    elif flip_rate >= 0.5:
        raise InvalidArgument(
            "For an image of two colors, noise is the fraction of flipped pixels. "
            f"It must be below 0.5, but got {flip_rate}."
        )
    border_cost = _choose_border_cost(is_light, is_observed, flip_rate) if flip_rate > 0 else _INPAINTING_BORDER_COST
    flip_energy = math.log(1 / max(flip_rate, _MIN_FLIP_RATE) - 1)
    return _build_ising_model(is_light, is_observed, flip_energy, smoothness * border_cost)


def _choose_border_cost(is_light: Flags, is_observed: Flags, flip_rate: float) -> float:
    """Return the cost with the minimum description length, or a lower one whose estimated error rate is lower."""
    tile = _find_most_detailed_tile(is_light, is_observed)
    sample_tiles = select_tiles(is_light.shape)

    def compute_description_length(border_cost: float) -> float:
        labels = _compute_map_labels(is_light[tile], is_observed[tile], border_cost)
        is_flipped = (labels != is_light[tile])[is_observed[tile]]
        return _compute_code_length(_encode_contexts(labels), labels) + _compute_code_length(0, is_flipped)

    max_cost = min(_BORDER_COSTS, key=compute_description_length)
    candidate_costs = [cost for cost in (_MIN_BORDER_COST, *_BORDER_COSTS) if cost <= max_cost]
    best_cost = _INPAINTING_BORDER_COST
    best_error_rate = _MAX_ERROR_RATIO * flip_rate
    for border_cost in reversed(candidate_costs):
        error_rate = _estimate_error_rate(is_light[sample_tiles], is_observed[sample_tiles], border_cost, flip_rate)
        if error_rate < best_error_rate:
            best_cost = border_cost
            best_error_rate = error_rate
        if best_error_rate < _LOW_ERROR_RATIO * flip_rate:
            break
    return best_cost


def _find_most_detailed_tile(is_light: Flags, is_observed: Flags) -> tuple[slice, ...]:
    """Return the tile with the most color changes along the last axis."""
    tile_side = round(_TILE_PIXELS ** (1 / is_light.ndim))
    axis_slices = [
        [slice(start, start + tile_side) for start in range(0, length, tile_side)] for length in is_light.shape
    ]
    is_change = np.diff(is_light, prepend=is_light[..., :1]) & is_observed
    tiles: list[tuple[slice, ...]] = list(product(*axis_slices))
    return tiles[np.argmax([np.count_nonzero(is_change[tile]) for tile in tiles])]


def _build_ising_model(is_light: Flags, is_observed: Flags, flip_energy: float, border_cost: float) -> PairwiseMRF:
    unary = flip_energy * np.stack([is_light & is_observed, ~is_light & is_observed], axis=-1)
    grid = build_default_grid(is_light.shape)
    weights = list(flip_energy * border_cost * compute_direction_weights(grid))
    return PairwiseMRF.grid(unary, 1 - np.eye(2), weights, grid.neighbor_count)


def _compute_map_labels(is_light: Flags, is_observed: Flags, border_cost: float) -> Codes:
    return infer(_build_ising_model(is_light, is_observed, 1.0, border_cost)).mpe().to_array()


def _estimate_error_rate(is_light: Flags, is_observed: Flags, border_cost: float, flip_rate: float) -> float:
    """Estimate the fraction of observed pixels that are wrong after denoising, without the clean image.

    A pixel's expected error depends on the output for both of its possible observations, so a few probe pixels are
    flipped to obtain the other output. Inverting the noise channel then makes the estimate unbiased.
    """
    observed_indices = np.flatnonzero(is_observed)
    if not observed_indices.size:
        return 0.0
    probe_count = math.ceil(_PROBE_FRACTION * observed_indices.size)
    probe_indices = np.random.default_rng(0).choice(observed_indices, probe_count, replace=False)
    probed_image = is_light.copy()
    probed_image.flat[probe_indices] = ~is_light.flat[probe_indices]
    change_rate = np.mean((_compute_map_labels(is_light, is_observed, border_cost) != is_light)[is_observed])
    probe_labels = _compute_map_labels(probed_image, is_observed, border_cost)
    probe_change_rate = np.mean((probe_labels != is_light).flat[probe_indices])
    correct_rate = 1 - flip_rate
    error_if_correct = correct_rate * change_rate + flip_rate * probe_change_rate
    error_if_flipped = correct_rate * (1 - probe_change_rate) + flip_rate * (1 - change_rate)
    return float((correct_rate * error_if_correct - flip_rate * error_if_flipped) / (correct_rate - flip_rate))


def _encode_contexts(labels: Codes) -> Codes:
    """Return, for each pixel, the labels of its nearest preceding neighbors as the bits of an integer."""
    directions = Grid.from_shape(labels.shape, 3**labels.ndim - 1).directions[:_CONTEXT_PIXELS]
    axes = range(labels.ndim)
    return sum(np.roll(labels, direction, axes) << bit for bit, direction in enumerate(directions))  # type: ignore[return-value]


def _compute_code_length(contexts: Codes | int, bits: Codes | Flags) -> float:
    """Return the negative log marginal likelihood of `bits`, with a Jeffreys prior on each context's probability."""
    codes = (2 * contexts + bits).ravel()
    counts = np.bincount(codes, minlength=2 * (codes.max(initial=0) // 2 + 1)).reshape(-1, 2)
    return float((gammaln(counts.sum(axis=1) + 1) - gammaln(counts + 0.5).sum(axis=1) + math.log(math.pi)).sum())
