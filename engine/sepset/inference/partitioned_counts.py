"""The expected counts of a Dask frame, which are computed for each partition and added on the workers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sepset.data.partitioned_frames import (
    FramePartition,
    PartitionedFrame,
    TextCells,
    categorize_text_columns,
    merge_text_cells,
    raise_invalid_weights,
    require_no_label_read_as_missing,
    validate_partition_weights,
)
from sepset.inference.answers import build_combined_answer, unpack_answer
from sepset.models.base import Model
from sepset.queries import RowCounts
from sepset.results import Counts, Info
from sepset.runtime.options import Options
from sepset.utils.typing import Floats

type CountsSolver = Callable[[RowCounts], tuple[Counts, Info]]


class _CountTotals(NamedTuple):
    """The results for some rows of nonzero total length."""

    counts: Floats
    log_partition: float
    total_weight: float
    info: Info

    def merge_totals(self, other: _CountTotals) -> _CountTotals:
        infos = (self.info, other.info)
        # The partitions may share a seed. The sum of their standard errors is a bound for any correlation.
        errors = [info.stderr for info in infos if not info.exact]
        stderr = sum(errors) if errors and all(error is not None for error in errors) else None
        counts, info = unpack_answer(build_combined_answer(self.counts + other.counts, infos, stderr), self.info)
        log_partition = self.log_partition + other.log_partition
        return _CountTotals(counts, log_partition, self.total_weight + other.total_weight, info)


class _PartitionResult(NamedTuple):
    """The totals of some partitions, and what the validation of the whole frame needs."""

    row_count: int
    has_valid_weights: bool
    text_cells: TextCells
    totals: _CountTotals | None

    def merge_result(self, other: _PartitionResult) -> _PartitionResult:
        totals = self.totals or other.totals
        if self.totals is not None and other.totals is not None:
            totals = self.totals.merge_totals(other.totals)
        return _PartitionResult(
            self.row_count + other.row_count,
            self.has_valid_weights and other.has_valid_weights,
            merge_text_cells(self.text_cells, other.text_cells),
            totals,
        )


def count_partitions(
    model: Model, solve_query: CountsSolver, frame: Any, weights: Any, options: Options
) -> tuple[Counts, float]:
    """Return the expected counts of a Dask frame, and the total weight of its rows. `solve_query` is serialized."""
    partitioned_frame = PartitionedFrame(frame, options, weights, domain=model.domain)
    result = partitioned_frame.partitions.reduce(
        _count_partition, _PartitionResult.merge_result, model.domain, solve_query
    )
    require_no_label_read_as_missing(model.domain, result.text_cells)
    if not result.has_valid_weights:
        raise_invalid_weights(result.row_count)
    if result.totals is None:
        return solve_query(RowCounts(frame._meta))[0], 0.0
    counts, log_partition, total_weight, info = result.totals
    return Counts(model, counts, log_partition, info), total_weight


def _count_partition(partition: FramePartition, domain: Any, solve_query: CountsSolver) -> _PartitionResult:
    frame, text_cells = categorize_text_columns(partition.frame, domain)
    weights = validate_partition_weights(partition.companion_values[0], frame)
    totals = None
    if weights is not None and len(frame):
        counts, info = solve_query(RowCounts(frame, weights))
        totals = _CountTotals(counts.flat, counts.log_partition, float(weights.sum()), info)
    return _PartitionResult(len(frame), weights is not None, text_cells, totals)
