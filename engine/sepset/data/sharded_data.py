"""Encoded rows that are in memory or in the partitions of a Dask frame, and the passes over them."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sepset.data.column_statistics import ColumnStatistics
from sepset.data.training_data import TrainingData
from sepset.errors import ImpossibleEvidence, TooCostly
from sepset.runtime.options import Options
from sepset.runtime.shards.base import Combiner, Shards, add_results
from sepset.runtime.shards.local import LocalShards
from sepset.utils.formatting import format_byte_size
from sepset.utils.typing import Flags, Floats, Indices

_OPERATIONS_PER_BLOCK = 4e6
"""The cost of one task of a pass. It amortizes the Python code of a task, and the block stays in the cache."""
_MIN_OPERATIONS_PER_RESULT_ENTRY = 20
"""Each block allocates a result, which one thread adds to the total."""
_MIN_BLOCK_ROWS = 1024
_OPERATIONS_PER_COPIED_BYTE = 0.2
_MIN_OPERATIONS_PER_SENT_BYTE = 20
"""Serializing and transferring a byte takes a few operations of the caller's time."""
_COLLECTED_COPY_COUNT = 3
"""Collected rows are in memory as messages, as partitions, and as their concatenation."""
_SUMMARY_OPERATIONS_PER_CELL = 0.3
_MOMENT_OPERATIONS_PER_VALUE = 4


class RowSummary(NamedTuple):
    """The totals of some encoded rows."""

    row_count: int
    byte_count: int
    total_weight: float
    total_case_count: float
    missing_weight: float
    """The sum over the rows of the weight times the number of missing values."""
    is_incomplete: Flags
    """(variable_count,): whether each variable is missing in at least one row."""
    is_hidden: Flags
    """(variable_count,): whether each variable is missing in every row."""

    @classmethod
    def from_rows(cls, rows: TrainingData) -> RowSummary:
        """Summarize at least one row."""
        is_incomplete = rows.compute_incomplete_mask()
        is_hidden = is_incomplete
        missing_weight = 0.0
        if is_incomplete.any():
            is_hidden = rows.compute_hidden_mask()
            missing_counts = np.add.reduce(rows.codes < 0, axis=0, dtype=np.int32)
            missing_weight = float(np.einsum("r,r", missing_counts, rows.weights))
        total_weight = float(rows.weights.sum())
        total_case_count = total_weight if rows.case_counts is rows.weights else float(rows.case_counts.sum())
        return cls(
            rows.weights.size,
            rows.count_bytes(),
            total_weight,
            total_case_count,
            missing_weight,
            is_incomplete,
            is_hidden,
        )

    def merge_summary(self, other: RowSummary) -> RowSummary:
        """Return the summary of both sets of rows."""
        return RowSummary(
            self.row_count + other.row_count,
            self.byte_count + other.byte_count,
            self.total_weight + other.total_weight,
            self.total_case_count + other.total_case_count,
            self.missing_weight + other.missing_weight,
            self.is_incomplete | other.is_incomplete,
            self.is_hidden & other.is_hidden,
        )

    @property
    def observed_weight(self) -> float:
        """The sum over the rows of the weight times the number of observed values."""
        return self.is_incomplete.size * self.total_weight - self.missing_weight


class ShardedData:
    """Encoded rows in one or more shards, each of which is a `TrainingData` with at least one row.

    The rows of an in-memory frame are one shard. Those of a Dask frame have a shard for each partition, which is read
    and encoded again in each pass until `persist` is called.

    Parameters
    ----------
    shards : Shards
        The shards.
    value_indices : ndarray of shape (variable_count,)
        The attribute of that name of every shard.
    options : Options
        The threads, the executor and the memory limit.
    shard_summaries : sequence of RowSummary, optional
        The summary of each shard, if it is known.
    grids : ndarray, optional
        If missing values have been imputed, the result of `measure_grids` for the observed ones.

    Attributes
    ----------
    shards, value_indices, options, grids
        The arguments.
    """

    def __init__(
        self,
        shards: Shards[TrainingData],
        value_indices: Indices,
        options: Options,
        shard_summaries: Sequence[RowSummary] | None = None,
        grids: Floats | None = None,
    ) -> None:
        self.shards = shards
        self.value_indices = value_indices
        self.options = options
        self.grids = grids
        self._shard_summaries = shard_summaries
        self._persisted_data: ShardedData | None = None
        self._is_persisted = False
        self._collected_rows: TrainingData | None = None

    @classmethod
    def from_rows(cls, data: TrainingData | ShardedData, options: Options) -> ShardedData:
        """Wrap in-memory rows as one shard.

        Parameters
        ----------
        data : TrainingData or ShardedData
            The rows. A `ShardedData` is returned unchanged.
        options : Options
            The threads, the executor and the memory limit.

        Returns
        -------
        ShardedData
            The rows.
        """
        if isinstance(data, ShardedData):
            return data
        return cls(LocalShards([data], 1), data.value_indices, options, grids=data.grids)

    @property
    def local_rows(self) -> TrainingData | None:
        """The rows, if they are one shard in this process."""
        if isinstance(self.shards, LocalShards) and len(self.shards) == 1:
            return self.shards.values[0]  # type: ignore[no-any-return]
        return None

    @property
    def shard_summaries(self) -> Sequence[RowSummary]:
        """The summary of each shard."""
        if self._shard_summaries is None:
            self._shard_summaries = self.shards.map(summarize_rows, self.options)
        return self._shard_summaries

    @cached_property
    def summary(self) -> RowSummary:
        """The totals of all rows: `row_count`, `total_weight`, `observed_weight`, `is_incomplete` and `is_hidden`."""
        summary, *other_summaries = self.shard_summaries
        for other_summary in other_summaries:
            summary = summary.merge_summary(other_summary)
        return summary

    def persist(self) -> ShardedData:
        """Store the encoded partitions on the workers, before many passes over them.

        Returns
        -------
        ShardedData
            The same rows.
        """
        if self.local_rows is not None or self._is_persisted:
            return self
        if self._persisted_data is None:
            shards = self.shards.persist()
            self._persisted_data = ShardedData(
                shards, self.value_indices, self.options, self._shard_summaries, self.grids
            )
            self._persisted_data._is_persisted = True
        return self._persisted_data

    def derive(
        self, function: Callable[..., TrainingData], *arguments: Any, value_indices: Indices | None = None
    ) -> ShardedData:
        """Transform the rows of each shard, as `Shards.derive` does.

        Parameters
        ----------
        function : callable
            A function of a `TrainingData` and `arguments`, which returns a `TrainingData` with at least one row.
        *arguments
            The other arguments of `function`.
        value_indices : ndarray, optional
            Those of the new rows, if `function` changes the variables.

        Returns
        -------
        ShardedData
            The new rows, whose summary takes a pass when it is first read.
        """
        value_indices = self.value_indices if value_indices is None else value_indices
        return ShardedData(self.shards.derive(function, *arguments), value_indices, self.options, grids=self.grids)

    def replace_grids(self, grids: Floats) -> ShardedData:
        """Attach the resolution of the observed values to rows whose missing values have been imputed.

        Parameters
        ----------
        grids : ndarray
            The result of `measure_grids`.

        Returns
        -------
        ShardedData
            The same rows.
        """
        data = copy.copy(self)
        data.grids = grids
        data._persisted_data = None
        return data

    def select_incomplete_shards(self) -> Shards[TrainingData]:
        """Select the shards that have a missing value, of which there must be one.

        Returns
        -------
        Shards
            Those shards.
        """
        is_incomplete = [summary.is_incomplete.any() for summary in self.shard_summaries]
        return self.shards.select_shards(np.flatnonzero(is_incomplete).tolist())

    def collect(self, reason: str, extra_bytes_per_cell: float = 0) -> TrainingData:
        """Transfer all rows to this process.

        Parameters
        ----------
        reason : str
            The subject of "... needs all rows in one process", for the error message.
        extra_bytes_per_cell : float, default 0
            The memory that the caller will allocate for each value of each variable.

        Returns
        -------
        TrainingData
            The rows.

        Raises
        ------
        TooCostly
            If the rows of a Dask frame would exceed `memory_limit`.
        """
        if self.local_rows is not None:
            return self.local_rows._replace(grids=self.grids)
        summary = self.summary
        extra_bytes = extra_bytes_per_cell * summary.row_count * self.value_indices.size
        required_bytes = _COLLECTED_COPY_COUNT * summary.byte_count + extra_bytes
        if required_bytes > self.options.memory_limit:
            raise TooCostly(
                f"{reason} needs all rows in one process. The {summary.row_count:,} rows of the Dask frame would take "
                f"{format_byte_size(required_bytes)}, but memory_limit is "
                f"{format_byte_size(self.options.memory_limit)}. Pass a sample of the rows, or raise memory_limit."
            )
        if self._collected_rows is None:
            self._collected_rows = TrainingData.concatenate(self.shards.map(_return_rows))
        return self._collected_rows._replace(grids=self.grids)

    def reduce[Result](
        self,
        function: Callable[..., Result],
        combine: Combiner[Result],
        *arguments: Any,
        operations_per_row: float,
        result_size: int = 0,
    ) -> Result:
        """Compute a statistic of each block of rows, and combine them in order.

        The blocks depend only on the rows. Those of an in-memory frame run on threads, or on the executor if their
        cost repays sending them.

        Parameters
        ----------
        function : callable
            A function of a `TrainingData` and `arguments`, which uses one thread.
        combine : callable
            An associative function of a left and a right result. It may modify and return the left one.
        *arguments
            The other arguments of `function`.
        operations_per_row : float
            The cost of `function`.
        result_size : int, default 0
            The number of entries in a result.

        Returns
        -------
        object
            The combined result.
        """
        row_pass = RowPass(function, combine, arguments, operations_per_row, result_size)
        result: Result = self.shards.reduce(run_row_pass, combine, row_pass, self.options)
        return result

    def sum(
        self, function: Callable[..., Any], *arguments: Any, operations_per_row: float, result_size: int = 0
    ) -> Any:
        """Add up a statistic of each block of rows.

        Parameters
        ----------
        function : callable
            A function of a `TrainingData` and `arguments`. It returns a number, a new array, or a tuple of those.
        *arguments, operations_per_row, result_size
            As for `reduce`.

        Returns
        -------
        object
            The sum.
        """
        return self.reduce(
            function, add_results, *arguments, operations_per_row=operations_per_row, result_size=result_size
        )

    def compute_column_statistics(self, group_indices: Indices) -> ColumnStatistics:
        """Compute the weighted moments of the observed values of each continuous variable.

        Parameters
        ----------
        group_indices : ndarray of shape (continuous_count,)
            The group of each continuous variable. The variables of a group are pooled.

        Returns
        -------
        ColumnStatistics
            The arrays `total_weights`, `means` and `sds`, of shape (continuous_count,).
        """
        return self.reduce(
            TrainingData.compute_column_statistics,
            ColumnStatistics.merge_statistics,
            group_indices,
            operations_per_row=_MOMENT_OPERATIONS_PER_VALUE * group_indices.size,
        )

    def sample_rows(self, quantiles: Floats, function: Callable[..., Any], items: np.ndarray) -> Any:
        """Draw rows in proportion to their weights. The draws do not depend on how the rows are divided into shards.

        Parameters
        ----------
        quantiles : ndarray of shape (draw_count,)
            Uniform random numbers in [0, 1), which are positions in the cumulative weight.
        function : callable
            `function(rows, row_indices, items)` returns an array whose first axis runs over the draws from one shard.
        items : ndarray of shape (draw_count, ...)
            An argument for each draw.

        Returns
        -------
        ndarray of shape (draw_count, ...)
            The results of `function`, in the order of `quantiles`.
        """
        shard_weights = np.array([summary.total_weight for summary in self.shard_summaries])
        shard_stops = shard_weights.cumsum()
        positions = quantiles * shard_stops[-1]
        shard_indices = shard_stops[:-1].searchsorted(positions, side="right")
        positions -= (shard_stops - shard_weights)[shard_indices]
        order = np.argsort(shard_indices, kind="stable")
        drawn_shards, first_draws = np.unique(shard_indices[order], return_index=True)
        requests = [(positions[draws], items[draws]) for draws in np.split(order, first_draws[1:])]
        results = self.shards.select_shards(drawn_shards.tolist()).zip_items(requests).map(_read_draws, function)
        return np.concatenate(results)[np.argsort(order)]

    def build_impossible_row_error(self, is_possible: Callable[[TrainingData], bool], cause: str) -> ImpossibleEvidence:
        """Build an error that names the first row of probability zero.

        Parameters
        ----------
        is_possible : callable
            A serializable function that returns whether every row of a `TrainingData` has nonzero probability.
        cause : str
            The words that complete "The row has probability zero under ...".

        Returns
        -------
        ImpossibleEvidence
            The error.
        """
        shards = self.shards
        if len(shards) > 1:
            shards = shards.select_shards([int(np.argmin(shards.map(is_possible)))])
        return shards.map(TrainingData.build_impossible_row_error, is_possible, cause)[0]


class RowPass(NamedTuple):
    """The arguments of `ShardedData.reduce`."""

    function: Callable[..., Any]
    combine: Combiner[Any]
    arguments: Sequence[Any]
    operations_per_row: float
    result_size: int


def run_row_pass(rows: TrainingData, row_pass: RowPass, options: Options) -> Any:
    """Reduce the blocks of in-memory rows, on threads or on the executor of `options`."""
    row_count = rows.weights.size
    block_operations = max(_OPERATIONS_PER_BLOCK, _MIN_OPERATIONS_PER_RESULT_ENTRY * row_pass.result_size)
    bytes_per_row = len(rows.codes) * rows.codes.itemsize + (len(rows.values) + 1) * rows.weights.itemsize
    operations_per_row = row_pass.operations_per_row + _OPERATIONS_PER_COPIED_BYTE * bytes_per_row
    rows_per_block = max(int(block_operations / operations_per_row), _MIN_BLOCK_ROWS)
    if row_count <= rows_per_block:
        return row_pass.function(rows, *row_pass.arguments)
    blocks = [slice(start, start + rows_per_block) for start in range(0, row_count, rows_per_block)]
    operations = row_count * row_pass.operations_per_row
    cluster = options.cluster
    is_worth_sending = operations >= _MIN_OPERATIONS_PER_SENT_BYTE * rows.count_bytes()
    if cluster is not None and is_worth_sending and cluster.should_distribute(operations):
        from sepset.runtime.shards.executor import ExecutorShards

        remote_blocks = ExecutorShards.from_values(list(map(rows.slice_rows, blocks)), cluster)
        return remote_blocks.reduce(row_pass.function, row_pass.combine, *row_pass.arguments)

    def process_block(block: slice) -> Any:
        return row_pass.function(rows.slice_rows(block), *row_pass.arguments)

    return LocalShards(blocks, options.threads).reduce(process_block, row_pass.combine)


def summarize_rows(rows: TrainingData, options: Options) -> RowSummary:
    """Summarize in-memory rows, of which there is at least one."""
    operations_per_row = 1 + _SUMMARY_OPERATIONS_PER_CELL * len(rows.codes)
    row_pass = RowPass(RowSummary.from_rows, RowSummary.merge_summary, (), operations_per_row, 0)
    summary: RowSummary = run_row_pass(rows, row_pass, options)
    return summary


def _return_rows(rows: TrainingData) -> TrainingData:
    return rows


def _read_draws(rows_and_request: tuple[TrainingData, tuple[Floats, Any]], function: Callable[..., Any]) -> Any:
    """Call `function` with the rows of one shard at some positions in its cumulative weight."""
    rows, (positions, items) = rows_and_request
    if rows.weights.min() == rows.weights.max():
        row_indices = np.minimum((positions / rows.weights[0]).astype(np.int64), rows.weights.size - 1)
    else:
        row_indices = rows.weights.cumsum()[:-1].searchsorted(positions, side="right")
    return function(rows, row_indices, items)
