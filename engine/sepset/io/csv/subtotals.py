"""Heuristic detection of the subtotal rows that spreadsheets insert after each group of cases."""

import re
from collections.abc import Sequence

import numpy as np

from sepset.io.csv.labels import EncodedColumn
from sepset.io.csv.packed_labels import concatenate_labels, parse_numeric_labels
from sepset.utils.names import to_canonical_form
from sepset.utils.typing import Floats, Indices

_SUBTOTAL_LABEL = re.compile(r"\b(?:sub-?)?totals?\b|^sum\b", re.IGNORECASE)
_RELATIVE_TOLERANCE = 5e-3  # A spreadsheet rounds the numbers that it exports.


def find_subtotal_rows(columns: Sequence[EncodedColumn]) -> list[int]:
    """Return the rows that have a label such as "North Total", and the sums of the rows since the previous such row.

    `Total` can be an ordinary label, so the result is empty unless most of the rows that have it hold such sums.
    """
    candidate_rows = _find_candidate_rows(columns)
    if not candidate_rows.size:
        return []
    sum_counts = np.zeros(candidate_rows.size, np.int64)
    number_counts = np.zeros(candidate_rows.size, np.int64)
    has_several_terms = np.zeros(candidate_rows.size, np.bool_)
    for column in columns:
        values = np.append(parse_numeric_labels(column.labels), np.nan)[column.codes]
        stated_sums = values[candidate_rows]
        terms = np.where(np.isfinite(values), values, 0)
        terms[candidate_rows] = 0
        with np.errstate(all="ignore"):
            group_sums = _sum_groups(terms, candidate_rows)
            is_sum = np.isclose(stated_sums, group_sums, rtol=_RELATIVE_TOLERANCE, atol=0)
            grand_totals = group_sums.cumsum()
            is_sum |= np.isclose(stated_sums, grand_totals, rtol=_RELATIVE_TOLERANCE, atol=0)
        sum_counts += is_sum
        number_counts += np.isfinite(stated_sums)
        term_counts = _sum_groups((terms != 0).astype(np.float64), candidate_rows)
        has_several_terms |= is_sum & (term_counts > 1)
    is_subtotal = 2 * sum_counts > number_counts
    if 2 * np.count_nonzero(is_subtotal & has_several_terms) < candidate_rows.size:
        return []
    subtotal_rows: list[int] = candidate_rows[is_subtotal].tolist()
    return subtotal_rows


def _find_candidate_rows(columns: Sequence[EncodedColumn]) -> Indices:
    """Return the indices of the rows that have a label such as "Subtotal" in any column."""
    is_candidate = np.zeros(columns[0].codes.size, np.bool_)
    for column in columns:
        if not column.labels or not isinstance(to_canonical_form(column.labels[-1]), str):  # Numbers sort first.
            continue
        if _may_mention_total(concatenate_labels(column.labels)):
            codes = [code for code, label in enumerate(column.labels) if _SUBTOTAL_LABEL.search(label)]
            is_candidate |= np.isin(column.codes, codes)
    return np.flatnonzero(is_candidate)


def _may_mention_total(text: str) -> bool:
    """Return whether `text` contains "total" or "sum" in any case. A search for one letter rejects most identifiers."""
    if not any(letter in text for letter in "tTmM"):
        return False
    lowercase_text = text.lower()
    return "total" in lowercase_text or "sum" in lowercase_text


def _sum_groups(terms: Floats, last_rows: Indices) -> Floats:
    """Return the sum of `terms` in each group of consecutive rows, given the last row of each group."""
    first_rows = np.append(0, last_rows[:-1] + 1)
    return np.add.reduceat(terms[: last_rows[-1] + 1], first_rows)
