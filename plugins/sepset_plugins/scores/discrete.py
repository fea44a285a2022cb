"""Structure scores of a discrete variable with discrete parents, as functions of counts that shards add up."""

from itertools import accumulate

import numpy as np

from sepset.plugin import StructureData
from sepset_kernels.jit import Flags, Floats, Indices
from sepset_kernels.learning.family_counts import FamilyBatch
from sepset_kernels.learning.family_scores import DiscreteScore, score_families
from sepset_plugins.scores.one_hot_rows import OneHotLayout, OneHotRows
from sepset_plugins.scores.table_rows import NO_TABLE_ROWS, find_table_rows
from sepset_plugins.scores.task_sizes import limit_task_count

_MAX_BATCH_SUMS = 1 << 21  # bounds the memory of one pass over the rows
_MIN_ROWS_PER_ENTRY = 8  # of a larger table, most rows may be empty, so only those that occur are stored
_MAX_SMALL_TABLE_ENTRIES = 1 << 10
_OPERATIONS_PER_SUM = 24  # mostly a logarithm


class DiscreteFamilyScorer:
    """The log-likelihood minus a `penalty` per parameter; or with a `sample_size`, the BDeu marginal likelihood."""

    def __init__(self, data: StructureData, sizes: Indices, penalty: float, sample_size: float) -> None:
        self._sizes = sizes
        self._thread_pool = data.thread_pool
        layout = OneHotLayout.from_sizes(sizes)
        self._column_count = layout.column_count
        self._score = DiscreteScore(sizes, layout.column_starts, float(penalty), float(sample_size))
        self._shards = data.prepare_shards(OneHotRows, layout)
        max_dense_entries = max(data.row_count // _MIN_ROWS_PER_ENTRY, _MAX_SMALL_TABLE_ENTRIES)
        self._max_batch_entries = _MAX_BATCH_SUMS // layout.column_count
        self._max_dense_entries = min(max_dense_entries, self._max_batch_entries)

    def score_neighbors(
        self, children: Indices, is_parent: Flags, table_row_counts: Indices, scores_additions: bool
    ) -> Floats:
        """Return the scores of valid families with each variable added or removed, as `FamilyScorers` specifies.

        `table_row_counts` are the numbers of assignments of their parents.
        """
        scores = np.empty(is_parent.shape)
        entry_counts: list[int] = (table_row_counts * self._sizes.take(children)).tolist()
        max_entry_count = max(entry_counts)
        entry_starts = [0, *accumulate(entry_counts)]
        if max_entry_count <= self._max_dense_entries and entry_starts[-1] <= self._max_batch_entries:
            batch = FamilyBatch(children, is_parent, np.array(entry_starts, np.int64), NO_TABLE_ROWS)
            self._score_batch(batch, True, scores_additions, max_entry_count, scores)
        elif children.size == 1:
            self._score_sparse_table(children, is_parent, max_entry_count, scores_additions, scores)
        else:
            # Separate the sparse tables from the others, or else halve the batch.
            is_in_first_part = np.array(entry_counts) <= self._max_dense_entries
            if is_in_first_part.all() or not is_in_first_part.any():
                is_in_first_part = np.arange(children.size) < children.size // 2
            for indices in (is_in_first_part, ~is_in_first_part):
                scores[indices] = self.score_neighbors(
                    children[indices], is_parent[indices], table_row_counts[indices], scores_additions
                )
        return scores

    def _score_sparse_table(
        self, children: Indices, is_parent: Flags, entry_count: int, scores_additions: bool, scores: Floats
    ) -> None:
        """Score one family from the rows of its table that occur, in as many passes as bound the memory."""
        state_count = int(self._sizes[children[0]])
        table_rows = find_table_rows(self._shards, np.flatnonzero(is_parent), self._sizes)

        def build_batch(stored_rows: Indices) -> FamilyBatch:
            return FamilyBatch(children, is_parent, np.array([0, stored_rows.size * state_count]), stored_rows)

        self._score_batch(build_batch(table_rows), True, False, entry_count, scores)
        rows_per_batch = max(self._max_batch_entries // state_count, 1)
        for start in range(0, table_rows.size if scores_additions else 0, rows_per_batch):
            self._score_batch(build_batch(table_rows[start : start + rows_per_batch]), False, True, state_count, scores)

    def _score_batch(
        self, batch: FamilyBatch, scores_removals: bool, scores_additions: bool, scratch_size: int, scores: Floats
    ) -> None:
        """Count `batch` in one pass over the rows, and run `score_families`."""
        sums = self._shards.sum(OneHotRows.sum_entries, batch, self._column_count if scores_additions else 1)
        task_count = limit_task_count(batch.children.size, _OPERATIONS_PER_SUM * sums.size)
        # The padding keeps the threads' scratch spaces in separate cache lines.
        scratch = np.zeros((min(self._thread_pool.thread_count, task_count), scratch_size + 16))
        self._thread_pool.run_kernel(
            score_families,
            self._score,
            batch,
            sums if sums.flags.writeable else sums.copy(),
            scores_removals,
            scores_additions,
            scratch,
            scores,
            task_count=task_count,
        )
