"""The tables of one run of a plan on the GPU, and the launches that fill them."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sepset import toolkit
from sepset_kernels.cuda import contraction, leaf_tables, traceback
from sepset_kernels.cuda.runtime import DeviceArray, Launch, Stream
from sepset_kernels.jit import Codes, Floats, Indices
from sepset_kernels.semirings import LINEAR, Semiring
from sepset_plugins.cuda.operations import MAX_LAUNCH_TERM_COUNT
from sepset_plugins.cuda.program import DeviceProgram

_LAUNCH_TERM_COUNT = 2e6  # the work that takes as long as a launch
_LANES_PER_PART = 256  # which one thread adds up
_MAX_PARTIAL_COUNT_SIZE = 1 << 24


class _OutputArrays(NamedTuple):
    """The arrays through which posteriors are read, for one layout of the output."""

    output_starts: Indices
    leaves: DeviceArray
    leaf_count: int
    entries: DeviceArray
    entry_count: int
    part_count: int
    partial_sums: DeviceArray
    sums: DeviceArray


class CudaWorkspace(toolkit.Workspace):
    """A workspace on the GPU, with a stream of its own. From the second run on, it replays CUDA graphs."""

    def __init__(self, plan: toolkit.Plan, semiring: Semiring, program: DeviceProgram) -> None:
        super().__init__(plan, semiring)
        self._program = program
        self._is_linear = int(semiring is LINEAR and not plan.output_spec.maximized_variables)
        self._stream = stream = Stream()
        operation_list = program.operation_list
        form = plan.reduced_model.form
        self._buffer = stream.allocate_array(operation_list.buffer_size)
        self._scales = stream.allocate_array(operation_list.scale_count)
        self._device_log_scales = stream.allocate_array(plan.lane_count)
        self._device_row_weights = stream.allocate_array(plan.lane_count)
        self._range_flag = stream.allocate_array(1, np.int32)
        self._log_tables = stream.allocate_array(form.log_tables.size + form.state_count)
        self._soft_evidence = self._log_tables[form.log_tables.size :]
        self._device_codes = stream.allocate_array(0, np.int16)
        self._output_arrays: _OutputArrays | None = None
        self._has_tables = False
        self._has_soft_evidence = False
        self._replays: dict[range, Callable[[], None] | None] = {}
        self._log_scales = np.zeros(plan.lane_count)
        stream.clear_array(self._log_tables)
        stream.write_array(self._buffer[operation_list.unit_offset :], np.full(1, float(self._is_linear)))

    def run_upward_pass(self) -> None:
        """Load the evidence, and compute every table up to the root."""
        self._run_operations(self._program.operation_list.upward_count)

    def add_posteriors(self, output_starts: Indices, out: Floats) -> None:
        """Run both passes, and add the posterior of each factor or variable to `out` at its `output_starts` entry."""
        program = self._program
        stream = self._stream
        lane_count = self.plan.lane_count
        self._run_operations(len(program.operation_list.thread_counts))
        arrays = self._get_output_arrays(output_starts, out.size)
        stream.write_array(self._device_row_weights, self.row_weights)
        stream.clear_array(arrays.partial_sums)
        stream.launch_kernel(
            leaf_tables.compute_leaf_posteriors,
            arrays.leaf_count * lane_count,
            (arrays.leaves, arrays.leaf_count, self._device_row_weights, lane_count, self._is_linear, self._buffer),
        )
        stream.launch_kernel(
            leaf_tables.add_leaf_posteriors,
            arrays.entry_count * arrays.part_count,
            (
                arrays.leaves,
                arrays.entries,
                arrays.entry_count,
                program.offset_table,
                self._device_codes,
                lane_count,
                arrays.part_count,
                self._buffer,
                arrays.partial_sums,
            ),
        )
        stream.launch_kernel(
            leaf_tables.sum_rows, out.size, (arrays.partial_sums, out.size, arrays.part_count, arrays.sums)
        )
        out += stream.read_array(arrays.sums)

    def invalidate_tables(self) -> None:
        """Make the next run copy the model's tables again."""
        self._has_tables = False

    def get_log_total(self) -> float:
        """Return the log of the root's value, for a plan with one row and no retained variables."""
        log_totals, _ = self.compute_root_posterior()
        return float(log_totals[0])

    def compute_root_posterior(self) -> tuple[Floats, Floats]:
        """Return each row's log total, and the posterior of the retained variables' feasible states."""
        root = self.plan.nodes[-1]
        table = self._stream.read_array(self._buffer[self.plan.root_offset :][: int(root["size"])])
        return toolkit.normalize_root_table(
            table.reshape(-1, root["lane_count"]), self._log_scales, not self._is_linear
        )

    def trace_assignment(self, choices: Indices, fixed_count: int, regrets: Floats) -> Codes:
        """Return the reduced codes of the best assignment that starts with the first `fixed_count` choices."""
        plan = self.plan
        reduced_codes = np.zeros(plan.variables.size, np.int32)
        if not choices.size:
            return reduced_codes[:, None]
        stream = self._stream
        steps, axes = self._program.traceback_arrays
        device_choices = stream.upload_array(choices)
        device_codes = stream.upload_array(reduced_codes)
        device_regrets = stream.allocate_array(plan.nodes["summed_size"][plan.traceback_steps].sum())
        arguments = (steps, choices.size, axes, self._buffer, device_choices, fixed_count, device_regrets, device_codes)
        stream.launch_kernel(traceback.trace_best_assignment, 1, arguments)
        choices[:] = stream.read_array(device_choices)
        regrets[:] = stream.read_array(device_regrets[: regrets.size])
        return stream.read_array(device_codes)[:, None]

    def _run_operations(self, operation_count: int) -> None:
        """Load the leaves and run the first operations, or raise `LinearRangeError`."""
        program = self._program
        stream = self._stream
        self._load_leaves()
        chunks = list(self._iter_chunks(operation_count))
        for chunk_index, chunk in enumerate(chunks):
            if chunk_index:
                self._require_valid_range()  # this waits, so that an interrupt need not wait for a long queue
            self._launch_chunk(chunk)
            if self.pool is not None and self.plan.lane_count == 1:
                self.pool.advance(self.plan.term_count / len(chunks))
        lane_count = self.plan.lane_count
        stream.launch_kernel(
            contraction.sum_log_scales,
            lane_count,
            (
                program.scale_list,
                program.scale_list.size // 2,
                self.plan.leaf_count,
                self._scales,
                self._is_linear,
                lane_count,
                self._device_log_scales,
            ),
        )
        self._require_valid_range()
        self._log_scales = stream.read_array(self._device_log_scales)
        if not self.plan.reduced_model.is_feasible:
            self._log_scales.fill(-math.inf)

    def _load_leaves(self) -> None:
        """Copy whatever has changed to the GPU, reset the scales, and fill the leaves."""
        stream = self._stream
        form = self.plan.reduced_model.form
        if not self._has_tables:
            stream.write_array(self._log_tables, form.log_tables)
            self._has_tables = True
        if self.log_weights is not None:
            self._has_soft_evidence = True
            stream.write_array(self._soft_evidence, self.log_weights)
        elif self._has_soft_evidence:
            stream.clear_array(self._soft_evidence)
            self._has_soft_evidence = False
        if self._device_codes.size < self.codes.size:
            self._device_codes = stream.allocate_array(self.codes.size, np.int16)
        stream.write_array(self._device_codes, self.codes)

        stream.clear_array(self._range_flag)
        scale_count = self._scales.size
        stream.launch_kernel(
            contraction.fill_array, scale_count, (self._scales, scale_count, 0.0 if self._is_linear else -math.inf)
        )
        program = self._program
        arguments = (
            program.leaves,
            self.plan.leaf_count,
            program.multipliers,
            program.offset_table,
            self._log_tables,
            self._device_codes,
            self.plan.lane_count,
            self._is_linear,
            self._buffer,
            self._scales,
            self._range_flag,
        )
        stream.launch_kernel(leaf_tables.load_leaves, self.plan.leaf_count * self.plan.lane_count, arguments)

    def _iter_chunks(self, operation_count: int) -> Iterator[range]:
        """Split the first operations into ranges that each take a fraction of a second."""
        term_counts = np.array(self._program.operation_list.term_counts[:operation_count]) + _LAUNCH_TERM_COUNT
        chunk_indices = (term_counts.cumsum() - term_counts) // MAX_LAUNCH_TERM_COUNT
        start = 0
        for stop in [*(np.flatnonzero(np.diff(chunk_indices)) + 1).tolist(), operation_count]:
            yield range(start, stop)
            start = stop

    def _launch_chunk(self, chunk: range) -> None:
        """Launch a range of operations: one by one in the first run, and as a CUDA graph in later ones."""
        if chunk not in self._replays:
            for launch in self._iter_launches(chunk):
                self._stream.launch_kernel(*launch)
            self._replays[chunk] = None
            return
        replay_launches = self._replays[chunk]
        if replay_launches is None:
            replay_launches = self._stream.record_launches(self._iter_launches(chunk))
            self._replays[chunk] = replay_launches
        replay_launches()

    def _iter_launches(self, chunk: range) -> Iterator[Launch]:
        program = self._program
        kernel = contraction.contract_log_tables
        arrays: tuple[Any, ...] = (program.lists, self._buffer, self._scales)
        if self._is_linear:
            kernel = contraction.contract_linear_tables
            arrays += (self._range_flag,)
        for index in chunk:
            yield kernel, program.operation_list.thread_counts[index], (program.operations[index], *arrays)

    def _require_valid_range(self) -> None:
        if self._stream.read_array(self._range_flag)[0]:
            raise toolkit.LinearRangeError

    def _get_output_arrays(self, output_starts: Indices, output_size: int) -> _OutputArrays:
        """Return the arrays for a layout of the output. The most recent ones are reused."""
        arrays = self._output_arrays
        if arrays is not None and np.array_equal(arrays.output_starts, output_starts):
            return arrays
        stream = self._stream
        leaves, entries = self._program.list_output_leaves(output_starts)
        part_count = max(
            min(self.plan.lane_count // _LANES_PER_PART, _MAX_PARTIAL_COUNT_SIZE // max(output_size, 1)), 1
        )
        self._output_arrays = _OutputArrays(
            output_starts.copy(),
            stream.upload_array(leaves),
            len(leaves),
            stream.upload_array(entries),
            len(entries),
            part_count,
            stream.allocate_array(output_size * part_count),
            stream.allocate_array(output_size),
        )
        return self._output_arrays
