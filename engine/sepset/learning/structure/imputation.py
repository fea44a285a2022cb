"""The completed rows of structural EM, and the selection of the method that resamples their missing values."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from sepset.data.domain import Domain
from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.learning.structure.constraints import ParentSet
from sepset.learning.structure.imputed_blocks import ImputedBlock, fill_missing_values, get_block_rows
from sepset.plugin import StructureData
from sepset.runtime.shards.local import LocalShards

if TYPE_CHECKING:
    from sepset.learning.structure.network_imputer import NetworkImputer

_TARGET_ROW_COUNT = 20_000  # smaller data sets are imputed several times
_MAX_IMPUTATION_COUNT = 8
_MIN_ROWS_PER_ENTRY = 2  # a sparser table would reproduce the values that were last imputed
_BLOCK_CELLS = 1 << 18  # a sweep over a block of rows in memory takes a few milliseconds
_MIN_DISCRETE_BLOCK_ROWS = 256
_MIN_MIXED_BLOCK_ROWS = 1 << 15  # a sweep over continuous values runs Python code for each variable


class ImputedRows:
    """Rows whose missing values are filled with samples, at first from the observed values of each column.

    A small data set is imputed several times, so that the search does not fit the noise of one imputation. The rows of
    a Dask frame are imputed on its workers. `has_default_conditionals` is the score's `assumes_default_conditionals`.
    """

    def __init__(self, domain: Domain, observed_data: StructureData, has_default_conditionals: bool) -> None:
        self._domain = domain
        self._observed_data = observed_data
        self._has_default_conditionals = has_default_conditionals
        self._rng = np.random.default_rng(observed_data.options.get("seed"))
        data = observed_data.sharded_data
        row_count = observed_data.row_count
        imputation_count = min(math.ceil(_TARGET_ROW_COUNT / row_count), _MAX_IMPUTATION_COUNT)
        if data.local_rows is None and imputation_count == 1:
            shards = data.shards.persist()
            row_counts = [summary.row_count for summary in data.shard_summaries]
        else:
            rows = data.collect("Imputing few rows several times")
            if imputation_count > 1:
                rows = rows.select_rows(np.tile(np.arange(row_count), imputation_count))
                rows = rows._replace(
                    weights=rows.weights / imputation_count, case_counts=rows.case_counts / imputation_count
                )
            local_shards = LocalShards(self._split_rows(rows), data.options.threads)
            shards = local_shards.derive(lambda block: rows.slice_rows(block))
            row_counts = [block.stop - block.start for block in local_shards.values]
        incomplete_variables = np.flatnonzero(data.summary.is_incomplete)
        self._blocks = fill_missing_values(shards, row_counts, incomplete_variables, self._rng)

    def create_view(self) -> StructureData:
        """Return the current rows, with an empty cache."""
        observed_data = self._observed_data
        options = observed_data.options
        data: TrainingData | ShardedData
        if isinstance(self._blocks, LocalShards):
            data = TrainingData.concatenate([block.rows for block in self._blocks.values])
        else:
            data = ShardedData(self._blocks.derive(get_block_rows), observed_data.sharded_data.value_indices, options)
        return StructureData(self._domain, data, options, observed_data, observed_data.thread_pool)

    def resample_missing_values(self, parent_sets: list[ParentSet]) -> None:
        """Draw the missing values given the other values, under the graph with these parents."""
        if all(self._fits_default_conditional(child, parents) for child, parents in enumerate(parent_sets)):
            self._blocks = self._network_imputer.resample_blocks(self._blocks, parent_sets)
            return
        from sepset.learning.structure.matching_imputer import MatchingImputer

        rows = self.create_view().training_data
        is_missing = np.hstack(self._blocks.map(lambda block: block.is_missing))
        MatchingImputer(rows, is_missing, self._observed_data, self._rng).resample_missing_values(parent_sets)
        blocks = [
            ImputedBlock(rows.slice_rows(block), is_missing[:, block].copy(), block.start)
            for block in self._split_rows(rows)
        ]
        self._blocks = LocalShards(blocks, self._observed_data.options.threads)

    @cached_property
    def _network_imputer(self) -> NetworkImputer:
        from sepset.learning.structure.network_imputer import NetworkImputer

        return NetworkImputer(self._domain, self._observed_data.sharded_data, self._rng)

    def _split_rows(self, rows: TrainingData) -> list[slice]:
        """Return the blocks of in-memory rows, each of which is a task of a sweep."""
        row_count = rows.weights.size
        min_block_size = _MIN_MIXED_BLOCK_ROWS if self._domain.has_continuous else _MIN_DISCRETE_BLOCK_ROWS
        block_size = max(_BLOCK_CELLS // len(self._domain), min_block_size)
        return [slice(start, min(start + block_size, row_count)) for start in range(0, row_count, block_size)]

    def _fits_default_conditional(self, child: int, parents: ParentSet) -> bool:
        """Return whether a table or a linear Gaussian is a suitable model of this family for the score.

        A table suits any score if there are enough rows to estimate it.
        """
        parent_sizes = [len(self._domain.labels[parent]) for parent in parents]
        state_count = len(self._domain.labels[child])
        if state_count and not all(parent_sizes):
            return False
        if self._has_default_conditionals:
            return True
        entry_count = state_count * math.prod(parent_sizes)
        return 0 < entry_count <= self._observed_data.total_weight / _MIN_ROWS_PER_ENTRY
