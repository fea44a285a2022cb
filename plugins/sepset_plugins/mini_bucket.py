"""The `mini-bucket` backend: weighted mini-bucket bounds, and importance sampling with their proposal."""

import math
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Assessment, Options, hookimpl

_DEFAULT_MEMORY_BYTES = 256e6  # unless the caller sets `memory_limit`
_MESSAGE_MEMORY_FRACTION = 0.8  # the rest is for the graph and the draws
_DECODING_COUNT = 16  # ties are broken at random, so decodings differ
_TYPICAL_SWEEP_COUNT = 1e4
_BYTES_PER_STATE = 100


class MiniBucketBackend:
    """Approximate. An upper bound that tightens with memory, and importance sampling from it."""

    name = "mini-bucket"
    sampling = True
    options = ("seed", "samples", "time_limit", "tolerance")

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Return the cost of `query` if this backend is named."""
        if options.backend is None:
            return toolkit.BACKEND_NOT_NAMED
        sampling_types = toolkit.SamplingSolver.query_types
        independent_types = [query_type for query_type in sampling_types if query_type is not ss.queries.Trace]
        query_types = (*independent_types, ss.queries.MPE)
        return toolkit.assess_approximate_backend(
            model, query, options, query_types, _TYPICAL_SWEEP_COUNT, _BYTES_PER_STATE
        )

    def prepare(self, model: ss.Model, options: Options) -> toolkit.GraphSolver:
        """Return the solver for `model`."""
        return toolkit.GraphSolver(model, options, _solve_query)


def _solve_query(model: ss.Model, graph: toolkit.FactorGraph, query: Any, options: Options) -> Answer:
    """Answer with the bound itself, with an assignment decoded from its messages, or by importance sampling."""
    memory_limit = options.get("memory_limit") or min(options.memory_limit, _DEFAULT_MEMORY_BYTES)
    is_log_partition = isinstance(query, ss.queries.LogPartition)
    is_mpe = isinstance(query, ss.queries.MPE)
    if is_log_partition:  # a quotient of two upper bounds is neither a bound nor an estimate
        needs_draws = bool(query.in_quotient or options.get("samples") or options.get("tolerance"))
    else:
        needs_draws = not is_mpe
    with options.budget().allocate_fraction(0.3 if needs_draws else 0.7) as budget:
        is_maximized = np.full(len(graph), is_mpe)
        buckets = toolkit.WeightedMiniBuckets(graph, is_maximized, _MESSAGE_MEMORY_FRACTION * memory_limit, budget)
    upper_bound = buckets.upper_bound
    if upper_bound == -math.inf:
        return toolkit.answer_impossible_evidence(query)
    if is_mpe:
        return _decode_mpe(buckets, options)
    if is_log_partition and (buckets.is_exact or not needs_draws):
        lower_bound = upper_bound if buckets.is_exact else None
        return Answer(upper_bound, lower=lower_bound, upper=upper_bound, exact=buckets.is_exact)
    estimate = toolkit.SamplingSolver(model, buckets, options).answer(query)
    return estimate._replace(upper=upper_bound) if is_log_partition else estimate


def _decode_mpe(buckets: toolkit.WeightedMiniBuckets, options: Options) -> Answer:
    """Return the fusion of several assignments that are decoded from the messages, with the upper bound."""
    incumbent = toolkit.Incumbent(toolkit.MCMCContext(buckets.graph, options.memory_limit))
    incumbent.upper_bound = buckets.upper_bound
    candidates, _ = buckets.sample_proposal(1 if buckets.is_exact else _DECODING_COUNT, seed=0)
    for codes in candidates.T:
        incumbent.add_candidate(codes)
    return incumbent.to_answer(options.budget())


@hookimpl
def sepset_backends() -> list[MiniBucketBackend]:
    """Register the `mini-bucket` backend."""
    return [MiniBucketBackend()]
