"""Detection of blocks of equations that differ only in their variables and parameters, and so can share one plan."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sepset import toolkit
from sepset_kernels.jit import Flags, Indices
from sepset_plugins.gaussian.network import HybridNetwork

_MIN_BLOCK_COUNT = 4  # fewer blocks are planned separately
_MAX_COMPONENT_COUNT = 1 << 12  # for a block with more, the time for planning is negligible


class IsomorphicBlocks(NamedTuple):
    """Blocks of equations with the same structure. The first is the one that is planned."""

    equations: Indices
    """(block_count, equation_count)"""
    variables: Indices
    """(block_count, variable_count), the variables in those equations, in ascending order."""

    def map_variables(self, variables: Indices) -> Indices:
        """Return the counterparts of some `variables` of the first block, with one row for each block."""
        return self.variables[:, self.variables[0].searchsorted(variables)]


def find_isomorphic_blocks(
    network: HybridNetwork, equations: Indices, is_observed: Flags, roles: Indices
) -> Iterator[IsomorphicBlocks]:
    """Yield the classes of blocks that have the same structure, numbers of states and `roles` of their variables.

    A block is a connected component of `equations`, which are adjacent if they share an unknown. A class is skipped if
    all its blocks have the same hidden discrete parents, because they then form one system anyway.
    """
    if equations.size < _MIN_BLOCK_COUNT or is_observed[network.discrete_indices].all():
        return
    equations = np.sort(equations)
    arities, term_variables = network.get_scopes(equations)
    term_equations = equations.repeat(arities)
    is_unknown = network.is_continuous[term_variables] & ~is_observed[term_variables]
    edges = np.stack([term_variables, term_equations], axis=1)[is_unknown]
    term_blocks = toolkit.label_connected_components(is_observed.size, edges)[term_equations]
    block_sizes = np.bincount(term_blocks)[term_blocks]
    order = np.lexsort([term_blocks, block_sizes])
    for equal_size_terms in np.split(order, np.flatnonzero(np.diff(block_sizes[order])) + 1):
        block_terms = equal_size_terms.reshape(-1, block_sizes[equal_size_terms[0]])
        if len(block_terms) < _MIN_BLOCK_COUNT:
            continue
        block_equations = term_equations[block_terms]
        block_variables = term_variables[block_terms]
        signatures = [
            _compute_dense_ranks(block_equations),
            _compute_dense_ranks(block_variables),
            network.sizes[block_variables],
            roles[block_variables],
        ]
        for block_indices in _group_equal_rows(np.concatenate(signatures, axis=1)):
            blocks = IsomorphicBlocks(
                _select_distinct_columns(block_equations[block_indices]),
                _select_distinct_columns(block_variables[block_indices]),
            )
            first_variables = blocks.variables[0]
            is_hidden_parent = (network.sizes[first_variables] > 0) & ~is_observed[first_variables]
            hidden_parents = blocks.map_variables(first_variables[is_hidden_parent])
            component_count = network.sizes[hidden_parents[0]].prod(dtype=float)
            if (hidden_parents != hidden_parents[0]).any() and component_count <= _MAX_COMPONENT_COUNT:
                yield blocks


def _compute_dense_ranks(matrix: Indices) -> Indices:
    """Return the rank of each entry among the distinct values of its row."""
    order = matrix.argsort(axis=1)
    is_new_value = np.diff(np.take_along_axis(matrix, order, axis=1), prepend=-1) > 0
    ranks = np.empty_like(matrix)
    np.put_along_axis(ranks, order, is_new_value.cumsum(axis=1), axis=1)
    return ranks


def _group_equal_rows(matrix: Indices) -> list[list[int]]:
    """Return the indices of each group of at least `_MIN_BLOCK_COUNT` equal rows."""
    groups: dict[bytes, list[int]] = {}
    for row_index, row in enumerate(matrix):
        groups.setdefault(row.tobytes(), []).append(row_index)
    return [group for group in groups.values() if len(group) >= _MIN_BLOCK_COUNT]


def _select_distinct_columns(matrix: Indices) -> Indices:
    """Return one column of `matrix` for each distinct value of its first row, in ascending order of that value."""
    return matrix[:, np.unique(matrix[0], return_index=True)[1]]
