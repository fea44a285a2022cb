"""Labels keep their type through learning, queries, pickles and files."""

import datetime
import json
import pickle
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import sepset as ss
from sepset.cli import main
from sepset.explore.session import ExplorerSession

pytestmark = pytest.mark.once

pa = pytest.importorskip("pyarrow")

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
COPY_EDGES = [("source", "copy")]
DAYS = pd.date_range("2024-03-30", periods=3)
INTERVALS = pd.interval_range(0, 15, freq=5)
LABELS = {
    "bool": [False, True],
    "int": [-1, 2, 10],
    "large int": [0, 2**60, 2**60 + 1],
    "float": [0.0, 1.0, 1234567.0],
    "digits": ["0", "1", "10"],
    "text": ["high", "low", "mid"],
    "bytes": [b"no", b"yes"],
    "decimal": [Decimal(1), Decimal(20)],
    "interval": INTERVALS.tolist(),
    "float interval": pd.IntervalIndex.from_breaks([-np.inf, 0.5, np.inf], closed="left").tolist(),
    "date interval": pd.IntervalIndex.from_breaks(DAYS).tolist(),
    "date": DAYS.date.tolist(),
    "time": [datetime.time(9), datetime.time(10, 30)],
    "timestamp": DAYS.tolist(),
    "nanoseconds": pd.to_datetime([1, 2, 3]).tolist(),
    "paris": DAYS.tz_localize("Europe/Paris").tolist(),
    "utc": DAYS.tz_localize("UTC").tolist(),
    "period": pd.period_range("2023-12", periods=3, freq="M").tolist(),
    "year": pd.period_range("2023", periods=2, freq="Y").tolist(),
    "timedelta": pd.to_timedelta(["2 days", "10 days"]).tolist(),
    "datetime": DAYS.tz_localize("Europe/Paris").to_pydatetime().tolist(),
    "standard timedelta": [datetime.timedelta(hours=9), datetime.timedelta(days=1)],
}
STANDARD_LIBRARY_TIMES = ("datetime", "standard timedelta")  # pandas stores these as its own subclasses
STORAGE_TYPES = ("object", "numpy", "nullable", "categorical", "ordered", "arrow", "dictionary")


def build_column(labels, storage, has_missing, row_count=40):
    """Return a column of every label in a seeded order, or None if that storage cannot hold the labels unchanged."""
    codes = np.random.default_rng(0).permutation(row_count) % len(labels)
    if has_missing:
        codes[::7] = -1
    if storage in ("categorical", "ordered"):
        return pd.Series(pd.Categorical.from_codes(codes, labels, ordered=storage == "ordered"))
    cells = [labels[code] if code >= 0 else None for code in codes]
    if storage == "object":
        return pd.Series(cells, dtype=object)
    if has_missing and labels == LABELS["interval"]:  # pandas converts the endpoints to floats
        return None
    if storage == "numpy":
        column = pd.Series(cells)
        return column if type(column.dropna().tolist()[0]) is type(labels[0]) else None
    if storage == "nullable":
        return pd.Series(pd.array(cells))
    if isinstance(labels[0], pd.Interval | pd.Period):
        return None
    array = pa.array(pd.Series(labels)).take(pa.array(codes, mask=codes < 0))
    return pd.Series(pd.arrays.ArrowExtensionArray(array.dictionary_encode() if storage == "dictionary" else array))


def build_frame(column):
    return pd.DataFrame({"source": column, "copy": column}).set_axis(range(100, 100 + len(column)))


def describe_labels(labels):
    """Return what distinguishes labels, including their types and time zones."""
    return [(type(label), str(label)) for label in labels]


def compute_accuracy(predictions, column):
    is_observed = column.notna()
    return (predictions[is_observed] == column[is_observed]).mean()


def fit_every_label_type():
    frame = pd.DataFrame({name: build_column(labels, "object", False) for name, labels in LABELS.items()})
    frame["ordered"] = build_column([0.5, 0.25], "ordered", False)
    return ss.fit(ss.Structure(variables=list(frame)), frame)


@pytest.mark.parametrize("label_type", [name for name in LABELS if name not in STANDARD_LIBRARY_TIMES])
def test_predict_matches_copied_column(label_type):
    labels = LABELS[label_type]
    for storage in STORAGE_TYPES:
        for has_missing in (False, True):
            column = build_column(labels, storage, has_missing)
            if column is None:
                continue
            frame = build_frame(column)
            model = ss.fit(COPY_EDGES, frame)
            assert sorted(describe_labels(model.states["copy"])) == sorted(describe_labels(labels)), storage
            inference = ss.infer(model)
            predictions = inference.predict(frame, "copy")
            assert predictions.index.equals(frame.index)
            if storage == "dictionary":  # pandas cannot compare with such a column
                frame["copy"] = pd.Series(frame["copy"].tolist(), frame.index)
            else:
                assert predictions.dtype == column.dtype, storage
            assert compute_accuracy(predictions, frame["copy"]) == 1, storage
            assert compute_accuracy(inference.predict(frame[["source"]], "copy"), frame["copy"]) == 1, storage


@pytest.mark.parametrize("label_type", [name for name in LABELS if name not in STANDARD_LIBRARY_TIMES])
def test_results_keep_label_type(label_type):
    labels = LABELS[label_type]
    frame = build_frame(build_column(labels, "object", True))
    inference = ss.infer(ss.fit(ss.learn_structure(frame), frame))
    evidence = {"source": labels[-1]}
    marginals = inference.marginals(evidence)
    expected = describe_labels(labels)
    assert marginals["copy"][labels[-1]] > 0.8
    assert describe_labels(inference.predict_proba(frame, "copy").columns.tolist()) == expected
    assert describe_labels(marginals["copy"].to_pandas().index.tolist()) == expected
    assert describe_labels(marginals.to_pandas()["state"].tolist()) == expected * 2
    assert describe_labels(inference.mpe(evidence).to_pandas().tolist()) == expected[-1:] * 2
    assert describe_labels(inference.top(1, evidence).to_pandas()["copy"].tolist()) == expected[-1:]
    assert describe_labels(inference.sample(2, evidence, seed=0)["source"].tolist()) == expected[-1:] * 2
    assert str(labels[-1]) in repr(marginals)


@pytest.mark.parametrize("label_type", ["bool", "float", "digits", "interval", "date", "paris", "period"])
def test_predict_matches_long_column(label_type):
    frame = build_frame(build_column(LABELS[label_type], "object", True, row_count=9000))
    model = ss.fit(COPY_EDGES, frame)
    assert describe_labels(model.states["copy"]) == describe_labels(LABELS[label_type])
    assert compute_accuracy(ss.infer(model).predict(frame, "copy"), frame["copy"]) == 1


@pytest.mark.parametrize("label_type", ["bool", "int", "float", "digits", "interval", "paris", "period", "timedelta"])
@pytest.mark.parametrize("storage", ["nullable", "ordered"])
def test_dask_frame_keeps_label_type(label_type, storage):
    dd = pytest.importorskip("dask.dataframe")
    frame = build_frame(build_column(LABELS[label_type], storage, label_type != "interval"))
    lazy_frame = dd.from_pandas(frame, npartitions=2)
    model = ss.fit(COPY_EDGES, lazy_frame)
    assert describe_labels(model.states["copy"]) == describe_labels(LABELS[label_type])
    predictions = ss.infer(model).predict(lazy_frame, "copy")
    assert predictions.dtype == lazy_frame["copy"].dtype
    assert compute_accuracy(predictions.compute(), lazy_frame["copy"].compute()) == 1


def test_saved_model_keeps_label_types(tmp_path):
    model = fit_every_label_type()
    ss.write(model, tmp_path / "model.sepset")
    loaded_models = [ss.read(tmp_path / "model.sepset"), ss.read(STORED_DIRECTORY / "label-types-1.sepset")]
    for model_copy in [*loaded_models, pickle.loads(pickle.dumps(model))]:
        for name, labels in LABELS.items():
            assert describe_labels(model_copy.states[name]) == describe_labels(labels)
        assert model_copy.states == model.states
        assert str(model_copy.states["paris"][0].tz) == "Europe/Paris"
        assert model_copy.states["nanoseconds"][0].unit == "ns"
        assert ss.infer(model_copy).sample(1)["ordered"].dtype == pd.CategoricalDtype([0.5, 0.25], ordered=True)


@pytest.mark.parametrize("structure", [COPY_EDGES, ss.Structure(undirected=COPY_EDGES)], ids=["directed", "undirected"])
def test_sample_keeps_ordered_dtype(structure, tmp_path):
    frame = build_frame(pd.cut(pd.Series(range(1, 16)), [0, 5, 10, 15]))
    ss.write(ss.fit(structure, frame), tmp_path / "model.sepset")
    refitted_model = ss.fit(ss.read(tmp_path / "model.sepset"), frame)
    assert ss.infer(refitted_model).sample(5, seed=0)["copy"].dtype == frame["copy"].dtype


@pytest.mark.parametrize(
    ("original_text", "damaged_text"),
    [('"Period"', '"eval"'), ("Europe/Paris", "Europe/Nowhere"), ('["20"]', '["twenty"]')],
)
def test_read_rejects_damaged_label(tmp_path, original_text, damaged_text):
    content = (STORED_DIRECTORY / "label-types-1.sepset").read_text()
    (tmp_path / "damaged.sepset").write_text(content.replace(original_text, damaged_text))
    with pytest.raises(ss.FormatError, match="damaged"):
        ss.read(tmp_path / "damaged.sepset")


@pytest.mark.parametrize("suffix", ["bif", "dsc", "net", "xdsl", "xmlbif"])
def test_other_formats_write_labels_as_text(tmp_path, suffix):
    model = fit_every_label_type()
    ss.write(model, tmp_path / f"model.{suffix}")
    loaded_model = ss.read(tmp_path / f"model.{suffix}")
    assert dict(loaded_model.states) == {name: tuple(map(str, labels)) for name, labels in model.states.items()}
    evidence = {name: labels[-1] for name, labels in model.states.items()}
    assert ss.infer(loaded_model).log_evidence(evidence) == pytest.approx(ss.infer(model).log_evidence(evidence))


def test_pictures_show_labels_as_text():
    model = ss.fit(COPY_EDGES, build_frame(build_column(LABELS["interval"], "ordered", False)))
    evidence = {"source": INTERVALS[1]}
    marginals = ss.infer(model).marginals(evidence)
    assert "(5, 10]" in model.draw(evidence, marginals=marginals)._repr_svg_()
    assert "(5, 10]" in marginals._repr_html_()
    session = ExplorerSession(model, "title", 10)
    assert session.model_description["variables"][0]["states"] == ["(0, 5]", "(5, 10]", "(10, 15]"]
    assert json.loads(json.dumps(session.query_posteriors([[0, 1]])))["exact"]


@pytest.mark.parametrize("label_type", LABELS)
def test_commands_match_labels_as_text(tmp_path, monkeypatch, label_type):
    monkeypatch.chdir(tmp_path)
    labels = LABELS[label_type]
    frame = build_frame(build_column(labels, "categorical", True))
    ss.write(ss.fit(COPY_EDGES, frame), "model.sepset")
    frame.dropna().to_csv("pandas.csv", index=False)

    def run_command(*arguments):
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    report = json.loads(run_command("query", "model.sepset", "copy", "--given", f"source={labels[-1]}", "--json"))
    assert list(report["marginals"]["copy"].values())[-1] > 0.8
    run_command("sample", "model.sepset", "-n", "20", "-o", "sample.csv")
    assert len(run_command("predict", "model.sepset", "sample.csv", "-t", "copy").splitlines()) == 21
    assert "100.00%" in run_command("predict", "model.sepset", "pandas.csv", "-t", "copy", "--score")


@pytest.mark.parametrize(
    ("label_type", "value"),
    [
        ("date", pd.Timestamp("2024-04-01")),
        ("date", np.datetime64("2024-04-01")),
        ("timestamp", datetime.date(2024, 4, 1)),
        ("timestamp", "2024-04-01T00:00"),
        ("nanoseconds", np.datetime64(3, "ns")),
        ("paris", "2024-03-31T22:00:00Z"),
        ("interval", "(10.0,15.0]"),
        ("timedelta", "10 days"),
        ("digits", 10),
    ],
)
def test_evidence_matches_equivalent_value(label_type, value):
    labels = LABELS[label_type]
    model = ss.BayesianNetwork([ss.CPT("X", labels, np.full(len(labels), 1 / len(labels)))])
    assert ss.infer(model).mpe({"X": value})["X"] == labels[-1]


@pytest.mark.parametrize("cells", [("0", "1"), ("TRUE", "FALSE"), ("1.0", "2.0"), ("2024-01-01", "2024-01-02")])
def test_predict_matches_column_from_read_cases(tmp_path, cells):
    path = tmp_path / "cases.csv"
    path.write_text("source,copy\n" + "".join(f"{cell},{cell}\n" for cell in cells * 10))
    frame = ss.read_cases(path)
    inference = ss.infer(ss.fit(COPY_EDGES, frame))
    assert (inference.predict(frame, "copy") == frame["copy"]).mean() == 1
    assert (inference.predict(frame[["source"]], "copy") == frame["copy"]).mean() == 1
    assert inference.sample(1)["copy"].dtype == frame["copy"].dtype


@pytest.mark.parametrize(
    ("labels", "column"),
    [
        ([0, 1], pd.Categorical(["1", "0"])),
        ([0, 1], pd.Categorical(["1", "1"])),
        (["0", "1"], [1, 1]),
        (["False", "True"], [True, False]),
        (["(0, 5]", "(5, 10]"], pd.cut([7, 1], [0, 5, 10])),
        (["no", "yes"], ["YES ", "no"]),
    ],
)
def test_predict_uses_spelling_of_target_column(labels, column):
    model = ss.BayesianNetwork([ss.CPT("source", labels, [0.5, 0.5]), ss.CPT("copy", labels, np.eye(2), ["source"])])
    frame = build_frame(pd.Series(column))
    assert (ss.infer(model).predict(frame, "copy") == frame["copy"]).all()


@pytest.mark.parametrize(
    "placeholder", [None, np.nan, "", [[1], [2]], pd.Categorical([False, False]), pd.Timestamp("2024-01-01")]
)
def test_predict_returns_labels_that_target_column_lacks(placeholder):
    inference = ss.infer(ss.fit(COPY_EDGES, build_frame(pd.Series([False, True]))))
    predictions = inference.predict(pd.DataFrame({"source": [True, False], "copy": placeholder}), "copy")
    assert describe_labels(predictions.tolist()) == describe_labels([True, False])


@pytest.mark.parametrize("columns", [["source"], ["source", "copy"]])
def test_predict_keeps_order_without_target_values(columns):
    frame = build_frame(build_column(["low", "medium", "high"], "ordered", False))
    predictions = ss.infer(ss.fit(COPY_EDGES, frame)).predict(frame.assign(copy=None)[columns], "copy")
    pd.testing.assert_series_equal(predictions, frame["copy"])
    assert (predictions >= "medium").equals(frame["copy"] != "low")


def test_fit_rejects_polars_lazy_frame_with_advice():
    pl = pytest.importorskip("polars")
    with pytest.raises(ss.EvidenceError, match=r"LazyFrame\. Call its collect"):
        ss.fit(COPY_EDGES, pl.LazyFrame({"source": [0, 1], "copy": [0, 1]}))


def test_sample_keeps_time_zone_of_equal_labels():
    utc_labels = [label.tz_convert("UTC") for label in LABELS["paris"]]
    model = ss.BayesianNetwork([ss.CPT("paris", LABELS["paris"], [1, 0, 0]), ss.CPT("utc", utc_labels, [1, 0, 0])])
    assert [str(label.tz) for label in ss.infer(model).sample(1).astype(object).iloc[0]] == ["Europe/Paris", "UTC"]


def test_fit_converts_other_objects_to_text():
    frame = build_frame(pd.Series([(1, 2), (3, 4)] * 4500))
    model = ss.fit(COPY_EDGES, frame)
    assert model.states["copy"] == ("(1, 2)", "(3, 4)")
    assert (ss.infer(model).predict(frame, "copy") == frame["copy"]).all()


def test_predict_keeps_integers_with_impossible_rows():
    model = ss.BayesianNetwork([ss.CPT("source", [0, 1], [1, 0]), ss.CPT("copy", [7, 8], np.eye(2), ["source"])])
    predictions = ss.infer(model).predict(pd.DataFrame({"source": [0, 1]}), "copy", impossible="nan")
    assert describe_labels(predictions.tolist()) == describe_labels([7, pd.NA])


def test_marginals_to_pandas_keeps_mixed_label_types():
    model = ss.BayesianNetwork([ss.CPT("A", [0, 1], [0.5, 0.5]), ss.CPT("B", [0.5, 1.5], [0.5, 0.5])])
    assert describe_labels(ss.infer(model).marginals().to_pandas()["state"]) == describe_labels([0, 1, 0.5, 1.5])


@pytest.mark.parametrize("label", [np.nan, pd.NaT, None, (1, 2)])
def test_model_rejects_invalid_label(label):
    with pytest.raises(ss.ModelError, match="The states of 'X' must be str, int"):
        ss.CPT("X", [0, label], [0.5, 0.5])


def test_model_rejects_variable_name_of_label_type():
    with pytest.raises(ss.ModelError, match="str or int"):
        ss.MarkovNetwork([ss.Factor([0.5], [1, 1])])


@pytest.mark.parametrize("cells", [[0.0, 1.0, 1.0, np.nan, None], [0.5, 1.25, 2.0, np.nan, None]])
@pytest.mark.parametrize("arrow_type", ["float32", "float64"])
def test_arrow_nan_is_missing_value(cells, arrow_type):
    column = pd.arrays.ArrowExtensionArray(pa.array(cells, arrow_type, from_pandas=False))
    arrow_frame = pd.DataFrame({"source": [0, 1, 1, 0, 1], "copy": column})
    numpy_frame = arrow_frame.assign(copy=np.array(cells, float))
    model = ss.fit(COPY_EDGES, numpy_frame)
    assert ss.fit(COPY_EDGES, arrow_frame).to_data() == model.to_data()
    assert_allclose(ss.infer(model).log_likelihood(arrow_frame), ss.infer(model).log_likelihood(numpy_frame))


@pytest.mark.parametrize("label_type", ["bool", "int", "large int", "float", "text", "date", "paris", "timedelta"])
@pytest.mark.parametrize("library", ["pyarrow", "polars"])
def test_predict_returns_library_of_frame(library, label_type):
    module = pytest.importorskip(library)
    labels = LABELS[label_type]
    table = pa.table(build_frame(build_column(labels, "arrow", True)).reset_index(drop=True))
    frame = module.from_arrow(table) if library == "polars" else table
    inference = ss.infer(ss.fit(ss.learn_structure(frame), frame))
    assert describe_labels(inference.model.states["copy"]) == describe_labels(labels)
    predictions = inference.predict(frame, "copy")
    probabilities = inference.predict_proba(frame, "copy")
    assert type(predictions) is type(inference.log_likelihood(frame)) is type(frame["copy"])
    assert type(probabilities) is type(frame)
    assert pa.table(probabilities).column_names == list(map(str, labels))
    if library == "polars":
        assert predictions.dtype == frame["copy"].dtype
        assert (predictions == frame["copy"]).mean() == 1
    else:
        assert pa.compute.all(pa.compute.equal(predictions, frame["copy"])).as_py()


def test_predict_matches_polars_enum():
    pl = pytest.importorskip("polars")
    column = pl.Series(["low", "high", None] * 5, dtype=pl.Enum(["low", "mid", "high"]))
    frame = pl.DataFrame({"source": column, "copy": column})
    model = ss.fit(COPY_EDGES, frame)
    assert model.states["copy"] == ("low", "mid", "high")
    assert (ss.infer(model).predict(frame, "copy") == frame["copy"]).mean() == 1
