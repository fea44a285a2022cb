"""Support for unquoted names and labels that contain spaces or punctuation, as bnlearn and pgmpy write them.

Only commas delimit them. Each is replaced by a single-token alias, so that the reader can split at whitespace.
"""

import re

from sepset.toolkit import TOKEN_PATTERN, SourceText

_REGEX_FLAGS = re.IGNORECASE | re.MULTILINE | re.VERBOSE
_SINGLE_TOKEN = re.compile(TOKEN_PATTERN)
_STRING_ALIAS = re.compile(r' ("\d+) ')  # `SourceText` replaces each quoted string with such a token.
_DECLARATION = re.compile(
    r"""(?:^|(?<=[};])) [ \t]*+ variable [ \t]++ (?P<name>[^{};\n]{1,1000}+) \s*+ \{
      | \b discrete \s*+ \[ \s*+ (?P<count>\d{1,9}) \s*+ \] \s*+ \{ (?P<labels>[^{}]*+) \}""",
    _REGEX_FLAGS,
)
_PROBABILITY_BLOCK = re.compile(
    r"(?:^|(?<=[};])) [ \t]*+ probability \s*+ \( (?P<scope>[^{};]{1,100000}+) \{ (?P<body>[^}]*+)", _REGEX_FLAGS
)
_ROW_KEY = re.compile(r"(?:\A|(?<=[;\n]))[ \t]*+\((?P<key>[^\n]{0,4096}?)\)(?=[^();\n]*+(?:[;\n]|\Z))")
_LABEL_SEPARATORS = (
    re.compile(","),
    re.compile(r",(?=\s)"),  # This separates labels such as (0,5].
    re.compile(r",(?![^()\[\],]*+[\])])"),  # This separates labels such as (0, 5].
)


def alias_multiword_names(source: SourceText) -> None:
    """Replace each multiword name or label in `source.text` with an alias, and then replace its commas with spaces."""
    rewriter = _AliasRewriter(source)
    text = _DECLARATION.sub(rewriter.rewrite_declaration, source.text)
    source.text = _PROBABILITY_BLOCK.sub(rewriter.rewrite_block, text).replace(",", " ")


class _AliasRewriter:
    """The `re.sub` callbacks that insert aliases, first in the declarations and then in the probability blocks."""

    def __init__(self, source: SourceText) -> None:
        self._source = source
        self._declared_names: set[str] = set()
        self._has_multiword_labels = False

    def rewrite_declaration(self, match: re.Match[str]) -> str:
        """Alias the name or the labels in a variable's declaration."""
        if match["name"] is not None:
            self._declared_names.add(match["name"].strip())
            return _replace_group(match, "name", self._alias_text(match["name"]))
        labels = self._alias_label_list(match["labels"], int(match["count"]))
        self._has_multiword_labels |= labels != match["labels"]
        return _replace_group(match, "labels", labels)

    def rewrite_block(self, match: re.Match[str]) -> str:
        """Alias the names in the scope of a probability block, and the labels in its row keys."""
        scope, parenthesis, trailing_text = match["scope"].rpartition(")")
        if not parenthesis:
            return match[0]
        child, vertical_bar, parent_list = scope.partition("|")
        child = self._alias_declared_name(child)
        parent_list = ",".join(map(self._alias_declared_name, parent_list.split(",")))
        parent_count = len(f"{child} {parent_list}".replace(",", " ").split()) - 1

        def rewrite_key(row_match: re.Match[str]) -> str:
            return _replace_group(row_match, "key", self._alias_label_list(row_match["key"], parent_count))

        body = _ROW_KEY.sub(rewrite_key, match["body"]) if self._has_multiword_labels else match["body"]
        block_prefix = match.string[match.start() : match.start("scope")]
        return f"{block_prefix}{child}{vertical_bar}{parent_list}){trailing_text}{{{body}"

    def _alias_declared_name(self, text: str) -> str:
        """Alias `text` only if it is a declared name, because JavaBayes separates different names by spaces."""
        return self._alias_text(text) if text.strip() in self._declared_names else text

    def _alias_label_list(self, text: str, label_count: int) -> str:
        """Alias each label in `text`, unless commas do not split it into `label_count` labels."""
        if label_count == 1:
            return self._alias_text(text)
        for separator in _LABEL_SEPARATORS:
            labels = separator.split(text, maxsplit=max(label_count, 1))
            if len(labels) == label_count and labels[-1].strip():  # A trailing comma adds no label.
                return ",".join(map(self._alias_text, labels))
        return text

    def _alias_text(self, text: str) -> str:
        """Replace a multiword name in `text` with an alias, and preserve the number of line feeds."""
        name = text.strip()
        if _SINGLE_TOKEN.fullmatch(name) or "\n" in name:
            return text
        name = _STRING_ALIAS.sub(lambda alias: f'"{self._source.resolve_alias(alias[1])}"', text).strip()
        return f" {self._source.add_alias(name)} " + "\n" * text.count("\n")


def _replace_group(match: re.Match[str], group: str, text: str) -> str:
    return match.string[match.start() : match.start(group)] + text + match.string[match.end(group) : match.end()]
