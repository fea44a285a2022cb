"""The number of sweeps that the option `iterations` and the budget of a query allow."""

import math
from collections.abc import Callable, Iterator

from sepset.approximate.sweep_schedule import SweepSummary
from sepset.runtime.options import Options
from sepset.runtime.progress import ProgressBar

_MAX_BATCH_OPERATIONS = 4e8  # between updates of the progress bar
_TIME_SAFETY_FACTOR = 4  # a batch of sweeps takes at most this part of the remaining time


class SweepBudget(ProgressBar):
    """A context manager that counts the sweeps of an iterative method against its limits, and reports progress.

    Parameters
    ----------
    options : Options
        The options of the call.
    max_sweep_count : float, default inf
        The limit if neither `iterations` nor `time_limit` is set.
    reserved_sweep_count : float, default 1
        The part of the budget, in sweeps, to leave for the caller's final step.

    Attributes
    ----------
    sweep_count : int
        The number of sweeps so far.
    is_exhausted : bool
        Whether `run_until_converged` has stopped for lack of budget.
    """

    def __init__(self, options: Options, max_sweep_count: float = math.inf, reserved_sweep_count: float = 1) -> None:
        super().__init__(1)
        iteration_count = options.get("iterations")
        self._budget = options.budget().allocate_operations(None if iteration_count is None else math.inf)
        self._sweep_limit = iteration_count or (math.inf if self._budget.has_time_limit else max_sweep_count)
        self._reserved_sweep_count = reserved_sweep_count
        self._used_fraction = self._budget.used_fraction
        self._fraction_per_operation = 0.0
        self.sweep_count = 0
        self.is_exhausted = False

    def count_allowed_sweeps(self, operations: float) -> int:
        """Return the number of sweeps that may run before the next call of `add_sweeps`.

        Parameters
        ----------
        operations : float
            The cost of one sweep.

        Returns
        -------
        int
            The number, which is 0 if the budget is spent. The first sweep is always allowed.
        """
        if not self.sweep_count:
            return 1
        self._used_fraction = self._budget.used_fraction
        if self._used_fraction >= 1:
            return 0
        allowed_count = min(self._sweep_limit - self.sweep_count, math.ceil(_MAX_BATCH_OPERATIONS / operations))
        if self._fraction_per_operation > 0:
            remaining_count = (1 - self._used_fraction) / (self._fraction_per_operation * operations)
            allowed_count = min(allowed_count, math.ceil(remaining_count - self._reserved_sweep_count) - 1)
        if self._budget.has_time_limit:
            allowed_count = min(math.ceil(allowed_count / _TIME_SAFETY_FACTOR), self.sweep_count)
        return max(int(allowed_count), 0)

    def add_sweeps(self, sweep_count: int, operations: float) -> None:
        """Charge sweeps to the budget.

        Parameters
        ----------
        sweep_count : int
            The number of sweeps that have just run.
        operations : float
            The cost of each.
        """
        self._budget.spend_operations(sweep_count * operations)
        self.sweep_count += sweep_count
        used_fraction = self._budget.used_fraction
        self._fraction_per_operation = (used_fraction - self._used_fraction) / (sweep_count * operations)
        self.advance_to(max(used_fraction, self.sweep_count / self._sweep_limit))

    def run_until_converged(
        self,
        run_sweeps: Callable[[int, int, float], SweepSummary],
        operations: float,
        tolerance: float,
        max_sweep_count: float = math.inf,
    ) -> float:
        """Run sweeps that alternate between backward and forward, until one changes at most `tolerance`.

        Parameters
        ----------
        run_sweeps : callable
            Called as `run_sweeps(direction, sweep_count, tolerance)`, with the direction of the first sweep.
        operations : float
            The cost of one sweep.
        tolerance : float
            The change at which to stop.
        max_sweep_count : float, default inf
            The limit for this call.

        Returns
        -------
        float
            The smallest change of any of these sweeps, or inf if the budget allowed none.
        """
        min_change = math.inf
        sweep_stop = self.sweep_count + max_sweep_count
        while self.sweep_count < sweep_stop and min_change > tolerance:
            allowed_count = int(min(self.count_allowed_sweeps(operations), sweep_stop - self.sweep_count))
            if not allowed_count:
                self.is_exhausted = True
                break
            summary = run_sweeps(1 if self.sweep_count % 2 else -1, allowed_count, tolerance)
            self.add_sweeps(summary.sweep_count, operations)
            min_change = min(min_change, summary.min_change)
        return min_change


def iterate_sweeps(
    options: Options,
    get_operations: Callable[[], float],
    max_sweep_count: float = math.inf,
    reserved_sweep_count: float = 1,
) -> Iterator[int]:
    """Yield sweep indices while the option `iterations` and the budget allow another sweep, and report progress.

    Parameters
    ----------
    options : Options
        The options of the call.
    get_operations : callable
        Returns the cost of the sweep that has just finished.
    max_sweep_count : float, default inf
        The limit if neither `iterations` nor `time_limit` is set.
    reserved_sweep_count : float, default 1
        The part of the budget, in sweeps, to leave for the caller's final step.

    Returns
    -------
    iterator of int
        The indices from 0. There is always at least one.
    """
    with SweepBudget(options, max_sweep_count, reserved_sweep_count) as sweep_budget:
        while sweep_budget.count_allowed_sweeps(get_operations()):
            yield sweep_budget.sweep_count
            sweep_budget.add_sweeps(1, get_operations())
