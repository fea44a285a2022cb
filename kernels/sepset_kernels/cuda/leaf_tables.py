"""Loading the leaves of a contraction program on the GPU, and reading posteriors from them.

The kernels share `buffer`, `scales` and `range_flag` with `contraction`, and these arrays:

- leaves: (leaf_count * LEAF_FIELD_COUNT,).
- offset_table: the leaves' lists, as described in `sepset_kernels.exact.offset_tables`.
- codes: (column_count * lane_count,), the hard evidence of each row, or -1.
"""

import math

from sepset_kernels.cuda.contraction import MIN_LINEAR_VALUE
from sepset_kernels.cuda.indexing import split_index, to_index
from sepset_kernels.cuda.runtime import device_function, device_kernel, get_thread_index, offset_pointer
from sepset_kernels.cuda.signatures import Float64Pointer, Int16Pointer, Int32Pointer, Int64Pointer

# The fields of a leaf.
VALUE_OFFSET = 0  # in the buffer
ADJOINT_OFFSET = 1
SCALE_OFFSET = 2  # in the scales
LIST_OFFSET = 3  # in the offset table
ENTRY_COUNT = 4  # in each lane
LANE_COUNT = 5
CLAMP_COUNT = 6
COLUMN = 7  # of the hard evidence that masks an indicator, or -1
TABLE_START = 8  # in the log tables, or -1 for a table of ones
LEAF_FIELD_COUNT = 9


@device_function
def _compute_clamp_offset(
    offset_table: Int64Pointer, start: int, clamp_count: int, codes: Int16Pointer, lane_count: int, lane: int
) -> int:
    """Return the offset in a source table that the states of its clamped variables select."""
    offset = 0
    for position in range(start, start + 2 * clamp_count, 2):
        offset += codes[offset_table[position] * lane_count + lane] * offset_table[position + 1]
    return offset


@device_kernel
def load_leaves(
    leaves: Int64Pointer,
    leaf_count: int,
    multipliers: Float64Pointer,
    offset_table: Int64Pointer,
    log_tables: Float64Pointer,
    codes: Int16Pointer,
    lane_count: int,
    is_linear: int,
    buffer: Float64Pointer,
    scales: Float64Pointer,
    range_flag: Int32Pointer,
) -> None:
    """Fill one lane of one leaf in each thread, divided by its largest entry, whose log becomes the leaf's scale.

    log_tables: (entry_count + state_count,), the factors' tables and then the soft evidence.
    multipliers: (leaf_count,), of the leaves' log tables.
    """
    leaf_index, lane = split_index(get_thread_index(), lane_count)
    if leaf_index >= leaf_count:
        return
    leaf = offset_pointer(leaves, leaf_index * LEAF_FIELD_COUNT)
    if lane >= leaf[LANE_COUNT]:
        return
    list_offset = leaf[LIST_OFFSET]
    entry_count = leaf[ENTRY_COUNT]
    stride = leaf[LANE_COUNT]
    start = leaf[VALUE_OFFSET] + lane
    table_start = leaf[TABLE_START]
    multiplier = multipliers[leaf_index]
    clamp_offset = _compute_clamp_offset(
        offset_table, list_offset + entry_count, leaf[CLAMP_COUNT], codes, lane_count, lane
    )
    observed_state = -1
    if leaf[COLUMN] >= 0:
        observed_state = to_index(codes[leaf[COLUMN] * lane_count + lane])
    maximum = -math.inf
    for pass_index in range(2):  # the first finds the maximum
        for entry in range(entry_count):
            source_offset = offset_table[list_offset + entry]
            value = 0.0
            if observed_state >= 0 and source_offset != observed_state:
                value = -math.inf
            elif table_start >= 0:
                value = log_tables[table_start + clamp_offset + source_offset]
            if value > -math.inf:
                value *= multiplier
            if pass_index == 0:
                maximum = max(maximum, value)
            elif value == -math.inf:
                buffer[start + entry * stride] = 0.0 if is_linear else value
            elif is_linear:
                value = 1.0 if value == maximum else math.exp(value - maximum)
                if value < MIN_LINEAR_VALUE:
                    range_flag[0] = 1
                buffer[start + entry * stride] = value
            else:
                buffer[start + entry * stride] = value - maximum
    scales[leaf[SCALE_OFFSET] + lane] = maximum


@device_kernel
def compute_leaf_posteriors(
    leaves: Int64Pointer,
    leaf_count: int,
    row_weights: Float64Pointer,
    lane_count: int,
    is_linear: int,
    buffer: Float64Pointer,
) -> None:
    """Replace one lane of one leaf's adjoint, in each thread, by its posterior times the row's weight.

    leaves: only those that have an adjoint, and all lanes. row_weights: (lane_count,).
    """
    leaf_index, lane = split_index(get_thread_index(), lane_count)
    if leaf_index >= leaf_count:
        return
    leaf = offset_pointer(leaves, leaf_index * LEAF_FIELD_COUNT)
    values = leaf[VALUE_OFFSET] + lane
    adjoints = leaf[ADJOINT_OFFSET] + lane
    stop = leaf[ENTRY_COUNT] * lane_count
    maximum = -math.inf
    if not is_linear:
        for offset in range(0, stop, lane_count):
            maximum = max(maximum, buffer[values + offset] + buffer[adjoints + offset])
    total = 0.0
    for offset in range(0, stop, lane_count):
        term = 0.0
        if is_linear:
            term = buffer[values + offset] * buffer[adjoints + offset]
        elif maximum > -math.inf:
            term = math.exp(buffer[values + offset] + buffer[adjoints + offset] - maximum)
        buffer[adjoints + offset] = term
        total += term
    row_weight = row_weights[lane]
    for offset in range(0, stop, lane_count):
        buffer[adjoints + offset] = buffer[adjoints + offset] / total * row_weight if total > 0 else 0.0


@device_kernel
def add_leaf_posteriors(
    leaves: Int64Pointer,
    entries: Int64Pointer,
    entry_count: int,
    offset_table: Int64Pointer,
    codes: Int16Pointer,
    lane_count: int,
    part_count: int,
    buffer: Float64Pointer,
    out: Float64Pointer,
) -> None:
    """Add up one entry of one leaf's posterior over every `part_count`-th lane, in each thread.

    No two threads write to the same sum, so the result does not depend on their order.

    leaves: as in `compute_leaf_posteriors`, but with the leaf's offset in the output as `TABLE_START`.
    entries: (2 * entry_count,), the leaf of each entry, and its index in that leaf.
    out: (output_size * part_count,), accumulated.
    """
    position, part = split_index(get_thread_index(), part_count)
    if position >= entry_count:
        return
    leaf = offset_pointer(leaves, entries[2 * position] * LEAF_FIELD_COUNT)
    entry = entries[2 * position + 1]
    posteriors = leaf[ADJOINT_OFFSET] + entry * lane_count
    output_offset = leaf[TABLE_START] + offset_table[leaf[LIST_OFFSET] + entry]
    clamp_start = leaf[LIST_OFFSET] + leaf[ENTRY_COUNT]
    clamp_count = leaf[CLAMP_COUNT]
    if clamp_count == 0:
        total = 0.0
        for lane in range(part, lane_count, part_count):
            total += buffer[posteriors + lane]
        out[output_offset * part_count + part] += total
        return
    for lane in range(part, lane_count, part_count):
        clamp_offset = _compute_clamp_offset(offset_table, clamp_start, clamp_count, codes, lane_count, lane)
        out[(output_offset + clamp_offset) * part_count + part] += buffer[posteriors + lane]


@device_kernel
def sum_rows(values: Float64Pointer, row_count: int, row_length: int, out: Float64Pointer) -> None:
    """Add up each row of `values`, of shape (row_count * row_length,), into `out`, of shape (row_count,)."""
    row = get_thread_index()
    if row < row_count:
        total = 0.0
        for index in range(row * row_length, (row + 1) * row_length):
            total += values[index]
        out[row] = total
