"""Markov chains with increasingly strong moves: single sites, coupled clusters, blocks and parallel tempering."""

import math
from collections.abc import Iterator

import numpy as np

from sepset import toolkit
from sepset.plugin import Options
from sepset_kernels.approximate.gibbs import exchange_replicas
from sepset_kernels.jit import Codes, Floats
from sepset_kernels.simd import LANE_COUNT

_DEFAULT_CHAIN_COUNT = 32
_LARGE_MODEL_CHAIN_COUNT = 16
_LARGE_MODEL_STATE_COUNT = 1 << 16  # from this size, the running sums of the chains take much memory
_BLOCK_TRIAL_OPERATIONS_PER_ENTRY = 2e3  # for each variable and each entry of the largest bucket
_MAX_TEMPERATURE_COUNT = 200  # states would take too long to cross a longer ladder
_MIN_CLUSTER_SWEEPS = 100  # cluster moves are skipped if the budget allows fewer
_FIXED_STATES_PER_SHARD = 1 << 13
_EXCHANGE_OPERATIONS = 2e4  # the Python overhead of a sweep with replica exchange


class GibbsChainSet:
    """Eight chains. With several replicas, the first samples the model, and the others have higher temperatures."""

    count = LANE_COUNT

    def __init__(
        self, chains: toolkit.ChainBatch, moves: toolkit.MCMCMoves, operations: float, is_dispersed: bool
    ) -> None:
        self._chains = chains
        self._moves = moves
        self._exchange_parity = 0
        self.operations = operations
        self.dispersed = is_dispersed
        self.task_count = moves.task_count

    @property
    def shared(self) -> tuple[object, ...]:
        """The objects that are sent to an executor once for all sets."""
        return self._chains.graph, self._moves

    def set_pool(self, pool: toolkit.ThreadPool) -> None:
        """Set the threads that share each sweep."""
        self._chains.pool = pool

    def advance(self, sweeps: int, sums: Floats | None) -> None:
        """Run `sweeps` sweeps, each of which adds the conditional probability of each state to `sums`."""
        chains = self._chains
        if sums is not None:
            self._count_fixed_states(sweeps, sums)
        if len(chains.states) == 1:
            self._moves.run_sweeps(chains, sweeps, sums)
            return
        for _ in range(sweeps):
            self._moves.run_sweeps(chains, 1, sums)
            self._exchange_parity ^= 1
            scores, violation_counts = chains.compute_scores()
            exchange_replicas(chains.replicas, scores, violation_counts, self._exchange_parity)

    def _count_fixed_states(self, sweep_count: int, sums: Floats) -> None:
        """Add `sweep_count` to the row of the state of each variable that the evidence fixes."""
        state_indices = self._chains.graph.fixed_state_indices

        def count_states(start: int) -> None:
            sums[state_indices[start : start + _FIXED_STATES_PER_SHARD]] += sweep_count

        if state_indices.size:
            list(self._chains.pool.map(count_states, range(0, state_indices.size, _FIXED_STATES_PER_SHARD)))

    def codes(self) -> Codes:
        """Return the states of the model's variables in the first replica, as (variable_count, 8)."""
        return self._chains.graph.to_model_codes(self._chains.states[0])  # type: ignore[no-any-return]


def generate_chain_sets(context: toolkit.MCMCContext, options: Options, seed: int) -> Iterator[list[GibbsChainSet]]:
    """Yield the sets of chains for each move type that the options allow, in the order in which to try them."""
    factory = _ChainSetFactory(context, options, seed)
    if options.get("tempering"):
        yield from factory.generate_tempered_sets()
        return
    starts_with_blocks = _should_start_with_blocks(context, options)
    if starts_with_blocks:
        yield from factory.generate_block_sets()
    else:
        yield factory.create_untempered_sets(context.site_moves)
    if options.get("blocks") is not False:
        yield from factory.generate_cluster_sets()
    if options.get("tempering") is None:
        yield from factory.generate_tempered_sets()
    # Without near-deterministic factors, the barriers between modes span many variables, so blocks come last.
    may_add_blocks = not starts_with_blocks and options.get("blocks") is None
    if may_add_blocks and factory.can_afford_blocks(context.SMALL_BUCKET_ENTRIES):
        yield from factory.generate_block_sets()


class _ChainSetFactory:
    """A factory of chains. Each move type starts from the same dispersed states, so that R-hat remains valid."""

    def __init__(self, context: toolkit.MCMCContext, options: Options, seed: int) -> None:
        self._context = context
        self._options = options
        self._rng = np.random.default_rng(seed)
        is_large = context.graph.evidence.domain.state_starts[-1] >= _LARGE_MODEL_STATE_COUNT
        chain_count = options.get("chains", _LARGE_MODEL_CHAIN_COUNT if is_large else _DEFAULT_CHAIN_COUNT)
        self._set_count = int(chain_count) // LANE_COUNT
        sweep_count = options.get("iterations") or options.get("samples", math.inf) / (self._set_count * LANE_COUNT)
        with options.budget().allocate_fraction(0.5) as budget:
            requested_operations = sweep_count * self._set_count * context.site_moves.operations
            self._initial_codes, self._is_dispersed = toolkit.find_initial_states(
                context, self._set_count, budget, self._rng, requested_operations
            )

    def create_untempered_sets(self, moves: toolkit.MCMCMoves) -> list[GibbsChainSet]:
        """Return chains with one replica, at temperature 1."""
        return self._create_sets(moves, moves.steady_operations, np.ones(1), np.full(1, math.inf))

    def can_afford_blocks(self, max_bucket_entries: int) -> bool:
        """Return whether the budget allows a trial of blocks with buckets of this size."""
        operations = _BLOCK_TRIAL_OPERATIONS_PER_ENTRY * max_bucket_entries * len(self._context.graph)
        return self._options.budget().remaining_operations > operations

    def generate_block_sets(self) -> Iterator[list[GibbsChainSet]]:
        """Yield chains with small blocks, and then with large ones if those differ and are affordable."""
        context = self._context
        small_block_moves = context.get_block_moves()
        yield self.create_untempered_sets(small_block_moves)
        if len(small_block_moves.blocks) > 1 and self.can_afford_blocks(context.LARGE_BUCKET_ENTRIES):
            large_block_moves = context.get_block_moves(context.LARGE_BUCKET_ENTRIES)
            if large_block_moves is not small_block_moves:
                yield self.create_untempered_sets(large_block_moves)

    def generate_cluster_sets(self) -> Iterator[list[GibbsChainSet]]:
        """Yield chains that draw strongly coupled clusters exactly, if there are any and they are affordable."""
        budget = self._options.budget()
        moves = self._context.find_cluster_moves(budget.allocate_fraction(0.1))
        if moves is not None and _MIN_CLUSTER_SWEEPS * self._set_count * moves.operations < budget.remaining_operations:
            yield self.create_untempered_sets(moves)

    def generate_tempered_sets(self) -> Iterator[list[GibbsChainSet]]:
        """Yield chains with parallel tempering, unless it was not requested and needs too many temperatures."""
        context = self._context
        options = self._options
        moves = select_default_moves(context, options)
        soft_penalty = compute_soft_penalty(context)
        affordable_replica_count = options.memory_limit / 4 / max(self._initial_codes.nbytes, 1)
        max_step_count = min(_MAX_TEMPERATURE_COUNT, affordable_replica_count)
        with options.budget().allocate_fraction(0.1) as budget:
            profile = context.measure_temperature_profile(moves, soft_penalty, budget)
        total_length = profile.thermodynamic_lengths[-1]
        if total_length > max_step_count and not options.get("tempering"):
            return
        step_count = math.ceil(max(min(total_length, max_step_count), 1))
        temperatures = profile.compute_temperatures(step_count)[::-1]
        if context.graph.has_zeros:  # a second replica at temperature 1 has the finite penalty
            temperatures = np.append(1.0, temperatures)
        penalties = np.append(math.inf, np.full(temperatures.size - 1, soft_penalty))
        operations = temperatures.size * (moves.operations + context.site_moves.operations) + _EXCHANGE_OPERATIONS
        yield self._create_sets(moves, operations, temperatures, penalties)

    def _create_sets(
        self, moves: toolkit.MCMCMoves, operations: float, temperatures: Floats, penalties: Floats
    ) -> list[GibbsChainSet]:
        """Return sets of chains with a replica for each of `temperatures`."""
        chain_sets = []
        for rng, initial_codes in zip(self._rng.spawn(self._set_count), self._initial_codes, strict=True):
            chains = toolkit.ChainBatch(self._context.graph, rng, temperatures.size)
            chains.states[:] = initial_codes
            chains.set_temperature(temperatures, penalties)
            chain_sets.append(GibbsChainSet(chains, moves, operations, self._is_dispersed))
        return chain_sets


def select_default_moves(context: toolkit.MCMCContext, options: Options) -> toolkit.MCMCMoves:
    """Return block moves if the options or the model require them, and otherwise single-site moves."""
    return context.get_block_moves() if _should_start_with_blocks(context, options) else context.site_moves


def _should_start_with_blocks(context: toolkit.MCMCContext, options: Options) -> bool:
    return bool(options.get("blocks", context.is_near_deterministic and context.has_time_for_blocks()))


def compute_soft_penalty(context: toolkit.MCMCContext) -> float:
    """Return the violation penalty for tempered distributions, which makes violations rare at temperature 1."""
    return 3 + math.log(len(context.graph) + 1) + context.max_log_range
