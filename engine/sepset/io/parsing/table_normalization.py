"""Validation and normalization of all conditional tables of a file, in a few passes over their concatenation."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from sepset.errors import FormatError
from sepset.io.parsing.table_layouts import measure_column_error
from sepset.models.cpt import NORMALIZATION_TOLERANCE
from sepset.models.rounding import PRECISION_TOLERANCE, STORED_ROW_TOLERANCE, find_unexplained_rows, repair_stored_rows
from sepset.utils.typing import Floats, Name

type TableSpan = tuple[Name, int, int, int, int]
"""One of the concatenated tables: its variable, start offset, stop offset, state count and first row's index."""
type ErrorFactory = Callable[[Name, str], FormatError]
"""A function that creates the error for the distribution of a variable."""

_MAX_TRANSPOSED_ERROR = 1e-3
"""A table that is normalized to this precision along its slowest axis is reported as transposed."""


def measure_table_errors(row_sums: Floats, spans: Sequence[TableSpan]) -> Floats:
    """Return, for each table, the maximum absolute difference between a row's sum and 1."""
    first_row_indices = [span[4] for span in spans]
    return np.maximum.reduceat(np.abs(row_sums - 1), first_row_indices)


def repair_tables(
    entries: Floats,
    spans: Sequence[TableSpan],
    row_sums: Floats,
    is_valid_row: NDArray[np.bool_],
    accepts_any_row_sum: bool,
    create_error: ErrorFactory,
) -> None:
    """Correct small errors in `entries` and `row_sums` in place, and clear `is_valid_row` for rows with larger ones.

    entries: (entry_count,). row_sums, is_valid_row: (row_count,).
    """
    has_negative_entry = np.minimum.reduceat(entries, [span[1] for span in spans]) < 0
    table_errors = measure_table_errors(row_sums, spans)
    for table_index in np.flatnonzero(has_negative_entry | (table_errors > PRECISION_TOLERANCE)).tolist():
        name, start, stop, state_count, first_row_index = spans[table_index]
        rows = entries[start:stop].reshape(-1, state_count)
        row_slice = slice(first_row_index, first_row_index + len(rows))
        if not has_negative_entry[table_index] and not find_unexplained_rows(rows, row_sums[row_slice]).size:
            continue
        if (
            table_errors[table_index] > STORED_ROW_TOLERANCE
            and measure_column_error(entries[start:stop], state_count) < _MAX_TRANSPOSED_ERROR
        ):
            raise create_error(
                name,
                "its rows do not sum to 1, but they would if the variable's state changed slowest. The program that "
                "wrote the file has transposed the table. Export the network in another format.",
            )
        rows[:] = repair_stored_rows(rows, name)
        row_sums[row_slice] = rows.sum(axis=1)
        is_valid_row[row_slice] &= rows.min(axis=1) >= 0
        if not accepts_any_row_sum:
            is_valid_row[first_row_index + find_unexplained_rows(rows, row_sums[row_slice])] = False


def normalize_rows(entries: Floats, row_offsets: list[int], row_sums: Floats, is_valid_row: NDArray[np.bool_]) -> None:
    """Divide each valid row of `entries` by its sum, in place, unless that sum is 1 to within float precision.

    entries: (entry_count,). row_offsets, row_sums, is_valid_row: (row_count,).
    """
    divisors = np.where(is_valid_row & (np.abs(row_sums - 1) > NORMALIZATION_TOLERANCE), row_sums, 1.0)
    offsets = np.array([*row_offsets, entries.size])
    entries /= divisors.repeat(offsets[1:] - offsets[:-1])
