"""Initial states for Markov chains: overdispersed ones, and modes that random states would never reach."""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sepset.approximate.factor_graph import FactorGraph
from sepset.approximate.markov_chains import ChainBatch
from sepset.approximate.mcmc_context import MCMCContext
from sepset.approximate.message_passing import MAX_PRODUCT_OPERATIONS_PER_ENTRY, MessagePassingState
from sepset.data.domain import Domain
from sepset.errors import InvalidArgument
from sepset.runtime.budget import Budget
from sepset.runtime.cache import LastResult
from sepset.runtime.options import Options
from sepset.utils.typing import Codes, Indices
from sepset_kernels.approximate.message_passing import update_trws_messages
from sepset_kernels.simd import LANE_COUNT

# The search for modes. A round is a forward and a backward sweep of TRW-S.
_MAX_ROUND_COUNT = 30
_PERTURBED_ROUND_COUNT = 8  # fewer, because many perturbed problems are solved
_DEFAULT_MODE_SEARCH_OPERATIONS = 4e7
_MAX_MODE_SEARCH_OPERATIONS = 1e9
_MODE_SEARCH_FRACTION = 0.1  # of the work that the caller requested
_MIN_MODE_SEARCH_OPERATIONS_PER_SLOT = 400  # to set up the messages and decode once
_MAX_SWAPPED_LABELS = 8  # the number of swaps is quadratic in this count

# The short chains of `sample_posterior_states`.
_POSTERIOR_REPLICA_COUNT = 4
_MIN_WARM_UP_SWEEPS = 8
_MAX_WARM_UP_SWEEPS = 200
_WARM_UP_OPERATIONS = 3e7


class InitialStates(NamedTuple):
    """The initial states of several batches of chains."""

    codes: Codes
    """(batch_count, variable_count, LANE_COUNT): states of nonzero probability."""
    is_dispersed: bool
    """False if so few states were found that chains share them. Their agreement is then no evidence of mixing."""


class _ModeCache(LastResult[list[Codes]]):
    """The modes of a factor graph, which the stages of one query share."""


def find_initial_states(
    context: MCMCContext,
    batch_count: int,
    budget: Budget,
    rng: np.random.Generator,
    requested_operations: float = math.inf,
) -> InitialStates:
    """Find overdispersed initial states of nonzero probability, up to half of them at approximate modes.

    Parameters
    ----------
    context : MCMCContext
        The graph and its moves.
    batch_count : int
        The number of batches of eight chains.
    budget : Budget
        The budget for the search.
    rng : numpy.random.Generator
        The source of all randomness.
    requested_operations : float, default inf
        The length of the run, if it is known. A shorter run gets a shorter search for modes.

    Returns
    -------
    InitialStates
        The states, of shape `(batch_count, variable_count, 8)`, and whether most of them are independent.

    Raises
    ------
    NotConverged
        If no state of nonzero probability is found.
    """
    graph = context.graph
    with budget.allocate_fraction(0.3) as mode_budget:
        modes = graph.list_constant_assignments(2 * batch_count - 1, mode_budget) if len(graph) else []
        modes += _find_modes(context, 2 * batch_count + 1, mode_budget, rng, requested_operations)
    batch_states = []
    batch_masks = []
    for batch_index, batch_rng in enumerate(rng.spawn(batch_count)):
        with budget.allocate_fraction(1 / (batch_count - batch_index)) as batch_budget:
            chains = ChainBatch(graph, batch_rng, pool=context.pool)
            batch_masks.append(context.disperse_chains(chains, batch_budget))
        batch_states.append(chains.states[0])
    codes = np.array(batch_states)
    is_possible = np.array(batch_masks)
    for mode_index, mode in enumerate(modes):
        lane, batch_index = divmod(mode_index, batch_count)
        codes[batch_index, :, lane] = mode
        is_possible[batch_index, lane] = True
    if not is_possible.any():
        raise context.create_search_error()
    if not is_possible.all():
        chain_codes = codes.transpose(0, 2, 1)
        source_indices = np.arange(np.sum(~is_possible)) % is_possible.sum()
        chain_codes[~is_possible] = chain_codes[is_possible][source_indices]
    return InitialStates(codes, bool(is_possible.mean() >= 0.5))


def sample_posterior_states(context: MCMCContext, seed: int, state_count: int = 512) -> Codes:
    """Collect states from short Markov chains, which show where the posterior mass lies.

    Parameters
    ----------
    context : MCMCContext
        The graph and its moves.
    seed : int
        The random seed.
    state_count : int, default 512
        The number of states, which is rounded up to a multiple of 32. Fewer are returned if the budget is spent.

    Returns
    -------
    ndarray of shape (variable_count, state_count)
        States of the free variables. They are correlated, and the chains may not have mixed.

    Raises
    ------
    NotConverged
        If no state of nonzero probability is found.
    """
    rng = np.random.default_rng(seed)
    budget = Budget.get_current() or Budget()
    chains = ChainBatch(context.graph, rng, _POSTERIOR_REPLICA_COUNT, context.pool)
    with budget.allocate_fraction(0.5) as search_budget:
        chains.states[:] = find_initial_states(context, _POSTERIOR_REPLICA_COUNT, search_budget, rng).codes
    moves = context.select_strongest_moves() if context.is_near_deterministic else context.site_moves
    sweep_operations = _POSTERIOR_REPLICA_COUNT * moves.operations
    preferred_sweep_count = max(_WARM_UP_OPERATIONS / sweep_operations, _MIN_WARM_UP_SWEEPS)
    affordable_sweep_count = budget.remaining_operations / 2 / sweep_operations
    warm_up_count = int(min(_MAX_WARM_UP_SWEEPS, preferred_sweep_count, affordable_sweep_count)) + 1
    recorded_sweep_count = -(-state_count // (_POSTERIOR_REPLICA_COUNT * LANE_COUNT))
    snapshots = []
    for sweep_index in range(warm_up_count + recorded_sweep_count):
        moves.run_sweeps(chains, 1)
        budget.spend_operations(sweep_operations)
        is_exhausted = budget.used_fraction >= 1
        if sweep_index >= warm_up_count or is_exhausted:
            snapshots.append(chains.get_codes().copy())
        if is_exhausted:
            break
    return np.concatenate(snapshots, axis=1)


def generate_mode_candidates(graph: FactorGraph, max_count: int, budget: Budget) -> Iterator[Codes]:
    """Generate the best constant assignments, and then an approximate MPE from TRW-S.

    Parameters
    ----------
    graph : FactorGraph
        The graph.
    max_count : int
        The maximum number of assignments.
    budget : Budget
        The budget for the search. TRW-S is skipped if too little remains.

    Returns
    -------
    iterator of ndarray
        Assignments of the free variables that have nonzero probability.
    """
    if not len(graph):
        return
    yield from graph.list_constant_assignments(max_count - 1, budget)
    if budget.remaining_operations > _MIN_MODE_SEARCH_OPERATIONS_PER_SLOT * graph.arrays.slot_variables.size:
        message_state = MessagePassingState(graph, MAX_PRODUCT_OPERATIONS_PER_ENTRY)
        max_operations = min(_DEFAULT_MODE_SEARCH_OPERATIONS, budget.remaining_operations)
        round_count = min(_MAX_ROUND_COUNT, max_operations / 2 / message_state.operations)
        codes = _decode_mode(message_state, int(round_count), budget)
        if graph.compute_score(codes) > -math.inf:
            yield codes


def _find_modes(
    context: MCMCContext, max_count: int, budget: Budget, rng: np.random.Generator, requested_operations: float
) -> list[Codes]:
    """Return up to `max_count` states of nonzero probability: an approximate MPE, and then draws by perturb-and-MAP.

    Gumbel noise on the unary weights gives a mode a probability that grows with its total weight, however small its
    basin of attraction is. A short pilot run needs the same search as a long run, so it is done once for each query,
    outside their budgets.
    """
    graph = context.graph
    min_operations = _MIN_MODE_SEARCH_OPERATIONS_PER_SLOT * graph.arrays.slot_variables.size
    if not len(graph) or (budget.has_time_limit and budget.remaining_operations < min_operations):
        return []
    mode_cache = budget.cache.get_entry(_ModeCache)
    cached_modes = mode_cache.get_value(graph)
    if cached_modes is not None:
        return cached_modes[:max_count]

    operations = max(_MODE_SEARCH_FRACTION * requested_operations, _DEFAULT_MODE_SEARCH_OPERATIONS)
    search_budget = Budget(budget.remaining_seconds, min(operations, _MAX_MODE_SEARCH_OPERATIONS))
    message_state = MessagePassingState(graph, MAX_PRODUCT_OPERATIONS_PER_ENTRY, context.pool)
    affordable_round_count = search_budget.remaining_operations / 2 / message_state.operations
    if affordable_round_count < 0.5:
        return []
    round_count = min(_MAX_ROUND_COUNT, affordable_round_count, max(affordable_round_count / 4, _PERTURBED_ROUND_COUNT))
    modes = [_decode_mode(message_state, int(round_count), search_budget)]

    log_unaries = graph.arrays.log_unaries
    perturbed_operations = 2 * _PERTURBED_ROUND_COUNT * message_state.operations
    while len(modes) < max_count and search_budget.remaining_operations > perturbed_operations:
        perturbed_graph = copy.copy(graph)
        perturbed_graph.arrays = graph.arrays._replace(log_unaries=log_unaries + rng.gumbel(size=log_unaries.size))
        message_state = MessagePassingState(perturbed_graph, MAX_PRODUCT_OPERATIONS_PER_ENTRY, context.pool)
        modes.append(_decode_mode(message_state, _PERTURBED_ROUND_COUNT, search_budget))
    distinct_modes = {codes.tobytes(): codes for codes in modes}
    modes = [codes for codes in distinct_modes.values() if graph.compute_score(codes) > -math.inf]
    mode_cache.set_value(graph, modes)
    return list(modes)


def _decode_mode(message_state: MessagePassingState, round_count: int, budget: Budget) -> Codes:
    """Return the assignment that TRW-S decodes after `round_count` rounds, or at least one."""
    message_state.run_trws_sweep(-1, recompute_all=True)
    if round_count > 1:
        recompute_all = False
        message_state.run_sweeps(update_trws_messages, recompute_all, sweep_count=2 * (round_count - 1))
    budget.spend_operations(2 * max(round_count, 1) * message_state.operations)
    return message_state.decode_assignment()


def list_label_swaps(codes: Codes, sizes: Indices) -> list[Codes]:
    """Exchange each pair of labels in an assignment. In a nearly symmetric model, the results lie in other modes.

    Parameters
    ----------
    codes : ndarray of shape (variable_count,)
        The assignment.
    sizes : ndarray of shape (variable_count,)
        The state count of each variable. A variable that lacks one of the two labels keeps its state.

    Returns
    -------
    list of ndarray
        An assignment for each pair among the first eight labels.
    """
    swapped_assignments = []
    label_count = min(int(sizes.max()), _MAX_SWAPPED_LABELS)
    for first_label, second_label in itertools.combinations(range(label_count), 2):
        is_swapped = np.isin(codes, [first_label, second_label]) & (second_label < sizes)
        swapped_assignments.append(np.where(is_swapped, first_label + second_label - codes, codes))
    return swapped_assignments


def get_start_codes(options: Options, domain: Domain) -> Codes | None:
    """Validate the option `start`, which is an `Assignment` or its array, and convert it to codes.

    Parameters
    ----------
    options : Options
        The options of the call.
    domain : Domain
        The variables of the model.

    Returns
    -------
    ndarray of shape (variable_count,) or None
        A new array with the state index of each variable, or None if the option is not set.

    Raises
    ------
    Unsupported
        If the array has the wrong shape or dtype, or an index that is out of range.
    """
    start = options.get("start")
    if start is None:
        return None
    try:
        codes = start.to_array() if hasattr(start, "log_score") else np.asarray(start)
    except ValueError:  # a ragged sequence
        codes = np.array(None)
    has_valid_layout = codes.dtype.kind in "biu" and codes.shape in (domain.shape, (len(domain),))
    if not has_valid_layout or codes.min() < 0 or (codes.ravel() >= domain.sizes).any():
        raise InvalidArgument(
            f"start must be an MPE, or an array of shape {domain.shape} of valid state indices, as its to_array() "
            f"returns, but got a value of type {type(start).__name__} that does not match."
        )
    return codes.astype(np.int32).ravel()
