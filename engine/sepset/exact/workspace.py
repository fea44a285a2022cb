"""The interface between the exact queries and the hardware that runs a plan."""

import math

import numpy as np

from sepset.errors import Unsupported
from sepset.exact.plan import Plan
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.numerics import log_allowing_zero
from sepset.utils.typing import Codes, Floats, Indices
from sepset_kernels.semirings import MAX, Semiring


class LinearRangeError(Exception):
    """A run in linear space could underflow or overflow. The runner then repeats it in a workspace in log space."""


class Workspace:
    """The tables of one plan, for one query at a time. A subclass runs the plan on its own hardware.

    Every query calls `run_upward_pass` or `add_posteriors`, and then reads the results. A subclass implements the
    methods that its queries need:

    - log Z: `run_upward_pass` and `get_log_total`;
    - joints and frames: `run_upward_pass` and `compute_root_posterior`;
    - marginals and expected counts: `add_posteriors` and `get_log_total`, or for frames `compute_root_posterior`;
    - the MPE, the top assignments and the marginal MAP: `run_upward_pass`, `get_log_total` and `trace_assignment`;
    - samples: `run_upward_pass`, `get_log_total` and `draw_assignments`.

    Parameters
    ----------
    plan : Plan
        The plan.
    semiring : object
        The arithmetic that the runner requests. It is `sepset_kernels.semirings.LINEAR` for the first attempt at a
        sum, which may be in any representation; `LOG` after that has raised `LinearRangeError`; or `MAX`.

    Attributes
    ----------
    plan : Plan
        The plan.
    semiring : object
        As given.
    codes : ndarray of shape (column_count, lane_count)
        The hard evidence, with -1 for unobserved variables. The runner sets this and the next two attributes before
        each run.
    log_weights : ndarray of shape (state_count,), or None
        The soft evidence.
    pool : ThreadPool or None
        The threads and the progress bar of a long run, whose total work is in products.
    row_weights : ndarray of shape (lane_count,)
        The weight of each row in `add_posteriors`.
    """

    codes: Codes
    log_weights: Floats | None
    pool: ThreadPool | None

    def __init__(self, plan: Plan, semiring: Semiring) -> None:
        self.plan = plan
        self.semiring = semiring
        self.row_weights: Floats = np.empty(plan.lane_count)
        self.row_weights.fill(1)

    @property
    def is_maximizing(self) -> bool:
        """Whether every step takes maxima instead of sums."""
        return self.semiring is MAX

    def run_upward_pass(self) -> None:
        """Load the evidence, and compute every table up to the root."""
        raise self._build_unsupported_error("run_upward_pass")

    def get_log_total(self) -> float:
        """Read the root of a plan with one row and no retained variables.

        Returns
        -------
        float
            The log of the root's value.
        """
        raise self._build_unsupported_error("get_log_total")

    def compute_root_posterior(self) -> tuple[Floats, Floats]:
        """Normalize the root's table in each row.

        Returns
        -------
        log_totals : ndarray of shape (lane_count,)
            The log of each row's sum.
        posterior : ndarray of shape (joint_state_count, lane_count)
            The posterior of the retained variables' feasible states, or zeros in an impossible row.
        """
        raise self._build_unsupported_error("compute_root_posterior")

    def add_posteriors(self, output_starts: Indices, out: Floats) -> None:
        """Run both passes, and add up the weighted posteriors of the factors or of the variables over the rows.

        Parameters
        ----------
        output_starts : ndarray
            The offset in `out` of each factor's table if the plan needs counts, and otherwise of each variable's
            states. A negative offset omits the variable.
        out : ndarray
            The accumulator, which has entries for infeasible states too.
        """
        raise self._build_unsupported_error("add_posteriors")

    def trace_assignment(self, choices: Indices, fixed_count: int, regrets: Floats) -> Codes:
        """Follow `plan.traceback_steps` to the best assignment that starts with some given choices.

        Parameters
        ----------
        choices : ndarray of shape (traceback_step_count,)
            For each step, an index into the joint states of the variables that it eliminates. The entries from
            `fixed_count` on are written.
        fixed_count : int
            The number of given choices.
        regrets : ndarray
            Unless it is empty, it receives the log score below the best of every choice of every step.

        Returns
        -------
        int32 ndarray of shape (variable_count + 1, 1)
            Each variable's index into its feasible states, and a last entry that is ignored.
        """
        raise self._build_unsupported_error("trace_assignment")

    def draw_assignments(self, seed: int, draw_indices: Indices) -> Codes:
        """Sample from the posterior. This is called from several threads concurrently.

        Parameters
        ----------
        seed : int
            The seed of the query.
        draw_indices : ndarray of shape (draw_count,)
            The index of each draw, which determines it together with `seed`.

        Returns
        -------
        int32 ndarray of shape (variable_count + 1, draw_count)
            The assignments, encoded as by `trace_assignment`.
        """
        raise self._build_unsupported_error("draw_assignments")

    def invalidate_tables(self) -> None:
        """Discard any copy of the model's tables, since `plan` now has others. Learning calls this in each pass."""

    def _build_unsupported_error(self, method_name: str) -> Unsupported:
        return Unsupported(f"{type(self).__name__} lacks {method_name}, so its backend must decline this query.")


def normalize_root_table(table: Floats, log_scales: Floats, is_log_space: bool) -> tuple[Floats, Floats]:
    """Compute the result of `Workspace.compute_root_posterior` from the root's values.

    Parameters
    ----------
    table : ndarray of shape (joint_state_count, lane_count) or (joint_state_count, 1)
        The scaled values.
    log_scales : ndarray of shape (lane_count,)
        The log of the constant by which each row has been divided.
    is_log_space : bool
        Whether `table` holds logs.

    Returns
    -------
    log_totals : ndarray of shape (lane_count,)
        The log of each row's unscaled sum.
    posterior : ndarray of shape (joint_state_count, lane_count)
        The normalized table.
    """
    if is_log_space:
        maxima = table.max(axis=0)
        maxima[maxima == -math.inf] = 0
        table = np.exp(table - maxima)
        log_scales = log_scales + maxima
    totals = table.sum(axis=0)
    posterior = table / np.where(totals > 0, totals, 1)
    if totals.size < log_scales.size:  # the root has no row axis
        posterior = posterior.repeat(log_scales.size, 1)
    return log_allowing_zero(totals) + log_scales, posterior
