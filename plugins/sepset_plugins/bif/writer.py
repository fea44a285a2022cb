"""The BIF writer, which writes a labeled row for each assignment of a variable's parents."""

import re
from functools import cache, partial
from itertools import product

import sepset as ss
from sepset.toolkit import export_nodes

_LABEL_QUOTING_PATTERN = re.compile(r"[,;{}]|//|/\*|\A\s|\s\Z|\A\Z|[^\S ]")
_NAME_QUOTING_PATTERN = re.compile(r"[\s,;|(){}]|//|/\*|\A\Z")
_INVALID_CHARACTER = re.compile(r'["\r\0\ud800-\udfff]')


def write_model(model: ss.Model) -> bytes:
    """Serialize a discrete Bayesian network as BIF, or raise FormatError."""
    nodes = export_nodes(model, "BIF", _INVALID_CHARACTER)
    format_label = cache(partial(_quote_text_if_needed, _LABEL_QUOTING_PATTERN))
    names = {node.name: _quote_text_if_needed(_NAME_QUOTING_PATTERN, node.name) for node in nodes}
    labels = {node.name: list(map(format_label, node.labels)) for node in nodes}
    lines = ["network unknown {", "}"]
    for name, states in labels.items():
        type_line = f"  type discrete [ {len(states)} ] {{ {', '.join(states)} }};"
        lines += [f"variable {names[name]} {{", type_line, "}"]
    for node in nodes:
        table_text = node.format_rows(", ")
        if node.parents:
            parent_list = ", ".join(map(names.__getitem__, node.parents))
            row_keys = map(", ".join, product(*map(labels.__getitem__, node.parents)))
            lines.append(f"probability ( {names[node.name]} | {parent_list} ) {{")
            lines += [f"  ({key}) {row};" for key, row in zip(row_keys, table_text.split("\n"), strict=True)]
        else:
            lines.append(f"probability ( {names[node.name]} ) {{")
            lines.append(f"  table {table_text};")
        lines.append("}")
    return "\n".join([*lines, ""]).encode()


def _quote_text_if_needed(quoting_pattern: re.Pattern[str], text: str) -> str:
    """Quote `text` only if it matches `quoting_pattern`, because bnlearn reads the quotes as part of the text."""
    return f'"{text}"' if quoting_pattern.search(text) else text
