"""The search for the elimination order of a costly plan: greedy restarts and then simulated annealing, on threads.

The search runs in rounds. A round's tasks depend only on the results of earlier rounds, and operations are counted
instead of timed, so the order is the same for any number of threads unless a time limit expires.
"""

from contextvars import copy_context
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sepset.exact.elimination_order import (
    BYTES_PER_EDGE_ROW,
    HEURISTICS,
    EliminationOrder,
    compute_max_search_operations,
    improve_order,
    is_time_expired,
    run_restart,
)
from sepset.exact.reduced_model import ReducedModel
from sepset.runtime.thread_pool import ThreadPool

_MIN_PARALLEL_SEARCH_OPERATIONS = 2e7  # a shorter search starts no threads, and compiles no further kernel
_MAX_ROUND_TASK_COUNT = 32
_MAX_ROUND_OPERATIONS = 3e8  # KeyboardInterrupt is handled between rounds
_RESTART_BUDGET_FRACTION = 0.2  # for the randomized restarts that precede annealing
_EDGE_ROWS_PER_EDGE = 16  # the most that a restart allocates, if its edge table grows once

_SWEEP_COUNT = 16  # many short chains from the best order gain about as much as one long chain
_INITIAL_INVERSE_TEMPERATURES = (1.0, 1.5, 2.0, 3.0)  # the chains of a round alternate among these
_FINAL_INVERSE_TEMPERATURE = 14.0
_OPERATIONS_PER_VISIT = 2.0
_OPERATIONS_PER_ANNEALING_ROUND = 2e5  # the overhead in Python
_OPERATIONS_PER_SWEPT_VARIABLE = 250.0  # an estimate for the first round

_MIN_IMPROVEMENT_RATIO = 0.95  # a round stalls unless it reduces the cost below this fraction of the last improvement
_MAX_STALLED_ROUND_COUNT = 4
_SPECULATIVE_BUDGET_FRACTION = 0.15  # for rounds that have not repaid their cost, until too many have stalled
_NEGLIGIBLE_BUDGET_FRACTION = 0.01  # spent even if the search has stalled


def search_order(
    reduced_model: ReducedModel,
    variables: NDArray[Any],
    first_order: EliminationOrder,
    operations_per_entry: float,
    max_bytes: float,
    thread_count: int,
) -> EliminationOrder:
    """Return the cheapest order that a search finds, if each entry of its cliques is worth `operations_per_entry`.

    `variables` holds the records of `reduced_model`, with their phases set. The search takes about `max_bytes` at most.
    """
    max_operations = compute_max_search_operations(first_order.entry_count, operations_per_entry)
    if max_operations < _MIN_PARALLEL_SEARCH_OPERATIONS:
        return improve_order(reduced_model, variables, first_order, operations_per_entry, max_bytes)
    search = _OrderSearch(reduced_model, variables, first_order, operations_per_entry, max_bytes)
    with ThreadPool(search.limit_thread_count(thread_count), 1) as pool:
        search.run_restarts(pool, len(HEURISTICS) - 1, budget_fraction=1)
        search.run_restarts(pool, _MAX_ROUND_TASK_COUNT, _RESTART_BUDGET_FRACTION)
        while search.is_worth_continuing():
            if search.can_anneal():
                search.run_annealing_round(pool)
            else:
                search.run_restarts(pool, _MAX_ROUND_TASK_COUNT, budget_fraction=1)
    return search.best_order


class _OrderSearch:
    """The best order so far, and the operations spent on finding it."""

    def __init__(
        self,
        reduced_model: ReducedModel,
        variables: NDArray[Any],
        first_order: EliminationOrder,
        operations_per_entry: float,
        max_bytes: float,
    ) -> None:
        from sepset_kernels.exact.order_annealing import SEPARATOR_CAPACITY, TREE_NODE_DTYPE

        self.best_order = first_order
        self._reduced_model = reduced_model
        self._variables = variables
        self._operations_per_entry = operations_per_entry
        self._max_bytes = max_bytes
        self._tree_size = variables.size + reduced_model.form.factor_count
        self._separator_buffer_size = SEPARATOR_CAPACITY * variables.size + reduced_model.form.scope_variables.size
        self._chain_bytes = TREE_NODE_DTYPE.itemsize * self._tree_size + 4 * self._separator_buffer_size
        self._is_in_graph = variables["is_included"] & (variables["size"] > 1)

        self._restart_count = 1
        self._restart_operations = first_order.search_operations
        self._chain_operations = _OPERATIONS_PER_SWEPT_VARIABLE * _SWEEP_COUNT * int(self._is_in_graph.sum())
        self._spent_operations = first_order.search_operations
        self._history = [(0.0, first_order.entry_count)]  # the spent operations and the best cost after each round
        self._improved_entry_count = first_order.entry_count
        self._stalled_round_count = 0

    def limit_thread_count(self, thread_count: int) -> int:
        """Return how many of `thread_count` threads have memory for their tasks."""
        restart_bytes = BYTES_PER_EDGE_ROW * _EDGE_ROWS_PER_EDGE * self.best_order.edge_count
        task_bytes = restart_bytes + self._chain_bytes
        return max(int(min(thread_count, self._max_bytes / task_bytes)), 1)

    def can_anneal(self) -> bool:
        """Return whether there is a complete order, and one chain fits in the memory limit and in a round."""
        fits_limits = self._chain_bytes <= self._max_bytes and self._chain_operations <= _MAX_ROUND_OPERATIONS
        return self.best_order.is_complete and fits_limits

    def is_worth_continuing(self) -> bool:
        """Return whether another round is likely to save more than it costs, or costs little beside the plan."""
        spent_operations = self._spent_operations
        if self._get_remaining_operations() <= 0:
            return False
        entry_count = self.best_order.entry_count
        plan_operations = self._operations_per_entry * entry_count
        if spent_operations < _NEGLIGIBLE_BUDGET_FRACTION * plan_operations:
            return True
        if self._stalled_round_count >= _MAX_STALLED_ROUND_COUNT:
            return False
        if spent_operations < _SPECULATIVE_BUDGET_FRACTION * plan_operations:
            return True
        # The second half of the search predicts the next round.
        earlier_operations, earlier_entry_count = max(item for item in self._history if item[0] <= spent_operations / 2)
        saved_operations = self._operations_per_entry * (earlier_entry_count - entry_count)
        return saved_operations > spent_operations - earlier_operations

    def run_restarts(self, pool: ThreadPool, max_task_count: int, budget_fraction: float) -> None:
        """Run a round of greedy restarts, which spends about `budget_fraction` of the remaining operations at most."""
        task_count = self._choose_task_count(self._restart_operations, max_task_count, budget_fraction)
        if task_count == 0:
            return
        initial_order = self.best_order
        context = copy_context()  # has the budget, which the threads would lack

        def run_task(index: int) -> EliminationOrder:
            arguments = (self._reduced_model, self._variables, initial_order, index, self._max_bytes)
            return context.copy().run(run_restart, *arguments)

        operations = 0.0
        for order in pool.map(run_task, range(self._restart_count, self._restart_count + task_count)):
            operations += order.search_operations
            if order.is_complete and order.entry_count < self.best_order.entry_count:
                self.best_order = order
        self._restart_count += task_count
        self._restart_operations = operations / task_count
        self._record_round(operations)

    def run_annealing_round(self, pool: ThreadPool) -> None:
        """Anneal the best order in several chains, and keep the cheapest result unless it is worse."""
        from sepset_kernels.exact.order_annealing import EDGE_COUNT, TREE_NODE_DTYPE, VISIT_COUNT, anneal_orders

        chain_count = max(self._choose_task_count(self._chain_operations, _MAX_ROUND_TASK_COUNT, 0.25), 1)
        thread_count = min(pool.thread_count, chain_count)
        round_index = len(self._history)
        initial_values = np.take(_INITIAL_INVERSE_TEMPERATURES, round_index + np.arange(chain_count), mode="wrap")
        exponents = np.linspace(0, 1, _SWEEP_COUNT)
        inverse_temperatures = initial_values[:, None] ** (1 - exponents) * _FINAL_INVERSE_TEMPERATURE**exponents
        initial_sequence = self.best_order.sequence[self._is_in_graph[self.best_order.sequence]]
        sequences = np.empty((chain_count, initial_sequence.size), np.int64)
        clique_sizes = np.zeros((chain_count, self._variables.size))
        counters = np.zeros((chain_count, 2), np.int64)
        form = self._reduced_model.form
        pool.run_kernel(
            anneal_orders,
            form.scope_starts,
            form.scope_variables,
            self._reduced_model.factor_mask,
            self._variables,
            initial_sequence,
            inverse_temperatures,
            np.uint64(round_index),
            np.empty((thread_count, self._tree_size), TREE_NODE_DTYPE),
            np.empty((thread_count, self._separator_buffer_size), np.int32),
            sequences,
            clique_sizes,
            counters,
            task_count=chain_count,
        )
        operations = _OPERATIONS_PER_VISIT * int(counters[:, VISIT_COUNT].sum())
        self._chain_operations = max(operations / chain_count, 1)
        entry_counts = clique_sizes.sum(axis=1)
        best_chain = entry_counts.argmin()
        if entry_counts[best_chain] <= self.best_order.entry_count:
            sequence = sequences[best_chain]
            self.best_order = self.best_order._replace(
                sequence=sequence[np.argsort(self._variables["phase"][sequence], kind="stable")],
                clique_sizes=clique_sizes[best_chain].copy(),
                entry_count=float(entry_counts[best_chain]),
                edge_count=int(counters[best_chain, EDGE_COUNT]),
            )
        self._record_round(operations + _OPERATIONS_PER_ANNEALING_ROUND)

    def _get_remaining_operations(self) -> float:
        if is_time_expired():
            return 0
        max_operations = compute_max_search_operations(self.best_order.entry_count, self._operations_per_entry)
        return max_operations - self._spent_operations

    def _choose_task_count(self, task_operations: float, max_task_count: int, budget_fraction: float) -> int:
        """Return the number of tasks that `budget_fraction` of the remaining operations pays for, rounded up."""
        round_operations = min(budget_fraction * self._get_remaining_operations(), _MAX_ROUND_OPERATIONS)
        return int(np.clip(np.ceil(round_operations / max(task_operations, 1)), 0, max_task_count))

    def _record_round(self, operations: float) -> None:
        self._spent_operations += operations
        entry_count = self.best_order.entry_count
        self._history.append((self._spent_operations, entry_count))
        self._stalled_round_count += 1
        if entry_count < _MIN_IMPROVEMENT_RATIO * self._improved_entry_count:
            self._improved_entry_count = entry_count
            self._stalled_round_count = 0
