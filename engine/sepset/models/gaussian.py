"""Conditional linear Gaussian distributions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sepset.errors import ModelError
from sepset.models.conditional import BaseConditional
from sepset.models.cpt import order_keyed_rows
from sepset.models.table_validation import (
    align_with_names,
    as_table,
    deserialize_parameter,
    raise_invalid_entry,
    require_entry_limit,
    serialize_parameter,
    squeeze_shape,
)
from sepset.utils.names import format_values
from sepset.utils.numerics import MAX_GAUSSIAN_MAGNITUDE
from sepset.utils.typing import Floats, Labels, Name

_MIN_POSITIVE_SD = 1 / MAX_GAUSSIAN_MAGNITUDE
_EXEMPT_ENTRIES_PER_VALUE = 64
"""Each explicit value exempts this many entries from the size limit, so that only broadcasting can exceed it."""


class Gaussian(BaseConditional):
    """A normally distributed variable, with the mean `intercept + sum(weights * continuous parents)`.

    Discrete parents select the parameters: the intercept, the sd and each weight may be a number, an array with an axis
    for each discrete parent, or a dict by their labels. Every value must be within 1e100 of 0.

    Parameters
    ----------
    variable : str or int
        The name of the variable.
    parents : iterable, default ()
        The names of the discrete and continuous parents.
    intercept : float, array_like or dict, default 0.0
        The mean when all continuous parents are 0.
    weights : list or dict, default ()
        The coefficient of each continuous parent, in order or by name.
    sd : float, array_like or dict, default 1.0
        The standard deviation, which is at least 1e-100, or 0 for a deterministic linear function.

    Attributes
    ----------
    intercept, sd : float, array or dict
        The validated parameters.
    weights : tuple or dict
        The validated coefficient of each continuous parent.

    Raises
    ------
    ModelError
        If a value is out of range. The shapes are validated when the network is built.

    Examples
    --------
    >>> import sepset as ss
    >>> network = ss.BayesianNetwork([ss.Gaussian("X"), ss.Gaussian("Y", ["X"], weights=[1.0], sd=1.0)])
    >>> round(ss.infer(network).marginals({"Y": 2.0})["X"].mean, 3)
    1.0
    """

    intercept: Any
    weights: Any
    sd: Any

    def __init__(
        self, variable: Name, parents: Iterable[Name] = (), *, intercept: Any = 0.0, weights: Any = (), sd: Any = 1.0
    ) -> None:
        super().__init__(variable, (), parents)
        validated_weights: Any
        if isinstance(weights, Mapping):
            validated_weights = {name: self._validate_parameter(value, "weights") for name, value in weights.items()}
        elif isinstance(weights, Iterable) and not isinstance(weights, str | set) and not hasattr(weights, "axes"):
            validated_weights = tuple([self._validate_parameter(value, "weights") for value in weights])
        else:
            raise ModelError(f"The weights of {variable!r} must be a list or a dict, but got {weights!r}.")
        vars(self).update(
            intercept=self._validate_parameter(intercept, "intercept"),
            weights=validated_weights,
            sd=self._validate_parameter(sd, "sd"),
        )

    def tabulate(self, parent_states: Sequence[Labels]) -> Floats:
        """Return the parameters for each assignment of the discrete parents.

        Parameters
        ----------
        parent_states : sequence of tuple
            The labels of each parent. A continuous parent has none.

        Returns
        -------
        array of shape (assignment_count, 2 + continuous_parent_count)
            The intercept, the sd and the weights in each row, with the last discrete parent changing fastest.

        Raises
        ------
        ModelError
            If a parameter does not fit `parent_states`, or if the table would be too large.
        """
        discrete_parents = {name: labels for name, labels in zip(self.parents, parent_states, strict=True) if labels}
        continuous_parents = [name for name in self.parents if name not in discrete_parents]
        weights = align_with_names(
            continuous_parents, self.weights, f"The weights of {self.variable!r}", "continuous parents"
        )
        columns = [self.intercept, self.sd, *weights]
        varying_columns = [column for column in columns if type(column) is not float]
        if not discrete_parents and not varying_columns:
            return np.array([columns])
        row_count = math.prod(map(len, discrete_parents.values()))
        value_count = sum(len(column) if isinstance(column, dict) else column.size for column in varying_columns)
        require_entry_limit(self.variable, row_count * len(columns) - _EXEMPT_ENTRIES_PER_VALUE * value_count)
        if not varying_columns:
            return np.broadcast_to(columns, (row_count, len(columns)))
        rows = np.empty((row_count, len(columns)))
        parameter_names = ["intercept", "sd"] + ["weight"] * len(weights)
        for column_index, column in enumerate(columns):
            rows[:, column_index] = self._flatten_parameter(column, discrete_parents, parameter_names[column_index])
        return rows

    def to_data(self) -> dict[str, Any]:
        """Serialize the conditional to built-in types.

        Returns
        -------
        dict
            Nested lists, dicts, strings and numbers, from which `ss.from_data` rebuilds it exactly.
        """
        weights = self.weights
        if isinstance(weights, dict):
            weights = [weights[name] for name in self.parents if name in weights]
        return {
            "type": "Gaussian",
            "variable": self.variable,
            "parents": list(self.parents),
            "intercept": serialize_parameter(self.intercept),
            "weights": list(map(serialize_parameter, weights)),
            "sd": serialize_parameter(self.sd),
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Gaussian:
        """Rebuild a conditional from its serialized form.

        Parameters
        ----------
        data : mapping
            A result of `to_data`.

        Returns
        -------
        Gaussian
            The conditional.
        """
        intercept = deserialize_parameter(data["intercept"])
        sd = deserialize_parameter(data["sd"])
        weights = list(map(deserialize_parameter, data["weights"]))
        return cls(data["variable"], data["parents"], intercept=intercept, weights=weights, sd=sd)

    def _validate_parameter(self, value: Any, parameter_name: str) -> Any:
        """Return `value` as a float, a read-only array, or a dict of those, or raise `ModelError`."""
        is_sd = parameter_name == "sd"
        min_value = _MIN_POSITIVE_SD if is_sd else -MAX_GAUSSIAN_MAGNITUDE
        if (isinstance(value, float) or type(value) is int) and min_value <= value <= MAX_GAUSSIAN_MAGNITUDE:
            return float(value)
        if type(value) in (int, float) and value == 0:
            return 0.0
        if isinstance(value, Mapping):
            return {labels: self._validate_parameter(entry, parameter_name) for labels, entry in value.items()}
        subject = f"the {parameter_name} of {self.variable!r}"
        table = as_table(value, subject)
        require_gaussian_parameters(table, subject, is_sd=is_sd)
        return table if table.ndim else float(table)

    def _flatten_parameter(self, parameter: Any, discrete_parents: Mapping[Name, Labels], parameter_name: str) -> Any:
        """Return a flat array with one value, or with a value for each assignment of `discrete_parents`."""
        if type(parameter) is float:
            return np.ravel(parameter)
        parent_sizes = tuple(map(len, discrete_parents.values()))
        if isinstance(parameter, dict):
            keys = [key if isinstance(key, tuple) else (key,) for key in parameter]
            values = list(parameter.values())
            if all(len(key) == len(parent_sizes) for key in keys) and all(type(value) is float for value in values):
                return np.array(values)[order_keyed_rows(self.variable, discrete_parents, keys)]
            actual_text = f"keys such as {next(iter(parameter), None)!r}"
        else:
            if squeeze_shape(parameter.shape) in (squeeze_shape(parent_sizes), (math.prod(parent_sizes),)):
                return np.ravel(parameter)
            actual_text = f"shape {parameter.shape}"
        expected_text = "one number"
        if discrete_parents:
            parents_text = format_values(list(discrete_parents))
            expected_text += f", or one for each assignment of {parents_text}, in shape {parent_sizes}"
        raise ModelError(f"The {parameter_name} of {self.variable!r} has {actual_text}, but must be {expected_text}.")


def require_gaussian_parameters(values: Floats, subject: str, is_sd: bool = False) -> None:
    """Raise a `ModelError` that names `subject` if one of `values` is out of range for a coefficient, or for an sd."""
    is_valid = np.abs(values) <= MAX_GAUSSIAN_MAGNITUDE
    if is_sd:
        is_valid &= (values == 0) | (values >= _MIN_POSITIVE_SD)
    if is_valid.all():
        return
    if is_sd:
        constraint = f"0, or from {_MIN_POSITIVE_SD:g} to {MAX_GAUSSIAN_MAGNITUDE:g}"
    else:
        constraint = f"within {MAX_GAUSSIAN_MAGNITUDE:g} of 0"
    raise_invalid_entry(values, ~is_valid, subject, constraint)
