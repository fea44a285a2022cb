"""Conversion of the raw strings of a CSV column to normalized, sorted labels."""

import re
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from sepset.data.label_encoding import get_label_sort_key
from sepset.errors import FormatError
from sepset.io.csv.packed_labels import parse_numeric_labels, select_labels
from sepset.utils.names import normalize_text

COMMON_SEPARATORS = ",;\t|"
MISSING_VALUE_MARKERS = frozenset(["?", "na", "n/a", "#n/a", "nan", "null"])
"""Strings that commonly denote a missing value, in lower case."""
SPREADSHEET_FORMULA = re.compile(r"['\s]*+(?![+-]++\s*\Z|[+-](?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d+)?\s*\Z)[=@+-]")
"""Text that a spreadsheet would evaluate, after any apostrophes. Numbers and bare signs do not match."""

_DECIMAL_COMMA_NUMBER = re.compile(r"[+-]?(?:[1-9]\d{0,2}(?:[.\s]\d{3})+|\d*)(?:,\d+)?(?:[eE][+-]?\d+)?")
_DECIMAL_POINT_NUMBER = re.compile(r"[+-]?\d*\.\d+")
MINUS_SIGN = "\N{MINUS SIGN}"
_TYPOGRAPHIC_NUMBER = re.compile(rf"{MINUS_SIGN}?[\d.,][\d., ]*(?:[eE][{MINUS_SIGN}+-]?\d+)?")
_MAX_PYTHON_SORT_LABELS = 15
"""Up to this many labels, `sorted` is faster than the vectorized sort."""


class EncodedColumn(NamedTuple):
    """A column of a CSV file, as integer codes and sorted labels."""

    codes: np.ndarray
    """(row_count,), the index of each cell's label, or -1 for a missing value."""
    labels: Sequence[str]
    """Numbers by value, and then other strings alphabetically."""

    def get_cell(self, row_index: int) -> str:
        """Return the label in a row, or an empty string for a missing value."""
        code = self.codes.item(row_index)
        return self.labels[code] if code >= 0 else ""

    def drop_rows(self, row_indices: list[int]) -> EncodedColumn:
        """Return the column without these rows, and without the labels that occur only in them."""
        codes = np.delete(self.codes, row_indices)
        is_used = np.zeros(len(self.labels) + 1, np.bool_)  # the last entry is for the code -1
        is_used[codes] = True
        new_codes = np.cumsum(is_used) - 1
        new_codes[-1] = -1
        return EncodedColumn(new_codes[codes], select_labels(self.labels, is_used[:-1]))


def normalize_cell(cell: str) -> str:
    """Return the label in a cell, without any apostrophe that protects it from evaluation by a spreadsheet."""
    text = normalize_text(cell)
    if text.startswith("'") and SPREADSHEET_FORMULA.match(text):
        return text[1:].strip()
    return text


def encode_column(
    raw_codes: np.ndarray, raw_strings: list[str], missing_markers: Set[str], decimal: str
) -> EncodedColumn:
    """Normalize and sort the strings of a column, in which cell `i` is `raw_strings[raw_codes[i]]`."""
    concatenated_text = "".join(raw_strings)
    needs_only_stripping = "'" not in concatenated_text and concatenated_text.isascii()
    texts = list(map(str.strip if needs_only_stripping else normalize_cell, raw_strings))
    if MINUS_SIGN in concatenated_text:
        texts = [text.replace(MINUS_SIGN, "-") if _TYPOGRAPHIC_NUMBER.fullmatch(text) else text for text in texts]
        missing_markers = missing_markers | {marker.replace(MINUS_SIGN, "-") for marker in missing_markers}
    if decimal == ",":
        _check_point_usage([text for text in texts if "." in text and text not in missing_markers])
        texts = [text if text in missing_markers else replace_decimal_comma(text) for text in texts]
        converted_markers = {replace_decimal_comma(marker) for marker in missing_markers if "," in marker}
        missing_markers = missing_markers | converted_markers
    numeric_markers = {_strip_trailing_zeros(marker) for marker in missing_markers if marker[-1:].isdigit()} - {""}
    if numeric_markers:
        missing_markers = missing_markers | {text for text in texts if _strip_trailing_zeros(text) in numeric_markers}
    if len(texts) > _MAX_PYTHON_SORT_LABELS and (texts == raw_strings or len(set(texts)) == len(texts)):
        labels, label_codes = _sort_distinct_labels(texts, missing_markers)
    else:
        labels, label_codes = _sort_labels(texts, missing_markers)
    code_dtype = np.min_scalar_type(-len(labels) - 1)
    return EncodedColumn(np.asarray(label_codes, code_dtype).take(raw_codes), labels)


def replace_decimal_comma(text: str) -> str:
    """Return a number such as 1.234,5 as 1234.5, and any other text unchanged."""
    if not _DECIMAL_COMMA_NUMBER.fullmatch(text):
        return text
    return re.sub(r"[.\s]", "", text).replace(",", ".")


def _check_point_usage(texts: list[str]) -> None:
    """Raise FormatError if a point is a decimal mark in one number (1.5) and a thousands separator in another."""
    numbers = list(filter(_DECIMAL_POINT_NUMBER.fullmatch, texts))
    first_number_by_grouping = {bool(_DECIMAL_COMMA_NUMBER.fullmatch(text)): text for text in reversed(numbers)}
    if len(first_number_by_grouping) > 1:
        grouped_number = first_number_by_grouping[True]
        fractional_number = first_number_by_grouping[False]
        raise FormatError(
            f"with a decimal comma, {grouped_number!r} is {replace_decimal_comma(grouped_number)}, but "
            f"{fractional_number!r} in the same column has a decimal point. Use one decimal mark throughout."
        )


def _strip_trailing_zeros(text: str) -> str:
    """Return -999.0 as -999, since a column of floats formats a numeric marker with a fractional part.

    Leading zeros are retained, because 00 can be a different code from 0.
    """
    if text.endswith("0") and _DECIMAL_POINT_NUMBER.fullmatch(text):
        return text.rstrip("0").removesuffix(".")
    return text


def _sort_labels(texts: list[str], missing_markers: Set[str]) -> tuple[list[str], Any]:
    """Return the sorted labels, and the index of each of `texts` among them, or -1 for a missing value."""
    labels = sorted(set(texts) - missing_markers, key=get_label_sort_key)
    code_by_label = {label: code for code, label in enumerate(labels)}
    return labels, [code_by_label.get(text, -1) for text in texts]


def _sort_distinct_labels(texts: list[str], missing_markers: Set[str]) -> tuple[list[str], Any]:
    """Return the result of `_sort_labels` for distinct `texts`, several times as fast."""
    text_array = np.array(texts, object)
    values = parse_numeric_labels(texts)
    is_label = ~np.fromiter(map(missing_markers.__contains__, texts), np.bool_, len(texts))
    number_indices = np.flatnonzero(is_label & np.isfinite(values))
    word_indices = np.flatnonzero(is_label & ~np.isfinite(values))
    if not "".join(text_array[number_indices].tolist()).isascii():  # The bulk parser accepts ½ as a number.
        return _sort_labels(texts, missing_markers)
    number_indices = number_indices[values[number_indices].argsort()]
    # Labels with equal float values, such as 1 and 01, are ordered by the full sort key.
    tied_ranks = np.flatnonzero(values[number_indices[1:]] == values[number_indices[:-1]])
    tied_ranks = np.union1d(tied_ranks, tied_ranks + 1)
    tied_indices = number_indices[tied_ranks].tolist()
    number_indices[tied_ranks] = sorted(tied_indices, key=lambda index: get_label_sort_key(texts[index]))
    casefolded_texts = list(map(str.casefold, texts)) if word_indices.size else []
    case_sensitive_order = sorted(word_indices.tolist(), key=texts.__getitem__)
    word_indices[:] = sorted(case_sensitive_order, key=casefolded_texts.__getitem__)
    order = np.append(number_indices, word_indices)
    label_codes = np.full(len(texts), -1)
    label_codes[order] = np.arange(order.size)
    return text_array[order].tolist(), label_codes
