"""The E-step of Baum-Welch, for missing values that form chains with one shared transition table.

A long chain is divided into segments, which run in parallel. Each also reads a halo of steps on both sides, over which
a chain usually forgets its start. That is verified: where two segments meet, both must have computed the same forward
message and the same posterior, so by induction from the two ends all are those of the undivided chain. A segment that
fails runs again with a longer halo, and a chain that forgets too slowly runs undivided.
"""

import math
from functools import partial
from itertools import pairwise

import numpy as np

from sepset.learning.expectation.chain_segments import ChainSteps, SegmentPlan, SegmentResult, StepRange
from sepset.runtime.job_threads import create_job_pool
from sepset.utils.typing import Floats
from sepset_kernels.approximate.factor_graph import GraphArrays

_MIN_TRANSITIONS = 256  # for fewer, bucket elimination is fast enough
_MAX_LOG_RANGE = 600.0  # within this range, the transition table can be held in linear space
_OPERATIONS_PER_SEGMENT = 4e6
_STEP_OVERHEAD_OPERATIONS = 100
_MIN_SEGMENT_STEPS = 1 << 13
_MIN_SEGMENT_COUNT = 4
_MIN_HALO_STEPS = 64
_HALO_GROWTH_FACTOR = 4
_MAX_HALO_FRACTION = 1 / 4  # of a segment


class ForwardBackwardPlan:
    """A plan that runs the forward-backward kernels, which are vectorized over states and never copy the table."""

    def __init__(self, graph: GraphArrays, weights: Floats, pair_factors: np.ndarray) -> None:
        state_count = int(graph.sizes[0])
        first_slot = pair_factors["scope_start"][0]
        strides = graph.slot_strides[first_slot : first_slot + 2]
        source_offsets, target_offsets = np.outer(strides, np.arange(state_count))
        self._transition_indices = pair_factors["offset"][0] + np.add.outer(source_offsets, target_offsets)
        self._steps = ChainSteps.from_graph(graph, weights, graph.slot_variables[pair_factors["scope_start"] + 1])
        self._total_transition_weight = float(weights[~self._steps.is_sequence_start[:-1]].sum())
        segment_steps = max(_OPERATIONS_PER_SEGMENT / (state_count**2 + _STEP_OVERHEAD_OPERATIONS), _MIN_SEGMENT_STEPS)
        self._max_halo = _MAX_HALO_FRACTION * segment_steps
        self._segment_bounds = np.linspace(0, weights.size, int(weights.size / segment_steps) + 1, dtype=int).tolist()
        self._plans: dict[StepRange, SegmentPlan] = {}

    @classmethod
    def from_graph(cls, graph: GraphArrays, weights: Floats) -> ForwardBackwardPlan | None:
        """Return a plan if each factor is unary or is one shared table on consecutive variables, and otherwise None."""
        arities = graph.factors["scope_stop"] - graph.factors["scope_start"]
        pair_factors = graph.factors[arities > 1]
        if pair_factors.size < _MIN_TRANSITIONS or arities.max() > 2:
            return None
        if np.ptp(graph.sizes) or np.ptp(pair_factors["offset"]):
            return None
        slots = pair_factors["scope_start"] + np.arange(2)[:, None]
        sources, targets = graph.slot_variables[slots]
        is_chain = np.all(targets == sources + 1) and np.bincount(targets).max() == 1
        if not is_chain or np.ptp(graph.slot_strides[slots], axis=1).any():
            return None
        return cls(graph, weights, pair_factors)

    def supports_tables(self, log_tables: Floats) -> bool:
        """Return whether the transition table is nonzero and can be represented in linear space."""
        log_transitions = log_tables[self._transition_indices]
        if not log_transitions.max() > -math.inf:
            return False
        return bool(np.ptp(log_transitions[log_transitions > -math.inf]) < _MAX_LOG_RANGE)

    def compute_expectations(self, log_tables: Floats) -> tuple[float, Floats]:
        """Return the weighted sum of the chains' log Z, and its gradient with respect to `log_tables`."""
        log_transitions = log_tables[self._transition_indices]
        max_log_transition = log_transitions.max()
        transitions = np.exp(log_transitions - max_log_transition)
        results = self._run_segments(log_tables, transitions)
        if results is None:
            step_count = self._steps.weights.size
            results = [self._run_range(log_tables, transitions, StepRange(0, 0, step_count, step_count))]
        counts = np.zeros(log_tables.size)
        log_partition = sum(result.log_partition for result in results)
        if log_partition == -math.inf:
            return log_partition, counts
        counts[self._transition_indices] = sum(result.transition_counts for result in results)
        for result in results:
            counts[result.first_entry : result.first_entry + result.unary_counts.size] += result.unary_counts
        return float(log_partition + max_log_transition * self._total_transition_weight), counts

    def _run_segments(self, log_tables: Floats, transitions: Floats) -> list[SegmentResult] | None:
        """Return the verified result of each segment, or None if the chain is short or forgets too slowly."""
        segments = list(pairwise(self._segment_bounds))
        if len(segments) < _MIN_SEGMENT_COUNT:
            return None
        run_range = partial(self._run_range, log_tables, transitions)
        halo = 2 * self._estimate_mixing_steps(log_tables, transitions)
        results: dict[int, SegmentResult] = {}
        pending_indices = list(range(len(segments)))
        while pending_indices:
            if halo > self._max_halo:
                return None
            step_ranges = [self._add_halo(*segments[index], halo) for index in pending_indices]
            with create_job_pool(len(step_ranges)) as pool:
                for index, result in zip(pending_indices, pool.map(run_range, step_ranges), strict=True):
                    results[index] = result
                    pool.advance(1)
            failed_indices = [
                index for index in range(1, len(segments)) if not results[index - 1].meets(results[index])
            ]
            pending_indices = sorted({*failed_indices, *(index - 1 for index in failed_indices)})
            halo *= _HALO_GROWTH_FACTOR
        return list(results.values())

    def _estimate_mixing_steps(self, log_tables: Floats, transitions: Floats) -> int:
        """Return a halo with which two short segments in the middle agree, or one that is too long."""
        middle = self._steps.weights.size // 2
        halo = _MIN_HALO_STEPS
        while 2 * halo <= self._max_halo:
            left_result = self._run_range(log_tables, transitions, self._add_halo(middle - halo, middle, halo))
            right_result = self._run_range(log_tables, transitions, self._add_halo(middle, middle + halo, halo))
            if left_result.meets(right_result):
                break
            halo *= _HALO_GROWTH_FACTOR
        return halo

    def _add_halo(self, start: int, stop: int, halo: int) -> StepRange:
        return StepRange(max(start - halo, 0), start, stop, min(stop + halo, self._steps.weights.size))

    def _run_range(self, log_tables: Floats, transitions: Floats, step_range: StepRange) -> SegmentResult:
        if step_range not in self._plans:
            self._plans[step_range] = SegmentPlan(self._steps, step_range)
        return self._plans[step_range].run_passes(log_tables, transitions)
