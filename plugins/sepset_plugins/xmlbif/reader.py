"""The XMLBIF 0.3 reader. In a table, the child's state changes fastest, and then the last parent."""

from xml.etree.ElementTree import Element

import sepset as ss
from sepset.plugin import suggestion
from sepset.toolkit import NetworkBuilder, XmlDocument

_NETWORK_CHILD_TAGS = ("VARIABLE", "DEFINITION", "NAME", "PROPERTY")
_VARIABLE_CHILD_TAGS = ("NAME", "OUTCOME", "PROPERTY")
_DEFINITION_CHILD_TAGS = ("FOR", "GIVEN", "TABLE", "PROPERTY")


def read_model(content: bytes) -> ss.BayesianNetwork:
    """Parse an XMLBIF file, or raise FormatError."""
    document = XmlDocument(content, "BIF")
    if len(document.root) != 1 or document.root[0].tag != "NETWORK":
        raise document.create_error(document.root, "<BIF> must contain exactly one <NETWORK>, and nothing else.")
    builder = document.create_builder()
    network = document.root[0]
    definitions = []
    for element in network:
        if element.tag == "VARIABLE":
            _declare_variable(builder, element)
        elif element.tag == "DEFINITION":
            definitions.append(element)
        elif element.tag not in _NETWORK_CHILD_TAGS:
            raise _create_unknown_tag_error(builder, element, network, _NETWORK_CHILD_TAGS)
    if not builder.states:
        raise document.create_error(network, "the network has no <VARIABLE>.")
    for element in definitions:
        _add_definition(builder, element)
    return builder.build_network()


def _declare_variable(builder: NetworkBuilder, element: Element) -> None:
    names = []
    labels = []
    for child in element:
        if len(child) and child.tag != "PROPERTY":
            raise _create_unknown_tag_error(builder, child[0], element, ())
        if child.tag == "OUTCOME":
            labels.append((child.text or "").strip())
        elif child.tag == "NAME":
            names.append((child.text or "").strip())
        elif child.tag != "PROPERTY":
            raise _create_unknown_tag_error(builder, child, element, _VARIABLE_CHILD_TAGS)
    if len(names) != 1:
        raise builder.create_error(element, f"a <VARIABLE> needs one <NAME>, but this one has {len(names)}.")
    variable_type = element.get("TYPE", "nature")
    if variable_type.lower() not in ("nature", "discrete"):
        message = f"{names[0]!r} has the type {variable_type!r}. Sepset has only chance nodes, of type nature."
        raise builder.create_error(element, message)
    builder.declare_variable(names[0], labels, element)


def _add_definition(builder: NetworkBuilder, element: Element) -> None:
    names = []
    parents = []
    table_texts = []
    for child in element:
        if len(child) and child.tag != "PROPERTY":
            raise _create_unknown_tag_error(builder, child[0], element, ())
        if child.tag == "GIVEN":
            parents.append((child.text or "").strip())
        elif child.tag == "FOR":
            names.append((child.text or "").strip())
        elif child.tag == "TABLE":
            table_texts.append(child.text or "")
        elif child.tag != "PROPERTY":
            raise _create_unknown_tag_error(builder, child, element, _DEFINITION_CHILD_TAGS)
    if len(names) != 1 or len(table_texts) != 1:
        subject = f"the <DEFINITION> of {names[0]!r}" if names else "the <DEFINITION>"
        raise builder.create_error(element, f"{subject} needs one <FOR> and one <TABLE>.")
    name = names[0]
    table_text = table_texts[0]
    row_count = builder.set_parents(name, parents, element)
    builder.check_length(name, table_text, 0, len(table_text))
    builder.set_table_from_tokens(name, table_text.split(), row_count)


def _create_unknown_tag_error(
    builder: NetworkBuilder, element: Element, parent: Element, valid_tags: tuple[str, ...]
) -> ss.FormatError:
    name = parent.findtext("NAME") or parent.findtext("FOR") or ""
    message = f"XMLBIF 0.3 has no <{element.tag}> in the <{parent.tag}> {name.strip()!r}."
    return builder.create_error(element, message + suggestion(element.tag, valid_tags))
