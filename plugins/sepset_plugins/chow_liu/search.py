"""Chow-Liu trees. Constraints and scores can depend on the direction of an edge, so the tree is an arborescence."""

import math
from collections.abc import Iterable

import numpy as np

import sepset as ss
from sepset.plugin import SearchProblem, suggestion
from sepset_kernels.jit import Floats
from sepset_plugins.chow_liu.arborescence import find_max_arborescence

_MAX_BATCH_GAINS = 1 << 20
_EDGE_BONUS = 1.0  # so that independent variables are also connected
_FIRST_ROOT_BONUS = 1e-5  # every root gives the same likelihood, so this only has to exceed rounding error


def find_best_tree(problem: SearchProblem) -> list[tuple[int, int]]:
    """Return the edges of the best tree, and those from the common parents to its variables."""
    common_parents = _get_common_parents(problem)
    tree_variables = [variable for variable in range(len(problem.variables)) if variable not in common_parents]
    weights = _compute_edge_weights(problem, tree_variables, common_parents)
    weights[0, -1] += _FIRST_ROOT_BONUS
    edges = [(parent, child) for parent in common_parents for child in tree_variables]
    for child, parent_position in zip(tree_variables, find_max_arborescence(weights).tolist(), strict=True):
        if parent_position < len(tree_variables):
            edges.append((tree_variables[parent_position], child))
    return edges


def _compute_edge_weights(problem: SearchProblem, tree_variables: list[int], common_parents: tuple[int, ...]) -> Floats:
    """Return the weight of each edge among `tree_variables` by [child, parent], with a last column for no parent."""
    names = problem.variables
    children = np.array(tree_variables)
    weights = np.zeros((children.size, children.size + 1))
    is_parent = np.zeros((children.size, len(names)), np.bool_)
    for row, child in enumerate(tree_variables):
        required_parents = [parent for parent in problem.required_parents[child] if parent not in common_parents]
        if len(required_parents) > 1:
            parent_names = ", ".join(repr(names[parent]) for parent in required_parents)
            raise ss.ModelError(
                f"{names[child]!r} is required to have the parents {parent_names}, but may have at most 1 in a tree."
            )
        is_parent[row, [*common_parents, *required_parents]] = True
    batch_size = max(_MAX_BATCH_GAINS // len(names), 1)
    for start in range(0, children.size, batch_size):
        rows = slice(start, start + batch_size)
        family_scores, gains = problem.compute_batch_gains(children[rows], is_parent[rows])
        if family_scores.min() == -math.inf:
            name = names[children[rows][family_scores.argmin()]]
            raise ss.ModelError(
                f"common_parents cannot be parents of {name!r}, because a constraint or the score forbids it."
            )
        weights[rows, :-1] = gains[:, children] + _EDGE_BONUS
    for row, column in np.argwhere(is_parent[:, children]).tolist():
        weights[row] = -np.inf
        weights[row, column] = 0
    return weights


def _get_common_parents(problem: SearchProblem) -> tuple[int, ...]:
    """Return the sorted indices of the variables that the option `common_parents` names."""
    value = problem.options.get("common_parents", ())
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for name in names:
        if name not in problem.variables:
            raise ss.InvalidArgument(
                f"common_parents must name columns, but got {name!r}.{suggestion(name, problem.variables)}"
            )
    indices = tuple(sorted({problem.variables.index(name) for name in names}))
    if len(indices) == len(problem.variables):
        raise ss.InvalidArgument("common_parents lists every column. Omit those that form the tree.")
    for index in indices:
        if problem.required_parents[index]:
            raise ss.ModelError(
                f"{problem.variables[index]!r} is in common_parents, so it can have no required parent."
            )
    return indices
