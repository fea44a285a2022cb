"""State counts of weighted draws and of Markov chains, and the split R-hat diagnostic."""

import math

from sepset_kernels.jit import Codes, Floats, Indices, get_pointer, kernel
from sepset_kernels.simd import LANE_COUNT

_MIN_WITHIN_VARIANCE = 1e-300  # keeps R-hat finite for chains that never move


@kernel
def count_weighted_states(
    codes: Codes,
    weights: Floats,
    group_starts: Indices,
    slot_rows: Indices,
    slot_sizes: Indices,
    state_indices: Indices,
    sums: Floats,
) -> None:
    """Add each draw's weight and squared weight to `sums`, at the joint state of each group of variables.

    codes: (row_count, draw_count). weights: (draw_count,). group_starts: (group_count + 1,), each group's first slot.
    slot_rows, slot_sizes: (slot_count,), each variable's row in `codes` and its state count.
    state_indices: (draw_count,), scratch. sums: (joint_state_count, 2), over the concatenated groups.
    """
    draw_count = weights.size
    group_offset = 0
    for group in range(group_starts.size - 1):
        for draw in range(draw_count):
            state_indices[draw] = 0
        joint_state_count = 1
        for slot in range(group_starts[group], group_starts[group + 1]):
            states = get_pointer(codes, slot_rows[slot] * draw_count)
            state_count = slot_sizes[slot]
            joint_state_count *= state_count
            for draw in range(draw_count):
                state_indices[draw] = state_indices[draw] * state_count + states[draw]
        group_sums = get_pointer(sums, 2 * group_offset)
        if joint_state_count <= LANE_COUNT:  # a masked sum for each state vectorizes
            for state_index in range(joint_state_count):
                weight_sum = 0.0
                square_sum = 0.0
                for draw in range(draw_count):
                    weight = weights[draw] if state_indices[draw] == state_index else 0.0
                    weight_sum += weight
                    square_sum += weight * weight
                group_sums[2 * state_index] += weight_sum
                group_sums[2 * state_index + 1] += square_sum
        else:
            for draw in range(draw_count):
                group_sums[2 * state_indices[draw]] += weights[draw]
                group_sums[2 * state_indices[draw] + 1] += weights[draw] * weights[draw]
        group_offset += joint_state_count


@kernel(interpretable=True)
def count_chain_states(
    codes: Codes, weight: float, group_starts: Indices, slot_rows: Indices, slot_sizes: Indices, sums: Floats
) -> None:
    """Add `weight` to `sums`, at the joint state of each group of variables in each chain.

    codes: (row_count, chain_count). group_starts: (group_count + 1,), each group's first slot.
    slot_rows, slot_sizes: (slot_count,), each variable's row in `codes` and its state count.
    sums: (joint_state_count, chain_count), over the concatenated groups.
    """
    group_offset = 0
    for group in range(group_starts.size - 1):
        joint_state_count = 1
        for chain in range(sums.shape[1]):
            state_index = 0
            joint_state_count = 1
            for slot in range(group_starts[group], group_starts[group + 1]):
                state_index = state_index * slot_sizes[slot] + codes[slot_rows[slot], chain]
                joint_state_count *= slot_sizes[slot]
            if 0 <= state_index < joint_state_count:  # the codes come from a plugin, and are not validated
                sums[group_offset + state_index, chain] += weight
        group_offset += joint_state_count


@kernel
def add_chain_moments(sums: Floats, extra_sums: Floats, sweep_count: float, moments: Floats) -> None:
    """Add the first and second moments of each chain's mean, weighted by `sweep_count`, to `moments`.

    sums: (quantity_count, chain_count). extra_sums: the same shape, or empty. Together they cover `sweep_count` sweeps.
    moments: (quantity_count, 2).
    """
    chain_count = sums.shape[1]
    scale = 1 / sweep_count
    for quantity in range(len(sums)):
        total = 0.0
        square_sum = 0.0
        for chain in range(chain_count):
            chain_sum = sums[quantity, chain] + (extra_sums[quantity, chain] if extra_sums.size else 0.0)
            total += chain_sum
            square_sum += chain_sum * chain_sum
        moments[quantity, 0] += total
        moments[quantity, 1] += square_sum * scale


@kernel(interpretable=True)
def compute_chain_diagnostics(
    moments: Floats, draw_count: float, segment_count: int, means: Floats, variances: Floats
) -> tuple[float, float]:
    """Estimate each probability and its variance, and return the largest split R-hat and autocorrelation time.

    The variance of an indicator is p (1 - p), so the means of the chain segments also give the variance within them.

    moments: (quantity_count, 2), from `add_chain_moments`. means, variances: (quantity_count,), written.
    """
    max_variance_ratio = 0.0
    max_autocorrelation_time = 0.0
    for quantity in range(len(moments)):
        mean = min(moments[quantity, 0] / draw_count, 1.0)
        means[quantity] = mean
        between_variance = max(moments[quantity, 1] / draw_count - mean * mean, 0.0)
        variances[quantity] = between_variance / (segment_count - 1)
        total_variance = mean * (1 - mean) + 1 / draw_count
        within_variance = max(total_variance - between_variance, _MIN_WITHIN_VARIANCE)
        max_variance_ratio = max(max_variance_ratio, total_variance / within_variance)
        max_autocorrelation_time = max(max_autocorrelation_time, variances[quantity] * draw_count / total_variance)
    return math.sqrt(max_variance_ratio), max_autocorrelation_time
