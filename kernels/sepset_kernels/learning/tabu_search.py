"""The steps of a tabu search over directed acyclic graphs, which request the scores of families in batches.

A step that reaches a new family inserts it into the cache as pending, and continues with other variables or edges. The
caller evaluates all pending families together, and calls the kernel again.
"""

import math

import numpy as np

from sepset_kernels.jit import Indices, Record, Records, create_record_dtype, helper, kernel
from sepset_kernels.learning.dag_moves import (
    NO_MOVE,
    NO_PAIR,
    REVERSE_MOVE,
    TOGGLE_MOVE,
    SearchGraph,
    find_best_move,
    get_pair_key,
    has_bit,
    set_families,
    set_family,
    sum_scores,
    update_ancestors,
)
from sepset_kernels.learning.family_cache import (
    EVALUATED_COUNT,
    NO_FAMILY,
    FamilyCache,
    find_neighbor,
    request_neighbor,
)
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task

MOVE_COUNT = 0
STALLED_MOVE_COUNT = 1

# While families are pending, their variables cannot move, so the other moves must not get far ahead of the best order.
_MIN_RELATIVE_GAIN = 0.5  # of the largest gain since the last evaluation
_MAX_STALLED_MOVES_PER_BATCH = 8

TRIAL_DTYPE = create_record_dtype(
    child=np.int64, parent=np.int64, outcome=np.int64, move_type=np.int64, move_child=np.int64, move_parent=np.int64
)
"""The reversal of the edge from `parent` to `child`. If it is `_BLOCKED`, the last three fields are its next move."""
_BLOCKED = 0
_REJECTED = 1
_TIED = 2
_IMPROVED = 3


@kernel(interpretable=True)
def run_tabu_moves(
    cache: FamilyCache,
    graph: SearchGraph,
    best_families: Indices,
    counters: Indices,
    max_stalled_count: int,
    max_move_count: int,
) -> bool:
    """Apply the best moves that are not tabu, even at a loss, and return whether the search has stalled.

    It stalls after `max_stalled_count` moves without an improvement, and then restores the best graph. With 0, it is
    hill climbing. Otherwise it returns after at most `max_move_count` moves, each of which may insert two families.

    best_families: (variable_count,), the best graph so far. counters: (2,), `MOVE_COUNT` and `STALLED_MOVE_COUNT`. Both
    are updated, and `counters` is zero at the start of a search.
    """
    best_score, tolerance = sum_scores(cache.scores, best_families)
    deferred_move_count = 0  # since the first that reached a pending family
    max_deferred_gain = 0.0
    for _ in range(max_move_count):
        min_gain = -math.inf if max_stalled_count else tolerance
        aspiration_gain = math.inf
        if not deferred_move_count:
            score = sum_scores(cache.scores, graph.families)[0]
            if score > best_score + tolerance:
                best_score = score
                counters[STALLED_MOVE_COUNT] = 0
                for child in range(best_families.size):
                    best_families[child] = graph.families[child]
            # A predicted gain can be rounding error, so hill climbing also ends if the score has not increased.
            if counters[STALLED_MOVE_COUNT] >= max(max_stalled_count, 1):
                min_gain = math.inf
            aspiration_gain = best_score + tolerance - score
        elif max_deferred_gain > tolerance:
            min_gain = max(_MIN_RELATIVE_GAIN * max_deferred_gain, tolerance)
        elif deferred_move_count >= _MAX_STALLED_MOVES_PER_BATCH:
            return False
        move_type, child, parent, gain = find_best_move(cache, graph, min_gain, aspiration_gain, tolerance)
        if move_type == NO_MOVE:
            if not deferred_move_count:
                _restore_best_graph(graph, best_families, counters)
            return not deferred_move_count

        set_family(graph, child, request_neighbor(cache, graph.families[child], parent))
        if move_type == REVERSE_MOVE:
            set_family(graph, parent, request_neighbor(cache, graph.families[parent], child))
        graph.tabu_pairs[counters[MOVE_COUNT] % graph.tabu_pairs.size] = get_pair_key(child, parent)
        counters[MOVE_COUNT] += 1
        counters[STALLED_MOVE_COUNT] += 1
        if deferred_move_count or max(graph.families[child], graph.families[parent]) >= cache.counts[EVALUATED_COUNT]:
            deferred_move_count += 1
            max_deferred_gain = max(max_deferred_gain, gain)
    return False


@kernel(interpretable=True)
def run_reversal_trials(
    queue: TaskQueue,
    thread_index: int,
    cache: FamilyCache,
    thread_graphs: SearchGraph,
    families: Indices,
    required_families: Indices,
    trials: Records,
    trial_families: Indices,
) -> None:
    """Reverse each edge of `trials` in a copy of the graph, select its endpoints' parents anew, and set its outcome.

    Each array of `thread_graphs` has an additional first axis for the thread. `cache` has no pending family, and is
    only read. families, required_families: (variable_count,), the graph and that of the required edges.
    trials: (trial_count,) of `TRIAL_DTYPE`. trial_families: (trial_count, variable_count), the resulting graphs.
    """
    graph = SearchGraph(
        thread_graphs.families[thread_index],
        thread_graphs.ancestors[thread_index],
        thread_graphs.visited_counts[thread_index],
        thread_graphs.stack[thread_index],
        thread_graphs.improved_children[thread_index],
        thread_graphs.indexed_families[thread_index],
        thread_graphs.tabu_pairs[thread_index],
    )
    initial_score, tolerance = sum_scores(cache.scores, families)
    while claim_task(queue, thread_index, trials.size):
        trial_index = get_claimed_task(queue, thread_index)
        trial = trials[trial_index]
        trial.outcome = _REJECTED
        child = trial.child
        parent = trial.parent
        if not cache.is_parent[families[child], parent] or cache.is_parent[required_families[child], parent]:
            continue
        set_families(graph, families)
        set_family(graph, child, required_families[child])
        set_family(graph, parent, required_families[parent])
        update_ancestors(cache, graph)
        if has_bit(graph.ancestors, child, parent) or cache.gains[required_families[parent], child] == -math.inf:
            continue
        if _climb_from_reversal(cache, graph, trial, tolerance):
            gain = sum_scores(cache.scores, graph.families)[0] - initial_score
            if gain >= -tolerance:
                trial.outcome = _IMPROVED if gain > tolerance else _TIED
        else:
            trial.outcome = _BLOCKED
        for variable in range(families.size):
            trial_families[trial_index, variable] = graph.families[variable]


@kernel(interpretable=True)
def commit_reversal_trials(
    cache: FamilyCache, graph: SearchGraph, families: Indices, trials: Records, trial_families: Indices
) -> int:
    """Apply the trials that lose nothing to `graph`, in order, and request the families that block the others.

    A tie is applied to move among equivalent graphs. The blocked trials, and those whose outcome an earlier trial has
    invalidated, are moved to the front of `trials`. Return their number. Each may insert two families.

    The arguments are as for `run_reversal_trials`, and `graph` equals `families` on entry.
    """
    remaining_count = 0
    for trial_index in range(trials.size):
        trial = trials[trial_index]
        new_families = trial_families[trial_index]
        has_conflict = graph.families[trial.child] != families[trial.child]
        has_conflict |= graph.families[trial.parent] != families[trial.parent]
        if trial.outcome == _BLOCKED and not has_conflict:
            request_neighbor(cache, new_families[trial.move_child], trial.move_parent)
            if trial.move_type == REVERSE_MOVE:
                request_neighbor(cache, new_families[trial.move_parent], trial.move_child)
        if trial.outcome >= _TIED and not has_conflict:
            has_conflict = not _merge_changes(cache, graph, families, new_families)
        # Ties are not repeated, since those around a variable with many children would all conflict every time.
        if trial.outcome == _BLOCKED or (has_conflict and trial.outcome != _TIED):
            trials[remaining_count].child = trial.child
            trials[remaining_count].parent = trial.parent
            remaining_count += 1
    return remaining_count


@helper
def _restore_best_graph(graph: SearchGraph, best_families: Indices, counters: Indices) -> None:
    """Set the families of `graph` to best_families: (variable_count,), and reset its tabu list and counters: (2,)."""
    set_families(graph, best_families)
    counters[MOVE_COUNT] = 0
    counters[STALLED_MOVE_COUNT] = 0
    for position in range(graph.tabu_pairs.size):
        graph.tabu_pairs[position] = NO_PAIR


@helper
def _climb_from_reversal(cache: FamilyCache, graph: SearchGraph, trial: Record, tolerance: float) -> bool:
    """Add the reversed edge of `trial`, and apply improving moves. That edge is tabu until no other move improves.

    If a move needs a family that is not in `cache`, write the move to `trial`, and return False.
    """
    move_type = TOGGLE_MOVE
    child = trial.parent
    parent = trial.child
    graph.tabu_pairs[0] = get_pair_key(child, parent)
    is_first_move = True
    while move_type != NO_MOVE:
        child_family = find_neighbor(cache, graph.families[child], parent)
        parent_family = graph.families[parent]
        if move_type == REVERSE_MOVE:
            parent_family = find_neighbor(cache, parent_family, child)
        if child_family == NO_FAMILY or parent_family == NO_FAMILY:
            trial.move_type = move_type
            trial.move_child = child
            trial.move_parent = parent
            return False
        gain = cache.scores[child_family] - cache.scores[graph.families[child]]
        gain += cache.scores[parent_family] - cache.scores[graph.families[parent]]
        if gain <= tolerance and not is_first_move:
            return True  # the predicted gain was rounding error
        is_first_move = False
        set_family(graph, child, child_family)
        set_family(graph, parent, parent_family)
        move_type, child, parent, _ = find_best_move(cache, graph, tolerance, math.inf, tolerance)
        if move_type == NO_MOVE and graph.tabu_pairs[0] != NO_PAIR:
            graph.tabu_pairs[0] = NO_PAIR
            move_type, child, parent, _ = find_best_move(cache, graph, tolerance, math.inf, tolerance)
    return True


@helper
def _merge_changes(cache: FamilyCache, graph: SearchGraph, old_families: Indices, new_families: Indices) -> bool:
    """Apply the difference between two graphs, both (variable_count,), to `graph`, and return whether that succeeded.

    It fails, and changes nothing, if it would create a cycle, or change a family that has already changed.
    """
    for child in range(old_families.size):
        if new_families[child] != old_families[child] and graph.families[child] != old_families[child]:
            return False
    for child in range(old_families.size):
        if new_families[child] != old_families[child]:
            set_family(graph, child, new_families[child])
    is_acyclic = update_ancestors(cache, graph)
    for child in range(0 if is_acyclic else old_families.size):
        if new_families[child] != old_families[child]:
            set_family(graph, child, old_families[child])
    return is_acyclic
