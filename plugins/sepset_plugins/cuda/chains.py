"""A batch of Gibbs chains whose states and counts stay on the GPU."""

from collections.abc import Callable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from sepset_kernels.cuda import gibbs
from sepset_kernels.cuda.runtime import DeviceArray, Launch, Stream
from sepset_kernels.jit import Codes, Floats
from sepset_plugins.cuda.pairwise_graph import PairwiseGraph

_MAX_SINGLE_PRECISION_LOG_ODDS = 100.0  # the sum of a variable's couplings, up to which rounding is negligible
_GRAPH_LAUNCH_COUNT = 64  # about this many launches are replayed at once
_LAUNCH_OPERATIONS = 3e3
_CALL_OPERATIONS = 5e4
_OPERATIONS_PER_UPDATED_STATE = 0.005
_OPERATIONS_PER_BINARY_UPDATE = 0.004
_OPERATIONS_PER_COPIED_STATE = 0.3


class _IsingForm(NamedTuple):
    """A binary model as the log odds of each variable: a field, plus a coupling for each neighbor in state 1."""

    pair_fields: Floats
    """The part of each field that comes from the edges' tables."""
    neighbors: DeviceArray
    couplings: DeviceArray


_ising_forms: WeakKeyDictionary[PairwiseGraph, _IsingForm | None] = WeakKeyDictionary()


class DeviceSums:
    """The number of sweeps that each chain has spent in each state, on the GPU."""

    def __init__(self, stream: Stream, size: int) -> None:
        self._stream = stream
        self.counts = stream.allocate_array(size, np.uint32)
        stream.clear_array(self.counts)

    def fill(self, value: float) -> None:
        """Reset the counts. `value` must be 0."""
        assert value == 0
        self._stream.clear_array(self.counts)


class CudaChains:
    """Chains that implement the `Chains` protocol, including its methods for sums on a device."""

    def __init__(self, graph: PairwiseGraph, log_unaries: Floats, chain_count: int, seed: int) -> None:
        self.count = chain_count
        self.dispersed = True
        self._graph = graph
        self._seed = seed
        self._sweep_index = 0
        self._stream = stream = Stream()
        self._state_size = graph.variable_count * chain_count
        self._log_unaries = stream.upload_array(log_unaries)
        self._states = stream.allocate_array(self._state_size, np.uint8)
        self._control = stream.allocate_array(2, np.uint64)
        self._scratch_sums = self.create_sums()
        self._replays: dict[DeviceSums | None, Callable[[], None]] = {}
        self._replay_sweep_count = max(_GRAPH_LAUNCH_COUNT // graph.color_count, 1)
        self._ising_form = _get_ising_form(graph)
        if self._ising_form is not None:
            fields = log_unaries[:, 1] - log_unaries[:, 0] + self._ising_form.pair_fields
            self._fields = stream.upload_array(fields.astype(np.float32))
            self._packed_counts = stream.allocate_array(self._state_size, np.uint8)
            stream.clear_array(self._packed_counts)
            self._words = self._states.view(np.uint64)
            self._packed_words = self._packed_counts.view(np.uint64)
        self.operations = estimate_sweep_operations(graph, chain_count)
        self.call_operations = _CALL_OPERATIONS + _OPERATIONS_PER_COPIED_STATE * self._state_size

    def set_states(self, codes: Codes) -> None:
        """Start the chains at `codes`, of shape (variable_count, chain_count)."""
        self._stream.write_array(self._states, codes)

    def draw_states(self, start_labels: Codes) -> None:
        """Start each chain with all variables at its item of `start_labels`, or at random states if that is -1."""
        stream = self._stream
        stream.write_array(self._control, np.array([self._seed + 1, 0], np.uint64))
        device_labels = stream.upload_array(start_labels)
        arguments = (
            device_labels,
            self.count,
            self._graph.variable_count,
            self._graph.label_count,
            self._log_unaries,
            self._control,
            self._states,
        )
        stream.launch_kernel(gibbs.initialize_states, self._state_size, arguments)
        stream.synchronize()

    def create_sums(self) -> DeviceSums:
        """Return an accumulator of zeros on the GPU."""
        return DeviceSums(self._stream, self._state_size * self._graph.label_count)

    def advance(self, sweeps: int, sums: DeviceSums | Floats | None) -> None:
        """Run `sweeps` sweeps, and count the states in `sums`, which may be on either device."""
        device_sums = sums if isinstance(sums, DeviceSums) else self._scratch_sums
        if isinstance(sums, np.ndarray):
            device_sums.fill(0)
        max_length = gibbs.MAX_PACKED_COUNT // self._replay_sweep_count * self._replay_sweep_count
        for start in range(0, sweeps, max_length):
            length = min(max_length, sweeps - start)
            self._run_sweeps(length, device_sums)
            if self._ising_form is not None:
                arguments = (self._packed_counts, self._graph.variable_count, self.count, length, device_sums.counts)
                self._stream.launch_kernel(gibbs.flush_packed_counts, self._state_size, arguments)
        if isinstance(sums, np.ndarray):
            counts = self._stream.read_array(device_sums.counts)
            sums += self._graph.remove_padding(counts.reshape(-1, self.count))
        self._stream.synchronize()

    def add_moments(self, segments: list[tuple[list[DeviceSums], int]], moments: Floats) -> None:
        """Add the moments of the chains' sums over each segment of the run to `moments`."""
        stream = self._stream
        state_count = self._graph.log_unaries.size
        device_moments = stream.allocate_array(2 * state_count)
        stream.clear_array(device_moments)
        for windows, sweep_count in segments:
            extra_weight = float(len(windows) - 1)
            arguments = (
                windows[0].counts,
                windows[-1].counts,
                extra_weight,
                state_count,
                self.count,
                float(sweep_count),
            )
            stream.launch_kernel(gibbs.add_count_moments, state_count, (*arguments, device_moments))
        moments += self._graph.remove_padding(stream.read_array(device_moments).reshape(-1, 2))

    def codes(self) -> Codes:
        """Return the states, as (variable_count, chain_count)."""
        return self._stream.read_array(self._states).reshape(-1, self.count).astype(np.int32)

    def _run_sweeps(self, sweep_count: int, sums: DeviceSums) -> None:
        """Queue sweeps, as CUDA graphs where they fill one."""
        stream = self._stream
        replay_key = sums if self._ising_form is None else None  # the binary kernel does not refer to `sums`
        for start in range(0, sweep_count, self._replay_sweep_count):
            length = min(self._replay_sweep_count, sweep_count - start)
            stream.write_array(self._control, np.array([self._seed, self._sweep_index], np.uint64))
            if length == self._replay_sweep_count and self._sweep_index:
                if replay_key not in self._replays:
                    self._replays[replay_key] = stream.record_launches(self._iter_launches(length, sums))
                self._replays[replay_key]()
            else:
                for launch in self._iter_launches(length, sums):
                    stream.launch_kernel(*launch)
            self._sweep_index += length

    def _iter_launches(self, sweep_count: int, sums: DeviceSums) -> Iterator[Launch]:
        for sweep_offset in range(sweep_count):
            for variables in self._graph.device_color_variables:
                yield self._build_launch(variables, sweep_offset, sums)

    def _build_launch(self, variables: DeviceArray, sweep_offset: int, sums: DeviceSums) -> Launch:
        """Return the launch that resamples the `variables` of one color."""
        graph = self._graph
        if self._ising_form is not None:
            word_count = self.count // gibbs.CHAINS_PER_WORD
            binary_arguments = (
                variables,
                variables.size,
                word_count,
                graph.device_arc_starts,
                self._ising_form.neighbors,
                self._ising_form.couplings,
                self._fields,
                self._control,
                sweep_offset,
                self._words,
                self._packed_words,
            )
            return gibbs.sample_binary_color, variables.size * word_count, binary_arguments
        arguments = (
            variables,
            variables.size,
            graph.label_count,
            self.count,
            graph.device_arc_starts,
            graph.device_incoming_arcs,
            *graph.device_edges,
            self._log_unaries,
            self._control,
            sweep_offset,
            self._states,
            sums.counts,
        )
        return gibbs.sample_color, variables.size * self.count, arguments


def estimate_sweep_operations(graph: PairwiseGraph, chain_count: int) -> float:
    """Return the cost of one sweep of all chains."""
    if _get_ising_form(graph) is None:
        update_operations = _OPERATIONS_PER_UPDATED_STATE * max(graph.label_count, 4)
    else:
        update_operations = _OPERATIONS_PER_BINARY_UPDATE
    work_count = graph.variable_count / 2 + graph.edge_count / 4  # the constants are for four neighbors
    return graph.color_count * _LAUNCH_OPERATIONS + update_operations * work_count * chain_count


def _get_ising_form(graph: PairwiseGraph) -> _IsingForm | None:
    if graph not in _ising_forms:
        _ising_forms[graph] = _build_ising_form(graph)
    return _ising_forms[graph]


def _build_ising_form(graph: PairwiseGraph) -> _IsingForm | None:
    """Return the Ising form of a binary model, or None unless single precision represents it accurately."""
    if graph.label_count != 2 or graph.has_zeros or not graph.edge_count:
        return None
    variables, table_offsets, multipliers, log_tables = graph.edges
    log_00, log_01, log_10, log_11 = (log_tables[offset:][table_offsets] for offset in range(4))
    couplings = multipliers * ((log_11 - log_10) - (log_01 - log_00))
    arc_couplings = couplings[graph.incoming_arcs >> 1]
    if np.bincount(graph.neighbors, np.abs(arc_couplings)).max() > _MAX_SINGLE_PRECISION_LOG_ODDS:
        return None
    pair_fields = np.bincount(variables[:, 0], multipliers * (log_10 - log_00), graph.variable_count)
    pair_fields += np.bincount(variables[:, 1], multipliers * (log_01 - log_00), graph.variable_count)
    stream = Stream()
    form = _IsingForm(
        pair_fields, stream.upload_array(graph.neighbors), stream.upload_array(arc_couplings.astype(np.float32))
    )
    stream.synchronize()
    return form
