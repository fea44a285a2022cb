"""Computation of a frame query as a separate query for each row.

This lets every backend answer frames. It is also the cheapest strategy if the evidence of each row reduces the
treewidth of the model substantially.
"""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from sepset.data.evidence import Evidence
from sepset.errors import ImpossibleEvidence
from sepset.inference.answers import build_combined_answer
from sepset.inference.strategies import QueryDispatcher
from sepset.models.base import Model
from sepset.plugin import Answer, Assessment, Cost, Deferred
from sepset.queries import Query, RowQuery
from sepset.results import Info
from sepset.runtime.budget import limit_time_fraction
from sepset.runtime.options import Options
from sepset.runtime.progress import ProgressBar
from sepset.utils.typing import Codes

_OVERHEAD_OPERATIONS_PER_ROW = 3e4
"""The time that the Python interpreter takes to build and dispatch the query of one row."""


class PerRowSolver:
    """A strategy that sends each row of a frame to the cheapest backend for its evidence."""

    name: ClassVar[str] = "row by row"
    is_always_explained: ClassVar[bool] = True

    def __init__(self, dispatcher: QueryDispatcher) -> None:
        self._dispatcher = dispatcher
        self._model = dispatcher.model

    @staticmethod
    def is_applicable(model: Model, query: Query[Any], options: Options) -> bool:
        """Return whether `query` is about the rows of a frame."""
        return isinstance(query, RowQuery)

    def assess(self, query: RowQuery[Any]) -> Assessment:
        """Defer the cost, with the interpreter's overhead as its lower bound."""
        return Deferred(_OVERHEAD_OPERATIONS_PER_ROW * len(query.cases), lambda: self._estimate_total_cost(query))

    def answer(self, query: RowQuery[Any]) -> Answer:
        """Solve the query of each row, and combine the values."""
        row_count = len(query.cases)
        distinct_infos: set[Info] = set()
        errors_by_row: dict[int, Any] = {}
        with ProgressBar(row_count) as progress:
            row_values = self._solve_rows(query, distinct_infos, errors_by_row, progress)
            value = query.combine_row_values(self._model, row_values)
        stderr = None
        if errors_by_row and all(error is not None for error in errors_by_row.values()):
            stderr = query.combine_row_errors(self._model, list(map(errors_by_row.get, range(row_count))))
        return build_combined_answer(value, distinct_infos, stderr)

    def _estimate_total_cost(self, query: RowQuery[Any]) -> Assessment:
        """Extrapolate the cost of the first row to all rows."""
        row_count = len(query.cases)
        if not row_count:
            return Cost(0, 0, exact=True)
        first_batch = (0, query.cases.encode_rows(range(1)))
        first_query = next(self._iter_row_queries(query, [first_batch]))
        assessment = self._dispatcher.estimate_cost(first_query)
        if isinstance(assessment, Cost):
            return assessment._replace(operations=row_count * (assessment.operations + _OVERHEAD_OPERATIONS_PER_ROW))
        return assessment

    def _solve_rows(
        self, query: RowQuery[Any], distinct_infos: set[Info], errors_by_row: dict[int, Any], progress: ProgressBar
    ) -> Iterator[Any]:
        """Yield the value of each row, or None if the row has probability zero.

        It adds the backend and the convergence of each row to `distinct_infos`, and the standard errors of each
        approximate row to `errors_by_row`. Any remaining time is divided equally among the remaining rows.
        """
        row_count = len(query.cases)
        for row_index, row_query in enumerate(self._iter_row_queries(query, query.cases.iter_batches())):
            try:
                with limit_time_fraction(1 / (row_count - row_index)):
                    value, info = self._dispatcher.solve(row_query)
            except ImpossibleEvidence:
                value = None
            else:
                distinct_infos.add(Info(info.backend, info.exact, info.converged))
                if not info.exact:
                    errors_by_row[row_index] = info.stderr
            progress.advance(1)
            yield value

    def _iter_row_queries(self, query: RowQuery[Any], batches: Iterable[tuple[int, Codes]]) -> Iterator[Query[Any]]:
        """Yield the checked query of each row in `batches`, which are pairs of a first row index and state codes."""
        cases = query.cases
        for batch_start, codes in batches:
            continuous_values = cases.continuous_columns.read_batch(range(batch_start, batch_start + codes.shape[1]))
            for row_codes, row_values in zip(codes.T, continuous_values.T, strict=True):
                evidence = Evidence(self._model.domain)
                evidence.codes[list(cases.discrete_indices)] = row_codes
                if evidence.values is not None:
                    evidence.values[list(cases.continuous_indices)] = row_values
                yield query.build_row_query(self._model, evidence)
