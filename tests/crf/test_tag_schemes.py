"""Tag schemes: detection, conversion, decoding constraints, and entity metrics."""

import numpy as np
import pytest

import sepset as ss
from sepset.crf import Entity, SequenceCRF, entities, entity_f1, entity_scores
from sepset.crf.sequences import SequenceBatch
from sepset.crf.tag_schemes import TagSet, encode_tagger_labels
from tests.crf.corpora import SENTENCES, TAGS


@pytest.mark.parametrize(
    ("scheme", "tag_line"),
    [
        ("IOB1", "I-a I-a B-a I-b O I-a"),
        ("IOB2", "B-a I-a B-a B-b O B-a"),
        ("BILOU", "B-a L-a U-a U-b O U-a"),
        ("BILOU", "B-a E-a S-a S-b OTH S-a"),
    ],
)
def test_schemes_are_detected_and_mark_equal_entities(scheme, tag_line):
    tags = tag_line.split()
    assert entities(tags) == [Entity("a", 0, 2), Entity("a", 2, 3), Entity("b", 3, 4), Entity("a", 5, 6)]
    batch = SequenceBatch([tags])
    labels, codes = encode_tagger_labels(batch, batch)
    assert TagSet(labels).detect_scheme(codes, batch.is_sentence_start) == scheme
    assert TagSet(labels).convert_tags(scheme, codes, batch.is_sentence_start) == tags


def test_scheme_is_none_for_labels_without_prefixes():
    assert SequenceCRF().fit([["a", "b"]], [["NOUN", "VERB"]]).scheme_ is None


@pytest.mark.parametrize(
    "labels", [["G1"] * 3 + ["S-phase"] * 12 + ["G2"] * 2 + ["M-phase"], ["B-cell"] + ["T-cell", "M-phase"] * 15]
)
def test_scheme_detection_keeps_labels_that_resemble_tags(labels):
    assert SequenceCRF().fit([labels], [labels]).predict([labels]) == [labels]


def test_scheme_forbids_sentence_that_starts_inside_entity():
    crf = SequenceCRF().fit(SENTENCES, TAGS)
    assert crf.scheme_ == "IOB2"
    assert crf.predict([["Lee"]])[0][0] != "I-P"
    assert crf.predict_marginals([["Lee"]])[0][0]["I-P"] == 0
    assert crf.log_probability([["Lee"]], [["I-P"]])[0] == -np.inf
    with pytest.raises(ss.ImpossibleEvidence, match=r"X\[1\] satisfy the tag scheme and fixed="):
        crf.predict([["Bo"], ["in", "Lee"]], [[None], ["O", "I-P"]])


def test_fit_repairs_rare_scheme_violations():
    crf = SequenceCRF().fit([*SENTENCES * 3, ["Dee", "left"]], [*TAGS * 3, ["I-P", "O"]])
    assert crf.scheme_ == "IOB2"
    assert crf.predict([["Dee", "left"]]) == [["B-P", "O"]]


@pytest.mark.parametrize("bilou_tags", [["S-P", "O", "O"], ["B-P", "E-P", "O"]])
def test_fit_repairs_rare_tag_of_another_scheme(bilou_tags):
    sentence = ["Dee", "Dee", "left"]
    X = [*SENTENCES * 3, sentence]
    y = [*TAGS * 3, bilou_tags]
    crf = SequenceCRF().fit(X, y)
    iob2_tags = [tag.replace("S-", "B-").replace("E-", "I-") for tag in bilou_tags]
    assert crf.scheme_ == "IOB2"
    assert crf.classes_ == ["B-L", "B-P", "I-L", "I-P", "O"]
    assert crf.predict([sentence]) == [iob2_tags]
    assert crf.score(X, y) == 1
    log_probabilities = crf.log_probability([sentence] * 3, [bilou_tags, iob2_tags, ["I-P", "O", "O"]])
    assert log_probabilities[0] == log_probabilities[1] > log_probabilities[2] == -np.inf


@pytest.mark.parametrize("scheme", ["IOB1", "BILOU"])
def test_named_scheme_converts_targets_in_every_method(scheme):
    crf = SequenceCRF(scheme=scheme).fit(SENTENCES, TAGS)
    predictions = crf.predict(SENTENCES)
    assert predictions != TAGS
    assert entities(predictions[0]) == entities(TAGS[0])
    assert crf.score(SENTENCES, TAGS) == 1
    expected = [crf.top(tokens, 1)[0][1] for tokens in SENTENCES]
    lowercase_predictions = [[tag.lower() for tag in tags] for tags in predictions]
    for y in (TAGS, predictions, lowercase_predictions):
        assert np.exp(crf.log_probability(SENTENCES, y)) == pytest.approx(expected)
    with pytest.raises(ss.EvidenceError, match=r"In y\[0\]\[0\], 'other' is not a label"):
        crf.log_probability([["Ann"]], [["other"]])


def test_entity_scores_count_only_exact_matches():
    y_true = [["B-a", "I-a", "B-b"], ["I-b"]]
    y_pred = [["B-a", "O", "B-b"], ["B-b"]]
    assert entity_scores(y_true, y_pred).to_numpy().tolist() == [[0, 0, 0, 1], [1, 1, 1, 2], [2 / 3, 2 / 3, 2 / 3, 3]]


def test_entity_f1_is_zero_without_entities():
    assert entity_f1([["O"], []], [["O"], []]) == 0


def test_entity_f1_rejects_labels_without_prefixes():
    with pytest.raises(ss.EvidenceError, match="No label marks an entity"):
        entity_f1([["PER", "O"]], [["PER", "O"]])
