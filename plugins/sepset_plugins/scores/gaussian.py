"""Structure scores of a Gaussian variable, which has one regression for each assignment of its discrete parents.

The terms are the standardized continuous variables, followed by a constant. A block has the sums of their products for
each assignment of some discrete variables.
"""

import numpy as np

from sepset.plugin import StructureData
from sepset.toolkit import compute_resolution_sds, is_constant, measure_grids
from sepset_kernels.jit import Flags, Floats, Indices
from sepset_kernels.learning.regression_scores import NO_BLOCK, RegressionScore, RegressionWorkspace, score_regressions
from sepset_kernels.learning.variance_shrinkage import CELL_DTYPE, MIN_RELATIVE_VARIANCE
from sepset_plugins.scores.moment_cache import MomentCache
from sepset_plugins.scores.standardized_rows import StandardizedRows
from sepset_plugins.scores.task_sizes import limit_task_count

_MAX_REGRESSIONS = 1 << 14  # a search does not add a discrete parent beyond this number of assignments
_MAX_BATCH_SUMS = 1 << 20  # bounds the memory of one pass over the rows
_OPERATIONS_PER_CELL = 60  # mostly the shrinkage of its variance


class GaussianFamilyScorer:
    """The log-likelihood of a continuous child, minus a `penalty` per parameter and a constant of the child."""

    def __init__(self, data: StructureData, sizes: Indices, penalty: float) -> None:
        self._thread_pool = data.thread_pool
        self._penalty = float(penalty)
        self._value_indices = data.sharded_data.value_indices.copy()
        self._value_index_list: list[int] = self._value_indices.tolist()
        self._discrete_variables = np.flatnonzero(sizes).tolist()
        continuous_count = sizes.size - len(self._discrete_variables)
        statistics = data.sharded_data.compute_column_statistics(np.arange(continuous_count))
        is_constant_column = is_constant(statistics)
        sds = np.where(is_constant_column, np.inf, statistics.sds)
        grids = measure_grids(data.observed_data.sharded_data)  # imputed values would hide the resolution
        resolution_variances = np.square(compute_resolution_sds(grids, statistics) / sds)
        self._min_variances = np.maximum(resolution_variances, MIN_RELATIVE_VARIANCE)
        self._min_variances[is_constant_column] = 1  # so that no parent changes the score of a constant
        shards = data.prepare_shards(StandardizedRows, sizes, statistics.means, sds)
        self._moments = MomentCache(shards, sizes, continuous_count + 1)

    def score_neighbors(self, children: Indices, is_parent: Flags, scores_additions: bool) -> Floats:
        """Return the scores of valid families with each variable added or removed, as `FamilyScorers` specifies."""
        scores = np.empty(is_parent.shape)
        block_indices = np.full(is_parent.shape, NO_BLOCK)
        if not self._discrete_variables:
            block_indices[np.arange(children.size), children] = 0
            self._score_batch(children, is_parent, block_indices, scores_additions, scores)
            return scores
        start = 0
        for index, child in enumerate(children.tolist()):
            parents = np.flatnonzero(is_parent[index]).tolist()
            self._request_blocks(child, parents, scores_additions, block_indices[index])
            if self._moments.pending_sum_count > _MAX_BATCH_SUMS or index == children.size - 1:
                batch = slice(start, index + 1)
                self._moments.fetch_blocks()
                self._score_batch(
                    children[batch], is_parent[batch], block_indices[batch], scores_additions, scores[batch]
                )
                self._moments.evict_blocks()
                start = index + 1
        return scores

    def _request_blocks(self, child: int, parents: list[int], scores_additions: bool, block_indices: Indices) -> None:
        """Request the blocks of one family, and write their indices to its row of `score_regressions`."""
        value_indices = self._value_index_list
        discrete_parents = tuple([parent for parent in parents if value_indices[parent] < 0])
        parent_terms = [value_indices[parent] for parent in parents if value_indices[parent] >= 0]
        terms = (self._min_variances.size, *parent_terms, value_indices[child])
        block_indices[child] = self._moments.request_block(discrete_parents, terms, scores_additions)
        for variable in self._discrete_variables if scores_additions else ():
            new_parents = tuple(sorted({*discrete_parents} ^ {variable}))
            if variable in discrete_parents or self._moments.count_assignments(new_parents) <= _MAX_REGRESSIONS:
                block_indices[variable] = self._moments.request_block(new_parents, terms, needs_all_terms=False)

    def _score_batch(
        self, children: Indices, is_parent: Flags, block_indices: Indices, scores_additions: bool, scores: Floats
    ) -> None:
        """Run `score_regressions` on families whose blocks have been fetched."""
        blocks = self._moments.blocks
        term_count = self._min_variances.size + 1
        family_group_counts = blocks["group_count"][block_indices[np.arange(children.size), children]]
        other_group_counts = blocks["group_count"][np.maximum(block_indices[:, self._discrete_variables], 0)]
        cell_count = max(term_count * family_group_counts.max(), other_group_counts.max(initial=0))
        operations = _OPERATIONS_PER_CELL * (term_count * family_group_counts.sum() + other_group_counts.sum())
        task_count = limit_task_count(children.size, operations)
        thread_count = min(self._thread_pool.thread_count, task_count)
        family_size = int(np.add.reduce(is_parent.view(np.uint8), axis=1, dtype=np.uint16).max()) + 2
        # The padding keeps the threads' scratch spaces in separate cache lines.
        workspace = RegressionWorkspace(
            family_terms=np.empty((thread_count, family_size + 16), np.int64),
            products=np.empty((thread_count, (family_size + 1) * term_count + 16)),
            cell_statistics=np.empty((thread_count, cell_count + 2), CELL_DTYPE),
        )
        score = RegressionScore(self._value_indices, self._min_variances, self._penalty, blocks, self._moments.sums)
        self._thread_pool.run_kernel(
            score_regressions,
            score,
            children,
            is_parent,
            block_indices,
            scores_additions,
            workspace,
            scores,
            task_count=task_count,
        )
