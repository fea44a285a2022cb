"""Conditional random fields that tag sequences, and that label pixels."""

from sepset.crf import features, pixel_features
from sepset.crf.conll import read_conll
from sepset.crf.estimator import SequenceCRF
from sepset.crf.pixels.estimator import PixelCRF
from sepset.crf.pixels.inputs import Pixels
from sepset.crf.sequences import Document
from sepset.crf.tag_schemes import Entity, entities, entity_f1, entity_scores
from sepset.crf.token_columns import TokenColumns

__all__ = [
    "Document",
    "Entity",
    "PixelCRF",
    "Pixels",
    "SequenceCRF",
    "TokenColumns",
    "entities",
    "entity_f1",
    "entity_scores",
    "features",
    "pixel_features",
    "read_conll",
]
