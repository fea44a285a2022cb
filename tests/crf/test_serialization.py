"""Saving and loading a `SequenceCRF`, and `.sepset` files of format version 1."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import sepset as ss
from sepset.crf import SequenceCRF, features
from tests.crf.corpora import SENTENCES, TAGS, make_mention_documents

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
LOCATION_NAMES = features.NameList("places", ["New York", "Rome"])
TEXT_FEATURES = [features.Window(LOCATION_NAMES), features.Mentions(LOCATION_NAMES), features.Affixes([2])]
DICT_SENTENCES = [[{"w": word, "n": {"v": [len(word)]}} for word in sentence] for sentence in SENTENCES]


@pytest.mark.parametrize(
    ("options", "X", "y"),
    [
        pytest.param({"features": TEXT_FEATURES}, SENTENCES, TAGS, id="text features"),
        pytest.param({"skip_edges": True}, *make_mention_documents(0, 5), id="skip edges"),
        pytest.param({}, DICT_SENTENCES, TAGS, id="explicit features"),
    ],
)
def test_tagger_round_trips_exactly(options, X, y, tmp_path):
    crf = SequenceCRF(**options).fit(X, y)
    ss.write(crf, tmp_path / "tagger.sepset.gz")
    for restored_crf in (ss.read(tmp_path / "tagger.sepset.gz"), pickle.loads(pickle.dumps(crf))):
        assert restored_crf.predict_marginals(X) == crf.predict_marginals(X)
        assert restored_crf.get_params() == crf.get_params()
        assert restored_crf.fit_info_ == crf.fit_info_


def test_write_rejects_user_function_and_model_only_format(tmp_path):
    for crf in (SequenceCRF(features=[str.lower]), SequenceCRF(skip_edges=str.lower)):
        with pytest.raises(ss.FormatError, match="cannot be saved"):
            ss.write(crf.fit(SENTENCES, TAGS), tmp_path / "tagger.sepset")
    with pytest.raises(ss.FormatError, match="only holds models"):
        ss.write(crf, tmp_path / "tagger.bif")


def test_from_data_rejects_out_of_range_label():
    data = SequenceCRF().fit(SENTENCES, TAGS).to_data()
    data["tagger"]["states"][1][0] = 99
    with pytest.raises(ss.ModelError, match="do not fit"):
        ss.from_data(data)


def test_stored_tagger_keeps_predictions():
    crf = ss.read(STORED_DIRECTORY / "tagger-1.sepset")
    assert crf.predict_marginals([["Ann", "Lee"]])[0][1]["I-P"] == pytest.approx(0.68527183)


def test_stored_network_keeps_log_evidence():
    model = ss.read(STORED_DIRECTORY / "network-1.sepset")
    assert ss.infer(model).log_evidence({"L": "l0", "S": "s1"}) == pytest.approx(np.log(0.0771462))


@pytest.mark.parametrize(
    "content",
    ["", "[]", '{"format":"sepset","version":2}', '{"format":"sepset","version":1}', "[" * 10**5],
    ids=["empty", "list", "future version", "no content", "deep nesting"],
)
def test_read_rejects_malformed_sepset_file(content, tmp_path):
    path = tmp_path / "a.sepset"
    path.write_text(content)
    with pytest.raises(ss.FormatError):
        ss.read(path)
