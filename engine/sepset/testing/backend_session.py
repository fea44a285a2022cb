"""Runs the queries of each case on one backend, and compares every outcome with the reference."""

import math
import pickle
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from sepset import queries
from sepset.errors import ImpossibleEvidence, InvalidArgument, NotConverged, TooCostly, Unsupported
from sepset.inference.api import Inference, infer
from sepset.inference.per_row_queries import PerRowSolver
from sepset.models.base import Model
from sepset.registry import get_registry
from sepset.results import Info
from sepset.results.densities import JointDensity
from sepset.results.mixed_marginals import MixedMarginals
from sepset.runtime.budget import Budget
from sepset.sampling.checked_samplers import SamplerOutputError
from sepset.testing.cases import CUSTOM_GROUP, Case
from sepset.testing.catalog import list_cases
from sepset.testing.comparisons import SamplingError, flatten_result, get_info
from sepset.testing.report import Record, Report, Status, assert_true, get_plugin
from sepset.testing.source_text import format_keyword_arguments, format_query
from sepset.utils.typing import Floats

_MAX_OPERATIONS = 2e8
"""The default budget of one query, a hundredth of that of `infer`. Tiny models that need more have stuck chains."""
_STUCK_BUDGET_FRACTION = 0.1
"""The fraction of the budget for the remaining queries on a model, after one has not converged."""
_DERIVED_BUDGET_FACTOR = 10
_SAMPLING_PERIOD = 4
_SAMPLER_TOLERANCE = 0.01
"""The default `tolerance` of a sampler. The check of standard errors detects smaller errors, from many seeds."""
_MIN_RELIABLE_SAMPLE_SIZE = 1000
_CONFIRMATION_SEED_COUNT = 2
_BUDGET_OPTION_NAMES = ("samples", "iterations", "time_limit")
_FRAME_QUERY_TYPES = (queries.RowQuery, queries.LogLikelihood)


@dataclass(eq=False)
class Trial:
    """One query on one case, and its outcome.

    Attributes
    ----------
    outcome : object
        The result, also if it has not converged, or else the exception.
    values : ndarray or None
        A copy of the result's numbers from when it was returned.
    max_error : float
        The acceptable error if the result is an estimate without standard errors.
    error : AssertionError or None
        The failure, if the status is "failed".
    """

    case: Case
    inference: Inference
    query: Any
    max_operations: float
    outcome: Any
    values: Floats | None
    has_changed_model: bool
    is_derived: bool = False
    status: Status = "passed"
    reason: str = ""
    max_error: float = math.inf
    error: AssertionError | None = None

    @property
    def has_result(self) -> bool:
        """Whether the backend returned a result that was not found to be wrong."""
        return self.values is not None and self.error is None

    @property
    def is_sampled(self) -> bool:
        """Whether the outcome comes from a randomized method, or from an unsuccessful search."""
        return isinstance(self.outcome, NotConverged) or (self.has_result and get_info(self.outcome).stderr is not None)

    @property
    def has_stalled(self) -> bool:
        """Whether the backend spent its budget without converging."""
        return isinstance(self.outcome, NotConverged) or (self.has_result and not get_info(self.outcome).converged)


class BackendSession:
    """One backend with its options, and the cached trials that the checks share."""

    def __init__(self, backend: str, options: Mapping[str, Any], custom_cases: Sequence[Case]) -> None:
        accepted_options = getattr(get_plugin("backend", get_registry().backends, backend), "options", ())
        self.backend = backend
        self.options: dict[str, Any] = {"threads": 1}
        if "seed" in accepted_options:
            self.options["seed"] = 0
        if "samples" in accepted_options and "tolerance" in accepted_options:
            self.options["tolerance"] = _SAMPLER_TOLERANCE
        self.options.update(options)
        self.cases = [*custom_cases, *list_cases()]
        self.report = Report(f"backend {backend!r}")
        self._trials_by_case: dict[Case, list[Trial]] = {}
        self._accepted_case_counts: Counter[str] = Counter()
        self._derived_query_types: set[type] = set()
        self.create_inference(self.cases[0].model)  # raises InvalidArgument for an unknown option

    def create_inference(self, model: Model, **overrides: Any) -> Inference:
        """Create an `Inference` object with the backend under test."""
        return infer(model, self.backend, **(self.options | overrides))

    def run_case(self, case: Case) -> list[Trial]:
        """Return the trials of a case, which are run on first use."""
        if case not in self._trials_by_case:
            trials = self._trials_by_case[case] = self._run_trials(case)
            for trial in trials:
                query_name = type(trial.query).__name__
                class_name = type(case.model).__name__
                self.report.records.append(Record(case.name, class_name, query_name, trial.status, trial.reason))
        return self._trials_by_case[case]

    def list_completed_trials(self) -> list[Trial]:
        """Return the trials of all cases that have been run."""
        return [trial for trials in self._trials_by_case.values() for trial in trials]

    def run_query(self, inference: Inference, query: Any, max_operations: float) -> Any:
        """Return the result of `query`, also if it has not converged, or else the exception."""
        has_budget_option = any(self.options.get(name) is not None for name in _BUDGET_OPTION_NAMES)
        try:
            with nullcontext() if has_budget_option else Budget(operations=max_operations):
                return inference.run(query)
        except NotConverged as error:
            return error if error.partial is None else error.partial
        except InvalidArgument:
            raise
        except Exception as error:
            return error

    def repeat_with_seed(self, trial: Trial, seed_offset: int) -> Any:
        """Return the outcome of a trial's query under another seed."""
        overrides = {}
        if self.options.get("seed") is not None:
            overrides["seed"] = self.options["seed"] + seed_offset
        query = trial.query
        if isinstance(query, queries.Sample) and query.seed is not None:
            query = query.replace(seed=query.seed + seed_offset)
        return self.run_query(self.create_inference(trial.inference.model, **overrides), query, trial.max_operations)

    def create_error(self, trial: Trial, message: str, cause: BaseException | None = None) -> AssertionError:
        """Return an error that names the model and the query of a trial, with the code that repeats it."""
        arguments = f"{trial.case.source}, {self.backend!r}, {format_keyword_arguments(self.options)}"
        error = AssertionError(
            f"{type(trial.query).__name__} on {trial.case.name} ({type(trial.case.model).__name__}): {message}.\n"
            f"    Reproduce: ss.infer({arguments}).run({format_query(trial.query)})"
        )
        error.__cause__ = cause
        return error

    def _run_trials(self, case: Case) -> list[Trial]:
        """Run each query with the first evidence that the backend accepts, until one fails.

        The first query that it answers is repeated with all other evidence, which detects a stale cache. An author's
        model gets every query with all evidence.
        """
        evidence_indices = range(len(case.evidence_sets))  # raises InvalidArgument if there is no reference
        inference = self.create_inference(case.build_model())
        trials: list[Trial] = []
        completed_indices: list[int] = []
        for evidence_index in evidence_indices:
            for query_index, query in enumerate(case.list_queries(evidence_index)):
                if case.group != CUSTOM_GROUP and query_index in completed_indices[1:]:
                    continue
                is_derived = self._is_derived(inference, query)
                if is_derived:
                    is_skipped = type(query) in self._derived_query_types
                else:
                    is_skipped = not self._is_scheduled(case, trials, query_index, evidence_index)
                if not is_skipped:
                    trials.append(self._run_trial(case, inference, query, _select_budget(trials, is_derived)))
                    trials[-1].is_derived = is_derived
                    if trials[-1].error is not None:
                        return trials
                    if trials[-1].status == "declined":
                        continue
                if is_derived:
                    self._derived_query_types.add(type(query))
                if query_index not in completed_indices:
                    completed_indices.append(query_index)
        self._accepted_case_counts[case.group] += any(trial.status != "declined" for trial in trials)
        return trials

    def _is_scheduled(self, case: Case, trials: list[Trial], query_index: int, evidence_index: int) -> bool:
        """Return whether to run a query. Sampling is slow, so the models of a group take turns at most queries.

        The first model that the backend accepts in each group gets all queries, and so does a model that is built for
        one special situation.
        """
        case_rank = self._accepted_case_counts[case.group]
        has_stalled = any(trial.has_stalled and trial.is_sampled for trial in trials)
        if has_stalled and isinstance(case.list_queries(evidence_index)[query_index], queries.Sample):
            return False  # resampling would take a thousand draws for each row, whatever the budget is
        is_special = case.fixed_evidence is not None and not has_stalled
        if case_rank == 0 or case.group == CUSTOM_GROUP or is_special or not any(trial.is_sampled for trial in trials):
            return True
        is_repetition = evidence_index == 1 and query_index == 0
        return is_repetition or (case_rank + query_index) % _SAMPLING_PERIOD == 0

    def _is_derived(self, inference: Inference, query: Any) -> bool:
        """Return whether Sepset computes `query` from several others. Each such type of query is run only once."""
        if not isinstance(query, _FRAME_QUERY_TYPES):
            return isinstance(query, queries.LogEvidence)
        try:
            return inference.explain(query).backend == PerRowSolver.name
        except Exception:
            return False  # running the query reports the exception

    def _run_trial(self, case: Case, inference: Inference, query: Any, max_operations: float) -> Trial:
        original_state = _serialize_tables(inference.model)
        outcome = self.run_query(inference, query, max_operations)
        has_changed_model = _serialize_tables(inference.model) != original_state
        trial = Trial(case, inference, query, max_operations, outcome, None, has_changed_model)
        if isinstance(outcome, Unsupported | TooCostly) and not isinstance(outcome, SamplerOutputError):
            trial.status = "declined"
            trial.reason = self._extract_reason(outcome)
            return trial
        try:
            trial.values = copy_values(outcome)
            self._judge_trial(trial)
        except AssertionError as error:
            trial.status = "failed"
            trial.error = self.create_error(trial, str(error), error.__cause__)
        return trial

    def _judge_trial(self, trial: Trial) -> None:
        """Set the status of a trial that the backend accepted, or raise `AssertionError`."""
        outcome = trial.outcome
        reference = trial.case.reference
        if isinstance(outcome, NotConverged):
            cost = trial.inference.explain(trial.query).cost
            assert_true(cost is None or not cost.exact, "an exact backend did not converge")
            trial.status = "inconclusive"
            trial.reason = "it raised NotConverged without an estimate"
        elif isinstance(outcome, ImpossibleEvidence):
            assert_true(reference.is_impossible(trial.query), "possible evidence was reported as impossible")
        elif isinstance(outcome, Exception):
            raise AssertionError(f"it raised {outcome!r}") from outcome
        elif reference.is_impossible(trial.query):
            raise AssertionError("the evidence has probability zero, but it did not raise ImpossibleEvidence")
        else:
            self._compare_result(trial)

    def _compare_result(self, trial: Trial) -> None:
        """Compare a result with the reference. An estimate that claims no accuracy may be inconclusive."""
        reference = trial.case.reference
        info = get_info(trial.outcome)
        if not info.exact:
            trial.max_error = self._compute_max_error(trial, info)
        is_reliable = is_reliable_estimate(info, has_weak_couplings=trial.max_error < math.inf)
        try:
            reference.assert_matches(trial.query, trial.outcome, trial.max_error, trusts_estimate=True)
        except AssertionError as error:
            if is_reliable and (not isinstance(error, SamplingError) or self._is_error_repeatable(trial, error)):
                raise
            reference.assert_matches(trial.query, trial.outcome, trial.max_error, trusts_estimate=False)
            trial.status = "inconclusive"
            trial.reason = "other seeds do not confirm its error" if is_reliable else "it has not converged"
            return
        has_measure = info.exact or info.stderr is not None or info.ess is not None or trial.max_error < math.inf
        is_rescored = isinstance(trial.query, queries.Sample | queries.MPE | queries.Top | queries.MarginalMAP)
        if not has_measure and not is_rescored:
            trial.status = "inconclusive"
            trial.reason = "it has no standard errors or bound, and the couplings are not weak"

    def _compute_max_error(self, trial: Trial, info: Info) -> float:
        """Return the acceptable error of an estimate if it has no standard errors."""
        reference = trial.case.reference
        if (
            isinstance(trial.query, queries.LogPartition)
            and info.stderr is None
            and trial.outcome in (info.lower, info.upper)
        ):
            # A bound claims no accuracy. It rules out the values that are much further from the truth than itself.
            [expected] = reference.compute_summary(trial.query).tolist()
            gap = 0.0 if trial.outcome == expected else abs(trial.outcome - expected)
            return 2 * gap + 1e-6
        if info.stderr is not None and info.converged:
            return math.inf
        return reference.compute_max_error(trial.query) + (self.options.get("tolerance") or 0.0)

    def _is_error_repeatable(self, trial: Trial, error: SamplingError) -> bool:
        """Return whether another seed also misses one of the same numbers, which is very rare for a correct method."""
        for seed_offset in range(1, _CONFIRMATION_SEED_COUNT + 1):
            outcome = self.repeat_with_seed(trial, seed_offset)
            if isinstance(outcome, Exception):
                continue
            try:
                trial.case.reference.assert_matches(trial.query, outcome, trial.max_error, trusts_estimate=True)
            except AssertionError as repeated_error:
                if not isinstance(repeated_error, SamplingError) or repeated_error.entries & error.entries:
                    return True
        return False

    def _extract_reason(self, error: Exception) -> str:
        """Return the backend's own reason from the error for a declined query."""
        prefix = f"  {self.backend}: "
        reasons = [line.removeprefix(prefix) for line in str(error).splitlines() if line.startswith(prefix)]
        return reasons[0] if reasons else str(error)


def is_reliable_estimate(info: Info, has_weak_couplings: bool) -> bool:
    """Return whether a result has converged, or lacks only precision, so that its standard errors must hold."""
    if info.converged or info.exact:
        return True
    is_sample_large = info.stderr is not None and info.reason is None and (info.ess or 0) >= _MIN_RELIABLE_SAMPLE_SIZE
    return is_sample_large and (info.rhat is None or has_weak_couplings)


def copy_values(outcome: Any) -> Floats | None:
    """Return a copy of the numbers of any result, or None for an exception."""
    if isinstance(outcome, Exception):
        return None
    if isinstance(outcome, JointDensity):
        return np.append(outcome.mean, outcome.cov)
    if isinstance(outcome, MixedMarginals):
        marginals: list[Any] = list(outcome.values())
        moments = [(marginal.mean, marginal.sd) for marginal in marginals if hasattr(marginal, "sd")]
        return np.append(outcome.flat, moments)
    return flatten_result(outcome)


def _select_budget(earlier_trials: list[Trial], is_derived: bool) -> float:
    """Return the operations that a query may take, given the earlier trials on its model."""
    max_operations = _MAX_OPERATIONS * (_DERIVED_BUDGET_FACTOR if is_derived else 1)
    return max_operations * (_STUCK_BUDGET_FRACTION if any(trial.has_stalled for trial in earlier_trials) else 1)


def _serialize_tables(model: Model) -> bytes:
    """Return the bytes of the array form, which is the part of a model that a backend can modify by accident."""
    if model.continuous:
        return b""
    return pickle.dumps([np.asarray(array).tobytes() for array in model.arrays])
