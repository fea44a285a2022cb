"""Weighted counts of the table entries that the rows of a data set select."""

import numpy as np

from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.jit import Codes, Floats, get_pointer, helper, kernel

COUNTING_BLOCK_ROWS = 4096
"""The number of rows that are counted together, so that their scratch arrays stay in the cache."""


@kernel(interpretable=True)
def count_rows(
    graph: GraphArrays,
    codes: Codes,
    weights: Floats,
    row_start: int,
    row_stop: int,
    entry_indices: Codes,
    scratch: Floats,
    counts: Floats,
) -> None:
    """Add each row's weight to its entry in each factor whose variables are all observed in that row.

    codes: (variable_count, total_row_count), -1 for a missing value. weights: (total_row_count,).
    entry_indices: (COUNTING_BLOCK_ROWS,) and scratch: (COUNTING_BLOCK_ROWS + 4,) are overwritten.
    counts: (table_entry_count,), laid out as `graph.log_tables`, is incremented.
    """
    for block_start in range(row_start, row_stop, COUNTING_BLOCK_ROWS):
        row_count = min(COUNTING_BLOCK_ROWS, row_stop - block_start)
        block_weights = get_pointer(weights, block_start)
        for factor in graph.factors:
            table = get_pointer(counts, factor.offset)
            for row in range(row_count):
                entry_indices[row] = 0
            for slot in range(factor.scope_start, factor.scope_stop):
                states = get_pointer(codes, graph.slot_variables[slot] * codes.shape[1] + block_start)
                add_axis_offsets(entry_indices, states, graph.slot_strides[slot], row_count)
            if 4 * factor.entry_count > row_count:
                for row in range(row_count):
                    if entry_indices[row] >= 0:
                        table[entry_indices[row]] += block_weights[row]
                continue
            # Four interleaved copies of the table remove the dependency between consecutive rows.
            # Rows with a missing value are added to an extra entry in front.
            for entry_index in range(4 * factor.entry_count + 4):
                scratch[entry_index] = 0.0
            table_copies = get_pointer(scratch, 0)
            for row in range(0, row_count - 3, 4):
                table_copies[4 * entry_indices[row] + 4] += block_weights[row]
                table_copies[4 * entry_indices[row + 1] + 5] += block_weights[row + 1]
                table_copies[4 * entry_indices[row + 2] + 6] += block_weights[row + 2]
                table_copies[4 * entry_indices[row + 3] + 7] += block_weights[row + 3]
            for row in range(row_count - row_count % 4, row_count):
                table_copies[4 * entry_indices[row] + 4] += block_weights[row]
            for entry_index in range(factor.entry_count):
                table[entry_index] += (scratch[4 * entry_index + 4] + scratch[4 * entry_index + 5]) + (
                    scratch[4 * entry_index + 6] + scratch[4 * entry_index + 7]
                )


@helper
def add_axis_offsets(entry_indices: Codes, states: Codes, stride: int, row_count: int) -> None:
    """Add `stride` times each row's state to its entry index, in place.

    entry_indices, states: (row_count,). A missing state sets the index to -1, which later calls preserve.
    """
    int32_stride = np.int32(stride)
    for row in range(row_count):
        entry_index = entry_indices[row]
        state = np.int32(states[row])
        entry_indices[row] = (
            np.int32(entry_index + state * int32_stride) if np.int32(entry_index | state) >= 0 else np.int32(-1)
        )
