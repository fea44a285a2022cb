"""The division of a batch of families into tasks. It depends only on the input, and never on the number of threads."""

import math

TARGET_TASK_COUNT = 64
MAX_BATCH_OPERATIONS = 3e8
"""The cost of one kernel call, between two of which `KeyboardInterrupt` is handled."""
_MIN_RANGE_ROWS = 1 << 14
_MIN_THREAD_OPERATIONS = 1e5  # less work does not repay waking a thread


def count_row_ranges(row_count: int, tasks_per_range: int, min_range_rows: int) -> int:
    """Return the number of ranges into which to divide the rows, each of which has its own partial sums."""
    max_range_count = max(row_count // max(min_range_rows, _MIN_RANGE_ROWS), 1)
    return min(math.ceil(TARGET_TASK_COUNT / tasks_per_range), max_range_count)


def limit_task_count(task_count: int, operations: float) -> int:
    """Return the `task_count` for `ThreadPool.run_kernel`, which limits the threads to those that the work repays."""
    return max(min(task_count, int(operations / _MIN_THREAD_OPERATIONS)), 1)
