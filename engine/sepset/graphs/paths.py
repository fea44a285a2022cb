"""Active paths, Markov blankets, local independencies and minimal separators, over variable indices."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise

from sepset.graphs.independence_results import ActivePath, PathStep
from sepset.graphs.mixed_graph import MixedGraph
from sepset.utils.typing import Name
from sepset_kernels.exact.active_path import CHILD, NEIGHBOR, PARENT

_CONNECTION_TYPES = {(CHILD, CHILD): "cascade", (PARENT, PARENT): "cascade", (PARENT, CHILD): "common parent"}
"""The connection at a non-collider, by the types of the edges before and after it on the path."""


def explain_active_path(
    graph: MixedGraph, path: list[int], observed_indices: set[int], names: Sequence[Name]
) -> ActivePath:
    """Return `path` with variable names, and with the reason why each interior variable does not block it."""
    edge_types = [graph.get_edge_type(source, target) for source, target in pairwise(path)]
    directed_offsets = [offset for offset, edge_type in enumerate(edge_types) if edge_type != NEIGHBOR]
    collider_offsets: set[int] = set()  # in a chain graph, a collider is a section of undirected edges
    for entry_offset, exit_offset in pairwise(directed_offsets):
        if (edge_types[entry_offset], edge_types[exit_offset]) == (CHILD, PARENT):
            collider_offsets.update(range(entry_offset + 1, exit_offset + 1))
    steps = []
    for offset, variable in enumerate(path[1:-1], 1):
        if offset in collider_offsets:
            observed_descendant = _find_nearest_observed_descendant(graph, variable, observed_indices)
            steps.append(PathStep(names[variable], "v-structure", names[observed_descendant]))
        else:
            connection_type = _CONNECTION_TYPES.get((edge_types[offset - 1], edge_types[offset]), "undirected")
            steps.append(PathStep(names[variable], connection_type))
    path_names = [names[variable] for variable in path]
    return ActivePath(path_names, steps, graph.format_path(path, list(map(str, path_names))))


def find_markov_blanket(graph: MixedGraph, variables: set[int]) -> set[int]:
    """Return the neighbors of `variables` in the moral graph, without building that graph."""
    children = graph.get_neighbors(variables, CHILD)
    child_components = graph.iter_reachable(children, NEIGHBOR) if len(graph.undirected_edges) else children
    co_parents = graph.get_neighbors(child_components, PARENT)
    return (graph.get_neighbors(variables) | co_parents) - variables


def find_local_independence(graph: MixedGraph, variable: int) -> tuple[set[int], set[int], set[int]]:
    """Return the local Markov property of `variable` as three sets.

    They are the variable itself, its non-descendants outside its boundary, and its boundary: its parents and neighbors.
    """
    boundary = graph.get_neighbors([variable], PARENT, NEIGHBOR)
    descending_edge_types = (CHILD, NEIGHBOR) if len(graph.undirected_edges) else (CHILD,)
    component_children: set[int] = set()
    if len(graph.directed_edges):
        component_children = graph.get_neighbors(graph.iter_reachable([variable], NEIGHBOR), CHILD)
    descendants = graph.iter_reachable(component_children, *descending_edge_types)
    non_descendants = set(range(graph.variable_count))
    non_descendants.difference_update(descendants, boundary, [variable])
    return {variable}, non_descendants, boundary


def iter_minimal_separators(graph: MixedGraph, sources: set[int], targets: set[int]) -> Iterator[set[int]]:
    """Yield each minimal set that separates `sources` from `targets`.

    All of them lie in the moral graph of the ancestors of both sets. The search is breadth-first: moving one variable
    of a separator to the side of `sources` leads to the next separator.
    """
    moral_graph = graph.build_moral_graph(graph.iter_reachable(sources | targets, PARENT, NEIGHBOR))
    source_sides = deque([sources])
    visited_separators = set()
    while source_sides:
        source_side = source_sides.popleft()
        closed_neighborhood = source_side | moral_graph.get_neighbors(source_side)
        if closed_neighborhood & targets:
            continue
        target_side = moral_graph.iter_reachable(targets, NEIGHBOR, excluded_variables=closed_neighborhood)
        separator = frozenset(moral_graph.get_neighbors(target_side, NEIGHBOR) & closed_neighborhood)
        if separator in visited_separators:
            continue
        visited_separators.add(separator)
        yield set(separator)
        source_side = set(moral_graph.iter_reachable(sources, NEIGHBOR, excluded_variables=separator))
        source_sides.extend(source_side | {variable} for variable in sorted(separator))


def _find_nearest_observed_descendant(graph: MixedGraph, variable: int, observed_indices: set[int]) -> int:
    """Return the first observed variable in a breadth-first search from `variable`, which may be itself."""
    descendants = graph.iter_reachable([variable], CHILD, NEIGHBOR)
    return next(descendant for descendant in descendants if descendant in observed_indices)
