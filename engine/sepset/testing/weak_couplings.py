"""The accuracy that is required of an estimate without standard errors, such as that of belief propagation.

Such an estimate may be arbitrarily wrong under strong couplings. Under weak couplings, mean field has one fixed point,
and its error is of second order in the couplings, whereas a dropped or transposed table causes an error of first order.
Any useful approximation is then about as accurate as mean field.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from sepset import queries
from sepset.data.evidence import Evidence
from sepset.models.base import Model
from sepset.testing.comparisons import flatten_result, list_log_factors
from sepset.utils.numerics import log_sum_exp
from sepset.utils.typing import Floats, Name

_MAX_WEAK_COUPLING = 1.8
"""The largest sum of the interaction ranges at a variable. Below 2, an Ising model meets Dobrushin's condition."""
_ERROR_FACTOR = 3
_MIN_ERROR = 1e-3
"""The error that is always acceptable, which allows single precision and a loose stopping rule."""
_MAX_SWEEP_COUNT = 100
_SWEEP_TOLERANCE = 1e-6


class MeanFieldBaseline:
    """The naive mean-field approximation of a discrete model under one set of evidence."""

    query_types = (queries.Marginals, queries.Joint, queries.ExpectedCounts, queries.LogPartition, queries.MPE)

    def __init__(self, model: Model, observations: Mapping[Name, Any]) -> None:
        self._model = model
        self._observations = observations
        evidence = Evidence(model.domain, observations)
        log_factors = list_log_factors(model)
        log_unaries = [evidence.log_likelihood(index) for index in range(len(model.domain))]
        for scope, log_table in log_factors:
            if len(scope) == 1:
                log_unaries[scope[0]] += log_table
        # All tables are restricted to the states that the evidence and the unary factors allow.
        self._allowed_codes = [np.flatnonzero(log_unary > -np.inf) for log_unary in log_unaries]
        self._log_unaries = [log_unary[log_unary > -np.inf] for log_unary in log_unaries]
        self._log_factors = [
            (scope, log_table[np.ix_(*(self._allowed_codes[index] for index in scope))])
            for scope, log_table in log_factors
            if len(scope) != 1
        ]

    def compute_max_error(self, query: Any, run_exactly: Callable[[Any], Any]) -> float:
        """Return the largest acceptable error of an estimate for `query`, which is infinite under strong couplings."""
        if self._couplings.max() > _MAX_WEAK_COUPLING:
            return math.inf
        if isinstance(query, queries.MPE):
            # This bounds the loss of any assignment that no change of one variable improves.
            return _ERROR_FACTOR * float(self._couplings.sum()) + _MIN_ERROR
        if isinstance(query, queries.LogPartition):
            return _ERROR_FACTOR * abs(float(run_exactly(query)) - self._compute_lower_bound()) + _MIN_ERROR
        singletons = [[index] for index in range(len(self._model.domain))]
        error = self._compute_error(singletons, run_exactly(queries.Marginals(self._observations)))
        if isinstance(query, queries.Joint):
            targets = self._model.domain.get_indices(query.variables)
            error = max(error, self._compute_error([targets], run_exactly(query)))
        elif isinstance(query, queries.ExpectedCounts):
            scopes = [scope for scope, _ in list_log_factors(self._model)]
            error = max(error, self._compute_error(scopes, run_exactly(query)))
        return _ERROR_FACTOR * error + _MIN_ERROR

    @cached_property
    def _couplings(self) -> Floats:
        """For each variable, the sum over its neighbors of the range of their factor's nonadditive part."""
        couplings = np.zeros(len(self._log_unaries))
        for scope, log_table in self._log_factors:
            if not log_table.size or log_table.min() == -np.inf:
                return couplings + np.inf
            interaction = log_table
            for axis in range(log_table.ndim):
                other_axes = tuple(other_axis for other_axis in range(log_table.ndim) if other_axis != axis)
                interaction = interaction - interaction.mean(other_axes, keepdims=True)
            free_variables = [index for index, size in zip(scope, log_table.shape, strict=True) if size > 1]
            couplings[free_variables] += np.ptp(interaction) * (len(free_variables) - 1)
        has_allowed_states = all(codes.size for codes in self._allowed_codes)
        return couplings if has_allowed_states else couplings + np.inf

    @cached_property
    def _beliefs(self) -> list[Floats]:
        """The fixed point of coordinate ascent, over the allowed states of each variable."""
        beliefs = [np.full(codes.size, 1 / codes.size) for codes in self._allowed_codes]
        for _ in range(_MAX_SWEEP_COUNT):
            max_change = 0.0
            for index, log_unary in enumerate(self._log_unaries):
                log_weights = log_unary.copy()
                for scope, log_table in self._log_factors:
                    if index in scope:
                        neighbor_beliefs = [beliefs[neighbor] for neighbor in scope if neighbor != index]
                        rows = np.moveaxis(log_table, scope.index(index), 0)
                        log_weights += rows.reshape(log_unary.size, -1) @ _multiply_beliefs(neighbor_beliefs)
                belief = np.exp(log_weights - log_sum_exp(log_weights))
                max_change = max(max_change, np.abs(belief - beliefs[index]).max())
                beliefs[index] = belief
            if max_change < _SWEEP_TOLERANCE:
                break
        return beliefs

    def _compute_lower_bound(self) -> float:
        """Return the expected log weight under the beliefs, plus their entropy."""
        lower_bound = 0.0
        for belief, log_unary in zip(self._beliefs, self._log_unaries, strict=True):
            is_positive = belief > 0
            lower_bound += float(belief[is_positive] @ (log_unary[is_positive] - np.log(belief[is_positive])))
        for scope, log_table in self._log_factors:
            lower_bound += float(log_table.ravel() @ _multiply_beliefs([self._beliefs[index] for index in scope]))
        return lower_bound

    def _compute_error(self, scopes: Sequence[Sequence[int]], expected: Any) -> float:
        """Return the largest difference between `expected` and the products of the beliefs over `scopes`."""
        full_beliefs = [np.zeros(size) for size in self._model.domain.sizes]
        for full_belief, codes, belief in zip(full_beliefs, self._allowed_codes, self._beliefs, strict=True):
            full_belief[codes] = belief
        products = [_multiply_beliefs([full_beliefs[index] for index in scope]) for scope in scopes]
        return float(np.abs(np.concatenate([[], *products]) - flatten_result(expected)).max(initial=0))


def _multiply_beliefs(beliefs: Sequence[Floats]) -> Floats:
    """Return the flat outer product."""
    return reduce(np.multiply.outer, beliefs, np.ones(())).ravel()
