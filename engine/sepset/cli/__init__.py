"""The `sepset` command-line interface. Importing a command module registers its commands with `main`."""

from sepset.cli import convert, crf, draw, fit, predict, queries, uai, warm
from sepset.cli.group import main

__all__ = ["convert", "crf", "draw", "fit", "main", "predict", "queries", "uai", "warm"]
