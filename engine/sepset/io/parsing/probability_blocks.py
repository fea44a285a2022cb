"""Parsing of the `probability` blocks of BIF and DSC, which differ mainly in how a row names its parents' states.

Rows are converted in bulk. Invalid input raises KeyError or ValueError, and only then does `create_block_error` search
for the line that caused it.
"""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, product
from typing import Any

import numpy as np

from sepset.errors import FormatError
from sepset.io.parsing.block_errors import BLOCK_STATEMENT, ProbabilityBlock, RowKey, create_block_error
from sepset.io.parsing.float_parsing import may_underflow
from sepset.io.parsing.limits import MAX_LIST_CHARACTERS, describe_long_list
from sepset.io.parsing.network_builder import NetworkBuilder
from sepset.io.parsing.tokenizer import SourceText
from sepset.utils.typing import Floats

PROBABILITY_BLOCK_PATTERN = r"probability \s* \( (?P<scope>[^(){};]*) \) \s* \{ (?P<body>[^}]*+) \}"
"""A verbose regular expression for one block, with the groups `scope` and `body`."""

type RowTokens = dict[RowKey, list[str]]
"""The numeric tokens of each row of a block."""


def create_block_builder(source: SourceText) -> NetworkBuilder:
    """Create a builder for a file that defines its distributions in `probability` blocks.

    Parameters
    ----------
    source : SourceText
        The text of the file.

    Returns
    -------
    NetworkBuilder
        An empty builder whose locations are offsets in `source`, or probability blocks.
    """
    return NetworkBuilder(partial(_create_location_error, source), may_underflow(source.text))


def collect_probability_block(blocks: dict[str, re.Match[str]], source: SourceText, match: re.Match[str]) -> None:
    """Store a block, so that it can be parsed after all variables are declared.

    Parameters
    ----------
    blocks : dict of str to re.Match
        The blocks so far, keyed by the text of their scopes. It is updated in place.
    source : SourceText
        The text of the file.
    match : re.Match
        A match of `PROBABILITY_BLOCK_PATTERN` in `source.text`.

    Raises
    ------
    FormatError
        If `blocks` already has a block with the same scope.
    """
    if blocks.setdefault(match["scope"], match) is not match:
        scope_tokens = match["scope"].replace("|", " ").split(maxsplit=1)
        name = source.resolve_alias(scope_tokens[0] if scope_tokens else "")
        raise source.create_error(match.start(), f"{name!r} has a second distribution.")


def add_probability_block(
    builder: NetworkBuilder, source: SourceText, match: re.Match[str], has_index_keys: bool = False
) -> None:
    """Parse a block, and set the parents and the distribution of its variable.

    Parameters
    ----------
    builder : NetworkBuilder
        The result of `create_block_builder`, with all variables declared.
    source : SourceText
        The text of the file.
    match : re.Match
        A match of `PROBABILITY_BLOCK_PATTERN` in `source.text`.
    has_index_keys : bool, default False
        Whether rows refer to their parents' states by index, as in DSC, and not by label.

    Raises
    ------
    FormatError
        If the block is invalid.
    """
    scope_text = match["scope"]
    if len(scope_text) > MAX_LIST_CHARACTERS:
        raise source.create_error(match.start(), describe_long_list(len(scope_text)))
    child_text, vertical_bar, parent_text = scope_text.partition("|")
    leading_tokens = child_text.split()  # JavaBayes writes no bar between a variable and its parents.
    if not leading_tokens or (vertical_bar and len(leading_tokens) > 1):
        raise source.create_error(match.start(), "a probability block is for one variable: `( B | A )`.")
    name, *parents = source.resolve_aliases(leading_tokens + parent_text.split())
    row_count = builder.set_parents(name, parents, match.start())
    parent_keys: list[Sequence[str]] = [*map(builder.states.__getitem__, parents)]
    if has_index_keys:
        parent_keys = [list(map(str, range(len(labels)))) for labels in parent_keys]
    start, end = match.span("body")
    builder.check_length(name, source.text, start, end)
    block = ProbabilityBlock(source, start, end, name, builder.states[name], parents, parent_keys, row_count)
    builder.locations[name] = block
    try:
        _add_statements(builder, block, has_index_keys)
    except FormatError:
        raise
    except (KeyError, ValueError) as error:
        raise create_block_error(block, str(error)) from None


def _create_location_error(source: SourceText, location: Any, message: str) -> FormatError:
    if isinstance(location, ProbabilityBlock):
        return create_block_error(location, message)
    return source.create_error(location, message)


def _add_statements(builder: NetworkBuilder, block: ProbabilityBlock, has_index_keys: bool) -> None:
    """Set the distribution that the statements of `block` define."""
    statements = BLOCK_STATEMENT.findall(block.source.text, block.start, block.end)
    rows: RowTokens = {}
    for key_text, row_text, _ in statements:
        if key_text:
            key_tokens = key_text.split()
            if '"' in key_text:
                key_tokens = block.source.resolve_aliases(key_tokens)
            rows[tuple(key_tokens)] = row_text.split()
    if len(rows) == len(statements):
        _add_explicit_rows(builder, block, rows)
        return
    if not block.parents and len(statements) == 1:
        tokens = block.tokenize_statement(statements[0][2])
        if tokens[0] == "table":
            builder.set_table_from_tokens(block.name, tokens[1:], 1)
            return
    clause_texts = [clause_text for _, _, clause_text in statements if clause_text]
    if len(rows) + len(clause_texts) < len(statements):
        # Keys repeat. That is valid only as GeNIe writes DSC: with every index 0, and all rows in order.
        has_only_zero_keys = has_index_keys and set(chain(*rows)) == {"0"}
        if not has_only_zero_keys or len(statements) != block.row_count or clause_texts:
            raise ValueError("a row is given twice.")
        block.has_positional_rows = True
        tokens = _concatenate_rows(block, [row_text.split() for _, row_text, _ in statements])
        builder.set_table_from_tokens(block.name, tokens, block.row_count)
        return
    clauses = _parse_clauses(block, clause_texts)
    if not clauses:
        _add_explicit_rows(builder, block, rows)
        return
    if len(clauses) > 1 or (rows and "table" in clauses):
        raise ValueError(f"{block.name!r} mixes {' and '.join(clauses)} with another way to give its rows.")
    [(keyword, tokens)] = clauses.items()
    _CLAUSE_HANDLERS[keyword](builder, block, rows, tokens)


def _parse_clauses(block: ProbabilityBlock, statements: list[str]) -> dict[str, list[str]]:
    """Return the tokens after each of `table`, `default` and `function`. Other properties are ignored."""
    clauses: dict[str, list[str]] = {}
    for statement in statements:
        keyword, *tokens = block.tokenize_statement(statement)
        if keyword == "property":
            property_text = " ".join(block.source.resolve_aliases(tokens)).lower()
            property_tokens = re.findall(r"\w+", property_text)
            if property_tokens[:1] != ["function"]:
                continue
            keyword, *tokens = property_tokens
        if keyword not in _CLAUSE_HANDLERS or keyword in clauses:
            raise ValueError(f"{block.name!r} has more than one {keyword} statement.")
        clauses[keyword] = tokens
    return clauses


def _concatenate_rows(block: ProbabilityBlock, rows: list[list[str]]) -> list[str]:
    tokens: list[str] = []
    state_count = len(block.labels)
    for row in rows:
        if len(row) != state_count:
            raise ValueError(f"each row of {block.name!r} needs {state_count} numbers.")
        tokens += row
    return tokens


def _parse_rows(builder: NetworkBuilder, block: ProbabilityBlock, tokens: list[str]) -> Floats:
    """Convert concatenated rows to an array of shape (row_count, state_count)."""
    state_count = len(block.labels)
    return builder.parse_entries(block.name, tokens, len(tokens) // state_count).reshape(-1, state_count)


def _select_rows(block: ProbabilityBlock, rows: RowTokens, keys: Iterable[RowKey]) -> list[str]:
    """Return the concatenated tokens of the rows with these `keys`."""
    try:
        return _concatenate_rows(block, [*map(rows.__getitem__, keys)])
    except KeyError as error:
        subject = f"row ({', '.join(error.args[0])[:200]})" if block.parents else "table"
        raise ValueError(f"the {subject} of {block.name!r} is missing.") from None


def _add_explicit_rows(builder: NetworkBuilder, block: ProbabilityBlock, rows: RowTokens) -> None:
    tokens = _select_rows(block, rows, product(*block.parent_keys))
    builder.set_table_from_tokens(block.name, tokens, block.row_count)
    if len(rows) > block.row_count:
        raise ValueError(f"{block.name!r} has too many rows.")


def _add_full_table(builder: NetworkBuilder, block: ProbabilityBlock, rows: RowTokens, tokens: list[str]) -> None:
    """Set the table from a `table` statement, in which the child's state changes slowest."""
    entries = builder.parse_entries(block.name, tokens, block.row_count)
    builder.set_table(block.name, entries.reshape(len(block.labels), -1).T.ravel())


def _add_rows_with_default(
    builder: NetworkBuilder, block: ProbabilityBlock, rows: RowTokens, default_tokens: list[str]
) -> None:
    builder.reserve_implicit_entries(block.name, (block.row_count - len(rows)) * len(block.labels))
    parsed_rows = _parse_rows(builder, block, _concatenate_rows(block, [default_tokens, *rows.values()]))
    table = parsed_rows[:1].repeat(int(block.row_count), axis=0)
    parent_codes = [{label: code for code, label in enumerate(labels)} for labels in block.parent_keys]
    for key, row in zip(rows, parsed_rows[1:], strict=True):
        row_index = 0
        for label, code_by_label in zip(key, parent_codes, strict=True):
            row_index = row_index * len(code_by_label) + code_by_label[label]
        table[row_index] = row
    builder.set_table(block.name, table.ravel())


def _add_noisy_max(
    builder: NetworkBuilder, block: ProbabilityBlock, rows: RowTokens, function_tokens: list[str]
) -> None:
    """Set a noisy-MAX distribution: the variable takes the highest state that the leak or any parent causes.

    The row with every parent in its first state is the leak. In every other row, one parent is in a different state,
    and the row gives the effect of that cause alone, without the leak.
    """
    if [token.lower() for token in function_tokens] != ["max"]:
        raise ValueError(f"{block.name!r} has the function {' '.join(function_tokens)!r}. Only max is supported.")
    leak_key = tuple(labels[0] for labels in block.parent_keys)
    leak = _parse_rows(builder, block, _select_rows(block, rows, [leak_key]))[0]
    neutral_effect = np.eye(1, len(block.labels))
    effects = []
    for parent_index, labels in enumerate(block.parent_keys):
        keys = ((*leak_key[:parent_index], label, *leak_key[parent_index + 1 :]) for label in labels[1:])
        cause_effects = _parse_rows(builder, block, _select_rows(block, rows, keys))
        effects.append(np.vstack([neutral_effect, cause_effects]))
    expected_row_count = 1 + sum(len(labels) - 1 for labels in block.parent_keys)
    if len(rows) > expected_row_count:
        raise ValueError(f"{block.name!r} is a noisy-MAX, so in each row only one parent may leave its first state.")
    builder.set_noisy_max(block.name, leak, effects)


_CLAUSE_HANDLERS = {"table": _add_full_table, "default": _add_rows_with_default, "function": _add_noisy_max}
