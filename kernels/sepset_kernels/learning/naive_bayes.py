"""Kernels of the generative classifiers: encoding numeric input, sufficient statistics, and class log-likelihoods.

These arrays are as in `TrainingData`:

    codes: (variable_count, row_count), with -1 for a missing value, and 0 for an observed continuous value.
    values: (continuous_count, row_count), with 0 for a missing value.
    value_indices: (variable_count,), each variable's row of `values`, or -1 for a categorical variable.
"""

from typing import NamedTuple

import numpy as np

from sepset_kernels.jit import (
    Codes,
    Flags,
    Floats,
    Indices,
    Record,
    Records,
    create_record_dtype,
    get_pointer,
    helper,
    kernel,
    llvm_inline,
)

COLUMN_DTYPE = create_record_dtype(variable=np.int64, parent=np.int64, table_offset=np.int64, width=np.int64)
"""A child of the class variable, its second parent or -1, and its table of shape (parent states, width, classes)."""

SMALL_INTEGER_LIMIT = 128
"""Each integer in [-limit, limit) has its own slot in a column's lookup table."""
NON_INTEGER_SLOT = 2 * SMALL_INTEGER_LIMIT
LARGE_INTEGER_SLOT = NON_INTEGER_SLOT + 1
SLOT_COUNT = LARGE_INTEGER_SLOT + 1

GAUSSIAN_SUM_COUNT = 5
"""The number of statistics that `add_class_sums` computes for each continuous column and class."""
MIN_TOTAL_WEIGHT = 1e-300
"""The lower bound on a divisor that is a sum of weights, which is 0 for a class without observed values."""

_BLOCK_ROWS = 1024  # the scores of one block stay in the cache while all columns are added
_MAX_VALUE_MAGNITUDE = 1e100  # its square does not overflow
_MAGNITUDE_MASK = 0x7FFFFFFFFFFFFFFF  # all bits of a float64 except the sign
_INFINITY_BITS = 0x7FF0000000000000


class RowsByClass(NamedTuple):
    """Training rows, with the permutation that sorts them by class."""

    codes: Codes
    """(variable_count, row_count), in the original row order."""
    values: Floats
    """(continuous_count, row_count), in the original row order."""
    weights: Floats
    """(row_count,), sorted by class."""
    case_counts: Floats
    """(row_count,), sorted by class."""
    order: Indices
    """(row_count,): the row indices, sorted by class."""
    class_starts: Indices
    """(class_count + 1,): the start of each class in `order`."""


@kernel
def add_class_log_likelihoods(
    columns: Records,
    tables: Floats,
    value_indices: Indices,
    codes: Codes,
    values: Floats,
    start_row: int,
    stop_row: int,
    scores: Floats,
    has_missing_parent: Flags,
) -> None:
    """Add the log-likelihood of each observed column, under each class, to the `scores` of a range of rows.

    columns: (child_count,), of `COLUMN_DTYPE`. tables: (entry_count,), the concatenated tables of `columns`.
    value_indices, codes, values: see the module docstring. scores: (class_count, row_count), incremented.
    has_missing_parent: (row_count,), set where an observed column's second parent is missing.
    """
    class_count = len(scores)
    row_count = has_missing_parent.size
    for block_start in range(start_row, stop_row, _BLOCK_ROWS):
        block_size = min(_BLOCK_ROWS, stop_row - block_start)
        for column in columns:
            child_codes = get_pointer(codes, column.variable * row_count + block_start)
            parent_codes = get_pointer(codes, max(column.parent, 0) * row_count + block_start)
            parent_stride = column.width * class_count if column.parent >= 0 and value_indices[column.parent] < 0 else 0
            for row in range(block_size if column.parent >= 0 else 0):
                has_missing_parent[block_start + row] |= (child_codes[row] >= 0) & (parent_codes[row] < 0)
            for class_index in range(class_count):
                out = get_pointer(scores, class_index * row_count + block_start)
                table = get_pointer(tables, column.table_offset + class_index)
                if value_indices[column.variable] >= 0:
                    _add_gaussian_log_densities(
                        column,
                        table,
                        parent_stride,
                        class_count,
                        value_indices,
                        child_codes,
                        parent_codes,
                        values,
                        block_start,
                        block_size,
                        out,
                    )
                    continue
                for row in range(block_size):
                    offset = max(parent_codes[row], 0) * parent_stride + max(child_codes[row], 0) * class_count
                    log_probability = table[offset]
                    out[row] += log_probability if child_codes[row] >= 0 else 0.0


@helper
def _add_gaussian_log_densities(
    column: Record,
    table: Floats,
    parent_stride: int,
    class_count: int,
    value_indices: Indices,
    child_codes: Codes,
    parent_codes: Codes,
    values: Floats,
    block_start: int,
    block_size: int,
    out: Floats,
) -> None:
    """Add a continuous column's log density under one class, up to a constant, to `out`.

    table: (parent states * 4 * class_count,), beginning at that class. The four terms are the intercept,
    sqrt(1/2) / sd, log(sd), and the coefficient of a continuous parent. `parent_stride` is 0 unless the second parent
    is categorical. child_codes, parent_codes, out: (block_size,). value_indices, values: see the module docstring.
    """
    child_values = get_pointer(values, value_indices[column.variable] * values.shape[1] + block_start)
    parent_values = get_pointer(values, max(value_indices[column.parent], 0) * values.shape[1] + block_start)
    intercept = table[0]
    scale = table[class_count]
    log_sd = table[2 * class_count]
    coefficient = table[3 * class_count]
    for row in range(0 if parent_stride else block_size):
        residual = (child_values[row] - intercept - coefficient * parent_values[row]) * scale
        out[row] -= residual * residual + log_sd if child_codes[row] >= 0 else 0.0
    for row in range(block_size if parent_stride else 0):
        terms = get_pointer(table, max(parent_codes[row], 0) * parent_stride)
        residual = (child_values[row] - terms[0]) * terms[class_count]
        out[row] -= residual * residual + terms[2 * class_count] if child_codes[row] >= 0 else 0.0


@kernel
def mark_value_slots(cells: Floats, is_slot_used: Flags) -> None:
    """Mark the slot of each observed value: that of a small integer, `NON_INTEGER_SLOT`, or `LARGE_INTEGER_SLOT`.

    cells: (row_count, column_count). is_slot_used: (column_count, SLOT_COUNT), updated.
    """
    for row in range(len(cells)):
        for column in range(cells.shape[1]):
            value = cells[row, column]
            if not _is_nan(value):
                is_slot_used[column, _get_slot(value)] = True


@kernel
def encode_numeric_rows(
    cells: Floats, value_indices: Indices, code_lookup: Codes, start_row: int, codes: Codes, values: Floats
) -> bool:
    """Write a batch of rows to `codes` and `values`, from `start_row` on, and return whether all cells are valid.

    cells: (batch_size, column_count).
    code_lookup: (column_count, SLOT_COUNT), the code of each small integer in each categorical column, or -1.
    value_indices, codes, values: see the module docstring.
    """
    batch_size, column_count = cells.shape
    is_valid = True
    flat_cells = get_pointer(cells, 0)
    max_magnitude_bits = 0
    for i in range(cells.size):
        max_magnitude_bits = max(max_magnitude_bits, _get_magnitude_bits(flat_cells[i]))
    is_in_range = max_magnitude_bits <= _get_magnitude_bits(_MAX_VALUE_MAGNITUDE)  # which also excludes NaN
    for column in range(column_count):
        column_cells = get_pointer(cells, column)
        column_codes = get_pointer(codes, column * codes.shape[1] + start_row)
        if value_indices[column] >= 0:
            column_values = get_pointer(values, value_indices[column] * codes.shape[1] + start_row)
            for row in range(batch_size if is_in_range else 0):
                column_values[row] = column_cells[row * column_count]
            for row in range(batch_size):
                column_codes[row] = 0
            for row in range(0 if is_in_range else batch_size):
                value = column_cells[row * column_count]
                is_missing = _is_nan(value)
                column_codes[row] = -1 if is_missing else 0
                column_values[row] = 0.0 if is_missing else value
                is_valid &= abs(column_values[row]) <= _MAX_VALUE_MAGNITUDE
        else:
            for row in range(batch_size):
                value = column_cells[row * column_count]
                column_codes[row] = -1 if _is_nan(value) else code_lookup[column, _get_slot(value)]
                is_valid &= column_codes[row] >= 0 or _is_nan(value)
    return is_valid


@llvm_inline
def _is_nan(value: float) -> bool:
    """Test for NaN by the bit pattern, because the compiler may assume that no float is NaN."""
    return _get_magnitude_bits(value) > _INFINITY_BITS


@llvm_inline
def _get_magnitude_bits(value: float) -> int:
    return np.float64(value).view(np.int64) & _MAGNITUDE_MASK  # type: ignore[return-value]


@llvm_inline
def _get_slot(value: float) -> int:
    if value != np.floor(value):
        return NON_INTEGER_SLOT
    if -SMALL_INTEGER_LIMIT <= value < SMALL_INTEGER_LIMIT:
        return int(value) + SMALL_INTEGER_LIMIT
    return LARGE_INTEGER_SLOT


@kernel
def add_class_sums(
    state_starts: Indices, value_indices: Indices, rows: RowsByClass, counts: Floats, gaussian_sums: Floats
) -> None:
    """Compute the sufficient statistics of each column in each class. The last variable is the class.

    state_starts: (variable_count + 1,), each variable's first row of `counts`. value_indices: (variable_count,).
    counts: (states of all columns, class_count), incremented for the categorical columns.
    gaussian_sums: (continuous_count, class_count, 5), written for the continuous columns: the total weight, the case
    count, a provisional mean, and the weighted sums of the deviations from that mean and of their squares.
    """
    order = rows.order
    weights = rows.weights
    class_count = counts.shape[1]
    for variable in range(value_indices.size - 1):
        codes = get_pointer(rows.codes, variable * order.size)
        values = get_pointer(rows.values, max(value_indices[variable], 0) * order.size)
        for class_index in range(class_count):
            start = np.uint64(rows.class_starts[class_index])
            stop = np.uint64(rows.class_starts[class_index + 1])
            if value_indices[variable] < 0:
                table = get_pointer(counts, state_starts[variable] * class_count + class_index)
                for i in range(start, stop):
                    table[max(codes[order[i]], 0) * class_count] += weights[i] if codes[order[i]] >= 0 else 0.0
                continue
            total_weight = 0.0
            case_count = 0.0
            value_sum = 0.0
            for i in range(start, stop):
                is_observed = 1.0 + codes[order[i]]
                total_weight = total_weight + is_observed * weights[i]
                case_count = case_count + is_observed * rows.case_counts[i]
                value_sum += weights[i] * values[order[i]]
            mean = value_sum / max(total_weight, MIN_TOTAL_WEIGHT)
            deviation_sum = 0.0
            square_sum = 0.0
            for i in range(start, stop):
                deviation = (values[order[i]] - mean) * (1.0 + codes[order[i]])
                deviation_sum = deviation_sum + weights[i] * deviation
                square_sum = square_sum + weights[i] * deviation * deviation
            out = get_pointer(gaussian_sums, (value_indices[variable] * class_count + class_index) * GAUSSIAN_SUM_COUNT)
            out[0] = total_weight
            out[1] = case_count
            out[2] = mean
            out[3] = deviation_sum
            out[4] = square_sum
