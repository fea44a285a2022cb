"""An example text feature."""

from collections.abc import Iterator
from dataclasses import dataclass

from sepset.plugin import Column, Text


@dataclass(frozen=True)
class Vowels:
    """The number of occurrences of `letters` in a word, which is often zero for an abbreviation."""

    letters: str = "aeiou"

    def columns(self, text: Text) -> Iterator[Column]:
        """Yield the vowel count of each token."""
        yield text.by_word("vowels", lambda word: sum(map(word.count, self.letters)), text.folded)
