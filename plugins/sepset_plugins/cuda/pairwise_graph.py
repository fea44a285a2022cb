"""A pairwise model in the GPU's memory, with a coloring of its variables. It does not depend on the evidence."""

from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import sepset as ss
from sepset import toolkit
from sepset.plugin import Declined, Options
from sepset_kernels.approximate.coloring import color_greedily, group_indices
from sepset_kernels.cuda.runtime import DeviceArray, Stream
from sepset_kernels.jit import Codes, Floats, Indices
from sepset_plugins.cuda.device import get_usable_gpu_memory

MAX_ARC_COUNT = 2**31 - 1
"""Arcs and variables are numbered by 32-bit integers."""
_BYTES_PER_EDGE = 80  # its arrays, and the lists of its arcs


class GraphSize(NamedTuple):
    """The dimensions of a pairwise model, from which costs are estimated."""

    variable_count: int
    label_count: int
    edge_count: int
    table_entry_count: int

    @property
    def padded_state_count(self) -> int:
        """The size of an array over the states."""
        return self.variable_count * self.label_count

    @property
    def host_bytes(self) -> float:
        """The memory for building the graph, and for an answer."""
        return _BYTES_PER_EDGE * self.edge_count + 40.0 * self.padded_state_count

    def check_device_memory(self, state_bytes: float) -> Declined | None:
        """Decline unless the graph and `state_bytes` fit in the GPU's memory."""
        graph_bytes = _BYTES_PER_EDGE * self.edge_count + 8 * (self.table_entry_count + 2 * self.padded_state_count)
        required_bytes = graph_bytes + state_bytes
        available_bytes = get_usable_gpu_memory()
        if required_bytes <= available_bytes and 2 * self.edge_count <= MAX_ARC_COUNT:
            return None
        reason = f"it needs {required_bytes / 1e9:.3g} GB on the GPU, which has {available_bytes / 1e9:.3g} GB free"
        return Declined(reason, too_costly=True)


def measure_graph(model: ss.Model, options: Options) -> GraphSize | Declined:
    """Return upper bounds on the dimensions of `model`, or decline it unless it is pairwise."""
    if isinstance(model, ss.PairwiseMRF):
        variable_count, label_count = model.unary_energy.shape
        return GraphSize(variable_count, label_count, model.weights.size, model.pair_energy.size)
    refusal = toolkit.check_lowering_memory(model, options)
    if refusal is not None:
        return refusal
    form = model.arrays
    arities = np.diff(form.scope_starts)
    if arities.max(initial=0) > 2:
        return Declined("a factor has more than two variables")
    return GraphSize(form.sizes.size, int(form.sizes.max(initial=1)), int(np.sum(arities == 2)), form.log_tables.size)


class _EdgeArrays(NamedTuple):
    """The edges and their tables."""

    variables: Codes
    """Shape (edge_count, 2)."""
    table_offsets: Indices
    multipliers: Floats
    log_tables: Floats


class PairwiseGraph:
    """The arrays that `sepset_kernels.cuda` describes. Those named `device_` are on the GPU."""

    def __init__(self, model: ss.Model) -> None:
        self._model = model
        self.sizes: Indices = model.domain.sizes
        self.variable_count = self.sizes.size
        self.label_count = int(self.sizes.max(initial=1))
        self._is_padded = bool(self.sizes.min(initial=self.label_count) < self.label_count)
        if isinstance(model, ss.PairwiseMRF) and model.lattice and not model.has_zeros:
            self.log_unaries = 0.0 - model.unary_energy
            self.edges = _get_grid_edges(model)
            self.has_zeros = False
        else:
            graph = toolkit.FactorGraph(model.arrays, toolkit.Evidence(model.domain))
            self.log_unaries = self._pad_states(_get_model_log_unaries(graph))
            self.edges = _get_graph_edges(graph)
            self.has_zeros = graph.has_zeros
        self.edge_count = self.edges.multipliers.size

        self._arc_sources: Codes = self.edges.variables[:, ::-1].ravel()
        self.arc_starts, self.incoming_arcs = _group_by_key(self.edges.variables.ravel(), self.variable_count)
        self.neighbors: Codes = self._arc_sources[self.incoming_arcs]
        self._colors = np.empty(self.variable_count, np.int32)
        color_greedily(self.arc_starts, self.neighbors, np.full(self.variable_count + 1, -1, np.int32), self._colors)
        self.color_count = int(self._colors.max(initial=0)) + 1

        stream = Stream()
        edge_arrays: list[NDArray[Any]] = [self.sizes.astype(np.int32), *self.edges]
        self.device_edges = [stream.upload_array(array) for array in edge_arrays]
        """The consecutive kernel arguments from `sizes` to `log_tables`."""
        self.device_arc_starts = stream.upload_array(self.arc_starts)
        self.device_incoming_arcs = stream.upload_array(self.incoming_arcs)
        self.device_color_variables = self._upload_by_color(self._colors)
        """For each color, its variables."""
        stream.synchronize()

    @cached_property
    def device_color_arcs(self) -> list[DeviceArray]:
        """For each color, the arcs that leave its variables."""
        return self._upload_by_color(self._colors[self._arc_sources])

    def apply_evidence(self, evidence: toolkit.Evidence) -> Floats:
        """Return the log unary weights under `evidence`, of shape (variable_count, label_count).

        Raises `ImpossibleEvidence` if some variable has no state left.
        """
        log_unaries = self.log_unaries
        if evidence.log_weights is not None:
            log_unaries = log_unaries + self._pad_states(evidence.log_weights)
        if evidence.codes.max(initial=-1) >= 0:
            codes = evidence.codes[:, None]
            log_unaries = np.where((codes < 0) | (codes == np.arange(self.label_count)), log_unaries, -np.inf)
        if log_unaries.min(initial=0) == -np.inf and log_unaries.max(axis=1).min() == -np.inf:
            raise evidence.impossible()
        return log_unaries

    def remove_padding(self, values: NDArray[Any]) -> NDArray[Any]:
        """Select the model's states from an array whose first axis is over the padded states."""
        return values[self._state_mask.ravel()] if self._is_padded else values

    @cached_property
    def _state_mask(self) -> NDArray[np.bool_]:
        return np.arange(self.label_count) < self.sizes[:, None]

    def _pad_states(self, log_values: Floats) -> Floats:
        if not self._is_padded:
            return log_values.reshape(self.variable_count, self.label_count)
        padded_values = np.full(self._state_mask.shape, -np.inf)
        padded_values[self._state_mask] = log_values
        return padded_values

    def _upload_by_color(self, item_colors: Codes) -> list[DeviceArray]:
        color_starts, item_indices = _group_by_key(item_colors, self.color_count)
        stream = Stream()
        device_indices = stream.upload_array(item_indices)
        stream.synchronize()
        return [device_indices[start:stop] for start, stop in pairwise(color_starts.tolist())]


class _GraphCache(toolkit.LastResult[PairwiseGraph]):
    """The graph of the model of one `Inference` object, which its backends share."""


def get_graph(model: ss.Model, options: Options) -> PairwiseGraph:
    """Return the graph of `model`, which is copied to the GPU once for each `Inference` object."""
    cache = options.cache.get_entry(_GraphCache)
    graph = cache.get_value(id(model))  # the graph references the model, so its id is not reused
    if graph is None:
        graph = PairwiseGraph(model)
        cache.set_value(id(model), graph)
    return graph


def _group_by_key(keys: Codes, group_count: int) -> tuple[Indices, Codes]:
    """Return the start of each key's group, and the concatenated indices of the groups' members."""
    group_starts = np.zeros(group_count + 1, np.int64)
    member_indices = np.empty(keys.size, np.int32)
    group_indices(keys, group_starts, member_indices)
    return group_starts, member_indices


def _get_grid_edges(model: ss.PairwiseMRF) -> _EdgeArrays:
    """Return the edges of a grid, without its array form. Negative multipliers spare a copy of the energies."""
    label_count = model.unary_energy.shape[1]
    table_stride = label_count * label_count if model.pair_energy.ndim == 3 else 0
    table_offsets = np.arange(model.weights.size) * table_stride
    return _EdgeArrays(model.edges.astype(np.int32), table_offsets, -model.weights, model.pair_energy.reshape(-1))


def _get_graph_edges(graph: toolkit.FactorGraph) -> _EdgeArrays:
    """Return the edges of a pairwise factor graph, between the model's variables. A fixed variable has none."""
    arrays = graph.arrays
    variables = graph.free_variables[arrays.slot_variables].astype(np.int32).reshape(-1, 2)
    return _EdgeArrays(variables, arrays.factors["offset"], arrays.factors["multiplier"], arrays.log_tables)


def _get_model_log_unaries(graph: toolkit.FactorGraph) -> Floats:
    """Return the log unary weights of a factor graph, over all the model's states."""
    form = graph.form
    log_unaries = np.full(form.state_count, -np.inf)
    if graph.is_possible:
        is_free = np.zeros(form.sizes.size, np.bool_)
        is_free[graph.free_variables] = True
        log_unaries[is_free.repeat(form.sizes)] = graph.arrays.log_unaries
        log_unaries[graph.fixed_state_indices] = 0
    return log_unaries
