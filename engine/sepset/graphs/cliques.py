"""Enumeration of maximal cliques, with twin vertices merged first."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

from sepset.utils.typing import Name

if TYPE_CHECKING:
    import networkx as nx


def find_maximal_cliques(graph: nx.Graph[Name]) -> Iterator[list[Name]]:
    """Yield the maximal cliques of `graph`.

    Adjacent vertices with the same other neighbors are in the same maximal cliques, so one of them represents all.
    The Bron-Kerbosch algorithm would take cubic time in the size of such a group, as the parents of one variable form.
    """
    import networkx as nx

    twins_by_neighborhood: dict[frozenset[Name], list[Name]] = {}
    for name, neighbors in graph.adjacency():
        twins_by_neighborhood.setdefault(frozenset([name, *neighbors]), []).append(name)
    twins_by_representative = {twins[0]: twins for twins in twins_by_neighborhood.values()}
    merged_graph = graph if len(twins_by_representative) == len(graph) else graph.subgraph(twins_by_representative)
    for clique in nx.find_cliques(merged_graph):
        yield list(chain.from_iterable(map(twins_by_representative.__getitem__, clique)))
