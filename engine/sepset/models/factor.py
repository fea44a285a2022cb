"""Factors: tables of non-negative weights over named variables, and their algebra."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sepset.data.domain import Domain
from sepset.data.evidence import Evidence
from sepset.data.states import States, validate_states
from sepset.errors import ModelError
from sepset.models.broadcasting import combine_tables, get_squeezed_axes, reduce_table_axes
from sepset.models.table_validation import as_energies, as_table, require_valid_weights, serialize_array, squeeze_shape
from sepset.utils.formatting import DisplayTable, build_assignment_table
from sepset.utils.names import as_names, format_values, suggestion
from sepset.utils.numerics import MAX_AXES, log_allowing_zero, log_sum_exp, reshape_table
from sepset.utils.typing import Floats, Labels, Name

type _LabeledScope = tuple[tuple[Name, ...], tuple[int, ...], dict[Name, Labels]]
"""Variables, their numbers of states, and the labels that were declared for some of them."""

_MAX_LOG_MAGNITUDE = 700
"""The exponential of a larger magnitude is close to overflow or underflow."""

# These raise FloatingPointError on overflow or underflow, after which the caller repeats the operation in log space.
_raise_on_range_error = np.errstate(over="raise", under="raise")
_combine_tables_checked = _raise_on_range_error(combine_tables)
_reduce_axes_checked = _raise_on_range_error(reduce_table_axes)
_sum_weights_checked = _raise_on_range_error(np.add.reduce)
_divide_weights_checked = _raise_on_range_error(np.divide)


class _FactorDescription(NamedTuple):
    """The subject of an error message about a factor, which is formatted only if the error is raised."""

    variables: tuple[Name, ...]

    def __str__(self) -> str:
        return f"the factor over {format_values(self.variables) or 'no variables'}"


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Factor:
    """An immutable table of non-negative weights, with an axis for each variable.

    `f * g` is the product, over the variables of `f` and then the new ones of `g`. Operations switch to log space when
    they would overflow or underflow, so weights far outside the range of floats stay accurate in `log_values`.

    Parameters
    ----------
    variables : iterable of str or int
        The names of the variables, in the order of the axes.
    values : array_like
        The weights. The axis of a variable that `states` declares with one label may be omitted.
    states : mapping, optional
        The labels of some or all variables. The others have the labels 0..k-1.

    Attributes
    ----------
    variables : tuple
        The names of the variables.
    shape : tuple of int
        The number of states of each variable.

    Raises
    ------
    ModelError
        If a weight is negative or not finite, or if the shape of `values` does not fit `variables` and `states`.

    Examples
    --------
    >>> import sepset as ss
    >>> product = ss.Factor(["A"], [1, 3]) * ss.Factor(["A", "B"], [[1, 2], [3, 4]])
    >>> product.sum_out("A").values.tolist()
    [10.0, 14.0]
    """

    variables: tuple[Name, ...]
    shape: tuple[int, ...]
    _declared_states: dict[Name, Labels]
    _table: Floats
    _is_log_space: bool

    def __init__(self, variables: Iterable[Name], values: ArrayLike, states: States | None = None) -> None:
        description = _FactorDescription(as_names(variables, "The variables of a factor"))
        self._initialize_attributes(description, as_table(values, description), states, is_log_space=False)
        require_valid_weights(self._table, description)

    @classmethod
    def from_energy(cls, variables: Iterable[Name], energies: ArrayLike, states: States | None = None) -> Factor:
        """Build the factor whose weights are exp(-energies).

        Parameters
        ----------
        variables : iterable of str or int
            The names of the variables, in the order of the axes.
        energies : array_like
            The energies. Each is within 1e9 of 0, or is inf for an impossible assignment.
        states : mapping, optional
            The labels of some or all variables. The others have the labels 0..k-1.

        Returns
        -------
        Factor
            A factor that is stored in log space.

        Raises
        ------
        ModelError
            If an energy is out of range, or if the shape of `energies` does not fit `variables` and `states`.
        """
        description = _FactorDescription(as_names(variables, "The variables of a factor"))
        log_values = _as_read_only(0.0 - as_energies(energies, description))
        factor = object.__new__(Factor)
        factor._initialize_attributes(description, log_values, states, is_log_space=True)
        return factor

    @cached_property
    def values(self) -> Floats:
        """The weights. Those outside the range of floats are 0 or inf here, but accurate in `log_values`."""
        if not self._is_log_space:
            return self._table
        with np.errstate(over="ignore"):
            return _as_read_only(np.exp(self._table))

    @cached_property
    def log_values(self) -> Floats:
        """The natural logs of the weights."""
        return self._table if self._is_log_space else _as_read_only(log_allowing_zero(self._table))

    @cached_property
    def energies(self) -> Floats:
        """The negative logs of the weights, as `from_energy` takes them."""
        return _as_read_only(0.0 - self.log_values)

    @property
    def states(self) -> Mapping[Name, Labels]:
        """The labels of each variable, by name."""
        axes = zip(self.variables, self.shape, strict=True)
        return MappingProxyType({name: self._declared_states.get(name) or tuple(range(size)) for name, size in axes})

    def __mul__(self, other: Factor) -> Factor:
        if not isinstance(other, Factor):
            return NotImplemented
        scope, other_axes = self._merge_scopes(other)
        shape = scope[1]
        if not (self._is_log_space or other._is_log_space):
            try:
                return _assemble_factor(
                    *scope, _combine_tables_checked(self._table, other._table, other_axes, shape, np.multiply)
                )
            except FloatingPointError:
                pass
        log_values = combine_tables(self.log_values, other.log_values, other_axes, shape, np.add)
        return _assemble_factor(*scope, log_values, is_log_space=True)

    def sum_out(self, variables: Name | Iterable[Name]) -> Factor:
        """Marginalize some variables by summation.

        Parameters
        ----------
        variables : name or iterable of names
            The variables to sum over.

        Returns
        -------
        Factor
            A factor over the other variables.
        """
        axes = self._find_axes(variables)
        scope = self._remove_axes(axes)
        if not self._is_outside_float_range:
            weights = self.values if self._is_log_space else self._table
            try:
                return _assemble_factor(*scope, _reduce_axes_checked(weights, axes, self.shape, np.add))
            except FloatingPointError:
                pass
        log_values = log_sum_exp(self.log_values.squeeze(), get_squeezed_axes(axes, self.shape))
        return _assemble_factor(*scope, log_values, is_log_space=True)

    def max_out(self, variables: Name | Iterable[Name]) -> Factor:
        """Eliminate some variables by maximization.

        Parameters
        ----------
        variables : name or iterable of names
            The variables to maximize over.

        Returns
        -------
        Factor
            A factor over the other variables.
        """
        axes = self._find_axes(variables)
        scope = self._remove_axes(axes)
        maxima = reduce_table_axes(self._table, axes, self.shape, np.maximum)
        return _assemble_factor(*scope, maxima, self._is_log_space)

    def reduce(self, evidence: Mapping[Any, Any]) -> Factor:
        """Condition the factor on evidence, without normalizing it.

        Parameters
        ----------
        evidence : mapping
            A label, a `OneOf` or a `Likelihood` for some of the factor's variables.

        Returns
        -------
        Factor
            A factor without the variables that are observed at one label. Soft evidence multiplies its weights.

        Raises
        ------
        EvidenceError
            If a name or a label does not belong to the factor.
        """
        encoded_evidence = Evidence(self._domain, evidence)
        codes = encoded_evidence.codes.tolist()
        scope = self._remove_axes([axis for axis, code in enumerate(codes) if code >= 0])
        selectors = [
            code if code >= 0 else slice(None) for code, size in zip(codes, self.shape, strict=True) if size > 1
        ]
        factor = _assemble_factor(*scope, self._table.squeeze()[tuple(selectors)].copy(), self._is_log_space)
        if encoded_evidence.log_weights is None:
            return factor
        for axis in encoded_evidence.observed:
            if codes[axis] < 0:
                log_weights = encoded_evidence.log_likelihood(axis)
                factor *= _assemble_factor(
                    (self.variables[axis],), (self.shape[axis],), {}, log_weights, is_log_space=True
                )
        return factor

    def normalize(self) -> Factor:
        """Scale the weights so that they sum to 1.

        Returns
        -------
        Factor
            A factor over the same variables.

        Raises
        ------
        ModelError
            If every weight is zero.
        """
        scope = (self.variables, self.shape, self._declared_states)
        if not self._is_log_space:
            with suppress(FloatingPointError):
                total = _sum_weights_checked(self._table, None)
                if total:
                    return _assemble_factor(*scope, _divide_weights_checked(self._table, total))
        max_log_value = self.log_values.max()
        if max_log_value == -np.inf:
            raise ModelError(f"Every weight of {self._description} is zero, so it cannot be normalized.")
        shifted_log_values = self.log_values - max_log_value
        return _assemble_factor(*scope, shifted_log_values - log_sum_exp(shifted_log_values), is_log_space=True)

    def to_data(self) -> dict[str, Any]:
        """Serialize the factor to built-in types.

        Returns
        -------
        dict
            Nested lists, dicts, strings and numbers, from which `ss.from_data` rebuilds it exactly.
        """
        states = [[name, list(labels)] for name, labels in self._declared_states.items()]
        data: dict[str, Any] = {"type": "Factor", "variables": list(self.variables), "states": states}
        if self._is_log_space:
            data["energies"] = serialize_array(0.0 - self._table)
        else:
            data["values"] = serialize_array(self._table)
        return data

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Factor:
        """Rebuild a factor from its serialized form.

        Parameters
        ----------
        data : mapping
            A result of `to_data`.

        Returns
        -------
        Factor
            The factor.
        """
        if "energies" in data:
            return cls.from_energy(data["variables"], data["energies"], dict(data["states"]))
        return cls(data["variables"], data["values"], dict(data["states"]))

    def __repr__(self) -> str:
        return self._build_display_table().to_text()

    def _repr_html_(self) -> str:
        return self._build_display_table().to_html()

    def _build_display_table(self) -> DisplayTable:
        labels = tuple(self.states.values())
        if self._is_outside_float_range:
            return build_assignment_table(self.variables, labels, "log weight", self.log_values)
        return build_assignment_table(self.variables, labels, "weight", self.values)

    def _initialize_attributes(
        self, description: _FactorDescription, table: Floats, states: States | None, is_log_space: bool
    ) -> None:
        """Set the attributes, and validate `states` and the shape of `table`."""
        names = description.variables
        declared_states = {} if states is None else validate_states(states)
        vars(self).update(
            variables=names,
            shape=table.shape,
            _declared_states=declared_states,
            _table=table,
            _is_log_space=is_log_space,
        )
        for name in declared_states:
            if name not in names:
                message = f"states= names {name!r}, which is not a variable of {description}."
                raise ModelError(message + suggestion(name, names))
        if declared_states or table.ndim != len(names):
            shape = self._infer_shape(table, declared_states)
            vars(self).update(shape=shape, _table=reshape_table(table, shape))

    def _infer_shape(self, table: Floats, declared_states: Mapping[Name, Labels]) -> tuple[int, ...]:
        """Return the number of states of each variable. `table` may omit the axes of those declared with one state."""
        if table.ndim == len(self.variables):
            shape = table.shape
        else:
            axis_lengths = iter(squeeze_shape(table.shape))
            shape = tuple(
                1 if len(declared_states.get(name, ())) == 1 else next(axis_lengths, 0) for name in self.variables
            )
            if 0 in shape or squeeze_shape(shape) != squeeze_shape(table.shape):
                raise ModelError(
                    f"The table of {self._description} has shape {table.shape}, but needs one axis for each variable."
                )
        for name, length in zip(self.variables, shape, strict=True):
            if name in declared_states and len(declared_states[name]) != length:
                raise ModelError(
                    f"{name!r} has {len(declared_states[name])} states, "
                    f"but its axis in {self._description} has length {length}."
                )
        return shape

    @property
    def _description(self) -> _FactorDescription:
        return _FactorDescription(self.variables)

    @cached_property
    def _domain(self) -> Domain:
        return Domain(self.states)

    @property
    def _is_outside_float_range(self) -> bool:
        if not self._is_log_space:
            return False
        return bool(np.abs(self._table).max(where=self._table > -np.inf, initial=0) > _MAX_LOG_MAGNITUDE)

    def _find_axes(self, variables: Any) -> tuple[int, ...]:
        """Return the sorted axes of `variables`.

        Names that are spelled exactly need no `Domain`, which takes longer to build than most sums.
        """
        if type(variables) in (list, tuple, str):
            names = [variables] if type(variables) is str else variables
            try:
                axes = set(map(self.variables.index, names))
                if len(axes) == len(names):
                    return tuple(sorted(axes))
            except ValueError:
                pass
        return tuple(sorted(self._domain.get_indices(variables, "the factor")))

    def _merge_scopes(self, other_factor: Factor) -> tuple[_LabeledScope, tuple[int, ...]]:
        """Return the scope of the product with `other_factor`, and the axis in it of each variable of that factor."""
        names = self.variables
        shape = self.shape
        other_axes = []
        for name, size in zip(other_factor.variables, other_factor.shape, strict=True):
            if name not in names:
                names = (*names, name)
                shape = (*shape, size)
            axis = names.index(name)
            other_axes.append(axis)
            if shape[axis] != size:
                _merge_sizes_and_labels([self, other_factor], {})  # raises the error that describes the conflict
        declared_states = other_factor._declared_states | self._declared_states
        if declared_states != self._declared_states | other_factor._declared_states:
            _merge_sizes_and_labels([self, other_factor], {})
        return (names, shape, declared_states), tuple(other_axes)

    def _remove_axes(self, axes: Sequence[int]) -> _LabeledScope:
        """Return the scope that remains without the sorted `axes`."""
        names = list(self.variables)
        shape = list(self.shape)
        declared_states = self._declared_states.copy()
        for axis in reversed(axes):
            declared_states.pop(names.pop(axis), None)
            del shape[axis]
        return tuple(names), tuple(shape), declared_states


def merge_states(factors: Iterable[Factor], declared_states: States | None = None) -> dict[Name, Labels]:
    """Return the labels of every variable, with those of `declared_states` first, or raise `ModelError` on conflict."""
    labels_by_name = {} if declared_states is None else validate_states(declared_states)
    sizes = _merge_sizes_and_labels(factors, labels_by_name)
    return {name: labels_by_name.get(name) or tuple(range(size)) for name, size in sizes.items()}


def _merge_sizes_and_labels(factors: Iterable[Factor], labels_by_name: dict[Name, Labels]) -> dict[Name, int]:
    """Add the labels that `factors` declare to `labels_by_name`, and return the number of states of each variable."""
    sizes = {name: len(labels) for name, labels in labels_by_name.items()}
    for factor in factors:
        for name, size in zip(factor.variables, factor.shape, strict=True):
            if sizes.setdefault(name, size) != size:
                raise ModelError(f"{name!r} has {size} states in {factor._description}, but {sizes[name]} elsewhere.")
        for name, labels in factor._declared_states.items():
            if labels_by_name.setdefault(name, labels) != labels:
                raise ModelError(
                    f"{name!r} has the states {format_values(labels)} in {factor._description}, "
                    f"but {format_values(labels_by_name[name])} elsewhere. Use the same labels in the same order."
                )
    return sizes


def relabel_factor(factor: Factor, states: Mapping[Name, Labels]) -> Factor:
    """Return `factor` with the labels `states` of a network that it is known to fit."""
    declared_states = {name: states[name] for name in factor.variables}
    return _assemble_factor(factor.variables, factor.shape, declared_states, factor._table, factor._is_log_space)


def build_factor_from_log_values(states: Mapping[Name, Labels], log_values: Floats) -> Factor:
    """Build a factor from log weights, without validation.

    Parameters
    ----------
    states : mapping
        The labels of each variable of the factor, in the order of its axes.
    log_values : ndarray
        The log weights, with the last variable changing fastest. They are copied.

    Returns
    -------
    Factor
        The factor.
    """
    shape = tuple(map(len, states.values()))
    return _assemble_factor(tuple(states), shape, dict(states), log_values.copy(), is_log_space=True)


def build_factor_from_weights(states: Mapping[Name, Labels], weights: Floats) -> Factor:
    """Build a factor over the variables of `states` without validating or copying `weights`, which must not change."""
    shape = tuple(map(len, states.values()))
    return _assemble_factor(tuple(states), shape, dict(states), weights)


def build_unchecked_factor(variables: tuple[Name, ...], weights: Floats) -> Factor:
    """Build a factor without validating or copying its weights.

    Parameters
    ----------
    variables : tuple
        The distinct names of the variables.
    weights : numpy.ndarray
        Finite, non-negative floats, with an axis for each variable. The array is made read-only.

    Returns
    -------
    Factor
        A factor whose variables have the labels 0..k-1.
    """
    return _assemble_factor(variables, weights.shape, {}, weights)


def _assemble_factor(
    variables: tuple[Name, ...],
    shape: tuple[int, ...],
    declared_states: dict[Name, Labels],
    table: Any,
    is_log_space: bool = False,
) -> Factor:
    """Build a factor from valid attributes, bypassing the constructor. `table` is reshaped to `shape`."""
    table = _as_read_only(table)
    if len(shape) > MAX_AXES:  # the table omits the axes of length 1, so only declared labels identify those variables
        single_state_labels = {name: (0,) for name, size in zip(variables, shape, strict=True) if size == 1}
        declared_states = single_state_labels | declared_states
    if table.shape != shape:
        table = reshape_table(table, shape)
    attributes = {
        "variables": variables,
        "shape": shape,
        "_declared_states": declared_states,
        "_table": table,
        "_is_log_space": is_log_space,
    }
    factor = object.__new__(Factor)
    object.__setattr__(factor, "__dict__", attributes)
    return factor


def _as_read_only(values: Any) -> Floats:
    array = np.asarray(values, order="C")
    array.setflags(write=False)
    return array
