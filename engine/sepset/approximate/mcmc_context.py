"""The data that Markov chains share for one factor graph: its moves, feasible states and temperatures."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sepset.approximate.blocks import BlockFinder
from sepset.approximate.cluster_moves import ClusterMoves, estimate_search_operations, find_cluster_blocks
from sepset.approximate.factor_graph import FactorGraph
from sepset.approximate.gibbs_moves import BlockMoves, create_site_moves
from sepset.approximate.markov_chains import MAX_TEMPERATURE, ChainBatch, MCMCMoves
from sepset.errors import NotConverged
from sepset.runtime.budget import OPERATIONS_PER_SECOND, Budget
from sepset.runtime.nested_pool import SERIAL_POOL
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.typing import Codes, Flags, Floats
from sepset_kernels.simd import LANE_COUNT

# A factor with a larger log range is near-deterministic, and makes single-site updates mix slowly.
_MAX_PAIRWISE_LOG_RANGE = 12.0
_MAX_HIGHER_ORDER_LOG_RANGE = 4.0

_BLOCK_OPERATIONS_PER_VARIABLE = 3e5  # to find blocks and sweep them about twenty times
_FULL_BLOCK_ENTRY_RATIO = 256  # the size limit, in buckets, of a block of all variables, whose messages are reused
_BYTES_PER_BUCKET_ENTRY = 800  # of `memory_limit` for each variable, since several batches of eight chains run at once
_MIN_BUCKET_ENTRIES = 4
_MAX_BUCKET_ENTRIES = 1 << 16

# Annealing that removes violations. Each attempt is four times as long as the one before.
_MIN_REPAIR_SWEEPS = 4
_MAX_REPAIR_SWEEPS = 1 << 10
_LARGE_BLOCK_REPAIR_SWEEPS = 64  # attempts of at least this length use large buckets
_FINAL_PENALTY_FACTOR = 1e3  # times `hard_penalty`, in the last sweep of an attempt

# Measuring a temperature profile.
_COOLING_RATIO = 1.4  # between successive inverse temperatures
_FAST_COOLING_RATIO = 4  # once the budget is spent
_SWEEPS_PER_TEMPERATURE = 4
_MAX_INVERSE_TEMPERATURE = 1e9  # ends the cooling of chains that never freeze


class TemperatureProfile(NamedTuple):
    """Statistics of chains at a sequence of increasing inverse temperatures that starts at 0."""

    inverse_temperatures: Floats
    score_deviations: Floats
    """The standard deviation of the score."""
    change_rates: Floats
    """The fraction of the variables that a sweep changed."""

    @property
    def thermodynamic_lengths(self) -> Floats:
        """The distance of each distribution from the first. Distributions at distance 1 overlap well."""
        deviation_sums = self.score_deviations[1:] + self.score_deviations[:-1]
        return np.append(0, np.cumsum(np.diff(self.inverse_temperatures) * deviation_sums / 2))

    def compute_temperatures(self, step_count: int) -> Floats:
        """Return `step_count + 1` decreasing temperatures that are equally spaced in thermodynamic length."""
        # Interpolation needs strictly increasing lengths.
        lengths = self.thermodynamic_lengths + 1e-9 * np.arange(self.inverse_temperatures.size)
        spaced_lengths = np.linspace(0, lengths[-1], step_count + 1)
        inverse_temperatures: Floats = np.interp(spaced_lengths, lengths, self.inverse_temperatures)
        return 1 / np.maximum(inverse_temperatures, 1 / MAX_TEMPERATURE)


class MCMCContext:
    """The moves and penalties for Markov chains on one factor graph, each computed on first use.

    Parameters
    ----------
    graph : FactorGraph
        The distribution to sample.
    memory_limit : float
        The bytes available, which limit the size of blocks.
    pool : ThreadPool, optional
        The threads for the work that precedes the sampling. It must stay open while the context is used.

    Attributes
    ----------
    graph : FactorGraph
        The distribution to sample.
    pool : ThreadPool
        The threads. They are not pickled.
    block_finder : BlockFinder
        The generator of blocks of low treewidth.
    max_log_range : float
        The largest log range of any factor, and at least 1.
    is_near_deterministic : bool
        Whether some factor is deterministic or nearly so, which makes single-site updates mix slowly.
    max_bucket_entries : int
        The size of the largest bucket that `memory_limit` allows.
    """

    SMALL_BUCKET_ENTRIES = 128
    LARGE_BUCKET_ENTRIES = 2048

    def __init__(self, graph: FactorGraph, memory_limit: float, pool: ThreadPool = SERIAL_POOL) -> None:
        self.graph = graph
        self.pool = pool
        self.block_finder = BlockFinder(graph)
        self.max_log_range = max(float(graph.log_ranges.max(initial=0)), 1.0)
        log_range_limit = _MAX_PAIRWISE_LOG_RANGE if graph.is_pairwise else _MAX_HIGHER_ORDER_LOG_RANGE
        self.is_near_deterministic = graph.has_zeros or self.max_log_range > log_range_limit
        affordable_entries = memory_limit / _BYTES_PER_BUCKET_ENTRY / max(len(graph), 1)
        self.max_bucket_entries = int(min(max(affordable_entries, _MIN_BUCKET_ENTRIES), _MAX_BUCKET_ENTRIES))
        self._block_moves_cache: dict[int, BlockMoves] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the context without its threads."""
        return vars(self) | {"pool": SERIAL_POOL}

    @cached_property
    def site_moves(self) -> MCMCMoves:
        """The single-site Gibbs moves."""
        return create_site_moves(self.graph, self.pool)

    @cached_property
    def hard_penalty(self) -> float:
        """A finite penalty for a violation that exceeds any possible gain from the other weights."""
        log_unaries = self.graph.arrays.log_unaries
        return 10 + 2 * float(self.graph.log_ranges.sum() + np.abs(log_unaries[log_unaries > -np.inf]).sum())

    def get_block_moves(self, max_bucket_entries: int = SMALL_BUCKET_ENTRIES) -> BlockMoves:
        """Return block Gibbs moves that cover all variables.

        Parameters
        ----------
        max_bucket_entries : int, default 128
            The size of the largest bucket. `memory_limit` may reduce it.

        Returns
        -------
        BlockMoves
            One block of all variables if that is affordable, and otherwise overlapping blocks. The result is cached.
        """
        max_bucket_entries = min(max_bucket_entries, self.max_bucket_entries)
        if max_bucket_entries not in self._block_moves_cache:
            affordable_entries = self.max_bucket_entries * len(self.graph)
            max_entry_count = min(_FULL_BLOCK_ENTRY_RATIO * max_bucket_entries, affordable_entries)
            full_block = self.block_finder.find_full_block(max_entry_count)
            if full_block is None:
                blocks = self.block_finder.find_covering_blocks(max_bucket_entries, np.random.default_rng(0))
            else:
                blocks = [full_block]
            self._block_moves_cache[max_bucket_entries] = BlockMoves(self.graph, blocks)
        return self._block_moves_cache[max_bucket_entries]

    def find_cluster_moves(self, budget: Budget) -> MCMCMoves | None:
        """Find moves that draw strongly coupled clusters of variables exactly.

        Parameters
        ----------
        budget : Budget
            The budget for the search.

        Returns
        -------
        MCMCMoves or None
            None if there are no clusters, if they exceed `memory_limit`, or if the search would exceed `budget`.
        """
        operations = estimate_search_operations(self.graph)
        if operations > budget.remaining_operations:
            return None
        budget.spend_operations(operations)
        blocks = find_cluster_blocks(self.graph, self.LARGE_BUCKET_ENTRIES)
        max_entry_count = self.max_bucket_entries * len(self.graph)
        if not blocks or any(block.message_entry_count > max_entry_count for block in blocks):
            return None
        return ClusterMoves(self.graph, blocks, self.site_moves)

    def has_time_for_blocks(self) -> bool:
        """Check whether the time limit of the current call allows block moves.

        Neither finding blocks nor sweeping them can stop early, and each takes as long as 100 single-site sweeps.

        Returns
        -------
        bool
            True if enough time remains, or if there is no limit.
        """
        budget = Budget.get_current()
        if budget is None:
            return True
        return budget.root_remaining_seconds * OPERATIONS_PER_SECOND > _BLOCK_OPERATIONS_PER_VARIABLE * len(self.graph)

    def select_strongest_moves(self, max_bucket_entries: int = SMALL_BUCKET_ENTRIES) -> MCMCMoves:
        """Select block moves, unless the time limit only allows single-site moves.

        Parameters
        ----------
        max_bucket_entries : int, default 128
            The size of the largest bucket.

        Returns
        -------
        MCMCMoves
            The moves.
        """
        return self.get_block_moves(max_bucket_entries) if self.has_time_for_blocks() else self.site_moves

    def randomize_states(self, chains: ChainBatch) -> None:
        """Draw independent uniform states, which may violate factors.

        Parameters
        ----------
        chains : ChainBatch
            The chains to update. They are left at the maximum temperature, with no penalty.
        """
        chains.set_temperature(MAX_TEMPERATURE, 0)
        self.site_moves.run_sweeps(chains, 1)

    def disperse_chains(self, chains: ChainBatch, budget: Budget, required_count: int | None = None) -> Flags:
        """Move chains to overdispersed states of nonzero probability.

        Annealing removes the violations, at a temperature at which the other weights have little effect.

        Parameters
        ----------
        chains : ChainBatch
            A batch of one replica. It is left at temperature 1.
        budget : Budget
            The budget for the search.
        required_count : int, optional
            The search stops once this many chains have succeeded. By default, all must.

        Returns
        -------
        ndarray of bool
            Which chains are in a state of nonzero probability.
        """
        self.randomize_states(chains)
        if not self.graph.has_zeros:
            chains.set_temperature(1)
            return np.ones(LANE_COUNT, np.bool_)
        result_states = chains.states.copy()
        is_possible = _compute_possible_mask(chains)
        required_count = required_count or is_possible.size
        max_operations = budget.remaining_operations
        spent_operations = 0.0
        sweep_count = _MIN_REPAIR_SWEEPS
        while is_possible.sum() < required_count and sweep_count <= _MAX_REPAIR_SWEEPS:
            if spent_operations >= max_operations:
                break
            is_short = sweep_count < _LARGE_BLOCK_REPAIR_SWEEPS
            moves = self.select_strongest_moves(self.SMALL_BUCKET_ENTRIES if is_short else self.LARGE_BUCKET_ENTRIES)
            soft_penalties = self.max_log_range * np.linspace(2, 10, sweep_count)
            for penalty in [*soft_penalties, self.hard_penalty * _FINAL_PENALTY_FACTOR]:
                chains.set_temperature(self.max_log_range, penalty)
                moves.run_sweeps(chains, 1)
                is_newly_possible = _compute_possible_mask(chains) & ~is_possible
                result_states[..., is_newly_possible] = chains.states[..., is_newly_possible]
                is_possible |= is_newly_possible
                spent_operations += moves.operations
                if is_possible.sum() >= required_count or spent_operations >= max_operations or budget.is_expired:
                    break
            if budget.is_expired:
                break
            sweep_count *= 4
        chains.states[:] = result_states
        chains.set_temperature(1)
        return is_possible

    def find_possible_state(self, budget: Budget, initial_codes: Codes | None = None) -> Codes:
        """Find an assignment of nonzero probability.

        Parameters
        ----------
        budget : Budget
            The budget for the search.
        initial_codes : ndarray of shape (variable_count,), optional
            It is returned if its probability is nonzero. Otherwise the search starts from it.

        Returns
        -------
        ndarray of shape (variable_count,)
            The state of each free variable.

        Raises
        ------
        NotConverged
            If the search finds none.
        """
        if initial_codes is not None and self.graph.compute_score(initial_codes) > -math.inf:
            return initial_codes
        chains = ChainBatch(self.graph, np.random.default_rng(0), pool=self.pool)
        is_possible = np.zeros(0, np.bool_)
        if initial_codes is not None:
            chains.states[0] = initial_codes[:, None]
            chains.set_temperature(0, self.hard_penalty)
            self.select_strongest_moves().run_sweeps(chains, 2)
            is_possible = _compute_possible_mask(chains)
        if not is_possible.any():
            is_possible = self.disperse_chains(chains, budget, required_count=1)
        if not is_possible.any():
            constant_assignments = self.graph.list_constant_assignments(1, Budget())
            if not constant_assignments:
                raise self.create_search_error()
            return constant_assignments[0]
        scores, _ = chains.compute_scores()
        best_lane = np.where(is_possible, scores[0], -np.inf).argmax()
        return chains.states[0, :, best_lane].copy()  # type: ignore[no-any-return]

    def create_search_error(self) -> NotConverged:
        """Create the error for a search that found no assignment of nonzero probability.

        Returns
        -------
        NotConverged
            The exception, for the caller to raise.
        """
        return NotConverged(
            f"The search found no assignment with nonzero probability given {self.graph.evidence}. "
            "The evidence may be impossible. Use an exact backend to check."
        )

    def measure_temperature_profile(
        self, moves: MCMCMoves, penalty: float, budget: Budget, until_frozen: bool = False
    ) -> TemperatureProfile:
        """Cool a batch of chains from infinite temperature, and record their statistics at each step.

        Parameters
        ----------
        moves : MCMCMoves
            The moves that update the chains.
        penalty : float
            The finite penalty for a violation.
        budget : Budget
            Once it is spent, the remaining steps are larger and shorter.
        until_frozen : bool, default False
            Whether to cool until the scores stop changing. Otherwise cooling ends at temperature 1.

        Returns
        -------
        TemperatureProfile
            The statistics at each inverse temperature.
        """
        chains = ChainBatch(self.graph, np.random.default_rng(0), pool=self.pool)
        self.randomize_states(chains)
        rows = []
        inverse_temperature = 0.0
        while True:
            chains.set_temperature(1 / max(inverse_temperature, 1 / MAX_TEMPERATURE), penalty)
            deviation, change_rate, is_frozen = self._measure_sweeps(chains, moves, penalty, budget)
            # Eight chains that agree have not ruled out other, rare states.
            min_deviation = 0.25 / inverse_temperature if inverse_temperature else 0
            rows.append((inverse_temperature, max(deviation, min_deviation), change_rate))
            if until_frozen and inverse_temperature:
                if is_frozen or inverse_temperature > _MAX_INVERSE_TEMPERATURE or budget.used_fraction >= 1:
                    break
            elif inverse_temperature == 1:
                break
            if budget.has_time_limit and budget.used_fraction > 2 and not until_frozen:
                rows.append((1, *rows[-1][1:]))  # no time remains to measure the other temperatures
                break
            if inverse_temperature:
                inverse_temperature *= _COOLING_RATIO if budget.used_fraction < 1 else _FAST_COOLING_RATIO
            else:  # the distribution barely changes until one variable's contribution to the score is significant
                inverse_temperature = 0.1 * math.sqrt(len(self.graph) + 1) / (deviation + 1e-3)
            if not until_frozen:
                inverse_temperature = min(inverse_temperature, 1.0)
        return TemperatureProfile(*np.transpose(rows))

    def _measure_sweeps(
        self, chains: ChainBatch, moves: MCMCMoves, penalty: float, budget: Budget
    ) -> tuple[float, float, bool]:
        """Run a few sweeps, and return the scores' standard deviation, the change rate and whether they are frozen."""
        scores = []
        for _ in range(1 if budget.used_fraction >= 1 else _SWEEPS_PER_TEMPERATURE):
            previous_states = chains.states.copy()
            moves.run_sweeps(chains, 1)
            scores.append(chains.compute_penalized_scores(penalty))
            budget.spend_operations(moves.operations + self.site_moves.operations)
        deviation = math.sqrt(np.var(scores[-2:], axis=1, ddof=1).mean())
        change_rate = (previous_states != chains.states).sum() / max(previous_states.size, 1)
        is_frozen = len(scores) > 1 and np.ptp(scores[1:], axis=0).max() <= 1e-9 * (1 + np.abs(scores).max())
        return deviation, change_rate, is_frozen


def _compute_possible_mask(chains: ChainBatch) -> Flags:
    """Return which chains of the first replica violate no factor."""
    _, violation_counts = chains.compute_scores()
    return violation_counts[0] == 0  # type: ignore[no-any-return]
