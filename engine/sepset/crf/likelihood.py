"""The conditional log-likelihood of a linear-chain CRF and its gradient, on threads or on an executor."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from sepset.crf.parameter_layout import ParameterLayout
from sepset.crf.weights import TransitionConstraints
from sepset.exact.forward_backward import pad_rows
from sepset.runtime.executors.base import Cluster, RemoteHandle
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.numerics import allocate_aligned_zeros
from sepset.utils.typing import Flags, Floats, Indices
from sepset_kernels.exact.forward_backward import MIN_LINEAR_TRANSITION
from sepset_kernels.learning.crf_corpus import BlockedCorpus, TokenAttributes
from sepset_kernels.learning.crf_decoding import MIN_LOG_SCALE
from sepset_kernels.learning.crf_training import (
    ChainPotentials,
    CountWorkspace,
    add_linear_space_counts,
    add_log_space_counts,
    gather_gradient,
    scatter_parameters,
)

_TOKEN_OVERHEAD_ROWS = 20  # a token's cost beyond its transitions and attributes, in rows of labels
_MIN_THREAD_OPERATIONS = 1e5  # less work is not worth the dispatch to a thread
_CHUNK_OPERATIONS = 1e8  # per thread and kernel call, so that KeyboardInterrupt is handled promptly
_MIN_SHARD_OPERATIONS_PER_WEIGHT = 30  # a worker receives all weights, and returns as many counts
_OPTIMIZER_BYTES_PER_PARAMETER = 150
_MIN_WORKSPACE_LIMIT_BYTES = 1 << 26
_THREAD_GAP_ENTRIES = 1024  # so that a prefetch beyond one thread's transition counts does not take the next one's
_SCRATCH_PADDING_ROWS = 4  # for vector stores past the last token, and the chain kernels' scratch rows


class ChainLikelihood:
    """The log-likelihood of a corpus.

    Counts are added exactly and the blocks' log Z in a fixed order, so the result does not depend on the number of
    threads or on the executor.
    """

    def __init__(
        self,
        layout: ParameterLayout,
        constraints: TransitionConstraints,
        pool: ThreadPool,
        cluster: Cluster | None = None,
    ) -> None:
        self._layout = layout
        self._constraints = constraints
        self._pool = pool
        self._label_constraints = pad_rows(np.array([np.zeros(layout.label_count), constraints.end]), -np.inf)
        self._weight_table = allocate_aligned_zeros((layout.table_size,))
        self._transition_count = np.count_nonzero(~layout.corpus.is_sentence_start)
        operations = _estimate_operations(layout.corpus, layout.label_count, layout.padded_count)
        self._counter: _ThreadCounter | _ClusterCounter
        if cluster is not None and cluster.should_distribute(operations) and layout.corpus.block_starts.size > 2:
            self._counter = _ClusterCounter(layout, operations, cluster)
        else:
            thread_limit = _limit_thread_count(layout, operations)
            table_shape = (layout.label_count, layout.padded_count, layout.table_size)
            self._counter = _ThreadCounter(layout.corpus, *table_shape, pool, thread_limit)

    def evaluate_likelihood(self, parameters: Floats) -> tuple[float, float, Floats]:
        """Return the objective and the log-likelihood, which are equal, and the gradient."""
        label_count = self._layout.label_count
        parameter_map = self._layout.parameter_map
        task_count = parameter_map.task_starts.size - 1
        true_scores = np.empty(task_count)
        self._pool.run_kernel(
            scatter_parameters, parameter_map, parameters, self._weight_table, true_scores, task_count=task_count
        )
        log_transitions = parameters[: label_count**2].reshape(label_count, label_count) + self._constraints.transitions
        log_scale = max(log_transitions.max(), MIN_LOG_SCALE)
        log_transitions -= log_scale
        log_potentials = ChainPotentials(
            pad_rows(self._constraints.start, -np.inf),
            pad_rows(log_transitions, -np.inf),
            pad_rows(log_transitions.T, -np.inf),
            self._label_constraints,
            self._weight_table,
        )
        log_partitions, count_tables, has_counts = self._counter.compute_counts(log_potentials)
        gradient = np.empty(parameters.size)
        self._pool.run_kernel(gather_gradient, parameter_map, count_tables, has_counts, gradient, task_count=task_count)
        log_likelihood = float(true_scores.sum() - log_partitions.sum() - log_scale * self._transition_count)
        return log_likelihood, log_likelihood, gradient


class _ThreadCounter:
    """The expected counts of a corpus, from up to `thread_limit` threads of `pool`."""

    def __init__(
        self,
        corpus: BlockedCorpus,
        label_count: int,
        padded_count: int,
        table_size: int,
        pool: ThreadPool,
        thread_limit: int,
    ) -> None:
        self._corpus = corpus
        self._pool = pool
        self._block_count = corpus.block_starts.size - 1
        self._thread_limit = min(thread_limit, self._block_count)
        thread_count = min(pool.thread_count, self._thread_limit)
        block_operations = _estimate_operations(corpus, label_count, padded_count) / self._block_count
        self._chunk_block_count = thread_count * math.ceil(_CHUNK_OPERATIONS / block_operations)
        max_block_size = int(np.diff(corpus.block_starts).max())
        transition_row_count = label_count + math.ceil(_THREAD_GAP_ENTRIES / padded_count)
        self._workspace = CountWorkspace(
            count_tables=allocate_aligned_zeros((thread_count, table_size)),
            has_counts=np.zeros(thread_count, np.bool_),
            transition_counts=allocate_aligned_zeros((thread_count, transition_row_count, padded_count)),
            emission_weights=allocate_aligned_zeros((thread_count, max_block_size, padded_count)),
            emission_rows=np.arange(max_block_size, dtype=np.int32),
            scratch=allocate_aligned_zeros((thread_count, 3, (max_block_size + _SCRATCH_PADDING_ROWS) * padded_count)),
        )

    def compute_counts(self, log_potentials: ChainPotentials) -> tuple[Floats, Floats, Flags]:
        """Return each block's log Z, tables of counts that the next call overwrites, and a mask of those to add up."""
        linear_potentials = log_potentials._replace(
            initial_weights=np.exp(log_potentials.initial_weights),
            transitions=np.exp(log_potentials.transitions),
            transposed_transitions=np.exp(log_potentials.transposed_transitions),
        )
        is_forbidden = log_potentials.transitions == -np.inf
        log_partitions = np.full(self._block_count, np.inf)
        self._workspace.has_counts[:] = False
        if np.all(is_forbidden | (linear_potentials.transitions > MIN_LINEAR_TRANSITION)):
            self._run_blocks(add_linear_space_counts, np.arange(self._block_count), linear_potentials, log_partitions)
        self._run_blocks(add_log_space_counts, np.flatnonzero(log_partitions == np.inf), log_potentials, log_partitions)
        return log_partitions, self._workspace.count_tables, self._workspace.has_counts

    def _run_blocks(self, kernel: Any, blocks: Indices, potentials: ChainPotentials, log_partitions: Floats) -> None:
        for start in range(0, blocks.size, self._chunk_block_count):
            chunk = blocks[start : start + self._chunk_block_count]
            arguments = (self._corpus, chunk, potentials, self._workspace, log_partitions)
            self._pool.run_kernel(kernel, *arguments, task_count=min(chunk.size, self._thread_limit))


class _ClusterCounter:
    """The expected counts of a corpus, from workers that each store a shard of consecutive blocks."""

    def __init__(self, layout: ParameterLayout, operations: float, cluster: Cluster) -> None:
        corpus = layout.corpus
        useful_shard_count = int(operations / (_MIN_SHARD_OPERATIONS_PER_WEIGHT * layout.table_size))
        shard_count = max(min(cluster.slot_count, useful_shard_count), 2)
        token_bounds = np.linspace(0, corpus.block_starts[-1], shard_count + 1)
        block_bounds = np.unique(corpus.block_starts.searchsorted(token_bounds)).tolist()
        self._cluster = cluster
        self._shard_handles: list[RemoteHandle] = [
            cluster.store_value(_slice_blocks(corpus, start, stop)) for start, stop in pairwise(block_bounds)
        ]

    def compute_counts(self, log_potentials: ChainPotentials) -> tuple[Floats, Floats, Flags]:
        """Return what `_ThreadCounter.compute_counts` does, with a single table."""
        calls = (((handle,), (log_potentials,)) for handle in self._shard_handles)
        log_partitions = []
        total_counts = np.zeros((1, log_potentials.weight_table.size))
        for shard_log_partitions, shard_counts in self._cluster.map(_count_shard, calls):
            log_partitions.append(shard_log_partitions)
            total_counts += shard_counts
        return np.concatenate(log_partitions), total_counts, np.ones(1, np.bool_)


def _count_shard(shard: BlockedCorpus, log_potentials: ChainPotentials) -> tuple[Floats, Floats]:
    """Return the log Z of each block of `shard`, and the (1, table_size) expected counts. It runs on a worker."""
    label_count, padded_count = log_potentials.transitions.shape
    counter = _ThreadCounter(shard, label_count, padded_count, log_potentials.weight_table.size, ThreadPool(1, 0), 1)
    log_partitions, count_tables, _ = counter.compute_counts(log_potentials)
    return log_partitions, count_tables


def _estimate_operations(corpus: BlockedCorpus, label_count: int, padded_count: int) -> float:
    """Return the cost of one pass over `corpus`."""
    token_count = corpus.is_sentence_start.size - 1
    row_count = token_count * (label_count + _TOKEN_OVERHEAD_ROWS) + corpus.dense_entries.attributes.size
    return row_count * padded_count / 4 + 2 * corpus.sparse_score_offsets.size


def _limit_thread_count(layout: ParameterLayout, operations: float) -> int:
    """Return the number of threads that have enough work, and whose workspaces at most double the fit's memory."""
    corpus = layout.corpus
    corpus_arrays = (*corpus.dense_entries, *corpus.sparse_entries, corpus.sparse_score_offsets)
    corpus_bytes = sum(array.nbytes for array in corpus_arrays)
    shared_bytes = corpus_bytes + _OPTIMIZER_BYTES_PER_PARAMETER * layout.feature_scales.size
    scratch_row_count = layout.label_count + 4 * int(np.diff(corpus.block_starts).max())
    thread_bytes = np.dtype(np.float64).itemsize * (layout.table_size + scratch_row_count * layout.padded_count)
    memory_thread_limit = max(max(shared_bytes, _MIN_WORKSPACE_LIMIT_BYTES) // thread_bytes, 2)
    work_thread_limit = max(int(operations / _MIN_THREAD_OPERATIONS), 1)
    return min(memory_thread_limit, work_thread_limit)


def _slice_blocks(corpus: BlockedCorpus, start_block: int, stop_block: int) -> BlockedCorpus:
    """Return a range of blocks as a corpus whose large arrays are views of those of `corpus`."""
    start_token, stop_token = corpus.block_starts[[start_block, stop_block]].tolist()
    dense_entries, _ = _slice_rows(corpus.dense_entries, start_token, stop_token)
    sparse_entries, sparse_slice = _slice_rows(corpus.sparse_entries, start_block, stop_block)
    return BlockedCorpus(
        corpus.block_starts[start_block : stop_block + 1] - start_token,
        corpus.is_sentence_start[start_token : stop_token + 1],
        dense_entries,
        sparse_entries,
        corpus.sparse_score_offsets[sparse_slice],
        corpus.rounding_constant,
    )


def _slice_rows(entries: TokenAttributes, start: int, stop: int) -> tuple[TokenAttributes, slice]:
    """Return a range of rows of a CSR matrix, and the slice of their entries."""
    entry_slice = slice(entries.starts[start], entries.starts[stop])
    starts = entries.starts[start : stop + 1] - entry_slice.start
    return TokenAttributes(starts, entries.attributes[entry_slice], entries.values[entry_slice]), entry_slice
