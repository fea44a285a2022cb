"""A conditional linear Gaussian network as arrays, and its discrete variables as a separate model."""

from functools import cached_property
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Options
from sepset_kernels.approximate.ancestral import list_ancestors
from sepset_kernels.jit import Flags, Indices


class HybridNetwork:
    """The arrays of a Bayesian network with continuous variables.

    Each continuous variable has one equation, which is identified by the variable's index.

    Attributes
    ----------
    sizes : ndarray of shape (variable_count,)
        The number of states of each variable, or 0 if it is continuous.
    tables : ndarray
        The concatenated Gaussian tables, whose rows hold an intercept, an sd and the weights.
    table_starts, table_widths : ndarray of shape (variable_count,)
        The offset of each equation's table, and the length of its rows.
    continuous_indices, discrete_indices : ndarray
        The variables of each type, in ascending order.
    """

    def __init__(self, model: ss.BayesianNetwork, options: Options) -> None:
        self.model = model
        self.options = options
        self.arrays = model.network_arrays
        self.sizes = model.domain.sizes
        empty_table = np.empty((0, 0))
        gaussian_tables = [
            empty_table if conditional.states else table
            for conditional, table in zip(self.arrays.conditionals, model.tables, strict=True)
        ]
        conditional_indices = self.arrays.conditional_indices
        self.tables = np.concatenate(gaussian_tables, None)
        self.table_starts = np.array([0, *(table.size for table in gaussian_tables)]).cumsum()[conditional_indices]
        self.table_widths = np.array([table.shape[1] for table in gaussian_tables])[conditional_indices]
        self.is_continuous: Flags = model.domain.is_numeric
        self.continuous_indices = np.flatnonzero(self.is_continuous)
        self.discrete_indices = np.flatnonzero(self.sizes)

    @cached_property
    def discrete_solver(self) -> toolkit.SubquerySolver:
        """The solver for the discrete variables, which form a network because none has a continuous parent."""
        declarations = toolkit.map_conditionals(
            self.model.declarations, lambda conditional, _: conditional if conditional.states else None
        )
        return toolkit.SubquerySolver(ss.BayesianNetwork(declarations), self.options)

    def to_discrete_indices(self, variable_indices: Any) -> Indices:
        """Return the indices of discrete variables in the model of `discrete_solver`."""
        return np.searchsorted(self.discrete_indices, np.asarray(variable_indices, np.int64))

    def extract_discrete_evidence(self, evidence: toolkit.Evidence) -> toolkit.Evidence:
        """Return the evidence on the discrete variables, for the model of `discrete_solver`."""
        discrete_evidence = toolkit.Evidence(self.discrete_solver.model.domain)
        discrete_evidence.codes = evidence.codes[self.discrete_indices]
        discrete_evidence.log_weights = evidence.log_weights
        return discrete_evidence

    def get_scopes(self, equations: Indices) -> tuple[Indices, Indices]:
        """Return the number of terms of each equation, and their concatenated variables, with each child last."""
        scope_starts = self.arrays.scope_starts[equations]
        arities = self.arrays.scope_starts[equations + 1] - scope_starts
        slots = np.arange(arities.sum()) + np.repeat(scope_starts - arities.cumsum() + arities, arities)
        return arities, self.arrays.scope_variables[slots]


class AncestorFinder:
    """Finds ancestors among the variables of `candidate_mask`, in time proportional to the size of the result."""

    def __init__(self, network: HybridNetwork, candidate_mask: Flags) -> None:
        self._arrays = network.arrays
        self._unvisited_equations = np.where(candidate_mask, np.arange(candidate_mask.size), -1)
        self._stack = np.empty(2 * network.arrays.scope_variables.size + 1, np.int64)
        self._order = np.empty(candidate_mask.size, np.int64)

    def find_ancestors(self, variables: Indices) -> Indices:
        """Return the candidates among `variables` and their ancestors, in topological order."""
        arrays = self._arrays
        ancestor_count = list_ancestors(
            arrays.scope_starts, arrays.scope_variables, self._unvisited_equations, variables, self._stack, self._order
        )
        ancestors = self._order[:ancestor_count].copy()
        self._unvisited_equations[ancestors] = ancestors  # undo the kernel's changes, for the next call
        return ancestors
