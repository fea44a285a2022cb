"""The check of a randomized backend over many seeds, which detects a small bias and understated standard errors."""

import math
from typing import Any, NamedTuple

import numpy as np

from sepset import queries
from sepset.testing.backend_session import BackendSession, Trial, is_reliable_estimate
from sepset.testing.cases import CUSTOM_GROUP
from sepset.testing.comparisons import MAX_STANDARD_ERRORS, describe_entry, flatten_result, get_info
from sepset.utils.typing import Floats

_GROUPS = (CUSTOM_GROUP, "pairwise", "ordinary", "weak-couplings")
_QUERY_TYPES = (queries.Marginals, queries.LogPartition)
_TRIAL_COUNT = 3
_SEED_COUNT = 12
_FIRST_SEED_OFFSET = 100
_MAX_RMS_SCORE = 1.5
"""The largest root mean square of the errors in units of their standard errors. Its expected value is 1."""
_MIN_INFORMATIVE_PROBABILITY = 0.02
"""The distance from 0 and 1 within which an estimated probability is far from normally distributed."""
_ROUNDING_TOLERANCE = 1e-9


class _Replicates(NamedTuple):
    """The informative numbers of one query under several seeds."""

    trial: Trial
    flat_indices: Any
    expected: Floats
    errors: Floats
    """(seed_count, entry_count)."""
    standard_errors: Floats
    """(seed_count, entry_count)."""

    @property
    def mean_square_score(self) -> float:
        """The mean of the squared errors, in units of their standard errors."""
        return float(np.mean((self.errors / self.standard_errors) ** 2))


def check_standard_errors(session: BackendSession) -> None:
    """Fail if two disjoint sets of seeds both show a bias, or errors that exceed their standard errors."""
    if session.options.get("seed") is None:
        return
    for query_type in _QUERY_TYPES:
        trials = _select_trials(session, query_type)
        replicates = _replicate_trials(session, trials, _FIRST_SEED_OFFSET)
        if not replicates:
            continue
        error = _find_error(session, replicates)
        if error and _find_error(session, _replicate_trials(session, trials, _FIRST_SEED_OFFSET + _SEED_COUNT)):
            raise error
        session.report.notes.append(
            f"Over {_SEED_COUNT} seeds, the errors of {query_type.__name__} average "
            f"{_compute_rms_score(replicates):.2f} standard errors (root mean square)."
        )


def _select_trials(session: BackendSession, query_type: type) -> list[Trial]:
    """Return trials with reliable standard errors from different models, taking from each group in turn."""
    cases_by_group = [[case for case in session.cases if case.group == group] for group in _GROUPS]
    ranked_cases = [(rank, case) for cases in cases_by_group for rank, case in enumerate(cases)]
    selected_trials: list[Trial] = []
    for _, case in sorted(ranked_cases, key=lambda ranked_case: ranked_case[0]):
        if case.model.continuous:
            continue
        trials = [trial for trial in session.run_case(case) if type(trial.query) is query_type]
        selected_trials += [
            trial for trial in trials if trial.has_result and _has_standard_errors(trial, trial.outcome)
        ][:1]
        if len(selected_trials) == _TRIAL_COUNT:
            break
    return selected_trials


def _has_standard_errors(trial: Trial, outcome: Any) -> bool:
    """Return whether `outcome` is an estimate whose standard errors are positive and must hold."""
    if isinstance(outcome, Exception):
        return False
    info = get_info(outcome)
    is_reliable = is_reliable_estimate(info, has_weak_couplings=trial.max_error < math.inf)
    return is_reliable and info.stderr is not None and bool(np.any(info.stderr))


def _replicate_trials(session: BackendSession, trials: list[Trial], first_seed_offset: int) -> list[_Replicates]:
    """Repeat each trial with its own seeds. A trial is omitted if most of its repetitions do not converge."""
    replicates = []
    for trial_index, trial in enumerate(trials):
        expected = trial.case.reference.compute_summary(trial.query)
        is_informative = np.isfinite(expected)
        if isinstance(trial.query, queries.Marginals):
            is_informative = np.minimum(expected, 1 - expected) > _MIN_INFORMATIVE_PROBABILITY
        first_offset = first_seed_offset + 2 * _SEED_COUNT * trial_index
        outcomes = [session.repeat_with_seed(trial, first_offset + index) for index in range(_SEED_COUNT)]
        results = [outcome for outcome in outcomes if _has_standard_errors(trial, outcome)]
        if len(results) > _SEED_COUNT / 2 and is_informative.any():
            errors = np.array([flatten_result(result) - expected for result in results])
            standard_errors = np.array([np.broadcast_to(get_info(result).stderr, expected.shape) for result in results])
            indices = np.flatnonzero(is_informative)
            standard_errors = standard_errors[:, indices] + _ROUNDING_TOLERANCE
            replicates.append(_Replicates(trial, indices, expected[indices], errors[:, indices], standard_errors))
    return replicates


def _compute_rms_score(replicates: list[_Replicates]) -> float:
    return math.sqrt(np.mean([replicate.mean_square_score for replicate in replicates]))


def _find_error(session: BackendSession, replicates: list[_Replicates]) -> AssertionError | None:
    """Return the error for a bias or for understated standard errors, if there is evidence of either."""
    for trial, flat_indices, expected, errors, standard_errors in replicates:
        biases = errors.mean(axis=0)
        # The observed variance is a floor, so that understated standard errors are not reported as a bias.
        variances = np.maximum(np.mean(standard_errors**2, axis=0), errors.var(axis=0))
        bias_errors = np.sqrt(variances / len(errors))
        index = int(np.argmax(np.abs(biases) / bias_errors))
        if abs(biases[index]) > MAX_STANDARD_ERRORS * bias_errors[index]:
            return session.create_error(
                trial,
                f"the estimate is biased. Over {len(errors)} seeds, "
                f"{describe_entry(trial.case.model, trial.query, flat_indices[index])} averages "
                f"{expected[index] + biases[index]:.6g} with the standard error {bias_errors[index]:.2g}, but the "
                f"exact value is {expected[index]:.6g}",
            )
    if not replicates or _compute_rms_score(replicates) <= _MAX_RMS_SCORE:
        return None
    worst = max(replicates, key=lambda replicate: replicate.mean_square_score)
    return session.create_error(
        worst.trial,
        f"the standard errors are understated. Over {len(worst.errors)} seeds, they are "
        f"{np.sqrt(np.mean(worst.standard_errors**2)):.2g}, but the errors are {np.sqrt(np.mean(worst.errors**2)):.2g} "
        "(root mean square). Correlated draws or chains can cause this",
    )
