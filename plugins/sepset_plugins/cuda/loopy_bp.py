"""`cuda-loopy-bp`: sum-product belief propagation, in which each sweep updates one color of variables at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Assessment, Cost, Declined, Options
from sepset_kernels.cuda.belief_propagation import compute_beliefs, normalize_beliefs, update_messages
from sepset_kernels.cuda.runtime import Launch, Stream
from sepset_kernels.jit import Floats
from sepset_plugins.cuda.device import guard_gpu_use
from sepset_plugins.cuda.pairwise_graph import PairwiseGraph, get_graph, measure_graph

_DEFAULT_TOLERANCE = 1e-6
_UNDAMPED_SWEEP_COUNT = 200  # after which the default schedule switches to `_DEFAULT_DAMPING`
_DEFAULT_DAMPING = 0.5
_MAX_SWEEP_COUNT = 5000  # if the user has set no budget
_MAX_BATCH_SWEEP_COUNT = 20  # between two tests of convergence, each of which waits for the GPU
_MAX_BATCH_OPERATIONS = 5e7
_TYPICAL_SWEEP_COUNT = 100
_LAUNCH_OPERATIONS = 3e3
_OPERATIONS_PER_TERM = 0.01
_MIN_TERM_COUNT = 5e4  # of one sweep; the CPU is faster for fewer


def assess_query(model: ss.Model, query: Any, options: Options, is_named: bool) -> Assessment:
    """Return the cost of `query`. Unless `is_named`, a model that suits the CPU is declined."""
    toolkit.validate_damping(options)
    if options.backend is None:
        return toolkit.BACKEND_NOT_NAMED
    is_single_variable_joint = type(query) is ss.queries.Joint and len(query.targets) == 1
    if type(query) is not ss.queries.Marginals and not is_single_variable_joint:
        return Declined("it only computes the marginals of single variables")
    if options.get("start") is not None:
        return Declined("it does not take the option start")
    size = measure_graph(model, options)
    if isinstance(size, Declined):
        return size
    term_count = 2 * size.edge_count * size.label_count**2
    if not is_named and term_count < _MIN_TERM_COUNT:
        return Declined("the model is so small that the CPU is faster")
    if not is_named and size.edge_count < size.variable_count:
        return Declined("the model may be a forest, for which the CPU needs only two sweeps")
    refusal = size.check_device_memory(8 * (2 * size.edge_count * size.label_count + size.padded_state_count))
    if refusal is not None:
        return refusal
    return Cost(_TYPICAL_SWEEP_COUNT * _OPERATIONS_PER_TERM * term_count, size.host_bytes, exact=False)


class CudaLoopyBPSolver:
    """Computes marginals. If `allows_fallback`, a query that does not converge goes to the CPU's double loop."""

    def __init__(self, model: ss.Model, options: Options, allows_fallback: bool) -> None:
        self._model = model
        self._options = options
        self._allows_fallback = allows_fallback and not options.has_budget and options.get("damping") is None

    def answer(self, query: Any) -> Answer:
        """Return the beliefs of the targets."""
        options = self._options
        with guard_gpu_use(), options.budget().allocate_fraction(0.5 if self._allows_fallback else 1):
            graph = get_graph(self._model, options)
            if graph.has_zeros:  # the messages can converge even if the evidence is impossible
                self._require_possible_state(query.evidence)
            propagator = _Propagator(graph, graph.apply_evidence(query.evidence), options)
            is_converged = self._run_sweeps(propagator)
            marginals = propagator.compute_marginals()
        if not is_converged and self._allows_fallback:
            return toolkit.delegate_query(self._model, "loopy-bp", query, options, is_optional=False, device="cpu")
        if graph.has_zeros and np.isnan(marginals.sum()):
            raise query.evidence.impossible()
        if query.targets:
            state_starts = self._model.domain.state_starts
            marginals = np.concatenate([marginals[state_starts[i] : state_starts[i + 1]] for i in query.targets])
        return Answer(marginals, is_converged)

    def _require_possible_state(self, evidence: toolkit.Evidence) -> None:
        conditioned_graph = toolkit.FactorGraph(self._model.arrays, evidence)
        if not conditioned_graph.is_possible:
            raise evidence.impossible()
        context = toolkit.MCMCContext(conditioned_graph, self._options.memory_limit)
        context.find_possible_state(self._options.budget().allocate_fraction(0.5))

    def _run_sweeps(self, propagator: _Propagator) -> bool:
        """Run batches of sweeps until the messages converge or the budget is spent, and return which happened."""
        options = self._options
        max_sweep_count = options.get("iterations")
        budget = options.budget().allocate_operations(None if max_sweep_count is None else math.inf)
        if max_sweep_count is None:
            max_sweep_count = math.inf if budget.has_time_limit else _MAX_SWEEP_COUNT
        batch_length = int(np.clip(_MAX_BATCH_OPERATIONS / propagator.operations, 1, _MAX_BATCH_SWEEP_COUNT))
        sweep_count = 0
        with toolkit.ProgressBar(1) as progress:
            while sweep_count == 0 or (sweep_count < max_sweep_count and budget.used_fraction < 1):
                damping = options.get("damping", 0 if sweep_count < _UNDAMPED_SWEEP_COUNT else _DEFAULT_DAMPING)
                length = int(min(batch_length, max_sweep_count - sweep_count))
                if propagator.run_sweeps(length, float(damping)):
                    return True
                sweep_count += length
                budget.spend_operations(length * propagator.operations)
                progress.advance_to(max(budget.used_fraction, sweep_count / max_sweep_count))
        return False


class _Propagator:
    """The messages of one query."""

    def __init__(self, graph: PairwiseGraph, log_unaries: Floats, options: Options) -> None:
        self._graph = graph
        self._tolerance = float(options.get("tolerance", _DEFAULT_TOLERANCE))
        self._stream = stream = Stream()
        self._log_unaries = stream.upload_array(log_unaries)
        self._beliefs = stream.allocate_array(log_unaries.size)
        self._messages = stream.allocate_array(2 * graph.edge_count * graph.label_count)
        stream.clear_array(self._messages)
        self._change_flag = stream.allocate_array(1, np.int32)
        self._ignored_flag = stream.upload_array(np.ones(1, np.int32))
        self._replays: dict[tuple[int, float], Callable[[], None]] = {}
        self._has_run = False
        term_count = 2 * graph.edge_count * graph.label_count**2
        self.operations = 2 * graph.color_count * _LAUNCH_OPERATIONS + _OPERATIONS_PER_TERM * term_count
        """The cost of one sweep."""

    def run_sweeps(self, sweep_count: int, damping: float) -> bool:
        """Run sweeps, and return whether the last changed no message by more than the tolerance."""
        stream = self._stream
        stream.clear_array(self._change_flag)
        key = (sweep_count, damping)
        if self._has_run:
            if key not in self._replays:
                self._replays[key] = stream.record_launches(self._iter_launches(sweep_count, damping))
            self._replays[key]()
        else:
            for launch in self._iter_launches(sweep_count, damping):
                stream.launch_kernel(*launch)
            self._has_run = True
        return not stream.read_array(self._change_flag)[0]

    def compute_marginals(self) -> Floats:
        """Return the concatenated beliefs of all variables."""
        graph = self._graph
        for color in range(graph.color_count):
            self._stream.launch_kernel(*self._build_belief_launch(color))
        arguments = (graph.variable_count, graph.label_count, self._beliefs)
        self._stream.launch_kernel(normalize_beliefs, graph.variable_count, arguments)
        return graph.remove_padding(self._stream.read_array(self._beliefs))

    def _iter_launches(self, sweep_count: int, damping: float) -> Iterator[Launch]:
        graph = self._graph
        for sweep_index in range(sweep_count):
            change_flag = self._change_flag if sweep_index == sweep_count - 1 else self._ignored_flag
            for color, arcs in enumerate(graph.device_color_arcs):
                yield self._build_belief_launch(color)
                arguments = (
                    arcs,
                    arcs.size,
                    graph.label_count,
                    *graph.device_edges,
                    self._beliefs,
                    self._messages,
                    damping,
                    self._tolerance,
                    change_flag,
                )
                yield update_messages, arcs.size * graph.label_count, arguments

    def _build_belief_launch(self, color: int) -> Launch:
        graph = self._graph
        variables = graph.device_color_variables[color]
        arguments = (
            variables,
            variables.size,
            graph.label_count,
            graph.device_arc_starts,
            graph.device_incoming_arcs,
            self._log_unaries,
            self._messages,
            self._beliefs,
        )
        return compute_beliefs, variables.size * graph.label_count, arguments
