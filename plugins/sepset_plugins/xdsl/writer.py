"""The GeNIe XDSL writer. GeNIe requires identifiers as names, and parents before their children."""

import json
import re
from collections.abc import Container, Mapping
from functools import cache
from html import escape
from itertools import chain

import numpy as np

import sepset as ss
from sepset.toolkit import (
    MAX_SMALL_TABLE_ENTRIES,
    ExportedNode,
    NoisyMaxParameters,
    assign_identifiers,
    compute_node_positions,
    encode_xml_lines,
    export_nodes,
    format_gaussian_mean,
)

_INVALID_CHARACTER = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_NODE_STYLE = '<interior color="e5f6f7" /><outline color="000080" /><font color="000000" name="Arial" size="8" />'
_NODE_WIDTH_PIXELS = 110
_NODE_HEIGHT_PIXELS = 50


def write_model(model: ss.Model) -> bytes:
    """Serialize a Bayesian network as XDSL, or raise FormatError."""
    nodes = export_nodes(
        model, "XDSL", _INVALID_CHARACTER, supports_continuous=True, keeps_noisy_max=_should_keep_noisy_max
    )
    # GeNIe lists the highest state of a noisy-MAX first.
    names_to_reverse = {
        node.name
        for node in nodes
        if isinstance(node.parameters, NoisyMaxParameters) and not node.parameters.highest_first
    }
    node_by_name = {node.name: _reverse_states(node, names_to_reverse) for node in nodes}
    positions = compute_node_positions(nodes)  # Its keys are in topological order.
    identifiers = assign_identifiers(list(node_by_name))
    assign_state_ids = cache(assign_identifiers)
    lines = ['<?xml version="1.0" encoding="UTF-8"?>', '<smile version="1.0" id="Network" numsamples="10000">']
    lines.append("  <nodes>")
    for name in positions:
        node = node_by_name[name]
        lines.append(_format_node(node, identifiers, assign_state_ids(tuple(node.labels))))
    lines += ["  </nodes>", "  <extensions>", '    <genie version="1.0" app="Sepset" name="Network">']
    for name, (x, y) in positions.items():
        position = f"<position>{x} {y} {x + _NODE_WIDTH_PIXELS} {y + _NODE_HEIGHT_PIXELS}</position>"
        lines.append(f'      <node id="{identifiers[name]}"><name>{escape(name)}</name>{_NODE_STYLE}{position}</node>')
    return encode_xml_lines([*lines, "    </genie>", "  </extensions>", "</smile>"])


def _should_keep_noisy_max(noisy_max: NoisyMaxParameters, table_entry_count: int) -> bool:
    """Return whether to write `<noisymax>`, which needs the highest state first and a neutral state of each parent."""
    is_preferred = noisy_max.highest_first or table_entry_count > MAX_SMALL_TABLE_ENTRIES
    return is_preferred and all(noisy_max.find_neutral_states())


def _reverse_states(node: ExportedNode, names_to_reverse: Container[str]) -> ExportedNode:
    """Return `node` with the state order of the variables in `names_to_reverse` reversed."""
    child_step = -1 if node.name in names_to_reverse else 1
    parent_steps = [-1 if parent in names_to_reverse else 1 for parent in node.parents]
    if child_step == 1 and -1 not in parent_steps:
        return node
    parameters = node.parameters
    if isinstance(parameters, NoisyMaxParameters):
        effects = [effect[::step, ::child_step] for effect, step in zip(parameters.effects, parent_steps, strict=True)]
        noisy_max = NoisyMaxParameters(parameters.leak[::child_step], effects, highest_first=True)
        return node._replace(labels=node.labels[::child_step], parameters=noisy_max)
    row_order = np.zeros(1, np.int64)
    for labels, step in zip(node.parent_labels, parent_steps, strict=True):
        if labels:
            row_order = np.add.outer(row_order * len(labels), range(len(labels))[::step]).ravel()
    return node._replace(parameters=parameters[row_order])


def _format_node(node: ExportedNode, identifiers: Mapping[str, str], state_ids: Mapping[str, str]) -> str:
    """Format the element of `node`, given the identifier of each variable and of each of this node's labels."""
    if len(node.labels) == 1:
        raise ss.FormatError(f"{node.name!r} has one state, and XDSL needs at least two. Use another format.")
    children = [f'<state id="{state_id}" />' for state_id in state_ids.values()]
    if node.parents:
        children.append(f"<parents>{' '.join(identifiers[parent] for parent in node.parents)}</parents>")
    if not node.labels:
        tag = "equation"
        children.append(_format_equation(node, identifiers))
    elif isinstance(node.parameters, NoisyMaxParameters):
        tag = "noisymax"
        children += _format_noisy_max(node.parameters)
    else:
        tag = "cpt"
        children.append(f"<probabilities>{node.format_rows(' ', ' ')}</probabilities>")
    original_labels = {state_id: label for label, state_id in state_ids.items() if state_id != label}
    if original_labels or identifiers[node.name] != node.name:
        property_text = escape(json.dumps([node.name, original_labels]), quote=False)
        children.append(f'<property id="sepset_names">{property_text}</property>')
    start_tag = f'    <{tag} id="{identifiers[node.name]}">'
    return "\n      ".join([start_tag, *children]) + f"\n    </{tag}>"


def _format_noisy_max(noisy_max: NoisyMaxParameters) -> list[str]:
    """Format the strengths and parameters of a noisy-MAX, with a neutral state last for each parent."""
    state_orders = []
    rows = []
    for effect, neutral_states in zip(noisy_max.effects, noisy_max.find_neutral_states(), strict=True):
        last_state = neutral_states[-1]
        state_order = [code for code in range(len(effect)) if code != last_state] + [last_state]
        state_orders.append(state_order)
        rows.append(effect[state_order])
    entries = np.concatenate([*rows, noisy_max.leak], axis=None)
    return [
        f"<strengths>{' '.join(map(str, chain.from_iterable(state_orders)))}</strengths>",
        f"<parameters>{' '.join(map(repr, entries.tolist()))}</parameters>",
    ]


def _format_equation(node: ExportedNode, identifiers: Mapping[str, str]) -> str:
    """Format the definition of a Gaussian, in which each discrete parent selects a formula by its state index."""
    continuous_parents = [identifiers[parent] for parent in node.list_continuous_parents()]
    formulas = []
    for row in node.parameters.tolist():
        mean = format_gaussian_mean(row, continuous_parents).replace(" ", "")
        sd = row[1]
        formulas.append(f"Normal({mean},{sd!r})" if sd else mean)
    for parent, labels in zip(node.parents[::-1], node.parent_labels[::-1], strict=True):
        state_count = len(labels)
        if state_count:
            groups = [",".join(formulas[start : start + state_count]) for start in range(0, len(formulas), state_count)]
            formulas = [f"Choose({identifiers[parent]},{group})" for group in groups]
    return f"<definition>{identifiers[node.name]}={formulas[0]}</definition>"
