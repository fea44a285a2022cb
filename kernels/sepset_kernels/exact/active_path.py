"""Breadth-first search for an active path in a chain graph, which generalizes Bayes-ball to undirected edges.

A section is a maximal run of undirected edges on a path, or a single variable. It is a collider if the path has a
directed edge into it at both ends. A path is active if each collider is observed or has an observed descendant, and no
other section is observed.
"""

from sepset_kernels.jit import Codes, Indices, kernel

# Edge types: the relation of an edge's other endpoint to the current variable.
NEIGHBOR = 0
CHILD = 1
PARENT = 2

# The mode of a search state describes the current section. A state is 3 * variable + mode.
_NO_INCOMING_EDGE = 0
_INCOMING_EDGE = 1
_INCOMING_EDGE_AND_EVIDENCE = 2

# Bit flags of a variable.
_IS_OBSERVED = 1
_IS_EVIDENCE_ANCESTOR = 2
_IS_TARGET = 4


@kernel(interpretable=True)
def find_active_path(
    edge_starts: Indices,
    edge_endpoints: Indices,
    edge_types: Codes,
    query_variables: Indices,
    source_count: int,
    observed_count: int,
    scratch: Codes,
) -> int:
    """Return the length of a shortest active path from a source to a target, or 0 if there is none.

    edge_starts: (variable_count + 1,), the start of each variable's adjacency list.
    edge_endpoints, edge_types: (adjacency_count,), the other endpoint of each edge, and its relation.
    query_variables: (source_count + observed_count + target_count,), in that order.
    scratch: (7 * variable_count,), zeros. On return it starts with the path, from the target to the source.
    """
    variable_count = edge_starts.size - 1
    queue = scratch[: 3 * variable_count]
    predecessors = scratch[3 * variable_count : 6 * variable_count]  # the state plus 1; 0 if unvisited; -1 at a source
    flags = scratch[6 * variable_count :]

    queue_start = queue_stop = 0
    for i in range(source_count, query_variables.size):
        is_observed = i < source_count + observed_count
        flags[query_variables[i]] |= _IS_OBSERVED | _IS_EVIDENCE_ANCESTOR if is_observed else _IS_TARGET
        if is_observed:
            queue[queue_stop] = query_variables[i]
            queue_stop += 1
    while queue_start < queue_stop:
        variable = queue[queue_start]
        queue_start += 1
        for edge in range(edge_starts[variable], edge_starts[variable + 1]):
            if edge_types[edge] != CHILD and not flags[edge_endpoints[edge]] & _IS_EVIDENCE_ANCESTOR:
                flags[edge_endpoints[edge]] |= _IS_EVIDENCE_ANCESTOR
                queue[queue_stop] = edge_endpoints[edge]
                queue_stop += 1

    queue_start = queue_stop = 0
    for i in range(source_count):
        if not flags[query_variables[i]] & _IS_OBSERVED:
            queue[queue_stop] = 3 * query_variables[i]
            predecessors[3 * query_variables[i]] = -1
            queue_stop += 1
    while queue_start < queue_stop:
        state = queue[queue_start]
        queue_start += 1
        variable = state // 3
        mode = state % 3
        if flags[variable] & _IS_TARGET and mode != _INCOMING_EDGE_AND_EVIDENCE:
            path_length = 0
            while state >= 0:
                queue[path_length] = state // 3
                state = predecessors[state] - 1
                path_length += 1
            return path_length
        for edge in range(edge_starts[variable], edge_starts[variable + 1]):
            endpoint = edge_endpoints[edge]
            edge_type = edge_types[edge]
            next_mode = mode
            if edge_type != NEIGHBOR:
                next_mode = _INCOMING_EDGE if edge_type == CHILD else _NO_INCOMING_EDGE
            if edge_type == CHILD and mode == _INCOMING_EDGE_AND_EVIDENCE:
                continue
            if edge_type == PARENT and mode != _NO_INCOMING_EDGE and not flags[variable] & _IS_EVIDENCE_ANCESTOR:
                continue
            if flags[endpoint] & _IS_OBSERVED:
                if next_mode == _NO_INCOMING_EDGE:
                    continue
                next_mode = _INCOMING_EDGE_AND_EVIDENCE
            next_state = 3 * endpoint + next_mode
            if predecessors[next_state] == 0:
                queue[queue_stop] = next_state
                predecessors[next_state] = state + 1
                queue_stop += 1
    return 0
