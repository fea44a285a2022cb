"""Detection of tied cells, in which most cases share one value, as in a rainfall column that is mostly zero."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import override

import numpy as np

from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.utils.typing import Floats, Indices
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.learning.majority_values import (
    CANDIDATE_COLUMN,
    COUNT_COLUMN,
    VOTES_COLUMN,
    run_factor_vote_pass,
    run_group_vote_pass,
)
from sepset_kernels.learning.variance_shrinkage import MIN_TIED_FRACTION

_OPERATIONS_PER_VOTE = 5


class _Election(ABC):
    """The two passes of a majority vote in each of some cells."""

    cell_offsets: Indices
    """(cell_count,): the row of each cell in the kernel's states."""
    state_count: int
    votes_per_row: int

    @abstractmethod
    def _run_pass(self, rows: TrainingData, vote_states: Floats, is_counting_pass: bool) -> None: ...

    def collect_votes(self, rows: TrainingData) -> Floats:
        """Return the (cell_count, 2) candidate of each cell and its votes."""
        vote_states = np.zeros((self.state_count, 3))
        self._run_pass(rows, vote_states, False)
        return vote_states[self.cell_offsets][:, [CANDIDATE_COLUMN, VOTES_COLUMN]]

    def count_candidates(self, rows: TrainingData, candidates: Floats) -> Floats:
        """Return the number of cases of each cell that have its value of candidates: (cell_count,)."""
        vote_states = np.zeros((self.state_count, 3))
        vote_states[self.cell_offsets, CANDIDATE_COLUMN] = candidates
        self._run_pass(rows, vote_states, True)
        counts: Floats = vote_states[self.cell_offsets, COUNT_COLUMN]
        return counts


class FactorElection(_Election):
    """The vote in each cell of a network's Gaussians, whose factors are `graph`."""

    def __init__(self, graph: GraphArrays, cell_offsets: Indices) -> None:
        self.graph = graph
        self.cell_offsets = cell_offsets
        self.state_count = graph.log_tables.size
        self.votes_per_row = graph.factors.size

    @override
    def _run_pass(self, rows: TrainingData, vote_states: Floats, is_counting_pass: bool) -> None:
        run_factor_vote_pass(
            self.graph, rows.value_indices, rows.codes, rows.values, rows.case_counts, vote_states, is_counting_pass
        )


class _GroupElection(_Election):
    """The vote of each of some variables within each group of rows."""

    def __init__(self, variables: Indices, compute_groups: Callable[[TrainingData], Indices], cell_count: int) -> None:
        self._variables = variables
        self._compute_groups = compute_groups
        self.cell_offsets = np.arange(cell_count)
        self.state_count = cell_count
        self.votes_per_row = variables.size

    @override
    def _run_pass(self, rows: TrainingData, vote_states: Floats, is_counting_pass: bool) -> None:
        run_group_vote_pass(
            self._compute_groups(rows),
            self._variables,
            rows.value_indices,
            rows.codes,
            rows.values,
            rows.case_counts,
            vote_states,
            is_counting_pass,
        )


def find_group_ties(
    data: TrainingData | ShardedData,
    variables: Indices,
    groups: Indices | Callable[[TrainingData], Indices],
    case_counts: Floats,
) -> Floats:
    """Find the ties of continuous variables within groups of rows.

    Parameters
    ----------
    data : TrainingData or ShardedData
        The rows.
    variables : ndarray of shape (variable_count,)
        The indices of the continuous variables.
    groups : ndarray of shape (row_count,), or callable
        Each row's group. A `ShardedData` needs a function that returns the int64 groups of a `TrainingData`.
    case_counts : ndarray of shape (variable_count, group_count)
        The numbers of observed cases.

    Returns
    -------
    ndarray of shape (variable_count, group_count, 2)
        The majority value and its number of cases, which is 0 unless the cell is tied.
    """
    if not variables.size:
        return np.empty((*case_counts.shape, 2))
    election = _GroupElection(variables, groups if callable(groups) else lambda _: groups, case_counts.size)
    votes = _run_election_pass(election, data, election.collect_votes, merge_votes)
    return count_ties(election, data, votes, case_counts.ravel()).reshape(*case_counts.shape, 2)


def merge_votes(left: Floats, right: Floats) -> Floats:
    """Merge the (cell_count, 2) votes of two sets of rows. A value with a majority of all cases stays the candidate."""
    left_candidates, left_votes = left.T
    right_candidates, right_votes = right.T
    net_votes = left_votes + np.where(left_candidates == right_candidates, right_votes, -right_votes)
    return np.column_stack([np.where(net_votes < 0, right_candidates, left_candidates), np.abs(net_votes)])


def count_ties(
    election: _Election,
    data: TrainingData | ShardedData,
    votes: Floats,
    case_counts: Floats,
    previous_ties: Floats | None = None,
) -> Floats:
    """Return the (cell_count, 2) majority value and its count for each tied cell, and zeros for the others.

    `votes` and `case_counts` include the rows of previous fits, whose own result is `previous_ties`. The counting pass
    is skipped if no candidate has enough votes.
    """
    candidates, vote_counts = votes.T
    counts = np.zeros(candidates.size)
    if np.any((vote_counts >= (2 * MIN_TIED_FRACTION - 1) * case_counts) & (case_counts > 0)):
        counts = _run_election_pass(election, data, lambda rows: election.count_candidates(rows, candidates), np.add)
    if previous_ties is not None:
        counts += previous_ties[:, 1] * (candidates == previous_ties[:, 0])
    is_tied = counts >= MIN_TIED_FRACTION * case_counts
    return np.where(is_tied[:, None], np.column_stack([candidates, counts]), 0)


def _run_election_pass(
    election: _Election,
    data: TrainingData | ShardedData,
    function: Callable[[TrainingData], Floats],
    combine: Callable[[Floats, Floats], Floats],
) -> Floats:
    if isinstance(data, TrainingData):
        return function(data)
    operations_per_row = _OPERATIONS_PER_VOTE * election.votes_per_row
    return data.reduce(function, combine, operations_per_row=operations_per_row, result_size=election.state_count)
