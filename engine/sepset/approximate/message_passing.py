"""The messages of a factor graph, and sweeps over its variables."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sepset.approximate.factor_graph import FactorGraph
from sepset.approximate.sweep_schedule import SweepSummary, allocate_thread_scratch, plan_sweep
from sepset.runtime.nested_pool import SERIAL_POOL
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.typing import Codes
from sepset_kernels.approximate.decoding import decode_states
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.approximate.message_layout import (
    FACTOR_VISIT_DTYPE,
    MessageBuffers,
    SweepDependencies,
    index_messages,
)
from sepset_kernels.approximate.message_passing import reparameterize_factors, update_trws_messages

MAX_PRODUCT_OPERATIONS_PER_ENTRY = 1.5
"""The cost of one table entry in a max-product or TRW-S message."""
_OPERATIONS_PER_SWEEP = 5e3  # the Python overhead
_FREE_SCRATCH_ENTRY_COUNT = 1 << 18  # beyond this, the additional threads' scratch memory is limited by the messages


class MessagePassingState:
    """The log-space messages of a factor graph, and the schedule by which sweeps visit its variables.

    The variables are in index order. On a forest they are in breadth-first order, so that a backward and a forward
    sweep are exact.

    Parameters
    ----------
    graph : FactorGraph
        The graph.
    operations_per_entry : float
        The cost of one table entry in a message, which depends on the algorithm.
    pool : ThreadPool, optional
        The threads that share each sweep. Without a pool, sweeps are not divided into tasks.
    can_reorder : bool, default False
        Whether a graph with cycles may be swept in another order. TRW-S and decoding do not allow that.

    Attributes
    ----------
    graph : FactorGraph
        The graph.
    is_forest : bool
        Whether the graph has no cycles.
    messages : MessageBuffers
        The messages, initially uniform, and the beliefs.
    operations : float
        The cost of one sweep.
    """

    def __init__(
        self, graph: FactorGraph, operations_per_entry: float, pool: ThreadPool | None = None, can_reorder: bool = False
    ) -> None:
        arrays = graph.arrays
        self.graph = graph
        self.is_forest = graph.is_forest
        self._pool = pool or SERIAL_POOL
        order = graph.sort_by_distance(0) if self.is_forest else np.arange(len(graph))
        incidence_flags = np.empty(arrays.slot_variables.size, np.uint8)
        slot_starts = np.empty(arrays.slot_variables.size, np.int64)
        dependencies = SweepDependencies(np.empty(len(graph) + 1), *np.empty((2, len(graph)), np.int32))
        visits = np.zeros(arrays.factors.size, FACTOR_VISIT_DTYPE)
        message_entry_count, max_entry_count = index_messages(
            arrays, order, float(operations_per_entry), visits, incidence_flags, slot_starts, dependencies
        )
        schedule = plan_sweep(
            dependencies.cumulative_costs,
            None if pool is None else dependencies.levels,
            dependencies.first_neighbors if can_reorder and not self.is_forest else None,
        )
        affordable_thread_count = 1 + (_FREE_SCRATCH_ENTRY_COUNT + message_entry_count) // (max_entry_count + 2)
        schedule.max_thread_count = min(schedule.max_thread_count, affordable_thread_count)
        thread_count = min(self._pool.thread_count, schedule.max_thread_count)
        self._schedule = schedule
        self.operations = schedule.operations + _OPERATIONS_PER_SWEEP
        self.messages = MessageBuffers(
            order=order,
            incidence_flags=incidence_flags,
            slot_starts=slot_starts,
            inward=np.zeros(message_entry_count),
            outward=np.zeros(message_entry_count),
            beliefs=arrays.log_unaries.copy(),
            scratch=allocate_thread_scratch(thread_count, max_entry_count + 2),
            state_scratch=allocate_thread_scratch(thread_count, int(arrays.sizes.max(initial=0))),
        )

    def run_sweeps(
        self,
        kernel: Callable[..., None],
        *arguments: Any,
        direction: int = 1,
        sweep_count: int = 1,
        tolerance: float = -math.inf,
    ) -> SweepSummary:
        """Run sweeps over the variables in alternating directions.

        Parameters
        ----------
        kernel : callable
            Called as `kernel(queue, thread_index, batch, graph.arrays, messages, *arguments)`.
        *arguments
            Its other arguments.
        direction : {1, -1}, default 1
            The direction of the first sweep.
        sweep_count : int, default 1
            The maximum number of sweeps.
        tolerance : float, default -inf
            The sweeps stop once no task's result exceeds this, or one is -inf.

        Returns
        -------
        SweepSummary
            The number of sweeps that ran, and their results.
        """
        return self._schedule.run_sweeps(
            self._pool,
            kernel,
            self.graph.arrays,
            self.messages,
            *arguments,
            direction=direction,
            sweep_count=sweep_count,
            tolerance=tolerance,
        )

    def run_trws_sweep(self, direction: int, recompute_all: bool = False) -> float:
        """Run one sweep of sequential tree-reweighted message passing (TRW-S).

        Parameters
        ----------
        direction : {1, -1}
            Forward or backward.
        recompute_all : bool, default False
            Whether to recompute all messages. If false, the previous sweep must have had the opposite direction.

        Returns
        -------
        float
            An upper bound on the best score.
        """
        return self.graph.log_constant + self.run_sweeps(update_trws_messages, recompute_all, direction=direction).total

    def reparameterize_graph(self) -> GraphArrays:
        """Move the messages from the unary weights into the factors, which preserves the distribution.

        Returns
        -------
        GraphArrays
            A new graph in which no table is shared.
        """
        arrays = self.graph.arrays
        factors = arrays.factors.copy()
        log_unaries = arrays.log_unaries.copy()
        log_tables = np.empty(factors["entry_count"].sum())
        reparameterize_factors(arrays, self.messages, log_unaries, log_tables)
        factors["offset"] = factors["entry_count"].cumsum() - factors["entry_count"]
        factors["multiplier"] = 1
        return arrays._replace(log_unaries=log_unaries, factors=factors, log_tables=log_tables)

    def decode_assignment(self) -> Codes:
        """Assign each variable its best state given the earlier ones, using the messages of a backward sweep.

        Returns
        -------
        ndarray of shape (variable_count,)
            The state of each free variable.
        """
        codes = np.full(len(self.graph), -1, np.int32)
        self.run_sweeps(decode_states, codes)
        return codes
