"""A progress bar that appears during long computations, on a terminal or in a notebook."""

import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

_DISPLAY_DELAY_SECONDS = 1.0
"""The time before a bar appears, so that short computations print nothing and do not import tqdm."""
_BAR_FORMAT = "Sepset {percentage:3.0f}% |{bar}| {remaining} left"
_is_progress_hidden = ContextVar("progress is hidden", default=False)


class ProgressBar:
    """A context manager that displays progress after a second. Only the creating thread updates it.

    Parameters
    ----------
    total_work : float
        The work at which the bar is complete.
    """

    def __init__(self, total_work: float) -> None:
        self._total_work = total_work
        self._completed_work = 0.0
        self._display_time = time.monotonic() + _DISPLAY_DELAY_SECONDS
        self._owner_thread_id = threading.get_ident()
        self._tqdm_bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tqdm_bar is not None:
            self._tqdm_bar.close()

    def advance_to(self, completed_work: float) -> None:
        """Set the completed work, unless that would decrease it.

        Parameters
        ----------
        completed_work : float
            The work completed so far, in the unit of `total_work`.
        """
        self.advance(max(completed_work - self._completed_work, 0))

    def advance(self, work: float) -> None:
        """Add to the completed work.

        Parameters
        ----------
        work : float
            The additional work, in the unit of `total_work`.
        """
        if threading.get_ident() != self._owner_thread_id:
            return
        self._completed_work += work
        if self._tqdm_bar is not None:
            self._tqdm_bar.update(min(self._completed_work, self._total_work) - self._tqdm_bar.n)
        elif time.monotonic() > self._display_time and self._completed_work < self._total_work and _should_show_bar():
            self._tqdm_bar = _create_tqdm_bar(self._completed_work, self._total_work)


@contextmanager
def hide_progress() -> Iterator[None]:
    """Suppress progress bars in a block, for a task whose job has a bar in another process."""
    token = _is_progress_hidden.set(True)
    try:
        yield
    finally:
        _is_progress_hidden.reset(token)


def _should_show_bar() -> bool:
    if _is_progress_hidden.get():
        return False
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def _create_tqdm_bar(completed_work: float, total_work: float) -> Any:
    # In a notebook without widgets, tqdm warns and falls back to its text bar.
    with warnings.catch_warnings(action="ignore"):
        from tqdm.auto import tqdm

    return tqdm(total=total_work, initial=completed_work, leave=False, bar_format=_BAR_FORMAT)
