"""Greedy graph coloring, for updating many variables of a pairwise model at once."""

from sepset_kernels.jit import Codes, Indices, kernel


@kernel(interpretable=True)
def group_indices(keys: Codes, group_starts: Indices, out: Codes) -> None:
    """Sort the indices of `keys` by key, with a stable counting sort.

    keys: (item_count,). group_starts: (group_count + 1,), zeros, written. out: (item_count,), written.
    """
    for key in keys:
        group_starts[key] += 1
    for group in range(1, group_starts.size):
        group_starts[group] += group_starts[group - 1]
    for index in range(keys.size - 1, -1, -1):
        group_starts[keys[index]] -= 1
        out[group_starts[keys[index]]] = index


@kernel(interpretable=True)
def color_greedily(neighbor_starts: Indices, neighbors: Codes, last_users: Codes, colors: Codes) -> None:
    """Give each variable in turn the lowest color that no earlier neighbor has. A plain grid gets a checkerboard.

    neighbor_starts: (variable_count + 1,). neighbors: (2 * edge_count,), the concatenated adjacency lists.
    last_users: (variable_count + 1,), scratch that is filled with -1. colors: (variable_count,), written.
    """
    for variable in range(colors.size):
        for index in range(neighbor_starts[variable], neighbor_starts[variable + 1]):
            if neighbors[index] < variable:
                last_users[colors[neighbors[index]]] = variable
        color = 0
        while last_users[color] == variable:
            color += 1
        colors[variable] = color
