"""Estimates and samples from independent draws: importance sampling, rejection sampling and resampling."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sepset import queries
from sepset.approximate.cost_estimates import get_required_variables
from sepset.models.base import Model
from sepset.plugin import Answer, Draws
from sepset.runtime.options import Options
from sepset.runtime.thread_pool import ThreadPool
from sepset.sampling.importance_weights import MIN_EFFECTIVE_SAMPLE_SIZE, WeightSums
from sepset.sampling.shard_sampler import ShardSampler
from sepset.sampling.shard_statistics import ShardReducer
from sepset.sampling.target_states import VariableGroups, get_target_indices, repeat_draws
from sepset.utils.numerics import get_code_dtype

_VARIABLES_PER_TOLERANCE = 100  # the tolerance on log Z is `tolerance` times max(1, variable count / this)
_EFFECTIVE_DRAWS_PER_ROW = 10  # in resampling, so that few rows repeat
_MAX_DRAWS_PER_ROW = 1000  # in resampling, unless the budget allows more
_MAX_PILOT_DRAWS = 1024
_MIN_PILOT_EFFECTIVE_SAMPLE_SIZE = 5  # a smaller pilot cannot predict the acceptance rate
_MAX_REJECTION_OPERATIONS = 1e9  # up to this cost, rejection sampling is used even if resampling is cheaper
_MIN_ACCEPTANCE_RATE = 1e-300  # avoids a division by zero


def estimate_from_draws(model: Model, drawer: Any, query: Any, options: Options, rng: np.random.Generator) -> Answer:
    """Answer a validated query from the independent draws of `drawer`."""
    with ThreadPool(options.threads, 1) as pool, options.budget().allocate_fraction():
        if hasattr(drawer, "focus"):
            drawer = drawer.focus(query.evidence, get_required_variables(query))
        sampler = ShardSampler(model, drawer, query, options, pool, rng)
        reducer = ShardReducer.from_drawer(model, drawer)
        if isinstance(query, queries.Sample):
            return _sample_rows(sampler, reducer, query, rng)
        return _estimate_expectations(sampler, reducer, query, options)


def _estimate_expectations(sampler: ShardSampler, reducer: ShardReducer, query: Any, options: Options) -> Answer:
    """Estimate probabilities or log Z by importance sampling, until convergence or the end of the budget."""
    groups = None if isinstance(query, queries.LogPartition) else VariableGroups.from_query(sampler.model, query)
    total_sums = WeightSums(state_count=0 if groups is None else groups.joint_state_count)
    log_tolerance = options.tolerance * max(1, len(sampler.model.domain) / _VARIABLES_PER_TOLERANCE)

    def build_answer() -> Answer:
        value: Any
        stderr: Any
        if groups is None:
            value, stderr = total_sums.estimate_log_partition()
            is_precise = stderr <= log_tolerance
        else:
            value, stderr = total_sums.estimate_probabilities()
            is_precise = np.max(stderr, initial=0) <= options.tolerance
        if isinstance(query, queries.ExpectedCounts):
            log_partition, log_partition_stderr = total_sums.estimate_log_partition()
            value = (value, log_partition)
            is_precise = is_precise and log_partition_stderr <= log_tolerance
        sample_size = total_sums.effective_sample_size
        return Answer(value, bool(is_precise and sample_size >= MIN_EFFECTIVE_SAMPLE_SIZE), stderr, ess=sample_size)

    for shard_sums in sampler.generate_shards(partial(reducer.sum_weights, groups), total_sums.sums.nbytes):
        sampler.accumulate_weights(shard_sums, total_sums)
        can_stop = not options.has_budget and total_sums.effective_sample_size >= MIN_EFFECTIVE_SAMPLE_SIZE
        if can_stop and build_answer().converged:
            break
    if total_sums.total_weight == 0:
        raise sampler.create_zero_weight_error()
    return build_answer()


def _sample_rows(
    sampler: ShardSampler, reducer: ShardReducer, query: queries.Sample, rng: np.random.Generator
) -> Answer:
    """Return equally weighted rows: the draws if they are exact, else by rejection if affordable, or by resampling."""
    row_count = query.count
    variables = get_target_indices(sampler.model, query)
    out = np.empty((variables.size, row_count), get_code_dtype(sampler.model.domain.sizes))
    select_targets = partial(reducer.select_variables, variables)
    shard_bytes = sampler.shard_size * (variables.size * out.itemsize + 8.0)  # the codes and a log weight
    max_draw_count = sampler.requested_count or math.inf

    pilot_size = min(sampler.shard_size, max_draw_count, _MAX_PILOT_DRAWS)
    pilot = next(sampler.generate_shards(select_targets, shard_bytes, pilot_size), None)
    if pilot is None:
        raise sampler.create_zero_weight_error()
    sampler.draw_count = 0  # the pilot only selects the method, since reusing its draws would bias the result

    if pilot.log_weights is None or _has_unit_weights(sampler, query):
        shards = sampler.generate_shards(partial(reducer.select_without_weights, variables), shard_bytes, row_count)
        answer = _collect_accepted_draws(sampler, shards, out, rng)
    elif _should_use_rejection(pilot, row_count, sampler):
        shards = sampler.generate_shards(select_targets, shard_bytes, max_draw_count)
        answer = _collect_accepted_draws(sampler, shards, out, rng)
    else:
        answer = _resample_draws(sampler, partial(reducer.select_with_weight_sums, variables), shard_bytes, out, rng)
    return answer._replace(value=dict(zip(query.targets, out, strict=True)) if query.targets else out)


def _has_unit_weights(sampler: ShardSampler, query: queries.Sample) -> bool:
    """Return whether the weights are at most 1 and have a mean of 1, which implies that all are 1."""
    return sampler.log_bound == 0 and sampler.model.normalized and not query.evidence.observed


def _should_use_rejection(pilot: Draws, row_count: int, sampler: ShardSampler) -> bool:
    """Return whether rejection sampling is cheap, or needs no more draws than resampling."""
    pilot_sums = WeightSums(pilot)
    if sampler.log_bound is None or pilot_sums.effective_sample_size < _MIN_PILOT_EFFECTIVE_SAMPLE_SIZE:
        return False
    log_partition, _ = pilot_sums.estimate_log_partition()
    rejection_draw_count = row_count / max(math.exp(log_partition - sampler.log_bound), _MIN_ACCEPTANCE_RATE)
    required_sample_size = max(_EFFECTIVE_DRAWS_PER_ROW * row_count, MIN_EFFECTIVE_SAMPLE_SIZE)
    resampling_draw_count = required_sample_size * pilot_sums.draw_count / pilot_sums.effective_sample_size
    affordable_draw_count = min(sampler.remaining_draw_count / 2, _MAX_REJECTION_OPERATIONS / sampler.draw_operations)
    return rejection_draw_count <= resampling_draw_count or rejection_draw_count <= affordable_draw_count


def _collect_accepted_draws(
    sampler: ShardSampler, shards: Iterator[Draws], out: Any, rng: np.random.Generator
) -> Answer:
    """Fill `out` by rejection sampling. Draws without weights are all accepted."""
    row_count = out.shape[1]
    filled_count = 0
    for codes, log_weights in shards:
        if log_weights is not None and sampler.log_bound is not None:
            is_accepted = log_weights - sampler.log_bound > -rng.standard_exponential(log_weights.size)
            codes = codes[:, is_accepted]
        copied_count = min(codes.shape[1], row_count - filled_count)
        out[:, filled_count : filled_count + copied_count] = codes[:, :copied_count]
        filled_count += copied_count
        if filled_count == row_count:
            break
    if filled_count == 0 and row_count > 0:
        raise sampler.create_zero_weight_error()
    repeat_draws(out, filled_count)
    is_complete = filled_count == row_count
    return Answer(out, is_complete, exact=is_complete, ess=float(filled_count))


def _resample_draws(
    sampler: ShardSampler,
    reduce_shard: Callable[[Draws], tuple[Draws, WeightSums]],
    shard_bytes: float,
    out: Any,
    rng: np.random.Generator,
) -> Answer:
    """Fill `out` by streaming importance resampling.

    Each shard replaces each row with a probability equal to its fraction of the total weight so far.
    """
    row_count = out.shape[1]
    total_sums = WeightSums()
    required_sample_size = max(_EFFECTIVE_DRAWS_PER_ROW * row_count, MIN_EFFECTIVE_SAMPLE_SIZE)
    max_draw_count = sampler.requested_count or max(sampler.remaining_draw_count, _MAX_DRAWS_PER_ROW * row_count)
    for draws, shard_sums in sampler.generate_shards(reduce_shard, shard_bytes, max_draw_count):
        sampler.accumulate_weights(shard_sums, total_sums)
        if shard_sums.total_weight > 0:
            replaced_count = rng.binomial(row_count, min(shard_sums.total_weight / total_sums.total_weight, 1))
            probabilities = shard_sums.weights / shard_sums.weights.sum()
            draw_indices = rng.choice(shard_sums.draw_count, replaced_count, p=probabilities)
            row_indices = rng.choice(row_count, replaced_count, replace=False)
            out[:, row_indices] = draws.codes[:, draw_indices]
        if total_sums.effective_sample_size >= required_sample_size and sampler.requested_count is None:
            break
    if total_sums.total_weight == 0:
        raise sampler.create_zero_weight_error()
    sample_size = total_sums.effective_sample_size
    return Answer(out, sample_size >= required_sample_size, exact=False, ess=sample_size)
