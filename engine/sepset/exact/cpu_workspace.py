"""The buffers of one run of a plan on the CPU, and the kernel calls that fill them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from sepset.exact.plan import Plan
from sepset.exact.schedule import Schedule, build_serial_schedule
from sepset.exact.workspace import LinearRangeError, Workspace, normalize_root_table
from sepset.utils.typing import Codes, Floats, Indices
from sepset_kernels.exact.backtracking import sample_assignments, trace_best_assignment
from sepset_kernels.exact.interpreter import (
    CONSTANT_SCALE,
    DOWNWARD_PASS,
    HAS_SOFT_EVIDENCE,
    LOAD_EVIDENCE,
    READ_POSTERIORS,
    ROW_WEIGHT,
    SEED_ADJOINT,
    TOTAL_SCALE,
    UPWARD_PASS,
    VARYING_SCALE,
    run_program,
)
from sepset_kernels.exact.leaf_tables import SLICE_CACHE_DTYPE, SLICE_CACHE_SIZE, add_row_posteriors, load_tables
from sepset_kernels.exact.program import BOUNDS_DTYPE
from sepset_kernels.semirings import LINEAR, LOG, MAX, Semiring

if TYPE_CHECKING:
    from sepset.exact.parallel_passes import ParallelPass
    from sepset.exact.row_outputs import RowOutputs

_NO_OUTPUT = np.empty(0)
_NO_OUTPUT_STARTS = np.empty(0, np.int64)

type _PassKind = Literal["upward", "downward", "summed", "maximized"]


class CpuWorkspace(Workspace):
    """A workspace that runs the compiled kernels. Constant factors are loaded only once."""

    def __init__(self, plan: Plan, offset_table: Indices, semiring: Semiring, buffer: Floats) -> None:
        super().__init__(plan, semiring)
        self.offset_table = offset_table
        self.buffer = buffer
        self._table_bounds = np.empty(2 * plan.nodes.size, BOUNDS_DTYPE)
        self._scratch = np.empty(plan.max_width)
        self._lane_values = np.zeros((ROW_WEIGHT + 1, plan.lane_count))
        self.row_weights = self._lane_values[ROW_WEIGHT]
        self.row_weights.fill(1)
        self._has_constant_tables = False
        self._is_root_in_log_space = semiring is not LINEAR
        self._parallel_passes: dict[_PassKind, ParallelPass] = {}

    def run_upward_pass(self) -> None:
        """Load the evidence, and compute every table up to the root."""
        load_actions = self._load_leaves()
        if self.plan.output_spec.maximized_variables:
            self.run_kernel(load_actions)
            self._run_marginal_map_pass()
        elif self.pool is None:
            self.run_kernel(load_actions | UPWARD_PASS)
        else:
            self.run_kernel(load_actions)
            self._run_parallel_pass("upward", self.semiring)

    def add_posteriors(self, output_starts: Indices, out: Floats) -> None:
        """Run both passes, and add the posterior of each factor or variable to `out` at its `output_starts` entry."""
        plan = self.plan
        uses_row_kernel = plan.lane_count > 1 and self.semiring is LINEAR
        read_action = 0 if uses_row_kernel else READ_POSTERIORS
        if self.pool is None:
            pass_actions = UPWARD_PASS | SEED_ADJOINT | DOWNWARD_PASS
            self.run_kernel(self._load_leaves() | pass_actions | read_action, out, output_starts)
        else:
            self.run_upward_pass()
            self.run_kernel(SEED_ADJOINT)
            self._run_parallel_pass("downward", self.semiring)
            self.run_kernel(read_action, out, output_starts)
        if uses_row_kernel:
            is_in_range = add_row_posteriors(
                plan.nodes,
                output_starts,
                self.offset_table,
                self.codes,
                self.buffer,
                self._table_bounds,
                self.row_weights,
                np.empty(plan.lane_count),
                out,
            )
            if not is_in_range:
                raise LinearRangeError

    def run_row_blocks(self, row_codes: NDArray[np.int8], outputs: RowOutputs) -> int:
        """Fill `outputs` for the leading rows that stay within the range of linear space, and return their number.

        row_codes: (column_count, row_count), contiguous.
        """
        from sepset_kernels.exact.row_blocks import run_row_blocks

        plan = self.plan
        form = plan.reduced_model.form
        self.codes = np.zeros((max(len(row_codes), 1), plan.lane_count), np.int32)
        try:
            if not self._has_constant_tables:
                self._load_constant_tables()
        except LinearRangeError:
            return 0
        completed_row_count = run_row_blocks(
            plan.nodes,
            plan.steps,
            self.offset_table,
            plan.factor_count if plan.has_clamps else 0,
            form.table_starts,
            form.log_tables,
            form.multipliers,
            self.buffer,
            self._table_bounds,
            self._lane_values,
            np.empty(max(plan.max_width, plan.lane_count)),
            np.zeros(SLICE_CACHE_SIZE, SLICE_CACHE_DTYPE),
            self.codes,
            row_codes,
            *outputs,
            self.semiring,
        )
        self._lane_values[VARYING_SCALE] = 0  # a block that left the range may have added to it
        return completed_row_count

    def invalidate_tables(self) -> None:
        """Make the next run load the constant factors again."""
        self._has_constant_tables = False

    def get_log_total(self) -> float:
        """Return the log of the root's value, for a plan with one row and no retained variables."""
        root_value = self.buffer.item(self.plan.root_offset)
        if not self._is_root_in_log_space:
            root_value = math.log(root_value) if root_value > 0 else -math.inf
        return root_value + self._lane_values.item(TOTAL_SCALE)

    def compute_root_posterior(self) -> tuple[Floats, Floats]:
        """Return each row's log total, and the posterior of the retained variables' feasible states."""
        root = self.plan.nodes[-1]
        table = self._get_table(root).reshape(-1, root["lane_count"])
        return normalize_root_table(table, self._lane_values[TOTAL_SCALE], self._is_root_in_log_space)

    def trace_assignment(self, choices: Indices, fixed_count: int, regrets: Floats) -> Codes:
        """Return the reduced codes of the best assignment that starts with the first `fixed_count` choices."""
        plan = self.plan
        reduced_codes = np.zeros((plan.variables.size, 1), np.int32)
        trace_best_assignment(
            plan.nodes,
            plan.traceback_steps,
            plan.axes,
            plan.variables,
            self.buffer,
            choices,
            fixed_count,
            regrets,
            reduced_codes,
        )
        return reduced_codes

    def draw_assignments(self, seed: int, draw_indices: Indices) -> Codes:
        """Return the reduced codes of draws from the posterior."""
        plan = self.plan
        reduced_codes = np.zeros((plan.variables.size, draw_indices.size), np.int32)
        sample_assignments(
            plan.nodes,
            plan.traceback_steps,
            plan.axes,
            plan.variables,
            self.buffer,
            np.uint64(seed),
            draw_indices,
            reduced_codes,
            self.semiring,
        )
        return reduced_codes

    def load_evidence(self) -> Floats:
        """Fill every leaf, and return the log of the constant by which each row's product has been divided."""
        self.run_kernel(self._load_leaves())
        return self._lane_values[TOTAL_SCALE]  # type: ignore[no-any-return]

    def run_kernel(
        self,
        actions: int,
        out: Floats = _NO_OUTPUT,
        output_starts: Indices = _NO_OUTPUT_STARTS,
        steps: Indices | None = None,
        semiring: Semiring | None = None,
    ) -> None:
        """Call the interpreter once, by default on all steps, or raise `LinearRangeError`."""
        is_in_range = run_program(
            self.plan.nodes,
            self.plan.steps if steps is None else steps,
            self.offset_table,
            self.codes,
            self.buffer,
            self._table_bounds,
            self._lane_values,
            self._scratch,
            output_starts,
            out,
            actions,
            self.semiring if semiring is None else semiring,
        )
        if not is_in_range:
            raise LinearRangeError

    def _run_parallel_pass(self, kind: _PassKind, semiring: Semiring) -> None:
        if kind not in self._parallel_passes:
            from sepset.exact.parallel_passes import ParallelPass

            self._parallel_passes[kind] = ParallelPass(self.plan, self._build_schedule(kind), kind == "downward")
        assert self.pool is not None
        parallel_pass = self._parallel_passes[kind]
        log_scales = parallel_pass.run_tasks(self.pool, self.offset_table, self.buffer, self._table_bounds, semiring)
        if kind != "downward":
            self._lane_values[TOTAL_SCALE] += log_scales

    def _build_schedule(self, kind: _PassKind) -> Schedule:
        plan = self.plan
        if kind in ("summed", "maximized"):
            return build_serial_schedule(plan.nodes, self._select_marginal_map_steps(kind))
        return plan.concurrent_schedule or build_serial_schedule(plan.nodes, plan.steps)

    def _select_marginal_map_steps(self, kind: _PassKind) -> Indices:
        is_maximized = self.plan.nodes["is_maximized"][self.plan.steps]
        return self.plan.steps[is_maximized if kind == "maximized" else ~is_maximized]  # type: ignore[no-any-return]

    def _run_marginal_map_steps(self, kind: _PassKind, semiring: Semiring) -> None:
        steps = self._select_marginal_map_steps(kind)
        if self.pool is None:
            self.run_kernel(UPWARD_PASS, steps=steps, semiring=semiring)
        elif steps.size:
            self._run_parallel_pass(kind, semiring)

    def _get_table(self, node: Any) -> Floats:
        """Return a view of a node's values in the buffer."""
        return self.buffer[node["value_offset"] : node["value_offset"] + node["size"]]

    def _run_marginal_map_pass(self) -> None:
        """Run the summing steps, convert their results to log space, and run the maximizing steps."""
        nodes = self.plan.nodes
        max_steps = self._select_marginal_map_steps("maximized")
        self._run_marginal_map_steps("summed", self.semiring)
        if self.semiring is LINEAR and max_steps.size:
            operands = nodes[np.concatenate([nodes["operand_a"][max_steps], nodes["operand_b"][max_steps]])]
            with np.errstate(divide="ignore"):
                for table in map(self._get_table, operands[~operands["is_maximized"]]):
                    np.log(table, out=table)
            self._is_root_in_log_space = True
            self._has_constant_tables = False  # some of them may have been converted
        self._run_marginal_map_steps("maximized", MAX)

    def _load_leaves(self) -> int:
        """Fill the leaves that come from log tables, and return the kernel actions that load the hard evidence."""
        plan = self.plan
        if not self._has_constant_tables:
            self._load_constant_tables()
        if plan.has_clamps:
            self._load_factors(VARYING_SCALE)
        if self.log_weights is None:
            return LOAD_EVIDENCE
        state_starts = plan.variables["start"].copy()
        indicator_leaves = range(plan.factor_count, plan.leaf_count)
        self._load_tables(indicator_leaves, VARYING_SCALE, state_starts, self.log_weights, np.ones(state_starts.size))
        return LOAD_EVIDENCE | HAS_SOFT_EVIDENCE

    def _load_constant_tables(self) -> None:
        self._lane_values[CONSTANT_SCALE] = 0 if self.plan.reduced_model.is_feasible else -math.inf
        self._load_factors(CONSTANT_SCALE)
        self._has_constant_tables = True

    def _load_factors(self, scale_index: int) -> None:
        """Load the constant or the varying factors, as `scale_index` is `CONSTANT_SCALE` or `VARYING_SCALE`."""
        form = self.plan.reduced_model.form
        factor_leaves = range(self.plan.factor_count)
        self._load_tables(factor_leaves, scale_index, form.table_starts, form.log_tables, form.multipliers)

    def _load_tables(
        self, leaves: range, scale_index: int, table_starts: Indices, log_tables: Floats, multipliers: Floats
    ) -> None:
        is_in_range = load_tables(
            self.plan.nodes,
            leaves.start,
            leaves.stop,
            scale_index == VARYING_SCALE,
            self.offset_table,
            table_starts,
            log_tables,
            multipliers,
            self.codes,
            self.buffer,
            self._table_bounds,
            self._lane_values[scale_index],
            np.zeros(SLICE_CACHE_SIZE, SLICE_CACHE_DTYPE),
            self.semiring,
        )
        if not is_in_range:
            self._lane_values[VARYING_SCALE] = 0
            raise LinearRangeError


def load_leaf_tables(workspace: Workspace) -> tuple[list[Floats], Floats]:
    """Compute the leaves of a workspace's plan under its current evidence, on the host.

    Parameters
    ----------
    workspace : Workspace
        A workspace in which a run has begun.

    Returns
    -------
    log_tables : list of ndarray
        The log values of each leaf, with an axis for each of `plan.get_variables(leaf_index)`.
    log_scales : ndarray of shape (lane_count,)
        The constant to add to the log of each row's product.
    """
    plan = workspace.plan
    leaves = plan.nodes[: plan.leaf_count]
    buffer = np.empty(leaves["value_offset"][-1] + leaves["size"][-1])  # the leaves precede all other tables
    host_workspace = CpuWorkspace(plan, plan.build_offset_table(include_steps=False), LOG, buffer)
    host_workspace.codes = np.ascontiguousarray(workspace.codes, np.int32)
    host_workspace.log_weights = workspace.log_weights
    log_scales = host_workspace.load_evidence()
    log_tables = []
    for leaf_index, (offset, size) in enumerate(leaves[["value_offset", "size"]].tolist()):
        log_tables.append(buffer[offset : offset + size].reshape(plan.get_shape(leaf_index)))
    return log_tables, log_scales
