"""The traceback from the tables of an upward pass on the GPU to the best assignment."""

import math

from sepset_kernels.cuda.runtime import device_function, device_kernel, get_thread_index, offset_pointer
from sepset_kernels.cuda.signatures import Float64Pointer, Int32Pointer, Int64Pointer

# The fields of a step.
A_OFFSET = 0  # in the buffer
B_OFFSET = 1
A_AXIS_START = 2
A_AXIS_STOP = 3
B_AXIS_START = 4
B_AXIS_STOP = 5
SUMMED_AXIS_START = 6  # among the axes of `a`
SUMMED_AXIS_STOP = 7
SUMMED_SIZE = 8
A_STRIDE = 9  # of the joint state of the summed variables
B_STRIDE = 10
STEP_FIELD_COUNT = 11


@device_kernel
def trace_best_assignment(
    steps: Int64Pointer,
    step_count: int,
    axes: Int64Pointer,
    buffer: Float64Pointer,
    choices: Int64Pointer,
    fixed_count: int,
    regrets: Float64Pointer,
    reduced_codes: Int32Pointer,
) -> None:
    """Follow the first `fixed_count` choices and then the best ones, from the root down, in one thread.

    steps: (step_count * STEP_FIELD_COUNT,). axes: (2 * axis_count,), each axis's variable and size.
    choices, regrets: as in the CPU kernel of this name. reduced_codes: (variable_count + 1,), zeros, written.
    """
    if get_thread_index() > 0:
        return
    regret_offset = 0
    for position in range(step_count):
        step = offset_pointer(steps, position * STEP_FIELD_COUNT)
        a = step[A_OFFSET] + _ravel_codes(axes, step[A_AXIS_START], step[A_AXIS_STOP], reduced_codes)
        b = step[B_OFFSET] + _ravel_codes(axes, step[B_AXIS_START], step[B_AXIS_STOP], reduced_codes)
        best_score = -math.inf
        choice = 0
        for k in range(step[SUMMED_SIZE]):
            score = buffer[a + k * step[A_STRIDE]] + buffer[b + k * step[B_STRIDE]]
            if score > best_score:
                best_score = score
                choice = k
        for k in range(step[SUMMED_SIZE]):
            regrets[regret_offset + k] = best_score - (buffer[a + k * step[A_STRIDE]] + buffer[b + k * step[B_STRIDE]])
        regret_offset += step[SUMMED_SIZE]
        if position < fixed_count:
            choice = choices[position]
        choices[position] = choice
        for axis in range(step[SUMMED_AXIS_STOP] - 1, step[SUMMED_AXIS_START] - 1, -1):
            reduced_codes[axes[2 * axis]] = choice % axes[2 * axis + 1]
            choice //= axes[2 * axis + 1]


@device_function
def _ravel_codes(axes: Int64Pointer, axis_start: int, axis_stop: int, reduced_codes: Int32Pointer) -> int:
    offset = 0
    for axis in range(axis_start, axis_stop):
        offset = offset * axes[2 * axis + 1] + reduced_codes[axes[2 * axis]]
    return offset
