"""The sum-product queries, and the table of handlers for all exact queries.

A sliced plan gives a posterior for each slice. These are averaged with the slices' weights.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from sepset import queries
from sepset.data.evidence import Evidence
from sepset.exact import backward_sampling, max_queries, row_queries
from sepset.exact.runner import PlanRunner
from sepset.exact.workspace import Workspace
from sepset.utils.typing import Floats, Indices

type _WeightedPosterior = tuple[float, Floats]
"""The log weight of one or more slices, and their flat posterior."""


def compute_log_partition(runner: PlanRunner, query: queries.LogPartition) -> float:
    """Return the log of the total weight of the assignments that are consistent with the evidence."""
    log_totals = list(runner.map_slices(query.evidence, _compute_slice_log_total))
    return log_totals[0] if len(log_totals) == 1 else float(np.logaddexp.reduce(log_totals))


def compute_marginals(runner: PlanRunner, query: queries.Marginals) -> Floats:
    """Return the concatenated posterior marginals of the targets, or of all variables if there are no targets."""
    domain = query.evidence.domain
    output_starts = domain.state_starts
    output_size = runner.plan.reduced_model.feasible_states.size
    if query.targets:
        output_starts = np.empty(len(domain), np.int64)
        output_starts.fill(-1)
        output_size = 0
        for target in query.targets:
            output_starts[target] = output_size
            output_size += len(domain.labels[target])
    _, marginals = _compute_leaf_posteriors(runner, query.evidence, output_starts, output_size)
    return marginals


def compute_expected_counts(runner: PlanRunner, query: queries.ExpectedCounts) -> tuple[Floats, float]:
    """Return the concatenated posteriors of the factors' scopes, and the log partition function."""
    output_starts = runner.plan.cell_starts
    log_total, counts = _compute_leaf_posteriors(runner, query.evidence, output_starts, output_starts[-1])
    return counts, log_total


def compute_joint(runner: PlanRunner, query: queries.Joint) -> Floats:
    """Return the flat joint posterior of the targets, with zeros at the states that pruning removed."""
    plan = runner.plan
    _, reduced_table = _average_slices(runner.map_slices(query.evidence, _compute_slice_joint), query.evidence)
    sizes = [int(plan.variables["full_size"][target]) for target in query.targets]
    if reduced_table.size == math.prod(sizes):
        return reduced_table
    full_table = np.zeros([size for size in sizes if size > 1])
    feasible_states = [
        plan.reduced_model.get_feasible_states(target)
        for target, size in zip(query.targets, sizes, strict=True)
        if size > 1
    ]
    full_table[np.ix_(*feasible_states)] = reduced_table.reshape([len(states) for states in feasible_states])
    return full_table.ravel()


def _compute_slice_log_total(workspace: Workspace) -> float:
    workspace.run_upward_pass()
    return workspace.get_log_total()


def _compute_slice_joint(workspace: Workspace) -> _WeightedPosterior:
    workspace.run_upward_pass()
    log_totals, posteriors = workspace.compute_root_posterior()
    return log_totals.item(0), posteriors[:, 0]


def _compute_leaf_posteriors(
    runner: PlanRunner, evidence: Evidence, output_starts: Indices, output_size: int
) -> _WeightedPosterior:
    slice_posteriors = runner.map_slices(evidence, partial(_compute_slice_posteriors, output_starts, output_size))
    return _average_slices(slice_posteriors, evidence)


def _compute_slice_posteriors(output_starts: Indices, output_size: int, workspace: Workspace) -> _WeightedPosterior:
    out = np.zeros(output_size)
    workspace.add_posteriors(output_starts, out)
    return workspace.get_log_total(), out


def _average_slices(slice_posteriors: Iterable[_WeightedPosterior], evidence: Evidence) -> _WeightedPosterior:
    """Return the log of the slices' total weight and their weighted mean, or raise if that weight is zero."""
    mean_posterior = None
    for slice_posterior in slice_posteriors:
        if slice_posterior[0] > -math.inf:
            mean_posterior = (
                slice_posterior if mean_posterior is None else _merge_posteriors(mean_posterior, slice_posterior)
            )
    if mean_posterior is None:
        raise evidence.impossible()
    return mean_posterior


def _merge_posteriors(first_posterior: _WeightedPosterior, second_posterior: _WeightedPosterior) -> _WeightedPosterior:
    """Return the weighted mean of two posteriors. Both arrays are overwritten, to save memory."""
    if first_posterior[0] <= second_posterior[0]:
        first_posterior, second_posterior = second_posterior, first_posterior
    max_log_weight, mean = first_posterior
    min_log_weight, values = second_posterior
    weight_ratio = math.exp(min_log_weight - max_log_weight)
    values *= weight_ratio
    mean += values
    mean /= 1 + weight_ratio
    return max_log_weight + math.log1p(weight_ratio), mean


QUERY_HANDLERS: dict[type, Callable[[PlanRunner, Any], Any]] = {
    queries.LogPartition: compute_log_partition,
    queries.Marginals: compute_marginals,
    queries.ExpectedCounts: compute_expected_counts,
    queries.Joint: compute_joint,
    queries.MPE: max_queries.find_mpe,
    queries.Top: max_queries.find_top_assignments,
    queries.MarginalMAP: max_queries.find_marginal_map,
    queries.Sample: backward_sampling.draw_samples,
    queries.PredictProba: row_queries.compute_row_posteriors,
    queries.RowLogPartition: row_queries.compute_row_log_partitions,
    queries.RowCounts: row_queries.compute_row_counts,
}
