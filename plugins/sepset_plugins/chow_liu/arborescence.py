"""The Chu-Liu/Edmonds algorithm for a spanning arborescence of maximum weight."""

import numpy as np

from sepset_kernels.jit import Floats, Indices


def find_max_arborescence(weights: Floats) -> Indices:
    """Return each node's parent in the spanning arborescence of maximum weight, by contracting cycles.

    `weights` has shape (node_count, node_count + 1) and is indexed [child, parent]. The last column is the root.
    """
    node_count = len(weights)
    root = node_count
    weights = weights.copy()
    original_edges = np.arange(weights.size).reshape(weights.shape)
    representatives = np.arange(node_count)
    best_parents = weights.argmax(axis=1)
    contractions = []
    pending_nodes = list(range(node_count))
    while pending_nodes:
        start_node = pending_nodes.pop()
        path: dict[int, None] = {}
        node = start_node
        while node != root and node not in path:
            path[node] = None
            node = int(best_parents[node])
        if node != start_node:
            continue

        # Contract the cycle into `start_node`, keeping the best edge from and to each other node.
        cycle = np.array(list(path))
        columns = np.arange(node_count + 1)
        contractions.append((cycle, original_edges[cycle, best_parents[cycle]], representatives.copy()))
        incoming_weights = weights[cycle] - weights[cycle, best_parents[cycle], None]
        weights[start_node] = incoming_weights.max(axis=0)
        original_edges[start_node] = original_edges[cycle[incoming_weights.argmax(axis=0)], columns]
        outgoing_edges = columns[:-1], cycle[weights[:, cycle].argmax(axis=1)]
        outgoing_weights = weights[outgoing_edges]
        original_edges[:, start_node] = original_edges[outgoing_edges]
        weights[:, cycle] = -np.inf
        weights[:, start_node] = outgoing_weights
        weights[start_node, start_node] = -np.inf
        is_in_cycle = np.zeros(node_count + 1, np.bool_)
        is_in_cycle[cycle] = True
        representatives[is_in_cycle[representatives]] = start_node
        best_parents[is_in_cycle[best_parents]] = start_node
        best_parents[cycle] = root
        best_parents[start_node] = weights[start_node].argmax()
        pending_nodes.append(start_node)

    # Expand each cycle. Its incoming edge replaces the cycle's edge into the node that it enters.
    selected_edges = original_edges[np.arange(node_count), best_parents]
    for cycle, cycle_edges, previous_representatives in reversed(contractions):
        incoming_edge = selected_edges[cycle[0]]
        selected_edges[cycle] = cycle_edges
        selected_edges[previous_representatives[incoming_edge // (node_count + 1)]] = incoming_edge
    return selected_edges % (node_count + 1)
