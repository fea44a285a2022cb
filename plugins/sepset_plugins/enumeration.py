"""The `enumeration` backend: the log weight of every assignment, in one array.

It shares no code with the planner or the kernels, so that it can be the reference for them.
"""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

import sepset as ss
from sepset.plugin import Assessment, Cost, Declined, Deferred, Options, hookimpl
from sepset.toolkit import Evidence, log_sum_exp

_MAX_ASSIGNMENT_COUNT = 1 << 24  # a joint table of 128 MB
_MAX_CACHED_LOG2_ASSIGNMENT_COUNT = 16
_OPERATIONS_PER_FACTOR = 2e4  # the overhead in Python
_OPERATIONS_PER_ENTRY = 10  # in each pass over the joint table
_BYTES_PER_ENTRY = 40  # the joint table and NumPy's temporary arrays


class EnumerationBackend:
    """Exact. Lists every assignment: the reference for the other backends, for tiny models."""

    name = "enumeration"
    options = ("seed",)

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Return a lower bound on the cost of `query`, and defer counting the assignments until it is needed."""
        if type(query) not in _QUERY_HANDLERS:
            return Declined(f"it does not support the query {type(query).__name__}")
        return Deferred(_OPERATIONS_PER_FACTOR * len(model.domain), lambda: _compute_cost(model))

    def prepare(self, model: ss.Model, options: Options) -> EnumerationSolver:
        """Return the solver for `model`."""
        return EnumerationSolver(model)


def _compute_cost(model: ss.Model) -> Assessment:
    log10_assignment_count = float(np.log10(model.domain.sizes).sum())
    if log10_assignment_count > math.log10(_MAX_ASSIGNMENT_COUNT) + 1e-9:
        return Declined(f"the model has about 1e{log10_assignment_count:.0f} assignments", too_costly=True)
    assignment_count = 10**log10_assignment_count
    pass_count = model.arrays.factor_count + len(model.domain)
    operations = pass_count * (_OPERATIONS_PER_ENTRY * assignment_count + _OPERATIONS_PER_FACTOR)
    return Cost(operations, _BYTES_PER_ENTRY * assignment_count, exact=True, any_evidence=True)


class EnumerationSolver:
    """Answers each query from a joint table, and keeps the latest table if it is small."""

    def __init__(self, model: ss.Model) -> None:
        self._model = model
        self._keeps_table = np.log2(model.domain.sizes).sum() <= _MAX_CACHED_LOG2_ASSIGNMENT_COUNT
        self._latest_table: tuple[bytes, JointLogTable] | None = None

    def answer(self, query: Any) -> Any:
        """Return the unlabeled value of `query`."""
        joint_table = self._get_joint_table(query.evidence)
        if joint_table.log_total == -math.inf and not isinstance(query, ss.queries.LogPartition):
            raise query.evidence.impossible()
        return _QUERY_HANDLERS[type(query)](joint_table, query)

    def _get_joint_table(self, evidence: Evidence) -> JointLogTable:
        key = evidence.cache_key
        latest_table = self._latest_table  # another thread may replace the attribute
        if latest_table is not None and latest_table[0] == key:
            return latest_table[1]
        joint_table = JointLogTable(self._model, evidence)
        if self._keeps_table:
            self._latest_table = (key, joint_table)
        return joint_table


class JointLogTable:
    """The log weights of all assignments under some evidence, with an axis for each variable of several states."""

    def __init__(self, model: ss.Model, evidence: Evidence) -> None:
        form = model.arrays
        self._form = form
        self._axis_variables = [variable for variable, size in enumerate(form.sizes) if size > 1]
        self._log_weights = np.zeros(form.sizes[self._axis_variables])
        self._log_offset = 0.0
        for factor in range(form.factor_count):
            self._multiply_factor(form.scope(factor), form.log_table(factor))
        for variable in evidence.observed:
            self._multiply_factor([variable], evidence.log_likelihood(variable))
        self.log_total = float(log_sum_exp(self._log_weights)) + self._log_offset

    def compute_marginals(self, query: ss.queries.Marginals) -> NDArray[np.float64]:
        """Return the concatenated marginals of the targets, or of all variables if there are no targets."""
        targets = query.targets or range(self._form.sizes.size)
        return np.concatenate([self._compute_posterior([target]) for target in targets])

    def compute_joint(self, query: ss.queries.Joint) -> NDArray[np.float64]:
        """Return the flat joint posterior of the targets."""
        return self._compute_posterior(query.targets)

    def compute_expected_counts(self, query: ss.queries.ExpectedCounts) -> tuple[NDArray[np.float64], float]:
        """Return the concatenated posteriors of the factors' scopes, and the log partition function."""
        tables = [self._compute_posterior(self._form.scope(factor)) for factor in range(self._form.factor_count)]
        return np.concatenate([np.empty(0), *tables]), self.log_total

    def find_top_assignments(self, max_count: int) -> list[tuple[NDArray[np.int32], float]]:
        """Return the codes and log scores of the `max_count` best assignments of nonzero probability."""
        log_weights = self._log_weights.ravel()
        all_variables = range(self._form.sizes.size)
        return [
            (self._unravel_indices(flat_index, all_variables), log_weights[flat_index] + self._log_offset)
            for flat_index in np.argsort(-log_weights, kind="stable")[:max_count]
            if log_weights[flat_index] > -math.inf
        ]

    def find_marginal_map(self, query: ss.queries.MarginalMAP) -> tuple[NDArray[np.int32], float]:
        """Return the codes and the log score of the best assignment of the targets."""
        log_weights = self._compute_log_marginal(query.targets)
        return self._unravel_indices(log_weights.argmax(), query.targets), log_weights.max() + self._log_offset

    def draw_samples(self, query: ss.queries.Sample) -> NDArray[np.int32]:
        """Return the codes of independent draws, with shape (variable_count, draw_count)."""
        all_variables = range(self._form.sizes.size)
        rng = np.random.default_rng(query.seed)
        flat_indices = rng.choice(self._log_weights.size, query.count, p=self._compute_posterior(all_variables))
        return self._unravel_indices(flat_indices, all_variables)

    def _multiply_factor(self, scope: Iterable[int], log_table: NDArray[np.float64]) -> None:
        # The maximum is accumulated separately, so that large energies cause no loss of precision.
        maximum = log_table.max() if log_table.max() > -math.inf else 0.0
        sizes = self._form.sizes
        factor_variables = [variable for variable in scope if variable in self._axis_variables]
        sorted_table = (log_table - maximum).reshape(sizes[factor_variables]).transpose(np.argsort(factor_variables))
        broadcast_shape = [sizes[variable] if variable in factor_variables else 1 for variable in self._axis_variables]
        self._log_weights += sorted_table.reshape(broadcast_shape)
        self._log_offset += maximum

    @cached_property
    def _probabilities(self) -> NDArray[np.float64]:
        weights = np.exp(self._log_weights - self._log_weights.max())
        return np.asarray(weights / weights.sum())

    def _group_entries(self, table: NDArray[np.float64], variables: Iterable[int]) -> NDArray[np.float64]:
        """Return `table` as a matrix with a row for each assignment of `variables`, in their order."""
        axes = [self._axis_variables.index(variable) for variable in variables if variable in self._axis_variables]
        table = table.transpose(axes + [axis for axis in range(table.ndim) if axis not in axes])
        return table.reshape(math.prod(table.shape[: len(axes)]), -1)

    def _compute_log_marginal(self, variables: Iterable[int]) -> NDArray[np.float64]:
        """Return the flat, unnormalized log table over `variables`, in their order."""
        return log_sum_exp(self._group_entries(self._log_weights, variables), axis=1)

    def _compute_posterior(self, variables: Iterable[int]) -> NDArray[np.float64]:
        weights = self._group_entries(self._probabilities, variables).sum(axis=1)
        return weights / weights.sum()

    def _unravel_indices(self, flat_indices: Any, variables: Iterable[int]) -> NDArray[np.int32]:
        """Return the codes of `variables` at indices into the flat table over them."""
        reversed_codes = []
        for size in self._form.sizes[list(variables)][::-1]:
            flat_indices, codes = divmod(flat_indices, size)
            reversed_codes.append(codes)
        return np.array(reversed_codes[::-1], np.int32)


_QUERY_HANDLERS: dict[type, Any] = {
    ss.queries.Marginals: JointLogTable.compute_marginals,
    ss.queries.Joint: JointLogTable.compute_joint,
    ss.queries.LogPartition: lambda table, query: table.log_total,
    ss.queries.ExpectedCounts: JointLogTable.compute_expected_counts,
    ss.queries.MPE: lambda table, query: table.find_top_assignments(1)[0],
    ss.queries.Top: lambda table, query: table.find_top_assignments(query.count),
    ss.queries.MarginalMAP: JointLogTable.find_marginal_map,
    ss.queries.Sample: JointLogTable.draw_samples,
}


@hookimpl
def sepset_backends() -> list[EnumerationBackend]:
    """Register the `enumeration` backend."""
    return [EnumerationBackend()]
