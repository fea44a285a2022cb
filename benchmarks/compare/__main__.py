"""The entry point of `make compare`."""

import click

from benchmarks import workloads
from benchmarks.compare import (
    approximate,
    classifiers,
    convergence,
    drawing,
    exact,
    executors,
    files,
    first_use,
    gpu,
    learning,
    model_types,
    resources,
    scaling,
    text,
    uai_competition,
    unmixing,
    vision,
)
from benchmarks.compare.harness import ComparisonJob, ReportJob, run_job

_MODULES = (
    *(exact, approximate, model_types, learning, classifiers, text, vision, unmixing, files),
    *(resources, uai_competition, drawing, executors, first_use, convergence, gpu, scaling),
)
BENCHMARKS = {name: benchmark for module in _MODULES for name, benchmark in module.BENCHMARKS.items()}


def list_default_inputs(job: ComparisonJob) -> list[str]:
    if job.sizes is not None:
        return list(job.sizes)
    return [name for name in workloads.list_network_names() if job.networks is None or name in job.networks]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--networks", help="Networks or sizes, separated by commas. By default, those in the manual.")
@click.option("--timeout", default=60.0, help="Seconds that a peer gets to prepare and give its first answer.")
def main(names: tuple[str, ...], networks: str | None, timeout: float) -> None:
    """Time Sepset beside its peers, check that the answers agree, and print the ratios.

    Without NAMES it runs the benchmarks that print a table of ratios. The other reports run only when named.
    """
    if not names:
        names = tuple(name for name, benchmark in BENCHMARKS.items() if isinstance(benchmark, ComparisonJob))
    # Reports run last, since a process that is forked after pyAgrum has used its threads hangs.
    for name in sorted(names, key=lambda name: isinstance(BENCHMARKS[name], ReportJob)):
        benchmark = BENCHMARKS[name]
        print(f"\n## {benchmark.title}\n")
        if isinstance(benchmark, ReportJob):
            benchmark.run()
        else:
            run_job(benchmark, networks.split(",") if networks else list_default_inputs(benchmark), timeout)


if __name__ == "__main__":
    main()
