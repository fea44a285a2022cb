"""Interpretation of a Hugin potential: a table, normal distributions, or formulas for the table generator."""

from collections.abc import Mapping

import numpy as np

from sepset.toolkit import NetworkBuilder
from sepset_plugins.hugin.states import NodeStates
from sepset_plugins.hugin.table_generator import define_gaussian, generate_table

type Attributes = dict[str, str]
"""The unparsed value of each attribute of a block, keyed by its name in lower case."""

# The experience and fading tables affect only later learning, so they are ignored.
_SUPPORTED_ATTRIBUTES = frozenset(["data", "model_nodes", "model_data", "samples_per_interval", "experience", "fading"])
_DEFAULT_SAMPLES_PER_INTERVAL = "25"
_MAX_SAMPLE_COUNT_DIGITS = 9


def add_potential(
    builder: NetworkBuilder, name: str, attributes: Attributes, row_count: float, typed_states: Mapping[str, NodeStates]
) -> None:
    """Set the distribution of a node from its potential. `typed_states` has the nodes that have a subtype."""
    if attributes and "data" not in attributes and "model_data" not in attributes:
        raise builder.create_distribution_error(name, "it has no `data`.")
    if not _SUPPORTED_ATTRIBUTES.issuperset(attributes):
        unsupported_name = min(attributes.keys() - _SUPPORTED_ATTRIBUTES)
        raise builder.create_distribution_error(
            name, f"the attribute `{unsupported_name[:40]}` is not supported. Remove it if it has no effect."
        )
    if not builder.states[name]:
        _add_gaussian(builder, name, attributes, row_count)
        return
    tokens = _remove_parentheses(attributes.get("data", "")).split()
    # In a potential with formulas, all entries of `data` are equal until Hugin has generated the table.
    if "model_data" in attributes and len(set(tokens)) <= 1:
        _add_generated_table(builder, name, attributes, typed_states)
    elif "data" in attributes:
        builder.set_table_from_tokens(name, tokens, row_count)
    else:  # Hugin defines an empty potential as uniform.
        entry_count = row_count * len(builder.states[name])
        builder.reserve_implicit_entries(name, entry_count)
        builder.set_table(name, np.ones(int(entry_count)))


def _remove_parentheses(value: str) -> str:
    """Replace the parentheses in a list, which have no meaning, with spaces."""
    return value.replace("(", " ").replace(")", " ")


def _add_gaussian(builder: NetworkBuilder, name: str, attributes: Attributes, row_count: float) -> None:
    if "model_data" in attributes:
        raise builder.create_distribution_error(name, "`model_data` is not supported for a continuous node.")
    define_gaussian(builder, name, attributes.get("data", ""), row_count)


def _add_generated_table(
    builder: NetworkBuilder, name: str, attributes: Attributes, typed_states: Mapping[str, NodeStates]
) -> None:
    count_text = attributes.get("samples_per_interval", _DEFAULT_SAMPLES_PER_INTERVAL).strip()
    if not count_text.isdecimal() or len(count_text) > _MAX_SAMPLE_COUNT_DIGITS or int(count_text) == 0:
        raise builder.create_distribution_error(
            name, f"`samples_per_interval` must be a positive integer, but is {count_text[:40]!r}."
        )
    model_nodes = builder.split_names(_remove_parentheses(attributes.get("model_nodes", "")), builder.locations[name])
    formula_text = attributes["model_data"].strip()[1:-1]
    generate_table(builder, name, formula_text, model_nodes, int(count_text), typed_states)
