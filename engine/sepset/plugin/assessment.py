"""The results of `assess`, with which a plugin accepts or declines a job."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple


class Cost(NamedTuple):
    """The estimated cost of answering a query, with which a backend accepts it.

    Attributes
    ----------
    operations : float
        The running time, in units of one multiply-add in a compiled loop, which takes about a nanosecond.
    memory : float
        The peak memory, in bytes. A backend that needs more than `options.memory_limit` is skipped.
    exact : bool
        Whether the answer is exact.
    any_evidence : bool, default False
        Whether the backend accepts this query under any evidence, so that a low cost need not be assessed again.
    """

    operations: float
    memory: float
    exact: bool
    any_evidence: bool = False


class Declined(NamedTuple):
    """The assessment of a backend that does not accept a query.

    Attributes
    ----------
    reason : str
        A clause that completes the sentence "This backend was not used because ...".
    too_costly : bool, default False
        Whether the backend supports the query but exceeds a resource limit. If no backend accepts the query, the
        error is then `TooCostly` instead of `Unsupported`.
    """

    reason: str
    too_costly: bool = False


class Deferred(NamedTuple):
    """A lower bound on a cost that is expensive to estimate.

    Attributes
    ----------
    operations : float
        The lower bound on the number of operations.
    assess : callable
        A function without arguments that returns the next assessment. It is called only if no other backend's cost
        is below the bound.
    """

    operations: float
    assess: Callable[[], Assessment]


Assessment = Cost | Declined | Deferred
"""The result of `assess`."""
