"""Sum-product belief propagation on a pairwise model, in log space. The package describes the arrays.

messages: (2 * edge_count * label_count,), the log message along each arc.
beliefs: (variable_count * label_count,), the unnormalized log beliefs.
"""

import math

from sepset_kernels.cuda.indexing import split_index, to_index
from sepset_kernels.cuda.runtime import device_kernel, get_thread_index
from sepset_kernels.cuda.signatures import Float64Pointer, Int32Pointer, Int64Pointer

_RELATIVE_ROUNDING_ERROR = 1e-14  # a change of a log message that is this small a fraction of it does not count


@device_kernel
def compute_beliefs(
    color_variables: Int32Pointer,
    color_size: int,
    label_count: int,
    arc_starts: Int64Pointer,
    incoming_arcs: Int32Pointer,
    log_unaries: Float64Pointer,
    messages: Float64Pointer,
    beliefs: Float64Pointer,
) -> None:
    """Write the belief in one state of one variable of a color, in each thread."""
    position, state = split_index(get_thread_index(), label_count)
    if position >= color_size:
        return
    variable = to_index(color_variables[position])
    belief = log_unaries[variable * label_count + state]
    for index in range(arc_starts[variable], arc_starts[variable + 1]):
        belief += messages[to_index(incoming_arcs[index]) * label_count + state]
    beliefs[variable * label_count + state] = belief


@device_kernel
def update_messages(
    color_arcs: Int32Pointer,
    arc_count: int,
    label_count: int,
    sizes: Int32Pointer,
    arc_targets: Int32Pointer,
    table_offsets: Int64Pointer,
    multipliers: Float64Pointer,
    log_tables: Float64Pointer,
    beliefs: Float64Pointer,
    messages: Float64Pointer,
    damping: float,
    tolerance: float,
    change_flag: Int32Pointer,
) -> None:
    """Update one state of the message along one arc, in each thread.

    A state whose belief is zero is omitted from the sum. It has been proved impossible, so no other belief changes.

    color_arcs: (arc_count,), the arcs that leave the variables of a color, whose beliefs are current.
    change_flag: (1,), set to 1 if an undamped log message changes by more than `tolerance`.
    """
    position, state = split_index(get_thread_index(), label_count)
    if position >= arc_count:
        return
    arc = to_index(color_arcs[position])
    source = to_index(arc_targets[arc ^ 1])
    source_size = to_index(sizes[source])
    target_size = to_index(sizes[arc_targets[arc]])
    if state >= target_size:
        return
    is_forward = (arc & 1) == 1
    table_start = table_offsets[arc >> 1] + (state if is_forward else state * source_size)
    table_stride = target_size if is_forward else 1
    multiplier = multipliers[arc >> 1]
    source_beliefs = source * label_count
    reverse_message = (arc ^ 1) * label_count

    # The log of a sum of exponentials, in one pass: `total` is relative to the largest term so far.
    max_cavity = -math.inf
    max_term = -math.inf
    total = 0.0
    for source_state in range(source_size):
        belief = beliefs[source_beliefs + source_state]
        log_weight = log_tables[table_start + source_state * table_stride]
        cavity = belief - messages[reverse_message + source_state]
        if belief > -math.inf:
            max_cavity = max(max_cavity, cavity)
            term = cavity + multiplier * log_weight
            if max_term == -math.inf:
                max_term = term
                total = 1.0
            else:
                ratio = math.exp(-abs(term - max_term))
                total = total * ratio + 1.0 if term > max_term else total + ratio
                max_term = max(max_term, term)

    index = arc * label_count + state
    old_message = messages[index]
    if max_term == -math.inf:
        messages[index] = max_term
        if old_message > -math.inf:
            change_flag[0] = 1
    elif old_message > -math.inf:
        change = (max_term - max_cavity) + math.log(total) - old_message
        messages[index] = old_message + (1.0 - damping) * change
        if abs(change) > tolerance + _RELATIVE_ROUNDING_ERROR * abs(old_message) and change_flag[0] == 0:
            change_flag[0] = 1


@device_kernel
def normalize_beliefs(variable_count: int, label_count: int, beliefs: Float64Pointer) -> None:
    """Replace one variable's log beliefs, in each thread, by probabilities. They become NaN if all are zero."""
    variable = get_thread_index()
    if variable >= variable_count:
        return
    start = variable * label_count
    maximum = -math.inf
    for index in range(start, start + label_count):
        maximum = max(maximum, beliefs[index])
    total = 0.0
    for index in range(start, start + label_count):
        beliefs[index] = math.exp(beliefs[index] - maximum)
        total += beliefs[index]
    for index in range(start, start + label_count):
        beliefs[index] /= total
