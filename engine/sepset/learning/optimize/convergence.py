"""The convergence test of iterative fits, and the selection among multiple starts."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, override

from sepset.errors import Unsupported
from sepset.models.fit_info import FitInfo
from sepset.runtime.options import Options
from sepset.runtime.progress import ProgressBar

DEFAULT_TOLERANCE = 1e-9
"""The gain per observed value below which a fit has converged."""
DEFAULT_MAX_ITERATIONS = 20_000
_SCREENING_TOLERANCE_FACTOR = 1e3  # starts are compared at a loose tolerance, and only the best is finished
_OBJECTIVE_TIE_MARGIN = 0.01  # optima whose objectives are closer are considered equivalent
_MAX_OBJECTIVE_REVISIONS = 10


class Iterate(NamedTuple):
    """One point of an optimization.

    Attributes
    ----------
    objective : float
        The value that is maximized.
    log_likelihood : float
        The log-likelihood that it includes.
    state : object
        The parameters, in the optimizer's representation.
    """

    objective: float
    log_likelihood: float
    state: Any


class OptimizationRun:
    """A consumer of iterates of increasing objective, which stops at convergence or when the budget is spent.

    The run has converged when `iterates` is exhausted, or when the last `window_size` iterations together gain at
    most the tolerance times `objective_scale`. The attribute `current_iterate` holds the result.

    Parameters
    ----------
    iterates : iterator of Iterate
        The starting point, and then each iteration's result.
    window_size : int
        The number of iterations whose total gain is tested.
    objective_scale : float or None
        The number by which the tolerance is multiplied. None means the magnitude of the objective.
    options : Options
        The source of `tolerance`, `iterations` and `time_limit`.
    """

    def __init__(
        self, iterates: Iterator[Iterate], window_size: int, objective_scale: float | None, options: Options
    ) -> None:
        self._iterates = iterates
        self._window_size = window_size
        self._objective_scale = objective_scale
        self._tolerance = options.get("tolerance", DEFAULT_TOLERANCE)
        self._max_iterations = options.get("iterations", DEFAULT_MAX_ITERATIONS)
        self._deadline = options.get_deadline()
        self.current_iterate = next(iterates)
        self.converged = False
        self._trace = [self.current_iterate[:2]]
        """The objective and the log-likelihood of each iterate."""

    def run_to_convergence(self, tolerance_factor: float = 1) -> OptimizationRun:
        """Iterate until convergence or the end of the budget. A later call continues the run.

        Parameters
        ----------
        tolerance_factor : float, default 1
            The number by which the tolerance is multiplied in this call.

        Returns
        -------
        OptimizationRun
            This run.
        """
        trace = self._trace
        max_log_excess = 0.0
        with ProgressBar(1) as progress:
            while True:
                objective = trace[-1][0]
                gain = math.inf
                if len(trace) > self._window_size:
                    gain = objective - trace[-1 - self._window_size][0]
                scale = abs(objective) if self._objective_scale is None else self._objective_scale
                min_gain = tolerance_factor * self._tolerance * scale
                self.converged = gain <= min_gain
                if self.converged or len(trace) > self._max_iterations or time.monotonic() > self._deadline:
                    return self
                if gain < math.inf and min_gain > 0:
                    log_excess = math.log(gain / min_gain)
                    max_log_excess = max(max_log_excess, log_excess)
                    progress.advance_to(max(1 - log_excess / max_log_excess, len(trace) / self._max_iterations))
                iterate = next(self._iterates, None)
                if iterate is None:
                    self.converged = True
                    return self
                self.current_iterate = iterate
                trace.append(iterate[:2])

    def build_fit_info(self, method: str, starts: Iterable[float] = ()) -> FitInfo:
        """Build the report of this run.

        Parameters
        ----------
        method : str
            The name of the method.
        starts : iterable of float, optional
            The objective of each start, by default that of this run.

        Returns
        -------
        FitInfo
            The report.
        """
        objectives, log_likelihoods = split_trace(self._trace)
        start_objectives = tuple(map(float, starts))
        if not start_objectives:
            start_objectives = objectives[-1:]
        return FitInfo(method, self.converged, log_likelihoods, objectives, start_objectives)


class RestartingRun(OptimizationRun):
    """A run whose objective may be revised at convergence. Its trace covers the iterations since the last revision.

    Parameters
    ----------
    iterates, window_size, objective_scale, options
        As for `OptimizationRun`.
    revise_objective : callable
        A function of the converged iterate and the tolerance. It returns the iterates under a new objective, or None to
        accept the result.
    """

    def __init__(
        self,
        iterates: Iterator[Iterate],
        window_size: int,
        objective_scale: float | None,
        options: Options,
        revise_objective: Callable[[Iterate, float], Iterator[Iterate] | None],
    ) -> None:
        super().__init__(iterates, window_size, objective_scale, options)
        self._revise_objective = revise_objective
        self._untraced_iterations = 0

    @override
    def run_to_convergence(self, tolerance_factor: float = 1) -> OptimizationRun:
        super().run_to_convergence(tolerance_factor)
        for _ in range(_MAX_OBJECTIVE_REVISIONS):
            if not self.converged:
                break
            iterates = self._revise_objective(self.current_iterate, tolerance_factor * self._tolerance)
            if iterates is None:
                break
            iteration_count = len(self._trace) - 1
            self._max_iterations -= iteration_count
            self._untraced_iterations += iteration_count
            self._iterates = iterates
            self.current_iterate = next(iterates)
            self._trace = [self.current_iterate[:2]]
            super().run_to_convergence(tolerance_factor)
        return self

    @override
    def build_fit_info(self, method: str, starts: Iterable[float] = ()) -> FitInfo:
        return replace(super().build_fit_info(method, starts), untraced_iterations=self._untraced_iterations)


def split_trace(trace: Sequence[tuple[float, float]]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Split a sequence of pairs into the traces of a `FitInfo`.

    Parameters
    ----------
    trace : sequence of tuple
        The objective and the log-likelihood of each iterate.

    Returns
    -------
    objectives, log_likelihoods : tuple of float
        The two traces, as built-in floats.
    """
    objectives, log_likelihoods = zip(*trace, strict=True)
    return tuple(map(float, objectives)), tuple(map(float, log_likelihoods))


def select_best_run(
    runs: Iterable[OptimizationRun],
    method: str,
    prefers_first: bool,
    is_valid_state: Callable[[Any], bool] = lambda _: True,
) -> tuple[Any, FitInfo]:
    """Screen each run at a loose tolerance, and finish the best.

    Parameters
    ----------
    runs : iterable of OptimizationRun
        The run from each start.
    method : str
        The name of the method, for the report.
    prefers_first : bool
        Whether the first run wins a tie, so that the labels of hidden variables keep their meaning in the initial
        model.
    is_valid_state : callable, optional
        A predicate on the state of an iterate. A valid state outranks any invalid one.

    Returns
    -------
    state : object
        The final state of the best run.
    info : FitInfo
        Its report.

    Raises
    ------
    Unsupported
        If there are several runs, and their objective is NaN.
    """

    def get_rank(run: OptimizationRun, margin: float = 0) -> tuple[bool, float]:
        return is_valid_state(run.current_iterate.state), run.current_iterate.objective + margin

    remaining_runs = iter(runs)
    first_run = next(remaining_runs)
    if math.isnan(first_run.current_iterate.objective) and next(remaining_runs, None) is not None:
        raise Unsupported(
            "The backend gives no estimate of log Z, so the random starts for the hidden variables cannot be compared. "
            "Name another backend, or pass restarts=0 to accept the local optimum of one start."
        )
    first_run.run_to_convergence(1 if prefers_first else _SCREENING_TOLERANCE_FACTOR)
    start_objectives = [first_run.current_iterate.objective]
    best_run = first_run
    best_index = 0
    for run in remaining_runs:
        run.run_to_convergence(_SCREENING_TOLERANCE_FACTOR)
        start_objectives.append(run.current_iterate.objective)
        if get_rank(run) > get_rank(best_run):
            best_run = run
            best_index = len(start_objectives) - 1
    best_run.run_to_convergence()
    start_objectives[best_index] = best_run.current_iterate.objective
    if prefers_first and get_rank(first_run, _OBJECTIVE_TIE_MARGIN) >= get_rank(best_run):
        best_run = first_run
    return best_run.current_iterate.state, best_run.build_fit_info(method, start_objectives)
