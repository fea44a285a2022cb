"""The validation of any conditional, built in or a plugin's, and its table, evaluator and number of parameters."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from sepset.errors import ModelError, Unsupported
from sepset.models.compact_conditionals import Deterministic, NoisyMax, NoisyOr
from sepset.models.conditional import (
    Conditional,
    RenamedConditional,
    describe_conditional,
    get_shared_conditional,
    is_conditional,
    needs_density,
)
from sepset.models.cpt import CPT
from sepset.models.density_evaluators import DensityEvaluator, GaussianEvaluator, PluginEvaluator, TableEvaluator
from sepset.models.gaussian import Gaussian, require_gaussian_parameters
from sepset.models.parent_values import ParentValues
from sepset.models.plates import Plate
from sepset.models.table_validation import as_table, require_entry_limit
from sepset.utils.typing import Floats, Labels

_BUILT_IN_TYPES = frozenset([CPT, Deterministic, Gaussian, NoisyMax, NoisyOr])


def is_built_in(conditional: Any) -> bool:
    """Return whether a conditional has one of Sepset's own classes, and not a plugin's class or a subclass.

    Parameters
    ----------
    conditional : object
        A conditional, which may be a member of a plate.

    Returns
    -------
    bool
        Whether it is built in.
    """
    return type(get_shared_conditional(conditional)) in _BUILT_IN_TYPES


def require_conditionals(declarations: Iterable[Any]) -> None:
    """Raise `ModelError` unless every item is a plate of conditionals, or has the members of a conditional."""
    for declaration in declarations:
        if type(declaration) in _BUILT_IN_TYPES:
            continue
        if isinstance(declaration, Plate):
            require_conditionals(declaration.conditionals + declaration.first)
            continue
        type_name = type(declaration).__name__
        if isinstance(declaration, type):
            raise ModelError(f"A BayesianNetwork takes conditionals, but got the class {declaration.__name__} itself.")
        if not is_conditional(declaration):
            raise ModelError(f"A BayesianNetwork takes a list of CPTs, but one item is a {type_name}.")
        required_names = ["variable", "states", "parents"]
        if hasattr(declaration, "compute_log_density"):
            required_names.append("draw_values")
        for name in required_names:
            if not hasattr(declaration, name):
                raise ModelError(f"A conditional of the class {type_name} needs {required_names}, but has no {name!r}.")
        if hasattr(declaration, "compute_log_density") and not isinstance(declaration.states, tuple):
            raise ModelError(
                f"The states of {describe_conditional(declaration)} must be a tuple, which is empty for a numeric "
                f"variable, but are {declaration.states!r}."
            )


def require_discrete_parents(conditional: Conditional, parent_states: Sequence[Labels]) -> None:
    """Raise `ModelError` if a discrete variable with a table has a continuous parent."""
    if conditional.states and not all(parent_states):
        continuous_parent = conditional.parents[parent_states.index(())]
        raise ModelError(
            f"{conditional.variable!r} is discrete, but its parent {continuous_parent!r} is continuous. "
            "Only a Gaussian or a density conditional can have a continuous parent."
        )


def create_evaluator(conditional: Any, parent_states: Sequence[Labels]) -> DensityEvaluator:
    """Create the object that computes the log densities and the draws of a conditional for arrays of rows.

    Parameters
    ----------
    conditional : Conditional or DensityConditional
        Any conditional.
    parent_states : sequence of tuple
        The labels of each parent.

    Returns
    -------
    DensityEvaluator
        An object with `compute_log_density` and `draw_values`, in which label indices are floats too. It validates
        what a plugin returns.
    """
    if needs_density(conditional, parent_states):
        return PluginEvaluator(conditional)
    table = tabulate_conditional(conditional, parent_states)
    return TableEvaluator(table) if conditional.states else GaussianEvaluator(table)


def fit_conditional(conditional: Any, values: Floats, parents: ParentValues, weights: Floats) -> Any:
    """Fit a plugin's conditional to weighted rows, and validate the result.

    Parameters
    ----------
    conditional : FittableConditional
        The conditional, which may be a member of a plate.
    values : ndarray of shape (row_count,)
        The values or label indices of its variable, as floats.
    parents : ParentValues
        The values of its parents.
    weights : ndarray of shape (row_count,)
        The positive weight of each row.

    Returns
    -------
    object
        The fitted conditional.

    Raises
    ------
    ModelError
        If its `fit_parameters` raises an exception, or returns a conditional of another form.
    """
    fitted_conditional = PluginEvaluator(conditional).fit_parameters(values, parents, weights)
    PluginEvaluator(fitted_conditional).validate_parameters(parents.states)
    if isinstance(conditional, RenamedConditional):
        return RenamedConditional(fitted_conditional, conditional.variable, conditional.parents)
    return fitted_conditional


def tabulate_conditional(conditional: Conditional, parent_states: Sequence[Labels]) -> Floats:
    """Return the result of `conditional.tabulate`, or raise `ModelError` if it is invalid."""
    source_conditional = get_shared_conditional(conditional) if type(conditional) is RenamedConditional else conditional
    if type(source_conditional) in (CPT, Gaussian):
        return conditional.tabulate(parent_states)
    if hasattr(source_conditional, "tabulate"):
        rows = conditional.tabulate(parent_states)
    else:
        require_entry_limit(conditional.variable, count_table_entries(conditional, parent_states))
        rows = PluginEvaluator(conditional).tabulate(parent_states)
    # Kernels do not validate the array form, so the rows of a plugin get the same checks as a user's table.
    name = conditional.variable
    if conditional.states:
        return CPT(name, conditional.states, rows, conditional.parents).tabulate(parent_states)
    rows = as_table(rows, repr(name))
    expected_shape = (count_table_entries(conditional, parent_states), _count_gaussian_columns(parent_states))
    if rows.shape != expected_shape:
        raise ModelError(f"The continuous variable {name!r} has rows of shape {rows.shape}, not {expected_shape}.")
    require_gaussian_parameters(rows, repr(name))
    require_gaussian_parameters(rows[:, 1], f"the sd of {name!r}", is_sd=True)
    return rows


def count_table_entries(conditional: Conditional, parent_states: Sequence[Labels]) -> int:
    """Return the number of joint assignments of the discrete variables in the scope of `conditional`."""
    return math.prod([len(labels) for labels in (*parent_states, conditional.states) if labels])


def _count_gaussian_columns(parent_states: Sequence[Labels]) -> int:
    """Return the length of a Gaussian's row: the intercept, the sd, and a weight for each continuous parent."""
    return 2 + parent_states.count(())


def count_parameters(conditional: Conditional, parent_states: Sequence[Labels]) -> int:
    """Return the number of free parameters of `conditional`, or raise `Unsupported` if a density does not state it."""
    if hasattr(conditional, "parameter_count"):
        return int(conditional.parameter_count(parent_states))
    if hasattr(conditional, "compute_log_density"):
        raise Unsupported(
            f"The number of parameters of {describe_conditional(conditional)} is unknown. "
            "Give its class the method parameter_count(parent_states)."
        )
    row_count = math.prod([len(labels) for labels in parent_states if labels])
    if conditional.states:
        return row_count * (len(conditional.states) - 1)
    return row_count * _count_gaussian_columns(parent_states)
