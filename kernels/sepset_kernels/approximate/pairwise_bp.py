"""Loopy belief propagation with one edge in each SIMD lane, for pairwise graphs without zeros.

Each variable stores its unary weights times all its incoming messages. An edge divides its old messages out, sends in
both directions with one read of its table, and multiplies the new messages in. Later edges therefore use them at once.

Sum-product works in linear space, with messages that have a mean of 1. Max-product works in log space, with messages
that have a maximum of 0.
"""

import math

from sepset_kernels.approximate.edge_layout import EdgeBlocks
from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.approximate.sweeps import SweepBatch, claim_sweep_task, get_run_items, get_task_runs
from sepset_kernels.jit import Floats, Indices, get_pointer, kernel, llvm_inline, numba_inline
from sepset_kernels.log_space import normalize_log_values
from sepset_kernels.simd import (
    LANE_COUNT,
    Vector,
    broadcast_scalar,
    extract_lane,
    gather_vector,
    load_vector,
    select_lanes,
    store_vector,
)
from sepset_kernels.simd_math import reduce_max, select_max
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task

# Adjacent edges are far apart in a sweep, so reversing it would only repeat its last updates.
_FORWARD = 1


@llvm_inline
def _compute_sum_message(
    table: Floats, target_stride: int, source_stride: int, cavity: Floats, state_count: int, out: Floats
) -> Vector:
    """Set out[i] to the sum over j of table[i * target_stride + j * source_stride] * cavity[j], and return its sum.

    table: (state_count, state_count, LANE_COUNT). cavity, out: (state_count, LANE_COUNT).
    """
    total = broadcast_scalar(0.0)
    for i in range(state_count):
        row = get_pointer(table, i * target_stride)
        message = load_vector(row, 0) * load_vector(cavity, 0)
        for j in range(1, state_count):
            message += load_vector(row, j * source_stride) * load_vector(cavity, j * LANE_COUNT)
        store_vector(out, i * LANE_COUNT, message)
        total += message
    return total


@llvm_inline
def _compute_max_message(
    table: Floats, target_stride: int, source_stride: int, cavity: Floats, state_count: int, out: Floats
) -> Vector:
    """Set out[i] to the maximum over j of table[i * target_stride + j * source_stride] + cavity[j], and return its own.

    table: (state_count, state_count, LANE_COUNT). cavity, out: (state_count, LANE_COUNT).
    """
    maximum = broadcast_scalar(-math.inf)
    for i in range(state_count):
        row = get_pointer(table, i * target_stride)
        message = load_vector(row, 0) + load_vector(cavity, 0)
        for j in range(1, state_count):
            message = select_max(message, load_vector(row, j * source_stride) + load_vector(cavity, j * LANE_COUNT))
        store_vector(out, i * LANE_COUNT, message)
        maximum = select_max(maximum, message)
    return maximum


@numba_inline
def _update_sum_block(edges: EdgeBlocks, block: int, damping: float, scratch: Floats) -> Vector:
    """Update a block by sum-product, and return each lane's relative change. scratch: a row of `edges.scratch`."""
    state_count = edges.tables.shape[1]
    message_size = state_count * LANE_COUNT
    cavities = scratch
    new_messages = get_pointer(scratch, 2 * message_size)
    reciprocals = get_pointer(scratch, 4 * message_size)
    endpoint_offsets = get_pointer(edges.endpoint_offsets, 2 * block * LANE_COUNT)
    messages = get_pointer(edges.messages, 2 * block * message_size)
    table = get_pointer(edges.tables, edges.table_indices[block] * state_count * message_size)
    for endpoint in range(2):
        belief_offset_vector = load_vector(endpoint_offsets, endpoint * LANE_COUNT)
        for state in range(state_count):
            offset = endpoint * message_size + state * LANE_COUNT
            reciprocal = 1.0 / load_vector(messages, offset)
            store_vector(reciprocals, offset, reciprocal)
            belief = gather_vector(get_pointer(edges.beliefs, state), belief_offset_vector)
            store_vector(cavities, offset, belief * reciprocal)
    second_cavity = get_pointer(cavities, message_size)
    second_message = get_pointer(new_messages, message_size)
    first_sum = _compute_sum_message(table, message_size, LANE_COUNT, second_cavity, state_count, new_messages)
    second_sum = _compute_sum_message(table, LANE_COUNT, message_size, cavities, state_count, second_message)
    is_used = load_vector(endpoint_offsets, 0) < edges.dummy_offset
    changes = broadcast_scalar(0.0)
    for endpoint in range(2):
        belief_offsets = get_pointer(endpoint_offsets, endpoint * LANE_COUNT)
        scale = (1 - damping) * state_count / (second_sum if endpoint else first_sum)
        for state in range(state_count):
            offset = endpoint * message_size + state * LANE_COUNT
            beliefs = get_pointer(edges.beliefs, state)
            message = load_vector(new_messages, offset) * scale + damping * load_vector(messages, offset)
            ratio = select_lanes(is_used, message * load_vector(reciprocals, offset), 1.0)
            store_vector(messages, offset, message)
            changes = select_max(changes, select_max(ratio - 1.0, 1.0 - ratio))
            for lane in range(LANE_COUNT):
                beliefs[belief_offsets[lane]] *= extract_lane(ratio, lane)
    return changes


@numba_inline
def _update_max_block(edges: EdgeBlocks, block: int, damping: float, scratch: Floats) -> Vector:
    """Update a block by max-product, and return each lane's largest change. scratch: a row of `edges.scratch`."""
    state_count = edges.tables.shape[1]
    message_size = state_count * LANE_COUNT
    cavities = scratch
    new_messages = get_pointer(scratch, 2 * message_size)
    endpoint_offsets = get_pointer(edges.endpoint_offsets, 2 * block * LANE_COUNT)
    messages = get_pointer(edges.messages, 2 * block * message_size)
    table = get_pointer(edges.tables, edges.table_indices[block] * state_count * message_size)
    for endpoint in range(2):
        belief_offset_vector = load_vector(endpoint_offsets, endpoint * LANE_COUNT)
        for state in range(state_count):
            offset = endpoint * message_size + state * LANE_COUNT
            belief = gather_vector(get_pointer(edges.beliefs, state), belief_offset_vector)
            store_vector(cavities, offset, belief - load_vector(messages, offset))
    second_cavity = get_pointer(cavities, message_size)
    second_message = get_pointer(new_messages, message_size)
    first_maximum = _compute_max_message(table, message_size, LANE_COUNT, second_cavity, state_count, new_messages)
    second_maximum = _compute_max_message(table, LANE_COUNT, message_size, cavities, state_count, second_message)
    step_size = select_lanes(load_vector(endpoint_offsets, 0) < edges.dummy_offset, 1 - damping, 0.0)
    changes = broadcast_scalar(0.0)
    for endpoint in range(2):
        belief_offsets = get_pointer(endpoint_offsets, endpoint * LANE_COUNT)
        maximum = second_maximum if endpoint else first_maximum
        for state in range(state_count):
            offset = endpoint * message_size + state * LANE_COUNT
            beliefs = get_pointer(edges.beliefs, state)
            old_message = load_vector(messages, offset)
            step = step_size * (load_vector(new_messages, offset) - maximum - old_message)
            store_vector(messages, offset, old_message + step)
            changes = select_max(changes, select_max(step, 0.0 - step))
            for lane in range(LANE_COUNT):
                beliefs[belief_offsets[lane]] += extract_lane(step, lane)
    return changes


@kernel
def run_sum_product_sweeps(
    queue: TaskQueue, thread_index: int, batch: SweepBatch, edges: EdgeBlocks, damping: float
) -> None:
    """Sweep over the blocks of `edges`. A task's result is the largest relative change of an undamped message."""
    scratch = get_pointer(edges.scratch, thread_index * edges.scratch.shape[1])
    step, task = claim_sweep_task(queue, thread_index, batch, batch.step_start)
    while task >= 0:
        changes = broadcast_scalar(0.0)
        for run in get_task_runs(batch, task, _FORWARD):
            for block in get_run_items(batch, run, _FORWARD):
                changes = select_max(changes, _update_sum_block(edges, block, damping, scratch))
        batch.task_results[task] = reduce_max(changes) / (1 - damping)
        step, task = claim_sweep_task(queue, thread_index, batch, step)


@kernel
def run_max_product_sweeps(
    queue: TaskQueue, thread_index: int, batch: SweepBatch, edges: EdgeBlocks, damping: float
) -> None:
    """Sweep over the blocks of `edges`. A task's result is the largest change of an undamped log message."""
    scratch = get_pointer(edges.scratch, thread_index * edges.scratch.shape[1])
    step, task = claim_sweep_task(queue, thread_index, batch, batch.step_start)
    while task >= 0:
        changes = broadcast_scalar(0.0)
        for run in get_task_runs(batch, task, _FORWARD):
            for block in get_run_items(batch, run, _FORWARD):
                changes = select_max(changes, _update_max_block(edges, block, damping, scratch))
        batch.task_results[task] = reduce_max(changes) / (1 - damping)
        step, task = claim_sweep_task(queue, thread_index, batch, step)


@kernel(interpretable=True)
def export_messages(
    queue: TaskQueue,
    thread_index: int,
    graph: GraphArrays,
    edges: EdgeBlocks,
    chunk_starts: Indices,
    inward: Floats,
    outward: Floats,
    log_beliefs: Floats,
) -> None:
    """Write the log messages in the order of the incidence lists, and the normalized log beliefs.

    chunk_starts: (task_count + 1,), the first variable of each task. log_beliefs: (state_count,), or empty.
    inward, outward: (slot_count * state_count,), or empty. `outward` needs the other two.
    """
    state_count = edges.tables.shape[1]
    while claim_task(queue, thread_index, chunk_starts.size - 1):
        chunk = get_claimed_task(queue, thread_index)
        for variable in range(chunk_starts[chunk], chunk_starts[chunk + 1]):
            incidence_indices = range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1])
            belief = get_pointer(edges.scratch, thread_index * edges.scratch.shape[1])
            for state in range(state_count):
                belief[state] = graph.log_unaries[variable * state_count + state]
            for incidence_index in incidence_indices:
                slot = graph.incident_slots[incidence_index]
                block, lane = divmod(edges.factor_lanes[slot >> 1], LANE_COUNT)
                message = get_pointer(edges.messages, (2 * block + (slot & 1)) * state_count * LANE_COUNT + lane)
                for state in range(state_count):
                    value = message[state * LANE_COUNT]
                    log_value = value if edges.is_log_space else math.log(value)
                    belief[state] += log_value
                    if inward.size:
                        inward[incidence_index * state_count + state] = log_value
            if log_beliefs.size:
                normalize_log_values(belief, state_count, edges.is_log_space)
                for state in range(state_count):
                    log_beliefs[variable * state_count + state] = belief[state]
            if outward.size:
                for incidence_index in incidence_indices:
                    for state in range(state_count):
                        message_index = incidence_index * state_count + state
                        outward[message_index] = belief[state] - inward[message_index]
