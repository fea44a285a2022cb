"""An example backend, which finds the MPE by depth-first branch and bound."""

import math
from typing import Any

import numpy as np

import sepset as ss
from sepset.plugin import Assessment, Cost, Declined, Options

_OPERATIONS_PER_TABLE = 5e3
"""The cost of maximizing one table from Python. An operation takes about a nanosecond."""
_MAX_LOG10_ASSIGNMENT_COUNT = 12


class BranchAndBound:
    """Exact. Finds the MPE by depth-first search, and prunes each branch that cannot improve on the incumbent."""

    name = "branch-and-bound"

    def assess(self, model: ss.Model, query: Any, options: Options) -> Assessment:
        """Return the worst-case cost of an MPE query, and decline any other query."""
        if not isinstance(query, ss.queries.MPE):
            return Declined("it only answers MPE")
        log10_assignment_count = np.log10(model.domain.sizes).sum()
        if log10_assignment_count > _MAX_LOG10_ASSIGNMENT_COUNT:
            return Declined(f"the model has about 1e{log10_assignment_count:.0f} assignments", too_costly=True)
        arrays = model.arrays
        table_count = arrays.factor_count + arrays.sizes.size
        max_operations = 10**log10_assignment_count * table_count * _OPERATIONS_PER_TABLE
        return Cost(max_operations, memory=8.0 * arrays.cell_starts()[-1], exact=True, any_evidence=True)

    def prepare(self, model: ss.Model, options: Options) -> BranchAndBoundSolver:
        """Create the solver for `model`."""
        return BranchAndBoundSolver(model)


class BranchAndBoundSolver:
    """The log tables of one model, and the search over its assignments."""

    def __init__(self, model: ss.Model) -> None:
        arrays = model.arrays
        self.sizes = model.domain.sizes.tolist()
        self.log_factors = []
        for factor_index in range(arrays.factor_count):
            scope = arrays.scope(factor_index).tolist()
            self.log_factors.append((scope, arrays.log_table(factor_index).reshape(arrays.sizes[scope])))

    def answer(self, query: Any) -> tuple[Any, float]:
        """Return the state indices and the log score of the MPE."""
        log_factors = list(self.log_factors)
        for variable_index in query.evidence.observed:
            log_factors.append(([variable_index], query.evidence.log_likelihood(variable_index)))

        best_codes = None
        best_log_score = -math.inf
        stack = [(math.inf, [])]
        while stack:
            upper_bound, codes = stack.pop()
            if upper_bound <= best_log_score:
                continue
            if len(codes) == len(self.sizes):
                best_codes = codes
                best_log_score = upper_bound
            else:
                children = [[*codes, code] for code in range(self.sizes[len(codes)])]
                # The child with the highest bound is pushed last, so it is expanded first.
                stack += sorted((self._compute_upper_bound(log_factors, child), child) for child in children)
        if best_codes is None:
            raise query.evidence.impossible()
        return np.array(best_codes), best_log_score

    def _compute_upper_bound(self, log_factors: list[tuple[list[int], Any]], codes: list[int]) -> float:
        """Sum the maximum of each log table, given the states `codes` of the first variables."""
        selectors = codes + [slice(None)] * (len(self.sizes) - len(codes))
        maxima = []
        for scope, log_table in log_factors:
            table_index = tuple(selectors[variable_index] for variable_index in scope)
            maxima.append(log_table[table_index].max())
        return math.fsum(maxima)
