"""Estimates, samples and traces from Markov chains, with trial runs that select among a sampler's move types."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from sepset import queries
from sepset.errors import TooCostly
from sepset.models.base import Model
from sepset.plugin import Answer, Chains
from sepset.runtime.budget import OPERATIONS_PER_SECOND, Budget
from sepset.runtime.nested_pool import NestedPool
from sepset.runtime.options import Options
from sepset.runtime.thread_pool import ThreadPool
from sepset.sampling.chain_runner import ChainRunner
from sepset.sampling.diagnostics import (
    FAILED_MIXING_TEST,
    MAX_RHAT,
    MIN_MEASURED_SWEEP_COUNT,
    MIN_SWEEP_COUNT,
    ChainDiagnostics,
    ChainEnsemble,
    has_device_sums,
)
from sepset.sampling.sampler_backend import BYTES_PER_SUM
from sepset.sampling.target_states import VariableGroups, repeat_draws
from sepset.utils.formatting import format_byte_size
from sepset.utils.numerics import get_code_dtype
from sepset.utils.typing import Codes

_STEP_OPERATIONS = 2e8  # of all chains, between two checks for interrupts
_TASK_OPERATIONS = 1e9  # of one set of chains on an executor
_MAX_STEP_CODE_COUNT = 1 << 24  # limits the memory of the states that one step records
_OPERATIONS_PER_SNAPSHOT = 1e5  # the Python overhead of copying the states of all chains
_MIN_CALL_COSTS_PER_STEP = 4  # a step may cost this many times the chains' `call_operations`
_MEASURED_WARM_UP_OPERATIONS = 3e6  # in a run of fixed length
_ROW_BUDGET_FRACTION = 0.7  # of the remaining budget, for the sweeps between rows

# Trial runs.
_STUCK_RHAT = 1.1  # above it, the standard errors are not expected to shrink
_FROZEN_RHAT = 3.0  # above it, a trial ends early
_MIN_TRIAL_SWEEPS = 128
_MAX_TRIAL_SWEEPS = 2048
_TRIAL_BUDGET_FRACTION = 0.1  # for one trial
_TOTAL_TRIAL_BUDGET_FRACTION = 0.7  # no trial starts once this fraction of the budget is used

type _StoppingRule = Callable[[ChainDiagnostics], bool]


class _ConvergenceCriterion(NamedTuple):
    """The condition under which chains have answered a query."""

    quantity_indices: Any
    """The slice or the indices of the requested estimates."""
    tolerance: float | None
    """The largest acceptable standard error, or None if the chains only need to mix."""

    def is_satisfied(self, diagnostics: ChainDiagnostics) -> bool:
        """Return whether the chains have mixed, and every requested estimate is within the tolerance."""
        if not diagnostics.has_mixed:
            return False
        return self.tolerance is None or self._get_max_stderr(diagnostics) <= self.tolerance

    def estimate_growth_factor(self, diagnostics: ChainDiagnostics) -> float:
        """Return the factor by which the run must grow to converge."""
        rhat_growth = (diagnostics.rhat**2 - 1) / (MAX_RHAT**2 - 1)
        error_ratio = 0.0 if self.tolerance is None else self._get_max_stderr(diagnostics) / self.tolerance
        return max(rhat_growth, error_ratio * error_ratio, 1.0)

    def _get_max_stderr(self, diagnostics: ChainDiagnostics) -> float:
        return float(diagnostics.stderr[self.quantity_indices].max(initial=0))


class _TrialRun(NamedTuple):
    """A short run of chains with one move type, with the factor by which it must grow to converge."""

    ensemble: ChainEnsemble
    diagnostics: ChainDiagnostics
    growth_factor: float

    @property
    def is_stuck(self) -> bool:
        """Whether the chains disagree too much for their standard errors to shrink, or by the sampler's own test."""
        return self.diagnostics.rhat > _STUCK_RHAT or self.diagnostics.reason == FAILED_MIXING_TEST

    @property
    def remaining_operations(self) -> float:
        """The predicted cost of continuing until convergence."""
        return (self.growth_factor - 1) * self.ensemble.sweep_count * self.ensemble.sweep_operations

    @property
    def sort_key(self) -> tuple[bool, float]:
        """A key that is lower for a better trial. Stuck chains predict no cost, so they are ranked by R-hat."""
        return self.is_stuck, self.diagnostics.rhat if self.is_stuck else self.remaining_operations


def estimate_from_chains(model: Model, drawer: Any, query: Any, options: Options, rng: np.random.Generator) -> Answer:
    """Answer a validated query from the Markov chains that `drawer.start` yields."""
    needs_rows = isinstance(query, queries.Sample | queries.Trace)
    state_count = int(model.domain.state_starts[-1])
    groups, quantity_indices = _select_quantities(model, query)
    criterion = _ConvergenceCriterion(quantity_indices, None if needs_rows else options.tolerance)

    def create_ensemble(chain_sets: Sequence[Chains]) -> ChainEnsemble:
        quantity_count = state_count + (0 if groups is None else groups.joint_state_count)
        required_bytes = BYTES_PER_SUM * quantity_count * sum(chains.count for chains in chain_sets)
        if required_bytes > options.memory_limit and not has_device_sums(chain_sets, groups):
            raise TooCostly(
                f"The chains' running sums would take {format_byte_size(required_bytes)}, which exceeds "
                f"memory_limit ({format_byte_size(options.memory_limit)})."
            )
        defers_steps = options.cluster is not None and not options.budget().has_time_limit
        return ChainEnsemble(ChainRunner(chain_sets, pool, options.cluster), state_count, groups, defers_steps)

    with NestedPool(options.threads, 1) as pool, options.budget().allocate_fraction() as budget:
        with budget.allocate_fraction(0.5 if needs_rows else 1):
            ensembles = map(create_ensemble, drawer.start(query.evidence, int(rng.integers(2**63))))
            stops_early = not options.has_budget or (needs_rows and options.budget().has_time_limit)
            ensemble, diagnostics = _run_best_ensemble(ensembles, criterion, stops_early, options, pool)
        answer = Answer(
            diagnostics.means[quantity_indices],
            criterion.is_satisfied(diagnostics),
            diagnostics.stderr[quantity_indices],
            ess=diagnostics.ess,
            rhat=diagnostics.rhat,
            reason=diagnostics.reason,
        )
        if not needs_rows:
            return answer
        rows, is_complete = _record_rows(model, query, ensemble, diagnostics, options, pool)
        return answer._replace(value=rows, converged=answer.converged and is_complete, stderr=None)


def _select_quantities(model: Model, query: Any) -> tuple[VariableGroups | None, Any]:
    """Return the groups whose joint states must be counted, if any, and the query's indices in the chains' sums."""
    state_starts = model.domain.state_starts
    is_multivariate_joint = isinstance(query, queries.Joint) and len(query.targets) > 1
    if is_multivariate_joint or isinstance(query, queries.ExpectedCounts):
        return VariableGroups.from_query(model, query), slice(state_starts[-1], None)
    if not query.targets:
        return None, slice(None)
    return None, np.concatenate([np.arange(state_starts[target], state_starts[target + 1]) for target in query.targets])


def _run_best_ensemble(
    ensembles: Iterator[ChainEnsemble],
    criterion: _ConvergenceCriterion,
    stops_early: bool,
    options: Options,
    pool: ThreadPool,
) -> tuple[ChainEnsemble, ChainDiagnostics]:
    """Try each ensemble until one is expected to converge, and run that one, or else the best, to the end.

    If the caller fixed the length of the run, the first ensemble is used. If `stops_early`, a run ends at convergence.
    """
    should_stop = criterion.is_satisfied if stops_early else None
    ensemble = next(ensembles)
    sweep_count = options.get("iterations")
    if sweep_count is None and options.get("samples") is not None:
        sweep_count = -(-options.get("samples") // ensemble.chain_count)
    budget = options.budget().allocate_operations(None if sweep_count is None else math.inf)
    if sweep_count is not None:
        if not budget.has_time_limit:
            _run_fixed_warm_up(ensemble, sweep_count, options.get("tolerance") is not None, pool)
        return ensemble, _run_ensemble(ensemble, budget, sweep_count, should_stop, pool, is_trial=False)

    best_trial = None
    operations_at_first_mixing = None
    while True:
        diagnostics = _run_ensemble(ensemble, budget, None, should_stop, pool, is_trial=True)
        if should_stop is not None and should_stop(diagnostics):
            return ensemble, diagnostics
        trial_run = _TrialRun(ensemble, diagnostics, criterion.estimate_growth_factor(diagnostics))
        is_too_large = best_trial is None and ensemble.sweep_count < _MIN_TRIAL_SWEEPS  # so slower moves are skipped
        if best_trial is None or trial_run.sort_key < best_trial.sort_key:
            best_trial = trial_run
        can_converge = not trial_run.is_stuck and trial_run.remaining_operations <= budget.remaining_operations
        if can_converge or is_too_large or budget.used_fraction > _TOTAL_TRIAL_BUDGET_FRACTION:
            break
        if operations_at_first_mixing is None and not trial_run.is_stuck:
            operations_at_first_mixing = budget.spent_operations
        next_ensemble = next(ensembles, None)
        if next_ensemble is None:
            break
        ensemble = next_ensemble
    if operations_at_first_mixing is not None:
        # The predicted cost is noisy, so trials after the first one that mixes are not charged to its budget.
        budget.spend_operations(operations_at_first_mixing - budget.spent_operations)
    return best_trial.ensemble, _run_ensemble(best_trial.ensemble, budget, None, should_stop, pool, is_trial=False)


def _run_ensemble(
    ensemble: ChainEnsemble,
    budget: Budget,
    sweep_count: int | None,
    should_stop: _StoppingRule | None,
    pool: ThreadPool,
    is_trial: bool,
) -> ChainDiagnostics:
    """Advance the chains until `sweep_count`, the end of the budget or `should_stop`, and return their diagnostics.

    A trial has a limited length and a fraction of the budget, and also ends if the chains are frozen.
    """
    max_used_fraction = min(budget.used_fraction + _TRIAL_BUDGET_FRACTION, 1) if is_trial else 1
    max_sweep_count = sweep_count or (_MAX_TRIAL_SWEEPS if is_trial else math.inf)
    call_operations = ensemble.call_operations
    reserved_operations = ensemble.diagnostic_operations + 2 * call_operations
    sweep_operations = ensemble.sweep_operations
    # Without a time limit the step size is fixed, so that the run stops at the same sweep on any executor.
    step_operations = _get_max_step_operations(ensemble.runner) if budget.has_time_limit else _STEP_OPERATIONS
    step_operations = max(step_operations, _MIN_CALL_COSTS_PER_STEP * call_operations)
    if call_operations and ensemble.sweep_count == 0:
        _skip_short_windows(ensemble, budget, max_sweep_count)

    has_checks = should_stop is not None or is_trial
    next_check_sweep = max(MIN_SWEEP_COUNT, 2 * ensemble.sweep_count if call_operations else 0)
    while not ensemble.has_sums or (
        ensemble.sweep_count < max_sweep_count
        and budget.used_fraction < max_used_fraction
        and budget.remaining_operations > reserved_operations + sweep_operations
    ):
        operations = min(step_operations, (budget.remaining_operations - reserved_operations) / 2)
        step_length = min(operations / sweep_operations, max_sweep_count - ensemble.sweep_count)
        if has_checks:
            step_length = min(step_length, next_check_sweep - ensemble.sweep_count)
        start_time = time.monotonic()
        completed_count = ensemble.advance_chains(step_length)
        budget.spend_operations(completed_count * ensemble.sweep_operations + call_operations)
        if budget.has_time_limit:
            sweep_operations = _measure_sweep_operations(ensemble, time.monotonic() - start_time, completed_count)
        pool.advance_to(max(budget.used_fraction, ensemble.sweep_count / (sweep_count or math.inf)))
        if has_checks and ensemble.sweep_count >= next_check_sweep:
            diagnostics = ensemble.compute_diagnostics()
            if should_stop is not None and should_stop(diagnostics):
                return diagnostics
            if is_trial and _is_frozen(ensemble, diagnostics):
                return diagnostics
            next_check_sweep = 4 * ensemble.sweep_count if should_stop is None else ensemble.sweep_count * 3 // 2
    return ensemble.compute_diagnostics()


def _measure_sweep_operations(ensemble: ChainEnsemble, step_seconds: float, sweep_count: int) -> float:
    """Return the cost of one sweep in a timed step, without the fixed cost of the call unless that is overstated."""
    step_operations = step_seconds * OPERATIONS_PER_SECOND
    min_operations = min(step_operations, sweep_count * ensemble.sweep_operations)
    return max(step_operations - ensemble.call_operations, min_operations) / sweep_count


def _run_fixed_warm_up(ensemble: ChainEnsemble, sweep_count: int, has_tolerance: bool, pool: ThreadPool) -> None:
    """Run the first quarter of a run of `sweep_count` sweeps, which no estimate includes.

    Its first sweeps, or all if the caller set a tolerance, are accumulated and then discarded. That is slower, but
    shows how long the chains stay in their initial modes.
    """
    warm_up_count = sweep_count // 4
    step_operations = max(_STEP_OPERATIONS, _MIN_CALL_COSTS_PER_STEP * ensemble.call_operations)
    max_step_length = max(int(step_operations / ensemble.sweep_operations), 1)
    measured_count = warm_up_count
    if not has_tolerance:
        measured_count = min(warm_up_count, int(_MEASURED_WARM_UP_OPERATIONS / ensemble.sweep_operations))
    if measured_count >= MIN_MEASURED_SWEEP_COUNT and not ensemble.call_operations:
        while ensemble.sweep_count < measured_count:
            ensemble.advance_chains(min(max_step_length, measured_count - ensemble.sweep_count))
            pool.advance_to(ensemble.sweep_count / sweep_count)
        ensemble.discard_sums()
    while ensemble.sweep_count < warm_up_count:
        ensemble.run_warm_up(min(max_step_length, warm_up_count - ensemble.sweep_count))
        pool.advance_to(ensemble.sweep_count / sweep_count)


def _skip_short_windows(ensemble: ChainEnsemble, budget: Budget, max_sweep_count: float) -> None:
    """Replace the first windows, which are not worth an expensive call each, by one call without sums."""
    sweep_operations = ensemble.sweep_operations
    balanced_count = max(ensemble.call_operations / sweep_operations, MIN_SWEEP_COUNT / 4)
    affordable_count = _TRIAL_BUDGET_FRACTION * budget.remaining_operations / sweep_operations
    warm_up_count = int(min(balanced_count, affordable_count / 4, max_sweep_count / 4))
    if warm_up_count > 0:
        ensemble.run_warm_up(warm_up_count)
        budget.spend_operations(warm_up_count * sweep_operations + ensemble.call_operations)


def _get_max_step_operations(runner: ChainRunner) -> float:
    """Return the cost of one step of all sets. An interrupt does not wait for an executor, so its steps are long."""
    return _STEP_OPERATIONS if runner.cluster is None else _TASK_OPERATIONS * len(runner.chain_sets)


def _is_frozen(ensemble: ChainEnsemble, diagnostics: ChainDiagnostics) -> bool:
    """Return whether the chains still disagree strongly after a trial of the minimum length."""
    min_sweep_count = max(_MIN_TRIAL_SWEEPS, _STEP_OPERATIONS / ensemble.sweep_operations)
    return ensemble.sweep_count >= min_sweep_count and diagnostics.rhat > _FROZEN_RHAT


def _record_rows(
    model: Model, query: Any, ensemble: ChainEnsemble, diagnostics: ChainDiagnostics, options: Options, pool: ThreadPool
) -> tuple[Any, bool]:
    """Return the value of a `Trace` or `Sample` query, and whether the budget allowed the required thinning.

    A trace has every sweep. The rows of a sample are thinned until they are nearly independent.
    """
    is_trace = isinstance(query, queries.Trace)
    variables = list(query.targets) or slice(None)
    snapshot_count: int = query.count if is_trace else -(-query.count // ensemble.chain_count)
    required_interval = 1 if is_trace else math.ceil(2 * diagnostics.autocorrelation_time + 2)
    interval = required_interval
    budget = options.budget()
    if budget.has_time_limit or not diagnostics.has_mixed:
        has_fixed_length = options.get("iterations") or options.get("samples")
        uses_all_time = budget.has_time_limit and not has_fixed_length and not diagnostics.has_mixed and not is_trace
        max_interval = math.inf if uses_all_time else required_interval
        affordable_sweep_count = _ROW_BUDGET_FRACTION * budget.remaining_operations / ensemble.sweep_operations
        interval = int(max(min(max_interval, affordable_sweep_count / max(snapshot_count, 1)), 1))

    variable_count = len(query.targets or model.domain)
    out = np.empty((variable_count, ensemble.chain_count, snapshot_count), get_code_dtype(model.domain.sizes))
    runner = ensemble.runner
    sweep_operations = ensemble.sweep_operations + (_OPERATIONS_PER_SNAPSHOT + ensemble.call_operations) / interval
    chain_starts = np.cumsum([0, *(chains.count for chains in runner.chain_sets)])
    check_operations = max(_STEP_OPERATIONS, _MIN_CALL_COSTS_PER_STEP * ensemble.call_operations)
    sweeps_per_check = int(max(check_operations // sweep_operations, 1))
    record_snapshots = partial(_record_snapshots, budget, interval, sweeps_per_check, variables)
    time_limited_count = _get_max_step_operations(runner) // sweep_operations // interval
    memory_limited_count = _MAX_STEP_CODE_COUNT // variable_count // ensemble.chain_count
    snapshots_per_step = int(max(min(time_limited_count, memory_limited_count), 1))
    filled_count = 0
    while filled_count < snapshot_count and not (filled_count and budget.is_expired):
        step_count = min(snapshots_per_step, snapshot_count - filled_count)
        step_operations = step_count * interval * sweep_operations
        set_snapshots = runner.map_chain_sets(record_snapshots, [step_count] * len(runner.chain_sets), step_operations)
        for snapshots, (chain_start, chain_stop) in zip(set_snapshots, pairwise(chain_starts), strict=True):
            out[:, chain_start:chain_stop, filled_count : filled_count + step_count] = snapshots
        filled_count += step_count
        pool.advance_to(0.5 + 0.5 * filled_count / snapshot_count)
    repeat_draws(out, filled_count)
    is_complete = interval == required_interval and not budget.is_expired
    if not is_trace:  # consecutive rows come from different chains
        out = out.transpose(0, 2, 1).reshape(variable_count, -1)[:, : query.count]
    value = dict(zip(query.targets, out, strict=True)) if query.targets else out
    return value, is_complete


def _record_snapshots(
    budget: Budget, interval: int, sweeps_per_check: int, variables: Any, chains: Chains, snapshot_count: int
) -> Codes:
    """Return the states after every `interval` sweeps, as (variable_count, chain_count, snapshot_count).

    The budget is checked every `sweeps_per_check` sweeps. Once it has expired, the last state is repeated.
    """
    snapshots = []
    for _ in range(snapshot_count):
        for sweep_start in range(0, interval, sweeps_per_check):
            if budget.is_expired:
                break
            chains.advance(min(sweeps_per_check, interval - sweep_start), None)
        snapshots.append(np.array(chains.codes()[variables]))
    return np.stack(snapshots, axis=2)
