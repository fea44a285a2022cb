"""The encoded rows from which parameters and structures are learned."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sepset.data.cases import FrameCases, validate_row_weights
from sepset.data.column_statistics import ColumnStatistics
from sepset.data.domain import Domain, IntegerDomain
from sepset.data.evidence import Evidence
from sepset.data.plate_variables import PlatedDomain
from sepset.errors import EvidenceError, ImpossibleEvidence
from sepset.runtime.job_threads import create_job_pool
from sepset.utils.numerics import get_code_dtype
from sepset.utils.typing import Codes, Flags, Floats, Indices

_VALUES_PER_BATCH = 1 << 16  # temporary arrays of this size stay in the cache
_MIN_ROWS_PER_BATCH = 256
_BYTES_PER_TASK = 1 << 22  # of encoded rows
_MIN_ROWS_PER_TASK = 1 << 15  # amortizes the Python code for each column
_MAX_WEIGHT_MAGNITUDE = 1e18  # the largest weight must be within this factor of 1, to avoid overflow and underflow


class TrainingData(NamedTuple):
    """The rows that have positive weight, as arrays over the variables of a model's domain. Treat them as read-only.

    Attributes
    ----------
    codes : ndarray of int, of shape (variable_count, row_count)
        The state of each variable in each row, or -1 if it is missing. An observed continuous value has the code 0. The
        type is the smallest that holds the codes, so convert them before arithmetic.
    values : ndarray of shape (continuous_count, row_count)
        The values of the continuous variables, with 0 for a missing value.
    value_indices : ndarray of shape (variable_count,)
        Each variable's row of `values`, or -1 if it is discrete.
    weights : ndarray of shape (row_count,)
        The positive weight of each row.
    case_counts : ndarray of shape (row_count,)
        The number of cases in each row, which is its weight if all weights are integers, and otherwise 1.
    row_labels : array_like of shape (row_count,)
        The index of the frame, for error messages.
    grids : ndarray, optional
        If missing values have been imputed, the result of `measure_grids` for the observed ones.
    """

    codes: Codes
    values: Floats
    value_indices: Indices
    weights: Floats
    case_counts: Floats
    row_labels: Any
    grids: Floats | None = None

    @classmethod
    def from_input(
        cls, domain: Domain, raw_data: Any, weights: Any = None, lenient_variables: Container[int] = ()
    ) -> TrainingData:
        """Validate and encode a frame, the evidence on a model with plates, or the label arrays of a `PairwiseMRF`.

        Parameters
        ----------
        domain : Domain
            The variables.
        raw_data : DataFrame, mapping or ndarray
            The rows.
        weights : array_like of shape (row_count,), optional
            The weight of each row, by default 1.
        lenient_variables : container of int, optional
            The variables for which an unknown label counts as a missing value.

        Returns
        -------
        TrainingData
            The encoded rows of positive weight.
        """
        data = cls.encode_rows(domain, raw_data, weights, lenient_variables)
        require_weight_range(data.weights[:1].sum() if weights is None else data.weights.max(initial=0))
        return data

    @classmethod
    def encode_rows(
        cls, domain: Domain, raw_data: Any, weights: Any = None, lenient_variables: Container[int] = ()
    ) -> TrainingData:
        """Encode a part of the rows, which unlike all rows may be empty, or have only tiny weights.

        Parameters
        ----------
        domain, raw_data, weights, lenient_variables
            As for `from_input`.

        Returns
        -------
        TrainingData
            The encoded rows of positive weight.
        """
        is_frame = False
        if isinstance(domain, PlatedDomain) and isinstance(raw_data, Mapping):
            codes, values = _encode_evidence(Evidence(domain, raw_data))
        elif isinstance(domain, IntegerDomain) and isinstance(raw_data, np.ndarray | list):
            codes, values = _encode_label_arrays(domain, raw_data)
        else:
            is_frame = True
            codes, values = _encode_frame(domain, FrameCases(domain, raw_data, lenient_indices=lenient_variables))
        if not is_frame:
            _finish_encoding(domain, codes, values)
            weights = weights.to_numpy() if hasattr(weights, "iloc") else weights
        if weights is None:
            row_weights = _create_unit_weights(codes.shape[1])
        else:
            row_weights = validate_row_weights(weights, raw_data if is_frame else codes.T)
        has_integer_weights = weights is None or np.all(row_weights == np.floor(row_weights))
        case_counts = row_weights if has_integer_weights else np.ones(row_weights.size)
        row_labels = raw_data.index if is_frame else np.arange(row_weights.size)
        data = cls(codes, values, get_value_indices(domain), row_weights, case_counts, row_labels)
        return data if weights is None or row_weights.all() else data.select_rows(np.flatnonzero(row_weights))

    @classmethod
    def from_codes(cls, codes: Codes, weights: Floats) -> TrainingData:
        """Wrap the states of discrete variables, without validating them.

        Parameters
        ----------
        codes : ndarray of int, of shape (variable_count, row_count)
            The states, with -1 for a missing value.
        weights : ndarray of shape (row_count,)
            The weight of each row.

        Returns
        -------
        TrainingData
            The rows, which are labeled by their positions.
        """
        import pandas as pd

        values = np.empty((0, weights.size))
        return cls(codes, values, np.full(len(codes), -1), weights, weights, pd.RangeIndex(weights.size))

    @classmethod
    def concatenate(cls, parts: Sequence[TrainingData]) -> TrainingData:
        """Concatenate the rows of some partitions of one frame.

        Parameters
        ----------
        parts : sequence of TrainingData
            At least one partition.

        Returns
        -------
        TrainingData
            Their rows, in order.
        """
        import pandas as pd

        weights = np.concatenate([part.weights for part in parts])
        case_counts = weights
        if any(part.case_counts is not part.weights for part in parts):
            case_counts = np.concatenate([part.case_counts for part in parts])
        return parts[0]._replace(
            codes=np.concatenate([part.codes for part in parts], axis=1),
            values=np.concatenate([part.values for part in parts], axis=1),
            weights=weights,
            case_counts=case_counts,
            row_labels=pd.Index(parts[0].row_labels).append([pd.Index(part.row_labels) for part in parts[1:]]),
        )

    def count_bytes(self) -> int:
        """Compute the size of the arrays.

        Returns
        -------
        int
            The number of bytes.
        """
        weight_array_count = 1 if self.case_counts is self.weights else 2
        array_bytes = self.codes.nbytes + self.values.nbytes + weight_array_count * self.weights.nbytes
        return array_bytes + int(self.row_labels.nbytes)

    def slice_rows(self, rows: slice) -> TrainingData:
        """Select consecutive rows.

        Parameters
        ----------
        rows : slice
            The rows.

        Returns
        -------
        TrainingData
            Those rows, in contiguous arrays.
        """
        weights = self.weights[rows]
        return self._replace(
            codes=np.ascontiguousarray(self.codes[:, rows]),
            values=np.ascontiguousarray(self.values[:, rows]),
            weights=weights,
            case_counts=weights if self.case_counts is self.weights else self.case_counts[rows],
            row_labels=self.row_labels[rows],
        )

    def select_rows(self, row_indices: Indices) -> TrainingData:
        """Select some rows.

        Parameters
        ----------
        row_indices : ndarray of int
            The indices of the rows, which may repeat.

        Returns
        -------
        TrainingData
            A copy that has those rows.
        """
        codes = self.codes.take(row_indices, axis=1)
        values = self.values.take(row_indices, axis=1)
        weights = self.weights[row_indices]
        return TrainingData(
            codes,
            values,
            self.value_indices,
            weights,
            weights if self.case_counts is self.weights else self.case_counts[row_indices],
            self.row_labels[row_indices],
            self.grids,
        )

    def compute_incomplete_mask(self) -> Flags:
        """Find the variables that are missing in at least one row.

        Returns
        -------
        ndarray of bool, of shape (variable_count,)
            True for each such variable.
        """
        return self.codes.min(axis=1) < 0

    def compute_hidden_mask(self) -> Flags:
        """Find the variables that are missing in every row.

        Returns
        -------
        ndarray of bool, of shape (variable_count,)
            True for each such variable.
        """
        return self.codes.max(axis=1) < 0

    def compute_column_statistics(self, group_indices: Indices) -> ColumnStatistics:
        """Compute the weighted moments of the observed values of each continuous variable.

        Parameters
        ----------
        group_indices : ndarray of shape (continuous_count,)
            The group of each continuous variable. The variables of a group are pooled.

        Returns
        -------
        ColumnStatistics
            The arrays `total_weights`, `means` and `sds`, of shape (continuous_count,).
        """
        is_missing = self.codes[self.value_indices >= 0] < 0
        has_missing = is_missing.any()

        def pool_groups(sums: Any) -> Any:
            return np.bincount(group_indices, sums)[group_indices]

        if has_missing:
            total_weights = np.einsum("vr,r->v", ~is_missing, self.weights)
        else:
            total_weights = np.full(group_indices.size, self.weights.sum())
        total_weights = np.maximum(pool_groups(total_weights), 1e-300)
        means = pool_groups(np.einsum("vr,r->v", self.values, self.weights)) / total_weights
        deviation_sums = np.zeros(group_indices.size)
        squared_deviations = np.zeros(group_indices.size)
        variables_per_batch = max(_VALUES_PER_BATCH // self.weights.size, 1)
        for batch_start in range(0, group_indices.size, variables_per_batch):
            batch = slice(batch_start, batch_start + variables_per_batch)
            deviations = self.values[batch] - means[batch, None]
            if has_missing:
                deviations *= ~is_missing[batch]
            deviation_sums[batch] = np.einsum("vr,r->v", deviations, self.weights)
            squared_deviations[batch] = np.einsum("vr,r->v", np.square(deviations, out=deviations), self.weights)
        mean_errors = pool_groups(deviation_sums) / total_weights  # from rounding in the first sum
        variances = np.maximum(pool_groups(squared_deviations) / total_weights - np.square(mean_errors), 0)
        return ColumnStatistics(total_weights, means + mean_errors, np.sqrt(variances))

    def build_impossible_row_error(self, is_possible: Callable[[TrainingData], bool], cause: str) -> ImpossibleEvidence:
        """Build an error that names the first row of probability zero, which is located by bisection.

        Parameters
        ----------
        is_possible : callable
            A function that returns whether every row of a `TrainingData` has nonzero probability.
        cause : str
            The words that complete "The row has probability zero under ...".

        Returns
        -------
        ImpossibleEvidence
            The error.
        """
        row_start = 0
        row_stop = self.weights.size
        while row_stop - row_start > 1:
            midpoint = (row_start + row_stop) // 2
            if is_possible(self.select_rows(np.arange(row_start, midpoint))):
                row_start = midpoint
            else:
                row_stop = midpoint
        row_label = self.row_labels[row_start : row_start + 1].tolist()[0]
        return ImpossibleEvidence(
            f"Row {row_label!r} has probability zero under {cause}. Correct it, or give it weight 0."
        )


def get_value_indices(domain: Domain) -> Indices:
    """Return each variable's index among the continuous ones, or -1 if it is discrete."""
    is_continuous = domain.sizes == 0
    return np.where(is_continuous, is_continuous.cumsum() - 1, -1)


def require_weight_range(max_weight: float) -> None:
    """Raise `EvidenceError` unless the largest weight of all rows, which is 0 if there is none, is of a usable size."""
    if max_weight == 0:
        raise EvidenceError("There are no rows to learn from, or all their weights are zero.")
    if not 1 / _MAX_WEIGHT_MAGNITUDE < max_weight < _MAX_WEIGHT_MAGNITUDE:
        raise EvidenceError(
            f"The largest of the weights must be between {1 / _MAX_WEIGHT_MAGNITUDE:g} and "
            f"{_MAX_WEIGHT_MAGNITUDE:g}, but is {max_weight:g}. Scale them so that it is nearer to 1."
        )


def _encode_frame(domain: Domain, cases: FrameCases) -> tuple[Codes, Floats]:
    """Return the arrays `codes` and `values`, whose blocks of rows are filled on the threads of the running job."""
    continuous_variables = np.flatnonzero(domain.sizes == 0)
    row_count = len(cases)
    codes = np.empty((len(domain), row_count), get_code_dtype(domain.sizes))
    values = np.empty((continuous_variables.size, row_count))
    absent_variables = np.delete(np.arange(len(domain)), [*cases.discrete_indices, *continuous_variables])
    value_indices = np.searchsorted(continuous_variables, cases.continuous_indices)
    absent_value_indices = np.delete(np.arange(continuous_variables.size), value_indices)
    # The source of the values may be transposed, so they are copied in batches that fit in the cache.
    rows_per_batch = max(_VALUES_PER_BATCH // (continuous_variables.size + 1), _MIN_ROWS_PER_BATCH)

    def encode_block(rows: range) -> None:
        block_codes = codes[:, rows.start : rows.stop]
        block_values = values[:, rows.start : rows.stop]
        block_codes[absent_variables] = -1
        for variable, column in zip(cases.discrete_indices, cases.iter_column_codes(rows), strict=True):
            block_codes[variable] = column
        block_values[absent_value_indices] = np.nan
        if value_indices.size:
            column_values = cases.continuous_columns.read_batch(rows)
            for row_start in range(0, len(rows), rows_per_batch):
                batch = slice(row_start, row_start + rows_per_batch)
                block_values[value_indices, batch] = column_values[:, batch]
        _finish_encoding(domain, block_codes, block_values)

    bytes_per_row = len(domain) * codes.itemsize + continuous_variables.size * values.itemsize
    _process_row_blocks(encode_block, row_count, bytes_per_row)
    return codes, values


def _create_unit_weights(row_count: int) -> Floats:
    weights = np.empty(row_count)
    _process_row_blocks(lambda rows: weights[rows.start : rows.stop].fill(1), row_count, weights.itemsize)
    return weights


def _process_row_blocks(process_block: Callable[[range], None], row_count: int, bytes_per_row: int) -> None:
    """Call `process_block` for consecutive ranges of rows, on the threads of the running job."""
    rows_per_block = max(_BYTES_PER_TASK // max(bytes_per_row, 1), _MIN_ROWS_PER_TASK)
    blocks = [range(start, min(start + rows_per_block, row_count)) for start in range(0, row_count, rows_per_block)]
    with create_job_pool(len(blocks)) as pool:
        for _ in pool.map(process_block, blocks):
            pool.advance(1)


def _finish_encoding(domain: Domain, codes: Codes, values: Floats) -> None:
    """Replace each NaN in `values` by 0, and set the codes of the continuous variables and of those with one state."""
    if domain.has_continuous:
        is_missing = np.isnan(values)
        codes[domain.sizes == 0] = -is_missing.view(np.int8)
        if is_missing.any():
            np.copyto(values, 0, where=is_missing)
    codes[domain.sizes == 1] = 0


def _encode_evidence(evidence: Evidence) -> tuple[Codes, Floats]:
    """Return the codes and the continuous values of `evidence`, as one row."""
    if evidence.log_weights is not None:
        raise EvidenceError("fit takes labels, numbers and missing values, but no OneOf or Likelihood.")
    sizes = evidence.domain.sizes
    values = np.empty(0) if evidence.values is None else evidence.values[sizes == 0]
    return evidence.codes.astype(get_code_dtype(sizes)).reshape(-1, 1), values.reshape(-1, 1)


def _encode_label_arrays(domain: IntegerDomain, raw_labels: Any) -> tuple[Codes, Floats]:
    """Return the codes of one labeling or of a stack of labelings, in which NaN or a mask marks a missing value."""
    try:
        labels = np.ma.filled(np.ma.asarray(raw_labels, np.float32), np.nan)
    except (TypeError, ValueError) as error:
        raise EvidenceError(f"The labels must form a numeric array: {error}") from None
    if domain.shape not in (labels.shape, labels.shape[1:]):
        raise EvidenceError(f"The labels have shape {labels.shape}, but each case must have shape {domain.shape}.")
    labels = labels.reshape(-1, len(domain)).T
    state_count = domain.sizes[0]
    invalid_indices = np.argwhere(~np.isin(labels, np.arange(state_count)) & ~np.isnan(labels))
    if invalid_indices.size:
        variable, row = invalid_indices[0].tolist()
        raise EvidenceError(
            f"In row {row}, variable {variable} has the label {labels[variable, row]:g}. "
            f"The labels are 0 to {state_count - 1}, and a missing value is NaN."
        )
    codes = np.nan_to_num(labels, nan=-1).astype(get_code_dtype(domain.sizes), "C")
    return codes, np.empty((0, labels.shape[1]))
