"""The posterior of the discrete variables by importance sampling, with the continuous ones integrated out exactly."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Mixture
from sepset_kernels.jit import Floats, Indices
from sepset_plugins.gaussian.equations import compute_variances
from sepset_plugins.gaussian.mode_search import ModeSearch
from sepset_plugins.gaussian.partition import EquationGroup
from sepset_plugins.gaussian.posterior import ExactPosterior
from sepset_plugins.gaussian.proposal import MixtureProposal

_INITIAL_DRAW_COUNT = 2048
_MIN_EFFECTIVE_SAMPLE_SIZE = 1000  # under any tolerance, since the standard errors are unreliable below it
_DRAW_OPERATIONS_PER_VARIABLE = 50  # for each discrete variable
_TARGET_COST_MARGIN = 1.3  # a safety factor on the time that is reserved for the targets' mixtures
_SD_TOLERANCE_FACTOR = 2  # times `tolerance`, the largest relative standard error of a standard deviation
_MIN_RELATIVE_SD = 1e-9  # relative to the mean; a smaller standard deviation is rounding error


class SampledPosterior:
    """Weighted draws of the discrete variables, with the same interface as `ExactPosterior`.

    Parameters
    ----------
    base_posterior : ExactPosterior
        The posterior given all likelihoods that can be enumerated.
    sampled_groups : sequence of EquationGroup
        The other groups, whose likelihoods enter the importance weights.
    target_operations : float
        The cost of the targets' mixtures for each draw, for which part of the budget is reserved.
    min_effective_size : float
        The effective sample size that convergence requires.
    seed : int or None
        The seed of all draws.

    Attributes
    ----------
    exact_posterior : ExactPosterior or None
        The base posterior, if there are no sampled groups.
    """

    _codes: Indices

    def __init__(
        self,
        base_posterior: ExactPosterior,
        sampled_groups: Sequence[EquationGroup],
        target_operations: float,
        min_effective_size: float,
        seed: int | None,
    ) -> None:
        network = base_posterior.network
        options = network.options
        self.network = network
        self.evidence = base_posterior.evidence
        self.exact_posterior = None if sampled_groups else base_posterior
        self._base_posterior = base_posterior
        self._sampled_groups = sampled_groups
        self._rng = np.random.default_rng(seed)
        self._proposal = MixtureProposal(base_posterior, sampled_groups, self._rng)
        self._has_all_modes = ModeSearch(self._proposal, self._rng).find_modes()
        self._batches: list[Any] = []
        # For each variable whose standard deviation is imprecise, the ratio of its error to the allowed one.
        self._sd_error_ratios: dict[int, float] = {}
        self._min_effective_size = max(min_effective_size, _MIN_EFFECTIVE_SAMPLE_SIZE)
        likelihood_operations = sum(group.plan.operations for group in sampled_groups)
        self._draw_operations = _DRAW_OPERATIONS_PER_VARIABLE * network.discrete_indices.size + likelihood_operations
        self._target_operations = target_operations
        affordable_count = options.budget().remaining_operations / (self._draw_operations + target_operations)
        storable_count = options.memory_limit / 8 / (16 * network.sizes.size + 32)
        self._max_draw_count = int(max(options.get("samples") or min(affordable_count, storable_count), 2))
        self._draw_until_converged()
        if not self._effective_size:
            raise ss.NotConverged(
                f"All {self._weights.size:,} draws have probability zero given {self.evidence}. Increase samples."
            )

    def refine_estimates(self) -> bool:
        """Draw more if a standard deviation is imprecise and the budget suffices, and return whether it did so."""
        draw_count = self._weights.size
        required_count = draw_count * max(self._sd_error_ratios.values(), default=0) ** 2
        if required_count <= draw_count or self.network.options.has_budget:
            return False
        next_count = int(max(required_count, 2 * draw_count))
        if 2 * next_count > self._max_draw_count:  # each refinement computes the targets' mixtures again
            return False
        self._draw_batch(next_count - draw_count)
        return True

    def compute_log_partition(self) -> Answer:
        """Return the estimated log density of the evidence, with its standard error."""
        stderr = math.sqrt(max(1 / self._effective_size - 1 / self._weights.size, 0))
        return self.create_answer(self._base_posterior.compute_log_partition().value + self._log_mean_weight, stderr)

    def answer_discrete_query(self, query: Any, targets: Sequence[int]) -> Answer:
        """Return estimated marginals, an estimated joint, or resampled draws for discrete `targets`."""
        if not self._sampled_groups:
            return self._base_posterior.answer_discrete_query(query, targets)
        discrete_targets = self.network.to_discrete_indices(targets)
        codes = self._codes[discrete_targets]
        sizes = self.network.sizes[list(targets)]
        if isinstance(query, ss.queries.Sample):
            draw_indices = self._rng.choice(self._weights.size, query.count, p=self._weights)
            return Answer(dict(zip(discrete_targets.tolist(), codes[:, draw_indices], strict=True)))
        if isinstance(query, ss.queries.Joint):
            codes = np.ravel_multi_index(tuple(codes), sizes)[None]
            sizes = sizes.prod(keepdims=True)
        probabilities = _sum_by_state(codes, sizes, self._weights)
        squared_weights = _sum_by_state(codes, sizes, np.square(self._weights))
        # The delta method, with a floor for states that no draw has.
        effective_size = self._effective_size
        variances = squared_weights * (1 - 2 * probabilities) + probabilities**2 / effective_size + effective_size**-2
        return Answer(probabilities, stderr=np.sqrt(variances))

    def check_evidence(self) -> None:
        """Do nothing: a draw of nonzero weight has shown that the evidence is possible."""

    def compute_mixture(self, group: EquationGroup) -> Mixture:
        """Return the posterior of the group's targets, with a component for each draw unless enumeration is cheaper."""
        is_enumerable = not self._sampled_groups and group.component_count <= self._weights.size
        if not group.hidden_parents.size or is_enumerable:
            return self._base_posterior.compute_mixture(group)
        has_weight = self._weights > 0
        hidden_codes = self._codes[self.network.to_discrete_indices(group.hidden_parents)][:, has_weight].T
        results = group.condition_on_codes(hidden_codes, self.evidence)
        means = results.means.T
        weights = self._weights[has_weight]
        stderr = np.sqrt(np.square(weights) @ np.square(means - weights @ means))
        variances = compute_variances(results)
        self._record_sd_errors(group.plan.targets, weights, means, variances)
        return Mixture(group.plan.targets, weights, means, variances, stderr)

    def register_target_groups(self, groups: Sequence[EquationGroup]) -> None:
        """Declare the groups for `compute_mixture` to the base posterior."""
        self._base_posterior.register_target_groups(groups)

    def create_answer(self, value: Any, stderr: Any = None) -> Answer:
        """Return `value` as an approximate answer, with the convergence diagnostics."""
        has_sufficient_draws = self._effective_size >= self._min_effective_size
        reason = None
        if not self._has_all_modes:
            reason = "the search ended before its restarts stopped finding new modes"
        elif self._sd_error_ratios and has_sufficient_draws:
            worst_variable = max(self._sd_error_ratios, key=self._sd_error_ratios.__getitem__)
            name = self.network.model.domain.variables[worst_variable]
            reason = f"the heavy tails of {name!r} leave its standard deviation imprecise"
        has_converged = reason is None and has_sufficient_draws and self._base_posterior.create_answer(None).converged
        return Answer(value, has_converged, stderr, exact=False, ess=self._effective_size, reason=reason)

    def _draw_until_converged(self) -> None:
        """Double the number of draws until the effective sample size suffices, or an explicit budget is spent."""
        options = self.network.options
        budget = options.budget()
        initial_operations = budget.remaining_operations
        is_time_limited = budget.has_time_limit and not options.get("samples")
        max_batch_size = self._max_draw_count // 10 + 2 if is_time_limited else self._max_draw_count
        batch_size = min(_INITIAL_DRAW_COUNT, max_batch_size)
        while batch_size > 0:
            self._draw_batch(batch_size)
            draw_count = self._weights.size
            if self._effective_size >= self._min_effective_size and not options.has_budget:
                return
            batch_size = min(draw_count, self._max_draw_count - draw_count)
            if budget.has_time_limit:  # extrapolate the measured cost, and reserve time for the targets' mixtures
                draw_cost = (initial_operations - budget.remaining_operations) / draw_count + 1
                target_cost = _TARGET_COST_MARGIN * self._target_operations * max(draw_cost / self._draw_operations, 1)
                target_cost += draw_cost / 10
                unreserved_operations = budget.remaining_operations - draw_count * target_cost
                affordable_count = int(0.8 * unreserved_operations / (draw_cost + target_cost))
                batch_size = min(batch_size, affordable_count) if affordable_count > draw_count / 20 else 0

    def _draw_batch(self, draw_count: int) -> None:
        self._batches.append(self._proposal.draw_weighted_codes(draw_count))
        self._codes, log_weights, atom_counts = (
            np.concatenate(arrays, axis=-1) for arrays in zip(*self._batches, strict=True)
        )
        self._update_weights(log_weights, atom_counts)
        self._sd_error_ratios.clear()

    def _update_weights(self, log_weights: Floats, atom_counts: Indices) -> None:
        """Normalize the importance weights. Only the draws with the most atoms have nonzero weight."""
        max_atom_count = atom_counts.max(where=log_weights > -np.inf, initial=0)
        log_weights = np.where(atom_counts == max_atom_count, log_weights, -np.inf)
        log_total = float(toolkit.log_sum_exp(log_weights))
        self._log_mean_weight = log_total - math.log(log_weights.size)
        if log_total > -math.inf:
            self._weights = np.exp(log_weights - log_weights.max())
            self._weights /= self._weights.sum()
            self._effective_size = float(1 / (self._weights @ self._weights))
        else:
            self._weights = np.zeros(log_weights.size)
            self._effective_size = 0.0

    def _record_sd_errors(self, targets: Indices, weights: Floats, means: Floats, variances: Floats) -> None:
        """Record the targets whose sd is imprecise. The relative error of an sd is half that of the variance."""
        if variances.ndim == 3:
            variances = np.diagonal(variances, axis1=1, axis2=2)
        mean = weights @ means
        second_moments = variances + np.square(means - mean)
        variance = weights @ second_moments
        is_uncertain = np.sqrt(variance) > _MIN_RELATIVE_SD * np.abs(mean)
        relative_deviations = second_moments[:, is_uncertain] / variance[is_uncertain] - 1
        relative_stderr = np.sqrt(np.square(weights) @ np.square(relative_deviations)) / 2
        max_stderr = _SD_TOLERANCE_FACTOR * self.network.options.tolerance
        for target, stderr in zip(targets[is_uncertain].tolist(), relative_stderr.tolist(), strict=True):
            if stderr > max_stderr:
                self._sd_error_ratios[target] = stderr / max_stderr


def _sum_by_state(codes: Indices, sizes: Indices, weights: Floats) -> Floats:
    """Return the concatenated weighted histograms of the rows of `codes`."""
    return np.concatenate([np.bincount(row, weights, size) for row, size in zip(codes, sizes, strict=True)])
