"""Detection of outliers so extreme that rounding would hide the rest of their column from a logistic regression."""

from typing import NamedTuple

import numpy as np

from sepset.classify.value_ranges import compute_value_ranges
from sepset.data.domain import Domain
from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.errors import EvidenceError
from sepset.utils.typing import Flags, Floats, Name

_MAX_DISTANCE_RATIO = 1e9  # times the shortest interval that holds a quarter of the column's distinct values
_MIN_PENALIZED_WIDTH = 1e-4  # a penalized weight has no effect across a shorter interval
_MIN_RELATIVE_WIDTH = 1e-9  # a shorter interval, relative to its values, is rounding error
_CERTAINTY_LOG_ODDS = 700  # exp(-700) is near the smallest float64
_SAMPLE_SIZE = 1 << 14
_MIN_BLOCK_SAMPLE_SIZE = 64
_SAMPLE_MARGIN = 100  # the densest interval of a sample may be wider than that of all values
_OPERATIONS_PER_SORTED_VALUE = 10


class _Interval(NamedTuple):
    start: float
    width: float


class ColumnOutliers(NamedTuple):
    """The extreme outliers of one column."""

    name: Name
    row_mask: Flags
    """(rows,): the rows that have an outlier."""
    extreme_value: float
    inlier_width: float
    """The width of the shortest interval that holds a quarter of the column's distinct values."""

    def create_error(self) -> EvidenceError:
        """Return the error for outliers that affect the fit."""
        return EvidenceError(
            f"The column {self.name!r} has the value {self.extreme_value:.3g}, but many of its other values are within "
            f"{self.inlier_width:.2g} of each other, so Logistic would lose their differences to rounding. If it "
            "denotes a missing value, make it NaN. Otherwise clip the column, or take its logarithm."
        )

    def are_classified_with_certainty(self, scores: Floats, class_codes: np.ndarray) -> bool:
        """Return whether the (classes, rows) `scores` give the true class of each outlier row probability 1.

        Such rows add nothing to the gradient, so the optimum without them is also the optimum with them.
        """
        outlier_scores = scores[:, self.row_mask]
        true_scores = outlier_scores[class_codes[self.row_mask], np.arange(outlier_scores.shape[1])]
        is_possible = outlier_scores - true_scores > -_CERTAINTY_LOG_ODDS
        return bool((is_possible.sum(axis=0) == 1).all())


def find_extreme_outliers(data: ShardedData, domain: Domain, is_penalized: bool) -> list[ColumnOutliers]:
    """Return the outliers of each numeric column that has any.

    That takes all distinct values of a column. A sample of them first rules out most columns, so the rows of a Dask
    frame are collected only if some value is nearly that extreme.
    """
    min_width = _MIN_PENALIZED_WIDTH if is_penalized else 0.0
    is_wide = compute_value_ranges(data) > _MAX_DISTANCE_RATIO * min_width
    variables = np.flatnonzero(data.value_indices >= 0)[is_wide].tolist()
    if variables and (data.local_rows is None or data.summary.row_count > _SAMPLE_SIZE):
        stride = max(data.summary.row_count // _SAMPLE_SIZE, 1)
        operations = _OPERATIONS_PER_SORTED_VALUE * len(variables)
        samples = data.reduce(_sample_distinct_values, _merge_samples, variables, stride, operations_per_row=operations)
        variables = [
            variable
            for variable, sample in zip(variables, samples, strict=True)
            if _may_have_outliers(np.unique(np.concatenate(sample)), min_width)
        ]
    outliers_by_column = []
    for variable in variables:
        name = domain.variables[variable]
        rows = data.collect(f"Checking the extreme values of the column {name!r}")
        values = rows.values[rows.value_indices[variable]]
        is_observed = rows.codes[variable] >= 0
        interval = _find_densest_interval(np.unique(values[is_observed]))
        if interval is None:
            continue
        distances = np.abs(values - interval.start) * is_observed
        row_mask = distances > _MAX_DISTANCE_RATIO * max(interval.width, min_width)
        if row_mask.any():
            outliers_by_column.append(ColumnOutliers(name, row_mask, values[distances.argmax()], interval.width))
    return outliers_by_column


def _find_densest_interval(distinct_values: Floats) -> _Interval | None:
    """Return the shortest interval that holds a quarter of the sorted values and is not rounding error, if any."""
    quarter_count = max(distinct_values.size // 4, 1)
    widths = distinct_values[quarter_count:] - distinct_values[:-quarter_count]
    interval_starts = np.flatnonzero(widths > _MIN_RELATIVE_WIDTH * np.abs(distinct_values[quarter_count:]))
    if not interval_starts.size:
        return None
    start = interval_starts[widths[interval_starts].argmin()]
    return _Interval(distinct_values[start], widths[start])


def _may_have_outliers(sampled_values: Floats, min_width: float) -> bool:
    """Return whether a sorted sample of a column's distinct values, with both extremes, comes near having outliers."""
    interval = _find_densest_interval(sampled_values)
    if interval is None:
        return False
    return bool(_SAMPLE_MARGIN * np.ptp(sampled_values) > _MAX_DISTANCE_RATIO * max(interval.width, min_width))


def _sample_distinct_values(rows: TrainingData, variables: list[int], stride: int) -> list[list[Floats]]:
    """Return evenly spaced distinct values of each variable, and its largest, as a list of arrays."""
    samples = []
    for variable in variables:
        values = np.unique(rows.values[rows.value_indices[variable], rows.codes[variable] >= 0])
        column_stride = min(stride, max(values.size // _MIN_BLOCK_SAMPLE_SIZE, 1))
        samples.append([np.append(values[::column_stride], values[-1:])])
    return samples


def _merge_samples(left: list[list[Floats]], right: list[list[Floats]]) -> list[list[Floats]]:
    return [left_arrays + right_arrays for left_arrays, right_arrays in zip(left, right, strict=True)]
