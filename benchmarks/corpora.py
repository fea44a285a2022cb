"""Tagged text for the benchmarks, and the features that a CRFsuite user would write."""

import re
import string
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from benchmarks.workloads import DATA_DIRECTORY

PUBLISHED_CORPORA = ("wnut17", "wikigold", "sec-filings")

_OFFICIAL_SPLITS = {
    "wnut17": ("wnut17train.conll.gz", "emerging.test.annotated.gz"),
    "sec-filings": ("FIN5.txt.gz", "FIN3.txt.gz"),
}
_FOLD_COUNT = 5
_SENTENCE_LENGTH = 20
_ENTITY_TYPE_COUNT = 20
_SHARED_WORD_COUNT = 20_000
_WORDS_PER_ENTITY_TYPE = 2000
_CASE_FEATURE_NAMES = {
    prefix: [prefix + name for name in ("lower", "title", "upper")] for prefix in ("", "before ", "after ")
}
_CHARACTER_CLASSES = str.maketrans(string.ascii_letters + string.digits, "x" * 26 + "X" * 26 + "0" * 10)
_RUN_PATTERN = re.compile(r"(.)\1+")
_LONG_RUN_PATTERN = re.compile(r"(.)\1{4,}")


class TrainTestSplit(NamedTuple):
    """The token sequences and labels of a training set and of a test set."""

    X: list[Any]
    y: list[Any]
    test_X: list[Any]
    test_y: list[Any]


@cache
def split_corpus(name: str, documents: bool = False) -> list[TrainTestSplit]:
    """Return the official split of a corpus, or for wikigold, five folds by document."""
    from sepset.crf import read_conll

    if name.startswith("generated"):
        token_count = name.partition("-")[2] or 1_000_000
        return [generate_corpus(int(token_count))]
    directory = DATA_DIRECTORY / "text" / name
    if name in _OFFICIAL_SPLITS:
        training_file, test_file = _OFFICIAL_SPLITS[name]
        X, y = read_conll(directory / training_file, documents=documents)
        test_X, test_y = read_conll(directory / test_file, documents=documents)
        return [TrainTestSplit(X, y, test_X, test_y)]

    def select_fold(corpus: list[Any], fold: int, is_test: bool) -> list[Any]:
        selected_documents = [
            document for index, document in enumerate(corpus) if (index % _FOLD_COUNT == fold) == is_test
        ]
        if documents:
            return selected_documents
        return [sentence for document in selected_documents for sentence in document.sentences]

    X, y = read_conll(directory / "wikigold.conll.txt.gz", documents=True)
    return [
        TrainTestSplit(*(select_fold(corpus, fold, is_test) for is_test in (False, True) for corpus in (X, y)))
        for fold in range(_FOLD_COUNT)
    ]


def generate_corpus(token_count: int) -> TrainTestSplit:
    """Generate sentences of 20 tokens in IOB2 with 40 labels, and a twentieth as many to test on.

    Words are drawn by Zipf's law from the vocabulary of their entity type or from a shared one, and some entities
    follow a cue word.
    """
    rng = np.random.default_rng(0)
    sentence_count = (token_count + token_count // 20) // _SENTENCE_LENGTH
    syllables = np.array([consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"], object)
    vocabulary = syllables[rng.integers(syllables.size, size=(3, 60_000))].sum(axis=0)

    # Column 0 pads each sentence. Type 0 is outside any entity, and entities of the last type have one token.
    shape = (sentence_count, _SENTENCE_LENGTH + 1)
    entity_types = np.zeros(shape, int)
    is_start = np.zeros(shape, bool)
    for position in range(1, _SENTENCE_LENGTH + 1):
        previous_types = entity_types[:, position - 1]
        is_continued = (previous_types % _ENTITY_TYPE_COUNT > 0) & (rng.random(sentence_count) < 0.4)
        is_start[:, position] = ~is_continued & (rng.random(sentence_count) < 0.15)
        new_types = is_start[:, position] * rng.integers(1, _ENTITY_TYPE_COUNT + 1, sentence_count)
        entity_types[:, position] = np.where(is_continued, previous_types, new_types)

    is_entity = entity_types > 0
    zipf_ranks = (_WORDS_PER_ENTITY_TYPE ** rng.random(shape)).astype(int)
    entity_word_ids = _SHARED_WORD_COUNT + (entity_types - 1) * _WORDS_PER_ENTITY_TYPE + zipf_ranks
    word_ids = np.where(is_entity, entity_word_ids, (_SHARED_WORD_COUNT ** rng.random(shape)).astype(int))
    is_ambiguous = is_entity & (rng.random(shape) < 0.2)
    word_ids = np.where(is_ambiguous, _SHARED_WORD_COUNT + zipf_ranks, word_ids)
    is_cue = ~is_entity & np.roll(is_start, -1, axis=1) & (rng.random(shape) < 0.3)
    word_ids = np.where(is_cue, 100 + np.roll(entity_types, -1, axis=1), word_ids)

    is_title_case = rng.random(shape) < np.where(is_entity, 0.8, 0.05)
    title_case_vocabulary = np.array([word.title() for word in vocabulary], object)
    X = np.where(is_title_case, title_case_vocabulary[word_ids], vocabulary[word_ids])[:, 1:].tolist()
    entity_tags = [[f"I-{entity_type}", f"B-{entity_type}"] for entity_type in range(1, _ENTITY_TYPE_COUNT + 1)]
    tags = np.array([["O", "O"], *entity_tags], object)
    y = tags[entity_types, is_start.astype(int)][:, 1:].tolist()
    training_count = token_count // _SENTENCE_LENGTH
    return TrainTestSplit(X[:training_count], y[:training_count], X[training_count:], y[training_count:])


def extract_tutorial_features(words: list[str]) -> list[dict[str, Any]]:
    """Return the features of sklearn-crfsuite's tutorial, without parts of speech."""
    tokens = [
        {"bias": 1.0, "end3": word[-3:], "end2": word[-2:], "digits": word.isdigit()} | _extract_case_features(word, "")
        for word in words
    ]
    for index, token in enumerate(tokens):
        token |= _extract_case_features(words[index - 1], "before ") if index else {"first": True}
        token |= _extract_case_features(words[index + 1], "after ") if index + 1 < len(words) else {"last": True}
    return tokens


def _extract_case_features(word: str, prefix: str) -> dict[str, Any]:
    lower_name, title_name, upper_name = _CASE_FEATURE_NAMES[prefix]
    return {lower_name: word.lower(), title_name: word.istitle(), upper_name: word.isupper()}


def extract_default_features(words: list[str]) -> list[list[str]]:
    """Return Sepset's default features as a CRFsuite user would write them, computing each word's properties once."""
    folded_words = [word.casefold() for word in words]
    shapes = [word.translate(_CHARACTER_CLASSES) for word in words]
    columns = (folded_words, list(map(_classify_case, words)), [_RUN_PATTERN.sub(r"\1", shape) for shape in shapes])
    padded_words, padded_cases, padded_shapes = (["", "", *column, "", ""] for column in columns)
    return [
        [
            "bias",
            "long shape=" + _LONG_RUN_PATTERN.sub(r"\1\1\1\1", shapes[index]),
            *[f"word{offset}={padded_words[index + 2 + offset]}" for offset in (-2, -1, 0, 1, 2)],
            *[f"case{offset}={padded_cases[index + 2 + offset]}" for offset in (-2, -1, 0, 1, 2)],
            *[f"shape{offset}={padded_shapes[index + 2 + offset]}" for offset in (-1, 0, 1)],
            *[f"prefix{length}={word[:length]}" for length in (1, 2, 3)],
            *[f"suffix{length}={word[-length:]}" for length in (1, 2, 3, 4)],
        ]
        for index, word in enumerate(folded_words)
    ]


def _classify_case(word: str) -> str:
    if word.islower():
        return "lower"
    if word.istitle():
        return "title"
    return "upper" if word.isupper() else "other"
