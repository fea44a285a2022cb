"""Bayesian networks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from sepset.data.domain import Domain
from sepset.drawing.diagram import Diagram
from sepset.errors import ModelError, TooCostly, Unsupported
from sepset.graphs.cycles import find_directed_cycle
from sepset.models.array_form import ArrayForm
from sepset.models.auxiliary_factorization import (
    ALWAYS_AVAILABLE_BYTES,
    estimate_factorized_bytes,
    factorize_conditionals,
    require_factorization_memory,
)
from sepset.models.base import Model
from sepset.models.causal_independence import CompactConditional
from sepset.models.compact_conditionals import Deterministic
from sepset.models.conditional import (
    Conditional,
    DensityConditional,
    NetworkArrays,
    RenamedConditional,
    describe_conditional,
    find_declared_types,
    needs_density,
    serialize_declaration,
)
from sepset.models.cpt import CPT, build_unchecked_cpt
from sepset.models.density_evaluators import PluginEvaluator
from sepset.models.factor import Factor, build_factor_from_weights
from sepset.models.plate_diagram import build_plate_diagram
from sepset.models.plates import ConditionalTemplate, Plate, PlateLayout, map_conditionals
from sepset.models.table_validation import MAX_TABULATED_ENTRIES, require_entry_limit
from sepset.models.tabulation import (
    count_parameters,
    count_table_entries,
    require_conditionals,
    require_discrete_parents,
    tabulate_conditional,
)
from sepset.utils.names import format_values, suggestion
from sepset.utils.typing import Floats, Indices, Labels, Name

if TYPE_CHECKING:
    import networkx as nx

    from sepset.graphs.mixed_graph import MixedGraph

_MAX_SHARED_TABLE_ENTRIES = 512
"""Up to this size, one table that a plate's members share costs less than a factorization for each member."""
_MAX_EAGER_CYCLE_CHECK_SIZE = 2**20
"""The number of variables and edges up to which plates are unrolled at construction only to check for a cycle."""
_NO_TABLE = np.empty((0, 0))
"""The entry of `_eager_tables` for a conditional that has only a density."""

type _ConditionalWithParents = tuple[Conditional, list[Labels]]
"""A conditional, and the labels of each of its parents."""


class BayesianNetwork(Model):
    """A directed acyclic graph with a conditional distribution for each variable.

    Parameters
    ----------
    conditionals : iterable
        A conditional for each variable, such as a `CPT`, `NoisyOr`, `NoisyMax`, `Deterministic` or `Gaussian`, a
        plugin's conditional, or a `Plate` of them. They may be in any order, which becomes the order of the variables.

    Attributes
    ----------
    declarations : tuple
        The conditionals and plates that the network was built from, with each `Deterministic` replaced by its table.
    plate_layout : PlateLayout or None
        The structure of the plates, if there are any.

    Raises
    ------
    ModelError
        If a variable has no conditional or several, if a table does not fit its parents, if a row is not a
        distribution, or if the graph has a cycle.

    Examples
    --------
    >>> import sepset as ss
    >>> rain = ss.CPT("Rain", ["no", "yes"], [0.8, 0.2])
    >>> wet = ss.CPT("Wet", ["no", "yes"], [[0.9, 0.1], [0.2, 0.8]], parents=["Rain"])
    >>> network = ss.BayesianNetwork([rain, wet])
    >>> round(ss.infer(network).marginals({"Wet": "yes"})["Rain"]["yes"], 3)
    0.667
    """

    normalized = True

    declarations: tuple[Any, ...]
    plate_layout: PlateLayout | None = None
    _eager_tables: list[Floats | None]
    """The table of each distinct conditional, or None for one that is tabulated only on request."""

    def __init__(self, conditionals: Iterable[Conditional | DensityConditional | Plate]) -> None:
        if not isinstance(conditionals, Iterable):
            raise ModelError(f"A BayesianNetwork takes a list of CPTs, but got {conditionals!r}.")
        declarations: tuple[Any, ...] = tuple(conditionals)
        declaration_types = set(map(type, declarations))
        if declaration_types == {CPT}:  # the common case needs none of the checks for other conditionals
            tables = [cpt.tabulate(parent_states) for cpt, parent_states in self._initialize_graph(declarations)]
            vars(self).update(declarations=declarations, _eager_tables=tables)
            return
        require_conditionals(declarations)
        if Plate in declaration_types:
            distinct_conditionals = self._initialize_plates(declarations)
        else:
            distinct_conditionals = list(self._initialize_graph(declarations))
        self._initialize_tables(declarations, distinct_conditionals)

    @cached_property
    def conditionals(self) -> Mapping[Name, Conditional]:
        """The conditional distribution of each variable, by name. Each member of a plate has an entry."""
        shared_conditionals = self.network_arrays.conditionals
        conditional_indices = self.network_arrays.conditional_indices.tolist()
        conditionals = {
            scope[-1]: RenamedConditional(shared_conditionals[index], scope[-1], scope[:-1])
            for scope, index in zip(self._list_scopes(), conditional_indices, strict=True)
        }
        return MappingProxyType(conditionals)

    @cached_property
    def network_arrays(self) -> NetworkArrays:
        """The graph as arrays, with the distinct conditionals."""
        if self.plate_layout is not None:
            network_arrays = self.plate_layout.build_network_arrays()
            if not self.plate_layout.is_regular:
                _build_mixed_graph(network_arrays).require_acyclic(self.domain.variables)
            return network_arrays
        conditionals = self.declarations
        indices = self.domain.name_matcher.exact_indices
        labels = self.domain.labels
        scope_variables = [
            indices[name] for conditional in conditionals for name in (*conditional.parents, conditional.variable)
        ]
        scope_starts = [0, *accumulate(len(conditional.parents) + 1 for conditional in conditionals)]
        parent_states = [
            [labels[index] for index in scope_variables[start : stop - 1]] for start, stop in pairwise(scope_starts)
        ]
        conditional_indices = np.arange(len(conditionals))
        return NetworkArrays(
            conditionals, parent_states, conditional_indices, np.array(scope_starts), np.array(scope_variables)
        )

    @cached_property
    def tables(self) -> Sequence[Floats]:
        """The result of `tabulate` for each distinct conditional. It raises `TooCostly` if they are too large."""
        self._require_no_densities()
        if all(table is not None for table in self._eager_tables):
            return self._eager_tables  # type: ignore[return-value]
        arrays = self.network_arrays
        records = list(zip(arrays.conditionals, arrays.parent_states, self._eager_tables, strict=True))
        entry_counts = {
            conditional.variable: count_table_entries(conditional, parent_states)
            for conditional, parent_states, table in records
            if table is None
        }
        if sum(entry_counts.values()) > MAX_TABULATED_ENTRIES:
            largest_variable = max(entry_counts, key=entry_counts.__getitem__)
            raise TooCostly(
                f"This needs full tables, and those of {largest_variable!r} and the other compact conditionals would "
                f"have over {MAX_TABULATED_ENTRIES:,} entries. "
                "Marginals, joints, probabilities, samples and mpe do not need them."
            )
        return [
            tabulate_conditional(conditional, parent_states) if table is None else table
            for conditional, parent_states, table in records
        ]

    @cached_property
    def auxiliary_model(self) -> Model | None:
        """The network with its compact conditionals factorized over auxiliary variables, or None if it has none."""
        if all(table is not None for table in self._eager_tables):
            return None
        require_factorization_memory(self._estimate_auxiliary_model_bytes())
        network = BayesianNetwork(factorize_conditionals(self.conditionals))
        return network.auxiliary_model or network  # a plugin's factorization may contain compact conditionals

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        """A factor for each variable, in order, over its parents and then the variable itself."""
        self._require_discrete_variables()
        states = self.states
        tables = self.tables
        table_indices: Iterable[int] = range(len(tables))
        if self.plate_layout is not None:
            table_indices = self.network_arrays.conditional_indices.tolist()
        return tuple(
            build_factor_from_weights({name: states[name] for name in scope}, tables[table_index])
            for scope, table_index in zip(self._list_scopes(), table_indices, strict=True)
        )

    @property
    def graph(self) -> nx.DiGraph[Name]:
        """The structure, as a new networkx `DiGraph`."""
        import networkx as nx

        graph: nx.DiGraph[Name] = nx.DiGraph()
        graph.add_nodes_from(self.variables)
        graph.add_edges_from([(parent, scope[-1]) for scope in self._list_scopes() for parent in scope[:-1]])
        return graph

    @cached_property
    def mixed_graph(self) -> MixedGraph:
        """The graph as arrays over variable indices."""
        return _build_mixed_graph(self.network_arrays)

    def do(self, interventions: Mapping[Any, Any]) -> BayesianNetwork:
        """Apply Pearl's do-operator: replace the conditionals of some variables, and so remove their incoming edges.

        Parameters
        ----------
        interventions : mapping
            For each variable: a label, a number if it is continuous, a list or dict of probabilities, or a new
            conditional, which may have parents. A variable in a plate takes an array with a label or a number for each
            member, or one label, number, dict or conditional for all members.

        Returns
        -------
        BayesianNetwork
            A new network. The original is unchanged.

        Raises
        ------
        EvidenceError
            If a name or a value does not fit the network, or if a variable is set twice.
        ModelError
            If probabilities are not a distribution, or if a new conditional creates a cycle.

        Examples
        --------
        >>> import sepset as ss
        >>> network = ss.examples.student().do({"G": "g1"})
        >>> round(ss.infer(network).marginals()["I"]["i1"], 3)
        0.3
        """
        from sepset.models.interventions import apply_interventions

        return BayesianNetwork(apply_interventions(self.domain, self.declarations, interventions))

    def lower(self) -> ArrayForm:
        """Build the array form, which `arrays` caches.

        Returns
        -------
        ArrayForm
            A factor for each variable. The members of a plate share their table.

        Raises
        ------
        Unsupported
            If the network has continuous variables.
        TooCostly
            If the full tables of its compact conditionals are too large.
        """
        self._require_discrete_variables()
        if self.plate_layout is None:
            scopes = self._list_scopes()
            return ArrayForm.from_tables(self.domain, scopes, self.tables, is_log_space=False, is_directed=True)
        arrays = self.network_arrays
        return ArrayForm.from_shared_conditionals(
            self.domain.sizes, arrays.scope_starts, arrays.scope_variables, self.tables, arrays.conditional_indices
        )

    def count_free_parameters(self) -> int:
        """Count the free parameters that `parameter_count` reports.

        Returns
        -------
        int
            The sum over the distinct conditionals, so that one in a plate counts once.
        """
        arrays = self.network_arrays
        used_indices = np.flatnonzero(np.bincount(arrays.conditional_indices)).tolist()
        return sum(count_parameters(arrays.conditionals[index], arrays.parent_states[index]) for index in used_indices)

    def to_data(self) -> dict[str, Any]:
        """Serialize the network to built-in types.

        Returns
        -------
        dict
            Nested lists, dicts, strings and numbers, from which `ss.from_data` rebuilds the network exactly.

        Raises
        ------
        Unsupported
            If a plugin's conditional has no `to_data` of its own.
        """
        return {"type": "BayesianNetwork", "conditionals": list(map(serialize_declaration, self.declarations))}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.declarations,)

    def _build_plate_diagram(self) -> Diagram | None:
        return None if self.plate_layout is None else build_plate_diagram(self.plate_layout)

    def _get_factor_scopes(self) -> tuple[Indices, Indices]:
        # The array form may not exist: a Gaussian or a conditional with many parents has no table.
        return self.network_arrays.scope_starts, self.network_arrays.scope_variables

    def _list_scopes(self) -> list[tuple[Name, ...]]:
        """Return, for each variable, the names of its parents followed by its own."""
        if self.plate_layout is None:
            return [(*conditional.parents, conditional.variable) for conditional in self.declarations]
        names = tuple(map(self.variables.__getitem__, self.network_arrays.scope_variables.tolist()))
        return [names[start:stop] for start, stop in pairwise(self.network_arrays.scope_starts.tolist())]

    def _initialize_graph(self, declarations: Sequence[Conditional]) -> Iterable[_ConditionalWithParents]:
        """Validate the graph of a network without plates, and set `domain` and `conditionals`."""
        conditionals = _index_conditionals(declarations)
        super().__init__({name: conditional.states for name, conditional in conditionals.items()})
        _require_acyclic({name: conditional.parents for name, conditional in conditionals.items()})
        vars(self)["conditionals"] = MappingProxyType(conditionals)
        return (
            (conditional, [conditionals[parent].states for parent in conditional.parents])
            for conditional in declarations
        )

    def _initialize_plates(self, declarations: Sequence[Any]) -> list[_ConditionalWithParents]:
        """Validate the graph of a network with plates, and set `domain` and `plate_layout`."""
        layout = PlateLayout(declarations)
        for cached_attribute in ("network_arrays", "mixed_graph"):  # `_initialize_tables` may repeat the construction
            vars(self).pop(cached_attribute, None)
        vars(self).update(plate_layout=layout, domain=layout.domain)
        if layout.is_regular:  # then an edge with a lag cannot be on a cycle
            parents: dict[Name, list[Name]] = {}
            for template in layout.templates:
                unlagged_parents = [parent.plate_variable.name for parent in template.parents if not any(parent.lags)]
                parents.setdefault(template.plate_variable.name, []).extend(unlagged_parents)
            _require_acyclic(parents)
        else:
            graph_size = sum(
                template.plate_variable.size * (1 + len(template.parents)) for template in layout.templates
            )
            if graph_size <= _MAX_EAGER_CYCLE_CHECK_SIZE:
                self.network_arrays  # noqa: B018  # unrolling detects any cycle
        return [(template.conditional, template.parent_states) for template in layout.templates]

    def _initialize_tables(
        self, declarations: tuple[Any, ...], distinct_conditionals: Sequence[_ConditionalWithParents]
    ) -> None:
        """Validate and tabulate the conditionals, except the compact ones, and set `declarations`."""
        tables: list[Floats | None] = []
        replacement_cpts: dict[int, CPT] = {}
        compact_conditionals = []
        has_densities = False
        layout = self.plate_layout
        for index, (conditional, parent_states) in enumerate(distinct_conditionals):
            if hasattr(conditional, "compute_log_density"):
                PluginEvaluator(conditional).validate_parameters(parent_states)
                if needs_density(conditional, parent_states):
                    tables.append(_NO_TABLE)
                    has_densities = True
                    continue
            require_discrete_parents(conditional, parent_states)
            if hasattr(conditional, "factorize") and (layout is None or not _has_shared_table(layout.templates[index])):
                tables.append(None)
                compact_conditionals.append((conditional, parent_states))
                continue
            is_serializable = hasattr(conditional, "to_data")
            if not is_serializable:
                require_entry_limit(conditional.variable, count_table_entries(conditional, parent_states))
            table = tabulate_conditional(conditional, parent_states)
            tables.append(table)
            if not is_serializable and isinstance(conditional, Deterministic):
                cpt = CPT(conditional.variable, conditional.states, table, conditional.parents)
                replacement_cpts[id(conditional)] = cpt
        if replacement_cpts:
            new_declarations = map_conditionals(
                declarations, lambda declaration, _: replacement_cpts.get(id(declaration), declaration)
            )
            BayesianNetwork.__init__(self, new_declarations)
            return
        vars(self).update(declarations=declarations, _eager_tables=tables)
        if has_densities:
            self._initialize_densities()
        if compact_conditionals:
            self._validate_compact_conditionals(compact_conditionals)

    def _initialize_densities(self) -> None:
        """Set `has_densities`, and give `domain` the types that the conditionals declare."""
        vars(self)["has_densities"] = True
        if self.plate_layout is None:
            states = dict(zip(self.domain.variables, self.domain.labels, strict=True))
            vars(self)["domain"] = Domain(states, find_declared_types(self.conditionals.items()))

    def _validate_compact_conditionals(self, compact_conditionals: Sequence[_ConditionalWithParents]) -> None:
        """Validate the conditionals that have no table, by building the auxiliary model.

        If that model could be very large, built-in conditionals are validated directly, and `infer` builds it later.
        """
        are_built_in = all(isinstance(conditional, CompactConditional) for conditional, _ in compact_conditionals)
        has_plates = self.plate_layout is not None
        if are_built_in and (has_plates or self._estimate_auxiliary_model_bytes() > ALWAYS_AVAILABLE_BYTES):
            for conditional, parent_states in compact_conditionals:
                conditional.build_effect_tables(parent_states)  # type: ignore[attr-defined]
        else:
            self.auxiliary_model  # noqa: B018

    def _estimate_auxiliary_model_bytes(self) -> int:
        if self.plate_layout is None:
            conditionals = self.conditionals
            conditional_groups = [
                (conditional, [conditionals[name].states for name in conditional.parents], 1)
                for conditional in self.declarations
            ]
        else:
            conditional_groups = [
                (template.conditional, template.parent_states, template.plate_variable.size)
                for template in self.plate_layout.templates
            ]
        return estimate_factorized_bytes(len(self.domain), conditional_groups)

    def _require_no_densities(self) -> None:
        if self.has_densities:
            index = next(index for index, table in enumerate(self._eager_tables) if table is _NO_TABLE)
            subject = describe_conditional(self.network_arrays.conditionals[index])
            raise Unsupported(f"This needs tables or Gaussians, but {subject} has only a density.")

    def _require_discrete_variables(self) -> None:
        if self.domain.has_continuous:
            raise Unsupported(
                f"This needs tables, but these variables are continuous: {format_values(self.continuous)}."
            )


def build_unchecked_network(
    states: Mapping[Name, Labels], parents: Mapping[Name, tuple[Name, ...]], tables: Mapping[Name, Floats]
) -> BayesianNetwork:
    """Build a network from tables that are known to be valid and to fit their parents. Only the graph is validated."""
    _require_acyclic(parents)
    cpts = {name: build_unchecked_cpt(name, labels, tables[name], parents[name]) for name, labels in states.items()}
    network = object.__new__(BayesianNetwork)
    Model.__init__(network, states)
    vars(network).update(
        declarations=tuple(cpts.values()),
        conditionals=MappingProxyType(cpts),
        _eager_tables=list(map(tables.get, states)),
    )
    return network


def _build_mixed_graph(arrays: NetworkArrays) -> MixedGraph:
    from sepset.graphs.mixed_graph import MixedGraph

    variable_count = arrays.conditional_indices.size
    children = np.arange(variable_count).repeat(arrays.scope_starts[1:] - arrays.scope_starts[:-1])
    is_parent = arrays.scope_variables != children
    return MixedGraph(variable_count, np.array([arrays.scope_variables, children]).T[is_parent])


def _index_conditionals(declarations: Iterable[Conditional]) -> dict[Name, Conditional]:
    """Return the conditionals by variable, or raise `ModelError` unless each variable and parent has exactly one."""
    conditionals: dict[Name, Conditional] = {}
    for conditional in declarations:
        if conditional.variable in conditionals:
            raise ModelError(f"{conditional.variable!r} has two distributions. Give each variable one.")
        conditionals[conditional.variable] = conditional
    for name, conditional in conditionals.items():
        for parent in conditional.parents:
            if parent not in conditionals:
                message = f"{parent!r} is a parent of {name!r}, but has no distribution of its own."
                raise ModelError(message + suggestion(parent, conditionals.keys() - {name}))
    return conditionals


def _require_acyclic(parents: Mapping[Name, Sequence[Name]]) -> None:
    cycle = find_directed_cycle(parents)
    if cycle:
        cycle_text = " -> ".join(map(repr, cycle))
        raise ModelError(f"The network has a cycle: {cycle_text}. Remove or reverse one of its edges.")


def _has_shared_table(template: ConditionalTemplate) -> bool:
    """Return whether a compact conditional in a plate gets one shared table instead of being factorized.

    It does if the table is small, unless its parents are in different plates, which the table would couple.
    """
    parent_plates = {parent.plate_variable.axes for parent in template.parents} - {()}
    is_small = count_table_entries(template.conditional, template.parent_states) <= _MAX_SHARED_TABLE_ENTRIES
    return bool(template.plate_variable.shape) and is_small and len(parent_plates) <= 1
