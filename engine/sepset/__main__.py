"""The entry point of `python -m sepset`."""

from sepset.cli import main

main(prog_name="sepset")
