"""Shards in the memory of this process, which are processed on threads."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, override

from sepset.runtime.job_threads import create_job_pool
from sepset.runtime.shards.base import Combiner, Shards, combine_pairwise
from sepset.runtime.thread_pool import ThreadPool


class LocalShards[Value](Shards[Value]):
    """Shards in a list. A derived value is computed at once, and stored."""

    def __init__(self, values: Sequence[Value], thread_count: int) -> None:
        self.values = values
        self._thread_count = thread_count

    def __len__(self) -> int:
        return len(self.values)

    @override
    def derive[Result](self, function: Callable[..., Result], *arguments: Any) -> Shards[Result]:
        return LocalShards(self.map(function, *arguments), self._thread_count)

    @override
    def prepare[Result](self, function: Callable[..., Result], *arguments: Any) -> Shards[Result]:
        return self.derive(function, *arguments)

    @override
    def zip_items[Item](self, items: Sequence[Item]) -> Shards[tuple[Value, Item]]:
        return LocalShards(list(zip(self.values, items, strict=True)), self._thread_count)

    @override
    def select_shards(self, indices: Sequence[int]) -> Shards[Value]:
        return LocalShards([self.values[index] for index in indices], self._thread_count)

    @override
    def reduce[Result](self, function: Callable[..., Result], combine: Combiner[Result], *arguments: Any) -> Result:
        if len(self.values) == 1:
            return function(self.values[0], *arguments)

        def generate_results(pool: ThreadPool) -> Iterator[Result]:
            for result in pool.map(lambda value: function(value, *arguments), self.values):
                pool.advance(1)
                yield result

        with create_job_pool(len(self.values), self._thread_count) as pool:
            return combine_pairwise(generate_results(pool), len(self.values), combine)
