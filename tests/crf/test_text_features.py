"""The built-in text features, functions as features, and features from plugins."""

import dataclasses

import numpy as np
import pytest

import sepset as ss
from sepset.crf import Document, SequenceCRF, features
from sepset.crf.sequences import SequenceBatch
from sepset.crf.string_attributes import TextFeatureReader
from sepset.plugin import hookimpl
from sepset.registry import plugged_in
from tests.crf.corpora import make_copies

BOUNDARY_VALUE = "(past the end)"


def describe_tokens(feature, *sequences):
    """Return a dict from column names to values for each token, without the bias."""
    reader = TextFeatureReader(features.validate_features([feature]))
    starts, attributes, _ = reader.encode_tokens(SequenceBatch(sequences))
    descriptions = reader.describe_attributes()
    token_descriptions = []
    for indices in np.split(attributes, starts[1:-1]):
        token_descriptions.append(dict(descriptions[index] for index in indices[1:] if index >= 0))
    return token_descriptions


def compute_values(feature, *sequences):
    """Return the first value of `feature` for each token, or None."""
    return [next(iter(description.values()), None) for description in describe_tokens(feature, *sequences)]


def test_word_features_support_any_script():
    words = ["McD-12", "ΑΘΗΝΑ", "Straße", "東京タワー", "हिन्दी", "٣٤", "🙂", ""]
    assert compute_values(features.Word(), words)[:3] == ["mcd-12", "αθηνα", "strasse"]
    assert compute_values(features.Shape(), words) == ["XxX-0", "X", "Xx", "字ア", "o", "0", "©", ""]
    assert compute_values(features.Shape(2), words)[:3] == ["XxX-00", "XX", "Xxx"]
    assert compute_values(features.Case(), words)[:4] == ["mixed", "upper", "title", "none"]
    assert describe_tokens(features.Affixes([2], [1]), ["Ann"]) == [{"prefix2": "an", "suffix1": "n"}]
    assert compute_values(str.isdigit, words[4:7]) == [None, True, None]


@pytest.mark.parametrize("text_features", [None, [features.NameList("names", ["Zoe\u0308"])]])
def test_word_features_ignore_unicode_form(text_features, tmp_path):
    crf = SequenceCRF(features=text_features).fit([["Zo\u00eb"], ["Zoe"]] * 3, [["a"], ["b"]] * 3)
    for tagger in make_copies(crf, tmp_path):
        nfc_marginals, nfd_marginals = tagger.predict_marginals([["Zo\u00eb"], ["Zoe\u0308"]])
        assert nfc_marginals == nfd_marginals
        assert nfc_marginals[0]["a"] > 0.7


def test_window_stops_at_sentence_boundaries():
    window = features.Window(features.Word(), [-1, 2])
    descriptions = describe_tokens(window, Document([list("abc"), ["d"]]), ["e"])
    assert [tuple(description.values()) for description in descriptions] == [
        (BOUNDARY_VALUE, "c"),
        ("a", BOUNDARY_VALUE),
        ("b", BOUNDARY_VALUE),
        (BOUNDARY_VALUE, BOUNDARY_VALUE),
        (BOUNDARY_VALUE, BOUNDARY_VALUE),
    ]


def test_window_accepts_functions():
    assert compute_values(features.Window(len, [1]), ["a", "bcd"]) == [3, BOUNDARY_VALUE]
    windows = [features.Window(lambda word: word[0], [-1]), features.Window(lambda word: word[-1], [-1])]
    weights = SequenceCRF(features=windows).fit([["ab", "c"]], [["x", "y"]]).state_weights_
    assert {("function 0[-1]", "a"), ("function 1[-1]", "b")} < set(zip(weights.feature, weights.value, strict=True))


TEAM_NAMES = features.NameList("teams", ["new york", "New York Red Bulls", ["Ajax"], "york city"])


def test_name_list_selects_longest_match_within_sentence():
    sentence = ["New", "York", "Red", "Bulls", "beat", "AJAX", "in", "New", "York", "Red"]
    values = compute_values(TEAM_NAMES, sentence, Document([["New"], ["York"]]))
    assert values == ["first", "inside", "inside", "last", None, "whole", None, "first", "last", None, None, None]


def test_mentions_counts_matches_per_sequence():
    feature = features.Mentions(TEAM_NAMES, more_than=1)
    values = compute_values(feature, ["Ajax", "won"], Document([["Ajax"], ["New", "York"]]))
    assert values == [None, None, True, True, True]


def encode_duplicate_name_lists():
    reader = TextFeatureReader([features.NameList("a", ["x"]), features.NameList("a", ["y"])])
    return reader.encode_tokens(SequenceBatch([["x"]]))


@pytest.mark.parametrize(
    "use_invalid_feature",
    [
        lambda: features.NameList("a", "Ajax"),
        lambda: features.NameList("a", [3]),
        lambda: features.Window(features.Word),
        lambda: features.Window("word"),
        lambda: describe_tokens(str.split, ["a"]),
        lambda: features.Affixes([0]),
        lambda: features.Mentions(["Ajax"]),
        lambda: describe_tokens(lambda word: len(word) / 2, ["a"]),
        encode_duplicate_name_lists,
    ],
)
def test_invalid_feature_raises_model_error(use_invalid_feature):
    with pytest.raises(ss.ModelError):
        use_invalid_feature()


def test_features_accept_numpy_values_and_tokens():
    assert compute_values(lambda word: np.int64(len(word)), ["ab"]) == [2]
    assert compute_values(features.Word(keep_case=True), np.array(["Ann"])) == ["Ann"]


def test_function_must_not_share_name_with_feature():
    def measure_length(word):
        return np.int64(len(word))

    measure_length.__name__ = "word"
    crf = SequenceCRF(features=[features.Window(features.Word(), (-1, 1)), measure_length])
    with pytest.raises(ss.ModelError, match="both named 'word'"):
        crf.fit([["a", "b"]], [["x", "y"]])


def test_plugin_feature_is_registered_and_saved(tmp_path):
    @dataclasses.dataclass
    class WordLength:
        max_length: int

        def columns(self, text):
            yield text.by_word("length", lambda word: min(len(word), self.max_length))

    @hookimpl
    def sepset_text_features():
        return [WordLength]

    path = tmp_path / "tagger.sepset"
    with plugged_in(sepset_text_features):
        crf = SequenceCRF(features=[features.WordLength(3)]).fit([["a", "long"]] * 3, [["x", "y"]] * 3)
        ss.write(crf, path)
        assert ss.read(path).predict([["longer"]]) == [["y"]]
    with pytest.raises(ss.FormatError, match="No installed plugin defines the text feature 'WordLength'"):
        ss.read(path)


@pytest.mark.parametrize(
    "feature_list", [None, [features.Window(features.Window(features.Word(keep_case=True), [0, 2]), [-3, 0])]]
)
def test_sentence_encoder_matches_batch_encoder(feature_list, monkeypatch):
    monkeypatch.setattr("sepset.crf.word_attributes._MAX_CACHED_WORDS", 4)
    reader = TextFeatureReader(features.validate_features(feature_list))
    reader.encode_tokens(SequenceBatch([["Straße", "café", "McD-12", "", "東京", "left"]]))
    reader.is_training = False
    for tokens in (["left"], ["STRASSE", "cafe\u0301", "McD-12", "new", "", "東京", "left", "new"]):
        expected_starts, expected_attributes, _ = reader.encode_tokens(SequenceBatch([tokens]))
        starts, attributes, _ = reader.encode_sentence(tokens)
        assert starts.tolist() == expected_starts.tolist()
        assert attributes.tolist() == expected_attributes.tolist()
    assert reader.encode_sentence(["left", None]) is None


def test_predict_does_not_cache_functions_or_subclassed_features():
    listed_words = {"Ann"}

    class ListedWord(features.Word):
        def columns(self, text):
            yield text.by_word("word", listed_words.__contains__)

    for feature in (listed_words.__contains__, ListedWord(), features.Window(ListedWord(), [0])):
        listed_words.discard("Bo")
        crf = SequenceCRF(features=[feature]).fit([["Ann"], ["we"]], [["name"], ["other"]])
        assert crf.predict([["Bo"]]) == [["other"]]
        listed_words.add("Bo")
        assert crf.predict([["Bo"]]) == [["name"]]
