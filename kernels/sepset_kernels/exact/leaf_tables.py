"""Loading the leaves of a contraction program, and reading posteriors from them.

`nodes`, `offset_table`, `buffer` and `table_bounds` are described in `program`. `codes` is (column_count, lane_count),
and holds the hard evidence of each row, or -1. A result of False means that linear space could underflow or overflow.
"""

import math

import numpy as np

from sepset_kernels.exact.rescaling import MIN_LINEAR_VALUE, is_product_in_range
from sepset_kernels.jit import (
    Codes,
    Floats,
    Indices,
    Record,
    Records,
    create_record_dtype,
    get_pointer,
    helper,
    kernel,
    llvm_inline,
    numba_inline,
)
from sepset_kernels.semirings import Semiring, add_values, compute_ratio, get_zero, multiply_values
from sepset_kernels.simd import LANE_COUNT, broadcast_scalar, load_vector
from sepset_kernels.simd_math import reduce_sum

SLICE_CACHE_DTYPE = create_record_dtype(
    leaf_key=np.int64,  # the leaf's index plus 1, or 0 in an empty entry
    clamp_offset=np.int64,
    lane=np.int64,  # the lane that holds the loaded slice
    log_scale=np.float64,
)
SLICE_CACHE_SIZE = 127  # a prime, so that strided offsets rarely collide
_MAX_UNSCALED_LOG = 100.0  # a linear-space table is not scaled if its log values are within this distance of 0


@kernel(interpretable=True)
def load_tables(
    nodes: Records,
    start_leaf: int,
    stop_leaf: int,
    is_varying: bool,
    offset_table: Indices,
    table_starts: Indices,
    log_tables: Floats,
    multipliers: Floats,
    codes: Codes,
    buffer: Floats,
    table_bounds: Records,
    log_scales: Floats,
    slice_cache: Records,
    semiring: Semiring,
) -> bool:
    """Fill the constant or the varying leaves of a range from log tables, either of factors or of soft evidence.

    table_starts, multipliers: (source_count,). log_tables: (entry_count,). buffer, table_bounds: written.
    log_scales: (lane_count,), accumulated: the logs of the constants by which the tables are divided.
    slice_cache: (SLICE_CACHE_SIZE,), zeros: a direct-mapped cache of the table slices that some lane already holds.
    """
    is_linear = get_zero(semiring) == 0
    for leaf_index in range(start_leaf, stop_leaf):
        leaf = nodes[leaf_index]
        bounds = table_bounds[leaf_index]
        source = leaf.source
        if leaf.is_varying != is_varying or source < 0:
            continue
        entry_count = leaf.size // leaf.lane_count
        source_offsets = get_pointer(offset_table, leaf.list_offset)
        log_lower_bound = log_upper_bound = 0.0
        for lane in range(leaf.lane_count):
            clamp_offset = _compute_clamp_offset(leaf, source_offsets, codes, lane)
            values = get_pointer(buffer, leaf.value_offset + lane)
            table = get_pointer(log_tables, table_starts[source] + clamp_offset)
            cache_entry = slice_cache[np.uint64(clamp_offset) % np.uint64(SLICE_CACHE_SIZE)]
            if cache_entry.leaf_key == leaf_index + 1 and cache_entry.clamp_offset == clamp_offset:
                for entry in range(entry_count):
                    cached_offset = leaf.value_offset + cache_entry.lane + entry * leaf.lane_count
                    values[entry * leaf.lane_count] = buffer[cached_offset]
                log_scales[lane] += cache_entry.log_scale
                continue
            minimum = math.inf
            maximum = -math.inf
            for entry in range(entry_count):
                value = table[source_offsets[entry]]
                if value > -math.inf:
                    value *= multipliers[source]
                    minimum = value if value < minimum else minimum
                    maximum = value if value > maximum else maximum
                values[entry * leaf.lane_count] = value
            if maximum == -math.inf:
                minimum = maximum = 0.0
            log_scale = maximum
            if is_linear:
                is_unscaled = entry_count > 1 and minimum > -_MAX_UNSCALED_LOG and maximum < _MAX_UNSCALED_LOG
                log_scale = 0.0 if is_unscaled else minimum / 2 + maximum / 2
            log_lower_bound = minimum - log_scale if minimum - log_scale < log_lower_bound else log_lower_bound
            log_upper_bound = maximum - log_scale if maximum - log_scale > log_upper_bound else log_upper_bound
            for entry in range(entry_count):
                value = values[entry * leaf.lane_count] - log_scale
                if is_linear:
                    if value == -math.inf:
                        value = 0.0
                    elif value == 0.0:
                        value = 1.0
                    else:
                        value = math.exp(value)
                values[entry * leaf.lane_count] = value
            cache_entry.leaf_key = leaf_index + 1
            cache_entry.clamp_offset = clamp_offset
            cache_entry.lane = lane
            cache_entry.log_scale = log_scale
            # A leaf without a row axis scales every lane.
            for scaled_lane in range(lane, lane + 1 if leaf.lane_count > 1 else log_scales.size):
                log_scales[scaled_lane] += log_scale
        bounds.lower = math.exp(log_lower_bound)
        bounds.upper = math.exp(log_upper_bound)
        if is_linear and bounds.lower < MIN_LINEAR_VALUE:
            return False
    return True


@helper
def load_indicators(
    nodes: Records,
    offset_table: Indices,
    codes: Codes,
    has_soft_evidence: bool,
    buffer: Floats,
    table_bounds: Records,
    semiring: Semiring,
) -> None:
    """Set the indicators to zero at the states that hard evidence excludes.

    The other states are set to one, unless they already hold soft evidence. `buffer` and `table_bounds` are written.
    """
    unit_value = 1.0 if get_zero(semiring) == 0 else 0.0
    for leaf_index in range(nodes.size // 2, -1, -1):
        leaf = nodes[leaf_index]
        if leaf.is_factor:
            break
        is_weighted = has_soft_evidence and leaf.source >= 0
        if not is_weighted:
            table_bounds[leaf_index].lower = table_bounds[leaf_index].upper = 1.0
        is_unconstrained = leaf.source < 0 or leaf.clamp_count > 0
        lane_count = leaf.lane_count
        observed_codes = get_pointer(codes, 0 if is_unconstrained else leaf.column * codes.shape[1])
        for entry in range(leaf.size // lane_count):
            state = offset_table[leaf.list_offset + entry]
            values = get_pointer(buffer, leaf.value_offset + entry * lane_count)
            for lane in range(lane_count):
                is_allowed = is_unconstrained | (observed_codes[lane] < 0) | (observed_codes[lane] == state)
                allowed_value = values[lane] if is_weighted else unit_value
                values[lane] = allowed_value if is_allowed else get_zero(semiring)


@numba_inline
def add_posteriors(
    nodes: Records,
    output_starts: Indices,
    offset_table: Indices,
    codes: Codes,
    buffer: Floats,
    table_bounds: Records,
    row_weights: Floats,
    out: Floats,
    semiring: Semiring,
) -> bool:
    """Add each leaf's posterior, the normalized product of its values and adjoints, times each row's weight, to `out`.

    output_starts: (source_count,), the offset in `out` of each factor or variable, or -1 to skip it.
    row_weights: (lane_count,). out: (output_size,), accumulated.
    """
    for leaf_index in range(nodes.size // 2 + 1):
        leaf = nodes[leaf_index]
        if not leaf.needs_adjoint or output_starts[leaf.source] < 0:
            continue
        is_linear = get_zero(semiring) == 0
        if is_linear and not is_product_in_range(
            table_bounds[leaf_index], table_bounds[nodes.size + leaf_index], leaf.size
        ):
            return False
        lane_count = leaf.lane_count
        source_offsets = get_pointer(offset_table, leaf.list_offset)
        entry_count = leaf.size // lane_count
        for lane in range(lane_count):
            values = get_pointer(buffer, leaf.value_offset + lane)
            adjoints = get_pointer(buffer, leaf.adjoint_offset + lane)
            total = get_zero(semiring)
            for entry in range(entry_count):
                term = multiply_values(semiring, values[entry * lane_count], adjoints[entry * lane_count])
                total = add_values(semiring, total, term)
            clamp_offset = _compute_clamp_offset(leaf, source_offsets, codes, lane)
            table = get_pointer(out, output_starts[leaf.source] + clamp_offset)
            for entry in range(entry_count if total > get_zero(semiring) else 0):
                term = multiply_values(semiring, values[entry * lane_count], adjoints[entry * lane_count])
                table[source_offsets[entry]] += row_weights[lane] * compute_ratio(semiring, term, total)
    return True


@kernel(interpretable=True)
def add_row_posteriors(
    nodes: Records,
    output_starts: Indices,
    offset_table: Indices,
    codes: Codes,
    buffer: Floats,
    table_bounds: Records,
    row_weights: Floats,
    row_scales: Floats,
    out: Floats,
) -> bool:
    """Add the factors' posteriors for many rows to `out`, in linear space and with the loops over rows innermost.

    row_scales: (lane_count,), scratch. The other arrays are as in `add_posteriors`. If the result is False, `out` is
    unchanged.
    """
    lane_count = row_weights.size
    vectorized_count = lane_count - lane_count % LANE_COUNT
    for leaf_index in range(nodes.size // 2 + 1):
        leaf = nodes[leaf_index]
        adjoint_bounds = table_bounds[nodes.size + leaf_index]
        if leaf.needs_adjoint and not is_product_in_range(table_bounds[leaf_index], adjoint_bounds, leaf.size):
            return False
    for leaf_index in range(nodes.size // 2 + 1):
        leaf = nodes[leaf_index]
        if not leaf.needs_adjoint:
            continue
        entry_count = leaf.size // lane_count
        source_offsets = get_pointer(offset_table, leaf.list_offset)
        table = get_pointer(out, output_starts[leaf.source])
        for lane in range(lane_count):
            row_scales[lane] = 0.0
        for entry in range(entry_count):
            values = get_pointer(buffer, leaf.value_offset + entry * lane_count)
            adjoints = get_pointer(buffer, leaf.adjoint_offset + entry * lane_count)
            for lane in range(lane_count):
                row_scales[lane] += values[lane] * adjoints[lane]
        for lane in range(lane_count):
            row_scales[lane] = 1 / row_scales[lane] if row_scales[lane] > 0 else 0.0
        # Without clamped variables, all rows add to the same entries.
        for entry in range(0 if leaf.clamp_count else entry_count):
            values = get_pointer(buffer, leaf.value_offset + entry * lane_count)
            adjoints = get_pointer(buffer, leaf.adjoint_offset + entry * lane_count)
            totals = broadcast_scalar(0.0)
            for lane in range(0, vectorized_count, LANE_COUNT):
                posteriors = load_vector(values, lane) * load_vector(adjoints, lane) * load_vector(row_scales, lane)
                totals += posteriors * load_vector(row_weights, lane)
            total = reduce_sum(totals)
            for lane in range(vectorized_count, lane_count):
                total += _compute_posterior(values[lane], adjoints[lane], row_scales[lane]) * row_weights[lane]
            table[source_offsets[entry]] += total
        # With them, each row adds to the slice that its evidence selects.
        for lane in range(lane_count if leaf.clamp_count else 0):
            values = get_pointer(buffer, leaf.value_offset + lane)
            adjoints = get_pointer(buffer, leaf.adjoint_offset + lane)
            table_slice = get_pointer(table, _compute_clamp_offset(leaf, source_offsets, codes, lane))
            for entry in range(entry_count):
                offset = entry * lane_count
                posterior = _compute_posterior(values[offset], adjoints[offset], row_scales[lane])
                table_slice[source_offsets[entry]] += posterior * row_weights[lane]
    return True


@llvm_inline
def _compute_posterior(value: float, adjoint: float, scale: float) -> float:
    """Return the product in this order, which cannot overflow. A kernel's own arithmetic could be reassociated."""
    return value * adjoint * scale


@helper
def _compute_clamp_offset(leaf: Record, source_offsets: Indices, codes: Codes, lane: int) -> int:
    """Return the offset in the source table that the states of the leaf's clamped variables select.

    source_offsets: (entry_count + 2 * leaf.clamp_count,), the leaf's list in the offset table.
    """
    column_stride_pairs = get_pointer(source_offsets, leaf.size // leaf.lane_count)
    offset = 0
    for i in range(leaf.clamp_count):
        offset += codes[column_stride_pairs[2 * i], lane] * column_stride_pairs[2 * i + 1]
    return offset
