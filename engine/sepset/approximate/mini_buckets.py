"""Weighted mini-bucket elimination: an upper bound, and a proposal whose importance weights never exceed it."""

from itertools import pairwise

import numpy as np

from sepset.approximate.blocks import Block
from sepset.approximate.factor_graph import FactorGraph
from sepset.approximate.initial_states import sample_posterior_states
from sepset.approximate.markov_chains import ChainBatch
from sepset.approximate.mcmc_context import MCMCContext
from sepset.approximate.message_passing import MAX_PRODUCT_OPERATIONS_PER_ENTRY, MessagePassingState
from sepset.data.evidence import Evidence
from sepset.plugin import Draws
from sepset.runtime.budget import Budget
from sepset.runtime.progress import ProgressBar
from sepset.utils.typing import Codes, Flags, Floats
from sepset_kernels.approximate.bucket_elimination import BucketWorkspace, compute_mini_bucket_messages
from sepset_kernels.approximate.gibbs import evaluate_proposal
from sepset_kernels.simd import LANE_COUNT

_BUCKET_ENTRY_LIMITS = [4.0**power for power in range(1, 13)]  # tried in order, while they fit the budget
_MAX_ORDER_SEARCH_OPERATIONS = 2e8
_MAX_BUDGET_FRACTION = 0.7  # of the remaining budget, for one elimination pass
_CHUNK_OPERATIONS = 2e7  # of one kernel call, so that interrupts are handled promptly

# The cost model.
_MESSAGE_COST_FACTOR = 1.5
_OPERATIONS_PER_BUCKET = 1e3
_DRAW_OPERATIONS_PER_STATE = 3.0  # in addition to one for each term
_OPERATIONS_PER_DRAW = 50

# Reparameterization by TRW-S.
_TRIAL_BUCKET_ENTRIES = 256  # the size at which the bounds with and without it are compared
_MIN_ROUND_COUNT = 20  # it is skipped if the budget allows fewer
_MAX_ROUND_COUNT = 60
_ROUND_OPERATIONS_PER_SLOT = 100
_REPARAMETERIZATION_BYTES_PER_ENTRY = 16


class WeightedMiniBuckets:
    """Weighted mini-bucket elimination with the largest buckets that the memory and the budget allow.

    It sums out variables first and maximizes over the rest. It implements the `Drawer` protocol.

    Parameters
    ----------
    graph : FactorGraph
        The graph.
    is_maximized : ndarray of bool
        Which free variables are maximized.
    memory_limit : float
        The bytes available for the messages.
    budget : Budget
        The budget for finding an order and computing the messages.

    Attributes
    ----------
    graph : FactorGraph
        The graph.
    upper_bound : float
        The tightest upper bound found on log Z, or on the best score if any variable is maximized.
    log_bound : float
        The bound of the current messages, which no log importance weight exceeds.
    is_exact : bool
        Whether no bucket was split, so that the bound is the exact value.
    operations : float
        The cost of one draw.
    """

    def __init__(self, graph: FactorGraph, is_maximized: Flags, memory_limit: float, budget: Budget) -> None:
        self.graph = graph
        self._arrays = graph.arrays
        self._temperatures = np.where(is_maximized, 0.0, 1.0)
        self._memory_limit = memory_limit
        with budget.allocate_fraction(0.3):
            search_operations = min(budget.remaining_operations / 10, _MAX_ORDER_SEARCH_OPERATIONS)
            order = graph.find_elimination_order(is_maximized, search_operations)

        block = Block.from_elimination_order(graph, order, _BUCKET_ENTRY_LIMITS[-1])
        if block.is_split or not self._is_affordable(block, budget):
            trial_block = Block.from_elimination_order(graph, order, _TRIAL_BUCKET_ENTRIES)
            if self._is_affordable(trial_block, budget):
                self._reparameterize_graph(trial_block, budget)
            block = Block.from_elimination_order(graph, order, _BUCKET_ENTRY_LIMITS[0])
        self.upper_bound = self._compute_messages(block, budget)
        if block.is_split:
            # Larger buckets are split differently, and sometimes give a worse bound, so every size is tried.
            for max_bucket_entries in _BUCKET_ENTRY_LIMITS[1:]:
                larger_block = Block.from_elimination_order(graph, order, max_bucket_entries)
                if not self._is_affordable(larger_block, budget):
                    break
                if larger_block.message_entry_count != block.message_entry_count:
                    block = larger_block
                    self.upper_bound = min(self.upper_bound, self._compute_messages(block, budget))
        self.is_exact = not block.is_split
        records = block.buckets.records
        state_operations = records["term_stop"] - records["term_start"] + _DRAW_OPERATIONS_PER_STATE
        self.operations = float(graph.arrays.sizes[records["variable"]] @ state_operations) + _OPERATIONS_PER_DRAW

    def sample_proposal(self, draw_count: int, seed: int) -> tuple[Codes, Floats]:
        """Draw the free variables from the proposal. Maximized variables take their best states.

        Parameters
        ----------
        draw_count : int
            The number of draws.
        seed : int
            The random seed.

        Returns
        -------
        codes : ndarray of shape (free_variable_count, draw_count)
            The states.
        log_weights : ndarray of shape (draw_count,)
            The log importance weights.
        """
        chains = ChainBatch(self.graph, np.random.default_rng(seed), -(-draw_count // LANE_COUNT))
        log_weights = self._compute_log_weights(chains, should_draw=True)
        return chains.get_codes()[:, :draw_count], log_weights[:draw_count]

    def posterior_weights(self, seed: int) -> Floats:
        """Compute the importance weights of states from short Markov chains, which reveal mass that draws miss.

        Parameters
        ----------
        seed : int
            The random seed.

        Returns
        -------
        ndarray
            The log weight that each state would have as a draw.
        """
        codes = sample_posterior_states(MCMCContext(self.graph, self._memory_limit / 4), seed)
        chains = ChainBatch.from_codes(self.graph, np.random.default_rng(seed), codes)
        log_weights = self._compute_log_weights(chains, should_draw=False)
        return np.minimum(log_weights, self.log_bound)  # a proposal probability may underflow

    def draw(self, evidence: Evidence, count: int, seed: int) -> Draws:
        """Draw all the model's variables from the proposal.

        Parameters
        ----------
        evidence : Evidence
            Unused, because the graph is already conditioned on it.
        count : int
            The number of draws.
        seed : int
            The random seed.

        Returns
        -------
        Draws
            The states and their log importance weights.
        """
        codes, log_weights = self.sample_proposal(count, seed)
        return Draws(self.graph.to_model_codes(codes), log_weights)

    def _is_affordable(self, block: Block, budget: Budget) -> bool:
        """Return whether the messages of `block` fit both the memory limit and the budget."""
        copy_bytes = 0 if self._arrays is self.graph.arrays else self._arrays.log_tables.nbytes
        if _estimate_bytes(block) + copy_bytes > self._memory_limit:
            return False
        return _estimate_operations(block) <= _MAX_BUDGET_FRACTION * budget.remaining_operations

    def _compute_log_weights(self, chains: ChainBatch, should_draw: bool) -> Floats:
        """Return the log importance weight of each chain's state, after drawing that state if `should_draw`."""
        log_probabilities = np.zeros((len(chains.states), LANE_COUNT))
        evaluate_proposal(
            self._arrays,
            self._block.buckets,
            self._shifts,
            self._messages,
            self._temperatures,
            chains.replicas,
            should_draw,
            log_probabilities,
        )
        scores, violation_counts = chains.compute_scores()
        return np.where(violation_counts > 0, -np.inf, self.graph.log_constant + scores - log_probabilities).ravel()

    def _reparameterize_graph(self, trial_block: Block, budget: Budget) -> None:
        """Reparameterize the factors by TRW-S, and keep the result if it tightens the bound of `trial_block`."""
        arrays = self.graph.arrays
        if _REPARAMETERIZATION_BYTES_PER_ENTRY * arrays.factors["entry_count"].sum() > self._memory_limit:
            return
        if _MIN_ROUND_COUNT * _ROUND_OPERATIONS_PER_SLOT * arrays.slot_variables.size > budget.remaining_operations:
            return
        message_state = MessagePassingState(self.graph, MAX_PRODUCT_OPERATIONS_PER_ENTRY)
        original_bound = self._compute_messages(trial_block, budget)
        with budget.allocate_fraction(0.1) as trws_budget:
            for round_index in range(_MAX_ROUND_COUNT):
                message_state.run_trws_sweep(1, recompute_all=round_index == 0)
                message_state.run_trws_sweep(-1)
                trws_budget.spend_operations(message_state.operations)
                if trws_budget.used_fraction >= 1:
                    break
        self._arrays = message_state.reparameterize_graph()
        if self._compute_messages(trial_block, budget) > original_bound:
            self._arrays = self.graph.arrays

    def _compute_messages(self, block: Block, budget: Budget) -> float:
        """Eliminate the variables of `block`, make its messages the current proposal, and return their bound."""
        graph = self.graph
        records = block.buckets.records
        sizes = graph.arrays.sizes[records["variable"]]
        records["shift_offset"] = sizes.cumsum() - sizes
        self._messages = np.empty(0)  # frees the previous messages before the new ones are allocated
        self._messages = np.zeros(block.message_entry_count + LANE_COUNT)
        self._shifts = np.empty(sizes.sum())
        self._block = block
        workspace = BucketWorkspace(
            messages=self._messages,
            table=np.empty(block.max_table_entry_count),
            offsets=np.empty(block.max_message_entry_count, np.int32),
            variable_strides=np.zeros(len(graph), np.int64),
        )

        # A chunk ends between two variables, never between the mini-buckets of one.
        variable_starts = np.flatnonzero(np.diff(records["variable"], prepend=-1))
        cumulative_operations = np.cumsum(20.0 * (records["entry_count"] + 10) * sizes)
        chunk_indices = cumulative_operations[variable_starts] // _CHUNK_OPERATIONS
        chunk_starts = variable_starts[np.flatnonzero(np.diff(chunk_indices, prepend=-1))]
        chunk_boundaries = [*chunk_starts.tolist(), records.size]
        log_bound = graph.log_constant
        with ProgressBar(len(chunk_boundaries)) as progress:
            for bucket_start, bucket_stop in pairwise(chunk_boundaries):
                log_bound += compute_mini_bucket_messages(
                    self._arrays, block.buckets, bucket_start, bucket_stop, self._temperatures, self._shifts, workspace
                )
                progress.advance(1)
        budget.spend_operations(_estimate_operations(block))
        self.log_bound = log_bound
        return log_bound


def _estimate_operations(block: Block) -> float:
    """Return the cost of the messages of `block`. Moment matching fills the tables of split buckets twice."""
    pass_count = 2 if block.is_split else 1
    message_operations = _MESSAGE_COST_FACTOR * block.message_operations * pass_count
    return message_operations + _OPERATIONS_PER_BUCKET * block.buckets.records.size


def _estimate_bytes(block: Block) -> float:
    """Return the memory of the messages, the workspace and the plan of `block`."""
    float_bytes = 8.0 * (block.message_entry_count + block.max_table_entry_count)
    offset_bytes = 4.0 * block.max_message_entry_count
    return float_bytes + offset_bytes + 3 * block.buckets.records.nbytes
