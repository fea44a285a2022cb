"""The most probable assignments of a model of high treewidth.

A mode is a ranked assignment that is far from the other modes. MPE searches that must differ from the known modes find
new ones. Exact queries on neighborhoods find the assignments around each, and unions of differences find the rest.
"""

import contextlib
import copy
import heapq
import itertools
import math
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer, Options
from sepset_kernels.jit import Codes, Indices
from sepset_plugins.portfolio.max_queries import find_mpe, search_mpe

_MODE_DISTANCE_FRACTION = 0.1  # a new mode must differ from every other in this fraction of the variables
_MAX_USED_BUDGET_FRACTION = 0.95  # leaves time to build the answer

# Neighborhoods. Their bucket size rises after every six that leave the ranking unchanged.
_BUCKET_ENTRY_LIMITS = (1 << 10, 1 << 13, 1 << 16, 1 << 20)
_NEIGHBORHOODS_PER_BUCKET_LIMIT = 6
_MIN_STALLED_NEIGHBORHOODS = 24  # one cycle through the bucket sizes
_COMPACT_VARIABLES_PER_SEED = 64  # every other neighborhood is grown without this limit

# Restarts.
_MIN_STALLED_RESTARTS = 20
_RESTART_BUDGET_FRACTION = 0.01  # of the remaining budget
_RESTART_PATCH_SIZES = (1, 4, 2, 8)  # in variables; successive restarts cycle through them

# The cost model of the work in Python.
_NEIGHBORHOOD_OPERATIONS_PER_VARIABLE = 4e3
_CONDITIONING_OPERATIONS_PER_VARIABLE = 100
_OPERATIONS_PER_ASSIGNMENT = 2e4
_SCORING_OPERATIONS_PER_SLOT = 10
_OPERATIONS_PER_PAIR = 500


def find_top_assignments(model: ss.Model, query: ss.queries.Top, options: Options) -> Answer:
    """Answer a `Top` query with the best assignments that the search finds."""
    return toolkit.GraphSolver(model, options, _solve_on_graph).answer(query)


def _solve_on_graph(model: ss.Model, graph: toolkit.FactorGraph, query: Any, options: Options) -> Answer:
    return _RankingSearch(model, graph, query, options).find_answer()


class _RankingSearch:
    """The search for one query. It has converged once many restarts and neighborhoods leave the ranking unchanged."""

    def __init__(self, model: ss.Model, graph: toolkit.FactorGraph, query: ss.queries.Top, options: Options) -> None:
        self._model = model
        self._graph = graph
        self._query = query
        self._options = options
        self._budget = options.budget()
        self._rng = np.random.default_rng(options.get("seed"))
        self._scores: dict[bytes, float] = {}
        """The ranking, best first. A key is the int32 codes of the free variables."""
        self._modes: list[Codes] = []
        self._merged_triples: set[tuple[int, int, int]] = set()

    def find_answer(self) -> Answer:
        """Find the MPE, and then solve the query exactly if that is cheap, or else search around the modes."""
        graph = self._graph
        with self._budget.allocate_fraction(0.4) as budget:
            incumbent = search_mpe(self._model, graph, self._options)
            mpe = incumbent.to_answer(budget)
        self._block_finder = incumbent.context.block_finder
        mpe_codes = mpe.value[0][graph.free_variables].astype(np.int32)
        self._add_candidates([mpe_codes])
        max_exact_operations = self._budget.remaining_operations / 50
        exact_answer = self._solve_neighborhood(np.arange(len(graph)), mpe_codes, max_exact_operations)
        if exact_answer is not None:
            return exact_answer
        is_converged = True
        if len(graph):
            self._add_candidates(graph.list_constant_assignments(self._query.count, self._budget))
            is_converged = self._search_until_converged()
        ranking = [(graph.to_model_codes(_decode_key(key)), score) for key, score in self._scores.items()]
        upper_bound = None if mpe.upper is None else max(mpe.upper, ranking[0][1])
        reason = None if is_converged else "the budget ended before the search stopped finding assignments"
        return Answer(ranking, is_converged, upper=upper_bound, reason=reason)

    def _search_until_converged(self) -> bool:
        """Return whether many consecutive restarts left the ranking unchanged, within the budget."""
        budget = self._budget
        patch_sizes = itertools.cycle(_RESTART_PATCH_SIZES)
        stall_count = 0
        while self._explore_new_modes():
            if stall_count >= _MIN_STALLED_RESTARTS and (not budget.has_time_limit or budget.used_fraction > 0.5):
                return True
            if budget.used_fraction > _MAX_USED_BUDGET_FRACTION:
                break
            ranking = list(self._scores)
            with (
                contextlib.suppress(ss.ImpossibleEvidence, ss.NotConverged),
                budget.allocate_fraction(_RESTART_BUDGET_FRACTION),
            ):
                self._restart_search(next(patch_sizes))
            self._merge_around_modes()
            stall_count = stall_count + 1 if list(self._scores) == ranking else 0
        return False

    def _explore_new_modes(self) -> bool:
        """Search around each mode that has not been explored yet, and return whether the budget allowed that."""
        while (mode := self._find_new_mode()) is not None:
            self._modes.append(mode)
            self._add_candidates(toolkit.list_label_swaps(mode, self._graph.arrays.sizes))
            if not self._search_neighborhoods(mode):
                return False
        return True

    def _find_new_mode(self) -> Codes | None:
        """Return the best ranked assignment that is far from all modes. The top one only needs to differ from them."""
        for rank, key in enumerate(self._scores):
            min_distance = _MODE_DISTANCE_FRACTION * len(self._graph) if rank else 0
            codes = _decode_key(key)
            if all(np.count_nonzero(codes != mode) > min_distance for mode in self._modes):
                return codes
        return None

    def _search_neighborhoods(self, mode: Codes) -> bool:
        """Return whether the neighborhoods covered every variable and left the ranking unchanged, within the budget."""
        variable_count = len(self._graph)
        budget = self._budget
        min_operations = _NEIGHBORHOOD_OPERATIONS_PER_VARIABLE * variable_count
        visit_counts = np.zeros(variable_count)
        stall_count = 0
        while (stall_count < _MIN_STALLED_NEIGHBORHOODS or not visit_counts.all()) and mode.tobytes() in self._scores:
            if budget.used_fraction > _MAX_USED_BUDGET_FRACTION or budget.remaining_operations < min_operations:
                return False
            ranking = list(self._scores)
            is_around_mode = stall_count % 3 < 2
            center = mode if is_around_mode else _decode_key(ranking[self._rng.integers(len(ranking))])
            seeds = np.argsort(visit_counts + self._rng.random(variable_count))
            variables_per_seed = variable_count if stall_count % 2 else _COMPACT_VARIABLES_PER_SEED
            limit_index = stall_count // _NEIGHBORHOODS_PER_BUCKET_LIMIT % len(_BUCKET_ENTRY_LIMITS)
            variables = self._block_finder.grow_block(
                seeds, variables_per_seed, _BUCKET_ENTRY_LIMITS[limit_index]
            ).variables
            answer = self._solve_neighborhood(variables, center, budget.remaining_operations / 100)
            if answer is not None and is_around_mode:
                visit_counts[variables] += 1
            self._merge_around_modes()
            stall_count = stall_count + 1 if list(self._scores) == ranking else 0
        return True

    def _solve_neighborhood(self, variables: Indices, center: Codes, max_operations: float) -> Answer | None:
        """Add the exact ranking of `variables` given the others' states in `center`, unless that is too costly."""
        graph = self._graph
        options = self._options
        fixed_variables = np.delete(graph.free_variables, variables)
        evidence = self._query.evidence.copy_with_codes(fixed_variables, graph.to_model_codes(center))
        query = self._query.replace(evidence=evidence)
        conditioning_operations = _CONDITIONING_OPERATIONS_PER_VARIABLE * len(graph)
        options.budget().spend_operations(_OPERATIONS_PER_ASSIGNMENT * query.count + conditioning_operations)
        try:
            answer = toolkit.delegate_query(self._model, "elimination", query, options, max_operations=max_operations)
        except ss.TooCostly:
            return None
        self._add_candidates([codes[graph.free_variables] for codes, _ in answer.value])
        return answer

    def _restart_search(self, patch_size: int) -> None:
        """Search for the best assignment that differs from one or two modes, each in every variable of a patch."""
        graph = self._graph
        evidence = copy.copy(self._query.evidence)
        log_weights = evidence.log_weights
        evidence.log_weights = np.zeros(graph.form.state_count) if log_weights is None else log_weights.copy()
        modes = self._list_ranked_modes()
        mode_indices = self._rng.permutation(len(modes))
        excluded_count = self._rng.choice([1, 2, 2])
        for mode_index in mode_indices[:excluded_count]:
            mode = modes[mode_index]
            patch = graph.sort_by_distance(int(self._rng.integers(len(graph))))[:patch_size]
            evidence.log_weights[graph.model_state_starts[patch] + mode[patch]] = -np.inf
        options = self._options.copy_for_backend("portfolio", seed=int(self._rng.integers(2**62)))
        codes = find_mpe(self._model, ss.queries.MPE(evidence), options).value[0][graph.free_variables]
        # The last mode with only the changed region around its patch is a candidate too.
        region_ids = toolkit.label_components(graph.arrays, is_included_variable=codes != mode)
        self._add_candidates([codes, np.where(region_ids == region_ids[patch[0]], codes, mode)])

    def _list_ranked_modes(self) -> list[Codes]:
        return [mode for mode in self._modes if mode.tobytes() in self._scores]

    def _merge_around_modes(self) -> None:
        """Add unions of differences from each mode, until none remains untried."""
        for mode in self._list_ranked_modes():
            while self._budget.used_fraction <= _MAX_USED_BUDGET_FRACTION and (unions := self._list_unions(mode)):
                self._add_candidates(unions)

    def _list_unions(self, mode: Codes) -> list[Codes]:
        """Return untried unions of two ranked assignments' differences from `mode`, if their summed gains would rank.

        Gains are additive if the differences are not adjacent. Those of modes are, so they are always tried.
        """
        mode_key = mode.tobytes()
        if mode_key not in self._scores:
            return []
        gains = {key: score - self._scores[mode_key] for key, score in self._scores.items() if key != mode_key}
        keys = list(gains)
        is_full = len(self._scores) == self._query.count
        min_gain = min(self._scores.values()) - self._scores[mode_key] if is_full else -math.inf
        mode_keys = [ranked_mode.tobytes() for ranked_mode in self._list_ranked_modes()]
        pairs = list(itertools.combinations(mode_keys, 2))
        for index, first_key in enumerate(keys):
            for second_key in keys[:index]:
                if gains[first_key] + gains[second_key] <= min_gain:
                    break
                pairs.append((first_key, second_key))
        self._budget.spend_operations(_OPERATIONS_PER_PAIR * len(pairs))
        unions: list[Codes] = []
        for first_key, second_key in pairs:
            merge_key = (hash(mode_key), hash(first_key), hash(second_key))
            if merge_key not in self._merged_triples and len(unions) < self._query.count:
                self._merged_triples.add(merge_key)
                first_codes = _decode_key(first_key)
                unions.append(np.where(first_codes != mode, first_codes, _decode_key(second_key)))
        return unions

    def _add_candidates(self, candidates: list[Codes]) -> None:
        """Score new assignments, and update the ranking. Among equal scores, earlier assignments keep their rank."""
        scoring_operations = _SCORING_OPERATIONS_PER_SLOT * self._graph.arrays.slot_variables.size
        for codes in candidates:
            key = codes.astype(np.int32).tobytes()
            if key not in self._scores:
                self._scores[key] = self._graph.compute_score(codes)
                self._options.budget().spend_operations(_OPERATIONS_PER_ASSIGNMENT + scoring_operations)
        possible_items = [(key, score) for key, score in self._scores.items() if score > -math.inf]
        self._scores = dict(heapq.nlargest(self._query.count, possible_items, key=lambda item: item[1]))


def _decode_key(key: bytes) -> Codes:
    return np.frombuffer(key, np.int32)
