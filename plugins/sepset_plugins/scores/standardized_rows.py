"""The moments of the continuous variables in one shard of the rows, and their combination over shards."""

from functools import reduce
from operator import iadd
from typing import NamedTuple

import numpy as np

from sepset.plugin import TrainingData
from sepset.toolkit import ThreadPool, limit_blas_threads
from sepset_kernels.jit import Floats, Indices, Records
from sepset_kernels.learning.group_moments import TermRows, merge_votes, sum_group_moments
from sepset_plugins.scores.task_sizes import MAX_BATCH_OPERATIONS, count_row_ranges, limit_task_count

_BLOCK_VALUES = 1 << 17  # a block of rows stays in the cache while it is transposed
_MIN_BLOCK_ROWS_PER_TERM = 4  # each block has its own Gram matrix
_MIN_RANGE_ROWS_PER_GROUP = 16  # each range of rows clears and adds its own sums
_OPERATIONS_PER_VOTE = 4


class MomentRequests(NamedTuple):
    """The arguments of `sum_group_moments` that do not depend on the rows."""

    records: Records
    indices: Indices
    candidates: Floats
    sum_count: int
    is_recount: bool = False


class StandardizedRows:
    """Complete rows, whose terms are the standardized continuous variables and a constant."""

    def __init__(self, rows: TrainingData, thread_pool: ThreadPool, sizes: Indices, means: Floats, sds: Floats) -> None:
        self.codes = rows.codes
        self._thread_pool = thread_pool
        terms = np.empty((rows.weights.size, means.size + 1))
        self.retained_bytes = terms.nbytes
        self._rows = TermRows(
            sizes=sizes,
            codes=np.require(rows.codes, requirements=("C", "W")),
            terms=terms,
            weights=np.require(rows.weights, requirements=("C", "W")),
            case_counts=np.require(rows.case_counts, requirements=("C", "W")),
        )
        block_size = max(_BLOCK_VALUES // terms.shape[1], _MIN_BLOCK_ROWS_PER_TERM * terms.shape[1])
        self._blocks = [slice(start, start + block_size) for start in range(0, len(terms), block_size)]

        def standardize_block(block: slice) -> None:
            deviations = rows.values[:, block] - means[:, None]
            deviations /= sds[:, None]
            terms[block, :-1] = deviations.T
            terms[block, -1] = 1

        list(thread_pool.map(standardize_block, self._blocks))

    def compute_gram_matrix(self) -> Floats:
        """Return the (term_count, term_count) weighted sums of products over all rows."""

        def multiply_block(block: slice) -> Floats:
            scaled_terms = self._rows.terms[block] * np.sqrt(self._rows.weights[block, None])
            return scaled_terms.T @ scaled_terms

        if len(self._blocks) == 1:
            return multiply_block(self._blocks[0])
        with limit_blas_threads():
            return reduce(iadd, self._thread_pool.map(multiply_block, self._blocks))

    def sum_moments(self, requests: MomentRequests) -> tuple[Floats, Floats]:
        """Return the sums and the votes of `sum_group_moments`."""
        records = requests.records
        row_count = self._rows.weights.size
        row_operations = (
            records["left_count"] * (records["right_count"] + 2) + _OPERATIONS_PER_VOTE * records["voted_count"]
        )
        call_indices = (row_count * row_operations.cumsum() / MAX_BATCH_OPERATIONS).astype(np.int64)
        calls = np.split(np.arange(records.size), np.flatnonzero(np.diff(call_indices)) + 1)
        min_range_rows = _MIN_RANGE_ROWS_PER_GROUP * int(records["group_count"].mean())
        range_count = count_row_ranges(row_count, records.size // len(calls), min_range_rows)
        # The tasks clear their own parts, but a recount has no tasks for some requests.
        allocate = np.zeros if requests.is_recount else np.empty
        sums = allocate((range_count, requests.sum_count))
        votes = allocate((range_count, requests.candidates.size, 2))
        for call in calls:
            task_count = limit_task_count(call.size * range_count, row_count * row_operations[call].sum())
            self._thread_pool.run_kernel(
                sum_group_moments,
                self._rows,
                records[call],
                requests.indices,
                requests.candidates,
                sums,
                votes,
                task_count=task_count,
            )
        return sums[0], votes[0]


def merge_moments(left: tuple[Floats, Floats], right: tuple[Floats, Floats]) -> tuple[Floats, Floats]:
    """Combine two results of `StandardizedRows.sum_moments`, by overwriting `left`."""
    sums, votes = left
    sums += right[0]
    merge_votes(votes, right[1])
    return sums, votes
