"""Timing calls, and printing the results as Markdown tables."""

import math
import time
import warnings
from collections.abc import Callable
from typing import Any


def measure_call(call: Callable[[], Any], repeat_count: int = 1, max_seconds: float = math.inf) -> tuple[float, Any]:
    """Return the minimum time of up to `repeat_count` calls, and the last result. No call starts after `max_seconds`.

    Warnings are ignored, since many benchmarks fix the amount of work whether or not it converges.
    """
    min_seconds = math.inf
    deadline = time.perf_counter() + max_seconds
    with warnings.catch_warnings(action="ignore"):
        for _ in range(repeat_count):
            start_time = time.perf_counter()
            result = call()
            stop_time = time.perf_counter()
            min_seconds = min(min_seconds, stop_time - start_time)
            if stop_time > deadline:
                break
    return min_seconds, result


def print_header(*titles: str) -> None:
    """Print the header of a table whose columns after the first are right-aligned."""
    print_row(*titles)
    print("|---|" + "--:|" * (len(titles) - 1))


def print_row(*row_cells: object) -> None:
    print(f"| {' | '.join(map(str, row_cells))} |", flush=True)
