"""Chain graphs, which have directed edges between components and undirected edges within them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import chain, combinations, islice, product
from operator import mul
from typing import TYPE_CHECKING, Any

import numpy as np

from sepset.data.states import States, validate_states
from sepset.errors import ModelError, TooCostly
from sepset.models.array_form import ArrayForm
from sepset.models.base import Model
from sepset.models.conditional import describe_conditional
from sepset.models.cpt import CPT
from sepset.models.factor import (
    Factor,
    build_factor_from_log_values,
    build_factor_from_weights,
    merge_states,
    relabel_factor,
)
from sepset.models.markov import MarkovNetwork
from sepset.models.parameter_count import count_scope_parameters
from sepset.models.table_validation import MAX_TABULATED_ENTRIES
from sepset.models.tabulation import is_built_in
from sepset.utils.names import as_names, format_values, suggestion
from sepset.utils.typing import Floats, Labels, Name

if TYPE_CHECKING:
    import networkx as nx

    from sepset.graphs.mixed_graph import MixedGraph

MAX_PARENT_ASSIGNMENTS = 1 << 22
"""The limit for one connected component, whose partition function is computed for each assignment of its parents."""
_MAX_DENSE_PRODUCT_ENTRIES = 1 << 14
"""Up to this size, multiplying all factors of a component takes less time than planning inference."""


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Component:
    """A conditional random field, as one component of a `ChainGraph`.

    Its distribution is the product of `factors`, normalized over `variables` for each assignment of the other variables
    in those factors, which are its parents. Two of `variables` that share a factor have an undirected edge.

    Parameters
    ----------
    variables : iterable of str or int
        The variables whose distribution the component defines.
    factors : iterable of Factor
        The factors, each over at least one of `variables`.

    Attributes
    ----------
    variables : tuple
        The variables whose distribution the component defines.
    factors : tuple of Factor
        The factors.
    parents : tuple
        The other variables of the factors, in the order of first occurrence.

    Raises
    ------
    ModelError
        If `variables` is empty, or if a factor contains none of them.

    Examples
    --------
    >>> import sepset as ss
    >>> table = [[3, 1], [1, 3]]
    >>> ss.Component(["B", "C"], [ss.Factor(["A", "B"], table), ss.Factor(["B", "C"], table)])
    <Component of 'B', 'C' given 'A'>
    """

    variables: tuple[Name, ...]
    factors: tuple[Factor, ...]
    parents: tuple[Name, ...]

    def __init__(self, variables: Iterable[Name], factors: Iterable[Factor]) -> None:
        names = as_names(variables, "The variables of a component")
        factor_tuple = tuple(factors) if isinstance(factors, Iterable) else None
        if not names or factor_tuple is None or not all(isinstance(factor, Factor) for factor in factor_tuple):
            raise ModelError("A Component takes a list of its variables, and a list of Factor objects.")
        name_set = set(names)
        for factor in factor_tuple:
            if name_set.isdisjoint(factor.variables):
                raise ModelError(
                    f"The factor over {format_values(factor.variables)} has no variable of its component, "
                    f"{format_values(names)}, so normalization would cancel it. "
                    "Move it to the component of its variables."
                )
        parents = dict.fromkeys(name for factor in factor_tuple for name in factor.variables if name not in name_set)
        vars(self).update(variables=names, factors=factor_tuple, parents=tuple(parents))

    def to_data(self) -> dict[str, Any]:
        """Serialize the component to built-in types.

        Returns
        -------
        dict
            Nested lists, dicts, strings and numbers, from which `ss.from_data` rebuilds it exactly.
        """
        factors = [factor.to_data() for factor in self.factors]
        return {"type": "Component", "variables": list(self.variables), "factors": factors}

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Component:
        """Rebuild a component from its serialized form.

        Parameters
        ----------
        data : mapping
            A result of `to_data`.

        Returns
        -------
        Component
            The component.
        """
        return cls(data["variables"], map(Factor.from_data, data["factors"]))

    def __repr__(self) -> str:
        parents_text = f" given {format_values(self.parents)}" if self.parents else ""
        return f"<Component of {format_values(self.variables)}{parents_text}>"


class ChainGraph(Model):
    """The product of the conditional distributions of several components, each given its parents.

    The components are normalized by exact inference when the model is built.

    Parameters
    ----------
    parts : iterable
        The components. Each is a `Component`, or a built-in discrete conditional such as a `CPT`.
    states : mapping, optional
        The labels of some or all variables, which come first in the order, as in a `MarkovNetwork`.

    Attributes
    ----------
    parts : tuple
        The components, with each conditional converted to a `CPT`.
    factor_ranges : tuple of range
        For each of `parts`, the indices of its factors in `factors`.

    Raises
    ------
    ModelError
        If a variable is in no part or in several, if the graph has a directed or partially directed cycle, or if a
        component has weight zero for some assignment of its parents or is too costly to normalize.

    Examples
    --------
    >>> import sepset as ss
    >>> table = [[3, 1], [1, 3]]
    >>> component = ss.Component(["B", "C"], [ss.Factor(["A", "B"], table), ss.Factor(["B", "C"], table)])
    >>> model = ss.ChainGraph([ss.CPT("A", [0, 1], [0.9, 0.1]), component])
    >>> round(ss.infer(model).marginals()["A"][1], 3)
    0.1
    """

    normalized = True

    parts: tuple[Any, ...]
    factor_ranges: tuple[range, ...]
    _factors: tuple[Factor, ...]
    _child_indices: list[int]
    """For each factor, the variable over which it sums to 1, or -1."""

    def __init__(self, parts: Iterable[Any], states: States | None = None) -> None:
        components = list(parts) if isinstance(parts, Iterable) else [parts]
        if not all(map(_is_valid_component, components)):
            raise ModelError("A ChainGraph takes a list of Component objects and discrete conditionals, such as CPTs.")
        for component in components:
            if not isinstance(component, Component) and not is_built_in(component):
                raise ModelError(
                    f"A ChainGraph holds only tables, so it would lose {describe_conditional(component)}. Use a "
                    "BayesianNetwork, or pass a CPT of the rows that its tabulate method returns."
                )
        super().__init__(_infer_states(components, states))
        vars(self)["parts"] = components  # `mixed_graph` reads them
        self.mixed_graph.require_acyclic(self.variables)
        subcomponent_lists = [
            self._split_into_connected_components(component) if isinstance(component, Component) else []
            for component in components
        ]
        self._require_entry_limit(components, chain.from_iterable(subcomponent_lists))
        vars(self)["parts"] = tuple(
            component if isinstance(component, Component) else self._convert_to_cpt(component)
            for component in components
        )
        self._initialize_factors(subcomponent_lists)

    @property
    def factors(self) -> tuple[Factor, ...]:
        """The factors of each of `parts`. Those of a `Component` end with 1/Z for each of its connected components."""
        return self._factors

    @property
    def graph(self) -> nx.DiGraph[Name]:
        """The structure, as a new networkx `DiGraph` in which an undirected edge is two opposite edges."""
        return self.mixed_graph.to_networkx(self.variables, directed=True)  # type: ignore[no-any-return]

    @cached_property
    def mixed_graph(self) -> MixedGraph:
        """The graph as arrays over variable indices."""
        from sepset.graphs.mixed_graph import MixedGraph

        directed_edges: list[tuple[int, ...]] = []
        undirected_edges: list[tuple[int, ...]] = []
        for child_indices, scopes in map(self._encode_scopes, self.parts):
            for scope in scopes:
                children = [index for index in scope if index in child_indices]
                parents = [index for index in scope if index not in child_indices]
                directed_edges += product(parents, children)
                undirected_edges += combinations(children, 2)
        return MixedGraph(len(self.domain), directed_edges, undirected_edges)

    def lower(self) -> ArrayForm:
        """Build the array form, which `arrays` caches.

        Returns
        -------
        ArrayForm
            The form of `factors`, in which those of CPTs are marked as normalized.
        """
        scopes = [factor.variables for factor in self.factors]
        log_tables = [factor.log_values for factor in self.factors]
        form = ArrayForm.from_tables(self.domain, scopes, log_tables, is_log_space=True, is_directed=False)
        return form._replace(children=np.array(self._child_indices, np.int64))

    def count_free_parameters(self) -> int:
        """Count the free parameters that `parameter_count` reports.

        Returns
        -------
        int
            The sum over the components of the dimension of the conditional distributions that their scopes allow.
        """
        return sum(
            count_scope_parameters(self.domain.sizes, scopes, child_indices)
            for child_indices, scopes in map(self._encode_scopes, self.parts)
        )

    def to_data(self) -> dict[str, Any]:
        """Serialize the model to built-in types.

        Returns
        -------
        dict
            Nested lists, dicts, strings and numbers, from which `ss.from_data` rebuilds the model exactly.
        """
        states = [[name, list(labels)] for name, labels in self.states.items()]
        return {"type": "ChainGraph", "states": states, "parts": [component.to_data() for component in self.parts]}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.parts, dict(self.states))

    def _initialize_factors(self, subcomponent_lists: Sequence[Sequence[Component]]) -> None:
        """Set the factors of all `parts`, with a normalizer for each of their connected subcomponents."""
        factors: list[Factor] = []
        child_indices: list[int] = []
        factor_ranges = []
        for component, subcomponents in zip(self.parts, subcomponent_lists, strict=True):
            start = len(factors)
            if isinstance(component, Component):
                factors += [relabel_factor(factor, self.states) for factor in component.factors]
                factors += [_build_normalizer(subcomponent, self.states) for subcomponent in subcomponents]
                child_indices += [-1] * (len(factors) - start)
            else:
                factors.append(self._convert_to_factor(component))
                child_indices.append(self.domain.get_index(component.variable))
            factor_ranges.append(range(start, len(factors)))
        vars(self).update(_factors=tuple(factors), _child_indices=child_indices, factor_ranges=tuple(factor_ranges))

    def _encode_scopes(self, component: Any) -> tuple[set[int], list[tuple[int, ...]]]:
        """Return the indices of the variables that `component` defines, and the scope of each of its tables."""
        if isinstance(component, Component):
            scopes = [factor.variables for factor in component.factors]
        else:
            scopes = [(*component.parents, component.variable)]
        child_indices = set(self.domain.get_indices(_get_defined_variables(component)))
        return child_indices, list(map(self.domain.get_indices, scopes))

    def _convert_to_cpt(self, conditional: Any) -> CPT:
        parent_states = [self.states[parent] for parent in conditional.parents]
        return CPT(conditional.variable, conditional.states, conditional.tabulate(parent_states), conditional.parents)

    def _convert_to_factor(self, cpt: CPT) -> Factor:
        states = {name: self.states[name] for name in (*cpt.parents, cpt.variable)}
        parent_states = [self.states[parent] for parent in cpt.parents]
        return build_factor_from_weights(states, cpt.tabulate(parent_states))

    def _require_entry_limit(self, components: Iterable[Any], subcomponents: Iterable[Component]) -> None:
        """Raise `ModelError` if the tables of compact conditionals, functions and normalizers are too large in all."""
        scopes: dict[Name, tuple[Name, ...]] = {}
        for component in components:
            if not isinstance(component, CPT | Component):
                scopes[component.variable] = (component.variable, *component.parents)
        for subcomponent in subcomponents:
            scopes[subcomponent.variables[0]] = subcomponent.parents
        entry_counts = {
            variable: math.prod([len(self.states[name]) for name in scope]) for variable, scope in scopes.items()
        }
        if sum(entry_counts.values()) > MAX_TABULATED_ENTRIES:
            largest_variable = max(entry_counts, key=entry_counts.__getitem__)
            raise ModelError(
                f"The tables to be computed for {largest_variable!r} and the other parts would have "
                f"over {MAX_TABULATED_ENTRIES:,} entries. Give the parts fewer parents."
            )

    def _split_into_connected_components(self, component: Component) -> list[Component]:
        """Split `component` where no undirected edge joins it, so that each result is normalized over fewer parents."""
        component_ids = {
            name: self.mixed_graph.component_ids[self.domain.get_index(name)] for name in component.variables
        }
        variables_by_id: dict[int, list[Name]] = {}
        for name, component_id in component_ids.items():
            variables_by_id.setdefault(component_id, []).append(name)
        if len(variables_by_id) == 1:
            return [component]
        factors_by_id: dict[int, list[Factor]] = {component_id: [] for component_id in variables_by_id}
        for factor in component.factors:
            component_id = next(component_ids[name] for name in factor.variables if name in component_ids)
            factors_by_id[component_id].append(factor)
        return [Component(names, factors_by_id[component_id]) for component_id, names in variables_by_id.items()]


def _is_valid_component(component: Any) -> bool:
    return isinstance(component, Component) or (hasattr(component, "tabulate") and bool(component.states))


def _get_defined_variables(component: Any) -> tuple[Name, ...]:
    return component.variables if isinstance(component, Component) else (component.variable,)


def _infer_states(components: Sequence[Any], states: States | None) -> dict[Name, Labels]:
    """Return the labels of each variable, with those in `states` first, or raise `ModelError` on any conflict."""
    name_list = [name for component in components for name in _get_defined_variables(component)]
    defined_names = dict.fromkeys(as_names(name_list, "The variables of the parts"))
    declared_states = {} if states is None else validate_states(states)
    parent_names = [parent for component in components for parent in component.parents]
    for name in (*declared_states, *parent_names):
        if name not in defined_names:
            raise ModelError(f"{name!r} is in no part, so it has no distribution.{suggestion(name, defined_names)}")
    factors = [factor for component in components if isinstance(component, Component) for factor in component.factors]
    for component in components:
        if not isinstance(component, Component):  # a uniform factor declares the labels of a conditional's variable
            name = component.variable
            factors.append(Factor([name], np.ones(len(component.states)), {name: component.states}))
    labels_by_name = merge_states(factors, declared_states)
    for name in defined_names:
        if name not in labels_by_name:
            raise ModelError(f"{name!r} is in no factor, so its labels must be in states=.")
    return {name: labels_by_name[name] for name in (*declared_states, *defined_names)}


def _build_normalizer(component: Component, states: Mapping[Name, Labels]) -> Factor:
    """Return the factor over the parents of `component` whose weights are 1/Z."""
    parent_states = {name: states[name] for name in component.parents}
    description = f"the component of {format_values(component.variables)}"
    assignment_count = math.prod(map(len, parent_states.values()))
    if assignment_count > MAX_PARENT_ASSIGNMENTS:
        raise ModelError(
            f"The parents of {description} have {assignment_count:,} assignments, "
            f"and the limit is {MAX_PARENT_ASSIGNMENTS:,}."
        )
    scope_states = parent_states | {name: states[name] for name in component.variables}
    try:
        log_partitions = _compute_log_partitions(component, parent_states, scope_states)
    except TooCostly:
        raise ModelError(
            f"Normalizing {description} is too costly. Use a MarkovNetwork, which needs no partition function."
        ) from None
    if log_partitions.min() == -np.inf:
        labels = next(islice(product(*parent_states.values()), int(log_partitions.argmin()), None))
        condition_text = f" given {dict(zip(parent_states, labels, strict=True))}" if parent_states else ""
        raise ModelError(
            f"Every assignment of {description} has weight zero{condition_text}, so it has no distribution."
        )
    return build_factor_from_log_values(parent_states, 0.0 - log_partitions)


def _compute_log_partitions(
    component: Component, parent_states: Mapping[Name, Labels], scope_states: Mapping[Name, Labels]
) -> Floats:
    """Return log Z for each assignment of the parents. `scope_states` lists the parents, and then the variables."""
    from sepset.inference.api import infer
    from sepset.queries import RowLogPartition

    entry_count = math.prod(map(len, scope_states.values()))
    if entry_count <= _MAX_DENSE_PRODUCT_ENTRIES:
        uniform_factor = build_factor_from_weights(scope_states, np.ones(entry_count))  # it fixes the order of the axes
        joint_factor = reduce(mul, component.factors, uniform_factor)
        return joint_factor.sum_out(component.variables).log_values.ravel()
    inference = infer(MarkovNetwork(component.factors, scope_states))
    if not parent_states:
        return np.array([inference.log_partition()])
    return np.array(inference.run(RowLogPartition(_build_assignment_frame(parent_states))))


def _build_assignment_frame(states: Mapping[Name, Labels]) -> Any:
    """Return a DataFrame with a row for each joint assignment, with the last variable changing fastest."""
    import pandas as pd

    from sepset.results import build_categorical

    columns = {}
    assignment_indices = np.arange(math.prod(map(len, states.values())))
    for name, labels in reversed(list(states.items())):
        assignment_indices, codes = np.divmod(assignment_indices, len(labels))
        columns[name] = build_categorical(codes, labels)
    return pd.DataFrame(columns)[list(states)]
