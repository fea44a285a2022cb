"""Decisions of the portfolio that depend only on the size of a model, and load no kernels."""

from typing import TypeGuard

import sepset as ss
from sepset import toolkit

_LARGE_MODEL_VARIABLE_COUNT = 4000  # from this size, local search adds little to graph cuts
_BYTES_PER_STATE = 100  # for the beliefs and the chains, in addition to the graph


def is_large_pairwise(model: ss.Model) -> TypeGuard[ss.PairwiseMRF]:
    """Return whether `model` is a `PairwiseMRF` large enough for graph cuts to be tried first."""
    return isinstance(model, ss.PairwiseMRF) and len(model.domain) >= _LARGE_MODEL_VARIABLE_COUNT


def estimate_graph_method_bytes(model: ss.Model) -> float:
    """Return the memory that the methods on a factor graph need."""
    return toolkit.estimate_graph_bytes(model.arrays) + _BYTES_PER_STATE * model.arrays.state_count
