"""Marginalization of the missing values of many rows with one exact plan. It suits models of low treewidth."""

import math
from functools import cached_property

import numpy as np

from sepset.data.encoded_cases import EncodedCases
from sepset.exact import row_queries
from sepset.exact.output_spec import OutputSpec
from sepset.exact.planner import Planner
from sepset.exact.reduced_model import ReducedModel
from sepset.exact.runner import PlanRunner
from sepset.learning.expectation.counting import concatenate_ranges
from sepset.models.array_form import ArrayForm
from sepset.plugin import Cost, Deferred
from sepset.queries import RowCounts, RowLogPartition
from sepset.runtime.job_threads import create_job_pool
from sepset.runtime.options import Options
from sepset.runtime.tree_reduction import ShardedSum
from sepset.utils.typing import Codes, Floats


class BatchedPlan:
    """An expectation engine that runs one exact plan, vectorized over the rows, for any table values.

    A missing variable without factors multiplies Z by its number of states.

    Parameters
    ----------
    form, codes, weights, options
        The arguments of `Backend.create_expectation_engine`.
    runner_class : type, default PlanRunner
        The subclass of `PlanRunner` that runs the plan, for example on other hardware.
    """

    exact = True

    def __init__(
        self,
        form: ArrayForm,
        codes: Codes,
        weights: Floats,
        options: Options,
        runner_class: type[PlanRunner] = PlanRunner,
    ) -> None:
        self._cases = EncodedCases.from_codes(codes)
        row_count = codes.shape[1]
        self._weights = weights
        self._cluster = options.cluster
        self._entry_indices = concatenate_ranges(form.table_starts, np.diff(form.cell_starts()))
        # The plan must not depend on the values of the tables.
        form = form._replace(
            log_tables=np.zeros(form.log_tables.size), children=np.full(form.factor_count, -1), has_zeros=False
        )
        reduced_model = ReducedModel.from_columns(
            form, self._cases.discrete_indices, self._cases.fully_observed_indices, None
        )
        output_spec = OutputSpec(needs_counts=True)
        self._planner = Planner(reduced_model, output_spec, options, 1.0 * row_count, row_count, runner_class)

    @property
    def operations(self) -> float:
        """The cost of one pass over the rows, or inf if no plan fits in memory."""
        return self.estimate_operations(math.inf)

    def estimate_operations(self, max_operations: float) -> float:
        """Estimate the cost of one pass, without a search for a plan that is unlikely to be acceptable.

        Parameters
        ----------
        max_operations : float
            The highest cost of interest.

        Returns
        -------
        float
            The cost, or inf if no plan fits in memory or is likely to be below `max_operations`.
        """
        assessment = self._planner.assess_cost()
        if isinstance(assessment, Deferred) and assessment.operations < max_operations:
            assessment = assessment.assess()
        return assessment.operations if isinstance(assessment, Cost) else math.inf

    def compute_counts(self, log_tables: Floats) -> tuple[float, Floats]:
        """Sum out the missing values of every row.

        Parameters
        ----------
        log_tables : ndarray of shape (entry_count,)
            The values that replace the log tables of the form.

        Returns
        -------
        log_partition : float
            The weighted sum of the rows' log Z.
        counts : ndarray of shape (entry_count,)
            Its gradient with respect to `log_tables`.
        """
        with create_job_pool(1, self._planner.runner.max_concurrent_runs) as pool:
            log_partition, factor_counts = self._sharded_sum(log_tables.copy(), pool)
        return log_partition, self._sum_counts_by_entry(factor_counts, log_tables.size)

    def compute_weighted_counts(self, log_tables: Floats, weights: Floats) -> Floats:
        """Compute the expected counts under other row weights.

        Parameters
        ----------
        log_tables : ndarray of shape (entry_count,)
            The values that replace the log tables of the form.
        weights : ndarray of shape (row_count,)
            The weights that replace those of the rows.

        Returns
        -------
        ndarray of shape (entry_count,)
            The expected count of each table entry.
        """
        query = RowCounts(None, weights).replace(cases=self._cases)
        runner = self._planner.runner.copy_with_tables(log_tables.copy())
        factor_counts, _ = row_queries.compute_row_counts(runner, query)
        return self._sum_counts_by_entry(factor_counts, log_tables.size)

    def compute_log_partitions(self, log_tables: Floats) -> Floats:
        """Compute log Z with each row as evidence.

        Parameters
        ----------
        log_tables : ndarray of shape (entry_count,)
            The values that replace the log tables of the form.

        Returns
        -------
        ndarray of shape (row_count,)
            The log partition functions.
        """
        query = RowLogPartition(None).replace(cases=self._cases)
        runner = self._planner.runner.copy_with_tables(log_tables.copy())
        return row_queries.compute_row_log_partitions(runner, query)

    @cached_property
    def _sharded_sum(self) -> ShardedSum:
        runner = self._planner.runner
        query = RowCounts(None, self._weights).replace(cases=self._cases)
        rows_per_shard = row_queries.choose_shard_size(runner, self._cases)
        row_count = len(self._cases)
        shards = []
        for row_start in range(0, row_count, rows_per_shard):
            row_stop = min(row_start + rows_per_shard, row_count)
            shards.append(query.select_rows(range(row_start, row_stop)))
        return ShardedSum(_ShardEvaluator(runner), shards, self.operations, self._cluster)

    def _sum_counts_by_entry(self, factor_counts: Floats, entry_count: int) -> Floats:
        """Add up the counts of factors that share a table."""
        return np.bincount(self._entry_indices, factor_counts, entry_count).astype(np.float64)


class _ShardEvaluator:
    """A function of log tables and a shard. The shards of one pass share a runner for its tables."""

    def __init__(self, runner: PlanRunner) -> None:
        self._runner = runner
        self._last_pass: tuple[Floats, PlanRunner] | None = None

    def __call__(self, log_tables: Floats, query: RowCounts) -> tuple[float, Floats]:
        """Return the weighted log Z and the expected counts of the rows of `query`."""
        last_pass = self._last_pass
        if last_pass is None or last_pass[0] is not log_tables:
            last_pass = (log_tables, self._runner.copy_with_tables(log_tables))
            self._last_pass = last_pass
        counts, log_partitions = row_queries.compute_row_counts(last_pass[1], query)
        return float(np.einsum("r,r", query.weights, log_partitions)), counts
