"""Inference in a linear chain with fixed state scores: the Viterbi and forward-backward algorithms."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sepset.crf.weights import ChainWeights, TransitionConstraints
from sepset.exact.forward_backward import ForwardBackwardRunner, pad_rows
from sepset.models.array_form import ArrayForm
from sepset.utils.typing import Codes, Flags, Floats, Indices
from sepset_kernels.exact.forward_backward import (
    MIN_LINEAR_TRANSITION,
    ChainArrays,
    run_backward_pass,
    run_forward_pass,
)
from sepset_kernels.learning.crf_corpus import AttributeArrays, TokenAttributes
from sepset_kernels.learning.crf_decoding import MIN_LOG_SCALE, exponentiate_scores, fill_state_scores, run_viterbi
from sepset_kernels.learning.crf_training import MIN_LINEAR_LOG_WEIGHT
from sepset_kernels.simd import LANE_COUNT

_CHUNK_OPERATIONS = 2e8  # per kernel call, so that KeyboardInterrupt is handled promptly
_TOKEN_OVERHEAD_OPERATIONS = 50  # in addition to one for each transition
_MAX_SHORT_SENTENCE_TOKENS = 256  # the overhead of a batch is negligible for a longer one
_NO_STEP_WEIGHTS = np.empty(0)
_NO_TRANSITION_COUNTS = np.empty((0, 0))


class TransitionTables:
    """The (previous label, next label) log weights, and the forms of them that the kernels need."""

    def __init__(self, log_weights: Floats) -> None:
        self.log_weights = log_weights
        self.padded_log_weights = pad_rows(log_weights, -np.inf)
        self.log_scale = max(float(log_weights.max()), MIN_LOG_SCALE)
        self.scaled_weights = np.exp(log_weights - self.log_scale)
        linear_tables = (np.ones(len(log_weights)), self.scaled_weights, self.scaled_weights.T)
        self.padded_linear_tables = [pad_rows(table, 0.0) for table in linear_tables]
        """The first three fields of a `ChainArrays`."""
        is_safe = (log_weights == -np.inf) | (self.scaled_weights > MIN_LINEAR_TRANSITION)
        self.can_use_linear_space = bool(np.all(is_safe))
        self.chunk_token_count = max(int(_CHUNK_OPERATIONS / (log_weights.size + _TOKEN_OVERHEAD_OPERATIONS)), 1)


class Lattice(NamedTuple):
    """The log potentials of concatenated sentences, with -inf for what the tag scheme forbids."""

    scores: Floats
    """(token_count, label_count)."""
    transitions: TransitionTables
    is_sentence_start: Flags
    """(token_count + 1,), with True at the end."""

    def find_best_path(self) -> Codes | None:
        """Return the Viterbi path, or None if no path is possible."""
        return self._run_viterbi(self.transitions.padded_log_weights)[0]

    def compute_max_marginals(self) -> Floats:
        """Return the score of the best path through each (token, label), up to a constant for each token."""
        label_count = self.scores.shape[1]
        reversed_lattice = Lattice(self.scores[::-1].copy(), self.transitions, self.is_sentence_start[::-1].copy())
        reversed_transitions = pad_rows(self.transitions.log_weights.T, -np.inf)
        forward_scores = self._run_viterbi(self.transitions.padded_log_weights)[1][:, :label_count]
        backward_scores = reversed_lattice._run_viterbi(reversed_transitions)[1][::-1, :label_count]
        return forward_scores + backward_scores - np.where(self.scores > -np.inf, self.scores, 0)

    def compute_marginals(self) -> Floats | None:
        """Return the (tokens, labels) posterior probabilities, or None if no path is possible."""
        linear_result = self._run_linear_forward_pass()
        if linear_result is not None:
            chain, out, normalizers, scratch, _ = linear_result
            token_count = normalizers.size
            run_backward_pass(chain, 0, token_count, out, normalizers, scratch, _NO_STEP_WEIGHTS, _NO_TRANSITION_COUNTS)
        else:
            general_result = self._run_general_forward_pass()
            if general_result is None:
                return None
            runner, out, _ = general_result
            runner.run_backward()
        return out[:-LANE_COUNT].reshape(self.scores.shape)

    def compute_log_partition_terms(self) -> Floats:
        """Return each token's term of log Z."""
        linear_result = self._run_linear_forward_pass()
        if linear_result is not None:
            _, _, normalizers, _, log_scales = linear_result
            return self._add_log_scales(np.log(normalizers), log_scales)
        general_result = self._run_general_forward_pass()
        assert general_result is not None
        runner, _, log_scales = general_result
        return self._add_log_scales(runner.get_step_log_normalizers(), log_scales)

    def compute_transition_counts(self) -> tuple[float, Floats]:
        """Return log Z, and the expected count of each transition."""
        general_result = self._run_general_forward_pass()
        assert general_result is not None
        runner, _, log_scales = general_result
        log_partition = float(self._add_log_scales(runner.get_step_log_normalizers(), log_scales).sum())
        return log_partition, runner.compute_transition_counts(_NO_STEP_WEIGHTS)

    def compute_score_terms(self, path: Codes) -> Floats:
        """Return each token's term of the score of `path`."""
        terms: Floats = self.scores[np.arange(path.size), path]
        terms[1:] += np.where(self.is_sentence_start[1:-1], 0.0, self.transitions.log_weights[path[:-1], path[1:]])
        return terms

    def select_tokens(self, token_indices: slice | Indices) -> Lattice:
        """Return the lattice of some tokens, which must form complete sentences."""
        is_sentence_start = np.append(self.is_sentence_start[:-1][token_indices], True)
        return Lattice(self.scores[token_indices], self.transitions, is_sentence_start)

    def to_array_form(self, edges: Indices, edge_multipliers: Floats, skip_weights: Floats) -> ArrayForm:
        """Return a factor for each token, then for each transition, and then for each of the skip `edges`."""
        token_count, label_count = self.scores.shape
        next_tokens = np.flatnonzero(~self.is_sentence_start[:-1])
        pair_count = next_tokens.size + len(edges)
        log_values = np.concatenate([self.scores, self.transitions.log_weights, skip_weights], None)

        sizes = np.full(token_count, label_count)
        scope_starts = np.append(np.arange(token_count), token_count + 2 * np.arange(pair_count + 1))
        scopes = np.concatenate([np.arange(token_count), np.column_stack([next_tokens - 1, next_tokens]), edges], None)
        transitions_offset = token_count * label_count
        skip_weights_offset = (token_count + label_count) * label_count
        pair_offsets = np.repeat([transitions_offset, skip_weights_offset], [next_tokens.size, len(edges)])
        table_offsets = np.append(np.arange(token_count) * label_count, pair_offsets)
        multipliers = np.append(np.ones(token_count + next_tokens.size), edge_multipliers)
        children = np.full(token_count + pair_count, -1)
        has_zeros = bool(log_values.min() == -np.inf)
        return ArrayForm(
            sizes, scope_starts, scopes, table_offsets, log_values, multipliers, children, transitions_offset, has_zeros
        )

    def _run_viterbi(self, log_transitions: Floats) -> tuple[Codes | None, Floats]:
        """Return the best path or None, and the score of the best path that ends at each (token, padded label)."""
        token_count = len(self.scores)
        chunk_size = self.transitions.chunk_token_count
        max_scores = np.empty((token_count, log_transitions.shape[1]))
        path = np.empty(token_count, np.int32)
        for start in range(0, token_count, chunk_size):
            stop = min(start + chunk_size, token_count)
            if not run_viterbi(self.scores, log_transitions, self.is_sentence_start, start, stop, max_scores, path):
                return None, max_scores
        return path, max_scores

    def _add_log_scales(self, log_normalizers: Floats, log_scales: Floats) -> Floats:
        """Undo the scaling of the state and transition weights in each token's log normalizer."""
        return log_normalizers + log_scales + np.where(self.is_sentence_start[:-1], 0.0, self.transitions.log_scale)

    def _run_linear_forward_pass(self) -> tuple[ChainArrays, Floats, Floats, Floats, Floats] | None:
        """Run the forward pass in one kernel call, or return None if it needs log space or several chunks.

        Return the chain, the forward messages, their normalizers, the scratch array, and each token's log scale. This
        path exists because setting up a `ForwardBackwardRunner` takes longer than the passes over a typical sentence.
        """
        transitions = self.transitions
        token_count = len(self.scores)
        if not transitions.can_use_linear_space or token_count > transitions.chunk_token_count:
            return None
        padded_count = transitions.padded_log_weights.shape[1]
        weights = np.empty((token_count, padded_count))
        log_scales = np.empty(token_count)
        has_underflow = exponentiate_scores(self.scores, log_scales, weights) < MIN_LINEAR_LOG_WEIGHT
        emission_rows = np.arange(token_count, dtype=np.int32)
        chain = ChainArrays._make([*transitions.padded_linear_tables, weights, emission_rows, self.is_sentence_start])
        out = np.zeros(self.scores.size + LANE_COUNT)
        normalizers = np.empty(token_count)
        scratch = np.zeros(3 * padded_count)
        if run_forward_pass(chain, 0, token_count, has_underflow, out, normalizers, scratch) < math.inf:
            return chain, out, normalizers, scratch, log_scales
        return None

    def _run_general_forward_pass(self) -> tuple[ForwardBackwardRunner, Floats, Floats] | None:
        """Return the runner, the forward messages and each token's log scale, or None if no path is possible."""
        token_count, label_count = self.scores.shape
        log_scales = self.scores.max(axis=1, initial=MIN_LOG_SCALE)
        log_emissions = self.scores - log_scales[:, None]
        emission_rows = np.arange(token_count, dtype=np.int32)
        runner = ForwardBackwardRunner(
            np.ones(label_count), self.transitions.scaled_weights, log_emissions, emission_rows, self.is_sentence_start
        )
        out = np.zeros(log_emissions.size + LANE_COUNT)
        if runner.run_forward(out) > -math.inf:
            return runner, out, log_scales
        return None


class LatticeBuilder:
    """The weights and constraints of a linear chain, prepared for building the lattices of new tokens."""

    def __init__(self, weights: ChainWeights, constraints: TransitionConstraints) -> None:
        # Arrays that are memory-mapped from a file are read-only, which would compile the kernels again.
        self._state_weights: Any = tuple(np.require(array, requirements="W") for array in weights.state_weights)
        self._start_scores = np.array(constraints.start)
        self._end_scores = np.array(constraints.end)
        self._transitions = TransitionTables(weights.transitions + constraints.transitions)
        self.max_sentence_length = min(self._transitions.chunk_token_count, _MAX_SHORT_SENTENCE_TOKENS)
        """The number of tokens up to which `find_sentence_path` may be called."""

    def build_lattice(self, token_attributes: TokenAttributes, is_sentence_start: Flags) -> Lattice:
        """Compute the state scores of the tokens, and return their lattice."""
        scores = np.empty((is_sentence_start.size - 1, self._start_scores.size))
        arrays = (token_attributes.starts, token_attributes.attributes, token_attributes.values)
        fill_state_scores(arrays, self._state_weights, self._start_scores, self._end_scores, is_sentence_start, scores)
        return Lattice(scores, self._transitions, is_sentence_start)

    def find_sentence_path(self, token_attributes: AttributeArrays, token_count: int) -> Codes | None:
        """Return the best path of the lattice of one short sentence, with the least overhead."""
        log_transitions = self._transitions.padded_log_weights
        label_count, padded_count = log_transitions.shape
        is_sentence_start = _mark_sentence_bounds(token_count)
        scores = np.empty((token_count, label_count))
        fill_state_scores(
            token_attributes, self._state_weights, self._start_scores, self._end_scores, is_sentence_start, scores
        )
        max_scores = np.empty((token_count, padded_count))
        path = np.empty(token_count, np.int32)
        return (
            path if run_viterbi(scores, log_transitions, is_sentence_start, 0, token_count, max_scores, path) else None
        )


@lru_cache(maxsize=_MAX_SHORT_SENTENCE_TOKENS)
def _mark_sentence_bounds(token_count: int) -> Flags:
    """Return the `is_sentence_start` of one sentence."""
    is_sentence_start = np.zeros(token_count + 1, np.bool_)
    is_sentence_start[[0, token_count]] = True
    return is_sentence_start
