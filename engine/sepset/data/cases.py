"""A DataFrame as evidence: its columns are matched to variables, and its cells are encoded in batches of rows."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from typing import Any, Protocol

import numpy as np

from sepset.data.column_encoder import ColumnEncoder, LookupCache
from sepset.data.continuous_columns import ContinuousColumns, as_float_array
from sepset.data.domain import Domain, PlateVariable
from sepset.errors import EvidenceError, ImpossibleEvidence
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.names import find_closest_name, format_values
from sepset.utils.numerics import MAX_GAUSSIAN_MAGNITUDE, get_code_dtype
from sepset.utils.typing import Codes, Flags, Floats

_BATCH_CELL_COUNT = 1 << 20
"""The target size of a batch of rows, which then takes a few megabytes."""
_MIN_BATCH_ROW_COUNT = 1 << 10
"""With fewer rows in a batch, the overhead of each column would dominate."""
_MAX_BATCH_ROW_COUNT = 1 << 14
"""The limit on a batch, which bounds the size of temporary arrays."""
_MIN_PARALLEL_SCAN_ROW_COUNT = 1 << 18
"""The length from which searching a column for missing values is worth a thread's task."""
_MISSPELLING_CUTOFF = 0.75
"""The similarity, from 0 to 1, above which an unknown column counts as a misspelled variable."""


class ContinuousValues(Protocol):
    """The values of the continuous variables that have a column."""

    @property
    def has_missing(self) -> Flags:
        """Whether each column has a missing value."""

    def read_batch(self, rows: range) -> Floats:
        """Return an array of shape (column_count, len(rows)), with NaN for missing values."""


class Cases(ABC):
    """Rows of evidence, which are encoded in batches.

    Attributes
    ----------
    discrete_indices, continuous_indices : tuple of int
        The indices of the discrete and of the continuous variables that have a column, in the order of the columns.
    continuous_columns : ContinuousValues
        The values of the variables at `continuous_indices`.
    planned_row_count : int
        The number of rows to plan for. For a subset of a frame's rows, it is the length of the full frame.
    """

    discrete_indices: tuple[int, ...]
    continuous_indices: tuple[int, ...]
    continuous_columns: ContinuousValues
    planned_row_count: int
    _index: Any

    @property
    @abstractmethod
    def fully_observed_indices(self) -> tuple[int, ...]:
        """The indices of the discrete variables that are observed in every row."""

    @abstractmethod
    def encode_rows(self, rows: range) -> Codes:
        """Return the state codes of `rows`, of shape (len(discrete_indices), len(rows)), with -1 for missing values."""

    def scan_missing_values(self, thread_count: int) -> None:  # noqa: B027
        """Compute `fully_observed_indices` on `thread_count` threads, unless it is known."""

    def __len__(self) -> int:
        return len(self._index)

    @property
    def index(self) -> Any:
        """The index of the frame."""
        return self._index

    def iter_batches(self, multiple_of: int = 1) -> Iterator[tuple[int, Codes]]:
        """Yield the index of the first row of each batch, and the result of `encode_rows` for that batch.

        The row count of each batch but the last is a multiple of `multiple_of`.
        """
        batch_row_count = _BATCH_CELL_COUNT // (len(self.discrete_indices) + 1)
        batch_row_count = min(max(batch_row_count, _MIN_BATCH_ROW_COUNT), _MAX_BATCH_ROW_COUNT)
        batch_row_count = max(batch_row_count // multiple_of, 1) * multiple_of
        for start in range(0, len(self), batch_row_count):
            stop = min(start + batch_row_count, len(self))
            yield start, self.encode_rows(range(start, stop))

    def require_nonzero_probability(self, is_possible: Flags, advice: str) -> None:
        """Raise an `ImpossibleEvidence` that lists the rows where `is_possible` is false, and ends with `advice`."""
        if not is_possible.all():
            row_labels = self._index[~is_possible].tolist()
            raise ImpossibleEvidence(
                f"{len(row_labels):,} of the rows have probability zero under the model, "
                f"at index {format_values(row_labels)}. {advice}"
            )


class FrameCases(Cases):
    """The rows of a DataFrame, as evidence on the variables of a domain.

    Parameters
    ----------
    domain : Domain
        The variables that the columns are matched to. Other columns are ignored.
    frame : pandas.DataFrame
        A row for each case.
    ignored_index : int, default -1
        The index of a variable whose column is ignored, such as the target of a prediction.
    lenient_indices : container of int, default ()
        The variables for which a value that matches no label is a missing value instead of an error.
    """

    def __init__(
        self, domain: Domain, frame: Any, ignored_index: int = -1, lenient_indices: Container[int] = ()
    ) -> None:
        require_frame(frame)
        self._index = frame.index
        self.planned_row_count = len(frame)
        column_indices = match_columns(domain, frame.columns.tolist(), ignored_index)
        frame = drop_frame_attrs(frame)
        self.discrete_indices = tuple(index for index in column_indices if domain.labels[index])
        self.continuous_indices = tuple(index for index in column_indices if not domain.labels[index])
        columns = [column for _, column in frame.items()] if self.discrete_indices else []
        lookup_cache: LookupCache = {}
        self._encoders = [
            ColumnEncoder(domain, index, columns[column_indices[index]], lookup_cache, index in lenient_indices)
            for index in self.discrete_indices
        ]
        self._code_dtype = get_code_dtype(domain.sizes)
        self._fully_observed_indices: tuple[int, ...] | None = None
        self.continuous_columns = ContinuousColumns(frame, [column_indices[index] for index in self.continuous_indices])

    @property
    def fully_observed_indices(self) -> tuple[int, ...]:
        """The indices of the discrete variables that are observed in every row."""
        self.scan_missing_values(1)
        assert self._fully_observed_indices is not None
        return self._fully_observed_indices

    def scan_missing_values(self, thread_count: int) -> None:
        """Compute `fully_observed_indices` on `thread_count` threads, unless it is known."""
        if self._fully_observed_indices is not None:
            return
        encoders = [encoder for encoder in self._encoders if not encoder.is_lenient]
        with ThreadPool(thread_count if len(self) >= _MIN_PARALLEL_SCAN_ROW_COUNT else 1, 1) as pool:
            results = zip(encoders, pool.map(ColumnEncoder.has_missing, encoders), strict=True)
            self._fully_observed_indices = tuple(
                encoder.variable_index for encoder, has_missing in results if not has_missing
            )

    def encode_rows(self, rows: range) -> Codes:
        """Return the state codes of `rows`, with -1 for missing values.

        The result has shape (len(discrete_indices), len(rows)), and the smallest integer dtype that holds all codes.
        """
        codes = np.empty((len(self.discrete_indices), len(rows)), self._code_dtype)
        for column_index, column_codes in enumerate(self.iter_column_codes(rows)):
            codes[column_index] = column_codes
        return codes

    def iter_column_codes(self, rows: range) -> Iterator[Codes]:
        """Return an iterator over the state codes of `rows`, with one array for each of `discrete_indices`."""
        return (encoder.encode_rows(rows) for encoder in self._encoders)


def require_frame(frame: Any) -> None:
    """Raise `EvidenceError` unless `frame` is a pandas DataFrame."""
    import pandas as pd

    if isinstance(frame, pd.DataFrame):
        return
    type_name = type(frame).__name__
    if type_name == "DataFrame":
        library_name = type(frame).__module__.partition(".")[0]
        type_name = f"{library_name} {type_name}"
    advice = " Call its collect() method first." if type_name == "LazyFrame" else ""
    raise EvidenceError(f"Expected a pandas DataFrame with a row for each case, not a {type_name}.{advice}")


def drop_frame_attrs(frame: Any) -> Any:
    """Return a view of `frame` without its `attrs`, which pandas would copy for each column that is accessed."""
    import pandas as pd

    return pd.DataFrame(frame, copy=False) if frame.attrs else frame


def encode_plate_evidence(
    domain: Domain, plate_variable: PlateVariable, evidence: Any, soft_evidence_types: Any
) -> tuple[Any, dict[int, Any]]:
    """Encode an array that has a label or a number for each member of `plate_variable`.

    Returns
    -------
    values : array of shape (plate_variable.size,)
        State codes with -1 for missing values, or for a continuous variable, numbers with NaN.
    soft_evidence : dict
        The elements that are instances of `soft_evidence_types`, by variable index. They are missing in `values`.
    """
    values = _flatten_plate_evidence(plate_variable, evidence)
    labels = plate_variable.labels
    if _is_already_encoded(values, labels):
        return values, {}
    import pandas as pd

    soft_evidence = {}
    if labels and values.dtype == object:
        value_types = set(map(type, values))
        if any(issubclass(value_type, soft_evidence_types) for value_type in value_types):
            is_soft = [isinstance(value, soft_evidence_types) for value in values]
            for offset in np.flatnonzero(is_soft).tolist():
                soft_evidence[plate_variable.start + offset] = values[offset]
            values = np.where(is_soft, None, values)
    series = pd.Series(values, name=plate_variable.name, copy=False)
    if not labels:
        return as_float_array(series), soft_evidence
    encoder = ColumnEncoder(domain, plate_variable.start, series, {}, is_plate_variable=True)
    return encoder.encode_rows(range(values.size)), soft_evidence


def _flatten_plate_evidence(plate_variable: PlateVariable, evidence: Any) -> Any:
    """Return `evidence` as a flat array, or raise `EvidenceError` if its shape or its pandas index does not fit."""
    name = plate_variable.name
    if hasattr(evidence, "axes") and any(not axis.is_monotonic_increasing for axis in evidence.axes):
        raise EvidenceError(f"The evidence on {name!r} is read by position, but its index is not sorted.")
    if isinstance(evidence, np.ma.MaskedArray):
        evidence = np.array(evidence.tolist(), object)
    values = np.asarray(evidence, None if hasattr(evidence, "dtype") else object)
    if values.shape != plate_variable.shape:
        first_member = plate_variable.get_member_name(plate_variable.start)
        raise EvidenceError(
            f"The evidence on {name!r} has shape {values.shape}, but its plates have shape {plate_variable.shape}. "
            f"Use None or NaN for missing values, or name single members, such as {first_member!r}."
        )
    return values.ravel()


def _is_already_encoded(values: Any, labels: tuple[Any, ...]) -> bool:
    """Return whether `values` holds valid state codes, or valid numbers if there are no `labels`."""
    if not labels:
        return values.dtype.kind in "iuf" and not np.any(np.abs(values) > np.float64(MAX_GAUSSIAN_MAGNITUDE))
    if values.dtype.kind not in "iu" or labels != tuple(range(len(labels))):
        return False
    return bool(values.min() >= 0 and values.max() < len(labels))


def match_columns(domain: Domain, column_names: list[Any], ignored_index: int = -1) -> dict[int, int]:
    """Return the column index of each variable that has a column, by variable index.

    Raises
    ------
    EvidenceError
        If a column is ambiguous, duplicated or apparently misspelled, or if no column matches a variable.
    """
    column_indices: dict[int, int] = {}
    unknown_columns = []
    for column_index, name in enumerate(column_names):
        if isinstance(name, tuple):
            raise EvidenceError(f"The column {name!r} has several levels. Name each column after one variable.")
        plate_variable = domain.find_plate_variable(name)
        if plate_variable:
            first_member = plate_variable.get_member_name(plate_variable.start)
            raise EvidenceError(
                f"The column {name!r} names an entire plate, but a row is a case of the entire model. Name columns "
                f"after members, such as {first_member!r}, or pass the column as the evidence on {name!r}."
            )
        matches = domain.name_matcher.find_matches(name)
        if not matches:
            unknown_columns.append(name)
            continue
        variable_index = matches[0] if len(matches) == 1 else domain.get_index(name)  # raises for an ambiguous name
        if variable_index == ignored_index:
            continue
        if variable_index in column_indices:
            earlier_name = column_names[column_indices[variable_index]]
            variable = domain.variables[variable_index]
            raise EvidenceError(
                f"The columns {earlier_name!r} and {name!r} are both the variable {variable!r}. Drop one."
            )
        column_indices[variable_index] = column_index
    if unknown_columns:
        unmatched_variables = [
            variable
            for index, variable in enumerate(domain.variables)
            if index not in column_indices and index != ignored_index
        ]
        _require_no_misspelling(unknown_columns, unmatched_variables)
    if column_names and len(unknown_columns) == len(column_names):
        raise EvidenceError(
            f"None of the columns {format_values(column_names)} is a variable. "
            f"Name them after {format_values(domain.variables)}."
        )
    return column_indices


def _require_no_misspelling(unknown_columns: list[Any], unmatched_variables: list[Any]) -> None:
    """Raise `EvidenceError` if an unknown column resembles a variable that has no column.

    Names that contain different integers, such as sensor_11 and sensor_12, are never treated as misspellings.
    """
    variables_by_integers: dict[tuple[int, ...], list[Any]] = {}
    for variable in unmatched_variables:
        variables_by_integers.setdefault(_extract_integers(variable), []).append(variable)
    for name in unknown_columns:
        candidates = variables_by_integers.get(_extract_integers(name), [])
        closest_name = find_closest_name(name, candidates, cutoff=_MISSPELLING_CUTOFF)
        if closest_name is not None:
            raise EvidenceError(
                f"The column {name!r} matches no variable, and the frame has no column for {closest_name!r}. "
                f"Did you mean {closest_name!r}? Rename the column, or drop it."
            )


def _extract_integers(name: object) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,18}", str(name))))


def validate_row_weights(weights: Any, frame: Any) -> Floats:
    """Return `weights` as an array with a finite, non-negative value for each row of `frame`, by default 1."""
    if weights is None:
        return np.ones(len(frame))
    if hasattr(weights, "iloc") and not weights.index.equals(frame.index):
        raise EvidenceError("The index of weights differs from that of the frame. Align them, or pass an array.")
    try:
        weight_array = np.array(weights, np.float64)
    except TypeError, ValueError:
        weight_array = np.array(np.nan)
    if weight_array.shape != (len(frame),) or not np.all((weight_array >= 0) & (weight_array < np.inf)):
        raise EvidenceError(f"weights must be {len(frame):,} finite, non-negative numbers: one for each row.")
    return weight_array
