"""The `sepset crf` commands, which train, apply and evaluate sequence taggers."""

import os
import sys
from itertools import chain
from typing import Any

import click

import sepset as ss
from sepset.cli.arguments import check_output_path, combine_decorators, drop_unset_options
from sepset.cli.group import CommandGroup, main
from sepset.cli.tokenizer import looks_like_sentences, tokenize_sentence
from sepset.utils.files import decode, unpacked
from sepset.utils.formatting import format_text_table
from sepset.utils.names import format_values

_input_options = combine_decorators(
    click.argument("paths", metavar="FILE...", nargs=-1, required=True),
    click.option(
        "--token",
        "token_columns",
        type=int,
        multiple=True,
        help="The zero-based index of the token column. Repeat it to add columns, such as parts of speech. "
        "The default is 0, or the columns of a tagger that was trained on several.",
    ),
    click.option("--encoding", default="UTF-8", show_default=True, help="The text encoding of the files."),
)
_label_option = click.option(
    "--label", "label_column", default=-1, help="The index of the label column. The default is the last column."
)


@main.group("crf", cls=CommandGroup)  # With this class, error messages name the options of the subcommands.
def run_crf_command() -> None:
    """Train and apply sequence taggers. A FILE has a token on each line, and a blank line after each sentence."""


@run_crf_command.command("train")
@_input_options
@_label_option
@click.option("--output", "-o", "output_path", required=True, metavar="TAGGER", help="The .sepset file to write.")
@click.option("--c1", type=float, help="The L1 penalty.")
@click.option("--c2", type=float, help="The L2 penalty.")
@click.option(
    "--max-iter", type=int, help="The maximum number of iterations. By default, training runs to convergence."
)
@click.option("--skip-edges", is_flag=True, help="Connect the mentions of a capitalized word in each document.")
def train_tagger(
    paths: tuple[str, ...],
    token_columns: tuple[int, ...],
    label_column: int,
    encoding: str,
    output_path: str,
    **options: Any,
) -> None:
    """Train a tagger on labeled files."""
    from sepset.crf import SequenceCRF

    if not output_path.lower().removesuffix(".gz").endswith(".sepset"):
        raise click.UsageError(f"--output must end in .sepset or .sepset.gz, but got {output_path!r}.")
    check_output_path(output_path, *paths)
    X, y = _read_documents(paths, token_columns, label_column, encoding)
    tagger = SequenceCRF(**drop_unset_options(options)).fit(X, y)
    ss.write(tagger, output_path)
    token_count = sum(map(len, X))
    click.echo(f"Learned {len(tagger.classes_):,} labels from {token_count:,} tokens. Saved {output_path}.")


@run_crf_command.command("tag")
@click.argument("tagger_path", metavar="TAGGER")
@_input_options
@click.option(
    "--text", "is_raw_text", is_flag=True, help="Read each line as a sentence. The FILE - is then standard input."
)
def tag_files(
    tagger_path: str, paths: tuple[str, ...], token_columns: tuple[int, ...], encoding: str, is_raw_text: bool
) -> None:
    """Print each token with its predicted label."""
    tagger = _load_tagger(tagger_path)
    if is_raw_text and tagger.token_columns_:
        raise click.UsageError(
            f"--text gives only words, but {tagger_path!r} was trained on the columns "
            f"{format_values(tagger.token_columns_)}. Give a file with those columns, or train with a single --token."
        )
    if is_raw_text:
        X = [_read_sentences(path, encoding) for path in paths]
    else:
        if not token_columns and not tagger.token_columns_:
            _reject_sentence_files(paths, encoding, tagger)
        X, _ = _read_documents_for_tagger(tagger, paths, token_columns, None, encoding)
    document_header = "-DOCSTART-\tO\n\n" if len(X) > 1 else ""
    for document, labels in zip(X, tagger.predict(X), strict=True):
        tokens = [token if isinstance(token, str) else "\t".join(token.values()) for token in document]
        lines = [f"{token}\t{label}\n" for token, label in zip(tokens, labels, strict=True)]
        for sentence_end in document.starts[1:]:
            lines[sentence_end - 1] += "\n"
        click.echo(document_header + "".join(lines), nl=False)


@run_crf_command.command("evaluate")
@click.argument("tagger_path", metavar="TAGGER")
@_input_options
@_label_option
def evaluate_tagger(
    tagger_path: str, paths: tuple[str, ...], token_columns: tuple[int, ...], label_column: int, encoding: str
) -> None:
    """Print the entity scores and the token accuracy of a tagger on labeled files."""
    from sepset.crf import entity_scores
    from sepset.crf.tag_schemes import compute_token_accuracy

    tagger = _load_tagger(tagger_path)
    X, y = _read_documents_for_tagger(tagger, paths, token_columns, label_column, encoding)
    tagger_labels = list(map(str, tagger.classes_))  # The labels in a file are strings.
    if set(tagger_labels).isdisjoint(chain.from_iterable(y)):
        raise click.ClickException(
            f"The files have none of the tagger's labels, which are {format_values(tagger_labels)}. "
            "Give a token on each line, and name the column of its label with --label."
        )
    predictions = [list(map(str, labels)) for labels in tagger.predict(X)]
    scores = entity_scores(y, predictions)
    if len(scores) > 1:
        click.echo(format_text_table(["kind", *scores], scores.round(4).itertuples()))
    click.echo(f"{compute_token_accuracy(y, predictions):.2%} of the tokens are right.")


def _read_documents_for_tagger(
    tagger: Any, paths: tuple[str, ...], token_columns: tuple[int, ...], label_column: int | None, encoding: str
) -> tuple[list[Any], list[Any]]:
    """Read CoNLL files whose `token_columns` correspond, in order, to the columns that `tagger` was trained on."""
    from sepset.crf import TokenColumns

    column_names = tagger.token_columns_
    if column_names is None:
        return _read_documents(paths, token_columns, label_column, encoding)
    if not token_columns and all(str(name).removeprefix("-").isdecimal() for name in column_names):
        token_columns = tuple(map(int, column_names))
    if len(token_columns) != len(column_names):
        raise click.UsageError(
            f"The tagger was trained on the columns {format_values(column_names)}, but got {len(token_columns)} "
            "--token options. Give one for each column, in that order."
        )
    X, y = _read_documents(paths, token_columns, label_column, encoding)
    for document in X:
        rows = [token.values() if isinstance(token, dict) else [token] for token in document]
        document[:] = [TokenColumns(zip(column_names, row, strict=True)) for row in rows]
    return X, y


def _read_documents(
    paths: tuple[str, ...], token_columns: tuple[int, ...], label_column: int | None, encoding: str
) -> tuple[list[Any], list[Any]]:
    """Return the documents in CoNLL files, and their labels."""
    from sepset.crf import read_conll

    column_selection = token_columns if len(token_columns) > 1 else next(iter(token_columns), 0)
    X: list[Any] = []
    y: list[Any] = []
    for path in paths:
        documents, labels = read_conll(path, column_selection, label_column, documents=True, encoding=encoding)
        X += documents
        y += labels
    return X, y


def _read_text(path: str, encoding: str) -> str:
    try:
        content = sys.stdin.buffer.read() if path == "-" else unpacked(path)
        return decode(content, encoding)
    except ss.FormatError as error:
        raise ss.FormatError(f"Cannot read {path}: {error}") from None


def _read_sentences(path: str, encoding: str) -> Any:
    """Return a `Document` with a sentence for each nonempty line of a file."""
    from sepset.crf import Document

    sentences = map(tokenize_sentence, _read_text(path, encoding).split("\n"))
    return Document(filter(None, sentences))


def _reject_sentence_files(paths: tuple[str, ...], encoding: str, tagger: Any) -> None:
    """Raise ClickException for a file of sentences, of which the column reader would keep only the first words."""
    for path in filter(os.path.isfile, paths):  # A pipe can be read only once.
        if looks_like_sentences(_read_text(path, encoding), set(map(str, tagger.classes_))):
            raise click.ClickException(
                f"The lines of {path} look like sentences. If they are, pass --text. "
                "If they are columns, select the token column with --token."
            )


def _load_tagger(path: str) -> Any:
    tagger = ss.read(path)
    if not hasattr(tagger, "predict_marginals"):
        raise click.ClickException(f"{path!r} holds no tagger. Create one with `sepset crf train`.")
    return tagger
