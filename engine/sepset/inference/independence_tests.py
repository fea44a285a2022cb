"""Numerical tests of conditional independence and of factorization, on the full joint table of a small distribution."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import combinations
from operator import mul
from typing import Any

import numpy as np

from sepset.data.domain import Domain
from sepset.errors import ModelError, TooCostly
from sepset.graphs.edge_lists import as_mixed_graph
from sepset.graphs.independence_results import Independence
from sepset.models.base import Model
from sepset.models.factor import Factor
from sepset.results import Distribution
from sepset.utils.numerics import log_sum_exp
from sepset.utils.typing import Floats

_MAX_FACTORIZATION_VARIABLE_COUNT = 20
_MAX_INDEPENDENCE_VARIABLE_COUNT = 12
"""The limit for `independencies`, which stores the marginal of every subset of the variables."""
_MAX_JOINT_ENTRY_COUNT = 1 << 20
_DEFAULT_LOG_TOLERANCE = 1e-9
_RELATIVE_ROUNDING_TOLERANCE = 1e-13
"""The rounding error of a log probability, relative to its magnitude."""


def independencies(
    distribution: Model | Factor | Distribution, tolerance: float = _DEFAULT_LOG_TOLERANCE
) -> list[Independence]:
    """List the pairwise conditional independencies that hold numerically in a distribution.

    All independence statements about sets of variables follow from these.

    Parameters
    ----------
    distribution : Model, Factor or Distribution
        A discrete distribution with at most 12 variables and 1,048,576 assignments. It is normalized first.
    tolerance : float, default 1e-9
        The largest allowed difference between log probabilities. It is a relative tolerance on probabilities, so rare
        events count as much as common ones.

    Returns
    -------
    list of Independence
        A statement for each pair of variables and each conditioning set under which they are independent.

    Raises
    ------
    ModelError
        If `distribution` has another type.
    TooCostly
        If the distribution is too large.

    Examples
    --------
    >>> import sepset as ss
    >>> len(ss.independencies(ss.Factor(["A", "B"], [[1, 2], [3, 6]])))
    1
    """
    domain, log_joint = _compute_log_joint(distribution, _MAX_INDEPENDENCE_VARIABLE_COUNT)
    axes = range(len(domain))
    log_marginals = _compute_all_marginals(log_joint, axes)
    statements = []
    for first_axis, second_axis in combinations(axes, 2):
        remaining_axes = [axis for axis in axes if axis not in (first_axis, second_axis)]
        for conditioning_axes in _iter_subsets(remaining_axes):
            # X and Y are independent given Z if P(x, y, z) P(z) = P(x, z) P(y, z).
            log_pair = log_marginals[tuple(sorted([*conditioning_axes, first_axis, second_axis]))]
            log_first = log_marginals[tuple(sorted([*conditioning_axes, first_axis]))]
            log_second = log_marginals[tuple(sorted([*conditioning_axes, second_axis]))]
            if _are_close(log_pair + log_marginals[conditioning_axes], log_first + log_second, tolerance):
                first_names = (domain.variables[first_axis],)
                second_names = (domain.variables[second_axis],)
                conditioning_names = tuple(domain.variables[axis] for axis in conditioning_axes)
                statements.append(Independence(first_names, second_names, conditioning_names))
    return statements


def factorizes(
    distribution: Model | Factor | Distribution, graph: Any, tolerance: float = _DEFAULT_LOG_TOLERANCE
) -> bool:
    """Test whether a distribution factorizes according to a graph.

    For an undirected graph and a distribution with zeros, this is stronger than the graph's independencies holding.

    Parameters
    ----------
    distribution : Model, Factor or Distribution
        A discrete distribution with at most 20 variables and 1,048,576 assignments. It is normalized first.
    graph : Model, Structure or networkx graph
        A directed, undirected or chain graph over the same variables.
    tolerance : float, default 1e-9
        The largest allowed difference between log probabilities.

    Returns
    -------
    bool
        Whether some parameters for `graph` give this distribution.

    Raises
    ------
    ModelError
        If `distribution` has another type.
    TooCostly
        If the distribution is too large.

    Examples
    --------
    >>> import sepset as ss
    >>> model = ss.examples.student()
    >>> ss.factorizes(model, model.to_markov())
    True
    """
    import networkx as nx

    domain, log_joint = _compute_log_joint(distribution, _MAX_FACTORIZATION_VARIABLE_COUNT)
    mixed_graph = as_mixed_graph(graph, domain)
    axes = set(range(len(domain)))
    log_product = np.zeros(log_joint.shape)
    skeleton = mixed_graph.to_networkx(range(len(domain)), directed=False)
    for component_id in np.unique(mixed_graph.component_ids):
        members = set(np.flatnonzero(mixed_graph.component_ids == component_id).tolist())
        parents = {parent for parent, child in mixed_graph.directed_edges.tolist() if child in members}
        # The marginal of each chain component and its parents must factorize over their moral graph.
        log_family = _sum_out_axes(log_joint, axes - members - parents)
        moral_graph = nx.compose(skeleton.subgraph(members | parents), nx.complete_graph(parents))
        if not _is_clique_product(log_family, list(nx.find_cliques(moral_graph)), tolerance):
            return False
        log_product += log_family - np.nan_to_num(_sum_out_axes(log_family, members), neginf=0)
    return _are_close(log_product, log_joint, tolerance)


def _compute_all_marginals(log_joint: Floats, axes: range) -> dict[tuple[int, ...], Floats]:
    """Return the log marginal of every subset of `axes`, each computed from a subset with one more axis."""
    log_marginals = {tuple(axes): log_joint}
    for subset_size in reversed(axes):
        for retained_axes in combinations(axes, subset_size):
            summed_axis = next(axis for axis in axes if axis not in retained_axes)
            log_superset = log_marginals[tuple(sorted([*retained_axes, summed_axis]))]
            log_marginals[retained_axes] = _sum_out_axes(log_superset, [summed_axis])
    return log_marginals


def _iter_subsets(axes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    for subset_size in range(len(axes) + 1):
        yield from combinations(axes, subset_size)


def _is_clique_product(log_table: Floats, cliques: list[list[int]], tolerance: float) -> bool:
    """Return whether a table is a product of one factor for each clique.

    Each zero must be a zero of some clique's marginal. The logs of the other entries must be a sum of one term for
    each clique, which is tested by least squares.
    """
    from scipy import sparse

    if len(cliques) == 1:
        return True
    log_marginals = [_sum_out_axes(log_table, set(range(log_table.ndim)) - set(clique)) for clique in cliques]
    support_mask = log_table > -np.inf
    if not np.array_equal(support_mask, sum(log_marginals) > -np.inf):
        return False
    parameter_starts = np.cumsum([0, *(log_marginal.size for log_marginal in log_marginals)])
    target_values = log_table[support_mask]
    clique_entry_indices = []
    for log_marginal in log_marginals:
        entry_indices = np.arange(log_marginal.size).reshape(log_marginal.shape)
        clique_entry_indices.append(np.broadcast_to(entry_indices, log_table.shape)[support_mask])
    column_indices = (np.transpose(clique_entry_indices) + parameter_starts[:-1]).ravel()
    row_starts = np.arange(target_values.size + 1) * len(cliques)
    design_matrix = sparse.csr_array((np.ones(column_indices.size), column_indices, row_starts))
    max_iterations = 10 * parameter_starts[-1] + 100
    parameters = sparse.linalg.lsqr(design_matrix, target_values, atol=1e-15, btol=1e-15, iter_lim=max_iterations)[0]
    return _are_close(design_matrix @ parameters, target_values, tolerance)


def _compute_log_joint(distribution: Any, max_variable_count: int) -> tuple[Domain, Floats]:
    """Return the domain and the normalized log table of a model, a factor or a joint distribution."""
    if isinstance(distribution, Distribution):
        distribution = Factor(distribution.variables, distribution.values, distribution.states)
    if not isinstance(distribution, Model | Factor):
        raise ModelError(
            f"distribution must be a model, a factor or a joint distribution, not a {type(distribution).__name__}."
        )
    domain = distribution.domain if isinstance(distribution, Model) else Domain(distribution.states)
    if len(domain) > max_variable_count or math.prod(domain.sizes.tolist()) > _MAX_JOINT_ENTRY_COUNT:
        raise TooCostly(
            f"distribution may have at most {max_variable_count} variables and {_MAX_JOINT_ENTRY_COUNT:,} assignments. "
            "Pass the joint of fewer variables."
        )
    if isinstance(distribution, Model):
        factors = distribution.factors
        unit_factor = Factor(domain.variables, np.ones(domain.sizes), distribution.states)
        distribution = reduce(mul, factors, unit_factor)
    return domain, distribution.normalize().log_values


def _sum_out_axes(log_table: Floats, axes: Iterable[int]) -> Floats:
    """Sum a table over `axes` in log space, and keep those axes with length 1."""
    summed_axes = tuple(axes)
    return np.expand_dims(log_sum_exp(log_table, summed_axes), summed_axes)


def _are_close(first_log_values: Floats, second_log_values: Floats, tolerance: float) -> bool:
    with np.errstate(invalid="ignore"):
        max_differences = tolerance + _RELATIVE_ROUNDING_TOLERANCE * np.minimum(-first_log_values, -second_log_values)
        is_close = np.abs(first_log_values - second_log_values) <= max_differences
        # The equality covers entries that are both -inf.
        return bool(((first_log_values == second_log_values) | is_close).all())
