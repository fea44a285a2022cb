"""`read_conll`: separators, comments, documents, CoNLL-U, and errors."""

import gzip

import pytest

import sepset as ss
from sepset.crf import read_conll
from tests.crf.corpora import DOCUMENTS_CONLL_TEXT


@pytest.mark.parametrize(
    "text",
    [
        DOCUMENTS_CONLL_TEXT,
        "\ufeff" + DOCUMENTS_CONLL_TEXT.replace("\n", "\r\n"),
        DOCUMENTS_CONLL_TEXT.replace(" ", "\t").replace("\n\n", "\n\t\n \n"),
        "# a comment\n# id 7\n\n" + DOCUMENTS_CONLL_TEXT.replace(" ", "   ") + "\n\n-DOCSTART- O\n",
    ],
)
def test_read_conll_accepts_format_variants(text, tmp_path):
    path = tmp_path / "text.gz"
    path.write_bytes(gzip.compress(text.encode()))
    sentences = [["Ann", "Lee"], ["#", "#tag"], ["Rome"]]
    assert read_conll(path) == (sentences, [["B-P", "I-P"], ["O", "O"], ["B-L"]])
    documents, _ = read_conll(path, documents=True)
    assert [document.sentences for document in documents] == [sentences[:2], [["Rome"]]]
    assert read_conll(path, [0, 1], None)[0][2] == [{"0": "Rome", "1": "NN"}]


def test_read_conll_skips_conll_u_ranges(tmp_path):
    rows = [("1-2", "al", "_"), ("1", "a", "ADP"), ("2", "el x", "DET")]
    lines = [f"{word_id}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for word_id, word, tag in rows]
    path = tmp_path / "text"
    path.write_text("# text = al\n" + "".join(lines))
    assert read_conll(path, 1, 3) == ([["a", "el x"]], [["ADP", "DET"]])


@pytest.mark.parametrize(
    ("text", "label_column", "expected_tokens"),
    [
        ("".join(f"{word}{' a' * 8} O\n" for word in ("rose", "3.5", "1996-97")), -1, ["rose", "3.5", "1996-97"]),
        ("#\t#\n5\tCD\n", -1, ["#", "5"]),
        ("# O 0\n1 O 2\nfan O 4\n", 1, ["#", "1", "fan"]),
        ("# id = 1\na b c 1\nd e f 0\n", -1, ["a", "d"]),
        ("a\tO\n# note\nb\tO\n", -1, ["a", "b"]),
    ],
)
def test_read_conll_distinguishes_tokens_from_comments_and_ranges(text, label_column, expected_tokens, tmp_path):
    path = tmp_path / "text"
    path.write_text(text)
    assert read_conll(path, label=label_column)[0] == [expected_tokens]


@pytest.mark.parametrize(
    ("text", "message"),
    [("a O\nb\nc O\n", "line 2: it has 1 columns"), ("a\nb\n", "pass label=None"), ("\n# only this\n", "no tokens")],
)
def test_read_conll_rejects_malformed_file(text, message, tmp_path):
    path = tmp_path / "text"
    path.write_text(text)
    with pytest.raises(ss.FormatError, match=message):
        read_conll(path)


def test_read_conll_rejects_unknown_encoding(conll_path):
    with pytest.raises(ss.FormatError, match="'utf9' is not the name"):
        read_conll(conll_path, encoding="utf9")


def test_read_conll_rejects_quoted_columns(conll_path):
    conll_path.write_text('"Ann"\t"B-P"\n"left"\t"O"\n')
    with pytest.raises(ss.FormatError, match="every cell of column 0 is quoted"):
        read_conll(conll_path)
    conll_path.write_text('"\tO\n')
    assert read_conll(conll_path) == ([['"']], [["O"]])


def test_read_conll_reads_public_corpora(data):
    token_counts = [sum(map(len, read_conll(path)[0])) for path in (data / "text").glob("*/*.gz")]
    assert sorted(token_counts) == [13_246, 15_733, 23_394, 39_007, 41_010, 62_730]
    assert len(read_conll(data / "text" / "wikigold" / "wikigold.conll.txt.gz", documents=True)[0]) == 145
