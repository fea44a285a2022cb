"""Batches of Markov chains on a factor graph, and the interface of the moves that update them."""

import math
from typing import Any, Protocol

import numpy as np

from sepset.approximate.blocks import Block
from sepset.approximate.factor_graph import FactorGraph
from sepset.runtime.nested_pool import SERIAL_POOL
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.numerics import allocate_aligned_zeros
from sepset.utils.typing import Codes, Floats, Indices
from sepset_kernels.approximate.assignment_scores import score_chains
from sepset_kernels.approximate.bucket_elimination import BucketWorkspace, add_block_marginals
from sepset_kernels.approximate.gibbs import MarginalAccumulator, ReplicaArrays, resample_block
from sepset_kernels.simd import LANE_COUNT
from sepset_kernels.simd_math import GENERATOR_WORD_COUNT

MAX_TEMPERATURE = 1e30
"""A temperature at which all states of nonzero probability are equally probable."""
EMPTY_SUMS = np.empty((0, LANE_COUNT))
"""The sums of an accumulator that accumulates nothing."""
_SCORED_SLOTS_PER_TASK = 1 << 15
_THREAD_PADDING = 32  # entries between the scratch arrays of two threads, so that they share no cache line


def create_generator_state(rng: np.random.Generator) -> Any:
    """Create a state for the random number generator that the SIMD kernels use.

    Parameters
    ----------
    rng : numpy.random.Generator
        The source of the seed.

    Returns
    -------
    ndarray of uint64
        The state of a xoshiro256+ generator in each lane.
    """
    return rng.integers(2**64, size=GENERATOR_WORD_COUNT, dtype=np.uint64)


class ChainBatch:
    """Replicas of eight Markov chains, one chain in each SIMD lane. One thread at a time may call its methods.

    Each replica has a temperature, and a penalty for each violation: a factor whose entry is zero.

    Parameters
    ----------
    graph : FactorGraph
        The distribution to sample.
    rng : numpy.random.Generator
        The source of all randomness.
    replica_count : int, default 1
        The number of replicas.
    pool : ThreadPool, optional
        The threads that share each sweep of a large graph. They do not affect any result.

    Attributes
    ----------
    graph : FactorGraph
        The distribution to sample.
    rng : numpy.random.Generator
        The source of all randomness.
    pool : ThreadPool
        The threads, which may be replaced between moves. They are not pickled.
    states : ndarray of shape (replica_count, variable_count, 8)
        The current states, initially 0.
    temperatures : ndarray of shape (replica_count,)
        Initially 1.
    penalties : ndarray of shape (replica_count,)
        Initially infinite.
    replicas : ReplicaArrays
        The same arrays, for kernels.
    """

    def __init__(
        self, graph: FactorGraph, rng: np.random.Generator, replica_count: int = 1, pool: ThreadPool = SERIAL_POOL
    ) -> None:
        self.graph = graph
        self.rng = rng
        self.pool = pool
        self.states = allocate_aligned_zeros((replica_count, len(graph), LANE_COUNT), np.int32)
        self.temperatures = np.ones(replica_count)
        self.penalties = np.full(replica_count, math.inf)
        generators = create_generator_state(rng)
        scratch_size = 2 * LANE_COUNT * int(graph.arrays.sizes.max(initial=1)) + _THREAD_PADDING
        scratch = allocate_aligned_zeros((1, scratch_size))
        self.replicas = ReplicaArrays(self.states, self.temperatures, self.penalties, generators, scratch)
        self._workspaces = BucketWorkspace(
            np.empty(0), np.empty((1, 0)), np.empty((1, 0), np.int32), np.empty((1, 0), np.int64)
        )
        self._scratch = np.empty(0)
        self._workspace_key: tuple[Any, ...] = ()
        self._message_cache_key: tuple[Any, ...] = ()

    @classmethod
    def from_codes(cls, graph: FactorGraph, rng: np.random.Generator, codes: Codes) -> ChainBatch:
        """Create chains that start in the given states.

        Parameters
        ----------
        graph : FactorGraph
            The distribution to sample.
        rng : numpy.random.Generator
            The source of all randomness.
        codes : ndarray of shape (variable_count, chain_count)
            The initial states. `chain_count` must be a multiple of 8.

        Returns
        -------
        ChainBatch
            A batch of `chain_count / 8` replicas.
        """
        replica_count = codes.shape[1] // LANE_COUNT
        chains = cls(graph, rng, replica_count)
        chains.states.transpose(1, 0, 2)[:] = codes.reshape(len(graph), replica_count, LANE_COUNT)
        return chains

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the state of the chains without the scratch arrays."""
        return _restore_chain_batch, (self.graph, self.rng, *self.replicas[:-1])

    def get_codes(self) -> Codes:
        """Return the current states of all replicas.

        Returns
        -------
        ndarray of shape (variable_count, chain_count)
            The states, which may be a view of `states`.
        """
        codes: Codes = self.states.transpose(1, 0, 2).reshape(len(self.graph), LANE_COUNT * len(self.states))
        return codes

    def set_temperature(self, temperature: Any, penalty: Any = math.inf) -> None:
        """Set the temperature and the violation penalty of each replica.

        Parameters
        ----------
        temperature : float or ndarray of shape (replica_count,)
            The divisor of the log weights. At 0, moves maximize.
        penalty : float or ndarray of shape (replica_count,), default inf
            A zero entry counts as its factor's smallest finite log value minus this penalty.
        """
        self.temperatures[:] = temperature
        self.penalties[:] = penalty

    def compute_scores(self) -> tuple[Floats, Floats]:
        """Compute the score and the number of violations of each chain.

        Returns
        -------
        scores : ndarray of shape (replica_count, 8)
            The log weights, with each violated factor at its smallest finite log value.
        violation_counts : ndarray of shape (replica_count, 8)
            The number of violated factors.
        """
        arrays = self.graph.arrays
        task_count = 1 + arrays.slot_variables.size // _SCORED_SLOTS_PER_TASK
        task_sums = np.empty((task_count, 2, len(self.states), LANE_COUNT))
        self.pool.run_kernel(score_chains, arrays, self.states, task_sums, task_count=task_count)
        sums = task_sums[0] if task_count == 1 else task_sums.sum(axis=0)
        return sums[0], sums[1]

    def compute_penalized_scores(self, penalty: float) -> Floats:
        """Compute the scores of the first replica, with a finite penalty for each violation.

        Parameters
        ----------
        penalty : float
            The amount that is subtracted for each violated factor.

        Returns
        -------
        ndarray of shape (8,)
            The penalized log weights.
        """
        scores, violation_counts = self.compute_scores()
        return scores[0] - penalty * violation_counts[0]  # type: ignore[no-any-return]

    def get_scratch(self, size: int) -> Floats:
        """Return a scratch array, whose content is not preserved between moves.

        Parameters
        ----------
        size : int
            The number of entries.

        Returns
        -------
        ndarray of shape (size,)
            An array that later calls reuse.
        """
        if self._scratch.size != size:
            self._scratch = allocate_aligned_zeros((size,))
        return self._scratch

    def reserve_generators(self, tile_count: int) -> None:
        """Extend `replicas.generators`, so that each tile of a sweep has its own stream of random numbers.

        Parameters
        ----------
        tile_count : int
            The number of tiles.
        """
        old_generators = self.replicas.generators
        added_word_count = tile_count * GENERATOR_WORD_COUNT - old_generators.size
        if added_word_count > 0:
            added_words = self.rng.integers(2**64, size=added_word_count, dtype=np.uint64)
            self._set_generators(np.concatenate([old_generators, added_words]))

    def resample_block(
        self, block: Block, sweep_count: int = 1, accumulator: MarginalAccumulator | None = None
    ) -> None:
        """Draw a block of variables from its conditional distribution, given the variables outside it.

        Parameters
        ----------
        block : Block
            The variables and their buckets.
        sweep_count : int, default 1
            The number of draws.
        accumulator : MarginalAccumulator, optional
            Receives the conditional probabilities of the first replica.
        """
        tiling = block.tiling
        task_count = tiling.count_useful_threads(sweep_count * len(self.states))
        thread_count = min(task_count, self.pool.thread_count)
        if self._workspace_key != (block, thread_count):
            self._workspace_key = (block, thread_count)
            self.reserve_generators(tiling.tile_count)
            self._reserve_workspaces(block, thread_count)

        # The messages of a block of all variables depend on no state, so they can be reused.
        is_cacheable = block.variables.size == len(self.graph) and len(self.states) == 1
        cache_key = (block, self.temperatures[0], self.penalties[0]) if is_cacheable else ()
        is_cached = is_cacheable and cache_key == self._message_cache_key
        self._message_cache_key = cache_key
        needs_messages = block.message_entry_count > 0 and not is_cached

        if accumulator is None:  # with empty sums the kernel reads neither other array, so only their types matter
            accumulator = MarginalAccumulator(EMPTY_SUMS, block.tiling.schedule.visits, self.temperatures)
        for schedule, repeat_count in tiling.plan_sweeps(sweep_count):
            self.pool.run_kernel(
                resample_block,
                self.graph.arrays,
                block.buckets,
                schedule,
                self.replicas,
                self._workspaces,
                needs_messages,
                repeat_count,
                accumulator,
                task_count=task_count,
            )

    def add_block_marginals(self, block: Block, state_starts: Indices, sums: Floats) -> None:
        """Add the exact conditional marginals of the block that was just resampled. The batch must have one replica.

        Parameters
        ----------
        block : Block
            The argument of the latest call of `resample_block`.
        state_starts : ndarray of shape (variable_count,)
            The row of each variable's first state in `sums`.
        sums : ndarray of shape (state_count, 8)
            Updated in place.
        """
        separators = allocate_aligned_zeros((LANE_COUNT * block.message_entry_count,))
        messages, tables, offsets, variable_strides = self._workspaces
        workspace = BucketWorkspace(messages, tables[0], offsets[0], variable_strides[0])
        add_block_marginals(self.graph.arrays, block.buckets, self.states[0], workspace, separators, state_starts, sums)

    def _set_generators(self, words: Any) -> None:
        generators = allocate_aligned_zeros(words.shape, np.uint64)
        generators[:] = words
        self.replicas = self.replicas._replace(generators=generators)

    def _reserve_workspaces(self, block: Block, thread_count: int) -> None:
        """Enlarge the messages, and the scratch arrays of `thread_count` threads, to the sizes that `block` needs."""
        scratch = self.replicas.scratch
        if len(scratch) < thread_count:
            self.replicas = self.replicas._replace(scratch=allocate_aligned_zeros((thread_count, scratch.shape[1])))
        messages, tables, offsets, variable_strides = self._workspaces
        if messages.size < LANE_COUNT * block.message_entry_count:
            messages = allocate_aligned_zeros((LANE_COUNT * block.message_entry_count,))
        self._workspaces = BucketWorkspace(
            messages,
            _ensure_capacity(tables, thread_count, LANE_COUNT * block.max_table_entry_count),
            _ensure_capacity(offsets, thread_count, block.max_message_entry_count),
            _ensure_capacity(variable_strides, thread_count, len(self.graph) if block.message_entry_count else 0),
        )


def _restore_chain_batch(
    graph: FactorGraph, rng: np.random.Generator, states: Codes, temperatures: Floats, penalties: Floats, words: Any
) -> ChainBatch:
    """Rebuild a pickled batch without advancing `rng`. `words` is the state of its generators."""
    chains = ChainBatch(graph, np.random.default_rng(0), len(states))
    chains.rng = rng
    chains.states[:] = states
    chains.set_temperature(temperatures, penalties)
    chains._set_generators(words)
    return chains


def _ensure_capacity(array: Any, thread_count: int, size: int) -> Any:
    """Return `array` if it has a row of at least `size` entries for each thread, and otherwise larger zeros."""
    row_count, row_size = array.shape
    if row_count >= thread_count and row_size >= size:
        return array
    return allocate_aligned_zeros((max(row_count, thread_count), max(row_size, size + _THREAD_PADDING)), array.dtype)


class MCMCMoves(Protocol):
    """A Markov transition that visits every variable, and leaves the distribution of each replica invariant.

    Attributes
    ----------
    operations : float
        The cost of one sweep of one replica, after a change of temperature.
    steady_operations : float
        The same cost at an unchanged temperature, where messages may be reused.
    task_count : int
        The largest number of threads that can share a sweep.
    """

    operations: float
    steady_operations: float
    task_count: int

    def run_sweeps(self, chains: ChainBatch, sweep_count: int, sums: Floats | None = None) -> None:
        """Update every variable of every chain `sweep_count` times.

        Parameters
        ----------
        chains : ChainBatch
            The chains to update.
        sweep_count : int
            The number of sweeps.
        sums : ndarray of shape (model_state_count, 8), optional
            Each sweep adds the conditional probabilities of the first replica to it.
        """
