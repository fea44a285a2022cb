"""`TokenColumns`: tokens that combine a word with additional features."""

import numpy as np
import pytest

import sepset as ss
from sepset.crf import SequenceCRF, TokenColumns, entity_f1, features, read_conll
from tests.crf.corpora import make_copies


def get_attributes(crf):
    return set(zip(crf.state_weights_.feature, crf.state_weights_.value, strict=True))


@pytest.mark.parametrize("text_features", [None, [features.Shape()]])
def test_token_columns_add_to_word_features(conll_path, text_features):
    word_crf = SequenceCRF(features=text_features).fit(*read_conll(conll_path))
    column_crf = SequenceCRF(features=text_features).fit(*read_conll(conll_path, token=[0, 1]))
    pos_attributes = {("1", tag) for tag in ("NNP", "VBZ", "DT", "NNS")}
    assert get_attributes(column_crf) == get_attributes(word_crf) | pos_attributes


def test_token_columns_match_equivalent_feature_dicts(tmp_path):
    rng = np.random.default_rng(0)
    sentences = rng.choice(list("abcd"), (20, 4)).tolist()
    y = rng.choice(list("xyz"), (20, 4)).tolist()
    X = []
    for words in sentences:
        X.append([TokenColumns(word=word, size=rng.normal(), tag=str(rng.integers(3))) for word in words])
    X[0][0] = X[0][0].copy() | {"optional": True}
    dict_X = [list(map(dict, sentence)) for sentence in X]
    expected = SequenceCRF(tol=1e-12).fit(dict_X, y).predict_proba(dict_X)
    crf = SequenceCRF(features=[features.Word()], tol=1e-12).fit(X, y)
    for tagger in make_copies(crf, tmp_path):
        assert tagger.token_columns_ == ["word", "size", "tag"]
        np.testing.assert_allclose(tagger.predict_proba(X), expected, atol=1e-4)
        np.testing.assert_allclose(tagger.predict_proba(dict_X), expected, atol=1e-4)


def test_token_columns_support_documents_and_skip_edges(conll_path):
    crf = SequenceCRF().fit(*read_conll(conll_path, token=[0, 1]))
    X, y = read_conll(conll_path, token=[0, 1], documents=True)
    assert SequenceCRF(skip_edges=True).fit(X, y).state_weights_.equals(crf.state_weights_)


@pytest.mark.parametrize("token", ["Ann", {"0": "Ann"}, TokenColumns({"0": "Ann", "2": "NNP"})])
def test_token_columns_are_required_in_prediction(conll_path, token):
    crf = SequenceCRF().fit(*read_conll(conll_path, token=[0, 1]))
    with pytest.raises(ss.EvidenceError, match=r"X\[0\]\[0\] is .* have the columns '0', '1'"):
        crf.predict([[token]])


def test_token_columns_do_not_reduce_f1_on_sec_filings(data):
    scores = []
    for token in (0, [0, 1]):
        X, y = read_conll(data / "text" / "sec-filings" / "FIN5.txt.gz", token)
        test_X, test_y = read_conll(data / "text" / "sec-filings" / "FIN3.txt.gz", token)
        scores.append(entity_f1(test_y, SequenceCRF().fit(X, y).predict(test_X)))
    assert scores[1] >= scores[0] > 0.8
