"""The interface of executor adapters, and the sizing of tasks."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NewType

from sepset.runtime.executors.payload import Payload
from sepset.runtime.progress import hide_progress

MIN_TASK_OPERATIONS = 2e7
"""The cost below which a round trip to a worker takes longer than the computation."""
_MAX_TASK_OPERATIONS = 1e9
"""The cost of about a second, which bounds the work that is lost with a task or outlasts an interrupt."""
_TASKS_PER_SLOT = 8
"""The target number of tasks of one job for each slot, which balances the load."""
_PENDING_TASKS_PER_SLOT = 3
"""The queue length that keeps every slot busy while few arguments and results are in memory."""

RemoteHandle = NewType("RemoteHandle", object)
"""A reference to a value that workers store for the lifetime of the handle."""
TaskCall = tuple[Sequence[RemoteHandle], Payload[Any]]
"""The handles that a task reads, and its serialized function and other arguments."""


class Cluster(ABC):
    """An adapter for an executor.

    A task depends only on its arguments, so the executor may run it on any worker, or more than once.
    """

    def __init__(self, executor: Any) -> None:
        self.executor = executor

    @property
    @abstractmethod
    def slot_count(self) -> int:
        """The number of tasks that run concurrently."""

    @abstractmethod
    def store_value(self, value: object) -> RemoteHandle:
        """Return a handle for a value that many tasks read, and that is sent to each worker only once."""

    def map[Result](
        self, function: Callable[..., Result], calls: Iterable[tuple[Sequence[RemoteHandle], Sequence[Any]]]
    ) -> Iterator[Result]:
        """Yield `function(*stored_values, *arguments)` for each pair of handles and arguments in `calls`, in order.

        `calls` is consumed lazily, so only a few calls are in memory at a time.
        """
        pending_tasks: deque[Any] = deque()
        max_pending_count = _PENDING_TASKS_PER_SLOT * self.slot_count
        serialized_calls = ((handles, Payload((function, arguments))) for handles, arguments in calls)
        try:
            for task in self._submit_tasks(serialized_calls):
                pending_tasks.append(task)
                if len(pending_tasks) > max_pending_count:
                    yield self._pop_result(pending_tasks).deserialize()
            while pending_tasks:
                yield self._pop_result(pending_tasks).deserialize()
        finally:
            for task in pending_tasks:
                task.cancel()

    def should_distribute(self, operations: float) -> bool:
        """Return whether a job that costs `operations` is large enough to send to workers."""
        return operations >= MIN_TASK_OPERATIONS

    def compute_task_size(self, item_count: float, operations_per_item: float) -> int:
        """Return the number of items per task for a job of `item_count` items."""
        balanced_operations = item_count * operations_per_item / (_TASKS_PER_SLOT * self.slot_count)
        task_operations = max(min(balanced_operations, _MAX_TASK_OPERATIONS), MIN_TASK_OPERATIONS)
        return max(int(task_operations / max(operations_per_item, 1)), 1)

    @abstractmethod
    def _submit_tasks(self, calls: Iterable[TaskCall]) -> Iterator[Any]:
        """Lazily submit `run_task` for each call, and yield a task that has a `cancel` method."""

    @abstractmethod
    def _pop_result(self, pending_tasks: deque[Any]) -> Payload[Any]:
        """Wait for the first of `pending_tasks`, remove it, and return its result."""


def run_task(call_payload: Payload[Any], *stored_payloads: Payload[Any]) -> Payload[Any]:
    """Run one task on a worker, and return its serialized result."""
    function, arguments = call_payload.deserialize()
    with hide_progress():
        stored_values = [payload.value for payload in stored_payloads]
        return Payload(function(*stored_values, *arguments))
