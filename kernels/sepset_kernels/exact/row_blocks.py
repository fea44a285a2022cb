"""A contraction program that runs on many blocks of a frame's rows, in linear space, without returning to Python."""

import math

import numpy as np
from numpy.typing import NDArray

from sepset_kernels.exact.contraction import WHOLE_STEP
from sepset_kernels.exact.interpreter import (
    ADJOINT_SCALE,
    ROW_WEIGHT,
    TOTAL_SCALE,
    VARYING_SCALE,
    reset_total_scales,
    run_downward_steps,
    run_upward_steps,
    seed_root_adjoint,
)
from sepset_kernels.exact.leaf_tables import add_row_posteriors, load_indicators, load_tables
from sepset_kernels.jit import Codes, Floats, Indices, Record, Records, get_pointer, helper, kernel
from sepset_kernels.semirings import Semiring


@kernel(interpretable=True)  # so that it shares the compiled helpers of `run_program`
def run_row_blocks(
    nodes: Records,
    steps: Indices,
    offset_table: Indices,
    varying_leaf_count: int,
    table_starts: Indices,
    log_tables: Floats,
    multipliers: Floats,
    buffer: Floats,
    table_bounds: Records,
    lane_values: Floats,
    scratch: Floats,
    slice_cache: Records,
    codes: Codes,
    row_codes: NDArray[np.int8],
    log_totals: Floats,
    posteriors: Floats,
    root_states: Indices,
    row_weights: Floats,
    output_starts: Indices,
    counts: Floats,
    semiring: Semiring,
) -> int:
    """Process blocks of `lane_count` rows until one would leave the range of floats, and return the rows completed.

    The constant leaves must be loaded, and `semiring` must be `LINEAR`. Each output is skipped if it is empty.

    nodes, steps, offset_table, buffer, table_bounds, lane_values: as in `run_program`.
    varying_leaf_count: the number of leading leaves among which some must be loaded for each block.
    table_starts, log_tables, multipliers, slice_cache: as in `load_tables`. scratch: (max(max_width, lane_count),).
    codes: (at least column_count, lane_count), scratch. row_codes: (column_count, row_count), the hard evidence.
    log_totals: (row_count,), written. posteriors: (row_count, state_count), written at the columns `root_states`.
    row_weights: (row_count,), output_starts and counts: as in `add_row_posteriors`.
    """
    lane_count = codes.shape[1]
    for first_row in range(0, row_codes.shape[1], lane_count):
        row_count = row_codes.shape[1] - first_row
        row_count = row_count if row_count < lane_count else lane_count
        _copy_block_codes(row_codes, first_row, row_count, codes)
        for cache_entry in slice_cache[: slice_cache.size * (varying_leaf_count > 0)]:
            cache_entry.leaf_key = 0
        if not load_tables(
            nodes,
            0,
            varying_leaf_count,
            True,
            offset_table,
            table_starts,
            log_tables,
            multipliers,
            codes,
            buffer,
            table_bounds,
            lane_values[VARYING_SCALE],
            slice_cache,
            semiring,
        ):
            return first_row
        reset_total_scales(lane_values)
        load_indicators(nodes, offset_table, codes, False, buffer, table_bounds, semiring)
        log_scales = lane_values[TOTAL_SCALE]
        if not run_upward_steps(
            nodes, steps, offset_table, buffer, table_bounds, log_scales, scratch, WHOLE_STEP, True, semiring
        ):
            return first_row
        _read_root(nodes[nodes.size - 1], buffer, log_scales, first_row, row_count, log_totals, root_states, posteriors)
        if counts.size == 0:
            continue
        for lane in range(lane_count):
            lane_values[ROW_WEIGHT, lane] = row_weights[first_row + lane] if lane < row_count else 0.0
        seed_root_adjoint(nodes, buffer, table_bounds, semiring)
        if not run_downward_steps(
            nodes,
            steps,
            offset_table,
            buffer,
            table_bounds,
            lane_values[ADJOINT_SCALE],
            scratch,
            WHOLE_STEP,
            True,
            counts[:0],
            semiring,
        ):
            return first_row
        if not add_row_posteriors(
            nodes, output_starts, offset_table, codes, buffer, table_bounds, lane_values[ROW_WEIGHT], scratch, counts
        ):
            return first_row
    return row_codes.shape[1]  # type: ignore[no-any-return]


@helper
def _copy_block_codes(row_codes: NDArray[np.int8], first_row: int, row_count: int, out: Codes) -> None:
    """Copy a block of rows, and repeat the last in the remaining lanes. The arrays are as in `run_row_blocks`."""
    lane_count = out.shape[1]
    for column in range(row_codes.shape[0]):
        source = get_pointer(row_codes, column * row_codes.shape[1] + first_row)
        target = get_pointer(out, column * lane_count)
        for lane in range(row_count):
            target[lane] = source[lane]
        for lane in range(row_count, lane_count):
            target[lane] = source[row_count - 1]


@helper
def _read_root(
    root: Record,
    buffer: Floats,
    log_scales: Floats,
    first_row: int,
    row_count: int,
    log_totals: Floats,
    root_states: Indices,
    posteriors: Floats,
) -> None:
    """Write each row's log total and its posterior, which is NaN if the row is impossible.

    log_scales: (lane_count,). The other arrays are as in `run_row_blocks`.
    """
    stride = root.lane_count
    entry_count = root.size // stride
    for lane in range(row_count):
        values = get_pointer(buffer, root.value_offset + (lane if stride > 1 else 0))
        total = 0.0
        for entry in range(entry_count):
            total += values[entry * stride]
        if log_totals.size:
            log_totals[first_row + lane] = math.log(total) + log_scales[lane] if total > 0 else -math.inf
        if posteriors.size == 0:
            continue
        posterior = get_pointer(posteriors, (first_row + lane) * posteriors.shape[1])
        if total > 0 and log_scales[lane] > -math.inf:
            for entry in range(entry_count):
                posterior[root_states[entry]] = values[entry * stride] / total
        else:
            for state in range(posteriors.shape[1]):
                posterior[state] = math.nan
