"""The `probability` block of BIF and DSC, and the search for the invalid statement in a block that failed to parse."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sepset.errors import FormatError
from sepset.io.parsing.float_parsing import parse_floats_strictly
from sepset.io.parsing.tokenizer import SourceText
from sepset.models.cpt import build_stored_cpt
from sepset.utils.names import suggestion

PROPERTY_PATTERN = r"(?i:property)\b[^;{}\n]*+"
"""A regular expression for a property. Some writers omit its semicolon, so a line feed also ends it."""
BLOCK_STATEMENT = re.compile(rf"(?:\(([^();]++)\)([^;]*+)|({PROPERTY_PATTERN}|[^\s;][^;]*+))[\s;]*+")
"""Groups 1 and 2 are the key and the numbers of a row. Group 3 is any other statement."""
_KEYWORDS = ("table", "default", "property", "function")

type RowKey = tuple[str, ...]
"""The label or index of each parent's state, as the file has it."""


@dataclass(slots=True)
class ProbabilityBlock:
    """The `probability` block of the variable `name`, whose statements are `source.text[start:end]`."""

    source: SourceText
    start: int
    end: int
    name: str
    labels: Sequence[str]
    parents: Sequence[str]
    parent_keys: Sequence[Sequence[str]]
    """For each parent, the tokens by which rows refer to its states."""
    row_count: float
    has_positional_rows: bool = False
    """Whether rows are identified by their order, and not by their keys."""

    def tokenize_statement(self, statement: str) -> list[str]:
        """Split a statement that is not a row into its lower-case keyword and its arguments.

        For a variable without parents, numbers without a keyword are its `table`.
        """
        tokens = statement.split()
        if tokens[0][0] in "0123456789.+-" and not self.parents:
            return ["table", *tokens]
        tokens[0] = tokens[0].lower()
        return tokens


def create_block_error(block: ProbabilityBlock, fallback_message: str) -> FormatError:
    """Create the error for the first invalid statement, or for the entire block if each statement is valid."""
    previous_keys: set[RowKey] = set()
    valid_parent_keys = list(map(dict.fromkeys, block.parent_keys))
    source = block.source
    for match in BLOCK_STATEMENT.finditer(source.text, block.start, block.end):
        key_text, row_text, clause_text = match.groups("")
        key = tuple(source.resolve_aliases(key_text.split()))
        try:
            if key_text:
                _check_row_key(block, key, valid_parent_keys, previous_keys)
                _check_row(block, row_text.split())
            else:
                _check_clause(block, *block.tokenize_statement(clause_text))
        except ValueError as error:
            subject = f"the row ({', '.join(key)})" if key_text else "the table"
            return source.create_error(match.start(), f"in {subject} of {block.name!r}: {error}")
    return source.create_error(block.start, fallback_message)


def _check_row_key(
    block: ProbabilityBlock, key: RowKey, valid_parent_keys: list[dict[str, None]], previous_keys: set[RowKey]
) -> None:
    """Raise ValueError if `key` is invalid or is in `previous_keys`, and otherwise add it to that set."""
    if block.has_positional_rows:
        return
    if len(key) != len(valid_parent_keys):
        raise ValueError(f"it needs a label for each of the {len(valid_parent_keys)} parents, but has {len(key)}.")
    for label, parent, valid_labels in zip(key, block.parents, valid_parent_keys, strict=True):
        if label not in valid_labels:
            raise ValueError(f"{label!r} is not a state of {parent!r}.{suggestion(label, valid_labels)}")
    if key in previous_keys:
        raise ValueError("this row is given twice.")
    previous_keys.add(key)


def _check_clause(block: ProbabilityBlock, keyword: str, *tokens: str) -> None:
    if keyword not in _KEYWORDS:
        excerpt = block.source.resolve_alias(keyword)[:40]
        raise ValueError(f"expected a row, table or default, but found {excerpt!r}.{suggestion(excerpt, _KEYWORDS)}")
    if keyword == "default":
        _check_row(block, tokens)
    elif keyword == "table":
        _parse_probabilities(block, tokens, block.row_count * len(block.labels))


def _check_row(block: ProbabilityBlock, tokens: Sequence[str]) -> None:
    probabilities = _parse_probabilities(block, tokens, len(block.labels))
    build_stored_cpt(block.name, block.labels, probabilities)


def _parse_probabilities(block: ProbabilityBlock, tokens: Sequence[str], expected_count: float) -> list[float]:
    try:
        values = parse_floats_strictly(block.source.resolve_aliases(tokens), expected_count)
    except ValueError as error:
        is_unterminated = len(tokens) > expected_count and "is not a number" in str(error)
        advice = " Is a semicolon or a closing brace missing?" if is_unterminated else ""
        raise ValueError(f"{error}{advice}") from None
    probabilities: list[float] = values.tolist()
    return probabilities
