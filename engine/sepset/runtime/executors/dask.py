"""The adapter for a Dask client, whose scheduler transfers data, balances the load and repeats lost tasks."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, zip_longest
from typing import Any, override
from uuid import uuid4

from sepset.errors import InvalidArgument
from sepset.runtime.executors.base import Cluster, RemoteHandle, TaskCall, run_task
from sepset.runtime.executors.payload import Payload

_ADAPTIVE_CLUSTER_SLOT_COUNT = 8
"""The slot count that is assumed for a cluster without workers, which may start them on demand."""

type _WorkerAddress = str | None
"""The address of a worker, or None for no preference."""


class _ReplicaFutures(dict[_WorkerAddress, Any]):
    """The future of a payload's replica for each worker that uses it.

    With a single future, Dask would schedule most tasks on the worker that stores it, and would delete the other
    workers' replicas between iterations.
    """

    def __init__(self, value: object) -> None:
        self.payload = Payload(value)


class DaskCluster(Cluster):
    """The adapter for a synchronous `distributed.Client`."""

    def __init__(self, client: Any) -> None:
        if client.asynchronous:
            raise InvalidArgument("executor must be a synchronous Dask Client, but got one with asynchronous=True.")
        super().__init__(client)

    @property
    @override
    def slot_count(self) -> int:
        return len(self._list_slot_workers())

    @override
    def store_value(self, value: object) -> RemoteHandle:
        return RemoteHandle(_ReplicaFutures(value))

    @override
    def _submit_tasks(self, calls: Iterable[TaskCall]) -> Iterator[Any]:
        """Assign the calls to workers round-robin, so that those of each iteration find their data already there."""
        live_workers: set[_WorkerAddress] = set()
        worker_queue: list[_WorkerAddress] = []
        for handles, call_payload in calls:
            if not worker_queue:
                worker_queue = self._list_slot_workers()
                live_workers = set(worker_queue)
            worker = worker_queue.pop()
            replicas = [self._ensure_replica(handle, worker, live_workers) for handle in handles]
            yield self._submit_task(worker, "sepset", run_task, call_payload, *replicas)

    @override
    def _pop_result(self, pending_tasks: deque[Any]) -> Payload[Any]:
        # The task stays in the queue while it runs, so that an interrupt cancels it.
        result: Payload[Any] = pending_tasks[0].result()
        pending_tasks.popleft()
        return result

    def _list_slot_workers(self) -> list[_WorkerAddress]:
        """Return the worker of each thread in the cluster, with the workers interleaved."""
        if self.executor.status in ("closing", "closed"):
            raise InvalidArgument("The Dask Client that was passed as executor has been closed.")
        thread_counts = sorted(self.executor.nthreads().items())
        slots_by_worker = [[worker] * thread_count for worker, thread_count in thread_counts]
        interleaved_slots = chain.from_iterable(zip_longest(*slots_by_worker))
        slot_workers: list[_WorkerAddress] = [worker for worker in interleaved_slots if worker]
        return slot_workers or [None] * _ADAPTIVE_CLUSTER_SLOT_COUNT

    def _ensure_replica(self, replicas: Any, worker: _WorkerAddress, live_workers: set[_WorkerAddress]) -> Any:
        """Return the future of the replica on `worker`, and create it if there is none.

        A replica is the result of a task, which the scheduler can repeat. Data from `scatter` would be lost with
        its worker.
        """
        replica = replicas.get(worker)
        # Restarting the client cancels all futures.
        if replica is not None and not replica.cancelled():
            return replica
        # Otherwise the remaining workers would also store the replicas of dead workers.
        for replica_worker, existing_replica in replicas.copy().items():
            if replica_worker not in live_workers or existing_replica.cancelled():
                replicas.pop(replica_worker, None)
        source = next(iter(replicas.copy().values()), replicas.payload)
        replica = self._submit_task(worker, "sepset-data", _return_payload, source)
        replicas[worker] = replica
        return replica

    def _submit_task(
        self, worker: _WorkerAddress, key_prefix: str, function: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Submit a task that prefers `worker`, and return its future."""
        placement_options = {"workers": [worker], "allow_other_workers": True} if worker else {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.executor.submit(function, *arguments, key=f"{key_prefix}-{uuid4().hex}", **placement_options)


def _return_payload(payload: Payload[Any]) -> Payload[Any]:
    return payload
