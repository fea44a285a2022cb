"""Creation of the expectation engines that the settings of a fit select."""

import numpy as np

from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.errors import InvalidArgument, TooCostly, Unsupported
from sepset.learning.expectation.backend_engines import BackendEngine
from sepset.learning.expectation.batched_plan import BatchedPlan
from sepset.learning.expectation.expected_counts import DiscreteEStep
from sepset.learning.expectation.sharded_plans import MAX_OPERATIONS_PER_PASS
from sepset.models.array_form import ArrayForm
from sepset.plugin import FitSettings
from sepset.utils.numerics import get_code_dtype
from sepset.utils.typing import Codes, Flags, Floats


def create_expectation_engine(
    form: ArrayForm,
    codes: Codes,
    weights: Floats,
    settings: FitSettings,
    *,
    is_leaf: Flags | None = None,
    max_operations: float = MAX_OPERATIONS_PER_PASS,
) -> DiscreteEStep:
    """Create the engine that computes the expected counts of some rows, with the backend that `settings` names.

    Complete rows and fully observed factors are counted once. Without a backend, the rest gets the cheapest exact plan.

    Parameters
    ----------
    form : ArrayForm
        The factors, such as `model.arrays`. Each multiplier must be 1. If a factor has a child, its tables must be
        conditional distributions in every call.
    codes : ndarray of int, of shape (variable_count, row_count)
        The state of each variable in each row, or -1 if it is missing.
    weights : ndarray of shape (row_count,)
        The positive weight of each row.
    settings : FitSettings
        The settings that the learner received.
    is_leaf : ndarray of bool, of shape (variable_count,), optional
        The variables without children whose missing values the engine may omit from the counts.
    max_operations : float, default 1e12
        The highest acceptable cost of one call, if no backend is named.

    Returns
    -------
    ExpectationEngine
        The engine, which also has the attribute `exact`.

    Raises
    ------
    InvalidArgument
        If the arrays do not match `form`.
    Unsupported
        If the backend cannot compute expected counts.
    TooCostly
        If one call would exceed `max_operations` or the memory limit.
    """
    rows = TrainingData.from_codes(*_validate_rows(form, codes, weights))
    return DiscreteEStep(form, ShardedData.from_rows(rows, settings.options), settings, is_leaf, max_operations)


class RowPartitions:
    """The log partition function under each of some rows, and the gradient of any weighted sum of them.

    Parameters
    ----------
    form : ArrayForm
        The factors. Each multiplier must be 1.
    codes : ndarray of int, of shape (variable_count, row_count)
        The state of each variable in each row, or -1 if it is missing.
    settings : FitSettings
        The settings that the learner received, which may name a backend.

    Raises
    ------
    TooCostly
        If there is no plan within the memory limit.
    """

    def __init__(self, form: ArrayForm, codes: Codes, settings: FitSettings) -> None:
        codes, weights = _validate_rows(form, codes, np.ones(np.shape(codes)[-1]))
        self._backend = settings.backend
        self._engine: BatchedPlan | BackendEngine
        self._row_engines: list[BackendEngine] = []
        if settings.backend is None:
            self._engine = BatchedPlan(form, codes, weights, settings.options)
            if self._engine.operations == np.inf:
                raise TooCostly("The treewidth is too high for a plan within memory_limit.")
            return
        self._engine = BackendEngine(form, codes, weights, settings)
        if not self._engine.has_row_methods:
            self._row_engines = [BackendEngine(form, row[:, None].copy(), np.ones(1), settings) for row in codes.T]

    @property
    def exact(self) -> bool:
        """Whether the results are exact."""
        return self._engine.exact

    def compute_log_partitions(self, log_tables: Floats) -> Floats:
        """Compute log Z with each row as evidence.

        Parameters
        ----------
        log_tables : ndarray of shape (entry_count,)
            The values that replace the log tables of the form.

        Returns
        -------
        ndarray of shape (row_count,)
            The log partition functions.

        Raises
        ------
        Unsupported
            If the backend gives no estimate of log Z.
        """
        if self._row_engines:
            log_partitions = np.array([engine.compute_counts(log_tables)[0] for engine in self._row_engines])
        else:
            log_partitions = self._engine.compute_log_partitions(log_tables)
        if self._backend is not None and np.isnan(log_partitions).any():
            raise Unsupported(
                f"backend={self._backend!r} gives no estimate of log Z, which this fit needs. Omit it, or name another."
            )
        return log_partitions

    def compute_weighted_counts(self, log_tables: Floats, weights: Floats) -> Floats:
        """Compute the expected counts of weighted rows.

        Parameters
        ----------
        log_tables : ndarray of shape (entry_count,)
            The values that replace the log tables of the form.
        weights : ndarray of shape (row_count,)
            The weight of each row.

        Returns
        -------
        ndarray of shape (entry_count,)
            The gradient of the weighted sum of the log partition functions.
        """
        if not self._row_engines:
            return self._engine.compute_weighted_counts(log_tables, weights)
        counts = np.zeros(log_tables.size)
        for row_index in np.flatnonzero(weights).tolist():
            counts += weights[row_index] * self._row_engines[row_index].compute_counts(log_tables)[1]
        return counts


def _validate_rows(form: ArrayForm, codes: Codes, weights: Floats) -> tuple[Codes, Floats]:
    """Return the rows in the types that the kernels take, or raise `InvalidArgument` unless they match `form`."""
    if np.any(form.multipliers != 1):
        raise InvalidArgument("Each of form.multipliers must be 1. Give each scaled factor a table of its own.")
    codes = np.asarray(codes)
    weights = np.ascontiguousarray(weights, np.float64)
    expected_shape = (form.sizes.size, weights.size)
    if codes.dtype.kind != "i" or codes.shape != expected_shape or weights.ndim != 1 or not weights.size:
        raise InvalidArgument(
            f"codes must be signed integers of shape (variable_count, row_count) = {expected_shape}, with at least one "
            f"row and a weight for each, but got {codes.dtype} of shape {codes.shape}."
        )
    if codes.min() < -1 or np.any(codes.max(axis=1) >= form.sizes):
        raise InvalidArgument("Each of the codes must be the index of a state of its variable, or -1.")
    return np.ascontiguousarray(codes, get_code_dtype(form.sizes)), weights
