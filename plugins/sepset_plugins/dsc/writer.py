"""The DSC writer. It uses bnlearn's layout, because bnlearn parses DSC line by line."""

from collections.abc import Iterator
from itertools import product

import sepset as ss
from sepset.toolkit import (
    MAX_SMALL_TABLE_ENTRIES,
    ExportedNode,
    NoisyMaxParameters,
    assign_identifiers,
    export_nodes,
    quote_string,
)

_KEYWORDS = {"belief", "network", "node", "probability", "properties", "type", "discrete", "default", "function", "is"}


def write_model(model: ss.Model) -> bytes:
    """Serialize a discrete Bayesian network as DSC, or raise FormatError."""
    nodes = export_nodes(model, "DSC", keeps_noisy_max=_should_keep_noisy_max)
    identifiers = assign_identifiers([node.name for node in nodes], _KEYWORDS)
    lines = ['belief network "unknown"']
    for node in nodes:
        label_list = ", ".join(map(quote_string, node.labels))
        lines.append(f"node {identifiers[node.name]} {{")
        lines.append(f"  type : discrete [ {len(node.labels)} ] = {{ {label_list} }};")
        if identifiers[node.name] != node.name:
            lines.append(f"  sepset_name : {quote_string(node.name)};")
        lines.append("}")
    for node in nodes:
        scope = identifiers[node.name]
        if node.parents:
            scope += " | " + ", ".join(identifiers[parent] for parent in node.parents)
        is_noisy_max = isinstance(node.parameters, NoisyMaxParameters)
        statements = _format_noisy_max(node.parameters) if is_noisy_max else _format_table(node)
        lines += [f"probability ( {scope} ) {{", *statements, "}"]
    return "\n".join([*lines, ""]).encode()


def _should_keep_noisy_max(noisy_max: NoisyMaxParameters, table_entry_count: int) -> bool:
    """Return whether the table is large and DSC can represent the noisy-MAX: lowest state first, state 0 neutral."""
    if table_entry_count <= MAX_SMALL_TABLE_ENTRIES or noisy_max.highest_first:
        return False
    return all(0 in neutral_states for neutral_states in noisy_max.find_neutral_states())


def _format_table(node: ExportedNode) -> Iterator[str]:
    row_keys = product(*(map(str, range(len(labels))) for labels in node.parent_labels))
    return map(_format_row, row_keys, node.format_rows(", ").split("\n"), strict=True)


def _format_noisy_max(noisy_max: NoisyMaxParameters) -> Iterator[str]:
    leak_key = ("0",) * len(noisy_max.effects)
    yield "  function : max;"
    yield _format_row(leak_key, ", ".join(map(repr, noisy_max.leak.tolist())))
    for parent_index, effect in enumerate(noisy_max.effects):
        for code, row in enumerate(effect[1:].tolist(), 1):
            row_key = (*leak_key[:parent_index], str(code), *leak_key[parent_index + 1 :])
            yield _format_row(row_key, ", ".join(map(repr, row)))


def _format_row(row_key: tuple[str, ...], row_text: str) -> str:
    if not row_key:
        return f"   {row_text};"
    return f"  ({', '.join(row_key)}) : {row_text};"
