"""The pickles of commit 9c57b96 open through `migrate_pickle`, with the predictions of that commit."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sepset as ss
from sepset.classify import Logistic, NaiveBayes
from tests.io.test_serialization import TRAINING_FRAME, read_released_predictions
from tests.support.pickled_objects import CLASSES, FRAME, build_models, compute_outputs

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
RELEASED_OUTPUTS = json.loads((STORED_DIRECTORY / "public-objects-1.json").read_text())

pytestmark = pytest.mark.once


class AnnotatedLogistic(Logistic):
    """A user's subclass."""


class PickledCall:
    """Pickles as a call, from which a test builds what the released classes wrote."""

    def __init__(self, function, *arguments, state=None):
        self.reduction = (function, arguments, state)

    def __reduce__(self):
        return self.reduction


@pytest.fixture(scope="module", params=["pickle", "joblib"])
def migrated_objects(request):
    return ss.migrate_pickle(STORED_DIRECTORY / f"public-objects-1.{request.param}")


@pytest.fixture
def migrate_bytes(tmp_path):
    def migrate_content(content):
        path = tmp_path / "model.pickle"
        path.write_bytes(content)
        return ss.migrate_pickle(path)

    return migrate_content


@pytest.mark.parametrize("name", RELEASED_OUTPUTS)
def test_migrate_pickle_keeps_released_outputs(migrated_objects, name):
    migrated_object = migrated_objects[name]
    assert_allclose(compute_outputs(name, migrated_object), RELEASED_OUTPUTS[name], 1e-9)
    repickled_object = pickle.loads(pickle.dumps(migrated_object))
    assert_allclose(compute_outputs(name, repickled_object), RELEASED_OUTPUTS[name], 1e-9)


def test_migrate_pickle_keeps_model_data(migrated_objects):
    for name, model in build_models().items():
        if model.fit_info is None:
            assert repr(migrated_objects[name].to_data()) == repr(model.to_data())


def test_migrate_pickle_keeps_estimator_parameters(migrated_objects):
    expected = NaiveBayes(0.5, min_sd=1e-4, states={"A": ["y", "x", "z"]})
    assert migrated_objects["naive-bayes"].get_params() == expected.get_params()
    assert migrated_objects["tagger-with-functions"].skip_edges is str.lower
    assert migrated_objects["tagger-with-functions"].features[-1] is len


def test_migrate_pickle_builds_deferred_naive_bayes_network(migrated_objects):
    """The expected network is the one that the release built for the same data and prior."""
    actual = migrated_objects["naive-bayes-without-model"].model_
    expected = migrated_objects["naive-bayes-with-model"].model_
    assert actual.to_data() == expected.to_data()
    assert actual.fit_info.to_data()["statistics"] == expected.fit_info.to_data()["statistics"]
    assert_allclose(actual.fit_info.objectives, expected.fit_info.objectives)
    assert_allclose(actual.fit_info.log_likelihoods, expected.fit_info.log_likelihoods)


@pytest.mark.parametrize("name", ["fitted-network", "fitted-markov"])
def test_migrate_pickle_keeps_statistics_for_updates(migrated_objects, name):
    updated_model = ss.fit(migrated_objects[name], FRAME[:6], update=True)
    assert updated_model.fit_info.rows == 14


def test_migrate_pickle_opens_estimators_from_before_executors():
    objects = ss.migrate_pickle(STORED_DIRECTORY / "objects-1.pickle")
    for name in ("naive", "tree", "logistic"):
        assert_allclose(objects[name].predict_proba(TRAINING_FRAME), read_released_predictions()[name], 1e-9)
        assert objects[name].get_params()["executor"] is None
    sentences = [[{"word": word, "length": len(word) / 2} for word in ("Ada", "met", "Ada")]]
    assert_allclose(objects["dicts"].predict_proba(sentences)[0][:, 0], [0.959459, 0.061322, 0.959459], atol=1e-6)
    assert objects["words"].predict([["Ada", "met", "Ada"]]) == [["B-X", "O", "B-X"]]
    assert objects["markov"].to_data() == ss.examples.misconception().to_data()


def test_migrate_pickle_keeps_subclass_and_its_attributes(migrate_bytes):
    state = Logistic(3.0).get_params() | {"_note": "kept"}
    estimator = migrate_bytes(pickle.dumps(PickledCall(object.__new__, AnnotatedLogistic, state=state)))
    assert type(estimator) is AnnotatedLogistic
    assert (estimator.l2, estimator._note) == (3.0, "kept")
    assert set(estimator.fit(FRAME, CLASSES).predict(FRAME)) <= {3, 7}


def test_migrate_pickle_rescales_rows_that_predate_rounding_rule(migrate_bytes):
    mistyped_row = np.array([0.02, 0.998])
    table = np.array([[0.5, 0.5], mistyped_row])
    noisy_max_state = {"variable": "B", "states": (0, 1), "parents": ("A",), "leak": np.array([1.0, 0.0])}
    for call in [
        PickledCall(ss.CPT, "B", (0, 1), table, ("A",)),
        PickledCall(ss.CPT, "B", (0, 1), {("a0",): table[0], ("a1",): table[1]}, ("A",)),
        PickledCall(object.__new__, ss.NoisyMax, state=noisy_max_state | {"effects": ({"a1": mistyped_row},)}),
    ]:
        with pytest.warns(UserWarning, match=r"sums to 1\.018"):
            conditional = migrate_bytes(pickle.dumps(call))
        network = ss.BayesianNetwork([ss.CPT("A", ["a0", "a1"], [0.5, 0.5]), conditional])
        assert_allclose(network.tables[1][1], mistyped_row / 1.018)


def test_migrate_pickle_opens_present_pickles(migrate_bytes):
    model = build_models()["fitted-network"]
    restored_model = migrate_bytes(pickle.dumps(model))
    assert (restored_model.to_data(), restored_model.fit_info) == (model.to_data(), model.fit_info)


@pytest.mark.parametrize("length", [0, 1, 5000])
def test_migrate_pickle_rejects_truncated_file(migrate_bytes, length):
    content = (STORED_DIRECTORY / "public-objects-1.pickle").read_bytes()
    with pytest.raises(ss.FormatError, match="not a pickle, or it is truncated"):
        migrate_bytes(content[:length])


def test_migrate_pickle_rejects_other_files():
    with pytest.raises(ss.FormatError, match="not a pickle"):
        ss.migrate_pickle(STORED_DIRECTORY / "network-1.sepset")


def test_migrate_pickle_names_unsupported_internal_object(migrate_bytes):
    with pytest.raises(ss.FormatError, match=r"holds a sepset\.toolkit\.terrain\.Terrain"):
        migrate_bytes(b"csepset.toolkit.terrain\nTerrain\n.")
