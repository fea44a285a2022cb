"""Chromatic Gibbs sampling on a pairwise model. The package describes the model's arrays.

- states: uint8 (variable_count * chain_count,). The kernels for binary models view it as uint64 words of 8 chains.
- counts: uint32 (variable_count * label_count * chain_count,), the number of sweeps that ended in each state.
- control: uint64 (2,), the seed and the number of the next sweep. It is an array so that a CUDA graph can be replayed.

A random number is a function of the seed, the sweep and the thread, so it does not depend on the order of threads.
"""

import math
from typing import Any

import numpy as np

from sepset_kernels import random
from sepset_kernels.cuda.indexing import split_index, to_index
from sepset_kernels.cuda.runtime import device_function, device_kernel, get_thread_index
from sepset_kernels.cuda.signatures import (
    Float32Pointer,
    Float64Pointer,
    Int32Pointer,
    Int64Pointer,
    Uint8Pointer,
    Uint32Pointer,
    Uint64Pointer,
)

CHAINS_PER_WORD = 8
MAX_PACKED_COUNT = 255
"""The number of sweeps after which the one-byte counters of a binary model must be flushed."""

_generate_random_bits = device_function(random.generate_random_bits.py_func)  # type: ignore[attr-defined]


@device_function
def _to_uniform(bits: np.uint64) -> np.float32:
    """Return a uniform variate in (0, 1), from the lowest 23 bits."""
    return (np.float32(np.int32(bits & np.uint64(0x7FFFFF))) + np.float32(0.5)) * np.float32(2.0**-23)


@device_function
def _to_gumbel(bits: np.uint64) -> Any:
    """Return a standard Gumbel variate, from the lowest 23 bits."""
    return -np.float32(math.log(-np.float32(math.log(_to_uniform(bits)))))


@device_kernel
def initialize_states(
    start_labels: Int32Pointer,
    chain_count: int,
    variable_count: int,
    label_count: int,
    log_unaries: Float64Pointer,
    control: Uint64Pointer,
    states: Uint8Pointer,
) -> None:
    """Give one variable of one chain, in each thread, the chain's label if it is possible, or else a random one.

    start_labels: (chain_count,), with -1 for uniformly random states.
    """
    thread_index = get_thread_index()
    if thread_index >= variable_count * chain_count:
        return
    variable = thread_index // chain_count
    start_label = start_labels[thread_index - variable * chain_count]
    key = _generate_random_bits(control[0], thread_index)
    best_priority = -1.0
    for state in range(label_count):
        priority = 2.0 if state == start_label else np.float64(_to_uniform(_generate_random_bits(key, state)))
        if log_unaries[variable * label_count + state] > -math.inf and priority > best_priority:
            best_priority = priority
            states[thread_index] = state


@device_kernel
def sample_color(
    color_variables: Int32Pointer,
    color_size: int,
    label_count: int,
    chain_count: int,
    arc_starts: Int64Pointer,
    incoming_arcs: Int32Pointer,
    sizes: Int32Pointer,
    arc_targets: Int32Pointer,
    table_offsets: Int64Pointer,
    multipliers: Float64Pointer,
    log_tables: Float64Pointer,
    log_unaries: Float64Pointer,
    control: Uint64Pointer,
    sweep_offset: int,
    states: Uint8Pointer,
    counts: Uint32Pointer,
) -> None:
    """Resample one variable of one chain in each thread, by the Gumbel-max trick, and count the new state.

    The states are scored four at a time, so that each neighbor is read once for four of them.
    """
    position, chain = split_index(get_thread_index(), chain_count)
    if position >= color_size:
        return
    variable = to_index(color_variables[position])
    sweep_key = _generate_random_bits(control[0], to_index(control[1]) + sweep_offset)
    counter = (variable * chain_count + chain) * (label_count + 3)
    unaries = variable * label_count
    size = to_index(sizes[variable])
    last_state = size - 1  # the states beyond it read its entries, and have a score of -inf
    best_score = -math.inf
    best_state = to_index(states[variable * chain_count + chain])
    for state in range(0, size, 4):
        score0 = log_unaries[unaries + state]
        score1 = log_unaries[unaries + state + 1] if state + 1 <= last_state else -math.inf
        score2 = log_unaries[unaries + state + 2] if state + 2 <= last_state else -math.inf
        score3 = log_unaries[unaries + state + 3] if state + 3 <= last_state else -math.inf
        for index in range(arc_starts[variable], arc_starts[variable + 1]):
            arc = to_index(incoming_arcs[index])
            neighbor = to_index(arc_targets[arc ^ 1])
            neighbor_state = to_index(states[neighbor * chain_count + chain])
            is_second = (arc & 1) == 1
            start = table_offsets[arc >> 1] + (neighbor_state * size if is_second else neighbor_state)
            stride = 1 if is_second else to_index(sizes[neighbor])
            multiplier = multipliers[arc >> 1]
            score0 += multiplier * log_tables[start + min(state, last_state) * stride]
            score1 += multiplier * log_tables[start + min(state + 1, last_state) * stride]
            score2 += multiplier * log_tables[start + min(state + 2, last_state) * stride]
            score3 += multiplier * log_tables[start + min(state + 3, last_state) * stride]
        first_bits = _generate_random_bits(sweep_key, counter + state)
        second_bits = _generate_random_bits(sweep_key, counter + state + 1)
        score0 += _to_gumbel(first_bits)
        score1 += _to_gumbel(first_bits >> np.uint64(32))
        score2 += _to_gumbel(second_bits)
        score3 += _to_gumbel(second_bits >> np.uint64(32))
        max_score = max(max(score0, score1), max(score2, score3))
        if max_score > best_score:
            best_score = max_score
            best_state = state + 3
            if score0 == max_score:
                best_state = state
            elif score1 == max_score:
                best_state = state + 1
            elif score2 == max_score:
                best_state = state + 2
    states[variable * chain_count + chain] = best_state
    counts[(unaries + best_state) * chain_count + chain] += np.uint32(1)


@device_function
def _select_coupling(word: np.uint64, chain: int, coupling: np.float32) -> np.float32:
    """Return `coupling` if the state of `chain` in `word` is 1, and otherwise 0."""
    return coupling if word & (np.uint64(1) << np.uint64(8 * chain)) else np.float32(0)


@device_function
def _draw_binary_state(log_odds: np.float32, bits: np.uint64, chain: int) -> np.uint64:
    """Return a word in which only the byte of `chain` is set, with the probability of `log_odds`."""
    is_one = _to_uniform(bits) * (np.float32(1) + np.float32(math.exp(-log_odds))) < np.float32(1)
    return np.uint64(1) << np.uint64(8 * chain) if is_one else np.uint64(0)


@device_kernel
def sample_binary_color(
    color_variables: Int32Pointer,
    color_size: int,
    word_count: int,
    arc_starts: Int64Pointer,
    neighbors: Int32Pointer,
    couplings: Float32Pointer,
    fields: Float32Pointer,
    control: Uint64Pointer,
    sweep_offset: int,
    words: Uint64Pointer,
    packed_words: Uint64Pointer,
) -> None:
    """Resample one variable of eight chains in each thread, in single precision, and count the new states.

    The log odds of state 1 are the variable's field, plus the couplings to the neighbors that are in state 1.

    neighbors, couplings: (2 * edge_count,), in the order of `incoming_arcs`. fields: (variable_count,).
    words, packed_words: uint64 (variable_count * word_count,), the states and their sums, in a byte for each chain.
    """
    position, word_index = split_index(get_thread_index(), word_count)
    if position >= color_size:
        return
    variable = to_index(color_variables[position])
    odds0 = odds1 = odds2 = odds3 = odds4 = odds5 = odds6 = odds7 = fields[variable]
    for index in range(arc_starts[variable], arc_starts[variable + 1]):
        word = words[to_index(neighbors[index]) * word_count + word_index]
        coupling = couplings[index]
        odds0 += _select_coupling(word, 0, coupling)
        odds1 += _select_coupling(word, 1, coupling)
        odds2 += _select_coupling(word, 2, coupling)
        odds3 += _select_coupling(word, 3, coupling)
        odds4 += _select_coupling(word, 4, coupling)
        odds5 += _select_coupling(word, 5, coupling)
        odds6 += _select_coupling(word, 6, coupling)
        odds7 += _select_coupling(word, 7, coupling)
    offset = variable * word_count + word_index
    sweep_key = _generate_random_bits(control[0], to_index(control[1]) + sweep_offset)
    bits = _generate_random_bits(sweep_key, 4 * offset)
    word = _draw_binary_state(odds0, bits, 0) | _draw_binary_state(odds1, bits >> np.uint64(32), 1)
    bits = _generate_random_bits(sweep_key, 4 * offset + 1)
    word |= _draw_binary_state(odds2, bits, 2) | _draw_binary_state(odds3, bits >> np.uint64(32), 3)
    bits = _generate_random_bits(sweep_key, 4 * offset + 2)
    word |= _draw_binary_state(odds4, bits, 4) | _draw_binary_state(odds5, bits >> np.uint64(32), 5)
    bits = _generate_random_bits(sweep_key, 4 * offset + 3)
    word |= _draw_binary_state(odds6, bits, 6) | _draw_binary_state(odds7, bits >> np.uint64(32), 7)
    words[offset] = word
    packed_words[offset] += word


@device_kernel
def flush_packed_counts(
    packed_counts: Uint8Pointer, variable_count: int, chain_count: int, sweep_count: int, counts: Uint32Pointer
) -> None:
    """Move one chain's count of one binary variable over `sweep_count` sweeps to `counts`, in each thread.

    packed_counts: uint8 (variable_count * chain_count,), reset to zero.
    """
    thread_index = get_thread_index()
    if thread_index >= variable_count * chain_count:
        return
    index = thread_index + thread_index // chain_count * chain_count
    one_count = to_index(packed_counts[thread_index])
    packed_counts[thread_index] = 0
    counts[index] += np.uint32(sweep_count - one_count)
    counts[index + chain_count] += np.uint32(one_count)


@device_kernel
def add_count_moments(
    counts: Uint32Pointer,
    extra_counts: Uint32Pointer,
    extra_weight: float,
    state_count: int,
    chain_count: int,
    sweep_count: float,
    moments: Float64Pointer,
) -> None:
    """Add one state's moments over the chains, in each thread, as `add_chain_moments` does on the CPU.

    extra_counts: like `counts`, to which they are added with `extra_weight`, which is 0 or 1.
    moments: (2 * state_count,), accumulated.
    """
    state = get_thread_index()
    if state >= state_count:
        return
    total = 0.0
    square_sum = 0.0
    for index in range(state * chain_count, (state + 1) * chain_count):
        count = np.float64(counts[index]) + extra_weight * np.float64(extra_counts[index])
        total += count
        square_sum += count * count
    moments[2 * state] += total
    moments[2 * state + 1] += square_sum / sweep_count
