"""Tests of whether cuts solve moves exactly (Boykov, Veksler and Zabih, 2001; Kolmogorov and Zabih, 2004)."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

import sepset as ss
from sepset_kernels.vision.move_making import search_violation

_LABEL_TRIPLES_PER_CALL = 1 << 25  # `KeyboardInterrupt` is handled between kernel calls


class SubmodularityViolation(NamedTuple):
    """An edge and three labels for which E(a, a) + E(b, c) exceeds E(a, c) + E(b, a)."""

    edge: int
    a: int
    b: int
    c: int


_VIOLATION_CACHE: WeakKeyDictionary[ss.PairwiseMRF, dict[bool, SubmodularityViolation | None]] = WeakKeyDictionary()


def find_violation(model: ss.PairwiseMRF, is_expansion: bool) -> SubmodularityViolation | None:
    """Return a term that makes some expansion move, or some swap move, non-submodular, or None.

    For two labels the two conditions are the same. The result is cached for each model.
    """
    model_cache = _VIOLATION_CACHE.setdefault(model, {})
    if is_expansion not in model_cache:
        model_cache[is_expansion] = _search_edges(model, is_expansion)
    return model_cache[is_expansion]


def _search_edges(model: ss.PairwiseMRF, is_expansion: bool) -> SubmodularityViolation | None:
    """Search the table of each edge."""
    if model.pair_energy.ndim == 2:
        return _search_shared_table(model, is_expansion)
    out = np.empty(4, np.int64)
    chunk_size = max(_LABEL_TRIPLES_PER_CALL // model.unary_energy.shape[1] ** 3, 1)
    for start in range(0, model.weights.size, chunk_size):
        tables = model.pair_energy[start : start + chunk_size].copy()
        if search_violation(tables, np.sign(model.weights[start : start + chunk_size]), is_expansion, out):
            return SubmodularityViolation(start + int(out[0]), *out[1:].tolist())
    return None


def _search_shared_table(model: ss.PairwiseMRF, is_expansion: bool) -> SubmodularityViolation | None:
    """Search the table once for each sign of the weights, since their magnitudes do not affect the test."""
    weights = model.weights if model.weights.strides[0] else model.weights[:1]
    if not weights.size:
        return None
    out = np.empty(4, np.int64)
    min_weight = float(weights.min())
    signs = [np.sign(min_weight)]
    if min_weight <= 0:  # a weight of 0 adds no violation
        signs.append(np.sign(weights.max()))
    for sign in signs:
        if search_violation(model.pair_energy[None].copy(), np.array([sign]), is_expansion, out):
            return SubmodularityViolation(int(np.argmax(np.sign(weights) == sign)), *out[1:].tolist())
    return None
