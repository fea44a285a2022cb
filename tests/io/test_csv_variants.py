"""CSV variants: missing headers, identifiers, subtotals, and alternative representations of text and numbers."""

import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import sepset as ss
from sepset.cli import main

NFC_TEXT = unicodedata.normalize("NFC", "café")
NFD_TEXT = unicodedata.normalize("NFD", "café")
COLUMN_GENERATORS = {
    "float": lambda rng, size: rng.normal(5, 2, size).round(2),
    "count": lambda rng, size: rng.integers(20, 90, size),
    "code": lambda rng, size: rng.choice([3, 7], size),
    "word": lambda rng, size: rng.choice(["yes", "no"], size),
    "date": lambda rng, size: np.datetime64("2024-01-01") + rng.integers(365, size=size),
    "percentage": lambda rng, size: [f"{value}%" for value in rng.integers(100, size=size)],
}


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_text(text, **options):
    Path("cases.csv").write_text(text, encoding="utf-8")
    return ss.read_cases("cases.csv", **options)


def run_command(command):
    return CliRunner().invoke(main, command.split())


def fit_columns(frame, **options):
    return ss.fit(ss.Structure(variables=list(frame)), frame, **options)


def test_read_cases_rejects_floats_without_header():
    rows = np.random.default_rng(0).normal(5, 1, (50, 2)).round(2)
    text = "".join(f"{first_value},{second_value}\n" for first_value, second_value in rows)
    with pytest.raises(ss.FormatError, match=r"line 1: the file seems to have no header.*'5\.13'.*Pass names="):
        read_text(text)
    assert read_text(text, names=["a", "b"]).astype(float).to_numpy().tolist() == rows.tolist()


@pytest.mark.parametrize("seed", range(30))
def test_read_cases_detects_missing_header_of_random_table(seed):
    rng = np.random.default_rng(seed)
    column_types = rng.choice(list(COLUMN_GENERATORS), rng.integers(1, 6))
    row_count = rng.integers(30, 80)
    columns = {f"{name} {index}": COLUMN_GENERATORS[name](rng, row_count) for index, name in enumerate(column_types)}
    frame = pd.DataFrame(columns)
    expected = read_text(frame.to_csv(index=False))
    text = frame.to_csv(index=False, header=False)
    with pytest.raises(ss.FormatError, match="no header"):
        read_text(text)
    pd.testing.assert_frame_equal(read_text(text, names=list(frame)), expected)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("5.1,3.5\n4.9,3.0\n", {}),
        ("10,20\n11,25\n", {}),
        ("5,1;3,5\n4,9;3,1\n", {"decimal": ","}),
        ("5,1;3,5\n4,9;3,1\n", {"separator": ";"}),
        ("8.5e-02 -8.6e-01\n" + "1.5e-01 2.5e+00\n-3.5e-01 4.5e-01\n" * 10, {}),
        ("1,3,5\n" + "1,3,5\n2,4,4\n" * 10, {}),
        ("A,C,B\n" + "A,B,C\nB,C,A\nC,A,B\n" * 10, {}),
        ("?,,1.5\n1,2,2.5\n", {}),
        ("-,1.5\n1,2.5\n", {"missing": "-"}),
        ("1.5,rare,2.5\n" + "1.25,common,2\n1.75,common,3.5\n" * 10, {}),
    ],
)
def test_read_cases_detects_missing_header(text, options):
    with pytest.raises(ss.FormatError, match="no header"):
        read_text(text, **options)


@pytest.mark.parametrize(
    "text",
    [
        "0,1\n" + "0,1\n1,0\n" * 10,
        "0\n" + "0.5\n-1.5\n" * 10,
        "2019,2020,2021\n" + "".join(f"{value},{value},{value}\n" for value in range(0, 5000, 500)),
        "2021,2020,2019\n" + "".join(f"{value},{value},{value}\n" for value in range(0, 5000, 500)),
        "city,1990,1995,2000\n" + "".join(f"c{value},{value},{value},{value}\n" for value in range(0, 5000, 500)),
        "400,410,420\n" + "".join(f"{value},{value},{value}\n" for value in range(0, 1000, 50)),
        "A,B,C\n" + "A,B,B\nB,C,A\nC,A,C\n" * 10,
        "400.5,401.5\n" + "0.25,0.5\n0.75,0.125\n" * 10,
        "2024-01-01,2024-02-01\n" + "1,2\n3,4\n" * 10,
        "age,1.5\n" + "30,1.25\n40,1.75\n" * 10,
        "smoker,sex\n" + "smoker,f\nnonsmoker,m\n" * 10,
        "bread,milk\n" + "bread,\n,milk\n" * 10,
    ],
)
def test_read_cases_accepts_unusual_header(text):
    assert list(read_text(text)) == text.partition("\n")[0].split(",")


def test_read_cases_trusts_header_on_request():
    assert list(read_text("0.5,1.5\n0.25,2\n", trust_header=True)) == ["0.5", "1.5"]


@pytest.mark.parametrize("text", [",\nx,1\n", "\n,\n\nx,1", ",,\nx,1,\n", "sep=:\n:\nx:1\n"])
def test_read_cases_with_names_keeps_every_row(text):
    frame = read_text(text, names=["a", "b"])
    assert list(frame) == ["a", "b"]
    assert frame.astype(object).fillna("").to_numpy().tolist() == [["", ""], ["x", "1"]]


def test_read_cases_with_names_replaces_skipped_header():
    assert read_text("A\nx\ny\n", names=["b"], skip_lines=1)["b"].tolist() == ["x", "y"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": ["a"]}, "has 2 cells, but names= lists 1"),
        ({"names": ["a", "b", "c"]}, "has 2 cells, but names= lists 3"),
        ({"names": "ab"}, "names must be a list"),
        ({"names": ["a", "a"]}, "distinct"),
        ({"names": ["a", ""]}, "not empty"),
        ({"names": ["a", "b"], "trust_header": True}, "cannot be combined"),
        ({"names": ["x", "y"]}, "line 1: 'x y' looks like a repeated header"),
    ],
)
def test_read_cases_rejects_invalid_names(options, message):
    with pytest.raises(ss.FormatError, match=message):
        read_text("x,y\n1,2\n3,4\n5,6\n", **options)


@pytest.mark.parametrize("text", ["age\n31.5\n2,5\n", "age,group\n31.5,old\n2,5,young\n"])
def test_predict_command_names_decimal_option_for_unquoted_comma(text):
    ss.write(fit_columns(pd.DataFrame({"age": [2.5, 31.5], "group": ["young", "old"]})), "model.sepset")
    Path("cases.csv").write_text(text)
    assert 'pass --decimal ","' in run_command("predict model.sepset cases.csv -t group").stderr


def test_identifier_error_has_public_type():
    identifiers = [f"id{number}" for number in range(300)]
    with pytest.raises(
        ss.EvidenceError, match=r"'first' has another value.*'second' has another value"
    ) as exception_info:
        fit_columns(pd.DataFrame({"first": identifiers, "second": identifiers}))
    assert exception_info.type is ss.EvidenceError


def test_commands_take_names():
    Path("cases.csv").write_text("yes,1.5\nno,2.5\nyes,1.25\nno,2.75\n")
    message = run_command("fit cases.csv -o model.sepset").stderr
    assert "Pass --names with" in message
    assert "pass --trust-header." in message
    assert "4 rows" in run_command('fit cases.csv -o model.sepset --names ill,"mass,kg" -e ill mass,kg').stdout
    score_result = run_command('predict model.sepset cases.csv --names ill,"mass,kg" -t ill --score')
    assert score_result.stdout == "ill: 100.00% right in 4 rows.\n"
    assert "but --names lists 1" in run_command("predict model.sepset cases.csv --names ill -t ill").stderr


@pytest.mark.parametrize(
    ("cell", "flag"), [("NA", "--missing"), ("-", "--missing"), ("#DIV/0!", "--missing"), ("2,5", '--decimal ","')]
)
@pytest.mark.parametrize("arguments", ["-t X", "-t Y --score"])
def test_predict_command_names_flag_for_non_numeric_cell(cell, flag, arguments):
    ss.write(ss.BayesianNetwork([ss.Gaussian("X", sd=1), ss.Gaussian("Y", ["X"], weights=[2], sd=1)]), "model.sepset")
    Path("cases.csv").write_text(f"X;Y\n1;{cell}\n")
    result = run_command(f"predict model.sepset cases.csv {arguments}")
    assert result.exit_code == 1
    assert f"pass {flag}" in result.stderr
    assert "read_cases" not in result.stderr


def test_predict_command_names_flag_for_unknown_label():
    ss.write(ss.BayesianNetwork([ss.CPT(name, [0.5, 2.5], [0.25, 0.75]) for name in "XY"]), "model.sepset")
    Path("cases.csv").write_text("X;Y\nNA;2,5\n2,5;2,5\n")
    assert "pass --decimal" in run_command("predict model.sepset cases.csv -t X").stderr
    assert "pass --missing" in run_command("predict model.sepset cases.csv -t X --decimal , --score").stderr
    assert "100.00%" in run_command("predict model.sepset cases.csv -t X --decimal , --score --missing NA").stdout


def test_fit_command_names_flag_for_hidden_variable():
    Path("cases.csv").write_text("A\nx\ny\n")
    assert "list its labels in --states" in run_command("fit cases.csv -e H A -o model.sepset").stderr


@pytest.mark.parametrize("dtype", [object, "str", "category", pd.CategoricalDtype(ordered=True)])
def test_fit_merges_unicode_forms(dtype):
    model = fit_columns(pd.DataFrame({"drink": pd.Series([NFD_TEXT, NFC_TEXT, "tea"]).astype(dtype)}), prior=0)
    assert model.states["drink"] == (NFC_TEXT, "tea")
    np.testing.assert_allclose(model.tables[0], [[2 / 3, 1 / 3]])


def test_read_cases_merges_unicode_forms():
    frame = read_text(f"{NFD_TEXT},b\n{NFD_TEXT}s,a\xa0b\n{NFC_TEXT}s,a b\nné,\n", missing=["ne\u0301"])
    assert {name: frame[name].cat.categories.tolist() for name in frame} == {NFC_TEXT: [f"{NFC_TEXT}s"], "b": ["a b"]}
    with pytest.raises(ss.FormatError, match="two columns are named"):
        read_text(f"{NFC_TEXT},{NFD_TEXT}\nx,y\n")


@pytest.mark.parametrize(("declared_text", "query_text"), [(NFC_TEXT, NFD_TEXT), (NFD_TEXT, NFC_TEXT)])
def test_queries_match_other_unicode_form(declared_text, query_text):
    model = ss.BayesianNetwork([ss.CPT(declared_text, [declared_text, declared_text.upper()], [0.75, 0.25])])
    inference = ss.infer(model)
    frame = pd.DataFrame({query_text: [query_text]})
    assert inference.marginals()[query_text][query_text] == pytest.approx(0.75)
    assert inference.log_evidence({query_text: query_text.upper()}) == pytest.approx(np.log(0.25))
    assert inference.log_likelihood(frame).item() == pytest.approx(np.log(0.75))
    assert (inference.predict(frame, query_text) == frame[query_text]).all()
    assert ss.fit(ss.Structure(variables=[declared_text]), frame).states == {declared_text: (query_text,)}


def test_fit_names_every_identifier_column():
    frame = read_text("id,name,ill\n" + "".join(f"{row},p{row},{'yn'[row % 2]}\n" for row in range(400)))
    for row_count in (50, 300):
        with pytest.raises(ss.EvidenceError, match=r"'id' has another value .* 'name' has another .* an identifier"):
            ss.learn_structure(frame[:row_count])


@pytest.mark.parametrize("dtype", [object, "str", "category"])
def test_fit_rejects_identifiers_with_one_duplicate(dtype):
    frame = pd.DataFrame({"name": [f"p{row % 299}" for row in range(300)]}, dtype=dtype)
    with pytest.raises(ss.EvidenceError, match=r"'name' has 299 different values in 300 rows\. If it is an identifier"):
        fit_columns(frame)
    assert len(fit_columns(frame, states={"name": frame["name"].unique().tolist()}).states["name"]) == 299


def test_fit_accepts_many_repeated_labels():
    frame = pd.DataFrame({"repeated": np.arange(600) % 300})
    frame["declared"] = pd.Categorical(np.arange(600) % 100, range(1000), ordered=True)
    assert [len(labels) for labels in fit_columns(frame).states.values()] == [300, 1000]
    assert len(fit_columns(frame[["declared"]][:100]).states["declared"]) == 1000


def test_read_cases_converts_minus_sign():
    frame = read_text("x,y\n\u22121.5,a\u2212b\n2e\u22123,c\n")
    assert frame["x"].tolist() == ["-1.5", "2e-3"]
    assert frame["y"].tolist() == ["a\u2212b", "c"]


@pytest.mark.parametrize("template", ["({})", "{}-", "\u2212{}", "{}%", "${}", "{} kg"])
def test_fit_rejects_formatted_measurements(template):
    cells = [template.format(value + 0.5) for value in range(30)]
    with pytest.raises(ss.EvidenceError, match="Write them as decimal numbers"):
        fit_columns(pd.DataFrame({"x": [*cells, "0.25"]}))


@pytest.mark.parametrize("labels", [("0.5 mg", "2.5 mg"), ("<7.5", ">=7.5"), ("(1)", "(2)")])
def test_fit_accepts_few_labels_with_numbers(labels):
    assert fit_columns(pd.DataFrame({"x": labels})).states["x"] == labels


@pytest.mark.parametrize("template", ["{} Total", "Subtotal", "Total"])
def test_read_cases_detects_subtotals(template):
    groups = {"north": [1.5, 2, 4], "south": [3, 0.25], "east": [7], "west": [1, 1, 1, 1, 2]}
    header = "site,rain\n"
    rows_by_site = {site: "".join(f"{site},{value}\n" for value in values) for site, values in groups.items()}
    text = header + "".join(f"{rows_by_site[site]}{template.format(site)},{sum(groups[site])}\n" for site in groups)
    text += "Total,23.75\n"
    with pytest.raises(ss.FormatError, match=r"line 5: .* looks like totals"):
        read_text(text)
    pd.testing.assert_frame_equal(read_text(text, odd_rows="drop"), read_text(header + "".join(rows_by_site.values())))


def test_read_cases_keeps_total_as_ordinary_label():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"damage": rng.choice(["None", "Total"], 500), "claims": rng.integers(3, size=500)})
    assert len(read_text(frame.to_csv(index=False))) == 500
