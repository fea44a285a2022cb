"""Shards that are the partitions of a Dask collection. Their values never pass through the caller."""

import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, override
from uuid import uuid4

from dask.base import get_scheduler
from dask.local import get_sync
from dask.optimization import cull
from dask.task_spec import DataNode, Task, TaskRef
from dask.threaded import get as get_threaded

from sepset.runtime.executors.dask import DaskCluster
from sepset.runtime.executors.payload import Payload
from sepset.runtime.options import Options
from sepset.runtime.progress import ProgressBar, hide_progress
from sepset.runtime.shards.base import Combiner, Shards, call_shard_function, combine_pairwise, unwrap_result
from sepset.runtime.shards.executor import ExecutorShards, pair_with_item

_MAX_RESULTS_PER_TASK = 8
"""The number of results that one task combines. More would take fewer tasks, and more memory."""
_PROGRESS_INTERVAL_SECONDS = 0.25

type _Graph = dict[Hashable, Any]


def create_partition_shards(collection: Any, options: Options) -> Shards[Any]:
    """Return the partitions of `collection`, which run on the executor of `options` or Dask's default scheduler."""
    optimized_collection = collection.optimize()
    graph = dict(optimized_collection.__dask_graph__())
    keys = list(optimized_collection.__dask_keys__())
    executor = get_dask_executor(options)
    get_results = get_scheduler(scheduler=executor, collections=[collection])
    client = getattr(get_results, "__self__", None)
    if "distributed" in sys.modules and isinstance(client, sys.modules["distributed"].Client):
        return _DaskShards(_ClientScheduler(client), graph, keys)
    if options.cluster is not None and not isinstance(executor, ThreadPoolExecutor):
        # Dask's schedulers for process pools return each task's result to the caller.
        subgraphs = _split_graph(graph, keys)
        if subgraphs is not None:
            return ExecutorShards.from_values(subgraphs, options.cluster).derive(_compute_subgraph)
    if get_results is get_threaded and options.get("threads") is not None:
        get_results = partial(get_threaded, num_workers=options.threads)
    return _DaskShards(_LocalScheduler(get_results), graph, keys)


def get_dask_executor(options: Options) -> Any:
    """Return the executor of `options` as the `scheduler` argument of Dask, with None for its default."""
    executor: Any = options.cluster.executor if options.cluster else None
    if type(executor).__module__ == "distributed.cfexecutor":
        return executor._client  # a client's executor would mistake the graph's tasks for its own
    return executor


class _LocalScheduler:
    """One of Dask's single-machine schedulers, which store values in this process."""

    can_spill = False
    storage_slot_count = 1

    def __init__(self, get_results: Callable[..., Any]) -> None:
        self._get_results = get_results

    def persist_values(self, graph: _Graph, keys: list[Hashable]) -> _Graph:
        values = self.compute_values(graph, keys, keys)
        return {key: DataNode(key, value) for key, value in zip(keys, values, strict=True)}

    def compute_values(self, graph: _Graph, keys: list[Hashable], progress_keys: list[Hashable]) -> Sequence[Any]:
        progress_key_set = set(progress_keys)
        with ProgressBar(len(progress_keys)) as progress:

            def report_task(key: Hashable, *_: Any) -> None:
                progress.advance(key in progress_key_set)

            values: Sequence[Any] = self._get_results(graph, keys, callbacks=[(None, None, None, report_task, None)])
        return values


class _ClientScheduler:
    """A distributed scheduler. It retains the tasks behind each future, and repeats them if a worker is lost."""

    can_spill = True

    def __init__(self, client: Any) -> None:
        self._client = client
        self.storage_slot_count = DaskCluster(client).slot_count

    def persist_values(self, graph: _Graph, keys: list[Hashable]) -> _Graph:
        return dict(zip(keys, self._submit_graph(graph, keys), strict=True))

    def compute_values(self, graph: _Graph, keys: list[Hashable], progress_keys: list[Hashable]) -> Sequence[Any]:
        futures = self._submit_graph(graph, [*keys, *progress_keys])
        result_futures = futures[: len(keys)]
        progress_futures = futures[len(keys) :]
        with ProgressBar(len(progress_keys)) as progress, _release_on_exit(futures):
            for future in result_futures:
                while not future.done():
                    with suppress(TimeoutError):
                        future.exception(timeout=_PROGRESS_INTERVAL_SECONDS)
                    progress.advance_to(sum(progress_future.done() for progress_future in progress_futures))
            values: Sequence[Any] = self._client.gather(result_futures)
        return values

    def _submit_graph(self, graph: _Graph, keys: list[Hashable]) -> list[Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return list(self._client.get(graph, keys, sync=False))


@contextmanager
def _release_on_exit(futures: Sequence[Any]) -> Iterator[None]:
    """Release futures that the traceback of an interrupt would keep alive, so that their tasks are abandoned."""
    try:
        yield
    finally:
        for future in futures:
            future.release()


@dataclass(frozen=True)
class _DaskShards[Value](Shards[Value]):
    """The results of some keys of a task graph, and the functions that one task applies to each of them in turn."""

    scheduler: _LocalScheduler | _ClientScheduler
    graph: _Graph
    keys: list[Hashable]
    stages: tuple[Payload[Any], ...] = ()
    """Each is a function and its arguments."""
    should_persist: bool = True

    def __len__(self) -> int:
        return len(self.keys)

    @property
    @override
    def storage_fraction(self) -> float:
        return min(self.scheduler.storage_slot_count / len(self), 1)

    @override
    def derive[Result](self, function: Callable[..., Result], *arguments: Any) -> _DaskShards[Result]:
        stages = (*self.stages, Payload((function, arguments)))
        return _DaskShards(self.scheduler, self.graph, self.keys, stages, self.should_persist)

    @override
    def zip_items[Item](self, items: Sequence[Item]) -> Shards[tuple[Value, Item]]:
        graph, keys = self._build_graph([Payload((pair_with_item, (item,))) for item in items])
        return _DaskShards(self.scheduler, graph, keys, (), self.should_persist)

    @override
    def select_shards(self, indices: Sequence[int]) -> Shards[Value]:
        keys = [self.keys[index] for index in indices]
        return replace(self, graph=cull(self.graph, keys)[0], keys=keys)

    @override
    def persist(self) -> Shards[Value]:
        if not self.should_persist:
            return self
        graph, keys = self._build_graph()
        return replace(self, graph=self.scheduler.persist_values(graph, keys), keys=keys, stages=())

    @override
    def limit_storage(self, byte_count: float, memory_limit: float) -> Shards[Value]:
        return replace(self, should_persist=self.scheduler.can_spill or byte_count <= memory_limit / 2)

    @override
    def map[Result](self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        graph, keys = self.derive(function, *arguments)._build_graph()
        return list(map(unwrap_result, self.scheduler.compute_values(graph, keys, keys)))

    @override
    def reduce[Result](self, function: Callable[..., Result], combine: Combiner[Result], *arguments: Any) -> Result:
        graph, leaf_keys = self.derive(function, *arguments)._build_graph()
        name = _create_name("combine")
        combine_payload = Payload(combine)
        lowest_keys = []

        def add_subtree(start: int, stop: int) -> Hashable:
            key = (name, start, stop)
            if stop - start <= _MAX_RESULTS_PER_TASK:
                child_keys = leaf_keys[start:stop]
                lowest_keys.append(key)
            else:
                midpoint = start + (stop - start) // 2
                child_keys = [add_subtree(start, midpoint), add_subtree(midpoint, stop)]
            graph[key] = Task(key, _combine_results, combine_payload, *map(TaskRef, child_keys))
            return key

        root_key = add_subtree(0, len(self))
        result: Result = unwrap_result(self.scheduler.compute_values(graph, [root_key], list(lowest_keys))[0])
        return result

    def _build_graph(self, last_stages: Sequence[Payload[Any]] | None = None) -> tuple[_Graph, list[Hashable]]:
        """Return a graph with a task that runs the stages for each shard, and then its own one of `last_stages`."""
        graph = dict(self.graph)
        stage_references = []
        for stage in self.stages:  # a node of its own is sent to each worker once
            stage_key = _create_name("arguments")
            graph[stage_key] = DataNode(stage_key, stage)
            stage_references.append(TaskRef(stage_key))
        name = _create_name("shard")
        keys: list[Hashable] = []
        for index, source_key in enumerate(self.keys):
            final_stages = [] if last_stages is None else [last_stages[index]]
            key = (name, index)
            graph[key] = Task(key, _run_stages, TaskRef(source_key), *stage_references, *final_stages)
            keys.append(key)
        return graph, keys


def _create_name(prefix: str) -> str:
    return f"sepset-{prefix}-{uuid4().hex}"


def _run_stages(value: Any, *stages: Payload[Any]) -> Any:
    with hide_progress():
        for stage in stages:
            function, arguments = stage.value
            value = call_shard_function(function, [value], arguments)
    return value


def _combine_results(combine_payload: Payload[Any], *results: Any) -> Any:
    """Combine copies of `results`, since Dask may pass the same objects again when it repeats this task."""

    def combine_pair(*pair: Any) -> Any:
        return call_shard_function(combine_payload.value, pair)

    return combine_pairwise((Payload(result).deserialize() for result in results), len(results), combine_pair)


def _split_graph(graph: _Graph, keys: list[Hashable]) -> list[tuple[_Graph, Hashable]] | None:
    """Return the subgraph of each key, or None if they share many tasks, as they do after a shuffle."""
    subgraphs = []
    task_count = 0
    for key in keys:
        subgraph, _ = cull(graph, [key])
        subgraphs.append((subgraph, key))
        task_count += len(subgraph)
        if task_count > 2 * len(graph):
            return None
    return subgraphs


def _compute_subgraph(subgraph_and_key: tuple[_Graph, Hashable]) -> Any:
    return get_sync(*subgraph_and_key)
