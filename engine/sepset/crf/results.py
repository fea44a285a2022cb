"""The lists and arrays that a tagger returns. Their `info` reports whether they are exact."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from sepset.results import Info

EXACT_INFO = Info("crf", exact=True)
ESTIMATED_INFO = Info("crf", exact=False, converged=False)
"""Loopy belief propagation has no error bound, even at a fixed point, so it never claims convergence."""

_MAX_LISTED_SEQUENCES = 5  # keeps the warning short


class Predictions(list[Any]):
    """A list with an entry for each sequence."""

    info = EXACT_INFO


class LogProbabilities(np.ndarray):
    """An array with an entry for each sequence. Arithmetic on it gives ordinary arrays and scalars."""

    info: Info | None

    def __array_finalize__(self, source: Any) -> None:
        self.info = getattr(source, "info", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        result = np.asarray(array)
        return result[()] if return_scalar else result

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def mark_estimated(result: Predictions | LogProbabilities, sequence_indices: Sequence[int]) -> None:
    """Set `result.info`, and warn the caller of the estimator's method about the estimated sequences."""
    result.info = ESTIMATED_INFO
    names = ", ".join(f"X[{index}]" for index in sequence_indices[:_MAX_LISTED_SEQUENCES])
    if len(sequence_indices) > _MAX_LISTED_SEQUENCES:
        names += f" and {len(sequence_indices) - _MAX_LISTED_SEQUENCES:,} more sequences"
    warnings.warn(
        f"Exact inference over the skip edges of {names} is too costly. The result is an estimate by belief "
        "propagation, which has not converged to a known tolerance. Split long documents for an exact result, or use "
        "ss.infer(crf.condition(tokens), approximate=True) for an estimate with standard errors.",
        ConvergenceWarning,
        stacklevel=3,
    )
