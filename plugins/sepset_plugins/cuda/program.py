"""The description of a plan in the GPU's memory, which all its workspaces share."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sepset import toolkit
from sepset_kernels.cuda import contraction, leaf_tables, traceback
from sepset_kernels.cuda.runtime import DeviceArray, Stream
from sepset_kernels.jit import Floats, Indices
from sepset_plugins.cuda.operations import OperationList


class DeviceProgram:
    """The operations and the leaves of a plan, as read-only arrays on the GPU. They do not depend on table values."""

    def __init__(self, plan: toolkit.Plan, is_maximizing: bool) -> None:
        self._plan = plan
        self.operation_list = OperationList(plan)
        if is_maximizing:
            self.operation_list.operations[:, contraction.IS_MAXIMIZED] = 1
        self._leaf_fields, multipliers = _describe_leaves(plan, self.operation_list.leaf_scale_offsets)
        operations, self.lists, self.scale_list, self.leaves, self.multipliers, self.offset_table = _upload_arrays(
            self.operation_list.operations,
            self.operation_list.lists,
            np.array(self.operation_list.scale_list, np.int64),
            self._leaf_fields,
            multipliers,
            plan.build_offset_table(include_steps=False),
        )
        self.operations = [operations[start:] for start in range(0, operations.size, contraction.OPERATION_FIELD_COUNT)]

    @cached_property
    def traceback_arrays(self) -> list[DeviceArray]:
        """The arguments `steps` and `axes` of `trace_best_assignment`."""
        plan = self._plan
        steps = plan.nodes[plan.traceback_steps]
        a = plan.nodes[steps["operand_a"]]
        b = plan.nodes[steps["operand_b"]]
        fields = np.empty((steps.size, traceback.STEP_FIELD_COUNT), np.int64)
        fields[:, traceback.A_OFFSET] = a["value_offset"]
        fields[:, traceback.B_OFFSET] = b["value_offset"]
        fields[:, traceback.A_AXIS_START] = a["axis_start"]
        fields[:, traceback.A_AXIS_STOP] = a["axis_start"] + a["rank"]
        fields[:, traceback.B_AXIS_START] = b["axis_start"]
        fields[:, traceback.B_AXIS_STOP] = b["axis_start"] + b["rank"]
        fields[:, traceback.SUMMED_AXIS_START] = a["axis_start"] + steps["block_rank"]
        fields[:, traceback.SUMMED_AXIS_STOP] = a["axis_start"] + steps["block_rank"] + steps["summed_rank"]
        fields[:, traceback.SUMMED_SIZE] = steps["summed_size"]
        fields[:, traceback.A_STRIDE] = steps["width"]
        fields[:, traceback.B_STRIDE] = np.where(steps["is_elementwise"], steps["width"], 1)
        axes = plan.axes[: plan.nodes["rank"].sum()]
        return _upload_arrays(fields, np.column_stack([axes, plan.variables["size"][axes]]))

    def list_output_leaves(self, output_starts: Indices) -> tuple[Indices, Indices]:
        """Return the arguments `leaves` and `entries` of `add_leaf_posteriors`, on the host."""
        nodes = self._plan.nodes[: self._plan.leaf_count]
        has_adjoint = nodes["needs_adjoint"]
        leaves = self._leaf_fields[has_adjoint]
        leaves[:, leaf_tables.TABLE_START] = output_starts[nodes["source"][has_adjoint]]
        leaves = leaves[leaves[:, leaf_tables.TABLE_START] >= 0]
        entry_counts = leaves[:, leaf_tables.ENTRY_COUNT]
        entry_leaves = np.arange(len(leaves)).repeat(entry_counts)
        entry_indices = np.arange(entry_leaves.size) - (entry_counts.cumsum() - entry_counts)[entry_leaves]
        return leaves, np.column_stack([entry_leaves, entry_indices])


def _describe_leaves(plan: toolkit.Plan, scale_offsets: list[int]) -> tuple[Indices, Floats]:
    """Return the fields and the multiplier of each factor, indicator and table of ones."""
    nodes = plan.nodes[: plan.leaf_count]
    form = plan.reduced_model.form
    sources = nodes["source"]
    is_factor = nodes["is_factor"]
    is_indicator = ~is_factor & (sources >= 0)
    table_starts = np.full(nodes.size, -1)
    table_starts[is_factor] = form.table_starts[sources[is_factor]]
    table_starts[is_indicator] = form.log_tables.size + plan.variables["start"][sources[is_indicator]]
    multipliers = np.ones(nodes.size)
    multipliers[is_factor] = form.multipliers[sources[is_factor]]

    fields = np.empty((nodes.size, leaf_tables.LEAF_FIELD_COUNT), np.int64)
    fields[:, leaf_tables.VALUE_OFFSET] = nodes["value_offset"]
    fields[:, leaf_tables.ADJOINT_OFFSET] = nodes["adjoint_offset"]
    fields[:, leaf_tables.SCALE_OFFSET] = scale_offsets
    fields[:, leaf_tables.LIST_OFFSET] = nodes["list_offset"]
    fields[:, leaf_tables.ENTRY_COUNT] = nodes["size"] // nodes["lane_count"]
    fields[:, leaf_tables.LANE_COUNT] = nodes["lane_count"]
    fields[:, leaf_tables.CLAMP_COUNT] = np.where(sources >= 0, nodes["clamp_count"], 0)
    fields[:, leaf_tables.COLUMN] = np.where(is_indicator & (nodes["clamp_count"] == 0), nodes["column"], -1)
    fields[:, leaf_tables.TABLE_START] = table_starts
    return fields, multipliers


def _upload_arrays(*arrays: NDArray[Any]) -> list[DeviceArray]:
    """Copy `arrays` to the GPU, and wait, so that any stream can read them."""
    stream = Stream()
    device_arrays = [stream.upload_array(array) for array in arrays]
    stream.synchronize()
    return device_arrays
