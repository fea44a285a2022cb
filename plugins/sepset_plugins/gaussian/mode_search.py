"""Restarts that add a proposal component for each mode of the posterior, until they find no new ones."""

import itertools
from collections import deque
from typing import Any

import numpy as np

from sepset import toolkit
from sepset_kernels.jit import Floats
from sepset_plugins.gaussian.proposal import ATOM_LOG_WEIGHT, MixtureProposal

_BUDGET_FRACTION = 0.5  # the rest is for the importance samples
_INITIAL_COMPONENT_COUNT = 8  # these are added even if they share a mode, which widens its coverage
_MAX_COMPONENT_COUNT = 160
_MIN_STALLED_RESTART_COUNT = 32  # consecutive restarts without a new mode, after which the search has converged
_MAX_TAIL_ROUND_COUNT = 8
_TAIL_DRAW_COUNT = 8192
_TAIL_CANDIDATE_COUNT = 6
_MAX_TAIL_WEIGHT = 8.0  # relative to the mean importance weight
_MIN_ROUND_COUNT = 3
_WARM_UP_ROUND_COUNT = 6
_MAX_ROUND_COUNT = 24
_NEGLIGIBLE_FRACTION = 0.1  # a mode whose probability is below this fraction of `tolerance` is ignored
_OPERATIONS_PER_ROUND = 1e6  # the overhead in Python
_BATCH_ENTRY_COUNT = 1 << 20  # bounds the array of modified codes
_IMPOSSIBLE_LOG_MARGIN = 30.0  # a state of zero likelihood gets the smallest finite log likelihood minus this


class ModeSearch:
    """Adds components to a proposal, by short runs from different initial states.

    Each run averages the effect of changing one discrete parent, which gives a weight to each state. So it finds
    states that are rare a priori, such as outliers.
    """

    def __init__(self, proposal: MixtureProposal, rng: np.random.Generator) -> None:
        self._proposal = proposal
        self._rng = rng
        network = proposal.network
        self._budget = network.options.budget().allocate_fraction(_BUDGET_FRACTION)
        self._min_probability = _NEGLIGIBLE_FRACTION * network.options.tolerance
        self._parent_sizes = np.diff(proposal.state_starts)[proposal.sampled_parents]
        self._round_operations = _OPERATIONS_PER_ROUND
        for group in proposal.sampled_groups:
            self._round_operations += group.plan.operations * network.sizes[group.hidden_parents].sum()
        self._relabeled_starts: deque[Any] = deque()

    def find_modes(self) -> bool:
        """Run the search, and return whether many consecutive restarts found no new mode within the budget."""
        proposal = self._proposal
        if not proposal.sampled_groups or proposal.base_posterior.compute_log_partition().value == -np.inf:
            return True
        start_generators = itertools.cycle([self._draw_prior_start, self._draw_random_start, self._draw_split_start])
        stall_count = 0
        while stall_count < _MIN_STALLED_RESTART_COUNT or self._relabeled_starts:
            is_initial_restart = len(proposal.components) < _INITIAL_COMPONENT_COUNT
            reserved_restart_count = _MIN_STALLED_RESTART_COUNT - min(stall_count, _MIN_STALLED_RESTART_COUNT - 1)
            round_count = self._count_affordable_rounds(reserved_restart_count)
            if round_count < _MIN_ROUND_COUNT or len(proposal.components) >= _MAX_COMPONENT_COUNT:
                return False
            is_relabeled = bool(self._relabeled_starts) and not is_initial_restart
            codes = self._relabeled_starts.popleft() if is_relabeled else next(start_generators)()
            if is_relabeled and proposal.is_covered(codes):
                continue
            if self._run_restart(codes, round_count, is_initial_restart):
                stall_count = 0
            elif not is_relabeled:
                stall_count += 1
        has_all_modes = not self._budget.is_expired
        self._add_tail_components()
        return has_all_modes

    def _add_tail_components(self) -> None:
        """Add components at the draws with the largest importance weights, as in population Monte Carlo.

        A component is narrower than its mode. Without these, rare large weights would bias the standard errors low.
        """
        proposal = self._proposal
        draw_operations = _TAIL_DRAW_COUNT * sum(group.plan.operations for group in proposal.sampled_groups)
        for _ in range(_MAX_TAIL_ROUND_COUNT):
            component_count = len(proposal.components)
            operations = draw_operations + (component_count + 3 * _TAIL_CANDIDATE_COUNT) * self._round_operations
            if operations > self._budget.remaining_operations:
                return
            self._budget.spend_operations(operations)
            codes, log_weights, atom_counts = proposal.draw_weighted_codes(_TAIL_DRAW_COUNT)
            for draw_index in np.argsort(-log_weights - ATOM_LOG_WEIGHT * atom_counts)[:_TAIL_CANDIDATE_COUNT]:
                candidate_codes = codes[:, [draw_index]]
                if not proposal.is_covered(candidate_codes, _MAX_TAIL_WEIGHT):
                    proposal.add_component(proposal.create_component(self._compute_state_effects(candidate_codes)))
            if len(proposal.components) == component_count:
                return

    def _count_affordable_rounds(self, reserved_restart_count: int) -> int:
        """Return the length of the next restart. Under a small budget, short restarts still improve the proposal."""
        affordable_count = self._budget.remaining_operations / self._round_operations
        preferred_count = max(affordable_count / reserved_restart_count, _WARM_UP_ROUND_COUNT)
        return int(min(preferred_count, affordable_count, _MAX_ROUND_COUNT))

    def _run_restart(self, codes: Any, round_count: int, is_initial_restart: bool) -> bool:
        """Run from `codes`, and return whether that found a new mode."""
        proposal = self._proposal
        log_weights = np.zeros(proposal.state_starts[-1])
        warm_up_count = min(_WARM_UP_ROUND_COUNT, round_count - 1)
        unchanged_count = 0
        for round_index in range(round_count):
            if self._budget.is_expired or unchanged_count >= _MIN_ROUND_COUNT:
                break
            if round_index == _WARM_UP_ROUND_COUNT and not is_initial_restart and proposal.is_covered(codes):
                return False
            self._budget.spend_operations(self._round_operations)
            log_weights += (self._compute_state_effects(codes) - log_weights) / max(round_index + 1 - warm_up_count, 1)
            next_codes = proposal.draw_codes(proposal.base_posterior.apply_log_weights(log_weights), 1)
            is_unchanged = np.array_equal(next_codes[proposal.sampled_parents], codes[proposal.sampled_parents])
            unchanged_count = unchanged_count + 1 if is_unchanged else 0
            codes = next_codes
        self._budget.spend_operations(2 * self._round_operations)
        component = proposal.create_component(log_weights)
        is_new = proposal.has_uncovered_mass(component, self._min_probability)
        if is_new or is_initial_restart:
            proposal.add_component(component)
        if is_new:
            self._relabeled_starts.extendleft(self._list_relabelings(codes))
        return is_new

    def _list_relabelings(self, codes: Any) -> list[Any]:
        """Return copies of `codes`, each with one pair of the sampled parents' labels exchanged."""
        parents = self._proposal.sampled_parents
        relabelings = []
        for parent_codes in toolkit.list_label_swaps(codes[parents, 0], self._parent_sizes):
            relabeled_codes = codes.copy()
            relabeled_codes[parents, 0] = parent_codes
            relabelings.append(relabeled_codes)
        return relabelings

    def _draw_prior_start(self) -> Any:
        return self._proposal.draw_codes(self._proposal.base_posterior, 1)

    def _draw_random_start(self) -> Any:
        """Draw labels in random proportions, so that a start can be near a mode in which one label is rare."""
        codes = self._draw_prior_start()
        proportions = self._rng.dirichlet(np.ones(self._parent_sizes.max()))
        labels = self._rng.choice(proportions.size, self._parent_sizes.size, p=proportions)
        codes[self._proposal.sampled_parents, 0] = labels % self._parent_sizes
        return codes

    def _draw_split_start(self) -> Any:
        """Redistribute three labels within a known mode, which can merge two clusters and split another."""
        parents = self._proposal.sampled_parents
        codes = self._proposal.draw_pilot_state()
        labels = self._rng.permutation(self._parent_sizes.max())[:3]
        is_changed = np.isin(codes[parents, 0], labels)
        new_labels = self._rng.choice(labels, is_changed.size) % self._parent_sizes
        codes[parents[is_changed], 0] = new_labels[is_changed]
        return codes

    def _compute_state_effects(self, codes: Any) -> Floats:
        """Return each state's log likelihood with the other parents as in `codes`, minus its variable's maximum."""
        proposal = self._proposal
        network = proposal.network
        values = proposal.base_posterior.evidence.values
        assert values is not None
        state_effects = np.zeros(proposal.state_starts[-1])
        for group in proposal.sampled_groups:
            sizes = network.sizes[group.hidden_parents]
            current_codes = proposal.select_parent_codes(group, codes)
            starts = sizes.cumsum() - sizes
            columns = group.plan.discrete_parents.searchsorted(group.hidden_parents).repeat(sizes)
            states = np.arange(sizes.sum()) - starts.repeat(sizes)
            log_likelihoods = np.empty(states.size)
            batch_count = states.size * current_codes.size // _BATCH_ENTRY_COUNT + 1
            for batch in np.array_split(np.arange(states.size), batch_count):
                modified_codes = current_codes.repeat(batch.size, axis=0)
                modified_codes[np.arange(batch.size), columns[batch]] = states[batch]
                results = group.plan.condition_on_values(modified_codes, values)
                log_likelihoods[batch] = results.log_densities + ATOM_LOG_WEIGHT * results.atom_counts
            minimum = log_likelihoods.min(where=log_likelihoods > -np.inf, initial=0)
            log_likelihoods = np.maximum(log_likelihoods, minimum - _IMPOSSIBLE_LOG_MARGIN)
            indices = proposal.state_starts[network.to_discrete_indices(group.hidden_parents)].repeat(sizes) + states
            state_effects[indices] += log_likelihoods - np.maximum.reduceat(log_likelihoods, starts).repeat(sizes)
        return state_effects
