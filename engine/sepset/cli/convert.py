"""The `sepset convert` command, which converts a model between file formats."""

import click

import sepset as ss
from sepset.cli.arguments import encoding_option, load_object
from sepset.cli.group import main


@main.command("convert")
@click.argument("source", metavar="MODEL")
@click.argument("output_path", metavar="OUTPUT")
@click.option("--from", "source_format", metavar="FORMAT", help="The format of MODEL. By default, its suffix gives it.")
@click.option("--to", "output_format", metavar="FORMAT", help="The format of OUTPUT. By default, its suffix gives it.")
@encoding_option
def convert_model(source: str, output_path: str, source_format: str | None, output_format: str | None) -> None:
    """Save a model in another format: bif, dsc, net, sepset, uai, xdsl or xmlbif."""
    try:
        model = load_object(source, source_format)
        ss.write(model, output_path, output_format)
    except ss.FormatError as error:
        flag = "--from" if str(error).startswith("Cannot read") else "--to"
        raise click.ClickException(str(error).replace("pass format=", f"pass {flag}")) from None
