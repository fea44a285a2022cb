"""The contraction program for one reduced model and output specification, with its cost but without its tables."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sepset.exact.elimination_order import EliminationOrder
from sepset.exact.output_spec import OutputSpec
from sepset.exact.reduced_model import ReducedModel, copy_records
from sepset.exact.schedule import (
    OPERATIONS_PER_ENTRY,
    OPERATIONS_PER_STEP,
    OPERATIONS_PER_TERM,
    Schedule,
    allocate_level_tables,
    build_concurrent_schedule,
)
from sepset.utils.formatting import format_byte_size
from sepset.utils.typing import Indices
from sepset_kernels.exact.axis_layout import order_axes
from sepset_kernels.exact.buffer_allocation import allocate_stacked_tables, allocate_tables
from sepset_kernels.exact.contraction_tree import build_tree, create_leaves
from sepset_kernels.exact.offset_tables import fill_offset_table
from sepset_kernels.exact.program import MAXIMIZED, NODE_DTYPE, RETAINED

_OPERATIONS_PER_SLICE = 2e5  # the overhead in Python

_SMALL_TABLE_ENTRY_COUNT = 16  # up to this mean size, tables do not share storage
_MAX_SINGLE_CALL_TERM_COUNT = 4e6  # a smaller pass is too short to need threads or interrupt handling
_MIN_ENTRY_COUNT_FOR_CLIQUE_BOUND = 1e4  # smaller orders may not record their clique sizes
# Steps that run concurrently need their tables at the same time. The buffer may grow by the larger of these for that.
_MAX_CONCURRENCY_GROWTH_FRACTION = 0.15
_MAX_CONCURRENCY_GROWTH_ENTRY_COUNT = 1 << 21


def create_variable_records(reduced_model: ReducedModel, output_spec: OutputSpec) -> NDArray[Any]:
    """Return a copy of the reduced model's variable records, with the phases and indicators of `output_spec`."""
    variables = copy_records(reduced_model.variables)
    if output_spec.retained_variables:
        variables["phase"][list(output_spec.retained_variables)] = RETAINED
    if output_spec.maximized_variables:
        # Each gets an indicator in its own bucket, so that no earlier step can sum it out.
        variables["phase"][list(output_spec.maximized_variables)] = MAXIMIZED
        variables["has_indicator"][list(output_spec.maximized_variables)] = True
    if not output_spec.needs_marginals:
        variables["needs_marginal"] = False
    return variables


class ContractionStep(NamedTuple):
    """One step of a plan: the product of two tables, summed over the variables that the result lacks.

    Attributes
    ----------
    result, operand_a, operand_b : int
        The indices of the tables. No other step reads the operands.
    is_maximized : bool
        Whether the step of a marginal MAP plan takes the maximum instead of the sum.
    """

    result: int
    operand_a: int
    operand_b: int
    is_maximized: bool


class Plan:
    """A binary tree of tables whose root is the answer to a query. It is a value, and holds no table itself.

    The first `leaf_count` tables are factors and evidence indicators, and each later one is the result of a step. A
    table's axes have only the states that remain feasible. A frame's rows are one more variable, the last, with
    `lane_count` states. The plan runs once for each joint state of `sliced_variables`. A `Planner` builds it.

    Parameters
    ----------
    reduced_model : ReducedModel
        The factors and variables to eliminate.
    output_spec : OutputSpec
        The outputs to compute.
    order : EliminationOrder
        The order of elimination.
    lane_count : int, default 1
        The number of rows that one run processes.
    sliced_variables : tuple of int, default ()
        The indices of the variables to condition on.
    minimizes_memory : bool, default False
        Whether independent steps must run in sequence, so that fewer tables are needed at once. A sliced plan's do.
    merges_buckets : bool, default False
        Whether a large table has several variables summed in one step, where that is likely to be cheaper.

    Attributes
    ----------
    leaf_count, factor_count : int
        The number of leaves, and how many of the first ones are factors.
    lane_count, slice_count : int
        The number of rows in one run, and the number of joint states of `sliced_variables`.
    term_count : float
        The number of products in all passes over one slice.
    operations, memory : float
        The estimated cost of all slices on the CPU, and the bytes that one run needs.
    variables, nodes, axes : ndarray
        The records from which kernels run the plan, as described in `sepset_kernels.exact.program`. This and the
        following attributes are provisional.
    steps : ndarray of shape (leaf_count - 1,)
        The node indices of the steps, in upward order.
    concurrent_schedule : object or None
        The groups of `steps` that may run concurrently, or None if each step must follow the previous one.
    traceback_steps : ndarray
        The steps that assign variables, from the root down. Only a plan that needs a traceback has them.
    cell_starts : ndarray of shape (factor_count + 1,)
        The offset of each factor's counts, and their total size. Only a plan that needs counts has them.
    buffer_size, offset_count, max_width : int
        The lengths of a workspace's buffer, offset table and scratch row.
    root_offset : int
        The offset of the root's values in the buffer.
    is_single_call : bool
        Whether the passes run in one kernel call, on the caller's thread.
    has_clamps : bool
        Whether some factors must be loaded again for each run.
    """

    def __init__(
        self,
        reduced_model: ReducedModel,
        output_spec: OutputSpec,
        order: EliminationOrder,
        lane_count: int = 1,
        sliced_variables: tuple[int, ...] = (),
        minimizes_memory: bool = False,
        merges_buckets: bool = False,
    ) -> None:
        self.reduced_model = reduced_model
        self.output_spec = output_spec
        self.lane_count = lane_count
        self.sliced_variables = sliced_variables
        self.merges_buckets = merges_buckets
        self.has_clamps = reduced_model.has_clamps or bool(sliced_variables)
        variables = create_variable_records(reduced_model, output_spec)
        variables["clique_size"] = order.clique_sizes
        variables["size"][-1] = lane_count
        self.slice_count = math.prod([int(variables["size"][index]) for index in sliced_variables])
        for variable_index in sliced_variables:
            variables["size"][variable_index] = 1
            variables["is_clamped"][variable_index] = True
        if merges_buckets:
            variables["clique_size"] /= self.slice_count  # the large cliques usually contain the sliced variables
        self.variables = variables

        self._build_tree(order)
        upward_term_count, entry_count = order_axes(
            variables, self.nodes, self.axes, np.empty(variables.size, np.int64)
        )
        self.is_single_call = upward_term_count < _MAX_SINGLE_CALL_TERM_COUNT and not sliced_variables
        self.concurrent_schedule: Schedule | None = None
        if not (self.is_single_call or minimizes_memory or sliced_variables):
            self.concurrent_schedule = build_concurrent_schedule(self.nodes)
        self._allocate_buffer(use_stacks=entry_count > _SMALL_TABLE_ENTRY_COUNT * self.leaf_count)
        self.root_offset: int = self.nodes["value_offset"].item(-1)

        cost_multiplier = 3 if output_spec.needs_downward_pass else 1  # a downward pass costs two upward passes
        self.term_count = cost_multiplier * upward_term_count
        upward_operations = (
            OPERATIONS_PER_TERM * upward_term_count
            + OPERATIONS_PER_ENTRY * entry_count
            + OPERATIONS_PER_STEP * self.leaf_count
        )
        self.operations = self.slice_count * cost_multiplier * upward_operations
        self.operations += _OPERATIONS_PER_SLICE * (self.slice_count - 1)
        # The root's table is normalized into a copy, and is averaged with those of other slices.
        root_copies_size = 3 * self.nodes["size"].item(-1)
        self.memory: float = 8.0 * (self.buffer_size + self.offset_count + root_copies_size) + self.nodes.nbytes

        if output_spec.needs_counts:
            self.cell_starts: Indices = reduced_model.form.cell_starts()
        if output_spec.needs_traceback:
            is_traced = self.nodes["is_maximized"] | (not output_spec.maximized_variables)
            has_choice = (self.nodes["summed_size"] > 1) & is_traced
            self.traceback_steps: Indices = self.steps[has_choice[self.steps]][::-1].copy()

    def list_steps(self) -> list[ContractionStep]:
        """List the steps of the upward pass.

        Returns
        -------
        list of ContractionStep
            The steps, each after those that compute its operands. The result of the last is the root.
        """
        operands = self.nodes[["operand_a", "operand_b", "is_maximized"]][self.steps].tolist()
        return [ContractionStep(result, *fields) for result, fields in zip(self.steps.tolist(), operands, strict=True)]

    def get_variables(self, table_index: int) -> tuple[int, ...]:
        """Return the variables of a table.

        Parameters
        ----------
        table_index : int
            The index of a leaf, or of the result of a step.

        Returns
        -------
        tuple of int
            The model's index of the variable along each axis. A variable with one state has no axis.
        """
        axis_start = self.nodes["axis_start"].item(table_index)
        return tuple(self.axes[axis_start : axis_start + self.nodes["rank"].item(table_index)].tolist())

    def get_shape(self, table_index: int) -> tuple[int, ...]:
        """Return the shape of a table.

        Parameters
        ----------
        table_index : int
            The index of a leaf, or of the result of a step.

        Returns
        -------
        tuple of int
            The length of each axis.
        """
        return tuple(self.variables["size"][list(self.get_variables(table_index))].tolist())

    def build_offset_table(self, include_steps: bool = True) -> Indices:
        """Build the lists through which kernels gather the leaves and scatter the steps. This is provisional.

        Parameters
        ----------
        include_steps : bool, default True
            Whether the lists of the steps follow those of the leaves.

        Returns
        -------
        ndarray
            The offset table that `sepset_kernels.exact.offset_tables` describes.
        """
        form = self.reduced_model.form
        nodes = self.nodes if include_steps else self.nodes[: self.leaf_count]
        offset_count = self.offset_count if include_steps else self.nodes["list_offset"].item(self.leaf_count)
        offset_table = np.empty(offset_count, np.int64)
        variables = copy_records(self.variables)  # the kernel overwrites them, and threads may call this concurrently
        fill_offset_table(
            form.scope_starts,
            form.scope_variables,
            variables,
            self.reduced_model.feasible_states,
            nodes,
            self.axes,
            offset_table,
        )
        return offset_table

    def _build_tree(self, order: EliminationOrder) -> None:
        variables = self.variables
        form = self.reduced_model.form
        factor_mask = self.reduced_model.factor_mask
        retained_variables = self.output_spec.retained_variables
        self.factor_count = int(np.count_nonzero(factor_mask))
        max_leaf_count = self.factor_count + 2 * int(np.count_nonzero(variables["is_included"])) + 2
        nodes = np.zeros(2 * max_leaf_count, NODE_DTYPE)
        # Every axis has at least two states, so log2 of the largest clique bounds the rank of a table. The unused
        # pages of `axes` are never touched.
        has_clique_sizes = order.entry_count > _MIN_ENTRY_COUNT_FOR_CLIQUE_BOUND
        max_clique_size = order.clique_sizes.max() if has_clique_sizes else order.entry_count
        max_rank = int(math.log2(max_clique_size + 1)) + len(retained_variables) + 2
        if self.merges_buckets:
            max_rank *= 2  # a table can then have the variables of several cliques
        self.axes: Indices = np.empty(2 * max_leaf_count * (max_rank + 1), np.int64)
        needs_counts = self.output_spec.needs_counts
        self.leaf_count = create_leaves(
            form.scope_starts, form.scope_variables, factor_mask, needs_counts, variables, nodes, self.axes
        )
        self.nodes = nodes[: 2 * self.leaf_count - 1]
        bucket_heads = np.empty(self.leaf_count + variables.size, np.int64)
        build_tree(self.leaf_count, order.sequence, self.merges_buckets, variables, self.nodes, self.axes, bucket_heads)
        if retained_variables:
            root_axes = [index for index in (*retained_variables, variables.size - 1) if variables["size"][index] > 1]
            axis_start = self.nodes["axis_start"][-1]
            self.axes[axis_start : axis_start + len(root_axes)] = root_axes

    def _allocate_buffer(self, use_stacks: bool) -> None:
        """Assign the tables' offsets. Small tables use no stacks, since their steps are faster in creation order."""
        self.steps: Indices = np.empty(self.leaf_count - 1, np.int64)
        needs_values = self.output_spec.needs_downward_pass or self.output_spec.needs_traceback
        self.buffer_size, self.offset_count, self.max_width = allocate_tables(
            self.nodes, self.steps, needs_values or not use_stacks, not use_stacks
        )
        if use_stacks and not self.output_spec.needs_traceback:
            pending_steps = np.empty(self.leaf_count, np.int64)
            permanent_size = self.buffer_size
            self.buffer_size = allocate_stacked_tables(
                self.nodes, self.steps, pending_steps, permanent_size, not needs_values
            )
            if self.concurrent_schedule is not None:
                self._reallocate_for_concurrency(self.concurrent_schedule, permanent_size, not needs_values)
        if self.concurrent_schedule is not None:
            self.steps = self.concurrent_schedule.steps

    def _reallocate_for_concurrency(self, schedule: Schedule, permanent_size: int, has_temporary_values: bool) -> None:
        """Move the tables from the stacks to where `schedule` needs them, or drop it if that takes too much memory."""
        steps = schedule.steps
        table_sizes = self.nodes["size"][steps] * (self.nodes["needs_adjoint"][steps] | has_temporary_values)
        offsets, temporary_size = allocate_level_tables(schedule, table_sizes)
        max_growth = max(_MAX_CONCURRENCY_GROWTH_FRACTION * self.buffer_size, _MAX_CONCURRENCY_GROWTH_ENTRY_COUNT)
        if permanent_size + temporary_size > self.buffer_size + max_growth:
            self.concurrent_schedule = None
            return
        self.nodes["value_offset" if has_temporary_values else "adjoint_offset"][steps] = permanent_size + offsets
        self.buffer_size = permanent_size + temporary_size

    def __repr__(self) -> str:
        slice_text = f" in {self.slice_count:,} slices" if self.sliced_variables else ""
        cost_text = f"{self.operations:.2g} operations, {format_byte_size(self.memory)}"
        return f"<Plan of {self.steps.size:,} steps{slice_text}: {cost_text}>"
