"""Sums of importance weights, the standard errors that follow from them, and the posterior mass that they miss."""

import math

import numpy as np

from sepset.errors import Unsupported
from sepset.plugin import Draws
from sepset.utils.numerics import log_sum_exp
from sepset.utils.typing import Floats

MIN_EFFECTIVE_SAMPLE_SIZE = 1000
"""The effective sample size below which an estimate from independent draws has not converged."""


class WeightSums:
    """Sums of importance weights and their squares, relative to the largest weight: in total, and for each state."""

    def __init__(self, draws: Draws | None = None, state_count: int = 0) -> None:
        log_weights = None if draws is None else draws.log_weights
        self.is_weighted = log_weights is not None
        self.draw_count = 0 if draws is None else draws.codes.shape[1]
        if log_weights is None:
            log_weights = np.zeros(self.draw_count)
        self.log_scale = float(log_weights.max(initial=-math.inf))
        """The largest log weight."""
        has_positive_weight = self.log_scale > -math.inf
        self.weights: Floats = (
            np.exp(log_weights - self.log_scale) if has_positive_weight else np.zeros(self.draw_count)
        )
        """(draw_count,): the scaled weight of each of `draws`."""
        self.sums = np.zeros((1 + state_count, 2))
        """The sum of the weights and the sum of their squares: first for all draws, and then for each state."""
        self.sums[0, 0] = self.weights.sum()
        self.sums[0, 1] = np.square(self.weights).sum()
        self.log_deficit = 0.0
        """How far log Z may exceed its estimate, because of states that the draws have not reached."""

    def merge_sums(self, shard_sums: WeightSums) -> None:
        """Add the sums of further draws. Both objects are rescaled in place."""
        log_scale = max(self.log_scale, shard_sums.log_scale)
        for operand in (self, shard_sums):
            if operand.log_scale < log_scale:
                log_ratio = operand.log_scale - log_scale
                operand.sums *= [math.exp(log_ratio), math.exp(2 * log_ratio)]
        self.is_weighted = shard_sums.is_weighted
        self.draw_count += shard_sums.draw_count
        self.log_scale = log_scale
        self.sums += shard_sums.sums

    def estimate_log_deficit(self, posterior_log_weights: Floats) -> float:
        """Estimate `log_deficit` from the log weights that states of the posterior would have as draws.

        A state counts as missed to the extent that its weight exceeds the total weight of all draws.
        """
        log_coverages = -np.logaddexp(0, posterior_log_weights - self.log_scale - math.log(self.total_weight))
        return math.log(log_coverages.size) - float(log_sum_exp(log_coverages))

    @property
    def total_weight(self) -> float:
        """The sum of the scaled weights."""
        return float(self.sums[0, 0])

    @property
    def effective_sample_size(self) -> float:
        """Kish's effective sample size, reduced if the draws miss a significant part of the posterior."""
        sample_size = self.total_weight**2 / float(self.sums[0, 1]) if self.total_weight else 0.0
        if self.log_deficit < 2 / MIN_EFFECTIVE_SAMPLE_SIZE:
            return sample_size
        return min(sample_size, max(2 / self.log_deficit, 1))

    def estimate_log_partition(self) -> tuple[float, float]:
        """Return the log of the mean weight, which estimates log Z, and its standard error."""
        if not self.is_weighted:
            raise Unsupported("This sampler's draws have no weights, so they cannot estimate log Z.")
        variance = max(float(self.sums[0, 1]) / self.total_weight**2 - 1 / self.draw_count, 0)
        bias = max(self.log_deficit - 1 / self.draw_count, 0)
        return self.log_scale + math.log(self.total_weight / self.draw_count), math.sqrt(variance + bias**2)

    def estimate_probabilities(self) -> tuple[Floats, Floats]:
        """Return the self-normalized estimate of each state's probability, and its standard error."""
        probabilities = self.sums[1:, 0] / self.total_weight
        square_sums = self.sums[1:, 1]
        complement_square_sums = np.maximum(self.sums[0, 1] - square_sums, 0)
        variances = square_sums * (1 - probabilities) ** 2 + complement_square_sums * probabilities**2
        # A state that was never drawn may still have nonzero probability.
        min_stderr = max(1 / self.effective_sample_size, -math.expm1(-self.log_deficit))
        return probabilities, np.sqrt(variances / self.total_weight**2 + min_stderr**2)
