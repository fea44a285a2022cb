"""Importance sampling that retains its draws, from which the posterior of a numeric variable is estimated."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sepset.models.base import Model
from sepset.plugin import Draws
from sepset.runtime.options import Options
from sepset.runtime.thread_pool import ThreadPool
from sepset.sampling.importance_weights import MIN_EFFECTIVE_SAMPLE_SIZE, WeightSums
from sepset.sampling.shard_sampler import ShardSampler
from sepset.utils.typing import Floats, Indices

_MIN_CAPACITY = 1 << 20  # in draws, unless the memory limit is lower
_CAPACITY_PER_EFFECTIVE_DRAW = 8
_MEMORY_FRACTION = 0.25  # of the memory limit; merging and thinning the draws copies them
_CHECKPOINT_GROWTH = 1.3  # of the effective sample size, between two tests of convergence


class WeightedDraws:
    """Weighted draws of some variables. Beyond `capacity`, light draws are thinned by Russian roulette.

    Thinning keeps every weight's expectation, so the estimates stay consistent and their errors include its noise.

    Parameters
    ----------
    capacity : float
        The number of draws to retain at most.
    rng : numpy.random.Generator
        The source of randomness for thinning.

    Attributes
    ----------
    total_sums : WeightSums
        The sums of the weights of all draws, including those that were thinned.
    """

    def __init__(self, capacity: float, rng: np.random.Generator) -> None:
        self.total_sums = WeightSums()
        self._capacity = capacity
        self._rng = rng
        self._shards: list[Draws] = []
        self._count = 0
        self._merged_sums: WeightSums | None = None

    @property
    def values(self) -> Floats:
        """The retained draws, with shape (variable_count, draw_count)."""
        return self._merge_shards().codes  # type: ignore[return-value]

    @property
    def weights(self) -> Floats:
        """The normalized weight of each retained draw."""
        sums = self._get_sums()
        return sums.weights / sums.total_weight

    @property
    def effective_sample_size(self) -> float:
        """Kish's effective sample size of the retained draws."""
        return self._get_sums().effective_sample_size

    def add_draws(self, draws: Draws) -> None:
        """Retain the draws of positive weight.

        Parameters
        ----------
        draws : Draws
            Weighted draws, whose `codes` are floats.
        """
        assert draws.log_weights is not None
        self._append_shard(draws.codes, draws.log_weights, draws.log_weights > -math.inf)
        if self._count > self._capacity:
            sums = self._get_sums()
            threshold = 2 * sums.total_weight / self._capacity
            is_retained = sums.weights > threshold * self._rng.random(self._count)
            values = self.values
            self._shards = []
            self._count = 0
            self._append_shard(values, np.log(np.maximum(sums.weights, threshold)) + sums.log_scale, is_retained)

    def estimate_probabilities(self, codes: Indices, state_count: int) -> tuple[Floats, Floats]:
        """Estimate the distribution of a discrete function of the draws.

        Parameters
        ----------
        codes : ndarray of shape (draw_count,)
            The state of each retained draw.
        state_count : int
            The number of states.

        Returns
        -------
        probabilities, stderr : ndarray of shape (state_count,)
            The estimates and their standard errors.
        """
        draw_sums = self._get_sums()
        state_sums = WeightSums(state_count=state_count)
        state_sums.sums[0] = draw_sums.sums[0]
        state_sums.sums[1:, 0] = np.bincount(codes, draw_sums.weights, state_count)
        state_sums.sums[1:, 1] = np.bincount(codes, np.square(draw_sums.weights), state_count)
        return state_sums.estimate_probabilities()

    def estimate_moments(self, values: Floats) -> tuple[Floats, Floats, Floats]:
        """Estimate the moments of numeric variables.

        Parameters
        ----------
        values : ndarray of shape (variable_count, draw_count)
            Their value in each retained draw.

        Returns
        -------
        means, sds, stderr : ndarray of shape (variable_count,)
            The means, the standard deviations, and the standard errors of the means.
        """
        weights = self.weights
        origins = values[:, 0]  # so that a constant has exactly its value as its mean
        means = origins + (values - origins[:, None]) @ weights
        squared_deviations = np.square(values - means[:, None])
        return means, np.sqrt(squared_deviations @ weights), np.sqrt(squared_deviations @ np.square(weights))

    def _append_shard(self, values: Any, log_weights: Floats, is_retained: Any) -> None:
        self._shards.append(Draws(values[:, is_retained], log_weights[is_retained]))
        self._count += int(np.count_nonzero(is_retained))
        self._merged_sums = None

    def _merge_shards(self) -> Draws:
        if len(self._shards) > 1:
            values, log_weights = zip(*((shard.codes, shard.log_weights) for shard in self._shards), strict=True)
            self._shards = [Draws(np.concatenate(values, axis=1), np.concatenate(log_weights))]
        return self._shards[0]

    def _get_sums(self) -> WeightSums:
        if self._merged_sums is None:
            self._merged_sums = WeightSums(self._merge_shards())
        return self._merged_sums


def collect_weighted_draws(
    model: Model,
    drawer: Any,
    query: Any,
    options: Options,
    rng: np.random.Generator,
    min_sample_size: float | None,
    is_precise: Callable[[WeightedDraws], bool],
) -> tuple[WeightedDraws, bool]:
    """Draw until the estimates have converged, or until the end of the budget if the user has set one.

    Parameters
    ----------
    model : Model
        The model.
    drawer : Drawer
        The source of weighted draws, whose `codes` may be floats. It needs the attribute `variables`.
    query : Query
        The checked query.
    options : Options
        The options of the call.
    rng : numpy.random.Generator
        The source of the shards' seeds.
    min_sample_size : float or None
        The effective sample size that convergence needs. It is raised to the minimum for all importance samplers.
        With None, the first draw of positive weight suffices.
    is_precise : callable
        A function of the draws, which returns whether the standard errors are within the tolerance.

    Returns
    -------
    draws : WeightedDraws
        The draws.
    converged : bool
        Whether they are numerous and precise enough.

    Raises
    ------
    NotConverged
        If no draw has nonzero probability.
    """
    needs_one_draw = min_sample_size is None
    min_sample_size = max(min_sample_size or 0, MIN_EFFECTIVE_SAMPLE_SIZE)
    bytes_per_draw = 8.0 * (len(drawer.variables) + 1)
    required_sample_size = max(min_sample_size, 1 / max(options.tolerance**2, 1e-18))
    capacity = max(_MIN_CAPACITY, _CAPACITY_PER_EFFECTIVE_DRAW * required_sample_size)
    draws = WeightedDraws(max(min(capacity, _MEMORY_FRACTION * options.memory_limit / bytes_per_draw), 64), rng)

    def has_converged() -> bool:
        return draws.effective_sample_size >= min_sample_size and is_precise(draws)

    checkpoint = min_sample_size
    with ThreadPool(options.threads, 1) as pool:
        sampler = ShardSampler(model, drawer, query, options, pool, rng)
        for shard, shard_sums in sampler.generate_shards(_attach_weight_sums, sampler.shard_size * bytes_per_draw):
            sampler.accumulate_weights(shard_sums, draws.total_sums)
            draws.add_draws(shard)
            sample_size = draws.total_sums.effective_sample_size
            if needs_one_draw and sample_size:
                return draws, True
            if not options.has_budget and sample_size >= checkpoint:
                if has_converged():
                    return draws, True
                checkpoint = _CHECKPOINT_GROWTH * sample_size
    if draws.total_sums.total_weight == 0:
        raise sampler.create_zero_weight_error()
    return draws, has_converged()


def _attach_weight_sums(draws: Draws) -> tuple[Draws, WeightSums]:
    return draws, WeightSums(draws)
