"""Training and decoding of linear-chain CRFs, checked against enumeration and finite differences."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, cross_val_predict

import sepset as ss
from benchmarks.corpora import split_corpus
from sepset.crf import Document, SequenceCRF, entities, entity_f1, features
from sepset.crf.explicit_attributes import ExplicitFeatureReader
from sepset.crf.likelihood import ChainLikelihood
from sepset.crf.parameter_layout import ParameterLayout
from sepset.crf.sequences import SequenceBatch
from sepset.crf.tag_schemes import TagSet, encode_tagger_labels
from sepset.crf.weights import LabeledCorpus, TransitionConstraints
from sepset.toolkit import ThreadPool
from tests.crf.corpora import SENTENCES, TAGS, assert_queries_match, enumerate_paths, make_copies, make_random_corpus


def build_layout(X, y, has_all_states=False):
    """Return the layout and the constraints of a corpus whose labels are converted to BILOU."""
    batch = SequenceBatch(X)
    reader = ExplicitFeatureReader()
    labels, codes = encode_tagger_labels(SequenceBatch(y), batch)
    labels, codes = encode_tagger_labels(TagSet(labels).convert_tags("BILOU", codes, batch.is_sentence_start), batch)
    corpus = LabeledCorpus(reader.encode_tokens(batch), codes, batch.is_sentence_start)
    layout = ParameterLayout(corpus, reader.attribute_count, len(labels), has_all_states)
    return layout, TransitionConstraints.from_scheme(labels, "BILOU")


@pytest.mark.parametrize("scheme", [None, "IOB1", "IOB2", "BILOU"])
def test_linear_chain_matches_enumeration(scheme):
    crf = SequenceCRF(scheme=scheme).fit(*make_random_corpus(0, ["O", "B-a", "I-a", "O"], 40))
    tokens = [["f1", "f2"], ["f3", "unknown"], [], ["f1", "f1", "f5"]]
    assert_queries_match(crf, tokens, enumerate_paths(crf, tokens))


@pytest.mark.parametrize("scale", [0.5, 300])
@pytest.mark.parametrize(
    ("label_count", "has_values", "has_all_states"), [(3, False, False), (11, True, False), (4, True, True)]
)
def test_likelihood_gradient_matches_finite_differences(label_count, has_values, has_all_states, scale, monkeypatch):
    monkeypatch.setattr("sepset.crf.parameter_layout._BLOCK_SCORE_COUNT", 200)
    X, y = make_random_corpus(2, ["O", "B-a", "I-a", *range(label_count - 3)], 40, has_values)
    layout, constraints = build_layout(X, y, has_all_states)
    likelihood = ChainLikelihood(layout, constraints, ThreadPool(1, 0))
    rng = np.random.default_rng(0)
    parameters = rng.normal(0, scale, layout.feature_scales.size)
    gradient = likelihood.evaluate_likelihood(parameters)[2]
    for step in rng.normal(0, 1e-5, (10, parameters.size)):
        forward_value = likelihood.evaluate_likelihood(parameters + step)[0]
        backward_value = likelihood.evaluate_likelihood(parameters - step)[0]
        assert (forward_value - backward_value) / 2 == pytest.approx(gradient @ step, rel=1e-4)


def test_fit_maximizes_penalized_likelihood():
    X, y = make_random_corpus(3, list("abc"), 50)
    crf = SequenceCRF(0.3, 0.2, tol=1e-12).fit(X, y)
    weights = np.append(crf.state_weights_.weight, crf.transition_weights_)
    expected_objective = crf.log_probability(X, y).sum() - 0.3 * np.abs(weights).sum() - 0.2 * weights @ weights
    assert crf.fit_info_.objectives[-1] == pytest.approx(expected_objective)

    top_row = crf.state_weights_.iloc[0]
    marginals = SequenceBatch(crf.predict_marginals(X))
    gradient = 0
    for token, tag, marginal in zip(SequenceBatch(X), SequenceBatch(y), marginals, strict=True):
        gradient += token.count(top_row.feature) * ((tag == top_row.label) - marginal[top_row.label])
    assert gradient == pytest.approx(0.3 + 0.4 * top_row.weight, abs=1e-4)
    assert len(crf.state_weights_) < len(SequenceCRF(0, 0.2).fit(X, y).state_weights_)


@pytest.fixture
def small_tasks(monkeypatch):
    """Give a small corpus many blocks, kernel calls and tasks of parameters, and let it use threads."""
    monkeypatch.setattr("sepset.crf.parameter_layout._BLOCK_SCORE_COUNT", 200)
    monkeypatch.setattr("sepset.crf.likelihood._MIN_THREAD_OPERATIONS", 1)
    monkeypatch.setattr("sepset.crf.likelihood._CHUNK_OPERATIONS", 1e4)
    monkeypatch.setattr("sepset.learning.optimize.lbfgs_history._MAX_TASK_PARAMETERS", 20)


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize(("has_values", "c1"), [(False, 0.0), (True, 0.1)])
def test_fit_is_independent_of_threads(has_values, c1):
    X, y = make_random_corpus(4, list("abcde"), 600, has_values)
    serial_crf, *parallel_crfs = (SequenceCRF(c1, tol=0.01, threads=count).fit(X, y) for count in (1, 2, 7))
    for crf in parallel_crfs:
        assert crf.state_weights_.equals(serial_crf.state_weights_)
        assert crf.fit_info_.objectives == serial_crf.fit_info_.objectives


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("state_scale", [1, 40, 300])
def test_likelihood_is_independent_of_threads_in_linear_and_log_space(state_scale):
    layout, constraints = build_layout(*make_random_corpus(5, ["O", "B-a", "I-a"], 300, has_values=True))
    parameters = np.random.default_rng(0).normal(size=layout.feature_scales.size)
    parameters[layout.label_count**2 :] *= state_scale
    results = []
    for thread_count in (1, 2, 7):
        with ThreadPool(thread_count, 0) as pool:
            value, _, gradient = ChainLikelihood(layout, constraints, pool).evaluate_likelihood(parameters)
        results.append([value, *gradient])
    assert results[0] == results[1] == results[2]


def test_gradient_is_precise_for_features_of_any_magnitude():
    rng = np.random.default_rng(0)
    magnitudes = np.array([1e-40, 1e-6, 1.0, 1e8])
    values = rng.normal(size=(200, magnitudes.size)) * magnitudes
    codes = rng.integers(2, size=len(values))
    layout, constraints = build_layout(values[:, None].tolist(), codes[:, None].tolist())
    likelihood = ChainLikelihood(layout, constraints, ThreadPool(1, 0))
    gradient = likelihood.evaluate_likelihood(np.zeros(layout.feature_scales.size))[2]
    expected = values.T @ (np.eye(2)[codes] - 0.5)
    np.testing.assert_allclose(layout.to_weights(gradient).state_weights.values, expected.ravel(), rtol=1e-10)


def test_warm_start_resumes_from_previous_weights():
    X, y = make_random_corpus(4, list("abcde"), 300)
    crf = SequenceCRF(warm_start=True).fit(X, y)
    final_objective = crf.fit_info_.objectives[-1]
    assert crf.fit(X[::-1], y[::-1]).fit_info_.objectives[0] == pytest.approx(final_objective)


def test_warm_start_accepts_new_attributes_and_labels():
    crf = SequenceCRF(warm_start=True).fit(SENTENCES[:2], TAGS[:2])
    assert crf.fit(SENTENCES, TAGS).score(SENTENCES, TAGS) == 1


@pytest.mark.parametrize("skip_edges", [False, True])
def test_predictions_are_independent_of_batches_and_threads(monkeypatch, skip_edges):
    crf = SequenceCRF(skip_edges=skip_edges).fit(SENTENCES, TAGS)
    X = [[], *SENTENCES, [], [], Document(SENTENCES), *SENTENCES, []]
    fixed = [["O" if word == "Bo" else None for word in sequence] for sequence in X]
    expected_paths = crf.predict(X, fixed)
    expected_probabilities = np.concatenate(crf.predict_proba(X, fixed))
    monkeypatch.setattr("sepset.crf.tagger._BATCH_ENTRIES", 300)
    assert crf.set_params(threads=2).predict(X, fixed) == expected_paths
    assert np.concatenate(crf.predict_proba(X, fixed)) == pytest.approx(expected_probabilities)
    fixed[12][0] = "I-P"
    with pytest.raises(ss.ImpossibleEvidence, match=r"X\[12\]"):
        crf.predict(X, fixed)


def test_predictions_are_independent_of_kernel_chunk_size(monkeypatch):
    crf = SequenceCRF().fit(SENTENCES, TAGS)
    X = [Document(SENTENCES), SENTENCES[2]]
    expected_paths = crf.predict(X)
    expected_probabilities = np.concatenate(crf.predict_proba(X))
    expected_log_probabilities = crf.log_probability(SENTENCES, TAGS)
    monkeypatch.setattr("sepset.crf.lattice._CHUNK_OPERATIONS", 250)
    chunked_crf = pickle.loads(pickle.dumps(crf))  # the copy computes its chunk size again
    assert chunked_crf.predict(X) == expected_paths
    np.testing.assert_allclose(np.concatenate(chunked_crf.predict_proba(X)), expected_probabilities)
    np.testing.assert_allclose(chunked_crf.log_probability(SENTENCES, TAGS), expected_log_probabilities)


def test_long_sequence_has_finite_results():
    tokens = list(Document(SENTENCES)) * 4400
    tags = list(Document(TAGS)) * 4400
    with pytest.warns(ConvergenceWarning):
        crf = SequenceCRF(max_iter=12).fit([tokens], [tags])
    assert crf.predict([tokens]) == [tags]
    np.testing.assert_allclose(crf.predict_proba([tokens])[0].sum(axis=1), 1)
    assert -np.inf < crf.log_probability([tokens], [tags])[0] < 0


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ([[{"a": 1}], [{"a": 1}, {"b": np.nan}]], [["x"], ["x", "y"]], r"In X\[1\]\[1\], the feature 'b' is nan"),
        ([[{"v": [1.0, np.inf]}]], [["x"]], r"In X\[0\]\[0\], the feature 'v:1' is inf"),
        ([[[1.0, 2.0], [1.0]]], [["x", "y"]], r"X\[0\]\[1\] has a vector of 1 numbers"),
        ([], [], "no tokens"),
        ([[]], [[]], "no tokens"),
        (SENTENCES, TAGS[:2], "X has 6 sequences, but y has 2"),
        (SENTENCES, [["O"], *TAGS[1:]], r"X\[0\] has 4 items, but y\[0\] has 1"),
        (SENTENCES[0], TAGS[0], r"X\[0\] must be a list of tokens.*pass \[sentence\]"),
        ([{"a": 1}], ["x"], r"X\[0\] must be a list of tokens"),
        ([["a", "b"]], ["xy"], r"y\[0\] must be a list of labels"),
        ([["a", None]], [["x", "y"]], r"X\[0\]\[1\] is None, but this tagger's tokens are strings"),
        ([[{"a": 1}, "b"]], [["x", "y"]], r"X\[0\]\[1\] is 'b', but this tagger's tokens are features"),
        ([[{}, {"a": {"b": {"c": {1}}}}]], [["x", "y"]], r"X\[0\]\[1\]\['a'\]\['b'\]\['c'\] is \{1\}"),
        ([[{"a": 10**400}]], [["x"]], r"the feature 'a' is inf"),
        ([[{"a": object}]], [["x"]], r"X\[0\]\[0\]\['a'\] is <class"),
        ([["a", "b"]], [["x", None]], r"y\[0\]\[1\] is None"),
        ([["a", "b"]], [[1.0, np.nan]], r"y\[0\]\[1\] is nan, but a label must be"),
        ([["a"] * 3000], [list(range(3000))], "3,000 different labels"),
    ],
)
def test_fit_reports_location_of_invalid_input(X, y, message):
    with pytest.raises(ss.SepsetError, match=message):
        SequenceCRF().fit(X, y)


@pytest.mark.parametrize(
    "parameters", [{"c1": -1}, {"max_iter": 0}, {"scheme": "BIO"}, {"skip_edges": "yes"}, {"features": ["word"]}]
)
def test_fit_rejects_invalid_parameter(parameters):
    with pytest.raises(ss.SepsetError):
        SequenceCRF(**parameters).fit(SENTENCES, TAGS)


def test_fit_accepts_single_label_and_featureless_tokens():
    crf = SequenceCRF().fit([[[], {}]], [["only", "only"]])
    assert crf.predict_marginals([[[]], []]) == [[{"only": 1}], []]
    assert crf.predict([]) == []
    assert crf.state_weights_.empty


def test_document_has_no_transitions_between_sentences():
    sentence_crf = SequenceCRF().fit(SENTENCES, TAGS)
    document_crf = SequenceCRF().fit([Document(SENTENCES)], [Document(TAGS)])
    assert sentence_crf.state_weights_.equals(document_crf.state_weights_)
    expected = np.concatenate(sentence_crf.predict_proba(SENTENCES))
    np.testing.assert_allclose(sentence_crf.predict_proba([Document(SENTENCES)])[0], expected)


def test_document_copy_keeps_sentences():
    assert copy.deepcopy(pickle.loads(pickle.dumps(Document(SENTENCES)))).sentences == SENTENCES


def test_document_predictions_keep_sentence_boundaries():
    class Article(Document):
        pass

    article = Article([["in", "Rome"], ["Oslo", "is"]])
    tags = Document([["O", "I-L"], ["I-L", "O"]])
    assert entities(SequenceCRF().fit([article], [tags]).predict([article])[0]) == [("L", 1, 2), ("L", 2, 3)]


def test_estimator_supports_grid_search():
    grid = {"c1": [0, 100], "features": [None, [features.Word()]]}
    search = GridSearchCV(SequenceCRF(), grid, scoring=make_scorer(entity_f1), cv=2, error_score="raise")
    search.fit(SENTENCES * 2, TAGS * 2)
    assert search.best_params_["c1"] == 0
    assert search.best_score_ == 1


def test_estimator_supports_cross_val_predict():
    assert list(cross_val_predict(SequenceCRF(), SENTENCES * 2, TAGS * 2, cv=2)) == TAGS * 2


def test_estimator_raises_before_fit():
    with pytest.raises(NotFittedError):
        SequenceCRF().predict(SENTENCES)
    with pytest.raises(NotFittedError):
        _ = SequenceCRF().state_weights_


def test_predict_accepts_pandas_missing_values_and_ignores_mutated_classes():
    crf = SequenceCRF().fit(SENTENCES, TAGS)
    crf.classes_.reverse()
    fixed = [pd.Series([None] * len(sentence), dtype="string") for sentence in SENTENCES]
    assert crf.predict(SENTENCES, fixed) == TAGS


@pytest.mark.parametrize("labels", [(False, True), (0, 1), (-1.0, 1.0), (0.25, 2**60), ("0", "1")])
@pytest.mark.parametrize("constructor", [list, np.array])
def test_labels_keep_their_types(labels, constructor, tmp_path):
    X = [["no", "yes"]] * 3
    y = [constructor(labels)] * 3
    expected = y[0] if constructor is list else y[0].tolist()
    for crf in make_copies(SequenceCRF().fit(X, y), tmp_path):
        for result in (crf.classes_, crf.predict(X)[0], crf.predict_marginals(X)[0][0], crf.top(X[0], 1)[0][0]):
            assert repr(list(result)) == repr(expected)
        assert crf.score(X, y) == 1
        assert crf.log_probability(X, y)[0] == pytest.approx(np.log(crf.top(X[0], 1)[0][1]))


def test_labels_merge_unicode_forms():
    crf = SequenceCRF().fit([["a", "b", "c"]], [["caf\u00e9", "cafe\u0301", "the\u0301"]])
    assert crf.classes_ == ["caf\u00e9", "the\u0301"]


def test_default_tagger_reaches_f1_on_wikigold(data):
    X, y, test_X, test_y = split_corpus("wikigold")[0]
    assert entity_f1(test_y, SequenceCRF().fit(X, y).predict(test_X)) > 0.55
