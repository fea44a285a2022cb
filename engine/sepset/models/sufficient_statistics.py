"""The sufficient statistics that a fit stores for a later update, and their serialization."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sepset.data.column_statistics import ColumnStatistics
from sepset.errors import ModelError
from sepset.models.table_validation import serialize_array
from sepset.utils.typing import Floats

_OPTIONAL_FIELDS = ("grids", "ties")
_MISMATCH_MESSAGE = "The statistics of the previous fit are not those of this model. Fit all rows together."


class RegressionMoments(NamedTuple):
    """The moment matrices of a network's regressions, and the origin from which they are measured.

    Attributes
    ----------
    sums : ndarray of shape (moment_count,)
        The concatenated matrices.
    gaussian_parameters : ndarray of shape (gaussian_parameter_count,)
        The regressions that define the residuals.
    centers : ndarray of shape (gaussian_parameter_count,)
        At the index of each weight, the value that is subtracted from its parent.
    """

    sums: Floats
    gaussian_parameters: Floats
    centers: Floats


class ContinuousSummary(NamedTuple):
    """The statistics of the continuous variables that do not depend on the parameters, over all fits so far.

    Attributes
    ----------
    column_statistics : ColumnStatistics
        The total weight, the mean and the sd of each variable.
    case_counts : ndarray of shape (cell_count,)
        The number of complete cases of each regression.
    grids, ties : ndarray or None
        The flattened results of `measure_grids` and `count_ties`, or None if they were not saved.
    """

    column_statistics: ColumnStatistics
    case_counts: Floats
    grids: Floats | None = None
    ties: Floats | None = None


class NetworkStatistics(NamedTuple):
    """The sufficient statistics of a Bayesian network.

    Attributes
    ----------
    counts : ndarray of shape (table_entry_count,)
        The expected count of each entry of the discrete tables.
    moments : RegressionMoments
        The statistics of the Gaussians.
    continuous_summary : ContinuousSummary or None
        The statistics of the continuous variables, if there are any.
    """

    counts: Floats
    moments: RegressionMoments
    continuous_summary: ContinuousSummary | None = None


class CountStatistics(NamedTuple):
    """The sufficient statistics of an undirected model or a chain graph.

    Attributes
    ----------
    counts : ndarray of shape (table_entry_count,)
        The expected count of each entry of the discrete tables.
    total_weight : float
        The total weight of the rows.
    """

    counts: Floats
    total_weight: float


def serialize_statistics(statistics: NetworkStatistics | CountStatistics) -> dict[str, Any]:
    """Convert `statistics` to the dict that a `.sepset` file stores."""
    data: dict[str, Any] = {"counts": serialize_array(statistics.counts)}
    if isinstance(statistics, CountStatistics):
        data["weight"] = statistics.total_weight
        return data
    data["moments"] = list(map(serialize_array, statistics.moments))
    data["spreads"] = None
    summary = statistics.continuous_summary
    if summary is None:
        return data
    data["spreads"] = list(map(serialize_array, (*summary.column_statistics, summary.case_counts)))
    for name in _OPTIONAL_FIELDS:
        values = getattr(summary, name)
        if values is not None:
            data[name] = serialize_array(values)
    return data


def deserialize_statistics(data: Mapping[str, Any]) -> NetworkStatistics | CountStatistics:
    """Rebuild the statistics that `serialize_statistics` converted, or raise `ModelError` if they are damaged."""
    counts = _to_finite_vector(data["counts"])
    if "weight" in data:
        return CountStatistics(counts, float(data["weight"]))
    optional_fields = {name: _to_finite_vector(data[name]) for name in _OPTIONAL_FIELDS if name in data}
    summary = None
    if data["spreads"]:
        *column_arrays, case_counts = map(_to_finite_vector, data["spreads"])
        summary = ContinuousSummary(ColumnStatistics(*column_arrays), case_counts, **optional_fields)
    moments = RegressionMoments(*map(_to_finite_vector, data["moments"]))
    return NetworkStatistics(counts, moments, summary)


def require_statistics_sizes(statistics: Any, expected_type: type[Any], *expected_sizes: int) -> None:
    """Raise `ModelError` unless statistics, which may come from a damaged file, match the model.

    Parameters
    ----------
    statistics : object
        The statistics of a previous fit.
    expected_type : type
        Their required class.
    *expected_sizes : int
        The required sizes of the counts and of any moment arrays.
    """
    if not isinstance(statistics, expected_type):
        raise ModelError(_MISMATCH_MESSAGE)
    arrays = (statistics.counts, *getattr(statistics, "moments", ()))
    if tuple(array.size for array in arrays) != expected_sizes:
        raise ModelError(_MISMATCH_MESSAGE)


def require_summary_sizes(summary: ContinuousSummary, grids_size: int, ties_size: int) -> None:
    """Raise `ModelError` if an optional array of a summary is present with another size than expected.

    Parameters
    ----------
    summary : ContinuousSummary
        The summary of a previous fit.
    grids_size, ties_size : int
        The required sizes of `summary.grids` and `summary.ties`.
    """
    for values, size in ((summary.grids, grids_size), (summary.ties, ties_size)):
        if values is not None and values.size != size:
            raise ModelError(_MISMATCH_MESSAGE)


def _to_finite_vector(values: Any) -> Floats:
    array = np.array(values, np.float64)
    if array.ndim != 1 or not np.isfinite(array).all():
        raise ModelError("The statistics of the model's fit are damaged: each must be a vector of finite numbers.")
    return array
