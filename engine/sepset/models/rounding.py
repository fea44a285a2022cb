"""Deciding whether rounding explains a row of probabilities that does not sum to 1."""

import warnings
from contextvars import ContextVar

import numpy as np
from numpy.typing import NDArray

from sepset.utils.typing import Floats, Name

STORED_ROW_TOLERANCE = 0.02 + 1e-14
"""A row in a file is rescaled if its sum is this close to 1, even if rounding does not explain the difference."""
PRECISION_TOLERANCE = 5e-6
"""The largest error of a sum whose terms have six significant digits, the default of C's `printf`."""
NEGATIVE_TOLERANCE = 1e-6
"""The magnitude of a negative entry that can result from computing `1 - sum(others)` in single precision."""
UNEXPLAINED_ROWS: ContextVar[list[tuple[Name, float]] | None] = ContextVar("unexplained_rows", default=None)
"""The variable and the sum of each unexplained row of the file that is being read, which gets a single warning."""

_FLOAT32_EPSILON = 2.0**-23
_MIN_DECIMALS = 2
"""A row such as [0.3, 0.3, 0.3] is treated as exact to two decimals, so that it counts as a mistake."""
_MAX_DECIMALS = 7
"""Single precision cannot resolve more decimals."""
_MAX_MASS_ROUNDED_TO_ZERO = 0.1  # without a limit, 200 zeros would explain any sum below 1


def find_unexplained_rows(rows: Floats, totals: Floats) -> NDArray[np.intp]:
    """Return the indices of the rows that are not a distribution rounded to the row's finest decimal.

    Parameters
    ----------
    rows : array of shape (row_count, state_count)
        Finite entries that are not negative.
    totals : array of shape (row_count,)
        The sum of each row.
    """
    tolerance = max(PRECISION_TOLERANCE, rows.shape[1] * _FLOAT32_EPSILON)
    indices = np.flatnonzero(np.abs(totals - 1) > tolerance)
    if not indices.size:
        return indices
    candidate_rows = np.minimum(rows[indices], 2.0)  # so that scaling cannot overflow
    max_entry_error = 0.5 * 10.0 ** -_count_decimals(candidate_rows)
    nonzero_counts = np.count_nonzero(candidate_rows, axis=1)
    max_excess = nonzero_counts * max_entry_error  # a zero cannot have been rounded up
    mass_rounded_to_zero = np.minimum((rows.shape[1] - nonzero_counts) * max_entry_error, _MAX_MASS_ROUNDED_TO_ZERO)
    excess = totals[indices] - 1
    allowed_errors = np.where(excess > 0, max_excess, max_excess + mass_rounded_to_zero)
    return indices.compress(np.abs(excess) > allowed_errors + _FLOAT32_EPSILON)


def repair_stored_rows(table: Floats, variable: Name) -> Floats:
    """Correct the small errors that a table in a file may have, and leave any others for the caller to report.

    Tiny negative entries become 0. Rows within `STORED_ROW_TOLERANCE` of 1 that rounding does not explain are
    rescaled, with a warning. The last axis of `table` runs over the states of `variable`.
    """
    if not table.ndim:
        return table
    rows = table.reshape(-1, table.shape[-1])
    with np.errstate(over="ignore", invalid="ignore"):
        totals = rows.sum(axis=1)
    errors = np.abs(totals - 1)
    if errors.max() <= PRECISION_TOLERANCE and rows.min() >= 0:
        return table
    indices = np.flatnonzero((errors <= STORED_ROW_TOLERANCE) & (rows.min(axis=1) >= -NEGATIVE_TOLERANCE))
    rows = rows.copy()
    rows[indices] = np.maximum(rows[indices], 0.0)
    unexplained_indices = indices[find_unexplained_rows(rows[indices], totals[indices])]
    rows[unexplained_indices] /= totals[unexplained_indices, None]
    records = [(variable, total) for total in totals[unexplained_indices].tolist()]
    collected_records = UNEXPLAINED_ROWS.get()
    if collected_records is not None:
        collected_records += records
    elif records:
        warnings.warn(describe_unexplained_rows(records), stacklevel=2)
    rows.setflags(write=False)
    return rows.reshape(table.shape)


def describe_unexplained_rows(records: list[tuple[Name, float]]) -> str:
    """Return the warning for rescaled rows, given the variable and the sum of each."""
    variable, total = max(records, key=lambda record: abs(record[1] - 1))
    others_text = f" The same holds for {len(records) - 1:,} more." if len(records) > 1 else ""
    return (
        f"A row of {variable!r} sums to {total:.7g}, which rounding does not explain, and was rescaled to 1."
        f"{others_text} Check for mistyped probabilities."
    )


def _count_decimals(rows: Floats) -> Floats:
    """Return the decimals that each row needs, to single precision, or infinity if it needs over `_MAX_DECIMALS`."""
    decimal_counts = np.full(len(rows), np.inf)
    for decimal_count in range(_MAX_DECIMALS, _MIN_DECIMALS - 1, -1):
        is_exact = np.abs(rows - rows.round(decimal_count)) <= _FLOAT32_EPSILON * rows
        decimal_counts[is_exact.all(axis=1)] = decimal_count
    return decimal_counts
