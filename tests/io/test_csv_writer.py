"""Writing cases to CSV files."""

import csv

import pandas as pd
import pytest

import sepset as ss
from sepset.io.csv import read_cases, write_cases
from tests.io.test_csv_reader import get_cells


def test_write_cases_escapes_formulas_and_round_trips(tmp_path):
    formulas = ["=1+1", "+a", "-2+3", "@SUM(A1)", "'=1", '=HYPERLINK("a","b")']
    literal_texts = ["-1.5e3", "+", "--", "'a'", "a;b", "a\nb", "None", "是"]
    path = tmp_path / "cases.csv"
    write_cases(pd.DataFrame({"=A1": [*formulas, *literal_texts, None]}), path)
    assert get_cells(read_cases(path)) == {"=A1": [*formulas, *literal_texts, None]}
    with path.open(newline="", encoding="utf-8") as file:
        assert [cell for [cell] in csv.reader(file)] == ["'=A1", *(f"'{text}" for text in formulas), *literal_texts, ""]


def test_write_cases_preserves_all_digits(tmp_path):
    frame = pd.DataFrame({"x": [0.1 + 0.2, None], "n": pd.array([-3, None], "Int64"), 0: pd.Categorical([1, 2])})
    write_cases(frame, tmp_path / "cases.csv")
    assert (tmp_path / "cases.csv").read_text() == "x,n,0\n0.30000000000000004,-3,1\n,,2\n"


@pytest.mark.parametrize("dtype", ["float32", "Float32", "Float64", ">f8"])
def test_write_cases_uses_shortest_float_representation(tmp_path, dtype):
    write_cases(pd.DataFrame({"x": pd.Series([0.1, None, -float("inf")]).astype(dtype)}), tmp_path / "cases.csv")
    assert (tmp_path / "cases.csv").read_text() == 'x\n0.1\n""\n-inf\n'


def test_write_cases_does_not_escape_padded_numbers(tmp_path):
    write_cases(pd.DataFrame({"A": ["-2 ", "+ ", " =1 "]}), tmp_path / "cases.csv")
    assert get_cells(read_cases(tmp_path / "cases.csv")) == {"A": ["-2", "+", "=1"]}


def test_write_cases_preserves_existing_file_on_failure(tmp_path, monkeypatch):
    path = tmp_path / "cases.csv"
    path.write_text("old")
    monkeypatch.setattr("os.fsync", lambda _: open(tmp_path / "absent" / "file"))  # noqa: SIM115
    with pytest.raises(FileNotFoundError):
        write_cases(pd.DataFrame({"A": [1]}), path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("values", "lines"), [([1, True, [2], None, ""], ["1", "True", "[2]", '""', '""']), (["x", ""], ["x", '""'])]
)
def test_write_cases_preserves_mixed_and_empty_cells(tmp_path, values, lines):
    path = tmp_path / "cases.csv"
    ss.write_cases(pd.DataFrame({"A": values}), path)
    assert path.read_text().splitlines()[1:] == lines
    assert len(ss.read_cases(path)) == len(values)
