"""Translation of the steps of a plan to operations of the GPU's contraction kernels.

A step becomes one operation in the upward pass, and one for each operand's adjoint in the downward pass. A long sum
with few results would occupy few threads, so it becomes a chain of operations over tables of partial sums.
"""

import math
from typing import NamedTuple

import numpy as np

from sepset import toolkit
from sepset_kernels.cuda.contraction import OUTPUTS_PER_ITERATION

_PARALLEL_ENTRY_COUNT = 1 << 20  # a result of this size occupies a large GPU
_MAX_PARTIAL_ENTRY_COUNT = 1 << 23
_MAX_SERIAL_TERM_COUNT = 64  # a longer sum with few results is split
_MIN_SERIAL_TERM_COUNT = 32  # of each partial sum
_MIN_THREAD_COUNT = 1 << 15  # threads get several outputs only if this many remain
_MAX_OUTPUT_COUNT = 16  # of one thread, over which its index arithmetic is amortized
_MAX_FIRST_OUTPUT_AXIS_SIZE = 64
_MAX_TERMS_PER_THREAD = 256  # a thread with more needs no further outputs
_SAMPLED_THREAD_COUNT = 128  # more would contend for the atomic update of a scale
MAX_LAUNCH_TERM_COUNT = 5e10
"""The work of one launch, and between two checks for an interrupt. It takes a fraction of a second."""

type _Axis = tuple[int, int, int, int]
"""The size of a variable, and its strides in the result, in `x` and in `y`."""


class _Table(NamedTuple):
    """The location and the layout of a table in the buffer."""

    offset: int
    strides: dict[int, int]
    """The stride of each variable, from the innermost to the outermost, without the row variable."""
    size: int
    lane_count: int
    scale_offset: int


class OperationList:
    """The operations that run a plan.

    Attributes
    ----------
    operations, lists : ndarray
        The arrays that `sepset_kernels.cuda.contraction` describes.
    thread_counts, term_counts : list
        The number of threads and of products of each operation.
    upward_count : int
        The number of operations in the upward pass, which precede the others.
    buffer_size, scale_count : int
        The sizes of the buffer and of the scales.
    unit_offset : int
        The offset in the buffer of an entry that must hold the semiring's one.
    leaf_scale_offsets : list of int
        The offset in the scales of each leaf's log scale.
    scale_list : list of int
        The argument of `sum_log_scales`.
    """

    def __init__(self, plan: toolkit.Plan) -> None:
        self._sizes: list[int] = plan.variables["size"].tolist()
        self._records: list[tuple[int, ...]] = []
        self._lists: list[int] = []
        self._list_ranges: dict[tuple[bool, tuple[_Axis, ...]], tuple[int, int]] = {}
        self._is_maximized = False
        self.thread_counts: list[int] = []
        self.term_counts: list[float] = []
        self.unit_offset = plan.buffer_size
        self.buffer_size = plan.buffer_size + 1
        # The first scales are never written. They belong to the leaves, which are loaded with a maximum of one.
        self.scale_count = plan.lane_count
        self._unit_table = _Table(self.unit_offset, {}, 1, 1, 0)
        self.scale_list: list[int] = []

        tables = self._describe_tables(plan)
        self.leaf_scale_offsets = [self._allocate_scales(table.lane_count) for table in tables[: plan.leaf_count]]
        steps = plan.list_steps()
        for step in steps:
            self._is_maximized = step.is_maximized
            result = self._add_contraction(tables[step.result], tables[step.operand_a], tables[step.operand_b])
            tables[step.result] = result
        del self.scale_list[-2:]  # nothing divides by the root's scale
        self.upward_count = len(self._records)
        if plan.output_spec.needs_downward_pass:
            upward_scale_list = self.scale_list.copy()
            self._add_downward_pass(plan, steps, tables)
            self.scale_list = upward_scale_list
        self.operations = np.array(self._records, np.int64)
        self.lists = np.array(self._lists, np.int64)

    def _describe_tables(self, plan: toolkit.Plan) -> list[_Table]:
        """Return the layout of each node's values."""
        nodes = plan.nodes
        axes = plan.axes[: nodes["rank"].sum()].tolist()
        tables = []
        for axis_start, rank, lane_count, offset in nodes[
            ["axis_start", "rank", "lane_count", "value_offset"]
        ].tolist():
            axis_stop = axis_start + rank - (lane_count > 1)
            tables.append(self._create_table(offset, axes[axis_start:axis_stop][::-1], lane_count))
        return tables

    def _create_table(self, offset: int, variables: list[int], lane_count: int) -> _Table:
        """Return a contiguous, unscaled table over `variables`, of which the first is the innermost."""
        strides = {}
        stride = lane_count
        for variable in variables:
            strides[variable] = stride
            stride *= self._sizes[variable]
        return _Table(offset, strides, stride, lane_count, 0)

    def _allocate_scales(self, lane_count: int) -> int:
        offset = self.scale_count
        self.scale_count += lane_count
        self.scale_list += (offset, int(lane_count > 1))
        return offset

    def _add_downward_pass(
        self, plan: toolkit.Plan, steps: list[toolkit.ContractionStep], tables: list[_Table]
    ) -> None:
        """Add the operations that compute each operand's adjoint from its sibling and the adjoint of their result."""
        needs_adjoint = plan.nodes["needs_adjoint"].tolist()
        adjoint_offsets = plan.nodes["adjoint_offset"].tolist()
        adjoints = {steps[-1].result: self._unit_table}
        for step in reversed(steps):
            for operand, sibling in ((step.operand_a, step.operand_b), (step.operand_b, step.operand_a)):
                if needs_adjoint[operand]:
                    out = tables[operand]._replace(offset=adjoint_offsets[operand])
                    adjoints[operand] = self._add_contraction(out, adjoints[step.result], tables[sibling])

    def _add_contraction(self, out: _Table, x: _Table, y: _Table) -> _Table:
        """Add the operations that sum the product of `x` and `y` into `out`, and return `out` with its scale."""
        if y.size > x.size:
            x, y = y, x
        scratch_offset = self.unit_offset + 1
        while True:
            summed_variables = [variable for variable in x.strides | y.strides if variable not in out.strides]
            kept_variables = self._choose_partial_variables(out.size, summed_variables)
            if not kept_variables:
                return self._add_operation(out, x, y, summed_variables)
            variables = sorted([*out.strides, *kept_variables], key=lambda variable: x.strides.get(variable, x.size))
            partial_sums = self._create_table(scratch_offset, variables, out.lane_count)
            scratch_offset += partial_sums.size
            self.buffer_size = max(self.buffer_size, scratch_offset)
            x = self._add_operation(partial_sums, x, y, summed_variables[len(kept_variables) :])
            y = self._unit_table

    def _choose_partial_variables(self, entry_count: int, summed_variables: list[int]) -> list[int]:
        """Return the first `summed_variables`, if a table of partial sums should keep them."""
        term_count = math.prod([self._sizes[variable] for variable in summed_variables])
        kept_variables: list[int] = []
        if term_count <= _MAX_SERIAL_TERM_COUNT:
            return kept_variables
        for variable in summed_variables:
            size = self._sizes[variable]
            if entry_count >= _PARALLEL_ENTRY_COUNT or entry_count * size > _MAX_PARTIAL_ENTRY_COUNT:
                break
            if term_count == size or (kept_variables and term_count < size * _MIN_SERIAL_TERM_COUNT):
                break
            kept_variables.append(variable)
            entry_count *= size
            term_count //= size
        return kept_variables

    def _add_operation(self, out: _Table, x: _Table, y: _Table, summed_variables: list[int]) -> _Table:
        """Add one operation, in as many launches as its length requires, and return `out` with its scale."""
        sizes = self._sizes
        x_strides = x.strides
        y_strides = y.strides
        out_axes = [
            (sizes[variable], stride, x_strides.get(variable, 0), y_strides.get(variable, 0))
            for variable, stride in out.strides.items()
        ]
        term_axes = [
            (sizes[variable], 0, x_strides.get(variable, 0), y_strides.get(variable, 0))
            for variable in summed_variables
        ]
        term_count = math.prod([axis[0] for axis in term_axes])
        output_axes = _pop_output_axes(out_axes, out.size, term_count)
        thread_count = out.size // math.prod([axis[0] for axis in output_axes])
        axis_start = len(self._lists)
        for axis in _merge_axes(out_axes):
            self._lists += axis
        axis_range = (axis_start, len(self._lists))
        list_ranges = (*axis_range, *self._get_list(output_axes, True), *self._get_list(term_axes, False))

        scale_offset = self._allocate_scales(out.lane_count)
        sample_interval = (thread_count // out.lane_count // _SAMPLED_THREAD_COUNT) | 1  # odd, to vary every axis
        fields = (  # in the order of their indices
            out.lane_count,
            *list_ranges,
            out.offset,
            x.offset,
            y.offset,
            int(x.lane_count > 1),
            int(y.lane_count > 1),
            scale_offset,
            x.scale_offset,
            y.scale_offset,
            sample_interval,
            int(self._is_maximized),
        )
        terms_per_thread = out.size // thread_count * term_count
        threads_per_launch = max(int(MAX_LAUNCH_TERM_COUNT // terms_per_thread), _PARALLEL_ENTRY_COUNT)
        for thread_start in range(0, thread_count, threads_per_launch):
            thread_stop = min(thread_start + threads_per_launch, thread_count)
            self._records.append((thread_start, thread_stop, *fields))
            self.thread_counts.append(thread_stop - thread_start)
            self.term_counts.append(float(thread_stop - thread_start) * terms_per_thread)
        return _Table(out.offset, out.strides, out.size, out.lane_count, scale_offset)

    def _get_list(self, axes: list[_Axis], is_output_list: bool) -> tuple[int, int]:
        """Return the range of the list that has the offsets of each joint state of `axes`. Equal lists are shared."""
        key = (is_output_list, tuple(axes))
        list_range = self._list_ranges.get(key)
        if list_range is not None:
            return list_range
        offsets = [(0, 0, 0)]
        for size, out_stride, x_stride, y_stride in axes:
            offsets = [
                (out_offset + state * out_stride, x_offset + state * x_stride, y_offset + state * y_stride)
                for state in range(size)
                for out_offset, x_offset, y_offset in offsets
            ]
        if is_output_list:
            offsets += offsets[-1:] * (-len(offsets) % OUTPUTS_PER_ITERATION)
        start = len(self._lists)
        for item in offsets:
            self._lists += item if is_output_list else item[1:]
        self._list_ranges[key] = (start, len(self._lists))
        return start, len(self._lists)


def _pop_output_axes(axes: list[_Axis], entry_count: int, term_count: int) -> list[_Axis]:
    """Remove and return the axes over which each thread loops.

    Those that `x` lacks come first, since the thread then reuses the larger operand from its cache. The outermost come
    next, so that adjacent threads still access adjacent entries.
    """
    output_axes: list[_Axis] = []
    if entry_count < 2 * _MIN_THREAD_COUNT:
        return output_axes
    output_count = 1
    for axis in sorted(axes, key=lambda axis: (axis[2] != 0, -axis[1])):
        if output_count >= OUTPUTS_PER_ITERATION and output_count * term_count >= _MAX_TERMS_PER_THREAD:
            break
        new_count = output_count * axis[0]
        max_count = _MAX_OUTPUT_COUNT if output_axes else _MAX_FIRST_OUTPUT_AXIS_SIZE
        if new_count <= max_count and entry_count >= new_count * _MIN_THREAD_COUNT:
            output_axes.append(axis)
            axes.remove(axis)
            output_count = new_count
    return output_axes


def _merge_axes(axes: list[_Axis]) -> list[_Axis]:
    """Merge neighboring axes that are contiguous in all three tables, since each axis costs a division."""
    merged_axes = axes[:1]
    for axis in axes[1:]:
        size, out_stride, x_stride, y_stride = merged_axes[-1]
        if axis[1:] == (size * out_stride, size * x_stride, size * y_stride):
            merged_axes[-1] = (size * axis[0], out_stride, x_stride, y_stride)
        else:
            merged_axes.append(axis)
    return merged_axes
