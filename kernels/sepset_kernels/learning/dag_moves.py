"""A directed acyclic graph whose families are rows of a `FamilyCache`, and the selection of its best move."""

from typing import NamedTuple

import numpy as np

from sepset_kernels.jit import Bits, Floats, Indices, get_pointer, helper, llvm_inline
from sepset_kernels.learning.family_cache import EVALUATED_COUNT, FamilyCache

TOGGLE_MOVE = 0
"""Add the edge if it is absent, and otherwise remove it."""
REVERSE_MOVE = 1
NO_MOVE = 2
NO_PAIR = -1

_UP_TO_DATE = -1
SCORE_RELATIVE_ERROR = 1e-11  # a smaller difference between two gains may be rounding error


class SearchGraph(NamedTuple):
    """A graph, with the ancestors of its variables and a tabu list."""

    families: Indices
    """(variable_count,): the family of each variable. Change it only by `set_family`."""
    ancestors: Bits
    """(variable_count, word_count): the bit set of each variable's ancestors."""
    visited_counts: Indices
    """(variable_count,): `_UP_TO_DATE`, or the number of parents that the update of `ancestors` has visited."""
    stack: Indices
    """(variable_count,): scratch space for that update."""
    improved_children: Bits
    """(variable_count + 1, word_count): for each variable, the bit set of the children that gain by adding or removing
    it. The last row has the children that can do so without creating a cycle."""
    indexed_families: Indices
    """(variable_count,): the families that `improved_children` describes."""
    tabu_pairs: Indices
    """(tenure,): the results of `get_pair_key` for the edges that may not change, or `NO_PAIR`."""


@helper
def set_family(graph: SearchGraph, child: int, family: int) -> None:
    """Replace the family of `child`, and mark its ancestors and those of its descendants as outdated."""
    if graph.families[child] != family and graph.visited_counts[child] == _UP_TO_DATE:
        graph.visited_counts[child] = 0
        for variable in range(graph.families.size):
            if has_bit(graph.ancestors, variable, child):
                graph.visited_counts[variable] = 0
    graph.families[child] = family


@helper
def set_families(graph: SearchGraph, families: Indices) -> None:
    """Replace the family of each variable by that in families: (variable_count,)."""
    for child in range(families.size):
        if graph.families[child] != families[child]:
            set_family(graph, child, families[child])


@helper
def update_ancestors(cache: FamilyCache, graph: SearchGraph) -> bool:
    """Recompute the outdated rows of `graph.ancestors` by depth-first search, and return False if there is a cycle."""
    ancestors = graph.ancestors
    visited_counts = graph.visited_counts
    for root in range(visited_counts.size):
        graph.stack[0] = root
        depth = -1 if visited_counts[root] == _UP_TO_DATE else 0
        while depth >= 0:
            child = graph.stack[depth]
            parents = get_pointer(cache.parents, graph.families[child] * visited_counts.size)
            if visited_counts[child] < parents[0]:
                visited_counts[child] += 1
                parent = parents[visited_counts[child]]
                if visited_counts[parent] > 0:
                    for position in range(depth + 1):
                        visited_counts[graph.stack[position]] = 0
                    return False
                if visited_counts[parent] == 0:
                    depth += 1
                    graph.stack[depth] = parent
                continue
            for word_index in range(ancestors.shape[1]):
                ancestors[child, word_index] = 0
            for position in range(1, parents[0] + 1):
                parent = parents[position]
                for word_index in range(ancestors.shape[1]):
                    ancestors[child, word_index] |= ancestors[parent, word_index]
                ancestors[child, parent >> 6] |= np.uint64(1) << np.uint64(parent & 63)
            visited_counts[child] = _UP_TO_DATE
            depth -= 1
    return True


@helper
def find_best_move(
    cache: FamilyCache, graph: SearchGraph, min_gain: float, aspiration_gain: float, tolerance: float
) -> tuple[int, int, int, float]:
    """Return the type, child, parent and gain of the best move that keeps the graph acyclic.

    The move changes no pending family. It gains more than `min_gain`, and if it is tabu, also more than
    `aspiration_gain`. The type is `NO_MOVE` if there is no such move.

    Of two gains within `tolerance` of each other, the first counts as the larger. Rounding errors then do not select
    among equivalent graphs, and an edge whose direction has no effect on the score follows the order of the columns.
    """
    update_ancestors(cache, graph)
    _update_improved_children(cache, graph)
    variable_count = graph.families.size
    evaluated_count = cache.counts[EVALUATED_COUNT]
    best_move = (NO_MOVE, 0, 0, 0.0)
    for child in range(variable_count - 1, -1, -1):
        family = graph.families[child]
        if family >= evaluated_count:
            continue
        gains = get_pointer(cache.gains, family * variable_count)
        may_improve = min_gain < 0 or has_bit(graph.improved_children, variable_count, child)
        for parent in range(variable_count if may_improve and cache.max_gains[family] > min_gain else 0):
            gain = gains[parent]
            is_best = gain > min_gain and not has_bit(graph.ancestors, parent, child)
            if is_best and (gain > aspiration_gain or not _is_tabu(graph.tabu_pairs, child, parent)):
                min_gain = gain + tolerance
                best_move = (TOGGLE_MOVE, child, parent, gain)
        parents = get_pointer(cache.parents, family * variable_count)
        for position in range(1, parents[0] + 1):
            parent = int(np.int64(parents[position]))
            if graph.families[parent] >= evaluated_count:
                continue
            gain = gains[parent] + cache.gains[graph.families[parent], child]
            is_best = gain > min_gain and (gain > aspiration_gain or not _is_tabu(graph.tabu_pairs, child, parent))
            for other_position in range(1, parents[0] + 1 if is_best else 0):
                is_best &= not has_bit(graph.ancestors, int(np.int64(parents[other_position])), parent)
            if is_best:
                min_gain = gain + tolerance
                best_move = (REVERSE_MOVE, child, parent, gain)
    return best_move


@helper
def _update_improved_children(cache: FamilyCache, graph: SearchGraph) -> None:
    """Recompute `graph.improved_children`. Near an optimum, it saves scanning the many gains that a cycle forbids."""
    improved_children = graph.improved_children
    variable_count, word_count = graph.ancestors.shape
    for child in range(variable_count):
        family = graph.families[child]
        if family != graph.indexed_families[child] and family < cache.counts[EVALUATED_COUNT]:
            graph.indexed_families[child] = family
            child_bit = np.uint64(1) << np.uint64(child & 63)
            for parent in range(variable_count):
                word = improved_children[parent, child >> 6] & ~child_bit
                improved_children[parent, child >> 6] = word | child_bit if cache.gains[family, parent] > 0 else word
    for word_index in range(word_count):
        improved_children[variable_count, word_index] = 0
    for parent in range(variable_count):
        for word_index in range(word_count):
            acyclic_children = improved_children[parent, word_index] & ~graph.ancestors[parent, word_index]
            improved_children[variable_count, word_index] |= acyclic_children


@helper
def sum_scores(scores: Floats, families: Indices) -> tuple[float, float]:
    """Return the score of a graph without pending families, and a bound on its rounding error.

    scores: (capacity,). families: (variable_count,).
    """
    total_score = 0.0
    magnitude = 0.0
    for family in families:
        total_score += scores[family]
        magnitude += abs(scores[family])
    return total_score, SCORE_RELATIVE_ERROR * magnitude


@llvm_inline
def get_pair_key(first: int, second: int) -> int:
    """Return a number that identifies two variables, regardless of their order."""
    return (first << 32) + second if first < second else (second << 32) + first


@llvm_inline
def has_bit(bit_sets: Bits, row: int, variable: int) -> bool:
    """Return whether the bit of `variable` is set in a row of bit_sets: (row_count, word_count)."""
    word = bit_sets[row, variable >> 6]
    return (word >> np.uint64(variable & 63)) & np.uint64(1) > 0  # type: ignore[no-any-return]


@helper
def _is_tabu(tabu_pairs: Indices, child: int, parent: int) -> bool:
    """Return whether tabu_pairs: (tenure,) has the key of this edge."""
    pair_key = get_pair_key(child, parent)
    is_tabu = False
    for tabu_key in tabu_pairs:
        is_tabu |= tabu_key == pair_key
    return is_tabu
