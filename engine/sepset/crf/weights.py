"""The training data, constraints and weights of a linear-chain CRF."""

from typing import NamedTuple

import numpy as np

from sepset.crf.tag_schemes import TagSet
from sepset.learning.expectation.counting import concatenate_ranges
from sepset.utils.typing import Codes, Flags, Floats, Indices, Label
from sepset_kernels.learning.crf_corpus import StateWeights, TokenAttributes


class TransitionConstraints(NamedTuple):
    """Log weights that are -inf for what a tag scheme forbids, and otherwise 0."""

    start: Floats
    """(label_count,), for the first token of a sentence."""
    transitions: Floats
    """(label_count, label_count)."""
    end: Floats
    """(label_count,), for the last token of a sentence."""

    @classmethod
    def from_scheme(cls, labels: list[Label], scheme: str | None) -> TransitionConstraints:
        """Build the constraints that `scheme` imposes on `labels`."""
        masks = TagSet(labels).compute_allowed_masks(scheme)
        return cls(*(np.where(is_allowed, 0, -np.inf) for is_allowed in masks))


class LabeledCorpus(NamedTuple):
    """Concatenated sentences, with the attributes and the label of each token."""

    token_attributes: TokenAttributes
    labels: Codes
    """(token_count,)."""
    is_sentence_start: Flags
    """(token_count + 1,), with True at the end."""

    def select_tokens(self, token_indices: Indices) -> LabeledCorpus:
        """Return the corpus of some tokens, which must form complete sentences."""
        starts, attributes, values = self.token_attributes
        lengths = np.diff(starts)[token_indices]
        entry_indices = concatenate_ranges(starts[token_indices], lengths)
        if values.size:
            values = values[entry_indices]
        token_attributes = TokenAttributes(np.append(0, lengths.cumsum()), attributes[entry_indices], values)
        is_sentence_start = np.append(self.is_sentence_start[token_indices], True)
        return LabeledCorpus(token_attributes, self.labels[token_indices], is_sentence_start)


class ChainWeights(NamedTuple):
    """The learned weights of a linear chain."""

    state_weights: StateWeights
    transitions: Floats
    """(label_count, label_count), without the constraints."""
