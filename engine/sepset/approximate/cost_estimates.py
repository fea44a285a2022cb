"""Cost estimates and admission checks that backends share, and the solver that builds a factor graph for a query."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from sepset import queries
from sepset.data.evidence import Evidence
from sepset.data.plate_variables import PlatedDomain
from sepset.errors import InvalidArgument
from sepset.exact.planning_memory import REDUCTION_BYTES_PER_VARIABLE, check_planning_memory
from sepset.models.array_form import ArrayForm
from sepset.models.base import Model
from sepset.models.pairwise import PairwiseMRF
from sepset.plugin import Answer, Assessment, Cost, Declined
from sepset.runtime.budget import Budget
from sepset.runtime.cache import LastResult
from sepset.runtime.options import Options

if TYPE_CHECKING:
    from sepset.approximate.factor_graph import FactorGraph

APPROXIMATION_NOT_REQUESTED = Declined("it is approximate, which needs approximate=True or its name as backend=")
"""The refusal of an approximate backend that `approximate=True` would enable."""
BACKEND_NOT_NAMED = Declined("it is approximate, and answers by name or through portfolio")
"""The refusal of an approximate backend that is never selected automatically."""
FALLBACK_THRESHOLD_OPERATIONS = 1e10
"""The cost that a plan of the whole model must exceed before a query is partitioned into subqueries."""

_PLANNING_STARTUP_OPERATIONS = 2e5  # the fixed cost of planning exact inference
_PLANNING_OPERATIONS_PER_VARIABLE = 1500
_MAX_LOG10_ENTRY_COUNT = 18  # a larger table is not worth planning for
_GRAPH_BYTES_PER_OPERATION = 5  # a sweep reads the whole graph, so its cost is proportional to that size
_GRAPH_OVERHEAD_BYTES = 2e3
_BYTES_PER_SLOT_OR_VARIABLE = 120.0  # records and index arrays
_BYTES_PER_MESSAGE_ENTRY = 24.0  # three float64 values


def assess_approximate_backend(
    model: Model,
    query: Any,
    options: Options,
    query_types: tuple[type, ...],
    sweep_count: float,
    bytes_per_state: float,
) -> Assessment:
    """Assess a query for an iterative backend that runs only when it is named.

    Parameters
    ----------
    model : Model
        The model.
    query : Query
        The validated query.
    options : Options
        The options of the call.
    query_types : tuple of type
        The query classes that the backend answers. Without `Sample`, joints of several variables are declined.
    sweep_count : float
        The typical number of sweeps over the factor graph.
    bytes_per_state : float
        The memory that the backend needs for each state, in addition to the graph.

    Returns
    -------
    Cost or Declined
        The estimated cost, or the reason why the backend does not apply.
    """
    if options.backend is None:
        return BACKEND_NOT_NAMED
    if type(query) not in query_types:
        type_names = ", ".join(query_type.__name__ for query_type in query_types)
        return Declined(f"it only answers {type_names}")
    if queries.Sample not in query_types and isinstance(query, queries.Joint) and len(query.targets) > 1:
        return Declined("it gives the marginals of single variables, not joints")
    refusal = check_lowering_memory(model, options)
    if refusal is not None:
        return refusal
    if isinstance(model, PairwiseMRF):  # which may never need its array form
        variable_count, label_count = model.unary_energy.shape
        slot_count = variable_count + 2 * model.weights.size
        graph_bytes = _compute_graph_bytes(variable_count, slot_count, slot_count * label_count)
        state_count = model.unary_energy.size
    else:
        graph_bytes = estimate_graph_bytes(model.arrays)
        state_count = model.arrays.state_count
    operations = sweep_count * graph_bytes / _GRAPH_BYTES_PER_OPERATION
    memory_bytes = graph_bytes + bytes_per_state * state_count
    return Cost(operations, memory_bytes, exact=False, any_evidence=True)


def check_lowering_memory(model: Model, options: Options) -> Declined | None:
    """Check, without allocating, that building and reducing the array form fits `memory_limit`.

    Parameters
    ----------
    model : Model
        The model.
    options : Options
        The options of the call.

    Returns
    -------
    Declined or None
        A refusal if the memory would exceed the limit.
    """
    return check_planning_memory(REDUCTION_BYTES_PER_VARIABLE * len(model.domain), options.memory_limit)


def estimate_graph_bytes(form: ArrayForm) -> float:
    """Estimate the memory of a factor graph with its messages.

    Parameters
    ----------
    form : ArrayForm
        The array form of the model.

    Returns
    -------
    float
        The size in bytes.
    """
    message_entry_count = int(form.sizes[form.scope_variables].sum())
    return _compute_graph_bytes(form.sizes.size, form.scope_variables.size, message_entry_count)


def _compute_graph_bytes(variable_count: int, slot_count: int, message_entry_count: int) -> float:
    structure_bytes = _BYTES_PER_SLOT_OR_VARIABLE * (slot_count + variable_count)
    return _GRAPH_OVERHEAD_BYTES + structure_bytes + _BYTES_PER_MESSAGE_ENTRY * message_entry_count


def estimate_min_planning_operations(model: Model, query: Any = None) -> float:
    """Estimate the cost of unrolling and planning, where a backend for plates or graph cuts could avoid it.

    Parameters
    ----------
    model : Model
        The model.
    query : Query, optional
        The query.

    Returns
    -------
    float
        A lower bound on the operations of a general exact backend, or 0 if no specialized backend competes with it.
    """
    if isinstance(model, PairwiseMRF) and type(query) is queries.MPE:
        return _PLANNING_STARTUP_OPERATIONS + _PLANNING_OPERATIONS_PER_VARIABLE * len(model.domain)
    if isinstance(model.domain, PlatedDomain):
        return _PLANNING_OPERATIONS_PER_VARIABLE * len(model.domain)
    return 0


def check_planning_feasibility(model: Model, query: Any, options: Options) -> Declined | None:
    """Check that planning exact inference is worth its time and memory.

    Parameters
    ----------
    model : Model
        The model.
    query : Query
        The validated query.
    options : Options
        The options of the call.

    Returns
    -------
    Declined or None
        A refusal if planning would exceed `memory_limit` or `time_limit`, or if the model is a grid whose treewidth is
        certainly too high.
    """
    refusal = check_lowering_memory(model, options)
    if refusal is not None:
        return refusal
    budget = Budget.get_current()
    if budget is not None and budget.has_time_limit:
        planning_operations = _PLANNING_OPERATIONS_PER_VARIABLE * len(model.domain)
        if planning_operations > budget.remaining_operations:
            return Declined("planning alone would take too much of time_limit", too_costly=True)
    if not isinstance(model, PairwiseMRF) or not model.lattice or model.has_zeros:
        return None
    if isinstance(query, queries.RowQuery):
        return None
    # Every order creates a clique as large as a grid's shorter side, and an observation removes at most one variable.
    clique_size = sorted(model.shape)[-2] - len(query.evidence.observed)
    log10_entry_count = clique_size * math.log10(model.unary_energy.shape[1])
    if log10_entry_count > _MAX_LOG10_ENTRY_COUNT:
        return Declined(f"its tables would have more than 1e{log10_entry_count:.0f} entries", too_costly=True)
    return None


class GraphSolver(NamedTuple):
    """A solver that builds the factor graph that a query needs, and passes it to a function.

    Parameters
    ----------
    model : Model
        The model.
    options : Options
        The options of the call.
    solve : callable
        Called as `solve(model, graph, query, options)`, unless constraint propagation proves the evidence impossible.
        It returns an `Answer`.
    """

    model: Model
    options: Options
    solve: Callable[[Model, FactorGraph, Any, Options], Answer]

    def answer(self, query: Any) -> Answer:
        """Answer a query within the remaining budget.

        Parameters
        ----------
        query : Query
            The validated query.

        Returns
        -------
        Answer
            The result of `solve`, or of `answer_impossible_evidence`.
        """
        with self.options.budget().allocate_fraction():
            graph = _get_graph(self.model, query, self.options)
            if not graph.is_possible:
                return answer_impossible_evidence(query)
            return self.solve(self.model, graph, query, self.options)


class _GraphCache(LastResult["tuple[FactorGraph, Model]"]):
    """The factor graph of a query. The entry references the model, so that its id is not reused."""


def _get_graph(model: Model, query: Any, options: Options) -> FactorGraph:
    """Return the factor graph for a query. It is cached for the other backends that work on that query."""
    cache = options.budget().cache.get_entry(_GraphCache)
    has_conditionals = not isinstance(model, PairwiseMRF) and model.arrays.children.max(initial=-1) >= 0
    targets = get_required_variables(query) if has_conditionals else None
    key = (id(model), query.evidence, targets)
    entry = cache.get_value(key)
    if entry is None:
        entry = (_build_graph(model, query.evidence, targets, options.threads), model)
        cache.set_value(key, entry)
    return entry[0]


def _build_graph(model: Model, evidence: Evidence, targets: Sequence[int] | None, thread_count: int) -> FactorGraph:
    from sepset.approximate.factor_graph import FactorGraph  # loads the kernels
    from sepset.approximate.pairwise_factor_graph import PairwiseFactorGraph

    if isinstance(model, PairwiseMRF) and PairwiseFactorGraph.supports_model(model, evidence):
        return PairwiseFactorGraph(model, evidence, thread_count)
    return FactorGraph(model.arrays, evidence, targets)


def get_required_variables(query: Any) -> tuple[int, ...] | None:
    """Return the indices of the variables that a query needs in addition to the evidence, or None if it needs all."""
    if isinstance(query, queries.LogPartition):
        return ()
    return query.targets or None


def answer_impossible_evidence(query: Any) -> Answer:
    """Answer a query whose evidence has been proved impossible.

    Parameters
    ----------
    query : Query
        The validated query.

    Returns
    -------
    Answer
        An exact -inf, if the query is a `LogPartition`.

    Raises
    ------
    ImpossibleEvidence
        For every other query.
    """
    if isinstance(query, queries.LogPartition):
        return Answer(-math.inf, lower=-math.inf, upper=-math.inf, exact=True)
    raise query.evidence.impossible()


def validate_damping(options: Options) -> None:
    """Validate the option `damping` of belief propagation.

    Parameters
    ----------
    options : Options
        The options of the call.

    Raises
    ------
    InvalidArgument
        If the option is set to anything but a number in [0, 1).
    """
    damping = options.get("damping", 0)
    if isinstance(damping, bool) or not isinstance(damping, Real) or not 0 <= float(damping) < 1:
        raise InvalidArgument(f"damping must be in [0, 1), but got {damping!r}. Omit it to use the adaptive schedule.")
