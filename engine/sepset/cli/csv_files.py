"""The options and helpers with which commands read and write CSV files."""

from __future__ import annotations

import csv
from typing import TYPE_CHECKING, Any

import click

import sepset as ss
from sepset.cli.arguments import combine_decorators, drop_unset_options

if TYPE_CHECKING:
    import pandas as pd

LOSSY_OPTIONS = ("missing", "decimal", "skip_lines", "odd_rows")
"""With any of these options, the frame that is read does not preserve the entire content of the file."""
_READER_OPTIONS = (*LOSSY_OPTIONS, "names", "trust_header", "separator", "encoding")

csv_input_options = combine_decorators(
    click.option("--names", metavar="A,B,...", help="The name of each column, if CASES has no header."),
    click.option("--trust-header", is_flag=True, help="Use the first row as the header, even if it looks like a case."),
    click.option("--missing", multiple=True, metavar="TEXT", help="A marker for a missing value, such as NA."),
    click.option(
        "--separator", metavar="CHARACTER", help="The cell separator. By default, a comma, semicolon, tab or bar."
    ),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, as in 1.5 or 1,5."),
    click.option("--skip-lines", type=click.IntRange(0), metavar="COUNT", help="The number of lines above the header."),
    click.option(
        "--odd-rows", type=click.Choice(["drop", "keep"]), help="How to handle rows that look like units or totals."
    ),
    click.option("--encoding", metavar="NAME", help="The text encoding of CASES. The default is UTF-8."),
)
csv_output_option = click.option(
    "--output", "-o", "output_path", metavar="FILE", help="The CSV file to write. The default is standard output."
)


def split_list(text: str) -> list[str]:
    """Split an option's value at its commas. An item that contains a comma can be quoted, as in CSV."""
    [items] = csv.reader([" ".join(text.splitlines())], skipinitialspace=True)
    return [item.strip() for item in items]


def read_input_cases(path: str, options: dict[str, Any], keeps_row_numbers: bool = False) -> pd.DataFrame:
    """Read a CSV file, and remove the values of `csv_input_options` from `options`.

    With `keeps_row_numbers`, an unnamed first column of row numbers is retained as the column "". The index counts the
    rows from 1, for error messages.
    """
    import pandas as pd

    reader_options = {name: options.pop(name) for name in _READER_OPTIONS}
    if reader_options["names"] is not None:
        reader_options["names"] = split_list(reader_options["names"])
    frame = ss.read_cases(path, **drop_unset_options(reader_options))
    if keeps_row_numbers and not isinstance(frame.index, pd.RangeIndex):
        frame.insert(0, "", frame.index)
    return frame.set_axis(range(1, len(frame) + 1))


def write_output_cases(frame: pd.DataFrame, output_path: str | None) -> None:
    """Write `frame` as CSV to `output_path`, or to standard output if that is None."""
    if output_path is not None:
        ss.write_cases(frame, output_path)
        return
    from sepset.io.csv import encode_csv_batches

    for batch in encode_csv_batches(frame):
        click.echo(batch, nl=False)
