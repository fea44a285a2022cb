"""Fixtures for the tests of `sepset.crf`."""

from pathlib import Path

import pytest

from tests.crf.corpora import POS_CONLL_TEXT


@pytest.fixture
def conll_path(tmp_path, monkeypatch):
    """Write a CoNLL file with a part-of-speech column to a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    path = Path("train.conll")
    path.write_text(POS_CONLL_TEXT)
    return path
