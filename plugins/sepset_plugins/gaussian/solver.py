"""The cost and the answer of each query on a conditional linear Gaussian network."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

import sepset as ss
from sepset.plugin import Answer, Assessment, Cost, Declined, Mixture, Options
from sepset_kernels.exact.sparse_qr import COVARIANCE_ROOTS, NO_VARIANCES, VARIANCES_BY_SOLVING
from sepset_kernels.jit import Floats, Indices
from sepset_plugins.gaussian.equations import NO_INDICES, EquationPlan
from sepset_plugins.gaussian.network import AncestorFinder, HybridNetwork
from sepset_plugins.gaussian.partition import EquationGroup, QueryPartition
from sepset_plugins.gaussian.posterior import ExactPosterior
from sepset_plugins.gaussian.row_queries import GaussianFrameSolver
from sepset_plugins.gaussian.sampled_posterior import SampledPosterior
from sepset_plugins.gaussian.sampling import draw_samples

_MAX_EXACT_COMPONENT_COUNT = 1 << 24  # the exact backend declines a larger mixture
_MAX_UNSAMPLED_COMPONENT_COUNT = 1 << 16  # up to this, the sampling backend enumerates a mixture too
_SMALL_NETWORK_VARIABLE_COUNT = 2000  # up to this, one plan for any evidence is tried, and many plans are cached
_MAX_GENERAL_PLAN_OPERATIONS = 1e6  # a costlier plan for any evidence is slower than planning each query
_OVERHEAD_OPERATIONS = 1e5  # spent in Python
_SMALL_NETWORK_CACHE_SIZE = 32  # plans
_LARGE_NETWORK_CACHE_SIZE = 2
_COVARIANCE_MODES: dict[type, int] = {ss.queries.Joint: COVARIANCE_ROOTS, ss.queries.Sample: NO_VARIANCES}
_NO_CODES = np.empty((1, 0), np.int64)
_UNIT_WEIGHT = np.ones(1)
_UNIT_WEIGHT.setflags(write=False)


class GaussianSolver:
    """Plans and answers queries, exactly or, unless `is_exact` is set, by sampling the parents of large mixtures."""

    def __init__(self, model: ss.BayesianNetwork, options: Options, is_exact: bool) -> None:
        self._network = HybridNetwork(model, options)
        self._options = options
        self._is_exact = is_exact
        self._plan_cache: dict[Hashable, Any] = {}

    def assess_cost(self, query: Any) -> Assessment:
        """Plan `query`, and return its cost or the reason to decline it."""
        if isinstance(query, ss.queries.RowQuery):
            return self._get_frame_solver(query).assess_cost(len(query.cases))
        if not self._is_exact and not self._network.discrete_indices.size:
            return Declined("it needs discrete variables to sample")
        general_plan = self._get_general_plan(query)
        if general_plan is not None:
            operations = _OVERHEAD_OPERATIONS + general_plan.operations
            return Cost(operations, general_plan.memory, exact=True, any_evidence=True)
        return self._assess_partition(query, self._get_partition(query))

    def answer(self, query: Any) -> Any:
        """Return the unlabeled value of `query`, or an `Answer` that holds it."""
        if isinstance(query, ss.queries.RowQuery):
            return self._get_frame_solver(query).answer(query)
        general_plan = self._get_general_plan(query)
        if general_plan is not None:
            results = general_plan.condition_on_values(_NO_CODES, query.evidence.values)
            if isinstance(query, ss.queries.LogPartition):
                return results.log_densities.item() if query.evidence.observed else 0.0
            if results.log_densities.item() == -math.inf:
                raise query.evidence.impossible()
            return np.empty(0), [Mixture(general_plan.targets, _UNIT_WEIGHT, results.means.T, results.dispersions)]
        partition = self._get_partition(query)
        posterior = self._create_posterior(query, partition)
        if isinstance(query, ss.queries.LogPartition):
            return posterior.compute_log_partition()
        if isinstance(query, ss.queries.Sample):
            draws = draw_samples(self._network, query, self._get_targets(query), partition.target_groups, posterior)
            return posterior.create_answer(draws)
        return self._answer_posterior_query(query, partition.target_groups, posterior)

    def _assess_partition(self, query: Any, partition: QueryPartition) -> Assessment:
        operations = _OVERHEAD_OPERATIONS
        memory = 0.0
        for group in partition.likelihood_groups + partition.target_groups:
            plan = group.plan
            if plan.operations == math.inf:
                return Declined("its continuous variables are too densely connected for memory_limit", too_costly=True)
            if isinstance(query, ss.queries.Sample) and plan.targets.size:
                # With hidden discrete parents, each draw needs its own factorization.
                factorizations_per_draw = 0.01 + bool(group.hidden_parents.size)
                operations += query.count * (plan.operations_per_row + plan.operations * factorizations_per_draw)
                continue
            if group.moment_propagator is not None:
                operations += group.moment_propagator.operations
                memory += group.moment_propagator.memory
                continue
            if not self._is_exact:
                job_count = min(group.component_count, _MAX_UNSAMPLED_COMPONENT_COUNT)
            elif group.component_count <= _MAX_EXACT_COMPONENT_COUNT:
                job_count = group.component_count * len(group.map_variables(group.hidden_parents))
            else:
                return Declined(
                    f"it needs a mixture of {group.component_count:.2g} components, "
                    f"and the limit is {_MAX_EXACT_COMPONENT_COUNT:,}",
                    too_costly=True,
                )
            entries_per_target = plan.unknown_count + plan.targets.size if isinstance(query, ss.queries.Joint) else 2
            entries_per_job = plan.targets.size * entries_per_target + plan.discrete_parents.size + 8
            operations += job_count * (plan.operations + plan.operations_per_row)
            memory += plan.memory + 8 * job_count * entries_per_job
        return Cost(operations, memory, self._is_exact)

    def _answer_posterior_query(
        self, query: Any, groups: list[EquationGroup], posterior: ExactPosterior | SampledPosterior
    ) -> Answer:
        """Return the answer to a `Marginals`, `Joint` or `MarginalMAP` query."""
        targets = self._get_targets(query)
        values = query.evidence.values
        is_joint = isinstance(query, ss.queries.Joint)
        posterior.register_target_groups(groups)
        mixtures = [_compute_group_mixture(group, posterior, is_joint) for group in groups]
        while isinstance(posterior, SampledPosterior) and posterior.refine_estimates():
            mixtures = [_compute_group_mixture(group, posterior, is_joint) for group in groups]

        value: Any = np.empty(0)
        stderr = None
        discrete_targets = targets[self._network.sizes[targets] > 0]
        if discrete_targets.size:
            discrete_answer = posterior.answer_discrete_query(query, discrete_targets.tolist())
            value = discrete_answer.value
            stderr = discrete_answer.stderr
        posterior.check_evidence()
        if isinstance(query, ss.queries.Marginals):
            observed_targets = targets[~np.isnan(values[targets])]
            if observed_targets.size:
                variances = np.zeros((1, observed_targets.size))
                mixtures.append(Mixture(observed_targets, _UNIT_WEIGHT, values[None, observed_targets], variances))
            value = (value, mixtures)
        elif not discrete_targets.size:
            value = _insert_observed_targets(targets, values, mixtures)
        return posterior.create_answer(value, stderr)

    def _get_general_plan(self, query: Any) -> EquationPlan | None:
        """Return one plan for any evidence, if the network is small and has no discrete variables."""
        network = self._network
        if (
            network.discrete_indices.size
            or network.sizes.size > _SMALL_NETWORK_VARIABLE_COUNT
            or not (isinstance(query, ss.queries.LogPartition) or type(query) is ss.queries.Marginals)
        ):
            return None

        def create_plan() -> EquationPlan:
            is_continuous = network.is_continuous
            equations = AncestorFinder(network, is_continuous).find_ancestors(network.continuous_indices)
            targets = self._get_targets(query)
            return EquationPlan(
                network, equations, NO_INDICES, ~is_continuous, is_continuous, targets, VARIANCES_BY_SOLVING
            )

        plan = self._get_cached_plan(query.cache_key, create_plan)
        return plan if plan.operations < _MAX_GENERAL_PLAN_OPERATIONS else None

    def _get_frame_solver(self, query: Any) -> GaussianFrameSolver:
        cases = query.cases
        missing_key = cases.continuous_columns.has_missing.tobytes()
        key = (query.targets, cases.fully_observed_indices, cases.continuous_indices, missing_key)
        return self._get_cached_plan(key, lambda: GaussianFrameSolver(self._network, query))

    def _get_partition(self, query: Any) -> QueryPartition:
        network = self._network
        targets = self._get_targets(query)
        is_observed = (query.evidence.codes >= 0) | ~np.isnan(query.evidence.values)
        covariance_mode = _COVARIANCE_MODES.get(type(query), VARIANCES_BY_SOLVING)
        unknown_targets = targets[network.is_continuous[targets] & ~is_observed[targets]]
        return self._get_cached_plan(
            (query.cache_key, is_observed.tobytes()),
            lambda: QueryPartition(network, is_observed, unknown_targets, covariance_mode, self._is_exact),
        )

    def _create_posterior(self, query: Any, partition: QueryPartition) -> ExactPosterior | SampledPosterior:
        """Enumerate the likelihoods that are small enough, and start sampling if the query needs more."""
        max_count = _MAX_EXACT_COMPONENT_COUNT if self._is_exact else _MAX_UNSAMPLED_COMPONENT_COUNT
        enumerated_groups = [group for group in partition.likelihood_groups if group.component_count <= max_count]
        sampled_groups = [group for group in partition.likelihood_groups if group.component_count > max_count]
        posterior = ExactPosterior(self._network, query.evidence, partition.observed_equations, enumerated_groups)
        is_sample = isinstance(query, ss.queries.Sample)
        is_log_partition = isinstance(query, ss.queries.LogPartition)
        if not sampled_groups and (self._is_exact or is_sample or is_log_partition):
            return posterior
        if is_log_partition and posterior.compute_log_partition().value == -math.inf:
            return posterior
        target_operations = 0 if is_sample else sum(group.plan.operations for group in partition.target_groups)
        min_effective_size = 10 * query.count if is_sample else max(self._options.tolerance, 1e-9) ** -2
        seed = getattr(query, "seed", self._options.get("seed"))
        return SampledPosterior(posterior, sampled_groups, target_operations, min_effective_size, seed)

    def _get_targets(self, query: Any) -> Indices:
        if isinstance(query, ss.queries.LogPartition):
            return NO_INDICES
        return np.array(query.targets, np.int64) if query.targets else np.arange(self._network.sizes.size)

    def _get_cached_plan[Plan](self, key: Hashable, create_plan: Callable[[], Plan]) -> Plan:
        plan: Plan | None = self._plan_cache.get(key)
        if plan is None:
            is_small = self._network.sizes.size <= _SMALL_NETWORK_VARIABLE_COUNT
            if len(self._plan_cache) >= (_SMALL_NETWORK_CACHE_SIZE if is_small else _LARGE_NETWORK_CACHE_SIZE):
                self._plan_cache.clear()
            plan = create_plan()
            self._plan_cache[key] = plan
        return plan


def _compute_group_mixture(
    group: EquationGroup, posterior: ExactPosterior | SampledPosterior, is_joint: bool
) -> Mixture:
    """Return the posterior of the group's targets, or only its moments if it has too many components."""
    if group.moment_propagator is None or posterior.exact_posterior is None:
        return posterior.compute_mixture(group)
    moments = posterior.exact_posterior.compute_moments(group.moment_propagator)
    return moments if is_joint else moments._replace(variances=np.diagonal(moments.variances, axis1=1, axis2=2))


def _insert_observed_targets(targets: Indices, values: Floats, mixtures: list[Mixture]) -> Mixture:
    """Return the joint of all `targets`. `mixtures` holds the joint of the unobserved ones, unless there are none."""
    unknown_indices = np.flatnonzero(np.isnan(values[targets]))
    if unknown_indices.size == targets.size:
        return mixtures[0]
    component_count = len(mixtures[0].means) if mixtures else 1
    means = np.tile(values[targets], (component_count, 1))
    covariances = np.zeros((component_count, targets.size, targets.size))
    if not mixtures:
        return Mixture(targets, _UNIT_WEIGHT, means, covariances)
    unknown_joint = mixtures[0]
    means[:, unknown_indices] = unknown_joint.means
    covariances[:, unknown_indices[:, None], unknown_indices] = unknown_joint.variances
    stderr = None
    if unknown_joint.stderr is not None:
        stderr = np.zeros(targets.size)
        stderr[unknown_indices] = unknown_joint.stderr
    return Mixture(targets, unknown_joint.weights, means, covariances, stderr)
