"""Comparisons of the estimates of different samplers."""

import math
from typing import Any

import numpy as np

from sepset.plugin import Answer

# The standard errors of an estimate are reliable within these limits.
_MIN_RELIABLE_ESS = 50
_MAX_RELIABLE_RHAT = 1.1
_UNRELIABLE_ERROR_SCALE = 1e3  # ranks unreliable importance sampling after every other estimate
_MAX_DISAGREEMENT_Z_SCORE = 8
_MAX_STDERR_TO_TOLERANCE_RATIO = 1.5  # of an estimate that has nearly converged
_ROUNDING_ERROR = 1e-9


def is_reliable(answer: Answer) -> bool:
    """Return whether an answer is exact, or its diagnostics are good enough to trust its standard errors."""
    if answer.exact:
        return True
    return (answer.ess or 0) >= _MIN_RELIABLE_ESS and (answer.rhat or 1) <= _MAX_RELIABLE_RHAT


def is_nearly_converged(answer: Answer, tolerance: float) -> bool:
    """Return whether an unconverged answer is likely to converge in a run of a few times its length."""
    if answer.converged or answer.stderr is None or answer.reason is not None or not is_reliable(answer):
        return False
    return bool(np.max(answer.stderr) <= _MAX_STDERR_TO_TOLERANCE_RATIO * tolerance)


def estimate_error(answer: Answer) -> float:
    """Return the root mean square standard error, by which pilots are ranked.

    A few dominant importance weights reveal nothing about their error, whereas chains that disagree show by how much.
    """
    if answer.rhat is None and not is_reliable(answer):
        return _UNRELIABLE_ERROR_SCALE / (answer.ess or 1)
    return float(np.sqrt(np.mean(np.square(answer.stderr))))


def compute_sort_key(answer: Answer) -> tuple[int, float]:
    """Return a key that is lower for a better answer, whatever the number of chains.

    Many stuck chains have small standard errors, so unreliable answers are ranked by R-hat.
    """
    if answer.exact:
        return 0, 0.0
    if answer.stderr is None:
        return (1 if answer.converged else 3), math.inf
    if answer.reason is not None:
        return 3, math.inf
    if answer.converged:
        return 0, estimate_error(answer)
    if is_reliable(answer):
        return 1, estimate_error(answer)
    return 2, answer.rhat or math.inf


def contradicts_reference(answer: Answer, reference: Answer, tolerance: float) -> bool:
    """Return whether two answers with trustworthy standard errors differ by far more than those allow.

    A difference within `tolerance` never counts, since chains that miss a rare mode understate their errors.
    """
    if not _has_trustworthy_errors(answer) or not _has_trustworthy_errors(reference):
        return False
    stderr = np.hypot(_get_stderr(answer), _get_stderr(reference))
    difference = np.abs(_get_estimates(answer) - _get_estimates(reference))
    return bool(np.any(difference > np.maximum(_MAX_DISAGREEMENT_Z_SCORE * stderr, max(tolerance, _ROUNDING_ERROR))))


def _has_trustworthy_errors(answer: Answer) -> bool:
    """Return whether `answer` has converged, or comes from chains that agree. Importance weights need more draws."""
    if answer.stderr is None:
        return bool(answer.exact)
    return answer.converged or (answer.rhat is not None and answer.reason is None and is_reliable(answer))


def _get_stderr(answer: Answer) -> Any:
    return 0.0 if answer.stderr is None else np.ravel(answer.stderr)


def _get_estimates(answer: Answer) -> Any:
    """Return the numbers to which the standard errors refer. The value of `ExpectedCounts` also has log Z."""
    return np.ravel(answer.value[0] if isinstance(answer.value, tuple) else answer.value)
