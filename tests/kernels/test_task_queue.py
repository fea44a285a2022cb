import numpy as np
import pytest

from sepset.runtime.thread_pool import ThreadPool
from sepset_kernels.jit import kernel
from sepset_kernels.task_queue import claim_task, get_claimed_task, stop_tasks


@kernel
def run_recurrence(queue, thread_index, rows, task_counts, stop_phase, failing_phase):
    """Fill each row from the previous one, so that a skipped, repeated or early task changes the last row."""
    for phase in range(task_counts.size):
        task_count = task_counts[phase]
        while claim_task(queue, thread_index, task_count):
            task = get_claimed_task(queue, thread_index)
            if phase == failing_phase and task == 0:
                return False
            for column in range(task, rows.shape[1], task_count):
                rows[phase + 1, column] += (3 * rows[phase, column] + rows[phase, column - 1]) % 1009
        while claim_task(queue, thread_index, 1):
            if phase == stop_phase:
                stop_tasks(queue)
    return True


def run_recurrence_or_raise(*arguments):
    if not run_recurrence(*arguments):
        raise ValueError("planted failure")


def run_on_threads(thread_count, stop_phase=-1, failing_phase=-1):
    task_counts = np.random.default_rng(0).integers(1, 40, 500)
    rows = np.zeros((task_counts.size + 1, 2000), np.int64)
    rows[0] = np.arange(rows.shape[1])
    with ThreadPool(thread_count, 1) as pool:
        pool.run_kernel(run_recurrence_or_raise, rows, task_counts, stop_phase, failing_phase, task_count=40)
    return rows


@pytest.mark.parametrize("thread_count", [1, 2, 7, 64])
def test_each_task_runs_once_after_the_previous_phase(thread_count):
    rows = run_on_threads(thread_count)
    assert np.array_equal(rows[1:], (3 * rows[:-1] + np.roll(rows[:-1], 1, axis=1)) % 1009)


@pytest.mark.parametrize("thread_count", [1, 5])
def test_no_later_phase_runs_after_stop_tasks(thread_count):
    rows = run_on_threads(thread_count, stop_phase=300)
    assert np.array_equal(rows[:302], run_on_threads(1)[:302])
    assert not rows[302:].any()


def test_an_exception_in_one_thread_ends_all_threads():
    with pytest.raises(ValueError, match="planted failure"):
        run_on_threads(5, failing_phase=300)
