"""Detection of UAI files from pyAgrum and pgmpy, in whose tables the first variable of the scope changes fastest."""

import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import sepset as ss
from sepset.toolkit import measure_column_error, measure_row_error, reverse_axes
from sepset_plugins.uai.decimal_weights import Floats

# pyAgrum does not name itself, but its comments and their spacing are distinctive.
_FILE_START_PATTERN = rb"(?:\xef\xbb\xbf)?\s*+"
_PYAGRUM_BAYES_SIGNATURE = re.compile(
    _FILE_START_PATTERN + rb"BAYES\s++\d++\s++(?:\d++[ \t]*+)++\s++\d++\s++"  # a header without comments
    rb"(?:\d++(?: \d++)++   # [^\r\n]*+\s++)++"  # each scope, three spaces and a name
    rb"\d++[ \t]*+[\r\n]++  \d"  # the size of the first table, and its indented first row
)
_PYAGRUM_MARKOV_SIGNATURE = re.compile(_FILE_START_PATTERN + rb"MARKOV\s++\d++ # nbr Nodes\s[\d\s]++# nbr Factors")
_PYAGRUM_AXIS_COMMENT = re.compile(rb"[\r\n]\d++ # \{([\d, ]*+)\}")
# pgmpy's order is assumed if it normalizes the tables to within rounding, and the standard order does far worse.
_MAX_ROUNDING_ERROR = 0.02
_MIN_ERROR_RATIO = 10
_MIN_ROW_ERROR = 1e-5


class FactorTable(NamedTuple):
    """A factor's flat entries, with the last variable of the scope changing fastest. They are logs if `is_log`."""

    scope: list[int]
    entries: Floats
    is_log: bool


def correct_pyagrum_order(content: bytes, tables: list[FactorTable], state_counts: Sequence[int]) -> list[FactorTable]:
    """Reorder the tables if pyAgrum wrote `content`."""
    if _PYAGRUM_BAYES_SIGNATURE.match(content):
        reordered_tables = [_reverse_table(table, state_counts, reverses_only_parents=True) for table in tables]
    elif _PYAGRUM_MARKOV_SIGNATURE.match(content):
        # Its scopes are sets in no particular order. A comment above each table lists the axes, fastest first.
        scopes = [
            list(map(int, re.findall(rb"\d{1,18}", axis_text))) for axis_text in _PYAGRUM_AXIS_COMMENT.findall(content)
        ]
        if list(map(sorted, scopes)) != [sorted(table.scope) for table in tables]:
            raise ss.FormatError(
                "line 2: pyAgrum wrote it, with the axes of each table in another order than its scope, and the "
                "comments that give this order are missing or do not match the scopes."
            )
        reordered_tables = [
            _reverse_table(table._replace(scope=scope), state_counts)
            for table, scope in zip(tables, scopes, strict=True)
        ]
    else:
        return tables
    _warn_if_tables_changed(tables, reordered_tables, "has the comments that pyAgrum writes")
    return reordered_tables


def correct_pgmpy_order(tables: list[FactorTable], state_counts: Sequence[int]) -> list[FactorTable]:
    """Reorder the conditional tables of a BAYES file if they are distributions only in pgmpy's order."""
    column_error = 0.0
    row_error = 0.0
    for scope, entries, _ in tables:
        column_error = max(column_error, measure_column_error(entries, state_counts[scope[-1]]))
        if column_error > _MAX_ROUNDING_ERROR:
            return tables
        row_error = max(row_error, measure_row_error(entries, state_counts[scope[-1]]))
    if row_error <= max(_MIN_ERROR_RATIO * column_error, _MIN_ROW_ERROR):
        return tables
    reordered_tables = [_reverse_table(table, state_counts) for table in tables]
    _warn_if_tables_changed(tables, reordered_tables, "has tables that sum to 1 only in the order that pgmpy writes")
    return reordered_tables


def _reverse_table(table: FactorTable, state_counts: Sequence[int], reverses_only_parents: bool = False) -> FactorTable:
    """Reverse the order in which the axes of `table` vary, or only that of the parents' axes."""
    shape = [state_counts[variable] for variable in table.scope]
    row_length = shape.pop() if reverses_only_parents and shape else 1
    entries = reverse_axes(table.entries, shape, row_length)
    entries.setflags(write=False)
    return table._replace(entries=entries)


def _warn_if_tables_changed(tables: list[FactorTable], reordered_tables: list[FactorTable], reason: str) -> None:
    table_pairs = zip(tables, reordered_tables, strict=True)
    if any(
        original_table.scope != reordered_table.scope
        or not np.array_equal(original_table.entries, reordered_table.entries)
        for original_table, reordered_table in table_pairs
    ):
        warnings.warn(
            f"The UAI file {reason}, so its tables were read in that program's order. The UAI specification has "
            "another, with the last variable of each scope changing fastest.",
            stacklevel=6,  # This is the caller of ss.read.
        )
