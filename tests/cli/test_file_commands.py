"""The commands that read and write files."""

import io
import math
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import sepset as ss
from sepset.classify import NaiveBayes
from sepset.cli import main
from tests.cli.test_query_commands import invoke_cli
from tests.plugins.test_format_interchange import assert_same_distributions

pytestmark = pytest.mark.once


@pytest.fixture(autouse=True)
def create_cases_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cases.csv").write_text("id;l;S;I\n007;L0;s1;i0\n=1+1;;;\n")


def run_command(command_line):
    result = invoke_cli(*command_line.split())
    assert result.exit_code == 0, result.output
    return result.stdout


def read_output_frame(command_line):
    return pd.read_csv(io.StringIO(run_command(command_line)), dtype={"id": str})


def test_predict_appends_prediction_columns():
    predictions = read_output_frame("predict student cases.csv --target I -t D")
    assert list(predictions)[:8] == ["id", "l", "S", "I", "predicted I", "P(I=i0)", "P(I=i1)", "predicted D"]
    assert predictions["id"].tolist() == ["007", "'=1+1"]
    assert predictions["predicted I"].tolist() == ["i1", "i0"]
    assert_allclose(predictions["P(I=i1)"], [0.722618, 0.3], atol=1e-6)


def test_predict_replaces_previous_predictions():
    run_command("predict student cases.csv -t I -o cases.csv")
    assert run_command("predict student cases.csv -t I") == Path("cases.csv").read_text()


@pytest.mark.parametrize(
    "command_line",
    [
        "sample model.bif -o model.bif",
        "predict model.bif cases.csv -t I -o ./model.bif",
        "predict model.bif cases.csv -t I --missing 007 -o cases.csv",
        "uai PR model.bif -o link",
        "uai PR model.bif -e model.evid -o model.evid",
    ],
)
def test_commands_reject_output_that_overwrites_input(command_line):
    run_command("convert student model.bif")
    Path("model.evid").write_text("0")
    Path("link").symlink_to("model.bif")
    original_contents = {path: path.read_bytes() for path in Path().iterdir()}
    assert "which this command reads" in invoke_cli(*command_line.split()).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_contents


def test_predict_reports_impossible_rows():
    Path("odd.csv").write_text("lung,either\nno,no\nyes,no\n")
    assert "probability zero under the model: 2." in invoke_cli("predict", "asia", "odd.csv", "-t", "smoke").stderr
    assert run_command("predict asia odd.csv -t smoke --allow-impossible").splitlines()[2] == "yes,no,,,"


def test_predict_handles_continuous_target():
    ss.write(ss.BayesianNetwork([ss.Gaussian("X"), ss.Gaussian("Y", ["X"], weights=[1])]), "line.net")
    Path("y.csv").write_text("Y\n3\n")
    assert_allclose(read_output_frame("predict line.net y.csv -t X")[["mean of X", "sd of X"]], [[1.5, 0.5**0.5]])
    Path("y.csv").write_text("X;Y\n;3,5\n")
    assert "'3,5' is not a number" in invoke_cli("predict", "line.net", "y.csv", "-t", "X").stderr


def test_predict_matches_classifier_columns_by_name():
    frame = ss.infer(ss.examples.student()).sample(200, seed=0)
    classifier = NaiveBayes().fit(frame[["S", "G", "L"]], frame["I"])
    ss.write(classifier, "bayes.sepset")
    expected = classifier.predict_proba(pd.DataFrame({"S": ["s1", None], "G": None, "L": ["l0", None]}))
    assert_allclose(read_output_frame("predict bayes.sepset cases.csv")[["P(I=i0)", "P(I=i1)"]], expected)


def test_predict_parses_numbers_for_classifier():
    classifier = NaiveBayes().fit([[0], [1], [1], [5], [5], [7]], [0, 0, 0, 1, 1, 1])
    ss.write(classifier, "bayes.sepset")
    Path("counts.csv").write_text("n\n40\n1.4\n5\nunknown\n")
    expected = classifier.predict_proba([[7], [1], [5], [math.nan]])
    assert_allclose(read_output_frame("predict bayes.sepset counts.csv").iloc[:, -2:], expected)
    assert "has 4 columns" in invoke_cli("predict", "bayes.sepset", "cases.csv").stderr


def test_fit_recovers_model_from_sampled_cases():
    run_command("sample student -n 3000 --seed 0 -o drawn.csv.gz")
    frame = ss.read_cases("drawn.csv.gz")
    student = ss.examples.student()
    assert frame.astype(str).equals(ss.infer(student).sample(3000, seed=0).astype(str))
    assert "3,000 rows by counting" in run_command("fit student drawn.csv.gz --prior 0 -o fitted.net")
    assert_same_distributions(ss.read("fitted.net"), ss.fit(student, frame, 0))
    run_command("fit drawn.csv.gz -o learned.sepset")
    assert set(map(frozenset, ss.read("learned.sepset").graph.edges)) == set(map(frozenset, student.graph.edges))
    assert "6,000 rows" in run_command("fit learned.sepset drawn.csv.gz --update -o learned.sepset")
    run_command("fit drawn.csv.gz -e S I -e I L --states L l1,l0,l2 -o chain.bif")
    assert ss.read("chain.bif").states["L"] == ("l1", "l0", "l2")
    assert set(ss.read("chain.bif").graph.edges) == {("S", "I"), ("I", "L")}


def test_sample_selects_variables_and_applies_evidence():
    assert run_command("sample student G L -n 2 --given G=g2 L=l1") == "G,L\ng2,l1\ng2,l1\n"


def test_commands_round_trip_formula_like_labels():
    ss.write(ss.BayesianNetwork([ss.CPT("@x", ["=1+1", "b"], [1, 0])]), "odd.sepset")
    run_command("sample odd.sepset -n 1 -o odd.csv")
    assert (
        run_command("predict odd.sepset odd.csv -t @x") == "'@x,predicted @x,P(@x==1+1),P(@x=b)\n'=1+1,'=1+1,1.0,0.0\n"
    )


def test_convert_accepts_explicit_formats():
    run_command("convert student student.txt --to xdsl")
    run_command("convert student.txt student.dsc.gz --from xdsl")
    assert_same_distributions(ss.read("student.dsc.gz"), ss.examples.student())


def test_uai_solves_each_task():
    Path("model.uai").write_text("MARKOV 3  2 2 2  2  2 0 1  2 1 2  4 5 0 3 4  4 1 1 1 9")
    Path("model.evid").write_text("1  2 0")
    Path("model.query").write_text("1 0")
    task, value = run_command("uai pr model.uai -e model.evid").split()
    assert task == "PR"
    assert float(value) == pytest.approx(math.log10(12))
    task, *values = run_command("uai MAR model.uai -e model.evid").split()
    assert_allclose(list(map(float, values)), [3, 2, 5 / 12, 7 / 12, 2, 8 / 12, 4 / 12, 2, 1, 0])
    assert run_command("uai MPE model.uai -e model.evid") == "MPE\n3 0 0 0\n"
    run_command("uai MMAP model.uai -e model.evid -q model.query -o model.MMAP")
    assert Path("model.MMAP").read_text() == "MMAP\n1 0 1\n"


@pytest.mark.parametrize("task", ["PR", "MAR"])
def test_uai_matches_published_results(data, task):
    stem = data / "uai" / task / "Promedus_24.uai"
    actual_fields = invoke_cli("uai", task, f"{stem}.gz", "-e", f"{stem}.evid").stdout.split()
    expected_fields = Path(f"{stem}.{task}").read_text().split()
    assert_allclose(list(map(float, actual_fields[1:])), list(map(float, expected_fields[1:])), atol=1e-5)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("predict student cases.csv", "--target"),
        ("predict student cases.csv -t Q", "not a variable"),
        ("predict student absent.csv -t I", "absent.csv"),
        ("predict student titled.csv -t I", "pass --skip-lines."),
        ("predict student titled.csv -t I --skip-lines 1", "In row 1 of the column 'L', 'l7' is not a state"),
        ("predict student cases.csv -t I --separator ab", "one character"),
        ("fit cases.csv -o model.biff", "Did you mean '.bif'"),
        ("fit student cases.csv -e I S -o model.bif", "at most one of"),
        ("convert student model", "pass --to"),
        ("convert voting model.net", "only Bayesian networks"),
        ("uai MMAP student", "needs --query"),
        ("uai PR student -e bad.evid", "gives variable 0 state 2, but it has 0 to 1"),
        ("uai MMAP student -q bad.query", "has variable 9"),
    ],
)
def test_commands_report_invalid_input(command_line, message):
    for name, text in {"titled.csv": "Survey\nL,S\nl7,s0\n", "bad.evid": "1 0 2", "bad.query": "1 9"}.items():
        Path(name).write_text(text)
    result = invoke_cli(*command_line.split())
    assert result.exit_code > 0
    assert result.stdout == ""
    assert message in result.stderr


def test_predict_scores_rows_and_preserves_row_numbers():
    Path("held.csv").write_text(",S,i\n7,s1,I1\n3,s0,i1\n5,s0,i0\n6,s1,i1\n4,s1,\n")
    assert run_command("predict student held.csv -t I --score -o held.csv") == "I: 75.00% right in 4 rows.\n"
    assert ss.read_cases("held.csv").index.tolist() == [7, 3, 5, 6, 4]
    assert "true values for 'D'" in invoke_cli("predict", "student", "held.csv", "-t", "D", "--score").stderr
    ss.write(ss.BayesianNetwork([ss.Gaussian("X", sd=1), ss.Gaussian("Y", ["X"], weights=[2], sd=1)]), "line.sepset")
    Path("held.csv").write_text("X,Y\n1,3\n2,-3\n")
    assert "error is 5 in 2 rows" in run_command("predict line.sepset held.csv -t Y --score")


def test_fit_suggests_options_for_spreadsheet():
    rows = [f"p{index};{index % 25};{index},5;{'yn?'[index % 3]}" for index in range(30)]
    Path("sheet.csv").write_text("\n".join(["Name;Age;Mass;Ill", ";years;kg;", *rows]))
    arguments = ["fit", "sheet.csv", "-o", "model.sepset", "--decimal", ","]
    assert 'Pass --odd-rows "drop"' in invoke_cli(*arguments).stderr
    advice = invoke_cli(*arguments, "--odd-rows", "drop").stderr
    assert all(fragment in advice for fragment in ("--missing '?'", "twice in 'Name'", "separate label in 'Age'"))
    assert not invoke_cli(*arguments, *["--odd-rows=drop", "--missing=?", "--ignore=name", "--continuous=Age"]).stderr
    model = ss.read("model.sepset")
    assert dict(model.states) == {"Ill": ("n", "y")}
    assert set(model.continuous) == {"Age", "Mass"}


def test_commands_name_flags_in_errors():
    Path("many.csv").write_text("id,L\n" + "".join(f"{index},?\n" for index in range(300)))
    assert "pass --ignore" in invoke_cli("fit", "many.csv", "-o", "model.sepset").stderr
    assert "pass --missing '?'" in invoke_cli("predict", "student", "many.csv", "-t", "I").stderr


def test_crf_tag_requires_text_flag_for_sentences():
    Path("train").write_text("Ann B-PER\nleft O\n. O\n\nsee O\nRome B-LOC\n")
    run_command("crf train train -o tagger.sepset")
    Path("new").write_text("Ann left.\nsee Rome!\n")
    assert "pass --text" in invoke_cli("crf", "tag", "tagger.sepset", "new").stderr
    assert "none of the tagger's labels" in invoke_cli("crf", "evaluate", "tagger.sepset", "new").stderr
    assert run_command("crf tag tagger.sepset new --text").startswith(
        "Ann\tB-PER\nleft\tO\n.\tO\n\nsee\tO\nRome\tB-LOC\n!\t"
    )
    assert run_command("crf tag tagger.sepset new --token 0").split()[::2] == ["Ann", "see"]
    Path("parts").write_text("Ann NNP\nleft VBD\n\nBo NNP\nsaw VBD\n")
    assert run_command("crf tag tagger.sepset parts").split()[::2] == ["Ann", "left", "Bo", "saw"]
    for input_text, tokens in [
        ("(Ann's U.S.-made #1, in the U.S.)...", "( Ann 's U.S.-made #1 , in the U.S. ) ..."),
        ("", ""),
    ]:
        result = CliRunner().invoke(main, ["crf", "tag", "tagger.sepset", "--text", "-"], input=input_text)
        assert result.exit_code == 0
        assert result.stdout.split()[::2] == tokens.split()
