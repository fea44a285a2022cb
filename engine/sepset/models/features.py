"""The features of log-linear models: functions of a few variables, whose weighted sum is an energy."""

import math
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sepset.errors import ModelError
from sepset.models.factor import Factor
from sepset.models.table_validation import (
    MAX_ENERGY,
    as_table,
    call_user_function,
    raise_invalid_entry,
    serialize_array,
    squeeze_shape,
)
from sepset.utils.names import NameMatcher, as_label, as_name, as_names, format_values
from sepset.utils.typing import Floats, Label, Labels, Name

type Scopes = Iterable[Name] | Iterable[Iterable[Name]]
_INDICATOR_VALUES = array("d", [1.0])
"""The nonzero values of an indicator, which all indicators share."""


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Feature:
    """A real-valued function of a few variables, with its weight in the energy of a `LogLinear` model.

    Parameters
    ----------
    variables : iterable of names, or iterable of scopes
        One scope, or several scopes of equal length that share the feature and its weight.
    values : array_like or callable
        A table of finite numbers with an axis for each variable, or a function that takes their labels.
    weight : float, default 1.0
        The coefficient in the energy, within 1e9 of 0. A weight of inf forbids the assignments with a positive value.
    name : str or int, optional
        The key of the feature in `LogLinear.weights`. The default is its index in the model.

    Attributes
    ----------
    scopes : tuple of tuple
        The variables of each scope.
    weight : float
        The coefficient in the energy.
    name : str, int or None
        The name of the feature.

    Raises
    ------
    ModelError
        If the scopes are empty or differ in length, or if `weight` or an entry of `values` is out of range.

    Examples
    --------
    >>> import sepset as ss
    >>> ss.Feature(["A", "B"], lambda a, b: a * b, weight=0.5, name="product")
    <feature 'product' over 'A', 'B': function, with weight 0.5>
    """

    scopes: tuple[tuple[Name, ...], ...]
    weight: float
    name: Name | None
    _feature_type: str
    """One of "table", "function", "indicator" and "equality"."""
    _definition: Any
    """By type: an array; a callable, or its tables by the labels of the scope; a tuple of labels; or None."""

    def __init__(
        self, variables: Scopes, values: ArrayLike | Callable[..., Any], weight: float = 1.0, name: Name | None = None
    ) -> None:
        self._initialize_attributes(variables, "function", values, weight, name)
        if not callable(values):
            vars(self).update(_feature_type="table", _definition=self._validate_table(values))

    @classmethod
    def indicator(
        cls, variables: Scopes, labels: Iterable[Label], weight: float = 1.0, name: Name | None = None
    ) -> Feature:
        """Build the feature that is 1 for one assignment of its variables, and 0 for all others.

        Parameters
        ----------
        variables : iterable of names, or iterable of scopes
            One scope, or several scopes of equal length that share the feature and its weight.
        labels : iterable
            A label for each variable of a scope.
        weight : float, default 1.0
            The coefficient in the energy, within 1e9 of 0, or inf to forbid the assignment.
        name : str or int, optional
            The key of the feature in `LogLinear.weights`.

        Returns
        -------
        Feature
            The indicator.

        Raises
        ------
        ModelError
            If `labels` does not have one label for each variable, or if another argument is invalid.
        """
        if isinstance(labels, str) or not isinstance(labels, Iterable):
            labels = [labels]
        label_tuple = tuple([as_label(label, "The labels of an indicator") for label in labels])
        feature = cls.__new__(cls)
        feature._initialize_attributes(variables, "indicator", label_tuple, weight, name)
        if len(label_tuple) != len(feature.scopes[0]):
            raise ModelError(
                f"The {feature._description} needs one label for each variable, but got {format_values(label_tuple)}."
            )
        return feature

    @classmethod
    def equality(cls, variables: Scopes, weight: float = 1.0, name: Name | None = None) -> Feature:
        """Build the feature that is 1 where its variables all have the same label, and 0 elsewhere.

        Parameters
        ----------
        variables : iterable of names, or iterable of scopes
            One scope, or several scopes of equal length that share the feature and its weight.
        weight : float, default 1.0
            The coefficient in the energy, within 1e9 of 0, or inf. A negative weight favors equal labels.
        name : str or int, optional
            The key of the feature in `LogLinear.weights`.

        Returns
        -------
        Feature
            The equality feature.
        """
        feature = cls.__new__(cls)
        feature._initialize_attributes(variables, "equality", None, weight, name)
        return feature

    def with_weight(self, weight: float) -> Feature:
        """Return a copy of the feature with another weight.

        Parameters
        ----------
        weight : float
            The new weight, within 1e9 of 0, or inf.

        Returns
        -------
        Feature
            The copy.
        """
        weight = self._validate_weight(weight)
        return _build_unchecked_feature(self.scopes, self._feature_type, self._definition, weight, self.name)

    def iter_implied_sizes(self) -> Iterable[tuple[Name, int]]:
        """Iterate over the numbers of states that the shape of the feature's table implies.

        Returns
        -------
        iterable of (name, int)
            A pair for each variable of each scope. It is empty unless the feature has a table with an axis for each.
        """
        if self._feature_type != "table" or self._definition.ndim != len(self.scopes[0]):
            return ()
        return (pair for scope in self.scopes for pair in zip(scope, self._definition.shape, strict=True))

    def find_nonzero_entries(
        self, scope: tuple[Name, ...], matchers: Sequence[NameMatcher]
    ) -> tuple[array[int], array[float]]:
        """Compute the feature on one scope in sparse form.

        Parameters
        ----------
        scope : tuple
            The names of the variables, for error messages.
        matchers : sequence of NameMatcher
            The index of each variable's labels.

        Returns
        -------
        entry_indices : array.array of int
            The indices in the flat table over `scope` at which the feature is not 0.
        values : array.array of float
            The feature's values at those indices.

        Raises
        ------
        ModelError
            If the feature does not fit the labels.
        """
        states = tuple([matcher.names for matcher in matchers])
        if self._feature_type in ("table", "function"):
            table = self._build_table(scope, states).ravel()
            return array("q", np.flatnonzero(table).tobytes()), array("d", table[table != 0].tobytes())
        if self._feature_type == "indicator":
            codes = map(self._encode_label, scope, matchers, self._definition, strict=True)
            return array("q", [_compute_entry_index(codes, states)]), _INDICATOR_VALUES
        code_lookups = [matcher.exact_indices for matcher in matchers]
        common_labels = [label for label in states[0] if all(label in lookup for lookup in code_lookups)]
        if not common_labels:
            raise ModelError(
                f"The {self._description} is never 1, since {format_values(scope)} have no label in common."
            )
        entry_indices = [
            _compute_entry_index([lookup[label] for lookup in code_lookups], states) for label in common_labels
        ]
        return array("q", entry_indices), _INDICATOR_VALUES * len(common_labels)

    def tabulate_function(self, states: Mapping[Name, Labels]) -> Feature:
        """Replace the feature's function, if it has one, by tables, so that it can be serialized.

        Parameters
        ----------
        states : mapping
            The labels of each variable, by name.

        Returns
        -------
        Feature
            A feature with a table for each distinct combination of label sets among its scopes, or this feature itself
            if it is not a function.
        """
        if self._feature_type != "function":
            return self
        scopes_by_labels = {tuple(states[name] for name in scope): scope for scope in self.scopes}
        tables = {labels: self._build_table(scope, labels) for labels, scope in scopes_by_labels.items()}
        return _build_unchecked_feature(self.scopes, "function", tables, self.weight, self.name)

    @property
    def function(self) -> Any:
        """The user's function that defines the feature, or None if there is none or a model has tabulated it."""
        return self._definition if callable(self._definition) else None

    def to_data(self) -> dict[str, Any]:
        """Serialize the feature to built-in types.

        Returns
        -------
        dict
            Nested lists, dicts, strings and numbers, from which `ss.from_data` rebuilds it exactly.

        Raises
        ------
        ModelError
            If the feature is a function that no `LogLinear` model has tabulated.
        """
        definition = self._definition
        if callable(definition):
            raise ModelError(f"The {self._description} is a function. Put it in a LogLinear model, which tabulates it.")
        values: Any = None
        if self._feature_type == "function":
            values = [[list(map(list, states)), serialize_array(table)] for states, table in definition.items()]
        elif self._feature_type == "table":
            values = serialize_array(definition)
        elif self._feature_type == "indicator":
            values = list(definition)
        return {
            "type": "Feature",
            "scopes": list(map(list, self.scopes)),
            "weight": self.weight,
            "name": self.name,
            "kind": self._feature_type,
            "values": values,
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Feature:
        """Rebuild a feature from its serialized form.

        Parameters
        ----------
        data : mapping
            A result of `to_data`.

        Returns
        -------
        Feature
            The feature.
        """
        scopes = data["scopes"]
        values = data["values"]
        weight = data["weight"]
        name = data["name"]
        if data["kind"] == "function":
            feature = cls.__new__(cls)
            feature._initialize_attributes(scopes, "function", {}, weight, name)
            for states, table in values:
                feature._definition[tuple(map(tuple, states))] = feature._validate_table(table)
            return feature
        if data["kind"] == "equality":
            return cls.equality(scopes, weight, name)
        if data["kind"] == "indicator":
            return cls.indicator(scopes, values, weight, name)
        return cls(scopes, values, weight, name)

    def __repr__(self) -> str:
        return f"<{self._description}: {self._feature_type}, with weight {self.weight:g}>"

    def _initialize_attributes(
        self, variables: Any, feature_type: str, definition: Any, weight: Any, name: Name | None
    ) -> None:
        raw_scopes = [variables]
        if isinstance(variables, Iterable) and not isinstance(variables, str | set | frozenset):
            items = list(variables)
            has_several_scopes = items and isinstance(items[0], Iterable) and not isinstance(items[0], str)
            raw_scopes = items if has_several_scopes else [items]
        scopes = tuple([as_names(scope, "The variables of a feature") for scope in raw_scopes])
        if not scopes[0] or len(set(map(len, scopes))) > 1:
            raise ModelError("Each scope of a feature needs the same number of variables, and at least one.")
        if name is not None:
            name = as_name(name, "The name of a feature")
        vars(self).update(scopes=scopes, name=name, _feature_type=feature_type, _definition=definition)
        vars(self)["weight"] = self._validate_weight(weight)

    def _validate_weight(self, weight: Any) -> float:
        is_number = type(weight) is float or (isinstance(weight, Real) and not isinstance(weight, bool))
        if not is_number or not (abs(weight) <= MAX_ENERGY or weight == math.inf):
            raise ModelError(
                f"The {self._description} has the weight {weight!r}, but needs one within {MAX_ENERGY:g} of 0, or inf."
            )
        return float(weight)

    @property
    def _description(self) -> str:
        """Text such as "feature 'agree' over 'A', 'B' and 2 more scopes"."""
        name_text = "" if self.name is None else f" {self.name!r}"
        other_scopes_text = f" and {len(self.scopes) - 1:,} more scopes" if len(self.scopes) > 1 else ""
        return f"feature{name_text} over {format_values(self.scopes[0])}{other_scopes_text}"

    def _validate_table(self, values: Any) -> Floats:
        subject = f"the {self._description}"
        table = as_table(values, subject)
        if not np.isfinite(table).all():
            constraint = "finite. To forbid an assignment, use a feature with the weight inf"
            raise_invalid_entry(table, ~np.isfinite(table), subject, constraint)
        return table

    def _build_table(self, scope: tuple[Name, ...], states: Sequence[Sequence[Any]]) -> Floats:
        """Return the dense values of a table or function feature on `scope`, whose variables have `states`."""
        shape = tuple(map(len, states))
        if callable(self._definition):
            subject = f"the {self._description}"
            values = [call_user_function(self._definition, labels, subject) for labels in product(*states)]
            flat_table = self._validate_table(values)
            if flat_table.ndim != 1:
                raise ModelError(f"The {self._description} must return one number for each assignment.")
            return flat_table.reshape(squeeze_shape(shape))
        table: Floats | None = self._definition if self._feature_type == "table" else self._definition.get(states)
        if table is None or squeeze_shape(table.shape) != squeeze_shape(shape):
            raise ModelError(
                f"The {self._description} has no table for the states of {format_values(scope)}, "
                f"which need shape {shape}."
            )
        return table

    def _encode_label(self, name: Name, matcher: NameMatcher, label: Label) -> int:
        if label in matcher.exact_indices:
            return matcher.exact_indices[label]
        matches = matcher.find_matches(label)
        if len(matches) != 1:
            raise ModelError(f"In the {self._description}, {matcher.describe_mismatch(label, 'state', repr(name))}")
        return matches[0]


def build_indicator_features(factor: Factor) -> list[Feature]:
    """Return an indicator for each entry of `factor` whose energy is not 0, weighted by that energy."""
    scopes = (factor.variables,)
    assignments = product(*factor.states.values())
    energies = factor.energies.ravel().tolist()
    return [
        _build_unchecked_feature(scopes, "indicator", labels, energy, None)
        for labels, energy in zip(assignments, energies, strict=True)
        if energy
    ]


def _build_unchecked_feature(
    scopes: tuple[tuple[Name, ...], ...], feature_type: str, definition: Any, weight: float, name: Name | None
) -> Feature:
    feature = object.__new__(Feature)
    vars(feature).update(scopes=scopes, name=name, _feature_type=feature_type, _definition=definition, weight=weight)
    return feature


def _compute_entry_index(codes: Iterable[int], states: Sequence[Sequence[Any]]) -> int:
    """Return the index of an assignment in a flat table, with the last variable changing fastest."""
    entry_index = 0
    for code, labels in zip(codes, states, strict=True):
        entry_index = entry_index * len(labels) + code
    return entry_index
