"""The BIF format."""

import gzip
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss

pytestmark = pytest.mark.once

BIF_HEADER = """network test { }
variable A { type discrete [ 2 ] { a0, a1 }; }
variable B { type discrete [ 3 ] { b0, b1, b2 }; }
variable C { type discrete [ 2 ] { c0, c1 }; }
probability ( A ) { table 0.25, 0.75; }
probability ( B ) { table 0.5, 0.25, 0.25; }
probability ( C | A, B ) {
"""
ROW_STATEMENTS = [
    "(a0, b0) 0.1, 0.9;",
    "(a0, b1) 0.2, 0.8;",
    "(a0, b2) 0.3, 0.7;",
    "(a1, b0) 0.4, 0.6;",
    "(a1, b1) 0.5, 0.5;",
    "(a1, b2) 0.6, 0.4;",
]
EXPECTED_TABLE = [[[0.1, 0.9], [0.2, 0.8], [0.3, 0.7]], [[0.4, 0.6], [0.5, 0.5], [0.6, 0.4]]]
NOISY_MAX_STATEMENTS = ["property function max;", *ROW_STATEMENTS[:4]]


def build_bif_text(statements=ROW_STATEMENTS):
    """Return a BIF file in which the statements of C start on line 8."""
    return BIF_HEADER + "\n".join(statements) + "\n}\n"


def get_factor_values(model, name):
    return model.factors[model.variables.index(name)].values


@pytest.fixture
def read_bif(tmp_path):
    def read_text(text):
        (tmp_path / "test.bif").write_bytes(text.encode())
        return ss.read(tmp_path / "test.bif")

    return read_text


@pytest.fixture
def pyagrum():
    return pytest.importorskip("pyagrum")


def assert_matches_pyagrum(pyagrum_network, model):
    assert set(pyagrum_network.names()) == set(model.variables)
    for factor in model.factors:
        name = factor.variables[-1]
        assert tuple(pyagrum_network.variable(name).labels()) == model.states[name]
        pyagrum_table = pyagrum_network.cpt(name).reorganize(list(factor.variables[::-1])).toarray()
        assert_allclose(factor.values, pyagrum_table / pyagrum_table.sum(-1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize(
    "statements",
    [
        ROW_STATEMENTS,
        ROW_STATEMENTS[::-1],
        [ROW_STATEMENTS[index] for index in (3, 0, 5, 1, 4, 2)],
        [*ROW_STATEMENTS[:2], "default 0.3 0.7;", *ROW_STATEMENTS[3:]],
        ["table 0.1 0.2 0.3 0.4 0.5 0.6", "0.9 0.8 0.7 0.6 0.5 0.4;"],
        ["property at = (1, 2);", 'property "a; } //"', *ROW_STATEMENTS, "property url http://example.org;"],
        ['/* (a0, b0) 1 0; " \n } */', *(row + " // it's \"" for row in ROW_STATEMENTS)],
        [row.replace("a0,", '"a0"') for row in ROW_STATEMENTS],
    ],
    ids=["plain", "rows-reversed", "rows-shuffled", "default", "table", "properties", "comments", "quotes"],
)
def test_bif_reads_equivalent_table_syntaxes(read_bif, statements):
    model = read_bif(build_bif_text(statements))
    assert model.factors[2].variables == ("A", "B", "C")
    assert_array_equal(get_factor_values(model, "C"), EXPECTED_TABLE)


def test_bif_reads_blocks_in_any_order(read_bif):
    declarations, _, distributions = build_bif_text().partition("probability")
    assert_array_equal(get_factor_values(read_bif("probability" + distributions + declarations), "C"), EXPECTED_TABLE)


@pytest.mark.parametrize("label", ["<5", ">=7.5", "Asy/Patch", "12+", "007", "是", "default", "property", "[0-5]"])
def test_bif_reads_unquoted_labels_as_strings(read_bif, label):
    model = read_bif(build_bif_text().replace("a0", label))
    assert model.states["A"] == (label, "a1")
    assert_array_equal(get_factor_values(model, "C"), EXPECTED_TABLE)


def test_bif_normalizes_rounded_rows(read_bif):
    model = read_bif(build_bif_text().replace("0.5, 0.25, 0.25", "0.3333, 0.3333, 0.3333"))
    assert_allclose(get_factor_values(model, "B"), 1 / 3, rtol=1e-15)


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("0.3, 0.7", "0.7, 0.7", r"line 10: in the row \(a0, b2\) of 'C'.*sums to 1\.4"),
        ("0.25, 0.75", "0.65, 0.75", r"line 5: .*'A' sums to 1\.4"),
        (ROW_STATEMENTS[2], "", r"line 7: the row \(a0, b2\) of 'C' is missing"),
        (ROW_STATEMENTS[2], ROW_STATEMENTS[0], "line 10: .*given twice"),
        (ROW_STATEMENTS[5], ROW_STATEMENTS[5] + ROW_STATEMENTS[0], "line 13: .*given twice"),
        (ROW_STATEMENTS[5], ROW_STATEMENTS[5] + "(a2, b0) 1 0;", "line 13: .*'a2' is not a state of 'A'"),
        ("(a0, b2)", "(a0, b22)", "line 10: .*Did you mean 'b2'"),
        ("(a0, b2)", "(a0)", "line 10: .*each of the 2 parents"),
        ("(a0, b2) 0.3, 0.7", "default 0.3 0.7; (a0) 1 0", "line 10: .*each of the 2 parents"),
        ("(a0, b2)", "defalt", "line 10: .*Did you mean 'default'"),
        ("(a0, b2)", "default 1 0; default", "more than one default"),
        (ROW_STATEMENTS[2], "table" + " 0.5" * 12 + ";", "mixes table"),
        ("0.3, 0.7", "0.3, 0.3, 0.4", "line 10: .*3 numbers, but needs 2"),
        ("0.3, 0.7", "0.3, O.7", "line 10: .*'O.7' is not a number"),
        ("0.3, 0.7;", "0.3, 0.7", "line 10: .*semicolon"),
        ("0.3, 0.7", "-0.3, 1.3", "line 10: .*not negative"),
        ("0.3, 0.7", "nan, 0.7", "line 10: .*finite"),
        ("0.3, 0.7", "1e-400, 1", "line 10: .*would become zero"),
        ("0.3, 0.7", f"0.{'0' * 400}1, 1", "line 10: .*would become zero"),
        ("[ 3 ]", "[ 4 ]", "line 3: 'B' declares 4 states and lists 3"),
        ("b1, b2 }", "b1, b1 }", "line 3: 'B' lists a state twice"),
        ("discrete [ 3 ]", "continuous", "line 3: .*not of the form"),
        ("b1, b2 };", "b1, b2 };\nodd", "line 4: at 'odd }'"),
        ("variable B", "varaible B", "line 3: .*Did you mean 'variable'"),
        ("variable B", "variable A", "line 3: 'A' is declared twice"),
        ("variable B", 'variable "B', "line 3: a quotation mark"),
        ("variable B", "/* variable B", "line 3: .*never closed"),
        ("( B )", "( A )", "line 6: 'A' has a second distribution"),
        ("probability ( B )", "//", "line 3: 'B' has no distribution"),
        ("| A, B", "| A, Bb", "line 7: among the parents of 'C', 'Bb' is not a declared variable. Did you mean 'B'"),
        ("C | A, B", "C, A | B", "line 7: .*one variable"),
        ("( A ) { table", "( A | C ) { default", "line [57]: The network has a cycle"),
        ("( A ) { table", "( A | A ) { default", "line 5: .*its own parent"),
        ("0.4;\n}", "0.4;", "line 7: .*not of the form"),
    ],
)
def test_bif_reports_line_and_cause_of_error(read_bif, old_text, new_text, message):
    assert build_bif_text().count(old_text) == 1
    with pytest.raises(ss.FormatError, match=message):
        read_bif(build_bif_text().replace(old_text, new_text))


def test_bif_counts_lines_in_comments_and_strings(read_bif):
    text = '/* one\ntwo */ network "a\nb" { }\n' + build_bif_text().replace("0.3, 0.7", "0.3")
    with pytest.raises(ss.FormatError, match="line 13"):
        read_bif(text)


def test_bif_rejects_file_truncated_between_blocks(read_bif):
    with pytest.raises(ss.FormatError, match="'C' has no distribution"):
        read_bif(BIF_HEADER.partition("probability ( C")[0])


def test_bif_assumes_uniform_isolated_variable_from_dxpress(read_bif):
    with pytest.warns(UserWarning, match="no probabilities for 'C'") as warning_records:
        model = read_bif(BIF_HEADER.replace("test", "DXPNetwork").partition("probability ( C")[0])
    assert warning_records[0].filename == __file__
    assert_array_equal(get_factor_values(model, "C"), [0.5, 0.5])


def test_bif_rejects_empty_file(read_bif):
    with pytest.raises(ss.FormatError, match="declares no variable"):
        read_bif("// nothing\n")


def test_bif_noisy_max_is_maximum_of_independent_causes(read_bif):
    leak, effect_of_a, effect_of_c = np.random.default_rng(0).dirichlet(np.ones(3), 3)
    rows = zip(["(a0, c0)", "(a1, c0)", "(a0, c1)"], [leak, effect_of_a, effect_of_c], strict=True)
    row_text = "".join(f"{key} {' '.join(map(str, row))};" for key, row in rows)
    text = BIF_HEADER.partition("probability ( B )")[0] + "probability ( C ) { table 1 0; }"
    model = read_bif(text + f"probability ( B | A, C ) {{ property function max; {row_text} }}")
    expected = np.zeros((2, 2, 3))
    for a_code, c_code, leak_state, state_from_a, state_from_c in itertools.product(
        range(2), range(2), range(3), range(3), range(3)
    ):
        expected[a_code, c_code, max(leak_state, a_code * state_from_a, c_code * state_from_c)] += (
            leak[leak_state] * effect_of_a[state_from_a] * effect_of_c[state_from_c]
        )
    assert_allclose(get_factor_values(model, "B"), expected)


def test_bif_noisy_max_supports_three_state_parent(read_bif):
    assert_allclose(
        get_factor_values(read_bif(build_bif_text(NOISY_MAX_STATEMENTS)), "C")[..., 0],
        np.outer([0.1, 0.04], [1, 0.2, 0.3]),
    )


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        (NOISY_MAX_STATEMENTS[:-1], r"the row \(a1, b0\) of 'C' is missing"),
        ([*NOISY_MAX_STATEMENTS, ROW_STATEMENTS[5]], "only one parent"),
        ([*NOISY_MAX_STATEMENTS[:-1], "(a1, b0) 0.7 0.7;"], r"line 12: .*sums to 1\.4"),
        (["property function plus;", *ROW_STATEMENTS], "Only max"),
    ],
)
def test_bif_rejects_invalid_noisy_max(read_bif, statements, message):
    with pytest.raises(ss.FormatError, match=message):
        read_bif(build_bif_text(statements))


@pytest.mark.parametrize(
    ("body", "message"),
    [("default 0.5 0.5;", "written out in full"), ("table 1 0;", "has 2 numbers, but needs"), ("", "is missing")],
)
@pytest.mark.parametrize("variable_count", [40, 2000])
def test_bif_rejects_oversized_tables(read_bif, body, message, variable_count):
    names = [f"v{index}" for index in range(variable_count)]
    text = "".join(f"variable {name} {{ type discrete [2] {{ 0, 1 }}; }}" for name in names)
    text += "".join(f"probability ( {name} ) {{ table 1 0; }}" for name in names[1:])
    with pytest.raises(ss.FormatError, match=message):
        read_bif(text + f"probability ( {' '.join(names)} ) {{ {body} }}")


def test_bif_round_trips_special_characters(tmp_path):
    labels = ("", " ", "a b", "a,b", "(0,5]", "{;}", "//", "/*", "a|b", "é", "table", "a\nb", "\\", "1e-400")
    rows = np.random.default_rng(0).dirichlet(np.ones(2), len(labels))
    parent = ss.CPT("the parent", labels, np.eye(len(labels))[0])
    ss.write(ss.BayesianNetwork([parent, ss.CPT(7, [1, -2], rows, ["the parent"])]), tmp_path / "odd.bif")
    model = ss.read(tmp_path / "odd.bif")
    assert model.states == {"the parent": labels, "7": ("1", "-2")}
    assert_array_equal(get_factor_values(model, "7"), rows)


@pytest.mark.parametrize("labels", [[1, "1"], ['5"', "6"], ["a\rb", "c"], ["\ud800", "a"]])
def test_bif_rejects_unrepresentable_labels(tmp_path, labels):
    with pytest.raises(ss.FormatError, match="Rename"):
        ss.write(ss.BayesianNetwork([ss.CPT("A", labels, [0.5, 0.5])]), tmp_path / "odd.bif")


def test_bif_output_is_readable_by_pyagrum(tmp_path, pyagrum, read_bif):
    for model in ss.examples.student(), read_bif(build_bif_text().replace("0.3, 0.7", "1e-9, 1").replace("a0", "0")):
        ss.write(model, tmp_path / "ours.bif")
        assert_matches_pyagrum(pyagrum.loadBN(str(tmp_path / "ours.bif")), model)


def test_bif_matches_pyagrum_on_published_networks(data, tmp_path, pyagrum):
    paths = sorted(data.glob("bn/*/*.bif.gz"))
    assert len(paths) == 56
    for path in paths:
        model = ss.read(path)
        content = gzip.decompress(path.read_bytes())
        if path.name != "child.bif.gz":  # pyAgrum cannot read its labels
            (tmp_path / "plain.bif").write_bytes(content)
            assert_matches_pyagrum(pyagrum.loadBN(str(tmp_path / "plain.bif")), model)


def test_bif_reads_child_network(data):
    model = ss.read(data / "bn/discrete/child.bif.gz")
    assert model.states["CO2Report"] == ("<7.5", ">=7.5")
    assert_allclose(get_factor_values(model, "CO2Report"), [[0.9, 0.1], [0.9, 0.1], [0.1, 0.9]])


@pytest.mark.filterwarnings("ignore:.*A row of 'OtherCarCost' sums to")
def test_bif_reads_agrum_files(data, pyagrum):
    for path in set(data.glob("formats/bif/agrum_*")) - {data / "formats/bif/agrum_carpo.bif"}:
        assert_matches_pyagrum(pyagrum.loadBN(str(path)), ss.read(path))


def test_bif_reads_noisy_max_in_carpo_network(data):
    with pytest.warns(UserWarning, match="'N117'"):
        model = ss.read(data / "formats/bif/agrum_carpo.bif")
    assert_allclose(get_factor_values(model, "N51")[..., 0], 0.98 * np.outer([1, 0.05], [1, 0.2]), rtol=1e-6)
    assert_allclose(get_factor_values(model, "N187"), [[1, 0], [0.95, 0.05]], rtol=1e-6)


def test_bif_reads_javabayes_files(data):
    bnlearn_model = ss.read(data / "bn/discrete/asia.bif.gz")
    javabayes_model = ss.read(data / "formats/bif/javabayes_ASIA.BIF")
    assert_allclose(
        get_factor_values(javabayes_model, "Dyspnea"), get_factor_values(bnlearn_model, "dysp").transpose(1, 0, 2)
    )
    assert_allclose(get_factor_values(javabayes_model, "Cancer"), get_factor_values(bnlearn_model, "lung"))
    dog_model = ss.read(data / "formats/bif/javabayes_dog-problem.bif")
    assert_allclose(get_factor_values(dog_model, "dog_out")[..., 0], [[0.99, 0.97], [0.9, 0.3]])
    assert len(ss.read(data / "formats/bif/javabayes_car-starts.bif").variables) == 18
