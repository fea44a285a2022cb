"""The protocols and the base class of conditional distributions, and a Bayesian network's graph as arrays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from sepset.data.domain import VariableType
from sepset.errors import ModelError, Unsupported
from sepset.models.parent_values import ParentValues
from sepset.utils.names import as_name, as_names, format_values
from sepset.utils.typing import Floats, Indices, Labels, Name

_DENSITY_MEMBERS = ("compute_log_density", "compute_moments", "draw_values", "is_count", "validate_parameters")
"""The members of a density conditional that do not depend on the names of its variables."""


class Conditional(Protocol):
    """The distribution of one variable given its parents, such as a `CPT`.

    A conditional may also have these methods:

    - `factorize(parents, new_name)` avoids the full table in inference. `parents` maps each parent to its labels, in
      the network's order. It returns conditionals for the variable and for hidden auxiliary variables, each named by
      `new_name()`. With those summed out, they must give the rows of `tabulate`, which is then called only on request.
    - `parameter_count(parent_states)` returns the number of free parameters, if it differs from that of a full table.
    - `fit_parameters(values, parents, weights)`, as in `FittableConditional`.

    A network keeps the object. Without `to_data`, saving the network is an error.
    """

    @property
    def variable(self) -> Name:
        """The name of the variable."""

    @property
    def states(self) -> Labels:
        """The labels of the variable, in order. A continuous variable has none."""

    @property
    def parents(self) -> tuple[Name, ...]:
        """The names of the parents, in order."""

    def tabulate(self, parent_states: Sequence[Labels]) -> Floats:
        """Compute the distribution for each assignment of the parents.

        Parameters
        ----------
        parent_states : sequence of tuple
            The labels of each parent. A continuous parent has none.

        Returns
        -------
        array of shape (assignment_count, column_count)
            A row for each assignment of the discrete parents, with the last parent changing fastest. For a discrete
            variable, it is a normalized distribution. For a continuous one, it holds an intercept, a standard
            deviation, and a weight for each continuous parent.
        """

    def to_data(self) -> dict[str, Any]:
        """Serialize the conditional to built-in types.

        Returns
        -------
        dict
            Nested lists, dicts, strings and numbers, with the name of the class under "type".
        """


class DensityConditional(Protocol):
    """The distribution of one variable given its parents, as a log density and a way to draw from it.

    The variable may be numeric or have labels, and so may each parent. Both methods are vectorized over rows, and are
    called from several threads concurrently. A density conditional may also have these members:

    - `is_count = True` states that the values of a numeric variable are the non-negative integers.
    - `compute_moments(parents)` returns the means and the variances, as a pair of arrays of shape (row_count,).
    - `validate_parameters(parent_states)` raises `ModelError` if the parameters do not fit the labels of the parents.
      It is called when a network is built.
    - `parameter_count(parent_states)` returns the number of free parameters.
    - `fit_parameters(values, parents, weights)`, as in `FittableConditional`.
    - `to_data()`, as in `Conditional`.
    """

    @property
    def variable(self) -> Name:
        """The name of the variable."""

    @property
    def states(self) -> Labels:
        """The labels of the variable, in order. A numeric variable has none."""

    @property
    def parents(self) -> tuple[Name, ...]:
        """The names of the parents, in order."""

    def compute_log_density(self, values: np.ndarray, parents: ParentValues) -> Floats:
        """Compute the normalized log density, or log probability, of the variable's value in each row.

        Parameters
        ----------
        values : ndarray of shape (row_count,)
            Floats for a numeric variable, and otherwise the integer index of each label.
        parents : ParentValues
            The values of the parents in each row.

        Returns
        -------
        ndarray of shape (row_count,)
            The natural logarithms, with -inf for a value outside the support.
        """

    def draw_values(self, parents: ParentValues, rng: np.random.Generator) -> np.ndarray:
        """Draw a value of the variable for each row, independently.

        Parameters
        ----------
        parents : ParentValues
            The values of the parents in each row.
        rng : numpy.random.Generator
            The only source of randomness to use.

        Returns
        -------
        ndarray of shape (row_count,)
            Numbers, or the index of each label.
        """


class FittableConditional(Protocol):
    """The method with which `fit` estimates a `Conditional` or a `DensityConditional`."""

    def fit_parameters(self, values: np.ndarray, parents: ParentValues, weights: Floats) -> Any:
        """Estimate the parameters that maximize the weighted log-likelihood of complete rows.

        With missing values it is the M-step of EM, so it is called many times, and the parameters of this object are
        a good starting point. Some assignments of the parents may have no row.

        Parameters
        ----------
        values : ndarray of shape (row_count,)
            Floats for a numeric variable, and otherwise the integer index of each label.
        parents : ParentValues
            The values of the parents in each row.
        weights : ndarray of shape (row_count,)
            The positive weight of each row. A weight of 3 counts as three rows.

        Returns
        -------
        object
            A new conditional of the same class, variable, states and parents. This one must not be modified.
        """


def get_shared_conditional(conditional: Any) -> Any:
    """Return the conditional that holds the parameters.

    Parameters
    ----------
    conditional : object
        A conditional, or the view of one that a member of a plate has in `BayesianNetwork.conditionals`.

    Returns
    -------
    object
        The conditional of the plate for such a view, and otherwise `conditional` itself.
    """
    while isinstance(conditional, RenamedConditional):
        conditional = conditional.shared
    return conditional


def is_conditional(candidate: object) -> bool:
    """Return whether `candidate` has the main method of a `Conditional` or of a `DensityConditional`."""
    return hasattr(candidate, "tabulate") or hasattr(candidate, "compute_log_density")


def needs_density(conditional: Any, parent_states: Sequence[Labels]) -> bool:
    """Return whether `conditional` has only a density, because its variable or one of its parents is numeric."""
    return hasattr(conditional, "compute_log_density") and not (conditional.states and all(parent_states))


def find_declared_types(named_conditionals: Iterable[tuple[Any, Any]]) -> dict[Name, VariableType]:
    """Return the types that labels do not imply, from pairs of a variable's name and one of its conditionals.

    A variable is a count if all its conditionals say so.
    """
    is_count: dict[Name, bool] = {}
    for name, conditional in named_conditionals:
        if not conditional.states:
            is_count[name] = is_count.get(name, True) and getattr(conditional, "is_count", False)
    return {name: VariableType.COUNT for name in is_count if is_count[name]}


def describe_conditional(conditional: Any) -> str:
    """Return a phrase for error messages, such as "the Poisson of 'Visits'"."""
    return f"the {type(get_shared_conditional(conditional)).__name__} of {conditional.variable!r}"


def serialize_declaration(declaration: Any) -> dict[str, Any]:
    """Return `to_data()` of a conditional, a plate or a component, or raise `Unsupported` if that loses its class."""
    declaration_type = type(declaration)
    problem = "has no to_data"
    if hasattr(declaration, "to_data"):
        data: dict[str, Any] = declaration.to_data()
        type_name = data.get("type")
        if type_name == declaration_type.__name__:
            return data
        if type_name not in [base.__name__ for base in declaration_type.__mro__]:
            return data
        problem = f"would be read back as its base class {type_name}"
    raise Unsupported(
        f"The {declaration_type.__name__} of {getattr(declaration, 'variable', declaration)!r} {problem}, so it cannot "
        "be saved. Give the class to_data and from_data, and register it with the sepset_types hook."
    )


class BaseConditional:
    """The base class of the built-in conditionals other than `CPT`, which validates names and forbids assignment."""

    variable: Name
    states: Labels
    parents: tuple[Name, ...]

    def __init__(self, variable: Name, states: Iterable[Name], parents: Iterable[Name]) -> None:
        name = as_name(variable, "The name of a variable")
        labels = as_names(states, "The states of", name)
        parent_names = as_names(parents, "The parents of", name)
        if name in parent_names:
            raise ModelError(f"{name!r} is listed as its own parent.")
        vars(self).update(variable=name, states=labels, parents=parent_names)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A {type(self).__name__} is immutable. Build a new one instead.")

    def __repr__(self) -> str:
        parents_text = f" given {format_values(self.parents)}" if self.parents else ""
        states_text = f", with states {format_values(self.states)}" if self.states else ""
        return f"<{type(self).__name__} of {self.variable!r}{parents_text}{states_text}>"


class RenamedConditional(BaseConditional):
    """The parameters of the conditional `shared`, applied to other variables, such as one member of a plate."""

    shared: Conditional

    def __init__(self, shared_conditional: Conditional, variable: Name, parents: tuple[Name, ...]) -> None:
        vars(self).update(
            shared=shared_conditional, variable=variable, states=shared_conditional.states, parents=parents
        )
        # Callers detect the optional methods with hasattr, so they exist only if `shared` has them.
        if hasattr(shared_conditional, "factorize"):
            vars(self)["factorize"] = self._factorize_shared
        if hasattr(shared_conditional, "parameter_count"):
            vars(self)["parameter_count"] = shared_conditional.parameter_count
        if hasattr(shared_conditional, "compute_log_density"):
            for name in _DENSITY_MEMBERS:
                if hasattr(shared_conditional, name):
                    vars(self)[name] = getattr(shared_conditional, name)

    def tabulate(self, parent_states: Sequence[Labels]) -> Floats:
        """Return the rows of the shared conditional."""
        return self.shared.tabulate(parent_states)

    def to_data(self) -> dict[str, Any]:
        """Return the data of the shared conditional, with the new names."""
        return serialize_declaration(self.shared) | {"variable": self.variable, "parents": list(self.parents)}

    def _factorize_shared(
        self, parents: Mapping[Name, Labels], new_name: Callable[[], Name]
    ) -> list[RenamedConditional]:
        """Factorize the shared conditional under its original names, and rename the results."""
        shared_conditional: Any = self.shared
        original_names = dict(zip(self.parents, shared_conditional.parents, strict=True))
        new_names = {shared_conditional.variable: self.variable} | dict(
            zip(shared_conditional.parents, self.parents, strict=True)
        )
        original_parents = {original_names[name]: labels for name, labels in parents.items()}
        renamed_factors = []
        for factor in shared_conditional.factorize(original_parents, new_name):
            variable = new_names.get(factor.variable, factor.variable)
            parent_names = tuple(new_names.get(name, name) for name in factor.parents)
            renamed_factors.append(RenamedConditional(factor, variable, parent_names))
        return renamed_factors


class NetworkArrays(NamedTuple):
    """A Bayesian network's graph as arrays, in which the members of a plate variable share one conditional."""

    conditionals: Sequence[Conditional]
    """The distinct conditionals."""
    parent_states: Sequence[Sequence[Labels]]
    """For each of `conditionals`, the labels of each parent."""
    conditional_indices: Indices
    """Shape (variable_count,): the index in `conditionals` of each variable's conditional."""
    scope_starts: Indices
    """Shape (variable_count + 1,): the start of each variable's scope in `scope_variables`."""
    scope_variables: Indices
    """Shape (scope_starts[-1],): for each variable, the indices of its parents, followed by its own."""
