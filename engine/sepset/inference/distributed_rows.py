"""Distribution of a frame's rows over an executor, in chunks that the selected backend answers."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from sepset.inference.answers import build_combined_answer
from sepset.inference.strategies import QueryDispatcher
from sepset.plugin import Answer, Cost
from sepset.queries import RowQuery
from sepset.results import Info
from sepset.runtime.budget import Budget
from sepset.runtime.progress import ProgressBar

if TYPE_CHECKING:
    from sepset.exact.elimination_order import EliminationOrder
    from sepset.runtime.executors.base import Cluster

_MAX_CHUNK_BYTES = 1 << 22
"""The size of the encoded rows of one task, at one byte per discrete cell and eight per continuous cell."""
_COMPUTE_TIME_FRACTION = 0.9
"""The fraction of a task's time that its solver gets. The remainder is for data transfer."""


class DistributedRowSolver:
    """A solver that sends chunks of rows to workers.

    It works with any backend that answers frames, since each worker prepares its own solver once.
    """

    def __init__(self, dispatcher: QueryDispatcher, cluster: Cluster, backend_name: str, cost: Cost) -> None:
        self._dispatcher = dispatcher
        self._cluster = cluster
        self._backend_name = backend_name
        self._cost = cost

    def answer(self, query: RowQuery[Any]) -> Answer:
        """Answer each chunk of rows on a worker, and combine the values."""
        chunks = self._split_rows(query)
        calls = self._build_calls(query, chunks)
        chunk_infos: list[Info] = []

        def iter_chunk_values(progress: ProgressBar) -> Iterator[Any]:
            for chunk_value, chunk_info in self._cluster.map(_solve_chunk, calls):
                chunk_infos.append(chunk_info)
                progress.advance(1)
                yield chunk_value

        with ProgressBar(len(chunks)) as progress:
            value = query.combine_chunk_values(iter_chunk_values(progress))
        return build_combined_answer(value, chunk_infos, self._combine_errors(query, chunks, chunk_infos))

    def _split_rows(self, query: RowQuery[Any]) -> list[range]:
        """Return the row indices of each task."""
        cases = query.cases
        row_count = len(cases)
        bytes_per_row = len(cases.discrete_indices) + 8 * len(cases.continuous_indices) + 1
        chunk_size = self._cluster.compute_task_size(row_count, self._cost.operations / row_count)
        chunk_size = min(chunk_size, _MAX_CHUNK_BYTES // bytes_per_row + 1)
        return [range(start, min(start + chunk_size, row_count)) for start in range(0, row_count, chunk_size)]

    def _build_calls(self, query: RowQuery[Any], chunks: list[range]) -> Iterator[tuple[Any, Any]]:
        """Return an iterator over the calls of `_solve_chunk`, which encodes each chunk only when it is submitted."""
        from sepset.exact.planner import get_frame_orders

        handles = (self._dispatcher.remote_handle,)
        budget = Budget.get_current()
        task_seconds = math.inf
        if budget is not None:
            tasks_per_slot = math.ceil(len(chunks) / self._cluster.slot_count)
            task_seconds = _COMPUTE_TIME_FRACTION * (budget.remaining_seconds / tasks_per_slot)
        elimination_orders = get_frame_orders(self._dispatcher.options, query)
        return (
            (handles, (self._backend_name, self._cost, elimination_orders, query.select_rows(rows), task_seconds))
            for rows in chunks
        )

    def _combine_errors(self, query: RowQuery[Any], chunks: list[range], chunk_infos: list[Info]) -> Any:
        """Return the standard errors for the frame, or None if all chunks are exact or an estimate has no errors."""
        estimate_errors = [info.stderr for info in chunk_infos if not info.exact]
        if not estimate_errors or any(stderr is None for stderr in estimate_errors):
            return None
        model = self._dispatcher.model
        return query.combine_chunk_errors(
            query.select_rows(rows).combine_row_errors(model, [None] * len(rows)) if info.exact else info.stderr
            for rows, info in zip(chunks, chunk_infos, strict=True)
        )


def _solve_chunk(
    dispatcher: QueryDispatcher,
    backend_name: str,
    cost: Cost,
    elimination_orders: dict[Hashable, EliminationOrder],
    query: RowQuery[Any],
    time_limit: float,
) -> tuple[Any, Info]:
    """Solve one chunk on a worker, with the elimination orders that the caller found for the entire frame."""
    from sepset.exact.planner import PlannerCache

    dispatcher.options.cache.get_entry(PlannerCache).frame_orders = elimination_orders
    with Budget(time_limit) if time_limit < math.inf else nullcontext():
        return dispatcher.solve_with_backend(backend_name, cost, query)
