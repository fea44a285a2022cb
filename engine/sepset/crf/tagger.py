"""The fitted state of a `SequenceCRF`, and batched, multithreaded decoding with it."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sepset.crf.lattice import LatticeBuilder
from sepset.crf.sequences import SequenceBatch
from sepset.crf.skip_edges import DecodingResult, KeyFunction, SkipChain, build_skip_edges, get_capitalized_key
from sepset.crf.tag_schemes import TagSet, encode_tagger_labels, is_tagger_label
from sepset.crf.token_readers import TokenReader, load_reader
from sepset.crf.weights import ChainWeights, TransitionConstraints
from sepset.data.domain import Domain
from sepset.errors import EvidenceError, ImpossibleEvidence, ModelError, Unsupported
from sepset.inference.api import infer
from sepset.io.pickling import IS_PICKLING
from sepset.models.markov import MarkovNetwork
from sepset.models.table_validation import MAX_ENERGY, serialize_array
from sepset.runtime.options import Options
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.names import NameMatcher
from sepset.utils.typing import Codes, Flags, Floats, Indices, Label
from sepset_kernels.learning.crf_corpus import StateWeights, TokenAttributes

_BATCH_ENTRIES = 1 << 20  # bounds the memory of the scores and attributes of one batch
_ATTRIBUTES_PER_TOKEN = 16  # a typical number, for sizing the batches
_CHUNKS_PER_BATCH = 4  # encoding is faster in large batches, and decoding is balanced over threads in smaller chunks

_Decoder = Callable[[SkipChain], DecodingResult | None]


class _EncodedChunk(NamedTuple):
    """Consecutive sequences that are ready for decoding."""

    token_slice: slice
    """The chunk's tokens among those of the entire input."""
    batch: SequenceBatch
    token_attributes: TokenAttributes
    edges: Indices
    """(edge_count, 2): the skip edges."""
    fixed_codes: Codes | None
    """(token_count,), with -1 for a token whose label is not fixed."""


class _TaggerFields(NamedTuple):
    """The fields of `Tagger`, which is a subclass so that it has a `__dict__` for its cached properties."""

    labels: list[Label]
    reader: TokenReader
    weights: ChainWeights
    constraints: TransitionConstraints
    key_function: KeyFunction | None
    skip_weights: Floats
    """(label_count, label_count)."""


class Tagger(_TaggerFields):
    """An immutable, fitted sequence model. The `fixed` arguments are those of `SequenceCRF.predict`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Tagger, tuple(self)

    @cached_property
    def _lattice_builder(self) -> LatticeBuilder:
        return LatticeBuilder(self.weights, self.constraints)

    @cached_property
    def _label_matcher(self) -> NameMatcher:
        return NameMatcher(self.labels)

    @cached_property
    def _label_array(self) -> np.ndarray:
        return np.array(self.labels, object)

    def tag_short_sentence(self, tokens: list[Any]) -> list[Label] | None:
        """Return the most probable labels of one sentence, or None if that needs `find_best_labels`."""
        lattice_builder = self._lattice_builder
        if self.key_function is not None or not 0 < len(tokens) <= lattice_builder.max_sentence_length:
            return None
        token_attributes = self.reader.encode_sentence(tokens)
        if token_attributes is None:
            return None
        codes = lattice_builder.find_sentence_path(token_attributes, len(tokens))
        return None if codes is None else self._label_array.take(codes).tolist()

    def find_best_labels(self, batch: SequenceBatch, fixed: Any, thread_count: int | None) -> DecodingResult:
        """Return the label of each token on the most probable path of its sequence."""
        codes, estimated_tokens = self._decode_batch(SkipChain.find_best_path, batch, fixed, thread_count, np.int32)
        return DecodingResult(self._label_array.take(codes), estimated_tokens)

    def compute_marginals(self, batch: SequenceBatch, fixed: Any, thread_count: int | None) -> DecodingResult:
        """Return the (tokens, labels) probabilities."""
        row_dtype = (np.float64, (len(self.labels),))
        return self._decode_batch(SkipChain.compute_marginals, batch, fixed, thread_count, row_dtype)

    def compute_log_probabilities(self, batch: SequenceBatch, targets: SequenceBatch) -> DecodingResult:
        """Return the log probability of the `targets` of each sequence."""
        codes = self._encode_labels(targets, allows_missing=False)
        token_terms = np.empty(batch.token_count)
        estimated_tokens = []
        for chunk in self._iterate_chunks(batch, None):
            result = self._build_chain(chunk).compute_log_probability_terms(codes[chunk.token_slice])
            token_terms[chunk.token_slice] = result.values
            estimated_tokens += [chunk.token_slice.start + index for index in result.estimated_tokens]
        lengths = batch.sequence_starts[1:] - batch.sequence_starts[:-1]
        sequence_indices = np.arange(len(batch)).repeat(lengths)
        log_probabilities = np.bincount(sequence_indices, token_terms, len(batch))
        return DecodingResult(np.minimum(log_probabilities, 0.0), estimated_tokens)

    def convert_to_scheme(
        self, targets: SequenceBatch, is_sentence_start: Flags, scheme: str, is_explicit: bool
    ) -> SequenceBatch:
        """Return the tags of `scheme` that mark the same entities as `targets`.

        Unless the scheme `is_explicit`, only the sequences that have a label unknown to the tagger are converted.
        """
        with suppress(TypeError):
            if not is_explicit and self._label_matcher.exact_indices.keys() >= set(targets):
                return targets
        target_labels, codes = encode_tagger_labels(targets, targets)
        label_matches = list(map(self._label_matcher.find_matches, target_labels))
        canonical_labels = [
            self.labels[indices[0]] if len(indices) == 1 else label
            for label, indices in zip(target_labels, label_matches, strict=True)
        ]
        converted_tags = TagSet([*canonical_labels, *self.labels]).convert_tags(scheme, codes, is_sentence_start)
        has_match = np.array(list(map(bool, label_matches)))[codes].tolist()
        sequences = []
        for original_sequence, converted_sequence, match_flags in zip(
            targets.sequences,
            targets.split_by_sequence(converted_tags),
            targets.split_by_sequence(has_match),
            strict=True,
        ):
            sequences.append(converted_sequence if is_explicit or not all(match_flags) else original_sequence)
        return SequenceBatch(sequences, "y")

    def find_top_paths(self, batch: SequenceBatch, count: int, fixed: Any) -> list[tuple[list[Label], float]]:
        """Return the `count` most probable paths of the only sequence in `batch`, with their probabilities."""
        if not batch.token_count:
            return [([], 1.0)]
        inference = infer(self.build_model(batch, fixed))
        log_partition = inference.log_partition()
        if log_partition == -math.inf:
            self.find_best_labels(batch, fixed, 1)  # raises an `ImpossibleEvidence` that names the sequence
        paths = inference.top(count)
        return [(list(path.values()), math.exp(min(path.log_score - log_partition, 0))) for path in paths]

    def build_model(self, batch: SequenceBatch, fixed: Any = None) -> MarkovNetwork:
        """Return the distribution of the labels of the only sequence in `batch`."""
        if not batch.token_count:
            raise EvidenceError("The sequence has no tokens, so there is no model of its labels.")
        chain = self._build_chain(self._encode_single_chunk(batch, self._encode_fixed_labels(batch, fixed)))
        domain = Domain(dict.fromkeys(range(batch.token_count), tuple(self.labels)))
        return MarkovNetwork.from_array_form(domain, chain.to_array_form())

    def transfer_weights(self, reader: TokenReader, labels: list[Label]) -> ChainWeights:
        """Reindex the weights for the attributes and `labels` of another fit, dropping those that it lacks."""
        weights = self.weights.state_weights
        new_indices = {key: index for index, key in enumerate(reader.describe_attributes())}
        attribute_map = np.array([new_indices.get(key, -1) for key in self.reader.describe_attributes()], np.int64)
        label_map = np.array([labels.index(label) if label in labels else -1 for label in self.labels])
        new_attributes = attribute_map.repeat(np.diff(weights.starts))
        new_labels = label_map[weights.labels]
        weight_indices = np.flatnonzero((new_attributes >= 0) & (new_labels >= 0))
        weight_indices = weight_indices[np.argsort(new_attributes[weight_indices], kind="stable")]
        starts = np.append(0, np.bincount(new_attributes[weight_indices], minlength=reader.attribute_count).cumsum())
        state_weights = StateWeights(starts, new_labels[weight_indices], weights.values[weight_indices])
        transitions = np.zeros((len(labels) + 1, len(labels) + 1))  # the last row and column receive dropped labels
        transitions[np.ix_(label_map, label_map)] = self.weights.transitions
        return ChainWeights(state_weights, transitions[:-1, :-1])

    def to_data(self) -> dict[str, Any]:
        """Serialize the tagger to built-in types, or raise `Unsupported` if it has a user's function."""
        data = {
            "labels": self.labels,
            "reader": self.reader.to_data(),
            "states": list(map(serialize_array, self.weights.state_weights)),
            "tables": [serialize_array(self.weights.transitions), serialize_array(self.skip_weights)],
            "has_skips": self.key_function is not None,
        }
        if self.key_function not in (None, get_capitalized_key):
            if not IS_PICKLING.get():
                raise Unsupported(f"skip_edges={self.key_function!r} is a function, which cannot be saved as data.")
            data["skip_rule"] = self.key_function
        return data

    @classmethod
    def from_data(cls, data: Mapping[str, Any], scheme: str | None) -> Tagger:
        """Rebuild a tagger from the result of `to_data`. It is validated here, because kernels do not check bounds."""
        labels = data["labels"]
        if not isinstance(labels, list) or not all(map(is_tagger_label, labels)) or len(set(labels)) < len(labels):
            raise ModelError(f"The labels must be a list of distinct strings, bools or numbers, not {labels!r:.60}.")
        reader = load_reader(data["reader"])
        state_weights = StateWeights(*map(np.array, data["states"], (np.int64, np.int32, np.float64), strict=True))
        tables = np.array(data["tables"], np.float64)
        weight_counts = np.diff(state_weights.starts)
        is_valid = (
            tables.shape == (2, len(labels), len(labels))
            and weight_counts.shape == (reader.attribute_count,)
            and state_weights.starts[0] == 0
            and weight_counts.min(initial=0) >= 0
            and state_weights.labels.shape == state_weights.values.shape == (state_weights.starts[-1],)
            and np.all((state_weights.labels >= 0) & (state_weights.labels < len(labels)))
            and np.all(np.abs(np.append(tables, state_weights.values)) < MAX_ENERGY)
        )
        if not is_valid:
            raise ModelError("The tagger's weights do not fit its features and labels.")
        transitions, skip_weights = tables
        constraints = TransitionConstraints.from_scheme(labels, scheme)
        key_function = get_capitalized_key if data["has_skips"] else None
        if callable(data.get("skip_rule")):
            key_function = data["skip_rule"]
        return cls(
            list(labels), reader, ChainWeights(state_weights, transitions), constraints, key_function, skip_weights
        )

    def _decode_batch(
        self, decoder: _Decoder, batch: SequenceBatch, fixed: Any, thread_count: int | None, dtype: Any
    ) -> DecodingResult:
        """Apply `decoder` to all chunks of `batch`, and return an array with an item of `dtype` for each token."""
        fixed_codes = self._encode_fixed_labels(batch, fixed)
        if 0 < batch.token_count <= self._batch_token_count // _CHUNKS_PER_BATCH:
            return self._decode_chunk(decoder, self._encode_single_chunk(batch, fixed_codes))
        out = np.empty(batch.token_count, dtype)
        estimated_tokens: list[int] = []

        def store_chunk_result(chunk: _EncodedChunk) -> int:
            result = self._decode_chunk(decoder, chunk)
            out[chunk.token_slice] = result.values
            estimated_tokens.extend([chunk.token_slice.start + index for index in result.estimated_tokens])
            return chunk.batch.token_count

        with ThreadPool(Options({"threads": thread_count}).threads, len(out)) as pool:
            for token_count in pool.map(store_chunk_result, self._iterate_chunks(batch, fixed_codes)):
                pool.advance(token_count)
        return DecodingResult(out, estimated_tokens)

    def _decode_chunk(self, decoder: _Decoder, chunk: _EncodedChunk) -> DecodingResult:
        """Apply `decoder`, or raise `ImpossibleEvidence` for the first sequence that has no possible path."""
        chain = self._build_chain(chunk)
        result = decoder(chain)
        if result is not None:
            return result
        token_slices = (slice(start, stop) for start, stop in pairwise(chain.sequence_bounds) if start < stop)
        invalid_slice = next(
            token_slice
            for token_slice in token_slices
            if chain.lattice.select_tokens(token_slice).find_best_path() is None
        )
        sequence_name = chunk.batch.format_location(invalid_slice.start).rpartition("[")[0]
        constraint_names = "the tag scheme" if chunk.fixed_codes is None else "the tag scheme and fixed="
        raise ImpossibleEvidence(f"No labels of {sequence_name} satisfy {constraint_names}.")

    @property
    def _batch_token_count(self) -> int:
        return _BATCH_ENTRIES // (len(self.labels) + _ATTRIBUTES_PER_TOKEN)

    def _encode_single_chunk(self, batch: SequenceBatch, fixed_codes: Codes | None) -> _EncodedChunk:
        token_attributes = self.reader.encode_tokens(batch)
        edges = build_skip_edges(self.key_function, batch)
        return _EncodedChunk(slice(0, None), batch, token_attributes, edges, fixed_codes)

    def _iterate_chunks(self, full_batch: SequenceBatch, fixed_codes: Codes | None) -> Iterator[_EncodedChunk]:
        chunk_token_count = self._batch_token_count // _CHUNKS_PER_BATCH
        if 0 < full_batch.token_count <= chunk_token_count:
            yield self._encode_single_chunk(full_batch, fixed_codes)
            return
        for batch_slice, batch in full_batch.iterate_batches(self._batch_token_count):
            batch_attributes = self.reader.encode_tokens(batch)
            for chunk_slice, chunk_batch in batch.iterate_batches(chunk_token_count):
                token_slice = slice(batch_slice.start + chunk_slice.start, batch_slice.start + chunk_slice.stop)
                entry_starts = batch_attributes.starts[chunk_slice.start : chunk_slice.stop + 1]
                chunk_attributes = batch_attributes._replace(starts=entry_starts)
                edges = build_skip_edges(self.key_function, chunk_batch)
                chunk_codes = None if fixed_codes is None else fixed_codes[token_slice]
                yield _EncodedChunk(token_slice, chunk_batch, chunk_attributes, edges, chunk_codes)

    def _build_chain(self, chunk: _EncodedChunk) -> SkipChain:
        lattice = self._lattice_builder.build_lattice(chunk.token_attributes, chunk.batch.is_sentence_start)
        if chunk.fixed_codes is not None:
            fixed_codes = chunk.fixed_codes[:, None]
            lattice.scores[(fixed_codes >= 0) & (fixed_codes != np.arange(len(self.labels)))] = -np.inf
        return SkipChain(lattice, chunk.edges, self.skip_weights, chunk.batch.bounds)

    def _encode_fixed_labels(self, batch: SequenceBatch, fixed: Any) -> Codes | None:
        if fixed is None:
            return None
        return self._encode_labels(batch.validate_aligned(fixed, "fixed"), allows_missing=True)

    def _encode_labels(self, label_batch: SequenceBatch, allows_missing: bool) -> Codes:
        """Return the code of each label, with -1 for a missing value, or raise `EvidenceError` for an unknown label."""
        matcher = self._label_matcher
        with suppress(KeyError, TypeError):
            exact_codes = {**matcher.exact_indices, None: -1} if allows_missing else matcher.exact_indices
            return np.fromiter(map(exact_codes.__getitem__, label_batch), np.int32, label_batch.token_count)
        codes = np.empty(label_batch.token_count, np.int32)
        for index, label in enumerate(label_batch):
            is_missing = allows_missing and (label is None or pd.isna(label) is True)
            matches = [-1] if is_missing else matcher.find_matches(label)
            if len(matches) != 1:
                reason = matcher.describe_mismatch(label, "label", "the tagger")
                raise EvidenceError(f"In {label_batch.format_location(index)}, {reason}")
            codes[index] = matches[0]
        return codes
