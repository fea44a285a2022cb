"""TRW-S directly on the arrays of a large `PairwiseMRF`, without building a factor graph."""

import math
from typing import NamedTuple

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer
from sepset_kernels.jit import Codes, Floats
from sepset_kernels.simd import LANE_COUNT
from sepset_kernels.vision.banded_trws import BandedBuffers, compute_node_levels, decode_labels, run_banded_sweeps

_OPERATIONS_PER_NODE = 40.0
_MAX_DIRECT_RADIUS = 12  # above this, divide and conquer is faster for a convex table


class _BandShape(NamedTuple):
    """The fields of `BandedBuffers` that determine the cost of a message."""

    width: int
    radius: int
    is_convex: bool


class BandedTRWS:
    """The messages and the best decoded assignment. It has the interface of `FactorGraphTRWS`."""

    def __init__(self, model: ss.PairwiseMRF, evidence: toolkit.Evidence, pool: toolkit.ThreadPool) -> None:
        self._pool = pool
        self._node_count = len(model.domain)
        shape = _measure_band(model.pair_energy)
        effective_radius = _MAX_DIRECT_RADIUS if shape.is_convex else min(shape.radius, shape.width / 2)
        edge_operations = shape.width * (2 + effective_radius / 2)
        self.operations = _OPERATIONS_PER_NODE * self._node_count + edge_operations * model.weights.size
        """The cost of one sweep."""
        levels = np.empty(self._node_count, np.int32)
        compute_node_levels(model.arcs, levels)
        cumulative_costs = np.arange(self._node_count + 1.0)
        if model.lattice:
            cumulative_costs *= self.operations / self._node_count
        else:
            cumulative_costs = _OPERATIONS_PER_NODE * cumulative_costs + edge_operations / 2 * model.arcs.arc_starts
        self._schedule = toolkit.plan_sweep(cumulative_costs, levels)
        band = _allocate_buffers(model, shape, min(pool.thread_count, self._schedule.max_thread_count))
        self._kernel_arguments = (model.arcs, model.build_energy_terms(evidence), band)
        self.codes: Codes | None = None
        self.score = -math.inf
        self.upper_bound = math.inf

    def run_sweep(self, direction: int, is_first: bool = False) -> float:
        """Run a forward (1) or backward (-1) sweep, and return its upper bound on the log score."""
        summary = self._schedule.run_sweeps(self._pool, run_banded_sweeps, *self._kernel_arguments, direction=direction)
        return -summary.total if summary.total < math.inf else -math.inf  # a node without a possible label gives NaN

    def decode_candidate(self) -> None:
        """Decode an assignment after a backward sweep, and store it if its score is the best so far."""
        codes = np.empty(self._node_count, np.int32)
        score = -self._schedule.run_sweeps(self._pool, decode_labels, *self._kernel_arguments, codes).total
        if score > self.score:
            self.codes = codes
            self.score = score

    @property
    def is_optimal(self) -> bool:
        """Whether the bound proves that the stored assignment is optimal."""
        return Answer((self.codes, self.score), upper=self.upper_bound).is_proved

    def to_answer(self, budget: toolkit.Budget) -> Answer:
        """Return the stored assignment with its bounds."""
        upper_bound = max(self.upper_bound, self.score)
        return Answer((self.codes, self.score), lower=self.score, upper=upper_bound, exact=self.is_optimal)


def _measure_band(table: Floats) -> _BandShape:
    """Find the band around the diagonal in which `table` is below its maximum. A wide convex table needs none."""
    label_count = len(table)
    width = -(-label_count // LANE_COUNT) * LANE_COUNT
    radius = int(np.abs(np.subtract(*np.nonzero(table < table.max()))).max(initial=0))
    is_convex = radius > _MAX_DIRECT_RADIUS and label_count > 2 * LANE_COUNT and _is_monge(table)
    return _BandShape(width, 0 if is_convex else radius, is_convex)


def _allocate_buffers(model: ss.PairwiseMRF, shape: _BandShape, thread_count: int) -> BandedBuffers:
    """Convert the shared table to banded form, and allocate the messages and scratch arrays."""
    table = model.pair_energy
    label_count = len(table)
    width, radius, is_convex = shape
    max_energy = float(table.max())
    max_degree = model.arcs.grid_degree or int(np.diff(model.arcs.arc_starts).max())
    rows = np.pad([table, table.T], ((0, 0), (0, 0), (0, width - label_count)), constant_values=max_energy)
    sender_labels = (np.arange(-radius, radius + 1)[:, None] + np.arange(width)).clip(0, label_count - 1)
    return BandedBuffers(
        width=width,
        radius=radius,
        max_energy=max_energy,
        is_convex=is_convex,
        diagonals=np.ascontiguousarray(rows[:, sender_labels, np.arange(width)]),
        rows=rows,
        messages=toolkit.allocate_aligned_zeros((model.weights.size, width)),
        belief=toolkit.allocate_thread_scratch(thread_count, width, np.inf),
        cavity=toolkit.allocate_thread_scratch(thread_count, width + 2 * radius, np.inf),
        minimizers=toolkit.allocate_thread_scratch(thread_count, width // LANE_COUNT + 1).view(np.int64),
        message_starts=toolkit.allocate_thread_scratch(thread_count, max_degree).view(np.int64),
        successor_edges=toolkit.allocate_thread_scratch(thread_count, max_degree).view(np.int64),
    )


def _is_monge(table: Floats) -> bool:
    """Return whether `table` has the Monge property up to rounding, as a convex penalty does."""
    return bool(np.diff(np.diff(table, axis=0), axis=1).max() <= 1e-15 * np.abs(table).max())
