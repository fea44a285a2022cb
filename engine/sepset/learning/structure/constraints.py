"""The user's constraints on a graph, and the validation of a search's result against them."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from sepset.data.domain import Domain
from sepset.errors import ModelError, Unsupported
from sepset.graphs.cycles import find_directed_cycle
from sepset.graphs.edge_lists import as_edges
from sepset.graphs.mixed_graph import MixedGraph
from sepset.utils.names import format_values
from sepset.utils.typing import Flags, Indices

_EDGE_TYPES = (tuple, list, np.ndarray)

type ParentSet = tuple[int, ...]
"""Variable indices in increasing order."""


class GraphConstraints:
    """The allowed and the required edges, and the limit on the number of parents.

    `is_allowed` is indexed [child, parent]. The constructor clears its diagonal, and makes it read-only.
    """

    def __init__(self, is_allowed: Flags, required_parents: list[ParentSet], max_parents: int) -> None:
        np.fill_diagonal(is_allowed, False)
        is_allowed.flags.writeable = False
        self.is_allowed = is_allowed
        self.required_parents = tuple(required_parents)
        self.max_parents = max_parents
        has_forbidden_parent = (is_allowed.sum(axis=1) < len(is_allowed) - 1).tolist()
        self.is_restricted = [
            flag or bool(parents) for flag, parents in zip(has_forbidden_parent, required_parents, strict=True)
        ]
        """Whether each variable has a forbidden or a required parent."""
        self.has_constraints = any(self.is_restricted) or max_parents < len(is_allowed) - 1

    @classmethod
    def from_input(cls, domain: Domain, required: Any, forbidden: Any, max_parents: int) -> GraphConstraints:
        """Encode the arguments of `learn_structure`, or raise `ModelError` if no graph satisfies them."""
        names = domain.variables
        required_edges = _encode_edges(domain, required)
        is_allowed = np.ones((len(domain), len(domain)), np.bool_)
        for parent, child in _encode_edges(domain, forbidden):
            is_allowed[child, parent] = False
        for parent, child in required_edges:
            if not is_allowed[child, parent]:
                raise ModelError(f"The edge {(names[parent], names[child])} is both required and forbidden.")
        required_parents = to_parent_sets(required_edges, len(domain))
        for child, parents in enumerate(required_parents):
            if len(parents) > max_parents:
                parent_names = format_values([names[parent] for parent in parents])
                raise ModelError(
                    f"{names[child]!r} is required to have the parents {parent_names}, but may have at most "
                    f"{max_parents}."
                )
        if required_edges:
            MixedGraph(len(domain), required_edges).require_acyclic(names)
        if max_parents == 0:
            is_allowed[:] = False
        return cls(is_allowed, required_parents, max_parents)

    def allows_family(self, child: int, parents: ParentSet) -> bool:
        """Return whether `parents` has all the required parents of `child`, no forbidden one, and not too many."""
        if len(parents) > self.max_parents:
            return False
        if not self.is_restricted[child]:
            return True
        has_required_parents = set(self.required_parents[child]).issubset(parents)
        return has_required_parents and all(self.is_allowed[child, parent] for parent in parents)

    def find_allowed_changes(self, children: Indices, is_parent: Flags) -> tuple[Flags, Flags]:
        """Return whether each family is allowed, and whether each variable may be added to or removed from it."""
        parent_counts = np.count_nonzero(is_parent, axis=1)
        is_required = self._is_required[children]
        is_allowed = self.is_allowed[children]
        has_violation = np.where(is_parent, ~is_allowed, is_required).any(axis=1) | (parent_counts > self.max_parents)
        is_addable = is_allowed & (parent_counts < self.max_parents)[:, None]
        return ~has_violation, np.where(is_parent, ~is_required, is_addable)

    @cached_property
    def _is_required(self) -> Flags:
        """Whether each edge is required, indexed [child, parent]."""
        is_required = np.zeros(self.is_allowed.shape, np.bool_)
        for child, parents in enumerate(self.required_parents):
            is_required[child, list(parents)] = True
        return is_required

    def validate_result(self, edges: Any, domain: Domain, search_name: str) -> list[ParentSet]:
        """Return the parent sets of a search's `edges`, or raise an error that names the search and its defect."""
        names = domain.variables
        parent_sets = to_parent_sets(_validate_edges(edges, domain, search_name), len(domain))
        prefix = f"The search {search_name!r} returned a graph"
        for child, parents in enumerate(parent_sets):
            if not self.allows_family(child, parents):
                raise ModelError(f"{prefix} {self._describe_violation(child, parents, domain)}.")
        cycle: Any = find_directed_cycle(dict(enumerate(parent_sets)))
        if cycle:
            raise ModelError(f"{prefix} with the cycle {' -> '.join(repr(names[index]) for index in cycle)}.")
        return parent_sets

    def _describe_violation(self, child: int, parents: ParentSet, domain: Domain) -> str:
        names = domain.variables
        if len(parents) > self.max_parents:
            return f"in which {names[child]!r} has {len(parents)} parents, but max_parents is {self.max_parents}"
        for parent in parents:
            if not self.is_allowed[child, parent]:
                return f"with the forbidden edge {(names[parent], names[child])}"
        missing_parent = min(set(self.required_parents[child]) - set(parents))
        return f"without the required edge {(names[missing_parent], names[child])}"


def to_parent_sets(edges: Iterable[tuple[int, int]], variable_count: int) -> list[ParentSet]:
    """Return the parents of each variable, from (parent, child) pairs that may have duplicates."""
    parent_sets: list[ParentSet] = [()] * variable_count
    for parent, child in sorted(set(edges)):
        parent_sets[child] += (parent,)
    return parent_sets


def to_mixed_graph(parent_sets: list[ParentSet]) -> MixedGraph:
    """Return the directed graph with these parents."""
    edges = [(parent, child) for child, parents in enumerate(parent_sets) for parent in parents]
    return MixedGraph(len(parent_sets), edges)


def _encode_edges(domain: Domain, edges: Any) -> list[tuple[int, int]]:
    """Convert a networkx graph or an iterable of edges to pairs of indices."""
    if hasattr(edges, "has_edge"):
        edges = edges.edges()
    return [
        (domain.get_index(parent, "the frame"), domain.get_index(child, "the frame"))
        for parent, child in as_edges(edges)
    ]


def _validate_edges(edges: Any, domain: Domain, search_name: str) -> list[tuple[int, int]]:
    """Return the result of a search as pairs of Python integers."""
    requirement = f"The search {search_name!r} must return (parent, child) pairs of different variable indices"
    if not isinstance(edges, list):
        raise ModelError(f"{requirement}, but returned {edges!r:.80}.")
    indices = range(len(domain))
    pairs = []
    for edge in edges:
        items = tuple(edge) if isinstance(edge, _EDGE_TYPES) else ()
        has_marks = len(items) == 3 and isinstance(items[2], str)
        is_pair = len(items) == 2 + has_marks and _is_index(items[0], indices) and _is_index(items[1], indices)
        if not is_pair or items[0] == items[1]:
            raise ModelError(f"{requirement} from 0 to {len(domain) - 1}, but returned the edge {edge!r:.80}.")
        if has_marks and items[2] != "-->":
            raise Unsupported(
                f"The search {search_name!r} returned the edge {domain.variables[items[0]]!r} {items[2]} "
                f"{domain.variables[items[1]]!r}, but learn_structure needs directed edges. Select another method."
            )
        pairs.append((int(items[0]), int(items[1])))
    return pairs


def _is_index(value: Any, indices: range) -> bool:
    return (type(value) is int or isinstance(value, np.integer)) and int(value) in indices
