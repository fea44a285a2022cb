"""The factor graph of a large `PairwiseMRF`, built on threads and without the model's array form."""

import math
from functools import cached_property

import numpy as np

from sepset.approximate.factor_graph import FactorGraph
from sepset.data.evidence import Evidence
from sepset.models.array_form import ArrayForm
from sepset.models.pairwise import PairwiseMRF
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.typing import Codes, Flags, Indices
from sepset_kernels.approximate.factor_graph import FACTOR_DTYPE, GraphArrays
from sepset_kernels.vision.pairwise_factor_graph import Conditioning, fill_pairwise_graph

_MIN_EDGE_COUNT = 1 << 13  # a smaller model is lowered in under 3 ms, which does not justify compiling another kernel
_EDGES_PER_TASK = 1 << 13
_MAX_TASK_COUNT = 256


class PairwiseFactorGraph(FactorGraph):
    """A factor graph whose variables are the unobserved ones, and whose factors share the tables of their edges.

    Parameters
    ----------
    model : PairwiseMRF
        A model for which `supports_model` is true.
    evidence : Evidence
        The evidence.
    thread_count : int
        The maximum number of threads.
    """

    def __init__(self, model: PairwiseMRF, evidence: Evidence, thread_count: int) -> None:
        self._model = model
        self.evidence = evidence
        is_free = evidence.codes < 0
        factor_starts = _count_preceding(_mark_free_edges(model, is_free))
        self._conditioning = Conditioning(np.array(evidence.codes, np.int32), _count_preceding(is_free), factor_starts)
        self._fixed_codes = np.maximum(self._conditioning.codes, 0)
        self.factor_mask = np.ones(len(model.domain) + model.weights.size, np.bool_)
        self.free_variables = np.flatnonzero(is_free)
        self.has_zeros = False
        self.arrays = _allocate_arrays(model, len(self), int(factor_starts[-1]))

        terms = model.build_energy_terms(Evidence(model.domain))
        task_count = min(math.ceil(model.weights.size / _EDGES_PER_TASK), _MAX_TASK_COUNT)
        constant_energies = np.empty(task_count)
        arguments = (model.arcs, terms, self._conditioning, self.arrays, np.empty(task_count, np.int64))
        with ThreadPool(thread_count, 1) as pool:
            pool.run_kernel(fill_pairwise_graph, *arguments, constant_energies, task_count=task_count)
        self.log_constant = self._add_soft_evidence() - float(constant_energies.sum())

    @staticmethod
    def supports_model(model: PairwiseMRF, evidence: Evidence) -> bool:
        """Return whether `model` is large, neither it nor soft evidence has zeros, and no two edges are parallel."""
        if model.weights.size < _MIN_EDGE_COUNT or model.has_zeros or model.unary_energy.shape[1] == 1:
            return False
        if evidence.log_weights is not None and evidence.log_weights.min() == -np.inf:
            return False
        if model.lattice:
            return True
        first_variables, second_variables = model.edges.T
        edge_keys = np.minimum(first_variables, second_variables) * len(model.domain)
        edge_keys += np.maximum(first_variables, second_variables)
        edge_keys.sort()
        return bool((edge_keys[1:] != edge_keys[:-1]).all())

    @cached_property
    def form(self) -> ArrayForm:  # type: ignore[override]
        """The array form of the model, which is lowered on first use."""
        return self._model.arrays

    @cached_property
    def containing_factors(self) -> Indices:  # type: ignore[override]
        """The graph's factor for each of the model's factors, or -1 if it has under two free variables."""
        factor_starts = self._conditioning.factor_starts
        edge_factors = np.where(factor_starts[1:] > factor_starts[:-1], factor_starts[:-1], -1)
        return np.concatenate([np.full(len(self._model.domain), -1), edge_factors])


def _mark_free_edges(model: PairwiseMRF, is_free: Flags) -> Flags:
    """Return which edges have two free variables."""
    if is_free.all():
        return np.ones(model.weights.size, np.bool_)
    if model.lattice is None:
        return is_free[model.edges[:, 0]] & is_free[model.edges[:, 1]]
    endpoint_views = model.lattice.get_endpoint_views(is_free.reshape(model.shape))
    return np.concatenate([is_first_free & is_second_free for is_first_free, is_second_free in endpoint_views], None)


def _count_preceding(flags: Flags) -> Codes:
    """Return the number of true flags before each one, and finally their total."""
    if flags.all():
        return np.arange(flags.size + 1, dtype=np.int32)
    counts = np.zeros(flags.size + 1, np.int32)
    np.cumsum(flags, out=counts[1:])
    return counts


def _allocate_arrays(model: PairwiseMRF, variable_count: int, factor_count: int) -> GraphArrays:
    """Return the arrays for `fill_pairwise_graph`, whose tasks are the first to touch their memory."""
    return GraphArrays(
        sizes=model.domain.sizes[:variable_count],
        state_starts=model.domain.state_starts[: variable_count + 1],
        log_unaries=np.empty(variable_count * model.unary_energy.shape[1]),
        factors=np.empty(factor_count, FACTOR_DTYPE),
        log_tables=model.flat_pair_energy,
        slot_variables=np.empty(2 * factor_count, np.int64),
        slot_strides=np.empty(2 * factor_count, np.int64),
        incidence_starts=np.zeros(variable_count + 1, np.int64),
        incident_slots=np.empty(2 * factor_count, np.int64),
        incident_factors=np.empty(2 * factor_count, np.int64),
    )
