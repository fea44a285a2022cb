"""Rows that do not sum to 1: in code and in files."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from tests.support.model_files import get_table_rows, read_model_content

SUFFIXES = [".bif", ".dsc", ".net", ".xdsl", ".xmlbif", ".sepset"]
MISTYPED_ROW = np.array([0.02, 0.998])
PARENT = ss.CPT("A", ["a0", "a1"], [0.5, 0.5])


def normalize_row(row):
    return ss.CPT("X", range(len(row)), row).tabulate([])[0]


def write_model_with_row(directory, suffix, first_entry, second_entry):
    """Return the text of a file in which two of its three tables have the row [first_entry, second_entry]."""
    child = ss.CPT("B", ["b0", "b1"], [[0.5, 0.5], [0.125, 0.875]], ["A"])
    model = ss.BayesianNetwork([PARENT, child, ss.CPT("C", ["c0", "c1"], [0.125, 0.875])])
    ss.write(model, directory / f"clean{suffix}")
    return (directory / f"clean{suffix}").read_text().replace("0.125", first_entry).replace("0.875", second_entry)


@pytest.mark.parametrize(
    "row", [[0.13] * 8, [0.33] * 3, [0.98, 0, 0, 0, 0], [0.33, 0.33, 1 - 0.67], np.float32([0.33] * 3), [1e-9, 1]]
)
def test_cpt_rescales_row_that_rounding_explains(row):
    assert_allclose(normalize_row(row), np.divide(row, np.sum(row, dtype=float)), rtol=1e-7)


@pytest.mark.parametrize(
    "row",
    [
        [0.02, 0.998],
        [0.5, 0.48],
        [0.3, 0.3, 0.3],
        [0.5, 0.501 + 1e-3],
        [0.51, 0.51, 0, 0, 0],
        [0.5] + [0] * 200,
        [0] * 400,
        [1e308, 1e308],
        [1 / 3, 2 / 3 + 1e-3],
    ],
)
def test_cpt_rejects_row_that_rounding_does_not_explain(row):
    with pytest.raises(ss.ModelError, match="Rounding does not explain"):
        normalize_row(row)


def test_conditionals_reject_mistyped_row_in_every_form():
    rows = np.array([[0.5, 0.5], MISTYPED_ROW])
    for conditional in [
        ss.CPT("B", (0, 1), rows, ("A",)),
        ss.CPT("B", (0, 1), {("a0",): rows[0], ("a1",): rows[1]}, ("A",)),
        ss.NoisyMax("B", [0, 1], ["A"], [{"a1": MISTYPED_ROW}]),
    ]:
        with pytest.raises(ss.ModelError, match=r"A='a1' sums to 1\.018"):
            ss.BayesianNetwork([PARENT, conditional])


def test_cpt_accepts_rounded_distributions_and_rejects_larger_errors():
    rng = np.random.default_rng(0)
    for _ in range(300):
        state_count = int(rng.integers(2, 30))
        decimal_count = int(rng.integers(2, 6))
        distribution = rng.dirichlet(np.ones(state_count))
        six_digit_row = [float(f"{probability:.6g}") for probability in distribution]
        for row in distribution.round(decimal_count), np.float32(distribution), six_digit_row:
            assert normalize_row(row).sum() == pytest.approx(1, abs=1e-14)
        row = distribution.round(decimal_count)
        row[0] += (state_count + 1) * 10.0**-decimal_count
        with pytest.raises(ss.ModelError):
            normalize_row(row)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_read_warns_once_about_unexplained_rows(tmp_path, suffix):
    with pytest.warns(UserWarning, match=r"sums to 1\.018.* 1 more") as recorded_warnings:
        model = read_model_content(tmp_path, write_model_with_row(tmp_path, suffix, "0.02", "0.998"), suffix)
    assert [warning.filename.endswith("model_files.py") for warning in recorded_warnings] == [True]
    assert_allclose(get_table_rows(model, "B")[1], MISTYPED_ROW / 1.018, rtol=1e-15)
    assert_array_equal(pickle.loads(pickle.dumps(model)).tables[1], model.tables[1])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_read_rescales_rounded_rows_without_warning(tmp_path, suffix):
    ss.write(ss.BayesianNetwork([ss.CPT("X", range(8), [0.125] * 8)]), tmp_path / f"clean{suffix}")
    text = (tmp_path / f"clean{suffix}").read_text().replace("0.125", "0.13")
    assert_allclose(read_model_content(tmp_path, text, suffix).tables[0], 0.125)


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".uai"])
def test_read_clips_only_tiny_negative_entries(tmp_path, suffix):
    model = read_model_content(tmp_path, write_model_with_row(tmp_path, suffix, "-1.1920929E-7", "1.0000001"), suffix)
    assert_allclose(model.tables[1][1], [0, 1], rtol=1e-15)
    with pytest.raises(ss.FormatError, match="not negative"):
        read_model_content(tmp_path, write_model_with_row(tmp_path, suffix, "-0.001", "1.001"), suffix)


@pytest.mark.parametrize("suffix", [".xdsl", ".sepset"])
def test_read_repairs_rows_of_noisy_max(tmp_path, suffix):
    noisy_max = ss.NoisyMax("B", [0, 1], ["A"], [{"a1": [0.125, 0.875]}], highest_first=True)
    ss.write(ss.BayesianNetwork([PARENT, noisy_max]), tmp_path / f"clean{suffix}")
    text = (tmp_path / f"clean{suffix}").read_text().replace("0.125", "0.02").replace("0.875", "0.998")
    with pytest.warns(UserWarning, match=r"'B' sums to 1\.018"):
        model = read_model_content(tmp_path, text, suffix)
    assert_allclose(get_table_rows(model, "B")[1], MISTYPED_ROW / 1.018)


def test_read_rejects_unexplained_row_beyond_tolerance(tmp_path):
    text = write_model_with_row(tmp_path, ".sepset", "0.05", "0.998")
    with pytest.raises(ss.FormatError, match=r"sums to 1\.048"):
        read_model_content(tmp_path, text, ".sepset")


def test_read_reports_mistyped_row_of_published_network(data):
    with pytest.warns(UserWarning, match=r"'OtherCarCost' sums to 1\.000035"):
        ss.read(data / "formats/bif/agrum_insurance.bif")
