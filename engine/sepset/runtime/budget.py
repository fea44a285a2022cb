"""Time and operation budgets for iterative methods."""

import math
import time
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, Self

from sepset.runtime.cache import TypedCache

OPERATIONS_PER_SECOND = 1e9
"""The conversion between cost estimates and time. An operation is one multiply-add in a compiled loop."""
DEFAULT_MAX_OPERATIONS = 2e10
"""The operation count after which an iterative method stops if the user has set no budget."""
_MIN_LIMIT = 1e-9
"""The smallest limit, in seconds or operations, which avoids division by zero."""

_current_budget: ContextVar[Budget | None] = ContextVar("budget", default=None)


class Budget:
    """A limit on elapsed time, on operations, or on both.

    Operations are counted and not timed, so a seed determines the result under an operation limit. Inside
    `with budget:`, `Options.budget` returns this budget. Leaving the block closes it.

    Parameters
    ----------
    seconds : float, default inf
        The time limit, measured from construction.
    operations : float, default inf
        The operation limit.
    parent : Budget, optional
        A budget that is also charged for the operations spent from this one.

    Attributes
    ----------
    spent_operations : float
        The operations counted so far.
    has_time_limit : bool
        Whether `seconds` is finite.
    is_closed : bool
        Whether the `with` block has ended.
    is_strict : bool
        Whether exact work is aborted when the budget expires. A caller that has a fallback result sets it.
    cache : TypedCache
        A cache that all stages of one query share.
    """

    def __init__(self, seconds: float = math.inf, operations: float = math.inf, parent: Budget | None = None) -> None:
        self._start_time = time.monotonic()
        self._max_seconds = max(seconds, _MIN_LIMIT)
        self._max_operations = max(operations, _MIN_LIMIT)
        self._parent = parent
        self.spent_operations = 0.0
        self.has_time_limit = seconds < math.inf
        self.is_closed = False
        self.is_strict = False
        self.cache: TypedCache = TypedCache() if parent is None else parent.cache

    @staticmethod
    def get_current() -> Budget | None:
        """Return the budget of the innermost active `with` block.

        Returns
        -------
        Budget or None
            The budget, or None outside any such block.
        """
        return _current_budget.get()

    @property
    def deadline(self) -> float:
        """The value of `time.monotonic()` at which the time limit is reached."""
        return self._start_time + self._max_seconds

    @property
    def remaining_seconds(self) -> float:
        """The time until the deadline, which is negative after it."""
        return self.deadline - time.monotonic()

    @property
    def used_fraction(self) -> float:
        """The larger of the used fractions of the two limits. At 1 or more, work should stop."""
        time_fraction = (time.monotonic() - self._start_time) / self._max_seconds
        return max(time_fraction, self.spent_operations / self._max_operations)

    @property
    def remaining_operations(self) -> float:
        """An estimate of the operations that both limits still allow."""
        operations_until_deadline = self.remaining_seconds * OPERATIONS_PER_SECOND
        return max(min(operations_until_deadline, self._max_operations - self.spent_operations), 0)

    @property
    def root_remaining_seconds(self) -> float:
        """The remaining time of the outermost budget, which covers the user's call."""
        return self.remaining_seconds if self._parent is None else self._parent.root_remaining_seconds

    @property
    def is_expired(self) -> bool:
        """Whether the deadline has passed or the budget is closed, so that a thread should abandon its shard."""
        return self.is_closed or time.monotonic() > self.deadline

    def spend_operations(self, operations: float) -> None:
        """Charge operations to this budget and its ancestors. Only the thread that runs the query may call this.

        Parameters
        ----------
        operations : float
            The number of operations.
        """
        self.spent_operations += operations
        if self._parent is not None:
            self._parent.spend_operations(operations)

    def allocate_fraction(self, fraction: float = 1) -> Budget:
        """Create a child budget with a fraction of the remaining time and operations.

        Parameters
        ----------
        fraction : float, default 1
            The fraction.

        Returns
        -------
        Budget
            The child budget.
        """
        unspent_operations = self._max_operations - self.spent_operations
        return Budget(fraction * self.remaining_seconds, fraction * unspent_operations, self)

    def allocate_operations(self, operations: float | None) -> Budget:
        """Create a child budget with the remaining time and its own operation limit.

        Parameters
        ----------
        operations : float or None
            The operation limit, which may exceed that of this budget. None means the remaining operations.

        Returns
        -------
        Budget
            The child budget.
        """
        if operations is None:
            return self.allocate_fraction()
        return Budget(self.remaining_seconds, operations, self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Serialize the deadline as wall-clock time, since a worker may have another monotonic clock."""
        wall_clock_deadline = time.time() + self.remaining_seconds
        return _restore_budget, (wall_clock_deadline, self._max_operations - self.spent_operations)

    def __enter__(self) -> Self:
        self._context_token = _current_budget.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.is_closed = True
        _current_budget.reset(self._context_token)


def _restore_budget(wall_clock_deadline: float, operations: float) -> Budget:
    return Budget(wall_clock_deadline - time.time(), operations)


def limit_time_fraction(fraction: float) -> AbstractContextManager[object]:
    """Return a context manager that limits its block to `fraction` of the remaining time, if there is a time limit."""
    budget = _current_budget.get()
    if budget is not None and budget.has_time_limit:
        return budget.allocate_fraction(fraction)
    return nullcontext()
