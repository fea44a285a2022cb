"""Training kernels of a linear-chain CRF: state scores, forward-backward, and expected feature counts.

Each block of sentences is a task, and each thread adds the counts of its blocks to its own table. Every term is first
rounded to a fixed-point grid, on which addition is exact and therefore associative. So the total does not depend on
which thread or process gets which block. The grid's spacing is a few times the rounding error of the largest count.

`padded_count` is `label_count` rounded up to a multiple of `LANE_COUNT`, and `block_size` is a block's token count.
A table of weights or of counts starts with the (label_count, padded_count) transitions.
"""

import math
from typing import NamedTuple

import numpy as np

from sepset_kernels.exact.forward_backward import (
    ChainArrays,
    run_backward_pass,
    run_forward_pass,
    run_log_backward_pass,
    run_log_forward_pass,
)
from sepset_kernels.jit import Codes, Flags, Floats, Indices, get_pointer, helper, kernel
from sepset_kernels.learning.crf_corpus import BlockedCorpus
from sepset_kernels.simd import LANE_COUNT, broadcast_scalar, load_vector, select_lanes, store_vector
from sepset_kernels.simd_math import exp, reduce_max, reduce_sum, select_max
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task

MIN_LINEAR_LOG_WEIGHT = -350.0
"""A log weight below this value may underflow in the linear-space forward pass."""


class ParameterMap(NamedTuple):
    """The relation between the optimizer's parameters and the entries of a table."""

    task_starts: Indices
    """(task_count + 1,): the first parameter of each task."""
    table_offsets: Codes
    """(parameter_count,)."""
    value_units: Floats
    """(parameter_count,): the divisor of each parameter's attribute values in the corpus, or (0,) if all are 1."""
    empirical_counts: Floats
    """(parameter_count,): each parameter's feature, summed over the tokens with their true labels."""


class ChainPotentials(NamedTuple):
    """The weights of one evaluation. The first three are all in linear space or all in log space."""

    initial_weights: Floats
    """(padded_count,)."""
    transitions: Floats
    """(label_count, padded_count)."""
    transposed_transitions: Floats
    """(label_count, padded_count)."""
    label_constraints: Floats
    """(2, padded_count): 0 or -inf for each label inside a sentence, and at the end of one."""
    weight_table: Floats
    """(table_size,)."""


class CountWorkspace(NamedTuple):
    """The memory of all threads."""

    count_tables: Floats
    """(thread_count, table_size)."""
    has_counts: Flags
    """(thread_count,). A thread whose entry is False clears its table before it adds to it."""
    transition_counts: Floats
    """(thread_count, at least label_count, padded_count): the counts of the current block, and 0 between blocks."""
    emission_weights: Floats
    """(thread_count, max block_size, padded_count)."""
    emission_rows: Codes
    """(max block_size,): 0, 1, 2 and so on."""
    scratch: Floats
    """(thread_count, 3, (max block_size + 4) * padded_count)."""


@kernel(interpretable=True)
def scatter_parameters(
    queue: TaskQueue,
    thread_index: int,
    parameter_map: ParameterMap,
    parameters: Floats,
    weight_table: Floats,
    true_scores: Floats,
) -> None:
    """Write `parameters` to `weight_table`, and compute the score of the true labels.

    parameters: (parameter_count,). weight_table: (table_size,). true_scores: (task_count,), written: each task's term.
    """
    task_starts, table_offsets, value_units, empirical_counts = parameter_map
    while claim_task(queue, thread_index, task_starts.size - 1):
        task = get_claimed_task(queue, thread_index)
        true_score = 0.0
        for i in range(np.uint64(task_starts[task]), np.uint64(task_starts[task + 1])):
            value_unit = value_units[i] if value_units.size else 1.0
            weight_table[np.uint32(table_offsets[i])] = parameters[i] * value_unit
            true_score += empirical_counts[i] * parameters[i]
        true_scores[task] = true_score


@kernel(interpretable=True)
def gather_gradient(
    queue: TaskQueue,
    thread_index: int,
    parameter_map: ParameterMap,
    count_tables: Floats,
    has_counts: Flags,
    gradient: Floats,
) -> None:
    """Write the empirical counts, minus the sum of the tables that have counts, to `gradient`.

    count_tables: (table_count, table_size). has_counts: (table_count,). gradient: (parameter_count,).
    """
    while claim_task(queue, thread_index, parameter_map.task_starts.size - 1):
        _gather_task_gradient(parameter_map, get_claimed_task(queue, thread_index), count_tables, has_counts, gradient)


@helper
def _gather_task_gradient(
    parameter_map: ParameterMap, task: int, count_tables: Floats, has_counts: Flags, gradient: Floats
) -> None:
    """Run one task of `gather_gradient`. It is a helper so that only the exact additions can be reordered."""
    task_starts, table_offsets, value_units, empirical_counts = parameter_map
    start = np.uint64(task_starts[task])
    stop = np.uint64(task_starts[task + 1])
    for i in range(start, stop):
        gradient[i] = 0.0
    for table_index in range(has_counts.size):
        if has_counts[table_index]:
            counts = get_pointer(count_tables, table_index * count_tables.shape[1])
            for i in range(start, stop):
                gradient[i] += counts[table_offsets[i]]
    for i in range(start, stop):
        value_unit = value_units[i] if value_units.size else 1.0
        gradient[i] = empirical_counts[i] - gradient[i] * value_unit


@kernel
def add_linear_space_counts(
    queue: TaskQueue,
    thread_index: int,
    corpus: BlockedCorpus,
    blocks: Indices,
    potentials: ChainPotentials,
    workspace: CountWorkspace,
    log_partitions: Floats,
) -> None:
    """Add the expected feature counts of `blocks` to the tables of `workspace`, and write their log Z.

    A block that would lose precision in linear space adds no counts, and gets a log Z of +inf.

    blocks: (task_count,). potentials: in linear space. log_partitions: (block_count,).
    """
    scores = workspace.scratch[thread_index, 0]  # the passes replace them by the posteriors
    normalizers = workspace.scratch[thread_index, 1]
    chain_scratch = workspace.scratch[thread_index, 2]
    transition_counts = workspace.transition_counts[thread_index][: len(potentials.transitions)]
    zero = thread_index - thread_index  # a literal 0 has another numba type, which would compile the passes again
    while claim_task(queue, thread_index, blocks.size):
        block = blocks[get_claimed_task(queue, thread_index)]
        block_size = corpus.block_starts[block + 1] - corpus.block_starts[block]
        chain, log_scale, min_log_weight = _prepare_block(corpus, block, potentials, workspace, thread_index)
        for offset in range(0, block_size * transition_counts.shape[1], LANE_COUNT):
            store_vector(chain.emission_weights, offset, exp(load_vector(chain.emission_weights, offset)))
        has_underflow = min_log_weight < MIN_LINEAR_LOG_WEIGHT
        log_total = run_forward_pass(chain, zero, block_size, has_underflow, scores, normalizers, chain_scratch)
        log_partitions[block] = log_scale + log_total
        if log_total == math.inf:
            continue
        run_backward_pass(
            chain, zero, block_size, scores, normalizers, chain_scratch, normalizers[:0], transition_counts
        )
        for offset in range(0, transition_counts.size, LANE_COUNT):  # the pass has divided them by the weights
            weights = load_vector(chain.transitions, offset)
            counts = select_lanes(weights > 0.0, load_vector(transition_counts, offset) * weights, 0.0)
            store_vector(transition_counts, offset, counts)
        _add_block_counts(corpus, block, scores, transition_counts, workspace.count_tables[thread_index])


@kernel
def add_log_space_counts(
    queue: TaskQueue,
    thread_index: int,
    corpus: BlockedCorpus,
    blocks: Indices,
    potentials: ChainPotentials,
    workspace: CountWorkspace,
    log_partitions: Floats,
) -> None:
    """Do what `add_linear_space_counts` does for any block, with `potentials` in log space.

    It is a separate kernel so that only the few fits that need it compile it.
    """
    scores = workspace.scratch[thread_index, 0]
    normalizers = workspace.scratch[thread_index, 1]
    chain_scratch = workspace.scratch[thread_index, 2]
    transition_counts = workspace.transition_counts[thread_index][: len(potentials.transitions)]
    zero = thread_index - thread_index  # as above, these must not be literals
    maximize = thread_index < 0
    while claim_task(queue, thread_index, blocks.size):
        block = blocks[get_claimed_task(queue, thread_index)]
        block_size = corpus.block_starts[block + 1] - corpus.block_starts[block]
        chain, log_scale, _ = _prepare_block(corpus, block, potentials, workspace, thread_index)
        log_total = run_log_forward_pass(chain, zero, block_size, maximize, scores, normalizers, chain_scratch)
        log_partitions[block] = log_scale + log_total
        run_log_backward_pass(chain, zero, block_size, scores, chain_scratch, normalizers[:0], transition_counts)
        _add_block_counts(corpus, block, scores, transition_counts, workspace.count_tables[thread_index])


@helper
def _prepare_block(
    corpus: BlockedCorpus, block: int, potentials: ChainPotentials, workspace: CountWorkspace, thread_index: int
) -> tuple[ChainArrays, float, float]:
    """Return a block's chain, whose emission weights are in log space, and the results of `_subtract_max_scores`."""
    if not workspace.has_counts[thread_index]:
        workspace.has_counts[thread_index] = True
        counts = workspace.count_tables[thread_index]
        for offset in range(0, counts.size, LANE_COUNT):
            store_vector(counts, offset, 0.0)
    start = corpus.block_starts[block]
    block_size = corpus.block_starts[block + 1] - start
    label_count = len(potentials.transitions)
    scores = workspace.scratch[thread_index, 0]
    chain = ChainArrays(
        potentials.initial_weights,
        potentials.transitions,
        potentials.transposed_transitions,
        workspace.emission_weights[thread_index],
        workspace.emission_rows,
        corpus.is_sentence_start[start:],
    )
    _fill_block_scores(corpus, block, potentials.weight_table, label_count, scores)
    log_scale, min_log_weight = _subtract_max_scores(
        scores, chain.is_sequence_start, block_size, label_count, potentials.label_constraints, chain.emission_weights
    )
    return chain, log_scale, min_log_weight


@helper
def _fill_block_scores(
    corpus: BlockedCorpus, block: int, weight_table: Floats, label_count: int, scores: Floats
) -> None:
    """Write the state scores of a block's tokens to `scores`.

    A token's last vector extends into the scores of the next token, which are written afterward.

    weight_table: (table_size,). scores: at least (block_size * label_count + LANE_COUNT,).
    """
    dense_entries = corpus.dense_entries
    sparse_entries = corpus.sparse_entries
    start = corpus.block_starts[block]
    for token in range(start, corpus.block_starts[block + 1]):
        row_offsets = get_pointer(dense_entries.attributes, dense_entries.starts[token])
        entry_count = dense_entries.starts[token + 1] - dense_entries.starts[token]
        for offset in range(0, label_count, LANE_COUNT):
            weight_sums = broadcast_scalar(0.0)
            for i in range(0 if dense_entries.values.size else entry_count):
                weight_sums += load_vector(weight_table, row_offsets[i] + offset)
            for i in range(entry_count if dense_entries.values.size else 0):
                value = dense_entries.values[dense_entries.starts[token] + i]
                weight_sums += load_vector(weight_table, row_offsets[i] + offset) * value
            store_vector(scores, (token - start) * label_count + offset, weight_sums)
    # Unsigned indices avoid numba's check for negative ones.
    for entry_index in range(np.uint64(sparse_entries.starts[block]), np.uint64(sparse_entries.starts[block + 1])):
        weight = weight_table[np.uint32(sparse_entries.attributes[entry_index])]
        score_offset = np.uint32(corpus.sparse_score_offsets[entry_index])
        scores[score_offset] += weight * sparse_entries.values[entry_index] if sparse_entries.values.size else weight


@helper
def _add_block_counts(
    corpus: BlockedCorpus, block: int, posteriors: Floats, transition_counts: Floats, counts: Floats
) -> None:
    """Add a block's `transition_counts`, and each token's label posteriors times its attribute values, to `counts`.

    Each term is rounded first. The lanes beyond `label_count` are added to the padding of the dense rows.

    posteriors: at least (block_size * label_count + LANE_COUNT,).
    transition_counts: (label_count, padded_count), reset to 0. counts: (table_size,).
    """
    label_count = len(transition_counts)
    rounding_constant = corpus.rounding_constant
    for offset in range(0, transition_counts.size, LANE_COUNT):
        rounded_counts = (load_vector(transition_counts, offset) + rounding_constant) - rounding_constant
        store_vector(counts, offset, load_vector(counts, offset) + rounded_counts)
        store_vector(transition_counts, offset, 0.0)
    dense_entries = corpus.dense_entries
    sparse_entries = corpus.sparse_entries
    start = corpus.block_starts[block]
    for token in range(start, corpus.block_starts[block + 1]):
        row_offsets = get_pointer(dense_entries.attributes, dense_entries.starts[token])
        entry_count = dense_entries.starts[token + 1] - dense_entries.starts[token]
        for offset in range(0, label_count, LANE_COUNT):
            probabilities = load_vector(posteriors, (token - start) * label_count + offset)
            rounded_probabilities = (probabilities + rounding_constant) - rounding_constant
            for i in range(0 if dense_entries.values.size else entry_count):
                table_offset = row_offsets[i] + offset
                store_vector(counts, table_offset, load_vector(counts, table_offset) + rounded_probabilities)
            for i in range(entry_count if dense_entries.values.size else 0):
                value = dense_entries.values[dense_entries.starts[token] + i]
                rounded_terms = (probabilities * value + rounding_constant) - rounding_constant
                table_offset = row_offsets[i] + offset
                store_vector(counts, table_offset, load_vector(counts, table_offset) + rounded_terms)
    for entry_index in range(np.uint64(sparse_entries.starts[block]), np.uint64(sparse_entries.starts[block + 1])):
        term = posteriors[np.uint32(corpus.sparse_score_offsets[entry_index])]
        if sparse_entries.values.size:
            term *= sparse_entries.values[entry_index]
        counts[np.uint32(sparse_entries.attributes[entry_index])] += (term + rounding_constant) - rounding_constant


@helper
def _subtract_max_scores(
    scores: Floats, is_sentence_start: Flags, block_size: int, label_count: int, label_constraints: Floats, out: Floats
) -> tuple[float, float]:
    """Write each token's constrained scores, minus their maximum, to `out`.

    Return the sum of the maxima, and a lower bound on the finite entries of `out`.

    scores: at least (block_size * label_count + LANE_COUNT,). is_sentence_start: at least (block_size + 1,).
    label_constraints: (2, padded_count). out: at least (block_size, padded_count).
    """
    log_scale = 0.0
    lane_minima = broadcast_scalar(0.0)
    padded_count = label_constraints.shape[1]
    for token in range(block_size):
        constraints = get_pointer(label_constraints, padded_count * is_sentence_start[token + 1])
        lane_maxima = broadcast_scalar(-math.inf)
        for offset in range(0, padded_count, LANE_COUNT):
            token_scores = load_vector(scores, token * label_count + offset) + load_vector(constraints, offset)
            lane_maxima = select_max(lane_maxima, token_scores)
        maximum = reduce_max(lane_maxima)
        for offset in range(0, padded_count, LANE_COUNT):
            log_weights = load_vector(scores, token * label_count + offset) + load_vector(constraints, offset) - maximum
            is_new_minimum = (log_weights < lane_minima) & (log_weights > -math.inf)
            lane_minima = select_lanes(is_new_minimum, log_weights, lane_minima)
            store_vector(out, token * padded_count + offset, log_weights)
        log_scale += maximum
    return log_scale, reduce_sum(lane_minima)
