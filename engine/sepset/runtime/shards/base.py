"""The interface of a sequence of values that are processed where they are stored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from operator import iadd
from typing import Any, NamedTuple

from sepset.errors import SepsetError

type Combiner[Result] = Callable[[Result, Result], Result]
"""An associative function of a left and a right result. It may modify and return the left one."""


class Shards[Value](ABC):
    """An immutable, nonempty sequence of values, to which functions are applied where the values are stored.

    Every function is called as `function(value, *arguments)`. It must depend only on those and modify none of them,
    since it may run more than once. On a worker, an `Options` among the arguments has one thread and no executor. If
    several shards raise a `SepsetError`, that of the first is raised.
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    def storage_fraction(self) -> float:
        """The fraction of `memory_limit` that is available for the stored values of one shard."""
        return 1 / len(self)

    @abstractmethod
    def derive[Result](self, function: Callable[..., Result], *arguments: Any) -> Shards[Result]:
        """Apply a function to each value, and leave the results in place.

        On workers, the function runs again for each use of the result, unless that is persisted.

        Parameters
        ----------
        function : callable
            A function of a value and `arguments`.
        *arguments
            The arguments that all shards share.

        Returns
        -------
        Shards
            The results.
        """

    @abstractmethod
    def zip_items[Item](self, items: Sequence[Item]) -> Shards[tuple[Value, Item]]:
        """Pair each value with an argument of its own, such as a seed.

        Parameters
        ----------
        items : sequence
            One item for each shard.

        Returns
        -------
        Shards
            The tuples of a value and its item.
        """

    @abstractmethod
    def select_shards(self, indices: Sequence[int]) -> Shards[Value]:
        """Select some shards.

        Parameters
        ----------
        indices : sequence of int
            At least one index, in increasing order.

        Returns
        -------
        Shards
            The selected shards.
        """

    def persist(self) -> Shards[Value]:
        """Store the values on the workers, for as long as the result is referenced. A lost value is computed again.

        Returns
        -------
        Shards
            The same values, which must be serializable.
        """
        return self

    def limit_storage(self, byte_count: float, memory_limit: float) -> Shards[Value]:
        """Disable `persist` if the values would exceed the memory of workers that cannot spill them to disk.

        Parameters
        ----------
        byte_count : float
            The total size of the values.
        memory_limit : float
            The option of that name.

        Returns
        -------
        Shards
            The same values. Shards that are derived from them inherit the decision.
        """
        return self

    def prepare[Result](self, function: Callable[..., Result], *arguments: Any) -> Shards[Result]:
        """Derive and persist values that need not be serializable, and that may cache their own work, such as plans.

        A value that is spilled or moved to another worker is built again from its source.

        Parameters
        ----------
        function : callable
            A function of a value and `arguments`. Its result may report its size in an attribute `retained_bytes`.
        *arguments
            The arguments that all shards share.

        Returns
        -------
        Shards
            The results.
        """
        return self.derive(_PreparedValue, function, arguments).persist().derive(_PreparedValue.get_value)

    @abstractmethod
    def reduce[Result](self, function: Callable[..., Result], combine: Combiner[Result], *arguments: Any) -> Result:
        """Apply a function to each value, and combine the results as a balanced binary tree.

        The tree depends only on the number of shards, so rounding does not depend on the threads or the workers.

        Parameters
        ----------
        function : callable
            A function of a value and `arguments`.
        combine : callable
            An associative function of a left and a right result. It may modify and return the left one.
        *arguments
            The arguments that all shards share.

        Returns
        -------
        object
            The combined result.
        """

    def sum(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Add up the results of a function, as `reduce` does.

        Parameters
        ----------
        function : callable
            A function of a value and `arguments`. It returns a number, a newly allocated array, or a tuple of those.
        *arguments
            The arguments that all shards share.

        Returns
        -------
        object
            The sum, which for tuples is elementwise.
        """
        return self.reduce(function, add_results, *arguments)

    def map[Result](self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        """Apply a function to each value, and transfer all results to the caller.

        Parameters
        ----------
        function : callable
            A function of a value and `arguments`.
        *arguments
            The arguments that all shards share.

        Returns
        -------
        list
            The results, in the order of the shards.
        """
        return self.reduce(_call_into_list, iadd, function, arguments)


class ShardFailure(NamedTuple):
    """An error in the input, which a task returns so that the first shard's is raised, and no worker logs it."""

    error: SepsetError


def call_shard_function(function: Callable[..., Any], values: Sequence[Any], arguments: Sequence[Any] = ()) -> Any:
    """Return `function(*values, *arguments)`, or the first `ShardFailure` among `values`, or that of the call."""
    for value in values:
        if isinstance(value, ShardFailure):
            return value
    try:
        return function(*values, *arguments)
    except SepsetError as error:
        return ShardFailure(error.with_traceback(None))


def unwrap_result(result: Any) -> Any:
    """Return the result of a task, or raise its error."""
    if isinstance(result, ShardFailure):
        raise result.error
    return result


def add_results(left: Any, right: Any) -> Any:
    """Add two numbers, arrays or tuples of those. The arrays of `left` are overwritten."""
    if isinstance(left, tuple):
        return tuple(map(iadd, left, right, strict=True))
    left += right
    return left


def combine_pairwise[Result](results: Iterator[Result], result_count: int, combine: Combiner[Result]) -> Result:
    """Consume `result_count` items of `results`, and combine them as a balanced binary tree."""
    if result_count == 1:
        return next(results)
    left_result = combine_pairwise(results, result_count // 2, combine)
    right_result = combine_pairwise(results, result_count - result_count // 2, combine)
    return combine(left_result, right_result)


def _call_into_list(value: Any, function: Callable[..., Any], arguments: Sequence[Any]) -> list[Any]:
    return [function(value, *arguments)]


class _PreparedValue:
    """The cached result of a function, which is omitted from serialization."""

    def __init__(self, source: Any, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._source = source
        self._function = function
        self._arguments = arguments
        self._value = function(source, *arguments)

    def get_value(self) -> Any:
        if self._value is None:
            self._value = self._function(self._source, *self._arguments)
        return self._value

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_value": None}

    def __sizeof__(self) -> int:
        """Return the size by which Dask decides when to spill."""
        from dask.sizeof import sizeof

        return int(sizeof(self._source) + getattr(self._value, "retained_bytes", 0))
