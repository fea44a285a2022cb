"""Runs of other packages' samplers, which cannot spoil a query by an error or by exceeding their budget."""

import contextvars
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Cost, Declined, Options

BUILT_IN_SAMPLERS = ("ancestral", "mini-bucket", "gibbs")
"""The samplers that are known to keep to a budget, in the order of their pilots."""

_MAX_FULL_PILOT_COUNT = 3  # more samplers than this share the budget of that many pilots
_MAX_COST_TO_BUDGET_RATIO = 200  # a cost covers 10,000 draws, so a pilot must afford 50

# Timeouts under a time limit, as fractions of the remaining time.
_OVERRUN_FRACTION = 0.25  # for all pilots together; it covers loading kernels
_FINAL_RUN_FRACTION = 0.9

# Timeouts of a pilot without a time limit.
_STARTUP_SECONDS = 60.0  # until its first step, which may include compilation
_GRACE_SECONDS = 3.0
_MAX_SECONDS_PER_OPERATION = 3e-8  # a declared cost may be ten times too low, and the machine may be busy
_POLLING_SECONDS = 0.1

_abandoned_threads = weakref.WeakSet[threading.Thread]()


class _SamplerTimeoutError(Exception):
    """A sampler was abandoned because it took too long."""


class _ExcludedSamplers(set[str]):
    """The samplers that have failed during a query. They are not tried again on its other components or rows."""


class _SupervisedBudget(toolkit.Budget):
    """A budget that charges nothing to its parent, and stops an abandoned sampler at its next step.

    The built-in samplers thus have the same operations whichever other samplers are installed.
    """

    first_step_time: float | None = None

    def spend_operations(self, operations: float) -> None:
        """Count operations, or raise `_SamplerTimeoutError` if nothing waits for the result any longer."""
        if self.is_closed:
            raise _SamplerTimeoutError
        if self.first_step_time is None:
            self.first_step_time = time.monotonic()
        self.spent_operations += operations


class SamplerSupervisor:
    """The registered samplers other than the built-in ones, for one query on one model.

    A sampler that raises an exception or exceeds its timeout causes a warning, and is excluded.
    """

    def __init__(self, model: ss.Model, options: Options) -> None:
        self._model = model
        self._options = options
        samplers = toolkit.find_samplers(options)
        self._samplers = {name: sampler for name, sampler in samplers.items() if name not in BUILT_IN_SAMPLERS}
        budget = options.budget()
        self._excluded_names = budget.cache.get_entry(_ExcludedSamplers)
        self._allowed_overrun_seconds = {
            name: _OVERRUN_FRACTION * budget.remaining_seconds / len(self._samplers) for name in self._samplers
        }

    @property
    def names(self) -> list[str]:
        """The names of the samplers that are not excluded."""
        return [name for name in self._samplers if name not in self._excluded_names]

    def uses_accelerator(self, name: str) -> bool:
        """Return whether a sampler runs on the device that the user requested, and not on the CPU."""
        return getattr(self._samplers[name], "device", "cpu") != "cpu"

    def exclude_sampler(self, name: str, cause: Exception | str) -> None:
        """Warn about a defect in a sampler, and do not run it again during this query."""
        self._excluded_names.add(name)
        toolkit.warn_about_skipped_sampler(name, cause)

    def find_class_specific_samplers(self, query: Any) -> list[str]:
        """Return the samplers that decline the model's factors as a `MarkovNetwork`, which is what a component is."""
        if not self.names:
            return []
        form = self._model.arrays
        undirected_form = form._replace(children=np.full(form.factor_count, -1))
        network = ss.MarkovNetwork.from_array_form(self._model.domain, undirected_form)
        names = []
        for name in self.names:
            assessment = self._run_pilot_task(name, partial(self._assess_default_run, name, network, query), 0)
            if isinstance(assessment, Declined):
                names.append(name)
        return names

    def run_pilot(self, name: str, query: Any, budget_fraction: float) -> Answer | None:
        """Return a sampler's answer within a fraction of the remaining budget, or None if it declines or fails."""
        budget_fraction *= min(_MAX_FULL_PILOT_COUNT / len(self._samplers), 1)
        return self._run_pilot_task(name, partial(self._answer_pilot_query, name, query), budget_fraction)

    def run_sampler(self, name: str, query: Any, options: Options, time_fraction: float = 1) -> Answer | None:
        """Return a sampler's answer within the remaining budget, or None if it declines or fails."""
        answer_query = partial(self._answer_query, name, query, options)
        parent_budget = options.budget()
        if not parent_budget.has_time_limit:
            with _create_budget(parent_budget, 1):
                return self._catch_failure(name, answer_query)
        deadline = time.monotonic() + time_fraction * parent_budget.remaining_seconds
        with _create_budget(parent_budget, time_fraction * _FINAL_RUN_FRACTION):
            return self._catch_failure(name, partial(_call_with_deadline, answer_query, lambda: deadline))

    def _run_pilot_task[Result](self, name: str, task: Callable[[], Result], budget_fraction: float) -> Result | None:
        """Return the result of `task` under a fraction of the budget, or None if it fails or times out."""
        start_time = time.monotonic()
        budget = _create_budget(self._options.budget(), budget_fraction)
        max_seconds = _GRACE_SECONDS + _MAX_SECONDS_PER_OPERATION * budget.remaining_operations

        def get_deadline() -> float:
            if budget.has_time_limit:
                return budget.deadline + self._allowed_overrun_seconds[name]
            if budget.first_step_time is None:
                return start_time + _STARTUP_SECONDS
            return budget.first_step_time + max_seconds

        with budget:
            result = self._catch_failure(name, partial(_call_with_deadline, task, get_deadline))
        if budget.remaining_seconds < 0:
            self._allowed_overrun_seconds[name] += budget.remaining_seconds
        return result

    def _catch_failure[Result](self, name: str, task: Callable[[], Result]) -> Result | None:
        """Return the result of `task`, or None if it raises an exception. Any cause but a refusal is reported."""
        try:
            return task()
        except _SamplerTimeoutError:
            if self._options.budget().has_time_limit:
                self.exclude_sampler(name, "it exceeded its share of time_limit, as it may when it first compiles")
            else:
                self.exclude_sampler(name, "it took far longer than the operations that it declares")
        except (toolkit.SamplerOutputError, ss.InvalidArgument) as error:
            self.exclude_sampler(name, error)
        except ss.NotConverged, ss.TooCostly, ss.Unsupported:
            pass
        except Exception as error:
            self.exclude_sampler(name, error)
        return None

    def _assess_default_run(self, name: str, model: ss.Model, query: Any) -> Any:
        """Return a sampler's assessment of a run of the default length."""
        options = self._options.copy_for_backend(name, samples=None, iterations=None, tolerance=None)
        return self._samplers[name].assess(model, query, options)

    def _answer_pilot_query(self, name: str, query: Any) -> Answer:
        """Return the answer of a pilot, or raise `TooCostly` if its budget allows too few draws."""
        assessment = self._assess_default_run(name, self._model, query)
        max_operations = _MAX_COST_TO_BUDGET_RATIO * self._options.budget().remaining_operations
        if isinstance(assessment, Cost) and assessment.operations > max_operations:
            raise ss.TooCostly(f"A pilot of {name!r} would exceed its budget.")
        return self._answer_query(name, query, self._options.copy_for_backend(name, samples=None, iterations=None))

    def _answer_query(self, name: str, query: Any, options: Options) -> Answer:
        return toolkit.delegate_query(self._model, name, query, options, is_automatic=True, tolerance=options.tolerance)


def _create_budget(parent: toolkit.Budget, fraction: float) -> _SupervisedBudget:
    """Return a budget with a fraction of the remaining time of `parent`, or else of its remaining operations."""
    if parent.has_time_limit:
        return _SupervisedBudget(fraction * parent.remaining_seconds, math.inf, parent)
    return _SupervisedBudget(math.inf, fraction * parent.remaining_operations, parent)


def _call_with_deadline[Result](task: Callable[[], Result], get_deadline: Callable[[], float]) -> Result:
    """Run `task` on a thread, and return its result. At the deadline, abandon it and raise `_SamplerTimeoutError`.

    A call into a plugin cannot be interrupted, so an abandoned thread ends only after that call returns.
    """
    results: list[Result] = []
    errors: list[BaseException] = []

    def run_task() -> None:
        try:
            results.append(task())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run_task, name="sepset-sampler", daemon=True, context=contextvars.copy_context())
    thread.start()
    try:
        while thread.is_alive():
            remaining_seconds = get_deadline() - time.monotonic()
            if remaining_seconds <= 0:
                raise _SamplerTimeoutError
            thread.join(min(remaining_seconds, _POLLING_SECONDS))
    except _SamplerTimeoutError, KeyboardInterrupt:
        _abandoned_threads.add(thread)
        raise
    if errors:
        raise errors[0]
    return results[0]


def _join_abandoned_threads() -> None:
    """Wait for abandoned calls before a fork. One that compiles holds numba's lock, which would deadlock the child."""
    deadline = time.monotonic() + _STARTUP_SECONDS
    for thread in threading.enumerate():
        if thread in _abandoned_threads and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
            _abandoned_threads.discard(thread)  # one that is blocked delays only one fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_join_abandoned_threads)
