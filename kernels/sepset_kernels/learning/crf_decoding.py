"""Decoding kernels of a linear-chain CRF: attribute lookup, state scores, and the Viterbi algorithm.

`is_sentence_start` has shape (token_count + 1,), and its last entry is True. `padded_count` is `label_count` rounded up
to a multiple of `LANE_COUNT`.
"""

import math

import numpy as np

from sepset_kernels.jit import Codes, Flags, Floats, Indices, Records, create_record_dtype, get_pointer, kernel
from sepset_kernels.learning.crf_corpus import AttributeArrays
from sepset_kernels.simd import LANE_COUNT, broadcast_scalar, load_vector, store_vector
from sepset_kernels.simd_math import exp, select_max

ATTRIBUTE_RANGE_DTYPE = create_record_dtype(
    column_index=np.int64, offset=np.int64, start=np.int64, boundary_attribute=np.int64
)
"""The attributes of one feature column at one token offset.

They begin at `start`. A token gets `boundary_attribute` if the offset leads outside its sentence.
"""

MIN_LOG_SCALE = -1e300
"""The lower bound on a maximum that is subtracted from log values, so that -inf minus that maximum is not NaN."""


@kernel(interpretable=True)
def fill_token_attributes(
    attribute_ranges: Records,
    column_rows: Indices,
    value_starts: Indices,
    value_codes: Codes,
    value_indices: Indices,
    sentence_starts: Indices,
    out: Codes,
) -> None:
    """Write each token's bias attribute and its attribute in each range, or -1 for none, to `out`.

    attribute_ranges: (range_count,), of `ATTRIBUTE_RANGE_DTYPE`.
    column_rows: (column_count,), each column's row of `value_indices`.
    value_starts: (column_count + 1,), the start of each column's slice of `value_codes`.
    value_codes: (value_count,), the code of each value of each column, or -1 if it did not occur in training.
    value_indices: (row_count, token_count), the index of each token's value among its column's values, or -1.
    sentence_starts: (sentence_count + 1,). out: (token_count * (1 + range_count),).
    """
    width = 1 + attribute_ranges.size
    for sentence in range(sentence_starts.size - 1):
        start = sentence_starts[sentence]
        stop = sentence_starts[sentence + 1]
        for token in range(start, stop):
            out[token * width] = 0
        for range_index in range(attribute_ranges.size):
            attribute_range = attribute_ranges[range_index]
            column_index = attribute_range.column_index
            token_value_indices = get_pointer(value_indices, column_rows[column_index] * value_indices.shape[1])
            value_start = value_starts[column_index]
            for token in range(start, stop):
                attribute = attribute_range.boundary_attribute
                if start <= token + attribute_range.offset < stop:
                    value_index = token_value_indices[token + attribute_range.offset]
                    if 0 <= value_index < value_starts[column_index + 1] - value_start:
                        code = value_codes[value_start + value_index]
                    else:
                        code = -1
                    attribute = attribute_range.start + code if code >= 0 else -1
                out[token * width + 1 + range_index] = attribute


@kernel(interpretable=True)
def fill_state_scores(
    token_attributes: AttributeArrays,
    weights: AttributeArrays,
    start_scores: Floats,
    end_scores: Floats,
    is_sentence_start: Flags,
    scores: Floats,
) -> None:
    """Write the sum of each token's attribute values times their weights to `scores`.

    start_scores, end_scores: (label_count,), added for the first and for the last token of each sentence.
    is_sentence_start: (token_count + 1,). scores: (token_count, label_count).
    """
    entry_starts, entry_attributes, entry_values = token_attributes
    weight_starts, weight_labels, weight_values = weights
    label_count = scores.shape[1]
    for token in range(len(scores)):
        row = get_pointer(scores, token * label_count)
        for label in range(label_count):
            start_score = start_scores[label] if is_sentence_start[token] else 0.0
            end_score = end_scores[label] if is_sentence_start[token + 1] else 0.0
            row[label] = start_score + end_score
        for entry_index in range(entry_starts[token], entry_starts[token + 1]):
            attribute = entry_attributes[entry_index]
            if attribute >= 0:
                weight_start = weight_starts[attribute]
                weight_count = weight_starts[attribute + 1] - weight_start
                value = entry_values[entry_index] if entry_values.size else 1.0
                attribute_weights = get_pointer(weight_values, weight_start)
                # Only one of these loops runs. An attribute with a weight for every label needs no indirection.
                for label in range(label_count if weight_count == label_count else 0):
                    row[label] += value * attribute_weights[label]
                for i in range(0 if weight_count == label_count else weight_count):
                    row[weight_labels[weight_start + i]] += value * attribute_weights[i]


@kernel(interpretable=True)
def run_viterbi(
    scores: Floats,
    log_transitions: Floats,
    is_sentence_start: Flags,
    start: int,
    stop: int,
    max_scores: Floats,
    path: Codes,
) -> bool:
    """Run the Viterbi algorithm on the tokens from `start` to `stop`, and return whether any path is possible.

        max_scores[t] = max(max_scores[t-1] + log_transitions) + scores[t], minus its maximum

    It resumes from the previous call, and backtracks through each sentence that ends in the range.

    scores: (token_count, label_count). log_transitions: (label_count, padded_count).
    is_sentence_start: (token_count + 1,).
    max_scores: (token_count, padded_count), written. path: (token_count,), written.
    """
    label_count, padded_count = log_transitions.shape
    for token in range(start, stop):
        row = get_pointer(max_scores, token * padded_count)
        token_scores = get_pointer(scores, token * label_count)
        maximum = -math.inf
        for offset in range(0, padded_count, LANE_COUNT):
            incoming_scores = broadcast_scalar(0.0 if is_sentence_start[token] else -math.inf)
            for label in range(0 if is_sentence_start[token] else label_count):
                candidates = load_vector(log_transitions, label * padded_count + offset) + max_scores[token - 1, label]
                incoming_scores = select_max(incoming_scores, candidates)
            store_vector(row, offset, incoming_scores)
        for label in range(label_count):
            row[label] += token_scores[label]
            maximum = row[label] if row[label] > maximum else maximum
        if maximum == -math.inf:
            return False
        for offset in range(0, padded_count, LANE_COUNT):
            store_vector(row, offset, load_vector(row, offset) - maximum)
        # The range is empty unless this token ends its sentence.
        for step in range(token if is_sentence_start[token + 1] else -1, -1, -1):
            maximum = -math.inf
            best_label = 0
            for label in range(label_count):
                transition_score = 0.0 if step == token else log_transitions[label, path[step + 1]]
                path_score = max_scores[step, label] + transition_score
                if path_score > maximum:
                    maximum = path_score
                    best_label = label
            path[step] = best_label
            if is_sentence_start[step]:
                break
    return True


@kernel(interpretable=True)
def exponentiate_scores(scores: Floats, log_scales: Floats, weights: Floats) -> float:
    """Write exp(scores - log_scales) to `weights`, and return the minimum finite exponent.

    scores: (token_count, label_count). log_scales: (token_count,), written with each token's maximum score.
    weights: (token_count, padded_count), written, with 0 in the padding.
    """
    label_count = scores.shape[1]
    padded_count = weights.shape[1]
    min_exponent = 0.0
    for token in range(log_scales.size):
        token_scores = get_pointer(scores, token * label_count)
        row = get_pointer(weights, token * padded_count)
        maximum = MIN_LOG_SCALE
        for label in range(label_count):
            maximum = token_scores[label] if token_scores[label] > maximum else maximum
        for label in range(padded_count):
            row[label] = token_scores[label] - maximum if label < label_count else -math.inf
            min_exponent = row[label] if -math.inf < row[label] < min_exponent else min_exponent
        log_scales[token] = maximum
    for offset in range(0, weights.size, LANE_COUNT):
        store_vector(weights, offset, exp(load_vector(weights, offset)))
    return min_exponent
