"""Inference of variables and labels from a frame's columns, when only a graph is given."""

import numpy as np
import pandas as pd
import pytest

import sepset as ss

EDGES = [("A", "B")]
A_VALUES = [0, 1, None, 1, 0, 1, None, 0]
B_VALUES = list("xyyyxxyx")


def fit_column(column, **options):
    return ss.fit(EDGES, pd.DataFrame({"A": column, "B": np.arange(len(column)) / 7 + 0.01}), **options)


def test_fit_is_independent_of_column_dtype(tmp_path):
    frame = pd.DataFrame({"A": A_VALUES, "B": B_VALUES})
    frame.to_csv(tmp_path / "cases.csv", index=False)
    integer_column = frame.A.astype("Int64")
    columns = [
        integer_column,
        integer_column.astype("category"),
        frame.A.astype("category"),
        integer_column.astype(object),
    ]
    expected_model = ss.fit(EDGES, frame)
    assert expected_model.states["A"] == (0, 1)
    for column in columns:
        assert ss.fit(EDGES, frame.assign(A=column)).to_data() == expected_model.to_data()
    text_frames = {
        ("0", "1"): frame.assign(A=integer_column.astype("string")),
        ("0.0", "1.0"): ss.read_cases(tmp_path / "cases.csv"),
    }
    for labels, text_frame in text_frames.items():
        assert ss.fit(EDGES, text_frame).to_data() == ss.fit(EDGES, frame, states={"A": labels}).to_data()


def test_fit_keeps_order_and_unused_categories_of_ordered_categorical():
    column = pd.Categorical(["low", "high", "high"], ["low", "mid", "high"], ordered=True)
    model = fit_column(column)
    assert model.states["A"] == ("low", "mid", "high")
    np.testing.assert_allclose(model.tables[0], [[2 / 6, 1 / 6, 3 / 6]])


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        (["b", "a ", "a"], ("a", "b")),
        (["10", "9", "-1"], ("-1", "9", "10")),
        (["007", "12"], ("007", "12")),
        ([True, False, None], (False, True)),
        ([1, "1", 2.0], (1, 2)),
        (["none", 2, 10], (2, 10, "none")),
        (["0.5", "high", "low"], ("0.5", "high", "low")),
        (pd.Categorical([0.5, 1.5]), (0.5, 1.5)),
        (pd.Categorical(["AA", "Aa"], ordered=True), ("AA", "Aa")),
        (pd.cut([1, 7], [0, 5, 10]), (pd.Interval(0, 5), pd.Interval(5, 10))),
        ([1.0, 2.5, None], None),
        (pd.Categorical(["1", "2.5"]), None),
    ],
)
def test_fit_infers_labels_from_column(column, labels):
    assert fit_column(column).states.get("A") == labels


def test_fit_prefers_declared_types_to_inferred():
    assert fit_column([1, 2], continuous=["a"]).continuous == ("A", "B")
    assert fit_column([0.5, 0.5], states={"A": ["1.5", "0.5"]}).tables[0].tolist() == [[0.25, 0.75]]


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        (["x", "y", "z"], {"states": {"A": ["x", "y"]}}, "In row 2 of the column 'A', 'z' is not a state"),
        (["Yes", "yes", "no"], {}, "has both 'Yes', 'yes'"),
        (["x", " "], {}, "blank text"),
        (["1.5", "2.5", "NA", "3.5"], {}, "also 'NA' in row 2"),
        (["1,5", "2"], {}, "numbers with a comma"),
        (["NA", "1,5", "2,25", "3,5e-3"], {}, "such as '1,5'"),
        *(
            (["12", large_number], {}, "thousands separators")
            for large_number in ("1,910.89", "1.910,89", "1 910,89", "1'910.89", "1,234,567", "12,34,567.8")
        ),
        ([1.5, np.inf], {}, "In row 1 of the column 'A', inf is not a number"),
        ([None, None], {}, "no value for 'A'"),
        ([[1], [2]], {}, "must be one label"),
        (np.arange(201), {}, "another value in every row"),
        ([1, 2], {"states": {"A": [1, 2]}, "continuous": ["A"]}, "in both"),
        ([1, 2], {"states": {"Q": [1, 2]}}, "'Q' is not a variable"),
    ],
)
def test_fit_rejects_invalid_column(column, options, message):
    with pytest.raises(ss.SepsetError, match=message):
        fit_column(column, **options)


def test_fit_reports_row_and_column_of_undeclared_label():
    frame = pd.DataFrame({"D": ["d0", "d7"]}, ["first", "second"])
    with pytest.raises(ss.EvidenceError, match="In row 'second' of the column 'D', 'd7' is not a state"):
        ss.fit(ss.examples.student(), frame)


@pytest.mark.parametrize("dtype", [int, "category", str])
def test_learners_reject_large_identifier_column(dtype):
    frame = pd.DataFrame({"A": np.arange(1_000_000), "B": 0}).astype({"A": dtype})
    for run_learner in (lambda: ss.fit(EDGES, frame), lambda: ss.learn_structure(frame)):
        with pytest.raises(ss.EvidenceError, match=r"'A' has over 10,000 different values. If it is an identifier"):
            run_learner()


@pytest.mark.parametrize(
    ("structure", "frame", "message"),
    [
        (EDGES, pd.DataFrame({"A": A_VALUES}), r"no column for 'B'. Omit the variable"),
        ([("Weather", "B")], pd.DataFrame({"Wether": A_VALUES, "B": B_VALUES}), "Did you mean 'Weather'"),
        (EDGES, pd.DataFrame({"A": [0.5], "B": [1]}), "list it in continuous="),
        (EDGES, {"A": A_VALUES, "B": B_VALUES}, "Expected a pandas DataFrame"),
        (pd.DataFrame({"A": A_VALUES}), EDGES, "the structure first"),
        ([*EDGES, ("B", "A")], pd.DataFrame({"A": A_VALUES, "B": B_VALUES}), "cycle"),
        (ss.examples.student(), pd.DataFrame({"D": []}), "no rows"),
        (ss.examples.student().to_markov(), pd.DataFrame({"D": [None]}), "Every value is missing"),
        (ss.Structure(undirected=EDGES), pd.DataFrame({"A": [0.5], "B": [1]}), "need discrete variables"),
        (
            [(index, "last") for index in range(30)],
            pd.DataFrame(np.eye(31), columns=[*range(30), "last"]),
            "2,147,483,648 entries",
        ),
    ],
)
def test_fit_rejects_invalid_structure_or_frame(structure, frame, message):
    with pytest.raises(ss.SepsetError, match=message):
        ss.fit(structure, frame)
