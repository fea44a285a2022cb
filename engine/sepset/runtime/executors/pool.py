"""The adapter for a `concurrent.futures` executor.

Such an executor cannot address a worker. Workers therefore cache the stored values that they receive, and a task that
misses the cache is resubmitted with all its values.
"""

import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, wait
from typing import Any, override
from uuid import uuid4

from sepset.runtime.executors.base import Cluster, RemoteHandle, TaskCall, run_task
from sepset.runtime.executors.payload import Payload
from sepset.runtime.resources import get_usable_cpu_count

_SENDER_ID_PREFIX = uuid4().hex
type _PayloadKey = tuple[str, str]
"""The identifiers of the sending process and of the payload."""

_live_keys: set[_PayloadKey] = set()
"""In the sending process, the keys of the payloads that its workers should retain."""
_worker_cache: dict[_PayloadKey, Payload[Any]] = {}
"""In a worker, the payloads that it has received."""


class _PayloadHandle:
    """A stored value, which is released when the handle is garbage collected."""

    def __init__(self, value: object) -> None:
        self.payload = Payload(value)
        self.key = (_get_sender_id(), uuid4().hex)
        self.is_unsent = True
        _live_keys.add(self.key)
        weakref.finalize(self, _release_payload, self.key)


class _PoolTask:
    """A submitted call, which can be resubmitted after a cache miss."""

    def __init__(self, executor: Executor, handles: Sequence[Any], call_payload: Payload[Any]) -> None:
        self._executor = executor
        self._handles = handles
        self._call_payload = call_payload
        self._submit_call(send_all_payloads=False)

    def poll_completion(self) -> bool:
        """Return whether the result is available. After a cache miss, resubmit the call with all its payloads."""
        if not self.future.done():
            return False
        if self.future.result() is None:
            self._submit_call(send_all_payloads=True)
            return False
        return True

    def cancel(self) -> None:
        self.future.cancel()

    def _submit_call(self, send_all_payloads: bool) -> None:
        payloads = {handle.key: handle.payload for handle in self._handles if send_all_payloads or handle.is_unsent}
        for handle in self._handles:
            handle.is_unsent = False
        keys = [handle.key for handle in self._handles]
        self.future = self._executor.submit(
            _run_task_with_cache, self._call_payload, keys, payloads, _get_sender_id(), _live_keys.copy()
        )


class PoolCluster(Cluster):
    """The adapter for a `concurrent.futures.Executor`."""

    @property
    @override
    def slot_count(self) -> int:
        return getattr(self.executor, "_max_workers", None) or get_usable_cpu_count()

    @override
    def store_value(self, value: object) -> RemoteHandle:
        return RemoteHandle(_PayloadHandle(value))

    @override
    def _submit_tasks(self, calls: Iterable[TaskCall]) -> Iterator[_PoolTask]:
        return (_PoolTask(self.executor, *call) for call in calls)

    @override
    def _pop_result(self, pending_tasks: deque[_PoolTask]) -> Payload[Any]:
        while True:
            # Every task is polled, so that each cache miss is resubmitted without delay.
            running_tasks = [task for task in pending_tasks if not task.poll_completion()]
            if pending_tasks[0] not in running_tasks:
                return pending_tasks.popleft().future.result()  # type: ignore[return-value]
            wait([task.future for task in running_tasks], return_when=FIRST_COMPLETED)


def _get_sender_id() -> str:
    """Return an identifier of this process. It includes the process ID, since a fork inherits the prefix."""
    return f"{_SENDER_ID_PREFIX}-{os.getpid()}"


def _release_payload(key: _PayloadKey) -> None:
    _live_keys.discard(key)
    _worker_cache.pop(key, None)  # the workers may be threads of this process


def _run_task_with_cache(
    call_payload: Payload[Any],
    keys: list[_PayloadKey],
    received_payloads: dict[_PayloadKey, Payload[Any]],
    sender_id: str,
    live_keys: set[_PayloadKey],
) -> Payload[Any] | None:
    """Update the worker's cache and run the task, or return None if the payload of one of `keys` is not cached."""
    for key in _worker_cache.copy():
        if key[0] == sender_id and key not in live_keys:
            _worker_cache.pop(key, None)
    payloads: list[Payload[Any] | None] = []
    for key in keys:
        if key in received_payloads:
            payloads.append(_worker_cache.setdefault(key, received_payloads[key]))
        else:
            payloads.append(_worker_cache.get(key))
    if not all(payloads):
        return None
    return run_task(call_payload, *payloads)  # type: ignore[arg-type]
