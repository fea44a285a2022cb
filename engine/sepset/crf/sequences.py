"""Validation and indexing of the token and label sequences that a tagger receives."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from sepset.crf.results import Predictions
from sepset.errors import EvidenceError
from sepset.utils.typing import Flags, Indices


class Document(list[Any]):
    """A list of the tokens of several sentences, which a tagger treats as one sequence.

    Transitions and feature windows end at the sentence boundaries, but skip edges cross them.

    Parameters
    ----------
    sentences : iterable of iterable, default ()
        The tokens, or the labels, of each sentence.

    Attributes
    ----------
    starts : tuple of int
        The index at which each sentence starts, followed by the total length.

    Examples
    --------
    >>> from sepset.crf import Document
    >>> document = Document([["Ann", "left"], ["Bye"]])
    >>> document, document.sentences
    (['Ann', 'left', 'Bye'], [['Ann', 'left'], ['Bye']])
    """

    def __init__(self, sentences: Iterable[Iterable[Any]] = ()) -> None:
        token_lists = [
            sentence if type(sentence) is list else _as_list(sentence, f"Sentence {index} of a Document", "tokens")
            for index, sentence in enumerate(sentences)
        ]
        super().__init__(chain.from_iterable(token_lists))
        self.starts = (0, *accumulate(map(len, token_lists)))

    @property
    def sentences(self) -> list[list[Any]]:
        """The tokens of each sentence."""
        return [self[start:stop] for start, stop in pairwise(self.starts)]


_LIST_TYPES = {list, Document}


class RaggedPredictions(Predictions):
    """Lists of unequal lengths that convert to an object array, so that `cross_val_predict` can concatenate them."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.fromiter(self, object, len(self))


class SequenceBatch:
    """Validated sequences, whose tokens are indexed as if the sequences were concatenated.

    Error messages call the argument `name`, and number its sequences from `index_offset`.
    """

    def __init__(self, raw_sequences: Any, name: str = "X", index_offset: int = 0) -> None:
        self.sequences = _as_list(raw_sequences, name, "sequences")
        self._name = name
        self._index_offset = index_offset
        sequence_types = set(map(type, self.sequences))
        if not sequence_types <= _LIST_TYPES:
            item_noun = "tokens" if name == "X" else "labels"
            self.sequences = [
                _as_list(sequence, f"{name}[{index_offset + index}]", item_noun)
                for index, sequence in enumerate(self.sequences)
            ]
        sequence_types.discard(list)
        self._has_documents = bool(sequence_types) and any(
            issubclass(sequence_type, Document) for sequence_type in sequence_types
        )
        self.bounds = [0, *accumulate(map(len, self.sequences))]
        """The token index at which each sequence starts, followed by `token_count`."""
        self.token_count = self.bounds[-1]

    def __len__(self) -> int:
        return len(self.sequences)

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the tokens of all sequences."""
        return chain.from_iterable(self.sequences)

    @cached_property
    def sequence_starts(self) -> Indices:
        """The `bounds` as an array."""
        return np.array(self.bounds, np.int64)

    @cached_property
    def is_sentence_start(self) -> Flags:
        """A mask of shape (token_count + 1,) that is True at the first token of each sentence, and at the end."""
        is_start = np.zeros(self.token_count + 1, np.bool_)
        is_start.put(self.bounds, True)
        if not self._has_documents:
            return is_start
        for index, sequence in enumerate(self.sequences):
            if isinstance(sequence, Document):
                if sequence.starts[-1] != len(sequence):
                    raise EvidenceError(
                        f"{self._name}[{self._index_offset + index}] is a Document whose length has changed since its "
                        "construction. Create a new Document."
                    )
                is_start[self.sequence_starts[index] + np.array(sequence.starts)] = True
        return is_start

    def iterate_batches(self, target_token_count: int) -> Iterator[tuple[slice, SequenceBatch]]:
        """Yield nonempty batches of complete sequences, each with its slice of the token indices."""
        batch_indices = self.sequence_starts[:-1] // target_token_count
        batch_starts = np.flatnonzero(np.diff(batch_indices, prepend=-1)).tolist()
        for start, stop in pairwise([*batch_starts, len(self)]):
            batch = self
            if len(batch_starts) > 1:
                batch = SequenceBatch(self.sequences[start:stop], self._name, self._index_offset + start)
            if batch.token_count:
                yield slice(self.bounds[start], self.bounds[stop]), batch

    def split_by_sequence(self, values: Sequence[Any]) -> list[Any]:
        """Split `values`, which has an entry for each token, into a slice for each sequence."""
        return [values[start:stop] for start, stop in pairwise(self.bounds)]

    def split_into_documents(self, values: list[Any]) -> Predictions:
        """Split `values` by sequence. The slice of a `Document` is a `Document` with the same sentence boundaries."""
        result = RaggedPredictions(self.split_by_sequence(values))
        if not self._has_documents:
            return result
        for index, sequence in enumerate(self.sequences):
            if isinstance(sequence, Document):
                result[index] = Document(result[index][start:stop] for start, stop in pairwise(sequence.starts))
        return result

    def replace_tokens(self, tokens: list[Any]) -> SequenceBatch:
        """Return a batch with the same sentence boundaries and these `tokens`."""
        return SequenceBatch(self.split_into_documents(tokens), self._name, self._index_offset)

    def find_sequences(self, token_indices: list[int]) -> list[int]:
        """Return the sorted indices of the sequences that contain these tokens."""
        return sorted(int(index) - 1 for index in self.sequence_starts.searchsorted(token_indices, "right"))

    def format_location(self, token_index: int) -> str:
        """Return the subscript expression of a token, such as `X[3][0]`."""
        sequence_index = int(self.sequence_starts.searchsorted(token_index, "right")) - 1
        offset = token_index - self.sequence_starts[sequence_index]
        return f"{self._name}[{self._index_offset + sequence_index}][{offset}]"

    def validate_aligned(self, raw_sequences: Any, name: str) -> SequenceBatch:
        """Return the argument `name` as a batch, or raise `EvidenceError` unless its lengths equal those of `self`."""
        batch = SequenceBatch(raw_sequences, name)
        if len(batch) != len(self):
            raise EvidenceError(f"{self._name} has {len(self):,} sequences, but {name} has {len(batch):,}.")
        if batch.bounds != self.bounds:
            index = int(np.argmax(batch.sequence_starts != self.sequence_starts)) - 1
            raise EvidenceError(
                f"{self._name}[{index}] has {len(self.sequences[index]):,} items, "
                f"but {name}[{index}] has {len(batch.sequences[index]):,}."
            )
        return batch


def _as_list(value: Any, name: str, item_noun: str) -> list[Any]:
    if isinstance(value, list):
        return value
    if isinstance(value, str | bytes | Mapping | set) or hasattr(value, "columns") or not isinstance(value, Iterable):
        message = f"{name} must be a list of {item_noun}, but is a {type(value).__name__}: {value!r:.60}."
        if "[" in name or item_noun == "sequences":
            message += " For one sentence, pass [sentence], with the sentence split into tokens."
        raise EvidenceError(message)
    return list(value)
