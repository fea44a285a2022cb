"""Exact means and covariances of a Gaussian mixture that has too many components to enumerate.

Downstream of the evidence, the moments given the discrete parents propagate linearly through each equation. So a
discrete parent can be summed out, by the law of total covariance, as soon as no later equation uses it. Each moment is
an array with an axis for each hidden discrete parent, which has length 1 unless the moment depends on that parent.
"""

import math
from typing import Any

import numpy as np

from sepset.plugin import Mixture
from sepset_kernels.jit import Floats, Indices
from sepset_plugins.gaussian.equations import EquationPlan
from sepset_plugins.gaussian.network import HybridNetwork

MAX_AXIS_COUNT = 32
"""The limit on the number of hidden discrete parents, which is that of NumPy's broadcasting."""
_OPERATIONS_PER_ENTRY = 10
_OPERATIONS_PER_ARRAY = 3e3  # the overhead in Python


class MomentPropagator:
    """Propagates the first two moments through barren equations, and sums out their discrete parents.

    Parameters
    ----------
    network : HybridNetwork
        The source of the equations.
    boundary_plan : EquationPlan
        The plan for the joint posterior of the ancestors of evidence that `barren_equations` or `targets` need.
    barren_equations : ndarray
        Equations without observed descendants, in topological order.
    targets : ndarray
        The variables whose moments are computed.
    hidden_parents : ndarray
        The sorted, unobserved discrete parents of all those equations.
    group_labels : ndarray
        A label for each hidden parent. Parents with different labels are independent given the evidence.

    Attributes
    ----------
    parent_groups : list of ndarray
        The hidden parents of each label.
    operations, memory : float
        The estimated cost of `compute_moments`.
    """

    def __init__(
        self,
        network: HybridNetwork,
        boundary_plan: EquationPlan,
        barren_equations: Indices,
        targets: Indices,
        hidden_parents: Indices,
        group_labels: Indices,
    ) -> None:
        self._network = network
        self.boundary_plan = boundary_plan
        self._targets = targets
        self._hidden_parents = hidden_parents
        self._parent_sizes = network.sizes[hidden_parents]
        self.parent_groups = [hidden_parents[group_labels == label] for label in np.unique(group_labels)]
        step_count = barren_equations.size
        self._scopes = [network.get_scopes(barren_equations[step : step + 1])[1].tolist() for step in range(step_count)]
        self._last_steps = {variable: step for step, scope in enumerate(self._scopes) for variable in scope}
        self._last_steps |= dict.fromkeys(targets.tolist(), step_count)
        self.operations = 0.0
        self.memory = 0.0
        self._estimate_cost()

    def compute_moments(
        self, means: Floats, covariances: Floats, group_posteriors: list[Floats], codes: Any, values: Floats
    ) -> Mixture:
        """Return the targets' mean and covariance, as a mixture without weights.

        `means` and `covariances` are the moments of the boundary in each of its components, `group_posteriors` holds
        the joint posterior of each parent group, and `codes` and `values` are the evidence.
        """
        parents = self.boundary_plan.discrete_parents
        mean_tables = [self._reshape_table(column, parents) for column in means.T]
        covariance_tables = [
            [self._reshape_table(column, parents) for column in row] for row in covariances.transpose(1, 2, 0)
        ]
        weight_tables = [
            self._reshape_table(posterior, group)
            for posterior, group in zip(group_posteriors, self.parent_groups, strict=True)
        ]
        return self._propagate_moments(mean_tables, covariance_tables, weight_tables, codes, values, is_dry_run=False)

    def _estimate_cost(self) -> None:
        """Propagate tables whose axes have length 0, which is almost free and shows the shapes of a real run."""
        weight_tables = [self._create_empty_table(group) for group in self.parent_groups]
        moment_table = self._create_empty_table(self.boundary_plan.discrete_parents)
        boundary_size = self.boundary_plan.targets.size
        mean_tables = [moment_table] * boundary_size
        covariance_tables = [mean_tables] * boundary_size
        values = np.zeros(self._network.sizes.size)
        codes = values.astype(np.int32)
        self._propagate_moments(mean_tables, covariance_tables, weight_tables, codes, values, is_dry_run=True)

    def _propagate_moments(
        self,
        mean_tables: list[Any],
        covariance_tables: list[list[Any]],
        weight_tables: list[Any],
        codes: Any,
        values: Floats,
        is_dry_run: bool,
    ) -> Mixture:
        boundary_variables = self.boundary_plan.targets.tolist()
        means = dict(zip(boundary_variables, mean_tables, strict=True))
        covariances = {
            variable: dict(zip(boundary_variables, row, strict=True))
            for variable, row in zip(boundary_variables, covariance_tables, strict=True)
        }
        remaining_axes = set(range(self._hidden_parents.size))
        for step in range(-1, len(self._scopes)):  # step -1 only removes what no equation uses
            if step >= 0:
                self._add_equation(step, means, covariances, codes, values, is_dry_run)
            if is_dry_run:
                covariance_entries = [table for row in covariances.values() for table in row.values()]
                self._record_cost([*means.values(), *weight_tables, *covariance_entries])
            finished_variables = [variable for variable in means if self._last_steps.get(variable, -1) <= step]
            for variable in finished_variables:
                for correlated_variable in covariances.pop(variable).keys() - {variable}:
                    del covariances[correlated_variable][variable]
                del means[variable]
            for axis in sorted(remaining_axes):
                parent = self._hidden_parents[axis]
                if self._last_steps.get(parent, -1) <= step:
                    group_index = next(index for index, group in enumerate(self.parent_groups) if parent in group)
                    weight_tables[group_index] = _sum_out_axis(axis, weight_tables[group_index], means, covariances)
                    remaining_axes.remove(axis)
        targets = self._targets.tolist()
        target_means = [np.sum(means[target]) for target in targets]
        target_covariance = [[np.sum(covariances[row].get(column, 0)) for column in targets] for row in targets]
        return Mixture(self._targets, None, np.array([target_means]), np.array([target_covariance]))

    def _add_equation(
        self,
        step: int,
        means: dict[int, Any],
        covariances: dict[int, Any],
        codes: Any,
        values: Floats,
        is_dry_run: bool,
    ) -> None:
        """Add the moments of the variable that one equation defines to `means` and `covariances`."""
        network = self._network
        *parents, variable = self._scopes[step]
        discrete_parents = [parent for parent in parents if network.sizes[parent]]
        continuous_parents = [parent for parent in parents if not network.sizes[parent]]
        table = network.model.tables[network.arrays.conditional_indices[variable]]
        table = table.reshape(*network.sizes[discrete_parents], -1)
        table = table[
            tuple(slice(None) if parent in self._hidden_parents else codes[parent] for parent in discrete_parents)
        ]
        axis_order = np.argsort([parent for parent in discrete_parents if parent in self._hidden_parents]).tolist()
        intercept, sd, *weights = (
            self._create_empty_table(discrete_parents) if is_dry_run else self._reshape_table(column, discrete_parents)
            for column in table.transpose(-1, *axis_order)
        )
        terms = list(zip(continuous_parents, weights, strict=True))
        means[variable] = sum((weight * means.get(parent, values[parent]) for parent, weight in terms), intercept)
        new_row: dict[int, Any] = {}
        for parent, weight in terms:
            for correlated_variable, covariance in covariances.get(parent, {}).items():
                new_row[correlated_variable] = new_row.get(correlated_variable, 0) + weight * covariance
        for correlated_variable, covariance in new_row.items():
            covariances[correlated_variable][variable] = covariance
        new_row[variable] = np.maximum(sum(weight * new_row.get(parent, 0) for parent, weight in terms), 0) + sd * sd
        covariances[variable] = new_row

    def _reshape_table(self, table: Floats, variables: Any) -> Floats:
        """Return `table` with an axis for each hidden parent, of length 1 unless that parent is among `variables`."""
        return table.reshape(np.where(np.isin(self._hidden_parents, variables), self._parent_sizes, 1))

    def _create_empty_table(self, variables: Any) -> Floats:
        """Return a table for a dry run, whose axes have length 0 for `variables` and 1 for the other hidden parents."""
        return np.zeros(np.where(np.isin(self._hidden_parents, variables), 0, 1))

    def _record_cost(self, tables: list[Any]) -> None:
        """Add the cost of one step of a dry run, in which `tables` are live."""
        distinct_tables = {id(table): table for table in tables}.values()
        entry_counts = [
            math.prod(self._parent_sizes[np.equal(np.shape(table), 0)].astype(float).tolist())
            for table in distinct_tables
        ]
        self.operations += _OPERATIONS_PER_ENTRY * sum(entry_counts) + _OPERATIONS_PER_ARRAY * len(entry_counts)
        temporary_entry_count = 2 * sum(sorted(entry_counts)[-len(self._targets) - 4 :])
        self.memory = max(self.memory, 8 * (sum(entry_counts) + temporary_entry_count))


def _sum_out_axis(axis: int, weights: Any, means: dict[int, Any], covariances: dict[int, Any]) -> Any:
    """Sum a discrete parent out of `means` and `covariances` in place, and return its group's remaining `weights`."""
    marginal_weights = weights.sum(axis, keepdims=True)
    conditional_weights = weights / np.where(marginal_weights > 0, marginal_weights, 1)

    def compute_expectation(table: Any) -> Any:
        if np.ndim(table) and table.shape[axis] != 1:
            return (table * conditional_weights).sum(axis, keepdims=True)
        return table

    deviations = {}
    for variable, table in means.items():
        means[variable] = compute_expectation(table)
        if means[variable] is not table:
            deviations[variable] = table - means[variable]
    for row_variable, row in covariances.items():
        for column_variable in means:
            has_deviations = row_variable in deviations and column_variable in deviations
            if column_variable > row_variable or not (has_deviations or column_variable in row):
                continue
            covariance_of_means = 0
            if has_deviations:
                covariance_of_means = compute_expectation(deviations[row_variable] * deviations[column_variable])
            row[column_variable] = compute_expectation(row.get(column_variable, 0)) + covariance_of_means
            covariances[column_variable][row_variable] = row[column_variable]
    return marginal_weights
