"""The arrangement of a pairwise graph's edges in blocks, with one edge in each SIMD lane.

The variables are split into chunks. An edge belongs to the *segment* of its lower chunk, its higher chunk and its
table group. Each group but the last shares one table, and the last has all other edges. A segment's blocks are
consecutive.
"""

import math
from typing import NamedTuple

from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.jit import Codes, Floats, Indices, Record, Records, get_pointer, helper, kernel, llvm_inline
from sepset_kernels.simd import LANE_COUNT, load_vector, store_vector
from sepset_kernels.simd_math import exp
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task

DUMMY_VARIABLES_PER_CHUNK = 8
"""The unused lanes of a segment refer to the first dummy variable of its lower chunk. The others are padding."""
START_LOG_ODDS = 10.0
"""By how much the initial messages favor the states of a start assignment."""
_INTERLEAVE = 4  # the distance, in a lane's range of edges, between the edges of successive blocks


class EdgePartition(NamedTuple):
    """The chunks and the table groups, which determine each edge's segment."""

    chunk_starts: Indices
    """(chunk_count + 1,): the first variable of each chunk."""
    variable_chunks: Codes
    """(variable_count,)"""
    group_factors: Records
    """(group_count - 1,): a factor of each group that shares a table."""
    edge_counts: Codes
    """(chunk_count, chunk_count, group_count): the size of each segment."""


class SegmentBlocks(NamedTuple):
    """The position of each segment. The arrays other than `segments` have the shape of `EdgePartition.edge_counts`."""

    segments: Indices
    """(nonempty_segment_count,): flat indices of the other arrays."""
    block_starts: Indices
    table_starts: Indices
    """The table of the segment's first block. Only in the last group does each block have another."""


class EdgeBlocks(NamedTuple):
    """Blocks of `LANE_COUNT` edges, over variables that all have `state_count` states."""

    lane_factors: Codes
    """(block_count, LANE_COUNT): the factor in each lane, or -1."""
    factor_lanes: Codes
    """(factor_count,): the flat index of each factor in `lane_factors`."""
    endpoint_offsets: Codes
    """(block_count, 2, LANE_COUNT): the start of the beliefs of each edge's two variables."""
    tables: Floats
    """(table_count, state_count, state_count, LANE_COUNT)"""
    table_indices: Indices
    """(block_count,): the table of each block."""
    messages: Floats
    """(block_count, 2, state_count, LANE_COUNT): the message to each endpoint."""
    beliefs: Floats
    """((variable_count + chunk_count * DUMMY_VARIABLES_PER_CHUNK) * state_count,)"""
    dummy_offset: int
    """The start of the dummy variables' beliefs."""
    is_log_space: bool
    """Whether the tables, the messages and the beliefs are logs."""
    scratch: Floats
    """(thread_count, at least 6 * state_count * LANE_COUNT)"""


@llvm_inline
def _get_segment_offset(partition: EdgePartition, factor: Record, higher_variable: int) -> int:
    """Return the flat index of an edge's segment among those of its lower chunk."""
    group = 0
    for group_factor in partition.group_factors:
        if group_factor.offset == factor.offset and group_factor.multiplier == factor.multiplier:
            break
        group += 1
    return int(partition.variable_chunks[higher_variable]) * int(partition.edge_counts.shape[2]) + group


@kernel(interpretable=True)
def count_segment_edges(
    queue: TaskQueue, thread_index: int, graph: GraphArrays, partition: EdgePartition, max_log_ranges: Floats
) -> None:
    """Fill `partition.edge_counts`, which must start zeroed.

    max_log_ranges: (chunk_count,), written with the largest sum of the log ranges of a variable's factors.
    """
    while claim_task(queue, thread_index, max_log_ranges.size):
        chunk = get_claimed_task(queue, thread_index)
        edge_counts = get_pointer(partition.edge_counts, chunk * (partition.edge_counts.size // max_log_ranges.size))
        max_log_range = 0.0
        for variable in range(partition.chunk_starts[chunk], partition.chunk_starts[chunk + 1]):
            log_range = 0.0
            for incidence_index in range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1]):
                slot = graph.incident_slots[incidence_index]
                factor = graph.factors[slot >> 1]
                log_range += factor.max_log_value - factor.min_log_value
                if graph.slot_variables[slot ^ 1] > variable:
                    edge_counts[_get_segment_offset(partition, factor, graph.slot_variables[slot ^ 1])] += 1
            max_log_range = max(max_log_range, log_range)
        max_log_ranges[chunk] = max_log_range


@llvm_inline
def _get_lane_index(rank: int, block_count: int) -> int:
    """Return the flat index, within its segment's blocks, of the edge that is at position `rank` in index order.

    Each lane gets a contiguous range of the edges, and adjacent edges are not in successive blocks. An update therefore
    seldom depends on the one before it.
    """
    lane = rank // block_count
    position = rank - lane * block_count
    residue = position % _INTERLEAVE
    block = residue * (block_count // _INTERLEAVE) + min(residue, block_count % _INTERLEAVE) + position // _INTERLEAVE
    return block * LANE_COUNT + lane


@helper
def _assign_lanes(
    graph: GraphArrays, partition: EdgePartition, blocks: SegmentBlocks, edges: EdgeBlocks, chunk: int, ranks: Codes
) -> None:
    """Assign a lane to each edge whose lower variable is in `chunk`. ranks: like `edge_counts`, starts zeroed."""
    first_segment = chunk * partition.edge_counts.shape[1] * partition.edge_counts.shape[2]
    edge_counts = get_pointer(partition.edge_counts, first_segment)
    block_starts = get_pointer(blocks.block_starts, first_segment)
    chunk_ranks = get_pointer(ranks, first_segment)
    lane_factors = get_pointer(edges.lane_factors, 0)
    for variable in range(partition.chunk_starts[chunk], partition.chunk_starts[chunk + 1]):
        for incidence_index in range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1]):
            slot = graph.incident_slots[incidence_index]
            if graph.slot_variables[slot ^ 1] > variable:
                segment = _get_segment_offset(partition, graph.factors[slot >> 1], graph.slot_variables[slot ^ 1])
                block_count = (edge_counts[segment] + LANE_COUNT - 1) // LANE_COUNT
                lane_index = block_starts[segment] * LANE_COUNT + _get_lane_index(chunk_ranks[segment], block_count)
                chunk_ranks[segment] += 1
                lane_factors[lane_index] = slot >> 1
                edges.factor_lanes[slot >> 1] = lane_index


@llvm_inline
def _count_lanes(edges: EdgeBlocks) -> int:
    """Return `LANE_COUNT` as a run-time value, since unrolling a loop over the lanes would only slow compilation."""
    return int(edges.lane_factors.shape[1])


@helper
def _fill_table(graph: GraphArrays, edges: EdgeBlocks, table_index: int, lane_factors: Codes) -> None:
    """Write a table of `edges`, with a maximum weight of 1 in each lane. lane_factors: (LANE_COUNT,)."""
    entry_count = edges.tables.shape[1] * edges.tables.shape[2]
    out = get_pointer(edges.tables, table_index * entry_count * LANE_COUNT)
    for lane in range(_count_lanes(edges)):
        factor = graph.factors[max(lane_factors[lane], 0)]  # an unused lane may have any table
        log_table = get_pointer(graph.log_tables, factor.offset)
        multiplier = factor.multiplier
        max_log_value = factor.max_log_value
        for i in range(entry_count):
            out[i * LANE_COUNT + lane] = (log_table[i] * multiplier - max_log_value) * (lane_factors[lane] >= 0)
    if not edges.is_log_space:
        for offset in range(0, entry_count * LANE_COUNT, LANE_COUNT):
            store_vector(out, offset, exp(load_vector(out, offset)))


@helper
def _initialize_block(graph: GraphArrays, edges: EdgeBlocks, block: int, dummy_variable: int, codes: Codes) -> None:
    """Write the endpoints and the messages of a block. codes: (variable_count,), the states to favor, or empty."""
    state_count = edges.tables.shape[1]
    for endpoint in range(2):
        message = get_pointer(edges.messages, (2 * block + endpoint) * state_count * LANE_COUNT)
        for state in range(state_count):
            store_vector(message, state * LANE_COUNT, 0.0 if edges.is_log_space else 1.0)
        for lane in range(_count_lanes(edges)):
            factor_index = edges.lane_factors[block, lane]
            variable = dummy_variable if factor_index < 0 else graph.slot_variables[2 * factor_index + endpoint]
            edges.endpoint_offsets[block, endpoint, lane] = variable * state_count
            if codes.size and factor_index >= 0:
                degree = graph.incidence_starts[variable + 1] - graph.incidence_starts[variable]
                weight = math.exp(-START_LOG_ODDS / degree)
                for state in range(state_count):
                    message[state * LANE_COUNT + lane] = 1.0 if state == codes[variable] else weight


@helper
def _initialize_beliefs(graph: GraphArrays, edges: EdgeBlocks, start: int, stop: int, codes: Codes) -> None:
    """Write the beliefs of the variables `start:stop`. codes: (variable_count,), the states to favor, or empty."""
    state_count = edges.tables.shape[1]
    for variable in range(start, stop):
        log_unary = get_pointer(graph.log_unaries, variable * state_count)
        belief = get_pointer(edges.beliefs, variable * state_count)
        maximum = -math.inf
        for state in range(state_count):
            maximum = max(maximum, log_unary[state])
        is_biased = codes.size > 0 and graph.incidence_starts[variable + 1] > graph.incidence_starts[variable]
        for state in range(state_count):
            log_belief = log_unary[state] - maximum
            if is_biased and state != codes[variable]:
                log_belief -= START_LOG_ODDS
            belief[state] = log_belief if edges.is_log_space else math.exp(log_belief)


@kernel(interpretable=True)
def assign_edge_lanes(
    queue: TaskQueue,
    thread_index: int,
    graph: GraphArrays,
    partition: EdgePartition,
    blocks: SegmentBlocks,
    edges: EdgeBlocks,
    ranks: Codes,
    start_codes: Codes,
) -> None:
    """Write the `factor_lanes` of `edges`, its `lane_factors`, which must be filled with -1, and the real beliefs.

    ranks: scratch with the shape of `partition.edge_counts`, which starts zeroed.
    start_codes: (variable_count,), the states that the messages favor in linear space, or empty.
    """
    while claim_task(queue, thread_index, partition.chunk_starts.size - 1):
        chunk = get_claimed_task(queue, thread_index)
        _assign_lanes(graph, partition, blocks, edges, chunk, ranks)
        _initialize_beliefs(graph, edges, partition.chunk_starts[chunk], partition.chunk_starts[chunk + 1], start_codes)


@kernel(interpretable=True)
def fill_edge_blocks(
    queue: TaskQueue,
    thread_index: int,
    graph: GraphArrays,
    partition: EdgePartition,
    blocks: SegmentBlocks,
    edges: EdgeBlocks,
    group_lanes: Codes,
    start_codes: Codes,
) -> None:
    """After `assign_edge_lanes`, write the shared tables, and the other arrays of `edges` for `blocks.segments`.

    group_lanes: (group_count - 1, LANE_COUNT), the index of each of `partition.group_factors` in every lane.
    start_codes: as for `assign_edge_lanes`.
    """
    chunk_count, _, group_count = partition.edge_counts.shape
    while claim_task(queue, thread_index, group_count - 1):
        group = get_claimed_task(queue, thread_index)
        _fill_table(graph, edges, group, get_pointer(group_lanes, group * LANE_COUNT))
    while claim_task(queue, thread_index, blocks.segments.size):
        segment = blocks.segments[get_claimed_task(queue, thread_index)]
        block_start = get_pointer(blocks.block_starts, segment)[0]
        table_index = get_pointer(blocks.table_starts, segment)[0]
        block_count = (get_pointer(partition.edge_counts, segment)[0] + LANE_COUNT - 1) // LANE_COUNT
        dummy_variable = graph.sizes.size + segment // (chunk_count * group_count) * DUMMY_VARIABLES_PER_CHUNK
        for block in range(block_start, block_start + block_count):
            _initialize_block(graph, edges, block, dummy_variable, start_codes)
            edges.table_indices[block] = table_index
            if segment % group_count == group_count - 1:
                _fill_table(graph, edges, table_index, get_pointer(edges.lane_factors, block * LANE_COUNT))
                table_index += 1
