"""Tokenization of raw text for `sepset crf tag`, and a heuristic that distinguishes such text from CoNLL columns."""

import unicodedata
from collections.abc import Collection, Iterator
from itertools import groupby

_POSSESSIVE_SUFFIXES = ("'s", "\u2019s")


def tokenize_sentence(line: str) -> list[str]:
    """Split a line at whitespace, and separate outer punctuation and 's from each word, as most tagged corpora do."""
    return [token for word in line.split() for token in _split_word(word) if token]


def looks_like_sentences(text: str, labels: Collection[str]) -> bool:
    """Return whether most lines have several space-separated words, and end neither in `labels` nor in other tags."""
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith(("#", "-DOCSTART-"))]
    last_words = [line.rpartition(" ")[2] for line in lines if " " in line and "\t" not in line]
    if 2 * len(last_words) <= len(lines):
        return False
    label_count = sum(word in labels for word in last_words)
    if 2 * label_count >= len(last_words):
        return False
    # A column of tags has little punctuation, and few distinct values.
    candidate_tags = [word for word in last_words if word[-1].isalnum() or word == "_"]
    return 2 * len(candidate_tags) < len(last_words) or 2 * len(set(candidate_tags)) > len(candidate_tags)


def _split_word(word: str) -> Iterator[str]:
    """Yield the leading punctuation, stem, possessive suffix and trailing punctuation of `word`. Some may be empty."""
    content_offsets = [offset for offset, character in enumerate(word) if unicodedata.category(character)[0] != "P"]
    if not content_offsets:
        yield word
        return
    start = content_offsets[0]
    if word[:start].endswith(("#", "@")):
        start -= 1
    stop = content_offsets[-1] + 1
    if word[stop : stop + 1] == "." and word[stop - 2 : stop - 1] == "." and word[stop - 1].isalpha():
        stop += 1  # The period is part of an abbreviation such as U.S.
    stem_stop = stop - 2 if word[start:stop].endswith(_POSSESSIVE_SUFFIXES) else stop
    yield from _split_runs(word[:start])
    yield word[start:stem_stop]
    yield word[stem_stop:stop]
    yield from _split_runs(word[stop:])


def _split_runs(punctuation: str) -> list[str]:
    """Split `punctuation` into runs of the same character."""
    return ["".join(run) for _, run in groupby(punctuation)]
