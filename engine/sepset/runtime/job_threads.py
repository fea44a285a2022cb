"""Threads that all passes of one job share, since starting them again would take as long as a short pass."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, override

from sepset.runtime.thread_pool import ThreadPool

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

_job_pool: ContextVar[tuple[ThreadPool, int] | None] = ContextVar("job pool", default=None)
"""The pool of the running job, and the identifier of the thread that owns it."""


class _BorrowedThreadPool(ThreadPool):
    """A pool with a progress bar of its own, whose threads belong to another pool."""

    def __init__(self, owner: ThreadPool, total_work: float) -> None:
        super().__init__(owner.thread_count, total_work)
        self._owner = owner

    @override
    def _get_executor(self) -> ThreadPoolExecutor:
        return self._owner._get_executor()


@contextmanager
def share_threads(thread_count: int) -> Iterator[None]:
    """Let the pools of `create_job_pool` share their threads within a block. The threads start on first use."""
    with create_job_pool(1, thread_count) as pool:
        token = _job_pool.set((pool, threading.get_ident()))
        try:
            yield
        finally:
            _job_pool.reset(token)


def create_job_pool(total_work: float, thread_count: int | None = None) -> ThreadPool:
    """Create a pool that uses the threads of the enclosing `share_threads` block, if it has the same number.

    Without `thread_count`, the pool has the threads of that block, and outside such a block it has one.
    """
    job_pool, owner_id = _job_pool.get() or (None, None)
    if job_pool is not None and owner_id == threading.get_ident() and thread_count in (None, job_pool.thread_count):
        return _BorrowedThreadPool(job_pool, total_work)
    return ThreadPool(thread_count or 1, total_work)
