"""The GeNIe XDSL reader, for tables, deterministic nodes, noisy-MAX nodes and linear Gaussian equations."""

import json
import re
import warnings
from xml.etree.ElementTree import Element

import numpy as np

import sepset as ss
from sepset.plugin import suggestion
from sepset.toolkit import (
    ExpressionEvaluator,
    LabelValue,
    NetworkBuilder,
    XmlDocument,
    is_identifier_for,
    parse_floats,
    reverse_axes,
)
from sepset_plugins.xdsl.functions import GENIE_LANGUAGE

_EXTENSIONS_START_TAG = b"<extensions>"
_EXTENSIONS_END_TAG = b"</extensions>"
_AGRUM_VERSION = re.compile(rb"""<genie\s[^<>]*?\bapp\s*=\s*["']aGrUM ?(\d{1,9}(?:\.\d{1,9})*)?""")
_LAST_CHECKED_AGRUM_VERSION = (3, 3, 1)
_DYNAMIC_NETWORK_MESSAGE = "the network is dynamic{}. Unroll it in GeNIe, and save the result."
_NUMERIC_DOMAIN_TAGS = ("intervals", "pointvalues", "values")
_DISTRIBUTION_TAGS = ("state", "parents", "probabilities", "resultingstates", "strengths", "parameters", "definition")
_ANNOTATION_TAGS = ("property", "discretization", *_NUMERIC_DOMAIN_TAGS)
"""These elements do not affect the distribution of their node."""
_NODE_CHILD_TAGS = frozenset([*_DISTRIBUTION_TAGS, *_ANNOTATION_TAGS])


def read_model(content: bytes) -> ss.BayesianNetwork:
    """Parse an XDSL file, or raise FormatError."""
    document = XmlDocument(_remove_extensions(content), "smile")
    dynamic_element = document.root.find("dynamic")
    if dynamic_element is not None:
        subject = f" for {dynamic_element[0].get('id')!r}" if len(dynamic_element) else ""
        raise document.create_error(dynamic_element, _DYNAMIC_NETWORK_MESSAGE.format(subject))
    builder = document.create_builder()
    nodes = [node for group in document.root.findall("nodes") for node in group]
    if not nodes:
        raise document.create_error(document.root, "the network has no nodes.")
    names = [_declare_node(builder, node) for node in nodes]
    if document.root.get("rejectoutliers", "").strip().lower() in ("true", "1"):
        _check_truncation(builder, nodes)
    is_from_agrum = _detect_agrum_writer(content)
    for name, node in zip(names, nodes, strict=True):
        parents = builder.split_names(node.findtext("parents", ""), node)
        row_count = builder.set_parents(name, parents, node)
        read_distribution = _read_agrum_table if is_from_agrum and node.tag == "cpt" else _READER_BY_TAG[node.tag]
        read_distribution(builder, name, node, row_count)
    return builder.build_network()


def _check_truncation(builder: NetworkBuilder, nodes: list[Element]) -> None:
    """Raise FormatError for an equation with bounds, which truncate it in a network that rejects outliers."""
    for node in nodes:
        if node.tag == "equation" and _has_bounds(node):
            raise builder.create_error(
                node,
                f"{node.get('id')!r} has bounds and the network sets rejectoutliers, so its distribution is "
                "truncated and is not Gaussian. Remove the bounds, or turn off the rejection of outliers in GeNIe.",
            )


def _has_bounds(node: Element) -> bool:
    bounds = [element.get(attribute, "inf") for element in node.iter() for attribute in ("lower", "upper")]
    return not np.isinf(parse_floats(bounds)).all()


def _detect_agrum_writer(content: bytes) -> bool:
    """Return whether aGrUM wrote the file, and warn if the table order of its version has not been verified."""
    offset = content.find(b"<genie")
    match = _AGRUM_VERSION.match(content, offset) if offset >= 0 else None
    if match is None:
        return False
    version_text = match[1]
    if not version_text or tuple(map(int, version_text.split(b"."))) > _LAST_CHECKED_AGRUM_VERSION:
        warnings.warn(
            "The XDSL file is from a version of aGrUM (pyAgrum) after 3.3.1. Its tables were read as that version "
            "writes them, with the first parent changing fastest. To be certain, export the network as BIF.",
            stacklevel=5,  # This is the caller of ss.read.
        )
    return True


def _remove_extensions(content: bytes) -> bytes:
    """Remove a final `<extensions>` element before parsing. It is most of a file, and describes only the layout."""
    start = content.find(_EXTENSIONS_START_TAG)
    if start < 0 or not content[start - 40 : start].rstrip().endswith(b"</nodes>"):
        return content
    stop = content.find(_EXTENSIONS_END_TAG, start)
    if stop > 0 and content[stop + len(_EXTENSIONS_END_TAG) :].strip() == b"</smile>":
        return content[:start] + b"</smile>"
    return content


def _declare_node(builder: NetworkBuilder, node: Element) -> str:
    """Declare the variable of `node`, and return its identifier."""
    name = node.get("id")
    if not name:
        raise builder.create_error(node, f"the <{node.tag}> has no id.")
    if node.tag not in _READER_BY_TAG:
        supported_tags = ", ".join(f"<{tag}>" for tag in _READER_BY_TAG)
        raise builder.create_error(node, f"{name!r} is a <{node.tag}> node, but Sepset reads only {supported_tags}.")
    if node.get("dynamic") is not None:
        raise builder.create_error(node, _DYNAMIC_NETWORK_MESSAGE.format(f" for {name!r}"))
    labels = _get_state_ids(node)
    for child in node:
        if child.tag not in _NODE_CHILD_TAGS:
            message = f"{name!r} has a <{child.tag}>, which is not supported."
            raise builder.create_error(child, message + suggestion(child.tag, _NODE_CHILD_TAGS))
        if child.tag == "property" and child.get("id") == "sepset_names":
            labels = _restore_names(builder, name, labels, child)
    builder.declare_variable(name, None if node.tag == "equation" else labels, node)
    return name


def _get_state_ids(node: Element) -> list[str]:
    """Return the id of each state. An interval state may have none, and then gets its index."""
    state_ids = [state.get("id", "") for state in node.findall("state")]
    if "" not in state_ids:
        return state_ids
    return [state_id or str(index) for index, state_id in enumerate(state_ids)]


def _restore_names(builder: NetworkBuilder, name: str, state_ids: list[str], property_element: Element) -> list[str]:
    """Record the original name that the property `sepset_names` stores, and return the original labels."""
    try:
        original_name, label_by_id = json.loads(property_element.text or "")
        if is_identifier_for(name, original_name):
            builder.original_names[name] = original_name
        return [str(label_by_id.get(state_id, state_id)) for state_id in state_ids]
    except ValueError, TypeError, AttributeError, RecursionError:
        message = f"the property sepset_names of {name!r} is damaged. Remove it."
        raise builder.create_error(property_element, message) from None


def _get_child_text(builder: NetworkBuilder, name: str, node: Element, tag: str) -> str:
    """Return the text of the only child of `node` with `tag`, after checking its length."""
    children = node.findall(tag)
    if len(children) != 1:
        raise builder.create_error(node, f"{name!r} needs one <{tag}>, but has {len(children)}.")
    text = children[0].text or ""
    builder.check_length(name, text, 0, len(text))
    return text


def _read_table(builder: NetworkBuilder, name: str, node: Element, row_count: float) -> None:
    tokens = _get_child_text(builder, name, node, "probabilities").split()
    builder.set_table_from_tokens(name, tokens, row_count)


def _read_agrum_table(builder: NetworkBuilder, name: str, node: Element, row_count: float) -> None:
    """Read a table in aGrUM's order, in which the first parent changes fastest instead of the last."""
    tokens = _get_child_text(builder, name, node, "probabilities").split()
    entries = builder.parse_entries(name, tokens, row_count)
    parent_sizes = [len(builder.states[parent]) for parent in builder.parents[name]]
    builder.set_table(name, reverse_axes(entries, parent_sizes, len(builder.states[name])))


def _read_deterministic_table(builder: NetworkBuilder, name: str, node: Element, row_count: float) -> None:
    result_ids = _get_child_text(builder, name, node, "resultingstates").split()
    code_by_id = {state_id: code for code, state_id in enumerate(_get_state_ids(node))}
    if len(result_ids) != row_count:
        message = f"it has {len(result_ids):,} resulting states, but needs {row_count:,.15g}."
        raise builder.create_distribution_error(name, message)
    try:
        builder.set_deterministic_table(name, [code_by_id[state_id] for state_id in result_ids])
    except KeyError as error:
        message = f"{error} is none of its states.{suggestion(error.args[0], code_by_id)}"
        raise builder.create_distribution_error(name, message) from None


def _read_noisy_max(builder: NetworkBuilder, name: str, node: Element, row_count: float) -> None:
    """Read a noisy-MAX. Its parameters have a row for each parent state in the order of `strengths`, then the leak."""
    parent_sizes = [len(builder.states[parent]) for parent in builder.parents[name]]
    tokens = _get_child_text(builder, name, node, "parameters").split()
    rows = builder.parse_entries(name, tokens, sum(parent_sizes) + 1).reshape(-1, len(builder.states[name]))
    strengths = builder.split_names(node.findtext("strengths", ""), node)
    if not strengths:
        strengths = [str(code) for state_count in parent_sizes for code in range(state_count)]
    effects = []
    start = 0
    for parent, state_count in zip(builder.parents[name], parent_sizes, strict=True):
        stop = start + state_count
        row_index_by_state = {token: row_index for row_index, token in enumerate(strengths[start:stop], start)}
        if len(strengths) != len(rows) - 1 or row_index_by_state.keys() != set(map(str, range(state_count))):
            message = f"<strengths> must list each state of {parent!r} once, from 0 to {state_count - 1}."
            raise builder.create_distribution_error(name, message)
        row_indices = [row_index_by_state[str(code)] for code in range(state_count)]
        effects.append(np.take(rows, row_indices, axis=0))
        start = stop
    builder.set_noisy_max(name, rows[-1], effects, highest_first=True)


def _read_equation(builder: NetworkBuilder, name: str, node: Element, row_count: float) -> None:
    def get_parent_values(parent: str) -> LabelValue:
        return _get_state_values(builder.locations[parent])

    left_side, _, right_side = _get_child_text(builder, name, node, "definition").partition("=")
    evaluator = None
    if left_side.strip() == name:
        evaluator = ExpressionEvaluator(builder, name, right_side, GENIE_LANGUAGE, get_parent_values)
    if evaluator is None or len(evaluator.expressions) != 1:
        raise builder.create_distribution_error(name, f"the definition must be of the form {name}=Normal(mean, sd).")
    evaluator.define_gaussian(evaluator.expressions[0])


def _get_state_values(node: Element) -> LabelValue:
    """Return the values of a node's states in a formula: their ids, and their indices unless it has numeric values."""
    state_ids = _get_state_ids(node)
    has_state_values = any("value" in key for state in node.findall("state") for key in state.attrib)
    if has_state_values or any(child.tag in _NUMERIC_DOMAIN_TAGS for child in node):
        description = f"{node.get('id')!r}, whose intervals or point values are not supported"
        return LabelValue(np.array(state_ids, object), None, state_ids, description)
    return LabelValue(np.array(state_ids, object), np.arange(len(state_ids), dtype=float), state_ids)


_READER_BY_TAG = {
    "cpt": _read_table,
    "deterministic": _read_deterministic_table,
    "noisymax": _read_noisy_max,
    "equation": _read_equation,
}
