"""The classes and the encoded rows of a Dask frame, whose partitions stay on its workers."""

from collections.abc import Container, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from sepset.classify.numeric_input import normalize_array
from sepset.classify.targets import encode_classes
from sepset.data.column_types import ColumnInspector
from sepset.data.domain import Domain
from sepset.data.partitioned_frames import FramePartition, PartitionedFrame
from sepset.data.sharded_data import ShardedData
from sepset.errors import EvidenceError
from sepset.runtime.options import Options
from sepset.utils.typing import Indices, Name


class DaskTrainingInput:
    """The arguments of a classifier's `fit`, in which `X` is a Dask frame whose columns are to have `column_names`.

    Attributes
    ----------
    classes : ndarray
        The sorted distinct values of `y`.
    """

    def __init__(self, X: Any, y: Any, weights: Any, column_names: Sequence[Name], options: Options) -> None:
        self._frame = PartitionedFrame(X, options, weights, y)
        self._column_names = list(column_names)
        self._frame.partitions = self._frame.partitions.derive(_rename_columns, self._column_names)
        partition_classes = self._frame.partitions.map(_find_classes)
        nonempty_classes = [classes for classes in partition_classes if classes.size]
        if not nonempty_classes:
            raise EvidenceError(f"X must have at least one row and one column, but has shape {(0, X.shape[1])}.")
        all_classes: Any = np.concatenate(nonempty_classes)
        if all_classes.dtype.kind == "f":  # each partition has validated them, and may have categories with fractions
            all_classes = pd.Categorical(all_classes)
        self.classes, class_codes = encode_classes(all_classes)
        class_stops = np.cumsum([classes.size for classes in partition_classes])
        self._partition_class_codes = np.split(class_codes, class_stops[:-1])

    def inspect_columns(self, column_indices: Sequence[int]) -> ColumnInspector:
        """Summarize the columns at these indices in one pass, and return an inspector that infers their labels."""
        return self._frame.inspect_columns(column_indices)

    def encode_rows(self, column_domain: Domain, target: Name, lenient_variables: Container[int]) -> ShardedData:
        """Validate and encode the rows, with the index of the class as their last variable."""
        labels_by_name = dict(zip(column_domain.variables, column_domain.labels, strict=True))
        domain = Domain(labels_by_name | {target: tuple(range(self.classes.size))})
        frame = self._frame
        frame.partitions = frame.partitions.zip_items(self._partition_class_codes).derive(_append_classes, target)
        frame.columns = [*self._column_names, target]
        return frame.encode_rows(domain, lenient_variables)


def _rename_columns(partition: FramePartition, column_names: list[Name]) -> FramePartition:
    return partition._replace(frame=partition.frame.set_axis(column_names, axis=1))


def _encode_partition_classes(partition: FramePartition) -> tuple[np.ndarray, Indices]:
    """Return the results of `encode_classes` for one partition."""
    y = partition.companion_values[1]
    if len(y) != len(partition.frame):
        raise EvidenceError(
            f"A partition of X has {len(partition.frame):,} rows, but that of y has {len(y):,}. Take X and y from "
            "the same Dask frame."
        )
    if not len(y):
        return np.empty(0), np.empty(0, np.int64)
    return encode_classes(normalize_array(y), partition.frame.index)


def _find_classes(partition: FramePartition) -> np.ndarray:
    return _encode_partition_classes(partition)[0]


def _append_classes(partition_and_codes: tuple[FramePartition, Indices], target: Name) -> FramePartition:
    """Return a partition with a column of class indices, given the index of each of its own classes."""
    partition, class_codes = partition_and_codes
    frame = partition.frame.copy(deep=False)
    frame[target] = class_codes[_encode_partition_classes(partition)[1]]
    weights = partition.companion_values[0]
    return FramePartition(frame, [np.full(len(frame), weights) if isinstance(weights, Real) else weights])
