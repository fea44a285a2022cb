"""The XMLBIF 0.3 writer."""

import re
from functools import cache
from html import escape

import sepset as ss
from sepset.toolkit import encode_xml_lines, export_nodes

_INVALID_TEXT = re.compile(r"[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|\A\s|\s\Z")
"""Characters that XML does not preserve, and the leading or trailing whitespace that readers strip."""


def write_model(model: ss.Model) -> bytes:
    """Serialize a discrete Bayesian network as XMLBIF, or raise FormatError."""
    nodes = export_nodes(model, "XMLBIF", _INVALID_TEXT)
    names = {node.name: escape(node.name, quote=False) for node in nodes}
    format_outcomes = cache(_format_outcomes)
    lines = ['<?xml version="1.0" encoding="UTF-8"?>', '<BIF VERSION="0.3">', "<NETWORK>", "<NAME>unknown</NAME>"]
    for node in nodes:
        outcome_elements = format_outcomes(*node.labels)
        lines.append(f'<VARIABLE TYPE="nature">\n  <NAME>{names[node.name]}</NAME>\n{outcome_elements}</VARIABLE>')
    for node in nodes:
        parent_elements = "".join([f"  <GIVEN>{names[parent]}</GIVEN>\n" for parent in node.parents])
        table_text = node.format_rows(" ", "\n    ")
        table_element = f"  <TABLE>\n    {table_text}\n  </TABLE>"
        lines.append(f"<DEFINITION>\n  <FOR>{names[node.name]}</FOR>\n{parent_elements}{table_element}\n</DEFINITION>")
    return encode_xml_lines([*lines, "</NETWORK>", "</BIF>"])


def _format_outcomes(*labels: str) -> str:
    return "".join([f"  <OUTCOME>{escape(label, quote=False)}</OUTCOME>\n" for label in labels])
