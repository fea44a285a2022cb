"""A limit on the threads of BLAS, for jobs that call it from the tasks of their own thread pool."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_lock = threading.Lock()
_active_limiters: list[Any] = []
"""One item for each block that is running. The limit is global, so the first block sets it and the last resets it."""


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS on one thread in a block, which may overlap with such blocks in other threads.

    Yields
    ------
    None
        Nothing.
    """
    with _lock:
        limiter = _active_limiters[0] if _active_limiters else _get_controller().limit(limits=1, user_api="blas")
        _active_limiters.append(limiter)
    try:
        yield
    finally:
        with _lock:
            _active_limiters.pop()
            if not _active_limiters:
                limiter.restore_original_limits()


@cache
def _get_controller() -> Any:
    """Return the controller of the loaded libraries, whose creation takes milliseconds."""
    from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

    return ThreadpoolController()
