"""The connected components of a graph over integer nodes."""

import numpy as np

from sepset.utils.typing import Indices


def label_connected_components(node_count: int, edges: Indices, strongly_connected: bool = False) -> Indices:
    """Compute the connected component of each node.

    Parameters
    ----------
    node_count : int
        The number of nodes.
    edges : ndarray of shape (edge_count, 2)
        The source and the target node of each edge.
    strongly_connected : bool, default False
        Whether to treat the edges as directed and find the strongly connected components.

    Returns
    -------
    ndarray of shape (node_count,)
        The component index of each node.
    """
    if not len(edges):
        return np.arange(node_count)
    from scipy.sparse import coo_array, csgraph

    edge_indicators = np.ones(len(edges), np.bool_)
    adjacency = coo_array((edge_indicators, (edges[:, 0], edges[:, 1])), (node_count, node_count))
    connection_type = "strong" if strongly_connected else "weak"
    _, component_indices = csgraph.connected_components(adjacency, strongly_connected, connection_type)
    return component_indices.astype(np.int64)  # type: ignore[no-any-return]
