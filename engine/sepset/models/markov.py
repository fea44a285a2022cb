"""Markov networks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import combinations, pairwise
from typing import TYPE_CHECKING, Any

from sepset.data.domain import Domain
from sepset.data.states import States
from sepset.errors import ModelError
from sepset.models.array_form import ArrayForm
from sepset.models.base import Model
from sepset.models.factor import Factor, build_factor_from_log_values, merge_states, relabel_factor
from sepset.utils.typing import Name

if TYPE_CHECKING:
    import networkx as nx


class MarkovNetwork(Model):
    """A Gibbs distribution: the product of some factors, divided by the partition function.

    Parameters
    ----------
    factors : iterable of Factor
        The factors. One that is listed twice is multiplied twice.
    states : mapping, optional
        The labels of some or all variables. These variables come first, in this order, and need not be in any factor.
        The others have the labels that a factor declares, or else 0..k-1.

    Raises
    ------
    ModelError
        If there is no variable, or if the factors and `states` disagree on the states of a variable.

    Examples
    --------
    >>> import sepset as ss
    >>> network = ss.MarkovNetwork([ss.Factor(["A", "B"], [[3, 1], [1, 3]])], states={"A": ["off", "on"]})
    >>> round(ss.infer(network).marginals({"A": "on"})["B"][1], 2)
    0.75
    """

    def __init__(self, factors: Iterable[Factor], states: States | None = None) -> None:
        source_factors = tuple(factors) if isinstance(factors, Iterable) else None
        if source_factors is None or not all(isinstance(factor, Factor) for factor in source_factors):
            raise ModelError("A MarkovNetwork takes a list of Factor objects.")
        super().__init__(merge_states(source_factors, states))
        vars(self)["_source_factors"] = source_factors

    @classmethod
    def from_array_form(cls, domain: Domain, form: ArrayForm) -> MarkovNetwork:
        """Build a network from a valid array form, without validation.

        Parameters
        ----------
        domain : Domain
            The variables of `form`.
        form : ArrayForm
            The factors.

        Returns
        -------
        MarkovNetwork
            A network that creates its `Factor` objects only on request.
        """
        network = cls.__new__(cls)
        vars(network).update(domain=domain, arrays=form)
        return network

    @cached_property
    def _source_factors(self) -> tuple[Factor, ...]:
        """The factors that the constructor received. After `from_array_form`, they are extracted on first use."""
        return extract_factors(self.domain, self.arrays)

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        """The factors in their original order, with the network's labels."""
        return tuple(relabel_factor(factor, self.states) for factor in self._source_factors)

    @property
    def graph(self) -> nx.Graph[Name]:
        """The structure, as a new networkx `Graph` in which the variables of each factor form a clique."""
        return build_interaction_graph(self.variables, (factor.variables for factor in self._source_factors))

    def lower(self) -> ArrayForm:
        """Build the array form, which `arrays` caches.

        Returns
        -------
        ArrayForm
            A form with the same factors, in order.
        """
        scopes = (factor.variables for factor in self._source_factors)
        log_tables = [factor.log_values for factor in self._source_factors]
        return ArrayForm.from_tables(self.domain, scopes, log_tables, is_log_space=True, is_directed=False)

    def to_data(self) -> dict[str, Any]:
        """Serialize the network to built-in types.

        Returns
        -------
        dict
            Nested lists, dicts, strings and numbers, from which `ss.from_data` rebuilds the network exactly.
        """
        return {
            "type": "MarkovNetwork",
            "states": [[name, list(labels)] for name, labels in self.states.items()],
            "factors": [factor.to_data() for factor in self._source_factors],
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> MarkovNetwork:
        """Rebuild a network from its serialized form.

        Parameters
        ----------
        data : mapping
            A result of `to_data`.

        Returns
        -------
        MarkovNetwork
            The network.
        """
        return cls(map(Factor.from_data, data["factors"]), dict(data["states"]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source_factors, dict(self.states))


def extract_factors(domain: Domain, form: ArrayForm) -> tuple[Factor, ...]:
    """Return the factors of `form` as `Factor` objects, with the names and labels of `domain`."""
    labeled_axes = [(domain.variables[index], domain.labels[index]) for index in form.scope_variables.tolist()]
    scope_ranges = pairwise(form.scope_starts.tolist())
    entry_ranges = pairwise(form.cell_starts().tolist())
    log_values = form.expand_log_tables()
    factors = []
    for (scope_start, scope_stop), (entry_start, entry_stop) in zip(scope_ranges, entry_ranges, strict=True):
        states = dict(labeled_axes[scope_start:scope_stop])
        factors.append(build_factor_from_log_values(states, log_values[entry_start:entry_stop]))
    return tuple(factors)


def build_interaction_graph(variables: Iterable[Name], scopes: Iterable[Iterable[Name]]) -> nx.Graph[Name]:
    """Return the undirected graph over `variables` in which each of `scopes` forms a clique."""
    import networkx as nx

    graph: nx.Graph[Name] = nx.Graph()
    graph.add_nodes_from(variables)
    graph.add_edges_from(edge for scope in scopes for edge in combinations(scope, 2))
    return graph
