"""The tokenizer for UAI files, in which line breaks are ordinary whitespace."""

import re
from itertools import islice

import sepset as ss
from sepset.plugin import decode, line_error
from sepset.toolkit import LONG_TEXT_CHARACTERS

_MAX_INTEGER_DIGITS = 18  # Such a number fits in an int64.
_LOOKAHEAD_TOKENS = 4  # These suffice to distinguish the two syntaxes of an evidence file.
_WHITESPACE = re.compile(r"\s")


class TokenStream:
    """A cursor over the whitespace-separated tokens of a file, without its comments.

    A long file is split into `tokens` only as far as the counts in it require, because tokens take far more memory
    than text. The parameter `description` of a method names the expected content in error messages.
    """

    def __init__(self, content: bytes) -> None:
        text = decode(content, errors="surrogateescape")
        self.text = re.sub(r"#.*", "", text) if b"#" in content else text
        self.position = 0
        self.is_fully_split = len(self.text) <= LONG_TEXT_CHARACTERS
        self.tokens = self.text.split() if self.is_fully_split else []
        self._split_offset = len(self.text) if self.is_fully_split else 0
        self.prefetch_tokens(0, "its start")

    def prefetch_tokens(self, count: float, description: str) -> None:
        """Extend `tokens` to `count` tokens after the cursor plus a lookahead, if the file has them."""
        if self.is_fully_split:
            return
        max_unsplit_count = (len(self.text) - self._split_offset + 1) // 2
        if count > len(self.tokens) - self.position + max_unsplit_count:
            raise self.create_error(
                f"the file ends too soon for {description}: {count:,.15g} entries cannot fit in its remainder."
            )
        while len(self.tokens) < self.position + count + _LOOKAHEAD_TOKENS and not self.is_fully_split:
            boundary = _WHITESPACE.search(self.text, self._split_offset + LONG_TEXT_CHARACTERS)
            stop = boundary.start() if boundary else len(self.text)
            self.tokens += self.text[self._split_offset : stop].split()
            self._split_offset = stop
            self.is_fully_split = boundary is None

    def get_split_text(self) -> str:
        """Return the text from which `tokens` was split."""
        return self.text[: self._split_offset]

    def read_tokens(self, count: int, description: str) -> list[str]:
        """Consume and return the next `count` tokens."""
        start = self.position
        if start + count > len(self.tokens):
            self.prefetch_tokens(count, description)
        self.position += count
        if self.position > len(self.tokens):
            message = f"the file ends at {description}, after {len(self.tokens) - start:,} of {count:,} entries."
            raise self.create_error(message, len(self.tokens) - 1)
        return self.tokens[start : self.position]

    def read_integers(self, count: int, description: str) -> list[int]:
        """Consume and return the next `count` nonnegative integers."""
        tokens = self.read_tokens(count, description)
        for token_index, token in enumerate(tokens, self.position - count):
            if not token.isdecimal() or len(token) > _MAX_INTEGER_DIGITS:
                message = f"expected a nonnegative integer for {description}, but found {token[:40]!r}."
                raise self.create_error(message, token_index)
        return list(map(int, tokens))

    def read_integer(self, description: str) -> int:
        """Consume and return the next nonnegative integer."""
        if self.position < len(self.tokens):
            token = self.tokens[self.position]
            if token.isdecimal() and len(token) <= _MAX_INTEGER_DIGITS:
                self.position += 1
                return int(token)
        return self.read_integers(1, description)[0]

    def expect_end(self, description: str) -> None:
        """Raise FormatError if any token remains after the content that `description` names."""
        self.prefetch_tokens(0, description)
        if self.position < len(self.tokens):
            excerpt = self.tokens[self.position][:40]
            message = f"the file should end after {description}, but continues with {excerpt!r}."
            raise self.create_error(message, self.position)

    def create_error(self, message: str, token_index: int | None = None) -> ss.FormatError:
        """Create an error that names the line of a token, by default the last one consumed."""
        if token_index is None:
            token_index = self.position - 1
        match = next(islice(re.finditer(r"\S+", self.text), max(token_index, 0), None), None)
        return line_error(self.text, match.start() if match else 0, message)
