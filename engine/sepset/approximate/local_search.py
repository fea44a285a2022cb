"""Local search for the MPE: simulated annealing, large-neighborhood search, and fusion moves on their results."""

import math
import time
from typing import NamedTuple

import numpy as np

from sepset.approximate.markov_chains import ChainBatch, MCMCMoves
from sepset.approximate.mcmc_context import MCMCContext
from sepset.plugin import Answer
from sepset.runtime.budget import OPERATIONS_PER_SECOND, Budget
from sepset.runtime.nested_pool import NestedPool
from sepset.runtime.options import Options
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.typing import Codes
from sepset_kernels.approximate.assignment_scores import fuse_assignments
from sepset_kernels.simd import LANE_COUNT

_RELATIVE_SCORE_TOLERANCE = 1e-12  # a smaller gain is rounding error

# The length of the rounds. Costs in sweeps refer to single-site sweeps.
_FIRST_ROUND_SWEEPS = 30
_ROUND_GROWTH_RATIO = 1.25
_MAX_ROUND_OPERATIONS = 1e9
_MAX_ROUND_BUDGET_FRACTION = 0.6  # the rest is for the neighborhood search
_ROUND_OVERHEAD_SWEEPS = 40  # the cost of a round in addition to its annealing
_FUSION_SWEEPS = 10  # the cost of merging one chain into the incumbent

# Without a time limit, the search stops after _STALL_RATIO times the work up to the last improvement, plus a minimum.
_STALL_RATIO = 3
_MIN_OPERATIONS_PER_VARIABLE = 3e6
_MAX_COUNTED_VARIABLES = 1000  # the minimum stops growing at this number of variables

# The annealing schedule.
_MIN_STAGE_COUNT = 32
_MAX_STAGE_OPERATIONS = 4e6  # the clock is checked between stages
_OPERATIONS_PER_STAGE = 3e4  # the Python overhead
_INITIAL_CHANGE_RATIO = 0.6  # the change rate at which annealing starts, relative to infinite temperature
_MIN_TEMPERATURE_RATIO = 8  # between the first and the last temperature
_MAX_RESTART_COOLING = 0.6  # a restart from the incumbent skips up to this fraction of the schedule

# The neighborhood search, which moves to the next bucket size after two blocks without improvement.
_BUCKET_ENTRY_LIMITS = (64, 512, 4096)
_MIN_BUCKET_ENTRIES = 16
_MAX_BLOCK_ENTRIES = 1e7  # over all buckets
_BLOCK_GROWTH_SWEEPS = 200  # the remaining time, in sweeps, that one more block requires
_BLOCK_OVERHEAD_SWEEPS = 20
_OPERATIONS_PER_BLOCK = 1e5  # the Python overhead


class Incumbent:
    """The best assignment found so far for a factor graph, and the tightest upper bound on the best score.

    Parameters
    ----------
    context : MCMCContext
        The graph and its moves.

    Attributes
    ----------
    context : MCMCContext
        The graph and its moves.
    graph : FactorGraph
        The graph.
    codes : ndarray of shape (variable_count,) or None
        The best assignment of the free variables, or None before the first candidate.
    score : float
        Its log weight, initially -inf.
    upper_bound : float
        An upper bound on the best score, initially inf. Callers lower it.
    """

    def __init__(self, context: MCMCContext) -> None:
        self.context = context
        self.graph = context.graph
        self.codes: Codes | None = None
        self.score = -math.inf
        self.upper_bound = math.inf

    @property
    def is_optimal(self) -> bool:
        """Whether the score reaches the upper bound, up to rounding error."""
        return Answer((self.codes, self.score), upper=self.upper_bound).is_proved

    def add_candidate(self, codes: Codes) -> bool:
        """Adopt the states of a candidate in each connected region where it differs and scores higher.

        Parameters
        ----------
        codes : ndarray of shape (variable_count,)
            An assignment of the free variables.

        Returns
        -------
        bool
            Whether the score increased.
        """
        previous_score = self.score
        if self.codes is None:
            self.codes = np.array(codes, np.int32)
        else:
            arrays = self.graph.arrays
            candidate = np.ascontiguousarray(codes, np.int32)
            region = np.empty(len(self.graph), np.int64)
            is_visited = np.zeros(len(self.graph) + arrays.factors.size, np.int32)
            gain = fuse_assignments(arrays, self.codes, candidate, self.context.hard_penalty, region, is_visited)
            if not gain:
                return False
        self.score = self.graph.compute_score(self.codes)
        if previous_score == -math.inf:
            return self.score > previous_score
        return self.score > previous_score + _RELATIVE_SCORE_TOLERANCE * abs(self.score)

    def to_answer(self, budget: Budget) -> Answer:
        """Convert the incumbent to the answer to an `MPE` query.

        Parameters
        ----------
        budget : Budget
            The budget for finding an assignment of nonzero probability, if there is none yet.

        Returns
        -------
        Answer
            The states of all the model's variables and their score. It is exact if the score reaches the bound.

        Raises
        ------
        NotConverged
            If no assignment of nonzero probability is found.
        """
        if self.codes is None or self.score == -math.inf:
            self.codes = self.context.find_possible_state(budget, self.codes)
            self.score = self.graph.compute_score(self.codes)
        upper_bound = None if self.upper_bound == math.inf else max(self.upper_bound, self.score)
        value = (self.graph.to_model_codes(self.codes), self.score)
        return Answer(value, lower=self.score, upper=upper_bound, exact=self.is_optimal)


class _AnnealingTask(NamedTuple):
    """The work of one batch of chains in one round."""

    chains: ChainBatch
    moves: MCMCMoves
    sweep_count: int
    initial_temperature: float
    initial_codes: Codes | None
    """None for random initial states."""


class LocalSearch:
    """Rounds of simulated annealing of increasing length, which start from random states or from the incumbent.

    Parameters
    ----------
    incumbent : Incumbent
        The best assignment so far, which the search updates.
    options : Options
        The options of the call. `iterations` requests one round with that many sweeps.
    use_neighborhoods : bool
        Whether to follow annealing by moving each chain to the exact optimum of one large random block after another.
    """

    def __init__(self, incumbent: Incumbent, options: Options, use_neighborhoods: bool) -> None:
        self._incumbent = incumbent
        self._context = incumbent.context
        self._options = options
        self._use_neighborhoods = use_neighborhoods
        self._budget = options.budget()

    def improve_incumbent(self) -> None:
        """Search until the bound is reached or the budget is spent, or, without a time limit, until progress stalls."""
        incumbent = self._incumbent
        graph = incumbent.graph
        budget = self._budget
        options = self._options
        if incumbent.is_optimal or not len(graph):
            return
        sweep_operations = self._context.site_moves.operations
        overhead_operations = _ROUND_OVERHEAD_SWEEPS * sweep_operations
        has_time = not budget.has_time_limit or budget.remaining_operations >= 3 * overhead_operations
        if incumbent.codes is not None and not has_time:
            return
        self._select_temperatures()
        batch_count = max(options.threads, 2) if budget.has_time_limit else 2
        batches = [ChainBatch(graph, rng) for rng in np.random.default_rng(options.get("seed")).spawn(batch_count)]
        min_operations = _MIN_OPERATIONS_PER_VARIABLE * min(len(graph), _MAX_COUNTED_VARIABLES)
        planned_operations = _FIRST_ROUND_SWEEPS * sweep_operations
        spent_operations = 0.0
        operations_at_improvement = 0.0
        slowdown = 1.0  # the ratio of a round's measured time to its estimated time
        round_index = 0
        # The tasks poll `self._budget`, which expires when this block exits, so that an interrupt stops them.
        with NestedPool(options.threads, 1) as pool, budget.allocate_fraction() as self._budget:
            while True:
                start_time = time.monotonic()
                available_operations = budget.remaining_operations - overhead_operations
                task_operations = min(planned_operations, _MAX_ROUND_BUDGET_FRACTION * available_operations / slowdown)
                tasks = [
                    self._create_task(chains, round_index, batch_index, max(task_operations, 0))
                    for batch_index, chains in enumerate(batches)
                ]
                round_operations = sum(pool.map_with_subpools(self._run_task, tasks, tasks[0].moves.task_count))
                spent_operations += round_operations
                round_index += 1
                if self._merge_chains(batches):
                    operations_at_improvement = spent_operations
                budget.spend_operations(round_operations)
                pool.advance_to(budget.used_fraction)
                if budget.has_time_limit:
                    elapsed_operations = (time.monotonic() - start_time) * OPERATIONS_PER_SECOND
                    slowdown = elapsed_operations / max(task_operations, sweep_operations)
                elif spent_operations >= _STALL_RATIO * operations_at_improvement + min_operations:
                    return
                is_exhausted = budget.remaining_operations <= overhead_operations
                if incumbent.is_optimal or is_exhausted or options.get("iterations"):
                    return
                max_operations = max(_MAX_ROUND_OPERATIONS, planned_operations)
                planned_operations = min(_ROUND_GROWTH_RATIO * planned_operations, max_operations)

    def _merge_chains(self, batches: list[ChainBatch]) -> bool:
        """Merge the chains' states into the incumbent, best first, and return whether its score increased."""
        context = self._context
        scores = np.concatenate([chains.compute_penalized_scores(context.hard_penalty) for chains in batches])
        fusion_operations = _FUSION_SWEEPS * context.site_moves.operations
        has_improved = False
        for chain_index in np.argsort(-scores, kind="stable").tolist():
            batch_index, lane = divmod(chain_index, LANE_COUNT)
            has_improved |= self._incumbent.add_candidate(batches[batch_index].states[0, :, lane])
            if self._budget.has_time_limit and self._budget.remaining_operations < fusion_operations:
                break
        return has_improved

    def _select_temperatures(self) -> None:
        """Set the initial penalty and the range of the annealing schedule from a temperature profile."""
        context = self._context
        self._penalty = 2 * context.max_log_range
        with self._budget.allocate_fraction(0.15) as budget:
            profile = context.measure_temperature_profile(context.site_moves, self._penalty, budget, until_frozen=True)
        inverse_temperatures = profile.inverse_temperatures
        slow_indices = np.flatnonzero(profile.change_rates < _INITIAL_CHANGE_RATIO * profile.change_rates[0])
        initial_index = slow_indices[0] if slow_indices.size else len(inverse_temperatures) - 1
        self._max_temperature = 1 / inverse_temperatures[max(initial_index, 1)]
        self._min_temperature = min(1 / inverse_temperatures[-1], self._max_temperature / _MIN_TEMPERATURE_RATIO)

    def _create_task(self, chains: ChainBatch, round_index: int, batch_index: int, operations: float) -> _AnnealingTask:
        """Plan a batch's round. Odd rounds start at the incumbent. If factors have zeros, half the tasks use blocks."""
        context = self._context
        use_blocks = context.graph.has_zeros and (round_index // 2 + batch_index) % 2 == 0
        moves = context.select_strongest_moves() if use_blocks else context.site_moves
        sweep_count = self._options.get("iterations") or int(operations / moves.operations) + 1
        incumbent_codes = self._incumbent.codes
        if round_index % 2 == 0 or incumbent_codes is None:
            return _AnnealingTask(chains, moves, sweep_count, self._max_temperature, None)
        skipped_fraction = _MAX_RESTART_COOLING * chains.rng.random()
        temperature = self._max_temperature * (self._min_temperature / self._max_temperature) ** skipped_fraction
        return _AnnealingTask(chains, moves, sweep_count, temperature, incumbent_codes.copy())

    def _run_task(self, task: _AnnealingTask, pool: ThreadPool) -> float:
        """Anneal a batch on a geometric schedule, optionally search its neighborhoods, and return the cost."""
        chains, moves, sweep_count, initial_temperature, initial_codes = task
        chains.pool = pool
        budget = self._budget
        if initial_codes is None:
            self._context.randomize_states(chains)
        else:
            chains.states[0] = initial_codes[:, None]
        sweep_operations = sweep_count * moves.operations
        stage_count = min(max(_MIN_STAGE_COUNT, int(sweep_operations / _MAX_STAGE_OPERATIONS)), sweep_count)
        temperatures = np.geomspace(initial_temperature, self._min_temperature, stage_count + 1)[1:]
        for stage_index, temperature in enumerate(temperatures):
            if budget.is_expired:
                break
            chains.set_temperature(temperature, self._penalty * (initial_temperature / temperature) ** 0.5)
            sweep_start = sweep_count * stage_index // stage_count
            sweep_stop = sweep_count * (stage_index + 1) // stage_count
            moves.run_sweeps(chains, sweep_stop - sweep_start)
        chains.set_temperature(0, self._context.hard_penalty)
        moves.run_sweeps(chains, 1)
        operations = sweep_operations + _OPERATIONS_PER_STAGE * stage_count
        if self._use_neighborhoods:
            operations += self._search_neighborhoods(chains, 2 * operations)
        return operations

    def _search_neighborhoods(self, chains: ChainBatch, max_operations: float) -> float:
        """Optimize random blocks exactly in each chain, after replacing the worst by the incumbent. Return the cost."""
        context = self._context
        budget = self._budget
        variable_count = len(chains.graph)
        sweep_operations = context.site_moves.operations
        if self._incumbent.codes is not None:
            worst_lane = np.argmin(chains.compute_penalized_scores(context.hard_penalty))
            chains.states[0, :, worst_lane] = self._incumbent.codes
        total_score = chains.compute_penalized_scores(context.hard_penalty).sum()
        size_limit = max(int(_MAX_BLOCK_ENTRIES / variable_count), _MIN_BUCKET_ENTRIES)
        spent_operations = 0.0
        stall_count = 0
        while stall_count < 2 * len(_BUCKET_ENTRY_LIMITS) and spent_operations < max_operations:
            if budget.is_expired:
                break
            if budget.has_time_limit and budget.remaining_operations < _BLOCK_GROWTH_SWEEPS * sweep_operations:
                break
            max_bucket_entries = min(_BUCKET_ENTRY_LIMITS[stall_count // 2], context.max_bucket_entries, size_limit)
            seeds = chains.rng.permutation(variable_count)
            variables_per_seed = 4 << int(chains.rng.integers(8))
            block = context.block_finder.grow_block(seeds, variables_per_seed, max_bucket_entries)
            chains.resample_block(block)
            previous_score = total_score
            total_score = chains.compute_penalized_scores(context.hard_penalty).sum()
            block_operations = block.message_operations + _BLOCK_OVERHEAD_SWEEPS * sweep_operations
            spent_operations += block_operations + _OPERATIONS_PER_BLOCK
            if total_score <= previous_score + _RELATIVE_SCORE_TOLERANCE * abs(previous_score):
                stall_count += 1
        return spent_operations
