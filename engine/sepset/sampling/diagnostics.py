"""Running sums of Markov chains, and their split R-hat, effective sample size and standard errors."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sepset.plugin import Chains
from sepset.sampling.chain_runner import ChainRunner
from sepset.sampling.checked_samplers import SamplerOutputError
from sepset.sampling.target_states import VariableGroups
from sepset.utils.numerics import allocate_aligned_zeros
from sepset.utils.typing import Floats
from sepset_kernels.approximate.chain_statistics import add_chain_moments, compute_chain_diagnostics, count_chain_states

MAX_RHAT = 1.01
"""The largest split R-hat of chains that count as mixed."""
MIN_SWEEP_COUNT = 64
"""The length below which chains never count as mixed."""
MIN_MEASURED_SWEEP_COUNT = 8
"""The length from which the autocorrelation time is measured at the end of each window."""
FAILED_MIXING_TEST = "its chains fail the sampler's own test of mixing"
"""The reason for which chains whose `has_mixed` is False have not converged."""
_WINDOW_COUNT = 3
_VISIT_LENGTH_RATIO = 2  # the sweeps that a chain spent in its initial mode, over the autocorrelation time they cause
_MOMENT_COUNT = 2
_DIAGNOSTIC_OPERATIONS_PER_SUM = 6  # for one quantity of one chain
_OPERATIONS_PER_SNAPSHOT = 1.5e4  # the Python overhead of reading the chains' states
_OPERATIONS_PER_SNAPSHOT_SLOT = 20
_MIN_SNAPSHOT_COUNT = 512  # thinning starts only after this many sweeps
_MIN_THREADED_CALL_OPERATIONS = 1e5  # shorter kernel calls gain nothing from threads
_TASK_OPERATIONS = 2e9  # deferred steps are sent to the executor once they cost this much for one set of chains
_STUDENT_T_CORRECTION = 1.3  # Student's 97.5% quantile is about 1.96 * (1 + this / degrees of freedom)
_SUMS_PER_SHARD = 1 << 18  # of one window, in the passes over the sums that threads share
_MIN_ROWS_PER_SHARD = 1 << 12
_EMPTY_SUMS = np.empty((0, 0))


class ChainDiagnostics(NamedTuple):
    """Estimates for each state of each variable, followed by each joint state of the groups."""

    means: Floats
    stderr: Floats
    ess: float
    """The smallest effective sample size."""
    rhat: float
    """The largest split R-hat."""
    autocorrelation_time: float
    """The longest autocorrelation time, in sweeps."""
    has_mixed: bool
    reason: str | None
    """Why the chains do not count as mixed, if the sampler is the source of that information."""


class _ChainStep(NamedTuple):
    """Consecutive sweeps of all chains."""

    sweep_count: int
    snapshot_interval: int | None
    """The sweeps between two snapshots of the states, or None for warm-up sweeps, which are not counted."""


class ChainEnsemble:
    """Sets of chains, and their sums over the last three windows of a run whose windows double in length.

    The sweeps before those windows are the warm-up, which is between an eighth and a quarter of the run.
    If `defers_steps`, steps are queued until they make a task worth sending to an executor, or their result is needed.
    That changes no result.
    """

    def __init__(
        self, runner: ChainRunner, state_count: int, groups: VariableGroups | None, defers_steps: bool
    ) -> None:
        chain_sets = runner.chain_sets
        self.runner = runner
        self.chain_count = sum(chains.count for chains in chain_sets)
        self.sweep_count = 0
        self.call_operations: float = sum(getattr(chains, "call_operations", 0.0) for chains in chain_sets)
        """The fixed cost of advancing every set once."""
        self.quantity_count = state_count + (0 if groups is None else groups.joint_state_count)
        self._state_count = state_count
        self._groups = groups
        self._defers_steps = defers_steps
        self._set_operations = [chains.operations for chains in chain_sets]
        self._pending_steps: list[_ChainStep] = []
        # The oldest window is first. Each has an array of (quantity_count, chain_count) for each set.
        self._has_device_sums = has_device_sums(chain_sets, groups)
        self._window_sums = [[self._create_sums(chains) for chains in chain_sets] for _ in range(_WINDOW_COUNT)]
        self._window_lengths = [0] * _WINDOW_COUNT
        self._rotation_count = 0
        self._diagnostics: ChainDiagnostics | None = None  # valid until the next step
        self._max_autocorrelation_time = 0.0  # over all windows so far, including discarded ones

    def _create_sums(self, chains: Any) -> Any:
        if self._has_device_sums:
            return chains.create_sums()
        return allocate_aligned_zeros((self.quantity_count, chains.count))

    @property
    def diagnostic_operations(self) -> float:
        """The cost of `compute_diagnostics` on the host."""
        sums_per_quantity = _MOMENT_COUNT if self._has_device_sums else self.chain_count
        return _DIAGNOSTIC_OPERATIONS_PER_SUM * self.quantity_count * sums_per_quantity

    @property
    def _snapshot_interval(self) -> int:
        """The sweeps between two snapshots of the states. Snapshots are slow, so long runs are thinned."""
        if self._groups is None:
            return 1
        if self.call_operations:  # the sweeps between two snapshots cost as much as the snapshot
            return math.ceil((self.call_operations + _OPERATIONS_PER_SNAPSHOT) / sum(self._set_operations))
        balanced_interval = math.ceil(_OPERATIONS_PER_SNAPSHOT / self._set_operations[0])
        return max(min(balanced_interval, self.sweep_count // _MIN_SNAPSHOT_COUNT), 1)

    @property
    def sweep_operations(self) -> float:
        """The cost of one sweep of all chains."""
        snapshot_operations = 0.0
        if self._groups is not None:
            slot_operations = _OPERATIONS_PER_SNAPSHOT_SLOT * self._groups.sizes.size
            call_operations = self.call_operations / len(self._set_operations)
            snapshot_operations = (
                _OPERATIONS_PER_SNAPSHOT + slot_operations + call_operations
            ) / self._snapshot_interval
        return sum(operations + snapshot_operations for operations in self._set_operations)

    @property
    def has_sums(self) -> bool:
        """Whether any sweep has been accumulated."""
        return any(self._window_lengths)

    def run_warm_up(self, sweep_count: int) -> None:
        """Run sweeps without accumulating them, which saves time if the length of the run is known."""
        self._enqueue_step(_ChainStep(sweep_count, None))

    def advance_chains(self, max_sweep_count: float) -> int:
        """Run at least one sweep, up to `max_sweep_count` or the end of the current window, and return the count."""
        oldest_length, middle_length, newest_length = self._window_lengths
        full_length = max(self.sweep_count - newest_length, 1)
        sweep_count = int(min(max(max_sweep_count, 1), full_length - newest_length))
        if newest_length == 0 and self._rotation_count >= _WINDOW_COUNT:  # the arrays are those of a discarded window
            self._clear_newest_window()
        snapshot_interval = sweep_count if self._groups is None else self._snapshot_interval
        self._enqueue_step(_ChainStep(sweep_count, snapshot_interval))
        self._window_lengths = [oldest_length, middle_length, newest_length + sweep_count]
        if newest_length + sweep_count == full_length:
            self._flush_steps()
            self._window_sums = [*self._window_sums[1:], self._window_sums[0]]
            self._window_lengths = [middle_length, full_length, 0]
            self._rotation_count += 1
            if self.sweep_count >= MIN_MEASURED_SWEEP_COUNT and not self.call_operations:
                self.compute_diagnostics()  # updates `_max_autocorrelation_time`
        return sweep_count

    def discard_sums(self) -> None:
        """Treat all sweeps so far as the warm-up."""
        self._flush_steps()
        for _ in range(_WINDOW_COUNT):
            self._clear_newest_window()
            self._window_sums = [*self._window_sums[1:], self._window_sums[0]]
        self._window_lengths = [0] * _WINDOW_COUNT

    def compute_diagnostics(self) -> ChainDiagnostics:
        """Estimate the probabilities and their errors from the two halves of each chain.

        The variance between the halves' means gives standard errors that hold however slowly the chains mix.

        A rare mode that no chain has entered can have the mass of one visit to it. The time that the chains took to
        leave their initial modes estimates the length of that visit, so the errors also depend on discarded windows.
        """
        if self._diagnostics is not None:
            return self._diagnostics
        self._flush_steps()
        lengths = self._window_lengths
        window_indices = [index for index in range(_WINDOW_COUNT) if lengths[index]]
        split_index = 2 if len(window_indices) == _WINDOW_COUNT and lengths[2] >= lengths[1] else 1
        window_groups = [
            window_group
            for window_group in (window_indices[:split_index], window_indices[split_index:])
            if window_group
        ]
        moments = self._compute_moments(window_groups)
        if not math.isfinite(moments.sum()):
            raise SamplerOutputError("advance added NaN or inf to sums.")

        draw_count = float(self.chain_count * sum(lengths))
        segment_count = max(self.chain_count * len(window_groups), 2)
        means = np.empty(self.quantity_count)
        variances = np.empty(self.quantity_count)
        rhat, autocorrelation_time = compute_chain_diagnostics(moments, draw_count, segment_count, means, variances)
        ess = draw_count / max(autocorrelation_time, self._snapshot_interval)
        variances *= (1 + _STUDENT_T_CORRECTION / (segment_count - 1)) ** 2
        self._max_autocorrelation_time = max(self._max_autocorrelation_time, autocorrelation_time)
        visit_length = max(_VISIT_LENGTH_RATIO * self._max_autocorrelation_time, self._snapshot_interval)
        variances += (visit_length / draw_count) ** 2
        reason = self._find_reported_failure()
        has_mixed = rhat <= MAX_RHAT and self.sweep_count >= MIN_SWEEP_COUNT and reason is None
        stderr = np.sqrt(variances, out=variances)
        self._diagnostics = ChainDiagnostics(means, stderr, ess, rhat, autocorrelation_time, has_mixed, reason)
        return self._diagnostics

    def _compute_moments(self, window_groups: list[list[int]]) -> Floats:
        """Return the sums of the first and second moments over the segments, each of which has one or two windows."""
        moments = np.zeros((self.quantity_count, _MOMENT_COUNT))
        host_segments = []
        for set_index, chains in enumerate(self.runner.chain_sets):
            segments = []
            for window_group in window_groups:
                windows = [self._window_sums[index][set_index] for index in window_group]
                segments.append((windows, sum(self._window_lengths[index] for index in window_group)))
            if self._has_device_sums:
                chains.add_moments(segments, moments)  # type: ignore[attr-defined]
            else:
                host_segments += segments

        def add_moments(rows: slice) -> None:
            for windows, sweep_count in host_segments:
                extra_sums = windows[1][rows] if len(windows) == 2 else _EMPTY_SUMS
                add_chain_moments(windows[0][rows], extra_sums, float(sweep_count), moments[rows])

        if host_segments:
            self._map_rows(add_moments)
        return moments

    def _clear_newest_window(self) -> None:
        def clear_rows(rows: slice) -> None:
            for sums in self._window_sums[-1]:
                sums[rows] = 0

        if self._has_device_sums:
            for sums in self._window_sums[-1]:
                sums.fill(0)
        else:
            self._map_rows(clear_rows)

    def _map_rows(self, function: Callable[[slice], None]) -> None:
        """Call `function` on threads, for ranges of rows that cover all quantities."""
        shard_size = max(_SUMS_PER_SHARD // self.chain_count, _MIN_ROWS_PER_SHARD)
        shards = (slice(start, start + shard_size) for start in range(0, self.quantity_count, shard_size))
        list(self.runner.pool.map(function, shards))

    def _find_reported_failure(self) -> str | None:
        """Return the reason for which the chains themselves rule out convergence, if there is one."""
        chain_sets = self.runner.chain_sets
        if not all(getattr(chains, "dispersed", True) for chains in chain_sets):
            return "its chains share their initial states"
        has_min_length = self.sweep_count >= MIN_SWEEP_COUNT  # an earlier failure says nothing about the sampler
        if has_min_length and not all(getattr(chains, "has_mixed", True) for chains in chain_sets):
            return FAILED_MIXING_TEST
        return None

    def _enqueue_step(self, step: _ChainStep) -> None:
        """Queue a step, and run the queue unless it is deferred and still smaller than a task."""
        self._diagnostics = None
        self._pending_steps.append(step)
        self.sweep_count += step.sweep_count
        if self._defers_steps:
            pending_sweep_count = sum(pending_step.sweep_count for pending_step in self._pending_steps)
            if pending_sweep_count * self._set_operations[0] <= _TASK_OPERATIONS:
                return
        self._flush_steps()

    def _flush_steps(self) -> None:
        """Run the queued steps on every set of chains, accumulating into the newest window."""
        steps = self._pending_steps
        if not steps:
            return
        self._pending_steps = []
        run_steps = partial(_run_steps, steps, self._groups, self._state_count)
        operations = sum(step.sweep_count for step in steps) * self.sweep_operations
        interval = steps[-1].snapshot_interval
        has_short_calls = interval is not None and interval * self._set_operations[0] < _MIN_THREADED_CALL_OPERATIONS
        self._window_sums[-1] = self.runner.map_chain_sets(
            run_steps, self._window_sums[-1], operations, has_short_calls
        )


def has_device_sums(chain_sets: Sequence[Chains], groups: VariableGroups | None) -> bool:
    """Return whether the chains keep their sums on their device. Joint states are always counted on the host."""
    return groups is None and all(getattr(chains, "create_sums", None) for chains in chain_sets)


def _run_steps(
    steps: Sequence[_ChainStep], groups: VariableGroups | None, state_count: int, chains: Chains, sums: Floats
) -> Floats:
    """Advance one set of chains by `steps`, and return `sums` with their states added."""
    for sweep_count, snapshot_interval in steps:
        if snapshot_interval is None:
            chains.advance(sweep_count, None)
        elif groups is None:
            chains.advance(sweep_count, sums)
        else:
            for sweep_start in range(0, sweep_count, snapshot_interval):
                length = min(snapshot_interval, sweep_count - sweep_start)
                chains.advance(length, sums[:state_count])
                count_chain_states(
                    chains.codes(), float(length), groups.starts, groups.variables, groups.sizes, sums[state_count:]
                )
    return sums
