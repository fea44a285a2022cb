"""The DSC reader. Without its colons and equals signs, a DSC probability block has the syntax of BIF."""

import re

import sepset as ss
from sepset.plugin import suggestion
from sepset.toolkit import (
    PROBABILITY_BLOCK_PATTERN,
    TOKEN_PATTERN,
    NetworkBuilder,
    SourceText,
    add_probability_block,
    collect_probability_block,
    create_block_builder,
    is_identifier_for,
)

_REGEX_FLAGS = re.IGNORECASE | re.VERBOSE
_BODY_PATTERN = r"(?: [^{}]++ | \{ [^{}]*+ \} )*+"
_TOP_LEVEL_BLOCK = re.compile(
    rf"""(?:
      {PROBABILITY_BLOCK_PATTERN}
    | node \s+ (?P<name>{TOKEN_PATTERN}) \s* \{{ (?P<node>{_BODY_PATTERN}) \}}
    | (?: (?:belief \s+)? network \b [ \t]*+ (?:{TOKEN_PATTERN})? | properties ) (?: \s* \{{ {_BODY_PATTERN} \}} )?
    | (?P<unexpected>[^\s;]\w*)
    ) [\s;]*""",
    _REGEX_FLAGS,
)
_TYPE_ATTRIBUTE = re.compile(
    r"\b type \s+ (?:is \s+)? discrete \s* \[ \s* (?P<count>\d+) \s* \] \s* \{ (?P<labels>[^(){};]*) \}", _REGEX_FLAGS
)
_ORIGINAL_NAME_ATTRIBUTE = re.compile(rf"\bsepset_name\s+({TOKEN_PATTERN})")
_BLOCK_EXAMPLES = {
    "node": 'node A { type : discrete [ 2 ] = { "no", "yes" }; }',
    "probability": "probability ( B | A ) { (0) : 0.9, 0.1; (1) : 0.2, 0.8; }",
}


def read_model(content: bytes) -> ss.BayesianNetwork:
    """Parse a DSC file, or raise FormatError."""
    source = SourceText(content, separators=",:=", has_escapes=True)
    builder = create_block_builder(source)
    blocks: dict[str, re.Match[str]] = {}
    for match in _TOP_LEVEL_BLOCK.finditer(source.text):
        if match.lastgroup == "node":
            _declare_node(builder, source, match)
        elif match.lastgroup == "body":
            collect_probability_block(blocks, source, match)
        elif match.lastgroup == "unexpected":
            raise _create_syntax_error(source, match)
    if not builder.states:
        raise source.create_error(0, f"the file declares no node, such as `{_BLOCK_EXAMPLES['node']}`.")
    builder.check_encoding(source.original_text)
    for match in blocks.values():
        add_probability_block(builder, source, match, has_index_keys=True)
    return builder.build_network()


def _declare_node(builder: NetworkBuilder, source: SourceText, match: re.Match[str]) -> None:
    name = source.resolve_alias(match["name"])
    offset = match.start()
    type_match = _TYPE_ATTRIBUTE.search(source.text, *match.span("node"))
    if not type_match:
        message = f"{name!r} must be discrete and list its states, as in `{_BLOCK_EXAMPLES['node']}`."
        raise source.create_error(offset, message)
    labels = source.parse_labels(type_match, name)
    if not any(labels):
        labels = list(map(str, range(len(labels))))
    builder.declare_variable(name, labels, offset)
    name_match = _ORIGINAL_NAME_ATTRIBUTE.search(source.text, type_match.end(), match.end("node"))
    if name_match:
        original_name = source.resolve_alias(name_match[1])
        if is_identifier_for(name, original_name):
            builder.original_names[name] = original_name


def _create_syntax_error(source: SourceText, match: re.Match[str]) -> ss.FormatError:
    """Create the error for top-level text that is not a valid block."""
    keyword = match["unexpected"].lower()
    excerpt = source.format_excerpt(match.start())
    if keyword in _BLOCK_EXAMPLES:
        message = f"at {excerpt}, the block is not of the form `{_BLOCK_EXAMPLES[keyword]}`."
    else:
        message = f"expected node or probability, but found {excerpt}.{suggestion(keyword, _BLOCK_EXAMPLES)}"
    return source.create_error(match.start(), message)
