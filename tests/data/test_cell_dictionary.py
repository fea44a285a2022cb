"""The kernels that encode long columns, against the general encoding of the same cells."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import sepset as ss
from sepset.data import cell_dictionary, column_encoder
from sepset.data.cases import FrameCases

pa = pytest.importorskip("pyarrow")

ROW_COUNT = 300
TEXT_LABELS = ["", "a", "8 bytes!", "a long label, first", "a long label, second", "é"]
NUMBER_LABELS = [-3, 0, 1, 100]


@pytest.fixture(autouse=True)
def use_kernels_on_short_columns(monkeypatch):
    monkeypatch.setattr(column_encoder, "_MIN_KERNEL_ROW_COUNT", 1)
    monkeypatch.setattr(column_encoder, "_CHUNK_ROW_COUNT", 16)
    monkeypatch.setattr(column_encoder, "_SCAN_ROW_COUNT", 100)
    monkeypatch.setattr(cell_dictionary, "_MAX_SEGMENT_ROW_COUNT", 37)


def build_cases(labels, column, **keywords):
    model = ss.BayesianNetwork([ss.CPT("X", labels, np.full(len(labels), 1 / len(labels)))])
    return FrameCases(model.domain, pd.DataFrame({"X": column}), **keywords)


def build_chunked_column(cells, arrow_type):
    """Return a column of several chunks, which start inside their buffers."""
    array = pa.array([None, None, None, *cells], arrow_type)
    return pd.arrays.ArrowExtensionArray(pa.chunked_array([array[3:50], array[50:50], array[50:]]))


COLUMN_BUILDERS = {
    "str": (TEXT_LABELS, lambda cells: pd.array(cells, "str")),
    "python str": (TEXT_LABELS, lambda cells: pd.array(cells, "string[python]")),
    "object": (TEXT_LABELS, lambda cells: pd.Series(cells, dtype=object)),
    "chunked string": (TEXT_LABELS, lambda cells: build_chunked_column(cells, pa.string())),
    "categorical": (TEXT_LABELS, lambda cells: pd.Categorical(cells, [*TEXT_LABELS[::-1], "unused"])),
    "float64": (NUMBER_LABELS, lambda cells: np.array(cells, np.float64)),
    "float32": (NUMBER_LABELS, lambda cells: np.array(cells, np.float32)),
    "nullable": (NUMBER_LABELS, lambda cells: pd.array(cells, "Int16")),
    "chunked int": (NUMBER_LABELS, lambda cells: build_chunked_column(cells, pa.int64())),
    "boolean": ([True, False], lambda cells: pd.array(cells, "boolean")),
}


@pytest.mark.parametrize("missing_rows", [slice(0, 0), slice(5, None, 3), slice(-1, None)])
@pytest.mark.parametrize("kind", COLUMN_BUILDERS)
def test_kernels_encode_every_kind_of_column(kind, missing_rows, monkeypatch):
    labels, build_column = COLUMN_BUILDERS[kind]
    expected = np.random.default_rng(0).integers(len(labels), size=ROW_COUNT)
    expected[missing_rows] = -1
    cases = build_cases(labels, build_column([labels[code] if code >= 0 else None for code in expected]))
    monkeypatch.setattr(column_encoder, "remap_codes", None)  # the general encoding would call it
    assert cases.fully_observed_indices == ((0,) if expected.min() == 0 else ())
    assert_array_equal(cases.encode_rows(range(41, 222))[0], expected[41:222])
    assert_array_equal(cases.encode_rows(range(ROW_COUNT))[0], expected)


def test_kernels_encode_strided_integer_column():
    values = np.random.default_rng(0).choice(NUMBER_LABELS, (ROW_COUNT, 3))
    column = pd.DataFrame(values, copy=False)[1]
    assert_array_equal(
        build_cases(NUMBER_LABELS, column).encode_rows(range(ROW_COUNT))[0], np.searchsorted(NUMBER_LABELS, column)
    )


@pytest.mark.parametrize("dtype", ["str", object, "category"])
def test_unknown_label_raises_error_that_names_its_row_unless_lenient(dtype):
    column = pd.Series(["b"] * 200 + ["unknown"] + ["a"] * 99, dtype=dtype)
    with pytest.raises(ss.EvidenceError, match="In row 200 of the column 'X'"):
        build_cases(["b", "a"], column).encode_rows(range(ROW_COUNT))
    codes = build_cases(["b", "a"], column, lenient_indices=[0]).encode_rows(range(ROW_COUNT))
    assert codes[0].tolist() == [0] * 200 + [-1] + [1] * 99


def test_too_many_distinct_cells_fall_back_to_general_encoding():
    column = pd.Series([f"v{index}" for index in range(ROW_COUNT)], dtype="str")
    codes = build_cases(["v299", "v7"], column, lenient_indices=[0]).encode_rows(range(ROW_COUNT))[0]
    assert {int(row): int(codes[row]) for row in np.flatnonzero(codes >= 0)} == {7: 1, 299: 0}


def test_unhashable_cell_raises_evidence_error():
    column = pd.Series(["a"] * (ROW_COUNT - 1) + [["a"]], dtype=object)
    with pytest.raises(ss.EvidenceError, match="must be one label"):
        build_cases(["b", "a"], column).encode_rows(range(ROW_COUNT))
