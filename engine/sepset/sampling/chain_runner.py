"""Parallel execution of sets of Markov chains, on threads or on an executor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from sepset.plugin import Chains
from sepset.runtime.nested_pool import SERIAL_POOL, NestedPool
from sepset.runtime.thread_pool import ThreadPool

if TYPE_CHECKING:
    from sepset.runtime.executors.base import Cluster, RemoteHandle
    from sepset.runtime.executors.payload import Payload


class ChainRunner:
    """Sets of chains, and the threads or the executor that advance them.

    A set's state is sent to a worker and returned with each task, so the loss of a worker loses nothing.
    """

    def __init__(self, chain_sets: Sequence[Chains], pool: NestedPool, cluster: Cluster | None) -> None:
        self.chain_sets = list(chain_sets)
        self.cluster = cluster
        self.pool = pool
        self._task_count = min(getattr(chains, "task_count", 1) for chains in chain_sets)
        self._shared_objects = tuple(getattr(chain_sets[0], "shared", ()))

    def map_chain_sets[Result](
        self,
        function: Callable[[Chains, Any], Result],
        arguments: Sequence[Any],
        operations: float,
        has_short_calls: bool = False,
    ) -> list[Result]:
        """Call `function` on each set of chains with its item of `arguments`, and return the results.

        `operations` is the total cost. If `has_short_calls`, the work consists of many short kernel calls, for which
        threads would only contend for the GIL, so it runs on the calling thread.
        """
        if self.cluster is None or not self.cluster.should_distribute(operations):
            jobs = list(zip(self.chain_sets, arguments, strict=True))
            if has_short_calls:
                return [self._run_locally(function, job, SERIAL_POOL) for job in jobs]
            return self.pool.map_with_subpools(partial(self._run_locally, function), jobs, self._task_count)
        from sepset.runtime.executors.payload import Payload

        payloads = (Payload(chains, self._shared_objects) for chains in self.chain_sets)
        remote_calls = (
            ((self._shared_handle,), (function, payload, argument))
            for payload, argument in zip(payloads, arguments, strict=True)
        )
        updated_payloads, results = zip(*self.cluster.map(_run_on_worker, remote_calls), strict=True)
        self.chain_sets = [payload.deserialize(self._shared_objects) for payload in updated_payloads]
        return list(results)

    def _run_locally[Result](
        self, function: Callable[[Chains, Any], Result], job: tuple[Any, Any], pool: ThreadPool
    ) -> Result:
        """Call `function` on a set of chains and its argument, with the threads of `pool` for its sweeps."""
        chains, argument = job
        if self._task_count > 1:
            chains.set_pool(pool)
        return function(chains, argument)

    @cached_property
    def _shared_handle(self) -> RemoteHandle:
        """The objects that all sets share, which are sent to the workers once."""
        assert self.cluster is not None
        return self.cluster.store_value(self._shared_objects)


def _run_on_worker[Result](
    shared_objects: Sequence[object], function: Callable[[Chains, Any], Result], payload: Payload[Chains], argument: Any
) -> tuple[Payload[Chains], Result]:
    """Call `function` on a serialized set of chains, and return its new state with the result."""
    chains = payload.deserialize(shared_objects)
    result = function(chains, argument)
    return type(payload)(chains, shared_objects), result
