"""The assignments of some discrete variables that occur in the data, for a table that is too large to store whole."""

from typing import Any

import numpy as np

from sepset.toolkit import Shards
from sepset_kernels.jit import Indices

NO_TABLE_ROWS: Indices = np.empty(0, np.int64)
"""The value for a table that is stored whole."""


def find_table_rows(shards: Shards[Any], variables: Indices, sizes: Indices) -> Indices:
    """Return the sorted indices of the assignments that occur. Each shard has an attribute `codes`."""
    return shards.reduce(_find_shard_table_rows, np.union1d, variables, sizes[variables])


def _find_shard_table_rows(shard: Any, variables: Indices, sizes: Indices) -> Indices:
    table_rows = np.zeros(shard.codes.shape[1], np.int64)
    for variable, size in zip(variables.tolist(), sizes.tolist(), strict=True):
        table_rows *= size
        table_rows += shard.codes[variable]
    return np.unique(table_rows)
