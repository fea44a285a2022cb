"""The MPE of a large pairwise model with a smoothness prior: TRW-S finds the regions, and graph cuts refine them."""

import contextlib
import math
from typing import Any

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Options

# On an image, more TRW-S rounds or expansion cycles than these gain little.
_MIN_ROUND_COUNT = 6
_EXPANSION_CYCLE_COUNT = 2
# A smaller model gets more rounds, until they visit this many states of variables and edges in total.
_MAX_STATE_VISIT_COUNT = 3e7
_MAX_ROUND_COUNT = 300


def solve_by_trws_and_cuts(model: ss.PairwiseMRF, query: Any, options: Options) -> Answer | None:
    """Return the MPE from TRW-S and graph cuts, or None if they do not apply.

    They apply if the edges share one table that swap moves support, which also makes the messages fast.
    """
    if model.pair_energy.ndim > 2 or model.weights.min(initial=0) < 0 or not _supports_moves(model, "swap"):
        return None
    budget = options.budget()
    is_metric = _supports_moves(model, "expansion")
    affordable_round_count = _MAX_STATE_VISIT_COUNT / (len(model.domain) + model.weights.size) / len(model.pair_energy)
    round_count = min(int(affordable_round_count), _MAX_ROUND_COUNT)
    has_fixed_length = is_metric and not budget.has_time_limit
    iteration_count = max(round_count, _MIN_ROUND_COUNT) if has_fixed_length else None
    trws_answer = None
    with contextlib.suppress(ss.TooCostly), budget.allocate_fraction(0.5):
        trws_answer = toolkit.delegate_query(model, "trws", query, options, iterations=iteration_count)
    if trws_answer is None:
        return solve_by_cuts(model, query, options)
    if trws_answer.exact or not (is_metric or budget.has_time_limit):  # swap moves are many, and seldom improve on it
        return trws_answer

    trws_codes, trws_score = trws_answer.value
    cycle_count = _EXPANSION_CYCLE_COUNT if has_fixed_length and round_count <= _MIN_ROUND_COUNT else None
    try:
        cut_answer = toolkit.delegate_query(
            model, "graph-cut", query, options, is_optional=False, start=trws_codes, iterations=cycle_count
        )
    except ss.TooCostly:
        return trws_answer
    cut_score = cut_answer.value[1]
    if cut_score >= trws_score:
        cut_answer = cut_answer._replace(lower=cut_score, upper=max(trws_answer.upper or 0.0, cut_score))
        return cut_answer._replace(exact=cut_answer.exact or cut_answer.is_proved)
    return trws_answer


def solve_by_cuts(model: ss.PairwiseMRF, query: Any, options: Options) -> Answer | None:
    """Return the MPE from graph cuts alone, or None if they do not apply or exceed the limits."""
    try:
        return toolkit.delegate_query(model, "graph-cut", query, options, is_optional=False)
    except ss.TooCostly, ss.Unsupported:
        return None


def _supports_moves(model: ss.Model, moves: str) -> bool:
    """Return whether the `graph-cut` backend accepts the MPE of `model` with this value of `moves`."""
    inference = ss.infer(model, "graph-cut", moves=moves, memory_limit=math.inf)
    return inference.explain(ss.queries.MPE()).backend is not None
