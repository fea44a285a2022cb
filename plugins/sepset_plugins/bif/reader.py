"""The BIF reader, which splits a file into blocks and builds a network from them."""

import re
import warnings

import numpy as np

import sepset as ss
from sepset.plugin import suggestion
from sepset.toolkit import (
    PROBABILITY_BLOCK_PATTERN,
    PROPERTY_PATTERN,
    TOKEN_PATTERN,
    NetworkBuilder,
    SourceText,
    add_probability_block,
    collect_probability_block,
    create_block_builder,
)

_PROPERTIES_PATTERN = rf"[\s;]*+(?:{PROPERTY_PATTERN}[\s;]*+)*"
_TYPE_PATTERN = r"type \s+ discrete \s* \[ \s* (?P<count>\d+) \s* \] \s* \{ (?P<labels>[^(){};]*) \}"
_REGEX_FLAGS = re.IGNORECASE | re.VERBOSE
_TOP_LEVEL_BLOCK = re.compile(
    rf"""(?:
      {PROBABILITY_BLOCK_PATTERN}
    | variable \s+ (?P<name>{TOKEN_PATTERN}) \s* \{{ {_PROPERTIES_PATTERN} {_TYPE_PATTERN} {_PROPERTIES_PATTERN} \}}
    | network \b [^{{}};]*+ \{{ {_PROPERTIES_PATTERN} \}}
    | (?P<unexpected>[^\s;]\w*)
    ) [\s;]*""",
    _REGEX_FLAGS,
)
_EMPTY_LABEL = re.compile(r"[{,]\s*+,")
_VALID_BLOCK_PREFIX_PATTERN = (
    rf"(?: variable \s+ {TOKEN_PATTERN} \s* | network [^{{}};]*+ ) \{{ {_PROPERTIES_PATTERN} "
    rf"(?:{_TYPE_PATTERN} {_PROPERTIES_PATTERN})?"
)
_BLOCK_EXAMPLES = {
    "network": "network Name { }",
    "variable": "variable A { type discrete [ 2 ] { no, yes }; }",
    "probability": "probability ( B | A ) { (no) 0.9, 0.1; (yes) 0.2, 0.8; }",
}


class _BlockSyntaxError(ss.FormatError):
    """A syntax error that may be caused by unquoted names or labels that contain spaces or punctuation."""


def read_model(content: bytes) -> ss.BayesianNetwork:
    """Parse a BIF file, or raise FormatError."""
    source = SourceText(content)
    try:
        builder, blocks = _scan_blocks(source, is_aliased=False)
    except _BlockSyntaxError:
        from sepset_plugins.bif.multiword_names import alias_multiword_names

        # In most files every name and label is a single token, so this slower pass is only a fallback.
        source = SourceText(content, separators="", aliases_all_quotes=True)
        alias_multiword_names(source)
        builder, blocks = _scan_blocks(source, is_aliased=True)
    builder.check_encoding(source.original_text)
    for match in blocks.values():
        add_probability_block(builder, source, match)
    if 0 < len(blocks) < len(builder.states) and "DXPNetwork" in source.text:
        _add_uniform_tables(builder)
    return builder.build_network()


def _scan_blocks(source: SourceText, is_aliased: bool) -> tuple[NetworkBuilder, dict[str, re.Match[str]]]:
    """Return a builder with the variables declared, and the probability blocks."""
    builder = create_block_builder(source)
    blocks: dict[str, re.Match[str]] = {}
    for match in _TOP_LEVEL_BLOCK.finditer(source.text):
        last_group = match.lastgroup
        if last_group == "labels":
            name = source.resolve_alias(match["name"])
            if not is_aliased and _has_empty_label(source, match):
                raise _BlockSyntaxError(f"{name!r} has an empty label.")
            try:
                labels = source.parse_labels(match, name)
            except ss.FormatError as error:
                raise _BlockSyntaxError(*error.args) from None
            builder.declare_variable(name, labels, match.start())
        elif last_group == "body":
            collect_probability_block(blocks, source, match)
        elif last_group == "unexpected":
            raise _BlockSyntaxError(*_create_syntax_error(source, match).args)
    if not builder.states:
        raise source.create_error(0, f"the file declares no variable, such as `{_BLOCK_EXAMPLES['variable']}`.")
    return builder, blocks


def _has_empty_label(source: SourceText, match: re.Match[str]) -> bool:
    """Return whether commas delimit an empty label, as in `{ , Very Wet }`, whose two tokens are not its two labels."""
    label_list = source.punctuated_text[match.start("labels") - 1 : match.end("labels")]
    return bool(_EMPTY_LABEL.search(label_list)) and str(label_list.count(",") + 1) == match["count"]


def _create_syntax_error(source: SourceText, match: re.Match[str]) -> ss.FormatError:
    """Create the error for top-level text that is not a valid block."""
    keyword = match["unexpected"].lower()
    offset = match.start()
    if keyword not in _BLOCK_EXAMPLES:
        message = f"expected network, variable or probability, but found {source.format_excerpt(offset)}."
        return source.create_error(offset, message + suggestion(keyword, _BLOCK_EXAMPLES))
    valid_prefix = re.compile(_VALID_BLOCK_PREFIX_PATTERN, _REGEX_FLAGS).match(source.text, offset)
    if valid_prefix:
        offset = valid_prefix.end()
    message = f"at {source.format_excerpt(offset)}, the block is not of the form `{_BLOCK_EXAMPLES[keyword]}`."
    return source.create_error(offset, message)


def _add_uniform_tables(builder: NetworkBuilder) -> None:
    """Give a uniform table to each isolated variable, for which DXpress writes none.

    In a file from any other program, a missing table means that the file is truncated.
    """
    referenced_names = set(builder.parents).union(*builder.parents.values())
    isolated_names = [name for name in builder.states if name not in referenced_names]
    if not isolated_names:
        return
    for name in isolated_names:
        state_count = len(builder.states[name])
        builder.set_parents(name, (), builder.locations[name])
        builder.set_table(name, np.full(state_count, 1 / state_count))
    name_list = ", ".join(map(repr, isolated_names))
    message = f"The BIF file gives no probabilities for {name_list}, so they are assumed uniform. Is the file complete?"
    warnings.warn(message, stacklevel=5)  # This is the caller of ss.read.
