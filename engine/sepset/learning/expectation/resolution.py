"""The resolution of continuous columns, and the minimum sd that it supports."""

import math

import numpy as np

from sepset.data.column_statistics import ColumnStatistics
from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.models.sufficient_statistics import ContinuousSummary
from sepset.utils.numerics import MAX_GAUSSIAN_MAGNITUDE
from sepset.utils.typing import Flags, Floats, Indices
from sepset_kernels.learning.resolution import (
    GRID_DECIMAL_SCALE,
    GRID_ORIGIN_ERROR,
    GRID_STEP,
    INITIAL_GRID_STATE,
    NO_GRID,
    merge_grids,
    update_grids,
)

RELATIVE_ROUNDING_ERROR = 1e-14
"""The floating-point error of a column, as a fraction of its mean."""
_CONSTANT_RELATIVE_RESOLUTION = 1e-3  # assumed for a constant that has no last decimal digit
_SEED_ROWS = 1 << 12
_OPERATIONS_PER_VALUE = 15


def measure_grids(
    data: TrainingData | ShardedData, groups: Indices | None = None, previous_summary: ContinuousSummary | None = None
) -> Floats:
    """Find the grid on which the observed values of each continuous variable lie.

    Parameters
    ----------
    data
        The rows.
    groups
        The group of each continuous variable. The variables of a group, such as a plate's members, share a grid.
    previous_summary
        The statistics of previous fits, whose grids are refined.

    Returns
    -------
    ndarray
        (continuous_count, 5): the states of `sepset_kernels.learning.resolution`.
    """
    column_count = int(np.count_nonzero(data.value_indices >= 0))
    states = np.tile(INITIAL_GRID_STATE, (column_count, 1))
    if previous_summary is not None and previous_summary.grids is not None:
        states[:] = previous_summary.grids.reshape(states.shape)
    elif previous_summary is not None:  # the differences of a few new values would overstate the step of all values
        states[:, GRID_STEP] = NO_GRID
    state_indices = np.arange(column_count)
    if groups is not None:
        _, first_members, group_indices = np.unique(groups, return_index=True, return_inverse=True)
        state_indices = first_members[group_indices]
    if not column_count:
        return states
    if isinstance(data, TrainingData):
        return _refine_grids(data, states, state_indices)[state_indices]
    # All blocks start from the grid of the first rows, as one pass in order would. That usually shows there is none.
    (states,) = data.shards.select_shards([0]).map(_refine_seed_grids, states, state_indices)
    has_unread_rows = len(data.shards) > 1 or data.summary.row_count > _SEED_ROWS
    if has_unread_rows and np.any(states[state_indices][:, [GRID_STEP, GRID_DECIMAL_SCALE]] != NO_GRID):
        states = data.reduce(
            _refine_grids,
            _merge_grid_states,
            states,
            state_indices,
            operations_per_row=_OPERATIONS_PER_VALUE * column_count,
        )
    return states[state_indices]


def _refine_grids(rows: TrainingData, initial_states: Floats, state_indices: Indices) -> Floats:
    states = initial_states.copy()
    update_grids(rows.values, rows.codes, np.flatnonzero(rows.value_indices >= 0), state_indices, states)
    return states


def _refine_seed_grids(rows: TrainingData, initial_states: Floats, state_indices: Indices) -> Floats:
    return _refine_grids(rows.slice_rows(slice(_SEED_ROWS)), initial_states, state_indices)


def _merge_grid_states(states: Floats, other_states: Floats) -> Floats:
    merge_grids(states, other_states)
    return states


def compute_resolution_sds(grids: Floats, column_statistics: ColumnStatistics) -> Floats:
    """Compute the sd of each variable's rounding error, which is uniform over one step.

    Parameters
    ----------
    grids : ndarray
        The result of `measure_grids`.
    column_statistics : ColumnStatistics
        The result of `TrainingData.compute_column_statistics`.

    Returns
    -------
    ndarray of shape (continuous_count,)
        The sds, with 0 for a variable without a grid.
    """
    decimal_scales = grids[:, GRID_DECIMAL_SCALE]
    decimal_steps = 1 / decimal_scales * (decimal_scales > 0)
    steps = np.maximum(np.maximum(grids[:, GRID_STEP], decimal_steps), 0)
    constant_steps = _CONSTANT_RELATIVE_RESOLUTION * np.abs(column_statistics.means)
    steps = np.where(is_constant(column_statistics) & (steps == 0), constant_steps, steps)
    is_observed = grids[:, GRID_ORIGIN_ERROR] >= 0
    return np.where(is_observed, steps / math.sqrt(12), 0)


def is_constant(column_statistics: ColumnStatistics) -> Flags:
    """Test whether each continuous variable is constant.

    Parameters
    ----------
    column_statistics : ColumnStatistics
        The result of `TrainingData.compute_column_statistics`.

    Returns
    -------
    ndarray of shape (continuous_count,)
        True if the variable's values differ by no more than floating-point error.
    """
    return column_statistics.sds <= RELATIVE_ROUNDING_ERROR * np.abs(column_statistics.means)


def compute_column_scales(column_statistics: ColumnStatistics) -> Floats:
    """Compute a positive scale for each continuous variable.

    Parameters
    ----------
    column_statistics : ColumnStatistics
        The result of `TrainingData.compute_column_statistics`.

    Returns
    -------
    ndarray of shape (continuous_count,)
        The sd; or for a constant, its magnitude, and at least 1.
    """
    magnitudes = np.maximum(np.abs(column_statistics.means), 1)
    return np.where(is_constant(column_statistics), magnitudes, column_statistics.sds)


def compute_min_sds(min_sd: float, scales: Floats, means: Floats) -> Floats:
    """Compute the lower bounds on fitted sds.

    Parameters
    ----------
    min_sd : float
        The argument of `fit`.
    scales, means : ndarray
        The scale and the mean of the column of each sd.

    Returns
    -------
    ndarray
        `min_sd` times each scale, and at least the rounding error of its mean.
    """
    min_sds = np.maximum(min_sd * scales, RELATIVE_ROUNDING_ERROR * np.abs(means))
    return np.maximum(min_sds, 1 / MAX_GAUSSIAN_MAGNITUDE)
