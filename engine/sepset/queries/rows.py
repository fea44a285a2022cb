"""Queries about a frame, in which each row is a set of evidence.

A checked query has `cases` instead of `evidence`. If a backend declines it, the backend can still receive the rows
individually, as the queries that `build_row_query` returns.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, override

import numpy as np

from sepset.data.cases import Cases, FrameCases, validate_row_weights
from sepset.data.domain import Domain, VariableType
from sepset.data.encoded_cases import EncodedCases
from sepset.data.evidence import Evidence
from sepset.data.frame_libraries import to_library_of, to_pandas_frame
from sepset.errors import EvidenceError, InvalidArgument, Unsupported
from sepset.models.base import Model
from sepset.models.loglinear import LogLinear
from sepset.queries.base import Derived, Query, QueryRunner
from sepset.queries.log_ratios import compute_log_ratio
from sepset.queries.single import ExpectedCounts, Joint, LogPartition, compute_log_normalizer
from sepset.results import Counts, Info, attach_info
from sepset.results.densities import compute_moments
from sepset.results.predictions import build_predictions, find_most_probable_codes
from sepset.runtime.budget import limit_time_fraction
from sepset.utils.label_types import build_label_index
from sepset.utils.typing import Floats, Name

if TYPE_CHECKING:
    import pandas as pd

OnImpossible = Literal["raise", "nan"]

_MOMENT_COLUMN_NAMES = ("mean", "sd")
_ROW_TIME_FRACTION = 0.7
"""The fraction of a time limit for the rows of a log-likelihood query. The remainder is for the normalizer."""


class RowQuery[Result](Query[Result]):
    """The base class of queries about the rows of a frame.

    Attributes
    ----------
    frame : DataFrame
        A set of evidence in each row.
    cases : Cases
        After `check`, the validated rows.
    is_divisible : bool
        Whether `select_rows` and `combine_chunk_values` are valid for this class, so that its rows can be distributed
        over an executor.
    """

    frame: Any
    cases: Cases
    is_divisible: ClassVar[bool] = False

    @override
    def check(self, model: Model) -> None:
        self.cases = FrameCases(model.domain, to_pandas_frame(self.frame))

    def build_row_query(self, model: Model, evidence: Evidence) -> Query[Any]:
        """Build the query that answers one row.

        Parameters
        ----------
        model : Model
            The queried model.
        evidence : Evidence
            The encoded row.

        Returns
        -------
        Query
            A checked query.
        """
        raise NotImplementedError

    def combine_row_values(self, model: Model, values: Iterable[Any]) -> Any:
        """Combine the values of the row queries.

        Parameters
        ----------
        model : Model
            The queried model.
        values : iterable
            The solver's value for each row, or None for a row with probability zero.

        Returns
        -------
        object
            The value that a solver returns for the frame.
        """
        raise NotImplementedError

    def combine_row_errors(self, model: Model, errors: list[Any]) -> Any:
        """Combine the standard errors of the row queries.

        Parameters
        ----------
        model : Model
            The queried model.
        errors : list
            The standard errors of each row, or None for a row that is exact or has probability zero.

        Returns
        -------
        object
            The standard errors of the value for the frame.
        """
        return np.nan_to_num(self.combine_row_values(model, errors), neginf=0)

    def select_rows(self, rows: range) -> Self:
        """Restrict the checked query to a chunk of rows.

        Parameters
        ----------
        rows : range
            The indices of consecutive rows.

        Returns
        -------
        RowQuery
            A checked query that has the encoded rows, but no frame.
        """
        return self.replace(frame=None, cases=EncodedCases(self.cases, rows))

    def combine_chunk_values(self, values: Iterable[Any]) -> Any:
        """Combine the values of consecutive chunks of rows.

        Parameters
        ----------
        values : iterable
            The solver's value for each chunk.

        Returns
        -------
        object
            The value that a solver returns for the frame.
        """
        return np.concatenate(list(values))

    def combine_chunk_errors(self, errors: Iterable[Any]) -> Any:
        """Combine the standard errors of consecutive chunks of rows.

        Parameters
        ----------
        errors : iterable
            The standard errors of each chunk.

        Returns
        -------
        object
            The standard errors of the value for the frame.
        """
        return self.combine_chunk_values(errors)


@dataclass(eq=False)
class PredictProba(RowQuery["pd.DataFrame"]):
    """The posterior of one variable given each row of a frame.

    A solver returns an array of shape (row_count, state_count), with NaN for rows that have probability zero. For a
    continuous target, the two columns are its mean and its standard deviation.

    Parameters
    ----------
    frame : DataFrame
        A set of evidence in each row, which may have missing values.
    target : str or int
        The variable to predict. Its own column is not used as evidence.
    impossible : {"raise", "nan"}, default "raise"
        Whether a row with probability zero raises `ImpossibleEvidence` or gives a missing value.
    """

    frame: Any
    target: Name
    impossible: OnImpossible = "raise"
    is_divisible = True
    sums_out_auxiliaries = True

    @override
    def check(self, model: Model) -> None:
        if self.impossible not in ("raise", "nan"):
            raise InvalidArgument(f"impossible must be 'raise' or 'nan', but got {self.impossible!r}.")
        self.targets = (model.domain.get_index(self.target),)
        self.cases = FrameCases(model.domain, to_pandas_frame(self.frame), ignored_index=self.targets[0])

    @override
    def estimate_result_bytes(self, model: Model) -> float:
        return 8 * len(self.cases) * len(model.domain.labels[self.targets[0]])

    @override
    def build_row_query(self, model: Model, evidence: Evidence) -> Joint:
        return Joint(self.target, evidence).replace(targets=self.targets)

    @override
    def combine_row_values(self, model: Model, values: Iterable[Any]) -> Floats:
        state_count = len(model.domain.labels[self.targets[0]])
        posteriors = np.empty((len(self.cases), state_count or len(_MOMENT_COLUMN_NAMES)))
        for row_index, value in enumerate(values):
            if value is None:
                posteriors[row_index] = np.nan
            elif state_count:
                posteriors[row_index] = value
            else:
                posteriors[row_index] = np.ravel(compute_moments(value))
        return posteriors

    @override
    def label(self, model: Model, value: Any, info: Info) -> pd.DataFrame:
        import pandas as pd

        if self.impossible == "raise" and np.isnan(value.sum()):
            self.cases.require_nonzero_probability(~np.isnan(value[:, 0]), "Pass impossible='nan' to get NaN for them.")
        target_index = self.targets[0]
        column_labels = model.domain.labels[target_index] or _MOMENT_COLUMN_NAMES
        columns = build_label_index(column_labels, model.domain.variables[target_index])
        posteriors = attach_info(pd.DataFrame(value, self.cases.index, columns, copy=False), info)
        return to_library_of(self.frame, posteriors)  # type: ignore[no-any-return]


@dataclass(eq=False)
class Predict(Derived["pd.Series[Any]"]):
    """The most probable label of one variable given each row of a frame, or its mean if it is continuous.

    Parameters
    ----------
    frame : DataFrame
        A set of evidence in each row, which may have missing values.
    target : str or int
        The variable to predict. Its own column is not used as evidence.
    impossible : {"raise", "nan"}, default "raise"
        Whether a row with probability zero raises `ImpossibleEvidence` or gives a missing value.
    """

    frame: Any
    target: Name
    impossible: OnImpossible = "raise"

    @override
    def basis(self) -> PredictProba:
        return PredictProba(self.frame, self.target, self.impossible)

    @override
    def derive(self, model: Model, run: QueryRunner) -> pd.Series[Any]:
        import pandas as pd

        frame = to_pandas_frame(self.frame)
        posteriors = run(self.basis().replace(frame=frame))
        posterior_values = posteriors.to_numpy()
        target_index = model.domain.get_index(self.target)
        if model.domain.get_type(target_index) is VariableType.DISCRETE:
            codes = find_most_probable_codes(posterior_values)
            target_column = _find_column(frame, model.domain, target_index)
            predictions = build_predictions(codes, model.domain.get_label_matcher(target_index), target_column)
            # Without an explicit dtype, pandas would infer another one for an array of objects.
            dtype = object if predictions.dtype.name == "object" else None
        else:
            predictions = posterior_values[:, 0]
            dtype = None
        series = pd.Series(predictions, posteriors.index, dtype=dtype, name=model.domain.variables[target_index])
        return to_library_of(self.frame, attach_info(series, posteriors.attrs["info"]))  # type: ignore[no-any-return]


def _find_column(frame: pd.DataFrame, domain: Domain, variable_index: int) -> pd.Series[Any] | None:
    """Return the first column of `frame` whose name matches the variable at `variable_index`, or None."""
    for column_index, column_name in enumerate(frame.columns.tolist()):
        if domain.name_matcher.find_matches(column_name) == [variable_index]:
            return frame.iloc[:, column_index]
    return None


@dataclass(eq=False)
class RowLogPartition(RowQuery["pd.Series[float]"]):
    """The log partition function with each row of a frame applied as evidence.

    A solver returns an array of shape (row_count,), with -inf for rows that have probability zero.

    Parameters
    ----------
    frame : DataFrame
        A set of evidence in each row, which may have missing values.
    """

    frame: Any
    is_divisible = True
    sums_out_auxiliaries = True

    @override
    def build_row_query(self, model: Model, evidence: Evidence) -> LogPartition:
        return LogPartition(evidence, in_quotient=not model.normalized)

    @override
    def combine_row_values(self, model: Model, values: Iterable[Any]) -> Floats:
        return np.array([-math.inf if value is None else value for value in values], np.float64)

    @override
    def label(self, model: Model, value: Any, info: Info) -> pd.Series[float]:
        import pandas as pd

        series = attach_info(pd.Series(value, self.cases.index, name="log_likelihood", copy=False), info)
        return to_library_of(self.frame, series)  # type: ignore[no-any-return]


@dataclass(eq=False)
class LogLikelihood(Derived["pd.Series[float]"]):
    """The log probability of each row of a frame.

    Parameters
    ----------
    frame : DataFrame
        A set of evidence in each row, which may have missing values.
    """

    frame: Any

    @override
    def basis(self) -> RowLogPartition:
        return RowLogPartition(self.frame)

    @override
    def derive(self, model: Model, run: QueryRunner) -> pd.Series[float]:
        if model.normalized:
            return run(self.basis())  # type: ignore[no-any-return]
        with limit_time_fraction(_ROW_TIME_FRACTION):
            log_partitions: pd.Series[float] = run(RowLogPartition(to_pandas_frame(self.frame)))
        log_normalizer = compute_log_normalizer(model, run)
        log_likelihoods, info = compute_log_ratio(
            log_partitions, log_partitions.attrs["info"], float(log_normalizer), log_normalizer.info
        )
        return to_library_of(self.frame, attach_info(log_likelihoods, info))  # type: ignore[no-any-return]


@dataclass(eq=False)
class RowCounts(RowQuery[Counts]):
    """The expected counts of each factor, as a weighted sum over the rows of a frame.

    A solver returns a pair: the concatenated counts, summed over the rows with nonzero probability, and log Z with
    each row applied.

    Parameters
    ----------
    frame : DataFrame
        A set of evidence in each row, which may have missing values.
    weights : array_like of shape (row_count,), optional
        The finite, non-negative weight of each row, by default 1. After `check`, it is an array.
    """

    frame: Any
    weights: Any = None
    is_divisible = True

    @override
    def check(self, model: Model) -> None:
        super().check(model)
        self.weights = validate_row_weights(self.weights, to_pandas_frame(self.frame))

    @override
    def build_row_query(self, model: Model, evidence: Evidence) -> ExpectedCounts:
        return ExpectedCounts(evidence)

    @override
    def combine_row_values(self, model: Model, values: Iterable[Any]) -> tuple[Floats, Floats]:
        counts = np.zeros(model.arrays.cell_starts()[-1])
        log_partitions = np.full(len(self.cases), -math.inf)
        for row_index, value in enumerate(values):
            if value is not None:
                counts += self.weights[row_index] * value[0]
                log_partitions[row_index] = value[1]
        return counts, log_partitions

    @override
    def combine_row_errors(self, model: Model, errors: list[Any]) -> Any:
        # The rows may share a seed. The sum of their standard errors is a bound for any correlation.
        return sum(weight * error for weight, error in zip(self.weights, errors, strict=True) if error is not None)

    @override
    def select_rows(self, rows: range) -> Self:
        return super().select_rows(rows).replace(weights=self.weights[rows.start : rows.stop])

    @override
    def combine_chunk_values(self, values: Iterable[Any]) -> tuple[Floats, Floats]:
        counts: Any = 0
        log_partition_chunks = []
        for chunk_counts, chunk_log_partitions in values:
            counts += chunk_counts
            log_partition_chunks.append(chunk_log_partitions)
        return counts, np.concatenate(log_partition_chunks)

    @override
    def combine_chunk_errors(self, errors: Iterable[Any]) -> Any:
        return sum(errors)

    @override
    def label(self, model: Model, value: Any, info: Info) -> Counts:
        counts, log_partitions = value
        has_weight = self.weights > 0
        is_valid = (log_partitions != -math.inf) | ~has_weight
        self.cases.require_nonzero_probability(is_valid, "Drop them, or give them weight 0.")
        return Counts(model, counts, self.weights[has_weight] @ log_partitions[has_weight], info)


@dataclass(eq=False)
class FeatureCounts(Derived["pd.Series[float]"]):
    """The posterior expectation of each feature of a log-linear model.

    Parameters
    ----------
    evidence : mapping or DataFrame, optional
        One set of evidence, or a frame, for which the result is the weighted mean over the rows.
    weights : array_like of shape (row_count,), optional
        The finite, non-negative weight of each row of a frame, by default 1.
    """

    evidence: Any = None
    weights: Any = None

    @override
    def basis(self) -> RowCounts | ExpectedCounts:
        is_frame = hasattr(self.evidence, "columns") or self.weights is not None
        return RowCounts(self.evidence, self.weights) if is_frame else ExpectedCounts(self.evidence)

    @override
    def derive(self, model: Model, run: QueryRunner) -> pd.Series[float]:
        model = require_features(model)
        counts_query = self.basis()
        counts = run(counts_query)
        total_weight = 1.0
        if isinstance(counts_query, RowCounts):
            total_weight = validate_row_weights(self.weights, self.evidence).sum()
        return average_feature_counts(model, counts, total_weight)


def require_features(model: Model) -> LogLinear:
    """Return `model`, or raise `Unsupported` unless it is log-linear."""
    if not isinstance(model, LogLinear):
        raise Unsupported("Only a LogLinear model has features. Use expected_counts, or model.to_log_linear().")
    return model


def average_feature_counts(model: LogLinear, counts: Counts, total_weight: float) -> pd.Series[float]:
    """Return the mean of each feature, from the expected counts of rows whose weights add up to `total_weight`."""
    if total_weight == 0:
        raise EvidenceError("The frame has no rows with a positive weight, so their mean is undefined.")
    stderr = None
    if counts.info.stderr is not None:
        # The sum of the entries' standard errors is a bound for any correlation.
        stderr = model.aggregate_feature_counts(counts.info.stderr / total_weight, absolute=True).to_numpy()
    expectations = model.aggregate_feature_counts(counts.flat / total_weight)
    return attach_info(expectations, counts.info._replace(stderr=stderr))
