"""Plates: variables that repeat with tied parameters for each value of an index, and their unrolling to arrays."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sepset.data.domain import PlateVariable
from sepset.data.plate_variables import PlatedDomain
from sepset.errors import ModelError, UnknownName
from sepset.models.conditional import Conditional, NetworkArrays, find_declared_types, serialize_declaration
from sepset.utils.names import format_values, suggestion
from sepset.utils.typing import Indices, Labels, Name

MAX_VARIABLE_COUNT = 200_000_000
"""The limit on the members of all plates, whose unrolled arrays then take several gigabytes."""
_SUBSCRIPTED_NAME_PATTERN = re.compile(r"(?P<name>.+)\[(?P<subscripts>[^\[\]]*)\]", re.DOTALL)
"""A name with comma-separated subscripts, such as "X[t-1,3]"."""
_SUBSCRIPT_PATTERN = re.compile(r"\s*(?:(?P<integer>\d{1,18})|(?P<axis>[^\W\d]\w*)\s*(?:-\s*(?P<lag>\d{1,18}))?)\s*")
"""One subscript: an integer, or the index name of a plate with an optional lag."""


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Plate:
    """Conditionals that a `BayesianNetwork` repeats, with the same parameters, for each value of an index.

    A parent in the same plate refers to its member at the same index. "X[t-1]" refers to the previous member along the
    index "t", and "X[3]" to one fixed member. Plates with the same index name are the same plate.

    Parameters
    ----------
    index : str
        The name of the index, which must be a Python identifier.
    size : int
        The number of repetitions. The index runs from 0 to `size` - 1.
    conditionals : iterable
        The conditionals and nested plates to repeat.
    first : iterable, default ()
        The conditionals for the initial indices, at which a lagged parent does not exist.

    Attributes
    ----------
    index : str
        The name of the index.
    size : int
        The number of repetitions.
    conditionals, first : tuple
        The repeated and the initial conditionals.

    Raises
    ------
    ModelError
        If `index` is not an identifier, if `size` is not a positive integer, or if the plate is empty.

    Examples
    --------
    >>> import sepset as ss
    >>> initial = ss.CPT("X", [0, 1], [0.5, 0.5])
    >>> transition = ss.CPT("X", [0, 1], [[0.9, 0.1], [0.2, 0.8]], parents=["X[t-1]"])
    >>> ss.BayesianNetwork([ss.Plate("t", 3, [transition], first=[initial])]).variables
    ('X[0]', 'X[1]', 'X[2]')
    """

    index: str
    size: int
    conditionals: tuple[Any, ...]
    first: tuple[Any, ...]

    def __init__(self, index: str, size: int, conditionals: Iterable[Any], first: Iterable[Any] = ()) -> None:
        if not isinstance(index, str) or not index.isidentifier():
            raise ModelError(f"A plate's index must be a name such as 't', but got {index!r}.")
        if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
            raise ModelError(f"The size of the plate {index!r} must be an integer of at least 1, but got {size!r}.")
        if not isinstance(conditionals, Iterable) or not isinstance(first, Iterable):
            raise ModelError(f"The plate {index!r} takes lists of conditionals.")
        vars(self).update(index=index, size=int(size), conditionals=tuple(conditionals), first=tuple(first))
        if not self.conditionals and not self.first:
            raise ModelError(f"The plate {index!r} is empty. Give it at least one conditional.")

    def to_data(self) -> dict[str, Any]:
        """Serialize the plate to built-in types.

        Returns
        -------
        dict
            Nested lists, dicts, strings and numbers, from which `ss.from_data` rebuilds it exactly.
        """
        return {
            "type": "Plate",
            "index": self.index,
            "size": self.size,
            "conditionals": list(map(serialize_declaration, self.conditionals)),
            "first": list(map(serialize_declaration, self.first)),
        }

    def __repr__(self) -> str:
        names = dict.fromkeys(record.conditional.variable for record in _iter_conditionals([self], (), frozenset()))
        return f"<Plate {self.index!r} of {self.size:,}: {format_values(list(names))}>"


def map_conditionals(
    declarations: Iterable[Any], transform: Callable[[Any, bool], Any], is_initial: bool = False
) -> list[Any]:
    """Apply a function to each conditional in a list of conditionals and plates.

    Parameters
    ----------
    declarations : iterable
        Conditionals and plates, such as `BayesianNetwork.declarations`.
    transform : callable
        A function of a conditional, and of whether it is in some plate's `first`. It returns the replacement, or None
        to remove the conditional.
    is_initial : bool, default False
        Whether `declarations` themselves are in some plate's `first`.

    Returns
    -------
    list
        The new conditionals and plates. Plates that become empty are removed.
    """
    new_declarations = []
    for declaration in declarations:
        if isinstance(declaration, Plate):
            conditionals = map_conditionals(declaration.conditionals, transform, is_initial)
            initial_conditionals = map_conditionals(declaration.first, transform, True)
            if conditionals or initial_conditionals:
                new_declarations.append(Plate(declaration.index, declaration.size, conditionals, initial_conditionals))
        else:
            replacement = transform(declaration, is_initial)
            if replacement is not None:
                new_declarations.append(replacement)
    return new_declarations


def has_lag(parent: Name) -> bool:
    """Return whether a parent is written with a lag, as in "X[t-1]"."""
    name_match = _SUBSCRIPTED_NAME_PATTERN.fullmatch(str(parent))
    return name_match is not None and "-" in name_match["subscripts"]


class ParentReference(NamedTuple):
    """A parent whose variable index is `start` plus the dot product of the child's indices and `strides`."""

    plate_variable: PlateVariable
    start: int
    strides: tuple[int, ...]
    """One for each plate of the child."""
    lags: tuple[int, ...]
    """The lag along each plate of the child."""
    has_fixed_index: bool
    """Whether some subscript is an integer."""


class ConditionalTemplate(NamedTuple):
    """A conditional for the members of `plate_variable` from `min_indices` on, unless a later template overrides it."""

    conditional: Conditional
    plate_variable: PlateVariable
    parents: tuple[ParentReference, ...]
    min_indices: tuple[int, ...]

    @property
    def parent_states(self) -> list[Labels]:
        """The labels of each parent."""
        return [parent.plate_variable.labels for parent in self.parents]


class _NestedConditional(NamedTuple):
    """A conditional, with its position in the nesting of plates."""

    conditional: Conditional
    plates: tuple[Plate, ...]
    """The enclosing plates, outermost first."""
    initial_axes: frozenset[str]
    """The index names of the plates in whose `first` it is."""


class PlateLayout:
    """A network with plates before it is unrolled. Its size does not depend on the sizes of the plates.

    Attributes
    ----------
    domain : PlatedDomain
        The variables.
    templates : list of ConditionalTemplate
        The distinct conditionals, in an order in which each overrides the earlier ones for the members that it covers.
    is_regular : bool
        Whether no conditional and no parent refers to a member by an integer subscript.
    """

    def __init__(self, declarations: Sequence[Any]) -> None:
        records = list(_iter_conditionals(declarations, (), frozenset()))
        plated_names = {str(record.conditional.variable) for record in records if record.plates}
        member_overrides = [
            record.conditional
            for record in records
            if not record.plates and _get_base_name(record.conditional.variable) in plated_names
        ]
        override_ids = set(map(id, member_overrides))
        records = [record for record in records if id(record.conditional) not in override_ids]
        named_conditionals: list[tuple[Any, Conditional]] = [
            (record.conditional.variable, record.conditional) for record in records
        ]
        named_conditionals += [(_get_base_name(override.variable), override) for override in member_overrides]
        self.domain = PlatedDomain(_collect_plate_variables(records), find_declared_types(named_conditionals))

        template_groups: dict[Name, list[tuple[ConditionalTemplate, frozenset[str]]]] = {}
        for conditional, _, initial_axes in records:
            template = self._build_template(conditional, self.domain.variables_by_name[conditional.variable])
            template_groups.setdefault(conditional.variable, []).append((template, initial_axes))
        self.templates: list[ConditionalTemplate] = []
        for template_group in template_groups.values():
            self.templates += _order_templates(template_group)

        override_templates = [
            self._build_template(conditional, self._resolve_overridden_member(conditional))
            for conditional in member_overrides
        ]
        if len({template.plate_variable.start for template in override_templates}) < len(override_templates):
            raise ModelError("A member of a plate has two distributions of its own. Give it one.")
        self.templates += override_templates
        has_fixed_parent = any(parent.has_fixed_index for template in self.templates for parent in template.parents)
        self.is_regular = not member_overrides and not has_fixed_parent

    def build_network_arrays(self) -> NetworkArrays:
        """Unroll the plates to the scope and the template of each member."""
        template_indices = self._assign_templates()
        arities = np.array([len(template.parents) + 1 for template in self.templates])
        scope_starts = np.append(0, arities[template_indices].cumsum())
        # Every entry of a scope starts as the child, and the loop overwrites all but the last with the parents.
        scope_variables = np.arange(template_indices.size).repeat(arities[template_indices])
        for template_index in np.flatnonzero(arities > 1).tolist():
            _, variable, parents, _ = self.templates[template_index]
            member_offsets = np.flatnonzero(template_indices[variable.start : variable.stop] == template_index)
            plate_indices = np.unravel_index(member_offsets, variable.shape) if variable.shape else ()
            member_scope_starts = scope_starts[variable.start + member_offsets]
            for parent_offset, parent in enumerate(parents):
                index_terms = map(np.multiply, plate_indices, parent.strides, strict=True)
                scope_variables[member_scope_starts + parent_offset] = parent.start + sum(index_terms)
        if not self.is_regular:
            self._require_distinct_scope_variables(scope_starts, scope_variables)
        conditionals = [template.conditional for template in self.templates]
        parent_states = [template.parent_states for template in self.templates]
        return NetworkArrays(conditionals, parent_states, template_indices, scope_starts, scope_variables)

    def _assign_templates(self) -> Indices:
        """Return, for each member, the index of the last template that covers it."""
        template_indices = np.empty(len(self.domain), np.int64)
        for template_index, (_, variable, _, min_indices) in enumerate(self.templates):
            if variable.shape:
                member_view = template_indices[variable.start : variable.stop].reshape(variable.shape)
                member_view[tuple(slice(min_index, None) for min_index in min_indices)] = template_index
            else:
                template_indices[variable.start] = template_index
        return template_indices

    def _require_distinct_scope_variables(self, scope_starts: Indices, scope_variables: Indices) -> None:
        """Raise `ModelError` if a parent with an integer subscript coincides with another variable of a scope."""
        variable_count = len(self.domain)
        keys = np.sort(np.arange(variable_count).repeat(np.diff(scope_starts)) * variable_count + scope_variables)
        duplicate_keys = keys[1:][np.diff(keys) == 0]
        if duplicate_keys.size:
            child_index, duplicate_index = divmod(duplicate_keys.item(0), variable_count)
            names = self.domain.variables
            raise ModelError(f"Among {names[child_index]!r} and its parents, {names[duplicate_index]!r} occurs twice.")

    def _resolve_overridden_member(self, conditional: Conditional) -> PlateVariable:
        """Return the single member of a plate, such as "X[3]", that a conditional outside the plates is for."""
        try:
            variable_index = self.domain.get_index(conditional.variable)
        except UnknownName as error:
            raise ModelError(str(error)) from None
        labels = self.domain.labels[variable_index]
        if labels != conditional.states:
            raise ModelError(f"{conditional.variable!r} must have the states of its plate: {format_values(labels)}.")
        return PlateVariable(conditional.variable, conditional.states, variable_index, (), ())

    def _build_template(self, conditional: Conditional, child: PlateVariable) -> ConditionalTemplate:
        parents = tuple(self._resolve_parent(parent, child) for parent in conditional.parents)
        if len({(parent.start, parent.strides, parent.lags) for parent in parents}) < len(parents):
            raise ModelError(
                f"The parents of {child.name!r} must be distinct, but are {format_values(conditional.parents)}."
            )
        max_lags = tuple(max((parent.lags[axis] for parent in parents), default=0) for axis in range(len(child.shape)))
        return ConditionalTemplate(conditional, child, parents, max_lags)

    def _resolve_parent(self, reference_text: Name, child: PlateVariable) -> ParentReference:
        """Parse a parent of `child`, such as "X", "X[t-1]" or "X[3]"."""
        declared_variables = self.domain.variables_by_name
        error_prefix = f"{reference_text!r} is a parent of {child.name!r}, but"
        parent = declared_variables.get(reference_text)
        subscripts: list[str] = []
        if parent is None:
            name_match = _SUBSCRIPTED_NAME_PATTERN.fullmatch(str(reference_text))
            if name_match:
                parent = self.domain.plate_variables.get(name_match["name"])
                subscripts = name_match["subscripts"].split(",")
        if parent is None:
            hint = suggestion(_get_base_name(reference_text) or reference_text, declared_variables)
            raise ModelError(f"{error_prefix} has no distribution of its own.{hint}")

        fixed_indices, lags = _parse_subscripts(subscripts, parent, error_prefix)
        start = parent.start
        free_strides = {}
        for axis_index, axis in enumerate(parent.axes):
            stride = math.prod(parent.shape[axis_index + 1 :])
            if axis in fixed_indices:
                start += stride * fixed_indices[axis]
            elif axis in child.axes:
                start -= stride * lags.get(axis, 0)
                free_strides[axis] = stride
            else:
                raise ModelError(
                    f"{error_prefix} there is one for each {axis!r}, and {child.name!r} is outside that plate. "
                    f"Put it inside, or name one member, such as {self.domain.variables[parent.start]!r}."
                )
        strides = tuple(free_strides.get(axis, 0) for axis in child.axes)
        child_lags = tuple(lags.get(axis, 0) for axis in child.axes)
        return ParentReference(parent, start, strides, child_lags, bool(fixed_indices))


def _parse_subscripts(
    subscripts: Sequence[str], parent: PlateVariable, error_prefix: str
) -> tuple[dict[str, int], dict[str, int]]:
    """Return the fixed indices and the lags in the `subscripts` of `parent`, each by the index name of its plate.

    An integer subscript is identified by its position, so it requires a subscript for every plate of `parent`.
    """
    fixed_indices = {}
    lags = {}
    has_all_axes = len(subscripts) == len(parent.axes)
    for axis_index, subscript in enumerate(map(_SUBSCRIPT_PATTERN.fullmatch, subscripts)):
        if subscript and subscript["integer"] and has_all_axes and int(subscript["integer"]) < parent.shape[axis_index]:
            fixed_indices[parent.axes[axis_index]] = int(subscript["integer"])
        elif subscript and subscript["axis"] in parent.axes:
            lags[subscript["axis"]] = int(subscript["lag"] or 0)
        else:
            bounds = ", ".join(f"{axis} < {size:,}" for axis, size in zip(parent.axes, parent.shape, strict=True))
            raise ModelError(
                f"{error_prefix} its indices are {bounds}. "
                "Write each as its name, optionally minus a lag, or as an integer."
            )
    return fixed_indices, lags


def _iter_conditionals(
    declarations: Iterable[Any], plates: tuple[Plate, ...], initial_axes: frozenset[str]
) -> Iterator[_NestedConditional]:
    """Yield each conditional in `declarations`, which are inside `plates`, in depth-first order."""
    for declaration in declarations:
        if not isinstance(declaration, Plate):
            yield _NestedConditional(declaration, plates, initial_axes)
            continue
        if any(declaration.index == plate.index for plate in plates):
            raise ModelError(
                f"A plate with the index {declaration.index!r} is nested in another with that index. Rename one."
            )
        inner_plates = (*plates, declaration)
        yield from _iter_conditionals(declaration.conditionals, inner_plates, initial_axes)
        yield from _iter_conditionals(declaration.first, inner_plates, initial_axes | {declaration.index})


def _get_base_name(name: Name) -> str | None:
    """Return "X" for a name such as "X[3]", or None for a name without subscripts."""
    name_match = _SUBSCRIPTED_NAME_PATTERN.fullmatch(str(name))
    return name_match["name"] if name_match else None


def _collect_plate_variables(records: Sequence[_NestedConditional]) -> list[PlateVariable]:
    """Return the declared variables in the order of their first conditionals, with consecutive variable indices."""
    variables: dict[Name, PlateVariable] = {}
    plate_sizes: dict[str, int] = {}
    variable_count = 0
    for conditional, plates, _ in records:
        for plate in plates:
            if plate_sizes.setdefault(plate.index, plate.size) != plate.size:
                raise ModelError(
                    f"The plate {plate.index!r} has two sizes: {plate_sizes[plate.index]} and {plate.size}."
                )
        name = conditional.variable
        axes = tuple(plate.index for plate in plates)
        if name not in variables:
            shape = tuple(plate.size for plate in plates)
            variables[name] = PlateVariable(name, conditional.states, variable_count, axes, shape)
            variable_count = variables[name].stop
        if (variables[name].labels, variables[name].axes) != (conditional.states, axes):
            raise ModelError(f"{name!r} has two distributions, which differ in their states or their plates.")
        if variable_count > MAX_VARIABLE_COUNT:
            raise ModelError(f"The plates have over {MAX_VARIABLE_COUNT:,} variables, which is the limit.")
    return list(variables.values())


def _order_templates(template_group: Sequence[tuple[ConditionalTemplate, frozenset[str]]]) -> list[ConditionalTemplate]:
    """Sort the templates of one variable, each given with its initial axes, so that each overrides the earlier ones."""
    variable = template_group[0][0].plate_variable
    all_initial_axes = frozenset().union(*(initial_axes for _, initial_axes in template_group))
    templates = []
    for template, initial_axes in template_group:
        # Along a plate in whose `first` the variable has another template, this one starts at index 1 or later.
        later_axes = all_initial_axes - initial_axes
        min_indices = tuple(
            max(min_index, 1) if axis in later_axes else min_index
            for axis, min_index in zip(variable.axes, template.min_indices, strict=True)
        )
        templates.append(template._replace(min_indices=min_indices))
    templates.sort(key=lambda template: sum(template.min_indices))
    if len({template.min_indices for template in templates}) < len(templates):
        raise ModelError(f"{variable.name!r} has two distributions for the same indices. Give each variable one.")
    if all(initial_axes for _, initial_axes in template_group):
        raise ModelError(f"{variable.name!r} is only in first=. Give its distribution for the other indices too.")
    if any(templates[0].min_indices):
        raise ModelError(
            f"{variable.name!r} has a lagged parent, which does not exist at index 0. "
            "Give the plate its distribution at that index, in first=[...]."
        )
    return templates
