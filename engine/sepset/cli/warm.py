"""The `sepset warm` command, which compiles all kernels ahead of time."""

import time

import click

from sepset.cli.group import main


@main.command("warm")
def compile_kernels() -> None:
    """Compile and cache all kernels, for example in a container build, so that no first call waits for compilation."""
    from sepset.cli.precompile import WORKLOADS, run_workload
    from sepset_kernels.dispatch import require_compilation
    from sepset_kernels.numba_internals import find_cache_directory

    cache_directory = find_cache_directory()
    if cache_directory is None:
        raise click.ClickException("No kernel cache directory is writable. Set NUMBA_CACHE_DIR to one that is.")
    require_compilation()
    for name, workload in WORKLOADS.items():
        start_time = time.perf_counter()
        run_workload(workload)
        click.echo(f"{name}: {time.perf_counter() - start_time:.1f} s")
    click.echo(f"The kernels are in {cache_directory}")
