"""Tabu search over directed acyclic graphs. A graph is an array of each variable's family in a `FamilyStore`.

Single-edge moves stall where an edge has the wrong direction and both its endpoints have acquired parents that
compensate for it. So between tabu phases, each edge is reversed and the parents of both endpoints are selected anew.
These trials are independent, so they run in parallel, and their new families are scored in batches.
"""

import math
from collections.abc import Sequence

import numpy as np

from sepset.plugin import SearchProblem
from sepset_kernels.jit import Flags, Indices, Records
from sepset_kernels.learning.dag_moves import NO_PAIR, SCORE_RELATIVE_ERROR, SearchGraph
from sepset_kernels.learning.family_cache import NO_FAMILY
from sepset_kernels.learning.tabu_search import TRIAL_DTYPE, commit_reversal_trials, run_reversal_trials, run_tabu_moves
from sepset_plugins.tabu.families import FamilyStore

_MAX_MOVES_WITHOUT_IMPROVEMENT = 30
_TABU_TENURE_MOVES = 15  # for this long, a pair that has changed may not change again
_MAX_REVERSAL_ROUNDS = 8
_MAX_STEP_VARIABLES = 1 << 19  # the moves or trials of one kernel call times the variables, which bounds its duration
_MIN_TASK_VARIABLES = 1 << 9  # the trials of one thread times the variables; fewer do not repay waking it


class _DeadlineError(Exception):
    """The deadline has passed, so the best graph so far is the result."""


class TabuRun:
    """One search for the graph of highest score."""

    def __init__(self, problem: SearchProblem) -> None:
        self._problem = problem
        self._variable_count = len(problem.variables)
        self._max_step_count = max(_MAX_STEP_VARIABLES // self._variable_count, 1)
        self._store = FamilyStore(problem)
        self._required_families, self._best_families = self._add_initial_families()
        self._graph = _allocate_graphs((), self._variable_count, _TABU_TENURE_MOVES)
        self._graph.families[:] = self._best_families
        thread_count = min(problem.thread_pool.thread_count, self._max_step_count)
        self._thread_graphs = _allocate_graphs((thread_count,), self._variable_count, 1)

    def find_best_graph(self) -> list[tuple[int, int]]:
        """Search from the problem's start, and return the edges of the best graph found."""
        try:
            self._run_tabu_phase(_MAX_MOVES_WITHOUT_IMPROVEMENT)
            for round_index in range(_MAX_REVERSAL_ROUNDS):
                if not self._run_reversal_round(round_index):
                    break
                self._run_tabu_phase(_MAX_MOVES_WITHOUT_IMPROVEMENT)
        except _DeadlineError:
            pass
        children, parents = self._list_edges()
        return list(zip(parents.tolist(), children.tolist(), strict=True))

    def _add_initial_families(self) -> tuple[Indices, Indices]:
        """Evaluate and return the graph of the required edges, and the graph from which to start."""
        store = self._store
        is_required = _to_parent_mask(self._problem.required_parents)
        is_start_parent = _to_parent_mask(self._problem.start_parents)
        required_families = store.add_families(np.arange(self._variable_count), is_required)
        other_children = np.flatnonzero((is_start_parent != is_required).any(axis=1))
        start_families = required_families.copy()
        start_families[other_children] = store.add_families(other_children, is_start_parent[other_children])
        store.evaluate_pending_families(is_interruptible=False)
        # A score may reject a family of the previous round under newly imputed values.
        is_valid = store.cache.scores[start_families] > -math.inf
        return required_families, np.where(is_valid, start_families, required_families)

    def _list_edges(self) -> tuple[Indices, Indices]:
        """Return the children and the parents of the best graph's edges."""
        edge_indices = np.flatnonzero(self._store.cache.is_parent[self._best_families])
        return np.divmod(edge_indices, self._variable_count)

    def _run_tabu_phase(self, max_stalled_count: int) -> None:
        """Apply moves until `max_stalled_count` of them bring no improvement. Then restore the best graph."""
        store = self._store
        counters = np.zeros(2, np.int64)
        move_count = min(self._max_step_count, 2 * self._variable_count + max_stalled_count)
        while True:
            store.reserve_families(2 * move_count)
            has_stalled = run_tabu_moves(
                store.cache, self._graph, self._best_families, counters, max_stalled_count, move_count
            )
            self._evaluate_pending_families()
            if has_stalled:
                return
            if max_stalled_count:  # hill climbing runs between trials, which need their families until they finish
                self._evict_families()

    def _run_reversal_round(self, round_index: int) -> bool:
        """Try to reverse each edge, and return whether the score has improved."""
        previous_scores = self._store.cache.scores[self._best_families]
        children, parents = self._list_edges()
        trials = np.zeros(children.size, TRIAL_DTYPE)
        trials["child"] = children
        trials["parent"] = parents
        for start in range(0, trials.size, self._max_step_count):
            self._evict_families()
            batch = trials[start : start + self._max_step_count]
            stop = start + batch.size
            while batch.size:
                batch = self._advance_trials(batch)
                round_fraction = (stop - batch.size) / trials.size
                self._problem.report_progress((round_index + round_fraction) / _MAX_REVERSAL_ROUNDS)
        scores = self._store.cache.scores[self._best_families]
        return bool(scores.sum() > previous_scores.sum() + SCORE_RELATIVE_ERROR * np.abs(scores).sum())

    def _advance_trials(self, trials: Records) -> Records:
        """Run `trials` as far as the cached families allow, apply the successful ones, and return the unfinished."""
        store = self._store
        trial_families = np.empty((trials.size, self._variable_count), np.int64)
        store.reserve_families(2 * trials.size)
        self._problem.thread_pool.run_kernel(
            run_reversal_trials,
            store.cache,
            self._thread_graphs,
            self._best_families,
            self._required_families,
            trials,
            trial_families,
            task_count=min(trials.size, trials.size * self._variable_count // _MIN_TASK_VARIABLES),
        )
        remaining_count = commit_reversal_trials(store.cache, self._graph, self._best_families, trials, trial_families)
        if np.array_equal(self._graph.families, self._best_families):
            self._evaluate_pending_families()
        else:
            # Each trial would count a move that improves the new graph as its own gain.
            self._best_families[:] = self._graph.families
            self._run_tabu_phase(0)
        return trials[:remaining_count]

    def _evaluate_pending_families(self) -> None:
        if not self._store.evaluate_pending_families() or self._problem.is_expired:
            raise _DeadlineError

    def _evict_families(self) -> None:
        if self._store.evict_families([self._graph.families, self._best_families, self._required_families]):
            self._graph.indexed_families.fill(NO_FAMILY)
            self._thread_graphs.families.fill(NO_FAMILY)
            self._thread_graphs.indexed_families.fill(NO_FAMILY)


def _to_parent_mask(parent_sets: Sequence[tuple[int, ...]]) -> Flags:
    """Return whether each variable is a parent, indexed [child, parent]."""
    is_parent = np.zeros((len(parent_sets), len(parent_sets)), np.bool_)
    for child, parents in enumerate(parent_sets):
        for parent in parents:
            is_parent[child, parent] = True
    return is_parent


def _allocate_graphs(batch_shape: tuple[int, ...], variable_count: int, tenure: int) -> SearchGraph:
    """Return graphs without families, whose ancestors are outdated. `batch_shape` precedes each array's shape."""
    shape = (*batch_shape, variable_count)
    word_count = math.ceil(variable_count / 64)
    return SearchGraph(
        families=np.full(shape, NO_FAMILY, np.int64),
        ancestors=np.zeros((*shape, word_count), np.uint64),
        visited_counts=np.zeros(shape, np.int64),
        stack=np.empty(shape, np.int64),
        improved_children=np.zeros((*batch_shape, variable_count + 1, word_count), np.uint64),
        indexed_families=np.full(shape, NO_FAMILY, np.int64),
        tabu_pairs=np.full((*batch_shape, tenure), NO_PAIR, np.int64),
    )
