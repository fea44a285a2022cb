"""The `sepset uai` command, which solves the tasks of the UAI inference competitions.

The competitions' files refer to variables and states by index.
"""

import math
from collections.abc import Iterator
from typing import Any

import click

import sepset as ss
from sepset.cli.arguments import (
    check_output_path,
    drop_unset_options,
    encoding_option,
    get_model_encoding,
    inference_options,
    load_model,
)
from sepset.cli.group import main
from sepset.io.model_files import find_format
from sepset.utils.files import write_file_atomically
from sepset.utils.typing import Name


@main.command("uai")
@click.argument("task", metavar="TASK", type=click.Choice(["PR", "MAR", "MPE", "MAP", "MMAP"], case_sensitive=False))
@click.argument("source", metavar="MODEL")
@click.option("--evidence", "-e", "evidence_path", metavar="FILE", help="An .evid file. The default is no evidence.")
@click.option("--query", "-q", "query_path", metavar="FILE", help="A .query file, for MMAP.")
@click.option(
    "--output", "-o", "output_path", metavar="FILE", help="The result file to write. The default is standard output."
)
@encoding_option
@inference_options
def solve_uai_task(
    task: str, source: str, evidence_path: str | None, query_path: str | None, output_path: str | None, **options: Any
) -> None:
    """Solve a TASK of the UAI competitions, and write its result file.

    PR is log10 of Z with the evidence applied, MAR is every marginal, MPE (or MAP) is the most probable assignment,
    and MMAP is that of the query variables. --encoding also applies to the evidence and query files.
    """
    if (task == "MMAP") != (query_path is not None):
        raise click.UsageError("MMAP needs --query, and no other task takes it.")
    check_output_path(output_path, source, evidence_path, query_path)
    model = load_model(source)
    encoding = get_model_encoding()
    if model.continuous:
        raise click.ClickException(f"The tasks need discrete variables, but {model.continuous[0]!r} is continuous.")
    uai_format: Any = find_format(source, "uai")
    observed_codes = uai_format.read_evidence(evidence_path, encoding=encoding) if evidence_path else {}
    evidence = dict(_decode_observation(model, index, code, evidence_path) for index, code in observed_codes.items())
    query_indices = uai_format.read_query(query_path, encoding=encoding) if query_path else []
    query_variables = [_get_variable(model, index, query_path) for index in query_indices]
    inference = ss.infer(model, **drop_unset_options(options))
    result_line = " ".join(map(str, _compute_result_fields(task, inference, evidence, query_variables)))
    text = f"{task}\n{result_line}\n"
    if output_path is None:
        click.echo(text, nl=False)
    else:
        write_file_atomically(output_path, text.encode())


def _get_variable(model: ss.Model, variable_index: int, path: str | None) -> Name:
    """Return the variable at an index that the file `path` contains."""
    variable_count = len(model.variables)
    if variable_index >= variable_count:
        raise click.ClickException(
            f"{path} has variable {variable_index}, but the model's are 0 to {variable_count - 1}."
        )
    return model.variables[variable_index]


def _decode_observation(model: ss.Model, variable_index: int, code: int, path: str | None) -> tuple[Name, Name]:
    """Return the variable and the label of an observation that the file `path` contains."""
    name = _get_variable(model, variable_index, path)
    labels = model.states[name]
    if code >= len(labels):
        raise click.ClickException(
            f"{path} gives variable {variable_index} state {code}, but it has 0 to {len(labels) - 1}."
        )
    return name, labels[code]


def _compute_result_fields(
    task: str, inference: ss.Inference, evidence: dict[Name, Name], query_variables: list[Name]
) -> Iterator[object]:
    """Yield the numbers on the result line of `task`."""
    domain = inference.model.domain
    if task == "PR":
        yield float(inference.log_partition(evidence)) / math.log(10)
    elif task == "MAR":
        yield len(domain)
        for marginal in inference.marginals(evidence).values():
            yield len(marginal)
            yield from marginal.values.tolist()
    elif task == "MMAP":
        yield len(query_variables)
        if query_variables:
            assignment = inference.marginal_map(query_variables, evidence)
            for name, variable_index in zip(query_variables, domain.get_indices(query_variables), strict=True):
                yield variable_index
                yield domain.encode_label(variable_index, assignment[name])
    else:
        yield len(domain)
        yield from inference.mpe(evidence).to_array().ravel().tolist()
