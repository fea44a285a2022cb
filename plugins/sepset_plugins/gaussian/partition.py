"""Partition of a query into groups of equations that depend on few discrete variables.

The partition depends on which variables are observed, and not on their values. The observed variables separate the
ancestors of the evidence into blocks. Each block's likelihood is a factor on its hidden discrete parents. Each target
is a mixture over the hidden discrete parents of its ancestors and of their blocks.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sepset import toolkit
from sepset_kernels.exact.sparse_qr import COVARIANCE_ROOTS, NO_VARIANCES, VARIANCES_BY_SOLVING, ConditioningResults
from sepset_kernels.jit import Flags, Indices
from sepset_plugins.gaussian.equations import NO_INDICES, EquationPlan, create_cheapest_plan, sort_unique_values
from sepset_plugins.gaussian.isomorphic_blocks import IsomorphicBlocks, find_isomorphic_blocks
from sepset_plugins.gaussian.mixture_moments import MAX_AXIS_COUNT, MomentPropagator
from sepset_plugins.gaussian.network import AncestorFinder, HybridNetwork

_NO_PARENTS = frozenset[int]()
_MOMENTS_ONLY_COMPONENT_COUNT = 1 << 20  # for a larger mixture only the moments are computed, if that is feasible
_MAX_PROPAGATED_VARIABLE_COUNT = 200  # moment propagation holds an array for each pair of variables
_MAX_BOUNDARY_ENTRY_COUNT = 1 << 24  # the size limit of the covariance roots from which moment propagation starts


class EquationGroup(NamedTuple):
    """Equations that are factorized together, once for each joint state of their hidden discrete parents."""

    plan: EquationPlan
    hidden_parents: Indices
    """(parent_count,), the discrete parents that are not observed."""
    component_count: float
    """The number of joint states of the hidden parents."""
    moment_propagator: MomentPropagator | None = None
    """Computes the targets' moments alone, if there are too many components to enumerate."""
    isomorphic_blocks: IsomorphicBlocks | None = None
    """The blocks that share the plan, which is that of the first of them."""

    def share_plan(self, blocks: IsomorphicBlocks | None) -> EquationGroup:
        """Extend the plan to all `blocks`, and return the group that represents them."""
        if blocks is not None:
            self.plan.add_block_tables(blocks)
        return self._replace(isomorphic_blocks=blocks)

    def map_variables(self, variables: Indices) -> Indices:
        """Return the counterparts of `variables`, with one row for each block that shares the plan."""
        if self.isomorphic_blocks is None:
            return variables[None]
        return self.isomorphic_blocks.map_variables(variables)

    def condition_on_codes(self, hidden_codes: Indices, evidence: toolkit.Evidence) -> ConditioningResults:
        """Run the plan for each row of the hidden parents' codes, and within that for each block."""
        assert evidence.values is not None
        observed_codes = evidence.codes[self.map_variables(self.plan.discrete_parents)]
        block_count, parent_count = observed_codes.shape
        codes = np.empty((len(hidden_codes), block_count, parent_count + 1), np.int64)
        codes[:, :, :-1] = observed_codes
        codes[:, :, -1] = np.arange(block_count)
        codes[:, :, self.plan.discrete_parents.searchsorted(self.hidden_parents)] = hidden_codes[:, None]
        source_values = evidence.values[self.map_variables(self.plan.source_variables)]
        return self.plan.condition_on_columns(codes.reshape(-1, parent_count + 1), source_values.T.copy())


class QueryPartition:
    """The groups of equations for one pattern of observed variables and one set of targets.

    Parameters
    ----------
    network : HybridNetwork
        The source of the equations.
    is_observed : bool ndarray of shape (variable_count,)
        Whether each variable, discrete or continuous, is observed.
    targets : ndarray
        Unobserved continuous variables.
    covariance_mode : int
        `VARIANCES_BY_SOLVING` for separate marginals. Any other mode keeps the targets in one group.
    share_plans : bool
        Whether isomorphic blocks share a plan.

    Attributes
    ----------
    observed_equations : ndarray
        The equations without continuous unknowns.
    likelihood_groups : list of EquationGroup
        The groups whose likelihoods are factors on the discrete variables.
    target_groups : list of EquationGroup
        The groups that give the posteriors of the targets.
    """

    def __init__(
        self, network: HybridNetwork, is_observed: Flags, targets: Indices, covariance_mode: int, share_plans: bool
    ) -> None:
        self._network = network
        self._is_observed = is_observed
        self._has_observed_value = is_observed & network.is_continuous
        block_equations = self._find_blocks()
        self._block_parents: dict[int, frozenset[int]] = {}
        self.likelihood_groups: list[EquationGroup] = []
        self.target_groups: list[EquationGroup] = []

        is_joint = covariance_mode != VARIANCES_BY_SOLVING
        is_marginal_target = np.zeros(is_observed.size, np.bool_)
        is_marginal_target[targets] = not is_joint
        is_unplanned = np.ones(is_observed.size, np.bool_)
        if share_plans and network.discrete_indices.size:
            barren_equations = self._barren_finder.find_ancestors(targets[is_marginal_target[targets]])
            equations = np.append(block_equations, barren_equations)
            roles = is_observed + 2 * is_marginal_target + 4 * self._is_evidence_ancestor
            for blocks in find_isomorphic_blocks(network, equations, is_observed, roles):
                is_unplanned[blocks.equations] = False
                first_block = blocks.equations[0]
                first_ancestors = first_block[self._is_evidence_ancestor[first_block]]
                self._add_groups(first_ancestors, first_block[is_marginal_target[first_block]], blocks)
        unplanned_targets = targets[(is_unplanned & is_marginal_target)[targets]]
        self._add_groups(block_equations[is_unplanned[block_equations]], unplanned_targets, None)
        if is_joint and targets.size:
            self.target_groups.append(self._create_target_group(targets, covariance_mode))

    def _find_blocks(self) -> Indices:
        """Label the blocks of the evidence's ancestors, and return the equations in them that have unknowns."""
        network = self._network
        variable_count = self._is_observed.size
        observed_variables = np.flatnonzero(self._has_observed_value)
        ancestors = AncestorFinder(network, network.is_continuous).find_ancestors(observed_variables)
        self._is_evidence_ancestor = np.zeros(variable_count, np.bool_)
        self._is_evidence_ancestor[ancestors] = True
        self._barren_finder = AncestorFinder(network, network.is_continuous & ~self._is_evidence_ancestor)

        arities, term_variables = network.get_scopes(ancestors)
        term_equations = ancestors.repeat(arities)
        is_unknown = network.is_continuous[term_variables] & ~self._is_observed[term_variables]
        has_unknowns = np.zeros(variable_count, np.bool_)
        has_unknowns[term_equations[is_unknown]] = True
        self.observed_equations: Indices = np.sort(ancestors[~has_unknowns[ancestors]])
        block_equations = ancestors[has_unknowns[ancestors]]
        edges = np.stack([term_variables[is_unknown], term_equations[is_unknown]], axis=1)
        self._block_labels = toolkit.label_connected_components(variable_count, edges)
        self._equations_by_block = _BlockEquationIndex(block_equations, self._block_labels[block_equations])
        return block_equations

    def _add_groups(self, equations: Indices, targets: Indices, isomorphic_blocks: IsomorphicBlocks | None) -> None:
        """Add groups for the likelihood of the blocks of `equations`, and for `targets`, which need no other block."""
        block_parents = {
            block: self._find_hidden_parents(self._equations_by_block[block])
            for block in sort_unique_values(self._block_labels[equations]).tolist()
        }
        self._block_parents |= block_parents
        for blocks in _group_by_parents(block_parents):
            group = self._create_group(blocks, NO_INDICES, NO_INDICES, NO_VARIANCES)
            self.likelihood_groups.append(group.share_plan(isomorphic_blocks))
        for group_targets in _group_by_parents(self._find_mixture_parents(targets)):
            group = self._create_target_group(np.array(group_targets), VARIANCES_BY_SOLVING)
            self.target_groups.append(group.share_plan(isomorphic_blocks))

    def _find_hidden_parents(self, equations: Indices) -> frozenset[int]:
        """Return the unobserved discrete parents of `equations`."""
        network = self._network
        if not network.discrete_indices.size:
            return _NO_PARENTS
        _, variables = network.get_scopes(equations)
        return frozenset(variables[(network.sizes[variables] > 0) & ~self._is_observed[variables]].tolist())

    def _find_mixture_parents(self, targets: Indices) -> dict[int, frozenset[int]]:
        """Return the hidden discrete variables over which each target's posterior is a mixture."""
        network = self._network
        if self._is_observed[network.discrete_indices].all():
            return dict.fromkeys(targets.tolist(), _NO_PARENTS)
        barren_parents: dict[int, frozenset[int]] = {}

        def get_mixture_parents(variable: int) -> frozenset[int]:
            if self._is_observed[variable]:
                return _NO_PARENTS
            if network.sizes[variable]:
                return frozenset([variable])
            if self._is_evidence_ancestor[variable]:
                return self._block_parents[self._block_labels[variable]]
            return barren_parents[variable]

        scope_starts = network.arrays.scope_starts
        scope_variables = network.arrays.scope_variables
        for variable in self._barren_finder.find_ancestors(targets).tolist():
            parents = scope_variables[scope_starts[variable] : scope_starts[variable + 1] - 1].tolist()
            mixture_parents = _NO_PARENTS.union(*map(get_mixture_parents, parents))
            # A larger set cannot be enumerated anyway, so it is truncated.
            barren_parents[variable] = frozenset(sorted(mixture_parents)[: MAX_AXIS_COUNT + 1])
        return {target: get_mixture_parents(target) for target in targets.tolist()}

    def _create_target_group(self, targets: Indices, covariance_mode: int) -> EquationGroup:
        """Return the group for `targets`, with a moment propagator if one is needed and feasible."""
        network = self._network
        barren_equations = self._barren_finder.find_ancestors(targets)
        used_variables = np.append(targets, network.get_scopes(barren_equations)[1])
        is_on_boundary = self._is_evidence_ancestor[used_variables] & ~self._is_observed[used_variables]
        boundary_variables = sort_unique_values(used_variables[is_on_boundary])
        blocks = sort_unique_values(self._block_labels[boundary_variables]).tolist()
        group = self._create_group(blocks, barren_equations, targets, covariance_mode)
        if (
            group.component_count <= _MOMENTS_ONLY_COMPONENT_COUNT
            or covariance_mode == NO_VARIANCES
            or group.hidden_parents.size > MAX_AXIS_COUNT
            or not barren_equations.size
        ):
            return group
        boundary_group = self._create_group(blocks, NO_INDICES, boundary_variables, COVARIANCE_ROOTS)
        boundary_plan = boundary_group.plan
        if (
            boundary_group.component_count * boundary_variables.size * boundary_plan.unknown_count
            > _MAX_BOUNDARY_ENTRY_COUNT
            or boundary_plan.operations == math.inf
            or barren_equations.size + boundary_variables.size > _MAX_PROPAGATED_VARIABLE_COUNT
        ):
            return group
        group_labels = self._independence_labels[group.hidden_parents]
        propagator = MomentPropagator(
            network, boundary_plan, barren_equations, targets, group.hidden_parents, group_labels
        )
        if propagator.memory < network.options.memory_limit / 2:
            return group._replace(moment_propagator=propagator)
        return group

    @cached_property
    def _independence_labels(self) -> Indices:
        """A label for each variable. Discrete variables with different labels are independent given the evidence."""
        network = self._network
        variable_count = self._is_observed.size
        equations = np.append(network.discrete_indices, self.observed_equations)
        arities, term_variables = network.get_scopes(equations)
        # The conditional of an observed variable gets a separate node, which connects its parents only.
        factor_nodes = np.where(self._is_observed[equations], variable_count + equations, equations).repeat(arities)
        edges = np.stack([term_variables, factor_nodes], axis=1)[~self._is_observed[term_variables]].tolist()
        for group in self.likelihood_groups:
            for parents in group.map_variables(group.hidden_parents).tolist():
                edges += [(parent, parents[0]) for parent in parents]
        return toolkit.label_connected_components(2 * variable_count, np.array(edges, np.int64).reshape(-1, 2))

    def _create_group(
        self, blocks: list[int], barren_equations: Indices, targets: Indices, covariance_mode: int
    ) -> EquationGroup:
        ancestral_equations = np.concatenate([NO_INDICES, *map(self._equations_by_block.__getitem__, blocks)])
        plan = create_cheapest_plan(
            self._network, ancestral_equations, barren_equations, self._has_observed_value, targets, covariance_mode
        )
        hidden_parents = plan.discrete_parents[~self._is_observed[plan.discrete_parents]]
        component_count = math.prod(self._network.sizes[hidden_parents].astype(float).tolist())
        return EquationGroup(plan, hidden_parents, component_count)


class _BlockEquationIndex:
    """Maps the label of a block to its equations, in their original order."""

    def __init__(self, equations: Indices, block_labels: Indices) -> None:
        self._equations = equations[block_labels.argsort(kind="stable")]
        self._block_starts = np.bincount(block_labels + 1).cumsum()

    def __getitem__(self, block: int) -> Indices:
        return self._equations[self._block_starts[block] : self._block_starts[block + 1]]


def _group_by_parents(parent_sets: dict[int, frozenset[int]]) -> list[list[int]]:
    """Return the groups of keys that have equal sets of parents."""
    groups: dict[frozenset[int], list[int]] = {}
    for key, parents in parent_sets.items():
        groups.setdefault(parents, []).append(key)
    return list(groups.values())
