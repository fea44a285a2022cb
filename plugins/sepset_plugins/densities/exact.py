"""Exact answers for one set of evidence, from subqueries on the reduced network."""

import math
from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Assessment, Cost, Declined, Mixture, Options, ParentValues
from sepset_kernels.jit import Flags, Floats, Indices
from sepset_plugins.densities.predictive import build_predictive_mixture, can_summarize
from sepset_plugins.densities.reduction import HiddenColumns, ReducedNetwork, estimate_auxiliary_bytes
from sepset_plugins.densities.targets import build_point_mixture, collect_sample, list_targets

_MAX_CACHED_NETWORK_COUNT = 32
_MAX_AUXILIARY_BYTES = 5e8
_OVERHEAD_OPERATIONS = 2e5  # spent in Python
_OPERATIONS_PER_VALUE = 50.0


class _Reduction(NamedTuple):
    """The reduced form of one query."""

    network: ReducedNetwork
    hidden_columns: HiddenColumns
    values: Floats
    """(variable_count,): the hard evidence, with NaN elsewhere."""
    evidence: toolkit.Evidence
    log_offset: float
    """The difference between log Z of the query and that of the reduced network."""


class ExactSolver:
    """Answers a query if no relevant edge leads from an unobserved numeric variable to or from a density."""

    def __init__(self, network: toolkit.DensityNetwork, options: Options) -> None:
        self._network = network
        self._domain = network.model.domain
        self._options = options
        self._is_density: Flags = network.is_density[network.arrays.conditional_indices]
        self._reduced_networks: dict[Hashable, ReducedNetwork] = {}
        self._assessed_reduction: tuple[Any, _Reduction] | None = None
        """The last accepted query and its reduction, which `answer` usually needs next."""

    def assess_cost(self, query: Any) -> Assessment:
        """Return the cost of `query`, or the reason why it has no exact answer."""
        reduction = self._reduce_query(query)
        if isinstance(reduction, Declined):
            return reduction
        self._assessed_reduction = query, reduction
        operations = _OVERHEAD_OPERATIONS + _OPERATIONS_PER_VALUE * len(self._domain) * getattr(query, "count", 1)
        if reduction.log_offset == -math.inf:
            return Cost(operations, 0, exact=True)
        cost = reduction.network.solver.estimate_cost(self._build_subquery(query, reduction))
        if not isinstance(cost, Cost):
            return Declined("the network without its density conditionals is too costly", too_costly=True)
        return Cost(operations + cost.operations, cost.memory, cost.exact)

    def answer(self, query: Any) -> Answer:
        """Return the unlabeled value of a query that `assess_cost` has accepted, with its accuracy."""
        assessed = self._assessed_reduction
        self._assessed_reduction = None
        reduction = assessed[1] if assessed and assessed[0] is query else self._reduce_query(query)
        assert not isinstance(reduction, Declined)
        is_log_partition = isinstance(query, ss.queries.LogPartition)
        subquery = self._build_subquery(query, reduction)
        answer = Answer(-math.inf, exact=True)
        if reduction.log_offset > -math.inf:
            try:
                answer = reduction.network.solver.answer(subquery)
            except ss.ImpossibleEvidence:  # its message describes the reduced evidence
                raise query.evidence.impossible() from None
        if is_log_partition:
            return answer._replace(value=answer.value + reduction.log_offset)
        if isinstance(answer.value, float) and answer.value == -math.inf:
            raise query.evidence.impossible()
        if isinstance(query, ss.queries.Sample):
            return answer._replace(value=self._complete_sample(query, reduction, answer.value))
        if isinstance(query, ss.queries.MarginalMAP):
            return answer._replace(value=(answer.value[0], answer.value[1] + reduction.log_offset))
        if isinstance(query, ss.queries.Marginals):
            return self._collect_marginals(query, reduction, subquery, answer)
        if self._has_density_target(query):
            marginals = self._collect_marginals(query, reduction, subquery, answer)
            mixture = next(mixture for mixture in marginals.value[1] if mixture.positions.size)
            weights = None if mixture.weights is None else mixture.weights.ravel()
            joint = mixture._replace(weights=weights, variances=mixture.variances[:, :, None])
            return marginals._replace(value=joint, stderr=None)
        if isinstance(answer.value, Mixture):
            return answer._replace(value=answer.value._replace(positions=list_targets(query)))
        return answer

    def _reduce_query(self, query: Any) -> _Reduction | Declined:
        network = self._network
        values = network.read_evidence(query.evidence)
        is_unobserved = np.isnan(values)
        roots = np.array(query.evidence.observed, np.int64)
        if not isinstance(query, ss.queries.Sample):  # forward sampling draws any other target exactly
            roots = np.append(roots, list_targets(query))
        is_relevant = network.find_ancestors(roots)
        reason = self._find_obstacle(query, is_unobserved & self._domain.is_numeric, is_relevant)
        if reason:
            return Declined(reason, too_costly=True)
        hidden_columns = {}
        for index in np.flatnonzero(network.is_density).tolist():
            scopes = network.scopes[index][is_relevant[network.scopes[index][:, -1]]]
            is_hidden_column = (is_unobserved[scopes] & ~self._domain.is_numeric[scopes]).any(axis=0)
            hidden_columns[index] = tuple(np.flatnonzero(is_hidden_column).tolist())
        if estimate_auxiliary_bytes(network, hidden_columns) > min(_MAX_AUXILIARY_BYTES, self._options.memory_limit):
            return Declined("the unobserved parents of a density have too many joint assignments", too_costly=True)
        reduced_network = self._get_reduced_network(hidden_columns)

        log_constant = 0.0
        selector_weights = []
        for index, columns in hidden_columns.items():
            children = network.scopes[index][:, -1]
            is_factor = is_relevant[children] & ~(is_unobserved[children] & self._domain.is_numeric[children])
            if not is_factor.any():
                continue
            child_values, parents = self._expand_members(index, is_factor, columns, values)
            log_weights = network.evaluators[index].compute_log_density(child_values, parents)
            log_weights = log_weights.reshape(np.count_nonzero(is_factor), -1)
            # This cancels the uniform distribution that a variable with labels has in the reduced network.
            log_constant += len(log_weights) * math.log(max(len(network.arrays.conditionals[index].states), 1))
            if columns:
                selector_weights.append((reduced_network.selectors[index][is_factor], log_weights))
            else:
                log_constant += log_weights.sum()
        evidence, log_offset = reduced_network.translate_evidence(query.evidence, selector_weights)
        return _Reduction(reduced_network, hidden_columns, values, evidence, log_offset + log_constant)

    def _find_obstacle(self, query: Any, is_unknown: Flags, is_relevant: Flags) -> str | None:
        """Return why `query` has no exact answer, or None. `is_unknown` marks the unobserved numeric variables."""
        names = self._domain.variables
        parents, children = self._network.edges
        needs_integral = is_unknown[parents] & is_relevant[children]
        needs_integral &= self._is_density[parents] | self._is_density[children]
        if needs_integral.any():
            parent, child = self._network.edges[:, needs_integral.argmax()].tolist()
            return (
                f"the integral over {names[parent]!r}, an unobserved numeric parent of {names[child]!r}, has no "
                "closed form"
            )
        if isinstance(query, ss.queries.Sample):
            return None
        targets = list_targets(query)
        if isinstance(query, ss.queries.Joint) and targets.size > 1 and self._has_density_target(query):
            return "a joint of several numeric variables has a closed form only for Gaussians"
        unknown_targets = targets[is_unknown[targets] & self._is_density[targets]]
        indices, positions = np.unique(self._network.arrays.conditional_indices[unknown_targets], return_index=True)
        for index, target in zip(indices.tolist(), unknown_targets[positions].tolist(), strict=True):
            if not can_summarize(self._network.arrays.conditionals[index]):
                return f"the conditional of {names[target]!r} has no compute_moments, so its posterior needs draws"
        return None

    def _get_reduced_network(self, hidden_columns: HiddenColumns) -> ReducedNetwork:
        key = tuple(hidden_columns.values())
        reduced_network = self._reduced_networks.get(key)
        if reduced_network is None:
            if len(self._reduced_networks) >= _MAX_CACHED_NETWORK_COUNT:
                self._reduced_networks.clear()
            reduced_network = ReducedNetwork(self._network, hidden_columns, self._options)
            self._reduced_networks[key] = reduced_network
        return reduced_network

    def _expand_members(
        self, conditional_index: int, member_mask: Flags, hidden_columns: tuple[int, ...], values: Floats
    ) -> tuple[Floats, ParentValues]:
        """Return the child and the parents of some members, for each joint assignment of the hidden columns."""
        scopes = self._network.scopes[conditional_index][member_mask]
        states = [
            self._domain.labels[variable] if column in hidden_columns else ()
            for column, variable in enumerate(scopes[0].tolist())
        ]
        rows = toolkit.expand_assignments(states, values[scopes]).values
        return rows[:, -1], ParentValues(self._network.arrays.parent_states[conditional_index], rows[:, :-1])

    def _build_subquery(self, query: Any, reduction: _Reduction) -> Any:
        """Return the query on the reduced network. If it would have no targets, log Z tests the evidence instead."""
        indices = reduction.network.indices
        targets = list_targets(query)
        if isinstance(query, ss.queries.Sample):
            reduced_targets = indices[self._find_sampled_variables(query, reduction)]
        elif isinstance(query, ss.queries.Marginals) or self._has_density_target(query):
            is_density_target = self._is_density[targets] & self._domain.is_numeric[targets]
            target_groups = [indices[targets[~is_density_target]]]
            for index, member_mask in self._find_predicted_members(targets, reduction).items():
                if index in reduction.network.selectors:
                    target_groups.append(reduction.network.selectors[index][member_mask])
            reduced_targets = np.flatnonzero(np.bincount(np.concatenate(target_groups)))
            query = ss.queries.Marginals()
        else:
            reduced_targets = indices[targets]
        if not reduced_targets.size:
            return ss.queries.LogPartition(reduction.evidence)
        if isinstance(query, ss.queries.Marginals) and reduced_targets.size == len(reduction.evidence.domain):
            return query.replace(evidence=reduction.evidence)
        return query.replace(evidence=reduction.evidence, targets=tuple(reduced_targets.tolist()))

    def _find_predicted_members(self, targets: Indices, reduction: _Reduction) -> dict[int, Flags]:
        """Return, for each density conditional that has any, its members that are unobserved numeric targets."""
        is_predicted = np.zeros(len(self._domain), np.bool_)
        is_predicted[targets] = True
        is_predicted &= np.isnan(reduction.values) & self._domain.is_numeric
        masks = {index: is_predicted[self._network.scopes[index][:, -1]] for index in reduction.hidden_columns}
        return {index: mask for index, mask in masks.items() if mask.any()}

    def _collect_marginals(self, query: Any, reduction: _Reduction, subquery: Any, answer: Answer) -> Answer:
        """Assemble the marginals of the targets from the `answer` to `subquery`."""
        network = self._network
        reduced_network = reduction.network
        reduced_domain = reduction.evidence.domain
        probabilities = np.empty(0)
        reduced_mixtures: list[Mixture] = []
        state_starts = reduced_domain.state_starts
        if isinstance(subquery, ss.queries.Marginals):
            probabilities, reduced_mixtures = answer.value if reduced_domain.has_continuous else (answer.value, [])
        if subquery.targets:
            reduced_targets = np.array(subquery.targets)
            state_starts = np.zeros(len(reduced_domain), np.int64)
            state_starts[reduced_targets[1:]] = reduced_domain.sizes[reduced_targets[:-1]].cumsum()
        errors = answer.stderr if isinstance(answer.stderr, np.ndarray) else None

        targets = list_targets(query)
        original_indices = np.flatnonzero(reduced_network.indices >= 0)
        mixtures = [mixture._replace(positions=original_indices[mixture.positions]) for mixture in reduced_mixtures]
        numeric_targets = targets[self._is_density[targets] & self._domain.is_numeric[targets]]
        observed_targets = numeric_targets[~np.isnan(reduction.values[numeric_targets])]
        if observed_targets.size:
            mixtures.append(build_point_mixture(observed_targets, reduction.values[observed_targets]))
        for index, member_mask in self._find_predicted_members(targets, reduction).items():
            _, parents = self._expand_members(index, member_mask, reduction.hidden_columns[index], reduction.values)
            members = network.scopes[index][member_mask, -1]
            weights = np.ones((members.size, 1))
            weight_errors = None
            if index in reduced_network.selectors:
                selector_starts = state_starts[reduced_network.selectors[index][member_mask], None]
                entries = selector_starts + np.arange(len(parents) // members.size)
                weights = probabilities[entries]
                weight_errors = None if errors is None else errors[entries]
            mixtures.append(build_predictive_mixture(network, index, members, parents, weights, weight_errors))

        sizes = self._domain.sizes[targets]
        shifts = state_starts[reduced_network.indices[targets]] - sizes.cumsum() + sizes
        entries = np.arange(sizes.sum()) + shifts.repeat(sizes)
        stderr = None if errors is None else errors[entries]
        return answer._replace(value=(probabilities[entries], mixtures), stderr=stderr)

    def _find_sampled_variables(self, query: Any, reduction: _Reduction) -> Indices:
        """Return the variables of a sample that the reduced network draws. The others are drawn forward."""
        is_needed = self._network.find_ancestors(list_targets(query))
        is_evidence_ancestor = self._network.find_ancestors(query.evidence.observed)
        return np.flatnonzero(is_needed & np.isnan(reduction.values) & (is_evidence_ancestor | ~self._is_below_density))

    def _complete_sample(self, query: Any, reduction: _Reduction, reduced_draws: Any) -> dict[int, Any]:
        """Return the draws of each target, given the answer to the subquery."""
        network = self._network
        targets = list_targets(query)
        sampled_variables = self._find_sampled_variables(query, reduction)
        rows = {
            variable: reduced_draws[reduced_index]
            for variable, reduced_index in zip(
                sampled_variables.tolist(), reduction.network.indices[sampled_variables].tolist(), strict=True
            )
        }
        is_pending = network.find_ancestors(targets) & np.isnan(reduction.values)
        is_pending[sampled_variables] = False
        blocks = toolkit.HiddenBlocks(network, reduction.values[:, None], targets)
        families = [group.select(is_pending[group.variables]) for group in blocks.families]
        sampler = toolkit.ForwardSampler(network, [group for group in families if group.variables.size])
        draws = np.empty((sampler.cells.size, query.count))
        for variable, cell_draws in zip(blocks.cell_variables[sampler.cells].tolist(), draws, strict=True):
            if is_pending[variable]:
                rows[variable] = cell_draws
            else:
                cell_draws[:] = rows[variable]
        # The subquery has used the seed itself, so these draws take an independent stream.
        sampler.fill_draws(network.evaluators, draws, np.random.default_rng(query.seed).spawn(1)[0])
        return collect_sample(self._domain, targets, rows, reduction.values, query.count)

    @cached_property
    def _is_below_density(self) -> Flags:
        """Whether each variable has a density conditional, or an ancestor that has one."""
        flags = self._is_density.tolist()
        parent_lists = self._network.parent_lists
        for variable in self._network.topological_order.tolist():
            flags[variable] = flags[variable] or any(flags[parent] for parent in parent_lists[variable])
        return np.array(flags)

    def _has_density_target(self, query: Any) -> bool:
        targets = list_targets(query)
        return bool((self._is_density[targets] & self._domain.is_numeric[targets]).any())
