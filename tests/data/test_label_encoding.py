"""The fast paths that factorize a long column agree with hashing every cell."""

import numpy as np
import pandas as pd
import pytest

import sepset as ss
from sepset.data.label_encoding import factorize_column, remap_codes

RANDOM_CODES = np.random.default_rng(0).integers(5, size=40_000)
CODES_WITH_LATE_VALUE = np.append(RANDOM_CODES[1:] % 2, 4)
OBJECT_LABELS = np.array(["a", None, "b", np.nan, "".join(["a"])], object)


@pytest.mark.parametrize(
    "column",
    [
        RANDOM_CODES,
        CODES_WITH_LATE_VALUE,
        RANDOM_CODES.astype(np.uint64) + 100,
        RANDOM_CODES * 31 - 128,
        RANDOM_CODES * 1000,
        np.where(RANDOM_CODES > 3, np.nan, RANDOM_CODES - 2).astype(np.float32),
        np.where(CODES_WITH_LATE_VALUE > 3, 0.5, CODES_WITH_LATE_VALUE),
        np.where(CODES_WITH_LATE_VALUE > 3, np.inf, CODES_WITH_LATE_VALUE),
        np.full(5000, np.nan),
        RANDOM_CODES > 2,
        OBJECT_LABELS[RANDOM_CODES],
        np.stack([OBJECT_LABELS[RANDOM_CODES]] * 2, axis=1)[:, 0],
        pd.array(OBJECT_LABELS[RANDOM_CODES], "string"),
        pd.array(RANDOM_CODES, "Int64"),
        np.array([f"n{code}" for code in RANDOM_CODES], object),
    ],
)
def test_factorize_column_reconstructs_cells(column):
    series = pd.Series(column, copy=False)
    codes, values = factorize_column(series.array, "x")
    assert np.array_equal(codes < 0, series.isna())
    assert np.array_equal(np.asarray(values)[codes[codes >= 0]], series.dropna())
    assert len(values) == series.nunique()


@pytest.mark.parametrize(
    "labels",
    [
        ["", "a", "a\0", "é", None, "12345678", "123456789", "1234567890123456"],
        [f"the same head, {index}, and the same foot" for index in range(127)],
        [str(index) for index in range(128)],
        ["", None],
    ],
)
def test_factorize_column_handles_arrow_strings(labels):
    pyarrow = pytest.importorskip("pyarrow")
    cells = np.random.default_rng(0).choice(np.array(labels, object), 10_000)
    column = pd.Series([*cells, *labels[::-1]], dtype="string[pyarrow]")
    chunked_column = pd.concat([column[3:], column])
    small_offset_column = column.astype(pd.ArrowDtype(pyarrow.string()))
    for series in (column, column[5:-3], chunked_column, small_offset_column):
        codes, values = factorize_column(series.array, "x")
        assert sorted(values) == sorted(set(labels) - {None})
        lookup = np.array([*map(labels.index, values), -1])
        expected_codes = [-1 if pd.isna(cell) else labels.index(cell) for cell in series]
        assert remap_codes(codes, lookup).tolist() == expected_codes


def test_fit_does_not_modify_long_numpy_frame():
    frame = pd.DataFrame({"A": CODES_WITH_LATE_VALUE.astype(np.float16), "B": OBJECT_LABELS[RANDOM_CODES]})
    original_frame = frame.copy()
    model = ss.fit([("A", "B")], frame, prior=0)
    pd.testing.assert_frame_equal(frame, original_frame)
    assert model.states == {"A": (0, 1, 4), "B": ("a", "b")}
    np.testing.assert_allclose(
        model.tables[0][0], np.bincount(CODES_WITH_LATE_VALUE)[[0, 1, 4]] / CODES_WITH_LATE_VALUE.size
    )
