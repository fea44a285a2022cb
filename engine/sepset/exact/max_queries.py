"""The MPE, marginal MAP and k-best queries, by traceback through the tables of an upward pass."""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from sepset import queries
from sepset.data.evidence import Evidence
from sepset.exact.runner import PlanRunner
from sepset.exact.workspace import Workspace
from sepset.utils.typing import Codes, Floats, Indices
from sepset_kernels.exact.backtracking import expand_reduced_codes
from sepset_kernels.semirings import MAX

type ScoredAssignment = tuple[Codes, float]
"""The codes of an assignment, and its log score."""

_NO_REGRETS = np.empty(0)


def find_mpe(runner: PlanRunner, query: queries.MPE) -> ScoredAssignment:
    """Return the most probable assignment of all variables."""
    return _select_best_assignment(runner.map_slices(query.evidence, _find_best_slice_assignment, MAX), query.evidence)


def find_marginal_map(runner: PlanRunner, query: queries.MarginalMAP) -> ScoredAssignment:
    """Return the most probable assignment of the targets, with the other variables summed out."""
    codes, log_score = _select_best_assignment(
        runner.map_slices(query.evidence, _find_best_slice_assignment), query.evidence
    )
    return codes[list(query.targets)], log_score


def find_top_assignments(runner: PlanRunner, query: queries.Top) -> list[ScoredAssignment]:
    """Return the `query.count` most probable assignments, or all of nonzero probability if there are fewer."""
    slice_results = runner.map_slices(query.evidence, partial(_find_top_slice_assignments, query.count), MAX)
    assignments = heapq.nlargest(query.count, itertools.chain.from_iterable(slice_results), _get_log_score)
    if not assignments:
        raise query.evidence.impossible()
    return assignments


def expand_codes(workspace: Workspace, reduced_codes: Codes) -> Codes:
    """Convert `reduced_codes` to the model's codes in place, and return them without the row variable's entry."""
    plan = workspace.plan
    expand_reduced_codes(plan.variables, plan.reduced_model.feasible_states, workspace.codes, reduced_codes)
    return reduced_codes[:-1]


def _find_best_slice_assignment(workspace: Workspace) -> ScoredAssignment:
    workspace.run_upward_pass()
    choices = np.empty(workspace.plan.traceback_steps.size, np.int64)
    return _trace_assignment(workspace, choices, 0, _NO_REGRETS), workspace.get_log_total()


def _find_top_slice_assignments(max_count: int, workspace: Workspace) -> list[ScoredAssignment]:
    return list(itertools.islice(_iter_best_assignments(workspace, max_count), max_count))


def _iter_best_assignments(workspace: Workspace, max_count: int) -> Iterator[ScoredAssignment]:
    """Yield assignments in order of decreasing score, by Lawler's partitioning method.

    Each candidate deviates from its parent at one step, which is after the step where the parent itself deviated, and
    then takes the best choices. So each assignment is generated once, and its score is its parent's minus one regret.
    Candidates that cannot be among the first `max_count` are discarded.
    """
    workspace.run_upward_pass()
    choice_counts = workspace.plan.nodes["summed_size"][workspace.plan.traceback_steps]
    regret_starts = np.concatenate([[0], np.cumsum(choice_counts)])
    regrets = np.empty(regret_starts[-1])
    tie_breakers = itertools.count()
    negative_score_threshold = math.inf
    remaining_count = max_count
    # An entry is (negative log score, tie breaker, the parent's choices, the deviating step, the choice at that step).
    queue = [(-workspace.get_log_total(), next(tie_breakers), np.empty(choice_counts.size, np.int64), -1, 0)]
    while queue and queue[0][0] < math.inf:
        negative_log_score, _, parent_choices, position, choice = heapq.heappop(queue)
        choices = parent_choices.copy()
        choices[position : position + 1] = choice  # an empty slice for the first candidate
        yield _trace_assignment(workspace, choices, position + 1, regrets), -negative_log_score
        remaining_count -= 1
        regrets[: regret_starts[position + 1]] = math.inf
        regrets[regret_starts[:-1] + choices] = math.inf
        if len(queue) > 2 * remaining_count > 0:
            queue = heapq.nsmallest(remaining_count, queue)
            negative_score_threshold = queue[-1][0]
        regret_indices = np.flatnonzero(negative_log_score + regrets < negative_score_threshold)
        regret_indices = regret_indices[np.argsort(regrets[regret_indices], kind="stable")[:remaining_count]]
        positions = np.searchsorted(regret_starts, regret_indices, "right") - 1
        for regret_index, position in zip(regret_indices.tolist(), positions.tolist(), strict=True):
            choice = regret_index - regret_starts[position]
            heapq.heappush(
                queue, (negative_log_score + regrets[regret_index], next(tie_breakers), choices, position, choice)
            )


def _trace_assignment(workspace: Workspace, choices: Indices, fixed_count: int, regrets: Floats) -> Codes:
    """Return the codes of the best assignment that starts with the first `fixed_count` choices."""
    return expand_codes(workspace, workspace.trace_assignment(choices, fixed_count, regrets))[:, 0]


def _select_best_assignment(candidates: Iterable[ScoredAssignment], evidence: Evidence) -> ScoredAssignment:
    """Return the candidate of highest score, or raise `ImpossibleEvidence` if all have probability zero."""
    codes, log_score = max(candidates, key=_get_log_score)
    if log_score == -math.inf:
        raise evidence.impossible()
    return codes, log_score


def _get_log_score(candidate: ScoredAssignment) -> float:
    return candidate[1]
