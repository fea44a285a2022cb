"""Tag schemes (IOB1, IOB2 and BILOU), label encoding, entity extraction, and tagging metrics."""

from __future__ import annotations

import math
import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sepset.crf.sequences import SequenceBatch
from sepset.errors import EvidenceError, TooCostly
from sepset.runtime.options import validate_choice
from sepset.utils.typing import Codes, Flags, Indices, Label

if TYPE_CHECKING:
    import pandas as pd

_SCHEMES = ("IOB2", "IOB1", "BILOU")
_TAG_PATTERN = re.compile(r"([BILUESM])-(.+)", re.DOTALL)
_PREFIX_ALIASES = {"E": "L", "S": "U", "M": "I"}
_CONTINUATION_PREFIXES = {"IOB1": "B", "IOB2": "I", "BILOU": "IL", None: ""}
"""In each scheme, the prefixes that require a previous token of the same entity type."""
_MAX_VIOLATIONS_PER_ENTITY = 0.1  # with more, the labels are not considered to follow a scheme
_MAX_CACHED_LABEL_COUNT = 16  # single sentences repeat a few small sets of labels
_MAX_LABEL_COUNT = 2000  # time and memory are quadratic in it


class Entity(NamedTuple):
    """A labeled span, which covers `tokens[start:stop]`.

    Parameters
    ----------
    kind : str
        The entity type, such as "PER".
    start : int
        The index of the first token.
    stop : int
        The index after the last token.
    """

    kind: str
    start: int
    stop: int


class TagSet:
    """Labels, parsed into a prefix (B, I, L, U or O) and an entity type. A label without a prefix is O.

    The methods take label `codes` of shape (tokens,), and `is_sentence_start` of shape (tokens + 1,).
    """

    def __init__(self, labels: Sequence[Label]) -> None:
        matches = [_TAG_PATTERN.fullmatch(str(label)) for label in labels]
        self.labels = labels
        self.prefixes = np.array([_PREFIX_ALIASES.get(match[1], match[1]) if match else "O" for match in matches], str)
        self.entity_types = np.array([match[2] if match else "" for match in matches], str)
        self._is_same_type = np.equal.outer(self.entity_types, self.entity_types)
        self._is_continuation = self._is_same_type & np.outer(self._has_prefix("BI"), self._has_prefix("IL"))

    def compute_allowed_masks(self, scheme: str | None) -> tuple[Flags, Flags, Flags]:
        """Return masks of the labels that may start a sentence, the allowed transitions, and those that may end it."""
        needs_previous = self._has_prefix(_CONTINUATION_PREFIXES[scheme])
        needs_next = self._has_prefix("BI" if scheme == "BILOU" else "")
        if scheme == "IOB1":
            is_compatible = self._is_same_type & self._has_prefix("BI")[:, None]
        else:
            is_compatible = self._is_continuation
        is_allowed_transition = is_compatible | ~np.logical_or.outer(needs_next, needs_previous)
        return ~needs_previous, is_allowed_transition, ~needs_next

    def find_spans(self, codes: Codes, is_sentence_start: Flags) -> tuple[Indices, Indices]:
        """Return the starts and stops of the entities. As in CoNLL, a tag that cannot continue one starts a new one."""
        is_continuation = np.zeros(codes.size + 1, np.bool_)
        is_continuation[1:-1] = self._is_continuation[codes[:-1], codes[1:]] & ~is_sentence_start[1:-1]
        is_inside = (self.prefixes != "O")[codes]
        starts = np.flatnonzero(is_inside & ~is_continuation[:-1])
        stops = np.flatnonzero(is_inside & ~is_continuation[1:]) + 1
        return starts, stops

    def find_violations(self, scheme: str, codes: Codes, is_sentence_start: Flags) -> Flags:
        """Return a mask of the tags that `scheme` forbids: always, after the previous tag, or at a sentence's end."""
        can_start, can_follow, can_end = self.compute_allowed_masks(scheme)
        has_valid_entry = np.where(is_sentence_start[:-1], can_start[codes], can_follow[np.roll(codes, 1), codes])
        has_valid_exit = can_end[codes] | ~is_sentence_start[1:]
        has_invalid_prefix = self._has_prefix("" if scheme == "BILOU" else "LU")[codes]
        return ~(has_valid_entry & has_valid_exit) | has_invalid_prefix

    def detect_scheme(self, codes: Codes, is_sentence_start: Flags) -> str | None:
        """Return the scheme that the tags follow, or None.

        Violations are tolerated only if an entity of several tokens starts with B. Otherwise labels such as "M-phase"
        would be mistaken for malformed tags.
        """
        starts, stops = self.find_spans(codes, is_sentence_start)
        candidates = ["IOB2", "IOB1"]
        if self._has_prefix("LU").any():
            candidates.insert(0, "BILOU")
        violation_counts = {
            scheme: np.count_nonzero(self.find_violations(scheme, codes, is_sentence_start)) for scheme in candidates
        }
        best_scheme = min(violation_counts, key=violation_counts.__getitem__)
        multi_token_starts = starts[stops > starts + 1]
        has_multi_token_entity = np.any(self.prefixes[codes[multi_token_starts]] == "B")
        max_violation_count = _MAX_VIOLATIONS_PER_ENTITY * starts.size if has_multi_token_entity else 0
        if starts.size and violation_counts[best_scheme] <= max_violation_count:
            return best_scheme
        return None

    def convert_tags(self, scheme: str, codes: Codes, is_sentence_start: Flags) -> list[Label]:
        """Return the tags of `scheme` that mark the same entities, with the prefix letters that `labels` use."""
        tags = [self.labels[code] for code in codes.tolist()]
        letters_by_prefix = {
            prefix: str(label)[0] for prefix, label in zip(self.prefixes.tolist(), self.labels, strict=True)
        }
        starts, stops = self.find_spans(codes, is_sentence_start)
        previous_stop = -1
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            entity_type = self.entity_types[codes[start]]
            prefixes = ["B"] + ["I"] * (stop - start - 1)
            if scheme == "IOB1":  # B only separates adjacent entities of one type
                is_adjacent = previous_stop == start and not is_sentence_start[start]
                if not is_adjacent or self.entity_types[codes[start - 1]] != entity_type:
                    prefixes[0] = "I"
            if scheme == "BILOU":
                prefixes[-1] = "L" if stop > start + 1 else "U"
            tags[start:stop] = [f"{letters_by_prefix.get(prefix, prefix)}-{entity_type}" for prefix in prefixes]
            previous_stop = stop
        return tags

    def _has_prefix(self, prefixes: str) -> Flags:
        return np.array([prefix in prefixes for prefix in self.prefixes.tolist()], np.bool_)


def encode_tagger_labels(labels: Iterable[Any], batch: SequenceBatch) -> tuple[list[Label], Codes]:
    """Return the sorted distinct labels, and each label's index among them. `batch` locates an invalid label.

    A string is merged with its Unicode form NFC if both occur.
    """
    all_labels = list(labels)
    try:
        distinct_labels = set(all_labels)
    except TypeError:
        distinct_labels = None
    if distinct_labels is None or not all(map(is_tagger_label, distinct_labels)):
        index = next(index for index, label in enumerate(all_labels) if not is_tagger_label(label))
        raise EvidenceError(
            f"{batch.format_location(index)} is {all_labels[index]!r:.60}, "
            "but a label must be a string, a bool or a finite number."
        )
    nfc_forms = {label: unicodedata.normalize("NFC", label) for label in distinct_labels if isinstance(label, str)}
    aliases = {label: form for label, form in nfc_forms.items() if form != label and form in distinct_labels}
    sorted_labels = sorted(distinct_labels - aliases.keys(), key=lambda label: (isinstance(label, str), label))
    codes = {label: code for code, label in enumerate(sorted_labels)}
    codes |= {label: codes[form] for label, form in aliases.items()}
    builtin_labels = [label.item() if isinstance(label, np.generic) else label for label in sorted_labels]
    return builtin_labels, np.fromiter(map(codes.__getitem__, all_labels), np.int32, len(all_labels))


def encode_training_labels(
    targets: SequenceBatch, batch: SequenceBatch, requested_scheme: str | None
) -> tuple[list[Label], Codes, str | None]:
    """Return the distinct labels, the code of each target, and the tag scheme. `batch` has the sentence boundaries.

    The targets are converted to the scheme if it is named, or if some of them violate the detected one.
    """
    labels, codes = encode_tagger_labels(targets, targets)
    is_sentence_start = batch.is_sentence_start
    if len(labels) > _MAX_LABEL_COUNT:
        raise TooCostly(
            f"y has {len(labels):,} different labels, and the limit is {_MAX_LABEL_COUNT:,}. "
            "Check that y is the column of labels."
        )
    tag_set = TagSet(labels)
    scheme = validate_choice("scheme", requested_scheme, ("auto", *_SCHEMES, None))
    if scheme == "auto":
        scheme = tag_set.detect_scheme(codes, is_sentence_start)
    if scheme and (requested_scheme != "auto" or tag_set.find_violations(scheme, codes, is_sentence_start).any()):
        labels, codes = encode_tagger_labels(tag_set.convert_tags(scheme, codes, is_sentence_start), targets)
    return labels, codes, scheme


def is_tagger_label(value: Any) -> bool:
    """Return whether `value` is a string, a bool or a finite number."""
    if isinstance(value, float | np.floating):
        return math.isfinite(value)
    return isinstance(value, str | int | np.integer | np.bool_)


def entities(labels: Iterable[Label]) -> list[Entity]:
    """Extract the entities that one sequence of tags marks, in any tag scheme.

    Parameters
    ----------
    labels : iterable
        The tag of each token. In a `Document`, no entity crosses a sentence boundary.

    Returns
    -------
    list of Entity
        The entities, from left to right.

    Examples
    --------
    >>> from sepset.crf import entities
    >>> entities(["B-PER", "I-PER", "O"])
    [Entity(kind='PER', start=0, stop=2)]
    """
    batch = SequenceBatch([labels], "[labels]")
    return _extract_entities(batch, batch.is_sentence_start)


def entity_scores(y_true: Any, y_pred: Any) -> pd.DataFrame:
    """Compute the precision, recall and F1 score of each entity type. Only exact matches are correct.

    Parameters
    ----------
    y_true, y_pred : list
        The true and the predicted tags of each sequence.

    Returns
    -------
    DataFrame
        A row for each entity type, and a last row "all" with the micro-average. The columns are precision, recall, f1,
        and entities, which is the number of true entities.

    Raises
    ------
    EvidenceError
        If the lengths of the sequences differ between the arguments.
    """
    import pandas as pd

    entity_types, counts = _count_entities(SequenceBatch(y_true, "y_true"), y_pred)
    correct_counts, predicted_counts, true_counts = counts
    columns = {
        "precision": correct_counts / np.maximum(predicted_counts, 1),
        "recall": correct_counts / np.maximum(true_counts, 1),
        "f1": 2 * correct_counts / np.maximum(predicted_counts + true_counts, 1),
        "entities": true_counts,
    }
    return pd.DataFrame(columns, [*entity_types, "all"])


def entity_f1(y_true: Any, y_pred: Any) -> float:
    """Compute the micro-averaged F1 score over all entities. Only exact matches are correct.

    Parameters
    ----------
    y_true, y_pred : list
        The true and the predicted tags of each sequence.

    Returns
    -------
    float
        The score, from 0 to 1.

    Raises
    ------
    EvidenceError
        If the lengths of the sequences differ, or `y_true` has several labels but no label marks an entity.

    Examples
    --------
    >>> from sepset.crf import entity_f1
    >>> entity_f1([["B-PER", "O", "B-LOC"]], [["B-PER", "O", "B-ORG"]])
    0.5
    """
    true_labels = SequenceBatch(y_true, "y_true")
    entity_types, counts = _count_entities(true_labels, y_pred)
    if not entity_types and len(set(true_labels)) > 1:
        raise EvidenceError("No label marks an entity. An entity tag has a prefix and a type, such as B-PER.")
    correct_count, predicted_count, true_count = counts[:, -1].tolist()
    return float(2 * correct_count / max(predicted_count + true_count, 1))


def compute_token_accuracy(y_true: Any, y_pred: Any) -> float:
    """Return the fraction of the tokens whose true and predicted labels are equal."""
    true_labels = SequenceBatch(y_true, "y")
    predicted_labels = true_labels.validate_aligned(y_pred, "the prediction")
    correct_count = sum(map(operator.eq, true_labels, predicted_labels, strict=True))
    return float(correct_count / max(true_labels.token_count, 1))


def _count_entities(true_labels: SequenceBatch, y_pred: Any) -> tuple[list[str], Indices]:
    """Return the entity types, and the (3, types + 1) counts of correct, predicted and true entities, with totals."""
    predicted_labels = true_labels.validate_aligned(y_pred, "y_pred")
    is_sentence_start = true_labels.is_sentence_start | predicted_labels.is_sentence_start
    true_entities = set(_extract_entities(true_labels, is_sentence_start))
    predicted_entities = set(_extract_entities(predicted_labels, is_sentence_start))
    correct_counts = Counter(entity.kind for entity in true_entities & predicted_entities)
    predicted_counts = Counter(entity.kind for entity in predicted_entities)
    true_counts = Counter(entity.kind for entity in true_entities)
    entity_types = sorted({*predicted_counts, *true_counts})
    rows = []
    for counts in (correct_counts, predicted_counts, true_counts):
        rows.append([*(counts[entity_type] for entity_type in entity_types), counts.total()])
    return entity_types, np.array(rows)


@lru_cache(maxsize=256)
def _get_cached_tag_set(labels: tuple[Label, ...]) -> TagSet:
    return TagSet(labels)


def _extract_entities(batch: SequenceBatch, is_sentence_start: Flags) -> list[Entity]:
    labels, codes = encode_tagger_labels(batch, batch)
    tag_set = _get_cached_tag_set(tuple(labels)) if len(labels) <= _MAX_CACHED_LABEL_COUNT else TagSet(labels)
    starts, stops = tag_set.find_spans(codes, is_sentence_start)
    entity_types = tag_set.entity_types[codes[starts]].tolist()
    return list(map(Entity, entity_types, starts.tolist(), stops.tolist(), strict=True))
