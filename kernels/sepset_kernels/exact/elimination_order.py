"""Greedy elimination orders, by the min-fill, weighted min-fill and min-weight heuristics.

A vertex's fill is the weight of the edges that its elimination would add. It is updated edge by edge, by scanning the
shorter of two adjacency lists, so a sparse graph takes near-linear time even if it has vertices of high degree.
"""

import math

import numpy as np

from sepset_kernels.exact.program import RETAINED
from sepset_kernels.jit import Flags, Indices, Record, Records, create_record_dtype, helper, kernel, numba_inline

VERTEX_DTYPE = create_record_dtype(
    weight=np.float64,  # the weight of an edge is the product of the weights of its endpoints
    noise=np.float64,  # the score is scaled by 1 + noise
    first_edge=np.int64,  # the head of its adjacency list, which 0 terminates
    degree=np.int64,
    neighbor_weight=np.float64,  # the sum over its neighbors
    log_size=np.float64,
    log_clique_size=np.float64,
    fill=np.float64,
    score=np.float64,
    is_eliminated=np.bool_,
    is_on_frontier=np.bool_,  # it adjoins a vertex whose elimination added edges, or an eliminated frontier vertex
    is_stale=np.bool_,  # its score is out of date
    next_stale_vertex=np.int64,
)

SEARCH_STATE_DTYPE = create_record_dtype(
    next_factor=np.int64,  # the next factor whose edges are added
    order_length=np.int64,
    entry_count=np.float64,  # the sum of the clique sizes
    edge_row_count=np.int64,  # the rows of `edges` in use: two for each edge
    visit_count=np.int64,  # list entries visited, as a measure of work
    first_stale_vertex=np.int64,  # the head of the list of stale vertices, or -1
)

# The statuses of `extend_greedy_order`.
DONE = 0
PAUSED = 1
EDGE_TABLE_FULL = 2

# The columns of `edges`.
_ENDPOINT = 0
_NEXT_EDGE = 1
_HASH_KEY = 2

_HASH_MULTIPLIER = 0x1E3779B97F4A7C15  # for multiplicative hashing
_VISITS_PER_CALL = 1 << 22  # Python handles interrupts and time limits between calls
_PRIORITY_SPACING = 100  # exceeds the log of any score, so that the priorities do not overlap


@kernel(interpretable=True)
def extend_greedy_order(
    scope_starts: Indices,
    scope_variables: Indices,
    factor_mask: Flags,
    variables: Records,
    vertices: Records,
    edges: Indices,
    tournament_tree: Indices,
    search_states: Records,
    order: Indices,
    size_weight: float,
    prefer_frontier: bool,
    max_entry_count: float,
) -> int:
    """Eliminate vertices greedily until none is left or the cliques exceed `max_entry_count`, and return a status.

    Call it again with the same arguments while it returns `PAUSED`. A vertex's score is its fill plus `size_weight`
    times the log size of its clique. `prefer_frontier` keeps the elimination next to the vertices already eliminated.

    scope_starts: (factor_count + 1,). scope_variables: (slot_count,). factor_mask: (factor_count,).
    variables: (variable_count + 1,); `clique_size` is written. order: (variable_count + 1,), written.
    vertices: (variable_count + 1,), updated; initially zero except for `weight` and `noise`.
    edges: (a power of two, 3), updated: two columns of adjacency lists, and one of a hash set of edges.
    tournament_tree: (2 * variable_count + 2,), updated. search_states: (1,), updated. The last three start as zeros.
    """
    variable_count = variables.size - 1
    search_state = search_states[0]
    visit_limit = search_state.visit_count + _VISITS_PER_CALL
    if search_state.visit_count == 0:
        search_state.first_stale_vertex = -1
        search_state.visit_count = 1
        vertices[variable_count].score = math.inf  # the sentinel, which loses every comparison
        for vertex_index in range(variable_count):
            variable = variables[vertex_index]
            vertex = vertices[vertex_index]
            vertex.is_eliminated = (variable.size == 1) | (not variable.is_included)
            tournament_tree[vertex_index] = tournament_tree[variable_count + vertex_index] = variable_count
            if not vertex.is_eliminated:
                vertex.log_size = vertex.log_clique_size = math.log(variable.size)
                tournament_tree[variable_count + vertex_index] = vertex_index
                _invalidate_score(vertices, search_state, vertex_index)
            search_state.visit_count += vertex.is_eliminated
    for factor in range(search_state.next_factor, factor_mask.size):
        if search_state.visit_count > visit_limit:
            return PAUSED
        # The range is empty for an excluded factor.
        for slot in range(scope_starts[factor], scope_starts[factor + 1] * factor_mask[factor]):
            for earlier_slot in range(scope_starts[factor], slot):
                if not _add_edge(vertices, edges, search_state, scope_variables[slot], scope_variables[earlier_slot]):
                    return EDGE_TABLE_FULL
        search_state.next_factor += 1
    while search_state.visit_count <= visit_limit:
        _update_scores(variables, vertices, tournament_tree, search_state, size_weight, prefer_frontier)
        best_vertex = tournament_tree[1]
        if vertices[best_vertex].score == math.inf:
            return DONE
        variables[best_vertex].clique_size = math.exp(vertices[best_vertex].log_clique_size)
        search_state.entry_count += variables[best_vertex].clique_size
        if search_state.entry_count > max_entry_count:
            return DONE
        order[search_state.order_length] = best_vertex
        search_state.order_length += 1
        if not _eliminate_vertex(vertices, edges, search_state, best_vertex):
            return EDGE_TABLE_FULL
    return PAUSED


@numba_inline
def _eliminate_vertex(vertices: Records, edges: Indices, search_state: Record, vertex_index: int) -> bool:
    """Connect the neighbors of a vertex to each other and remove it. Return False if the edge table is full.

    The arrays are as in `extend_greedy_order`, and are updated.
    """
    vertex = vertices[vertex_index]
    has_fill = vertex.fill > 0
    edge = vertex.first_edge * has_fill
    while edge:
        later_edge = 0 if vertices[edges[edge, _ENDPOINT]].is_eliminated else edges[edge, _NEXT_EDGE]
        while later_edge:
            if not _add_edge(vertices, edges, search_state, edges[edge, _ENDPOINT], edges[later_edge, _ENDPOINT]):
                return False
            later_edge = edges[later_edge, _NEXT_EDGE]
        edge = edges[edge, _NEXT_EDGE]
    vertex.is_eliminated = True
    _invalidate_score(vertices, search_state, vertex_index)
    edge = vertex.first_edge
    while edge:
        neighbor = vertices[edges[edge, _ENDPOINT]]
        if not neighbor.is_eliminated:
            # The total weight of the vertices that adjoin `neighbor` but not `vertex`.
            nonadjacent_weight = neighbor.neighbor_weight - vertex.weight - vertex.neighbor_weight + neighbor.weight
            neighbor.fill -= vertex.weight * nonadjacent_weight
            neighbor.neighbor_weight -= vertex.weight
            neighbor.log_clique_size -= vertex.log_size
            neighbor.degree -= 1
            neighbor.is_on_frontier |= has_fill or vertex.is_on_frontier
            _invalidate_score(vertices, search_state, edges[edge, _ENDPOINT])
        edge = edges[edge, _NEXT_EDGE]
    return True


@helper
def _add_edge(vertices: Records, edges: Indices, search_state: Record, source_index: int, target_index: int) -> bool:
    """Add an undirected edge if it is new, and update the fill that it affects. Return False if the table is full.

    The arrays are as in `extend_greedy_order`, and are updated.
    """
    if vertices[source_index].degree > vertices[target_index].degree:
        source_index, target_index = target_index, source_index
    source = vertices[source_index]
    target = vertices[target_index]
    search_state.visit_count += 1
    if source.is_eliminated or target.is_eliminated:
        return True
    slot, key = _find_hash_slot(edges, source_index, target_index)
    if edges[slot, _HASH_KEY]:
        return True
    if search_state.edge_row_count + 3 > len(edges):
        return False
    edges[slot, _HASH_KEY] = key
    search_state.visit_count += 4 + source.degree
    common_neighbor_weight = 0.0
    edge = source.first_edge
    previous_edge = 0
    while edge:
        neighbor_index = edges[edge, _ENDPOINT]
        if vertices[neighbor_index].is_eliminated and previous_edge:
            edges[previous_edge, _NEXT_EDGE] = edges[edge, _NEXT_EDGE]  # lazy deletion
        else:
            previous_edge = edge
            if not vertices[neighbor_index].is_eliminated:
                neighbor_slot = _find_hash_slot(edges, neighbor_index, target_index)[0]
                if edges[neighbor_slot, _HASH_KEY]:
                    common_neighbor_weight += vertices[neighbor_index].weight
                    vertices[neighbor_index].fill -= source.weight * target.weight
                    _invalidate_score(vertices, search_state, neighbor_index)
        edge = edges[edge, _NEXT_EDGE]
    for _ in range(2):  # once in each direction
        source.fill += target.weight * (source.neighbor_weight - common_neighbor_weight)
        source.neighbor_weight += target.weight
        source.log_clique_size += target.log_size
        source.degree += 1
        search_state.edge_row_count += 1
        edges[search_state.edge_row_count, _ENDPOINT] = target_index
        edges[search_state.edge_row_count, _NEXT_EDGE] = source.first_edge
        source.first_edge = search_state.edge_row_count
        source, target = target, source
        source_index, target_index = target_index, source_index
    return True


@helper
def _find_hash_slot(edges: Indices, source_index: int, target_index: int) -> tuple[int, int]:
    """Return the row of `edges` that holds an edge's key or is free for it, by linear probing, and that key."""
    key = (source_index << 32) + target_index if source_index > target_index else (target_index << 32) + source_index
    slot_mask = len(edges) - 1
    slot = (key * _HASH_MULTIPLIER >> 32) & slot_mask
    while edges[slot, _HASH_KEY] != 0 and edges[slot, _HASH_KEY] != key:
        slot = (slot + 1) & slot_mask
    return slot, key


@helper
def _invalidate_score(vertices: Records, search_state: Record, vertex_index: int) -> None:
    """Add a vertex to the list of those whose score must be recomputed."""
    vertex = vertices[vertex_index]
    if not vertex.is_stale:
        vertex.is_stale = True
        vertex.next_stale_vertex = search_state.first_stale_vertex
        search_state.first_stale_vertex = vertex_index


@numba_inline
def _update_scores(
    variables: Records,
    vertices: Records,
    tournament_tree: Indices,
    search_state: Record,
    size_weight: float,
    prefer_frontier: bool,
) -> None:
    """Recompute the stale scores, and update the tournament tree, whose entry 1 is the vertex of lowest score.

    The arrays are as in `extend_greedy_order`.
    """
    variable_count = vertices.size - 1
    while search_state.first_stale_vertex >= 0:
        vertex_index = search_state.first_stale_vertex
        vertex = vertices[vertex_index]
        search_state.first_stale_vertex = vertex.next_stale_vertex
        vertex.is_stale = False
        # Within a phase, simplicial vertices come first, since eliminating them is always safe; then the frontier.
        is_deferred = prefer_frontier > vertex.is_on_frontier
        priority = 3 * variables[vertex_index].phase + (vertex.fill > 0) * (1 + is_deferred)
        cost = (vertex.fill + size_weight * vertex.log_clique_size) * (1 + vertex.noise)
        vertex.score = _PRIORITY_SPACING * priority + math.log(1 + cost)
        if vertex.is_eliminated | (variables[vertex_index].phase == RETAINED):
            vertex.score = math.inf
        search_state.visit_count += 6
        tree_node = (variable_count + vertex_index) >> 1
        while tree_node:
            left_winner = tournament_tree[2 * tree_node]
            right_winner = tournament_tree[2 * tree_node + 1]
            winner = left_winner if vertices[left_winner].score <= vertices[right_winner].score else right_winner
            if winner == tournament_tree[tree_node] and winner != vertex_index and search_state.order_length:
                break
            tournament_tree[tree_node] = winner
            tree_node >>= 1
