"""Two implementations of belief propagation sweeps: in log space for any graph, and vectorized for pairwise graphs."""

import math

import numpy as np

from sepset import toolkit
from sepset.plugin import Options
from sepset_kernels.approximate.edge_layout import START_LOG_ODDS
from sepset_kernels.approximate.message_passing import (
    MAX_PRODUCT,
    SUM_PRODUCT,
    compute_bethe_log_partition,
    propagate_beliefs,
)
from sepset_kernels.approximate.pairwise_bp import export_messages, run_max_product_sweeps, run_sum_product_sweeps
from sepset_kernels.jit import Codes, Floats
from sepset_plugins.loopy_bp.edge_layout import EdgeLayout

_EMPTY_ARRAY = np.empty(0)
_SUM_PRODUCT_OPERATIONS_PER_ENTRY = 8  # includes an exponential
_MAX_PRODUCT_OPERATIONS_PER_ENTRY = 1.5

# The vectorized implementation, whose sum-product works in linear space.
_MAX_LOG_RANGE = 300.0  # summed over the factors of a variable, so that its beliefs cannot overflow
_MIN_ACCURATE_BELIEF = 1e-150  # a smaller one may have underflowed
_OPERATIONS_PER_SWEEP = 5e3  # the Python overhead


def create_propagator(
    graph: toolkit.FactorGraph, rule: int, pool: toolkit.ThreadPool, options: Options, start_codes: Codes | None = None
) -> PairwiseBP | LogSpaceBP:
    """Return the fastest implementation for `graph`, with messages that are uniform or favor `start_codes`."""
    if EdgeLayout.supports_graph(graph):
        layout = EdgeLayout(graph, pool)
        can_overflow = rule == SUM_PRODUCT and not layout.max_log_range < _MAX_LOG_RANGE
        if not can_overflow and layout.unshared_table_bytes < options.memory_limit / 2:
            return PairwiseBP(layout, rule, start_codes)
    return LogSpaceBP(graph, rule, pool, start_codes)


class LogSpaceBP:
    """Sum-product or max-product belief propagation in log space, on any factor graph."""

    def __init__(
        self, graph: toolkit.FactorGraph, rule: int, pool: toolkit.ThreadPool, start_codes: Codes | None = None
    ) -> None:
        is_sum_product = rule == SUM_PRODUCT
        entry_operations = _SUM_PRODUCT_OPERATIONS_PER_ENTRY if is_sum_product else _MAX_PRODUCT_OPERATIONS_PER_ENTRY
        self.message_state = toolkit.MessagePassingState(graph, entry_operations, pool)
        self.operations = self.message_state.operations
        """The cost of one sweep."""
        self.decoding_operations = self.operations
        """The cost of decoding an assignment, and of comparing it with the best one."""
        self.tangent_beliefs = _EMPTY_ARRAY
        """The log beliefs at which the double loop linearizes the Bethe free energy, or an empty array."""
        self._rule = rule
        if start_codes is not None and not graph.is_forest:
            messages = self.message_state.messages
            messages.outward[:] = -START_LOG_ODDS
            messages.outward[messages.slot_starts + start_codes[graph.arrays.slot_variables]] = 0

    def run_sweeps(
        self, direction: int, sweep_count: int, tolerance: float = -math.inf, damping: float = 0.0
    ) -> toolkit.SweepSummary:
        """Sweep until the change is at most `tolerance`. The total is -inf if the evidence is proved impossible."""
        return self.message_state.run_sweeps(
            propagate_beliefs,
            self._rule,
            damping,
            self.tangent_beliefs,
            direction=direction,
            sweep_count=sweep_count,
            tolerance=tolerance,
        )

    def compute_log_partition(self) -> float:
        """Update the beliefs, and return the Bethe approximation to log Z."""
        return self.message_state.graph.log_constant + self.message_state.run_sweeps(compute_bethe_log_partition).total

    def get_log_beliefs(self) -> Floats:
        """Return the concatenated, normalized log beliefs of the free variables."""
        return self.message_state.messages.beliefs

    def compute_marginals(self) -> Floats:
        """Return the concatenated beliefs of the free variables."""
        return np.exp(self.get_log_beliefs())

    def decode_assignment(self) -> Codes:
        """Return the assignment that the max-product messages indicate, after a backward sweep."""
        return self.message_state.decode_assignment()

    def to_log_space(self) -> LogSpaceBP:
        """Return this object, which is already in log space."""
        return self


class PairwiseBP:
    """Sum-product or max-product belief propagation with one edge in each SIMD lane."""

    def __init__(self, layout: EdgeLayout, rule: int, start_codes: Codes | None = None) -> None:
        self._layout = layout
        self._edges = layout.build_blocks(bool(rule == MAX_PRODUCT), start_codes)
        self._decoder = LogSpaceBP(layout.graph, rule, layout.pool) if rule == MAX_PRODUCT else None
        self.operations = layout.schedule.operations + _OPERATIONS_PER_SWEEP
        """The cost of one sweep."""
        self.decoding_operations = 0.0 if self._decoder is None else self._decoder.decoding_operations
        """The cost of decoding an assignment, and of comparing it with the best one."""

    def run_sweeps(
        self, direction: int, sweep_count: int, tolerance: float = -math.inf, damping: float = 0.0
    ) -> toolkit.SweepSummary:
        """Sweep until the largest change of a message is at most `tolerance`. Both directions are the same."""
        return self._layout.schedule.run_sweeps(
            self._layout.pool,
            run_max_product_sweeps if self._edges.is_log_space else run_sum_product_sweeps,
            self._edges,
            damping,
            direction=direction,
            sweep_count=sweep_count,
            tolerance=tolerance,
        )

    def compute_marginals(self) -> Floats:
        """Return the concatenated sum-product beliefs of the free variables."""
        beliefs = self._edges.beliefs[: self._edges.dummy_offset].reshape(-1, self._layout.state_count)
        if beliefs.min() > _MIN_ACCURATE_BELIEF:
            return (beliefs / np.einsum("ij->i", beliefs)[:, None]).ravel()  # type: ignore[no-any-return]
        log_beliefs = np.empty(beliefs.size)
        self._export_messages(_EMPTY_ARRAY, _EMPTY_ARRAY, log_beliefs)
        return np.exp(log_beliefs)

    def decode_assignment(self) -> Codes:
        """Return the assignment that the max-product messages indicate."""
        assert self._decoder is not None
        self._export_messages(self._decoder.message_state.messages.inward, _EMPTY_ARRAY, _EMPTY_ARRAY)
        return self._decoder.decode_assignment()

    def to_log_space(self) -> LogSpaceBP:
        """Return the log-space implementation of sum-product with the same messages."""
        propagator = LogSpaceBP(self._layout.graph, SUM_PRODUCT, self._layout.pool)
        messages = propagator.message_state.messages
        self._export_messages(messages.inward, messages.outward, messages.beliefs)
        return propagator

    def _export_messages(self, inward: Floats, outward: Floats, log_beliefs: Floats) -> None:
        """Fill those of the arrays that are not empty, in the layout of a `MessagePassingState` with cycles."""
        layout = self._layout
        arguments = (layout.graph.arrays, self._edges, layout.chunk_starts, inward, outward, log_beliefs)
        layout.pool.run_kernel(export_messages, *arguments, task_count=layout.chunk_starts.size - 1)
