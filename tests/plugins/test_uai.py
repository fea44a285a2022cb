"""The UAI format."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from sepset_plugins.uai import read_evidence

MARKOV_SAMPLE = """MARKOV # a comment
4
2 3 1 2
3
2 1 0
0
2 2 0
6 1 2 3 4 5 6e0
1 2.5
2 0 7
"""
BAYES_SAMPLE = "BAYES 2  2 2  2  2 0 1  1 0  4 0.9 0.1 0.2 0.8  2 0.25 0.75"


@pytest.fixture
def read_uai(tmp_path):
    def read_text(text, reader=ss.read):
        (tmp_path / "test.uai").write_bytes(text.encode())
        return reader(tmp_path / "test.uai")

    return read_text


@pytest.fixture
def round_trip_model(tmp_path):
    def write_and_read_model(model):
        ss.write(model, tmp_path / "again.uai")
        return ss.read(tmp_path / "again.uai")

    return write_and_read_model


def test_uai_round_trips_markov_network(read_uai, round_trip_model):
    for model in read_uai(MARKOV_SAMPLE), round_trip_model(read_uai(MARKOV_SAMPLE)):
        assert list(model.states.items()) == [(0, (0, 1)), (1, (0, 1, 2)), (2, (0,)), (3, (0, 1))]
        assert [factor.variables for factor in model.factors] == [(1, 0), (), (2, 0)]
        assert [factor.values.tolist() for factor in model.factors] == [[[1, 2], [3, 4], [5, 6]], 2.5, [[0, 7]]]


def test_uai_reads_model_without_factors(read_uai):
    assert read_uai("MARKOV 1 3 0").states == {0: (0, 1, 2)}


def test_uai_supports_more_variables_than_numpy_axes(read_uai, round_trip_model):
    model = read_uai(f"MARKOV 71 {'1 ' * 70} 2 1 71 {' '.join(map(str, range(71)))} 2 3 4")
    assert round_trip_model(model).factors[0].values.tolist() == [3, 4]


def test_uai_reads_bayes_tables_in_any_order(read_uai):
    model = read_uai(BAYES_SAMPLE)
    assert isinstance(model, ss.BayesianNetwork)
    assert model.variables == (0, 1)
    assert_array_equal(model.factors[1].values, [[0.9, 0.1], [0.2, 0.8]])


def test_uai_normalizes_rows_only_within_published_precision(read_uai):
    assert isinstance(read_uai(BAYES_SAMPLE.replace("0.75", "0.7499999")), ss.BayesianNetwork)
    # Each of these rows has the same error, but together they change log Z by 1e-5.
    scopes = " ".join(f"1 {variable}" for variable in range(100))
    assert isinstance(read_uai(f"BAYES 100 {'2 ' * 100} 100 {scopes} {'2 0.25 0.7499999 ' * 100}"), ss.MarkovNetwork)


@pytest.mark.parametrize(
    ("text", "expected_last_table"),
    [
        (BAYES_SAMPLE.replace("0.75", "0.749"), [0.25, 0.749]),
        (BAYES_SAMPLE.replace("0.25 0.75", "1e308 1e308"), [1e308, 1e308]),
        (BAYES_SAMPLE.replace("  1 0  ", " 1 1 "), [0.25, 0.75]),
        ("BAYES 2 2 2 2  2 0 1  2 1 0  4 1 0 0 1  4 1 0 0 1", [[1, 0], [0, 1]]),
    ],
    ids=["rounded", "overflow", "two tables for one variable", "cycle"],
)
def test_uai_reads_invalid_bayes_file_as_markov_network(read_uai, text, expected_last_table):
    model = read_uai(text)
    assert isinstance(model, ss.MarkovNetwork)
    assert_array_equal(model.factors[-1].values, expected_last_table)


@pytest.mark.parametrize("network_type", ["MARKOV", "BAYES"])
def test_uai_reads_weights_outside_float_range(read_uai, network_type):
    model = read_uai(f"{network_type} 1 6 1 1 0 6 1e-400 1E606 0 0e-999 3e-323 10")
    expected = np.array([-400, 606, -np.inf, -np.inf, math.log10(3) - 323, 1]) * math.log(10)
    assert_allclose(model.factors[0].log_values, expected, rtol=1e-15)


def test_uai_round_trips_extreme_energies(round_trip_model):
    energies = [5000, 5001, -5000.123, np.inf, 740, 9e8]
    model = round_trip_model(ss.MarkovNetwork([ss.Factor.from_energy(["A"], energies)]))
    assert_array_equal(-model.factors[0].log_values, energies)


@pytest.mark.parametrize("energy", [1e9, -1e9])
def test_uai_rejects_energies_outside_exponent_range(round_trip_model, energy):
    with pytest.raises(ss.FormatError, match=r"Cannot write.*too large to represent"):
        round_trip_model(ss.MarkovNetwork([ss.Factor.from_energy(["A"], [0, energy])]))


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("MARKOV", "MARKOW", "line 1: .*Did you mean 'MARKOV'"),
        (MARKOV_SAMPLE, "", "line 1: the file is empty"),
        ("2 3 1 2", "2 3 0 2", "line 3: .*at least one state"),
        ("2 3 1 2", "2 3 1.5 2", "line 3: expected a nonnegative integer.*'1.5'"),
        ("2 3 1 2", "2 3 1 1000000000000", "line 3: .*in no factor"),
        ("2 1 0", "2 1 4", "line 5: .*variables are 0 to 3"),
        ("2 1 0", "2 1 1", "line 5: .*twice"),
        ("6 1 2", "5 1 2", "line 8: .*declares 5 entries, but its scope has 6"),
        ("2.5", "2,5", "line 9: '2,5' is not a number"),
        ("2.5", "-2.5", "line 9: .*not negative"),
        ("2.5", "-1e-400", "line 9: .*not negative"),
        ("2.5", "inf", "line 9: .*finite"),
        ("2.5", "nan", "line 9: .*finite"),
        ("2.5", "1e-" + "9" * 30, "line 9: .*exponent"),
        ("2 0 7", "2 0", "line 10: the file ends at the table of factor 2"),
        ("2 0 7", "2 0 7\n8", "line 11: the file should end"),
    ],
)
def test_uai_reports_line_and_cause_of_error(read_uai, old_text, new_text, message):
    assert MARKOV_SAMPLE.count(old_text) == 1
    with pytest.raises(ss.FormatError, match=message):
        read_uai(MARKOV_SAMPLE.replace(old_text, new_text))


@pytest.mark.parametrize("text", ["MARKOV 1000000000000", "BAYES 2 1000000 1000000 1 2 0 1 1000000000000 1"])
def test_uai_rejects_oversized_declarations(read_uai, text):
    with pytest.raises(ss.FormatError, match="the file ends"):
        read_uai(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2 5 1 0 3", {5: 1, 0: 3}),
        ("1\n2 5 1 0 3\n", {5: 1, 0: 3}),
        ("1\n1 0\n", {1: 0}),
        ("1\n1 1 0\n", {1: 0}),
        ("1\n0\n", {}),
        ("0\n2 0", {}),
        ("", {}),
    ],
)
def test_read_evidence_parses_both_syntaxes(read_uai, text, expected):
    assert read_uai(text, read_evidence) == expected


@pytest.mark.parametrize("text", ["2 5 1 0", "1 5 1 0 3", "2 5 1 5 0", "1 5 -1", "2\n1 0 1\n1 0 0"])
def test_read_evidence_rejects_malformed_files(read_uai, text):
    with pytest.raises(ss.FormatError, match=r"test\.uai: line \d"):
        read_uai(text, read_evidence)


def test_uai_reads_published_models_and_evidence(data):
    paths = [*data.glob("uai/**/*.uai.gz"), *data.glob("formats/uai/*.uai")]
    assert len(paths) > 80
    for path in paths:
        model = ss.read(path)
        assert model.variables == tuple(range(len(model.variables)))
        for evidence_path in path.with_suffix(".evid"), path.with_suffix(".uai.evid"):
            observations = read_evidence(evidence_path) if evidence_path.exists() else {}
            assert all(state in model.states[variable] for variable, state in observations.items())


def test_uai_reads_published_dialects(data):
    directory = data / "formats/uai"
    assert isinstance(ss.read(directory / "merlin_pedigree1.uai"), ss.MarkovNetwork)
    assert len(read_evidence(directory / "uai2014_relational_3.evid")) == 7
    asia = ss.read(data / "bn/discrete/asia.bif.gz")
    assert_array_equal(ss.read(directory / "agrum_asia.uai").factors[6].values, asia.factors[-1].values)
