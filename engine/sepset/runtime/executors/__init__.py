"""Adapters that run tasks on a `concurrent.futures` executor or a Dask client."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from sepset.errors import InvalidArgument

if TYPE_CHECKING:
    from sepset.runtime.executors.base import Cluster


def as_cluster(executor: Any) -> Cluster:
    """Wrap the value of the `executor` option in its adapter, or raise `Unsupported`."""
    from concurrent.futures import Executor, InterpreterPoolExecutor

    from sepset.runtime.executors.base import Cluster
    from sepset.runtime.executors.dask import DaskCluster
    from sepset.runtime.executors.pool import PoolCluster

    if isinstance(executor, Cluster):
        return executor
    if isinstance(executor, InterpreterPoolExecutor):
        raise InvalidArgument(
            "executor cannot be an InterpreterPoolExecutor, since NumPy cannot be imported in subinterpreters. "
            "Use processes."
        )
    if isinstance(executor, Executor):
        return PoolCluster(executor)
    if "distributed" in sys.modules and isinstance(executor, sys.modules["distributed"].Client):
        return DaskCluster(executor)
    advice = " Pass its get_client()." if hasattr(executor, "get_client") else ""
    raise InvalidArgument(
        f"executor must be a concurrent.futures executor or a Dask Client, not a {type(executor).__name__}.{advice}"
    )
