"""The `states=` argument, which declares the labels of variables."""

from collections.abc import Iterable, Mapping

from sepset.errors import ModelError
from sepset.utils.names import as_names, format_values
from sepset.utils.typing import Label, Labels, Name

States = Mapping[Name, Iterable[Label]]


def validate_states(states: States) -> dict[Name, Labels]:
    """Return a `states=` argument as a dict of nonempty label tuples, or raise `ModelError`."""
    if not isinstance(states, Mapping):
        raise ModelError(f"states= must map each variable to its labels, but got {states!r}.")
    names = as_names(list(states), "The variables in states=")
    labels_by_name = {name: as_names(states[name], "The states of", name) for name in names}
    stateless_names = [name for name, labels in labels_by_name.items() if not labels]
    if stateless_names:
        raise ModelError(f"{format_values(stateless_names)} has no states. Every variable needs at least one.")
    return labels_by_name
