"""The attributes and weights of a linear-chain CRF, and the kernels that lay out a corpus for training.

An attribute has a weight for some of the labels. A dense attribute, which has many, owns a padded row of the weight
table and is added as a SIMD vector. The weights of a sparse attribute are listed individually for each occurrence.

`padded_count` is `label_count` rounded up to a multiple of `LANE_COUNT`.
"""

from typing import NamedTuple

import numpy as np

from sepset_kernels.jit import Codes, Flags, Floats, Indices, kernel


class TokenAttributes(NamedTuple):
    """The attributes of each token, as a matrix in compressed sparse row (CSR) form."""

    starts: Indices
    """(token_count + 1,): the start of each token's entries."""
    attributes: Codes
    """(entry_count,): the attribute index of each entry. An entry with a negative index is ignored."""
    values: Floats
    """(entry_count,), or (0,) if all values are 1."""


type AttributeArrays = tuple[Indices, Codes, Floats]
"""The fields of a `TokenAttributes` or `StateWeights`. numba takes a microsecond longer to receive a named tuple."""


class StateWeights(NamedTuple):
    """The weights of (attribute, label) pairs, as a matrix in CSR form."""

    starts: Indices
    """(attribute_count + 1,): the start of each attribute's weights."""
    labels: Codes
    """(weight_count,): the label of each weight."""
    values: Floats
    """(weight_count,)."""


class BlockedCorpus(NamedTuple):
    """Training tokens, divided into blocks of complete sentences whose scores fit in the cache."""

    block_starts: Indices
    """(block_count + 1,): the first token of each block."""
    is_sentence_start: Flags
    """(token_count + 1,), with True at the end."""
    dense_entries: TokenAttributes
    """By token. `attributes` holds the offset of each dense attribute's row in the weight table."""
    sparse_entries: TokenAttributes
    """By block. `attributes` holds the offset of each sparse weight in the weight table."""
    sparse_score_offsets: Codes
    """(sparse_entry_count,): the offset of each sparse entry's (token, label) in the scores of its block."""
    rounding_constant: float
    """Adding and subtracting this rounds a term of an expected count to a grid on which all their sums are exact."""


@kernel(interpretable=True)
def mark_attribute_labels(
    token_attributes: TokenAttributes,
    labels: Codes,
    label_bitsets: np.ndarray,
    occurrence_counts: Indices,
    magnitude_sums: Floats,
) -> None:
    """Record the labels that each attribute occurs with, and count its occurrences.

    labels: (token_count,). label_bitsets: (attribute_count, padded_count // 8), of uint8, updated.
    occurrence_counts: (attribute_count,), incremented.
    magnitude_sums: (attribute_count,), incremented by the absolute values if `token_attributes` has values.
    """
    for token in range(labels.size):
        for entry_index in range(token_attributes.starts[token], token_attributes.starts[token + 1]):
            attribute = token_attributes.attributes[entry_index]
            if attribute >= 0:
                label_bitsets[attribute, labels[token] >> 3] |= 1 << (labels[token] & 7)
                occurrence_counts[attribute] += 1
                if token_attributes.values.size:
                    magnitude_sums[attribute] += abs(token_attributes.values[entry_index])


@kernel(interpretable=True)
def fill_blocked_corpus(
    token_attributes: TokenAttributes,
    labels: Codes,
    weights: StateWeights,
    table_offsets: Indices,
    value_units: Floats,
    label_count: int,
    out: BlockedCorpus,
    value_sums: Floats,
) -> None:
    """Write the dense and sparse entries of `out`, and accumulate the empirical feature statistics.

    labels: (token_count,).
    table_offsets: (attribute_count,), the offset of a dense attribute's row in the weight table, or the bitwise
    complement of the offset of a sparse attribute's first weight.
    value_units: (attribute_count,), the divisor of each attribute's values in `out`, or (0,) if all values are 1.
    value_sums: (2, table_size), incremented by each weight's attribute values, and by their squares, at the tokens that
    have the weight's label.
    """
    dense_count = 0
    sparse_count = 0
    for block in range(out.block_starts.size - 1):
        for token in range(out.block_starts[block], out.block_starts[block + 1]):
            for entry_index in range(token_attributes.starts[token], token_attributes.starts[token + 1]):
                attribute = token_attributes.attributes[entry_index]
                value = token_attributes.values[entry_index] if token_attributes.values.size else 1.0
                if attribute < 0:
                    continue
                weight_start = weights.starts[attribute]
                weight_stop = weights.starts[attribute + 1]
                table_offset = table_offsets[attribute]
                if table_offset >= 0:
                    out.dense_entries.attributes[dense_count] = table_offset
                    dense_count += 1
                    value_sums[0, table_offset + labels[token]] += value
                    value_sums[1, table_offset + labels[token]] += value * value
                    if token_attributes.values.size:
                        out.dense_entries.values[dense_count - 1] = value / value_units[attribute]
                for i in range(weight_stop - weight_start if table_offset < 0 else 0):
                    label = weights.labels[weight_start + i]
                    weight_offset = ~table_offset + i
                    out.sparse_entries.attributes[sparse_count] = weight_offset
                    out.sparse_score_offsets[sparse_count] = (token - out.block_starts[block]) * label_count + label
                    sparse_count += 1
                    value_sums[0, weight_offset] += value * (label == labels[token])
                    value_sums[1, weight_offset] += value * value * (label == labels[token])
                    if token_attributes.values.size:
                        out.sparse_entries.values[sparse_count - 1] = value / value_units[attribute]
            out.dense_entries.starts[token + 1] = dense_count
        out.sparse_entries.starts[block + 1] = sparse_count
