"""Elimination orders from greedy heuristics, and a short serial search by randomized restarts."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sepset.exact.reduced_model import ReducedModel, copy_records
from sepset.runtime.budget import Budget
from sepset.utils.typing import Floats, Indices
from sepset_kernels.exact.elimination_order import DONE, PAUSED, SEARCH_STATE_DTYPE, VERTEX_DTYPE, extend_greedy_order
from sepset_kernels.exact.program import MAXIMIZED, RETAINED, SUMMED

MAX_ENTRY_COUNT = 1e18
"""The total clique size at which an order is abandoned."""
_MAX_SEARCH_OPERATIONS = 2e10
_STALL_LIMIT_RATIO = 20  # the search may last this many times as long as it took to reach the last improvement
_MIN_IMPROVEMENT_RATIO = 0.95  # only an order below this fraction of the best cost counts as an improvement
_INTRACTABLE_ENTRY_COUNT = 1e13  # a larger plan will not be run
_INTRACTABLE_SEARCH_OPERATIONS = 4e8  # the budget for improving such a plan, in case a tractable order exists
_OPERATIONS_PER_RUN = 3e4  # the Python overhead of one greedy run
_OPERATIONS_PER_VISIT = 12
_TRIVIAL_ENTRY_COUNT = 256  # with a joint table of this size, no order costs more than the search for one
_MAX_PEELING_ROUNDS = 8
BYTES_PER_EDGE_ROW = 32  # including the copies that `_has_intractable_core` makes
_NOISE_SCALES = (0.05, 0.3, 1.0)
_MUTATION_PROBABILITY = 0.15  # of a restart redrawing a vertex's noise instead of reusing the best order's


class EliminationOrder(NamedTuple):
    """An elimination order and its cost."""

    sequence: Indices
    """(eliminated_count,), variable indices."""
    clique_sizes: Floats
    """(variable_count + 1,), the number of entries of each variable's clique."""
    entry_count: float
    """The sum of the clique sizes."""
    edge_count: int
    """The number of edges of the triangulated graph."""
    search_operations: float
    """The cost of the greedy run that found it."""
    is_complete: bool
    exceeds_memory: bool = False
    """Whether it is incomplete because the triangulated graph exceeded the memory limit."""


class _GreedyHeuristic(NamedTuple):
    """The parameters of the score in `extend_greedy_order`."""

    has_weighted_fill: bool
    """Whether a fill edge costs the product of its endpoints' sizes instead of 1."""
    size_weight: float
    prefers_frontier: bool = False
    """Whether the elimination advances as one front, which suits grids."""


HEURISTICS = (
    _GreedyHeuristic(has_weighted_fill=True, size_weight=0.01),  # weighted min-fill
    _GreedyHeuristic(has_weighted_fill=False, size_weight=0.01, prefers_frontier=True),
    _GreedyHeuristic(has_weighted_fill=False, size_weight=0.01),  # min-fill
    _GreedyHeuristic(has_weighted_fill=False, size_weight=10.0),  # close to min-weight
    _GreedyHeuristic(has_weighted_fill=False, size_weight=10.0, prefers_frontier=True),
)


def find_greedy_order(
    reduced_model: ReducedModel, variables: NDArray[Any], max_bytes: float = math.inf
) -> EliminationOrder:
    """Return the weighted min-fill order, or an incomplete order if its graph needs more than `max_bytes`.

    `variables` holds the records of `reduced_model`, with their phases set. Their scratch fields are overwritten.
    """
    if variables.size < _TRIVIAL_ENTRY_COUNT:
        joint_size = math.prod(variables["size"].tolist())
        if joint_size <= _TRIVIAL_ENTRY_COUNT:
            return _create_trivial_order(variables, joint_size)
    scope_starts = reduced_model.form.scope_starts
    slot_count = int((scope_starts[1:] - scope_starts[:-1]) @ reduced_model.factor_mask)
    return _run_heuristic(reduced_model, variables, HEURISTICS[0], None, 2 * slot_count, MAX_ENTRY_COUNT, max_bytes)


def improve_order(
    reduced_model: ReducedModel,
    variables: NDArray[Any],
    best_order: EliminationOrder,
    operations_per_entry: float,
    max_bytes: float = math.inf,
) -> EliminationOrder:
    """Try the other heuristics and then randomized restarts, and return the cheapest order.

    The budget is `operations_per_entry` for each entry of the best order's cliques. Operations are counted instead of
    timed, so the result is the same on every machine unless a time limit expires.
    """
    rng = np.random.default_rng(0)
    best_heuristic = HEURISTICS[0]
    best_noise = np.zeros(variables.size)
    spent_operations = best_order.search_operations
    operations_at_improvement = spent_operations
    iteration = 1
    while (
        spent_operations < _compute_budget(best_order.entry_count, operations_per_entry, operations_at_improvement)
        and not is_time_expired()
    ):
        heuristic = HEURISTICS[iteration % len(HEURISTICS)]
        noise = np.zeros(variables.size)
        if iteration >= len(HEURISTICS):
            noise = rng.random(variables.size) * _NOISE_SCALES[iteration % len(_NOISE_SCALES)]
        if iteration >= 2 * len(HEURISTICS) and iteration % 4:  # three restarts in four perturb the best order
            heuristic = best_heuristic
            noise = np.where(rng.random(variables.size) < _MUTATION_PROBABILITY, noise, best_noise)
        max_entry_count = min(best_order.entry_count, MAX_ENTRY_COUNT)
        order = _run_heuristic(
            reduced_model, variables, heuristic, noise, best_order.edge_count, max_entry_count, max_bytes
        )
        if order.is_complete and order.entry_count <= best_order.entry_count:
            if order.entry_count < _MIN_IMPROVEMENT_RATIO * best_order.entry_count:
                operations_at_improvement = spent_operations
            best_order = order
            best_heuristic = heuristic
            best_noise = noise
        spent_operations += order.search_operations
        iteration += 1
    return best_order


def run_restart(
    reduced_model: ReducedModel, variables: NDArray[Any], best_order: EliminationOrder, index: int, max_bytes: float
) -> EliminationOrder:
    """Run the greedy restart `index`, which is abandoned once it costs more than `best_order`.

    The first restarts are the plain heuristics, and later ones have noise. Calls may be concurrent.
    """
    noise = None
    if index >= len(HEURISTICS):
        noise = np.random.default_rng(index).random(variables.size) * _NOISE_SCALES[index % len(_NOISE_SCALES)]
    heuristic = HEURISTICS[index % len(HEURISTICS)]
    max_entry_count = min(best_order.entry_count, MAX_ENTRY_COUNT)
    return _run_heuristic(
        reduced_model, copy_records(variables), heuristic, noise, best_order.edge_count, max_entry_count, max_bytes
    )


def compute_max_search_operations(entry_count: float, operations_per_entry: float) -> float:
    """Return the most operations that a search may spend in total, if its best order has `entry_count` entries."""
    if entry_count > _INTRACTABLE_ENTRY_COUNT:
        return _INTRACTABLE_SEARCH_OPERATIONS
    return min(operations_per_entry * entry_count, _MAX_SEARCH_OPERATIONS)


def _create_trivial_order(variables: NDArray[Any], joint_size: int) -> EliminationOrder:
    """Return the variables of each phase in reverse order."""
    phases = variables["phase"].tolist()
    sequence = [
        index for phase in (SUMMED, MAXIMIZED) for index in reversed(range(len(phases))) if phases[index] == phase
    ]
    clique_sizes = np.zeros(variables.size)
    return EliminationOrder(np.array(sequence, np.int64), clique_sizes, 2.0 * joint_size, 0, _OPERATIONS_PER_RUN, True)


def _compute_budget(entry_count: float, operations_per_entry: float, operations_at_improvement: float) -> float:
    """Return the operations that the search may spend in total, which are fewer if it has stopped improving."""
    max_operations = compute_max_search_operations(entry_count, operations_per_entry)
    if entry_count > _INTRACTABLE_ENTRY_COUNT:
        return max_operations
    stall_limit = _STALL_LIMIT_RATIO * operations_at_improvement + operations_per_entry * entry_count / 5
    return min(max_operations, stall_limit)


def is_time_expired() -> bool:
    """Return whether the running query has a time limit that has passed."""
    budget = Budget.get_current()
    return budget is not None and budget.is_expired


def _has_intractable_core(
    variables: NDArray[Any], vertices: NDArray[Any], edge_endpoints: Indices, max_entry_count: float
) -> bool:
    """Return whether some subgraph is so dense that eliminating any of its vertices exceeds `max_entry_count`.

    The subgraph is found by peeling, as in a k-core decomposition. `edge_endpoints` has shape (edge_count, 2).
    """
    log_sizes = vertices["log_size"]
    log_limit = math.log(max_entry_count) + 1e-9
    core_mask = ~vertices["is_eliminated"] & (vertices["log_clique_size"] > log_limit)
    for _ in range(_MAX_PEELING_ROUNDS):
        if not core_mask[variables["phase"] != RETAINED].any():
            break
        edge_endpoints = edge_endpoints[core_mask[edge_endpoints].all(axis=1)]
        neighbor_log_sizes = np.bincount(
            edge_endpoints.ravel(), log_sizes[edge_endpoints[:, ::-1].ravel()], core_mask.size
        )
        is_dense = log_sizes + neighbor_log_sizes > log_limit
        if is_dense[core_mask].all():
            return True
        core_mask &= is_dense
    return False


def _run_heuristic(
    reduced_model: ReducedModel,
    variables: NDArray[Any],
    heuristic: _GreedyHeuristic,
    noise: Floats | None,
    expected_edge_count: int,
    max_entry_count: float,
    max_bytes: float,
) -> EliminationOrder:
    """Run one greedy elimination, and restart it with a larger edge table whenever that table is full."""
    form = reduced_model.form
    vertex_count = variables.size
    operations = _OPERATIONS_PER_RUN
    edge_capacity = 1 << math.ceil(math.log2(2 * expected_edge_count + 16))
    while True:
        vertices = np.zeros(vertex_count, VERTEX_DTYPE)
        vertices["weight"] = variables["size"] if heuristic.has_weighted_fill else 1
        if noise is not None:
            vertices["noise"] = noise
        search_states = np.zeros(1, SEARCH_STATE_DTYPE)
        sequence = np.empty(vertex_count, np.int64)
        edges = np.zeros((edge_capacity, 3), np.int64)
        tournament_tree = np.zeros(2 * vertex_count, np.int64)
        model_arrays = (form.scope_starts, form.scope_variables, reduced_model.factor_mask, variables)
        search_arrays = (vertices, edges, tournament_tree, search_states, sequence)
        heuristic_arguments = (heuristic.size_weight, heuristic.prefers_frontier, max_entry_count)
        pause_count = 0
        # Each pause also lets Python handle KeyboardInterrupt.
        while (status := extend_greedy_order(*model_arrays, *search_arrays, *heuristic_arguments)) == PAUSED:
            pause_count += 1
            edge_endpoints = edges[1 : search_states["edge_row_count"].item() + 1, 0].reshape(-1, 2)
            is_checkpoint = pause_count.bit_count() == 1  # powers of two, which bound the cost of the checks
            if is_time_expired() or (
                is_checkpoint and _has_intractable_core(variables, vertices, edge_endpoints, max_entry_count)
            ):
                status = DONE
                search_states["entry_count"] = 2 * MAX_ENTRY_COUNT
                break
        search_state = search_states[0]
        operations += _OPERATIONS_PER_VISIT * int(search_state["visit_count"])
        if status == DONE:
            entry_count = float(search_state["entry_count"])
            return EliminationOrder(
                sequence[: search_state["order_length"]],
                variables["clique_size"].copy(),
                entry_count,
                int(search_state["edge_row_count"]) // 2,
                operations,
                is_complete=entry_count <= max_entry_count,
            )
        edge_capacity *= 4
        if BYTES_PER_EDGE_ROW * edge_capacity > max_bytes:
            return EliminationOrder(
                sequence[:0],
                np.zeros(vertex_count),
                2 * MAX_ENTRY_COUNT,
                expected_edge_count,
                operations,
                is_complete=False,
                exceeds_memory=True,
            )
