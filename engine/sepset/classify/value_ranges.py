"""The range of each continuous column."""

import numpy as np

from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.utils.typing import Floats


def compute_value_ranges(data: ShardedData) -> Floats:
    """Return the largest minus the smallest observed value of each continuous variable, or NaN if it has none."""
    continuous_count = int(np.count_nonzero(data.value_indices >= 0))
    if not continuous_count:
        return np.empty(0)
    maxima: Floats = data.reduce(_compute_maxima, np.fmax, operations_per_row=continuous_count)
    return maxima[0] + maxima[1]  # type: ignore[no-any-return]


def _compute_maxima(rows: TrainingData) -> Floats:
    """Return the (2, continuous_count) maxima of the observed values and of their negations."""
    is_missing = rows.codes[rows.value_indices >= 0] < 0
    values = np.where(is_missing, np.nan, rows.values) if is_missing.any() else rows.values
    return np.stack([np.fmax.reduce(values, 1), -np.fmin.reduce(values, 1)])
