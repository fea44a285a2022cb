"""`cuda-gibbs`: the choice of chains and of their initial states. The engine computes estimates and diagnostics."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Assessment, Cost, Declined, Options
from sepset_kernels.cuda.gibbs import CHAINS_PER_WORD
from sepset_kernels.jit import Codes, Floats
from sepset_plugins.cuda.chains import CudaChains, estimate_sweep_operations
from sepset_plugins.cuda.device import guard_gpu_use
from sepset_plugins.cuda.pairwise_graph import get_graph, measure_graph

_QUERY_TYPES = (ss.queries.Marginals, ss.queries.Joint, ss.queries.Sample, ss.queries.Trace, ss.queries.ExpectedCounts)
_MAX_LABEL_COUNT = 256  # a state is one byte
_MAX_CHAIN_COUNT = 4096
_DEFAULT_CHAIN_COUNT = 32
_LARGE_MODEL_CHAIN_COUNT = 16
_LARGE_MODEL_STATE_COUNT = 1 << 16  # from this size, the initial states are drawn on the GPU
_MIN_STATE_COUNT = 2000  # the CPU is faster for fewer
_BYTES_PER_CHAIN_STATE = 18  # three windows of counts, those of the warm-up, and the states
_TYPICAL_SWEEP_COUNT = 1000
_OPERATIONS_PER_CHAIN_STATE = 0.005
_STUCK_RHAT = 1.1  # above it, longer chains are not expected to mix
_TRIAL_BUDGET_FRACTION = 0.3  # if the CPU's stronger moves may follow
_TRIAL_SWEEP_COUNT = 10_000


def assess_query(model: ss.Model, query: Any, options: Options, is_named: bool) -> Assessment:
    """Return the cost of `query`. Unless `is_named`, a model that suits the CPU is declined."""
    chain_count = options.get("chains", _DEFAULT_CHAIN_COUNT)
    if chain_count not in range(CHAINS_PER_WORD, _MAX_CHAIN_COUNT + 1, CHAINS_PER_WORD):
        raise ss.InvalidArgument(
            f"chains must be a multiple of {CHAINS_PER_WORD}, up to {_MAX_CHAIN_COUNT:,}, but got {chain_count!r}."
        )
    if options.backend is None:
        return toolkit.BACKEND_NOT_NAMED
    if type(query) not in _QUERY_TYPES or (isinstance(query, ss.queries.ExpectedCounts) and not is_named):
        return Declined("its chains estimate neither log Z nor the MPE")
    if options.get("blocks") or options.get("tempering"):
        return Declined("it has neither blocks nor tempering")
    size = measure_graph(model, options)
    if isinstance(size, Declined):
        return size
    if size.label_count > _MAX_LABEL_COUNT:
        return Declined(f"a variable has more than {_MAX_LABEL_COUNT} states")
    if not is_named and size.padded_state_count < _MIN_STATE_COUNT:
        return Declined("the model is so small that the CPU is faster")
    chain_state_count = size.padded_state_count * _get_chain_count(model, options)
    refusal = size.check_device_memory(_BYTES_PER_CHAIN_STATE * chain_state_count + 16 * size.padded_state_count)
    if refusal is not None:
        return refusal
    return Cost(_TYPICAL_SWEEP_COUNT * _OPERATIONS_PER_CHAIN_STATE * chain_state_count, size.host_bytes, exact=False)


class CudaGibbsSolver:
    """Answers queries from chains on the GPU. If `allows_fallback`, stuck chains give way to the CPU's other moves."""

    def __init__(self, model: ss.Model, options: Options, allows_fallback: bool) -> None:
        self._model = model
        self._options = options
        has_fixed_length = options.get("iterations") or options.get("samples")
        has_stronger_moves = options.get("blocks") is None or options.get("tempering") is None
        self._allows_fallback = allows_fallback and has_stronger_moves and not has_fixed_length

    def answer(self, query: Any) -> Answer:
        """Estimate the answer to `query`."""
        options = self._options
        solver = toolkit.SamplingSolver(self._model, self, options.copy_for_backend("cuda-gibbs", executor=None))
        if not self._allows_fallback:
            with guard_gpu_use():
                return solver.answer(query)
        with guard_gpu_use():
            answer = self._run_trial(solver, query)
            if answer.converged and not options.has_budget:
                return answer
            if answer.rhat is not None and answer.rhat <= _STUCK_RHAT:
                return solver.answer(query)
        try:
            cpu_answer = toolkit.delegate_query(self._model, "gibbs", query, options, device="cpu")
        except ss.TooCostly:
            return answer
        is_better = cpu_answer.converged or (cpu_answer.rhat or math.inf) < (answer.rhat or math.inf)
        return cpu_answer if is_better else answer

    def _run_trial(self, solver: toolkit.SamplingSolver, query: Any) -> Answer:
        """Return the answer of a run that is just long enough to show whether the chains mix."""
        graph = get_graph(self._model, self._options)
        sweep_operations = estimate_sweep_operations(graph, _get_chain_count(self._model, self._options))
        with self._options.budget().allocate_fraction(_TRIAL_BUDGET_FRACTION) as budget:
            operations = min(_TRIAL_SWEEP_COUNT * sweep_operations, budget.remaining_operations)
            with budget.allocate_operations(operations):
                return solver.answer(query)

    def start(self, evidence: toolkit.Evidence, seed: int) -> Iterator[list[CudaChains]]:
        """Yield one batch that has all the chains."""
        graph = get_graph(self._model, self._options)
        log_unaries = graph.apply_evidence(evidence)
        chain_count = _get_chain_count(self._model, self._options)
        chains = CudaChains(graph, log_unaries, chain_count, seed)
        if graph.has_zeros or self._model.domain.state_starts[-1] < _LARGE_MODEL_STATE_COUNT:
            codes, chains.dispersed = self._search_initial_states(evidence, chain_count, seed)
            chains.set_states(codes)
        else:
            chains.draw_states(_choose_start_labels(log_unaries, chain_count))
        yield [chains]

    def _search_initial_states(self, evidence: toolkit.Evidence, chain_count: int, seed: int) -> tuple[Codes, bool]:
        """Return the CPU's initial states, which are possible and include modes, and whether they are dispersed."""
        graph = toolkit.FactorGraph(self._model.arrays, evidence)
        if not graph.is_possible:
            raise evidence.impossible()
        context = toolkit.MCMCContext(graph, self._options.memory_limit)
        with self._options.budget().allocate_fraction(0.5) as budget:
            batch_count = chain_count // CHAINS_PER_WORD
            codes, is_dispersed = toolkit.find_initial_states(context, batch_count, budget, np.random.default_rng(seed))
        return graph.to_model_codes(codes.transpose(1, 0, 2).reshape(len(graph), chain_count)), is_dispersed


def _get_chain_count(model: ss.Model, options: Options) -> int:
    is_large = model.domain.state_starts[-1] >= _LARGE_MODEL_STATE_COUNT
    return int(options.get("chains", _LARGE_MODEL_CHAIN_COUNT if is_large else _DEFAULT_CHAIN_COUNT))


def _choose_start_labels(log_unaries: Floats, chain_count: int) -> Codes:
    """Start up to half of the chains at constant assignments, so that R-hat reveals an ordered phase."""
    label_scores = np.einsum("vk->k", np.maximum(log_unaries, np.finfo(np.float32).min))
    best_labels = np.argsort(-label_scores, kind="stable")[: chain_count // 2]
    start_labels = np.full(chain_count, -1, np.int32)
    start_labels[: best_labels.size] = best_labels
    return start_labels
