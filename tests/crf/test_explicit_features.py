"""Tokens that are explicit features: dicts, lists of strings and vectors, and their bias."""

import datetime
import pickle
import random
from types import MappingProxyType

import numpy as np
import pytest

import sepset as ss
from sepset.crf import SequenceCRF
from sepset.crf.explicit_attributes import ExplicitFeatureReader
from tests.crf.corpora import SENTENCES, TAGS, make_copies, make_random_corpus


def test_feature_with_negative_values_gets_weights():
    X = [[{"bias": 1, "x": -1}], [{"bias": 1, "x": -5}]] * 10
    y = [["a"], ["b"]] * 10
    assert SequenceCRF().fit(X, y).score(X, y) == 1


def test_large_feature_values_give_finite_marginals():
    X = [[{"x": 1.0}, {"y": 1.0}], [{"y": 1000}, {"x": 1000}]] * 5
    y = [["a", "b"], ["b", "a"]] * 5
    probabilities = SequenceCRF().fit(X, y).predict_proba([[{"x": 1e6}, {"x": 1000}, {"y": -1000.0}, {"y": 1000}]])
    np.testing.assert_allclose(probabilities[0][:, 0], [1, 1, 1, 0], atol=1e-9)


def test_tiny_feature_value_does_not_break_unpenalized_fit():
    X = [[{"word": word, "tiny": 1e-160} for word in sentence] for sentence in SENTENCES]
    assert SequenceCRF(c2=0).fit(X, TAGS).score(X, TAGS) == 1


def test_feature_name_and_value_are_not_concatenated():
    X = [[{"a": "b:c"}], [{"a:b": "c"}]] * 3
    y = [["x"], ["y"]] * 3
    assert SequenceCRF().fit(X, y).score(X, y) == 1


def test_equivalent_feature_containers_give_equal_taggers():
    X, y = make_random_corpus(5, list("abc"), 30)
    X = [[sorted(set(token)) for token in sentence] for sentence in X]
    converters = [
        tuple,
        set,
        lambda token: dict.fromkeys(token, 1.0) | {"off": False, "none": None},
        lambda token: dict.fromkeys(token, np.True_),
        lambda token: {"all": token},
        lambda token: {"outer": {"inner": dict.fromkeys(token, "yes")}},
    ]
    expected = np.concatenate(SequenceCRF(tol=1e-12).fit(X, y).predict_proba(X))
    for converter in converters:
        converted_X = [list(map(converter, sentence)) for sentence in X]
        actual = SequenceCRF(tol=1e-12).fit(converted_X, y).predict_proba(converted_X)
        np.testing.assert_allclose(np.concatenate(actual), expected, atol=1e-5)


def test_nested_features_match_flat_equivalent():
    nested_tokens = [
        {"w": "a", "n": 2.5, "in": ["p", "p"], "o": {"m": 3, "v": [1, -2], "i": {"t": "q"}}},
        {"n": 0, "w": None},
    ]
    flat_tokens = [{"w=a": 1, "n": 2.5, "p": 2, "m": 3, "v0": 1, "v1": -2, "q": True}, {}]
    nested_weights = SequenceCRF(tol=1e-12).fit([nested_tokens], [["x", "y"]]).state_weights_
    flat_weights = SequenceCRF(tol=1e-12).fit([flat_tokens], [["x", "y"]]).state_weights_
    np.testing.assert_allclose(np.sort(nested_weights.weight), np.sort(flat_weights.weight), atol=1e-5)
    expected_attributes = {"bias/", "w/a", "n/", "in/p", "o/m", "o:v/0", "o:v/1", "o:i:t/q"}
    assert set(nested_weights.feature + "/" + nested_weights.value.astype(str)) == expected_attributes


def test_vector_features_match_equivalent_containers_and_need_training_length():
    vectors = np.random.default_rng(0).normal(size=(30, 5, 3))
    y = (vectors[..., 0] > vectors[..., 2]).astype(int)
    crf = SequenceCRF().fit(vectors, y)
    assert crf.score(vectors, y) > 0.97
    for converter in (list, lambda vector: {"v": vector}, lambda vector: dict(enumerate(vector))):
        X = [list(map(converter, sentence)) for sentence in vectors]
        np.testing.assert_allclose(SequenceCRF().fit(X, y).predict_proba(X), crf.predict_proba(vectors), atol=1e-3)
    for length in (2, 4):
        with pytest.raises(ss.EvidenceError, match="unlike those in training"):
            crf.predict([np.ones((1, length))])


def test_non_string_feature_names_stay_distinct_after_saving(tmp_path):
    tokens = [{"cap": {1: True}}, {"cap": True}, {np.int64(3): "x"}, {None: 2}]
    ss.write(SequenceCRF().fit([tokens], [list("abcd")]), tmp_path / "a.sepset")
    crf = ss.read(tmp_path / "a.sepset")
    assert crf.predict([[token] for token in tokens]) == [["a"], ["b"], ["c"], ["d"]]


@pytest.mark.parametrize("value", [True, 2.5])
def test_tuple_feature_name_is_distinct_from_boolean_item(value):
    tokens = [{("cap", 1): value}, {"cap": True}, {("cap", 0): value}, {"cap": False}]
    renamed_tokens = [{str(name): token[name] for name in token} for token in tokens]
    expected = SequenceCRF(tol=1e-12).fit([renamed_tokens], [list("abcd")]).predict_proba([renamed_tokens])[0]
    crf = SequenceCRF(tol=1e-12).fit([tokens], [list("abcd")])
    for tagger in (crf, pickle.loads(pickle.dumps(crf)), ss.from_data(crf.to_data())):
        np.testing.assert_allclose(tagger.predict_proba([tokens])[0], expected, atol=1e-5)


def test_flat_dict_fast_path_matches_general_encoder():
    tokens = [{"w": "a", "n": 2.5, "on": True}, {"w": "b", "n": -3, "on": 0}, {"n": np.float32(0.5), "m": 1.0}]
    crf = SequenceCRF().fit([tokens], [list("xyz")])
    test_tokens = [*tokens, {"w": "new", "new": 4, "on": 2, "n": None}, {}]
    expected = crf.predict_proba([list(map(MappingProxyType, test_tokens))])[0]
    np.testing.assert_allclose(crf.predict_proba([test_tokens])[0], expected)
    for invalid_value in (np.nan, np.inf, np.float32("nan"), -2e9, 10**400):
        with pytest.raises(ss.EvidenceError, match=r"In X\[0\]\[1\], the feature 'n' is"):
            crf.predict([[tokens[0], {"n": invalid_value}]])


def generate_flat_token(rng):
    """Return a dict or a list of strings, with texts that JSON escapes or that look like JSON."""

    def generate_text():
        return "".join(rng.choices(['"', "\\", ":", ",", "}", "a", "é", "\n", "\0", "a long text"], k=rng.randrange(3)))

    if rng.random() < 0.3:
        return [generate_text() for _ in range(rng.randrange(4))]
    numbers = [True, False, 0, -0.0, 1, -7, 1e-12, rng.gauss(), np.float32(0.1), np.int8(2), np.True_]
    return {generate_text(): rng.choice([generate_text(), rng.choice(numbers)]) for _ in range(rng.randrange(5))}


def test_json_encoder_matches_general_encoder(monkeypatch):
    rng = random.Random(0)
    X, test_X = ([[generate_flat_token(rng) for _ in range(5)] for _ in range(60)] for _ in range(2))
    crf = SequenceCRF().fit(X, [rng.choices("xyz", k=5) for _ in X])
    with monkeypatch.context() as patch:
        patch.setattr(ExplicitFeatureReader, "encode_sentence", lambda *_: None)
        expected_probabilities = crf.predict_proba(test_X)
        expected_labels = crf.predict(test_X)
    monkeypatch.setattr(ExplicitFeatureReader, "_encode_features", None)
    np.testing.assert_allclose(crf.predict_proba(test_X), expected_probabilities, rtol=1e-12)
    assert [crf.predict([tokens])[0] for tokens in test_X] == expected_labels


@pytest.mark.parametrize("value", [datetime.date(2000, 1, 1), b"a", object(), 1j])
def test_predict_rejects_feature_of_invalid_type(value):
    crf = SequenceCRF().fit([[{"a": "b"}, {}]], [["x", "y"]])
    with pytest.raises(ss.EvidenceError, match=r"X\[0\]\[1\]\['a'\] is"):
        crf.predict([[{}, {"a": value}]])


def test_predict_accepts_text_that_json_cannot_encode():
    X = [[{"a": "\ud800"}, {"a": "b"}]]
    assert SequenceCRF().fit(X, [["x", "y"]]).predict(X) == [["x", "y"]]


@pytest.mark.parametrize(
    "token", [np.zeros(3), [0.0, 0.0], [], {}, {"size": 0}, {"vector": np.zeros(2)}, {"bias": 0}, {"flag": False}]
)
def test_bias_gives_featureless_tokens_the_label_frequencies(token, tmp_path):
    crf = SequenceCRF().fit([[token]] * 1000, [["a"]] * 900 + [["b"]] * 100)
    for tagger in make_copies(crf, tmp_path):
        assert tagger.predict_marginals([[token]])[0][0]["a"] == pytest.approx(0.9, abs=0.002)


def test_bias_is_added_unless_every_token_has_one():
    y = [["a"]] * 9 + [["b"]]
    explicit_bias_crf = SequenceCRF().fit([[{"bias": 1.0}]] * 10, y)
    assert explicit_bias_crf.state_weights_.equals(SequenceCRF().fit([[{}]] * 10, y).state_weights_)
    partial_bias_crf = SequenceCRF().fit([[{}]] * 9 + [[["bias"] * 10]], y)
    assert partial_bias_crf.predict_marginals([[{}]])[0][0]["a"] > 0.9
