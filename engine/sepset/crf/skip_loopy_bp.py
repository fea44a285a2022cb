"""Loopy belief propagation for skip chains whose treewidth is too high for exact inference.

Only the skip edges carry messages. Each sweep solves the chain exactly, with the linear-chain kernels, so no additional
kernel is compiled.
"""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import logsumexp

from sepset.crf.lattice import Lattice
from sepset.utils.numerics import log_allowing_zero
from sepset.utils.typing import Codes, Floats, Indices

_MAX_SWEEP_COUNT = 40  # bounds the time if the messages oscillate
_DAMPING = 0.2  # the fraction of the old log message that an update retains
_LOG_MESSAGE_TOLERANCE = 1e-3  # the sweeps stop when no entry of a log message changes by more
_MIN_LOG_WEIGHT = -300.0  # relative to the largest skip weight, so that no message underflows to 0


class SkipEdgeBP:
    """Belief propagation over `edges`, each of which has its multiplier times `skip_weights` as its log potential.

    No token is the first end of two edges, or the second end of two.
    """

    def __init__(self, lattice: Lattice, edges: Indices, edge_multipliers: Floats, skip_weights: Floats) -> None:
        self._lattice = lattice
        self._edges = edges
        self._edge_multipliers = edge_multipliers
        self._skip_weights = skip_weights

    def find_best_path(self) -> Codes:
        """Return the best Viterbi path of all max-product sweeps, which is at least as good as the linear chain's."""
        sweeps = self._iterate_sweeps(Lattice.compute_max_marginals, _compute_max_product_messages)
        paths = (lattice.find_best_path() for lattice, _ in sweeps)
        return max((path for path in paths if path is not None), key=self._score_path)

    def estimate_marginals(self) -> Floats:
        """Return the (tokens, labels) beliefs of sum-product."""
        lattice, _ = self._run_sum_product()
        return _compute_marginals(lattice)

    def estimate_log_partition(self) -> float:
        """Return the Bethe approximation of log Z, which is exact if the edges form no loop."""
        lattice, messages = self._run_sum_product()
        cavities = _compute_log_marginals(lattice)[self._edges.T] - messages
        log_partition = float(lattice.compute_log_partition_terms().sum())
        for multiplier, first_cavity, second_cavity in zip(self._edge_multipliers, *cavities, strict=True):
            log_partition += float(logsumexp(first_cavity[:, None] + multiplier * self._skip_weights + second_cavity))
        return log_partition

    def _run_sum_product(self) -> tuple[Lattice, Floats]:
        """Return the lattice and the messages of the last sweep."""
        return deque(self._iterate_sweeps(_compute_log_marginals, _compute_sum_product_messages), maxlen=1).pop()

    def _score_path(self, path: Codes) -> float:
        chain_score = self._lattice.compute_score_terms(path).sum()
        return float(chain_score + self._edge_multipliers @ self._skip_weights[*path[self._edges].T])

    def _iterate_sweeps(
        self, compute_log_beliefs: Callable[[Lattice], Floats], compute_messages: Callable[[Floats, Floats], Floats]
    ) -> Iterator[tuple[Lattice, Floats]]:
        """Yield each sweep's lattice, with the messages added, and the (2, edges, labels) log messages to each end."""
        endpoints = self._edges.T
        lattice = self._lattice
        messages, new_messages = np.zeros((2, *endpoints.shape, len(self._skip_weights)))
        edge_groups = [
            (multiplier * self._skip_weights, self._edge_multipliers == multiplier)
            for multiplier in np.unique(self._edge_multipliers)
        ]
        for _ in range(_MAX_SWEEP_COUNT):
            yield lattice, messages
            cavities = compute_log_beliefs(lattice)[endpoints] - messages
            for log_potentials, edge_mask in edge_groups:
                new_messages[0, edge_mask] = compute_messages(cavities[1, edge_mask], log_potentials.T)
                new_messages[1, edge_mask] = compute_messages(cavities[0, edge_mask], log_potentials)
            changes = new_messages - new_messages.max(axis=2, keepdims=True) - messages
            if np.abs(changes).max() < _LOG_MESSAGE_TOLERANCE:
                return
            messages = messages + (1 - _DAMPING) * changes
            lattice = self._lattice._replace(scores=self._lattice.scores.copy())
            for token_indices, incoming_messages in zip(endpoints, messages, strict=True):
                lattice.scores[token_indices] += incoming_messages


def _compute_marginals(lattice: Lattice) -> Floats:
    probabilities = lattice.compute_marginals()
    assert probabilities is not None
    return probabilities


def _compute_log_marginals(lattice: Lattice) -> Floats:
    return log_allowing_zero(_compute_marginals(lattice))


def _compute_max_product_messages(cavities: Floats, log_potentials: Floats) -> Floats:
    out: Floats = cavities[:, :1] + log_potentials[0]
    for label in range(1, len(log_potentials)):
        np.maximum(out, cavities[:, label, None] + log_potentials[label], out=out)
    return out


def _compute_sum_product_messages(cavities: Floats, log_potentials: Floats) -> Floats:
    potentials = np.exp(np.maximum(log_potentials - log_potentials.max(), _MIN_LOG_WEIGHT))
    return np.log(np.exp(cavities - cavities.max(axis=1, keepdims=True)) @ potentials)
