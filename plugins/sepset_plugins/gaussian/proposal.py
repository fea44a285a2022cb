"""The importance proposal for the discrete parents of groups that have too many components to enumerate.

`codes` has the shape (discrete_count, draw_count) throughout, and holds the states of all discrete variables.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset_kernels.jit import Floats, Indices
from sepset_plugins.gaussian.partition import EquationGroup
from sepset_plugins.gaussian.posterior import ExactPosterior

ATOM_LOG_WEIGHT = 30.0
"""During the mode search, the log weight of one more deterministic equation that the evidence satisfies."""
_PILOT_DRAW_COUNT = 128  # for each component
_UNIFORM_FRACTION = 0.25  # the uniform term of the mixture weights, which keeps every weight positive
_WEIGHT_ITERATION_COUNT = 3  # EM iterations that fit the mixture weights
_MAX_COVERED_WEIGHT = 100.0  # relative to the mean importance weight


class ProposalComponent(NamedTuple):
    """The base posterior, tilted by a weight for each state, with pilot draws from it."""

    posterior: ExactPosterior
    state_log_ratios: Floats
    """(state_count,). Their sum over the sampled parents is the log ratio of this density to the base posterior's."""
    pilot_codes: Any
    """(discrete_count, pilot_draw_count)"""
    pilot_log_likelihoods: Floats
    """(pilot_draw_count,), of the sampled groups."""


class MixtureProposal:
    """A defensive mixture of `base_posterior` and of components that tilt it toward the `sampled_groups`' likelihood.

    Attributes
    ----------
    components : list of ProposalComponent
        The components beside the base posterior.
    state_starts : ndarray of shape (discrete_count + 1,)
        The offset of each discrete variable in arrays with an entry for every state.
    sampled_parents : ndarray
        The hidden discrete parents of the sampled groups, as indices among the discrete variables.
    """

    def __init__(
        self, base_posterior: ExactPosterior, sampled_groups: Sequence[EquationGroup], rng: np.random.Generator
    ) -> None:
        self.base_posterior = base_posterior
        self.sampled_groups = sampled_groups
        self.network = base_posterior.network
        self._rng = rng
        self.components: list[ProposalComponent] = []
        self._weights = np.ones(1)  # of the base posterior, and then of each component
        self._log_mean_likelihood = -np.inf
        self.state_starts = self.network.discrete_solver.model.domain.state_starts
        hidden_parents = np.concatenate([np.empty(0, np.int64), *(group.hidden_parents for group in sampled_groups)])
        self.sampled_parents = self.network.to_discrete_indices(np.unique(hidden_parents))

    def draw_weighted_codes(self, draw_count: int) -> tuple[Any, Floats, Indices]:
        """Return codes from the mixture, their log importance weights, and each draw's number of atoms."""
        posteriors = [self.base_posterior, *(component.posterior for component in self.components)]
        counts = self._rng.multinomial(draw_count, self._weights).tolist()
        draws = [
            self.draw_codes(posterior, count) for posterior, count in zip(posteriors, counts, strict=True) if count
        ]
        codes = np.concatenate(draws, axis=1)
        log_likelihoods, atom_counts = self._compute_likelihoods(codes)
        return codes, log_likelihoods - self._compute_log_ratios(codes), atom_counts

    def draw_codes(self, posterior: ExactPosterior, draw_count: int) -> Any:
        """Return codes that are drawn from one `posterior`."""
        discrete_indices = self.network.discrete_indices
        query = ss.queries.Sample(draw_count, seed=int(self._rng.integers(2**62)))
        draws = posterior.answer_discrete_query(query, discrete_indices.tolist()).value
        return np.array([draws[index] for index in range(discrete_indices.size)])

    def select_parent_codes(self, group: EquationGroup, codes: Any) -> Indices:
        """Return the codes of the group's discrete parents, with shape (draw_count, parent_count)."""
        return np.ascontiguousarray(codes[self.network.to_discrete_indices(group.plan.discrete_parents)].T, np.int64)

    def create_component(self, log_weights: Floats) -> ProposalComponent:
        """Return the base posterior tilted by `log_weights`, which has an entry for every state."""
        posterior = self.base_posterior.apply_log_weights(log_weights)
        log_normalizer = posterior.compute_discrete_log_total() - self.base_posterior.compute_discrete_log_total()
        state_log_ratios = log_weights - log_normalizer / self.sampled_parents.size
        codes = self.draw_codes(posterior, _PILOT_DRAW_COUNT)
        return ProposalComponent(posterior, state_log_ratios, codes, self._compute_search_likelihoods(codes))

    def add_component(self, new_component: ProposalComponent) -> None:
        """Add a component, and fit the mixture weights by EM to the pooled pilot draws, which no estimate uses."""
        components = self.components
        components.append(new_component)
        component_count = len(components)
        codes = np.concatenate([component.pilot_codes for component in components], axis=1)
        log_ratios = np.array([self._sum_over_parents(component.state_log_ratios, codes) for component in components])
        log_weights = np.concatenate([component.pilot_log_likelihoods for component in components])
        log_weights -= toolkit.log_sum_exp(log_ratios, axis=0) - np.log(component_count)
        log_total = float(toolkit.log_sum_exp(log_weights))
        self._log_mean_likelihood = log_total - np.log(log_weights.size)
        weights = np.full(component_count, 1 / component_count)
        densities = np.exp(log_ratios - log_ratios.max(axis=0))
        if log_total > -np.inf:
            for _ in range(_WEIGHT_ITERATION_COUNT):
                weights *= densities @ (np.exp(log_weights - log_total) / np.maximum(weights @ densities, 1e-300))
        self._weights = _UNIFORM_FRACTION / (component_count + 1) + (1 - _UNIFORM_FRACTION) * np.append(0, weights)
        self._weights /= self._weights.sum()

    def draw_pilot_state(self) -> Any:
        """Return the codes of one pilot draw, from a component that is selected by its weight."""
        weights = self._weights[1:] / self._weights[1:].sum()
        component = self.components[self._rng.choice(weights.size, p=weights)]
        return component.pilot_codes[:, self._rng.integers(_PILOT_DRAW_COUNT, size=1)]

    def is_covered(self, codes: Any, max_weight: float = _MAX_COVERED_WEIGHT) -> bool:
        """Return whether no draw in `codes` would have an importance weight over `max_weight` times the mean."""
        log_weights = self._compute_search_likelihoods(codes) - self._compute_log_ratios(codes)
        return bool(np.all(log_weights <= self._log_mean_likelihood + np.log(max_weight)))

    def has_uncovered_mass(self, candidate: ProposalComponent, min_probability: float) -> bool:
        """Return whether the candidate covers more than `min_probability` of posterior mass that the mixture misses."""
        codes = candidate.pilot_codes
        mixture_log_weights = candidate.pilot_log_likelihoods - self._compute_log_ratios(codes)
        is_uncovered = mixture_log_weights > self._log_mean_likelihood + np.log(_MAX_COVERED_WEIGHT)
        log_weights = candidate.pilot_log_likelihoods - self._sum_over_parents(candidate.state_log_ratios, codes)
        log_mass = toolkit.log_sum_exp(np.where(is_uncovered, log_weights, -np.inf)) - np.log(_PILOT_DRAW_COUNT)
        return bool(log_mass > self._log_mean_likelihood + np.log(min_probability))

    def _compute_likelihoods(self, codes: Any) -> tuple[Floats, Indices]:
        """Return the sampled groups' log likelihood and number of atoms, for each draw."""
        log_likelihoods = np.zeros(codes.shape[1])
        atom_counts = np.zeros(codes.shape[1], np.int64)
        values = self.base_posterior.evidence.values
        assert values is not None
        for group in self.sampled_groups:
            results = group.plan.condition_on_values(self.select_parent_codes(group, codes), values)
            log_likelihoods += results.log_densities
            atom_counts += np.where(results.log_densities > -np.inf, results.atom_counts, 0)
        return log_likelihoods, atom_counts

    def _compute_search_likelihoods(self, codes: Any) -> Floats:
        """Return each draw's log likelihood, with a finite weight for its atoms."""
        log_likelihoods, atom_counts = self._compute_likelihoods(codes)
        return log_likelihoods + ATOM_LOG_WEIGHT * atom_counts

    def _compute_log_ratios(self, codes: Any) -> Floats:
        """Return the log ratio of the mixture's density to the base posterior's, for each draw."""
        log_ratios = np.full(codes.shape[1], np.log(self._weights[0]))
        state_indices = self.state_starts[self.sampled_parents, None] + codes[self.sampled_parents]
        for component, weight in zip(self.components, self._weights[1:], strict=True):
            component_log_ratios = component.state_log_ratios[state_indices].sum(axis=0)
            log_ratios = np.logaddexp(log_ratios, np.log(weight) + component_log_ratios)
        return log_ratios

    def _sum_over_parents(self, state_values: Floats, codes: Any) -> Floats:
        """Return, for each draw, the sum of `state_values` at the states of the sampled parents."""
        state_indices = self.state_starts[self.sampled_parents, None] + codes[self.sampled_parents]
        return state_values[state_indices].sum(axis=0)  # type: ignore[no-any-return]
