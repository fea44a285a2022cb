"""The statistics of a network's continuous variables that do not depend on its parameters."""

from typing import NamedTuple

from sepset.data.column_statistics import ColumnStatistics
from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.learning.expectation.counting import count_block_entries
from sepset.learning.expectation.majority_values import FactorElection, count_ties, merge_votes
from sepset.learning.expectation.resolution import measure_grids
from sepset.models.sufficient_statistics import ContinuousSummary, require_summary_sizes
from sepset.utils.typing import Floats, Indices
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.learning.resolution import INITIAL_GRID_STATE

_OPERATIONS_PER_SLOT = 4


class _BlockSummary(NamedTuple):
    """The statistics of some rows that one pass gives."""

    column_statistics: ColumnStatistics
    case_counts: Floats
    """(cell_count,)."""
    votes: Floats
    """(cell_count, 2): the candidate for each cell's majority value, and its votes."""

    def merge_summary(self, other: _BlockSummary) -> _BlockSummary:
        return _BlockSummary(
            self.column_statistics.merge_statistics(other.column_statistics),
            self.case_counts + other.case_counts,
            merge_votes(self.votes, other.votes),
        )


def summarize_continuous_variables(
    graph: GraphArrays,
    cell_offsets: Indices,
    groups: Indices,
    data: ShardedData,
    previous_summary: ContinuousSummary | None,
) -> ContinuousSummary:
    """Measure the moments and the grid of each continuous variable, and the cases and the ties of each regression.

    Parameters
    ----------
    graph : GraphArrays
        The Gaussians' factors.
    cell_offsets : ndarray of shape (cell_count,)
        The start of each regression in the flat table.
    groups : ndarray of shape (continuous_count,)
        The group of each continuous variable. The variables of a group, such as a plate's members, are pooled.
    data : ShardedData
        The rows.
    previous_summary : ContinuousSummary or None
        The statistics of previous fits, which the result includes. Their ties count if the majority value is unchanged.

    Returns
    -------
    ContinuousSummary
        The statistics.
    """
    election = FactorElection(graph, cell_offsets)
    summary = data.reduce(
        _summarize_block,
        _BlockSummary.merge_summary,
        election,
        groups,
        operations_per_row=_OPERATIONS_PER_SLOT * graph.slot_variables.size,
        result_size=graph.log_tables.size,
    )
    previous_ties = None
    if previous_summary is not None:
        require_summary_sizes(previous_summary, groups.size * len(INITIAL_GRID_STATE), 2 * cell_offsets.size)
        previous_votes = 0 * summary.votes
        if previous_summary.ties is not None:
            previous_ties = previous_summary.ties.reshape(-1, 2)
            previous_votes = previous_ties
        previous_block = _BlockSummary(previous_summary.column_statistics, previous_summary.case_counts, previous_votes)
        summary = previous_block.merge_summary(summary)
    grids = measure_grids(data, groups, previous_summary) if data.grids is None else data.grids
    ties = count_ties(election, data, summary.votes, summary.case_counts, previous_ties)
    return ContinuousSummary(summary.column_statistics, summary.case_counts, grids.ravel(), ties.ravel())


def _summarize_block(rows: TrainingData, election: FactorElection, groups: Indices) -> _BlockSummary:
    case_counts = count_block_entries(election.graph, rows.codes, rows.case_counts)[election.cell_offsets]
    return _BlockSummary(rows.compute_column_statistics(groups), case_counts, election.collect_votes(rows))
