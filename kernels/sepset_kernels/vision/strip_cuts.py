"""Sequences of graph cuts, whose strips threads solve and merge without returning to Python.

The strips form a binary heap: strip 1 has all nodes, strip i merges the strips 2 i and 2 i + 1, and the second half of
the heap are the leaves. The thread that finishes the second of two halves merges them, so no thread waits for a level.
"""

import math
from typing import NamedTuple

from sepset_kernels.atomics import add_atomically
from sepset_kernels.jit import Codes, Floats, Indices, get_pointer, helper, kernel, numba_inline
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task, stop_tasks
from sepset_kernels.vision.adjacency import AdjacencyArrays, EnergyTerms, sum_energy
from sepset_kernels.vision.max_flow import (
    NO_INDEX,
    STRIP_CUT_ID,
    STRIP_FINISHED_HALF_COUNT,
    STRIP_QUEUE_HEAD,
    STRIP_START,
    STRIP_STOP,
    STRIP_TIMESTAMP,
    STRIP_VISIT_COUNT,
    FlowNetwork,
    activate_nodes,
    maximize_flow,
    to_pointers,
)
from sepset_kernels.vision.move_making import compute_gains, get_cut_label, initialize_network

_ALL_GROUPS = -1


class StripPlan(NamedTuple):
    """The strips of a flow network."""

    strips: Indices
    """(2 * leaf_count, STRIP_FIELD_COUNT), initially zeros. Row 0 is unused."""
    group_gains: Floats
    """(leaf_count, label_count + 1 + padding): scratch for the results of `compute_gains`."""
    max_offset: int
    """The largest difference between the indices of two neighbors. No leaf is smaller."""
    max_timestamp: int


class MoveBatch(NamedTuple):
    """Consecutive moves and their results."""

    source_labels: Codes
    """(move_count, label_count)"""
    sink_labels: Codes
    """(move_count, label_count)"""
    first_cut_id: int
    """A positive number that identifies the cut of the first move. It increases by 1 with each move."""
    min_gain: float
    """A move is applied only if it lowers the energy by more. At -inf, the energy may be infinite."""
    gains: Floats
    """(move_count,): receives the decrease of the energy by each completed move, or 0."""
    applied_groups: Indices
    """(move_count,), scratch: the sink label of the only group that moves, or -1 for all."""


@kernel
def run_moves(
    queue: TaskQueue,
    thread_index: int,
    network: FlowNetwork,
    terms: EnergyTerms,
    plan: StripPlan,
    moves: MoveBatch,
    max_visits: int,
    labels: Codes,
) -> None:
    """Compute the cut of each move, and apply it to `labels`, (node_count,).

    A thread makes about `max_visits` node visits. If that leaves a cut incomplete, the call ends, and a call with that
    move first resumes it. Every `STRIP_FINISHED_HALF_COUNT` must be 0 on entry. If `max_visits` is 0, no path is
    augmented, and the incomplete trees are used as a cut.
    """
    pointers = to_pointers(network)
    label_pointer = get_pointer(labels, 0)
    leaf_count = len(plan.strips) // 2
    remaining_visits = max_visits
    for move in range(moves.gains.size):
        cut_id = moves.first_cut_id + move
        source_labels = get_pointer(moves.source_labels, move * terms.label_count)
        sink_labels = get_pointer(moves.sink_labels, move * terms.label_count)
        while claim_task(queue, thread_index, leaf_count):
            leaf = get_claimed_task(queue, thread_index)
            if max_visits and remaining_visits <= 0:
                continue
            strip = plan.strips[leaf_count + leaf]
            if strip[STRIP_CUT_ID] != cut_id:
                start = labels.size * leaf // leaf_count
                stop = labels.size * (leaf + 1) // leaf_count
                initialize_network(pointers, terms, label_pointer, source_labels, sink_labels, start, stop)
                _start_strip(pointers, get_pointer(strip, 0), cut_id, start, stop, 0, start, stop)
                strip[STRIP_VISIT_COUNT] += stop - start
                remaining_visits -= stop - start
            remaining_visits = _solve_and_merge_strips(pointers, plan, leaf_count + leaf, cut_id, remaining_visits)
        while claim_task(queue, thread_index, leaf_count):
            leaf = get_claimed_task(queue, thread_index)
            if max_visits and (plan.strips[1, STRIP_CUT_ID] != cut_id or plan.strips[1, STRIP_QUEUE_HEAD] != NO_INDEX):
                stop_tasks(queue)
            elif moves.min_gain > -math.inf:
                start = labels.size * leaf // leaf_count
                stop = labels.size * (leaf + 1) // leaf_count
                group_gains = get_pointer(plan.group_gains[leaf], 0)
                compute_gains(pointers, terms, label_pointer, source_labels, sink_labels, start, stop, group_gains)
        while claim_task(queue, thread_index, 1):
            _select_groups(plan.group_gains, terms.label_count, moves, move)
        while claim_task(queue, thread_index, leaf_count):
            leaf = get_claimed_task(queue, thread_index)
            group = moves.applied_groups[move]
            if moves.gains[move] > moves.min_gain:
                for node in range(labels.size * leaf // leaf_count, labels.size * (leaf + 1) // leaf_count):
                    if group == _ALL_GROUPS or sink_labels[label_pointer[node]] == group:
                        label_pointer[node] = get_cut_label(pointers, label_pointer, source_labels, sink_labels, node)


@helper
def _start_strip(
    network: FlowNetwork,
    strip: Indices,
    cut_id: int,
    start: int,
    stop: int,
    timestamp: int,
    active_start: int,
    active_stop: int,
) -> None:
    """Assign the nodes `start:stop` to `strip`, and activate the nodes `active_start:active_stop`."""
    strip[STRIP_CUT_ID] = cut_id
    strip[STRIP_START] = start
    strip[STRIP_STOP] = stop
    strip[STRIP_TIMESTAMP] = timestamp
    strip[STRIP_QUEUE_HEAD] = NO_INDEX
    activate_nodes(network, strip, active_start, active_stop)


@numba_inline
def _solve_and_merge_strips(
    network: FlowNetwork, plan: StripPlan, strip_index: int, cut_id: int, remaining_visits: int
) -> int:
    """Maximize the flow of a strip, and of each ancestor whose other half is finished. Return the remaining visits."""
    while True:
        strip = get_pointer(plan.strips[strip_index], 0)
        visit_count = maximize_flow(network, strip, plan.max_timestamp, remaining_visits)
        strip[STRIP_VISIT_COUNT] += visit_count
        remaining_visits -= visit_count
        if strip_index == 1 or strip[STRIP_QUEUE_HEAD] != NO_INDEX:
            break
        strip_index //= 2
        parent = plan.strips[strip_index]
        if add_atomically(parent, STRIP_FINISHED_HALF_COUNT, 1) == 0:
            break
        parent[STRIP_FINISHED_HALF_COUNT] = 0
        if parent[STRIP_CUT_ID] != cut_id:
            left_half = plan.strips[2 * strip_index]
            right_half = plan.strips[2 * strip_index + 1]
            _start_strip(
                network,
                get_pointer(parent, 0),
                cut_id,
                left_half[STRIP_START],
                right_half[STRIP_STOP],
                max(left_half[STRIP_TIMESTAMP], right_half[STRIP_TIMESTAMP]),
                left_half[STRIP_STOP] - plan.max_offset,
                left_half[STRIP_STOP] + plan.max_offset,
            )
    return remaining_visits


@helper
def _select_groups(group_gains: Floats, label_count: int, moves: MoveBatch, move: int) -> None:
    """Record the gain of a move, and whether all groups or only the best one achieve it. See `StripPlan`."""
    total_gain = 0.0
    best_gain = 0.0
    best_group = _ALL_GROUPS
    for group in range(label_count + 1):
        gain = 0.0
        for leaf in range(len(group_gains)):
            gain += group_gains[leaf, group]
        total_gain += gain
        if group < label_count and gain > best_gain:
            best_gain = gain
            best_group = group
    gain = max(total_gain, best_gain)
    moves.applied_groups[move] = _ALL_GROUPS if total_gain >= best_gain else best_group
    moves.gains[move] = gain if gain > moves.min_gain else 0.0


@kernel
def compute_strip_energies(
    queue: TaskQueue, thread_index: int, arcs: AdjacencyArrays, terms: EnergyTerms, labels: Codes, out: Floats
) -> None:
    """Fill `out`, (leaf_count,), with energies whose sum is that of `labels`, (node_count,)."""
    while claim_task(queue, thread_index, out.size):
        leaf = get_claimed_task(queue, thread_index)
        start = labels.size * leaf // out.size
        stop = labels.size * (leaf + 1) // out.size
        out[leaf] = sum_energy(arcs, terms, get_pointer(labels, 0), start, stop)


@kernel
def replace_infeasible_labels(
    queue: TaskQueue, thread_index: int, terms: EnergyTerms, task_count: int, labels: Codes
) -> None:
    """Give the label of minimum unary energy to each node whose label is -1 or impossible. labels: (node_count,)."""
    while claim_task(queue, thread_index, task_count):
        task = get_claimed_task(queue, thread_index)
        for node in range(labels.size * task // task_count, labels.size * (task + 1) // task_count):
            unary = get_pointer(terms.unary, node * terms.label_count)
            if labels[node] < 0 or unary[labels[node]] == math.inf:
                best_label = 0
                min_energy = unary[0]
                for label in range(1, terms.label_count):
                    best_label = label if unary[label] < min_energy else best_label
                    min_energy = min(min_energy, unary[label])
                labels[node] = best_label
