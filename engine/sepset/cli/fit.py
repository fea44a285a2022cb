"""The `sepset fit` command, which learns a model from a CSV file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click

import sepset as ss
from sepset.cli.arguments import build_encoding_option, drop_unset_options, load_model
from sepset.cli.csv_files import csv_input_options, read_input_cases, split_list
from sepset.cli.group import main
from sepset.data.domain import Domain
from sepset.io.model_files import find_format
from sepset.utils.names import format_values, to_canonical_form

if TYPE_CHECKING:
    import pandas as pd

_MAX_TYPICAL_LABELS = 20
"""A column with more labels may be an identifier or a measurement."""
_SHARED_SEARCH_OPTIONS = ("states", "continuous", "seed", "time_limit")
_SEARCH_ARGUMENTS_BY_FLAG = {"max_parents": "max_parents", "search": "method", "score": "score", "test": "test"}


@main.command("fit")
@click.argument("paths", metavar="[MODEL] CASES", nargs=-1, required=True)
@click.option(
    "--output", "-o", "output_path", required=True, metavar="FILE", help="The model file. Its suffix gives the format."
)
@click.option(
    "--edge", "-e", "edges", multiple=True, nargs=2, metavar="PARENT CHILD", help="An edge, if there is no MODEL."
)
@click.option("--max-parents", type=click.IntRange(0), metavar="COUNT", help="The parent limit in structure learning.")
@click.option("--search", metavar="NAME", help="The search in structure learning. `sepset backends` lists the names.")
@click.option("--score", metavar="NAME", help="The score in structure learning.")
@click.option("--test", metavar="NAME", help="The independence test in structure learning, for a search that uses one.")
@click.option("--method", metavar="NAME", help="The parameter learner. By default, it follows from the model.")
@click.option("--backend", metavar="NAME", help="The backend that computes expected counts, which may be approximate.")
@click.option(
    "--prior", type=float, metavar="COUNT", help="The pseudo-count per entry: 1 by default, 0 for maximum likelihood."
)
@click.option("--continuous", multiple=True, metavar="NAME", help="A column of integers to treat as continuous.")
@click.option("--states", multiple=True, nargs=2, metavar="NAME A,B,...", help="All the labels of a variable.")
@click.option("--ignore", multiple=True, metavar="NAME", help="A column to exclude, such as an identifier.")
@click.option("--update", is_flag=True, help="Include the rows of the earlier fits of a .sepset MODEL.")
@click.option("--iterations", type=int, help="Save the fit after this many iterations, converged or not.")
@click.option(
    "--time-limit", type=float, metavar="SECONDS", help="Stop the structure search and the fit after this time each."
)
@click.option("--seed", type=int, help="The random seed for missing values and hidden variables. The default is 0.")
@csv_input_options
@build_encoding_option("--model-encoding")
def fit_model(paths: tuple[str, ...], output_path: str, edges: tuple[Any, ...], **options: Any) -> None:
    """Learn a model's parameters from a CSV file of CASES, which may have missing values.

    The structure is that of MODEL, or the one that --edge lists. Without either, it is learned too.
    """
    has_model = len(paths) == 2
    search_options = drop_unset_options({name: options.pop(flag) for flag, name in _SEARCH_ARGUMENTS_BY_FLAG.items()})
    structure_option_count = sum([has_model, bool(edges), bool(search_options)])
    if len(paths) > 2 or structure_option_count > 1:
        raise click.UsageError(
            "Give one file of cases, and at most one of MODEL, --edge and the options of structure learning "
            "(--max-parents, --search, --score and --test)."
        )
    find_format(output_path)  # Report a misspelled suffix before the fit.
    frame = _drop_columns(read_input_cases(paths[-1], options), options.pop("ignore"))
    declared_states = {name: split_list(labels) for name, labels in options["states"]}
    options["states"] = declared_states or None
    structure: Any
    if has_model:
        structure = load_model(paths[0])
    elif edges:
        structure = list(edges)
    else:
        search_options |= drop_unset_options({name: options[name] for name in _SHARED_SEARCH_OPTIONS})
        structure = ss.learn_structure(frame, **search_options)
    model = ss.fit(structure, frame, **drop_unset_options(options))
    if not has_model:
        for message in _generate_label_warnings(model, frame, declared_states):
            click.echo(f"Warning: {message}", err=True)
    ss.write(model, output_path)
    fit_summary = repr(model.fit_info).strip("<>")
    click.echo(f"Saved {output_path}: {len(model.variables):,} variables, {fit_summary}.")


def _drop_columns(frame: pd.DataFrame, names: tuple[str, ...]) -> pd.DataFrame:
    """Return `frame` without the columns that match `names`, by the rules for matching variable names."""
    column_indices = Domain(dict.fromkeys(frame.columns, ())).get_indices(names)
    return frame.drop(columns=frame.columns[list(column_indices)])


def _generate_label_warnings(model: ss.Model, frame: pd.DataFrame, declared_names: Iterable[str]) -> Iterator[str]:
    """Yield warnings about inferred labels that may be missing values, identifiers or measurements."""
    declared_forms = set(map(to_canonical_form, declared_names))
    states = {name: labels for name, labels in model.states.items() if to_canonical_form(name) not in declared_forms}
    variable_by_marker = {}
    from sepset.io.csv import MISSING_VALUE_MARKERS

    for name, labels in states.items():
        for label in labels:
            if str(label).lower() in MISSING_VALUE_MARKERS:
                variable_by_marker[label] = name
    for marker, name in variable_by_marker.items():
        yield f"{marker!r} counts as a label, as in {name!r}. If it is a missing value, pass --missing {marker!r}."
    identifier_names = []
    integer_names = []
    for name, labels in states.items():
        if len(labels) <= _MAX_TYPICAL_LABELS:
            continue
        if len(labels) == frame[name].count():
            identifier_names.append(name)
        elif not isinstance(to_canonical_form(labels[-1]), str):  # Numbers sort first, so all labels are numbers.
            integer_names.append(name)
    if identifier_names:
        yield (
            f"No label occurs twice in {format_values(identifier_names)}. "
            "Pass --ignore for an identifier, or else --continuous."
        )
    if integer_names:
        yield (
            f"Each integer is a separate label in {format_values(integer_names)}. For a measurement, pass --continuous."
        )
