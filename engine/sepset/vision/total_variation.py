"""The driver of the Chambolle-Pock iteration for total-variation denoising.

The strength of the prior is the sum of the direction weights divided by the minimum precision. The error decreases like
strength / iterations, so the number of iterations is fixed in advance. The size of the updates is not a valid stopping
criterion, because the updates on a shallow ramp are small long before it converges. Under a very strong prior, the
flows certify convergence sooner.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from sepset.models.grids import Grid
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.typing import Floats, Indices
from sepset_kernels.vision.total_variation import PrimalDualState, propagate_bounds, run_primal_dual

_TOLERANCE_SDS = 0.2
_CALIBRATION_WEIGHT_SUMS = (1, 2)
_CALIBRATION_ERROR_FACTORS = (4, 5)
"""The error divided by strength / iterations, at those sums of the weights. The maximum measured on images, waves and
volumes of any contrast is 3.9 in the first 24 iterations, and 4.8 later."""
_ACCELERATION = 0.5  # values up to 1 converge
_ITERATIONS_PER_PASS = 4  # over the image
_LONG_RUN_ITERATIONS = 1024  # beyond this, updates are too small for float32, and a certificate is relatively cheap
_CERTIFICATE_ITERATION_RATIO = 1.2  # between consecutive attempts
_FLOW_SAMPLE_ITERATIONS = 16  # between the flows that are averaged
_BLOCK_PIXELS = 1024
_MIN_BAND_PIXELS = 1 << 15
_MIN_BAND_ROWS = 4 * _ITERATIONS_PER_PASS  # each iteration of a pass removes a row from both ends of a band
_MAX_BAND_COUNT = 64
_MAX_LONG_CALL_PIXELS = 1 << 24  # a larger image gets one pass in each kernel call, for `KeyboardInterrupt`


def compute_optimal_shifts(
    grid: Grid, weights: Floats, observations: Floats, precisions: Any, thread_count: int = 1
) -> Any:
    """Return the optimum minus `observations`, to within `_TOLERANCE_SDS`. `weights` is indexed by direction."""
    strength = float(weights.sum()) / float(precisions.min())
    error_factor = float(np.interp(weights.sum(), _CALIBRATION_WEIGHT_SUMS, _CALIBRATION_ERROR_FACTORS))
    iteration_count = strength * error_factor / _TOLERANCE_SDS
    dtype = np.float64 if iteration_count > _LONG_RUN_ITERATIONS else np.float32
    interior = (slice(1, -1),) * observations.ndim
    # The planes are the observations, precisions, shifts and extrapolated shifts, and the flows in each direction.
    planes = np.zeros((4 + len(weights), *(length + 2 for length in observations.shape)), dtype)
    planes[0][interior] = observations
    planes[1][interior] = precisions
    offsets = np.dot(grid.directions, planes.strides[1:]) // planes.itemsize
    flat_planes = planes.reshape(len(planes), -1)
    ranges = _plan_bands(flat_planes.shape[1], int(offsets.max()))
    outflows = np.empty((min(thread_count, len(ranges)), _BLOCK_PIXELS), dtype)
    arrays: list[Any] = [weights.astype(dtype), *flat_planes[:4], flat_planes[4:], outflows]
    with ThreadPool(thread_count, iteration_count) as pool:
        _minimize_energy(PrimalDualState(offsets, int(offsets.max()), *arrays), ranges, iteration_count, pool)
    return planes[2][interior]


def _plan_bands(pixel_count: int, max_offset: int) -> Indices:
    """Return the `ranges` of `run_primal_dual`. A band shrinks with each iteration, and the seams complete the pass.

    A flow depends on the shifts up to `max_offset` after it, and a shift on the flows up to `max_offset` before it.
    """
    interior_count = pixel_count - 2 * max_offset
    band_count = min(max(interior_count // max(_MIN_BAND_PIXELS, _MIN_BAND_ROWS * max_offset), 1), _MAX_BAND_COUNT)
    seams = max_offset + interior_count * np.arange(1, band_count)[:, None] // band_count
    margins = max_offset * np.arange(1, _ITERATIONS_PER_PASS + 1)
    seam_ranges = np.stack([seams - margins, seams + margins - max_offset, seams - margins, seams + margins], axis=-1)
    band_ranges = np.empty((band_count, _ITERATIONS_PER_PASS, 4), np.int64)
    band_ranges[0, :, ::2] = max_offset
    band_ranges[1:, :, ::2] = seam_ranges[:, :, 1::2]
    band_ranges[:-1, :, 1::2] = seam_ranges[:, :, ::2]
    band_ranges[-1, :, 1::2] = pixel_count - max_offset
    return np.concatenate([band_ranges, seam_ranges])


def _minimize_energy(state: PrimalDualState, ranges: Indices, iteration_count: float, pool: ThreadPool) -> None:
    """Run `iteration_count` iterations, or fewer if the flows certify convergence."""
    mean_flows = None
    sample_count = 0
    next_certificate = _LONG_RUN_ITERATIONS * _CERTIFICATE_ITERATION_RATIO
    for iteration in _run_iterations(state, ranges, iteration_count, pool):
        pool.advance_to(iteration)
        if iteration <= _LONG_RUN_ITERATIONS or iteration % _FLOW_SAMPLE_ITERATIONS:
            continue
        # The flows oscillate around their optimum, so their mean gives tighter bounds.
        sample_count += 1
        if mean_flows is None:
            mean_flows = state.flows.copy()
        else:
            _update_mean(mean_flows, state.flows, sample_count, pool)
        if iteration > next_certificate:
            if _is_within_tolerance(state._replace(flows=mean_flows)):
                return
            mean_flows = None
            sample_count = 0
            next_certificate = iteration * _CERTIFICATE_ITERATION_RATIO


def _update_mean(mean_flows: Any, flows: Any, sample_count: int, pool: ThreadPool) -> None:
    """Update the running mean of the flows, in place, with sample number `sample_count`."""

    def update_band(start: int) -> None:
        means = mean_flows[:, start : start + _MIN_BAND_PIXELS]
        means += (flows[:, start : start + _MIN_BAND_PIXELS] - means) / sample_count

    list(pool.map(update_band, range(0, flows.shape[1], _MIN_BAND_PIXELS)))


def _run_iterations(state: PrimalDualState, ranges: Indices, iteration_count: float, pool: ThreadPool) -> Iterator[int]:
    """Run the iterations in batches, and yield the number completed after each batch."""
    is_large = state.observations.size > _MAX_LONG_CALL_PIXELS
    batch_size = _ITERATIONS_PER_PASS if is_large else _FLOW_SAMPLE_ITERATIONS
    final_iteration = _ITERATIONS_PER_PASS * math.ceil(min(iteration_count - 0.5, 2.0**62) / _ITERATIONS_PER_PASS)
    step_sizes = [1.0]
    for batch_start in range(0, final_iteration, batch_size):
        batch_stop = min(batch_start + batch_size, final_iteration)
        step_sizes = step_sizes[-1:]
        for _ in range(batch_start, batch_stop):
            step_sizes.append(step_sizes[-1] / math.sqrt(1 + 2 * _ACCELERATION * step_sizes[-1]))
        pool.run_kernel(run_primal_dual, state, ranges, np.array(step_sizes), task_count=(len(ranges) + 1) // 2)
        yield batch_stop


def _is_within_tolerance(state: PrimalDualState) -> bool:
    """Return whether the flows prove that every pixel is within `_TOLERANCE_SDS` of its optimum.

    The flows imply a value for each pixel. Its optimum is at most the maximum of that value over the pixels that can
    send it more flow, directly or through others, and at least the minimum over those to which it can send more.
    """
    is_interior = state.precisions > 0
    outflows = sum(flows - np.roll(flows, offset) for flows, offset in zip(state.flows, state.offsets, strict=True))
    implied_values = state.observations - outflows / np.where(is_interior, state.precisions, 1)
    for sign in (1.0, -1.0):
        bounds = np.where(is_interior, sign * implied_values, -np.inf)
        limits = sign * (state.observations + state.shifts) + _TOLERANCE_SDS
        has_changed = True
        while has_changed:
            if not (bounds <= limits).all():
                return False
            has_changed = propagate_bounds(state, sign, bounds)
    return True
