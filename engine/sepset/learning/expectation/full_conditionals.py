"""The distribution of each variable given all others: the pseudo-likelihood, and Gibbs sampling of missing values."""

from itertools import product

import numpy as np

from sepset.learning.expectation.counting import divide_rounding_up
from sepset.runtime.job_threads import create_job_pool
from sepset.utils.typing import Codes, Flags, Floats
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.learning.full_conditionals import (
    ConditionalWorkspace,
    accumulate_pseudo_likelihood,
    resample_missing_codes,
)
from sepset_kernels.simd import LANE_COUNT

_BLOCK_ROWS = 256  # the workspace of a block stays in the cache
_OPERATIONS_PER_SHARD = 2e7  # `KeyboardInterrupt` is handled between shards
_MIN_SHARD_OPERATIONS_PER_ENTRY = 10  # each shard allocates a gradient
_OPERATIONS_PER_DRAW = 30
_NO_LOG_WEIGHTS = np.empty((0, 0))


def estimate_pseudo_likelihood_operations(graph: GraphArrays, is_given: Flags, row_count: int) -> float:
    """Estimate the cost of one evaluation of the pseudo-likelihood.

    Parameters
    ----------
    graph : GraphArrays
        The factor graph.
    is_given : ndarray of bool, of shape (variable_count,)
        The conditioning variables, which have no term.
    row_count : int
        The number of rows.

    Returns
    -------
    float
        The number of operations.
    """
    operations_per_variable = graph.sizes * (2.0 * np.diff(graph.incidence_starts) + 4)
    return float(operations_per_variable[~is_given].sum() * (row_count + LANE_COUNT))


class FullConditionals:
    """The full conditionals of a factor graph in a set of completed rows.

    Parameters
    ----------
    graph : GraphArrays
        The factor graph.
    codes : ndarray of shape (variable_count, row_count)
        The states, without missing values.
    is_missing : ndarray of bool, or None
        The imputed elements of `codes`, which `resample_missing_values` overwrites.
    thread_count : int
        The number of threads.
    """

    def __init__(self, graph: GraphArrays, codes: Codes, is_missing: Flags | None, thread_count: int) -> None:
        self._graph = graph
        self.codes = codes
        self._thread_count = thread_count
        self._is_missing = np.empty((0, 0), np.bool_) if is_missing is None else is_missing
        self._degrees = np.diff(graph.incidence_starts)

    def compute_pseudo_likelihood(self, log_tables: Floats, weights: Floats, is_given: Flags) -> tuple[float, Floats]:
        """Compute the weighted log pseudo-likelihood.

        Parameters
        ----------
        log_tables : ndarray of shape (entry_count,)
            The values that replace the graph's log tables.
        weights : ndarray of shape (row_count,)
            The weight of each row.
        is_given : ndarray of bool, of shape (variable_count,)
            The conditioning variables, which have no term.

        Returns
        -------
        value : float
            The objective.
        gradient : ndarray of shape (entry_count,)
            Its gradient with respect to `log_tables`.
        """
        graph = self._graph._replace(log_tables=log_tables)
        variable_count, row_count = self.codes.shape
        operations_per_shard = max(_OPERATIONS_PER_SHARD, _MIN_SHARD_OPERATIONS_PER_ENTRY * log_tables.size)
        operations = estimate_pseudo_likelihood_operations(graph, is_given, row_count)
        shard_count = int(operations // operations_per_shard) + 1
        variables_per_shard = divide_rounding_up(variable_count, shard_count)
        shards_per_variable = divide_rounding_up(shard_count, variable_count)
        rows_per_shard = divide_rounding_up(row_count, shards_per_variable * _BLOCK_ROWS) * _BLOCK_ROWS

        def evaluate_shard(shard_start: tuple[int, int]) -> tuple[float, Floats]:
            variable_start, row_start = shard_start
            shard_gradient = np.zeros(log_tables.size)
            shard_log_likelihood = accumulate_pseudo_likelihood(
                graph,
                variable_start,
                min(variable_start + variables_per_shard, variable_count),
                row_start,
                min(row_start + rows_per_shard, row_count),
                self.codes,
                weights,
                is_given,
                self._is_missing,
                self._allocate_workspace(),
                shard_gradient,
            )
            return shard_log_likelihood, shard_gradient

        log_likelihood = 0.0
        gradient = np.zeros(log_tables.size)
        shard_starts = list(product(range(0, variable_count, variables_per_shard), range(0, row_count, rows_per_shard)))
        with create_job_pool(len(shard_starts), self._thread_count) as pool:
            for shard_log_likelihood, shard_gradient in pool.map(evaluate_shard, shard_starts):
                log_likelihood += shard_log_likelihood
                gradient += shard_gradient
                pool.advance(1)
        return log_likelihood, gradient

    def resample_missing_values(
        self,
        log_tables: Floats,
        variables: range,
        rng: np.random.Generator,
        extra_log_weights: Floats = _NO_LOG_WEIGHTS,
        first_row: int = 0,
    ) -> None:
        """Run one Gibbs sweep over the missing values of some variables.

        Parameters
        ----------
        log_tables : ndarray of shape (entry_count,)
            The values that replace the graph's log tables.
        variables : range
            The indices of the variables.
        rng : numpy.random.Generator
            The source of randomness.
        extra_log_weights : ndarray of shape (state_count, row_count), optional
            For a single variable, the terms to add to its log conditionals.
        first_row : int, default 0
            The position of `codes` among more rows. The draws do not depend on how those are divided.
        """
        graph = self._graph._replace(log_tables=log_tables)
        key = rng.integers(2**63, dtype=np.uint64)
        workspace = self._allocate_workspace()
        variables_per_shard = max(int(_OPERATIONS_PER_SHARD / _OPERATIONS_PER_DRAW / self.codes.shape[1]), 1)
        for variable_start in variables[::variables_per_shard]:
            variable_stop = min(variable_start + variables_per_shard, variables.stop)
            resample_missing_codes(
                graph,
                variable_start,
                variable_stop,
                self.codes,
                self._is_missing,
                extra_log_weights,
                key,
                first_row,
                workspace,
            )

    def _allocate_workspace(self) -> ConditionalWorkspace:
        padded_row_count = divide_rounding_up(self.codes.shape[1], LANE_COUNT) * LANE_COUNT
        block_length = min(padded_row_count, _BLOCK_ROWS)
        entry_indices = np.empty((max(self._degrees.max(), 1), block_length), np.int32)
        state_weights = np.empty((self._graph.sizes.max() + 2, block_length))
        return ConditionalWorkspace(entry_indices, state_weights)
