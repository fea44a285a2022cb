"""Formatting of tables, as text and as HTML, and of quantities in messages."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import islice, product
from typing import NamedTuple

from sepset.utils.typing import Floats, Label, Labels, Name

MAX_ROWS = 60
"""The number of rows that a printed table shows."""
_CONTROL_CHARACTER_PATTERN = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
_MATHJAX_IGNORE_CLASSES = "tex2jax_ignore mathjax_ignore"
"""CSS classes that stop a notebook from typesetting the text between dollar signs."""
_BAR_STYLE_TEMPLATE = "background:linear-gradient(to right,#2f6fc755 {0:.1%},transparent 0)"
_BYTE_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")
_PROBABILITY_ROUNDING_TOLERANCE = 1e-14
"""The distance from 1 within which a probability is displayed as 100%."""


class DisplayTable(NamedTuple):
    """A table that is displayed as text or as HTML.

    Attributes
    ----------
    header : sequence
        The column titles.
    rows : iterable of sequences
        The rows. Only the first `MAX_ROWS` are read.
    row_count : int
        The total number of rows.
    note : str
        A line that is shown below the table.
    bar_column : int or None
        The index of a column of probabilities, which HTML shows with bars.
    """

    header: Sequence[object]
    rows: Iterable[Sequence[object]]
    row_count: int
    note: str = ""
    bar_column: int | None = None

    def to_text(self) -> str:
        """Format the table as text with aligned columns."""
        text = format_text_table(self.header, self.rows, self.row_count)
        if self.note:
            text += f"\n{self.note}"
        return text

    def to_html(self, *extra_notes: str) -> str:
        """Format the table as HTML, with a paragraph below it for each nonempty note."""
        header_html = "".join(f"<th>{_escape_html(format_label(title))}</th>" for title in self.header)
        body_html = "".join(self._format_html_row(row) for row in islice(self.rows, MAX_ROWS))
        notes = (_describe_omitted_rows(self.row_count), self.note, *extra_notes)
        notes_html = "".join(f"<p>{_escape_html(note)}</p>" for note in notes if note)
        table_html = f"<table><thead><tr>{header_html}</tr></thead><tbody>{body_html}</tbody></table>"
        return f'<div class="{_MATHJAX_IGNORE_CLASSES}">{table_html}{notes_html}</div>'

    def _format_html_row(self, row: Sequence[object]) -> str:
        cell_elements = []
        for column_index, value in enumerate(row):
            has_bar = column_index == self.bar_column and value is not None
            style = f' style="{_BAR_STYLE_TEMPLATE.format(value)}"' if has_bar else ""
            cell_elements.append(f"<td{style}>{_escape_html(value)}</td>")
        return f"<tr>{''.join(cell_elements)}</tr>"


def format_text_table(header: Sequence[object], rows: Iterable[Sequence[object]], row_count: int | None = None) -> str:
    """Format `rows` as text with aligned columns.

    If `row_count` is given, only the first `MAX_ROWS` rows are shown, and a last line counts the omitted rows.
    """
    displayed_rows = rows if row_count is None else islice(rows, MAX_ROWS)
    text_rows = []
    for row in (map(format_label, header), *displayed_rows):
        text_rows.append([_quote_unprintable(_format_cell(value)) for value in row])
    column_widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    lines = ["  ".join(map(str.ljust, text_row, column_widths, strict=True)).rstrip() for text_row in text_rows]
    omission_note = _describe_omitted_rows(row_count or 0)
    if omission_note:
        lines.append(omission_note)
    return "\n".join(lines)


def build_assignment_table(
    variables: Sequence[Name], labels: Sequence[Labels], title: str, values: Floats
) -> DisplayTable:
    """Build a table with a row for each joint assignment of `variables`, and `values` in the column `title`."""
    assignments_and_values = zip(product(*labels), values.flat, strict=True)
    rows = ((*map(format_label, assignment), value) for assignment, value in assignments_and_values)
    return DisplayTable([*variables, title], rows, values.size)


def format_label(label: Label) -> Label:
    """Return a float label as text with all its digits, since tables round floats, and any other label unchanged."""
    return str(label) if isinstance(label, float) else label


def format_byte_size(byte_count: float) -> str:
    """Format `byte_count` to three significant digits, with a decimal unit such as MB."""
    unit_index = min(int(math.log10(max(byte_count, 1)) // 3), len(_BYTE_UNITS) - 1)
    return f"{byte_count / 1000**unit_index:.3g} {_BYTE_UNITS[unit_index]}"


def format_percent(probability: float) -> str:
    """Format `probability` as a percentage with one decimal, without rounding it to 0% or to 100%."""
    if not 0 < probability < 1 - _PROBABILITY_ROUNDING_TOLERANCE:
        return f"{probability:.0%}"
    if probability < 0.001:
        return "<0.1%"
    if probability > 0.999:
        return ">99.9%"
    return f"{probability:.1%}"


def escape_control_characters(value: object) -> str:
    """Convert `value` to text, and escape the characters that XML forbids or that break or reorder a line."""
    return re.sub(_CONTROL_CHARACTER_PATTERN, lambda match: ascii(match[0])[1:-1], str(value))


def _describe_omitted_rows(row_count: int) -> str:
    return f"... and {row_count - MAX_ROWS:,} more rows" if row_count > MAX_ROWS else ""


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "" if value is None else str(value)


def _quote_unprintable(text: str) -> str:
    """Return the repr of `text` if it has control characters, which a terminal would interpret."""
    return text if text.isprintable() else repr(text)


def _escape_html(value: object) -> str:
    from html import escape

    return escape(escape_control_characters(_format_cell(value)))
