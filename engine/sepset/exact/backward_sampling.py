"""Exact posterior samples, by backward sampling from the tables of an upward pass."""

import math
from functools import partial

import numpy as np

from sepset import queries
from sepset.exact.max_queries import expand_codes
from sepset.exact.runner import PlanRunner
from sepset.exact.workspace import Workspace
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.numerics import get_code_dtype
from sepset.utils.typing import Codes, Indices

_SHARD_TERM_COUNT = 1 << 20  # the work of one task, which is short enough for prompt interruption
_MAX_SHARD_DRAW_COUNT = 4096  # keeps a shard's codes in the cache


class _SliceSchedule(dict[bytes, tuple[int, float]]):
    """For each slice, its seed and its weight as a fraction of the weight of all slices up to it."""

    def __init__(self, seed: int | None) -> None:
        self._rng = np.random.default_rng(seed)
        self._cumulative_log_weight = -math.inf

    def register_slice(self, key: bytes, log_weight: float) -> tuple[int, float] | None:
        """Return the entry of a slice, or None if its weight is zero. New slices must be registered in order."""
        if log_weight > -math.inf and key not in self:
            self._cumulative_log_weight = np.logaddexp(self._cumulative_log_weight, log_weight)
            seed = int(self._rng.integers(2**63))
            self[key] = (seed, math.exp(log_weight - self._cumulative_log_weight))
        return self.get(key)


def draw_samples(runner: PlanRunner, query: queries.Sample) -> Codes:
    """Return the codes of exact samples, with shape (variable_count, draw_count).

    Slices are combined in one pass by weighted reservoir sampling: each replaces each draw with a probability equal to
    its fraction of the weight so far. Remote workers cannot wait for earlier slices, so a distributed run computes the
    weights in a first pass.
    """
    schedule = _SliceSchedule(query.seed)
    thread_count = runner.limits.threads
    if runner.is_distributed:
        thread_count = 1
        for key, log_weight in runner.map_slices(query.evidence, _compute_slice_weight):
            schedule.register_slice(key, log_weight)
    sample_slice = partial(_sample_slice, schedule, query.count, thread_count)
    out = None
    for draw_indices, codes in filter(None, runner.map_slices(query.evidence, sample_slice)):
        if out is None or draw_indices is None:
            out = codes
        else:
            out[:, draw_indices] = codes
    if out is None:
        raise query.evidence.impossible()
    return out


def _compute_slice_weight(workspace: Workspace) -> tuple[bytes, float]:
    """Run the upward pass, and return a key for the current slice and its log weight."""
    workspace.run_upward_pass()
    return workspace.codes.tobytes(), workspace.get_log_total()


def _sample_slice(
    schedule: _SliceSchedule, draw_count: int, thread_count: int, workspace: Workspace
) -> tuple[Indices | None, Codes] | None:
    """Return the indices of the draws that the current slice replaces (None for all), and their new codes.

    The result is None if the slice has weight zero.
    """
    schedule_entry = schedule.register_slice(*_compute_slice_weight(workspace))
    if schedule_entry is None:
        return None
    seed, replacement_probability = schedule_entry
    plan = workspace.plan
    steps = plan.traceback_steps
    terms_per_draw = plan.nodes["summed_size"][steps].sum() + plan.variables.size
    shard_size = int(np.clip(_SHARD_TERM_COUNT // terms_per_draw, 1, _MAX_SHARD_DRAW_COUNT))
    replaced_indices = None
    if replacement_probability < 1:
        replaced_indices = _select_draws(seed, replacement_probability, draw_count, shard_size)
    replaced_count = draw_count if replaced_indices is None else replaced_indices.size
    out = np.empty((plan.variables.size - 1, replaced_count), get_code_dtype(plan.reduced_model.form.sizes))

    def sample_shard(start: int) -> int:
        stop = min(start + shard_size, replaced_count)
        draw_indices = np.arange(start, stop) if replaced_indices is None else replaced_indices[start:stop]
        reduced_codes = workspace.draw_assignments(seed, draw_indices)
        out[:, start:stop] = expand_codes(workspace, reduced_codes)
        return draw_indices.size

    with ThreadPool(thread_count, replaced_count) as pool:
        for completed_count in pool.map(sample_shard, range(0, replaced_count, shard_size)):
            pool.advance(completed_count)
    return replaced_indices, out


def _select_draws(seed: int, probability: float, draw_count: int, shard_size: int) -> Indices:
    """Return the indices of a Bernoulli sample of the draws, with a separate random stream for each shard."""
    uniforms = (
        np.random.default_rng([seed, start]).random(min(shard_size, draw_count - start))
        for start in range(0, draw_count, shard_size)
    )
    return np.flatnonzero(np.concatenate([np.empty(0), *uniforms]) < probability)
