"""The forward-backward passes over one segment of a chain and its halo, and the counts of the segment's steps."""

import math
from typing import NamedTuple

import numpy as np

from sepset.exact.forward_backward import ForwardBackwardRunner
from sepset.learning.expectation.counting import concatenate_ranges
from sepset.utils.typing import Codes, Flags, Floats, Indices
from sepset_kernels.approximate.factor_graph import FACTOR_DTYPE, GraphArrays
from sepset_kernels.learning.missing_values import add_unary_counts, add_unary_log_values
from sepset_kernels.log_space import subtract_row_maxima
from sepset_kernels.simd import LANE_COUNT

_MAX_COMPARED_FACTORS = 8  # with more unary factors in a step, few steps would have identical emissions
_BOUNDARY_TOLERANCE = 1e-12
"""It bounds the relative error of each entry of a forward message, and the absolute error of a posterior. Later steps
do not amplify either."""


class StepRange(NamedTuple):
    """The steps that a segment reads, and among them those that it counts."""

    halo_start: int
    start: int
    stop: int
    halo_stop: int


class ChainSteps(NamedTuple):
    """The steps of concatenated sequences, and their unary factors in the order of the steps."""

    graph: GraphArrays
    """The chain's graph, whose variables are the steps."""
    weights: Floats
    """(step_count,)."""
    is_sequence_start: Flags
    """(step_count + 1,)."""
    unary_factor_indices: Indices
    """(unary_count,)."""
    factor_steps: Indices
    """(unary_count,), sorted."""

    @classmethod
    def from_graph(cls, graph: GraphArrays, weights: Floats, continued_steps: Indices) -> ChainSteps:
        """Index a chain, in which each of `continued_steps` has a transition from the step before it."""
        is_sequence_start = np.ones(weights.size + 1, np.bool_)
        is_sequence_start[continued_steps] = False
        factor_indices = np.flatnonzero(graph.factors["scope_stop"] == graph.factors["scope_start"] + 1)
        factor_steps = graph.slot_variables[graph.factors["scope_start"][factor_indices]]
        order = np.argsort(factor_steps, kind="stable")
        return cls(graph, weights, is_sequence_start, factor_indices[order], factor_steps[order])


class _Boundary(NamedTuple):
    """The values at the border between two steps that determine all others of a segment. Arrays: (state_count,)."""

    log_message: Floats
    """The normalized forward message of the earlier step."""
    posterior: Floats
    """The posterior of the later step."""


class SegmentResult(NamedTuple):
    """The weighted statistics of a segment's steps."""

    log_partition: float
    transition_counts: Floats = np.empty((0, 0))
    """(state_count, state_count)."""
    first_entry: int = 0
    unary_counts: Floats = np.empty(0)
    """The counts of the table entries from `first_entry` on."""
    left_boundary: _Boundary | None = None
    right_boundary: _Boundary | None = None

    def meets(self, next_result: SegmentResult) -> bool:
        """Return whether the next segment agrees with this one at their border. An impossible one needs no check."""
        if self.right_boundary is None or next_result.left_boundary is None:
            return True
        log_message, posterior = self.right_boundary
        next_log_message, next_posterior = next_result.left_boundary
        differs = log_message != next_log_message  # both may be -inf
        errors = np.append(log_message[differs] - next_log_message[differs], posterior - next_posterior)
        return bool(np.abs(errors).max() <= _BOUNDARY_TOLERANCE)


class SegmentPlan:
    """The steps of a `StepRange` as a chain of their own, in which those of the halo have weight 0."""

    def __init__(self, steps: ChainSteps, step_range: StepRange) -> None:
        halo_start, start, stop, halo_stop = step_range
        self._steps = steps
        self._step_range = step_range
        self._is_sequence_start = steps.is_sequence_start[halo_start : halo_stop + 1].copy()
        self._is_sequence_start[[0, -1]] = True
        self._weights = np.zeros(halo_stop - halo_start)
        self._weights[start - halo_start : stop - halo_start] = steps.weights[start:stop]

        graph = steps.graph
        factor_slice = slice(*steps.factor_steps.searchsorted([halo_start, halo_stop]))
        factor_indices = steps.unary_factor_indices[factor_slice]
        offsets = graph.factors["offset"][factor_indices]
        strides = graph.slot_strides[graph.factors["scope_start"][factor_indices]]
        first_entry = int(offsets.min()) if offsets.size else 0
        last_entries = offsets + strides * (graph.sizes[0] - 1)
        self._entries = slice(first_entry, int(last_entries.max(initial=-1)) + 1)
        factors = np.zeros(factor_indices.size, FACTOR_DTYPE)
        factors["offset"] = offsets - first_entry
        factors["scope_start"] = np.arange(factors.size)
        factors["scope_stop"] = factors["scope_start"] + 1
        factor_steps = steps.factor_steps[factor_slice] - halo_start
        self._unary_graph = graph._replace(factors=factors, slot_variables=factor_steps, slot_strides=strides)
        self._emission_indices, self._emission_graph = _group_steps_by_emission(self._unary_graph, self._weights.size)
        self._emission_weights = np.bincount(self._emission_indices, self._weights)

    def run_passes(self, log_tables: Floats, transitions: Floats) -> SegmentResult:
        """Compute the statistics under `transitions`, which are in linear space and at most 1."""
        state_count = len(transitions)
        local_tables = log_tables[self._entries]
        log_emissions = np.zeros((self._emission_weights.size, state_count))
        emission_maxima = np.empty(self._emission_weights.size)
        add_unary_log_values(self._emission_graph._replace(log_tables=local_tables), log_emissions)
        subtract_row_maxima(log_emissions, emission_maxima)
        if emission_maxima.min() == -math.inf:
            return SegmentResult(-math.inf)
        runner = ForwardBackwardRunner(
            np.ones(state_count), transitions, log_emissions, self._emission_indices, self._is_sequence_start
        )
        messages = np.empty(self._weights.size * state_count + LANE_COUNT)
        messages[-LANE_COUNT:] = 0
        if runner.run_forward(messages) == -math.inf:
            return SegmentResult(-math.inf)

        halo_start, start, stop, _ = self._step_range
        border_steps = [step - halo_start for step in (start, stop) if 0 < step < self._steps.weights.size]
        log_messages = [runner.compute_log_message(step - 1) for step in border_steps]
        transition_counts = runner.compute_transition_counts(self._weights)
        posteriors = messages[:-LANE_COUNT].reshape(-1, state_count)
        unary_counts = np.zeros(local_tables.size)
        add_unary_counts(self._unary_graph, posteriors, self._weights, unary_counts)
        boundaries = dict(
            zip(border_steps, map(_Boundary, log_messages, posteriors[border_steps], strict=True), strict=True)
        )

        log_partition = np.einsum("s,s", self._weights, runner.get_step_log_normalizers())
        log_partition += np.einsum("k,k", self._emission_weights, emission_maxima)
        return SegmentResult(
            float(log_partition),
            transition_counts,
            self._entries.start,
            unary_counts,
            boundaries.get(start - halo_start),
            boundaries.get(stop - halo_start),
        )


def _group_steps_by_emission(unary_graph: GraphArrays, step_count: int) -> tuple[Codes, GraphArrays]:
    """Group the steps whose unary factors read the same table entries.

    Return the group of each step, and a graph with one variable and one set of factors for each group.
    """
    import pandas as pd

    slots = unary_graph.factors["scope_start"]
    factor_steps = unary_graph.slot_variables[slots]
    strides = unary_graph.slot_strides[slots]
    slice_codes = pd.factorize(unary_graph.factors["offset"] * (strides.max(initial=0) + 1) + strides)[0]
    order = np.argsort(factor_steps, kind="stable")
    positions_in_step = concatenate_ranges(0, np.bincount(factor_steps, minlength=step_count))
    max_factor_count = int(positions_in_step.max(initial=-1)) + 1
    if max_factor_count > _MAX_COMPARED_FACTORS:
        step_groups = np.arange(step_count)
    else:
        step_groups = np.zeros(step_count, np.int64)
        for position in range(max_factor_count):
            factor_indices = order[positions_in_step == position]
            step_groups *= slice_codes.size + 1
            step_groups[factor_steps[factor_indices]] += slice_codes[factor_indices] + 1
            step_groups = pd.factorize(step_groups)[0]
    representative_steps = np.empty(step_groups.max() + 1, np.int64)
    representative_steps[step_groups] = np.arange(step_count)
    factors = unary_graph.factors[representative_steps[step_groups[factor_steps]] == factor_steps]
    group_graph = unary_graph._replace(factors=factors, slot_variables=step_groups[unary_graph.slot_variables])
    return step_groups.astype(np.int32), group_graph
