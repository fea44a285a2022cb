"""The argument `conditionals` of `fit`, which selects the class of some variables of a graph."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sepset.data.domain import Domain
from sepset.data.states import States
from sepset.errors import InvalidArgument, SepsetError
from sepset.models.conditional import is_conditional
from sepset.utils.typing import Labels, Name

type ConditionalClasses = Mapping[Name, Callable[..., Any]]


def validate_conditional_classes(conditionals: Any, variables: Sequence[Name]) -> ConditionalClasses:
    """Return the classes under the exact names of their variables, or raise `InvalidArgument` or `UnknownName`."""
    if not isinstance(conditionals, Mapping) or not all(map(callable, conditionals.values())):
        raise InvalidArgument(
            f"conditionals must be a dict from variables to classes, such as {{'Visits': Poisson}}, but got "
            f"{conditionals!r}. To start from given parameters, fit a BayesianNetwork."
        )
    domain = Domain(dict.fromkeys(variables, ()))
    return {variables[domain.get_index(name, "the graph")]: factory for name, factory in conditionals.items()}


def add_implied_declarations(
    classes: ConditionalClasses, states: States | None, continuous: Iterable[Name]
) -> tuple[States, list[Name]]:
    """Return `states` and `continuous` with the variables whose class determines their labels, or that has none."""
    all_states = dict(states or {})
    all_continuous: list[Name] = [continuous] if isinstance(continuous, str | int) else list(continuous)
    for name, factory in classes.items():
        if _takes_states(factory):
            continue
        labels = _call_factory(factory, name, (), []).states
        if labels:
            all_states.setdefault(name, labels)
        elif name not in all_continuous:
            all_continuous.append(name)
    return all_states, all_continuous


def create_conditional(factory: Callable[..., Any], variable: Name, labels: Labels, parents: list[Name]) -> Any:
    """Return the unfitted conditional of `variable`, or raise `InvalidArgument` if it does not match the column."""
    if _takes_states(factory) and not labels:
        raise InvalidArgument(
            f"conditionals[{variable!r}] takes states, but the variable is continuous. List its labels in states=."
        )
    conditional = _call_factory(factory, variable, labels, parents)
    if not isinstance(getattr(conditional, "states", None), Iterable):
        raise InvalidArgument(
            f"conditionals[{variable!r}] must give a conditional whose states are a tuple of labels, which is empty "
            "for a numeric variable."
        )
    if (conditional.variable, tuple(conditional.states), list(conditional.parents)) != (variable, labels, parents):
        raise InvalidArgument(
            f"conditionals[{variable!r}] must give a conditional of that variable with the states {labels} and the "
            f"parents {parents}, but gave {conditional!r}."
        )
    return conditional


def _takes_states(factory: Callable[..., Any]) -> bool:
    return "states" in inspect.signature(factory).parameters


def _call_factory(factory: Callable[..., Any], variable: Name, labels: Labels, parents: list[Name]) -> Any:
    keywords: dict[str, Any] = {"states": labels} if _takes_states(factory) else {}
    keywords["parents"] = tuple(parents)
    call_text = f"conditionals[{variable!r}] is called with the variable's name and {' and '.join(keywords)}"
    try:
        conditional = factory(variable, **keywords)
    except SepsetError:
        raise
    except TypeError as error:
        raise InvalidArgument(
            f"{call_text}, but raised TypeError: {error}. Give its parameters defaults, or use functools.partial."
        ) from error
    if not is_conditional(conditional) or not all(
        hasattr(conditional, name) for name in ("variable", "states", "parents")
    ):
        raise InvalidArgument(f"{call_text}, and must return a conditional, but returned {conditional!r}.")
    return conditional
