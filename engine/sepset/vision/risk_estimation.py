"""Selection of the total-variation weight by Stein's unbiased risk estimate (SURE).

All values are in standard deviations of the noise, so the error of the unchanged image is 1. The divergence in Stein's
formula is estimated with one random perturbation (Ramani, Blu and Unser, 2008).
"""

from typing import NamedTuple

import numpy as np

from sepset.utils.typing import Flags, Floats
from sepset.vision.total_variation import compute_optimal_shifts
from sepset.vision.validation import build_default_grid, compute_direction_weights, select_tiles

DEFAULT_WEIGHT = 2.0
"""The energy of an isolated pixel that differs from its neighbors by one standard deviation."""

_HIGHER_WEIGHTS = (2.6, 3.4)
_LOWER_WEIGHTS = (1.5, 1.1, 0.8, 0.5, 0.3, 0.15, 0.08, 0.04, 0.02)
_MIN_IMPROVEMENT = 0.005  # of the noise variance, for another weight to be preferred
_MAX_PLAUSIBLE_GAIN = 1.2  # a greater gain means that the image has less noise than was stated
_PERTURBATION_SDS = 0.1


class WeightChoice(NamedTuple):
    """A weight, and the estimated fraction of the noise variance that denoising with it removes."""

    weight: float
    gain: float


def choose_weight(observations: Floats, precisions: Floats, is_noisy: Flags) -> WeightChoice:
    """Return the weight with the lowest estimated error on the pixels where `is_noisy`, from a sample of tiles."""
    tiles = select_tiles(observations.shape)
    if not is_noisy[tiles].any():
        return WeightChoice(DEFAULT_WEIGHT, 1.0)
    observations = observations[tiles]
    precisions = precisions[tiles]
    is_noisy = is_noisy[tiles]
    grid = build_default_grid(observations.shape)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], observations.shape) * is_noisy
    perturbed_values = observations + _PERTURBATION_SDS * signs

    def estimate_gain(weight: float) -> float:
        edge_weights = weight * compute_direction_weights(grid)
        shifts = compute_optimal_shifts(grid, edge_weights, observations, precisions)
        perturbed_shifts = compute_optimal_shifts(grid, edge_weights, perturbed_values, precisions)
        derivatives = signs * (perturbed_shifts - shifts) / _PERTURBATION_SDS
        return -float(np.mean(shifts**2 + 2 * derivatives, where=is_noisy))

    best_choice = WeightChoice(DEFAULT_WEIGHT, estimate_gain(DEFAULT_WEIGHT))
    for weights in (_LOWER_WEIGHTS, _HIGHER_WEIGHTS):
        for weight in weights:
            gain = estimate_gain(weight)
            if best_choice.gain > 0 and gain < best_choice.gain + _MIN_IMPROVEMENT:
                break
            best_choice = WeightChoice(weight, gain)
        if best_choice.weight != DEFAULT_WEIGHT or best_choice.gain > _MAX_PLAUSIBLE_GAIN:
            break
    return best_choice
