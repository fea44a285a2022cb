"""Repeated summation over fixed shards by binary tree reduction, with equal rounding on threads and on executors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from sepset.runtime.shards.base import add_results, combine_pairwise
from sepset.runtime.thread_pool import ThreadPool

if TYPE_CHECKING:
    from sepset.runtime.executors.base import Cluster, RemoteHandle

SumTerms = tuple[Any, ...]


class ShardedSum:
    """A callable that sums a function of an argument over fixed shards.

    The terms are added as a binary tree, so a worker can sum a subtree without changing the rounding. A worker
    receives `compute_terms` and the shards of its subtree once, and then only the argument of each call.

    Parameters
    ----------
    compute_terms : callable
        `compute_terms(argument, shard)` returns a tuple of numbers and newly allocated arrays. The tuples are added
        elementwise, in place.
    shards : sequence
        The shards.
    operations : float
        The cost of one sum.
    cluster : Cluster or None
        The executor, which is used only if the cost justifies it.

    Attributes
    ----------
    shards : sequence
        The shards.
    cluster : Cluster or None
        None if the sum runs in this process.
    """

    def __init__(
        self,
        compute_terms: Callable[[Any, Any], SumTerms],
        shards: Sequence[Any],
        operations: float,
        cluster: Cluster | None,
    ) -> None:
        self._compute_terms = compute_terms
        self.shards = shards
        self.cluster = cluster if cluster and len(shards) > 1 and cluster.should_distribute(operations) else None

    def __call__(self, argument: Any, thread_pool: ThreadPool) -> SumTerms:
        """Return the sum for `argument`, and advance the progress of `thread_pool` by 1."""
        if len(self.shards) == 1:  # it is no task of the pool, and may divide its own work among the threads
            terms = self._compute_terms(argument, self.shards[0])
            thread_pool.advance(1)
            return terms
        if self.cluster is None:
            summand_count = len(self.shards)
            summands = thread_pool.map(partial(self._compute_terms, argument), self.shards)
        else:
            function_handle, subtree_handles = self._remote_handles
            calls = (((function_handle, subtree_handle), (argument,)) for subtree_handle in subtree_handles)
            summand_count = len(subtree_handles)
            summands = self.cluster.map(_sum_subtree, calls)
        return combine_pairwise(_report_progress(summands, 1 / summand_count, thread_pool), summand_count, add_results)

    @cached_property
    def _remote_handles(self) -> tuple[RemoteHandle, list[RemoteHandle]]:
        """The handles of the function and of each subtree's shards."""
        from sepset.runtime.shards.executor import split_tree

        assert self.cluster is not None
        subtrees = split_tree(self.shards, self.cluster.slot_count)
        return self.cluster.store_value(self._compute_terms), list(map(self.cluster.store_value, subtrees))


def _sum_subtree(compute_terms: Callable[[Any, Any], SumTerms], shards: Sequence[Any], argument: Any) -> SumTerms:
    return combine_pairwise((compute_terms(argument, shard) for shard in shards), len(shards), add_results)


def _report_progress(summands: Iterable[SumTerms], summand_work: float, thread_pool: ThreadPool) -> Iterator[SumTerms]:
    for summand in summands:
        thread_pool.advance(summand_work)
        yield summand
