"""Parsing the graphs that users pass, as lists of edges or as networkx graphs."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from sepset.data.domain import Domain
from sepset.errors import ModelError
from sepset.utils.names import as_name, as_names, format_values
from sepset.utils.typing import Name

if TYPE_CHECKING:
    from sepset.graphs.mixed_graph import MixedGraph

_VARIABLES_DESCRIPTION = "The variables of a graph"


def as_edges(edges: Any) -> list[tuple[Name, ...]]:
    """Return `edges` as a list of pairs of different variable names, or raise `ModelError`."""
    if isinstance(edges, str) or not isinstance(edges, Iterable):
        raise ModelError(f"Expected a list of edges or a networkx graph, but got {edges!r}.")
    pairs: list[tuple[Name, ...]] = []
    for edge in edges:
        endpoints = tuple(edge) if hasattr(edge, "__iter__") and not isinstance(edge, str) else ()
        if len(endpoints) != 2 or endpoints[0] == endpoints[1]:
            raise ModelError(f"An edge is a pair of two different variables, such as ('A', 'B'), but got {edge!r}.")
        pairs.append((as_name(endpoints[0], _VARIABLES_DESCRIPTION), as_name(endpoints[1], _VARIABLES_DESCRIPTION)))
    return pairs


def parse_graph(
    raw_graph: Any, raw_undirected_edges: Iterable[Iterable[Name]], variables: Iterable[Name]
) -> tuple[Domain, MixedGraph]:
    """Validate the arguments of `Structure`, and return its domain, which has no labels, and its graph."""
    from sepset.graphs.mixed_graph import MixedGraph

    names = list(as_names(variables, _VARIABLES_DESCRIPTION))
    undirected_edges = as_edges(raw_undirected_edges)
    if hasattr(raw_graph, "has_edge"):
        names += as_names(list(raw_graph), _VARIABLES_DESCRIPTION)
        directed_edges = []
        for edge in as_edges(raw_graph.edges()):
            if raw_graph.has_edge(edge[1], edge[0]):
                undirected_edges.append(edge)
            else:
                directed_edges.append(edge)
    else:
        directed_edges = as_edges(raw_graph)
    endpoint_names = list(chain.from_iterable(directed_edges + undirected_edges))
    domain = Domain(dict.fromkeys(names + endpoint_names, ()))
    if not len(domain):
        raise ModelError("A graph needs at least one variable.")
    endpoint_indices = list(map(domain.name_matcher.exact_indices.__getitem__, endpoint_names))
    undirected_start = 2 * len(directed_edges)
    graph = MixedGraph(len(domain), endpoint_indices[:undirected_start], endpoint_indices[undirected_start:])
    graph.require_acyclic(domain.variables)
    return domain, graph


def as_mixed_graph(graph: Any, domain: Domain) -> MixedGraph:
    """Return a model, a `Structure`, a networkx graph or a list of directed edges over the indices of `domain`.

    Raises
    ------
    ModelError
        If `graph` is invalid, or if its variables differ from those of `domain`.
    """
    from sepset.graphs.mixed_graph import MixedGraph

    mixed_graph: MixedGraph
    if hasattr(graph, "mixed_graph"):
        graph_domain = graph.domain
        mixed_graph = graph.mixed_graph
    else:
        isolated_variables = () if hasattr(graph, "has_edge") else list(domain.variables)
        graph_domain, mixed_graph = parse_graph(graph, (), isolated_variables)
    if tuple(graph_domain.variables) == tuple(domain.variables):
        return mixed_graph
    unshared_names = set(graph_domain.variables) ^ set(domain.variables)
    if unshared_names:
        raise ModelError(
            f"Both must have the same variables, but only one has {format_values(sorted(unshared_names, key=str))}."
        )
    indices = np.array([domain.get_index(name) for name in graph_domain.variables])
    return MixedGraph(len(domain), indices[mixed_graph.directed_edges], indices[mixed_graph.undirected_edges])
