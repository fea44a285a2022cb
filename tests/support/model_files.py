"""Helpers for the tests of model files."""

from pathlib import Path

import sepset as ss

EXCHANGE_DIRECTORY = Path(__file__).parents[1] / "exchange"
"""Small files written by pgmpy, pyAgrum and bnlearn, or for these tests."""


def read_model_content(directory, content, suffix, **options):
    path = directory / f"model{suffix}"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return ss.read(path, **options)


def get_table_rows(model, name):
    return model.tables[model.variables.index(name)]
