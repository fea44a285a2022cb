"""The checks that a result depends only on the model, the query and the seed, and that a query has no side effects."""

import pickle
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from sepset import queries
from sepset.testing.backend_session import BackendSession, Trial, copy_values
from sepset.testing.cases import CUSTOM_GROUP

_GROUPS = (CUSTOM_GROUP, "continuous", "ordinary", "pairwise", "plates")
"""The groups from which the repeated cases come, in order of preference."""
_CASE_COUNT = 2
_THREAD_COUNT = 3


def check_seeds(session: BackendSession) -> None:
    """Check that the seed determines each result, and that NumPy's global random state is not used."""
    for trial, outcome in _repeat_trials(session):
        _assert_same_values(session, trial, outcome, "under the same seed")
        if isinstance(trial.query, queries.Sample) and len(trial.outcome.drop_duplicates()) > 1:
            reseeded_outcome = session.run_query(trial.inference, trial.query.replace(seed=1), trial.max_operations)
            if _describe_difference(trial, reseeded_outcome) is None:
                raise session.create_error(trial, "the sample is the same for seed=0 and seed=1")


def check_thread_counts(session: BackendSession) -> None:
    """Check that the option `threads` changes no digit of a result."""
    thread_count = 1 if session.options["threads"] != 1 else _THREAD_COUNT
    for trial, outcome in _repeat_trials(session, ("large", *_GROUPS), threads=thread_count):
        _assert_same_values(session, trial, outcome, f"with threads={thread_count}")


def check_no_side_effects(session: BackendSession) -> None:
    """Check that repeating the queries in reverse, on several threads, neither modifies nor changes any result."""
    trials = [trial for case_trials in _select_trials(session) for trial in case_trials][::-1]
    for trial in trials:
        _assert_same_values(session, trial, trial.outcome, "in the original result after later queries")
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        outcomes = executor.map(
            lambda trial: session.run_query(trial.inference, trial.query, trial.max_operations), trials
        )
        for trial, outcome in zip(trials, list(outcomes), strict=True):
            _assert_same_values(session, trial, trial.outcome, "in the original result after later queries")
            _assert_same_values(session, trial, outcome, "when it is repeated beside other queries")


def check_unchanged_inputs(session: BackendSession) -> None:
    """Check that no query modifies the model."""
    _select_trials(session)
    for trial in session.list_completed_trials():
        if trial.has_changed_model:
            raise session.create_error(trial, "it modified model.arrays. Copy an array before writing to it")


def _select_trials(session: BackendSession, groups: Sequence[str] = _GROUPS) -> list[list[Trial]]:
    """Return the trials with a result from the first accepted case of some groups, with one of each query type."""
    selected_trials: list[list[Trial]] = []
    for group in groups:
        if len(selected_trials) == _CASE_COUNT:
            break
        for case in session.cases:
            trials = session.run_case(case) if case.group == group else []
            trials_by_type = {
                type(trial.query): trial for trial in reversed(trials) if trial.has_result and not trial.is_derived
            }
            if trials_by_type:
                selected_trials.append(list(trials_by_type.values()))
                break
    has_time_limit = session.options.get("time_limit") is not None  # the result then depends on the clock
    return [] if has_time_limit else selected_trials


def _repeat_trials(
    session: BackendSession, groups: Sequence[str] = _GROUPS, **overrides: Any
) -> Iterator[tuple[Trial, Any]]:
    """Yield each selected trial with its outcome from a new `Inference` object."""
    for trials in _select_trials(session, groups):
        inference = session.create_inference(trials[0].case.build_model(), **overrides)
        for trial in trials:
            initial_random_state = _serialize_global_random_state()
            outcome = session.run_query(inference, trial.query, trial.max_operations)
            if not overrides and _serialize_global_random_state() != initial_random_state:
                raise session.create_error(
                    trial, "it uses NumPy's global random state. Use np.random.default_rng(seed)"
                )
            yield trial, outcome


def _serialize_global_random_state() -> bytes:
    return pickle.dumps(np.random.get_state())  # noqa: NPY002


def _assert_same_values(session: BackendSession, trial: Trial, outcome: Any, condition: str) -> None:
    difference = _describe_difference(trial, outcome)
    if difference is not None:
        raise session.create_error(
            trial, f"{difference} {condition}", outcome if isinstance(outcome, Exception) else None
        )


def _describe_difference(trial: Trial, outcome: Any) -> str | None:
    """Describe the first difference between `outcome` and the original result of `trial`, if there is one."""
    values = copy_values(outcome)
    if values is None or trial.values is None:
        return f"it returned a result at first, but raises {outcome!r}"
    if values.shape != trial.values.shape:
        return f"the result had {trial.values.size} numbers, but has {values.size}"
    is_equal = (values == trial.values) | (np.isnan(values) & np.isnan(trial.values))
    if is_equal.all():
        return None
    index = int(is_equal.argmin())
    return f"entry {index} of the result was {trial.values[index]}, but is {values[index]}"
