"""The Hugin NET reader, which splits a file into nodes and potentials, and those into attributes."""

import re
from functools import partial

import sepset as ss
from sepset.plugin import decode, line_error, suggestion
from sepset.toolkit import (
    MAX_LIST_CHARACTERS,
    NetworkBuilder,
    describe_long_list,
    is_identifier_for,
    may_underflow,
    unescape_string,
)
from sepset_plugins.hugin.potentials import Attributes, add_potential
from sepset_plugins.hugin.states import NodeStates, parse_states

_STRING_BODY_PATTERN = r'[^"\\]*+(?:\\(?s:.)[^"\\]*+)*+'
_STRING_PATTERN = f'"{_STRING_BODY_PATTERN}"'
_NAME_PATTERN = r'[^\s"(){};|=]++'
_TEXT_BEFORE_COMMENT = re.compile(rf'((?:[^"%]++|{_STRING_PATTERN}?)*+)(?:%[^\n]*+)?')
_TOP_LEVEL_BLOCK = re.compile(
    rf"""(?:
      (?: potential \s* \( (?P<scope>[^(){{}};]*+) \)
        | (?P<node_type>(?:(?:discrete|continuous) \s+)? (?:node|decision|utility|function))
          \s+ (?P<name>{_NAME_PATTERN})
        | net
      ) \s* \{{ (?P<body>(?:[^"{{}}]++|{_STRING_PATTERN})*+) \}}
    | (?P<class_header>class \s+ {_NAME_PATTERN} \s* \{{)
    | (?P<class_attribute>{_NAME_PATTERN} \s* = (?:[^"{{}};]++|{_STRING_PATTERN})*+ ;)
    | (?P<unexpected>\S\w*)
    ) \s*""",
    re.IGNORECASE | re.VERBOSE,
)
_INTERVAL_END_PATTERN = r';[^\s;="()\[\]]++[\[\])]'  # aGrUM writes labels such as [0;1.5[ without quotation marks.
# The groups of these two patterns are an attribute's name, its value, and any remaining text that is not an attribute.
_ATTRIBUTE = re.compile(
    rf'\s*+(?:({_NAME_PATTERN})\s*+=((?:[^";=]++|{_STRING_PATTERN}|{_INTERVAL_END_PATTERN}|==|(?<=[<>!])=)*+);'
    r"|(\S[\s\S]*))"
)
_ATTRIBUTE_WITH_FORMULAS = re.compile(rf'\s*+(?:({_NAME_PATTERN})\s*+=((?:[^";]++|{_STRING_PATTERN})*+);|(\S[\s\S]*))')
"""A formula may compare with a single equals sign, which elsewhere means that a semicolon is missing."""
_LABEL = re.compile(rf'"({_STRING_BODY_PATTERN})"|([(\[][^\s;"()\[]++{_INTERVAL_END_PATTERN}|[^\s()]+)')
_UNIQUE_ATTRIBUTES = ("states", "subtype", "state_values", "data", "model_nodes", "model_data")
_BLOCK_EXAMPLES = {
    "net": "net { }",
    "node": 'node A { states = ("no" "yes"); }',
    "potential": "potential (B | A) { data = ...; }",
}


def read_model(content: bytes) -> ss.BayesianNetwork:
    """Parse a Hugin NET file, or raise FormatError."""
    text = decode(content, errors="surrogateescape").rstrip()
    if "%" in text:
        text = "".join(_TEXT_BEFORE_COMMENT.findall(text))
    builder = NetworkBuilder(partial(line_error, text), may_underflow(text), accepts_any_row_sum=True)
    nodes, potentials = _scan_blocks(builder, text)
    if not nodes:
        raise builder.create_error(0, f"the file declares no node, such as `{_BLOCK_EXAMPLES['node']}`.")
    typed_states: dict[str, NodeStates] = {}
    for match in nodes:
        _declare_node(builder, match, typed_states)
    builder.check_encoding(text)
    for match in potentials:
        offset = match.start()
        child_text, _, parent_text = match["scope"].partition("|")
        child_tokens = child_text.split(maxsplit=1)
        if len(child_tokens) != 1:
            message = f"a potential is for one node, but this is for {child_text[:200].strip()!r}."
            raise builder.create_error(offset, message)
        name = child_tokens[0]
        row_count = builder.set_parents(name, builder.split_names(parent_text, offset), offset)
        builder.check_length(name, text, *match.span("body"))
        add_potential(builder, name, _parse_attributes(builder, match, name), row_count, typed_states)
    return builder.build_network()


def _scan_blocks(builder: NetworkBuilder, text: str) -> tuple[list[re.Match[str]], list[re.Match[str]]]:
    """Return the node blocks and the potential blocks. A file may be one class, with attributes between its nodes."""
    nodes: dict[str, re.Match[str]] = {}
    potentials: dict[str, re.Match[str]] = {}
    is_in_class = False
    for match in _TOP_LEVEL_BLOCK.finditer(text):
        last_group = match.lastgroup
        if last_group == "body":
            if match["node_type"]:
                if nodes.setdefault(match["name"], match) is not match:
                    raise builder.create_error(match.start(), f"{match['name']!r} is declared twice.")
            elif match["scope"] is not None and potentials.setdefault(match["scope"], match) is not match:
                name = match["scope"].partition("|")[0].strip()
                raise builder.create_error(match.start(), f"{name!r} has a second distribution.")
        elif last_group == "class_header" and not is_in_class and not nodes:
            is_in_class = True
        else:
            is_final_brace = match["unexpected"] == "}" and match.end() == len(text)
            if not (is_in_class and (last_group == "class_attribute" or is_final_brace)):
                raise _create_syntax_error(builder, text, match.start())
    return list(nodes.values()), list(potentials.values())


def _create_syntax_error(builder: NetworkBuilder, text: str, offset: int) -> ss.FormatError:
    """Create the error for top-level text that is not a valid block."""
    excerpt = text[offset : offset + 60].partition("\n")[0].strip()
    keyword = re.split(r"\W", excerpt)[0].lower()
    if keyword in ("instance", "class", "temporal"):
        message = f"{excerpt!r} makes the network object-oriented. Save it from Hugin as a flat network."
    elif keyword in _BLOCK_EXAMPLES:
        message = (
            f"the block {excerpt!r} is not of the form `{_BLOCK_EXAMPLES[keyword]}`. "
            "Is a brace or a quotation mark missing?"
        )
    else:
        message = f"expected net, node or potential, but found {excerpt!r}.{suggestion(keyword, _BLOCK_EXAMPLES)}"
    return builder.create_error(offset, message)


def _parse_attributes(builder: NetworkBuilder, match: re.Match[str], name: str) -> Attributes:
    """Split the body of a node or a potential into its attributes."""
    body = match["body"].rstrip()
    has_formulas = match["scope"] is not None and "model_data" in body
    pattern = _ATTRIBUTE_WITH_FORMULAS if has_formulas else _ATTRIBUTE
    assignments = pattern.findall(body)
    unparsed_text = assignments[-1][2] if assignments else ""
    if unparsed_text:
        excerpt = unparsed_text[:40].splitlines()[0]
        message = f"in {name!r}, expected `name = value;` at {excerpt!r}. Is a semicolon missing?"
        raise builder.create_error(match.start("body") + match["body"].rindex(unparsed_text), message)
    attributes = {key.lower(): value for key, value, _ in assignments}
    if len(attributes) < len(assignments):
        for attribute_name in _UNIQUE_ATTRIBUTES:
            if sum(key.lower() == attribute_name for key, *_ in assignments) > 1:
                raise builder.create_error(match.start(), f"{name!r} has two `{attribute_name}` attributes.")
    return attributes


def _declare_node(builder: NetworkBuilder, match: re.Match[str], typed_states: dict[str, NodeStates]) -> None:
    """Declare the variable of a node block, and add it to `typed_states` if it has a subtype or no labels."""
    name = match["name"]
    node_type = match["node_type"].lower()
    offset = match.start()
    if not node_type.endswith("node"):
        message = f"{name!r} is a {node_type.split()[-1]} node. Sepset has only chance nodes."
        raise builder.create_error(offset, message)
    if match.end() - offset > MAX_LIST_CHARACTERS:
        raise builder.create_error(offset, f"in {name!r}, {describe_long_list(match.end() - offset)}")
    attributes = _parse_attributes(builder, match, name)
    if node_type.startswith("continuous"):
        builder.declare_variable(name, None, offset)
    else:
        labels = _parse_strings(attributes.get("states", ""))
        if "subtype" in attributes or not any(labels):
            try:
                typed_states[name] = parse_states(labels, attributes)
            except ValueError as error:
                raise builder.create_error(offset, f"{name!r} {error}") from None
            labels = list(typed_states[name].labels)
        builder.declare_variable(name, labels, offset)
    if "sepset_name" in attributes:
        original_name = "".join(_parse_strings(attributes["sepset_name"]))
        if is_identifier_for(name, original_name):
            builder.original_names[name] = original_name


def _parse_strings(value: str) -> list[str]:
    """Return the strings in an attribute's value, with or without quotation marks, which aGrUM omits."""
    strings = [quoted_text or unquoted_text for quoted_text, unquoted_text in _LABEL.findall(value)]
    return list(map(unescape_string, strings)) if "\\" in value else strings
