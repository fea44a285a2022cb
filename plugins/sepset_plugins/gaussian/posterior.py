"""The exact posterior of the discrete variables, with the continuous evidence converted to factors on them.

An atom is a deterministic equation that the evidence satisfies with probability mass instead of density. A joint state
with one more atom outweighs any density.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Cost, Mixture
from sepset_kernels.jit import Floats, Indices
from sepset_plugins.gaussian.equations import NO_INDICES, compute_variances
from sepset_plugins.gaussian.mixture_moments import MomentPropagator
from sepset_plugins.gaussian.network import HybridNetwork
from sepset_plugins.gaussian.partition import EquationGroup

_UNDERFLOW_LOG_RATIO = 800.0  # exp(-800) is zero as a float
# The estimated cost of one separate joint query.
_OPERATIONS_PER_QUERY = 5e5
_OPERATIONS_PER_VARIABLE = 1e3


class LikelihoodFactors(NamedTuple):
    """Factors on discrete variables that all have the same shape."""

    scopes: Indices
    """(factor_count, arity)"""
    log_tables: Floats
    """(factor_count, entry_count)"""
    atom_counts: Any
    """The number of atoms of each entry, which broadcasts to the shape of `log_tables`."""


class ExactPosterior:
    """The posterior given the likelihoods of `observed_equations` and of `groups`, whose components are enumerated."""

    def __init__(
        self,
        network: HybridNetwork,
        evidence: toolkit.Evidence,
        observed_equations: Indices,
        groups: Sequence[EquationGroup],
    ) -> None:
        self.network = network
        self.evidence = evidence
        self._subquery_answers: list[Answer] = []
        self._log_offset = 0.0
        self._atom_log_weight = 0.0
        raw_likelihoods = [
            *_iter_observed_likelihoods(network, evidence, observed_equations),
            *map(self._compute_group_likelihoods, groups),
        ]
        likelihoods = [self._extract_log_offset(factors) for factors in raw_likelihoods]
        if self._log_offset == -math.inf or not network.discrete_indices.size:
            return
        self._discrete_evidence = network.extract_discrete_evidence(evidence)
        self._discrete_solver = network.discrete_solver
        if any(np.any(factors.atom_counts) for factors in likelihoods):
            self._atom_log_weight = self._compute_atom_log_weight(likelihoods)
        likelihoods = [factors for factors in likelihoods if factors.scopes.size]
        if likelihoods:
            arities = np.concatenate([np.full(*factors.scopes.shape) for factors in likelihoods])
            scopes = network.to_discrete_indices(np.concatenate([factors.scopes for factors in likelihoods], None))
            log_tables = np.concatenate(
                [factors.log_tables + self._atom_log_weight * factors.atom_counts for factors in likelihoods], None
            )
            self._discrete_solver = self._discrete_solver.multiply_factors(arities, scopes, log_tables)

    @property
    def exact_posterior(self) -> ExactPosterior | None:
        """The posterior itself. `SampledPosterior` has the same attribute, which may be None."""
        return self

    def apply_log_weights(self, log_weights: Floats) -> ExactPosterior:
        """Return this posterior, exponentially tilted by a log weight for each state of each discrete variable."""
        current_log_weights = self._discrete_evidence.log_weights
        tilted_posterior = copy.copy(self)
        tilted_posterior._discrete_evidence = self.network.extract_discrete_evidence(self.evidence)
        tilted_posterior._discrete_evidence.log_weights = log_weights + (
            0 if current_log_weights is None else current_log_weights
        )
        return tilted_posterior

    def compute_discrete_log_total(self) -> float:
        """Return the log partition function of the discrete model, up to a constant that tilting does not change."""
        return self._run_subquery(ss.queries.LogPartition(), ()).value  # type: ignore[no-any-return]

    def compute_log_partition(self) -> Answer:
        """Return the log density of the evidence, without the infinite factors of its atoms."""
        log_total = 0.0
        if self._log_offset > -math.inf and self.network.discrete_indices.size:
            log_total = self.compute_discrete_log_total()
        if self._atom_log_weight and log_total > -math.inf:
            log_total -= round(log_total / self._atom_log_weight) * self._atom_log_weight
        stderr = self._subquery_answers[-1].stderr if self._subquery_answers else None
        return self.create_answer(self._log_offset + log_total, stderr)

    def answer_discrete_query(self, query: Any, targets: Sequence[int]) -> Answer:
        """Return the answer to `query` for discrete `targets`, which are indices in the hybrid network."""
        if self._log_offset == -math.inf:
            raise self.evidence.impossible()
        answer = self._run_subquery(query, targets)
        if isinstance(query, ss.queries.MarginalMAP):
            codes, log_score = answer.value
            if self._atom_log_weight:
                log_score -= round(log_score / self._atom_log_weight) * self._atom_log_weight
            return answer._replace(value=(codes, log_score + self._log_offset))
        return answer

    def check_evidence(self) -> None:
        """Raise `ImpossibleEvidence` if the evidence has probability zero. An earlier subquery would have raised it."""
        if self._log_offset == -math.inf:
            raise self.evidence.impossible()
        if not self._subquery_answers and self.compute_log_partition().value == -math.inf:
            raise self.evidence.impossible()

    def compute_mixture(self, group: EquationGroup) -> Mixture:
        """Return the posterior of the group's targets. With isomorphic blocks, each target has separate weights."""
        weights = self._compute_parent_posteriors(group.map_variables(group.hidden_parents))
        components = np.flatnonzero(weights.any(axis=0))
        results = group.condition_on_codes(self._unravel_indices(group.hidden_parents, components), self.evidence)
        targets = group.plan.targets
        if group.isomorphic_blocks is None:
            return Mixture(targets, weights[0, components], results.means.T, compute_variances(results))
        means = results.means.T.reshape(components.size, -1)
        variances = results.dispersions.reshape(components.size, -1)
        target_weights = weights[:, components].T.repeat(targets.size, 1)
        return Mixture(group.isomorphic_blocks.map_variables(targets).ravel(), target_weights, means, variances)

    def compute_moments(self, propagator: MomentPropagator) -> Mixture:
        """Return the mean and covariance of the propagator's targets, without the components of their mixture."""
        evidence = self.evidence
        assert evidence.values is not None
        plan = propagator.boundary_plan
        hidden_parents = plan.discrete_parents[evidence.codes[plan.discrete_parents] < 0]
        hidden_codes = self._unravel_indices(hidden_parents, np.arange(self.network.sizes[hidden_parents].prod()))
        results = EquationGroup(plan, hidden_parents, len(hidden_codes)).condition_on_codes(hidden_codes, evidence)
        group_posteriors = [
            self.answer_discrete_query(ss.queries.Joint(()), parents.tolist()).value
            for parents in propagator.parent_groups
        ]
        return propagator.compute_moments(
            results.means.T, compute_variances(results), group_posteriors, evidence.codes, evidence.values
        )

    def register_target_groups(self, groups: Sequence[EquationGroup]) -> None:
        """Declare the groups for `compute_mixture`, so that those with one hidden parent share one marginals query."""
        single_parents = [
            group.map_variables(group.hidden_parents) for group in groups if group.hidden_parents.size == 1
        ]
        self._single_parents = np.unique(np.concatenate([NO_INDICES, *single_parents], None))

    def create_answer(self, value: Any, stderr: Any = None) -> Answer:
        """Return `value` as an answer that is exact, or has converged, if that holds for all subqueries so far."""
        has_converged = all(answer.converged for answer in self._subquery_answers)
        is_exact = all(answer.exact for answer in self._subquery_answers)
        return Answer(value, has_converged, stderr, exact=is_exact)

    @cached_property
    def _single_parent_marginals(self) -> tuple[Indices, Floats]:
        """The offsets and the concatenated marginals of the variables that are a group's only hidden parent."""
        sizes = self.network.sizes[self._single_parents]
        marginals = self.answer_discrete_query(ss.queries.Marginals(), self._single_parents.tolist()).value
        return sizes.cumsum() - sizes, marginals

    def _run_subquery(self, query: Any, targets: Sequence[int]) -> Answer:
        discrete_targets = tuple(self.network.to_discrete_indices(targets).tolist())
        discrete_count = self.network.discrete_indices.size
        if isinstance(query, ss.queries.Marginals) and discrete_targets == tuple(range(discrete_count)):
            discrete_targets = ()
        try:
            subquery = query.replace(evidence=self._discrete_evidence, targets=discrete_targets)
            answer = self._discrete_solver.answer(subquery)
        except ss.ImpossibleEvidence:
            raise self.evidence.impossible() from None
        self._subquery_answers.append(answer)
        return answer

    def _compute_parent_posteriors(self, scopes: Indices) -> Floats:
        """Return the flat joint posterior of each row of discrete variables in `scopes`, as a row."""
        if scopes.shape[1] > 1:
            return self._compute_joints(scopes)
        if not scopes.size:
            return np.ones((len(scopes), 1))
        marginal_starts, marginals = self._single_parent_marginals
        state_count = self.network.sizes[scopes[0, 0]]
        return marginals[marginal_starts[self._single_parents.searchsorted(scopes)] + np.arange(state_count)]

    def _compute_joints(self, scopes: Indices) -> Floats:
        """Return the joint posterior of each scope.

        They come from one pass, as the expected counts of added unit factors, unless those factors raise the treewidth
        so much that separate queries are cheaper.
        """
        network = self.network
        if len(scopes) > 1 and self._log_offset > -math.inf:
            unit_log_tables = np.zeros(len(scopes) * network.sizes[scopes[0]].prod())
            augmented_posterior = copy.copy(self)
            augmented_posterior._discrete_solver = self._discrete_solver.multiply_factors(
                np.full(*scopes.shape), network.to_discrete_indices(scopes.ravel()), unit_log_tables
            )
            query = ss.queries.ExpectedCounts(self._discrete_evidence)
            query_operations = _OPERATIONS_PER_QUERY + _OPERATIONS_PER_VARIABLE * network.discrete_indices.size
            assessment = augmented_posterior._discrete_solver.estimate_cost(query, len(scopes) * query_operations)
            if isinstance(assessment, Cost) and assessment.exact:
                counts: Floats = augmented_posterior._run_subquery(query, ()).value[0]
                return counts[-unit_log_tables.size :].reshape(len(scopes), -1)
        joints = [np.ravel(self.answer_discrete_query(ss.queries.Joint(()), scope).value) for scope in scopes.tolist()]
        return np.array(joints)

    def _unravel_indices(self, variables: Indices, flat_indices: Indices) -> Indices:
        """Return the codes of `variables` at indices into their flat joint table, with one row for each index."""
        codes = np.empty((flat_indices.size, variables.size), np.int64)
        for axis in reversed(range(variables.size)):
            flat_indices, codes[:, axis] = np.divmod(flat_indices, self.network.sizes[variables[axis]])
        return codes

    def _compute_group_likelihoods(self, group: EquationGroup) -> LikelihoodFactors:
        component_count = int(group.component_count)
        hidden_codes = self._unravel_indices(group.hidden_parents, np.arange(component_count))
        results = group.condition_on_codes(hidden_codes, self.evidence)
        return LikelihoodFactors(
            group.map_variables(group.hidden_parents),
            results.log_densities.reshape(component_count, -1).T,
            results.atom_counts.reshape(component_count, -1).T,
        )

    def _extract_log_offset(self, factors: LikelihoodFactors) -> LikelihoodFactors:
        """Shift each factor's best entry to 0 in atoms and log value, which avoids loss of precision in the others.

        The shifts of the log values are added to `_log_offset`.
        """
        atom_counts: Any = 0
        if np.any(factors.atom_counts):
            atom_counts = np.where(factors.log_tables > -np.inf, factors.atom_counts, 0)
            atom_counts -= np.max(atom_counts, axis=-1, keepdims=True)
        maxima = np.max(factors.log_tables, axis=1, where=np.equal(atom_counts, 0), initial=-np.inf, keepdims=True)
        self._log_offset += maxima.sum()
        return LikelihoodFactors(
            factors.scopes, factors.log_tables - np.where(maxima > -np.inf, maxima, 0), atom_counts
        )

    def _compute_atom_log_weight(self, likelihoods: list[LikelihoodFactors]) -> float:
        """Return a log weight per atom so large that a state with fewer atoms counts only if no other is possible."""
        discrete_count = self.network.discrete_indices.size
        log_tables = [self._discrete_solver.model.arrays.log_tables, *(factors.log_tables for factors in likelihoods)]
        factor_counts = [discrete_count, *(len(factors.log_tables) for factors in likelihoods)]
        if self.evidence.log_weights is not None:
            log_tables.append(self.evidence.log_weights)
            factor_counts.append(discrete_count)
        max_magnitudes = [np.abs(table[np.isfinite(table)]).max(initial=0) for table in log_tables]
        return 2 * float(np.dot(max_magnitudes, factor_counts)) + _UNDERFLOW_LOG_RATIO


def _iter_observed_likelihoods(
    network: HybridNetwork, evidence: toolkit.Evidence, equations: Indices
) -> Iterator[LikelihoodFactors]:
    """Yield the likelihoods of equations without continuous unknowns. The members of a plate are computed together."""
    if not equations.size:
        return
    values = evidence.values
    assert values is not None
    conditional_indices = network.arrays.conditional_indices[equations]
    order = np.argsort(conditional_indices, kind="stable")
    for members in np.split(equations[order], np.flatnonzero(np.diff(conditional_indices[order])) + 1):
        table = network.model.tables[network.arrays.conditional_indices[members[0]]]
        parents = network.get_scopes(members)[1].reshape(members.size, -1)[:, :-1]
        parent_sizes = network.sizes[parents[0]]
        discrete_parents = parents[:, parent_sizes > 0]
        continuous_parents = parents[:, parent_sizes == 0]
        log_tables = toolkit.compute_gaussian_log_densities(table, values[members], values[continuous_parents])
        # Exclude the rows of the table that contradict an observed discrete parent.
        stride = len(table)
        parent_codes = evidence.codes[discrete_parents].T[:, :, None]
        for codes, size in zip(parent_codes, parent_sizes[parent_sizes > 0], strict=True):
            stride //= size
            if codes.max() >= 0:
                log_tables[(codes >= 0) & (codes != np.arange(len(table)) // stride % size)] = -np.inf
        yield LikelihoodFactors(discrete_parents, log_tables, (table[:, 1] == 0).astype(np.int64))
