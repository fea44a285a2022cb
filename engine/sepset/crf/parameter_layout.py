"""The mapping between a linear chain's weights, the optimizer's parameter vector, and the kernel's weight table."""

import numpy as np

from sepset.crf.weights import ChainWeights, LabeledCorpus
from sepset.learning.expectation.counting import compute_start_offsets, concatenate_ranges
from sepset.learning.optimize.lbfgs_history import split_parameters
from sepset.utils.typing import Codes, Floats, Indices
from sepset_kernels.learning.crf_corpus import (
    BlockedCorpus,
    StateWeights,
    TokenAttributes,
    fill_blocked_corpus,
    mark_attribute_labels,
)
from sepset_kernels.learning.crf_training import ParameterMap
from sepset_kernels.simd import LANE_COUNT

_BLOCK_SCORE_COUNT = 1 << 11  # the scores of a block fit in the L1 cache
_MAX_SPARSE_LABEL_COUNT = 2  # a rare attribute with more labels is dense
_MIN_FREQUENT_OCCURRENCES = 16  # a frequent attribute is dense as soon as vector addition is cheaper
_BITS_PER_BYTE = 8
_MIN_VALUE_UNIT_EXPONENT = -500  # so that a weight times a unit does not underflow


class ParameterLayout:
    """The weights that a training corpus needs, and their offsets.

    An attribute has a weight for each label that it occurs with, or with `has_all_states`, for every label.

    The weight table has a padded row for each label's transitions and for each dense attribute, the most frequent
    first, and then the sparse weights. The parameter vector has the same order, without the unused entries.
    """

    def __init__(self, corpus: LabeledCorpus, attribute_count: int, label_count: int, has_all_states: bool) -> None:
        self.label_count = label_count
        self.padded_count = _pad_count(label_count)
        weight_attributes, weight_labels, occurrence_counts, magnitude_sums = self._list_weights(
            corpus, attribute_count, has_all_states
        )
        weight_counts = np.bincount(weight_attributes, minlength=attribute_count)
        self._pattern = StateWeights(np.append(0, weight_counts.cumsum()), weight_labels.astype(np.int32), np.empty(0))
        attribute_offsets, parameter_offsets = self._assign_table_offsets(weight_counts, occurrence_counts)
        parameter_attributes = weight_attributes[self._weight_order]

        # No expected count can reach 2**count_exponent, once the values are divided by their units.
        count_exponent = max(int(occurrence_counts.max(initial=0)), corpus.labels.size).bit_length()
        attribute_units = parameter_units = np.empty(0)
        if corpus.token_attributes.values.size:
            unit_exponents = np.frexp(magnitude_sums)[1] - count_exponent
            attribute_units = np.ldexp(1.0, np.maximum(unit_exponents, _MIN_VALUE_UNIT_EXPONENT))
            parameter_units = np.append(np.ones(label_count**2), attribute_units[parameter_attributes])

        is_dense = attribute_offsets >= 0
        entry_counts = (int(occurrence_counts @ is_dense), int(occurrence_counts @ (weight_counts * ~is_dense)))
        self.corpus = _allocate_blocked_corpus(corpus, self.padded_count, *entry_counts, count_exponent)
        value_sums = np.zeros((2, self.table_size))
        token_attributes, labels, is_sentence_start = corpus
        fill_blocked_corpus(
            token_attributes,
            labels,
            self._pattern,
            attribute_offsets,
            attribute_units,
            label_count,
            self.corpus,
            value_sums,
        )
        transition_offsets = (labels[:-1] * self.padded_count + labels[1:])[~is_sentence_start[1:-1]]
        transition_size = label_count * self.padded_count
        value_sums[:, :transition_size] = np.bincount(transition_offsets, minlength=transition_size)
        task_starts = split_parameters(parameter_offsets.size)
        empirical_counts = value_sums[0].take(parameter_offsets)
        self.parameter_map = ParameterMap(task_starts, parameter_offsets, parameter_units, empirical_counts)

        square_sums = value_sums[1].take(parameter_offsets)
        attribute_square_sums = np.bincount(parameter_attributes, square_sums[label_count**2 :], attribute_count)
        mean_squares = attribute_square_sums / np.maximum(occurrence_counts, 1)
        state_mean_squares = np.where(mean_squares > 0, mean_squares, 1)[parameter_attributes]
        self.feature_scales = np.sqrt(np.append(np.ones(label_count**2), state_mean_squares))
        """The root mean square of each parameter's feature values."""
        self.feature_frequencies = square_sums / np.square(self.feature_scales)
        """The approximate number of training tokens that have each parameter's feature."""

    def to_parameters(self, weights: ChainWeights) -> Floats:
        """Convert `weights` over the same attributes and labels, which may have another sparsity pattern."""
        target_keys = self._compute_weight_keys(self._pattern)
        source_keys = self._compute_weight_keys(weights.state_weights)
        _, target_indices, source_indices = np.intersect1d(target_keys, source_keys, return_indices=True)
        values = np.zeros(self._weight_order.size)
        values[target_indices] = weights.state_weights.values[source_indices]
        return np.append(weights.transitions, values[self._weight_order])

    def to_weights(self, parameters: Floats) -> ChainWeights:
        """Convert a parameter vector to weights, omitting the state weights that are 0."""
        transitions = parameters[: self.label_count**2].reshape(self.label_count, -1).copy()
        values = np.empty(self._weight_order.size)
        values[self._weight_order] = parameters[transitions.size :]
        is_nonzero = values != 0
        starts = np.append(0, np.cumsum(is_nonzero))[self._pattern.starts]
        return ChainWeights(StateWeights(starts, self._pattern.labels[is_nonzero], values[is_nonzero]), transitions)

    def _assign_table_offsets(self, weight_counts: Indices, occurrence_counts: Indices) -> tuple[Indices, Codes]:
        """Return the `table_offsets` of `fill_blocked_corpus`, and the offset of each parameter in the weight table."""
        label_count = self.label_count
        vector_count = self.padded_count // LANE_COUNT
        is_frequent = occurrence_counts >= _MIN_FREQUENT_OCCURRENCES
        is_dense = (weight_counts > vector_count) & ((weight_counts > _MAX_SPARSE_LABEL_COUNT) | is_frequent)
        dense_attributes = np.flatnonzero(is_dense)[np.argsort(-occurrence_counts[is_dense], kind="stable")]
        row_offsets = np.arange(label_count + dense_attributes.size) * self.padded_count
        sparse_start = row_offsets.size * self.padded_count
        attribute_offsets = ~(sparse_start + compute_start_offsets(weight_counts * ~is_dense))
        attribute_offsets[dense_attributes] = row_offsets[label_count:]

        dense_counts = weight_counts[dense_attributes]
        dense_indices = concatenate_ranges(self._pattern.starts[dense_attributes], dense_counts)
        sparse_indices = np.flatnonzero(~is_dense.repeat(weight_counts))
        self._weight_order = np.append(dense_indices, sparse_indices)
        """The index in `_pattern` of each parameter that is a state weight."""
        self.table_size = _pad_count(sparse_start + sparse_indices.size)
        parameter_offsets = [
            np.add.outer(row_offsets[:label_count], np.arange(label_count)),
            row_offsets[label_count:].repeat(dense_counts) + self._pattern.labels[dense_indices],
            np.arange(sparse_start, sparse_start + sparse_indices.size),
        ]
        return attribute_offsets, np.concatenate(parameter_offsets, None).astype(np.int32)

    def _list_weights(
        self, corpus: LabeledCorpus, attribute_count: int, has_all_states: bool
    ) -> tuple[Indices, Indices, Indices, Floats]:
        """Return each state weight's attribute and label, and each attribute's occurrence count and magnitude sum."""
        label_bitsets = np.zeros((attribute_count, self.padded_count // _BITS_PER_BYTE), np.uint8)
        occurrence_counts = np.zeros(attribute_count, np.int64)
        magnitude_sums = np.zeros(attribute_count)
        mark_attribute_labels(corpus.token_attributes, corpus.labels, label_bitsets, occurrence_counts, magnitude_sums)
        if has_all_states:
            label_bitsets[occurrence_counts > 0] = 0xFF
        weight_keys = np.flatnonzero(np.unpackbits(label_bitsets, 1, self.label_count, "little"))
        attributes, labels = np.divmod(weight_keys, self.label_count)
        return attributes, labels, occurrence_counts, magnitude_sums

    def _compute_weight_keys(self, weights: StateWeights) -> Indices:
        """Return `attribute * label_count + label` for each weight."""
        attributes = np.arange(weights.starts.size - 1).repeat(np.diff(weights.starts))
        return attributes * self.label_count + weights.labels


def _pad_count(count: int) -> int:
    return -(-count // LANE_COUNT) * LANE_COUNT


def _allocate_blocked_corpus(
    corpus: LabeledCorpus, padded_count: int, dense_entry_count: int, sparse_entry_count: int, count_exponent: int
) -> BlockedCorpus:
    """Divide the sentences into blocks, and allocate the arrays that `fill_blocked_corpus` writes."""

    def allocate_entries(start_count: int, entry_count: int) -> TokenAttributes:
        value_count = entry_count if corpus.token_attributes.values.size else 0
        return TokenAttributes(np.zeros(start_count, np.int64), np.empty(entry_count, np.int32), np.empty(value_count))

    sentence_starts = np.flatnonzero(corpus.is_sentence_start[:-1])
    block_token_count = max(_BLOCK_SCORE_COUNT // padded_count, 1)
    is_block_start = np.diff(sentence_starts // block_token_count, prepend=-1) > 0
    block_starts = np.append(sentence_starts[is_block_start], corpus.labels.size)
    return BlockedCorpus(
        block_starts,
        corpus.is_sentence_start,
        allocate_entries(corpus.is_sentence_start.size, dense_entry_count),
        allocate_entries(block_starts.size, sparse_entry_count),
        np.empty(sparse_entry_count, np.int32),
        rounding_constant=3.0 * 2**count_exponent,  # adding any count to it leaves its exponent unchanged
    )
