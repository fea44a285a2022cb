"""The input and the output of text features."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from sepset.utils.typing import Indices


class Column(NamedTuple):
    """One dictionary-encoded attribute of every token in a `Text`.

    Attributes
    ----------
    name : str
        The name of the attribute.
    values : sequence
        The values, each a str, an int or True. None and False produce no feature.
    places : ndarray of shape (token_count,)
        The index in `values` of each token's value, or -1 if the token has none.
    offsets : tuple of int, default (0,)
        A token gets the values of the tokens at these relative positions in its sentence.
    """

    name: str
    values: Sequence[Any]
    places: Indices
    offsets: tuple[int, ...] = (0,)


class Text:
    """Concatenated sentences, encoded so that a feature of a word is computed once for each distinct word.

    Parameters
    ----------
    tokens : iterable of str
        The tokens of all sentences.
    sentence_starts : ndarray of shape (sentence_count + 1,)
        The index of each sentence's first token, followed by the number of tokens.
    sequence_starts : ndarray of shape (sequence_count + 1,)
        The same for sequences. A sequence is a sentence, or a `Document` of several sentences.

    Attributes
    ----------
    words : list of str
        The distinct words, in order of first occurrence.
    numbers : ndarray of shape (token_count,)
        The index in `words` of each token.
    sentence_starts, sequence_starts : ndarray
        The parameters of the same names.
    """

    def __init__(self, tokens: Iterable[str], sentence_starts: Indices, sequence_starts: Indices) -> None:
        indices_by_word: defaultdict[str, int] = defaultdict(count().__next__)
        token_count = sentence_starts[-1]
        self.numbers: Indices = np.fromiter(map(indices_by_word.__getitem__, tokens), np.int64, token_count)
        self.words = list(indices_by_word)
        self.sentence_starts = sentence_starts
        self.sequence_starts = sequence_starts

    def by_word(self, name: str, function: Callable[[str], Any], words: Iterable[str] | None = None) -> Column:
        """Build a column by applying a function to each distinct word.

        Parameters
        ----------
        name : str
            The name of the column.
        function : callable
            A function from a word to its value.
        words : iterable of str, optional
            The form of each distinct word that `function` receives, such as `folded`. By default, the word itself.

        Returns
        -------
        Column
            The value of each token.
        """
        word_forms = self.words if words is None else words
        return Column(name, list(map(function, word_forms)), self.numbers)

    @cached_property
    def folded(self) -> list[str]:
        """The case-folded form of each of `words`."""
        return list(map(str.casefold, self.words))

    @cached_property
    def before(self) -> Indices:
        """The number of tokens that precede each token in its sentence."""
        sentence_lengths = np.diff(self.sentence_starts)
        return np.arange(self.numbers.size) - self.sentence_starts[:-1].repeat(sentence_lengths)

    @cached_property
    def after(self) -> Indices:
        """The number of tokens that follow each token in its sentence."""
        sentence_lengths = np.diff(self.sentence_starts)
        return sentence_lengths.repeat(sentence_lengths) - 1 - self.before  # type: ignore[no-any-return]
