"""Total-variation denoising by the accelerated primal-dual method of Chambolle and Pock (2011).

For u = observations + shifts, it minimizes

    sum over pixels of precision (u - observations)² / 2  +  sum over edges of weight |u_first - u_second|.

The image is flattened, and padded with pixels of zero precision, whose edges carry no flow.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sepset_kernels.jit import Floats, Indices, get_pointer, kernel, llvm_inline, numba_inline
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task

type Reals = NDArray[np.floating]
_MIN_PRECISION = np.float32(1e-9)  # avoids division by zero in the padding


class PrimalDualState(NamedTuple):
    """The problem and its iterates. The real arrays are all float32 or all float64."""

    offsets: Indices
    """(direction_count,): the index of an edge's second pixel minus that of its first."""
    max_offset: int
    weights: Reals
    """(direction_count,)."""
    observations: Reals
    """(pixel_count,)."""
    precisions: Reals
    """(pixel_count,): the weights of the data term."""
    shifts: Reals
    """(pixel_count,): the primal variables."""
    extrapolated_shifts: Reals
    """(pixel_count,): the shifts, extrapolated along their last update."""
    flows: Reals
    """(direction_count, pixel_count): the dual variable of the edge that starts at each pixel."""
    outflows: Reals
    """(thread_count, block_size): scratch for the primal update."""


@llvm_inline
def _update_flows(state: PrimalDualState, direction: int, start: int, pixel_count: int, dual_step: np.float32) -> None:
    """Take a projected ascent step on a block's flows in one direction."""
    offset = state.offsets[direction]
    weight = state.weights[direction]
    observations = get_pointer(state.observations, start)
    precisions = get_pointer(state.precisions, start)
    shifts = get_pointer(state.extrapolated_shifts, start)
    flows = get_pointer(state.flows, direction * state.observations.size + start)
    for i in range(pixel_count):
        difference = (observations[i] - observations[i + offset]) + (shifts[i] - shifts[i + offset])
        flow = flows[i] + dual_step * min(precisions[i], precisions[i + offset]) * difference
        flows[i] = min(max(flow, -weight), weight)


@numba_inline
def _update_shifts(
    state: PrimalDualState, start: int, pixel_count: int, step_size: float, momentum: float, outflows: Reals
) -> None:
    """Take a proximal descent step on the shifts of a block. outflows: (pixel_count,), scratch."""
    for i in range(pixel_count):
        outflows[i] = 0
    for direction in range(state.offsets.size):
        flows = get_pointer(state.flows, direction * state.observations.size + start)
        inflows = get_pointer(state.flows, direction * state.observations.size + start - state.offsets[direction])
        for i in range(pixel_count):
            outflows[i] += flows[i] - inflows[i]
    precisions = get_pointer(state.precisions, start)
    shifts = get_pointer(state.shifts, start)
    extrapolated_shifts = get_pointer(state.extrapolated_shifts, start)
    proximal_factor = np.float32(step_size / (1 + step_size))
    extrapolation_factor = np.float32(1 + momentum)
    for i in range(pixel_count):
        shift = shifts[i]
        update = -proximal_factor * (shift + outflows[i] / max(precisions[i], _MIN_PRECISION))
        shifts[i] = shift + update
        extrapolated_shifts[i] = shift + extrapolation_factor * update


@kernel
def run_primal_dual(
    queue: TaskQueue, thread_index: int, state: PrimalDualState, ranges: Indices, step_sizes: Floats
) -> None:
    """Run an iteration for each of `step_sizes` except the last, in passes of a few iterations.

    A pass has a phase for the bands of the image, and then one for the seams between them. Within a task, each
    iteration trails the previous one by a few rows, so the pixels pass through the cache only once.

    ranges: (2 * band_count - 1, iterations_per_pass, 4), for the bands and then the seams: the start and the stop of
    the pixels whose flows an iteration updates, and of those whose shifts it updates.
    step_sizes: (pass_count * iterations_per_pass + 1,). Writes the shifts, flows and scratch of `state`.
    """
    band_count = (len(ranges) + 1) // 2
    iterations_per_pass = ranges.shape[1]
    block_size = state.outflows.shape[1]
    outflows = get_pointer(state.outflows, thread_index * block_size)
    lag = -(-state.max_offset // block_size) * block_size
    for phase in range(2 * (step_sizes.size - 1) // iterations_per_pass):
        first_iteration = phase // 2 * iterations_per_pass
        while claim_task(queue, thread_index, band_count - phase % 2):
            task = phase % 2 * band_count + get_claimed_task(queue, thread_index)
            task_start = min(ranges[task, 0, 0], ranges[task, iterations_per_pass - 1, 0])
            task_stop = max(ranges[task, 0, 3], ranges[task, iterations_per_pass - 1, 3])
            for wavefront in range(task_start, task_stop + (iterations_per_pass - 1) * lag, block_size):
                for iteration in range(iterations_per_pass):
                    block_start = wavefront - iteration * lag
                    step_size = step_sizes[first_iteration + iteration]
                    start = max(block_start, ranges[task, iteration, 0])
                    stop = min(block_start + block_size, ranges[task, iteration, 1])
                    if start < stop:
                        dual_step = np.float32(1 / (4 * state.offsets.size * step_size))
                        for direction in range(state.offsets.size):
                            _update_flows(state, direction, start, stop - start, dual_step)
                    start = max(block_start, ranges[task, iteration, 2])
                    stop = min(block_start + block_size, ranges[task, iteration, 3])
                    if start < stop:
                        momentum = step_sizes[first_iteration + iteration + 1] / step_size
                        _update_shifts(state, start, stop - start, step_size, momentum, outflows)


@kernel
def propagate_bounds(state: PrimalDualState, sign: float, bounds: Floats) -> bool:
    """Raise each pixel's bound to those of the neighbors that can send it more flow, and return whether any changed.

    With `sign` -1, it uses the neighbors that can receive more flow. It makes one forward and one backward sweep.
    bounds: (pixel_count,), written.
    """
    interior_count = bounds.size - 2 * state.max_offset
    has_changed = False
    for step in range(2 * interior_count):
        pixel = state.max_offset + min(step, 2 * interior_count - 1 - step)
        if state.precisions[pixel] > 0:
            bound = bounds[pixel]
            for direction in range(state.offsets.size):
                offset = state.offsets[direction]
                weight = state.weights[direction]
                if sign * state.flows[direction, pixel - offset] < weight:
                    bound = max(bound, bounds[pixel - offset])
                if sign * state.flows[direction, pixel] > -weight:
                    bound = max(bound, bounds[pixel + offset])
            has_changed |= bound > bounds[pixel]
            bounds[pixel] = bound
    return has_changed
