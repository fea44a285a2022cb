"""Reading cases from CSV files."""

import gzip
import random

import pandas as pd
import pytest

import sepset as ss
from sepset.io.csv import read_cases

REFERENCE_CSV = "Rain,Größe,Note\nNone,10,NA\nTRUE,9,\n,,\nnull,01,是\n"
EXPECTED_COLUMNS = {
    "Rain": ["None", "TRUE", None, "null"],
    "Größe": ["10", "9", None, "01"],
    "Note": ["NA", None, None, "是"],
}


def get_cells(frame):
    return {name: [None if pd.isna(cell) else cell for cell in frame[name]] for name in frame}


def force_kernels(monkeypatch):
    """Parse even a small file with the kernels, in several chunks, and sort all its regular labels with them."""
    monkeypatch.setattr("sepset.io.csv.reader._should_use_kernels", lambda _: True)
    monkeypatch.setattr("sepset.io.csv.tokenizer._CHUNK_BYTES", 200)
    monkeypatch.setattr("sepset.io.csv.tokenizer._BLOCK_BYTES", 16)
    monkeypatch.setattr("sepset.io.csv.tokenizer._INITIAL_CAPACITY", 2)
    monkeypatch.setattr("sepset.io.csv.bulk_labels._MIN_BULK_LABELS", 1)
    monkeypatch.setattr("sepset.io.csv.bulk_labels._MAX_IRREGULAR_FRACTION", 1)


@pytest.fixture(params=["kernels", "csv module"])
def read_csv(tmp_path, monkeypatch, request):
    if request.param == "kernels":
        force_kernels(monkeypatch)

    def read_text(content, **options):
        (tmp_path / "cases.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_cases(tmp_path / "cases.csv", **options)

    return read_text


def test_read_cases_treats_every_cell_as_label(read_csv):
    frame = read_csv(REFERENCE_CSV)
    assert get_cells(frame) == EXPECTED_COLUMNS
    assert all(isinstance(dtype, pd.CategoricalDtype) for dtype in frame.dtypes)
    assert list(frame["Größe"].cat.categories) == ["01", "9", "10"]


@pytest.mark.parametrize("missing", [["NA", 9], {"NA", "9"}])
def test_read_cases_accepts_missing_markers(read_csv, missing):
    frame = read_csv(REFERENCE_CSV, missing=missing)
    assert get_cells(frame) == EXPECTED_COLUMNS | {"Größe": ["10", None, None, "01"], "Note": [None, None, None, "是"]}


def test_read_cases_keeps_numeric_and_boolean_cells_as_strings(read_csv):
    assert get_cells(read_csv("1,TRUE\n01,TRUE\n1.0,false\n")) == {"1": ["01", "1.0"], "TRUE": ["TRUE", "false"]}


@pytest.mark.parametrize("max_length", [8, 9, 48, 49])
def test_read_cases_distinguishes_cells_with_common_prefix(read_csv, max_length):
    labels = ["x" * length + suffix for length in range(max_length) for suffix in "xy"]
    assert get_cells(read_csv("A,B\n" + ",\n".join(labels * 2) + ","))["A"] == labels * 2


def test_read_cases_accepts_single_string_as_missing_marker(read_csv):
    assert get_cells(read_csv("X\nNA\nN\nA", missing="NA")) == {"X": [None, "N", "A"]}


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + REFERENCE_CSV,
        REFERENCE_CSV.replace("\n", "\r\n"),
        REFERENCE_CSV.replace(",", ";"),
        REFERENCE_CSV.replace(",", "\t"),
        REFERENCE_CSV.replace(",", " , "),
        REFERENCE_CSV.replace("\n", ",\n"),
        "\n,,\n" + REFERENCE_CSV.replace("\n", "\n\n  \n"),
        "\n".join(", ".join(f'"{cell}"' for cell in line.split(",")) for line in REFERENCE_CSV.splitlines()),
        "sep=:\n" + REFERENCE_CSV.replace(",", ":"),
        gzip.compress(REFERENCE_CSV.encode(), mtime=0),
    ],
    ids=["bom", "windows", "semicolons", "tabs", "spaces", "last comma", "blank rows", "quotes", "excel", "gzip"],
)
def test_read_cases_handles_dialect_variations(read_csv, content):
    pd.testing.assert_frame_equal(read_csv(content), read_csv(REFERENCE_CSV))


def test_read_cases_allows_separators_inside_cells(read_csv):
    assert get_cells(read_csv("A;B\n1,5;2,5\n")) == {"A": ["1,5"], "B": ["2,5"]}
    assert get_cells(read_csv('A,B\n"x;y,\nz",a;b\n')) == {"A": ["x;y,\nz"], "B": ["a;b"]}
    assert get_cells(read_csv("A,a;B\n1,5;2\n", separator=";")) == {"A,a": ["1,5"], "B": ["2"]}


def test_read_cases_keeps_empty_cells_of_single_column(read_csv):
    assert get_cells(read_csv('A\nx\n\ny\n""\n\n')) == {"A": ["x", None, "y", None]}


def test_read_cases_accepts_empty_body_and_empty_column(read_csv):
    assert get_cells(read_csv("A,B\n")) == {"A": [], "B": []}
    assert get_cells(read_csv("A,B\nx,\n")) == {"A": ["x"], "B": [None]}


@pytest.mark.parametrize("title", ["Survey\n", "Survey,,\n", "Survey, 2020\n\n", 'The "survey\n'])
@pytest.mark.parametrize("separator", ",;")
def test_read_cases_requires_skip_lines_for_title(read_csv, title, separator):
    text = (title + REFERENCE_CSV).replace(",", separator)
    with pytest.raises(ss.FormatError, match="skip_lines"):
        read_csv(text)
    assert get_cells(read_csv(text, skip_lines=1)) == EXPECTED_COLUMNS


def test_read_cases_requires_encoding_for_utf16(read_csv):
    with pytest.raises(ss.FormatError, match="Pass encoding="):
        read_csv(REFERENCE_CSV.encode("utf-16"))
    assert get_cells(read_csv(REFERENCE_CSV.encode("utf-16"), encoding="utf-16")) == EXPECTED_COLUMNS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A,B\nx,y\n\nx\n", "line 4: this row has 1 cells"),
        ("A,B\nx,y,z\n", "line 2: this row has 3 cells"),
        ("A,B, A\nx,y,z\n", "line 1: two columns are named 'A'"),
        ("A,,B\nx,y,z\n", "line 1: column 2 has values but no name"),
        ('"","A"\n"a","x"\n', "column 1 has values but no name"),
        (",A\n1,x\n1,y\n", "column 1 has values but no name"),
        (b"PK\3\4\xff", "Save the sheet as CSV"),
        ('A,B\nx,y\nx,"y\nx,y\n', "line 3: .*quotation marks"),
        ('A,B\nx,"y\nx,"y\n', "line 2: .*quotation marks"),
        ('A,B\nx,"y,z"\nx\n', "line 3: this row has 1 cells"),
        ("A,a;B\n1,5;2\n", "Pass separator="),
        (" \n", "it is empty"),
    ],
)
def test_read_cases_reports_line_and_cause_of_error(read_csv, text, message):
    with pytest.raises(ss.FormatError, match=rf"cases\.csv: .*{message}"):
        read_csv(text)


def test_read_cases_uses_unnamed_row_numbers_as_index(read_csv):
    frame = read_csv('"","A"\n"10","x"\n"2","y"\n')
    assert frame.index.tolist() == [10, 2]
    assert get_cells(frame) == {"A": ["x", "y"]}


def test_read_cases_ignores_missing_markers_in_index(read_csv):
    frame = read_csv(",A\n8,9\n9,1\n", missing=[9])
    assert frame.index.tolist() == [8, 9]
    assert get_cells(frame) == {"A": [None, "1"]}


@pytest.mark.parametrize("missing", [-990, -990.0, "-990", ["-990.00"]])
def test_read_cases_matches_numeric_marker_with_trailing_zeros(read_csv, missing):
    assert get_cells(read_csv("A\n-990.0\n-990\n-99\n-0990\n", missing=missing)) == {"A": [None, None, "-99", "-0990"]}
    assert get_cells(read_csv("A\n-990,0\n-99,0\n", missing=missing, decimal=",")) == {"A": [None, "-99.0"]}


def test_read_cases_accepts_none_for_missing(read_csv):
    assert get_cells(read_csv(REFERENCE_CSV, missing=None)) == EXPECTED_COLUMNS


def test_read_cases_does_not_split_at_decimal_commas(read_csv):
    assert get_cells(read_csv("A\n1,5\n2\n", decimal=",")) == {"A": ["1.5", "2"]}
    assert get_cells(read_csv("A, m;B, m\n1,5;2,5\n", decimal=",")) == {"A, m": ["1.5"], "B, m": ["2.5"]}
    assert get_cells(read_csv('A,B\n1,2\n"1,5",3\n', decimal=",")) == {"A": ["1", "1.5"], "B": ["2", "3"]}


def test_read_cases_converts_decimal_commas(read_csv):
    frame = read_csv("A;B\n1.234,5;a,b\n-0,5;1,2,3\n7\xa0000;-9,9\n", missing=["-9,9"], decimal=",")
    assert get_cells(frame) == {"A": ["1234.5", "-0.5", "7000"], "B": ["a,b", "1,2,3", None]}


@pytest.mark.parametrize("extra_labels", [[], ["½"], [" 7"]])
def test_read_cases_sorts_high_cardinality_labels(read_csv, extra_labels):
    labels = [
        "-1e3",
        "-0.0",
        "0",
        "0.0",
        "01",
        "1",
        *map(str, range(2, 20)),
        str(2**60),
        str(2**60 + 1),
        "1_0",
        "B",
        "b",
    ]
    labels += ["inf", "NaN", *extra_labels]
    shuffled_labels = random.Random(0).sample(labels, len(labels))
    frame = read_csv("A,B\n" + "".join(f"{label},\n" for label in [*shuffled_labels, ""]), odd_rows="keep")
    assert list(frame["A"].cat.categories) == [label for label in labels if label != " 7"]
    assert get_cells(frame)["A"] == [*map(str.strip, shuffled_labels), None]


RAINFALL_CSV = "Site,Rain,Count\n" + "north,1.5,3\nsouth,0.25,4\n,2,\nnorth,,5\n" * 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RAINFALL_CSV + "Total,37.5,120\n", "line 42: 'Total 37.5 120' looks like totals"),
        (RAINFALL_CSV + ",37.5,120\n", "line 42: .* totals"),
        (RAINFALL_CSV + "\nInsgesamt,37.5,\nMean,1.25,4\n", "line 43: .* totals"),
        (RAINFALL_CSV + "Average,1.2,4\n", "line 42: .* totals"),
        (RAINFALL_CSV + "Total,38,120\n", "line 42: .* totals"),
        (RAINFALL_CSV + "Grand total,1,1\n", "line 42: .* totals"),
        (RAINFALL_CSV + "Source: the gauges,,\n", "line 42: .* a note"),
        (RAINFALL_CSV.replace("\n", "\n,mm,birds\n", 1), "line 2: 'mm birds' looks like units"),
        (RAINFALL_CSV.replace(",2,\n", ",2,\nSite,Rain,Count\n", 2), "line 5: .* a repeated header"),
    ],
)
def test_read_cases_applies_odd_rows_option(read_csv, text, message):
    with pytest.raises(ss.FormatError, match=message):
        read_csv(text)
    pd.testing.assert_frame_equal(read_csv(text, odd_rows="drop"), read_csv(RAINFALL_CSV))
    assert len(read_csv(text, odd_rows="keep")) == len(text.replace("\n\n", "\n").splitlines()) - 1


@pytest.mark.parametrize(
    "text",
    [
        RAINFALL_CSV + "east,9,99\n",
        RAINFALL_CSV + "north,37.5,120\n",
        RAINFALL_CSV + "east,,\n",
        RAINFALL_CSV.replace("\n", "\n,NA,<3\n", 1),
        "Damage,Cost\nNone,0\nTotal,5\nPart,1\nTotal,6\n",
        "Damage,Cost\nNone,0\nPart,1\nPart,2\nTotal,90\n",
        RAINFALL_CSV + "Average,0.5,9\n",
        RAINFALL_CSV + "All,2,5\n",
        RAINFALL_CSV + "far north,,\n",
        "Spin\n" + "1\n-1\n" * 10 + "1\n1\n",
        "Count\n1\n2\n3\n6\n",
        "Name,Age\nAnn,unknown\nBo,3\nCy,4\nDi,5\n",
        "A,B\nA,B\nB,B\nA,A\nB,A\n",
    ],
)
def test_read_cases_keeps_unusual_cases(read_csv, text):
    assert len(read_csv(text)) == text.count("\n") - 1


def test_read_cases_checks_points_with_decimal_commas(read_csv):
    cells = get_cells(read_csv("A;B\n1.234;0.125\n2,5;1.5\n", decimal=","))
    assert cells == {"A": ["1234", "2.5"], "B": ["0.125", "1.5"]}
    with pytest.raises(ss.FormatError, match=r"'1\.234' is 1234, but '1\.5'"):
        read_csv("A;B\n1.234;a\n1.5;b\n", decimal=",")


def generate_cell(rng):
    """Return a number, a word or something in between, with a few ways to pad or quote it."""
    kind = rng.randrange(6)
    if kind == 0:
        text = "".join(rng.choices("0019.,eE+- ", k=rng.randint(0, 6)))
    elif kind == 1:
        text = rng.choice(["", "-", "+", "00"]) + str(rng.choice([0, 2**53, 10**19, 10**300]) + rng.randint(0, 9))
    elif kind == 2:
        text = format(rng.gauss() * 10.0 ** rng.randint(-3, 3), rng.choice([".1f", ".2f", ".3e", ".17g", ".25f"]))
    elif kind == 3:
        text = rng.choice(["", "Customer-", "customer-0000000-"]) + "".join(rng.choices("aAbZ_1", k=rng.randint(1, 3)))
    elif kind == 4:
        text = f"{rng.randint(-9, 9)},{rng.randint(0, 20)}"
    else:
        text = rng.choice(
            ["NA", "-999", "-999.0", "-9,5", "\u22129", "é", "e\u0301", "'=1", "'a", "1e999", "inf", "\ta"]
        )
    return rng.choice(["{}", "{}", "{}", " {} ", '"{}"', ' "{}"', '"{}""x"']).format(text)


@pytest.mark.parametrize("decimal", [".", ","])
@pytest.mark.parametrize("string_storage", ["python", "pyarrow"])
def test_kernels_match_csv_module_on_random_cells(tmp_path, decimal, string_storage):
    rng = random.Random(0)
    path = tmp_path / "cases.csv"
    for _ in range(10):
        cells = [generate_cell(rng) for _ in range(200)]
        if decimal == ",":
            cells = [cell.replace(".", ",") for cell in cells] + ["1.234,5", "12.345"]
        path.write_text("A;B\n" + "".join(f"{cell};{rng.choice(cells)}\n" for cell in cells), "utf-8")
        options = {"missing": rng.sample(["NA", "-999", "-9,5", "\u22129", "0", "b"], 2), "decimal": decimal}
        with pd.option_context("mode.string_storage", string_storage), pytest.MonkeyPatch.context() as monkeypatch:
            expected = read_cases(path, separator=";", odd_rows="keep", **options)
            force_kernels(monkeypatch)
            monkeypatch.setattr("sepset.io.csv.reader._CsvDocument._iterate_cases", None)
            actual = read_cases(path, separator=";", odd_rows="keep", **options)
        pd.testing.assert_frame_equal(actual, expected)


def test_read_cases_raises_only_format_error_for_mutated_files(read_csv):
    rng = random.Random(0)
    frame_count = 0
    for _ in range(200):
        content = bytearray(REFERENCE_CSV.encode())
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(content))
            content[offset : offset + rng.randint(0, 2)] = rng.choices(b',;"\n\r\t \0x\xff', k=rng.randint(0, 2))
        try:
            frame_count += isinstance(read_csv(bytes(content)), pd.DataFrame)
        except ss.FormatError:
            continue
    assert 0 < frame_count < 200


def test_read_cases_matches_pandas_on_published_tables(data):
    for path in data.glob("tables/*.csv"):
        assert get_cells(read_cases(path)) == get_cells(
            pd.read_csv(path, dtype=str, keep_default_na=False, na_values="")
        )
