"""The rows that structure scores and independence tests receive."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from sepset.data.domain import Domain
from sepset.errors import InvalidArgument
from sepset.runtime.options import Options
from sepset.runtime.shards.base import Shards
from sepset.runtime.shards.local import LocalShards
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.names import to_canonical_form
from sepset.utils.typing import Floats, Indices, Label

if TYPE_CHECKING:
    from sepset.data.sharded_data import ShardedData
    from sepset.data.training_data import TrainingData

_NOT_COMPUTED = object()
_MAX_KEYS_PER_ROW = 8  # with more possible keys, sorting the rows is faster than a lookup table
_DERIVED_BYTES_PER_CELL = 8  # for `codes` or `get_numbers`
_ROUND_TRIP_OPERATIONS_PER_PAIR = 0.005
"""The mean cost of one batch of a tabu search, for each row and pair of variables."""
_MAX_SHARD_COUNT = 32
_MIN_SHARD_ROWS = 1 << 14


class StructureData:
    """Weighted rows as read-only arrays, for a score or an independence test. Sepset creates it.

    Parameters
    ----------
    domain : Domain
        The variables and their labels.
    training_data : TrainingData or ShardedData
        The encoded rows.
    options : Options
        The options of the call.
    observed_data : StructureData, optional
        The rows from which these were imputed.
    thread_pool : ThreadPool, optional
        The threads of the call. By default there is one.

    Attributes
    ----------
    variables : sequence of str or int
        The name of each variable.
    labels : sequence of tuple
        The labels of each variable. A continuous variable has none.
    sizes : ndarray of shape (variable_count,)
        The number of states of each variable, or 0 if it is continuous.
    options : Options
        The options of the call, to read with `options.get(name, default)`.
    thread_pool : ThreadPool
        The threads of the call.
    sharded_data : ShardedData
        The rows, wherever they are stored.

    Notes
    -----
    The rows of a Dask frame stay on its workers until `weights`, `codes`, `training_data`, `get_numbers` or
    `group_rows` is used. Those collect them, or raise `TooCostly` if they would exceed `memory_limit`.
    """

    def __init__(
        self,
        domain: Domain,
        training_data: TrainingData | ShardedData,
        options: Options,
        observed_data: StructureData | None = None,
        thread_pool: ThreadPool | None = None,
    ) -> None:
        from sepset.data.sharded_data import ShardedData

        self.variables = domain.variables
        self.labels = domain.labels
        self.sizes: Indices = _as_read_only(domain.sizes)
        self.options = options
        self.thread_pool = thread_pool or ThreadPool(1, 1)
        self.sharded_data = ShardedData.from_rows(training_data, options)
        self._observed_data = observed_data
        self._results: dict[Hashable, Any] = {}

    @cached_property
    def training_data(self) -> TrainingData:
        """The rows in the compact arrays that kernels take. They must not be modified."""
        return self.sharded_data.collect("The selected score, test or search", _DERIVED_BYTES_PER_CELL)

    @cached_property
    def weights(self) -> Floats:
        """The positive weight of each row, with shape (row_count,).

        The sample size is their sum, and not `row_count`: a row with missing values may be imputed several times, and
        its weight is then divided among the copies.
        """
        return _as_read_only(self.training_data.weights)  # type: ignore[no-any-return]

    @property
    def row_count(self) -> int:
        """The number of rows."""
        rows = self.sharded_data.local_rows
        return self.sharded_data.summary.row_count if rows is None else rows.weights.size

    @cached_property
    def total_weight(self) -> float:
        """The sum of `weights`, which is the sample size."""
        rows = self.sharded_data.local_rows
        return self.sharded_data.summary.total_weight if rows is None else float(rows.weights.sum())

    @property
    def observed_data(self) -> StructureData:
        """The rows before imputation, with their missing values. It is this object if nothing was imputed."""
        return self._observed_data or self

    @cached_property
    def codes(self) -> Indices:
        """The index of each cell's label, with shape (variable_count, row_count). A continuous value has the code 0.

        A missing value has the code -1.
        """
        return _as_read_only(self.training_data.codes.astype(np.int64))  # type: ignore[no-any-return]

    def get_numbers(self, variables: int | Sequence[int]) -> Floats:
        """Return columns as floats, whether they are continuous or have numbers as labels.

        Parameters
        ----------
        variables : int or sequence of int
            One variable, or several.

        Returns
        -------
        ndarray of shape (row_count,), or (len(variables), row_count)
            The values, with NaN where they are missing. False and True are 0 and 1.

        Raises
        ------
        InvalidArgument
            If a label is not a number.
        """
        if isinstance(variables, int | np.integer):
            return self.compute_once(_convert_to_numbers, int(variables))
        numbers = np.empty((len(variables), self.weights.size))
        for position, variable in enumerate(variables):
            numbers[position] = self.compute_once(_convert_to_numbers, int(variable))
        return numbers

    def is_numeric(self, variable: int) -> bool:
        """Return whether `get_numbers` accepts a variable.

        Parameters
        ----------
        variable : int
            The variable.

        Returns
        -------
        bool
            True if it is continuous, or if all its labels are numbers.
        """
        return not np.isnan(self.compute_once(_parse_labels, variable)).any()

    def group_rows(self, variables: Iterable[int]) -> tuple[Indices, int]:
        """Group the rows by their assignment of some discrete variables, in lexicographic order.

        Parameters
        ----------
        variables : iterable of int
            Variables without missing values. Continuous ones are ignored. Without any, all rows form one group.

        Returns
        -------
        group_indices : ndarray of shape (row_count,)
            The group of each row.
        group_count : int
            The number of groups, none of which is empty.
        """
        keys = np.zeros(self.weights.size, np.int64)
        key_count = 1
        for variable in variables:
            state_count = max(int(self.sizes[variable]), 1)
            keys *= state_count
            keys += self.training_data.codes[variable]
            key_count *= state_count
            if key_count > _MAX_KEYS_PER_ROW * keys.size:
                distinct_keys, keys = np.unique(keys, return_inverse=True)
                key_count = distinct_keys.size
        is_used = np.zeros(key_count, np.bool_)
        is_used[keys] = True
        if is_used.all():
            return keys, key_count
        group_by_key = is_used.cumsum() - 1
        return group_by_key[keys], int(group_by_key[-1]) + 1

    def compute_once[Result](self, function: Callable[..., Result], *arguments: Hashable) -> Result:
        """Return `function(self, *arguments)`, which is cached for as long as these rows are in use.

        Parameters
        ----------
        function : callable
            A function or class that precomputes something from the rows, such as their covariance matrix.
        *arguments : hashable
            Its other arguments.

        Returns
        -------
        object
            The result of the first such call.
        """
        key = (function, arguments)
        result = self._results.get(key, _NOT_COMPUTED)
        if result is _NOT_COMPUTED:
            result = function(self, *arguments)
            self._results[key] = result
        return result  # type: ignore[no-any-return]

    def prepare_shards[Result](self, function: Callable[..., Result], *arguments: Any) -> Shards[Result]:
        """Convert each shard of the rows where it is stored, for a score that is a function of additive statistics.

        The rows of an in-memory frame are one shard, unless they are many enough to repay the use of `executor`. Those
        of a Dask frame are not collected.

        Parameters
        ----------
        function : callable
            A serializable function or class, which is called as `function(training_data, thread_pool, *arguments)`. On
            a worker, the pool has one thread.
        *arguments
            Its other arguments.

        Returns
        -------
        Shards
            The results, whose `sum(statistic, *arguments)` adds up a function of each. That is one round trip.
        """
        rows = self.sharded_data.local_rows
        if rows is None:
            return self.sharded_data.shards.prepare(_prepare_remote_shard, function, arguments)
        cluster = self.options.cluster
        operations = rows.weights.size * self.sizes.size**2 * _ROUND_TRIP_OPERATIONS_PER_PAIR
        if cluster is None or not cluster.should_distribute(operations):
            return LocalShards([function(rows, self.thread_pool, *arguments)], 1)
        from sepset.runtime.shards.executor import ExecutorShards

        shard_size = max(math.ceil(rows.weights.size / _MAX_SHARD_COUNT), _MIN_SHARD_ROWS)
        shards = [
            rows.slice_rows(slice(start, start + shard_size)) for start in range(0, rows.weights.size, shard_size)
        ]
        return ExecutorShards.from_values(shards, cluster).prepare(_prepare_remote_shard, function, arguments)

    def clear_cache(self) -> None:
        """Release the results of `compute_once`. Sepset calls this when it has finished with the rows."""
        self._results.clear()


def _prepare_remote_shard(rows: TrainingData, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    return function(rows, ThreadPool(1, 1), *arguments)


def _as_read_only(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view


def _parse_labels(data: StructureData, variable: int) -> Floats:
    """Return the number that each label of `variable` denotes, or NaN if it denotes none."""
    return np.array([_parse_label(label) for label in data.labels[variable]], np.float64)


def _parse_label(label: Label) -> float:
    number = label if isinstance(label, Real) else to_canonical_form(label)
    return np.nan if isinstance(number, str) else float(number)


def _convert_to_numbers(data: StructureData, variable: int) -> Floats:
    codes = data.training_data.codes[variable]
    if data.sizes[variable]:
        label_numbers = data.compute_once(_parse_labels, variable)
        if not data.is_numeric(variable):
            label = data.labels[variable][np.isnan(label_numbers).argmax()]
            raise InvalidArgument(
                f"The score or test needs numbers, but {data.variables[variable]!r} has the label {label!r}. "
                "Convert the column to numbers, or select a score or test for discrete columns."
            )
        numbers = label_numbers[codes]
    else:
        numbers = data.training_data.values[data.training_data.value_indices[variable]]
    return _as_read_only(np.where(codes < 0, np.nan, numbers))  # type: ignore[no-any-return]
