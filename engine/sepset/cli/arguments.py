"""Options that several commands share, and the parsing of model and evidence arguments."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import click

import sepset as ss
from sepset.utils.names import format_values, suggestion
from sepset.utils.typing import Name

_ENCODING_KEY = "sepset.model_encoding"
_ENCODING_FLAG_KEY = "sepset.model_encoding_flag"


def combine_decorators[Command: Callable[..., Any]](*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Return one decorator that is equivalent to stacking `decorators` from top to bottom."""

    def apply_decorators(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def build_encoding_option[Command: Callable[..., Any]](flag: str) -> Callable[[Command], Command]:
    """Return the option for the encoding of MODEL. `load_object` applies its value, so the command does not get it."""

    def store_encoding(context: click.Context, parameter: click.Parameter, encoding: str | None) -> None:
        context.meta[_ENCODING_KEY] = encoding
        context.meta[_ENCODING_FLAG_KEY] = flag

    help_text = "The text encoding of MODEL, such as cp1252. The default is UTF-8."
    return click.option(flag, metavar="NAME", help=help_text, expose_value=False, callback=store_encoding)


def get_model_encoding() -> str | None:
    """Return the value of the running command's option from `build_encoding_option`."""
    return click.get_current_context().meta.get(_ENCODING_KEY)


evidence_option = click.option(
    "--given", "-g", "observations", multiple=True, metavar="NAME=LABEL...", help="The observed values of variables."
)
encoding_option = build_encoding_option("--encoding")
inference_options = combine_decorators(
    click.option("--backend", help="A name from `sepset backends`. The default is the cheapest exact backend."),
    click.option("--approximate", is_flag=True, help="Use approximate inference if exact inference is too costly."),
    click.option(
        "--time-limit", type=float, metavar="SECONDS", help="Return an estimate within this time, converged or not."
    ),
    click.option("--seed", type=int, help="The random seed, for reproducible samples and estimates."),
    click.option(
        "--memory-limit", type=float, metavar="BYTES", help="The memory limit, such as 2e9. The default is half of RAM."
    ),
)


def drop_unset_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options whose value is not None, so that the library's defaults apply to the others."""
    return {name: value for name, value in options.items() if value is not None}


def check_output_path(output_path: str | None, *input_paths: str | None) -> None:
    """Raise UsageError if writing to `output_path` would overwrite one of `input_paths`."""
    if output_path is None or not os.path.exists(output_path):
        return
    for input_path in input_paths:
        if input_path and os.path.isfile(input_path) and os.path.samefile(input_path, output_path):
            raise click.UsageError(
                f"The output would replace {input_path!r}, which this command reads. Name another file."
            )


def load_model(source: str) -> ss.Model:
    """Return the result of `load_object`, or raise ClickException if it is not a model."""
    model = load_object(source)
    if not isinstance(model, ss.Model):
        advice = " Use `sepset crf tag`." if hasattr(model, "predict_marginals") else ""
        raise click.ClickException(f"{source!r} holds a {type(model).__name__}, not a model.{advice}")
    return model


def load_object(source: str, format_name: str | None = None) -> Any:
    """Return the model or estimator in the file `source`, or the example model with that name."""
    example_names = ss.examples.__all__
    if source.lower() in example_names and not os.path.isfile(source):
        return getattr(ss.examples, source.lower())()
    if not os.path.exists(source):
        message = f"{source!r} is neither a file nor an example. The examples are {format_values(example_names)}."
        raise click.ClickException(message + suggestion(source, example_names))
    try:
        return ss.read(source, format_name, encoding=get_model_encoding())
    except ss.FormatError as error:
        flag = click.get_current_context().meta.get(_ENCODING_FLAG_KEY)
        advice = f"pass {flag}" if flag else "convert it with `sepset convert --encoding`"
        raise ss.FormatError(str(error).replace("pass encoding=", advice)) from None


def parse_query_arguments(
    model: ss.Model, arguments: Sequence[str], observations: Iterable[str]
) -> tuple[Any, dict[Name, str]]:
    """Return the query variables, or None if there are none, and the evidence.

    For `--given A=a B=b`, click passes only A=a in `observations`, and B=b among the positional `arguments`.
    """
    targets = []
    all_observations = list(observations)
    for argument in arguments:
        if "=" in argument and not model.domain.name_matcher.find_matches(argument):
            all_observations.append(argument)
        else:
            targets.append(argument)
    return targets or None, _parse_evidence(model, all_observations)


def _parse_evidence(model: ss.Model, observations: Iterable[str]) -> dict[Name, str]:
    """Parse observations of the form NAME=LABEL. Names and labels may contain `=`, as in CO2Report=>=7.5."""
    evidence: dict[Name, str] = {}
    for text in observations:
        equals_offsets = [offset for offset, character in enumerate(text) if character == "="]
        if not equals_offsets:
            raise click.UsageError(f"--given takes NAME=LABEL, but got {text!r}.")
        name_ends = (offset for offset in equals_offsets if model.domain.name_matcher.find_matches(text[:offset]))
        name_end = next(name_ends, equals_offsets[0])
        name = model.variables[model.domain.get_index(text[:name_end])]
        if name in evidence:
            raise click.UsageError(f"{name!r} is given twice.")
        evidence[name] = text[name_end + 1 :]
    return evidence
