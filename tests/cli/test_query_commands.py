"""The `query` and `backends` commands, and the list of commands in the manual."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

import sepset as ss
from sepset.cli import main

pytestmark = pytest.mark.once


def invoke_cli(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize(
    "command_line", ["I --given L=l0 --given S=s1", "I --given L=l0 S=s1", "--given l=L0 S=s1 i --backend elimination"]
)
def test_query_prints_table(command_line):
    assert invoke_cli("query", "student", *command_line.split()).stdout.splitlines() == [
        "variable  state  probability",
        "I         i0     0.277382",
        "I         i1     0.722618",
    ]


def test_query_prints_json_for_model_file(tmp_path):
    ss.write(ss.examples.voting(), tmp_path / "voting.uai.gz")
    report = json.loads(invoke_cli("query", str(tmp_path / "voting.uai.gz"), "--given", "1=0", "--json").stdout)
    assert list(report["marginals"]) == ["0", "1", "2", "3"]
    assert report["marginals"]["1"] == {"0": 1, "1": 0}
    assert report["exact"] is True


def test_query_accepts_equals_signs_and_prints_every_row(tmp_path):
    nodes = [ss.CPT(name, ["<7", ">=7"], [0.5, 0.5]) for name in ["a=b", *map(str, range(50))]]
    path = str(tmp_path / "odd.bif")
    ss.write(ss.BayesianNetwork(nodes), path)
    lines = invoke_cli("query", path, "--given", "a=b=>=7").stdout.splitlines()
    assert len(lines) == 103
    assert lines[2].split() == ["a=b", ">=7", "1"]


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("studnet", "Did you mean 'student'"),
        ("student --given G=g4", "Its states are 'g1', 'g2', 'g3'"),
        ("student --given G", "NAME=LABEL"),
        ("student --given G=g1 g=g2", "given twice"),
        ("student Q", "not a variable"),
        ("asia --given lung=yes either=no", "probability zero"),
        ("asia --backend gibs", "no backend 'gibs'"),
        ("asia --memory-limit 10", "too costly"),
        (".", "."),
    ],
)
def test_query_reports_invalid_arguments(command_line, message):
    result = invoke_cli("query", *command_line.split())
    assert result.exit_code > 0
    assert result.stdout == ""
    assert message in result.stderr


def test_backends_and_help_list_all_names():
    assert all(name in invoke_cli("backends").stdout for name in ss.backends())
    assert all(name in invoke_cli("query", "--help").stdout for name in ss.examples.__all__)


def test_query_reports_standard_errors_of_estimate():
    report = json.loads(invoke_cli("query", "student", "I", "--backend", "gibbs", "--seed", "0", "--json").stdout)
    assert report["backend"] == "gibbs"
    assert report["exact"] is False
    assert report["converged"] is True
    assert abs(report["marginals"]["I"]["i1"] - 0.3) <= 4 * report["stderr"]["I"]["i1"] <= 0.02
    assert json.loads(invoke_cli("query", "student", "--approximate", "--time-limit", "60", "--json").stdout)["exact"]


def test_query_summarizes_continuous_variables(monkeypatch):
    nodes = [ss.Gaussian("X", intercept=1), ss.Plate("i", 2, [ss.Gaussian("Y", ["X"], weights=[1])])]
    monkeypatch.setattr("sepset.cli.queries.load_model", lambda _: ss.BayesianNetwork(nodes))
    report = json.loads(invoke_cli("query", "model", "--given", "Y[0]=3", "--json").stdout)
    assert report["marginals"]["X"] == pytest.approx({"mean": 2, "sd": 0.5**0.5})
    assert invoke_cli("query", "model", "X", "--given", "Y[0]=3").stdout.split()[3:] == ["X", "2", "0.707107"]


def test_manual_lists_every_command():
    manual_text = (Path(__file__).parents[2] / "docs" / "commands.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\| \[`(\w+)`\]", manual_text, re.MULTILINE)) == sorted(main.commands)
