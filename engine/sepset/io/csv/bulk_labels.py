"""Sorting of the many labels of a column of measurements or identifiers, without a Python string for each.

Kernels sort the regular labels: plain numbers and ASCII words whose order is certain. The few others go through
`encode_column`, which defines the result, and are inserted by binary search.
"""

import csv
from bisect import bisect_left
from collections.abc import Set
from typing import NamedTuple

import numpy as np

from sepset.data.label_encoding import get_label_sort_key
from sepset.io.csv.labels import MINUS_SIGN, EncodedColumn, encode_column, replace_decimal_comma
from sepset.io.csv.packed_labels import PackedLabels, parse_numeric_labels
from sepset.utils.typing import Codes, Flags, Floats, Indices
from sepset_kernels.byte_spans import POWERS_OF_TEN, WORD_BYTES, Bytes
from sepset_kernels.csv_cells import NUMBER_LABEL, WORD_LABEL, classify_labels, copy_spans, fill_word_keys

_MIN_BULK_LABELS = 64
_MAX_IRREGULAR_FRACTION = 0.05  # a binary search takes as long as sorting twenty strings
_MIN_RELATIVE_GAP = 2e-15  # the rounding errors of `classify_labels` could reverse numbers that are closer
_MAX_COMPARED_BYTES = 256  # words with a longer common prefix are irregular


class RawCells(NamedTuple):
    """The distinct cells of a column, as they are written in the file."""

    content: Bytes
    spans: Indices
    """(cell_count, 2): the start offset and the length of each."""
    separator: str

    def decode_cells(self, indices: Indices | slice) -> list[str]:
        """Return some of the cells without their quotes, or raise `csv.Error` for invalid quotes."""
        content = self.content.data
        cells = [str(content[start : start + length], "utf-8") for start, length in self.spans[indices].tolist()]
        return [_unquote_cell(cell, self.separator) if '"' in cell else cell for cell in cells]


def encode_raw_cells(raw_codes: Codes, cells: RawCells, missing_markers: Set[str], decimal: str) -> EncodedColumn:
    """Return the result of `encode_column` for the decoded `cells`."""
    cell_count = len(cells.spans)
    if cell_count >= _MIN_BULK_LABELS:
        regular_labels = _RegularLabels(cells, decimal)
        regular_labels.exclude_markers(missing_markers)
        if cell_count - regular_labels.order.size <= _MAX_IRREGULAR_FRACTION * cell_count:
            is_irregular = np.ones(cell_count, np.bool_)
            is_irregular[regular_labels.order] = False
            irregular_indices = np.flatnonzero(is_irregular)
            irregular_column = encode_column(
                np.arange(irregular_indices.size), cells.decode_cells(irregular_indices), missing_markers, decimal
            )
            labels, regular_codes, inserted_codes = regular_labels.insert_labels(list(irregular_column.labels))
            label_codes = np.empty(cell_count, np.min_scalar_type(-len(labels) - 1))
            label_codes[regular_labels.order] = regular_codes
            label_codes[irregular_indices] = np.append(inserted_codes, -1)[irregular_column.codes]
            return EncodedColumn(label_codes if cell_count == raw_codes.size else label_codes.take(raw_codes), labels)
    return encode_column(raw_codes, cells.decode_cells(slice(None)), missing_markers, decimal)


class _RegularLabels:
    """The labels of the regular `cells`. `order` has the indices of those cells, sorted by `get_label_sort_key`."""

    def __init__(self, cells: RawCells, decimal: str) -> None:
        cell_count = len(cells.spans)
        self._content = cells.content
        self._decimal = decimal
        self._spans = np.empty((cell_count, 2), np.int64)
        self._kinds = np.empty(cell_count, np.uint8)
        self._values = np.empty(cell_count)
        classify_labels(self._content, cells.spans, ord(decimal), POWERS_OF_TEN, self._spans, self._kinds, self._values)
        number_order = _sort_numbers(self._values, np.flatnonzero(self._kinds == NUMBER_LABEL))
        word_order = _sort_words(self._content, self._spans, np.flatnonzero(self._kinds == WORD_LABEL))
        self.order = np.append(number_order, word_order)

    def exclude_markers(self, missing_markers: Set[str]) -> None:
        """Remove the labels that sort next to a marker, since `encode_column` may take them for it."""
        ranks: list[int] = []
        for marker in missing_markers - {""}:
            ascii_marker = marker.replace(MINUS_SIGN, "-")
            for text in {ascii_marker, replace_decimal_comma(ascii_marker)}:
                rank = self._find_rank(text)
                ranks += range(max(rank - 1, 0), min(rank + 1, self.order.size))
        if ranks:
            self.order = np.delete(self.order, ranks)

    def insert_labels(self, labels: list[str]) -> tuple[PackedLabels, Indices, Indices]:
        """Merge in sorted `labels`. Return the union, and the indices in it of the regular labels and of `labels`."""
        regular_count = self.order.size
        ranks = np.array(list(map(self._find_rank, labels)), np.int64)
        is_new = np.ones(len(labels), np.bool_)
        for index, rank in enumerate(ranks.tolist()):
            is_new[index] = rank == regular_count or self._get_label(self.order[rank]) != labels[index]
        codes = ranks + np.cumsum(is_new) - is_new
        new_labels = [label for label, is_label_new in zip(labels, is_new, strict=True) if is_label_new]
        new_codes = codes[is_new]
        regular_codes = np.arange(regular_count + len(new_labels))
        source_indices = self.order
        if new_labels:
            regular_codes = np.delete(regular_codes, new_codes)
            source_indices = np.insert(source_indices, ranks[is_new], 0)  # the copies of cell 0 are overwritten
        return self._pack_labels(source_indices, new_codes, new_labels), regular_codes, codes

    def _pack_labels(self, source_indices: Indices, new_codes: Indices, new_labels: list[str]) -> PackedLabels:
        """Return the labels of the cells `source_indices`, but with `new_labels` at the indices `new_codes`."""
        encoded_labels = [label.encode() for label in new_labels]
        spans = self._spans.take(source_indices, axis=0)
        starts = spans[:, 0].copy()
        starts[new_codes] = -1
        spans[new_codes, 1] = list(map(len, encoded_labels))
        values = self._values.take(source_indices)
        values[new_codes] = parse_numeric_labels(new_labels)
        offsets = np.zeros(len(spans) + 1, np.int64)
        np.cumsum(spans[:, 1], out=offsets[1:])
        buffer = np.empty(offsets[-1] + WORD_BYTES, np.uint8)
        copy_spans(self._content, starts, offsets, buffer)
        if self._decimal == ",":
            is_regular_number = (self._kinds.take(source_indices) == NUMBER_LABEL) & (starts >= 0)
            number_bytes = buffer[: offsets[np.flatnonzero(is_regular_number).max(initial=-1) + 1]]
            number_bytes[np.flatnonzero(number_bytes == ord(","))] = ord(".")
        for start, label in zip(offsets[new_codes].tolist(), encoded_labels, strict=True):
            buffer[start : start + len(label)] = np.frombuffer(label, np.uint8)
        return PackedLabels(buffer[: offsets[-1]], offsets, values)

    def _find_rank(self, label: str) -> int:
        """Return the number of regular labels that sort before `label`."""
        return bisect_left(
            self.order, get_label_sort_key(label), key=lambda index: get_label_sort_key(self._get_label(index))
        )

    def _get_label(self, cell_index: int) -> str:
        start, length = self._spans[cell_index].tolist()
        text = self._content[start : start + length].tobytes().decode()
        return text.replace(",", ".") if self._kinds[cell_index] == NUMBER_LABEL else text


def _sort_numbers(values: Floats, indices: Indices) -> Indices:
    """Sort `indices` by their `values`, and omit those whose value is too close to another."""
    order = values.argsort() if indices.size == values.size else indices.take(values.take(indices).argsort())
    sorted_values = values.take(order)
    is_tie = np.diff(sorted_values) <= _MIN_RELATIVE_GAP * np.abs(sorted_values[1:])
    return order[~_mark_tied_items(is_tie)] if is_tie.any() else order


def _sort_words(content: Bytes, spans: Indices, indices: Indices) -> Indices:
    """Sort `indices` by their words in lower case, and omit those that are equal in that form.

    Each pass sorts the groups of words that are still tied by their next `WORD_BYTES` bytes.
    """
    order = indices.copy()
    tied_ranks = np.arange(order.size)
    group_ids = np.zeros(order.size, np.int64)
    for offset in range(0, _MAX_COMPARED_BYTES, WORD_BYTES):
        tied_indices = order.take(tied_ranks)
        keys = np.empty(tied_indices.size, np.uint64)
        fill_word_keys(content, spans, tied_indices, offset, keys)
        if not keys.any():
            break
        permutation = keys.argsort() if group_ids[0] == group_ids[-1] else np.lexsort((keys, group_ids))
        order[tied_ranks] = tied_indices.take(permutation)
        keys = keys.take(permutation)
        is_tie = (keys[1:] == keys[:-1]) & (group_ids[1:] == group_ids[:-1])
        tied_positions = np.flatnonzero(_mark_tied_items(is_tie))
        tied_ranks = tied_ranks.take(tied_positions)
        group_ids = np.cumsum(~np.append(False, is_tie).take(tied_positions))
    return np.delete(order, tied_ranks)


def _mark_tied_items(is_tie: Flags) -> Flags:
    """Return whether each item is tied with a neighbor, given whether each pair of neighbors is tied."""
    is_tied: Flags = np.append(is_tie, False) | np.append(False, is_tie)
    return is_tied


def _unquote_cell(cell: str, separator: str) -> str:
    if cell[0] == '"' == cell[-1] and cell.count('"') == 2:
        return cell[1:-1]
    [texts] = csv.reader([cell], delimiter=separator, skipinitialspace=True, strict=True)
    if len(texts) != 1:
        raise csv.Error("a quotation mark inside a cell hides a separator")
    return texts[0]
