"""Sorted labels in one buffer, which become Python strings only where they are accessed."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, override

import numpy as np

from sepset.data.label_encoding import get_label_sort_key
from sepset.utils.typing import Flags, Floats, Indices


class PackedLabels(Sequence[str]):
    """Labels in the order of `get_label_sort_key`. Label `i` is the UTF-8 text `buffer[offsets[i] : offsets[i + 1]]`.

    `values` has the result of `parse_numeric_labels`, to within a few units in the last place.
    """

    def __init__(self, buffer: np.ndarray, offsets: Indices, values: Floats) -> None:
        self.buffer = buffer
        self.offsets = offsets
        self.values = values

    @override
    def __len__(self) -> int:
        return self.values.size

    @override
    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        return self.buffer[self.offsets[position] : self.offsets[position + 1]].tobytes().decode()

    @override
    def __iter__(self) -> Iterator[str]:
        terminated_labels = np.insert(self.buffer, self.offsets[1:], 0)  # no label has a zero byte
        return iter(str(terminated_labels, "utf-8").split("\0")[:-1])

    @override
    def __contains__(self, label: Any) -> bool:
        index = self._find_rank(label)
        return index < len(self) and self[index] == label

    @override
    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        index = self._find_rank(value)
        if value not in self or index not in range(len(self))[start:stop]:
            raise ValueError(f"{value!r} is not a label.")
        return index

    def _find_rank(self, label: str) -> int:
        return bisect_left(self, get_label_sort_key(label), key=get_label_sort_key)


def parse_numeric_labels(labels: Sequence[str]) -> Floats:
    """Convert `labels` to floats, with NaN for each that is not a number."""
    if isinstance(labels, PackedLabels):
        return labels.values
    from fastnumbers import try_array

    values = np.empty(len(labels))
    try_array(labels, values, on_fail=np.nan)
    return values


def concatenate_labels(labels: Sequence[str]) -> str:
    """Return `labels` as one string, without separators."""
    return str(labels.buffer, "utf-8") if isinstance(labels, PackedLabels) else "".join(labels)


def select_labels(labels: Sequence[str], is_selected: Flags) -> Sequence[str]:
    """Return the `labels` at which the mask `is_selected` is True."""
    if not isinstance(labels, PackedLabels):
        return [labels[index] for index in np.flatnonzero(is_selected).tolist()]
    lengths = np.diff(labels.offsets)
    offsets = np.append(0, lengths[is_selected].cumsum())
    return PackedLabels(labels.buffer[is_selected.repeat(lengths)], offsets, labels.values[is_selected])


def build_categorical_dtype(labels: Sequence[str]) -> Any:
    """Return the pandas dtype whose categories are the distinct `labels`."""
    import pandas as pd

    categories: Any
    if isinstance(labels, PackedLabels) and getattr(pd.Index([], dtype=str).dtype, "storage", None) == "pyarrow":
        import pyarrow as pa  # type: ignore[import-untyped]

        array = pa.LargeStringArray.from_buffers(len(labels), pa.py_buffer(labels.offsets), pa.py_buffer(labels.buffer))
        categories = pd.Index(pd.array(array, dtype="str"), copy=False)
    else:
        categories = pd.Index(list(labels), dtype=str)
    # The constructor would hash every label as a Python string to check that they are distinct. Unpickling does not.
    dtype: Any = pd.CategoricalDtype()
    dtype.__setstate__({"categories": categories, "ordered": False})
    return dtype
