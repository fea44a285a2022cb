"""Contraction of two tables in one buffer: out[i] = sum over k of x[i, k] * y[i, k], for any strides.

An operation divides the variables into three groups. Each joint state of the thread axes, in each lane, has a thread.
A thread computes the outputs of an output list, four at a time, so that many loads are in flight. Each output is a sum
over a term list.

Every result has a scale in each lane, by which its readers divide. In linear space, every nonzero entry is within
`MAX_LINEAR_VALUE` of 1 in ratio, so that no product overflows or underflows; an entry that is not sets a flag.

The kernels share these arrays:

- operation: (OPERATION_FIELD_COUNT,).
- lists: (list_entry_count,), the thread axes as (size, out stride, x stride, y stride), innermost first; the output
  lists as (out offset, x offset, y offset); and the term lists as (x offset, y offset).
- buffer: (buffer_size,), the tables.
- scales: (scale_count,). They start at the semiring's zero, which means that the table is not scaled.
"""

import math

from sepset_kernels.cuda.indexing import split_index
from sepset_kernels.cuda.runtime import device_function, device_kernel, get_thread_index, update_maximum
from sepset_kernels.cuda.signatures import Float64Pointer, Int32Pointer, Int64Pointer

MAX_LINEAR_VALUE = 1e150
MIN_LINEAR_VALUE = 1e-150
OUTPUTS_PER_ITERATION = 4
"""The length of an output list is a multiple of this number. Its last item may be repeated."""

# The fields of an operation.
THREAD_START = 0  # a long operation is split into ranges of threads, so that it can be interrupted
THREAD_STOP = 1
LANE_COUNT = 2  # of the result. The lane is the innermost part of the thread index
AXIS_START = 3  # the three ranges in `lists`
AXIS_STOP = 4
OUTPUT_START = 5
OUTPUT_STOP = 6
TERM_START = 7
TERM_STOP = 8
OUT_OFFSET = 9  # in the buffer
X_OFFSET = 10
Y_OFFSET = 11
X_LANE_STRIDE = 12  # 1, or 0 without a row axis; in the buffer and in the scales
Y_LANE_STRIDE = 13
OUT_SCALE = 14  # the offset in the scales
X_SCALE = 15
Y_SCALE = 16
SAMPLE_INTERVAL = 17  # in linear space, one of this many threads contributes to the scale
IS_MAXIMIZED = 18
OPERATION_FIELD_COUNT = 19


@device_kernel
def fill_array(out: Float64Pointer, count: int, value: float) -> None:
    """Set `out[:count]` to `value`."""
    index = get_thread_index()
    if index < count:
        out[index] = value


@device_function
def _locate_thread(operation: Int64Pointer, lists: Int64Pointer, thread_index: int) -> tuple[int, int, int, int, int]:
    """Return a thread's lane, its joint state, and its offsets in the result, in `x` and in `y`."""
    joint_state, lane = split_index(thread_index, operation[LANE_COUNT])
    out_offset = operation[OUT_OFFSET] + lane
    x_offset = operation[X_OFFSET] + lane * operation[X_LANE_STRIDE]
    y_offset = operation[Y_OFFSET] + lane * operation[Y_LANE_STRIDE]
    remainder = joint_state
    for axis in range(operation[AXIS_START], operation[AXIS_STOP], 4):
        remainder, state = split_index(remainder, lists[axis])
        out_offset += state * lists[axis + 1]
        x_offset += state * lists[axis + 2]
        y_offset += state * lists[axis + 3]
    return lane, joint_state, out_offset, x_offset, y_offset


@device_function
def _is_out_of_range(total: float, value: float) -> bool:
    """Return whether `value`, which is `total` after scaling, is not a valid entry in linear space."""
    return (total > 0) & ((value < MIN_LINEAR_VALUE) | (value > MAX_LINEAR_VALUE))


@device_kernel
def contract_linear_tables(
    operation: Int64Pointer,
    lists: Int64Pointer,
    buffer: Float64Pointer,
    scales: Float64Pointer,
    range_flag: Int32Pointer,
) -> None:
    """Run one operation in linear space. Its scale becomes the largest entry that the sampled threads compute.

    range_flag: (1,), set to 1 if an entry leaves the range.
    """
    thread_index = operation[THREAD_START] + get_thread_index()
    if thread_index >= operation[THREAD_STOP]:
        return
    lane, joint_state, out_offset, x_offset, y_offset = _locate_thread(operation, lists, thread_index)
    x_scale = scales[operation[X_SCALE] + lane * operation[X_LANE_STRIDE]]
    y_scale = scales[operation[Y_SCALE] + lane * operation[Y_LANE_STRIDE]]
    multiplier = 1.0 / ((x_scale if x_scale > 0 else 1.0) * (y_scale if y_scale > 0 else 1.0))
    term_start = operation[TERM_START]
    term_stop = operation[TERM_STOP]
    maximum = 0.0
    has_range_error = False
    for output in range(operation[OUTPUT_START], operation[OUTPUT_STOP], 3 * OUTPUTS_PER_ITERATION):
        x0, y0 = x_offset + lists[output + 1], y_offset + lists[output + 2]
        x1, y1 = x_offset + lists[output + 4], y_offset + lists[output + 5]
        x2, y2 = x_offset + lists[output + 7], y_offset + lists[output + 8]
        x3, y3 = x_offset + lists[output + 10], y_offset + lists[output + 11]
        total0 = total1 = total2 = total3 = 0.0
        for term in range(term_start, term_stop, 2):
            x_term = lists[term]
            y_term = lists[term + 1]
            total0 += buffer[x0 + x_term] * buffer[y0 + y_term]
            total1 += buffer[x1 + x_term] * buffer[y1 + y_term]
            total2 += buffer[x2 + x_term] * buffer[y2 + y_term]
            total3 += buffer[x3 + x_term] * buffer[y3 + y_term]
        value0 = total0 * multiplier
        value1 = total1 * multiplier
        value2 = total2 * multiplier
        value3 = total3 * multiplier
        buffer[out_offset + lists[output]] = value0
        buffer[out_offset + lists[output + 3]] = value1
        buffer[out_offset + lists[output + 6]] = value2
        buffer[out_offset + lists[output + 9]] = value3
        has_range_error |= _is_out_of_range(total0, value0) | _is_out_of_range(total1, value1)
        has_range_error |= _is_out_of_range(total2, value2) | _is_out_of_range(total3, value3)
        maximum = max(max(maximum, max(value0, value1)), max(value2, value3))
    if has_range_error:
        range_flag[0] = 1
    _, sample_phase = split_index(joint_state, operation[SAMPLE_INTERVAL])
    if sample_phase == 0:
        update_maximum(scales, operation[OUT_SCALE] + lane, maximum)


@device_kernel
def contract_log_tables(
    operation: Int64Pointer, lists: Int64Pointer, buffer: Float64Pointer, scales: Float64Pointer
) -> None:
    """Run one operation in log space, as a sum or as a maximum. Its scale becomes its largest entry."""
    thread_index = operation[THREAD_START] + get_thread_index()
    if thread_index >= operation[THREAD_STOP]:
        return
    lane, _, out_offset, x_offset, y_offset = _locate_thread(operation, lists, thread_index)
    x_scale = scales[operation[X_SCALE] + lane * operation[X_LANE_STRIDE]]
    y_scale = scales[operation[Y_SCALE] + lane * operation[Y_LANE_STRIDE]]
    shift = (x_scale if x_scale > -math.inf else 0.0) + (y_scale if y_scale > -math.inf else 0.0)
    term_start = operation[TERM_START]
    term_stop = operation[TERM_STOP]
    is_summed = (operation[IS_MAXIMIZED] == 0) & (term_stop - term_start > 2)
    maximum = -math.inf
    previous_offset = -1
    for output in range(operation[OUTPUT_START], operation[OUTPUT_STOP], 3):
        output_offset = lists[output]
        if output_offset == previous_offset:
            break
        previous_offset = output_offset
        x = x_offset + lists[output + 1]
        y = y_offset + lists[output + 2]
        value = -math.inf
        for term in range(term_start, term_stop, 2):
            value = max(value, buffer[x + lists[term]] + buffer[y + lists[term + 1]])
        if is_summed and value > -math.inf:
            total = 0.0
            for term in range(term_start, term_stop, 2):
                total += math.exp(buffer[x + lists[term]] + buffer[y + lists[term + 1]] - value)
            value = (value - shift) + math.log(total)
        else:
            value -= shift
        buffer[out_offset + output_offset] = value
        maximum = max(maximum, value)
    update_maximum(scales, operation[OUT_SCALE] + lane, maximum)


@device_kernel
def sum_log_scales(
    scale_list: Int64Pointer,
    table_count: int,
    leaf_count: int,
    scales: Float64Pointer,
    is_linear: int,
    lane_count: int,
    out: Float64Pointer,
) -> None:
    """Compute the log of the constant by which each lane of the root has been divided.

    scale_list: (2 * table_count,), the offset and lane stride of each scale. Those of the leaves come first, and are
    logs in any semiring. out: (lane_count,), written.
    """
    lane = get_thread_index()
    if lane >= lane_count:
        return
    total = 0.0
    for position in range(0, 2 * table_count, 2):
        scale = scales[scale_list[position] + lane * scale_list[position + 1]]
        if is_linear and position >= 2 * leaf_count:
            scale = math.log(scale)
        if scale > -math.inf:
            total += scale
    out[lane] = total
