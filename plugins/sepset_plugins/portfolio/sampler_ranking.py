"""Pilot runs that rank the registered samplers on a query, and the final run of the best one."""

from typing import Any

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Options
from sepset_plugins.portfolio.answer_quality import (
    compute_sort_key,
    contradicts_reference,
    estimate_error,
    is_nearly_converged,
    is_reliable,
)
from sepset_plugins.portfolio.supervision import BUILT_IN_SAMPLERS, SamplerSupervisor

PILOT_BUDGET_FRACTIONS = (0.005, 0.06)
"""Each sampler's fraction of the budget, in each round of pilots."""

_DEFAULT_SAMPLER = "gibbs"  # it accepts every model, and is the only built-in sampler that has chains
_MIN_PILOT_SWEEP_COUNT = 300  # the built-in samplers skip a round if its budget allows fewer
_SWEEP_OPERATIONS_PER_SLOT = 10
_PILOT_EXTENSION_FACTOR = 4
_COUNTS_TIME_FRACTION = 0.5  # the rest is for log Z, which chains cannot estimate


class SamplerRanking:
    """The result of pilots on one query: the best built-in sampler, and the external samplers that did better.

    The built-in sampler answers if all of those fail. If `needs_chains`, it is `gibbs`.
    """

    def __init__(self, model: ss.Model, query: Any, options: Options, needs_chains: bool = False) -> None:
        self._model = model
        self._query = query
        self._options = options
        self._needs_chains = needs_chains
        self._supervisor = SamplerSupervisor(model, options)
        self._built_in_pilots: dict[str, Answer] = {}
        self._external_pilots: dict[str, Answer] = {}
        has_alternatives = not needs_chains or bool(self._supervisor.names)
        sufficient_sampler = self._run_pilots() if has_alternatives else None
        self._built_in_sampler = self._select_built_in_sampler(sufficient_sampler)
        self._external_samplers = self._rank_external_samplers()

    @property
    def best_pilot(self) -> Answer | None:
        """The estimate of the best pilot, or None if the model is too large for any."""
        if self._external_samplers:
            return self._external_pilots[self._external_samplers[0]]
        return self._built_in_pilots.get(self._built_in_sampler)

    def estimate_value(self, fallback: Answer | None) -> Answer:
        """Answer the pilots' query with the remaining budget. If that fails, return a pilot or `fallback`."""
        options = self._options
        time_fraction = _COUNTS_TIME_FRACTION if isinstance(self._query, ss.queries.ExpectedCounts) else 1
        answers = []
        for name in self._external_samplers:
            answer = self._supervisor.run_sampler(name, self._query, options, time_fraction)
            if answer is None or not self._verify_answer(name, answer):
                continue
            if answer.converged or options.has_budget:
                return answer
            answers.append(answer)
        answers.insert(0, self._run_built_in_sampler(fallback))
        if self._external_samplers and self._built_in_sampler in self._built_in_pilots:
            answers.append(self._built_in_pilots[self._built_in_sampler])  # a failure may have left little time
        return min(answers, key=compute_sort_key) if len(answers) > 1 else answers[0]

    def draw_rows(self, query: ss.queries.Sample | ss.queries.Trace, options: Options) -> Answer:
        """Answer a query for rows with the best sampler that succeeds."""
        for name in self._external_samplers:
            answer = self._supervisor.run_sampler(name, query, options)
            if answer is not None and (answer.converged or options.has_budget):
                return answer
        return toolkit.delegate_query(
            self._model, self._built_in_sampler, query, options, is_optional=False, is_automatic=True
        )

    def _run_pilots(self) -> str | None:
        """Run the rounds of pilots, and return early with the name of a sampler whose pilot answers the query."""
        options = self._options
        slot_count = self._model.arrays.scope_variables.size
        min_operations = _MIN_PILOT_SWEEP_COUNT * _SWEEP_OPERATIONS_PER_SLOT * slot_count
        for budget_fraction in PILOT_BUDGET_FRACTIONS:
            is_affordable = budget_fraction * options.budget().remaining_operations >= min_operations
            built_in_names = self._list_built_in_samplers() if is_affordable else []
            # The first round gives a reference for the external samplers. In the last, a specialized one may save the
            # long pilots of the general ones, and may be fast enough for a model that is too large for those.
            if budget_fraction == PILOT_BUDGET_FRACTIONS[-1]:
                names = self._supervisor.names + built_in_names
            else:
                names = built_in_names + self._supervisor.names if is_affordable else []
            for name in names:
                pilot = self._run_pilot(name, budget_fraction)
                if pilot is not None and (pilot.exact or (pilot.converged and not options.has_budget)):
                    return name
        return None

    def _list_built_in_samplers(self) -> list[str]:
        if self._needs_chains:
            return [_DEFAULT_SAMPLER]
        return [name for name in BUILT_IN_SAMPLERS if name != "ancestral" or self._model.normalized]

    def _run_pilot(self, name: str, budget_fraction: float) -> Answer | None:
        """Run a pilot, and record and return its estimate. Return None if the sampler declines or fails."""
        options = self._options
        if name in BUILT_IN_SAMPLERS:
            overrides = {"samples": None, "tolerance": options.tolerance}
            pilot = try_backend(self._model, name, self._query, options, budget_fraction, **overrides)
            if pilot is not None:
                self._built_in_pilots[name] = pilot
            return pilot
        pilot = self._supervisor.run_pilot(name, self._query, budget_fraction)
        if pilot is not None and not options.has_budget and is_nearly_converged(pilot, options.tolerance):
            # A longer pilot costs less than the remaining pilots and a final run.
            pilot = self._supervisor.run_pilot(name, self._query, _PILOT_EXTENSION_FACTOR * budget_fraction)
        if pilot is None or (self._needs_chains and pilot.rhat is None) or not self._verify_answer(name, pilot):
            return None
        self._external_pilots[name] = pilot
        return pilot

    def _verify_answer(self, name: str, answer: Answer) -> bool:
        """Return whether an external sampler agrees with the built-in ones, and exclude it if it does not."""
        for reference_name, reference in self._built_in_pilots.items():
            if contradicts_reference(answer, reference, self._options.tolerance):
                self._supervisor.exclude_sampler(name, f"its estimate contradicts that of {reference_name!r}")
                return False
        return True

    def _select_built_in_sampler(self, sufficient_sampler: str | None) -> str:
        """Return `sufficient_sampler` if it is built in, and otherwise the built-in sampler with the smallest error."""
        pilots = self._built_in_pilots
        if sufficient_sampler in pilots:
            self._external_pilots.clear()
            return sufficient_sampler
        return min(reversed(pilots), key=lambda name: estimate_error(pilots[name]), default=_DEFAULT_SAMPLER)

    def _rank_external_samplers(self) -> list[str]:
        """Return the external samplers whose pilots were better than the built-in sampler's, best first."""
        built_in_pilot = self._built_in_pilots.get(self._built_in_sampler)
        names = []
        for name in self._supervisor.names:
            pilot = self._external_pilots.get(name)
            if pilot is None or not self._verify_answer(name, pilot):
                continue
            if built_in_pilot is None:
                is_better = (is_reliable(pilot) and pilot.reason is None) or self._supervisor.uses_accelerator(name)
            else:
                is_better = compute_sort_key(pilot) < compute_sort_key(built_in_pilot)
            if is_better:
                names.append(name)
        return sorted(names, key=lambda name: compute_sort_key(self._external_pilots[name]))

    def _run_built_in_sampler(self, fallback: Answer | None) -> Answer:
        """Run the best built-in sampler. If that fails, return its pilot, or `fallback` as not converged."""
        pilot = self._built_in_pilots.get(self._built_in_sampler)
        if pilot is not None and pilot.exact:
            return pilot
        try:
            return toolkit.delegate_query(
                self._model,
                self._built_in_sampler,
                self._query,
                self._options,
                is_optional=pilot is not None or fallback is not None,
                is_automatic=True,
                tolerance=self._options.tolerance,
            )
        except ss.NotConverged, ss.TooCostly:
            if pilot is not None:
                return pilot
            if fallback is not None:
                return fallback._replace(converged=False)
            raise


def try_backend(
    model: ss.Model, backend: str, query: Any, options: Options, budget_fraction: float, **option_overrides: Any
) -> Answer | None:
    """Return a backend's answer within a fraction of the remaining budget, or None if it fails or does not apply."""
    if backend == "loopy-bp":
        option_overrides["tolerance"] = None  # its tolerance limits the change of a message, not a standard error
    try:
        with options.budget().allocate_fraction(budget_fraction):
            return toolkit.delegate_query(
                model, backend, query, options, iterations=None, is_automatic=True, **option_overrides
            )
    except ss.NotConverged, ss.TooCostly, ss.Unsupported:
        return None
