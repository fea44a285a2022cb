"""The plan of a sparse QR factorization for some equations of a network: column order, sparsity pattern and cost."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset_kernels.exact.sparse_qr import (
    COVARIANCE_ROOTS,
    EQUATION_DTYPE,
    JOB_DTYPE,
    NO_VARIANCES,
    TERM_DTYPE,
    VARIANCES_BY_RECURSION,
    VARIANCES_BY_SOLVING,
    ConditioningResults,
    EquationSystem,
    QRWorkspace,
    condition_equations,
)
from sepset_kernels.jit import Flags, Floats, Indices, Records
from sepset_kernels.simd import LANE_COUNT
from sepset_plugins.gaussian.isomorphic_blocks import IsomorphicBlocks
from sepset_plugins.gaussian.network import HybridNetwork

NO_INDICES = np.empty(0, np.int64)
_NO_NOISE = np.empty((0, 0))
_MAX_UNORDERED_UNKNOWN_COUNT = 128  # up to this, a fill-reducing order takes more time than it saves
_CHUNK_OPERATIONS = 5e7  # the work of one kernel call, after which KeyboardInterrupt is handled
_LONG_JOB_CHUNKS = 5  # a longer job on another thread would delay KeyboardInterrupt
_NEGLIGIBLE_OPERATIONS = 2e6  # below this, alternative methods for the variances are not considered
_CACHED_RIGHT_SIDE_ENTRY_COUNT = 1 << 15  # the right-hand sides of a job should fit in the cache
_MIN_JOB_ROW_COUNT = 8
_AMORTIZING_JOB_ROW_COUNT = 256  # a job may grow to this size beyond the cache, to amortize its factorization
_BYTES_PER_FACTOR_ENTRY = 32

type _StepRunner = Callable[[tuple[int, int], QRWorkspace], int]
"""Runs a range of the steps of one job, and returns their number."""


class EquationPlan:
    """The symbolic factorization of a set of equations, which can be run for many values and discrete states.

    Parameters
    ----------
    network : HybridNetwork
        The source of the equations.
    ancestral_equations : ndarray
        Equations that may be ancestors of evidence, in topological order.
    barren_equations : ndarray
        Equations without observed descendants, in topological order. They cause no fill-in.
    is_always_observed, is_ever_observed : bool ndarray of shape (variable_count,)
        Whether each variable is observed in all rows, and in at least one.
    targets : ndarray
        The variables whose moments are computed.
    covariance_mode : int
        One of the modes of the sparse QR kernel.

    Attributes
    ----------
    discrete_parents, source_variables : ndarray
        The sorted variables whose codes, and whose observed values, `run_jobs` takes.
    operations, operations_per_row : float
        The cost of a job's factorization, and that of each of its rows. The former is infinite if the factor would
        exceed the memory limit, and the plan is then unusable.
    memory : float
        The bytes that a run needs.
    """

    def __init__(
        self,
        network: HybridNetwork,
        ancestral_equations: Indices,
        barren_equations: Indices,
        is_always_observed: Flags,
        is_ever_observed: Flags,
        targets: Indices,
        covariance_mode: int,
    ) -> None:
        self._network = network
        self.targets = targets
        ordered_unknowns = _order_unknowns(network, ancestral_equations[::-1], is_always_observed)
        unknowns = np.concatenate([barren_equations[::-1], ordered_unknowns])
        self.unknown_count = unknowns.size
        equation_variables = np.concatenate([barren_equations, ancestral_equations])
        arities, term_variables = network.get_scopes(equation_variables)
        state_counts = network.sizes[term_variables]
        self.discrete_parents: Indices = sort_unique_values(term_variables[state_counts > 0])
        self.source_variables: Indices = sort_unique_values(term_variables[is_ever_observed[term_variables]])

        term_columns = find_indices(unknowns, term_variables)
        terms = np.empty(term_variables.size, TERM_DTYPE)
        terms["state_count"] = state_counts
        terms["column"] = term_columns
        terms["source"] = np.maximum(
            find_indices(self.discrete_parents, term_variables), find_indices(self.source_variables, term_variables)
        )
        term_starts = np.append(0, arities.cumsum())
        equations = np.empty(equation_variables.size, EQUATION_DTYPE)
        equations["scope_start"] = term_starts[:-1]
        equations["scope_stop"] = term_starts[1:]
        equations["offset"] = network.table_starts[equation_variables]
        equations["width"] = network.table_widths[equation_variables]

        leading_columns = NO_INDICES
        if equation_variables.size:
            leading_columns = np.minimum.reduceat(
                np.where(term_columns < 0, unknowns.size, term_columns), term_starts[:-1]
            )
        max_entry_count = network.options.memory_limit / _BYTES_PER_FACTOR_ENTRY
        pattern = toolkit.compute_sparsity_pattern(
            term_columns, leading_columns.repeat(arities), unknowns.size, barren_equations.size, max_entry_count
        )
        self.operations = math.inf
        self.memory = math.inf
        if pattern is None:
            return
        order = leading_columns.argsort(kind="stable")
        self._equation_variables = equation_variables[order]
        column_sources = find_indices(self.source_variables, unknowns)
        target_columns = find_indices(unknowns, targets)
        self._system = EquationSystem(
            equations[order], terms, network.tables, *pattern, column_sources, target_columns, covariance_mode
        )
        surplus_equation_count = equation_variables.size - unknowns.size + int(is_ever_observed[unknowns].sum())
        self._estimate_cost(barren_equations.size, surplus_equation_count)

    def add_block_tables(self, blocks: IsomorphicBlocks) -> None:
        """Add the tables of all `blocks`, if they differ. One more code of each job then selects the block."""
        if self.operations == math.inf:
            return
        network = self._network
        table_starts: Any = network.table_starts[blocks.map_variables(self._equation_variables)]
        if not (table_starts != table_starts[:1]).any():
            return
        block_count = len(table_starts)
        tables = network.model.tables
        conditional_indices = network.arrays.conditional_indices[self._equation_variables]
        table_sizes = [tables[index].size for index in conditional_indices.tolist()]
        entry_indices = [
            starts[:, None] + np.arange(size) for starts, size in zip(table_starts.T, table_sizes, strict=True)
        ]
        # The block index acts as the first discrete parent of every equation.
        selector_term = np.zeros((), TERM_DTYPE)
        selector_term["state_count"] = block_count
        selector_term["source"] = self.discrete_parents.size
        equations = self._system.equations.copy()
        terms = np.insert(self._system.terms, equations["scope_start"], selector_term)
        earlier_insertion_counts = equations["scope_start"].argsort().argsort()
        equations["scope_start"] += earlier_insertion_counts
        equations["scope_stop"] += earlier_insertion_counts + 1
        equations["offset"] = block_count * (np.cumsum(table_sizes) - table_sizes)
        block_tables = network.tables[np.concatenate(entry_indices, None)]
        self._system = self._system._replace(equations=equations, terms=terms, tables=block_tables)

    def condition_on_values(self, codes: Indices, values: Floats) -> ConditioningResults:
        """Run one job for each row of `codes`, all with the same `values` of shape (variable_count,)."""
        return self.condition_on_columns(codes, values[self.source_variables, None])

    def condition_on_columns(self, codes: Indices, source_values: Floats) -> ConditioningResults:
        """Run one job for each row of `codes`, and cycle through the columns of `source_values`."""
        job_indices = np.arange(len(codes))
        jobs = np.empty(len(codes), JOB_DTYPE)
        jobs["row_count"] = 1
        jobs["output_start"] = job_indices
        jobs["start_row"] = job_indices % source_values.shape[1]
        return self.run_jobs(jobs, codes, source_values, len(codes))

    def run_jobs(
        self, jobs: Records, codes: Indices, source_values: Floats, output_count: int, noise: Floats = _NO_NOISE
    ) -> ConditioningResults:
        """Run the kernel, on threads if the work is large. Outputs that no job writes have the log density -inf."""
        system = self._system
        max_row_count = int(jobs["row_count"].max(initial=1))
        dispersion_shape = [jobs.size, self.targets.size if system.covariance_mode != NO_VARIANCES else 0]
        if system.covariance_mode == COVARIANCE_ROOTS:
            dispersion_shape.append(self.unknown_count)
        out = ConditioningResults(
            np.full(output_count, -np.inf),
            np.empty(jobs.size, np.int64),
            np.zeros((self.targets.size, output_count)),
            np.zeros(dispersion_shape),
        )
        job_operations = self.operations + max_row_count * self.operations_per_row

        def run_steps(shard: slice, step_range: tuple[int, int], workspace: QRWorkspace) -> int:
            shard_out = ConditioningResults(
                out.log_densities, out.atom_counts[shard], out.means, out.dispersions[shard].reshape(-1)
            )
            if step_range[0] > system.equations.size:  # the variance steps must not write shared log densities
                shard_out = shard_out._replace(log_densities=np.zeros(output_count))
            condition_equations(
                system, jobs[shard], codes[shard], source_values, noise, *step_range, workspace, shard_out
            )
            return step_range[1] - step_range[0]

        def run_shard(shard: slice) -> int:
            workspace = self._allocate_workspace(max_row_count)
            for step_range in self._iter_step_ranges(job_operations):
                run_steps(shard, step_range, workspace)
            return jobs[shard].size

        if job_operations * jobs.size < _CHUNK_OPERATIONS:
            run_shard(slice(None))
        else:
            shard_size = max(int(_CHUNK_OPERATIONS / job_operations), 1)
            shards = (slice(start, start + shard_size) for start in range(0, jobs.size, shard_size))
            with toolkit.ThreadPool(self._network.options.threads, jobs.size) as pool:
                if job_operations > _LONG_JOB_CHUNKS * _CHUNK_OPERATIONS:
                    for shard in shards:
                        self._run_long_job(partial(run_steps, shard), job_operations, max_row_count, pool)
                else:
                    for job_count in pool.map(run_shard, shards):
                        pool.advance(job_count)
        _check_finite_results(out)
        return out

    def create_jobs(self, group_starts: Indices, row_count: int) -> tuple[Records, Indices]:
        """Divide groups of consecutive rows into jobs that fit in the cache, and return these and each job's group."""
        cached_row_count = _CACHED_RIGHT_SIDE_ENTRY_COUNT // (self.unknown_count + self.source_variables.size + 2)
        amortizing_row_count = min(self.operations // self.operations_per_row, _AMORTIZING_JOB_ROW_COUNT)
        job_size = int(max(cached_row_count, amortizing_row_count, _MIN_JOB_ROW_COUNT))
        job_starts = np.arange(0, row_count, job_size)
        if group_starts.size > 1:
            job_starts = np.union1d(group_starts, job_starts)
        jobs = np.empty(job_starts.size, JOB_DTYPE)
        jobs["start_row"] = job_starts
        jobs["output_start"] = job_starts
        jobs["row_count"] = np.append(job_starts[1:], row_count) - job_starts
        return jobs, group_starts.searchsorted(job_starts, "right") - 1

    def is_single_call(self, row_count: int, has_job_per_row: bool) -> bool:
        """Return whether `run_jobs` needs one kernel call for `row_count` rows. Otherwise it uses threads itself."""
        job_count = row_count if has_job_per_row else row_count / _AMORTIZING_JOB_ROW_COUNT + 1
        return bool(self.operations * job_count + row_count * self.operations_per_row < _CHUNK_OPERATIONS)

    def _run_long_job(
        self, run_steps: _StepRunner, job_operations: float, row_count: int, pool: toolkit.ThreadPool
    ) -> None:
        """Factorize on this thread, which can be interrupted, and then share the variance steps among the threads."""
        workspace = self._allocate_workspace(row_count)
        variance_ranges = []
        for step_range in self._iter_step_ranges(job_operations):
            if step_range[0] > self._system.equations.size:
                variance_ranges.append(step_range)
            else:
                pool.advance(run_steps(step_range, workspace) / self._step_count)

        def run_variance_steps(step_range: tuple[int, int]) -> int:
            if len(variance_ranges) == 1:
                return run_steps(step_range, workspace)
            task_workspace = workspace._replace(
                working_row=np.zeros(workspace.working_row.size),
                covariance_scratch=np.zeros(workspace.covariance_scratch.size),
            )
            return run_steps(step_range, task_workspace)

        for step_count in pool.map(run_variance_steps, variance_ranges):
            pool.advance(step_count / self._step_count)

    def _estimate_cost(self, barren_count: int, surplus_equation_count: int) -> None:
        """Set the cost attributes, and switch to Takahashi's recursion if it gives the variances more cheaply."""
        system = self._system
        entry_count = system.column_indices.size
        row_lengths = np.diff(system.row_starts).astype(float)
        rotated_lengths = row_lengths[barren_count:]
        self.operations_per_row = 2.0 * (system.terms.size + entry_count) + rotated_lengths.sum() + 10

        variance_step_count = 0
        variance_operations = 0.0
        if system.covariance_mode != NO_VARIANCES:
            variance_step_count = -(-self.targets.size // LANE_COUNT)
            variance_operations = variance_step_count * (1.5 * entry_count + self.unknown_count / 2)
        if system.covariance_mode == VARIANCES_BY_SOLVING and not barren_count:
            recursion_operations = 2 * row_lengths[system.column_indices].sum()
            if variance_operations > max(_NEGLIGIBLE_OPERATIONS, recursion_operations):
                self._system = system._replace(covariance_mode=VARIANCES_BY_RECURSION)
                variance_operations = recursion_operations
                variance_step_count = 1

        # An equation beyond the number of unknowns is rotated along a full path of the elimination tree.
        path_operations = min(rotated_lengths.sum(), rotated_lengths.max(initial=0) ** 2)
        rotation_operations = rotated_lengths @ (rotated_lengths + 15) + surplus_equation_count * path_operations
        self.operations = float(
            rotation_operations + variance_operations + 4 * system.terms.size + 30 * system.equations.size + 50
        )
        self.memory = 24.0 * entry_count + 100 * self.unknown_count
        self._step_count = system.equations.size + 1 + variance_step_count
        self._variance_operations = variance_operations

    def _iter_step_ranges(self, job_operations: float) -> Iterator[tuple[int, int]]:
        """Yield ranges of the kernel's steps, between which KeyboardInterrupt is handled."""
        if job_operations < _CHUNK_OPERATIONS:
            yield 0, self._step_count
            return
        first_variance_step = self._system.equations.size + 1
        factorization_phase = (0, first_variance_step, job_operations - self._variance_operations)
        variance_phase = (first_variance_step, self._step_count, self._variance_operations)
        for phase_start, phase_stop, phase_operations in (factorization_phase, variance_phase):
            chunk_size = max(int((phase_stop - phase_start) * _CHUNK_OPERATIONS / (4 * phase_operations + 1)), 1)
            for start in range(phase_start, phase_stop, chunk_size):
                yield start, min(start + chunk_size, phase_stop)

    def _allocate_workspace(self, max_row_count: int) -> QRWorkspace:
        column_count = self.unknown_count
        entry_count = self._system.column_indices.size
        uses_recursion = self._system.covariance_mode == VARIANCES_BY_RECURSION
        return QRWorkspace(
            np.empty(entry_count),
            np.empty(column_count, np.int64),
            np.empty((column_count + 2) * max_row_count),
            np.zeros(column_count),
            np.zeros(column_count + entry_count if uses_recursion else LANE_COUNT * column_count),
        )


def create_cheapest_plan(
    network: HybridNetwork,
    ancestral_equations: Indices,
    barren_equations: Indices,
    is_observed: Flags,
    targets: Indices,
    covariance_mode: int,
) -> EquationPlan:
    """Return the cheaper of two plans for one set of evidence: with the barren equations separate, or merged.

    Separate barren equations need no rotations, but only a merged plan can use Takahashi's recursion.
    """
    common_arguments = (is_observed, is_observed, targets, covariance_mode)
    separate_plan = EquationPlan(network, ancestral_equations, barren_equations, *common_arguments)
    if (
        separate_plan.operations < 10 * _NEGLIGIBLE_OPERATIONS
        or not barren_equations.size
        or covariance_mode != VARIANCES_BY_SOLVING
    ):
        return separate_plan
    all_equations = np.concatenate([ancestral_equations, barren_equations])
    merged_plan = EquationPlan(network, all_equations, NO_INDICES, *common_arguments)
    return min(separate_plan, merged_plan, key=lambda plan: plan.operations)


def compute_variances(results: ConditioningResults) -> Floats:
    """Return the targets' variances for each job, or their covariance matrix if `results` holds its roots."""
    dispersions = results.dispersions
    return dispersions @ dispersions.swapaxes(1, 2) if dispersions.ndim == 3 else dispersions


def find_indices(array: Indices, values: Indices) -> Indices:
    """Return the index in `array` of each of the nonnegative `values`, or -1 if it is absent."""
    # Only the entries that are read get initialized, so the time does not depend on the size of the network.
    lookup_table = np.empty(max(array.max(initial=0), values.max(initial=0)) + 1, np.int64)
    lookup_table[values] = -1
    lookup_table[array] = np.arange(array.size)
    return lookup_table[values]


def sort_unique_values(values: Indices) -> Indices:
    """Return the sorted distinct `values`. The hashing in `np.unique` takes several times as long."""
    sorted_values = np.sort(values)
    return np.concatenate([sorted_values[:1], sorted_values[1:][sorted_values[1:] > sorted_values[:-1]]])


def _check_finite_results(results: ConditioningResults) -> None:
    """Raise `Unsupported` if the results overflowed."""
    if results.log_densities.max(initial=0) < math.inf and math.isfinite(
        results.means.sum() + results.dispersions.sum()
    ):
        return
    raise ss.Unsupported(
        "The means or variances of this network grow beyond 1e308, the range of floats. Weights above 1 along a long "
        "chain cause that, unless its variables have noise and evidence. Shorten the chain, or give it an sd above 0."
    )


def _order_unknowns(network: HybridNetwork, equations: Indices, is_observed: Flags) -> Indices:
    """Return the unobserved variables that `equations` define, in a fill-reducing order."""
    if np.count_nonzero(~is_observed[equations]) > _MAX_UNORDERED_UNKNOWN_COUNT:
        arities, term_variables = network.get_scopes(equations)
        rows = np.arange(equations.size).repeat(arities)
        columns = find_indices(equations, term_variables)
        is_unknown_parent = (rows != columns) & (columns >= 0) & ~is_observed[term_variables]
        order = toolkit.find_fill_reducing_order(equations.size, rows[is_unknown_parent], columns[is_unknown_parent])
        equations = equations[order]
    return equations[~is_observed[equations]]
