"""The distinct rows that have missing values, with the total weight of each. An E-step needs only those."""

import math
from typing import Any, NamedTuple

import numpy as np

from sepset.utils.typing import Codes, Flags, Floats, Indices

_KEY_BITS = 62  # a key must fit in an int64


class RowKeyLayout(NamedTuple):
    """The encoding of some variables of a row as integers in a mixed radix, which are equal only for equal rows."""

    variables: Indices
    """(selected_count,)."""
    multipliers: Indices
    """(selected_count,)."""
    key_slices: list[slice]
    """For each key, its range of `variables`."""

    @classmethod
    def from_sizes(cls, sizes: Indices, variable_mask: Flags) -> RowKeyLayout:
        """Lay out the selected variables, each of which has a digit for each state and one for a missing value."""
        variables = np.flatnonzero(variable_mask)
        digit_bits = np.ceil(np.log2(sizes[variables] + 1)).astype(np.int64)
        bit_offsets = digit_bits.cumsum() - digit_bits
        # The last digit of a key may extend beyond its range of bits.
        key_indices, shifts = np.divmod(bit_offsets, _KEY_BITS - digit_bits.max(initial=0))
        key_starts = np.flatnonzero(np.diff(key_indices, prepend=-1)).tolist()
        key_slices = list(map(slice, key_starts, [*key_starts[1:], variables.size], strict=True))
        return cls(variables, 1 << shifts, key_slices)

    def compute_keys(self, codes: Codes) -> Indices:
        """Return the (key_count, row_count) keys of codes: (variable_count, row_count)."""
        selected_codes = codes if self.variables.size == len(codes) else codes[self.variables]
        keys = np.empty((len(self.key_slices), codes.shape[1]), np.int64)
        for key_index, key_slice in enumerate(self.key_slices):
            np.einsum("v,vr->r", self.multipliers[key_slice], selected_codes[key_slice], out=keys[key_index])
        return keys


class DistinctRows(NamedTuple):
    """Rows that differ in their keys, in the order of their first occurrence."""

    codes: Codes
    """(variable_count, row_count)."""
    weights: Floats
    """(row_count,): the total weight of each row's duplicates."""
    keys: Indices
    """(key_count, row_count)."""

    def select_rows(self, row_indices: Indices) -> DistinctRows:
        """Return a copy with these rows, and without keys."""
        return DistinctRows(self.codes.take(row_indices, axis=1), self.weights[row_indices], self.keys[:0])


class RowSetUnion(NamedTuple):
    """Sets of distinct rows that have not been merged yet."""

    parts: list[DistinctRows] | None
    """None once the union has more than `max_cell_count` cells."""
    max_cell_count: float = math.inf

    def extend_union(self, other: RowSetUnion) -> RowSetUnion:
        """Return the union with `other`. Its parts are merged only if they exceed the limit."""
        if self.parts is None or other.parts is None:
            return self._replace(parts=None)
        return self._replace(parts=self.parts + other.parts).enforce_limit()

    def enforce_limit(self) -> RowSetUnion:
        """Return the union with at most `max_cell_count` cells, or else without its parts."""
        if self.parts is None or sum(part.codes.size for part in self.parts) <= self.max_cell_count:
            return self
        rows = merge_row_sets(self.parts)
        return self._replace(parts=[rows] if rows.codes.size <= self.max_cell_count else None)


def find_incomplete_rows(codes: Codes, weights: Floats, layout: RowKeyLayout | None) -> DistinctRows:
    """Return the distinct rows that have a missing value. Without `layout`, duplicates are retained."""
    row_indices = np.flatnonzero(codes.min(axis=0) < 0)
    if row_indices.size < weights.size:
        codes = codes.take(row_indices, axis=1)
        weights = weights[row_indices]
    keys = np.empty((0, weights.size), np.int64) if layout is None else layout.compute_keys(codes)
    return _merge_duplicates(DistinctRows(codes, weights, keys))


def merge_row_sets(parts: list[DistinctRows]) -> DistinctRows:
    """Return the distinct rows of one or more sets."""
    if len(parts) == 1:
        return parts[0]
    codes, weights, keys = (np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))
    return _merge_duplicates(DistinctRows(codes, weights, keys))


def _merge_duplicates(rows: DistinctRows) -> DistinctRows:
    import pandas as pd

    row_count = rows.weights.size
    group_indices: Any = None
    group_count = row_count
    for key in rows.keys:
        key_codes, distinct_keys = pd.factorize(key)
        if group_indices is not None:
            key_codes, distinct_keys = pd.factorize(group_indices * distinct_keys.size + key_codes)
        group_indices = key_codes
        group_count = distinct_keys.size
        if group_count == row_count:
            break
    if group_count == row_count:
        return rows
    representative_indices = np.empty(group_count, np.int64)
    representative_indices[group_indices] = np.arange(row_count)
    weights = np.bincount(group_indices, rows.weights).astype(np.float64, copy=False)
    return DistinctRows(
        rows.codes.take(representative_indices, axis=1), weights, rows.keys.take(representative_indices, axis=1)
    )
