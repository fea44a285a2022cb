"""The cross-tabulation of discrete families with every other variable, for many families in one pass over the rows.

The rows are one-hot encoded, with one byte for each state of each variable. Summing the rows that select an entry of
a family's table cross-tabulates that entry with all other variables at once, 64 bytes per instruction.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sepset_kernels.jit import Bits, Codes, Flags, Floats, Indices, get_pointer, helper, kernel
from sepset_kernels.simd import LANE_COUNT, extract_lane, load_vector, store_vector
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task

ENCODING_TASK_ROWS = 256
"""The number of rows that are encoded together, so that their indicators stay in the cache."""


class OneHotData(NamedTuple):
    """Complete rows in one-hot encoding."""

    sizes: Indices
    """(variable_count,): the numbers of states, with 0 for a continuous variable."""
    codes: Codes
    """(variable_count, row_count)."""
    column_starts: Indices
    """(variable_count,): each variable's first column. Column 0 counts all rows, and a last state has no column."""
    indicator_count: int
    """The number of columns with bytes. Those of variables with many states follow, and are counted from `codes`."""
    indicators: NDArray[np.uint8]
    """(row_count, 8 * word_count): the bytes, padded to whole vectors."""
    indicator_words: Bits
    """(row_count, word_count): a view of `indicators`."""
    weights: Floats
    """(row_count,), or empty if all weights equal `uniform_weight`."""
    uniform_weight: float


class FamilyBatch(NamedTuple):
    """Families of discrete variables. In a family's table, the parents are in order, and the child varies fastest."""

    children: Indices
    """(family_count,)."""
    is_parent: Flags
    """(family_count, variable_count)."""
    entry_starts: Indices
    """(family_count + 1,): the start of each family's table among the entries of all families."""
    table_rows: Indices
    """Empty if the tables are whole. Otherwise there is one family, and these are its stored rows, in order."""


class CountingWorkspace(NamedTuple):
    """The scratch space of each thread."""

    entry_indices: Codes
    """(thread_count, block_size): the entry that each row of a block selects."""
    counters: NDArray[np.uint8]
    """(thread_count, max_task_entry_count * 8 * word_count): sums of `indicators`, which are zero between tasks."""
    counter_words: Bits
    """(thread_count, max_task_entry_count * word_count): a view of `counters`."""


@kernel(interpretable=True)
def encode_indicators(queue: TaskQueue, thread_index: int, data: OneHotData) -> None:
    """Fill `data.indicators` from `data.codes`, in tasks of `ENCODING_TASK_ROWS` rows."""
    total_row_count, width = data.indicators.shape
    while claim_task(queue, thread_index, (total_row_count + ENCODING_TASK_ROWS - 1) // ENCODING_TASK_ROWS):
        row_start = get_claimed_task(queue, thread_index) * ENCODING_TASK_ROWS
        row_count = min(ENCODING_TASK_ROWS, total_row_count - row_start)
        indicators = get_pointer(data.indicators, row_start * width)
        for index in range(row_count * width):
            indicators[index] = 0
        for row in range(row_count):
            indicators[row * width] = 1
        for variable in range(data.sizes.size):
            column_start = data.column_starts[variable]
            last_state = data.sizes[variable] - 1
            states = get_pointer(data.codes, variable * total_row_count + row_start)
            for row in range(row_count if last_state > 0 and column_start < data.indicator_count else 0):
                indicators[row * width + column_start + min(states[row], last_state - 1)] = states[row] < last_state


@kernel(interpretable=True)
def sum_indicator_rows(
    queue: TaskQueue,
    thread_index: int,
    data: OneHotData,
    batch: FamilyBatch,
    families_per_task: int,
    workspace: CountingWorkspace,
    sums: Floats,
) -> None:
    """Write the sum of the weighted one-hot rows that select each table entry to `sums[0]`.

    sums: (range_count, entry_count, column_count). A task sums one of `range_count` equal ranges of rows for
    `families_per_task` families. `column_count` is either that of all variables, or 1 for only the tables.
    """
    range_count, _, column_count = sums.shape
    family_count = batch.children.size
    total_row_count = data.codes.shape[1]
    block_size = workspace.entry_indices.shape[1]
    word_count = data.indicator_words.shape[1]
    group_count = (family_count + families_per_task - 1) // families_per_task
    while claim_task(queue, thread_index, group_count * range_count):
        group, range_index = divmod(get_claimed_task(queue, thread_index), range_count)
        family_start = group * families_per_task
        family_stop = min(family_start + families_per_task, family_count)
        first_entry = batch.entry_starts[family_start]
        entry_count = batch.entry_starts[family_stop] - first_entry
        task_sums = get_pointer(sums, (range_index * sums.shape[1] + first_entry) * column_count)
        for index in range(entry_count * column_count):
            task_sums[index] = 0.0
        entry_indices = workspace.entry_indices[thread_index]
        counters = workspace.counters[thread_index]
        counter_words = workspace.counter_words[thread_index]
        uses_counters = column_count > 1 and not data.weights.size

        row_stop = (range_index + 1) * total_row_count // range_count
        for block_start in range(range_index * total_row_count // range_count, row_stop, block_size):
            block_entries = entry_indices[: min(block_size, row_stop - block_start)]
            for family in range(family_start, family_stop):
                _index_entries(
                    data, batch, family, block_start, batch.entry_starts[family] - first_entry, block_entries
                )
                if uses_counters:
                    _count_block(data, block_start, block_entries, counters, counter_words, column_count, task_sums)
                _sum_block(data, block_start, block_entries, uses_counters, column_count, task_sums)
        for entry in range(entry_count if uses_counters else 0):
            if counter_words[entry * word_count]:
                entry_counters = get_pointer(counters, entry * word_count * 8)
                entry_sums = get_pointer(task_sums, entry * column_count)
                _flush_counters(entry_counters, data.indicator_count, data.uniform_weight, entry_sums)

    while claim_task(queue, thread_index, family_count if range_count > 1 else 0):
        family = get_claimed_task(queue, thread_index)
        family_sums = get_pointer(sums, batch.entry_starts[family] * column_count)
        for range_index in range(1, range_count):
            range_sums = get_pointer(family_sums, range_index * sums.shape[1] * column_count)
            for index in range((batch.entry_starts[family + 1] - batch.entry_starts[family]) * column_count):
                family_sums[index] += range_sums[index]


@helper
def _index_entries(
    data: OneHotData, batch: FamilyBatch, family: int, row_start: int, entry_offset: int, entry_indices: Codes
) -> None:
    """Write each row's entry in the table of `family`, plus `entry_offset`, or -1 if that entry is not stored.

    entry_indices: (row_count,), the output for the rows from `row_start` on.
    """
    row_count = entry_indices.size
    total_row_count = data.codes.shape[1]
    out = get_pointer(entry_indices, 0)
    for row in range(row_count):
        out[row] = 0
    for variable in range(data.sizes.size):
        if batch.is_parent[family, variable]:
            state_count = np.int32(data.sizes[variable])
            states = get_pointer(data.codes, variable * total_row_count + row_start)
            for row in range(row_count):
                out[row] = out[row] * state_count + states[row]
    child = batch.children[family]
    state_count = np.int32(data.sizes[child])
    states = get_pointer(data.codes, child * total_row_count + row_start)
    for row in range(row_count if batch.table_rows.size else 0):
        position = find_position(batch.table_rows, out[row])
        out[row] = position * state_count + states[row] if position >= 0 else -1
    for row in range(0 if batch.table_rows.size else row_count):
        out[row] = out[row] * state_count + states[row] + np.int32(entry_offset)


@helper
def find_position(sorted_values: Indices, value: int) -> int:
    """Return the index of `value` in sorted_values: (value_count,), which is not empty, or -1 if it is absent."""
    position = 0
    remaining_count = sorted_values.size
    while remaining_count > 1:
        half_count = remaining_count // 2
        position += half_count if sorted_values[position + half_count] <= value else 0
        remaining_count -= half_count
    return position if sorted_values[position] == value else -1


@helper
def _count_block(
    data: OneHotData,
    row_start: int,
    entry_indices: Codes,
    counters: NDArray[np.uint8],
    counter_words: Bits,
    column_count: int,
    sums: Floats,
) -> None:
    """Add the indicators of the rows from `row_start` on to the counters of their entry_indices: (row_count,).

    counters: (entry_count * 8 * word_count,), and its view `counter_words`. The counters of an entry are moved to
    sums: (entry_count * column_count,) before they overflow.
    """
    word_count = data.indicator_words.shape[1]
    block_words = get_pointer(data.indicator_words, row_start * word_count)
    entries = get_pointer(entry_indices, 0)
    for row in range(entry_indices.size):
        entry = entries[row]
        if entry < 0:
            continue
        entry_words = get_pointer(counter_words, entry * word_count)
        row_words = get_pointer(block_words, row * word_count)
        first_vector = load_vector(entry_words, 0) + load_vector(row_words, 0)
        store_vector(entry_words, 0, first_vector)
        for word_index in range(LANE_COUNT, word_count, LANE_COUNT):
            store_vector(
                entry_words, word_index, load_vector(entry_words, word_index) + load_vector(row_words, word_index)
            )
        # Column 0 counts the rows, so it is the first byte to overflow.
        if extract_lane(first_vector, 0) & np.uint64(255) == 255:
            entry_counters = get_pointer(counters, entry * word_count * 8)
            entry_sums = get_pointer(sums, entry * column_count)
            _flush_counters(entry_counters, data.indicator_count, data.uniform_weight, entry_sums)


@helper
def _sum_block(
    data: OneHotData, row_start: int, entry_indices: Codes, skips_indicators: bool, column_count: int, sums: Floats
) -> None:
    """Add the weighted rows from `row_start` on to the sums of their entry_indices: (row_count,).

    sums: (entry_count * column_count,). With `skips_indicators`, only the columns without bytes are summed.
    """
    indicator_count = min(data.indicator_count, column_count)
    for row in range(0 if skips_indicators else entry_indices.size):
        if entry_indices[row] >= 0:
            weight = data.weights[row_start + row] if data.weights.size else data.uniform_weight
            entry_sums = get_pointer(sums, entry_indices[row] * column_count)
            indicators = get_pointer(data.indicators, (row_start + row) * data.indicators.shape[1])
            entry_sums[0] += weight
            for column in range(1, indicator_count):
                entry_sums[column] += weight * indicators[column]
    for variable in range(data.sizes.size if column_count > indicator_count else 0):
        column_start = data.column_starts[variable]
        last_state = data.sizes[variable] - 1
        states = get_pointer(data.codes, variable * data.codes.shape[1] + row_start)
        for row in range(entry_indices.size if column_start >= indicator_count else 0):
            if entry_indices[row] >= 0 and states[row] < last_state:
                weight = data.weights[row_start + row] if data.weights.size else data.uniform_weight
                sums[entry_indices[row] * column_count + column_start + states[row]] += weight


@helper
def _flush_counters(counters: NDArray[np.uint8], counter_count: int, row_weight: float, sums: Floats) -> None:
    """Add counters: (counter_count,), times `row_weight`, to sums: (counter_count,), and reset the counters."""
    for column in range(counter_count):
        sums[column] += row_weight * counters[column]
    for column in range(counter_count):
        counters[column] = 0
