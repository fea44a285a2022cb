"""The E-step for discrete variables: the log weight of fixed rows under changing tables, and the expected counts."""

import math
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from sepset.approximate.factor_graph import to_array_form
from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.errors import InvalidArgument, TooCostly
from sepset.inference.devices import CPU
from sepset.learning.expectation.backend_engines import BackendEngine
from sepset.learning.expectation.counting import (
    build_graph_from_form,
    compute_incident_factor_mask,
    compute_log_score,
    count_block_entries,
    count_entries,
    select_factors,
)
from sepset.learning.expectation.distinct_rows import (
    DistinctRows,
    RowKeyLayout,
    RowSetUnion,
    find_incomplete_rows,
    merge_row_sets,
)
from sepset.learning.expectation.plan_selection import build_pass_cost_error, select_engine
from sepset.learning.expectation.sharded_plans import MAX_OPERATIONS_PER_PASS
from sepset.models.array_form import ArrayForm
from sepset.plugin import ExpectationEngine, FitSettings
from sepset.runtime.shards.base import Shards
from sepset.runtime.shards.local import LocalShards
from sepset.utils.formatting import format_byte_size
from sepset.utils.typing import Flags, Floats
from sepset_kernels.approximate.factor_graph import GraphArrays

_OPERATIONS_PER_ENTRY = 5.0
_KEY_OPERATIONS_PER_CELL = 1
_HASH_OPERATIONS_PER_ROW = 20
MAX_COLLECTED_CELLS = 1 << 20
"""Up to this size, the distinct incomplete rows of a Dask frame are planned in the caller, as one set."""
_BYTES_PER_COLLECTED_CELL = 10
"""It covers the keys, the weights, and the copies that merging makes."""


class _FactorSplit(NamedTuple):
    """The factors whose variables are observed in every row, and the others."""

    complete_graph: GraphArrays
    incomplete_graph: GraphArrays
    key_layout: RowKeyLayout | None
    """The keys that distinguish rows for the incomplete factors, or None if duplicates are unlikely."""


class DiscreteEStep:
    """An expectation engine that counts the complete rows and the fully observed factors once, and delegates the rest.

    The distinct incomplete rows go to the backend that `settings` names, or else get the cheapest exact plan. If a
    Dask frame has many, each partition has a plan of its own on its worker.

    Parameters
    ----------
    form : ArrayForm
        The factors. Each multiplier must be 1.
    data : ShardedData
        The rows.
    settings : FitSettings
        The settings that the learner received.
    is_leaf : ndarray of bool, of shape (variable_count,), optional
        The variables without children whose missing values the engine may omit from the counts.
    max_operations : float, optional
        The highest acceptable cost of one call, if no backend is named. By default, it is 1e12 for each partition.

    Attributes
    ----------
    operations : float
        The estimated cost of one call.

    Raises
    ------
    TooCostly
        If one call would exceed `max_operations` or the memory limit.
    """

    def __init__(
        self,
        form: ArrayForm,
        data: ShardedData,
        settings: FitSettings,
        is_leaf: Flags | None = None,
        max_operations: float | None = None,
    ) -> None:
        graph = build_graph_from_form(form)
        self.operations = _OPERATIONS_PER_ENTRY * graph.log_tables.size
        self._engines: Shards[ExpectationEngine] | None = None
        self._backend_engine: BackendEngine | None = None
        is_incomplete = data.summary.is_incomplete
        if not is_incomplete.any():
            self._observed_counts = count_entries(graph, data)
            return
        is_incomplete_factor = compute_incident_factor_mask(graph, is_incomplete)
        split = _split_factors(graph, is_incomplete_factor, data)
        self._observed_counts, rows = _count_and_deduplicate(split, data, settings)
        plan_arguments = (
            split.incomplete_graph,
            np.zeros(is_incomplete.size, np.bool_) if is_leaf is None else is_leaf,
            settings.options,
            MAX_OPERATIONS_PER_PASS if max_operations is None else max_operations,
        )
        if rows is None:
            row_sets = data.select_incomplete_shards().derive(_find_shard_rows, split.key_layout)
            self._engines = row_sets.prepare(select_engine, *plan_arguments, row_sets.storage_fraction)
        elif settings.backend is None:
            self._engines = LocalShards([select_engine(rows, *plan_arguments)], 1)
        else:
            children = form.children[is_incomplete_factor]
            incomplete_form = to_array_form(split.incomplete_graph)._replace(children=children)
            self._backend_engine = BackendEngine(incomplete_form, rows.codes, rows.weights, settings)
            self._engines = LocalShards([self._backend_engine], 1)
        plan_operations = self._engines.sum(attrgetter("operations"))
        if rows is None and max_operations is not None and plan_operations > max_operations:
            raise build_pass_cost_error(plan_operations, max_operations)
        self.operations += plan_operations

    @property
    def exact(self) -> bool:
        """Whether the results are exact."""
        return self._backend_engine is None or self._backend_engine.exact

    def compute_counts(self, log_tables: Floats) -> tuple[float, Floats]:
        """Sum out the missing values of every row.

        Parameters
        ----------
        log_tables : ndarray of shape (entry_count,)
            The values that replace the log tables of the form.

        Returns
        -------
        log_partition : float
            The weighted sum of log Z with each row as evidence.
        counts : ndarray of shape (entry_count,)
            The weighted expected counts.
        """
        log_tables = np.ascontiguousarray(log_tables, np.float64)
        if log_tables.shape != self._observed_counts.shape:
            raise InvalidArgument(
                f"log_tables must have shape {self._observed_counts.shape}, but has {log_tables.shape}."
            )
        observed_score = compute_log_score(self._observed_counts, log_tables)
        if self._engines is None:
            return observed_score, self._observed_counts.copy()
        log_partition, counts = self._engines.sum(_compute_engine_counts, log_tables)
        return observed_score + float(log_partition), self._observed_counts + counts


def _split_factors(graph: GraphArrays, is_incomplete_factor: Flags, data: ShardedData) -> _FactorSplit:
    incomplete_graph = select_factors(graph, np.flatnonzero(is_incomplete_factor))
    complete_graph = select_factors(graph, np.flatnonzero(~is_incomplete_factor))
    is_relevant = data.summary.is_incomplete | (np.diff(incomplete_graph.incidence_starts) > 0)
    key_layout = None
    if np.count_nonzero(is_relevant) <= data.summary.row_count:
        key_layout = RowKeyLayout.from_sizes(graph.sizes, is_relevant)
    return _FactorSplit(complete_graph, incomplete_graph, key_layout)


def _count_and_deduplicate(
    split: _FactorSplit, data: ShardedData, settings: FitSettings
) -> tuple[Floats, DistinctRows | None]:
    """Return the counts that need no inference, and the distinct incomplete rows unless they stay on the workers."""
    options = settings.options
    # A backend's engine may keep state between calls, such as its random stream, and the device is the caller's.
    needs_local_rows = settings.backend is not None or options.device != CPU
    max_cell_count = options.memory_limit / _BYTES_PER_COLLECTED_CELL
    if data.local_rows is not None:
        max_cell_count = math.inf
    elif not needs_local_rows:
        max_cell_count = min(max_cell_count, MAX_COLLECTED_CELLS)
    factor_count = split.complete_graph.factors.size + split.incomplete_graph.factors.size
    counts, union = data.reduce(
        _process_block,
        _merge_block_results,
        split,
        max_cell_count,
        operations_per_row=factor_count + _KEY_OPERATIONS_PER_CELL * data.value_indices.size + _HASH_OPERATIONS_PER_ROW,
        result_size=split.complete_graph.log_tables.size,
    )
    if union.parts is None and needs_local_rows:
        name = "backend" if settings.backend is not None else "device"
        raise TooCostly(
            f"{name}= needs the distinct rows that have missing values in one process, but those of the Dask frame "
            f"exceed memory_limit, which is {format_byte_size(options.memory_limit)}. Omit {name}, or pass a sample "
            "of the rows."
        )
    return counts, None if union.parts is None else merge_row_sets(union.parts)


def _process_block(rows: TrainingData, split: _FactorSplit, max_cell_count: float) -> tuple[Floats, RowSetUnion]:
    counts = count_block_entries(split.complete_graph, rows.codes, rows.weights)
    complete_indices = np.flatnonzero(rows.codes.min(axis=0) >= 0)
    if complete_indices.size:
        complete_codes = rows.codes.take(complete_indices, axis=1)
        counts += count_block_entries(split.incomplete_graph, complete_codes, rows.weights[complete_indices])
    incomplete_rows = find_incomplete_rows(rows.codes, rows.weights, split.key_layout)
    return counts, RowSetUnion([incomplete_rows], max_cell_count).enforce_limit()


def _merge_block_results(
    left: tuple[Floats, RowSetUnion], right: tuple[Floats, RowSetUnion]
) -> tuple[Floats, RowSetUnion]:
    return left[0] + right[0], left[1].extend_union(right[1])


def _find_shard_rows(rows: TrainingData, key_layout: RowKeyLayout | None) -> DistinctRows:
    distinct_rows = find_incomplete_rows(rows.codes, rows.weights, key_layout)
    return distinct_rows._replace(keys=np.empty((0, 0), np.int64))


def _compute_engine_counts(engine: ExpectationEngine, log_tables: Floats) -> tuple[float, Floats]:
    return engine.compute_counts(log_tables)
