"""A work-stealing queue through which the threads that run one kernel share its loops, without returning to Python.

Every thread calls the same kernel, with its own `thread_index`. The kernel is a sequence of *phases*::

    while claim_task(queue, thread_index, task_count):
        task = get_claimed_task(queue, thread_index)
        ...

Each task of a phase runs once, on any thread, and no thread leaves that loop until all its tasks are complete. The
threads must pass through the same phases, with the same `task_count`. A thread can be any number of phases behind, so
outside a task it may read only values that no later task overwrites. To end early, call `stop_tasks` in a task.
"""

import numpy as np

from sepset_kernels.atomics import add_atomically, compare_and_swap, load_atomically, yield_processor
from sepset_kernels.jit import Indices, helper

type TaskQueue = Indices

# The queue starts with shared fields, which are followed by a record for each thread. The gaps separate cache lines.
_THREAD_COUNT = 0
IS_STOPPED = 1
_COMPLETED_COUNT = 16
_FIRST_RECORD = 32
_RECORD_SIZE = 16

# Each thread owns an equal range of a phase's tasks, so that it tends to find their data in its cache. Its ticket has
# the phase in the upper bits, and in the lower bits the number of those tasks that any thread has claimed.
_TICKET = 0
_PHASE_INCREMENT = 1 << 32
# The other fields of a record are private to its thread.
_PHASE_TICKET = 1
_EARLIER_TASK_COUNT = 2
_CLAIMED_COUNT = 3
_EXHAUSTED_RANGE_COUNT = 4
_CLAIMED_TASK = 5


def create_task_queue(thread_count: int) -> TaskQueue:
    """Return a queue for one call of a kernel by each of `thread_count` threads."""
    queue = np.zeros(_FIRST_RECORD + thread_count * _RECORD_SIZE, np.int64)
    queue[_THREAD_COUNT] = thread_count
    return queue


@helper
def claim_task(queue: TaskQueue, thread_index: int, task_count: int) -> bool:
    """Claim a task of the current phase. If none is left, wait for the phase to end, and return False."""
    thread_count = queue[_THREAD_COUNT]
    record = _FIRST_RECORD + thread_index * _RECORD_SIZE
    phase_ticket = queue[record + _PHASE_TICKET]
    while queue[record + _EXHAUSTED_RANGE_COUNT] < thread_count and not is_stopped(queue):
        owner = (thread_index + queue[record + _EXHAUSTED_RANGE_COUNT]) % thread_count
        ticket_index = _FIRST_RECORD + owner * _RECORD_SIZE + _TICKET
        ticket = load_atomically(queue, ticket_index)
        range_offset = max(ticket - phase_ticket, 0)
        task = owner * task_count // thread_count + range_offset
        if task >= (owner + 1) * task_count // thread_count:
            queue[record + _EXHAUSTED_RANGE_COUNT] += 1
        elif compare_and_swap(queue, ticket_index, ticket, phase_ticket + range_offset + 1):
            queue[record + _CLAIMED_COUNT] += 1
            queue[record + _CLAIMED_TASK] = task
            return True

    add_atomically(queue, _COMPLETED_COUNT, queue[record + _CLAIMED_COUNT])
    queue[record + _PHASE_TICKET] += _PHASE_INCREMENT
    queue[record + _EARLIER_TASK_COUNT] += task_count
    queue[record + _CLAIMED_COUNT] = 0
    queue[record + _EXHAUSTED_RANGE_COUNT] = 0
    while load_atomically(queue, _COMPLETED_COUNT) < queue[record + _EARLIER_TASK_COUNT] and not is_stopped(queue):
        yield_processor()
    return False


@helper
def get_claimed_task(queue: TaskQueue, thread_index: int) -> int:
    """Return the index, within its phase, of the task that the thread claimed last."""
    return int(queue[_FIRST_RECORD + thread_index * _RECORD_SIZE + _CLAIMED_TASK])


@helper
def stop_tasks(queue: TaskQueue) -> None:
    """Skip every task that has not been claimed, in this phase and in all later ones."""
    add_atomically(queue, IS_STOPPED, 1)


@helper
def is_stopped(queue: TaskQueue) -> bool:
    """Return whether `stop_tasks` was called, or a thread raised an exception."""
    return load_atomically(queue, IS_STOPPED) != 0  # type: ignore[no-any-return]
