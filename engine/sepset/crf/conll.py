"""The reader of CoNLL files, which have a token on each line and a blank line after each sentence."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from sepset.crf.sequences import Document
from sepset.crf.token_columns import TokenColumns
from sepset.errors import FormatError, InvalidArgument
from sepset.utils.files import FilePath, decode, unpacked

_DOCUMENT_MARKER = "-DOCSTART-"
_DOCUMENT_PREFIXES = (_DOCUMENT_MARKER, "# newdoc")
_METADATA_PREFIXES = ("#", _DOCUMENT_MARKER)
_CONLL_U_COLUMN_COUNT = 10
_CONLL_U_ID_PATTERN = re.compile(r"\d+([-.]\d+)?")  # a word, a multiword range, or an empty node


def read_conll(
    path: FilePath,
    token: int | Iterable[int] = 0,
    label: int | None = -1,
    *,
    documents: bool = False,
    encoding: str = "UTF-8",
) -> tuple[list[Any], list[Any]]:
    r"""Read the tokens and the labels of a file with a token on each line and a blank line after each sentence.

    Columns are separated by tabs, or otherwise by spaces. A line that starts with `#` is a comment, unless it has the
    form of a token line.

    Parameters
    ----------
    path : str or path
        The file, which may be gzipped.
    token : int or list of int, default 0
        The index of the column of words. With a list, each token is a `TokenColumns`: the first column is the word, and
        the others are additional features.
    label : int or None, default -1
        The index of the column of labels. With None, `y` is empty.
    documents : bool, default False
        Whether each sequence is a `Document` instead of a sentence. `-DOCSTART-` and `# newdoc` separate documents.
    encoding : str, default "UTF-8"
        The text encoding of the file.

    Returns
    -------
    X, y : list
        The tokens and the labels of each sequence.

    Raises
    ------
    FormatError
        If the file has no tokens, lacks a requested column, or has lines with different numbers of columns.
    Unsupported
        If `token` or `label` is not a column index.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> from sepset.crf import read_conll
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = Path(directory, "train.conll")
    ...     _ = path.write_text("Ann B-PER\nleft O\n")
    ...     read_conll(path)
    ([['Ann', 'left']], [['B-PER', 'O']])
    """
    token_columns = list(token) if isinstance(token, Iterable) else [token]
    if not token_columns or not all(type(column) is int for column in (*token_columns, label or 0)):
        raise InvalidArgument(f"token and label must be column indices, but got {token!r} and {label!r}.")
    try:
        table = _parse_table(decode(unpacked(path), encoding), token_columns, label)
        _reject_quoted_cells(table)
    except FormatError as error:
        raise FormatError(f"Cannot read {os.fspath(path)}: {error}") from None
    tokens: list[Any] = table.get_column(token_columns[0])
    if isinstance(token, Iterable):
        names = list(map(str, token_columns))
        rows = zip(*map(table.get_column, token_columns), strict=True)
        tokens = [TokenColumns(zip(names, cells, strict=True)) for cells in rows]
    X = table.split_token_values(tokens, documents)
    if label is None:
        return X, []
    return X, table.split_token_values(table.get_column(label), documents)


class _ConllTable(NamedTuple):
    """The token lines of a file."""

    cells: list[str]
    """The cells of all tokens, concatenated. A list for each token would slow down the garbage collector."""
    column_count: int
    document_bounds: list[list[int]]
    """For each document, the token index at which each of its sentences starts, and at which the last one stops."""

    def get_column(self, column_index: int) -> list[str]:
        return self.cells[column_index % self.column_count :: self.column_count]

    def split_token_values(self, values: list[Any], as_documents: bool) -> list[Any]:
        """Split a list with a value for each token into nonempty sentences or documents."""
        documents = []
        for bounds in self.document_bounds:
            documents.append([values[start:stop] for start, stop in pairwise(bounds) if start < stop])
        if as_documents:
            return [Document(sentences) for sentences in documents if sentences]
        return list(chain.from_iterable(documents))


def _parse_table(text: str, token_columns: list[int], label_column: int | None) -> _ConllTable:
    if label_column is None:
        required_columns = token_columns
        label_column = -1  # the last column still helps to recognize comments
    else:
        required_columns = [*token_columns, label_column]
    lines = [line.strip(" \t") for line in text.split("\n")]
    token_lines = [line for line in lines if line and not line.startswith(_METADATA_PREFIXES)]
    if not token_lines:
        raise FormatError("it has no tokens.")
    split_line = _choose_splitter(token_lines)
    column_count = Counter(map(len, map(split_line, token_lines))).most_common(1)[0][0]
    _require_columns(required_columns, column_count)

    @cache
    def collect_labels() -> set[str]:
        rows = map(split_line, lines)
        return {"#"} | {cells[label_column] for cells in rows if len(cells) == column_count and cells[0] != "#"}

    is_conll_u = column_count >= _CONLL_U_COLUMN_COUNT and all(
        _CONLL_U_ID_PATTERN.fullmatch(split_line(line)[0]) for line in token_lines
    )
    all_cells: list[str] = []
    document_bounds = [[0]]
    for line_number, line in enumerate(lines, 1):
        if not line:
            document_bounds[-1].append(len(all_cells) // column_count)
            continue
        cells = split_line(line)
        if line.startswith(_METADATA_PREFIXES):
            token_count = len(all_cells) // column_count
            if line.startswith(_DOCUMENT_PREFIXES):
                document_bounds[-1].append(token_count)
                document_bounds.append([token_count])
                continue
            is_within_sentence = token_count > document_bounds[-1][-1]
            if _is_comment(cells, column_count, label_column, collect_labels, is_within_sentence):
                continue
        if len(cells) != column_count:
            raise FormatError(
                f"line {line_number}: it has {len(cells)} columns, but most lines have {column_count}: {line!r:.60}."
            )
        if not is_conll_u or cells[0].isdigit():  # skip the multiword ranges and empty nodes of CoNLL-U
            all_cells += cells
    document_bounds[-1].append(len(all_cells) // column_count)
    return _ConllTable(all_cells, column_count, document_bounds)


def _require_columns(columns: list[int], column_count: int) -> None:
    """Raise `FormatError` unless `columns` are distinct, valid indices."""
    valid_indices = {column % column_count for column in columns if -column_count <= column < column_count}
    if len(valid_indices) < len(columns):
        noun = "columns" if column_count > 1 else "column"
        raise FormatError(
            f"its lines have {column_count} {noun}, separated by spaces or tabs, so {columns} are not distinct, valid "
            "column indices. For a file without labels, pass label=None to read_conll."
        )


def _reject_quoted_cells(table: _ConllTable) -> None:
    """Raise `FormatError` for a quoted column. CoNLL has no quoting, so the quotes would become part of each value."""
    for column_index in range(table.column_count):
        cells = islice(table.cells, column_index, None, table.column_count)
        if table.cells and all(len(cell) > 2 and cell[0] == cell[-1] == '"' for cell in cells):
            raise FormatError(
                f"every cell of column {column_index} is quoted, as in {table.cells[column_index]}. "
                "Save the file without quoting."
            )


def _choose_splitter(lines: list[str]) -> Callable[[str], list[str]]:
    """Return a function that splits a line at tabs if most lines have one, and otherwise at spaces.

    Between tabs, a token may contain spaces. Other whitespace, such as a no-break space, is never a separator.
    """
    text = "\n".join(lines)
    tab_line_count = sum(["\t" in line for line in lines])
    if 2 * tab_line_count > len(lines):
        separator = "\t"
        irregular_separators = (" \t", "\t ")
        pattern = re.compile(" *\t *")
    else:
        separator = " "
        irregular_separators = ("  ", "\t")
        pattern = re.compile("[ \t]+")
    if any(substring in text for substring in irregular_separators):
        return pattern.split
    # `str.split` is faster than the pattern. Lines that start with # are not among `lines`, so they may be irregular.
    return lambda line: pattern.split(line) if line[:1] == "#" else line.split(separator)


def _is_comment(
    cells: list[str],
    column_count: int,
    label_column: int,
    collect_labels: Callable[[], set[str]],
    is_within_sentence: bool,
) -> bool:
    """Return whether a line that starts with # is a comment, and not a token such as a hashtag.

    A comment such as "# note" may have the expected number of columns, but its label occurs on no token line.
    """
    if len(cells) != column_count:
        return cells[0].partition(" ")[0] == "#" or not is_within_sentence
    if cells[0] != "#" or is_within_sentence or column_count == 1:
        return False
    return cells[label_column] not in collect_labels() or cells[2:3] == ["="]
