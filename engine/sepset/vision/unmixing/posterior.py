"""Posterior summaries of a few patches, from Markov chains whose length doubles until the standard errors are small."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sepset.runtime.budget import Budget
from sepset.utils.typing import Floats
from sepset.vision.unmixing.chains import NormalizedModel, PatchChains

CHAIN_COUNT = 4
_ANNEALING_SWEEPS = 30
_BURN_IN_SWEEPS = 10
_MIN_TAIL_DRAWS = 25  # the expected number of draws outside a credible interval


class SamplingSettings(NamedTuple):
    """Runs double in length, from `initial_sweeps` to `max_sweeps`, until no standard error exceeds `tolerance`."""

    level: float
    tolerance: float
    initial_sweeps: int
    max_sweeps: int


class AbundanceSummary(NamedTuple):
    """Posterior summaries. `brightness` has a value for each pixel, and the others for each pixel and material."""

    abundances: Floats
    lower_bounds: Floats
    upper_bounds: Floats
    presence: Floats
    stderr: Floats
    brightness: Floats


class _HalfRunStatistics(NamedTuple):
    """The means of each chain over half a run, and thinned draws of the abundances."""

    abundances: Floats
    """(CHAIN_COUNT, pixel_count, material_count)."""
    presence: Floats
    """(CHAIN_COUNT, pixel_count, material_count)."""
    brightness: Floats
    """(CHAIN_COUNT, pixel_count)."""
    draws: Floats
    """(draw_count, pixel_count, material_count)."""


def compute_min_sweeps(level: float) -> int:
    """Return the number of sweeps of each chain that suffices to estimate a credible interval at `level`."""
    return math.ceil(_MIN_TAIL_DRAWS / min(1 - level, 0.1) / CHAIN_COUNT)


def sample_posterior(
    model: NormalizedModel,
    patches: Sequence[Floats],
    settings: SamplingSettings,
    rng: np.random.Generator,
    budget: Budget,
) -> AbundanceSummary:
    """Summarize the posterior of the pixels in `patches`.

    All runs except the last are burn-in. The standard errors come from the variance between its half-chains.
    """
    chains = PatchChains(model, list(patches) * CHAIN_COUNT, rng, budget)
    chains.anneal_prior(_ANNEALING_SWEEPS)
    chains.run_sweeps(_BURN_IN_SWEEPS)
    sweep_count = settings.initial_sweeps
    max_stored_sweeps = compute_min_sweeps(settings.level)
    while True:
        half_runs = [_sample_half_run(chains, math.ceil(sweep_count / 2), max_stored_sweeps) for _ in range(2)]
        means, presence, brightness, draws = map(np.concatenate, zip(*half_runs, strict=True))
        stderr = means.std(axis=0, ddof=1) / math.sqrt(len(means))
        if stderr.max() <= settings.tolerance or sweep_count >= settings.max_sweeps:
            lower_bounds, upper_bounds = _compute_intervals(draws, settings.level)
            return AbundanceSummary(
                means.mean(axis=0), lower_bounds, upper_bounds, presence.mean(axis=0), stderr, brightness.mean(axis=0)
            )
        priorities = (stderr.max(axis=1) / stderr.max()) ** 4
        chains.prioritize_pixels(np.tile(priorities, CHAIN_COUNT))
        sweep_count *= 2


def _sample_half_run(chains: PatchChains, sweep_count: int, max_stored_sweeps: int) -> _HalfRunStatistics:
    """Run at least `sweep_count` sweeps. The means include every sweep, but the stored draws are thinned."""
    block_count = math.ceil(sweep_count / max_stored_sweeps)
    block_length = math.ceil(sweep_count / block_count)
    shape = (CHAIN_COUNT, len(chains.amounts) // CHAIN_COUNT, chains.amounts.shape[1])
    abundance_sums = np.zeros(shape)
    presence_counts = np.zeros(shape)
    brightness_sums = np.zeros(shape[:2])
    thinned_draws = []
    for block in range(block_count):
        draws = chains.run_sweeps(block_length).reshape(block_length, *shape)
        brightness = np.einsum("...m->...", draws)
        draws /= brightness[..., None]
        abundance_sums += draws.sum(axis=0)
        presence_counts += np.count_nonzero(draws, axis=0)
        brightness_sums += brightness.sum(axis=0)
        first_sweep = -block * block_length % block_count  # continues the stride of the previous block
        thinned_draws.append(draws[first_sweep::block_count].reshape(-1, *shape[1:]).copy())
    total_sweeps = block_count * block_length
    return _HalfRunStatistics(
        abundance_sums / total_sweeps,
        presence_counts / total_sweeps,
        brightness_sums / total_sweeps,
        np.concatenate(thinned_draws),
    )


def _compute_intervals(draws: Floats, level: float) -> Floats:
    """Return the lower and upper Weibull quantiles, which cover a new draw with probability `level` at any size."""
    bounds = np.zeros((2, *draws.shape[1:]))
    is_ever_present = draws.any(axis=0)
    sorted_draws = np.sort(draws[:, is_ever_present].T)
    bounds[:, is_ever_present] = np.quantile(sorted_draws, [(1 - level) / 2, (1 + level) / 2], axis=1, method="weibull")
    return bounds
