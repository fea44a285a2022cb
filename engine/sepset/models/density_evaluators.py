"""The log density and the draws of any conditional, for arrays of rows. A plugin's results are validated here."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from sepset.errors import EvidenceError, ModelError, SepsetError
from sepset.models.conditional import describe_conditional, get_shared_conditional
from sepset.models.parent_values import ParentValues, expand_assignments, make_read_only
from sepset.utils.numerics import MAX_GAUSSIAN_MAGNITUDE, log_allowing_zero
from sepset.utils.typing import Floats, Labels

_NORMALIZATION_TOLERANCE = 1e-6
_RARE_PROBABILITY = 0.01
_POINT_MASS_TOLERANCE = 1e-9
"""The relative deviation from its mean within which a value satisfies a Gaussian whose sd is 0."""


class DensityEvaluator(Protocol):
    """One conditional, evaluated on rows. Values are floats, which are label indices for a discrete variable."""

    def compute_log_density(self, values: Floats, parents: ParentValues) -> Floats:
        """Return the log density or log probability of each of `values`, with shape (row_count,)."""

    def draw_values(self, parents: ParentValues, rng: np.random.Generator) -> Floats:
        """Return a draw for each row, with shape (row_count,)."""


class TableEvaluator:
    """The evaluator of a discrete variable whose `table` has shape (assignment_count, state_count)."""

    def __init__(self, table: Floats) -> None:
        self._table = table
        self._log_table = log_allowing_zero(table)

    def compute_log_density(self, values: Floats, parents: ParentValues) -> Floats:
        """Return the log probability of each label index."""
        return self._log_table[parents.assignments, values.astype(np.int64)]

    def draw_values(self, parents: ParentValues, rng: np.random.Generator) -> Floats:
        """Return a label index for each row, by the inverse CDF."""
        cumulative_sums = self._table.cumsum(axis=1)
        thresholds = rng.random(len(parents)) * cumulative_sums[parents.assignments, -1]
        codes = np.zeros(len(parents))
        for column in cumulative_sums.T[:-1]:
            codes += column[parents.assignments] <= thresholds
        return codes

    def create_defensive_proposal(self, fraction: float) -> TableEvaluator | None:
        """Return the table mixed with `fraction` of a uniform one over its support, or None if no state is rare."""
        is_possible = self._table > 0
        if self._table[is_possible].min() >= _RARE_PROBABILITY:
            return None
        uniform_table = is_possible / is_possible.sum(axis=1, keepdims=True)
        return TableEvaluator((1 - fraction) * self._table + fraction * uniform_table)


class GaussianEvaluator:
    """The evaluator of a Gaussian, whose `table` has an intercept, an sd and the weights for each assignment."""

    def __init__(self, table: Floats) -> None:
        self._table = table
        is_deterministic = table[:, 1] == 0
        self.has_point_mass = bool(is_deterministic.any())
        self.is_partly_deterministic = bool(is_deterministic.any() and not is_deterministic.all())
        """Whether only some sds are 0, so that `compute_log_density` mixes densities with probabilities."""

    def compute_log_density(self, values: Floats, parents: ParentValues) -> Floats:
        """Return the log density of each value, or its log probability where the sd is 0."""
        means, sds = self._compute_means_and_sds(parents)
        deviations = values - means
        scales = np.where(sds > 0, sds, 1)
        with np.errstate(over="ignore"):
            log_densities: Floats = -np.square(deviations / scales) / 2 - np.log(scales * math.sqrt(math.tau))
        if sds.all():
            return log_densities
        is_at_mean = np.abs(deviations) <= _POINT_MASS_TOLERANCE * np.abs(means)
        return np.where(sds > 0, log_densities, np.where(is_at_mean, 0, -np.inf))

    def draw_values(self, parents: ParentValues, rng: np.random.Generator) -> Floats:
        """Return a draw for each row."""
        means, sds = self._compute_means_and_sds(parents)
        return means + sds * rng.standard_normal(len(parents))

    def compute_moments(self, parents: ParentValues) -> tuple[Floats, Floats]:
        """Return the mean and the variance of each row."""
        means, sds = self._compute_means_and_sds(parents)
        return means, np.square(sds)

    def _compute_means_and_sds(self, parents: ParentValues) -> tuple[Floats, Floats]:
        rows = self._table[parents.assignments]
        return rows[:, 0] + np.einsum("rp,rp->r", rows[:, 2:], parents.continuous), rows[:, 1]


class PluginEvaluator:
    """The evaluator of a `DensityConditional`, which raises `ModelError` for a result that breaks the protocol."""

    def __init__(self, conditional: Any) -> None:
        self._conditional = get_shared_conditional(conditional)
        self._subject = describe_conditional(conditional)
        self._variable = conditional.variable
        self._state_count = len(conditional.states)
        self._is_count = getattr(self._conditional, "is_count", False)

    def compute_log_density(self, values: Floats, parents: ParentValues) -> Floats:
        """Return the log density of each value, or raise `EvidenceError` if a count has an invalid value."""
        if not values.size:
            return np.empty(0)
        result = self._call_method("compute_log_density", self.convert_values(values), parents)
        log_densities = self._require_row_array("compute_log_density", result, len(parents))
        if not log_densities.max() < np.inf:
            row_index = np.flatnonzero(~(log_densities < np.inf))[0]
            raise ModelError(
                f"compute_log_density of {self._subject} returned {log_densities[row_index]} for the value "
                f"{values[row_index]:g} and the parent values {parents.values[row_index].tolist()}. "
                "It must return a finite number, or -inf outside the support."
            )
        return log_densities

    def draw_values(self, parents: ParentValues, rng: np.random.Generator) -> Floats:
        """Return a draw for each row."""
        if not len(parents):
            return np.empty(0)
        draws = self._require_row_array("draw_values", self._call_method("draw_values", parents, rng), len(parents))
        is_valid = np.abs(draws) <= MAX_GAUSSIAN_MAGNITUDE
        constraint = f"a number within {MAX_GAUSSIAN_MAGNITUDE:g} of 0"
        if self._state_count:
            is_valid = _is_count(draws) & (draws < self._state_count)
            constraint = f"the index of a label, from 0 to {self._state_count - 1}"
        elif self._is_count:
            is_valid &= _is_count(draws)
            constraint = "a non-negative integer, since is_count is set"
        if not is_valid.all():
            raise ModelError(
                f"draw_values of {self._subject} returned {draws[~is_valid][0]:g}. Each draw must be {constraint}."
            )
        return draws

    def compute_moments(self, parents: ParentValues) -> tuple[Floats, Floats]:
        """Return the mean and the variance of each row, from the conditional's optional method."""
        result = self._call_method("compute_moments", parents)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ModelError(f"compute_moments of {self._subject} must return a pair: the means and the variances.")
        means, variances = (self._require_row_array("compute_moments", part, len(parents)) for part in result)
        if not np.all(np.isfinite(means) & (variances >= 0)):
            raise ModelError(f"compute_moments of {self._subject} must return finite means and non-negative variances.")
        return means, variances

    def compute_log_probabilities(self, parents: ParentValues) -> Floats:
        """Return the log probability of every label in each row, with shape (row_count, state_count)."""
        columns = [
            self.compute_log_density(np.full(len(parents), float(code)), parents) for code in range(self._state_count)
        ]
        log_probabilities = np.stack(columns, axis=1)
        with np.errstate(over="ignore"):
            totals = np.exp(log_probabilities).sum(axis=1)
        invalid_totals = totals[np.abs(totals - 1) > _NORMALIZATION_TOLERANCE]
        if invalid_totals.size:
            raise ModelError(
                f"The probabilities from compute_log_density of {self._subject} sum to {invalid_totals[0]:g} over its "
                "labels. They must sum to 1."
            )
        return log_probabilities

    def tabulate(self, parent_states: Sequence[Labels]) -> Floats:
        """Return the table of a discrete variable whose parents are all discrete."""
        parents = expand_assignments(parent_states, np.zeros((1, len(parent_states))))
        return np.exp(self.compute_log_probabilities(parents))

    def validate_parameters(self, parent_states: Sequence[Labels]) -> None:
        """Call the conditional's optional method, which rejects parameters that do not fit `parent_states`."""
        if hasattr(self._conditional, "validate_parameters"):
            self._call_method("validate_parameters", parent_states)

    def convert_values(self, values: Floats) -> np.ndarray:
        """Return `values` as a plugin receives them: read-only, and as integers if they are label indices."""
        if self._is_count and not _is_count(values).all():
            raise EvidenceError(
                f"{self._variable!r} is a count, and takes non-negative integers, but got "
                f"{values[~_is_count(values)][0]:g}."
            )
        return make_read_only(values.astype(np.int64) if self._state_count else values)

    def fit_parameters(self, values: Floats, parents: ParentValues, weights: Floats) -> Any:
        """Return the result of the shared conditional's `fit_parameters`, which may be tabulated or a density."""
        conditional = self._conditional
        fitted = self._call_method("fit_parameters", self.convert_values(values), parents, make_read_only(weights))
        if type(fitted) is not type(conditional) or _get_signature(fitted) != _get_signature(conditional):
            raise ModelError(
                f"fit_parameters of {self._subject} must return a new {type(conditional).__name__} with the same "
                f"variable, states and parents, but returned {fitted!r}."
            )
        return fitted

    def _call_method(self, method_name: str, *arguments: Any) -> Any:
        try:
            return getattr(self._conditional, method_name)(*arguments)
        except SepsetError, MemoryError:
            raise
        except Exception as error:
            raise ModelError(f"{method_name} of {self._subject} raised {type(error).__name__}: {error}") from error

    def _require_row_array(self, method_name: str, result: Any, row_count: int) -> Floats:
        array = np.asarray(result)
        if array.dtype.kind not in "biuf" or array.shape != (row_count,):
            raise ModelError(
                f"{method_name} of {self._subject} must return real numbers in shape ({row_count},), one for each row, "
                f"but returned shape {array.shape} and dtype {array.dtype}."
            )
        return array.astype(np.float64, copy=False)


def _is_count(values: Floats) -> Any:
    return (values >= 0) & (values == np.floor(values))


def _get_signature(conditional: Any) -> tuple[Any, ...]:
    return conditional.variable, tuple(conditional.states), tuple(conditional.parents)
