"""The built-in features of `SequenceCRF`, which are available as `sepset.crf.features`.

They use only Unicode character properties, so they work for any script.
"""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

import numpy as np

import sepset as ss
from sepset.plugin import Column, Text, hookimpl

_MIN_WINDOW_OFFSET = -(10**9)  # longer than any sentence, and far from integer overflow

_MATCH_POSITIONS = ("first", "inside", "last", "whole")
_FIRST_CODE, _INSIDE_CODE, _LAST_CODE, _SINGLE_CODE = range(len(_MATCH_POSITIONS))

_SHAPES_BY_CATEGORY = {"Lu": "X", "Lt": "X", "Ll": "x", "Nd": "0", "Mn": "", "Mc": "", "Cf": "", "So": "©"}
_SHAPES_BY_SCRIPT = {"CJK": "字", "HIRAGANA": "あ", "KATAKANA": "ア", "KATAKANA-HIRAGANA": "ア", "HANGUL": "가"}

type _WordFunctions = list[tuple[str, Callable[[str], Any], tuple[int, ...]]]


@dataclass(frozen=True)
class Word:
    """The word itself.

    Parameters
    ----------
    keep_case : bool, default False
        Whether to keep the case of the word. By default, it is case-folded.
    """

    keep_case: bool = False

    def columns(self, text: Text) -> Iterator[Column]:
        """Compute the column of words.

        Parameters
        ----------
        text : Text
            The tokens to describe.

        Yields
        ------
        Column
            One column, named "spelling" if `keep_case`, and otherwise "word".
        """
        if self.keep_case:
            yield Column("spelling", text.words, text.numbers)
        else:
            yield Column("word", text.folded, text.numbers)

    def word_functions(self) -> _WordFunctions:
        """List the function that gives a single word's value in each column.

        Returns
        -------
        list of tuple
            The name, the function and the offsets of each column.
        """
        return [("spelling", str, (0,)) if self.keep_case else ("word", str.casefold, (0,))]


@dataclass(frozen=True)
class Shape:
    """The character classes of the word. For example, "McD-12" has the shape "XxX-00" if `longest` is 2.

    Parameters
    ----------
    longest : int, default 1
        The length to which each run of one character class is truncated.
    """

    longest: int = 1

    def __post_init__(self) -> None:
        _validate_integers(self, "longest", [self.longest], minimum=1)

    def columns(self, text: Text) -> Iterator[Column]:
        """Compute the column of word shapes.

        Parameters
        ----------
        text : Text
            The tokens to describe.

        Yields
        ------
        Column
            One column, such as "shape1".
        """
        yield text.by_word(f"shape{self.longest}", self._compute_shape)

    def word_functions(self) -> _WordFunctions:
        """List the function that gives a single word's value in each column.

        Returns
        -------
        list of tuple
            The name, the function and the offsets of each column.
        """
        return [(f"shape{self.longest}", self._compute_shape, (0,))]

    def _compute_shape(self, word: str) -> str:
        return _truncate_runs(word.translate(_CHARACTER_SHAPES), self.longest)


@dataclass(frozen=True)
class Case:
    """The case of the word: lower, upper, title, mixed, or none."""

    def columns(self, text: Text) -> Iterator[Column]:
        """Compute the column of letter cases.

        Parameters
        ----------
        text : Text
            The tokens to describe.

        Yields
        ------
        Column
            One column, named "case".
        """
        yield text.by_word("case", _classify_case)

    def word_functions(self) -> _WordFunctions:
        """List the function that gives a single word's value in each column.

        Returns
        -------
        list of tuple
            The name, the function and the offsets of each column.
        """
        return [("case", _classify_case, (0,))]


@dataclass(frozen=True)
class Affixes:
    """The prefixes and suffixes of the case-folded word.

    Parameters
    ----------
    prefixes : sequence of int, default (1, 2, 3)
        The lengths of the prefixes.
    suffixes : sequence of int, default (1, 2, 3, 4)
        The lengths of the suffixes.
    """

    prefixes: Sequence[int] = (1, 2, 3)
    suffixes: Sequence[int] = (1, 2, 3, 4)

    def __post_init__(self) -> None:
        vars(self)["prefixes"] = _validate_integers(self, "prefixes", self.prefixes, minimum=1)
        vars(self)["suffixes"] = _validate_integers(self, "suffixes", self.suffixes, minimum=1)

    def columns(self, text: Text) -> Iterator[Column]:
        """Compute the columns of affixes.

        Parameters
        ----------
        text : Text
            The tokens to describe.

        Yields
        ------
        Column
            A column for each length, such as "prefix2" or "suffix3".
        """
        for length in self.prefixes:
            yield Column(f"prefix{length}", [word[:length] for word in text.folded], text.numbers)
        for length in self.suffixes:
            yield Column(f"suffix{length}", [word[-length:] for word in text.folded], text.numbers)

    def word_functions(self) -> _WordFunctions:
        """List the function that gives a single word's value in each column.

        Returns
        -------
        list of tuple
            The name, the function and the offsets of each column.
        """
        slices = [(f"prefix{length}", slice(length)) for length in self.prefixes]
        slices += [(f"suffix{length}", slice(-length, None)) for length in self.suffixes]
        return [(name, _build_affix_function(affix_slice), (0,)) for name, affix_slice in slices]


@dataclass(frozen=True)
class Window:
    """Another feature, evaluated at nearby tokens of the sentence. An offset outside the sentence is a distinct value.

    Parameters
    ----------
    feature : feature or callable
        A text feature, or a function of the word.
    offsets : sequence of int, default (-1, 0, 1)
        The offsets from the current token.
    """

    feature: Any
    offsets: Sequence[int] = (-1, 0, 1)

    def __post_init__(self) -> None:
        vars(self)["offsets"] = _validate_integers(self, "offsets", self.offsets, minimum=_MIN_WINDOW_OFFSET)
        if isinstance(self.feature, type) or not (hasattr(self.feature, "columns") or callable(self.feature)):
            raise ss.ModelError(f"A Window takes a feature, such as Word(), or a function, but got {self.feature!r}.")

    def columns(self, text: Text) -> Iterator[Column]:
        """Compute the columns of `feature`, shifted by `offsets`.

        Parameters
        ----------
        text : Text
            The tokens to describe.

        Yields
        ------
        Column
            Each column of `feature`, with every sum of one of its offsets and one of the window's.
        """
        if hasattr(self.feature, "columns"):
            columns = self.feature.columns(text)
        else:
            name = getattr(self.feature, "__name__", "")
            columns = [text.by_word(name if name.isidentifier() else "", self.feature)]
        for name, values, value_indices, inner_offsets in columns:
            yield Column(name, values, value_indices, self._shift_offsets(inner_offsets))

    def word_functions(self) -> _WordFunctions | None:
        """List the function that gives a single word's value in each column.

        Returns
        -------
        list of tuple or None
            The name, the function and the offsets of each column, or None if `feature` does not list them.
        """
        if "word_functions" not in vars(type(self.feature)):
            return None
        word_functions = self.feature.word_functions()
        if word_functions is None:
            return None
        return [(name, function, self._shift_offsets(offsets)) for name, function, offsets in word_functions]

    def _shift_offsets(self, inner_offsets: Sequence[int]) -> tuple[int, ...]:
        """Return the distinct sums of one of `inner_offsets` and one of `offsets`, in order."""
        return tuple(dict.fromkeys(inner_offset + offset for inner_offset in inner_offsets for offset in self.offsets))


@dataclass(frozen=True)
class NameList:
    """A gazetteer: whether the token begins, continues or ends the longest matching entry, or is an entry by itself.

    Parameters
    ----------
    name : str
        The name of the list, which must be unique among a tagger's lists.
    entries : iterable
        Each entry is a word, a phrase with spaces between its tokens, or a list of tokens.
    keep_case : bool, default False
        Whether matching is case-sensitive.
    """

    name: str
    entries: Iterable[Any]
    keep_case: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.entries, str) or not isinstance(self.entries, Iterable):
            raise ss.ModelError(f"The list {self.name!r} takes a list of words or phrases, but got {self.entries!r}.")
        entries = [
            tuple(entry.split() if isinstance(entry, str) else _validate_tokens(self.name, entry))
            for entry in self.entries
        ]
        vars(self)["entries"] = tuple(sorted(set(filter(None, entries))))

    def columns(self, text: Text) -> Iterator[Column]:
        """Compute each token's position within its match.

        Parameters
        ----------
        text : Text
            The tokens to describe.

        Yields
        ------
        Column
            One column, whose values are "first", "inside", "last" and "whole".
        """
        value_indices = np.full(text.numbers.size, -1)
        for start, stop in self._find_matches(text):
            value_indices[start:stop] = _INSIDE_CODE
            value_indices[start] = _FIRST_CODE
            value_indices[stop - 1] = _LAST_CODE if stop > start + 1 else _SINGLE_CODE
        yield Column(f"in {self.name}", _MATCH_POSITIONS, value_indices)

    def _find_matches(self, text: Text) -> Iterator[tuple[int, int]]:
        """Yield the (start, stop) token indices of the leftmost longest matches, which do not overlap."""
        words = text.words if self.keep_case else text.folded
        can_start = np.fromiter(map(self._trie.__contains__, words), np.bool_, len(words))
        previous_stop = 0
        for start in np.flatnonzero(can_start[text.numbers]).tolist():
            if start < previous_stop:
                continue
            node = self._trie
            stop = start
            for index in range(start, start + text.after.item(start) + 1):
                node = node.get(words[text.numbers.item(index)], {})
                if not node:
                    break
                if None in node:
                    stop = index + 1
            if stop > start:
                previous_stop = stop
                yield start, stop

    @cached_property
    def _trie(self) -> dict[Any, Any]:
        """The entries and their Unicode forms NFC, as nested dicts keyed by token. The key None ends an entry."""
        root: dict[Any, Any] = {}
        nfc_entries = [tuple(unicodedata.normalize("NFC", token) for token in entry) for entry in self.entries]
        for entry in {*self.entries, *nfc_entries}:
            tokens = entry if self.keep_case else map(str.casefold, entry)
            node = root
            for token in (*tokens, None):
                node = node.setdefault(token, {})
        return root

    def __repr__(self) -> str:
        return f"NameList({self.name!r}, <{len(list(self.entries)):,} entries>)"


@dataclass(frozen=True)
class Mentions:
    """A feature of every token in a sequence that has more than a given number of matches of a `NameList`.

    Parameters
    ----------
    names : NameList
        The list whose matches are counted.
    more_than : int, default 0
        The count that the sequence must exceed.
    """

    names: NameList
    more_than: int = 0

    def __post_init__(self) -> None:
        _validate_integers(self, "more_than", [self.more_than], minimum=0)
        if not isinstance(self.names, NameList):
            raise ss.ModelError(f"Mentions takes a NameList, but got {self.names!r}.")

    def columns(self, text: Text) -> Iterator[Column]:
        """Compute the indicator of each token's sequence.

        Parameters
        ----------
        text : Text
            The tokens to describe.

        Yields
        ------
        Column
            One column, which is True for the tokens of the sequences that have enough matches.
        """
        match_starts = [start for start, _ in self.names._find_matches(text)]
        match_counts = np.diff(np.searchsorted(match_starts, text.sequence_starts))
        has_feature = (match_counts > self.more_than).repeat(np.diff(text.sequence_starts))
        value_indices = has_feature - 1  # 0 selects True, and -1 is no value
        yield Column(f"over {self.more_than} of {self.names.name}", (True,), value_indices)


class _CharacterShapeTable(dict[int, str]):
    """A lazily filled table for `str.translate`, from each code point to its symbol in a word shape."""

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        category = unicodedata.category(character)
        if category in ("Lo", "Lm"):  # a caseless letter maps to its script, which is the first word of its name
            script = unicodedata.name(character, "").partition(" ")[0]
            symbol = _SHAPES_BY_SCRIPT.get(script, "o")
        else:
            symbol = _SHAPES_BY_CATEGORY.get(category, character)
        return self.setdefault(code_point, symbol)


_CHARACTER_SHAPES = _CharacterShapeTable()


@lru_cache(maxsize=1 << 14)
def _truncate_runs(shape: str, max_length: int) -> str:
    return "".join([symbol if max_length == 1 else "".join(run)[:max_length] for symbol, run in groupby(shape)])


def _build_affix_function(affix_slice: slice) -> Callable[[str], str]:
    return lambda word: word.casefold()[affix_slice]


def _classify_case(word: str) -> str:
    if word.islower():
        return "lower"
    if word.istitle():
        return "title"
    if word.isupper():
        return "upper"
    return "none" if word.lower() == word else "mixed"


def _validate_integers(feature: object, field_name: str, argument: Any, minimum: int) -> tuple[int, ...]:
    """Return an integer or an iterable of integers as a tuple, or raise `ModelError` if one is below `minimum`."""
    values = list(argument) if isinstance(argument, Iterable) else [argument]
    if not all(isinstance(value, int | np.integer) and value >= minimum for value in values):
        raise ss.ModelError(
            f"{type(feature).__name__} needs integers of at least {minimum:,} for {field_name}, but got {argument!r}."
        )
    return tuple(map(int, values))


def _validate_tokens(list_name: str, entry: Any) -> list[str]:
    if not isinstance(entry, list | tuple) or not all(isinstance(token, str) for token in entry):
        raise ss.ModelError(
            f"Each entry of the list {list_name!r} must be a string or a list of tokens, but got {entry!r}."
        )
    return list(entry)


@hookimpl
def sepset_text_features() -> list[type]:
    """Register the built-in text features."""
    return [Word, Case, Shape, Affixes, Window, NameList, Mentions]
