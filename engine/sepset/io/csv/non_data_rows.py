"""Heuristic detection of spreadsheet rows that are not cases: units, totals, notes and repeated headers.

In this module, a word is a label that is not a number.
"""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from sepset.io.csv.labels import MISSING_VALUE_MARKERS, EncodedColumn
from sepset.io.csv.packed_labels import parse_numeric_labels
from sepset.io.csv.subtotals import find_subtotal_rows
from sepset.utils.names import to_canonical_form
from sepset.utils.typing import Floats

_MAX_FOOTER_ROWS = 4
_MIN_SUM_EVIDENCE_SCORE = 7
"""The number of terms plus digits from which a sum without a label such as "Total" is not considered a coincidence."""
_DISPLAY_RELATIVE_TOLERANCE = 5e-3  # A spreadsheet rounds the numbers that it exports.
_SUMMARY_LABEL = re.compile(r"(?:(?:grand |sub-?)?totals?|sum|mean|average):?", re.IGNORECASE)
_AMBIGUOUS_SUMMARY_LABELS = frozenset(["total", "sum", "mean", "average"])
"""Summary labels that can also be ordinary labels of a variable."""
_NON_UNIT_LABELS = MISSING_VALUE_MARKERS | {"none", "missing", "unknown", "inf", "-inf", "."}
_NOTE_PREFIX = re.compile(r"[*#†]|.*: ")
_QUANTITY_PREFIX = re.compile(r"[<>=≤≥~\s]*[+-]?\.?\d")  # A quantity such as <5 or 10+ is not a unit.


def find_non_data_rows(header: Sequence[str], columns: Sequence[EncodedColumn]) -> dict[int, str]:
    """Return a description of each row that does not look like a case, keyed by row index."""
    row_count = columns[0].codes.size
    descriptions = dict.fromkeys(find_repeated_headers(header, columns), "a repeated header")
    if row_count > 2 and _has_unit_row(columns):
        descriptions.setdefault(0, "units or captions")
    for row_index in find_subtotal_rows(columns):
        descriptions.setdefault(row_index, "totals")
    footer_start = row_count
    for row_index in range(max(row_count - _MAX_FOOTER_ROWS, 2), row_count):
        if _is_summary_row(columns, row_index, min(row_index, footer_start)):
            descriptions.setdefault(row_index, "totals")
        elif _is_note_row(columns, row_index):
            descriptions.setdefault(row_index, "a note")
        else:
            continue
        footer_start = min(row_index, footer_start)
    return descriptions


def find_repeated_headers(header: Sequence[str], columns: Sequence[EncodedColumn]) -> list[int]:
    """Return the rows that equal `header`, if they are at most a third of the rows and the names occur only there."""
    named_columns = list(zip(header, columns, strict=True))
    if len(named_columns) < 2 or not all(_is_word(name) and name in column.labels for name, column in named_columns):
        return []
    row_indices, *other_row_indices = (
        np.flatnonzero(column.codes == column.labels.index(name)).tolist() for name, column in named_columns
    )
    if 3 * len(row_indices) <= columns[0].codes.size and all(indices == row_indices for indices in other_row_indices):
        return row_indices
    return []


def _has_unit_row(columns: Sequence[EncodedColumn]) -> bool:
    """Return whether the first row has only unique words, above numbers or above three low-cardinality columns."""
    if not all(_is_unique_word(column, 0) for column in _iterate_nonempty_columns(columns, 0)):
        return False
    candidate_columns = [
        column for column in _iterate_nonempty_columns(columns, 0) if column.get_cell(0).lower() not in _NON_UNIT_LABELS
    ]
    is_above_numbers = any(
        _has_single_word(column) and not _QUANTITY_PREFIX.match(column.get_cell(0)) for column in candidate_columns
    )
    return is_above_numbers or sum(map(_has_low_cardinality, candidate_columns)) >= 3


def _is_summary_row(columns: Sequence[EncodedColumn], row_index: int, case_count: int) -> bool:
    """Return whether a row's numbers summarize the first `case_count` rows, and its other cells are unique words."""
    for column in _iterate_nonempty_columns(columns, row_index):
        if _is_word(column.get_cell(row_index)) and not _is_unique_cell(column, row_index):
            return False
    nonempty_columns = list(_iterate_nonempty_columns(columns, row_index))
    numeric_columns = [column for column in nonempty_columns if not _is_word(column.get_cell(row_index))]
    if not numeric_columns:
        return False
    row_label = nonempty_columns[0].get_cell(row_index).lower()
    if not _SUMMARY_LABEL.fullmatch(row_label):
        scores = [_score_sum_evidence(column, row_index, case_count) for column in numeric_columns]
        sum_count = len(scores) - scores.count(0)
        return 2 * sum_count > len(numeric_columns) and sum(scores) >= _MIN_SUM_EVIDENCE_SCORE
    if row_label not in _AMBIGUOUS_SUMMARY_LABELS or case_count < row_index:
        return True
    if _is_anomalous_row(columns, nonempty_columns[0], row_index):
        return True
    summaries = []
    for column in numeric_columns:
        values = _get_finite_values(column, case_count)
        if values.size > 1:
            summaries.append((column.get_cell(row_index), values))
    with np.errstate(all="ignore"):
        if row_label in ("total", "sum"):
            return any(_matches_rounded_number(text, values.sum()) for text, values in summaries)
        mean_count = sum(_matches_rounded_number(text, values.mean()) for text, values in summaries)
        return 2 * mean_count > len(numeric_columns)


def _is_anomalous_row(columns: Sequence[EncodedColumn], label_column: EncodedColumn, row_index: int) -> bool:
    """Return whether a row has a word below numbers in `label_column`, or the first missing value of any column."""
    last_preceding_label = label_column.labels[label_column.codes[:row_index].max()]
    if not _is_word(last_preceding_label):
        return True
    return any(column.codes[row_index] < 0 <= column.codes[:row_index].min() for column in columns)


def _is_note_row(columns: Sequence[EncodedColumn], row_index: int) -> bool:
    """Return whether a row has only a first cell, whose text is unlike the other labels of that column."""
    first_column = columns[0]
    text = first_column.get_cell(row_index)
    if len(columns) < 3 or any(column.get_cell(row_index) for column in columns[1:]):
        return False
    if not _is_unique_word(first_column, row_index):
        return False
    if _SUMMARY_LABEL.fullmatch(text):
        return _is_anomalous_row(columns, first_column, row_index)
    if " " not in text:
        return False
    if _has_single_word(first_column):
        return True
    if not _has_low_cardinality(first_column):
        return False
    other_labels = (label for label in first_column.labels if label != text)
    return bool(_NOTE_PREFIX.match(text)) or all(len(text) > 2 * len(label) for label in other_labels)


def _score_sum_evidence(column: EncodedColumn, row_index: int, case_count: int) -> int:
    """Return the number of terms plus digits of a cell that is the sum of three or more smaller values, or else 0."""
    code = column.codes.item(row_index)
    text = column.get_cell(row_index)
    if 0 < code < len(column.labels) - 1 and not _is_word(column.labels[code + 1]):  # It is not an extreme value.
        return 0
    values = _get_finite_values(column, case_count)
    total = parse_numeric_labels([text]).item()
    with np.errstate(all="ignore"):
        term_count = int(np.count_nonzero(values))
        is_sum = term_count >= 3 and abs(total) > np.abs(values).max() and math.isclose(values.sum(), total)
    return term_count + len(text) if is_sum else 0


def _get_finite_values(column: EncodedColumn, row_count: int) -> Floats:
    """Return the finite numbers in the first `row_count` rows of `column`."""
    values: Floats = np.append(parse_numeric_labels(column.labels), np.nan)[column.codes[:row_count]]
    return values[np.isfinite(values)]


def _matches_rounded_number(text: str, number: float) -> bool:
    """Return whether `text` can be `number` as a spreadsheet displays it."""
    decimal_count = len(text.partition(".")[2])
    absolute_tolerance = 0.51 * 0.1**decimal_count if decimal_count else 0
    displayed_number = parse_numeric_labels([text]).item()
    return math.isclose(displayed_number, number, rel_tol=_DISPLAY_RELATIVE_TOLERANCE, abs_tol=absolute_tolerance)


def _iterate_nonempty_columns(columns: Sequence[EncodedColumn], row_index: int) -> Iterator[EncodedColumn]:
    return (column for column in columns if column.get_cell(row_index))


def _is_word(text: str) -> bool:
    return isinstance(to_canonical_form(text), str)


def _is_unique_cell(column: EncodedColumn, row_index: int) -> bool:
    return bool(np.count_nonzero(column.codes == column.codes[row_index]) == 1)


def _is_unique_word(column: EncodedColumn, row_index: int) -> bool:
    return _is_word(column.get_cell(row_index)) and _is_unique_cell(column, row_index)


def _has_single_word(column: EncodedColumn) -> bool:
    """Return whether a column that has a word otherwise has only numbers, and several. Words sort last."""
    return len(column.labels) > 2 and not _is_word(column.labels[-2])


def _has_low_cardinality(column: EncodedColumn) -> bool:
    """Return whether the column has several labels, and at least ten observed values per label."""
    return 1 < len(column.labels) <= int(np.count_nonzero(column.codes >= 0)) / 10
