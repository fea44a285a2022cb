"""A graph over named variables, without parameters."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from sepset.graphs.base import GraphQueryMixin
from sepset.graphs.edge_lists import parse_graph
from sepset.utils.typing import Name

if TYPE_CHECKING:
    import networkx as nx


class Structure(GraphQueryMixin):
    """A directed, undirected or chain graph, which answers the same independence queries as a model.

    Parameters
    ----------
    directed : iterable of pairs, or networkx graph, default ()
        The directed edges, as (parent, child). In a networkx `DiGraph`, two opposite edges are one undirected edge,
        and in a `Graph` all edges are undirected.
    undirected : iterable of pairs, default ()
        The undirected edges.
    variables : iterable of str or int, default ()
        Variables that come first in the order, and need not be in any edge.

    Attributes
    ----------
    domain : Domain
        The variables, which have no labels.

    Raises
    ------
    ModelError
        If an edge is not a pair of different variables, if there is no variable, or if the graph has a directed or
        partially directed cycle.

    Examples
    --------
    >>> import sepset as ss
    >>> structure = ss.Structure([("A", "C"), ("B", "C")])
    >>> structure.independent("A", "B"), structure.independent("A", "B", given="C")
    (True, False)
    """

    def __init__(
        self, directed: Any = (), undirected: Iterable[Iterable[Name]] = (), variables: Iterable[Name] = ()
    ) -> None:
        self.domain, self.mixed_graph = parse_graph(directed, undirected, variables)

    @property
    def variables(self) -> tuple[Name, ...]:
        """The names of the variables, in order."""
        return tuple(self.domain.variables)

    @property
    def graph(self) -> nx.Graph[Name]:
        """The structure as a new networkx graph: a `Graph` if it has only undirected edges, or else a `DiGraph`."""
        mixed_graph = self.mixed_graph
        is_directed = len(mixed_graph.directed_edges) > 0 or not len(mixed_graph.undirected_edges)
        return mixed_graph.to_networkx(self.variables, is_directed)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        directed_count = len(self.mixed_graph.directed_edges)
        undirected_count = len(self.mixed_graph.undirected_edges)
        return (
            f"<Structure of {len(self.domain):,} variables, "
            f"with {directed_count:,} directed and {undirected_count:,} undirected edges>"
        )
