"""Preprocessing of C-style text, so that regular expressions can match blocks and `str.split` can tokenize them."""

import re
from collections.abc import Sequence

from sepset.errors import FormatError
from sepset.io.parsing.limits import MAX_LIST_CHARACTERS, describe_long_list
from sepset.utils.files import decode, line_error

TOKEN_PATTERN = r"[^\s,;|(){}]+"
"""A regular expression for one unquoted name, label or number."""

_COMMENT_PATTERN = r"//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)"
_OPENING_QUOTE_PATTERN = r'"(?<!\d")'  # After a digit, a quotation mark means inches.
# In these two patterns, group 1 is the closing quotation mark of a string.
_RAW_STRING_OR_COMMENT = re.compile(rf'{_OPENING_QUOTE_PATTERN}[^"]*(")?|{_COMMENT_PATTERN}')
_ESCAPED_STRING_OR_COMMENT = re.compile(rf'{_OPENING_QUOTE_PATTERN}(?:[^"\\]++|\\(?s:.))*+(")?|{_COMMENT_PATTERN}')
_STATE_LIST = re.compile(r"\][\s=]*+\{[^}]*+")
_SINGLE_TOKEN_NAME = re.compile(r"[\w.<>+-]+")
_ESCAPE_SEQUENCE = re.compile(r"\\(.)", re.DOTALL)
_CHARACTER_BY_ESCAPE = {"n": "\n", "t": "\t", "r": "\r", '"': '"', "\\": "\\"}
_EXCERPT_CHARACTERS = 60


class SourceText:
    """The text of a file without comments, quotation marks and separators, with its line numbers preserved.

    A quoted name that is not a single token is replaced by an alias that is one.

    Parameters
    ----------
    content : bytes
        The content of the file, in UTF-8.
    separators : str, default ","
        The characters to replace with spaces.
    has_escapes : bool, default False
        Whether a backslash starts an escape sequence in a quoted string.
    aliases_all_quotes : bool, default False
        Whether to replace every quoted name with an alias, even one that is a single token.

    Attributes
    ----------
    text : str
        The preprocessed text.
    punctuated_text : str
        The same text with `separators` still in it, at the same offsets.
    original_text : str
        The decoded text, if it can contain a byte that is not valid UTF-8. For an ASCII file it is empty.

    Raises
    ------
    FormatError
        If a string or comment is not closed, or a list of states is too long.
    """

    def __init__(
        self, content: bytes, separators: str = ",", has_escapes: bool = False, aliases_all_quotes: bool = False
    ) -> None:
        self.text = decode(content, errors="surrogateescape")
        self.original_text = "" if self.text.isascii() else self.text
        self._has_escapes = has_escapes
        self._aliases_all_quotes = aliases_all_quotes
        if len(self.text) > MAX_LIST_CHARACTERS:
            self._check_state_lists()
        self._alias_by_name: dict[str, str] = {}
        self._name_by_alias: dict[str, str] = {}
        if '"' in self.text or "/" in self.text:
            pattern = _ESCAPED_STRING_OR_COMMENT if has_escapes else _RAW_STRING_OR_COMMENT
            self.text = pattern.sub(self._replace_string_or_comment, self.text)
        self.punctuated_text = self.text
        for separator in separators:
            self.text = self.text.replace(separator, " ")

    def add_alias(self, name: str) -> str:
        """Register an alias for a name that is not a single token.

        Parameters
        ----------
        name : str
            The name as the file has it, without quotation marks.

        Returns
        -------
        str
            A single token that `resolve_alias` maps back to the name.
        """
        alias = self._alias_by_name.setdefault(name, f'"{len(self._alias_by_name)}')
        self._name_by_alias[alias] = unescape_string(name) if self._has_escapes else name
        return alias

    def resolve_alias(self, token: str) -> str:
        """Return the name that a token represents.

        Parameters
        ----------
        token : str
            A token of `text`.

        Returns
        -------
        str
            The original name if `token` is an alias, and otherwise `token`.
        """
        return self._name_by_alias.get(token, token)

    def resolve_aliases(self, tokens: Sequence[str]) -> Sequence[str]:
        """Return the names that tokens represent.

        Parameters
        ----------
        tokens : sequence of str
            Tokens of `text`.

        Returns
        -------
        sequence of str
            The result of `resolve_alias` for each token.
        """
        if not self._name_by_alias:
            return tokens
        return [self._name_by_alias.get(token, token) for token in tokens]

    def parse_labels(self, match: re.Match[str], name: str) -> Sequence[str]:
        """Parse the state labels in the declaration of a variable.

        Parameters
        ----------
        match : re.Match
            A match in `text` with the groups `count` and `labels`.
        name : str
            The name of the variable, for error messages.

        Returns
        -------
        sequence of str
            The labels.

        Raises
        ------
        FormatError
            If the number of labels differs from the declared count.
        """
        count_text = match["count"]
        tokens = match["labels"].split()
        if str(len(tokens)) != count_text.lstrip("0"):
            message = f"{name!r} declares {count_text[:20]} states and lists {len(tokens)}."
            raise self.create_error(match.start("labels"), message)
        return self.resolve_aliases(tokens)

    def format_excerpt(self, offset: int) -> str:
        """Quote the remainder of a line for an error message.

        Parameters
        ----------
        offset : int
            The offset in `text` at which the excerpt starts.

        Returns
        -------
        str
            The quoted excerpt, with its aliases resolved.
        """
        line = self.text[offset : offset + _EXCERPT_CHARACTERS].partition("\n")[0]
        return repr(" ".join(self.resolve_aliases(line.split())))

    def create_error(self, offset: int, message: str) -> FormatError:
        """Create an error that names a line of the file.

        Parameters
        ----------
        offset : int
            An offset in `text`.
        message : str
            The description of the error.

        Returns
        -------
        FormatError
            The error, for the caller to raise.
        """
        if not self.original_text:
            return line_error(self.text, offset, message)
        # Use the same line of the original text, so that the error can name a byte that preprocessing has removed.
        line_index = self.text.count("\n", 0, offset)
        remaining_text = self.original_text.split("\n", line_index)[-1]
        return line_error(self.original_text, len(self.original_text) - len(remaining_text), message)

    def _check_state_lists(self) -> None:
        for match in _STATE_LIST.finditer(self.text):
            length = match.end() - match.start()
            if length > MAX_LIST_CHARACTERS:
                raise self.create_error(match.start(), describe_long_list(length))

    def _replace_string_or_comment(self, match: re.Match[str]) -> str:
        """Return the replacement for a quoted string or a comment, which has the same number of line feeds."""
        matched_text = match[0]
        if match[1]:
            name = matched_text[1:-1]
            if not self._aliases_all_quotes and _SINGLE_TOKEN_NAME.fullmatch(name):
                return f" {name} "
            return f" {self.add_alias(name)} " + "\n" * matched_text.count("\n")
        if matched_text.startswith('"'):
            raise self.create_error(match.start(), "a quotation mark on or above this line is unmatched.")
        if matched_text.startswith("/*") and not matched_text.endswith("*/", 2):
            raise self.create_error(match.start(), "a comment opens with /* and is never closed.")
        return " " + "\n" * matched_text.count("\n")


def unescape_string(text: str) -> str:
    """Replace the C-style escape sequences in the body of a quoted string.

    Parameters
    ----------
    text : str
        The text between the quotation marks.

    Returns
    -------
    str
        The value of the string. Unknown escape sequences are unchanged.
    """
    if "\\" not in text:
        return text
    return _ESCAPE_SEQUENCE.sub(lambda match: _CHARACTER_BY_ESCAPE.get(match[1], match[0]), text)
