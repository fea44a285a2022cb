"""Bounded summaries of columns, from which their labels are inferred as from all their cells."""

from typing import Any, NamedTuple

import numpy as np

from sepset.data.label_encoding import MAX_LABELS, factorize_column, standardize_column
from sepset.errors import EvidenceError

_PROBE_ROWS = 1 << 15  # these are read first, since they usually have a fraction or every label


class ColumnSummary(NamedTuple):
    """The distinct cells of a column, and the number of its cells that are not missing."""

    cells: Any
    """A series of the first occurrence of each value, with its row label. It ends after `MAX_LABELS + 1` values. If a
    column of floats has a fraction, the series has only that cell."""
    observed_count: int

    @classmethod
    def from_series(cls, series: Any) -> ColumnSummary:
        """Summarize a pandas series."""
        series = standardize_column(series)
        return cls(_select_distinct_cells(series), int(series.count()))

    def merge_summary(self, other: ColumnSummary) -> ColumnSummary:
        """Return the summary of this column's rows followed by those of `other`."""
        import pandas as pd

        parts = [self.cells, other.cells]
        if all(hasattr(part.array, "categories") for part in parts):
            parts = _unify_categories(*parts)
        elif not all(map(len, parts)):  # the dtype of a partition without values is arbitrary
            parts = [max(parts, key=len)]
        return ColumnSummary(_select_distinct_cells(pd.concat(parts)), self.observed_count + other.observed_count)


def merge_column_summaries(left: list[ColumnSummary], right: list[ColumnSummary]) -> list[ColumnSummary]:
    """Merge the summaries of the same columns in two consecutive sets of rows."""
    return list(map(ColumnSummary.merge_summary, left, right, strict=True))


def _select_distinct_cells(series: Any) -> Any:
    """Return the `cells` of the summary of a standardized series."""
    if series.dtype.kind == "f":
        values = series.to_numpy()
        for sample in (values[:_PROBE_ROWS], values):
            is_fraction = sample > np.floor(sample)
            if is_fraction.any():
                return series.take([int(is_fraction.argmax())])
    if hasattr(series.array, "categories"):
        if len(series.array.categories) > MAX_LABELS + 1:
            series = series.cat.set_categories(series.array.categories[: MAX_LABELS + 1])
        codes = series.array.codes
        value_count = len(series.array.categories)
    else:
        codes, distinct_values = factorize_column(series.array[:_PROBE_ROWS], series.name)
        if len(series) > _PROBE_ROWS and len(distinct_values) <= MAX_LABELS:
            codes, distinct_values = factorize_column(series.array, series.name)
        value_count = len(distinct_values)
    return series.take(_find_first_occurrences(codes, value_count)[: MAX_LABELS + 1])


def _find_first_occurrences(codes: Any, value_count: int) -> Any:
    """Return the sorted index of the first occurrence of each code from 0 to `value_count - 1` that occurs."""
    first_indices = np.full(value_count + 1, codes.size)  # the last entry absorbs the code -1
    start = 0
    chunk_size = 1 << 10
    while start < codes.size and first_indices[:-1].max(initial=-1) == codes.size:
        chunk = codes[start : start + chunk_size]
        np.minimum.at(first_indices, chunk, np.arange(start, start + chunk.size))
        start += chunk_size
        chunk_size *= 2
    return np.sort(first_indices[:-1][first_indices[:-1] < codes.size])


def _unify_categories(left: Any, right: Any) -> list[Any]:
    """Give two categorical series the union of their categories, in the order of first occurrence."""
    left_categories = left.array.categories
    right_categories = right.array.categories
    if right_categories.isin(left_categories).all() and len(left_categories):
        dtype = left.dtype
    elif left_categories.isin(right_categories).all() and (right.array.ordered or not len(left_categories)):
        dtype = right.dtype
    elif left.array.ordered:
        raise EvidenceError(
            f"The partitions of the ordered column {left.name!r} have different categories. Give them the same "
            "categories, or list its labels in states=."
        )
    else:
        dtype = type(left.dtype)(left_categories.append(right_categories).unique())
    return [part.cat.set_categories(dtype.categories, ordered=dtype.ordered) for part in (left, right)]
