"""Skip-chain CRFs: edge construction, exact inference, and estimates by belief propagation."""

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import sepset as ss
from benchmarks.corpora import split_corpus
from sepset.crf import Document, SequenceCRF, entity_f1, features
from sepset.crf.sequences import SequenceBatch
from sepset.crf.skip_edges import build_skip_edges, get_capitalized_key
from tests.crf.corpora import (
    SENTENCES,
    TAGS,
    assert_queries_match,
    enumerate_paths,
    make_mention_documents,
    make_random_corpus,
)


def make_random_mentions(seed, name_count, length):
    """Return random mentions of names in one sentence, and labels that mostly depend on the name."""
    rng = np.random.default_rng(seed)
    name_indices = rng.integers(name_count, size=length)
    labels = np.where(rng.random(length) < 0.2, rng.integers(4, size=length), name_indices % 4)
    return [f"N{seed}x{index}" for index in name_indices], labels.tolist()


@pytest.fixture(scope="module")
def skip_crf():
    X, y = zip(*(make_random_mentions(seed, 8, 30) for seed in range(12)), strict=True)
    return SequenceCRF(features=[features.Affixes([], [1])], skip_edges=True).fit(X, y)


def test_skip_edges_connect_consecutive_mentions_within_sequence():
    batch = SequenceBatch([["Lee", "lee", "Bo", "LEE", "Lee"], ["Lee", "東京", "東京"]])
    assert build_skip_edges(get_capitalized_key, batch).tolist() == [[0, 3], [3, 4], [6, 7]]
    assert len(build_skip_edges(get_capitalized_key, SequenceBatch([["Lee"] * 500]))) == 499


def test_default_key_covers_caseless_scripts():
    assert all(map(get_capitalized_key, ["भारत", "சென்னை", "กรุงเทพ"]))


def test_skip_edges_accept_zero_but_not_false_as_key():
    assert build_skip_edges({"a": 0, "b": False}.get, SequenceBatch([list("abab")])).tolist() == [[0, 2]]


def test_skip_edges_reject_unhashable_key():
    message = r"For X\[0\]\[0\], skip_edges returns \['Ann'\], but must return a hashable key"
    with pytest.raises(ss.Unsupported, match=message):
        SequenceCRF(skip_edges=str.split).fit(SENTENCES, TAGS)


def test_skip_chain_matches_enumeration():
    crf = SequenceCRF(skip_edges=lambda token: token[0] if token else None)
    crf.fit(*make_random_corpus(1, list("abc"), 60))
    tokens = [["f1", "f2"], ["f3"], ["f1"], ["f3", "f2"], ["f1", "f5"]]
    assert crf.skip_weights_.to_numpy().any()
    assert_queries_match(crf, tokens, enumerate_paths(crf, tokens, [(0, 2, 1 / 3), (1, 3, 1 / 3), (2, 4, 1 / 3)]))


@pytest.mark.filterwarnings("ignore:Exact inference over the skip edges")
@pytest.mark.parametrize("is_exact", [True, False])
def test_skip_chain_propagates_entity_type_to_later_mentions(is_exact, monkeypatch):
    if not is_exact:
        monkeypatch.setattr("sepset.crf.skip_edges._solve_exactly", lambda *_: None)
    X, y = make_mention_documents(0, 30)
    test_X, test_y = make_mention_documents(1, 10)
    word_features = [features.Window(features.Word())]
    linear_chain = SequenceCRF(features=word_features).fit(X, y)
    skip_chain = SequenceCRF(features=word_features, skip_edges=True).fit(X, y)
    assert entity_f1(test_y, linear_chain.predict(test_X)) < 0.8
    assert entity_f1(test_y, skip_chain.predict(test_X)) > 0.9
    assert skip_chain.predict_marginals(test_X[:1])[0][-1][test_y[0][-1]] > 0.7


@pytest.mark.filterwarnings("ignore:Exact inference over the skip edges")
def test_belief_propagation_is_exact_without_loops(monkeypatch):
    crf = SequenceCRF(skip_edges=True).fit(*make_mention_documents(0, 30))
    X = [Document([["and", "N1"], ["and", "N2", "and", "N1"], ["and", "N1"], ["in", "N2"], ["mr", "N1"]])]
    fixed = [[None] * 6 + ["O"] + [None] * 5]
    expected_paths = crf.predict(X, fixed)
    expected_probabilities = crf.predict_proba(X, fixed)[0]
    monkeypatch.setattr("sepset.crf.skip_edges._solve_exactly", lambda *_: None)
    assert crf.predict(X, fixed) == expected_paths
    assert expected_paths[0][1::2] == ["B-P", "B-L", "B-P", "B-P", "B-L", "B-P"]
    np.testing.assert_allclose(crf.predict_proba(X, fixed)[0], expected_probabilities, atol=1e-3)


def test_bethe_log_probability_is_exact_without_loops(skip_crf, monkeypatch):
    def raise_cost_error(model):
        raise ss.TooCostly

    X = [Document([["N1", "N2"], ["N3", "N1"], ["N2"], ["N1"]])]
    y = [[1, 2, 3, 1, 0, 1]]
    expected = skip_crf.log_probability(X, y)
    assert type(expected.sum()) is np.float64
    monkeypatch.setattr("sepset.crf.skip_edges.infer", raise_cost_error)
    with pytest.warns(ConvergenceWarning):
        np.testing.assert_allclose(skip_crf.log_probability(X, y), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(20, 24))
def test_skip_chain_is_exact_within_operation_limit(skip_crf, seed):
    tokens, labels = make_random_mentions(seed, 12, 50)
    inference = ss.infer(skip_crf.condition(tokens), seed=0)
    probabilities = skip_crf.predict_proba([tokens])
    np.testing.assert_allclose(probabilities[0], inference.marginals().to_array(), atol=1e-9)
    paths = skip_crf.predict([tokens])
    log_probabilities = skip_crf.log_probability([tokens, tokens], [paths[0], labels])
    assert log_probabilities[0] == pytest.approx(inference.mpe().log_score - inference.log_partition())
    for result in (probabilities, paths, log_probabilities):
        assert (result.info.exact, result.info.converged) == (True, True)


def test_skip_chain_is_exact_on_wikigold_documents(data):
    X, y, test_X, _ = split_corpus("wikigold", documents=True)[0]
    crf = SequenceCRF(skip_edges=True).fit(X[:60], y[:60])
    documents = [Document(document.sentences[:18]) for document in test_X if len(document) > 500]
    for document, probabilities in zip(documents, crf.predict_proba(documents), strict=True):
        np.testing.assert_allclose(probabilities, ss.infer(crf.condition(document)).marginals().to_array(), atol=1e-9)


@pytest.mark.parametrize("method_name", ["predict", "predict_proba", "predict_marginals", "log_probability"])
def test_skip_chain_estimate_is_marked_and_warns(skip_crf, method_name, monkeypatch):
    monkeypatch.setattr("sepset.crf.tagger._BATCH_ENTRIES", 400)
    labeled_sequences = [
        make_random_mentions(30, 3, 10),
        make_random_mentions(31, 60, 400),
        make_random_mentions(32, 3, 10),
    ]
    X, y = zip(*labeled_sequences, strict=True)
    arguments = (X, y) if method_name == "log_probability" else (X,)
    with pytest.warns(ConvergenceWarning, match=r"skip edges of X\[1\] is too costly") as warning_records:
        result = getattr(skip_crf, method_name)(*arguments)
    assert [record.filename for record in warning_records] == [__file__]
    assert (result.info.exact, result.info.converged) == (False, False)
