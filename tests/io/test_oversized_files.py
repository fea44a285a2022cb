"""Files that contain far more than they declare are rejected before their text is split into tokens."""

import gzip
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sepset as ss
from sepset_plugins.uai import read_evidence, read_query
from tests.support.model_files import read_model_content

pytestmark = pytest.mark.once

FILE_BYTES = 2**24
BIF_VARIABLE = "variable A { type discrete [ 2 ] { a, b }; }\n"
XML_VARIABLE = "<VARIABLE><NAME>A</NAME><OUTCOME>a</OUTCOME><OUTCOME>b</OUTCOME></VARIABLE>"
XDSL_STATES = '<state id="a"/><state id="b"/>'
# Each has a suffix, a template, the text that is repeated in it, and the expected message.
OVERSIZED_FILES = [
    (".uai", "MARKOV 1 2 1 1 0 2 @", "0.5 ", "should end after its 1 tables"),
    (".uai", "MARKOV 2 99999 99999 1 2 0 1 9999800001 @", "0.5 ", "ends too soon for the tables"),
    (".uai", "MARKOV 99999999999 @", "10 ", "ends too soon for the numbers of states"),
    (".bif", BIF_VARIABLE + "probability ( A ) { table @; }", "0.5 ", "declare a table of 2 entries"),
    (".bif", BIF_VARIABLE + "probability ( A ) { @ }", "(a) 1 0; ", "declare a table of 2 entries"),
    (".bif", BIF_VARIABLE + "@", "probability ( A ) { table 1 0; }", "second distribution"),
    (".bif", BIF_VARIABLE + "probability ( A | @ ) { }", "BB ", "list of states or parents"),
    (".bif", "variable A { type discrete [ 2 ] { @ }; }", "aa, ", "list of states or parents"),
    (".dsc", "node A { type : discrete [ 2 ] = { @ }; }", '"a", ', "list of states or parents"),
    (".dsc", "node A { type : discrete [ 2 ] = { a, b }; } probability ( A ) { @; }", "0.5, ", "2 entries"),
    (".net", "node A { states = (a b); } potential ( A ) { data = (@); }", "0.5 ", "2 entries"),
    (".net", "node A { states = (a b); } potential ( A ) { model_data = (@1); }", "1+", "too many for 2 entries"),
    (".net", "node A { states = (@); }", "aa ", "list of states or parents"),
    (".net", "@", "node A { states = (a b); }", "declared twice"),
    (
        ".xml",
        f"<BIF><NETWORK>{XML_VARIABLE}<DEFINITION><FOR>A</FOR><TABLE>@</TABLE></DEFINITION></NETWORK></BIF>",
        "0.5 ",
        "2 entries",
    ),
    (
        ".xdsl",
        f'<smile><nodes><cpt id="A">{XDSL_STATES}<probabilities>@</probabilities></cpt></nodes></smile>',
        "0.5 ",
        "2 entries",
    ),
]


def build_content(template, repeated_text):
    return gzip.compress(template.replace("@", repeated_text * (FILE_BYTES // len(repeated_text))).encode(), 1)


@pytest.fixture
def get_peak_memory(monkeypatch):
    """The buffer for decompression is reserved at the size of its limit, and would otherwise count in full."""
    monkeypatch.setattr("sepset.utils.files.MAX_DECOMPRESSED_BYTES", FILE_BYTES + 1000)
    monkeypatch.setattr("sepset.io.parsing.network_builder.MAX_EXTRA_TOKENS", 1000)
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("suffix", "template", "repeated_text", "message"), OVERSIZED_FILES, ids=lambda value: value[:20]
)
def test_read_rejects_excess_content_in_little_memory(
    tmp_path, get_peak_memory, suffix, template, repeated_text, message
):
    with pytest.raises(ss.FormatError, match=message):
        read_model_content(tmp_path, build_content(template, repeated_text), suffix)
    assert get_peak_memory() < 8 * FILE_BYTES


@pytest.mark.parametrize("reader", [read_evidence, read_query])
def test_uai_rejects_excess_evidence_in_little_memory(tmp_path, get_peak_memory, reader):
    (tmp_path / "long").write_bytes(build_content("2 @", "10 "))
    with pytest.raises(ss.FormatError, match="should end"):
        reader(tmp_path / "long")
    assert get_peak_memory() < 8 * FILE_BYTES


def test_xml_limits_tags_in_reading_and_writing(tmp_path, monkeypatch):
    ss.write(ss.examples.student(), tmp_path / "model.xml")
    monkeypatch.setattr("sepset.io.parsing.xml_document.MAX_XML_TAGS", 50)
    with pytest.raises(ss.FormatError, match="tags, the limit for XML"):
        ss.read(tmp_path / "model.xml")
    with pytest.raises(ss.FormatError, match="tags, the limit for XML"):
        ss.write(ss.examples.student(), tmp_path / "model.xml")


@pytest.mark.parametrize("suffix", [".bif", ".dsc", ".net", ".uai", ".xdsl", ".xmlbif"])
def test_read_accepts_long_table_that_is_declared(tmp_path, suffix):
    rows = np.random.default_rng(0).dirichlet(np.ones(400), 400)
    model = ss.BayesianNetwork([ss.CPT("A", range(400), rows[0]), ss.CPT("B", range(400), rows, ["A"])])
    ss.write(model, tmp_path / f"long{suffix}")
    assert_array_equal(ss.read(tmp_path / f"long{suffix}").tables[1], rows)
