"""Small corpora and shared helpers for the tests of `SequenceCRF`."""

import pickle
from itertools import pairwise, product

import numpy as np
import pytest

import sepset as ss
from sepset.crf import Document
from sepset.crf.tag_schemes import TagSet

_TAGGED_SENTENCES = {
    "Ann Lee met Bo": "B-P I-P O B-P",
    "Bo Lee left Rome": "B-P I-P O B-L",
    "we met Ann in New York": "O O B-P O B-L I-L",
    "Rome is old": "B-L O O",
    "they like Cy Lee": "O O B-P I-P",
    "New York": "B-L I-L",
}
SENTENCES = [line.split() for line in _TAGGED_SENTENCES]
TAGS = [line.split() for line in _TAGGED_SENTENCES.values()]

POS_CONLL_TEXT = (
    "Ann NNP B-P\nwalks VBZ O\n\nthe DT O\nwalks NNS B-T\n\nBo NNP B-P\nruns VBZ O\n\nthe DT O\nruns NNS B-T\n"
)
DOCUMENTS_CONLL_TEXT = "Ann NN B-P\nLee NN I-P\n\n# NN O\n#tag NN O\n\n-DOCSTART- -X- O\n\nRome NN B-L\n"


def make_random_corpus(seed, labels, sentence_count=12, has_values=False):
    """Return sentences of random explicit features, some of them empty, and random labels."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 7, sentence_count)

    def make_token():
        names = [f"f{int(40 ** rng.random())}" for _ in range(rng.integers(6))]
        return {name: rng.normal() for name in names} if has_values else names

    X = [[make_token() for _ in range(length)] for length in lengths]
    y = [rng.choice(labels, length).tolist() for length in lengths]
    return X, y


def make_mention_documents(seed, document_count):
    """Return documents in which only the first mention of a name has a context that reveals its entity type."""
    rng = np.random.default_rng(seed)
    first_contexts = {"P": "mr", "L": "in"}
    X = []
    y = []
    for _ in range(document_count):
        entity_types = rng.choice(["P", "L"], 4)
        names = [f"N{name_id}" for name_id in rng.integers(10**6, size=4)]
        sentences = []
        tags = []
        for mention_index, name_index in enumerate([*range(4), *rng.integers(4, size=12)]):
            context = first_contexts[entity_types[name_index]] if mention_index < 4 else "and"
            sentences.append([context, names[name_index]])
            tags += ["O", f"B-{entity_types[name_index]}"]
        X.append(Document(sentences))
        y.append(tags)
    return X, y


def make_copies(crf, directory):
    """Return `crf`, a copy from a `.sepset` file, and a copy from a pickle."""
    ss.write(crf, directory / "copy.sepset")
    return [crf, ss.read(directory / "copy.sepset"), pickle.loads(pickle.dumps(crf))]


def enumerate_paths(crf, tokens, edges=()):
    """Return each path's probability, computed from the public weights.

    The tokens are lists of strings, and each skip edge is (first token, second token, multiplier).
    """
    state_weights = {(row.feature, row.label): row.weight for row in crf.state_weights_.itertuples()}
    transition_weights = crf.transition_weights_.stack().to_dict()
    skip_weights = crf.skip_weights_.stack().to_dict()
    start_mask, _, end_mask = TagSet(crf.classes_).compute_allowed_masks(crf.scheme_)
    can_start = dict(zip(crf.classes_, start_mask, strict=True))
    can_end = dict(zip(crf.classes_, end_mask, strict=True))
    path_weights = {}
    for path in product(crf.classes_, repeat=len(tokens)):
        score = 0
        for token, label in zip(tokens, path, strict=True):
            score += sum(state_weights.get((name, label), 0) for name in [*token, "bias"])
        score += sum(transition_weights.get(pair, -np.inf) for pair in pairwise(path))
        score += sum(multiplier * skip_weights[path[i], path[j]] for i, j, multiplier in edges)
        path_weights[path] = np.exp(score) * can_start[path[0]] * can_end[path[-1]]
    total_weight = sum(path_weights.values())
    return {path: weight / total_weight for path, weight in path_weights.items()}


def assert_queries_match(crf, tokens, probabilities):
    """Assert that every query of `crf` agrees with the path `probabilities` from `enumerate_paths`."""
    ranked_paths = sorted(probabilities, key=probabilities.get, reverse=True)
    assert crf.predict([[], tokens]) == [[], list(ranked_paths[0])]

    model_marginals = ss.infer(crf.condition(tokens), "enumeration").marginals()
    for index, marginal in enumerate(crf.predict_marginals([tokens])[0]):
        expected_marginal = dict.fromkeys(marginal, 0.0)
        for path, probability in probabilities.items():
            expected_marginal[path[index]] += probability
        assert marginal == pytest.approx(expected_marginal)
        assert dict(model_marginals[index].items()) == pytest.approx(marginal)

    top_probabilities = [probability for _, probability in crf.top(tokens, 4)]
    assert top_probabilities == pytest.approx([probabilities[path] for path in ranked_paths[:4]])

    possible_paths = [path for path in ranked_paths if probabilities[path]]
    paths = [ranked_paths[0], ranked_paths[3], possible_paths[-1]]
    assert np.exp(crf.log_probability([tokens] * 3, paths)) == pytest.approx([probabilities[path] for path in paths])

    fixed_label = ranked_paths[3][1]
    fixed = [None, fixed_label, *[None] * (len(tokens) - 2)]
    assert tuple(crf.predict([tokens], [fixed])[0]) == next(path for path in ranked_paths if path[1] == fixed_label)
    assert crf.predict_marginals([tokens], [fixed])[0][1][fixed_label] == pytest.approx(1)
