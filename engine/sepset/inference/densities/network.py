"""A Bayesian network's graph as arrays, with an evaluator for each conditional."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from sepset.data.evidence import Evidence
from sepset.models.bayesian import BayesianNetwork
from sepset.models.conditional import needs_density
from sepset.models.density_evaluators import DensityEvaluator, GaussianEvaluator
from sepset.models.parent_values import ParentValues
from sepset.models.tabulation import create_evaluator
from sepset.utils.typing import Flags, Floats, Indices
from sepset_kernels.approximate.ancestral import list_ancestors


class DensityNetwork:
    """A Bayesian network in which every conditional is used through its log density and its draws.

    Parameters
    ----------
    model : BayesianNetwork
        The network.

    Attributes
    ----------
    model : BayesianNetwork
        The network.
    arrays : NetworkArrays
        Its graph and its distinct conditionals.
    is_density : ndarray of shape (conditional_count,)
        Whether each distinct conditional has only a density.
    scopes : list of ndarray of shape (member_count, parent_count + 1)
        For each distinct conditional, the parents of each variable that has it, followed by that variable.
    edges : ndarray of shape (2, edge_count)
        The parent and the child of each edge.
    """

    def __init__(self, model: BayesianNetwork) -> None:
        arrays = model.network_arrays
        self.model = model
        self.arrays = arrays
        self.is_density: Flags = np.array(
            list(map(needs_density, arrays.conditionals, arrays.parent_states, strict=True))
        )
        member_counts = np.bincount(arrays.conditional_indices, minlength=len(arrays.conditionals))
        member_groups = np.split(np.argsort(arrays.conditional_indices, kind="stable"), member_counts.cumsum()[:-1])
        self.scopes: list[Indices] = [
            arrays.scope_variables[arrays.scope_starts[members, None] + np.arange(len(parent_states) + 1)]
            for members, parent_states in zip(member_groups, arrays.parent_states, strict=True)
        ]
        children = np.arange(len(model.domain)).repeat(np.diff(arrays.scope_starts))
        self.edges: Indices = np.stack([arrays.scope_variables, children])[:, arrays.scope_variables != children]

    @cached_property
    def evaluators(self) -> list[DensityEvaluator]:
        """The evaluator of each distinct conditional."""
        return list(map(create_evaluator, self.arrays.conditionals, self.arrays.parent_states, strict=True))

    @cached_property
    def is_partly_deterministic(self) -> Flags:
        """Whether each variable is a Gaussian with an sd of 0 for some assignments, and above 0 for others."""
        flags = [isinstance(item, GaussianEvaluator) and item.is_partly_deterministic for item in self.evaluators]
        return np.array(flags)[self.arrays.conditional_indices]

    @cached_property
    def constants(self) -> Floats:
        """The value of each Gaussian without parents whose sd is 0, as `do` creates them, and NaN for the others."""
        constants = np.full(len(self.evaluators), np.nan)
        for index, evaluator in enumerate(self.evaluators):
            if isinstance(evaluator, GaussianEvaluator) and not self.arrays.parent_states[index]:
                means, variances = evaluator.compute_moments(ParentValues((), np.empty((1, 0))))
                constants[index] = np.nan if variances.item() else means.item()
        return constants[self.arrays.conditional_indices]

    @cached_property
    def topological_order(self) -> Indices:
        """The variables, each after its parents."""
        return self._list_ancestors(np.arange(len(self.model.domain)))

    @cached_property
    def parent_lists(self) -> list[list[int]]:
        """The parents of each variable."""
        variables = self.arrays.scope_variables.tolist()
        starts = self.arrays.scope_starts.tolist()
        return [variables[starts[index] : starts[index + 1] - 1] for index in range(len(starts) - 1)]

    @cached_property
    def _topological_ranks(self) -> Indices:
        return np.argsort(self.topological_order)

    def find_ancestors(self, variables: Sequence[int] | Indices) -> Flags:
        """Find the ancestors of some variables.

        Parameters
        ----------
        variables : array_like of int
            The indices of the variables.

        Returns
        -------
        ndarray of shape (variable_count,)
            Whether each variable is among `variables` or is an ancestor of one.
        """
        is_ancestor = np.zeros(len(self.model.domain), np.bool_)
        is_ancestor[self._list_ancestors(np.array(variables, np.int64))] = True
        return is_ancestor

    def find_row_ancestors(self, is_selected: Flags) -> Flags:
        """Find the ancestors of different variables in each row.

        Parameters
        ----------
        is_selected : ndarray of shape (variable_count, row_count)
            The variables that each row selects.

        Returns
        -------
        ndarray of shape (variable_count, row_count)
            Whether each variable is selected in the row, or is an ancestor of one that is.
        """
        if is_selected.shape[1] == 1:
            return self.find_ancestors(np.flatnonzero(is_selected))[:, None]
        is_ancestor = is_selected.copy()
        for child in self.topological_order[::-1].tolist():
            for parent in self.parent_lists[child]:
                is_ancestor[parent] |= is_ancestor[child]
        return is_ancestor

    def compute_depths(self, variables: Indices) -> Indices:
        """Compute the length of the longest path into each variable, among the paths within a set of variables.

        Parameters
        ----------
        variables : ndarray
            The indices of distinct variables.

        Returns
        -------
        ndarray
            The depth of each of `variables`. Variables of equal depth can be drawn together.
        """
        depths: dict[int, int] = {}
        for variable in variables[np.argsort(self._topological_ranks[variables])].tolist():
            depths[variable] = 1 + max((depths.get(parent, -1) for parent in self.parent_lists[variable]), default=-1)
        return np.array([depths[variable] for variable in variables.tolist()], np.int64)

    def read_evidence(self, evidence: Evidence) -> Floats:
        """Convert the hard evidence to one array.

        Parameters
        ----------
        evidence : Evidence
            The checked evidence.

        Returns
        -------
        ndarray of shape (variable_count,)
            The observed value or label index of each variable, or else its entry of `constants`.
        """
        values = np.where(evidence.codes >= 0, evidence.codes, np.nan if evidence.values is None else evidence.values)
        return np.where(np.isnan(values), self.constants, values)

    def _list_ancestors(self, roots: Indices) -> Indices:
        """Return `roots` and their ancestors in topological order."""
        arrays = self.arrays
        variable_count = len(self.model.domain)
        order = np.empty(variable_count, np.int64)
        stack = np.empty(2 * arrays.scope_variables.size + 1, np.int64)
        factors = np.arange(variable_count)
        return order[: list_ancestors(arrays.scope_starts, arrays.scope_variables, factors, roots, stack, order)]
