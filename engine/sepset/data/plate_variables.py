"""The domain of a model with plates, which computes names such as 'State[7]' instead of storing them."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import numpy as np

from sepset.data.domain import Domain, PlateVariable, VariableType
from sepset.errors import EvidenceError
from sepset.utils.names import NameMatcher, format_values, suggestion
from sepset.utils.typing import Codes, Indices, Labels, Name

_MEMBER_NAME_PATTERN = re.compile(r"(.+)\[(\s*\d{1,18}\s*(?:,\s*\d{1,18}\s*)*)\]\s*", re.DOTALL)
"""A member's name. Its groups are the name of the plate variable and the comma-separated plate indices."""


class PlatedDomain(Domain):
    """A domain whose variables are the members of `declared_variables`, in order.

    In a list of variables, the name of a plate variable selects all its members.

    Attributes
    ----------
    variables_by_name : dict
        Every declared variable, including those outside all plates.
    plate_variables : dict
        The declared variables that are in a plate, by their names as strings.
    """

    def __init__(
        self, declared_variables: Sequence[PlateVariable], declared_types: Mapping[Name, VariableType] | None = None
    ) -> None:
        self._declared_types = declared_types
        self._declared_variables = list(declared_variables)
        self._start_indices = [variable.start for variable in declared_variables]
        self.variables_by_name = {variable.name: variable for variable in declared_variables}
        self.plate_variables = {str(variable.name): variable for variable in declared_variables if variable.shape}
        self.variables = _LazyMemberSequence(
            declared_variables, self._start_indices, PlateVariable.get_member_name, PlateVariable.iter_member_names
        )
        self.labels = _LazyMemberSequence(
            declared_variables, self._start_indices, _get_member_labels, _iter_member_labels
        )
        self.has_continuous = not all(variable.labels for variable in declared_variables)
        self.unobserved_codes: Codes = np.broadcast_to(np.int32(-1), len(self))
        self._declared_name_matcher = NameMatcher(list(self.variables_by_name))
        self._label_matchers_by_name: dict[Name, NameMatcher] = {}
        self.name_matcher = _MemberNameMatcher(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return PlatedDomain, (self._declared_variables, self._declared_types)

    @cached_property
    def sizes(self) -> Indices:  # type: ignore[override]
        """The number of states of each member."""
        state_counts = [len(variable.labels) for variable in self._declared_variables]
        member_counts = [variable.size for variable in self._declared_variables]
        return np.repeat(state_counts, member_counts)

    @cached_property
    def state_starts(self) -> Indices:  # type: ignore[override]
        """The offset of each member in a flat array over all states, followed by that array's length."""
        return np.append(0, self.sizes.cumsum())

    def get_containing_variable(self, variable_index: int) -> PlateVariable:
        """Return the declared variable that has the member at `variable_index`."""
        return self._declared_variables[bisect_right(self._start_indices, variable_index) - 1]

    def get_state_offset(self, plate_variable: PlateVariable) -> int:
        """Return the offset of the first member of `plate_variable`, without building `state_starts`."""
        return sum(
            variable.size * len(variable.labels)
            for variable in self._declared_variables
            if variable.start < plate_variable.start
        )

    def find_plate_variable(self, name: object) -> PlateVariable | None:
        """Return the variable in a plate that has this name, or None if there is none."""
        variable = self.find_declared_variable(name)
        return variable if variable and variable.shape else None

    def find_declared_variable(self, name: object) -> PlateVariable | None:
        """Return the variable of this name, inside or outside the plates, or None if there is none."""
        matches = self._declared_name_matcher.find_matches(name)
        return self._declared_variables[matches[0]] if len(matches) == 1 else None

    def get_indices(self, names: Name | Iterable[Name], container: str = "the model") -> Any:
        """Return the indices of the named variables as a tuple, or as a range for a single plate variable."""
        name_list = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
        plate_variables = [self.find_plate_variable(name) for name in name_list]
        if len(name_list) == 1 and plate_variables[0]:
            return range(plate_variables[0].start, plate_variables[0].stop)
        indices: list[int] = []
        for name, plate_variable in zip(name_list, plate_variables, strict=True):
            if plate_variable:
                indices += range(plate_variable.start, plate_variable.stop)
            else:
                indices.append(self.get_index(name, container))
        if len(set(indices)) < len(indices):
            raise EvidenceError(f"{format_values(name_list)} names a variable more than once. List each one once.")
        return tuple(sorted(indices) if isinstance(names, set | frozenset) else indices)

    def get_label_matcher(self, variable_index: int) -> NameMatcher:
        """Return the cached label lookup that the members of one plate variable share."""
        variable = self.get_containing_variable(variable_index)
        if variable.name not in self._label_matchers_by_name:
            self._label_matchers_by_name[variable.name] = NameMatcher(variable.labels)
        return self._label_matchers_by_name[variable.name]

    def select_variables(self, variable_indices: Iterable[int]) -> Domain:
        """Return the domain of the variables at `variable_indices`, in that order.

        A plate variable stays one if all its members are selected consecutively and in order.
        """
        indices = variable_indices if isinstance(variable_indices, range) else tuple(variable_indices)
        selected_variables = []
        offset = 0
        while offset < len(indices):
            variable = self.get_containing_variable(indices[offset])
            if not _has_all_members_at(indices, offset, variable):
                variable = PlateVariable(variable.get_member_name(indices[offset]), variable.labels, 0, (), ())
            selected_variables.append(variable._replace(start=offset))
            offset += variable.size
        return PlatedDomain(selected_variables)


def _has_all_members_at(indices: range | tuple[int, ...], offset: int, variable: PlateVariable) -> bool:
    """Return whether `indices[offset:]` starts with the indices of all members of `variable`, in order."""
    if indices[offset] != variable.start:
        return False
    candidate_indices = indices[offset : offset + variable.size]
    if len(candidate_indices) != variable.size:
        return False
    member_indices = range(variable.start, variable.stop)
    if isinstance(candidate_indices, range):
        return candidate_indices == member_indices
    return candidate_indices == tuple(member_indices)


def _get_member_labels(variable: PlateVariable, variable_index: int) -> Labels:
    return variable.labels


def _iter_member_labels(variable: PlateVariable) -> Iterator[Labels]:
    return repeat(variable.labels, variable.size)


class _LazyMemberSequence(Sequence[Any]):
    """A sequence with an item for each member of `declared_variables`, computed on access.

    `get_item(variable, variable_index)` computes one item, and `iter_items(variable)` those of all its members.
    """

    def __init__(
        self,
        declared_variables: Sequence[PlateVariable],
        start_indices: Sequence[int],
        get_item: Callable[[PlateVariable, int], Any],
        iter_items: Callable[[PlateVariable], Iterator[Any]],
    ) -> None:
        self._declared_variables = declared_variables
        self._start_indices = start_indices
        self._get_item = get_item
        self._iter_items = iter_items
        self._variable_indices = range(declared_variables[-1].stop)

    def __len__(self) -> int:
        return len(self._variable_indices)

    def __getitem__(self, key: Any) -> Any:
        selection = self._variable_indices[key]  # the range resolves negative indices and slices
        if isinstance(selection, range):
            return tuple(map(self.__getitem__, selection))
        variable = self._declared_variables[bisect_right(self._start_indices, selection) - 1]
        return self._get_item(variable, selection)

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(map(self._iter_items, self._declared_variables))


class _MemberNameMatcher(NameMatcher, Mapping[Any, int]):
    """A matcher that parses the variable index from a member's name. It also serves as its `exact_indices`."""

    def __init__(self, domain: PlatedDomain) -> None:
        self._domain = domain
        self.names = domain.variables
        self.exact_indices = self

    def find_matches(self, value: object) -> list[int]:
        declared_variable = self._domain.find_declared_variable(value)
        if declared_variable and not declared_variable.shape:
            return [declared_variable.start]
        name_match = _MEMBER_NAME_PATTERN.fullmatch(value) if isinstance(value, str) else None
        if not name_match:
            return []
        plate_variable = self._domain.find_plate_variable(name_match[1])
        if not plate_variable:
            return []
        plate_indices = [int(subscript) for subscript in name_match[2].split(",")]
        if len(plate_indices) != len(plate_variable.shape):
            return []
        offset = 0
        for plate_index, length in zip(plate_indices, plate_variable.shape, strict=True):
            if plate_index >= length:
                return []
            offset = offset * length + plate_index
        return [plate_variable.start + offset]

    def describe_mismatch(self, value: object, noun: str, container: str) -> str:
        base_name = str(value).partition("[")[0]
        plate_variable = self._domain.find_plate_variable(base_name)
        if plate_variable:
            first_member = plate_variable.get_member_name(plate_variable.start)
            last_member = plate_variable.get_member_name(plate_variable.stop - 1)
            return (
                f"{value!r} is not a single {noun} of {container}. "
                f"The members of {plate_variable.name!r} range from {first_member!r} to {last_member!r}."
            )
        declared_names = list(self._domain.variables_by_name)
        return (
            f"{value!r} is not a {noun} of {container}. "
            f"It has {format_values(declared_names)}.{suggestion(base_name, declared_names)}"
        )

    def __getitem__(self, name: Any) -> int:
        for variable_index in self.find_matches(name):
            if self.names[variable_index] == name:
                return variable_index
        raise KeyError(name)

    def __iter__(self) -> Iterator[Name]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)
