"""Separate solution of a model's connected components: exactly where that is affordable, and otherwise by estimates."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Options
from sepset_kernels.jit import Indices
from sepset_plugins.portfolio import sum_queries
from sepset_plugins.portfolio.submodels import ComponentPartition, Submodel, combine_answers

type _EstimateFunction = Callable[[ss.Model, Any, Options], Answer]

_MAX_SPLIT_DEPTH = 5  # so there are at most 32 groups of components
_EXACT_BUDGET_FRACTION = 0.1  # of the remaining budget, for one group
_DOMINANT_VARIABLE_FRACTION = 0.9  # of the free variables; such a group is about as costly as the full model
_SPLIT_OPERATIONS_PER_VARIABLE = 1e4  # to extract the submodels and plan them


def estimate_by_components(model: ss.Model, query: Any, options: Options) -> Answer:
    """Answer a query for probabilities, log Z or draws."""
    return toolkit.GraphSolver(model, options, _solve_on_graph).answer(query)


def _solve_on_graph(model: ss.Model, graph: toolkit.FactorGraph, query: Any, options: Options) -> Answer:
    """Solve by components, unless the graph is connected, the budget is too small or a sampler needs all of it."""
    estimate_query = _select_estimate_function(query)
    budget = options.budget()
    split_operations = _SPLIT_OPERATIONS_PER_VARIABLE * len(model.domain)
    has_time_to_split = not budget.has_time_limit or budget.remaining_operations > split_operations
    can_split = graph.component_count > 1 and has_time_to_split
    if not can_split or sum_queries.should_sample_whole_model(model, query, options):
        return estimate_query(model, query, options)
    try:
        return _ComponentSolver(ComponentPartition(model, graph, query), options).solve_components(estimate_query)
    except ss.ImpossibleEvidence:
        return toolkit.answer_impossible_evidence(query)


def _select_estimate_function(query: Any) -> _EstimateFunction:
    if isinstance(query, ss.queries.LogPartition):
        return sum_queries.estimate_log_partition
    if isinstance(query, ss.queries.Sample):
        return sum_queries.draw_rows
    if isinstance(query, ss.queries.ExpectedCounts):
        return sum_queries.estimate_counts
    return sum_queries.estimate_probabilities


class _ComponentSolver:
    """A solver that bisects the list of components until each group has an exact answer or cannot be divided."""

    def __init__(self, partition: ComponentPartition, options: Options) -> None:
        self._partition = partition
        self._options = options
        self._rng = np.random.default_rng(getattr(partition.query, "seed", options.get("seed")))
        self._answers: list[tuple[Submodel, Answer]] = []
        self._intractable_submodels: list[Submodel] = []

    def solve_components(self, estimate_query: _EstimateFunction) -> Answer:
        """Return the combined answer, using `estimate_query` for the components that are too costly to solve."""
        partition = self._partition
        components = np.argsort(partition.component_sizes, kind="stable")
        is_relevant = partition.is_relevant[components]
        skipped_components = components[~is_relevant & (partition.component_sizes[components] > 0)]
        if partition.model.arrays.has_zeros and skipped_components.size:
            self._check_evidence_is_possible(skipped_components)
        self._bisect_components(components[is_relevant], 0)
        self._estimate_intractable_submodels(estimate_query)
        return combine_answers(partition, self._answers)

    def _check_evidence_is_possible(self, components: Indices) -> None:
        """Raise `ImpossibleEvidence` if `components`, which contain no target, have a partition function of zero."""
        submodel = self._partition.extract_submodel(components, self._draw_seed())
        query = ss.queries.LogPartition(submodel.query.evidence)
        answer = self._solve_exactly(submodel.model, query)
        if answer is None:
            answer = toolkit.GraphSolver(submodel.model, self._options, _score_possible_state).answer(query)
        if answer.value == -math.inf:
            raise query.evidence.impossible()

    def _bisect_components(self, components: Indices, depth: int) -> None:
        """Solve `components`, which are sorted by size, as one group, or recurse on two halves of equal total size."""
        partition = self._partition
        sizes = partition.component_sizes[components]
        is_divisible = components.size > 1 and depth < _MAX_SPLIT_DEPTH
        is_dominant = sizes.sum() > _DOMINANT_VARIABLE_FRACTION * partition.component_sizes.sum()
        # The full model was too costly, so a dominant group is too, unless another group caused that cost.
        is_intractable = is_dominant and not self._intractable_submodels and partition.is_relevant[:-1].all()
        if not (is_intractable and is_divisible):
            submodel = partition.extract_submodel(components, self._draw_seed())
            answer = None if is_intractable else self._solve_exactly(submodel.model, submodel.query)
            if answer is not None:
                self._answers.append((submodel, answer))
                return
            if not is_divisible:
                self._intractable_submodels.append(submodel)
                return
        split_index = int(np.clip(np.searchsorted(sizes.cumsum(), sizes.sum() / 2), 1, components.size - 1))
        self._bisect_components(components[:split_index], depth + 1)
        self._bisect_components(components[split_index:], depth + 1)

    def _solve_exactly(self, model: ss.Model, query: Any) -> Answer | None:
        """Return the answer of variable elimination, or None if it is too costly."""
        max_operations = _EXACT_BUDGET_FRACTION * self._options.budget().remaining_operations
        try:
            return toolkit.delegate_query(model, "elimination", query, self._options, max_operations=max_operations)
        except ss.TooCostly:
            return None

    def _estimate_intractable_submodels(self, estimate_query: _EstimateFunction) -> None:
        """Estimate the remaining submodels, smallest first, so that the larger ones inherit the unused budget."""
        submodels = self._intractable_submodels
        tolerance = self._options.tolerance
        if isinstance(self._partition.query, ss.queries.LogPartition | ss.queries.Joint):
            tolerance /= math.sqrt(max(len(submodels), 1))  # their variances add
        sizes = [submodel.free_variables.size for submodel in submodels]
        for index, submodel in enumerate(submodels):
            size_fraction = sizes[index] / max(sum(sizes[index:]), 1)
            min_fraction = 0.5 / (len(sizes) - index)
            options = self._options.copy_for_backend("portfolio", seed=self._draw_seed(), tolerance=tolerance)
            with options.budget().allocate_fraction(max(size_fraction, min_fraction)):
                self._answers.append((submodel, estimate_query(submodel.model, submodel.query, options)))

    def _draw_seed(self) -> int:
        return int(self._rng.integers(2**62))


def _score_possible_state(model: ss.Model, graph: toolkit.FactorGraph, query: Any, options: Options) -> Answer:
    """Return the score of one feasible state, which is a finite lower bound on log Z, or raise `NotConverged`."""
    context = toolkit.MCMCContext(graph, options.memory_limit)
    codes = context.find_possible_state(options.budget().allocate_fraction(0.3))
    return Answer(graph.compute_score(codes))
