"""Importance proposals for the numeric cells of blocks, fitted to the moments of weighted draws."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sepset.utils.typing import Flags, Floats, Indices

_LOGISTIC_SCALE = 0.62  # its sd is then 1.12, so a proposal is a little wider than the draws that it is fitted to
_MIN_COUNT_VARIANCE = 0.25  # keeps the neighbors of a count in the proposal
_RELATIVE_RIDGE = 1e-6
_MIN_RELATIVE_SD = 1e-12
_MIN_VARIANCE = 1e-200
_BISECTION_STEP_COUNT = 10
_MIN_LOG_EXPONENT = -30.0
_MAX_MEAN_DISTANCE_SDS = 3.0  # between two fits of one mode
_NEGLIGIBLE_LOG_TOTAL = -10.0  # of a mode, relative to the largest
_NEGLIGIBLE_WEIGHT = 1e-100  # keeps the total of an empty half positive


class BlockProposals(NamedTuple):
    """A proposal for each of some blocks that have equally many fitted cells.

    Each cell has a logistic distribution whose location is linear in the cells before it. A count is then rounded.
    """

    blocks: Indices
    """(block_count,), ascending."""
    cells: Indices
    """(block_count, dimension)."""
    is_count: Flags
    """(block_count, dimension)."""
    means: Floats
    """(block_count, dimension)."""
    factors: Floats
    """(block_count, dimension, dimension): the Cholesky factor of each covariance matrix."""

    def select(self, mask: Flags) -> BlockProposals:
        """Return the proposals of the blocks that `mask` selects."""
        return BlockProposals._make(array[mask] for array in self)

    def matches_mode(self, other: BlockProposals) -> Flags:
        """Return whether each block's proposal has about the same means in `other`."""
        sds = np.minimum(np.linalg.norm(self.factors, axis=2), np.linalg.norm(other.factors, axis=2))
        return np.asarray(np.all(np.abs(self.means - other.means) <= _MAX_MEAN_DISTANCE_SDS * sds, axis=1))

    def draw_values(self, draw_count: int, rng: np.random.Generator) -> Floats:
        """Return draws with shape (block_count, dimension, draw_count). They can be outside the support of a cell."""
        residuals = rng.logistic(0, _LOGISTIC_SCALE, (*self.cells.shape, draw_count))
        values = np.empty(residuals.shape)
        for position in range(self.cells.shape[1]):
            locations = self._compute_locations(residuals, position)
            sds = self.factors[:, position, position, None]
            reals = locations + sds * residuals[:, position]
            values[:, position] = np.where(self.is_count[:, position, None], reals.round(), reals)
            residuals[:, position] = (values[:, position] - locations) / sds
        return values

    def compute_log_density(self, values: Floats) -> Floats:
        """Return the log density, with shape (block_count, draw_count), of `values` in the shape of `draw_values`."""
        residuals = np.empty(values.shape)
        log_densities = np.zeros(values[:, 0].shape)
        for position in range(self.cells.shape[1]):
            sds = self.factors[:, position, position, None]
            residuals[:, position] = (values[:, position] - self._compute_locations(residuals, position)) / sds
            scores = residuals[:, position] / _LOGISTIC_SCALE
            # For the logistic CDF F, F(b) - F(a) = F(b) F(-a) (1 - exp(a - b)), and the density is F(x) F(-x).
            widths = 1 / (_LOGISTIC_SCALE * sds)
            is_count = self.is_count[:, position, None]
            margins = np.where(is_count, widths / 2, 0)
            log_densities += np.log(np.where(is_count, -np.expm1(-widths), widths))
            log_densities -= np.logaddexp(0, -scores - margins) + np.logaddexp(0, scores - margins)
        return log_densities

    def _compute_locations(self, residuals: Floats, position: int) -> Floats:
        offsets = self.factors[:, position, None, :position] @ residuals[:, :position]
        return self.means[:, position, None] + offsets[:, 0]


def fit_block_proposals(
    blocks: Indices, cells: Indices, is_count: Flags, values: Floats, weights: Floats
) -> BlockProposals:
    """Return the proposals that have the moments of `values`, whose `weights` sum to 1 for each block."""
    means = (values @ weights[:, :, None])[:, :, 0]
    deviations = values - means[:, :, None]
    covariances = (deviations * weights[:, None]) @ deviations.mT
    diagonal = np.arange(cells.shape[1])
    floors = np.where(is_count, _MIN_COUNT_VARIANCE, np.square(_MIN_RELATIVE_SD * means) + _MIN_VARIANCE)
    covariances[:, diagonal, diagonal] += _RELATIVE_RIDGE * covariances[:, diagonal, diagonal] + floors
    return BlockProposals(blocks, cells, is_count, means, np.linalg.cholesky(covariances))


def select_dominant_fits(fits: Sequence[BlockProposals], log_totals: Floats) -> BlockProposals:
    """Return each block's fit of the largest mass, and omit a block in which another fit has found a second mode.

    `log_totals` has shape (fit_count, block_count), and estimates the unnormalized posterior mass around each fit.
    """
    indices = log_totals.argmax(axis=0), np.arange(log_totals.shape[1])
    best = BlockProposals._make(np.array(arrays)[indices] for arrays in zip(*fits, strict=True))
    is_negligible = log_totals < log_totals.max(axis=0) + _NEGLIGIBLE_LOG_TOTAL
    return best.select(np.all(is_negligible | [best.matches_mode(fit) for fit in fits], axis=0))


def split_weights(values: Floats, weights: Floats, rng: np.random.Generator) -> list[Floats]:
    """Return the normalized weights of the draws on each side of a random hyperplane through each block's mean."""
    deviations = values - values @ weights[:, :, None]
    sds = np.sqrt(np.square(deviations) @ weights[:, :, None] + _MIN_VARIANCE)
    is_above = (deviations / sds * rng.standard_normal(sds.shape)).sum(axis=1) > 0
    halves = [weights * mask + _NEGLIGIBLE_WEIGHT for mask in (is_above, ~is_above)]
    return [half / half.sum(axis=1, keepdims=True) for half in halves]


def temper_weights(log_weights: Floats, sample_fraction: float) -> tuple[Floats, Flags]:
    """Raise each row of weights to the largest power up to 1 that keeps `sample_fraction` of its effective draws.

    Return the normalized weights, and whether each power is below 1. Draws of weight zero are not counted, and a row
    that has no other draw gets equal weights.
    """
    shifted = np.where(np.isfinite(log_weights).any(axis=1, keepdims=True), log_weights, 0)
    shifted -= shifted.max(axis=1, keepdims=True)
    min_sample_sizes = sample_fraction * np.isfinite(shifted).sum(axis=1)

    def compute_weights(log_exponents: Floats) -> tuple[Floats, Flags]:
        weights = np.exp(np.exp(log_exponents)[:, None] * shifted)
        weights /= weights.sum(axis=1, keepdims=True)
        return weights, np.square(weights).sum(axis=1) * min_sample_sizes > 1

    upper_bounds = np.zeros(len(shifted))
    _, is_tempered = compute_weights(upper_bounds)
    lower_bounds = np.where(is_tempered, _MIN_LOG_EXPONENT, 0)
    for _ in range(_BISECTION_STEP_COUNT if is_tempered.any() else 0):
        midpoints = (lower_bounds + upper_bounds) / 2
        _, is_too_high = compute_weights(midpoints)
        lower_bounds = np.where(is_too_high, lower_bounds, midpoints)
        upper_bounds = np.where(is_too_high, midpoints, upper_bounds)
    return compute_weights(lower_bounds)[0], is_tempered
