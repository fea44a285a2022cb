"""The execution of any search: its `SearchProblem`, the time limit, the progress bar and structural EM."""

import time
import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from sepset.data.domain import Domain
from sepset.data.sharded_data import ShardedData
from sepset.errors import InvalidArgument
from sepset.learning.structure.constraints import GraphConstraints, ParentSet
from sepset.learning.structure.family_scorer import FamilyScorer
from sepset.learning.structure.independence_tester import IndependenceTester
from sepset.learning.structure.selection import require_sample_size
from sepset.plugin import IndependenceStatistic, IndependenceTest, Score, Search, StructureData
from sepset.runtime.job_threads import create_job_pool
from sepset.runtime.options import Options
from sepset.utils.typing import Flags, Floats, Indices

if TYPE_CHECKING:
    from sepset.learning.structure.imputation import ImputedRows

_IMPUTATION_ROUND_COUNT = 6
_WARNING_STACK_LEVEL = 5  # the caller of learn_structure


class _SearchTimeout(BaseException):
    """Ends a search after the deadline. It is no `Exception`, so that a plugin's handlers do not catch it."""


class SearchRunner:
    """One call of `learn_structure`, which is also the `SearchProblem` that the search receives.

    With missing values, it runs stochastic structural EM: it searches on completed rows, resamples the missing values
    under the resulting graph, and repeats. The rows are completed only if the search requests them or a score.
    """

    def __init__(
        self,
        search: Search,
        score: Score,
        test: IndependenceTest | None,
        domain: Domain,
        data: ShardedData,
        constraints: GraphConstraints,
        options: Options,
    ) -> None:
        self._search = search
        self._score = score
        self._test = test
        self._domain = domain
        self._constraints = constraints
        self._indices = {index: index for index in range(len(domain))}  # it also converts a NumPy integer
        self.thread_pool = create_job_pool(1, options.threads)
        self._observed_data = StructureData(domain, data, options, thread_pool=self.thread_pool)
        self._has_missing = bool(data.summary.is_incomplete.any())
        self._deadline = options.get_deadline()
        self._handles_time_limit = getattr(search, "handles_time_limit", False)
        self._round_count = 1 + _IMPUTATION_ROUND_COUNT * self._has_missing
        self._round_index = 0
        self._imputed_rows: ImputedRows | None = None
        self._complete_data: StructureData | None = None
        self._scorer: FamilyScorer | None = None
        self._reported_edges: list[Any] | None = None
        self.has_used_score = False
        self.has_used_test = False
        self.variables = domain.variables
        self.sizes = self._observed_data.sizes
        self.options = options
        self.is_allowed = constraints.is_allowed.T
        self.required_parents = constraints.required_parents
        self.max_parents = constraints.max_parents
        self.start_parents = constraints.required_parents

    def run_search(self) -> list[ParentSet]:
        """Return the validated parents of each variable."""
        with self.thread_pool:
            try:
                parent_sets = self._run_round()
                while self._imputed_rows and self._round_index < _IMPUTATION_ROUND_COUNT and not self.is_expired:
                    self._round_index += 1
                    self._imputed_rows.resample_missing_values(parent_sets)
                    self.start_parents = tuple(parent_sets)
                    parent_sets = self._run_round()
            finally:
                self._observed_data.clear_cache()
        return parent_sets

    def _run_round(self) -> list[ParentSet]:
        try:
            edges: Any = self._search.find_graph(self)  # type: ignore[arg-type]
            if isinstance(edges, Iterable):
                edges = list(edges)
        except _SearchTimeout:
            edges = self._get_edges_after_timeout()
        finally:
            # The cached objects refer to the rows, so without this their memory would await the cycle collector.
            if self._imputed_rows and self._complete_data:
                self._complete_data.clear_cache()
            self._complete_data = None
            self._scorer = None
        return self._constraints.validate_result(edges, self._domain, self._search.name)

    def _get_edges_after_timeout(self) -> list[Any]:
        """Return the result of the previous round, or in the first round, the last graph that the search reported."""
        if self._round_index == 0:
            if self._reported_edges is not None:
                return self._reported_edges
            warnings.warn(
                f"time_limit ended the search {self._search.name!r} before it reported a graph, so the result has "
                "only the required edges.",
                stacklevel=_WARNING_STACK_LEVEL,
            )
        return [(parent, child) for child, parents in enumerate(self.start_parents) for parent in parents]

    @property
    def data(self) -> StructureData:
        """The complete rows of this round."""
        if self._complete_data is None and self._has_missing:
            if self._imputed_rows is None:
                from sepset.learning.structure.imputation import ImputedRows

                has_default_conditionals = getattr(self._score, "assumes_default_conditionals", False)
                self._imputed_rows = ImputedRows(self._domain, self._observed_data, has_default_conditionals)
            self._complete_data = self._imputed_rows.create_view()
        return self._complete_data or self._observed_data

    @property
    def is_expired(self) -> bool:
        """Whether the deadline has passed."""
        return time.monotonic() > self._deadline

    def score_family(self, child: int, parents: Iterable[int]) -> float:
        """Return the score of a family, as `SearchProblem` specifies."""
        self._poll_timeout()
        child, parents = self._validate_indices("score_family", child, tuple(parents))
        return self._get_scorer().score_family(child, parents)

    def compute_gains(self, child: int, parents: Iterable[int]) -> tuple[float, Floats]:
        """Return the score of a family and the gains of its changes, as `SearchProblem` specifies."""
        scorer = self._scorer or self._get_scorer()
        parents = tuple(parents)
        cached_result = scorer.cached_gains.get((child, parents))
        if cached_result is not None and self._handles_time_limit:
            return cached_result
        self._poll_timeout()
        child, parents = self._validate_indices("compute_gains", child, parents)
        return scorer.compute_gains(child, parents)

    def compute_batch_gains(self, children: Indices, is_parent: Flags) -> tuple[Floats, Floats]:
        """Return the scores of many families and the gains of their changes, as `SearchProblem` specifies."""
        self._poll_timeout()
        children, is_parent = self._validate_batch(children, is_parent)
        if not children.size:
            return np.empty(0), np.empty(is_parent.shape)
        return self._get_scorer().compute_batch_gains(children, is_parent)

    def run_test(self, first: int, second: int, given: Iterable[int] = ()) -> IndependenceStatistic:
        """Test a statement, as `SearchProblem` specifies."""
        self._poll_timeout()
        first, others = self._validate_indices("run_test", first, (second, *given))
        return self._tester.run_test(first, int(second), [variable for variable in others if variable != second])

    def report_progress(self, fraction: float, edges: Iterable[tuple[int, int]] | None = None) -> None:
        """Advance the progress bar and record the best graph, as `SearchProblem` specifies."""
        if edges is not None:
            self._reported_edges = list(edges)
        round_count = self._round_count if self._imputed_rows else 1
        self.thread_pool.advance_to((self._round_index + min(fraction, 1)) / round_count)

    def _get_scorer(self) -> FamilyScorer:
        if self._scorer is None:
            if self.options.get("penalty") != 0:  # without a penalty, the scale of the weights has no effect
                require_sample_size(self._observed_data, "a score")
            self._scorer = FamilyScorer(self._score, self.data, self._constraints, self._poll_timeout)
            self.has_used_score = True
        return self._scorer

    @cached_property
    def _tester(self) -> IndependenceTester:
        require_sample_size(self._observed_data, "a test")
        self.has_used_test = True
        return IndependenceTester(self._test, self._observed_data)

    def _poll_timeout(self) -> bool:
        """Show the progress bar if it is due, and return whether the deadline has passed, or end the search."""
        self.thread_pool.advance(0)
        if time.monotonic() <= self._deadline:
            return False
        if self._handles_time_limit:
            return True
        raise _SearchTimeout

    def _validate_indices(self, method_name: str, variable: Any, others: tuple[Any, ...]) -> tuple[int, ParentSet]:
        """Return `variable` and the sorted `others` as distinct indices. A kernel must receive no other values."""
        indices = self._indices
        try:
            index = indices[variable]
            other_indices = {indices[other] for other in others}
            if len(other_indices) == len(others) and index not in other_indices:
                return index, tuple(sorted(other_indices))
        except KeyError, TypeError:
            pass
        raise InvalidArgument(
            f"The search {self._search.name!r} called {method_name} with the variables {[variable, *others]!r:.120}, "
            f"but they must be distinct indices from 0 to {len(indices) - 1}."
        )

    def _validate_batch(self, children: Any, is_parent: Any) -> tuple[Indices, Flags]:
        """Return the arguments of `compute_batch_gains` as the arrays that kernels take."""
        children = np.asarray(children)
        is_parent = np.asarray(is_parent)
        variable_count = len(self._indices)
        has_index_type = children.ndim == 1 and (children.dtype.kind in "iu" or not children.size)
        if has_index_type and is_parent.dtype == np.bool_ and is_parent.shape == (children.size, variable_count):
            child_list = children.tolist()
            is_in_range = all(map(self._indices.__contains__, child_list))
            if is_in_range and not any(map(is_parent.item, range(len(child_list)), child_list, strict=True)):
                return children.astype(np.int64), is_parent.copy()
        raise InvalidArgument(
            f"The search {self._search.name!r} called compute_batch_gains with the children {children.tolist()!r:.80}, "
            f"and is_parent of type {is_parent.dtype} and shape {is_parent.shape}. children must be indices from 0 to "
            f"{variable_count - 1}, and is_parent must have a row of {variable_count} bools for each, in which the "
            "child is False."
        )
