"""The schedule of loopy belief propagation: alternating sweeps, then damping, and then a convergent double loop."""

import math
from functools import partial
from typing import Any

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Options
from sepset_kernels.approximate.message_passing import MAX_PRODUCT, SUM_PRODUCT
from sepset_kernels.jit import Codes
from sepset_plugins.loopy_bp.factor_beliefs import compute_factor_beliefs
from sepset_plugins.loopy_bp.sweeps import LogSpaceBP, PairwiseBP, create_propagator

_DEFAULT_TOLERANCE = 1e-6
_DAMPING_SCHEDULE = (0.0, 0.5)
_MAX_SWEEP_COUNT = 200_000
_MAX_RESTART_SWEEP_COUNT = 1000
_MIN_RESTART_SWEEP_COUNT = 200  # restarts are skipped if the budget allows fewer
_RESTART_COUNT = 2

# Max-product decodes after each round, except on a large pairwise graph, where that costs several vectorized rounds.
_MAX_PRODUCT_ROUND_COUNT = 500
_FREE_DECODING_OPERATIONS = 1e6
_MAX_DECODING_INTERVAL = 5  # a longer interval gives fewer candidates to merge, and worse assignments

# The schedule moves to its next stage unless the change shrinks by _PROGRESS_RATIO in each window of sweeps, or by
# _SMALL_CHANGE_PROGRESS_RATIO once it is at most _SMALL_CHANGE.
_WINDOW_SWEEP_COUNT = 60
_PROGRESS_RATIO = 0.8
_SMALL_CHANGE = 1e-3
_SMALL_CHANGE_PROGRESS_RATIO = 0.999

# The inner loop of the double-loop algorithm. Its accuracy doubles whenever the outer loop stalls.
_INNER_SWEEP_COUNT = 50
_INNER_CHANGE_RATIO = 0.2  # the loop ends once the change falls to this fraction of its first sweep's
_MAX_ACCURACY_FACTOR = 16


def solve_query(model: ss.Model, graph: toolkit.FactorGraph, query: Any, options: Options) -> Answer:
    """Answer an `MPE` query by max-product, and any other by sum-product."""
    with toolkit.ThreadPool(options.threads, 1) as pool:
        if isinstance(query, ss.queries.MPE):
            return _run_max_product(graph, query, pool, options)
        if graph.has_zeros:  # the messages can converge even if the evidence is impossible
            context = toolkit.MCMCContext(graph, options.memory_limit)
            context.find_possible_state(options.budget().allocate_fraction(0.5))
        start_codes = toolkit.get_start_codes(options, model.domain)
        if start_codes is not None:
            start_codes = start_codes[graph.free_variables]
        if isinstance(query, ss.queries.LogPartition):
            return _estimate_log_partition(graph, pool, options, start_codes)
        with options.budget().allocate_fraction():
            propagator, is_converged = _run_sum_product(graph, pool, options, start_codes)
        if isinstance(query, ss.queries.ExpectedCounts):
            # There are no restarts, so that the counts are the gradient of this log Z, and agree with the marginals.
            propagator = propagator.to_log_space()
            log_partition = propagator.compute_log_partition()
            counts = compute_factor_beliefs(propagator.message_state, propagator.compute_marginals())
            return Answer((counts, log_partition), is_converged, exact=graph.is_forest)
        marginals = graph.to_model_marginals(propagator.compute_marginals(), query.targets)
        return Answer(marginals, is_converged, exact=graph.is_forest)


def _estimate_log_partition(
    graph: toolkit.FactorGraph, pool: toolkit.ThreadPool, options: Options, start_codes: Codes | None
) -> Answer:
    """Return the largest Bethe approximation at which the messages converge, from several starts."""
    with options.budget().allocate_fraction(0.6):
        propagator, is_converged = _run_sum_product(graph, pool, options, start_codes)
    log_partition = propagator.to_log_space().compute_log_partition()
    can_restart = options.budget().remaining_operations > _MIN_RESTART_SWEEP_COUNT * propagator.operations
    if is_converged and not graph.is_forest and can_restart:
        # Uniform messages can converge to a saddle point between modes, far below the log Z of each of them.
        del propagator  # frees its messages
        for codes in toolkit.generate_mode_candidates(graph, _RESTART_COUNT, options.budget().allocate_fraction(0.2)):
            with options.budget().allocate_fraction(0.5):
                propagator, is_restart_converged = _run_sum_product(graph, pool, options, codes, is_restart=True)
            if is_restart_converged:
                log_partition = max(log_partition, propagator.to_log_space().compute_log_partition())
            del propagator
    return Answer(log_partition, is_converged, exact=graph.is_forest)


def _run_sum_product(
    graph: toolkit.FactorGraph,
    pool: toolkit.ThreadPool,
    options: Options,
    start_codes: Codes | None,
    is_restart: bool = False,
) -> tuple[PairwiseBP | LogSpaceBP, bool]:
    """Run sum-product from uniform messages or from ones that favor `start_codes`, and return whether it converged."""
    propagator = create_propagator(graph, SUM_PRODUCT, pool, options, start_codes)
    if graph.is_forest:
        propagator.run_sweeps(-1, 2)
        return propagator, True
    tolerance = options.get("tolerance", _DEFAULT_TOLERANCE)
    fixed_damping = options.get("damping")
    with toolkit.SweepBudget(options, _MAX_RESTART_SWEEP_COUNT if is_restart else _MAX_SWEEP_COUNT) as sweep_budget:
        if fixed_damping is not None:
            run_sweeps = partial(propagator.run_sweeps, damping=float(fixed_damping))
            change = sweep_budget.run_until_converged(run_sweeps, propagator.operations, tolerance)
            return propagator, change <= tolerance
        for damping in _DAMPING_SCHEDULE:
            if _run_until_stalled(propagator, sweep_budget, damping, tolerance):
                return propagator, True
        if is_restart or sweep_budget.is_exhausted:
            return propagator, False
        propagator = propagator.to_log_space()
        return propagator, _run_double_loop(propagator, sweep_budget, tolerance)


def _run_until_stalled(
    propagator: PairwiseBP | LogSpaceBP, sweep_budget: toolkit.SweepBudget, damping: float, tolerance: float
) -> bool:
    """Run windows of sweeps while the change shrinks, and return whether the messages converged."""
    run_sweeps = partial(propagator.run_sweeps, damping=damping)
    min_change = math.inf
    while not sweep_budget.is_exhausted:
        change = sweep_budget.run_until_converged(run_sweeps, propagator.operations, tolerance, _WINDOW_SWEEP_COUNT)
        if change <= tolerance:
            return True
        progress_ratio = _PROGRESS_RATIO if min(change, min_change) > _SMALL_CHANGE else _SMALL_CHANGE_PROGRESS_RATIO
        if change > progress_ratio * min_change:
            break
        min_change = change
    return False


def _run_double_loop(propagator: LogSpaceBP, sweep_budget: toolkit.SweepBudget, tolerance: float) -> bool:
    """Minimize successive convex bounds on the Bethe free energy (Heskes, Albers and Kappen, 2003).

    Each inner loop runs nearly to convergence, which makes the free energy decrease, and longer if the outer loop
    cycles. Return whether the outer loop converged.
    """
    run_until_converged = partial(sweep_budget.run_until_converged, propagator.run_sweeps, propagator.operations)
    accuracy_factor = 1
    min_change = math.inf
    stall_count = 0
    while not sweep_budget.is_exhausted:
        propagator.tangent_beliefs = propagator.get_log_beliefs().copy()
        outer_change = run_until_converged(tolerance, 1)
        if outer_change <= tolerance:
            return True
        stall_count = 0 if outer_change < min_change else stall_count + 1
        min_change = min(min_change, outer_change)
        if stall_count == _WINDOW_SWEEP_COUNT:
            accuracy_factor = min(2 * accuracy_factor, _MAX_ACCURACY_FACTOR)
            min_change = math.inf
        run_until_converged(_INNER_CHANGE_RATIO / accuracy_factor * outer_change, _INNER_SWEEP_COUNT * accuracy_factor)
    return False


def _run_max_product(graph: toolkit.FactorGraph, query: Any, pool: toolkit.ThreadPool, options: Options) -> Answer:
    """Merge the assignments that are decoded between rounds, since the messages may never converge.

    A round is a forward and a backward sweep. The first is only a backward one.
    """
    propagator = create_propagator(graph, MAX_PRODUCT, pool, options)
    incumbent = toolkit.Incumbent(toolkit.MCMCContext(graph, options.memory_limit))
    tolerance = options.get("tolerance", _DEFAULT_TOLERANCE)
    damping = 0.0 if graph.is_forest else float(options.get("damping", _DAMPING_SCHEDULE[-1]))
    max_round_count = options.get("iterations", _MAX_PRODUCT_ROUND_COUNT)
    max_interval = 1
    if isinstance(propagator, PairwiseBP) and propagator.decoding_operations > _FREE_DECODING_OPERATIONS:
        max_interval = _MAX_DECODING_INTERVAL
    round_operations = 2 * propagator.operations + propagator.decoding_operations / max_interval
    with toolkit.SweepBudget(options, reserved_sweep_count=0) as round_budget:
        while round_budget.sweep_count < max_round_count:
            allowed_count = round_budget.count_allowed_sweeps(round_operations)
            round_count = min(allowed_count, max_interval, max_round_count - round_budget.sweep_count)
            if not round_count:
                break
            if round_budget.sweep_count:
                propagator.run_sweeps(1, 2 * round_count - 1, tolerance, damping)
            summary = propagator.run_sweeps(-1, 1, damping=damping)
            if summary.total == -math.inf:
                return toolkit.answer_impossible_evidence(query)
            incumbent.add_candidate(propagator.decode_assignment())
            round_budget.add_sweeps(round_count, round_operations)
            if graph.is_forest:
                incumbent.upper_bound = incumbent.score
            if graph.is_forest or summary.min_change <= tolerance:
                break
    return incumbent.to_answer(options.budget())
