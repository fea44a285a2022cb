"""The `sepset query`, `sepset sample` and `sepset backends` commands."""

import json
from typing import Any

import click

import sepset as ss
from sepset.cli.arguments import (
    check_output_path,
    drop_unset_options,
    encoding_option,
    evidence_option,
    inference_options,
    load_model,
    parse_query_arguments,
)
from sepset.cli.csv_files import csv_output_option, write_output_cases
from sepset.cli.group import main
from sepset.results.densities import Density


@main.command("query")
@click.argument("source", metavar="MODEL")
@click.argument("arguments", metavar="[VARIABLE]...", nargs=-1)
@evidence_option
@encoding_option
@inference_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def query_marginals(
    source: str, arguments: tuple[str, ...], observations: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Print the posterior of each VARIABLE, or of all variables.

    MODEL is a file, or one of the examples: asia, misconception, sprinkler, student, voting.
    """
    model = load_model(source)
    targets, evidence = parse_query_arguments(model, arguments, observations)
    marginals = ss.infer(model, **drop_unset_options(options)).marginals(evidence, targets)
    if as_json:
        click.echo(json.dumps(_build_report(marginals)))
    else:
        click.echo(marginals.format_table())


@main.command("sample")
@click.argument("source", metavar="MODEL")
@click.argument("arguments", metavar="[VARIABLE]...", nargs=-1)
@click.option(
    "--count", "-n", "row_count", default=1000, show_default=True, type=click.IntRange(0), help="The number of rows."
)
@evidence_option
@csv_output_option
@encoding_option
@inference_options
def sample_cases(
    source: str,
    arguments: tuple[str, ...],
    row_count: int,
    observations: tuple[str, ...],
    output_path: str | None,
    seed: int | None,
    **options: Any,
) -> None:
    """Sample cases from a model, as CSV with a column for each VARIABLE, or for all variables."""
    check_output_path(output_path, source)
    model = load_model(source)
    targets, evidence = parse_query_arguments(model, arguments, observations)
    inference = ss.infer(model, **drop_unset_options(options))
    write_output_cases(inference.sample(row_count, evidence, variables=targets, seed=seed), output_path)


@main.command("backends")
def list_backends() -> None:
    """List the backends and the other registered objects, and any plugin that failed to load."""
    click.echo(repr(ss.backends()))


def _build_label_mapping(labels: Any, values: Any) -> dict[Any, float]:
    """Map `labels` to `values`. Labels that `json` cannot use as keys, such as dates and intervals, become strings."""
    keys = [label if isinstance(label, str | int | float) else str(label) for label in labels]
    return dict(zip(keys, values.tolist(), strict=True))


def _build_report(marginals: Any) -> dict[str, Any]:
    """Return the JSON document that `sepset query --json` prints."""
    summaries = {}
    for name, marginal in marginals.items():
        if isinstance(marginal, Density):
            summaries[name] = {"mean": marginal.mean, "sd": marginal.sd}
        else:
            summaries[name] = _build_label_mapping(marginal, marginal.values)
    report = {"marginals": summaries, "backend": marginals.info.backend, "exact": marginals.info.exact}
    if not marginals.info.exact:
        report["converged"] = marginals.info.converged
    if marginals.info.stderr is not None:
        standard_errors = {}
        for name, marginal in marginals.items():
            if isinstance(marginal, Density):
                standard_errors[name] = {"mean": marginal.info.stderr}
            else:
                standard_errors[name] = _build_label_mapping(marginal, marginal.info.stderr)
        report["stderr"] = standard_errors
    return report
