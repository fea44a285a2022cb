"""A graph with directed and undirected edges over variable indices, stored as arrays."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sepset.errors import ModelError
from sepset.graphs.cycles import find_directed_cycle
from sepset.utils.connected_components import label_connected_components
from sepset.utils.typing import Codes, Indices, Name
from sepset_kernels.exact.active_path import CHILD, NEIGHBOR, PARENT, find_active_path

if TYPE_CHECKING:
    import networkx as nx

_EDGE_TYPES = (NEIGHBOR, CHILD, PARENT)
_EDGE_TYPE_COUNT = len(_EDGE_TYPES)
_MAX_PYTHON_CYCLE_CHECK_EDGES = 256
"""Up to this size, pure Python finishes a cycle check within the overhead of a call to SciPy."""
_PATH_SCRATCH_ENTRIES_PER_VARIABLE = 7
"""The size of the zeroed scratch array that the kernel `find_active_path` requires."""


class _AdjacencyLists(NamedTuple):
    """The adjacent variables of each variable in compressed sparse row form, sorted by edge type."""

    starts: Indices
    """Shape (variable_count + 1,): the start of each variable's list."""
    starts_by_type: Indices
    """Shape (3 * variable_count + 1,): the start of each variable's neighbors, children and parents."""
    adjacent_variables: Indices
    """Shape (2 * edge_count,)."""
    edge_types: Codes
    """Shape (2 * edge_count,): whether each adjacent variable is a `NEIGHBOR`, a `CHILD` or a `PARENT`."""


class MixedGraph:
    """A directed, undirected or chain graph over the variables 0..variable_count-1.

    The arguments `directed_edges` and `undirected_edges` are pairs of variables, and may contain duplicates.

    Attributes
    ----------
    directed_edges : array of shape (directed_edge_count, 2)
        The distinct (parent, child) pairs, sorted.
    undirected_edges : array of shape (undirected_edge_count, 2)
        The distinct undirected edges, sorted, each with its smaller index first.
    """

    def __init__(self, variable_count: int, directed_edges: Any = (), undirected_edges: Any = ()) -> None:
        self.variable_count = variable_count
        self.directed_edges = _deduplicate_edges(directed_edges, variable_count)
        self.undirected_edges = _deduplicate_edges(undirected_edges, variable_count, is_undirected=True)

    @classmethod
    def from_networkx(cls, graph: nx.Graph[Name], variables: Sequence[Name]) -> MixedGraph:
        """Convert a networkx graph over `variables`. In a `DiGraph`, two opposite edges are one undirected edge."""
        indices = {name: index for index, name in enumerate(variables)}
        directed_edges = []
        undirected_edges = []
        for source, target in graph.edges():
            if graph.has_edge(target, source):
                undirected_edges.append((indices[source], indices[target]))
            else:
                directed_edges.append((indices[source], indices[target]))
        return cls(len(variables), directed_edges, undirected_edges)

    def to_networkx(self, variables: Sequence[Name], directed: bool) -> Any:
        """Return a networkx `DiGraph` or `Graph` whose nodes are `variables`. It is the inverse of `from_networkx`."""
        import networkx as nx

        graph: nx.Graph[Name] = nx.DiGraph() if directed else nx.Graph()
        graph.add_nodes_from(variables)
        edges = self._list_arcs() if directed else np.concatenate([self.directed_edges, self.undirected_edges])
        names = np.array(list(variables), object)
        graph.add_edges_from(zip(names[edges[:, 0]].tolist(), names[edges[:, 1]].tolist(), strict=True))
        return graph

    def get_neighbors(self, variables: Iterable[int], *edge_types: int) -> set[int]:
        """Return the variables that are adjacent to any of `variables` by one of `edge_types`, by default by any."""
        starts = self._adjacency_lists.starts_by_type.data  # a memoryview yields Python integers faster than NumPy
        adjacent_variables = self._adjacency_lists.adjacent_variables.data
        neighbors: set[int] = set()
        for variable in variables:
            for edge_type in edge_types or _EDGE_TYPES:
                list_index = _EDGE_TYPE_COUNT * variable + edge_type
                neighbors.update(adjacent_variables[starts[list_index] : starts[list_index + 1]])
        return neighbors

    def iter_reachable(
        self, variables: Iterable[int], *edge_types: int, excluded_variables: Container[int] = ()
    ) -> Iterator[int]:
        """Yield `variables`, and then in breadth-first order those reachable from them by `edge_types`.

        The search does not enter `excluded_variables`.
        """
        starts = self._adjacency_lists.starts_by_type.data
        adjacent_variables = self._adjacency_lists.adjacent_variables.data
        queue = list(variables)
        visited_variables = set(queue)
        for variable in queue:
            yield variable
            for edge_type in edge_types:
                list_index = _EDGE_TYPE_COUNT * variable + edge_type
                for neighbor in adjacent_variables[starts[list_index] : starts[list_index + 1]]:
                    if neighbor not in visited_variables and neighbor not in excluded_variables:
                        visited_variables.add(neighbor)
                        queue.append(neighbor)

    def get_edge_type(self, variable: int, adjacent_variable: int) -> int:
        """Return whether `adjacent_variable` is a `NEIGHBOR`, a `CHILD` or a `PARENT` of `variable`."""
        return next(
            edge_type for edge_type in _EDGE_TYPES if adjacent_variable in self.get_neighbors([variable], edge_type)
        )

    def find_active_path(
        self, sources: Sequence[int], targets: Sequence[int], observed_indices: Sequence[int]
    ) -> list[int]:
        """Return a shortest active path from a source to a target, or an empty list if they are separated."""
        query_variables = np.array([*sources, *observed_indices, *targets], np.int64)
        scratch = np.zeros(_PATH_SCRATCH_ENTRIES_PER_VARIABLE * self.variable_count, np.int32)
        starts, _, adjacent_variables, edge_types = self._adjacency_lists
        path_length = find_active_path(
            starts, adjacent_variables, edge_types, query_variables, len(sources), len(observed_indices), scratch
        )
        return scratch[:path_length][::-1].tolist()  # type: ignore[no-any-return]

    @cached_property
    def component_ids(self) -> Indices:
        """The chain component of each variable: its connected component under the undirected edges."""
        return label_connected_components(self.variable_count, self.undirected_edges)

    def build_moral_graph(self, ancestral_set: Iterable[int] | None = None) -> MixedGraph:
        """Return the moral graph: all edges are undirected, and the parents of each chain component are adjacent.

        With `ancestral_set`, which must contain its own ancestors, only the edges within that set are used.
        """
        directed_edges = self.directed_edges
        undirected_edges = self.undirected_edges
        if ancestral_set is not None:
            is_included = np.zeros(self.variable_count, np.bool_)
            is_included[list(ancestral_set)] = True
            directed_edges = directed_edges[is_included[directed_edges[:, 1]]]
            undirected_edges = undirected_edges[is_included[undirected_edges[:, 1]]]
        component_ids, parents = self._list_component_parents(directed_edges).T
        moral_edges = _list_pairs_within_groups(component_ids, parents)
        return MixedGraph(self.variable_count, (), np.concatenate([directed_edges, undirected_edges, moral_edges]))

    def is_markov_equivalent(self, other_graph: MixedGraph) -> bool:
        """Return whether both graphs have the same skeleton and the same complexes, which generalize v-structures."""
        if not np.array_equal(self._skeleton_edges, other_graph._skeleton_edges):
            return False
        if self._has_complex(self._directed_edge_keys - other_graph._directed_edge_keys):
            return False
        return not other_graph._has_complex(other_graph._directed_edge_keys - self._directed_edge_keys)

    def require_acyclic(self, variables: Sequence[Name]) -> None:
        """Raise a `ModelError` that names `variables` if there is a directed or partially directed cycle.

        Such a cycle follows at least one directed edge, and none in reverse.
        """
        if not len(self.directed_edges) or self._is_small_dag():
            return
        arcs = self._list_arcs()
        endpoint_components = label_connected_components(self.variable_count, arcs, strongly_connected=True)[
            self.directed_edges
        ]
        cyclic_edges = self.directed_edges[endpoint_components[:, 0] == endpoint_components[:, 1]]
        if not len(cyclic_edges):
            return
        import networkx as nx

        parent, child = cyclic_edges[0].tolist()
        cycle = [parent, *nx.shortest_path(nx.DiGraph(arcs.tolist()), child, parent)]
        cycle_text = self.format_path(cycle, [repr(variables[index]) for index in cycle])
        has_undirected_edge = " - " in cycle_text or self.get_edge_type(child, parent) == NEIGHBOR
        cycle_type = "partially directed cycle" if has_undirected_edge else "cycle"
        raise ModelError(f"The graph has a {cycle_type}: {cycle_text}. Remove or reverse one of its edges.")

    def format_path(
        self, path: Sequence[int], names: Sequence[str], edge_symbols: Sequence[str] = ("-", "->", "<-")
    ) -> str:
        """Return text such as 'A -> B - C <- D', from the `names` along `path` and a symbol for each edge type."""
        text = names[0]
        for previous_variable, variable, name in zip(path, path[1:], names[1:], strict=False):
            text += f" {edge_symbols[self.get_edge_type(previous_variable, variable)]} {name}"
        return text

    @cached_property
    def _adjacency_lists(self) -> _AdjacencyLists:
        undirected_edges = self.undirected_edges
        directed_edges = self.directed_edges
        arc_groups = (undirected_edges, undirected_edges[:, ::-1], directed_edges, directed_edges[:, ::-1])
        sources, targets = np.concatenate(arc_groups).T
        edge_types = np.array([NEIGHBOR, NEIGHBOR, CHILD, PARENT], np.int32).repeat(list(map(len, arc_groups)))
        list_indices = _EDGE_TYPE_COUNT * sources + edge_types
        order = list_indices.argsort(kind="stable")
        starts_by_type = np.bincount(list_indices + 1, minlength=_EDGE_TYPE_COUNT * self.variable_count + 1).cumsum()
        starts = starts_by_type[::_EDGE_TYPE_COUNT].copy()
        return _AdjacencyLists(starts, starts_by_type, targets[order], edge_types[order])

    def _list_component_parents(self, directed_edges: Indices) -> Indices:
        """Return the sorted, distinct pairs of a chain component and one of its parents."""
        pairs = np.array([self.component_ids[directed_edges[:, 1]], directed_edges[:, 0]]).T
        return _deduplicate_edges(pairs, self.variable_count)

    @cached_property
    def _skeleton_edges(self) -> Indices:
        edges = np.concatenate([self.directed_edges, self.undirected_edges])
        return _deduplicate_edges(edges, self.variable_count, is_undirected=True)

    @cached_property
    def _directed_edge_keys(self) -> frozenset[int]:
        """The directed edges, each as `parent * variable_count + child`."""
        return frozenset((self.directed_edges[:, 0] * self.variable_count + self.directed_edges[:, 1]).tolist())

    def _has_complex(self, edge_keys: Iterable[int]) -> bool:
        """Return whether one of these directed edges is in a complex: an induced subgraph a -> v - ... - w <- b."""
        parents_by_component: dict[int, set[int]] = {}
        edges = (divmod(edge_key, self.variable_count) for edge_key in sorted(edge_keys))
        for parent, outgoing_edges in groupby(edges, itemgetter(0)):
            neighborhood = self.get_neighbors([parent]) | {parent}
            for _, child in outgoing_edges:
                component_id = self.component_ids.item(child)
                if component_id not in parents_by_component:
                    component = self.iter_reachable([child], NEIGHBOR)
                    parents_by_component[component_id] = self.get_neighbors(component, PARENT)
                if parents_by_component[component_id] <= neighborhood:
                    continue
                if self._has_path_to_nonadjacent_parent(child, neighborhood):
                    return True
        return False

    def _has_path_to_nonadjacent_parent(self, child: int, neighborhood: set[int]) -> bool:
        """Return whether undirected edges lead, outside `neighborhood`, to a variable with a parent outside it."""
        section = self.iter_reachable([child], NEIGHBOR, excluded_variables=neighborhood)
        return any(not self.get_neighbors([variable], PARENT) <= neighborhood for variable in section)

    def _list_arcs(self) -> Indices:
        """Return the directed edges, and each undirected edge in both directions."""
        return np.concatenate([self.directed_edges, self.undirected_edges, self.undirected_edges[:, ::-1]])

    def _is_small_dag(self) -> bool:
        """Return whether the graph is directed, small enough to check in pure Python, and acyclic."""
        if len(self.undirected_edges) or len(self.directed_edges) > _MAX_PYTHON_CYCLE_CHECK_EDGES:
            return False
        parents: dict[Name, list[Name]] = {variable: [] for variable in self.directed_edges.ravel().tolist()}
        for parent, child in self.directed_edges.tolist():
            parents[child].append(parent)
        return not find_directed_cycle(parents)


def _list_pairs_within_groups(group_ids: Indices, members: Indices) -> Indices:
    """Return every pair of `members` with the same group, as an array (pair_count, 2). `group_ids` is sorted."""
    indices = np.arange(group_ids.size)
    successor_counts = group_ids.searchsorted(group_ids, "right") - indices - 1
    # The pairs of member i are consecutive, and their second members are i + 1, i + 2, ....
    index_shifts = indices + 1 + successor_counts - successor_counts.cumsum()
    successor_indices = np.arange(successor_counts.sum()) + index_shifts.repeat(successor_counts)
    return np.array([members.repeat(successor_counts), members[successor_indices]]).T


def _deduplicate_edges(edges: Any, variable_count: int, is_undirected: bool = False) -> Indices:
    """Return the sorted, distinct `edges` as a new array. An undirected edge gets its smaller index first."""
    pairs = np.array(edges, np.int64, order="C").reshape(-1, 2)
    if not len(pairs):
        return pairs
    sources = pairs[:, 0]
    targets = pairs[:, 1]
    if is_undirected:
        keys = np.minimum(sources, targets) * variable_count + np.maximum(sources, targets)
    else:
        keys = sources * variable_count + targets
    keys.sort()
    keys = np.concatenate([keys[:1], keys[1:][keys[1:] > keys[:-1]]])
    np.divmod(keys, variable_count, out=(sources[: keys.size], targets[: keys.size]))
    return pairs[: keys.size]
