"""Inference of labels, validation and encoding for the partitions of a Dask frame, on the workers that read them."""

from collections.abc import Container, Iterable, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from sepset.data.cases import FrameCases, match_columns, require_frame, validate_row_weights
from sepset.data.column_summaries import ColumnSummary, merge_column_summaries
from sepset.data.column_types import ColumnInspector
from sepset.data.dask_frames import compute_collections, is_partitioned
from sepset.data.domain import Domain
from sepset.data.label_encoding import factorize_column
from sepset.data.sharded_data import RowSummary, ShardedData, summarize_rows
from sepset.data.training_data import TrainingData, get_value_indices, require_weight_range
from sepset.errors import EvidenceError
from sepset.runtime.options import Options
from sepset.runtime.shards.base import Shards
from sepset.utils.label_types import build_label_index

MAX_COLLECTED_BYTES = 1 << 20
"""Encoded rows up to this size are fitted in the calling process, since a pass over them is shorter than scheduling."""

type TextCells = dict[Any, dict[Any, None]]
"""For each discrete column of text, its distinct labels as keys, with None among them if a value is missing."""


class FramePartition(NamedTuple):
    """The rows of one partition."""

    frame: Any
    companion_values: Sequence[Any]
    """The part of each value that is aligned with the rows, such as the weights."""


class _PartitionReport(NamedTuple):
    """The results of encoding one partition that the validation of the whole frame needs."""

    row_count: int
    """It includes the rows of weight 0."""
    max_weight: float
    """NaN if the weights are invalid."""
    has_integer_weights: bool
    text_cells: TextCells
    summary: RowSummary | None
    """None if no row has a positive weight."""


class PartitionedFrame:
    """The partitions of a Dask frame, each with its part of some values that are aligned with the rows.

    Parameters
    ----------
    frame : dask.dataframe.DataFrame
        The frame.
    options : Options
        Their executor computes the partitions, or else Dask's default scheduler does.
    *companion_values
        Dask series, arrays or pandas series with an element for each row. Any other value, such as None, is passed to
        every partition unchanged.
    domain : Domain, optional
        If it is given, only the columns of its variables are read.

    Attributes
    ----------
    columns : list
        The names of the columns that are read.
    partitions : Shards of FramePartition
        The partitions, which may be empty. They are computed again for each use.
    """

    def __init__(self, frame: Any, options: Options, *companion_values: Any, domain: Domain | None = None) -> None:
        from sepset.runtime.shards.dask import create_partition_shards

        require_frame(frame._meta)
        if domain is not None:
            column_indices = sorted(match_columns(domain, frame.columns.tolist()).values())
            frame = frame[frame.columns[column_indices].tolist()]
        self.columns: list[Any] = frame.columns.tolist()
        self._options = options
        lazy_values = [value if _is_aligned(value, frame) else None for value in companion_values]
        # One expression computes the frame with its lazy companions, since a shuffle orders rows differently each time.
        zipped_frame = frame.map_partitions(_zip_partition, *lazy_values, meta=frame._meta, enforce_metadata=False)
        self.partitions: Shards[FramePartition] = create_partition_shards(zipped_frame, options)
        for index, value in enumerate(companion_values):
            if value is not None and lazy_values[index] is None:
                items = self._split_companion(value)
                self.partitions = self.partitions.zip_items(items).derive(_replace_companion, index)

    def inspect_columns(self, column_indices: Iterable[int]) -> ColumnInspector:
        """Summarize the columns at these indices in one pass, and return an inspector that infers their labels."""
        column_indices = list(column_indices)
        summaries = []
        if column_indices:
            summaries = self.partitions.reduce(_summarize_columns, merge_column_summaries, column_indices)
        return ColumnInspector.from_summaries(dict(zip(column_indices, summaries, strict=True)))

    def encode_rows(self, domain: Domain, lenient_variables: Container[int] = ()) -> ShardedData:
        """Validate all rows in one pass, and return them encoded. The first companion value is their weights.

        The errors are those of `TrainingData.from_input`.
        """
        options = self._options
        reports = self.partitions.map(_report_partition, domain, lenient_variables, options)
        max_weight = float(np.max([report.max_weight for report in reports]))
        require_no_label_read_as_missing(domain, reduce(merge_text_cells, [report.text_cells for report in reports]))
        if np.isnan(max_weight):
            raise_invalid_weights(sum(report.row_count for report in reports))
        require_weight_range(max_weight)
        has_integer_weights = all(report.has_integer_weights for report in reports)
        shard_indices = []
        summaries = []
        for shard_index, report in enumerate(reports):
            if report.summary is not None:
                case_count = report.summary.total_weight if has_integer_weights else report.summary.row_count
                shard_indices.append(shard_index)
                summaries.append(report.summary._replace(total_case_count=float(case_count)))
        byte_count = reduce(RowSummary.merge_summary, summaries).byte_count
        partitions = self.partitions.select_shards(shard_indices).limit_storage(byte_count, options.memory_limit)
        shards = partitions.derive(_encode_partition, domain, lenient_variables, has_integer_weights)
        if byte_count <= MAX_COLLECTED_BYTES:
            return ShardedData.from_rows(TrainingData.concatenate(shards.map(lambda rows: rows)), options)
        return ShardedData(shards, get_value_indices(domain), options, summaries)

    def _split_companion(self, value: Any) -> list[Any]:
        """Return each partition's part of a value that is not partitioned as the frame is."""
        if is_partitioned(value) or hasattr(value, "dask"):
            (value,) = compute_collections(self._options, value)
        if not hasattr(value, "__len__") or isinstance(value, str):
            return [value] * len(self.partitions)
        row_counts = self.partitions.map(_count_rows)
        if len(value) != sum(row_counts):
            raise EvidenceError(
                f"The Dask frame has {sum(row_counts):,} rows, but its weights or labels have {len(value):,}. "
                "Pass one for each row."
            )
        rows = getattr(value, "iloc", value)
        return [rows[start:stop] for start, stop in pairwise(np.cumsum([0, *row_counts]).tolist())]


def categorize_text_columns(frame: Any, domain: Domain) -> tuple[Any, TextCells]:
    """Convert the text columns of discrete variables to categoricals, and also return the distinct cells of each.

    `FrameCases` rejects text that has missing values but never a label such as "None". That holds only for a whole
    column, so a partition is exempted by this conversion, and `require_no_label_read_as_missing` makes the check.
    """
    import pandas as pd

    frame = frame.copy(deep=False)
    text_cells: TextCells = {}
    for variable, column_index in match_columns(domain, frame.columns.tolist()).items():
        series = frame.iloc[:, column_index]
        if not domain.labels[variable] or series.dtype.kind not in "OU" or hasattr(series.array, "categories"):
            continue
        if not any(isinstance(label, str) for label in domain.labels[variable]):
            continue
        codes, distinct_values = factorize_column(series.array, series.name)
        cells = distinct_values.tolist()
        frame.isetitem(column_index, pd.Categorical.from_codes(codes, build_label_index(cells), validate=False))
        matcher = domain.get_label_matcher(variable)
        text_cells[series.name] = dict.fromkeys(cell for cell in cells if len(matcher.find_matches(cell)) == 1)
        if codes.min(initial=0) < 0:
            text_cells[series.name][None] = None
    return frame, text_cells


def merge_text_cells(left: TextCells, right: TextCells) -> TextCells:
    """Return the distinct cells of two sets of rows."""
    return {name: left.get(name, {}) | right.get(name, {}) for name in left | right}


def require_no_label_read_as_missing(domain: Domain, text_cells: TextCells) -> None:
    """Raise `EvidenceError` if Dask appears to have parsed a label such as "None" as a missing value."""
    import pandas as pd

    for name, distinct_cells in text_cells.items():
        if None in distinct_cells:
            FrameCases(domain, pd.DataFrame({name: pd.Series(list(distinct_cells), dtype=object)}))


def validate_partition_weights(weights: Any, frame: Any) -> Any:
    """Return the weights of a partition as an array, or None if they are not finite, non-negative numbers."""
    try:
        return validate_row_weights(weights, frame)
    except EvidenceError:
        if hasattr(weights, "iloc") and not weights.index.equals(frame.index):
            raise
        return None


def raise_invalid_weights(row_count: int) -> None:
    """Raise the error for invalid weights, whose message has the row count of the whole frame."""
    validate_row_weights(np.nan, range(row_count))


def _is_aligned(value: Any, frame: Any) -> bool:
    """Return whether `value` is a Dask collection whose partitions correspond to those of `frame`."""
    if not is_partitioned(value) or value.npartitions != frame.npartitions:
        return False
    return not (value.known_divisions and frame.known_divisions) or value.divisions == frame.divisions


def _zip_partition(frame: Any, *companion_values: Any) -> FramePartition:
    return FramePartition(frame, companion_values)


def _replace_companion(partition_and_value: tuple[FramePartition, Any], index: int) -> FramePartition:
    partition, value = partition_and_value
    companion_values = list(partition.companion_values)
    companion_values[index] = value
    return partition._replace(companion_values=companion_values)


def _count_rows(partition: FramePartition) -> int:
    return len(partition.frame)


def _summarize_columns(partition: FramePartition, column_indices: list[int]) -> list[ColumnSummary]:
    return [ColumnSummary.from_series(partition.frame.iloc[:, index]) for index in column_indices]


def _report_partition(
    partition: FramePartition, domain: Domain, lenient_variables: Container[int], options: Options
) -> _PartitionReport:
    frame, text_cells = categorize_text_columns(partition.frame, domain)
    weights = validate_partition_weights(partition.companion_values[0], frame)
    rows = TrainingData.encode_rows(domain, frame, weights, lenient_variables)
    max_weight = np.nan if weights is None else rows.weights.max(initial=0)
    summary = summarize_rows(rows, options) if rows.weights.size else None
    return _PartitionReport(len(frame), max_weight, rows.case_counts is rows.weights, text_cells, summary)


def _encode_partition(
    partition: FramePartition, domain: Domain, lenient_variables: Container[int], has_integer_weights: bool
) -> TrainingData:
    frame, _ = categorize_text_columns(partition.frame, domain)
    rows = TrainingData.encode_rows(domain, frame, partition.companion_values[0], lenient_variables)
    return rows if has_integer_weights else rows._replace(case_counts=np.ones(rows.weights.size))
