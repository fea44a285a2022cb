"""Long jobs whose time is measured for several numbers of threads. Each module has a dictionary `JOBS`."""

from collections.abc import Callable
from typing import Any

type ThreadedCall = Callable[[int], Any]
"""Runs a job through the public API with `threads=` its argument, and returns the numbers of the result."""

type ScalingJob = Callable[[], ThreadedCall]
"""Builds the input of a job, which is not timed."""
