"""Models and estimators pickle as versioned data that names only public paths."""

import copy
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from sepset.classify import Logistic, NaiveBayes
from sepset.io import pickling
from tests.support.pickled_objects import CLASSES, FRAME, build_objects, compute_outputs

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
STORED_OUTPUTS = json.loads((STORED_DIRECTORY / "pickle-data-1.json").read_text())

pytestmark = pytest.mark.once


class RecordingUnpickler(pickle.Unpickler):
    """Collects the paths in Sepset's packages that a pickle names."""

    def __init__(self, content):
        super().__init__(io.BytesIO(content))
        self.project_paths = set()

    def find_class(self, module_name, name):
        if module_name.startswith("sepset"):
            self.project_paths.add(f"{module_name}.{name}")
        return super().find_class(module_name, name)


class AnnotatedNetwork(ss.BayesianNetwork):
    """A user's subclass of a model."""


class AnnotatedLogistic(Logistic):
    """A user's subclass of an estimator."""


def copy_by_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(scope="module")
def public_objects():
    return build_objects()


@pytest.mark.parametrize("name", STORED_OUTPUTS)
def test_pickle_is_exact_and_names_only_public_paths(public_objects, name):
    original = public_objects[name]
    unpickler = RecordingUnpickler(pickle.dumps(original))
    restored = unpickler.load()
    assert unpickler.project_paths == {"sepset.from_pickle_data"}
    assert type(restored) is type(original)
    assert compute_outputs(name, restored) == compute_outputs(name, original)


def test_pickle_of_version_1_keeps_its_outputs():
    objects = pickle.loads((STORED_DIRECTORY / "pickle-data-1.pickle").read_bytes())
    for name, expected in STORED_OUTPUTS.items():
        assert_allclose(compute_outputs(name, objects[name]), expected, 1e-9)


def test_pickle_of_later_version_is_rejected(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "PICKLE_VERSION", 2)
        content = pickle.dumps(ss.examples.student())
    with pytest.raises(ss.FormatError, match=r"version 2.*Upgrade Sepset"):
        pickle.loads(content)


def test_pickle_keeps_parameters_and_added_attributes():
    classifier = NaiveBayes(states={"A": ("y", "x")}).fit(FRAME, CLASSES)
    classifier.threshold_ = 0.3
    for restored in (copy_by_pickle(classifier), copy.deepcopy(classifier), copy.copy(classifier)):
        assert restored.get_params() == classifier.get_params()
        assert restored.threshold_ == 0.3
        assert_array_equal(restored.feature_names_in_, classifier.feature_names_in_)


def test_pickle_keeps_ordered_labels():
    grades = pd.Categorical(["low", "high", "low", "high"], ["low", "high"], ordered=True)
    frame = pd.DataFrame({"grade": grades, "passed": [0, 1, 0, 1]})
    models = [ss.fit([("grade", "passed")], frame), NaiveBayes().fit(frame[["grade"]], frame["passed"])]
    network, classifier = copy_by_pickle(models)
    assert ss.infer(network).sample(3, seed=0)["grade"].cat.ordered
    assert classifier.sample(3, seed=0)[0]["grade"].cat.ordered


def test_pickle_keeps_gaussian_weights_by_name():
    gaussian = ss.Gaussian("Y", ["X", "Z"], weights={"Z": 2.0, "X": 0.5})
    assert copy_by_pickle(gaussian).weights == {"Z": 2.0, "X": 0.5}


def test_pickle_keeps_subclasses():
    network = AnnotatedNetwork(ss.examples.student().conditionals.values())
    classifier = AnnotatedLogistic().fit(FRAME, CLASSES)
    classifier._note = "kept"
    restored_network, restored_classifier = copy_by_pickle((network, classifier))
    assert (type(restored_network), type(restored_classifier)) == (AnnotatedNetwork, AnnotatedLogistic)
    assert restored_network.to_data() == network.to_data()
    assert restored_classifier._note == "kept"
    assert_array_equal(restored_classifier.predict_proba(FRAME), classifier.predict_proba(FRAME))


@pytest.mark.parametrize("dtype", [object, "U5", np.dtypes.StringDType()])
def test_pickle_keeps_class_dtype(dtype):
    classifier = Logistic().fit(FRAME, np.array(["yes", "no"] * 4, dtype))
    restored = copy_by_pickle(classifier)
    assert restored.classes_.dtype == classifier.classes_.dtype
    assert_array_equal(restored.predict(FRAME), classifier.predict(FRAME))
