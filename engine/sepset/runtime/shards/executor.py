"""Shards that the caller sends to the workers of an executor once, and that workers cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, override

from sepset.runtime.executors.base import Cluster, RemoteHandle
from sepset.runtime.progress import ProgressBar
from sepset.runtime.shards.base import Combiner, Shards, call_shard_function, combine_pairwise, unwrap_result

_SUBTREES_PER_SLOT = 4
"""The number of subtrees per executor slot at which the load counts as balanced, even if it divides unevenly."""


class _DeriveStage(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Any]


class _ZipStage(NamedTuple):
    items_by_shard_id: dict[int, Any]


class _CacheStage(NamedTuple):
    """The values that one worker has computed. They are released with the handle of this stage."""

    values_by_shard_id: dict[int, Any]


type _Stage = _DeriveStage | _ZipStage | _CacheStage


@dataclass(frozen=True)
class ExecutorShards[Value](Shards[Value]):
    """Stored source values, and the stages that turn each into its shard. A task reduces one subtree of the shards."""

    cluster: Cluster
    source_handles: Sequence[RemoteHandle]
    shard_ids: Sequence[int]
    """The index of each shard in `source_handles`."""
    stage_handles: tuple[RemoteHandle, ...] = ()
    should_persist: bool = True

    @classmethod
    def from_values(cls, values: Sequence[Value], cluster: Cluster) -> Shards[Value]:
        """Serialize `values`, which are sent to a worker when it first needs them."""
        return cls(cluster, list(map(cluster.store_value, values)), range(len(values)))

    def __len__(self) -> int:
        return len(self.shard_ids)

    @property
    @override
    def storage_fraction(self) -> float:
        # Each worker of a pool may eventually store every shard, and all may be on one machine.
        return 1 / (len(self) * self.cluster.slot_count)

    @override
    def derive[Result](self, function: Callable[..., Result], *arguments: Any) -> Shards[Result]:
        return self._append_stage(_DeriveStage(function, arguments))

    @override
    def zip_items[Item](self, items: Sequence[Item]) -> Shards[tuple[Value, Item]]:
        return self._append_stage(_ZipStage(dict(zip(self.shard_ids, items, strict=True))))

    @override
    def select_shards(self, indices: Sequence[int]) -> Shards[Value]:
        return replace(self, shard_ids=[self.shard_ids[index] for index in indices])

    @override
    def persist(self) -> Shards[Value]:
        return self._append_stage(_CacheStage({})) if self.should_persist else self

    @override
    def limit_storage(self, byte_count: float, memory_limit: float) -> Shards[Value]:
        return replace(self, should_persist=byte_count * self.cluster.slot_count <= memory_limit / 2)

    @override
    def reduce[Result](self, function: Callable[..., Result], combine: Combiner[Result], *arguments: Any) -> Result:
        subtrees = split_tree(self.shard_ids, self.cluster.slot_count)
        calls = []
        for shard_ids in subtrees:
            handles = [*self.stage_handles, *(self.source_handles[shard_id] for shard_id in shard_ids)]
            calls.append((handles, (shard_ids, _DeriveStage(function, arguments), combine)))

        def generate_results(progress: ProgressBar) -> Iterator[Result]:
            for result in self.cluster.map(_reduce_subtree, calls):
                progress.advance(1)
                yield unwrap_result(result)

        with ProgressBar(len(subtrees)) as progress:
            return combine_pairwise(generate_results(progress), len(subtrees), combine)

    def _append_stage(self, stage: _Stage) -> Shards[Any]:
        return replace(self, stage_handles=(*self.stage_handles, self.cluster.store_value(stage)))


def split_tree[Leaf](leaves: Sequence[Leaf], slot_count: int) -> list[Sequence[Leaf]]:
    """Return the subtrees at one depth. Each returns a full-size result, so they are as few as balance the load."""
    subtrees = [leaves]
    while (
        len(subtrees) % slot_count
        and len(subtrees) < _SUBTREES_PER_SLOT * slot_count
        and 2 * len(subtrees) <= len(leaves)
    ):
        child_subtrees = []
        for subtree in subtrees:
            midpoint = len(subtree) // 2
            child_subtrees += [subtree[:midpoint], subtree[midpoint:]]
        subtrees = child_subtrees
    return subtrees


def _reduce_subtree(*task_arguments: Any) -> Any:
    """Reduce some shards on a worker. The arguments start with the stages and then the shards' source values."""
    *stored_values, shard_ids, last_stage, combine = task_arguments
    stages = [*stored_values[: -len(shard_ids)], last_stage]
    sources = stored_values[-len(shard_ids) :]

    def combine_results(*results: Any) -> Any:
        return call_shard_function(combine, results)

    results = map(partial(_run_stages, stages), shard_ids, sources, strict=True)
    return combine_pairwise(results, len(shard_ids), combine_results)


def _run_stages(stages: Sequence[_Stage], shard_id: int, source: Any) -> Any:
    """Return the output of the last stage, starting from the last cache that has this shard."""
    value = source
    first_stage_index = 0
    for stage_index, stage in enumerate(stages):
        if isinstance(stage, _CacheStage) and shard_id in stage.values_by_shard_id:
            value = stage.values_by_shard_id[shard_id]
            first_stage_index = stage_index + 1
    for stage in stages[first_stage_index:]:
        if isinstance(stage, _DeriveStage):
            value = call_shard_function(stage.function, [value], stage.arguments)
        elif isinstance(stage, _ZipStage):
            value = call_shard_function(pair_with_item, [value], [stage.items_by_shard_id[shard_id]])
        else:
            stage.values_by_shard_id[shard_id] = value
    return value


def pair_with_item(value: Any, item: Any) -> tuple[Any, Any]:
    """Return the value of a shard of `zip_items`."""
    return value, item
