"""Probabilities, log Z and draws: pilot runs select a sampler, and loopy belief propagation is the fallback."""

import math
from typing import Any

import numpy as np

import sepset as ss
from sepset.plugin import Answer, Options
from sepset_plugins.portfolio.answer_quality import is_reliable
from sepset_plugins.portfolio.sampler_ranking import PILOT_BUDGET_FRACTIONS, SamplerRanking, try_backend
from sepset_plugins.portfolio.supervision import SamplerSupervisor

_MAX_BP_Z_SCORE = 4  # a belief that is more standard errors away from the draws is rejected
_MAX_BOUND_Z_SCORE = 3  # an estimate that is more standard errors outside the bounds is rejected
_MAX_BIAS_TO_NOISE_RATIO = 4  # of mean squares; beyond it, even unreliable draws override the beliefs


def estimate_probabilities(model: ss.Model, query: Any, options: Options) -> Answer:
    """Answer a query for marginals, a joint or counts with the best sampler. Loopy BP is the fallback for marginals."""
    ranking = SamplerRanking(model, query, options)
    pilot = ranking.best_pilot
    has_converged_pilot = pilot is not None and pilot.converged
    if pilot is not None and has_converged_pilot and not options.has_budget:
        return pilot
    bp_answer = None
    if not has_converged_pilot and not isinstance(query, ss.queries.ExpectedCounts):
        bp_answer = try_backend(model, "loopy-bp", query, options, 0.2)
    sampler_answer = ranking.estimate_value(fallback=bp_answer)
    is_fallback = sampler_answer.stderr is None  # loopy BP has no standard errors
    if bp_answer is None or is_fallback or sampler_answer.converged:
        return sampler_answer
    return _select_partial_estimate(model, query, sampler_answer, bp_answer)


def estimate_counts(model: ss.Model, query: ss.queries.ExpectedCounts, options: Options) -> Answer:
    """Estimate expected counts, and estimate log Z separately if they come from a sampler that has only chains."""
    answer = estimate_probabilities(model, query, options)
    counts, log_partition = answer.value
    if not math.isnan(log_partition):
        return answer
    estimate = estimate_log_partition(model, ss.queries.LogPartition(query.evidence), options)
    if answer.converged and not estimate.converged:
        answer = answer._replace(converged=False, reason=f"the log Z of {estimate.backend!r} is not precise enough")
    return answer._replace(value=(counts, estimate.value))


def _select_partial_estimate(model: ss.Model, query: Any, sampler_answer: Answer, bp_answer: Answer) -> Answer:
    """Return loopy BP's marginals if the draws show their bias to be below the noise, and otherwise the draws'.

    Neither has converged: draws that are too noisy themselves cannot confirm every state of another estimate.
    """
    has_reliable_errors = is_reliable(sampler_answer)
    noise_variance = float(np.mean(sampler_answer.stderr**2))
    squared_bias = float(np.mean((bp_answer.value - sampler_answer.value) ** 2)) - noise_variance
    has_large_bias = squared_bias > _MAX_BIAS_TO_NOISE_RATIO * noise_variance
    if squared_bias > noise_variance and (has_reliable_errors or has_large_bias or not bp_answer.converged):
        return sampler_answer
    if not has_reliable_errors:
        return bp_answer._replace(converged=False)
    sizes = model.domain.sizes[list(query.targets)] if query.targets else model.domain.sizes
    is_rejected_state = np.abs(bp_answer.value - sampler_answer.value) > _MAX_BP_Z_SCORE * sampler_answer.stderr
    is_rejected = np.logical_or.reduceat(is_rejected_state, sizes.cumsum() - sizes).repeat(sizes)
    return bp_answer._replace(value=np.where(is_rejected, sampler_answer.value, bp_answer.value), converged=False)


def should_sample_whole_model(model: ss.Model, query: Any, options: Options) -> bool:
    """Return whether a pilot converges for a sampler that cannot work on the model's components separately.

    Likelihood weighting needs the full network, and a plugin's sampler may need the model's class.
    """
    if isinstance(query, ss.queries.Sample):
        query = ss.queries.Marginals(query.evidence).replace(targets=query.targets)
    budget_fraction = PILOT_BUDGET_FRACTIONS[1]
    if model.normalized:
        pilot = try_backend(model, "ancestral", query, options, budget_fraction, samples=None, time_limit=None)
        if pilot is not None and pilot.converged:
            return True
    supervisor = SamplerSupervisor(model, options)
    for name in supervisor.find_class_specific_samplers(query):
        pilot = supervisor.run_pilot(name, query, budget_fraction)
        if pilot is not None and pilot.converged:
            return True
    return False


def estimate_log_partition(model: ss.Model, query: ss.queries.LogPartition, options: Options) -> Answer:
    """Estimate log Z, and clip the estimate to the mean-field and mini-bucket bounds."""
    bound_query = query.replace(in_quotient=False)
    upper_answer = try_backend(model, "mini-bucket", bound_query, options, 0.1, tolerance=None, samples=None)
    if upper_answer is not None and upper_answer.exact:
        return upper_answer
    lower_answer = try_backend(model, "mean-field", query, options, 0.05, tolerance=None)
    lower_bound = -math.inf if lower_answer is None else lower_answer.value
    upper_bound = math.inf if upper_answer is None else upper_answer.value

    ranking = SamplerRanking(model, query, options)
    pilot = ranking.best_pilot
    if pilot is not None and pilot.converged and not options.has_budget:
        estimate = pilot
    else:
        bp_answer = try_backend(model, "loopy-bp", query, options, 0.1)
        estimate = ranking.estimate_value(fallback=bp_answer or lower_answer)
        if not is_reliable(estimate):
            # Importance sampling that has not converged nearly always underestimates Z.
            if bp_answer is not None and bp_answer.converged and estimate.value <= bp_answer.value <= upper_bound:
                estimate = bp_answer
            estimate = estimate._replace(converged=False)

    if estimate.upper is not None:
        upper_bound = min(upper_bound, estimate.upper)
    value = min(max(estimate.value, lower_bound), upper_bound)
    if abs(value - estimate.value) > _MAX_BOUND_Z_SCORE * (estimate.stderr or 0) + 1e-9:
        estimate = estimate._replace(converged=False, stderr=None)
    return estimate._replace(
        value=value,
        lower=None if lower_answer is None else min(lower_bound, upper_bound),
        upper=upper_bound if upper_bound < math.inf else None,
    )


def draw_rows(model: ss.Model, query: ss.queries.Sample | ss.queries.Trace, options: Options) -> Answer:
    """Answer a `Sample` or `Trace` query with the sampler that best estimates the marginals of its targets."""
    marginals_query = ss.queries.Marginals(query.evidence).replace(targets=query.targets)
    pilot_options = options.copy_for_backend("portfolio", seed=query.seed)
    ranking = SamplerRanking(model, marginals_query, pilot_options, needs_chains=isinstance(query, ss.queries.Trace))
    return ranking.draw_rows(query, options)
