"""The native format, for every type of model and estimator, and the files that earlier releases wrote."""

import json
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from sepset.classify import Logistic, NaiveBayes, TreeAugmented
from sepset.crf import SequenceCRF
from sepset.io.serialization import to_data_with_fit_info
from tests.io.test_model_files import mutate_text

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
TRAINING_FRAME = pd.DataFrame(
    {
        "A": [*"xxyyxyxy"],
        "B": [0, 0, 1, 1, None, 0, 0, 1],
        "X": [0.5, 1.5, 2.25, 3.0, 0.25, 2.5, 1.0, 4.5],
        "Y": [1.25, 2.0, 3.5, 2.5, 0.5, 4.0, 1.75, 5.0],
    }
)
CLASS_LABELS = pd.Series([3, 3, 7, 7, 3, 7, 7, 3], name="kind")


def build_bayesian_network():
    transitions = [ss.CPT("T", [0, 1], {0: [0.9, 0.1], 1: [0.3, 0.7]}, ["T[t-1]"])]
    return ss.BayesianNetwork(
        [
            ss.CPT(1, [1, "1"], [1 / 3, 2 / 3]),
            ss.NoisyOr("1", [False, True], [1], [{1: 0.1}], 0.2),
            ss.NoisyMax("M", ["hi", "mid", "lo"], ["1"], [{True: [0.1, 0.2, 0.7]}], highest_first=True),
            ss.Deterministic("是", [0, 1], lambda m: int(m == "lo"), ["M"]),
            ss.Gaussian("X", ["是"], intercept={0: 0.1, 1: -2.0}, sd=[1e-30, 3]),
            ss.Plate("t", 3, transitions, first=[ss.CPT("T", [0, 1], [0.5, 0.5])]),
        ]
    )


def build_log_linear_model():
    features = [ss.Feature(["A", "B"], lambda a, b: (a == "x") * b, 0.3, "f"), ss.Feature(["B"], [0.1, 0.7], name=1)]
    features += [ss.Feature.equality(["B", "C"], -1), ss.Feature.indicator(["A", "C"], ["y", 0], np.inf)]
    return ss.LogLinear(features, {"A": ["x", "y"], "B": [0, 1], "C": [0, 1]})


def build_chain_graph():
    factors = [ss.Factor(["A", "B"], [[1, 2], [3, 4]]), ss.Factor(["B", "C"], [[5, 1], [1, 5]])]
    return ss.ChainGraph([ss.CPT("A", ["x", "y"], [0.3, 0.7]), ss.Component(["B", "C"], factors)])


MODEL_FACTORIES = {
    "directed": build_bayesian_network,
    "markov": lambda: ss.MarkovNetwork([ss.Factor.from_energy([0], [5000, np.inf]), ss.Factor([0, "B"], np.eye(2))]),
    "log-linear": build_log_linear_model,
    "chain-graph": build_chain_graph,
    "pairwise": lambda: ss.PairwiseMRF([[0, 1], [2, 0.1], [0, np.inf]], [[0, 2]], [[[0, 1], [3, 0]]], [0.7]),
    "grid": lambda: ss.PairwiseMRF.grid(np.arange(1024).reshape(16, 32, 2) % 7, 1 - np.eye(2), 0.5),
    "large-table": lambda: ss.MarkovNetwork([ss.Factor(range(10), np.arange(1024).reshape([2] * 10) % 9)]),
}
FITTED_FACTORIES = {
    "fitted-network": lambda: ss.fit([("A", "B"), ("A", "X"), ("X", "Y")], TRAINING_FRAME),
    "fitted-field": lambda: ss.fit(
        ss.MarkovNetwork([ss.Factor(["A", "B"], np.ones((2, 2)))], {"A": [*"xy"]}), TRAINING_FRAME
    ),
    "naive-bayes": lambda: NaiveBayes(0.5, states={"A": ["y", "x", "z"]}).fit(TRAINING_FRAME, CLASS_LABELS),
    "tree-augmented": lambda: TreeAugmented().fit(TRAINING_FRAME, CLASS_LABELS),
    "logistic": lambda: Logistic(l1=0.1, continuous=["B"]).fit(TRAINING_FRAME, CLASS_LABELS),
}


@pytest.fixture
def round_trip_model(tmp_path):
    def write_and_read_model(instance):
        ss.write(instance, tmp_path / "again.sepset")
        return ss.read(tmp_path / "again.sepset")

    return write_and_read_model


def format_stored_data(instance):
    """Return a representation that distinguishes 1 from True and 1.0, and every float from every other."""
    return repr(to_data_with_fit_info(instance))


@pytest.mark.parametrize("case_name", MODEL_FACTORIES | FITTED_FACTORIES)
def test_sepset_format_round_trips_exactly(round_trip_model, case_name):
    instance = (MODEL_FACTORIES | FITTED_FACTORIES)[case_name]()
    restored_instance = round_trip_model(instance)
    assert type(restored_instance) is type(instance)
    assert format_stored_data(restored_instance) == format_stored_data(instance)
    if isinstance(instance, ss.Model):
        assert repr(restored_instance.states) == repr(instance.states)
        assert restored_instance.fit_info == instance.fit_info
    else:
        assert_array_equal(restored_instance.predict_proba(TRAINING_FRAME), instance.predict_proba(TRAINING_FRAME))
        assert restored_instance.get_params() == instance.get_params()
        assert format_stored_data(restored_instance.model_) == format_stored_data(instance.model_)


@pytest.mark.parametrize("case_name", MODEL_FACTORIES)
def test_sepset_format_reads_version_1_models(case_name):
    assert format_stored_data(ss.read(STORED_DIRECTORY / f"{case_name}-1.sepset")) == format_stored_data(
        MODEL_FACTORIES[case_name]()
    )


def read_released_predictions():
    """Return what the stored classifiers predicted for `TRAINING_FRAME` in the release that wrote them."""
    return json.loads((STORED_DIRECTORY / "predictions-1.json").read_text())


@pytest.mark.parametrize("case_name", ["naive-bayes", "tree-augmented", "logistic"])
def test_sepset_format_reads_version_1_classifiers(case_name):
    file_name = f"{case_name}-1.sepset"
    assert_allclose(
        ss.read(STORED_DIRECTORY / file_name).predict_proba(TRAINING_FRAME),
        read_released_predictions()[file_name],
        1e-9,
    )


@pytest.mark.parametrize("case_name", ["fitted-network", "fitted-field"])
def test_sepset_format_reads_version_1_fits_for_update(case_name):
    stored_model = ss.fit(ss.read(STORED_DIRECTORY / f"{case_name}-1.sepset"), TRAINING_FRAME[:6], update=True)
    expected_model = ss.fit(FITTED_FACTORIES[case_name](), TRAINING_FRAME[:6], update=True)
    assert stored_model.fit_info.rows == 14
    assert stored_model.fit_info.objectives[-1] == pytest.approx(expected_model.fit_info.objectives[-1])


def test_fit_update_rejects_mismatched_statistics():
    data = json.loads((STORED_DIRECTORY / "fitted-network-1.sepset").read_text())["content"]
    data["fit_info"]["statistics"]["counts"] = [1.0]
    with pytest.raises(ss.ModelError, match="not those of this model"):
        ss.fit(ss.from_data(data), TRAINING_FRAME, update=True)


@pytest.mark.parametrize("dtype", [bool, np.uint8, float, str, object, "datetime64[D]"])
def test_sepset_format_preserves_class_dtype(round_trip_model, dtype):
    X = TRAINING_FRAME[["X", "Y"]].to_numpy()
    classes = (CLASS_LABELS.to_numpy() // 7).astype(str if dtype is object else dtype)
    classifier = NaiveBayes().fit(X, classes.astype(dtype))
    predictions = round_trip_model(classifier).predict(X)
    assert predictions.tolist() == classifier.predict(X).tolist()
    assert predictions.dtype.kind == np.dtype(dtype).kind


@pytest.mark.parametrize("last_entry", [1.0, 0.5, 0.1, -0.0, 5e-324])
def test_sepset_format_encodes_large_arrays_losslessly(tmp_path, round_trip_model, last_entry):
    table = np.append(np.ones(9999), last_entry)
    assert round_trip_model(ss.Factor(["A"], table)).values.tobytes() == table.tobytes()
    assert json.loads((tmp_path / "again.sepset").read_text())["content"]["values"]["shape"] == [10000]


class CustomConditional:
    variable = "A"
    states = (0, 1)
    parents = ()

    def __init__(self, data):
        self.to_data = lambda: data

    def tabulate(self, parent_states):
        return np.full((1, 2), 0.5)


@pytest.mark.parametrize(
    ("create_instance", "message"),
    [
        (lambda: ss.BayesianNetwork([CustomConditional({"type": "Coin"})]), "'Coin' could not be read back"),
        (lambda: ss.BayesianNetwork([CustomConditional({"type": "CPT", "rule": len})]), "not serializable as JSON"),
        (lambda: ss.BayesianNetwork([CustomConditional({"type": "CPT", "rows": {1: 2}})]), "not serializable as JSON"),
        (lambda: ss.Feature(["A"], len), "is a function"),
        (lambda: SequenceCRF(features=[str.upper]).fit([["a", "b"]], [["x", "y"]]), "cannot be saved"),
        (lambda: type("Mine", (NaiveBayes,), {})().fit(TRAINING_FRAME, CLASS_LABELS), "'Mine' could not be read back"),
        (Logistic, "not fitted"),
    ],
)
def test_sepset_format_rejects_unserializable_objects(tmp_path, create_instance, message):
    with pytest.raises(ss.FormatError, match=message):
        ss.write(create_instance(), tmp_path / "rejected.sepset")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("case_name", "old_text", "new_text", "message"),
    [
        ("markov", '"MarkovNetwork"', '"os.system"', "No installed plugin defines"),
        ("markov", '"version":1', '"version":2', "Upgrade"),
        ("large-table", '"shape":[2,', '"shape":[1000000000000,', "damaged"),
        ("large-table", '"stored_as":"|u1"', '"stored_as":"|O"', "unknown type"),
        ("directed", '"size":3', '"size":1000000000000', "limit"),
        ("naive-bayes", '"labels":[3,7]', '"labels":[3,7,9]', "do not fit"),
        ("logistic", '"labels":[3,7]', '"labels":[3,7,9]', "do not fit"),
    ],
)
def test_sepset_format_reports_corrupt_content(tmp_path, case_name, old_text, new_text, message):
    text = (STORED_DIRECTORY / f"{case_name}-1.sepset").read_text()
    assert text.count(old_text) == 1
    (tmp_path / "damaged.sepset").write_text(text.replace(old_text, new_text))
    with pytest.raises(ss.FormatError, match=message):
        ss.read(tmp_path / "damaged.sepset")


def test_sepset_format_rejects_oversized_implicit_table(tmp_path):
    root_data = [ss.CPT(index, [0, 1], [0.5, 0.5]).to_data() for index in range(40)]
    content = {"type": "BayesianNetwork", "conditionals": [*root_data, ss.Gaussian("Y", range(40)).to_data()]}
    (tmp_path / "oversized.sepset").write_text(json.dumps({"format": "sepset", "version": 1, "content": content}))
    with pytest.raises(ss.FormatError, match="table of 'Y' would have over"):
        ss.read(tmp_path / "oversized.sepset")


def test_sepset_format_accepts_large_explicit_gaussian_table(monkeypatch, round_trip_model):
    monkeypatch.setattr("sepset.models.table_validation.MAX_TABULATED_ENTRIES", 8)
    model = ss.BayesianNetwork([*BINARY_ROOTS[:3], ss.Gaussian("Y", range(3), intercept=np.arange(8))])
    assert round_trip_model(model).tables[-1].tolist() == [[index, 1] for index in range(8)]


BINARY_ROOTS = [ss.CPT(index, [0, 1], [0.5, 0.5]) for index in range(24)]
CPT_PLATE = ss.Plate("t", 10**8, [ss.CPT("X", [0, 1], np.eye(2), [0])])
NOISY_OR_PLATE = ss.Plate("t", 10**8, [ss.NoisyOr("X", [0, 1], range(24), [0.5] * 24)])
LARGE_MODEL_FACTORIES = {
    "plate member by index": lambda: ss.BayesianNetwork(
        [*BINARY_ROOTS, CPT_PLATE, ss.CPT("Y", [0, 1], np.eye(2), ["X[3]"])]
    ),
    "plate of noisy-ORs": lambda: ss.BayesianNetwork([*BINARY_ROOTS, NOISY_OR_PLATE]),
    "noisy-MAX with many states": lambda: ss.BayesianNetwork(
        [*BINARY_ROOTS, ss.NoisyMax("G", range(3000), [0, 1], [{}, {}])]
    ),
    "many discrete parents": lambda: ss.BayesianNetwork([*BINARY_ROOTS, ss.Gaussian("Y", range(24))]),
    "large feature scope": lambda: ss.LogLinear(
        [ss.Feature.indicator(range(25), [0] * 25)], dict.fromkeys(range(25), (0, 1))
    ),
}


@pytest.mark.parametrize("case_name", LARGE_MODEL_FACTORIES)
def test_sepset_format_reads_large_implicit_model_in_little_memory(round_trip_model, case_name):
    tracemalloc.start()
    try:
        model = LARGE_MODEL_FACTORIES[case_name]()
        assert format_stored_data(round_trip_model(model)) == format_stored_data(model)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_deferred_validation_raises_on_first_use(monkeypatch):
    with pytest.raises(ss.TooCostly, match="conditionals factorized"):
        ss.infer(LARGE_MODEL_FACTORIES["plate of noisy-ORs"]())
    with pytest.raises(ss.ModelError, match="not a state of 0"):  # The parameters are still validated eagerly.
        ss.BayesianNetwork([*BINARY_ROOTS, ss.Plate("t", 9, [ss.NoisyOr("X", [0, 1], range(24), [{2: 0.5}] * 24)])])
    monkeypatch.setattr("sepset.models.bayesian._MAX_EAGER_CYCLE_CHECK_SIZE", 0)
    cyclic_model = ss.BayesianNetwork(
        [ss.CPT(0, [0, 1], np.eye(2), ["X[1]"]), ss.Plate("t", 3, CPT_PLATE.conditionals)]
    )
    for operation in (
        lambda: ss.infer(cyclic_model).marginals(),
        lambda: cyclic_model.graph,
        lambda: cyclic_model.independent(0, "X[0]"),
    ):
        with pytest.raises(ss.ModelError, match="cycle"):
            operation()


def test_sepset_format_raises_only_format_error_for_mutated_files(tmp_path):
    path = tmp_path / "mutated.sepset"
    rng = random.Random(0)
    loaded_count = 0
    texts = [path.read_text() for path in sorted(STORED_DIRECTORY.glob("*.sepset"))]
    for _ in range(1000):
        path.write_text(mutate_text(rng.choice(texts), rng), encoding="utf-8")
        try:
            loaded_count += hasattr(ss.read(path), "to_data")
        except ss.FormatError:
            continue
    assert 0 < loaded_count < 1000
