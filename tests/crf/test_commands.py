"""The `sepset crf` commands: train, tag and evaluate."""

from pathlib import Path

import pytest
from click.testing import CliRunner

import sepset as ss
from sepset.cli import main
from sepset.crf import SequenceCRF, read_conll
from tests.crf.corpora import DOCUMENTS_CONLL_TEXT, POS_CONLL_TEXT


def run_crf_command(*arguments):
    return CliRunner().invoke(main, ["crf", *arguments]).output


def test_crf_commands_train_tag_and_evaluate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(DOCUMENTS_CONLL_TEXT)
    assert "Learned 4 labels from 5 tokens" in run_crf_command("train", "text", "-o", "tagger.sepset", "--skip-edges")
    Path("tagged").write_text(run_crf_command("tag", "tagger.sepset", "text"))
    assert read_conll("tagged", documents=True) == read_conll("text", documents=True)
    assert "100.00% of the tokens" in run_crf_command("evaluate", "tagger.sepset", "text")
    assert "must end in .sepset" in run_crf_command("train", "text", "-o", "tagger")
    ss.write(ss.examples.student(), "student.sepset")
    assert "holds no tagger" in run_crf_command("tag", "student.sepset", "text")
    assert "holds a SequenceCRF" in CliRunner().invoke(main, ["query", "tagger.sepset"]).output


def test_crf_evaluate_accepts_integer_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("a 1\nb 2\n")
    ss.write(SequenceCRF().fit([["a", "b"]], [[1, 2]]), "tagger.sepset")
    assert "100.00%" in run_crf_command("evaluate", "tagger.sepset", "text")


def test_crf_commands_use_every_token_column(conll_path):
    run_crf_command("train", "train.conll", "--token", "0", "--token", "1", "-o", "tagger.sepset")
    expected = SequenceCRF().fit(*read_conll(conll_path, token=[0, 1]))
    assert ss.read("tagger.sepset").state_weights_.equals(expected.state_weights_)
    assert "100.00%" in run_crf_command("evaluate", "tagger.sepset", "train.conll")
    assert run_crf_command("tag", "tagger.sepset", "train.conll") == POS_CONLL_TEXT.replace(" ", "\t") + "\n"
    Path("swapped").write_text("NNP Ann\nVBZ walks\n")
    output = run_crf_command("tag", "tagger.sepset", "swapped", "--token", "1", "--token", "0")
    assert output == "Ann\tNNP\tB-P\nwalks\tVBZ\tO\n\n"
    assert "but got 1 --token" in run_crf_command("tag", "tagger.sepset", "swapped", "--token", "1")
    assert "--text gives only words" in run_crf_command("tag", "tagger.sepset", "swapped", "--text")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_crf_commands_suggest_encoding_option(conll_path, encoding):
    conll_path.write_text("Zoë B-P\nleft O\n", encoding)
    with pytest.raises(ss.FormatError, match="encoding="):
        read_conll(conll_path)
    train_arguments = ["train", "train.conll", "-o", "tagger.sepset"]
    assert "--encoding" in run_crf_command(*train_arguments)
    assert "Learned 2 labels" in run_crf_command(*train_arguments, "--encoding", encoding)
    for command in (["evaluate"], ["tag"], ["tag", "--text"]):
        assert "--encoding" in run_crf_command(*command, "tagger.sepset", "train.conll")
