"""Posterior samples of a hybrid network: first the discrete variables, and then the continuous ones given those."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sepset import toolkit
from sepset_kernels.exact.sparse_qr import fill_standard_normal
from sepset_kernels.jit import Bits, Floats, Indices
from sepset_kernels.simd import LANE_COUNT
from sepset_plugins.gaussian.network import HybridNetwork
from sepset_plugins.gaussian.partition import EquationGroup
from sepset_plugins.gaussian.posterior import ExactPosterior
from sepset_plugins.gaussian.sampled_posterior import SampledPosterior

_SHARD_ENTRY_COUNT = 1 << 17  # the noise and the evidence of one shard, which should fit in the cache
_NORMAL_BATCH_SIZE = 2 * LANE_COUNT  # the kernel generates this many variates at a time
_MIN_SHARD_BATCH_COUNT = 16


def draw_samples(
    network: HybridNetwork,
    query: Any,
    targets: Indices,
    groups: Sequence[EquationGroup],
    posterior: ExactPosterior | SampledPosterior,
) -> Any:
    """Return the value of a `Sample` query: a mapping or an array that gives the draws of each variable index."""
    rng = np.random.default_rng(query.seed)
    values = query.evidence.values
    draws: dict[int, Any] = {}
    discrete_targets = targets[network.sizes[targets] > 0]
    discrete_variables = np.unique(
        np.concatenate([discrete_targets, *(group.plan.discrete_parents for group in groups)])
    )
    if discrete_variables.size:
        subquery = query.replace(seed=int(rng.integers(2**62)))
        discrete_draws = posterior.answer_discrete_query(subquery, discrete_variables.tolist()).value
        index_pairs = zip(
            discrete_variables.tolist(), network.to_discrete_indices(discrete_variables).tolist(), strict=True
        )
        draws = {variable: discrete_draws[discrete_index] for variable, discrete_index in index_pairs}
    posterior.check_evidence()
    observed_targets = targets[~np.isnan(values[targets])].tolist()
    draws |= {target: np.full(query.count, values[target]) for target in observed_targets}
    for group in groups:
        group_draws = _draw_continuous_targets(group, draws, values, query.count, rng, network.options.threads)
        if len(group_draws) == network.sizes.size and not query.targets:
            return group_draws
        draws |= dict(zip(group.plan.targets.tolist(), group_draws, strict=True))
    return draws


def _draw_continuous_targets(
    group: EquationGroup,
    discrete_draws: Mapping[int, Any],
    values: Floats,
    draw_count: int,
    rng: np.random.Generator,
    thread_count: int,
) -> Floats:
    """Return draws of the group's targets given those of its discrete parents, as (target_count, draw_count)."""
    plan = group.plan
    out = np.empty((plan.targets.size, draw_count))
    has_job_per_draw = group.hidden_parents.size > 0
    cached_draw_count = _SHARD_ENTRY_COUNT // (plan.unknown_count + plan.source_variables.size)
    shard_size = max(cached_draw_count // _NORMAL_BATCH_SIZE, _MIN_SHARD_BATCH_COUNT) * _NORMAL_BATCH_SIZE

    def sample_shard(shard: tuple[int, Bits]) -> int:
        start, generator_state = shard
        row_count = min(shard_size, draw_count - start)
        padded_count = row_count + -row_count % _NORMAL_BATCH_SIZE
        noise = np.empty((plan.unknown_count, padded_count))
        fill_standard_normal(generator_state, noise)
        jobs, _ = plan.create_jobs(np.arange(row_count if has_job_per_draw else 1), row_count)
        draw_indices = start + jobs["start_row"]
        codes = np.array([discrete_draws[parent][draw_indices] for parent in plan.discrete_parents.tolist()], np.int64)
        job_codes = codes.reshape(-1, jobs.size).T.copy()
        source_values = values[plan.source_variables, None].repeat(row_count, axis=1)
        out[:, start : start + row_count] = plan.run_jobs(jobs, job_codes, source_values, row_count, noise).means
        return row_count

    shards = ((start, toolkit.create_generator_state(rng)) for start in range(0, draw_count, shard_size))
    with toolkit.ThreadPool(
        thread_count if plan.is_single_call(shard_size, has_job_per_draw) else 1, draw_count
    ) as pool:
        for completed_count in pool.map(sample_shard, shards):
            pool.advance(completed_count)
    return out
