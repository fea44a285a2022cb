"""Training of the skip-edge weights by stacking on cross-validated marginals.

A linear chain has seen every word of its training corpus, so skip edges would not improve its fit there. They help with
unseen words. Each fold of the corpus is therefore scored by a chain that was trained on the other folds, and the skip
weights are those that best correct these marginals. The mentions of one key form a chain, so that likelihood is exact.
"""

from collections.abc import Callable

import numpy as np

from sepset.crf.lattice import Lattice, LatticeBuilder, TransitionTables
from sepset.crf.weights import ChainWeights, LabeledCorpus, TransitionConstraints
from sepset.learning.optimize.convergence import OptimizationRun
from sepset.learning.optimize.lbfgs import CONVERGENCE_WINDOW_ITERATIONS, Penalties, maximize_lbfgs
from sepset.runtime.options import Options
from sepset.utils.typing import Codes, Flags, Floats, Indices

_FOLD_COUNT = 3  # each fold costs one approximate fit of the chain
_L2_PENALTY = 2.0  # keeps the weights of rare label pairs small
_TOLERANCE = 1e-5  # relative to the objective
_SMOOTHING_PROBABILITY = 1e-4  # for labels that a fold's chain has not seen, or wrongly rules out


def train_skip_weights(
    corpus: LabeledCorpus,
    sequence_starts: Indices,
    mentions: tuple[Indices, Flags],
    constraints: TransitionConstraints,
    train_chain: Callable[[LabeledCorpus], ChainWeights],
) -> Floats:
    """Return the (labels, labels) skip weights. `mentions` is the result of `find_mentions`.

    The folds consist of complete sequences if there are enough of them, and otherwise of sentences.
    """
    mention_indices, is_group_start = mentions
    label_count = constraints.start.size
    if not mention_indices.size:
        return np.zeros((label_count, label_count))
    unit_starts = np.unique(sequence_starts)
    if unit_starts.size <= _FOLD_COUNT:
        unit_starts = np.flatnonzero(corpus.is_sentence_start)
    token_folds = (np.arange(unit_starts.size - 1) % _FOLD_COUNT).repeat(np.diff(unit_starts))
    mention_folds = token_folds[mention_indices]
    scores = np.empty((mention_indices.size, label_count))
    for fold in np.unique(mention_folds).tolist():
        test_indices = np.flatnonzero(token_folds == fold)
        test_corpus = corpus.select_tokens(test_indices)
        training_corpus = corpus.select_tokens(np.flatnonzero(token_folds != fold)) if token_folds.any() else corpus
        builder = LatticeBuilder(train_chain(training_corpus), constraints)
        marginals = builder.build_lattice(
            test_corpus.token_attributes, test_corpus.is_sentence_start
        ).compute_marginals()
        assert marginals is not None
        is_in_fold = mention_folds == fold
        mention_rows = test_indices.searchsorted(mention_indices[is_in_fold])
        scores[is_in_fold] = np.log(marginals[mention_rows] + _SMOOTHING_PROBABILITY)
    return _fit_symmetric_transitions(scores, is_group_start, corpus.labels[mention_indices])


def _fit_symmetric_transitions(scores: Floats, is_chain_start: Flags, labels: Codes) -> Floats:
    """Fit the transitions of chains with fixed `scores`. They are symmetric: the order of mentions is irrelevant."""
    label_count = scores.shape[1]
    shape = (label_count, label_count)
    has_transition = ~is_chain_start[1:-1]
    transition_codes = labels[:-1][has_transition] * label_count + labels[1:][has_transition]
    empirical_counts = np.bincount(transition_codes, minlength=label_count**2).reshape(shape)

    def evaluate_likelihood(parameters: Floats) -> tuple[float, float, Floats]:
        lattice = Lattice(scores, TransitionTables(parameters.reshape(shape)), is_chain_start)
        log_partition, expected_counts = lattice.compute_transition_counts()
        log_likelihood = float(lattice.compute_score_terms(labels).sum() - log_partition)
        gradient = empirical_counts - expected_counts
        return log_likelihood, log_likelihood, np.ravel(gradient + gradient.T) / 2

    curvatures = np.sqrt(np.ravel(empirical_counts + empirical_counts.T)) + _L2_PENALTY
    iterates = maximize_lbfgs(
        evaluate_likelihood, np.zeros(label_count**2), Penalties(l2=_L2_PENALTY), lambda gradient: gradient / curvatures
    )
    run = OptimizationRun(iterates, CONVERGENCE_WINDOW_ITERATIONS, None, Options({"tolerance": _TOLERANCE}))
    weights: Floats = run.run_to_convergence().current_iterate.state.reshape(shape)
    return weights
