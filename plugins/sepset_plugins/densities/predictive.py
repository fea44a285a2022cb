"""The exact posterior of an unobserved density variable: a mixture over the assignments of its discrete parents."""

from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Mixture, ParentValues
from sepset_kernels.jit import Floats, Indices

_MAX_TABLE_ENTRIES = 1 << 23  # probabilities of counts, over all rows
_PILOT_DRAW_COUNT = 8  # for each row, to locate its support
_NEGLIGIBLE_PROBABILITY = 1e-16  # in the tails that one widening of the support adds
_NORMALIZATION_TOLERANCE = 1e-6
_MAX_TOTAL_PROBABILITY = 1.1  # rounding errors in the log probabilities of large counts stay below this


def can_summarize(conditional: Any) -> bool:
    """Return whether the posterior of a numeric density variable can be described without draws."""
    return hasattr(conditional, "compute_moments") or getattr(conditional, "is_count", False)


def build_predictive_mixture(
    network: toolkit.DensityNetwork,
    conditional_index: int,
    members: Indices,
    parents: ParentValues,
    weights: Floats,
    weight_errors: Floats | None,
) -> Mixture:
    """Return the marginals of `members`: the probability of each value for a count, and otherwise the moments.

    `weights` has shape (member_count, assignment_count), `parents` has a row for each of its entries, and
    `weight_errors` has their standard errors if they are estimates.
    """
    conditional = network.arrays.conditionals[conditional_index]
    evaluator: Any = network.evaluators[conditional_index]
    table = _tabulate_counts(conditional, evaluator, parents) if getattr(conditional, "is_count", False) else None
    if table is not None:
        counts, probabilities = table
        probabilities = probabilities.reshape(*weights.shape, counts.size)
        means = probabilities @ counts
        points = np.broadcast_to(counts[:, None], (counts.size, members.size))
        count_weights = np.einsum("ma,mac->cm", weights, probabilities)
        mixture = Mixture(members, count_weights, points, np.broadcast_to(0.0, points.shape))
    elif hasattr(conditional, "compute_moments"):
        means, variances = (moments.reshape(weights.shape) for moments in evaluator.compute_moments(parents))
        total_means = (weights * means).sum(axis=1)
        total_variances = (weights * (variances + np.square(means - total_means[:, None]))).sum(axis=1)
        mixture = Mixture(members, None, total_means[None], total_variances[None])
    else:
        raise ss.TooCostly(
            f"The probabilities of {conditional.variable!r} do not add up to 1 within {_MAX_TABLE_ENTRIES:,} counts. "
            "Give its conditional compute_moments, or use sample or backend='likelihood-weighting'."
        )
    if weight_errors is None:
        return mixture
    deviations = means - (weights * means).sum(axis=1, keepdims=True)
    return mixture._replace(stderr=(weight_errors * np.abs(deviations)).sum(axis=1))  # a bound for any correlation


def _tabulate_counts(conditional: Any, evaluator: Any, parents: ParentValues) -> tuple[Floats, Floats] | None:
    """Return a range of counts that has all but a negligible mass, and their probabilities in each row.

    The range starts around a few draws, and is widened until that adds nothing. If it gets too large, return None.
    """
    distinct_values, row_indices = np.unique(parents.values, axis=0, return_inverse=True)
    pilot_parents = ParentValues(parents.states, distinct_values.repeat(_PILOT_DRAW_COUNT, axis=0))
    pilot_draws = evaluator.draw_values(pilot_parents, np.random.default_rng(0))
    low = pilot_draws.min()
    high = pilot_draws.max()
    margin = _PILOT_DRAW_COUNT + (high - low) // 4
    while len(parents) * (high + margin + 1 - max(low - margin, 0)) <= _MAX_TABLE_ENTRIES:
        counts = np.arange(max(low - margin, 0), high + margin + 1)
        rows = ParentValues(parents.states, distinct_values.repeat(counts.size, axis=0))
        log_probabilities = evaluator.compute_log_density(np.tile(counts, len(distinct_values)), rows)
        with np.errstate(over="ignore"):
            probabilities = np.exp(log_probabilities).reshape(-1, counts.size)
            totals = probabilities.sum(axis=1, keepdims=True)
        if totals.max() > _MAX_TOTAL_PROBABILITY:
            raise ss.ModelError(
                f"The probabilities from compute_log_density of {conditional.variable!r} sum to {totals.max():g} over "
                f"the counts {counts[0]:g} to {counts[-1]:g}. It must return the logs of probabilities that sum to 1."
            )
        added_mass = probabilities[:, (counts < low) | (counts > high)].sum(axis=1).max()
        if added_mass < _NEGLIGIBLE_PROBABILITY and np.abs(totals - 1).max() < _NORMALIZATION_TOLERANCE:
            return counts, (probabilities / totals)[row_indices]
        low = counts[0]
        high = counts[-1]
        margin *= 2
    return None
