"""The E-step for rows with missing values in a conditional linear Gaussian network.

Every mixture component of every block (see `gaussian_system`) is solved exactly. The components' likelihoods are
factors on the missing discrete values, whose posterior then weights the components' moments.
"""

import math
from functools import reduce
from operator import iadd
from typing import NamedTuple

import numpy as np

from sepset.data.training_data import TrainingData
from sepset.learning.expectation.gaussian_system import GaussianSystemBuilder
from sepset.learning.expectation.per_row_elimination import MissingValueIndex, PerRowPlan
from sepset.learning.expectation.regression import RegressionLayout
from sepset.runtime.job_threads import create_job_pool
from sepset.utils.typing import Flags, Floats, Indices
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.exact.sparse_qr import (
    JOB_DTYPE,
    ConditioningResults,
    EquationSystem,
    QRWorkspace,
    condition_equations,
)
from sepset_kernels.learning.regression_moments import RegressionArrays, add_expected_moments, add_normal_log_densities

_OPERATIONS_PER_EQUATION = 40
_BYTES_PER_EQUATION = 64.0
_EQUATIONS_PER_CHUNK = 1 << 16  # `KeyboardInterrupt` is handled between chunks
_EQUATIONS_PER_TASK = 1 << 17
_NO_CODES = np.empty((1, 0), np.int64)
_NO_NOISE = np.empty((0, 0))


class _EquationTask(NamedTuple):
    """Consecutive equations. The plan of a long plate, which is one row, has many such tasks."""

    equations: slice
    components: slice
    """A range that includes the mixture component of each equation."""
    component_indices: Indices
    """(equation_count,): the index of each equation's component within `components`."""


class GaussianPlan:
    """A plan that marginalizes the missing discrete and continuous values of some rows, for any parameters.

    `discrete_graph` has the factors of the discrete variables, and `gaussian_graph` those of the continuous ones.
    """

    def __init__(
        self,
        discrete_graph: GraphArrays,
        gaussian_graph: GraphArrays,
        regressions: RegressionLayout,
        is_leaf: Flags,
        data: TrainingData,
        memory_limit: float,
    ) -> None:
        self._regressions = regressions
        missing_values = MissingValueIndex(data.codes, data.weights, is_leaf, data.value_indices >= 0)
        builder = GaussianSystemBuilder(gaussian_graph, data, missing_values, memory_limit)
        self._system, self._coupled_count, equation_components, self._column_components = builder.build_system()
        self._tasks = _divide_equations(equation_components, regressions.moment_count)
        self._values = data.values.ravel()
        self._fixed_weights = builder.fixed_weights
        likelihood_factors = builder.build_likelihood_factors(discrete_graph.log_tables.size)
        self._discrete_plan = PerRowPlan(discrete_graph, missing_values, memory_limit, likelihood_factors)
        equation_count = equation_components.size
        solver_operations = _OPERATIONS_PER_EQUATION * (equation_count + self._system.column_indices.size)
        self.operations = self._discrete_plan.operations + solver_operations
        self.retained_bytes = (
            self._discrete_plan.retained_bytes + _BYTES_PER_EQUATION * equation_count + self._system.terms.nbytes
        )

    def compute_expectations(self, log_tables: Floats, arrays: RegressionArrays) -> tuple[float, Floats, Floats]:
        """Return the weighted log-likelihood, counts and moment sums of the factors that have missing values."""
        system = self._system._replace(tables=arrays.parameters)
        log_normalizers = self._regressions.compute_log_normalizers(arrays.parameters)
        log_likelihoods = np.zeros(self._fixed_weights.size)
        means, covariances, r_diagonal = self._solve_system(system)

        # A component's likelihood is the joint density at the posterior means, divided by the posterior density there.
        def compute_log_densities(task: _EquationTask) -> Floats:
            log_densities = np.zeros(task.components.stop - task.components.start)
            task_system = system._replace(equations=system.equations[task.equations])
            add_normal_log_densities(
                task_system, log_normalizers, self._values, means, task.component_indices, log_densities
            )
            return log_densities

        with create_job_pool(1) as pool:
            for task, log_densities in zip(self._tasks, pool.map(compute_log_densities, self._tasks), strict=True):
                log_likelihoods[task.components] += log_densities
        if r_diagonal.size:
            posterior_log_normalizers = np.log(math.sqrt(math.tau) / r_diagonal)
            log_likelihoods += np.bincount(self._column_components, posterior_log_normalizers, log_likelihoods.size)

        log_likelihood, counts = self._discrete_plan.compute_expectations(np.append(log_tables, log_likelihoods))
        component_counts = counts[log_tables.size :]

        def sum_moments(task: _EquationTask) -> Floats:
            moment_sums = np.zeros(self._regressions.moment_count)
            add_expected_moments(
                system._replace(equations=system.equations[task.equations]),
                self._values,
                means,
                covariances,
                task.component_indices,
                component_counts[task.components] + self._fixed_weights[task.components],
                arrays,
                np.empty(self._regressions.max_width),
                moment_sums,
            )
            return moment_sums

        with create_job_pool(1) as pool:
            moment_sums = reduce(iadd, pool.map(sum_moments, self._tasks))
        log_likelihood += float(np.einsum("c,c", self._fixed_weights, log_likelihoods))
        return log_likelihood, counts[: log_tables.size].copy(), moment_sums

    def _solve_system(self, system: EquationSystem) -> tuple[Floats, Floats, Floats]:
        """Return the posterior means, the covariances at the nonzeros of R, and the absolute diagonal of R."""
        column_count = system.column_sources.size
        nonzero_count = system.column_indices.size
        means = np.empty(column_count + 2)
        recursion_buffer = np.zeros(column_count + nonzero_count)
        workspace = QRWorkspace(
            np.empty(nonzero_count), np.empty(column_count, np.int64), means, np.zeros(column_count), recursion_buffer
        )
        coupled_system = system._replace(equations=system.equations[: self._coupled_count])
        step_count = self._coupled_count + 2
        jobs = np.zeros(1, JOB_DTYPE)
        jobs["row_count"] = 1
        unused_results = ConditioningResults(np.zeros(1), np.zeros(1, np.int64), np.zeros((1, 1)), np.zeros(1))
        values = self._values.reshape(-1, 1)
        if column_count:
            for step_start in range(0, step_count, _EQUATIONS_PER_CHUNK):
                step_stop = min(step_start + _EQUATIONS_PER_CHUNK, step_count)
                condition_equations(
                    coupled_system, jobs, _NO_CODES, values, _NO_NOISE, step_start, step_stop, workspace, unused_results
                )
        return means, recursion_buffer[column_count:], np.abs(workspace.r_entries[system.row_starts[:-1]])


def _divide_equations(equation_components: Indices, moment_count: int) -> list[_EquationTask]:
    """Return at least one task. Each allocates moment sums, so it has at least `moment_count` equations."""
    task_size = max(_EQUATIONS_PER_TASK, moment_count)
    tasks = []
    for start in range(0, max(equation_components.size, 1), task_size):
        equations = slice(start, start + task_size)
        components = equation_components[equations]
        first_component = int(components.min()) if components.size else 0
        component_range = slice(first_component, int(components.max(initial=-1)) + 1)
        tasks.append(_EquationTask(equations, component_range, components - first_component))
    return tasks
