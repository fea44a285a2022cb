"""Reading the formats of Hugin, GeNIe, Weka and bnlearn."""

import random
import re
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from sepset.toolkit import parse_floats
from tests.plugins.test_bif import EXPECTED_TABLE
from tests.support.model_files import get_table_rows
from tests.support.sample_files import DSC_SAMPLE, NET_SAMPLE, SAMPLES_BY_SUFFIX, XDSL_SAMPLE, XMLBIF_SAMPLE

pytestmark = pytest.mark.once


@pytest.fixture
def read_model(tmp_path):
    def read_text(content, suffix):
        path = tmp_path / f"test{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return ss.read(path)

    return read_text


def test_hugin_reads_every_node_type(read_model):
    model = read_model(NET_SAMPLE, ".net")
    assert model.states == {"A": ("no", '5% "yes"'), "B": ("1", "2", "4"), "C": ("false", "true")}
    assert_allclose(get_table_rows(model, "A"), [[0.1, 0.9]])
    assert_allclose(get_table_rows(model, "B"), [[0.25, 0.25, 0.5], [0, 1, 0]])
    assert_allclose(get_table_rows(model, "C")[:, 0], [1, 0, 0, 0.9, 0.18, 0.45])
    assert_array_equal(get_table_rows(model, "X"), [[-1, 2]])  # Hugin gives variances
    assert_array_equal(get_table_rows(model, "Y"), [[2, 0.5, -0.5], [0, 0, 1]])


def test_hugin_reads_classes_intervals_and_empty_potentials(read_model):
    text = "class Test { inputs = (); node A { subtype = interval; state_values = (0 1 infinity); } potential (A) {} }"
    model = read_model(text, ".net")
    assert model.states["A"] == ("0 - 1", "1 - infinity")
    assert get_table_rows(model, "A").tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize(("data_text", "expected_entry"), [("1 1 " * 6, 1), ("1 3 " * 6, 0.25)])
def test_hugin_prefers_generated_data_to_formulas(read_model, data_text, expected_entry):
    assert (
        get_table_rows(
            read_model(NET_SAMPLE.replace("model_nodes", f"data = ({data_text}); model_nodes"), ".net"), "C"
        )[0, 0]
        == expected_entry
    )


def test_xdsl_reads_every_node_type(read_model):
    model = read_model(XDSL_SAMPLE, ".xdsl")
    assert_array_equal(get_table_rows(model, "B"), [[0, 1], [1, 0], [1, 0]])
    assert isinstance(model.conditionals["C"], ss.NoisyMax)
    assert model.states["C"] == ("high", "low", "none")
    # The cumulative probabilities are products over the causes. a1 is the strongest state of A, and a0 has no effect.
    cdf_none = 0.9 * np.outer([1, 0.2, 0.7], [0.6, 1]).ravel()
    cdf_low = 0.9 * np.outer([1, 0.5, 0.9], [1, 1]).ravel()
    assert_allclose(get_table_rows(model, "C").T, [1 - cdf_low, cdf_low - cdf_none, cdf_none], atol=1e-15)
    assert_array_equal(get_table_rows(model, "X"), [[1, 2]])
    assert_array_equal(get_table_rows(model, "Y"), [[0, 5, -0.25], [6, 5, 0]])


@pytest.mark.parametrize("formula", ["Choose(B,3,4)", 'Switch(B,"off",4,3)', "3+B", "If(B<>1,Max(3,-1),sqrt(16))"])
def test_xdsl_evaluates_formulas_of_discrete_parent(read_model, formula):
    text = re.sub("Y=If.*?<", f"Y=Normal({formula.replace('<', '&lt;')},1)<", XDSL_SAMPLE)
    assert_array_equal(get_table_rows(read_model(text, ".xdsl"), "Y"), [[3, 1, 0], [4, 1, 0]])


def test_xml_uses_declared_encoding_or_byte_order_mark(read_model):
    text = XDSL_SAMPLE.replace("a0", "größe")
    for content in text.encode("latin-1"), text.encode("utf-8-sig"):
        assert read_model(content, ".xdsl").states["A"][0] == "größe"


def test_dsc_reads_every_node_type(read_model):
    model = read_model(DSC_SAMPLE, ".dsc")
    assert list(model.states.items())[:2] == [("A", ("a:0", "a=1")), ("default", ("0", "1", "2"))]
    assert_array_equal(get_table_rows(model, "default"), [[0.5, 0.25, 0.25], [0, 0, 1]])
    assert_array_equal(model.factors[2].values, EXPECTED_TABLE)
    assert_allclose(get_table_rows(model, "D")[:, 0], [0.9, 0.18, 0.45, 0.09])


@pytest.mark.parametrize("zero_key", ["(0, 0)", "(0, 0, 0)"])
def test_dsc_reads_rows_with_zero_keys_in_order(read_model, zero_key):
    row_text = "".join(
        f"{zero_key} : {first_entry}, {second_entry};"
        for first_entry, second_entry in np.reshape(EXPECTED_TABLE, (6, 2))
    )
    text = re.sub(r"(?m)^  \(.*\n", "", DSC_SAMPLE).replace("default ) {\n", "default ) {" + row_text)
    assert_array_equal(read_model(text, ".dsc").factors[2].values, EXPECTED_TABLE)
    with pytest.raises(ss.FormatError, match=r"'C' sums to 1\.4"):
        read_model(text.replace("0.3, 0.7", "0.7, 0.7"), ".dsc")


@pytest.mark.parametrize(
    "text", [XMLBIF_SAMPLE, XMLBIF_SAMPLE.replace("<BIF ", '<BIF xmlns="urn:bif" ')], ids=["plain", "namespace"]
)
def test_xmlbif_reads_sample(read_model, text):
    model = read_model(text, ".xml")
    assert model.states["A"] == ("<5", "是")
    assert_array_equal(model.factors[2].values, EXPECTED_TABLE)
    assert_allclose(get_table_rows(model, "B"), 1 / 3, rtol=1e-15)


ERROR_CASES = {
    ".net": [
        ("node C", "decision C", "line 5: 'C' is a decision node"),
        ("node C", "instance C : Other () {} node C", "line 5: .*object-oriented"),
        ("node C", "nod C", "line 5: .*Did you mean 'node'"),
        ("node C", "node A", "line 5: 'A' is declared twice"),
        ('"Cause";', '"Cause"', "line 3: in 'A'.*semicolon"),
        ("(1 2 4)", "(1 2)", "line 4: 'B' has 3 states"),
        ("10 90", "0 0", "line 8: .*'A' sums to 0"),
        ("10 90", "10 -1", "line 8: .*'A'.*not negative"),
        ("10 90", "0,1 0,9", "line 8: .*'A'.*with a point"),
        ("10 90", "1e-400 1", "line 8: .*'A'.*would become zero"),
        ("data = ( 10", "dta = ( 10", "line 8: .*'A'.*no `data`"),
        ("0 1 0", "0 1", "line 9: .*'B'.*5 numbers, but needs 6"),
        ("(B | A)", "(B | X)", "line 9: 'B' is discrete, so it cannot have the continuous parent 'X'"),
        ("(B | A)", "(B C | A)", "line 9: .*for one node"),
        ("B > 1", "aggregate(B)", "line 13: .*'C'.*'aggregate' is not supported"),
        ("B > 1", "B", "line 13: .*'C'.*gives 2.0, which is none of its states"),
        ("-1, 4", "-1, -4", "line 17: .*'X'.*negative"),
        ("0.5 * X", "X * X", "line 18: .*'Y'.*not linear"),
        ("potential (X) { data = normal ( -1, 4 ); }", "", "line 6: 'X' has no distribution"),
        ("potential (X)", "potential (X | Y)", "line 1[78]: The network has a cycle"),
    ],
    ".xdsl": [
        ("<cpt", '<utility id="U" /><cpt', "line 3: 'U' is a <utility> node"),
        ("</nodes>", '</nodes><dynamic><cpt id="A" /></dynamic>', "line 12: .*dynamic for 'A'"),
        ("0.5 0.25 0.25", "0.9 0.25 0.25", r"line 3: .*'A' sums to 1\.4"),
        ("off on on", "off on onn", "line 4: .*'B'.*Did you mean 'on'"),
        ("off on on", "off on", "line 4: .*'B'.*needs 3"),
        ("1 2 0 0 1", "1 1 0 0 1", "line 6: .*'C'.*each state of 'A' once"),
        ("0.5 0.3 0.2", "0.5 0.3 0.6", r"line 6: .*'C' for A='a1' sums to 1\.4"),
        ("Normal(1,2)", "Uniform(1,2)", "line 9: .*'X'.*'uniform' is not supported"),
        ("Normal(1,2)", "Normal(1,Normal(1,2))", "line 9: .*'X'.*not linear"),
        ("Normal(1,2)", "Normal(Z,2)", "line 9: .*'Z' is none of its parents"),
        ("Normal(1,2)", "1/0", "line 9: .*'X'.*cannot take"),
        ("Normal(1,2)", "(" * 5000, "line 9: .*'X'.*nested too deeply"),
        ('B="on"', 'B="onn"', "line 10: .*'Y'.*'onn' is none of the states"),
        ("</nodes>", "</node>", "line 12: it is not well-formed XML"),
    ],
    ".dsc": [
        ("(1, 1) : 0.5, 0.5", "(1, 1) : 0.9, 0.5", r"line 13: in the row \(1, 1\) of 'C'.*sums to 1\.4"),
        ("(1, 1) :", "(1, 3) :", "line 13: .*'3' is not a state of 'default'"),
        ("(1, 1) :", "(0, 0) :", "line 13: .*'C'.*given twice"),
        ('discrete [ 2 ] = { "c0", "c1" }', "continuous", "line 5: 'C' must be discrete"),
        ("discrete[3]", "discrete[4]", "line 4: 'default' declares 4 states and lists 3"),
        ("max", "plus", "line 17: 'D' has the function 'plus'"),
        ("node C", "nod C", "line 5: .*Did you mean 'node'"),
    ],
    ".xmlbif": [
        ('"nature"><NAME>C', '"utility"><NAME>C', "line 8: 'C' has the type 'utility'"),
        ("<GIVEN>B</GIVEN>", "<GIVN>B</GIVN>", "line 9: .*'C'.*Did you mean 'GIVEN'"),
        ("<GIVEN>B</GIVEN>", "<GIVEN>A</GIVEN>", "line 9: 'C' lists a parent twice"),
        ("0.3 0.7", "0.7 0.7", r"line 9: .*'C' for A='<5', B='b2' sums to 1\.4"),
        ("0.25 0.75", "0.25 O.75", "line 11: .*'A'.*'O.75' is not a number"),
        (">b1<", ">b<i>1</i><", "line 7: .*no <i>"),
        ("</BIF>", "<NETWORK /></BIF>", "line 5: .*exactly one <NETWORK>"),
        ("<?xml version", "<?XML VERSION", "line 1: it is not well-formed XML.*JavaBayes"),
        ("<!ELEMENT", '<!ENTITY a "aaaa"><!ENTITY b "&a;&a;"><!ELEMENT', "line 3: .*XML entity"),
        ("<!ELEMENT", '<!ENTITY a SYSTEM "other.xml"><!ELEMENT', "line 3: .*XML entity"),
    ],
}


@pytest.mark.parametrize(
    ("suffix", "old_text", "new_text", "message"),
    [(suffix, *error_case) for suffix, error_cases in ERROR_CASES.items() for error_case in error_cases],
    ids=lambda value: value[:20],
)
def test_readers_report_line_node_and_cause_of_error(read_model, suffix, old_text, new_text, message):
    assert SAMPLES_BY_SUFFIX[suffix][0].count(old_text) == 1
    with pytest.raises(ss.FormatError, match=message):
        read_model(SAMPLES_BY_SUFFIX[suffix][0].replace(old_text, new_text), suffix)


def generate_oversized_files():
    """Yield files that declare a table of 2^41 entries, or that would expand to a gigabyte."""
    names = [f"v{index}" for index in range(41)]
    net_text = (
        "".join(f'node {name} {{ states = ("a" "b"); }}' for name in names) + f"potential (v0 | {' '.join(names[1:])})"
    )
    dsc_text = "".join(f'node {name} {{ type : discrete[2] = {{ "a", "b" }}; }}' for name in names)
    xml_text = "".join(
        f"<VARIABLE><NAME>{name}</NAME><OUTCOME>a</OUTCOME><OUTCOME>b</OUTCOME></VARIABLE>" for name in names
    )
    xml_text += (
        f"<DEFINITION><FOR>v0</FOR><GIVEN>{'</GIVEN><GIVEN>'.join(names[1:])}</GIVEN><TABLE>1 0</TABLE></DEFINITION>"
    )
    states = '<state id="a" /><state id="b" />'
    parents = f"<parents>{' '.join(names)}</parents>"
    roots = "".join(f'<cpt id="{name}">{states}<probabilities>1 0</probabilities></cpt>' for name in names)
    yield from ((".net", net_text + body) for body in ["{}", "{ data = (1 0); }", '{ model_data = ("a"); }'])
    yield ".dsc", f"{dsc_text} probability (v0 | {', '.join(names[1:])}) {{ default : 1, 0; }}"
    yield ".xml", f"<BIF><NETWORK>{xml_text}</NETWORK></BIF>"
    yield ".xml", f'<!DOCTYPE BIF [<!ATTLIST a b CDATA "{"b" * 10**5}">]><BIF>{"<a/>" * 10**4}</BIF>'
    yield ".xml", f'<BIF xmlns="{"u" * 10**5}">{"".join(f"<a{index}/>" for index in range(10**4))}</BIF>'
    for node in [
        f'<cpt id="Y">{states}{parents}<probabilities>1 0</probabilities></cpt>',
        f'<equation id="Y">{parents}<definition>Y=1</definition></equation>',
    ]:
        yield ".xdsl", f"<smile><nodes>{roots}{node}</nodes></smile>"


@pytest.mark.parametrize(("suffix", "text"), list(generate_oversized_files()), ids=lambda value: value[:5])
def test_readers_reject_oversized_files_in_little_memory(read_model, suffix, text):
    tracemalloc.start()
    try:
        with pytest.raises(ss.FormatError, match=r"too large|but needs|exactly one"):
            read_model(text, suffix)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_parse_floats_rounds_like_float():
    rng = random.Random(0)
    tokens = [f"0.{rng.getrandbits(rng.randint(1, 130))}e{rng.randint(-330, 310)}" for _ in range(5000)]
    tokens += ["9007199254740993", "9007199254740993.000000000000000001", "2.2250738585072011e-308", ".5", "+1."]
    assert parse_floats(tokens).tolist() == list(map(float, tokens))


@pytest.mark.parametrize("suffix", [".bif", ".dsc", ".net", ".xdsl", ".xmlbif"])
def test_formats_distinguish_boolean_and_integer_labels(tmp_path, suffix):
    model = ss.BayesianNetwork([ss.CPT("A", [0, 1], [0.5, 0.5]), ss.CPT("B", [False, True], [0.2, 0.8])])
    path = tmp_path / f"model{suffix}"
    ss.write(model, path)
    assert ss.read(path).states == {"A": ("0", "1"), "B": ("False", "True")}


@pytest.mark.parametrize("suffix", [".bif", ".dsc", ".net", ".uai", ".xdsl", ".xmlbif"])
def test_formats_round_trip_subnormal_probabilities(tmp_path, suffix):
    small_probabilities = np.array([0, 5e-324, 1.2345e-310, 2.2e-308, 1e-300, 1e-16, 1e-7, 1e-5, 1 / 3])
    child = ss.CPT("B", [0, 1], np.stack([small_probabilities, 1 - small_probabilities], 1), ["A"])
    model = ss.BayesianNetwork([ss.CPT("A", range(9), np.eye(9)[0]), child])
    path = tmp_path / f"model{suffix}"
    ss.write(model, path)
    assert_array_equal(ss.read(path).tables[1], model.tables[1])


def test_hugin_writes_parentheses_for_more_parents_than_numpy_axes(tmp_path):
    sizes = [1 + (index % 30 == 0) for index in range(70)]
    parents = [ss.CPT(f"P{index}", range(size), np.ones(size) / size) for index, size in enumerate(sizes)]
    table = np.random.default_rng(0).dirichlet([1, 1], (2, 2, 2))
    child = ss.CPT("C", ["a", "b"], table, [parent.variable for parent in parents])
    path = tmp_path / "wide.net"
    ss.write(ss.BayesianNetwork([*parents, child]), path)
    assert f"data = {'(' * 71}0." in path.read_text()
    np.testing.assert_allclose(ss.read(path).tables[-1], table.reshape(-1, 2))
