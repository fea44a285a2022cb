"""Support for Dask DataFrames: predictions on each partition, and collection of the rows in compact dtypes."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from sepset.data.cases import require_frame
from sepset.data.domain import Domain
from sepset.data.frame_libraries import to_pandas_frame
from sepset.runtime.options import Options
from sepset.runtime.progress import hide_progress

type _PartitionFunction = Callable[[Any, Any], Any]


def is_partitioned(value: Any) -> bool:
    """Return whether `value` is a Dask DataFrame or Series, without importing Dask."""
    module = sys.modules.get("dask.dataframe")
    return module is not None and isinstance(value, module.DataFrame | module.Series)


def map_partitions_lazily(predictor: Any, function: _PartitionFunction, frame: Any, domain: Domain) -> Any:
    """Return the lazy frame or series whose partitions are `function(predictor, partition)`.

    `predictor` is serialized and sent to each worker once. Only the columns that match a variable of `domain` are read.
    """
    meta = _call_and_drop_attrs(frame._meta, predictor, function)  # an invalid name raises here, not on a worker
    frame = frame[[name for name in frame.columns if domain.name_matcher.find_matches(name)]]
    # Dask assumes that a step reads only the columns that it outputs. Without a step that outputs all of them, it would
    # repeat a shuffle for the frame's other consumers, whose rows would then be in a different order than the results.
    frame = frame.map_partitions(methodcaller("copy", deep=False), meta=frame._meta)
    task = partial(_call_and_drop_attrs, function=function)
    return frame.map_partitions(_run_partition_task, _build_delayed_payload(predictor), task, meta=meta)


def compute_partition_results(predictor: Any, function: _PartitionFunction, frame: Any, options: Options) -> list[Any]:
    """Compute `function(predictor, partition)` now for each nonempty partition, and return the results in order."""
    import dask

    payload = _build_delayed_payload(predictor)
    task = partial(_process_nonempty_partition, function=function)
    delayed_results = [dask.delayed(_run_partition_task)(partition, payload, task) for partition in frame.to_delayed()]
    results = compute_collections(options, *delayed_results)
    return [result for result in results if result is not None]


def _build_delayed_payload(value: Any) -> Any:
    """Return `value` as one node of a task graph, which each worker deserializes once."""
    import dask

    from sepset.runtime.executors.payload import Payload

    return dask.delayed(Payload(value), traverse=False)


def _run_partition_task(partition: Any, payload: Any, task: Callable[[Any, Any], Any]) -> Any:
    with hide_progress():
        return task(partition, payload.value)


def _call_and_drop_attrs(partition: Any, predictor: Any, function: _PartitionFunction) -> Any:
    result = function(predictor, partition)
    result.attrs = {}  # those of one partition would be mistaken for those of the full result
    return result


def _process_nonempty_partition(partition: Any, predictor: Any, function: _PartitionFunction) -> Any:
    return function(predictor, partition) if len(partition) else None


def compute_collections(options: Options, *values: Any) -> tuple[Any, ...]:
    """Return `values` with the Dask collections among them computed together.

    They run on the executor of `options` if there is one, and otherwise on Dask's default scheduler.
    """
    import dask

    from sepset.runtime.shards.dask import get_dask_executor

    return dask.compute(*values, traverse=False, scheduler=get_dask_executor(options))  # type: ignore[no-any-return]


class MaterializedData(NamedTuple):
    """An in-memory frame, and the values that were computed with it."""

    frame: Any
    companion_values: Sequence[Any]
    """Values that are aligned with the rows, such as weights."""


def materialize_frame(frame: Any, options: Options, *companion_values: Any) -> MaterializedData:
    """Return `frame` as a pandas DataFrame, computing it together with `companion_values` if any of them is lazy.

    The strings and small integers of a Dask frame typically take one byte for each cell afterwards.
    """
    if not is_partitioned(frame):
        frame = to_pandas_frame(frame)
        if any(map(is_partitioned, companion_values)):
            companion_values = compute_collections(options, *companion_values)
        return MaterializedData(frame, companion_values)
    import pandas as pd

    require_frame(frame._meta)
    text_column_names = [name for name, dtype in frame.dtypes.items() if isinstance(dtype, pd.StringDtype)]
    # Dask merges the categories of the partitions when it concatenates their rows.
    compact_frame = frame.astype(dict.fromkeys(text_column_names, "category"))
    compact_frame = compact_frame.map_partitions(_downcast_integers, meta=compact_frame._meta)
    local_frame, *local_values = compute_collections(options, compact_frame, *companion_values)
    return MaterializedData(local_frame, local_values)


def _downcast_integers(partition: Any) -> Any:
    """Convert each int64 column of `partition` to int8 if its values fit."""
    int8_column_names = [
        name for name, column in partition.items() if column.dtype == np.int64 and column.between(-128, 127).all()
    ]
    return partition.astype(dict.fromkeys(int8_column_names, np.int8))
