"""Minimum cuts of a pairwise model's flow network, solved on strips of nodes that are then merged in pairs."""

import math
from typing import NamedTuple

import numpy as np

import sepset as ss
from sepset.toolkit import Budget, ThreadPool
from sepset_kernels.jit import Codes, Floats
from sepset_kernels.vision.adjacency import EnergyTerms
from sepset_kernels.vision.max_flow import (
    STRIP_CUT_ID,
    STRIP_FIELD_COUNT,
    STRIP_FINISHED_HALF_COUNT,
    STRIP_VISIT_COUNT,
    FlowNetwork,
)
from sepset_kernels.vision.strip_cuts import (
    MoveBatch,
    StripPlan,
    compute_strip_energies,
    replace_infeasible_labels,
    run_moves,
)

_MAX_STRIP_NODES = 1 << 15  # so that a strip fits the cache
_PREFERRED_STRIP_COUNT = 32  # if the strips can be that small
_MIN_BINARY_STRIP_NODES = 1 << 14
_MIN_MOVE_STRIP_NODES = 1 << 11  # lower, because many cuts share the cost of starting the threads
_MIN_STRIP_ROWS = 8  # a row has as many nodes as the longest arc spans
_VISITS_PER_CALL = 1 << 22  # of each thread; `KeyboardInterrupt` is handled between kernel calls
_VISITS_PER_TIMED_CALL = 1 << 20  # under a time limit, which is checked between kernel calls
_MAX_TIMESTAMP = 1 << 30  # timestamps are stored in 32 bits
_GAIN_PADDING = 16  # so that the gains of two strips share no cache line


class LabelMoves(NamedTuple):
    """Moves in each of which a node with the label l chooses between its `source_labels[l]` and `sink_labels[l]`."""

    source_labels: Codes
    """(move_count, label_count)."""
    sink_labels: Codes
    """(move_count, label_count)."""


def estimate_network_bytes(model: ss.PairwiseMRF) -> float:
    """Return the memory of the flow network. A grid stores only the capacities of its arcs."""
    bytes_per_arc = 8 if model.lattice else 24
    return 40.0 * len(model.domain) + model.arc_count * bytes_per_arc


class MinCutSolver:
    """The flow network of one query. Each cut advances the progress of `thread_pool` by 1."""

    def __init__(self, model: ss.PairwiseMRF, terms: EnergyTerms, labels: Codes, thread_pool: ThreadPool) -> None:
        self.labels = labels
        """The current assignment."""
        self._terms = terms
        self._thread_pool = thread_pool
        self._completed_cut_count = 0
        node_count = labels.size
        arcs = model.arcs
        tree_arrays = np.empty((5, node_count), np.int32)
        self._network = FlowNetwork(arcs, np.zeros(model.arc_count), np.empty(node_count), *tree_arrays)
        max_offset = int(arcs.head_offsets.max(initial=1))
        self._leaf_count = _select_strip_count(node_count, max_offset, terms.label_count)
        strips = np.zeros((2 * self._leaf_count, STRIP_FIELD_COUNT), np.int64)
        group_gains = np.zeros((self._leaf_count, terms.label_count + 1 + _GAIN_PADDING))
        self._plan = StripPlan(strips, group_gains, max_offset, _MAX_TIMESTAMP)

    @property
    def visit_count(self) -> int:
        """The number of node visits so far."""
        return int(self._plan.strips[:, STRIP_VISIT_COUNT].sum())

    def replace_infeasible_labels(self) -> None:
        """Give the label of minimum unary energy to each node whose label is -1 or impossible."""
        task_count = self._leaf_count
        self._thread_pool.run_kernel(
            replace_infeasible_labels, self._terms, task_count, self.labels, task_count=task_count
        )

    def compute_energy(self) -> float:
        """Return the energy of `labels`."""
        energies = np.empty(self._leaf_count)
        self._thread_pool.run_kernel(
            compute_strip_energies, self._network.arcs, self._terms, self.labels, energies, task_count=energies.size
        )
        return sum(energies.tolist())

    def run_binary_cut(self, budget: Budget) -> bool:
        """Set `labels` to the sides of the minimum cut, and return whether it finished before `budget` expired.

        After a timeout, the incomplete search trees give approximate labels.
        """
        label_count = self._terms.label_count
        moves = LabelMoves(np.zeros((1, label_count), np.int32), np.full((1, label_count), label_count - 1, np.int32))
        if self.run_moves(moves, -math.inf, budget).size:
            return True
        self._call_kernel(moves, -math.inf, 0)
        return False

    def run_moves(self, moves: LabelMoves, min_gain: float, budget: Budget) -> Floats:
        """Apply each move that lowers the energy by more than `min_gain`, and return each decrease, or 0.

        If `budget` expires, the result is shorter, and the solver must not be given other moves.
        """
        max_visits = _VISITS_PER_TIMED_CALL if budget.has_time_limit else _VISITS_PER_CALL
        gains = np.empty(0)
        while gains.size < len(moves.source_labels) and not budget.is_expired:
            remaining_moves = LabelMoves(moves.source_labels[gains.size :], moves.sink_labels[gains.size :])
            gains = np.concatenate([gains, self._call_kernel(remaining_moves, min_gain, max_visits)])
        return gains

    def _call_kernel(self, moves: LabelMoves, min_gain: float, max_visits: int) -> Floats:
        """Work on `moves`, whose first may be partly solved, and return the gains of those that were completed."""
        move_count = len(moves.source_labels)
        gains = np.full(move_count, -1.0)
        batch = MoveBatch(*moves, self._completed_cut_count + 1, min_gain, gains, np.empty(move_count, np.int64))
        self._thread_pool.run_kernel(
            run_moves,
            self._network,
            self._terms,
            self._plan,
            batch,
            max_visits,
            self.labels,
            task_count=self._leaf_count,
        )
        gains = gains[gains >= 0]
        self._completed_cut_count += gains.size
        started_fraction = 0.0
        if gains.size < move_count:
            strips = self._plan.strips
            strips[:, STRIP_FINISHED_HALF_COUNT] = 0
            started_fraction = float(np.mean(strips[:, STRIP_CUT_ID] > self._completed_cut_count))
        self._thread_pool.advance_to(self._completed_cut_count + started_fraction)
        return gains


def _select_strip_count(node_count: int, max_offset: int, label_count: int) -> int:
    """Return the number of strips before any merge, which is a power of two."""
    min_strip_nodes = _MIN_BINARY_STRIP_NODES if label_count <= 2 else _MIN_MOVE_STRIP_NODES
    min_strip_nodes = max(min_strip_nodes, _MIN_STRIP_ROWS * max_offset)
    strip_count = 1
    while node_count >= 2 * strip_count * min_strip_nodes:
        if strip_count >= _PREFERRED_STRIP_COUNT and node_count <= strip_count * _MAX_STRIP_NODES:
            break
        strip_count *= 2
    return strip_count
