"""The mapping from variable names and state labels to the integer indices and codes that arrays use."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from sepset.errors import EvidenceError, UnknownName
from sepset.utils.names import IntegerNameMatcher, NameMatcher, require_names
from sepset.utils.numerics import MAX_GAUSSIAN_MAGNITUDE
from sepset.utils.typing import Flags, Indices, Labels, Name


class VariableType(IntEnum):
    """The set of values of a variable. Arrays hold label indices for a discrete one, and floats for the others."""

    DISCRETE = 0
    """One of finitely many labels."""
    CONTINUOUS = 1
    """A real number."""
    COUNT = 2
    """A non-negative integer without an upper bound."""


class PlateVariable(NamedTuple):
    """An array of variables that share one name, such as 'State[0]', 'State[1]', ....

    Its members have consecutive variable indices, with the last plate index changing fastest.
    """

    name: Name
    labels: Labels
    start: int
    """The variable index of the first member."""
    axes: tuple[str, ...]
    """The index name of each enclosing plate, outermost first."""
    shape: tuple[int, ...]
    """The size of each enclosing plate. It is empty for a variable outside all plates."""

    @property
    def size(self) -> int:
        """The number of members."""
        return math.prod(self.shape)

    @property
    def stop(self) -> int:
        """The variable index after that of the last member."""
        return self.start + self.size

    def get_member_name(self, variable_index: int) -> Name:
        """Return the name of the member at `variable_index`, such as 'X[2,7]'."""
        if not self.shape:
            return self.name
        subscripts = []
        offset = variable_index - self.start
        for length in reversed(self.shape):
            offset, plate_index = divmod(offset, length)
            subscripts.append(str(plate_index))
        return f"{self.name}[{','.join(reversed(subscripts))}]"

    def iter_member_names(self) -> Iterator[Name]:
        """Return an iterator over the names of all members, in the order of their variable indices."""
        if not self.shape:
            return iter([self.name])
        row_length = self.shape[-1]
        row_starts = range(self.start, self.stop, row_length)
        prefixes = (str(self.get_member_name(row_start)).removesuffix("0]") for row_start in row_starts)
        return (f"{prefix}{index}]" for prefix in prefixes for index in range(row_length))


class Domain:
    """An ordered set of variables, each with an ordered tuple of state labels.

    Parameters
    ----------
    states : mapping
        The labels of each variable, by name. Only a discrete variable has labels.
    declared_types : mapping, optional
        The `VariableType` of some variables, by name. The others are discrete if they have labels, and otherwise
        continuous.

    Attributes
    ----------
    variables : sequence of str or int
        The name of each variable.
    labels : sequence of tuple
        The labels of each variable. The code of a state is its index in that tuple.
    sizes : array of shape (variable_count,)
        The number of states of each variable, or 0 if it is numeric.
    state_starts : array of shape (variable_count + 1,)
        A flat array with an entry for each state of each variable holds variable `i` at
        `state_starts[i]:state_starts[i + 1]`.
    unobserved_codes : array of shape (variable_count,)
        The code -1 for each variable. Evidence starts as a copy of it.
    name_matcher : NameMatcher
        The lookup from a name, in any accepted spelling, to its variable index.
    has_continuous : bool
        Whether any variable is numeric: continuous or a count.
    """

    has_continuous = False
    _declared_types: Mapping[Name, VariableType] | None = None

    def __init__(
        self, states: Mapping[Name, Labels], declared_types: Mapping[Name, VariableType] | None = None
    ) -> None:
        self._declared_types = declared_types
        self.variables: Sequence[Name] = tuple(states)
        require_names(self.variables, "The names of variables")
        self.labels: Sequence[Labels] = tuple(states.values())
        self.has_continuous = not all(self.labels)
        self.sizes = np.array([len(labels) for labels in self.labels], np.int64)
        self.state_starts = np.array([0, *accumulate(map(len, self.labels))], np.int64)
        self.unobserved_codes = np.array([-1], np.int32).repeat(len(states))
        self.name_matcher = NameMatcher(self.variables)
        self._label_matchers: dict[int, NameMatcher] = {}

    def __len__(self) -> int:
        return len(self.variables)

    def __reduce__(self) -> tuple[Any, ...]:
        return Domain, (dict(zip(self.variables, self.labels, strict=True)), self._declared_types)

    @cached_property
    def types(self) -> np.ndarray:
        """The `VariableType` of each variable, as an integer array of shape (variable_count,)."""
        types = np.where(self.sizes > 0, np.int8(VariableType.DISCRETE), np.int8(VariableType.CONTINUOUS))
        for name, variable_type in (self._declared_types or {}).items():
            types[list(self.get_indices([name]))] = variable_type
        return types

    @cached_property
    def is_numeric(self) -> Flags:
        """Whether each variable is continuous or a count, with shape (variable_count,). Treat it as read-only."""
        return self.types != int(VariableType.DISCRETE)  # type: ignore[no-any-return]

    def get_type(self, variable_index: int) -> VariableType:
        """Return the type of the variable at `variable_index`."""
        if self._declared_types:
            return VariableType(self.types.item(variable_index))
        return VariableType.DISCRETE if self.labels[variable_index] else VariableType.CONTINUOUS

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array with an entry for each variable."""
        return (len(self),)

    def get_index(self, name: object, container: str = "the model") -> int:
        """Return the index of the variable `name`, or raise an `UnknownName` that calls the domain `container`."""
        matches = self.name_matcher.find_matches(name)
        if len(matches) != 1:
            raise UnknownName(self.name_matcher.describe_mismatch(name, "variable", container))
        return matches[0]

    def get_indices(self, names: Name | Iterable[Name], container: str = "the model") -> tuple[int, ...]:
        """Return the indices of one variable or of several distinct ones. Those of a set are sorted."""
        if isinstance(names, str):
            return (self.get_index(names, container),)
        name_list = list(names) if isinstance(names, Iterable) else [names]
        indices = tuple([self.get_index(name, container) for name in name_list])
        if len(set(indices)) < len(indices):
            raise EvidenceError(f"{name_list!r} names a variable more than once. List each one once.")
        if isinstance(names, set | frozenset):
            return tuple(sorted(indices))
        return indices

    def find_plate_variable(self, name: object) -> PlateVariable | None:
        """Return the variable in a plate that has this name, or None if there is none."""
        return None

    def get_state_offset(self, plate_variable: PlateVariable) -> int:
        """Return the offset of the first member of `plate_variable` in a flat array over all states."""
        return int(self.state_starts[plate_variable.start])

    def parse_continuous_value(self, variable_index: int, value: Any) -> float:
        """Return `value` as a float for a continuous variable, or raise `EvidenceError` if it is out of range."""
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if np.ndim(value) == 0:
                float_value = float(value)
                if abs(float_value) <= MAX_GAUSSIAN_MAGNITUDE:
                    return float_value
        raise EvidenceError(
            f"{self.variables[variable_index]!r} is continuous, and takes a number within "
            f"{MAX_GAUSSIAN_MAGNITUDE:g} of 0, but got {value!r}."
        )

    def get_label_matcher(self, variable_index: int) -> NameMatcher:
        """Return the cached lookup from a variable's labels, in any accepted spelling, to their codes."""
        if variable_index not in self._label_matchers:
            self._label_matchers[variable_index] = NameMatcher(self.labels[variable_index])
        return self._label_matchers[variable_index]

    def encode_label(self, variable_index: int, label: object) -> int:
        """Return the code of a variable's `label`, or raise `UnknownName` unless it matches exactly one state."""
        matcher = self.get_label_matcher(variable_index)
        matches = matcher.find_matches(label)
        if len(matches) != 1:
            raise UnknownName(matcher.describe_mismatch(label, "state", repr(self.variables[variable_index])))
        return matches[0]

    def select_variables(self, variable_indices: Iterable[int]) -> Domain:
        """Return the domain of the variables at `variable_indices`, in that order."""
        if not self._declared_types:
            return Domain({self.variables[index]: self.labels[index] for index in variable_indices})
        indices = {self.variables[index]: index for index in variable_indices}
        states = {name: self.labels[index] for name, index in indices.items()}
        return Domain(states, {name: self.get_type(index) for name, index in indices.items()})


class IntegerDomain(Domain):
    """The variables 0..N-1 of an array of shape `shape`, each with the labels 0..label_count-1.

    It stores no Python object for each variable, so it suits images.
    """

    def __init__(self, shape: tuple[int, ...], label_count: int) -> None:
        variable_count = math.prod(shape)
        self._shape = shape
        self.label_count = label_count
        self.variables = range(variable_count)
        self.unobserved_codes = np.broadcast_to(np.int32(-1), variable_count)
        self.name_matcher = IntegerNameMatcher(variable_count)
        self._shared_label_matcher = NameMatcher(tuple(range(label_count)))

    @cached_property
    def labels(self) -> Sequence[Labels]:  # type: ignore[override]
        """The labels of each variable, which all share one tuple."""
        return (tuple(range(self.label_count)),) * len(self)

    @cached_property
    def sizes(self) -> Indices:  # type: ignore[override]
        """The number of states of each variable."""
        return np.full(len(self), self.label_count, np.int64)

    @cached_property
    def state_starts(self) -> Indices:  # type: ignore[override]
        """The offset of each variable in a flat array over all states, followed by that array's length."""
        return np.arange(len(self) + 1) * self.label_count

    def __reduce__(self) -> tuple[Any, ...]:
        return IntegerDomain, (self._shape, self.label_count)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array of variables."""
        return self._shape

    def get_label_matcher(self, variable_index: int) -> NameMatcher:
        """Return the label lookup that all variables share."""
        return self._shared_label_matcher
