"""The moments that Gaussian scores have requested, each group of which is fetched from the shards in one pass."""

import math
from typing import NamedTuple

import numpy as np

from sepset.toolkit import Shards
from sepset_kernels.jit import Floats, Indices
from sepset_kernels.learning.group_moments import REQUEST_DTYPE
from sepset_kernels.learning.regression_scores import BLOCK_DTYPE
from sepset_kernels.learning.variance_shrinkage import MIN_TIED_FRACTION
from sepset_plugins.scores.standardized_rows import MomentRequests, StandardizedRows, merge_moments
from sepset_plugins.scores.table_rows import NO_TABLE_ROWS, find_table_rows

_MAX_SHARED_TERMS = 32
_MAX_SHARED_PRODUCTS = 1 << 16
"""Within both limits, a block has the products of all pairs of terms, and so serves every family."""
_MAX_CACHED_SUMS = 1 << 24
_MAX_DENSE_GROUPS = 1 << 14  # of more assignments, only those that occur are stored


class _BlockKey(NamedTuple):
    """The definition of a block of sums."""

    discrete_parents: tuple[int, ...]
    left_terms: tuple[int, ...]
    """Those of a family, or none for all terms."""
    has_all_right_terms: bool


class _Request(NamedTuple):
    """A block whose sums are to be computed."""

    key: _BlockKey
    table_rows: Indices
    group_count: int
    left_count: int
    right_count: int
    voted_count: int

    @property
    def case_offset(self) -> int:
        """The position of the number of cases among a group's sums. The counts of the voted terms follow it."""
        return (self.left_count + 1) * self.right_count

    @property
    def sum_count(self) -> int:
        """The number of sums of all groups."""
        return self.group_count * (self.case_offset + 1 + self.voted_count)


class MomentCache:
    """The `blocks` and the `sums` of a `RegressionScore`. Block 0 has no discrete parents, and is never evicted."""

    def __init__(self, shards: Shards[StandardizedRows], sizes: Indices, term_count: int) -> None:
        self._shards = shards
        self._sizes = sizes
        self._size_list: list[int] = sizes.tolist()
        self._term_count = term_count
        self._pending_requests: list[_Request] = []
        self.pending_sum_count = 0
        self._block_indices: dict[_BlockKey, int] = {}
        self.blocks = np.array([(0, 1, 1, True, True)], BLOCK_DTYPE)
        gram_matrix = shards.sum(StandardizedRows.compute_gram_matrix)
        [tie_counts] = self._compute_sums(
            [_Request(_BlockKey((), (), True), NO_TABLE_ROWS, 1, term_count, 0, term_count)]
        )
        self.sums = np.concatenate([gram_matrix, gram_matrix.diagonal(), tie_counts], None)
        self._gram_sum_count = self.sums.size
        self._sum_count = self.sums.size

    def count_assignments(self, discrete_parents: tuple[int, ...]) -> int:
        """Return the number of assignments of some discrete variables."""
        return math.prod([self._size_list[parent] for parent in discrete_parents])

    def request_block(self, discrete_parents: tuple[int, ...], terms: tuple[int, ...], needs_all_terms: bool) -> int:
        """Return the index of a block with the products of a family's `terms` with each other, or with all terms.

        A new block exists after the next call of `fetch_blocks`.
        """
        if not discrete_parents:
            return 0
        term_count = self._term_count
        group_count = self.count_assignments(discrete_parents)
        is_shared = term_count <= _MAX_SHARED_TERMS and group_count * term_count**2 <= _MAX_SHARED_PRODUCTS
        key = _BlockKey(discrete_parents, () if is_shared else terms, is_shared or needs_all_terms)
        if key not in self._block_indices:
            table_rows = NO_TABLE_ROWS
            if group_count > _MAX_DENSE_GROUPS:
                table_rows = find_table_rows(self._shards, np.array(discrete_parents), self._sizes)
                group_count = table_rows.size
            left_count = len(key.left_terms) or term_count
            right_count = term_count if key.has_all_right_terms else left_count
            request = _Request(key, table_rows, group_count, left_count, right_count, term_count if is_shared else 1)
            self._block_indices[key] = self.blocks.size + len(self._pending_requests)
            self._pending_requests.append(request)
            self.pending_sum_count += request.sum_count
        return self._block_indices[key]

    def fetch_blocks(self) -> None:
        """Compute the requested blocks."""
        if not self._pending_requests:
            return
        required_size = self._sum_count + self.pending_sum_count
        if required_size > self.sums.size:
            previous_sums = self.sums[: self._sum_count]
            self.sums = np.empty(2 * required_size - self._gram_sum_count)
            self.sums[: self._sum_count] = previous_sums
        new_blocks = []
        for request, sums in zip(self._pending_requests, self._compute_sums(self._pending_requests), strict=True):
            key = request.key
            assignment_count = self.count_assignments(key.discrete_parents)
            new_blocks.append(
                (self._sum_count, request.group_count, assignment_count, not key.left_terms, key.has_all_right_terms)
            )
            self.sums[self._sum_count : self._sum_count + sums.size] = sums
            self._sum_count += sums.size
        self.blocks = np.concatenate([self.blocks, np.array(new_blocks, BLOCK_DTYPE)])
        self._pending_requests = []
        self.pending_sum_count = 0

    def evict_blocks(self) -> None:
        """If the cache is too large, remove all blocks but the first. No block may be pending."""
        if self._sum_count - self._gram_sum_count > _MAX_CACHED_SUMS:
            self._block_indices.clear()
            self.blocks = self.blocks[:1]
            self._sum_count = self._gram_sum_count

    def _compute_sums(self, requests: list[_Request]) -> list[Floats]:
        """Return the sums of each request, with the numbers of tied cases in the place of the candidates' counts.

        The first pass elects the candidates. A second one counts their cases, if the votes leave a tie undecided.
        """
        encoded_requests = _encode_requests(requests, self._term_count)
        records = encoded_requests.records
        vote_counts = records["group_count"] * records["voted_count"]
        request_indices = np.arange(records.size).repeat(vote_counts)
        vote_offsets = np.arange(request_indices.size) - records["vote_start"][request_indices]
        groups, positions = np.divmod(vote_offsets, records["voted_count"][request_indices])
        case_offsets = (records["left_count"] + 1) * records["right_count"]
        group_sum_counts = case_offsets + 1 + records["voted_count"]
        case_indices = (records["sum_start"] + case_offsets)[request_indices] + groups * group_sum_counts[
            request_indices
        ]
        tie_indices = case_indices + 1 + positions

        sums, votes = self._shards.reduce(StandardizedRows.sum_moments, merge_moments, encoded_requests)
        case_counts = sums[case_indices]
        majority_counts = votes[:, 1].copy()  # a lower bound, which is exact if all cases are equal
        is_undecided = (majority_counts >= (2 * MIN_TIED_FRACTION - 1) * case_counts) & (majority_counts < case_counts)
        if is_undecided.any():
            undecided_records = records[np.unique(request_indices[is_undecided])]
            recount = encoded_requests._replace(
                records=undecided_records, candidates=votes[:, 0].copy(), is_recount=True
            )
            recounted_sums, _ = self._shards.reduce(StandardizedRows.sum_moments, merge_moments, recount)
            majority_counts[is_undecided] = recounted_sums[tie_indices[is_undecided]]
        sums[tie_indices] = np.where(majority_counts >= MIN_TIED_FRACTION * case_counts, majority_counts, 0)
        return np.split(sums, records["sum_start"][1:])


def _encode_requests(requests: list[_Request], term_count: int) -> MomentRequests:
    """Convert `requests` to the arrays of the kernel, with their sums and their votes in order."""
    indices = list(range(term_count))
    records = []
    sum_count = 0
    vote_count = 0
    for request in requests:
        key = request.key
        left_start = len(indices) + len(key.discrete_parents) if key.left_terms else 0
        fields = request._asdict() | {
            "variable_start": len(indices),
            "variable_count": len(key.discrete_parents),
            "left_start": left_start,
            "right_start": 0 if key.has_all_right_terms else left_start,
            "sum_start": sum_count,
            "vote_start": vote_count,
        }
        indices += [*key.discrete_parents, *key.left_terms]
        fields["table_row_start"] = len(indices) if request.table_rows.size else -1
        indices += request.table_rows.tolist()
        records.append(tuple([fields[name] for name in REQUEST_DTYPE.names or ()]))
        sum_count += request.sum_count
        vote_count += request.group_count * request.voted_count
    return MomentRequests(
        np.array(records, REQUEST_DTYPE), np.array(indices, np.int64), np.zeros(vote_count), sum_count
    )
