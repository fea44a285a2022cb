"""Marginal MAP by large-neighborhood search, from a mini-bucket bound, the MPE and the most probable states."""

import contextlib
import math
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Options
from sepset_kernels.jit import Codes, Indices
from sepset_plugins.portfolio.max_queries import find_mpe
from sepset_plugins.portfolio.sum_queries import estimate_log_partition

_MAX_BOUND_MEMORY_BYTES = 256e6
_MESSAGE_MEMORY_FRACTION = 0.8  # the rest is for the graph
_SETUP_OPERATIONS_PER_GRAPH_BYTE = 5  # the cost of starting an approximate backend
_MIN_ESTIMATE_OPERATIONS = 2e8  # the smallest budget that gives a useful estimate of one score
_MOVE_OPERATIONS = 2e7  # the budget of one move, in addition to the cost of a few scores
_MAX_STALLED_MOVES = 30  # for each neighborhood that it takes to cover the targets
_NEIGHBORHOOD_GROWTH_RATIO = 1.1  # after an affordable move
_NEIGHBORHOOD_SHRINK_RATIO = 0.8  # after a move that was too costly
_MIN_SCORE_GAIN = 1e-9  # a smaller gain is rounding error
_MAX_EXACT_SCORE_GAP = 1e-10  # a score within this distance of the upper bound is marked as exact


def find_marginal_map(model: ss.Model, query: ss.queries.MarginalMAP, options: Options) -> Answer:
    """Answer a `MarginalMAP` query with the best assignment of its targets that the search finds."""
    return toolkit.GraphSolver(model, options, _solve_on_graph).answer(query)


def _solve_on_graph(model: ss.Model, graph: toolkit.FactorGraph, query: Any, options: Options) -> Answer:
    return _MarginalMAPSearch(model, graph, query, options).find_answer()


class _MarginalMAPSearch:
    """The search for one query. A candidate has codes for all the model's variables, but only its targets count."""

    def __init__(
        self, model: ss.Model, graph: toolkit.FactorGraph, query: ss.queries.MarginalMAP, options: Options
    ) -> None:
        self._model = model
        self._graph = graph
        self._query = query
        self._options = options
        self._budget = options.budget()
        self._rng = np.random.default_rng(options.get("seed"))
        self._targets = np.array(query.targets)
        self._is_maximized = np.isin(graph.free_variables, self._targets)
        self._upper_bound = math.inf

    def find_answer(self) -> Answer:
        """Score the candidates exactly and improve them, or compare them by estimates if exact scores cost too much."""
        bound_result = self._run_mini_buckets()
        if isinstance(bound_result, Answer):
            return bound_result
        candidates = [*self._list_initial_candidates(), *bound_result]
        candidates = list({codes[self._targets].tobytes(): codes for codes in candidates}.values())
        try:
            with self._budget.allocate_fraction(0.2) as budget:
                scores = [self._solve_exactly(ss.queries.LogPartition(), codes, self._targets) for codes in candidates]
        except ss.TooCostly:
            return self._select_by_estimates(candidates)
        scoring_operations = budget.spent_operations / len(candidates)
        ranking = sorted(zip(candidates, scores, strict=True), key=lambda pair: -pair[1])
        possible_candidates = [(codes, score) for codes, score in ranking if score > -math.inf]
        if not possible_candidates:
            raise self._create_search_error()
        codes, score = self._search_neighborhoods(possible_candidates, scoring_operations)
        return self._build_answer(codes, score)

    def _run_mini_buckets(self) -> Answer | list[Codes]:
        """Return the answer if no bucket must be split. Otherwise set the bound, and return its decoded assignment."""
        with self._budget.allocate_fraction(0.25) as budget:
            if budget.has_time_limit and budget.remaining_operations < self._estimate_setup_operations():
                return []
            memory_limit = _MESSAGE_MEMORY_FRACTION * min(self._options.memory_limit, _MAX_BOUND_MEMORY_BYTES)
            buckets = toolkit.WeightedMiniBuckets(self._graph, self._is_maximized, memory_limit, budget)
        self._upper_bound = buckets.upper_bound
        if self._upper_bound == -math.inf:
            return toolkit.answer_impossible_evidence(self._query)
        free_codes, _ = buckets.sample_proposal(1, seed=0)
        codes = self._graph.to_model_codes(free_codes[:, 0])
        return self._build_answer(codes, self._upper_bound) if buckets.is_exact else [codes]

    def _list_initial_candidates(self) -> list[Codes]:
        """Return the MPE, which suits a concentrated posterior, and the marginals' modes, which suit a diffuse one."""
        model = self._model
        evidence = self._query.evidence
        with self._budget.allocate_fraction(0.35):
            candidates = [find_mpe(model, ss.queries.MPE(evidence), self._options).value[0]]
        with contextlib.suppress(ss.NotConverged, ss.TooCostly), self._budget.allocate_fraction(0.05):
            marginals = toolkit.delegate_query(model, "loopy-bp", ss.queries.Marginals(evidence), self._options).value
            state_variables = np.repeat(np.arange(len(model.domain)), model.domain.sizes)
            state_starts = model.domain.state_starts[:-1]
            state_order = np.lexsort([-marginals, state_variables])
            candidates.append(state_order[state_starts] - state_starts)
        return candidates

    def _search_neighborhoods(
        self, candidates: list[tuple[Codes, float]], scoring_operations: float
    ) -> tuple[Codes, float]:
        """Optimize groups of nearby targets exactly, and return the best candidate with its score.

        The groups grow while that is cheap. Moves alternate between the best candidate and each of them in rotation.
        """
        budget = self._budget
        target_count = int(np.count_nonzero(self._is_maximized))
        neighborhood_size = 2.0
        stall_count = 0
        move_count = 0
        while budget.used_fraction < 1:
            max_stall_count = _MAX_STALLED_MOVES * (1 + target_count / neighborhood_size)
            if not budget.has_time_limit and stall_count >= max_stall_count:
                break
            move_count += 1
            if move_count % 2:
                candidate_index = max(range(len(candidates)), key=lambda index: candidates[index][1])
            else:
                candidate_index = move_count // 2 % len(candidates)
            codes, previous_score = candidates[candidate_index]
            neighborhood = self._draw_neighborhood(int(neighborhood_size))
            query = self._query.replace(targets=tuple(neighborhood.tolist()))
            fixed_targets = np.setdiff1d(self._targets, neighborhood)
            move_operations = _MOVE_OPERATIONS * (1 + stall_count * neighborhood_size / target_count)
            max_operations = 4 * scoring_operations + move_operations
            try:
                states, score = self._solve_exactly(query, codes, fixed_targets, max_operations)
            except ss.TooCostly:
                neighborhood_size = max(neighborhood_size * _NEIGHBORHOOD_SHRINK_RATIO, 1)
                stall_count += 1
                continue
            codes = codes.copy()
            codes[neighborhood] = states
            candidates[candidate_index] = (codes, score)
            neighborhood_size = min(neighborhood_size * _NEIGHBORHOOD_GROWTH_RATIO + 0.5, target_count)
            stall_count = 0 if score > previous_score + _MIN_SCORE_GAIN else stall_count + 1
            if neighborhood.size == target_count or score >= self._upper_bound:  # the assignment is optimal
                self._upper_bound = score
                break
        return max(candidates, key=lambda pair: pair[1])

    def _draw_neighborhood(self, size: int) -> Indices:
        """Return the model indices of the `size` free targets that are nearest to a random one."""
        center = int(self._rng.choice(np.flatnonzero(self._is_maximized)))
        variables = self._graph.sort_by_distance(center)
        nearest_targets = variables[self._is_maximized[variables]][:size]
        return self._graph.free_variables[nearest_targets]

    def _select_by_estimates(self, candidates: list[Codes]) -> Answer:
        """Return the candidate with the highest estimated score, with the standard error of that estimate."""
        estimate_operations = _MIN_ESTIMATE_OPERATIONS + self._estimate_setup_operations()
        affordable_count = self._budget.remaining_operations / estimate_operations
        candidate_count = int(min(max(affordable_count, 1), len(candidates)))
        estimates: list[tuple[Answer, Codes]] = []
        for index, codes in enumerate(candidates[:candidate_count]):
            query = ss.queries.LogPartition(self._query.evidence.copy_with_codes(self._targets, codes))
            with contextlib.suppress(ss.NotConverged), self._budget.allocate_fraction(1 / (candidate_count - index)):
                estimates.append((estimate_log_partition(self._model, query, self._options), codes))
        if not estimates:
            raise self._create_search_error()
        estimate, codes = max(estimates, key=lambda pair: pair[0].value)
        if estimate.value == -math.inf:
            raise self._create_search_error()
        value = (codes[self._targets], min(estimate.value, self._upper_bound))
        upper_bound = self._upper_bound if self._upper_bound < math.inf else None
        return estimate._replace(value=value, upper=upper_bound, backend=None, exact=False)

    def _solve_exactly(
        self, query: Any, codes: Codes, fixed_variables: Indices, max_operations: float = math.inf
    ) -> Any:
        """Return the exact value of `query`, given the evidence and the states of `fixed_variables` in `codes`."""
        query = query.replace(evidence=self._query.evidence.copy_with_codes(fixed_variables, codes))
        answer = toolkit.delegate_query(self._model, "elimination", query, self._options, max_operations=max_operations)
        return answer.value

    def _estimate_setup_operations(self) -> float:
        return _SETUP_OPERATIONS_PER_GRAPH_BYTE * toolkit.estimate_graph_bytes(self._model.arrays)

    def _create_search_error(self) -> ss.NotConverged:
        return toolkit.MCMCContext(self._graph, 0).create_search_error()

    def _build_answer(self, codes: Codes, score: float) -> Answer:
        """Return the answer for a candidate whose score is exact."""
        upper_bound = max(self._upper_bound, score)
        return Answer(
            (codes[self._targets], score),
            lower=score,
            upper=upper_bound if upper_bound < math.inf else None,
            exact=upper_bound - score <= _MAX_EXACT_SCORE_GAP,
        )
