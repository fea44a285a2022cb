"""Heuristic detection of a CSV file without a header, whose first case would otherwise be read as column names."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise
from string import ascii_uppercase

import numpy as np

from sepset.io.csv.labels import MISSING_VALUE_MARKERS, EncodedColumn
from sepset.io.csv.non_data_rows import find_repeated_headers
from sepset.io.csv.packed_labels import parse_numeric_labels
from sepset.utils.names import to_canonical_form

_MIN_INFORMATIVE_ROWS = 5
"""The minimum number of rows from which the typical values of a column are inferred."""
_MAX_DISTANCE_IN_RANGES = 3
"""A number that is farther than this from a column's values, in multiples of their range, does not belong to it."""
_MIN_YEAR = 1800
_MIN_AXIS_VALUE = 100
"""Evenly spaced integers below this are common in cases, such as the ratings 1, 3, 5."""
_FORMATTED_NUMBER = re.compile(r"[+-]?[$€£]?\d+(?:(?:[-/.:, T+]\d+)+Z?(?: ?%)?| ?%)|[$€£]\d+")
"""A date, a time, a percentage, an amount of money, or a number with a comma."""


class _CellRole(Enum):
    """The classification of a cell in the first row, based on the cells below it."""

    VALUE = auto()
    PROBABLE_NAME = auto()
    CERTAIN_NAME = auto()
    UNDECIDED = auto()


def looks_like_case(first_row: Sequence[str], columns: Sequence[EncodedColumn]) -> bool:
    """Return whether more cells of `first_row` look like values of their `columns` than like names."""
    if len(first_row) > 1 and list(first_row) == list(ascii_uppercase[: len(first_row)]):
        return False
    canonical_forms = list(map(to_canonical_form, first_row))
    numbers = [canonical_form for canonical_form in canonical_forms if not isinstance(canonical_form, str)]
    if _are_column_numbers(numbers, len(first_row)):
        cells_and_columns = [
            (cell, column)
            for cell, column in zip(first_row, columns, strict=True)
            if isinstance(to_canonical_form(cell), str)
        ]
    elif len(numbers) == len(first_row) and columns[0].codes.size < _MIN_INFORMATIVE_ROWS:
        return True
    else:
        cells_and_columns = list(zip(first_row, columns, strict=True))
    roles = []
    for cell, column in cells_and_columns:
        role = _classify_cell(cell, column)
        if role is _CellRole.CERTAIN_NAME:
            return False
        roles.append(role)
    if roles.count(_CellRole.VALUE) <= roles.count(_CellRole.PROBABLE_NAME):
        return False
    # Concatenated files repeat their header, so that each name also occurs in its column.
    repeated_header_rows = find_repeated_headers(first_row, columns)
    return not repeated_header_rows


def _are_column_numbers(numbers: list[float], column_count: int) -> bool:
    """Return whether `numbers` count up from 0, 1 or a year, or are evenly spaced, as years and wavelengths are."""
    if len(numbers) < 2:
        return numbers == [0] and column_count == 1
    differences = {next_number - previous_number for previous_number, next_number in pairwise(numbers)}
    if len(differences) > 1 or differences == {0} or not all(isinstance(number, int) for number in numbers):
        return False
    if len(numbers) > 2 and min(numbers) >= _MIN_AXIS_VALUE:
        return True
    return differences == {1} and (numbers[0] in (0, 1) or numbers[0] >= _MIN_YEAR)


def _classify_cell(cell: str, column: EncodedColumn) -> _CellRole:
    """Classify a cell of the first row as a value or as the name of `column`."""
    if not cell or not column.labels or cell.lower() in MISSING_VALUE_MARKERS:
        return _CellRole.UNDECIDED
    canonical_form = to_canonical_form(cell)
    if not isinstance(canonical_form, str):
        return _classify_number(cell, canonical_form, column)
    last_label = _find_last_label(column)
    if _is_formatted_number(cell) and _is_formatted_number(last_label):
        return _CellRole.VALUE
    if last_label and not isinstance(to_canonical_form(last_label), str):  # The column has only numbers.
        return _CellRole.UNDECIDED if _looks_numeric(cell) else _CellRole.CERTAIN_NAME
    is_indicator = len(column.labels) == 1 and cell in column.labels  # Such a column repeats its name.
    if column.codes.size < _MIN_INFORMATIVE_ROWS or is_indicator:
        return _CellRole.UNDECIDED
    if cell in column.labels:
        return _CellRole.VALUE
    return _CellRole.PROBABLE_NAME if _has_repeated_labels(column) else _CellRole.UNDECIDED


def _classify_number(cell: str, number: float, column: EncodedColumn) -> _CellRole:
    """Classify a cell of the first row that has the numeric value `number`."""
    values = parse_numeric_labels(column.labels)
    values = values[np.isfinite(values)]
    if not values.size:
        return _CellRole.PROBABLE_NAME
    is_integer = isinstance(number, int)
    if column.codes.size < _MIN_INFORMATIVE_ROWS:
        return _CellRole.UNDECIDED if is_integer else _CellRole.VALUE
    if cell in column.labels:
        return _CellRole.VALUE
    if is_integer and _has_repeated_labels(column):
        return _CellRole.PROBABLE_NAME
    minimum = float(values.min())
    maximum = float(values.max())
    margin = _MAX_DISTANCE_IN_RANGES * (maximum - minimum)
    return _CellRole.VALUE if minimum - margin <= number <= maximum + margin else _CellRole.PROBABLE_NAME


def _is_formatted_number(cell: str) -> bool:
    """Return whether `cell` matches `_FORMATTED_NUMBER`, or is a space-separated list of numbers."""
    tokens = cell.split()
    are_numbers = len(tokens) > 1 and not any(isinstance(to_canonical_form(token), str) for token in tokens)
    return are_numbers or bool(_FORMATTED_NUMBER.fullmatch(cell))


def _looks_numeric(cell: str) -> bool:
    """Return whether `cell` is a censored or infinite number, such as <5, which can occur once among numbers."""
    return cell.lower() in ("inf", "-inf") or (cell[0] in "<>" and not isinstance(to_canonical_form(cell[1:]), str))


def _find_last_label(column: EncodedColumn) -> str:
    """Return the last label that is not a common marker of a missing value, or an empty string."""
    return next((label for label in reversed(column.labels) if label.lower() not in MISSING_VALUE_MARKERS), "")


def _has_repeated_labels(column: EncodedColumn) -> bool:
    """Return whether labels repeat so often that another row would probably have one of them."""
    return len(column.labels) * _MIN_INFORMATIVE_ROWS <= max(column.codes.size, 2 * _MIN_INFORMATIVE_ROWS)
