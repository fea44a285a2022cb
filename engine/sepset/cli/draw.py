"""The `sepset draw` and `sepset explore` commands, which visualize a model."""

import contextlib
import os
from typing import Any

import click

import sepset as ss
from sepset.cli.arguments import (
    drop_unset_options,
    encoding_option,
    evidence_option,
    inference_options,
    load_model,
    parse_query_arguments,
)
from sepset.cli.group import main


@main.command("draw")
@click.argument("source", metavar="MODEL")
@click.argument("arguments", metavar="[VARIABLE]...", nargs=-1)
@click.option(
    "--output", "-o", "output_path", metavar="FILE.svg", help="The file to write. The default is standard output."
)
@evidence_option
@click.option("--marginals", "-m", is_flag=True, help="Show each variable's posterior in its node.")
@click.option("--path", "endpoints", nargs=2, metavar="NAME NAME", help="Highlight an active path between two nodes.")
@click.option("--factors", is_flag=True, help="Draw the factor graph.")
@click.option("--unroll", is_flag=True, help="Draw each member of a plate.")
@encoding_option
@inference_options
def draw_model(
    source: str,
    arguments: tuple[str, ...],
    output_path: str | None,
    observations: tuple[str, ...],
    marginals: bool,
    endpoints: tuple[str, str] | None,
    factors: bool,
    unroll: bool,
    **options: Any,
) -> None:
    """Draw a model as SVG, or only its subgraph over each VARIABLE."""
    model = load_model(source)
    variables, evidence = parse_query_arguments(model, arguments, observations)
    active_path = None
    if endpoints:
        start_name, end_name = endpoints
        active_path = model.active_path(start_name, end_name, list(evidence))
        if active_path is None:
            click.echo(f"No path between {start_name!r} and {end_name!r} is active, so they are independent.", err=True)
    posteriors = None
    if marginals:
        posteriors = ss.infer(model, **drop_unset_options(options)).marginals(evidence, variables)
    picture = model.draw(
        evidence, marginals=posteriors, path=active_path, variables=variables, factors=factors, unroll=unroll
    )
    if output_path is None:
        click.echo(picture.svg.encode())
    else:
        picture.save(output_path)


@main.command("explore")
@click.argument("source", metavar="MODEL")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="The TCP port. The default is any free port."
)
@click.option(
    "--time-limit",
    type=float,
    default=5.0,
    show_default=True,
    metavar="SECONDS",
    help="The time limit of each query. If exact inference needs longer, the result is an estimate, marked as such.",
)
@encoding_option
def explore_model(source: str, port: int, time_limit: float) -> None:
    """Serve a local web page for exploring a model's posteriors and independencies."""
    from sepset.explore.server import ExplorerServer
    from sepset.explore.session import ExplorerSession

    session = ExplorerSession(load_model(source), os.path.basename(source), time_limit)
    try:
        server = ExplorerServer(session, port)
    except OSError as error:
        raise click.ClickException(f"Cannot listen on port {port}: {error.strerror}. Try another --port.") from None
    with server, contextlib.suppress(KeyboardInterrupt):
        click.echo(server.url)
        click.echo("Open that address in a browser. Ctrl-C stops the server.", err=True)
        server.serve_forever()
